"""Counts the target's rows: by table and concept, to compare one run with the next, and by scenario for a step."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from suture.backends.engine import Engine
from suture.core.display import Blocks, Table
from suture.core.errors import PipelineError, Problem, SutureError, did_you_mean
from suture.core.schema import TableName
from suture.core.sql import union_all
from suture.core.stored import Document, from_json, to_json
from suture.pipeline.bindings import Binding
from suture.pipeline.changes import RowChanges
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.record import RunRecord, Runs
from suture.pipeline.roles import RoleTables
from suture.pipeline.viewing import ReadBindings, viewing
from suture.steps.load.matching import delivered_types
from suture.steps.scenarios import LABELS, RUNS_TABLE, SCENARIO, STUDY

_COUNTS = Document("this file of row counts")


@dataclass
class RowCounts:
    """What a finished run saves for comparison: names, types, concept ids and counts, but never a cell."""

    sources: dict[str, dict[str, str]] = field(default_factory=dict)
    """Each source table's columns, with the types that the source gives them."""
    rows: dict[str, int] = field(default_factory=dict)
    concepts: dict[str, dict[str, int]] = field(default_factory=dict)
    """For the CDM's tables, the row count of each main concept id. Rows with no id are under the empty string."""
    compared_with: str | None = None
    """The run whose rows the target had, if it had any."""
    changes: dict[str, dict[str, Any]] | None = None
    """For each table that the run wrote, how its rows differ from those. None if they were not compared."""


def _counts_file(runs: Runs, run: RunRecord) -> Path:
    return runs.files / "counts" / f"{run.id}.json"


def row_counts_of(runs: Runs, run: RunRecord) -> RowCounts | None:
    path = _counts_file(runs, run)
    if run.status != "done" or not path.exists():
        return None
    return _COUNTS.read(path, lambda stored: from_json(RowCounts, stored))


def last_row_counts(runs: Runs, target: str | None, before: str = "~") -> tuple[RunRecord, RowCounts] | None:
    """Returns the latest finished run and its counts. With a `target`, only runs into that target count."""
    for run in (runs.load(run_id) for run_id in runs.ids() if run_id < before):
        if target in (None, run.bindings.get("target")) and (counts := row_counts_of(runs, run)):
            return run, counts
    return None


def source_columns(roles: RoleTables, names: Collection[str]) -> dict[str, dict[str, str]]:
    found = {}
    for name in sorted(names):
        with suppress(SutureError):
            if name in roles.opened:
                found[name] = roles.opened[name]
            elif source := roles.delivered(name):
                found[name] = delivered_types(source)
    return found


def save_row_counts(
    runs: Runs,
    run: RunRecord,
    pipeline: PipelineDefinition,
    roles: RoleTables,
    engine: Engine,
    all_written: Collection[str],
    compared_with: str | None,
    changes: Mapping[str, RowChanges],
) -> None:
    """Saves the run's counts. `all_written` has the tables that steps wrote in this run or an earlier one."""
    done = {step.name for step in run.steps if step.status == "done"}
    footprints = [footprint for step, footprint in pipeline.steps if step.name in done]
    read = {name for footprint in footprints for role, name in footprint.reads | footprint.scans if role == "source"}
    written, kinds = {name for footprint in footprints for name in footprint.writes}, engine.objects("target")
    counts = RowCounts(source_columns(roles, read), compared_with=compared_with, changes=to_json(changes))
    counts.rows = {name: n for step in run.steps for name, n in step.tables.items() if kinds.get(name) == "table"}
    counts.concepts = _concept_counts(pipeline, engine, [name for name, rows in counts.rows.items() if rows])
    if len(done) < len(pipeline.steps):
        with suppress(SutureError):
            _, last = last_row_counts(Runs(pipeline.folder), run.bindings.get("target")) or (None, RowCounts())
            counts.sources = last.sources | counts.sources
            counts.rows |= {name: n for name, n in last.rows.items() if name in all_written and name not in written}
            counts.concepts |= {name: n for name, n in last.concepts.items() if name in counts.rows.keys() - written}
    _COUNTS.write(_counts_file(runs, run), counts, ensure_ascii=False)


