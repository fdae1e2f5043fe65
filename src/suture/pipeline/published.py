"""Reads what a pipeline's last run published beside its tables. It needs the target, but not the source."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from suture.backends.store import TargetStore
from suture.core.errors import PipelineError, Problem
from suture.pipeline.ledger import PipelineLedger
from suture.pipeline.record import RunRecord, Runs, StepRecord
from suture.pipeline.state import TargetState
from suture.pipeline.viewing import ReadBindings

BuildingRun = tuple[RunRecord, Sequence[StepRecord]]
"""A run, with those of its steps whose results are in the target."""


def published_state(bindings: ReadBindings) -> TargetState:
    """Returns what the target records about the pipeline. It is empty if the pipeline has published nothing there."""
    target = bindings.store("target")
    if bindings.pipeline is None or not isinstance(target, TargetStore):
        return TargetState()
    return TargetState.read(target.published().state, bindings.pipeline.file.name)


def find_ledger(bindings: ReadBindings) -> PipelineLedger | None:
    """Returns the ledger of the published run, or None if the target has none."""
    stored = published_state(bindings).origins.ledger
    return None if stored is None else PipelineLedger.read(stored)


def state_with_ledger(bindings: ReadBindings) -> TargetState:
    """Returns what the target records about the pipeline, and fails if that includes no ledger."""
    state = published_state(bindings)
    if state.origins.ledger is None:
        reason = "an older Suture wrote it" if state.done else "this pipeline has published no run to it"
        what, advice = f"the target has no ledger, because {reason}", "Make one with `suture pipeline run`."
        raise PipelineError(Problem(what, bindings.labels["target"], advice=advice))
    return state


def published_ledger(bindings: ReadBindings) -> PipelineLedger:
    """Returns the ledger of the published run, and fails if the target has none."""
    return PipelineLedger.read(state_with_ledger(bindings).origins.ledger or {})


def runs_that_built(folder: Path, state: TargetState, target: str) -> Iterator[BuildingRun]:
    """Yields the runs that built a target, newest first, each with the steps that no later run has redone."""
    runs, waiting, labels = Runs(folder), set(state.done), {target}
    for run in map(runs.load, (name for name in runs.ids() if name <= (state.run or ""))):
        if run.id == state.run:
            # The target may have been moved since.
            labels.add(run.bindings.get("target", target))
        if run.id == state.run or (run.status == "done" and run.bindings.get("target") in labels):
            steps = [step for step in run.steps if step.status == "done" and step.name in waiting]
            waiting -= {step.name for step in steps}
            yield run, steps
        if not waiting:
            break
