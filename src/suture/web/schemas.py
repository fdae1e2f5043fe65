"""The Schemas page: source and target tables side by side, and how each load step maps their columns."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from nicegui import ui

from suture.core.schema import Role
from suture.quality.profiling import ColumnProfile, TableProfile
from suture.web.actions.previews import role_tables, sample_rows, table_profile
from suture.web.actions.tables import target_rows
from suture.web.field_mappings import FieldMappings
from suture.web.grid import Grid
from suture.web.parts import Panel, box, empty, preview, tabs, text

_NONE = {"source": ("No source is bound, or it has no tables.", "Bind it"),
         "target": ("The target has no tables until a run has published them.", "Run the pipeline")}  # fmt: skip


def page(folder: Path, _: Mapping[str, str]) -> None:
    tabs({"Tables": partial(_sides, folder), "Field mappings": partial(FieldMappings, folder)})


def _sides(folder: Path) -> None:
    with box("split"):
        for role in ("source", "target"):
            with box(f"card of-{role} stack"):
                text(role.capitalize(), role, "h2")
                Panel().show(partial(role_tables, folder, role), partial(_side, folder, role))


def _side(folder: Path, role: Role, tables: list[str]) -> None:
    def show() -> None:
        if view.value == "Rows" and role == "target":
            with body.clear():
                Grid(target_rows(folder, table.value), name=role, title=table.value, height=None)
        elif view.value == "Rows":
            body.show(partial(sample_rows, folder, role, table.value), preview)
        else:
            body.show(partial(table_profile, folder, role, table.value), _profile, "Reading every row")

    if not tables:
        empty(*_NONE[role], "/pipeline")
        return
    with box("line"):
        first = next((name for name in ("person", "patients") if name in tables), tables[0])
        table = ui.select(tables, label="Table", value=first, with_input=True, on_change=show).classes("grow")
        view = ui.toggle(["Rows", "Profile"], value="Rows", on_change=show).props("unelevated no-caps")
        view.props["toggle-color"] = "primary" if role == "source" else "secondary"
    body = Panel()
    show()


def _profile(table: TableProfile) -> None:
    text(f"{table.rows:,} rows" + f", and {table.unreadable:,} that do not fit the header" * bool(table.unreadable))
    with box("stack list"):
        for column in table.columns:
            with box("column-profile"):
                with box("line"):
                    text(column.name, "grow clip" + " quiet" * (column.empty == table.rows))
                    text(_counts(column, table.rows), "quiet small")
                if column.values:
                    text(", ".join(f"{value} ({rows:,})" for value, rows in column.values), "quiet small clip")


def _counts(column: ColumnProfile, rows: int) -> str:
    if column.empty == rows:
        return "always empty"
    return f"{column.type} · {column.distinct:,} distinct" + f" · {column.empty:,} empty" * bool(column.empty)
