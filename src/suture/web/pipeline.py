"""The Pipeline page: the bindings, the steps, and the progress of the current run, whoever started it."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from nicegui import ui

from suture.core.display import counted
from suture.core.errors import PipelineError, Problem, SutureError
from suture.core.schema import ROLES, Role
from suture.pipeline.control import pause_pipeline, stop_pipeline
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.record import RESUMABLE, RunRecord, Runs, StepRecord
from suture.steps.base import step_kinds
from suture.steps.forms import Question
from suture.web.actions import bindings, editing
from suture.web.actions.completions import source_columns
from suture.web.actions.editing import StepOutline
from suture.web.actions.runs import FATE_TONES, ROLE_NAMES, elapsed, fates_by_step, start_run
from suture.web.parts import (
    Panel,
    SourcePicker,
    badge,
    box,
    dialog,
    empty,
    icon_button,
    is_editable,
    message,
    picker,
    place_link,
    plain_button,
    problems,
    script_address,
    text,
    when,
)


class PipelinePage:
    def __init__(self, folder: Path, _: Mapping[str, str]) -> None:
        self._folder, self._progress = folder, dict[str, ui.element]()
        self._readers: dict[str, str] = {}
        """The first step that reads each source table."""
        self._seen: object = "nothing"
        self._is_watching, self._scenarios = False, list[str]()
        self._bindings = Panel()
        with suppress(SutureError):  # The list of steps reports it.
            if names := list(PipelineDefinition(folder).file.scenarios):
                choice = ui.select(names, label="Scenarios to run, in place of the default one", multiple=True)
                choice.on_value_change(lambda event: setattr(self, "_scenarios", event.value or []))
        with box("line"):
            self._all = ui.button("Run all", icon="play_arrow", on_click=lambda: self._start())
            self._pause = plain_button("Pause", lambda: self._ask(pause_pipeline, "Pausing"), "pause")
            self._resume = plain_button("Resume", lambda: self._start(resume=True), "redo")
            self._stop = plain_button("Stop", lambda: self._ask(stop_pipeline, "Stopping"), "stop")
            self._status = box("line grow run-status")
            plain_button("Add a step", partial(ask_for_step, folder, self._redraw), "add")
        self._messages, self._failure, self._steps = Panel(), Panel(), Panel("tight")
        self._notes = Panel("tight")
        self._show_bindings()
        self._steps.show(partial(editing.outline_steps, folder), self._draw_steps)
        self._follow()
        ui.timer(0.3, self._follow)

    def _show_bindings(self) -> None:
        def draw(shown: dict[str, str]) -> None:
            choices = bindings.binding_choices(self._folder)
            with box("line"):
                for role in ROLES:
                    field = picker(ROLE_NAMES[role].capitalize(), choices, shown.get(role, ""), partial(bind, role))
                    field.classes("grow").on("change", partial(bind, role, field))

        async def bind(role: Role, entry: ui.input | str) -> None:
            place = entry if isinstance(entry, str) else entry.value
            await self._messages.attempt(partial(bindings.bind_role, self._folder, role, place or ""))
            self._show_bindings()

        self._bindings.show(partial(bindings.shown_bindings, self._folder), draw, None)

    async def _start(self, step: str | None = None, *, resume: bool = False) -> None:
        steps, scenarios = [step] if step else [], [] if resume else self._scenarios
        start = partial(start_run, self._folder, steps=steps, scenarios=scenarios, resume=resume)
        self._is_watching, self._seen = await self._messages.attempt(start, "Starting"), "nothing"

    def _open_any_failure(self, run: RunRecord | None) -> None:
        """Opens the editor at the failure, but only for a run started from this page, so nobody is interrupted."""
        if run and run.status != "running" and self._is_watching:
            self._is_watching = False
            for problem in [problem for problem in run.problems if is_editable(problem["file"])][:1]:
                ui.navigate.to(script_address(problem["file"], problem["line"]))

    async def _ask(self, request: Callable[[Path], object], doing: str) -> None:
        await self._messages.attempt(partial(request, self._folder), doing)

    async def _change(self, change: Callable[[], object]) -> None:
        await self._messages.attempt(change)
        await self._redraw()

    async def _redraw(self) -> None:
        await self._steps.fill(partial(editing.outline_steps, self._folder), self._draw_steps, None)

    def _draw_steps(self, outline: tuple[list[StepOutline], list[Problem]]) -> None:
        steps, faults = outline
        problems(faults)
        self._progress, self._seen = {}, "nothing"
        self._readers = {table: step.name for step in reversed(steps) if step.enabled for table in step.reads}
        for step in steps:
            self._card(step)
        if not steps:
            empty("There are no steps yet. Add one above.")
        self._follow()

    def _card(self, step: StepOutline) -> None:
        folder, name = self._folder, step.name
        with box("card step line" + " off" * (not step.enabled)) as card:
            card.props["data-step"] = name
            enable = partial(editing.enable_step, folder, name)
            switch = ui.switch(value=step.enabled, on_change=lambda event: self._change(partial(enable, event.value)))
            switch.props("dense size=sm").props["aria-label"] = f"Enable {name}"
            with box("grow"):
                with box("line"):
                    text(name, "strong")
                    text(step.kind, "tag")
                    with box("small clip"):
                        place_link(step.file, step.line)
                with box("small clip"):
                    text(", ".join(step.reads), "source", "span")
                    text(" → " * bool(step.writes), "quiet", "span")
                    text(", ".join(step.writes), "target", "span")
                if step.description:
                    text(step.description, "quiet small")
            self._progress[name] = box("line small quiet")
            icon_button("play_arrow", f"Run {name}", partial(self._start, name)).set_enabled(step.enabled)
            for icon, word, later in (("arrow_upward", "up", False), ("arrow_downward", "down", True)):
                move = partial(editing.move_step, folder, name, later=later)
                icon_button(icon, f"Move {name} {word}", partial(self._change, move))

    def _follow(self) -> None:
        try:
            run = Runs(self._folder).latest()
        except SutureError as error:
            if self._seen != error.problems:
                self._seen = error.problems
                with self._failure.clear():
                    problems(error.problems)
            return
        status = run and run.status
        if run == self._seen and status != "running":
            return
        self._seen = run
        self._open_any_failure(run)
        self._all.set_enabled(status not in ("running", "paused"))
        self._pause.set_enabled(status == "running")
        self._resume.set_enabled(status in RESUMABLE)
        self._stop.set_enabled(status in ("running", *RESUMABLE))
        with self._status.clear():
            if run:
                badge(run.status)
                text(f"{run.doing or when(run.started)} · {elapsed(run) or 0:.1f} s", "quiet clip")
            else:
                text("Not run yet.", "quiet")
        with self._failure.clear():
            problems([Problem(**problem) for problem in run.problems] if run and status == "failed" else [])
            for note in run.notes if run else ():
                message(note, "note warn")
        with self._notes.clear():
            for step in run.steps if run else ():
                for note in step.notes:
                    message(f"{step.name}: {note}", "quiet small")
        # For a step that runs once per scenario, show the scenario that started last.
        records = sorted(run.steps if run else (), key=lambda step: step.started or "")
        latest = {record.name.partition(" [")[0]: record for record in records}
        fates = fates_by_step(run.ledger if run and run.ledger else {}, self._readers)
        for name, place in self._progress.items():
            with place.clear():
                for fate, rows in fates.get(name, {}).items():
                    ui.link(f"{rows:,} {fate}", "/quality").classes("tag " + FATE_TONES.get(fate, ""))
                if name in latest:
                    _draw_progress(latest[name])


def _draw_progress(step: StepRecord) -> None:
    if "[" in step.name:
        text(step.name.partition(" [")[2].removesuffix("]"))
    if step.status == "running" and step.statements:
        text(f"statement {step.statement} of {step.statements}")
    if step.status == "done" and (written := (step.changes or {}).get("written")):
        text(f"{counted(sum(written.values()), 'row')} written", "number")
    if (seconds := elapsed(step)) is not None:
        text(f"{seconds:.1f} s", "number")
    badge(step.status)


def _field(question: Question, source: SourcePicker) -> ui.input | ui.select:
    match question.answer:
        case "source table":
            return source.table()
        case "source column":
            return source.column(question.label)
        case "choice":
            return ui.select(list(question.choices), label=question.label, value=question.default)
        case "choices":
            menu = ui.select(list(question.choices), label=question.label, value=question.default, multiple=True)
            return menu.style("grid-column: span 2")
    return ui.input(question.label, placeholder=question.hint, value=str(question.default or ""))


def _answer(field: ui.input | ui.select, *, is_required: bool = True) -> Any:
    if not (value := field.value.strip() if isinstance(field.value, str) else field.value) and is_required:
        raise PipelineError(Problem(f"'{field.label}' is not filled in"))
    return value


def ask_for_step(folder: Path, added: Callable[[], Awaitable[None]]) -> None:
    """Opens the dialog that adds a step, drawn from the form that each kind of step describes."""
    forms = {key: kind.form() for key, kind in step_kinds().items()}

    def draw(tables: dict[str, list[str]]) -> None:
        def write() -> None:
            step_name = _answer(name)
            answers = {asked.place: _answer(field, is_required=asked.is_required) for asked, field in fields}
            editing.add_step(folder, form.settings(key, step_name, answers))

        async def add() -> None:
            if await messages.attempt(write):
                window.close()
                await added()

        key, form, source = kind.value, forms[kind.value], SourcePicker(tables)
        text(f"{form.about} It goes last, and pipeline.yaml can say more.", "quiet small")
        with box("split close"):
            fields = [(question, _field(question, source)) for question in form.questions]
        messages = Panel()
        ui.button("Add", on_click=add)

    def show() -> None:
        panel.show(partial(source_columns, folder), draw)

    window, card = dialog("Add a step")
    with card:
        with box("split close"):
            name = ui.input("Name").props("autofocus")
            titles = {key: form.title for key, form in forms.items()}
            kind = ui.select(titles, label="Kind", value=next(iter(titles)), on_change=show)
        panel = Panel()
    show()
