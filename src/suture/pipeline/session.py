"""Carries out steps on an engine. Runs, dry runs, reconciliation and read-only queries all use a session.

`suture run map` uses one too, and has no roles. What only roles need is imported late, so that it starts quickly.
"""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from suture.backends.engine import Engine, PlanTarget
from suture.backends.execute import Execution, Progress
from suture.backends.store import InitialTables, TargetStore
from suture.core.errors import ScriptError, SutureError
from suture.core.origins import with_no_origins
from suture.core.plan import (
    DELIVERIES,
    LEDGER,
    Change,
    Drop,
    Follow,
    LeftOut,
    Load,
    Names,
    Note,
    Operation,
    Plan,
    Report,
    Stage,
    Statement,
    Write,
    made_by,
    preview,
)
from suture.core.schema import ROLES, Column, Role, TableName
from suture.core.sql import Dialect
from suture.pipeline.long_texts import can_spill, scans_of_long_texts
from suture.pipeline.state import TargetState
from suture.readers.ledger import Ledger

if TYPE_CHECKING:
    from suture.pipeline.bindings import Bindings
    from suture.pipeline.definition import PipelineDefinition, PlannedStep
    from suture.pipeline.origins.tracker import Tracker
    from suture.pipeline.roles import RoleTables
    from suture.steps.base import Context, Roles

_SHOWN_LINES = 12


