"""Tracing a row to its statement and source lines, and saying truly why a row has none."""

import csv
import json
import random
import shutil
import sqlite3
from contextlib import closing

import duckdb
import pytest
from lineage.test_steps import MODEL, PEOPLE, invoke, loading
from pipeline.helpers import make_pipeline, query, run, write_files
from steps.coded import CONCEPTS, USUAL, vocabulary
from steps.coded import PEOPLE as PERSONS_WITH_NAMES

import suture

SOURCE = {"source/people.csv": PEOPLE}
PERSON = "INSERT INTO person (person_id, gender_concept_id, year_of_birth, race_concept_id, ethnicity_concept_id)"
PERSONS = f"{PERSON}\nSELECT CAST(id AS INT), 0, 1980, 0, 0 FROM source.people;\n"
TARGETS = ["target.duckdb", "target.sqlite", "parquet"]


def lines(found):
    return [(line.file, line.line) for line in found.lines]


def places(found):
    return [site.place for site in found.statements]


def values(found):
    return {field.column: field.value for field in found.fields}


def cells(demo, found):
    (line,) = found.lines
    with (demo / "extract" / line.file).open(newline="") as file:
        rows = list(csv.reader(file))
    return dict(zip(rows[0], rows[line.line - 1], strict=True))


def change(target, table, statement):
    """Changes the target as another program would."""
    if target.suffix == ".sqlite":
        with closing(sqlite3.connect(target)) as connection:
            connection.executescript(statement)
    elif target.suffix == ".duckdb":
        with duckdb.connect(target) as connection:
            connection.execute(statement)
    else:
        file = target / f"{table}.parquet"
        duckdb.connect().execute(f"CREATE TABLE {table} AS FROM '{file}'; {statement}; COPY {table} TO '{file}'")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("table", "rows", "step", "column", "cell"),
    [
        ("measurement", "unit_concept_id = 8582", "people", "value_source_value", "height_cm"),
        ("measurement", "measurement_source_value = 'SBP'", "labs", "value_source_value", "result"),
        ("drug_exposure", "TRUE", "prescriptions", "drug_source_value", "rxnorm"),
    ],
)
def test_an_event_is_traced_to_its_line(demo, table, rows, step, column, cell):
    listing = f"SELECT {table}_id, source_subject FROM {table} JOIN person_ids ON target_subject = person_id"
    event, patient = random.Random(cell).choice(query(demo / "omop.duckdb", f"{listing} WHERE {rows} ORDER BY 1"))
    found = suture.trace_row(table, event, demo)
    line = cells(demo, found)
    assert (found.step, found.warnings, line["patient_id"], line[cell]) == (step, [], patient, values(found)[column])
    assert [source.column for field in found.fields if field.column == column for source in field.sources] == [cell]


@pytest.mark.slow
def test_a_person_is_traced_to_a_line_and_a_rule(demo):
    ((patient, person),) = query(demo / "omop.duckdb", "FROM person_ids ORDER BY target_subject DESC LIMIT 1")
    found = suture.trace_row("target.person", person, demo)
    assert (cells(demo, found)["patient_id"], found.lines[0].rules, found.warnings) == (patient, ("patients.csv",), [])
    assert [field.sources for field in found.fields if field.column == "year_of_birth"] == [
        [("source.patients", "born")]
    ]


@pytest.mark.slow
def test_a_scripts_row_shows_its_line_statement_and_source_columns(demo):
    found = json.loads(invoke("trace", "visit_occurrence", 2, "--pipeline", demo, "--json"))
    assert (found["step"], found["total_lines"], found["warnings"]) == ("visits", 1, [])
    assert found["statements"][0]["expression"].startswith("INSERT INTO target.visit_occurrence")
    (field,) = (field for field in found["fields"] if field["column"] == "visit_concept_id")
    assert field["sources"] == [{"table": "source.admissions", "column": "kind"}]
    listing = "SELECT source_subject FROM visit_occurrence JOIN person_ids ON target_subject = person_id"
    line = cells(demo, suture.trace_row("visit_occurrence", 2, demo))
    assert query(demo / "omop.duckdb", f"{listing} WHERE visit_occurrence_id = 2") == [(line["patient_id"],)]
    assert "no row of target.person" in invoke(
        "trace", "person", "person_id=1' OR '1'='1", "--pipeline", demo, status=1
    )
    assert "Did you mean 'person'" in invoke("trace", "persons", 1, "--pipeline", demo, status=1)


