"""A number that opens shows exactly the rows that it counted, or the page says what it shows instead."""

from itertools import product

import pytest
from pipeline.helpers import make_pipeline, run
from playwright.sync_api import expect
from steps.coded import USUAL, dated_map, vocabulary
from web.grids import cells, first_page, total
from web.links import Walk

import suture
from benchmarks.browser import visit
from suture.cli.demo_data import run_demo
from suture.quality.reconcile.running import ReconcileOptions
from suture.web.actions.compared_rows import figure_rows, missing_rows_of_code, source_rows_of_code
from suture.web.actions.site import Site

PEOPLE = """
    INSERT INTO target.person (person_id, gender_concept_id, year_of_birth, race_concept_id, ethnicity_concept_id,
        person_source_value)
    SELECT ascii(id), CASE min(sex) WHEN 'F' THEN 8532 ELSE 8507 END, min(born)::INT, 0, 0, id
    FROM source.people GROUP BY id;
    INSERT INTO target.visit_occurrence (visit_occurrence_id, person_id, visit_concept_id, visit_start_date,
        visit_end_date, visit_type_concept_id)
    SELECT stay::INT, person_id, 0, began::DATE, ended::DATE, 0 FROM source.stays
    JOIN target.person ON person_source_value = who
    WHERE ended IS NOT NULL"""
EVENTS = """who,day,code
a,2000-01-01,reused
b,2001-01-01,reused
nobody,2002-01-01,reused
a,2020-01-01,reused
b,2021-01-01,reused
a,1960-01-01,reused
a,2020-01-01,cond
a,never,cond
b,2020-01-02,
a,2020-01-03,too,wide
"""
FILES = {
    "source/people.csv": "id,sex,born,died\na,F,1950,\na,F,1950,2022-01-01\nb,M,1990,\n",
    "source/stays.csv": "stay,who,began,ended\n1,a,2000-01-01,2000-01-03\n2,a,2001-01-01,2001-01-04\n"
    "3,b,2020-01-01,2020-01-01\n4,b,2021-01-01,\n5,nobody,2020-01-01,2020-01-03\n",
    "source/events.csv": EVENTS,
    "people.sql": PEOPLE,
    "tidy.sql": "DELETE FROM target.procedure_occurrence WHERE procedure_date = '2021-01-01'",
}
SOURCE = {
    "patients": {"table": "people", "id": "id", "gender": "sex", "birth_year": "born"},
    "deaths": {"table": "people", "patient": "id", "date": "died"},
    "visits": {"table": "stays", "patient": "who", "start": "began", "end": "ended"},
}


def convert(folder, events=USUAL, files=None, source=SOURCE):
    steps = [{"name": "people", "sql": "people.sql"}, {"name": "events", "standardise": events}]
    steps = [step for step in (*steps, {"name": "tidy", "sql": "tidy.sql"}) if all(step.values())]
    run(
        make_pipeline(
            folder, vocabulary() | FILES | (files or {}), cdm="5.4", steps=steps, reconcile={"source": source}
        )
    )
    return suture.reconcile(folder, ReconcileOptions())


def column(counted, name):
    page = first_page(counted.rows)
    return [row[[each.name for each in page.columns].index(name)] for row in page.rows]


def test_every_number_that_opens_has_as_many_rows(page, folder):
    convert(folder)
    opened = Walk(page, most_rows=2).everything()
    assert len(opened) > 30
    differing = [each for each in opened if each.number != each.rows and "The check counts" not in each.says]
    assert [each[:3] for each in differing] == [("2 written target.procedure_occurrence", 2, 1)]
    assert "that the target has now" in differing[0].says


@pytest.mark.slow
def test_every_statistic_has_the_rows_that_it_counted(tmp_path):
    def rows(figure, role):
        table = statistics.tables[figure.part][role == "target"]
        return figure_rows(Site(tmp_path), figure, role, table)

    statistics = convert(tmp_path).statistics
    counts = [*statistics.figures, *(band for bands in statistics.bands.values() for band in bands)]
    for figure, role in product((each for each in counts if not each.over), ("source", "target")):
        if count := getattr(figure, role):
            assert first_page(rows(figure, role).rows).total == count, (figure, role)
    assert column(rows(statistics.figure("deaths"), "source"), "died") == ["2022-01-01"]
    assert column(rows(statistics.figure("visit_days_mean"), "source"), "days of stay") == [0, 2, 2, 3]
    assert column(rows(statistics.figure("age_mean"), "target"), "age at first visit") == [30, 50]


