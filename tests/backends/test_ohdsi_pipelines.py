"""Pipelines of OHDSI SQL, on DuckDB and on PostgreSQL."""

import json
from operator import itemgetter

import duckdb
import pytest
from backends.sites import Site
from click.testing import CliRunner

import suture
from suture.cli.root import suture as command
from suture.core.sql import Dialect
from suture.core.sql.ohdsi import translate

SYNTHEA_ROWS = {
    "person": 27,
    "visit_occurrence": 597,
    "condition_occurrence": 62,
    "drug_exposure": 692,
    "measurement": 562,
    "observation": 861,
    "procedure_occurrence": 148,
    "device_exposure": 3,
    "death": 2,
    "condition_era": 62,
    "drug_era": 62,
}
PASSED_ON = {
    "makes": "IF OBJECT_ID('tempdb..#ids', 'U') IS NOT NULL DROP TABLE #ids;\nSELECT @first AS id INTO #ids;",
    "unrelated": "SELECT 5 AS id INTO #own; SELECT id INTO @cdm.ids FROM #own;",
    "adds": "INSERT INTO #IDS SELECT id + 1 FROM #ids;",
    "reads": "SELECT id INTO @cdm.result FROM #ids; -- the last line",
    "afresh": "DROP TABLE IF EXISTS #ids; SELECT 9 AS id INTO #ids; SELECT id INTO @cdm.other FROM #ids;",
}


@pytest.fixture(params=["duckdb", pytest.param("postgres", marks=pytest.mark.slow)])
def site(request):
    return request.getfixturevalue(f"{request.param}_site")


def write(site, scripts, **values):
    steps = [{"name": name, "sql": f"{name}.sql", "dialect": "ohdsi"} for name in scripts]
    files = {f"{name}.sql": text for name, text in scripts.items()}
    return site.write({"ohdsi": {"cdm": "target", **values}, "steps": steps}, files)


def printed_ledger(site, *options):
    arguments = ["ledger", *options, "--pipeline", str(site.folder), "--target", site.options().target]
    return CliRunner().invoke(command, arguments, catch_exceptions=False).stdout


def ledger(site):
    return json.loads(printed_ledger(site, "--json"))["sources"]


def ids(site):
    return {name: [row["id"] for row in rows] for name, rows in site.tables().items()}


def test_a_temp_table_passes_from_script_to_script_and_is_not_published(site):
    wanted = {"ids": [5], "result": [1, 2], "other": [9]}
    assert write(site, PASSED_ON, first=1).validate().problems == []
    site.run()
    assert ids(site) == wanted
    for step in ("reads", "adds", "makes"):
        done = [each.name for each in site.run(steps=[step]).steps if each.status == "done"]
        assert (done, ids(site)) == (["makes", "adds", "reads"], wanted)


def test_a_temp_table_outlasts_a_failure(site):
    with pytest.raises(suture.SutureError, match=r"reads\.sql, line 2"):
        write(site, PASSED_ON | {"reads": "SELECT id,\nwrong INTO @cdm.result FROM #ids"}, first=1).run()
    write(site, PASSED_ON, first=1).resume()
    assert ids(site)["result"] == [1, 2]


def test_a_temp_table_that_no_script_makes_is_an_error(site):
    (problem,) = write(site, {"reads": "SELECT 1 AS id INTO ids;\nSELECT id INTO b FROM #ids;"}).validate().problems
    assert (problem.file, problem.line) == ("reads.sql", 2) and "#ids" in problem.what


def test_a_stored_sum_that_a_later_script_divides_never_keeps_a_fraction(site, request):
    scripts = {
        "sums": "SELECT SUM(n) AS total INTO #sums FROM (SELECT CAST(7 AS BIGINT) AS n) q;",
        "unrelated": "SELECT total / 2 AS id INTO other FROM (SELECT 9 AS total) q;",
        "copies": "SELECT total AS id INTO copied FROM #sums;",
        "divides": "SELECT\nid / 2 AS id INTO result FROM @cdm.copied;",
    }
    if request.node.callspec.params["site"] == "postgres":
        with pytest.raises(suture.SutureError, match=r"divides\.sql, line 2: .*CAST\(id AS BIGINT\)"):
            write(site, scripts).run()
        scripts["divides"] = scripts["divides"].replace("id / 2", "CAST(id AS BIGINT) / 2")
    write(site, scripts).run()
    assert ids(site) == {"other": [4], "copied": [7], "result": [3]}


