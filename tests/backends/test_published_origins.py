"""A target's tables, ledger, origins and fates change together, and nothing else of a run's tracking is published."""

import signal
import subprocess
import sys

import pytest
from backends import test_contract
from backends.local_spark import ON_SPARK
from backends.test_buckets import bucket  # noqa: F401 - a fixture
from backends.test_contract import TARGETS, every_engine
from ids.hospital import PEOPLE
from origins.meaning import meaning, stored_rows
from pipeline.test_interruptions import KILLER, RECORD, SETTLEMENT

from suture import SutureError
from suture.core.origins import LINES, published_tables
from suture.core.schema import ReadOptions

pytestmark = pytest.mark.slow

place = test_contract.place
every_target = pytest.mark.parametrize("place", [*TARGETS, pytest.param("spark:folder", marks=ON_SPARK)], indirect=True)
SOURCE = {
    "source/visits.csv": "id,ward\n1,a\n2,a\n3,b\nragged,row,here\n4,c\n5,b\n",
    "source/labs.csv": "id\n1\n2\n2\n",
}
COLUMNS = {"stays": ["id", "ward"], "wards": ["ward", "n"], "tests": ["id"]}


def write(site, *, without=1, last="", name="ward"):
    scripts = {
        "stays": f"CREATE TABLE target.stays AS SELECT * FROM source.visits WHERE id <> '{without}'",
        "wards": "CREATE TABLE target.wards AS SELECT ward, count(*) AS n FROM source.visits WHERE id > '1' GROUP BY 1",
        "tests": f"CREATE TABLE target.tests AS SELECT * FROM source.labs WHERE id <> '{without}'; {last}",
    }
    pipeline = {"name": name, "steps": [{"name": step, "sql": f"{step}.sql"} for step in scripts]}
    return site.write(pipeline, SOURCE | {f"{step}.sql": text for step, text in scripts.items()})


def result(place):
    """Returns the tables and what is said of them, having checked that the target has nothing else."""
    store = place.store()
    assert {name: store.open(name, ReadOptions()).columns for name in store.tables()} == COLUMNS
    assert set(store.published().names) == {*COLUMNS, *published_tables("ward")[:2]}
    tables = {name: sorted(stored_rows(store, name)) for name in COLUMNS}
    return tables, meaning(place.location, spark=place.master)


def lines(said, table):
    return sorted(sorted(line for _, line in row[4]) for row in said.origins.elements() if row[0] == table)


@every_target
def test_partial_runs_and_other_pipelines_and_targets_leave_the_origins_as_they_are(place, tmp_path):
    (site := write(place.site())).run()
    _, said = first = result(place)
    assert [lines(said, table) for table in COLUMNS] == [[[3], [4], [6], [7]], [[3], [4, 7], [6]], [[3], [4]]]
    assert sorted((where.fate, *line) for where, line in said.fates) == [
        ("filtered", "labs", 2),
        ("filtered", "visits", 2),
        ("rejected", "visits", 5),
    ]
    for part in ({"steps": ["wards"]}, {"from_step": "tests"}):
        site.run(**part)
        assert result(place) == first
    if place.engine_name != "postgres":
        write(site, without=2).run(target=str(tmp_path / "trial"))
        assert result(place) == first
    other = place.site("other").script("CREATE TABLE target.other AS SELECT * FROM source.labs", SOURCE, name="Other")
    other.run()
    theirs = meaning(place.location, "Other", place.master)
    assert (meaning(place.location, spark=place.master), lines(theirs, "other")) == (said, [[2], [3], [4]])
    write(site, without=2).run()
    assert meaning(place.location, "Other", place.master) == theirs
    assert lines(meaning(place.location, spark=place.master), "tests") == [[2]]


MOMENTS = [
    (RECORD, 2),
    (f"{SETTLEMENT}._count_arrivals", 1),
    # The settled state is saved, and the tables still have their hidden columns.
    (f"{SETTLEMENT}._remove_tracking", 0),
    (f"{SETTLEMENT}.settle", 1),
]


@every_engine
def test_after_a_kill_the_earlier_result_stands_and_resume_gives_the_new_one(place, request):
    site, results = place.site(), {}
    for without in (2, 1):
        write(site, without=without).run()
        results[without] = result(place)
    # A process of its own would have to start Spark again.
    spark = [request.getfixturevalue("spark").connect_url] if place.master else []
    (site.folder / "suture.local.yaml").write_text("source: source\n")
    for (where, times), without in zip(MOMENTS, (2, 1, 2, 1), strict=True):
        write(site, without=without)
        killed = subprocess.run([sys.executable, "-c", KILLER, site.folder, place.location, where, str(times), *spark])
        assert killed.returncode == -signal.SIGKILL
        assert result(place) == results[3 - without]
        record = site.resume()
        assert (record.notes, record.ledger) == ([], results[without][1].ledger)
        assert result(place) == results[without], where
    databases = request.getfixturevalue("spark").sql("SHOW DATABASES") if spark else []
    assert not [name for (name,) in databases if name.startswith("suture_")]


