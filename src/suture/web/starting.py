"""What Overview shows in a folder that has no pipeline yet: the ways to start one."""

from pathlib import Path

from nicegui import ui

from suture.core.package import TEMPLATE_FOLDER, template_names
from suture.drafting.draft import Draft
from suture.pipeline.definition import PipelineDefinition
from suture.web.actions.bindings import start_draft, start_pipeline
from suture.web.parts import Panel, box, message, plain_button, text
from suture.web.places import add_browse_button

_DRAFTING = "Loading the vocabulary and reading every table. A whole ATHENA download takes several minutes"


def draw_start_screen(folder: Path) -> None:
    async def start(template: str | None, place: str | None) -> None:
        await messages.fill(
            lambda: start_pipeline(folder, template, place), started, "Reading the source" if place else "Starting"
        )

    def started(notes: list[str]) -> None:
        if not notes:
            ui.navigate.reload()
            return
        offer.set_visibility(False)
        text("The pipeline was created. Check these points:", "strong")
        for note in notes:
            message(note, "note warn")
        with box():
            ui.button("Go on", on_click=ui.navigate.reload)

    async def draft() -> None:
        await messages.fill(lambda: start_draft(folder, source.value, vocab.value), drafted, _DRAFTING)

    def drafted(result: Draft) -> None:
        offer.set_visibility(False)
        _draw_draft(result)

    messages = Panel()
    with messages:
        text("There is no pipeline in this folder yet. Start one in either way.", "quiet")
    with box("split") as offer:
        with box("card of-source stack"):
            text("From your data", tag="h2")
            text("Suture reads the source and drafts its conversion to OMOP. It never writes there.", "quiet")
            source = ui.input("A folder, a file or a database's URL")
            vocab = ui.input("The vocabulary: an ATHENA download")
            for field in (source, vocab):
                add_browse_button(field, folder)
            ui.button("Draft a conversion", on_click=draft).bind_enabled_from(source, "value", bool)
            text("Or write the steps yourself. Suture then proposes only the column types.", "quiet")
            button = plain_button("Start from this source", lambda: start(None, source.value))
            button.bind_enabled_from(source, "value", bool)
        with box("card of-target stack"):
            text("From a template", tag="h2")
            text("A pipeline to read, run and change. You can bind it to your own data later.", "quiet")
            for name in template_names():
                with box("line"):
                    plain_button(name, lambda name=name: start(name, None)).style("width: 96px")
                    text(PipelineDefinition(TEMPLATE_FOLDER / name).file.description or "", "grow small")


def _draw_draft(draft: Draft) -> None:
    text(f"The pipeline was drafted: {draft.headline}", "strong")
    text("The Pipeline page keeps these questions, and shows the evidence for each step.", "quiet")
    for number, question in enumerate(draft.questions, 1):
        message(f"{number}. {question}", "note warn")
    for table, why in draft.unplaced.items():
        message(f"No step reads {table}: {why}.", "note")
    for note in draft.notes:
        message(note, "note")
    with box():
        ui.button("Review the steps", on_click=lambda: ui.navigate.to("/pipeline"))
