"""Connections to DuckDB: their limits, their transactions, users' statements, and errors without patient data."""

import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from itertools import pairwise
from pathlib import Path
from threading import get_ident

import duckdb
import pyarrow as pa

from suture.backends.messages import WITHHELD, without_values, without_values_as_names
from suture.core.errors import EngineError, OutputError, Problem, ScriptError, SutureError
from suture.core.limits import resources
from suture.core.plan import Row, Statement
from suture.core.sql import Dialect
from suture.readers.batches import regrouped

Connection = duckdb.DuckDBPyConnection
Config = dict[str, str | bool | int | float | list[str]]

# By default, DuckDB downloads extensions and reads Python variables as tables.
OFFLINE: Config = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
STORAGE_VERSION = "v1.4.0"
"""The version of published files. Only DuckDB's newest release can open files in its default version."""
PUBLISHING: Config = {**OFFLINE, "storage_compatibility_version": STORAGE_VERSION}
BATCH_ROWS = 100_000
# DuckDB stores a batch of this size as it comes, and copies smaller ones a second time.
_ROW_GROUP = 122_880
# DuckDB's limit does not count the interpreter, the readers' buffers or its overheads, so it gets only a share.
_ENGINE_SHARE, _READER_SHARE = 0.6, 0.2
_BESIDE_THE_ENGINE, _LEAST_FOR_THE_ENGINE = 280 * 10**6, 150 * 10**6
_MEMORY_FOR_A_THREAD, _MEMORY_FOR_A_READER = 250 * 10**6, 125 * 10**6
_ABOUT_SQL = (duckdb.ParserException, duckdb.BinderException, duckdb.CatalogException, duckdb.DependencyException)
_ENGINE_OPENINGS = (
    *("Could not", "More than one row", "Malformed JSON", "Invalid "),
    *("Values were not", "Failed to", "Cannot "),
)
_LOW_MEMORY_BYTES = 450 * 10**6
# Each thread holds a group of rows several times over, and that much cannot spill. Of long texts it holds fewer.
_BYTES_FOR_A_COLUMN, _TEXTS_IN_MEMORY = 12 * 10**6, 100_000
_MEMORY_NOW = """
    SELECT current_setting('threads'), parse_formatted_bytes(current_setting('memory_limit')), sum(memory_usage_bytes)
    FROM duckdb_memory() WHERE tag NOT IN ('BASE_TABLE', 'OVERFLOW_STRINGS', 'EXTERNAL_FILE_CACHE')"""
"""The threads, the memory limit, and the memory that is in use apart from caches."""
# By default, the allocator holds on to hundreds of megabytes that have been freed.
_FREEING_MEMORY: Config = {"allocator_bulk_deallocation_flush_threshold": "64MB", "allocator_flush_threshold": "32MB"}
_CACHE_KEPT = 50 * 10**6
_AT_COMMIT = "Failed to commit: "


SQL = Dialect()


