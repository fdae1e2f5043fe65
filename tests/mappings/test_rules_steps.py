"""Approved mappings reach the values that a rules step leaves unmapped."""

import json

import pytest
from mappings.ward import CONCEPTS, GLUCOSE, HEART, HISTORY, MG_DL, MMOL_L, POSITIVE, SODIUM, write_vocabulary
from pipeline.helpers import query, run, write_files

import suture
from suture import SutureError
from suture.core.stored import to_json
from suture.vocabulary.model import Concept

pytestmark = pytest.mark.slow

MALE, FEMALE, ASTHMA, ASPIRIN, NEGATIVE, EHR = 8507, 8532, 201, 202, 203, 32817
KNOWN = CONCEPTS | {
    n: Concept(n, f"Concept {n}", domain, "Any", "Any", "S", str(n), None)
    for n, domain in {
        MALE: "Gender",
        FEMALE: "Gender",
        ASTHMA: "Condition",
        ASPIRIN: "Drug",
        NEGATIVE: "Meas Value",
        EHR: "Type Concept",
    }.items()
}
AWKWARD = "it's 5% /* é */"
SOURCE = {
    "source/people.csv": "id,born,Sex\na,1980-01-01,M\nb,1981-01-01,Fem\nc,1982-01-01,Fem\nd,1983-01-01,?\n",
    "source/notes.csv": f"id,day,sex\na,2020-01-01,asthma\nb,2020-01-02,{AWKWARD}\nc,2020-01-03,aspirin\n",
    "source/labs.csv": """
        id,day,test,unit,dip
        a,2020-01-01,GLU,mg/dl,pos
        b,2020-01-02,GLU,mM,neg
        c,2020-01-03,NA,mM,
        """,
}


def v2(date, column, values):
    return {
        "person_id_mapping": {"source_field": "id", "dest_field": "person_id"},
        "date_mapping": {"source_field": date[0], "dest_field": [date[1]]},
        "concept_mappings": {column: values},
    }


def v1(**fields):
    return {
        name: {"source_table": "labs.csv", "source_field": column, "term_mapping": mapping}
        for name, (column, mapping) in {"person_id": ("id", None), **fields}.items()
    }


RULES = {
    "person": {
        "people.csv": v2(
            ("born", "birth_datetime"),
            "Sex",
            {"M": {"gender_concept_id": [MALE]}, "original_value": ["gender_source_value"]},
        )
    },
    # This column has the same name as the persons', and nothing to do with it.
    "condition_occurrence": {
        "notes.csv": v2(
            ("day", "condition_start_datetime"),
            "sex",
            {
                "asthma": {"condition_concept_id": [ASTHMA], "condition_type_concept_id": [EHR]},
                "original_value": ["condition_source_value"],
            },
        )
    },
    "measurement": {
        "glucose": v1(
            measurement_datetime=("day", None),
            measurement_concept_id=("test", {"GLU": GLUCOSE}),
            measurement_source_value=("test", None),
            unit_concept_id=("unit", {"mg/dl": MG_DL}),
        )
    },
    "observation": {
        "dipstick": v1(
            observation_datetime=("day", None),
            observation_concept_id=("dip", {"pos": HISTORY}),
            value_as_concept_id=("dip", {"pos": POSITIVE}),
        )
    },
}


@pytest.fixture
def site(tmp_path):
    files = {
        "pipeline.yaml": {"format": 1, "name": "site", "cdm": "5.4", "steps": [{"name": "map", "rules": "rules.json"}]},
        "suture.local.yaml": {
            "source": "source",
            "target": "target.duckdb",
            "vocab": str(write_vocabulary(tmp_path / "vocab", KNOWN)),
        },
        "rules.json": json.dumps({"cdm": RULES}),
    }
    folder = write_files(tmp_path / "site", files | SOURCE)
    run(folder)
    suture.add_unmapped(suture.MappingProject(folder))
    return folder


def approve(site, vocabulary, code, *concepts):
    suture.MappingProject(site).decide((vocabulary, code), "approved", [KNOWN[n] for n in concepts])


