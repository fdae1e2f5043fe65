"""What the rest of Suture makes of a pipeline in OHDSI SQL."""

import jsonschema
import pytest
from click.testing import CliRunner
from pipeline.helpers import make_pipeline, rows, run, validate, write_files
from ruamel.yaml import YAML

import suture
from suture.cli.root import suture as command
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.yaml_model import pipeline_schema
from suture.web.actions.queries import preview_query

PIPELINE = """
    format: 1
    name: ward
    ohdsi:
      native: source
      cdm: target
      version: 5.10
      code: 007
      since: 2020-01-01
      closed: true
      withdrawn: [4400123, 4400456]
    sources:
      visits: {columns: {person_id: integer, admitted: date, discharged: date}}
    steps:
      - {name: stays, sql: stays.sql, dialect: ohdsi}
      - {name: report, sql: report.sql, dialect: ohdsi}
      - {name: plain, sql: plain.sql}
"""
STAYS = """
    {DEFAULT @week = 7}
    {!@closed} ? {
      DELETE FROM @cdm.never;
    }
    SELECT *, ROW_NUMBER() OVER (ORDER BY admitted) AS place,
      DATEDIFF(day, admitted, discharged) / @week AS weeks
    INTO #stays
    FROM @native.visits
    WHERE admitted >= '@since'
      AND CAST(person_id AS BIGINT) NOT IN (@withdrawn);
"""
FILES = {
    "pipeline.yaml": PIPELINE,
    "stays.sql": STAYS,
    "report.sql": "SELECT weeks, '@version/@code' AS label, CAST(person_id AS VARCHAR) AS person_id\n"
    "INTO @cdm.report FROM #stays",
    "plain.sql": "CREATE TABLE other AS SELECT 1 AS n",
    "source/visits.csv": "person_id,admitted,discharged\n1,2020-01-01,2020-01-20\n2,2019-01-01,2019-01-02\n",
}


@pytest.fixture
def folder(tmp_path):
    return make_pipeline(tmp_path / "ward", FILES)


def printed(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False).output


def test_values_are_used_as_they_are_spelt(folder):
    run(folder)
    assert rows(folder, "report") == [(2, "5.10/007", "1")]


def test_a_value_is_in_the_fingerprints_of_only_the_steps_that_use_it(folder):
    def fingerprints():
        pipeline = PipelineDefinition(folder)
        return [pipeline.definition(planned) for planned in pipeline.steps]

    before = fingerprints()
    write_files(folder, {"pipeline.yaml": PIPELINE.replace("007", "008")})
    assert [old == new for old, new in zip(before, fingerprints(), strict=True)] == [True, False, True]


def test_lineage_and_reconcile_cite_the_lines_of_the_file(folder):
    run(folder)
    origin = printed("lineage", "origin", "target.report.weeks", "--pipeline", folder)
    assert "source.visits.discharged" in origin and "stays.sql:6" in origin and "unknown" not in origin
    shown = " ".join(printed("reconcile", "--pipeline", folder).split())
    assert "filtered 1 visits 3 stays.sql line 9 WHERE" in shown


def test_the_specification_withholds_a_value_that_is_a_patients_id(folder):
    printed("pipeline", "docs", "--pipeline", folder, "--output", page := folder / "etl.html")
    text = page.read_text("utf-8")
    assert "target.report" in text and "5.10/007" in text and "4400123" not in text


def test_an_export_runs_at_another_site(folder, tmp_path):
    assert "pipeline.yaml" in printed("pipeline", "export", tmp_path / "ward.zip", "--pipeline", folder)
    printed("pipeline", "import", tmp_path / "ward.zip", copy := tmp_path / "copy")
    run(copy, source=folder / "source", target=copy / "target.duckdb")
    assert rows(copy, "report") == [(2, "5.10/007", "1")]


def test_the_workbench_previews_a_selection_with_the_scripts_defaults(folder):
    selected = "SELECT TOP 1 @week * 2 AS days\nINTO #a FROM @native.visits"
    assert preview_query(folder, selected, file="stays.sql", line=5).table[0].to_pylist() == [14]
    with pytest.raises(suture.SutureError, match=r"stays\.sql, line 6: the parameter @wek has no value\. Did you mean"):
        preview_query(folder, "SELECT\n@wek", file="stays.sql", line=5)


def test_the_json_schema_knows_the_keys(folder):
    jsonschema.validate(YAML().load(PIPELINE.replace("2020-01-01", "x")), pipeline_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(
            YAML().load(PIPELINE.replace("2020-01-01", "x").replace(": ohdsi", ": tsql")), pipeline_schema()
        )


@pytest.mark.parametrize(("written", "words"), [("'@code': 7", "without the @"), ("code:", "should be a valid string")])
def test_a_mistake_under_ohdsi_is_reported_on_its_line(folder, written, words):
    write_files(folder, {"pipeline.yaml": PIPELINE.replace("code: 007", written)})
    (problem,) = validate(folder).problems
    assert (problem.file, problem.line) == ("pipeline.yaml", 7) and words in problem.what
