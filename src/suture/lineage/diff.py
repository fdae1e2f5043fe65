"""Compares two runs' rows, and finds the source columns that changed since the last run, and their impact."""

import csv
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from os import PathLike
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from suture.core.column_graph.graph import Lineage
from suture.core.display import Blocks, Table, displayed
from suture.core.errors import PipelineError, Problem, SutureError, did_you_mean, listed
from suture.core.files import add_ignore_rules, rule_for
from suture.core.schema import Column, arrow_type
from suture.core.stored import json_keys
from suture.lineage.questions import graph_of
from suture.lineage.reach import Explorer
from suture.pipeline.changes import MOST_ROWS_KEPT, RowChanges, changes_file
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import pipeline_folder
from suture.pipeline.options import RunOptions
from suture.pipeline.record import RunRecord, Runs
from suture.pipeline.row_counts import RowCounts, last_row_counts, row_counts_of, source_columns
from suture.pipeline.viewing import ReadBindings, opening
from suture.steps.load.matching import SourceChange, differences
from suture.steps.source_settings import parse_type

Schemas = Mapping[str, Mapping[str, str]]


def source_changes(folder: Path, options: RunOptions) -> list[SourceChange]:
    pipeline = PipelineDefinition(folder, options.parameters, options.scenarios, options.studies)
    runs, bound = Runs(pipeline.folder), ReadBindings(pipeline, options.bindings, options.spark)
    last = last_row_counts(runs, bound.labels.get("target")) or last_row_counts(runs, None)
    if last is None or "source" not in bound.locations:
        return []
    read = {name for _, used in pipeline.steps for role, name in used.reads | used.scans if role == "source"}
    before = {name: columns for name, columns in last[1].sources.items() if name in read}
    with opening(bound, "source") as view:
        now = source_columns(view.roles, read)
    store, changes = bound.store("source"), list[SourceChange]()
    for name, columns in before.items():
        if name in now:
            changes += [SourceChange(f"source.{name}", *change) for change in differences(columns, now[name])]
        elif pipeline.source_settings(name).stored_as(name, store) not in store.tables():
            changes.append(SourceChange(f"source.{name}", None, "table", None))
    # A column that was removed is only in the graph of the earlier columns.
    was = None
    if any(change.was for change in changes):
        was = Explorer(_graph_for_columns(now | before, bound, folder, options))
    new = Explorer(graph_of(folder, options)) if not all(change.was for change in changes) else None
    return [_with_reach(change, was if change.was else new) for change in changes]


def _with_reach(change: SourceChange, explorer: Explorer | None) -> SourceChange:
    with suppress(SutureError):
        if explorer:
            reached = explorer.impact(".".join(filter(None, [change.table, change.column]))).columns
            return change._replace(reaches={str(column): bearing for column, bearing in reached.items()})
    return change


def _graph_for_columns(schemas: Schemas, bound: ReadBindings, folder: Path, options: RunOptions) -> Lineage:
    """Builds the graph as if the source's tables had these columns."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from suture.lineage.building import build_graph

    with bound.scratch() as source:
        for name, columns in schemas.items():
            schema = pa.schema([(column, arrow_type(_parsed(kind))) for column, kind in columns.items()])
            if Path(name).name == name:
                pq.write_table(schema.empty_table(), Path(source, f"{name}.parquet"))
        return build_graph(folder, replace(options, source=source))[0]


def _parsed(kind: str) -> Column:
    with suppress(ValueError):
        return parse_type(kind.rpartition("-bit ")[2])
    return Column("")


class ConceptChange(NamedTuple):
    concept_id: int | None
    before: int
    after: int


@json_keys("*", "gained", "lost")
class TableChange(NamedTuple):
    table: str
    before: int
    after: int
    concepts: list[ConceptChange]
    """The concepts whose count changed, with the greatest change first."""

    @property
    def gained(self) -> int:
        """The rows gained. They are counted by concept, so that rows which moved to another concept show too."""
        return max(sum(max(c.after - c.before, 0) for c in self.concepts), self.after - self.before)

    @property
    def lost(self) -> int:
        return self.gained - (self.after - self.before)


@displayed
@dataclass(frozen=True)
class RunDiff:
    before: str
    after: str
    """The runs' ids."""
    tables: list[TableChange]
    rows: dict[str, RowChanges] | None = None
    """The rows added, removed and changed in each table. None if the later run did not replace the earlier one."""

    @property
    def headline(self) -> str:
        if self.rows is None:
            same = sum(not (table.gained or table.lost) for table in self.tables)
            why = "Rows are compared only between a run and the one that it replaced"
            return f"{same:,} of {len(self.tables):,} tables have the same counts. {why}, so values may have changed."
        same = sum(changes == RowChanges() for changes in self.rows.values())
        return f"{same:,} of {len(self.rows):,} tables have the same rows."

    def summary(self, limit: int = 10) -> Blocks:
        """Describes the tables that changed, with at most `limit` concepts for each."""
        yield f"Run {self.after} compared with run {self.before}:"
        yield from change_tables(self.tables, self.rows, limit)
        yield self.headline
        if changed := [name for name, changes in (self.rows or {}).items() if changes != RowChanges()]:
            yield f"To see the rows, run: suture pipeline diff --rows {quote(changed[0])}"


