import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from hashlib import sha256
from pathlib import Path
from threading import Event, Thread

import psutil
import pytest
from carrot.helpers import invoke
from pipeline.helpers import query, write_files
from rules.harness import CONDITIONS, condition, read, rules

import suture
from suture.carrot.etl import run_etl
from suture.carrot.etl_config import Job
from suture.cli.carrot import map_

pytestmark = pytest.mark.slow

BATCHES = {
    "in/b1/patients.csv": "id,sex,born\nP1,F,1980-04-17\nP2,M,1975-11-23\n",
    "in/b1/diagnoses.csv": "id,seen,code\nP1,2021-03-14,asthma\nP2,2021-05-20,diabetes\n",
    "in/b2/patients.csv": "id,sex,born\nP2,M,1975-11-23\nP3,F,1990-01-02\n",
    "in/b2/diagnoses.csv": "id,seen,code\nP3,2022-03-14,asthma\nP1,2022-05-20,diabetes\n",
    "in/b10/diagnoses.csv": "id,seen,code\nP3,2023-01-01,diabetes\n",
}
# Dies, as under kill -9, at the Nth time that a file is renamed once batch 2 is being published.
DYING = """
import os, sys, suture
from suture.backends.folder import Publisher
publish, rename, left = Publisher.publish, os.replace, [2, int(sys.argv[1])]
def renaming(*paths):
    left[1] -= 1
    return rename(*paths) if left[1] >= 0 else os._exit(9)
def publishing(*arguments):
    left[0] -= 1
    os.replace = rename if left[0] else renaming
    return publish(*arguments)
Publisher.publish = publishing
from suture.carrot.etl import run_etl
run_etl("etl.yml")
"""


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, BATCHES | {"rules.json": CONDITIONS}))
    configure()


def configure(settings=None, **job):
    job = {"input": "in", "rules": "rules.json", "output": "out"} | job
    write_files(".", {"etl.yml": {"transform": {"data": job}, "settings": settings}})


def statuses():
    return [outcome.status for outcome in run_etl("etl.yml")]


def table(folder, name):
    return [row for file in sorted(Path(folder).glob(f"{name}.*tsv")) for row in read(file)]


def facts(folder, names=("person", "condition_occurrence")):
    """Every row, with the source's person id and without its own, which must be unique."""
    people = {row["TARGET_SUBJECT"]: row["SOURCE_SUBJECT"] for row in table(folder, "person_ids")}
    found = Counter()
    for name in names:
        rows = table(folder, name)
        assert len({row[f"{name}_id"] for row in rows}) == len(rows)
        found.update(tuple((row | {f"{name}_id": "", "person_id": people[row["person_id"]]}).items()) for row in rows)
    return found


def in_one_run():
    joined = {}
    for name, text in BATCHES.items():
        joined.setdefault(f"all/{Path(name).name}", {}).update(dict.fromkeys(text.splitlines()))
    write_files(".", {name: "\n".join(lines) for name, lines in joined.items()})
    suture.run_map("rules.json", "all", "one")
    assert facts("one").total() == 8
    return facts("one")


def test_a_batch_that_repeats_some_rows_fails_until_the_job_says_what_they_are():
    write_files(".", {"in/b10/diagnoses.csv": BATCHES["in/b10/diagnoses.csv"] + "P1,2021-03-14,asthma\n"})
    assert statuses() == ["loaded", "loaded", "failed"]
    configure(repeated_rows="skip")
    assert statuses()[-1] == "loaded"
    assert facts("out") == in_one_run()


@pytest.mark.parametrize(("renames", "second"), [(0, "loaded"), (3, "loaded"), (11, "already loaded")])
def test_a_killed_batch_is_loaded_once(renames, second):
    assert subprocess.run([sys.executable, "-c", DYING, str(renames)]).returncode == 9
    assert statuses() == ["already loaded", second, "loaded"]
    assert facts("out") == in_one_run()


@pytest.mark.parametrize(("renames", "second"), [(0, "loaded"), (8, "already loaded")])
def test_a_database_keeps_the_record_in_its_own_commit(renames, second):
    """The eighth rename is the commit, and the ninth switches the folder's files."""
    configure(database="omop.duckdb")
    assert subprocess.run([sys.executable, "-c", DYING, str(renames)]).returncode == 9
    assert statuses() == ["already loaded", second, "loaded"]
    assert query("omop.duckdb", "SELECT count(*), count(DISTINCT person_id) FROM condition_occurrence") == [(5, 3)]


