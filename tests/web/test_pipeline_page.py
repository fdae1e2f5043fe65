"""The Pipeline page in a real browser: bindings, runs, the flow, the steps' forms, plans and test cases."""

import re
import shutil

import pytest
from drafting import invented
from playwright.sync_api import expect
from web import grids
from web.ward import MARKUP, WAITING, WARD, press, status_of, wait_for_text

import suture
from benchmarks.browser import visit
from suture.api.running import run_pipeline
from suture.cli.demo_data import run_demo, vocabulary_files
from suture.drafting.draft import QUESTIONS_HEADING
from suture.pipeline.control import pipeline_status
from suture.steps.base import step_kinds

STYLE = "Rows that the table already has"
TWO_STEPS = WARD | {
    "pipeline.yaml": """format: 1
name: ward
sources: {beds: {columns: {bed: integer}}}
steps:
  # Beds come first.
  - {name: beds, sql: beds.sql}

  # Then the wards.
  - name: wards
    load: {from: source.wards, into: target.wards, sort: ward}  # sorted
""",
    "extract/beds.csv": "bed,note\n1,a\n2,b\nthree,c\n",
    "extract/wards.csv": "ward,floor\nb,1\na,2\n",
}


def choose(page, label, option):
    page.get_by_label(label).click()
    page.get_by_role("option", name=option).click()


def binding(page, role):
    return page.get_by_role("textbox", name=role, exact=True)


def node(page, name):
    return page.locator(f"[data-node='{name}']")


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


@pytest.mark.parametrize("delay", [0, 0.2])
def test_a_source_that_does_not_exist_starts_no_run(page, relay, write, folder, delay):
    write(WARD)
    visit(page, f"{relay.url}/pipeline")
    relay.delay = delay
    binding(page, "Source").fill("nowhere")
    press(page, "Run all")
    expect(page.get_by_role("alert")).to_contain_text("nothing at 'nowhere'")
    expect(binding(page, "Source")).to_have_value("nowhere")
    # This click is handled after the first, so the first has started any run by the time that this one is done.
    shutil.copytree(folder / "extract", folder / "nowhere")
    press(page, "Run all")
    expect(status_of(page)).to_have_text("done")
    assert [run.bindings["source"] for run in pipeline_status(folder)] == [str(folder / "nowhere")]


def test_a_run_uses_the_bindings_that_are_shown_even_if_their_keystrokes_were_lost(page, relay, write, folder):
    write(WARD)
    visit(page, f"{relay.url}/pipeline")
    relay.hold()
    binding(page, "Source").fill("nowhere")
    binding(page, "Source").blur()
    relay.cut()
    page.wait_for_function("!window.socket.connected")
    relay.restore()
    page.wait_for_function("window.socket.connected")
    press(page, "Run all")
    expect(page.get_by_role("alert")).to_contain_text("nothing at 'nowhere'")

    binding(page, "Source").fill("extract")
    write({"suture.local.yaml": "source: extract\ntarget: other.duckdb\n"})
    press(page, "Run all")
    expect(page.get_by_role("alert")).to_contain_text("The target was changed elsewhere")
    expect(binding(page, "Target")).to_have_value("other.duckdb")
    assert pipeline_status(folder) == []


def test_saving_one_binding_keeps_what_is_typed_in_the_next(page, relay, write, folder):
    write(WARD | {"next/beds.csv": "bed,note\n", "scripts/a.sql": "", "old.duckdb": ""})
    visit(page, f"{relay.url}/pipeline")
    relay.delay = 0.2
    binding(page, "Source").fill("next")
    binding(page, "Target").fill("typ")
    wait_for_text(folder / "suture.local.yaml", "source: next")
    page.keyboard.type("ed.duckdb\n")
    wait_for_text(folder / "suture.local.yaml", "target: typed.duckdb")
    expect(binding(page, "Target")).to_have_value("typed.duckdb")
    press(page, "Choose: Target")
    expect(page.locator(".q-menu .q-item")).to_have_text(["old.duckdb"])
    page.keyboard.press("Escape")
    expect(page.locator(".q-menu")).to_have_count(0)
    binding(page, "Target").fill("scripts")
    binding(page, "Target").press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("is for the pipeline's own files")


