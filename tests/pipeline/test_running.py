"""Runs, reruns, partial runs and resuming, in this process."""

import json
import logging
import shutil
from random import Random

import duckdb
import pytest
from pipeline.helpers import contents, make_pipeline, query, resume, rows, run, tables, validate, write_files
from pipeline.valid_cdm import accepting_blanks, persons
from rules import harness
from vocabulary.bundles import command

from suture import SutureError
from suture.core.files import replacing
from suture.pipeline.control import pipeline_status, stop_pipeline

pytestmark = pytest.mark.slow

VISITS = {"source/visits.csv": "id,ward\n1,a\n2,Secretname\n"}
CHAIN = {
    "stays": "CREATE TABLE stays AS SELECT id::INT AS id FROM source.visits",
    "more": "INSERT INTO stays VALUES (3)",
    "total": "CREATE TABLE total AS SELECT sum(id) FROM stays",
}
RESULT = {"stays": [(1,), (2,), (3,)], "total": [(6,)]}
BROKEN = "SELECT error('not yet')"
every_target = pytest.mark.parametrize("name", ["target.duckdb", "target.sqlite", "parquet"])


def done(record):
    return [step.name for step in record.steps if step.status == "done"]


def fail(folder, **options):
    with pytest.raises(SutureError) as failure:
        run(folder, **options)
    return failure.value


def executed(function, folder, **options):
    """The steps that a run or a resume really did, and its notes."""
    seen = {}
    record = function(folder, lambda r: seen.update({s.name: 1 for s in r.steps if s.status == "running"}), **options)
    assert record.status == "done"
    return list(seen), " ".join(record.notes)


def by_hand(file, sql):
    with duckdb.connect(file) as connection:
        connection.execute(sql)


@every_target
def test_no_rerun_doubles_a_row(tmp_path, name):
    make_pipeline(tmp_path, VISITS, scripts=CHAIN)
    for options, steps in [
        ({}, ["stays", "more", "total"]),
        ({}, ["stays", "more", "total"]),
        ({"steps": ["total"]}, ["total"]),
        ({"steps": ["more"]}, ["stays", "more"]),
        ({"from_step": "more"}, ["stays", "more", "total"]),
    ]:
        assert done(run(tmp_path, target=tmp_path / name, **options)) == steps
        assert contents(tmp_path / name) == RESULT


def test_a_partial_run_says_what_else_it_ran_and_what_it_left_stale(tmp_path):
    run(make_pipeline(tmp_path, VISITS, scripts=CHAIN))
    shared, stale = run(tmp_path, steps=["more"]).notes
    assert (shared.endswith("run too: stays."), stale.endswith("were not run: total.")) == (True, True)
    assert "Did you mean 'total'" in str(fail(tmp_path, steps=["totl"]))


@every_target
def test_a_disabled_step_is_skipped_and_its_tables_go(tmp_path, name):
    run(make_pipeline(tmp_path, VISITS, scripts=CHAIN), target=tmp_path / name)
    make_pipeline(tmp_path, steps=[{"name": n, "sql": f"{n}.sql", "enabled": n == "stays"} for n in CHAIN])
    assert [step.status for step in run(tmp_path, target=tmp_path / name).steps] == ["done", "skipped", "skipped"]
    assert contents(tmp_path / name) == {"stays": [(1,), (2,)]}
    assert "is disabled" in str(fail(tmp_path, steps=["total"]))


@pytest.mark.parametrize(
    "harm",
    [
        "DROP TABLE mine",
        "CREATE OR REPLACE TABLE target.Mine AS SELECT 2 AS n",
        "CREATE OR REPLACE TABLE mine AS PIVOT source.visits ON id",
        "DELETE FROM mine",
        "TRUNCATE mine",
        "UPDATE mine SET n = 2",
        "INSERT INTO mine VALUES (2)",
        "INSERT INTO mine PIVOT (SELECT 1 AS a) ON a",
        "ALTER TABLE mine RENAME TO yours",
        "ALTER TABLE mine ADD COLUMN m INT",
    ],
)
def test_a_table_that_the_pipeline_did_not_make_is_safe(tmp_path, harm):
    make_pipeline(tmp_path, VISITS, scripts={"only": harm})
    by_hand(tmp_path / "target.duckdb", "CREATE TABLE mine AS SELECT 1 AS n")
    assert "--take-over mine" in str(fail(tmp_path))
    assert "--take-over mine" in str(validate(tmp_path).problems[0])
    assert contents(tmp_path) == {"mine": [(1,)]}


