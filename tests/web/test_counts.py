"""Every count opens onto its rows, and every row onto its trace. The pages say only what the target holds."""

import shutil

import pytest
from playwright.sync_api import expect
from web.grids import cells, filter_on, first_page, header, marked, rows, total

import suture
from benchmarks.browser import visit
from suture.api.running import run_pipeline
from suture.cli.demo_data import run_demo
from suture.web.actions import tables
from suture.web.actions.compared_rows import source_rows_of_code, target_rows_of_code
from suture.web.actions.counted_rows import names_in_condition
from suture.web.actions.ledgers import published_flow
from suture.web.actions.site import Site

PERSONS = """INSERT INTO target.person
    (person_id, gender_concept_id, year_of_birth, race_concept_id, ethnicity_concept_id, person_source_value)
SELECT id, 0, born, 0, 0, id FROM source.patients
"""
MEASURED = """INSERT INTO target.measurement (measurement_id, person_id, measurement_concept_id, measurement_date,
    measurement_type_concept_id, measurement_source_value, value_as_number)
SELECT {}
"""
LABS = MEASURED.format("""l.id, l.patient, 0, l.taken, 0, l.test, l.result FROM source.labs l
JOIN target.person p ON p.person_id = l.patient
WHERE l.state = 'final'""")
WEIGHTS = MEASURED.format("""1000 + patient, patient, 0, taken, 0, 'weight', kg FROM source.weights
JOIN target.person ON person_id = patient""")
PIPELINE = """format: 1
name: ward
cdm: "5.4"
sources:
  patients: {columns: {id: integer, born: integer}}
  labs: {columns: {id: integer, patient: integer, taken: date, result: float}}
  weights: {columns: {patient: integer, taken: date, kg: float}}
reconcile: {source: {patients: {table: patients, id: id}}}
steps:
  - {name: persons, sql: persons.sql}
  - {name: labs, sql: labs.sql}
  - {name: weights, sql: weights.sql}
  - {name: notes, sql: notes.sql}
"""
LAB_LINES = [f"{n},{1 + n % 3},2020-01-{28 - n % 28:02},GLU,{n},{'final' if n < 17 else 'draft'}\n" for n in range(62)]
WARD = {
    "pipeline.yaml": PIPELINE,
    "suture.local.yaml": "source: extract\ntarget: ward.duckdb\n",
    "extract/patients.csv": "id,born\n1,1980\n2,1990\n3,2999\n",
    "extract/labs.csv": "id,patient,taken,test,result,state\n" + "".join(LAB_LINES) + "62,1,2020-01-01,GLU,9,draft\n"
    "63,1,never,GLU,1,final\n",
    "extract/weights.csv": "patient,taken,kg\n1,2020-01-20,70.5\n2,2019-05-05,80\n",
    "persons.sql": PERSONS,
    "labs.sql": LABS,
    "weights.sql": WEIGHTS,
    "notes.sql": "CREATE TABLE target.heavy AS SELECT kg / 3 AS third, NULL::TEXT AS remark FROM source.weights",
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """The pipeline is run once, and each test gets a copy."""
    made = tmp_path_factory.mktemp("converted")
    for name, text in WARD.items():
        (made / name).parent.mkdir(exist_ok=True)
        (made / name).write_text(text)
    run_pipeline(made)
    return made


@pytest.fixture
def ward(folder, converted):
    return shutil.copytree(converted, folder, dirs_exist_ok=True)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def window(page):
    return page.get_by_role("dialog").last


def close(page):
    shown = page.get_by_role("dialog").count()
    window(page).get_by_role("button", name="Close").click()
    expect(page.locator(".dialog")).to_have_count(shown - 1)


def test_overview_does_not_call_a_missing_target_published(page, ward):
    visit(page, "/")
    expect(page.locator(".next")).to_contain_text("The target is published, but the run rejected 1 row.")
    expect(page.locator(".published a", has_text="measurement")).to_contain_text("19")
    (ward / "ward.duckdb").unlink()
    visit(page, "/")
    expect(page.locator(".next")).to_contain_text("The target has nothing from this pipeline.")
    expect(page.locator(".page")).not_to_contain_text("published")


def test_a_row_that_was_rejected_before_a_script_opens_from_the_overview(page, ward):
    visit(page, "/")
    page.locator(".ledger a", has_text="rejected").click()
    expect(marked(window(page))).to_have_text(["never"])
    expect(cells(window(page)).first).to_have_text("65")
    visit(page, "/quality?step=labs&fate=rejected")
    expect(marked(window(page))).to_have_text(["never"])


def test_each_count_of_the_ledger_opens_onto_that_many_rows(page, ward):
    visit(page, "/quality")
    counts = rows(page.locator(".by-table"), "labs").locator(".link")
    expect(counts).to_have_text(["64", "17", "46", "1", "17"])
    for count in counts.all():
        count.click()
        expect(total(window(page))).to_contain_text(f"{count.inner_text()} row")
        expect(cells(window(page)).first).not_to_be_empty()
        close(page)
    rows(page.locator(".by-place"), "WHERE").locator(".ag-cell").first.focus()
    page.keyboard.press("Enter")
    expect(marked(window(page)).first).to_have_text("draft")
    filter_on(window(page), "result").fill(">9")
    page.wait_for_url("**filters**")
    page.reload()
    expect(total(window(page))).to_have_text("45 of 46 rows")
    header(window(page), "result").click()
    expect(cells(window(page)).nth(1)).to_have_text("17")
    close(page)
    page.wait_for_url("**/quality")


def test_the_flow_counts_once_the_rows_that_a_script_wrote_twice(ward, write):
    write({"notes.sql": WARD["notes.sql"] + "; CREATE OR REPLACE TABLE target.heavy AS SELECT * FROM target.heavy"})
    run_pipeline(ward)
    flow = published_flow(Site(ward))
    assert flow.rows["target", "heavy"] == flow.links[("step", "notes"), ("target", "heavy")] == 2
    assert flow.rows["target", "measurement"] == 19


def test_findings_name_the_rows_that_a_filter_left_out(page, ward):
    visit(page, "/quality?tab=Findings")
    press(page, "Compare source and target")
    finding = page.locator(".finding", has_text="46 of 64 rows of source.labs were filtered: WHERE")
    finding.get_by_role("button", name="Rows").click()
    expect(total(window(page))).to_have_text("46 rows")
    expect(window(page)).to_contain_text("These are the rows of source.labs that were filtered: WHERE")
    expect(page.locator(".empty")).to_have_count(0)


def test_a_finding_of_concept_0_opens_onto_its_own_steps_rows(page, ward, write):
    drafts = MEASURED.format("100 + id, patient, 0, taken, 0, test, result FROM source.labs WHERE state = 'draft'")
    write({"notes.sql": drafts})
    run_pipeline(ward)
    visit(page, "/quality?tab=Findings")
    press(page, "Compare source and target")
    finding = page.locator(".finding", has_text="17 of 17 rows that step 'labs' wrote")
    finding.get_by_role("button", name="Rows").click()
    expect(total(window(page))).to_have_text("17 rows")


def test_the_rows_that_a_join_repeated_are_listed(page, ward, write):
    repeating = "CREATE TABLE target.twice AS SELECT l.id FROM source.labs l LEFT JOIN source.flags ON lab::INT = id"
    write({"notes.sql": repeating, "extract/flags.csv": "lab,flag\n5,high\n5,low\n"})
    run_pipeline(ward)
    visit(page, "/quality?tab=Findings")
    press(page, "Compare source and target")
    page.locator(".finding", has_text="join repeated 1 of 63 rows").get_by_role("button", name="Rows").click()
    expect(total(window(page))).to_have_text("1 row")
    expect(cells(window(page))).to_have_text(["7", "5", "3", "2020-01-23", "GLU", "5", "final"])


def test_a_passed_check_reads_as_passed_and_a_failed_one_leads_to_the_source_line(page, ward):
    visit(page, "/quality?tab=Checks&status=all")
    press(page, "Run the checks")
    filter_on(page, "check").fill("The table person ")
    expect(total(page)).to_contain_text("1 of")
    expect(cells(page)).to_have_text(["passed", "", "The table person is present", "0", "1"])
    filter_on(page, "check").fill("year_of_birth beyond")
    rows(page, "year_of_birth beyond").click()
    expect(marked(window(page))).to_have_text(["2999"])
    marked(window(page)).click()
    expect(cells(page.locator(".source-lines"))).to_have_text(["patients.csv", "4", "3", "2999"])
    assert suture.last_checks(ward).result("table_cdmtable_person").summary == "The table person is present"


def test_results_are_the_steps_own_rows_and_lead_to_the_persons_records(page, ward):
    visit(page, "/results?step=labs")
    expect(total(page)).to_contain_text("17 rows")
    visit(page, "/results?step=weights")
    expect(page.locator(".choices button")).to_have_text(["measurement2"])
    cells(page).first.click()
    page.wait_for_url("**id=1001")
    page.reload()
    expect(cells(page.locator(".source-lines"))).to_have_text(["weights.csv", "2", "1", "2020-01-20", "70.5"])
    expect(rows(page.locator(".traced-fields"), "value_as_number")).to_contain_text("weights.kg70.5")

    page.get_by_role("link", name="All records of person 1").click()
    expect(total(page)).to_have_text("8 rows")
    expect(cells(page).first).to_have_text("1980")
    expect(cells(page, 1)).to_contain_text(["2020-01-13", "GLU", "15", "labs.csv, line 17", "2020-01-13 · GLU · 15"])
    expect(cells(page, 4)).to_contain_text(["2020-01-20", "weight", "70.5", "weights.csv, line 2"])


def test_a_row_with_no_id_is_traced_by_its_values(page, ward):
    visit(page, "/results?step=notes")
    rows(page, "26.66").click()
    expect(cells(page.locator(".source-lines"))).to_have_text(["weights.csv", "3", "2", "2019-05-05", "80"])
    assert "26.66" not in page.url


def test_a_profile_has_extremes_rare_values_and_a_chart(page, ward):
    visit(page, "/schemas?side=source&source=labs&source_as=Profile")
    result = cells(page.locator(".of-source"), 4)
    expect(result).to_contain_text(["result", "█", "0", "61", "62"])
    rows(page, "state").click()
    expect(rows(window(page))).to_have_text(["draft46", "final18"])
    profile = tables.table_profile(Site(ward), "source", "patients")
    assert (profile.histograms[1], profile.rarest[1][0]) == ([2, *[0] * 10, 1], ("1980", 1))


def test_a_large_source_is_read_whole_only_when_asked(page, ward, write):
    wide = ",".join(f"c{n}" for n in range(200)) + "\n" + ("1," * 199 + "1\n") * 10_050
    write({"extract/wide.csv": wide})
    visit(page, "/schemas?side=source&source=wide")
    source = page.locator(".of-source")
    expect(source).to_contain_text("cover only its first 10,000")
    press(page, "Read all rows")
    expect(total(source)).to_have_text("10,050 rows · 201 columns")
    expect(source).not_to_contain_text("cover only")


def test_a_ragged_source_row_is_shown_with_its_problem(ward, write):
    write({"extract/tests.csv": "test,name\nGLU,Glucose\nNA\nK,Potassium\n"})
    found = first_page(tables.source_rows(Site(ward), "tests"))
    assert found.rows[:2] == [(2, None, "GLU", "Glucose"), (3, "ragged row: too few fields", None, None)]


def test_a_sample_is_shown_apart_from_the_real_target(page, ward):
    run_pipeline(ward, suture.RunOptions(sample=1))
    visit(page, "/")
    expect(page.locator(".last-run")).to_contain_text("A sample of up to 1 person")
    expect(page.locator(".published a", has_text="person").first).to_have_text("person3")
    page.get_by_role("link", name="Show the sample").click()
    expect(page.locator(".next")).to_contain_text("The sample is converted")
    page.get_by_role("link", name="Results").click()
    expect(total(page)).to_contain_text("1 row ")
    cells(page).first.click()
    expect(cells(page.locator(".source-lines")).first).to_have_text("patients.csv")

    (ward / "ward.duckdb").unlink()
    visit(page, "/quality?source=patients&fate=loaded")
    expect(page.locator(".sample-bar")).to_contain_text("This is a sample of up to 1 person")
    expect(total(window(page))).to_have_text("1 row")


@pytest.mark.parametrize(("width", "height"), [(1024, 600), (800, 600)])
def test_a_small_window_has_a_menu_and_needs_no_scrolling_sideways(page, ward, width, height):
    page.set_viewport_size({"width": width, "height": height})
    for address in ("/", "/schemas", "/quality", "/results"):
        visit(page, address)
        for link in page.locator("nav a").all():
            expect(link).to_be_in_viewport(ratio=1)
        assert page.evaluate("document.documentElement.scrollWidth") <= width, address


def test_the_keyboard_alone_opens_a_rows_trace(page, ward):
    visit(page, "/results?step=weights")
    expect(cells(page).first).to_have_text("1001")
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip to the page")).to_be_focused()
    page.keyboard.press("Enter")
    for _ in range(12):
        if not page.locator(".ag-cell:focus").count():
            page.keyboard.press("Tab")
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(window(page)).to_contain_text("measurement_id 1002")
    page.keyboard.press("Escape")
    expect(cells(page, 1).first).to_be_focused()
    page.keyboard.press("Shift+Tab")
    expect(page.get_by_role("button", name="Full window")).to_be_focused()


@pytest.mark.parametrize(
    ("script", "line", "clause", "names"),
    [
        ("SELECT a, b FROM t WHERE c > 1 ORDER BY b", 1, "WHERE", {"c", "1"}),
        (
            "SELECT a FROM t\nJOIN u ON u.k = t.\"Bed No\"\n AND f(d) = 'a' -- e\nWHERE g",
            2,
            "JOIN u",
            {"k", "Bed No", "AND", "d"},
        ),
        ("SELECT a FROM t JOIN u USING (k)", 1, "JOIN u", {"k"}),
        ("SELECT a FROM t", 5, "WHERE", set()),
    ],
)
def test_the_columns_at_fault_are_those_in_the_condition(script, line, clause, names):
    assert names_in_condition(script, line, clause) == names


def test_the_ledgers_chart_opens_onto_rows(page, ward):
    visit(page, "/quality")
    expect(page.locator(".nicegui-echart canvas")).to_be_visible()
    # The first node is the first source table, at the chart's left edge.
    middle = """chart => {
      const { x, y, dx, dy } = getElement(chart).chart.getModel().getSeriesByIndex(0).getData().getItemLayout(0);
      return { x: x + dx / 2 + 4, y: y + dy / 2 + 8 };
    }"""
    chart = page.locator(".nicegui-echart")
    chart.click(position=chart.evaluate(middle))
    expect(window(page).get_by_role("heading")).to_have_text("Rows of source.labs that were read")
    expect(total(window(page))).to_contain_text("64 rows")


def test_a_codes_counts_open_onto_its_source_rows_and_its_target_rows(page, folder):
    run_demo(folder)
    visit(page, "/quality?tab=Concepts")
    press(page, "Compare source and target")
    counts = rows(page, "Fewer").first.locator(".link")
    expect(counts).to_have_count(3)
    (source, target, gap), code = (
        counts.all_inner_texts(),
        rows(page, "Fewer").first.locator(".ag-cell").nth(2).inner_text(),
    )
    counts.first.click()
    expect(total(window(page))).to_have_text(f"{source} rows")
    expect(rows(window(page)).first).to_contain_text(code)
    window(page).get_by_role("button", name="target rows").click()
    page.wait_for_url("**of=target+rows**")
    page.reload()
    expect(total(window(page))).to_have_text(f"{target} rows")
    cells(window(page)).first.click()
    expect(rows(page.locator(".source-lines"))).to_contain_text(code)
    close(page)
    window(page).get_by_role("button", name="missing rows").click()
    assert gap == "-1"
    expect(total(window(page))).to_contain_text("1 row")
    expect(rows(window(page))).to_contain_text(["rejected"])
    expect(rows(window(page))).to_contain_text([code])

    # The demo has a rules step as well as standardise steps.
    lines = {(line.step, line.verdict): line for line in suture.last_reconciliation(folder).concepts.lines}
    for line in lines.values():
        assert first_page(source_rows_of_code(Site(folder), line).rows).total == line.source_rows, line
        arrived = line.target_rows if line.arrived_rows is None else line.arrived_rows
        assert first_page(target_rows_of_code(Site(folder), line).rows).total == arrived, line


def test_the_list_of_steps_tells_rows_that_were_kept_from_those_that_were_deleted(page, ward, write):
    write(
        {
            "persons.sql": PERSONS + "; INSERT INTO target.death (person_id, death_date) SELECT 1, DATE '2021-01-01'",
            "notes.sql": "DELETE FROM target.death; DELETE FROM target.measurement WHERE measurement_id = 1001",
        }
    )
    run_pipeline(ward)
    visit(page, "/pipeline")
    figures = ["3 rows kept of 4 written", "17 rows written before deletions", "2 rows written before deletions"]
    expect(page.locator(".figures .number", has_text="row")).to_have_text([*figures, "2 rows deleted"])


def test_the_demos_flow_opens_whole_in_a_small_window(page, folder):
    run_demo(folder)
    page.set_viewport_size({"width": 1024, "height": 600})
    visit(page, "/pipeline")
    expect(page.locator(".graph-label").first).to_contain_text("read")
    page.wait_for_function(
        """() => {
          const view = document.querySelector(".graph-view"), node = view.querySelector(".graph-node");
          const isWhole = view.scrollWidth <= view.clientWidth && view.scrollHeight <= view.clientHeight;
          return isWhole && node.getBoundingClientRect().width / node.offsetWidth >= 0.7;
        }"""
    )
