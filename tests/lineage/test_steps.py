"""The edges of each kind of step, the questions that can be asked, and the commands that ask them."""

import json
from html.parser import HTMLParser

import duckdb
import pytest
from click.testing import CliRunner
from pipeline.helpers import make_pipeline, run, write_files

import suture
from suture.cli.root import suture as command
from suture.lineage import building

PEOPLE = "id,Born On,sex,ward,note\n1,1980-02-03,M,A,x\n2,1990-04-05,F,B,y\n"
MODEL = "import pyarrow as pa\n\ndef main(people: pa.Table) -> pa.Table:\n    return people\n"


def impact(folder, subject, **more):
    return {str(column): bearing for column, bearing in suture.lineage_impact(subject, folder, **more).columns.items()}


def invoke(*words, status=0):
    result = CliRunner().invoke(command, list(map(str, words)))
    assert result.exit_code == status, result.output
    return result.output


def loading(folder, sources=None, **load):
    steps = [{"name": "people", "load": {"from": "source.people", "into": "target.people", **load}}]
    files = {"source/people.csv": PEOPLE, "source/wards.csv": "code,name\nA,Acute\n", "source/spare.csv": "a\n1\n"}
    return make_pipeline(folder, files, steps=steps, sources=sources or {})


def test_rules_give_values_and_their_dates_decide_the_rows(demo):
    found = impact(demo, "source.patients.born")
    parts = ("year_of_birth", "month_of_birth", "day_of_birth", "birth_datetime")
    assert {name for name, bearing in found.items() if bearing == "value"} == {f"target.person.{p}" for p in parts}
    assert found["target.drug_era.gap_days"] == "indirect"
    assert impact(demo, "source.patients.sex") == {
        "target.person.gender_concept_id": "value",
        "target.person.gender_source_value": "value",
    }
    (edge,) = (e for e in suture.lineage_impact("source.patients.sex", demo).edges if "concept" in e.target.column)
    assert '"gender_concept_id"' in (demo / edge.site.file).read_text().splitlines()[edge.site.line - 1]


def test_a_days_supply_reaches_eras_through_the_end_date(demo):
    found = impact(demo, "source.prescriptions.days")
    assert found["target.drug_exposure.drug_exposure_end_date"] == found["target.drug_era.drug_era_end_date"] == "value"
    assert not [name for name in found if name.startswith(("target.person", "target.measurement"))]


def test_an_origin_names_the_values_and_what_chose_the_rows(demo):
    reach = suture.lineage_origin("target.visit_occurrence.visit_end_date", demo)
    found = {str(column): bearing for column, bearing in reach.columns.items() if column.table == "source.admissions"}
    assert found == {
        "source.admissions.admitted": "value",
        "source.admissions.discharged": "value",
        "source.admissions.patient_id": "indirect",
    }
    assert reach.steps == ["people", "visits"]


def test_a_label_feeds_nothing_but_is_needed(demo):
    reach = suture.lineage_impact("source.labs.name", demo)
    assert (reach.columns, reach.steps) == ({}, ["labs"])
    assert not any(suture.lineage_gaps(demo))


def test_a_declared_type_filters_its_table_for_scripts(tmp_path):
    scripts = {"copy": "CREATE TABLE people AS SELECT sex FROM source.people"}
    sources = {"people": {"columns": {"Born On": "date", "ward": "text"}}}
    make_pipeline(tmp_path, {"source/people.csv": PEOPLE}, scripts=scripts, sources=sources)
    assert impact(tmp_path, "source.people.born_on") == {"target.people.sex": "indirect"}
    assert impact(tmp_path, "source.people.ward") == {}
    assert [column.column for column in suture.lineage_gaps(tmp_path).unused] == ["id", "Born On", "ward", "note"]


def test_a_load_maps_looks_up_filters_and_rejects(tmp_path):
    mappings = {
        "place": {"sql": "SELECT w.name FROM source.wards w WHERE w.code = people.ward"},
        "gender": {"from": "sex", "recode": {"M": 1, "F": 2}},
    }
    columns = {"id": None, "place": None, "gender": None, "due": {"required": True}}
    loading(tmp_path, columns=columns, map=mappings, filter="born_on > '1900'")
    every = {f"target.people.{name}": "indirect" for name in columns}
    assert impact(tmp_path, "source.people.id") == {"target.people.id": "value"}
    assert impact(tmp_path, "source.wards.name") == {"target.people.place": "value"}
    assert impact(tmp_path, "source.people.ward") == {"target.people.place": "indirect"}
    assert impact(tmp_path, "source.people.Born On") == every
    assert impact(tmp_path, "source.people.sex") == every | {"target.people.gender": "value"}
    gaps = suture.lineage_gaps(tmp_path)
    assert [*map(str, gaps.unused), *gaps.unread] == ["source.people.note", "source.spare"]
    assert [*map(str, gaps.unfilled)] == ["target.people.due"]


