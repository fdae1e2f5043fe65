"""The Concepts page in a real browser: no slip, delay or other reviewer can store what the reviewer did not choose."""

import csv
import io

import pytest
from mappings.ward import (
    CONCEPTS,
    GLUCOSE,
    HEART,
    HISTORY,
    ICD,
    IN_URINE,
    MG_DL,
    SODIUM,
    approved,
    make_ward,
    to,
    write_vocabulary,
)
from playwright.sync_api import expect

import suture
from benchmarks.browser import visit
from suture.vocabulary.model import Match
from suture.web.concepts.table import CodeTable, coverage_of

MARKUP = "<img src=/lure>{{7*7}}"
CODES = f"""vocabulary,code,label,count
Lab,GLU,Glucose,600
Lab,NA,Sodium,500
Lab,FH,Antécédent d’infarctus,400
LOINC,1-1,Known,309
UCUM,mg/dl,{MARKUP},200
"""  # noqa: RUF001
SUGGESTIONS = {"GLU": {GLUCOSE: 0.95, IN_URINE: 0.8}, "NA": {SODIUM: 0.7}, "FH": {HISTORY: 0.69}}


@pytest.fixture(scope="session")
def two_targets(tmp_path_factory):
    """A vocabulary that maps LOINC's 1-1 to two concepts."""
    return write_vocabulary(tmp_path_factory.mktemp("two-targets"), links=[(ICD, HEART, "Maps to")])


@pytest.fixture
def project(folder, write, two_targets):
    project = suture.MappingProject(make_ward(folder, two_targets))
    write({"codes.csv": CODES})
    suture.add_codes(project, folder / "codes.csv")
    suggest(project, SUGGESTIONS)
    return project


def suggest(project, scores):
    with project.writing():
        matches = {code: [Match(CONCEPTS[n], score, "") for n, score in each.items()] for code, each in scores.items()}
        project.suggested.save({("Lab", code): each for code, each in matches.items()})


@pytest.fixture(params=[0, 0.15], ids=["at once", "delayed"])
def review(request, page, project, relay):
    """Opens the page through the relay, and only then slows that, so that the page's own files load quickly."""

    def review(query=""):
        open_as(page, "ann", f"{relay.url}/concepts{query}")
        relay.delay = request.param

    return review


def open_as(page, name, address="/concepts"):
    visit(page, address)
    page.get_by_label("Your name").fill(name)
    page.locator(".review").focus()


def shows(page, title):
    """Waits until the card shows this code and takes decisions."""
    expect(page.locator(".review.ready h2")).to_have_text(title)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def from_menu(page, button, item):
    press(page, button)
    page.locator(".q-menu .q-item", has_text=item).click()


def row(page, code):
    return page.locator(".code-list .ag-row", has=page.get_by_text(code, exact=True)).last


def stored(project):
    return {code.code: (code.status, approved(code)) for code in project.codes().codes if code.mappings}


def test_a_comment_keeps_the_chosen_candidate(page, project, review):
    review()
    page.keyboard.type("2cfasting, as I read it\na")
    shows(page, "Sodium")
    assert stored(project) == {"GLU": ("approved", [IN_URINE])}
    page.keyboard.press("k")
    expect(page.locator(".comment")).to_contain_text(["fasting, as I read it"])
    expect(page.locator(".mapping")).to_contain_text("approved by ann")


def test_typing_never_decides(page, project, review):
    review()
    page.keyboard.type("sair flair\n")
    expect(page.get_by_text("Back to the suggestions")).to_be_visible()
    expect(page.get_by_label("Search the vocabulary")).to_have_value("air flair")
    from_menu(page, "Add codes", "From a column")
    page.keyboard.type("fair")
    expect(page.get_by_role("dialog").get_by_label("Code", exact=True)).to_be_visible()
    page.keyboard.type("fair")
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)
    page.locator(".review").focus()
    page.keyboard.type("the fair")
    press(page, "Next code")
    shows(page, "Sodium")
    assert stored(project) == {}


def test_a_second_click_or_key_does_not_decide_the_next_code(page, project, review):
    review()
    twice = """async (act) => {
        const key = () => document.activeElement.dispatchEvent(new KeyboardEvent("keydown", {key: "i", bubbles: true}));
        const once = act === "key" ? key : () => document.querySelector(".approve").click();
        once();
        await new Promise((resolve) => setTimeout(() => resolve(once()), 300));
    }"""
    page.evaluate(twice, "click")
    shows(page, "Sodium")
    page.evaluate(twice, "key")
    shows(page, "Antécédent d’infarctus")  # noqa: RUF001
    # The key is pressed while Sodium is on its way, so it was meant for neither code.
    page.evaluate("""() => ["k", "f"].forEach((key) =>
        document.activeElement.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true})))""")
    shows(page, "Sodium")
    page.keyboard.press("k")
    shows(page, "Glucose")
    assert stored(project) == {"GLU": ("approved", [GLUCOSE]), "NA": ("ignored", [])}


