"""With a cluster, the commands around a run work on Spark too, and answer as DuckDB does."""

import json
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from backends.local_spark import ON_SPARK
from backends.sites import Site
from backends.traffic import ROWS, TABLE_BYTES, notes_in_sqlite, traffic
from carrot import test_etl
from pipeline.helpers import write_files
from quality.planting import SOUND, STORABLE, csv_files, planted
from rules.harness import CONDITIONS
from web.grids import first_page

import suture
from suture.backends.registry import open_store
from suture.pipeline.bindings import scratch_in
from suture.pipeline.init import init_pipeline
from suture.quality.reconcile.running import ReconcileOptions
from suture.web.actions import completions, tables
from suture.web.actions import site as workbench

pytestmark = ON_SPARK
SCRIPT = "CREATE TABLE target.note AS SELECT id AS note_id, id % 2 AS person_id, note AS note_text FROM source.notes"
MAPPING = {"source": {"patients": {"table": "notes", "id": "note"}}}
MIXED = {
    "in/stays.csv": "Ward list\n\nid;began;Größe;flag;code\n"
    + "".join(f"{n};{13 + n % 9}/02/2024;{n % 3},5;{'yn'[n % 2]};0{n % 2}\n" for n in range(40))
    + "torn\n",
    "in/none.csv": "id\n",
}


@pytest.fixture(scope="module")
def sites(spark, tmp_path_factory):
    """Spark Connect stands for a cluster. Databases are the bindings that take most reading to open."""
    folder = tmp_path_factory.mktemp("sites")
    source, made = notes_in_sqlite(folder / "ward.sqlite"), {}
    for engine in ("duckdb", "spark"):
        local = {"source": str(source), "target": str(folder / f"{engine}.sqlite"), "spark": spark.connect_url}
        site = Site(folder / engine, engine, local["target"], source=source)
        site.script(SCRIPT, {"suture.local.yaml": local}, reconcile=MAPPING).run()
        made[engine] = site.folder
    return made


def checked(folder):
    options = suture.CheckOptions(cdm="5.4", only=["field_isrequired_note_note_text", "note.note_id"])
    return suture.check_target(folder, options).results


def counted(folder):
    return suture.reconcile(folder, ReconcileOptions(only=["statistics"])).statistics


def gathered(folder):
    return suture.add_column(suture.MappingProject(folder), "notes.id")


def looked_at(folder):
    return first_page(
        tables.target_rows(workbench.Site(folder), "note"), sort={"note_id": "desc"}
    ).rows, completions.source_columns(folder)


@pytest.mark.parametrize(
    "command",
    [
        checked,
        counted,
        gathered,
        looked_at,
        pytest.param(lambda folder: tables.table_profile(workbench.Site(folder), "source", "notes"), id="profiled"),
        pytest.param(lambda folder: suture.step_results("one", folder), id="results"),
        pytest.param(lambda folder: suture.validate_pipeline(folder).problems or "sound", id="validated"),
    ],
)
def test_no_table_passes_through_the_driver(sites, command, monkeypatch):
    monkeypatch.setattr("suture.backends.spark.session.SMALL_BYTES", 2**16)
    write_files(sites["spark"], {f".suture/scratch-{n}/left by a killed command": "" for n in (0, 3)})
    answers, moved = {}, {}
    for engine, folder in sites.items():
        with traffic() as moved[engine]:
            answers[engine] = command(folder)
    assert answers["spark"] and answers["spark"] == answers["duckdb"]
    assert moved["spark"][0] < TABLE_BYTES / 2 < TABLE_BYTES < moved["duckdb"][0]
    assert not list(sites["spark"].glob(".suture/scratch-*/"))


def test_a_catalog_is_checked_counted_and_previewed_in_place(spark, tmp_path, monkeypatch):
    raw, omop = spark.new_database(), spark.new_database()
    spark.sql(f"CREATE TABLE {raw}.notes USING parquet AS SELECT id, md5(string(id)) AS note FROM range({ROWS})")
    local = {"source": f"catalog://{raw}", "target": f"catalog://{omop}", "spark": spark.master}
    site = Site(tmp_path, "spark", local["target"], source=local["source"])
    site.script(SCRIPT, {"suture.local.yaml": local}, reconcile=MAPPING).run()
    preview = first_page(tables.source_rows(workbench.Site(tmp_path), "notes"))
    assert ([row[1] for row in preview.rows[:2]], preview.total) == (["0", "1"], ROWS)
    monkeypatch.setattr("suture.backends.spark.queries.CatalogTable.typed_batches", None)
    assert {result.denominator for result in checked(tmp_path) if result.type == "isRequired"} == {ROWS}
    statistics = counted(tmp_path)
    assert (statistics.source_rows, statistics.target_rows) == ({"notes": ROWS}, {"note": ROWS})
    monkeypatch.setenv("SUTURE_SPARK", spark.master)
    assert suture.scan_source(local["source"]).tables[0].rows == ROWS
    spark.sql(f"CREATE VIEW {raw}.ages AS SELECT INTERVAL 1 YEAR AS age")
    with pytest.raises(suture.core.errors.InputError, match="ages, column age: Suture has no type like interval year"):
        suture.scan_source(local["source"])


TWO_IMPORTS = """
import sys, time
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
import suture.pipeline.viewing
with ThreadPoolExecutor(5) as pool:
    first = pool.submit(import_module, "pyspark")
    while "pyspark" not in sys.modules:
        time.sleep(0.001)
    list(pool.map(import_module, [f"suture.backends.spark.{n}" for n in ("queries", "store", "engine", "session")]))
    first.result()
"""


