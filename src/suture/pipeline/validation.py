"""Finds what would make a run fail, by a dry run of every step on empty tables."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from os import PathLike
from typing import TYPE_CHECKING, Protocol

from sqlglot import TokenType

from suture.backends.engine import Engine
from suture.backends.registry import open_engine
from suture.core.display import Blocks, Line, Table, counted, displayed
from suture.core.errors import Problem, SutureError, did_you_mean, listed
from suture.core.plan import NOTES, Change, Plan, Statement
from suture.core.schema import ROLES, Role
from suture.core.sql.script import mentions
from suture.core.sql.tokens import code_tokens, code_words
from suture.core.stored import json_keys
from suture.pipeline.bindings import Bindings
from suture.pipeline.definition import PipelineDefinition, PlannedStep
from suture.pipeline.folder import update_ignore_rules
from suture.pipeline.options import RunOptions
from suture.pipeline.scope import claim_tables, inputs_of, tables_used
from suture.pipeline.session import PreparedPlan, Session
from suture.pipeline.state import TargetState
from suture.steps.base import Context
from suture.steps.load.matching import MAPPING, TableMapping

if TYPE_CHECKING:
    from suture.steps.load.matching import SourceChange


@displayed
@json_keys("valid", "steps", "problems", "warnings", "source_changes", "mappings")
@dataclass
class Validation:
    steps: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    mappings: dict[str, TableMapping] = field(default_factory=dict)
    """How each load step matches its columns, by the step's name."""
    source_changes: list["SourceChange"] = field(default_factory=list)
    """How the source's columns differ from those of the last run."""
    plans: dict[str, Plan] = field(default_factory=dict, repr=False, compare=False)
    """What each step would do if no row were rejected."""

    @property
    def valid(self) -> bool:
        return not self.problems

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except SutureError as error:
            self.problems += [problem for problem in error.problems if problem not in self.problems]

    @property
    def headline(self) -> str:
        if self.problems:
            return f"The pipeline has {counted(len(self.problems), 'problem')}."
        return f"The pipeline is valid: {counted(len(self.steps), 'step')} checked."

    def summary(self) -> Blocks:
        yield from (*validation_details(self), *(Line(str(p), "error") for p in self.problems), self.headline)


def validate_steps(folder: str | PathLike[str] = ".", options: RunOptions | None = None) -> Validation:
    """Every problem that can be found without reading the data's rows. It writes nothing to any binding."""
    options, found = options or RunOptions(), Validation()
    with found.collecting():
        pipeline = PipelineDefinition(folder, options.parameters, options.scenarios, options.studies)
        steps, found.problems = pipeline.examine()
        found.steps = [planned.name for planned in steps]
        if not found.problems:
            pipeline.steps = steps  # So that they are not examined twice.
            update_ignore_rules(pipeline.folder, pipeline.files())
        options.require_limits_to_apply(pipeline.file.engine)
        dry_run(pipeline, steps, options, found)
    return found


class DryRunObserver(Protocol):
    """Is called before and after each step of a dry run, so that it can inspect the tables."""

    def before(self, planned: PlannedStep, context: Context) -> None: ...

    def after(self, planned: PlannedStep, unknowable: set[str]) -> None: ...


def dry_run(
    pipeline: PipelineDefinition,
    steps: list[PlannedStep],
    options: RunOptions,
    found: Validation,
    observer: DryRunObserver | None = None,
) -> None:
    bindings = Bindings(pipeline.folder, options.bindings, options.spark, pipeline.file.engine)
    target = None
    with found.collecting():
        target = bindings.target if "target" in bindings.locations else None
    with (
        bindings.scratch() as work,
        open_engine(pipeline.file.engine, work, "dry_run", target, bindings.spark) as engine,
    ):
        _DryRun(pipeline, bindings, engine, found).run(steps, options, observer)


