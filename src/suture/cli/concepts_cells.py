"""How the tables of `suture concepts` show a code's rows and a mapping's target."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from suture import Code
    from suture.mappings.model import ConceptMapping


def rows_cell(code: Code) -> int | str:
    from suture.mappings.coverage import NOT_KNOWN

    return NOT_KNOWN if code.rows is None else code.rows


def target_cell(mapping: ConceptMapping) -> str:
    return f"{mapping.relationship.removeprefix('Maps to')} {mapping.concept_id} {mapping.concept_name}".strip()