def test_the_flow_shows_rows_and_losses_during_a_run_and_after_one_step_is_run(page, write, folder):
    waiting = "  - {name: wait, python: wait.py, outputs: {rows: target.waited}}\n"
    write(TWO_STEPS | WAITING | {"pipeline.yaml": TWO_STEPS["pipeline.yaml"] + waiting})
    visit(page, "/pipeline")
    press(page, "Run all")
    expect(node(page, "step.wait")).to_contain_text("running")
    labels = page.locator(".graph-label")
    expect(labels).to_have_text(["3 read 1 rejected", "2 written", "2 read", "2 written"])
    write({"gate": ""})
    expect(status_of(page)).to_have_text("done")

    press(page, "Edit wards")
    press(page, "Run this step")
    beds = page.locator("[data-step=beds]")
    expect(beds).to_contain_text("in an earlier run")
    expect(status_of(page)).to_have_text("done")
    expect(beds.locator(".figures > *")).to_have_text(["1 rejected", "2 rows written", "in an earlier run", "done"])
    expect(page.locator(".step.off")).to_have_count(0)

    labels.get_by_text("1 rejected").click()
    expect(page).to_have_url(re.compile("step=beds"))
    page.reload()
    panel = page.get_by_role("dialog")
    expect(panel.locator(".ledger-line .number")).to_have_text(["3", "1", "2"])
    expect(panel).to_contain_text("SELECT bed, note")
    expect(panel).to_contain_text("Beds come first.")
    panel.get_by_role("link", name="beds: ").click()
    expect(grids.cells(page.get_by_role("dialog"))).to_contain_text(["three"])


def test_a_step_is_edited_renamed_dragged_and_removed_with_its_comments(page, write, folder):
    write(TWO_STEPS)
    visit(page, "/pipeline")
    node(page, "step.wards").press("Enter")
    panel = page.get_by_role("dialog")
    panel.get_by_label("Name", exact=True).fill("a/b")
    press(page, "Save")
    expect(panel.get_by_role("alert")).to_contain_text("A step cannot have that name")
    panel.get_by_label("Name", exact=True).fill("floors")
    panel.get_by_label("Into the target's table").fill("floors")
    press(page, "Save")
    expect(node(page, "target.floors")).to_be_visible()
    expect(panel).to_have_count(0)

    page.locator("[data-step=floors] .handle").drag_to(page.locator("[data-step=beds] .handle"))
    floors = "  # Then the wards.\n  - name: floors\n"
    floors += "    load: {from: source.wards, into: target.floors, sort: ward}  # sorted\n"
    wait_for_text(folder / "pipeline.yaml", f"steps:\n{floors}\n  # Beds come first.\n")

    press(page, "Edit beds")
    press(page, "Remove")
    press(page, "Remove the step")
    expect(page.locator(".step")).to_have_count(1)
    assert (folder / "pipeline.yaml").read_text().endswith(f"steps:\n{floors}\n")
    assert (folder / "beds.sql").exists()


def test_the_steps_follow_a_file_that_is_broken_and_mended_elsewhere(page, write):
    write(WARD)
    visit(page, "/pipeline")
    write({"pipeline.yaml": "steps: ["})
    expect(page.get_by_role("alert")).to_contain_text("not valid YAML")
    expect(node(page, "step.beds")).to_be_hidden()
    write(TWO_STEPS)
    expect(node(page, "step.wards")).to_be_visible()


def test_a_load_asks_how_to_treat_the_rows_that_are_there(page, relay, write, folder):
    write(TWO_STEPS)
    visit(page, f"{relay.url}/pipeline")
    relay.delay = 0.05
    press(page, "Add a step")
    page.get_by_label("Name").fill("more")
    choose(page, "Kind", "Load a table")
    page.get_by_label("From the source's table", exact=True).fill("beds")
    page.get_by_label("Into the target's table").fill("beds")
    alert = page.get_by_role("dialog").get_by_role("alert")
    press(page, "Add")
    expect(alert).to_contain_text(f"'{STYLE}' is not filled in")
    choose(page, STYLE, "Upsert")
    press(page, "Add")
    expect(alert).to_contain_text("an upsert needs a key")
    choose(page, STYLE, "Replace")
    press(page, "Add")
    expect(alert).to_contain_text("would delete all the rows in target.beds that earlier steps write: beds")
    assert (folder / "pipeline.yaml").read_text() == TWO_STEPS["pipeline.yaml"]
    press(page, "Replace those rows")
    wait_for_text(folder / "pipeline.yaml", "into: target.beds, style: replace")


