"""The workbench in a real browser. The `page` fixture also checks that no request leaves it."""

import re

import pytest
from playwright.sync_api import expect
from web import grids
from web.ward import MARKUP, WARD, press, status_of, type_over

from benchmarks.browser import visit, workbench
from suture.api.running import run_pipeline
from suture.cli.demo_data import run_demo
from suture.web.cli_hints import HINTS, hints_for
from tools.command_reference import reference

pytestmark = pytest.mark.xdist_group("workbench")


def test_an_empty_folder_offers_a_start(page, folder):
    visit(page, "/quality")
    page.get_by_role("link", name="Start one").click()
    visit(page, "/")
    press(page, "covid")
    expect(page.get_by_text("The pipeline has not run yet.")).to_be_visible()
    assert (folder / "pipeline.yaml").exists()


def test_the_start_screen_puts_the_pipeline_in_the_folder_that_is_named(context, tmp_path):
    (tmp_path / "export").mkdir()
    (tmp_path / "export/beds.csv").write_text("bed,ward\n1,a\n2,b\n")
    with workbench(tmp_path) as address, context.new_page() as page:
        visit(page, address)
        place = page.get_by_role("textbox", name="The pipeline's folder")
        expect(place).to_have_value(str(tmp_path))
        place.fill("export/etl")
        page.get_by_role("textbox", name="The source").fill("export")
        press(page, "Start from this source")
        expect(page.get_by_role("alert")).to_contain_text("files would be among the data")
        place.fill("projects/etl")
        press(page, "Start from this source")
        expect(page.locator(".note code")).to_have_text(f"suture ui --pipeline {tmp_path / 'projects/etl'}")
        press(page, "Continue")
        expect(page.get_by_text(f"Its files are in {tmp_path / 'projects/etl'}")).to_be_visible()
        visit(page, address.partition("?")[0] + "scripts?file=pipeline.yaml")
        expect(page.locator(".cm-content")).to_contain_text("name: etl")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["export", "projects"]
    assert [path.name for path in (tmp_path / "export").iterdir()] == ["beds.csv"]


def test_a_spreadsheets_export_is_started_from_and_its_lost_rows_are_found(page, write, folder):
    write({"export/Bed List.csv": "Bed No.,Ward\n1,a\n2,b\n3\n", "export/wards.csv": "Ward,floor\na,1\n"})
    visit(page, "/")
    page.get_by_role("textbox", name="A folder, a file").fill("export")
    press(page, "Start from this source")
    expect(page.get_by_text("1 of the rows of 'bed list' do not fit its header")).to_be_visible()
    press(page, "Continue")
    expect(page.get_by_text("No step writes a table yet")).to_be_visible()

    visit(page, "/scripts")
    page.wait_for_selector(".completing")
    type_over(page, "CREATE TABLE target.beds AS SELECT ")
    page.keyboard.type("BedN")
    page.get_by_role("option", name="Bed No.").click()
    page.keyboard.type(" FROM source.bed")
    page.get_by_role("option", name="source.bed list").click()
    page.keyboard.type(' JOIN source."war')
    expect(page.get_by_role("option")).to_have_text(["source.wards"])
    page.get_by_role("option").click()
    page.keyboard.press("End")
    page.keyboard.insert_text(" USING (Ward)")
    page.keyboard.press("Control+s")
    expect(page.get_by_text("Saved", exact=True)).to_be_visible()
    assert 'SELECT "Bed No." FROM source."bed list" JOIN source."wards"' in (folder / "scripts/people.sql").read_text()

    run_pipeline(folder)
    visit(page, "/")
    expect(page.locator(".ledger .line", has_text="rejected")).to_contain_text("1")
    visit(page, "/pipeline")
    expect(page.locator(".step a.tag")).to_have_text(["1 lost", "1 rejected"])
    visit(page, "/quality")
    grids.rows(page, "JOIN source.wards").click()
    expect(grids.cells(page.get_by_role("dialog"))).to_have_text(["3", "2", "b"])
    visit(page, "/quality?tab=Findings")
    press(page, "Compare source and target")
    page.locator(".note", has_text="lost 1 of 3 rows").get_by_role("button", name="Rows").click()
    expect(grids.cells(page.get_by_role("dialog"))).to_have_text(["3", "2", "b"])


