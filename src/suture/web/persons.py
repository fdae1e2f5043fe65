"""The Results page's second tab: one person's records in time order, each beside its source."""

from functools import partial

from nicegui import ui

from suture.web.actions.site import Site
from suture.web.actions.tables import target_rows
from suture.web.actions.traces import Record, SourceCells, concept_names, id_column, person_records, source_cells
from suture.web.address import address
from suture.web.grid import Cells, Grid
from suture.web.parts import Panel, box, empty, message, text
from suture.web.rows.memory import MemoryRows
from suture.web.traces import open_trace

_HEADER = ("when", "table", "what", "value", "source line", "source cells", "until", "concept", "id")
# Long names and values must not push the source out of sight.
_WIDTHS = {"what": 200, "value": 130}


def draw_persons(site: Site) -> None:
    def choose(row: Cells) -> None:
        address().go(person=next((value for name, value in row.items() if name.lower() == "person_id"), None))
        draw()

    def draw_list(tables: list[str]) -> None:
        if "person" not in tables:
            empty("The target has no table of persons.", "Run the pipeline", "/pipeline")
            return
        text("Choose a person, to see all their records in time order.", "quiet")
        Grid(target_rows(site, "person"), name="persons", title="person", height=None, on_open=choose)

    def draw() -> None:
        if not (person := address().get("person")).removeprefix("-").isdecimal():
            body.show(partial(site.tables, "target"), draw_list)
            return
        with body.clear():
            with box("line"):
                text(f"Person {person}", tag="h2")
                ui.link("Choose another", address().link("/results", tab="By person"))
                progress = Panel("grow beside")
            Panel().show(partial(person_records, site, int(person)), partial(_timeline, site, person, progress))

    body = Panel()
    draw()


def _timeline(site: Site, person: str, progress: Panel, records: list[Record]) -> None:
    """Shows the records at once, and their concepts' names and source cells when those have been read."""

    def details() -> tuple[dict[int, str], SourceCells]:
        names = concept_names(site, {record.concept for record in records if record.concept})
        return names, source_cells(site, (record.line for record in records if record.line))

    def add_details(found: tuple[dict[int, str], SourceCells]) -> None:
        for note in found[1].notes:
            message(note, "note warn small")
        grid.refresh(_rows(records, *found))

    def trace(row: Cells) -> None:
        open_trace(site, row["table"], {id_column(row["table"]) or "": row["id"]})

    rows = _rows(records, {}, SourceCells({}, []))
    grid = Grid(rows, name="records", title=f"person_{person}", height=None, widths=_WIDTHS, on_open=trace)
    progress.show(details, add_details, "Reading the source")


def _rows(records: list[Record], names: dict[int, str], cells: SourceCells) -> MemoryRows:
    def row(record: Record) -> tuple[object, ...]:
        what = names.get(record.concept or 0) or record.source_value
        source = " · ".join(filter(None, cells.of(record.line).values()))
        ids = record.concept, record.id
        return record.start, record.table, what, record.value, record.source, source, record.end, *ids

    return MemoryRows.of(_HEADER, map(row, records))
