"""The data grid and the address, in a real browser."""

import signal

import psutil
import pytest
from playwright.sync_api import expect
from web.grids import cells, filter_on, header, total

from benchmarks.browser import visit, workbench
from suture.api.running import run_pipeline

WIDE = ", ".join(f"range + {n} AS extra_{n}" for n in range(40))


@pytest.fixture
def numbers(write, folder):
    script = f"CREATE TABLE target.numbers AS SELECT range AS n, '=' || range % 7 AS rest, {WIDE} FROM range(25000)"
    write({
        "pipeline.yaml": "format: 1\nname: ward\nsteps:\n  - {name: numbers, sql: numbers.sql}\n",
        "suture.local.yaml": "target: ward.duckdb\n",
        "numbers.sql": script,
    })  # fmt: skip
    run_pipeline(folder)


def test_all_rows_are_sorted_filtered_and_downloaded_and_the_address_keeps_the_view(page, numbers):
    visit(page, "/schemas")
    expect(total(page)).to_have_text("25,000 rows · 42 columns")
    header(page, "n").click()
    page.wait_for_url("**asc**")
    header(page, "n").click()
    expect(cells(page).first).to_have_text("24999")
    filter_on(page, "rest").fill("==3")
    expect(total(page)).to_contain_text("3,571 of 25,000 rows")
    page.wait_for_url("**filters**")
    page.reload()
    expect(cells(page).first).to_have_text("24993")
    expect(filter_on(page, "rest")).to_have_value("==3")

    page.get_by_role("button", name="Download").click()
    with page.expect_download() as download:
        page.get_by_role("menuitem", name="3,571 rows as CSV").click()
    lines = download.value.path().read_text().splitlines()
    assert (download.value.suggested_filename, len(lines)) == ("numbers.csv", 3572)
    assert lines[1].startswith('24993,"\'=3",')

    filter_on(page, "n").fill("many")
    expect(page.get_by_role("alert")).to_contain_text("The filter on n needs a number")
    page.get_by_role("button", name="Clear filters").click()
    expect(total(page)).to_have_text("25,000 rows · 42 columns")
    expect(page.get_by_role("alert")).to_have_count(0)

    cells(page).first.focus()
    page.keyboard.press("End")
    expect(cells(page, 24999).last).to_have_text("39")
    page.get_by_label("Find a column").fill("A_37")
    expect(cells(page, 24999)).to_have_text(["37"])
    page.get_by_role("button", name="Full window").click()
    assert page.locator(".data-grid.full").bounding_box()["width"] == page.viewport_size["width"]


def test_back_returns_to_the_tab_and_its_filters(page, numbers):
    visit(page, "/schemas")
    filter_on(page, "n").fill("<5")
    page.wait_for_url("**filters**")
    page.get_by_role("tab", name="Field mappings").click()
    page.wait_for_url("**/schemas?tab=Field+mappings")
    page.go_back()
    expect(total(page)).to_contain_text("5 of 25,000 rows")


def test_a_grid_says_when_the_connection_is_cut_and_goes_on_afterwards(page, numbers, relay):
    relay.delay = 0.01
    visit(page, f"{relay.url}/schemas")
    relay.cut()
    filter_on(page, "n").fill("<5")
    expect(page.get_by_role("alert")).to_contain_text("The workbench did not answer")
    relay.restore()
    page.get_by_role("button", name="Try again").click()
    expect(total(page)).to_contain_text("5 of 25,000 rows")
    expect(cells(page, 4).first).to_have_text("4")


def test_closing_the_terminal_leaves_no_copy_of_the_rows(context, tmp_path, monkeypatch):
    (ward := tmp_path / "ward").mkdir()
    (scratch := tmp_path / "scratch").mkdir()
    files = {
        "pipeline.yaml": "format: 1\nname: ward\n",
        "suture.local.yaml": "source: beds.csv\n",
        "beds.csv": "bed\n1\n",
    }
    for name, text in files.items():
        (ward / name).write_text(text)
    monkeypatch.setenv("TMPDIR", str(scratch))
    others = set(psutil.Process().children())
    with workbench(ward) as address, context.new_page() as page:
        (server,) = set(psutil.Process().children()) - others
        visit(page, address)
        with page.expect_response("**/grid/**") as answer:
            visit(page, address.partition("/?")[0] + "/schemas")
        # Reading a page keeps its engine open for some seconds.
        assert context.request.get(answer.value.url).json()["total"] == 1
        server.send_signal(signal.SIGHUP)
        server.wait(60)
    assert list(scratch.glob("suture-*")) == []
