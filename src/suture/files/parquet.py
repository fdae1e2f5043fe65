"""Parquet files. A row's line is its position, from 1."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from suture import limits
from suture.errors import InputError, Problem
from suture.files.table import FileTable, sound_rows
from suture.files.text import opened
from suture.schema import ReadOptions

_BATCH_ROWS = 100_000


class ParquetFile(FileTable):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        with self._file() as file:
            self.schema = file.schema_arrow
            if len(self.schema) > limits.COLUMNS:
                raise InputError(Problem(f"it has more than the limit of {limits.COLUMNS:,} columns", self.origin))
            self.columns = [name.strip() for name in self.schema.names]
            first = next(file.iter_batches(limits.TITLE_ROWS), None)
        rows = zip(*(column.to_pylist() for column in first.columns), strict=True) if first else ()
        self.sample = [[cell if isinstance(cell, str) else "" for cell in row] for row in rows]

    @contextmanager
    def _file(self) -> Iterator[parquet.ParquetFile]:
        try:
            with opened(self.path) as file:
                yield parquet.ParquetFile(file)
        except pa.ArrowException:
            raise InputError(
                Problem("it is not a readable Parquet file", self.origin, advice="Copy it again.")
            ) from None

    def _batches(self, columns: Sequence[int]) -> Iterator[pa.RecordBatch]:
        names = [self.schema.names[n] for n in columns]
        with self._file() as file:
            line = 1
            for batch in file.iter_batches(_BATCH_ROWS, columns=names):
                cells = [self._cleaned(as_text(batch[name], self.origin, name)) for name in names]
                yield sound_rows(columns, pa.arange(line, line + len(batch)), cells)
                line += len(batch)
                self.position = self.size * (line - 1) // file.metadata.num_rows


def as_text(cells: pa.Array, origin: str, column: str) -> pa.Array:
    """Typed cells as a CSV export would spell them; whole floats lose their `.0`, since ids often come as floats."""
    try:
        text = cells.cast(pa.string())
    except pa.ArrowException:
        what = f"a column of type {cells.type} cannot be read as cells of text"
        raise InputError(Problem(what, origin, place=f"column {column}", advice="Flatten it first.")) from None
    if pa.types.is_floating(cells.type):
        cells = cells.cast(pa.float64())
        whole = pc.and_(pc.equal(pc.floor(cells), cells), pc.less(pc.abs(cells), 2.0**63))
        digits = pc.if_else(whole, cells, None).cast(pa.int64(), safe=False).cast(pa.string())
        text = pc.if_else(pc.is_nan(cells), None, pc.coalesce(digits, text))
    return text