@pytest.mark.parametrize(
    ("settings", "bearing"),
    [
        ({}, None),
        ({"sort": ["note desc"]}, "indirect"),
        ({"distinct": True}, "indirect"),
        ({"key": ["id"]}, "indirect"),
        ({"key": ["id"], "wins": "first"}, None),
        ({"style": "append"}, "indirect"),
    ],
)
def test_what_lets_one_column_of_a_load_bear_on_another(tmp_path, settings, bearing):
    assert impact(loading(tmp_path, **settings), "source.people.note").get("target.people.sex") == bearing


def test_required_columns_that_nothing_fills_are_listed(tmp_path):
    script = """INSERT INTO person (person_id, gender_concept_id, year_of_birth, race_concept_id)
        SELECT id, 0, NULL, 0 FROM source.people"""
    make_pipeline(tmp_path, {"source/people.csv": PEOPLE}, scripts={"people": script}, cdm="5.4")
    unfilled = suture.lineage_gaps(tmp_path).unfilled
    assert [c.column for c in unfilled if c.table == "target.person"] == ["year_of_birth", "ethnicity_concept_id"]
    assert "target.observation_period" in {column.table for column in unfilled}


def modelling(folder, **more):
    model = {"name": "m", "python": "m.py", "function": "main", "inputs": {"people": "source.people"}}
    steps = [model | {"outputs": {"found": "target.found"}, **more}, {"name": "s", "sql": "s.sql"}]
    files = {"source/people.csv": PEOPLE, "m.py": MODEL, "s.sql": "CREATE TABLE last AS SELECT sex, ward FROM found"}
    return make_pipeline(folder, files, steps=steps)


def test_a_model_is_unknown_and_never_without_impact(tmp_path):
    found = impact(modelling(tmp_path), "source.people.note")
    assert found["target.last.sex"] == found["target.found.*"] == "unknown"
    gaps = suture.lineage_gaps(tmp_path)
    assert (gaps.unused, len(gaps.uncertain)) == ([], 5)


def test_a_models_declared_columns_are_known_and_its_others_are_not(tmp_path):
    modelling(tmp_path, lineage={"sex": ["sex"]})
    assert impact(tmp_path, "source.people.sex")["target.last.sex"] == "value"
    found = impact(tmp_path, "source.people.note")
    assert "target.last.sex" not in found
    assert found["target.last.ward"] == "unknown"


def test_with_no_source_bound_scripts_are_followed_and_the_rest_is_unknown(tmp_path):
    steps = [{"name": "s", "sql": "s.sql"}, {"name": "l", "load": {"from": "source.people", "into": "target.copy"}}]
    files = {"suture.local.yaml": {}, "s.sql": "CREATE TABLE few AS SELECT sex FROM source.people"}
    make_pipeline(tmp_path, files, steps=steps)
    assert impact(tmp_path, "source.people.sex") == {"target.few.sex": "value", "target.copy.*": "unknown"}
    assert impact(tmp_path, "source.people.never_named") == {"target.copy.*": "unknown"}
    assert "not bound" in suture.pipeline_lineage(tmp_path).notes[0]


def test_a_kept_table_feeds_the_next_runs_earlier_steps(tmp_path):
    upsert = {"from": "source.people", "into": "target.people", "style": "upsert", "key": ["id"], "wins": "last"}
    make_pipeline(tmp_path, {"source/people.csv": PEOPLE}, steps=[{"name": "l", "load": upsert}])
    run(tmp_path)
    steps = [{"name": "s", "sql": "s.sql"}, {"name": "l", "load": upsert}]
    make_pipeline(tmp_path, {"s.sql": "CREATE TABLE was AS SELECT sex FROM people"}, steps=steps)
    assert impact(tmp_path, "source.people.sex")["target.was.sex"] == "value"


@pytest.mark.parametrize("has_run", [True, False])
def test_one_pipelines_target_is_followed_into_another(tmp_path, has_run):
    first = loading(tmp_path / "first")
    local = {"source": "../first/target.duckdb", "target": "mart.duckdb"}
    scripts = {"count": "CREATE TABLE sexes AS SELECT upper(sex) AS label FROM source.people"}
    second = make_pipeline(tmp_path / "second", {"suture.local.yaml": local}, scripts=scripts, name="mart")
    if has_run:
        run(first)
    assert impact(first, "source.people.sex", others=[second]) == {
        "target.people.sex": "value",
        "mart:target.sexes.label": "value",
    }
    origin = suture.lineage_origin("target.sexes.label", second, others=[first])
    assert (origin.columns["test:source.people", "sex"], set(origin.steps)) == ("value", {"count", "test:people"})


