"""Reads Excel workbooks as a person sees them. A row's line is its row number in the sheet.

A cell whose true value is not stored, such as a formula with no result, is refused if it is read.
"""

import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from decimal import Decimal
from enum import Enum
from functools import cache, lru_cache
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import ParseError

import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook, CellError

from suture.core import limits
from suture.core.errors import InputError, Problem, did_you_mean, listed
from suture.core.reasons import Reason
from suture.core.schema import ReadOptions, fold
from suture.readers.formats import footers, table_name
from suture.readers.formats.non_data import NonDataRows
from suture.readers.formats.text_layout import HeadRow, Layout, best_layout, find_layout
from suture.readers.formats.workbook_xml import Merge, NumberFormat, ScaledError, WorkbookXml, column_number, general
from suture.readers.table import FileTable, clock, has_text, valid_rows, with_faults
from suture.readers.text import bomb, opened

Rows = list[list[Any]]

_RECALCULATE = "Open the workbook in a spreadsheet program, let it calculate, and save it."
_AS_TEXT = "Export the data again, with this column formatted as text."
_TEXT_TYPES = (b"s", b"str", b"inlineStr")
_GENERAL = NumberFormat("General")
_LIKE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3} ?%?")


class ShownNumber(str):
    """The text of a numeric cell that has a number format."""


class Doubt(Enum):
    """Why a cell's stored value cannot be trusted, as a message and its advice."""

    NO_RESULT = "has a formula whose result is not stored", _RECALCULATE
    ZERO_RESULT = "has a formula that was never calculated", _RECALCULATE
    CUT_BY_EXCEL = "has a number of over 15 digits, and Excel keeps only 15", _AS_TEXT
    CUT_BY_FLOAT = "has a number of over 15 digits, and its last digits may have been lost", _AS_TEXT
    SCALED = "is shown in thousands or millions of the number that it stores", "Give it a plain number format."


class UnknownCell(NamedTuple):
    doubt: Doubt
    address: str
    text: str = "?"

    def refusal(self, origin: str) -> InputError:
        what, advice = self.doubt.value
        return InputError(Problem(f"cell {self.address} {what}", origin, advice=advice))


def cell_text(cell: object) -> str:
    """Formats a cell as a CSV export would, so that an error such as #DIV/0! counts as an unreadable cell."""
    return _SPELLINGS.get(type(cell), str)(cell)


def _datetime_text(moment: datetime) -> str:
    if not moment.microsecond:
        return str(moment).removesuffix(" 00:00:00")
    # Stored as a fraction of a day, 10:11:12 can come back as 10:11:11.999.
    if 1000 < moment.microsecond < 999_000:
        return str(moment).rstrip("0")
    rounded = moment.replace(microsecond=0) + timedelta(seconds=moment.microsecond >= 999_000)
    return str(rounded).removesuffix(" 00:00:00")


_SPELLINGS: dict[type, Callable[[Any], str]] = {
    float: general,
    datetime: _datetime_text,
    timedelta: lambda duration: clock(duration.total_seconds()),
    bool: lambda cell: str(cell).upper(),
    CellError: lambda error: error.value,
    UnknownCell: lambda cell: cell.text,
}


