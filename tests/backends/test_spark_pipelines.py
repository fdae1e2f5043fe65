"""Scripts, interruptions and the catalog, on Spark."""

import time
from datetime import date, datetime
from decimal import Decimal
from threading import Thread

import duckdb
import pyarrow as pa
import pytest
from backends.local_spark import ON_SPARK
from backends.sites import Site, check_that_resume_goes_by_content
from pyarrow import parquet

import suture
from suture.backends.spark.dialect import SparkDialect
from suture.core.sql import Dialect
from suture.pipeline.control import pause_pipeline, pipeline_status

pytestmark = ON_SPARK
PEOPLE = {"source/people.csv": "id,name\n1,Ada\n2,planted\n"}
AWKWARD = "it's \\' ${x} :y /* {z}"


def written(folder):
    return "".join(file.read_text(errors="replace") for file in folder.rglob("*.json"))


def test_a_script_runs_as_written(spark_site):
    script = """
        CREATE TABLE target.t (id INT, said STRING DEFAULT 'source.nothing', at TIMESTAMP, day DATE);
        CREATE TEMPORARY VIEW source_rows AS SELECT source.id FROM source.people AS source;
        INSERT INTO t (id) SELECT CAST(id AS INT) FROM source_rows;
        INSERT INTO target.t SELECT $n + 1, $text, CAST('2020-01-01 00:30:00+02:00' AS TIMESTAMP_LTZ), $day;
        ALTER TABLE target.t ADD COLUMNS (half DOUBLE);
        ALTER TABLE target.t RENAME TO target.u;
        INSERT INTO target.u (id, day, half) VALUES (CAST(2.7D AS INT) * 10, DATE '1500-02-28', 0.5);
        CREATE VIEW target.v AS SELECT name FROM source.people WHERE id = '1';
        CREATE TABLE target.w AS SELECT * FROM target.v;
        CREATE TABLE IF NOT EXISTS target.w AS SELECT 'other' AS name;
        CREATE TABLE target.x AS SELECT 1 AS a; TRUNCATE TABLE target.x; INSERT INTO target.x VALUES (2);
        CREATE TABLE target.y AS SELECT 1 AS a; INSERT OVERWRITE target.y VALUES (3);
        CREATE TABLE target.z AS SELECT 1 AS a; DROP TABLE target.z"""
    spark_site.script(script, PEOPLE, parameters={"n": 2, "text": AWKWARD, "day": "2021-03-04"})
    file = spark_site.folder / "pipeline.yaml"
    file.write_text(file.read_text().replace('"2021-03-04"', "2021-03-04"))
    assert spark_site.validate().problems == []
    assert spark_site.run().steps[0].tables == {"u": 4, "w": 1, "x": 1, "y": 1}
    tables = spark_site.tables()
    assert [tuple(row.values()) for row in tables.pop("u")] == [
        (1, "source.nothing", None, None, None),
        (2, "source.nothing", None, None, None),
        (3, AWKWARD, datetime(2019, 12, 31, 22, 30), date(2021, 3, 4), None),
        (20, "source.nothing", None, date(1500, 2, 28), 0.5),
    ]
    assert tables == {"v": [{"name": "Ada"}], "w": [{"name": "Ada"}], "x": [{"a": 2}], "y": [{"a": 3}]}


def test_validate_finds_every_error_and_runs_nothing(spark_site):
    script = """CREATE TABLE target.t AS SELECT CAST(raise_error('ran') AS INT) AS a;
        INSERT INTO target.t SELECT id
          FROM source.peeple;
        INSERT INTO target.t SELECT 1, 2;
        SELECT nmae FROM source.people"""
    problems = spark_site.script(script, PEOPLE).validate(spark=None).problems
    assert [problem.line for problem in problems] == [3, 4, 5]
    assert "there is no table source.peeple" in problems[0].what and "suture_" not in str(problems)


