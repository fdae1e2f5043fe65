import pytest
from backends.conftest import ON_SPARK
from click.testing import CliRunner
from pipeline.helpers import make_pipeline
from privacy.test_spreadsheets import FORMULA_FILES, FORMULA_STEPS, WRITTEN

import suture
from suture.api.running import run_job
from suture.cli.root import suture as command
from suture.sharing.deploying import deploy_pipeline

pytestmark = pytest.mark.slow

CELLS = ["Marker-4711", "marker o'marker", 'a "marker" marker', "marker.a.b.marker"]
SOURCE = {"source/p.csv": "mrn,n\n" + "Marker Marker,1\n" * 2 + "marker,x\n"}
PIVOT = "CREATE TABLE t AS PIVOT source.p ON mrn USING first(n) GROUP BY n;\n"


def source_of(cell):
    return {"source/p.csv": "mrn\n" + ('"' + cell.replace('"', '""') + '"\n') * 2}


def refusal(site):
    """The message of a failing run, once neither it nor the run's record is known to hold a cell."""
    with pytest.raises(suture.SutureError) as caught:
        site.run()
    records = [file.read_text() for file in site.folder.glob(".suture/runs/*")]
    assert records
    assert "marker" not in " ".join([str(caught.value), repr(caught.value), *records]).lower()
    return caught.value.problems[0].what


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(
    "script",
    [
        "CREATE TABLE x AS SELECT mrn FROM source.p; ALTER TABLE x ADD PRIMARY KEY (mrn)",
        "SELECT timezone(mrn, TIMESTAMP '2020-01-01') FROM source.p",
        "SELECT json_extract('{}', '$' || mrn) FROM source.p",
        "SELECT strptime(mrn, '%Y') FROM source.p",
        "SELECT regexp_matches('a', '(' || mrn) FROM source.p",
        "SELECT format('{' || mrn || '}', 1) FROM source.p",
        "SELECT error('Could not write file ' || mrn) FROM source.p",
        "CREATE TYPE e AS ENUM ('a'); SELECT mrn::e FROM source.p",
    ],
)
def test_duckdb_quotes_no_cell(duckdb_site, script, cell):
    assert "withheld]" in refusal(duckdb_site.script(script, source_of(cell)))


def test_a_failed_commit_gives_its_cause_but_not_its_key_in_any_log(tmp_path):
    script = "CREATE TABLE x AS SELECT mrn FROM source.p; CREATE UNIQUE INDEX i ON x (mrn);"
    folder = make_pipeline(tmp_path / "p", source_of(CELLS[0]), scripts={"a": script})
    events = tmp_path / "events.jsonl"
    said = (
        CliRunner()
        .invoke(command, ["pipeline", "run", "--pipeline", str(folder)], env={"SUTURE_OPENLINEAGE": str(events)})
        .output
    )
    deploy_pipeline(tmp_path / "job", folder)
    assert run_job(tmp_path / "job").status == "failed"
    logs = [*tmp_path.glob("**/.suture/runs/*"), *tmp_path.glob("job/logs/*"), events]
    assert "Failed to commit: PRIMARY KEY or UNIQUE constraint violation [value withheld]" in said
    assert len(logs) == 4
    assert "4711" not in said + "".join(log.read_text() for log in logs)


@pytest.mark.parametrize(
    "then",
    [
        "CREATE TABLE u (a INT, b INT, c INT); INSERT INTO u SELECT * FROM t",
        "CREATE TABLE u (n TEXT); INSERT INTO u BY NAME SELECT * FROM t",
        "CREATE TABLE u AS SELECT CAST(COLUMNS(* EXCLUDE n) AS DATE) FROM t",
        "CREATE TABLE u AS SELECT *, count(*) FROM t GROUP BY n",
        "SELECT t.marke FROM t",
        "SELECT COLUMNS('^z') FROM t",
    ],
)
def test_a_column_that_a_pivot_named_is_in_no_error(duckdb_site, then):
    assert refusal(duckdb_site.script(PIVOT + then, SOURCE))


def test_names_that_the_pipeline_or_the_source_has_are_still_shown(duckdb_site):
    script = PIVOT + "CREATE TABLE u (a TEXT, b INT); INSERT INTO u SELECT * FROM source.p"
    assert refusal(duckdb_site.script(script, SOURCE)).endswith("when casting from source column n")


