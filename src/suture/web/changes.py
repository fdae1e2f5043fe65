"""The Plan and Changes tabs: the rows that a run would add, remove and change, and those that the last run did."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from nicegui import ui

from suture.core.errors import Problem
from suture.pipeline.control import stop_plan
from suture.pipeline.record import RunRecord, Runs
from suture.web.actions.changes import Changes, last_changes, planned_changes
from suture.web.actions.runs import latest_record, start_plan
from suture.web.address import address
from suture.web.grid import Grid
from suture.web.parts import Panel, box, empty, message, plain_button, problems, text
from suture.web.places import BindingFields
from suture.web.rows.memory import MemoryRows
from suture.web.run_status import POLL_SECONDS, RunStatus

_COUNTS = ("rows before", "rows after", "added", "removed", "changed")
_TONES = {"added": "tag fine", "removed": "tag bad", "changed": "tag warn"}


class PlanTab:
    """A plan is a process of its own, like a run, so it goes on if the page is closed."""

    def __init__(self, folder: Path, bindings: BindingFields, scenarios: Callable[[], list[str]]) -> None:
        async def start() -> None:
            await self._messages.attempt(partial(start_plan, folder, scenarios()), "Starting")

        self._folder, self._plans = folder, Runs(folder, of_plans=True)
        self._shown: object = self
        with box("line"):
            self._start = bindings.on_click(ui.button("Plan a run", icon="preview"), start)
            self._stop = plain_button("Cancel", lambda: self._messages.attempt(partial(stop_plan, folder)), "stop")
            self._status = RunStatus(folder, of_plans=True)
        self._messages, self._body = Panel(), Panel()
        ui.timer(POLL_SECONDS, self._follow)
        self._follow()

    def _follow(self) -> None:
        plan = latest_record(self._plans)
        is_running = bool(plan and plan.status == "running")
        self._start.set_enabled(not is_running)
        self._stop.set_visibility(is_running)
        self._status.show(plan)
        if self._shown == (state := plan and (plan.id, plan.status)):
            return
        self._shown = state
        if plan and plan.status == "done":
            self._body.show(partial(planned_changes, self._folder, plan), _draw)
        else:
            self._body.show(lambda: plan, _draw_unfinished, None)


def _draw_unfinished(plan: RunRecord | None) -> None:
    if plan and plan.status == "failed":
        text("A run would stop here too. This was only a plan, and the target is as it was.")
        problems([Problem(**problem) for problem in plan.problems])
    else:
        empty("A plan does all of a run but the publishing, and shows which rows the run would add, remove and change.")


class ChangesTab:
    def __init__(self, folder: Path, latest_run: Callable[[], RunRecord | None]) -> None:
        self._folder, self._latest_run, self._body = folder, latest_run, Panel()
        self._shown: object = self
        ui.timer(POLL_SECONDS, self._follow)
        self._follow()

    def _follow(self) -> None:
        if self._shown != (state := (run := self._latest_run()) and (run.id, run.status == "done")):
            self._shown = state
            self._body.show(partial(last_changes, self._folder), self._draw)

    def _draw(self, changes: Changes | None) -> None:
        if changes is None:
            empty("Once two runs into one target have finished, this shows what the later one changed.")
            return
        with box("line"):
            text("This run is compared with the one before it:", "quiet")
            RunStatus(self._folder).show(changes.run)
        _draw(changes)


def _draw(changes: Changes) -> None:
    def show(table: str) -> None:
        place.go(table=table)
        details.classes("differences").show(lambda: table, partial(_draw_table, changes), None)

    def choose(table: str) -> None:
        show(table)
        ui.run_javascript(f"setTimeout(() => getHtmlElement({details.id}).scrollIntoView({{block: 'nearest'}}), 100)")

    place = address()
    text(changes.headline, "strong").props("role=status")
    if changes.tables:
        _draw_counts(changes, choose)
    details = Panel("tight")
    for note in changes.notes:
        message(note, "quiet small")
    if place.get("table") in changes.tables:
        show(place.get("table"))


def _draw_counts(changes: Changes, show: Callable[[str], None]) -> None:
    counts, lines = {each.table: (each.before, each.after) for each in changes.counts}, []
    for table in changes.tables:
        rows = changes.rows.get(table)
        differing = (rows.added, rows.removed, rows.changed) if rows else (None, None, None)
        columns = ", ".join(f"{name} ({count:,})" for name, count in rows.columns.items()) if rows else "not compared"
        lines.append((table, *counts.get(table, (None, None)), *differing, columns))
    Grid(
        MemoryRows.of(("table", *_COUNTS, "changed columns"), lines),
        title="changes",
        noun="table",
        height=8,
        counts=_COUNTS,
        cell_classes=lambda row: {name: tone for name, tone in _TONES.items() if row[name]},
        on_open=lambda row: show(row["table"]),
    ).classes("changed-tables")


def _draw_table(changes: Changes, table: str) -> None:
    def draw_rows(rows: MemoryRows) -> None:
        Grid(rows, name="changed", title=f"{table} changes", height=10).classes("changed-rows")

    text(f"The rows of {table} that differ", tag="h3")
    if table in changes.rows and changes.rows[table].changed:
        text("A changed row is listed twice: as it was, and as it is.", "quiet small")
    counts = next((each for each in changes.counts if each.table == table), None)
    if counts and not (counts.before and counts.after) and not changes.has_rows_of(table):
        text(f"All of its rows are {'removed' if counts.before else 'added'}, so they are not listed here.", "quiet")
    else:
        Panel().show(lambda: MemoryRows(changes.differing_rows(table), is_untyped=True), draw_rows)
    if concepts := counts and counts.concepts:
        text("Concepts whose count differs", tag="h3")
        Grid(MemoryRows.of(("concept id", *_COUNTS[:2]), concepts), title=f"{table} concepts", height=6, counts=_COUNTS)
