"""What goes into a model, and what comes out."""

from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from models.building import refusal, with_model
from pipeline.helpers import query, rows, run, write_files
from pipeline.valid_cdm import accepting_blanks
from pyarrow import parquet

from suture.steps.python.child import Refusal
from suture.steps.python.child.inputs import Batches
from suture.steps.python.child.outputs import write_outputs

pytestmark = pytest.mark.slow

PEOPLE = [(1, "Ann", 61.5, date(1980, 2, 29)), (2, "Bob", None, date(1975, 12, 1)), (3, None, 90.0, None)]
DATA = {"data": "source.people"}


def written(folder, result):
    table = write_outputs(result, {"out": "table"}, folder)["tables"]["out"]
    stored = parquet.read_table(table["file"])
    assert stored["line"].to_pylist() == list(range(1, table["rows"] + 1))
    return {name: (kind, stored[f"v{n}"].to_pylist()) for n, (name, kind, *_) in enumerate(table["columns"])}


FORMS = {
    "arrow": "pa.Table",
    "pandas": "pd.DataFrame",
    "polars": "pl.DataFrame",
    "lazy": "pl.LazyFrame",
    "petl": "petl.Table",
    "batches": "Iterable[pa.RecordBatch]",
    "frames": "Iterator[pd.DataFrame]",
    "reader": "pa.RecordBatchReader",
}
EVERY_FORM = f"""
from collections.abc import Iterable, Iterator
import pandas as pd, petl, polars as pl, pyarrow as pa

def model({", ".join(f"{name}_: {annotation}" for name, annotation in FORMS.items())}):
    given = dict(locals())
    assert isinstance(arrow_, pa.Table) and isinstance(pandas_, pd.DataFrame) and isinstance(petl_, petl.Table)
    assert isinstance(polars_, pl.DataFrame) and isinstance(lazy_, pl.LazyFrame) and iter(frames_) is frames_
    return given
"""


def test_a_table_passes_through_every_form_unchanged(tmp_path):
    inputs = {f"{name}_": "source.people" for name in FORMS}
    run(with_model(tmp_path, EVERY_FORM, inputs, {name: f"target.{name}" for name in inputs}))
    for name in inputs:
        assert query(tmp_path, f"SELECT * FROM {name}") == PEOPLE, name
        assert [row[1] for row in query(tmp_path, f"DESCRIBE {name}")] == ["BIGINT", "VARCHAR", "DOUBLE", "DATE"]


def test_long_ids_with_gaps_and_empty_tables_survive_pandas(tmp_path):
    source = "import pandas\ndef model(a: pandas.DataFrame, b: pandas.DataFrame): return {'a': a, 'b': b}"
    script = """CREATE TABLE target.ids AS SELECT * FROM (VALUES (9007199254740993), (NULL)) v(id);
        CREATE TABLE target.nothing AS SELECT id, weight FROM source.people WHERE FALSE"""
    inputs, outputs = {"a": "make.ids", "b": "target.nothing"}, {"a": "target.a", "b": "target.b"}
    before = [{"name": "make", "sql": "make.sql"}]
    run(with_model(tmp_path, source, inputs, outputs, before=before, files={"make.sql": script}))
    assert rows(tmp_path, "a") == [(9007199254740993,), (None,)]
    assert [row[:2] for row in query(tmp_path, "DESCRIBE b")] == [("id", "BIGINT"), ("weight", "DOUBLE")]


def test_scalars_arrive_with_their_declared_types(tmp_path):
    source = """
        from datetime import date, datetime
        import pyarrow as pa
        def model(s: str, i: int, f: float, b: bool, d: date, t: datetime, j: dict, k: list, same: int,
                  codes: pa.Table, cost: str, none: int | None = 5, usual=7):
            codes = codes.to_pylist()
            return [{"name": name, "value": repr(value)} for name, value in dict(locals()).items()]
    """
    inputs = {"s": "it's", "i": "$n", "f": 2, "b": "no", "d": "2020-02-29", "t": "2020-02-29", "j": {"a": [1]}}
    inputs |= {"k": "$text", "codes": [{"a": 1}, {"b": "x"}], "cost": "$$5", "none": None}
    run(with_model(tmp_path, source, inputs, parameters={"n": 1, "same": 4, "text": "[1]"}), parameters={"n": "3"})
    wanted = inputs | {"i": 3, "f": 2.0, "b": False, "d": date(2020, 2, 29), "t": datetime(2020, 2, 29), "k": [1]}
    wanted |= {"codes": [{"a": 1, "b": None}, {"a": None, "b": "x"}], "cost": "$5", "same": 4, "usual": 7}
    assert dict(rows(tmp_path, "out")) == {name: repr(value) for name, value in wanted.items()}


