"""Each test runs the examples of the page that it is named after. Those that need a server are in tests/backends."""

import json
import os
import shutil
from contextlib import contextmanager
from datetime import date
from pathlib import Path

import pytest
from fhir import export
from manual import ward
from manual.reading import wait_for, write
from manual.ward import PEOPLE, RULES, lines, rows
from models.test_prepare import make_wheel
from pipeline.helpers import query, write_files
from pipeline.valid_cdm import visits

import suture

pytestmark = pytest.mark.slow

WEIGHTS = "id,weight\n1,55\n2,85\n3,95\n4,120\n"
TYPED_WEIGHTS = "sources: {people: {columns: {id: integer, weight: float}}}"
HEAVY = """import pandas as pd

def heavy(people: pd.DataFrame, cutoff: float):
    return people[people.weight > cutoff]
"""
HELD = """import pathlib, time

def recode():
    while pathlib.Path("gate").exists():
        pathlib.Path("waiting").touch()
        time.sleep(0.05)
    return [{"n": 1}]
"""
CODES = "source_code,source_name,domain_id,target_concept_id\nGLU,Glucose serum,Measurement,3004501\n"


def sample():
    shutil.copytree(ward.DATA / "test", "sample")


def test_readme(page, demo):
    demo("suture-demo")
    page.follow()


def test_testing(page, demo):
    demo("suture-demo")
    page.take("suture demo")
    page.run("cd suture-demo")
    page.follow()


def test_tutorial(page):
    page.follow()
    assert Path("../clinic.zip").exists() and Path("../clinic-job/run.sh").exists()
    assert not any(table["unknown"] for run in suture.Pipeline().status() for table in run.ledger.values())


def test_ledger_guide(page):
    page.follow(until="--accept-delivery")
    assert len(lines("not-loaded.csv")) == 5
    write({"export/patients.csv": "mrn,age,clinic\n" + "1,44,North\n" * 40 + "2,44\n" * 60})
    page.run("suture pipeline run  # exits with 3")
    page.run(page.take("--accept-delivery").removeprefix("$ ").strip())
    assert suture.Pipeline().ledger().sources["patients"].fates["rejected"] == 60


def test_refreshing(page):
    ward.athena(page.here("/data/athena"))
    ward.athena(august := page.here("/data/athena-august"))
    concepts, links = Path(august, "CONCEPT.csv"), Path(august, "CONCEPT_RELATIONSHIP.csv")
    (glucose,) = (line.split("\t") for line in lines(concepts) if line.startswith("3004501"))
    retired, successor = [*glucose[:5], "", *glucose[6:9], "U"], ["3000483", *glucose[1:6], "2339-0", *glucose[7:]]
    concepts.write_text(
        concepts.read_text().replace("\t".join(glucose), "\n".join(map("\t".join, (retired, successor))))
    )
    links.write_text(links.read_text() + "3004501\t3000483\tConcept replaced by\t19700101\t20991231\t\n")
    measurements = """SELECT measurement_id, person_id, person_source_value, measurement_concept_id, value_as_number
        FROM measurement JOIN person USING (person_id) ORDER BY 1"""

    page.follow(until="H2\n")
    assert rows(measurements) == [(2, 2, "H2", 3004501, 104), (3, 3, "H3", 3004501, 87), (4, 4, "H4", 3004501, 101)]
    assert [line.split("\t")[0] for line in lines("changes.tsv")] == ["change", "removed", "before", "after", "added"]
    page.follow(until="exclude_persons")
    page.put("exclude_persons", "pipeline.yaml")
    page.follow()
    assert rows(measurements) == [(3, 3, "H3", 3000483, 87), (4, 4, "H4", 3000483, 101)]


def test_drafting(page, demo):
    demo("suture-demo")
    comment = page.take("# `test` is the code")
    page.follow()
    assert comment in Path("pipeline.yaml").read_text()


def test_workbench(page, demo):
    demo("suture-demo")
    page.follow()
    assert "Overview · Suture" in page.printed


def test_ohdsi_sql(page):
    write({"extract/visits.csv": "id,ward,admitted,discharged\n1,A,2020-01-01,2020-01-20\n2,B,2020-01-01,2022-01-01\n"})
    page.follow()
    assert query("omop.duckdb", "FROM stays") == [(1, 2, "St Mary's/A")]


