"""Reads the filter that is typed above a column, such as `aspirin`, `>=5` or `2019..2021`."""

import re
from collections.abc import Iterator, Sequence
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


class Condition(NamedTuple):
    position: int
    """The column's position."""
    operator: str
    """One of `contains`, `lacks`, `empty`, `filled`, `=`, `!=`, `<`, `<=`, `>` and `>=`."""
    value: str | Decimal = ""
    """A number is compared with those cells of a text column that are numbers, so that 10 is above 9."""
    prefix: int | None = None
    """Compare only this many characters. For a date, it makes `<=2020` include all of that year."""

    @property
    def keeps_empty(self) -> bool:
        return self.operator in ("empty", "lacks", "!=")


def conditions(view: View, columns: Sequence[Column]) -> Iterator[Condition]:
    for position, column in enumerate(columns):
        for operator, value in _comparisons(view.filters.get(column.name, "").strip(), column):
            if operator in ("empty", "filled"):
                yield Condition(position, operator)
            elif is_number(column) or (column.type == "text" and operator[0] in "<>" and _NUMBER.fullmatch(value)):
                yield Condition(position, operator, _number(value, column))
            else:
                is_prefix = column.type in ("date", "datetime") and operator not in ("contains", "lacks")
                yield Condition(position, operator, value, len(value) if is_prefix else None)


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