class _DryRun:
    def __init__(self, pipeline: PipelineDefinition, bindings: Bindings, engine: Engine, found: Validation) -> None:
        self._pipeline, self._bindings, self._engine, self._found = pipeline, bindings, engine, found
        self._session = Session(pipeline, bindings, engine, dry_run=True)
        self._roles, found.plans = self._session.roles, self._session.plans
        self._unknowable: set[str] = set()
        """Tables whose columns cannot be known here, so that errors about them would be false alarms."""
        self._unbound: set[Role] = set()
        self._defined: set[str] = set()
        self._dialect = pipeline.project.sql.name

    def run(self, steps: list[PlannedStep], options: RunOptions, observer: DryRunObserver | None) -> None:
        for planned in steps:
            self._engine.spell(planned.footprint.spellings)
        self._load_sources(steps)
        self._check_excluded_persons()
        with self._found.collecting():
            self._load_target(steps, options, checks_owners=observer is None)
        self._engine.seal()
        valid, follows_a_refused_step = {planned.name: planned for planned in steps}, False
        for step in (step for step in self._pipeline.file.steps if step.enabled):
            if step.name not in valid or valid[step.name].footprint.unless_defined.keys() - self._defined:
                follows_a_refused_step = True
                continue
            planned = valid[step.name]
            if follows_a_refused_step:
                # Any table that is missing may be one that the refused step would have made.
                made = {name for name, effect in planned.footprint.writes.items() if effect == "define"}
                self._unknowable |= tables_used([planned]) - made - self._engine.objects("target").keys()
            if observer:
                observer.before(planned, self._session.context(planned))
            self._try_step(planned)
            if observer:
                observer.after(planned, self._unknowable)
            self._defined.update(planned.footprint.writes)

    def _load_sources(self, steps: list[PlannedStep]) -> None:
        self._check_ddl({name for role, name in inputs_of(steps) if role == "source"})
        for role in (role for role in ROLES if role != "target"):
            read = {n.name for planned in steps for n in planned.footprint.reads if n.role == role}
            needed = any(n.role == role for _, f in steps for n in (f.reads | f.scans) - f.optional)
            if role not in self._bindings.locations:
                self._unbound.add(role)
                if needed:
                    self._found.warnings.append(
                        f"The {role} is not bound, so what reads it was not checked. Give --{role}."
                    )
                if not read & self._roles.included_tables(role).keys():
                    continue
            problems = len(self._found.problems)
            with self._found.collecting():
                tables = self._roles.provide(role, read, rows=False)
                for table, _, columns, _ in tables:
                    self._engine.create(role, {table.name: [declared.column for declared in columns.values()]})
                self._check_declared(role)
            if len(self._found.problems) > problems:
                self._unbound.add(role)

    def _check_excluded_persons(self) -> None:
        if (persons := self._roles.excluded_persons) and "source" not in self._unbound:
            with self._found.collecting():
                persons.require_list()

    def _check_ddl(self, tables_read: Collection[str]) -> None:
        ddl, types = self._pipeline.file.source_ddl, self._pipeline.ddl_types
        if ddl and (untyped := sorted(set(tables_read).difference(types, self._pipeline.sources, self._pipeline.data))):
            self._found.warnings.append(f"These tables get no types from {ddl}, which lacks them: {listed(untyped)}.")

    def _check_declared(self, role: Role) -> None:
        for name in self._pipeline.file.sources if role == "source" and role not in self._unbound else ():
            with self._found.collecting(), self._pipeline.locating_errors("sources", name):
                if self._roles.source(role, name) is None:
                    advice = did_you_mean(name, self._roles.tables(role))
                    raise SutureError(Problem(f"the source has no table '{name}'", advice=advice))

    def _load_target(self, steps: list[PlannedStep], options: RunOptions, *, checks_owners: bool) -> None:
        """Checking the owners reads all of the target's rows, and an observer needs only its columns."""
        try:
            if "target" in self._bindings.locations:
                state = self._session.start_scratch_target(steps, steps)
                if checks_owners:
                    self._check_owners(state, steps, options)
        finally:
            self._session.create_cdm_tables()

    def _check_owners(self, state: TargetState, steps: list[PlannedStep], options: RunOptions) -> None:
        """Refuses, as a run would, a step that would overwrite someone else's rows."""
        target = self._bindings.target
        claim_tables(steps, state, target.published().names, options.tables_taken_over, target.is_empty)
        target.check_names(state.ownership)
        rebuilt = (state.owned("made") | state.owned("filled")).difference(options.tables_taken_over)
        state.refuse_others_changes(rebuilt, target, self._session.engine.workers)

    def _try_step(self, planned: PlannedStep) -> None:
        step, footprint = planned
        lacks_inputs = any(
            n.name in self._unknowable
            if n.role == "target"
            else n.role in self._unbound and n not in footprint.optional
            for n in footprint.reads | footprint.scans
        )
        problems = len(self._found.problems)
        try:
            with self._session.prepare_step(planned) as prepared:
                results = prepared.results
                self._found.warnings += [f"{step.name}: {note}" for note in results.get(NOTES, ())]
                self._found.mappings |= {step.name: results[MAPPING]} if MAPPING in results else {}
                self._apply(prepared, planned, lacks_inputs)
        except SutureError as error:
            self._found.problems += [] if lacks_inputs else error.problems
            self._unknowable.update(footprint.writes)
        # Only calling a model would show the columns that it returns.
        if step.runs_code:
            self._unknowable.update(footprint.writes)
        if lacks_inputs or len(self._found.problems) > problems:
            self._unknowable.update(footprint.writes.keys() - self._engine.objects("target").keys())

    def _apply(self, prepared: PreparedPlan, planned: PlannedStep, lacks_inputs: bool) -> None:
        """Applies a step's changes, retrying without each statement that fails, so that all its errors are found."""
        changes = list(prepared.changes)
        while True:
            current: Change | None = None
            try:
                with self._engine.transaction():
                    for current in changes:
                        prepared.apply(current)
                        if isinstance(current, Statement) and _has_pivot(current, self._dialect):
                            self._unknowable |= _defined_by(current, self._dialect)
                return
            except SutureError as error:
                if not isinstance(current, Statement):
                    raise
                changes.remove(current)
                if not self._is_false_alarm(current, error, lacks_inputs):
                    problems = self._roles.explained(error, planned.footprint)
                    self._found.problems += [self._pipeline.with_advice(planned.step, p) for p in problems]
                self._unknowable |= _defined_by(current, self._dialect)

    def _is_false_alarm(self, statement: Statement, error: SutureError, lacks_inputs: bool) -> bool:
        if error.problems[0].what.startswith("Parser"):
            return False
        if error.problems[0].what.startswith("Binder") and _has_pivot(statement, self._dialect):
            return True
        words = code_words(statement.text, self._dialect)
        return bool(words & self._unknowable or (lacks_inputs and words & self._unbound))


