"""A sound conversion has no finding, and one cause has one."""

import duckdb
import pytest
from backends.test_ohdsi_pipelines import synthea_database  # noqa: F401
from models.test_scenarios import counting, heavy
from pipeline.helpers import make_pipeline, run, write_files
from reconcile.test_comparing import FILES, PEOPLE, PRESSURE, STEPS

import suture
from suture.pipeline.ledger import Outcome, PipelineLedger, TableLedger
from suture.pipeline.tracking import Tracking
from suture.quality.reconcile.findings import findings_of
from suture.quality.reconcile.results import Figure, LostRows, Reconciliation, Statistics
from suture.quality.reconcile.running import ReconcileOptions, source_rows_of
from suture.steps.standardise.declaration import DOMAINS

pytestmark = pytest.mark.slow

PATIENTS = {"table": "people", "id": "id", "gender": "sex"}
CONDITIONS = """INSERT INTO target.condition_occurrence (condition_occurrence_id, person_id, condition_concept_id,
        condition_start_date, condition_type_concept_id, condition_source_value)
    SELECT 100 + row_number() OVER (ORDER BY e.day), p.person_id, {}, CAST(e.day AS DATE), 0, e.code
    FROM source.{} e JOIN target.person p ON p.person_source_value = e.who"""
VISITS = """INSERT INTO target.visit_occurrence (visit_occurrence_id, person_id, visit_concept_id, visit_start_date,
        visit_end_date, visit_type_concept_id)
    SELECT row_number() OVER (ORDER BY e.day), p.person_id, 9201, CAST(e.day AS DATE), CAST(e.day AS DATE), 0
    FROM source.visits e JOIN target.person p ON p.person_source_value = e.who"""


def reconciled(folder, scripts, files=None, steps=(), **settings):
    """The scripts come first, after one that makes the persons, and then the `steps`."""
    scripts = {"people": PEOPLE} | scripts
    steps = [*({"name": name, "sql": f"{name}.sql"} for name in scripts), *steps]
    run(make_pipeline(folder, FILES | (files or {}), scripts=scripts, steps=steps, cdm="5.4", **settings))
    return suture.reconcile(folder)


def standardising(name="events", **settings):
    settings = {key: value for key, value in (STEPS[1]["standardise"] | settings).items() if value}
    return {"name": name, "standardise": settings}


def test_codes_are_not_missing_because_the_step_gives_its_own_source_value(tmp_path):
    query = "SELECT *, replace(code, '.', '') || '!' AS written FROM source.events"
    step = standardising(**{"from": None}, query=query, columns={"condition_source_value": "written"})
    result = reconciled(tmp_path, {}, steps=[step])
    assert result.concepts.counts == {"Missing": 0, "Fewer": 0, "More": 0, "Unmapped": 1, "OK": 6}
    assert result.findings == []

    write_files(tmp_path, {"harm.sql": "DELETE FROM target.condition_occurrence WHERE condition_concept_id = 0"})
    make_pipeline(tmp_path, FILES, steps=[STEPS[0], step, {"name": "harm", "sql": "harm.sql"}], cdm="5.4")
    run(tmp_path)
    assert [line.code for line in suture.reconcile(tmp_path).concepts.having("Missing")] == ["=SUM(A1)"]


def test_patients_are_counted_by_id(tmp_path):
    files = {"source/people.csv": "id,sex\na,F\na,F\nb,M\n"}
    people = PEOPLE.replace("source.people", "(SELECT DISTINCT * FROM source.people) p")
    result = reconciled(tmp_path, {"people": people}, files, reconcile={"source": {"patients": PATIENTS}})
    assert [result.statistics.figure(key).source for key in ("patients", "female", "male")] == [2, 1, 1]
    assert result.findings == []


def test_a_step_answers_only_for_the_rows_that_it_wrote(tmp_path):
    files = dict.fromkeys(("source/letters.csv", "source/notes.csv"), "who,day,code\na,2024-02-01,I10\n")
    files["source/letters.csv"] += "nobody,2024-02-01,I10\n"
    steps = [standardising(), standardising("letters", **{"from": "source.letters"})]
    result = reconciled(tmp_path, {"notes": CONDITIONS.format(PRESSURE, "notes")}, files, steps)
    lines = [(line.step, line.verdict, line.gap) for line in result.concepts.lines if line.code == "I10"]
    assert lines == [("letters", "Fewer", -1), ("events", "OK", 0)]
    assert [finding.what for finding in result.findings] == [
        "the run rejected 1 of 2 rows of source.letters: unknown person, in column who"
    ]


