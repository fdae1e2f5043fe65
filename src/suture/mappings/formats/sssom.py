"""Reads and writes SSSOM: a TSV table, with YAML metadata in comments above it or in a file beside it.

Details that the table has no column for go into `other`, as key=value.
"""

import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime, time
from itertools import chain, count
from pathlib import Path
from typing import Any, cast, get_args
from urllib.parse import quote, unquote

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from suture.core import limits
from suture.core.errors import InputError, Problem
from suture.core.schema import bare
from suture.mappings.formats import shared
from suture.mappings.formats.shared import NO_CODE, Cells, Notes
from suture.mappings.model import (
    PENDING,
    Code,
    Comment,
    ConceptMapping,
    Equivalence,
    Key,
    Relationship,
    Review,
    Rule,
    Status,
)
from suture.readers.text import read_text
from suture.vocabulary.codes import CodeRows, Row, VocabularyPicker, delimited
from suture.vocabulary.model import LAST_ID

Metadata = dict[str, Any]

BUILT_IN = ("owl", "rdf", "rdfs", "semapv", "skos", "sssom", "xsd", "linkml")
_OF_EACH_ROW = (
    *("mapping_date", "mapping_justification", "match_type", "mapping_provider", "mapping_tool", "mapping_tool_id"),
    *("mapping_tool_version", "predicate_type", "similarity_measure", "curation_rule", "curation_rule_text"),
    *(
        f"{side}_{slot}"
        for side in ("subject", "object")
        for slot in ("source", "source_version", "type", "match_field", "preprocessing")
    ),
)
_WELL_KNOWN = {"orcid": "https://orcid.org/", "oboInOwl": "http://www.geneontology.org/formats/oboInOwl#"}
_USED_PREFIX = re.compile(r"(?:^|\|) *([A-Za-z0-9_][A-Za-z0-9_.-]*):(?![/\s])")


def read_metadata(comments: Sequence[str], file: Path) -> Metadata:
    # A spreadsheet pads each line with separators.
    text, name = "\n".join(line.lstrip("#").rstrip("\t,") for line in comments), file.name
    beside = (file.with_name(file.name.removesuffix(".gz")).with_suffix(suffix) for suffix in (".yml", ".yaml"))
    if not text.strip() and (other := next(filter(Path.is_file, beside), None)):
        text, name = read_text(other), other.name
    yaml = YAML(typ="base", pure=True)
    yaml.max_depth = limits.RULES_NESTING
    try:
        loaded = yaml.load(text)
    except YAMLError as error:
        line = (mark := getattr(error, "problem_mark", None)) and mark.line + 1
        raise InputError(Problem("its metadata is not valid YAML", name, line, advice="Fix it.")) from None
    return _plain(loaded, count(), name) if isinstance(loaded, dict) else {}


def _plain(value: Any, seen: "count[int]", name: str) -> Any:
    """Copies the loaded YAML, refusing too many values: aliases can make a few lines expand to billions."""
    if next(seen) > limits.PIPELINE_NODES:
        raise InputError(Problem(f"its metadata is past the limit of {limits.PIPELINE_NODES:,} values", name))
    if isinstance(value, dict):
        return {str(key): _plain(each, seen, name) for key, each in value.items()}
    return [_plain(each, seen, name) for each in value] if isinstance(value, list) else value


def curies_of(metadata: Metadata) -> dict[str, str]:
    declared = metadata.get("curie_map")
    return {prefix: str(address) for prefix, address in declared.items()} if isinstance(declared, dict) else {}


def _constant_cells(metadata: Metadata) -> dict[str, str]:
    """Returns the metadata that applies to every row. SSSOM lets a constant column move into the metadata."""
    values = {name: metadata[name] for name in _OF_EACH_ROW if metadata.get(name)}
    return {name: "|".join(map(str, cell)) if isinstance(cell, list) else str(cell) for name, cell in values.items()}


def about_the_set(metadata: Metadata) -> Metadata:
    """Returns the metadata without per-row values, which would not be true of the project's other mappings."""
    return {name: value for name, value in metadata.items() if name not in _OF_EACH_ROW}