@every_engine
def test_a_run_that_is_paused_or_fails_changes_nothing_and_goes_on_after_an_edit(place, monkeypatch):
    site, results = place.site(), {}
    for without in (2, 1):
        write(site, without=without).run()
        results[without] = result(place)

    asked = []

    def pause_after_a_step(record):
        if record.steps and record.steps[0].status == "done" and not asked:
            asked.append(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)

    assert write(site, without=2).run(pause_after_a_step).status == "paused"
    assert result(place) == results[1]
    site.resume()
    assert result(place) == results[2]

    with pytest.raises(SutureError, match="absent"):
        write(site, without=3, last="SELECT absent FROM source.labs").run()
    assert result(place) == results[2]
    write(site, without=1).resume()
    assert result(place) == results[1]

    def refuse(*_):
        raise SutureError("the disk is full")

    # The first time all is resumed as it was, and the second time steps are edited after the origins were settled.
    for before, failed, resumed in ((1, 2, 2), (2, 3, 1)):
        with monkeypatch.context() as patch, pytest.raises(SutureError, match="disk is full"):
            patch.setattr(type(place.store()), "publish", refuse)
            write(site, without=failed).run()
        assert result(place) == results[before]
        write(site, without=resumed).resume()
        assert result(place) == results[resumed]


@pytest.fixture(params=["duckdb_into_postgres", "postgres"])
def engine_in_postgres(request):
    return request.getfixturevalue(f"{request.param}_site")


def test_postgres_writes_the_origins_again_beside_a_reader_and_keeps_their_grants(database, engine_in_postgres):
    site, table = write(engine_in_postgres), f"cdm.{published_tables('ward').origins}"
    grants = f"SELECT relacl::text FROM pg_class WHERE oid = '{table}'::regclass"
    site.run()
    database.run(f"GRANT SELECT ON {table} TO pg_monitor")
    first = database.run(grants), meaning(database.url("cdm"))
    with database.connect() as reader:
        reader.execute(f"BEGIN; SELECT FROM {table}")
        site.run()
    assert (database.run(grants), meaning(database.url("cdm"))) == first


def test_a_refresh_of_postgres_writes_few_rows_though_every_line_has_moved(database, duckdb_into_postgres_site):
    site, people = duckdb_into_postgres_site, [f"H{n},1970" for n in range(9000)]
    script = f"{PEOPLE} WHERE mrn NOT LIKE '%77'"
    site.script(script, {"source/people.csv": "\n".join(["mrn,born", *people])}, cdm="5.4").run()
    between = database.run("SELECT pg_current_xact_id()::xid::text")[0][0]
    people = ["NEW,1980", *people[:5000], *people[5001:]]
    site.script(script, {"source/people.csv": "\n".join(["mrn,born", *people])}, cdm="5.4").run()

    origins, fates, ids = published_tables("ward")
    written = f"SELECT count(*) FROM cdm.{{}} WHERE age(xmin) <= age('{between}'::xid)"
    tables = ("person", ids, f"suture_packed_{origins}", f"suture_packed_{fates}")
    assert [database.run(written.format(table))[0][0] for table in tables] == [1, 1, 3, 1]
    lines = {person.split(",")[0]: line for line, person in enumerate(people, 2)}
    joined = f"SELECT person_source_value, origin % {LINES} FROM cdm.person JOIN cdm.{origins} ON row_id = person_id"
    assert dict(database.run(joined)) == {mrn: line for mrn, line in lines.items() if not mrn.endswith("77")}
    left_out = database.run(f"SELECT origin % {LINES} FROM cdm.{fates} ORDER BY 1")
    assert left_out == [(line,) for mrn, line in lines.items() if mrn.endswith("77")]


def test_a_sites_partitions_and_constraints_in_postgres_get_no_hidden_column(database, engine_in_postgres):
    database.run("""CREATE SCHEMA cdm;
        CREATE TABLE cdm.stays (id TEXT PRIMARY KEY, ward TEXT NOT NULL CHECK (ward <> '')) PARTITION BY LIST (id);
        CREATE TABLE cdm.first PARTITION OF cdm.stays FOR VALUES IN ('1');
        CREATE TABLE cdm.others PARTITION OF cdm.stays DEFAULT""")
    script = """INSERT INTO target.stays SELECT * FROM source.visits;
        CREATE TABLE target.keyed (id TEXT PRIMARY KEY); INSERT INTO target.keyed SELECT id FROM target.stays;
        CREATE VIEW target.shown AS SELECT * FROM target.stays"""
    for _ in range(2):
        assert engine_in_postgres.script(script, SOURCE).run().ledger["visits"]["loaded"] == 5
    found = database.run("""SELECT table_name, string_agg(column_name, ' ' ORDER BY ordinal_position)
        FROM information_schema.columns WHERE table_schema = 'cdm' GROUP BY 1""")
    ours = {"suture_state", *(prefix + name for name in published_tables("ward") for prefix in ("", "suture_packed_"))}
    wanted = dict.fromkeys(("stays", "first", "others", "shown"), "id ward") | {"keyed": "id"}
    assert {table: columns for table, columns in found if table not in ours} == wanted
