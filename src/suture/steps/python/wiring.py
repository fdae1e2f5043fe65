"""Matches a `python:` step's inputs and outputs to its model and to earlier steps, without reading any data."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any, NamedTuple, cast

import pyarrow as pa
from pydantic import ValidationError

from suture.core.errors import PipelineError, Problem, SutureError, did_you_mean, listed
from suture.core.schema import ROLES, Role, TableName, fold
from suture.readers.formats import table_name
from suture.steps.base import Project, Step
from suture.steps.python.declaration import AKUMEN_API, Kind, Mentions, Needs, checked, declared, mentions, parsed
from suture.steps.python.settings import ModelSettings, TableInput
from suture.steps.scenarios import DEFAULT, LABELS, SCOPES, RowFilter, Scenario, Scope, narrowest, varied, wider

DATA_VIEW = "data_vw"
"""Akumen's name for a connector's table."""


class InputTable(NamedTuple):
    """A table that a model reads, and which of its rows."""

    table: TableName
    kept_by: Scope = "model"
    """Whether the table holds rows for each scenario, for each study, or once for the whole model."""
    writer: str | None = None
    scope: Scope = "model"
    """Which rows are read. It is never narrower than `kept_by`."""
    scenario: str | None = None
    """The scenario whose rows are read, if not the running one."""
    origin: str | None = None
    """The name of the column in which the model gets each row's origin, if it asks for one."""

    def row_filter(self, project: Project, running: Scenario) -> RowFilter:
        scenario = {DEFAULT: Scenario(), **project.scenarios}[self.scenario] if self.scenario else running
        return next(((label, scenario.labels[label]) for label in LABELS[self.scope][-1:]), None)


class Scalar(NamedTuple):
    parameter: str | None
    literal: Any = None

    def value(self, project: Project, scenario: Scenario) -> Any:
        name = self.parameter
        return self.literal if name is None else scenario.values.get(name, project.parameters[name])