def test_rules(page):
    sample()
    write({"v1.json": (ward.DATA / "test/rules/rules_14June2021.json").read_text()})
    page.put('"Asthma"', "v1.json", "cdm", "condition_occurrence")
    page.run("suture run map --rules v1.json --object Asthma --output-folder v1 sample/inputs")
    assert {line.split("\t")[2] for line in lines("v1/condition_occurrence.tsv")[1:]} == {"317009"}

    write({"v2.json": (v2 := Path("sample/rules/v2.json").read_text())})
    page.put('"Vitals.csv"', "v2.json", "cdm", "measurement")
    page.run("suture run map --rules v2.json --output-folder v2 sample/inputs")
    assert [line.split("\t")[2] for line in lines("v2/measurement.tsv")[1:]] == ["3025315"] * 4

    write({"bad.json": v2.replace('"diagnosed"', '"diagnozed"').replace("drug_source_value", "drug_source_val")})
    page.shows("2 problems", "suture run map --rules bad.json sample/inputs", 1)


def test_files(page):
    sample()
    write({"sample/inputs/Vitals.csv": "patient_id,measured,weight_kg,height_cm\n7,01/02/2021,74,170\n"})
    page.shows("day first", "suture run map --rules sample/rules/v2.json sample/inputs", 1)


def test_ledger(page):
    def is_within(part, whole):
        if isinstance(part, dict):
            return all(is_within(value, whole[key]) for key, value in part.items())
        return all(each in whole for each in part) if isinstance(part, list) else part == whole

    sample()
    page.run("suture run map --rules sample/rules/v2.json --output-folder omop sample/inputs")
    shown, written = json.loads(page.take('"format"')), json.loads(Path("omop/ledger.json").read_text())
    assert is_within(shown | {"run": written["run"]}, written), written


def test_carrot(page):
    page.follow(until="listen_for_changes")
    assert len(lines("omop/person.tsv")) == 6

    page.start_afresh()
    for folder in ("deliveries/may", "extract"):
        ward.extract(folder, "PersonID")
        for file in Path(folder).iterdir():
            file.unlink() if file.stem not in ("patients", "vitals") else os.utime(file, (0, 0))
    write({"rules.json": RULES.replace("patient_id", "PersonID"), "salt.txt": "a salt for these examples"})
    page.put("listen_for_changes", "etl.yml")
    page.put("bash:", "etl.yml", "transform", "data")
    write({"etl.yml": Path("etl.yml").read_text().replace("listen_for", "settle_seconds: 0, listen_for")})
    with page.running("suture etl --config etl.yml") as listening:
        wait_for(Path("omop/ledger.json").exists, listening)
    page.follow()
    masked = [line.split(",")[0] for line in lines("masked/patients.csv")[1:]]
    assert len(masked[0]) == 64 and masked == [line.split("\t")[0] for line in lines("omop/person_ids.tsv")[1:]]


def test_pipelines(page, corpus):
    ward.extract()
    page.follow(until="--template synthea")
    assert Path("omop.duckdb").exists()

    page.start_afresh()
    page.places = {"path/to/csv": str(corpus / "synthea"), "path/to/athena.zip": str(Path("athena.zip").absolute())}
    ward.athena("athena.zip")
    page.follow()
    assert rows("SELECT count(*) FROM person") == [(27,)]


def test_pipeline_yaml(page):
    ward.extract(page.here("/data/extract"))
    ward.athena(page.here("/data/athena"))
    visits = "visit_id,patient_id,admitted\n1,H0001,01/02/2019\n2,H0002,01/02/2021\n"
    write({page.here("/data/extract/visits.csv"): visits, "rules/people.json": RULES, "scripts/costs.sql": ""})
    write({"scripts/visits.sql": page.take("INSERT INTO")})
    page.put("source: /data", "suture.local.yaml")
    write({page.here("/data/lookups/wards.csv"): "ward_id\n1\n"})
    page.put("/data/lookups", "suture.local.yaml")
    page.follow()
    assert "wards" in page.run("suture ledger")
    assert rows("SELECT person_id, visit_start_date FROM visit_occurrence") == [(2, date(2021, 2, 1))]


