"""Finds a table's header among any title rows, and picks the separator or sheet that fits best."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeVar
from unicodedata import normalize

from suture.core import limits
from suture.core.errors import InputError, Problem, listed
from suture.core.schema import ReadOptions, fold

_MOST_ROWS = 200
_NUMBER = re.compile(r"[-+<>]?[.,]?[0-9][0-9.,]*")
_DATE = re.compile(
    r"[0-9]{1,4}[-/. ]([0-9]{1,2}|[a-z]{3,9})[-/. ][0-9]{1,4}"
    r"|[a-z]{3,9} [0-9]{1,2},? [0-9]{4}|[0-9]{1,2}[a-z]{3}[0-9]{4}",
    re.IGNORECASE,
)
CAPTION = re.compile(
    r".*:$|((export|extract|print|report)(ed)?|generated|created|updated|run|date|as of|period|page|totals?|version)\b",
    re.IGNORECASE,
)
_TEXT = "text"


class Votes(NamedTuple):
    like: int
    """How many cells have a value, or a distinctive form such as a date, that their column has in other rows."""
    unlike: int
    """How many cells have a form that their column has in no other row."""


class RowPattern:
    """The values and forms in each column of known data rows, for telling other rows from titles and notes."""

    def __init__(self, rows: Sequence[Sequence[str]], width: int) -> None:
        self._width, self._is_empty = width, not rows
        columns = [[row[n].strip() for row in rows[:_MOST_ROWS] if n < len(row)] for n in range(width)]
        self._values = [set(column) - {""} for column in columns]
        self._forms = [set(map(_form, values)) for values in self._values]
        self.never_blank = {n for n, column in enumerate(columns) if column and all(column)}
        self.dated = {n for n in self.never_blank if "date" in self._forms[n]}
        """The columns of dates that are never blank."""

    def has(self, cell: str, column: int) -> bool:
        return cell in self._values[column]

    def is_among_numbers(self, column: int) -> bool:
        """Whether every value of a column has a digit, as numbers, dates and most ids do."""
        return bool(self._values[column]) and all(re.search("[0-9]", cell) for cell in self._values[column])

    def votes(self, cells: Sequence[str], first_column: int = 0) -> Votes:
        like = unlike = 0
        for n, cell in zip(range(first_column, self._width), map(str.strip, cells), strict=False):
            if not cell or not self._forms[n]:
                continue
            form = _form(cell)
            if cell in self._values[n] or (form != _TEXT and form in self._forms[n]):
                like += 1
            # Capitals of another length count neither for nor against a row.
            elif not any(form.split()[0] == known.split()[0] for known in self._forms[n]):
                unlike += 1
        return Votes(like, unlike)

    def fits(self, row: Sequence[str]) -> bool:
        """Whether a row is more like the data than like a title, a caption or a row of labels."""
        cells = [cell.strip() for cell in row[: self._width]]
        filled = {n for n, cell in enumerate(cells) if cell}
        if len(filled) < min(2, self._width) or cells == [str(n + 1) for n in range(self._width)]:
            return False
        first = min(filled)
        if CAPTION.match(cells[first]) and not self.votes([cells[first]], first).like:
            return False
        forms = {_form(cells[n]) for n in filled}
        if self._is_empty:
            return 3 * len(filled) > 2 * self._width and bool(forms & {"number", "date", "code"})
        # Headings that span columns, such as years, start to the right of the column that identifies a row.
        if first and 0 in self.never_blank and "date" not in forms:
            return False
        like, unlike = self.votes(cells)
        if like == 1:
            return not unlike and filled >= self.never_blank
        return like > unlike and 2 * len(filled & self.never_blank) >= len(self.never_blank)


def is_date(cell: str) -> bool:
    return bool(_DATE.match(cell)) and "\n" not in cell


def _form(cell: str) -> str:
    if is_date(cell):
        return "date"
    if _NUMBER.fullmatch(cell):
        return "number"
    if len(cell.split()) > 1:
        return _TEXT
    if any(map(str.isdigit, cell)):
        return "code"
    return f"capitals {len(cell)}" if cell.isupper() else _TEXT


_NUMERIC = re.compile(r"[-+0-9][-+0-9.,:/ ]*")
_YEAR = re.compile(r"(19|20)[0-9]{2}")
_Key = TypeVar("_Key")


class HeadRow(NamedTuple):
    line: int
    last_line: int
    cells: Sequence[str]


class Layout(NamedTuple):
    columns: tuple[str, ...]
    lines_before_rows: int
    width: int
    """The number of fields in a row. It differs from the header's if only one of the two ends in a separator."""
    sample: Sequence[Sequence[str]]
    found: int
    """How many of the wanted columns the header has."""
    evenness: float
    """The share of the first rows that are as wide as the header, or 0 for a single column."""
    data_above: Problem | None = None
    """The problem to report if there are data rows above the header, which would be skipped as titles."""
    titles: Sequence[Sequence[str]] = ()
    """The rows above the header."""


