"""Real processes that are paused, stopped, killed, or run out of disk."""

import json
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from origins.meaning import meaning
from pipeline.helpers import contents, make_pipeline, resume, rows, run, write_files
from pipeline.test_running import RULES
from pipeline.valid_cdm import accepting_blanks
from vocabulary.bundles import command

from suture import SutureError
from suture.api.running import resume_pipeline
from suture.pipeline.control import pause_pipeline, pipeline_status, stop_pipeline

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xfail(sys.platform == "win32", reason="these use POSIX signals and limits", run=False),
]

ENDLESS = "CREATE TABLE slow AS SELECT count(*) FROM range($n) WHERE hash(range) <> 0"
SCRIPTS = {"first": "CREATE TABLE a AS SELECT $label", "slow": ENDLESS}

# Runs a pipeline, and kills itself the nth time that a function of that name returns, or for 0 as it is called.
KILLER = """
import os, signal, sys, suture
folder, target, where, times = *sys.argv[1:4], int(sys.argv[4])
module, _, name = where.partition(":")
owner = __import__(module, fromlist=["_"])
*classes, name = name.split(".")
owner = getattr(owner, classes[0]) if classes else owner
real, calls = getattr(owner, name), []
def fatal(*arguments, **options):
    if times:
        result = real(*arguments, **options)
        calls.append(None)
    if len(calls) == times:
        os.kill(os.getpid(), signal.SIGKILL)
    return result
setattr(owner, name, fatal)
from suture.api.running import run_pipeline
run_pipeline(folder, suture.RunOptions(target=target, spark=(sys.argv[5:] or [None])[0]))
"""
APPLY, ENGINE = "suture.pipeline.session:PreparedPlan.apply", "suture.backends.duckdb.engine:DuckDB"
RECORD, PUBLISH = "suture.pipeline.staging:StagedTarget.record_done", "suture.pipeline.runner:Run._publish"
SETTLEMENT = "suture.pipeline.origins.settling:Settlement"
MOMENTS = {
    "copying the target": ("target.duckdb", "suture.backends.duckdb.store:DuckDBFile.begin_staging", 1),
    "reading the sources": ("target.duckdb", f"{ENGINE}.write", 1),
    "in the first step": ("target.duckdb", APPLY, 1),
    "in the rules step": ("target.duckdb", RECORD, 2),
    "after a commit": ("target.duckdb", f"{ENGINE}.counts", 1),
    "in the last step": ("target.duckdb", RECORD, 3),
    "while settling the ledger": ("target.duckdb", f"{SETTLEMENT}._count_arrivals", 1),
    "with the hidden columns still there": ("target.duckdb", f"{SETTLEMENT}._remove_tracking", 0),
    "before the swap": ("target.duckdb", f"{ENGINE}.finish", 1),
    "after the swap": ("target.duckdb", PUBLISH, 1),
    "while filling SQLite": ("target.sqlite", "suture.backends.sqlite:_fill", 2),
    "while swapping files": ("parquet", "suture.backends.folder:Publisher._link", 2),
}


def conversion(folder, first_id):
    before = f"INSERT INTO condition_occurrence (condition_occurrence_id) SELECT {first_id} + row_number() OVER () "
    steps = [
        {"name": "before", "sql": "before.sql"},
        {"name": "people", "rules": "people.json"},
        {"name": "after", "sql": "after.sql"},
    ]
    files = {"before.sql": f"{before} FROM source.patients; CREATE VIEW v AS FROM source.diagnoses"}
    return make_pipeline(folder, RULES | files, steps=steps, cdm="5.4", accept=accepting_blanks("condition_occurrence"))


def results(target):
    names = ("person", "condition_occurrence", "person_ids", "t", "v")
    return [meaning(target, "test"), *(rows(target, name) for name in names)]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    for name in {name for name, _, _ in MOMENTS.values()}:
        # A row keeps the id that the first run gave it.
        for first_id in (0, 100):
            run(conversion(folder, first_id), target=folder / name)
    assert rows(folder, "condition_occurrence", "condition_occurrence_id") == [(3,), (101,), (102,)]
    return folder


