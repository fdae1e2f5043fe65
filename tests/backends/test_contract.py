"""What every engine and every target must do. A new backend joins with a line in `ENGINES` or `TARGETS`."""

import pickle
import random
import sqlite3
from contextlib import ExitStack, closing, contextmanager
from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import count
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from backends.local_spark import ON_SPARK
from backends.sites import Site
from backends.test_buckets import bucket  # noqa: F401 - a fixture
from origins.published import Published
from pyarrow import parquet

from suture import SutureError
from suture.backends import claims
from suture.backends.registry import ENGINE_NAMES, backend_of, open_engine, open_store, open_target, publish
from suture.backends.store import InitialTables, Publication
from suture.core.origins import published_tables
from suture.core.plan import Statement, Write
from suture.core.schema import Column, ReadOptions

pytestmark = pytest.mark.slow

# Each is an engine, and the kind of target that it writes.
ENGINES = ["duckdb:duckdb", "postgres:postgres", pytest.param("spark:folder", marks=ON_SPARK)]
TARGETS = [
    *(f"duckdb:{kind}" for kind in ("duckdb", "sqlite", "folder", "postgres", "bucket")),
    "postgres:postgres",
    pytest.param("spark:catalog", marks=ON_SPARK),
]
every_engine = pytest.mark.parametrize("place", ENGINES, indirect=True)
every_target = pytest.mark.parametrize("place", TARGETS, indirect=True)
every_shared_lock = pytest.mark.parametrize("place", ["duckdb:sqlite", "duckdb:postgres"], indirect=True)

WORDS = [Column("n", "integer"), Column("word")]
HEADINGS = {
    "runs": "Runs",
    "targets": "Targets",
    "read_in_place": "Read without a copy",
    "has_transactions": "A failed step is rolled back",
    "changes_rows": "Scripts `UPDATE` and `DELETE`",
    "has_functions": "Scripts define macros",
    "has_resource_limits": "`--memory-limit`, `--threads`",
}


class Place:
    def __init__(self, engine_name, location, master, folder):
        self.engine_name, self.location, self.master, self.folder = engine_name, location, master, folder
        self._serial = count()

    def store(self):
        return open_target(self.location, self.master)

    def site(self, name="pipeline"):
        return Site(self.folder / name, self.engine_name, self.location, spark=self.master)

    def new_work(self):
        (work := self.folder / f"run-{next(self._serial)}").joinpath("out").mkdir(parents=True)
        return work

    def engine(self, purpose, work=None):
        return open_engine(self.engine_name, work or self.new_work(), purpose, self.store(), spark=self.master)

    def source(self, rows):
        parquet.write_table(rows, file := self.folder / f"source{next(self._serial)}.parquet")
        return open_store("source", str(file)).open(file.stem, ReadOptions())

    @contextmanager
    def publishing(self, tables, *, dropped=(), state="{}"):
        """Opens the engine for a run that makes these tables anew, and publishes them after the block."""
        store, work = self.store(), self.new_work()
        with store.lock():
            initial = InitialTables((), (), {*tables, *dropped}.intersection(store.published().names))
            store.begin_staging(work, initial)
            with open_engine(self.engine_name, work, "run", store, spark=self.master) as engine:
                store.fill_staging(engine, initial)
                yield engine
                publish(store, engine, work, Publication(tables, dropped, state, made=tables))

    def publish(self, tables, **how):
        with self.publishing(list(tables), **how) as engine:
            for name, rows in tables.items():
                write(engine, name, rows)

    def contents(self):
        store = self.store()
        tables = {name: store.open(name, ReadOptions()) for name in store.tables()}
        return {name: rows_of(table.typed_batches(table.schema.names)) for name, table in tables.items()}


@pytest.fixture
def place(request, tmp_path):
    (engine_name, kind), given = request.param.split(":"), request.getfixturevalue
    location = {
        "duckdb": lambda: tmp_path / "target.duckdb",
        "sqlite": lambda: tmp_path / "target.sqlite",
        "folder": lambda: tmp_path / "target",
        "postgres": lambda: given("database").url("cdm"),
        "bucket": lambda: given("bucket").s3("out"),
        "catalog": lambda: f"catalog://{given('spark').new_database()}",
    }[kind]()
    return Place(engine_name, str(location), given("spark").master if engine_name == "spark" else None, tmp_path)


def rows_of(batches):
    return sorted((tuple(row.values()) for batch in batches for row in batch.to_pylist()), key=lambda row: row[0])


def held(engine, name="t", role="target"):
    return rows_of(engine.batches(f"SELECT * FROM {engine.table(role, name)}"))


