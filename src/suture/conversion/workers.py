"""The workers of a rules run's engine, for what is read before that opens or sent after it closes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from suture.engines.workers import HERE, Workers


@contextmanager
def workers_in(scratch: Path, spark: str | None) -> Iterator[Workers]:
    if spark is None:
        yield HERE
        return
    from suture.engines.spark.engine import Spark

    with Spark(spark, scratch) as engine:
        yield engine.workers
