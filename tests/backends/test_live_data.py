"""Sources and targets on servers, which others write to while a run reads them or between runs."""

import pyarrow as pa
import pytest
from backends.local_spark import ON_SPARK
from backends.sites import Site
from backends.test_buckets import bucket  # noqa: F401 - a fixture
from pipeline.test_others_work import PERSON, after_the_first_step
from pyarrow import parquet

from suture import SutureError

LOAD = {"name": "b", "load": {"from": "source.s", "into": "target.b"}}
TWO_STEPS = (
    {"steps": [{"name": "a", "sql": "a.sql"}, LOAD]},
    {"a.sql": "CREATE TABLE target.a AS SELECT x FROM source.s"},
)
WARD = "CREATE SCHEMA ward; CREATE TABLE ward.t (x INT); INSERT INTO ward.t VALUES (1);"


def before_the_sources_are_read(change):
    waiting = [change]
    return lambda record: waiting and record.doing == "Reading the sources" and waiting.pop()()


def test_postgres_is_read_from_one_snapshot(duckdb_site, database):
    database.run(f"{WARD} CREATE VIEW ward.s AS SELECT x FROM ward.t")
    site, source = duckdb_site.write(*TWO_STEPS), database.url("ward")
    site.run(before_the_sources_are_read(lambda: database.run("INSERT INTO ward.t VALUES (2)")), source=source)
    assert site.tables() == {"a": [{"x": 1}], "b": [{"x": 1}]}
    with pytest.raises(SutureError, match="it changed while it was read"):
        site.run(before_the_sources_are_read(lambda: database.run("TRUNCATE ward.t")), source=source)
    assert site.tables()["b"] == [{"x": 1}]


def test_a_table_that_the_postgres_engine_reads_in_place_must_not_change(postgres_site, database):
    database.run(f"{WARD} ALTER TABLE ward.t RENAME TO s")
    site, source = postgres_site.write(*TWO_STEPS), database.url("ward")
    with pytest.raises(SutureError, match="it changed while it was read"):
        site.run(after_the_first_step(lambda: database.run("UPDATE ward.s SET x = 2")), source=source)
    assert site.tables() == {}
    database.run("ALTER TABLE ward.s RENAME TO t; CREATE VIEW ward.s AS SELECT x, now() AS seen FROM ward.t")
    site.run(source=source)
    assert site.tables()["a"] == [{"x": 2}]


@pytest.mark.xdist_group("mariadb")
def test_mariadb_is_read_from_one_snapshot(duckdb_site, mariadb):
    mariadb.run("CREATE TABLE s (x INT PRIMARY KEY)", "INSERT INTO s VALUES (1)")
    site = duckdb_site.write(*TWO_STEPS)
    site.run(before_the_sources_are_read(lambda: mariadb.run("INSERT INTO s VALUES (2)")), source=mariadb.url())
    mariadb.run("DROP TABLE s")
    assert site.tables() == {"a": [{"x": 1}], "b": [{"x": 1}]}


@pytest.mark.parametrize(
    ("name", "storage"),
    [pytest.param("spark", "InnoDB", marks=ON_SPARK), pytest.param("duckdb", "MyISAM")],
)
def test_a_table_that_no_snapshot_covers_must_not_change(request, mariadb, name, storage):
    mariadb.run(f"CREATE TABLE s (x INT, y TEXT) ENGINE = {storage}", "INSERT INTO s VALUES (1, NULL), (2, 'b')")
    request.addfinalizer(lambda: mariadb.run("DROP TABLE s"))
    site = request.getfixturevalue(f"{name}_site").write(*TWO_STEPS)
    with pytest.raises(SutureError, match="it changed while it was read"):
        site.run(after_the_first_step(lambda: mariadb.run("UPDATE s SET x = 3 WHERE x = 2")), source=mariadb.url())
    assert site.tables() == {}
    site.run(source=mariadb.url())
    assert site.tables()["a"] == [{"x": 1}, {"x": 3}]


@pytest.mark.xdist_group("s3")
def test_an_object_that_changes_in_mid_run_fails_it(duckdb_site, bucket):  # noqa: F811
    bucket.put("in/s.csv", "x\n1\n")
    with pytest.raises(SutureError, match="it changed while it was read"):
        watch = after_the_first_step(lambda: bucket.put("in/s.csv", "x\n1\n2\n"))
        duckdb_site.write(*TWO_STEPS).run(watch, source=bucket.s3("in"))
    assert duckdb_site.tables() == {}


