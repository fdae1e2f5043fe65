"""A connection to PostgreSQL whose results do not depend on the site's settings, and whose errors quote no value.

The server loads binary values in half the time of text, but does not check their types: it would read a float's bytes
as an integer. So a table is sent as binary only if every column has exactly the type that is sent.
"""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import chain, islice
from typing import Any

import psycopg
import pyarrow as pa
import pyarrow.compute as pc
from psycopg.adapt import Buffer
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.numeric import NumericLoader
from pyarrow import csv

from suture.backends.messages import without_values, without_values_as_names
from suture.core.errors import EngineError, InputError, Problem
from suture.core.plan import Row
from suture.core.urls import Address

OLDEST_VERSION = 13
_BATCH_ROWS = 50_000
_SETTINGS = {
    "TimeZone": "UTC",
    "DateStyle": "ISO, YMD",
    "IntervalStyle": "postgres",
    "extra_float_digits": "1",
    "bytea_output": "hex",
    "standard_conforming_strings": "on",
    "default_transaction_isolation": "read committed",
    "synchronize_seqscans": "off",
    # Generated SQL has long expressions, which take longer to compile than to run.
    "jit": "off",
    # The connection that holds the lock is idle for most of a run.
    "idle_session_timeout": "0",
    "search_path": "pg_catalog",
}
_SEARCH_PATH = re.compile(r'(?:-c ?|--)search_path=("[^"]+"|[^, ]+)\S*')
# SQLSTATE classes whose messages are about the connection or the schema. Values appear only in their details.
_NOT_ABOUT_DATA = ("08", "21", "23", "25", "28", "2B", "40", "53", "54", "55", "57")
# SQLSTATE classes about SQL. These may quote a cell, because a cast to regtype, for one, reads a cell as SQL.
_ABOUT_SQL = ("0A", "3D", "3F", "42")


class _WholeNumbers(NumericLoader):
    """Loads a whole NUMERIC as an int, because a sum of integers is an integer on other engines."""

    def load(self, data: Buffer) -> Any:
        return int(bytes(data)) if bytes(data).lstrip(b"-").isdigit() else super().load(data)


def schema_of(address: Address) -> str:
    path = _SEARCH_PATH.search(address.options.get("options", ""))
    searched = path and (path[1].strip('"') if path[1].startswith('"') else path[1].lower())
    return address.options.get("schema") or searched or "public"


def _parameters(address: Address) -> dict[str, Any]:
    given = {"user": address.user, "password": address.password, "dbname": address.path}
    options = {name: value for name, value in address.options.items() if name != "schema"}
    usual = {"connect_timeout": 20, "fallback_application_name": "suture", "keepalives_idle": 60}
    place = conninfo_to_dict(f"postgresql://{address.host}", **options)
    return usual | {name: value for name, value in given.items() if value} | place | {"client_encoding": "UTF8"}


