"""A table that a macro reads has no hidden columns during the step, and still gets stable ids."""

import pytest
from backends.sites import Site
from ids.hospital import PEOPLE

MACROS = """
    CREATE MACRO target.person_of(who) AS (SELECT person_id FROM target.person WHERE person_source_value = who);
    CREATE MACRO target.everyone() AS TABLE SELECT * FROM target.person"""
USES = """;
    CREATE TABLE target.found AS SELECT mrn, target.person_of(mrn) AS id FROM source.people;
    CREATE TABLE target.copied AS SELECT * FROM target.everyone()"""


@pytest.mark.parametrize("in_one_step", [False, True])
def test_rows_get_their_ids_in_a_step_whose_macro_reads_their_table(tmp_path, in_one_step):
    site = Site(tmp_path / "site", "duckdb", tmp_path / "omop.duckdb")
    scripts = {"one.sql": f"{MACROS};{PEOPLE}{USES}"} if in_one_step else {"one.sql": MACROS, "two.sql": PEOPLE + USES}
    pipeline = {"cdm": "5.4", "steps": [{"name": file[:3], "sql": file} for file in scripts]}
    for people, ids in {"H1,1970\nH2,1971": {"H1": 1, "H2": 2}, "H3,1972\nH2,1971": {"H3": 3, "H2": 2}}.items():
        site.write(pipeline, scripts | {"source/people.csv": f"mrn,born\n{people}\n"}).run()
        tables = site.tables(["person", "found", "copied"])
        assert {row["person_source_value"]: row["person_id"] for row in tables["person"]} == ids
        assert {row["mrn"]: row["id"] for row in tables["found"]} == ids
        assert tables["copied"] == tables["person"]