def test_a_failed_step_shows_no_value_and_resume_redoes_it(spark_site, capfd):
    steps = [{"name": name, "sql": f"{name}.sql"} for name in ("one", "two")]
    one = "CREATE VIEW target.v AS SELECT * FROM source.people; CREATE TABLE target.once AS SELECT 1 AS a"
    two = "CREATE TABLE target.t AS SELECT 0 AS n; INSERT INTO target.t SELECT CAST({} AS INT) FROM target.v"
    spark_site.write({"steps": steps}, {"one.sql": one, "two.sql": two.format("name"), **PEOPLE})
    with pytest.raises(suture.SutureError, match="CAST_INVALID_INPUT") as raised:
        spark_site.run()
    told = f"{raised.value}{capfd.readouterr()}{written(spark_site.folder)}"
    assert "Ada" not in told and "planted" not in told
    assert spark_site.tables() == {}
    started = pipeline_status(spark_site.folder)[0].steps[0].started
    (spark_site.folder / "two.sql").write_text(two.format("id"))
    assert spark_site.resume().steps[0].started == started
    tables = spark_site.tables()
    assert (tables["t"], tables["once"]) == ([{"n": 0}, {"n": 1}, {"n": 2}], [{"a": 1}])


def test_resume_goes_by_checksums_that_the_executors_make(spark_site, as_if_large, monkeypatch):
    monkeypatch.setattr("suture.backends.folder.file_fingerprint", lambda *paths: "the same")
    check_that_resume_goes_by_content(spark_site, lambda name, text: spark_site.write({}, {f"source/{name}": text}))


def test_pause_cancels_the_running_job(spark_site, spark):
    tracker = spark.session.sparkContext.statusTracker()

    def pause():
        while not tracker.getActiveJobsIds():
            time.sleep(0.05)
        pause_pipeline(spark_site.folder)

    endless = "CREATE TABLE target.t AS SELECT max(hash(id)) AS n FROM range({})"
    (pausing := Thread(target=pause, daemon=True)).start()
    assert spark_site.script(endless.format(10**15)).run().status == "paused"
    pausing.join()
    assert spark.sql("SELECT count(*) FROM range(0, 2, 1, 2)") == [(2,)]
    assert not tracker.getActiveJobsIds()
    assert spark_site.script(endless.format(0)).resume().status == "done"
    assert not [name for (name,) in spark.sql("SHOW DATABASES") if name.startswith("suture_")]


def test_parquet_sources_keep_their_values(spark_site):
    site = spark_site.script(
        "CREATE TABLE target.a AS SELECT * FROM source.plain; CREATE TABLE target.b AS SELECT * FROM source.odd"
    )
    plain = pa.table({"day": [date(1500, 3, 1)], "sum": [Decimal("1.50")], "at": [datetime(1500, 1, 2, 3)]})
    odd = pa.table({"big": pa.array([2**64 - 1], pa.uint64()), "at": pa.array([1_000_001_001], pa.timestamp("ns"))})
    parquet.write_table(plain, site.folder / "source" / "plain.parquet")
    parquet.write_table(odd, site.folder / "source" / "odd.parquet")
    site.run()
    assert site.tables() == {"a": plain.to_pylist(), "b": [{"big": 2**64 - 1, "at": datetime(1970, 1, 1, 0, 0, 1, 1)}]}
    assert parquet.read_table(site.folder / "source" / "plain.parquet") == plain


@pytest.fixture
def catalogs(spark):
    source, target = spark.new_database(), spark.new_database()
    spark.sql(f"CREATE TABLE {source}.people AS SELECT * FROM VALUES (2, 'Bo'), (1, 'Cy'), (1, 'Ada') AS t (id, name)")
    return source, target


def rows(spark, table):
    spark.sql(f"REFRESH TABLE {table}")
    return sorted(spark.sql(f"SELECT * FROM {table}"))


