"""Finds the columns whose values are another table's ids.

Serial numbers are the hard case: where patients are numbered from 1, every column of small integers is among their
ids. A real link then has to reach across the whole range of the ids, and to fit no other table's ids better.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from suture.core.sql import union_all
from suture.drafting.choices import percent
from suture.drafting.columns import SourceColumn, SourceTable
from suture.drafting.evidence import Evidence
from suture.drafting.hints import plain_words

_BETTER_FIT = 0.1
_ID_WORD = re.compile("^(id|fk|pk|row)|(id|no|nr|num|number|nummer|key|code)$")


class Link(NamedTuple):
    column: SourceColumn
    key: SourceColumn
    share: float
    """The share of the column's filled cells that are among the key's values."""
    person: "Link | None" = None
    """The two tables' columns of persons, if the key tells apart only the rows of one person."""

    @property
    def parts(self) -> "list[Link]":
        """The pairs of columns that a join compares."""
        return [self.person, self] if self.person else [self]

    @property
    def has_the_same_name(self) -> bool:
        return plain_words(self.column.name) == plain_words(self.key.name)

    @property
    def may_be_chance(self) -> bool:
        """Whether the key is a series of integers, in which unrelated numbers are found too."""
        return self.key.whole == 1 and self.key.high - self.key.low < 5 * self.key.table.rows

    @property
    def fit(self) -> float:
        """How much of the range of a serial key the column reaches across."""
        column, key = self.column, self.key
        return (min(column.high, key.high) - max(column.low, key.low) + 1) / (key.high - key.low + 1)

    @property
    def is_named_alike(self) -> bool:
        """As `patient_id` is like `patients.patient_id`, and as it and `PatNr` are like `patients.id`."""
        name, key, table = (plain_words(each.name).replace(" ", "") for each in (self.column, self.key, self.key.table))
        stem = _ID_WORD.sub("", name)
        return len(stem) >= 3 and (stem == _ID_WORD.sub("", key) or table.startswith(stem))

    @property
    def is_plausible(self) -> bool:
        if not self.may_be_chance:
            return self.share >= 0.5 and (self.column.distinct > 2 or self.column.length > 3 or self.is_named_alike)
        expected = (self.column.distinct - 1) / (self.column.distinct + 1)
        reaches_across = self.column.distinct > 1 and self.fit >= 0.8 * expected
        return self.share >= 0.9 and (reaches_across or self.key.low > 1000 or self.is_named_alike)

    @property
    def join(self) -> str:
        """The sample of the column's table as `c`, joined to that of the key's as `k`."""
        column, key = self.column, self.key
        return f"{column.table.sample} c JOIN {key.table.sample} k ON k.{key.cell} = c.{column.cell}"

    @property
    def in_words(self) -> str:
        return f"{percent(self.share)} of its values are in {self.key.full_name}"


class Links:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence = evidence
        self._columns = [column for table in evidence.tables for column in table.columns if column.may_identify]
        numbers, values = {column: n for n, column in enumerate(self._columns)}, []
        for table in evidence.tables:
            if own := [column for column in table.columns if column.may_identify]:
                cells = {"col": [str(numbers[column]) for column in own], "cell": [column.cell for column in own]}
                values.append(evidence.sql.spread(table.sample, {}, cells))
        spread = union_all(values or ["SELECT 0 AS col, '' AS cell WHERE FALSE"])
        counted = f"SELECT col, cell, count(*) AS cells FROM ({spread}) s WHERE cell IS NOT NULL GROUP BY col, cell"
        self._values = evidence.stage("ids", counted)
        self.containing, self.to = cache(self._containing), cache(self._to)
        self._plausible: dict[SourceColumn, list[Link]] = defaultdict(list)
        for key in (key for table in evidence.tables for key in table.keys):
            for link in (link for link in self.containing(key) if link.is_plausible):
                self._plausible[link.column].append(link)

    def _containing(self, key: SourceColumn) -> list[Link]:
        """Returns the columns of other tables that have many of their values in `key`, by chance or not."""
        found = self._evidence.fetch(f"""
            SELECT col, count(*), sum(cells) FROM {self._values}
            WHERE cell IN (SELECT {key.cell} FROM {key.table.whole}) GROUP BY col ORDER BY col""")
        counts = ((self._columns[n], values, cells) for n, values, cells in found)
        return [
            Link(column, key, cells / column.filled)
            for column, values, cells in counts
            if column.table is not key.table and values >= 0.3 * column.distinct
        ]

    def _to(self, key: SourceColumn) -> list[Link]:
        """Returns the plausible links to a key, without the columns that fit another key better."""
        plausible = (link for link in self.containing(key) if link.is_plausible)
        return [link for link in plausible if all(other.fit < link.fit + _BETTER_FIT for other in self.rivals(link))]

    def rivals(self, link: Link) -> list[Link]:
        """Returns the column's links to other serial keys that its values fit about as well, or better."""
        if not link.may_be_chance or link.is_named_alike:
            return []
        others = (other for other in self._plausible[link.column] if not have_same_values(other.key, link.key))
        return [other for other in others if other.fit > link.fit - _BETTER_FIT and other.share >= link.share]


def have_same_values(one: SourceColumn, other: SourceColumn) -> bool:
    """Whether two keys seem to identify the same things, as those of patients and of their addresses do."""
    return (one.low, one.high, one.table.rows) == (other.low, other.high, other.table.rows)


def from_table(table: SourceTable, links: Iterable[Link]) -> list[Link]:
    return [link for link in links if link.column.table is table]