def _metadata_comments(metadata: Metadata, curies: dict[str, str], identifiers: Iterable[str], name: str) -> str:
    """Returns the metadata as comment lines. It declares every prefix in use, or SSSOM readers refuse the file."""
    head = about_the_set(metadata)
    usual = {"mapping_set_id": f"https://w3id.org/sssom/mappings/suture/{quote(name, safe='')}"}
    usual["license"] = "https://w3id.org/sssom/license/unspecified"
    head |= {slot: address for slot, address in usual.items() if "://" not in str(head.get(slot))}
    values = (each for value in head.values() for each in (value if isinstance(value, list) else [value]))
    texts = {*identifiers, *(value for value in values if isinstance(value, str))}
    used = sorted({"OHDSI", *(prefix for text in texts for prefix in _USED_PREFIX.findall(text))})
    declared: dict[str, str] = {}
    for prefix in sorted(used, key=lambda prefix: prefix != "OHDSI"):
        address = curies.get(prefix) or _WELL_KNOWN.get(prefix)
        if prefix not in BUILT_IN:
            # They also refuse two prefixes for one address.
            is_free = address and address not in declared.values()
            declared[prefix] = str(address) if is_free else f"http://w3id.org/sssom/unknown_prefix/{prefix}/"
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = False, 1 << 20
    yaml.dump(head | {"curie_map": declared}, text)
    return "".join(f"#{line}\n" for line in text.getvalue().split("\n")[:-1])


COLUMNS = (
    *("subject_id", "subject_label", "predicate_id", "predicate_modifier", "object_id", "object_label"),
    *("mapping_justification", "author_label", "reviewer_label", "mapping_date", "confidence", "other", "comment"),
)

_OURS, _RELATION = "urn:x-suture:vocabulary:", "OMOP_relationship"
_PREFIXES = {"OHDSI": "https://athena.ohdsi.org/search-terms/terms/", _RELATION: "urn:x-suture:relationship:"}
_NOTHING, _MANUAL, _UNSPECIFIED = "sssom:NoTermFound", "semapv:ManualMappingCuration", "semapv:UnspecifiedMatching"
_PREDICATES: Mapping[Equivalence | None, str] = {
    "equal": "skos:exactMatch",
    "equivalent": "skos:closeMatch",
    "wider": "skos:broadMatch",
    "narrower": "skos:narrowMatch",
    "inexact": "skos:relatedMatch",
}
# Terms are compared by their bare local names, since files write them as CURIEs, as IRIs, and with stray spaces.
_EQUIVALENCES = {bare(predicate.partition(":")[2]): name for name, predicate in _PREDICATES.items()}
_EQUIVALENCES |= {"equivalentclass": "equal", "sameas": "equal"}
_RELATIONSHIPS: Mapping[str, Relationship] = {bare(name): name for name in get_args(Relationship)}
_CONVERSES = {"broadmatch": "skos:narrowMatch", "narrowmatch": "skos:broadMatch", "mappedfrom": f"{_RELATION}:Maps_to"}
_BY_A_PERSON = {"manualmappingcuration", "mappingreview", "humancurated", "manual"}
_OMOP_PREFIX = re.compile(r"OHDSI|OMOP(?:[._]?concept(?:_id)?)?|ATHENA", re.IGNORECASE)
_OMOP_IRI = re.compile(r"https?://(?:athena\.ohdsi\.org/search-terms/terms/|(?:www\.)?ohdsi\.org/.*/concept/)(.*)")
_PREFIX = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
_LOCAL_NAME = re.compile(r"(?:[A-Za-z0-9_.~!$&'()*+,;=:@/-]|%[0-9A-Fa-f]{2})*")
_IDENTIFIER = re.compile(rf"{_PREFIX.pattern}:{_LOCAL_NAME.pattern}|https?://\S+")
_IDENTIFIER_COLUMN = re.compile(r".*_(?:id|source|match_field|preprocessing)|curation_rule|issue_tracker_item")
_KEYWORDS = ("subject_id", "predicate_id", "predicate_modifier", "object_id")
# These columns are exported from the mapping itself. The others are kept as they were imported.
_MODELLED = {bare(name) for name in COLUMNS} - {"predicateid", "mappingjustification", "other", "authorlabel"}
_NOT_KEPT = _MODELLED | {"matchtype", "subjecttype", "mappingcardinality"}
_LINKR_COLUMNS = {
    *("subject_id", "subject_label", "subject_source", "predicate_id", "object_id", "object_label", "object_source"),
    *("mapping_justification", "confidence", "author_id", "comment"),
}
_FROM_LINKR = (
    "Rows that were not approved, because Linkr's SSSOM does not show which were rejected (its Usagi export does)"
)


