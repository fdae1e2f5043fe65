"""Publishing deletes a table's rows and writes them again. None that is the site's may move, change or be lost."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from backends.sites import Site
from backends.test_postgres_target import refusal, waiting_backend
from pipeline.valid_cdm import accepting_blanks

PLACES = "SELECT tableoid::regclass::text, id FROM cdm.log ORDER BY id"
NUMBERS = "SELECT n::text FROM cdm.log ORDER BY id"
PARTITIONED = """
    CREATE TABLE cdm.log (id INTEGER PRIMARY KEY) PARTITION BY RANGE (id);
    CREATE TABLE cdm.low PARTITION OF cdm.log FOR VALUES FROM (0) TO (5);
    CREATE TABLE high PARTITION OF cdm.log DEFAULT; INSERT INTO cdm.log VALUES (1), (7)"""


@pytest.fixture(params=["duckdb", "postgres"])
def site(request, tmp_path, database):
    database.run("CREATE SCHEMA cdm")
    return Site(tmp_path, request.param, database.url("cdm"))


def appending(site, text="id\n2\n", tables=("log",)):
    steps = [{"name": t, "load": {"from": "source.t", "into": f"target.{t}", "style": "append"}} for t in tables]
    return site.write({"steps": steps}, {"source/t.csv": text})


@pytest.mark.parametrize("hold", ["kept", "made"])
def test_a_table_with_heirs_is_refused_before_any_step_and_can_still_be_read(site, database, hold):
    (appending(site) if hold == "kept" else site.script("CREATE TABLE target.log AS SELECT '2' AS id")).run()
    database.run("CREATE TABLE archive (remark TEXT) INHERITS (cdm.log); INSERT INTO archive VALUES ('1', 'ours')")
    assert "inherit from it (public.archive)" in str(site.validate().problems)
    begun = []
    assert "inherit" in refusal(site, watch=lambda record: begun.extend(s for s in record.steps if s.started))
    assert begun == [] and database.run(PLACES) == [("archive", "1"), ("cdm.log", "2")]
    site.script("CREATE TABLE target.total AS SELECT count(*) AS n FROM target.log", name="reader").run()
    assert database.run("SELECT n, remark FROM cdm.total, archive") == [(2, "ours")]


def test_an_heir_that_comes_during_the_run_is_spared(site, database):
    appending(site).run()

    def meddle(record):
        if record.doing == "Publishing":
            database.run("CREATE TABLE IF NOT EXISTS archive () INHERITS (cdm.log)")

    assert "inherit from it" in refusal(appending(site, "id\n3\n"), watch=meddle)


@pytest.mark.parametrize(("written", "referred"), [("log", "cdm.low"), ("low", "cdm.log")])
def test_partitions_keep_their_rows_and_no_deletion_cascades_through_them(site, database, written, referred):
    database.run(f"""{PARTITIONED};
        CREATE TABLE consent (who INTEGER REFERENCES {referred} ON DELETE CASCADE); INSERT INTO consent VALUES (1)""")
    appending(site, tables=[written]).run()
    assert database.run(PLACES) == [("cdm.low", 1), ("cdm.low", 2), ("high", 7)]
    assert database.run("TABLE consent") == [(1,)]
    assert "its partitions are written too (cdm.low)" in refusal(appending(site, "id\n3\n", ["log", "low"]))


@pytest.mark.parametrize(
    ("guard", "left"),
    [
        ("CREATE RULE keep AS ON DELETE TO cdm.log DO INSTEAD NOTHING", 3),
        ("CREATE TRIGGER keep BEFORE DELETE ON cdm.log FOR EACH ROW EXECUTE FUNCTION skip()", 3),
        ("CREATE TRIGGER late BEFORE INSERT ON cdm.log FOR EACH ROW WHEN (NEW.id < 2) EXECUTE FUNCTION skip()", 1),
    ],
)
def test_a_trigger_or_a_rule_never_doubles_or_drops_kept_rows(site, database, guard, left):
    database.run(f"""CREATE TABLE cdm.log AS SELECT 1 AS id;
        CREATE FUNCTION skip() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'; {guard}""")
    assert f"it would have {left} rows, but the run has 2" in refusal(appending(site))
    assert database.run("TABLE cdm.log") == [(1,)]