def test_sources(page):
    ward.extract()
    page.follow(until="sources:")
    assert len(json.loads(Path("profile.json").read_text())["tables"]) == 6 and Path("ScanReport.xlsx").exists()

    page.start_afresh()
    cases = "Case ID,reported,weight_kg,admitted\n007,01/02/2021,NA,Unknown\n8,02/03/2021,70.5,yes\n,02/03/2021,1,no\n"
    ward.pipeline("{name: cases, load: {from: source.cases, into: target.cases}}", cases_may=cases)
    page.follow(until='"007"')
    assert rows("FROM cases") == [("007", date(2021, 2, 1), None, None), ("8", date(2021, 3, 2), 70.5, True)]
    assert "born:" in Path("ward-to-omop/pipeline.yaml").read_text()

    page.start_afresh()
    page.do('"007"')
    write({"results.sql": page.take("unnest"), "suture.local.yaml": "{source: export, target: t.duckdb}"})
    write({"pipeline.yaml": "{format: 1, name: labs, steps: [{name: results, sql: results.sql}]}"})
    page.run("suture pipeline run")
    assert query("t.duckdb", "FROM results") == [("007", "2345-7", "5.1"), ("007", "2345-7", "5.4")]


def test_fhir(page):
    files = {f"export/{name}": content for name, content in export.as_bulk_export(export.RESOURCES).items()}
    write_files(".", files | {name: text for name, text in export.VOCABULARY.items() if "/" in name})
    page.follow()
    assert "From Patient.000.ndjson, line 1" in page.printed


def test_loading(page):
    patients = "Patient No,born_on,sex,ward,remarks\nA,1950-01-01,M,1,x\nB,1980-01-01,F,2,x\nC,1990-01-01,M,1,x\n"
    keys = "parameters: {earliest: 1960-01-01}\nsources: {patients: {columns: {born_on: date}}}"
    ward.pipeline(keys=keys, cases="case_id,age\n1,40\n", patients=patients, wards="code,name\n1,Ash\n2,Elm\n")
    page.do("style: upsert")
    assert rows("FROM cases") == [("1", "40")]

    page.put("from: source.patients", "pipeline.yaml", "steps", 0)
    page.run("suture pipeline run")
    assert rows("SELECT person_key, birth_year, gender, ward, remarks FROM people") == [
        ("C", 1990, 8507, "Ash", None),
        ("B", 1980, 8532, "Elm", None),
    ]

    load = "from: source.cases, into: target.cases, columns: {id: text, race_and_ethnicity: text, weight: integer}"
    cases, keys = (
        "ID,Race and ethnicity (combined),weight\n1,Asian,70\n",
        "sources: {cases: {columns: {weight: float}}}",
    )
    ward.pipeline(f"{{name: matched, load: {{{load}}}}}", keys=keys, cases=cases)
    page.shows("matched by", "suture pipeline validate --target other.duckdb")


def test_standard_concepts(page, demo):
    labs = "patient_id,person_id,encounter,taken,test_code,test_name,result,unit\n"
    labs += "H0002,1,E1,2024-01-02,2345-7,x,97,mg/dL\n"
    ward.pipeline(PEOPLE, "{name: visits, sql: visits.sql}", labs=labs)
    visit_ids = "CREATE TABLE target.visit_ids AS SELECT 'E1' AS encounter, 41 AS visit_occurrence_id"
    write({"visits.sql": visits((41, 1, None)) + visit_ids})
    glucose = (
        "SELECT person_id, visit_occurrence_id, unit_concept_id FROM measurement WHERE measurement_concept_id = 3004501"
    )
    page.follow(until="by: person_id")
    assert rows(glucose) == [(2, None, 8840)]
    page.put("by: person_id", "pipeline.yaml", "steps", -1, "standardise")
    page.run("suture pipeline run")
    assert rows(glucose) == [(1, 41, 8840)]
    write({"visits.sql": visits((41, 1, None)) + f"{visit_ids}; UPDATE visit_occurrence SET visit_source_value = 'E1'"})
    for words, cells in (("within: times", ",2020-01-01"), ("date_from_visit: end", "E1,")):
        write({"extract/labs.csv": labs.replace("E1,2024-01-02", cells)})
        page.put(words, "pipeline.yaml", "steps", -1, "standardise")
        page.run("suture pipeline run")
        assert rows(glucose.replace("person_id", "measurement_date")) == [(date(2020, 1, 1), 41, 8840)]

    page.start_afresh()
    demo()
    page.follow()
    assert rows("SELECT cdm_source_name, cdm_holder FROM cdm_source") == [("St Elsewhere", "Research office")]
    assert rows("SELECT max(observation_period_end_date) FROM observation_period") == [(date(2024, 6, 30),)]


