"""The interface of an engine, which does the computing, and of its workers, which run Python on a table's rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, Self, TypeVar

from suture.core.origins import HIDDEN, LINE, RESERVED, WITH_LINES
from suture.core.plan import Report, Row, Scan, Statement, Write
from suture.core.schema import Column, Role, Source, TableName
from suture.core.spreadsheet import as_text_in_sql
from suture.core.sql import Dialect, any_of, case

if TYPE_CHECKING:
    import pyarrow as pa

    from suture.readers.table import TypedTable

T = TypeVar("T")


class Workers:
    """Runs jobs in this process. An engine such as Spark has a subclass that pickles them to other processes."""

    folder: Path | None = None
    """A private folder that other processes share with this one. It is deleted when the engine closes."""
    may_be_remote = False
    """Whether the workers may be on other machines, with other disks and another view of the network."""

    def call(self, job: Callable[[], T], size: int | None = None) -> T:
        """Runs a job, which must use absolute paths and be safe to repeat. `size` is the bytes it moves, if known."""
        return job()

    def each(self, function: Callable[[Any], T], items: Sequence[Any], size: int | None = None) -> list[T]:
        """Works like `call`, with one job for each item. The jobs may run side by side."""
        return list(map(function, items))

    def portable(self, source: Source) -> Source:
        """Returns the same rows in a form that can be passed to a job."""
        return source

    def check_shared(self, folder: Path) -> None:
        """Refuses a folder that the workers cannot write, or do not share with this process."""


HERE = Workers()


Purpose = Literal["run", "dry_run", "throwaway", "read"]
"""What an engine is opened for. This decides what its `target` role is.

- `run`: the staging copy of the target. It outlives the engine, so that the run can resume or publish.
- `dry_run`: a staging copy without rows, against which statements are checked.
- `throwaway`: a staging copy with rows, which is never published.
- `read`: the published tables, which are only read. Work tables can still be made.
"""


class Capabilities(NamedTuple):
    """How the engines differ. A test keeps the table in docs/guides/databases.md in step with these."""

    runs: str
    targets: str
    read_in_place: str
    has_transactions: bool
    changes_rows: bool
    """Whether rows can be updated and deleted in place."""
    has_functions: bool
    """Whether scripts may define macros or functions."""
    has_resource_limits: bool
    """Whether it obeys --memory-limit and --threads."""
    runs_in_target: bool = False
    """Whether it works inside the target's server, and so cannot be opened without the target."""
    has_workers: bool = False
    """Whether other processes, which may be on other machines, handle the rows."""


class Numbered(NamedTuple):
    """How a script can read a source table together with each row's line."""

    relation: str | None
    """None for the table itself."""
    hidden: Sequence[str] = (LINE,)
    """The columns that the relation has and the table does not."""
    line: str = "{}." + LINE
    """SQL for the line, in which `{}` stands for the relation's alias."""


def with_lines(name: str) -> str:
    """Returns the name of the table or view that has a source table's rows with their lines."""
    return WITH_LINES + sha256(name.encode()).hexdigest()[:12]


