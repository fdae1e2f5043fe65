"""Excel workbooks. A row's line is its row number in the sheet."""

import re
import zipfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from itertools import islice
from pathlib import Path

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, CellError

from suture import limits
from suture.errors import InputError, Problem, did_you_mean, listed
from suture.files.layout import HeadRow, best_layout, find_layout
from suture.files.table import FileTable, has_text, sound_rows
from suture.files.text import bomb, opened
from suture.schema import ReadOptions, fold

_BATCH_ROWS = 20_000
_CELL_ADDRESS = re.compile(rb"""\br=["']([A-Z]{1,3})([0-9]+)["']""")


class WorkbookSheet(FileTable):
    def __init__(self, path: Path, options: ReadOptions, wanted: Collection[str], sheet: str | None) -> None:
        super().__init__(path, options)
        _check_size(path)
        with _workbook(path) as book:
            names = book.sheet_names
            if sheet := sheet or options.sheet:
                names = [name for name in names if fold(name) == fold(sheet)]
                if not names:
                    advice = did_you_mean(sheet, book.sheet_names) or f"It has {listed(book.sheet_names)}."
                    raise InputError(Problem(f"it has no sheet '{sheet}'", path.name, advice=advice))
            layouts = {name: find_layout(_head_rows(book, name), wanted, options) for name in names}
        # A sheet's rows are all equally wide, so evenness only tells a table from a single column of notes.
        best = best_layout(
            {name: layout and layout._replace(evenness=bool(layout.evenness)) for name, layout in layouts.items()},
            path.name,
        )
        if len(best) > 1:
            advice = f"Name one, as in {options.spell('sheet', repr(best[0]))}."
            raise InputError(Problem(f"the table may be any of the sheets {listed(best)}", path.name, advice=advice))
        self.sheet = best[0]
        layout = layouts[self.sheet]
        assert layout
        if len(book.sheet_names) > 1:
            self.origin = f"{path.name}, sheet {self.sheet}"
        self._skip = layout.lines_before_rows
        self.columns, self.sample = layout.columns, layout.sample

    def _batches(self, columns: Sequence[int], threads: int) -> Iterator[pa.RecordBatch]:
        with _workbook(self.path) as book:
            rows = islice(_rows(book, self.sheet), self._skip, None)
            line = self._skip + 1
            while chunk := list(islice(rows, _BATCH_ROWS)):
                cells = [self._cleaned(pa.array(column, pa.string())) for column in zip(*chunk, strict=True)]
                batch = sound_rows(columns, pa.arange(line, line + len(chunk)), [cells[n] for n in columns])
                yield batch.filter(has_text(cells))
                line += len(chunk)


def sheet_names(path: Path) -> list[str]:
    with _workbook(path) as book:
        return book.sheet_names


@contextmanager
def _workbook(path: Path) -> Iterator[CalamineWorkbook]:
    try:
        _check_archive(path)
        with CalamineWorkbook.from_path(path) as book:
            yield book
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError):
        raise _damaged(path) from None


def _damaged(path: Path) -> InputError:
    advice = "Open it in a spreadsheet program and save it again, without a password."
    return InputError(Problem("it is not a readable xlsx workbook", path.name, advice=advice))


def _check_archive(path: Path) -> None:
    with opened(path) as file, zipfile.ZipFile(file) as archive:
        unpacked = sum(member.file_size for member in archive.infolist())
    if limits.is_bomb(path.stat().st_size, unpacked):
        raise bomb(path.name)
    if unpacked > limits.WORKBOOK_BYTES:
        what = f"it unpacks to more than the limit of {limits.WORKBOOK_BYTES // limits.MEBIBYTE:,} MiB"
        raise InputError(Problem(what, path.name, advice="Save it as CSV."))


def _check_size(path: Path) -> None:
    """One stray cell far to the bottom right makes a tiny workbook take all memory, so measure before loading."""
    with _workbook(path), zipfile.ZipFile(path) as archive:
        for name in (name for name in archive.namelist() if "worksheets/" in name and name.endswith(".xml")):
            letters, last_row = {b"A"}, 1
            with archive.open(name) as sheet:
                while chunk := sheet.read(limits.MEBIBYTE):
                    addresses = _CELL_ADDRESS.findall(chunk)
                    letters.update(column for column, _ in addresses)
                    last_row = max([last_row, *(int(row) for _, row in addresses[-1:])])
            width = max(sum((byte - 64) * 26**n for n, byte in enumerate(reversed(column))) for column in letters)
            if width * last_row > limits.WORKBOOK_CELLS:
                what = f"a sheet spans more than the limit of {limits.WORKBOOK_CELLS:,} cells"
                raise InputError(Problem(what, path.name, advice="Delete stray cells, or save it as CSV."))


def _rows(book: CalamineWorkbook, sheet: str) -> Iterator[list[str]]:
    loaded = book.get_sheet_by_name(sheet, load_merged_cells=False)
    rows = loaded.iter_rows(preserve_errors=True) if loaded.height else ()
    return ([_text(cell) for cell in row] for row in rows)


def _head_rows(book: CalamineWorkbook, sheet: str) -> list[HeadRow]:
    rows = enumerate(_rows(book, sheet), 1)
    return list(islice((HeadRow(n, n, cells) for n, cells in rows if any(cells)), 2 * limits.TITLE_ROWS))


def _text(cell: object) -> str:
    # As a CSV export spells it, so that #DIV/0! is counted as a cell that could not be read.
    if isinstance(cell, CellError):
        return cell.value
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, float):
        # Excel shows 15 digits; the rest is noise from binary arithmetic.
        return str(int(cell)) if cell.is_integer() else f"{cell:.15g}"
    if isinstance(cell, datetime):
        # Stored as a fraction of a day, 10:11:12 can come back as 10:11:11.999.
        rounded = cell.replace(microsecond=0) + timedelta(seconds=1)
        return str(rounded if cell.microsecond >= 999_000 else cell)
    return str(cell)