def test_the_graph_is_kept_until_a_script_or_the_source_changes(tmp_path, monkeypatch):
    make_pipeline(tmp_path, {"source/a.csv": "x\n1\n"}, scripts={"s": "CREATE TABLE t AS SELECT * FROM source.a"})
    built, build = [], building.build_graph
    monkeypatch.setattr(building, "build_graph", lambda *given: built.append(1) or build(*given))
    assert suture.pipeline_lineage(tmp_path) == suture.pipeline_lineage(tmp_path)
    assert len(built) == 1
    write_files(tmp_path, {"source/a.csv": "x,y\n1,2\n"})
    assert impact(tmp_path, "source.a.y") == {"target.t.y": "value"}
    write_files(tmp_path, {"s.sql": "CREATE TABLE t AS SELECT x FROM source.a"})
    assert impact(tmp_path, "source.a.y") == {}
    write_files(tmp_path, {".suture/lineage.json": "[damaged"})
    assert impact(tmp_path, "source.a") == {"target.t.x": "value"}


def test_the_commands_print_a_tree_json_mermaid_and_dot(tmp_path):
    script = 'CREATE TABLE t AS SELECT x AS "a""]<b>" FROM source.a WHERE y > \'1\''
    make_pipeline(tmp_path, {"source/a.csv": "x,y,z\n1,2,3\n"}, scripts={"s": script})
    asking = ("lineage", "origin", "target.t", "--pipeline", tmp_path)
    assert "source.a.y  filter  s  s.sql:1  y > '1'" in invoke(*asking, "--all")
    found = json.loads(invoke(*asking, "--json"))
    assert (found["tables"], found["steps"]) == (["source.a"], ["s"])
    assert {"table": "source.a", "column": "x", "bearing": "value"} in found["columns"]
    assert '["a#34;#93;#60;b#62;"]' in invoke(*asking, "--format", "mermaid")
    assert '[label="a\\"]<b>"]' in invoke(*asking, "--format", "dot")
    assert "source.a: z" in invoke("lineage", "gaps", "--pipeline", tmp_path)
    assert "Did you mean 'source.a'" in invoke("lineage", "impact", "sorce.a.x", "--pipeline", tmp_path, status=1)
    assert "has no column 'w'" in invoke("lineage", "impact", "source.a.w", "--pipeline", tmp_path, status=1)


def test_a_failed_check_names_its_step_and_source_columns(tmp_path):
    script = "INSERT INTO person (person_id, year_of_birth) SELECT id, try_cast(note AS INT) FROM source.people"
    empty = ("year_of_birth", "gender_concept_id", "race_concept_id", "ethnicity_concept_id")
    accept = {f"field_isrequired_person_{field}": "To be found by the checks" for field in empty}
    run(make_pipeline(tmp_path, {"source/people.csv": PEOPLE}, scripts={"people": script}, cdm="5.4", accept=accept))
    make_pipeline(tmp_path, scripts={"people": script}, cdm="5.4")
    asking = ("check", "--pipeline", tmp_path, "--only", "isRequired")
    assert "written by people, from source.people.note" in invoke(*asking, status=3)
    origins = json.loads(invoke(*asking, "--json", status=3))["origins"]
    assert origins["field_isrequired_person_race_concept_id"] == {"steps": ["people"], "sources": [], "unknown": False}


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data


def test_the_specification_has_each_tables_mappings_and_fetches_nothing(demo, tmp_path):
    invoke("pipeline", "docs", "--pipeline", demo, "-o", tmp_path / "etl.html")
    page = Page((tmp_path / "etl.html").read_text("utf-8"))
    for words in (
        "drug_era",
        "From admissions",
        "WHEN 'inpatient' THEN 9201",
        "M to 8507",
        "concept of the code in ICD10",
    ):
        assert words in page.text
    assert "svg" in page.tags
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert str(demo) not in page.text


def test_the_specification_shows_markup_as_text(tmp_path):
    markup = "<script>alert(1)</script>"
    script = f'CREATE TABLE "<img>" AS SELECT "{markup}" || \'<iframe>\' AS c FROM source.a'
    make_pipeline(tmp_path, {"source/a.csv": f"{markup}\nsecret\n"}, scripts={"s": script}, description=markup)
    page = Page(suture.pipeline_docs(tmp_path))
    assert not page.tags & {"script", "img", "iframe"}
    assert page.text.count(markup) > 2
    assert "secret" not in page.text


def test_the_graph_does_not_depend_on_the_targets_rows(tmp_path):
    script = "CREATE TABLE target.t AS SELECT n FROM source.p"
    run(make_pipeline(tmp_path, {"source/p.csv": "n\n1\n"}, scripts={"s": script}))
    with duckdb.connect(tmp_path / "target.duckdb") as db:
        db.execute("UPDATE t SET n = '2'")
    assert not suture.Pipeline(tmp_path).validate().valid
    assert suture.pipeline_lineage(tmp_path).notes == []
