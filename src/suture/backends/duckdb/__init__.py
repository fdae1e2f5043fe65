"""DuckDB: the default engine, and its files as sources and targets."""

import json
from contextlib import suppress
from pathlib import Path

from suture.backends.engine import Capabilities, Engine, Purpose
from suture.backends.registry import Backend
from suture.backends.store import LocalStore, Store, TargetStore
from suture.core.sql import Dialect

CAPABILITIES = Capabilities(
    runs="In Suture's process",
    targets="DuckDB or SQLite file, Parquet folder or bucket, PostgreSQL",
    read_in_place="DuckDB and Parquet files",
    has_transactions=True,
    changes_rows=True,
    has_functions=True,
    has_resource_limits=True,
)


_LEFTOVERS_FILE = "leftovers.json"
"""Lists a run's staging files, which may be beside its target, so that whoever ends the run can delete them."""


class DuckDBBackend(Backend):
    dialect, capabilities = Dialect(), CAPABILITIES

    def open_engine(self, work: Path, purpose: Purpose, target: Store | None, spark: str | None) -> Engine:
        from suture.backends.duckdb.engine import DuckDB

        staging = work / "draft.duckdb" if purpose == "throwaway" else None
        if purpose == "run" and isinstance(target, TargetStore):
            staging = target.staging_file(work)
        engine = DuckDB(work, purpose=purpose, staging=staging)
        if purpose == "run" and isinstance(target, LocalStore) and target.is_database:
            engine.allow_reading(Path(target.location))
        return engine

    def open_store(self, location: str, spark: str | None, *, is_target: bool) -> TargetStore:
        from suture.backends.duckdb.store import DuckDBFile

        return DuckDBFile(location)

    def clear_staging(self, work: Path, next_target: TargetStore | None) -> None:
        with suppress(OSError, ValueError):
            for file in map(Path, json.loads((work / _LEFTOVERS_FILE).read_text("utf-8"))):
                if file.name.startswith((work.name, "draft.")):
                    file.unlink(missing_ok=True)
        if next_target:
            # The files just deleted may have been beside another target.
            file = next_target.staging_file(work)
            (work / _LEFTOVERS_FILE).write_text(json.dumps([str(file), f"{file}.wal"]), "utf-8")
            self.clear_staging(work, None)


BACKEND = DuckDBBackend()