def test_a_batch_is_known_by_its_rows_whatever_its_name_or_spelling():
    assert statuses() == ["loaded"] * 3
    write_files(".", {"more/diagnoses.csv": "id,seen,code\n"})
    suture.run_map("rules.json", "more", "out", suture.MapOptions(append=True, allow_missing_data=True))
    os.rename("in/b1", "in/b11")
    write_files(".", {"in/b12/DIAGNOSES.txt": b"Export\r\ncode;ID;seen\r\ndiabetes; P3;2023-01-01\r\n\r\n"})
    assert statuses() == ["already loaded"] * 4
    assert facts("out") == in_one_run()


def test_only_late_files_and_new_rules_are_added():
    os.rename("in/b2/diagnoses.csv", "late.csv")
    statuses()
    os.rename("late.csv", "in/b2/diagnoses.csv")
    assert statuses() == ["already loaded", "loaded", "already loaded"]
    assert facts("out") == in_one_run()
    changed = rules(condition_occurrence=[condition({"asthma": 7}), condition()])
    changed["cdm"]["condition_occurrence"] = dict(
        zip("ab", changed["cdm"]["condition_occurrence"].values(), strict=True)
    )
    write_files(".", {"rules.json": changed})
    assert statuses() == ["loaded"] * 3
    concepts = Counter(row["condition_concept_id"] for row in table("out", "condition_occurrence"))
    assert (concepts["7"], concepts.total()) == (2, 7)
    changed["cdm"]["condition_occurrence"]["a"] = condition({"asthma": 8})
    write_files(".", {"rules.json": changed})
    outcome = run_etl("etl.yml")[0]
    assert outcome.status == "failed" and "rows that a made before being edited" in outcome.notes[0]
    os.rename("in", "archive")
    write_files(".", {"in/b11/diagnoses.csv": BATCHES["in/b1/diagnoses.csv"].replace("2021", "2023")})
    assert statuses() == ["failed"]
    os.rename("archive/b1", "in/b1")
    configure(edited_rules="new_batches")
    old, new = run_etl("etl.yml")
    assert (old.status, new.status) == ("already loaded", "loaded") and "before a changed" in old.notes[0]


def test_an_edited_rule_is_applied_to_an_output_that_is_replaced():
    job = {"input": "in/b1", "rules": "rules.json", "output": "out", "write_mode": "w"}
    write_files(".", {"etl.yml": {"transform": {"data": [job]}}})
    for concept in (7, 8):
        write_files(".", {"rules.json": rules(condition_occurrence=[condition({"asthma": concept})])})
        assert statuses() == ["loaded"]
        assert [row["condition_concept_id"] for row in table("out", "condition_occurrence")] == [str(concept)]


def test_a_failed_batch_holds_back_the_rest_and_fails_the_command():
    write_files(".", {"in/b2/diagnoses.csv": "id,when,code\nP3,2022-03-14,asthma\n"})
    said = invoke("etl", "--config", "etl.yml", "-l", "logs/etl.log", status=1)
    assert "b1: loaded (4 rows read, 0 rejected, 4 written)" in said and "b10: waiting" in said
    assert "ERROR b2: failed" in Path("logs/etl.log").read_text()
    write_files(".", BATCHES | {"in/b1/diagnoses.csv": BATCHES["in/b1/diagnoses.csv"] + "P1,2021-03-15,asthma\n"})
    assert "has changed since it was loaded" in invoke("etl", "--config-file", "etl.yml", status=1)


def test_clean_starts_afresh_and_leaves_others_files():
    statuses()
    write_files(".", {"out/mine.txt": "Mine"})
    shutil.rmtree("in/b2")
    shutil.rmtree("in/b10")
    configure({"clean": True})
    assert statuses() == ["loaded"]
    assert facts("out").total() == 4 and Path("out/mine.txt").exists() and not os.listdir("out/earlier")


def test_several_jobs_with_options_of_run_map():
    jobs = [
        {"input": "in/b1", "rules": "rules.json", "output": "out", "split_outputs": False, "cdm": 5.4},
        {"input": "in/b2", "rules": "rules.json", "output": "out", "split_outputs": False, "cdm": 5.4},
        {"input": "in/b1", "rules": "rules.json", "output": "other", "tables": "person", "csv_separator": "comma"},
    ]
    write_files(".", {"etl.yml": {"transform": {"data": jobs}}})
    assert statuses() == ["loaded"] * 3 and statuses() == ["already loaded"] * 3
    assert len(read(Path("out/condition_occurrence.tsv"))) == 4
    assert sorted(path.name for path in Path("other").glob("*.csv")) == ["person.csv", "person_ids.csv"]
    keys = {key for name, f in Job.model_fields.items() for key in getattr(f.validation_alias, "choices", [name])}
    assert {flag[2:].replace("-", "_") for option in map_.params for flag in option.opts if flag[:2] == "--"} <= keys


