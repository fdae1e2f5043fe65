"""Runs, with OpenLineage events if the site has asked for them."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path

from suture.pipeline import runner
from suture.pipeline.bindings import Bindings
from suture.pipeline.folder import pipeline_folder
from suture.pipeline.options import RunOptions
from suture.pipeline.record import RunRecord
from suture.pipeline.runner import Watcher

Running = Callable[[str | PathLike[str], RunOptions | None, Watcher | None], RunRecord]


def run_pipeline(
    folder: str | PathLike[str] = ".", options: RunOptions | None = None, watch: Watcher | None = None
) -> RunRecord:
    """Runs a pipeline and publishes its target. The record says if it was paused or stopped instead."""
    return _announced(runner.run_pipeline, folder, options, watch)


def resume_pipeline(
    folder: str | PathLike[str] = ".", options: RunOptions | None = None, watch: Watcher | None = None
) -> RunRecord:
    """Goes on with the last run, which was paused, failed or was killed. `options` add to those that it began with."""
    return _announced(runner.resume_pipeline, folder, options, watch)


def _announced(
    run: Running, folder: str | PathLike[str], options: RunOptions | None, watch: Watcher | None
) -> RunRecord:
    own = pipeline_folder(Path(folder))
    if (place := Bindings(own, {}).openlineage) is None:
        return run(folder, options, watch)
    from suture.lineage.events import Events

    events = Events(place, own, options or RunOptions(), watch)
    try:
        return run(folder, options, events.watch)
    finally:
        events.end()
