"""Profiles a source, and writes the profile as a workbook or as JSON."""

import json
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from suture.backends.engine import Workers
from suture.backends.store import Store
from suture.core.errors import InputError, NotATableError, OutputError, Problem, SutureError, did_you_mean
from suture.core.files import replacing
from suture.core.limits import within_limits
from suture.core.plan import Note
from suture.core.schema import ReadOptions, Role, fold
from suture.core.stored import to_json
from suture.pipeline.viewing import ReadBindings, viewing
from suture.quality.profiling import Profiling, Scanned, SourceProfile
from suture.readers.declared_types import header_of
from suture.readers.formats import table_name
from suture.readers.inputs import header_verdict, no_header
from suture.readers.table import FileTable


@dataclass(frozen=True, kw_only=True)
class ScanOptions:
    tables: Collection[str] = ()
    """Profile only these tables."""
    min_cell_count: int = 5
    """Leave out a value that fewer patients have. A table with no patient column lists only plain values."""
    max_values: int = 1000
    show: Collection[str] = ()
    """Columns, as `column` or `table.column`, whose values are listed even if they look like ids or free text."""
    hide: Collection[str] = ()
    person: Collection[str] = ()
    """The columns that identify patients, or the tables in which no two rows are about the same patient."""
    reading: ReadOptions = field(default_factory=ReadOptions)
    memory_limit: str | None = None
    threads: int | None = None
    spark: str | None = None
    """The Spark to run on: a master URL, or the URL of a Spark Connect server."""


@within_limits
def scan_source(source: str | PathLike[str], options: ScanOptions | None = None) -> SourceProfile:
    """Profiles every table and column of a file, folder or database, using all of its rows."""
    options = options or ScanOptions()
    with ReadBindings.alone({"source": source}, options.spark) as bound:
        return scan_role(bound, "source", options)


def scan_role(bound: ReadBindings, role: Role, options: ScanOptions) -> SourceProfile:
    limits = options.min_cell_count, options.max_values
    with viewing(bound, (), engine_name=bound.reader_of(role)) as view:
        tables, notes = _tables(bound.store(role), view.engine.workers, options)
        profiling = Profiling(tables, view.engine.dialect, view.names, *limits)
        profiles = view.results(profiling.plan(lambda result: [Note("tables", result)]))["tables"]
        notes = [] if options.tables else [*bound.store(role).passed_over(), *notes]
        return SourceProfile(profiles, *limits, notes=notes)


def write_scan(profile: SourceProfile, file: str | PathLike[str]) -> None:
    """Writes WhiteRabbit's scan report to an .xlsx file, or the whole profile to a .json file."""
    path = scan_file(file)
    with replacing(path) as temporary:
        if path.suffix.lower() == ".json":
            temporary.write_text(json.dumps(to_json(profile), indent=1, ensure_ascii=False), "utf-8")
        else:
            from suture.quality.scan_report import write_scan_report

            write_scan_report(profile, temporary)


def scan_file(file: str | PathLike[str], source: str | PathLike[str] | None = None) -> Path:
    """Checks the output path. It must be .xlsx or .json, and must not replace or be mistaken for a source table."""
    path = Path(file)
    if path.suffix.lower() not in (".xlsx", ".json"):
        advice = "End the name in .xlsx or .json."
        raise OutputError(Problem("a profile is a workbook or JSON", str(path), advice=advice))
    if source and path.suffix.lower() == ".xlsx" and os.path.exists(source):
        places = (path, path.absolute().parent)
        if any(place.exists() and place.samefile(source) for place in places):
            what = "it would be taken for the source's data"
            raise OutputError(Problem(what, str(path), advice="Write it elsewhere."))
    return path


def _tables(store: Store, workers: Workers, options: ScanOptions) -> tuple[list[Scanned], list[str]]:
    """Opens the tables to profile. Also returns a note for each file that was skipped."""
    present, tables, notes = list(store.tables()), [], []
    for name in dict.fromkeys(map(table_name, options.tables)) or present:
        try:
            source = store.open_for(workers, name, options.reading)
            # A JSON file is first read for its columns here.
            verdict = header_verdict(source, doubts_lower_case=True) if source else "names"
        except NotATableError as error:
            if options.tables or len(present) == 1:
                raise
            notes.append(f"{error.problems[0].file} was passed over, since {error.problems[0].what}.")
            continue
        if source is None:
            raise InputError(Problem(f"there is no table '{name}'", store.label, advice=did_you_mean(name, present)))
        if options.reading.header_line is None and verdict != "names":
            if options.tables or len(present) == 1:
                raise no_header(source, verdict)
            notes.append(f"Not profiled: {no_header(source, verdict)}")
            continue
        file = source.path.name if isinstance(source, FileTable) and table_name(source.path.name) == name else None
        tables.append(Scanned(name, file, source))
    if not tables:
        advice = " ".join([*store.passed_over(), *notes]) or "Name a file, a folder or a database."
        raise InputError(Problem("it has no tables", store.label, advice=advice))
    columns = {fold(column) for table in tables for column in header_of(table.source)} if options.person else ()
    whole = {name for name in map(fold, options.person) if name in present and name not in columns}
    named = [name for name in options.person if fold(name) not in whole]
    shown, hidden, person = (_columns(names, tables) for names in (options.show, options.hide, named))
    for n, table in enumerate(tables):
        table = table._replace(shown=shown[n], hidden=hidden[n], patient=min(person[n], default=None))
        tables[n] = table._replace(rows_are_patients=table.name in whole)
    return tables, notes


def _columns(names: Collection[str], tables: Sequence[Scanned]) -> list[set[int]]:
    """For each table, the positions of the columns that these names refer to."""
    known: dict[str, list[tuple[int, int]]] = {}
    for number, table in enumerate(tables):
        for position, column in enumerate(header_of(table.source)):
            for name in (column, f"{table.name}.{column}", f"{table.file or table.name}.{column}"):
                known.setdefault(fold(name), []).append((number, position))
    positions: list[set[int]] = [set() for _ in tables]
    for name in names:
        if fold(name) not in known:
            raise SutureError(Problem(f"there is no column '{name}'", advice=did_you_mean(name, known)))
        for number, position in known[fold(name)]:
            positions[number].add(position)
    return positions