@pytest.mark.slow
def test_an_era_is_said_to_come_from_other_rows(demo):
    found = suture.trace_row("drug_era", 1, demo)
    assert (found.lines, found.warnings, len(found.statements)) == ([], [], 1)
    assert "worked out from rows of target.drug_exposure" in found.notes[0]


def test_a_row_of_a_standardise_query_has_the_line_of_its_source_and_not_of_the_script(tmp_path):
    code = next(code for _, code, *_ in CONCEPTS.values())

    settings = {key: value for key, value in USUAL.items() if key != "from"} | {"query": "dx.sql"}
    files = vocabulary() | {
        "source/dx.csv": f"who,day,code\na,1999-01-01,{code}\na,2020-01-02,{code}\na,2020-01-03,{code}\n",
        "dx.sql": "SELECT * FROM source.dx WHERE day >= '2020-01-01'",
        "people.sql": PERSONS_WITH_NAMES,
    }
    steps = [{"name": "people", "sql": "people.sql"}, {"name": "dx", "standardise": settings}]
    record = run(make_pipeline(tmp_path, files, cdm="5.4", steps=steps), vocab=tmp_path / "vocab")
    (table,) = (name for name, rows in record.step("dx").tables.items() if rows)
    shown = invoke("trace", table, 2, "--pipeline", tmp_path, "--vocab", tmp_path / "vocab")
    assert "made by step dx\nFrom dx.csv, line 4\n" in shown


def test_a_loaded_row_is_traced_by_key_number_or_values(tmp_path):
    run(loading(tmp_path / "keyed", style="upsert", key=["id"], sources={"people": {"columns": {"id": "integer"}}}))
    assert "From people.csv, line 3" in invoke("trace", "people", 2, "--pipeline", tmp_path / "keyed")
    run(loading(tmp_path / "sorted", sort=["id desc"]))
    assert lines(suture.trace_row("people", 1, tmp_path / "sorted")) == [("people.csv", 3)]
    assert "line 2" in invoke("trace", "people", "sex=M", "ward=A", "--pipeline", tmp_path / "sorted")


def test_a_changed_source_and_an_earlier_delivery_are_said_plainly(tmp_path):
    run(loading(tmp_path, style="upsert", key=["id"]))
    write_files(tmp_path, {"source/people.csv": "id,Born On,sex,ward,note\n2,1990-04-05,F,C,y\n"})
    moved = suture.trace_row("people", 2, tmp_path)
    assert (lines(moved), len(moved.warnings)) == ([("people.csv", 3)], 1)
    assert "people.csv has changed or moved since the run" in moved.warnings[0]
    run(tmp_path)
    kept, updated = (suture.trace_row("people", key, tmp_path) for key in (1, 2))
    assert (lines(updated), updated.warnings) == ([("people.csv", 2)], [])
    assert (lines(kept), kept.step, len(kept.warnings)) == ([("people.csv", 2)], "people", 1)
    assert "from an earlier delivery of people.csv" in kept.warnings[0]


def test_a_later_update_is_shown_with_the_row(tmp_path):
    load = {"name": "l", "load": {"from": "source.people", "into": "target.people", "key": ["id"]}}
    files = SOURCE | {"s.sql": "INSERT INTO people (id) VALUES ('3');\nUPDATE people SET note = ward"}
    run(make_pipeline(tmp_path, files, steps=[load, {"name": "s", "sql": "s.sql"}]))
    found, written_out = (suture.trace_row("people", key, tmp_path) for key in (1, 3))
    assert ([site.step for site in found.statements], found.lines[0].line, found.warnings) == (["l", "s"], 2, [])
    assert (written_out.step, places(written_out), written_out.warnings) == ("s", ["s.sql:1", "s.sql:2"], [])
    assert written_out.notes == ["The row was written out in s.sql, and comes from no source row."]


