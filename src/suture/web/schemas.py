"""The Schemas page: source and target tables side by side, and how each load step maps their columns."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from nicegui import ui

from suture.core.schema import Role
from suture.web.actions.site import Site
from suture.web.actions.tables import source_rows, table_profile, target_rows
from suture.web.address import address
from suture.web.field_mappings import FieldMappings
from suture.web.grid import Grid
from suture.web.parts import Panel, box, empty, icon_button, plain_button, tabs, text
from suture.web.profiles import draw_profile
from suture.web.rows import Page, Rows, View
from suture.web.samples import with_site
from suture.web.traces import reopen_trace, traceable_grid

_SIDES: tuple[Role, ...] = ("source", "target")
_NONE = {"source": ("No source is set, or it has no tables.", "Say where it is"),
         "target": ("The target has no tables until a run has published them.", "Run the pipeline")}  # fmt: skip


def page(folder: Path, _: Mapping[str, str]) -> None:
    tabs({"Tables": partial(with_site, folder, _sides), "Field mappings": partial(FieldMappings, folder)})


def _sides(site: Site) -> None:
    def widen(role: Role) -> None:
        address().go(side=None if address().get("side") == role else role)
        arrange()

    def arrange() -> None:
        alone = address().get("side") if address().get("side") in _SIDES else None
        both.classes(replace="stack" if alone else "split")
        for role, card in cards.items():
            card.set_visibility(alone in (None, role))
            # A side that is hidden is not read, since that would slow the other.
            if card.visible and role in undrawn:
                undrawn.pop(role).show(partial(site.tables, role), partial(_side, site, role))

    cards, undrawn = {}, dict[Role, Panel]()
    with box() as both:
        for role in _SIDES:
            with box(f"card of-{role} stack tight") as cards[role]:
                with box("line"):
                    text(role.capitalize(), f"{role} grow", "h2")
                    icon_button("swap_horiz", f"Widen or narrow the {role}", partial(widen, role))
                undrawn[role] = Panel("tight")
    arrange()
    reopen_trace(site)


def _side(site: Site, role: Role, tables: list[str]) -> None:
    def choose() -> None:
        address().go(**{role: table.value, f"{role}_as": view.value if view.value != "Rows" else None})
        show()

    def show() -> None:
        if view.value == "Profile":
            work = partial(table_profile, site, role, table.value)
            body.show(work, partial(draw_profile, name=f"{role}_profile"), "Reading every row")
        elif role == "source":
            _source(site, table.value, body)
        else:
            with body.clear():
                traceable_grid(site, table.value, target_rows(site, table.value), name="target_rows")

    if not tables:
        empty(*_NONE[role], "/pipeline")
        return
    if (asked := address().get(role)) and asked not in tables:
        text(f"The {role} has no table '{asked}' now.", "note warn")
    if site.sample and role == "source":
        text("This is the whole source, and not only the sample's rows.", "quiet small")
    with box("line"):
        first = next((name for name in (address().get(role), "person", "patients") if name in tables), tables[0])
        table = ui.select(tables, label="Table", value=first, with_input=True, on_change=choose).classes("grow")
        shown_as = "Profile" if address().get(f"{role}_as") == "Profile" else "Rows"
        view = ui.toggle(["Rows", "Profile"], value=shown_as, on_change=choose).props("unelevated no-caps")
        view.props["toggle-color"] = "primary" if role == "source" else "secondary"
    body = Panel("tight")
    show()


def _source(site: Site, table: str, body: Panel) -> None:
    def draw(rows: Rows, first: Page) -> None:
        def read_all() -> None:
            button.delete()
            grid.refresh(source_rows(site, table, is_whole=True))

        if first.notes:
            button = plain_button("Read all rows", read_all).props("dense").classes("self-start")
        grid = Grid(rows, name="source_rows", title=table, height=None)

    rows = source_rows(site, table)
    body.show(partial(rows.page, View(), 0, 0), partial(draw, rows), "Reading the rows")