def test_python_models(page, monkeypatch):
    visits, cases = "id,left\n1,\n2,2024-01-01\n3,2024-01-02\n", "id,diagnosis\n1,B\n2,M\n"
    steps = (
        "{name: cases, load: {from: source.cases, into: target.cases}}",
        "{name: split, python: models/split.py, inputs: {visits: source.visits},"
        " outputs: {open: target.open, closed: target.closed}}",
        "{name: score, python: models/score.py}",
    )
    ward.pipeline(*steps, keys=TYPED_WEIGHTS, people=WEIGHTS, visits=visits, cases=cases)
    write({"models/score.py": (score := "def score():\n    return [{'person_id': 1, 'score': 0.5}]\n")})
    page.put("scores:", "pipeline.yaml", "steps", 2)
    for model in ("def heavy", "def split", "def akumen"):
        page.do(model)
    page.put("name: recode", "pipeline.yaml")
    page.do("name: heavy")
    found = [rows(f"SELECT CAST(id AS TEXT) FROM {table}") for table in ("heavy", "open", "closed")]
    assert found == [[("3",), ("4",)], [("1",)], [("2",), ("3",)]]
    assert rows("SELECT diagnosis FROM recoded") == [(0,), (1,)] and rows("FROM scores") == [(1, 0.5)]

    assert suture.Pipeline(".").ledger().sources["people"].fates["unknown"] == 4
    page.put("origin: came_from", "pipeline.yaml", "steps", -1)
    page.run("suture pipeline run")
    fates = suture.Pipeline(".").ledger().sources["people"].fates
    # The block gives no cutoff, so the model's own 80 applies.
    assert [len(row) for row in rows("FROM heavy WHERE weight > 80")] == [2, 2, 2]
    assert {fate: count for fate, count in fates.items() if count} == {"loaded": 3, "filtered": 1}

    failing = (
        "from units import convert\n\n\ndef heavy(people, cutoff):\n    people = 'heavy'\n    return convert(people)\n"
    )
    failing = failing.replace("(people, cutoff)", "(people: dict, cutoff: float)")
    ward.pipeline("{name: heavy, python: models/heavy.py, inputs: {people: {}, cutoff: 1}, outputs: {found: target.x}}")
    write({"models/heavy.py": failing, "models/units.py": "def convert(text):\n    return float(text)\n"})
    page.shows("the model raised", "suture pipeline run", 1)

    ward.pipeline("{name: score, python: models/score.py, outputs: {scores: target.prepared}}")
    write({"models/score.py": page.take("/// script") + "import sklearn\n" + score.replace("0.5", "sklearn.SCORE")})
    monkeypatch.setenv("UV_CACHE_DIR", str(Path("cache").absolute()))
    make_wheel(Path("wheels"), "scikit_learn", "1.5", "", "Requires-Dist: sklearn\n")
    make_wheel(Path("wheels"), "sklearn", "1.5", "SCORE = 7")
    make_wheel(Path("wheels"), "pandas", "0.1", "raise ImportError")
    page.follow(until="studies:")
    page.run("suture pipeline run")
    assert rows("FROM prepared") == [(1, 7)]

    page.start_afresh()
    ward.pipeline(keys=TYPED_WEIGHTS, people=WEIGHTS)
    write({"models/heavy.py": HEAVY})
    page.put("studies:", "pipeline.yaml")
    page.follow(until="CREATE TABLE")
    write({"summary.sql": page.take("CREATE TABLE")})
    page.merge("- {name: summary, sql: summary.sql}")
    page.run("suture pipeline run --step summary")
    assert rows("FROM summary ORDER BY cutoff") == [("low", 60, 3), ("default", 80, 3), ("high", 100, 1)]


