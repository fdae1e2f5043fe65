"""Finds the rows below a header that are not data: units, repeated headers, subtotals and the footer.

A big file is not searched cell by cell. Above the footer, each such row has a blank or a telling word in one of up
to three columns, the *witnesses*, and only the rows that do are looked at whole.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from itertools import dropwhile, takewhile
from typing import TypeVar
from unicodedata import normalize

import pyarrow as pa
import pyarrow.compute as pc

from suture.core.errors import InputError, Problem
from suture.core.reasons import Reason
from suture.readers.formats import footers
from suture.readers.formats.subtotals import CLEAR_WORD, FIGURE, TOTAL_WORD, Subtotals
from suture.readers.formats.text_layout import HeadRow, Layout, RowPattern, is_date
from suture.readers.formats.units_row import are_units
from suture.readers.table import bytes_of

_ROWS_FOR_A_WITNESS = 200
_LONGEST_WORD, _LONG_ID = 60, 32
_NAMES_IN_THE_WITNESS, _NAMES_IN_A_LINE = 50, 3
_AFTER_A_MARK = re.compile('^\ufeff("?)(.*)\\1$')
_Part = TypeVar("_Part")


class NonDataRows:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._width = layout, len(layout.columns)
        keys = map(self._key, (*layout.titles, layout.columns))
        self._headings = dict.fromkeys(filter(any, keys), Reason.REPEATED_HEADER)
        names = (name for name in self._key(layout.columns) if name != name.upper() and len(name) <= _LONGEST_WORD)
        self._names = dict.fromkeys(sorted(names, key=len, reverse=True))
        """The columns' names, the longest first, by which another header is found."""
        rows = [self._trimmed(row) for row in layout.sample]
        texts = pa.array(["\t".join(row) for row in rows], pa.string())
        self._learn_headings(rows, self._with_telling_words(texts, None))
        suspects = self._with_telling_words(texts, r"^\t")
        headings = {n for n in suspects if self._key(rows[n]) in self._headings}
        self._subtotals = Subtotals(rows, layout.columns, suspects, headings)
        left_out = headings | {n for n in suspects if self._subtotals.includes(rows[n])}
        self.data = [row for n, row in enumerate(layout.sample) if n not in left_out]
        """The table's first rows, without those that are not data."""
        first = (row for n, row in enumerate(rows[:_ROWS_FOR_A_WITNESS]) if n not in left_out)
        usual = [row for row in first if not self._has_names(map(str.lower, row))]
        self._witness = _witness(usual)
        self._numbers = _column_of_numbers(usual)
        self.witnesses = sorted(n for n in {self._witness, self._numbers, self._subtotals.patient} if n is not None)
        """The columns that `suspects` needs."""

    def _trimmed(self, row: Sequence[str]) -> list[str]:
        return [cell.strip() for cell in row[: self._width]] + [""] * (self._width - len(row))

    def _key(self, row: Sequence[str]) -> tuple[str, ...]:
        # Files that were joined end to end each keep their byte-order mark, behind which quotes count as text.
        cells = self._trimmed([normalize("NFC", _AFTER_A_MARK.sub(r"\2", cell)) for cell in row])
        # In a single column, ID below the header `id` may well be a code.
        return tuple(map(str.lower, cells) if self._width > 1 else cells)

    def _learn_headings(self, rows: Sequence[Sequence[str]], suspects: Sequence[int]) -> None:
        repeats = {n for n in suspects if self._key(rows[n]) in self._headings}
        others = [row for n, row in enumerate(rows) if n not in repeats]
        if repeats and (others or self._width == 1):
            # A form's export may fill a ticked box with the name of its column.
            pattern = RowPattern(others, self._width)
            if not others or all(pattern.has(name, n) for n, name in enumerate(self._layout.columns)):
                self._headings.clear()
        if others and are_units(others[0], [row for row in others if row != others[0]]):
            self._headings[self._key(others[0])] = Reason.UNITS

    def _with_telling_words(self, rows: pa.Array, other: str | None) -> list[int]:
        """Returns the positions of the rows, as text, that may be totals or headings or that match `other`."""
        pieces = (re.findall(r'[^\s"]+', " ".join(heading).partition("\n")[0]) for heading in self._headings)
        words = [re.escape(max(each, key=len)[:_LONGEST_WORD]) for each in pieces if each]
        pattern = "|".join(filter(None, (rf"\b{TOTAL_WORD}", *words, other)))
        return list(pc.indices_nonzero(pc.match_substring_regex(rows, pattern, ignore_case=True)).to_pylist())

    def suspects(self, columns: Sequence[pa.Array]) -> pa.Array:
        """Returns the positions of the rows that may not be data, from the cleaned cells of the `witnesses`."""
        cells, patient = dict(zip(self.witnesses, columns, strict=True)), self._subtotals.patient
        found = [(self._witness, self._labels(cells[self._witness])), self._other_headers(cells)]
        # A total of each day has its date, and only its patient gives it away.
        if patient is not None and _may_have_a_clear_word(cells[patient]):
            found.append((patient, _matching(cells[patient], CLEAR_WORD.pattern)))
        marks = (pc.is_in(cells[n], pa.array(values, pa.string())) for n, values in found if values)
        return pc.indices_nonzero(reduce(pc.or_, marks, pc.is_null(cells[self._witness])))

    def _labels(self, witness: pa.Array) -> list[str]:
        """Returns the witness's values that may be those of a total or of a known heading."""
        written = [cell[:_LONGEST_WORD] for heading in self._headings if (cell := heading[self._witness])]
        names, text = list(map(re.escape, written)), bytes_of(witness)
        # Dates and numbers seldom have a letter, which takes next to no time to check.
        may_tell = (pc.max(text).as_py() or 0) >= ord("A") or not all(re.search("[A-Za-z]", cell) for cell in written)
        if not (may_tell and _has_any(text, [TOTAL_WORD, *names])):
            return []
        telling = _matching(witness, "|".join([rf"\b{TOTAL_WORD}", *(rf"^\W*{name}" for name in names)]))
        return [cell for cell in telling if not self._subtotals.is_label_of_data(cell, self._witness)]

    def _other_headers(self, cells: Mapping[int, pa.Array]) -> tuple[int, list[str]]:
        """Returns a column, with its values that may be those of another header: a name, or a word among numbers."""
        column = self._witness if self._numbers is None else self._numbers
        names = [re.escape(name) for name in self._names][:_NAMES_IN_THE_WITNESS]
        pattern = "|".join(names + ["[^0-9]+"] * (self._numbers is not None))
        words = cells[column] if self._numbers is None else _unlike_the_first_number(cells[column])
        is_found = pc.match_substring_regex(words, f"^(?:{pattern})$", ignore_case=True)
        return column, pc.unique(words.filter(is_found)).to_pylist()

    def closer_suspects(self, lines: pa.Array) -> list[int]:
        """Narrows suspects down by their lines of text, since a big file may have many rows with a blank."""
        others = [rf"(^|\W){re.escape(name)}(\W|$)" for name in [*self._names][:_NAMES_IN_A_LINE]]
        return self._with_telling_words(lines, "|".join(others + [r"^[^a-z]*$"] * self._subtotals.has_unlabelled))

    def reason_at(self, row: Sequence[str], file: str, line: int) -> Reason | None:
        """Works like `reason`, but refuses a different header, since the rows below it would fill the wrong columns."""
        if (reason := self.reason(row)) or not self._has_names(key := self._key(row)):
            return reason
        if not self._has_misplaced_name(key) or key == self._key(self.data[0]):
            return None
        if all(cell in ("", name) for cell, name in zip(key, self._key(self._layout.columns), strict=True)):
            return Reason.REPEATED_HEADER
        what = "a second header starts here, with other columns or in another order"
        raise InputError(Problem(what, file, line, advice="Save the rows from here on as a table of their own."))

    def _has_misplaced_name(self, key: Sequence[str]) -> bool:
        """Whether a row has a column's name among numbers, or has nothing but the names in another order."""
        pattern, header = self._first_table, self._key(self._layout.columns)
        if any(cell in self._names and pattern.is_among_numbers(n) for n, cell in enumerate(key)):
            return True
        return sorted(key) == sorted(header) and any(
            cell != header[n] and not pattern.has(cell, n) for n, cell in enumerate(key)
        )

    def _has_names(self, key: Iterable[str]) -> bool:
        return len(self._names.keys() & key) > 1

    @cached_property
    def _first_table(self) -> RowPattern:
        """The rows above any second header. A survey's export may have labels like its names just below the first."""
        rows = dropwhile(self._has_names, map(self._key, self.data[:_ROWS_FOR_A_WITNESS]))
        return RowPattern(list(takewhile(lambda key: not self._has_names(key), rows)), self._width)

    def reason(self, row: Sequence[str]) -> Reason | None:
        """Says why a row is not data, or returns None if it is."""
        is_a_total = self._subtotals.includes(self._trimmed(row))
        return self._headings.get(self._key(row), Reason.SUBTOTAL if is_a_total else None)

    def with_footer(
        self, parts: Iterable[_Part], last_rows: Callable[[_Part], Sequence[HeadRow]]
    ) -> Iterator[tuple[_Part, list[int]]]:
        """Yields each part of a table, with those of its lines that are the table's footer.

        `last_rows` gives up to `footers.MOST_ROWS` of a part's last rows that are not empty.
        """
        # A footer may start in the last part but one.
        held = deque[_Part]()
        for part in parts:
            held.append(part)
            if len(held) > 2:
                yield held.popleft(), []
        endings = [last_rows(part) for part in held]
        last = [row for rows in endings for row in rows][-footers.MOST_ROWS :]
        lines = footers.footer_lines(last, self._layout._replace(sample=self.data), self.reason)
        for part, rows in zip(held, endings, strict=True):
            yield part, [row.line for row in rows if row.line in lines]


