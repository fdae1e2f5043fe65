"""Finds the table of persons and its id, and then each person's birth and sex."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from suture.drafting import hints
from suture.drafting.choices import Choice, either
from suture.drafting.columns import SourceColumn, SourceTable
from suture.drafting.doubts import question_of_status
from suture.drafting.evidence import Evidence
from suture.drafting.links import Links, have_same_values
from suture.drafting.sexes import Sex, find_sex

_DIGIT = re.compile("[0-9]")
_YEAR = "(18[89][0-9]|19[0-9]{2}|2[0-2][0-9]{2})"
_YEAR_ALONE, YEAR_AND_MONTH = re.compile(f"{_YEAR}([.]0)?"), re.compile(f"{_YEAR}[-/]?(0[1-9]|1[0-2])")


@dataclass(eq=False)
class Persons(Choice):
    id: SourceColumn

    @property
    def table(self) -> SourceTable:
        return self.id.table


class _Rank(NamedTuple):
    signs: float
    """1 for a sex, and 1 for a birth. Half for a column that only could be one."""
    is_unique: bool
    naming: int
    """1 if a name suggests patients, and -1 if it suggests staff."""
    referrers: int


def find_persons(evidence: Evidence, links: Links) -> Persons | None:
    """The persons are the things that have a sex and a birth, and that the most tables refer to."""
    ranks: dict[SourceColumn, _Rank] = {}
    for table in evidence.tables:
        sex, births = find_sex(evidence, table), [c for c in table.columns if may_be_birth(c) or _is_named_age(c)]
        signs = 0 if not sex else 1 if sex.is_certain_column else 0.5
        signs += 1 if any(hints.BIRTH.fits(c) or _is_named_age(c) for c in births) else 0.75 * bool(births)
        for column in _ids(evidence, table, births, sex) if signs > 0.5 else ():
            referrers = {link.column.table for link in links.to(column) if link.column.table.dates}
            ranks[column] = _Rank(
                signs, column.is_key, hints.PERSON.fits(table, column) - hints.STAFF.fits(table), len(referrers)
            )
    # Of a table's several ids, the one that other tables use is the person's.
    use = {column: _use(links, column) for column in ranks}
    by_table = sorted(ranks, key=lambda c: (use[c], hints.PERSON.fits(c), -c.wordy, c.uniqueness, -c.position))
    best_ids = {column.table: column for column in by_table}
    if any(ranks[column].referrers for column in best_ids.values()):
        best_ids = {t: c for t, c in best_ids.items() if ranks[c].referrers or ranks[c].signs > 1.5}
    if not best_ids:
        return None

    def standing(column: SourceColumn) -> tuple[int, ...]:
        rank = ranks[column]
        return rank.signs > 1.5, rank.signs > 1, rank.is_unique, rank.naming

    # Doctors have a sex and a birth too, and many tables refer to them. But they are fewer than their patients.
    best = max(best_ids.values(), key=lambda column: (*standing(column), ranks[column].referrers))
    close = [
        c
        for c in best_ids.values()
        if standing(c) == standing(best) and ranks[c].referrers * 2 >= ranks[best].referrers
    ]
    close = [
        c for c in close if c is best or (ranks[c].signs >= ranks[best].signs > 1 and not have_same_values(c, best))
    ]
    close = [c for c in close if not any(_is_about_some_of(links, c, other) for other in close)]
    best, *close = sorted(close, key=lambda column: -column.table.rows)
    persons, rank = Persons(best), ranks[best]
    why = "is unique" if best.uniqueness == 1 else "is nearly unique" if best.is_key else "always has the same birth"
    refer = f", and {rank.referrers} of the tables with dates refer to it" if rank.referrers else ""
    persons.evidence.append(f"{best.full_name} is the person's id: it {why}{refer}.")
    if close:
        tables = either([best.table, *(column.table for column in close)])
        persons.questions.append(f"Are the patients in {tables}? The step has {best.table}.")
    alike = [c for c in ranks if c.table is best.table and use[c] == use[best] != (0, 0) and c.whole == best.whole == 1]
    if len(alike := hints.PERSON.narrow(alike)) > 1:
        persons.questions.append(f"Do other tables refer to {either(alike)} of {best.table}? The step has {best}.")
    if best.is_key and (what := question_of_status([c for c in best.table.columns if hints.UNDONE.fits(c)])):
        persons.questions.append(f"{what} Leave the others out with a WHERE in scripts/people.sql.")
    if best.uniqueness < 1 and not _has_one_row_each(evidence, best):
        _ask_about_repeated_ids(evidence, persons)
    return persons


def _ask_about_repeated_ids(evidence: Evidence, persons: Persons) -> None:
    id, differ = persons.id, f"Some ids in {persons.id.full_name} have rows that differ in birth or sex."
    if site := _site_of(evidence, id):
        advice = "If so, join the two into one id in every step, or one person gets another's rows."
        persons.questions.append(f"{differ} Is a person known only by {site} and {id} together? {advice}")
    elif id.is_key:
        persons.side_questions.append(f"{differ} Which row is right? A run loads the first, and rejects the others.")
    else:
        persons.questions.append(f"{differ} Which row is right? Make the script choose one.")


def _site_of(evidence: Evidence, id: SourceColumn) -> SourceColumn | None:
    """Finds a column of a few values, which other tables have too, within which the id is unique."""
    table, sex = id.table, find_sex(evidence, id.table)
    elsewhere = [c for other in evidence.tables if other is not table for c in other.columns if 1 < c.distinct <= 50]
    for site in (c for c in table.columns if 1 < c.distinct <= 50 and c is not id and not (sex and c is sex.column)):
        is_shared = any(other.common.keys() <= site.common.keys() for other in elsewhere)
        if is_shared and id.distinct * site.distinct >= table.sampled:
            together = evidence.count_distinct(id, site)
            if together >= 0.99 * table.rows and together > evidence.count_distinct(id):
                return site
    return None


def _is_about_some_of(links: Links, key: SourceColumn, other: SourceColumn) -> bool:
    """Whether a table has the ids of only some of another's persons, as one of their next of kin does."""
    is_within = any(link.column is key and link.share >= 0.95 and not link.may_be_chance for link in links.to(other))
    return is_within and key.table.rows < other.table.rows and _use(links, key)[1] < 0.9 * _use(links, other)[1]


