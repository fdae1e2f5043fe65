"""Plans one call of a model in one scenario: the rows that it reads, its request, and the load of what it returns."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from suture.core.errors import PipelineError, Problem, did_you_mean, listed
from suture.core.plan import Call, Load, Operation, Plan, Remove, Statement, Write
from suture.core.schema import Column, fold
from suture.readers.row_origins import RowOrigins
from suture.steps.base import Context
from suture.steps.load_styles import IncomingRows, Into, deliver, widest
from suture.steps.python.declaration import checked
from suture.steps.python.origins import ModelOrigins
from suture.steps.python.process import Environment, ModelJob
from suture.steps.python.settings import ModelSettings
from suture.steps.python.wiring import InputTable, Wiring
from suture.steps.scenarios import (
    LABELS,
    RUNS_TABLE,
    SCENARIO,
    SCOPES,
    STUDY,
    VALUES_TABLE,
    Scenario,
    Scope,
    wider,
)

ANSWER = "model"
"""The key of the model's `Answer` in a plan's results."""


class ModelCall:
    def __init__(self, step: ModelSettings, scenario: Scenario, context: Context) -> None:
        self._step, self._scenario, self._context = step, scenario, context
        self._wiring = wiring = Wiring.of(step, context.project)
        self._folder = context.project.folder.resolve()
        self._check_packages()
        self.made = {name: context.names("returned") for name in step.outputs}
        """The work table of each output."""
        self.origins = ModelOrigins(context)
        self._reads: dict[str, str] = {}
        self._columns: dict[str, Sequence[Column]] = {}
        written_out = (name for name in wiring.scalars if wiring.model.inputs[name].kind.frame)
        self._literal = {name: rows for name in written_out if (rows := wiring.scalars[name].literal) is not None}
        for name, reading in wiring.tables.items():
            self._read(name, reading, hidden=LABELS["scenario"] if reading.scope == "scenario" else ())
        for step_name, views in wiring.views.items():
            for view in filter(None, views.values()):
                self._require_run(view)
                self._read(f"{step_name}.{view.table.name}", wiring.widest(view))
        self._check_lineage()

    def operations(self) -> Plan:
        model = self._wiring.model
        label = f"{model.function}() in {model.file}"
        return [*self.origins.follows, Call(ANSWER, label, self._job().call, self._reads, list(self.made.values()))]

    def _check_packages(self) -> None:
        file, workers = self._wiring.model.file, self._context.roles.workers
        folder, needs = self._folder, self._wiring.needs
        if not workers.may_be_remote:
            Environment(folder, needs).python(file)
        # An environment's folder name depends on the machine, so the worker must work it out.
        elif lacking := workers.call(lambda: Environment(folder, needs).unmet()):
            what = f"the model needs {listed(lacking)}, which Spark's executors lack"
            advice = "Install that in their Python, or run `suture pipeline prepare` on a machine that is like them."
            raise PipelineError(Problem(what, file, advice=advice))

    def _read(self, name: str, reading: InputTable, hidden: Sequence[str] = ()) -> None:
        roles, sql = self._context.roles, self._context.sql
        self._require_run(reading)
        columns = roles.columns(*reading.table)
        if columns is None:
            advice = did_you_mean(reading.table.name, roles.tables(reading.table.role))
            raise PipelineError(Problem(f"there is no table {reading.table}", place=f"input {name}", advice=advice))
        self._columns[name] = [column for column in columns if column.name not in hidden] or columns
        row_filter = reading.row_filter(self._context.project, self._scenario)
        where = f" WHERE {row_filter[0]} = {sql.literal(row_filter[1])}" if row_filter else ""
        if reading.origin:
            self._reads[name] = self.origins.read(name, reading.table, self._columns[name], where, reading.origin)
            self._columns[name] = [*self._columns[name], Column(reading.origin, "integer")]
            return
        values, table = ", ".join(sql.quote(column.name) for column in self._columns[name]), roles.table(*reading.table)
        self._reads[name] = f"SELECT {values} FROM {table}{where} {roles.stored_order(*reading.table)}"

    def _require_run(self, reading: InputTable) -> None:
        """Refuses to read a scenario that has not run, since it would look like one with no rows."""
        roles, sql = self._context.roles, self._context.sql
        row_filter = reading.row_filter(self._context.project, self._scenario)
        if row_filter is None or self._context.dry_run:
            return
        ran = f"step = {sql.literal(str(reading.writer))} AND {row_filter[0]} = {sql.literal(row_filter[1])}"
        runs = roles.table("target", RUNS_TABLE)
        if not (roles.columns("target", RUNS_TABLE) and roles.fetch(f"SELECT 1 FROM {runs} WHERE {ran} LIMIT 1")):
            word = "scenario" if row_filter[0] == SCENARIO else "study"
            advice = f"Run it first, or in the same run, with --{word} {row_filter[1]}."
            what = f"step '{reading.writer}' has not run for {word} '{row_filter[1]}'"
            raise PipelineError(Problem(what, advice=advice))

    def _check_lineage(self) -> None:
        for table, column in (pair for feeding in self._wiring.lineage.values() for pair in feeding):
            names = [each.name for each in self._columns.get(table, ())]
            if names and fold(column) not in map(fold, names):
                what = f"`lineage` names '{column}', which the input '{table}' does not have"
                raise PipelineError(Problem(what, advice=did_you_mean(column, names)))

    def _job(self) -> ModelJob:
        step, wiring = self._step, self._wiring
        declared = wiring.model.outputs or {}
        request = {
            "inputs": dict(self._arguments()),
            "outputs": {name: declared[name].name if declared else "table" for name in step.outputs},
            "views": {
                name: {view: read and self._view(read, f"{name}.{read.table.name}") for view, read in views.items()}
                for name, views in wiring.views.items()
            },
            "labels": self._scenario.labels,
            "uses_petl": wiring.imports("petl")
            or any(each.kind.frame == "petl" for each in wiring.model.inputs.values()),
            "timeout": step.timeout,
        }
        variables = {name: value for name, value in os.environ.items() if name in step.environment}
        tables = {self._file(name): (name, columns) for name, columns in self._columns.items()}
        literal = {self._file(name): rows for name, rows in self._literal.items()}
        return ModelJob(wiring.model, self._folder, wiring.needs, request, variables, tables, literal, self.made)

    def _file(self, table: str) -> str:
        return f"input-{[*self._reads, *self._literal].index(table)}.arrow"

    def _view(self, reading: InputTable, read: str) -> dict[str, Any]:
        """Describes a view for `get_results`: its file, and the column to filter by for each available scope."""
        scopes: Sequence[Scope] = SCOPES if reading.kept_by == "model" else self._wiring.scopes
        filters = {scope: LABELS[wider(scope, reading.kept_by)][-1:] for scope in scopes}
        return {"file": self._file(read), "scopes": filters}

    def _arguments(self) -> Iterator[tuple[str, dict[str, Any]]]:
        wiring = self._wiring
        for name, (kind, _) in wiring.model.inputs.items():
            if name in wiring.tables or name in self._literal:
                value: Any = self._file(name)
            elif name not in wiring.scalars:
                continue
            elif (value := wiring.scalars[name].value(self._context.project, self._scenario)) is not None:
                value = str(value) if kind.name == "scenario" else checked(value, kind)
            yield name, {"kind": kind.name, "frame": kind.frame, "value": value}


_EXACT_IN_A_FLOAT = 2**53


class ScenarioRows:
    """The rows of a table that belong to one scenario or study. With no labels, that is the whole table."""

    def __init__(self, labels: Mapping[str, str], context: Context) -> None:
        self.labels, self._context = labels, context
        self.key = list(labels)[-1:]
        self.condition = "".join(f"{name} = {context.sql.literal(labels[name])}" for name in self.key) or "TRUE"

    def emptying(self, table: str, also: str = "TRUE") -> list[Operation]:
        """Returns the plan that deletes these rows from a table."""
        names = (fold(column.name) for column in self._context.roles.columns("target", table) or ())
        return [Remove(table, f"{self.condition} AND {also}", ["outputs"])] if self.key[0] in names else []

    def recording(self, step: str, values: Mapping[str, object]) -> Plan:
        """Records that the step ran, and with which parameter values. That tells an empty result from a missing run."""
        labels, of_step = (self.labels[STUDY], self.labels.get(SCENARIO)), f"step = {self._context.sql.literal(step)}"
        plan = self._entries(RUNS_TABLE, ("step",), [(*labels, step)], of_step)
        if SCENARIO in self.labels:
            rows = [(*labels, name, _spelt(value)) for name, value in values.items()]
            plan += self._entries(VALUES_TABLE, ("parameter", "value"), rows, "TRUE")
        return plan

    def _entries(self, table: str, names: Sequence[str], rows: list[Any], condition: str) -> list[Operation]:
        work, columns = self._context.names(table), [Column(name) for name in (STUDY, SCENARIO, *names)]
        emptying = self.emptying(table, also=condition)
        return [Load(work, columns, rows), *emptying, Write(table, f"SELECT * FROM {work}", columns, "append")]


class ReturnedRows(NamedTuple):
    """One of a model's outputs, as a work table."""

    table: str
    columns: Mapping[str, Column]
    """The columns to store, by their names in the work table."""
    blank: Collection[str]
    origins: RowOrigins


