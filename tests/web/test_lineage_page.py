"""The Lineage page, and through it the graph that the workbench draws."""

import re

from pipeline.helpers import make_pipeline, run
from playwright.sync_api import expect

from benchmarks.browser import visit

MARKUP = "<img src=/lure>{{7*7}}`${1}`"
SCRIPT = f"""
CREATE TABLE beds AS SELECT bed AS place, "{MARKUP}" AS note FROM source.beds WHERE ward <> 'shut';
CREATE TABLE places AS SELECT upper(place) AS name FROM beds;
CREATE TABLE shut AS SELECT bed FROM source.beds WHERE ward = 'shut'
"""


def ward(folder):
    return make_pipeline(folder, {"source/beds.csv": f"bed,ward,{MARKUP}\n1,north,a\n"}, scripts={"beds": SCRIPT})


def node(page, name):
    return page.locator(f"[data-node='{name}']")


def drawn(page):
    """The nodes from left to right."""
    return page.locator(".graph-node").evaluate_all(
        "(nodes) => nodes.sort((a, b) => a.offsetLeft - b.offsetLeft).map((node) => node.dataset.node)"
    )


def test_a_column_has_its_own_graph_with_values_first_and_no_empty_table(page, folder):
    run(ward(folder))
    visit(page, "/lineage")
    expect(node(page, "target.beds")).to_be_visible()
    assert drawn(page) == ["source.beds", "target.beds", "target.places"]
    node(page, "target.beds").click()
    page.get_by_role("link", name="place", exact=True).click()
    expect(page.get_by_text("target.beds.place comes from source.beds.bed.")).to_be_visible()
    expect(node(page, "target.beds.place")).to_be_focused()
    assert drawn(page) == ["source.beds.bed", "target.beds.place", "target.places.name"]
    page.get_by_role("checkbox", name="Joins and filters").click()
    expect(page.locator(".graph-label", has_text="filter")).to_have_count(1)
    expect(page.get_by_role("row", name="ward <> 'shut'").get_by_role("link", name="beds.sql, line 1")).to_be_visible()

    node(page, "source.beds.bed").click()
    expect(page.get_by_text("It could also reach target.shut, but no row went that way")).to_be_visible()
    page.get_by_role("checkbox", name="Tables that got no rows").click()
    expect(node(page, "target.shut.bed")).to_be_visible()
    expect(page).to_have_url(re.compile(r"subject=source\.beds\.bed&joins=1&empty=1"))
    page.reload()
    expect(node(page, "target.shut.bed")).to_be_visible()
    page.go_back()
    expect(node(page, "target.beds.place")).to_have_attribute("aria-current", "true")


def test_search_walk_and_zoom_need_no_mouse_and_names_stay_text(page, folder):
    ward(folder)
    page.set_viewport_size({"width": 1024, "height": 600})
    visit(page, "/lineage")
    page.get_by_role("combobox").press_sequentially("beds.note")
    expect(page.get_by_role("option")).to_have_count(1)
    page.keyboard.press("Enter")
    expect(page.locator(".graph-node b").filter(has_text=MARKUP)).to_be_visible()
    expect(node(page, "target.beds.note")).to_be_focused()
    expect(page.get_by_role("option")).to_have_count(0)
    expect(page.get_by_role("combobox")).to_have_value("")
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
    expect(page.locator(".graph-node[aria-current=true]")).to_be_focused()

    sheet = page.locator(".graph-sheet")
    width = sheet.bounding_box()["width"]
    for _ in range(4):
        page.keyboard.press("+")
    assert sheet.bounding_box()["width"] > 2 * width
    view = page.locator(".graph-view")
    scrolled, frame = view.evaluate("(view) => view.scrollLeft"), view.bounding_box()
    page.mouse.move(frame["x"] + 300, frame["y"] + 5)
    page.mouse.down()
    page.mouse.move(frame["x"] + 340, frame["y"] + 5, steps=4)
    page.mouse.up()
    assert view.evaluate("(view) => view.scrollLeft") < scrolled
    page.get_by_role("button", name="Fit").click()
    assert sheet.bounding_box()["width"] == width
    assert page.evaluate("document.documentElement.scrollWidth") <= 1024


def test_an_address_with_an_unknown_column_says_so_and_can_be_left(page, folder):
    ward(folder)
    visit(page, "/lineage?subject=target.beds.plaice")
    expect(page.get_by_role("alert")).to_contain_text("Did you mean 'place'?")
    page.get_by_role("link", name="All tables").click()
    expect(node(page, "source.beds")).to_be_visible()
