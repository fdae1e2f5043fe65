"""Carries out a `Call` where the engine's workers are, so that its tables go nowhere else."""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from threading import Event, Thread

from suture.engines.base import Engine
from suture.engines.workers import HERE
from suture.plan import Call, Called, Calling

_TICK_SECONDS = 0.1


def carry_out_call(call: Call, engine: Engine, folder: Path, is_ending: Event) -> object:
    """Gives the function's result, once its work tables stand."""
    folder.mkdir(parents=True, exist_ok=True)
    show: Callable[[str], object] | None = sys.stderr.write if sys.stderr.isatty() else None
    with ExitStack() as closing:
        rows = {name: closing.enter_context(engine.offering(query)) for name, query in call.reads.items()}
        # Another process is ended by the engine's `interrupt`, and has no terminal.
        check = partial(_check, is_ending if engine.workers is HERE else None)
        if show and engine.workers is not HERE:
            show = closing.enter_context(_shown_here(folder.absolute() / f"{call.name}.txt"))
        called = engine.workers.call(partial(_attempt, call.function, Calling(folder.absolute(), rows, check, show)))
    for table, file in called.files.items():
        engine.adopt(table, file)
    return called.result


def _attempt(function: Callable[[Calling], Called], calling: Calling) -> Called:
    """A worker that is lost may have left files behind."""
    return function(calling._replace(folder=Path(mkdtemp(dir=calling.folder))))


def _check(is_ending: Event | None) -> None:
    if is_ending and is_ending.is_set():
        raise CancelledError


@contextmanager
def _shown_here(file: Path) -> Iterator[Callable[[str], None]]:
    """Gives a function by which another process writes on this one's terminal."""
    file.touch(0o600)
    is_over = Event()

    def follow() -> None:
        with file.open(encoding="utf-8", errors="replace") as text:
            while not is_over.wait(_TICK_SECONDS):
                sys.stderr.write(text.read())
            sys.stderr.write(text.read())

    (follower := Thread(target=follow, daemon=True)).start()
    try:
        yield partial(_append, file)
    finally:
        is_over.set()
        follower.join()


def _append(file: Path, text: str) -> None:
    with file.open("a", encoding="utf-8") as lines:
        lines.write(text)