def write(engine, name, rows, style="replace"):
    engine.load("given", WORDS, rows)
    written = engine.write(Write(name, "SELECT * FROM given", WORDS, style, key=["n"]))
    engine.drop("given")
    return written


def execute(engine, text, **how):
    with engine.transaction():
        return engine.execute(Statement(text, "one.sql", 1, {}), **how)


def random_rows():
    """A column of each type. Each has its extremes, a null, and random values."""
    rng, texts = random.Random(5), ["", " a ", "007", "it's", '"', "\\N", "a,b\tc\r\nd", "é漢😀"]
    day, moment = date(1900, 1, 1), datetime(1969, 12, 31, 23, 59, 59, 999_999)
    columns = {
        "whole": [2**63 - 1, -(2**63), *(rng.randint(-(10**12), 10**12) for _ in range(38))],
        "fraction": [0.1 + 0.2, 1e-300, *(rng.uniform(-1e9, 1e9) for _ in range(38))],
        "price": [Decimal("9" * 16 + ".9999"), *(Decimal(rng.randint(-(10**9), 10**9)).scaleb(-4) for _ in range(39))],
        "word": [*texts, *("".join(rng.sample(texts, 3)) for _ in range(32))],
        "day": [date.max, *(day + timedelta(rng.randrange(60_000)) for _ in range(39))],
        "moment": [moment, *(moment + timedelta(microseconds=rng.randrange(10**15)) for _ in range(39))],
        "yes": [rng.random() < 0.5 for _ in range(40)],
    }
    return pa.table({"n": range(41), **{name: [*values, None] for name, values in columns.items()}})


def test_every_engine_is_under_contract():
    assert [getattr(case, "values", [case])[0].partition(":")[0] for case in ENGINES] == list(ENGINE_NAMES)


def test_the_manual_has_the_engines_declared_capabilities():
    rows = [["", *(f"`{name}`" for name in ENGINE_NAMES)], ["---"] * (len(ENGINE_NAMES) + 1)]
    for field, heading in HEADINGS.items():
        values = (getattr(backend_of(name).capabilities, field) for name in ENGINE_NAMES)
        rows.append([heading, *({True: "Yes", False: "No"}.get(value, value) for value in values)])
    page = Path(__file__).parents[2] / "docs" / "guides" / "databases.md"
    assert "".join(f"| {' | '.join(row)} |\n" for row in rows) in page.read_text("utf-8")


@every_engine
def test_rows_are_replaced_appended_and_upserted(place):
    with place.engine("throwaway") as engine:
        write(engine, "t", [(9, "gone")])
        assert write(engine, "t", [(1, "a"), (2, None)]) == 2
        assert write(engine, "t", [(3, "c")], "append") == 1
        assert write(engine, "t", [(2, "b"), (4, "d")], "upsert") == 2
        assert (held(engine), engine.count("t")) == (list(enumerate("abcd", 1)), 4)
        assert [column[:2] for column in engine.columns("target", "t")] == [("n", "integer"), ("word", "text")]
        engine.discard(["absent"], ["t"])
        assert (held(engine), engine.objects("target")) == ([], {"t": "table"})
        engine.discard(["t"], [])
        assert engine.columns("target", "t") is None


@every_engine
def test_a_column_that_is_dropped_and_added_again_is_empty(place):
    with place.engine("throwaway") as engine:
        write(engine, "t", [(1, "a")])
        engine.drop_columns(["t"], ["word"])
        assert held(engine) == [(1,)]
        execute(engine, engine.dialect.add_column(f"target.{engine.spelt('target', 't')}", Column("word")))
        assert held(engine) == [(1, None)]


@every_engine
def test_a_failed_transaction_is_rolled_back_if_the_engine_says_so(place):
    with place.engine("throwaway") as engine:
        write(engine, "t", [(1, "a")])
        engine.seal()
        with pytest.raises(SutureError), engine.transaction():
            for text in ("INSERT INTO target.t VALUES (2, 'b')", "SELECT absent FROM target.t"):
                engine.execute(Statement(text, "one.sql", 1, {}))
        assert engine.count("t") == (1 if engine.capabilities.has_transactions else 2)


@every_engine
def test_scripts_change_rows_if_the_engine_says_so(place):
    with place.engine("throwaway") as engine:
        write(engine, "t", [(1, "a"), (2, "b")])
        engine.seal()
        if engine.capabilities.changes_rows:
            assert execute(engine, "DELETE FROM target.t WHERE n = 2") == 1
        else:
            with pytest.raises(SutureError, match="cannot DELETE"):
                execute(engine, "DELETE FROM target.t WHERE n = 2")


