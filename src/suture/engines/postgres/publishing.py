"""Puts a draft's tables in a schema. The caller holds the one transaction.

A table that is there already stays, and its rows are deleted. That keeps views and grants, blocks no reader, and
lets one with an older snapshot see the older rows, where TRUNCATE or a new table would show it none.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from suture.cdm.indexes import indexed_columns
from suture.cdm.model import Table
from suture.engines.postgres import catalog
from suture.engines.postgres.catalog import Stored
from suture.engines.postgres.fitting import Fitting
from suture.engines.postgres.session import Session
from suture.engines.warehouse import Warehouse
from suture.errors import OutputError, Problem
from suture.schema import Column
from suture.sql.postgres import PostgresDialect, exact

_SQL = PostgresDialect()
_LONGEST_NAME = 63
_FOREIGN_KEYS = """
    SELECT conrelid::regclass::text, conname, pg_get_constraintdef(oid) FROM pg_constraint
    WHERE contype = 'f' AND conparentid = 0 AND confrelid = ANY($1::text[]::regclass[])"""
_INDEXES = """
    SELECT indisprimary, indisunique, substring(pg_get_indexdef(indexrelid) FROM ' USING .*')
    FROM pg_index WHERE indrelid = to_regclass($1) ORDER BY indexrelid"""


class Outgoing:
    """One table of the draft. Making one changes nothing."""

    def __init__(
        self, session: Session, warehouse: Warehouse, name: str, table: str, model: Table | None, *, is_ours: bool
    ) -> None:
        self._session, self._warehouse, self._name, self.table, self._model = session, warehouse, name, table, model
        self._is_ours, self._draft = is_ours, warehouse.table("target", name)
        self._columns = warehouse.columns("target", name) or ()
        self._before = {stored.column.name.lower(): stored for stored in catalog.columns_of(session, table)}
        self._is_near = isinstance(warehouse.dialect, PostgresDialect)
        """Whether the draft is in this same database."""
        self._key = model.key if model and model.key in [c.name.lower() for c in self._columns] else None
        self._after = self._wanted() if is_ours else self._wanted() | self._before

    def _wanted(self) -> dict[str, Stored]:
        near = catalog.columns_of(self._session, self._draft) if self._is_near else ()
        exactly = {s.column.name: s for s in near if "." not in s.declared}
        wanted = {}
        for column in self._columns:
            name, plain = column.name.lower(), column._replace(length=None) if column.type == "text" else column
            made = exactly.get(name) or Stored(plain, "", _SQL.column_type(plain))
            column = made.column._replace(name=name, required=name == self._key)
            old = self._before.get(name)
            is_alike = old and self._session.value("SELECT $1::regtype = $2::regtype", old.declared, made.declared)
            same = is_alike and old and (old.column.length, old.column.scale) == (column.length, column.scale)
            wanted[name] = old if old and same else Stored(column, made.base, made.declared)
        return wanted

    def problems(self) -> Iterator[Problem]:
        for name in (name for name in (self._name, *self._after) if len(name.encode()) > _LONGEST_NAME):
            what = f"the name '{name}' is longer than the {_LONGEST_NAME} bytes that PostgreSQL keeps"
            yield Problem(what, f"target.{self._name}", advice="Shorten it.")
        self._fitting = Fitting(self._warehouse, self._name, self._columns, self._after)
        new_key = [[self._key]] if self._key else []
        yield from self._fitting.problems(catalog.unique_keys(self._session, self.table) if self._before else new_key)

    def lacking(self) -> list[str]:
        """The columns with values that the server's table does not have."""
        return [c.name for c in self._fitting.sent if self._before and c.name.lower() not in self._before]

    def prepare(self, *, may_grow: bool) -> None:
        if not self._before:
            definitions = ", ".join(f"{stored.name} {stored.declared}" for stored in self._after.values())
            self._session.run(f"CREATE TABLE {self.table} ({definitions})")
            return
        self._session.run(f"DELETE FROM {self.table}")
        # Altering a column's type would rewrite the table, and older snapshots would find it empty.
        changes = [f"DROP {old.name}" for name, old in self._before.items() if self._after.get(name) != old]
        changes += [f"ADD {s.name} {s.declared}" for name, s in self._after.items() if self._before.get(name) != s]
        if changes and may_grow:
            self._session.run(f"ALTER TABLE {self.table} {', '.join(changes)}")

    def fill(self) -> None:
        sent = self._fitting.sent or self._columns[:1]
        into = f"{self.table} ({', '.join(self._after[column.name.lower()].name for column in sent)})"
        query = f"SELECT {', '.join(map(self._value, sent))} FROM {self._draft}"
        if self._fitting.rows and self._is_near:
            self._session.run(f"INSERT INTO {into} OVERRIDING SYSTEM VALUE {query}")
        elif self._fitting.rows:
            self._session.copy_in(into, self._warehouse.batches(query), "" if self._before else ", FREEZE")
        if not self._before:
            self._index()
        if self._fitting.rows:
            self._session.run(f"ANALYZE {self.table} ({', '.join(self._after[c.name.lower()].name for c in sent)})")

    def _value(self, column: Column) -> str:
        sql, room = self._warehouse.dialect, self._after[column.name.lower()]
        value = sql.quote(column.name)
        if self._is_near:
            # Cast directly, a float would keep only 15 digits.
            return f"CAST({sql.cast(value, 'text') if room.base == 'numeric' else value} AS {room.declared})"
        kind = column._replace(type="integer") if room.column.type == "integer" and column.type == "decimal" else column
        return f"CAST({value} AS {sql.column_type(kind)})"

    def _index(self) -> None:
        key = f" USING btree ({self._key})"
        names = indexed_columns(self._model) if self._model else ()
        indexes = {f" USING btree ({name})": False for name in names if name in self._after}
        if self._key:
            self._session.run(f"ALTER TABLE {self.table} ADD PRIMARY KEY ({exact(self._key)})")
        for is_primary, is_unique, how in self._session.fetch(_INDEXES, self._draft) if self._is_near else ():
            if is_primary and not self._key:
                self._session.run(f"ALTER TABLE {self.table} ADD PRIMARY KEY {how.removeprefix(' USING btree ')}")
            elif how != key:
                indexes[how] = is_unique
        for how, is_unique in indexes.items():
            self._session.run(f"CREATE {'UNIQUE ' * is_unique}INDEX ON {self.table}{how}")