def test_markup_is_shown_as_text_and_a_password_not_at_all(page, write, folder):
    write(WARD | {"README.md": f"# Ward\n{MARKUP}\n\n![chart](/lure) [click](javascript:alert(1))"})
    run_pipeline(folder)
    for address, place in (("/", ".readme p"), ("/schemas", ".ag-cell"), ("/results", ".ag-cell")):
        visit(page, address)
        expect(
            page.locator(place, has_text="<img src=/lure onerror=document.title='run'>{{7*7}}").first
        ).to_be_visible()
        assert page.locator("img, a[href^=javascript]").count() == 0
        assert page.title().endswith("Suture")
    # This page only shows the binding, and never connects to it.
    write({"suture.local.yaml": "source: postgresql://ann:hunter2@db.invalid/ehr\n"})
    visit(page, "/pipeline")
    expect(page.get_by_label("Source", exact=True)).to_have_value(re.compile("db.invalid/ehr"))
    assert "hunter2" not in page.content()
    visit(page, "/scripts?file=suture.local.yaml")
    expect(page.get_by_role("alert")).to_contain_text("cannot be edited here")


def test_a_code_is_mapped_through_to_an_ok_verdict_then_traced_and_checked(page, folder):
    run_demo(folder)
    glucose = grids.rows(page, "GLU")
    visit(page, "/quality")
    grids.rows(page, "unknown person").click()
    expect(grids.rows(page.get_by_role("dialog"))).to_contain_text(["1768"])
    visit(page, "/quality?tab=Concepts")
    press(page, "Compare source and target")
    expect(glucose).to_contain_text("Unmapped")

    visit(page, "/")
    press(page, "Map them")
    page.wait_for_url("**/concepts*")
    visit(page, "/concepts")
    press(page, "Add unmapped codes")
    expect(page.locator(".review .about")).to_contain_text("GLU")
    page.get_by_label("Search the vocabulary").fill("glucose")
    page.keyboard.press("Enter")
    page.locator(".candidate", has_text="3004501").click()
    page.keyboard.press("a")
    expect(page.locator(".review .about")).to_contain_text("U07.1")
    press(page, "Generate script")
    expect(page.get_by_text("up to date")).to_be_visible()
    (script := folder / "scripts/concept_mappings.sql").write_text(script.read_text() + "-- Mine.")
    press(page, "Generate script")
    expect(page.get_by_text("It was edited by hand")).to_be_visible()
    assert "Mine" in script.read_text()
    press(page, "Overwrite it")
    expect(page.get_by_text("up to date")).to_be_visible()

    visit(page, "/pipeline")
    press(page, "Run all")
    expect(status_of(page, "concept_mappings")).to_have_text("done")
    expect(status_of(page)).to_have_text("done")
    expect(page.locator("[data-step=diagnoses]").get_by_role("link", name="2 rejected")).to_be_visible()
    visit(page, "/quality?tab=Concepts")
    press(page, "Compare source and target")
    page.locator(".choices button", has_text="OK").click()
    page.wait_for_url("**verdict=OK**")
    expect(glucose.locator(".ag-cell").first).to_have_text("OK")
    press(page, "Download")
    with page.expect_download() as download:
        page.get_by_role("menuitem", name="as CSV").click()
    assert {line.split(",")[0] for line in download.value.path().read_text().splitlines()} == {'"verdict"', '"OK"'}

    page.get_by_role("tab", name="Checks").click()
    press(page, "Run the checks")
    grids.rows(page, "measurement_source_concept_id").first.click()
    expect(page.get_by_role("dialog")).to_contain_text("source.labs.test")
    expect(page.get_by_role("dialog").get_by_role("heading")).to_contain_text(": 2,355 of")
    expect(grids.total(page.get_by_role("dialog"))).to_contain_text("2,355 rows")


def test_a_message_that_names_an_option_says_what_to_do_here(page, write):
    write(WARD | {"beds.sql": "CREATE TABLE target.names AS SELECT * FROM vocab.concept"})
    visit(page, "/scripts?file=beds.sql")
    press(page, "Validate")
    page.locator(".note", has_text="--vocab").get_by_role("link", name="set the vocabulary at the top").click()
    page.wait_for_url("**/pipeline")


def test_the_options_and_commands_that_the_workbench_explains_exist():
    known = reference()
    for name, way in HINTS.items():
        assert hints_for(f"Give `{name}` a try.") == [way]
        for word in [name, *re.findall(r"--[a-z-]+|suture [a-z]+ [a-z]+", way.words)]:
            assert re.search(rf"{word}(?![\w-])", known), word
    assert hints_for("Give --source-folder, not my--source.") == []
