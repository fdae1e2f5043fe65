"""Finds the steps that have changed since they built the target."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from suture.core.errors import SutureError
from suture.pipeline.bindings import Bindings
from suture.pipeline.definition import PipelineDefinition, PlannedStep
from suture.pipeline.published import BuildingRun
from suture.pipeline.scope import step_fingerprint
from suture.pipeline.state import TargetState
from suture.steps.scenarios import DEFAULT, label_of, step_name


def lacking_parameters(runs: Sequence[BuildingRun], parameters: Collection[str], planned: PlannedStep) -> set[str]:
    """Returns the step's parameters that its run was or may have been given, and that are not among `parameters`."""
    given = next((run.parameters for run, steps in runs if any(step.name == planned.name for step in steps)), None)
    taken = planned.footprint.parameters
    return (taken if given is None else taken.intersection(given)).difference(parameters)


def changed_steps(
    pipeline: PipelineDefinition,
    bindings: Bindings,
    state: TargetState,
    runs: Sequence[BuildingRun],
    parameters: Mapping[str, object],
) -> list[str]:
    """Returns the names of the steps that a run would now do differently. `parameters` are those that were given."""

    def is_as_it_ran(definition: PipelineDefinition, planned: PlannedStep) -> bool:
        was, now = state.done[planned.name], step_fingerprint(planned, definition, bindings)
        # Values are never recorded, so without them the step's text cannot be compared either.
        is_same_text = was.definition == now.definition or lacking_parameters(runs, parameters, planned)
        return was.inputs == now.inputs and bool(is_same_text)

    verdicts: dict[str, bool] = {}
    for definition in _for_each_scenario(pipeline, state, parameters):
        for planned in (planned for planned in definition.steps if planned.name in state.done):
            verdicts[planned.name] = verdicts.get(planned.name) or is_as_it_ran(definition, planned)

    def is_unchanged(name: str) -> bool:
        copies = [verdict for done, verdict in verdicts.items() if step_name(done) == name]
        return bool(copies) and all(copies)

    return [planned.name for planned in pipeline.steps if not is_unchanged(planned.name)]


def _for_each_scenario(
    pipeline: PipelineDefinition, state: TargetState, parameters: Mapping[str, object]
) -> list[PipelineDefinition]:
    """Returns the pipeline as it is for each scenario that may have run, since a step is then repeated by name."""
    labels = set(map(label_of, state.done))
    definitions = [pipeline]
    for name, scenario in pipeline.project.scenarios.items():
        if name in labels or scenario.study in labels - {DEFAULT}:
            with suppress(SutureError):
                definitions.append(PipelineDefinition(pipeline.folder, parameters, [name]))
    return definitions
