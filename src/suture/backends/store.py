"""The interfaces of a store, which holds tables, and of a target. Also notices if a source changes during a run."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, ClassVar, Literal, NamedTuple, TypeAlias

from suture.backends.engine import T, Workers
from suture.core.errors import EngineError, InputError, OutputError, Problem, SutureError
from suture.core.files import add_ignore_rules, rule_for
from suture.core.origins import refuse_reserved_columns
from suture.core.schema import Column, ReadOptions, Source
from suture.core.stored import Document
from suture.core.urls import without_secrets
from suture.readers.formats import table_name
from suture.readers.inputs import passed_over_notes
from suture.readers.text import opened

if TYPE_CHECKING:
    from suture.backends.engine import Engine
    from suture.core.cdm import Cdm

TARGET_STATE = Document("the target's record of its pipelines", error=OutputError, if_damaged="Restore the target.")
CHECKSUMS = "checksums"
_REACH = (
    "Give each executor the same path or host, driver and login files, with any password in the URL or a variable. "
    "Or use the duckdb engine."
)


class Store(ABC):
    location: str
    """The path or URL as it was bound, including any password."""
    engine_name: ClassVar[str] = "duckdb"
    """The engine that queries it when nothing names one."""
    is_slow_to_open: ClassVar[bool] = False
    """Whether `open` opens the whole database again, so that its engine is the quicker way to look at many tables."""
    is_database: ClassVar[bool] = True
    """False for a folder or a bucket, in which each table is a file."""
    notices_changes: ClassVar[bool] = True
    """False if `fingerprint` differs each time that the store is opened, because it cannot tell."""
    _reached_by: Workers | None = None

    @property
    def label(self) -> str:
        """The location without its password, for messages and records."""
        return without_secrets(self.location)

    def identity(self) -> str:
        """Identifies the place, in the same way for any two bindings of it."""
        return self.label

    def dataset(self, table: str) -> tuple[str, str]:
        """Returns the table's OpenLineage namespace and name, which other tools give it too."""
        return "file", f"{Path(self.location).as_posix()}/{table}"

    @abstractmethod
    def tables(self) -> Sequence[str]:
        """Lists the tables' names, in lower case."""

    def names(self) -> Collection[str]:
        """Lists every name that `open` takes. Some are not in `tables`, such as that of a workbook with many sheets."""
        return self.tables()

    @abstractmethod
    def open(self, table: str, options: ReadOptions, wanted: Collection[str] = ()) -> Source | None:
        """Opens a table, or returns None if it does not exist. A table with typed columns is also a `TypedTable`.

        `wanted` names the columns that the caller expects, to help find a file's header. It does not select them.
        """

    @abstractmethod
    def fingerprint(self, table: str) -> str:
        """Returns text that changes whenever the table does."""

    def listed_name(self, table: str) -> str:
        """Returns the name that `tables` has for a table, if a step calls it by its full name."""
        return table

    def holder_of(self, table: str) -> Store:
        """Returns the store that holds the table. It is another only in a source that combines several places."""
        return self

    def files_of(self, table: str) -> Sequence[Path]:
        """Returns the files on this machine that hold the table."""
        return ()

    def contents(self, table: str, workers: Workers) -> str | None:
        """Returns text that follows from what the table holds, and not from sizes and times. None if there is none."""
        if not (files := self.files_of(table)):
            fingerprint = self.fingerprint(table)
            return fingerprint if not fingerprint or (self.is_database and self.notices_changes) else None
        return self.checksum_of(files, workers)

    def checksum_of(self, files: Sequence[Path], workers: Workers) -> str:
        """Returns a checksum of the files' bytes. This store reads each version of a file only once."""
        known: dict[tuple[Path, str], str] = vars(self).setdefault("_checksums_of_files", {})
        versions = [(file, file_fingerprint(file)) for file in files]
        if new := [version for version in versions if version not in known]:
            self.check_reach(workers)
            paths = [path for path, _ in new]
            checksums = workers.each(_checksum_of_file, paths, sum(path.stat().st_size for path in paths))
            known.update(zip(new, checksums, strict=True))
        return " ".join(known[version] for version in versions)

    @abstractmethod
    def row_counts(self, tables: Collection[str]) -> dict[str, int]:
        """Counts the rows of these tables, leaving out those that do not exist."""

    def listed_once(self) -> AbstractContextManager[None]:
        """Lets the store remember which tables it has, for a caller that goes through thousands of them."""
        return nullcontext()

    def snapshot(self, in_place: Store | None = None) -> AbstractContextManager[None]:
        """Reads all tables as they were at one moment, if this store can do so.

        `in_place` is the target, if the steps run in its server and so may read this store's tables directly.
        """
        return nullcontext()

    def watch(self, table: str) -> HasChanged:
        """Returns a function that says whether the table has changed. Call this before reading the table."""
        return comparing(partial(self.fingerprint, table))

    def skipped(self) -> Mapping[str, bool]:
        """Maps each file or folder here that is not read as a table to whether it is a folder."""
        return {}

    def passed_over(self) -> list[str]:
        """Returns notes on the files and folders here that are not read as tables."""
        return passed_over_notes(self.skipped())

    def subfolders(self) -> Mapping[str, Store]:
        """Opens each subfolder that is neither hidden nor one table in parts."""
        return {}

    def holds_any(self, names: Collection[str]) -> bool:
        """Whether there is a file or a folder here, hidden or not, with one of these names."""
        return False

    @property
    def needs_workers(self) -> bool:
        """Whether merely opening a table, or reading its first rows, may take reading all of it."""
        return True

    def open_for(
        self, workers: Workers, table: str, options: ReadOptions, wanted: Collection[str] = ()
    ) -> Source | None:
        """Opens a table for these workers to read. At most its first rows pass through this process."""
        self.check_reach(workers)
        return self.open(table, options, wanted)

    def open_all(self, workers: Workers, tables: Collection[str]) -> dict[str, Source | None]:
        """Opens several tables with no options. That is quicker than `open_for` in a store that is slow to open."""
        return {table: self.open_for(workers, table, ReadOptions()) for table in tables}

    def check_reach(self, workers: Workers) -> None:
        """Refuses a place that the workers cannot reach, or that means somewhere else to them, as localhost may."""
        if not workers.may_be_remote or workers is self._reached_by:
            return
        here = self._contents_seen()
        try:
            is_same = workers.call(self._contents_seen) == here
            fault = None if is_same else "they find other tables or another server there"
        except SutureError as error:
            fault = error.problems[0].what
        if fault:
            what = f"Spark's executors cannot use it, though this process can: {fault}"
            raise EngineError(Problem(what, self.label, advice=_REACH))
        self._reached_by = workers

    def _contents_seen(self) -> object:
        return sorted(self.tables())

    def __reduce__(self) -> tuple[object, ...]:
        """Pickles only the location, so that a worker opens the store again."""
        return type(self), (self.location,)


