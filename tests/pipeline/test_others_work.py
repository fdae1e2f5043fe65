"""A run keeps what others put in the target, and publishes nothing from a source that changes under it."""

import os
import sqlite3
from contextlib import closing

import duckdb
import pyarrow as pa
import pytest
from pipeline.helpers import make_pipeline, query, resume, rows, run, validate, write_files
from pipeline.valid_cdm import persons
from pyarrow import parquet
from rules.harness import CONDITIONS, DIAGNOSES, PATIENTS

import suture
from suture.cli.demo_data import vocabulary_files

pytestmark = pytest.mark.slow

PERSON = persons(1).removesuffix(";\n")
TWICE = {"a": "CREATE TABLE a AS SELECT * FROM source.s", "b": "CREATE TABLE b AS SELECT * FROM source.s"}
DATABASES = ["target.duckdb", "target.sqlite"]


def execute(file, sql):
    if file.suffix == ".sqlite":
        with closing(sqlite3.connect(file)) as connection:
            connection.executescript(sql)
    else:
        with duckdb.connect(file) as connection:
            connection.execute(sql)


def add_row(target, table, column):
    if not target.is_dir():
        return execute(target, f"INSERT INTO {table} ({column}) VALUES (7)")
    before = parquet.read_table(file := target / f"{table}.parquet")
    return parquet.write_table(pa.Table.from_pylist([*before.to_pylist(), {column: 7}]), file)


def indexes(target):
    in_sqlite = "SELECT name FROM sqlite_schema WHERE type = 'index'"
    found = query(target, in_sqlite if target.suffix == ".sqlite" else "SELECT index_name FROM duckdb_indexes()")
    return sorted(name for (name,) in found)


@pytest.mark.parametrize("name", [*DATABASES, "lake"])
def test_a_table_that_no_step_writes_keeps_its_rows(tmp_path, name):
    folder, target = make_pipeline(tmp_path, scripts={"a": PERSON}, cdm="5.4"), tmp_path / name
    run(folder, target=target)
    add_row(target, "cohort", "subject_id")
    for options in ({"steps": ["a"]}, {}, {}):
        run(folder, target=target, **options)
        assert rows(target, "cohort", "subject_id") == [(7,)] and rows(target, "person", "person_id") == [(1,)]


@pytest.mark.parametrize("name", [*DATABASES, "lake"])
def test_rows_added_to_a_rebuilt_table_are_deleted_only_on_request(tmp_path, name):
    folder, target = make_pipeline(tmp_path, scripts={"a": "CREATE TABLE t AS SELECT 1 AS x"}), tmp_path / name
    run(folder, target=target)
    add_row(target, "t", "x")
    assert "--take-over t" in str(validate(folder, target=target).problems)
    with pytest.raises(suture.SutureError, match=r"has 2 rows where the last run left 1.*--take-over t"):
        run(folder, target=target)
    assert rows(target, "t") == [(1,), (7,)]
    run(folder, target=target, take_over=["t"])
    assert rows(target, "t") == [(1,)]


@pytest.mark.parametrize("name", [*DATABASES, "lake"])
@pytest.mark.parametrize(
    ("change", "left"),
    [
        ("UPDATE t SET x = 3 - x", [(1, "b"), (2, "a")]),
        ("DELETE FROM t WHERE x = 1", [(2, "b")]),
        ("DROP TABLE t; CREATE TABLE t AS SELECT 7 AS x, 'c' AS y", [(7, "c")]),
        ("DELETE FROM t; INSERT INTO t VALUES (7, 'c')", [(7, "c")]),
    ],
)
def test_rows_changed_in_a_rebuilt_table_are_replaced_only_on_request(tmp_path, name, change, left):
    scripts = {"a": "CREATE TABLE t AS FROM (VALUES (1, 'a'), (2, 'b')) v (x, y)", "b": "CREATE TABLE u AS SELECT 1"}
    folder, target = make_pipeline(tmp_path, scripts=scripts), tmp_path / name
    for options in ({}, {}, {"steps": ["b"]}):
        run(folder, target=target, **options)
    if target.is_dir():
        with duckdb.connect() as connection:
            connection.execute(f"CREATE TABLE t AS FROM '{target}/t.parquet'; {change}; COPY t TO '{target}/t.parquet'")
    else:
        execute(target, change)
    run(folder, target=target, steps=["b"])
    assert "--take-over t" in str(validate(folder, target=target).problems)
    with pytest.raises(suture.SutureError, match=r"target.t was changed after the last run.*--take-over t"):
        run(folder, target=target)
    assert sorted(rows(target, "t")) == left
    for options in ({"take_over": ["t"]}, {}):
        run(folder, target=target, **options)
    assert rows(target, "t") == [(1, "a"), (2, "b")]


