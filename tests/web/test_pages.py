"""The workbench in a real browser. The `page` fixture also checks that no request leaves it."""

import re
import shutil

import pytest
from drafting import invented
from playwright.sync_api import expect

import suture
from benchmarks.browser import visit
from suture.api.running import run_pipeline
from suture.cli.demo_data import run_demo, vocabulary_files
from suture.pipeline.control import pipeline_status
from suture.steps.base import step_kinds
from suture.web.cli_hints import HINTS, hints_for
from tools.command_reference import reference

pytestmark = pytest.mark.xdist_group("workbench")

MARKUP = "<img src=/lure onerror=document.title='run'>{{7*7}}`${1}`"
WARD = {
    "pipeline.yaml": "format: 1\nname: ward\nsteps:\n  # Beds come first.\n  - {name: beds, sql: beds.sql}\n",
    "suture.local.yaml": "source: extract\ntarget: ward.duckdb\n",
    "extract/beds.csv": f"bed,note\n1,{MARKUP}\n2,by the window\n",
    "beds.sql": "CREATE TABLE target.beds AS\nSELECT bed, note\nFROM source.beds;\n",
}
WAITING = {
    "pipeline.yaml": WARD["pipeline.yaml"] + "  - {name: wait, python: wait.py, outputs: {rows: target.waited}}\n",
    "wait.py": """import pathlib, time

def run():
    while not pathlib.Path(__file__).with_name("gate").exists():
        time.sleep(0.05)
    return {"rows": [{"n": 1}]}
""",
}


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def type_over(page, text):
    page.locator(".cm-content").click()
    page.keyboard.press("Control+a")
    page.keyboard.insert_text(text)


def status_of(page, step=None):
    return page.locator(f"[data-step='{step}'] .tag" if step else ".run-status .tag").last


def test_an_empty_folder_offers_a_start(page, folder):
    visit(page, "/quality")
    page.get_by_role("link", name="Start one").click()
    visit(page, "/")
    press(page, "covid")
    expect(page.get_by_text("The pipeline has not run yet.")).to_be_visible()
    assert (folder / "pipeline.yaml").exists()


def test_a_run_is_paused_and_resumed_and_outlives_its_page(page, write, folder):
    write(WARD | WAITING)
    visit(page, "/pipeline")
    press(page, "Run all")
    expect(status_of(page, "wait")).to_have_text("running")
    page.goto("/")
    visit(page, "/pipeline")
    press(page, "Pause")
    expect(status_of(page)).to_have_text("paused")
    expect(status_of(page, "beds")).to_have_text("done")
    assert not (folder / "ward.duckdb").exists()
    write({"gate": ""})
    press(page, "Resume")
    expect(status_of(page)).to_have_text("done")
    assert [run.status for run in pipeline_status(folder)] == ["done"]


def test_a_terminals_run_shows_and_can_be_stopped(page, write, terminal):
    write(WARD | WAITING)
    visit(page, "/pipeline")
    terminal()
    expect(status_of(page, "wait")).to_have_text("running")
    press(page, "Stop")
    expect(status_of(page)).to_have_text("stopped")


def test_a_failure_opens_at_its_line_and_is_fixed_there(page, write, folder):
    write(WARD | {"beds.sql": "-- Beds.\nCREATE TABLE target.beds AS\nSELECT bedd\nFROM source.beds;\n"})
    visit(page, "/pipeline")
    press(page, "Run all")
    expect(page.locator(".cm-line.failing")).to_have_text("SELECT bedd")
    expect(page.get_by_role("alert")).to_contain_text("bedd")
    page.wait_for_selector(".completing")
    type_over(page, WARD["beds.sql"])
    page.keyboard.press("Control+s")
    expect(page.get_by_text("Saved", exact=True)).to_be_visible()
    visit(page, "/pipeline")
    press(page, "Resume")
    expect(status_of(page)).to_have_text("done")
    assert suture.step_results("beds", folder)[0].rows == 2


