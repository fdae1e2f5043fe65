"""A source table's `key:` rejects repeats, and keeps a row's id through corrections."""

import pickle

import duckdb
import pyarrow as pa
import pytest
from backends.sites import Site
from ids.hospital import PEOPLE, PEOPLE_RULES, VISITS
from steps.coded import vocabulary

import suture
from suture.backends.folder import Files
from suture.core.schema import ReadOptions
from suture.readers.pieces import cut
from suture.readers.row_filters import WithFaults

LABS = {"from": "source.labs", "code": "code", "vocabulary": "Std", "person": "mrn", "start": "day"}
STEPS = [
    {"name": "people", "sql": "people.sql"},
    {"name": "visits", "sql": "visits.sql"},
    {"name": "labs", "standardise": LABS | {"default_table": "measurement"}},
]
FILES = {"people.sql": PEOPLE, "visits.sql": VISITS} | {n: text for n, text in vocabulary().items() if "/" in n}
FILES["source/people.csv"] = "mrn,born\nANN,1970-01-01\nBOB,1980-01-01\n"
KEYS = {"stays": {"key": "stay"}, "labs": {"key": ["batch", "n"]}, "people": {"key": ["mrn"]}}


def reasons(record, table):
    return {o["clause"]: o["rows"] for o in record.ledger[table]["outcomes"] if o["fate"] == "rejected"}


def test_a_key_keeps_ids_through_corrections_but_not_for_another_patient(tmp_path):
    site = Site(tmp_path, "duckdb", tmp_path / "omop.duckdb", vocab=tmp_path / "vocab")

    def run(sources, stays, labs):
        files = {"source/stays.csv": f"stay,mrn,day\n{stays}", "source/labs.csv": f"batch,n,mrn,day,code\n{labs}"}
        record = site.write({"cdm": "5.4", "sources": sources, "steps": STEPS}, FILES | files).run()
        tables = site.tables(["visit_occurrence", "measurement"])
        visits = {row["visit_source_value"]: row["visit_occurrence_id"] for row in tables["visit_occurrence"]}
        return record, visits | {
            row["measurement_source_value"]: row["measurement_id"] for row in tables["measurement"]
        }

    first = {"S1": 1, "S2": 2, "x": 1, "y": 2}
    stays, labs = "S1,ANN,2020-01-01\nS2,BOB,2020-01-02\n", "1,23,ANN,2020-01-01,x\n12,3,BOB,2020-01-02,y\n"
    assert run({}, stays, labs)[1] == first
    assert run(KEYS, stays, labs)[1] == first

    # S1 has a new date and x a new date and code. S2 and y turn out to be ANN's.
    stays = "S2,ANN,2020-01-02\nS1,ANN,2020-03-03\nS1,BOB,2020-04-04\n,BOB,2020-05-05\n"
    labs = "12,3,ANN,2020-01-02,y\n1,23,ANN,2020-03-03,z\n1,23,ANN,2020-01-01,x\n1,,ANN,2020-01-01,w\n"
    record, ids = run(KEYS, stays, labs)
    assert ids == {"S1": 1, "S2": 3, "z": 1, "y": 3}
    for table in ("stays", "labs"):
        assert reasons(record, table) == {"blank key": 1, "repeated key: an earlier row has it": 1}
    assert run({"labs": KEYS["labs"]}, "S2,ANN,2020-01-02\nS1,ANN,2020-03-03\n", labs)[1] == ids


@pytest.mark.parametrize(("table", "key"), [("labs", ["n", "batch"]), ("labs", ["n"]), ("results", ["batch", "n"])])
def test_rows_keep_their_ids_when_their_key_or_their_tables_name_changes(tmp_path, table, key):
    site = Site(tmp_path, "duckdb", tmp_path / "omop.duckdb", vocab=tmp_path / "vocab")

    def run(table, key, day, **options):
        files = {f"source/{table}.csv": f"batch,n,mrn,day,code\n1,2,ANN,{day},x\n1,3,BOB,2020-01-02,y\n"}
        files["source/more.csv"] = f"n,mrn,day,code\n1,ANN,{options.pop('other', '2021-01-01')},z\n"
        labs = (
            {"name": name, "standardise": STEPS[2]["standardise"] | {"from": f"source.{name}"}}
            for name in (table, "more")
        )
        sources = {table: {"key": key}, "more": {"key": "n"}}
        site.write({"cdm": "5.4", "sources": sources, "steps": [STEPS[0], *labs]}, FILES | files).run(**options)
        rows = site.tables(["measurement"])["measurement"]
        return {row["measurement_source_value"]: row["measurement_id"] for row in rows}

    first = run("labs", ["batch", "n"], "2020-01-01")
    # The other table's key still counts in that run, and the new key counts from the next.
    assert run(table, key, "2020-01-01", other="2021-06-06", full=False) == first == {"x": 1, "y": 2, "z": 3}
    assert run(table, key, "2020-03-03") == first