@pytest.mark.xdist_group("s3")
def test_a_bucket_keeps_a_table_that_no_step_writes(tmp_path, bucket):  # noqa: F811
    (site := Site(tmp_path, "duckdb", bucket.s3("out")).script(PERSON, cdm="5.4")).run()
    parquet.write_table(pa.table({"subject_id": [7]}), f"{bucket.name}/out/cohort.parquet", filesystem=bucket.client)
    site.run()
    assert site.tables(["cohort"])["cohort"] == [{"subject_id": 7}]


@pytest.mark.parametrize("name", ["duckdb", "postgres"])
def test_postgres_keeps_others_rows_and_indexes(tmp_path, database, name):
    (site := Site(tmp_path, name, database.url("cdm")).script(PERSON, cdm="5.4")).run()
    database.run("INSERT INTO cdm.cohort (subject_id) VALUES (7); CREATE INDEX ours ON cdm.person (year_of_birth)")
    site.run()
    assert database.run("SELECT subject_id, to_regclass('cdm.ours') IS NULL FROM cdm.cohort") == [(7, False)]
    database.run("INSERT INTO cdm.person (person_id) VALUES (2)")
    with pytest.raises(SutureError, match="--take-over person"):
        site.run()


@pytest.mark.parametrize("name", ["duckdb", "postgres"])
def test_postgres_tells_a_change_of_rows_from_upkeep(tmp_path, database, name):
    (site := Site(tmp_path, name, database.url("cdm")).script("CREATE TABLE target.t AS SELECT 1 AS x")).run()
    copy = "CREATE TABLE cdm.u AS TABLE cdm.t; DROP TABLE cdm.t; ALTER TABLE cdm.u RENAME TO t"
    for upkeep in ("VACUUM FULL FREEZE cdm.t", "ALTER TABLE cdm.t RENAME TO u; ALTER TABLE cdm.u RENAME TO t"):
        database.run(upkeep)
        site.run()
    for rewrite in ("ALTER TABLE cdm.t ALTER x TYPE NUMERIC(20)", copy):
        database.run(f"UPDATE cdm.t SET x = 2; {rewrite}")
        with pytest.raises(SutureError, match=r"was restored or altered.*--take-over t"):
            site.run()
        assert database.run("TABLE cdm.t") == [(2,)]
        site.run(take_over=["t"])
    for change in ("UPDATE cdm.t SET x = 2", "TRUNCATE cdm.t; INSERT INTO cdm.t VALUES (2)"):
        database.run(change)
        with pytest.raises(SutureError, match="was changed after the last run"):
            site.run()
        assert database.run("TABLE cdm.t") == [(2,)]
        site.run(take_over=["t"])


@pytest.mark.xdist_group("s3")
def test_a_bucket_keeps_a_table_that_others_changed(tmp_path, bucket):  # noqa: F811
    site = Site(tmp_path, "duckdb", bucket.s3("out")).script("CREATE TABLE target.t AS SELECT 1 AS x")
    for _ in range(2):
        site.run()
    parquet.write_table(pa.table({"x": [2]}), f"{bucket.name}/out/t.parquet", filesystem=bucket.client)
    with pytest.raises(SutureError, match="was changed after the last run"):
        site.run()


@pytest.mark.xdist_group("s3")
def test_a_bucket_notices_one_changed_byte_early_in_a_large_object(tmp_path, bucket):  # noqa: F811
    script = "CREATE TABLE target.t AS SELECT hash(range) AS x FROM range(700000)"
    (site := Site(tmp_path, "duckdb", bucket.s3("out")).script(script)).run()
    with bucket.client.open_input_file(path := f"{bucket.name}/out/t.parquet") as file:
        content = bytearray(file.read())
    assert len(content) > 5 * 2**20
    content[1000] ^= 1
    with bucket.client.open_output_stream(path) as file:
        file.write(content)
    with pytest.raises(SutureError, match="was changed after the last run"):
        site.run()


@ON_SPARK
def test_a_catalog_keeps_a_table_that_others_changed(tmp_path, spark):
    site = Site(tmp_path, "spark", f"catalog://{(target := spark.new_database())}", spark=spark.master)
    for _ in range(2):
        site.script("CREATE TABLE target.t AS SELECT 1 AS x").run()
    spark.sql(f"INSERT OVERWRITE {target}.t VALUES (2)")
    with pytest.raises(SutureError, match="was changed after the last run"):
        site.run()


@ON_SPARK
def test_an_executor_reads_a_sqlite_target_before_a_rerun(tmp_path, spark, monkeypatch):
    site = Site(tmp_path, "spark", tmp_path / "omop.sqlite", spark=spark.master)
    site.script("CREATE TABLE target.t AS SELECT 1 AS x").run()
    monkeypatch.setattr("suture.backends.sqlite.SQLiteFile._count", None)
    assert site.run().status == "done"


