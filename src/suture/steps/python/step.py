"""The step that calls a Python model."""

from __future__ import annotations

from typing import TYPE_CHECKING

from suture.core.errors import PipelineError, Problem, did_you_mean
from suture.core.plan import FIGURES, Decide, Note, Operation, Plan, Results
from suture.core.schema import TableName, fold
from suture.steps.base import CodePaths, Context, Footprint, Project
from suture.steps.forms import Form, source_table, target_table
from suture.steps.load_styles import with_notes
from suture.steps.python.settings import ModelSettings
from suture.steps.scenarios import (
    LABELS,
    RUNS_TABLE,
    VALUES_TABLE,
    RowFilter,
    Scenario,
    Scope,
    repeated_name,
    varied,
)

if TYPE_CHECKING:
    from suture.core.column_graph.scripts import StepTracer
    from suture.steps.python.call import ModelCall
    from suture.steps.python.declaration import Needs
    from suture.steps.python.process import Answer
    from suture.steps.python.wiring import Wiring


class PythonStep(ModelSettings):
    kind = "python"
    runs_code = True

    @classmethod
    def form(cls) -> Form:
        about = "Starts a function that returns its table, for you to change."
        text = "import pyarrow as pa\n\n\ndef model(rows: pa.Table) -> pa.Table:\n    return rows\n"
        questions = source_table("inputs.rows"), target_table("outputs.result")
        return Form("Python model", about, questions, "models/{name}.py", text)

    def replaced_tables(self) -> list[str]:
        return [output.table for output in self.outputs.values() if output.style == "replace"]

    @property
    def main_file(self) -> str:
        return self.python

    def wiring(self, project: Project) -> Wiring:
        from suture.steps.python.wiring import Wiring

        return Wiring.of(self, project)

    def python_needs(self, project: Project) -> Needs:
        return self.wiring(project).needs

    def trace_columns(self, context: Context, tracer: StepTracer) -> None:
        from suture.steps.python.lineage import trace_model

        trace_model(self, self.wiring(context.project), self.footprint(context.project), tracer)

    def result_tables(self, project: Project) -> dict[str, str]:
        return {name: into.table for name, into in self.outputs.items()}

    def runs_per(self, project: Project) -> Scope:
        return self.wiring(project).runs_per

    def appended_tables(self) -> list[str]:
        return [output.table for output in self.outputs.values() if output.style == "append"]

    def row_filters(self, project: Project, running: Scenario) -> dict[str, list[RowFilter]]:
        wiring, filters = self.wiring(project), dict[str, list[RowFilter]]()
        views = (wiring.widest(view) for views in wiring.views.values() for view in views.values() if view)
        for reading in (each for each in (*wiring.tables.values(), *views) if each.table.role == "target"):
            filters.setdefault(reading.table.name, []).append(reading.row_filter(project, running))
        return filters

    def code_paths(self, project: Project) -> CodePaths:
        return CodePaths((project.folder / self.python).parent, self.wiring(project).texts(self._scenario()))

    def in_scenario(self, scenario: Scenario, label: str) -> PythonStep:
        name = repeated_name(self.name, label)
        return _InScenario.model_construct(**{**dict(self), "name": name, "running": scenario})

    def _scenario(self) -> Scenario:
        return Scenario()

    def footprint(self, project: Project) -> Footprint:
        wiring = self.wiring(project)
        reads = {reading.table for reading in wiring.readings}
        footprint = Footprint(reads=reads, files=wiring.files, parameters=set(wiring.parameters))
        footprint.in_batches = any(
            reading.table.role != "target" and wiring.model.inputs[name].kind.name in ("batches", "stream")
            for name, reading in wiring.tables.items()
        )
        for into in self.outputs.values():
            into.add_to(footprint)
            if into.key:
                footprint.keys[into.table] = (*into.key, *LABELS[wiring.runs_per][-1:])
        if any(reading.scope != "model" for reading in wiring.readings):
            footprint.reads.add(TableName("target", RUNS_TABLE))
        if wiring.runs_per != "model":
            footprint.writes = dict.fromkeys([*footprint.writes, RUNS_TABLE], "keep")
        if wiring.runs_per == "scenario":
            footprint.writes[VALUES_TABLE] = "keep"
        return footprint

    def plan(self, context: Context) -> Plan:
        """Plans the model's call, then the load of what it returns. A preview or a dry run ends with the call."""
        from suture.steps.python.call import ANSWER, ModelCall

        call = ModelCall(self, self._scenario(), context)

        def load(results: Results) -> Plan:
            return self._loading(results[ANSWER], call, context) if ANSWER in results else []

        return [*call.operations(), Decide(load)]

    def _loading(self, answer: Answer, call: ModelCall, context: Context) -> Plan:
        from suture.steps.python.call import OutputLoader, ReturnedRows, ScenarioRows

        project, scenario = context.project, self._scenario()
        wiring = self.wiring(project)
        self._check_lineage(wiring, answer)
        scenario_rows = ScenarioRows({label: scenario.labels[label] for label in LABELS[wiring.runs_per]}, context)
        figures = {"given": answer.given, "returned": sum(table.rows for table in answer.tables.values())}
        plan: list[Operation] = [Note(FIGURES, figures), with_notes(*answer.notes)]
        origins = {name: call.origins.of_output(name, call.made[name], answer.tables[name]) for name in self.outputs}
        plan += call.origins.account()
        for name, into in self.outputs.items():
            columns = call.origins.other_columns(answer.tables[name])
            output = ReturnedRows(call.made[name], columns, answer.tables[name].blank, origins[name])
            plan += OutputLoader(name, into, output, scenario_rows, context).plan()
        if scenario_rows.labels:
            values = {**project.parameters, **scenario.values}
            recorded = {name: values[name] for name in sorted(varied(project.scenarios))}
            plan += scenario_rows.recording(self.written_name, recorded)
        return plan

    def _check_lineage(self, wiring: Wiring, answer: Answer) -> None:
        for output, column in wiring.lineage:
            names = [returned.name for returned in answer.tables[output].columns]
            if names and fold(column) not in map(fold, names):
                what = f"`lineage` names '{column}', which the output '{output}' does not have"
                raise PipelineError(Problem(what, advice=did_you_mean(column, names)))


class _InScenario(PythonStep):
    running: Scenario

    def _scenario(self) -> Scenario:
        return self.running
