"""`suture.Pipeline`, and how its results are shown."""

import json
import random
import string
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser
from pathlib import Path
from threading import Event

import duckdb
import pytest
from rules.harness import invoke

from suture import Pipeline, SutureError
from suture.core.display import Labelled, Line, Table, to_html
from suture.core.stored import to_json

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>&amp;"
STEPS = """
format: 1
name: wards
parameters: {times: 1}
steps:
  - {name: wards, load: {from: source.wards, into: target.wards}}
  - {name: beds, sql: beds.sql}
"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)
        assert self.tags <= {"div", "table", "thead", "tbody", "tr", "th", "td"}

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture
def wards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("extract").mkdir()
    Path("extract/wards.csv").write_text(f"code,beds\nAsh,2\n{MARKUP},3\n")
    Path("wards").mkdir()
    Path("wards/pipeline.yaml").write_text(STEPS)
    Path("wards/beds.sql").write_text("CREATE TABLE beds AS SELECT sum(beds::INT) * $times AS n FROM source.wards")
    return Pipeline("wards", source="extract", target="out.duckdb", parameters={"times": 10})


def beds():
    with duckdb.connect("out.duckdb", read_only=True) as connection:
        return connection.sql("FROM beds").fetchall()[0][0]


def test_a_run_uses_the_bindings_and_parameters_and_one_name_stands_for_a_list(wards):
    assert wards.validate().problems == []
    first = wards.run()
    assert first.status == "done" and beds() == 50
    second = wards.run(steps="beds")
    assert [step.status for step in second.steps] == ["skipped", "done"]
    assert [run.id for run in wards.status()] == [second.id, first.id] and wards.status(1) == [second]
    assert (wards.diff().before, wards.diff().after) == (first.id, second.id)
    assert [(result.table, result.rows) for result in wards.results("wards")] == [("wards", 2)]


def test_a_failed_run_raises_and_is_resumed_or_stopped(wards):
    script = Path("wards/beds.sql")
    good = script.read_text()
    script.write_text(good.replace("beds::INT", "code::INT"))
    with pytest.raises(SutureError, match=r"beds\.sql"):
        wards.run()
    assert "failed" in repr(wards.status()[0]) and wards.stop().status == "stopped"
    with pytest.raises(SutureError):
        wards.run()
    script.write_text(good)
    assert wards.resume().status == "done" and beds() == 50


def test_a_run_is_paused_from_another_thread(wards):
    Path("wards/beds.sql").write_text(
        "CREATE TABLE beds AS SELECT count(*) FROM range(100000000000000) WHERE hash(range) <> 0"
    )
    started = Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(
            wards.run, watch=lambda run: any(s.status == "running" for s in run.steps[1:]) and started.set()
        )
        assert started.wait(60)
        assert wards.pause().status == running.result().status == "paused"


def test_validation_returns_its_problems(wards):
    Path("wards/beds.sql").write_text("CREATE TABLE beds AS SELECT nothing FROM source.wards")
    found = wards.validate()
    assert repr(found) == "<Validation: The pipeline has 1 problem.>"
    assert any("nothing" in text for text in Page(found._repr_html_()).texts)


def test_a_pipeline_is_started_exported_imported_and_deployed(wards):
    started = Pipeline.init("new", source="extract")
    assert "wards:" in (started.folder / "pipeline.yaml").read_text()
    exported = wards.export("wards.zip")
    imported = Pipeline.import_("wards.zip", "copy")
    assert Pipeline(imported.folder, source="extract", target="out.duckdb").run().status == "done" and beds() == 5
    deployed = wards.deploy("job", schedule="@daily")
    invoke("pipeline", "job", "job")
    assert deployed.release == 1 and beds() == 50
    for result in (exported, imported, deployed):
        assert result.headline in Page(result._repr_html_()).texts
    assert wards.prepare() == [] and wards.docs() == Path("wards/etl-specification.html")
    with pytest.raises(SutureError, match=r"must end in \.html"):
        wards.docs("wards/pipeline.yaml")


def test_the_commands_print_what_the_methods_return(demo):
    pipeline = Pipeline()
    pipeline.run()
    pipeline.run()
    report = pipeline.check(only="measurement", output="dq.json")
    assert report.failures and {result.table for result in report.results} == {"measurement"}
    assert "CheckResults" in json.loads(Path("dq.json").read_text())
    assert pipeline.check_origins(report).keys() == {failure.id for failure in report.failures}
    for result, command in [
        (pipeline.validate(), "pipeline validate"),
        (pipeline.diff(), "pipeline diff"),
        (pipeline.trace("person", 1), "trace person 1"),
        (pipeline.impact("source.patients.sex"), "lineage impact source.patients.sex --all"),
        (pipeline.origin("target.person"), "lineage origin target.person --all"),
        (pipeline.gaps(), "lineage gaps"),
    ]:
        assert json.loads(invoke(*command.split(), "--json").stdout) == to_json(result)
        assert_same_words(result, invoke(*command.split()).output)
    failure = report.failures[0].id
    assert_same_words(report, invoke("check", "--only", "measurement", status=3).output)
    assert_same_words(pipeline.check_rows(failure, limit=20), invoke("check", "--rows", failure).output)
    assert_same_words(pipeline.reconcile(), invoke("reconcile").output)
    assert_same_words(pipeline.report(), invoke("report").output)
    assert_same_words(pipeline.status(), invoke("pipeline", "status").output)
    assert "target.person" in Page(pipeline.lineage()._repr_html_()).texts
    invoke("concepts", "add")
    assert_same_words(pipeline.mappings(), invoke("concepts", "status").output)


def assert_same_words(result, printed):
    texts = Page(result._repr_html_()).texts
    assert texts and [text for text in texts if text.strip() not in printed] == []
    assert isinstance(result, list) or (len(repr(result)) < 140 and "\n" not in repr(result))


def test_a_target_is_checked_without_a_pipeline(demo, monkeypatch):
    monkeypatch.chdir(demo.parent)
    alone = Pipeline(target=demo / "omop.duckdb")
    report = alone.check(only=["measurement"], skip="plausibleValueLow", encoding="utf-8")
    assert report.failures and alone.check_origins(report) == {}
    with pytest.raises(TypeError, match="onyl"):
        alone.check(onyl="person")


def test_markup_in_the_data_stays_text(wards):
    wards.run()
    shown = wards.trace("wards", {"beds": "3"})._repr_html_()
    assert any(text.startswith(MARKUP[:20]) for text in Page(shown).texts)


def test_any_text_stays_text_in_every_kind_of_block():
    chance = random.Random(1)
    for _ in range(200):
        text = "x" + "".join(chance.choices([*string.punctuation, "<b>", "</td>", "<!--", "&lt;"], k=8))
        blocks = [text, Line(text, "error"), Table([text], [[text]]), Labelled(text, "warning", text, [text])]
        assert Page(to_html(blocks)).texts == [text] * 7


def test_a_password_is_not_shown():
    assert repr(Pipeline("wards", target="postgresql://me:hunter2@localhost/omop")) == "Pipeline('wards')"