@ON_SPARK
def test_a_catalog_keeps_a_table_that_no_step_writes(tmp_path, spark):
    target, ddl = spark.new_database(), "CREATE TABLE person (person_id integer); CREATE TABLE cohort (id integer);"
    site = Site(tmp_path, "spark", f"catalog://{target}", spark=spark.master)
    site.script("INSERT INTO target.person VALUES (1)", {"cdm.sql": ddl}, cdm="cdm.sql").run()
    spark.sql(f"INSERT INTO {target}.cohort VALUES (7)")
    site.run()
    assert [tuple(row) for row in spark.sql(f"SELECT * FROM {target}.cohort")] == [(7,)]


@pytest.mark.parametrize("name", ["duckdb", "postgres", pytest.param("spark", marks=ON_SPARK)])
def test_a_default_fills_just_the_new_rows_that_leave_its_column_out(request, tmp_path, database, name):
    database.run("""CREATE SCHEMA cdm; CREATE TABLE cdm.kept (id INTEGER, state TEXT DEFAULT 'it''s new');
        CREATE TABLE cdm.filled (LIKE cdm.kept INCLUDING DEFAULTS); INSERT INTO cdm.kept VALUES (1, NULL)""")
    load = {"name": "load", "load": {"from": "source.s", "into": "target.kept", "style": "append"}}
    script = "INSERT INTO target.filled VALUES (1, 'old'), (2, NULL); INSERT INTO target.filled (id) VALUES (3)"
    options = {"spark": request.getfixturevalue("spark").master} if name == "spark" else {}
    site = Site(tmp_path, name, database.url("cdm"), **options)
    site.write({"steps": [load, {"name": "a", "sql": "a.sql"}]}, {"a.sql": script, "source/s.csv": "id\n2\n"}).run()
    assert database.run("TABLE cdm.kept ORDER BY id") == [(1, None), (2, "it's new")]
    assert database.run("TABLE cdm.filled ORDER BY id") == [(1, "old"), (2, None), (3, "it's new")]


@ON_SPARK
def test_sparks_own_spelling_of_a_quote_in_a_failing_statement(spark_site):
    script = r"CREATE TABLE target.t AS SELECT no_such_column, 'Crohn\'s' AS name"
    (problem,) = spark_site.script(script).validate().problems
    assert (problem.file, problem.line) == ("one.sql", 1)


@ON_SPARK
def test_spark_never_rounds_a_fraction_on_its_way_to_a_numeric(tmp_path, spark, database):
    database.run("CREATE SCHEMA cdm; CREATE TABLE cdm.log (id INTEGER, n NUMERIC)")
    site = Site(tmp_path, "spark", database.url("cdm"), spark=spark.master)
    with pytest.raises(SutureError, match="would be rounded"):
        site.script("INSERT INTO target.log SELECT 1, 0.12345678901234567891").run()
    site.script("INSERT INTO target.log VALUES (1, 0.25), (2, NULL)").run()
    assert database.run("SELECT n::text FROM cdm.log ORDER BY id") == [("0.25",), (None,)]


@pytest.mark.parametrize("name", ["duckdb", "postgres"])
def test_ordinary_statements_still_fill_a_numeric(tmp_path, database, name):
    database.run("CREATE SCHEMA cdm; CREATE TABLE cdm.log (id INTEGER, n NUMERIC, note TEXT)")
    script = """
        CREATE TEMP TABLE t AS SELECT 1 AS id, 0.5 AS n, 'a' AS note;
        INSERT INTO target.log SELECT * FROM t;
        INSERT INTO target.log (id, n) (SELECT 2, 1.5) UNION ALL (SELECT 3, NULL);
        INSERT INTO target.log AS l (n, id) WITH w AS (SELECT n FROM t) SELECT n + 2, 4 FROM w;
        INSERT INTO target.log (id, n) VALUES (5, DEFAULT);
        INSERT INTO target.log (id, n) VALUES (6, NULL), (7, '7.25');
        UPDATE target.log SET n = t.n * 7 FROM t JOIN t u ON u.id = t.id WHERE log.id = 3;
        UPDATE target.log SET n = NULL, note = 'b' WHERE id = 1;"""
    by_name = "INSERT INTO target.log BY NAME FROM t; INSERT INTO target.log BY NAME SELECT 1 AS id;"
    Site(tmp_path, name, database.url("cdm")).script(script + by_name * (name == "duckdb")).run()
    found = database.run("SELECT n::float8 FROM cdm.log WHERE id > 1 ORDER BY id")
    assert [n for (n,) in found] == [1.5, 3.5, 2.5, None, None, 7.25]
