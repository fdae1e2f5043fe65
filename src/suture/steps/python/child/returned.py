"""Converts whatever a model returns into Arrow tables."""

from __future__ import annotations

import datetime
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pyarrow as pa

from . import Refusal

_ROWS_AT_ONCE = 20_000


def is_a(value: object, package: str, name: str) -> bool:
    return package in sys.modules and isinstance(value, getattr(sys.modules[package], name))


def is_mixed(cells: Iterable[object]) -> bool:
    """Whether cells mix text, bytes, booleans, dates, datetimes or other values, such as numbers.

    Arrow would silently convert them all to the first cell's type. Integers beside floats do not count as mixed.
    """
    types = set(map(type, cells))
    if len(types - {type(None)}) < 2:
        return False
    # NaN, NaT and NA stand for no value.
    types = {type(cell) for cell in cells if str(cell) not in ("None", "nan", "NaT", "<NA>") or isinstance(cell, str)}
    families = (bool, datetime.datetime, datetime.date, str, bytes)
    return len({next((family for family in families if issubclass(kind, family)), None) for kind in types}) > 1


def column_of(name: object, cells: Any, output: str) -> pa.Array:
    try:
        if getattr(cells, "dtype", object) == object and is_mixed(cells):  # noqa: E721 - a dtype only equals it
            raise TypeError(f"it has {', '.join(sorted({type(cell).__name__ for cell in cells}))}")
        return pa.array(cells, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        what = f"the values of column '{name}' in the output '{output}' are of mixed types, or too large to store"
        raise Refusal(what, "Convert the column to text, numbers or dates.") from error


def table_of(names: Iterable[object], columns: Iterable[Any], output: str) -> pa.Table:
    names = list(names)
    return pa.table([column_of(*pair, output) for pair in zip(names, columns)], list(map(str, names)))  # noqa: B905


def chunks(rows: Iterator[Any]) -> Iterator[list[Any]]:
    return iter(lambda: list(itertools.islice(rows, _ROWS_AT_ONCE)), [])


def pieces(value: Any, output: str) -> Iterator[pa.Table]:
    """Converts any kind of table that a model may return into a series of Arrow tables."""
    if isinstance(value, (pa.Table, pa.RecordBatch)):
        yield pa.table(value)
    elif is_a(value, "pandas", "DataFrame"):
        # A named index, such as `groupby` leaves, is data. An unnamed integer index only numbers the rows.
        unnamed = (value.index.get_level_values(n) for n, name in enumerate(value.index.names) if name is None)
        if len(value) and any(level.inferred_type != "integer" for level in unnamed):
            what = f"the output '{output}' has values in an index with no name, which would be lost"
            raise Refusal(what, "Name it with rename_axis(), or drop it with reset_index(drop=True).")
        keys = [name for name in value.index.names if name is not None and name not in value.columns]
        value = value.reset_index(keys) if keys else value
        yield table_of(value.columns, (column for _, column in value.items()), output)
    elif is_a(value, "polars", "DataFrame"):
        yield value.to_arrow()
    elif is_a(value, "polars", "LazyFrame"):
        yield value.clear().collect().to_arrow()
        yield from (batch.to_arrow() for batch in value.collect_batches())
    elif is_a(value, "petl", "Table"):
        yield from row_pieces(iter(value), output)
    elif isinstance(value, Iterable) and not isinstance(value, (str, bytes, Mapping)):
        if isinstance(value, pa.RecordBatchReader):
            yield value.schema.empty_table()
        for are_rows, items in itertools.groupby(value, lambda item: isinstance(item, Mapping)):
            for chunk in chunks(items) if are_rows else ():
                names = dict.fromkeys(itertools.chain.from_iterable(chunk))
                yield table_of(names, ([row.get(name) for row in chunk] for name in names), output)
            for item in () if are_rows else items:
                yield from pieces(item, output)
    else:
        advice = "Return an Arrow, pandas, polars or petl table, batches of one, or rows as dicts."
        raise Refusal(f"the output '{output}' is not a table: it has a {type(value).__name__} in place of rows", advice)


def row_pieces(rows: Iterator[Any], output: str) -> Iterator[pa.Table]:
    header = list(next(rows, ()))
    yield table_of(header, [[] for _ in header], output)
    for chunk in chunks(rows):
        if set(map(len, chunk)) != {len(header)}:
            raise Refusal(f"a row of the output '{output}' has more or fewer cells than its header", "Make them equal.")
        yield table_of(header, zip(*chunk), output)  # noqa: B905


def named_parts(result: Any, wanted: list[str]) -> Iterator[Mapping[str, Any]]:
    """Yields a model's result as dicts of tables. It may return a dict, yield dicts, or return its only table."""
    if isinstance(result, Iterator) and not isinstance(result, pa.RecordBatchReader):
        head = list(itertools.islice(result, 1))
        result = itertools.chain(head, result)
        if not head or (isinstance(head[0], Mapping) and any(map(is_table, head[0].values()))):
            yield dict.fromkeys(wanted, ())
            yield from result
            return
    if isinstance(result, Mapping) or (result is None and not wanted):
        yield result or {}
    elif len(wanted) == 1 and result is not None:
        yield {wanted[0]: result}
    else:
        shape = ", ".join(f'"{name}": table' for name in wanted)
        advice = f"Return {{{shape}}}." if wanted else "List its tables under the step's `outputs`, and return a dict."
        raise Refusal(f"the model returned {'nothing' if result is None else 'no names for its tables'}", advice)


def is_table(value: object) -> bool:
    kinds = (("pandas", "DataFrame"), ("polars", "DataFrame"), ("polars", "LazyFrame"), ("petl", "Table"))
    return isinstance(value, (pa.Table, pa.RecordBatch, list)) or any(is_a(value, *kind) for kind in kinds)