@pytest.mark.parametrize("name", DATABASES)
@pytest.mark.parametrize("change", ["DELETE FROM t", "ALTER TABLE t ADD y TEXT", "VACUUM"])
def test_a_change_that_leaves_nothing_to_lose_is_not_refused(tmp_path, name, change):
    folder, target = make_pipeline(tmp_path, scripts={"a": "CREATE TABLE t AS SELECT 1 AS x"}), tmp_path / name
    run(folder, target=target)
    execute(target, change)
    run(folder, target=target)
    assert rows(target, "t") == [(1,)]


@pytest.mark.parametrize("name", DATABASES)
def test_a_sites_indexes_stay_on_rebuilt_tables(tmp_path, name):
    script = f"{PERSON}; CREATE TABLE t AS SELECT 1 AS x, 2 AS gone; CREATE INDEX the_scripts ON t (x)"
    folder, target = make_pipeline(tmp_path, scripts={"a": script}, cdm="5.4"), tmp_path / name
    run(folder, target=target)
    execute(
        target,
        """CREATE INDEX by_person ON person (person_id); CREATE INDEX by_subject ON cohort (subject_id);
        CREATE UNIQUE INDEX by_x ON t (x); CREATE INDEX by_gone ON t (gone)""",
    )
    write_files(folder, {"a.sql": f"{PERSON}; CREATE TABLE t AS SELECT 1 AS x, 3 AS added"})
    for _ in range(2):
        run(folder, target=target)
        assert indexes(target) == ["by_person", "by_subject", "by_x"]
    write_files(folder, {"a.sql": "CREATE TABLE t AS SELECT 4417 AS x UNION ALL SELECT 4417"})
    with pytest.raises(suture.SutureError, match=r"by_x|UNIQUE") as refusal:
        run(folder, target=target)
    assert "4417" not in str(refusal.value.problems[0].what) and rows(target, "t") == [(1, 3)]


def test_a_primary_key_that_the_site_added_stays(tmp_path):
    run(folder := make_pipeline(tmp_path, scripts={"a": "CREATE TABLE t AS SELECT 1 AS x"}))
    execute(folder / "target.duckdb", "ALTER TABLE t ADD PRIMARY KEY (x); CREATE INDEX by_x ON t (x)")
    run(folder)
    assert ("PRIMARY KEY(x)",) in query(folder, "SELECT constraint_text FROM duckdb_constraints()")
    assert indexes(folder / "target.duckdb") == ["by_x"]


def test_a_rules_run_does_not_delete_rows_that_others_added_to_its_database(tmp_path):
    write_files(tmp_path, {"rules.json": CONDITIONS, "in/patients.csv": PATIENTS, "in/diagnoses.csv": DIAGNOSES})
    options = suture.MapOptions(database=str(target := tmp_path / "omop.sqlite"))
    arguments = tmp_path / "rules.json", tmp_path / "in", tmp_path / "out", options
    for _ in range(2):
        suture.run_map(*arguments)
    add_row(target, "person", "person_id")
    with pytest.raises(suture.SutureError, match="would delete those that were added"):
        suture.run_map(*arguments)
    assert (7,) in rows(target, "person", "person_id")