def test_top_takes_the_lowest_of_the_rows_that_tie_and_the_ledger_follows_them(site):
    queries = {
        "SELECT TOP 2 id FROM source.visits ORDER BY ward DESC": ["2", "4"],
        "SELECT TOP 2 NEWID() AS token, id FROM source.visits": ["1", "2"],
        "SELECT TOP 2 * FROM source.visits ORDER BY ward": ["1", "3"],
        "SELECT TOP 1 w.*, id = v.id FROM source.visits v JOIN (SELECT 'B' AS ward) w ON w.ward = v.ward": ["2"],
        "SELECT DISTINCT TOP 1 ward, id FROM source.visits ORDER BY ward": ["1"],
        "SELECT TOP 1 ward AS id, COUNT(*) AS n FROM source.visits GROUP BY ward ORDER BY n": ["A"],
        "SELECT TOP 1 id FROM source.visits UNION ALL SELECT TOP 1 ward FROM source.visits": ["1", "A"],
        "SELECT (SELECT TOP 1 id FROM source.visits v WHERE v.ward = w.ward) id FROM (SELECT 'B' ward) w": ["2"],
    }
    script = "".join(f"CREATE TABLE q{n} AS {query};\n" for n, query in enumerate(queries))
    (write(site, {"top": script}).folder / "source/visits.csv").write_text("ward,id\nB,6\nA,5\nB,4\nA,3\nB,2\nA,1\n")
    site.run()
    found = ids(site)
    assert {query: sorted(found[f"q{n}"]) for n, query in enumerate(queries)} == queries
    assert itemgetter("loaded", "filtered", "unknown")(ledger(site)["visits"]) == (5, 1, 0)


def test_top_sorts_by_all_that_a_star_gives_even_if_a_column_has_its_tables_name(site):
    script = """
        SELECT TOP 2 * INTO #first FROM source.ward;
        SELECT TOP 1 w.* INTO result FROM #first w ORDER BY ward;
        SELECT TOP 1 * INTO unfollowed
        FROM (SELECT 1 AS q, CAST(NULL AS INT) AS id UNION ALL SELECT 1, 3 UNION ALL SELECT 1, 2) q;"""
    (write(site, {"top": script}).folder / "source/ward.csv").write_text("ward,id\nA,\nA,3\nB,1\nA,2\n")
    site.run()
    assert ids(site) == {"result": ["2"], "unfollowed": [2]}
    assert itemgetter("loaded", "filtered", "unknown")(ledger(site)["ward"]) == (1, 3, 0)


def test_a_window_sorts_by_all_that_a_star_gives_and_the_ledger_follows_its_rows(site):
    script = """
        SELECT * INTO #first FROM (SELECT *, ROW_NUMBER() OVER (ORDER BY ward) AS n FROM source.ward) q WHERE n < 3;
        SELECT id INTO result
        FROM (SELECT *, ROW_NUMBER() OVER () AS place FROM (SELECT 0 AS z) z CROSS JOIN #first n) q WHERE place = 1;"""
    (write(site, {"first": script}).folder / "source/ward.csv").write_text("ward,id\nA,4\nA,3\nB,1\nA,2\n")
    site.run()
    assert ids(site) == {"result": ["2"]}
    assert itemgetter("loaded", "filtered", "unknown")(ledger(site)["ward"]) == (1, 3, 0)


def test_a_changed_value_makes_a_resumed_run_redo_the_steps_that_use_it(site):
    scripts = {"first": "SELECT 1 AS id INTO a", "second": "SELECT @n AS id INTO b", "third": "SELECT id / @n AS id "}
    scripts["third"] += "INTO c FROM a"
    with pytest.raises(suture.SutureError, match="third"):
        write(site, scripts, n=0).run()
    record = write(site, scripts, n=1).resume()
    assert ids(site) == {"a": [1], "b": [1], "c": [1]}
    assert "The step 'second' has changed since it ran, so the run continues from there." in record.notes


def test_the_ledger_follows_rows_through_temp_tables_and_cites_the_lines_of_the_file(site):
    scripts = {
        "numbers": "SELECT *, ROW_NUMBER() OVER (ORDER BY ward) AS id\nINTO #visits\nFROM source.visits;",
        "joins": "{DEFAULT @unused = 1}\nSELECT v.*, LAG(id) OVER (ORDER BY v.ward) AS previous\nINTO @cdm.result\n"
        "FROM #visits v\nJOIN (SELECT 'A' AS ward) w ON w.ward = v.ward;",
    }
    (write(site, scripts).folder / "source/visits.csv").write_text("ward,bed\nA,3\nB,2\nA,1\n")
    site.run()
    assert [tuple(row.values()) for row in site.tables()["result"]] == [("A", "1", 1, None), ("A", "3", 2, 1)]
    assert itemgetter("read", "loaded", "lost")(ledger(site)["visits"]) == (3, 2, 1)
    assert "joins.sql line 5" in printed_ledger(site)


