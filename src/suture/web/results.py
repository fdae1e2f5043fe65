"""The Results page: a step's tables in the published target, by scenario."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from nicegui import ui

from suture.core.display import counted
from suture.core.errors import Problem
from suture.mappings.generating import SCRIPT_FILE
from suture.pipeline.row_counts import StepResult
from suture.web.actions.editing import StepOutline, outline_steps
from suture.web.actions.previews import cached_step_results
from suture.web.actions.queries import result_rows
from suture.web.parts import Panel, box, empty, preview, text


def page(folder: Path, query: Mapping[str, str]) -> None:
    def draw(outline: tuple[list[StepOutline], list[Problem]]) -> None:
        def show() -> None:
            body.show(partial(cached_step_results, folder, step.value), partial(_tables, folder), "Counting rows")

        if not (names := [step.name for step in outline[0] if step.enabled]):
            empty("There is no enabled step.", "Add one", "/pipeline")
            return
        user_steps = (step.name for step in outline[0] if step.enabled and step.file != SCRIPT_FILE)
        first = query["step"] if query.get("step") in names else next(user_steps, names[0])
        with box("split aside"):
            step = ui.select(names, label="Step", value=first, on_change=show)
        body = Panel()
        show()

    Panel().show(partial(outline_steps, folder), draw)


def _tables(folder: Path, results: list[StepResult]) -> None:
    def show(chosen: int) -> None:
        for position, choice in enumerate(choices):
            choice.classes(replace="choice" + " here" * (position == chosen))
        rows.show(partial(result_rows, folder, results[chosen]), partial(preview, page=18))

    if not results:
        empty("The target holds no table of this step yet.", "Run the pipeline", "/pipeline")
        return
    choices, results = [], sorted(results, key=lambda result: not (result.rows or result.study))
    with box("split aside"):
        with box("stack list"):
            for position, result in enumerate(results):
                with box().on("click", partial(show, position)) as choice:
                    text(result.table, "target strong clip")
                    labels = dict.fromkeys(filter(None, (result.study, result.scenario)))
                    text(" · ".join([*labels, counted(result.rows, "row")]), "quiet small")
                choices.append(choice)
            text("A table has the rows of every step that writes it.", "quiet small").style("padding: 8px 10px")
        rows = Panel("card of-target")
    show(0)
