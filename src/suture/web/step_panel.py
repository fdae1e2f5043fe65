"""The panel that opens beside the flow for one step: its ledger, its form and its script."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nicegui import ui

from suture.core.errors import SutureError
from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.record import RunRecord
from suture.web.actions.completions import source_columns
from suture.web.actions.editing import StepForm, StepOutline, change_step, remove_step, step_form
from suture.web.actions.files import open_file
from suture.web.actions.progress import Progress, StepProgress, where_published
from suture.web.actions.runs import FATE_TONES
from suture.web.address import link_to
from suture.web.parts import Panel, badge, box, dialog, message, place_link, plain_button, prose, script_address, text
from suture.web.step_forms import Fields, save_form

_LINES_SHOWN, _LONGEST_EXCERPT = 40, 4000


class _Contents(NamedTuple):
    form: StepForm
    tables: dict[str, list[str]]
    script: str | None


class StepPanel:
    def __init__(
        self,
        folder: Path,
        step: StepOutline,
        make_run_button: Callable[[ui.button, str], None],
        changed: Callable[[], Awaitable[None]],
        closed: Callable[[], None],
    ) -> None:
        self._folder, self._step, self.name, self._changed = folder, step, step.name, changed
        self._shown: object = None
        self._window, card = dialog(step.name, "step-panel")
        self._window.props("position=right full-height").on_value_change(
            lambda event: None if event.value else closed()
        )
        with card:
            with box("line"):
                run = plain_button("Run this step", self._window.close, "play_arrow")
                self._ways_out = [run]
                run.set_enabled(step.enabled)
                make_run_button(run, step.name)
                if step.file != PIPELINE_FILE:
                    to_editor = partial(ui.navigate.to, script_address(step.file))
                    self._ways_out.append(plain_button("Open in the editor", to_editor, "code"))
                self._unsaved = text("", "tag warn").props("role=status")
                self._unsaved.bind_visibility_from(self._unsaved, "text", bool)
            self._ledger = Panel("tight step-ledger")
            Panel().show(self._read, self._draw)

    def _read(self) -> _Contents:
        form, script = step_form(self._folder, self.name), None
        with suppress(SutureError):  # The Steps tab reports a file that is missing.
            script = open_file(self._folder, self._step.file).text if self._step.file != PIPELINE_FILE else None
        needs_tables = any(question.answer.startswith("source") for question in form.answers)
        return _Contents(form, source_columns(self._folder) if needs_tables else {}, script)

    def show(self, run: RunRecord | None, progress: Progress) -> None:
        own = progress.steps[self.name]
        if self._shown != (shown := (own, progress.rows_read, run and run.status)) and not self._ledger.is_deleted:
            self._shown = shown
            with self._ledger.clear():
                self._draw_ledger(own, progress.rows_read, where_published(self._folder, run) if run else None)

    def _draw_ledger(self, own: StepProgress, rows_read: dict[str, int], published_in: str | None) -> None:
        def link(words: str, path: str, **choices: object) -> ui.element:
            """Links to the rows only if those on the other page are this run's."""
            sample = 1 if published_in == "sample" else None
            return ui.link(words, link_to(path, **choices, sample=sample)) if published_in else text(words)

        with box("line"):
            text("Ledger", "grow", "h3")
            if own.records:
                text("in an earlier run" * own.is_earlier, "quiet small")
                badge(own.records[-1].status)
        if not own.records:
            words = "The last run did not do this step." if self._step.enabled else "It is disabled, so no run does it."
            text(words, "quiet")
            return
        for table in self._step.reads:
            if (rows := rows_read.get(name := table.removeprefix("source."))) is not None:
                with _figure(rows, "read", ""):
                    link(table, "/quality", fate="read", source=name).classes("source")
        for each in own.left_out:
            with _figure(each.rows, each.fate, FATE_TONES.get(each.fate, "")):
                place = {"source": each.table, "step": self.name, "why": each.reason, "line": each.line}
                link(f"{each.table}: {each.reason}", "/quality", fate=each.fate, **place)
                with box("small"):
                    place_link(each.file, each.line)
        for table, verbs in own.changes.items():
            for verb, rows in verbs.items():
                with _figure(rows, verb, ""):
                    name = f"target.{table}"
                    shown = text(name) if verb == "deleted" else link(name, "/results", step=self.name, table=table)
                    shown.classes("target")
        for note in own.records[-1].notes:
            message(note, "quiet small")

    def _draw(self, contents: _Contents) -> None:
        def write(may_replace_rows: bool) -> None:
            changed = {q: answer for q, answer in fields.answers().items() if answer != form.answers[q]}
            change_step(self._folder, self.name, changed, may_replace_rows=may_replace_rows)

        form, tables, script = contents
        text(form.title, tag="h3")
        with box("split close"):
            fields = Fields(form.answers, tables)
        for field in fields.by_question.values():
            field.on_value_change(self._hold_open)
        with box("stack tight form-buttons"):
            messages = Panel()
            with box("line"):
                ui.button("Save", icon="save", on_click=lambda: save_form(messages, write, self._finish))
                box("grow")
                plain_button("Remove", partial(self._ask_to_remove, form.written), "delete").props("color=negative")
        with box("stack tight small"):
            if form.comments:
                text("Comments", tag="h3")
            for comment in form.comments:
                prose(comment)
        _excerpt(PIPELINE_FILE, form.line, form.settings)
        if script is not None:
            _excerpt(self._step.file, None, script)

    def _hold_open(self) -> None:
        """Once the form is changed, only Save and Close leave it, so that nothing typed is lost by accident."""
        self._window.props("persistent")
        self._unsaved.text = "Not saved"
        for button in self._ways_out:
            button.disable()

    async def _finish(self) -> None:
        self._window.close()
        await self._changed()

    def _ask_to_remove(self, written: str) -> None:
        async def remove() -> None:
            if await errors.attempt(partial(remove_step, self._folder, self.name)):
                window.close()
                await self._finish()

        window, card = dialog(f"Remove {self.name}?")
        with card:
            kept = f" {self._step.file} stays." * (self._step.file != PIPELINE_FILE)
            text(f"This deletes these lines from {PIPELINE_FILE}.{kept} The next run leaves out the step's rows.")
            text(written, "excerpt", "pre")
            errors = Panel()
            with box("line"):
                ui.button("Remove the step", color="negative", on_click=remove)
                plain_button("Keep it", window.close)


def _figure(rows: int, verb: str, tone: str) -> ui.element:
    """Starts a line of the ledger, and returns the place for what the rows are."""
    with box("ledger-line"):
        text(f"{rows:,}", "number")
        with box():
            text(verb, f"tag {tone}", "span")
        return box("lines")


def _excerpt(file: str, line: int | None, content: str) -> None:
    shown = "".join(content[:_LONGEST_EXCERPT].splitlines(keepends=True)[:_LINES_SHOWN])
    with box("stack tight"):
        with box("small"):
            place_link(file, line)
        text(shown + "…" * (shown != content), "excerpt", "pre")
