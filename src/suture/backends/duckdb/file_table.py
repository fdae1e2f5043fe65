"""Reads a DuckDB file's tables, and prepares a staging file to be published.

A published file keeps the site's indexes, and stays readable by DuckDB 1.4, on which R's and OHDSI's tools are built.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import duckdb
import pyarrow as pa

from suture.backends.duckdb.connection import (
    BATCH_ROWS,
    OFFLINE,
    PUBLISHING,
    SQL,
    STORAGE_VERSION,
    Connection,
    called_functions,
    memory_setting,
    translated,
    translating,
    words_of,
)
from suture.backends.duckdb.foreign_keys import copy_database
from suture.backends.duckdb.line_order import line_order
from suture.backends.store import database_kind, matching_name
from suture.core import limits
from suture.core.errors import InputError, OutputError, Problem
from suture.core.origins import is_tracking_table
from suture.core.schema import ReadOptions
from suture.readers.table import TypedTable

STATE_TABLE = "suture.state"
_IN_OUR_SCHEMA = "SELECT table_name FROM duckdb_tables() WHERE database_name = 'published' AND schema_name = 'suture'"


def in_file(table: str) -> str:
    """Returns a table's name in SQL. Tracking tables are in the schema `suture`, where `SHOW TABLES` does not look."""
    return "suture." * is_tracking_table(table) + SQL.quote(table)


@contextmanager
def reading(path: Path) -> Iterator[Connection]:
    config = OFFLINE | memory_setting(is_beside_engine=True)
    try:
        with (
            # DuckDB would otherwise spill patients' rows into the current folder.
            TemporaryDirectory(prefix="suture-") as spill,
            duckdb.connect(config=config | {"temp_directory": spill}) as connection,
        ):
            # Attach the file. Connecting could reuse this process's handle on an older file of the same name.
            file = SQL.literal(str(path.absolute()))
            connection.execute(
                f"ATTACH {file} AS published (TYPE duckdb, READ_ONLY); USE published; SET TimeZone = 'UTC'"
            )
            yield connection
    except duckdb.OutOfMemoryException as error:
        raise translated(error) from None
    except duckdb.Error as error:
        raise InputError(Problem(f"cannot be read: {str(error).splitlines()[0]}", str(path))) from None


def table_names(path: Path) -> list[str]:
    with reading(path) as connection:
        return _listed_tables(connection)


def _listed_tables(connection: Connection) -> list[str]:
    return [name for (name,) in connection.execute("SHOW TABLES").fetchall()]


def find_tables(path: Path, tables: Collection[str], options: ReadOptions) -> dict[str, "DuckDBTable | None"]:
    found: dict[str, DuckDBTable | None] = dict.fromkeys(tables)
    if tables and path.exists():
        with reading(path) as connection:
            names = tracking_tables(connection) if any(map(is_tracking_table, tables)) else []
            names += [] if all(map(is_tracking_table, tables)) else _listed_tables(connection)
            # DuckDB ignores the case of ASCII letters only, so a table such as Ärzte needs its own spelling.
            spellings = {name.lower(): name for name in names}
            for table in tables:
                if name := matching_name(table, spellings):
                    found[table] = DuckDBTable(connection, path, spellings[name], options)
    return found


def tracking_tables(connection: Connection) -> list[str]:
    """Lists those of the file that is attached as `published`."""
    return [name for (name,) in connection.execute(_IN_OUR_SCHEMA).fetchall() if is_tracking_table(name)]


def copy_tracking_tables(connection: Connection, published: Path, tables: Collection[str]) -> None:
    if tables:
        file = SQL.literal(str(published))
        connection.execute(f"ATTACH {file} AS published (TYPE duckdb, READ_ONLY); CREATE SCHEMA suture")
    for table in map(in_file, tables):
        connection.execute(f"CREATE TABLE {table} AS FROM published.{table}")


def read_state(connection: Connection, database: str | None = None) -> str | None:
    """Reads the state that pipelines keep inside a target."""
    try:
        row = connection.execute(f"SELECT state FROM {f'{database}.' if database else ''}{STATE_TABLE}").fetchone()
    except duckdb.CatalogException:
        return None
    return str(row[0]) if row else None


