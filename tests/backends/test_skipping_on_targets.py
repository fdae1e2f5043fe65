"""Steps are skipped on every kind of target, unless someone else has changed its tables."""

import sqlite3
from contextlib import closing

import pytest
from backends.sites import Site

from suture import SutureError

STEPS = {"steps": [{"name": name, "sql": f"{name}.sql"} for name in "ab"]}
FILES = {f"{name}.sql": f"CREATE TABLE target.{name} AS SELECT id FROM source.{name} WHERE id <> '0'" for name in "ab"}
FILES |= {"source/a.csv": "id\n1\n", "source/b.csv": "id\n2\n0\n"}


def check_skipping(site):
    site.write(STEPS, FILES).run()
    record = site.write(STEPS, {"source/a.csv": "id\n3\n"}).run(full=False)
    assert [step.status for step in record.steps] == ["done", "skipped"]
    assert site.tables() == {"a": [{"id": "3"}], "b": [{"id": "2"}]}
    assert (record.ledger["b"]["loaded"], record.ledger["b"]["filtered"]) == (1, 1)


@pytest.mark.parametrize("target", ["out.sqlite", "parquet"])
def test_in_a_file_or_a_folder(tmp_path, target):
    check_skipping(Site(tmp_path, "duckdb", tmp_path / target))


def test_in_sqlite_unless_a_column_was_added(tmp_path):
    (site := Site(tmp_path, "duckdb", tmp_path / "out.sqlite")).write(STEPS, FILES).run()
    with closing(sqlite3.connect(tmp_path / "out.sqlite")) as connection:
        connection.execute("ALTER TABLE b ADD COLUMN remark TEXT")
    assert [site.run(full=False).step("b").status for _ in range(2)] == ["done", "skipped"]
    assert site.tables()["b"] == [{"id": "2"}]


@pytest.mark.parametrize("engine", ["duckdb", "postgres"])
def test_in_postgres_unless_a_table_was_restored(tmp_path, database, engine):
    check_skipping(site := Site(tmp_path, engine, database.url("cdm")))
    database.run("ALTER TABLE cdm.b ALTER id TYPE VARCHAR(9)")
    with pytest.raises(SutureError, match="was restored or altered"):
        site.run(full=False)
    assert site.run(full=False, take_over=["b"]).step("b").status == "done"
    database.run("UPDATE cdm.b SET id = '9'")
    with pytest.raises(SutureError, match="was changed after the last run"):
        site.run(full=False)
