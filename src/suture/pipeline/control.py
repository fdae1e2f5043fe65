"""Saves the record of a pipeline's run, pauses or stops the run from outside it, and lists how runs went."""

import shutil
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from threading import RLock, current_thread, main_thread
from typing import TYPE_CHECKING, Literal, NoReturn

from suture.backends.registry import clear_staging
from suture.core.errors import OutdatedResultsError, OutputError, PipelineError, Problem, SutureError
from suture.core.files import exclusive
from suture.core.threads import repeating
from suture.core.urls import is_url
from suture.pipeline.folder import ignore_site_files, pipeline_folder
from suture.pipeline.lists import RunLists
from suture.pipeline.record import FINISHED_PUBLISHING, LISTS_BEHIND, RESUMABLE, RunRecord, Runs, now

if TYPE_CHECKING:
    from suture.backends.store import TargetStore

Request = Literal["pause", "stop"]

_TICK_SECONDS = 0.1
_TIMEOUT_SECONDS = 60
REQUEST_FILE = "request"


class Halted(BaseException):
    """Unwinds a run that was asked to pause or stop."""


class RunControl:
    """The `Reporter` of a pipeline's folder. It also receives `pause`, `stop` and Ctrl-C while the run is under way."""

    def __init__(self, runs: Runs, record: RunRecord, watch: Callable[[RunRecord], None] | None) -> None:
        self.runs, self.record, self.work = runs, record, runs.work_folder(record)
        self._file, self._watcher = self.work / REQUEST_FILE, watch or (lambda _: None)
        self.lists = RunLists(runs.private.parent, self.work)
        self.request: Request | None = None
        self.interrupt: Callable[[], None] = lambda: None
        self._watching = RLock()

    def _watch(self, record: RunRecord) -> None:
        """Tells the watcher, from one thread at a time."""
        with self._watching:
            self._watcher(record)

    def check(self) -> None:
        if self.request:
            raise Halted

    @contextmanager
    def listening(self) -> Iterator[None]:
        self._file.unlink(missing_ok=True)
        signals = (signal.SIGINT, signal.SIGTERM) if current_thread() is main_thread() else ()
        before = {number: signal.signal(number, self._on_signal) for number in signals}
        try:
            with repeating(self._listen, _TICK_SECONDS):
                yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_signal(self, *_: object) -> None:
        """Asks for a pause. A second Ctrl-C raises at once, to break into work that never calls `check`."""
        was_asked, self.request = self.request, self.request or "pause"
        if was_asked:
            raise Halted

    def _listen(self) -> None:
        with suppress(OSError):
            asked = self._file.read_text()
            self.request = "stop" if asked == "stop" else "pause" if asked == "pause" else self.request
        # Interrupt on every tick, because an interrupt that falls between two statements has no effect.
        if self.request:
            self.interrupt()
        self._watch(self.record)

    def show(self, doing: str | None) -> None:
        self.check()
        self.record.doing = doing
        self.runs.save(self.record)
        self._watch(self.record)

    def end(self, status: Literal["done", "stopped"] = "done") -> None:
        end_run(self.runs, self.record, status)
        self._watch(self.record)

    def end_early(self, error: BaseException) -> None:
        running = next((step for step in self.record.steps if step.status == "running"), None)
        if running:
            running.status = "interrupted" if self.request else "failed"
        if self.request == "stop":
            self.end("stopped")
        elif self.request == "pause":
            self.record.status, self.record.doing = "paused", None
            with suppress(OSError):
                self.runs.save(self.record)
            self._watch(self.record)
        else:
            self._fail(error, f"Step '{running.name}' failed" if running else "The run failed")

    def _fail(self, error: BaseException, headline: str) -> NoReturn:
        if isinstance(error, OSError):
            what, advice = error.strerror or "it cannot be written", "Check the free disk space and your permissions."
            error = OutputError(Problem(what, error.filename and str(error.filename), advice=advice))
        self.record.fail(error)
        with suppress(OSError):
            self.runs.save(self.record)
        if isinstance(error, SutureError):
            folder = self.runs.private.parent
            option = "" if folder == Path.cwd() else f" --pipeline {_quoted(folder)}"
            change = self.record.target_change
            outcome = f"{headline}. {change}" if change else f"{headline}, and the target is as it was."
            ending = f"{outcome} Fix it, then run: suture pipeline resume{option}"
            if isinstance(error, OutdatedResultsError):
                ending = f"To bring the results up to date, run: suture pipeline run {error.options}{option}"
            is_unmentioned = self.lists.has_any_rows and str(self.lists.folder) not in (error.epilogue or "")
            lists = f"This run's lists, such as its rejected rows, are in {self.lists.folder}." * is_unmentioned
            error.epilogue = "\n".join(filter(None, [error.epilogue, lists, ending]))
        raise error


def _quoted(path: Path) -> str:
    return f'"{path}"' if " " in str(path) else str(path)


def refuse_if_paused(last: RunRecord | None) -> None:
    if last and last.status == "paused":
        advice = "Continue it with `suture pipeline resume`, or end it with `suture pipeline stop`."
        raise PipelineError(Problem("another run of this pipeline is paused", advice=advice))


