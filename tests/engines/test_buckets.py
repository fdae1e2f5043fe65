"""S3 and Carrot's minio: form, against a real server."""

import json

import pytest
from rules.harness import CONDITIONS, DIAGNOSES, PATIENTS, Converter, invoke, visible_files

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
    monkeypatch.setattr("suture.stores.bucket.LARGEST_COPY", largest_copy)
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
    invoke("run", "map", "--rules", local.rules, "--write-mode", "a", "--output-folder", bucket.s3("out"), local.inputs)
    objects = bucket.objects("out")
    assert objects["person_ids.tsv"].endswith(b"P3\t3\n")
    assert json.loads(objects["ledger.json"])["targets"] == {"person": 3, "condition_occurrence": 4}


def test_a_bucket_is_a_pipelines_source_and_never_its_target(bucket, duckdb_site):
    bucket.put("in/Patients.csv", PATIENTS)
    site = duckdb_site.script("CREATE TABLE target.ids AS SELECT id FROM source.patients")
    site.run(source=bucket.s3("in"))
    assert site.tables() == {"ids": [{"id": "P1"}, {"id": "P2"}]}
    assert "cannot be a target" in site.validate(target=bucket.s3("out")).problems[0].what


def test_a_wrong_secret_is_refused_and_not_shown(bucket, local):
    said = stream(local, bucket.minio("in", "planted-wrongly"), local.output, status=1)
    assert "cannot be reached" in said and "planted" not in said