def test_a_change_that_commits_while_the_run_publishes_is_not_undone(site, database):
    database.run("CREATE TABLE cdm.log AS SELECT 1 AS id")
    with ThreadPoolExecutor(1) as pool, database.connect() as clerk:
        clerk.execute("BEGIN; UPDATE cdm.log SET id = 7")
        running = pool.submit(refusal, appending(site))
        waiting_backend(database, "relation")
        clerk.execute("COMMIT")
        assert "something else wrote to log" in running.result()
    site.resume()
    assert database.run("SELECT id FROM cdm.log ORDER BY id") == [(2,), (7,)]


def test_values_stay_in_their_columns_whatever_those_are_called(site, database):
    database.run("""CREATE TABLE cdm.log AS SELECT 1 AS id, 'x' AS " a", 'y' AS "B", 'z' AS b""")
    assert "its columns B, b differ only in letter case" in refusal(appending(site))
    database.run("ALTER TABLE cdm.log RENAME b TO c")
    site.run()
    assert database.run("SELECT * FROM cdm.log ORDER BY id") == [(1, "x", "y", "z"), (2, None, None, None)]


def test_the_rows_that_a_rerun_replaces_do_not_round_its_numbers(site, database):
    database.run("CREATE TABLE cdm.log (id INTEGER, n NUMERIC)")
    for numbers in (["0.30000000000000004"], ["1.1", "0.00000000000000000001"]):
        values = ", ".join(f"({place}, '{number}'::float8)" for place, number in enumerate(numbers))
        site.script(f"INSERT INTO target.log VALUES {values}").run()
        assert database.run(NUMBERS) == [(number,) for number in numbers]


@pytest.mark.parametrize(
    ("kept", "added"),
    [
        ("0.30000000000000004", "0.000012345678901234568"),
        ("0.12345678901234567891", "10"),
        ("100000000000000000000.5", "0"),
        (f"0.{'123' * 20}", "0.1"),
    ],
)
def test_a_kept_numeric_has_every_digit_that_it_had(site, database, kept, added):
    database.run(f"CREATE TABLE cdm.log (id INTEGER, n NUMERIC); INSERT INTO cdm.log VALUES (1, {kept})")
    appending(site, f"id,n\n2,{added}\n").run()
    assert database.run(NUMBERS) == [(kept,), (added,)]


LONG = "0.12345678901234567891"
MERGE = f"MERGE INTO target.log l USING (SELECT 1 AS id, {LONG} AS n) s ON l.id = s.id"


@pytest.mark.parametrize(
    "script",
    [
        f"INSERT INTO target.log VALUES (1, 0.5), (2, {LONG})",
        "WITH t AS (SELECT * FROM source.t) INSERT INTO log (n, id) SELECT n::DECIMAL(38, 20), $id FROM t -- all",
        f"INSERT INTO target.log (id) VALUES ($id); UPDATE target.log l SET n = {LONG} WHERE l.id = $id",
        f"INSERT INTO target.log VALUES (1, DEFAULT), (2, {LONG})",
        f"CREATE SEQUENCE target.s; INSERT INTO target.log SELECT nextval('target.s'), {LONG}",
        f"INSERT INTO target.log (id) VALUES (1); UPDATE target.log SET (id, n) = (2, {LONG})",
        f"{MERGE} WHEN NOT MATCHED THEN INSERT (n, id) VALUES (s.n, s.id)",
        f"{MERGE} WHEN NOT MATCHED THEN INSERT VALUES (s.id, s.n)",
        f"INSERT INTO target.log VALUES (1, 0); {MERGE} WHEN MATCHED THEN UPDATE SET n = s.n",
    ],
)
def test_a_script_never_rounds_a_fraction_on_its_way_to_a_numeric(site, database, script):
    database.run("CREATE TABLE cdm.log (id INTEGER, n NUMERIC)")
    site.script(script, {"source/t.csv": f"n\n{LONG}\n"}, parameters={"id": 2})
    assert "a value for target.log.n would be rounded" in refusal(site)
    database.run("ALTER TABLE cdm.log ALTER n TYPE NUMERIC(38, 20)")
    site.run()
    assert database.run(NUMBERS)[-1] == (LONG,)


