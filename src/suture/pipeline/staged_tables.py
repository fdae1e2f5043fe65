"""A target's tables while a run rebuilds them, for a pipeline's folder and for `run map --database` alike."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path

from suture.backends.engine import Engine
from suture.backends.registry import clear_staging, workers_in
from suture.backends.store import InitialTables, TargetStore
from suture.core.errors import OutputError, Problem
from suture.pipeline.state import TargetState


class StagedTables:
    """Lock the target first. `owner` is the name under which the target records who owns the tables."""

    def __init__(self, target: TargetStore, owner: str, work: Path, spark: str | None, closing: ExitStack) -> None:
        self._target, self._owner, self._work = target, owner, work
        self.published = target.published()
        self.before = TargetState.read(self.published.state, owner)
        self.state = self.before.for_new_run(None, self.published.names)
        # These read the published tables and the inputs before the run's engine is open.
        self.workers = closing.enter_context(workers_in(work / "target", spark))
        target.check_writers(self.workers)

    def watch(self, tables: Collection[str]) -> None:
        """Notes the version of the tables that publishing may change or drop, for `refuse_if_changed`."""
        self._watched = tables
        self._version = self._target_version()

    def _target_version(self) -> str:
        return f"{self._target.label} {self._target.version_for(self._watched)}"

    def refuse_if_changed(self, advice: str) -> None:
        if self._target_version() != self._version:
            what = "something else wrote to the target during the run, and publishing would undo that"
            raise OutputError(Problem(what, self._target.label, advice=advice))

    def begin(self, initial: InitialTables, open_engine: Callable[[], Engine]) -> None:
        clear_staging(self._work, self._target)
        self._target.begin_staging(self._work, initial)
        self.engine = open_engine()
        self._target.fill_staging(self.engine, initial)

    def state_text(self) -> str:
        return self.state.written_into(self.published.state, self._owner)
