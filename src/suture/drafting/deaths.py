"""Finds the dates of death, in the table of persons or in another."""

from collections.abc import Collection
from dataclasses import dataclass

from suture.drafting import hints, words
from suture.drafting.births import Birth, year_of
from suture.drafting.choices import Choice, either, percent
from suture.drafting.columns import SourceColumn
from suture.drafting.evidence import Evidence
from suture.drafting.owners import Owners

_DAYS_OF_PAPERWORK = 60
_CLEAR_DIFFERENCE = 3
"""In standard errors."""


@dataclass(eq=False)
class Deaths(Choice):
    date: SourceColumn
    person: SourceColumn


def find_deaths(
    evidence: Evidence, owners: Owners, person: SourceColumn, birth: Birth, skipped: Collection[object]
) -> Deaths | None:
    """A death is a date that only some persons have, once each, and after which nothing more happens to them.

    The day on which a patient moved away is like that too. So its name must say it, or a status beside it.
    """
    found = []
    for table, owner in owners.of.items():
        has_one_row_each = table not in skipped and (table is person.table or owner.person.is_key)
        for date in (date for date in table.dates if not owner.parent and date is not birth.when):
            is_named, is_single = _is_named(date, person), evidence.determines(owner.person, date) >= 0.95
            deaths = Deaths(date, owner.person, questions=list(owner.questions))
            if is_named and not is_single:
                what = f"Some persons have several dates in {date.full_name}. Is the earliest the date of death?"
                found.append(Deaths(date, owner.person, questions=[*owner.questions, what]))
            elif (is_named or (is_single and has_one_row_each)) and _fits(evidence, deaths, owners, person, birth):
                found.append(deaths)
    best = min(found, key=lambda d: (bool(d.questions), not hints.DEATH.fits(d.date), -d.date.filled), default=None)
    if best and hints.DEATH.fits(best.date.table):
        found = [each for each in found if each.date.table is best.date.table]
    if best and len(found) > 1 and not hints.DEATH.fits(best.date):
        dates = either([each.date.full_name for each in found])
        best.evidence, best.questions = [], [f"Is {dates} the date of death? The step has {best.date}."]
    return best


def _is_named(date: SourceColumn, person: SourceColumn) -> bool:
    is_in_a_table_of_deaths = hints.DEATH.fits(date.table) and date.table is not person.table
    is_another_date = hints.BIRTH.fits(date) or hints.BOOKKEEPING.fits(date)
    return hints.DEATH.fits(date) or (is_in_a_table_of_deaths and not is_another_date)


def _fits(evidence: Evidence, deaths: Deaths, owners: Owners, person: SourceColumn, birth: Birth) -> bool:
    """Whether the date may be a death. If so, it gives `deaths` its evidence or its question."""
    date, table = deaths.date, deaths.date.table
    dated = f"{table.sample} WHERE {date.moment} IS NOT NULL"
    dead = f"(SELECT {deaths.person.cell} AS person, min({date.moment}) AS day FROM {dated} GROUP BY 1)"
    is_quiet = f"t.last_day <= d.day + INTERVAL {_DAYS_OF_PAPERWORK} DAY"
    rows = f"{dead} d JOIN {owners.timeline(without=table)} t ON t.person = d.person"
    compared, quiet = evidence.row(f"SELECT count(*), avg(CAST({is_quiet} AS INTEGER)) FROM {rows}")
    silence = f"{percent(quiet)} of those with events have none that starts over {_DAYS_OF_PAPERWORK} days after it"
    what = f"{date.full_name} is the date of death"
    if _is_named(date, person):
        deaths.evidence.append(
            f"{what}: its name says so, and a person has only one{f'; {silence}' if compared else ''}."
        )
        return True
    is_for_some = date.fill * table.rows <= 0.8 * person.table.rows
    if not is_for_some or quiet < 0.95 or (compared < 5 and table is not person.table):
        return False
    if status := _status_of_death(evidence, date):
        deaths.evidence.append(f"{what}: {status} says that those who have it died, and {silence}.")
        return True
    why = "Only some persons have it, and their events end there, but that is also true of those who move away."
    if _are_older(evidence, dead, person, birth):
        why += " They are the older ones, as are those who go into care or outgrow a clinic."
    deaths.questions.append(f"Is {date.full_name} the date of death? {why}")
    return True


def _status_of_death(evidence: Evidence, date: SourceColumn) -> SourceColumn | None:
    """Finds a column that has a word such as "deceased" in every row with the date."""
    for column in (column for column in date.table.columns if column.distinct <= 20):
        if said := [value for value in column.common if words.DEAD.fullmatch(hints.plain_words(value))]:
            is_dead = f"coalesce({column.cell} IN ({evidence.texts(said)}), FALSE)"
            if evidence.share(is_dead, f"{date.table.sample} WHERE {date.moment} IS NOT NULL") == 1:
                return column
    return None


def _are_older(evidence: Evidence, dead: str, person: SourceColumn, birth: Birth) -> bool:
    if not birth.when or birth.age:
        return False
    rows = f"{person.table.sample} p LEFT JOIN {dead} d ON d.person = p.{person.cell}"
    correlation = f"corr({year_of(birth.when, 'p')}, CAST(d.person IS NULL AS INTEGER))"
    strength, persons = evidence.row(f"SELECT {correlation}, count(*) FROM {rows}")
    return bool(strength >= 0.2 and strength * persons**0.5 >= _CLEAR_DIFFERENCE)