@pytest.mark.parametrize("action", ["UPDATE", "UPDATE SET *", "UPDATE BY NAME", "INSERT", "INSERT *", "INSERT BY NAME"])
def test_a_merge_of_whole_rows_never_rounds(tmp_path, database, action):
    database.run("CREATE SCHEMA cdm; CREATE TABLE cdm.log (id INTEGER, n NUMERIC)")
    row, when = (1, "MATCHED") if "UPDATE" in action else (2, "NOT MATCHED")
    script = f"""INSERT INTO log VALUES (1, 0);
        MERGE INTO log USING (SELECT {row} AS id, NUMBER AS n) s USING (id) WHEN {when} THEN {action}"""
    site = Site(tmp_path, "duckdb", database.url("cdm"))
    assert "be rounded" in refusal(site.script(script.replace("NUMBER", LONG)))
    site.script(script.replace("NUMBER", "0.25")).run()
    assert database.run(NUMBERS)[-1] == ("0.25",)


def test_checking_for_rounding_uses_no_id_and_looks_only_at_rows_that_are_written(site, database):
    database.run("CREATE TABLE cdm.log (id INTEGER, n NUMERIC)")
    site.script(f"""CREATE SEQUENCE target.ids; INSERT INTO target.log VALUES (nextval('target.ids'), 0.5);
        {MERGE} WHEN MATCHED AND s.n < 1 THEN UPDATE SET n = 0.25 WHEN MATCHED THEN UPDATE SET n = s.n
        WHEN NOT MATCHED THEN INSERT VALUES (s.id, s.n)""").run()
    assert database.run("TABLE cdm.log") == [(1, Decimal("0.25"))]


def test_a_statement_that_cannot_be_checked_for_rounding_is_refused(site, database):
    database.run("CREATE TABLE cdm.log (id INTEGER, n NUMERIC)")
    site.script(f"WITH new AS (INSERT INTO target.log VALUES (1, {LONG}) RETURNING id) SELECT * FROM new")
    assert "could be rounded" in refusal(site)


def test_a_long_default_keeps_its_digits(site, database):
    database.run(f"CREATE TABLE cdm.log (id INTEGER, n NUMERIC DEFAULT {LONG}); INSERT INTO cdm.log VALUES (1, 2)")
    appending(site).run()
    assert database.run("SELECT n FROM cdm.log ORDER BY id") == [(2,), (Decimal(LONG),)]


@pytest.mark.parametrize("number", ["0.25", "'1e-7'::float8"])
def test_a_kept_numeric_does_not_round_a_scripts_number_to_its_own_places(site, database, number):
    database.run(
        "CREATE TABLE cdm.log (id INTEGER, n NUMERIC); INSERT INTO cdm.log VALUES (1, 100000000000000000000.5)"
    )
    steps = [{"name": "log", "load": {"from": "source.t", "into": "target.log", "style": "append"}}]
    site.write({"steps": [*steps, {"name": "fill", "sql": "fill.sql"}]}, {"source/t.csv": "id\n2\n"})
    (site.folder / "fill.sql").write_text(f"UPDATE target.log SET n = {number} WHERE id = 2")
    assert "would be rounded to 1 decimal places" in refusal(site)
    (site.folder / "fill.sql").write_text("UPDATE target.log SET n = 20.50 WHERE id = 2")
    site.run()
    assert database.run(NUMBERS)[-1] == ("20.5",)