def publish_tables(session: Session, tables: Mapping[str, Outgoing], fixed: Collection[str]) -> None:
    """`fixed` names the site's own tables, which keep their definition."""
    problems = [problem for outgoing in tables.values() for problem in outgoing.problems()]
    problems += [
        Problem(f"the site's table has no column '{column}'", f"target.{name}", advice="Add it, or leave it out.")
        for name in fixed
        if name in tables
        for column in tables[name].lacking()
    ]
    if problems:
        raise OutputError(*problems)
    with _without_foreign_keys(session, [outgoing.table for outgoing in tables.values()]):
        for name, outgoing in tables.items():
            outgoing.prepare(may_grow=name not in fixed)
            outgoing.fill()


@contextmanager
def _without_foreign_keys(session: Session, tables: Sequence[str]) -> Iterator[None]:
    """Puts the keys back, checked, once every table is full. Meanwhile no deletion can cascade to another table."""
    keys = session.fetch(_FOREIGN_KEYS, [table for table in tables if session.value("SELECT to_regclass($1)", table)])
    for table, name, _ in keys:
        session.run(f"ALTER TABLE {table} DROP CONSTRAINT {exact(name)}")
    yield
    for table, name, definition in keys:
        session.run(f"ALTER TABLE {table} ADD CONSTRAINT {exact(name)} {definition}")
