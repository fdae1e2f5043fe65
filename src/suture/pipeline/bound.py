"""Binds a pipeline's folder to its data, so that the runner can stage, build and publish it."""

import logging
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import NoReturn

from suture.backends.engine import Engine
from suture.backends.store import Publication
from suture.core.errors import SutureError, listed
from suture.core.limits import resource_limits
from suture.core.plan import LEDGER, MEMORY, Results
from suture.core.schema import TableName
from suture.core.stored import to_json
from suture.pipeline.bindings import Bindings
from suture.pipeline.changes import Comparison, RowChanges
from suture.pipeline.control import RunControl, end_run, finish_lists
from suture.pipeline.definition import PipelineDefinition, PlannedStep
from suture.pipeline.deliveries import require_sound_deliveries
from suture.pipeline.exclusion.history import History
from suture.pipeline.exclusion.keys import Keys
from suture.pipeline.exclusion.list_checks import require_key, require_withdrawals_accepted
from suture.pipeline.exclusion.run import Exclusion
from suture.pipeline.ids.changed import ChangedIds
from suture.pipeline.ids.changed_keys import forget_changed_keys
from suture.pipeline.ids.mixing import refuse_mixed_ids
from suture.pipeline.ids.moving import earlier_ids, require_one_choice
from suture.pipeline.ids.register import IdRegister, persons_first
from suture.pipeline.integrity import require_valid_cdm
from suture.pipeline.ledger import PipelineLedger
from suture.pipeline.lists import SOURCES, discard_trial_lists, folder_for_target
from suture.pipeline.options import RunOptions, save_options
from suture.pipeline.origins.settling import Settlement, reopen
from suture.pipeline.origins.tracker import Tracker
from suture.pipeline.record import (
    FINISHED_PUBLISHING,
    LISTS_BEHIND,
    RunRecord,
    Runs,
    StepRecord,
    this_process,
)
from suture.pipeline.row_counts import row_counts_of, save_row_counts, save_same_counts
from suture.pipeline.rows_written import RowsWritten
from suture.pipeline.runner import MoreStepsNeeded, Run
from suture.pipeline.samples import discard_sample
from suture.pipeline.scenario_results import ScenarioResults
from suture.pipeline.scope import chosen_steps, inputs_behind, inputs_of, source_fingerprint, watching_inputs
from suture.pipeline.session import PreparedPlan, Session
from suture.pipeline.skipped_mappings import require_applied_mappings, tables_for_mappings_check
from suture.pipeline.source_tables import SourceTables
from suture.pipeline.staging import StagedTarget
from suture.pipeline.state import TargetState
from suture.pipeline.step_files import StepFiles
from suture.pipeline.withholding import withholding_names

logger = logging.getLogger("suture")