def test_another_tabs_decisions_move_no_click_and_a_conflict_can_be_retried(page, context, project, review):
    review("?status=open")
    page.keyboard.type("cmy reason")
    with context.new_page() as other:
        open_as(other, "bo")
        other.keyboard.type("2a")
        shows(other, "Sodium")
    suggest(project, {"GLU": {SODIUM: 1}})
    press(page, "Approve")
    expect(page.get_by_role("alert")).to_contain_text("Not saved: bo approved this code")
    shows(page, "Glucose")
    expect(page.locator(".chosen")).to_contain_text(["Glucose in Urine"])
    press(page, "Approve")
    shows(page, "Sodium")
    (mapping,) = project.code("GLU").mappings
    assert (mapping.concept_id, mapping.author, [(r.by, r.comment) for r in mapping.reviews]) == (
        IN_URINE,
        "bo",
        [("ann", "my reason")],
    )
    expect(row(page, "GLU")).to_have_count(0)
    project.decide("NA", "ignored", by="bo")
    row(page, "FH").get_by_text("FH").click()
    expect(page.locator(".review .about")).to_contain_text("FH")


def test_the_vocabularys_targets_are_shown_and_dropped_only_when_agreed(page, project, review):
    review("?vocabulary=LOINC&code=1-1")
    expect(page.locator(".now")).to_contain_text("Each of its 309 rows makes 2 rows")
    expect(page.locator(".chosen")).to_have_count(2)
    page.keyboard.type("1a")
    expect(page.get_by_role("alert")).to_contain_text("loses 309 rows, because Heart disease (105) will no longer")
    shows(page, "Known")
    page.keyboard.press("Escape")
    assert stored(project) == {}
    page.keyboard.press("i")
    expect(page.locator(".notice")).to_contain_text("Ignored 1-1. No row changes. Each of its 309 rows makes 2 rows")
    page.keyboard.press("k")
    shows(page, "Known")
    expect(page.locator(".now")).to_contain_text("That comes from the vocabulary")
    page.keyboard.type("1a")
    expect(page.get_by_role("alert")).to_contain_text("loses 309 rows")
    shows(page, "Known")
    page.keyboard.press("y")
    shows(page, MARKUP)
    assert stored(project) == {"1-1": ("approved", [IN_URINE])}


def test_a_unit_cannot_be_approved_as_a_condition(page, project, review):
    review("?vocabulary=UCUM&code=mg/dl")
    page.keyboard.type("sheart\n")
    expect(page.get_by_label("domain", exact=True)).to_have_value("Unit")
    page.get_by_label("domain", exact=True).select_option("Condition")
    page.locator(".candidate", has_text="Heart disease").click()
    expect(page.locator(".preview")).to_contain_text("unit_concept_id takes only Unit")
    page.keyboard.press("a")
    expect(page.get_by_role("alert")).to_contain_text("unit_concept_id takes only Unit")
    assert stored(project) == {}


def test_a_cut_connection_loses_no_comment_and_claims_no_decision(page, project, relay):
    open_as(page, "ann", f"{relay.url}/concepts")
    relay.hold()
    page.keyboard.type("2cfasting\na")
    relay.cut()
    expect(page.locator(".review").get_by_role("alert")).to_contain_text("your comment may not be saved")
    expect(page.get_by_label("Comment")).to_have_value("fasting")
    assert stored(project) == {}
    relay.restore()
    press(page, "Approve")
    shows(page, "Sodium")
    (mapping,) = project.code("GLU").approved()
    assert (mapping.concept_id, [comment.text for comment in mapping.comments]) == (IN_URINE, ["fasting"])


def test_only_a_strong_suggestion_is_approved_by_one_key(page, project):
    open_as(page, "ann", "/concepts?vocabulary=Lab&code=NA")
    page.keyboard.press("a")
    shows(page, "Antécédent d’infarctus")  # noqa: RUF001
    page.keyboard.press("a")
    expect(page.get_by_role("alert")).to_contain_text("No concept is chosen")
    assert stored(project) == {"NA": ("approved", [SODIUM])}