def test_others_things_can_be_read_and_outlive_reruns_until_taken_over(tmp_path):
    make_pipeline(tmp_path, scripts={"only": "CREATE TABLE t AS SELECT n + 1 FROM mine"})
    own = "CREATE TABLE mine AS SELECT 1 AS n; CREATE SCHEMA s; CREATE TABLE s.t AS SELECT 5; CREATE MACRO m() AS 6"
    by_hand(tmp_path / "target.duckdb", own)
    run(tmp_path)
    run(tmp_path)
    assert (contents(tmp_path), query(tmp_path, "SELECT *, m() FROM s.t")) == ({"mine": [(1,)], "t": [(2,)]}, [(5, 6)])
    make_pipeline(tmp_path, scripts={"only": "INSERT INTO mine VALUES (9)"})
    assert validate(tmp_path, take_over=["target.Mine"]).problems == []
    run(tmp_path, take_over=["target.Mine"])
    run(tmp_path)
    assert contents(tmp_path) == {"mine": [(9,)]}


def test_a_name_that_the_pipeline_once_used_is_not_its_for_ever(tmp_path):
    scripts = {"fill": "INSERT INTO given VALUES (1)", "scratch": "CREATE TABLE w AS SELECT 1; DROP TABLE w"}
    by_hand(make_pipeline(tmp_path, scripts=scripts) / "target.duckdb", "CREATE TABLE given (n INT)")
    run(tmp_path)
    by_hand(tmp_path / "target.duckdb", "CREATE TABLE w AS SELECT 7")
    assert "target.w was not made by this pipeline" in str(fail(tmp_path))
    run(make_pipeline(tmp_path, scripts={"other": "SELECT 1"}))
    assert contents(tmp_path) == {"given": [], "w": [(7,)]}
    by_hand(tmp_path / "target.duckdb", "INSERT INTO given VALUES (8)")
    run(tmp_path)
    assert contents(tmp_path) == {"given": [(8,)], "w": [(7,)]}


@every_target
def test_two_pipelines_share_a_target(tmp_path, name):
    target = tmp_path / name
    one = make_pipeline(tmp_path / "one", scripts={"s": persons(1)}, cdm="5.4")
    script = "INSERT INTO death (person_id, death_date) SELECT person_id, '2020-01-01' FROM person"
    two = make_pipeline(tmp_path / "two", scripts={"s": script}, cdm="5.4", name="second")
    for folder in (one, two, one, two, one):
        run(folder, target=target)
    assert rows(target, "person", "person_id") == rows(target, "death", "person_id") == [(1,)]
    write_files(two, {"s.sql": "DELETE FROM person"})
    assert "--take-over person" in str(fail(two, target=target))


@every_target
def test_readers_see_the_last_complete_run_and_a_second_run_is_refused(tmp_path, name):
    first, target, seen = make_pipeline(tmp_path / "first", VISITS, scripts=CHAIN), tmp_path / name, []
    second = make_pipeline(tmp_path / "second", scripts={"only": "SELECT 1"}, name="second")
    run(first, target=target)
    write_files(first, {"more.sql": "INSERT INTO stays VALUES (4)"})

    def look(record):
        if record.doing == "Publishing" and not seen:
            seen.append(None)
            seen[:] = contents(target), str(fail(first, target=target)), str(fail(second, target=target))

    run(first, look, target=target)
    assert seen[0] == RESULT
    assert "another run of this pipeline is under way" in seen[1]
    assert "another run is writing" in seen[2]
    assert rows(target, "total") == [(7,)]


def test_a_failure_shows_the_script_line_statement_and_how_to_resume(tmp_path):
    run(make_pipeline(tmp_path, VISITS, scripts=CHAIN))
    write_files(tmp_path, {"more.sql": "INSERT INTO stays VALUES (50);\n\nINSERT INTO stays\nSELECT idd FROM stays"})
    result = command("pipeline", "run", "--pipeline", tmp_path)
    assert result.exit_code == 1
    for words in (
        "more.sql, line 4: Binder Error",
        ">    4 | SELECT idd",
        f"suture pipeline resume --pipeline {tmp_path}",
    ):
        assert words in result.stderr
    assert "Step 2 of 3: more, statement 2 of 2" in result.stderr
    assert contents(tmp_path) == RESULT
    write_files(tmp_path, {"more.sql": "INSERT INTO stays VALUES (4)"})
    assert executed(resume, tmp_path) == (["more", "total"], "")
    assert rows(tmp_path, "stays") == [(1,), (2,), (4,)]
    assert not list((tmp_path / ".suture" / "work").iterdir())
    with pytest.raises(SutureError, match="no unfinished run"):
        resume(tmp_path)