def test_from_catalog_to_catalog_through_spark_connect(spark, catalogs, tmp_path):
    source, target = catalogs
    spark.sql(f"CREATE TABLE {target}.names (name VARCHAR(3)) USING orc")
    load = {"from": "source.people", "into": "target.people", "style": "upsert", "key": ["id"], "wins": "last"}
    steps = [{"name": "load", "load": load}, {"name": "one", "sql": "one.sql"}]
    site = Site(tmp_path, "spark", f"catalog://{target}", source=f"catalog://{source}", spark=spark.connect_url)
    script = "INSERT INTO target.names SELECT name FROM source.people WHERE id = $id"
    site.write({"steps": steps, "parameters": {"id": 2}}, {"one.sql": script}).run()
    assert rows(spark, f"{target}.people") == [(1, "Cy"), (2, "Bo")]
    spark.sql(f"INSERT OVERWRITE {source}.people VALUES (2, 'Di'), (3, 'Ed')")
    site.run()
    assert rows(spark, f"{target}.people") == [(1, "Cy"), (2, "Di"), (3, "Ed")]
    assert rows(spark, f"{target}.names") == [("Di",)]
    assert "USING orc" in spark.sql(f"SHOW CREATE TABLE {target}.names")[0][0]
    ours = ["suture_fates_ward", "suture_origins_ward", "suture_state"]
    assert [name for _, name, _ in spark.sql(f"SHOW TABLES IN {target}")] == ["names", "people", *ours]


def test_a_publication_that_fails_leaves_the_catalog_whole_or_is_finished_by_resume(spark, catalogs, tmp_path):
    _, target = catalogs
    spark.sql(f"CREATE TABLE {target}.names (name VARCHAR(3))")
    script = "CREATE TABLE target.a AS SELECT $text AS text; INSERT INTO target.names VALUES ($text)"
    site = Site(tmp_path, "spark", f"catalog://{target}", spark=spark.master).script(script, parameters={"text": "old"})
    site.run()
    with pytest.raises(suture.SutureError, match="EXCEED_LIMIT_LENGTH"):
        site.run(parameters={"text": "too long"})
    assert rows(spark, f"{target}.a") == rows(spark, f"{target}.names") == [("old",)]

    from suture.backends.spark.store import SparkCatalog

    def dies(self, name, *, refill, swap=SparkCatalog._swap):
        if name == "names":
            raise ConnectionError
        swap(self, name, refill=refill)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(suture.SutureError):
        patch.setattr(SparkCatalog, "_swap", dies)
        site.run(parameters={"text": "new"})
    assert site.resume().status == "done"
    assert rows(spark, f"{target}.a") == rows(spark, f"{target}.names") == [("new",)]