def save_same_counts(runs: Runs, run: RunRecord, published: str, counts: RowCounts) -> None:
    """Saves the counts of a run that left the target as the run `published` made it."""
    same = replace(counts, compared_with=published, changes={})
    _COUNTS.write(_counts_file(runs, run), same, ensure_ascii=False)


def _concept_counts(pipeline: PipelineDefinition, engine: Engine, tables: Collection[str]) -> dict[str, dict[str, int]]:
    cdm, sql, counts = pipeline.project.cdm, engine.dialect, []
    for model in (model for model in (cdm.tables.values() if cdm else ()) if model.name in tables):
        if not (model.main_concept and "person_id" in model.columns):
            continue
        # A script may have recreated the column as text, and text could be a patient's data, so it is not saved.
        stored = engine.columns("target", model.name) or ()
        if any(column.name.lower() == model.main_concept and column.type == "integer" for column in stored):
            table, concept = engine.table("target", model.name), sql.quote(model.main_concept)
            counts.append(f"SELECT {sql.literal(model.name)}, {concept}, count(*) FROM {table} GROUP BY {concept}")
    found: dict[str, dict[str, int]] = {}
    for name, concept, rows in engine.fetch(union_all(counts)) if counts else ():
        found.setdefault(name, {})["" if concept is None else str(concept)] = int(rows)
    return found


class StepResult(NamedTuple):
    output: str
    table: str
    study: str | None
    """The value of `studyname` that picks these rows out; None if the table is not kept by study."""
    scenario: str | None
    rows: int


def step_results(step: str, folder: str | PathLike[str] = ".", *, target: Binding = None) -> list[StepResult]:
    """Counts the published rows of each of the step's tables for each scenario that has run, even if it gave none."""
    pipeline = PipelineDefinition(folder)
    steps = {planned.name: planned for planned in pipeline.steps}
    if step not in steps:
        raise PipelineError(Problem(f"there is no enabled step '{step}'", advice=did_you_mean(step, steps)))
    chosen = steps[step].step
    outputs, labels = chosen.result_tables(pipeline.project), LABELS[chosen.runs_per(pipeline.project)]
    with ReadBindings.at(folder, {"target": target}) as bindings:
        tables = {*outputs.values(), *[RUNS_TABLE] * bool(labels)}.intersection(bindings.target.tables())
        with viewing(bindings, (TableName("target", table) for table in tables)) as view:
            groups = {t: _count_by(view.engine, t, ["step", *labels] if t == RUNS_TABLE else labels) for t in tables}
    ran = [row[1:] for row in groups.get(RUNS_TABLE, ()) if row[0] == step]
    results = []
    for output, table in outputs.items():
        counts = dict.fromkeys(ran, 0) | groups[table] if table in groups else {}
        for row in sorted(counts, key=str):
            named = dict(zip(labels, row, strict=False))
            results.append(StepResult(output, table, named.get(STUDY), named.get(SCENARIO), counts[row]))
    return results


def _count_by(engine: Engine, table: str, names: Sequence[str]) -> dict[tuple[str, ...], int]:
    """Counts a table's rows for each combination of values in these columns."""
    present = {column.name for column in engine.columns("target", table) or ()}
    keys = [name for name in names if name in present]
    query = f"SELECT {', '.join([*keys, 'count(*)'])} FROM {engine.table('target', table)}"
    return {row[:-1]: row[-1] for row in engine.fetch(f"{query} GROUP BY {', '.join(keys)}" if keys else query)}


def step_results_summary(results: Sequence[StepResult]) -> Blocks:
    table = Table(("output", "table", "study", "scenario", "rows"), results)
    yield table if results else "The step has no results yet. Make them with: suture pipeline run"