class PostgresConnection(AbstractContextManager["PostgresConnection"]):
    def __init__(self, address: Address, *, read_only: bool = False) -> None:
        self.address = address
        try:
            self.connection = psycopg.connect(autocommit=True, prepare_threshold=None, **_parameters(address))
        except psycopg.Error as error:
            reason = address.scrubbed(str(error).splitlines()[0].rpartition("failed: ")[2].strip(" ."))
            advice = "Check the server and the login. A password comes from the URL, PGPASSWORD or ~/.pgpass."
            raise InputError(Problem(f"cannot connect: {reason}", address.label, advice=advice)) from None
        if self.connection.info.server_version < OLDEST_VERSION * 10_000:
            self.close()
            raise InputError(Problem(f"PostgreSQL {OLDEST_VERSION} or newer is needed", address.label))
        self.connection.adapters.register_loader("numeric", _WholeNumbers)
        self.configure(**_SETTINGS, **({"default_transaction_read_only": "on"} if read_only else {}))
        # This stops the statement of a run that was killed. A server on Windows does not support it.
        with suppress(EngineError):
            self.configure(client_connection_check_interval="1000")

    def configure(self, **settings: str) -> None:
        """Applies settings, skipping those that this version of the server does not have."""
        known = "unnest($1::text[], $2::text[]) s (name, value) WHERE current_setting(name, true) IS NOT NULL"
        self.fetch(f"SELECT set_config(name, value, false) FROM {known}", list(settings), list(settings.values()))

    def allow_memory(self, setting: str, megabytes: int) -> None:
        """Raises a memory setting if it is lower. The defaults suit small queries, but a run's are large."""
        if self.value(f"SELECT pg_size_bytes(current_setting('{setting}'))") < megabytes * 2**20:
            self.configure(**{setting: f"{megabytes}MB"})

    @contextmanager
    def cursor(self, statement: str = "") -> Iterator[psycopg.RawCursor[Row]]:
        """Opens a cursor. Its errors may quote words from `statement`, and no others."""
        with self._translating(statement), psycopg.RawCursor(self.connection) as cursor:
            yield cursor

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Begins a transaction, or a savepoint if one is open."""
        with self._translating(), self.connection.transaction():
            yield

    @contextmanager
    def _translating(self, statement: str = "") -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            what = "the connection was lost" if self.connection.closed else safe_message(error, statement)
            raise EngineError(Problem(what, self.address.label)) from None

    def run(self, statement: str, *values: object) -> int:
        """Runs a statement and returns the number of rows affected."""
        with self.cursor(statement) as cursor:
            return cursor.execute(statement.encode(), values or None).rowcount

    def fetch(self, query: str, *values: object) -> list[Row]:
        with self.cursor(query) as cursor:
            return cursor.execute(query.encode(), values or None).fetchall()

    def value(self, query: str, *values: object) -> Any:
        rows = self.fetch(query, *values)
        return rows[0][0] if rows else None

    def copy_in(
        self, table: str, batches: Iterable[pa.RecordBatch], columns: Sequence[str] = (), *, freeze: bool = False
    ) -> None:
        """Copies batches into these quoted columns, or into all. Only the first may be read over this connection."""
        batches = iter(batches)
        if (first := next(batches, None)) is None:
            return
        names, batches = ", ".join(columns), chain([first], batches)
        with self.cursor() as cursor:
            types = binary_types(first.schema, self.types_of(cursor, f"SELECT {names or '*'} FROM {table}"))
            options = f"FORMAT {'binary' if types else 'csv'}, FREEZE {freeze}"
            with cursor.copy(f"COPY {table} {names and f'({names})'} FROM STDIN ({options})".encode()) as copy:
                for data in as_binary(batches, types) if types else as_csv(batches):
                    copy.write(memoryview(data).cast("B"))

    def types_of(self, cursor: psycopg.RawCursor[Row], query: str) -> list[str]:
        """Names the types of a query's columns. A domain has its base type's name, and an array has none."""
        described = cursor.execute(f"SELECT * FROM ({query}) q LIMIT 0".encode()).description or ()
        known = [(self.connection.adapters.types.get(column.type_code), column.type_code) for column in described]
        return [kind.name if kind and kind.oid == oid else "" for kind, oid in known]

    def copy_out(self, query: str, options: str = "") -> Iterator[bytes]:
        """Yields a query's result as CSV, in blocks of whole rows."""
        with self.cursor() as cursor, cursor.copy(f"COPY ({query}) TO STDOUT (FORMAT csv{options})".encode()) as copy:
            rows = iter(copy)
            while block := b"".join(islice(rows, _BATCH_ROWS)):
                yield block

    def batches(self, query: str, schema: pa.Schema, origin: str) -> Iterator[pa.RecordBatch]:
        for block in self.copy_out(query):
            yield from _parsed(block, schema, origin)

    def cancel(self) -> None:
        """Stops the running statement. Any thread may call this."""
        if self.connection.info.transaction_status == psycopg.pq.TransactionStatus.ACTIVE:
            with suppress(psycopg.Error):
                self.connection.cancel_safe(timeout=5)

    def close(self) -> None:
        self.connection.close()

    def __exit__(self, *_: object) -> None:
        self.close()


def _parsed(block: bytes, schema: pa.Schema, origin: str) -> Sequence[pa.RecordBatch]:
    names = [str(position) for position in range(len(schema))]
    nulls = {"null_values": [""], "strings_can_be_null": True, "quoted_strings_can_be_null": False}
    types = dict(zip(names, schema.types, strict=True))
    try:
        table = csv.read_csv(
            pa.BufferReader(block),
            csv.ReadOptions(column_names=names, block_size=len(block) + 1, use_threads=False),
            csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=types, true_values=["t"], false_values=["f"], **nulls),
        )
    except pa.ArrowInvalid as error:
        position = re.search(r"column #([0-9]+)", str(error))
        place = position and f"column {schema.names[int(position[1])]}"
        what = "it has a value that only PostgreSQL can hold, such as an infinite date"
        advice = "Declare the column's type under `sources:`. Such rows will then be rejected."
        raise InputError(Problem(what, origin, place=place, advice=advice)) from None
    return list(table.rename_columns(schema.names).to_batches())


def safe_message(error: psycopg.Error, statement: str) -> str:
    state, message = error.sqlstate or "08", " ".join((error.diag.message_primary or str(error)).split()).rstrip(".")
    # A site's trigger may say anything, under any SQLSTATE.
    if error.diag.source_function == "exec_stmt_raise" or not state.startswith(("22", *_ABOUT_SQL, *_NOT_ABOUT_DATA)):
        message = f"the server refused it with error {state} [message withheld]"
    elif (quoted := re.search('"(.*)"', message)) and f"THEN '{quoted[1]}' END AS INTEGER)" in statement:
        # SQL has no function that raises an error here, so a statement fails on purpose by casting its message.
        message = quoted[1]
    elif state.startswith("22"):
        message = without_values(message)
    elif state.startswith(_ABOUT_SQL) and (error.diag.context or not error.diag.statement_position):
        message = without_values_as_names(message, statement)
    column = re.match(r"COPY (\w+), line [0-9]+, column (\w+)", error.diag.context or "")
    return message + (f" in {column[1]}.{column[2]}" if column else "")


