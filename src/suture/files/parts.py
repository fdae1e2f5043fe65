"""A table that is kept as several Parquet files, one after another."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from pyarrow import parquet

from suture import limits
from suture.files.parquet import parquet_file
from suture.files.typed import BATCH_ROWS, TypedTable
from suture.schema import ReadOptions

_GROUP_ROWS = 2**20


class Part(NamedTuple):
    path: Path
    groups: Sequence[int] | None = None
    """Row groups; None for all."""


class ParquetParts(TypedTable):
    """A part that lacks one of the schema's columns was written before that was added, and has nulls in it."""

    def __init__(self, parts: Sequence[Part], schema: pa.Schema, origin: str, options: ReadOptions) -> None:
        self.parts, self.origin, self.options = parts, origin, options
        self.size = sum(part.path.stat().st_size for part in parts)
        self.schema = schema
        self._describe(schema, next(self._read(schema.names, limits.TITLE_ROWS), None))

    def typed_batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return self._read(names, BATCH_ROWS)

    def _read(self, names: Sequence[str], rows: int) -> Iterator[pa.RecordBatch]:
        for path, groups in self.parts:
            with parquet_file(path) as file:
                stored = set(file.schema_arrow.names)
                for batch in file.iter_batches(rows, groups, [name for name in names if name in stored]):
                    cells = [batch[name] if name in stored else pa.nulls(len(batch)) for name in names]
                    yield pa.record_batch(cells, names).cast(pa.schema(map(self.schema.field, names)))


def row_count(path: Path) -> int:
    with parquet_file(path) as file:
        return int(file.metadata.num_rows)


def write_part(path: Path, schema: pa.Schema, batches: Iterator[pa.RecordBatch]) -> None:
    with parquet.ParquetWriter(path, schema) as writer:
        for batch in batches:
            writer.write_batch(batch.cast(schema), _GROUP_ROWS)
