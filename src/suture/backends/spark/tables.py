"""Keeps each role's tables on Spark as folders of Parquet parts, and runs users' statements on them.

Each call to the catalog is slow, and most CDM tables are never read, so a table is declared only when needed.
"""

import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import date, datetime
from hashlib import sha256
from itertools import accumulate
from pathlib import Path
from secrets import token_hex
from typing import NamedTuple, TypeVar

import pyspark  # noqa: F401 - see the package's docstring
from pyspark.errors import AnalysisException
from pyspark.sql import DataFrame
from pyspark.sql.types import StructField, StructType
from sqlglot import TokenType, exp, tokenize

from suture.backends.spark.dialect import SparkDialect
from suture.backends.spark.queries import QueryRunner, arrow_schema, by_values, parts_in
from suture.backends.spark.session import FAILURES, SparkConnection, script_error, spark_path, translating
from suture.backends.spark.statements import PLAIN_NAME
from suture.core.errors import EngineError, OutputError, ScriptError
from suture.core.origins import LINE
from suture.core.plan import Statement, Write
from suture.core.schema import ReadOptions, Role
from suture.core.sql.binding import bind_statement
from suture.core.sql.names import spliced
from suture.core.sql.script import Script
from suture.core.stored import Document
from suture.readers.formats.parquet import ParquetParts, Part, parquet_file, row_count

T = TypeVar("T")
_CONTENTS = Document("the unfinished run's list of tables", error=OutputError, if_damaged="Stop it, and run again.")
_CONTENTS_FILE = "contents.json"
_quote = SparkDialect().quote
# In ORDER BY, a column hides a table of the same name.
_OLD = "suture_old"


class PartsTable(NamedTuple):
    schema: StructType
    folder: str | None = None
    """None for a view."""
    definition: str = ""
    """A script's statement, for a view of the target."""


