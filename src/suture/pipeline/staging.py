"""Builds a run's copy of the target in a staging area, and resumes it after an interruption."""

import json
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from secrets import token_hex
from typing import NamedTuple

from suture.backends.engine import Engine
from suture.backends.registry import open_engine
from suture.backends.store import InitialTables, Publication
from suture.core.errors import PipelineError, Problem, listed
from suture.core.origins import published_tables
from suture.pipeline.bindings import Bindings
from suture.pipeline.definition import PipelineDefinition, PlannedStep
from suture.pipeline.journal import Journal, replay
from suture.pipeline.scope import (
    RunScope,
    changed_mappings,
    claim_tables,
    contents_of,
    exclusions_fingerprint,
    first_change,
    inputs_of,
    outdated_by,
    scope_of,
    source_listing,
    step_fingerprint,
    tables_used,
)
from suture.pipeline.skipping import Selection, circumstances, select_steps
from suture.pipeline.staged_tables import StagedTables
from suture.pipeline.state import TargetState
from suture.pipeline.step_files import StepFiles
from suture.steps.scenarios import label_of, step_name

_START_FILE = "basis.json"
_AGAIN = "so the run starts again from its first step."


class StartingPoint(NamedTuple):
    """What a staging area was started from. A run can be resumed only if this is saved and still holds."""

    target: str
    base_fingerprint: str
    tables: list[str]
    exclusions: str = ""
    selected: list[str] | None = None
    """The steps that changes reached, if the run skips others."""
    ids_choice: str = ""
    """Whose ids the staging tables have. Empty if they are the target's own."""

    def lacks_steps_of(self, selection: Selection | None) -> bool:
        """Whether the earlier attempt skipped a step that must now run. With no selection, every step must run."""
        return self.selected is not None and not (selection and selection.steps <= set(self.selected))


class TableOutcomes(NamedTuple):
    """What publishing would make of the target's tables. One that is neither staged nor unchanged has no rows then."""

    staged: set[str]
    """The tables that this run wrote."""
    unchanged: set[str]
    """The published tables that stay as they are."""
    written: set[str]
    """The tables that the pipeline writes, in any run, or wrote in the last one."""
    as_checked: Collection[str] = ()
    """The tables of skipped steps, whose checksums show that they are as the last run checked them."""


