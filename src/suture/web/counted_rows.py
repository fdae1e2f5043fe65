"""The dialog that a count of source rows opens onto."""

from collections.abc import Callable, Mapping

from suture.web.actions.counted_rows import CountedRows
from suture.web.grid import Grid
from suture.web.parts import Choices, Panel, dialog, empty, message, sentence

Counted = Mapping[str, tuple[int, Callable[[], CountedRows]]]
"""For each source table, how many of its rows were counted, and a function that gives them."""


def open_counted_rows(title: str, tables: Counted, **choices: object) -> None:
    """`choices` are what the address holds while the dialog is open."""

    def show(table: str) -> None:
        body.show(tables[table][1], _draw)

    with dialog(sentence(title), "wide", **choices, of=None)[1]:
        counts = {table: rows for table, (rows, _) in tables.items() if rows}
        if not counts:
            empty("There are no such rows.")
            return
        first = Choices("of", counts, show).value if len(counts) > 1 else next(iter(counts))
        body = Panel()
        show(first)


def _draw(counted: CountedRows) -> None:
    if counted.note:
        message(counted.note, "quiet small")
    Grid(
        counted.rows,
        name="rows",
        title=counted.table,
        hidden=counted.hidden,
        cell_classes=lambda row: dict.fromkeys(counted.at_fault(row), "marked"),
    )
