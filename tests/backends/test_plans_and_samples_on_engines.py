"""`pipeline plan` and `run --sample` work on PostgreSQL and Spark, and leave what is published alone."""

from random import Random

import pytest
from backends.local_spark import ON_SPARK
from backends.sites import Site
from pipeline.test_plans_and_samples import FINDINGS, KEYS, PERSONS, delivery

from suture import Pipeline, SutureError
from suture.pipeline.changes import RowChanges


def pipeline_at(site, **given):
    options = site.options(**given)
    return Pipeline(site.folder, source=options.source, target=options.target, spark=options.spark)


@pytest.mark.parametrize("engine", ["duckdb", "postgres"])
def test_on_postgres(tmp_path, database, engine):
    steps = [{"name": name, "sql": f"{name}.sql"} for name in ("persons", "findings")]
    files = {"persons.sql": PERSONS, "findings.sql": FINDINGS.format("none")}
    files["suture.local.yaml"] = {"target": database.url("cdm")}
    site, document = Site(tmp_path, engine, database.url("cdm")), {"cdm": "5.4", "sources": KEYS, "steps": steps}
    site.write(document, files | delivery(range(8), Random(0))).run()
    site.write(document, delivery(range(1, 10), Random(1)))
    pipeline, published, schemas = pipeline_at(site), site.tables(["person", "observation"]), database.schemas()

    plan = pipeline.plan()
    assert (plan.rows["person"].added, plan.rows["person"].removed, database.schemas()) == (2, 1, schemas)

    if engine == "postgres":
        with pytest.raises(SutureError, match="needs a target of its own"):
            pipeline.run(sample=3)
    sample = pipeline_at(site, target=tmp_path / ".suture/sample.duckdb" if engine == "duckdb" else database.url("few"))
    assert sample.run(sample=3).step("findings").tables["observation"] == 6
    assert sample.ledger().sources["patients"].read == 3
    assert site.tables(["person", "observation"]) == published

    pipeline.run()
    assert (plan.rows, plan.tables) == (pipeline.diff().rows, pipeline.diff().tables)


@ON_SPARK
def test_on_spark(spark_site, tmp_path):
    script = (
        "CREATE TABLE target.seen AS SELECT v.visit_id, p.mrn FROM source.visits v JOIN source.patients p USING (mrn)"
    )
    local = {"suture.local.yaml": {"target": spark_site.options().target}}
    persons = {"source": {"patients": {"table": "patients", "id": "mrn"}}}
    spark_site.script(script, local | delivery(range(8), Random(0)), reconcile=persons).run()
    spark_site.script(script, delivery(range(1, 10), Random(0)), reconcile=persons)
    published = spark_site.tables()

    assert pipeline_at(spark_site).plan().rows == {"seen": RowChanges(added=2, removed=1)}
    record = pipeline_at(spark_site, target=tmp_path / "few").run(sample=3)
    assert (record.step("one").tables, record.ledger["visits"]["read"]) == ({"seen": 3}, 3)
    assert spark_site.tables() == published
