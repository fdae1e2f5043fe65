"""The draft of the target that a run builds: starting one, picking one up again, and publishing it."""

from collections.abc import Collection
from contextlib import ExitStack
from hashlib import sha256
from pathlib import Path

from suture.engines.warehouse import Warehouse
from suture.errors import OutputError, Problem, listed
from suture.pipeline.bindings import Bindings
from suture.pipeline.control import clear_draft, note_leftover
from suture.pipeline.engines import Resources, open_warehouse
from suture.pipeline.pipeline import Pipeline, PlannedStep
from suture.pipeline.scope import Scope, claim_tables, outdated_by, scope_of
from suture.pipeline.state import DoneStep, TargetState
from suture.stores.base import Publication, Seed

_VERSION_FILE = "target-version"


class Draft:
    """`steps` is what remains to be done once `start` or `pick_up` has returned. `notes` says why."""

    warehouse: Warehouse
    state: TargetState
    steps: list[PlannedStep]

    def __init__(
        self, pipeline: Pipeline, bindings: Bindings, work: Path, resources: Resources, closing: ExitStack
    ) -> None:
        self._pipeline, self._bindings, self._work = pipeline, bindings, work
        self._resources, self._closing = resources, closing
        self._target, self._name = bindings.target, pipeline.file.name
        self._published = self._target.published()
        self._version = f"{self._target.label} {self._target.version()}"
        # Taken before any step runs, so that a file edited in mid-run counts as changed.
        self._marks = {planned.name: self._mark(planned) for planned in pipeline.steps}
        self.notes: list[str] = []

    def _mark(self, planned: PlannedStep) -> DoneStep:
        footprint, bound = planned.footprint, self._bindings.locations
        outside = sorted(
            name for name in footprint.reads | footprint.scans if name.role != "target" and name.role in bound
        )
        stamps = [(self._bindings.store(role).label, self._bindings.store(role).stamp(name)) for role, name in outside]
        inputs = sha256(repr(stamps).encode()).hexdigest()[:16]
        return DoneStep(self._pipeline.definition(planned), inputs, sorted(footprint.writes))

    def _open(self) -> None:
        engine = self._pipeline.file.engine
        self.warehouse = self._closing.enter_context(open_warehouse(engine, self._work, self._target, self._resources))

    def start(self, chosen: Collection[str] | None, take_over: Collection[str]) -> None:
        """A new draft: the published target, less what the chosen steps (None for all) will build again."""
        steps, present = self._pipeline.steps, self._published.names
        state = self.state = TargetState.read(self._published.state, self._name)
        state.holds = {name: hold for name, hold in state.holds.items() if name in present or hold == "made"}
        if chosen is None:
            state.done = {}
        scope = Scope(steps, set()) if chosen is None else scope_of(steps, chosen, state)
        held_before = dict(state.holds)
        claim_tables(scope.steps, state, present, take_over, self._target.is_empty)
        changed_hands = {name for name, hold in state.holds.items() if held_before.get(name) != hold}
        reset = set(state.holds) if chosen is None else scope.reset | changed_hands
        # A table that is kept from now on starts with none of the rows that were rebuilt until now.
        newly_kept = {name for name in state.held("kept") if held_before.get(name) == "made"}
        dropped, emptied = (reset & state.held("made")) | newly_kept, reset & state.held("filled")
        state.memory = {name: memory for name, memory in state.memory.items() if name in self._lasting(dropped)}
        used = {n.name for p in scope.steps for n in p.footprint.reads | p.footprint.scans if n.role == "target"}
        whole = used.union(*(p.footprint.writes for p in scope.steps)).intersection(present) - dropped - emptied
        seed = Seed(whole, emptied, dropped)
        if chosen is not None:
            self._explain(scope, chosen)
        (self._work / _VERSION_FILE).unlink(missing_ok=True)
        clear_draft(self._work)
        note_leftover(self._work, self._target.draft_file(self._work))
        self._target.begin_draft(self._work, seed)
        self._open()
        self._target.seed(self.warehouse, seed)
        self._settle(scope)
        (self._work / _VERSION_FILE).write_text(self._version, "utf-8")

    def _lasting(self, dropped: Collection[str]) -> set[str]:
        """The steps whose memory still holds: all but those whose kept table is gone."""
        gone = {
            planned.name
            for planned in self._pipeline.steps
            for table, effect in planned.footprint.writes.items()
            if effect == "keep" and (table in dropped or table not in self._published.names)
        }
        return self.state.memory.keys() - gone

    def _explain(self, scope: Scope, chosen: Collection[str]) -> None:
        if others := [planned.name for planned in scope.steps if planned.name not in chosen]:
            self.notes.append(f"These steps share tables with the chosen ones, so they run too: {listed(others)}.")
        if stale := outdated_by(self._pipeline.steps, scope, self.state):
            self.notes.append(f"These steps read what was rebuilt and were not run: {listed(stale)}.")

    def pick_up(
        self,
        chosen: Collection[str] | None,
        take_over: Collection[str],
        again: Collection[str],
        cut_short: Collection[str],
    ) -> bool:
        """Goes on with this run's draft, redoing what changed and the steps `again`. False if it cannot be used."""
        version = self._work / _VERSION_FILE
        if not version.exists():
            return False
        if version.read_text("utf-8") != self._version:
            self.notes.append("The target has changed since the run began, so it starts again from its first step.")
            return False
        self._open()
        saved = self.warehouse.load_state()
        self.state = state = TargetState.read(saved, self._name)
        steps = [
            planned for planned in self._pipeline.steps if chosen is None or planned.name in {*chosen, *state.fresh}
        ]
        redo = {
            *again,
            *self._changed(steps, whole=chosen is None),
            *(p.name for p in steps if p.name not in state.fresh),
        }
        # Neither a sequence nor an engine without transactions takes back what a step did before it was cut short.
        if not self.warehouse.has_transactions or "sequence" in self.warehouse.objects("target").values():
            state.done |= {name: self._marks[name] for name in cut_short if name in self._marks}
        scope = scope_of(self._pipeline.steps, redo | (self._unfinished() if chosen is not None else set()), state)
        undone = [name for name in (*state.fresh, *cut_short) if name in redo or name in {p.name for p in scope.steps}]
        held_before = dict(state.holds)
        claim_tables(scope.steps, state, self._published.names, take_over, self._target.is_empty)
        in_target = {
            name
            for name, hold in state.holds.items()
            if held_before.get(name) != hold and name in self._published.names
        }
        needed = {n.name for p in scope.steps for n in p.footprint.reads | p.footprint.scans if n.role == "target"}
        unseeded = (
            needed.intersection(self._published.names) - state.holds.keys() - self.warehouse.objects("target").keys()
        )
        touches_kept = any(
            state.held("kept").intersection(state.done[name].writes) for name in undone if name in state.done
        )
        if saved is None or in_target or unseeded or touches_kept:
            self.notes.append("What the run had done cannot be built on, so it starts again from its first step.")
            self.warehouse.close()
            return False
        state.done = {name: done for name, done in state.done.items() if name not in undone}
        # If this is cut short, the next try must not trust the draft.
        version.unlink()
        self.warehouse.discard(scope.reset & state.held("made"), scope.reset & state.held("filled"))
        self._settle(scope)
        version.write_text(self._version, "utf-8")
        return True

    def _unfinished(self) -> set[str]:
        """The steps that a partial run undid in order to do them again."""
        before = TargetState.read(self._published.state, self._name).done
        return before.keys() - self.state.done.keys()

    def _changed(self, steps: list[PlannedStep], *, whole: bool) -> list[str]:
        """The first step that is not as it was when this run did it, and all that this run did after it."""
        names, done = [planned.name for planned in steps], self.state.fresh
        for position, name in enumerate(done):
            was, mark = self.state.done[name], self._marks.get(name)
            if mark is None:
                reason = f"The step '{name}' was removed or disabled"
            elif whole and names[position : position + 1] != [name]:
                reason = f"The steps before '{name}' have changed"
            elif was.definition != mark.definition:
                reason = f"The step '{name}' has changed"
            elif was.inputs != mark.inputs:
                reason = f"The inputs of the step '{name}' have changed"
            else:
                continue
            self.notes.append(f"{reason} since it ran, so the run goes on from there.")
            return done[position:]
        return []

    def _settle(self, scope: Scope) -> None:
        state, cdm = self.state, self._pipeline.project.cdm
        self.steps = scope.steps
        redone = {planned.name for planned in scope.steps}
        state.done = {
            n: done for n, done in state.done.items() if n not in redone and not scope.reset & set(done.writes)
        }
        state.fresh = [name for name in state.fresh if name in state.done]
        own = {
            name: list(table.columns.values())
            for name, table in (cdm.tables if cdm else {}).items()
            if name not in self._published.names or (name in state.holds and name not in state.held("filled"))
        }
        for name in own:
            state.holds.setdefault(name, "made")
        with self.warehouse.transaction():
            self.warehouse.create("target", own)
            self._save()

    def _save(self) -> None:
        self.warehouse.save_state(self.state.written_into(self._published.state, self._name))

    def mark_done(self, planned: PlannedStep, memory: object) -> None:
        """Call it inside the step's transaction, so that the draft itself knows exactly which steps it holds."""
        self.state.done[planned.name] = self._marks[planned.name]
        self.state.fresh.append(planned.name)
        if memory is not None:
            self.state.memory[planned.name] = memory
        self._save()

    def publish(self) -> None:
        if f"{self._target.label} {self._target.version()}" != self._version:
            what = "something else wrote to the target during the run, and publishing would undo that"
            raise OutputError(
                Problem(what, self._target.label, advice="Resume, which starts from the target as it is now.")
            )
        state, in_draft = self.state, self.warehouse.objects("target")
        before = TargetState.read(self._published.state, self._name)
        written = {table for name in state.fresh for table in state.done[name].writes}
        wanted = {table for done in state.done.values() for table in done.writes}
        untouched = {table for name, done in state.done.items() if name not in state.fresh for table in done.writes}
        tables = [
            name
            for name in state.holds
            if name in in_draft and (name in written or name not in untouched | state.held("kept"))
        ]
        dropped = [name for name in before.held("made") if name not in in_draft and name not in untouched - written]
        state.holds = {
            name: hold for name, hold in state.holds.items() if name in in_draft or name in wanted or hold == "kept"
        }
        state.fresh = []
        text = state.written_into(self._published.state, self._name)
        self._target.publish(self.warehouse, self._work, Publication(tables, dropped, text))
