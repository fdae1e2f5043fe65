"""The rows of a SQL query. The engine sorts, filters and counts them, and sends only a page."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from datetime import datetime
from decimal import Decimal
from threading import Lock, Timer
from time import monotonic
from typing import NamedTuple
from weakref import WeakSet

import pyarrow as pa

from suture.backends.engine import Engine
from suture.core.plan import Row
from suture.core.schema import Column, arrow_type
from suture.core.sql import case, numbers
from suture.web.rows import Page, View, columns_of, is_number, with_distinct_names
from suture.web.rows.filters import ISO_DATE, Condition, conditions

# An open engine may keep a file from other programs, so it is kept for long only if it was slow to open.
_LEAST_IDLE_SECONDS, _MOST_IDLE_SECONDS, _IDLE_PER_OPENING = 3, 900, 30
_in_use: WeakSet["QueryRows"] = WeakSet()


class Query(NamedTuple):
    engine: Engine
    sql: str
    columns: Sequence[Column]
    """The name to show and the type of each of the query's columns."""
    is_numbered: bool = False
    """Whether the query has one more column, of distinct integers, that gives the rows their order.

    That makes pages quicker. Without it, the rows are in the order of all their columns.
    """
    is_untyped: bool = False
    """Whether text may stand for numbers, as in a CSV file. Those then sort by their value, before other text."""
    notes: Sequence[str] = ()

    @classmethod
    def described(cls, engine: Engine, sql: str) -> "Query":
        """Finds a query's columns from its first row. A query with no rows gets none."""
        first = list(engine.batches(f"SELECT * FROM ({sql}) q LIMIT 1"))
        return cls(engine, sql, columns_of(first[0].schema) if first else [])


class QueryRows:
    def __init__(self, opening: Callable[[], AbstractContextManager[Query]]) -> None:
        """`opening` opens an engine and gives the query. It is called again after the engine is closed for idleness."""
        self._opening, self._lock, self._open = opening, Lock(), ExitStack()
        self._pager: _Pager | None = None
        self._closing: Timer | None = None
        self._idle_seconds = 0.0

    def page(self, view: View, start: int, size: int) -> Page:
        with self._lock:
            if self._closing:
                self._closing.cancel()
            try:
                if self._pager is None:
                    started = monotonic()
                    _in_use.add(self)
                    self._pager = _Pager(self._open.enter_context(self._opening()))
                    self._idle_seconds = _LEAST_IDLE_SECONDS + _IDLE_PER_OPENING * (monotonic() - started)
                return self._pager.page(view, start, size)
            finally:
                self._closing = Timer(min(self._idle_seconds, _MOST_IDLE_SECONDS), self.close)
                self._closing.daemon = True
                self._closing.start()

    def batches(self, view: View) -> Iterator[pa.RecordBatch]:
        # A download has an engine of its own, so that the grid still answers meanwhile.
        with self._opening() as query:
            yield from _Pager(query).batches(view)

    def close(self, patience: float = -1) -> None:
        """Waits for a page that is being read, for at most `patience` seconds if that is given."""
        if self._lock.acquire(timeout=patience):
            try:
                if self._closing:
                    self._closing.cancel()
                self._pager = None
                self._open.close()
            finally:
                self._lock.release()


def close_all() -> None:
    """Closes every engine that is open. Their scratch folders have copies of patient data, which must not stay."""
    for rows in list(_in_use):
        rows.close(patience=2)