class RoleTables:
    def __init__(self, session: SparkConnection, queries: QueryRunner, role: Role, prefix: str, folder: Path) -> None:
        self._session, self._spark, self._queries = session, session.spark, queries
        self._role, self.database, self._folder = role, f"suture_{prefix}_{role}", folder
        self._managed = queries.new_folder()
        """Spark creates scripts' tables in this folder, and deletes it with the database."""
        self.contents: dict[str, PartsTable] = {}
        self._declared: set[str] = set()
        self._has_database = False
        folder.mkdir(parents=True, exist_ok=True)

    def open_database(self) -> None:
        if not self._has_database:
            location = spark_path(self._managed)
            self._spark.sql(f"DROP DATABASE IF EXISTS {self.database} CASCADE")
            self._spark.sql(f"CREATE DATABASE {self.database} LOCATION {SparkDialect().literal(location)}")
            self._has_database = True

    def name(self, table: str) -> str:
        return f"{self.database}.`{_plain_name(table)}`"

    def declared_name(self, table: str) -> str:
        """Returns the table's name in SQL, after making sure that Spark knows the table."""
        self.declare(table)
        return self.name(table)

    def path(self, table: str) -> Path:
        return self._folder / str(self.contents[table].folder)

    def files(self, table: str) -> list[Path]:
        return sorted(self.path(table).glob("[0-9]*.parquet"))

    def parts(self, table: str, origin: str) -> ParquetParts:
        parts = list(map(Part, self.files(table)))
        return ParquetParts(parts, arrow_schema(self.contents[table].schema), origin, ReadOptions())

    def count(self, table: str) -> int:
        return sum(map(row_count, self.files(table)))

    def create(self, table: str, schema: StructType) -> None:
        self.contents[table] = PartsTable(schema, token_hex(6))
        self.path(table).mkdir()

    def declare(self, table: str) -> None:
        if table in self.contents and self.contents[table].folder and table not in self._declared:
            self.open_database()
            self.path(table).mkdir(exist_ok=True)
            self._spark.catalog.createTable(
                self.name(table), spark_path(self.path(table)), "parquet", self.contents[table].schema
            )
            self._declared.add(table)
            self._record_size(table)

    def add_view(self, table: str, definition: str = "") -> None:
        """Records a view that has been created."""
        self.contents[table] = PartsTable(self._spark.table(self.name(table)).schema, None, definition)
        self._declared.add(table)

    def add_numbered(self, table: str, view: str) -> None:
        """Adds a view of a table with each row's position, in the order in which the table is read as a source."""
        schema = self.contents[table].schema
        if not self.contents[table].folder:
            # A catalog's table is numbered by its values. Sorting it into parts lets every executor share the work.
            parts = self._queries.paths(f"SELECT * FROM {self.name(table)} {by_values(arrow_schema(schema))}")
            self.create(table := f"{view}_sorted", schema)
            self.add(table, parts)
        files, hidden = self.files(table), _file_details(schema)
        before = accumulate(map(row_count, files), initial=1)
        offsets = ", ".join(f"'{file.name}', {rows}L" for file, rows in zip(files, before, strict=False))
        line = f"map({offsets})[{hidden}.file_name] + {hidden}.row_index" if files else "0L"
        self._spark.sql(f"CREATE VIEW {self.name(view)} AS SELECT *, {line} AS {LINE} FROM {self.declared_name(table)}")
        self.add_view(view)

    def _record_size(self, table: str) -> None:
        self._session.expect(self.name(table), sum(file.stat().st_size for file in self.files(table)))

    def add(self, table: str, parts: Iterable[Path], *, replacing: bool = False) -> int:
        """Moves parts into a table, under names that keep their order. Returns the number of rows added."""
        earlier, rows = self.files(table), 0
        for number, part in enumerate(parts, int(earlier[-1].stem) + 1 if earlier else 0):
            rows += row_count(part)
            part.rename(self.path(table) / f"{number:09}.parquet")
        for file in earlier if replacing else ():
            file.unlink()
        if table in self._declared:
            self._spark.catalog.refreshTable(self.name(table))
            self._record_size(table)
        return rows

    def write(self, write: Write, rows: str) -> int:
        """Writes the query `rows` in the style that `write` gives, and returns how many rows that was."""
        role, name = self._role, write.table.lower()
        schema, given = self.contents[name].schema, {column.name.lower() for column in write.columns}
        if not self.contents[name].folder:
            raise EngineError(f"{role}.{name} is a view, so rows cannot be written to it")
        if unknown := given - {field.name.lower() for field in schema}:
            raise EngineError(f"{role}.{name} has no column '{min(unknown)}'")
        values = {
            field.name: f"n.{_quote(field.name)}"
            if field.name.lower() in given
            else field.metadata.get("CURRENT_DEFAULT", "NULL")
            for field in schema
        }
        new = self._as_stored(schema, values)
        with translating():
            if write.style != "upsert":
                parts = self._queries.paths(f"SELECT {new} FROM ({rows}) n")
                return self.add(name, parts, replacing=write.style == "replace")
            return self._upsert(write, rows, new)

    def _as_stored(self, schema: StructType, values: Mapping[str, str]) -> str:
        return ", ".join(
            f"CAST({values.get(f.name, f'{_OLD}.{_quote(f.name)}')} AS {f.dataType.simpleString()}) AS {_quote(f.name)}"
            for f in schema
        )

    def _upsert(self, write: Write, rows: str, new: str) -> int:
        """Writes the whole table again with the changed rows in their old places, and the new rows at the end."""
        name = write.table.lower()
        table, schema, given = self.declared_name(name), self.contents[name].schema, f"suture_given_{token_hex(4)}"
        self._queries.stage(given, f"SELECT *, TRUE AS suture_is_given FROM ({rows}) n")
        same = " AND ".join(f"{_OLD}.{_quote(column)} = n.{_quote(column)}" for column in write.key)
        changed = {column.name.lower() for column in write.columns}
        values = {
            f.name: f"CASE WHEN n.suture_is_given THEN CAST(n.{_quote(f.name)} AS {f.dataType.simpleString()}) "
            f"ELSE {_OLD}.{_quote(f.name)} END"
            for f in schema
            if f.name.lower() in changed
        }
        kept = f"SELECT {self._as_stored(schema, values)} FROM {table} {_OLD} LEFT JOIN {given} n ON {same}"
        added = f"SELECT {new} FROM {given} n LEFT ANTI JOIN {table} {_OLD} ON {same}"
        parts = [*self._queries.paths(f"{kept} {by_place(schema, f'{_OLD}.')}"), *self._queries.paths(added)]
        written = int(self._queries.fetch(f"SELECT count(*) FROM {given}")[0][0])
        self.add(name, parts, replacing=True)
        self._queries.drop(given)
        return written

    def widen(self, name: str, column: str, kind: str, *, is_new: bool) -> None:
        """Adds a column, which leaves earlier parts as they are, or changes a type, which rewrites them all."""
        field = StructField(column, self._spark.sql(f"SELECT CAST(NULL AS {kind})").schema[0].dataType)
        fields = self.contents[name].schema.fields
        schema = StructType([*fields, field] if is_new else [field if f.name == column else f for f in fields])
        # Parts still hold a column that was dropped, and its old values must not come back.
        if not is_new or any(_has_column(file, column) for file in self.files(name)):
            table, values = self.declared_name(name), {column: "NULL"} if is_new else {}
            rows = f"SELECT {self._as_stored(schema, values)} FROM {table} {_OLD} {by_place(schema)}"
            self.add(name, self._queries.paths(rows), replacing=True)
        self.redefine(name, schema)

    def take_created(self, table: str, *, is_empty: bool) -> int:
        """Moves a table that a script created out of Spark's managed folder. Returns its number of rows."""
        self.create(table, self._spark.table(self.name(table)).schema)
        rows = 0 if is_empty else self.add(table, parts_in(self._managed / table))
        self._spark.sql(f"DROP TABLE {self.name(table)}")
        self.declare(table)
        return rows

    def redefine(self, table: str, schema: StructType) -> None:
        self.undeclare(table)
        self.contents[table] = self.contents[table]._replace(schema=schema)
        self.declare(table)

    def rename(self, old: str, new: str) -> None:
        """Records that a script renamed a table."""
        self.contents[new] = self.contents.pop(old)
        self._declared ^= {old, new}

    def undeclare(self, table: str) -> None:
        if table in self._declared:
            self._spark.sql(f"DROP {'TABLE' if self.contents[table].folder else 'VIEW'} IF EXISTS {self.name(table)}")
            self._declared.remove(table)

    def drop(self, table: str) -> None:
        if table in self.contents:
            self.undeclare(table)
            shutil.rmtree(self.path(table), ignore_errors=True)
            del self.contents[table]

    def roll_back_to(self, contents: dict[str, PartsTable]) -> None:
        """Undoes changes to the list of tables. Only a dry run can do so, because it has no rows to restore."""
        for table in [name for name, now in self.contents.items() if contents.get(name) is not now]:
            self.undeclare(table)
        self.contents = contents

    def undeclared_views(self) -> Collection[str]:
        return [name for name, table in self.contents.items() if table.definition and name not in self._declared]

    def save(self, state: str) -> None:
        tables = {name: [table.schema.jsonValue(), *table[1:]] for name, table in self.contents.items()}
        _CONTENTS.write(self._folder / _CONTENTS_FILE, {"state": state, "tables": tables})

    def restore(self) -> str | None:
        """Loads the tables that an earlier process saved, and returns the state that was saved with them."""
        file = self._folder / _CONTENTS_FILE
        if not file.exists():
            return None
        contents = _CONTENTS.read(file, dict)
        self.contents = {
            name: PartsTable(StructType.fromJson(schema), *rest) for name, (schema, *rest) in contents["tables"].items()
        }
        for table in (name for name, table in self.contents.items() if table.folder):
            self.path(table).mkdir(exist_ok=True)
            for unfinished in parts_in(self.path(table)):
                unfinished.unlink()
        return str(contents["state"])

    def close(self, *, may_be_left_over: bool) -> None:
        """A database that a killed run left is dropped even if this one had no use for it."""
        if self._has_database or may_be_left_over:
            self._has_database = False
            self._spark.sql(f"DROP DATABASE IF EXISTS {self.database} CASCADE")


