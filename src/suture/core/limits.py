"""The sizes past which input is refused, and the memory and cores that the current call may use.

docs/reference/files.md states each size. Code that needs much memory asks `resources`, so no limit is passed down.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import NamedTuple, ParamSpec, TypeVar

from suture.core.errors import Problem, SutureError

MEBIBYTE = 1 << 20

RULES_BYTES = 128 * MEBIBYTE
RULES_NESTING = 32
ROW_BYTES = 16 * MEBIBYTE
COLUMNS = 20_000
TITLE_ROWS = 100
PIPELINE_BYTES = 4 * MEBIBYTE
PIPELINE_NODES = 200_000
SCRIPT_BYTES = 16 * MEBIBYTE
SQL_NESTING = 100
FOLDER_DEPTH = 8
SUBFOLDERS = 1_000
SHARED_FILES = 10_000
SHARED_BYTES = 1024 * MEBIBYTE

# Tables compress about tenfold. A large file that unpacks to far more than that is an archive bomb.
UNPACKED_FREELY = 64 * MEBIBYTE
UNPACKED_RATIO = 250
# A workbook is read into memory whole, as a rectangle of cells.
WORKBOOK_BYTES = 2048 * MEBIBYTE
WORKBOOK_CELLS = 100_000_000
# So is a JSON document, such as an array or a Bundle.
JSON_BYTES = 2048 * MEBIBYTE
# Every vocabulary of ATHENA together unpacks to about a tenth of this.
VOCABULARY_BYTES = 64 * 1024 * MEBIBYTE
# Not a limit on input: rows are read in batches of about this size, however wide they are.
BATCH_BYTES = 16 * MEBIBYTE


def is_bomb(packed: int, unpacked: int) -> bool:
    return unpacked > max(UNPACKED_FREELY, packed * UNPACKED_RATIO)


MEMORY_VARIABLE = "SUTURE_MEMORY_LIMIT"
_SMALLEST_MEMORY = 256 * 10**6
_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) *([kmgt])(i?)b?", re.IGNORECASE)
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Resources(NamedTuple):
    memory: int | None = None
    """In bytes, for the whole process."""
    threads: int | None = None


_GIVEN: ContextVar[Resources] = ContextVar("resources", default=Resources())  # noqa: B039 - it is immutable


def resources() -> Resources:
    """Returns the limits of the current call. A new thread has them only if it runs in a copy of this context."""
    given, by_default = _GIVEN.get(), os.environ.get(MEMORY_VARIABLE)
    return given._replace(memory=_memory_bytes(by_default)) if by_default and not given.memory else given


def memory_for_children() -> dict[str, str]:
    """Returns the environment variable that passes the current memory limit on to another process of Suture."""
    return {MEMORY_VARIABLE: f"{memory // 1000}kB"} if (memory := resources().memory) else {}


@contextmanager
def resource_limits(memory_limit: str | None = None, threads: int | None = None) -> Iterator[None]:
    """Keeps Suture's work in the block to this much memory, such as "4GB". A smaller limit around it still holds."""
    asked = (_memory_bytes(memory_limit) if memory_limit else None, threads)
    smaller = (min(filter(None, pair), default=None) for pair in zip(_GIVEN.get(), asked, strict=True))
    token = _GIVEN.set(Resources(*smaller))
    try:
        yield
    finally:
        _GIVEN.reset(token)


def within_limits(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Keeps a function to the `memory_limit` and `threads` of the argument that has them, such as its options."""

    @wraps(function)
    def call(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
        given = next((each for each in (*arguments, *named.values()) if hasattr(each, "memory_limit")), None)
        with resource_limits(getattr(given, "memory_limit", None), getattr(given, "threads", None)):
            return function(*arguments, **named)

    return call


def _memory_bytes(size: str) -> int:
    match = _SIZE.fullmatch(size.strip())
    amount = int(float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2].lower()) + 1)) if match else 0
    if amount < _SMALLEST_MEMORY:
        raise SutureError(Problem(f"'{size}' is not a usable memory limit", advice="Give 256MB or more, as in 4GB."))
    return amount
