"""S3 and Carrot's minio: form, against a real server."""

import json
import pickle
import signal
import tarfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from backends.sites import Site, check_that_resume_goes_by_content
from pyarrow import parquet
from rules.harness import CONDITIONS, DIAGNOSES, PATIENTS, Converter, invoke, visible_files

from suture import SutureError, scan_source
from suture.api.running import run_job
from suture.backends import s3 as buckets
from suture.backends.registry import open_store, open_target
from suture.pipeline.control import stop_pipeline
from suture.pipeline.record import Runs
from suture.sharing.deploying import deploy_pipeline

BESIDE_THE_TABLES = {"suture.json", "suture_origins_ward.parq", "suture_fates_ward.parq"}

pytestmark = pytest.mark.xdist_group("s3")


class Bucket:
    def __init__(self, server):
        self.server, (self.client, self.name) = server, server.new_bucket()

    def s3(self, folder):
        return f"s3://{self.name}/{folder}?endpoint={self.server.endpoint}&region={self.server.REGION}"

    def minio(self, folder, secret=None):
        return f"minio:{self.server.KEY}:{secret or self.server.SECRET}@{self.server.endpoint}/{self.name}/{folder}"

    def put(self, name, text):
        with self.client.open_output_stream(f"{self.name}/{name}") as stream:
            stream.write(text.encode())

    def objects(self, folder):
        from pyarrow.fs import FileSelector

        found = self.client.get_file_info(FileSelector(f"{self.name}/{folder}", recursive=True))
        paths = (info.path for info in found if info.is_file)
        return {path.split("/", 2)[2]: self.client.open_input_file(path).read() for path in paths}


@pytest.fixture
def bucket(s3_server, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_server.KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3_server.SECRET)
    monkeypatch.setenv("AWS_REGION", s3_server.REGION)
    return Bucket(s3_server)


@pytest.fixture
def local(tmp_path):
    converter = Converter(tmp_path)
    converter(CONDITIONS, diagnoses=DIAGNOSES)
    return converter


def stream(local, inputs, output, status=0):
    flags = ("--rules-file", local.rules, "--person", "patients", "--inputs", inputs, "--output", output)
    return invoke("run", "mapstream", *flags, status=status).output


def test_minio_objects_without_extensions_give_the_folders_result(bucket, local):
    bucket.put("in/patients", PATIENTS.replace(",", "\t"))
    bucket.put("in/diagnoses", DIAGNOSES.replace(",", "\t"))
    said = stream(local, bucket.minio("in"), bucket.minio("out"))
    objects, files = bucket.objects("out"), visible_files(local.output)
    assert all(objects[name] == files[f"{name}.tsv"] for name in ("person", "condition_occurrence", "person_ids"))
    assert "planted" not in said + str(objects)


@pytest.mark.parametrize("largest_copy", [10**9, 0])
def test_a_rerun_replaces_its_own_objects_and_keeps_the_others(bucket, local, monkeypatch, largest_copy):
    monkeypatch.setattr("suture.backends.s3.LARGEST_COPY", largest_copy)
    bucket.put("out/person.tsv", "mine")
    bucket.put("out/notes.txt", "notes")
    assert "was not Suture's" in stream(local, local.inputs, bucket.s3("out"))
    invoke("run", "map", "--rules", local.rules, "--table", "person", "--output-folder", bucket.s3("out"), local.inputs)
    objects = bucket.objects("out")
    assert objects["person.tsv"] == visible_files(local.output)["person.tsv"] and objects["notes.txt"] == b"notes"
    assert [text for name, text in objects.items() if name.startswith("replaced/")] == [b"mine"]
    assert "condition_occurrence.tsv" not in objects and not any(name.startswith(".") for name in objects)


def test_appending_goes_on_from_the_buckets_ids(bucket, local):
    stream(local, local.inputs, bucket.s3("out"))
    local.file("inputs/patients.csv", "id,sex,born\nP3,F,1990-01-01\n")
    local.file("inputs/diagnoses.csv", DIAGNOSES.replace("2021", "2022"))
    invoke("run", "map", "--rules", local.rules, "--write-mode", "a", "--output-folder", bucket.s3("out"), local.inputs)
    objects = bucket.objects("out")
    assert objects["person_ids.tsv"].endswith(b"P3\t3\n")
    assert json.loads(objects["ledger.json"])["targets"] == {"person": 3, "condition_occurrence": 4}


