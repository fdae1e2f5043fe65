"""The OMOP Common Data Model as data: each version's tables and columns, and the indexes that its tools expect."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import cast

from suture.core.errors import Problem, SutureError
from suture.core.schema import Column, Type

VERSIONS = ("5.3", "5.4")
PERSON_IDS = "person_ids"
"""The map from the source's person ids to the target's, which rules write and later steps look people up in."""


@dataclass(frozen=True)
class Table:
    name: str
    columns: Mapping[str, Column]
    key: str | None = None
    schema: str = "cdm"
    required: bool = False
    references: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """Foreign keys: column to (table, column)."""

    @cached_property
    def main_concept(self) -> str | None:
        """The concept column that says what a record is. The death and period tables have none."""
        return next((name for name in self.required_concepts if not name.endswith("_type_concept_id")), None)

    @cached_property
    def required_concepts(self) -> tuple[str, ...]:
        return tuple(c.name for c in self.columns.values() if c.required and c.name.endswith("_concept_id"))

    @cached_property
    def start_date(self) -> str | None:
        """The table's main date column: the first required date, or else the first date."""
        dates = [column for column in self.columns.values() if column.type in ("date", "datetime")]
        return next((column.name for column in sorted(dates, key=lambda column: not column.required)), None)


@dataclass(frozen=True)
class Cdm:
    version: str
    tables: Mapping[str, Table]


@cache
def load_cdm(version: str) -> Cdm:
    """Loads the tables of a published CDM version."""
    if version not in VERSIONS:
        raise SutureError(Problem(f"there is no CDM version '{version}'", advice=f"Use {' or '.join(VERSIONS)}."))
    blocks: list[list[list[str]]] = []
    for line in Path(__file__).with_name(f"cdm-{version}.txt").read_text("utf-8").splitlines():
        if line.startswith(" "):
            blocks[-1].append(line.split())
        elif not line.startswith("#"):
            blocks.append([line.split()])
    return Cdm(version, {block[0][0]: _table(block[0], block[1:]) for block in blocks})


def _table(heading: list[str], lines: list[list[str]]) -> Table:
    columns, references, key = {}, {}, None
    for name, declared, *flags in lines:
        kind, _, length = declared.rstrip(")").partition("(")
        columns[name] = Column(name, cast(Type, kind), int(length) if length else None, "required" in flags)
        if "key" in flags:
            key = name
        if flags and flags[-1].startswith(">"):
            parent, _, parent_column = flags[-1][1:].partition(".")
            references[name] = (parent, parent_column)
    return Table(heading[0], columns, key, heading[1], "required" in heading, references)


_BY_VISIT = ("visit_detail", "condition_occurrence", "drug_exposure", "procedure_occurrence", "device_exposure")
_OTHERS = {
    **dict.fromkeys((*_BY_VISIT, "measurement", "observation"), "visit_occurrence_id"),
    "note": "note_type_concept_id visit_occurrence_id",
    "note_nlp": "note_id note_nlp_concept_id",
    "fact_relationship": "domain_concept_id_1 domain_concept_id_2 relationship_concept_id",
    "cost": "cost_event_id",
    "metadata": "metadata_concept_id",
    "concept": "concept_code vocabulary_id domain_id concept_class_id",
    "concept_relationship": "concept_id_1 concept_id_2 relationship_id",
    "concept_synonym": "concept_id",
    "concept_ancestor": "ancestor_concept_id descendant_concept_id",
    "source_to_concept_map": "target_concept_id source_vocabulary_id target_vocabulary_id source_code",
    "drug_strength": "drug_concept_id ingredient_concept_id",
}


def indexed_columns(table: Table) -> list[str]:
    """Returns the columns to index. Tables of clinical records are searched by person and by main concept."""
    usual = ["person_id", table.main_concept] if "person_id" in table.columns else []
    names = dict.fromkeys([*usual, *_OTHERS.get(table.name, "").split()])
    return [name for name in names if name and name in table.columns and name != table.key]
