"""The load step: matching columns, typing cells, and what becomes of the rows that do not fit."""

import csv
import json
import random
from datetime import date, datetime
from decimal import Decimal

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from pipeline.helpers import make_pipeline, query, rows, run, validate, write_files

from suture import SutureError
from suture.cli.root import suture as cli


def loading(folder, text=None, *, declared=None, settings=None, **load):
    step = {"name": "cases", "load": {"from": "source.cases", "into": "target.cases", **load}}
    sources = {"cases": {"columns": declared}} if declared else {}
    files = {"source/cases.csv": text} if text else {}
    return make_pipeline(folder, files, **{"steps": [step], "sources": sources, **(settings or {})})


def stored(folder, table="cases"):
    return query(folder, f"SELECT * FROM {table}")


def columns(folder):
    return [row[:2] for row in query(folder, "DESCRIBE cases")]


def rejects(folder):
    with (folder / "ledger/cases/rejects.tsv").open() as file:
        return [(int(line), column, reason) for _, line, column, reason in list(csv.reader(file, delimiter="\t"))[1:]]


def counts(record):
    (account,) = record.step("cases").ledger["sources"].values()
    return tuple(account[name] for name in ("read", "loaded", "unmapped", "rejected"))


def existing(folder, script):
    with duckdb.connect(folder / "target.duckdb") as connection:
        connection.execute(script)


def test_an_upsert_needs_nothing_declared(tmp_path):
    loading(tmp_path, "Case ID,line,v0\n007,a,x\n7,b,y\n", style="upsert", key=["case_id"])
    run(tmp_path)
    write_files(tmp_path, {"source/cases.csv": "CASE_ID,line,v0\n7,c,y\n007,a,x\n8,d,\n"})
    assert run(tmp_path).step("cases").figures == {"inserted": 1, "updated": 1, "unchanged": 1, "rejected": 0}
    assert rows(tmp_path, "cases") == [("007", "a", "x"), ("7", "c", "y"), ("8", "d", None)]
    assert [name for name, _ in columns(tmp_path)] == ["Case ID", "line", "v0"]


def test_the_table_is_made_from_its_definition(tmp_path):
    text = "Seen On,Dose (mg),ICU?,Died,At\n31/01/2020,1.50,YES,ja,2020-01-31 10:00\n01/02/2020,,unknown,nein,\n"
    definition = {
        "note": "text(5)",
        "seen_on": "date",
        "dose_mg": "decimal(4, 2)",
        "icu": {"type": "boolean", "unknown_values": ["Unknown"]},
        "died": {"type": "integer", "true_values": ["ja"], "false_values": ["nein"]},
        "at": "datetime",
    }
    run(loading(tmp_path, text, columns=definition))
    assert [name for name, _ in columns(tmp_path)] == list(definition)
    assert stored(tmp_path) == [
        (None, date(2020, 1, 31), Decimal("1.50"), True, 1, datetime(2020, 1, 31, 10)),
        (None, date(2020, 2, 1), None, None, 0, None),
    ]


def test_a_targets_date_format_settles_the_order(tmp_path):
    run(loading(tmp_path, "id,day\n1,01/02/2020\n", columns={"day": {"type": "date", "format": "MM/DD/YYYY"}}))
    assert stored(tmp_path) == [(date(2020, 1, 2),)]


@pytest.mark.parametrize(
    ("kind", "fits", "misfit", "reason"),
    [
        ("text(3)", "äöü", "abcd", "longer than the declared length"),
        ("integer", "2.0", "2.5", "not an integer"),
        ("integer", "9223372036854775807", "9223372036854775808", "not an integer"),
        ("decimal(4, 1)", "1.50", "1.55", "more digits than the declared type holds"),
        ("float", "9007199254740992", "9007199254740993", "more digits than the declared type holds"),
        ("date", "2020-02-29 00:00:00", "2020-02-29 00:00:01", "has a time of day, which a date cannot hold"),
        ("date", "2020-02-29", "2021-02-29", "not a valid date"),
        ("boolean", "No", "maybe", "not a declared spelling of yes, no or unknown"),
    ],
)
@pytest.mark.parametrize("how", [{}, {"map": {"v": {"sql": "v || ''"}}}])
def test_a_misfit_is_rejected_by_its_line(tmp_path, kind, fits, misfit, reason, how):
    record = run(loading(tmp_path, f"id,v\n1,{fits}\n\n2,{misfit}\n3,\n", columns={"id": "integer", "v": kind}, **how))
    assert rows(tmp_path, "cases", "id, v IS NULL") == [(1, False), (3, True)]
    assert rejects(tmp_path) == [(4, "v", reason)]
    assert counts(record) == (3, 2, 0, 1)