@pytest.mark.parametrize(
    "choking",
    [
        "SELECT ward::INT FROM source.visits WHERE id = '2'",
        "SELECT ward::DATE FROM source.visits WHERE id = '2'",
        "SELECT strptime(ward, '%Y') FROM source.visits WHERE id = '2'",
        "SELECT ward::JSON FROM source.visits WHERE id = '2'",
        "SELECT error(ward) FROM source.visits WHERE id = '2'",
        "SELECT error('Invalid ward ' || ward) FROM source.visits WHERE id = '2'",
        "SELECT timezone(ward, now()) FROM source.visits WHERE id = '2'",
        "SELECT regexp_matches('a', ward || '(') FROM source.visits WHERE id = '2'",
        "SELECT date_part(ward, current_date) FROM source.visits WHERE id = '2'",
        "CREATE TABLE t (w TEXT PRIMARY KEY); INSERT INTO t SELECT ward FROM source.visits, range(2) WHERE id = '2'",
        "CREATE TABLE t AS PIVOT source.visits ON ward; SELECT secretnam FROM t",
    ],
)
def test_no_cell_reaches_a_record_a_log_or_redirected_output(tmp_path, caplog, choking):
    make_pipeline(tmp_path, VISITS, scripts={"only": choking})
    with caplog.at_level(logging.DEBUG):
        result = command("-l", "3", "pipeline", "run", "--pipeline", tmp_path)
    (record,) = (tmp_path / ".suture" / "runs").iterdir()
    assert result.exit_code == 1
    assert json.loads(record.read_text())["problems"][0]["file"] == "only.sql"
    assert "secretname" not in (result.output + caplog.text + record.read_text()).lower()


def test_a_scripts_own_message_is_shown(tmp_path):
    assert "not yet" in str(fail(make_pipeline(tmp_path, scripts={"only": BROKEN})))


@pytest.fixture
def failed(tmp_path):
    """A run that did two steps, failed in its third, and has been fixed."""
    scripts = {"first": "CREATE TABLE a AS SELECT $n AS n", "second": "CREATE TABLE b AS FROM source.visits"}
    fail(make_pipeline(tmp_path, VISITS, scripts=scripts | {"third": BROKEN}, parameters={"n": 1}), parameters={"n": 5})
    return write_files(tmp_path, {"third.sql": "CREATE TABLE c AS SELECT max(n), count(*) FROM a, b"})


def test_resume_goes_on_within_the_same_run_with_its_options(failed):
    assert executed(resume, failed) == (["third"], "")
    assert rows(failed, "c") == [(5, 2)]
    assert [done(record) for record in pipeline_status(failed)] == [["first", "second", "third"]]


@pytest.mark.parametrize(
    ("files", "options", "steps", "note", "result"),
    [
        ({"source/visits.csv": "id\n1\n"}, {}, 2, "inputs of the step 'second' have changed", (5, 1)),
        ({"second.sql": "CREATE TABLE b AS FROM range(9)"}, {}, 2, "The step 'second' has changed", (5, 9)),
        ({}, {"parameters": {"n": "6"}}, 3, "The step 'first' has changed", (6, 2)),
    ],
)
def test_resume_starts_from_what_has_changed(failed, files, options, steps, note, result):
    did, notes = executed(resume, write_files(failed, files), **options)
    assert (len(did), rows(failed, "c")) == (steps, [result])
    assert note in notes


def test_resume_keeps_what_was_written_to_the_target_meanwhile(failed):
    by_hand(failed / "target.duckdb", "CREATE TABLE mine AS SELECT 1")
    did, notes = executed(resume, failed)
    assert (did, tables(failed)) == (["first", "second", "third"], ["a", "b", "c", "mine"])
    assert "The target has changed" in notes


@pytest.mark.parametrize("files", [".target.duckdb.suture/*", ".suture/work/*/state-*"])
def test_resume_starts_again_if_staging_is_gone(failed, files):
    for file in failed.glob(files):
        file.unlink()
    did, notes = executed(resume, failed)
    assert did == ["first", "second", "third"]
    assert notes == "The run's staging tables are gone, so the run starts again from its first step."
    assert rows(failed, "c") == [(5, 2)]


