"""Checks a pipeline's scenarios and studies, and repeats a step for each scenario that a run asks for."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager

from suture.core.errors import PipelineError, Problem, SutureError, did_you_mean, listed
from suture.core.schema import TableName, fold
from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.yaml_model import PipelineFile
from suture.steps.base import Footprint, Project, Step
from suture.steps.scenarios import DEFAULT, LABELS, RUNS_TABLE, VALUES_TABLE, Scenario, Scope, varied

_NAME = re.compile(r"\w(?:[\w .-]{0,58}[\w-])?")


def declared_scenarios(
    file: PipelineFile,
    typed: Callable[[Mapping[str, object]], Mapping[str, object]],
    locating_errors: Callable[[str, str | int], AbstractContextManager[None]],
) -> dict[str, Scenario]:
    """Checks and returns the scenarios. `typed` converts a scenario's values to their parameters' types."""
    scenarios, study_of = {}, dict[str, str]()
    for study, members in file.studies.items():
        with locating_errors("studies", study):
            _check_name(study, "study", file.studies)
            if not members:
                raise PipelineError(Problem(f"the study '{study}' has no scenario", advice="List at least one."))
            for name in members:
                _require(name, "scenario", file.scenarios)
                if study_of.setdefault(name, study) != study:
                    advice = "Declare a second scenario with the same values."
                    raise PipelineError(Problem(f"'{name}' is in the study '{study_of[name]}' already", advice=advice))
    for name, written in file.scenarios.items():
        with locating_errors("scenarios", name):
            _check_name(name, "scenario", file.scenarios)
            values = typed(written or {})
            scenarios[name] = Scenario(name, study_of.get(name, DEFAULT), {key: values[key] for key in written or ()})
    for position, name in enumerate(file.baselines):
        with locating_errors("baselines", position):
            if name != DEFAULT:
                _require(name, "scenario or study", [*file.scenarios, *file.studies])
    return scenarios


def _check_name(name: str, word: str, names: Collection[str]) -> None:
    if fold(name) == DEFAULT:
        raise PipelineError(Problem(f"'{DEFAULT}' is the {word} of a run that names none", advice="Rename it."))
    if not _NAME.fullmatch(name) or list(map(fold, names)).count(fold(name)) > 1:
        advice = "Give it a unique name of up to 60 letters, digits, spaces, dots and dashes."
        raise PipelineError(Problem(f"'{name}' cannot be a {word}'s name", advice=advice))


def _require(name: str, word: str, known: Collection[str]) -> None:
    if name not in known:
        others = f"There are: {listed(list(known))}." if known else f"Declare it in {PIPELINE_FILE}."
        raise PipelineError(Problem(f"there is no {word} '{name}'", advice=did_you_mean(name, known) or others))


def chosen_scenarios(
    known: Mapping[str, Scenario], scenarios: Collection[str], studies: Collection[str], set_outside: Collection[str]
) -> list[Scenario]:
    """Returns the scenarios that were asked for, by name or by study, in pipeline.yaml's order."""
    for name in set(scenarios) - {DEFAULT}:
        _require(name, "scenario", known)
    for name in set(studies) - {DEFAULT}:
        _require(name, "study", dict.fromkeys(each.study for each in known.values() if each.study != DEFAULT))
    chosen = [each for each in (Scenario(), *known.values()) if each.name in scenarios or each.study in studies]
    for scenario in chosen:
        if clashing := sorted(scenario.values.keys() & set(set_outside)):
            what = f"scenario '{scenario.name}' sets '{clashing[0]}', so another value would mislabel its results"
            raise PipelineError(Problem(what, advice="Leave out --param, or declare another scenario."))
    return chosen


def steps_for(chosen: Sequence[Scenario], project: Project) -> list[Step]:
    """Repeats each step for its scenarios before the next step, so that a later step can combine their results."""
    steps: list[Step] = []
    try:
        scopes = [step.runs_per(project) if step.enabled else "model" for step in project.steps]
    except SutureError:
        # `PipelineDefinition.examine` reports this later, with its line and any other problems.
        return list(project.steps)
    if set(scopes) <= {"model"} and any(scenario.name != DEFAULT for scenario in chosen):
        advice = "Give one to a Python step, as in `inputs: {cutoff: $cutoff}`."
        raise PipelineError(Problem("no model takes a parameter that a scenario sets", PIPELINE_FILE, advice=advice))
    for step, scope in zip(project.steps, scopes, strict=True):
        if scope != "model":
            each = {scenario.labels[LABELS[scope][-1]]: scenario for scenario in chosen}
            steps += [step.in_scenario(scenario, label) for label, scenario in each.items()]
        else:
            steps.append(step)
    return steps


def scenario_conflicts(
    planned: Sequence[tuple[Step, Footprint]], project: Project, line_of: Callable[[Step], int | None]
) -> Iterator[Problem]:
    """Reports steps that would mix the results of different scenarios, or overwrite some of them."""
    if not project.scenarios:
        return
    owners: dict[str, tuple[str, Scope]] = {}
    for step, _ in planned:
        if (scope := step.runs_per(project)) != "model":
            owners = dict.fromkeys(step.result_tables(project).values(), (step.written_name, scope)) | owners
    for step, footprint in planned:
        line = line_of(step)
        for name in (
            sorted(footprint.parameters & varied(project.scenarios)) if step.runs_per(project) == "model" else ()
        ):
            what = f"step '{step.name}' runs once for all scenarios, so it cannot use ${name}, which they set"
            advice = f"Join target.{VALUES_TABLE} on scenarioname for each one's value, or use it in a Python step."
            yield Problem(what, PIPELINE_FILE, line, advice=advice)
        for table in (table for table in step.result_tables(project).values() if footprint.writes[table] != "ensure"):
            owner = "Suture" if table in (RUNS_TABLE, VALUES_TABLE) else owners.get(table, [step.written_name])[0]
            if owner != step.written_name:
                what = f"step '{step.written_name}' writes target.{table}, which '{owner}' keeps by scenario"
                yield Problem(what, PIPELINE_FILE, line, advice="Write to another table.")
        yield from _unlabelled_reads(step, owners, project)
        for table, (_, scope) in owners.items() if step.assigns_concepts else ():
            query, label = step.source_query(project), LABELS[scope][-1]
            is_read = TableName("target", table) in footprint.reads | footprint.scans
            if is_read and not (query and label in query.text.lower()):
                what = f"target.{table} holds every {scope}'s rows, and step '{step.name}' would convert them all"
                yield Problem(what, PIPELINE_FILE, line, advice=f"Give the step a `query` that filters by {label}.")


def _unlabelled_reads(step: Step, owners: Mapping[str, tuple[str, Scope]], project: Project) -> Iterator[Problem]:
    script = step.sql_script(project)
    for statement in script.statements if script else ():
        for table, (_, scope) in owners.items():
            label = LABELS[scope][-1]
            if TableName("target", table) in statement.reads and label not in statement.text.lower():
                what = f"target.{table} holds every {scope}'s rows, and this statement would mix them"
                advice = f"Select, filter or group by {label}."
                yield Problem(what, step.main_file, statement.line, advice=advice)