def test_an_existing_tables_narrow_types_cut_and_round_nothing(tmp_path):
    loading(tmp_path, "ID,Small,Real\n1,32767,0.5\n2,32768,1\n3,1,0.123456789\n4,1,0.1\n", style="append")
    existing(tmp_path, "CREATE TABLE cases (id INTEGER, small SMALLINT, real REAL, site VARCHAR DEFAULT 'north')")
    run(tmp_path)
    assert rows(tmp_path, "cases", "id, small, site") == [(1, 32767, "north"), (4, 1, "north")]
    assert [(line, column) for line, column, _ in rejects(tmp_path)] == [(3, "Small"), (4, "Real")]


def test_a_cdm_tables_lengths_and_required_columns_hold(tmp_path):
    text = f"Location ID,City,Planet\n1,Leeds,Earth\n2,{'x' * 51},Earth\n,York,Earth\n"
    loading(tmp_path, text, into="target.location", settings={"cdm": "5.4"})
    for _ in range(2):
        record = run(tmp_path)
        assert rows(tmp_path, "location", "location_id, city") == [(1, "Leeds")]
    assert rejects(tmp_path) == [
        (3, "City", "longer than the declared length"),
        (4, "Location ID", "blank, but required"),
    ]
    assert "These columns of source.cases are not loaded: Planet." in record.step("cases").notes


def test_validate_shows_the_mapping_and_proposes_without_applying(tmp_path):
    text = "ID,Race and ethnicity (combined),Note,Weight\n1,Other,abc,2\n"
    definition = {"id": "text", "race_and_ethnicity": "text", "note": "text(5)", "weight": "integer"}
    loading(tmp_path, text, declared={"note": "text(9)", "weight": "float"}, columns=definition)
    mapping = validate(tmp_path).mappings["cases"]
    assert [(f.target, f.sources, f.how, f.proposal, bool(f.warning)) for f in mapping.fields] == [
        ("id", ("ID",), "name", None, False),
        ("race_and_ethnicity", (), "unmatched", "Race and ethnicity (combined)", False),
        ("note", ("note",), "name", None, True),
        ("weight", ("weight",), "name", None, True),
    ]
    assert mapping.unused == ("Race and ethnicity (combined)",)
    command = ["pipeline", "validate", "--pipeline", str(tmp_path)]
    shown = CliRunner().invoke(cli, command).stdout
    assert "perhaps from Race and ethnicity (combined)" in shown
    assert "narrows float to integer" in shown
    as_json = json.loads(CliRunner().invoke(cli, [*command, "--json"]).stdout)
    assert as_json["mappings"]["cases"]["fields"][2]["target_type"] == "text(5)"
    run(tmp_path)
    assert stored(tmp_path) == [("1", None, "abc", 2)]


def test_names_that_differ_only_in_punctuation_are_not_confused(tmp_path):
    run(loading(tmp_path, "dose,dose %\n1,2\n"))
    assert stored(tmp_path) == [("1", "2")]
    with pytest.raises(SutureError, match="may be any of the columns dose, dose %"):
        run(loading(tmp_path, columns={"dose_": "text"}))


def test_mappings_expressions_and_recodes(tmp_path):
    text = "id,Born On,sex,secret\n1,2000-06-01,M,a\n2,1990-01-01,X,b\n3,,,c\n4,never,F,d\n"
    mapped = {
        "case_id": "id",
        "sex": {"recode": {"M": 8507, "F": 8532}, "type": "integer"},
        "sex_text": {"from": "sex", "recode": {"M": "O'Male", "": "none"}, "otherwise": "keep"},
        "year": {"sql": "year(born_on) -- of birth", "type": "integer"},
    }
    run(loading(tmp_path, text, declared={"Born On": "date"}, map=mapped, ignore="secret"))
    assert [name for name, _ in columns(tmp_path)] == ["case_id", "Born On", "sex", "sex_text", "year"]
    assert stored(tmp_path) == [("1", date(2000, 6, 1), 8507, "O'Male", 2000), ("3", None, None, "none", None)]
    assert rejects(tmp_path) == [(3, "sex", "value has no mapping"), (5, "Born On", "not a valid date")]


