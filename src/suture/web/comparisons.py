"""The Quality page's Statistics and Concepts tabs, which set the source beside the target."""

from collections.abc import Sequence
from functools import partial

from nicegui import ui

from suture.quality.reconcile.results import ConceptLine, Figure, Reconciliation
from suture.web.address import address
from suture.web.grid import Cells, Grid
from suture.web.parts import Choices, box, empty, message, tone
from suture.web.rows.memory import MemoryRows

_CODE_COUNTS = ("source rows", "target rows", "gap")
_CODE_COLUMNS = ("verdict", "table", "code", "label", *_CODE_COUNTS, "concept")


def draw_statistics(result: Reconciliation) -> None:
    assert result.statistics
    statistics = result.statistics
    for note in (*result.notes, *statistics.notes):
        message(note, "quiet small")
    if statistics.figures:
        with box("split comparison"):
            _figures("figure", statistics.figures)
            with box("stack"):
                for name, bands in statistics.bands.items():
                    _figures(name.replace("_", " "), bands)
    with box("split"):
        for role, counts in (("source", statistics.source_rows), ("target", statistics.target_rows)):
            rows = MemoryRows.of([f"{role} table", "rows"], (c for c in counts.items() if c[1] or role == "source"))
            opening = partial(_show_table, role)
            Grid(rows, name=f"{role}_tables", title=f"{role}_tables", noun="table", counts=["rows"], on_open=opening)


def _show_table(role: str, row: Cells) -> None:
    ui.navigate.to(address().link("/schemas", side=role, **{role: row[f"{role} table"]}))


def _figures(title: str, figures: Sequence[Figure]) -> None:
    numbers = ["source", "target", "gap"]
    rows = MemoryRows.of([title, *numbers], ((each.label, each.source, each.target, each.gap) for each in figures))
    Grid(rows, title=title, noun="figure", height=30, counts=numbers, cell_classes=_gap_colour)


def _gap_colour(row: Cells) -> dict[str, str]:
    return {"gap": "tag bad" if row["gap"] else "good"}


def draw_verdicts(result: Reconciliation) -> None:
    def rows(verdict: str) -> MemoryRows:
        return MemoryRows.of(_CODE_COLUMNS, map(_code_row, concepts.having(*[verdict] * (verdict != "All"))))

    if not result.concepts or not result.concepts.lines:
        empty("No codes were compared. They come from standardise steps, rules, and `reconcile:` in pipeline.yaml.")
        return
    concepts = result.concepts
    counts = {"All": len(concepts.lines)} | {str(verdict): count for verdict, count in concepts.counts.items()}
    verdicts = Choices("verdict", counts, lambda verdict: grid.refresh(rows(verdict)))
    grid = Grid(
        rows(verdicts.value),
        name="codes",
        title="verdicts",
        height=None,
        counts=_CODE_COUNTS,
        cell_classes=lambda row: _gap_colour(row) | {"verdict": f"tag {tone(row['verdict'])}"},
    )
    for note in concepts.notes:
        message(note, "quiet small")


def _code_row(line: ConceptLine) -> tuple[object, ...]:
    """The target count is for the code, or for its concept if the target has no codes."""
    arrived = line.target_rows if line.arrived_rows is None else line.arrived_rows
    return line.verdict, line.table, line.code, line.label, line.source_rows, arrived, line.gap, line.concept_name