def find_layout(rows: Sequence[HeadRow], wanted: Collection[str], options: ReadOptions) -> Layout | None:
    """Returns the layout of a table that starts with these rows, or None if they are all empty."""
    rows = [row for row in rows if any(cell.strip() for cell in row.cells)]
    if options.header_line is not None:
        rows = [row for row in rows if row.line >= options.header_line]
    if not rows:
        return None
    candidates = rows[: 1 if options.header_line else limits.TITLE_ROWS + 1]
    folded = {fold(name) for name in wanted}
    matches = [len(folded.intersection(map(fold, row.cells))) for row in candidates]
    position = matches.index(max(matches)) if max(matches) else min(_likely_header(rows), len(candidates) - 1)
    if not max(matches) and not options.header_line:
        position = _buried_header(rows, position) or position
    header, body = rows[position], [row.cells for row in rows[position + 1 :]]
    columns = tuple(normalize("NFC", cell).strip() for cell in header.cells)
    width = _row_width(columns, body)
    even = [cells for cells in body if len(cells) == width]
    evenness = (len(even) + 1) / (len(rows) + 1) if len(columns) > 1 else 0
    data_above = _data_above(rows[:position], header, even, len(columns[:width]), options)
    titles = [row.cells for row in rows[:position]]
    return Layout(columns[:width], header.last_line, width, even, max(matches), evenness, data_above, titles)


def _data_above(
    above: Sequence[HeadRow], header: HeadRow, body: Sequence[Sequence[str]], width: int, options: ReadOptions
) -> Problem | None:
    if not above:
        return None
    pattern = RowPattern(body, min(width, max(n for n, name in enumerate(header.cells) if name.strip()) + 1))
    lines = [str(row.line) for row in above if pattern.fits(row.cells)]
    if not lines:
        return None
    which = f"lines {listed(lines)} look like rows" if len(lines) > 1 else f"line {lines[0]} looks like a row"
    advice = f"Move the header to the top, or skip all above it with {options.spell('header_line', str(header.line))}."
    return Problem(f"{which} of data, but the header is below, on line {header.line}", advice=advice)


def _likely_header(rows: Sequence[HeadRow]) -> int:
    """Guesses the header when no column names are known: the first row that fills most of the columns in use."""
    width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    used = {n for row in rows if len(row.cells) == width for n, cell in enumerate(row.cells) if cell.strip()}
    filled = [{n for n, cell in enumerate(row.cells) if cell.strip()} for row in rows]
    first = next((n for n, columns in enumerate(filled) if len(columns) * 2 > len(used)), 0)
    full = next((n for n, columns in enumerate(filled) if columns >= used), first)
    # Skip a caption, such as "Exported,2022-02-01" or "Ward:,North", if a full row of words comes below it.
    cells = rows[first].cells
    is_caption = _has_number(rows[first]) or len(cells) < len(used) or any(c.rstrip().endswith(":") for c in cells)
    return full if is_caption and not _has_number(rows[full]) else first


def _buried_header(rows: Sequence[HeadRow], first: int) -> int | None:
    """Finds a header that is below some data rows: the only row with a different word in every column."""
    width = len(rows[first].cells)
    # A header may have years as its names, so they do not show that the first row is data.
    cells = map(str.strip, rows[first].cells)
    if width < 2 or not any(_NUMERIC.fullmatch(cell) and not _YEAR.fullmatch(cell) for cell in cells):
        return None
    worded = [
        n
        for n, row in enumerate(rows)
        if n > first and len({cell.strip() for cell in row.cells} - {""}) == width and not _has_number(row)
    ]
    if len(worded) != 1:
        return None
    others = [row.cells for n, row in enumerate(rows) if n > first and n != worded[0]]
    pattern = RowPattern(others, width)
    is_data = pattern.fits(rows[first].cells) and not pattern.votes(rows[first].cells).unlike
    return worded[0] if is_data and not pattern.votes(rows[worded[0]].cells).like else None


def _has_number(row: HeadRow) -> bool:
    return any(_NUMERIC.fullmatch(cell.strip()) for cell in row.cells)


def _row_width(columns: Sequence[str], body: Sequence[Sequence[str]]) -> int:
    named = max(n for n, name in enumerate(columns) if name) + 1
    if not body or any(len(cells) == len(columns) for cells in body):
        return len(columns)
    width = Counter(map(len, body)).most_common(1)[0][0]
    surplus_is_blank = not any(cell.strip() for cells in body if len(cells) == width for cell in cells[len(columns) :])
    return width if width >= named and surplus_is_blank else len(columns)


def best_layout(layouts: Mapping[_Key, Layout | None], name: str) -> list[_Key]:
    """Returns the separators or sheets whose layouts fit best. There are several if they tie."""
    ranks = {key: (layout.found, layout.evenness) for key, layout in layouts.items() if layout}
    if not ranks:
        raise InputError(Problem("it has no header", name, advice="Even a table without rows needs its header."))
    best = [key for key, rank in ranks.items() if rank == max(ranks.values())]
    if any(layout.width > limits.COLUMNS for key, layout in layouts.items() if layout and key in best):
        raise InputError(Problem(f"it has more than the limit of {limits.COLUMNS:,} columns", name, advice="Split it."))
    chosen = layouts[best[0]]
    if chosen and chosen.data_above and (len(best) == 1 or not chosen.evenness):
        raise InputError(chosen.data_above._replace(file=name))
    return best
