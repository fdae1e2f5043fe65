"""Reads and writes Usagi's saved file, and its export for review.

Usagi's CSV has one line per row, with quotes, backslashes and line breaks escaped by a backslash. Its files are often
saved again by R or a spreadsheet, which double quotes instead, so both styles are read.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import get_args

from suture.core.schema import bare
from suture.mappings.decisions import mapping_to
from suture.mappings.formats import shared
from suture.mappings.formats.shared import NO_CODE, NO_MAPPING, Cells, Notes
from suture.mappings.lookup import ConceptLookup
from suture.mappings.model import Code, Comment, ConceptMapping, Equivalence, Key, Relationship, Rule, Status
from suture.vocabulary.codes import CodeRows, Row

_CELL = re.compile(r'(?:"((?:[^"\\]|\\.|"")*+)"|((?:[^",\\]|\\[^,])(?:[^,\\]|\\[^,])*+|))(,|\Z)')
_ESCAPE = re.compile(r"\\(.)")
_MEANINGS = {"\\": "\\", '"': '"', "n": "\n"}
# Usagi accepts a row that lacks its last cells. Suture does too, if they are in these columns.
_OPTIONAL = re.compile(r"comment|createdBy|createdOn|assignedReviewer|conceptName|domainId|ADD_INFO:.*")
_MAP_HEADER = "source_code,source_concept_id,source_vocabulary_id,source_code_description,target_concept_id,"
_MAP_ENDING = ",1970-01-01,2099-12-31,"


def _csv_text(columns: Sequence[str], rows: Iterable[Mapping[str, str]]) -> str:
    lines = [columns, *([row.get(column, "") for column in columns] for row in rows)]
    return "".join(",".join(map(_escaped, cells)) + "\n" for cells in lines)


def _escaped(cell: str) -> str:
    text = re.sub(r"\r\n?|\n", r"\\n", re.sub(r'["\\]', r"\\\g<0>", cell))
    return f'"{text}"' if '"' in cell or "," in cell else text


def unescaped(cell: str) -> str:
    return _ESCAPE.sub(lambda match: _MEANINGS.get(match[1], match[0]), cell)


def _split(line: str) -> list[str] | None:
    """Splits a line into cells, leaving their escapes in. Returns None if Usagi cannot have written the line."""
    cells, position = [], 0
    while match := _CELL.match(line, position):
        quoted, plain, comma = match.groups()
        cells.append(plain if quoted is None else re.sub(r'(\\.)|"(")', r"\1\2", quoted))
        if not comma:
            return cells
        position = match.end()
    return None


def as_ordinary_csv(lines: Sequence[str]) -> list[str] | None:
    """Requotes Usagi's lines as ordinary CSV, whose cells still need `unescaped`. None if they are not Usagi's."""
    header = _split(lines[0]) if lines else None
    if not header or not ("sourceCode" in header or is_exported_map(lines)):
        return None
    rows = [[unescaped(name) for name in header]]
    for line in lines[1:]:
        if (cells := _split(line)) is None:
            return None
        lacking = header[len(cells) :]
        if any(cells) and (len(cells) > len(header) or not all(map(_OPTIONAL.fullmatch, lacking))):
            return None
        # A file that was cut short may end in part of an id.
        if lacking and len(rows) == len(lines) - 1 and header[len(cells) - 1] == "conceptId":
            return None
        rows.append(cells + [""] * len(lacking))
    escaped = {character for line in lines for character in _ESCAPE.findall(line)}
    # Usagi doubles each backslash, so a single one shows that another program wrote the file.
    if escaped - _MEANINGS.keys() and '"' not in escaped:
        return None
    return [",".join('"' + cell.replace('"', '""') + '"' for cell in cells) for cells in rows]


def is_exported_map(lines: Sequence[str]) -> bool:
    """Whether a source_to_concept_map is Usagi's export and has escapes. In other files a backslash is just text."""
    if not (lines[0].startswith(_MAP_HEADER) and any({"\\", '"'} & {*_ESCAPE.findall(line)} for line in lines)):
        return False
    rows = list(filter(None, lines[1:]))
    rewritten = [",".join(_escaped(unescaped(cell)) for cell in _split(row) or ()) for row in rows]
    return rewritten == rows and all(row.endswith(_MAP_ENDING) for row in rows)


