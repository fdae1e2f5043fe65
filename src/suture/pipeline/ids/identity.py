"""Writes the SQL for what a CDM row is known by: digests of its person, start and code, and never the cells."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from suture.core.cdm import Table
from suture.core.schema import Column
from suture.core.sql import Dialect, coalesce

FEATURES = ("occasion", "code", "concept", "content", "source_key")
"""`occasion` is the person and the start. `content` is a short hash of the other values, which tells repeats apart.

A person has no `concept`. In its place is the `loose_digest` of their id, by which a list of opt-outs can find them.
"""
IDS_COLUMNS = (Column("table_name"), *(Column(name, "integer") for name in ("id", *FEATURES)))
_WITH_OWN_SOURCE_IDS = ("visit_occurrence", "visit_detail")
"""The large tables whose source value is usually each row's own id, and not a code."""
_START_BITS = 40
_CONTENT_MASK, _CODE_MASK = 2**15 - 1, 2**31 - 1


def person_tag(occasion: str) -> str:
    """Returns SQL for the part of an occasion that depends on the person alone."""
    return f"({occasion} >> {_START_BITS})"


def source_value(table: Table) -> str | None:
    """Names the column that has the source's own code or id for a row."""
    names = f"{table.name}_source_value", (table.main_concept or "").replace("_concept_id", "_source_value")
    return next((name for name in names if name in table.columns), None)


def as_text(sql: Dialect, value: str) -> str:
    return f"nullif(trim({sql.cast(value, 'text')}), '')"


def loose_digest(sql: Dialect, written: str) -> str:
    """Returns SQL for a digest of a person's id that ignores its letter case, spaces and leading zeros."""
    return sql.digest(f"TRIM(LEADING '0' FROM replace(lower({written}), ' ', ''))")


class People(NamedTuple):
    """The tables that say who each `person_id` is in the source."""

    person: str | None
    person_ids: str | None
    staged_digests: str | None = None
    """A work table of `digests`, if there is one already."""

    def digests(self, sql: Dialect) -> str | None:
        """Returns a query for each `person_id` with the `digest` of its id in the source."""
        known = self.written(sql)
        return known and f"SELECT person_id, {sql.digest('written')} AS digest FROM ({known}) p"

    def written(self, sql: Dialect) -> str | None:
        """Returns a query for each `person_id` with its id in the source as `written`."""
        if not self.person:
            return None
        given = f"(SELECT target_subject, min(source_subject) AS subject FROM {self.person_ids} GROUP BY 1) g"
        joined = f" LEFT JOIN {given} ON g.target_subject = p.person_id" if self.person_ids else ""
        written = coalesce([self.person_ids and "g.subject", as_text(sql, "p.person_source_value")])
        return f"SELECT p.person_id, min({written}) AS written FROM {self.person} p{joined} GROUP BY p.person_id"


class Identity:
    """The identity of the rows of one relation, which has some of a CDM table's columns."""

    def __init__(self, sql: Dialect, table: Table, columns: Sequence[Column], stage: Callable[[str], str]) -> None:
        """`stage` makes a work table of a query, and returns its name."""
        self._sql, self._table, self._stage = sql, table, stage
        self._columns = {column.name.lower(): column for column in columns if column.name.lower() in table.columns}

    def _value(self, name: str | None) -> str | None:
        return f"r.{self._sql.quote(self._columns[name].name)}" if name in self._columns else None

    def query(self, rows: str, people: People, source_key: tuple[str, str] | None, person: str | None = None) -> str:
        """Returns a query for the `id` and the FEATURES of each of the rows.

        `source_key` is a join to the rows `r`, and the SQL for the digest that it gives. `person` is SQL for a new
        person's id in the source, where that is not `person_source_value`.
        """
        sql, table, joins = self._sql, self._table, source_key[0] if source_key else ""
        code, who, concept, spelling = "0", None, "0", None
        if written := self._value(source_value(table)):
            written = as_text(sql, written)
        if table.name == "person":
            known = people.written(sql) if people.person_ids and not person else None
            joins += f" LEFT JOIN ({known}) p ON p.person_id = {self._value('person_id')}" if known else ""
            known_by = (person and as_text(sql, person)) or ("p.written" if known else written) or sql.null("text")
            who = coalesce([sql.digest(known_by), source_key and source_key[1]])
            spelling = f"coalesce({loose_digest(sql, known_by)}, 0)"
        elif written and table.name in _WITH_OWN_SOURCE_IDS:
            code = who = sql.digest(written)
        elif written:
            # There are far fewer codes than rows, and a digest takes much longer than a join.
            distinct = f"SELECT DISTINCT {self._value(source_value(table))} AS cell FROM {rows} r"
            codes = self._stage(f"SELECT cell, {sql.digest(as_text(sql, 'cell'))} AS digest FROM ({distinct}) c")
            joins += f" LEFT JOIN {codes} c ON c.cell = {self._value(source_value(table))}"
            code, who = "c.digest", "c.digest"
        if table.name != "person":
            concept = self._integer(table.main_concept)
        if table.name != "person" and (person_id := self._value("person_id")):
            who = sql.digest(f"'#' || {sql.cast(person_id, 'text')}")
            if persons := people.staged_digests or ((digests := people.digests(sql)) and self._stage(digests)):
                joins += f" LEFT JOIN {persons} p ON p.person_id = {person_id}"
                who = f"coalesce(p.digest, {who})"
            who = self._with_start(who)
        elif table.name != "person":
            who = coalesce([who, sql.digest(self._all_values())])
        values = {
            "id": self._value(table.key) or sql.null("integer"),
            "occasion": who,
            # A row that has no code, such as an era, is known by its concept.
            "code": f"(coalesce({code}, {concept}) & {_CODE_MASK})" if written else concept,
            "concept": spelling or concept,
            "content": f"({sql.hash(self._content())} & {_CONTENT_MASK})",
            "source_key": source_key[1] if source_key else sql.null("integer"),
        }
        return f"SELECT {', '.join(f'{value} AS {name}' for name, value in values.items())} FROM {rows} r{joins}"

    def _integer(self, name: str | None) -> str:
        is_integer = name in self._columns and self._columns[name].type == "integer"
        return f"coalesce({self._value(name)}, 0)" if is_integer else "0"

    def _with_start(self, who: str) -> str:
        """Adds the start's seconds to the low bits of a person's digest. That takes a tiny share of a digest's time."""
        start = self._table.start_date
        # A person's period begins earlier when an older event is delivered, and is still the same period.
        names = (f"{start}time", start) if start and self._table.name != "observation_period" else ()
        dated = [name for name in names if name in self._columns and self._columns[name].type in ("date", "datetime")]
        if not dated:
            return who
        moment = coalesce(self._sql.cast(str(self._value(name)), "datetime") for name in dated)
        low = 2**_START_BITS - 1
        return f"(({who} & {~low}) | (({who} + coalesce({self._sql.seconds(moment)}, 0)) & {low}))"

    def _content(self) -> list[str]:
        """Lists the values that say more about a row, leaving out concepts and the ids of other rows."""
        sql, values = self._sql, ["0"]
        for name, column in self._table.columns.items():
            if not name.endswith("_id"):
                is_usable = name in self._columns and self._columns[name].type == column.type
                values.append(sql.cast(str(self._value(name)) if is_usable else "NULL", column.type))
        return values

    def _all_values(self) -> str:
        sql, names = self._sql, (name for name in self._table.columns if name in self._columns)
        pieces = [
            f"'{name}=' || {sql.cast(str(self._value(name)), 'text')}" for name in names if name != self._table.key
        ]
        return sql.concat(["''", *pieces])
