"""The dialog that a count of rows opens onto."""

from collections.abc import Callable, Mapping
from functools import partial

from suture.web.actions.counted_rows import CountedRows
from suture.web.actions.site import Site
from suture.web.grid import Grid
from suture.web.parts import Choices, Panel, dialog, empty, message, sentence
from suture.web.traces import open_trace

Count = tuple[int, Callable[[], CountedRows]]
"""How many rows were counted, and a function that gives them."""
Counted = Mapping[str, Count]
"""A count for each table, or for each side of a comparison."""


def open_counted_rows(site: Site, title: str, tables: Counted, /, **choices: object) -> None:
    """The address holds `choices` while the dialog is open."""

    def show(table: str) -> None:
        body.show(tables[table][1], partial(_draw, site))

    with dialog(sentence(title), "wide", **{"of": None} | choices)[1]:
        counts = {table: rows for table, (rows, _) in tables.items() if rows}
        if not counts:
            empty("There are no such rows.")
            return
        first = Choices("of", counts, show).value if len(counts) > 1 else next(iter(counts))
        body = Panel("shrinks")
        show(first)


def _draw(site: Site, counted: CountedRows) -> None:
    traced = counted.traced
    if counted.note:
        message(counted.note, "quiet small")
    Grid(
        counted.rows,
        name="rows",
        title=counted.table,
        hidden=counted.hidden,
        cell_classes=lambda row: dict.fromkeys(counted.at_fault(row), "marked"),
        on_open=(lambda row: open_trace(site, *traced(row))) if traced else None,
    )
