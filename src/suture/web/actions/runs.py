"""Starts runs, as processes that outlive the workbench, and summarises past ones as an overview and a flow of rows."""

import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryFile
from threading import Thread
from typing import Any, Literal, NamedTuple

from suture.core.errors import PipelineError, Problem, SutureError
from suture.core.origins import FATES
from suture.core.reasons import Reason
from suture.core.schema import TableName
from suture.mappings.generating import SCRIPT_FILE
from suture.pipeline.bindings import Bindings
from suture.pipeline.control import pipeline_status
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.ledger import PipelineLedger
from suture.pipeline.published import find_ledger
from suture.pipeline.record import RunRecord, Runs, StepRecord
from suture.pipeline.viewing import ReadBindings
from suture.pipeline.yaml_model import PipelineFile
from suture.sharing.contents import needed_roles
from suture.steps.base import Footprint
from suture.web.actions.files import open_file

ROLE_NAMES = {"source": "source", "target": "target", "vocab": "vocabulary"}


def unbound_roles(pipeline: PipelineDefinition, steps: Sequence[str] = ()) -> list[str]:
    """Returns the roles that a run needs but that are not bound, named as on the Pipeline page."""
    bound = Bindings(pipeline.folder, {}).locations
    return [ROLE_NAMES[role] for role in needed_roles(pipeline, steps) if role not in bound]


def start_run(
    folder: Path,
    *,
    steps: Sequence[str] = (),
    scenarios: Sequence[str] = (),
    sample: int | None = None,
    full: bool = False,
    resume: bool = False,
) -> None:
    """Starts a run and returns once it has a record. Raises its error if it exits before that."""
    # A run that is resumed remembers the bindings that a terminal gave it.
    _require_ready(folder, None if resume else steps)
    options = [*(f"--step={step}" for step in steps), *(f"--scenario={name}" for name in scenarios)]
    options += [f"--sample={sample}"] * bool(sample) + ["--full"] * full
    _start(folder, Runs(folder), "resume" if resume else "run", *options)


def start_plan(folder: Path, scenarios: Sequence[str] = ()) -> None:
    _require_ready(folder, ())
    _start(folder, Runs(folder, of_plans=True), "plan", *(f"--scenario={name}" for name in scenarios))


def _require_ready(folder: Path, steps: Sequence[str] | None) -> None:
    if problems := (pipeline := PipelineDefinition(folder)).examine()[1]:
        raise PipelineError(*problems)
    if steps is not None and (unbound := unbound_roles(pipeline, steps)):
        advice = "Say where it is, at the top of this page."
        raise PipelineError(*(Problem(f"the steps need a {role}", advice=advice) for role in unbound))


def latest_record(runs: Runs) -> RunRecord | None:
    """Returns the latest record. A plan's is deleted when another plan or a run starts, perhaps while it is read."""
    ids = runs.ids()
    try:
        return runs.latest()
    except (SutureError, OSError):
        if runs.ids() == ids:
            raise
    return None


def _start(folder: Path, runs: Runs, *arguments: str) -> None:
    command = [sys.executable, "-P", "-m", "suture", "pipeline", *arguments, f"--pipeline={folder}"]
    before = (last := runs.latest()) and last.process
    with TemporaryFile() as stderr:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        Thread(target=process.wait, daemon=True).start()
        while True:
            has_ended = process.returncode is not None
            if (last := latest_record(runs)) and last.process != before:
                return
            if has_ended:
                stderr.seek(0)
                message = stderr.read().decode(errors="replace").strip().removeprefix("Error: ").removesuffix(".")
                raise PipelineError(message or "the run ended before it began")
            time.sleep(0.05)


def elapsed(record: RunRecord | StepRecord) -> float | None:
    """Returns the seconds that a run or step has taken so far. A resumed run includes its earlier time."""
    if record.status != "running" or not record.started:
        return record.seconds
    if isinstance(record, RunRecord):
        return record.seconds + max(time.time() - float(record.process.get("since", time.time())), 0)
    return (datetime.now(UTC) - datetime.fromisoformat(record.started)).total_seconds()


FATE_TONES = {"lost": "bad", "rejected": "bad", "unknown": "warn"}
SOURCES_LEDGER = "_sources"
_RUNS_SEARCHED = 50


class Node(NamedTuple):
    kind: Literal["source", "step", "target", "fate"]
    name: str


class SourceLists(NamedTuple):
    """What one step, or the reading for scripts, listed about a source table."""

    source: str
    counts: dict[str, Any]
    folder: str
    """The subfolder of the ledger that has this source's lists of rejects and losses."""


@dataclass
class RowFlow:
    ledger: PipelineLedger | None
    lists: list[SourceLists] = field(default_factory=list)
    links: Counter[tuple[Node, Node]] = field(default_factory=Counter)
    """The rows along each link. The link from a source table to a step that reads it has all its loaded rows."""
    rows: Counter[Node] = field(default_factory=Counter)
    """The rows of each node that was counted."""

    def add_link(self, start: Node, end: Node, rows: int) -> None:
        if rows > 0:
            self.links[start, end] += rows
            self.rows[end] += rows * (end.kind != "step")


def _done_runs(folder: Path) -> list[RunRecord]:
    return [run for run in pipeline_status(folder, _RUNS_SEARCHED) if run.status == "done"]


def published_rows(folder: Path) -> dict[str, int]:
    """Returns the row count of each target table, as the last run that wrote it recorded."""
    return {t: rows for run in reversed(_done_runs(folder)) for step in run.steps for t, rows in step.tables.items()}