def _witness(data: Sequence[Sequence[str]]) -> int:
    """Chooses a column that is never blank, and in which a total has no figure. Dates are the quickest to search."""
    full = [n for n, column in enumerate(zip(*data, strict=True)) if all(column)]
    dates = [n for n in full if is_date(data[0][n])]
    words = [n for n in full if not all(FIGURE.fullmatch(row[n]) for row in data[:10])]
    return dates[0] if dates else words[-1] if words else 0


def _column_of_numbers(data: Sequence[Sequence[str]]) -> int | None:
    """Chooses a column whose values all have a digit. Dates and figures are the quickest to search for a word."""
    columns = enumerate(zip(*data, strict=True))
    found = [n for n, column in columns if all(re.search("[0-9]", cell) for cell in column)]
    return min(found, key=lambda n: (not is_date(data[0][n]), not FIGURE.fullmatch(data[0][n])), default=None)


def _unlike_the_first_number(cells: pa.Array) -> pa.Array:
    """Leaves out the cells that start as the first does, up to its first digit. That is much faster than a search."""
    first = re.match("([^0-9]*)[0-9]", (cells[0].as_py() if len(cells) else None) or "")
    prefix = first[1] if first else ""
    # The colon comes straight after the digits.
    return cells.filter(pc.or_(pc.less(cells, f"{prefix}0"), pc.greater_equal(cells, f"{prefix}:")))


def _may_have_a_clear_word(ids: pa.Array) -> bool:
    """Long ids of one length have no label among them. Few others have the vowel of "total" or "Summe"."""
    shortest, longest = pc.min_max(pc.binary_length(ids)).as_py().values()
    if shortest == longest and (shortest or 0) >= _LONG_ID:
        return False
    text = bytes_of(ids)
    content = text.buffers()[1].to_pybytes()
    return any(vowel in content for vowel in b"oOuU") and _has_any(text, [CLEAR_WORD.pattern])


def _matching(cells: pa.Array, pattern: str) -> list[str]:
    distinct = pc.unique(cells)
    return list(distinct.filter(pc.match_substring_regex(distinct, pattern, ignore_case=True)).to_pylist())


def _has_any(text: pa.Array, patterns: Sequence[str]) -> bool:
    """Searches the bytes of all of a column's cells at once, which is many times faster than searching each cell."""
    ends = pa.array([0, len(text)], pa.int32())
    whole = pa.Array.from_buffers(pa.string(), 1, [None, ends.buffers()[1], text.buffers()[1]])
    return bool(pc.match_substring_regex(whole, "|".join(patterns), ignore_case=True)[0].as_py())
