"""The DuckDB engine. Each role is an attached database of that name, so scripts run exactly as written."""

import glob
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from threading import Lock

import duckdb
import pyarrow as pa

from suture.backends.duckdb import CAPABILITIES
from suture.backends.duckdb.altering import drop_columns
from suture.backends.duckdb.catalog import Catalog
from suture.backends.duckdb.connection import (
    BATCH_ROWS,
    STORAGE_VERSION,
    Connection,
    Database,
    fetch_query,
    run_statement,
    streaming,
)
from suture.backends.duckdb.file_table import (
    STATE_TABLE,
    DuckDBTable,
    in_file,
    read_state,
    store_unreadable_views,
)
from suture.backends.duckdb.line_order import line_order
from suture.backends.engine import Engine, Numbered, Purpose, arrow_rows, rows_in, with_lines
from suture.backends.store import database_kind
from suture.core.errors import InputError, Problem
from suture.core.origins import LINE, RESERVED, is_tracking_table
from suture.core.plan import Report, Row, Scan, Statement, Write
from suture.core.schema import Column, ReadOptions, Role, Source, TableName, source_schema
from suture.core.sql import Dialect, union_all
from suture.core.urls import is_url
from suture.readers.batches import in_parallel, plain_schema, with_plain
from suture.readers.table import TypedTable

_CHANGES_ONLY_ROWS = re.compile(r"(insert|update|delete|merge|select)\b", re.IGNORECASE)
_COUNTED_TOGETHER = 50
_ROWS_WHILE_ATTACHED = 100_000
_GENERATED = """
    SELECT column_name FROM duckdb_columns()
    WHERE database_name IN ('target', 'temp') AND lower(table_name) = $1 AND is_generated"""
_NEWEST_TABLES_FIRST = """
    SELECT lower(table_name) FROM duckdb_tables() WHERE database_name = 'target' AND schema_name = 'main'
    ORDER BY table_oid DESC"""
_DEFINITIONS = """
    SELECT DISTINCT function_name, if(function_type = 'macro', 'macro', 'macro table') FROM duckdb_functions()
    WHERE database_name = 'target' AND schema_name = 'main' AND NOT internal
    UNION ALL SELECT type_name, 'type' FROM duckdb_types()
    WHERE database_name = 'target' AND schema_name = 'main' AND NOT internal"""


