"""The Spark engine. Each role is a private Spark database, whose tables are folders of Parquet parts."""

import re
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from secrets import token_hex
from socket import gethostname

import pyarrow as pa
import pyspark  # noqa: F401 - see the package's docstring
from pyspark.sql import DataFrame
from pyspark.sql.types import StructType

from suture.backends.engine import Engine, Numbered, Purpose, arrow_rows, with_lines
from suture.backends.spark import CAPABILITIES, STAGING_FOLDER
from suture.backends.spark.dialect import SparkDialect
from suture.backends.spark.executors import Executors
from suture.backends.spark.queries import (
    CatalogTable,
    QueryRunner,
    arrow_schema,
    by_values,
    columns_of,
    has_schema,
    parts_in,
    schema_for,
    spark_schema,
)
from suture.backends.spark.session import FAILURES, UNKNOWN_BYTES, SparkConnection, spark_path, translating
from suture.backends.spark.tables import RoleTables, ScriptRunner, by_place
from suture.core.errors import ScriptError
from suture.core.files import replacing
from suture.core.origins import LINE
from suture.core.plan import Report, Row, Scan, Statement, Write
from suture.core.schema import ROLES, Column, ReadOptions, Role, Source
from suture.readers.formats.parquet import ParquetFile, ParquetParts, Part, row_count, write_part
from suture.readers.table import TypedTable, innermost

_NAME = "`((?:[^`]|``)+)`"
_WIDENING = re.compile(rf"ALTER TABLE target\.{_NAME} (?:ADD|ALTER) COLUMN {_NAME} (?:TYPE )?(\w+(?:\([0-9, ]+\))?)")