@every_engine
def test_after_sealing_only_the_target_can_be_written(place):
    with place.engine("run") as engine:
        engine.copy_in("source", "t", place.source(pa.table({"n": [1]})))
        engine.seal()
        assert execute(engine, "CREATE TABLE target.t AS SELECT * FROM source.t") == 1
        for text in ("INSERT INTO source.t VALUES (2)", f"COPY target.t TO '{place.folder / 'copy.csv'}'"):
            with pytest.raises(SutureError):
                execute(engine, text)
        assert held(engine, role="source") == held(engine) == [(1,)]
        assert not (place.folder / "copy.csv").exists()


@every_engine
def test_a_dry_run_checks_statements_and_moves_no_rows(place):
    with place.engine("dry_run") as engine:
        engine.create("target", {"t": WORDS})
        engine.seal()
        execute(engine, "INSERT INTO target.t VALUES (1, 'a')", dry_run=True)
        with pytest.raises(SutureError, match="absent"):
            execute(engine, "INSERT INTO target.t SELECT absent, word FROM target.t", dry_run=True)
        assert engine.count("t") == 0


@every_engine
def test_the_objects_and_columns_follow_each_change(place):
    def seen(engine):
        tables = sorted(engine.objects("target"))
        return {name: [column.name for column in engine.columns("target", name)] for name in tables}

    with place.engine("run") as engine:
        engine.seal()
        assert (seen(engine), engine.columns("target", "t")) == ({}, None)
        write(engine, "t", [(1, "a")])
        before = seen(engine)
        assert engine.counts(["t", "absent"]) == {"t": 1}
        execute(engine, "ALTER TABLE target.t ADD COLUMN more INT")
        assert seen(engine) == {"t": [*before["t"], "more"]}
        engine.drop_columns(["t"], ["more"])
        assert seen(engine) == before
        with pytest.raises(KeyError), engine.transaction():
            engine.create("target", {"u": WORDS})
            assert seen(engine).keys() == {"t", "u"}
            raise KeyError
        assert ("u" in seen(engine)) != engine.capabilities.has_transactions
        engine.discard(["t", "u"], ())
        assert seen(engine) == {}


@every_engine
@pytest.mark.parametrize("purpose", ["run", "throwaway"])
def test_only_a_runs_tables_and_state_outlive_the_engine(place, purpose):
    with place.engine(purpose, work := place.new_work()) as engine:
        assert engine.load_state() is None
        write(engine, "t", [(1, "a")])
        engine.save_state("it's saved")
    with place.engine("run", work) as engine:
        wanted = ({"t": "table"}, "it's saved") if purpose == "run" else ({}, None)
        assert (engine.objects("target"), engine.load_state()) == wanted
    assert place.contents() == {}


@every_engine
def test_a_reader_can_make_work_tables_and_leaves_the_target_alone(place):
    place.publish({"t": [(1, "a")]})
    store = place.store()
    version = store.version_for(["t"])
    with place.engine("read") as engine:
        if not engine.read_in_place("target", place.location):
            engine.copy_in("target", "t", store.open("t", ReadOptions()))
        engine.seal()
        engine.stage("counted", engine.query(Statement("SELECT count(*) AS n FROM target.t", "one.sql", 1, {})))
        assert engine.fetch("SELECT n FROM counted") == [(1,)]
    assert store.version_for(["t"]) == version


@every_target
def test_values_of_every_type_come_back_unchanged(place):
    rows = random_rows()
    with place.publishing(["t"]) as engine:
        engine.copy_in("target", "t", place.source(rows))
        assert held(engine) == rows_of(rows.to_batches())
    assert place.contents() == {"t": rows_of(rows.to_batches())}


@every_target
def test_publishing_replaces_and_drops_what_it_names_and_other_tables_stay(place):
    place.publish({"others": [(7, "theirs")], "old": [(1, "a")], "t": [(1, "a")]}, state="first")
    version, fingerprint = place.store().version(), place.store().fingerprint("t")
    place.publish({"t": [(2, "b"), (3, "c")], "empty": []}, dropped=["old"], state="it's the second")
    assert place.contents() == {"others": [(7, "theirs")], "t": [(2, "b"), (3, "c")], "empty": []}
    store = place.store()
    assert (set(store.published().names), store.published().state) == ({"others", "t", "empty"}, "it's the second")
    assert store.version() != version and store.fingerprint("t") != fingerprint
    assert store.row_counts(["t", "empty", "old"]) == {"t": 2, "empty": 0}
    assert (store.is_empty("empty"), store.is_empty("t"), store.open("old", ReadOptions())) == (True, False, None)


