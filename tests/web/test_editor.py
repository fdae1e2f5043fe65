"""The editor in a real browser, also over a connection that is slow or cut."""

import json

import pytest
from playwright.sync_api import expect
from web import grids
from web.ward import WARD, press, status_of, type_over, wait_for_text

import suture
from benchmarks.browser import visit


@pytest.fixture(autouse=True)
def no_drafts_left(page):
    yield
    page.evaluate("localStorage.clear()")


def edit(page, address):
    visit(page, address)
    page.wait_for_selector(".completing")


def state(page):
    return page.locator(".editor-bar").get_by_role("status")


def content(page):
    return page.locator(".cm-content")


def test_text_typed_while_the_connection_is_cut_is_kept_and_not_called_saved(page, relay, write, folder):
    write(WARD)
    edit(page, f"{relay.url}/scripts")
    relay.cut()
    type_over(page, "SELECT 'mine'")
    page.keyboard.press("Control+s")
    expect(page.get_by_role("alert")).to_contain_text("did not answer")
    expect(state(page)).to_have_text("Not saved")
    relay.restore()
    page.on("dialog", lambda question: question.accept())
    page.reload()
    expect(content(page)).to_have_text("SELECT 'mine'")
    expect(state(page)).to_have_text("Not saved")
    assert (folder / "beds.sql").read_text() == WARD["beds.sql"]

    relay.hold()
    page.keyboard.press("Control+s")
    expect(state(page)).to_have_text("Saving…")
    type_over(page, "SELECT 'later'")
    relay.restore()
    expect(state(page)).to_have_text("Not saved")
    assert (folder / "beds.sql").read_text() == "SELECT 'mine'"


def test_a_page_whose_session_has_ended_still_saves(page, write, folder):
    """That is the state of a page on which the browser's "stay on page?" was left open for long."""
    write(WARD)
    edit(page, "/scripts")
    page.evaluate("() => { window.socket.disconnect(); }")
    type_over(page, "SELECT 1")
    press(page, "Save")
    expect(state(page)).to_have_text("Saved")
    assert (folder / "beds.sql").read_text() == "SELECT 1"
    press(page, "Preview")
    expect(page.get_by_role("alert")).to_contain_text("lost its connection")


def test_a_large_paste_is_saved_whole(page, relay, write, folder):
    write(WARD | {"rules.json": ""})
    pasted = json.dumps({f"rule {n}": {"source_field": '"é🩺'} for n in range(30_000)}, indent=2, ensure_ascii=False)
    assert len(pasted) > 1_200_000
    edit(page, f"{relay.url}/scripts?file=rules.json")
    relay.delay = 0.02
    content(page).evaluate(
        """(editor, text) => {
          const clipboardData = new DataTransfer();
          clipboardData.setData("text/plain", text);
          editor.dispatchEvent(new ClipboardEvent("paste", {clipboardData, bubbles: true}));
        }""",
        pasted,
    )
    expect(state(page)).to_have_text("Not saved")
    page.keyboard.press("Control+s")
    expect(state(page)).to_have_text("Saved")
    assert (folder / "rules.json").read_text("utf-8") == pasted


def test_enter_takes_a_completion_only_when_one_was_asked_for(page, write, folder):
    write(WARD | {"extract/beds.csv": "bed,visits_total\n1,2\n"})
    edit(page, "/scripts")
    type_over(page, "SELECT count(*) AS ")
    for keys in (["Enter"], ["Tab", "Enter"], ["ArrowDown", "Enter", "Enter"]):
        page.keyboard.type("visits")
        expect(page.get_by_role("option")).to_contain_text(["visits_total"])
        # CodeMirror ignores its keys for a moment after the list opens, which would hide the fault.
        page.wait_for_timeout(200)
        for key in keys:
            page.keyboard.press(key)
    page.keyboard.type("-- visits")
    page.wait_for_timeout(300)
    page.keyboard.press("Enter")
    page.keyboard.press("Control+s")
    expect(state(page)).to_have_text("Saved")
    lines = [line.strip() for line in (folder / "beds.sql").read_text().split("\n")]
    assert lines == ["SELECT count(*) AS visits", "visits_total", "visits_total", "-- visits", ""]


def test_a_failure_opens_at_its_line_and_the_run_is_resumed_from_there(page, write, folder):
    write(WARD | {"beds.sql": "-- Beds.\nCREATE TABLE target.beds AS\nSELECT bedd\nFROM source.beds;\n"})
    visit(page, "/pipeline")
    press(page, "Run all")
    expect(page.locator(".cm-line.pointed-at")).to_have_text("SELECT bedd")
    expect(page.get_by_role("alert")).to_contain_text("bedd")
    page.wait_for_function("window.did_handshake")
    type_over(page, WARD["beds.sql"])
    press(page, "Save and resume")
    expect(status_of(page)).to_have_text("done")
    assert suture.step_results("beds", folder)[0].rows == 2


def test_the_editor_completes_previews_cancels_and_minds_the_disk(page, write, folder):
    write(WARD)
    edit(page, "/scripts")
    type_over(page, "DROP TABLE target.beds;\nSELECT count(*) + 40 FROM ")
    page.keyboard.type("source.b")
    page.get_by_role("option", name="source.beds", exact=True).click()
    page.keyboard.press("Control+Enter")
    expect(grids.cells(page)).to_have_text(["42"])

    type_over(page, "SELECT sum(hash(range)) FROM range(1000000000000)")
    press(page, "Preview")
    expect(page.get_by_text("Running the query")).to_be_visible()
    press(page, "Cancel")
    expect(page.get_by_role("alert")).to_contain_text("cancelled")

    write({"beds.sql": "-- Theirs."})
    press(page, "Save")
    press(page, "Drop my changes and reload")
    expect(content(page)).to_have_text("-- Theirs.")
    assert (folder / "beds.sql").read_text() == "-- Theirs."


def test_a_new_file_opens_and_the_unsaved_text_of_the_last_one_waits(page, write, folder):
    write(WARD)
    edit(page, "/scripts")
    type_over(page, "SELECT 'waiting'")
    press(page, "New file")
    for name, words in (("beds.sql", "already"), ("extract/a.sql", "among the data"), ("../a.sql", "outside")):
        page.get_by_label("Path in the pipeline's folder").fill(name)
        press(page, "Create")
        expect(page.get_by_role("alert")).to_contain_text(words)
    page.get_by_label("Path in the pipeline's folder").fill("scripts/new.sql")
    press(page, "Create")
    page.wait_for_url("**new.sql")
    type_over(page, "SELECT 2")
    page.keyboard.press("Control+s")
    wait_for_text(folder / "scripts/new.sql", "SELECT 2")
    box = page.locator(".editor-text").bounding_box()
    assert page.viewport_size["height"] - 60 < box["y"] + box["height"] < page.viewport_size["height"]
    page.locator(".note", has_text="Also not saved").get_by_role("link", name="beds.sql").click()
    expect(content(page)).to_have_text("SELECT 'waiting'")


def test_two_tabs_share_one_draft(page, context, write, folder):
    write(WARD)
    edit(page, "/scripts")
    with context.new_page() as other:
        edit(other, "/scripts")
        type_over(other, "SELECT 'other'")
        expect(content(page)).to_have_text("SELECT 'other'")
        press(other, "Save")
        expect(state(other)).to_have_text("Saved")
    expect(state(page)).to_have_text("Saved")
    assert (folder / "beds.sql").read_text() == "SELECT 'other'"
