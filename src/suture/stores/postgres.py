"""A schema in PostgreSQL. As a target, it is written in one transaction, by the connection that holds its lock."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa

from suture.address import Address
from suture.engines.postgres import catalog
from suture.engines.postgres.draft import DraftSchemas
from suture.engines.postgres.publishing import Outgoing, publish_tables
from suture.engines.postgres.session import Session, schema_of
from suture.engines.warehouse import Warehouse
from suture.errors import EngineError, InputError, OutputError, Problem, listed
from suture.schema import ReadOptions, Source, table_name
from suture.sql.postgres import exact
from suture.stores.base import Publication, Published, TargetStore

_MAY_CREATE = """
    SELECT coalesce((SELECT has_schema_privilege(oid, 'CREATE') FROM pg_namespace WHERE nspname = $1),
        has_database_privilege(current_database(), 'CREATE')) OR to_regclass($2) IS NOT NULL"""


class PostgresSchema(TargetStore):
    def __init__(self, url: str, *, is_target: bool) -> None:
        self.location, self.address, self._is_target = url, Address.parse(url), is_target
        self._schema = schema_of(self.address)
        self._holder: Session | None = None
        self._stamps: dict[str, str] = {}

    @contextmanager
    def _session(self) -> Iterator[Session]:
        if self._holder:
            yield self._holder
            return
        with Session(self.address, read_only=True) as session:
            if not self._is_target and not catalog.has_schema(session, self._schema):
                raise InputError(
                    Problem(f"there is no schema '{self._schema}'", self.label, advice="Add ?schema=NAME.")
                )
            yield session

    def _objects(self, session: Session) -> dict[str, tuple[str, str]]:
        return {
            name: found for name, found in catalog.objects_in(session, self._schema).items() if found[1] != "sequence"
        }

    def identity(self) -> str:
        with self._session() as session:
            return f"{catalog.database_of(session)} {self._schema}"

    def tables(self) -> Sequence[str]:
        with self._session() as session:
            return sorted(self._objects(session))

    def open(self, table: str, options: ReadOptions, wanted: Collection[str] = ()) -> Source | None:
        with self._session() as session:
            objects = self._objects(session)
            name = next((name for name in (table.lower(), table_name(table)) if name in objects), None)
            if name is None:
                return None
            return catalog.PostgresTable(session, objects[name][0], self._read, f"{self._schema}.{name}", options)

    def _read(self, query: str, schema: pa.Schema, origin: str) -> Iterator[pa.RecordBatch]:
        with Session(self.address, read_only=True) as session:
            session.allow_memory("work_mem", 64)
            yield from session.batches(query, schema, origin)

    def is_empty(self, table: str) -> bool:
        with self._session() as session:
            name, kind = self._objects(session).get(table, ("", ""))
            return kind == "table" and not session.fetch(f"SELECT 1 FROM {name} LIMIT 1")

    def stamp(self, table: str) -> str:
        if table not in self._stamps:
            self._stamps[table] = self._stamp([table])
        return self._stamps[table]

    def _stamp(self, tables: Collection[str]) -> str:
        with self._session() as session:
            objects = self._objects(session)
            return " ".join(catalog.stamp_of(session, *objects[name]) for name in sorted(objects.keys() & set(tables)))

    def version(self) -> str:
        return self.published().state or ""

    def version_for(self, written: Collection[str]) -> str:
        return self.version() + self._stamp(written)

    @contextmanager
    def lock(self) -> Iterator[None]:
        with Session(self.address) as session:
            if not session.value("SELECT pg_try_advisory_lock(hashtextextended($1, 0))", f"suture {self._schema}"):
                raise OutputError(self._busy())
            if not session.value(_MAY_CREATE, self._schema, exact(self._schema, catalog.STATE_TABLE)):
                what = f"this login cannot create tables in the schema '{self._schema}'"
                raise OutputError(Problem(what, self.label, advice="Make the login the schema's owner."))
            self._holder = session
            try:
                yield
            finally:
                self._holder = None
                # Closing frees the lock too, but a moment later than a next run may ask for it.
                with suppress(EngineError):
                    session.run("SELECT pg_advisory_unlock_all()")

    def published(self) -> Published:
        with self._session() as session:
            return Published(sorted(self._objects(session)), catalog.read_state(session, self._schema))

    def publish(self, warehouse: Warehouse, work: Path, publication: Publication) -> None:
        assert self._holder
        session, schema, kinds = self._holder, self._schema, warehouse.objects("target")
        session.allow_memory("maintenance_work_mem", 256)
        with session.transaction():
            if not catalog.has_schema(session, schema):
                session.run(f"CREATE SCHEMA {exact(schema)}")
            present = self._objects(session)
            names = [name for name in publication.tables if kinds.get(name) in ("table", "view")]
            names = [name for name in names if name not in present or name not in publication.unwritten]
            if views := [name for name in names if name in present and present[name][1] != "table"]:
                raise OutputError(Problem(f"only tables can be written, and not {listed(views)}", self.label))
            tables = {
                name: Outgoing(
                    session,
                    warehouse,
                    name,
                    present[name][0] if name in present else exact(schema, name),
                    publication.cdm.tables.get(name) if publication.cdm else None,
                    is_ours=name in publication.made,
                )
                for name in names
            }
            publish_tables(session, tables, publication.filled)
            if dropped := [present[name][0] for name in publication.dropped if name in present]:
                session.run(f"DROP TABLE {', '.join(dropped)}")
            catalog.write_state(session, schema, publication.state)
        warehouse.close()
        # The result stands, and the next run clears whatever is left.
        with suppress(EngineError):
            self.discard_draft()

    def discard_draft(self) -> None:
        assert self._holder
        DraftSchemas(self._holder, self._schema).drop()