class Wiring:
    """A step's resolved inputs and outputs. The constructor raises if they do not match the model."""

    def __init__(self, step: ModelSettings, project: Project) -> None:
        self._step, self._project = step, project
        self.model = declared(project.text(step.python), step.python.replace("\\", "/"), step.function)
        self._earlier = {other.name: other for other in _before(step, project)}
        self.files, self._mentions = self._sources()
        self.tables: dict[str, InputTable] = {}
        self.scalars: dict[str, Scalar] = {}
        """The scalar inputs, and the tables that are written out as rows in pipeline.yaml."""
        if problems := [*self._wire_inputs(), *self._output_problems()]:
            raise PipelineError(*problems)
        self.lineage = self._lineage()
        """For each (output, column) that the step declares, the (input, column) pairs that feed it."""
        self.views, self.scopes = self._akumen_views()
        self.parameters = {scalar.parameter for scalar in self.scalars.values() if scalar.parameter}
        read = [reading.scope for reading in self.readings if reading.scenario is None]
        self.runs_per: Scope = "scenario" if self.parameters & varied(project.scenarios) else narrowest(read)

    @staticmethod
    def of(step: ModelSettings, project: Project) -> Wiring:
        key = (Wiring, step.written_name, step.python)
        if key not in project.memo:
            project.memo[key] = Wiring(step, project)
        return cast(Wiring, project.memo[key])

    @property
    def readings(self) -> list[InputTable]:
        return [*self.tables.values(), *(view for views in self.views.values() for view in views.values() if view)]

    def widest(self, view: InputTable) -> InputTable:
        """A view, with all the rows that `get_results` may ask for."""
        return view._replace(scope=wider(view.scope, self.scopes[0]))

    @property
    def needs(self) -> Needs:
        from suture.steps.python.process import with_packages

        implied = {each.kind.package for name, each in self.model.inputs.items() if name in self.tables | self.scalars}
        implied.add("pandas" if self.views else None)
        return with_packages(self.model.needs, filter(None, implied))

    def imports(self, package: str) -> bool:
        return any(module.partition(".")[0] == package for module in self._mentions.modules)

    def texts(self, scenario: Scenario) -> set[str]:
        """Returns the strings in the model's source, its inputs as JSON, and its environment variables."""
        values = [scalar.value(self._project, scenario) for scalar in self.scalars.values()]
        inputs = (
            json.dumps(
                each.to_pydict() if isinstance(each, pa.Table) else each, default=str, ensure_ascii=False, skipkeys=True
            )
            for each in values
        )
        return self._mentions.words.union(inputs, (os.getenv(name, "") for name in self._step.environment))

    def _sources(self) -> tuple[list[str], Mentions]:
        """Returns the files that the model depends on, and the imports and strings in its source."""
        project, files, everything = self._project, [self.model.file], Mentions(set(), set())
        for file in files:
            in_file = mentions(parsed(project.text(file), file))
            everything.modules.update(in_file.modules)
            everything.words.update(in_file.words)
            for module in sorted(in_file.modules):
                possible = _module_files(module, file, self.model.file)
                files += [name for name in possible if name not in files and (project.folder / name).is_file()]
        for file in self._step.files:
            project.path(file)
        return list(dict.fromkeys([*files, *self._step.files])), everything

    def _wire_inputs(self) -> Iterator[Problem]:
        inputs, wanted, called = self._step.inputs, self.model.inputs, f"{self.model.function}()"
        for name in (name for name in inputs if name not in wanted):
            advice = did_you_mean(name, wanted) or f"It declares {listed(list(wanted)) or 'none'}."
            yield Problem(f"{called} declares no input '{name}'", advice=advice)
        for name, (kind, required) in wanted.items():
            if name not in inputs and (kind.frame or name not in self._project.parameters):
                if required:
                    yield Problem(f"{called} needs the input '{name}'", advice="Give it under the step's `inputs`.")
                continue
            try:
                self._wire(name, kind, inputs.get(name, f"${name}"))
            except SutureError as error:
                yield from (p if p.file else p._replace(place=f"input {name}") for p in error.problems)

    def _wire(self, name: str, kind: Kind, written: object) -> None:
        if not kind.frame:
            self.scalars[name] = self._scalar(kind, written)
        elif isinstance(written, list) or (written is None and kind.nullable):
            self.scalars[name] = Scalar(None, None if written is None else literal_table(written))
        else:
            self.tables[name] = self._reading(written)

    def _scalar(self, kind: Kind, written: object) -> Scalar:
        project, scalar = self._project, Scalar(None, written)
        if isinstance(written, str) and written.startswith("$"):
            scalar = Scalar(None, written[1:]) if written.startswith("$$") else Scalar(written[1:])
        if scalar.parameter is not None and scalar.parameter not in project.parameters:
            advice = did_you_mean(scalar.parameter, project.parameters) or "Declare it under `parameters:`."
            raise PipelineError(Problem(f"there is no parameter {written}", advice=advice))
        if isinstance(written, str) and written in varied(project.scenarios) and kind.name == "string":
            what = f"'{written}' is the name of a parameter that scenarios set, but would be passed as text"
            raise PipelineError(Problem(what, advice=f"Write ${written}."))
        for scenario in (Scenario(), *project.scenarios.values()):
            value = scalar.value(project, scenario)
            if kind.name == "scenario":
                self._results(str(value))
                continue
            try:
                checked(value, kind)
            except ValueError as error:
                where = f" (in scenario '{scenario.name}')" if scenario.name != DEFAULT else ""
                hint = f"For the parameter, write ${value}." if str(value) in project.parameters else None
                raise PipelineError(Problem(f"it {error}{where}", advice=hint)) from None
        return scalar

    def _reading(self, written: object) -> InputTable:
        try:
            setting = TableInput.model_validate(written if isinstance(written, Mapping) else {"from": written})
        except ValidationError:
            advice = "Write ROLE.TABLE, an earlier step's name, or {from: NAME, scope: scenario, study or model}."
            raise PipelineError(Problem("it takes a table", advice=advice)) from None
        reading = self._scoped(self._table(setting.table), "scenario" if setting.scenario else setting.scope)
        if setting.scenario and setting.scenario not in (known := [DEFAULT, *self._project.scenarios]):
            what = f"there is no scenario '{setting.scenario}'"
            raise PipelineError(Problem(what, advice=did_you_mean(setting.scenario, known)))
        return reading._replace(scenario=setting.scenario, origin=setting.origin)

    def _table(self, written: str) -> TableName:
        role, _, name = written.partition(".")
        if name and role.lower() in ROLES and written not in self._earlier:
            return TableName(cast(Role, role.lower()), table_name(name))
        step, _, output = (written, "", "") if written in self._earlier else written.rpartition(".")
        results = self._results(step or written)
        if output.lower() in results or (not output and len(results) == 1):
            return TableName("target", results[output.lower()] if output else next(iter(results.values())))
        what = f"has no result '{output}'" if output else f"has {'several results' if results else 'no result'}"
        advice = f"Write one of {listed([f'{step}.{result}' for result in results])}." if results else None
        raise PipelineError(Problem(f"step '{step}' {what}", advice=advice))

    def _results(self, name: str) -> dict[str, str]:
        """An earlier step's tables, keyed by that step's names for its outputs."""
        step = self._earlier.get(name)
        if step is None:
            is_later = any(other.name == name for other in self._project.steps)
            advice = did_you_mean(name, self._earlier) or f"For a table, write source.{name} or target.{name}."
            advice = "Move it before this step, and enable it." if is_later else advice
            raise PipelineError(Problem(f"no earlier step is called '{name}'", advice=advice))
        return {name.lower(): table for name, table in step.result_tables(self._project).items()}

    def _scoped(self, table: TableName, scope: Scope) -> InputTable:
        for other in self._earlier.values() if table.role == "target" else ():
            if isinstance(other, ModelSettings) and any(into.table == table.name for into in other.outputs.values()):
                kept_by = Wiring.of(other, self._project).runs_per
                return InputTable(table, kept_by, other.name, wider(scope, kept_by))
        return InputTable(table)

    def _akumen_views(self) -> tuple[dict[str, dict[str, InputTable | None]], list[Scope]]:
        """The steps, views and scopes that `get_results` may ask for: those named in the inputs or the source."""
        if not self.imports(AKUMEN_API):
            return {}, []
        project, views = self._project, {}
        scenarios = (Scenario(), *project.scenarios.values())
        values = {str(scalar.value(project, scenario)) for scalar in self.scalars.values() for scenario in scenarios}
        words = {word.lower() for word in values | self._mentions.words}
        # Trust the step's inputs over the source, in which 'model' could be a column's name.
        scopes = [scope for scope in SCOPES if scope in map(str.lower, values)]
        scopes = scopes or [scope for scope in SCOPES if scope in words] or ["scenario"]
        for name in sorted(self._earlier.keys() & (values | self._mentions.words)):
            results = self._results(name)
            results |= {DATA_VIEW: next(iter(results.values()))} if len(results) == 1 else {}
            is_named = {view: view in words or not words & results.keys() for view in results}
            views[name] = {
                view: self._scoped(TableName("target", table), narrowest(scopes)) if is_named[view] else None
                for view, table in results.items()
            }
        return views, scopes

    def _output_problems(self) -> Iterator[Problem]:
        outputs, known = self._step.outputs, self.model.outputs
        for name in (name for name in outputs if known is not None and name not in known):
            advice = did_you_mean(name, known or ()) or f"Add `- Output: {name} [tabular]` to its docstring."
            yield Problem(f"{self.model.function}() declares no output '{name}'", advice=advice)
        tables = [into.table for into in outputs.values()]
        for table in sorted({table for table in tables if tables.count(table) > 1}):
            yield Problem(f"two outputs go into target.{table}", advice="Return them as one, or give each its own.")

    def _lineage(self) -> dict[tuple[str, str], list[tuple[str, str]]]:
        inputs = [*self.tables, *(name for name, each in self.model.inputs.items() if each.kind.name == "scenario")]
        return {
            _column(column, list(self._step.outputs), "output"): [_column(each, inputs, "input") for each in feeding]
            for column, feeding in self._step.lineage.items()
        }


