"""A target table's rows, each of which opens onto its trace: its step, source lines and source cells."""

from collections.abc import Collection, Mapping
from functools import partial

from nicegui import ui

from suture.core.display import counted
from suture.core.schema import fold
from suture.lineage.trace import Trace, TracedField
from suture.pipeline.origins.finding import DeliveredLine
from suture.web.actions.site import Site
from suture.web.actions.traces import SourceCells, id_column, source_cells, traced
from suture.web.address import address
from suture.web.grid import Grid
from suture.web.parts import Panel, box, dialog, message, place_link, text
from suture.web.rows import Rows
from suture.web.rows.memory import MemoryRows


def traceable_grid(
    site: Site, table: str, rows: Rows, *, name: str, height: int | None = None, marked: Collection[str] = ()
) -> Grid:
    """Shows rows that have all the columns of a target table."""
    return Grid(rows, name=name, title=table, height=height, marked=marked, on_open=partial(open_trace, site, table))


def reopen_trace(site: Site) -> None:
    """Opens the trace that the address names, if any."""
    if (key := id_column(table := address().get("trace"))) and (row := address().get("id")):
        open_trace(site, table, {key: row})


def open_trace(site: Site, table: str, row: Mapping[str, object]) -> None:
    key = id_column(table)
    row_id = next((value for name, value in row.items() if name.lower() == key), None)
    # A row that has no id is known by all its cells, which do not belong in the browser's history.
    choices = {} if row_id is None else {"trace": table, "id": row_id}
    with dialog(f"A row of target.{table}" + f": {key} {row_id}" * bool(choices), "wide", **choices)[1]:
        Panel("trace shrinks tight").show(partial(traced, site, table, row), partial(_draw, site), "Tracing the row")


def _draw(site: Site, trace: Trace) -> None:
    def with_cells(cells: SourceCells) -> None:
        for note in cells.notes:
            message(note, "note warn")
        _source_lines(trace, cells)
        fields.refresh(_fields(trace, cells))

    for warning in trace.warnings:
        message(warning, "note warn")
    with box("line wrap"):
        text(f"Made by step {trace.step}" if trace.step else "The step that made it is not known", "strong")
        for file, line in dict.fromkeys((each.file, each.line) for each in trace.statements):
            place_link(file, line)
        box("grow")
        if person := next((each.value for each in trace.fields if each.column.lower() == "person_id"), None):
            ui.link(f"All records of person {person}", address().link("/results", tab="By person", person=person))
    for note in trace.notes:
        message(note, "quiet")
    sources = Panel("source-lines tight")
    with box("traced-fields stack shrinks"):
        fields = Grid(_fields(trace, SourceCells({}, [])), title="trace", noun="column", height=10)
    if trace.delivered:
        sources.show(partial(source_cells, site, trace.delivered), with_cells, "Reading the source")


def _source_lines(trace: Trace, cells: SourceCells) -> None:
    pairs = list(zip(trace.lines, trace.delivered, strict=True))
    for table in dict.fromkeys(line.delivery.table for line in trace.delivered):
        lines = [(place, cells.of(line)) for place, line in pairs if line.delivery.table == table]
        names = list(dict.fromkeys(name for _, found in lines for name in found))
        rows = ((place.file, place.line, *map(found.get, names)) for place, found in lines)
        text(f"From source.{table}", "source", "h4")
        Grid(MemoryRows.of(["file", "line", *names], rows), title=table, height=4)
    if trace.total_lines > len(trace.lines):
        text(f"These are the first {len(trace.lines)} of its {counted(trace.total_lines, 'source line')}.", "quiet")


def _fields(trace: Trace, cells: SourceCells) -> MemoryRows:
    def row(field: TracedField) -> tuple[str | None, ...]:
        names = [str(column).removeprefix("source.") for column in field.sources]
        how = "; ".join(dict.fromkeys(" ".join(site.expression.split()) for site in field.sites if site.expression))
        found = [_cell(name, trace.delivered[0], cells) for name in names] if trace.total_lines == 1 else []
        value = None if field.value is None else str(field.value)
        return field.column, value, ", ".join(names), ", ".join(filter(None, found)), how

    header = ["target column", "target value", "source columns", "source cells", "how"]
    return MemoryRows.of(header, map(row, trace.fields))


def _cell(column: str, line: DeliveredLine, cells: SourceCells) -> str | None:
    """Returns the cell of a line that is in the column TABLE.COLUMN, if the line is in that table."""
    named = cells.of(line).items()
    return next((cell for name, cell in named if fold(f"{line.delivery.table}.{name}") == fold(column)), None)
