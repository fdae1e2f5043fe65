"""A run redoes only the steps that a change reaches, and gives what `--full` gives."""

import shutil
from random import Random

import duckdb
import pytest
from backends.sites import Site
from pipeline.helpers import make_pipeline, query, write_files
from reconcile.test_comparing import FILES, PEOPLE, STEPS

from suture import Pipeline, SutureError

CODES = ["I10", "E11.2", "local", ""]
EVENTS = STEPS[1]["standardise"]
SCRIPTS = {
    "people": PEOPLE,
    "wards": "CREATE TABLE target.wards AS SELECT * FROM source.wards WHERE beds <> '{}'",
    "tally": "CREATE TABLE target.tally AS SELECT person_id, count(*) + {} AS n FROM target.observation GROUP BY 1",
    "busy": "CREATE TABLE target.busy AS SELECT w.ward, t.n FROM target.wards w JOIN target.tally t ON t.n > {}",
}


def events(random):
    rows = (f"{random.choice('abz')},2024-01-0{random.randint(1, 4)},{random.choice(CODES[2:])}" for _ in range(6))
    coded = f"a,2024-02-01,{random.choice(CODES)}\n"
    return "who,day,code\n" + "".join(f"{row}\n" for row in rows) + coded


def site(folder):
    steps = [
        {"name": "people", "sql": "people.sql"},
        {"name": "wards", "sql": "wards.sql"},
        {"name": "events", "standardise": EVENTS},
        {"name": "notes", "standardise": EVENTS | {"from": "source.notes", "default_table": "observation"}},
        *({"name": name, "sql": f"{name}.sql"} for name in ("tally", "busy")),
        {"name": "periods", "derive": ["observation_period"]},
    ]
    files = {"source/wards.csv": "ward,beds\nNorth,1\nSouth,2\n", "source/notes.csv": "who,day,code\na,2024-01-01,x\n"}
    scripts = {name: text.format(0) for name, text in SCRIPTS.items()}
    return Pipeline(make_pipeline(folder, FILES | files, scripts=scripts, steps=steps, cdm="5.4"))


def done(record):
    return [step.name for step in record.steps if step.status == "done"]


def edit(random):
    return random.choice(
        [
            *({f"{name}.sql": SCRIPTS[name].format(random.randrange(3))} for name in ("wards", "tally", "busy")),
            *({f"source/{name}.csv": events(random)} for name in ("events", "notes", "notes")),
            {"source/wards.csv": f"ward,beds\nNorth,{random.randrange(3)}\nragged\n"},
            {"source/unused.csv": "id\n" + "1\n" * random.randrange(5)},
        ]
    )


def result(pipeline):
    tables = {name: query(pipeline.folder, f"FROM {name} ORDER BY ALL") for (name,) in query(pipeline.folder, _TABLES)}
    ledger = {
        name: (table.fates, sorted((o.fate, o.rows, o.step or "", o.clause) for o in table.outcomes))
        for name, table in pipeline.ledger().sources.items()
    }
    lists = {file.relative_to(pipeline.folder): file.read_text() for file in pipeline.folder.glob("ledger/*/*.tsv")}
    return tables, ledger, lists


_TABLES = "SELECT table_name FROM duckdb_tables() WHERE schema_name = 'main' AND estimated_size > 0"


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_skipping_gives_what_a_full_run_gives(tmp_path, seed):
    random, quick, full, skipped = Random(seed), site(tmp_path / "quick"), site(tmp_path / "full"), 0
    quick.run()
    full.run()
    for _ in range(4):
        files = edit(random)
        for pipeline in (quick, full):
            write_files(pipeline.folder, files)
        skipped += len(done(full.run(full=True))) - len(done(quick.run()))
        assert result(quick) == result(full)
        assert (quick.diff().rows, quick.diff().tables) == (full.diff().rows, full.diff().tables)
    assert skipped


def small(folder, second="CREATE TABLE target.b AS FROM source.b"):
    scripts = {
        "a": "CREATE TABLE target.a AS FROM source.a",
        "b": second,
        "c": "CREATE TABLE target.c AS FROM target.a",
    }
    pipeline = Pipeline(make_pipeline(folder, {"source/a.csv": "id\n1\n", "source/b.csv": "id\n2\n"}, scripts=scripts))
    pipeline.run()
    return pipeline


def test_a_run_says_what_it_skipped_and_why(tmp_path):
    pipeline = small(tmp_path)
    unchanged = pipeline.run()
    assert done(unchanged) == [] and "steps 'a', 'b', 'c' are skipped, because their" in unchanged.notes[0]
    write_files(tmp_path, {"source/a.csv": "id\n3\n"})
    assert pipeline.plan().steps == ["a", "c"]
    assert pipeline.run().notes == [
        "The step 'a' is run again, because its inputs have changed.",
        "The step 'c' is run again, because an earlier step changes one of its tables.",
        "The step 'b' is skipped, because its settings, files and inputs have not changed. "
        "To redo every step, add --full.",
    ]
    assert query(tmp_path, "FROM b, c") == [("2", "3")]


