"""The rows behind a data grid, which it reads a page at a time. There is no UI code here.

`query` pages a SQL query in its engine, and `memory` pages an Arrow table. `filters` reads what is typed above a
column, and `downloads` writes all the rows as CSV or Parquet.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Literal, NamedTuple, Protocol

import pyarrow as pa

from suture.core.plan import Row
from suture.core.schema import Column, Type


@dataclass(frozen=True)
class View:
    """How rows are sorted and filtered, by column name. A name that the rows do not have is ignored."""

    sort: Mapping[str, Literal["asc", "desc"]] = field(default_factory=dict)
    filters: Mapping[str, str] = field(default_factory=dict)


class Page(NamedTuple):
    columns: Sequence[Column]
    rows: Sequence[Row]
    """Each cell is a number, text or None."""
    total: int
    """The rows that pass the filters."""
    unfiltered: int
    notes: Sequence[str] = ()
    """What the reader must know about these rows, such as why they have no cells."""


class Rows(Protocol):
    """Any thread may call these methods. Empty cells sort last, and rows that tie keep their order between pages."""

    def page(self, view: View, start: int, size: int) -> Page: ...

    def batches(self, view: View) -> Iterator[pa.RecordBatch]:
        """Yields all the view's rows in order, in at least one batch."""

    def close(self) -> None:
        """Frees what is held open. The rows can still be read afterwards."""


def is_number(column: Column) -> bool:
    return column.type in ("integer", "float", "decimal")


def columns_of(schema: pa.Schema) -> list[Column]:
    """Returns a column for each field. A type that Suture has no name for counts as text."""
    tests: dict[Type, Callable[[pa.DataType], bool]] = {
        "integer": pa.types.is_integer,
        "float": pa.types.is_floating,
        "decimal": pa.types.is_decimal,
        "date": pa.types.is_date,
        "datetime": pa.types.is_timestamp,
    }
    return [Column(f.name, next((t for t, fits in tests.items() if fits(f.type)), "text")) for f in schema]


def with_distinct_names(columns: Sequence[Column]) -> list[Column]:
    """Adds a number to each repeated name, since views and rows refer to columns by name."""
    distinct: dict[str, Column] = {}
    for column in columns:
        names = (f"{column.name} ({n})" if n > 1 else column.name for n in count(1))
        name = next(name for name in names if name not in distinct)
        distinct[name] = column._replace(name=name)
    return list(distinct.values())