def test_duckdb_reads_a_catalog(spark, catalogs, duckdb_site):
    site = duckdb_site.script("CREATE TABLE target.t AS SELECT row_number() OVER () AS n, name FROM source.people")
    site.run(source=f"catalog://{catalogs[0]}", spark=spark.master)
    assert [row["name"] for row in site.tables()["t"]] == ["Ada", "Cy", "Bo"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"spark": None}, "has no master"),
        ({"spark": "local[7]"}, "only one master"),
        ({"target": "omop.duckdb"}, "cannot write a DuckDB file"),
        ({"target": "catalog://nowhere"}, "no such database"),
        ({"target": "catalog://default"}, "persistent catalog"),
    ],
)
def test_bindings_that_cannot_work(spark_site, options, message, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(suture.SutureError, match=message):
        spark_site.script("SELECT 1").run(**options)


def test_what_a_catalog_cannot_take_is_refused(spark, catalogs, tmp_path):
    _, target = catalogs
    spark.sql(f"CREATE TABLE {target}.seen (at DATE)")
    site = Site(tmp_path, "spark", f"catalog://{target}", spark=spark.master)
    site.write({"steps": [{"name": "one", "load": {"from": "source.people", "into": "target.ward 1"}}]}, PEOPLE)
    assert "cannot hold the name 'ward 1'" in site.validate().problems[0].what
    with pytest.raises(suture.SutureError, match="the run changed its column 'note'"):
        site.script("ALTER TABLE target.seen ADD COLUMNS (note STRING)").run()
    assert spark.session.table(f"{target}.seen").columns == ["at"]


def test_large_data_is_upserted_and_widened_as_on_duckdb(spark_site, duckdb_site, as_if_large):
    load = {"from": "source.t", "into": "target.ward 1", "style": "upsert", "key": "id", "changed_columns": "accept"}
    first = "id,seen,t\n" + "".join(f"{n},2020-01-{n:02},a\n" for n in range(1, 25))
    for seen, text in {"date": first, "datetime": "id,seen,t,_metadata\n3,2020-02-01 10:30,b,new\n30,,,x\n"}.items():
        sources = {"t": {"columns": {"id": "integer", "seen": seen}}}
        pipeline = {"sources": sources, "steps": [{"name": "one", "load": load}]}
        found, wanted = (site.outcome(pipeline, {"source/t.csv": text}) for site in (spark_site, duckdb_site))
        assert (found.refusal, found.ledgers, found.lists) == (None, wanted.ledgers, wanted.lists)
        assert list(found.tables.values()) == list(wanted.tables.values())
    assert wanted.tables["ward 1"][2] == {"id": 3, "seen": datetime(2020, 2, 1, 10, 30), "t": "b", "_metadata": "new"}


def test_a_load_is_validated_through_spark_connect(spark, tmp_path):
    """Its plan has a work table without rows."""
    site = Site(tmp_path, "spark", tmp_path / "omop", spark=spark.connect_url)
    site.write({"steps": [{"name": "one", "load": {"from": "source.people", "into": "target.people"}}]}, PEOPLE)
    assert site.validate().problems == []


def test_spark_publishes_into_databases(spark, database, tmp_path):
    script = "CREATE TABLE target.t AS SELECT CAST(id AS INT) AS id, nullif(name, 'Ada') AS name FROM source.people"
    for number, target in enumerate((database.url("cdm"), tmp_path / "omop.sqlite")):
        site = Site(tmp_path / str(number), "spark", target, spark=spark.master).script(script, PEOPLE)
        site.run()
        assert site.tables() == {"t": [{"id": 1, "name": None}, {"id": 2, "name": "planted"}]}


def test_figures_that_outlast_a_run_are_duckdbs(spark):
    def figures(sql):
        words = f"(SELECT {sql.literal(AWKWARD)} AS a, 1 AS b UNION ALL SELECT NULL, 2 UNION ALL SELECT 'é', NULL) q"
        floats = (sql.cast(sql.literal(text), "float") for text in ("12345678901234567000", "-1.2345678e36"))
        exact = ", ".join(sql.whole_float(value, "DECIMAL(38, 0)") for value in floats)
        return f"SELECT {sql.checksum(['a', 'b'])}, {exact} FROM {words}"

    assert spark.sql(figures(SparkDialect())) == duckdb.sql(figures(Dialect())).fetchall()


def test_what_spark_writes_is_one_table_on_both_engines(spark, spark_site, duckdb_site, tmp_path):
    rows = "SELECT id, id % 2 AS odd, CAST('9999-12-31' AS TIMESTAMP_LTZ) AS until FROM range(0, 4, 1, 2)"
    (usual := spark.session.newSession()).conf.set("spark.sql.session.timeZone", "UTC")
    usual.conf.set("spark.sql.parquet.outputTimestampType", "INT96")
    usual.sql(rows).write.partitionBy("odd").parquet(str(tmp_path / "source" / "visits"))
    usual.sql(rows).select("id").write.parquet(str(tmp_path / "source" / "ids"))
    script = "CREATE TABLE target.t AS SELECT * FROM source.ids JOIN source.visits USING (id)"
    for site in (spark_site, duckdb_site):
        site.script(script).run(source=tmp_path / "source")
        assert site.tables() == {"t": [{"id": n, "until": datetime(9999, 12, 31), "odd": str(n % 2)} for n in range(4)]}
