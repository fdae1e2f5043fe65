"""Starts a run of a pipeline's folder, or resumes the last one."""

from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from suture.core.errors import PipelineError, Problem
from suture.pipeline.bindings import Bindings
from suture.pipeline.bound import BoundPipeline
from suture.pipeline.control import RunControl, discard_plan, pipeline_lock, refuse_if_paused
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import pipeline_folder, update_ignore_rules
from suture.pipeline.options import RunOptions, resumed_options
from suture.pipeline.record import (
    RESUMABLE,
    RunRecord,
    Runs,
)
from suture.pipeline.runner import Watcher
from suture.pipeline.sample_targets import with_sample_target
from suture.pipeline.scope import chosen_steps

RunFunction: TypeAlias = Callable[[str | PathLike[str], RunOptions | None, Watcher | None], RunRecord]


def run_pipeline(
    folder: str | PathLike[str] = ".", options: RunOptions | None = None, watch: Watcher | None = None
) -> RunRecord:
    """Runs a pipeline and publishes its target. The record says if it was paused or stopped instead."""
    options = options or RunOptions()
    runs = Runs(pipeline_folder(Path(folder)))
    with pipeline_lock(runs):
        pipeline = PipelineDefinition(folder, options.parameters, options.scenarios, options.studies)
        chosen = chosen_steps(pipeline, options.steps, options.from_step)
        options, bindings = with_sample_target(pipeline, options)
        update_ignore_rules(pipeline.folder, pipeline.files())
        discard_plan(pipeline.folder)
        last = _unfinished(runs)
        if last and _continues_last_run(last, pipeline, bindings, options, chosen):
            options = replace(options, from_step=None)
            return BoundPipeline(pipeline, bindings, options, RunControl(runs, last, watch), again=chosen or ()).run()
        refuse_if_paused(last)
        control = RunControl(runs, runs.new(pipeline.file.name), watch)
        return BoundPipeline(pipeline, bindings, options, control, supersedes=last).run()


def resume_pipeline(
    folder: str | PathLike[str] = ".", options: RunOptions | None = None, watch: Watcher | None = None
) -> RunRecord:
    """Continues the last run, if it was paused, failed or was killed. `options` add to those that it began with."""
    runs = Runs(pipeline_folder(Path(folder)))
    with pipeline_lock(runs):
        if (last := _unfinished(runs)) is None:
            raise PipelineError(
                Problem("there is no unfinished run to resume", advice="Start one with `suture pipeline run`.")
            )
        merged = resumed_options(options or RunOptions(), runs.work_folder(last))
        pipeline = PipelineDefinition(folder, merged.parameters, merged.scenarios, merged.studies)
        bindings = Bindings(pipeline.folder, merged.bindings, merged.spark, pipeline.file.engine)
        return BoundPipeline(pipeline, bindings, merged, RunControl(runs, last, watch)).run()


def _unfinished(runs: Runs) -> RunRecord | None:
    """Returns the last run if it did not finish. The caller has the lock, so a "running" run must have died."""
    last = runs.latest()
    return last if last and last.status in ("running", *RESUMABLE) else None


def _continues_last_run(
    last: RunRecord, pipeline: PipelineDefinition, bindings: Bindings, options: RunOptions, chosen: set[str] | None
) -> bool:
    """Whether `--from` can continue the unfinished run, because that run did all the earlier steps."""
    done = {step.name for step in last.steps if step.status == "done"}
    others = {planned.name for planned in pipeline.steps} - (chosen or set())
    is_rest = options.from_step and not options.steps and last.bindings == bindings.labels
    return bool(is_rest and others and others <= done)