def modelled(site, body, *later):
    model = f"import pyarrow as pa\ndef model(rows: pa.Table):\n    cell = rows['mrn'][0].as_py()\n    {body}\n"
    step = {"name": "m", "python": "model.py", "inputs": {"rows": "source.p"}, "outputs": {"out": "target.t"}}
    steps = [step, *({"name": "later", "sql": "later.sql"} for _ in later)]
    return site.write({"steps": steps}, SOURCE | {"model.py": model, "later.sql": "".join(later)})


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("return [{cell: [1]}]", "column [name withheld] of the output 'out' is of a type"),
        ("return [{'weight': [1]}]", "column 'weight' of the output 'out' is of a type"),
        ("return [{cell: 1}, {cell: 'a'}]", "are of mixed types"),
        ("__import__(cell)", "No module named [name withheld]"),
        ("raise type(cell, (KeyError,), {})(cell)", "the model raised KeyError"),
    ],
)
def test_a_models_failure_names_no_cell(duckdb_site, body, words):
    assert words in refusal(modelled(duckdb_site, body))


@pytest.mark.parametrize("name", ["duckdb", "postgres", pytest.param("spark", marks=ON_SPARK)])
def test_a_column_that_a_model_named_is_in_no_later_error(request, name):
    site = request.getfixturevalue(f"{name}_site")
    later = "CREATE TABLE target.u AS SELECT *, count(*) AS c FROM target.t GROUP BY n"
    assert "withheld]" in refusal(modelled(site, "return [{cell.replace(' ', '_'): 1, 'n': 1}]", later))


def test_columns_named_after_cells_are_in_nothing_that_a_good_run_sends(duckdb_site, monkeypatch, tmp_path):
    monkeypatch.setenv("SUTURE_OPENLINEAGE", str(events := tmp_path / "events.jsonl"))
    later = PIVOT.replace(" t ", " wide ") + "CREATE TABLE copy AS SELECT * FROM t"
    site = modelled(duckdb_site, "return [{cell: 1}]", later)
    for _ in range(2):
        site.run()
    sent = [events.read_text(), suture.pipeline_docs(site.folder, site.options())]
    sent += [file.read_text() for file in site.folder.glob(".suture/runs/*")]
    assert "COMPLETE" in sent[0]
    assert "marker" not in " ".join(sent).lower()


@pytest.mark.parametrize(
    "value", ["mrn::regtype", "mrn::regclass", "mrn::regrole", "mrn::regproc", "('& ' || mrn)::tsquery"]
)
def test_postgres_quotes_no_cell_that_it_read_as_a_name(postgres_site, value):
    for cell in ("marker", *CELLS):
        assert refusal(
            postgres_site.script(f"CREATE TABLE t AS SELECT ({value})::text AS v FROM source.p", source_of(cell))
        )


def test_lists_keep_formulas_as_text_on_every_engine(on_both):
    lists = on_both({"cdm": "5.4", "steps": FORMULA_STEPS}, FORMULA_FILES).lists
    assert {line.split("\t")[2] for line in lists["people/unmapped.tsv"].splitlines()[1:]} == set(WRITTEN.values())


@pytest.mark.parametrize("name", ["postgres", pytest.param("spark", marks=ON_SPARK)])
def test_a_scan_counts_patients_and_finds_names_on_every_engine(request, tmp_path, name):
    rows = [("A", 231, "2019-05-06")] * 6 + [(who, 70, "2021-05-06") for who in "BCDEF"]
    rows = [(*row, "Gnorf", "GNORF") for row in rows]
    if name == "spark":
        source, options = tmp_path / "t.csv", suture.ScanOptions(spark=request.getfixturevalue("spark").master)
        source.write_text("mrn,kg,seen,ref,surname\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    else:
        site = request.getfixturevalue("postgres_site")
        values = f"(VALUES {', '.join(map(str, rows))}) v (mrn, kg, seen, ref, surname)"
        site.script(f"CREATE TABLE t AS SELECT * FROM {values}").run()
        source, options = site.options().target, None
    _, *columns, ref, _ = suture.scan_source(source, options).tables[0].columns
    assert ref.withheld == "its values look like people's names"
    assert [(c.values, c.minimum, c.maximum) for c in columns] == [
        ([("70", 5)], "70", None),
        ([("2021-05-06", 5)], None, "2021-05-06"),
    ]


@ON_SPARK
def test_spark_reads_json_and_withholds_its_nested_cells(spark, tmp_path):
    rows = [("rare", who, name) for who in "ab" for name in "xyz"] + [("common", who, "x") for who in "abcde"]
    line = '{"kind": "%s", "subject": {"reference": "Patient/%s", "display": "%s"}, "tags": ["Secret"]}\n'
    (tmp_path / "t.ndjson").write_text("".join(line % row for row in rows))
    kind, _, tags = suture.scan_source(tmp_path, suture.ScanOptions(spark=spark.master)).tables[0].columns
    assert (kind.values, tags.values) == ([("common", 5)], [])
