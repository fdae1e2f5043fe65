"""Collects each code's patients, units and values from the source, for reviewers and suggestions to go by."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from suture.core.plan import Fetch, Load, Row, Stage
from suture.core.schema import Column, TableName, fold
from suture.core.sql import Dialect, case, union_all
from suture.mappings.model import Key, SiteCode, origin_of
from suture.mappings.project import MappingProject
from suture.pipeline.bindings import Binding
from suture.pipeline.definition import PipelineDefinition, PlannedStep
from suture.pipeline.session import Session
from suture.pipeline.viewing import ReadBindings, viewing
from suture.steps.base import Context, Project
from suture.steps.codes import CodedRows
from suture.vocabulary.model import CodeProfile

FEWEST_PATIENTS = 5
"""A text value, or a summary of numbers, is kept only if this many patients have it."""
_MOST_LISTED, _LONGEST_TEXT = 5, 50
_WANTED = (Column("id", "integer"), Column("place", "integer"), Column("code"), Column("vocabulary"))
_BOUND = "[<>]=? *[0-9][0-9.,]*"


def profile_codes(project: MappingProject, source: Binding = None) -> None:
    """Updates the profiles of the project's codes that a step looks up, reading what those steps read."""
    with project.writing():
        codes = list(project.site_codes.records.values())
    with ReadBindings.at(project.folder, {"source": source}) as bound:
        assert bound.pipeline
        if not (steps := _steps_with(codes, bound.pipeline)):
            return
        with reading_coded_rows(bound, steps) as (view, columns):
            # Two steps that read one column have the same rows.
            profiles = _profiles(view, codes, {origin_of(each.table, each.column): each for each in reversed(columns)})
    with project.writing():
        stored = project.site_codes.records
        project.site_codes.save(replace(stored[key], profile=each) for key, each in profiles.items() if key in stored)


@contextmanager
def reading_coded_rows(bound: ReadBindings, steps: Sequence[PlannedStep]) -> Iterator[tuple[Session, list[CodedRows]]]:
    """Gives the rows that the steps read for each of their columns of codes, and a session in which to query them."""
    assert bound.pipeline
    tables = {table for planned in steps for table in _queried_tables(planned, bound.pipeline.project)}
    engine_name = bound.pipeline.file.engine if tables else bound.engine_for(["source"])
    with viewing(bound, tables, engine_name=engine_name) as view, ExitStack() as staged:
        context = Context(replace(bound.pipeline.project, sql=view.engine.dialect), view.roles, view.names)
        yield view, [each for step, _ in steps for each in staged.enter_context(step.coded_rows(context, view))]


def _steps_with(codes: Sequence[SiteCode], pipeline: PipelineDefinition) -> list[PlannedStep]:
    vocabularies = {code.vocabulary.lower() for code in codes}
    names = {origin.rpartition(".")[2] for code in codes for origin in code.counts}
    return [
        planned
        for planned in pipeline.steps
        if any(
            (column.vocabulary or "").lower() in vocabularies
            or names.intersection(map(fold, filter(None, column.names)))
            for column in planned.step.coded_columns(pipeline.project)
        )
    ]


def _queried_tables(planned: PlannedStep, project: Project) -> set[TableName]:
    """Returns the tables that must be in the engine to give the step's codes. It opens a source table by itself."""
    if query := planned.step.source_query(project):
        return query.statement.reads
    named = {fold(column.table or "") for column in planned.step.coded_columns(project)}
    return {table for table in planned.footprint.reads if str(table) in named}


def _places(code: SiteCode, columns: Mapping[str, CodedRows]) -> list[str]:
    """Returns the columns that the code was counted in, or else those of its vocabulary.

    A code from a list was counted in none, and a step's query may read its column under another name.
    """
    if columns.keys() & code.counts.keys():
        return [origin for origin in code.counts if origin]
    return [origin for origin, each in columns.items() if (each.vocabulary or "").lower() == code.vocabulary.lower()]