def test_the_editor_completes_previews_cancels_and_minds_the_disk(page, write, folder):
    write(WARD)
    visit(page, "/scripts")
    page.wait_for_selector(".completing")
    type_over(page, "DROP TABLE target.beds;\nSELECT count(*) + 40 FROM ")
    page.keyboard.type("source.b")
    page.get_by_role("option", name="source.beds", exact=True).click()
    page.keyboard.press("Shift+Home")
    page.keyboard.press("Control+Enter")
    expect(page.locator("tbody td")).to_have_text("42")

    type_over(page, "SELECT sum(hash(range)) FROM range(1000000000000)")
    press(page, "Preview")
    expect(page.get_by_text("Running the query")).to_be_visible()
    press(page, "Cancel")
    expect(page.get_by_role("alert")).to_contain_text("cancelled")

    write({"beds.sql": "-- Theirs."})
    press(page, "Save")
    press(page, "Drop my changes and reload")
    expect(page.locator(".cm-content")).to_have_text("-- Theirs.")
    assert (folder / "beds.sql").read_text() == "-- Theirs."


def test_a_conversion_is_drafted_and_its_questions_are_shown(page, write, folder):
    source = invented.consultorio()
    source["población"] = [
        {f"{name} {MARKUP}" if name == "baja" else name: cell for name, cell in row.items()}
        for row in source["población"]
    ]
    invented.write(folder / "export", source)
    write({f"athena/{name}": text for name, text in vocabulary_files().items()})
    visit(page, "/")
    page.get_by_label("A folder, a file").fill("export")
    page.get_by_label("The vocabulary").fill("elsewhere")
    press(page, "Draft a conversion")
    expect(page.get_by_text("there is nothing at 'elsewhere'", exact=False)).to_be_visible()
    page.get_by_label("The vocabulary").fill("athena")
    press(page, "Draft a conversion")
    expect(page.get_by_text(f"1. Is `población.baja {MARKUP}` the date of death?")).to_be_visible(timeout=60_000)
    expect(page.get_by_text("No step reads médicos")).to_be_visible()
    press(page, "Go on")
    expect(page.get_by_text("Last run")).to_be_visible()
    assert "from: source.recetas" in (folder / "pipeline.yaml").read_text("utf-8")


def test_a_spreadsheets_export_is_started_from_and_its_lost_rows_are_found(page, write, folder):
    write({"export/Bed List.csv": "Bed No.,Ward\n1,a\n2,b\n3\n", "export/wards.csv": "Ward,floor\na,1\n"})
    visit(page, "/")
    page.get_by_label("A folder, a file").fill("export")
    press(page, "Start from this source")
    expect(page.get_by_text("1 of the rows of 'bed list' do not fit its header")).to_be_visible()
    press(page, "Go on")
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
    page.locator("tr", has_text="JOIN source.wards").click()
    expect(page.get_by_role("dialog").locator("tbody td")).to_have_text(["3", "2", "b"])
    visit(page, "/quality?tab=Findings")
    press(page, "Compare source and target")
    page.locator(".note", has_text="lost 1 of 3 rows").get_by_role("button", name="Rows").click()
    expect(page.get_by_role("dialog").locator("tbody td")).to_have_text(["3", "2", "b"])


def test_steps_are_added_moved_disabled_and_mapped(page, write, folder):
    write(WARD)
    visit(page, "/pipeline")
    press(page, "Add a step")
    page.get_by_label("Name").fill("copy")
    page.get_by_label("Kind").click()
    page.get_by_role("option", name="Load a table").click()
    page.get_by_label("From the source's table", exact=True).fill("beds")
    page.get_by_label("Into the target's table").fill("copied")
    press(page, "Add")
    press(page, "Move copy up")
    expect(page.locator(".step").first).to_have_attribute("data-step", "copy")
    page.get_by_role("switch", name="Enable beds").click()
    expect(page.locator(".step.off")).to_have_count(1)

    visit(page, "/schemas?tab=Field+mappings")
    page.get_by_label("Source of note").click()
    page.get_by_role("option", name="bed").click()
    expect(page.get_by_text("text · explicit")).to_be_visible()
    assert (folder / "pipeline.yaml").read_text().splitlines()[3:] == [
        "  - {name: copy, load: {from: source.beds, into: target.copied, map: {note: bed}}}",
        "  # Beds come first.",
        "  - {name: beds, sql: beds.sql, enabled: false}",
    ]