class Spark(Engine):
    dialect = SparkDialect()
    capabilities = CAPABILITIES
    parallelism = 4
    workers: Executors

    def __init__(self, master: str, work: Path, purpose: Purpose = "read") -> None:
        """Every executor must be able to reach the folder `work`."""
        for stale in work.glob("spark-*") if purpose == "run" else ():
            shutil.rmtree(stale, ignore_errors=True)
        self._scratch, self.purpose = work.absolute() / f"spark-{token_hex(4)}", purpose
        spark_path(self._scratch)
        self._session = session = SparkConnection(master)
        self._spark, self._queries = session.spark, QueryRunner(session, self._scratch, is_dry_run=purpose == "dry_run")
        self._roles: dict[Role, RoleTables] = {}
        try:
            with translating():
                session.expect(None, 0)
            self.workers = Executors(session, self._scratch)
            self._open_roles(work.absolute())
        except BaseException:
            self.close()
            raise

    def _open_roles(self, work: Path) -> None:
        is_run, new_folder = self.purpose == "run", self._queries.new_folder
        # A pipeline's runs take turns and share these names, so each clears the databases that a killed one left.
        prefix = sha256(f"{gethostname()} {work.parent if is_run else self._scratch}".encode()).hexdigest()[:12]
        for role in ROLES:
            folder = work / STAGING_FOLDER if is_run and role == "target" else new_folder()
            self._roles[role] = RoleTables(self._session, self._queries, role, prefix, folder)
        self._staging, self._scripts = self._roles["target"], ScriptRunner(self._session, self._roles)
        self._state = self._staging.restore()

    def load(self, table: str, columns: Sequence[Column], rows: Sequence[Row]) -> None:
        sql = self.dialect
        with translating():
            cells = arrow_rows(columns, rows)
            # Spark Connect takes no schema from a table without rows.
            given = self._spark.createDataFrame(cells, spark_schema(cells.schema, table))
            if any(column.type not in ("text", "integer") for column in columns):
                typed = (f"{sql.cast(sql.quote(c.name), c.type)} {sql.quote(c.name)}" for c in columns)
                given = given.selectExpr(*typed)
            self._queries.compact(given).createOrReplaceTempView(table)

    def stage(self, table: str, query: str, scan: Scan | None = None) -> None:
        with translating():
            if scan:
                self._session.expect(scan.source.origin, scan.source.size)
                self._scanned(scan.source, scan.columns).createOrReplaceTempView(scan.name)
            self._queries.stage(table, query)
        if scan:
            innermost(scan.source).position = scan.source.size  # type: ignore[misc]

    def _scanned(self, source: Source, columns: Sequence[int]) -> DataFrame:
        if innermost(source := self.workers.portable(source)).size:
            return self.workers.rows_of(source, columns)
        # A database's table has no known size and cannot be split, so copy it to a file first.
        self.workers.copy_rows(source, columns, file := self._queries.new_folder())
        self._session.expect(source.origin, file.stat().st_size)
        return self._spark.read.parquet(spark_path(file))

    def adopt(self, table: str, file: Path) -> None:
        with translating():
            self._session.expect(table, file.stat().st_size)
            self._spark.read.parquet(spark_path(file)).createOrReplaceTempView(table)

    def drop(self, table: str) -> None:
        self._queries.drop(table)

    def fetch(self, query: str) -> list[Row]:
        return self._queries.fetch(query)

    def batches(self, query: str) -> Iterator[pa.RecordBatch]:
        with self.offering(query) as batches:
            yield from batches()

    @contextmanager
    def offering(self, query: str) -> Iterator[Callable[[], Iterator[pa.RecordBatch]]]:
        table = self._queries.written(query)
        yield partial(table.typed_batches, table.schema.names)
        for part in table.parts:
            part.path.unlink()

    def count_rows(self, source: Source) -> int:
        table = innermost(source)
        return table.count() if isinstance(table, CatalogTable) else self.workers.count_rows(source)

    def table(self, role: Role, name: str) -> str:
        with translating():
            return self._roles[role].declared_name(name.lower())

    def objects(self, role: Role) -> Mapping[str, str]:
        return {name: "table" if table.folder else "view" for name, table in self._roles[role].contents.items()}

    def all_columns(self, role: Role, name: str) -> Sequence[Column] | None:
        table = self._roles[role].contents.get(name.lower())
        return columns_of(table.schema) if table else None

    def count(self, name: str) -> int:
        return self._staging.count(name) if self._staging.contents[name].folder else super().count(name)

    def source(self, role: Role, name: str) -> Source:
        tables, origin = self._roles[role], f"{role}.{name}"
        if tables.contents[name.lower()].folder:
            return tables.parts(name.lower(), origin)
        return CatalogTable(self._session, self.table(role, name), origin)

    def stored_order(self, role: Role, name: str) -> str:
        """Sorts by part, because Spark would read the largest part first."""
        table = self._roles[role].contents[name.lower()]
        return by_place(table.schema) if table.folder else by_values(arrow_schema(table.schema))

    def stored(self, name: str) -> TypedTable:
        if self._staging.contents[name].folder:
            return self._staging.parts(name, f"target.{name}")
        return self._queries.written(f"SELECT * FROM {self.table('target', name)}")

    def read_in_place(self, role: Role, location: str) -> bool:
        """Returns False: Spark takes tables one by one. `copy_in` leaves catalog tables and Parquet files in place."""
        return False

    def copy_in(self, role: Role, name: str, table: TypedTable, *, rows: bool = True) -> None:
        tables, name = self._roles[role], name.lower()
        # The tables of a role that is never written can stay where they are.
        is_read_only = role != "target" or self.purpose == "read"
        with translating():
            if rows and isinstance(table, CatalogTable) and is_read_only:
                tables.open_database()
                self._spark.sql(f"CREATE VIEW {tables.name(name)} AS SELECT * FROM {table.name}")
                self._session.expect(table.name, UNKNOWN_BYTES)
                tables.add_view(name)
                return
            tables.create(name, spark_schema(table.schema, table.origin))
            if rows:
                tables.add(name, self._copied(table, tables.contents[name].schema, may_link=is_read_only))

    def _copied(self, table: TypedTable, schema: StructType, *, may_link: bool) -> list[Path]:
        if isinstance(table, CatalogTable):
            self._session.expect(table.name, UNKNOWN_BYTES)
            return self._queries.paths(f"SELECT * FROM {table.name}")
        (folder := self._queries.new_folder()).mkdir()
        files = [table.path] if isinstance(table, ParquetFile) else []
        files += [part.path for part in table.parts] if isinstance(table, ParquetParts) else []
        if files and all(has_schema(file, arrow_schema(schema)) for file in files):
            with suppress(OSError):
                parts = [folder / f"link-{number}" for number in range(len(files))]
                for part, file in zip(parts, files, strict=True):
                    part.symlink_to(file.resolve()) if may_link else part.hardlink_to(file.resolve())
                return parts
        return self.workers.copy_table(table, arrow_schema(schema), folder)

    def create(self, role: Role, tables: Mapping[str, Sequence[Column]]) -> None:
        for name, columns in tables.items():
            if name.lower() not in self._roles[role].contents:
                self._roles[role].create(name.lower(), schema_for(columns))

    def write(self, write: Write, role: Role = "target") -> int:
        self.create(role, {write.table: write.columns})
        return self._roles[role].write(write, self.typed(write.query, write.columns))

    def set_default(self, table: str, column: str, text: str) -> None:
        schema = self._staging.contents[table].schema
        value = f"CAST({self.dialect.literal(text)} AS {schema[column].dataType.simpleString()})"
        schema[column].metadata = {"CURRENT_DEFAULT": value, "EXISTS_DEFAULT": "NULL"}
        with translating():
            self._staging.redefine(table, schema)

    def discard(self, dropped: Collection[str], emptied: Collection[str]) -> None:
        with translating():
            for name in dropped:
                self._staging.drop(name)
            for name in self._staging.contents.keys() & set(emptied):
                self._staging.add(name, (), replacing=True)

    def hide_lines(self, name: str, *, as_table: bool = False) -> None:
        tables = self._roles["source"]
        tables.contents[with_lines(name)] = tables.contents[name]
        self._keep_columns(tables, name, lambda column: column != LINE)

    def numbered(self, name: str) -> Numbered | None:
        tables = self._roles["source"]
        if with_lines(name) not in tables.contents and name in tables.contents:
            with translating():
                tables.add_numbered(name, with_lines(name))
        return Numbered(f"source.{with_lines(name)}") if name in tables.contents else None

    def drop_columns(self, tables: Collection[str], columns: Collection[str]) -> None:
        for name in tables:
            self._keep_columns(self._staging, name, lambda column: column not in columns)

    def _keep_columns(self, tables: RoleTables, name: str, is_kept: Callable[[str], bool]) -> None:
        """Changes only the table's schema. A column that its files have beside those is never read."""
        table = tables.contents[name]
        if len(fields := [field for field in table.schema if is_kept(field.name)]) < len(table.schema):
            with translating():
                tables.undeclare(name)
            tables.contents[name] = table._replace(schema=StructType(fields))

    def seal(self) -> None:
        """Recreates the views of a resumed run. Nothing needs locking, because each statement is checked as it runs."""
        for name in self._staging.undeclared_views():
            # The view may depend on a table that a step has not yet made again.
            with suppress(ScriptError):
                view = self._staging.contents[name]
                self._scripts.run(Statement(view.definition, name, 1, {}), dry_run=False, again=True)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        before = dict(self._staging.contents)
        try:
            yield
        except Exception:
            if self.purpose == "dry_run":
                self._staging.roll_back_to(before)
                self.seal()
            raise
        finally:
            with suppress(*FAILURES):
                self._scripts.end_step()

    def execute(self, statement: Statement, *, dry_run: bool = False) -> int | None:
        widening = _WIDENING.fullmatch(statement.text)
        if not widening or widening[1].replace("``", "`").lower() not in self._staging.contents:
            return self._scripts.run(statement, dry_run=dry_run)
        table, column, kind = (part.replace("``", "`") for part in widening.groups())
        with translating():
            self._staging.widen(table.lower(), column, kind, is_new=" ADD COLUMN " in statement.text)
        return None

    def describe(self, query: Statement) -> list[str]:
        return self._scripts.ask(query, lambda rows: rows.columns)

    def answer(self, query: Statement) -> list[Row]:
        return self._scripts.ask(query, lambda rows: [tuple(row) for row in rows.collect()])

    def load_state(self) -> str | None:
        return self._state

    def save_state(self, state: str) -> None:
        self._staging.save(state)
        self._state = state

    def export_text(self, rows: Write | Report, path: Path, separator: str) -> None:
        header, line = self.delimited(rows, separator)
        folder = self._queries.new_folder()
        with translating(), self._queries.numbering(self.safe_for_spreadsheets(rows)) as query:
            lines = self._spark.sql(f"SELECT {line} AS line FROM ({query}) q")
            lines.write.text(spark_path(folder), compression="none", lineSep="\n")
        (first := folder / "header").write_bytes(f"{header}\n".encode())
        self._join([first, *parts_in(folder)], path)
        shutil.rmtree(folder)

    def export_parquet(self, write: Write, path: Path, after: Path | None = None) -> None:
        table = self._queries.written(self.typed(write.query, write.columns))
        earlier = [Part(after.absolute())] if after else []
        self._into_one_file([*earlier, *table.parts], table.schema, path)
        for part in table.parts:
            part.path.unlink()

    def export_table(self, name: str, path: Path) -> None:
        if (table := self._staging.contents[name]).folder:
            self._into_one_file(list(map(Part, self._staging.files(name))), arrow_schema(table.schema), path)
        else:
            super().export_table(name, path)

    def _into_one_file(self, parts: Sequence[Part], schema: pa.Schema, path: Path) -> None:
        parts = [part for part in parts if row_count(part.path)]
        if not parts:
            write_part(path, schema, iter(()))
        elif len(parts) == 1 and has_schema(parts[0].path, schema):
            self._join([parts[0].path], path)
        else:
            self.workers.join_parts(ParquetParts(parts, schema, path.name, ReadOptions()), path)

    def _join(self, files: Sequence[Path], path: Path) -> None:
        self.workers.call(partial(_join_bytes, files, path.absolute()), sum(file.stat().st_size for file in files))

    def interrupt(self) -> None:
        self._session.interrupt()

    def close(self) -> None:
        self._session.is_closing = True
        for tables in self._roles.values():
            with suppress(*FAILURES):
                tables.close(may_be_left_over=self.purpose == "run")
        self._session.close()
        shutil.rmtree(self._scratch, ignore_errors=True)


def _join_bytes(files: Sequence[Path], path: Path) -> None:
    with replacing(path) as attempt, attempt.open("wb") as joined:
        for file in files:
            with file.open("rb") as part:
                shutil.copyfileobj(part, joined, 2**20)
