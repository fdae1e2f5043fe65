"""How long each page of the workbench takes in Chromium, from asking for it until nothing on it is loading."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median
from time import perf_counter

import suture
from benchmarks import omop_target
from benchmarks.browser import chromium, visit, workbench
from benchmarks.harness import Bench, expect
from benchmarks.report import Table
from suture.api.running import run_pipeline
from suture.core.cdm import load_cdm
from suture.quality.reconcile.running import ReconcileOptions
from suture.steps.check.integrity import integrity_checks

# Each with words that only its figures bring.
_PAGES = {
    "Overview": ("", "measurement"),
    "Pipeline": ("pipeline", "source.measurement"),
    "Scripts": ("scripts", "INSERT INTO"),
    "Schemas": ("schemas", "year_of_birth"),
    "Concepts": ("concepts", "Local test"),
    "Quality: ledger": ("quality", "rows loaded"),
    "Quality: statistics": ("quality?tab=Statistics", "Patients"),
    "Quality: checks": ("quality?tab=Checks", "checks that apply"),
    "Lineage": ("lineage", "target.measurement"),
    "Results": ("results", "year_of_birth"),
}
_PIPELINE = """format: 1
name: copy
cdm: "5.4"
data: [codes.csv]
reconcile: {source: {preset: omop}}
steps:
  - {name: copy, sql: copy.sql}
  - {name: codes, load: {from: source.codes, into: target.codes}}
"""


def run(bench: Bench) -> Iterator[Table]:
    persons, codes = (100, 50) if bench.quick else (100_000, 50_000)
    folder = bench.cached(f"workbench-{persons}", lambda new: _prepare(new, persons, codes))
    if not suture.last_checks(folder):
        suture.check_target(folder)
    if not suture.last_reconciliation(folder):
        suture.reconcile(folder, ReconcileOptions(only=["statistics"]))
    rows = []
    with workbench(folder) as address, chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 800}, base_url=address.partition("?")[0])
        visit(page, address)
        for name, (path, words) in _PAGES.items():
            first, *times = (_time(page, f"/{path}", words) for _ in range(1 + (1 if bench.quick else bench.repeats)))
            spread = f"{min(times):.2f}-{max(times):.2f} ({len(times)})"
            rows.append((name, f"{first:.2f} s", f"{median(times):.2f} s", spread))
    total = sum(int(persons * share) for share in omop_target.ROWS_A_PERSON.values())
    yield Table(f"{total:,} rows, {codes:,} codes", ("Page", "First visit", "Median", "Range (runs)"), rows)


def _time(page, address: str, words: str) -> float:
    start = perf_counter()
    visit(page, address)
    page.wait_for_function("words => document.querySelector('.page').textContent.includes(words)", arg=words)
    seconds = perf_counter() - start
    expect(f"the errors on {address}", page.get_by_role("alert").all_inner_texts(), [])
    return seconds


def _prepare(folder: Path, persons: int, codes: int) -> None:
    omop_target.write(folder, persons, 40_000)
    copies = (f"INSERT INTO target.{table} SELECT * FROM source.{table};\n" for table in omop_target.ROWS_A_PERSON)
    listed = (f"C{n},Local test {n},{n % 997}\n" for n in range(codes))
    checks = (check for check in integrity_checks(load_cdm("5.4")) if check.table in omop_target.ROWS_A_PERSON)
    accepted = (f"  {check.id}: Planted\n" for check in checks if check.type != "cdmField")
    (folder / "pipeline.yaml").write_text(_PIPELINE + "accept:\n" + "".join(accepted))
    (folder / "suture.local.yaml").write_text("source: omop.duckdb\nvocab: vocab.duckdb\ntarget: target.duckdb\n")
    (folder / "copy.sql").write_text("".join(copies))
    (folder / "codes.csv").write_text("source_code,source_name,frequency\n" + "".join(listed))
    run_pipeline(folder)
    suture.add_codes(suture.MappingProject(folder), folder / "codes.csv", vocabulary="Lab")