@contextmanager
def writing(path: Path) -> Iterator[Connection]:
    """Opens a file for writing. A new file gets the storage version that Suture publishes."""
    spill = f"{path.absolute()}.tmp"
    with (
        translating(),
        duckdb.connect(config={**PUBLISHING, **memory_setting(), "temp_directory": spill}) as connection,
    ):
        file = SQL.literal(str(path.absolute()))
        connection.execute(f"ATTACH {file} AS staging_file (TYPE duckdb); USE staging_file")
        yield connection
        connection.execute("CHECKPOINT staging_file")


def prepare_to_publish(
    staging: Path,
    published: Path | None,
    finish: Callable[[Connection], None] = lambda _: None,
    *,
    erases: bool = False,
) -> None:
    """Copies the site's indexes from the published file to the staging file, and makes that readable by DuckDB 1.4.

    With `erases`, the rows are copied to a new file, because deleted rows stay in a file's unused blocks.
    """
    indexes, label = {}, str(published or staging.name)
    if published and database_kind(published) == "duckdb":
        with reading(published) as connection:
            indexes = site_indexes(connection)
    older, must_copy = staging.with_name(f"{staging.name}.older"), erases or is_too_new(staging)
    try:
        with writing(staging) as connection:
            fit_types(connection, label)
            restore_indexes(connection, indexes, label)
            finish(connection)
            if must_copy:
                _remove(older)
                copy_to_older_version(connection, "staging_file", older.absolute(), label)
        if must_copy:
            older.replace(staging)
    finally:
        _remove(older)


def _remove(file: Path) -> None:
    for path in (file, file.with_name(f"{file.name}.wal")):
        path.unlink(missing_ok=True)


def drop_tables(path: Path, tables: Sequence[str]) -> None:
    with duckdb.connect(path, config={**OFFLINE}) as connection:
        for table in tables:
            connection.execute(f"DROP TABLE IF EXISTS {SQL.quote(table)}")


class DuckDBTable(TypedTable):
    def __init__(self, connection: Connection, path: Path, table: str, options: ReadOptions) -> None:
        """The connection is from `reading`, and is needed only here."""
        self.file, self._name, self.name_in_file = path, table, in_file(table)
        self.origin, self.options = f"{path.name}, table {table.lower()}", options
        first = connection.sql(f"SELECT * FROM {self.name_in_file} LIMIT {limits.TITLE_ROWS}").to_arrow_table()
        self._describe(first.schema, first)

    def typed_batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        with reading(self.file) as connection:
            query = f"SELECT {', '.join(map(SQL.quote, names))} FROM {self.name_in_file}"
            order = line_order(connection, "published", self._name, self.name_in_file)
            yield from connection.sql(f"{query} {order}").to_arrow_reader(BATCH_ROWS)


_SCRIPT_INDEXES = "suture.indexes"
"""This table lists the indexes that scripts made. They are not kept once no script makes them."""
_INDEXES = """
    SELECT index_name, table_name, sql FROM duckdb_indexes()
    WHERE database_name = current_database() AND schema_name = 'main'
    UNION ALL SELECT 'the primary key of ' || table_name, table_name,
        'ALTER TABLE "' || replace(table_name, '"', '""') || '" ADD ' || constraint_text
    FROM duckdb_constraints()
    WHERE database_name = current_database() AND schema_name = 'main' AND constraint_type = 'PRIMARY KEY'"""


class SiteIndex(NamedTuple):
    table: str
    sql: str


def _indexes(connection: Connection) -> dict[str, SiteIndex]:
    return {name.lower(): SiteIndex(table, sql) for name, table, sql in connection.execute(_INDEXES).fetchall()}


def site_indexes(connection: Connection) -> dict[str, SiteIndex]:
    """Returns the indexes that no script made, by lower-case name."""
    try:
        from_scripts = {name for (name,) in connection.execute(f"SELECT name FROM {_SCRIPT_INDEXES}").fetchall()}
    except duckdb.CatalogException:
        from_scripts = set()
    return {name: index for name, index in _indexes(connection).items() if name not in from_scripts}


