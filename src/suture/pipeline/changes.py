"""Tells whether a step is still what it was when it ran."""

from collections.abc import Mapping, Sequence
from hashlib import sha256

from suture.pipeline.bindings import Bindings
from suture.pipeline.pipeline import Pipeline, PlannedStep
from suture.pipeline.state import DoneStep, TargetState


def mark_of(planned: PlannedStep, pipeline: Pipeline, bindings: Bindings) -> DoneStep:
    footprint = planned.footprint
    outside = sorted(
        n for n in footprint.reads | footprint.scans if n.role != "target" and n.role in bindings.locations
    )
    stamps = []
    for role, name in outside:
        store = bindings.store(role)
        stored = pipeline.source_settings(name).stored_as(name, store) if role == "source" else name
        stamps.append((store.label, store.stamp(stored)))
    inputs = sha256(repr(stamps).encode()).hexdigest()[:16]
    return DoneStep(pipeline.definition(planned), inputs, sorted(footprint.writes))


def first_change(state: TargetState, marks: Mapping[str, DoneStep], *, whole: bool) -> tuple[Sequence[str], str | None]:
    """Of what a run has done, the first step that has changed since and all after it, with a note that says why."""
    names = list(marks)
    for position, name in enumerate(state.fresh):
        was, mark = state.done[name], marks.get(name)
        if mark is None:
            reason = f"The step '{name}' was removed or disabled"
        elif whole and names[position : position + 1] != [name]:
            reason = f"The steps before '{name}' have changed"
        elif was.definition != mark.definition:
            reason = f"The step '{name}' has changed"
        elif was.inputs != mark.inputs:
            reason = f"The inputs of the step '{name}' have changed"
        else:
            continue
        return state.fresh[position:], f"{reason} since it ran, so the run goes on from there."
    return [], None
