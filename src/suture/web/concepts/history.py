"""The dialog that lists who changed what."""

from functools import partial

from suture.mappings.history import Change
from suture.mappings.model import Key
from suture.mappings.project import MappingProject
from suture.web.grid import Grid
from suture.web.parts import Panel, dialog, empty
from suture.web.rows.memory import MemoryRows


def show_history(project: MappingProject, key: Key | None = None) -> None:
    def draw(changes: list[Change]) -> None:
        if changes:
            rows = [change.cells(of_one_code=bool(key)) for change in changes]
            Grid(MemoryRows.of(["when", "who", "what", "details"], rows), title="history", noun="change", height=10)
        else:
            empty("No change is on record.")

    _, card = dialog(f"History of {key.code}" if key else "History", "wide")
    with card:
        Panel().show(partial(project.history, key), draw)
