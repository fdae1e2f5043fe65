"""A DuckDB file as a store. A run writes a staging file, which then replaces it."""

import shutil
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from hashlib import sha256
from pathlib import Path

from suture.backends.duckdb.connection import SQL, Connection
from suture.backends.duckdb.engine import DuckDB
from suture.backends.duckdb.file_table import (
    STATE_TABLE,
    copy_tracking_tables,
    find_tables,
    prepare_to_publish,
    read_state,
    reading,
    table_names,
    tracking_tables,
    writing,
)
from suture.backends.engine import Engine, Workers
from suture.backends.store import (
    InitialTables,
    LocalStore,
    Publication,
    Published,
    file_fingerprint,
)
from suture.core.errors import OutputError, Problem
from suture.core.files import exclusive, sync_to_disk
from suture.core.origins import is_tracking_table
from suture.core.schema import Column, ReadOptions, Source
from suture.readers.text import opened

_HEADER_BYTES = 3 * 4096
_OBJECTS = """
    SELECT if(schema_name = 'main', name, schema_name || '.' || name) FROM (
        SELECT database_name, schema_name, table_name AS name FROM duckdb_tables()
        UNION ALL SELECT database_name, schema_name, view_name FROM duckdb_views() WHERE NOT internal
        UNION ALL SELECT database_name, schema_name, sequence_name FROM duckdb_sequences()
    ) WHERE database_name = 'published' AND schema_name <> 'suture'"""
_DEFINITIONS = """
    SELECT function_name FROM duckdb_functions() WHERE database_name = 'published'
    UNION ALL SELECT type_name FROM duckdb_types() WHERE database_name = 'published' AND NOT internal
    UNION ALL SELECT schema_name FROM duckdb_schemas() WHERE database_name = 'published'"""
_TABLES = "SELECT table_name FROM duckdb_tables() WHERE database_name = current_database() AND schema_name = 'main'"
_COLUMNS = """
    SELECT table_name, list(column_name ORDER BY column_index) FROM duckdb_columns()
    WHERE database_name = current_database() AND schema_name = 'main' GROUP BY table_name"""
# Another release of DuckDB may hash differently, which this would show.
_HASH_METHOD = "hash(1, 1.5, 1.5::DOUBLE, 'a', 'a longer text', DATE '2000-01-01', TIMESTAMP '2000-01-01', [NULL])"


