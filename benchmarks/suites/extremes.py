"""Sources of an unusual shape, run and scanned beside plain DuckDB: very many small tables, and very long texts."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import duckdb

from benchmarks.harness import SUTURE, Arguments, Bench, Contender, expect
from benchmarks.report import Table, comparison

PARTS = ("tables", "notes")
_PEER = (sys.executable, Path(__file__).parents[1] / "peers" / "plain_tables.py")
_LIMITED = ("--memory-limit", "512MB")
_SMALL_ROWS, _NOTE_BYTES = 50, 4_000
_SMALL_TABLE = """
    SELECT range + 1 AS row_id, range % 20 + 1 AS patient_id, DATE '2020-01-01' + (hash(range, {0}) % 900)::INT AS seen,
        ['north', 'south', 'east'][1 + (hash(range, {0}, 1) % 3)::INT] AS ward, hash(range, {0}, 2) % 900 / 10 AS weight
    FROM range({1})"""
_NOTES = """
    SELECT range + 1 AS row_id, range % 5000 + 1 AS patient_id, DATE '2020-01-01' + (range % 900)::INT AS seen,
        array_to_string([md5((range * 100 + n)::TEXT) || ' seen, ' FOR n IN range({1} // 40)], ' ') AS note
    FROM range({0})"""


def run(bench: Bench) -> Iterator[Table]:
    if bench.wants("tables"):
        tables = 3 if bench.quick else 500
        source = bench.cached(f"tables-{tables}", lambda new: write_small_tables(new, tables))
        yield from _races(bench, f"{tables} tables of {_SMALL_ROWS} rows", source, _SMALL_ROWS, [()])
    if bench.wants("notes"):
        notes = 100 if bench.quick else 200_000
        source = bench.cached(f"notes-{notes}", lambda new: write_notes(new, notes))
        yield from _races(bench, f"{notes:,} notes of 4 kB", source, notes, [(), _LIMITED])


def write_small_tables(folder: Path, tables: int) -> None:
    for number in range(tables):
        duckdb.sql(_SMALL_TABLE.format(number, _SMALL_ROWS)).write_csv(str(folder / f"form_{number}.csv"))


def write_notes(folder: Path, notes: int) -> None:
    duckdb.sql(_NOTES.format(notes, _NOTE_BYTES)).write_csv(str(folder / "notes.csv"))


def write_pipeline(folder: Path, source: Path) -> None:
    """Writes a pipeline that has a load step for each of the source's files."""
    names = sorted(file.stem for file in source.glob("*.csv"))
    steps = [{"name": name, "load": {"from": f"source.{name}", "into": f"target.{name}"}} for name in names]
    sources = {name: {"columns": {"row_id": "integer", "seen": "date"}} for name in names}
    pipeline = {"format": 1, "name": "extremes", "sources": sources, "steps": steps}
    (folder / "pipeline.yaml").write_text(json.dumps(pipeline, indent=1))


def _races(bench: Bench, what: str, source: Path, rows: int, variants: Sequence[Sequence[str]]) -> Iterator[Table]:
    wanted = {file.stem: rows for file in source.glob("*.csv")}

    def load(flags: Sequence[str], output: Path) -> Arguments:
        write_pipeline(output, source)
        places = ("--pipeline", output, "--source", source, "--target", output / "out.duckdb")
        return (*SUTURE, "pipeline", "run", *places, *flags)

    def check_load(output: Path) -> None:
        with duckdb.connect(output / "out.duckdb", read_only=True) as target:
            found = {name: target.sql(f"SELECT count(DISTINCT row_id) FROM {name}").fetchall()[0][0] for name in wanted}
        expect("the tables' rows", found, wanted)

    def scan(flags: Sequence[str], output: Path) -> Arguments:
        return (*SUTURE, "scan", source, "--output", output / "profile.json", *flags)

    def check_scan(output: Path) -> None:
        tables = json.loads((output / "profile.json").read_text())["tables"]
        expect("the profiles' rows", {table["name"]: table["rows"] for table in tables}, wanted)

    def race(job: str, command: Callable[..., Arguments], check: Callable[[Path], None]) -> Table:
        peer = Contender("Plain DuckDB", lambda output: (*_PEER, job, source, output), check)
        ours = (Contender(" ".join(["Suture", *flags]), partial(command, flags), check) for flags in variants)
        return comparison(f"{what}: {job}", *bench.race(peer, *ours))

    yield race("load", load, check_load)
    yield race("scan", scan, check_scan)
