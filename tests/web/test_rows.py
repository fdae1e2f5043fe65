"""The two kinds of rows behind a grid, which must agree with each other."""

import csv
import io
import random
from contextlib import contextmanager
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from pyarrow import parquet

from suture.backends.registry import open_engine
from suture.core.errors import SutureError
from suture.core.spreadsheet import as_text
from suture.web.rows import View
from suture.web.rows.downloads import file_pieces
from suture.web.rows.memory import MemoryRows
from suture.web.rows.query import Query, QueryRows

WORDS = ["Aspirin", "aspirin 5%", "o'clock", "a_b", "=1+1", "-5", "@x", "Ärzte", "back\\slash", "", None]
FILTERS = {
    "id": ["5", ">100", "<=2.5", "10..30", "!7", "9007199254740993", ">", "99999999999999999999"],
    "word": ["ASP", "%", "_", "'", "!asp", "=Aspirin", "!=Aspirin", "=", "!=", ">b", "\\", "ärz"],
    "dose": ["0.1", ">=0.5", "=", "!=0.5", "..0.2"],
    "price": ["1.25", "<2", "!="],
    "day": ["2020", "<=2020", "=2021-02", "2019..2020-06", "="],
    "moment": ["08:30", ">2020-01-02", "=2020-01-02", "=2020-01-02 08:30:00"],
}


def invented_table(chance):
    def some(*values):
        return [chance.choice([*values, None]) for _ in range(200)]

    return pa.table({
        "id": [*range(199), 2**53 + 1],
        "word": some(*WORDS),
        "dose": some(0.1, 0.5, 2.0),
        "price": some(Decimal("1.25"), Decimal("7.00")),
        "day": some(date(2019, 1, 1), date(2020, 12, 31), date(2021, 2, 3)),
        "moment": some(datetime(2020, 1, 2, 8, 30), datetime(2020, 1, 3)),
    })  # fmt: skip


def in_engine(table, folder, engine_name="duckdb", target=None, *, is_numbered=False):
    parquet.write_table(table, file := folder / "rows.parquet")

    @contextmanager
    def opening():
        with open_engine(engine_name, folder, "read", target) as engine:
            engine.adopt("given", file)
            query = Query.described(engine, "SELECT * FROM given")
            yield query._replace(sql="SELECT *, id FROM given", is_numbered=True) if is_numbered else query

    return QueryRows(opening)


def assert_agree(table, queried, chance, views):
    held = MemoryRows(table)
    for _ in range(views):
        sort = {name: chance.choice(["asc", "desc"]) for name in chance.sample([*FILTERS, "gone"], chance.randrange(3))}
        filters = {name: chance.choice(FILTERS[name]) for name in chance.sample([*FILTERS], chance.randrange(3))}
        view = View(sort, filters)
        whole = held.page(view, 0, 1000)
        pages = [queried.page(view, start, 120) for start in (0, 120)]
        assert [row for page in pages for row in page.rows] == whole.rows, view
        assert (pages[0].total, pages[0].unfiltered) == (whole.total, 200), view
    queried.close()


@pytest.mark.parametrize("is_numbered", [False, True])
def test_pages_from_an_engine_are_those_from_memory(tmp_path, is_numbered):
    table = invented_table(chance := random.Random(1))
    assert_agree(table, in_engine(table, tmp_path, is_numbered=is_numbered), chance, 80)


@pytest.mark.parametrize(
    ("column", "typed", "found"),
    [
        ("n", "1,200", [1200]),
        ("n", "2..1200", [2, 1200]),
        ("n", "!2", [1200, None]),
        ("n", "=", [None]),
        ("word", "SPI", [2]),
        ("word", "!=", [2, 1200]),
        ("day", "<=2020", [2]),
    ],
)
def test_what_a_filter_finds(column, typed, found):
    rows = [(2, "Aspirin", date(2020, 12, 31)), (1200, "x", date(2021, 1, 1)), (None, "", None)]
    page = MemoryRows.of(["n", "word", "day"], rows).page(View(filters={column: typed}), 0, 10)
    assert [row[0] for row in page.rows] == found


def test_a_filter_on_numbers_needs_a_number():
    with pytest.raises(SutureError, match="the filter on n needs a number"):
        MemoryRows.of(["n"], [[1]]).page(View(filters={"n": "1,5"}), 0, 10)


def test_repeated_names_and_types_without_an_order_are_shown():
    page = MemoryRows(pa.table([[[2], [1]], [True, None]], ["a", "a"])).page(View({"a": "asc"}), 0, 10)
    assert ([column.name for column in page.columns], page.rows) == (["a", "a (2)"], [("[1]", None), ("[2]", "true")])


def test_a_download_has_all_the_rows_of_the_view_and_no_formula(tmp_path):
    table, view = invented_table(random.Random(2)), View({"id": "desc"}, {"id": ">=50"})
    wanted = table[50:].sort_by([("id", "descending")])
    for rows in (MemoryRows(table), in_engine(table, tmp_path)):
        stored = parquet.read_table(io.BytesIO(b"".join(file_pieces(rows.batches(view), "parquet"))))
        assert stored.to_pylist() == wanted.to_pylist()
        lines = list(csv.DictReader(io.StringIO(b"".join(file_pieces(rows.batches(view), "csv", ["dose"])).decode())))
        assert [line["word"] for line in lines] == [as_text(word or "") for word in wanted["word"].to_pylist()]
        assert "dose" not in lines[0]
        nothing = b"".join(file_pieces(rows.batches(View(filters={"id": "<0"})), "csv"))
        assert nothing == b'"id","word","dose","price","day","moment"\n'
