"""SAS data sets and transport files."""

import re
from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyreadstat

from suture import limits
from suture.errors import InputError, Problem
from suture.files.table import FileTable
from suture.files.typed import TypedTable
from suture.schema import ReadOptions

# Each chunk is found by reading from the start, so they are large.
_CHUNK_CELLS = 5_000_000
_DAYS_BEFORE_1970 = (date(1970, 1, 1) - date(1960, 1, 1)).days
# SAS has only numbers and text; a number's display format says whether it counts days or seconds from 1960.
_DATETIME = re.compile(r"DATETIME|DATEAMPM|MDYAMPM|[BE]8601D[TZN]|IS8601D[TZN]|NLDATM|DT[A-Z]")
_DATE = re.compile(
    r"DATE|DDMMYY|MMDDYY|YYMM|MMYY|[BE]8601DA|IS8601DA|WEEKDAT|WORDDAT|MONYY|YYMON|YYQ|JULIAN|NLDATE|EURDF"
)


class SasFile(FileTable, TypedTable):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        super().__init__(path, options)
        cells, about = self._read(row_limit=limits.TITLE_ROWS)
        types = {
            name: _type(about.readstat_variable_types[name], about.original_variable_types.get(name) or "")
            for name in about.column_names
        }
        self.schema = pa.schema(types)
        self._describe(self.schema, self._batch(cells, self.schema.names))

    def _read(self, **part: object) -> tuple[dict[str, list[Any]], Any]:
        read = pyreadstat.read_xport if self.path.suffix.lower() == ".xpt" else pyreadstat.read_sas7bdat
        try:
            cells, about = read(
                self.path,
                output_format="dict",
                disable_datetime_conversion=True,
                encoding=self.options.encoding,
                **part,
            )
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError):
            advice = f"Copy it again, or name its encoding, as in {self.options.spell('encoding', 'cp1252')}."
            raise InputError(Problem("it is not a readable SAS file", self.origin, advice=advice)) from None
        return cells, about

    def _batch(self, cells: dict[str, list[Any]], names: Sequence[str]) -> pa.RecordBatch:
        return pa.record_batch({name: _array(cells[name], self.schema.field(name).type) for name in names})

    def typed_batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        rows, offset = _CHUNK_CELLS // len(names), 0
        while True:
            batch = self._batch(self._read(usecols=list(names), row_limit=rows, row_offset=offset)[0], names)
            yield batch
            if len(batch) < rows:
                return
            offset += rows


def _type(stored: str, shown: str) -> pa.DataType:
    if stored == "string":
        return pa.string()
    return (
        pa.timestamp("us")
        if _DATETIME.match(shown.upper())
        else pa.date32()
        if _DATE.match(shown.upper())
        else pa.float64()
    )


def _array(cells: list[Any], kind: pa.DataType) -> pa.Array:
    if kind == pa.string():
        text = pa.array(cells, kind)
        return pc.if_else(pc.equal(text, ""), None, text)
    numbers = pa.array(cells, pa.float64())
    numbers = pc.if_else(pc.is_nan(numbers), None, numbers)
    if kind == pa.date32():
        return pc.floor(pc.subtract(numbers, _DAYS_BEFORE_1970)).cast(pa.int32()).cast(kind)
    if kind == pa.timestamp("us"):
        microseconds = pc.multiply(pc.subtract(numbers, _DAYS_BEFORE_1970 * 86_400), 1e6)
        return pc.round(microseconds).cast(pa.int64(), safe=False).cast(kind)
    return numbers