SOURCE = ("sourceCode", "sourceName", "sourceFrequency", "sourceAutoAssignedConceptIds")
SAVED = (
    *("matchScore", "mappingStatus", "equivalence", "statusSetBy", "statusSetOn", "conceptId", "conceptName"),
    *("domainId", "mappingType", "comment", "createdBy", "createdOn", "assignedReviewer"),
)
TARGET = (
    *("targetConceptId", "targetConceptName", "targetVocabularyId", "targetDomainId", "targetStandardConcept"),
    *("targetChildCount", "targetParentCount", "targetConceptClassId", "targetConceptCode", "targetValidStartDate"),
    *("targetValidEndDate", "targetInvalidReason"),
)
_KEYWORDS = ("conceptId", "targetConceptId", "mappingStatus", "mappingType", SOURCE[3])
_LARGEST_COUNT = 2**31 - 1
_INFO, _MACHINE = "ADD_INFO:", "<auto>"
_EPOCH, _MILLISECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(milliseconds=1)
_STATUSES: Mapping[str, Status] = {
    "APPROVED": "approved",
    "FLAGGED": "flagged",
    "INVALID_TARGET": "invalid",
    "IGNORED": "ignored",
    "UNCHECKED": "unchecked",
    "AUTO_MAPPED": "suggested",
    "AUTO_MAPPED_TO_1": "suggested",
}
# Usagi allows one status per code, so only the mappings with the first of these statuses are exported.
_SHOWN: Mapping[Status, str] = {
    "approved": "APPROVED",
    "flagged": "FLAGGED",
    "ignored": "IGNORED",
    "invalid": "INVALID_TARGET",
    "unchecked": "UNCHECKED",
    "suggested": "UNCHECKED",
    "rejected": "FLAGGED",
}
_TYPES: Mapping[str, Relationship] = {name.upper().replace(" ", "_"): name for name in get_args(Relationship)}
_OLD_TYPES: Mapping[str, Relationship] = {"EVENT": "Maps to", "VALUE": "Maps to value", "UNIT": "Maps to unit"}
_EQUIVALENCES: Mapping[str, Equivalence | None] = {n.upper(): n for n in get_args(Equivalence)} | {"UNREVIEWED": None}
_FITS = {name: name for name in _EQUIVALENCES}


def read(rows: CodeRows, vocabulary: str, notes: Notes) -> list[Code]:
    is_saved = rows.has("conceptId")
    rows.require("sourceCode", "sourceName", *(("mappingStatus", "conceptId") if is_saved else ("targetConceptId",)))
    info = {_INFO + name[len(_INFO) :]: name for name in rows.columns if name.upper().startswith(_INFO)}
    info |= {name: name for name in (SOURCE[3], "assignedReviewer")}
    named: dict[str, dict[Key, Code]] = {}
    first_rows: dict[tuple[str, Key], Row] = {}
    every = [shared.without_missing(row, *_KEYWORDS) for row in rows]
    # Usagi can be given names alone, which then serve as the codes.
    code_column = "sourceCode" if any(row.text("sourceCode") for row in every) else "sourceName"
    for row in every:
        source_code, label = row.text(code_column), row.text("sourceName")
        if not source_code:
            notes.add(NO_CODE, row)
            continue
        if value := row.text("sourceValueCode"):
            # One version of Usagi maps each answer to a question separately. One code would get every answer's targets.
            source_code, label = f"{source_code}|{value}", f"{label}: {row.text('sourceValueName') or value}"
            notes.add("Rows for one value of a code, which were imported as CODE|VALUE", row)
        # Without a status column, the export holds only approved codes.
        mapping = _mapping(row, is_saved, "UNCHECKED" if rows.has("mappingStatus") else "APPROVED", notes)
        cells = {f"usagi.{name}": row.text(column) for name, column in info.items()}
        cells = {name: cell for name, cell in cells.items() if cell or _INFO in name}
        is_mapped = bool(mapping.concept_id or mapping.status != "unchecked")
        count = notes.optional(row, "sourceFrequency", partial(_whole, row))
        code = Code(
            vocabulary,
            source_code,
            label,
            rows=count if count is not None and count >= 0 else None,
            mappings=(mapping,) * is_mapped,
            comments=(Comment(row.text("comment")),) * bool(row.text("comment")),
            imported=cells if is_mapped else cells | dict(mapping.imported),
        )
        shared.add_row(named.setdefault(code.label, {}), code, row, "mappingStatus")
        first_rows.setdefault((code.label, code.key), row)
    codes: dict[Key, Code] = {}
    for (label, key), row in first_rows.items():
        codes[key] = _as_one(codes[key], named[label][key], row) if key in codes else named[label][key]
    return list(codes.values())


