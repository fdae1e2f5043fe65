"""Streams of Arrow batches: working on several at once, and regrouping their rows."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from threading import RLock
from typing import TypeVar
from weakref import WeakKeyDictionary

import pyarrow as pa

from suture import limits

_Given = TypeVar("_Given")
_Made = TypeVar("_Made")
# More would only wait for the one thread that reads the file.
_MOST_THREADS = 4
_MOST_BYTES = 16 * limits.MEBIBYTE


class _ArrowThreads:
    """Arrow has one number of threads for the whole process, while engines open and close in any order."""

    def __init__(self) -> None:
        self._limits, self._lock, self._unlimited = WeakKeyDictionary[object, int](), RLock(), 0

    def limit(self, owner: object, threads: int | None) -> None:
        """The lowest of all owners' limits holds. None lifts this owner's."""
        with self._lock:
            unlimited = self._unlimited or pa.cpu_count()
            if threads:
                self._limits[owner] = threads
            else:
                self._limits.pop(owner, None)
            pa.set_cpu_count(min([unlimited, *self._limits.values()]))
            self._unlimited = unlimited if self._limits else 0


ARROW_THREADS = _ArrowThreads()


def in_parallel(work: Callable[[_Given], _Made], items: Iterable[_Given]) -> Iterator[_Made]:
    """As `map`, with the next few items worked on meanwhile. Results and errors come in their turn."""
    threads = min(pa.cpu_count(), _MOST_THREADS)
    if threads == 1:
        yield from map(work, items)
        return
    pending: deque[Future[_Made]] = deque()

    def submitted() -> Iterator[Future[_Made]]:
        try:
            yield from (pool.submit(work, item) for item in items)
        except Exception as error:
            (failed := Future[_Made]()).set_exception(error)
            yield failed

    pool = ThreadPoolExecutor(threads)
    try:
        for future in submitted():
            pending.append(future)
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # An abandoned reader may be collected in one of these very threads, which cannot wait for itself.
        pool.shutdown(wait=False, cancel_futures=True)


def regrouped(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """The same rows in batches of this many, or of fewer where they are very wide."""
    held: list[pa.RecordBatch] = []
    room, size = rows, 0
    for batch in batches:
        while len(batch):
            held.append(part := batch.slice(0, room))
            batch, room, size = batch.slice(len(part)), room - len(part), size + part.nbytes
            if not room or size > _MOST_BYTES:
                yield part if len(held) == 1 else pa.concat_batches(held)
                held, room, size = [], rows, 0
    if held:
        yield pa.concat_batches(held)
