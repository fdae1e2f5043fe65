"""A column's codes go in the vocabulary in which a step looks them up, so that decisions on them reach the rows."""

import pytest
import sqlglot
from mappings.ward import GLUCOSE, PIPELINE, SODIUM
from pipeline.helpers import query, run, write_files

import suture
from suture.core.sql.source_columns import source_columns_behind

QUERY = "SELECT patient, taken, upper(l.test) AS c, name, result, unit FROM source.labs l WHERE l.test <> 'FH'"


def counted(project):
    return {code.key: code.rows for code in project.codes().codes}


def test_a_code_goes_in_the_first_vocabulary_that_has_it(ward):
    project = suture.MappingProject(ward)
    suture.add_column(project, "labs.test")
    assert counted(project) == {("Lab", "GLU"): 3, ("Lab", "NA"): 2, ("Lab", "FH"): 1, ("LOINC", "1-1"): 1}


def test_a_column_behind_a_query_is_added_once_and_its_decisions_reach_the_rows(ward):
    pipeline = PIPELINE.replace("from: source.labs", f"query: {QUERY}").replace("code: test", "code: c")
    project = suture.MappingProject(write_files(ward, {"pipeline.yaml": pipeline}))
    suture.add_column(project, "labs.test", label="name")
    expected = {("Lab", "GLU"): 3, ("Lab", "NA"): 2, ("LOINC", "1-1"): 1}
    assert (counted(project), project.code("GLU").label) == (expected, "Glucose")
    project.decide("GLU", "approved", [GLUCOSE])
    project.decide("1-1", "approved", [SODIUM])
    suture.generate_script(project)
    run(ward)
    concepts = dict(query(ward, "SELECT measurement_source_value, measurement_concept_id FROM measurement"))
    assert concepts.items() >= {"GLU": GLUCOSE, "1-1": SODIUM}.items()
    assert suture.add_column(project, "labs.test").new == 0
    assert counted(project) == expected


def test_each_row_may_name_its_vocabulary(ward):
    labs = "patient,taken,test,name,result,unit\np,2020-01-01,X,L,,\np,2020-01-01,X,Own,,\np,2020-01-02,X,Own,,\n"
    pipeline = PIPELINE.replace("[LOINC, Lab]", "{column: name, names: {L: LOINC, Own: Lab}}")
    project = suture.MappingProject(write_files(ward, {"pipeline.yaml": pipeline, "source/labs.csv": labs}))
    suture.add_column(project, "labs.test")
    assert counted(project) == {("Lab", "X"): 2, ("LOINC", "X"): 1}


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("SELECT * FROM source.a", "a.code"),
        ("SELECT b.X AS Code, a.code AS other FROM source.a JOIN source.b USING (id)", "b.x"),
        ("WITH w AS (SELECT trim(x) AS y FROM source.a) SELECT * FROM (SELECT y AS code FROM w) q", "a.x"),
        ("SELECT 1, x AS code FROM source.a UNION ALL SELECT 2, y FROM source.b", "a.x b.y"),
        ("SELECT CASE WHEN kind = 1 THEN x END AS code FROM source.a", "a.x"),
        ("SELECT x AS code FROM target.a", ""),
    ],
)
def test_the_columns_behind_a_querys_column(text, columns):
    assert sorted(map(".".join, source_columns_behind(sqlglot.parse_one(text), "code"))) == columns.split()