def _as_one(first: Code, other: Code, row: Row) -> Code:
    """Merges one code's entries under two names. Usagi sees two codes, but a run would apply the targets of both."""
    targets = [{m.target for m in code.approved()} for code in (first, other)]
    if all(targets) and targets[0] != targets[1]:
        what = "an earlier row has this code under another name, with other approved targets"
        raise row.refusal("sourceCode", what, "Give each meaning a code of its own, or keep one.")
    better = other if targets[1] and not targets[0] else first
    counts = [code.rows for code in (first, other) if code.rows is not None]
    return better._replace(rows=sum(counts) if counts else None, comments=(*first.comments, *other.comments))


def _mapping(row: Row, is_saved: bool, default_status: str, notes: Notes) -> ConceptMapping:
    word = row.choice("mappingStatus", {name: name for name in _STATUSES} | {"INEXACT": "FLAGGED"}, default_status)
    concept_id = _concept_id(row, "conceptId" if is_saved else "targetConceptId")
    author = row.text("statusSetBy") or row.text("createdBy")
    about = ("conceptName", "domainId", "vocabularyId")
    name, domain, vocabulary = (row.text(each, f"target{each}") if concept_id else "" for each in about)
    fit = notes.optional(row, "equivalence", lambda column: row.choice(column, _FITS, "UNREVIEWED"))
    equivalence = _EQUIVALENCES[fit or "UNREVIEWED"]
    mapping = ConceptMapping(
        concept_id,
        "ignored" if word == "APPROVED" and not concept_id else _STATUSES[word],
        row.choice("mappingType", {**_TYPES, **_OLD_TYPES}, "MAPS_TO"),
        name,
        domain,
        vocabulary,
        equivalence,
        notes.optional(row, "matchScore", lambda column: row.number(column, 2)) or None,
        "" if author == _MACHINE else author,
        notes.optional(row, "createdOn", partial(_moment, row)),
        notes.optional(row, "statusSetOn", partial(_moment, row)),
    )
    written = _cells(mapping, "any")
    if not concept_id and mapping.status == "unchecked":
        # Such a row gives no mapping, so keep all of its cells for a later export.
        return shared.with_kept_cells(mapping, "usagi", written | _people(row), _cells(NO_MAPPING, "any"))
    return shared.with_kept_cells(
        mapping, "usagi", {"mappingStatus": word, **(_people(row) if is_saved else {})}, written
    )


def _people(row: Row) -> Cells:
    return {name: row.text(name) for name in ("statusSetBy", "createdBy") if bare(name) in row.cells}


def _whole(row: Row, column: str) -> int | None:
    """Reads a whole number, which R and spreadsheets may have written with an exponent."""
    return round(row.number(column, 1e14) or 0) if "e" in row.text(column).lower() else row.whole(column)


def _moment(row: Row, column: str) -> datetime | None:
    count = _whole(row, column)
    if count and not 0 < count <= 1e14:
        raise row.refusal(column, "it is not a time in milliseconds since 1970")
    return _EPOCH + count * _MILLISECOND if count else None


def _concept_id(row: Row, column: str) -> int:
    """Reads a concept id. R's 3e+06 is exact and accepted; a spreadsheet's 3.0E+06 has lost digits and is refused."""
    return int(float(text)) if re.fullmatch(r"[1-9]e\+0[5-8]", text := row.text(column)) else row.concept_id(column)


