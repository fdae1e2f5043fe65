"""What the last run changed in the target, and what the last plan found that a run would change."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from suture.core.errors import PipelineError, Problem
from suture.core.spreadsheet import original_text
from suture.lineage.diff import TableChange, diff_runs
from suture.lineage.plans import plan_of
from suture.pipeline.changes import MOST_ROWS_KEPT, RowChanges, changes_file
from suture.pipeline.record import RunRecord, Runs
from suture.pipeline.row_counts import last_row_counts


class Changes(NamedTuple):
    headline: str
    rows: Mapping[str, RowChanges]
    """The rows added, removed and changed in each table that could be compared."""
    counts: Sequence[TableChange]
    runs: Runs
    run: RunRecord
    notes: Sequence[str] = ()

    @property
    def tables(self) -> list[str]:
        """The tables that differ."""
        differing = {name for name, rows in self.rows.items() if rows != RowChanges()}
        return sorted(differing | {each.table for each in self.counts if each.gained or each.lost})

    def has_rows_of(self, table: str) -> bool:
        return changes_file(self.runs, self.run.id, table).exists()

    def differing_rows(self, table: str) -> pa.Table:
        """Returns the rows that differ, as text. A changed row is there twice, as it was and as it is."""
        if not (file := changes_file(self.runs, self.run.id, table)).exists():
            advice = (
                f"They are kept until the next run, for a table that both sides have, up to {MOST_ROWS_KEPT:,} rows."
            )
            raise PipelineError(Problem(f"the rows of {table} that differ were not kept", advice=advice))
        layout = csv.ParseOptions(delimiter="\t", newlines_in_values=True)
        with csv.open_csv(file, parse_options=layout) as head:
            as_text = csv.ConvertOptions(column_types=dict.fromkeys(head.schema.names, pa.string()))
        rows = csv.read_csv(file, parse_options=layout, convert_options=as_text)
        return pa.table(list(map(_as_stored, rows.columns)), rows.column_names)


def _as_stored(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Removes the quote that the file has before text which a spreadsheet would run."""
    if not pc.any(pc.starts_with(cells, "'")).as_py():
        return cells
    return pa.chunked_array([list(map(original_text, cells.to_pylist()))])


def last_changes(folder: Path) -> Changes | None:
    """Compares the last finished run with the one before it into the same target. None if there are not two."""
    last = last_row_counts(runs := Runs(folder), None)
    if not (last and last_row_counts(runs, last[0].bindings.get("target"), last[0].id)):
        return None
    diff = diff_runs(folder, last[0].id)
    return Changes(diff.headline, diff.rows or {}, diff.tables, runs, last[0])


def planned_changes(folder: Path, record: RunRecord) -> Changes:
    plan = plan_of(folder, record)
    notes = [f"These steps would run: {', '.join(plan.steps) or 'none'}.", *plan.notes]
    return Changes(plan.headline, plan.rows, plan.tables, Runs(folder, of_plans=True), record, notes)
