"""Finds the rows that only one of two tables has, in any order."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from suture.backends.registry import open_engine
from suture.core.plan import Scan
from suture.core.schema import Source


def unshared_rows(
    first: Source, second: Source, first_columns: Sequence[int], second_columns: Sequence[int]
) -> Iterator[tuple[Any, ...]]:
    """Yields each row's table (0 or 1), its line, its fault and its cells. A row that has a fault matches no other.

    If one table has more copies of a row, its first ones are the surplus.
    """
    cells = ", ".join(f"v{n}" for n in range(len(first_columns)))
    with TemporaryDirectory(prefix="suture-") as work, open_engine("duckdb", Path(work), "read") as engine:
        for side, (source, columns) in enumerate(((first, first_columns), (second, second_columns))):
            named = ", ".join(f"c{position} AS v{n}" for n, position in enumerate(columns))
            query = f"SELECT {side} AS side, line, fault, {named} FROM given"
            engine.stage(f"side_{side}", query, Scan("given", source, columns))
        counted = f"""
            SELECT *, row_number() OVER (PARTITION BY fault, {cells} ORDER BY side, line) AS place,
                count(*) OVER (PARTITION BY fault, {cells}) AS in_both,
                sum(side) OVER (PARTITION BY fault, {cells}) AS in_second
            FROM (SELECT * FROM side_0 UNION ALL SELECT * FROM side_1) sides"""
        # `place` counts the first table's copies, and then goes on through the second's.
        is_surplus = "place <= CASE WHEN side = 0 THEN in_both - 2 * in_second ELSE in_second END"
        unshared = f"SELECT side, line, fault, {cells} FROM ({counted}) c WHERE fault IS NOT NULL OR {is_surplus}"
        for batch in engine.batches(f"{unshared} ORDER BY side, line"):
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)
