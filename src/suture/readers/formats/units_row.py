"""Recognises a row of units below a header, such as `,yyyy-mm-dd,kg`."""

import re
from collections.abc import Sequence

from suture.readers.formats.text_layout import RowPattern

_ONE_UNIT = (
    r"([kcdmµμunpf]?(g|m|l|s|mol|eq|val|i?u|ie|pa|cal|hz|v|osm|gy)|mcg|[mc]m ?(hg|h2o)|bpm|lbs?|oz|in|ft|%|‰"
    r"|(°|deg ?)[cf]?|cel|h|hrs?|d|y|yrs?|mins?|secs?|(year|month|week|day|hour|minute|second|beat|breath|cell|point)s?"
    r"|jahre|tage|ans|jours|años|días|(x ?)?10([*^e][0-9]+|[²³⁴-⁹¹⁰]+)(?=/)|[$€£]|usd|eur|gbp|chf)(\^?[23²³])?"
)
_DATE_PART = "(y{2,4}|jjjj|aaaa|mmm?|mon|dd|tt|jj|hh|ss)"
_UNIT = re.compile(
    rf"(in )?({_ONE_UNIT}|1?(?=/))(/[0-9. ]*{_ONE_UNIT})*|{_DATE_PART}([-/.: ]{_DATE_PART})+|yyyy(mmdd)?", re.IGNORECASE
)
_CODE = re.compile("[A-Za-z]+[0-9]+")
_IN_BRACKETS = re.compile(r"[^(\[]*[(\[](.+)[)\]]")
_NO_UNIT = re.compile(r"[-\u2013\u2014/]*|\[-?\]|n/?a|none|text|units?:?|einheit|unité", re.IGNORECASE)


def are_units(cells: Sequence[str], data: Sequence[Sequence[str]]) -> bool:
    """Whether a row has a unit above a column of numbers or dates, and no cell that could be data."""
    units = {n for n, cell in enumerate(cells) if _is_a_unit(cell) and not _is_among_codes(cell, n, data)}
    if not units:
        return False
    pattern = RowPattern(data, len(cells))
    others = [n for n, cell in enumerate(cells) if n not in units and not _NO_UNIT.fullmatch(cell)]
    # A word above ids, as in "Record number", describes its column too.
    has_data = any(re.search("[0-9]", cells[n]) or not pattern.is_among_numbers(n) for n in others)
    return not has_data and any(pattern.is_among_numbers(n) and not pattern.has(cells[n], n) for n in units)


def _is_among_codes(cell: str, column: int, data: Sequence[Sequence[str]]) -> bool:
    """Above H3 and H4, H2 is an id and not a square hour."""
    return bool(_CODE.fullmatch(cell)) and any(
        _CODE.fullmatch(each) for row in data for each in row[column : column + 1]
    )


def _is_a_unit(cell: str) -> bool:
    unit = found[1] if (found := _IN_BRACKETS.fullmatch(cell)) else cell
    # A capital by itself is a code, such as M for male.
    return bool(unit and _UNIT.fullmatch(unit)) and not re.fullmatch("[A-KM-Z]", cell)
