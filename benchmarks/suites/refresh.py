"""The demo's pipeline on a large hospital: the first month's delivery, and then the second's into the same target."""

import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import duckdb

from benchmarks.harness import SUTURE, Bench, BenchmarkError, Contender, call, expect
from benchmarks.hospital import delivery, new_site, run_command
from benchmarks.report import Table, comparison
from tests.servers import Postgres

PARTS = ("months", "edits", "postgres")
# Each table, with SQL for the stored bytes of a row: its header, and its values after any compression.
_TABLES = """
    SELECT tablename, '24 + ' || string_agg(format('coalesce(pg_column_size(%I), 0)', attname), ' + ')
    FROM pg_tables JOIN pg_attribute ON attrelid = format('cdm.%I', tablename)::regclass
    WHERE schemaname = 'cdm' AND attnum > 0 AND NOT attisdropped GROUP BY 1"""
_WRITTEN = """
    SELECT count(*), count(*) FILTER (WHERE is_new),
        coalesce(sum(size), 0), coalesce(sum(size) FILTER (WHERE is_new), 0)
    FROM (SELECT age(xmin) <= age('{}'::xid) AS is_new, {} AS size FROM cdm.{}) t"""


def run(bench: Bench) -> Iterator[Table]:
    if bench.wants("months"):
        yield _months(bench, 300 if bench.quick else 500_000)
    if bench.wants("edits"):
        yield _edits(bench, 300 if bench.quick else 500_000)
    if bench.wants("postgres"):
        yield from _postgres(bench, 300 if bench.quick else 50_000)


def _deliveries(bench: Bench, persons: int) -> list[Path]:
    return [delivery(bench, persons, month) for month in (1, 2)]


def _months(bench: Bench, persons: int) -> Table:
    first, second = _deliveries(bench, persons)
    with_month_1 = bench.folder / "hospital-after-month-1"
    shutil.rmtree(with_month_1, ignore_errors=True)

    def month_1(output: Path) -> list[str | Path]:
        return run_command(new_site(output / "site"), first)

    def month_2(output: Path) -> list[str | Path]:
        # A run's record names its target, so the folder must be at the same path for both months.
        if not with_month_1.exists():
            call(run_command(new_site(site), first))
            shutil.copytree(site, with_month_1)
        shutil.rmtree(site)
        shutil.copytree(with_month_1, site)
        return run_command(site, second)

    def verify_month_1(output: Path) -> None:
        ledger = json.loads(call([*SUTURE, "ledger", "--pipeline", output / "site", "--json"]))["sources"]
        expect("rows that are not loaded", sum(table["read"] - table["loaded"] for table in ledger.values()), 0)

    def verify_month_2(_: Path) -> None:
        rows = json.loads(call([*SUTURE, "pipeline", "diff", "--pipeline", site, "--json"]))["rows"]
        for table, wanted in generated_changes(first, second).items():
            expect(f"the changes of {table}", [rows[table][key] for key in ("added", "removed", "changed")], wanted)

    site = bench.folder / "hospital-site"
    shutil.rmtree(site, ignore_errors=True)
    timings = bench.race(Contender("Month 1", month_1, verify_month_1), Contender("Month 2", month_2, verify_month_2))
    return comparison(f"{persons:,} persons", *timings)