def test_the_key_of_persons_who_are_known_by_nothing_else_may_not_change(tmp_path):
    site = Site(tmp_path, "duckdb", tmp_path / "omop.duckdb")

    def run(header, *key, **options):
        files = {"source/people.csv": f"{header},born\nANN,1970-01-01\n"}
        sources = {"people": {"key": key}}
        site.script(PEOPLE.replace("mrn FROM", "NULL FROM"), files, cdm="5.4", sources=sources).run(**options)
        return [row["person_id"] for row in site.tables(["person"])["person"]]

    assert run("mrn", "mrn") == run("number", "number") == [1]
    with pytest.raises(suture.SutureError, match=r"the key of source\.people has changed, and nothing else says"):
        run("number", "number", "born")
    assert run("number", "number", "born", new_ids=True) == run("number", "number", "born") == [1]


def test_a_key_reaches_a_step_through_the_tables_of_steps_that_are_skipped(tmp_path):
    site = Site(tmp_path, "duckdb", tmp_path / "omop.duckdb", vocab=tmp_path / "vocab")
    steps = [STEPS[0], *({"name": name, "sql": f"{name}.sql"} for name in ("raw", "clean", "visits"))]
    files = FILES | {
        "source/stays.csv": "stay,mrn,day\nS1,ANN,2020-01-01\nS2,ANN,2020-01-02\n",
        "raw.sql": "CREATE TABLE target.raw AS FROM source.stays",
        "clean.sql": "CREATE TABLE target.clean AS FROM target.raw",
    }
    visits = VISITS.replace("source.stays", "target.clean")
    pipeline = {"cdm": "5.4", "sources": {"stays": KEYS["stays"]}, "steps": steps}
    site.write(pipeline, files | {"visits.sql": visits}).run()
    moved = visits.replace("CAST(day AS DATE)", "CAST(day AS DATE) + 7").replace("32817, stay", "32817, lower(stay)")
    record = site.write(pipeline, {"visits.sql": moved}).run(full=False)
    assert [step.name for step in record.steps if step.status == "done"] == ["visits"]
    rows = site.tables(["visit_occurrence"])["visit_occurrence"]
    assert {row["visit_source_value"]: row["visit_occurrence_id"] for row in rows} == {"s1": 1, "s2": 2}


@pytest.mark.parametrize("kind", ["csv", "parquet", "duckdb"])
def test_every_kind_of_step_gets_only_the_first_row_with_a_key(tmp_path, kind):
    rows = "(VALUES ('ANN', DATE '1970-01-01'), ('BOB', '1980-01-01'), ('ANN', '1990-01-01'), (NULL, '1999-01-01'))"
    rows += " v(mrn, born), (SELECT ' x' AS note)"
    steps = [
        {"name": "rules", "rules": "rules.json"},
        {"name": "script", "sql": "one.sql"},
        {"name": "load", "load": {"from": "source.people", "into": "target.loaded"}},
    ]
    files = {"rules.json": {"metadata": {"dataset": "ward"}, "cdm": PEOPLE_RULES}}
    files["one.sql"] = "CREATE TABLE target.copied AS SELECT * FROM source.people"
    source = tmp_path / "source" / f"people.{kind}"
    site = Site(tmp_path, "duckdb", tmp_path / "omop.duckdb", source=source if kind == "duckdb" else source.parent)
    site.write({"cdm": "5.4", "sources": {"people": {"key": "MRN"}}, "steps": steps}, files)
    with duckdb.connect(source if kind == "duckdb" else ":memory:") as database:
        database.execute(
            f"CREATE TABLE people AS FROM {rows}" if kind == "duckdb" else f"COPY (FROM {rows}) TO '{source}'"
        )
    record = site.run()
    tables = site.tables(["person", "copied", "loaded"])
    assert [row["year_of_birth"] for row in tables["person"]] == [1970, 1980]
    for name in ("copied", "loaded"):
        assert [str(row["born"]) for row in tables[name]] == ["1970-01-01", "1980-01-01"]
    assert [row["note"] for row in tables["copied"]] == ["x" if kind == "csv" else " x"] * 2
    assert reasons(record, "people") == {"blank key": 1, "repeated key: an earlier row has it": 1}


def test_a_dry_run_finds_a_misspelt_key(tmp_path):
    site = Site(tmp_path, "duckdb", tmp_path / "out.duckdb")
    site.script("CREATE TABLE target.t AS FROM source.people", FILES, sources={"people": {"key": "mrm"}})
    assert "no column 'mrm'" in site.validate().problems[0].what
    with pytest.raises(suture.SutureError, match="no column 'mrm'"):
        site.run()


def test_the_pieces_of_a_file_mark_the_same_lines_as_the_whole(tmp_path):
    (tmp_path / "t.csv").write_text("id,name\n" + "".join(f"{n},x\n" for n in range(2, 300)))
    source = WithFaults(Files(tmp_path).open("t", ReadOptions()), pa.table({"line": [299, 2, 150], "fault": [47] * 3}))
    pieces = pickle.loads(pickle.dumps(cut(source, 200, lambda function, items: list(map(function, items)))))
    rows = [row for piece in pieces for batch in piece.read([0]) for row in batch.to_pylist()]
    assert len(pieces) > 3 and [row["line"] for row in rows if row["fault"]] == [2, 150, 299]
    assert all(row["c0"] == (None if row["fault"] else str(row["line"])) for row in rows)
