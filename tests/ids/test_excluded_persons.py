"""`exclude_persons:` keeps people out of every table, and the run refuses where it cannot be sure of that."""

import json
import re
import sqlite3
from contextlib import closing

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from backends.sites import Site
from click.testing import CliRunner
from ids.hospital import MEANINGS, PEOPLE, Hospital, without_ids
from ids.opting_out import GONE, OPT_OUTS, SECRET, assert_opt_out_reaches_every_table, ward
from origins.published import Published

import suture
from suture.cli.root import suture as command
from suture.core.origins import published_tables
from suture.pipeline.definition import PipelineDefinition
from suture.sharing.contents import needed_tables

COPY = "CREATE TABLE target.copied AS SELECT * FROM source.people"
LIST = "source/opt_outs.csv"


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "site", "duckdb", tmp_path / "omop.duckdb")


def refusal(attempt, **options):
    with pytest.raises(suture.SutureError) as raised:
        attempt(**options)
    return " ".join(f"{problem.what} {problem.advice}" for problem in raised.value.problems)


def column(site, table, name):
    return [row[name] for row in site.tables([table])[table]]


@pytest.mark.parametrize("target", ["omop.duckdb", "omop.sqlite"])
def test_no_byte_of_an_excluded_person_stays_in_any_file(tmp_path, target):
    site = Site(tmp_path / "site", "duckdb", tmp_path / target)
    assert_opt_out_reaches_every_table(site)
    files = (file for file in tmp_path.rglob("*") if file.is_file() and file.parent.name != "source")
    assert [file.name for file in files if any(text.encode() in file.read_bytes() for text in (GONE, SECRET))] == []


@pytest.mark.parametrize("seed", range(2))
def test_every_kind_of_step_leaves_them_out_and_others_keep_their_ids(tmp_path, seed):
    site = Site(tmp_path / "site", "duckdb", tmp_path / "omop.duckdb", vocab=tmp_path / "site/vocab")
    pipeline, files = Hospital(seed).pipeline()
    site.write(pipeline, files).run()
    before = without_ids(site.tables(MEANINGS))
    mrn = before["person"][5]["person_id"]
    pipeline |= {"exclude_persons": OPT_OUTS, "max_rejected": 0}
    record = site.write(pipeline, {LIST: f"mrn\n{mrn}\n"}).run()

    others = {name: {n: row for n, row in rows.items() if row["person_id"] != mrn} for name, rows in before.items()}
    assert without_ids(site.tables(MEANINGS)) == others
    for name, rows in {"people": 1, "stays": 1, "weights": 1, "labs": 3}.items():
        counts = record.ledger[name]
        assert (counts["read"], counts["excluded"], counts["loaded"]) == (5 * rows, rows, 4 * rows)
    ids = {
        (row["table_name"], row["id"]) for row in Published(tmp_path / "omop.duckdb").rows(published_tables("ward").ids)
    }
    assert {(name, n) for name, n in ids if name in MEANINGS} == {(name, n) for name in others for n in others[name]}

    # The highest id was theirs, and is not given again.
    site.write(pipeline, {"source/people.csv": files["source/people.csv"] + "NEW,1980-01-01\n"}).run()
    assert sorted(column(site, "person", "person_id")) == [1, 2, 3, 4, 6]


@pytest.mark.parametrize(
    ("people", "listed", "left"),
    [
        ("007,8", "7.0", ["8"]),
        ("m2,h2,h3,h4", "h2\nh3", ["h4", "m2"]),
        ("7,ab1,8", " 007 \nAB1", ["8"]),
        ("007,7", "007", ["7"]),
        ("7,8", "", ["7", "8"]),
    ],
)
def test_ids_may_be_spelt_differently_unless_the_spellings_are_two_persons(site, people, listed, left):
    files = {"source/people.csv": "mrn\n" + people.replace(",", "\n"), LIST: f"mrn\n{listed}\n"}
    site.script(COPY, files, exclude_persons=OPT_OUTS).run()
    assert column(site, "copied", "mrn") == left


