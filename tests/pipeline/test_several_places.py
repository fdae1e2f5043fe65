"""A source that is bound to several places."""

import sqlite3
from contextlib import closing

import duckdb
import pytest
from click.testing import CliRunner
from pipeline.helpers import make_pipeline, rows, run, validate, write_files
from web.grids import first_page

import suture
from suture.backends.registry import open_store
from suture.cli.root import suture as command
from suture.pipeline.bindings import Bindings
from suture.web.actions import bindings, completions, tables
from suture.web.actions.site import Site

SCRIPT = """
    CREATE TABLE t AS
    SELECT id FROM source.patients UNION ALL SELECT id FROM source.labs
    UNION ALL SELECT id FROM source.lab_codes UNION ALL SELECT id FROM source.extract_wards"""
PLACES = ["extract", "lab.duckdb", "lookups/wards.csv"]
EXPECTED = [("L1",), ("P1",), ("W1",), ("lab",)]


@pytest.fixture
def folder(tmp_path):
    files = {"extract/hosp/patients.csv": "id\nP1\n", "extract/codes.csv": "id\nextract\n"}
    files |= {"extract/wards.csv": "id\nW1\n", "lookups/wards.csv": "id\nW2\nW3\n", "lookups/other.csv": "id\n"}
    make_pipeline(tmp_path, files, scripts={"copy": SCRIPT})
    with duckdb.connect(tmp_path / "lab.duckdb") as database:
        database.execute("CREATE TABLE labs AS SELECT 'L1' AS id; CREATE TABLE codes AS SELECT 'lab' AS id")
        database.execute("CREATE TABLE audit AS FROM range(7)")
    return write_files(tmp_path, {"suture.local.yaml": {"source": PLACES, "target": "target.duckdb"}})


def test_each_table_of_each_place_has_one_line_in_the_ledger(folder):
    run(folder)
    assert rows(folder, "t") == EXPECTED
    ledger = suture.Pipeline(folder).ledger().sources
    assert {name: (table.fates["loaded"], table.fates["unused"]) for name, table in ledger.items()} == {
        **dict.fromkeys(("patients", "labs", "lab_codes", "extract_wards"), (1, 0)),
        "audit": (0, 7),
        "extract_codes": (0, 1),
        "lookups_wards": (0, 2),
    }
    assert ledger["patients"].file == "extract/hosp/patients.csv"
    write_files(folder, {"copy.sql": "CREATE TABLE t AS FROM source.lab_labs"})
    run(folder)
    assert suture.Pipeline(folder).ledger().sources.keys() & {"labs", "lab_labs"} == {"lab_labs"}


def test_a_name_that_two_places_have_is_refused(folder):
    write_files(folder, {"copy.sql": "CREATE TABLE t AS FROM source.codes"})
    assert "Use its full name: extract_codes, lab_codes." in str(validate(folder).problems[0])


@pytest.mark.parametrize("way", ["options", "variable", "list"])
def test_every_way_to_bind_takes_several_places(folder, monkeypatch, way):
    write_files(folder, {"suture.local.yaml": {"target": "target.duckdb"}})
    monkeypatch.chdir(folder)
    if way == "options":
        done = CliRunner().invoke(command, ["pipeline", "run", *(f"--source={place}" for place in PLACES)])
        assert done.exit_code == 0, done.output
    else:
        monkeypatch.setenv("SUTURE_SOURCE", " | ".join(PLACES) * (way == "variable"))
        suture.Pipeline(folder, source=[folder / place for place in PLACES] if way == "list" else None).run()
    assert rows(folder, "t") == EXPECTED


def test_init_takes_several_places(folder, monkeypatch):
    monkeypatch.chdir(folder)
    suture.Pipeline.init("new", source=PLACES)
    assert Bindings(folder / "new", {}).locations["source"].split(" | ") == [str(folder / place) for place in PLACES]
    assert "lookups_wards:" in (folder / "new/pipeline.yaml").read_text()


def test_places_with_one_name_are_told_apart_by_their_folders(tmp_path):
    write_files(
        tmp_path, {f"{site}/extract/t.csv": "id\n" for site in ("north", "south")} | {"north/extract/a/u.csv": "id\n"}
    )
    with closing(sqlite3.connect(tmp_path / "old.sqlite")) as database:
        database.execute("CREATE TABLE T (id)")
    places = ("north/extract", "south/extract", "old.sqlite", "north/extract/a")
    store = open_store("source", " | ".join(str(tmp_path / place) for place in places))
    assert store.tables() == ["north_extract_t", "south_extract_t", "old_t", "u"]


def test_no_place_may_be_the_target_and_only_the_source_has_several(folder):
    with pytest.raises(suture.SutureError, match="the target is also the source"):
        run(folder, target=folder / "lab.duckdb")
    with pytest.raises(suture.SutureError, match="the vocab is bound to several places"):
        run(folder, vocab="a | b")
    with pytest.raises(suture.SutureError, match="gone: the source is not there"):
        run(folder, source=[folder / "extract", folder / "gone"])


def test_the_workbench_shows_and_edits_the_places(folder):
    assert bindings.shown_bindings(folder)["source"] == " | ".join(PLACES)
    assert "lab_codes" in Site(folder).tables("source")
    assert completions.source_columns(folder)["lab_codes"] == ["id"]
    assert first_page(tables.source_rows(Site(folder), "lookups_wards")).total == 2
    assert tables.table_profile(Site(folder), "source", "audit").table.rows == 7
    url = "postgresql://ann:hunter2@db.invalid/ehr"
    bindings.bind_role(folder, "source", f"extract | {url}")
    shown = bindings.shown_bindings(folder)["source"]
    assert shown == "extract | postgresql://ann@db.invalid/ehr"
    bindings.bind_role(folder, "source", f"{shown} | lookups")
    assert Bindings(folder, {}).locations["source"].split(" | ") == [
        str(folder / "extract"),
        url,
        str(folder / "lookups"),
    ]