def _use(links: Links, key: SourceColumn) -> tuple[int, float]:
    """How many columns are named after a key, and how well the tables with dates are covered by it."""
    found = [link for link in links.to(key) if link.column.table.dates or link.is_named_alike]
    shares = {link.column.table: link.share for link in sorted(found, key=lambda link: link.share)}
    return sum(link.is_named_alike for link in found), sum(shares.values())


def may_be_birth(column: SourceColumn) -> bool:
    """Whether its values could be dates or years of birth. `births.py` compares them with the events."""
    if column.dates:
        return column.fill >= 0.5 and (hints.BIRTH.fits(column) or column.dates.type == "date" or _is_midnight(column))
    is_a_time = max(column.share(_YEAR_ALONE.fullmatch), column.share(YEAR_AND_MONTH.fullmatch)) >= 0.9
    return column.fill >= 0.5 and is_a_time and not column.is_row_number


def may_be_age(column: SourceColumn) -> bool:
    is_in_range = column.numeric >= 0.9 and column.low >= 0 and 10 <= column.high <= 125
    return column.fill >= 0.5 and is_in_range and not column.dates and not column.is_row_number


def _is_named_age(column: SourceColumn) -> bool:
    return may_be_age(column) and hints.AGE.fits(column)


def _is_midnight(column: SourceColumn) -> bool:
    return column.share(lambda value: "00:00" in value) >= 0.9 or len(column.table.dates) == 1


def _ids(evidence: Evidence, table: SourceTable, births: list[SourceColumn], sex: Sex | None) -> list[SourceColumn]:
    """Returns the columns that may be persons' ids. In a flat file, an id repeats, and its birth and sex with it."""
    ids = [c for c in table.columns if c.may_identify and c.fill >= 0.95 and c.wordy < 0.5 and c not in births]
    ids = [c for c in ids if c.whole == c.numeric or c.numeric < 0.5]
    sexes = [sex.column] if sex and sex.is_certain_column else []

    def repeats_a_person(column: SourceColumn) -> bool:
        if column.is_key or column.distinct < 5 or column.share(_DIGIT.search) <= 0.5:
            return False
        if sexes and hints.PERSON.fits(column):
            return _is_constant(evidence, column, *sexes)
        telling = [birth for birth in births if birth.distinct >= 5 and (birth.dates or sexes)]
        is_constant = any(_is_constant(evidence, column, birth, *sexes) for birth in telling)
        return is_constant and evidence.count_distinct(column) <= 0.8 * table.rows

    repeating = list(filter(repeats_a_person, ids)) if sex or any(map(hints.BIRTH.fits, births)) else []
    if not repeating:
        numbered = [c for c in ids if c.distinct > 50 and c.share(_DIGIT.search) == 1] if sexes and births else []
        return [column for column in ids if column.is_key or (column in numbered and _site_of(evidence, column))]
    # The id of a visit also has one birth and sex, but there are more visits than persons.
    return [min(hints.PERSON.narrow(repeating), key=evidence.count_distinct)]


def _is_constant(evidence: Evidence, person: SourceColumn, *others: SourceColumn) -> bool:
    """Whether nearly every person has one value of the others. A large table's sample seldom has a person twice."""
    if evidence.determines(person, *others) < 0.95:
        return False
    return evidence.count_distinct(person) >= 0.95 * evidence.count_distinct(person, *others)


def _has_one_row_each(evidence: Evidence, person: SourceColumn) -> bool:
    sex = find_sex(evidence, person.table)
    constant = [c for c in person.table.columns if may_be_birth(c) and _is_constant(evidence, person, c)]
    cells = ", ".join(column.cell for column in dict.fromkeys([person, *constant, *([sex.column] if sex else [])]))
    rows = f"SELECT DISTINCT {cells} FROM {person.table.whole} WHERE {person.cell} IS NOT NULL"
    return bool(evidence.row(f"SELECT count(*) = count(DISTINCT {person.cell}) FROM ({rows}) r")[0])