class Published(NamedTuple):
    """What a target holds between runs."""

    names: Collection[str] = ()
    state: str | None = None


class InitialTables(NamedTuple):
    """What the staging area starts with, by lower-case table name."""

    whole: Collection[str]
    """Tables that are copied with their rows."""
    emptied: Collection[str]
    dropped: Collection[str]


class Publication(NamedTuple):
    tables: Collection[str]
    """The staging tables that the run wrote."""
    dropped: Collection[str]
    state: str
    cdm: Cdm | None = None
    made: Collection[str] = ()
    """The tables that take their definition from the staging table."""
    filled: Collection[str] = ()
    """The site's tables, which keep their definition."""
    unwritten: Collection[str] = ()
    """The CDM's tables that no step has written. A site may have loaded them itself."""
    rebuilt: Collection[str] = ()
    """The tables that the next run will replace. The state gets their checksums, to show if others write to them."""

    def state_with(self, checksums: Mapping[str, str]) -> str:
        if not checksums:
            return self.state
        stored = TARGET_STATE.read(self.state, dict)
        return TARGET_STATE.dumps(stored | {CHECKSUMS: stored.get(CHECKSUMS, {}) | dict(checksums)})

    with_bad_keys: Collection[str] = ()
    """The CDM's tables in which the site accepts repeated or missing keys."""
    erases: bool = False
    """Whether removed rows must also go from the unused space in the target's file."""