def test_a_typed_table_keeps_its_types_values_and_lines(site, tmp_path):
    site.script(COPY, {LIST: "mrn\n007\n"}, exclude_persons=OPT_OUTS)
    people = pa.table({"mrn": pa.array([6, 7, 8], pa.int32()), "name": [" a ", "b", ""]})
    pq.write_table(people, site.folder / "source/people.parquet")
    site.run()
    assert site.tables()["copied"] == [{"mrn": 6, "name": " a "}, {"mrn": 8, "name": ""}]
    published = Published(tmp_path / "omop.duckdb")
    assert set(published.origins("copied")) == {frozenset([("people", 1)]), frozenset([("people", 3)])}
    assert published.fates()["people", 2][0] == "excluded"


def test_a_database_is_not_read_in_place_with_them_in_it(site, tmp_path):
    with duckdb.connect(tmp_path / "his.duckdb") as source:
        source.execute("CREATE TABLE people AS FROM range(3) t (mrn); CREATE TABLE opt_outs AS SELECT 1 AS mrn")
    record = site.script(COPY, exclude_persons=OPT_OUTS).run(source=tmp_path / "his.duckdb")
    assert column(site, "copied", "mrn") == [0, 2]
    assert (record.ledger["people"]["excluded"], record.ledger["opt_outs"]["lookup"]) == (1, 1)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "needs source.opt_outs, and there is no such table"),
        ({LIST: f"{GONE}\nH2\n"}, "opt_outs"),
        ({LIST: f"mrn,day\nH2,2020-01-01\nH3,2020-01-01\n{GONE},2020-01-01,again\n"}, "cannot be read"),
    ],
)
def test_a_list_that_cannot_be_read_in_full_is_refused(site, files, words):
    site.script(COPY, {"source/people.csv": "mrn\nH1\n", **files}, exclude_persons=OPT_OUTS)
    assert words in (said := refusal(site.run))
    assert GONE not in said


def test_a_table_whose_persons_are_unknown_is_refused_until_a_setting_names_them(site):
    script = """
        CREATE TABLE target.found AS SELECT r.result, word FROM source.results r JOIN source.words USING (result)"""
    files = {
        LIST: "mrn\nH1\n",
        "source/results.csv": "tube,result\n1,a\n2,a\n",
        "source/words.csv": "result,word\na,b\n",
    }
    files["source/tubes.csv"] = "barcode,mrn\n1,H1\n2,H2\n"
    said = refusal(site.script(script, files, exclude_persons=OPT_OUTS).run)
    assert "person_columns: {source.results: COLUMN}" in said
    assert "source.words" not in said
    by_tube = {"source.results": {"column": "tube", "refers_to": "source.tubes.barcode"}}
    record = site.script(script, exclude_persons=OPT_OUTS | {"person_columns": by_tube}).resume()
    assert (record.ledger["results"]["excluded"], record.ledger["results"]["loaded"]) == (1, 1)


def test_the_list_may_have_another_id_than_the_steps_use(site):
    rules = Hospital(1).pipeline()[1]["rules.json"]
    files = {
        "rules.json": rules,
        LIST: "nhs\n2\n",
        "source/weights.csv": "mrn,day,kg\n1,2020-01-01,5\n2,2020-01-01,6\n",
    }
    files["source/people.csv"] = "mrn,nhs,born\n1,2,1970-01-01\n2,1,1970-01-01\n"
    steps = [{"name": "rules", "rules": "rules.json"}]
    site.write({"cdm": "5.4", "steps": steps, "exclude_persons": OPT_OUTS | {"column": "nhs"}}, files).run()
    assert column(site, "person", "person_source_value") == ["2"]
    assert column(site, "observation", "value_as_number") == [6]


def test_a_changed_list_stops_a_partial_run_and_restarts_a_resumed_one(site):
    steps = [{"name": "one", "sql": "one.sql"}, {"name": "two", "sql": "two.sql"}]
    files = {"one.sql": COPY, "two.sql": "CREATE TABLE target.other AS SELECT 1 AS n", LIST: "mrn\nH1\n"}
    pipeline = {"steps": steps, "exclude_persons": OPT_OUTS}
    site.write(pipeline, files | {"source/people.csv": "mrn\nH1\nH2\nH3\n"}).run()
    assert site.run(steps=["two"]).ledger["people"]["excluded"] == 1
    assert "Run every step" in refusal(site.write(pipeline, {LIST: "mrn\nH1\nH2\n"}).run, steps=["two"])
    refusal(site.write(pipeline, {"two.sql": "CREATE TABLE target.other AS SELECT error('no') AS n"}).run)
    record = site.write(pipeline, {"two.sql": files["two.sql"], LIST: "mrn\nH3\n"}).resume(accept_withdrawals=1)
    assert column(site, "copied", "mrn") == ["H1", "H2"]
    assert record.ledger["people"]["excluded"] == 1


