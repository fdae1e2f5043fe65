"""The two kinds of rows behind a grid, which must agree with each other."""

import csv
import io
import random
from datetime import date

import pyarrow as pa
import pytest
from pyarrow import parquet
from web.invented_rows import assert_agree, in_engine, invented_table

from suture.core.errors import SutureError
from suture.core.spreadsheet import as_text
from suture.web.rows import View
from suture.web.rows.downloads import file_pieces
from suture.web.rows.memory import MemoryRows


@pytest.mark.parametrize("is_numbered", [False, True])
def test_pages_from_an_engine_are_those_from_memory(tmp_path, is_numbered):
    table = invented_table(chance := random.Random(1))
    assert_agree(table, in_engine(table, tmp_path, is_numbered=is_numbered), chance, 80)


@pytest.mark.parametrize(
    ("column", "typed", "found"),
    [
        ("n", "1,200", [1200]),
        ("n", "2..1200", [2, 1200, 3]),
        ("n", "!2", [1200, None, 3]),
        ("n", "=", [None]),
        ("word", "SPI", [2]),
        ("word", "!=", [2, 1200, 3]),
        ("day", "<=2020", [2]),
        ("word", ">9", [1200, 3]),
        ("word", "2020..2020", [3]),
        ("word", "2020-06..2020-06", [3]),
    ],
)
def test_what_a_filter_finds(column, typed, found):
    rows = [
        (2, "Aspirin", date(2020, 12, 31)),
        (1200, "10", date(2021, 1, 1)),
        (None, "", None),
        (3, "2020-06-15", None),
    ]
    page = MemoryRows.of(["n", "word", "day"], rows).page(View(filters={column: typed}), 0, 10)
    assert [row[0] for row in page.rows] == found


@pytest.mark.parametrize(("cell", "typed"), [(1, "1,5"), (date(2020, 1, 1), ">01/02/2020"), (date.max, "<2021-02-30")])
def test_a_filter_that_does_not_fit_its_column_is_refused(cell, typed):
    with pytest.raises(SutureError, match=r"the filter on n needs a (number|date)"):
        MemoryRows.of(["n"], [[cell]]).page(View(filters={"n": typed}), 0, 10)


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


def test_numbers_that_are_kept_as_text_sort_by_their_value():
    rows = MemoryRows(pa.table({"id": ["10", "b", "9.5", None, "a", "-1"]}), is_untyped=True)
    assert [cell for (cell,) in rows.page(View(sort={"id": "asc"}), 0, 9).rows] == ["-1", "9.5", "10", "a", "b", None]
