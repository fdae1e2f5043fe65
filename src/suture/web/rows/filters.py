"""Reads the filter that is typed above a column, such as `aspirin`, `>=5` or `2019..2021`."""

import re
from calendar import monthrange
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from suture.core.errors import Problem, SutureError
from suture.core.schema import Column
from suture.web.rows import View, is_number

HELP = (
    "Type part of a value, or !part to leave it out. Compare with =, !=, <, <=, > or >=, or give a range as 1..5. "
    "= alone finds empty cells, and != alone finds filled ones."
)
_OPERATOR = re.compile(r"(!=|<=|>=|[=<>!])?\s*(.*)", re.DOTALL)
_NUMBER = re.compile(r"-?([0-9]{1,20}|[1-9][0-9]{0,2}(,[0-9]{3}){1,6})(\.[0-9]{0,18})?")
_TEXT_RANGE = re.compile(r"-?[0-9].*[.][.] *-?[0-9].*")
_PERIOD = re.compile(r"[0-9]{4}(-[0-9]{2}(-[0-9]{2}( [0-9]{2}(:[0-9]{2}){0,2})?)?)?")
ISO_DATE = "[0-9]{4}-[0-9]{2}-[0-9]{2}.*"


class Condition(NamedTuple):
    position: int
    """The column's position."""
    operator: str
    """One of `contains`, `lacks`, `empty`, `filled`, `=`, `!=`, `<`, `<=`, `>` and `>=`."""
    value: str | Decimal | datetime = ""
    """In a column of text, a number is compared with the cells that are numbers, and with the years of ISO dates."""

    @property
    def keeps_empty(self) -> bool:
        return self.operator in ("empty", "lacks", "!=")


def conditions(view: View, columns: Sequence[Column]) -> Iterator[Condition]:
    for position, column in enumerate(columns):
        for operator, value in _comparisons(view.filters.get(column.name, "").strip(), column):
            for typed in _typed(operator, value, column):
                yield Condition(position, *typed)


def _typed(operator: str, value: str, column: Column) -> list[tuple[str, str | Decimal | datetime]]:
    if operator in ("empty", "filled", "contains", "lacks"):
        return [(operator, value)]
    if is_number(column) or (column.type == "text" and operator[0] in "<>" and _NUMBER.fullmatch(value)):
        return [(operator, _number(value, column))]
    if column.type not in ("date", "datetime"):
        # The ~ sorts after any time, so that <=2020-06 includes all of June.
        return [(operator, f"{value}~" if operator in ("<=", ">") and _PERIOD.fullmatch(value) else value)]
    first, last = _period(value, column)
    if operator == "!=":
        return [("lacks", value)]
    return (
        [(">=", first), ("<=", last)] if operator == "=" else [(operator, last if operator in ("<=", ">") else first)]
    )


def _comparisons(typed: str, column: Column) -> list[tuple[str, str]]:
    match = _OPERATOR.fullmatch(typed)
    assert match
    operator, value = match[1] or "", match[2]
    if not value:
        return {"=": [("empty", "")], "!=": [("filled", "")]}.get(operator, [])
    if not operator and ".." in value and (column.type != "text" or _TEXT_RANGE.fullmatch(value)):
        least, _, most = map(str.strip, value.partition(".."))
        return [pair for pair in ((">=", least), ("<=", most)) if pair[1]]
    loose = {"": "=", "!": "!="} if is_number(column) else {"": "contains", "!": "lacks"}
    return [(loose.get(operator, operator), value)]


def _number(text: str, column: Column) -> Decimal:
    if not _NUMBER.fullmatch(text):
        advice = "Type one such as 5, >=2.5 or 10..20."
        raise SutureError(Problem(f"the filter on {column.name} needs a number", advice=advice))
    return Decimal(text.replace(",", ""))


def _period(text: str, column: Column) -> tuple[datetime, datetime]:
    """Returns the first and the last moment of a year, a month, a day or a shorter time."""
    with suppress(ValueError):
        if _PERIOD.fullmatch(text):
            first = datetime.fromisoformat(text + "0000-01-01 00:00:00"[len(text) :])
            last_day = monthrange(first.year, first.month)[1] if "-" in text else 31
            return first, datetime.fromisoformat(text + f"0000-12-{last_day} 23:59:59.999999"[len(text) :])
    advice = "Type one such as >=2020, <2020-06 or =2020-06-30."
    raise SutureError(Problem(f"the filter on {column.name} needs a date", advice=advice))