class Session:
    """An open engine, and the tables that the three roles have given it.

    A caller first gives the roles their tables and seals the engine. It then calls `prepare_step` for each step, and
    applies the step's changes. With no `work` folder, no lists are written. A dry run checks steps and moves no rows.
    """

    def __init__(
        self,
        pipeline: PipelineDefinition | None,
        bindings: Bindings | None,
        engine: Engine,
        work: Path | None = None,
        *,
        dry_run: bool = False,
        check_stop: Callable[[], None] = lambda: None,
    ) -> None:
        """`check_stop` is called often, and raises if the work should end."""
        self._pipeline, self._bindings, self.engine = pipeline, bindings, engine
        self.dry_run, self.check_stop = dry_run, check_stop
        self.lists_folder = work and work / "out"
        self.names = Names()
        self.tracker: Tracker | None = None
        """Set for a run, which records its rows' origins."""
        self.memory: Mapping[str, Any] = {}
        """What each step kept from the last run into this target."""
        self.ledger = Ledger()
        """The counts of the source tables that were read as text. Their rejected rows are left out of the engine."""
        self.plans: dict[str, Plan] = {}
        """In a dry run, what each step would do with clean data."""

    @cached_property
    def roles(self) -> RoleTables:
        from suture.pipeline.roles import RoleTables

        assert self._bindings
        return RoleTables(self._pipeline, self._bindings, self.engine)

    def require_roles(self, steps: Iterable[PlannedStep]) -> None:
        """Refuses a step that needs a role which is not bound."""
        assert self._pipeline and self._bindings
        for step, footprint in steps:
            with self._pipeline.locating_step_errors(step):
                needed = (footprint.reads | footprint.scans) - footprint.optional
                for role in {table.role for table in needed} - {"target"}:
                    self._bindings.store(role)

    @contextmanager
    def loading_sources(self, tables: Iterable[TableName], *, low_memory: bool = False) -> Iterator[PreparedPlan]:
        """Gives the engine these source and vocabulary tables. The caller sees their ledger before they are stored."""
        from suture.pipeline.roles import plan_imports

        wanted = set(tables)
        imports = [
            text
            for role in ROLES
            if role != "target"
            for text in self.roles.provide(role, {table.name for table in wanted if table.role == role})
        ]
        columns = sum(len(text.columns) for text in imports) if low_memory else 0
        numbered = [text.table for text in imports if self.tracker and text.table.role == "source"]
        plan = plan_imports(imports, self.engine.dialect, self.names, numbered) if imports else []
        with (
            self.engine.low_memory_mode(columns) if columns else nullcontext(),
            self.prepared(plan) as prepared,
        ):
            self.ledger = prepared.results.get(LEDGER, self.ledger)
            yield prepared
            prepared.write_into_roles()
        needs_tables = bool(numbered and self._pipeline and self._pipeline.needs_sources_as_tables)
        for table in (text.table for text in imports if text.table in numbered and not text.is_copied):
            self.engine.hide_lines(table.name, as_table=needs_tables)

    def load_sources(self, tables: Iterable[TableName]) -> None:
        with self.loading_sources(tables):
            pass

    def start_scratch_target(self, steps: Sequence[PlannedStep], all_steps: Sequence[PlannedStep]) -> TargetState:
        """Gives the engine the published tables that `steps` would find in a full run. Nothing is ever published."""
        from suture.pipeline.scope import tables_used

        assert self._pipeline and self._bindings
        target = self._bindings.target
        published = target.published()
        state = TargetState.read(published.state, self._pipeline.file.name).for_new_run(None, published.names)
        state.release_user_loaded_tables(target, self.engine.workers)
        self.memory = state.memory
        effects = [effect for planned in all_steps for effect in planned.footprint.writes.items()]
        dropped = state.owned("made") | {table for table, effect in effects if effect == "define"}
        refilled = state.owned("filled") | {table for table, effect in effects if effect == "add"} - state.owned("kept")
        used = tables_used(steps).intersection(published.names) - dropped
        emptied = used if self.dry_run else used & refilled
        TargetStore.fill_staging(target, self.engine, InitialTables(used - emptied, emptied, ()))
        return state

    def create_cdm_tables(self) -> None:
        """Gives the target the CDM's tables that it lacks, empty."""
        cdm = self._pipeline and self._pipeline.project.cdm
        self.engine.create("target", {name: [*t.columns.values()] for name, t in cdm.tables.items()} if cdm else {})

    def context(self, planned: PlannedStep, roles: Roles | None = None) -> Context:
        """Returns what the step needs to make its plan. Pass `roles` to show it the tables in another state."""
        from suture.steps.base import Context

        assert self._pipeline
        memory, with_sources = self.memory.get(planned.name), None
        if self.tracker:
            from suture.pipeline.origins.unpublished import UnpublishedOrigins

            with_sources = UnpublishedOrigins(self.tracker.tables, self.names).with_sources
        return Context(self._pipeline.project, roles or self.roles, self.names, memory, self.dry_run, with_sources)

    @contextmanager
    def prepare_step(self, planned: PlannedStep, roles: Roles | None = None) -> Iterator[PreparedPlan]:
        """Plans a step and builds its work tables. The caller applies its changes, in one transaction."""
        assert self._pipeline
        with self._pipeline.locating_step_errors(planned.step):
            try:
                plan = planned.step.plan(self.context(planned, roles))
                if self.dry_run:
                    self.plans[planned.name] = list(preview(plan))
                    plan = _on_no_rows(self.plans[planned.name])
                with self.prepared(plan) as prepared:
                    yield prepared
            except ScriptError as error:
                # After a pause or a stop, the engine may no longer answer.
                with suppress(SutureError):
                    error.problems = tuple(self.roles.explained(error, planned.footprint))
                raise

    @contextmanager
    def prepared(self, plan: Plan) -> Iterator[PreparedPlan]:
        """Carries out all of a plan but its changes to the target. Its work tables are dropped afterwards."""
        prepared, calls = PreparedPlan(self), self.lists_folder and self.lists_folder / "calls"
        execution = Execution(self.engine, prepared, lambda _: self.check_stop(), defer_changes=True, calls=calls)
        execution.follow = self.tracker.follow if self.tracker else self._stage_query
        execution.results[DELIVERIES] = self.tracker.deliveries() if self.tracker else {}
        with _cleared(calls), ExitStack() as low_memory:
            if scans := scans_of_long_texts(plan):
                low_memory.enter_context(self.engine.low_memory_mode(sum(len(scan.columns) for scan in scans)))
            prepared.results, prepared.changes = execution.run(plan), execution.deferred
            if not (prepared.changes and all(map(can_spill, prepared.changes))):
                low_memory.close()
            yield prepared
        done = [operation for operation, _ in execution.progress.seconds]
        made = {table for operation in done for table in made_by(operation)}
        for table in made - {operation.table for operation in done if isinstance(operation, Drop)}:
            self.engine.drop(table)

    def _stage_query(self, follow: Follow) -> None:
        """Carries out a `Follow` outside a run, where no row has an origin."""
        query = follow.staged(with_no_origins(self.engine.query(follow.query)))
        self.engine.stage(follow.table, query + " LIMIT 0" * self.dry_run)

    def write_into(self, target: PlanTarget, plan: Plan, watch: Callable[[Progress], None]) -> Execution:
        """Carries out a whole plan, for a target that takes writes as they come and so writes tables side by side."""
        execution = Execution(self.engine, target, watch)
        execution.run(plan)
        return execution

    def results(self, plan: Plan) -> dict[str, Any]:
        """Carries out a plan that only reads, and gives what it fetched and noted."""
        with self.prepared(plan) as prepared:
            return prepared.results


