"""Opens an engine by its name and a store by its path or URL, and publishes from the one to the other."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Literal, get_args

from suture.backends.engine import HERE, Capabilities, Engine, Purpose, Workers
from suture.backends.store import DatabaseTarget, Publication, Store, TargetStore, database_kind
from suture.core.errors import PipelineError, Problem
from suture.core.limits import resource_limits
from suture.core.schema import Role
from suture.core.sql import Dialect
from suture.core.urls import Address, is_url, places_in
from suture.readers.formats import has_table_extension

if TYPE_CHECKING:
    from suture.readers.table import TypedTable


class Backend(ABC):
    """Describes one system. Its driver is imported only on opening, so the description works without the driver."""

    dialect: Dialect
    capabilities: Capabilities
    schemes: Collection[str] = ()
    """The URL schemes that `open_store` takes."""

    @abstractmethod
    def open_engine(self, work: Path, purpose: Purpose, target: Store | None, spark: str | None) -> Engine: ...

    @abstractmethod
    def open_store(self, location: str, spark: str | None, *, is_target: bool) -> TargetStore: ...

    def check_target(self, target: TargetStore) -> None:
        """Refuses a target that this engine cannot write."""
        target.check_engine(self.dialect.name)

    def clear_staging(self, work: Path, next_target: TargetStore | None) -> None:  # noqa: B027 - optional
        """Deletes any files in which this engine kept a run's staging tables."""


EngineName = Literal["duckdb", "postgres", "spark"]
"""Each is a package beside this file that defines `BACKEND`."""
ENGINE_NAMES = get_args(EngineName)
DATABASE_EXTENSIONS = {
    ".duckdb": "duckdb",
    ".ddb": "duckdb",
    ".db": "duckdb",
    ".sqlite": "sqlite",
    ".sqlite3": "sqlite",
}
_FILE_URL = re.compile(r"(?i)(?:sqlite|duckdb)(?:\+\w+)?:///([^?]+)")


def backend_of(engine_name: str) -> Backend:
    backend: Backend = import_module(f"suture.backends.{engine_name}").BACKEND
    return backend


def engine_for(spark: str | None) -> EngineName:
    """Returns the engine for work that has no pipeline to name one: Spark if its address is given, or else DuckDB."""
    return "spark" if spark else "duckdb"


def open_engine(
    engine_name: str | None,
    work: Path,
    purpose: Purpose,
    target: Store | None = None,
    spark: str | None = None,
) -> Engine:
    """Opens an engine that keeps its files in the folder `work`. With no name, uses the one that suits the target."""
    backend = backend_of(engine_name or (target or Store).engine_name)
    if purpose in ("run", "dry_run") and isinstance(target, TargetStore):
        backend.check_target(target)
    return backend.open_engine(work, purpose, target, spark)


def clear_staging(work: Path, next_target: TargetStore | None = None) -> None:
    """Deletes the staging files of the run that has this work folder. Give the target if the run is about to start."""
    for name in ENGINE_NAMES:
        backend_of(name).clear_staging(work, next_target)


@contextmanager
def workers_in(scratch: Path, spark: str | None) -> Iterator[Workers]:
    """Provides workers while no engine is open: Spark's executors if a master is given, and otherwise this process."""
    if spark is None:
        yield HERE
        return
    with open_engine("spark", scratch, "read", spark=spark) as engine:
        yield engine.workers


def open_store(role: Role, binding: str, spark: str | None = None) -> Store:
    """Opens what a role is bound to. A source may have several places, and includes their subfolders."""
    if role != "source":
        return open_place(role, binding, spark)
    stores = [open_place(role, place, spark) for place in places_in(binding)]
    if len(stores) == 1 and stores[0].is_database:
        return stores[0]
    from suture.backends.combined import CombinedSource

    return CombinedSource(stores)


def open_place(role: Role, binding: str, spark: str | None = None) -> Store:
    """Opens one file, database or folder, without its subfolders."""
    binding = plain_binding(binding)
    if is_url(binding):
        return _server(binding, spark, is_target=False)
    if not Path(binding).exists():
        advice = f"{'Run the pipeline first' if role == 'target' else 'Check the path'}, or bind another with --{role}."
        raise PipelineError(Problem(f"the {role} is not there", binding, advice=advice))
    return _local_store(binding)


