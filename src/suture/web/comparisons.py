"""The Quality page's Statistics and Concepts tabs, which set the source beside the target."""

from collections.abc import Sequence
from functools import partial

from nicegui import ui

from suture.quality.reconcile.results import ConceptLine, Figure, Reconciliation
from suture.web.actions.counted_rows import source_rows_of_code, target_rows_of_code
from suture.web.actions.site import Site
from suture.web.actions.traces import id_column
from suture.web.address import address
from suture.web.counted_rows import open_counted_rows
from suture.web.grid import Cells, Grid
from suture.web.parts import Choices, box, empty, message, tone
from suture.web.rows.memory import MemoryRows
from suture.web.traces import open_trace

_SOURCE_ROWS, _TARGET_ROWS = "source rows", "target rows"
_CODE_COUNTS = (_SOURCE_ROWS, _TARGET_ROWS, "gap")
_CODE_COLUMNS = ("verdict", "table", "code", *_CODE_COUNTS, "label", "concept", "note", "number")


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


def draw_verdicts(site: Site, result: Reconciliation) -> None:
    def rows(verdict: str) -> MemoryRows:
        numbered = ((*_code_row(line), n) for n, line in enumerate(lines) if verdict in ("All", line.verdict))
        return MemoryRows.of(_CODE_COLUMNS, numbered)

    def open_side(side: str, row: Cells) -> None:
        _open_code(site, lines, row["number"], side)

    if not result.concepts or not result.concepts.lines:
        empty("No codes were compared. They come from standardise steps, rules, and `reconcile:` in pipeline.yaml.")
        return
    concepts, lines = result.concepts, result.concepts.lines
    counts = {"All": len(lines)} | {str(verdict): count for verdict, count in concepts.counts.items()}
    verdicts = Choices("verdict", counts, lambda verdict: grid.refresh(rows(verdict)))
    optional = {"label": any(line.label for line in lines), "note": any(map(_note, lines))}
    grid = Grid(
        rows(verdicts.value),
        name="codes",
        title="verdicts",
        height=None,
        key=["number"],
        hidden=["number", *(name for name, is_filled in optional.items() if not is_filled)],
        counts=_CODE_COUNTS,
        cell_classes=lambda row: _gap_colour(row) | {"verdict": f"tag {tone(row['verdict'])}"},
        on_open=partial(open_side, _SOURCE_ROWS),
        links={side: partial(open_side, side) for side in (_SOURCE_ROWS, _TARGET_ROWS)},
    )
    for note in concepts.notes:
        message(note, "quiet small")
    if (chosen := address().position("code", lines)) is not None:
        _open_code(site, lines, chosen, None)


def _code_row(line: ConceptLine) -> tuple[object, ...]:
    counts = line.source_rows, _arrived(line), line.gap
    return line.verdict, line.table, _code(line), *counts, line.label, line.concept_name, _note(line)


def _code(line: ConceptLine) -> str:
    return {"": "(blank)", "*": f"any {line.vocabulary}"}.get(line.code, line.code)


def _arrived(line: ConceptLine) -> int:
    """The target's rows of the code, or of its concept if they do not name the code."""
    return line.target_rows if line.arrived_rows is None else line.arrived_rows


def _note(line: ConceptLine) -> str | None:
    if line.arrived_rows is None and line.expected_rows != line.source_rows:
        return f"The target rows are of all this concept's codes, which should give {line.expected_rows:,}."
    return None


def _open_code(site: Site, lines: Sequence[ConceptLine], number: int, side: str | None) -> None:
    def trace(row: Cells) -> None:
        open_trace(site, row["table"], {id_column(row["table"]) or "": row["id"]})

    line = lines[number]
    sides = {
        _SOURCE_ROWS: (line.source_rows, partial(source_rows_of_code, site, line)),
        _TARGET_ROWS: (_arrived(line), partial(target_rows_of_code, site, line)),
    }
    with open_counted_rows(f"rows of {line.table} with the code: {_code(line)}", sides, trace, code=number, of=side):
        if line.gap < 0 and line.step:
            words = f"See the rows that step {line.step} left out, of any code, and why"
            ui.link(words, address().link("/quality", step=line.step))