def _edits(bench: Bench, persons: int) -> Table:
    """The contenders take turns on one folder, each starting from what the one before it published."""
    source, site = delivery(bench, persons), bench.folder / "hospital-site"
    sample = min(persons // 2, 1000)

    def first_run(_: Path) -> list[str | Path]:
        shutil.rmtree(site, ignore_errors=True)
        return run_command(new_site(site), source)

    def edit(_: Path) -> list[str | Path]:
        file = site / "pipeline.yaml"
        file.write_text(file.read_text().replace("type: 32838", "type: 32825"))
        return run_command(site, source)

    def changed(table: str) -> int:
        rows = json.loads(call([*SUTURE, "pipeline", "diff", "--pipeline", site, "--json"]))["rows"]
        return int(rows[table]["changed"])

    def counted(target: str, table: str) -> int:
        with duckdb.connect(site / target, read_only=True) as connection:
            return int(connection.execute(f"SELECT count(*) FROM {table}").fetchall()[0][0])

    def contender(name: str, command: Callable[[Path], list[str | Path]], check: Callable[[], bool]) -> Contender:
        return Contender(name, command, lambda _: expect(f"{name} is right", check(), True), warm_up=False)

    timings = bench.race(
        contender("First run", first_run, lambda: counted("omop.duckdb", "person") == persons),
        contender("Nothing changed", lambda _: run_command(site, source), lambda: not changed("drug_exposure")),
        contender(
            "Prescriptions edited", edit, lambda: changed("drug_exposure") == counted("omop.duckdb", "drug_exposure")
        ),
        contender(
            f"--sample {sample}",
            lambda _: run_command(site, source, "--sample", str(sample)),
            lambda: counted(".suture/sample.duckdb", "person") == sample,
        ),
    )
    return comparison(f"The edit loop, {persons:,} persons", *timings)


def generated_changes(first: Path, second: Path) -> dict[str, list[int]]:
    """Counts, from the files alone, the rows that each table must have had added, removed and changed."""
    with duckdb.connect() as connection:

        def differences(file: str, key: str, value: str = "0") -> list[int]:
            old, new = (f"(SELECT {key} AS k, {value} AS v FROM '{month / file}.csv')" for month in (first, second))
            counts = "count_if(o.k IS NULL), count_if(n.k IS NULL), coalesce(count_if(o.v <> n.v), 0)"
            return list(
                connection.execute(f"SELECT {counts} FROM {old} o FULL JOIN {new} n ON o.k = n.k").fetchall()[0]
            )

        vitals, labs = (
            differences("vitals", "patient_id || measured"),
            differences("labs", "admission_id || test", "result"),
        )
        return {
            "person": differences("patients", "patient_id"),
            "visit_occurrence": differences("admissions", "admission_id"),
            "drug_exposure": differences("prescriptions", "patient_id || issued"),
            "measurement": [2 * vital + lab for vital, lab in zip(vitals, labs, strict=True)],
        }


def _postgres(bench: Bench, persons: int) -> Iterator[Table]:
    if not Postgres.find():
        raise BenchmarkError(f"this part needs {Postgres.package}")
    first, second = _deliveries(bench, persons)
    shutil.rmtree(site := bench.folder / "hospital-site", ignore_errors=True)
    with Postgres(settings=()) as server:
        database = server.new_database()

        def logged(folder: Path, source: Path) -> int:
            """Runs a month, and returns the bytes that the server wrote to its write-ahead log."""
            database.run("CHECKPOINT")
            start = database.run("SELECT pg_current_wal_insert_lsn()::text")[0][0]
            call(run_command(folder, source, "--target", database.url("cdm")))
            return int(database.run(f"SELECT pg_current_wal_insert_lsn() - '{start}'")[0][0])

        logs = [logged(new_site(site), first)]
        database.run("VACUUM")
        between = database.run("SELECT pg_current_xact_id()::xid::text")[0][0]
        logs.append(logged(site, second))
        counts = {name: database.run(_WRITTEN.format(between, size, name))[0] for name, size in database.run(_TABLES)}
    rows = []
    for label, kinds in (("The pipeline's", [False]), ("Suture's own", [True]), ("All", [False, True])):
        chosen = [each for name, each in counts.items() if name.startswith("suture_") in kinds]
        total, written, size, written_size = map(sum, zip(*chosen, strict=True))
        rows.append((label, *_share(written, total, "{:,}"), *_share(written_size / 1e6, size / 1e6, "{:,.1f}")))
    headers = ("Tables", "Rows", "Written", "Share", "MB", "MB written", "Share")
    yield Table(f"Month 2 into PostgreSQL, {persons:,} persons", headers, rows)
    row = _share(logs[1] / 1e6, logs[0] / 1e6, "{:,.1f}")
    yield Table("PostgreSQL's write-ahead log", ("Month 1, MB", "Month 2, MB", "Share"), [row])


def _share(part: float, whole: float, style: str) -> tuple[str, str, str]:
    return style.format(whole), style.format(part), f"{part / whole:.1%}"