@pytest.mark.parametrize(
    ("clause", "also_loaded", "place", "words"),
    [
        ("JOIN source.consents USING (id)", False, 4, "JOIN source.consents lost 1 of 3 rows of source.people"),
        ("WHERE id <> 'a'", False, 4, "the target lacks 1 of 3 patients in the source: rows of source.people were"),
        ("JOIN source.consents USING (id)", True, 1, "the target lacks 1 of 3 patients in the source"),
    ],
    ids=["lost", "filtered", "loaded elsewhere"],
)
def test_a_missing_patient_is_one_finding(tmp_path, clause, also_loaded, place, words):
    files = {"source/consents.csv": "id\nb\nc\n", "source/people.csv": "id,sex,died\na,F,2024-05-01\nb,M,\nc,,\n"}
    files["source/visits.csv"] = FILES["source/events.csv"]
    files["source/notes.csv"] = "who,day,code\n" + "a,2024-02-01,I10\nb,2024-02-02,I10\n" * 6
    scripts = {"people": f"{PEOPLE} {clause}", "visits": VISITS, "notes": CONDITIONS.format(PRESSURE, "notes")}
    scripts |= {"copy": "CREATE TABLE target.copied AS FROM source.people"} if also_loaded else {}
    mapping = {
        "patients": PATIENTS,
        "deaths": {"table": "people", "patient": "id", "date": "died"},
        "visits": {"table": "visits", "patient": "who", "start": "day", "end": "day"},
        "events": [{"table": "notes", "patient": "who", "code": "code", "vocabulary": "ICD10"}],
    }
    result = reconciled(tmp_path, scripts, files, [standardising()], reconcile={"source": mapping})
    (finding,) = result.findings
    assert (finding.is_fault, finding.file, finding.line) == (True, "people.sql", place)
    assert finding.what.startswith(words)
    assert finding.what.endswith("; later steps found no person for 18 of the rows of 3 source tables")
    (line,) = (line for line in result.concepts.lines if line.table == "notes")
    with source_rows_of(line, tmp_path, ReconcileOptions()) as (engine, (cells, _, condition)):
        assert engine.fetch(f"SELECT count(*) FROM {cells.relation} r WHERE {condition}") == [(12,)]


def test_a_join_that_matches_nothing_is_not_hidden_behind_a_lost_patient(tmp_path):
    files = {"source/consents.csv": "id\nb\nc\n", "source/visits.csv": FILES["source/events.csv"]}
    scripts = {"people": f"{PEOPLE} JOIN source.consents USING (id)", "visits": VISITS.replace("e.who", "e.code")}
    assert [fault.file for fault in reconciled(tmp_path, scripts, files).faults] == ["people.sql", "visits.sql"]


def test_a_query_that_repeats_events_is_one_finding_and_two_concepts_are_none(tmp_path):
    files = {"source/kinds.csv": "code\nI10\nI10\nE11.2\n"}
    step = standardising(**{"from": None}, query="SELECT e.* FROM source.events e LEFT JOIN source.kinds USING (code)")
    (finding,) = reconciled(tmp_path, {}, files, [step]).findings
    assert finding.what.startswith("a join repeated 2 of 11 rows of source.events")
    assert [row[-1] for row in suture.lost_rows(finding.stage, tmp_path).rows] == ["I10", "I10"]


@pytest.mark.parametrize(("mapped", "comment", "is_fault"), [(1, "", True), (2, "", False), (0, "expected", False)])
def test_nearly_all_rows_with_concept_0_is_a_fault_in_sql(tmp_path, mapped, comment, is_fault):
    concept = f"CASE WHEN e.day <= '2024-01-0{mapped}' THEN {PRESSURE} ELSE 0 END"
    result = reconciled(tmp_path, {"dx": f"{CONDITIONS.format(concept, 'events')} -- reconcile: {comment}"})
    words = "dx.sql line 1: 10 of 11 rows that step 'dx' wrote from source.events have concept 0"
    assert list(map(str, result.faults)) == [words] * is_fault


def test_nearly_all_rows_with_concept_0_is_a_fault_in_standardise(tmp_path):
    files = {"source/events.csv": "who,day,code\na,2024-01-01,I10\n" + "a,2024-01-02,local\n" * 19}
    (fault,) = reconciled(tmp_path, {}, files, [standardising()]).faults
    assert (fault.file, fault.what[:14]) == ("pipeline.yaml", "19 of 20 rows ")


@pytest.mark.parametrize(("in_target", "faults"), [(17, 0), (16, 1)])
def test_excluded_persons_are_not_missing(in_target, faults):
    excluded = Outcome("excluded", 3, None, None, None, "the person is excluded", 2, [1])
    ledger = PipelineLedger({"people": TableLedger("people.csv", 1, 20, 17, 0, [excluded])})
    figures = [Figure("patients", "Patients", 20, in_target)]
    statistics = Statistics(figures, {}, {}, {}, {"patients": ("people", "person")})
    result = Reconciliation("", 0, statistics, lost_rows=LostRows(), ledger=ledger)
    assert len(findings_of(result, None, Tracking(), ())) == faults


