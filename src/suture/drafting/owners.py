"""Finds whose each table's rows are: by a column of persons' ids, or by a link to a table that has one."""

from dataclasses import dataclass

from suture.core.sql import union_all
from suture.drafting.choices import Choice, either
from suture.drafting.columns import SourceColumn, SourceTable
from suture.drafting.evidence import Evidence
from suture.drafting.links import Link, Links, from_table
from suture.drafting.periods import Period, find_period


@dataclass(eq=False)
class Owner(Choice):
    person: SourceColumn
    """The column of persons' ids. It is in the parent's table, if there is a parent."""
    parent: Link | None = None


class Owners:
    """The tables whose rows belong to persons, and the links among those tables."""

    def __init__(self, evidence: Evidence, links: Links, person: SourceColumn) -> None:
        self._evidence, self._links = evidence, links
        self._candidates = {table: _best(from_table(table, links.to(person))) for table in evidence.tables}
        self._candidates[person.table] = [Link(person, person, 1)]
        self.parents: dict[SourceTable, list[Link]] = {table: [] for table in evidence.tables}
        """Each table's links to the keys of other tables of the same person's rows, such as visits or orders."""
        self._confirmed: dict[SourceTable, Link] = {}
        for table in (table for table, candidates in self._candidates.items() if candidates):
            for key in (key for key in table.keys if key is not person):
                self._find_children(key)
        self.of = {table: owner for table in evidence.tables if (owner := self._direct(table, person))}
        self.periods: dict[SourceTable, Period] = {}
        for table in (table for table in evidence.tables if table is not person.table):
            if period := find_period(evidence, table, self._copies_of_the_birth(table, person)):
                self.periods[table] = period
        for table in evidence.tables:
            is_open = table not in self.of or self.of[table].questions
            if is_open and (owner := self._through_a_parent(table)) and not (table in self.of and owner.questions):
                assert owner.parent
                self.of[table], self.parents[table] = owner, [owner.parent]
        self.periods = {table: period for table, period in self.periods.items() if table in self.of}

    def _copies_of_the_birth(self, table: SourceTable, person: SourceColumn) -> list[SourceColumn]:
        """Returns a table's dates that repeat a date of the person, where that date varies by decades."""
        if table not in self.of:
            return []
        join = Link(self.of[table].person, person, 1).join

        def repeats(ours: SourceColumn, theirs: SourceColumn) -> bool:
            same, spread = (
                f"avg(CAST(c.{ours.moment} = k.{theirs.moment} AS INTEGER))",
                f"stddev(year(k.{theirs.moment}))",
            )
            return bool(self._evidence.row(f"SELECT {same} >= 0.95 AND {spread} >= 5 FROM {join}")[0])

        births = [column for column in person.table.dates if column.fill >= 0.8]
        return [column for column in table.dates if any(repeats(column, birth) for birth in births)]

    def _find_children(self, key: SourceColumn) -> None:
        """A link is real if its two rows name the same person, which unrelated numbers seldom do."""
        parent = key.table
        for link in filter(_may_be_to_a_parent, self._links.containing(key)):
            child = link.column.table
            pairs = [
                (own, theirs)
                for own in self._candidates[child]
                for theirs in self._candidates[parent]
                if own.column is not link.column and theirs.column is not key and own.column.distinct > 1
            ]
            for own, theirs in pairs:
                if (self._evidence.share(f"c.{own.column.cell} = k.{theirs.column.cell}", link.join) or 0) >= 0.9:
                    self._confirmed |= {child: own, parent: theirs}
                    self.parents[child].append(link)
                    break

    def _direct(self, table: SourceTable, person: SourceColumn) -> Owner | None:
        candidates = [self._confirmed[table]] if table in self._confirmed else self._candidates[table]
        if not candidates:
            return None
        link = candidates[0]
        if table is person.table:
            return Owner(person)
        owner = Owner(link.column, evidence=[f"{link.column} is the person: {link.in_words}."])
        advice = f"The step has {link.column}."
        if table in self._confirmed:
            return owner
        if len(candidates) > 1:
            owner.questions.append(f"Is the person in {either([c.column for c in candidates])} of {table}? {advice}")
        elif rivals := self._links.rivals(link):
            keys = either([each.key.full_name for each in (link, *rivals)])
            owner.questions.append(f"Does {link.column.full_name} refer to {keys}? The step takes it for the person.")
        elif link.may_be_chance and link.column.is_row_number and not link.is_named_alike:
            owner.questions.append(f"Is {link.column.full_name} the person's id, or only the number of its row?")
        return owner

    def _through_a_parent(self, table: SourceTable) -> Owner | None:
        direct = {parent: owner for parent, owner in self.of.items() if not owner.parent and not owner.questions}
        keys = [key for parent, owner in direct.items() for key in parent.keys if key is not owner.person]
        links = [link for key in keys for link in from_table(table, self._links.to(key)) if link.column.fill >= 0.5]
        agreement = {link: self._dates_agree(link) for link in links}
        proven = [link for link in links if agreement[link]]
        # In a table of a few rows, any column may be unique.
        links = [link for link in links if link.key.table.rows >= 10 or link.is_named_alike]
        if not (links := _best(proven or links)):
            return None
        link = links[0]
        why = f"{link.column} leads to the person, through {link.key.table}: {link.in_words}"
        owner = Owner(direct[link.key.table].person, link, evidence=[f"{why}{', and the dates agree' * bool(proven)}."])
        has_rivals = len(links) > 1 or self._links.rivals(link) or link.column.is_row_number
        if link.may_be_chance and not (proven or link.is_named_alike) and (has_rivals or agreement[link] is False):
            what = f"Does {link.column.full_name} refer to {link.key.full_name}?"
            owner.questions.append(f"{what} Its numbers may fit by chance.")
        return owner

    def _dates_agree(self, link: Link) -> bool | None:
        """Whether the rows start within a week of the period of the rows that they point at. None if it is unknown."""
        ours, theirs = (self.periods.get(column.table) for column in (link.column, link.key))
        if not (ours and theirs):
            return None
        start, end = f"k.{theirs.start.moment}", f"k.{(theirs.end or theirs.start).moment}"
        is_near = f"c.{ours.start.moment} BETWEEN {start} - INTERVAL 7 DAY AND {end} + INTERVAL 7 DAY"
        share = self._evidence.share(is_near, link.join)
        return None if share is None else share >= 0.7

    def numbered_parent(self, table: SourceTable) -> Link | None:
        """Finds a link to dated rows that are numbered within each person, as in "visit 2 of patient 17"."""
        ours, found = self.of[table].person, list[Link]()
        for parent in (each for each in self.periods if not (self.of[each].parent or self.of[table].parent)):
            theirs = self.of[parent].person
            for key in _numberings(parent, theirs):
                if self._evidence.count_distinct(theirs, key) == parent.rows and not theirs.is_key:
                    links = (Link(column, key, 1, Link(ours, theirs, 1)) for column in _numberings(table, ours))
                    found += filter(self._has_every_pair, links)
        return max(found, key=lambda link: link.has_the_same_name, default=None)

    def _has_every_pair(self, link: Link) -> bool:
        ours = ", ".join(part.column.cell for part in link.parts)
        theirs = ", ".join(part.key.cell for part in link.parts)
        is_found = f"coalesce(({ours}) IN (SELECT ({theirs}) FROM {link.key.table.whole}), FALSE)"
        return (self._evidence.share(is_found, link.column.table.sample) or 0) >= 0.98

    def question_of_key(self, link: Link) -> str | None:
        """A key may repeat in a few rows. If those are of different persons, a join could take the wrong one."""
        key, count = link.key, self._evidence.count_distinct
        if link.person or key.uniqueness == 1 or count(key, self.of[key.table].person) <= count(key):
            return None
        what = f"Some values of {key.full_name} belong to several persons. Which row does {link.column.full_name} mean?"
        return f"{what} Add what tells them apart to the join and to the table's `key`."

    def timeline(self, *, without: SourceTable | None = None) -> str:
        """A query for each `person`, with the `first_day` and `last_day` on which a row of theirs starts."""
        starts = [
            f"SELECT {self.of[table].person.cell} AS person, {period.start.moment} AS day FROM {table.sample}"
            for table, period in self.periods.items()
            if table is not without and not (self.of[table].parent or self.of[table].questions)
        ]
        days = union_all(starts or ["SELECT '' AS person, TIMESTAMP '2000-01-01' AS day WHERE FALSE"])
        ends = "min(day) AS first_day, max(day) AS last_day"
        return f"(SELECT person, {ends} FROM ({days}) d WHERE day IS NOT NULL GROUP BY person)"