def test_a_statistic_opens_onto_rows_that_lead_to_their_source(page, folder):
    convert(folder)
    visit(page, "/quality?tab=Statistics")
    page.locator(".ag-row", has_text="2 to 3 days").locator(".link").last.click()
    page.wait_for_url("**of=target+rows**")
    page.reload()
    window = page.get_by_role("dialog")
    expect(window.get_by_role("heading")).to_have_text("Length of stay: 2 to 3 days")
    expect(total(window)).to_contain_text("2 rows")
    cells(window, 1).first.click()
    expect(cells(page.locator(".source-lines"))).to_contain_text(["stays.csv", "3", "2001-01-04"])


@pytest.mark.slow
def test_a_reused_codes_rows_and_gap_are_those_of_one_meaning(tmp_path):
    result, site = convert(tmp_path), Site(tmp_path)
    lines = {line.concept_id: line for line in result.concepts.lines if line.code == "reused"}
    found = {concept: column(source_rows_of_code(site, line), "line") for concept, line in lines.items()}
    assert found == {1: [2, 3, 4], 3: [5, 6], 0: [7]}
    assert column(missing_rows_of_code(site, lines[1]), "clause") == ["unknown person, in column who"]
    assert column(missing_rows_of_code(site, lines[3]), "step") == ["tidy"]


@pytest.mark.slow
def test_periods_with_one_meaning_share_a_line(tmp_path):
    periods = (1, "1970-01-01", "2009-12-31"), (9, "2010-01-01", "2014-12-31"), (1, "2015-01-01", "2099-12-31")
    mapping = {"people.sql": f"{PEOPLE}; {dated_map('ours', *periods)}"}
    events = "who,day,code\n" + "".join(f"a,{year}-01-01,ours\n" for year in (2000, 2012, 2020))
    lines = convert(tmp_path, files=mapping | {"source/events.csv": events}).concepts.lines
    (line,) = (line for line in lines if line.concept_id == 1)
    assert (line.source_rows, line.source_patients, line.arrived_rows) == (2, 1, 2)
    assert column(source_rows_of_code(Site(tmp_path), line), "day") == ["2000-01-01", "2020-01-01"]


@pytest.mark.slow
def test_the_gap_of_a_querys_code_opens_onto_that_codes_rows(tmp_path):
    query = """
        SELECT who, e.day AS began, e.code AS diagnosis FROM source.events e
        LEFT JOIN source.labels l ON l.code = e.code"""
    labels = {"source/labels.csv": "code,label\n" + "".join(f"{n},x\n" for n in ("cond", *range(9)))}
    declared = {name: value for name, value in USUAL.items() if name != "from"} | {
        "query": query,
        "code": "diagnosis",
        "start": "began",
    }
    (line,) = (line for line in convert(tmp_path, declared, labels).concepts.lines if line.code == "cond")
    assert column(source_rows_of_code(Site(tmp_path), line), "began") == ["2020-01-01", "never"]
    missing = missing_rows_of_code(Site(tmp_path), line)
    found = first_page(missing.rows)
    (row,) = (dict(zip((each.name for each in found.columns), cells, strict=True)) for cells in found.rows)
    assert [row[name] for name in missing.at_fault(row)] == ["never"]


@pytest.mark.slow
def test_a_table_of_concept_ids_opens_by_their_value(tmp_path):
    source = {"events": [{"table": "events", "patient": "who", "concept": "code"}]}
    result = convert(tmp_path, None, {"source/events.csv": "who,code\na,1\nb,01\na,2\n"}, source)
    (line,) = (line for line in result.concepts.lines if line.concept_id == 1)
    assert line.source_rows == 2
    assert column(source_rows_of_code(Site(tmp_path), line), "code") == ["1", "01"]
    assert column(missing_rows_of_code(Site(tmp_path), line), "who") == ["a", "b"]


@pytest.mark.slow
def test_the_gap_of_a_rules_value_opens_onto_the_rows_that_a_script_deleted(tmp_path):
    run_demo(folder := tmp_path / "demo")
    script = folder / "scripts/visits.sql"
    script.write_text(script.read_text() + "DELETE FROM target.measurement WHERE person_id = 1;")
    run(folder)
    lines = [line for line in suture.reconcile(folder).concepts.having("Fewer") if line.step == "people"]
    assert len(lines) == 2
    for line in lines:
        assert column(missing_rows_of_code(Site(folder), line), "patient_id") == ["H0001"] * -line.gap
