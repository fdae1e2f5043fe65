"""Records what each scenario's results were made from, so that no step compares an earlier run's with newer ones.

A *label* is the name of the scenario or study for which a repeated step ran. Its *record* has a fingerprint of each
thing that decided its rows, under the words that a message uses for that thing.
"""

import json
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from typing import NamedTuple

from suture.core.errors import OutdatedResultsError, PipelineError, Problem
from suture.core.plan import Remove
from suture.core.schema import TableName, fold
from suture.pipeline.definition import PipelineDefinition, PlannedStep
from suture.pipeline.state import TargetState
from suture.pipeline.step_files import StepFiles
from suture.steps.base import Roles, Step
from suture.steps.scenarios import (
    DEFAULT,
    LABELS,
    RUNS_TABLE,
    SCENARIO,
    STUDY,
    VALUES_TABLE,
    RowFilter,
    Scenario,
    varied,
)

_STUDY, _FILES = "its study", "its files"


class _Outdated(NamedTuple):
    table: str
    scope: str
    label: str
    reason: str | None
    """None if pipeline.yaml no longer has the scenario or study."""


class _RepeatedStep:
    """A step that runs for each scenario or study, and the results that the target has of it."""

    def __init__(self, planned: PlannedStep, pipeline: PipelineDefinition, state: TargetState) -> None:
        project = pipeline.project
        self.step, self.footprint = project.steps[pipeline.position(planned.step)], planned.footprint
        self.scope = self.step.runs_per(project)
        self.column, self.tables = LABELS[self.scope][-1], list(self.step.result_tables(project).values())
        # The parameters are compared one by one, since a scenario may override a default that has changed.
        self.definition = pipeline.definition(PlannedStep(self.step, replace(self.footprint, parameters=set())))
        self.is_its_run = f"step = {project.sql.literal(self.step.name)}"
        """SQL that picks its rows in the table of runs."""
        scenarios = (Scenario(), *project.scenarios.values())
        self.declared = {each.labels[self.column]: each for each in scenarios}
        self.records = state.scenario_results.setdefault(self.step.name, {})
        """By label, with the one that ran last at the end."""
        self.in_run: set[str] = set()
        self.dropped: set[str] = set()
        self.shared: dict[str, str] | None = None
        """The part of a record that is the same for every label, once this run has reached the step."""
        self._stored: dict[str, str] | None = None

    def stored(self, roles: Roles) -> dict[str, str]:
        """Returns the study of each label that had results when the run began, even empty ones."""
        if self._stored is None:
            self._stored = {label: record.get(_STUDY, "") for label, record in self.records.items()}
            conditions = dict.fromkeys(self.tables, "TRUE") | {RUNS_TABLE: self.is_its_run}
            for table, condition in conditions.items():
                if _has_column(roles, table, self.column):
                    labels = f"SELECT DISTINCT {self.column} AS label, {STUDY} FROM {roles.table('target', table)}"
                    self._stored |= dict(roles.fetch(f"{labels} WHERE {condition} AND {self.column} IS NOT NULL"))
        return self._stored


