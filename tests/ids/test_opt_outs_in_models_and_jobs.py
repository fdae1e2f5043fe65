"""Excluded persons reach no Python model, and stay in no file of a deployed job."""

import json
from pathlib import Path

import pytest
from backends.sites import Site
from ids.opting_out import GONE, OPT_OUTS, SECRET
from ids.test_excluded_persons import LIST, column, refusal

from suture import SutureError
from suture.api.running import run_job
from suture.sharing.deploying import deploy_pipeline, roll_back_job

MODEL = """
import pyarrow as pa

def model(people: pa.Table, cutoff: int = 0) -> dict[str, pa.Table]:
    return {"found": people.append_column("seen", pa.repeat(len(people), len(people)))}
"""
PEOPLE = {"source/people.csv": f"mrn,about\n{GONE},{SECRET}\nH2,well\n", "model.py": MODEL}
STEP = {"name": "score", "python": "model.py", "inputs": {"people": "source.people"}}
STEP["outputs"] = {"found": "target.scores"}


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path / "site", "duckdb", tmp_path / "omop.duckdb")


def files_with_them(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.parent.name != "source")
    found = (file for file in files if any(text.encode() in file.read_bytes() for text in (GONE, SECRET)))
    return [str(file.relative_to(folder)) for file in found]


def test_a_model_is_not_given_them_and_its_other_scenarios_lose_them(site, tmp_path):
    scenarios = {"low": {"cutoff": 1}, "high": {"cutoff": 2}}
    pipeline = {"steps": [STEP], "parameters": {"cutoff": 0}, "scenarios": scenarios, "exclude_persons": OPT_OUTS}
    site.write(pipeline, PEOPLE | {LIST: "mrn\n"}).run(scenarios=["high"])
    record = site.write(pipeline, {LIST: f"mrn\n{GONE}\n"}).run(scenarios=["low"])
    rows = site.tables(["scores"])["scores"]
    assert {(row["scenarioname"], row["mrn"], row["seen"]) for row in rows} == {("low", "H2", 1), ("high", "H2", 2)}
    assert record.ledger["people"]["excluded"] == 1
    assert files_with_them(tmp_path) == []


def test_a_model_may_not_read_a_table_whose_persons_are_unknown(site):
    files = PEOPLE | {"source/people.csv": f"who,about\n{GONE},{SECRET}\nH2,well\n", LIST: f"mrn\n{GONE}\n"}
    site.write({"steps": [STEP], "exclude_persons": OPT_OUTS}, files)
    assert "source.people may hold excluded persons" in refusal(site.run)
    site.write({"steps": [STEP], "exclude_persons": OPT_OUTS | {"person_columns": {"source.people": "who"}}}).run()
    assert column(site, "scores", "who") == ["H2"]


def test_a_job_and_its_pipeline_can_take_turns_at_one_target(site, tmp_path):
    steps = [{"name": "copy", "load": {"from": "source.people", "into": "target.people"}}]
    site.write({"steps": steps, "exclude_persons": OPT_OUTS}, PEOPLE | {LIST: f"mrn\n{GONE}\n"})
    deploy_pipeline(job := tmp_path / "job", site.folder, site.options())
    assert run_job(job).status == "done"
    assert site.run(full=True).status == "done" and column(site, "people", "mrn") == ["H2"]
    assert [path.parent.name for path in job.rglob("exclusion.key")] == ["work"]


def test_a_job_reads_each_nights_list_and_keeps_nothing_of_them_from_any_release(site, tmp_path):
    job, steps = tmp_path / "job", [{"name": "copy", "load": {"from": "source.people", "into": "target.people"}}]
    site.write({"steps": steps}, {"source/people.csv": "mrn,about\nH2,well\n", LIST: "mrn\n"})
    deploy_pipeline(job, site.folder, site.options())
    assert run_job(job).status == "done"
    site.write({"steps": steps}, PEOPLE)
    assert run_job(job).status == "done"
    deploy_pipeline(job, site.write({"steps": steps, "exclude_persons": OPT_OUTS}).folder, site.options())
    assert run_job(job).status == "done" and column(site, "people", "mrn") == ["H2", GONE]

    (site.folder / LIST).write_text(f"mrn\n{GONE}\n")
    assert run_job(job).status == "done" and column(site, "people", "mrn") == ["H2"]
    assert files_with_them(tmp_path) == []
    last = json.loads(max((job / "logs").iterdir()).read_text().splitlines()[-1])
    assert any(note.startswith("Checked that nothing of the 1 person") for note in last["notes"])
    with pytest.raises(SutureError, match=r"release 1 has no `exclude_persons`.*deploy that"):
        roll_back_job(job)
    assert run_job(job).status == "done" and column(site, "people", "mrn") == ["H2"]
    deploy_pipeline(job, site.write({"steps": steps}).folder, site.options())
    assert "1 person whom an earlier run excluded would come back" in run_job(job).problems[0]
    assert "so those persons come back" in Path(run_job(job, accept_withdrawals=1).log).read_text()
    assert run_job(job).status == "done"
