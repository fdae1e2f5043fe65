"""Turns batches of rows into the bytes of a CSV or Parquet file, a piece at a time, so that any size fits in memory."""

from collections.abc import Collection, Iterator
from io import BytesIO
from itertools import chain
from typing import Literal

import pyarrow as pa
from pyarrow import csv, parquet

from suture.core.spreadsheet import as_text, as_text_in_arrow

Format = Literal["csv", "parquet"]


def file_pieces(batches: Iterator[pa.RecordBatch], kind: Format, hidden: Collection[str] = ()) -> Iterator[bytes]:
    batches = (batch.select([name for name in batch.schema.names if name not in hidden]) for batch in batches)
    if kind == "csv":
        batches = map(_safe_for_spreadsheets, batches)
    first, file = next(batches), BytesIO()
    with (csv.CSVWriter if kind == "csv" else parquet.ParquetWriter)(file, first.schema) as writer:
        for batch in chain([first], batches):
            writer.write(batch)
            yield _emptied(file)
    yield _emptied(file)


def _emptied(file: BytesIO) -> bytes:
    """Takes what was written so far. The writers count their own position, and never seek."""
    written = file.getvalue()
    file.truncate(file.seek(0))
    return written


def _safe_for_spreadsheets(batch: pa.RecordBatch) -> pa.RecordBatch:
    cells = [
        as_text_in_arrow(each) if each.type in (pa.string(), pa.large_string()) else each for each in batch.columns
    ]
    return pa.record_batch(cells, [as_text(name) for name in batch.schema.names])