def test_a_rules_run_does_not_undo_a_change_that_others_made_before_or_after_an_append(tmp_path):
    write_files(tmp_path, {"rules.json": CONDITIONS, "in/patients.csv": PATIENTS, "in/diagnoses.csv": DIAGNOSES})

    def convert(**options):
        options = suture.MapOptions(database=str(target), **options)
        suture.run_map(tmp_path / "rules.json", tmp_path / "in", tmp_path / target.stem, options)

    for is_before in (True, False):
        target = tmp_path / f"{is_before}.duckdb"
        convert()
        write_files(tmp_path, {"in/patients.csv": f"{PATIENTS}{is_before},F,1990-01-01\n"})
        if not is_before:
            convert(append=True)
            convert()
            convert(append=True)
        execute(target, "UPDATE person SET year_of_birth = 1900")
        convert(append=True)
        with pytest.raises(suture.SutureError, match="person was changed after the last run"):
            convert()


def deliver(file, value):
    """Puts a table s in place, with the time of writing that the file had."""
    file.parent.mkdir(parents=True, exist_ok=True)
    new = file.with_name(f".new{file.suffix}")
    if file.suffix == ".csv":
        new.write_text(f"x\n{value}\n")
    elif file.suffix == ".parquet":
        parquet.write_table(pa.table({"x": [str(value)]}), new)
    else:
        execute(new, f"CREATE TABLE s AS SELECT '{value}' AS x")
    os.utime(new, (1e9, 1e9))
    new.replace(file)


def after_the_first_step(change):
    waiting = [change]

    def watch(record):
        if waiting and record.steps and record.steps[0].status == "done":
            waiting.pop()()

    return watch


@pytest.mark.parametrize("name", ["s.csv", "s.parquet", "s/part-0.parquet", "all.duckdb", "all.sqlite"])
def test_a_source_that_is_swapped_in_mid_run_fails_it(tmp_path, name):
    folder, file = make_pipeline(tmp_path, scripts=TWICE), tmp_path / "source" / name
    source = file if file.stem == "all" else folder / "source"
    deliver(file, 1)
    with pytest.raises(suture.SutureError, match=r"source\.s: it changed while it was read"):
        run(folder, after_the_first_step(lambda: deliver(file, 2)), source=source)
    assert not (folder / "target.duckdb").exists()
    resume(folder)
    assert rows(folder, "a") == rows(folder, "b") == [("2",)]


@pytest.mark.parametrize(("added", "fails"), [("s/part-1.parquet", True), ("unread.csv", False)])
def test_a_new_file_matters_only_if_it_is_part_of_a_table_that_is_read(tmp_path, added, fails):
    folder = make_pipeline(tmp_path, scripts=TWICE)
    deliver(folder / "source/s/part-0.parquet", 1)
    watch = after_the_first_step(lambda: deliver(folder / "source" / added, 2))
    if fails:
        with pytest.raises(suture.SutureError, match="it changed while it was read"):
            run(folder, watch)
    else:
        assert run(folder, watch).status == "done"


def test_a_vocabulary_download_that_changes_fails_the_run(tmp_path):
    folder = make_pipeline(tmp_path, scripts={"a": "CREATE TABLE a AS SELECT count(*) FROM vocab.concept"})
    download = write_files(tmp_path / "athena", vocabulary_files())
    with pytest.raises(suture.SutureError, match="athena: it changed while it was read"):
        run(folder, after_the_first_step((download / "CONCEPT.csv").touch), vocab=download)


def test_a_file_that_grows_during_a_rules_run_fails_it(tmp_path):
    write_files(tmp_path, {"rules.json": CONDITIONS, "in/patients.csv": PATIENTS, "in/diagnoses.csv": DIAGNOSES})
    file = tmp_path / "in/diagnoses.csv"
    grown = file.read_text() + file.read_text().splitlines()[-1] + "\n"

    def grow(doing, _share):
        if doing == "Publishing":
            file.write_text(grown)

    with pytest.raises(suture.SutureError, match=r"diagnoses\.csv: it changed while it was read"):
        suture.run_map(tmp_path / "rules.json", tmp_path / "in", tmp_path / "out", watch=grow)
    assert not list(tmp_path.glob("out/*.tsv"))