def _numberings(table: SourceTable, person: SourceColumn) -> list[SourceColumn]:
    counters = [c for c in table.columns if c.whole == 1 and c.fill >= 0.98 and c.low in (0, 1) and c.distinct > 1]
    return [column for column in counters if column is not person and not column.is_key]


def groups_rows_of_one_person(evidence: Evidence, column: SourceColumn, person: SourceColumn) -> bool:
    """Whether its values repeat, and each is only one person's, as the id of a stay is in a row for each ward."""
    is_an_id = column.may_identify and column.whole == column.numeric and not column.wordy
    if not is_an_id or column.distinct < max(20, person.distinct + 1):
        return False
    # A large table's sample seldom has an id twice.
    values = evidence.count_distinct(column)
    return values < 0.9 * column.fill * column.table.rows and values >= 0.99 * evidence.count_distinct(column, person)


def _may_be_to_a_parent(link: Link) -> bool:
    """Rows may refer to only the first visits, so a link need not reach across its key. But few numbers are no ids."""
    if not link.may_be_chance or link.is_named_alike:
        return link.share >= 0.5
    has_many = link.column.distinct >= 10 or link.is_plausible
    return link.share >= 0.9 and has_many and (link.fit >= 0.8 or not link.column.is_row_number) and link.fit >= 0.1


def _best(links: list[Link]) -> list[Link]:
    """Of a table's columns that may be the same link, keeps those for which the evidence is as good as any."""
    links = [link for link in links if not link.may_be_chance] or links
    links = [link for link in links if link.is_named_alike] or links
    links = [link for link in links if not link.column.is_row_number] or links
    most = max((link.column.fill * link.share for link in links), default=0)
    links = [link for link in links if link.column.fill * link.share >= 0.8 * most]
    return sorted(links, key=lambda link: -link.fit if link.may_be_chance else -link.share)
