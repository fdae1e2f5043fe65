"""Tells the subtotals among a table's rows from data such as "Total protein" or "Subtotal colectomy".

The table's first rows show what data looks like, and which kinds of total really add up. A later row is judged by
itself, so the verdict does not depend on where a file is split.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, takewhile
from math import inf, isclose
from typing import NamedTuple

from suture.core.privacy import is_named_as_patient
from suture.core.schema import Column
from suture.readers.formats.text_layout import RowPattern

TOTAL_WORD = (
    r"(?:(?:grand|sub|sous|overall|report)[- ]?|zwischen|eind)?"
    r"(?:total(?:s|e|es|t)?|totaal|sum|summe|summa|somme|som|suma|ergebnis|gesamt(?:ergebnis|summe)?|insgesamt"
    r"|i alt|yhteensä|razem|celkem|average|mean|count)"
)
TOTAL = re.compile(
    rf"(?P<word>{TOTAL_WORD})( (général|general|geral|complessivo|rows|records|patients))?"
    r"\s*([:=]\s*)?(?P<figure>[0-9][0-9.,]*)?",
    re.IGNORECASE,
)
_BEFORE_GROUP = re.compile(rf"(?P<word>{TOTAL_WORD})( for| of| für| pour)?[-: ]+\(?(?P<group>.+?)\)?:?", re.IGNORECASE)
_AFTER_GROUP = re.compile(rf"(?P<group>.*?[^-: ])[-: ]+(?P<word>{TOTAL_WORD}):?", re.IGNORECASE)
_LONGEST_LABEL = 120
# A workbook gives a question mark for a formula whose result is not stored.
FIGURE = re.compile(r"[-+£$€]?\s?[0-9][0-9.,' ]*[%€]?|\?")
# Short words such as SUM and COUNT are also used as codes.
CLEAR_WORD = re.compile("tota|summe")
_OF_A_REPORT = re.compile("grand|sub|sous|zwischen")
# "Subtotal" and "Total" are also kinds of operation, but these words are never data.
_ONLY_OF_A_REPORT = re.compile("grand|sous|zwischen|gesamtergebnis|eindtotaal")
_MOST_GROUPS = 50
_ROWS_OUTWEIGHED = 20
"""A sum says nothing unless it is this many times its largest term."""


class _Kind(NamedTuple):
    """What the totals of one level of a report have in common."""

    filled: frozenset[int]
    column: int = -1
    """Where the label is. A spreadsheet's sum may have none."""
    word: str = ""
    spelling: re.Pattern[str] | None = None

    @property
    def figures(self) -> list[int]:
        return [n for n in self.filled if n > self.column]

    @property
    def starts_with_label(self) -> bool:
        return self.column <= min(self.filled)


class _Candidate(NamedTuple):
    """A row that has the form of a total."""

    kind: _Kind
    label: str = ""
    group: str = ""
    """What it may be the total of, as in "North Total"."""


def _candidate(cells: Sequence[str]) -> _Candidate | None:
    filled = [n for n, cell in enumerate(cells) if cell]
    column = next((n for n in reversed(filled) if not FIGURE.fullmatch(cells[n])), None)
    if column is None:
        return _Candidate(_Kind(frozenset(filled))) if filled and not cells[0] else None
    label, spellings = cells[column], (TOTAL, _AFTER_GROUP, _BEFORE_GROUP) if column == filled[0] else (TOTAL,)
    if column == filled[-1] or len(label) > _LONGEST_LABEL:
        return None
    if not (match := next(filter(None, (each.fullmatch(label) for each in spellings)), None)):
        return None
    parts = match.groupdict()
    kind = _Kind(frozenset(filled), column, parts["word"].lower(), match.re)
    # SUM12 is a code.
    return None if parts.get("figure") else _Candidate(kind, label, parts.get("group", ""))