def memory_setting(*, is_beside_engine: bool = False) -> Config:
    """Returns DuckDB's part of the memory limit, if there is one. Reading a file for an engine takes a smaller part."""
    if not (limit := resources().memory):
        return {}
    memory = max(_MEMORY_FOR_A_READER, int(limit * _READER_SHARE)) if is_beside_engine else _engine_memory(limit)
    return {"memory_limit": f"{memory}B", "threads": min(os.cpu_count() or 1, memory // _MEMORY_FOR_A_READER)}


def _engine_memory(limit: int) -> int:
    return max(_LEAST_FOR_THE_ENGINE, min(int(limit * _ENGINE_SHARE), limit - _BESIDE_THE_ENGINE))


class Database:
    """One DuckDB instance in this process, which gives each call a connection."""

    def __init__(self, scratch: Path) -> None:
        memory_limit, threads = resources()
        config: Config = {**OFFLINE, **_FREEING_MEMORY, "temp_directory": str(scratch / "spill")}
        cores = threads or os.cpu_count() or 1
        self.parallelism = min(cores + 1, 8) if cores > 1 else 1
        if threads:
            config["threads"] = threads
        elif not memory_limit:
            # Otherwise half of all checkpoints use one core fewer, while the calling thread only waits.
            config["external_threads"] = 0
        if memory_limit:
            memory = _engine_memory(memory_limit)
            # Each thread needs working memory that cannot spill to disk.
            self.parallelism = max(1, min(cores, memory // _MEMORY_FOR_A_THREAD))
            config |= {"memory_limit": f"{memory}B", "threads": self.parallelism}
        self.root = duckdb.connect(config=config)
        self._cores = cores
        # DuckDB rounds the limit down when it shows it, so it is asked only once.
        self._usual_limit = config.get("memory_limit") or f"{self.root.execute(_MEMORY_NOW).fetchall()[0][1]}B"
        self._is_low_memory_mode = bool(memory_limit)
        """Turns off reading ahead and large batches, whose memory DuckDB does not count."""
        self._allow_text: Callable[[int], None] | None = None
        """In `low_memory_mode`, makes room for rows that have this many bytes."""
        self._busy: set[Connection] = set()
        self._transaction: tuple[int, Connection] | None = None
        # The host's time zone would make a timestamp's date differ from site to site.
        self.root.execute("SET GLOBAL TimeZone = 'UTC'")
        # Following a statement's rows tries pieces of it, which DuckDB may refuse.
        self.root.execute("SET GLOBAL default_transaction_invalidation_policy = 'SYNTACTIC_ERRORS_DO_NOT_INVALIDATE'")

    @property
    def readers(self) -> int:
        return 1 if self._is_low_memory_mode else min(self._cores, pa.cpu_count())

    def in_row_groups(self, batches: Iterable[pa.RecordBatch]) -> Iterable[pa.RecordBatch]:
        return map(self._with_room, batches) if self._is_low_memory_mode else regrouped(batches, _ROW_GROUP)

    def _with_room(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Later rows may be far longer than the first, and a limit that no user set must not fail the run."""
        if self._allow_text and len(batch):
            self._allow_text(batch.nbytes // len(batch))
        return batch

    @contextmanager
    def new_connection(self) -> Iterator[Connection]:
        connection = self.root.cursor()
        self._busy.add(connection)
        try:
            with translating():
                yield connection
        finally:
            self._busy.discard(connection)
            connection.close()

    @property
    def is_in_transaction(self) -> bool:
        return bool(self._transaction and self._transaction[0] == get_ident())

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        """Uses this thread's open transaction if it has one, and otherwise a new connection."""
        if self._transaction and self.is_in_transaction:
            with translating():
                yield self._transaction[1]
        else:
            with self.new_connection() as connection:
                yield connection

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self.new_connection() as connection:
            connection.execute("SET search_path = 'target.main,memory.main'; BEGIN")
            self._transaction = get_ident(), connection
            try:
                yield
                connection.execute("COMMIT")
            finally:
                # Closing the connection rolls back whatever was not committed.
                self._transaction = None

    @contextmanager
    def low_memory_mode(self, columns: int) -> Iterator[None]:
        if self._is_low_memory_mode:
            yield
            return
        threads, usual, in_use = self.root.execute(_MEMORY_NOW).fetchall()[0]
        limit = 0

        def allow_text(row_bytes: int) -> None:
            nonlocal limit
            needed = in_use + max(_LOW_MEMORY_BYTES, columns * _BYTES_FOR_A_COLUMN + row_bytes * _TEXTS_IN_MEMORY)
            if (needed := min(needed, usual)) > limit:
                with self.new_connection() as connection:
                    connection.execute(f"SET memory_limit = '{(limit := needed)}B'")

        allow_text(0)
        self.root.execute(f"SET threads = {min(threads, 2)}")
        self._is_low_memory_mode, self._allow_text = True, allow_text
        try:
            yield
        finally:
            self._is_low_memory_mode, self._allow_text = False, None
            # After a fatal error, such as a full disk, DuckDB takes no more statements.
            with suppress(duckdb.FatalException):
                self.root.execute(f"SET threads = {threads}; SET memory_limit = '{usual}B'")

    def release_cache(self) -> None:
        """DuckDB keeps the blocks that it has read until it reaches its limit, so this lowers that for a moment."""
        with self.new_connection() as connection:
            in_use = connection.execute(_MEMORY_NOW).fetchall()[0][2]
            with suppress(duckdb.OutOfMemoryException):
                connection.execute(f"SET memory_limit = '{in_use + _CACHE_KEPT}B'")
            connection.execute(f"SET memory_limit = '{self._usual_limit}'")

    def interrupt(self) -> None:
        for connection in list(self._busy):
            with suppress(duckdb.ConnectionException):
                connection.interrupt()


@contextmanager
def streaming(
    connection: Connection, name: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]
) -> Iterator[None]:
    """Lets the connection read the batches once. An error in their reader is raised as it is, not wrapped by DuckDB."""
    failures: list[Exception] = []
    # DuckDB asks for the batches from its own threads, which do not have the caller's limits.
    context, remaining = copy_context(), iter(batches)

    def guarded() -> Iterator[pa.RecordBatch]:
        try:
            while (batch := context.run(next, remaining, None)) is not None:
                yield batch
        except Exception as error:
            failures.append(error)

    connection.register(name, pa.RecordBatchReader.from_batches(schema, guarded()))
    yield
    connection.unregister(name)
    if failures:
        raise failures[0]


@contextmanager
def translating() -> Iterator[None]:
    try:
        yield
    except duckdb.Error as error:
        raise translated(error) from None


def translated(error: duckdb.Error) -> SutureError:
    first_line = str(error).splitlines()[0]
    if isinstance(error, duckdb.OutOfMemoryException):
        advice = "Raise --memory-limit, lower --threads, or free disk space beside the output."
        return EngineError(Problem("the engine ran out of memory or of room to spill to disk", advice=advice))
    # A commit that finds the disk full fails as a transaction.
    is_of_storage = isinstance(error, duckdb.TransactionException | duckdb.FatalException)
    if isinstance(error, duckdb.IOException) or (is_of_storage and "Could not write file" in first_line):
        advice = "Check the free disk space and your permissions. Any earlier result is still there."
        # A failed background write wraps its cause in JSON.
        cause = re.sub(r'.*"exception_message":"(.*?)","errno".*', r"\1", first_line).replace('\\"', '"')
        return OutputError(Problem(cause.removeprefix("IO Error: "), advice=advice))
    if f"{_AT_COMMIT}Cannot serialize" in first_line:
        what = "DuckDB 1.4 could not open a target with this view or macro, which uses newer syntax such as NEAREST"
        return OutputError(Problem(what, advice="Store its rows instead, with CREATE TABLE ... AS."))
    kind, _, message = first_line.partition(": ")
    shown = safe_message(error, message, "", before_rows="\nLINE " in str(error))
    failure = EngineError(f"{kind}: {shown}")
    failure.private = message if shown != message else None
    return failure


def safe_message(error: duckdb.Error, message: str, statement: str, *, before_rows: bool) -> str:
    """Removes patient data from a message. `before_rows` says that the error arose before any row was read."""
    if f"'{message}'" in statement or isinstance(error, duckdb.PermissionException):
        return message
    if isinstance(error, _ABOUT_SQL):
        return message if before_rows else without_values_as_names(message, statement)
    # The SQL function error() prints its argument without quotes, so none of its message is safe.
    if isinstance(error, duckdb.InvalidInputException) and (
        not message.startswith(_ENGINE_OPENINGS) or re.search(r'(?i)\berror"?\s*\(', statement)
    ):
        return WITHHELD
    opening = _AT_COMMIT if message.startswith(_AT_COMMIT) else ""
    return opening + without_values(message.removeprefix(opening))


# A script's SELECT is read through `execute`, because only then do its errors have a position.
warnings.filterwarnings("ignore", "Arrow output on a DB-API result", UserWarning)

_MOVES_ROWS = {"SELECT", "INSERT", "UPDATE", "DELETE", "MERGE_INTO"}
_CREATES_AS = re.compile(r"create\s+(or\s+replace\s+)?(temp\w*\s+)?table\b", re.IGNORECASE)
# EXPLAIN and PREPARE can wrap a COPY, and DETACH then ATTACH would undo READ_ONLY, so all else is refused.
_ALLOWED = {"SELECT", "INSERT", "UPDATE", "DELETE", "MERGE_INTO", "CREATE", "DROP", "ALTER"}
# DuckDB expands a PIVOT without listed values, or a new column with a default, into several statements.
_MAY_BE_SEVERAL = re.compile(r"(create|alter|insert|update|delete|merge|select|with|from|pivot\w*) |\(")
_BEYOND_THE_TARGET = re.compile(
    r"(create|drop|alter) (or replace )?((temp|temporary|persistent) )?(secret|schema|database)\b|update extensions$"
)
_NEWER_STORAGE = re.compile(r"([A-Z]+ columns|CREATE [A-Z]+) (are not|is only) supported (in|for) storage versions")
_ACTS_ON_THE_ENGINE = re.compile(
    r"(en|dis)able_(logging|profiling)|(force_)?checkpoint|\w+_external_resource\w*|\w+_grammar_extension"
    r"|query(_table)?|json_execute_serialized_sql"
)


def run_statement(connection: Connection, statement: Statement, *, dry_run: bool) -> int | None:
    """Runs a user's statement and returns the rows that it affected. A dry run only plans it."""
    connection.execute("SET errors_as_json = true")
    text, skipped = statement.text, 0
    try:
        kind = allowed_kind(connection, statement)
        if dry_run and kind in _MOVES_ROWS:
            text, skipped = f"EXPLAIN {text}", len("EXPLAIN ")
        elif dry_run and _CREATES_AS.match(text):
            with suppress(duckdb.ParserException):
                text = connection.extract_statements(f"{text}\nWITH NO DATA")[0].query
        result = connection.execute(text, dict(statement.parameters) or None)
        if kind == "SELECT" and not dry_run:
            return sum(len(batch) for batch in result.to_arrow_reader(BATCH_ROWS) or ())
        is_count = [column[0] for column in result.description] == ["Count"]
        row = result.fetchone()
    except duckdb.Error as error:
        raise script_error(error, statement, skipped, dry_run=dry_run) from None
    finally:
        with suppress(duckdb.Error):
            connection.execute("SET errors_as_json = false")
    return int(row[0]) if row and is_count else None


def fetch_query(connection: Connection, query: Statement) -> list[Row]:
    """Runs a query that is made of pieces of a user's statement."""
    try:
        allowed_kind(connection, query)
        return connection.execute(query.text, dict(query.parameters) or None).fetchall()
    except duckdb.Error as error:
        raise script_error(error, query, 0, dry_run=False) from None


def allowed_kind(connection: Connection, statement: Statement) -> str:
    """Returns the statement's kind, or refuses it. This asks DuckDB's parser, in case Suture's read it differently."""
    words = words_of(statement.text)
    opening = " ".join(words[:6])
    calls = sorted(filter(_ACTS_ON_THE_ENGINE.fullmatch, called_functions(words)))
    if beyond := _BEYOND_THE_TARGET.match(opening):
        refused = beyond[0].upper()
    elif calls:
        refused = f"{calls[0]}()"
    else:
        kinds = [parsed.type.name for parsed in connection.extract_statements(statement.text)]
        if len(kinds) == 1 and (kinds[0] in _ALLOWED or (kinds[0] == "MULTI" and _MAY_BE_SEVERAL.match(opening))):
            return kinds[0]
        refused = " and ".join(kinds)
    what, advice = f"{refused} is not allowed in a pipeline's script", "Use only tables of source, target and vocab."
    raise ScriptError(Problem(what, statement.file, statement.line, advice=advice))


def called_functions(words: list[str]) -> set[str]:
    return {word for word, then in pairwise(words) if then == "("}


def words_of(text: str) -> list[str]:
    """Returns the first word or symbol of each token, leaving out comments."""
    data, start = text.encode().lower(), re.compile(rb'"?(\w+|.?)', re.DOTALL)
    found = (start.match(data, at) for at, kind in duckdb.tokenize(text) if kind.name != "comment")
    return [match[1].decode(errors="replace") for match in found if match]


def script_error(error: duckdb.Error, statement: Statement, skipped: int, *, dry_run: bool) -> ScriptError:
    """Turns DuckDB's error into ours. `skipped` is the number of characters that Suture put before the statement."""
    kind, _, rest = str(error).partition(": ")
    try:
        details = json.loads(rest)
    except ValueError:
        details = {"exception_message": rest}
    whole = " ".join(str(details.get("exception_message", rest)).split())
    if isinstance(error, duckdb.OutOfMemoryException | duckdb.IOException | duckdb.InterruptException):
        problem = translated(type(error)(f"{kind}: {whole}")).problems[0]
        return ScriptError(problem._replace(file=statement.file, line=statement.line))
    if newer := _NEWER_STORAGE.match(whole):
        what = f"DuckDB 1.4 could not read a target that has {newer[1]}"
        advice = "Cast such a column to JSON, text or a STRUCT with named fields, or use a temporary table."
        return ScriptError(Problem(what, statement.file, statement.line, advice=advice))
    position = max(0, int(details.get("position", 0)) - skipped)
    line = statement.line + statement.text.encode()[:position].count(b"\n")
    shown = safe_message(error, whole, statement.text, before_rows=dry_run or "position" in details)
    # A PIVOT turns cells into column names, so only a dry run may suggest names.
    shown = shown if dry_run else shown.partition(" Candidate bindings:")[0].rstrip("!")
    failure = ScriptError(Problem(f"{kind}: {shown}".rstrip("."), statement.file, line))
    failure.private = whole if shown != whole else None
    failure.is_about_sql = isinstance(error, duckdb.ParserException | duckdb.BinderException | duckdb.CatalogException)
    return failure