@pytest.mark.parametrize("value", ["random()", "current_date", "now ()", "uuid()"])
def test_a_step_that_is_not_repeatable_always_runs(tmp_path, value):
    assert done(small(tmp_path, f"CREATE TABLE target.b AS SELECT {value} AS v").run()) == ["b"]


def test_a_files_size_and_time_are_not_trusted(tmp_path, monkeypatch):
    for module in ("store", "folder"):
        monkeypatch.setattr(f"suture.backends.{module}.file_fingerprint", lambda *paths: "the same")
    pipeline = small(tmp_path)
    write_files(tmp_path, {"source/b.csv": "id\n9\n"})
    assert (done(pipeline.run()), query(tmp_path, "FROM b")) == (["b"], [("9",)])

    write_files(tmp_path, {"c.sql": "CREATE TABLE target.c AS SELECT no FROM a"})
    with pytest.raises(SutureError):
        pipeline.run(full=True)
    write_files(tmp_path, {"c.sql": "CREATE TABLE target.c AS FROM target.a", "source/a.csv": "id\n8\n"})
    assert "The inputs of the step 'a' have changed" in pipeline.resume().notes[0]
    assert query(tmp_path, "FROM c") == [("8",)]


def test_resume_reads_a_source_again_that_cannot_say_whether_it_changed(tmp_path):
    with duckdb.connect(tmp_path / "source.duckdb") as source:
        source.execute("CREATE VIEW today AS SELECT current_date AS day")
    site = Site(tmp_path / "ward", "duckdb", tmp_path / "out.duckdb", source=tmp_path / "source.duckdb")
    steps = {"steps": [{"name": name, "sql": f"{name}.sql"} for name in "ab"]}
    with pytest.raises(SutureError, match="missing"):
        site.write(steps, {"a.sql": "CREATE TABLE target.a AS FROM source.today", "b.sql": "SELECT missing"}).run()
    record = site.write(steps, {"b.sql": "CREATE TABLE target.b AS FROM target.a"}).resume()
    assert "The source of the step 'a' cannot say whether it has changed" in record.notes[0]


def test_a_column_that_the_site_added_is_dropped_as_in_a_full_run(tmp_path):
    pipeline = Pipeline(make_pipeline(tmp_path, {}, scripts={"a": "CREATE TABLE target.a AS SELECT 1 AS n"}, cdm="5.4"))
    pipeline.run()
    for table, steps in (("a", ["a"]), ("death", [])):
        with duckdb.connect(tmp_path / "target.duckdb") as connection:
            connection.execute(f"ALTER TABLE {table} ADD COLUMN remark TEXT")
        assert done(pipeline.run()) == steps
        assert query(tmp_path, "FROM duckdb_columns() WHERE column_name = 'remark'") == []


@pytest.mark.parametrize("change", ["DELETE FROM b", "DROP TABLE b"])
def test_a_table_that_was_emptied_or_dropped_is_made_again(tmp_path, change):
    pipeline = small(tmp_path)
    with duckdb.connect(tmp_path / "target.duckdb") as connection:
        connection.execute(change)
    pipeline.run()
    assert query(tmp_path, "FROM b") == [("2",)]


def test_a_step_that_reads_the_sites_table_always_runs(tmp_path):
    with duckdb.connect(tmp_path / "target.duckdb") as connection:
        connection.execute("CREATE TABLE ours AS SELECT 1 AS n")
    pipeline = small(tmp_path, "CREATE TABLE target.b AS FROM target.ours")
    with duckdb.connect(tmp_path / "target.duckdb") as connection:
        connection.execute("UPDATE ours SET n = 2")
    assert (done(pipeline.run()), query(tmp_path, "FROM b")) == (["b"], [(2,)])


def test_a_sites_table_with_the_name_of_a_working_table_is_noticed(tmp_path):
    pipeline = small(tmp_path, "CREATE TABLE target.w AS SELECT 1; DROP TABLE target.w")
    with duckdb.connect(tmp_path / "target.duckdb") as connection:
        connection.execute("CREATE TABLE w AS SELECT 7")
    with pytest.raises(SutureError, match="was not made by this pipeline"):
        pipeline.run()


def test_after_one_step_alone_or_without_its_lists_a_run_skips_nothing(tmp_path):
    pipeline = small(tmp_path)
    write_files(tmp_path, {"source/a.csv": "id\n3\n"})
    pipeline.run(steps="a")
    assert (done(pipeline.run()), query(tmp_path, "FROM c")) == (["a", "b", "c"], [("3",)])
    shutil.rmtree(tmp_path / ".suture")
    assert done(pipeline.run()) == ["a", "b", "c"]