def open_target(binding: str, spark: str | None = None) -> TargetStore:
    binding = plain_binding(binding)
    if is_url(binding):
        if isinstance(server := _server(binding, spark, is_target=True), TargetStore):
            return server
        advice = "Bind PostgreSQL, a .duckdb or .sqlite file, or a folder or bucket for Parquet files."
        raise PipelineError(Problem("this can be read, but cannot be a target", server.label, advice=advice))
    store, path = _local_store(binding), Path(binding)
    if not store.is_database and (path.is_file() or (not path.is_dir() and has_table_extension(path.name))):
        advice = "Bind a .duckdb or .sqlite file, or a folder for Parquet files."
        raise PipelineError(Problem("this file cannot be a target", binding, advice=advice))
    return store


def _server(url: str, spark: str | None, *, is_target: bool) -> Store:
    if backend := backend_for(url):
        return backend.open_store(url, spark, is_target=is_target)
    if _is_bucket(url):
        from suture.backends.s3 import Bucket

        return Bucket(url)
    from suture.backends.other_databases import OtherDatabase

    return OtherDatabase(url)


def _local_store(binding: str) -> TargetStore:
    """Chooses by the first bytes of the file, or by the extension if there is no file yet."""
    path = Path(binding)
    is_new = not path.exists() or (path.is_file() and not path.stat().st_size)
    kind = DATABASE_EXTENSIONS.get(path.suffix.lower()) if is_new else database_kind(path)
    if kind == "duckdb":
        return backend_of(kind).open_store(binding, None, is_target=True)
    if kind == "sqlite":
        from suture.backends.sqlite import SQLiteFile

        return SQLiteFile(path)
    from suture.backends.folder import Files

    return Files(path)


def plain_binding(binding: str) -> str:
    """SQLAlchemy's URL of a database file stands for its path."""
    file = _FILE_URL.fullmatch(binding)
    return file[1] if file else binding


def backend_for(binding: str) -> Backend | None:
    """Returns the backend that has this URL's scheme, if there is one."""
    scheme = _scheme(binding)
    return next((b for b in map(backend_of, ENGINE_NAMES) if scheme in b.schemes), None) if scheme else None


def _is_bucket(binding: str) -> bool:
    return _scheme(binding) in ("s3", "minio")


def is_database_url(binding: str) -> bool:
    """Whether this is the URL of a database, and not of a place for files. Nothing is opened to find out."""
    return is_url(binding) and not _is_bucket(binding)


def _scheme(binding: str) -> str | None:
    return Address.parse(binding).scheme.partition("+")[0] if is_url(plain_binding(binding)) else None


def is_database_file(path: Path) -> bool:
    return database_kind(path) is not None


# A worker sees all of its machine's memory and cores, but may use only one task's share.
_MEMORY, _THREADS = "2GB", 2


def publish(store: TargetStore, engine: Engine, work: Path, publication: Publication) -> None:
    """Publishes to a locked store. For a database, a worker does it if there is one, by way of a copy in DuckDB."""
    if (folder := engine.workers.folder) is None or not isinstance(store, DatabaseTarget):
        store.publish(engine, work, publication)
        return
    tables = {name: engine.stored(name) for name in publication.tables if engine.columns("target", name)}
    engine.workers.call(partial(_publish, store, store.share_lock(), tables, folder, publication))


def _publish(
    store: DatabaseTarget, ticket: str, tables: Mapping[str, "TypedTable"], folder: Path, publication: Publication
) -> None:
    from suture.backends.duckdb.engine import DuckDB

    with (
        store.joining_lock(ticket),
        TemporaryDirectory(dir=folder) as work,
        resource_limits(_MEMORY, _THREADS),
        DuckDB(Path(work), purpose="throwaway", staging=Path(work, "draft.duckdb")) as engine,
    ):
        for name, table in tables.items():
            engine.copy_in("target", name, table)
        store.publish(engine, Path(work), publication)