def test_filtered_rows_are_unmapped_and_those_that_it_cannot_judge_are_rejected(tmp_path):
    text = "age,n\n30,1\n10,bad\nold,2\n,3\n40,bad\n"
    declared, settings = {"age": "integer", "n": "integer"}, {"parameters": {"least": 18}}
    record = run(loading(tmp_path, text, declared=declared, filter="age >= $least", settings=settings))
    assert stored(tmp_path) == [(30, 1)]
    assert counts(record) == (5, 1, 2, 2)
    assert [line for line, *_ in rejects(tmp_path)] == [4, 6]


def test_an_expression_can_look_things_up_by_role(tmp_path):
    looked_up = {"ward": {"sql": "SELECT w.name FROM source.wards w WHERE w.code = cases.ward"}}
    loading(tmp_path, "id,ward\n1,A\n2,B\n", map=looked_up)
    run(write_files(tmp_path, {"source/wards.csv": "code,name\nA,Acute\n"}))
    assert stored(tmp_path) == [("1", "Acute"), ("2", None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id IN (SELECT id FROM 'other.csv')", "is a path"),
        ("id IN (SELECT id FROM read_csv('other.csv'))", "not allowed"),
        ("id IN (SELECT id FROM hospital.cases)", "real database"),
        ("true); DROP TABLE target.cases; SELECT (1", "not one valid expression"),
        ("true) OR (true", "not one valid expression"),
        ("id = 'open", "never closed"),
        ("id >", "not one valid expression"),
        ("idd = '1'", "Did you mean 'id'"),
        ("id = $nothing", "no parameter"),
    ],
)
def test_an_expression_is_checked_like_a_script(tmp_path, text, message):
    (problem,) = validate(loading(tmp_path, "id,v\n1,2\n", filter=text)).problems
    assert message in str(problem)
    assert problem.file == "pipeline.yaml"


def test_identical_rows_are_kept_unless_distinct_and_a_sort_is_stable(tmp_path):
    text = "n,v\n2,b\n,z\n10,a\n2,a\n2,b\n"
    run(loading(tmp_path, text, declared={"n": "integer"}, sort="n desc"))
    assert stored(tmp_path) == [(10, "a"), (2, "b"), (2, "a"), (2, "b"), (None, "z")]
    record = run(loading(tmp_path, distinct=True))
    assert stored(tmp_path) == [("2", "b"), (None, "z"), ("10", "a"), ("2", "a")]
    assert (counts(record), record.step("cases").figures["duplicates"]) == ((5, 4, 1, 0), 1)


def test_the_sort_says_which_row_is_last(tmp_path):
    text = "id,at\n1,2020-03-01\n1,\n1,2020-01-01\n"
    run(loading(tmp_path, text, declared={"at": "date"}, style="upsert", key="id", wins="last", sort="at"))
    assert stored(tmp_path) == [("1", date(2020, 3, 1))]


def test_a_target_table_can_be_the_source(tmp_path):
    steps = [
        {"name": "make", "sql": "make.sql"},
        {"name": "cases", "load": {"from": "target.raw", "into": "target.cases"}},
    ]
    script = "CREATE TABLE target.raw AS SELECT 1 AS id, DATE '2020-01-02' AS day, 0.1::DOUBLE AS x, true AS flag"
    run(make_pipeline(tmp_path, scripts={"make": script}, steps=steps))
    assert stored(tmp_path) == [(1, date(2020, 1, 2), 0.1, True)]


def test_an_upsert_leaves_other_columns_alone(tmp_path):
    loading(tmp_path, "id,v\n1,new\n2,new\n", style="upsert", key="id")
    existing(
        tmp_path,
        "CREATE TABLE cases (id INTEGER PRIMARY KEY, v TEXT, note TEXT); INSERT INTO cases VALUES (1, 'old', 'seen')",
    )
    run(tmp_path)
    assert rows(tmp_path, "cases") == [(1, "new", "seen"), (2, "new", None)]


