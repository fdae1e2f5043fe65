"""`suture etl`: loads each job's deliveries in order, once or whenever new ones arrive."""

import logging
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from os import PathLike
from pathlib import Path
from threading import Event
from time import monotonic

from suture.carrot.batches import BatchLoader, BatchOutcome, Delivery, deliveries, fingerprint, is_partial
from suture.carrot.etl_config import Job, read_config
from suture.carrot.logs import log_path, logging_to
from suture.core.errors import Problem, SutureError
from suture.core.files import PRIVATE, exclusive
from suture.core.limits import memory_for_children

logger = logging.getLogger("suture")
PID_FILE = Path("etl.pid")
_RETRY_SECONDS = 300
_LEVELS = {"failed": logging.ERROR, "waiting": logging.WARNING}


def check_etl(config: str | PathLike[str]) -> None:
    """Raises an error if anything is wrong with the configuration file, its options or its rules."""
    for job in read_config(Path(config))[0].transform.data:
        BatchLoader(job)


def run_etl(
    config: str | PathLike[str], report: Callable[[BatchOutcome], None] | None = None, stop: Event | None = None
) -> list[BatchOutcome]:
    """Loads the batches, and gives each one's last outcome. With `listen_for_changes`, it runs until `stop` is set."""
    check_etl(config)
    etl, stop = _Etl(Path(config), report or (lambda _: None)), stop or Event()
    if not etl.settings.listen_for_changes:
        etl.poll(stop)
        if stop.is_set():
            raise SutureError(Problem("it was stopped, so some batches may not be loaded", advice="Run it again."))
    with suppress(KeyboardInterrupt):
        while etl.settings.listen_for_changes and not stop.is_set():
            etl.poll(stop)
            stop.wait(etl.settings.poll_seconds)
    return list(etl.outcomes.values())


def start_etl(config: str | PathLike[str], log_file: str | PathLike[str] = "carrot.log") -> int:
    """Starts `suture etl` detached from this terminal, and writes its process id to etl.pid, as Carrot does."""
    import psutil

    check_etl(config)
    with suppress(OSError, ValueError, psutil.Error):
        if "etl" in (earlier := psutil.Process(int(PID_FILE.read_text()))).cmdline():
            advice = f"End process {earlier.pid} first."
            raise SutureError(Problem("`suture etl` is running here already", str(PID_FILE), advice=advice))
    command = [sys.executable, "-P", "-m", "suture", "etl", f"--config={config}", f"--log-file={log_file}"]
    Path(log_file).parent.mkdir(parents=True, exist_ok=True)
    Path(log_file).touch()
    nothing, detached = subprocess.DEVNULL, getattr(subprocess, "DETACHED_PROCESS", 0)
    process = psutil.Popen(
        command,
        env=os.environ | memory_for_children(),
        stdin=nothing,
        stdout=nothing,
        stderr=nothing,
        start_new_session=True,
        creationflags=detached,
    )
    PID_FILE.write_text(f"{process.pid}\n")
    return process.pid


class _Etl:
    def __init__(self, config: Path, report: Callable[[BatchOutcome], None]) -> None:
        checked, self._in_batches = read_config(config)
        self.settings, self._jobs, self._report = checked.settings, checked.transform.data, report
        self.outcomes: dict[tuple[int, Delivery], BatchOutcome] = {}
        self._seen: dict[Path, tuple[object, float]] = {}
        self._to_clean = {job.folder for job in self._jobs if self.settings.clean}
        self._tried: dict[tuple[int, Delivery], tuple[object, float]] = {}

    def poll(self, stop: Event) -> None:
        """Tries each batch once. One that waits or fails blocks its output's later ones, which may need its persons."""
        blocked_by: dict[Path, str] = {}
        for number, job in enumerate(self._jobs):
            for delivery, outcome in self._outcomes(number, job, blocked_by):
                if outcome.status in ("waiting", "failed"):
                    blocked_by.setdefault(job.folder, delivery.name)
                if outcome != self.outcomes.get((number, delivery)):
                    self.outcomes[number, delivery] = outcome
                    message = " ".join([f"{outcome.batch}: {outcome.status}.", *outcome.notes])
                    logger.log(_LEVELS.get(outcome.status, logging.INFO), "%s", message)
                    self._report(outcome)
                if stop.is_set():
                    return

    def _outcomes(self, number: int, job: Job, blocked_by: dict[Path, str]) -> Iterator[tuple[Delivery, BatchOutcome]]:
        whole = Delivery(Path(job.input.input) if job.input else None)
        try:
            found = deliveries(job, self._in_batches)
        except (SutureError, OSError) as error:
            yield whole, _failure(whole, job, error)
            return
        for key in [key for key in self.outcomes if key[0] == number and key[1] not in found]:
            del self.outcomes[key]
        for delivery in found:
            reason = self._reason_to_wait(delivery.path)
            if not reason and job.folder in blocked_by:
                reason = f"It comes after {blocked_by[job.folder]}."
            key, state = (number, delivery), fingerprint(delivery.path, Path(job.rules))
            seen, when = self._tried.get(key, (None, 0))
            last = self.outcomes.get(key) if state == seen else None
            if last and last.status != "waiting" and (last.status != "failed" or monotonic() - when < _RETRY_SECONDS):
                yield delivery, last
            elif reason:
                yield delivery, BatchOutcome(delivery.name, str(job.folder), "waiting", [reason])
            else:
                self._tried[key] = state, monotonic()
                yield delivery, self._load(job, delivery)

    def _reason_to_wait(self, path: Path | None) -> str | None:
        """Says why a delivery may still be being written, or gives None if it is whole."""
        settings = self.settings
        if path is None:
            return None
        if (now := fingerprint(path)) != self._seen.get(path, (None,))[0]:
            self._seen[path] = now, monotonic()
        if path.is_dir() and any(map(is_partial, os.listdir(path))):
            return "A file in it is still being copied."
        if settings.ready_file and path.is_dir():
            return None if (path / settings.ready_file).exists() else f"It has no {settings.ready_file} yet."
        if settings.listen_for_changes and monotonic() - self._seen[path][1] < settings.settle_seconds:
            return f"It must first stay unchanged for {settings.settle_seconds:g} s."
        return None

    def _load(self, job: Job, delivery: Delivery) -> BatchOutcome:
        def peers() -> list[tuple[Job, list[Delivery]]]:
            return [(other, deliveries(other, self._in_batches)) for other in self._jobs if other.folder == job.folder]

        busy = Problem("another `suture etl` is loading a batch here", str(job.folder), advice="Wait for it.")
        try:
            (job.folder / PRIVATE).mkdir(parents=True, exist_ok=True)
            with exclusive(job.folder / PRIVATE / "etl.lock", busy), logging_to(log_path(job.log_file, job.folder)):
                outcome = BatchLoader(job).load(delivery, peers, clean=job.folder in self._to_clean)
        except (SutureError, OSError) as error:
            return _failure(delivery, job, error)
        if outcome.status == "loaded":
            self._to_clean.discard(job.folder)
        return outcome


def _failure(delivery: Delivery, job: Job, error: SutureError | OSError) -> BatchOutcome:
    message = f"{error.filename or 'A file'}: {error.strerror}." if isinstance(error, OSError) else str(error)
    return BatchOutcome(delivery.name, str(job.folder), "failed", message.split("\n"))