def test_the_source_of_a_sort_column_cannot_be_cleared(page, relay, write, folder):
    write(TWO_STEPS)
    visit(page, f"{relay.url}/schemas?tab=Field+mappings")
    relay.delay = 0.05
    field = page.locator(".q-select", has=page.get_by_label("Source of ward"))
    field.get_by_role("button", name="Clear").click()
    expect(page.get_by_role("alert")).to_contain_text("Nothing was changed, because 'ward' is not among the loaded")
    expect(field).to_contain_text("ward")
    assert (folder / "pipeline.yaml").read_text() == TWO_STEPS["pipeline.yaml"]


def test_a_plan_and_then_the_changes_show_the_rows_that_differ(page, write, folder):
    write(TWO_STEPS)
    run_pipeline(folder)
    write({"extract/wards.csv": "ward,floor\nb,1\na,2\n007,=3\n"})
    visit(page, "/pipeline?tab=Plan")
    press(page, "Plan a run")
    expect(page.get_by_text("A run would change 1 of 2 tables.")).to_be_visible()
    assert len(pipeline_status(folder)) == 1
    for tab in ("Plan", "Changes"):
        visit(page, f"/pipeline?tab={tab}")
        expect(grids.cells(page)).to_have_text(["wards", "2", "3", "1", "0", "0", ""])
        grids.cells(page).first.click()
        expect(page.locator(".changed-rows .ag-cell")).to_have_text(["added", "007", "=3"])
        if tab == "Plan":
            run_pipeline(folder)

    write({"beds.sql": "CREATE TABLE target.beds AS SELECT bedd FROM source.beds"})
    page.get_by_role("tab", name="Plan").click()
    press(page, "Plan a run")
    expect(page.get_by_role("alert")).to_contain_text("bedd")


def test_a_plan_is_cancelled_and_leaves_no_run(page, write, folder):
    write(WARD | WAITING)
    visit(page, "/pipeline?tab=Plan")
    press(page, "Plan a run")
    expect(page.get_by_text("Step 2 of 2: wait")).to_be_visible()
    press(page, "Cancel")
    expect(page.locator(".status .tag")).to_have_text("stopped")
    assert pipeline_status(folder) == []


def test_skipped_steps_can_be_redone(page, write, folder):
    write(WARD)
    for _ in range(2):
        run_pipeline(folder)
    visit(page, "/pipeline")
    expect(page.locator("[data-step=beds]")).to_contain_text("in an earlier run")
    press(page, "Redo every step")
    expect(page.locator("[data-step=beds]")).not_to_contain_text("in an earlier run")
    expect(status_of(page)).to_have_text("done")
    assert [run.steps[0].status for run in pipeline_status(folder)] == ["done", "skipped", "done"]


def test_a_sample_leaves_the_target_alone_and_test_cases_say_why_they_fail(page, write, folder):
    cases = """cases:
  - {name: A bed is kept, given: {beds: {bed: 1, note: a}}, expect: {beds: {note: a}}}
  - {name: A note is changed, given: {beds: {bed: 1, note: a}}, expect: {beds: {note: b}}}
"""
    persons = "reconcile: {source: {patients: {table: beds, id: bed}}}\n"
    write(WARD | {"tests/beds.yaml": cases, "pipeline.yaml": WARD["pipeline.yaml"] + persons})
    visit(page, "/pipeline")
    press(page, "Run a sample")
    page.get_by_label("Persons").fill("1")
    page.keyboard.press("Enter")
    expect(status_of(page)).to_have_text("done")
    expect(page.locator(".run-status")).to_contain_text("A sample of up to 1 person")
    expect(page.locator("[data-step=beds]")).to_contain_text("1 row written")
    assert not (folder / "ward.duckdb").exists()

    page.get_by_role("tab", name="Tests").click()
    press(page, "Run the tests")
    expect(page.locator(".case .tag")).to_have_text(["failed", "passed"])
    expect(page.locator(".case").first).to_contain_text("expected b, found a")
    press(page, "New file of cases")
    press(page, "Create")
    expect(page.locator(".cm-content")).to_contain_text("given:")


