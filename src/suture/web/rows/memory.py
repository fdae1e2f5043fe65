"""Rows that are held in memory, as an Arrow table."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from suture.core.schema import Column
from suture.core.sql.numbers import PLAIN
from suture.web.rows import Page, View, columns_of, is_number, with_distinct_names
from suture.web.rows.filters import ISO_DATE, Condition, conditions

_COMPARISONS = {"=": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}


class MemoryRows:
    def __init__(self, table: pa.Table, *, is_untyped: bool = False) -> None:
        """With `is_untyped`, text may stand for numbers. Those then sort by their value, before other text."""
        self._is_untyped = is_untyped
        self._columns = with_distinct_names(columns_of(table.schema))
        cells = [
            _text(each) if c.type == "text" else each for c, each in zip(self._columns, table.columns, strict=True)
        ]
        self._table = pa.table(cells, [column.name for column in self._columns])

    @classmethod
    def of(cls, header: Sequence[str], rows: Iterable[Sequence[object]]) -> "MemoryRows":
        """Takes rows of Python values. Each column's values must have one type, or be None."""
        by_column = list(zip(*rows, strict=True)) or [() for _ in header]
        return cls(pa.table([pa.array(cells) for cells in by_column], list(header)))

    def page(self, view: View, start: int, size: int) -> Page:
        chosen = self._positions(view)
        cells = zip(self._columns, self._table.take(chosen[start : start + size]).columns, strict=True)
        rows = list(zip(*(_comparable(column, each).to_pylist() for column, each in cells), strict=True))
        return Page(self._columns, rows, len(chosen), len(self._table))

    def batches(self, view: View) -> Iterator[pa.RecordBatch]:
        table = self._table.take(self._positions(view))
        yield from table.to_batches() or [pa.RecordBatch.from_pylist([], table.schema)]

    def close(self) -> None:
        """There is nothing to free."""

    def _positions(self, view: View) -> pa.Array:
        table, keys, ways = self._table, list[pa.ChunkedArray](), list[tuple[str, str]]()
        for name in (name for name in view.sort if name in table.column_names):
            for cells in [_numbers_in(table[name]), table[name]] if self._is_untyped else [table[name]]:
                keys.append(cells)
                ways.append((str(len(keys)), f"{view.sort[name]}ending"))
        order = pc.sort_indices(pa.table(keys, list(dict(ways))), ways) if keys else pa.arange(0, len(table))
        tests = [_passes(c, self._columns[c.position], table[c.position]) for c in conditions(view, self._columns)]
        return order.filter(reduce(pc.and_, tests).take(order).combine_chunks()) if tests else order


def _text(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_string(cells.type):
        return cells
    if pa.types.is_boolean(cells.type):
        return cells.cast(pa.string())
    return pa.chunked_array([[None if cell is None else str(cell) for cell in cells.to_pylist()]], pa.string())


def _comparable(column: Column, cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Returns numbers as they are, and anything else as the text that is shown."""
    if column.type == "datetime":
        return pc.replace_substring_regex(cells.cast(pa.string()), r"\.0+(Z?)$", r"\1")
    return cells if is_number(column) else cells.cast(pa.string())


def _passes(condition: Condition, column: Column, stored: pa.ChunkedArray) -> pa.ChunkedArray:
    (_, operator, value), cells = condition, _comparable(column, stored)
    if operator in ("empty", "filled"):
        filled = pc.not_equal(cells.cast(pa.string()), "")
        result = filled if operator == "filled" else pc.invert(filled)
    elif operator in ("contains", "lacks"):
        found = pc.match_substring(cells, value, ignore_case=True)
        result = found if operator == "contains" else pc.invert(found)
    else:
        if isinstance(value, datetime):
            cells = stored.cast(pa.timestamp("us"), safe=False)
        elif isinstance(value, Decimal) and not is_number(column):
            cells = _numbers_in(cells)
        wanted = pa.scalar(float(value) if isinstance(value, Decimal) and pa.types.is_floating(cells.type) else value)
        result = pc.call_function(_COMPARISONS[operator], [cells, wanted])
    return result.fill_null(condition.keeps_empty)


def _numbers_in(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    years = pc.if_else(pc.match_substring_regex(cells, f"^{ISO_DATE}$"), pc.utf8_slice_codeunits(cells, 0, 4), None)
    return pc.if_else(pc.match_substring_regex(cells, f"^{PLAIN}$"), cells, years).cast(pa.float64())