def _cells(mapping: ConceptMapping, rule: Rule) -> Cells:
    status, last = shared.export_status(mapping, rule), mapping.reviews[-1] if mapping.reviews else None
    by, at = (last.by, last.at) if last else (mapping.author, mapping.decided)
    cells = {
        "matchScore": f"{mapping.score or 0:.2f}",
        "mappingStatus": _SHOWN[status],
        "equivalence": (mapping.equivalence or "unreviewed").upper(),
        "statusSetBy": by,
        "statusSetOn": str((at - _EPOCH) // _MILLISECOND if at else 0),
        "conceptId": str(mapping.concept_id),
        "conceptName": mapping.concept_name if mapping.concept_id else "Unmapped",
        "domainId": mapping.domain_id,
        "mappingType": mapping.relationship.upper().replace(" ", "_"),
        "createdBy": mapping.author or _MACHINE,
        "createdOn": str((mapping.created - _EPOCH) // _MILLISECOND if mapping.created else 0),
    }
    return cells | shared.kept_cells(mapping.imported, "usagi")


def shown(code: Code, rule: Rule) -> list[ConceptMapping]:
    """Returns the mappings to export for a code. An undecided code gets its best suggestion, as it would in Usagi."""
    if not code.mappings:
        return [mapping_to(match) for match in code.suggestions[:1]] or [replace(NO_MAPPING, imported=code.imported)]
    main = [mapping for mapping in code.mappings if mapping.relationship == "Maps to"] or code.mappings
    first = min((shared.export_status(mapping, rule) for mapping in main), key=list(_SHOWN).index)
    return [mapping for mapping in code.mappings if shared.export_status(mapping, rule) == first]


def _rows(codes: Sequence[Code], rule: Rule) -> Iterator[tuple[ConceptMapping, Cells]]:
    for code in codes:
        source = shared.kept_cells(code.imported, "usagi") | {
            "comment": shared.joined_comments(code.mappings, code.comments)
        }
        # Usagi opens no file in which a count or an assigned id is not a 32-bit integer.
        count = -1 if code.rows is None else min(code.rows, _LARGEST_COUNT)
        assigned = ";".join(re.findall(r"(?<![0-9.])[0-9]{1,10}(?![0-9])", source.get(SOURCE[3], "")))
        source |= zip(SOURCE, (code.code, code.label, str(count), assigned), strict=True)
        yield from ((mapping, source | _cells(mapping, rule)) for mapping in shown(code, rule))


def _info(codes: Sequence[Code]) -> list[str]:
    return list(
        dict.fromkeys(n for code in codes for n in shared.kept_cells(code.imported, "usagi") if n.startswith(_INFO))
    )


def write(codes: Sequence[Code], rule: Rule) -> str:
    return _csv_text([*SOURCE, *_info(codes), *SAVED], (cells for _, cells in _rows(codes, rule)))


def write_review(codes: Sequence[Code], rule: Rule, vocabulary: ConceptLookup) -> str:
    rows = [(mapping, cells) for mapping, cells in _rows(codes, rule) if mapping.relationship == "Maps to"]
    ids = {mapping.concept_id for mapping, _ in rows} - {0}
    concepts, details = vocabulary.concepts(ids), vocabulary.details(ids)
    for mapping, cells in rows:
        about: Sequence[object] = [mapping.concept_name, mapping.vocabulary_id, mapping.domain_id]
        if c := concepts.get(mapping.concept_id):
            start, end, children, parents = details[c.concept_id]
            about = [c.concept_name, c.vocabulary_id, c.domain_id, c.standard_concept, children, parents]
            about = [*about, c.concept_class_id, c.concept_code, start, end, c.invalid_reason]
        cells |= zip(TARGET, ("" if cell is None else str(cell) for cell in (mapping.concept_id, *about)), strict=False)
    status = ["mappingStatus"] * any(cells["mappingStatus"] != "APPROVED" for _, cells in rows)
    return _csv_text([*SOURCE, *_info(codes), "matchScore", *status, *TARGET], (cells for _, cells in rows))