@pytest.mark.parametrize(("dying", "persons"), [("put", 3), ("copy", 4)])
def test_a_rules_result_that_is_cut_short_is_dropped_or_finished_by_the_next_run(bucket, local, dying, persons):
    def append(person, status=0):
        local.file("inputs/patients.csv", f"id,sex,born\n{person},F,1990-01-01\n")
        flags = ("--rules", local.rules, "--write-mode", "a", "--table", "person", "--output-folder", bucket.s3("out"))
        invoke("run", "map", *flags, local.inputs, status=status)

    def dies(self, source, name, usual=getattr(buckets.Bucket, dying)):  # noqa: B008
        if name.endswith("person_ids.tsv"):
            raise SutureError("the server went away")
        usual(self, source, name)

    stream(local, local.inputs, bucket.s3("out"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(buckets.Bucket, dying, dies)
        append("P3", status=1)
    assert json.loads(bucket.objects("out")["ledger.json"])["targets"]["person"] == 2
    append("P4")
    objects = bucket.objects("out")
    assert objects["person_ids.tsv"].endswith(b"P4\t%d\n" % persons)
    assert objects["person.tsv"].count(b"\n") == persons + 1 and not any(name.startswith(".") for name in objects)


def test_a_bucket_is_a_pipelines_source(bucket, duckdb_site):
    bucket.put("in/Patients.csv", PATIENTS)
    site = duckdb_site.script("CREATE TABLE target.ids AS SELECT id FROM source.patients")
    site.run(source=bucket.s3("in"))
    assert site.tables() == {"ids": [{"id": "P1"}, {"id": "P2"}]}


def test_a_bucket_gives_spss_files_names_the_rest_and_refuses_twins(bucket, tmp_path):
    pyreadstat.write_sav(pd.DataFrame({"kg": [61.5]}), tmp_path / "visits.sav")
    with bucket.client.open_output_stream(f"{bucket.name}/in/visits.sav") as stream:
        stream.write((tmp_path / "visits.sav").read_bytes())
    bucket.put("in/labs.xls", "")
    bucket.put("in/may/visits.csv", "kg\n70\n")
    profile = scan_source(bucket.s3("in"))
    assert [(table.name, table.rows) for table in profile.tables] == [("visits", 1), ("may_visits", 1)]
    assert len(profile.notes) == 1 and "labs.xls" in profile.notes[0]
    bucket.put("in/visits", "kg\n70\n")
    with pytest.raises(SutureError, match=r"may be any of visits, visits\.sav"):
        scan_source(bucket.s3("in"))


def test_json_in_a_bucket_gives_the_tables_that_it_gives_in_a_folder(bucket, duckdb_site, monkeypatch):
    monkeypatch.setattr("suture.backends.s3_json._HEAD_BYTES", 120)
    patient = {"resourceType": "Patient", "id": "a", "gender": "male"}
    entries = [{"resource": each} for each in (patient, {"resourceType": "Encounter", "id": "v"})]
    bucket.put("in/Ann_Lee.json", json.dumps({"resourceType": "Bundle", "type": "collection", "entry": entries}))
    bucket.put("in/Patient.000.ndjson", json.dumps(patient | {"id": "b"}))
    bucket.put("in/labs.000.ndjson", '{"n": 1}\n' * 30)
    bucket.put("in/labs.001.ndjson", '{"n": 2}\n')
    bucket.put("in/manifest.json", '{"files": 4}')
    profile = scan_source(bucket.s3("in"))
    assert {table.name: table.rows for table in profile.tables} == {"labs": 31, "patient": 2, "encounter": 1}
    assert len(profile.notes) == 1 and profile.notes[0].endswith(": manifest.json (a JSON document).")
    site = duckdb_site.script("CREATE TABLE target.ids AS SELECT id FROM source.patient ORDER BY id")
    site.run(source=bucket.s3("in"))
    bucket.put("in/Patient.001.ndjson", json.dumps(patient | {"id": "c"}))
    record = site.run(source=bucket.s3("in"), full=False)
    assert site.tables() == {"ids": [{"id": "a"}, {"id": "b"}, {"id": "c"}]}
    assert "Ann_Lee" not in json.dumps(record.ledger)


def test_a_folder_of_parts_in_a_bucket_is_one_table(bucket, duckdb_site):
    for name, ids in {
        "year=2/part-10.parquet": [3],
        "year=2/part-9.parquet": [2],
        "year=1/part-0.parquet": [1],
    }.items():
        parquet.write_table(pa.table({"id": ids}), f"{bucket.name}/in/Visits/{name}", filesystem=bucket.client)
    bucket.put("in/Visits/_SUCCESS", "")
    site = duckdb_site.script("CREATE TABLE target.t AS SELECT row_number() OVER () AS n, * FROM source.visits")
    site.run(source=bucket.s3("in"))
    assert [tuple(row.values()) for row in site.tables()["t"]] == [(1, 1, "1"), (2, 2, "2"), (3, 3, "2")]
    bucket.put("in/Visits/_delta_log/0.json", "{}")
    assert "its log says" in site.validate(source=bucket.s3("in")).problems[0].what


def test_a_bucket_is_a_pipelines_target(bucket, tmp_path):
    load = {"from": "source.patients", "into": "target.ward ß", "style": "upsert", "key": ["id"]}
    steps = [{"name": "load", "load": load}, {"name": "one", "sql": "one.sql"}]
    site = Site(tmp_path, "duckdb", bucket.minio("out"))
    bucket.put("out/notes.md", "mine")
    site.write({"steps": steps}, {"source/patients.csv": "id\nP1\n", "one.sql": "CREATE TABLE target.a AS SELECT 1"})
    site.run()
    site.write({"steps": steps}, {"source/patients.csv": "id\nP2\n", "one.sql": "CREATE TABLE target.b AS SELECT 2"})
    site.run()
    objects = bucket.objects("out")
    assert objects.keys() == {"notes.md", *BESIDE_THE_TABLES, "b.parquet", "ward ß.parquet"}
    assert parquet.read_table(pa.py_buffer(objects["ward ß.parquet"]))["id"].to_pylist() == ["P1", "P2"]
    assert not any(b"planted" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    with open_target(bucket.s3("out")).lock(), pytest.raises(SutureError, match="another run is writing"):
        site.run()
    assert "also the source" in site.validate(source=bucket.s3("out/")).problems[0].what


@pytest.mark.parametrize(("dying", "meanwhile"), [("put", [1, 1]), ("copy", [2, 1])])
def test_a_publication_that_is_cut_short_is_finished_by_resume(bucket, tmp_path, dying, meanwhile):
    script = "CREATE TABLE target.a AS SELECT $n AS n; CREATE TABLE target.b AS SELECT $n AS n"
    site = Site(tmp_path, "duckdb", bucket.s3("out")).script(script, parameters={"n": 1})
    site.run()

    def dies(self, source, name, usual=getattr(buckets.Bucket, dying)):  # noqa: B008
        if name.endswith("b.parquet"):
            raise SutureError("the server went away")
        usual(self, source, name)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SutureError, match="went away") as failure:
        patch.setattr(buckets.Bucket, dying, dies)
        site.run(parameters={"n": 2})
    said = failure.value.epilogue
    assert "a mix of new and old tables" in said and "suture pipeline resume" in said and "as it was" not in said
    assert [rows[0]["n"] for rows in site.tables().values()] == meanwhile
    assert site.resume().status == "done"
    assert site.tables() == {"a": [{"n": 2}], "b": [{"n": 2}]}
    assert bucket.objects("out").keys() == {*BESIDE_THE_TABLES, "a.parquet", "b.parquet"}


def test_resume_and_skipping_go_by_an_objects_etag(bucket, tmp_path, monkeypatch):
    def deliver(name, text):
        bucket.put(f"in/{name}", text)

    monkeypatch.setattr(buckets, "_fingerprint", lambda objects: " ".join(objects))
    site = Site(tmp_path, "duckdb", tmp_path / "out.duckdb", source=bucket.s3("in"))
    check_that_resume_goes_by_content(site, deliver)
    site.run(full=False)
    deliver("a.csv", "n\n8\n")
    assert [step.status for step in site.run(full=False).steps] == ["done", "skipped", "skipped"]
    assert site.tables()["a"] == [{"n": "8"}]


def test_a_bucket_is_said_to_be_unchanged_only_if_publishing_never_began(bucket, tmp_path, monkeypatch):
    site = Site(tmp_path, "duckdb", bucket.s3("out")).script("CREATE TABLE target.a AS SELECT missing")
    with pytest.raises(SutureError) as failure:
        site.run()
    assert "the target is as it was. Fix it, then run: suture pipeline resume" in failure.value.epilogue
    assert "was not changed" in stop_pipeline(site.folder).headline

    def dies(*_):
        raise SutureError("the server went away")

    monkeypatch.setattr(buckets.Bucket, "copy", dies)
    with pytest.raises(SutureError, match="went away"):
        site.script("CREATE TABLE target.a AS SELECT 1 AS n").run()
    assert "a mix of new and old tables" in stop_pipeline(site.folder).headline


COPY = "CREATE TABLE target.a AS SELECT * FROM source.s", {"source/s.csv": "n\n1\n"}


@pytest.mark.parametrize("dying", ["put", "copy"])
def test_a_resume_that_fails_early_does_not_call_the_bucket_unchanged(bucket, tmp_path, dying):
    def dies(*_):
        raise SutureError("the server went away")

    site = Site(tmp_path, "duckdb", bucket.s3("out")).script(*COPY)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SutureError, match="went away"):
        patch.setattr(buckets.Bucket, dying, dies)
        site.run()
    for _ in range(2):
        with pytest.raises(SutureError) as failure:
            site.resume(source=tmp_path / "missing")
        assert ("now has the whole result" if dying == "copy" else "cut short, so") in failure.value.epilogue
    assert site.tables() == ({"a": [{"n": "1"}]} if dying == "copy" else {})
    assert "may have" not in str(site.resume().notes)


def test_a_job_says_what_became_of_a_bucket_whose_publishing_was_cut_short(bucket, tmp_path):
    def terminated(*_):
        for _ in range(2):
            signal.raise_signal(signal.SIGTERM)

    site = Site(tmp_path / "site", "duckdb", bucket.s3("out")).script(*COPY)
    deploy_pipeline(job := tmp_path / "job", site.folder, site.options())
    for place, said in (
        ("backends.s3.Bucket.copy", "a mix of new and old"),
        ("pipeline.bound.BoundPipeline._read_sources", "now has the whole result"),
        ("pipeline.bound.BoundPipeline._read_sources", "as it was"),
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(f"suture.{place}", terminated)
            outcome = run_job(job)
        assert outcome.status == "interrupted" and said in outcome.problems[-1]
        assert ("as it was" in str(outcome.problems)) == (said == "as it was")
    assert site.tables() == {"a": [{"n": "1"}]}


def test_a_run_that_died_while_publishing_is_not_said_to_have_changed_nothing(duckdb_site):
    record = duckdb_site.script(*COPY).run()
    record.status, record.doing, record.process = "running", "Publishing", {}
    Runs(duckdb_site.folder).save(record)
    assert "may have some or all of its new tables" in stop_pipeline(duckdb_site.folder).headline


def test_a_pipeline_leaves_a_buckets_other_tables_alone(bucket, tmp_path):
    parquet.write_table(pa.table({"n": [7]}), f"{bucket.name}/out/a.parquet", filesystem=bucket.client)
    site = Site(tmp_path, "duckdb", bucket.s3("out")).script("CREATE TABLE target.a AS SELECT 1 AS n")
    with pytest.raises(SutureError):
        site.run()
    assert site.tables() == {"a": [{"n": 7}]}
    bucket.put("out/b", "n\n7\n")
    with pytest.raises(SutureError, match=r"b\.parquet beside b,"):
        site.script("CREATE TABLE target.b AS SELECT 1 AS n").run(take_over=["b"])


def test_a_wrong_secret_is_refused_and_not_shown(bucket, local):
    said = stream(local, bucket.minio("in", "planted-wrongly"), local.output, status=1)
    assert "cannot be reached" in said and "planted" not in said


def test_what_an_earlier_release_was_publishing_is_finished(bucket, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "released/039acd8.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    for file in filter(Path.is_file, Path("bucket").rglob("*")):
        with bucket.client.open_output_stream(f"{bucket.name}/{file.relative_to('bucket')}") as stream:
            stream.write(file.read_bytes())

    invoke("pipeline", "run", "--pipeline", "clinic", "--target", bucket.s3("lake"))
    lake = bucket.objects("lake")
    assert sorted(parquet.read_table(pa.py_buffer(lake["history.parquet"]))["result"].to_pylist()) == [5.4, 6.1, 97.5]

    Path("patients.csv").write_text("mrn,sex,born\n0074,F,1999-09-09\n")
    flags = ("--rules", "rules.json", "--write-mode", "a", "--output-folder", bucket.s3("omop"))
    invoke("run", "map", *flags, "patients.csv")
    omop = bucket.objects("omop")
    assert omop["person_ids.tsv"].endswith(b"0072\t1\n0071\t2\n0073\t3\n0074\t4\n")
    assert not any(name.startswith(".") for name in [*lake, *omop])


def test_a_buckets_subfolders_are_part_of_the_source(bucket, duckdb_site):
    for name in ("hosp/patients.csv", "hosp/items.csv", "icu/beds/items.csv", "out/patients.csv", "LICENSE"):
        bucket.put(f"in/{name}", f"id,path\n1,{name}\n")
    bucket.put("in/out/suture.json", "{}")
    store = pickle.loads(pickle.dumps(open_store("source", bucket.s3("in"))))
    assert sorted(store.tables()) == ["hosp_items", "icu_beds_items", "patients"]
    below = pickle.loads(pickle.dumps(open_target(bucket.s3("in")).subfolders()["hosp"]))
    assert sorted(below.tables()) == ["items", "patients"]
    site = duckdb_site.script("CREATE TABLE target.t AS FROM source.patients UNION ALL FROM source.icu_beds_items")
    site.run(source=bucket.s3("in"))
    assert sorted(row["path"] for row in site.tables()["t"]) == ["hosp/patients.csv", "icu/beds/items.csv"]