def test_checks(page, demo):
    demo()
    thresholds = "cdmTableName,cdmFieldName,isForeignKey,isForeignKeyThreshold\nMEASUREMENT,person_id,Yes,50\n"
    long_stays = "SELECT * FROM target.visit_occurrence WHERE visit_end_date - visit_start_date > 365"
    write({"OMOP_CDMv5.4_Field_Level.csv": thresholds, "checks/long_stays.sql": long_stays})
    page.statuses = {"suture check .*--(output|skip)": 3}
    page.follow()
    assert Path("dq-result.json").exists() and Path("ledger/quality/checks.tsv").exists()


def test_reconciling(page, demo):
    people = "".join(f"{n},1980-01-01,F,,{'AB'[n < 137]}\n" for n in range(1000))
    script = (
        "INSERT INTO target.person BY NAME\nSELECT\n  CAST(p.mrn AS INT) AS person_id,\n  8532 AS gender_concept_id,\n"
        "  1980 AS year_of_birth,\n  1 AS month_of_birth,\n  1 AS day_of_birth,\n  0 AS race_concept_id,\n"
        "  0 AS ethnicity_concept_id,\n  p.mrn AS person_source_value\nFROM source.people p\n"
        "JOIN source.wards w ON w.code = p.ward\n"
    )
    Path("my-pipeline").mkdir()
    page.run("cd my-pipeline")
    tables = {
        "people": f"mrn,dob,sex,died,ward\n{people}",
        "wards": "code\nA\n",
        "consents": "mrn\n999\n",
        "admissions": "mrn,admitted,discharged\n",
        "ward_moves": "mrn,arrived,left\n",
        "diagnoses": "mrn,icd10,term\n",
    }
    ward.pipeline("{name: people, sql: scripts/people.sql}", **tables)
    write({"scripts/people.sql": script})
    page.do("unit_stays:")
    page.statuses = {"suture reconcile": 3}
    page.do("$ suture reconcile")
    page.run("cd ..")
    page.do("import suture")
    assert "lost 137 of 1,000" in page.printed and Path("short.csv").exists()

    write({"my-pipeline/scripts/people.sql": script.replace("JOIN", "LEFT JOIN") + page.take("reconcile: expected")})
    suture.Pipeline("my-pipeline").run()
    assert suture.Pipeline("my-pipeline").reconcile(only="lost-rows").faults == []

    demo("demo")
    shutil.copy("demo/omop.duckdb", ".")
    mimic = {
        "patients": "subject_id,gender,anchor_age,anchor_year,dod\n1,F,40,2150,\n",
        "admissions": "subject_id,hadm_id,admittime,dischtime\n1,1,2150-01-01 10:00:00,2150-01-03 10:00:00\n",
        "icustays": "subject_id,hadm_id,stay_id,intime,outtime\n",
    }
    write({f"mimic/{name}.csv": text for name, text in mimic.items()})
    page.statuses = {"suture reconcile --target omop.duckdb --source": 3}
    page.follow(until="suture report")
    assert "499 more patients" in page.printed

    page.start_afresh()
    demo()
    page.follow()
    assert "Quality checks" in Path("report.html").read_text("utf-8")


def test_lineage(page, demo):
    demo("ward")
    write(
        {
            "research-mart/pipeline.yaml": "format: 1\nname: mart\nsteps: [{name: ages, sql: ages.sql}]\n",
            "research-mart/ages.sql": "CREATE TABLE target.ages AS SELECT year_of_birth FROM source.person",
            "research-mart/suture.local.yaml": "source: ../ward/omop.duckdb\ntarget: mart.duckdb\n",
        }
    )
    page.run("cd ward")
    page.shows("└─", "suture lineage impact source.patients.sex")
    page.follow(until="openlineage:")
    assert "mart:target.ages.year_of_birth" in page.printed
    page.put("openlineage:", "suture.local.yaml")
    page.run("suture pipeline run")
    assert [json.loads(line)["eventType"] for line in lines("events.jsonl")] == ["START", "COMPLETE"]
    page.follow()
    assert "target.person" in page.printed


