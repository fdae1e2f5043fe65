"""Starts a run or a validation, adding what the runner does not know of: today's mappings, lineage and OpenLineage."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from suture.core.errors import PipelineError, SutureError
from suture.core.limits import within_limits
from suture.pipeline import starting
from suture.pipeline.bindings import Bindings
from suture.pipeline.control import pipeline_lock
from suture.pipeline.folder import pipeline_folder
from suture.pipeline.options import RunOptions, resumed_options
from suture.pipeline.record import RunRecord, Runs
from suture.pipeline.runner import Watcher
from suture.pipeline.starting import RunFunction

if TYPE_CHECKING:
    from suture.lineage.plans import RunPlan
    from suture.pipeline.validation import Validation
    from suture.sharing.job import JobOutcome


def run_pipeline(
    folder: str | PathLike[str] = ".", options: RunOptions | None = None, watch: Watcher | None = None
) -> RunRecord:
    """Updates the mappings script, runs the pipeline and publishes its target.

    The record says if the run was paused or stopped instead.
    """
    return _with_current_mappings(starting.run_pipeline, folder, options, watch)


def resume_pipeline(
    folder: str | PathLike[str] = ".", options: RunOptions | None = None, watch: Watcher | None = None
) -> RunRecord:
    """Updates the mappings script, and continues the last run, which was paused, failed or was killed.

    `options` are added to those that the run began with.
    """
    return _with_current_mappings(starting.resume_pipeline, folder, options, watch)


def plan_pipeline(folder: str | PathLike[str], options: RunOptions, watch: Watcher | None = None) -> "RunPlan":
    """Updates the mappings script as a run would, and finds what the run would change."""
    from suture.lineage.plans import plan_of
    from suture.pipeline.planning import plan_run

    root = pipeline_folder(Path(folder))
    notes = _refresh_mappings(root, lambda _: options)
    record = plan_run(root, options, watch)
    record.notes += notes
    return plan_of(root, record)


@within_limits
def validate_pipeline(folder: str | PathLike[str] = ".", options: RunOptions | None = None) -> "Validation":
    """Finds every problem that needs no rows to be read, and what any changed source column affects.

    It writes nothing to any binding.
    """
    from suture.lineage.diff import source_changes
    from suture.mappings.generating import SCRIPT_FILE, script_state_for_run
    from suture.pipeline.validation import validate_steps

    found = validate_steps(folder, options)
    with found.collecting():
        if not found.problems and script_state_for_run(pipeline_folder(Path(folder))) == "outdated":
            found.warnings.append(f"{SCRIPT_FILE} is outdated. The next run writes it again from today's mappings.")
    with suppress(SutureError):
        found.source_changes = source_changes(Path(folder), options or RunOptions())
    return found


def run_job(job: str | PathLike[str], *, accept_delivery: bool = False, accept_withdrawals: int = 0) -> "JobOutcome":
    """Runs a deployed job's current release. A failure is logged, reported to the job's command, and returned."""
    from suture.sharing import job as jobs

    def run(folder: str | PathLike[str], options: RunOptions | None, watch: Watcher | None) -> RunRecord:
        options = replace(options or RunOptions(), accept_delivery=accept_delivery)
        return run_pipeline(folder, replace(options, accept_withdrawals=accept_withdrawals), watch)

    return jobs.run_job(job, run)


def _with_current_mappings(
    run: RunFunction, folder: str | PathLike[str], options: RunOptions | None, watch: Watcher | None
) -> RunRecord:
    root, options = pipeline_folder(Path(folder)), options or RunOptions()
    if not (root / "mappings").is_dir():
        return _with_lineage_events(run, folder, options, watch)
    from suture.mappings.counting import recount_codes

    is_resumed = run is starting.resume_pipeline
    notes = _refresh_mappings(root, lambda runs: _options_to_resume(runs, options) if is_resumed else options)

    def add_notes(record: RunRecord) -> None:
        record.notes += [note for note in notes if note not in record.notes]
        if watch:
            watch(record)

    record = _with_lineage_events(run, folder, options, add_notes)
    if record.status == "done":
        try:
            recount_codes(root)
        except (SutureError, OSError):
            record.notes.append("The row counts in mappings/ could not be updated, so they are still the earlier ones.")
    return record


def _refresh_mappings(root: Path, options: Callable[[Runs], RunOptions]) -> list[str]:
    if not (root / "mappings").is_dir():
        return []
    from suture.mappings.generating import refresh_script

    # The script must not change under another run.
    with pipeline_lock(runs := Runs(root)):
        return refresh_script(root, options(runs))


def _options_to_resume(runs: Runs, options: RunOptions) -> RunOptions:
    """Returns the options that the last run would continue with. If it cannot be resumed, the runner says why."""
    with suppress(PipelineError):
        if last := runs.latest():
            return resumed_options(options, runs.work_folder(last))
    return options


def _with_lineage_events(
    run: RunFunction, folder: str | PathLike[str], options: RunOptions, watch: Watcher | None
) -> RunRecord:
    root = pipeline_folder(Path(folder))
    if (place := Bindings(root, {}).openlineage) is None:
        return run(folder, options, watch)
    from suture.lineage.openlineage import OpenLineageEvents

    events = OpenLineageEvents(place, root, options, watch)
    try:
        return run(folder, options, events.watch)
    finally:
        events.end()