def restore_indexes(connection: Connection, sites: dict[str, SiteIndex], label: str) -> None:
    present = _indexes(connection)
    connection.execute(f"DROP TABLE IF EXISTS {_SCRIPT_INDEXES}")
    if from_scripts := sorted(present.keys() - sites.keys()):
        names = ", ".join(f"({SQL.literal(name)})" for name in from_scripts)
        connection.execute(
            f"CREATE SCHEMA IF NOT EXISTS suture; CREATE TABLE {_SCRIPT_INDEXES} AS FROM (VALUES {names}) t(name)"
        )
    # A table that has an index can no longer be altered, so primary keys come first.
    for name in sorted(sites.keys() - present.keys(), key=lambda name: sites[name].sql):
        try:
            connection.execute(sites[name].sql)
        except (duckdb.CatalogException, duckdb.BinderException):
            # The run no longer makes its table or its column.
            continue
        except (duckdb.ConstraintException, duckdb.DataError, duckdb.InvalidInputException):
            what = f"the new rows of {sites[name].table} do not fit an index that was added to it: {name}"
            advice = "Remove the repeated or missing keys, or drop that index."
            raise OutputError(Problem(what, label, advice=advice)) from None


_quote = SQL.quote
_NEWEST_HEADER = 67
"""The number in the header of a file that has `STORAGE_VERSION`."""
_FUNCTIONS = Path(__file__).with_name("duckdb-1.4-functions.txt")
# DuckDB stores this type in a file of any version, and an older release then cannot open the file at all.
_NANOSECONDS = "TIMESTAMPTZ_NS"
_NEWER_TYPE = re.compile(rf'(?<![\w"]){_NANOSECONDS}\b|(?<![\w"])(VARIANT|TUPLE|GEOMETRY)\b(?! )')
# DuckDB 1.4 rejects each of these in a view, or gives it another type, as when date_trunc gives a DATE.
_NEWER_SYNTAX = re.compile(
    rf"\b({_NANOSECONDS.lower()}\b|as variant\b|using key\b|alias \.|date_?trunc \(|count \( \w+ \. \*"
    r"|group by .*\bunnest \(|unnest \(.* group by\b)"
)
_COLUMNS = """
    SELECT schema_name, table_name, column_name, data_type FROM duckdb_columns()
    JOIN (SELECT table_oid FROM duckdb_tables() WHERE database_name = current_database()) USING (table_oid)"""
_DEFINITIONS = """
    SELECT 'view', view_name, sql || (SELECT ' ' || string_agg(data_type, ' ') FROM duckdb_columns() c
        WHERE c.table_oid = v.view_oid AND c.database_name = v.database_name)
    FROM duckdb_views() v WHERE database_name = current_database() AND NOT internal
    UNION ALL SELECT 'macro', function_name, concat(macro_definition, ' ', array_to_string(parameter_types, ' '))
    FROM duckdb_functions() WHERE database_name = current_database() AND NOT internal"""


def is_too_new(file: Path) -> bool:
    with file.open("rb") as stream:
        return int.from_bytes(stream.read(20)[12:], "little") > _NEWEST_HEADER


def newer_functions(connection: Connection) -> set[str]:
    built_in = connection.execute("SELECT DISTINCT lower(function_name) FROM duckdb_functions() WHERE internal")
    return {name for (name,) in built_in.fetchall() if name.isidentifier()} - set(_FUNCTIONS.read_text().split())


def needs_newer_release(sql: str, functions: set[str]) -> bool:
    """Whether a definition calls one of these functions, or has a type or syntax that DuckDB 1.4 lacks."""
    words = words_of(sql)
    return bool(_NEWER_SYNTAX.search(" ".join(words)) or functions & called_functions(words))


def has_newer_type(declared: str) -> bool:
    return bool(_NEWER_TYPE.search(re.sub(r"'(?:[^']|'')*'", "", declared)))


def with_named_columns(definition: str, view: str, columns: Sequence[str]) -> str:
    """Rewrites a view with explicit column names. DuckDB 1.4 refuses a view if it would generate other names."""
    text = definition.encode()
    start = next(
        at for at, kind in duckdb.tokenize(definition) if kind.name == "keyword" and text[at:].startswith(b"AS ")
    )
    query = text[start + len("AS ") :].decode().rstrip("; \n")
    return f"CREATE OR REPLACE VIEW {view} AS SELECT * FROM ({query}) q ({', '.join(map(_quote, columns))})"