def read(rows: CodeRows, metadata: Metadata, vocabulary: str | None, notes: Notes) -> list[Code]:
    rows.require(*["subject_id"] * (not rows.has("subject_label")), "object_id")
    # Early files put the standard's prefix before some columns' names.
    columns = {name.lower().removeprefix("sssom:"): name for name in rows.columns}
    constants, curies, pick_vocabulary = _constant_cells(metadata), curies_of(metadata), VocabularyPicker(vocabulary)
    codes: dict[Key, Code] = {}
    foreign, is_from_linkr = [], _is_from_linkr(columns.keys(), metadata)
    for written in rows:
        cells = constants | {name: cell for name, column in columns.items() if (cell := written.text(column))}
        cells = _towards_omop(cells, curies)
        row = shared.without_missing(
            written._replace(cells={bare(name): cell for name, cell in cells.items()}), *_KEYWORDS
        )
        if (concept_id := _object(row, curies)) is None and row.text("object_id"):
            foreign.append(row)
            notes.add("Rows whose object is not an OMOP concept, which were skipped", row)
        elif (key := _subject(row, curies, pick_vocabulary)) is None:
            notes.add(NO_CODE, row)
        else:
            if is_from_linkr and concept_id and row.text("mapping_justification") == _MANUAL:
                notes.add(_FROM_LINKR, row)
                # The cell is changed, since an export that kept it would approve the mapping elsewhere.
                cells = cells | {"mapping_justification": _UNSPECIFIED}
                row = row._replace(cells={**row.cells, bare("mapping_justification"): _UNSPECIFIED})
            mappings = () if concept_id is None else (_with_kept(_mapping(row, concept_id, notes), cells),)
            shared.add_row(codes, Code(*key, row.text("subject_label"), mappings=mappings), row, "object_id")
    if foreign and not any(code.mappings for code in codes.values()):
        raise foreign[0].refusal("object_id", "it is not an OMOP concept", "Write it as OHDSI:<concept id>.")
    return list(codes.values())


def _is_from_linkr(columns: Collection[str], metadata: Metadata) -> bool:
    """A file that can mark a row as `Not` has been through another tool, even if its metadata is still Linkr's."""
    about = " ".join(str(metadata.get(slot)) for slot in ("mapping_set_id", "mapping_tool", "mapping_provider"))
    is_named = bool(re.search(r"\blinkr\b", about, re.IGNORECASE))
    return set(columns) == _LINKR_COLUMNS or (is_named and "predicate_modifier" not in columns)


def _term(identifier: str) -> str:
    return bare(re.split("[:#/]", identifier)[-1])


def _omop_id(identifier: str, curies: Mapping[str, str]) -> str | None:
    """Returns the concept id part of an OMOP identifier, or None if the identifier is from another vocabulary."""
    prefix, colon, local = (part.strip() for part in identifier.partition(":"))
    if match := _OMOP_IRI.fullmatch(curies[prefix] + local if prefix in curies else identifier):
        return match[1]
    return local if colon and _OMOP_PREFIX.fullmatch(prefix) and not curies.get(prefix, "").startswith(_OURS) else None


def _towards_omop(cells: Cells, curies: Mapping[str, str]) -> Cells:
    """Swaps subject and object if the row maps from an OMOP concept to a code."""
    subject, target = (cells.get(f"{side}_id", "") for side in ("subject", "object"))
    if not (_omop_id(subject, curies) or "").isdecimal() or _omop_id(target, curies) is not None:
        return cells
    if shared.is_missing(target) or _term(target) == _term(_NOTHING):
        return cells
    other = {"subject": "object", "object": "subject"}
    turned = {re.sub("^(subject|object)", lambda side: other[side[1]], name): cell for name, cell in cells.items()}
    predicate = cells.get("predicate_id", "")
    is_symmetric = _term(predicate) in _EQUIVALENCES
    return turned | {"predicate_id": _CONVERSES.get(_term(predicate), predicate if is_symmetric else "")}


def _object(row: Row, curies: Mapping[str, str]) -> int | None:
    """Returns the row's concept id: 0 if the row says that nothing fits, or None if it names no OMOP concept."""
    # The Linkr tool writes NoTermFound as the predicate.
    if _term(_NOTHING) in (_term(row.text("object_id")), _term(row.text("predicate_id"))):
        return 0
    if (local := _omop_id(row.text("object_id"), curies)) is None:
        return None
    if not re.fullmatch("[0-9]{1,10}", local) or int(local) > LAST_ID:
        raise row.refusal("object_id", "it is not an OMOP concept", "Write it as OHDSI:<concept id>.")
    return int(local)