class DuckDB(Engine):
    dialect = Dialect()
    capabilities = CAPABILITIES

    def __init__(self, work: Path, *, purpose: Purpose = "read", staging: Path | None = None) -> None:
        """Keeps the staging tables in the file `staging`, or else in memory. Other files go in the folder `work`."""
        self._database = Database(work)
        self._connection, self.parallelism = self._database.connection, self._database.parallelism
        self._work, self.purpose, self._in_memory = work.absolute(), purpose, purpose != "read" and staging is None
        self._attaching = Lock()
        self._views: set[str] = set()
        self._copied: set[Role] = set()
        self._attached: set[Role] = set()
        self._readable: list[str] = []
        self._catalog = Catalog(self._connection)
        self._numbered: dict[str, Numbered] = {}
        self._published_rows: int | None = None
        """How many rows have been read from the published file since it was attached. None while it is detached."""
        self._is_guarded = False
        self._hidden_state: str | None = None
        if purpose != "read":
            self._attach("target", staging)

    def load(self, table: str, columns: Sequence[Column], rows: Sequence[Row]) -> None:
        with self._connection() as connection:
            connection.register("given", arrow_rows(columns, rows).to_reader())
            connection.execute(f"CREATE TABLE {table} AS {self.typed('SELECT * FROM given', columns)}")

    def stage(self, table: str, query: str, scan: Scan | None = None) -> None:
        with self._connection() as connection, ExitStack() as stack:
            if scan:
                batches = scan.source.read(scan.columns, self._database.readers)
                if scan.plain:
                    batches = in_parallel(lambda batch: with_plain(batch, scan.plain), batches, self._database.readers)
                schema = plain_schema(source_schema(scan.columns), scan.plain)
                stack.enter_context(streaming(connection, scan.name, schema, self._database.in_row_groups(batches)))
            # A transaction may write only one database, besides its temporary tables.
            connection.execute(f"CREATE {'TEMP ' * self._database.is_in_transaction}TABLE {table} AS {query}")
        if scan:
            pa.default_memory_pool().release_unused()

    def adopt(self, table: str, file: Path) -> None:
        # Use a view, because a work table would keep every row in memory.
        rows = f"read_parquet({self.dialect.literal(glob.escape(str(file.absolute())))}, hive_partitioning = false)"
        with self._connection() as connection:
            connection.execute(f"CREATE VIEW {table} AS SELECT * FROM {rows}")
        self._views.add(table)

    def count_rows(self, source: Source) -> int:
        return rows_in(source, self._database.readers)

    def drop(self, table: str) -> None:
        with self._connection() as connection:
            connection.execute(f"DROP {'VIEW' if table in self._views else 'TABLE'} {table}")

    def fetch(self, query: str) -> list[Row]:
        with self._connection() as connection:
            return connection.execute(query).fetchall()

    def batches(self, query: str) -> Iterator[pa.RecordBatch]:
        with self._connection() as connection:
            yield from connection.sql(query).to_arrow_reader(BATCH_ROWS)

    def sorted(
        self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], order: Sequence[str]
    ) -> Iterator[pa.RecordBatch]:
        with self._connection() as connection, streaming(connection, "given", schema, batches):
            connection.execute(f"CREATE TEMP TABLE ordered AS SELECT * FROM given ORDER BY {', '.join(order)}")
            yield from connection.sql("SELECT * FROM ordered").to_arrow_reader(BATCH_ROWS)

    def _attach(self, role: Role, path: Path | None, options: str = "") -> None:
        location = self.dialect.literal(":memory:" if path is None else str(path.absolute()))
        try:
            self._database.root.execute(f"ATTACH {location} AS {role} (TYPE duckdb{options})")
        except duckdb.Error as error:
            advice = "Close the program that is writing it." if "lock" in str(error) else None
            what = f"cannot be opened: {str(error).splitlines()[0]}"
            raise InputError(Problem(what, str(path), advice=advice)) from None
        self._attached.add(role)
        self._catalog.forget(role)

    def _writable(self, role: Role, tables: Iterable[str] = ()) -> None:
        """Gives the role a database, with the schema that these tables need."""
        if role not in self._attached:
            file = self._work / f"{role}.duckdb"
            for stale in self._work.glob(f"{file.name}*"):
                stale.unlink()
            self._attach(role, None if self._in_memory else file)
            self._copied.add(role)
        if any(map(is_tracking_table, tables)):
            with self._connection() as connection:
                connection.execute(f"CREATE SCHEMA IF NOT EXISTS {role}.suture")

    def table(self, role: Role, name: str) -> str:
        return f"{role}.{'' if is_tracking_table(name) else 'main.'}{self.spelt(role, name)}"

    def generated_columns(self, name: str) -> Collection[str]:
        with self._connection() as connection:
            return [column for (column,) in connection.execute(_GENERATED, [name]).fetchall()]

    def spelt(self, role: Role, name: str) -> str:
        return in_file(self._catalog.spellings.get(TableName(role, name), name))

    def spell(self, spellings: Mapping[TableName, str]) -> None:
        self._catalog.spellings |= spellings

    def objects(self, role: Role) -> Mapping[str, str]:
        return self._catalog.objects(role)

    def all_columns(self, role: Role, name: str) -> Sequence[Column] | None:
        if role not in self._attached or self._catalog.has(role, name) is False:
            return None
        return self._catalog.columns(role, self.table(role, name))

    @contextmanager
    def _altering(self, role: Role) -> Iterator[Connection]:
        """Provides a connection for statements that make, alter or drop the role's objects."""
        try:
            with self._connection() as connection:
                yield connection
        finally:
            self._catalog.forget(role)

    def source(self, role: Role, name: str) -> Source:
        return _RoleTable(self, role, name)

    def read_in_place(self, role: Role, location: str) -> bool:
        if is_url(location) or database_kind(Path(location)) != "duckdb":
            return False
        self._attach(role, Path(location), ", READ_ONLY")
        return True

    def copy_in(self, role: Role, name: str, table: TypedTable, *, rows: bool = True) -> None:
        self._writable(role, [name])
        path = getattr(table, "path", None)
        is_parquet = path and (path.suffix == ".parquet" or is_tracking_table(name))
        with self._altering(role) as connection:
            if rows and role in self._copied and path and is_parquet and not set(str(path)) & set("*?["):
                self._readable.append(str(path.absolute()))
                scan = f"read_parquet({self.dialect.literal(self._readable[-1])}, hive_partitioning = false)"
                connection.execute(f"CREATE VIEW {self.table(role, name)} AS SELECT * FROM {scan}")
                if role == "source" and "file_row_number" not in map(str.lower, table.schema.names):
                    self._numbered[name] = Numbered(f"source.{with_lines(name)}")
                    lines = f"SELECT *, file_row_number + 1 AS {LINE} FROM {scan}"
                    connection.execute(f"CREATE VIEW {self.table(role, with_lines(name))} AS {lines}")
                return
            batches = table.batches_within(self._database.readers, table.schema.names) if rows else ()
            with streaming(connection, "given", table.schema, self._database.in_row_groups(batches) if rows else ()):
                connection.execute(f"CREATE TABLE {self.table(role, name)} AS SELECT * FROM given")

    def create(self, role: Role, tables: Mapping[str, Sequence[Column]]) -> None:
        sql, missing = self.dialect, {name: tables[name] for name in tables if not self._catalog.has(role, name)}
        self._writable(role, missing)
        with self._connection() as connection:
            for name, columns in missing.items():
                definitions = ", ".join(f"{sql.quote(column.name)} {sql.column_type(column)}" for column in columns)
                connection.execute(f"CREATE TABLE IF NOT EXISTS {self.table(role, name)} ({definitions})")
                self._catalog.add_table(role, name)

    def write(self, write: Write, role: Role = "target") -> int:
        is_new = self._catalog.has(role, write.table) is False
        self.create(role, {write.table: write.columns})
        sql, table, rows = self.dialect, self.table(role, write.table), self.typed(write.query, write.columns)
        change = f"INSERT INTO {table} BY NAME {rows}"
        if write.style == "upsert":
            same = " AND ".join(f"t.{sql.quote(name)} = n.{sql.quote(name)}" for name in write.key)
            others = [sql.quote(column.name) for column in write.columns if column.name not in write.key]
            assignments = ", ".join(f"{name} = n.{name}" for name in others)
            update = f"WHEN MATCHED THEN UPDATE SET {assignments}" if others else ""
            change = f"MERGE INTO {table} t USING ({rows}) n ON {same} {update} WHEN NOT MATCHED THEN INSERT BY NAME"
        with self._connection() as connection:
            if write.style == "replace" and not is_new:
                connection.execute(f"DELETE FROM {table}")
            return int(connection.execute(change).fetchall()[0][0])

    def discard(self, dropped: Collection[str], emptied: Collection[str]) -> None:
        kinds = self.objects("target")
        # The other names may be macros or types, which are slow to list. Suture's own names never are.
        others = {name for name in dropped if name not in kinds and not name.startswith(RESERVED)}
        if not others and kinds.keys().isdisjoint([*dropped, *emptied]):
            return
        with self._altering("target") as connection:
            # Go from the newest table to the oldest, because foreign keys point to older tables.
            tables = [name for (name,) in connection.execute(_NEWEST_TABLES_FIRST).fetchall()]
            for name in (name for name in tables if name in emptied):
                connection.execute(f"DELETE FROM {self.table('target', name)}")
            to_drop = [(name, "table") for name in tables if name in dropped]
            to_drop += [(name, kind) for name, kind in kinds.items() if name in dropped and name not in tables]
            for name, kind in to_drop:
                connection.execute(f"DROP {kind} {self.table('target', name)}")
            for name, kind in connection.execute(_DEFINITIONS).fetchall() if others else ():
                if name.lower() in dropped:
                    connection.execute(f"DROP {kind} {self.table('target', name)}")

    def hide_lines(self, name: str, *, as_table: bool = False) -> None:
        table, numbered = self.table("source", name), with_lines(name)
        rows = f"SELECT * EXCLUDE ({LINE}) FROM {self.table('source', numbered)}"
        with self._altering("source") as connection:
            connection.execute(f"ALTER TABLE {table} RENAME TO {numbered}")
            connection.execute(f"CREATE {'TABLE' if as_table else 'VIEW'} {table} AS {rows}")
        self._numbered[name] = Numbered(f"source.{numbered}")

    def numbered(self, name: str) -> Numbered | None:
        if name not in self._numbered and (columns := self.columns("source", name)):
            table, names = f"source.{self.spelt('source', name)}", {column.name.lower() for column in columns}
            has_rowid = self.objects("source")[name] == "table" and "rowid" not in names
            # Rows that were deleted from a table leave gaps in its rowids.
            if has_rowid and self.fetch(f"SELECT coalesce(max(rowid) + 1, 0) = count(*) FROM {table}")[0][0]:
                self._numbered[name] = Numbered(None, (), "({}.rowid + 1)")
            else:
                with self._connection() as connection:
                    order = line_order(connection, "source", name, table)
                rows = f"SELECT *, row_number() OVER ({order}) AS {LINE}{', rowid' * has_rowid} FROM {table}"
                self._numbered[name] = Numbered(f"({rows})", (LINE, "rowid") if has_rowid else (LINE,))
        return self._numbered.get(name)

    def _count_all(self, tables: Sequence[str]) -> dict[str, int]:
        queries = [f"SELECT {n}, count(*) FROM {self.table('target', name)}" for n, name in enumerate(tables)]
        groups = (queries[start : start + _COUNTED_TOGETHER] for start in range(0, len(queries), _COUNTED_TOGETHER))
        return {tables[n]: rows for group in groups for n, rows in sorted(self.fetch(union_all(group)))}

    def row_number(self, role: Role, name: str) -> str | None:
        is_hidden = any(column.name.lower() == "rowid" for column in self.all_columns(role, name) or ())
        return "rowid" if self.objects(role).get(name) == "table" and not is_hidden else None

    def drop_columns(self, tables: Collection[str], columns: Collection[str]) -> None:
        if tables:
            with self._database.transaction(), self._altering("target") as connection:
                drop_columns(connection, tables, columns)

    def allow_reading(self, file: Path) -> None:
        """Lets `borrowing` attach this file after `seal`."""
        self._readable += [str(file.absolute()), f"{file.absolute()}.wal"]

    @contextmanager
    def borrowing(self, table: TypedTable) -> Iterator[str]:
        with self._connection() as connection:
            if isinstance(table, DuckDBTable) and str(table.file.absolute()) in self._readable:
                with self._attaching_published(connection, table) as name:
                    yield name
                return
            with streaming(connection, "given", table.schema, table.typed_batches(table.schema.names)):
                connection.execute("CREATE OR REPLACE TABLE suture_borrowed AS SELECT * FROM given")
            try:
                yield "suture_borrowed"
            finally:
                connection.execute("DROP TABLE suture_borrowed")

    @contextmanager
    def _attaching_published(self, connection: Connection, table: DuckDBTable) -> Iterator[str]:
        """Attaches the published file, and keeps it attached for the next table unless many rows have been read.

        Attaching is slow if the file has many tables. Detaching frees the memory that a large table has taken.
        """
        if self._published_rows is None:
            location = self.dialect.literal(str(table.file.absolute()))
            connection.execute(f"ATTACH {location} AS published (TYPE duckdb, READ_ONLY)")
            self._published_rows = 0
        yield (name := f"published.{table.name_in_file}")
        self._published_rows += connection.execute(f"SELECT count(*) FROM {name}").fetchall()[0][0]
        if self._published_rows > _ROWS_WHILE_ATTACHED:
            connection.execute("DETACH published")
            self._published_rows = None

    def low_memory_mode(self, columns: int) -> AbstractContextManager[None]:
        return self._database.low_memory_mode(columns)

    def release_memory(self) -> None:
        self._database.release_cache()

    def seal(self) -> None:
        # A transaction's search path names the target, so there must be one even for reading.
        self._writable("target")
        for role in () if self._in_memory else self._copied:
            self._database.root.execute(f"DETACH {role}")
            self._attach(role, self._work / f"{role}.duckdb", ", READ_ONLY")
        self._database.root.execute("SET allowed_directories = ?", [[out := str(self._work / "out"), glob.escape(out)]])
        self._database.root.execute("SET allowed_paths = ?", [self._readable])
        self._database.root.execute(
            "SET allowed_configs = ['search_path', 'errors_as_json', 'threads', 'memory_limit']"
        )
        self._database.root.execute("SET enable_external_access = false; SET lock_configuration = true")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        try:
            with self._database.transaction():
                yield
                if self._hidden_state is not None:
                    self.save_state(self._hidden_state)
        except BaseException:
            self._catalog.forget("target")
            raise
        finally:
            self._is_guarded, self._hidden_state = False, None

    def execute(self, statement: Statement, *, dry_run: bool = False) -> int | None:
        with self._connection() if _CHANGES_ONLY_ROWS.match(statement.text) else self._altering("target") as connection:
            if not self._is_guarded:
                # This hides the state from the script. It also fixes the one database that the transaction may write.
                self._is_guarded, self._hidden_state = True, self.load_state()
                connection.execute("CREATE SCHEMA IF NOT EXISTS target.suture")
                connection.execute(f"DROP TABLE IF EXISTS target.{STATE_TABLE}")
            return run_statement(connection, statement, dry_run=dry_run)

    def describe(self, query: Statement) -> list[str]:
        return [row[0] for row in self.answer(query._replace(text=f"DESCRIBE {query.text}"))]

    def answer(self, query: Statement) -> list[Row]:
        with self._connection() as connection:
            return fetch_query(connection, query)

    def load_state(self) -> str | None:
        with self._database.new_connection() as connection:
            return read_state(connection, "target")

    def save_state(self, state: str) -> None:
        with self._connection() as connection:
            connection.execute("CREATE SCHEMA IF NOT EXISTS target.suture")
            connection.execute(f"CREATE OR REPLACE TABLE target.{STATE_TABLE} AS SELECT ? AS state", [state])
        self._hidden_state = None

    def export_text(self, rows: Write | Report, path: Path, separator: str) -> None:
        # Joining each line in SQL takes half the time of DuckDB's CSV writer, which inspects every cell for quoting.
        header, line = self.delimited(rows, separator)
        query = f"SELECT {line} AS {self.dialect.quote(header)} FROM ({self.safe_for_spreadsheets(rows)}) q"
        self._copy(query, path, "FORMAT csv, HEADER true, QUOTE '', ESCAPE '', NEW_LINE '\\n', COMPRESSION none")

    def export_parquet(self, write: Write, path: Path, after: Path | None = None) -> None:
        query = self.typed(write.query, write.columns)
        with self._connection() as connection:
            described = [] if write.columns else connection.execute(f"DESCRIBE {query}").fetchall()
        # Parquet has no 128-bit integer, which is the type of a sum. DuckDB would write it as a float.
        if wide := [self.dialect.quote(name) for name, kind, *_ in described if kind in ("HUGEINT", "UHUGEINT")]:
            narrowed = ", ".join(f"CAST({name} AS BIGINT) AS {name}" for name in wide)
            query = f"SELECT * REPLACE ({narrowed}) FROM ({query})"
        if after:
            query = f"SELECT * FROM read_parquet({self.dialect.literal(str(after))}) UNION ALL BY NAME {query}"
        self._copy(query, path, "FORMAT parquet")

    def _copy(self, query: str, path: Path, options: str) -> None:
        with self._connection() as connection:
            connection.execute(f"COPY ({query}) TO {self.dialect.literal(str(path.absolute()))} ({options})")

    def export_database(self, write: Write, path: Path) -> None:
        table, rows = f"exported.{self.dialect.quote(write.table)}", self.typed(write.query, write.columns)
        with self._attaching, self._connection() as connection:
            version = "" if path.exists() else f" (STORAGE_VERSION '{STORAGE_VERSION}')"
            connection.execute(f"ATTACH {self.dialect.literal(str(path.absolute()))} AS exported{version}")
            try:
                create = "OR REPLACE TABLE" if write.style == "replace" else "TABLE IF NOT EXISTS"
                connection.execute(f"CREATE {create} {table} AS {rows} LIMIT 0")
                connection.execute(f"INSERT INTO {table} BY NAME {rows}")
                connection.execute("CHECKPOINT exported")
            finally:
                connection.execute("DETACH exported")

    def store_views(self, names: Collection[str]) -> None:
        """Turns views into tables where readers of the published file could not query them."""
        with self.transaction(), self._altering("target") as connection:
            store_unreadable_views(connection, names)

    def finish(self) -> None:
        """Saves everything into the staging file and closes it. Unlike `close`, this reports a full disk."""
        with self._connection() as connection:
            connection.execute("CHECKPOINT target")
        self.close()

    def interrupt(self) -> None:
        self._database.interrupt()

    def close(self) -> None:
        self._database.root.close()


class _RoleTable(TypedTable):
    def __init__(self, engine: DuckDB, role: Role, name: str) -> None:
        self._engine, self._table = engine, engine.table(role, name)
        self.origin, self.options = f"{role}.{name}", ReadOptions()
        with engine._connection() as connection:
            first = connection.sql(f"SELECT * FROM {self._table} LIMIT 100").to_arrow_table()
        self._describe(first.schema, first)

    def typed_batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        return self._engine.batches(f"SELECT {', '.join(map(DuckDB.dialect.quote, names))} FROM {self._table}")