def store_unreadable_views(connection: Connection, names: Collection[str]) -> None:
    """Turns each of these views into a table if it needs the source, the vocabulary or a DuckDB newer than 1.4."""
    query = "SELECT view_name, sql FROM duckdb_views() WHERE database_name = 'target' AND schema_name = 'main'"
    if not (views := [(name, sql) for name, sql in connection.execute(query).fetchall() if name.lower() in names]):
        return
    query = "SELECT function_name, macro_definition FROM duckdb_functions() WHERE database_name = 'target'"
    macros, newer = connection.execute(query).fetchall(), newer_functions(connection)
    # A macro can hide such a need, in its text or in the text of a macro that it calls.
    if any(_names_other_role(text) or needs_newer_release(text, newer) for _, text in macros):
        newer |= {name.lower() for name, _ in macros}
    for name, sql in views:
        view = f"target.main.{_quote(name)}"
        columns = connection.execute(f"DESCRIBE {view}").fetchall()
        is_unfit = any(has_newer_type(kind) for _, kind, *_ in columns)
        if is_unfit or _names_other_role(sql) or needs_newer_release(sql, newer):
            connection.execute(f"CREATE TABLE target.suture_view AS FROM {view}")
            connection.execute(f"DROP VIEW {view}")
            connection.execute(f"ALTER TABLE target.suture_view RENAME TO {_quote(name)}")
        elif not all(column.isidentifier() for column, *_ in columns):
            connection.execute(with_named_columns(sql, view, [column for column, *_ in columns]))


def _names_other_role(sql: str) -> bool:
    return any(word in ("source", "vocab") and then == "." for word, then in pairwise(words_of(sql)))


def fit_types(connection: Connection, label: str) -> None:
    """Converts zoned timestamps to microseconds, and refuses any type that DuckDB 1.4 cannot hold without loss."""
    problems = []
    for schema, table, column, declared in connection.execute(_COLUMNS).fetchall():
        if not has_newer_type(declared):
            continue
        name, older = f"{_quote(schema)}.{_quote(table)}", declared.replace(_NANOSECONDS, "TIMESTAMPTZ")
        altered = f"CAST(CAST({_quote(column)} AS {older}) AS {declared}) IS DISTINCT FROM {_quote(column)}"
        if has_newer_type(older) or connection.execute(f"SELECT 1 FROM {name} WHERE {altered} LIMIT 1").fetchall():
            what = f"DuckDB 1.4 could not read {table}.{column}, whose type is {declared}"
            advice = "Cast it to an older type: TIMESTAMPTZ, TIMESTAMP_NS, JSON, text or a STRUCT with named fields."
            problems.append(Problem(what, label, advice=advice))
        else:
            connection.execute(f"ALTER TABLE {name} ALTER {_quote(column)} TYPE {older}")
    for kind, name, sql in connection.execute(_DEFINITIONS).fetchall():
        if _NANOSECONDS.lower() in words_of(sql or ""):
            what = f"DuckDB 1.4 could not open it, because the {kind} {name} uses the type {_NANOSECONDS}"
            problems.append(Problem(what, label, advice="Use TIMESTAMPTZ."))
    if problems:
        raise OutputError(*problems)


def copy_to_older_version(connection: Connection, source: str, file: Path, label: str) -> None:
    """Copies the attached database `source` to a new file, because a file's storage version cannot be lowered."""
    connection.execute(f"ATTACH {SQL.literal(str(file))} AS older (STORAGE_VERSION '{STORAGE_VERSION}')")
    try:
        copy_database(connection, source, "older")
    except (duckdb.BinderException, duckdb.InvalidInputException, duckdb.NotImplementedException) as error:
        reason = str(error).splitlines()[0].partition(": ")[2].rstrip(".")
        what = f"it holds something that DuckDB 1.4 could not read ({reason})"
        raise OutputError(Problem(what, label, advice="Move that to another file.")) from None
    connection.execute("CHECKPOINT older; DETACH older")