def test_a_generator_fills_several_outputs_and_goes_through_its_input_twice(tmp_path):
    source = """
        from collections.abc import Iterable
        import pyarrow as pa, pyarrow.compute as pc
        def model(data: Iterable[pa.RecordBatch]):
            total = sum(map(len, data))
            for batch in data:
                yield {"even": batch.filter(pc.equal(pc.bit_wise_and(batch["n"], 1), 0))}
            yield {"total": [{"n": total}]}
    """
    files = {"make.sql": "CREATE TABLE target.many AS SELECT range AS n FROM range(250000)"}
    outputs, before = {"even": "target.even", "total": "target.total"}, [{"name": "make", "sql": "make.sql"}]
    record = run(with_model(tmp_path, source, {"data": "make"}, outputs, before=before, files=files))
    assert query(tmp_path, "SELECT count(*), bool_and(n = rowid * 2) FROM even") == [(125_000, True)]
    assert rows(tmp_path, "total") == [(250_000,)]
    assert (record.step("model").figures["given"], record.step("model").figures["returned"]) == (250_000, 125_001)


def test_outputs_take_the_load_styles(tmp_path):
    source = "def model(rows: list): return {'new': rows, 'all': rows, 'latest': rows}"
    outputs = {
        "new": "target.new",
        "all": {"into": "target.all", "style": "append"},
        "latest": {"into": "target.latest", "style": "upsert", "key": "k"},
    }
    with_model(tmp_path, source, {"rows": "$rows"}, outputs, parameters={"rows": "[]"})
    run(tmp_path, parameters={"rows": '[{"k": 1, "v": 1}, {"k": 2, "v": 2}]'})
    for _ in range(2):
        run(tmp_path, parameters={"rows": '[{"k": 2, "v": 2.5}, {"k": null, "v": 0}]'})
    assert rows(tmp_path, "new") == [(2, 2.5), (None, 0)]
    assert rows(tmp_path, "all") == [(1, 1), (2, 2), (2, 2.5), (None, 0)]
    assert rows(tmp_path, "latest") == [(1, 1), (2, 2.5)]
    assert "latest\t2\tk\t" in (tmp_path / "ledger/model/rejects_latest.tsv").read_text()


def test_a_cdm_table_takes_whole_floats_and_never_rounds_others(tmp_path):
    source = "def model(year: float): return [{'person_id': 1, 'year_of_birth': year, 'birth_datetime': None}]"
    settings = {"cdm": "5.4", "parameters": {"year": 1980.0}, "accept": accepting_blanks("person")}
    with_model(tmp_path, source, outputs={"out": "target.person"}, **settings)
    run(tmp_path)
    assert repr(rows(tmp_path, "person", "year_of_birth")) == "[(1980,)]"
    assert "stores 'year_of_birth' as integer" in str(refusal(tmp_path, parameters={"year": 1980.5}))


def test_an_edit_to_an_imported_module_is_run_at_once(tmp_path):
    with_model(tmp_path, "from helpers.codes import N\ndef model(): return [{'n': N}]")
    for number in (1, 2):
        run(write_files(tmp_path, {"models/helpers/codes.py": f"N = {number}"}))
        assert rows(tmp_path, "out") == [(number,)]
    assert not list(tmp_path.rglob("__pycache__"))


@pytest.mark.parametrize("name", ["odd [1] *", "it's"])
def test_the_pipelines_folder_may_have_any_name(tmp_path, name):
    folder = with_model(tmp_path / name, "import pyarrow\ndef model(data: pyarrow.Table): return data", DATA)
    run(folder)
    assert rows(folder, "out") == PEOPLE