@every_target
def test_tracking_tables_are_opened_by_name_and_never_listed(place):
    ours, theirs = published_tables("ward"), published_tables("Another ward")
    for tables in (dict.fromkeys((*ours, *theirs), (1, "a")), {name: (2, name) for name in ("t", *ours)}):
        with place.publishing(list(tables)) as engine:
            for name, (origin, text) in tables.items():
                query = f"SELECT '{text}' AS table_name, {origin} AS origin"
                engine.write(Write(name, query, [Column("origin", "integer"), Column("table_name")]))
    for store in (place.store(), open_store("source", place.location, place.master)):
        assert (store.tables(), store.passed_over()) == (["t"], [])
    target = place.store()
    assert set(target.published().names) == {"t", *ours, *theirs}
    with place.engine("read") as engine:
        is_in_place = engine.read_in_place("target", place.location)
        for name in (*ours, *theirs):
            table, wanted = target.open(name, ReadOptions()), [(2, name) if name in ours else (1, "a")]
            if not is_in_place:
                engine.copy_in("target", name, table)
            assert rows_of(table.typed_batches(table.schema.names)) == held(engine, name) == wanted
            assert engine.columns("target", name)
    assert target.open(published_tables("absent").origins, ReadOptions()) is None


@every_target
def test_publishing_is_all_or_nothing(place):
    place.publish({"a": [(1, "a")], "old": []}, state="first")
    before, is_publishing = place.contents(), False
    with pytest.raises(SutureError), place.publishing(["a", "b"], dropped=["old"], state="second") as engine:
        engine.copy_in("source", "t", place.source(pa.table({"word": ["not a number"]})))
        write(engine, "a", [(2, "b")])
        # This view fails only when it is read, which is after `a` has been dealt with.
        execute(engine, "CREATE VIEW target.b AS SELECT CAST(word AS INTEGER) AS n FROM source.t")
        assert place.contents() == before
        is_publishing = True
    assert is_publishing
    assert (place.contents(), place.store().published().state) == (before, "first")
    place.publish({"c": []})
    assert place.contents() == before | {"c": []}


IDS = random.Random(7).sample(range(1, 1000), 60)
VALUES = ", ".join(f"({n}, '{'aB é'[n % 4]}{n % 7}')" for n in IDS)


def files(folder, given):
    rows = pa.table({"id": IDS})
    cells = ('"two\nlines"', "plain", "plain\n", "one,too many")
    (folder / "text.csv").write_text("id,word\n" + "".join(f"{n},{cells[n % 4 * (n > 100)]}\n" for n in IDS))
    parquet.write_table(rows, folder / "whole.parquet", row_group_size=7)
    parquet.write_table(rows.append_column("file_row_number", [IDS]), folder / "clash.parquet")
    (folder / "parts").mkdir()
    for n in range(12):
        parquet.write_table(rows.slice(5 * n, 5), folder / "parts" / f"part-{n}.parquet")
    pyreadstat.write_xport(pd.DataFrame({"id": IDS}), folder / "sas.xpt")
    return folder


def sqlite_file(folder, given):
    with closing(sqlite3.connect(file := folder / "ward.sqlite", isolation_level=None)) as connection:
        connection.executescript(f"""
            CREATE TABLE t (id INT, word TEXT); INSERT INTO t VALUES {VALUES}; CREATE INDEX by_id ON t (id);
            DELETE FROM t WHERE id % 5 = 0; CREATE VIEW v AS SELECT * FROM t WHERE id > 100""")
    return file


def duckdb_file(folder, given):
    with duckdb.connect(file := folder / "ward.duckdb") as connection:
        connection.execute(f"""
            CREATE TABLE t (id INT, word TEXT); INSERT INTO t VALUES {VALUES};
            CREATE TABLE gaps AS FROM t; DELETE FROM gaps WHERE id % 5 = 0;
            CREATE TABLE clash AS SELECT id, id AS rowid FROM t;
            CREATE VIEW plain AS FROM t WHERE id > 100; CREATE VIEW sorted AS FROM t ORDER BY id DESC;
            CREATE VIEW tied AS FROM t ORDER BY id % 3;
            CREATE VIEW joined AS SELECT t.word, id FROM t JOIN gaps USING (id);
            CREATE VIEW grouped AS SELECT hash(range % 900) % 1000 AS id, count(*) FROM range(300000) GROUP BY 1""")
    return file


