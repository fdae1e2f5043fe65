"""Finds the column with the persons' sex, and which of its values are male and female."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from suture.drafting import hints, words
from suture.drafting.choices import Choice, either, percent
from suture.drafting.columns import SourceColumn, SourceTable
from suture.drafting.evidence import Evidence


@dataclass(eq=False)
class Sex(Choice):
    column: SourceColumn
    male: list[str] = field(default_factory=list)
    female: list[str] = field(default_factory=list)

    @property
    def is_certain_column(self) -> bool:
        return bool(self.male or self.female) or hints.SEX.fits(self.column)


def find_sex(evidence: Evidence, table: SourceTable) -> Sex | None:
    """Words and initials say which sex they are. Numbers do not, since some systems have 1 for female."""
    few = [column for column in table.columns if 0 < column.distinct <= 12 and column.fill >= 0.3 and not column.dates]
    spelt = {column: spellings for column in few if (spellings := words.sexes(column))}
    named = [column for column in few if hints.SEX.fits(column)]
    # M and W are also married and widowed, but then other letters are common too.
    spelt = {c: each for c, each in spelt.items() if c in named or c.length > 1 or words.sexes(c, least=0.9)}
    if candidates := [column for column in named if column in spelt] or ([] if named else list(spelt)):
        column = max(candidates, key=lambda each: each.fill)
        sex = Sex(column, *spelt[column])
        share = percent(column.share({*sex.male, *sex.female}.__contains__))
        sex.evidence.append(f"{column} is the sex: {share} of its values are words or initials for male and female.")
        if len(candidates) > 1 and any(_counts_differ(column, other) for other in candidates):
            sex.questions.append(f"Is the sex in {either(candidates)} of {table}? The step has {column}.")
        return sex
    halves = [c for c in few if c.whole == 1 and c.distinct <= 4 and c.fill >= 0.9 and _is_split_in_two(c)]
    halves = [c for c in few if {"m", "v"} <= set(map(str.lower, c.common))] or halves
    if not (candidates := named or halves):
        return None
    if named and (looked_up := _from_dictionary(evidence, named)):
        return looked_up
    sex = Sex(candidates[0])
    what = f"Which values of {sex.column.full_name} are male, and which female?"
    if not named or len(candidates) > 1:
        what = f"Is the sex in {either(candidates)} of {table}, and which values are male and female?"
    sex.questions.append(f"{what} Until they are in the script, every person has gender concept 0.")
    return sex


def _from_dictionary(evidence: Evidence, candidates: Sequence[SourceColumn]) -> Sex | None:
    """A small table may spell out what each code of a sex stands for."""
    for table in (table for table in evidence.tables if table.rows <= 12):
        spelt = [(label, spellings) for label in table.columns if (spellings := words.sexes(label, least=0.3))]
        pairs = [(c, key) for c in candidates for key in table.keys if c.common.keys() <= key.common.keys()]
        if len(pairs) == 1 and spelt and all(spelt[0][1]) and spelt[0][0].is_key:
            (column, key), (label, spellings) = pairs[0], spelt[0]
            entries = evidence.fetch(f"SELECT lower({key.cell}), lower({label.cell}) FROM {table.whole} ORDER BY 1")
            male, female = ([code for code, word in entries if word in each] for each in spellings)
            return Sex(column, male, female, evidence=[f"{column} is the sex, and {label.full_name} spells it out."])
    return None


def _counts_differ(one: SourceColumn, other: SourceColumn) -> bool:
    return sorted(one.common.values()) != sorted(other.common.values())


def _is_split_in_two(column: SourceColumn) -> bool:
    return sum(rows >= 0.2 * column.filled for rows in column.common.values()) == 2
