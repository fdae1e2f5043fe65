"""Runs a plan, with independent operations in parallel."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Executor, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from heapq import heappop, heappush
from pathlib import Path
from secrets import token_hex
from tempfile import mkdtemp
from threading import Event
from time import monotonic, perf_counter
from typing import Any

from suture.backends.engine import HERE, Engine, PlanTarget
from suture.core.errors import EngineError, OutputError, Problem
from suture.core.files import exclusive
from suture.core.plan import (
    WORK_TABLE,
    Call,
    Called,
    Calling,
    Change,
    Check,
    Decide,
    Drop,
    Fetch,
    Follow,
    Load,
    Note,
    Operation,
    Plan,
    Remove,
    Report,
    Stage,
    Statement,
    Write,
    made_by,
)
from suture.core.threads import repeating

_TICK_SECONDS = 0.1


@dataclass
class Progress:
    """How much of a plan has run. `planned` grows as each `Decide` adds operations."""

    done: int = 0
    planned: int = 0
    running: list[Operation] = field(default_factory=list)
    seconds: list[tuple[Operation, float]] = field(default_factory=list)


@dataclass
class Execution:
    engine: Engine
    target: PlanTarget
    watch: Callable[[Progress], None]
    defer_changes: bool = False
    calls: Path | None = None
    follow: Callable[[Follow], None] | None = None
    results: dict[str, Any] = field(default_factory=dict)
    deferred: list[Change] = field(default_factory=list)
    """With `defer_changes`, the plan's changes to the target, in order, for the caller to apply."""
    progress: Progress = field(default_factory=Progress)
    _is_ending: Event = field(default_factory=Event)

    def run(self, plan: Plan) -> dict[str, Any]:
        """Runs the plan and returns what it fetched and noted."""
        with ThreadPoolExecutor(self.engine.parallelism) as pool:
            self._run_in_parts(plan, pool)
        return self.results

    def _run_in_parts(self, plan: Plan, pool: Executor) -> None:
        waiting: list[Operation] = []
        for operation in plan:
            if isinstance(operation, Decide):
                self._run_together(waiting, pool)
                waiting = []
                self._run_in_parts(operation.then(self.results), pool)
            elif isinstance(operation, Follow):
                # It records rows in the target's transaction, which only one operation may use at a time.
                self._run_together(waiting, pool)
                self._run_together([operation], pool)
                waiting = []
            elif isinstance(operation, Note):
                self.results[operation.name] = operation.value
            elif self.defer_changes and isinstance(operation, Change):
                self.deferred.append(operation)
            else:
                waiting.append(operation)
        self._run_together(waiting, pool)

    def _run_together(self, plan: Plan, pool: Executor) -> None:
        needs = _needs(plan)
        followers = defaultdict(list)
        for position, earlier in enumerate(needs):
            for other in earlier:
                followers[other].append(position)
        ready = sorted(_rank(plan, position) for position, earlier in enumerate(needs) if not earlier)
        running: dict[Future[None], int] = {}
        self.progress.planned += len(plan)
        try:
            while ready or running:
                while ready and len(running) < self.engine.parallelism:
                    _, position = heappop(ready)
                    running[pool.submit(copy_context().run, self._timed, plan[position])] = position
                self.progress.running = [plan[position] for position in running.values()]
                self.watch(self.progress)
                for future in wait(running, _TICK_SECONDS, FIRST_COMPLETED).done:
                    future.result()
                    position = running.pop(future)
                    self.progress.done += 1
                    for follower in followers[position]:
                        needs[follower].remove(position)
                        if not needs[follower]:
                            heappush(ready, _rank(plan, follower))
        except BaseException:
            self._is_ending.set()
            # An operation may be between two statements, where one interrupt would miss it.
            while not all(future.done() for future in running):
                self.engine.interrupt()
                wait(running, _TICK_SECONDS)
            raise

    def _timed(self, operation: Operation) -> None:
        start = perf_counter()
        self._carry_out(operation)
        self.progress.seconds.append((operation, perf_counter() - start))

    def _carry_out(self, operation: Operation) -> None:
        match operation:
            case Load(table, columns, rows):
                self.engine.load(table, columns, rows)
            case Stage(table, query, scan):
                self.engine.stage(table, query, scan)
            case Follow():
                assert self.follow, "a user's query runs only in a pipeline"
                self.follow(operation)
            case Drop(table):
                self.engine.drop(table)
            case Fetch(name, query):
                self.results[name] = self.engine.fetch(query)
            case Check(query, explain):
                if offending := self.engine.fetch(query):
                    raise explain(offending)
            case Write():
                self.target.write(operation)
            case Statement() | Remove():
                raise TypeError("this change runs only in a pipeline's transaction")
            case Report():
                self.target.report(operation)
            case Call():
                assert self.calls, "a call needs a folder for its files"
                self.results[operation.name] = carry_out_call(operation, self.engine, self.calls, self._is_ending)


