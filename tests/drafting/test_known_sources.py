"""Drafts of public data and of the benchmark's hospital run with no edit."""

import csv
import gzip

import pytest
from drafting import invented
from drafting.conftest import EVENT_TABLES

from benchmarks import hospital

pytestmark = pytest.mark.slow

SYNTHEA_EVENTS = ("conditions", "medications", "immunizations", "procedures", "observations", "allergies", "devices")


def _has_one_stay(lab, stays):
    at, own = lab["charttime"], [stay for stay in stays if stay["subject_id"] == lab["subject_id"]]
    on_the_day = [stay for stay in own if stay["admittime"][:10] <= at[:10] <= stay["dischtime"][:10]]
    at_the_time = [stay for stay in own if stay["admittime"] <= at <= stay["dischtime"] and not at.endswith("00:00:00")]
    return len(at_the_time or on_the_day) == 1


def test_the_mimic_demo_as_it_is_shipped(drafted, corpus):
    site = drafted(corpus / "mimic-iv-demo", corpus / "vocabulary")
    assert not site.disabled
    fates = site.run()
    assert [site.count(table) for table in ("person", "death", "visit_occurrence")] == [100, 31, 275]
    assert (fates["diagnoses_icd"]["loaded"], fates["labevents"]["loaded"]) == (4_506, 107_727)
    assert site.rows("SELECT year_of_birth FROM person WHERE person_source_value = '10014729'") == [(2125 - 21,)]
    assert site.rows("SELECT count(*), count(visit_occurrence_id) FROM condition_occurrence") == [(4_506, 4_506)]
    with gzip.open(corpus / "mimic-iv-demo/hosp/labevents.csv.gz", "rt") as file:
        labs = list(csv.DictReader(file))
    numbers = site.rows(
        "SELECT count(value_as_number) FROM measurement WHERE measurement_source_value SIMILAR TO '[0-9]+'"
    )
    assert numbers[0][0] >= sum(bool(row["valuenum"]) for row in labs)
    with gzip.open(corpus / "mimic-iv-demo/hosp/admissions.csv.gz", "rt") as file:
        stays = list(csv.DictReader(file))
    linked = site.rows(
        "SELECT count(visit_occurrence_id) FROM measurement WHERE measurement_source_value SIMILAR TO '[0-9]+'"
    )
    assert linked[0][0] == sum(bool(row["hadm_id"]) or _has_one_stay(row, stays) for row in labs)
    codes = {code.code: code for code in site.pipeline.mappings().codes(limit=None).codes}
    assert {row["itemid"] for row in labs} <= codes.keys()
    assert codes["50912"].label == "Creatinine"
    assert (codes["50912"].profile.patients, codes["50912"].profile.unit) == (100, "mg/dL")
    assert "Creatinine" in codes["50912"].suggestions[0].concept.concept_name


@pytest.mark.parametrize("seed", [None, 7])
def test_synthea(drafted, corpus, seed):
    source = invented.read(corpus / "synthea")
    given, old = invented.renamed(source, seed) if seed else (corpus / "synthea", {})
    site = drafted(given, corpus / "vocabulary")
    loaded = {old.get(table, table): fates["loaded"] for table, fates in site.run().items() if fates["loaded"]}
    assert loaded == {table: len(source[table]) for table in ("patients", "encounters", "careplans", *SYNTHEA_EVENTS)}
    assert (site.count("person"), site.count("visit_occurrence")) == (27, 604)
    assert sum(map(site.count, EVENT_TABLES)) == sum(len(source[table]) for table in ("careplans", *SYNTHEA_EVENTS))
    # Allergies to drugs are no exposures, and every drug has its concept.
    drugs = site.rows(
        "SELECT count(*), count(nullif(drug_concept_id, 0)), count(visit_occurrence_id) FROM drug_exposure"
    )
    assert drugs == [(663 + 29,) * 3]


@pytest.mark.parametrize("seed", [None, 7])
def test_the_hospital(drafted, tmp_path, seed):
    hospital.write(tmp_path / "hospital", 300, 1)
    source = invented.read(tmp_path / "hospital")
    given, old = invented.renamed(source, seed) if seed else (source, {})
    site = drafted(given)
    # Without their names, weights and heights are just numbers.
    assert {old[name] for name in site.disabled} == ({"vitals"} if seed else set())
    loaded = {old.get(table, table): fates["loaded"] for table, fates in site.run().items() if fates["loaded"]}
    assert loaded == {table: len(rows) for table, rows in source.items() if not (seed and table == "vitals")}
    assert (site.count("person"), site.count("visit_occurrence")) == (300, len(source["admissions"]))
    assert site.rows("SELECT min(condition_concept_id) > 0 FROM condition_occurrence") == [(True,)]
    assert site.rows("SELECT min(drug_concept_id) > 0 FROM drug_exposure") == [(True,)]
    labs = [(row["patient_id"], row["taken"], row["test"], float(row["result"])) for row in source["labs"]]
    found = site.events("measurement", "measurement_datetime::VARCHAR", "value_as_number", "visit_occurrence_id")
    assert sorted(
        (person, at, code, value) for person, _, code, at, value, visit in found if visit and code.isupper()
    ) == sorted(labs)
