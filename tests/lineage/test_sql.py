"""The SQL tracer: exact edges for each case, and each case's graph checked against what DuckDB really does."""

import random
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pipeline.helpers import make_pipeline

import suture
from suture.core.column_graph.graph import ROWS

SOURCES = {"a": ("id", "x", "y"), "b": ("id", "z", "w")}
FIRST_STEP = "CREATE TABLE target.t (p BIGINT, q BIGINT)"


def read_cases():
    for block in Path(__file__).with_name("sql_cases.txt").read_text().split("\n== ")[1:]:
        name, _, rest = block.partition("\n")
        script, _, edges = rest.partition("\n--\n")
        pairs = (line.split(": ") for line in edges.strip().splitlines())
        yield name, (script.split("\n;;\n"), {f"{to}: {own}" for to, sources in pairs for own in sources.split(", ")})


CASES = dict(read_cases())


def graph_of(folder, *steps):
    make_pipeline(folder, scripts={f"step{n}": text for n, text in enumerate([FIRST_STEP, *steps])})
    for name, columns in SOURCES.items():
        pq.write_table(pa.table({column: [1] for column in columns}), folder / "source" / f"{name}.parquet")
    return suture.pipeline_lineage(folder)


def short(name):
    if name is None:
        return "constant"
    return name.table.removeprefix("source.").removeprefix("target.") + (
        "" if name.column == ROWS else f".{name.column}"
    )


def results(database, steps, data):
    with database.cursor() as db:
        db.execute("ATTACH ':memory:' AS source; ATTACH ':memory:' AS target; USE target")
        for name, columns in SOURCES.items():
            rows = ", ".join(map(str, zip(*(data[name, column] for column in columns), strict=True)))
            db.execute(f"CREATE TABLE source.{name} AS FROM (VALUES {rows}) v ({', '.join(columns)})")
        db.execute(";\n".join([FIRST_STEP, *steps]))
        found = {}
        for (table,) in db.execute(
            "SELECT table_name FROM information_schema.tables WHERE table_catalog = 'target'"
        ).fetchall():
            rows = db.execute(f"FROM target.{table}").fetchall()
            found |= {
                (f"target.{table.lower()}", c[0]): sorted(repr(row[n]) for row in rows)
                for n, c in enumerate(db.description)
            }
        db.execute("USE memory; DETACH source; DETACH target")
    return found


@pytest.fixture(scope="module")
def database():
    with duckdb.connect(config={"threads": 1}) as connection:
        yield connection


def test_there_are_enough_cases():
    assert len(CASES) >= 60


@pytest.mark.parametrize("name", CASES)
def test_a_case_has_exactly_its_edges_and_no_change_escapes_them(name, tmp_path, database):
    steps, expected = CASES[name]
    graph = graph_of(tmp_path, *steps)
    assert not [note for note in graph.notes if "not valid" in note]
    found = {f"{short(e.target)}: {'' if e.kind == 'value' else e.kind + ' '}{short(e.source)}" for e in graph.edges}
    assert found == expected
    assert bool(graph.notes) == ("unknown" in name)

    chance, explorer = random.Random(name), suture.Explorer(graph)
    data = {(table, column): chance.choices(range(1, 6), k=8) for table in SOURCES for column in SOURCES[table]}
    before = results(database, steps, data)
    for table, column in (key for key in data if f"source.{key[0]}" in " ".join(steps).lower()):
        after = results(database, steps, data | {(table, column): chance.choices(range(1, 7), k=8)})
        reached = explorer.impact(f"source.{table}.{column}").columns
        assert not {own for own in before if before[own] != after[own] and not {own, (own[0], "*")} & set(reached)}


def impact(graph, subject):
    return {str(column): bearing for column, bearing in suture.Explorer(graph).impact(subject).columns.items()}


def test_a_step_does_not_see_what_later_steps_write(tmp_path):
    graph = graph_of(
        tmp_path,
        "INSERT INTO t (p) SELECT x FROM source.a",
        "CREATE TABLE u AS SELECT p FROM t",
        "INSERT INTO t (p) SELECT z FROM source.b",
    )
    assert impact(graph, "source.a.x") == {"target.t.p": "value", "target.u.p": "value"}
    assert impact(graph, "source.b.z") == {"target.t.p": "value"}


@pytest.mark.parametrize(
    "undoing",
    ["DELETE FROM t", "TRUNCATE t", "UPDATE t SET p = 0", "DROP TABLE t", "CREATE OR REPLACE TABLE t (p INT)"],
)
def test_what_is_overwritten_has_no_impact_but_its_step_is_listed(tmp_path, undoing):
    graph = graph_of(tmp_path, "INSERT INTO t (p) SELECT x FROM source.a", undoing)
    reach = suture.Explorer(graph).impact("source.a.x")
    assert (reach.columns, reach.steps) == ({}, ["step1"])


def test_an_edge_has_its_step_file_line_and_expression(tmp_path):
    script = """
        -- A comment.
        SELECT 1;
        INSERT INTO t
        WITH c AS (
            SELECT x * 2 AS twice, y FROM source.a
            WHERE id > 1
              AND y < 9)
        SELECT twice, y FROM c"""
    sites = {(short(edge.source), edge.kind): tuple(edge.site) for edge in graph_of(tmp_path, script).edges}
    assert sites["a.x", "value"] == ("step1", "step1.sql", 5, "x * 2", ())
    assert sites["a.y", "filter"] == ("step1", "step1.sql", 7, "y < 9", ())


def test_a_column_that_is_only_named_is_still_shown(tmp_path):
    graph = graph_of(tmp_path, "SELECT error('negative') FROM source.a WHERE y < 0")
    explorer = suture.Explorer(graph)
    assert explorer.impact("source.a.y").steps == ["step1"]
    assert [str(column) for column in explorer.gaps().unused] == ["source.a.id", "source.a.x"]


def test_long_statements_and_stacked_views_are_traced(tmp_path):
    union = " UNION ALL ".join(["SELECT x FROM source.a"] * 300)
    views = [f"CREATE VIEW v{n + 1} AS SELECT l.x FROM v{n} l WHERE EXISTS (FROM v{n})" for n in range(6)]
    graph = graph_of(tmp_path, f"CREATE TABLE v0 AS {union}", ";".join(views))
    assert (graph.notes, impact(graph, "source.a.x")["target.v6.x"]) == ([], "value")