class PreparedPlan:
    """A plan whose work tables and lists are built, and whose changes to the target are still to be applied."""

    def __init__(self, session: Session) -> None:
        self._session, self._engine = session, session.engine
        self._lists: list[Path] = []
        self.results: dict[str, Any] = {}
        self.changes: Sequence[Change] = ()

    def write(self, write: Write) -> None:
        self._engine.write(write)

    def report(self, report: Report) -> None:
        if folder := self._session.lists_folder:
            file = folder / f"{report.name}.tsv"
            if report.is_empty:
                file.write_text(self._engine.delimited(report, "\t")[0] + "\n", "utf-8", newline="")
            else:
                self._engine.export_text(report, file, "\t")
            self._lists.append(file)

    def keep_lists(self, folder: Path) -> None:
        """Moves the plan's lists, such as its rejected rows, into this folder."""
        for file in self._lists:
            folder.mkdir(parents=True, exist_ok=True)
            shutil.move(file, folder / file.name)

    def apply(self, change: Change) -> int | None:
        """Makes one of the changes. Gives the number of rows affected, if the engine reports it."""
        tracker = self._session.tracker
        if not isinstance(change, Statement):
            if tracker:
                return tracker.apply(change)
            return self._engine.write(change) if isinstance(change, Write) else None
        try:
            self._session.roles.refuse_rounding(change)
            if change.is_ohdsi:
                from suture.pipeline.implicit_casts import refuse_implicit_casts

                # The checks must not see the columns that the tracker hides.
                visible = change._replace(text=tracker.statement_run(change).text.whole) if tracker else change
                refuse_implicit_casts(visible, self._engine, reads_rows=not self._session.dry_run)
            return tracker.apply(change) if tracker else self._engine.execute(change, dry_run=self._session.dry_run)
        except ScriptError as error:
            error.epilogue = _excerpt(change, self._engine.dialect, error.problems[0].line or change.line)
            raise

    def write_into_roles(self) -> None:
        """Applies the changes of a plan that loads tables, which names each as `role.name`."""
        for change in self.changes:
            self._session.check_stop()
            if isinstance(change, Write):
                role, _, name = change.table.partition(".")
                self._engine.write(change._replace(table=name), cast(Role, role))
            elif isinstance(change, LeftOut) and self._session.tracker:
                self._session.tracker.note_unreadable(change)


@contextmanager
def _cleared(folder: Path | None) -> Iterator[None]:
    """Deletes a folder before and after. A model's tables pass through it, and a killed run leaves them there."""
    try:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        yield
    finally:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


def _on_no_rows(plan: Plan) -> Plan:
    """Rewrites a plan so that it reads no source and moves no rows, but still names every table and column."""
    operations: list[Operation] = []
    for operation in plan:
        if isinstance(operation, Stage | Write):
            operation = operation._replace(query=f"SELECT * FROM ({operation.query}) q LIMIT 0")
        if isinstance(operation, Stage) and operation.scan:
            name, _, positions, typed = operation.scan
            cells = [Column(f"c{n}") for n in positions] + [Column(f"t{n}", plain.type) for n, plain in typed.items()]
            operations.append(Load(name, [Column("line", "integer"), Column("fault", "integer"), *cells], []))
            operation = operation._replace(scan=None)
        if isinstance(operation, Load | Stage | Follow | Write | Statement | Note):
            operations.append(operation)
    return operations


def _excerpt(statement: Statement, sql: Dialect, failing: int) -> str:
    """Returns the statement's lines around the one that failed, with identifying values removed."""
    from suture.core.privacy import redacted
    from suture.core.privacy.identifying_literals import identifying_literals
    from suture.core.sql.script import Script

    try:
        literals = identifying_literals(Script(statement.text, statement.file, sql).statements, sql)
    except ScriptError:
        return ""
    lines = list(enumerate(redacted(statement.text, literals, sql).split("\n"), statement.line))
    start = max(0, min(failing - statement.line - _SHOWN_LINES // 2, len(lines) - _SHOWN_LINES))
    shown = lines[start : start + _SHOWN_LINES]
    return "\n".join(
        f"{'>' if number == failing else ' '} {number:4} | {text[:160].expandtabs(4)}" for number, text in shown
    )