# A piece fits in the socket's buffer, so the server has work while the next is made.
_PIECE_ROWS = 10_000
_START, _END, _NULL = b"PGCOPY\n\xff\r\n\0" + bytes(8), b"\xff\xff", b"\xff\xff\xff\xff"
_DAYS_TO_2000 = 10_957
_BINARY: dict[str, pa.DataType] = {
    **dict.fromkeys(("text", "varchar", "bpchar"), pa.string()),
    **dict.fromkeys(("timestamp", "timestamptz"), pa.timestamp("us")),
    "int2": pa.int16(),
    "int4": pa.int32(),
    "int8": pa.int64(),
    "float8": pa.float64(),
    "date": pa.date32(),
    "bool": pa.bool_(),
}
_EPOCHS = {pa.date32(): (pa.int32(), _DAYS_TO_2000), pa.timestamp("us"): (pa.int64(), _DAYS_TO_2000 * 86_400 * 10**6)}


def binary_types(sent: pa.Schema, stored: Sequence[str]) -> list[pa.DataType] | None:
    """Returns the Arrow types to send to columns of the `stored` types, or None if the rows must go as text."""
    types = [_BINARY.get(name, pa.null()) for name in stored]
    is_alike = (
        name in _BINARY and (given == wanted or (pa.types.is_integer(given) and pa.types.is_integer(wanted)))
        for given, name, wanted in zip(sent.types, stored, types, strict=True)
    )
    return types if all(is_alike) else None


def as_csv(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Buffer]:
    for piece in _pieces(batches):
        text = pa.BufferOutputStream()
        as_text = pa.record_batch(list(map(_with_infinities_as_text, piece.columns)), piece.schema.names)
        csv.write_csv(as_text, text, csv.WriteOptions(include_header=False, batch_size=_PIECE_ROWS))
        yield text.getvalue()


def as_binary(batches: Iterable[pa.RecordBatch], types: Sequence[pa.DataType]) -> Iterator[pa.Buffer]:
    yield pa.py_buffer(_START)
    for piece in _pieces(batches):
        parts = [len(types).to_bytes(2, "big")]
        parts += [part for cells, kind in zip(piece.columns, types, strict=True) for part in _fields(cells.cast(kind))]
        rows = pc.binary_join_element_wise(*parts, b"", null_handling="replace")
        yield rows.buffers()[2][: rows.total_values_length]
    yield pa.py_buffer(_END)


def _pieces(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    return (batch.slice(start, _PIECE_ROWS) for batch in batches for start in range(0, len(batch), _PIECE_ROWS))


def _fields(cells: pa.Array) -> tuple[pa.Array | bytes, pa.Array]:
    """Returns each cell's length, which is -1 for a null, and its bytes."""
    if cells.type == pa.string():
        return _big_endian(pc.binary_length(cells).fill_null(-1)), cells.view(pa.binary())
    numbers = _numbers(cells)
    length = numbers.type.byte_width.to_bytes(4, "big")
    return pc.if_else(cells.is_valid(), length, _NULL) if cells.null_count else length, _big_endian(numbers)


def _numbers(cells: pa.Array) -> pa.Array:
    if cells.type not in _EPOCHS:
        return cells.cast(pa.int8()) if cells.type == pa.bool_() else cells
    kind, epoch = _EPOCHS[cells.type]
    moved, limit = pc.subtract(cells.view(kind), pa.scalar(epoch, kind)), 2 ** (kind.bit_width - 1)
    ends = _infinities(cells, pa.scalar(-limit, kind), pa.scalar(limit - 1, kind))
    return moved if ends is None else pc.coalesce(ends, moved)


def _with_infinities_as_text(cells: pa.Array) -> pa.Array:
    ends = _infinities(cells, "-infinity", "infinity") if cells.type in _EPOCHS else None
    return cells if ends is None else pc.coalesce(ends, cells.cast(pa.string()))


def _infinities(dates: pa.Array, first: object, last: object) -> pa.Array | None:
    """Maps DuckDB's infinite dates to `first` and `last`, and other dates to null. Returns None if there are none."""
    values = dates.view(_EPOCHS[dates.type][0])
    sizes, most = pc.abs(values), 2 ** (values.type.bit_width - 1) - 1
    if pc.max(sizes).as_py() != most:
        return None
    return pc.if_else(pc.equal(sizes, most), pc.if_else(pc.less(values, 0), first, last), None)


def _big_endian(numbers: pa.Array) -> pa.Array:
    given = numbers.view(pa.binary(numbers.type.byte_width)).cast(pa.binary())
    return pc.binary_reverse(given) if sys.byteorder == "little" else given
