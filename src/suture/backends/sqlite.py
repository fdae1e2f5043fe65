"""A SQLite file. As a target, it is written in one transaction."""

import re
import sqlite3
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from secrets import token_hex

import pyarrow as pa

from suture.backends.engine import Engine, Workers
from suture.backends.store import (
    DatabaseTarget,
    LocalStore,
    Publication,
    Published,
    file_fingerprint,
    matching_name,
)
from suture.core.errors import InputError, OutputError, Problem
from suture.core.files import exclusive
from suture.core.origins import is_tracking_table
from suture.core.schema import Column, ReadOptions, Source
from suture.core.sql import Dialect
from suture.readers.table import BATCH_ROWS, TypedTable

_STATE, _CHANGED = "suture_state", "suture_changed"
_UNCHANGED = "triggers|unchanged"
_JOINED, _TICKET = "joined", "ticket"
_quote = Dialect().quote
_DECLARED = {"integer": "INTEGER", "float": "REAL", "boolean": "BOOLEAN", "date": "DATE", "datetime": "DATETIME"}
_DECIMAL = re.compile(r"DECIMAL_TEXT\(([0-9]+),([0-9]+)\)")
_SUTURE_TYPE = re.compile("|".join([*_DECLARED.values(), "TEXT", _DECIMAL.pattern]))
_MOMENT = pa.timestamp("us")
_ARROW_TYPES = {"DATE": pa.date32(), "BOOLEAN": pa.bool_(), "DATETIME": _MOMENT, "TIMESTAMP": _MOMENT}
_EXACT_IN_A_FLOAT = 2**53


@contextmanager
def _connected(path: Path, mode: str = "ro") -> Iterator[sqlite3.Connection]:
    try:
        address = f"{path.as_uri()}?mode={mode}"
        with closing(sqlite3.connect(address, uri=True, isolation_level=None, check_same_thread=False)) as connection:
            yield connection
    except sqlite3.Error as error:
        reason = str(error).partition(" with text")[0]
        hints = {"locked": "Close the program that has it open.", "disk ": "Check the free disk space."}
        advice = next((hint for word, hint in hints.items() if word in reason), None)
        raise InputError(Problem(f"SQLite cannot use it: {reason}", str(path), advice=advice)) from None


class SQLiteTable(TypedTable):
    """A SQLite table. Any column can hold any value, so each gets the narrowest type that fits all of its values."""

    def __init__(self, path: Path, table: str, options: ReadOptions) -> None:
        self._path, self._table = path, _quote(table)
        self.origin, self.options = f"{path.name}, table {table}", options
        with _connected(path) as connection:
            described = connection.execute(f"PRAGMA table_info({self._table})")
            declared = {name: kind.upper() for _, name, kind, *_ in described}
            schema = pa.schema({name: self._type(connection, _quote(name), kind) for name, kind in declared.items()})
        self.schema = schema
        first_rows = next(self.typed_batches(schema.names), None)
        self._describe(schema, first_rows and first_rows.slice(0, 100))

    def _type(self, connection: sqlite3.Connection, column: str, declared: str) -> pa.DataType:
        if digits := _DECIMAL.fullmatch(declared):
            return pa.decimal128(int(digits[1]), int(digits[2]))
        tests = {
            "DATE": f"date({column}, '+0 days') = {column}",
            # SQLite would round a fraction such as .9999 up to the next second, so the fraction is checked apart.
            "DATETIME": f"datetime(substr({column}, 1, 19), '+0 days') = substr({column}, 1, 19) "
            f"AND substr({column}, 20, 1) IN ('', '.') AND length({column}) <> 20 "
            f"AND substr({column}, 21) NOT GLOB '*[^0-9]*' AND length({column}) <= 26",
            "BOOLEAN": f"{column} IN (0, 1)",
        }
        kind = (
            f"CASE WHEN {tests.get(declared.replace('TIMESTAMP', 'DATETIME'), 'FALSE')} THEN 'declared' "
            f"WHEN typeof({column}) = 'integer' AND {column} NOT BETWEEN -{_EXACT_IN_A_FLOAT} AND {_EXACT_IN_A_FLOAT} "
            f"THEN 'large' ELSE typeof({column}) END"
        )
        found = {kind for (kind,) in connection.execute(f"SELECT DISTINCT {kind} FROM {self._table}")} - {"null"}
        if found <= {"declared"} and declared in _ARROW_TYPES:
            return _ARROW_TYPES[declared]
        if not found and "INT" not in declared:
            return pa.float64() if declared in ("REAL", "FLOAT", "DOUBLE") else pa.string()
        if found <= {"integer", "large"}:
            return pa.int64()
        return pa.float64() if found <= {"integer", "real"} else pa.binary() if found == {"blob"} else pa.string()

    def typed_batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        fields = [self.schema.field(name) for name in names]
        stored = [_stored(field.type) for field in fields]
        values = [
            f"CAST({_quote(n)} AS TEXT)" if kind == pa.string() else _quote(n)
            for n, kind in zip(names, stored, strict=True)
        ]
        with _connected(self._path) as connection:
            # Without NOT INDEXED, the order would depend on which index covers the columns asked for.
            rows = connection.execute(f"SELECT {', '.join(values)} FROM {self._table} NOT INDEXED")
            while chunk := rows.fetchmany(BATCH_ROWS):
                arrays = [pa.array(cells, kind) for cells, kind in zip(zip(*chunk, strict=True), stored, strict=True)]
                yield pa.record_batch(arrays, names=names).cast(pa.schema(fields))