def literal_table(rows: list[Any]) -> Any:

    with suppress(pa.ArrowException, TypeError, AttributeError, OverflowError):
        if rows:
            return pa.table({str(name): [row.get(name) for row in rows] for row in rows for name in row})
    advice = "Write rows as in [{code: B, value: 0}], with one type in each column."
    raise PipelineError(Problem("these rows do not make a table", advice=advice))


def _column(written: str, tables: list[str], side: str) -> tuple[str, str]:
    table, dot, column = written.partition(".")
    if dot and table in tables:
        return table, column
    if len(tables) == 1:
        return tables[0], written
    advice = f"Write {side.upper()}.COLUMN, with one of {listed(tables)}." if tables else f"Add an {side}."
    raise PipelineError(Problem(f"`lineage` does not say which {side} has '{written}'", advice=advice))


def _before(step: Step, project: Project) -> Iterator[Step]:
    for other in project.steps:
        if fold(other.name) == fold(step.written_name):
            return
        if other.enabled:
            yield other


def _module_files(module: str, importer: str, model: str) -> Iterator[str]:
    """Yields the files that an import would load if it were of the pipeline's own modules."""
    name = module.lstrip(".")
    place = PurePosixPath(model if name == module else importer).parent
    for _ in range(len(module) - len(name) - 1):
        place = place.parent
    for part in name.split(".") if name.partition(".")[0] != AKUMEN_API else ():
        place /= part
        yield from (f"{place}.py", f"{place}/__init__.py")