def _rank(plan: Plan, position: int) -> tuple[bool, int]:
    """Orders operations as the plan does, but puts each `Drop` first, so that memory is freed early."""
    return not isinstance(plan[position], Drop), position


def _needs(plan: Plan) -> list[set[int]]:
    """Lists, for each operation, the earlier ones that must finish first."""
    makers: dict[str, int] = {}
    users: dict[str, set[int]] = defaultdict(set)
    dropped: set[str] = set()
    needs, last_large = [], ""
    for position, operation in enumerate(plan):
        queries = operation.reads.values() if isinstance(operation, Call) else [getattr(operation, "query", "")]
        read = set(WORK_TABLE.findall(" ".join(map(str, queries))))
        # Such a plan would fail only now and then, when the drop wins the race.
        assert not read & dropped, f"the plan reads {min(read & dropped)} after dropping it"
        needs.append({makers[table] for table in read if table in makers})
        if isinstance(operation, Stage) and operation.is_large:
            needs[-1] |= users[last_large]
            last_large = operation.table
        if isinstance(operation, Drop):
            needs[-1] |= users[operation.table]
            dropped.add(operation.table)
        for table in made_by(operation):
            makers[table] = position
            read.add(table)
        for table in read:
            users[table].add(position)
    return needs


_LOOK_SECONDS = 1
_CALL_IS_RUNNING = Problem("the call is under way")


def carry_out_call(call: Call, engine: Engine, folder: Path, is_ending: Event) -> object:
    """Runs a call on the engine's workers, makes work tables of the files that it wrote, and returns its result."""
    folder.mkdir(parents=True, exist_ok=True)
    show: Callable[[str], object] | None = sys.stderr.write if sys.stderr.isatty() else None
    with ExitStack() as closing:
        rows = {name: closing.enter_context(engine.offering(query)) for name, query in call.reads.items()}
        check: Callable[[], None] = partial(_check, is_ending)
        if engine.workers is not HERE:
            # `Engine.interrupt` cannot stop a worker if this process is killed, so the worker watches a lock.
            lock = folder.absolute() / f"{token_hex(4)}.lock"
            closing.enter_context(exclusive(lock, _CALL_IS_RUNNING))
            check = _ParentWatch(lock)
            show = show and closing.enter_context(_shared_terminal(lock.with_suffix(".txt")))
        called = engine.workers.call(partial(_attempt, call.function, Calling(folder.absolute(), rows, check, show)))
    for table, file in called.files.items():
        engine.adopt(table, file)
    return called.result


def _attempt(function: Callable[[Calling], Called], calling: Calling) -> Called:
    """Runs the function in a new folder, because an attempt that failed may have left files behind."""
    return function(calling._replace(folder=Path(mkdtemp(dir=calling.folder))))


def _check(is_ending: Event) -> None:
    if is_ending.is_set():
        raise CancelledError


class _ParentWatch:
    """Raises in a worker once the process with the lock has died, which a Spark Connect server would not notice.

    Where locks do not work across machines, the worker never sees the lock taken. It then goes on until the next run,
    or `stop`, deletes the lock file.
    """

    def __init__(self, lock: Path) -> None:
        self._lock, self._was_held, self._next_look = lock, False, 0.0

    def __call__(self) -> None:
        if monotonic() >= self._next_look:
            self._next_look = monotonic() + _LOOK_SECONDS
            if not self._lock.exists() or self._is_released():
                raise EngineError("the process that began this call has ended")

    def _is_released(self) -> bool:
        try:
            with exclusive(self._lock, _CALL_IS_RUNNING):
                return self._was_held
        except OutputError:
            self._was_held = True
            return False


@contextmanager
def _shared_terminal(file: Path) -> Iterator[Callable[[str], None]]:
    """Provides a function that lets another process write on this process's terminal."""
    file.touch(0o600)
    with file.open(encoding="utf-8", errors="replace") as text:
        try:
            with repeating(lambda: sys.stderr.write(text.read()), _TICK_SECONDS):
                yield partial(_append, file)
        finally:
            sys.stderr.write(text.read())


def _append(file: Path, text: str) -> None:
    with file.open("a", encoding="utf-8") as lines:
        lines.write(text)