def test_what_was_loaded_without_a_record_is_settled_for_every_job():
    suture.run_map("rules.json", "in/b1", "out")
    jobs = [{"input": f"in/{name}", "rules": "rules.json", "output": "out"} for name in ("b1", "b2", "b10")]
    jobs[0]["already_loaded"], jobs[1]["already_loaded"] = "b1", []
    write_files(".", {"etl.yml": {"transform": {"data": jobs}}})
    assert statuses() == ["already loaded", "loaded", "loaded"]
    configure()
    write_files(".", {"in/notes.txt": "No table"})
    assert statuses() == ["already loaded"] * 3
    assert facts("out") == in_one_run()


def test_pre_processing_uses_no_shell_and_logs_no_salt():
    shutil.rmtree("in/b10")
    shutil.rmtree("in/b1")
    os.rename("in/b2", "in/b; $(touch x) {output}")
    bash = "# Mask\ncarrot pseudonymise -s pepper -i id \\\n -o {output} {input}\n"
    configure(input={"input": "in", "output": "masked", "bash": bash})
    said = invoke("etl", "--config", "etl.yml")
    assert table("out", "person_ids")[0]["SOURCE_SUBJECT"] == sha256(b"P2pepper").hexdigest()
    shutil.rmtree("masked")
    assert statuses() == ["already loaded"] and not Path("masked").exists() and not Path("x").exists()
    configure(input={"input": "in", "output": "masked", "bash": f"'{sys.executable}' -c 'exit(4)' pepper"}, output="o")
    said += invoke("etl", "--config", "etl.yml", status=1)
    assert "status 4" in said and "pepper" not in said + Path("carrot.log").read_text()


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"output": {"cache": "c", "bclink": {"user": "u"}}}, "does not load BC-LINK. Give `output:` a folder"),
        ({"split_output": True}, "Did you mean 'split_outputs'"),
        ({"write_mode": "w"}, "only the last"),
        ({"input": {"input": "in", "output": "o", "bash": "cat {input} > x"}}, "no shell"),
        ({"input": "absent"}, "cannot be read"),
    ],
)
def test_a_bad_file_is_refused(job, message):
    configure(**job)
    assert message in invoke("etl", "--config", "etl.yml", status=1)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_listening_waits_for_a_delivery_to_be_whole(monkeypatch):
    clock, seen, stop = [0], [], Event()
    monkeypatch.setattr("suture.carrot.etl.monotonic", lambda: clock[0])
    write_files(".", {"in/b2/diagnoses.csv": "id,seen,code\nP3,2022-03-14,asthma\n", "in/b2/more.csv.part": ""})
    configure({"listen_for_changes": True, "poll_seconds": 0.01})
    listener = Thread(target=run_etl, args=("etl.yml", seen.append, stop))
    listener.start()
    try:
        until(lambda: len(seen) == 3)
        assert {outcome.status for outcome in seen} == {"waiting"}
        clock[0] += 30
        until(lambda: "comes after b2" in str(seen))
        write_files(".", {"in/b2/diagnoses.csv": BATCHES["in/b2/diagnoses.csv"]})
        os.remove("in/b2/more.csv.part")
        until(lambda: seen[-1].batch == "b2")
        assert seen[-1].status == "waiting"
        clock[0] += 30
        until(lambda: (seen[-1].batch, seen[-1].status) == ("b10", "loaded"))
    finally:
        stop.set()
        listener.join()
    assert facts("out") == in_one_run()


@pytest.mark.parametrize("kept", ["P1", "P1,2022-0"])
def test_a_batch_whose_file_stops_in_a_row_is_loaded_once_it_is_whole(kept):
    whole = BATCHES[name := "in/b2/diagnoses.csv"]
    write_files(".", {name: whole[: whole.index(kept) + len(kept)].encode()})
    first, cut, last = run_etl("etl.yml")
    assert (first.status, cut.status, last.status) == ("loaded", "failed", "waiting")
    assert "b2/diagnoses.csv, line 3: it ends in the middle of this row" in cut.notes[0]
    write_files(".", {name: whole.rstrip().encode()})
    assert statuses() == ["already loaded", "loaded", "loaded"] and facts("out") == in_one_run()