class Engine(ABC):
    """Holds a run's work tables and the tables of its three roles. Up to `parallelism` threads may call it at once.

    A run first gives each role its tables, then calls `seal`. After that, only the target can be written.
    """

    dialect: Dialect
    capabilities: ClassVar[Capabilities]
    purpose: Purpose
    parallelism: int = 1
    workers: Workers = HERE

    # Work tables and queries

    @abstractmethod
    def load(self, table: str, columns: Sequence[Column], rows: Sequence[Row]) -> None:
        """Makes a work table from values."""

    @abstractmethod
    def stage(self, table: str, query: str, scan: Scan | None = None) -> None:
        """Makes a work table from a query, which may read the rows of `scan`."""

    @abstractmethod
    def adopt(self, table: str, file: Path) -> None:
        """Makes a work table from a Parquet file, in order. The file must stay until the table is dropped."""

    @abstractmethod
    def drop(self, table: str) -> None: ...

    @abstractmethod
    def fetch(self, query: str) -> list[Row]: ...

    @abstractmethod
    def batches(self, query: str) -> Iterator[pa.RecordBatch]: ...

    @contextmanager
    def offering(self, query: str) -> Iterator[Callable[[], Iterator[pa.RecordBatch]]]:
        """Provides a function that the engine's workers can call to get the query's batches."""
        yield partial(self.batches, query)

    def count_rows(self, source: Source) -> int:
        """Counts a source's rows, including those that do not fit its header."""
        return rows_in(source)

    # The tables of the roles

    @abstractmethod
    def table(self, role: Role, name: str) -> str:
        """Returns the name that generated SQL uses for a role's table."""

    @abstractmethod
    def objects(self, role: Role) -> Mapping[str, str]:
        """Returns the kind (table, view, sequence, ...) of each object in a role, by lower-case name."""

    @abstractmethod
    def all_columns(self, role: Role, name: str) -> Sequence[Column] | None:
        """Returns the columns of a table or view, or None if it does not exist."""

    def columns(self, role: Role, name: str) -> Sequence[Column] | None:
        """Works like `all_columns`, without those in which a run keeps the rows' origins."""
        found = self.all_columns(role, name)
        return found and [column for column in found if column.name not in HIDDEN]

    def visible(self, role: Role, name: str) -> str:
        """Returns a table, or a subquery that needs an alias, in which `*` gives no hidden column."""
        found, table = self.all_columns(role, name) or () if role == "target" else (), self.table(role, name)
        names = [self.dialect.quote(column.name) for column in found if column.name not in HIDDEN]
        return f"(SELECT {', '.join(names)} FROM {table})" if len(names) < len(found) else table

    def generated_columns(self, name: str) -> Collection[str]:
        """Names the columns of a staged table that an INSERT with no list of columns passes over."""
        return ()

    def spelt(self, role: Role, name: str) -> str:
        """Returns a table's quoted name as a script must spell it."""
        return self.dialect.quote(name)

    @abstractmethod
    def hide_lines(self, name: str, *, as_table: bool = False) -> None:
        """Hides from scripts the last column of a source table that was just written, which has each row's line.

        With `as_table`, what scripts see must be a table and not a view.
        """

    @abstractmethod
    def numbered(self, name: str) -> Numbered | None:
        """Says how to read a source table with the lines that its `Source` gives. None if there is no such table."""

    @abstractmethod
    def drop_columns(self, tables: Collection[str], columns: Collection[str]) -> None:
        """Removes these columns from those of the target's tables that have them. Call it outside a transaction."""

    @abstractmethod
    def source(self, role: Role, name: str) -> Source:
        """Opens a role's table as numbered rows of text, for the steps that account for each row."""

    @abstractmethod
    def read_in_place(self, role: Role, location: str) -> bool:
        """Binds a role to a database without copying it. Returns False if this engine cannot do so."""

    @abstractmethod
    def copy_in(self, role: Role, name: str, table: TypedTable, *, rows: bool = True) -> None:
        """Copies a typed table into a role. With `rows=False`, copies only its columns."""

    @abstractmethod
    def create(self, role: Role, tables: Mapping[str, Sequence[Column]]) -> None:
        """Creates these tables, empty, unless they exist."""

    @abstractmethod
    def write(self, write: Write, role: Role = "target") -> int:
        """Writes rows by column name, creating the table if needed. Returns the number of rows written."""

    @abstractmethod
    def discard(self, dropped: Collection[str], emptied: Collection[str]) -> None:
        """Drops and empties objects in the target. Names that do not exist are ignored."""

    def set_default(self, table: str, column: str, text: str) -> None:
        """Gives a column of the target a value for the new rows that leave it out."""
        sql = self.dialect
        change = f"ALTER TABLE target.{sql.quote(table)} ALTER {sql.quote(column)} SET DEFAULT {sql.literal(text)}"
        with self.transaction():
            self.execute(Statement(change, f"target.{table}", 1, {}))

    @contextmanager
    def borrowing(self, table: TypedTable) -> Iterator[str]:
        """Provides a name under which a table of the published target can be queried, during a run."""
        self.discard([name := f"{RESERVED}borrowed"], ())
        self.copy_in("target", name, table)
        try:
            yield self.table("target", name)
        finally:
            self.discard([name], ())

    def count(self, name: str) -> int:
        return int(self.fetch(f"SELECT count(*) FROM {self.table('target', name)}")[0][0])

    def counts(self, names: Iterable[str]) -> dict[str, int]:
        """Counts the rows of those of these names that are tables of the target."""
        kinds = self.objects("target")
        return self._count_all([name for name in names if kinds.get(name) == "table"])

    def _count_all(self, tables: Sequence[str]) -> dict[str, int]:
        return {name: self.count(name) for name in tables}

    def stored_order(self, role: Role, name: str) -> str:
        """Returns the clause that makes a query of this one table give its rows in the order of writing."""
        return ""

    def row_number(self, role: Role, name: str) -> str | None:
        """Returns SQL for an integer that tells this table's rows apart, in the order of writing, if there is one."""
        return None

    def stored(self, name: str) -> TypedTable:
        """Opens a table of the target in a form that workers can read. Only an engine with workers needs this."""
        raise NotImplementedError

    def spell(self, spellings: Mapping[TableName, str]) -> None:  # noqa: B027 - most engines have nothing to do
        """Records how scripts spell names with non-ASCII capitals, for an engine that tells Ä from ä."""

    def low_memory_mode(self, columns: int) -> AbstractContextManager[None]:
        """Spills to disk early while sources with this many columns in all are read and stored."""
        return nullcontext()

    def release_memory(self) -> None:  # noqa: B027 - most engines keep nothing in this process
        """Gives back the memory that only caches stored tables. Call it while nothing else runs."""

    @abstractmethod
    def seal(self) -> None:
        """Makes the source and the vocabulary read-only, and puts files out of scripts' reach."""

    # Users' statements, and the state that is saved with them

    @abstractmethod
    def transaction(self) -> AbstractContextManager[None]:
        """Makes this thread's calls succeed or fail together. Temporary tables are dropped at the end."""

    @abstractmethod
    def execute(self, statement: Statement, *, dry_run: bool = False) -> int | None:
        """Runs a user's statement and returns the rows that it affected. A dry run checks it and moves no rows."""

    @abstractmethod
    def describe(self, query: Statement) -> list[str]:
        """Returns the names of the columns of a query that is written as a script would write it, and reads no row."""

    @abstractmethod
    def answer(self, query: Statement) -> list[Row]:
        """Returns the few rows of a query that is written as a script would write it."""

    def query(self, statement: Statement, *, sees_hidden: bool = False) -> str:
        """Turns a user's query, in the engine's dialect, into SQL that `fetch` takes."""
        from suture.core.sql.binding import bind_query

        return bind_query(statement, self.dialect, self.table if sees_hidden else self.visible)

    @abstractmethod
    def load_state(self) -> str | None:
        """Returns the text that `save_state` last committed with the staging tables."""

    @abstractmethod
    def save_state(self, state: str) -> None: ...

    # Files

    @abstractmethod
    def export_text(self, rows: Write | Report, path: Path, separator: str) -> None:
        """Writes delimited text with a header, quoting only the cells that need it."""

    def export_parquet(self, write: Write, path: Path, after: Path | None = None) -> None:
        """Writes a typed Parquet file, starting with the rows of the file `after`."""
        raise NotImplementedError("this engine does not write Parquet files")

    def export_database(self, write: Write, path: Path) -> None:
        """Writes a typed table into a DuckDB file."""
        raise NotImplementedError("this engine does not write DuckDB files")

    def export_table(self, name: str, path: Path) -> None:
        """Writes a table of the target as one Parquet file."""
        self.export_parquet(Write(name, f"SELECT * FROM {self.table('target', name)}", ()), path)

    def typed(self, query: str, columns: Sequence[Column]) -> str:
        """Casts each of the query's columns to its stored type. With no columns, returns the query unchanged."""
        if not columns:
            return query
        sql = self.dialect
        values = ", ".join(f"CAST({sql.quote(c.name)} AS {sql.column_type(c)}) AS {sql.quote(c.name)}" for c in columns)
        return f"SELECT {values} FROM ({query}) q"

    def safe_for_spreadsheets(self, rows: Write | Report) -> str:
        """Returns the query of a text file's rows. In lists, text is escaped so that no spreadsheet runs it."""
        if isinstance(rows, Write) or rows.is_id_map:
            return rows.query
        sql, cells = self.dialect, []
        for column in rows.columns:
            name = sql.quote(column.name)
            cells.append(f"{as_text_in_sql(sql, sql.cast(name, 'text'))} AS {name}" if column.type == "text" else name)
        return f"SELECT {', '.join(cells)} FROM ({rows.query}) q"

    def delimited(self, rows: Write | Report, separator: str) -> tuple[str, str]:
        """Returns the header of a text file, and the SQL that turns each row into a line."""
        sql, special = self.dialect, (separator, '"', "\n", "\r")
        pieces, gap = [], ""
        for column in rows.columns:
            if isinstance(rows, Report) or column.name not in rows.empty:
                cell = sql.cast(sql.quote(column.name), "text")
                if column.type == "text" or (column.type == "datetime" and separator in ": "):
                    needs_quotes = any_of(f"contains({cell}, {sql.literal(character)})" for character in special)
                    cell = case((needs_quotes, f"""concat('"', replace({cell}, '"', '""'), '"')"""), otherwise=cell)
                pieces += [sql.literal(gap), cell]
                gap = ""
            gap += separator
        names = (Dialect().quote(c.name) if set(c.name) & set(special) else c.name for c in rows.columns)
        return separator.join(names), sql.concat([*pieces, sql.literal(gap[:-1])])

    # Stopping

    @abstractmethod
    def interrupt(self) -> None:
        """Stops whatever is running. Any thread may call this."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def rows_in(source: Source, threads: int | None = None) -> int:
    return sum(map(len, source.read([0], threads)))


def arrow_rows(columns: Sequence[Column], rows: Sequence[Row]) -> pa.Table:
    """Converts the rows of a `Load` to Arrow. Every column that is not an integer is text."""
    import pyarrow as pa

    cells = list(zip(*rows, strict=True)) or [() for _ in columns]
    types = (pa.int64() if column.type == "integer" else pa.string() for column in columns)
    return pa.table(list(map(pa.array, cells, types)), [column.name for column in columns])


class PlanTarget(Protocol):
    """Receives a plan's results. Readers see none of them until they are published."""

    def write(self, write: Write) -> None: ...

    def report(self, report: Report) -> None: ...
