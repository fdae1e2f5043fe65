"""OHDSI's custom mappings and other tables are imported with their local ids."""

import csv

import pytest
from mappings.ward import GLUCOSE, HEART, HISTORY, SODIUM, approved, cli
from pipeline.helpers import query, run, write_files

import suture
from suture import SutureError
from suture.mappings.local_ids import stored_ids

HEADER = (
    "concept_name,source_concept_id,source_vocabulary_id,source_domain_id,concept_code,valid_end_date,"
    "target_concept_id,relationship_id,invalid_reason_cr\n"
)
CUSTOM = f"""{HEADER}\
Glucose,2000000500,Lab,Measurement,GLU,2099-12-31,{GLUCOSE},Maps to,
Glucose,2000000500,Lab,Measurement,GLU,2099-12-31,{SODIUM},Maps to,D
Sodium,2000000400,lab,Measurement,NA,2020-01-01,0,Maps to,NULL
History,2000000600,Lab,Observation,FH,2099-12-31,{HISTORY},Maps to,
History,2000000600,Lab,Observation,FH,2099-12-31,{HEART},Maps to value,
History,2000000600,Lab,Observation,FH,2099-12-31,{SODIUM},Is a,
"""


def imported(ward, text, **options):
    return suture.import_mappings(suture.MappingProject(ward), write_files(ward, {"m.csv": text}) / "m.csv", **options)


def ids(ward):
    return {key.code: each.concept_id for key, each in stored_ids(ward).records.items()}


@pytest.mark.slow
def test_the_files_ids_reach_the_target(ward):
    done = imported(ward, CUSTOM)
    assert done[:4] == ("ohdsi-custom-mapping", 3, 3, 3)
    assert "dates of validity" in done.notes[0] and done.notes[1].endswith("gave no mapping: 1 (line 7).")
    project = suture.MappingProject(ward)
    assert (project.code("NA").status, approved(project.code("FH"))) == ("ignored", [HISTORY, HEART])
    suture.generate_script(project)
    run(ward)
    rows = "SELECT DISTINCT measurement_source_concept_id, measurement_concept_id FROM measurement ORDER BY 1"
    assert query(ward, rows)[1:] == [(2000000400, 0), (2000000500, GLUCOSE)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("x,2000000501,Lab,,GLU", "has the id 2000000500 already"),
        ("x,2000000500,Lab,,K", "belongs to another code"),
        ("x,2000000700,Lab,,K", "belongs to another code"),
        ("x,17,Lab,,K", "not a local id"),
    ],
)
def test_an_id_that_cannot_be_kept_is_refused(ward, row, message):
    imported(ward, CUSTOM)
    before, text = ids(ward), f"{HEADER}y,2000000700,Lab,,Y,,0,,\n{row},,0,,\n"
    with pytest.raises(SutureError, match=f"line 3.*{message}"):
        imported(ward, text)
    assert (ids(ward), suture.MappingProject(ward).codes().total) == (before, 3)
    assert "does not get the file's local id: 1 (line 3)" in imported(ward, text, renumber=True).notes[0]
    assert ids(ward) == before | {"Y": 2000000700}


def test_a_header_and_a_domain_as_people_type_them(ward):
    rows = "Concept Code,Source Concept Id,Source Domain Id,Target Concept Id\nOTHER,2000000001,MEAS VALUE,0\n"
    imported(ward, rows, vocabulary="Lab")
    assert suture.MappingProject(ward).code("OTHER").domain == "Meas Value"


def test_a_source_to_concept_maps_local_ids_are_kept(ward):
    rows = f"GLU,2000000900,Lab,{GLUCOSE}\nNA,45000,Lab,{SODIUM}\n"
    imported(ward, f"source_code,source_concept_id,source_vocabulary_id,target_concept_id\n{rows}")
    assert ids(ward) == {"GLU": 2000000900}


def test_any_table_once_its_columns_are_named(ward):
    text = f"Our tests\n\nTest;OMOP id;State;N\nGLU;{GLUCOSE};Approved;1.234\nNA;{SODIUM};;5\nK;;;\n"
    file = write_files(ward, {"ours.csv": text}) / "ours.csv"
    assert "--column code=NAME" in cli(ward, "import", file, status=1)
    named = ["import", file, "--source-vocabulary", "Lab", "--column", "code=test"]
    assert "no column is named as the target" in cli(ward, *named, status=1)
    assert "no column Concept" in cli(ward, *named, "--column", "target=Concept", status=1)
    assert "Did you mean 'target'" in cli(ward, *named, "--column", "targte=x", status=1)
    cli(ward, *named, "--column", "target=OMOP id", "--column", "status=State", "--column", "rows=N")
    codes = [(c.code, c.rows, c.status, len(c.targets)) for c in suture.MappingProject(ward).codes().codes]
    assert codes == [("GLU", 1234, "approved", 1), ("NA", 5, "unchecked", 1), ("K", None, "unchecked", 0)]


def test_ohdsis_own_files(ward, corpus):
    project, expected = suture.MappingProject(ward), {}
    for file in sorted((corpus / "ohdsi-mappings").glob("*.csv")):
        assert suture.import_mappings(project, file).notes == []
        with file.open(encoding="utf-8") as text:
            for row in csv.DictReader(text):
                key = row["source_vocabulary_id"], row["concept_code"]
                expected[key] = int(row["source_concept_id"]), [int(row["target_concept_id"])]
    stored = stored_ids(ward).records
    codes = project.codes(limit=None).codes
    assert {c.key: (stored[c.key].concept_id, [m.concept_id for m in c.mappings]) for c in codes} == expected
    assert len(expected) == 196