class _Pager:
    """Writes the SQL for an open query. It calls the columns c0, c1 and so on, and the rows' numbers n."""

    def __init__(self, query: Query) -> None:
        self._engine, self._sql, self._is_numbered = query.engine, query.engine.dialect, query.is_numbered
        self._columns = with_distinct_names(query.columns)
        names = [f"c{n}" for n in range(len(self._columns))] + ["n"] * query.is_numbered
        self._relation = f"({query.sql}) q ({', '.join(names)})"
        self._is_untyped, self._notes = query.is_untyped, query.notes
        self._totals: dict[str, int] = {}

    def page(self, view: View, start: int, size: int) -> Page:
        if not self._columns:
            return Page((), (), 0, 0, self._notes)
        where = self._where(view)
        total = self._count(where)
        rows = self._rows(where, self._order(view), start, size) if size and start < total else []
        return Page(self._columns, rows, total, self._count("TRUE"), self._notes)

    def batches(self, view: View) -> Iterator[pa.RecordBatch]:
        schema = pa.schema((column.name, arrow_type(column)) for column in self._columns)
        values = ", ".join(f"{self._sortable(n)} AS v{n}" for n in range(len(self._columns)))
        query = f"SELECT {values} FROM {self._relation} WHERE {self._where(view)} ORDER BY {self._order(view)}"
        is_empty = True
        for batch in self._engine.batches(query) if self._columns else ():
            is_empty = False
            yield batch.rename_columns(schema.names)
        if is_empty:
            yield pa.RecordBatch.from_pylist([], schema)

    def _rows(self, where: str, order: str, start: int, size: int) -> list[Row]:
        cut = f"LIMIT {size:d} OFFSET {start:d}"
        if self._is_numbered:
            # Sorting only the numbers, and then reading their rows, is many times quicker for a wide table.
            where, cut = f"n IN (SELECT n FROM {self._relation} WHERE {where} ORDER BY {order} {cut})", ""
        values = ", ".join(f"{self._comparable(n)} AS v{n}" for n in range(len(self._columns)))
        return self._engine.fetch(f"SELECT {values} FROM {self._relation} WHERE {where} ORDER BY {order} {cut}")

    def _count(self, where: str) -> int:
        if where not in self._totals:
            self._totals[where] = int(self._engine.fetch(f"SELECT count(*) FROM {self._relation} WHERE {where}")[0][0])
        return self._totals[where]

    def _sortable(self, position: int) -> str:
        """Casts a column of text, which may really be of a type that has no order, such as JSON."""
        return self._comparable(position) if self._columns[position].type == "text" else f"c{position}"

    def _comparable(self, position: int) -> str:
        """Gives a number as it is, and anything else as the text that is shown."""
        column, name = self._columns[position], f"c{position}"
        if is_number(column):
            return name
        text = self._sql.datetime_text(name) if column.type == "datetime" else self._sql.cast(name, "text")
        return self._sql.bytewise(text)

    def _number(self, position: int) -> str:
        """Gives text as a number, an ISO date as its year, and other text as null. Other types stay as they are."""
        if self._columns[position].type != "text":
            return f"c{position}"
        text = self._sql.cast(f"c{position}", "text")
        year = self._sql.matches(text, ISO_DATE), f"left({text}, 4)"
        return self._sql.cast(case((numbers.is_plain(self._sql, text), text), year), "float")

    def _order(self, view: View) -> str:
        positions = {column.name: n for n, column in enumerate(self._columns)}
        ways: dict[str, str] = {}
        for position, way in ((positions[name], way) for name, way in view.sort.items() if name in positions):
            if self._is_untyped:
                ways[self._number(position)] = way
            ways[self._sortable(position)] = way
        for tie_breaker in ["n"] if self._is_numbered else map(self._sortable, positions.values()):
            ways.setdefault(tie_breaker, "asc")
        return ", ".join(f"{key} {'DESC' if way == 'desc' else 'ASC'} NULLS LAST" for key, way in ways.items())

    def _where(self, view: View) -> str:
        return " AND ".join(map(self._condition, conditions(view, self._columns))) or "TRUE"

    def _condition(self, condition: Condition) -> str:
        position, operator, value = condition
        if isinstance(value, Decimal):
            cell, literal = self._number(position), f"{value:f}"
        elif isinstance(value, datetime):
            cell, literal = f"c{position}", self._sql.cast(self._sql.literal(str(value)), "datetime")
        else:
            cell, literal = self._comparable(position), self._sql.literal(value)
        if operator in ("empty", "filled"):
            filled = f"{cell} <> ''" if self._columns[position].type == "text" else f"c{position} IS NOT NULL"
            test = filled if operator == "filled" else f"NOT ({filled})"
        elif operator in ("contains", "lacks"):
            found = self._sql.contains_in_any_case(cell, literal)
            test = found if operator == "contains" else f"NOT ({found})"
        else:
            test = f"{cell} {operator} {literal}"
        return f"({test} OR c{position} IS NULL)" if condition.keeps_empty else test
