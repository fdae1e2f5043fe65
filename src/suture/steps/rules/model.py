"""The types that hold a parsed rules file of either format, and the settings that change how it is compiled."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple, TypeAlias, TypeVar

from suture.core.errors import Problem
from suture.core.plan import Plan
from suture.core.schema import Column
from suture.steps.overlap import RepeatedRows

_Key = TypeVar("_Key")
Term: TypeAlias = int | float | str
Place: TypeAlias = tuple[str | int, ...]
Lookup: TypeAlias = Mapping[str, Term]

FROM_AGE, COLUMN_NAME = "get_datetime_from_age", "get_source_field_name_as_value"
DATE_PARTS = {"get_year": "year", "get_month": "month", "get_day": "day"}
OPERATIONS = ("get_datetime", "get_date", *DATE_PARTS, FROM_AGE, COLUMN_NAME)


class Cell(NamedTuple):
    """A source column, with the operations to apply to it."""

    column: str
    operations: tuple[str, ...] = ()
    position: int = -1
    """The column's position in the source's header. It is -1 until the rules are bound."""


class Constant(NamedTuple):
    """A mapping that gives one term for every cell that is not blank and not in `unless`."""

    term: Term
    unless: frozenset[str] = frozenset()


class Field(NamedTuple):
    """How one CDM column is filled from a cell: by a lookup, with a constant or, if there is no mapping, by copying."""

    cell: Cell
    mapping: Lookup | Constant | None
    source_place: Place
    target_place: Place
    derived: bool = False

    @property
    def takes_any(self) -> bool:
        """Whether the result is the same whatever value the cell has."""
        return isinstance(self.mapping, Constant) or self.cell.operations == (COLUMN_NAME,)


class Rule(NamedTuple):
    """A rule makes one CDM record for each source row that it matches. A person rule fills some columns of a person."""

    table: str
    name: str
    source: str
    fields: Mapping[str, Field]
    place: Place
    trigger: Field | None = None
    """The field that a row must match. For v1 rules, it is worked out during binding."""
    number: int = 0
    """In a pipeline, its position among the file's rules, from 1. The origins name a row's rule by it."""


def grouped(rules: Iterable[Rule], key: Callable[[Rule], _Key]) -> defaultdict[_Key, list[Rule]]:
    groups = defaultdict(list)
    for rule in rules:
        groups[key(rule)].append(rule)
    return groups


class RuleSet(NamedTuple):
    file: str
    version: int
    dataset: str
    tables: Mapping[str, Place]
    rules: Sequence[Rule]
    problems: Sequence[Problem] = ()
    """Problems found while parsing. The valid rules are still checked, so that all problems are reported together."""


def json_path(place: Place) -> str:
    """A place as `jq` would write it: cdm.person["MALE 1"].person_id."""
    steps = (
        f".{s}" if isinstance(s, str) and s.isidentifier() else f"[{json.dumps(s, ensure_ascii=False)}]" for s in place
    )
    return "".join(steps).removeprefix(".")


PERSON_IDS = (Column("SOURCE_SUBJECT"), Column("TARGET_SUBJECT", "integer"))
# How R, pandas, SAS, Stata, Excel and databases write a missing value. Case matters, since `Na` is sodium.
MISSING_VALUES = (
    *("NA", "na", "N/A", "n/a", "N.A.", "n.a.", "#N/A", "<NA>", "NaN", "nan", "NaT"),
    *("N/a", "NAN", "NA_real_", "NA_integer_", "NA_character_"),
    *("NULL", "Null", "null", "(null)", "(NULL)", "(Null)", "<null>", "<NULL>", "[null]", "[NULL]"),
    *("None", "\\N", ".", "._", "(blank)"),
    *("#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!", "#SPILL!", "#CALC!"),
    # Excel writes #N/A, #VALUE! and #REF! in the language of its user.
    *("#NV", "#N/B", "#N/D", "#WERT!", "#VALEUR!", "#WAARDE!", "#¡VALOR!", "#VALORE!", "#BEZUG!", "#VERW!", "#¡REF!"),
)


@dataclass(frozen=True)
class RuleSettings:
    format_level: int = 1
    fill_derived_columns: bool = True
    fit_lengths: bool = False
    keep_person_ids: bool = False
    age_reference_date: date | None = None
    missing_values: Collection[str] = MISSING_VALUES
    """Values that count as blank under a rule that matches any value."""
    drop_duplicates: bool = False
    split: bool = False
    summary_threshold: int = 0
    append: bool = False
    records_origins: bool = False
    """Whether the plan says where each row comes from and what became of the others, as a pipeline's run needs."""
    first_ids: Mapping[str, int] = field(default_factory=dict)
    known_ids: str | None = None
    """A work table of `id` and `person_id` from earlier runs."""
    loaded_persons: str | None = None
    """A work table of the `person_id` values that the target already has."""
    earlier_records: Mapping[str, str] = field(default_factory=dict)
    """For each table, a relation of the rows already in the target, with `person_id` and the rules' columns."""
    with_value_counts: Callable[[str], Plan] = lambda counts: []
    """Gives more of the plan, from a query that counts the rows of each value in the columns that are looked up."""
    repeated_rows: RepeatedRows = "add"
    """What to do with records that equal some of `earlier_records`, as when a delivery is sent twice."""