def _stored(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_temporal(kind) or pa.types.is_decimal(kind):
        return pa.string()
    return pa.int64() if kind == pa.bool_() else kind


class SQLiteFile(LocalStore, DatabaseTarget):
    def tables(self) -> Sequence[str]:
        return [name for name in self._names() if not is_tracking_table(name)]

    def _names(self) -> list[str]:
        if not self._path.exists():
            return []
        with _connected(self._path) as connection:
            found = connection.execute("SELECT name FROM sqlite_schema WHERE type IN ('table', 'view') ORDER BY name")
            return [
                name.lower()
                for (name,) in found
                if not name.startswith("sqlite_") and name.lower() not in (_STATE, _CHANGED)
            ]

    def open(self, table: str, options: ReadOptions, wanted: Collection[str] = ()) -> Source | None:
        name = matching_name(table, self._names())
        return SQLiteTable(self._path, name, options) if name else None

    def open_for(
        self, workers: Workers, table: str, options: ReadOptions, wanted: Collection[str] = ()
    ) -> Source | None:
        """Opens the table on a worker, because finding the columns' types means reading every row."""
        self.check_reach(workers)
        return workers.call(partial(self.open, table, options))

    def is_empty(self, table: str) -> bool:
        with _connected(self._path) as connection:
            return table in self.tables() and not connection.execute(f"SELECT 1 FROM {_quote(table)}").fetchone()

    def row_counts(self, tables: Collection[str]) -> dict[str, int]:
        if not (names := set(tables).intersection(self._names())):
            return {}
        with _connected(self._path) as connection:
            return {name: connection.execute(f"SELECT count(*) FROM {_quote(name)}").fetchone()[0] for name in names}

    def checksums(self, tables: Collection[str]) -> dict[str, str]:
        """SQLite has no hash function, and Python's would slow a run by a third. So triggers note others' writes."""
        if not (names := set(tables).intersection(self.tables())):
            return {}
        with _connected(self._path) as connection:
            watched = "SELECT lower(tbl_name) FROM sqlite_schema WHERE name = 'suture_update_' || lower(tbl_name)"
            unchanged = {name for (name,) in connection.execute(watched)}
            if unchanged:
                unchanged -= {name for (name,) in connection.execute(f"SELECT name FROM {_CHANGED}")}
        return {name: _UNCHANGED if name in unchanged else "triggers|changed" for name in names}

    def column_names(self, tables: Collection[str]) -> dict[str, list[str]]:
        query = "SELECT name FROM pragma_table_xinfo(?) ORDER BY cid"
        with _connected(self._path) as connection:
            return {table: [name.lower() for (name,) in connection.execute(query, [table])] for table in tables}

    def version(self) -> str:
        log = self._path.with_name(f"{self._path.name}-wal")
        # Merely opening the log can change its owner, and so its ctime. Use only its size and mtime.
        written = log.exists() and (facts := log.stat()).st_size and f" {facts.st_size}:{facts.st_mtime_ns}"
        return file_fingerprint(self._path) + (written or "")

    @contextmanager
    def lock(self) -> Iterator[None]:
        folder = self._private_folder()
        with exclusive(folder / "lock", self._busy()):
            # A killed run's worker may still be publishing, or be about to start.
            with exclusive(folder / _JOINED, self._busy()):
                (folder / _TICKET).unlink(missing_ok=True)
            try:
                yield
            finally:
                (folder / _TICKET).unlink(missing_ok=True)

    def check_writers(self, workers: Workers) -> None:
        workers.check_shared(self._path.parent)

    def share_lock(self) -> str:
        (self._private_folder() / _TICKET).write_text(ticket := token_hex(), "utf-8")
        return ticket

    @contextmanager
    def joining_lock(self, ticket: str) -> Iterator[None]:
        folder = self._private_folder()
        with exclusive(folder / _JOINED, self._busy()):
            if not (folder / _TICKET).exists() or (folder / _TICKET).read_text("utf-8") != ticket:
                raise OutputError(self._lock_lost())
            yield

    def published(self) -> Published:
        if self._path.exists():
            # Only a connection that may write can roll back what a killed run left half done.
            with _connected(self._path, "rw") as connection:
                if connection.execute("SELECT 1 FROM sqlite_schema WHERE name = ?", [_STATE]).fetchone():
                    (state,) = connection.execute(f"SELECT max(state) FROM {_STATE}").fetchone()
                    return Published(self._names(), state)
        return Published(self._names())

    def views(self) -> set[str]:
        with _connected(self._path) as connection:
            return {
                name.lower() for (name,) in connection.execute("SELECT name FROM sqlite_schema WHERE type = 'view'")
            }

    def publish(self, engine: Engine, work: Path, publication: Publication) -> None:
        with _connected(self._path, "rwc") as connection:
            if publication.erases:
                # VACUUM clears what earlier runs deleted, and the setting clears what this one deletes.
                connection.execute("PRAGMA secure_delete = ON")
                connection.execute("VACUUM")
            connection.execute("BEGIN IMMEDIATE")
            for name in publication.dropped:
                connection.execute(f"DROP TABLE IF EXISTS {_quote(name)}")
            for name in publication.tables:
                if columns := engine.columns("target", name):
                    with _watching_afterwards(connection, name, is_wanted=name in publication.rebuilt):
                        _fill(connection, engine, name, columns)
            checksums = dict.fromkeys(publication.rebuilt, _UNCHANGED)
            connection.execute(f"DROP TABLE IF EXISTS {_STATE}")
            connection.execute(f"CREATE TABLE {_STATE} AS SELECT ? AS state", [publication.state_with(checksums)])
            connection.execute("COMMIT")


@contextmanager
def _watching_afterwards(connection: sqlite3.Connection, table: str, *, is_wanted: bool) -> Iterator[None]:
    """Removes a table's triggers while it is filled. The new ones record that someone else changed its rows."""
    triggers, name = (
        {event: _quote(f"suture_{event}_{table}") for event in ("insert", "update", "delete")},
        Dialect().literal(table),
    )
    for trigger in triggers.values():
        connection.execute(f"DROP TRIGGER IF EXISTS {trigger}")
    yield
    if is_wanted:
        connection.execute(f"CREATE TABLE IF NOT EXISTS {_CHANGED} (name TEXT)")
        connection.execute(f"DELETE FROM {_CHANGED} WHERE name = {name}")
        note = f"INSERT INTO {_CHANGED} SELECT {name} WHERE {name} NOT IN {_CHANGED}"
        for event, trigger in triggers.items():
            connection.execute(f"CREATE TRIGGER {trigger} AFTER {event} ON {_quote(table)} BEGIN {note}; END")


def _declared(column: Column) -> str:
    """Chooses the SQLite type. Decimals are stored as text, because SQLite would round them to floats."""
    if column.type == "decimal" and column.length:
        return f"DECIMAL_TEXT({column.length},{column.scale})"
    return _DECLARED.get(column.type, "TEXT")


def _indexes_to_keep(connection: sqlite3.Connection, table: str, columns: Collection[str]) -> list[str]:
    """Returns the statements that created a table's indexes, except those on a column that it no longer has."""
    made = "SELECT name, sql FROM sqlite_schema WHERE type = 'index' AND tbl_name = ? COLLATE NOCASE AND sql NOT NULL"
    indexed = "SELECT name FROM pragma_index_info(?) WHERE name NOT NULL"
    return [
        sql
        for index, sql in connection.execute(made, [table]).fetchall()
        if all(column.lower() in columns for (column,) in connection.execute(indexed, [index]).fetchall())
    ]


def _fill(connection: sqlite3.Connection, engine: Engine, name: str, columns: Sequence[Column]) -> None:
    table, names, sql = _quote(name), [_quote(column.name) for column in columns], engine.dialect
    wanted = [_declared(column) for column in columns]
    present = {_quote(row[1]).lower(): row[2] for row in connection.execute(f"PRAGMA table_info({table})")}
    # Keep a table of the same shape, with its indexes. If a type differs, recreate it, or '007' could become 7.
    if list(present) == [name.lower() for name in names] and all(
        old == new or not _SUTURE_TYPE.fullmatch(old) for old, new in zip(present.values(), wanted, strict=True)
    ):
        connection.execute(f"DELETE FROM {table}")
    else:
        indexes = _indexes_to_keep(connection, name, {column.name.lower() for column in columns})
        connection.execute(f"DROP TABLE IF EXISTS {table}")
        definitions = map(" ".join, zip(names, wanted, strict=True))
        connection.execute(f"CREATE TABLE {table} ({', '.join(definitions)})")
        for index in indexes:
            # An index on an expression may name a column that has gone.
            with suppress(sqlite3.OperationalError):
                connection.execute(index)
    plain = {"integer": "integer", "boolean": "integer", "float": "float"}
    values = ", ".join(sql.cast(sql.quote(c.name), plain.get(c.type, "text")) for c in columns)  # type: ignore[arg-type]
    for batch in engine.batches(f"SELECT {values} FROM {engine.table('target', name)}"):
        rows = zip(*(column.to_pylist() for column in batch.columns), strict=True)
        connection.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(names))})", rows)
