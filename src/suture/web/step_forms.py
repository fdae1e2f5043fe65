"""The forms that add a step and change one. Each kind of step says what its form asks."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from nicegui import ui

from suture.core.errors import PipelineError, Problem
from suture.steps.base import step_kinds
from suture.steps.forms import Question
from suture.web.actions.completions import source_columns
from suture.web.actions.editing import NAME, ReplacesRowsError, add_step
from suture.web.parts import Panel, SourcePicker, box, dialog, plain_button, problems, text


class Fields:
    """A field for each question, with these answers to begin with."""

    def __init__(self, answers: Mapping[Question, Any], tables: Mapping[str, list[str]]) -> None:
        source = SourcePicker(tables)
        self.by_question = {question: _field(question, source) for question in answers}
        for question, field in self.by_question.items():
            field.set_value(answers[question])

    def answers(self) -> dict[Question, Any]:
        answers = {q: f.value.strip() if isinstance(f.value, str) else f.value for q, f in self.by_question.items()}
        if blank := [question for question, answer in answers.items() if question.is_required and not answer]:
            raise PipelineError(Problem(f"'{blank[0].label}' is not filled in"))
        return answers


def _field(question: Question, source: SourcePicker) -> ui.input | ui.select:
    choices = dict(question.choices) if isinstance(question.choices, Mapping) else list(question.choices)
    match question.answer:
        case "source table":
            return source.table()
        case "source column":
            return source.column(question.label)
        case "choice":
            return ui.select(choices, label=question.label).classes("whole-row" * isinstance(choices, dict))
        case "choices":
            return ui.select(choices, label=question.label, multiple=True).classes("whole-row")
    return ui.input(question.label, placeholder=question.hint)


async def save_form(messages: Panel, save: Callable[[bool], object], saved: Callable[[], Awaitable[None]]) -> None:
    """Calls `save`, and shows its error. If it would delete other steps' rows, it offers to call it again with True."""

    def attempt(may_replace_rows: bool) -> ReplacesRowsError | None:
        try:
            save(may_replace_rows)
        except ReplacesRowsError as error:
            return error
        outcome.append(True)
        return None

    def ask(error: ReplacesRowsError | None) -> None:
        if error:
            problems(error.problems)
            with box():
                plain_button("Replace those rows", partial(submit, True)).props("color=negative")

    async def submit(may_replace_rows: bool) -> None:
        await messages.fill(partial(attempt, may_replace_rows), ask, None)
        if outcome:
            await saved()

    outcome: list[bool] = []
    await submit(False)


def ask_for_step(folder: Path, added: Callable[[str], Awaitable[None]]) -> None:
    """Opens the dialog that adds a step. `added` gets the new step's name."""
    forms = {key: kind.form() for key, kind in step_kinds().items()}

    def draw(tables: dict[str, list[str]]) -> None:
        def write(may_replace_rows: bool) -> None:
            step_name = name.answers()[NAME]
            answers = {question.place: answer for question, answer in fields.answers().items()}
            add_step(folder, form.settings(key, step_name, answers), may_replace_rows=may_replace_rows)

        async def close() -> None:
            window.close()
            await added(name.answers()[NAME])

        key, form = kind.value, forms[kind.value]
        text(f"{form.about} The step is added last. Its other settings go in pipeline.yaml.", "quiet small")
        with box("split close"):
            fields = Fields({question: question.default for question in form.questions}, tables)
        messages = Panel()
        ui.button("Add", on_click=lambda: save_form(messages, write, close))

    def show() -> None:
        panel.show(partial(source_columns, folder), draw)

    window, card = dialog("Add a step")
    window.props("no-backdrop-dismiss")
    with card:
        with box("split close"):
            name = Fields({NAME: ""}, {})
            name.by_question[NAME].props("autofocus")
            titles = {key: form.title for key, form in forms.items()}
            kind = ui.select(titles, label="Kind", value=next(iter(titles)), on_change=show)
        panel = Panel()
    show()
