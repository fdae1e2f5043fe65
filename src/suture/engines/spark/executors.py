"""What Suture has Spark's executors do in Python: read files with the one reader, and copy or join Parquet parts."""

import os
from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial
from pathlib import Path
from secrets import token_hex
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame

from suture.engines.duckdb_file import DuckDBTable
from suture.engines.spark.failures import packing
from suture.engines.spark.layout import spark_schema
from suture.engines.spark.session import Session
from suture.errors import EngineError, Problem
from suture.files.parts import ParquetParts, write_part
from suture.files.pieces import Piece, cut, innermost, rewrapped
from suture.files.table import FileTable
from suture.files.typed import TypedTable
from suture.package import VERSION
from suture.schema import Source, source_schema

_PROBES = 8


def can_read(source: Source) -> bool:
    """False for a server's table, whose driver and password stay in this process."""
    return isinstance(innermost(source), FileTable | ParquetParts | DuckDBTable)


def _over(session: Session, items: Sequence[Any], work: Callable[[Any], Iterator[Any]], schema: pa.Schema) -> DataFrame:
    """The batches that `work` gives for each item, in a task of its own."""

    def task(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with packing():
            for batch in batches:
                for number in batch["id"].to_pylist():
                    yield from work(items[number])

    return session.spark.range(0, len(items), 1, len(items)).mapInArrow(task, spark_schema(schema, ""))


def each(session: Session, function: Callable[[Any], int | None], items: Sequence[Any]) -> list[int]:
    def answer(item: Any) -> Iterator[pa.RecordBatch]:
        yield pa.record_batch([pa.array([function(item)], pa.int64())], ["answer"])

    return [row[0] for row in _over(session, items, answer, pa.schema({"answer": pa.int64()})).collect()]


def _pieces(session: Session, source: Source) -> list[Piece]:
    if isinstance(table := copy(innermost(source)), FileTable):
        table.path = table.path.absolute()
    return cut(rewrapped(source, table), session.piece_bytes, partial(each, session))


def rows_of(session: Session, source: Source, columns: Sequence[int]) -> DataFrame:
    """As `Source.read` gives them."""
    return _over(session, _pieces(session, source), partial(Piece.read, columns=columns), source_schema(columns))


def copy_table(session: Session, table: TypedTable, schema: pa.Schema, folder: Path) -> list[Path]:
    """Writes the table as parts with this schema, and gives them in order."""
    pieces = [piece.source for piece in _pieces(session, table)] if can_read(table) else [table]
    jobs = [(piece, schema, folder / f"{number}.parquet") for number, piece in enumerate(pieces)]
    if can_read(table):
        each(session, _write, jobs)
    else:
        _write(jobs[0])
    return [path for *_, path in jobs]


def join_parts(session: Session, table: ParquetParts, path: Path) -> None:
    each(session, _write, [(table, table.schema, path.absolute())])


def _write(job: tuple[Any, pa.Schema, Path]) -> None:
    table, schema, path = job
    batches = (batch.rename_columns(schema.names) for batch in table.typed_batches(table.schema.names))
    # Spark may run a task twice at once.
    attempt = path.with_name(f".{token_hex(8)}")
    try:
        write_part(attempt, schema, (_in_microseconds(batch, schema) for batch in batches))
        attempt.replace(path)
    finally:
        attempt.unlink(missing_ok=True)


def _in_microseconds(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    cells = zip(batch.columns, schema.types, strict=True)
    return pa.record_batch([own.cast(kind, safe=not pa.types.is_timestamp(kind)) for own, kind in cells], schema.names)


def check_cluster(session: Session, folder: Path) -> None:
    """Executors that wrote to disks of their own would lose rows without a word."""
    if not all(each(session, _is_usable, [(folder, VERSION)] * _PROBES)):
        what = f"an executor cannot write to this folder, or has another version of Suture than {VERSION}"
        advice = "Keep the inputs, the pipeline and the output on a file system that every executor has at this path."
        raise EngineError(Problem(what, str(folder), advice=advice))


def _is_usable(asked: tuple[Path, str]) -> int:
    return int(os.access(asked[0], os.W_OK) and asked[1] == VERSION)