def test_resume_goes_on_with_a_run_that_skips_and_sees_a_later_edit(tmp_path):
    pipeline = small(tmp_path)
    for files, expected in (({}, ["a", "c"]), ({"source/b.csv": "id\n7\n"}, ["a", "b", "c"])):
        write_files(
            tmp_path, {"source/a.csv": f"id\n{len(expected)}\n", "c.sql": "CREATE TABLE target.c AS SELECT no FROM a"}
        )
        with pytest.raises(SutureError):
            pipeline.run()
        started = pipeline.status()[0].step("a").started
        write_files(tmp_path, {"c.sql": "CREATE TABLE target.c AS FROM target.a"} | files)
        record = pipeline.resume()
        assert (done(record), record.step("a").started == started) == (expected, not files)
    assert query(tmp_path, "FROM b, c") == [("7", "3")]


def test_a_run_with_nothing_to_do_leaves_the_target_alone(tmp_path):
    pipeline, target = small(tmp_path), tmp_path / "target.duckdb"
    first, before = pipeline.status()[0], target.stat()
    for _ in range(2):
        assert pipeline.run().headline == f"Nothing has changed since run {first.id}, so {target} is up to date."
        assert pipeline.diff().headline == "3 of 3 tables have the same rows."
    assert (target.stat().st_ino, target.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    assert pipeline.plan().headline == "A run would change 0 of 3 tables. Nothing was published."
    write_files(tmp_path, {"source/b.csv": "id\n2\n5\n"})
    pipeline.run()
    assert {table: changes.added for table, changes in pipeline.diff().rows.items()} == {"a": 0, "b": 1, "c": 0}


def test_a_table_that_no_step_reads_still_reaches_the_ledger(tmp_path):
    pipeline = small(tmp_path)
    write_files(tmp_path, {"source/more.csv": "id\n1\n2\n"})
    assert (done(pipeline.run()), pipeline.ledger().sources["more"].read) == ([], 2)


def test_a_first_run_that_is_resumed_after_an_edit_numbers_its_rows_from_one(tmp_path):
    pipeline = site(tmp_path)
    write_files(tmp_path, {"busy.sql": "CREATE TABLE target.busy AS SELECT no FROM target.wards"})
    with pytest.raises(SutureError):
        pipeline.run()
    notes = "who,day,code\nb,2024-03-01,y\na,2024-01-01,x\n"
    write_files(tmp_path, {"busy.sql": SCRIPTS["busy"].format(0), "source/notes.csv": notes})
    pipeline.resume()
    rows = "SELECT observation_id, observation_source_value FROM observation ORDER BY 1"
    assert query(tmp_path, rows) == [(1, "y"), (2, "x")]
    write_files(tmp_path, {"source/notes.csv": "who,day,code\na,2024-01-01,x\na,2024-05-01,z\n"})
    pipeline.run()
    assert query(tmp_path, rows) == [(2, "x"), (3, "z")]


def test_a_cdm_with_nothing_to_do_is_left_alone_until_the_site_adds_rows(tmp_path):
    pipeline = site(tmp_path)
    first = pipeline.run()
    assert pipeline.run().same_as == first.id
    with duckdb.connect(tmp_path / "target.duckdb") as connection:
        connection.execute("INSERT INTO fact_relationship VALUES (1, 1, 1, 1, 1)")
    assert pipeline.run().same_as is None


def test_a_skipped_steps_rows_are_checked_again_if_they_failed_or_what_they_point_at_changes(tmp_path):
    person = """
        INSERT INTO target.person (person_id, gender_concept_id, year_of_birth, race_concept_id, ethnicity_concept_id)
        VALUES ({}, 0, 1980, 0, 0)"""
    scripts = {
        "people": person.format(1),
        "deaths": "INSERT INTO target.death (person_id, death_date) VALUES (1, '2020-01-01'), (1, '2020-01-02')",
        "other": "CREATE TABLE target.other AS SELECT 1 AS n",
    }
    accept = {"field_isprimarykey_death_person_id": "two registers disagree"}
    pipeline = Pipeline(make_pipeline(tmp_path, {}, scripts=scripts, cdm="5.4", accept=accept))
    pipeline.run()
    write_files(tmp_path, {"other.sql": "CREATE TABLE target.other AS SELECT 2 AS n"})
    record = pipeline.run()
    assert (done(record), [failure["rows"] for failure in record.accepted]) == (["other"], [2])
    write_files(tmp_path, {"people.sql": person.format(2)})
    with pytest.raises(SutureError, match=r"2 rows of target\.death have a person_id that is not in"):
        pipeline.run()