class StagedTarget(StagedTables):
    """A pipeline's staging area. After `start` or `resume`, `steps` is what is left to do, and `notes` says why."""

    steps: list[PlannedStep]

    def __init__(self, pipeline: PipelineDefinition, bindings: Bindings, work: Path, closing: ExitStack) -> None:
        self._pipeline, self._closing, self._bindings = pipeline, closing, bindings
        super().__init__(bindings.target, pipeline.file.name, work, bindings.cluster, closing)
        self.watch(self.before.written_by(self.before.done).union(*(p.footprint.writes for p in pipeline.steps)))
        self.before.release_user_loaded_tables(self._target, self.workers)
        # Taken before any step runs, so that a file edited in mid-run counts as changed.
        self._fingerprints = {planned.name: step_fingerprint(planned, pipeline, bindings) for planned in pipeline.steps}
        for planned in pipeline.steps:
            contents = contents_of(inputs_of([planned]), pipeline, bindings, self.workers)
            self._fingerprints[planned.name].contents = contents
        self._exclusions = exclusions_fingerprint(pipeline, bindings, self.workers)
        self.has_new_exclusions = self._exclusions not in ("", self.before.exclusions)
        """Whether the published tables may have persons who are now excluded."""
        self._circumstances = circumstances(pipeline, bindings)
        self._listing = source_listing(pipeline, bindings) if self._circumstances else ""
        # Each attempt has a journal of its own, since a killed one may leave entries that were never committed.
        self._journal = Journal(work / f"state-{token_hex(4)}.jsonl")
        self.earlier_attempt = self._saved_start()
        """What this run began from, if it is being resumed."""
        self.notes: list[str] = []
        if self.before.exclusions and not self._exclusions:
            self.notes.append("The last run had `exclude_persons`, and this one has not, so those persons come back.")

    def _open(self) -> Engine:
        engine = open_engine(self._pipeline.file.engine, self._work, "run", self._target, self._bindings.spark)
        self._closing.enter_context(engine)
        for planned in self._pipeline.steps:
            engine.spell(planned.footprint.spellings)
        return engine

    @contextmanager
    def _changing_start(self, start: StartingPoint) -> Iterator[None]:
        """Removes the starting point's file while staging is reset, so that a half-reset one is never resumed."""
        (self._work / _START_FILE).unlink(missing_ok=True)
        yield
        (self._work / _START_FILE).write_text(json.dumps(start), "utf-8")

    def _claim(self, scope: RunScope, take_over: Collection[str]) -> set[str]:
        """Claims the tables that the steps write, and returns the published ones whose ownership this changed."""
        before, present = dict(self.state.ownership), self.published.names
        claim_tables(scope.steps, self.state, present, take_over, self._target.is_empty)
        self._target.check_names(self.state.ownership)
        return {name for name, kind in self.state.ownership.items() if before.get(name) != kind and name in present}

    def select(self) -> Selection | None:
        """Chooses the steps that a change reaches, for a run of the whole pipeline. None if that may be all of them."""
        before = self.before
        if not self._circumstances or self._circumstances != before.circumstances or self.has_new_exclusions:
            return None
        selection = select_steps(self._pipeline, before, self._fingerprints, self._is_foreign)
        if not selection:
            return None
        scope = scope_of(self._pipeline.steps, selection.steps, before, selection.untouched)
        return selection if len(scope.steps) < len(self._fingerprints) and self._is_as_published() else None

    def is_up_to_date(self, selection: Selection) -> bool:
        """Whether publishing again would change nothing, not even the ledger. Opt-outs are checked in every run."""
        before, cdm = self.before, self._pipeline.project.cdm
        if selection.steps or self._exclusions or not self._listing or self._listing != before.source_listing:
            return False
        # A run also makes the CDM's unused tables again, and checks the rows that the site has put in them.
        written = before.written_by(before.done)
        unused = {name: table for name, table in (cdm.tables if cdm else {}).items() if name not in written}
        made = {name: list(table.columns) for name, table in unused.items() if before.ownership.get(name) == "made"}
        return (
            all(name in made or table.schema == "vocab" for name, table in unused.items())
            and self._target.column_names(made).items() <= made.items()
        )

    def skip_all(self, selection: Selection) -> None:
        self.steps = []
        self.notes += selection.notes(self._pipeline.steps, [])

    def _is_foreign(self, table: str) -> bool:
        is_rebuilt = self.before.ownership.get(table) in ("made", "filled") and table not in self.before.unlisted
        return table in self.published.names and not is_rebuilt

    def _is_as_published(self) -> bool:
        before, target = self.before, self._target
        return (
            before.ownership.keys() - set(before.unlisted) <= set(self.published.names)
            and set(published_tables(self._owner)[:2]) <= set(self.published.names)
            and target.ask(self.workers, target.row_counts, before.rows.keys()) == before.rows
            # A checksum that cannot be compared, as after a table is restored, may hide a change.
            and target.ask(self.workers, target.checksums, before.rows.keys())
            == {name: before.checksums.get(name) for name in before.rows}
            # A checksum need not show that an empty column was added, which a rebuild would drop.
            and target.column_names(before.columns).items() <= before.columns.items()
        )

    def is_published(self, chosen: Collection[str] | None) -> bool:
        """Whether this run was already published, but died before recording that, and no step has changed since."""
        before, wanted = self.before, self._fingerprints.keys() if chosen is None else set(chosen)
        if self.earlier_attempt and self.earlier_attempt.selected is not None:
            # The steps that it skipped must be unchanged too.
            before = replace(before, done_in_run=[name for name in self._fingerprints if name in before.done])
        if before.run != self._work.name or self.has_new_exclusions or not wanted <= set(before.done_in_run):
            return False
        return not self._first_change(before, chosen)[0]

    def _first_change(self, state: TargetState, chosen: Collection[str] | None) -> tuple[list[str], str]:
        pipeline, files = self._pipeline, StepFiles(self._pipeline, self._bindings, state)

        def changed_file(name: str) -> str | None:
            return files.change(pipeline.steps[pipeline.order[name]].step)

        return first_change(state, self._fingerprints, changed_file, all_steps=chosen is None)

    def start(
        self, chosen: Collection[str] | None, take_over: Collection[str], selection: Selection | None, ids_choice: str
    ) -> None:
        """Starts from the published target, without the tables that the chosen steps (None for all) will rebuild."""
        steps = self._pipeline.steps
        state = self.state = self.before.for_new_run(self._work.name, self.published.names)
        state.exclusions, state.source_listing = self._exclusions, self._listing
        state.circumstances = self._circumstances if selection or chosen is None else ""
        if selection:
            scope = scope_of(steps, selection.steps, state, selection.untouched)
            # The CDM's empty tables that no step writes are made again, as in a full run.
            scope.reset.update(state.owned("made") - state.written_by(state.done))
            self.notes += selection.notes(steps, scope.steps)
        elif chosen is None:
            state.done, scope = {}, RunScope(steps, set(state.ownership))
        else:
            scope = scope_of(steps, chosen, state)
            if mappings := changed_mappings(steps, scope, state, self._fingerprints):
                scope = scope_of(steps, {*chosen, *mappings}, state)
            if self.has_new_exclusions and state.done.keys() - {planned.name for planned in scope.steps}:
                what = "the list of excluded persons has changed, and the other steps' tables may still have them"
                raise PipelineError(Problem(what, advice="Run every step, with `suture pipeline run`."))
            self._note_other_steps(scope, chosen)
        initial = self._initial_tables(scope, scope.reset | self._claim(scope, take_over))
        rebuilt = {*initial.dropped, *initial.emptied}.difference(take_over)
        # Steps are skipped only if these tables have been found unchanged.
        rebuilt -= self.before.rows.keys() if selection else set()
        self.before.refuse_others_changes(rebuilt, self._target, self.workers)
        self._update_memory(initial.dropped)
        initial = self._with_ids(self._with_origins(initial, scope), keeps_ids=not ids_choice)
        tables = [*initial.whole, *initial.emptied, *initial.dropped]
        selected, fingerprint = sorted(selection.steps) if selection else None, self._pipeline.base_fingerprint
        start = StartingPoint(self._version, fingerprint, tables, self._exclusions, selected, ids_choice)
        with self._changing_start(start):
            self.begin(initial, self._open)
            self._prepare_for(scope)

    def _initial_tables(self, scope: RunScope, reset: set[str]) -> InitialTables:
        # A table that used to be rebuilt by each run, and is now kept between runs, starts empty.
        newly_kept = self.state.owned("kept") & self.before.owned("made").difference(self.before.unlisted)
        dropped, emptied = (reset & self.state.owned("made")) | newly_kept, reset & self.state.owned("filled")
        whole = (tables_used(scope.steps) | self._to_clear()).intersection(self.published.names) - dropped - emptied
        return InitialTables(whole, emptied, dropped)

    def _to_clear(self) -> set[str]:
        """Returns the kept tables that must be staged and published to lose excluded persons, even if no step runs."""
        kept = self.state.owned("kept") if self._exclusions else set()
        # With the same list, the source may still link other persons to it.
        return kept if self.has_new_exclusions else kept.difference(*(p.footprint.writes for p in self._pipeline.steps))

    def _with_origins(self, initial: InitialTables, scope: RunScope) -> InitialTables:
        """Adds the published origins and fates, if any table or step that they are about is to stay."""
        origins, redone = self.state.origins, {planned.name for planned in scope.steps}
        gone = origins.tables.keys() - set(self.published.names)
        origins.forget({*initial.dropped, *initial.emptied, *gone}, self.state.done.keys() - redone)
        names = published_tables(self._owner)
        published = {names.origins, names.fates}.intersection(self.published.names)
        if origins.tables or self.state.done.keys() - redone:
            return initial._replace(whole={*initial.whole, *published})
        return initial._replace(dropped={*initial.dropped, *published})

    def _with_ids(self, initial: InitialTables, *, keeps_ids: bool) -> InitialTables:
        """Adds the published table of ids, unless the run starts afresh or takes another target's."""
        ids = {published_tables(self._owner).ids}.intersection(self.published.names)
        if keeps_ids and self._pipeline.project.cdm:
            return initial._replace(whole={*initial.whole, *ids})
        return initial._replace(dropped={*initial.dropped, *ids})

    def _update_memory(self, dropped: Collection[str]) -> None:
        """Drops what a step remembers if one of its kept tables is gone, and moves it if the step was renamed."""
        names = {step.written_name for step in self._pipeline.file.steps}
        gone = {name for name in self.state.memory if step_name(name) not in names}
        for planned in self._pipeline.steps:
            kept = [table for table, effect in planned.footprint.writes.items() if effect == "keep"]
            if any(table in dropped or table not in self.published.names for table in kept):
                self.state.memory.pop(planned.name, None)
                continue
            for name, done in self.before.done.items() if kept else ():
                if name in gone and label_of(name) == planned.step.label and set(kept) & set(done.writes):
                    self.state.memory[planned.name] = self.state.memory[name]

    def _note_other_steps(self, scope: RunScope, chosen: Collection[str]) -> None:
        if others := [planned.name for planned in scope.steps if planned.name not in chosen]:
            self.notes.append(f"These steps share tables with the chosen ones, so they run too: {listed(others)}.")
        if stale := outdated_by(self._pipeline.steps, scope, self.state):
            self.notes.append(f"These steps read what was rebuilt and were not run: {listed(stale)}.")

    def resume(
        self,
        chosen: Collection[str] | None,
        take_over: Collection[str],
        again: Collection[str],
        cut_short: Collection[str],
    ) -> bool:
        """Reopens this run's staging area, and undoes what changed and the steps in `again`. False if it cannot."""
        if (start := self._usable_start()) is None:
            return False
        self.engine = self._open()
        state = self.state = self._saved_state()
        if state.circumstances != self._circumstances:
            state.circumstances = ""
        changed, change = self._first_change(state, chosen)
        # A partial run must also redo the steps that it reset because they share tables with the chosen ones.
        wanted = (
            self._fingerprints.keys() if chosen is None else {*chosen, *self.before.done.keys() - state.done.keys()}
        )
        redo = {*again, *changed, *wanted - set(state.done_in_run)}
        # An unfinished step leaves changes behind if there are sequences, or if the engine has no transactions.
        if not self.engine.capabilities.has_transactions or "sequence" in self.engine.objects("target").values():
            state.done = {
                name: self._fingerprints[name] for name in cut_short if name in self._fingerprints
            } | state.done
        scope = scope_of(self._pipeline.steps, redo, state)
        undone = (
            redo.union(planned.name for planned in scope.steps) & {*state.done_in_run, *cut_short} & state.done.keys()
        )
        if reason := self._reason_to_restart(scope, undone, start, take_over):
            self.notes.append(f"{change}. {reason}, {_AGAIN}" if change else f"{reason}, {_AGAIN}")
            self.engine.close()
            return False
        if change:
            self.notes.append(f"{change}, so the run continues from there.")
        state.done = {name: done for name, done in state.done.items() if name not in undone}
        with self._changing_start(start._replace(tables=sorted({*start.tables, *scope.reset}))):
            self.engine.discard(scope.reset & state.owned("made"), scope.reset & state.owned("filled"))
            self._prepare_for(scope)
        return True

    def _reason_to_restart(
        self, scope: RunScope, undone: set[str], start: StartingPoint, take_over: Collection[str]
    ) -> str | None:
        state = self.state
        if state.run != self._work.name:
            return "The run's staging tables are gone"
        for step in sorted(undone):
            if kept := sorted(state.owned("kept").intersection(state.done[step].writes)):
                return f"The step '{step}' must run again, but its changes to target.{kept[0]} cannot be undone"
        if claimed := self._claim(scope, take_over):
            return f"The steps now write target.{min(claimed)} differently than when the run began"
        needed = tables_used(scope.steps).intersection(self.published.names)
        copied = self.engine.objects("target").keys() - state.ownership.keys()
        if missing := needed - copied - set(start.tables) - (scope.reset & state.owned("made")):
            return f"The steps now use target.{min(missing)}, which they did not when the run began"
        return None

    def _saved_start(self) -> StartingPoint | None:
        with suppress(FileNotFoundError, ValueError):
            return StartingPoint(*json.loads((self._work / _START_FILE).read_text("utf-8")))
        return None

    def _usable_start(self) -> StartingPoint | None:
        if start := self.earlier_attempt:
            if start.target != self._version:
                self.notes.append(f"The target has changed since the run began, {_AGAIN}")
            elif start.base_fingerprint != self._pipeline.base_fingerprint:
                self.notes.append(f"The pipeline's name, engine or CDM has changed, {_AGAIN}")
            elif start.exclusions != self._exclusions:
                self.notes.append(f"The list of excluded persons has changed, {_AGAIN}")
            else:
                return start
        return None

    def _prepare_for(self, scope: RunScope) -> None:
        """Records that the scope's steps are still to do, and creates the CDM tables that staging lacks."""
        state, cdm = self.state, self._pipeline.project.cdm
        self.steps = scope.steps
        redone = {planned.name for planned in scope.steps}
        state.done = {
            name: done
            for name, done in state.done.items()
            if name not in redone and not scope.reset & set(done.writes).difference(done.left_empty)
        }
        state.done_in_run = [name for name in state.done_in_run if name in state.done]
        state.origins.forget(scope.reset - state.owned("kept"), state.done)
        missing = {
            name: list(table.columns.values())
            for name, table in (cdm.tables if cdm else {}).items()
            if name not in self.published.names or state.ownership.get(name) in ("made", "kept")
        }
        for name in missing:
            state.ownership.setdefault(name, "made")
        with self.engine.transaction():
            self.engine.create("target", missing)
            self.save()

    def save(self) -> None:
        """Saves the state's changes in the journal. They count once the engine has committed the journal's length."""
        self._journal.add(self.state.stored())
        self.engine.save_state(json.dumps({"journal": self._journal.file.name, "entries": self._journal.entries}))

    def _saved_state(self) -> TargetState:
        text = self.engine.load_state()
        if "journal" not in (saved := json.loads(text or "{}")):
            # Publishing had begun, which saves the whole state with the tables. Or nothing was ever saved.
            return TargetState.read(text, self._owner)
        stored = replay(self._work / saved["journal"], saved["entries"])
        return TargetState.from_stored(stored or {}, self.before.checksums)

    def record_done(self, planned: PlannedStep, memory: object, left_empty: Collection[str]) -> None:
        """Records the step as done. Call it in the step's transaction, so that the record and the rows agree."""
        step, used_others_rows = planned.name, any(map(self._is_foreign, planned.footprint.target_reads))
        done = replace(self._fingerprints[step], left_empty=sorted(left_empty), used_others_rows=used_others_rows)
        self.state.done[step] = done
        self.state.done_in_run.append(step)
        if memory is not None:
            self.state.memory[step] = memory
        self.save()

    def _left_alone(self) -> set[str]:
        """Returns the pipeline's tables that this run did not write. Staging may lack their rows."""
        state = self.state
        return (state.written_by(state.done) | state.owned("kept")) - self._written()

    def _written(self) -> set[str]:
        return self.state.written_by(self.state.done_in_run) | self._to_clear()

    def untouched_tables(self) -> set[str]:
        """Returns the tables that have rows of skipped steps, and to which no step of this run has added any."""
        filled = {name: set(done.writes).difference(done.left_empty) for name, done in self.state.done.items()}
        in_run = [filled.pop(name) for name in self.state.done_in_run]
        return set[str]().union(*filled.values()).difference(*in_run)

    def outcomes(self, as_checked: Collection[str] = ()) -> TableOutcomes:
        state, published = self.state, set(self.published.names)
        unchanged = (published - state.ownership.keys()) | (published & self._left_alone())
        written = state.owned("kept").union(self._watched)
        return TableOutcomes(self._written(), unchanged, written, as_checked)

    def publication(self) -> Publication:
        """Brings `state` up to date, and returns what is to be published."""
        self.refuse_if_changed("Resume the run. It will start again from the target as it is now.")
        state, staged = self.state, self.engine.objects("target").keys()
        written, left_alone = self._written(), self._left_alone()
        tables = [name for name in state.ownership if name in staged and name not in left_alone]
        dropped = sorted((self.before.owned("made") & state.ownership.keys()) - staged - left_alone)
        state.release_unwritten(present=staged | left_alone.intersection(self.published.names))
        unwritten = set(tables) - written - self.before.written_by(self.before.done)
        state.rows = {name: rows for name, rows in state.rows.items() if name in left_alone}
        rebuilt = written.intersection(tables) - state.owned("kept")
        state.rows |= self.engine.counts(rebuilt)
        made, filled = state.owned("made"), state.owned("filled")
        state.columns = {name: columns for name, columns in state.columns.items() if name in left_alone}
        for name in rebuilt & made & state.rows.keys():
            state.columns[name] = [column.name.lower() for column in self.engine.columns("target", name) or ()]
        made.update(origins := staged & set(published_tables(self._owner)))
        tables += sorted(origins)
        return Publication(
            tables, dropped, self.state_text(), self._pipeline.project.cdm, made, filled, unwritten, rebuilt
        )