class BoundPipeline:
    """A pipeline's folder as a `Runnable`. Its staging area outlasts the run, so the run can be paused and resumed."""

    engine: Engine
    limits_rejections = True
    strict_formats = False
    _exclusion: Exclusion | None = None

    def __init__(
        self,
        pipeline: PipelineDefinition,
        bindings: Bindings,
        options: RunOptions,
        control: RunControl,
        *,
        again: Collection[str] = (),
        supersedes: RunRecord | None = None,
    ) -> None:
        """The steps in `again` are redone even if done. `supersedes` is an unfinished run to end first."""
        self._pipeline, self._bindings, self._options, self._control = pipeline, bindings, options, control
        require_one_choice(options)
        self._again, self._supersedes = again, supersedes
        self._added_steps: list[str] = []
        """The steps that a partial run must also do, because ids that their tables use have changed."""
        self._why_full: str | None = None
        """Why a run that began by skipping steps has started again with all of them."""
        self._chosen = chosen_steps(pipeline, options.steps, options.from_step)
        self.target, self.work, self.max_rejected = bindings.target, control.work, pipeline.file.max_rejected
        self._lists = control.lists
        self._destination = folder_for_target(pipeline.folder, bindings.labels["target"] if bindings.is_trial else None)

    def run(self) -> RunRecord:
        self._options.require_limits_to_apply(self._pipeline.file.engine)
        with resource_limits(self._options.memory_limit, self._options.threads):
            return Run(self, self._control.record, self._control).carry_out()

    def stage(self, run: Run, closing: ExitStack) -> bool:
        record, options, pipeline, bindings = run.record, self._options, self._pipeline, self._bindings
        if (unfinished := self._supersedes or record).bindings.get("target") == bindings.labels["target"]:
            finish_lists(self._control.runs, unfinished, self.target)
        if self._supersedes:
            end_run(self._control.runs, self._supersedes, "stopped")
            self._supersedes = None
        change = FINISHED_PUBLISHING if self.target.has_finished_publishing else record.target_change
        record.process, record.bindings, record.notes = this_process(), bindings.labels, [change] if change else []
        record.parameters, record.lists = sorted(options.parameters), str(self._lists.folder)
        record.roles_given = [role for role in ("source", "target") if bindings.for_resume(role)]
        (self.work / "out").mkdir(parents=True, exist_ok=True)
        self.work.chmod(0o700)
        save_options(options, bindings, self.work)
        closing.enter_context(self._control.listening())
        closing.enter_context(self._finishing(record))
        self._control.show("Preparing the target")
        self._listing = closing.enter_context(ExitStack())
        self._list_source()
        self._inputs = closing.enter_context(watching_inputs(pipeline, bindings))
        staged = self._staged = StagedTarget(pipeline, bindings, self.work, closing)
        # The target now shows whether an earlier attempt published its result.
        record.notes = [FINISHED_PUBLISHING] if change == FINISHED_PUBLISHING or staged.before.run == record.id else []
        self._ledger = self._earlier_ledger = PipelineLedger.read(staged.before.origins.ledger or {})
        if staged.is_published(self._chosen):
            return False
        earlier = earlier_ids(options, bindings, pipeline.file.name, staged.before)
        self._selection = staged.select() if self._may_skip() else None
        if not staged.earlier_attempt and self._leave_as_published(record):
            return False
        self._start_or_resume(record, earlier.choice)
        self.engine, self._control.interrupt = staged.engine, staged.engine.interrupt
        self._list_steps(record)
        self._session = Session(pipeline, bindings, staged.engine, self.work, check_stop=self._control.check)
        closing.enter_context(withholding_names(pipeline, self._session.roles))
        self._ids = IdRegister(pipeline, self.engine, self._session.names, staged.state, earlier)
        self._tracker = Tracker(pipeline, self.engine, staged.state, self._ids, staged.save, self._source_fingerprint)
        self._session.tracker = self._tracker
        reopen(self._tracker, pipeline.file.name, staged.state.owned("kept"))
        self._ids.open()
        self._ids.refuse_other_ids(self.target, staged.before)
        self._prepare_exclusion([staged.before, *filter(None, [earlier.state])])
        if sample := self._session.roles.sample:
            record.notes.append(sample.note)
        self._files = StepFiles(pipeline, bindings, staged.state)
        self._scenarios = ScenarioResults(pipeline, self._session.roles, staged.state, staged.steps, self._files)
        self._scenarios.drop(options.drop_results)
        self._read_sources(run)
        forget_changed_keys(pipeline, self._ids, earlier.state or staged.before, staged.state)
        if self._exclusion:
            self._exclusion.before_steps()
        return True

    def _prepare_exclusion(self, states: list[TargetState]) -> None:
        """Whoever was excluded from the targets with these states must not come back unnoticed."""
        pipeline, session, staged = self._pipeline, self._session, self._staged
        if pipeline.file.exclude_persons and (usual := self._bindings.open_usual_target()):
            states.append(TargetState.read(usual.published().state, pipeline.file.name))
        session.roles.earlier_states = states
        if persons := session.roles.excluded_persons:
            require_key(persons.history.unreadable, self._options.accept_withdrawals)
            self._exclusion = Exclusion(pipeline, persons, session, self._tracker, self._ids, staged, self.target)
        else:
            count = History(Keys(pipeline.folder), *(state.excluded for state in states)).size
            require_withdrawals_accepted(count, self._options.accept_withdrawals, "`exclude_persons` has been removed")

    def _list_source(self) -> None:
        """Lists the source afresh. Doing so for each table would take time that grows with their number squared."""
        self._listing.close()
        with suppress(SutureError, OSError):
            self._listing.enter_context(self._bindings.store("source").listed_once())

    def _leave_as_published(self, record: RunRecord) -> bool:
        """Completes the record of a run that has nothing to do. Returns False if there is something."""
        staged, runs = self._staged, Runs(self._pipeline.folder)
        if self._bindings.sample_size or not (self._selection and staged.is_up_to_date(self._selection)):
            return False
        published = runs.load(staged.before.run) if staged.before.run in runs.ids() else None
        if not (published and (counts := row_counts_of(runs, published))):
            return False
        self.target.discard_staging()
        staged.skip_all(self._selection)
        self._list_steps(record)
        record.same_as, record.accepted = published.id, published.accepted
        save_same_counts(self._control.runs, record, published.id, counts)
        return True

    def _start_or_resume(self, record: RunRecord, ids_choice: str) -> None:
        staged, take_over, attempt = self._staged, self._options.tables_taken_over, self._staged.earlier_attempt
        may_resume = attempt and attempt.ids_choice == ids_choice and not (self._added_steps or self._why_full)
        if may_resume and attempt and attempt.lacks_steps_of(self._selection):
            staged.notes.append("A step that was skipped must now run, so the run starts again.")
            may_resume = False
        chosen = self._selection.steps if self._selection else self._chosen
        cut_short = [step.name for step in record.steps if step.status in ("running", "interrupted", "failed")]
        if not (may_resume and staged.resume(chosen, take_over, self._again, cut_short)):
            staged.start(chosen, take_over, self._selection, ids_choice)
            self._lists.emptied()
            record.sources = None

    def _may_skip(self) -> bool:
        options, attempt = self._options, self._staged.earlier_attempt
        if attempt and attempt.selected is None:
            # A run that began without skipping goes on in that way.
            return False
        is_whole = self._chosen is None and not (options.full or self._why_full)
        is_usual = not (options.new_ids or options.ids_from or options.take_over or options.drop_results)
        return is_whole and is_usual and self._lists.are_in_place(self._destination, self._staged.before.run)

    @contextmanager
    def _finishing(self, record: RunRecord) -> Iterator[None]:
        """Puts the lists in place, and the ledger in the record, once the block has published the target."""
        yield
        try:
            if self._lists.is_waiting:
                self._lists.put_in_place()
        except BaseException:
            record.notes.append(LISTS_BEHIND)
            raise
        if self._exclusion and self._exclusion.has_new_persons and not self._bindings.is_trial:
            discard_trial_lists(self._pipeline.folder)
            discard_sample(self._pipeline.folder)
        record.notes += self._exclusion.notes if self._exclusion and not self._bindings.sample_size else []
        record.lists, record.ledger = str(self._destination), to_json(self._ledger.sources)
        for name, account in (record.sources or {}).items():
            if table := self._ledger.sources.get(name):
                account.update(table.fates, unmapped=table.without_standard_concept, read=table.read)

    def _source_fingerprint(self, table: str) -> str:
        return source_fingerprint(table, self._pipeline, self._bindings)

    def _list_steps(self, record: RunRecord) -> None:
        staged = self._staged
        if self._added_steps:
            steps = listed(self._added_steps, len(self._added_steps))
            record.notes.append(f"These steps run too, because their rows use ids that changed or are gone: {steps}.")
        record.notes += [*filter(None, [self._why_full]), *staged.notes]
        with suppress(SutureError):
            # A source that is not bound, or cannot be reached, fails only the steps that read it.
            record.notes += self._bindings.store("source").passed_over()
        earlier, to_do = {step.name: step for step in record.steps}, {planned.name for planned in staged.steps}
        record.steps = [
            replace(earlier[step.name], status="done")
            if step.name in staged.state.done_in_run and step.name in earlier
            else StepRecord(step.name, step.kind, "waiting" if step.name in to_do else "skipped")
            for step in self._pipeline.file.steps
        ]
        if self._selection and staged.before.run in (runs := Runs(self._pipeline.folder)).ids():
            # What a skipped step rejected, or loaded with a problem, is still true of the target.
            accounts = {step.name: step.ledger for step in runs.load(staged.before.run).steps}
            for step in (step for step in record.steps if step.status == "skipped"):
                step.ledger = accounts.get(step.name)

    def _read_sources(self, run: Run) -> None:
        session, staged, state = self._session, self._staged, self._staged.state
        session.memory = state.memory
        session.require_roles(staged.steps)
        session.roles.find_unlimited_numbers(state.owned("filled") | state.owned("kept"), self._pipeline.project.cdm)
        self._control.show("Reading the sources")
        low_memory = any(planned.footprint.in_batches for planned in staged.steps)
        lists = self._lists.emptied(SOURCES)
        with session.loading_sources(self._tables_to_read(run.record), low_memory=low_memory) as prepared:
            if LEDGER in prepared.results:
                # Whether a row that could be read is loaded is not known until the steps are done.
                read = {
                    name: {key: value for key, value in account.items() if key not in ("loaded", "unmapped")}
                    for name, account in to_json(session.ledger.sources).items()
                }
                run.record.sources = (run.record.sources or {}) | read
                prepared.keep_lists(lists)
                run.check_results(prepared.results, SOURCES)
        if self._pipeline.project.cdm:
            session.roles.read_keys(self._tables_behind_rows())
            self._ids.source_keys = session.roles.keys.stage_digests(self._tracker.delivery)
        staged.engine.seal()

    def _tables_behind_rows(self) -> Iterator[str]:
        """Yields the keyed source tables that this run reads, and those behind the earlier rows that it reads."""
        tracking, to_read = self._staged.state.origins, inputs_of(self._staged.steps)
        for table in inputs_behind(self._staged.steps, self._pipeline.steps):
            if table.role != "source" or not self._pipeline.source_settings(table.name).key:
                continue
            if table in to_read:
                yield table.name
            elif number := tracking.current_delivery(table.name):
                with suppress(SutureError):
                    if tracking.deliveries[number].fingerprint == self._source_fingerprint(table.name):
                        yield table.name

    def _tables_to_read(self, record: RunRecord) -> set[TableName]:
        accounts, done = record.sources or {}, self._staged.state.done_in_run
        read = {name for planned in self._staged.steps for name in planned.footprint.reads}
        for step, footprint in self._pipeline.steps:
            if step.name in done and footprint.views_and_macros:
                # Publishing reads the views.
                read |= footprint.reads
            elif step.name in done:
                # The lists of rejected rows are written again, so read each table that has rows in them.
                read |= {n for n in footprint.reads if any(map(accounts.get(n.name, {}).get, ("rejected", "losses")))}
        return read | tables_for_mappings_check(self._pipeline)

    @contextmanager
    def building(self, step: StepRecord) -> Iterator[Results]:
        planned, start = self._planned(step), perf_counter()
        self._scenarios.begin(planned)
        self._files.begin(planned.step)
        self._tracker.begin(planned)
        lists = self._lists.emptied(step.name)
        written = RowsWritten(planned.footprint, planned.step.sql_script(self._pipeline.project))
        with self._session.prepare_step(planned) as prepared:
            prepared.keep_lists(lists)
            yield prepared.results
            self._tracker.transact(partial(self._apply, step, prepared, written))
        step.tables = self.engine.counts(planned.footprint.writes)
        step.changes = written.totals(step.tables)
        # A quick step has read too little for this to be worth its time.
        if (seconds := perf_counter() - start) > 0.5:
            self.engine.release_memory()
        logger.info("Step %s done in %.1f s", step.name, seconds)

    def _planned(self, step: StepRecord) -> PlannedStep:
        return self._pipeline.steps[self._pipeline.order[step.name]]

    def _apply(self, step: StepRecord, prepared: PreparedPlan, written: RowsWritten) -> None:
        written.clear()
        step.statement, step.rows = 0, 0
        # The statements of a step that is not a script mean nothing to its user.
        step.statements = len(prepared.changes) if self._planned(step).step.is_sql_script else 0
        for change in persons_first(prepared.changes):
            if step.statements:
                step.statement += 1
                self._control.show(None)
            self._control.check()
            step.rows += (rows := prepared.apply(change) or 0)
            written.add(change, rows)
        self._files.finish(self._planned(step).step)
        for removal in self._scenarios.finish(self._planned(step)):
            prepared.apply(removal)
        self._tracker.end()
        left_empty = written.left_empty()
        if self._selection and (tables := self._selection.untouched[step.name] - left_empty):
            self._redo_all(f"the step '{step.name}' now writes target.{min(tables)}")
        self._staged.record_done(self._planned(step), prepared.results.get(MEMORY), left_empty)

    def _redo_all(self, reason: str) -> NoReturn:
        self._why_full = f"No step was skipped, because {reason}."
        raise MoreStepsNeeded

    def keep_rejects(self, step: str) -> str:
        return f"The rejected rows are listed in {self._lists.folder / step / 'rejects.tsv'}."

    @property
    def has_whole_source(self) -> bool:
        """Whether the run has all of a site's persons, and a target that knows of its earlier runs."""
        return not self._bindings.sample_size

    def publication(self, record: RunRecord) -> Publication:
        pipeline, state = self._pipeline, self._staged.state
        done = (planned for planned in pipeline.steps if planned.name in state.done_in_run)
        self._list_source()
        self._inputs.check(skipped=inputs_of(pipeline.steps) - inputs_of(done))
        refuse_mixed_ids(pipeline, record)
        require_applied_mappings(pipeline, self._session, state.done_in_run)
        if self._exclusion:
            self._exclusion.after_steps()
            self._exclusion.check_list(self._options.accept_withdrawals, has_whole_source=self.has_whole_source)
        self._require_same_meanings()
        unchanged = self._staged.untouched_tables() if self._selection else set()
        # Opt-outs may remove rows from a skipped step's table.
        outcomes = self._staged.outcomes(() if self._exclusion else unchanged)
        with_bad_keys = require_valid_cdm(pipeline, self._session, self.target, outcomes, record)
        self._ids.settle()
        if self._exclusion:
            self._exclusion.finish()
        self._settle()
        if self._options.accept_delivery:
            # That holds for this run alone, so the next one must not be taken to have nothing to do.
            state.source_listing = ""
        elif not self._bindings.sample_size:
            steps = state.done if self._selection else state.done_in_run
            require_sound_deliveries(pipeline, self._ledger, state, self._earlier_ledger, steps)
        self._compare(record, unchanged)
        # Once publishing has begun, it is quicker and safer to finish.
        self._control.interrupt = lambda: None
        erases = bool(self._exclusion and (self._exclusion.has_new_persons or self._exclusion.may_have_removed_rows))
        publication = self._staged.publication()._replace(with_bad_keys=with_bad_keys, erases=erases)
        self._prepare_lists(record)
        return publication

    def _require_same_meanings(self) -> None:
        """Refuses to leave rows pointing at ids that have changed, or starts again with the steps that wrote them."""
        changed = ChangedIds(self._pipeline, self._session, self._staged, self.target, self._ids)
        if steps := changed.steps_to_rerun(is_new=self._options.new_ids):
            if self._selection:
                self._redo_all("ids have changed")
            self._added_steps += steps
            self._options = replace(self._options, steps=[*self._options.steps, *steps])
            self._chosen = chosen_steps(self._pipeline, self._options.steps, self._options.from_step)
            raise MoreStepsNeeded

    def _settle(self) -> None:
        """Works out the ledger, and puts it in the state that is to be published."""
        pipeline, session, state = self._pipeline, self._session, self._staged.state
        tables = SourceTables(pipeline, self._bindings, session, self._earlier_ledger)
        settlement = Settlement(self._tracker, pipeline, session.names, session.roles.measure)
        self._ledger = tables.completed(settlement.settle(tables.named_by_steps(state.origins), state), state.origins)
        state.origins.ledger = self._ledger.stored()

    def _compare(self, record: RunRecord, unchanged: set[str]) -> None:
        """Saves how the tables differ from the published ones. Those in `unchanged` are known not to."""
        pipeline, staged, runs, state = self._pipeline, self._staged, self._control.runs, self._staged.state
        before = staged.before.written_by(staged.before.done.keys() - state.done.keys()) - state.owned("kept")
        comparison = Comparison(pipeline, self._session, self.target, runs, record)
        redone = before | state.written_by(state.done_in_run)
        changes = dict.fromkeys(sorted(redone & unchanged), RowChanges())
        changes |= comparison.compare(redone - unchanged, staged.published.names)
        self._control.check()
        written = state.written_by(state.done)
        save_row_counts(runs, record, pipeline, self._session.roles, self.engine, written, staged.before.run, changes)

    def _prepare_lists(self, record: RunRecord) -> None:
        staged = self._staged
        kept = staged.state.done.keys() - set(staged.state.done_in_run)
        read_earlier = {
            name
            for step, footprint in self._pipeline.steps
            if step.name in kept
            for role, name in footprint.reads
            if role == "source"
        }
        sources_kept = read_earlier - set(record.sources or ())
        self._lists.prepare(self._destination, staged.before.run, staged.state.done_in_run, kept, sources_kept)