def test_several_targets_with_a_value_and_a_unit_are_stored_cleared_and_undone(page, project):
    open_as(page, "ann")
    for key, words, name in ("+", "sodium", "Sodium in"), ("v", "heart", "Heart"), ("u", "milligram", "milligram"):
        page.keyboard.type(f"{key}{words}\n")
        page.locator(".candidate", has_text=name).click()
    expect(page.locator(".preview")).to_contain_text("makes 2 rows")
    press(page, "Drop Sodium in Serum or Plasma")
    expect(page.locator(".preview")).to_contain_text("It also gets the unit milligram per deciliter")
    press(page, "Approve")
    shows(page, "Sodium")
    targets = [("Maps to", GLUCOSE), ("Maps to value", HEART), ("Maps to unit", MG_DL)]
    assert [mapping.target for mapping in project.code("GLU").approved()] == targets
    project.review("GLU", "approved", by="bo")
    page.keyboard.press("k")
    expect(page.locator(".mapping").first).to_contain_text("reviewed as approved by bo")
    page.locator(".candidate").first.click()
    page.keyboard.press("x")
    expect(page.get_by_role("alert")).to_contain_text("is locked")
    shows(page, "Glucose")
    page.keyboard.press("y")
    expect(page.locator(".review.ready .notice")).to_have_text("Cleared GLU.")
    assert stored(project) == {}
    press(page, "Undo")
    expect(page.locator(".notice")).to_contain_text("Undone")
    assert len(project.code("GLU").approved()) == 3
    from_menu(page, "More for this code", "History")
    expect(page.get_by_role("dialog")).to_contain_text("cleared GLU (undone)")


def test_many_codes_are_decided_and_removed_after_they_are_shown(page, project):
    open_as(page, "ann")
    from_menu(page, "Many codes", "Approve")
    expect(page.get_by_role("button", name="Approve 1 code with 600 rows")).to_be_visible()
    page.get_by_label("Lowest score").fill("0.6")
    expect(page.get_by_role("button", name="Approve 3 codes")).to_be_visible()
    page.get_by_role("dialog").get_by_text("Family history of clinical finding (104)").click()
    press(page, "Approve 2 codes with 1,100 rows")
    press(page, "approved: 2 codes, 1,100 rows")
    expect(page.locator(".code-list .grid-total")).to_have_text("2 codes")
    assert stored(project) == {"GLU": ("approved", [GLUCOSE]), "NA": ("approved", [SODIUM])}
    press(page, "open: 3 codes, 909 rows")
    page.get_by_label("Find a code").fill("antecedent d'inf")
    expect(page.locator(".code-list .grid-total")).to_have_text("1 code")
    page.reload()
    from_menu(page, "Many codes", "Remove")
    press(page, "Remove 1 code")
    expect(page.locator(".review.ready .notice")).to_contain_text("Removed 1 code")
    assert project.codes().total == 4
    press(page, "Undo")
    expect(page.locator(".review .about")).to_contain_text("FH")


def test_suggest_shows_its_progress_and_can_be_stopped(page, project, write, folder):
    write({"many.csv": "code,label\n" + "".join(f"c{n},glucose {n}\n" for n in range(20_000))})
    suture.add_codes(project, folder / "many.csv", vocabulary="Lab")
    open_as(page, "ann", "/concepts?vocabulary=Lab&code=c0")
    press(page, "Suggest")
    expect(page.get_by_text("Suggesting concepts: ")).to_be_visible()
    press(page, "Stop")
    expect(page.get_by_text("Stopped. Found suggestions")).to_be_visible()
    assert 3 <= project.coverage().codes["suggested"] < 20_000


def test_a_small_window_shows_the_statuses_targets_and_scores(page, project):
    for code, status in {"NA": "approved", "FH": "flagged", "mg/dl": "ignored"}.items():
        project.decide(code, status)
    page.set_viewport_size({"width": 1024, "height": 600})
    open_as(page, "ann")
    cells = (row(page, "GLU").locator(".ag-cell", has_text=words) for words in ("Glucose in Serum", "0.95"))
    chips = page.locator(".statuses .chip")
    expect(chips).to_have_count(7)
    for each in (*cells, *chips.all(), page.locator(".decisions button").last):
        expect(each).to_be_in_viewport(ratio=0.99)


def test_a_concepts_parents_are_shown_beside_it(page, project):
    open_as(page, "ann")
    page.keyboard.type("sglucose serum\n")
    page.locator(".candidate", has_text="Glucose in Serum").click()
    expect(page.locator(".relatives")).to_contain_text("Parents: Chemistry")