def test_steps_are_added_moved_disabled_and_mapped(page, write, folder):
    write(WARD)
    visit(page, "/pipeline")
    press(page, "Add a step")
    page.get_by_label("Name").fill("copy")
    page.get_by_label("Kind").click()
    page.get_by_role("option", name="Load a table").click()
    page.get_by_label("From the source's table", exact=True).fill("beds")
    page.get_by_label("Into the target's table").fill("copied")
    choose(page, STYLE, "Replace")
    press(page, "Add")
    press(page, "Move copy up")
    expect(page.locator(".step").first).to_have_attribute("data-step", "copy")
    expect(page.get_by_role("button", name="Move copy up")).to_be_focused()
    page.get_by_role("switch", name="Enable beds").click()
    expect(page.locator(".step.off")).to_have_count(1)

    visit(page, "/schemas?tab=Field+mappings")
    page.get_by_label("Source of note").click()
    page.get_by_role("option", name="bed").click()
    expect(page.get_by_text("text · explicit")).to_have_count(2)
    assert (folder / "pipeline.yaml").read_text().splitlines()[3:] == [
        "  - {name: copy, load: {from: source.beds, into: target.copied, style: replace, map: {bed: bed, note: bed}}}",
        "  # Beds come first.",
        "  - {name: beds, sql: beds.sql, enabled: false}",
    ]
    assert [field.target for field in suture.Pipeline(folder).validate().mappings["copy"].fields] == ["bed", "note"]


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
        if kind == "load":
            choose(page, STYLE, "Replace")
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


def test_a_conversion_is_drafted_and_its_questions_are_shown(page, write, folder):
    source = invented.consultorio()
    source["población"] = [
        {f"{name} {MARKUP}" if name == "baja" else name: cell for name, cell in row.items()}
        for row in source["población"]
    ]
    invented.write(folder / "export", source)
    write({f"athena/{name}": text for name, text in vocabulary_files().items()})
    visit(page, "/")
    press(page, "Browse: The source: a folder, a file or a URL")
    press(page, "export")
    expect(page.get_by_role("dialog")).to_contain_text("recetas.csv")
    press(page, "Choose this folder")
    expect(page.get_by_role("textbox", name="A folder, a file")).to_have_value("export")
    page.get_by_role("textbox", name="The vocabulary").fill("elsewhere")
    press(page, "Draft a conversion")
    expect(page.get_by_text("there is nothing at 'elsewhere'", exact=False)).to_be_visible()
    page.get_by_role("textbox", name="The vocabulary").fill("athena")
    press(page, "Draft a conversion")
    expect(page.get_by_text(f"1. Is población.baja {MARKUP} the date of death?")).to_be_visible(timeout=60_000)
    expect(page.get_by_text("No step reads médicos")).to_be_visible()
    press(page, "Review the steps")
    page.get_by_role("link", name="Review the questions").click()
    page.wait_for_url("**tab=Questions")
    question = page.locator(".question").first
    expect(question).to_contain_text(f"1. Is población.baja {MARKUP} the date of death?")
    expect(question.locator("code").first).to_have_text(f"población.baja {MARKUP}")
    question.get_by_role("checkbox").click()
    wait_for_text(folder / "pipeline.yaml", "#   1. (answered) Is")
    question.get_by_role("link", name="The step deaths").click()
    expect(page.get_by_role("dialog")).to_contain_text("enabled: false  # see question 1 above")
    assert "from: source.recetas" in (folder / "pipeline.yaml").read_text("utf-8")


def test_a_form_with_unsaved_changes_cannot_run_its_step(page, write):
    write(WARD)
    visit(page, "/pipeline?step=beds")
    page.get_by_label("Description").fill("All the beds")
    expect(page.get_by_role("dialog").get_by_text("Not saved")).to_be_visible()
    expect(page.get_by_role("button", name="Run this step")).to_be_disabled()


def test_a_question_about_a_table_leads_to_the_steps_that_read_it(page, write):
    question = f"{QUESTIONS_HEADING}\n#   1. Does a column of `wards` mark rows as deleted?\n"
    write(TWO_STEPS | {"pipeline.yaml": question + TWO_STEPS["pipeline.yaml"]})
    visit(page, "/pipeline?tab=Questions")
    expect(page.locator(".question a")).to_have_text(["The step wards", "pipeline.yaml, line 2"])