def postgres_schema(folder, given):
    given("database").run(f"""
        CREATE SCHEMA ward; CREATE TABLE ward.t ("Word" TEXT, id INT); INSERT INTO ward.t (id, "Word") VALUES {VALUES};
        CREATE TABLE ward.keyed AS TABLE ward.t; ALTER TABLE ward.keyed ADD PRIMARY KEY (id);
        CREATE VIEW ward.v AS SELECT nullif("Word", 'a0') AS word, id FROM ward.t""")
    return given("database").url("ward")


def other_database(folder, given):
    table = "numbered.t"
    create = f"CREATE TABLE {table} (id INT, word TEXT)"
    given("mariadb").run("CREATE DATABASE numbered", create, f"INSERT INTO {table} VALUES {VALUES}")
    return given("mariadb").url() + "?schema=numbered"


def spark_catalog(folder, given):
    name = given("spark").new_database()
    given("spark").sql(f"CREATE TABLE {name}.t AS SELECT /*+ REPARTITION(3) */ n, id FROM VALUES {VALUES} t (id, n)")
    given("as_if_large")
    return f"catalog://{name}"


def check_lines(place, source):
    """A script leaves out the odd ids. The lines that are recorded for them must be those that a reader gives."""
    store, wanted = open_store("source", str(source), place.master), set()
    for name in store.tables():
        table = store.open(name, ReadOptions())
        for batch in table.read([table.columns.index("id")]):
            rows = (row.values() for row in batch.to_pylist())
            wanted |= {(name, line) for line, fault, cell in rows if fault is not None or int(cell) % 2}
    script = "CREATE TABLE target.of_{0} AS SELECT id FROM source.{0} WHERE CAST(id AS INTEGER) % 2 = 0"
    place.site().script(";".join(map(script.format, store.tables()))).run(source=source)
    assert Published(place.location).fates().keys() == wanted
    assert {name for name, _ in wanted} == set(store.tables())


@every_engine
@pytest.mark.parametrize("make", [files, sqlite_file, duckdb_file, postgres_schema])
def test_a_source_row_has_the_line_that_its_reader_gives_it(place, make, tmp_path, request):
    (folder := tmp_path / "delivery").mkdir()
    check_lines(place, make(folder, request.getfixturevalue))


@pytest.mark.parametrize(
    ("place", "make"),
    [
        pytest.param("duckdb:duckdb", other_database, marks=pytest.mark.xdist_group("mariadb")),
        pytest.param("spark:folder", spark_catalog, marks=ON_SPARK),
    ],
    indirect=["place"],
)
def test_so_has_a_row_of_a_mariadb_or_spark_table(place, make, tmp_path, request):
    check_lines(place, make(tmp_path, request.getfixturevalue))


def assert_locked(place):
    with pytest.raises(SutureError, match="another run is writing"), place.store().lock():
        pass


@every_target
def test_one_run_has_the_lock_at_a_time(place):
    for _ in range(2):
        with place.store().lock():
            assert_locked(place)


@pytest.mark.parametrize("place", ["duckdb:bucket", pytest.param("spark:catalog", marks=ON_SPARK)], indirect=True)
def test_a_run_on_another_machine_is_refused_until_the_first_is_silent(place, tmp_path, monkeypatch):
    with pytest.raises(SutureError, match="another took the target over"), place.publishing(["words"]) as engine:
        engine.create("target", {"words": WORDS})
        # Machines differ in that they do not share the files that Suture locks.
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
        with pytest.raises(SutureError, match=r"on another machine.*10 minutes"), place.store().lock():
            pass
        monkeypatch.setattr(claims, "EXPIRY_SECONDS", 0)
        with place.store().lock():
            pass
    with (store := place.store()).lock():
        assert "words" not in store.published().names
    assert store.claims() == {}


@every_shared_lock
def test_the_target_stays_locked_while_a_run_or_its_worker_has_it(place):
    with ExitStack() as publishing:
        with (store := place.store()).lock():
            ticket = store.share_lock()
            assert_locked(place)
            publishing.enter_context(pickle.loads(pickle.dumps(store)).joining_lock(ticket))
            assert_locked(place)
        assert_locked(place)
    with place.store().lock():
        pass


@every_shared_lock
def test_a_worker_is_refused_once_its_run_has_released_the_lock(place):
    def assert_refused():
        with pytest.raises(SutureError, match="no longer holds"), place.store().joining_lock(ticket):
            pass

    with (store := place.store()).lock():
        ticket = store.share_lock()
    assert_refused()
    with (later := place.store()).lock():
        assert_refused()
        later.share_lock()
        assert_refused()