def test_a_step_of_every_kind_can_be_added_and_then_runs(page, folder):
    run_demo(folder)
    table, into = "From the source's table", "Into the target's table"
    coded = {"Code": "test", "Vocabulary": "Lab", "Person's id": "patient_id", "Date": "taken"}
    forms = {
        "sql": ("SQL script", {}),
        "rules": ("Carrot rules", {}),
        "load": ("Load a table", {table: "labs", into: "copied"}),
        "python": ("Python model", {table: "labs", into: "modelled"}),
        "standardise": ("Standard concepts", {table: "labs"} | coded),
        "derive": ("Derived tables", {}),
        "check": ("Quality checks", {}),
    }
    assert forms.keys() == step_kinds().keys()
    visit(page, "/pipeline")
    for kind, (title, fields) in forms.items():
        press(page, "Add a step")
        window = page.get_by_role("dialog")
        window.get_by_label("Name", exact=True).fill(f"new_{kind}")
        window.get_by_label("Kind").click()
        page.get_by_role("option", name=title).click()
        expect(window).to_contain_text(step_kinds()[kind].form().about)
        if kind == "standardise":
            press(page, "Add")
            expect(window.get_by_role("alert")).to_contain_text("not filled in")
        for label, value in fields.items():
            window.get_by_label(label, exact=True).fill(value)
        if kind == "standardise":
            press(page, "Choose: Value, if any")
            page.locator(".q-menu").get_by_text("result").click()
            expect(window.get_by_label("Value, if any", exact=True)).to_have_value("result")
        press(page, "Add")
        expect(page.locator(f"[data-step=new_{kind}] .tag").first).to_have_text(kind)
        expect(window).to_have_count(0)
    assert (
        "  - name: new_standardise\n    standardise:\n      from: source.labs\n"
        in (folder / "pipeline.yaml").read_text()
    )
    shutil.copy(folder / "rules/people.json", folder / "rules/new_rules.json")
    rows = {step.name: step.rows for step in run_pipeline(folder).steps}
    assert rows["new_load"] == rows["new_python"] == rows["new_standardise"] == rows["labs"] == 3532


def test_markup_is_shown_as_text_and_a_password_not_at_all(page, write, folder):
    write(WARD | {"README.md": f"# Ward\n{MARKUP}\n\n![chart](/lure) [click](javascript:alert(1))"})
    run_pipeline(folder)
    for address, place in (("/", ".readme p"), ("/schemas", "td"), ("/results", "td")):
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
    glucose = page.locator("tr", has_text="GLU")
    visit(page, "/quality")
    page.locator("tr", has_text="unknown person").click()
    expect(page.get_by_role("dialog").locator("tbody tr")).to_contain_text(["1768"])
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
    page.locator(".count", has_text="OK").click()
    expect(page.locator(".count.here")).to_contain_text("OK")
    expect(glucose.locator("td").first).to_have_text("OK")
    with page.expect_download() as download:
        press(page, "Export CSV")
    assert {line.split(",")[0] for line in download.value.path().read_text().splitlines()} == {"verdict", "OK"}

    page.get_by_role("tab", name="Checks").click()
    press(page, "Run the checks")
    page.locator("tr", has_text="measurement_source_concept_id").first.click()
    expect(page.get_by_role("dialog")).to_contain_text("source.labs.test")
    expect(page.get_by_role("dialog").locator("tbody tr")).to_have_count(10)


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


def test_a_click_on_a_column_lights_up_its_impact_and_origin(page, write):
    write(WARD)
    visit(page, "/lineage")
    page.locator("[data-column='source.beds.note']").click()
    expect(page.locator(".chip.impact")).to_have_attribute("data-column", "target.beds.note")
    page.locator("[data-column='target.beds.bed']").click()
    expect(page.locator(".chip.origin.value")).to_have_attribute("data-column", "source.beds.bed")
    expect(page.locator(".chip.impact")).to_have_count(0)