def test_each_row_of_the_cdm_has_its_own_statement(tmp_path):
    script = f"{PERSONS}{PERSON} VALUES (7, 0, 1970, 0, 0), (8, 0, 1970, 0, 0,);\n{PERSON} VALUES (9, 0, 1970, 0, 0)"
    run(make_pipeline(tmp_path, SOURCE, scripts={"s": script}, cdm="5.4"))
    found = [suture.trace_row("person", key, tmp_path) for key in (2, 8, 9)]
    assert [(places(each), lines(each), len(each.notes)) for each in found] == [
        (["s.sql:1"], [("people.csv", 3)], 0),
        (["s.sql:3"], [], 1),
        (["s.sql:4"], [], 1),
    ]
    assert "written out in s.sql" in found[1].notes[0]


def test_a_row_of_many_lines_has_the_first_and_their_true_number(tmp_path):
    script = """
        CREATE TEMP TABLE halves AS SELECT n::INT % 2 AS half, count(*) AS k FROM source.a GROUP BY 1;
        CREATE TEMP TABLE thirds AS SELECT n::INT % 3 AS part, count(*) AS k FROM source.a WHERE n::INT < 60 GROUP BY 1;
        CREATE TABLE t AS SELECT sum(k) AS k FROM (FROM halves WHERE half = 1 UNION ALL FROM thirds WHERE part = 1);
        CREATE TABLE same AS SELECT n::INT // 50 AS k FROM source.a"""
    files = {"source/a.csv": "n\n" + "".join(f"{n}\n" for n in range(100))}
    run(make_pipeline(tmp_path, files, scripts={"s": script}))
    wanted = [("a.csv", n + 2) for n in range(100) if n % 2 == 1 or (n % 3 == 1 and n < 60)]
    found = suture.trace_row("t", 1, tmp_path)
    assert (lines(found), found.total_lines, places(found)) == (wanted[:20], len(wanted), ["s.sql:3"])
    assert "the first 20 of its 60 source lines" in invoke("trace", "t", 1, "--pipeline", tmp_path)
    assert "50 identical rows" in suture.trace_row("same", 1, tmp_path).notes[0]


def test_a_row_that_came_through_a_model_says_so(tmp_path):
    model = {"name": "m", "python": "m.py", "inputs": {"people": "source.people"}, "outputs": {"o": "target.copy"}}
    files = SOURCE | {"m.py": MODEL, "s.sql": PERSONS.replace("source.people", "target.copy")}
    run(make_pipeline(tmp_path, files, cdm="5.4", steps=[model, {"name": "s", "sql": "s.sql"}]))
    for table, step in (("copy", "m"), ("person", "s")):
        found = suture.trace_row(table, 1, tmp_path)
        assert (found.step, found.lines, found.warnings) == (step, [], [])
        assert "came through step 'm' at m.py, so its source line is not known" in found.notes[0]


EVERY_TYPE = """
    CREATE TABLE t AS SELECT CAST(id AS TINYINT) AS id, sex, sex = 'F' AS is_f, CAST("Born On" AS DATE) AS day,
        CAST("Born On" AS TIMESTAMP) + INTERVAL '1.25 seconds' AS moment, CAST(id AS DECIMAL(9, 3)) / 4 AS share,
        CAST(CAST(id AS INT) * 1.001 AS DECIMAL(9, 3)) AS exact, CAST(CAST(id AS INT) / 3 AS REAL) AS third,
        CAST(NULL AS DATE) AS never, '' AS blank, '007' AS digits, CAST(id AS HUGEINT) AS wide
    FROM source.people"""


@pytest.mark.parametrize("name", TARGETS)
def test_a_row_is_traced_in_every_kind_of_target_without_the_source(tmp_path, name):
    options = suture.RunOptions(target=tmp_path / name)
    run(make_pipeline(tmp_path, SOURCE, scripts={"s": PERSONS + EVERY_TYPE}, cdm="5.4"), target=tmp_path / name)
    shutil.rmtree(tmp_path / "source")
    for table, place in (("person", "s.sql:1"), ("t", "s.sql:4")):
        found = suture.trace_row(table, 2, tmp_path, options)
        assert (found.step, places(found), lines(found), found.warnings) == ("s", [place], [("people.csv", 3)], [])


