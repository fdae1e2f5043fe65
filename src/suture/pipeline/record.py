"""Stores and summarises the record of each run. A record has counts, times and places, but no cell or password."""

import json
import os
import socket
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal, TypedDict

from suture.core.display import Blocks, Labelled, Table, counted, displayed
from suture.core.errors import Problem, SutureError, listed
from suture.core.files import PRIVATE, replace_text
from suture.core.stored import Document, from_json, json_keys, to_json
from suture.pipeline.folder import LEDGER_FOLDER
from suture.pipeline.ledger_summary import ledger_summary

_RESUME = "To continue, run: suture pipeline resume"
_UNCHANGED = "The target was not changed."
PARTLY_PUBLISHED = "Publishing was cut short, so the target may have a mix of new and old tables."
FINISHED_PUBLISHING = "The target now has the whole result whose publishing was cut short earlier."
_DIED_PUBLISHING = "The run died while it was publishing, so the target may have some or all of its new tables."
LISTS_BEHIND = "The target has the new tables, but the lists of rejected rows and unmapped codes are not all in place."
RUN_RECORD = Document("this run record")

RunStatus = Literal["running", "paused", "failed", "interrupted", "stopped", "done"]
StepStatus = Literal["waiting", "running", "done", "failed", "interrupted", "skipped"]
RESUMABLE = ("paused", "failed", "interrupted")
FATES = ("read", "loaded", "unmapped", "rejected")
_TOP_REASONS, _MOST_TABLES = 5, 4

Tally = tuple[str, int, str, str | None]
"""A reason, how often it applied, and the source table and column that it applied to."""


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


class AcceptedFailure(TypedDict):
    """A fault in the CDM that the run published because `accept:` names it."""

    check: str
    finding: str
    rows: int
    reason: str


@json_keys("_recorded.*")
@dataclass
class StepRecord:
    name: str
    kind: str
    status: StepStatus = "waiting"
    started: str | None = None
    seconds: float | None = None
    statement: int = 0
    """The statement being run, from 1."""
    statements: int = 0
    rows: int | None = None
    """The rows that its statements made, changed or deleted."""
    changes: dict[str, dict[str, int]] | None = None
    """The rows of each of the target's tables that it has `written`, `updated`, `deleted` or `merged`."""
    tables: dict[str, int] = field(default_factory=dict)
    """The rows in each table that it wrote, once it was done."""
    first_ids: dict[str, int | None] = field(default_factory=dict)
    """The first id that the step gave out in each table. Only the records of Suture 0.1 have it."""
    ledger: dict[str, Any] | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def _recorded(self) -> dict[str, Any]:
        """The fields, without `changes` if the step is not done or an older Suture ran it."""
        return {key: value for key, value in vars(self).items() if key != "changes" or value is not None}


@displayed
@dataclass
class RunRecord:
    id: str
    pipeline: str
    format: int = RUN_RECORD.version
    status: RunStatus = "running"
    started: str = field(default_factory=now)
    finished: str | None = None
    seconds: float = 0
    """The time spent running, without the time spent paused."""
    doing: str | None = None
    bindings: dict[str, str] = field(default_factory=dict)
    parameters: list[str] | None = None
    """The names of the parameters that were given. Their values are left out, since they may identify a patient."""
    process: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, Any] | None = None
    """How many rows were read and rejected of each source table that was read for scripts, and later their fates."""
    ledger: dict[str, Any] | None = None
    """What became of each source table's rows, as the run published it."""
    lists: str | None = None
    """The folder that has the steps' lists, such as their rejected rows."""
    roles_given: list[str] = field(default_factory=list)
    """Which of the source and the target were not bound by the local file."""
    steps: list[StepRecord] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[dict[str, Any]] = field(default_factory=list)
    accepted: list[AcceptedFailure] = field(default_factory=list)
    same_as: str | None = None
    """For a run that had nothing to do, the earlier run whose result the target still has."""

    def step(self, name: str) -> StepRecord:
        return next(step for step in self.steps if step.name == name)

    def fail(self, error: BaseException) -> None:
        """Records the problems. For an unexpected error it records only the type, as the message may quote a cell."""
        problems = error.problems if isinstance(error, SutureError) else [Problem(type(error).__name__)]
        self.status, self.doing, self.problems = "failed", None, [problem._asdict() for problem in problems]

    @property
    def target_change(self) -> str | None:
        """The note that says how a run that is not done has changed the target. None if the target is as it was."""
        changes = (PARTLY_PUBLISHED, _DIED_PUBLISHING, LISTS_BEHIND, FINISHED_PUBLISHING)
        return next((note for note in changes if note in self.notes), None)

    @property
    def headline(self) -> str:
        if self.status == "done" and self.same_as:
            return f"Nothing has changed since run {self.same_as}, so {self.bindings['target']} is up to date."
        if self.status == "done":
            return f"The run finished in {_duration(self.seconds)} and wrote its tables to {self.bindings['target']}."
        outcomes = {
            "paused": f"is paused. {_RESUME}",
            "stopped": f"is stopped. {self.target_change or _UNCHANGED}",
            "failed": "failed.",
            "interrupted": "was interrupted.",
        }
        return f"Run {self.id} {outcomes.get(self.status, f'is {self.status}.')}"

    def summary(self) -> Blocks:
        yield from (*run_details(self), "", self.headline)


