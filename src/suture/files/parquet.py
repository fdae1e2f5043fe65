"""Parquet files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from suture import limits
from suture.errors import InputError, Problem
from suture.files.table import FileTable
from suture.files.text import opened
from suture.files.typed import BATCH_ROWS, TypedTable
from suture.schema import ReadOptions


@contextmanager
def parquet_file(path: Path) -> Iterator[parquet.ParquetFile]:
    try:
        with opened(path) as file:
            yield parquet.ParquetFile(file)
    except pa.ArrowException:
        raise InputError(Problem("it is not a readable Parquet file", path.name, advice="Copy it again.")) from None


class ParquetFile(FileTable, TypedTable):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        with parquet_file(self.path) as file:
            self._describe(file.schema_arrow, next(file.iter_batches(limits.TITLE_ROWS), None))

    def typed_batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with parquet_file(self.path) as file:
            rows = 0
            for batch in file.iter_batches(BATCH_ROWS, columns=names):
                yield batch
                rows += len(batch)
                self.position = self.size * rows // file.metadata.num_rows