def test_persons_whom_a_script_names_in_its_own_way_are_removed_from_the_target(site):
    files = {"source/people.csv": "mrn,born\n1,1970\n2,1970\n", LIST: "mrn\nH1\n"}
    script = PEOPLE.replace("0, mrn FROM", "0, 'H' || mrn FROM")
    record = site.script(script, files, cdm="5.4", exclude_persons=OPT_OUTS).run()
    assert column(site, "person", "person_source_value") == ["H2"]
    assert (record.ledger["people"]["excluded"], record.ledger["people"]["loaded"]) == (1, 1)


@pytest.mark.parametrize("source_value", ["mrn", "md5(mrn)"])
def test_an_upserted_cdm_table_loses_them_by_their_person_id_or_the_run_is_refused(site, source_value):
    script = PEOPLE.replace("0, mrn FROM", f"0, {source_value} FROM")
    script += """;
        CREATE TABLE target.died AS SELECT person_id, CAST(day AS DATE) AS death_date
        FROM source.deaths JOIN target.person ON person_source_value IN (mrn, md5(mrn))"""
    upsert = {"from": "target.died", "into": "target.death", "style": "upsert", "key": ["person_id"]}
    steps = [{"name": "one", "sql": "one.sql"}, {"name": "deaths", "load": upsert}]
    files = {"one.sql": script, "source/people.csv": "mrn,born\nH1,1970\nH2,1970\n", LIST: "mrn\n"}
    pipeline = {"cdm": "5.4", "steps": steps, "exclude_persons": OPT_OUTS}
    site.write(pipeline, files | {"source/deaths.csv": "mrn,day\nH1,2020-01-01\nH2,2020-01-02\n"}).run()
    site.write(pipeline, {"source/deaths.csv": "mrn,day\n", LIST: "mrn\nH1\n"})
    if source_value == "mrn":
        site.run()
        assert column(site, "death", "person_id") == column(site, "person", "person_id") == [2]
    else:
        assert "person_source_value does not have the list's ids" in refusal(site.run)


def test_reconcile_compares_only_the_others(site, monkeypatch):
    reconcile = {"source": {"patients": {"table": "people", "id": "mrn"}}}
    # The second delivery no longer links H1 to the list, so only the target knows that they are excluded.
    for nhs in ("91", ""):
        files = {"source/people.csv": f"mrn,nhs,born\nH1,{nhs},1970\nH2,92,1970\n", LIST: "nhs\n91\n"}
        site.script(PEOPLE, files, cdm="5.4", exclude_persons=OPT_OUTS | {"column": "nhs"}, reconcile=reconcile).run()
    monkeypatch.chdir(site.folder)
    places = ["--source", str(site.folder / "source"), "--target", site.options().target]
    result = CliRunner().invoke(command, ["reconcile", *places])
    assert result.exit_code == 0, result.output
    assert re.search(r"Patients +1 +1\b", result.output)


def test_the_sites_own_rows_are_reported_and_never_removed(tmp_path):
    site = Site(tmp_path / "site", "duckdb", tmp_path / "omop.sqlite")
    files = {"source/people.csv": "mrn,born\nH1,1970\nH2,1970\n", LIST: "mrn\n"}
    site.script(PEOPLE, files, cdm="5.4", exclude_persons=OPT_OUTS).run()
    with closing(sqlite3.connect(tmp_path / "omop.sqlite", isolation_level=None)) as target:
        target.execute("CREATE TABLE study AS SELECT person_id FROM person")
        target.execute("CREATE TABLE jottings AS SELECT 'x' AS words")
        target.execute("CREATE VIEW everyone AS SELECT person_id FROM person")
        (site.folder / LIST).write_text("mrn\nH1\n")
        assert "target.study has rows of excluded persons" in refusal(site.run)
        target.execute("DELETE FROM study WHERE person_id = 1")
    assert "jottings" in site.resume().notes[-1]


def test_other_commands_know_of_the_list(site):
    pipeline, files = ward()
    site.write(pipeline, files)
    assert needed_tables(PipelineDefinition(site.folder))["opt_outs"].columns == ["mrn"]
    assert "source.opt_outs" in json.dumps([problem.what for problem in site.validate().problems])
