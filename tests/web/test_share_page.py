"""The Share page writes the report, the specification and an export, and the browser downloads them."""

import zipfile

from pipeline.helpers import make_pipeline, run
from playwright.sync_api import expect

from benchmarks.browser import visit

SCRIPT = "CREATE TABLE t AS SELECT ward -- Ann opted out\nFROM source.p\nWHERE mrn <> 'H0017'"


def card(page, folder, name):
    make_pipeline(folder, {"source/p.csv": "mrn,ward\nH0016,North\n"}, scripts={"s": SCRIPT})
    visit(page, "/share")
    return page.get_by_role("region", name=name)


def downloaded(page, card):
    with page.expect_download() as download:
        card.get_by_role("link", name="Download").click()
    return download.value.suggested_filename, download.value.path()


def test_the_report_says_what_it_needs_and_is_then_downloaded(page, folder):
    report = card(page, folder, "Conversion report")
    report.get_by_role("button", name="Write the report").click()
    expect(report.get_by_role("alert")).to_contain_text("Run the pipeline first")
    run(folder)
    report.get_by_label("Smallest count to show").fill("few")
    page.keyboard.press("Enter")
    expect(report.get_by_role("alert")).to_contain_text("must be a whole number")
    report.get_by_label("Smallest count to show").fill("5")
    page.keyboard.press("Enter")
    name, file = downloaded(page, report)
    assert name == "ward-report.html" and "those under 5 are withheld" in file.read_text()
    report.get_by_label("Smallest count to show").fill("1")
    expect(report.get_by_role("link", name="Download")).to_have_count(0)
    page.keyboard.press("Enter")
    expect(report.get_by_text("It has exact counts")).to_be_visible()
    assert "those under 5 are withheld" in page.request.get("/share/ward-report.html").text()


def test_the_specification_has_comments_only_on_request(page, folder):
    specification = card(page, folder, "ETL specification")
    specification.get_by_role("button", name="Write the specification").press("Enter")
    text = downloaded(page, specification)[1].read_text()
    assert "CREATE TABLE t" in text and "Ann" not in text and "H0017" not in text
    with page.expect_popup() as opened:
        specification.get_by_role("link", name="Open to read or print").click()
    with opened.value as document:
        expect(document.get_by_role("heading", name="test: ETL specification")).to_be_visible()
    specification.get_by_role("checkbox").click()
    page.wait_for_url("**comments=1")
    visit(page, page.url)
    specification.get_by_role("button", name="Write the specification").click()
    assert "Ann opted out" in downloaded(page, specification)[1].read_text()


def test_an_export_names_the_lines_to_check_before_it_is_downloaded(page, folder):
    export = card(page, folder, "Export")
    export.get_by_role("button", name="Write the export").click()
    expect(export.get_by_text("s.sql, a value is compared with an id")).to_be_visible()
    expect(export.get_by_role("link", name="3", exact=True)).to_have_attribute("href", "/scripts?file=s.sql&line=3")
    names = zipfile.ZipFile(downloaded(page, export)[1]).namelist()
    assert {"pipeline.yaml", "s.sql"} <= set(names)
    assert [name for name in names if "source" in name or "local" in name] == []