def _has_pivot(statement: Statement, dialect: str) -> bool:
    """Whether the statement has a PIVOT. Its columns depend on the rows, so a dry run cannot know them."""
    return any(
        token.token_type == TokenType.PIVOT and (before is None or before.token_type != TokenType.DOT)
        for before, token in pairwise([None, *code_tokens(statement.text, dialect)])
        if token
    )


def _defined_by(statement: Statement, dialect: str) -> set[str]:
    """Returns the names that a statement creates or alters. If it fails, later errors about them are left out."""
    tokens = code_tokens(statement.text, dialect)
    if not tokens or tokens[0].token_type not in (TokenType.CREATE, TokenType.ALTER):
        return set()
    return {found.parts[-1] for found in mentions(tokens) if found.effect}


def validation_details(validation: Validation) -> Blocks:
    """Describe how load steps match their columns, how the source has changed, and the warnings."""
    for step, mapping in validation.mappings.items():
        header, *rows = mapping.table()
        yield from (f"Step {step} ({mapping.style}):", Table(header, rows), "")
    for change in validation.source_changes:
        yield Line(f"Since the last run, {change.words}.", "warning")
        if not change.reaches:
            yield "  What it affects is unknown." if change.reaches is None else "  It affects no target column."
            continue
        for kind, words in (("value", "It gives its value to"), ("unknown", "It may affect")):
            if columns := [name for name, how in change.reaches.items() if how == kind]:
                yield f"  {words} {', '.join(columns)}."
        if tables := Counter(name.split(".")[1] for name, how in change.reaches.items() if how == "indirect"):
            counts = ", ".join(f"{table} ({count})" for table, count in tables.items())
            yield f"  Through joins, filters or order it affects columns of {counts}."
    yield from (Line(f"Warning: {warning}", "note") for warning in validation.warnings)
