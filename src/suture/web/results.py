"""The Results page: the rows that one step wrote to the published target, or those of one person."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from nicegui import ui

from suture.core.errors import Problem, listed
from suture.pipeline.row_counts import StepResult
from suture.web.actions.editing import StepOutline, outline_steps
from suture.web.actions.results import result_rows, step_tables
from suture.web.actions.site import Site
from suture.web.address import address
from suture.web.parts import Choices, Panel, box, empty, tabs, text
from suture.web.persons import draw_persons
from suture.web.samples import with_site
from suture.web.traces import reopen_trace, traceable_grid


def page(folder: Path, _: Mapping[str, str]) -> None:
    def draw(site: Site) -> None:
        def by_step() -> None:
            Panel().show(partial(outline_steps, folder), partial(_steps, site))

        tabs({"By step": by_step, "By person": partial(draw_persons, site)})
        reopen_trace(site)

    with_site(folder, draw)


def _steps(site: Site, outline: tuple[list[StepOutline], list[Problem]]) -> None:
    def choose() -> None:
        address().go(step=step.value, table=None)
        show()

    def show() -> None:
        choices.clear()
        body.show(partial(step_tables, site, step.value), partial(_tables, site, step.value, choices), "Counting rows")

    if not (names := [step.name for step in outline[0] if step.enabled]):
        empty("There is no enabled step.", "Add one", "/pipeline")
        return
    reading_source = (step.name for step in outline[0] if step.enabled and step.reads)
    first = address().get("step") if address().get("step") in names else next(reading_source, names[0])
    with box("split aside close"):
        step = ui.select(names, label="Step", value=first, on_change=choose)
        choices = box("line wrap")
    body = Panel()
    show()


def _tables(site: Site, step: str, place_for_choices: ui.element, results: list[StepResult]) -> None:
    def show(name: str) -> None:
        with rows.clear():
            traceable_grid(site, shown[name].table, result_rows(site, step, shown[name]), name="rows")

    shown = {_label(result): result for result in results if result.rows or result.study or result.scenario}
    if not results:
        empty("The target has nothing from this step.", "Run the pipeline", "/pipeline")
    elif not shown:
        empty(f"This step wrote no rows to {listed([result.table for result in results])}.")
    else:
        rows = box()
        with place_for_choices:
            show(Choices("table", {name: result.rows for name, result in shown.items()}, show).value)
            text("The step's rows that the target has now, after any later changes.", "quiet small")


def _label(result: StepResult) -> str:
    return " · ".join([result.table, *dict.fromkeys(filter(None, (result.study, result.scenario)))])