def target_ledger(folder: Path) -> PipelineLedger | None:
    """Returns the ledger of the published run. None if there is none, or the target cannot be read."""
    with suppress(SutureError), ReadBindings.at(folder, {}) as bindings:
        return find_ledger(bindings)
    return None


def fate_totals(ledger: PipelineLedger) -> dict[str, int]:
    """Returns the rows that were read and loaded, and those of each other fate that some row has."""
    totals = {fate: sum(table.fates[fate] for table in ledger.sources.values()) for fate in FATES}
    return {"read": sum(totals.values())} | {fate: rows for fate, rows in totals.items() if rows or fate == "loaded"}


def published_flow(folder: Path) -> RowFlow:
    runs, flow = _done_runs(folder), RowFlow(target_ledger(folder))
    # A run may have only some steps, so each step's record is from the last complete run that included it.
    done = (record for run in reversed(runs) for record in run.steps if record.status == "done")
    records = {record.name.partition(" [")[0]: record for record in done}
    steps = [planned for planned in PipelineDefinition(folder).examine()[0] if planned.name in records]
    read = {name: counts for run in reversed(runs) for name, counts in (run.sources or {}).items()}
    for name, counts in read.items():
        if any(TableName("source", name) in planned.footprint.reads for planned in steps):
            flow.lists.append(SourceLists(name, counts, SOURCES_LEDGER))
    tables = {
        name: table for name, table in (flow.ledger.sources if flow.ledger else {}).items() if not table.is_unused
    }
    for name, table in tables.items():
        flow.rows[source := Node("source", name)] = table.read
        for fate in (fate for fate in FATES if fate != "loaded"):
            flow.add_link(source, Node("fate", fate), table.fates[fate])
    for at, planned in enumerate(steps):
        record, footprint, step = records[planned.name], planned.footprint, Node("step", planned.name)
        listed = record.ledger["sources"] if record.ledger else {}
        flow.lists += [SourceLists(name, counts, step.name) for name, counts in listed.items()]
        feeding = +Counter(
            {Node("source", n): tables[n].fates["loaded"] for n in _read(footprint, "source") if n in tables}
        )
        if not (feeding or footprint.only_summarises):
            # Link only from tables that no later step writes, or the chart could have a cycle.
            unfinished = {table for later in steps[at:] for table in later.footprint.writes}
            staged = (Node("target", name) for name in _read(footprint, "target") if name not in unfinished)
            feeding.update({node: flow.rows[node] for node in staged})
        for node, rows in feeding.items():
            flow.add_link(node, step, rows)
        for name, rows in (record.changes or {}).get("written", {}).items() if +feeding else ():
            flow.add_link(step, Node("target", name), rows)
    return flow


def _read(footprint: Footprint, role: str) -> list[str]:
    return sorted(table.name for table in footprint.reads | footprint.scans if table.role == role)


class NextAction(NamedTuple):
    words: str
    action: str
    page: str


class Overview(NamedTuple):
    file: PipelineFile
    readme: str | None
    history: list[list[str]]
    """The date, author and subject of the latest commits."""
    run: RunRecord | None
    ledger: PipelineLedger | None
    problems: list[Problem]
    next: NextAction


def pipeline_overview(folder: Path) -> Overview:
    pipeline, run, readme = PipelineDefinition(folder), Runs(folder).latest(), None
    with suppress(SutureError):
        readme = open_file(folder, "README.md").text
    problems, ledger = pipeline.examine()[1], target_ledger(folder) if run else None
    advice = _next(pipeline, run, ledger, problems)
    return Overview(pipeline.file, readme, _history(folder), run, ledger, problems, advice)


def _history(folder: Path) -> list[list[str]]:
    command = ["git", "log", "-8", "--no-show-signature", "--format=%as%x00%an%x00%s", "--", "."]
    try:
        output = subprocess.run(command, cwd=folder, capture_output=True, timeout=5).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [line.split("\0") for line in output.decode(errors="replace").split("\n") if line]


def _next(
    pipeline: PipelineDefinition, run: RunRecord | None, ledger: PipelineLedger | None, problems: list[Problem]
) -> NextAction:
    if problems:
        return NextAction("Fix the problems below, which would stop a run.", "Open the scripts", "scripts")
    if unbound := unbound_roles(pipeline):
        return NextAction(f"Say where the {unbound[0]} is.", "Bind it", "pipeline")
    if not any(footprint.writes for _, footprint in pipeline.steps):
        return NextAction("No step writes a table yet. Begin with the persons.", "Open the scripts", "scripts")
    if run is None:
        return NextAction("The pipeline has not run yet.", "Go to the steps", "pipeline")
    if run.status != "done":
        words = {"running": "A run is under way.", "failed": "The last run failed: fix it, then resume."}
        return NextAction(words.get(run.status, f"The last run was {run.status}."), "See the run", "pipeline")
    tables = ledger.sources.values() if ledger else ()
    if any(table.fates["lost"] for table in tables):
        return NextAction("The target is published, but some rows were lost.", "See where", "quality")
    accounts = (counts for step in run.steps if step.ledger for counts in step.ledger["sources"].values())
    has_unmapped = any(tally["reason"] == Reason.NO_CONCEPT.words for counts in accounts for tally in counts["losses"])
    # Once mapping has begun, the remaining codes may be unmapped on purpose.
    if has_unmapped and not (pipeline.folder / SCRIPT_FILE).exists():
        return NextAction("The target is published, but some codes have no standard concept.", "Map them", "concepts")
    return NextAction("The target is published. Check it against the source.", "See its quality", "quality")
