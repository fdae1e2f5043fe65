"""Gives rows their ids as they are written: an earlier row's id where one matches, and otherwise a new one."""

from collections.abc import Collection, Sequence

from suture.core.cdm import PERSON_IDS, Table
from suture.core.errors import PipelineError, Problem
from suture.core.origins import HIDDEN, MAKER, ORIGIN, PARTS
from suture.core.plan import Change, Numbering, Write
from suture.core.schema import Column
from suture.core.sql import case, union_all
from suture.pipeline.ids.identity import FEATURES, IDS_COLUMNS, Identity, People
from suture.pipeline.ids.matching import likenesses, match
from suture.pipeline.ids.table import IdTable

NEW_PERSON = "suture_person"
_PERSON_COLUMNS = {PERSON_IDS: "target_subject"}


class IdRegister(IdTable):
    def write(self, write: Write, maker: int, *, is_plain: bool = False) -> int:
        """Writes rows that have the hidden columns. They get stable ids if they have none, or only a numbering.

        A table that `is_plain` must not get the hidden columns, as when a macro reads it. Its rows must have no ids.
        """
        table, sql = self._tables.get(write.table), self._sql
        has_id = table and any(column.name.lower() == table.key for column in write.columns)
        if not table or write.style == "upsert" or (has_id and not write.numbering):
            return self._engine.write(write)
        if not (key := self._key_column(table, table.name)):
            return self._engine.write(write)
        if write.style == "replace":
            self._engine.discard((), [table.name])
        target = self._engine.table("target", table.name)
        in_table = int(self._engine.fetch(f"SELECT max({sql.quote(key.name)}) FROM {target}")[0][0] or 0)
        with self._dropping_work():
            write = (write if has_id else self._numbered(write, key, in_table))._replace(style="append")
            self._learn_published(table)
            highest = max(in_table, self._highest_given(table))
            is_first = highest == in_table and not self._has_earlier(table)
            if is_first and not is_plain and not (write.numbering or Numbering()).person:
                return self._write_as_numbered(write, table, maker)
            return self._write_matched(write, table, key, highest, HIDDEN if is_plain else ())

    def _has_earlier(self, table: Table) -> bool:
        return bool(self._engine.fetch(f"SELECT 1 FROM {self._earlier(table)} e LIMIT 1"))

    def _earlier(self, table: Table) -> str:
        is_earlier = "FALSE" if table.name in self._state.first_numbered else f"table_name = '{table.name}'"
        return f"(SELECT * FROM {self._ids} WHERE {is_earlier})"

    def _highest_given(self, table: Table) -> int:
        found = self._engine.fetch(f"SELECT max(id) FROM {self._entries(table.name)} i")[0][0]
        return max(int(found or 0), self._state.highest_ids.get(table.name, 0))

    def _numbered(self, write: Write, key: Column, highest: int) -> Write:
        """Numbers rows that have no id, in the order of their source lines and then of their values."""
        sql, engine = self._sql, self._engine
        # A column of the user's could hide the engine's own name for a row's number.
        named = {c: c.name if c.name in HIDDEN else f"v{n}" for n, c in enumerate(write.columns)}
        values = ", ".join(f"{sql.quote(column.name)} AS {name}" for column, name in named.items())
        order = [sql.bytewise(name) if c.type == "text" else name for c, name in named.items() if name not in HIDDEN]
        order = [f"{value} NULLS LAST" for value in (case((f"{ORIGIN} > 0", ORIGIN)), *order)]
        typed = f"SELECT {values} FROM ({engine.typed(write.query, write.columns)}) t"
        rows = self._stage(sql.for_numbering(typed, order))
        # Inside a transaction, DuckDB's numbers do not start at 1.
        first = int(engine.fetch(f"SELECT min({sql.row_number}) FROM {rows}")[0][0] or 1)
        values = ", ".join(f"{name} AS {sql.quote(column.name)}" for column, name in named.items())
        query = f"SELECT {sql.row_number} - {first} + {highest + 1} AS {sql.quote(key.name)}, {values} FROM {rows}"
        return write._replace(query=sql.in_order(query), columns=[key, *write.columns])

    def _identity(self, table: Table, write: Write, rows: str) -> tuple[str, bool]:
        """Returns a query for the rows' identities, and whether they have source keys."""
        keys, person = self.source_keys, f"r.{NEW_PERSON}" if write.numbering and write.numbering.person else None
        join = None
        if keys:
            # Leaving out the keys of other source tables makes the join several times quicker.
            first, last = self._engine.fetch(f"SELECT min({ORIGIN}), max({ORIGIN}) FROM {rows} r")[0]
            near = f"(SELECT * FROM {keys} WHERE {ORIGIN} BETWEEN {int(first or 0)} AND {int(last or 0)})"
            join = f" LEFT JOIN {near} k ON k.{ORIGIN} = r.{ORIGIN}", "k.source_key"
        people = People(None, None, self._person_digests)
        if table.name != "person" and not people.staged_digests:
            people = self.people()
        return Identity(self._sql, table, write.columns, self._stage).query(rows, people, join, person), bool(keys)

    def _record(self, table: Table, identities: str, into: str) -> None:
        rows = f"SELECT '{table.name}' AS table_name, i.* FROM ({identities}) i"
        self._engine.write(Write(into, rows, IDS_COLUMNS, "append"))
        unknown = f"SELECT count(*) FROM ({identities}) i WHERE occasion IS NULL AND source_key IS NULL"
        if table.name == "person" and (persons := self._engine.fetch(unknown)[0][0]):
            what = f"{persons:,} persons have nothing by which the next run could know them, and so keep their ids"
            advice = "Fill person_source_value, or give their source table a `key:` under `sources:`."
            raise PipelineError(Problem(what, advice=advice))

    def _write_as_numbered(self, write: Write, table: Table, maker: int) -> int:
        """Writes rows of a table that has had no ids before, which saves keeping a copy of them."""
        count, is_new = self._engine.write(write), f"{MAKER} BETWEEN {maker * PARTS} AND {(maker + 1) * PARTS - 1}"
        rows = f"(SELECT * FROM {self._engine.table('target', table.name)} WHERE {is_new})"
        # Entries can go straight into the table of ids, which saves a copy. Opt-outs look there for earlier persons.
        into = self._given if table.name == "person" else self._name
        self._record(table, self._identity(table, write, rows)[0], into)
        if table.name not in ("person", *self._state.first_numbered):
            self._state.first_numbered.append(table.name)
        return count

    def _write_matched(self, write: Write, table: Table, key: Column, highest: int, left_out: Collection[str]) -> int:
        sql, numbering, number = self._sql, write.numbering or Numbering(), self._sql.quote(key.name)
        person = [Column(NEW_PERSON)] * bool(numbering.person)
        rows = f"({self._engine.typed(write.query, [*write.columns, *person])})"
        identities, has_keys = self._identity(table, write, rows)
        new = self._stage(identities)
        # An id that a row of the table has already, from an earlier step or a kept table, is not free.
        is_taken = f"SELECT 1 FROM {self._engine.table('target', table.name)} t WHERE t.{number} = e.id"
        free = f"(SELECT * FROM {self._earlier(table)} e WHERE NOT EXISTS ({is_taken}))"
        # A person is known by the source's id for them, and by a key only where that is missing.
        has_keys, by_person = has_keys and table.name != "person", "person_id" in table.columns
        ways = likenesses(has_keys=has_keys, by_concept=numbering.by_concept, by_person=by_person)
        found = match(self._engine, self._stage, new, free, ways, by_person=by_person)
        added = sql.numbered(f"SELECT n AS place FROM ({found.unmatched}) u", ["place"])
        others = self._stage(
            union_all([f"SELECT place AS n, n + {highest} AS id FROM ({added}) a", *filter(None, [found.changed])])
        )
        features = ", ".join(f"i.{name}" for name in FEATURES)
        self._record(table, f"SELECT o.id, {features} FROM {others} o JOIN {new} i ON i.id = o.n", self._given)
        ids = f"({found.unchanged} UNION ALL SELECT n, id FROM {others})"
        if numbering.person:
            ids = self._stage(f"SELECT * FROM {ids} i")
            self._new_persons = ids if self._engine.fetch(f"SELECT 1 FROM {ids} WHERE id <> n LIMIT 1") else None
        write = write._replace(columns=[column for column in write.columns if column.name not in left_out])
        values = (f"r.{sql.quote(column.name)}" for column in write.columns if column.name.lower() != table.key)
        query = f"SELECT i.id AS {number}, {', '.join(values)} FROM {rows} r JOIN {ids} i ON i.n = r.{number}"
        return self._engine.write(write._replace(query=sql.in_order(query, f"r.{number}")))

    def with_new_persons(self, write: Write) -> Write:
        """Changes the numbers that a step gave its new persons, in another table of that step, to their ids."""
        sql, name = self._sql, _PERSON_COLUMNS.get(write.table, "person_id")
        if not self._new_persons or write.table == "person" or name not in (column.name for column in write.columns):
            return write
        values = (f"q.{sql.quote(column.name)}" for column in write.columns if column.name != name)
        joined = f"({write.query}) q LEFT JOIN {self._new_persons} i ON i.n = {sql.cast(f'q.{name}', 'integer')}"
        person = f"coalesce(i.id, {sql.cast(f'q.{name}', 'integer')}) AS {name}"
        return write._replace(query=f"SELECT {person}, {', '.join(values)} FROM {joined}")

    def _learn_published(self, table: Table) -> None:
        """Takes the ids of a table's published rows, where a script or an earlier release of Suture gave them."""
        if table.name in self._state.first_numbered or self._has_earlier(table):
            return
        if rows := self.published_identities(table, self._store, self._stage):
            # An id that two rows had means neither.
            rows = f"SELECT *, count(*) OVER (PARTITION BY id) AS copies FROM ({rows}) i"
            rows = f"SELECT '{table.name}' AS table_name, i.* FROM ({rows}) i WHERE copies = 1 AND id IS NOT NULL"
            self._engine.write(Write(self._name, rows, IDS_COLUMNS, "append"))


def persons_first(changes: Sequence[Change]) -> Sequence[Change]:
    """Orders a step's changes so that the persons whom it numbers have their ids before its other rows need them."""
    if not any(isinstance(change, Write) and change.numbering and change.numbering.person for change in changes):
        return changes
    order = {"person": 0, PERSON_IDS: 1}
    return sorted(changes, key=lambda change: order.get(change.table, 2) if isinstance(change, Write) else 2)
