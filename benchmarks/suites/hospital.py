"""The demo's whole pipeline on a large hospital, beside SQL written for it alone, and then within a memory limit."""

import sys
from collections.abc import Iterator
from pathlib import Path

import duckdb

from benchmarks.harness import Bench, Contender, expect
from benchmarks.hospital import delivery, new_site, run_command
from benchmarks.peers import handwritten_hospital
from benchmarks.report import Table, comparison

PARTS = ("first", "limited")
_TABLES = (
    *("person", "visit_occurrence", "condition_occurrence", "observation", "drug_exposure", "measurement"),
    *("observation_period", "condition_era", "drug_era"),
)


def run(bench: Bench) -> Iterator[Table]:
    persons = 300 if bench.quick else 500_000
    if bench.wants("first"):
        yield _beside_handwritten(bench, persons)
    if bench.wants("limited"):
        sizes = (_within_limit(bench, each) for each in (persons, persons * 10))
        yield comparison("With --memory-limit 2GB", *bench.race(*sizes))


def _row_counts(output: Path) -> dict[str, int]:
    with duckdb.connect(output / "site" / "omop.duckdb", read_only=True) as connection:
        return {name: connection.execute(f"SELECT count(*) FROM {name}").fetchall()[0][0] for name in _TABLES}


def _beside_handwritten(bench: Bench, persons: int) -> Table:
    source, counts = delivery(bench, persons), []

    def by_hand(output: Path) -> list[str | Path]:
        site = new_site(output / "site")
        return [sys.executable, handwritten_hospital.__file__, source, site / "vocabulary", site / "omop.duckdb"]

    def verify(output: Path) -> None:
        counts.append(_row_counts(output))
        expect("the rows of each table", counts[-1], counts[0] | {"person": persons})

    ours = Contender("Suture", lambda output: run_command(new_site(output / "site"), source), verify)
    return comparison(f"{persons:,} persons", *bench.race(Contender("Hand-written SQL", by_hand, verify), ours))


def _within_limit(bench: Bench, persons: int) -> Contender:
    source = delivery(bench, persons)

    def lines(name: str) -> int:
        with (source / f"{name}.csv").open("rb") as file:
            return sum(block.count(b"\n") for block in iter(lambda: file.read(2**24), b"")) - 1

    def verify(output: Path) -> None:
        counts = _row_counts(output)
        wanted = {"person": persons, "visit_occurrence": lines("admissions"), "drug_exposure": lines("prescriptions")}
        expect("the rows of each table", counts, counts | wanted | {"measurement": 2 * lines("vitals") + lines("labs")})

    def command(output: Path) -> list[str | Path]:
        return run_command(new_site(output / "site"), source, "--memory-limit", "2GB")

    return Contender(f"{persons:,} persons", command, verify, warm_up=False)
