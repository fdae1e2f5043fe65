"""Read-only previews of a pipeline's data. Each opens the data briefly and takes no lock, so none blocks a run."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from suture.backends.registry import open_store
from suture.backends.store import file_fingerprint
from suture.core.errors import InputError, Problem
from suture.core.schema import ReadOptions, Role, Source
from suture.core.spreadsheet import as_text, original_text
from suture.pipeline.folder import LEDGER_FOLDER, PIPELINE_FILE
from suture.pipeline.row_counts import StepResult, step_results
from suture.pipeline.viewing import ReadBindings, opening
from suture.quality.profiling import TableProfile
from suture.quality.scan import ScanOptions, scan_role
from suture.readers.table import innermost

MOST_ROWS = 1000
_LONGEST_CELL = 500
_WHOLE_SECOND = re.compile(r"^(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d)\.0{6}$")


class Preview(NamedTuple):
    columns: list[str]
    rows: list[list[str | None]]
    """The cells as text, with long ones shortened."""
    has_more: bool


def cell_text(value: object) -> str | None:
    text = None if value is None else _WHOLE_SECOND.sub(r"\1", str(value))
    return text if text is None or len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}…"


def first_rows(batches: Iterable[pa.RecordBatch], most: int) -> Preview:
    names, rows = [], list[list[str | None]]()
    for batch in batches:
        names, columns = batch.schema.names, batch.slice(0, most + 1 - len(rows)).columns
        rows += [list(map(cell_text, row)) for row in zip(*(column.to_pylist() for column in columns), strict=True)]
        if len(rows) > most:
            break
    return Preview(names, rows[:most], len(rows) > most)


def _sample(source: Source, most: int, /, **cells: str | None) -> Preview:
    """Returns the first rows whose named columns have the given values."""

    def chosen(batch: pa.RecordBatch) -> pa.RecordBatch:
        for name, cell in cells.items():
            batch = batch.filter(pc.equal(batch[f"c{source.columns.index(name)}"].fill_null(""), cell or ""))
        return batch.select([f"c{n}" for n in positions])

    positions = range(len(source.columns))
    return first_rows(map(chosen, source.read(positions)), most)._replace(columns=list(source.columns))


def role_tables(folder: Path, role: Role) -> list[str]:
    """Lists a role's tables. An unbound role, or a target that no run has made yet, has none."""
    with open_bindings(folder) as bound:
        return sorted(bound.store(role).tables()) if role in bound.locations else []


@contextmanager
def open_bindings(folder: Path) -> Iterator[ReadBindings]:
    """Opens the bindings for reading, treating a target that no run has made yet as unbound."""
    with ReadBindings.at(folder, {}) as bound:
        if (target := Path(bound.locations.get("target", ""))).is_absolute() and not target.exists():
            del bound.locations["target"]
        yield bound


def sample_rows(folder: Path, role: Role, table: str, most: int = 100) -> Preview:
    """Returns a table's first rows, cached until the table or pipeline.yaml changes."""
    return _cached_sample(folder, role, table, most, _fingerprint(folder, role, table))


@lru_cache(maxsize=20)
def _cached_sample(folder: Path, role: Role, table: str, most: int, _: object) -> Preview:
    with ReadBindings.at(folder, {}) as bound, opening(bound, role) as view:
        if (source := view.roles.open_stored(role, table)) is None:
            raise InputError(Problem(f"the {role} has no table '{table}'", advice="Reload the page."))
        # Limit the read itself, so that a database server sends only the rows that are shown.
        whole = innermost(source)
        whole.options = replace(whole.options, max_rows=most + 1)  # type: ignore[misc]
        return view.engine.workers.call(partial(_sample, source, most))


def _fingerprint(folder: Path, role: Role, table: str) -> tuple[str, str, str]:
    """Returns a cache key that changes with the role's location, the table, or the settings for reading it."""
    with ReadBindings.at(folder, {}) as bound:
        assert bound.pipeline
        store = bound.store(role)
        settings_files = [
            folder / file for file in (PIPELINE_FILE, *bound.pipeline.file.data, bound.pipeline.file.source_ddl) if file
        ]
        stored = bound.pipeline.source_settings(table).stored_as(table, store) if role == "source" else table
        return bound.locations[role], store.fingerprint(stored), file_fingerprint(*settings_files)


def ledger_lists(folder: Path) -> list[str]:
    """Lists the ledger's non-empty files of rejected rows, lost cells and unmapped values, as STEP/FILE."""
    root = folder.resolve() / LEDGER_FOLDER
    files = (file for file in root.glob("*/*.tsv") if file.resolve().is_relative_to(root))
    return sorted(file.relative_to(root).as_posix() for file in files if _has_rows(file))


def _has_rows(file: Path) -> bool:
    with file.open("rb") as lines:
        return bool(lines.readline() and lines.readline())


def ledger_rows(folder: Path, name: str, **cells: str | None) -> Preview:
    store = open_store("source", str(folder / LEDGER_FOLDER / name)) if name in ledger_lists(folder) else None
    if not (source := store and store.open(store.tables()[0], ReadOptions())):
        raise InputError(Problem(f"the ledger has no list '{name}'", advice="Reload the page."))
    shown = _sample(source, MOST_ROWS, **{name: cell and str(as_text(cell)) for name, cell in cells.items()})
    return shown._replace(rows=[[cell and original_text(cell) for cell in row] for row in shown.rows])


def table_profile(folder: Path, role: Role, table: str) -> TableProfile:
    """Returns a table's profile, cached until the table or pipeline.yaml changes."""
    return _profile(folder, role, table, *_fingerprint(folder, role, table))


@lru_cache(maxsize=200)
def _profile(folder: Path, role: Role, table: str, *_: str) -> TableProfile:
    with ReadBindings.at(folder, {}) as bound:
        assert bound.pipeline
        reading = bound.pipeline.source_settings(table).read_options(table) if role == "source" else ReadOptions()
        return scan_role(bound, role, ScanOptions(tables=[table], max_values=5, reading=reading)).tables[0]


def cached_step_results(folder: Path, step: str) -> list[StepResult]:
    """Returns `step_results`, cached until the target or the step changes. Empty before the first run."""
    if not (tables := role_tables(folder, "target")):
        return []
    with ReadBindings.at(folder, {}) as bound:
        assert bound.pipeline
        definitions = [bound.pipeline.definition(planned) for planned in bound.pipeline.steps if planned.name == step]
        return _results(folder, step, (bound.locations["target"], bound.target.version(), *tables, *definitions))


@lru_cache(maxsize=200)
def _results(folder: Path, step: str, _: object) -> list[StepResult]:
    return step_results(step, folder)