class Runs:
    """The runs of one pipeline folder."""

    def __init__(self, folder: Path, *, of_plans: bool = False) -> None:
        self.private = folder / PRIVATE
        self.files = self.private / "plan" if of_plans else self.private
        """The folder of the runs' records, counts and work. A plan has another, so that it counts as no run."""
        self._records = self.files / "runs"
        self._texts: dict[object, str] = {}

    def new(self, pipeline: str) -> RunRecord:
        return RunRecord(datetime.now(UTC).strftime("%Y%m%d-%H%M%S-%f"), pipeline)

    def ids(self) -> list[str]:
        """Lists the runs, newest first. A hidden file is a record that is still being written."""
        return sorted((path.stem for path in self._records.glob("[!.]*.json")), reverse=True)

    def work_folder(self, run: RunRecord) -> Path:
        """Returns the folder for an unfinished run's files. It can hold patient data, and is deleted at the end."""
        return self.files / "work" / run.id

    def latest(self) -> RunRecord | None:
        return next(map(self.load, self.ids()), None)

    def load(self, run_id: str) -> RunRecord:
        run = RUN_RECORD.read(self._records / f"{run_id}.json", _run_record)
        if run.status == "running" and not _is_alive(run.process):
            run.notes += [_DIED_PUBLISHING] if run.doing == "Publishing" else []
            run.status, run.doing = "interrupted", None
            for step in run.steps:
                step.status = "interrupted" if step.status == "running" else step.status
        return run

    def save(self, run: RunRecord) -> None:
        """Writes the record. While steps run, only the running one changes, so the others' JSON is reused."""
        is_running_steps = run.status == "running" and run.doing is None
        known = self._texts if is_running_steps else {}

        def text(key: object, value: object) -> str:
            return known.get(key) or known.setdefault(key, _json(value))

        steps = (_json(vars(s)) if s.status == "running" else text((s.name, s.status), vars(s)) for s in run.steps)
        others = {key: value for key, value in vars(run).items() if key not in ("sources", "steps")}
        start = RUN_RECORD.dumps(others, ensure_ascii=False).removesuffix("}")
        whole = f'{start}, "sources": {text("sources", run.sources)}, "steps": [{", ".join(steps)}]}}\n'
        self._texts = known if is_running_steps else {}
        replace_text(self._records / f"{run.id}.json", whole)


def _json(value: object) -> str:
    return json.dumps(value, default=to_json, ensure_ascii=False)


def _run_record(stored: dict[str, Any]) -> RunRecord:
    return from_json(RunRecord, stored | {"steps": [from_json(StepRecord, step) for step in stored["steps"]]})


def this_process() -> dict[str, Any]:
    import psutil

    return {"host": socket.gethostname(), "pid": os.getpid(), "since": psutil.Process().create_time()}