@pytest.mark.parametrize("database", [{}, {"database": "omop.duckdb"}])
def test_persons_who_arrive_after_their_events_fail_the_batch(database):
    configure(**database)
    write_files(".", {"in/b2/patients.csv": "id,sex,born\nP2,M,1975-11-23\n"})
    shutil.rmtree("in/b10")
    assert statuses() == ["loaded"] * 2
    write_files(".", {"in/b2/patients.csv": "id,sex,born\nP1,F,1980-04-17\nP4,M,1960-02-03\n"})
    assert statuses() == ["already loaded", "loaded"]
    write_files(".", BATCHES)
    assert "it has 1 person who came after the batch's events" in run_etl("etl.yml")[1].notes[0]
    configure({"clean": True}, **database)
    assert statuses() == ["loaded"] * 3


def test_a_daemon_runs_until_it_is_told_to_end():
    write_files(".", {"in/b1/READY": ""})
    configure({"listen_for_changes": True, "ready_file": "READY"})
    invoke("etl", "--config", "etl.yml", "-d")
    daemon = psutil.Process(int(Path("etl.pid").read_text()))
    try:
        until(lambda: "b2: waiting. It has no READY" in Path("carrot.log").read_text())
        assert "running here already" in invoke("etl", "--config", "etl.yml", "-d", status=1)
    finally:
        daemon.terminate()
    assert daemon.wait(30) == 0 and facts("out").total() == 4


@pytest.mark.parametrize("made", ["expected", "expected-run-map", "split"])
def test_carrots_folder_is_taken_over_whole(corpus, made):
    case, names = (
        corpus / "carrot" / "covid_14June2021",
        ("person", "observation", "measurement", "condition_occurrence"),
    )
    shutil.rmtree("in")
    carrots = {f.name: f.read_bytes() for f in (case / made.replace("split", "expected-run-map")).iterdir()}
    before = {name: table(write_files("carrots", carrots), name) for name in (*names, "person_ids")}
    for name in ("observation", "person_ids") if made == "split" else ():
        header, *lines = carrots.pop(f"{name}.tsv").splitlines(keepends=True)
        for n, part in enumerate((lines[:100], lines[100:])):
            carrots[f"{name}.Rule {n}.0x7f3a1c.2021-06-14T120000.tsv"] = b"".join([header, *part])
    write_files("out", carrots)
    write_files("in/b1", {file.name: file.read_bytes() for file in (case / "inputs").iterdir()})
    header, first = (case / "inputs" / "Demographics.csv").read_text().splitlines()[:2]
    write_files("in/b2", {"Demographics.csv": f"{header}\nnew{first}\n"})
    configure(rules=str(case / "rules.json"))
    assert "already_loaded: ['b1']" in invoke("etl", "--config", "etl.yml", status=1)
    configure(rules=str(case / "rules.json"), already_loaded=["b1"])
    assert statuses() == ["already loaded", "loaded"]
    configure(rules=str(case / "rules.json"))
    assert statuses() == ["already loaded"] * 2

    assert {file.name: file.read_bytes() for file in Path("out/replaced/carrot-1").iterdir()} == carrots
    for name in names:
        after = {row[f"{name}_id"]: row for row in table("out", name)}
        assert len(after) == len(table("out", name)) == json.loads(Path("out/ledger.json").read_text())["targets"][name]
        for row in before[name]:
            assert {k: v.removesuffix(".000000") for k, v in row.items()}.items() <= after[row[f"{name}_id"]].items()
    *old, new = (tuple(row.values()) for row in table("out", "person_ids"))
    assert set(old) == {tuple(row.values())[:: 1 if made == "expected" else -1] for row in before["person_ids"]}
    assert new == ("new" + first.split(",")[0], "1001")


def test_a_column_of_carrots_is_renamed_or_refused_but_never_dropped():
    carrots = {
        "person.tsv": "person_id\tyear_of_birth\n1\t1950\n2\t1960\n",
        "person_ids.tsv": "SOURCE_SUBJECT\tTARGET_SUBJECT\n1\t2\n2\t1\n",
        "procedure_occurrence.tsv": 'procedure_occurrence_id\tqualifier_source_value\textra\n1\t"a\tb"\tx\n',
    }
    write_files("out", carrots)
    assert "column extra has values" in invoke("etl", "--config", "etl.yml", status=1)
    write_files("out", {"procedure_occurrence.tsv": carrots["procedure_occurrence.tsv"].replace("\tx", "\t")})
    assert "either column" in invoke("etl", "--config", "etl.yml", status=1)
    write_files("out", {".meta.json": "{}"})
    assert statuses() == ["loaded"] * 3
    assert table("out", "procedure_occurrence")[0]["modifier_source_value"] == "a\tb"
    assert table("out", "person_ids")[0] == {"SOURCE_SUBJECT": "2", "TARGET_SUBJECT": "1"}