def test_vocabulary(page, demo):
    ward.athena("vocabulary_download_v5.zip")
    page.follow(until="concepts suggest")
    assert "201826 Type 2 diabetes mellitus" in page.printed

    page.start_afresh()
    demo()
    write({"labs.csv": CODES, "approved.csv": CODES})
    page.follow(until="suggest_concepts")
    assert "3004501" in lines("suggestions.csv")[1] and "100" in page.printed
    page.follow()


def test_mapping(page, demo):
    demo("ward-to-omop")
    page.do("import suture")
    assert "GLU" in page.printed
    demo("another")
    page.run("cd another")
    page.keys = "a\nq\n"
    page.follow()
    assert rows("SELECT DISTINCT measurement_concept_id FROM measurement WHERE measurement_source_value = 'GLU'") == [
        (3004501,)
    ]


def test_commands(page):
    """The examples in each command's help."""

    @contextmanager
    def held_run():
        write({"gate": ""})
        with page.running("suture pipeline run") as run:
            wait_for(Path("waiting").exists, run)
            yield
        for file in ("gate", "waiting"):
            Path(file).unlink()

    page.follow(until="suture run map")
    shutil.copytree("suture-demo", ".", dirs_exist_ok=True)
    suture.load_vocabulary("vocabulary", "vocab.duckdb")
    shutil.copy("vocab.duckdb", "next-release.duckdb")
    write({"rules.json": RULES, "salt.txt": "a salt for these examples", "extract/ids.csv": "PersonID\n1\n"})
    write({"etl.yml": "transform: {data: [{input: extract, rules: rules.json, output: batches}]}"})
    page.follow(until="pseudonymise")
    shutil.copytree("omop", "old")
    shutil.move("extract", "kept")
    ward.extract(person="PersonID")
    page.do("pseudonymise")
    shutil.rmtree("extract")
    shutil.move("kept", "extract")

    cases = "{name: cases, load: {from: source.cases, into: target.cases}}"
    page.merge(f"[{cases}, {{name: recode, python: recode.py, outputs: {{rows: target.recoded}}}}]")
    write({"extract/cases.csv": "site,case_id\nnorth,77\n", "recode.py": HELD, "wheels/none.txt": ""})
    page.run("suture pipeline run")
    page.run("suture pipeline run --step recode")
    page.follow(until="pipeline init")
    shutil.rmtree("ward-to-omop")
    page.follow(until="pipeline pause")
    page.do("pipeline plan")
    with held_run():
        page.do("pipeline pause")
    page.run("suture pipeline deploy /srv/omop-job --schedule @daily")
    page.follow(until="pipeline stop")
    with held_run():
        page.do("pipeline stop")

    ward.athena("vocabulary_download_v5.zip")
    write(dict.fromkeys(("codes.csv", "approved.csv", "labs.csv"), CODES))
    page.follow(until="concepts import")
    shutil.copy("lab.csv", "usagi.csv")
    write({"ours.csv": "Test,Concept\nGLU,3004501\n"})
    page.keys = "q\n"
    page.follow(until="concepts undo")
    page.run("suture concepts review GLU --comment Mistaken")
    page.follow(until="suture reconcile")

    stranger = "A99002,H9999,clinic,2024-01-01 10:00:00,\n"
    write({"extract/admissions.csv": Path("extract/admissions.csv").read_text() + stranger})
    page.run("suture pipeline run")
    page.statuses = {"suture reconcile$": 3, ".*--source synthea": 3, "suture check .*--output": 3}
    *of_a_pipeline, of_none = page.take("suture reconcile").splitlines()
    for command in of_a_pipeline:
        page.run(command)
    assert "H9999" in page.printed
    page.follow()

    patients, encounters = "Id,BIRTHDATE,DEATHDATE,GENDER\n1,1980-01-01,,F\n", "Id,PATIENT,START,STOP\n"
    write({"other/synthea/csv/patients.csv": patients, "other/synthea/csv/encounters.csv": encounters})
    shutil.copy("omop.duckdb", "other")
    page.run("cd other")
    assert "499 more patients" in page.run(of_none)