@pytest.mark.parametrize("name", TARGETS)
def test_a_row_that_others_changed_or_added_gets_no_origin(tmp_path, name):
    target = tmp_path / name
    files = {"source/people.csv": PEOPLE + "3,2000-01-01,F,C,z\n"}
    script = f"{PERSONS}CREATE TABLE t AS SELECT id, sex FROM source.people"
    run(make_pipeline(tmp_path, files, scripts={"s": script}, cdm="5.4"), target=target)
    change(
        target, "person", f"DELETE FROM person WHERE person_id = 1; {PERSON} VALUES (1, 0, 1950, 0, 0), (4, 0, 1, 0, 0)"
    )
    change(target, "t", "DELETE FROM t WHERE id = '1'; UPDATE t SET sex = 'X' WHERE id = '2'")

    def traced(table, row):
        found = suture.trace_row(table, row, tmp_path, suture.RunOptions(target=target))
        return found.step, lines(found), [warning.split()[:4] for warning in found.warnings]

    assert traced("person", 3) == traced("t", 2) == ("s", [("people.csv", 4)], [])
    assert traced("person", 1) == (None, [], [["The", "run", "wrote", "a"]])
    assert traced("person", 4) == traced("t", 1) == (None, [], [["No", "run", "of", "this"]])


def test_a_row_with_an_integer_beyond_64_bits_is_published_and_traced(tmp_path):
    script = f"CREATE TABLE t AS SELECT CAST({2**63} + CAST(id AS INT) AS UBIGINT) AS h FROM source.people"
    run(make_pipeline(tmp_path, SOURCE, scripts={"s": script}))
    assert lines(suture.trace_row("t", {"h": 2**63 + 2}, tmp_path)) == [("people.csv", 3)]


def test_kept_rows_are_still_traced_after_their_table_gains_a_column(tmp_path):
    run(loading(tmp_path, style="upsert", key=["id"], changed_columns="accept"))
    run(write_files(tmp_path, {"source/people.csv": "id,Born On,sex,ward,note,bed\n3,1990-04-05,F,C,y,4\n"}))
    assert [lines(suture.trace_row("people", key, tmp_path)) for key in (2, 3)] == [
        [("people.csv", 3)],
        [("people.csv", 2)],
    ]


def test_a_changed_script_is_said_plainly(tmp_path):
    run(make_pipeline(tmp_path, SOURCE, scripts={"s": PERSONS}, cdm="5.4"))
    found = suture.trace_row("person", 1, write_files(tmp_path, {"s.sql": f"-- One\n-- Two\n{PERSONS}"}))
    assert (lines(found), found.statements) == ([("people.csv", 2)], [("s", "s.sql", 1, None, ())])
    assert "Step 's' or its parameters have changed since the run" in found.warnings[0]


def test_a_target_without_origins_asks_for_a_run(tmp_path):
    make_pipeline(tmp_path, SOURCE, scripts={"s": "CREATE TABLE t AS FROM source.people"})
    change(tmp_path / "target.duckdb", "t", "CREATE TABLE t AS SELECT 1 AS id")
    assert "Run the pipeline again" in invoke("trace", "t", 1, "--pipeline", tmp_path, status=1)


def test_rows_with_the_sources_own_ids_are_traced(tmp_path):
    def copied(**columns):
        return {"rule": {to: {"source_table": "people", "source_field": name} for to, name in columns.items()}}

    tables = {
        "person": copied(person_id="id", birth_datetime="Born On"),
        "observation": copied(observation_id="id", person_id="id", observation_datetime="Born On"),
    }
    files = {
        "source/people.csv": PEOPLE.replace("\n1,", "\n9,"),
        "r.json": {"metadata": {"dataset": "d"}, "cdm": tables},
    }
    run(make_pipeline(tmp_path, files, cdm="5.4", steps=[{"name": "r", "rules": "r.json", "keep_person_ids": True}]))
    for table in tables:
        found = suture.trace_row(table, 9, tmp_path)
        assert (found.lines, found.warnings) == ([("people.csv", 2, ("rule",))], [])
