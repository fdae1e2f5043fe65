"""Applies each step's changes to the staged target, with the origins of their rows."""

from collections.abc import Callable
from copy import deepcopy
from functools import cache

from sqlglot import exp

from suture.backends.engine import Engine
from suture.core.origins import HIDDEN, ORIGIN, Place, with_no_origins
from suture.core.plan import Change, Follow, LeftOut, Remove, Statement, Write
from suture.core.sql.names import Resolved
from suture.core.sql.script import Script, ScriptStatement
from suture.pipeline.definition import PipelineDefinition, PlannedStep
from suture.pipeline.ids.register import IdRegister
from suture.pipeline.origins.following import Caution, RedoStepError
from suture.pipeline.origins.places import Places
from suture.pipeline.origins.recorder import Recorder
from suture.pipeline.origins.scripts import last_removals, plain_tables
from suture.pipeline.origins.statements import StatementRun, in_usual_form
from suture.pipeline.origins.tables import EARLIER_ORIGINS, Tables, View, scratch_table
from suture.pipeline.origins.text import CannotFollowError, StatementText
from suture.pipeline.origins.writes import StepWrites, leave_out, own_query
from suture.pipeline.state import TargetState
from suture.pipeline.tracking import Contents, Delivery, Flow, reading_of


class Tracker:
    """Call `begin` for each step, then `follow` and `apply` as its plan asks. Its changes go through `transact`."""

    _planned: PlannedStep
    _recorder: Recorder

    def __init__(
        self,
        pipeline: PipelineDefinition,
        engine: Engine,
        state: TargetState,
        ids: IdRegister,
        save: Callable[[], None],
        fingerprint: Callable[[str], str],
    ) -> None:
        """`save` saves the state with the staged tables. `fingerprint` gives that of a source table."""
        self._pipeline, self._engine, self.save, self._fingerprint = pipeline, engine, save, cache(fingerprint)
        self._ids = ids
        keys = {table: key for planned in pipeline.steps for table, key in planned.footprint.keys.items() if key}
        self.tables = Tables(engine, pipeline.project.cdm, keys)
        self.tables.tracking = state.origins
        self._removals, self._position = last_removals(pipeline), (0, 0)
        self.tables.loses_rows_later = lambda name: self._removals.get(name, (-1, 0)) >= self._position
        self._cautions: dict[tuple[str, int, str], Caution] = {}
        self._places = Places(pipeline)
        for planned in pipeline.steps:
            self.tables.macros |= {
                name: {Resolved(*table) for table in reads}
                for name, reads in planned.footprint.views_and_macros.items()
            }
            if planned.name in state.done:
                self._note_views(planned)

    def _note_views(self, planned: PlannedStep) -> None:
        """Learns the views that a step made before this process began."""
        project = self._pipeline.project
        for parsed in script.statements if (script := planned.step.sql_script(project)) else ():
            for name in (Resolved("target", name) for name, effect in parsed.writes.items() if effect == "define"):
                self.tables.views.pop(name, None)
                if isinstance(parsed.tree, exp.Create) and parsed.tree.kind == "VIEW":
                    statement = Statement(parsed.text, planned.step.main_file, parsed.line, {})
                    self.tables.views[name] = View(statement, parsed.tree, planned.name)

    def delivery(self, table: str) -> int:
        """Returns the number of the source table as it is now, which stays the same for as long as the table does."""
        tracking, fingerprint = self.tables.tracking, self._fingerprint(table)
        number = tracking.current_delivery(table)
        if number is None or tracking.deliveries[number].fingerprint != fingerprint:
            tracking.flows.pop(reading_of(table), None)
            tracking.deliveries[number := tracking.new_number()] = Delivery(table, fingerprint)
        return number

    def deliveries(self) -> dict[int, str]:
        """Returns the source table of each delivery that no later one has replaced."""
        latest = {delivery.table: n for n, delivery in sorted(self.tables.tracking.deliveries.items())}
        return {n: table for table, n in latest.items()}

    def recorder(self, key: str, step: str | None) -> Recorder:
        """Starts a flow afresh."""
        self.tables.tracking.flows[key] = Flow()
        return Recorder(self.tables, key, step, self._places.line_of)

    def _discard_records(self, key: str) -> None:
        self._engine.discard([scratch_table("drops", key), scratch_table("members", key)], ())

    def note_unreadable(self, rows: LeftOut) -> None:
        """Records the rows of a source table that were rejected as it was read for scripts."""
        assert rows.table
        self.delivery(rows.table)
        self._discard_records(key := reading_of(rows.table))
        leave_out(self.recorder(key, None), rows, self.delivery)

    def continue_with(self, step: str) -> Recorder:
        """Goes on recording for a step that is done."""
        self._recorder = Recorder(self.tables, step, step, self._places.line_of)
        return self._recorder

    # A step

    def begin(self, planned: PlannedStep) -> None:
        self._planned, footprint, tables = planned, planned.footprint, self.tables
        self._position = self._pipeline.order[planned.name], 0
        self._kinds = kinds = self._engine.objects("target")
        if {scratch_table("drops", planned.name), scratch_table("members", planned.name)} & kinds.keys():
            self._discard_records(planned.name)
        self._recorder = self.recorder(planned.name, planned.name)
        sources = sorted(name for role, name in footprint.reads | footprint.scans if role == "source")
        self._recorder.flow.deliveries = list(map(self.delivery, sources))
        self._has_own_account = False
        self._ids.begin_step(planned.name, planned.footprint.writes)
        self._prepare_tables()
        scanned = [Resolved(*name) for name in footprint.scans if name.role == "target"]
        self._recorder.connect([name for name in scanned if tables.contents(name)], own_query(self._planned.name))
        # A step that runs for each scenario replaces some of a table's rows, and may change its columns first.
        shared = footprint.writes if planned.step.runs_per(self._pipeline.project) != "model" else ()
        for table in filter(tables.contents, [*scanned, *(Resolved("target", name) for name in shared)]):
            with self._engine.transaction():
                tables.restore(table)

    def _prepare_tables(self) -> None:
        """Alters tables before the step's transaction, since DuckDB cannot alter one that it has changed in it."""
        tables, planned, tracking = self.tables, self._planned, self.tables.tracking
        as_written = {(file, line) for (file, line, _), c in self._cautions.items() if c == Caution.AS_WRITTEN}
        site_views = {
            n for n, kind in self._kinds.items() if kind == "view" and Resolved("target", n) not in tables.views
        }
        tables.plain = plain_tables(planned, self._pipeline, as_written, site_views, self._kinds)
        tables.temporary = {}
        tables.forget_columns()
        if not tables.plain and tracking.tables.keys().isdisjoint(planned.footprint.writes):
            return
        with self._engine.transaction():
            exposed = [
                name for name in tables.plain if name in self._kinds and tables.has_hidden(Resolved("target", name))
            ]
            for name in tracking.tables.keys() & set(exposed):
                tables.store(name, scratch_table("origins", f"{name} {tracking.new_number()}"))
            if exposed:
                self.save()
            if self._engine.capabilities.has_transactions:
                for name in planned.footprint.writes.keys() & tracking.tables.keys() - set(tables.plain):
                    if self._kinds.get(name) == "table" and not tables.has_hidden(Resolved("target", name)):
                        tables.add_hidden(Resolved("target", name))
        self._engine.drop_columns(exposed, HIDDEN)
        tables.forget_columns()

    def transact(self, changes: Callable[[], None]) -> None:
        """Makes the step's changes in one transaction, and starts it again if something that was added to it fails."""
        tables, recorder = self.tables, self._recorder
        while True:
            tracking = tables.tracking
            # The fields of `Contents` are replaced and never changed in place, so a shallow copy keeps them.
            contents = {name: vars(each).copy() for name, each in tracking.tables.items()}
            flow, views = deepcopy(vars(recorder.flow)), dict(tables.views)
            try:
                with self._engine.transaction():
                    changes()
            except RedoStepError as redo:
                statement = redo.statement
                self._cautions[statement.file, statement.line, statement.text] = redo.caution
                tracking.tables, tables.views = {name: Contents(**each) for name, each in contents.items()}, views
                vars(recorder.flow).update(flow)
                recorder = self.continue_with(self._planned.name)
                self._prepare_tables()
            else:
                return

    def end(self) -> None:
        """Records what the step read without saying what became of it. Call it inside the step's transaction."""
        tables, recorder, (step, footprint) = self.tables, self._recorder, self._planned
        tables.views = {name: view for name, view in tables.views.items() if name.place != "temp"}
        if step.is_sql_script:
            return
        reads = {Resolved(*name) for name in footprint.reads | footprint.scans if name.role != "vocab"}
        reads -= {Resolved("target", name) for name in footprint.writes}
        if self._has_own_account or footprint.only_summarises:
            followed = {origin for origin, _ in recorder.flow.edges}
            recorder.look_up(name for name in reads if tables.node(name) not in followed)
            return
        recorder.look_up(() if footprint.writes else reads)
        place = self._places.in_step(step, Place(None, clause=f"the {step.kind} step does not pass origins on"))
        for name in (Resolved("target", name) for name in footprint.writes):
            contents = tables.contents(name) or recorder.new_contents(name)
            contents.has_origins |= recorder.cannot_follow(tables.own_text(), place, reads, contents.node)
            tables.set_contents(name, contents)

    def apply(self, change: Change) -> int | None:
        """Makes one change. Returns the number of rows that it wrote or affected, if that is known."""
        if isinstance(change, Statement):
            self._position = self._position[0], change.line
            return self.statement_run(change).run()
        writes = StepWrites(self._pipeline, self._planned, self._recorder, self._ids, self._places, self.delivery)
        if isinstance(change, Write):
            self._has_own_account |= bool(change.origins)
            return writes.write(change)
        if isinstance(change, Remove):
            writes.remove(change)
        else:
            self._has_own_account = True
            writes.account_for(change, has_earlier_origins=EARLIER_ORIGINS in self._kinds)
        return None

    # Statements and queries

    def statement_run(self, statement: Statement) -> StatementRun:
        parsed = self._parsed(statement)
        if isinstance(parsed.tree, exp.Merge) or (parsed.tree and parsed.tree.find(exp.Into)):
            statement = statement._replace(text=in_usual_form(StatementText(statement, self._engine), parsed.tree))
            parsed = self._parsed(statement)
        caution = self._cautions.get((statement.file, statement.line, statement.text), Caution.NONE)
        return StatementRun(self._recorder, statement, parsed, caution, self._ids)

    def _parsed(self, statement: Statement) -> ScriptStatement:
        planned = getattr(self, "_planned", None)
        script = planned.step.sql_script(self._pipeline.project) if planned else None
        known = (each for each in script.statements if each.text is statement.text) if script else iter(())
        return next(known, None) or Script(statement.text, statement.file, self._engine.dialect).statements[0]

    def follow(self, follow: Follow) -> None:
        """Makes a work table of a user's query, with each row's origin."""
        self._has_own_account, engine, into = True, self._engine, own_query(self._planned.name)
        if not follow.query.file:
            follow = follow._replace(query=self._places.in_pipeline_file(self._planned.step, follow))
        while True:
            try:
                with engine.transaction():
                    run, followed = self.statement_run(follow.query), None
                    try:
                        followed = run.follow_whole(into)
                    except CannotFollowError as error:
                        run.give_up(error, into)
                query = followed.rows if followed else with_no_origins(run.text.whole)
                engine.stage(
                    follow.table, follow.staged(engine.query(follow.query._replace(text=query), sees_hidden=True))
                )
                try:
                    with engine.transaction():
                        if followed:
                            run.find_drops(followed, f"SELECT {ORIGIN} FROM {follow.table}", into)
                except RedoStepError:
                    engine.drop(follow.table)
                    raise
            except RedoStepError as redo:
                self._cautions[follow.query.file, follow.query.line, follow.query.text] = redo.caution
                self.continue_with(self._planned.name)
            else:
                return
