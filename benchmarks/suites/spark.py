"""The rules workload and the checks on Spark on this machine, beside the default engine."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import workload
from benchmarks.harness import Bench, expect
from benchmarks.report import Table, comparison
from benchmarks.suites.checks import checking, large_target
from benchmarks.suites.rules import _digest, _suture, check_counts

PARTS = ("spark-small", "spark-large", "spark-checks")


def run(bench: Bench) -> Iterator[Table]:
    for part, persons in zip(PARTS, (20,) if bench.quick else (20_000, 200_000), strict=False):
        if bench.wants(part):
            yield _race(bench, persons)
    if bench.wants("spark-checks") and not bench.quick:
        (folder, title), figures = large_target(bench), []
        spark = replace(checking(folder, figures, "--spark", "local[*]"), warm_up=False)
        yield comparison(f"All checks of {title}", *bench.race(checking(folder, figures), spark))


def _race(bench: Bench, persons: int) -> Table:
    folder, digests = workload.cached(bench, persons), []

    def verify(output: Path) -> None:
        check_counts(folder, output)
        digests.append({file.name: _digest(file) for file in output.glob("*.tsv")})
        expect("the digests of Spark's files", digests[-1], digests[0])

    # Each run starts a JVM of its own, which an earlier run cannot warm.
    spark = replace(_suture(folder, "--spark", "local[*]"), verify=verify, warm_up=False)
    return comparison(f"{persons:,} persons", *bench.race(replace(_suture(folder), verify=verify), spark))
