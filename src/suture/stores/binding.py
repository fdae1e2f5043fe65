"""Tells from a binding's text which kind of store it is."""

import re
from pathlib import Path

from suture.engines.duckdb_file import is_duckdb
from suture.errors import PipelineError, Problem
from suture.files.text import opened
from suture.schema import TABLE_EXTENSION, Role
from suture.stores.base import Store, TargetStore

_URL = re.compile(r"[\w+]{2,}://")


def is_url(binding: str) -> bool:
    return bool(_URL.match(binding))


def open_store(role: Role, binding: str) -> Store:
    if not is_url(binding) and not Path(binding).exists():
        raise PipelineError(Problem(f"the {role} is not there", binding, advice=f"Bind it with --{role}."))
    return _store(binding)


def open_target(binding: str) -> TargetStore:
    store, path = _store(binding), Path(binding)
    from suture.stores.folder import Files

    if isinstance(store, Files) and (path.is_file() or (not path.is_dir() and TABLE_EXTENSION.search(path.name))):
        advice = "Bind a .duckdb or .sqlite file, or a folder for Parquet files."
        raise PipelineError(Problem("this file cannot be a target", binding, advice=advice))
    return store


def _store(binding: str) -> TargetStore:
    if is_url(binding):
        raise PipelineError(Problem("a URL cannot be bound", advice="Bind a file or a folder."))
    path = Path(binding)
    is_new = not path.exists() or (path.is_file() and not path.stat().st_size)
    if is_duckdb(path) or (is_new and path.suffix.lower() in (".duckdb", ".ddb", ".db")):
        from suture.stores.duckdb_file import DuckDBFile

        return DuckDBFile(path)
    if _is_sqlite(path) or (is_new and path.suffix.lower() in (".sqlite", ".sqlite3")):
        from suture.stores.sqlite_file import SQLiteFile

        return SQLiteFile(path)
    from suture.stores.folder import Files

    return Files(path)


def _is_sqlite(path: Path) -> bool:
    if not path.is_file():
        return False
    with opened(path) as file:
        return file.read(16) == b"SQLite format 3\0"
