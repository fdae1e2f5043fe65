"""What Overview shows in a folder that has no pipeline yet: the ways to start one."""

import os
import shlex
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from nicegui import ui

from suture.core.package import TEMPLATE_FOLDER, template_names
from suture.drafting.draft import Draft
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import PIPELINE_FILE
from suture.web.actions.bindings import pipeline_place, start_draft, start_pipeline
from suture.web.parts import Panel, box, message, plain_button, prose, text
from suture.web.places import add_browse_button

T = TypeVar("T")
_DRAFTING = "Loading the vocabulary and reading every table. A whole ATHENA download takes several minutes"


class StartScreen:
    def __init__(self, base: Path, move_to: Callable[[Path], None]) -> None:
        """`base` is the workbench's folder. `move_to` makes it serve the folder that the pipeline is put in."""
        self._base, self._move_to, self._messages = base, move_to, Panel()
        with box("stack") as self._offer:
            self._draw_folder_field()
            with box("split"):
                self._draw_from_data()
                self._draw_templates()

    @property
    def _folder(self) -> Path:
        return pipeline_place(self._base, self._place.value or "")

    def _draw_folder_field(self) -> None:
        def follow() -> None:
            existing.set_visibility(os.path.isfile(self._folder / PIPELINE_FILE))

        def open_existing() -> None:
            self._move_to(self._folder)
            ui.navigate.reload()

        text("There is no pipeline yet. Choose a folder for its files, then start from your data or from a template.")
        with box("line"):
            self._place = ui.input("The pipeline's folder, new or existing", value=str(self._base), on_change=follow)
            add_browse_button(self._place.classes("grow"), self._base)
            existing = ui.button("Open the pipeline that is there", on_click=open_existing)
        follow()

    def _draw_from_data(self) -> None:
        async def draft() -> None:
            work = partial(start_draft, self._folder, self._base, source.value or "", vocab.value or "")
            await self._create(work, _draw_draft, _DRAFTING)

        with box("card of-source stack"):
            text("From your data", tag="h2")
            text("Suture reads the source and drafts its conversion to OMOP. It never writes there.", "quiet")
            source = ui.input("The source: a folder, a file or a URL")
            vocab = ui.input("The vocabulary: an ATHENA download")
            for field in (source, vocab):
                add_browse_button(field, self._base)
            ui.button("Draft a conversion", on_click=draft).bind_enabled_from(source, "value", bool)
            text("Or write the steps yourself. Suture then proposes only the column types.", "quiet")
            button = plain_button("Start from this source", lambda: self._start(None, source.value))
            button.bind_enabled_from(source, "value", bool)

    def _draw_templates(self) -> None:
        with box("card of-target stack"):
            text("From a template", tag="h2")
            text("A pipeline to read, run and change. You can point it at your own data later.", "quiet")
            for name in template_names():
                with box("line"):
                    plain_button(name, partial(self._start, name, None)).style("width: 96px")
                    text(PipelineDefinition(TEMPLATE_FOLDER / name).file.description or "", "grow small")

    async def _start(self, template: str | None, source: str | None) -> None:
        work = partial(start_pipeline, self._folder, self._base, template, source)
        await self._create(
            work, partial(_draw_notes, self._folder != self._base), "Reading the source" if source else "Starting"
        )

    async def _create(self, work: Callable[[], T], draw: Callable[[T], None], doing: str) -> None:
        """Hides the offer meanwhile, so that a second click cannot start a second pipeline in the folder."""

        def create() -> T:
            made.append(work())
            self._move_to(folder)
            return made[0]

        def show(result: T) -> None:
            if folder != self._base:
                command = shlex.join(["suture", "ui", "--pipeline", str(folder)])
                prose(f"To come back to this pipeline another day, run `{command}`", "note fine")
            draw(result)

        folder, made = self._folder, list[T]()
        if self._offer.visible:
            self._offer.set_visibility(False)
            await self._messages.fill(create, show, doing)
            self._offer.set_visibility(not made)


def _draw_notes(has_moved: bool, notes: list[str]) -> None:
    if not (notes or has_moved):
        ui.navigate.reload()
        return
    text("The pipeline was created." + " Check these points:" * bool(notes), "strong")
    for note in notes:
        message(note, "note warn")
    with box():
        ui.button("Continue", on_click=ui.navigate.reload)


def _draw_draft(draft: Draft) -> None:
    text(f"The pipeline was drafted: {draft.headline}", "strong")
    text("The Pipeline page keeps these questions, and shows the evidence for each step.", "quiet")
    for number, question in enumerate(draft.questions, 1):
        message(f"{number}. {question}", "note warn")
    for table, why in draft.unplaced.items():
        message(f"No step reads `{table}`: {why}.", "quiet")
    for note in draft.notes:
        message(note, "quiet")
    with box():
        ui.button("Review the steps", on_click=lambda: ui.navigate.to("/pipeline"))
