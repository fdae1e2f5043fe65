"""The Quality page's Statistics and Concepts tabs, which set the source beside the target."""

from collections.abc import Sequence
from functools import partial

from nicegui import ui

from suture.core.schema import Role
from suture.quality.reconcile.results import ConceptLine, Figure, Reconciliation, Statistics
from suture.web.actions.compared_rows import figure_rows, missing_rows_of_code, source_rows_of_code, target_rows_of_code
from suture.web.actions.site import Site
from suture.web.address import address
from suture.web.counted_rows import open_counted_rows
from suture.web.grid import Cells, Grid
from suture.web.parts import Choices, box, empty, message, tone
from suture.web.rows.memory import MemoryRows

_ROLES: tuple[Role, Role] = ("source", "target")
_BANDS = {"visit_days": "length of stay", "unit_stay_days": "length of unit stay", "age": "age at first visit"}
_SOURCE_ROWS, _TARGET_ROWS, _MISSING_ROWS = "source rows", "target rows", "missing rows"
_CODE_COUNTS = (_SOURCE_ROWS, _TARGET_ROWS, "gap")
_CODE_COLUMNS = ("verdict", "table", "code", *_CODE_COUNTS, "label", "concept", "note", "number")


def draw_statistics(site: Site, result: Reconciliation) -> None:
    def draw(title: str, figures: Sequence[Figure]) -> None:
        def open_side(role: str | None, row: Cells) -> None:
            _open_figure(site, statistics, row["number"], role)

        rows = ((each.label, each.source, each.target, each.gap, all_figures.index(each)) for each in figures)
        Grid(
            MemoryRows.of([title, *_ROLES, "gap", "number"], rows),
            title=title,
            noun="figure",
            height=30,
            hidden=["number"],
            counts=[*_ROLES, "gap"],
            cell_classes=_gap_colour,
            on_open=partial(open_side, None),
            links={role: partial(open_side, role) for role in _ROLES},
        )

    assert result.statistics
    statistics = result.statistics
    all_figures = _all_figures(statistics)
    for note in (*result.notes, *statistics.notes):
        message(note, "quiet small")
    if statistics.figures:
        with box("split comparison"):
            draw("figure", statistics.figures)
            with box("stack"):
                for name, bands in statistics.bands.items():
                    draw(_BANDS[name], bands)
    with box("split"):
        for role, counts in (("source", statistics.source_rows), ("target", statistics.target_rows)):
            rows = MemoryRows.of([f"{role} table", "rows"], (c for c in counts.items() if c[1] or role == "source"))
            name, opening = f"{role}_tables", partial(_show_table, role)
            Grid(rows, name=name, title=name, noun="table", counts=["rows"], on_open=opening, links={"rows": opening})
    if (chosen := address().position("figure", all_figures)) is not None:
        _open_figure(site, statistics, chosen, None)


def _all_figures(statistics: Statistics) -> list[Figure]:
    return [*statistics.figures, *(band for bands in statistics.bands.values() for band in bands)]


def _show_table(role: str, row: Cells) -> None:
    ui.navigate.to(address().link("/schemas", side=role, **{role: row[f"{role} table"]}))


def _open_figure(site: Site, statistics: Statistics, number: int, role: str | None) -> None:
    figure, sides = _all_figures(statistics)[number], {}
    counts = [figure]
    if figure.over:
        # A mean, median or sum covers the rows that have a value, which are those in its bands.
        bands = (each for key, each in statistics.bands.items() if figure.key.startswith(key))
        counts = next(bands, [statistics.figure(figure.part)])
    for side, table in zip(_ROLES, statistics.tables.get(figure.part, (None, None)), strict=True):
        if table and getattr(figure, side) is not None:
            rows = sum(int(getattr(each, side) or 0) for each in counts)
            sides[f"{side} rows"] = rows, partial(figure_rows, site, figure, side, table)
    title = figure.label if number < len(statistics.figures) else f"{_BANDS[figure.key]}: {figure.label}"
    open_counted_rows(site, title, sides, figure=number, of=role and f"{role} rows")


def _gap_colour(row: Cells) -> dict[str, str]:
    return {"gap": "tag bad" if row["gap"] else "good"}


def draw_verdicts(site: Site, result: Reconciliation) -> None:
    def rows(verdict: str) -> MemoryRows:
        numbered = ((*_code_row(line), n) for n, line in enumerate(lines) if verdict in ("All", line.verdict))
        return MemoryRows.of(_CODE_COLUMNS, numbered)

    def open_side(side: str, row: Cells) -> None:
        _open_code(site, lines, row["number"], side)

    def open_gap(row: Cells) -> None:
        open_side(_MISSING_ROWS if lines[row["number"]].gap < 0 else _TARGET_ROWS, row)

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
        links={side: partial(open_side, side) for side in (_SOURCE_ROWS, _TARGET_ROWS)} | {"gap": open_gap},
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
    line = lines[number]
    sides = {
        _SOURCE_ROWS: (line.source_rows, partial(source_rows_of_code, site, line)),
        _TARGET_ROWS: (_arrived(line), partial(target_rows_of_code, site, line)),
        _MISSING_ROWS: (max(-line.gap, 0), partial(missing_rows_of_code, site, line)),
    }
    open_counted_rows(site, f"rows of {line.table} with the code: {_code(line)}", sides, code=number, of=side)
