"""Chooses, among a table's dates, when its rows start and end."""

from collections.abc import Collection
from dataclasses import dataclass

from suture.drafting import hints
from suture.drafting.choices import Choice, either, percent
from suture.drafting.columns import SourceColumn, SourceTable
from suture.drafting.evidence import Evidence

_MOST_DATES = 12


@dataclass(eq=False)
class Period(Choice):
    start: SourceColumn
    end: SourceColumn | None = None
    end_evidence: str = ""
    usual_days: float = 0
    """The median time from the start to the end."""
    entered: SourceColumn | None = None
    """When the rows were recorded."""


def find_period(evidence: Evidence, table: SourceTable, taken: Collection[SourceColumn] = ()) -> Period | None:
    """The start is the well-filled date that comes first in its row. The end is the one date that follows it."""
    dates = [c for c in table.dates if c not in taken and not hints.BIRTH.fits(c) and not hints.DEATH.fits(c)]
    # A column with one date throughout has the day of the export.
    dates = [c for c in dates if c.distinct > 1 or c.filled < 20]
    dates = [c for c in dates if not hints.NOT_YET.fits(c) and not hints.UNDONE.fits(c)] or dates
    ordered = [c for c in dates if hints.ORDERED.fits(c) and not (hints.START.fits(c) or hints.END.fits(c))]
    if any(c not in ordered and not (hints.END.fits(c) or hints.BOOKKEEPING.fits(c)) for c in dates):
        dates = [column for column in dates if column not in ordered]
    entered = max(filter(hints.BOOKKEEPING.fits, dates), key=lambda column: column.fill, default=None)
    dates = [c for c in dates if not hints.BOOKKEEPING.fits(c)] or dates
    dates = _without_copies(evidence, sorted(dates, key=lambda column: -column.fill)[:_MOST_DATES])
    if not dates:
        return None

    def follows(later: SourceColumn, earlier: SourceColumn) -> float:
        return evidence.share(f"CAST({later.moment} AS DATE) >= CAST({earlier.moment} AS DATE)", table.sample) or 0

    def lateness(column: SourceColumn) -> float:
        return sum(evidence.share(f"{column.moment} > {other.moment}", table.sample) or 0 for other in full)

    full = [column for column in dates if column.fill >= 0.9 * max(each.fill for each in dates)]
    starts = hints.START.narrow([column for column in full if not hints.END.fits(column)] or full)
    start = min(starts, key=lateness)
    period = Period(start, entered=None if entered is start else entered)
    ends = [column for column in dates if column is not start and follows(column, start) >= 0.95]
    ends = hints.END.narrow(ends)
    ends = [column for column in ends if column.fill >= 0.7 * max(each.fill for each in ends)]
    if len(ends) == 1:
        period.end = ends[0]
        days = f"median(epoch({ends[0].moment} - {start.moment})) / 86400"
        period.usual_days = evidence.row(f"SELECT {days} FROM {table.sample}")[0]
        period.end_evidence = (
            f"{ends[0]} is the end: {percent(follows(ends[0], start))} of its dates are on or after the start."
        )
    if start.fill < 0.5:
        period.questions.append(
            f"Do the rows of {table} start on {start}? Most of them lack it, and would be rejected."
        )
    elif hints.NOT_YET.fits(start):
        period.questions.append(f"Did the rows of {table} happen on {start}? Its name suggests that it is only a plan.")
    elif len(dates) == 1:
        period.evidence.append(f"{start} is the start: it is the only date that can be.")
    elif len(starts) == 1 or (len(starts) == 2 and period.end in starts):
        why = "it comes first in its row" if len(starts) == 2 else "it is well filled, and no other date fits as well"
        period.evidence.append(f"{start} is the start: {why}.")
    else:
        period.questions.append(f"Do the rows of {table} start on {either(starts)}? The step has {start}.")
    return period


def _without_copies(evidence: Evidence, dates: list[SourceColumn]) -> list[SourceColumn]:
    """Leaves out a date that another column has too, with its time of day."""

    def is_the_day_of(day: SourceColumn, moment: SourceColumn) -> bool:
        if day.fill > moment.fill:
            return False
        return (evidence.share(f"{day.moment} = CAST({moment.moment} AS DATE)", day.table.sample) or 0) >= 0.999

    days = [column for column in dates if column.dates and column.dates.type == "date"]
    return [
        c for c in dates if c not in days or not any(is_the_day_of(c, other) for other in dates if other not in days)
    ]