def test_an_upsert_refuses_a_table_whose_key_repeats(tmp_path):
    loading(tmp_path, "id,v\n1,new\n", style="upsert", key="id")
    existing(tmp_path, "CREATE TABLE cases AS FROM (VALUES (1, 'a'), (1, 'b')) t (id, v)")
    with pytest.raises(SutureError, match="several rows for a key"):
        run(tmp_path)


def test_a_delivery_is_known_again_under_another_name_mapping_or_step_name(tmp_path):
    settings = {"sources": {"cases": {"file": "day_*.csv"}}}
    loading(tmp_path, style="append", settings=settings)
    run(write_files(tmp_path, {"source/day_1.csv": "id,v\n1,a\n1,a\n2,b\n"}))
    (tmp_path / "source/day_1.csv").unlink()
    write_files(tmp_path, {"source/day_2.csv": "v;id\nb;2\na;1\na;1\n"})
    renamed = {
        "name": "daily",
        "load": {"from": "source.cases", "into": "target.cases", "style": "append", "ignore": "v"},
    }
    step = run(make_pipeline(tmp_path, steps=[renamed], **settings)).step("daily")
    assert "skipped" in step.notes[0]
    assert len(stored(tmp_path)) == step.figures["skipped"] == 3
    with pytest.raises(SutureError, match="may be any of day_2, day_3"):
        run(write_files(tmp_path, {"source/day_3.csv": "id,v\n3,c\n"}))


@pytest.mark.parametrize(
    ("text", "message", "settled", "result"),
    [
        ("id,v,w\n2,b,c\n", "has a new column 'w'", {"ignore": "w"}, [("1", "a"), ("2", "b")]),
        ("id,v,w\n2,b,c\n", "new column", {"changed_columns": "accept"}, [("1", "a", None), ("2", "b", "c")]),
        ("id\n2\n", "no longer has the column 'v'", {"ignore": "v"}, [("1", "a"), ("2", None)]),
        ("id,value\n2,b\n", "no longer has the column 'v'", {"map": {"v": "value"}}, [("1", "a"), ("2", "b")]),
    ],
)
def test_a_new_or_missing_column_is_named_first(tmp_path, text, message, settled, result):
    run(loading(tmp_path, "id,v\n1,a\n", style="append"))
    write_files(tmp_path, {"source/cases.csv": text})
    assert any(message in str(problem) for problem in validate(tmp_path).problems)
    with pytest.raises(SutureError, match=message):
        run(tmp_path)
    assert stored(tmp_path) == [("1", "a")]
    run(loading(tmp_path, style="append", **settled))
    assert stored(tmp_path) == result


def test_a_retyped_column_of_a_typed_file_is_named(tmp_path):
    loading(tmp_path, style="append")
    pq.write_table(pa.table({"id": [1], "v": [2]}), tmp_path / "source/cases.parquet")
    run(tmp_path)
    pq.write_table(pa.table({"id": [2], "v": ["two"]}), tmp_path / "source/cases.parquet")
    with pytest.raises(SutureError, match=r"'v' of source.cases was integer, and is now text"):
        run(tmp_path)


def test_a_sparse_column_that_is_wholly_of_another_type_is_named(tmp_path):
    with pytest.raises(SutureError, match="column v: none of its 5 values can be read as integer"):
        run(loading(tmp_path, "id,v\n" + "1,\n" * 20 + "2,high\n" * 5, declared={"v": "integer"}))


