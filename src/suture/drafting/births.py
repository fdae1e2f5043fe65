"""Finds when each person was born: from a date, a month, a year, or an age in a known year."""

from dataclasses import dataclass

from suture.drafting import hints
from suture.drafting.choices import Choice, either, percent
from suture.drafting.columns import SourceColumn, number_in
from suture.drafting.evidence import Evidence
from suture.drafting.persons import YEAR_AND_MONTH, may_be_age, may_be_birth
from suture.drafting.placeholders import USUAL, placeholders_in, treat_as_missing
from suture.drafting.sexes import find_sex

_YEARS_OF_A_GENERATION = 15


@dataclass(eq=False)
class Birth(Choice):
    when: SourceColumn | None = None
    """A date, a month or a year: that of the birth, or, if there is an `age`, that in which the person had it."""
    age: SourceColumn | None = None

    @property
    def is_a_month(self) -> bool:
        return bool(self.when and not self.when.dates and self.when.share(YEAR_AND_MONTH.fullmatch) >= 0.9)


def year_of(column: SourceColumn, alias: str) -> str:
    return f"year({alias}.{column.moment})" if column.dates else number_in(f"left({alias}.{column.cell}, 4)")


def find_birth(evidence: Evidence, person: SourceColumn, timeline: str) -> Birth:
    """A date of registration also comes before a person's events, but not by decades, and it varies less."""
    table = person.table
    times = [c for c in table.columns if (may_be_birth(c) or (c.dates and c.fill >= 0.8)) and c is not person]
    times = [column for column in times if not hints.DEATH.fits(column)]
    own = [column for column in times if person.is_key or evidence.determines(person, column) >= 0.95]
    births = [birth for column in own if (birth := _as_birth(evidence, column, person, timeline))]
    if births := [birth for birth in births if birth.when and hints.BIRTH.fits(birth.when)] or births:
        birth = _earliest(evidence, births)
        if birth.when and not birth.when.dates:
            treat_as_missing(birth, birth.when, placeholders_in(birth.when, (*USUAL, 0, 1800, 1899, 1900), 10))
        return birth
    ages = hints.AGE.narrow([column for column in table.columns if may_be_age(column) and column is not person])
    if not ages:
        if times:
            what = f"Is {either(times)} of {table} the birth? Its dates do not lie decades before the events."
            return Birth(times[0], questions=[f"{what} The CDM needs every person's year of birth."])
        return Birth(
            questions=[f"Where is the year of birth of the persons in {table}? The CDM needs it for everyone."]
        )
    age = ages[0]
    paired = [column for column in times if _share_a_word(column, age)]
    if len(ages) == len(paired) == 1 and hints.AGE.fits(age) and person.is_key:
        why = f"No column is a birth. {age} has ages, and its name ties it to {paired[0]}"
        return Birth(paired[0], age, evidence=[f"{why}, so the year of birth is their difference, to within a year."])
    when = next(iter(paired or times), None)
    advice = f"The script takes the year of {when}." if when else "Set `age_year` under `parameters:`."
    what = f"In which year did the persons have the age in {age.full_name}?"
    if len(ages) > 1 or not hints.AGE.fits(age):
        what = f"No column of {table} is a birth. Is {either(ages)} an age, and in which year?"
    return Birth(when, age, questions=[f"{what} {advice}"])


def _as_birth(evidence: Evidence, column: SourceColumn, person: SourceColumn, timeline: str) -> Birth | None:
    year = year_of(column, "p")
    rows = f"{person.table.sample} p LEFT JOIN {timeline} t ON t.person = p.{person.cell}"
    spread, events, before, age = evidence.row(f"""
        SELECT quantile_disc({year}, 0.95) - quantile_disc({year}, 0.05), count(t.person),
            avg(CAST({year} <= year(t.first_day) AS INTEGER)), median(year(t.last_day) - {year})
        FROM {rows}""")
    if events and before < 0.8:
        return None
    what = f"{column} is the birth"
    order = f"it is not after the first event for {percent(before)} of the persons"
    if hints.BIRTH.fits(column):
        return Birth(column, evidence=[f"{what}: its name says so{f', and {order}' if events else ''}."])
    if events and spread >= _YEARS_OF_A_GENERATION and age >= _YEARS_OF_A_GENERATION and before >= 0.95:
        return Birth(column, evidence=[f"{what}: it varies by decades, lies long before most events, and {order}."])
    if not events and spread >= 3 * _YEARS_OF_A_GENERATION and find_sex(evidence, person.table):
        return Birth(column, evidence=[f"{what}: it varies by as many decades as ages do."])
    return None


def _earliest(evidence: Evidence, births: list[Birth]) -> Birth:
    """Of several columns that fit, the birth is the earliest. A whole date is better than its year."""

    def order(birth: Birth) -> tuple[int, bool]:
        assert birth.when
        mean = evidence.row(f"SELECT avg({year_of(birth.when, 'p')}) FROM {birth.when.table.sample} p")[0]
        return round(mean), not birth.when.dates

    return min(births, key=order)


def _share_a_word(one: SourceColumn, other: SourceColumn) -> bool:
    first, second = (set(hints.plain_words(column.name).split()) for column in (one, other))
    return any(len(word) > 3 and not hints.PERSON.fits(one) for word in first & second)