def change_tables(tables: Sequence[TableChange], changes: Mapping[str, RowChanges] | None, limit: int) -> Blocks:
    """Shows the rows that differ in each table, and the counts of at most `limit` of its concepts."""
    changed = [
        (
            name,
            n.added,
            n.removed,
            n.changed,
            listed([f"{column} {rows:,}" for column, rows in n.columns.items()], 4),
        )
        for name, n in (changes or {}).items()
        if n != RowChanges()
    ]
    if changed:
        yield from (Table(("table", "added", "removed", "changed", "in columns"), changed), "")
    rows: list[tuple[object, ...]] = []
    for table in (table for table in tables if table.gained or table.lost):
        rows.append((table.table, table.before, table.after, table.gained, table.lost))
        for concept, before, after in table.concepts[:limit]:
            label = "  no concept" if concept is None else f"  concept {concept}"
            rows.append((label, before, after, max(after - before, 0), max(before - after, 0)))
        rows += [(f"  and {more:,} more", "", "", "", "")] if (more := len(table.concepts[limit:])) else []
    if rows:
        yield Table(("table", "before", "after", "gained", "lost"), rows)
    if unknown := [t.table for t in tables if changes is not None and t.table not in changes]:
        yield f"The rows of these tables could not be compared: {listed(unknown)}."


@displayed
@dataclass(frozen=True)
class ChangedRows:
    """The first of a table's rows that the last run added, removed or changed. A changed row is there twice."""

    table: str
    total: int
    columns: list[str]
    rows: list[list[str]]
    file: Path | None = None

    @property
    def headline(self) -> str:
        saved = f" All are saved in {self.file}." if self.file else ""
        return f"Rows of {self.table} that were added, removed or changed: {self.total:,}.{saved}"

    def summary(self) -> Blocks:
        filled = [n for n in range(len(self.columns)) if any(row[n] for row in self.rows)]
        if self.rows:
            yield Table([self.columns[n] for n in filled], [[row[n] for n in filled] for row in self.rows])
        yield self.headline


def changed_rows(folder: Path, table: str, limit: int, output: Path | None) -> ChangedRows:
    diff, table = diff_runs(folder), table.lower().removeprefix("target.")
    if table not in (diff.rows or {}):
        advice = did_you_mean(table, diff.rows or ()) or "`suture pipeline diff` lists the tables that were."
        raise PipelineError(Problem(f"the rows of '{table}' were not compared", advice=advice))
    changes = (diff.rows or {})[table]
    total, file = changes.added + changes.removed + changes.changed, changes_file(Runs(folder), diff.after, table)
    if not total:
        return ChangedRows(table, 0, [], [])
    if not file.exists():
        what = f"the {total:,} rows of {table} that differ were not kept"
        advice = f"They are kept until the next run, for a table that both runs had, up to {MOST_ROWS_KEPT:,} rows."
        raise PipelineError(Problem(what, advice=advice))
    with file.open(encoding="utf-8", newline="") as lines:
        csv.field_size_limit(sys.maxsize)
        columns, *rows = islice(csv.reader(lines, delimiter="\t"), limit + 1)
    if output:
        add_ignore_rules(output.absolute().parent, [rule_for(output.name)])
        shutil.copyfile(file, output)
    return ChangedRows(table, total, columns, rows, output)


def diff_runs(folder: str | PathLike[str] = ".", run: str | None = None, against: str | None = None) -> RunDiff:
    """Compares two runs' rows, and their counts by concept. By default, they are the last two into one target."""
    runs = Runs(pipeline_folder(Path(folder)))
    later = _named(runs, run) if run else last_row_counts(runs, None)
    if later is None:
        raise PipelineError(Problem("no run has finished", advice="Start one with `suture pipeline run`."))
    earlier = _named(runs, against) if against else last_row_counts(runs, later[0].bindings.get("target"), later[0].id)
    if earlier is None:
        advice = "Run the pipeline again, or name a run from `suture pipeline status` with --against."
        raise PipelineError(Problem("no earlier run into this target has finished", advice=advice))
    (run_before, before), (run_after, after), rows = earlier, later, None
    if after.changes is not None and after.compared_with == (run_before.same_as or run_before.id):
        rows = row_changes(run_after, after)
    return RunDiff(run_before.id, run_after.id, list(table_changes(before, after)), rows)


def row_changes(run: RunRecord, counts: RowCounts) -> dict[str, RowChanges]:
    """Returns how the run changed each table. One that it did not write is unchanged."""
    written = {table for step in run.steps if step.status == "done" for table in step.tables}
    rows = {table: RowChanges() for table in counts.rows.keys() - written}
    return dict(sorted((rows | {table: RowChanges(**each) for table, each in (counts.changes or {}).items()}).items()))


def _named(runs: Runs, name: str) -> tuple[RunRecord, RowCounts]:
    if name not in runs.ids():
        advice = did_you_mean(name, runs.ids()) or "`suture pipeline status` lists the runs."
        raise PipelineError(Problem(f"there is no run '{name}'", advice=advice))
    run = runs.load(name)
    if (counts := row_counts_of(runs, run)) is None:
        raise PipelineError(Problem(f"the run '{name}' has no row counts", advice="Name one that is done."))
    return run, counts


def table_changes(before: RowCounts, after: RowCounts) -> Iterator[TableChange]:
    for table in sorted(before.rows.keys() | after.rows.keys()):
        old, new = before.concepts.get(table, {}), after.concepts.get(table, {})
        each = (ConceptChange(int(c) if c else None, old.get(c, 0), new.get(c, 0)) for c in sorted({*old, *new}))
        changed = sorted((c for c in each if c.before != c.after), key=lambda c: -abs(c.after - c.before))
        yield TableChange(table, before.rows.get(table, 0), after.rows.get(table, 0), changed)
