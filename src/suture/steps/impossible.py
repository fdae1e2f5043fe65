"""Finds an event's impossible cells, such as a negative supply or an end before its start.

Every step that compiles events leaves these cells empty, keeps the row, and lists the cell in the ledger.
"""

from collections.abc import Mapping
from typing import NamedTuple

from suture.core.reasons import Reason
from suture.core.sql import Dialect, case, coalesce
from suture.readers.cells import problem

_LONGEST_SUPPLY = 3660
"""The longest believable `days_supply`. No implant or device lasts much more than ten years."""
_UNKNOWN_SUPPLY, _MOST_REFILLS = 999, 99
_USUAL_SUPPLY = {32838: 30, 32839: 30, 38000177: 30, 32857: 90, 38000176: 90}
"""The assumed days of supply by type concept, old ids included: 30 for a written prescription, 90 for a mail order."""
RANGE, ENDS = ("range_low", "range_high"), ("_end_date", "_end_datetime")


class Checked(NamedTuple):
    value: str
    """SQL for the cell, which is null where it is impossible."""
    problem: str
    """SQL for the problem code of an impossible cell. The caller adds the source column's position, counted from 1."""


def checked_cells(sql: Dialect, values: Mapping[str, str], start: str) -> dict[str, Checked]:
    """Returns the cells that could be impossible. `values` has the SQL of each CDM column, and `start` the start's."""
    checked, day = {}, sql.cast(start, "date")
    for column, value in values.items():
        kept = value
        if column.endswith("_end_date"):
            faults = {Reason.ENDS_BEFORE_START: f"{value} < {day}"}
        elif column.endswith("_end_datetime"):
            # Midnight on the day of the start only means that the time is unknown, so it is emptied but not listed.
            faults = {Reason.ENDS_BEFORE_START: f"{value} < {start} AND {value} <> {sql.cast(day, 'datetime')}"}
            kept = case((f"{value} >= {start}", value))
        elif column in RANGE and values.keys() >= set(RANGE):
            # Both bounds go, since either may be the wrong one.
            faults = {Reason.INVERTED_RANGE: " > ".join(sql.cast(values[bound], "float") for bound in RANGE)}
        elif column == "days_supply":
            faults = {Reason.NEGATIVE: f"{value} < 0", Reason.TOO_HIGH: f"{value} > 0 AND NOT {is_real_supply(value)}"}
        elif column == "refills":
            faults = {Reason.NEGATIVE: f"{value} < 0", Reason.TOO_HIGH: f"{value} > {_MOST_REFILLS}"}
        elif column == "quantity":
            faults = {Reason.NEGATIVE: f"{sql.cast(value, 'float')} < 0"}
        else:
            continue
        fault = case(*((condition, problem(reason)) for reason, condition in faults.items()))
        checked[column] = Checked(case((f"{fault} IS NULL", kept)), fault)
    return checked


def is_real_supply(days: str) -> str:
    """SQL for whether this `days_supply` is believable enough to work out a drug's end date from."""
    return f"({days} BETWEEN 1 AND {_LONGEST_SUPPLY} AND {days} <> {_UNKNOWN_SUPPLY})"


def assumed_end(sql: Dialect, start: str, supply: str | None, drug_type: str | None) -> str:
    """Returns SQL for a required end date that is unknown. By OHDSI's convention, the supply or type gives it."""
    usual = " ".join(f"WHEN {concept} THEN {length}" for concept, length in _USUAL_SUPPLY.items())
    days = coalesce([supply and f"nullif({supply}, 0)", drug_type and f"CASE {drug_type} {usual} END", "1"])
    # No days are added to a placeholder such as 9999-12-31, since few programs can read a later date.
    return sql.add_days(start, case((f"{start} < DATE '9000-01-01'", f"{days} - 1"), otherwise=0))
