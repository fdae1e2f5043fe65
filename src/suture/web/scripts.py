"""The Scripts page: the pipeline's files, and an editor with query previews and validation."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Event

from nicegui import background_tasks, ui
from nicegui.events import GenericEventArguments

from suture.api.running import validate_pipeline
from suture.core.display import counted
from suture.core.errors import Problem, SutureError
from suture.mappings.generating import SCRIPT_FILE
from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.record import RESUMABLE, Runs
from suture.pipeline.validation import Validation
from suture.web.actions.completions import editor_options
from suture.web.actions.files import SUFFIXES, create_file, editable_files
from suture.web.actions.queries import MOST_ROWS, QueryPreview, preview_query
from suture.web.actions.runs import start_run
from suture.web.editor import Editor
from suture.web.grid import Grid
from suture.web.parts import Panel, box, dialog, icon_button, message, plain_button, problems, script_address, text
from suture.web.rows.memory import MemoryRows

_KEYS = "Tab completes. Esc, then Tab, leaves the editor."


def page(folder: Path, query: Mapping[str, str]) -> None:
    files = editable_files(folder)
    user_scripts = (file for file in files if file.endswith(".sql") and file != SCRIPT_FILE)
    file = query.get("file") or next(user_scripts, PIPELINE_FILE)
    line = query.get("line", "")
    with box("scripts"):
        with box("stack"):
            plain_button("New file", partial(ask_for_file, folder, "scripts/"), "add")
            _file_list(files, file)
        _OpenFile(folder, file, int(line) if line.isdecimal() and len(line) < 10 else 0)


def _file_list(files: list[str], chosen: str) -> None:
    with box("stack list files"):
        above = ""
        for file in files:
            parent, _, name = file.rpartition("/")
            if parent != above:
                text(above := parent, "quiet small clip subfolder")
            link = ui.link(name, script_address(file)).classes("choice clip" + " here" * (file == chosen))
            link.props["title"] = file


def ask_for_file(folder: Path, beginning: str, content: str = "") -> None:
    """Opens the dialog that creates a file with this content, and then opens that file in the editor."""

    async def create() -> None:
        work = partial(create_file, folder, name.value or "", content)
        await messages.fill(work, lambda file: ui.navigate.to(script_address(file)), None)

    _, card = dialog("New file")
    with card:
        name = ui.input("Path in the pipeline's folder", value=beginning).props("autofocus").on("keydown.enter", create)
        text(f"It can end in {', '.join(SUFFIXES)}. A script runs only once a step names it.", "quiet small")
        messages = Panel()
        ui.button("Create", on_click=create)


class _OpenFile:
    def __init__(self, folder: Path, file: str, line: int) -> None:
        self._folder, self._file, self._cancel, run = folder, file, Event(), None
        with suppress(SutureError):  # The Pipeline page reports it.
            run = Runs(folder).latest()
        self._editor = editor = Editor(folder, file, marked_line=line, can_resume=bool(run and run.status in RESUMABLE))
        editor.on("preview", self._preview).on("validate", self._validate).on("resume", self._resume)
        editor.on("cancel", lambda: self._cancel.set())
        is_sql = file.lower().endswith(".sql")
        with editor:
            with box("editor-output"):
                self._output = Panel("tight")
                icon_button("close", "Close the result", self._output.clear)
            text("Ctrl-Enter previews the statement at the cursor. " * is_sql + _KEYS, "quiet small clip")
        if run and run.status == "failed" and (here := [Problem(**p) for p in run.problems if p["file"] == file]):
            with self._output:
                text("The last run failed here. Fix it, and then resume the run.", "strong")
                problems(here)
        background_tasks.create(self._offer_completions(in_sql=is_sql))
        ui.context.client.on_disconnect(lambda: self._cancel.set())

    async def _offer_completions(self, *, in_sql: bool) -> None:
        options = await asyncio.to_thread(editor_options, self._folder, in_sql=in_sql)
        if not self._editor.is_deleted:
            self._editor.offer(options)

    async def _preview(self, event: GenericEventArguments) -> None:
        self._cancel.set()
        self._cancel = cancel = Event()
        self._editor.show_previewing(True)
        place = {"line": event.args["line"], "cursor_line": event.args.get("cursor_line")}
        work = partial(preview_query, self._folder, event.args["text"], file=self._file, cancel=cancel, **place)
        await self._output.fill(work, _draw_preview, "Running the query")
        self._editor.show_previewing(cancel is not self._cancel)

    async def _validate(self, event: GenericEventArguments) -> None:
        def draw(validation: Validation) -> None:
            if event.args:
                text("This result is for the file as it was last saved.", "note warn")
            problems(validation.problems)
            if not validation.problems:
                notes = f" The dry run gave {counted(len(validation.warnings), 'note')}:" * bool(validation.warnings)
                text(f"No problem found in any step.{notes}", "note fine")
            for warning in validation.warnings:
                message(warning, "note warn small")

        await self._output.fill(partial(validate_pipeline, self._folder), draw, "Doing a dry run of every step")

    async def _resume(self) -> None:
        resume = partial(start_run, self._folder, resume=True)
        await self._output.fill(resume, lambda _: ui.navigate.to("/pipeline"), "Resuming the run")


def _draw_preview(preview: QueryPreview) -> None:
    if preview.has_more:
        words = f"The query has more rows. Sorting, filters and downloads see only its first {MOST_ROWS:,}."
        text(words, "small strong")
    Grid(MemoryRows(preview.table), title="preview", height=5)