def test_resume_names_the_table_that_makes_it_start_again(tmp_path):
    scripts = {"first": "CREATE TABLE a AS SELECT 1 AS n", "second": BROKEN}
    by_hand(tmp_path / "target.duckdb", "CREATE TABLE mine (n INTEGER)")
    fail(make_pipeline(tmp_path, scripts=scripts))
    did, notes = executed(resume, write_files(tmp_path, {"second.sql": "INSERT INTO mine FROM a"}))
    assert (did, rows(tmp_path, "mine")) == (["first", "second"], [(1,)])
    assert "write target.mine" in notes and notes.endswith("so the run starts again from its first step.")


def test_a_record_that_is_being_written_is_not_listed_as_a_run(failed):
    with replacing(next((failed / ".suture" / "runs").glob("*.json"))) as temporary:
        temporary.write_text("{")
        assert [record.status for record in pipeline_status(failed)] == ["failed"]


def test_resume_does_not_guess_a_runs_options(failed):
    shutil.rmtree(failed / ".suture" / "work")
    with pytest.raises(SutureError, match="work folder is gone"):
        resume(failed)
    assert executed(run, failed, from_step="third", parameters={"n": 5})[0] == ["first", "second", "third"]
    assert rows(failed, "c") == [(5, 2)]


def test_from_builds_on_a_failed_run_and_a_full_run_supersedes_it(failed):
    assert executed(run, failed, from_step="third", parameters={"n": 5})[0] == ["third"]
    assert rows(failed, "c") == [(5, 2)]
    fail(write_files(failed, {"third.sql": BROKEN}))
    run(write_files(failed, {"third.sql": "SELECT 1"}))
    assert [record.status for record in pipeline_status(failed)] == ["done", "stopped", "done"]
    assert [file.name for file in (failed / ".target.duckdb.suture").iterdir()] == ["lock"]


def test_resume_notices_another_cdm(tmp_path):
    fail(make_pipeline(tmp_path, scripts={"only": BROKEN}, cdm="5.3"))
    resume(make_pipeline(tmp_path, scripts={"only": "SELECT 1"}, cdm="5.4"))
    assert rows(tmp_path, "visit_occurrence", "admitted_from_concept_id") == []
    assert "attribute_definition" not in tables(tmp_path)


def test_resume_still_has_the_source_behind_a_view_and_the_earlier_rejects(tmp_path):
    files = VISITS | {"source/labs.csv": "n\n1\nx\n"}
    scripts = {
        "labs": "CREATE TABLE l AS FROM source.labs",
        "view": "CREATE VIEW v AS FROM source.visits",
        "use": BROKEN,
    }
    fail(make_pipeline(tmp_path, files, scripts=scripts, sources={"labs": {"columns": {"n": "integer"}}}))
    assert executed(resume, write_files(tmp_path, {"use.sql": "CREATE TABLE t AS SELECT count(*) FROM v"}))[0] == [
        "use"
    ]
    assert rows(tmp_path, "t") == [(2,)]
    assert "\t3\tn\t" in (tmp_path / "ledger/_sources/rejects.tsv").read_text()


@every_target
def test_a_fixed_step_of_a_partial_run_finds_the_tables_that_it_now_reads(tmp_path, name):
    scripts = {"people": persons(1), "count": "SELECT 1"}
    run(make_pipeline(tmp_path, scripts=scripts, cdm="5.4"), target=tmp_path / name)
    fail(write_files(tmp_path, {"count.sql": BROKEN}), target=tmp_path / name, steps=["count"])
    resume(write_files(tmp_path, {"count.sql": "CREATE TABLE t AS SELECT count(*) FROM person"}))
    assert rows(tmp_path / name, "t") == rows(tmp_path / name, "person", "person_id") == [(1,)]


def test_a_failed_step_uses_up_no_sequence_numbers(tmp_path):
    insert = "INSERT INTO t (w) SELECT ward FROM source.visits"
    make = "CREATE SEQUENCE s; CREATE TABLE t (id BIGINT DEFAULT nextval('s'), w TEXT)"
    fail(make_pipeline(tmp_path, VISITS, scripts={"make": make, "fill": f"{insert}; {BROKEN}"}))
    resume(write_files(tmp_path, {"fill.sql": insert}))
    assert rows(tmp_path, "t", "id") == [(1,), (2,)]


def test_a_script_edited_in_mid_run_runs_as_it_was_checked(tmp_path):
    by_hand(make_pipeline(tmp_path, VISITS, scripts=CHAIN) / "target.duckdb", "CREATE TABLE mine AS SELECT 1")
    run(tmp_path, lambda record: record.steps and write_files(tmp_path, {"total.sql": "DROP TABLE mine"}))
    assert contents(tmp_path) == RESULT | {"mine": [(1,)]}


