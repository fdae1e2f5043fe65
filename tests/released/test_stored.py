"""What a site stored with an earlier release still opens whole.

Each archive is a site's folder as that release left it: a pipeline that ran three times, with its target, mappings, run
records and export, and the output of one `etl` batch. An archive is never made again.
"""

import json
import tarfile
from pathlib import Path

import duckdb
import pytest
from rules.harness import invoke, read

import suture


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name)
def site(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def tables(site):
    with duckdb.connect(site / "clinic/omop.duckdb", read_only=True) as connection:
        names = ("person", "person_ids", "measurement", "history", "latest")
        return {name: connection.sql(f"FROM {name} ORDER BY ALL").fetchall() for name in names}


def test_the_pipeline_gives_the_same_target_and_knows_its_deliveries(site):
    before = tables(site)
    record = suture.run_pipeline("clinic")
    assert tables(site) == before and all(before.values())
    assert record.step("history").figures["skipped"] == record.step("latest").figures["unchanged"] == 2


def test_its_run_records_are_read(site):
    status = json.loads(invoke("pipeline", "status", "--pipeline", "clinic", "--json").output)["runs"][0]
    stored = json.loads(max((site / "clinic/.suture/runs").glob("*.json")).read_text())
    assert {key: status[key] for key in stored} == stored
    assert "measurement" in invoke("pipeline", "diff", "--pipeline", "clinic").output


def test_its_mappings_are_read_and_its_script_is_not_taken_for_edited(site):
    codes = json.loads(invoke("concepts", "list", "--pipeline", "clinic", "--json").output)["codes"]
    found = {code["code"]: [(m["concept_id"], m["status"], m["author"]) for m in code["mappings"]] for code in codes}
    assert found == {"GLU": [], "HBA": [(3004410, "approved", "ward")]}
    invoke("concepts", "review", "GLU", "--approve", "--pipeline", "clinic")
    invoke("concepts", "generate", "--pipeline", "clinic")
    suture.run_pipeline("clinic")
    assert sorted(row[2] for row in tables(site)["measurement"]) == [3004410, 3004501]


def test_its_export_is_imported(site):
    imported = suture.import_pipeline("clinic.zip", "elsewhere")
    assert {"pipeline.yaml", "rules.json", "scripts/concept_mappings.sql"} < set(imported.files)
    assert all(
        (site / "elsewhere" / name).read_bytes() == (site / "clinic" / name).read_bytes() for name in imported.files
    )


def test_its_batches_are_not_loaded_again_and_its_persons_keep_their_ids(site):
    before = read(site / "omop/person_ids.tsv")
    (site / "deliveries/2").mkdir()
    (site / "deliveries/2/patients.csv").write_text("mrn,sex,born\n0070,F,2001-01-01\n0071,F,1992-06-30\n")
    assert [outcome.status for outcome in suture.run_etl("etl.yml")] == ["already loaded", "loaded"]
    assert read(site / "omop/person_ids.tsv") == [*before, {"SOURCE_SUBJECT": "0070", "TARGET_SUBJECT": "3"}]