@pytest.mark.parametrize(("name", "where", "times"), MOMENTS.values(), ids=MOMENTS)
def test_a_killed_run_resumes_to_the_result_of_an_undisturbed_one(tmp_path, undisturbed, name, where, times):
    target = tmp_path / name
    run(conversion(tmp_path, 0), target=target)
    old, new = results(target), results(undisturbed / name)
    killed = subprocess.run([sys.executable, "-c", KILLER, conversion(tmp_path, 100), target, where, str(times)])
    assert killed.returncode == -signal.SIGKILL
    assert results(target) == (new if where == PUBLISH else old)
    (before,) = pipeline_status(tmp_path, 1)
    assert before.status == "interrupted"
    after = resume(tmp_path)
    assert (after.id, after.status, results(target)) == (before.id, "done", new)
    finished = [(step.name, step.started) for step in before.steps if step.status == "done"]
    assert [(step.name, step.started) for step in after.steps][: len(finished)] == finished


@contextmanager
def in_a_long_statement(folder):
    """A run in another process, over a target that holds an earlier result."""
    run(make_pipeline(folder, scripts=SCRIPTS, parameters={"n": 1, "label": "old"}))
    arguments = ["pipeline", "run", "--pipeline", folder, "-p", f"n={10**15}", "-p", "label=new"]
    with subprocess.Popen([sys.executable, "-m", "suture", *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            while not any(s.status == "running" and s.name == "slow" and s.statement for s in latest(folder).steps):
                assert process.poll() is None
                time.sleep(0.05)
            time.sleep(0.2)
            yield process
        finally:
            process.kill()


def latest(folder):
    return pipeline_status(folder)[0]


@pytest.mark.parametrize("how", ["pause", "SIGINT", "SIGTERM", "SIGKILL"])
def test_a_long_statement_is_interrupted_and_the_run_goes_on_later(tmp_path, how):
    with in_a_long_statement(tmp_path) as process:
        assert "Step 2 of 2: slow, statement 1 of 1" in command("pipeline", "status", "--pipeline", tmp_path).output
        assert rows(tmp_path, "a") == [("old",)]
        if how == "pause":
            assert "is paused" in command("pipeline", "pause", "--pipeline", tmp_path).output
        else:
            process.send_signal(getattr(signal, how))
        said = process.communicate(timeout=60)[0]
    held = latest(tmp_path)
    assert [step.status for step in held.steps] == ["done", "interrupted"]
    if how != "SIGKILL":
        assert (process.returncode, held.status) == (1, "paused")
        assert "suture pipeline resume" in said
        with pytest.raises(SutureError, match="is paused"):
            run(tmp_path)
    result = command("pipeline", "resume", "--pipeline", tmp_path, "-p", "n=3", "--json")
    assert json.loads(result.stdout)["steps"][0]["started"] == held.steps[0].started
    assert rows(tmp_path, "a") == [("new",)]


def test_stop_ends_a_run_and_leaves_nothing_of_it(tmp_path):
    with in_a_long_statement(tmp_path) as process:
        assert stop_pipeline(tmp_path).status == "stopped"
        assert process.wait(60) == 1
    assert rows(tmp_path, "a") == [("old",)]
    assert [file.name for file in (tmp_path / ".target.duckdb.suture").iterdir()] == ["lock"]
    assert not list((tmp_path / ".suture" / "work").iterdir())
    for function in (stop_pipeline, pause_pipeline, resume_pipeline):
        with pytest.raises(SutureError, match=r"no (unfinished )?run"):
            function(tmp_path)


@pytest.mark.parametrize(
    ("name", "most_bytes"), [("target.duckdb", 200), ("target.duckdb", 2_000_000), ("target.sqlite", 12_000_000)]
)
def test_a_full_disk_fails_clearly_and_the_run_can_be_resumed(tmp_path, name, most_bytes):
    import resource

    target = tmp_path / name
    run(make_pipeline(tmp_path, scripts={"only": "CREATE TABLE t AS SELECT 1 AS n"}), target=target)
    write_files(
        tmp_path, {"only.sql": "CREATE TABLE t AS SELECT hash(range)::DOUBLE AS n, repeat('x', 40) FROM range(400000)"}
    )
    result = subprocess.run(
        [sys.executable, "-B", "-m", "suture", "pipeline", "run", "--pipeline", tmp_path, "--target", target],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes)),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)
    assert "free disk space" in result.stderr
    assert contents(target) == {"t": [(1,)]}
    (resume if latest(tmp_path).status != "done" else run)(tmp_path, target=target)
    assert len(rows(target, "t", "n")) == 400_000
