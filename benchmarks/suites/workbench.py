"""How long each page of the workbench takes in Chromium, from asking for it until nothing on it is loading.

The part `grid` times sorting and filtering one large table, beside the same queries sent straight to DuckDB.
"""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import median
from time import perf_counter

import duckdb

import suture
from benchmarks import omop_target
from benchmarks.browser import chromium, visit, workbench
from benchmarks.harness import Bench, expect
from benchmarks.report import Table
from suture.api.running import run_pipeline
from suture.core.cdm import load_cdm
from suture.quality.reconcile.running import ReconcileOptions
from suture.steps.check.integrity import integrity_checks
from suture.web.actions.site import Site
from suture.web.actions.tables import target_rows
from suture.web.address import link_to
from suture.web.grid import PAGE_ROWS, view_text
from suture.web.rows import View

PARTS = ("pages", "grid")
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


_FIRST_CELL = ".ag-row[row-index='0'] .ag-cell span:not(:empty)"
_VIEWS = {
    "As stored": (View(), "TRUE", "rowid"),
    "Sorted by a number, filtered by a date": (
        View({"amount": "desc"}, {"day": ">=2020"}),
        "day >= '2020-01-01'",
        "amount DESC, rowid",
    ),
    "Sorted by text, filtered by part of a text": (
        View({"code": "asc"}, {"label": "test 1"}),
        "label ILIKE '%test 1%'",
        "code, rowid",
    ),
}


def run(bench: Bench) -> Iterator[Table]:
    if bench.wants("pages"):
        yield _pages(bench)
    if bench.wants("grid"):
        yield _grid(bench)


def _pages(bench: Bench) -> Table:
    persons, codes = (100, 50) if bench.quick else (100_000, 50_000)
    folder = bench.cached(f"workbench-{persons}", lambda new: _prepare(new, persons, codes))
    if not suture.last_checks(folder):
        suture.check_target(folder)
    if not suture.last_reconciliation(folder):
        suture.reconcile(folder, ReconcileOptions(only=["statistics"]))
    # Without its cached graph, the first visit to Lineage builds it, as after a run or an edit.
    (folder / ".suture" / "lineage.json").unlink(missing_ok=True)
    rows = []
    with workbench(folder) as address, chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 800}, base_url=address.partition("?")[0])
        visit(page, address)
        for name, (path, words) in _PAGES.items():
            first, *times = (_time(page, f"/{path}", words) for _ in range(1 + (1 if bench.quick else bench.repeats)))
            spread = f"{min(times):.2f}-{max(times):.2f} ({len(times)})"
            rows.append((name, f"{first:.2f} s", f"{median(times):.2f} s", spread))
    total = sum(int(persons * share) for share in omop_target.ROWS_A_PERSON.values())
    return Table(f"{total:,} rows, {codes:,} codes", ("Page", "First visit", "Median", "Range (runs)"), rows)


def _grid(bench: Bench) -> Table:
    size, columns = (2000 if bench.quick else 10_000_000), 300
    folder = bench.cached(f"workbench-grid-{size}", lambda new: _prepare_grid(new, size, columns))
    rows, repeats = [], range(1 if bench.quick else bench.repeats)
    with workbench(folder) as address, chromium() as browser:
        page = browser.new_page(viewport={"width": 1280, "height": 800}, base_url=address.partition("?")[0])
        visit(page, address)
        visit(page, "/schemas")
        for name, (view, condition, order) in _VIEWS.items():
            straight = [_time_in_duckdb(folder, condition, order) for _ in repeats]
            (_, total, first), peer = straight[0], median(seconds for seconds, *_ in straight)
            link = link_to("/schemas", side="target", target_rows=view_text(view))
            whole = [_time_grid(page, link, total, first) for _ in repeats]
            answer = median(_time_rows(folder, view, total) for _ in repeats)
            rows.append((name, f"{median(whole):.2f} s", f"{answer:.2f} s", f"{peer:.2f} s", f"{answer / peer:.1f}"))
    return Table(f"{size:,} rows of {columns} columns", ("Rows", "Whole page", "Its rows", "DuckDB", "Ratio"), rows)


def _time_grid(page, link: str, total: int, first: int) -> float:
    """Returns the seconds until the first row shows."""
    start = perf_counter()
    page.goto(link)
    # This looks at every frame, where `wait_for_selector` would come to look only twice a second.
    cell = page.wait_for_function("selector => document.querySelector(selector)?.textContent", arg=_FIRST_CELL)
    seconds = perf_counter() - start
    expect("the first row", cell.json_value(), str(first))
    expect("the total", page.locator(".grid-total").inner_text().split()[0], f"{total:,}")
    return seconds


def _time_rows(folder: Path, view: View, total: int) -> float:
    """Returns the seconds that the workbench's own code takes to open the file, count the rows and read a page."""
    start = perf_counter()
    with closing(target_rows(Site(folder), "readings")) as rows:
        expect("the total", rows.page(view, 0, PAGE_ROWS).total, total)
    return perf_counter() - start


def _time_in_duckdb(folder: Path, condition: str, order: str) -> tuple[float, int, int]:
    """Returns the seconds to open the file, count the rows and read a page, with the count and the first id."""
    start = perf_counter()
    with duckdb.connect(folder / "target.duckdb", read_only=True) as db:
        ((total,),) = db.execute(f"SELECT count(*) FROM readings WHERE {condition}").fetchall()
        found = db.execute(f"SELECT * FROM readings WHERE {condition} ORDER BY {order} LIMIT {PAGE_ROWS}").fetchall()
    return perf_counter() - start, total, found[0][0]


def _prepare_grid(folder: Path, size: int, columns: int) -> None:
    """The columns after the fifth change slowly, which keeps the file small."""
    others = ", ".join(f"(n >> 16)::SMALLINT + {k} AS extra_{k}" for k in range(columns - 5))
    with duckdb.connect(folder / "target.duckdb") as db:
        db.execute(f"""
            SET enable_progress_bar = false;
            CREATE TABLE readings AS SELECT n AS id, (hash(n) % 1000000) / 100 AS amount,
                DATE '2015-01-01' + (hash(n, 1) % 3650)::INTEGER AS day, 'C' || hash(n, 2) % 50000 AS code,
                'Local test ' || hash(n, 3) % 2000 AS label, {others}
            FROM range({size}) r (n)""")
    (folder / "pipeline.yaml").write_text("format: 1\nname: readings\n")
    (folder / "suture.local.yaml").write_text("target: target.duckdb\n")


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
