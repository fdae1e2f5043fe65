"""The dialog that a count of rows opens onto."""

from collections.abc import Callable, Mapping
from functools import partial

from nicegui import ui

from suture.web.actions.counted_rows import CountedRows
from suture.web.grid import Cells, Grid
from suture.web.parts import Choices, Panel, dialog, empty, message, sentence

Counted = Mapping[str, tuple[int, Callable[[], CountedRows]]]
"""For each table, how many of its rows were counted, and a function that gives them."""


def open_counted_rows(
    title: str, tables: Counted, on_open: Callable[[Cells], object] | None = None, /, **choices: object
) -> ui.element:
    """Returns the dialog's card. `on_open` is called for a row of the target. The address holds `choices` meanwhile."""

    def show(table: str) -> None:
        body.show(tables[table][1], partial(_draw, on_open))

    with dialog(sentence(title), "wide", **{"of": None} | choices)[1] as card:
        counts = {table: rows for table, (rows, _) in tables.items() if rows}
        if not counts:
            empty("There are no such rows.")
            return card
        first = Choices("of", counts, show).value if len(counts) > 1 else next(iter(counts))
        body = Panel("shrinks")
        show(first)
    return card


def _draw(on_open: Callable[[Cells], object] | None, counted: CountedRows) -> None:
    if counted.note:
        message(counted.note, "quiet small")
    Grid(
        counted.rows,
        name="rows",
        title=counted.table,
        hidden=counted.hidden,
        cell_classes=lambda row: dict.fromkeys(counted.at_fault(row), "marked"),
        on_open=on_open if counted.is_of_target else None,
    )
