"""A table of awkward values, on which an engine's pages are compared with those from memory."""

from contextlib import contextmanager
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
from pyarrow import parquet

from suture.backends.registry import open_engine
from suture.web.rows import View
from suture.web.rows.memory import MemoryRows
from suture.web.rows.query import Query, QueryRows

WORDS = [
    "Aspirin",
    "aspirin 5%",
    "o'clock",
    "a_b",
    "=1+1",
    "-5",
    "10",
    "9.5",
    "2020-06-15",
    "@x",
    "Ärzte",
    "back\\slash",
    "",
    None,
]
FILTERS = {
    "id": ["5", ">100", "<=2.5", "10..30", "!7", "9007199254740993", ">", "99999999999999999999"],
    "word": [
        "ASP",
        "%",
        "_",
        "'",
        "!asp",
        "=Aspirin",
        "!=Aspirin",
        "=",
        "!=",
        ">b",
        ">9",
        "<=2020-06",
        "-5..9.5",
        "\\",
        "ärz",
    ],
    "dose": ["0.1", ">=0.5", "=", "!=0.5", "..0.2"],
    "price": ["1.25", "<2", "!="],
    "day": ["2020", "<=2020", "=2021-02", "!=2020-12", "<=9999", "2019..2020-06", "="],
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


def in_engine(table, folder, engine_name="duckdb", target=None, spark=None, *, is_numbered=False):
    parquet.write_table(table, file := folder / "rows.parquet")

    @contextmanager
    def opening():
        with open_engine(engine_name, folder, "read", target, spark) as engine:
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