def test_mappings_are_exported_and_imported(page, project):
    project.decide("GLU", "approved", [to(GLUCOSE)], by="bo")
    open_as(page, "ann")
    from_menu(page, "More", "Export")
    press(page, "Export")
    expect(page.get_by_role("alert")).to_contain_text("only one source vocabulary")
    page.get_by_label("Source vocabulary").click()
    page.get_by_role("option", name="Lab").click()
    with page.expect_download() as download:
        press(page, "Export")
    content = download.value.path().read_bytes()
    assert next(csv.DictReader(io.StringIO(content.decode())))["conceptId"] == str(GLUCOSE)
    press(page, "Close")
    from_menu(page, "More", "Import")
    page.locator("input[type=file]").set_input_files({"name": "theirs.csv", "mimeType": "text/csv", "buffer": content})
    expect(page.get_by_text("File: theirs.csv")).to_be_visible()
    press(page, "Import")
    expect(page.get_by_role("alert")).to_contain_text("use the field Source vocabulary")
    page.get_by_label("Source vocabulary, if").fill("Theirs")
    press(page, "Import")
    expect(page.locator(".messages")).to_contain_text("Read 3 codes as usagi: 3 new")
    assert approved(project.code(("Theirs", "GLU"))) == [GLUCOSE]


def test_any_table_is_imported_once_its_columns_are_named(page, project):
    open_as(page, "ann")
    from_menu(page, "More", "Import")
    sheet = {"name": "sheet.csv", "mimeType": "text/csv", "buffer": f"Test;OMOP\nNA;{SODIUM}\n".encode()}
    page.locator("input[type=file]").set_input_files(sheet)
    expect(page.get_by_text("File: sheet.csv")).to_be_visible()
    page.get_by_label("Source vocabulary, if").fill("Lab")
    page.get_by_text("Name the columns").click()
    for field, name in ("Source code *", "Test"), ("Concept id *", "OMOP"):
        page.get_by_label(field).click()
        page.get_by_role("option", name=name).click()
        expect(page.get_by_role("option")).to_have_count(0)
    press(page, "Import")
    expect(page.locator(".review.ready .notice")).to_contain_text("1 given mappings")
    assert stored(project) == {"NA": ("approved", [SODIUM])}
    press(page, "Undo")
    expect(page.locator(".notice")).to_contain_text("Undone: you had imported NA")
    assert stored(project) == {}


def test_two_reviewers_work_at_once_and_lose_nothing(page, context, project, write, folder):
    write({"many.csv": "code,label,count\n" + "".join(f"c{n},Test {n},{99 - n}\n" for n in range(13))})
    suture.add_codes(project, folder / "many.csv", vocabulary="Lab")
    suggest(project, {f"c{n}": {GLUCOSE: 0.9, SODIUM: 0.8} for n in range(13)})
    with context.new_page() as other:
        reviewers = [(page, "ann", 0, "1"), (other, "bo", 6, "2")]
        for tab, name, first, _ in reviewers:
            open_as(tab, name, f"/concepts?vocabulary=Lab&code=c{first}")
        for n in range(6):
            for tab, _, first, _ in reviewers:
                shows(tab, f"Test {first + n}")
            for tab, name, first, key in reviewers:
                tab.keyboard.type(f"{key}c{name} {first + n}\na")
        shows(other, "Test 12")
        expect(row(page, "c11")).to_contain_text("approved")
    found = [project.code(f"c{n}") for n in range(12)]
    assert [(approved(code), code.mappings[0].author, code.comments[0].text) for code in found] == [
        ([GLUCOSE], "ann", f"ann {n}") if n < 6 else ([SODIUM], "bo", f"bo {n}") for n in range(12)
    ]


def test_the_table_follows_each_change_as_a_new_one_would(project):
    table = CodeTable(project)
    changes = [
        lambda: project.decide("GLU", "rejected", by="ann"),
        lambda: project.decide("NA", "approved", by="ann"),
        lambda: suggest(project, {"FH": {HEART: 0.5}}),
        lambda: project.remove(["NA"], by="ann"),
        lambda: project.undo(by="ann"),
    ]
    for change in changes:
        assert table.latest() is table.latest()
        change()
        assert table.latest() == CodeTable(suture.MappingProject(project.folder)).latest()
        assert coverage_of(table.latest()) == project.coverage()
    assert table.latest()["target"].to_pylist() == [
        *(CONCEPTS[n].concept_name for n in (IN_URINE, SODIUM, HEART)),
        "Glucose in Urine; Heart disease (from the vocabulary)",
        None,
    ]