def _subject(row: Row, curies: Mapping[str, str], pick_vocabulary: VocabularyPicker) -> Key | None:
    identifier = row.text("subject_id")
    if _term(identifier) == _term(_NOTHING):
        return None
    prefix, colon, code = identifier.partition(":")
    if not identifier and bare(row.text("subject_type")) == "rdfsliteral":
        prefix, code = "", row.text("subject_label")
    elif not colon:
        prefix, code = "", identifier
    elif prefix not in curies and (fitting := [p for p, iri in curies.items() if iri and identifier.startswith(iri)]):
        prefix = max(fitting, key=lambda each: len(curies[each]))
        code = identifier.removeprefix(curies[prefix])
    elif code.startswith("//"):
        raise row.refusal("subject_id", "no prefix stands for this address", "Declare one under curie_map.")
    if curies.get(prefix, "").startswith(_OURS):
        prefix, code = unquote(curies[prefix].removeprefix(_OURS).removesuffix(":")), unquote(code)
    else:
        code = code.strip()
    if not code:
        return None
    if not (prefix or pick_vocabulary.is_given or row.text("subject_source")):
        raise row.refusal("subject_id", "it names no vocabulary", "Write vocabulary:code, or give --source-vocabulary.")
    return Key(pick_vocabulary(row, "subject_source", in_row=prefix), code)


def _mapping(row: Row, concept_id: int, notes: Notes) -> ConceptMapping:
    predicate = _term(row.text("predicate_id"))
    other = dict(pair.partition("=")[::2] for pair in row.text("other").split("|"))
    equivalence = _EQUIVALENCES.get(predicate)
    if "equivalence" in other:
        equivalence = next((name for name in get_args(Equivalence) if name == other["equivalence"]), None)
    status = _status(row, predicate, concept_id, other.get("status"))
    if concept_id and not predicate:
        notes.add("Rows with no predicate, which were not approved", row)
    day = notes.optional(row, "mapping_date", row.day)
    at = datetime.combine(day, time(), UTC) if day else None
    author = next(filter(None, map(row.text, ("author_label", "author_id", "creator_label", "creator_id"))), "")
    return ConceptMapping(
        concept_id,
        status,
        _RELATIONSHIPS.get(predicate, "Maps to"),
        row.text("object_label") if concept_id else "",
        equivalence=equivalence,
        score=notes.optional(row, "confidence", lambda column: row.number(column, 1)),
        author=author,
        created=at,
        decided=at,
        comments=(Comment(row.text("comment"), author, at),) * bool(row.text("comment")),
        reviews=tuple(Review(name, status) for name in row.text("reviewer_label").split("|") if name),
    )


def _status(row: Row, predicate: str, concept_id: int, stated: str | None) -> Status:
    """Returns the row's status. Only a match made by a person is approved, not a machine's or an rdfs:seeAlso."""
    if row.choice("predicate_modifier", {"NOT": True, "NONE": False}, "NONE"):
        return "invalid" if stated == "invalid" else "rejected"
    if stated in get_args(Status):
        return cast(Status, stated)
    if row.text("reviewer_agreement").startswith("-"):
        return "flagged"
    reasons = row.text("mapping_justification") or row.text("match_type")
    if not _BY_A_PERSON.intersection(map(_term, reasons.split("|"))):
        return "unchecked"
    is_match = predicate in _EQUIVALENCES or predicate in _RELATIONSHIPS
    return "ignored" if not concept_id else "approved" if is_match else "unchecked"


def _with_kept(mapping: ConceptMapping, cells: Cells) -> ConceptMapping:
    kept = dict.fromkeys(("author_label", "other", "predicate_id"), "")
    kept |= {name: cell for name, cell in cells.items() if bare(name) not in _NOT_KEPT}
    return shared.with_kept_cells(mapping, "sssom", _standard(kept), _cells(mapping, "any"))


def _standard(kept: Cells) -> Cells:
    """Drops the cells that break the standard, because other tools would skip the row or refuse the file."""
    cells = {name: cell for name, cell in kept.items() if _is_standard(name, cell)}
    if "predicate_id" in kept and "predicate_id" not in cells:
        # Export will write a default predicate, which must not look like a match that a person made.
        return {name: cell for name, cell in cells.items() if name not in ("mapping_justification", "other")}
    return cells


def _is_standard(column: str, cell: str) -> bool:
    if column == "mapping_justification":
        return bool(re.fullmatch(r"semapv:(?:\w+Matching|Mapping\w+|ManualMappingCuration|LogicalReasoning)", cell))
    if column.endswith("_date"):
        return bool(re.fullmatch("[0-9]{4}-[0-9]{2}-[0-9]{2}", cell))
    if column.endswith(("_score", "_agreement")):
        return bool(re.fullmatch(r"-?[01](?:\.[0-9]+)?", cell))
    if _IDENTIFIER_COLUMN.fullmatch(column):
        listed = [each.strip() for each in cell.split("|")]
        are_valid = all(_IDENTIFIER.fullmatch(each) and not each.lower().startswith("omop:") for each in listed)
        return are_valid and cell != _NOTHING
    return bool(re.fullmatch(r"\w+", column))


