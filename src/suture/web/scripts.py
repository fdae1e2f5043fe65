"""The Scripts page: an editor for the pipeline's files, with query previews and validation."""

import asyncio
import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

from nicegui import ui
from nicegui.events import CodeMirrorSelectionChangeEventArguments

from suture.api.running import validate_pipeline
from suture.core.errors import Problem
from suture.mappings.generating import SCRIPT_FILE
from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.record import Runs
from suture.pipeline.validation import Validation
from suture.web.actions.completions import editor_options
from suture.web.actions.files import ChangedOnDiskError, EditedFile, editable_files, open_file, save_file
from suture.web.actions.queries import MOST_SECONDS, preview_query
from suture.web.parts import Panel, box, dialog, message, plain_button, preview, problems, script_address, text

_LANGUAGES: dict[str, Any] = {".sql": "SQL", ".py": "Python", ".json": "JSON", ".md": "Markdown"}
# NiceGUI's editor has no setting for completions.
_COMPLETE = r"""
const {EditorState, StateEffect} = await import("nicegui-codemirror"), options = %s;
const autocomplete = (at) => {
  const word = at.matchBefore(/(?:(?:source|target|vocab)\.)?[\p{L}\p{N}_]*/u);
  const quote = at.state.sliceDoc(Math.max(word.from - 8, 0), word.from).match(/(source\.|target\.|vocab\.)?["'`]$/);
  const named = options.filter((each) => each.label.startsWith(quote?.[1] ?? ""));
  const offered = quote && !word.text.includes(".") ? named.map((each) => ({...each, apply: each.name})) : options;
  return word.text || at.explicit ? {from: word.from, options: offered} : null;
};
const editor = await getElement(%d).editorPromise.then(() => getElement(%d).editor);
editor.dispatch({effects: StateEffect.appendConfig.of(EditorState.languageData.of(() => [{autocomplete}]))});
"""


def page(folder: Path, query: Mapping[str, str]) -> None:
    files = editable_files(folder)
    user_scripts = (file for file in files if file.endswith(".sql") and file != SCRIPT_FILE)
    file = query.get("file") or next(user_scripts, PIPELINE_FILE)
    line = query.get("line", "")
    with box("split aside"):
        with box("stack list"):
            for each in files:
                ui.link(each, script_address(each)).classes("choice clip" + " here" * (each == file))
        with Panel().showing_errors():
            with Panel().showing_errors():
                _failure(folder, file)
            _Editor(folder, open_file(folder, file), int(line) if line.isdecimal() and len(line) < 10 else 0)


def _failure(folder: Path, file: str) -> None:
    run = Runs(folder).latest()
    if run and run.status == "failed" and (in_file := [Problem(**p) for p in run.problems if p["file"] == file]):
        problems(in_file)
        ui.link("The last run failed here. Fix and save this file, then resume the run.", "/pipeline")


class _Editor:
    def __init__(self, folder: Path, opened: EditedFile, line: int) -> None:
        self._folder, self._opened, self._cancel, self._selection = folder, opened, Event(), (0, 0)
        suffix = Path(opened.file).suffix.lower()
        with box("line"):
            text(opened.file, "strong clip")
            self._state = text("", "quiet small grow")
            self._stop = plain_button("Cancel", lambda: self._cancel.set(), "stop")
            self._stop.set_visibility(False)
            plain_button("Preview", self._preview, "play_arrow").set_visibility(suffix == ".sql")
            plain_button("Validate", self._validate, "rule")
            ui.button("Save", icon="save", on_click=lambda: self._save())
        self._editor = ui.codemirror(
            opened.text,
            language=_LANGUAGES.get(suffix, "YAML"),
            theme="githubLight",
            line_wrapping=suffix != ".json",
            on_change=self._show_saved_state,
            on_selection_change=self._select,
            keymap={"Mod-s": lambda: self._save()},
        )
        self._below = Panel()
        if suffix == ".sql":
            self._editor.map_key("Mod-Enter", self._preview)
            with self._below:
                words = f"Select a statement and press Ctrl-Enter to see its rows, for up to {MOST_SECONDS} s."
                text(f"{words} Only a run writes.", "quiet")
        if 0 < line <= opened.text.count("\n") + 1:
            self._editor.decorations = [{"kind": "line", "line": line, "class": "failing"}]
            self._editor.reveal_line(line)
        ui.timer(0, self._complete, once=True)
        ui.context.client.on_disconnect(lambda: self._cancel.set())

    async def _complete(self) -> None:
        in_sql = self._opened.file.lower().endswith(".sql")
        options = await asyncio.to_thread(editor_options, self._folder, in_sql=in_sql)
        if not self._editor.is_deleted:
            self._editor.client.run_javascript(_COMPLETE % (json.dumps(options), self._editor.id, self._editor.id))
            self._editor.classes("completing")

    def _select(self, event: CodeMirrorSelectionChangeEventArguments) -> None:
        self._selection = event.main.from_, event.main.to

    def _show_saved_state(self) -> None:
        is_changed = self._editor.value != self._opened.text
        if self._state.text != (state := "Not saved" if is_changed else "Saved"):
            self._state.set_text(state)
            self._editor.client.run_javascript(f"window.onbeforeunload = {'() => true' if is_changed else 'null'}")

    def _save(self, *, overwrite: bool = False) -> None:
        with self._below.clear().showing_errors():
            try:
                self._opened = save_file(self._folder, self._opened, self._editor.value, overwrite=overwrite)
            except ChangedOnDiskError:
                self._ask_about_conflict()
            else:
                self._editor.decorations = []
                self._show_saved_state()

    def _ask_about_conflict(self) -> None:
        def take_theirs() -> None:
            with self._below.showing_errors():
                self._opened = open_file(self._folder, self._opened.file)
                self._editor.set_value(self._opened.text)
                self._show_saved_state()

        window, card = dialog("This file has changed on disk")
        with card:
            text("Something else changed it after you opened it. Nothing has been saved.")
            with box("line"):
                plain_button("Drop my changes and reload", take_theirs).on_click(window.close)
                plain_button("Overwrite it with mine", lambda: self._save(overwrite=True)).on_click(window.close)

    async def _preview(self) -> None:
        self._cancel.set()
        self._cancel = cancel = Event()
        self._stop.set_visibility(True)
        # The editor reports a selection up to 50 ms late.
        await asyncio.sleep(0.1)
        whole, (start, end) = self._editor.value, self._selection
        chosen, line = (whole[start:end], whole.count("\n", 0, start) + 1) if start < end else (whole, 1)
        work = partial(preview_query, self._folder, chosen, file=self._opened.file, line=line, cancel=cancel)
        await self._below.fill(work, partial(preview, page=8), "Running the query")
        self._stop.set_visibility(cancel is not self._cancel)

    async def _validate(self) -> None:
        def draw(validation: Validation) -> None:
            if self._editor.value != self._opened.text:
                text("This result is for the file as it was last saved.", "note warn")
            problems(validation.problems)
            for warning in validation.warnings:
                message(warning, "note warn")
            if not validation.problems:
                text("No problem found in any step.", "note fine")

        await self._below.fill(partial(validate_pipeline, self._folder), draw, "Doing a dry run of every step")
