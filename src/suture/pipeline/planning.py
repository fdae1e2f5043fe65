"""Does all of a run but its publishing, to show what the run would change. Its record is kept apart from the runs'."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import NoReturn

from suture.backends.registry import clear_staging
from suture.core.errors import SutureError
from suture.pipeline.bindings import Bindings
from suture.pipeline.bound import BoundPipeline
from suture.pipeline.control import RunControl, discard_plan, pipeline_lock, refuse_if_paused
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import pipeline_folder, update_ignore_rules
from suture.pipeline.options import RunOptions
from suture.pipeline.record import RunRecord, Runs
from suture.pipeline.runner import Run, Watcher


def plan_run(folder: str | PathLike[str], options: RunOptions | None, watch: Watcher | None) -> RunRecord:
    options, root = options or RunOptions(), pipeline_folder(Path(folder))
    with pipeline_lock(runs := Runs(root)):
        refuse_if_paused(runs.latest())
        pipeline = PipelineDefinition(root, options.parameters, options.scenarios, options.studies)
        options.require_limits_to_apply(pipeline.file.engine)
        bindings = Bindings(root, options.bindings, options.spark, pipeline.file.engine)
        update_ignore_rules(root, pipeline.files())
        discard_plan(root)
        plans = Runs(root, of_plans=True)
        control = _PlanControl(plans, plans.new(pipeline.file.name), watch)
        try:
            return Run(_Unpublished(pipeline, bindings, options, control), control.record, control).try_out()
        finally:
            clear_staging(control.work)
            # An error may point at the lists. The copy of the source is of no more use.
            for copy in control.work.glob("*.duckdb*"):
                if copy.is_file():
                    copy.unlink()


class _Unpublished(BoundPipeline):
    @contextmanager
    def _finishing(self, record: RunRecord) -> Iterator[None]:
        yield

    def _prepare_lists(self, record: RunRecord) -> None:
        """Leaves the published run's lists in place."""


class _PlanControl(RunControl):
    def _fail(self, error: BaseException, headline: str) -> NoReturn:
        if isinstance(error, SutureError):
            ending = "A run would stop here too. This was only a plan, and the target is as it was."
            error.epilogue = "\n".join(filter(None, [error.epilogue, ending]))
        self.record.fail(error)
        with suppress(OSError):
            self.runs.save(self.record)
        raise error