class Subtotals:
    def __init__(
        self, rows: Sequence[Sequence[str]], names: Sequence[str], suspects: Collection[int], headings: Collection[int]
    ) -> None:
        """`rows` are the table's first, trimmed. Only those at the positions in `suspects` can be totals."""
        self.patient = next((n for n, name in enumerate(names) if is_named_as_patient(Column(name))), None)
        """The column of patients' ids, if one is named so."""
        headings = {*headings, *(n for n in suspects if self.is_of_no_patient(rows[n]))}
        self._rows, self._width = [row for n, row in enumerate(rows) if n not in headings], len(names)
        positions, suspects = (n for n in range(len(rows)) if n not in headings), set(suspects)
        found = ((place, _candidate(rows[n])) for place, n in enumerate(positions) if n in suspects)
        self._candidates = {place: candidate for place, candidate in found if candidate}
        self._data = [row for n, row in enumerate(self._rows) if n not in self._candidates]
        self._labels_of_data: set[str] = set()
        self._running_sums: dict[tuple[int, str], list[float]] = {}
        self._weights: dict[tuple[int, str], float] = {}
        self._proven = self._kinds_that_add_up() if self._data else set()

    @cached_property
    def _pattern(self) -> RowPattern:
        # A row with one cell may be a note, which would hide that the other columns are never blank.
        return RowPattern([row for row in self._data if sum(map(bool, row)) > 1], self._width)

    @cached_property
    def _others(self) -> list[Sequence[str]]:
        """The rows that a total may sum. It is asked for once the candidates that are data have been ruled out."""
        return [row for n, row in enumerate(self._rows) if n not in self._candidates]

    @property
    def has_unlabelled(self) -> bool:
        return any(not kind.word for kind in self._proven)

    def is_label_of_data(self, label: str, column: int) -> bool:
        """Whether the first rows show that a label such as "Total protein" is an ordinary value of its column."""
        return label in self._labels_of_data or self._pattern.has(label, column)

    def includes(self, cells: Sequence[str]) -> bool:
        """Whether a row, with its cells trimmed, is a total."""
        if self.is_of_no_patient(cells):
            return True
        found = _candidate(cells)
        if not (found and self._data) or (found.label and self.is_label_of_data(found.label, found.kind.column)):
            return False
        if found.label and self._is_a_patients_score(cells, found.kind):
            return False
        return (
            found.kind in self._proven
            or self._is_plainly_a_total(found)
            or self._outweighs_first_rows(cells, found.kind)
        )

    def is_of_no_patient(self, cells: Sequence[str]) -> bool:
        """Whether a row has "Total" or "H0017 Total" in place of a patient's id. Its other cells then do not matter."""
        if self.patient is None or len(label := cells[self.patient]) > _LONGEST_LABEL:
            return False
        match = TOTAL.fullmatch(label) or _AFTER_GROUP.fullmatch(label)
        return bool(match and CLEAR_WORD.search(match["word"].lower()) and not match.groupdict().get("figure"))

    def _is_a_patients_score(self, cells: Sequence[str], kind: _Kind) -> bool:
        """Whether a whole row has a patient's id after its label, as a questionnaire's total score may."""
        has_id = self.patient is not None and self.patient > kind.column and cells[self.patient]
        return bool(has_id and not self._gaps(kind) and not _OF_A_REPORT.match(kind.word))

    def _outweighs_first_rows(self, cells: Sequence[str], kind: _Kind) -> bool:
        """Whether a plain "Total" has a figure as large as the sum of the first rows, as no row of data would."""
        if not (kind.spelling is TOTAL and kind.starts_with_label and CLEAR_WORD.search(kind.word)):
            return False
        return any(number(cells[n], mark) >= self._outweighing(n, mark) for n in kind.figures for mark in ",.")

    def _outweighing(self, column: int, thousands: str) -> float:
        """Returns the sum of a column's first rows, or infinity if one row could well be as large."""
        if (column, thousands) not in self._weights:
            figures = [abs(number(row[column], thousands)) for row in self._others]
            self._weights[column, thousands] = sum(figures) if sum(figures) > _ROWS_OUTWEIGHED * max(figures) else inf
        return self._weights[column, thousands]

    def _gaps(self, kind: _Kind) -> set[int]:
        return self._pattern.never_blank - kind.filled

    def _lacks_date(self, kind: _Kind) -> bool:
        return any(n not in kind.filled or n == kind.column for n in self._pattern.dated)

    def _is_plainly_a_total(self, found: _Candidate) -> bool:
        """Judges a row whose figures cannot be checked, by what it lacks that every row of data has."""
        kind, pattern = found.kind, self._pattern
        gaps, lacks_date = self._gaps(kind), self._lacks_date(kind)
        if kind.spelling is TOTAL and _ONLY_OF_A_REPORT.match(kind.word):
            return True
        if not CLEAR_WORD.search(kind.word):
            return kind.spelling is TOTAL and kind.starts_with_label and lacks_date
        if not kind.starts_with_label:
            return lacks_date and bool(_OF_A_REPORT.match(kind.word))
        is_among_numbers = pattern.is_among_numbers(kind.column)
        if not found.group:
            return lacks_date or is_among_numbers or len(gaps) > (0 if _OF_A_REPORT.match(kind.word) else 1)
        is_a_group = kind.spelling is _AFTER_GROUP or any(pattern.has(found.group, n) for n in range(self._width))
        if is_among_numbers and pattern.has(found.group, kind.column):
            return True
        return lacks_date and (is_among_numbers or (is_a_group and len(gaps) > 1))

    def _kinds_that_add_up(self) -> set[_Kind]:
        for n, found in list(self._candidates.items()):
            if not self._may_be_a_total(found, n):
                self._labels_of_data.add(self._candidates.pop(n).label)
        # For each candidate, the number of rows that it sums, which is 0 if it sums none.
        summed, ends, closing = defaultdict[_Kind, list[int]](list), [0], self._kinds_that_close_groups()
        for before, (n, found) in enumerate(self._candidates.items()):
            end = n - before
            # A hospital's total goes back past those of its wards.
            sizes = (end - start for start in {0, *ends[-_MOST_GROUPS:]} if self._sums(n, start, end))
            summed[found.kind].append(size := max(sizes, default=0))
            if found.group and not (size or found.kind in closing or self._is_plainly_a_total(found)):
                self._labels_of_data.add(found.label)
            ends.append(end)
        return closing | {
            kind
            for kind, sizes in summed.items()
            if max(sizes) > 1 and (all(sizes) or (self._gaps(kind) and 2 * sizes.count(0) < len(sizes)))
        }

    def _kinds_that_close_groups(self) -> set[_Kind]:
        """Finds totals whose figures may be rounded or filtered: each ends a run of the rows that it names."""
        runs = defaultdict[_Kind, list[int]](list)
        labels = Counter(found.label for found in self._candidates.values())
        for n, (kind, label, group) in self._candidates.items():
            if group and CLEAR_WORD.search(kind.word):
                above = takewhile(group.__eq__, (self._rows[m][kind.column] for m in reversed(range(n))))
                below = (row[kind.column] for row in self._rows[n + 1 : n + 2])
                is_last = {group, label}.isdisjoint(below) and labels[label] == 1
                runs[kind].append(len(list(above)) if is_last else 0)
        return {kind for kind, sizes in runs.items() if len(sizes) > 1 and all(sizes) and max(sizes) > 1}

    def _may_be_a_total(self, found: _Candidate, n: int) -> bool:
        """A questionnaire's total score adds up too, and so does "Total bilirubin", but they are whole rows."""
        kind = found.kind
        if not kind.word:
            return 0 in self._gaps(kind)
        if not kind.starts_with_label:
            return self._lacks_date(kind) or bool(_ONLY_OF_A_REPORT.match(kind.word))
        return not found.group or self._lacks_date(kind) or (n > 0 and found.group in self._rows[n - 1])

    def _sums(self, n: int, start: int, end: int) -> bool:
        """Whether each figure of a candidate is the sum, mean or count of a range of the other rows."""
        kind, rows = self._candidates[n].kind, end - start

        def fits(column: int, thousands: str) -> bool:
            running = self._running_sum(column, thousands)
            total = running[end] - running[start]
            results = [total / rows] if kind.word in ("average", "mean") else [total]
            results += [rows] * bool(kind.word == "count" or (kind.word and self._gaps(kind)))
            return any(isclose(number(self._rows[n][column], thousands), each, rel_tol=0.002) for each in results)

        # The decimal mark is not known yet.
        has_figure = any(number(self._rows[n][column], ",") for column in kind.figures)
        if not (rows and has_figure and any(all(fits(column, mark) for column in kind.figures) for mark in ",.")):
            return False
        # Without a label, one figure among blanks may equal the next by chance.
        summed = (row[column] for row in self._others[start:end] for column in kind.figures)
        return bool(kind.word) or all(map(FIGURE.fullmatch, summed))

    def _running_sum(self, column: int, thousands: str) -> list[float]:
        if (column, thousands) not in self._running_sums:
            figures = (number(row[column], thousands) for row in self._others)
            self._running_sums[column, thousands] = list(accumulate(figures, initial=0.0))
        return self._running_sums[column, thousands]


@lru_cache(maxsize=2**12)
def number(cell: str, thousands: str) -> float:
    """Reads a figure loosely, and gives 0 for any other cell."""
    digits = re.sub(r"[^-0-9.]", "", cell.replace(thousands, "").replace(",", "."))
    return float(digits) if re.fullmatch(r"-?[0-9]+(\.[0-9]*)?", digits) else 0