@pytest.mark.parametrize("target", ["target.duckdb", "target.sqlite", "parquet"])
def test_a_kept_table_is_widened_or_the_change_refused(tmp_path, target):
    def deliver(text, **declared):
        loading(tmp_path, text, declared=declared, style="upsert", key="id")
        return run(tmp_path, target=tmp_path / target).step("cases").figures

    first = {"id": "integer", "n": "integer", "at": "date", "ok": "boolean", "x": "decimal(5, 2)"}
    deliver("id,n,at,ok,x\n1,5,2020-01-01,y,1.10\n", **first)
    assert deliver("id,n,at,ok,x\n1,5,2020-01-01,y,1.10\n", **first)["unchanged"] == 1
    wider = first | {"n": "decimal(6, 2)", "at": "datetime", "more": "text"}
    text = "id,n,at,ok,x,more\n1,5,2020-01-01,y,1.1,\n2,1.25,2020-01-02 03:04:05,n,,m\n"
    assert deliver(text, **wider) == {"inserted": 1, "updated": 0, "unchanged": 1, "rejected": 0}
    assert deliver(text, **wider)["unchanged"] == 2
    with pytest.raises(SutureError, match="stores 'at' as datetime, and it is now to be text"):
        deliver(text, **wider | {"at": "text"})
    assert [(n, float(x), more) for n, x, more in rows(tmp_path / target, "cases", "id, n, more")] == [
        (1, 5, None),
        (2, 1.25, "m"),
    ]


def test_replace_does_not_empty_a_table_that_was_kept(tmp_path):
    run(loading(tmp_path, "id\n1\n", style="append"))
    with pytest.raises(SutureError, match="rows kept from earlier runs"):
        run(loading(tmp_path, "id\n2\n"))


@pytest.mark.parametrize(
    ("load", "message"),
    [
        ({"style": "upsert"}, "needs a key"),
        ({"into": "source.cases"}, "only the target"),
        ({"from": "cases.csv"}, "only by role"),
        ({"from": "target.cases"}, "into itself"),
        ({"from": "source.case"}, "Did you mean 'cases'"),
        ({"key": "idd"}, "Did you mean 'id'"),
        ({"sort": "vv"}, "cannot be sorted"),
        ({"map": {"x": "missing"}}, "has no column 'missing'"),
        ({"columns": {"other": "text"}}, "no column of source.cases matches"),
    ],
)
def test_mistakes_are_found_by_validate(tmp_path, load, message):
    (problem,) = validate(loading(tmp_path, "id,v\n1,2\n", **load)).problems
    assert message in str(problem)


def test_codes_in_the_pipeline_are_read_as_written(tmp_path):
    pipeline = """
        format: 1
        name: test
        sources: {cases: {unknown_values: [1900-01-01, 099]}}
        steps:
          - name: cases
            load:
              from: source.cases
              into: target.cases
              map: {v: {recode: {01: 007, 1: 1.10, TRUE: null}, otherwise: keep}}
    """
    text = "id,v\na,01\nb,1\nc,TRUE\nd,1900-01-01\ne,099\nf,99\n"
    run(make_pipeline(tmp_path, {"pipeline.yaml": pipeline, "source/cases.csv": text}))
    assert [v for _, v in stored(tmp_path)] == ["007", "1.10", None, None, None, "99"]


def test_a_typed_tables_smallest_decimals_are_loaded(tmp_path):
    values = [Decimal(0), Decimal("-0.0000000001"), None, Decimal("12.5")]
    loading(tmp_path)
    pq.write_table(pa.table({"x": pa.array(values, pa.decimal128(38, 10))}), tmp_path / "source/cases.parquet")
    run(tmp_path)
    assert [x for (x,) in stored(tmp_path)] == values


def test_an_upsert_may_change_a_different_column_in_each_row(tmp_path):
    run(loading(tmp_path, "id,a,b,c\n1,x,x,x\n2,x,x,x\n", style="upsert", key="id"))
    run(write_files(tmp_path, {"source/cases.csv": "id,a,b,c\n1,y,x,x\n2,x,x,\n"}))
    assert rows(tmp_path, "cases") == [("1", "y", "x", "x"), ("2", "x", "x", None)]


def test_repeated_keys_are_found_however_far_apart_they_are(tmp_path):
    keys = list(range(300_000))
    random.Random(0).shuffle(keys)
    again = keys[::50_000]
    text = "".join(["id,n\n", *(f"{key},1\n" for key in keys), *(f"{key},2\n" for key in again)])
    record = run(loading(tmp_path, text, declared={"id": "integer"}, style="upsert", key=["id"]))
    assert counts(record) == (300_006, 299_994, 0, 12)
    assert query(tmp_path, f"SELECT id FROM cases WHERE id IN {tuple(again)}") == []