def _is_alive(process: dict[str, Any]) -> bool:
    """Whether the process is running. One on another host is assumed to be, until its lock is found free."""
    import psutil

    if process.get("host") != socket.gethostname():
        return bool(process)
    try:
        found = psutil.Process(process["pid"])
        return bool(abs(found.create_time() - process["since"]) < 2 and found.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def run_position(run: RunRecord) -> tuple[str, float]:
    """Returns what the run is doing, in words, and the share of the run that is done."""
    steps = [step for step in run.steps if step.status != "skipped"]
    for number, step in enumerate(steps, 1):
        if step.status == "running":
            within = f", statement {step.statement} of {step.statements}" if step.statement else ""
            share = (number - 1 + max(step.statement - 1, 0) / (step.statements or 1)) / len(steps)
            return f"Step {number} of {len(steps)}: {step.name}{within}", share
    return run.doing or "", sum(step.status == "done" for step in steps) / (len(steps) or 1)


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    minutes, rest = divmod(round(seconds), 60)
    return f"{seconds:.1f} s" if seconds < 60 else f"{minutes} min {rest} s"


def run_details(run: RunRecord) -> Blocks:
    """Describes each step, any problem that ended the run, and what became of the source's rows."""
    steps = [(s.name, s.kind, s.status, _duration(s.seconds), _rows_changed(s)) for s in run.steps]
    yield Table(("step", "kind", "status", "time", "rows written"), steps)
    for step in run.steps:
        figures = ", ".join(f"{name} {count:,}" for name, count in step.figures.items() if isinstance(count, int))
        yield from (f"{step.name}: {line}" for line in (figures, *step.notes) if line)
    if run.accepted:
        yield ""
    for failure in run.accepted:
        yield Labelled("accepted  ", "warning", failure["finding"], [failure["check"], f"Reason: {failure['reason']}"])
    yield from _ledger_details(run)
    for problem in run.problems:
        yield from ("", str(Problem(**problem)))


def _rows_changed(step: StepRecord) -> str:
    if step.changes is None:
        # An older Suture recorded only the sum over all of a step's statements.
        return "" if step.rows is None or step.status != "done" else f"{step.rows:,} affected"
    parts = []
    for verb, tables in step.changes.items():
        if counts := [f"{name} {rows:,}" for name, rows in tables.items() if rows]:
            parts.append(("" if verb == "written" else f"{verb} ") + listed(counts, _MOST_TABLES))
    return "; ".join(parts) or "none" * (step.status == "done")


def _ledger_details(run: RunRecord) -> Blocks:
    """Gives the ledger of a run that published one. For any other run, it gives what its steps rejected."""
    accounts = list((run.sources or {}).items())
    accounts += [pair for step in run.steps if step.ledger for pair in step.ledger["sources"].items()]
    rejections, losses = (
        [(t["reason"], t["rows"], t.get("table", name), t["column"]) for name, n in accounts for t in n[kind]]
        for kind in ("rejections", "losses")
    )
    missing = ((name, counts.get("missing_values", {})) for name, counts in accounts)
    if run.ledger is None:
        if accounts:
            rows = [(name, counts["read"], counts["rejected"]) for name, counts in accounts]
            yield from ("", Table(("source", "read", "rejected"), rows))
        yield from reason_tables(rejections, losses, missing)
    else:
        yield from _rejected_by_one_step(run)
        yield from reason_tables((), losses, missing)
        options = [word for role in run.roles_given for word in (f"--{role}", run.bindings[role])]
        yield from ("", *ledger_summary(run.ledger, in_full=False, options=options))
    if run.lists and (rejections or losses):
        yield f"The lists of rejected rows, lost values and unmapped codes are in {run.lists}."
    elif run.lists and Path(run.lists).name != LEDGER_FOLDER:
        yield f"This is not the pipeline's own target, so the run's lists are in {run.lists}."


def _rejected_by_one_step(run: RunRecord) -> Blocks:
    """Mentions the steps whose rejected rows the ledger does not all show, as when another step loads them."""
    outcomes = [o for table in (run.ledger or {}).values() for o in table["outcomes"] if o["fate"] == "rejected"]
    for step in run.steps:
        rejected = sum(counts["rejected"] for counts in step.ledger["sources"].values()) if step.ledger else 0
        if rejected > sum(outcome["rows"] for outcome in outcomes if outcome["step"] == step.name):
            yield f"{step.name}: It rejected {counted(rejected, 'row')}. Their source rows may have another fate below."


def _rows_written(run: RunRecord) -> int | None:
    """Returns None for a run that published nothing, and for one whose record has no such figure."""
    counts = [sum(step.changes.get("written", {}).values()) for step in run.steps if step.changes is not None]
    return sum(counts) if counts and run.status == "done" else None


def status_summary(runs: Sequence[RunRecord]) -> Blocks:
    if not runs:
        yield "No runs yet. Start one with: suture pipeline run"
        return
    rows = [(r.id, r.status, r.started[:19].replace("T", " "), _duration(r.seconds), _rows_written(r)) for r in runs]
    yield Table(("run", "status", "started (UTC)", "time", "rows written"), rows)
    latest = runs[0]
    yield from ("", f"Run {latest.id}" + (f": {run_position(latest)[0]}" if latest.status == "running" else ""))
    yield from run_details(latest)
    if latest.status in RESUMABLE:
        yield from ("", _RESUME)


def reason_tables(
    rejections: Sequence[Tally], losses: Sequence[Tally], missing_values: Iterable[tuple[str, Mapping[str, int]]]
) -> Blocks:
    """Lists the most common reasons why rows were rejected, were loaded with a problem, or gave no record."""
    missing = [
        ("a missing value, such as NA", cells, source, column)
        for source, columns in missing_values
        for column, cells in columns.items()
    ]
    for heading, unit, tallies in (
        ("rejected because", "rows", rejections),
        ("loaded with a problem", "rows", losses),
        ("no record made from", "cells", missing),
    ):
        if tallies:
            yield ""
            yield Table((heading, unit, "source", "column"), sorted(tallies, key=lambda t: -t[1])[:_TOP_REASONS])