def _cells(mapping: ConceptMapping, rule: Rule) -> Cells:
    status, is_main = shared.export_status(mapping, rule), mapping.relationship == "Maps to"
    predicate = _PREDICATES.get(mapping.equivalence, "skos:exactMatch")
    other = [f"status={status}"] * (status in ("suggested", "flagged", "invalid"))
    if mapping.equivalence not in _PREDICATES if is_main else mapping.equivalence:
        other.append(f"equivalence={mapping.equivalence or 'unreviewed'}")
    at = mapping.decided or mapping.created
    cells = {
        # With a skos predicate, other tools would take a value or a unit for the code's main concept.
        "predicate_id": predicate if is_main else f"{_RELATION}:{mapping.relationship.replace(' ', '_')}",
        "predicate_modifier": "Not" * (status in ("rejected", "invalid")),
        "object_id": f"OHDSI:{mapping.concept_id}" if mapping.concept_id else _NOTHING,
        "object_label": mapping.concept_name,
        "mapping_justification": _UNSPECIFIED if status in (*PENDING, "flagged") else _MANUAL,
        "author_label": mapping.author,
        "reviewer_label": "|".join(review.by for review in mapping.reviews if review.status == status),
        "mapping_date": str(at.date()) if at else "",
        "confidence": "" if mapping.score is None else str(min(mapping.score, 1.0)),
        "other": "|".join(other),
    }
    return cells | _standard(shared.kept_cells(mapping.imported, "sssom"))


def _prefixes(codes: Iterable[Code], curies: dict[str, str]) -> dict[str, str]:
    """Chooses a prefix for each vocabulary, and adds to `curies` those that no imported file declared."""
    is_plain: dict[str, bool] = {}
    for code in codes:
        is_plain[code.vocabulary] = is_plain.get(code.vocabulary, True) and bool(_LOCAL_NAME.fullmatch(code.code))
    prefixes = {}
    for name in sorted(is_plain):
        address = f"{_OURS}{quote(name, safe='')}:"
        # Readers know OMOP as a second prefix for OHDSI's address, and refuse a file that gives it another.
        is_prefix = _PREFIX.fullmatch(name) and name.lower() != "omop" and "-" not in name
        # Under an imported prefix codes are written unescaped, so it can be reused only if none needs escaping.
        is_imported = name in curies and name not in _PREFIXES and not curies[name].startswith(_OURS)
        if is_prefix and is_plain[name] and is_imported:
            prefixes[name] = name
            continue
        stem = name if is_prefix else "local_" + re.sub("[^A-Za-z0-9]+", "_", name)
        known = (prefix for prefix, each in list(curies.items()) if each == address)
        tried = chain(known, (stem + (f"_{n}" if n > 1 else "") for n in count(1)))
        prefixes[name] = next(p for p in tried if p not in BUILT_IN and curies.setdefault(p, address) == address)
    return prefixes


def write(codes: Sequence[Code], rule: Rule, metadata: Metadata, name: str) -> str:
    curies = _PREFIXES | {prefix: address for prefix, address in curies_of(metadata).items() if prefix not in _PREFIXES}
    mapped = sorted((code for code in codes if code.mappings), key=lambda code: code.key)
    prefixes, rows = _prefixes(mapped, curies), []
    for code in mapped:
        prefix = prefixes[code.vocabulary]
        local = quote(code.code, safe="/") if curies[prefix].startswith(_OURS) else code.code
        # After the colon, two slashes would make it an address.
        subject = {"subject_id": f"{prefix}:{re.sub('^//', '%2F/', local)}", "subject_label": code.label}
        if not re.match("[A-Za-z0-9_]", local):
            # The `sssom` package drops a prefix's declaration unless it sees a letter, digit or _ after it somewhere.
            subject["subject_source"] = f"{prefix}:_"
        for position, mapping in enumerate(code.mappings):
            comment = shared.joined_comments([mapping], () if position else code.comments)
            rows.append(_cells(mapping, rule) | subject | {"comment": comment})
    # With NoTermFound, the standard requires the source that was searched.
    rows = [{"object_source": "OHDSI:"} | row if row["object_id"] == _NOTHING else row for row in rows]
    columns = [*COLUMNS, *sorted({column for row in rows for column in row}.difference(COLUMNS))]
    with_identifiers = list(filter(_IDENTIFIER_COLUMN.fullmatch, columns))
    identifiers = (row.get(column, "") for row in rows for column in with_identifiers)
    return _metadata_comments(metadata, curies, identifiers, name) + delimited(columns, rows, "\t")