@pytest.mark.parametrize("style", ["replace", "append"])
def test_a_models_long_fraction_keeps_its_digits(site, database, style):
    database.run("CREATE TABLE cdm.log (id INTEGER, n NUMERIC)")
    model = f"""import decimal, pyarrow as pa
def model() -> pa.Table:
    return pa.table({{"id": [1], "n": [decimal.Decimal("{LONG}")]}})"""
    step = {"name": "m", "python": "m.py", "outputs": {"result": {"into": "target.log", "style": style}}}
    site.write({"steps": [step]}, {"m.py": model}).run()
    assert database.run(NUMBERS) == [(LONG,)]


def test_kept_rows_of_a_rounding_type_come_back_unchanged(site, database):
    database.run("""CREATE TABLE cdm.log (id INTEGER, n REAL, seen TIMESTAMP(0));
        INSERT INTO cdm.log SELECT -i, CASE i WHEN 1 THEN 3.4028235e38 WHEN 2 THEN 1e-45 ELSE 1.1 ^ (i - 250) END,
            TIMESTAMP '2020-01-01' + i * INTERVAL '1.7 s' FROM generate_series(1, 500) i""")
    before = database.run(earlier := "SELECT id, float4send(n), seen FROM cdm.log WHERE id < 0 ORDER BY id")
    refused = refusal(appending(site, "id,n,seen\n1,0.123456789012,2020-01-01 10:00:00.6\n2,16777217,\n3,0,\n4,0.1,\n"))
    assert "2 rows have a number that real would round" in refused
    assert "1 row has a finer fraction of a second than timestamp(0)" in refused
    appending(site, "id,n,seen\n1,0.12345679,2020-01-01 10:00:01.000\n").run()
    assert database.run(earlier) == before
    added = database.run("SELECT n::text, seen::text FROM cdm.log WHERE id = 1")
    assert added == [("0.12345679", "2020-01-01 10:00:01")]


def test_a_load_never_rounds_a_fraction_on_its_way_to_a_numeric(site, database):
    database.run("CREATE TABLE cdm.log (id INTEGER, n NUMERIC)")
    record = appending(site, f"id,n\n1,{LONG}\n2,0.30000000000000004\n3,1.50000000000000000000\n").run()
    assert database.run(NUMBERS) == [("0.30000000000000004",), ("1.5",)]
    (rejection,) = record.step("log").ledger["sources"]["t"]["rejections"]
    assert (rejection["reason"], rejection["first_line"]) == ("more digits than the declared type holds", 2)


def test_one_huge_value_does_not_round_the_floats_that_join_it(site, database):
    database.run("""CREATE TABLE cdm.measurement (measurement_id INTEGER, value_as_number NUMERIC);
        INSERT INTO cdm.measurement VALUES (1, 99999999999999999999)""")
    load = {"from": "source.t", "into": "target.measurement", "style": "append"}
    steps = [{"name": "load", "load": load}, {"name": "fill", "sql": "fill.sql"}]
    fill = "UPDATE target.measurement SET value_as_number = 2.345::float8 WHERE measurement_id = 2"
    accept = {name.replace("isrequired", "cdmfield"): why for name, why in accepting_blanks("measurement").items()}
    site.write(
        {"cdm": "5.4", "steps": steps, "accept": accept}, {"source/t.csv": "measurement_id\n2\n", "fill.sql": fill}
    )
    assert "added ones would be rounded to 0 places" in refusal(site)
    database.run("ALTER TABLE cdm.measurement ALTER value_as_number TYPE NUMERIC(38, 10)")
    site.run()
    assert database.run("SELECT min(value_as_number) FROM cdm.measurement") == [(Decimal("2.345"),)]