class Corrections:
    """Applies number formats to the rows that calamine read, and marks untrusted cells. Give it batches in order."""

    def __init__(self, xml: WorkbookXml, sheet: str, left: int, width: int) -> None:
        self._xml, self._left, self._width = xml, left, width
        self._formats = {style: shown_as for style, shown_as in xml.formats.items() if not shown_as.changes_nothing}
        self._cells = xml.notable_cells(sheet, self._formats)
        self._next = next(self._cells, None)
        # Dates and codes repeat, and working one out takes far longer than looking it up.
        self._shown = lru_cache(2**16)(
            lambda style, stored: ShownNumber(self._formats.get(style, _GENERAL).text(stored.decode()))
        )
        self._ruled_out: set[tuple[int, Doubt]] = set()
        """Pairs of a column and a doubt that another cell of that column has shown to be unfounded."""

    @property
    def has_more(self) -> bool:
        return self._next is not None

    def apply(self, rows: Rows, first_line: int, count: int) -> None:
        """Corrects `count` lines from `first_line` in place. Adds rows if calamine saw no value in the last ones."""
        unknown: list[tuple[list[Any], int, UnknownCell]] = []
        cell, row_number = self._next, cache(int)
        while cell and (position := row_number(cell[1]) - first_line) < count:
            letters, line, early_type, style, late_type, formula, has_value, stored = cell
            column, kind = column_number(letters) - self._left, early_type or late_type or b"n"
            cell = next(self._cells, None)
            if position < 0:
                raise ValueError("the rows are out of order")
            if not 0 <= column < self._width or not (formula or has_value):
                continue
            while len(rows) <= position:
                rows.append([""] * self._width)
            row, doubt = rows[position], None
            if formula:
                doubt = self._formula_doubt(column, kind, has_value, stored)
            if kind == b"n" and stored.strip():
                try:
                    row[column] = self._shown(style, stored)
                except ScaledError:
                    doubt = Doubt.SCALED
                if len(stored) > 15 or b"E" in stored or b"e" in stored:
                    doubt = self._length_doubt(column, style, stored.decode().strip()) or doubt
            elif kind in _TEXT_TYPES and row[column] != "":
                text = self._xml.with_powers(kind, stored) or str(row[column])
                row[column] = text.join(self._formats.get(style, _GENERAL).around_text)
            if doubt:
                address = (letters + line).decode()
                unknown.append((row, column, UnknownCell(doubt, address, cell_text(row[column]) or "?")))
        self._next = cell
        for row, column, untrusted in unknown:
            if (column, untrusted.doubt) not in self._ruled_out:
                row[column] = untrusted

    def _formula_doubt(self, column: int, kind: bytes, has_value: bytes, stored: bytes) -> Doubt | None:
        if not (stored.strip() or (has_value and kind in _TEXT_TYPES)):
            return Doubt.NO_RESULT
        # XlsxWriter, and so pandas, stores 0 for every formula, and asks that the workbook be calculated on opening.
        if stored == b"0" and kind == b"n" and self._xml.awaits_calculation:
            return Doubt.ZERO_RESULT
        self._ruled_out.add((column, Doubt.ZERO_RESULT))
        return None

    def _length_doubt(self, column: int, style: bytes, stored: str) -> Doubt | None:
        """Checks a long id or SNOMED code for lost digits. Excel zeroes those after the 15th; other writers round."""
        size = abs(float(stored))
        if not 1e15 <= size < 1e22:
            return None
        digits = str(abs(int(Decimal(stored))))
        if len(digits.rstrip("0")) <= 6 and self._xml.formats.get(style, _GENERAL).is_scientific:
            return None
        if digits[15:].strip("0"):
            self._ruled_out.add((column, Doubt.CUT_BY_EXCEL))
            # A writer that goes through a float gives either its exact value or its shortest spelling.
            if stored.isdigit() and int(stored) not in (int(size), Decimal(repr(size))):
                self._ruled_out.add((column, Doubt.CUT_BY_FLOAT))
        return Doubt.CUT_BY_FLOAT if size >= 2**53 else Doubt.CUT_BY_EXCEL


class MergedCells:
    """Copies the value of each merged range to all of its cells. Give it batches of rows in order.

    A row with no other value stays empty, and a banner across an otherwise empty row stays in its first cell.
    """

    def __init__(self, merges: Sequence[Merge], left: int, spread_to: Sequence[int] = ()) -> None:
        """Values are always copied downwards, but sideways only to the columns in `spread_to`."""
        self._waiting = [m._replace(left=m.left - left, right=m.right - left) for m in reversed(merges)]
        self._open: dict[Merge, object] = {}
        self._spread_to = spread_to

    def apply(self, rows: Rows, first_line: int) -> None:
        end = first_line + len(rows)
        while self._waiting and self._waiting[-1].top < end:
            merge = self._waiting.pop()
            row = rows[merge.top - first_line]
            if 0 <= merge.left < len(row):
                self._open[merge] = row[merge.left]
        parts = [
            (merge, value, line, rows[line - first_line])
            for merge, value in self._open.items()
            for line in range(max(merge.top, first_line), min(merge.bottom + 1, end))
        ]
        # Some programs keep the values that merging hides.
        for merge, _, line, row in parts:
            for column in range(merge.left + (line == merge.top), min(merge.right + 1, len(row))):
                row[column] = ""
        filled = {line: len(row) - row.count("") for _, _, line, row in parts}
        ranges = Counter(line for _, _, line, _ in parts)
        for merge, value, line, row in parts:
            is_banner = line == merge.top and filled[line] == ranges[line] == 1
            if filled[line] and not is_banner:
                for column in (merge.left, *(n for n in self._spread_to if merge.left < n <= merge.right)):
                    row[column] = value
        self._open = {merge: value for merge, value in self._open.items() if merge.bottom >= end}


