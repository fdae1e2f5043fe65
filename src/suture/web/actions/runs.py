"""Starts runs and plans, as processes that outlive the workbench, and reads their records."""

import subprocess
import sys
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryFile
from threading import Thread

from suture.core.errors import PipelineError, Problem, SutureError
from suture.pipeline.bindings import Bindings
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.record import RunRecord, Runs, StepRecord
from suture.sharing.contents import needed_roles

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
FATE_WORDS = {"lookup": "only looked up", "unknown": "not followed"}
