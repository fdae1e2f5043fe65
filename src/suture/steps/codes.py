"""What a step says about the source's codes: where they are, and which concepts they should get."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from suture.core.plan import Plan
from suture.core.sql import Dialect

if TYPE_CHECKING:
    from suture.readers.cells import Cells


class CodedColumn(NamedTuple):
    """A column of codes that a step looks up in the vocabulary."""

    table: str | None
    """As ROLE.NAME. None for a query."""
    names: Sequence[str | None]
    """The names that the column may have."""
    vocabulary: str | None
    """Where a site's own codes for this column belong."""
    domain: str | None
    vocabularies: Sequence[str] = ()
    """All the vocabularies that are tried, in order. Empty if each row names its own."""
    fills: str | None = None
    """The CDM column that gets the concept. None if the concept's domain chooses the table."""
    only_domains: Collection[str] = ()
    """The domains that `fills` allows. Empty if it allows any."""
    takes_one: bool = False
    """Whether a row has room for only one concept. Otherwise each concept makes a row."""
    as_values: Collection[str] = ()
    """The domains whose concepts become the value of an observation."""
    uses_vocabulary: bool = True
    """Whether the vocabulary's own mappings apply where the site has none."""
    in_rules_file: Mapping[str, Collection[int]] = {}
    """The concepts of the values that a rules file maps itself. The site's mappings do not change them."""

    @property
    def is_in_rules(self) -> bool:
        """Whether rules look it up. They take the site's mappings from the generated script."""
        return not self.uses_vocabulary


class CodedRows(NamedTuple):
    """The rows that a step reads for one column of codes."""

    table: str
    column: str
    vocabulary: str | None
    """Where a site's own codes for this column belong."""
    query: str
    """A query for each row's `code`, `patient`, `unit`, `result` as text and `number`. Its `system` is the vocabulary
    that the row names, or is empty.
    """


def coded_rows_query(sql: Dialect, relation: str, **values: str | None) -> str:
    """Returns the query of a `CodedRows`, in which the values that are not given are null."""
    values = {"system": sql.cast("''", "text")} | values
    texts = (
        f"{values.get(name) or sql.null('text')} AS {name}" for name in ("code", "system", "patient", "unit", "result")
    )
    return f"SELECT {', '.join(texts)}, {sql.cast(values.get('number') or 'NULL', 'float')} AS number FROM {relation}"


class Expectation(NamedTuple):
    """What the target should have for one source code."""

    step: str | None
    table: str
    vocabulary: str | None
    code: str
    label: str | None
    patients: int
    rows: int
    concept_id: int
    records: int
    """The number of target rows that these source rows should give."""
    naming: Literal["always", "maybe", "never"]
    """Whether the target's rows have the code as their source value."""


@dataclass(frozen=True)
class CodeCoverage:
    """How much of one table's coded rows the declared vocabularies know."""

    step: str | None
    table: str
    vocabularies: list[str]
    rows: int
    mapped: int
    unknown: int
    """Rows whose code none of the declared vocabularies has."""
    elsewhere: str | None = None
    """The other vocabulary that has the most of those codes."""
    rows_elsewhere: int = 0


class Expected(NamedTuple):
    codes: Sequence[Expectation] = ()
    coverage: Sequence[CodeCoverage] = ()
    notes: Sequence[str] = ()


class CountedCode(NamedTuple):
    """Says which `Expectation` is meant. A reused code has one for each concept that it has stood for."""

    table: str
    vocabulary: str | None
    code: str
    concept_id: int


class RowsWithCode(NamedTuple):
    """The rows that an `Expectation` counts."""

    cells: "Cells"
    """The staged table, with the text of each column in its `uses`."""
    position: int
    """The column that has the code."""
    condition: str


class Reader(Protocol):
    """Runs plans that only read."""

    def prepared(self, plan: Plan) -> AbstractContextManager[object]:
        """Carries out the plan, and keeps its work tables until the block ends."""
