"""The operations that make up a step's plan. A step only plans, and a backend carries the plan out.

Operations that share no work table may run side by side. Where the data decides what comes next (which order a
column's dates are in, say), a plan asks with `Fetch` and goes on in a `Decide`.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from suture.core.errors import SutureError
from suture.core.origins import ORIGIN, Place
from suture.core.schema import Column, Source, Type

Row: TypeAlias = tuple[Any, ...]
Results: TypeAlias = Mapping[str, Any]
Style: TypeAlias = Literal["replace", "append", "upsert"]

WORK_TABLE = re.compile(r"\bsuture_work_\w+")
LEDGER = "ledger"
"""The name of the result in which a plan puts its ledger of rows."""
NOTES = "notes"
"""The key of a plan's `Note` of sentences for the user. They go in the run record, so they must quote no cell."""
FIGURES = "figures"
"""The key of a plan's `Note` of named counts, which the run's summary shows."""
REFUSAL = "refusal"
"""The key of a plan's `Note` of an error, which ends the run once the plan's reports are written."""
MEMORY = "memory"
"""The key of a plan's `Note` of JSON, which later runs give back to the step as `Context.memory`."""
DELIVERIES = "deliveries"
"""The result that a run gives each step's plan: the source table of each of today's deliveries, by its number."""


class Names:
    """Gives out the names of work tables, which live only as long as the run."""

    def __init__(self) -> None:
        self._serial = count(1)

    def __call__(self, purpose: str) -> str:
        return f"suture_work_{next(self._serial)}_{purpose}"


class Plain(NamedTuple):
    """The type to which the reader may convert a column's simplest cells, which saves parsing them in SQL."""

    type: Type
    true_words: Sequence[str] = ()
    """In lower case."""
    false_words: Sequence[str] = ()


class Scan(NamedTuple):
    """A source's rows, as `Source.read` gives them, under a name that one query may read once."""

    name: str
    source: Source
    columns: Sequence[int]
    plain: Mapping[int, Plain] = {}
    """Columns whose simple cells arrive typed, in `t<position>`, and whose other cells arrive as text."""


class Load(NamedTuple):
    """Make a work table from values in memory, such as the terms of a step's rules."""

    table: str
    columns: Sequence[Column]
    rows: Sequence[Row]


class Stage(NamedTuple):
    """Make a work table of a query's rows."""

    table: str
    query: str
    scan: Scan | None = None
    is_large: bool = False
    """A large one holds its rows twice while it sorts them, so it waits for the last one and for its readers."""


class Drop(NamedTuple):
    """Free a work table once the operations before this one are done with it."""

    table: str


class Fetch(NamedTuple):
    """Run a query that gives few rows, and store them in the plan's results."""

    name: str
    query: str


class Note(NamedTuple):
    """Store a value in the plan's results."""

    name: str
    value: object


class Check(NamedTuple):
    """Fail if a query finds offending rows."""

    query: str
    explain: Callable[[list[Row]], SutureError]


class Line(NamedTuple):
    """SQL for the line of a source table that a row comes from."""

    table: str | None
    """None if the value is itself an origin, as `Follow` gives."""
    value: str


class Merged(NamedTuple):
    """Rows that were merged into rows that a step writes, as a repeated person is. They are origins of those rows."""

    table: str | None
    """As in `Line`."""
    query: str
    """Selects each one's `line`, and as `merged_key` the key of the row that it was merged into."""


class Origins(NamedTuple):
    """Where a write's rows come from. Its SQL is over the write's query, which may have more columns than it writes."""

    lines: Sequence[Line]
    """A row may have a line in several sources, as a person may, and null in the others."""
    part: str = "0"
    """SQL for the number of the part of the step that made the row, such as a rule."""
    parts: Mapping[int, object] = {}
    """What `suture trace` needs to know of each part, as JSON that quotes no value."""
    merged: Sequence[Merged] = ()
    merged_key: str = "NULL"
    """SQL for the key by which `merged` knows a row. It is null for a row into which none was merged."""


class Follow(NamedTuple):
    """Make a work table of a user's query, with each row's origin as a last column, `suture_origin`."""

    table: str
    query: "Statement"
    """With no `file`, it is in pipeline.yaml, and its `line` counts from the start of `setting`."""
    values: str = "*"
    """What the work table keeps of the query's columns."""
    setting: Sequence[str] = ()
    """The keys that lead to the query, within the step's settings."""

    def staged(self, rows: str) -> str:
        """Returns the work table's query, given the user's query with its origins."""
        return rows if self.values == "*" else f"SELECT {self.values}, {ORIGIN} FROM ({rows}) q"


