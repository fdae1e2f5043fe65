"""The Questions tab: what the draft could not decide from the data, with the places where each is answered."""

from functools import partial
from pathlib import Path

from nicegui import ui

from suture.pipeline.folder import PIPELINE_FILE
from suture.web.actions.editing import outline_steps
from suture.web.actions.questions import DraftQuestion, draft_questions, mark_question
from suture.web.address import link_to
from suture.web.parts import Panel, box, place_link, prose, text


def questions_tab(folder: Path) -> None:
    text("The data did not settle these. Answer each in its step or script, and then tick it.", "quiet")
    steps = outline_steps(folder)[0]
    for question in draft_questions(folder):
        _draw(folder, question, [step.name for step in steps if question.table in step.reads])


def _draw(folder: Path, question: DraftQuestion, readers: list[str]) -> None:
    with box("card stack tight question"):
        with box("line"):
            prose(f"{question.number}. {question.words}", "grow")
            tick = ui.checkbox("Answered", value=question.is_answered)
        with box("line small question-links"):
            for step in question.steps_to_enable or readers:
                ui.link(f"The step {step}", link_to("/pipeline", step=step))
            for script in question.scripts:
                place_link(script)
            place_link(PIPELINE_FILE, question.line)
        errors = Panel()
    tick.on_value_change(
        lambda event: errors.attempt(partial(mark_question, folder, question.number, bool(event.value)))
    )