class TargetStore(Store):
    """A store that a run can write. The run builds staging tables, and readers see none of them until `publish`."""

    publishes_atomically: ClassVar[bool] = True
    """False if tables are replaced one by one. If that is cut short, the next `lock` finishes it."""
    has_finished_publishing = False
    """Whether `lock` found publishing that was cut short, and finished it."""

    @abstractmethod
    def lock(self) -> AbstractContextManager[None]:
        """Locks the target, or refuses at once if another run has locked it."""

    @abstractmethod
    def published(self) -> Published: ...

    @abstractmethod
    def version(self) -> str:
        """Returns text that changes when someone writes something that publishing could undo."""

    @abstractmethod
    def publish(self, engine: Engine, work: Path, publication: Publication) -> None:
        """Publishes the staging tables and the state: all of them, or nothing."""

    def version_for(self, written: Collection[str]) -> str:
        """Returns the version, taking into account changes to the rows of these tables."""
        return self.version()

    def check_engine(self, engine_name: str) -> None:
        """Refuses an engine that cannot write this target."""

    def check_writers(self, workers: Workers) -> None:
        """Refuses a target that these workers could not write, before any work is done."""
        self.check_reach(workers)

    def check_names(self, tables: Collection[str]) -> None:
        """Refuses a table that could not be published, before any work is done."""

    def discard_staging(self) -> None:
        """Removes the staging tables that an engine keeps in the target's server. The lock must be held."""

    def staging_file(self, work: Path) -> Path:
        """Returns the file in which DuckDB keeps the staging tables of the run that has this work folder."""
        return work / "draft.duckdb"

    def begin_staging(self, work: Path, initial: InitialTables) -> None:
        """Prepares a new staging area, before the engine opens it."""

    def fill_staging(self, engine: Engine, initial: InitialTables) -> None:
        """Fills a new staging area, after the engine has opened it."""
        from suture.readers.table import TypedTable

        for name in (*initial.whole, *initial.emptied):
            table = self.open_for(engine.workers, name, ReadOptions())
            if table and not isinstance(table, TypedTable):
                what = f"the target's table '{name}' is a text file, whose columns have no types"
                raise OutputError(Problem(what, self.label, advice="Move it to the source, or save it as Parquet."))
            if isinstance(table, TypedTable):
                refuse_reserved_columns(table.columns, table.origin)
                engine.copy_in("target", name, table, rows=name in initial.whole)

    def views(self) -> set[str]:
        """Names the views among the published objects."""
        return set()

    def is_empty(self, table: str) -> bool:
        source = self.open(table, ReadOptions(max_rows=1))
        return source is not None and not any(map(len, source.read([0])))

    def row_counts(self, tables: Collection[str]) -> dict[str, int]:
        return {name: self._count(name) for name in set(tables).intersection(self.published().names)}

    @abstractmethod
    def checksums(self, tables: Collection[str]) -> dict[str, str]:
        """Returns `METHOD|VALUE` for each of these tables that exists. The value changes whenever the rows do."""

    def column_names(self, tables: Collection[str]) -> dict[str, list[str]]:
        """Lists these tables' columns in lower case. Files need not, because their checksums cover their columns."""
        return {}

    def ask(self, workers: Workers, question: Callable[[list[str]], T], tables: Collection[str]) -> T:
        """Calls `row_counts` or `checksums`. They may read whole tables, so on Spark an executor does it."""
        job = partial(question, sorted(tables))
        return workers.call(job) if tables and (self.needs_workers or not self.is_database) else job()

    def query_in_place(self, engine: Engine, table: str) -> tuple[str, Sequence[Column]] | None:
        """Returns SQL by which a run's engine reads a published table, and its columns. None if it must be copied."""
        return None

    def supplies_values(self, table: str, column: str, *, all_rows: bool) -> bool:
        """Whether the published table fills in this column where some staged rows, or all of them, have no value."""
        return False

    def unlimited_numbers(self, tables: Collection[str]) -> dict[str, list[str]]:
        """Lists, by table, the columns that hold numbers of any length. Staging tables have no such type."""
        return {}

    def _count(self, table: str) -> int:
        source = self.open(table, ReadOptions())
        return sum(map(len, source.read([0]))) if source else 0

    def _busy(self) -> Problem:
        return Problem("another run is writing this target", self.label, advice="Wait for it, or stop it.")