_BATCH_ROWS = 20_000
_HEAD_ROWS = 2 * limits.TITLE_ROWS


class WorkbookSheet(FileTable):
    has_numeric_cells = True

    def __init__(self, path: Path, options: ReadOptions, wanted: Collection[str], sheet: str | None) -> None:
        super().__init__(path, options)
        with _workbook(path) as xml:
            names = list(xml.sheets)
            if sheet := sheet or options.sheet:
                names = [name for name in names if fold(name) == fold(sheet)]
                if not names:
                    advice = did_you_mean(sheet, xml.sheets) or f"It has {listed(list(xml.sheets))}."
                    raise InputError(Problem(f"it has no sheet '{sheet}'", path.name, advice=advice))
            merges = {name: xml.merges(name, path.name) for name in names}
            with CalamineWorkbook.from_path(path) as book:
                heads = {name: self._head(book, xml, name, merges[name], wanted) for name in names}
        self.sheet = self._chosen({name: layout for name, (layout, _) in heads.items()})
        layout, unknown_name = heads[self.sheet]
        assert layout
        if len(xml.sheets) > 1:
            self.origin = f"{path.name}, sheet {self.sheet}"
        if unknown_name:
            raise unknown_name.refusal(self.origin)
        self._layout, self._non_data = layout, NonDataRows(layout)
        self._merges = [merge for merge in merges[self.sheet] if merge.top > layout.lines_before_rows]
        self.columns, self.sample = layout.columns, self._non_data.data

    @staticmethod
    def member_names(path: Path) -> list[str]:
        with _workbook(path) as xml:
            return list(xml.sheets)

    def _head(
        self, book: CalamineWorkbook, xml: WorkbookXml, sheet: str, merges: Sequence[Merge], wanted: Collection[str]
    ) -> tuple[Layout | None, UnknownCell | None]:
        """Returns the sheet's layout, and any cell of its header whose value the workbook does not hold."""
        cells: dict[int, list[Any]] = {}
        for first_line, rows in _rows(book, xml, sheet, merges, 5 * _HEAD_ROWS):
            cells |= {line: row for line, row in enumerate(rows, first_line) if row.count("") < len(row)}
            if len(cells) >= _HEAD_ROWS:
                break
        head = [HeadRow(line, line, list(map(cell_text, row))) for line, row in islice(cells.items(), _HEAD_ROWS)]
        layout = find_layout(head, wanted, self.options)
        if layout and self.options.header_line is None:
            # In a two-row header, some names are merged over both rows, and the lower row names the other columns.
            line = layout.lines_before_rows
            bottom = max((merge.bottom for merge in merges if merge.top <= line < merge.bottom), default=line)
            if bottom > line and bottom in cells:
                lower = find_layout([row for row in head if row.line >= bottom], wanted, self.options)
                layout = lower if lower and lower.found >= layout.found else layout
        header = cells.get(layout.lines_before_rows, ()) if layout else ()
        return layout, next((cell for cell in header if isinstance(cell, UnknownCell)), None)

    def _chosen(self, layouts: dict[str, Layout | None]) -> str:
        # A sheet's rows are all equally wide, so evenness only tells a table from a single column of notes.
        ranked = {name: layout and layout._replace(evenness=bool(layout.evenness)) for name, layout in layouts.items()}
        best = best_layout(ranked, self.path.name)
        most = max(layout.found for layout in layouts.values() if layout)
        for name, layout in layouts.items():
            if layout and layout.found == most and table_name(name) == table_name(self.path.name):
                return name
        if len(best) > 1:
            advice = f"Name one, as in {self.options.spell('sheet', repr(best[0]))}."
            raise InputError(Problem(f"the table may be any of the sheets {listed(best)}", self.origin, advice=advice))
        return best[0]

    def _batches(self, columns: Sequence[int], threads: int) -> Iterator[pa.RecordBatch]:
        named = [n for n, name in enumerate(self.columns) if name]
        with _workbook(self.path) as xml, CalamineWorkbook.from_path(self.path) as book:
            parts = self._below_header(_rows(book, xml, self.sheet, self._merges, _BATCH_ROWS, named))
            for (line, rows), footer in self._non_data.with_footer(parts, _last_rows):
                faults = self._non_data_rows(line, rows) | dict.fromkeys(footer, Reason.FOOTER)
                # A total's formula need not have a stored result.
                for faulty in faults:
                    rows[faulty - line] = [""] * len(rows[0])
                cells = [self._column([row[n] for row in rows]) for n in columns]
                batch = valid_rows(columns, pa.arange(line, line + len(rows)), cells)
                if not cells or has_text(cells).false_count:
                    batch = batch.filter(list(map(_is_filled, rows)))
                yield with_faults(batch, faults)

    def _non_data_rows(self, first_line: int, rows: Rows) -> dict[int, Reason]:
        columns = ([cell_text(row[n]) for row in rows] for n in self._non_data.witnesses)
        witnesses = [self._cleaned(pa.array(column, pa.string())) for column in columns]
        suspects = (n for n in self._non_data.suspects(witnesses).to_pylist() if _is_filled(rows[n]))
        texts = {first_line + n: list(map(cell_text, rows[n])) for n in suspects}
        reasons = {line: self._non_data.reason_at(row, self.origin, line) for line, row in texts.items()}
        return {line: reason for line, reason in reasons.items() if reason}

    def _below_header(self, parts: Iterable[tuple[int, Rows]]) -> Iterator[tuple[int, Rows]]:
        for first_line, rows in parts:
            line = max(first_line, self._layout.lines_before_rows + 1)
            if any(map(_is_filled, below := rows[line - first_line :])):
                yield line, below

    def _column(self, cells: list[Any]) -> pa.Array:
        kinds = set(map(type, cells))
        if UnknownCell in kinds:
            raise next(cell for cell in cells if isinstance(cell, UnknownCell)).refusal(self.origin)
        if self.options.decimal_mark == "comma":
            cells = [_with_comma(cell_text(cell)) if isinstance(cell, float | ShownNumber) else cell for cell in cells]
        return self._cleaned(pa.array(cells if kinds == {str} else list(map(cell_text, cells)), pa.string()))