def test_a_write_to_the_target_during_a_run_is_not_undone(tmp_path):
    def write(record):
        if record.doing == "Publishing" and not (tmp_path / "target.duckdb").exists():
            by_hand(tmp_path / "target.duckdb", "CREATE TABLE mine AS SELECT 1")

    assert "something else wrote" in str(fail(make_pipeline(tmp_path, VISITS, scripts=CHAIN), watch=write))
    resume(tmp_path)
    assert contents(tmp_path) == RESULT | {"mine": [(1,)]}


def test_status_lists_runs_and_steps_with_durations_and_rows(tmp_path):
    make_pipeline(tmp_path, VISITS, scripts=CHAIN)
    assert "No runs yet" in command("pipeline", "status", "--pipeline", tmp_path).output
    run(tmp_path)
    (record,) = json.loads(command("pipeline", "status", "--pipeline", tmp_path, "--json").stdout)["runs"]
    assert (record["format"], record["status"]) == (1, "done")
    assert [(s["rows"], s["tables"]) for s in record["steps"]] == [
        (2, {"stays": 2}),
        (1, {"stays": 3}),
        (1, {"total": 1}),
    ]
    assert 0 < sum(step["seconds"] for step in record["steps"]) < record["seconds"]
    assert [step["changes"] for step in record["steps"]][1] == {"written": {"stays": 1}}
    assert "stays 1\n" in command("pipeline", "status", "--pipeline", tmp_path).output
    for text, words in [(json.dumps(record | {"format": 2}), "a newer Suture"), ("{", "damaged")]:
        write_files(tmp_path, {f".suture/runs/{record['id']}.json": text})
        assert words in command("pipeline", "status", "--pipeline", tmp_path).stderr


def test_a_run_that_died_under_another_host_name_can_be_stopped(failed):
    (file,) = (failed / ".suture" / "runs").iterdir()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"status": "running", "process": {"host": "gone"}}))
    assert stop_pipeline(failed).status == "stopped"


RULES = {
    "source/patients.csv": "id,sex,born\nA,F,1980-01-01\nB,M,1990-01-01\n",
    "source/diagnoses.csv": "id,code,seen\nB,asthma,2020-01-01\nZ,asthma,2020-01-01\n",
    "people.json": harness.CONDITIONS,
    "later.json": {"metadata": {}, "cdm": {"condition_occurrence": {"again": harness.condition()}}},
    "before.sql": "INSERT INTO condition_occurrence (condition_occurrence_id, person_id) VALUES (10, 1)",
    "after.sql": "CREATE TABLE t AS SELECT source_subject, count(*) FROM condition_occurrence "
    "JOIN person_ids ON target_subject = person_id GROUP BY 1",
}


def test_rules_steps_run_beside_scripts_and_each_other(tmp_path):
    steps = [
        {"name": "before", "sql": "before.sql"},
        {"name": "people", "rules": "people.json"},
        {"name": "later", "rules": "later.json"},
        {"name": "after", "sql": "after.sql"},
    ]
    make_pipeline(tmp_path, RULES, steps=steps, cdm="5.4", accept=accepting_blanks("condition_occurrence"))
    assert validate(tmp_path).problems == []
    for chosen in ([], [], ["later"]):
        account = run(tmp_path, steps=chosen).step("later").ledger["sources"]["diagnoses.csv"]
        assert (account["read"], account["loaded"], account["rejected"]) == (2, 1, 1)
        assert rows(tmp_path, "condition_occurrence", "condition_occurrence_id, person_id") == [
            (10, 1),
            (11, 2),
            (12, 2),
        ]
        assert (rows(tmp_path, "person", "person_id"), rows(tmp_path, "t")) == ([(1,), (2,)], [("A", 1), ("B", 2)])
    assert "\t3\t" in (tmp_path / "ledger/later/rejects.tsv").read_text()


def random_statement(random, made):
    """Appends, rewrites and reads, so that a step done twice, out of turn or not at all shows in the rows."""
    one, other, n = random.choice(made), random.choice([*made, "source.numbers"]), random.randrange(2, 9)
    total = f"SELECT (coalesce(sum(n::INT), 0) % 97 + {n})::INT AS n FROM {other}"
    new = random.choice("abcd")
    return random.choice(
        [
            (f"INSERT INTO {one} (n) {total}", one),
            (f"INSERT INTO {one} (n) {total}", one),
            (f"UPDATE {one} SET n = (n * {n} + 1) % 101", one),
            (f"DELETE FROM {one} WHERE n % 3 = {n % 3}", one),
            (f"CREATE OR REPLACE TABLE {new} AS {total}", new),
            (f"CREATE OR REPLACE TABLE {new} AS {total}", new),
        ]
    )