class DuckDBFile(LocalStore):
    is_slow_to_open = True

    def tables(self) -> Sequence[str]:
        return [name.lower() for name in table_names(self._path)] if self._path.exists() else []

    def open(self, table: str, options: ReadOptions, wanted: Collection[str] = ()) -> Source | None:
        return find_tables(self._path, [table], options)[table]

    def open_all(self, workers: Workers, tables: Collection[str]) -> dict[str, Source | None]:
        self.check_reach(workers)
        return dict(find_tables(self._path, tables, ReadOptions()))

    def version(self) -> str:
        return file_fingerprint(self._path, Path(f"{self._path}.wal"))

    def contents(self, table: str, workers: Workers) -> str | None:
        """Reads only the file's headers, which count its checkpoints. A vocabulary's file has gigabytes."""
        if not self._path.exists() or table in self._view_names:
            return super().contents(table, workers)
        log = self.checksum_of([path for path in self.files_of(table) if path != self._path], workers)
        with opened(self._path) as file:
            return f"{sha256(file.read(_HEADER_BYTES)).hexdigest()} {log}"

    def row_counts(self, tables: Collection[str]) -> dict[str, int]:
        if not (tables and self._path.exists()):
            return {}
        with reading(self._path) as connection:
            found = _existing(connection, tables)
            return {name: connection.execute(f"SELECT count(*) FROM {found[name]}").fetchall()[0][0] for name in found}

    def checksums(self, tables: Collection[str]) -> dict[str, str]:
        if not (tables and self._path.exists()):
            return {}
        with reading(self._path) as connection:
            return _checksums(connection, tables)

    def column_names(self, tables: Collection[str]) -> dict[str, list[str]]:
        with reading(self._path) as connection:
            found = connection.execute(_COLUMNS).fetchall()
        return {name.lower(): list(map(str.lower, columns)) for name, columns in found if name.lower() in tables}

    def lock(self) -> AbstractContextManager[None]:
        return exclusive(self._private_folder() / "lock", self._busy())

    def published(self) -> Published:
        if (log := Path(f"{self._path}.wal")).exists() and log.stat().st_size:
            advice = "Close the program that is writing it; if none is, open the file in DuckDB and close it."
            raise OutputError(Problem("it has changes that are not saved in the file yet", self.label, advice=advice))
        if not self._path.exists():
            return Published()
        with reading(self._path) as connection:
            names = [name.lower() for (name,) in connection.execute(_OBJECTS).fetchall()]
            return Published([*names, *tracking_tables(connection)], read_state(connection))

    def views(self) -> set[str]:
        with reading(self._path) as connection:
            found = connection.execute("SELECT view_name FROM duckdb_views() WHERE NOT internal").fetchall()
            return {name.lower() for (name,) in found}

    def _definitions(self) -> set[str]:
        """Names the macros, types and schemas that were added to the file."""
        with reading(self._path) as connection:
            return {name.lower() for (name,) in connection.execute(_DEFINITIONS).fetchall()} - {"main", "suture"}

    def staging_file(self, work: Path) -> Path:
        return self._private_folder() / f"{work.name}.duckdb"

    def begin_staging(self, work: Path, initial: InitialTables) -> None:
        # A full rerun drops all that the last run made, so copying the file first would only waste space.
        staying = set(self.published().names) - set(initial.dropped)
        tracking = set(filter(is_tracking_table, staying))
        if staying - tracking or (self._path.exists() and self._definitions() - set(initial.dropped)):
            shutil.copyfile(self._path, self.staging_file(work))
            shutil.copymode(self._path, self.staging_file(work))
        else:
            with writing(self.staging_file(work)) as connection:
                copy_tracking_tables(connection, self._path, sorted(tracking))

    def fill_staging(self, engine: Engine, initial: InitialTables) -> None:
        engine.discard(initial.dropped, initial.emptied)

    def query_in_place(self, engine: Engine, table: str) -> tuple[str, Sequence[Column]] | None:
        """The staging file began as a copy, so it has every table that the run leaves alone."""
        columns = engine.columns("target", table)
        return (engine.table("target", table), columns) if columns else None

    def publish(self, engine: Engine, work: Path, publication: Publication) -> None:
        assert isinstance(engine, DuckDB)
        engine.store_views(publication.tables)
        engine.save_state(publication.state)
        engine.finish()
        staging = self.staging_file(work)

        def add_checksums(connection: Connection) -> None:
            state = publication.state_with(_checksums(connection, publication.rebuilt))
            connection.execute(f"UPDATE {STATE_TABLE} SET state = {SQL.literal(state)}")

        prepare_to_publish(staging, self._path, add_checksums, erases=publication.erases)
        sync_to_disk(staging)
        if self._path.exists():
            self.published()  # Fails while another program has it open for writing.
            shutil.copymode(self._path, staging)
        try:
            staging.replace(self._path)
        except PermissionError:
            raise OutputError(Problem("it cannot be replaced", self.label, advice="Close what has it open.")) from None


def _existing(connection: Connection, tables: Collection[str]) -> dict[str, str]:
    """Returns the SQL name of each of these tables that exists."""
    return {
        name.lower(): SQL.quote(name) for (name,) in connection.execute(_TABLES).fetchall() if name.lower() in tables
    }


def _checksums(connection: Connection, tables: Collection[str]) -> dict[str, str]:
    found, ((method,),) = {}, connection.execute(f"SELECT {_HASH_METHOD}").fetchall()
    for name, table in _existing(connection, tables).items():
        # Leaving out the empty columns is quicker, and lets a site add one.
        ((rows, *counts),) = connection.execute(f"SELECT count(*), count(COLUMNS(*)) FROM {table}").fetchall()
        filled = ", ".join(f"#{place}" for place, count in enumerate(counts, 1) if count) or "NULL"
        total = connection.execute(f"SELECT sum(hash({filled})) FROM {table}").fetchall()[0][0] if rows else ""
        found[name] = f"{method}|{total}"
    return found