def _is_filled(row: Sequence[object]) -> bool:
    return any(cell_text(cell).strip() for cell in row)


def _last_rows(part: tuple[int, Rows]) -> list[HeadRow]:
    first_line, rows = part
    filled = ((first_line + n, rows[n]) for n in reversed(range(len(rows))) if _is_filled(rows[n]))
    return [HeadRow(line, line, list(map(cell_text, row))) for line, row in islice(filled, footers.MOST_ROWS)][::-1]


def _with_comma(number: str) -> str:
    """Spells a numeric cell such as 1.234 with a comma. Among decimal commas, its point would mark thousands."""
    return number.replace(".", ",") if _LIKE_THOUSANDS.fullmatch(number) else number


@contextmanager
def _workbook(path: Path) -> Iterator[WorkbookXml]:
    try:
        with opened(path) as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    unpacked = sum(member.file_size for member in archive.infolist())
                    if limits.is_bomb(path.stat().st_size, unpacked):
                        raise bomb(path.name)
                    if unpacked > limits.WORKBOOK_BYTES:
                        what = f"it unpacks to more than the limit of {limits.WORKBOOK_BYTES // limits.MEBIBYTE:,} MiB"
                        raise InputError(Problem(what, path.name, advice="Save it as CSV."))
                    yield WorkbookXml(archive)
            except (zlib.error, EOFError):
                raise zipfile.BadZipFile from None
    except (CalamineError, zipfile.BadZipFile, ParseError, KeyError, ValueError, ArithmeticError):
        advice = "Open it in a spreadsheet program and save it again, without a password."
        raise InputError(Problem("it is not a readable xlsx workbook", path.name, advice=advice)) from None


def _rows(
    book: CalamineWorkbook, xml: WorkbookXml, sheet: str, merges: Sequence[Merge], size: int, named: Sequence[int] = ()
) -> Iterator[tuple[int, Rows]]:
    """Yields the sheet's rows as a person sees them, in batches, each with the number of its first line."""
    loaded = book.get_sheet_by_name(sheet, load_merged_cells=False)
    if not (loaded.start and loaded.height):
        return
    stored, left = loaded.iter_rows(preserve_errors=True), loaded.start[1]
    corrections, merged = Corrections(xml, sheet, left, loaded.width), MergedCells(merges, left, named)
    for first_line in count(1, size):
        rows: Rows = list(islice(stored, size))
        if not (rows or corrections.has_more):
            return
        corrections.apply(rows, first_line, size)
        if corrections.has_more:
            rows += ([""] * loaded.width for _ in range(size - len(rows)))
        merged.apply(rows, first_line)
        yield first_line, rows