def _profiles(view: Session, codes: Sequence[SiteCode], columns: Mapping[str, CodedRows]) -> dict[Key, CodeProfile]:
    positions = {origin: position for position, origin in enumerate(columns)}
    places = [_places(code, columns) for code in codes]
    wanted = [
        (n, positions[origin], code.code, code.vocabulary.lower())
        for n, code in enumerate(codes)
        for origin in places[n]
        if origin in positions
    ]
    if not wanted:
        return {}
    load, rows, sql = Load(view.names("wanted"), _WANTED, wanted), view.names("rows"), view.engine.dialect
    is_number = f"(r.number IS NOT NULL OR coalesce({sql.matches('r.result', _BOUND)}, FALSE))"
    words = case((f"NOT {is_number}", "r.result"))
    selects = [
        f"""
        SELECT w.id, r.patient, r.unit, r.number, {is_number} AS is_number, {words} AS words
        FROM ({each.query}) r JOIN {load.table} w ON w.place = {positions[origin]} AND w.code = r.code
        WHERE r.system = '' OR lower(r.system) = w.vocabulary"""
        for origin, each in columns.items()
    ]
    results = view.results([load, Stage(rows, union_all(selects)), *_summaries(sql, rows)])
    units, texts = _most_common(results["units"]), _most_common(results["texts"])
    quartiles = {(n, unit): numbers for n, unit, *numbers in results["quartiles"] if all(map(math.isfinite, numbers))}
    profiles = {Key(codes[n].vocabulary, codes[n].code): CodeProfile(patients=0) for n, *_ in wanted}
    for n, patients, number_rows, text_rows in results["totals"]:
        middle = quartiles.get((n, next(iter(units[n]), None)))
        profiles[Key(codes[n].vocabulary, codes[n].code)] = CodeProfile(
            # The code may have more patients in a column that no step looks up.
            patients if all(origin in positions for origin in places[n]) else None,
            units[n],
            int(number_rows),
            (_rounded(middle[0]), _rounded(middle[1]), _rounded(middle[2])) if middle else None,
            int(text_rows),
            texts[n],
        )
    return profiles


def _summaries(sql: Dialect, rows: str) -> Iterator[Fetch]:
    enough = f"count(DISTINCT patient) >= {FEWEST_PATIENTS}"
    totals = f"count(DISTINCT patient), {sql.count_where('is_number')}, count(words)"
    yield Fetch("totals", f"SELECT id, {totals} FROM {rows} GROUP BY id")
    for name, column, condition in (("units", "unit", "count(*) > 0"), ("texts", "words", enough)):
        counts = f"""
            SELECT id, {column} AS item, count(*) AS n FROM {rows}
            WHERE length({column}) <= {_LONGEST_TEXT} GROUP BY id, {column} HAVING {condition}"""
        place = f"row_number() OVER (PARTITION BY id ORDER BY n DESC, {sql.bytewise('item')})"
        ranked = f"SELECT c.*, {place} AS place FROM ({counts}) c"
        yield Fetch(name, f"SELECT id, item, n FROM ({ranked}) r WHERE place <= {_MOST_LISTED} ORDER BY id, place")
    middle = ", ".join(f"percentile_cont({share}) WITHIN GROUP (ORDER BY number)" for share in (0.25, 0.5, 0.75))
    numbers = f"{rows} WHERE number IS NOT NULL"
    yield Fetch("quartiles", f"SELECT id, unit, {middle} FROM {numbers} GROUP BY id, unit HAVING {enough}")


def _most_common(rows: Sequence[Row]) -> dict[int, dict[str, int]]:
    counts: dict[int, dict[str, int]] = defaultdict(dict)
    for n, item, count in rows:
        counts[n][item] = count
    return counts


def _rounded(number: float) -> float:
    return float(f"{number:.3g}")
