"""The published run's ledger as a flow of rows, with the problems that its steps listed."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from suture.core.origins import FATES
from suture.core.schema import TableName
from suture.pipeline.definition import PlannedStep
from suture.pipeline.ledger import PipelineLedger
from suture.pipeline.lists import SOURCES, folder_for_target, has_rows
from suture.pipeline.published import runs_that_built
from suture.pipeline.record import StepRecord
from suture.pipeline.state import TargetState
from suture.pipeline.viewing import ReadBindings
from suture.readers.formats import table_name
from suture.steps.base import Footprint
from suture.steps.scenarios import step_name
from suture.web.actions.site import Site, state_of


class Node(NamedTuple):
    kind: Literal["source", "step", "target", "fate"]
    name: str


class ListedProblem(NamedTuple):
    """The rows that a step, or the reading for scripts, listed for one reason and column."""

    step: str | None
    is_rejected: bool
    """False if the rows were loaded all the same."""
    source: str
    """The table as the list names it."""
    table: str | None
    """The source table that the list's lines are in. None if they number the rows of a query or a staging table."""
    column: str | None
    reason: str
    rows: int

    @property
    def list_name(self) -> str:
        return f"{self.step or SOURCES}/{'rejects' if self.is_rejected else 'losses'}.tsv"


@dataclass
class RowFlow:
    ledger: PipelineLedger | None
    problems: list[ListedProblem] = field(default_factory=list)
    lists: list[str] = field(default_factory=list)
    """The steps' lists that have rows, as STEP/FILE."""
    first_readers: dict[str, str] = field(default_factory=dict)
    """The first step that reads each source table."""
    links: Counter[tuple[Node, Node]] = field(default_factory=Counter)
    """The rows along each link. That from a source table to a step has at most the table's loaded rows."""
    rows: Counter[Node] = field(default_factory=Counter)
    """The rows of each node that was counted."""

    def add_link(self, start: Node, end: Node, rows: int) -> None:
        if rows > 0:
            self.links[start, end] += rows
            self.rows[end] += rows * (end.kind != "step")


def ledger_in(state: TargetState) -> PipelineLedger | None:
    return None if state.origins.ledger is None else PipelineLedger.read(state.origins.ledger)


def fate_totals(ledger: PipelineLedger) -> dict[str, int]:
    """Returns the rows that were read and loaded, and those of each other fate that some row has."""
    totals = {fate: sum(table.fates[fate] for table in ledger.sources.values()) for fate in FATES}
    return {"read": sum(totals.values())} | {fate: rows for fate, rows in totals.items() if rows or fate == "loaded"}


def lists_folder(bound: ReadBindings) -> Path:
    assert bound.pipeline
    return folder_for_target(bound.pipeline.folder.resolve(), bound.labels["target"] if bound.is_trial else None)


def list_names(bound: ReadBindings) -> list[str]:
    root = lists_folder(bound)
    files = (file for file in root.glob("*/*.tsv") if file.resolve().is_relative_to(root))
    return sorted(file.relative_to(root).as_posix() for file in files if has_rows(file))


def published_flow(site: Site) -> RowFlow:
    with site.bindings() as bound:
        assert bound.pipeline
        if (ledger := ledger_in(state := state_of(bound))) is None:
            return RowFlow(None)
        flow, all_steps = RowFlow(ledger, lists=list_names(bound)), bound.pipeline.examine()[0]
        runs = list(runs_that_built(site.folder, state, bound.labels["target"]))[::-1]
    records = {step_name(record.name): record for _, records in runs for record in records}
    steps = [planned for planned in all_steps if planned.name in records]
    flow.first_readers = {name: each.name for each in reversed(all_steps) for name in _read(each.footprint, "source")}
    for name, counts in {name: counts for run, _ in runs for name, counts in (run.sources or {}).items()}.items():
        if any(TableName("source", name) in planned.footprint.reads for planned in steps):
            flow.problems += _problems(None, name, name, counts)
    for step, footprint in steps:
        for name, counts in (records[step.name].ledger or {}).get("sources", {}).items():
            is_source = TableName("source", table := table_name(name)) in footprint.scans
            flow.problems += _problems(step.name, name, table if is_source else None, counts)
    _add_links(flow, ledger, steps, records)
    return flow


def _problems(step: str | None, source: str, table: str | None, counts: Mapping[str, Any]) -> Iterator[ListedProblem]:
    for key in ("rejections", "losses"):
        for tally in counts[key]:
            names = tally.get("table", source), tally.get("table", table)
            yield ListedProblem(step, key == "rejections", *names, tally["column"], tally["reason"], tally["rows"])


def _add_links(flow: RowFlow, ledger: PipelineLedger, steps: list[PlannedStep], records: dict[str, StepRecord]) -> None:
    tables = {
        name: table
        for name, table in ledger.sources.items()
        if not table.is_unused and table.fates["lookup"] < table.read
    }
    readers = Counter(name for planned in steps for name in _read(planned.footprint, "source"))
    for name, table in tables.items():
        flow.rows[source := Node("source", name)] = table.read
        for fate in (fate for fate in FATES if fate != "loaded"):
            flow.add_link(source, Node("fate", fate), table.fates[fate])
    # A fate opens onto its rows in all the tables, including those that are not drawn.
    totals = fate_totals(ledger)
    for node in (node for node in flow.rows if node.kind == "fate"):
        flow.rows[node] = totals[node.name]
    for at, planned in enumerate(steps):
        footprint, step = planned.footprint, Node("step", planned.name)
        feeding = +Counter(
            {Node("source", n): tables[n].fates["loaded"] for n in _read(footprint, "source") if n in tables}
        )
        if not (feeding or footprint.only_summarises):
            # Link only from tables that no later step writes, or the chart could have a cycle.
            unfinished = {table for later in steps[at:] for table in later.footprint.writes}
            staged = (Node("target", name) for name in _read(footprint, "target") if name not in unfinished)
            feeding.update({node: flow.rows[node] for node in staged})
        record = records[planned.name]
        outputs = (record.changes or {}).get("written", {})
        for node, rows in feeding.items():
            # The ledger does not say which of several steps loaded a row, and one may only look a few rows up.
            is_shared = node.kind == "source" and readers[node.name] > 1
            flow.add_link(node, step, min(rows, sum(outputs.values())) if is_shared else rows)
        for name, written in outputs.items() if +feeding else ():
            # A script may write the same rows twice, as when it replaces a table with a changed copy.
            flow.add_link(step, Node("target", name), min(written, record.tables.get(name) or written))
        for name, rows in record.tables.items():
            if rows and Node("target", name) in flow.rows:
                flow.rows[Node("target", name)] = rows


def _read(footprint: Footprint, role: str) -> list[str]:
    return sorted(table.name for table in footprint.reads | footprint.scans if table.role == role)
