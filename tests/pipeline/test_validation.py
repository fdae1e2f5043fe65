import json
from pathlib import Path

import jsonschema
import pytest
from pipeline.helpers import make_pipeline, run, validate
from vocabulary.bundles import command

VISITS = {"source/visits.csv": "id,ward\n1,a\n"}
SCHEMA = Path(__file__).parents[2] / "docs" / "pipeline.schema.json"


def places(folder, **options):
    return [(problem.file, problem.line) for problem in validate(folder, **options).problems]


def test_every_unknown_table_and_column_is_found_with_its_line_and_none_twice(tmp_path):
    scripts = {
        "one": """
            CREATE TABLE a AS
            SELECT 'é', wrad
            FROM source.visits;
            CREATE TABLE b AS
            FROM source.vists;
            INSERT INTO a SELECT 1;
            CREATE TABLE c AS SELECT id FROM source.visits""",
        "two": "SELECT anything FROM a;\nSELECT nothing FROM c;\nSELECT 1 +;",
        "three": "COPY c TO 'c.csv'; CREATE TABLE d AS SELECT 1",
        "four": "SELECT 1 FROM d;\nINSERT INTO person (person_idd) VALUES (1)",
    }
    make_pipeline(tmp_path, VISITS, scripts=scripts, cdm="5.4")
    expected = [("four.sql", 2), ("one.sql", 2), ("one.sql", 5), ("three.sql", 1), ("two.sql", 2), ("two.sql", 3)]
    assert sorted(places(tmp_path)) == expected


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("steps:\n  - name: a\n   sql: a.sql", 5, "not valid YAML"),
        ("name: again", 3, "duplicate key"),
        ("stesp: []", 3, "Did you mean 'steps'"),
        ("steps:\n  - {name: a, sql: a.sql}\n  - {name: b}", 5, "exactly one of the keys"),
        ("steps:\n  - name: a\n    sql: a.sql\n    enabled: perhaps", 6, "boolean"),
        ("steps:\n  - {name: a, sql: a.sql}\n  - {name: b, sql: b.sql}", 5, "there is no file 'b.sql'"),
        ("steps:\n  - {name: a, sql: ../a.sql}", 4, "outside the pipeline's folder"),
        ("steps:\n  - {name: a, sql: a.sql}\n  - {name: A, sql: a.sql}", 5, "two steps are called"),
        ("steps:\n  - {name: a, sql: a.sql, enable: no}", 4, "Did you mean 'enabled'"),
        ("sources:\n  visits: {columns: {id: {typ: integer}}}", 4, "Did you mean 'type'"),
        ("cdm: 6.0", 3, "5.4"),
        ("sources:\n  visits:\n    columns:\n      id: whole", 6, "the types are"),
        ("sources:\n  vists: {}", 4, "Did you mean 'visits'"),
    ],
)
def test_a_fault_in_the_yaml_has_its_line(tmp_path, text, line, words):
    make_pipeline(tmp_path, VISITS | {"pipeline.yaml": f"format: 1\nname: test\n{text}", "a.sql": "SELECT 1"})
    (problem,) = validate(tmp_path).problems
    assert (problem.file, problem.line) == ("pipeline.yaml", line)
    assert words in str(problem)


def test_what_only_the_rows_can_tell_raises_no_alarm(tmp_path):
    scripts = {
        "wide": "CREATE TABLE wide AS PIVOT source.visits ON ward USING count(*)",
        "use": "CREATE TABLE n AS SELECT a FROM wide; SELECT error('too few') FROM n HAVING count(*) < 1",
        "check": "CREATE TABLE c AS SELECT if(count(*) = 0, error('no visits'), 1) FROM source.visits",
        "words": "CREATE TABLE w AS SELECT concept_id FROM vocab.concept",
        "after": "SELECT concept_id FROM w",
    }
    found = validate(make_pipeline(tmp_path, VISITS, scripts=scripts))
    assert found.problems == []
    assert found.warnings == ["The vocab is not bound, so what reads it was not checked. Give --vocab."]


@pytest.mark.parametrize("name", ["target.duckdb", "target.sqlite", "parquet"])
def test_validating_writes_nothing(tmp_path, name):
    def everything():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    make_pipeline(tmp_path, VISITS, scripts={"only": "CREATE TABLE t AS FROM source.visits; INSERT INTO t FROM t"})
    for _ in range(2):
        before = everything()
        assert places(tmp_path, target=tmp_path / name) == []
        assert everything() == before
        run(tmp_path, target=tmp_path / name)


def test_the_command_reports_in_words_and_in_json(tmp_path):
    make_pipeline(tmp_path, scripts={"only": "SELECT 1"})
    assert command("pipeline", "validate", "--pipeline", tmp_path).output == "The pipeline is valid: 1 step checked.\n"
    make_pipeline(tmp_path, scripts={"only": "SELECT 1;\nSELECT $since"})
    result = command("pipeline", "validate", "--pipeline", tmp_path, "--json")
    (problem,) = json.loads(result.stdout)["problems"]
    assert (result.exit_code, problem["line"], problem["what"]) == (1, 2, "there is no parameter $since")


def test_the_published_schema_is_current():
    is_current = json.loads(SCHEMA.read_text("utf-8")) == json.loads(command("pipeline", "schema").stdout)
    assert is_current, "Run: make docs"


def test_the_schema_tells_good_files_from_bad():
    checker = jsonschema.Draft202012Validator(json.loads(command("pipeline", "schema").stdout))
    good = {"format": 1, "name": "a", "cdm": 5.4, "parameters": {"n": 1}, "sources": {"t": {"columns": {"a": "date"}}}}
    checker.validate(good | {"steps": [{"name": "a", "sql": "a.sql"}, {"name": "b", "rules": "b.json"}]})
    assert not checker.is_valid(good | {"steps": [{"name": "a"}]})
    assert not checker.is_valid(good | {"stesp": []})
