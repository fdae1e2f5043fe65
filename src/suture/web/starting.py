"""What Overview shows in a folder that has no pipeline yet: the ways to start one."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from nicegui import ui

from suture.core.package import TEMPLATE_FOLDER, template_names
from suture.drafting.draft import Draft
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import PIPELINE_FILE
from suture.web.actions.bindings import start_draft, start_pipeline
from suture.web.parts import Panel, box, message, plain_button, text
from suture.web.places import add_browse_button

T = TypeVar("T")
_DRAFTING = "Loading the vocabulary and reading every table. A whole ATHENA download takes several minutes"


def draw_start_screen(folder: Path) -> None:
    async def create(work: Callable[[], T], draw: Callable[[T], None], doing: str) -> None:
        """Hides the offer meanwhile, so that a second click cannot start a second pipeline in the folder."""
        if offer.visible:
            offer.set_visibility(False)
            await messages.fill(work, draw, doing)
            offer.set_visibility(not (folder / PIPELINE_FILE).exists())

    async def start(template: str | None, place: str | None) -> None:
        doing = "Reading the source" if place else "Starting"
        await create(partial(start_pipeline, folder, template, place), started, doing)

    def started(notes: list[str]) -> None:
        if not notes:
            ui.navigate.reload()
            return
        text("The pipeline was created. Check these points:", "strong")
        for note in notes:
            message(note, "note warn")
        with box():
            ui.button("Go on", on_click=ui.navigate.reload)

    async def draft() -> None:
        await create(partial(start_draft, folder, source.value, vocab.value), _draw_draft, _DRAFTING)

    messages = Panel()
    with messages:
        text(f"There is no pipeline in {folder} yet. Start one there in either way.", "quiet lines")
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