class ScenarioResults:
    def __init__(
        self,
        pipeline: PipelineDefinition,
        roles: Roles,
        state: TargetState,
        to_do: Sequence[PlannedStep],
        files: StepFiles,
    ) -> None:
        self._pipeline, self._project, self._roles = pipeline, pipeline.project, roles
        self._waiting, self._is_resumed = list(to_do), bool(state.done_in_run)
        self._repeated: dict[str, _RepeatedStep] = {}
        self._files = files
        in_run = {*state.done_in_run, *(planned.name for planned in to_do)}
        for planned in pipeline.steps:
            if planned.step.runs_per(self._project) != "model":
                if (name := planned.step.written_name) not in self._repeated:
                    self._repeated[name] = _RepeatedStep(planned, pipeline, state)
                self._repeated[name].in_run.update([planned.step.label] * (planned.name in in_run))
        self._writers = {table: repeated for repeated in self._repeated.values() for table in repeated.tables}

    def drop(self, labels: Collection[str]) -> None:
        """Has the steps that run delete these results, and forget those whose tables someone has dropped."""
        unused = set() if self._is_resumed else set(labels)
        for repeated in (each for each in self._repeated.values() if each.in_run):
            missing = [table for table in repeated.tables if not self._roles.columns("target", table)]
            if missing:
                repeated.records.update({label: {} for label in repeated.records})
            if missing and missing == repeated.tables:
                repeated.dropped = repeated.stored(self._roles).keys() - repeated.in_run
            elif labels:
                repeated.dropped = (repeated.stored(self._roles).keys() & set(labels)) - repeated.in_run
            unused -= repeated.dropped
        if unused:
            what = f"--drop-results {min(unused)} names no results, other than any that this run makes"
            raise PipelineError(Problem(what, advice="List them with `suture pipeline results STEP`."))

    def begin(self, planned: PlannedStep) -> None:
        """Call this before each step. It refuses as soon as it is known that a step would read outdated results."""
        if not self._repeated:
            return
        self._waiting = self._waiting[self._waiting.index(planned) :]
        repeated = self._repeated.get(planned.step.written_name)
        if repeated and repeated.shared is None:
            repeated.shared = self._shared_record(repeated)
        outdated: dict[tuple[str, str], tuple[str, _Outdated]] = {}
        for step, footprint in self._waiting:
            for found in self._outdated_inputs(step, footprint.reads | footprint.scans):
                outdated.setdefault((found.scope, found.label), (step.written_name, found))
        if outdated:
            raise self._refusal(outdated.values())

    def finish(self, planned: PlannedStep) -> list[Remove]:
        """Records the step's results, and returns the changes that delete the dropped ones. Use its transaction."""
        if not (repeated := self._repeated.get(planned.step.written_name)):
            return []
        assert repeated.shared is not None
        label = planned.step.label
        record = repeated.shared | self._own_record(repeated, label)
        record[_FILES] = _digest(self._files.recorded(planned.step))
        for name in (label, *repeated.dropped):
            repeated.records.pop(name, None)
        repeated.records[label] = record
        return list(self._removals(repeated)) if repeated.dropped else []

    def _removals(self, repeated: _RepeatedStep) -> Iterator[Remove]:
        roles, literal = self._roles, self._project.sql.literal
        is_dropped = f"{repeated.column} IN ({', '.join(map(literal, sorted(repeated.dropped)))})"
        for table in (table for table in repeated.tables if _has_column(roles, table, repeated.column)):
            yield Remove(table, is_dropped, ["outputs"])
        yield Remove(RUNS_TABLE, f"{is_dropped} AND {repeated.is_its_run}", ["outputs"])
        if repeated.scope == "scenario":
            others = f"{roles.table('target', RUNS_TABLE)} WHERE {is_dropped} AND NOT {repeated.is_its_run}"
            in_use = [f"{SCENARIO} <> {literal(name)}" for (name,) in roles.fetch(f"SELECT {SCENARIO} FROM {others}")]
            yield Remove(VALUES_TABLE, " AND ".join([is_dropped, *in_use]), ["outputs"])

    def _shared_record(self, repeated: _RepeatedStep) -> dict[str, str]:
        """An input counts by its rows, so an edit to an earlier step matters only if it changes them."""
        roles, sql, project = self._roles, self._project.sql, self._project
        record = {f"step '{repeated.step.name}' or its model": repeated.definition}
        for name in sorted(repeated.footprint.parameters - varied(project.scenarios)):
            record[f"the value of ${name}"] = _digest(project.parameters[name])
        for table in sorted(repeated.footprint.reads):
            is_by_scenario = table.role == "target" and table.name in (*self._writers, RUNS_TABLE, VALUES_TABLE)
            if not is_by_scenario and (columns := roles.columns(*table)):
                checksum = sql.checksum([sql.quote(column.name) for column in columns])
                rows = roles.fetch(f"SELECT count(*), {checksum} FROM {roles.table(*table)}")
                record[str(table)] = _digest([[(column.name, column.type) for column in columns], *map(list, rows)])
        return record

    def _own_record(self, repeated: _RepeatedStep, label: str) -> dict[str, str]:
        project, scenario = self._project, repeated.declared[label]
        record = {_STUDY: scenario.study}
        for name in sorted(repeated.footprint.parameters & varied(project.scenarios)):
            record[f"the value of ${name}"] = _digest(scenario.values.get(name, project.parameters[name]))
        for table, filters in self._filters(repeated.step, repeated.footprint.reads, scenario).items():
            records = self._writers[table].records
            studies = {name: each.get(_STUDY, "") for name, each in records.items()}
            record[f"target.{table}"] = _digest({name: records[name] for name in _selected(studies, filters)})
        return record

    def _filters(self, step: Step, reads: Collection[TableName], scenario: Scenario) -> dict[str, Sequence[RowFilter]]:
        """For each table of results that a step reads, which of its rows."""
        filters = step.row_filters(self._project, scenario)
        tables = sorted(name for role, name in reads if role == "target" and name in self._writers)
        position = self._pipeline.position
        earlier = (table for table in tables if position(self._writers[table].step) < position(step))
        return {table: filters.get(table, [None]) for table in earlier}

    def _outdated_inputs(self, step: Step, reads: Collection[TableName]) -> Iterator[_Outdated]:
        repeated = self._repeated.get(step.written_name)
        scenario = repeated.declared[step.label] if repeated else Scenario()
        # To read only its own label's rows mixes nothing. A step that later compares its results finds their age.
        for table, filters in self._filters(step, reads, scenario).items():
            column = self._writers[table].column
            if not (repeated and repeated.column == column and {*filters} == {(column, step.label)}):
                yield from self._outdated(table, filters)

    def _outdated(self, table: str, filters: Sequence[RowFilter]) -> Iterator[_Outdated]:
        """Yields the outdated results among these rows, and among those that they were made from."""
        repeated, baselines = self._writers[table], self._pipeline.file.baselines
        stored = repeated.stored(self._roles)
        studies = {label: stored[label] for label in stored.keys() - repeated.dropped}
        studies |= {label: repeated.declared[label].study for label in repeated.in_run}
        for label in _selected(studies, filters):
            if not (scenario := repeated.declared.get(label)):
                yield _Outdated(table, repeated.scope, label, None)
            elif not ({label, scenario.study} & set(baselines) or table in repeated.step.appended_tables()):
                if label not in repeated.in_run and (reason := self._change(repeated, label)):
                    yield _Outdated(table, repeated.scope, label, reason)
                for earlier in self._filters(repeated.step, repeated.footprint.reads, scenario).items():
                    yield from self._outdated(*earlier)

    def _change(self, repeated: _RepeatedStep, label: str) -> str | None:
        """Says what has changed since these results were made. A step that does not run is judged by its last run."""
        if not (record := repeated.records.get(label)):
            return "Suture has no record of what they were made from"
        if repeated.shared is None and any(p.step.written_name == repeated.step.name for p in self._waiting):
            return None
        shared = repeated.shared or next(reversed(repeated.records.values()))
        now = shared | self._own_record(repeated, label)
        changed = next((what for what in now if what != _FILES and record.get(what) != now[what]), None)
        changed = changed or self._files.change(repeated.step.in_scenario(repeated.declared[label], label))
        return changed and f"{changed} has changed since they were made"

    def _refusal(self, outdated: Collection[tuple[str, _Outdated]]) -> OutdatedResultsError:
        problems = []
        labels = (label for each in self._repeated.values() if each.scope == "scenario" for label in each.in_run)
        options = [("--scenario", label) for label in sorted({*labels} or {DEFAULT})]
        for reader, (table, scope, label, reason) in outdated:
            what = f"step '{reader}' would use the results of {scope} '{label}' in target.{table}, but "
            if reason:
                advice = "Run it again, list it under `baselines:` to use them as they are, or delete them with "
                advice += f"--drop-results {shlex.quote(label)}."
                problems.append(Problem(what + reason, advice=advice))
            else:
                advice = "To keep them, declare it again and list it under `baselines:`."
                problems.append(Problem(f"{what}pipeline.yaml no longer has that {scope}", advice=advice))
            options.append((f"--{scope}" if reason else "--drop-results", label))
        error = OutdatedResultsError(*problems)
        error.options = shlex.join(word for option in dict.fromkeys(options) for word in option)
        return error


def _selected(studies: Mapping[str, str], filters: Sequence[RowFilter]) -> list[str]:
    """Returns the labels whose rows any of the filters picks, given each label's study."""
    return [
        label
        for label, study in sorted(studies.items())
        if None in filters or (SCENARIO, label) in filters or (STUDY, study) in filters
    ]


def _has_column(roles: Roles, table: str, name: str) -> bool:
    return any(fold(column.name) == name for column in roles.columns("target", table) or ())


def _digest(value: object) -> str:
    return sha256(json.dumps(value, default=str, sort_keys=True).encode()).hexdigest()[:16]