class LocalStore(TargetStore):
    """A file or a folder on this machine."""

    def __init__(self, path: Path | str) -> None:
        self._path = Path(path).resolve()
        self.location = str(self._path)

    def fingerprint(self, table: str) -> str:
        return self.version()

    def contents(self, table: str, workers: Workers) -> str | None:
        if not self._path.exists():
            return ""
        # A view's rows can follow from today's date.
        return None if table in self._view_names else super().contents(table, workers)

    @cached_property
    def _view_names(self) -> set[str]:
        return self.views()

    def files_of(self, table: str) -> Sequence[Path]:
        logs = (Path(f"{self._path}{ending}") for ending in (".wal", "-wal"))
        return [self._path, *(log for log in logs if log.exists() and log.stat().st_size)]

    def _private_folder(self) -> Path:
        """Returns Suture's private folder beside a database file, and makes git ignore both."""
        file = self._path
        folder = file.with_name(f".{file.name}.suture")
        folder.mkdir(parents=True, exist_ok=True)
        journals = (file.name + ending for ending in (".wal", "-wal", "-shm", "-journal"))
        add_ignore_rules(file.parent, map(rule_for, (file.name, *journals, f"{folder.name}/")))
        return folder


class DatabaseTarget(TargetStore):
    """A target that is written through one connection, which a worker may open for the process that has the lock."""

    @abstractmethod
    def share_lock(self) -> str:
        """Returns a ticket that a worker can pass to `joining_lock`. The lock must be held."""

    @abstractmethod
    def joining_lock(self, ticket: str) -> AbstractContextManager[None]:
        """Keeps other runs out, even if the process with the lock dies. Refuses if it has already released the lock."""

    def _lock_lost(self) -> Problem:
        return Problem("the run no longer holds this target's lock", self.label, advice="Resume, or run again.")


def matching_name(table: str, names: Collection[str]) -> str | None:
    """Returns the lower-case name in `names` that a script or a rules file means by `table`."""
    return next((name for name in (table.lower(), table_name(table)) if name in names), None)


def database_kind(path: Path) -> Literal["duckdb", "sqlite"] | None:
    """Tells from a file's first bytes which kind of database it is, if any."""
    if not path.is_file():
        return None
    with opened(path) as file:
        start = file.read(16)
    return "duckdb" if start[8:12] == b"DUCK" else "sqlite" if start == b"SQLite format 3\0" else None


def file_fingerprint(*paths: Path) -> str:
    """Fingerprints files by size, mtime and ctime. A copy can be given another file's mtime, but not its ctime."""
    facts = []
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            facts.append(path.stat())
    return " ".join(f"{fact.st_size}:{fact.st_mtime_ns}:{fact.st_ctime_ns}" for fact in facts)


def file_checksum(file: BinaryIO, size: int) -> str:
    checksum = 0
    while block := file.read(2**20):
        checksum = zlib.crc32(block, checksum)
    return f"crc32|{size} {checksum}"


def _checksum_of_file(path: Path) -> str:
    with opened(path) as file:
        return file_checksum(file, path.stat().st_size)


HasChanged: TypeAlias = Callable[[], bool]


def comparing(fingerprint: Callable[[], object]) -> HasChanged:
    """Takes a fingerprint now, and returns a function that says whether it has changed since."""
    before = fingerprint()
    return lambda: fingerprint() != before


class SourceWatch:
    """Notices a source that changes during a run. Add each before it is read, and `check` before publishing."""

    def __init__(self) -> None:
        self._sources: dict[Hashable, tuple[str, HasChanged]] = {}

    def add(self, name: str, has_changed: HasChanged, key: Hashable = None) -> None:
        """Watches a source, called `name` in messages. If it is added twice, its first state counts."""
        self._sources.setdefault(key or name, (name, has_changed))

    def check(self, skipped: Collection[Hashable] = ()) -> None:
        watched = (source for key, source in self._sources.items() if key not in skipped)
        if changed := [name for name, has_changed in watched if _is_gone_or(has_changed)]:
            what = "it changed while it was read, so nothing was published"
            advice = "Wait until nothing is writing it, or read a copy, and run again."
            raise InputError(*(Problem(what, name, advice=advice) for name in changed))


def _is_gone_or(has_changed: HasChanged) -> bool:
    try:
        return has_changed()
    except FileNotFoundError:
        return True