def genders(site):
    return [n for (n,) in query(site, "SELECT gender_concept_id FROM person ORDER BY person_id")]


def rules_status(site):
    """Runs the pipeline, letting it skip what has not changed."""
    return run(site, full=False).steps[-1].status


def test_an_approved_value_goes_from_the_review_to_the_target(site):
    project = suture.MappingProject(site)
    assert genders(site) == [MALE, 0, 0, 0]
    assert project.code("Fem")[:5] == ("people.sex", "Fem", "", "Gender", 2)
    with pytest.raises(SutureError, match="gender_concept_id"):
        approve(site, "people.sex", "Fem", ASTHMA)
    approve(site, "people.sex", "Fem", FEMALE)
    with pytest.raises(SutureError, match="no step loads its approved codes"):
        run(site)
    suture.generate_script(project)
    assert rules_status(site) == "done"
    assert genders(site) == [MALE, FEMALE, FEMALE, 0]
    assert "Fem" not in (site / "ledger/map/unmapped.tsv").read_text()
    assert project.code("Fem").rows == 2
    project.decide("?", "ignored")
    assert rules_status(site) == "skipped"

    project.decide("Fem", "rejected")
    assert rules_status(site) == "done"
    assert genders(site) == [MALE, 0, 0, 0]


def test_events_follow_the_columns_other_rules(site):
    approve(site, "notes.sex", AWKWARD, HEART, ASTHMA)
    approve(site, "notes.sex", "aspirin", ASPIRIN)
    approve(site, "labs.test", "NA", SODIUM)
    approve(site, "labs.unit", "mM", MMOL_L)
    approve(site, "labs.dip", "neg", NEGATIVE)
    suture.add_column(suture.MappingProject(site), "people.sex")
    approve(site, "people.sex", "M", FEMALE)
    suture.generate_script(suture.MappingProject(site))
    assert "the rules map the same value to another concept" in str(run(site).steps[-1].notes)
    assert (genders(site)[0], suture.MappingProject(site).code("M").rows) == (MALE, 1)

    def table(name, *columns):
        return query(site, f"SELECT person_id, {', '.join(columns)} FROM {name} ORDER BY ALL")

    assert table("condition_occurrence", "condition_concept_id", "condition_type_concept_id") == [
        *((1, ASTHMA, EHR), (2, HEART, EHR), (2, ASTHMA, EHR))
    ]
    drug = "drug_concept_id", "drug_type_concept_id", "drug_source_value", "drug_exposure_end_date::text"
    assert table("drug_exposure", *drug) == [(3, ASPIRIN, EHR, "aspirin", "2020-01-03")]
    assert table("measurement", "measurement_concept_id", "unit_concept_id") == [
        *((1, GLUCOSE, MG_DL), (2, GLUCOSE, MMOL_L), (3, SODIUM, MMOL_L))
    ]
    assert table("observation", "observation_concept_id", "value_as_concept_id") == [
        *((1, HISTORY, POSITIVE), (2, HISTORY, NEGATIVE))
    ]
    pipeline = suture.Pipeline(site)
    assert [pipeline.ledger().sources[name].fates["loaded"] for name in ("notes", "labs")] == [3, 3]
    assert f"aspirin to {ASPIRIN}" in str(to_json(pipeline.origin("target.drug_exposure.drug_concept_id")))
    assert "approved mappings of notes.sex" in str(to_json(pipeline.trace("drug_exposure", 1)))


def test_a_target_that_a_new_vocabulary_retires_stops_the_run(site, tmp_path):
    approve(site, "people.sex", "Fem", FEMALE)
    suture.generate_script(suture.MappingProject(site))
    newer = write_vocabulary(tmp_path / "newer", KNOWN | {FEMALE: KNOWN[FEMALE]._replace(invalid_reason="D")})
    with pytest.raises(SutureError, match="mapping of 1 code cannot be applied to 2 rows"):
        run(site, vocab=newer)
    assert [each.code.rows for each in suture.outdated_mappings(suture.MappingProject(site, newer))] == [2]
