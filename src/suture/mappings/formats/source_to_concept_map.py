"""Reads and writes the CDM's SOURCE_TO_CONCEPT_MAP as a CSV file, which Usagi also exports."""

from collections.abc import Mapping, Sequence
from datetime import date

from suture.mappings.formats import shared, usagi
from suture.mappings.formats.shared import NO_CODE, NO_MAPPING, Cells, Notes
from suture.mappings.local_ids import ImportedId
from suture.mappings.model import FIRST_LOCAL_ID, Code, ConceptMapping, Key
from suture.vocabulary.codes import CodeRows, VocabularyPicker, delimited

COLUMNS = (
    *("source_code", "source_concept_id", "source_vocabulary_id", "source_code_description", "target_concept_id"),
    *("target_vocabulary_id", "valid_start_date", "valid_end_date", "invalid_reason"),
)
_VALID = {"valid_start_date": date(1970, 1, 1), "valid_end_date": date(2099, 12, 31)}
# A database's own export may spell out its nulls.
_REASONS = {"D": "D", "U": "U", "NULL": "", "NA": "", "\\N": ""}


def read(rows: CodeRows, vocabulary: str | None, notes: Notes) -> list[Code]:
    """Reads the file's codes. Valid rows count as approved, because such a table is already in use."""
    codes: dict[Key, Code] = {}
    pick_vocabulary = VocabularyPicker(vocabulary)
    for written in rows:
        row = shared.without_missing(written, "source_concept_id", "target_concept_id", *_VALID)
        if not row.text("source_code"):
            notes.add(NO_CODE, row)
            continue
        concept_id, reason = row.concept_id("target_concept_id"), row.choice("invalid_reason", _REASONS, "NULL")
        target_vocabulary = row.text("target_vocabulary_id") if concept_id else ""
        mapping = ConceptMapping(concept_id, "invalid" if reason else "approved", vocabulary_id=target_vocabulary)
        cells = {name: str(row.day(name, _VALID.values()) or usual) for name, usual in _VALID.items()}
        cells |= {"source_concept_id": str(row.concept_id("source_concept_id")), "invalid_reason": reason}
        mapping = shared.with_kept_cells(mapping, "map", cells, _cells(mapping if concept_id else NO_MAPPING))
        key = Key(pick_vocabulary(row, "source_vocabulary_id"), row.needed("source_code"))
        # A lower id is that of the code's concept in the vocabulary.
        if (local_id := int(cells["source_concept_id"])) >= FIRST_LOCAL_ID:
            notes.local_ids.append(ImportedId(key, local_id, row.line))
        code = Code(*key, row.text("source_code_description"))
        code = code._replace(mappings=(mapping,)) if concept_id else code._replace(imported=mapping.imported)
        # A mapping that was withdrawn and made again has a row for each period, and the valid one counts.
        if same := [m for m in codes[key].mappings if m.target == mapping.target] if key in codes else []:
            if reason:
                continue
            codes[key] = codes[key]._replace(mappings=tuple(m for m in codes[key].mappings if m not in same))
        shared.add_row(codes, code, row, "invalid_reason")
    return list(codes.values())


def _cells(mapping: ConceptMapping) -> Cells:
    cells = {name: str(day) for name, day in _VALID.items()} | {
        "source_concept_id": "0",
        "target_concept_id": str(mapping.concept_id),
        "target_vocabulary_id": mapping.vocabulary_id if mapping.concept_id else "None",
        "invalid_reason": "D" if mapping.standing in ("invalid", "rejected") else "",
    }
    return cells | shared.kept_cells(mapping.imported, "map")


def write(codes: Sequence[Code]) -> str:
    """Returns the CSV text. A code with no target gets a row with concept 0, so that an inner join loses nothing."""
    rows: list[Mapping[str, str]] = []
    for code in sorted(codes, key=lambda code: code.key):
        source = {"source_code": code.code, "source_vocabulary_id": code.vocabulary}
        source["source_code_description"] = code.label
        targets = [_cells(m) for m in code.mappings if m.relationship == "Maps to" and m.concept_id]
        rows += [source | cells for cells in targets or [_cells(NO_MAPPING) | shared.kept_cells(code.imported, "map")]]
    text = delimited(COLUMNS, rows)
    # If this could be taken for Usagi's export, quote every cell, so that an import does not unescape backslashes.
    return delimited(COLUMNS, rows, quote_all=True) if usagi.is_exported_map(text.split("\n")) else text