class LeftOut(NamedTuple):
    """Says what became of each row that the step read and that is the origin of none of the rows that it writes."""

    table: str | None
    """The source table. None if the rows came from `Follow`."""
    query: str
    """Selects `code`, and as `line` the row's line, or its origin if there is no `table`."""
    places: Mapping[int, Place]
    """For each code, the fate and the reason. It is empty if no row was left out."""
    read: int | None = None
    """The source table's number of rows, which saves counting them again."""
    file: str = ""
    setting: Sequence[str] = ()
    """The keys, within the step's settings, whose line in pipeline.yaml stands for the places that name no file."""
    stored: "Write | None" = None
    """For rows that their table already has: the upsert of only their key, which is empty if the table has none."""


class Numbering(NamedTuple):
    """Says that a write's ids only number its rows. A run then gives each row the id that it had in earlier runs."""

    person: str | None = None
    """For persons, SQL over the write's query for their id in the source. The step's other writes follow their ids."""
    by_concept: bool = False
    """Whether a row's source value may be a measured value, so that its concept says better which row it is."""


class Write(NamedTuple):
    """Put a query's rows in a table of the target. A float may come as text, spelt as the source spelt it."""

    table: str
    query: str
    columns: Sequence[Column]
    style: Style = "replace"
    part: str | None = None
    """The name of this part of the table, for a target that stores parts separately."""
    empty: Collection[str] = ()
    """Columns known to be null in every row, which a writer need not look at."""
    key: Sequence[str] = ()
    """The columns that an upsert matches rows by. The query gives each key once."""
    origins: Origins | None = None
    numbering: Numbering | None = None


class Remove(NamedTuple):
    """Take out of a table of the target the rows that meet a condition, before a `Write` replaces them."""

    table: str
    condition: str
    setting: Sequence[str] = ()
    """As in `LeftOut`."""


class Statement(NamedTuple):
    """Run a user's statement, with its role names as written."""

    text: str
    file: str
    line: int
    parameters: Mapping[str, object]
    is_ohdsi: bool = False
    """Whether it was translated from OHDSI SQL, so that the casts which the engine would add must be checked."""


class Report(NamedTuple):
    """Write a query's rows to one of the ledger's lists, such as the rejected rows."""

    name: str
    query: str
    columns: Sequence[Column]
    is_id_map: bool = False
    """An id map is written exactly, since programs join on it. Other lists are made safe for a spreadsheet."""
    is_empty: bool = False
    """Whether the query is known to give no rows, so that it need not be run."""


class Calling(NamedTuple):
    """The argument that the function of a `Call` receives."""

    folder: Path
    """An empty private folder, which lasts as long as the plan's work tables."""
    rows: Mapping[str, Callable[[], Iterator[Any]]]
    """For each of the call's queries, a function that yields its Arrow batches."""
    check: Callable[[], None]
    """Raises an error if the run has been stopped. The function must call it often."""
    show: Callable[[str], object] | None
    """Writes text, which may quote cells, to the user's terminal. None if there is no terminal."""


class Called(NamedTuple):
    result: object
    files: Mapping[str, Path]
    """For each work table that the call makes, a Parquet file in its folder."""


class Call(NamedTuple):
    """Call a function, and store what it returns in the plan's results. A dry run skips it."""

    name: str
    label: str
    """A description of the call, for a preview."""
    function: Callable[[Calling], Called]
    """It may be pickled and sent to another machine."""
    reads: Mapping[str, str]
    """The queries whose rows the function reads, by name."""
    makes: Sequence[str]
    """The work tables that the function makes."""


class Decide(NamedTuple):
    """Plan the rest from the results so far. Given no results, `then` returns the plan for clean data."""

    then: Callable[[Results], "Plan"]


Change: TypeAlias = Write | Remove | Statement | LeftOut
Operation: TypeAlias = Load | Stage | Follow | Drop | Fetch | Note | Check | Change | Report | Call | Decide
Plan: TypeAlias = Sequence[Operation]


def made_by(operation: Operation) -> Sequence[str]:
    """Returns the work tables that an operation makes."""
    if isinstance(operation, Call):
        return operation.makes
    return [operation.table] if isinstance(operation, Load | Stage | Follow) else []


def preview(plan: Plan) -> Iterator[Operation]:
    """Yields the operations that a run on clean data would carry out."""
    for operation in plan:
        if isinstance(operation, Decide):
            yield from preview(operation.then({}))
        else:
            yield operation