class OutputLoader:
    """Plans the load of one of a model's outputs into its target table."""

    def __init__(self, name: str, into: Into, returned: ReturnedRows, share: ScenarioRows, context: Context) -> None:
        self._name, self._into, self._work, self._returned = name, into, returned.table, returned
        self._share, self._context, self._sql = share, context, context.sql
        self._table = context.roles.table("target", into.table)
        self._stored = {fold(column.name): column for column in context.roles.columns("target", into.table) or ()}
        self._changes: list[Operation] = []

    def plan(self) -> Plan:
        share, into, context = self._share, self._into, self._context
        delivery = self._delivery()._replace(stored=list(self._stored.values()))
        if share.labels and into.style == "replace":
            return [
                *self._changes,
                *share.emptying(into.table),
                *deliver(into, delivery._replace(is_share=True), context),
            ]
        if share.labels:
            into = into.model_copy(update={"key": (*into.key, *share.key) if into.key else ()})
            if not (fold(share.key[0]) in self._stored and self._any(self._table, share.condition)):
                context = replace(context, memory=None)
        return [*self._changes, *deliver(into, delivery, context)]

    def _any(self, table: str, condition: str) -> bool:
        return bool(self._context.roles.fetch(f"SELECT 1 FROM {table} r WHERE {condition} LIMIT 1"))

    def _delivery(self) -> IncomingRows:
        sql, labels = self._sql, self._share.labels
        cells = {Column(label): sql.literal(value) for label, value in labels.items()}
        for cell, column in self._returned.columns.items():
            if fold(column.name) in labels:
                self._check_label(fold(column.name), cell)
            else:
                fitted = self._fitted(column, cell)
                cells[fitted] = cell if fitted.type == column.type else f"CAST({cell} AS {sql.column_type(fitted)})"
        if not self._returned.columns:
            stored_columns = (column for name, column in self._stored.items() if name not in labels)
            cells |= {column: f"CAST(NULL AS {sql.column_type(column)})" for column in stored_columns}
        if not cells:
            what = f"the output '{self._name}' has no rows and no columns, so its table cannot be made"
            raise PipelineError(Problem(what, advice="Return an empty table that has its columns."))
        values = ", ".join(f"{value} AS v{number}" for number, value in enumerate(cells.values()))
        rows, origins = f"(SELECT line, {values} FROM {self._work})", self._returned.origins
        return IncomingRows(rows, list(cells), is_in_order=True, origins=origins, setting=("outputs", self._name))

    def _check_label(self, label: str, cell: str) -> None:
        """Checks that a returned scenario or study column, as from `get_results`, names only the running one."""
        expected = self._sql.literal(self._share.labels[label])
        if self._any(self._work, f"{self._sql.cast(cell, 'text')} <> {expected}"):
            what = f"the output '{self._name}' has a column {label} of its own, which is needed to keep scenarios apart"
            raise PipelineError(Problem(what, advice="Rename it in the model."))

    def _fitted(self, column: Column, cell: str) -> Column:
        """Reconciles a returned column's type with the stored one.

        A data frame's types depend on its values: pandas turns integers with a null into floats, and a column of nulls
        has no real type.
        """
        old = self._stored.get(fold(column.name))
        if old is None or old.type == column.type:
            return column
        as_stored = old._replace(name=column.name)
        if column.name in self._returned.blank:
            return as_stored
        numbers = {old.type, column.type} == {"integer", "float"}
        if numbers and not self._any(self._work, _inexact(cell)):
            return as_stored
        # A site's NUMERIC with no limit, which has over 64 bits, takes a decimal of any length.
        if self._into.effect == "keep" or self._share.labels or (old.bits > 64 and column.type == "decimal"):
            name, table = self._sql.quote(old.name), f"target.{self._sql.quote(self._into.table)}"
            can_widen = numbers and old.type == "integer" and not self._any(self._table, _inexact(name))
            if can_widen or (widest(old, column) is None and not self._any(self._table, f"{name} IS NOT NULL")):
                self._stored[fold(old.name)] = column._replace(name=old.name)
                self._changes.append(_statement(self._sql.retype_column(table, self._stored[fold(old.name)])))
        return column


def _inexact(number: str) -> str:
    """SQL for whether a number would change if it were converted between integer and float."""
    return f"{number} <> floor({number}) OR {number} NOT BETWEEN -{_EXACT_IN_A_FLOAT} AND {_EXACT_IN_A_FLOAT}"


def _statement(text: str) -> Statement:
    return Statement(text, "pipeline.yaml", 1, {})


def _spelt(value: object) -> str | None:
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)