@pytest.mark.parametrize(
    ("script", "value", "words"),
    [
        ("SELECT 1 AS id INTO @x.t", "source", "only the target can"),
        ("SELECT * INTO t FROM @x.t", "public", "give each schema's parameter the value source, target or vocab"),
        ("SELECT * INTO t FROM @x", "read_csv('secret.csv')", "read_csv"),
        ("@x", "COPY t TO 'secret.csv'", "COPY is not allowed"),
        ("SELECT @x AS id INTO t", "1; COMMIT", "has a semicolon"),
    ],
)
def test_a_value_cannot_take_a_script_past_the_guard(site, script, value, words):
    with pytest.raises(suture.SutureError, match=rf"one\.sql, line 2: .*{words}"):
        write(site, {"one": f"SELECT 1 AS id INTO a;\n{script}"}, x=value).run()


def test_a_value_in_quotes_stays_text(site):
    value = "St Mary's \\'; DROP TABLE t; -- $x @cdm {1}?{2}\n/* \"é"
    write(site, {"one": "SELECT '@x' AS id INTO t"}, x=value).run()
    assert ids(site) == {"t": [value]}


@pytest.mark.parametrize(
    "text",
    [
        "SELECT * FROM @cdm_schema.person",
        "{DEFAULT @a = 1}",
        "SELECT 1 AS n INTO #numbers",
        "IF OBJECT_ID('t', 'U') IS NOT NULL DROP TABLE t",
        "SELECT GETDATE() AS today",
        "SELECT DATEADD(day, 1, DATE '2020-01-01') AS due",
        "SELECT TOP 5 n FROM a",
    ],
)
def test_a_plain_script_that_looks_like_ohdsi_sql_gets_a_hint(site, text):
    site.script(f"CREATE TABLE a AS SELECT 1 AS n;\n{text}")
    (problem,) = site.validate().problems
    assert problem.line == 2 and "`dialect: ohdsi`" in problem.advice
    with pytest.raises(suture.SutureError, match="`dialect: ohdsi`") as refused:
        site.run()
    assert str(refused.value).count("`dialect: ohdsi`") == 1


def test_the_same_words_in_a_comment_or_a_string_are_left_alone(site):
    site.script("-- was: SELECT * INTO #a FROM @cdm.b\nCREATE TABLE t AS SELECT 'FROM @cdm.b' AS id").run()
    assert ids(site) == {"t": ["FROM @cdm.b"]}


def test_spark_refuses_the_dialect(tmp_path):
    site = write(Site(tmp_path, "spark", tmp_path / "omop"), {"one": "SELECT 1"})
    with pytest.raises(suture.SutureError, match=r"one\.sql: .* engine 'spark'\. Set `engine:` to duckdb or postgres"):
        site.run()


@pytest.fixture(scope="module")
def synthea_database(corpus, tmp_path_factory):
    """Synthea's files in the tables of ETL-Synthea's DDL, which is where its scripts expect them."""
    ddl = (corpus / "ohdsi-sql/etl-synthea/create_synthea_tables.sql").read_text()
    # The DDL has a misplaced quote, which no database accepts.
    ddl = ddl.replace('"start"_year', "start_year")
    with duckdb.connect(file := tmp_path_factory.mktemp("synthea") / "native.duckdb") as database:
        database.execute(translate(ddl, {"synthea_schema": "main"}, Dialect()))
        for csv in (corpus / "synthea").glob("*.csv*"):
            rows = "SELECT nullif(COLUMNS(*), 'NaN') FROM read_csv(?, all_varchar = true)"
            database.execute(f"INSERT INTO {csv.name.partition('.')[0]} {rows}", [str(csv)])
    return file


@pytest.mark.slow
def test_etl_synthea_runs_unchanged(site, corpus, synthea_database):
    names = (corpus / "ohdsi-sql/order.txt").read_text().split()
    scripts = {name: (corpus / "ohdsi-sql/etl-synthea" / name).read_bytes() for name in names}
    values = dict.fromkeys(("cdm_holder", "cdm_source_name", "cdm_source_abbreviation", "source_description"), "St A's")
    values |= {"cdm_schema": "target", "synthea_schema": "source", "synthea_version": "3.0.0", "cdm_version": 5.4}
    steps = [{"name": "vocabulary", "derive": ["vocabulary"]}]
    steps += [{"name": name, "sql": name, "dialect": "ohdsi"} for name in names]
    site.write({"cdm": "5.4", "ohdsi": values, "steps": steps}, scripts)
    site.run(source=synthea_database, vocab=corpus / "vocabulary")
    tables = site.tables(only={*SYNTHEA_ROWS, "cdm_source"})
    assert len(scripts) == 25 and {name: len(tables[name]) for name in SYNTHEA_ROWS} == SYNTHEA_ROWS
    fates = ledger(site)
    assert [table for table, rows in fates.items() if rows["unknown"]] == [] and fates["observations"]["loaded"] == 915
    assert [(row["cdm_holder"], row["cdm_version"]) for row in tables["cdm_source"]] == [("St A's", "5.4")]