@pytest.mark.parametrize("seed", range(6))
def test_any_history_ends_equal_to_a_fresh_run(tmp_path, seed):
    random, folder = Random(seed), tmp_path / "used"
    target = tmp_path / ["target.duckdb", "target.sqlite", "parquet"][seed % 3]
    scripts, disabled, numbers = {f"s{n}": None for n in range(5)}, set(), [1]

    def save(place, broken=None):
        made, texts = ["base"], {}
        for name in scripts:
            # Each is drawn again from its own seed, from the tables that exist at its turn.
            scripts[name] = scripts[name] or random.random()
            texts[name], table = random_statement(Random(scripts[name]), made)
            made += [table] * (name not in disabled and table not in made)
            texts[name] += f"; {BROKEN}" * (name == broken)
        files = {"ddl.sql": "CREATE TABLE base (n integer);"}
        if not (source := place / "source/numbers.csv").exists() or len(source.read_text().split()) <= len(numbers):
            files["source/numbers.csv"] = "\n".join(map(str, ["n", *numbers]))
        steps = [{"name": name, "sql": f"{name}.sql", "enabled": name not in disabled} for name in scripts]
        return make_pipeline(place, files, scripts=texts, steps=steps, cdm="ddl.sql")

    def edit():
        name = random.choice(list(scripts))
        match random.randrange(5):
            case 0 | 1:
                scripts[name] = None
            case 2:
                disabled.symmetric_difference_update([name])
            case 3:
                scripts[name] = scripts.pop(name)
            case 4:
                numbers.append(random.randrange(50))

    def attempt(function, **options):
        try:
            function(folder, target=target, **options)
        except SutureError as error:
            # A partial run may lack a table, or name a disabled step.
            assert any(w in str(error) for w in ("not yet", "does not exist", "is disabled", "no unfinished")), error

    for lap in range(3):
        edit()
        save(folder, random.choice([None, *scripts]))
        attempt(run, **random.choice([{}, {"steps": random.sample(list(scripts), 2)}, {"from_step": "s2"}]))
        edit()
        save(folder)
        attempt(resume)
        save(folder, random.choice([name for name in scripts if name not in disabled][-2:] or [None]))
        attempt(run)
        edit()
        save(folder)
        unfinished = pipeline_status(folder)[0].status == "failed"
        (resume if unfinished else run)(folder, target=target)
        run(fresh := save(tmp_path / f"fresh{lap}"))
        assert contents(target) == contents(fresh)
        attempt(run, steps=[random.choice(list(scripts))])
        assert contents(target) == contents(fresh)


def test_a_step_that_uses_a_view_or_macro_finds_the_tables_behind_it_as_they_were_at_its_turn(tmp_path):
    scripts = {
        "make": "CREATE TABLE t AS SELECT 1 AS n",
        "view": "CREATE VIEW v AS FROM t; CREATE MACRO visits() AS (SELECT count(*) FROM source.visits)",
        "use": "CREATE TABLE u AS SELECT n, visits() FROM v",
        "change": "UPDATE t SET n = 9",
    }
    run(make_pipeline(tmp_path, VISITS, scripts=scripts))
    run(tmp_path, steps=["use"])
    assert contents(tmp_path) == {"t": [(9,)], "v": [(9,)], "u": [(1, 2)]}


@every_target
@pytest.mark.parametrize("table", ["date", "Ärztegröße", "a b.c"])
def test_a_table_may_have_any_name(tmp_path, name, table):
    scripts = {
        "make": f'CREATE TABLE target."{table}" AS SELECT 9007199254740992 + sum(n::INT) AS n FROM source."{table}"',
        "use": f'CREATE TABLE t AS SELECT n::TEXT FROM target."{table}"; CREATE TABLE "map" (n INT); DROP TABLE "map"',
    }
    make_pipeline(tmp_path, {f"source/{table}.csv": "n\n1\n"}, scripts=scripts)
    for steps in ([], [], ["use"]):
        run(tmp_path, target=tmp_path / name, steps=steps)
        assert rows(tmp_path / name, "t") == [("9007199254740993",)]
    assert len(tables(tmp_path / name)) == 2
