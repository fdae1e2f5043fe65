import subprocess

import pytest
from pipeline.helpers import make_pipeline, run, write_files
from rules.harness import DIAGNOSES, PATIENTS, condition, rules

import suture
from suture.api.running import run_job
from suture.cli.demo_data import run_demo
from suture.pipeline.init import init_pipeline
from suture.sharing.deploying import deploy_pipeline
from suture.web.actions.bindings import bind_role

COPY = {"copy": "CREATE TABLE target.p AS SELECT * FROM source.p"}
SOURCE = {"source/p.csv": "mrn\nMARKER\n"}


def staged(folder):
    """What `git add .` takes, but for the .gitignore files."""
    git = ["git", "-C", folder, "-c", "core.excludesFile="]
    subprocess.run([*git, "init", "-q"], check=True)
    listing = subprocess.run([*git, "ls-files", "-oz", "--exclude-standard"], check=True, capture_output=True)
    return {name for name in listing.stdout.decode().split("\0") if name and not name.endswith(".gitignore")}


@pytest.mark.parametrize("target", ["my [1].duckdb", "out/omop.sqlite", "scripts"])
def test_a_hand_made_pipeline_gains_nothing_for_git_and_loses_no_script(tmp_path, target):
    steps = [{"name": "l", "load": {"from": "source.p", "into": "target.p"}}]
    own = {"scripts/ledger/mine.sql": "SELECT 1", "ledger/mine.sql": "SELECT 1", "requirements.txt": "suture"}
    make_pipeline(tmp_path, SOURCE | own, steps=steps)
    write_files(tmp_path, {"suture.local.yaml": {"source": "source", "target": target}})
    run(tmp_path)
    assert (tmp_path / "ledger/l/rejects.tsv").exists()
    assert staged(tmp_path) == {"pipeline.yaml", *SOURCE, *own}


def test_a_users_gitignore_keeps_its_bytes_and_its_exceptions(tmp_path):
    mine = b"# caf\xe9\r\n*.duckdb\r\n!target.duckdb\r\n*.log"
    make_pipeline(tmp_path, SOURCE | {".gitignore": mine, "a.log": "x"}, scripts=COPY)
    run(tmp_path)
    once = (tmp_path / ".gitignore").read_bytes()
    run(tmp_path)
    assert once.startswith(mine)
    assert (tmp_path / ".gitignore").read_bytes() == once
    assert staged(tmp_path) == {"pipeline.yaml", "copy.sql", "target.duckdb", *SOURCE}


def test_the_gitignore_that_init_writes_needs_nothing_more(tmp_path):
    write_files(tmp_path, SOURCE)
    init_pipeline(tmp_path, source=tmp_path / "source")
    written = (tmp_path / ".gitignore").read_text()
    run(tmp_path)
    assert (tmp_path / ".gitignore").read_text() == written


def test_bindings_that_the_workbench_writes_are_ignored_before_any_run(tmp_path):
    bind_role(make_pipeline(tmp_path, SOURCE, scripts=COPY), "target", "other.duckdb")
    assert staged(tmp_path) == {"pipeline.yaml", "copy.sql", *SOURCE}


def test_the_demo(tmp_path):
    run_demo(tmp_path)
    scripts = {"scripts/visits.sql", "scripts/mappings.sql", "rules/people.json"}
    assert staged(tmp_path) == {".suture-demo", "README.md", "pipeline.yaml", "tests/conversion.yaml", *scripts}


def test_a_deployed_job(tmp_path):
    folder, job = make_pipeline(tmp_path / "p", SOURCE, scripts=COPY), tmp_path / "job"
    write_files(job, {"secrets.env": "TOKEN=MARKER\n"})
    (job / "secrets.env").chmod(0o600)
    deploy_pipeline(job, folder, suture.RunOptions(target=job / "omop.duckdb"))
    assert run_job(job).status == "done"
    release = ("pipeline/pipeline.yaml", "pipeline/copy.sql", "sql/01-copy.sql", "requirements.txt")
    assert staged(job) == {"run.sh", "job.json", *(f"releases/1/{name}" for name in release)}


def test_the_output_of_rules_and_pseudonymised_copies(tmp_path):
    own = {"rules.json": rules(condition_occurrence=[condition()]), "out/analysis.R": "1"}
    own |= {"in/patients.csv": PATIENTS, "in/diagnoses.csv": DIAGNOSES}
    write_files(tmp_path, own | {"out/person.tsv": "someone's earlier result"})
    suture.pseudonymise([tmp_path / "in"], ["id"], tmp_path / "hashed", salt="pepper")
    suture.run_map(tmp_path / "rules.json", tmp_path / "hashed", tmp_path / "out")
    assert (tmp_path / "out/replaced/person.tsv").exists()
    assert {name for name in staged(tmp_path) if not name.startswith("out/logs/")} == set(own)