def test_the_workbenchs_threads_can_all_load_spark_at_once():
    pytest.importorskip("pyspark")
    subprocess.run([sys.executable, "-c", TWO_IMPORTS], check=True, timeout=120)


def test_a_catalogs_connection_is_closed(spark):
    store = open_store("source", f"catalog://{spark.new_database()}", spark.connect_url)
    client = store._session.spark.client
    del store
    assert client.is_closed


def test_commands_at_once_have_folders_of_their_own(tmp_path):
    with scratch_in(tmp_path) as first:
        (first / "rows").touch()
        with scratch_in(tmp_path) as second:
            assert second != first and not list(second.iterdir())
        assert (first / "rows").exists() and not second.exists()


def test_a_local_master_leaves_files_to_duckdb(spark_site, monkeypatch):
    local = {"source": "source", "target": spark_site.options().target, "spark": spark_site.options().spark}
    spark_site.script(SCRIPT, {"suture.local.yaml": local, "source/notes.csv": "id,note\n1,a\n"}).run()
    monkeypatch.setattr("suture.backends.spark.engine.SparkConnection", None)
    assert checked(spark_site.folder) and counted(spark_site.folder).target_rows == {"note": 1}


def test_files_are_not_sent_to_spark_because_another_role_is_a_catalog(tmp_path, monkeypatch):
    source = write_files(tmp_path, {"in/note.csv": "note_id,note_text\n1,a\n"}) / "in"
    monkeypatch.setenv("SUTURE_SPARK", "no such master")
    monkeypatch.setenv("SUTURE_TARGET", "catalog://omop")
    monkeypatch.setenv("SUTURE_VOCAB", "postgresql://db:port/malformed")
    assert suture.scan_source(source).tables[0].rows == 1
    assert init_pipeline(tmp_path / "ward", source=source) == []
    monkeypatch.setenv("SUTURE_SOURCE", "catalog://raw")
    options = suture.CheckOptions(target=source, cdm="5.4", only=["field_isrequired_note_note_text"])
    assert [result.denominator for result in suture.check_target(None, options).results] == [1]


def test_text_files_have_the_same_faults_on_spark(spark, tmp_path):
    only = [name for name in STORABLE if "_measurement_" in name]
    write_files(tmp_path, csv_files(planted(*only), SOUND))
    wanted, found = (suture.CheckOptions(target=tmp_path, only=only, spark=own) for own in (None, spark.master))
    report = suture.check_target(None, found)
    assert report.results == suture.check_target(None, wanted).results and len(report.failures) == len(only)
    assert suture.offending_rows(only[0], None, found) == suture.offending_rows(only[0], None, wanted)


def test_a_source_is_profiled_and_drafted_alike(spark, tmp_path, as_if_large):
    source = write_files(tmp_path, MIXED) / "in"
    wanted, found = (suture.scan_source(source, suture.ScanOptions(spark=own)) for own in (None, spark.master))
    assert found == wanted and [column.type for column in found.tables[1].columns][1:3] == ["date", "decimal"]
    notes = init_pipeline(tmp_path / "here" / "ward", source=source)
    assert init_pipeline(folder := tmp_path / "ward", source=source, spark=spark.master) == notes
    drafted = (tmp_path / "here/ward/pipeline.yaml").read_text("utf-8")
    assert (folder / "pipeline.yaml").read_text("utf-8") == drafted.replace("ward\n", "ward\nengine: spark\n", 1)
    assert suture.validate_pipeline(folder).problems == [] and "/omop\n" in (folder / ".gitignore").read_text()


def test_a_dry_run_opens_a_database_on_the_executors(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, test_etl.BATCHES | {"rules.json": CONDITIONS}))
    with sqlite3.connect("ward.sqlite") as connection:
        connection.execute("CREATE TABLE diagnoses (id, seen, code)")
    connection.close()
    monkeypatch.setattr("suture.backends.sqlite.SQLiteTable.__init__", None)
    options, before = suture.MapOptions(dry_run=True, spark=spark.connect_url), set(tmp_path.iterdir())
    assert len(suture.run_map("rules.json", ["in/b1/patients.csv", "ward.sqlite"], "out", options).inputs) == 2
    assert set(tmp_path.iterdir()) == before


def test_executors_take_carrots_folder_over(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, test_etl.BATCHES | {"rules.json": CONDITIONS}))
    carrots = {"person.tsv": "person_id\n1\n", "person_ids.tsv": "SOURCE_SUBJECT\tTARGET_SUBJECT\nP1\t1\n"}
    write_files("out", carrots)
    test_etl.configure(spark=spark.master)
    monkeypatch.setattr("suture.carrot.takeover._Rewriting._write", None)
    assert "already_loaded: ['b1', 'b2']" in test_etl.invoke("etl", "--config", "etl.yml", status=1)
    assert {file.name: file.read_text() for file in Path("out/replaced/carrot-1").iterdir()} == carrots
    assert json.loads(Path("out/ledger.json").read_text())["targets"] == {"person": 1}


def test_a_catalog_is_a_batch_that_is_known_by_its_rows(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"rules.json": CONDITIONS}))
    ward = spark.new_database()
    spark.sql(f"CREATE VIEW {ward}.patients AS SELECT 'P1' AS id, 'F' AS sex, '1980-04-17' AS born")
    test_etl.configure(input=None, db=f"catalog://{ward}", spark=spark.master)
    assert test_etl.statuses() + test_etl.statuses() == ["loaded", "already loaded"]
    assert json.loads(Path("out/ledger.json").read_text())["targets"]["person"] == 1
