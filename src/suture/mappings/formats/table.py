"""Reads a table of mappings whose columns the user names. OHDSI's custom-mapping layout is one such table."""

from collections.abc import Mapping
from datetime import date
from functools import partial
from typing import get_args

from suture.core.errors import InputError, Problem, did_you_mean, listed
from suture.mappings.formats import shared
from suture.mappings.formats.shared import NO_CODE, Notes
from suture.mappings.local_ids import ImportedId
from suture.mappings.model import Code, Comment, ConceptMapping, Key, Relationship, Status
from suture.vocabulary.codes import CodeRows, Row, VocabularyPicker
from suture.vocabulary.text import tidy

ROLES = (
    *("code", "target", "label", "vocabulary", "domain", "local_id"),
    *("relationship", "status", "invalid_reason", "rows", "comment"),
)
"""What a column can be named as. The first two are needed."""
OHDSI = {
    "code": "concept_code",
    "target": "target_concept_id",
    "label": "concept_name",
    "vocabulary": "source_vocabulary_id",
    "domain": "source_domain_id",
    "local_id": "source_concept_id",
    "relationship": "relationship_id",
    "invalid_reason": "invalid_reason_cr",
}
_OHDSI_DATES = (("valid_start_date", "valid_end_date"), ("relationship_valid_start_date", "relationship_end_date"))
_ALWAYS = (date(1970, 1, 1), date(2099, 12, 31))
_RELATIONSHIPS: dict[str, Relationship] = {name.upper().replace(" ", "_"): name for name in get_args(Relationship)}
_STATUSES: dict[str, Status] = {status.upper(): status for status in get_args(Status)}


def is_ohdsi(rows: CodeRows) -> bool:
    return all(rows.has(OHDSI[role]) for role in ("code", "target", "local_id")) and not rows.has("source_code")


def check_roles(columns: Mapping[str, str]) -> None:
    for role in columns:
        if role not in ROLES:
            advice = did_you_mean(role, ROLES) or f"The roles are {listed(ROLES, len(ROLES))}."
            raise InputError(Problem(f"a column cannot have the role '{role}'", advice=advice))
    if absent := [role for role in ROLES[:2] if role not in columns]:
        raise InputError(Problem(f"no column is named as the {absent[0]}", advice=f"Give --column {absent[0]}=NAME."))


def read(rows: CodeRows, columns: Mapping[str, str], vocabulary: str | None, notes: Notes) -> list[Code]:
    """Reads the file's codes. `columns` gives each role's column. Without a status, a row with a target is approved."""
    names = {role: [columns[role]] if role in columns else [] for role in ROLES}
    codes: dict[Key, Code] = {}
    pick_vocabulary = VocabularyPicker(vocabulary)
    for written in rows:
        # Any other cell may really be NA, as the code for sodium is.
        keywords = ("target", "local_id", "domain", "relationship", "status", "invalid_reason")
        row = shared.without_missing(written, *(name for role in keywords for name in names[role]))
        if not row.text(*names["code"]):
            notes.add(NO_CODE, row)
            continue
        key = Key(pick_vocabulary(row, *names["vocabulary"]), row.text(*names["code"]))
        if local_id := row.concept_id(*names["local_id"]):
            notes.local_ids.append(ImportedId(key, local_id, row.line))
        count = notes.optional(row, columns["rows"], row.whole) if "rows" in columns else None
        comments = (Comment(text),) if (text := row.text(*names["comment"])) else ()
        code = Code(*key, row.text(*names["label"]), _domain(row.text(*names["domain"])), count and max(count, 0))
        code = code._replace(mappings=_mappings(row, names, notes), comments=comments)
        shared.add_row(codes, code, row, columns.get("status") or columns.get("invalid_reason") or columns["target"])
        if columns.items() <= OHDSI.items():
            _note_dates(row, notes)
    return [_without_needless_zero(code) for code in codes.values()]


def _mappings(row: Row, names: Mapping[str, list[str]], notes: Notes) -> tuple[ConceptMapping, ...]:
    """A target of 0 leaves the code unmapped on purpose, and an empty one leaves it to be reviewed."""
    relationship = _RELATIONSHIPS.get("_".join(row.text(*names["relationship"]).upper().split()) or "MAPS_TO")
    if relationship is None:
        notes.add("Rows whose relationship is not `Maps to` or one of its kind, which gave no mapping", row)
        return ()
    status = row.choice(names["status"][0], _STATUSES, "UNCHECKED") if names["status"] else "approved"
    if concept_id := row.concept_id(*names["target"]):
        return (ConceptMapping(concept_id, "invalid" if row.text(*names["invalid_reason"]) else status, relationship),)
    if status == "approved" and row.text(*names["target"]):
        status = "ignored"
    return (ConceptMapping(0, status),) if status in ("ignored", "flagged") and relationship == "Maps to" else ()


def _domain(cell: str) -> str | None:
    """The domain becomes that of the code's own concept, so it needs the vocabulary's letter case."""
    domain = tidy(cell).rstrip(".")
    return (domain.title() if domain.isupper() or domain.islower() else domain) or None


def _without_needless_zero(code: Code) -> Code:
    return code._replace(mappings=tuple(m for m in code.mappings if m.concept_id)) if code.targets else code


def _note_dates(row: Row, notes: Notes) -> None:
    read_day = partial(row.day, usual=_ALWAYS)
    days = (
        (notes.optional(row, name, read_day), usual)
        for pair in _OHDSI_DATES
        for name, usual in zip(pair, _ALWAYS, strict=True)
    )
    if any(day not in (None, usual) for day, usual in days):
        notes.add("Rows with dates of validity, which are not kept, so that their mappings apply on any date", row)
