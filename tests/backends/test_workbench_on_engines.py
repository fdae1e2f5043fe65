"""The workbench's pages and its grid, on a PostgreSQL target and on a Spark catalog."""

import random
import shutil

import pytest
from backends.local_spark import ON_SPARK
from backends.sites import Site
from playwright.sync_api import expect
from web.grids import cells, filter_on, header, marked, rows, total
from web.invented_rows import assert_agree, in_engine, invented_table

from benchmarks.browser import chromium, visit, workbench
from suture.backends.registry import open_target
from suture.web.server import PAGES

PIPELINE = {
    "sources": {"patients": {"columns": {"id": "integer", "born": "integer"}}},
    "reconcile": {"target": {"patients": {"table": "person", "id": "person_id"}}},
    "steps": [
        {"name": "young", "sql": "young.sql"},
        {"name": "old", "sql": "old.sql"},
        {
            "name": "checks",
            "check": {
                "stop_on": "never",
                "queries": {"unborn": {"sql": "unborn.sql", "table": "person", "field": "year_of_birth"}},
            },
        },
    ],
}
PERSONS = "SELECT id AS person_id, born AS year_of_birth FROM source.patients WHERE born"
FILES = {
    "source/patients.csv": "id,born\n1,1930\n2,unknown\n3,2999\n4,1950\n"
    + "".join(f"{n},{1985 + n}\n" for n in range(5, 20)),
    "young.sql": f"CREATE TABLE target.person AS {PERSONS} >= 1980",
    "old.sql": f"INSERT INTO target.person {PERSONS} < 1940",
    "unborn.sql": "SELECT * FROM target.person WHERE year_of_birth > 2500",
}


@pytest.fixture(params=["postgres", pytest.param("spark", marks=ON_SPARK)])
def place(request):
    """An engine's name, a target on it, and Spark's address."""
    if request.param == "postgres":
        return "postgres", request.getfixturevalue("database").url("cdm"), None
    spark = request.getfixturevalue("spark")
    return "spark", f"catalog://{spark.new_database()}", spark.connect_url


@pytest.mark.slow
def test_an_engines_pages_are_those_from_memory(place, tmp_path):
    (engine, target, spark), table = place, invented_table(chance := random.Random(4))
    queried = in_engine(table, tmp_path, engine, open_target(target, spark), spark)
    assert_agree(table, queried, chance, 8 if spark else 60)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is absent; .ci/install-servers installs it")
def test_every_page_opens_and_leads_to_rows(place, tmp_path):
    engine, target, spark = place
    local = {"source": "source", "target": target} | ({"spark": spark} if spark else {})
    Site(tmp_path, engine, target, spark=spark).write(PIPELINE, FILES | {"suture.local.yaml": local}).run()
    expect.set_options(timeout=120_000)
    with workbench(tmp_path) as address, chromium() as browser:
        page = browser.new_page(base_url=address.partition("/?")[0])
        page.set_default_timeout(120_000)
        window, source_line = page.get_by_role("dialog"), cells(page.locator(".source-lines"))
        visit(page, address)
        expect(page.locator(".published a", has_text="person")).to_have_text("person17")
        for title in list(PAGES)[1:]:
            visit(page, f"/{title.lower()}")
            assert page.get_by_role("alert").all_inner_texts() == [], title

        visit(page, "/results?step=young")
        expect(total(page)).to_have_text("16 rows")
        header(page, "year_of_birth").click()
        filter_on(page, "person_id").fill("<7")
        expect(total(page)).to_have_text("3 of 16 rows")
        expect(cells(page, 2)).to_have_text(["3", "2999"])

        visit(page, "/results?tab=By+person&person=1")
        expect(cells(page)).to_contain_text(["1930", "patients.csv, line 2", "1 · 1930"])
        visit(page, "/schemas?side=target&target_as=Profile")
        expect(cells(page.locator(".of-target"), 1)).to_contain_text(["year_of_birth", "1930", "2999"])
        visit(page, "/quality?fate=rejected")
        expect(marked(window)).to_have_text(["unknown"])
        visit(page, "/quality?tab=Findings")
        page.get_by_role("button", name="Compare source and target").click()
        page.locator(".finding", has_text="were filtered").get_by_role("button", name="Rows").click()
        expect(marked(window)).to_have_text(["1950"])
        visit(page, "/quality?tab=Checks")
        page.get_by_role("button", name="Run the checks").click()
        rows(page, "unborn.sql").click()
        marked(window).click()
        expect(source_line).to_have_text(["patients.csv", "4", "3", "2999"])
