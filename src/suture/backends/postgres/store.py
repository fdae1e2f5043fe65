"""A schema in PostgreSQL. As a target, it is written in one transaction, by the connection that holds its lock."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

import pyarrow as pa

from suture.backends.engine import Engine
from suture.backends.postgres import catalog
from suture.backends.postgres.dialect import exact
from suture.backends.postgres.packing import publish_packed
from suture.backends.postgres.publishing import IdleTables, TablePublisher, TableWantedError, hazards, publish_tables
from suture.backends.postgres.schemas import StagingSchemas
from suture.backends.postgres.session import PostgresConnection, schema_of
from suture.backends.store import (
    DatabaseTarget,
    HasChanged,
    InitialTables,
    Publication,
    Published,
    Store,
    matching_name,
)
from suture.core.errors import EngineError, InputError, OutputError, Problem, listed
from suture.core.origins import has_source_lines, is_tracking_table
from suture.core.schema import Column, ReadOptions, Source
from suture.core.urls import Address
from suture.readers.table import TypedTable

_MAY_CREATE = """
    SELECT coalesce((SELECT has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = $1),
        has_database_privilege(current_database(), 'CREATE')) OR to_regclass($2) IS NOT NULL"""
_SHARES_OUR_LOCK = """
    SELECT 1 FROM pg_locks ours JOIN pg_locks theirs USING (locktype, database, classid, objid, objsubid, granted)
    WHERE locktype = 'advisory' AND ours.pid = pg_backend_pid() AND theirs.pid = $1::int"""


class PostgresSchema(DatabaseTarget):
    engine_name = "postgres"

    def __init__(self, url: str, *, is_target: bool) -> None:
        self.location, self.address, self._is_target = url, Address.parse(url), is_target
        self._schema = schema_of(self.address)
        self._locked_session: PostgresConnection | None = None
        self._snapshot: str | None = None
        self._fingerprints: dict[str, str] = {}
        self._seen: dict[str, str] = {}
        """The fingerprints of the tables to be written, as `version_for` last saw them."""

    def __reduce__(self) -> tuple[object, ...]:
        state = {"_seen": self._seen, "_snapshot": self._snapshot}
        return partial(PostgresSchema, is_target=self._is_target), (self.location,), state

    def _contents_seen(self) -> object:
        """Includes the server for a target, whose lock is in one server. A source may be any of several replicas."""
        return self.tables(), self._is_target and self.identity()

    @contextmanager
    def _session(self) -> Iterator[PostgresConnection]:
        if self._locked_session:
            yield self._locked_session
            return
        with catalog.snapshot_reader(self.address, self._snapshot) as session:
            if not self._is_target and not catalog.has_schema(session, self._schema):
                what = f"there is no schema '{self._schema}'"
                raise InputError(Problem(what, self.label, advice="Add ?schema=NAME."))
            yield session

    @contextmanager
    def snapshot(self, in_place: Store | None = None) -> Iterator[None]:
        is_in_place = isinstance(in_place, PostgresSchema) and in_place._database() == self._database()
        with nullcontext() if is_in_place else catalog.exported_snapshot(self.address) as self._snapshot:
            try:
                yield
            finally:
                self._snapshot = None

    def _database(self) -> str:
        with self._session() as session:
            return catalog.database_of(session)

    def watch(self, table: str) -> HasChanged:
        with self._session() as session:
            objects = self._objects(session)
            name = matching_name(table, objects)
            if name is None:
                return lambda: False
            if self._snapshot:
                return catalog.watch_storage(session, objects[name][0])
        before = self.fingerprint(name)
        return lambda: (
            self._fingerprint([name]).get(name) != before and not catalog.is_volatile(self.address, *objects[name])
        )

    def _objects(self, session: PostgresConnection) -> dict[str, tuple[str, str]]:
        objects = catalog.objects_in(session, self._schema)
        return {name: (table, kind) for name, (table, kind) in objects.items() if kind != "sequence"}

    def _existing(self, session: PostgresConnection, tables: Collection[str]) -> dict[str, str]:
        """Returns the SQL name of each of these tables that exists."""
        return {name: table for name, (table, _) in self._objects(session).items() if name in tables}

    def identity(self) -> str:
        return f"{self._database()} {self._schema}"

    def dataset(self, table: str) -> tuple[str, str]:
        # The URL may leave these to the defaults, to variables or to a service file.
        with self._session() as session:
            server = session.connection.info
            host = "localhost" if server.host.startswith(("/", "@")) else server.host.lower()
            host = f"[{host}]" if ":" in host else host
            return f"postgres://{host}:{server.port}", f"{server.dbname}.{self._schema}.{table}"

    def tables(self) -> Sequence[str]:
        with self._session() as session:
            return sorted(name for name in self._objects(session) if not is_tracking_table(name))

    def open(self, table: str, options: ReadOptions, wanted: Collection[str] = ()) -> Source | None:
        with self._session() as session:
            objects = self._objects(session)
            name = matching_name(table, objects)
            if name is None:
                return None
            path, origin = objects[name][0], f"{self._schema}.{name}"
            return catalog.PostgresTable(session, path, self._read, origin, options, is_target=self._is_target)

    def _read(self, query: str, schema: pa.Schema, origin: str) -> Iterator[pa.RecordBatch]:
        with catalog.snapshot_reader(self.address, self._snapshot) as session:
            session.allow_memory("work_mem", 64)
            yield from session.batches(query, schema, origin)

    def is_empty(self, table: str) -> bool:
        with self._session() as session:
            name, kind = self._objects(session).get(table, ("", ""))
            return kind == "table" and not session.fetch(f"SELECT 1 FROM {name} LIMIT 1")

    def row_counts(self, tables: Collection[str]) -> dict[str, int]:
        with self._session() as session:
            found = self._existing(session, tables)
            if not self._is_target:
                # A source may have thousands of tables that this user is not allowed to read.
                query = (
                    "SELECT name FROM unnest(CAST($1 AS text[])) name WHERE has_any_column_privilege(name, 'SELECT')"
                )
                allowed = {table for (table,) in session.fetch(query, list(found.values()))}
                found = {name: table for name, table in found.items() if table in allowed}
            return {name: session.value(f"SELECT count(*) FROM {table}") for name, table in found.items()}

    def checksums(self, tables: Collection[str]) -> dict[str, str]:
        with self._session() as session:
            found = {n: table for n, (table, kind) in self._objects(session).items() if n in tables and kind == "table"}
            return {name: catalog.checksum_of(session, table) for name, table in found.items()}

    def column_names(self, tables: Collection[str]) -> dict[str, list[str]]:
        with self._session() as session:
            found = {name: catalog.columns_of(session, path) for name, path in self._existing(session, tables).items()}
        return {name: [stored.column.name.lower() for stored in columns] for name, columns in found.items()}

    def _columns(self, table: str) -> tuple[str, Sequence[catalog.ServerColumn]]:
        """Returns a table's SQL name and its columns. A table that does not exist has none."""
        with self._session() as session:
            path = self._existing(session, [table]).get(table, "")
            return path, catalog.columns_of(session, path) if path else ()

    def query_in_place(self, engine: Engine, table: str) -> tuple[str, Sequence[Column]] | None:
        if not engine.capabilities.runs_in_target:
            return None
        path, columns = self._columns(table)
        # The engine spells every name in lower case.
        values = ", ".join(f"{stored.name} AS {engine.dialect.quote(stored.column.name)}" for stored in columns)
        return (f"(SELECT {values} FROM {path})", [stored.column for stored in columns]) if columns else None

    def supplies_values(self, table: str, column: str, *, all_rows: bool) -> bool:
        """A default applies to a column that has no value at all. A serial number is also given to single rows."""
        stored = next((each for each in self._columns(table)[1] if each.column.name.lower() == column), None)
        if stored is None:
            return False
        is_serial = stored.has_default and stored.column.required and not stored.constant_default
        return stored.is_generated or is_serial or (stored.has_default and all_rows)

    def unlimited_numbers(self, tables: Collection[str]) -> dict[str, list[str]]:
        with self._session() as session:
            return {
                name: [s.column.name.lower() for s in catalog.columns_of(session, table) if s.is_unlimited]
                for name, table in self._existing(session, tables).items()
            }

    def fingerprint(self, table: str) -> str:
        if table not in self._fingerprints:
            self._fingerprints[table] = " ".join(self._fingerprint([table]).values())
        return self._fingerprints[table]

    def _fingerprint(self, tables: Collection[str]) -> dict[str, str]:
        with self._session() as session:
            objects = self._objects(session)
            names = sorted(objects.keys() & set(tables))
            return {name: catalog.fingerprint_of(session, *objects[name]) for name in names}

    def version(self) -> str:
        return self.published().state or ""

    def version_for(self, written: Collection[str]) -> str:
        self._seen = self._fingerprint(written)
        return self.version() + " ".join(self._seen.values())

    def check_names(self, tables: Collection[str]) -> None:
        with self._session() as session:
            if problems := list(hazards(session, self._existing(session, tables))):
                raise OutputError(*problems)

    @contextmanager
    def lock(self) -> Iterator[None]:
        with PostgresConnection(self.address) as session:
            if not session.value("SELECT pg_try_advisory_lock(hashtextextended($1, 0))", f"suture {self._schema}"):
                raise OutputError(self._busy())
            if not session.value(_MAY_CREATE, self._schema, exact(self._schema, catalog.STATE_TABLE)):
                what = f"this login cannot create tables in the schema '{self._schema}'"
                raise OutputError(Problem(what, self.label, advice="Make the login the schema's owner."))
            with self._keeping_lock(session):
                yield

    @contextmanager
    def _keeping_lock(self, session: PostgresConnection) -> Iterator[None]:
        self._locked_session = session
        try:
            yield
        finally:
            self._locked_session = None
            # Closing frees the lock too, but possibly only after the next run has asked for it.
            with suppress(EngineError):
                session.run("SELECT pg_advisory_unlock_all()")

    def share_lock(self) -> str:
        """Turns the lock into a shared one. That still keeps out other runs, which ask for an exclusive lock."""
        assert self._locked_session
        for function in ("pg_advisory_lock_shared", "pg_advisory_unlock"):
            self._locked_session.run(f"SELECT {function}(hashtextextended($1, 0))", f"suture {self._schema}")
        return str(self._locked_session.value("SELECT pg_backend_pid()"))

    @contextmanager
    def joining_lock(self, ticket: str) -> Iterator[None]:
        with PostgresConnection(self.address) as session, self._keeping_lock(session):
            session.run("SELECT pg_try_advisory_lock_shared(hashtextextended($1, 0))", f"suture {self._schema}")
            if not session.value(_SHARES_OUR_LOCK, ticket):
                raise OutputError(self._lock_lost())
            # Two attempts at one task take turns, and the second writes the same rows.
            session.run("SELECT pg_advisory_lock(hashtextextended($1, 1))", f"suture {self._schema}")
            yield

    def published(self) -> Published:
        with self._session() as session:
            return Published(sorted(self._objects(session)), catalog.read_state(session, self._schema))

    def views(self) -> set[str]:
        with self._session() as session:
            return {name for name, (_, kind) in self._objects(session).items() if kind != "table"}

    def begin_staging(self, work: Path, initial: InitialTables) -> None:
        """Drops this run's earlier staging schemas, so that a run that starts again does not add to them."""
        with self._session() as session:
            if (schemas := StagingSchemas(session, self._schema)).belongs_to(work.name):
                schemas.drop()

    def fill_staging(self, engine: Engine, initial: InitialTables) -> None:
        """Creates the staging tables, with their constant defaults."""
        super().fill_staging(engine, initial._replace(emptied=()))
        for name in initial.emptied:
            if isinstance(shape := self.open_for(engine.workers, name, ReadOptions(max_rows=0)), TypedTable):
                engine.copy_in("target", name, shape, rows=False)
        with self._session() as session:
            for name, table in self._existing(session, [*initial.whole, *initial.emptied]).items():
                for column, text in catalog.constant_defaults(session, table):
                    engine.set_default(name, column.name, text)

    def publish(self, engine: Engine, work: Path, publication: Publication) -> None:
        assert self._locked_session
        self._locked_session.allow_memory("maintenance_work_mem", 256)
        self._locked_session.allow_memory("work_mem", 64)
        try:
            self._publish(self._locked_session, engine, publication, may_lock=True)
        except TableWantedError:
            self._publish(self._locked_session, engine, publication, may_lock=False)
        engine.close()
        # The result is published. If this fails, the next run clears what is left.
        with suppress(EngineError):
            self.discard_staging()

    def _publish(
        self, session: PostgresConnection, engine: Engine, publication: Publication, *, may_lock: bool
    ) -> None:
        schema, kinds = self._schema, engine.objects("target")
        with session.transaction(), IdleTables(session, may_lock=may_lock) as idle:
            if not catalog.has_schema(session, schema):
                session.run(f"CREATE SCHEMA {exact(schema)}")
            present = self._objects(session)
            names = [name for name in publication.tables if kinds.get(name) in ("table", "view")]
            names = [name for name in names if name not in present or name not in publication.unwritten]
            for name in filter(has_source_lines, names):
                publish_packed(session, engine, schema, name)
            names = [name for name in names if not has_source_lines(name)]
            if views := [name for name in names if name in present and present[name][1] != "table"]:
                raise OutputError(Problem(f"only tables can be written, and not {listed(views)}", self.label))
            self.check_names(names)
            site_tables = {name: present[name][0] for name in names if name in present and name not in publication.made}
            self._lock_out_writers(session, site_tables)
            paths = {name: present[name][0] if name in present else exact(schema, name) for name in names}
            tables = [TablePublisher(session, engine, name, paths[name], publication) for name in names]
            publish_tables(session, tables, idle)
            if dropped := [present[name][0] for name in publication.dropped if name in present]:
                session.run(f"DROP TABLE {', '.join(dropped)}")
            catalog.write_state(session, schema, publication.state_with(self.checksums(publication.rebuilt)))

    def _lock_out_writers(self, session: PostgresConnection, tables: Mapping[str, str]) -> None:
        """Locks the site's tables, and refuses if they changed during the run, as publishing would lose that."""
        if not tables:
            return
        session.run(f"LOCK {', '.join(tables.values())} IN SHARE ROW EXCLUSIVE MODE")
        if changed := [name for name, now in self._fingerprint(tables).items() if now != self._seen.get(name, now)]:
            what = f"something else wrote to {listed(changed)} during the run, and publishing would undo that"
            advice = "Resume or run again, to start from the target as it is now."
            raise OutputError(Problem(what, self.label, advice=advice))

    def discard_staging(self) -> None:
        assert self._locked_session
        StagingSchemas(self._locked_session, self._schema).drop()