def test_frames_types_become_the_targets(tmp_path):
    import pandas as pd

    frame = pd.DataFrame(
        {
            "site": pd.Categorical(["a", None]),
            "at": pd.to_datetime(["2020-01-01 01:00:00.000000001+02:00", None]),
            "cost": [Decimal("1.50"), None],
            "x": [float("nan"), 1.0],
            "small": pd.array([1, None], "UInt8"),
            7: [None, None],
        },
        index=pd.Index([5, 6], name="key"),
    )
    assert written(tmp_path, frame) == {
        "key": ("integer", [5, 6]),
        "site": ("text", ["a", None]),
        "at": ("datetime", [datetime(2019, 12, 31, 23), None]),
        "cost": ("decimal", [Decimal("1.50"), None]),
        "x": ("float", [None, 1.0]),
        "small": ("integer", [1, None]),
        "7": ("text", [None, None]),
    }


@pytest.mark.parametrize(
    ("result", "words"),
    [
        (None, "returned nothing"),
        ({"other": []}, "returned no 'out'"),
        ({"out": 5}, "is not a table"),
        ([("a", "b")], "is not a table"),
        ([{"a": 1}, {"a": "x"}], "mixed types, or too large"),
        ([{"a": 2**70}], "mixed types, or too large"),
        ([{"a": 2**53 + 1}, {"a": 0.5}], "mixed types, or too large"),
        ([{"a": date(2020, 1, 1)}, {"a": datetime(2020, 1, 1, 12)}], "mixed types, or too large"),
        ([{"a": date(2020, 1, 1)}, {"a": 5}], "mixed types, or too large"),
        ([{"a": 1.5}, {"a": True}], "mixed types, or too large"),
        ([{"a": [1]}], "cannot store"),
        ([{"a": 1, "A": 2}], "blank or repeated name"),
        ([pa.table({"a": [1]}), pa.table({"a": ["x"]})], "in some rows"),
        ([pa.table({"a": [2**53 + 1]}), pa.table({"a": [0.5]})], "does not fit"),
        (pa.table({"a": pa.array([2**63], pa.uint64())}), "does not fit"),
    ],
)
def test_a_result_that_cannot_be_stored_as_it_is_is_refused(tmp_path, result, words):
    with pytest.raises(Refusal, match=words):
        written(tmp_path, result)


_CELLS = st.one_of(st.none(), st.integers(-9, 9), st.sampled_from([0.5, -2.25]))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.lists(st.dictionaries(st.sampled_from("abc"), _CELLS, min_size=1), min_size=1, max_size=4)))
def test_how_rows_are_batched_does_not_change_the_table(tmp_path_factory, batches):
    every = [row for batch in batches for row in batch]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("suture.steps.python.child.outputs.GROUP_ROWS", 5)
        patch.setattr("suture.steps.python.child.returned._ROWS_AT_ONCE", 1)
        found = written(tmp_path_factory.mktemp("out"), {"out": iter(batches)})
    assert {name: cells for name, (_, cells) in found.items()} == {
        name: [row.get(name) for row in every] for row in every for name in row
    }


def test_long_texts_come_in_small_batches(tmp_path):
    from suture.steps.python.process import write_table

    notes = pa.record_batch({"note": [f"{n:2000}" for n in range(40_000)]})
    assert write_table(tmp_path / "notes.arrow", [notes], ()) == 40_000
    batches = list(Batches(str(tmp_path / "notes.arrow"), "pyarrow"))
    assert pa.concat_batches(batches) == notes
    assert max(batch.nbytes for batch in batches) <= 16 * 2**20


def test_values_in_an_index_with_no_name_are_not_dropped(tmp_path):
    model = "import pandas as pd\ndef model():\n    return pd.DataFrame({'n': [1, 2]}, index=%s)\n"
    assert "an index with no name" in str(refusal(with_model(tmp_path, model % ["F", "M"])))
    run(with_model(tmp_path, model % [7, 3]))
    assert rows(tmp_path, "out") == [(1,), (2,)]