def _plain_name(table: str) -> str:
    """Returns the name under which Spark's catalog holds a table."""
    return table if PLAIN_NAME.fullmatch(table) else f"suture_{sha256(table.encode()).hexdigest()[:16]}"


def _has_column(file: Path, column: str) -> bool:
    with parquet_file(file) as opened:
        return column in opened.schema_arrow.names


def by_place(schema: StructType, qualifier: str = "") -> str:
    """Sorts rows in stored order."""
    hidden = qualifier + _file_details(schema)
    return f"ORDER BY {hidden}.file_name, {hidden}.row_index"


def _file_details(schema: StructType) -> str:
    """Names Spark's hidden column of each row's file and position. Spark adds underscores until the name is unique."""
    hidden, taken = "_metadata", {field.name.lower() for field in schema}
    while hidden in taken:
        hidden = f"_{hidden}"
    return hidden


_PLANNING_FAILED = "Error occurred during query planning:"


class ScriptRunner:
    """Runs users' statements, and keeps the record of the staging tables up to date with them."""

    def __init__(self, session: SparkConnection, roles: Mapping[Role, RoleTables]) -> None:
        self._session, self._spark, self._roles, self._staging = session, session.spark, roles, roles["target"]
        self._temporary: set[str] = set()
        self._odd_names: dict[str, str] = {}
        """The target's tables that Spark's catalog holds under another name, by that name."""
        self._is_ready = False

    def run(self, statement: Statement, *, dry_run: bool, again: bool = False) -> int | None:
        """Runs a statement and returns the rows that it wrote. With `again`, only recreates a recorded view."""
        with self._bound(statement) as (text, tree, values, written):
            with self._session.for_any_size():
                self._send(text, tree, values, dry_run)
            if again:
                self._staging.add_view(written[0], statement.text)
            return None if again else self._follow(tree, written, statement, dry_run)

    def ask(self, query: Statement, read: Callable[[DataFrame], T]) -> T:
        with self._bound(query) as (text, _, values, _), self._session.for_any_size():
            return read(self._spark.sql(text, values or None))

    @contextmanager
    def _bound(self, statement: Statement) -> Iterator[tuple[str, exp.Expr, dict[str, object], list[str]]]:
        """Provides a statement's text for Spark, its tree, its parameters and the tables that it writes."""
        statement, odd = statement._replace(text=self._with_plain_names(statement.text)), self._odd_names
        script = Script(statement.text, statement.file, SparkDialect(), allows_reserved=True)
        if problems := [*script.problems, *script.unknown_calls.values()]:
            raise ScriptError(
                *(problem._replace(line=statement.line + (problem.line or 1) - 1) for problem in problems)
            )
        values: dict[str, object] = {}

        def marker(name: str) -> str:
            value, key = statement.parameters[name], f"suture_{len(values)}"
            # PySpark would read a datetime in this machine's time zone.
            values[key] = value.isoformat() if isinstance(value, date) else value
            kind = "TIMESTAMP_NTZ" if isinstance(value, datetime) else "DATE" if isinstance(value, date) else None
            return f"CAST(:{key} AS {kind})" if kind else f"(:{key})"

        databases = {str(role): tables.database for role, tables in self._roles.items()}
        text, tree, _ = bind_statement(statement, SparkDialect(), databases, marker)
        (parsed,) = script.statements
        try:
            self._prepare()
            for role, name in (*parsed.reads, *(("target", name) for name in parsed.writes)):
                self._roles[role].declare(odd.get(name, name))
            yield text, tree, values, [odd.get(name, name) for name in parsed.writes]
        except FAILURES as error:
            raise script_error(error, statement, {name: role for role, name in databases.items()}) from None

    def _with_plain_names(self, text: str) -> str:
        """A script cannot name a table such as `ward 1`, but the statements that track a load's rows do."""
        tokens, splices = tokenize(text, "spark") if "target.`" in text else [], []
        for role, dot, name in zip(tokens, tokens[1:], tokens[2:], strict=False):
            is_table = (role.text, dot.text, name.token_type) == ("target", ".", TokenType.IDENTIFIER)
            if is_table and not PLAIN_NAME.fullmatch(name.text):
                self._odd_names[plain := _plain_name(name.text)] = name.text
                splices.append((name.start, name.end + 1, plain))
        return spliced(text, splices)

    def _prepare(self) -> None:
        if not self._is_ready:
            for tables in self._roles.values():
                tables.open_database()
            self._spark.catalog.setCurrentDatabase(self._staging.database)
            self._is_ready = True

    def _send(self, text: str, tree: exp.Expr, values: dict[str, object], dry_run: bool) -> None:
        if isinstance(tree, exp.TruncateTable):
            # Spark truncates only the tables whose files it keeps itself.
            self._spark.sql(f"DESCRIBE TABLE {self._staging.name(tree.expressions[0].name.lower())}")
        elif dry_run and isinstance(tree, exp.Insert | exp.MultitableInserts):
            plan = self._spark.sql(f"EXPLAIN {text}", values or None).collect()
            if plan[0][0].startswith(_PLANNING_FAILED):
                raise AnalysisException("\n".join(row[0] for row in plan).removeprefix(_PLANNING_FAILED))
        else:
            fills = isinstance(tree, exp.Create) and tree.kind == "TABLE" and tree.expression
            result = self._spark.sql(_without_rows(text) if dry_run and fills else text, values or None)
            if isinstance(tree, exp.Query) and not dry_run:
                # A count would skip the columns, and with them any check that the query is meant to make.
                result.write.format("noop").mode("append").save()
            elif isinstance(tree, exp.Query):
                _ = result.schema

    def _follow(self, tree: exp.Expr, written: list[str], statement: Statement, dry_run: bool) -> int | None:
        staging = self._staging
        if isinstance(tree, exp.Create) and tree.find(exp.TemporaryProperty):
            self._temporary.add(tree.this.find(exp.Table).name)
        elif isinstance(tree, exp.Create) and not (tree.args.get("exists") and written[0] in staging.contents):
            if tree.kind == "TABLE":
                return staging.take_created(written[0], is_empty=dry_run)
            staging.add_view(written[0], statement.text)
        elif isinstance(tree, exp.Drop) and written[0] not in map(str.lower, self._temporary):
            staging.drop(written[0])
        elif isinstance(tree, exp.TruncateTable):
            staging.add(written[0], (), replacing=True)
        elif isinstance(tree, exp.Alter) and written[0] in staging.contents:
            if renaming := tree.find(exp.AlterRename):
                new = renaming.this.name.lower()
                staging.rename(tree.this.name.lower(), self._odd_names.get(new, new))
            else:
                staging.redefine(written[0], self._spark.table(staging.name(written[0])).schema)
        elif isinstance(tree, exp.Insert | exp.MultitableInserts):
            return sum(staging.add(table, parts_in(staging.path(table))) for table in written)
        return None

    def end_step(self) -> None:
        while self._temporary:
            self._spark.catalog.dropTempView(self._temporary.pop())


def _without_rows(create: str) -> str:
    """Rewrites a CREATE TABLE ... AS so that its query is planned but gives no rows."""
    tokens = tokenize(create, "spark")
    brackets = {TokenType.L_PAREN: 1, TokenType.R_PAREN: -1}
    depths = accumulate(brackets.get(token.token_type, 0) for token in tokens)
    ends = (t.end + 1 for t, depth in zip(tokens, depths, strict=True) if t.token_type == TokenType.ALIAS and not depth)
    end = next(ends, None)
    return f"{create[:end]} SELECT * FROM ({create[end:]}\n) LIMIT 0" if end else create
