"""The events of a table: a column of codes with its person, date, visit and result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from suture.drafting import hints
from suture.drafting.choices import Choice
from suture.drafting.codings import Coding
from suture.drafting.columns import SourceColumn, SourceTable
from suture.drafting.links import Link
from suture.drafting.owners import Owner
from suture.drafting.periods import Period
from suture.drafting.results import Result


@dataclass(eq=False)
class Setting:
    """Whose a table's rows are, and when and in which visit they happened."""

    table: SourceTable
    owner: Owner
    period: Period
    dated_by: Link | None = None
    """The link to the table that has the dates, if the rows have none of their own."""
    visit: SourceColumn | None = None
    """The column of visits' ids, in this table or in its parent."""
    links_by_time: bool = False
    """Whether a row that names no visit is linked to the one that it falls in."""
    is_about_events: bool = True
    """False for the table of persons or of visits, where only a known code makes an event."""

    @property
    def parents(self) -> list[Link]:
        """The links to the other tables that have its person or its dates."""
        return list(dict.fromkeys(filter(None, (self.owner.parent, self.dated_by))))

    @property
    def has_date_of_visit(self) -> bool:
        return bool(self.dated_by and self.dated_by.column is self.visit)


class Measure(NamedTuple):
    code: str
    column: SourceColumn
    part: int = 0
    """1 or 2 for a side of the slash in a blood pressure, and 0 for the whole cell."""


@dataclass(eq=False)
class Events(Choice):
    setting: Setting
    coding: Coding | None
    """None for a wide table, in which each of the `measures` is a column."""
    default_table: str = "observation"
    result: Result = field(default_factory=Result)
    unit: SourceColumn | None = None
    measures: Sequence[Measure] = ()
    days_supply: SourceColumn | None = None
    are_allergies: bool = False
    is_secondary: bool = False
    """Whether the codes may only describe their row, as a reason for a prescription does."""

    @property
    def table(self) -> SourceTable:
        return self.setting.table

    @property
    def lacks_onsets(self) -> bool:
        """Whether it has conditions with no start. They are still real, unlike an operation that has no date."""
        is_dated_here = not self.setting.dated_by and self.setting.is_about_events
        return self.default_table == "condition_occurrence" and is_dated_here and self.setting.period.start.fill < 1

    @property
    def end(self) -> SourceColumn | None:
        """A later date may only say when the row was entered, so it must also look like this kind of event's end."""
        setting, period = self.setting, self.setting.period
        if not period.end or not setting.is_about_events or setting.dated_by or self.is_secondary:
            return None
        if hints.DISCHARGE.fits(period.end) or self.default_table in ("measurement", "observation", "specimen"):
            return None
        if hints.END.fits(period.end):
            return period.end
        if self.default_table == "procedure_occurrence":
            return period.end if 0 < period.usual_days < 1 else None
        if self.coding and "CVX" in self.coding.vocabularies:
            return None
        # A date that always lies many months ahead is more likely when the pack expires.
        lasts_as_long = self.default_table == "drug_exposure" and 5 <= period.usual_days <= 190
        return period.end if period.end.fill < 0.98 or lasts_as_long else None