def test_no_step_has_changed_after_a_study(tmp_path):
    heavy(tmp_path, after=[counting("own"), counting("study", scope="study")])
    run(tmp_path, studies=["range"])
    assert suture.reconcile(tmp_path).changed_steps == []
    (tmp_path / "count.py").write_text((tmp_path / "count.py").read_text() + "# Changed.\n")
    assert suture.reconcile(tmp_path).changed_steps == ["own", "study"]


@pytest.mark.parametrize(("day", "faults"), [("e.day", ["a join repeated 2 of 2"]), ("h.moved", [])])
def test_a_join_that_doubles_every_row_is_a_fault_if_the_rows_are_copies(tmp_path, day, faults):
    files = {"source/visits.csv": "who,day\na,2024-01-01\nb,2024-01-02\n"}
    files["source/homes.csv"] = "who,moved\na,2001-01-01\na,2002-01-01\nb,2003-01-01\nb,2004-01-01\n"
    visits = VISITS.replace("e.day", day) + " JOIN source.homes h ON h.who = e.who"
    assert [fault.what[:22] for fault in reconciled(tmp_path, {"visits": visits}, files).faults] == faults


def test_repeats_in_a_working_table_are_a_fault_only_if_they_go_on(tmp_path):
    files = {"source/kinds.csv": "code\nI10\nI10\n"}
    staged = "CREATE TABLE target.staged AS SELECT e.* FROM source.events e LEFT JOIN source.kinds USING (code)"
    for rows, faults in (("target.staged", ["stage.sql"]), ("(SELECT DISTINCT * FROM target.staged)", [])):
        scripts = {"stage": staged, "dx": CONDITIONS.format(PRESSURE, "events").replace("source.events", rows)}
        assert [fault.file for fault in reconciled(tmp_path, scripts, files).faults] == faults


def test_etl_synthea_loses_only_the_rows_that_reach_no_table(tmp_path, corpus, synthea_database):  # noqa: F811
    names = (corpus / "ohdsi-sql/order.txt").read_text().split()
    files = {name: (corpus / "ohdsi-sql/etl-synthea" / name).read_bytes() for name in names}
    files["suture.local.yaml"] = {"source": str(synthea_database), "vocab": str(corpus / "vocabulary")}
    files["suture.local.yaml"]["target"] = "target.duckdb"
    values = dict.fromkeys(("cdm_holder", "cdm_source_name", "cdm_source_abbreviation", "source_description"), "A")
    values |= {"cdm_schema": "target", "synthea_schema": "source", "synthea_version": "3.0.0", "cdm_version": 5.4}
    steps = [{"name": "vocabulary", "derive": ["vocabulary"]}]
    steps += [{"name": name, "sql": name, "dialect": "ohdsi"} for name in names]
    # The scripts merge encounters into visits.
    settings = {"reconcile": {"source": "synthea", "expected": ["visits"]}, "ohdsi": values}
    run(make_pipeline(tmp_path, files, cdm="5.4", steps=steps, **settings))
    result = suture.reconcile(tmp_path)

    events = " UNION ".join(f"SELECT person_id, {d.prefix}_source_value AS code FROM t.{n}" for n, d in DOMAINS.items())
    arrived = f"SELECT person_source_value AS patient, code FROM ({events}) JOIN t.person USING (person_id)"
    with duckdb.connect(synthea_database, read_only=True) as database:
        database.execute(f"ATTACH '{tmp_path / 'target.duckdb'}' AS t (READ_ONLY)")
        nowhere = {
            name: database.execute(
                f"SELECT count(*) FROM {name} ANTI JOIN ({arrived}) USING (patient, code)"
            ).fetchone()[0]
            for name in (
                "observations",
                "conditions",
                "procedures",
                "allergies",
                "medications",
                "immunizations",
                "devices",
            )
        }
    assert nowhere == dict.fromkeys(nowhere, 0) | {"observations": 75, "conditions": 4, "procedures": 2, "allergies": 3}
    ledger = result.ledger.sources
    assert {name: ledger[name].read - ledger[name].fates["loaded"] for name in nowhere} == nowhere
    about_events = [fault for fault in result.faults if any(f"of source.{name}" in fault.what for name in nowhere)]
    assert sorted(fault.words[1] for fault in about_events) == [2, 3, 4, 75]
    assert result.lost_rows.repeats == []
