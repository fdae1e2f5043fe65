"""What the ETL specification says. `tests/web/test_printing.py` has how it prints."""

import re
from html import unescape

import pytest
from pipeline.helpers import make_pipeline

import suture

SOURCE = {"source/p.csv": "mrn,test\nH0017,A1C\n"}


def words_of(page):
    return " ".join(unescape(re.sub(r"(?s)<style>.*</style>|<[^>]+>", " ", page.replace("<wbr>", ""))).split())


def sections(page):
    return re.findall(r'<h2 id="table-\d+">(\w+)</h2>', page)


def test_only_the_tables_and_steps_that_got_rows_have_field_mappings(demo):
    page = suture.pipeline_docs(demo)
    events = ["visit_occurrence", "condition_occurrence", "drug_exposure", "measurement", "observation"]
    assert sections(page) == ["person", *events, "source_to_concept_map", "person_ids"]
    measurement = words_of(page.partition(">measurement</h2>")[2].partition("<h2")[0])
    assert re.findall(r"From (\w+) step", measurement) == ["vitals", "labs"]
    assert "person_id * patient_id the person_id of the person whose" in measurement
    assert "It wrote no rows in its last run to concept_synonym, drug_strength, relationship." in words_of(page)


def test_before_a_run_a_step_shows_its_default_table_and_names_the_others(demo, tmp_path):
    for name in ("pipeline.yaml", "rules/people.json", "scripts/visits.sql", "scripts/mappings.sql"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes((demo / name).read_bytes())
    page = suture.pipeline_docs(tmp_path, suture.RunOptions(source=demo / "extract", vocab=demo / "vocabulary"))
    assert {"measurement", "drug_exposure"} <= set(sections(page)) and "specimen" not in sections(page)
    assert words_of(page).count("It has not run yet. A code's domain can send its row") == 3


def test_every_row_of_a_list_of_values_is_there(tmp_path):
    rows = [f"('T{n}', {9000 + n})" for n in range(70)]
    script = f"CREATE TEMP TABLE m AS FROM (VALUES {', '.join(rows)}) m (code, concept);"
    script += "CREATE TABLE t AS SELECT concept FROM source.p JOIN m ON test = code;"
    script += "CREATE TABLE codes AS FROM (VALUES (1), (2)) v (n)"
    words = words_of(suture.pipeline_docs(make_pipeline(tmp_path, SOURCE, scripts={"s": script})))
    assert all(row in words for row in rows)
    assert "n one of the values that the statement lists" in words


@pytest.mark.parametrize(
    "script",
    [
        "CREATE TABLE t AS FROM (VALUES ('H0017', 'SECRET'), /* ) */ ('H0018', 'SECRET :)')) v (mrn, finding)",
        "CREATE TABLE t AS FROM source.p JOIN (VALUES (17, 'SECRET'), (18, 'SECRET b')) v (n, finding) ON n = mrn",
        "INSERT INTO death VALUES (17, '2020-01-02', NULL, 0, 0, 'SECRET', 0), (18, NULL, NULL, 0, 0, 'SECRET', 0)",
    ],
)
def test_a_list_with_a_patients_id_is_withheld_whole(tmp_path, script):
    script += "; CREATE TABLE units AS FROM (VALUES ('kg'), ('cm')) v (unit)"
    page = suture.pipeline_docs(make_pipeline(tmp_path, SOURCE, scripts={"s": script}, cdm="5.4"))
    assert [secret for secret in ("SECRET", "H001", "(17", "2020") if secret in page] == []
    assert "VALUES ('[withheld]')" in words_of(page) and "VALUES ('kg'), ('cm')" in words_of(page)


def test_an_insert_by_name_is_not_matched_to_columns_by_position(tmp_path):
    script = "INSERT INTO death BY NAME SELECT 32817 AS death_type_concept_id, length(test) AS person_id FROM source.p"
    assert "[withheld]" not in suture.pipeline_docs(make_pipeline(tmp_path, SOURCE, scripts={"s": script}, cdm="5.4"))
