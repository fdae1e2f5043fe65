"""Finds the totals and notes that reports and spreadsheets put below a table, so that they are not read as its rows."""

import re
from collections.abc import Callable, Sequence
from math import isclose

from suture.core.reasons import Reason
from suture.readers.formats.subtotals import FIGURE, TOTAL, number
from suture.readers.formats.text_layout import CAPTION, HeadRow, Layout, RowPattern

MOST_ROWS = 10
"""How many of a table's last rows are looked at."""
_FEWEST_TO_JUDGE = 2
_ROW_COUNT = re.compile(
    r"\(?[0-9][0-9,.]* (rows?|records?)\b.*|[-=*_ ]*(end of \w+|eof)[-=*_ ]*|[-=*_]{3,}", re.IGNORECASE
)
_WORDS_OF_A_NOTE = 3


def footer_lines(
    last_rows: Sequence[HeadRow], layout: Layout, reason: Callable[[Sequence[str]], Reason | None]
) -> set[int]:
    """Returns the lines of the totals and notes below the last row of data.

    `reason` knows the rows that are not data wherever they stand. The layout's sample must be without those.
    """
    width, lines = len(layout.columns), set[int]()
    above = [_trimmed(row, width) for row in layout.sample]
    labels = {cell for row in last_rows for cell in _trimmed(row.cells, 1)}
    if len(last_rows) == MOST_ROWS and len(labels) == 1 and TOTAL.fullmatch(min(labels)):
        # So many are no footer, but the last category of a sorted list.
        return lines
    for row in reversed(last_rows):
        # A row of another width is rejected as ragged, and may be below a total.
        if len(row.cells) != layout.width:
            continue
        if known := reason(row.cells):
            lines |= {row.line} if known == Reason.SUBTOTAL else set()
            continue
        cells = _trimmed(row.cells, width)
        is_whole_table = above[-1:] == [cells]
        above = above[:-1] if is_whole_table else above
        if not _is_footer(cells, above, is_whole_table=is_whole_table):
            break
        lines.add(row.line)
    return lines


def _trimmed(row: Sequence[str], width: int) -> list[str]:
    return [cell.strip() for cell in row[:width]]


def _is_footer(cells: Sequence[str], above: Sequence[Sequence[str]], *, is_whole_table: bool) -> bool:
    """`above` has the table's first rows, which are all the rows above this one if `is_whole_table`."""
    filled = [n for n, cell in enumerate(cells) if cell]
    if not (filled and (data := _without_footer(above))):
        return False
    first, label, pattern = filled[0], cells[filled[0]], RowPattern(data, len(cells))
    gaps = pattern.never_blank.difference(filled)
    figures = [n for n in filled if FIGURE.fullmatch(cells[n])]
    if figures == filled:
        # A spreadsheet's sum has no label.
        is_sum = len(data) >= _FEWEST_TO_JUDGE and _adds_up(cells, figures, data)
        return 0 in gaps and (is_sum if is_whole_table else 2 * len(gaps) > len(pattern.never_blank))
    if pattern.votes([label], first).like:
        return False
    is_among_numbers = pattern.is_among_numbers(first)
    if (total := TOTAL.fullmatch(label)) and figures == filled[1:]:
        # In a short list such as "HDL, LDL, Total", only the figures can tell.
        is_sure = gaps or is_among_numbers or total["figure"] or not is_whole_table
        return bool(is_sure) or _adds_up(cells, figures, data)
    if len(filled) == 1 and _ROW_COUNT.fullmatch(label):
        return bool(gaps) or is_among_numbers
    is_note = CAPTION.match(label) or (len(filled) == 1 and len(label.split()) >= _WORDS_OF_A_NOTE)
    return bool(is_note and len(filled) <= 2 and gaps and is_among_numbers)


def _without_footer(rows: Sequence[Sequence[str]]) -> Sequence[Sequence[str]]:
    """Cuts the rows before the first total among their last, since a footer must not be judged by its other lines."""
    for n in range(max(len(rows) - MOST_ROWS, 1), len(rows)):
        label, *others = filter(None, rows[n]) if any(rows[n]) else ("",)
        if (TOTAL.fullmatch(label) and all(map(FIGURE.fullmatch, others))) or not (others or len(rows[n]) == 1):
            return rows[:n]
    return rows


def _adds_up(cells: Sequence[str], figures: Sequence[int], data: Sequence[Sequence[str]]) -> bool:
    """Whether any figure is its column's sum or mean, or the number of rows."""
    for n in figures:
        # The decimal mark is not known yet.
        for thousands in ",.":
            figure, *column = (number(row[n], thousands) for row in (cells, *data))
            total = sum(column)
            if figure and any(isclose(figure, each, rel_tol=0.002) for each in (total, total / len(data), len(data))):
                return True
    return False