def pipeline_lock(runs: Runs) -> AbstractContextManager[None]:
    runs.private.mkdir(exist_ok=True)
    ignore_site_files(runs.private.parent)
    busy = Problem(
        "another run of this pipeline is under way", advice="Wait for it, or end it with `suture pipeline stop`."
    )
    return exclusive(runs.private / "lock", busy)


def finish_lists(runs: Runs, run: RunRecord, target: "TargetStore | None" = None) -> None:
    """Puts an unfinished run's lists in place, if it got as far as publishing. `target` is that run's target."""
    if not (lists := RunLists(runs.private.parent, runs.work_folder(run))).is_waiting:
        return
    from suture.pipeline.bindings import Bindings
    from suture.pipeline.state import TargetState

    target = target or Bindings(runs.private.parent, {"target": run.bindings["target"]}).target
    if TargetState.read(target.published().state, run.pipeline).run == run.id:
        lists.put_in_place()
        run.notes = [
            *(note for note in run.notes if note not in (LISTS_BEHIND, FINISHED_PUBLISHING)),
            FINISHED_PUBLISHING,
        ]
    lists.drop_journal()


def end_run(runs: Runs, run: RunRecord, status: Literal["done", "stopped"]) -> None:
    if status == "stopped":
        with suppress(SutureError, OSError):
            finish_lists(runs, run)
        run.lists = None
    run.status, run.finished, run.doing = status, now(), None
    runs.save(run)
    clear_staging(runs.work_folder(run))
    shutil.rmtree(runs.work_folder(run), ignore_errors=True)


def discard_plan(folder: Path) -> None:
    """Deletes what the last plan left, which can hold patient data. The pipeline's lock must be held."""
    files = Runs(folder, of_plans=True).files
    for work in files.glob("work/*"):
        clear_staging(work)
    shutil.rmtree(files, ignore_errors=True)


def pipeline_status(folder: str | PathLike[str] = ".", most: int | None = 10) -> list[RunRecord]:
    """The pipeline's runs, newest first."""
    runs = Runs(pipeline_folder(Path(folder)))
    return [runs.load(run_id) for run_id in runs.ids()[:most]]


def _latest_run(runs: Runs, statuses: tuple[str, ...], refusal: str) -> RunRecord:
    if (run := runs.latest()) is None or run.status not in statuses:
        raise PipelineError(Problem(refusal, advice="See `suture pipeline status`."))
    return run


def pause_pipeline(folder: str | PathLike[str] = ".") -> RunRecord:
    """Pauses the current run, so that `resume_pipeline` can continue from the interrupted step."""
    runs = Runs(pipeline_folder(Path(folder)))
    return _ask(runs, _latest_run(runs, ("running", "paused"), "no run is under way"), "pause")


def stop_pipeline(folder: str | PathLike[str] = ".") -> RunRecord:
    """Ends the unfinished run without publishing it. It cannot be resumed afterwards."""
    runs = Runs(pipeline_folder(Path(folder)))
    run = _ask(runs, _latest_run(runs, ("running", *RESUMABLE), "there is no unfinished run"), "stop")
    if run.status in RESUMABLE:
        with pipeline_lock(runs):
            _discard_staging(runs, run)
            end_run(runs, run, "stopped")
    return run


def stop_plan(folder: Path) -> RunRecord:
    """Ends the plan that is being worked out."""
    plans = Runs(folder, of_plans=True)
    return _ask(plans, _latest_run(plans, ("running",), "no plan is being worked out"), "stop")


def _discard_staging(runs: Runs, run: RunRecord) -> None:
    # Only a database server keeps staging tables. A bucket has none, and its access keys are not recorded.
    if not is_url(label := run.bindings.get("target", "")) or label.lower().startswith(("s3", "minio")):
        return
    from suture.pipeline.bindings import Bindings

    try:
        target = Bindings(runs.private.parent, {"target": label}).target
        with target.lock():
            target.discard_staging()
    except SutureError as error:
        run.notes.append(f"Any staging tables stay in the server until the next run. {error.problems[0]}")


def _detect_dead_run(runs: Runs, run: RunRecord) -> None:
    """Records that a run on another host, or in a restarted container, has died. Only its free lock shows that."""
    if run.process.get("host") != socket.gethostname():
        with suppress(OutputError), pipeline_lock(runs):
            runs.save(replace(runs.load(run.id), process={}))


def _ask(runs: Runs, run: RunRecord, request: Request) -> RunRecord:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while run.status == "running":
        _detect_dead_run(runs, run)
        if time.monotonic() > deadline:
            what = f"the run (process {run.process.get('pid')} on {run.process.get('host')}) has not answered yet"
            raise PipelineError(Problem(what, advice=f"It will {request} when it can; see `suture pipeline status`."))
        with suppress(FileNotFoundError):
            (runs.work_folder(run) / REQUEST_FILE).write_text(request)
        time.sleep(_TICK_SECONDS / 2)
        run = runs.load(run.id)
    return run
