"""The Pipeline page: the bindings, the buttons that control a run, and tabs for its steps, plan, changes and tests."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from nicegui import ui

from suture.core.errors import PipelineError, Problem, SutureError
from suture.pipeline.control import pause_pipeline, stop_pipeline
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.record import RESUMABLE, RunRecord, Runs
from suture.pipeline.samples import sample_sizes
from suture.web.actions.questions import draft_questions
from suture.web.actions.runs import start_run
from suture.web.address import address, link_to
from suture.web.cases import tests_tab
from suture.web.changes import ChangesTab, PlanTab
from suture.web.parts import (
    Panel,
    box,
    dialog,
    is_editable,
    message,
    plain_button,
    problems,
    script_address,
    tabs,
    text,
)
from suture.web.places import BindingFields
from suture.web.questions import questions_tab
from suture.web.run_status import POLL_SECONDS, RunStatus
from suture.web.step_list import StepsTab

_USUAL_SAMPLE = 100


class PipelinePage:
    def __init__(self, folder: Path, _: Mapping[str, str]) -> None:
        self._folder, self._is_watching = folder, False
        self._run: RunRecord | None = None
        self._failure_shown: object = None
        self._bindings = bindings = BindingFields(folder)
        self._scenarios = self._scenario_menu()
        with box("line run-bar"):
            self._all = bindings.on_click(ui.button("Run all", icon="play_arrow"), self._start)
            self._sample = bindings.on_click(plain_button("Run a sample", icon="science"), self._ask_for_sample)
            self._resume = bindings.on_click(plain_button("Resume", icon="redo"), partial(self._start, resume=True))
            self._pause = plain_button("Pause", lambda: self._ask(pause_pipeline, "Pausing"), "pause")
            self._stop = plain_button("Stop", lambda: self._ask(stop_pipeline, "Stopping"), "stop")
            self._status = RunStatus(folder, "run-status")
            self._sample_link = ui.link("See the sample's rows", link_to("/results", sample=1)).classes("clip")
            self._full = bindings.on_click(ui.button("Redo every step").props("flat"), partial(self._start, full=True))
        self._messages, self._failure = Panel(), Panel("tight")
        self._follow()
        ui.timer(POLL_SECONDS, self._follow)
        parts: dict[str, Callable[[], object]] = {
            "Steps": lambda: StepsTab(folder, lambda: self._run, self._make_run_button)
        }
        with suppress(SutureError):
            parts |= {"Questions": partial(questions_tab, folder)} if draft_questions(folder) else {}
        parts["Plan"] = partial(PlanTab, folder, bindings, self._scenarios)
        parts["Changes"] = lambda: ChangesTab(folder, lambda: self._run)
        parts["Tests"] = partial(tests_tab, folder, bindings)
        tabs(parts)

    def _scenario_menu(self) -> Callable[[], list[str]]:
        """Shows the menu, if there are scenarios, and returns a function that gives the chosen ones."""
        with suppress(SutureError):  # The list of steps reports it.
            if names := list(PipelineDefinition(self._folder).file.scenarios):
                chosen = [name for name in address().get("scenarios").split("|") if name in names]
                label = "Scenarios to run, in place of the default one"
                menu = ui.select(names, label=label, value=chosen, multiple=True)
                menu.on_value_change(lambda event: address().set(scenarios="|".join(event.value or [])))
                return lambda: menu.value or []
        return list

    def _make_run_button(self, button: ui.button, step: str) -> None:
        self._bindings.on_click(button, partial(self._start, step))

    async def _start(self, step: str | None = None, *, resume: bool = False, **options: Any) -> None:
        steps, scenarios = [step] if step else [], [] if resume else self._scenarios()
        start = partial(start_run, self._folder, steps=steps, scenarios=scenarios, resume=resume, **options)
        self._is_watching = await self._messages.attempt(start, "Starting")
        if not self._is_watching and not self._messages.is_deleted:
            self._messages.client.run_javascript("scrollTo(0, 0)")

    async def _ask_for_sample(self) -> None:
        def persons() -> int:
            if not (typed := (size.value or "").strip()).isdecimal() or not int(typed[:12]) > 0:
                raise PipelineError(Problem("that is not a number of persons", advice="Type one such as 100."))
            return int(typed)

        async def start() -> None:
            if await errors.attempt(persons):
                window.close()
                await self._start(sample=persons())

        window, card = dialog("Run a sample")
        with card:
            text("A sample converts only some persons, into a scratch file. The target is not changed.")
            usual = next(iter(sample_sizes(self._folder).values()), _USUAL_SAMPLE)
            size = ui.input("Persons", value=str(usual)).props("autofocus inputmode=numeric").on("keydown.enter", start)
            errors = Panel()
            ui.button("Run", on_click=start)

    async def _ask(self, request: Callable[[Path], object], doing: str) -> None:
        await self._messages.attempt(partial(request, self._folder), doing)

    def _follow(self) -> None:
        try:
            self._run = run = Runs(self._folder).latest()
        except SutureError as error:
            self._show_failure(list(error.problems), None)
            return
        status = run and run.status
        self._all.set_enabled(status not in ("running", "paused"))
        self._sample.set_visibility(status not in ("running", "paused"))
        self._full.set_visibility(bool(run and status == "done" and any("--full" in note for note in run.notes)))
        target = run.bindings.get("target") if run and status == "done" else None
        self._sample_link.set_visibility(target in sample_sizes(self._folder))
        self._pause.set_visibility(status == "running")
        self._resume.set_visibility(status in RESUMABLE)
        self._stop.set_visibility(status in ("running", *RESUMABLE))
        self._status.show(run)
        failures = [Problem(**problem) for problem in run.problems] if run and status == "failed" else []
        self._show_failure(failures, run.target_change if run else None, has_failed=status == "failed")
        if status != "running" and self._is_watching:
            self._is_watching = False
            self._open_in_editor(failures)

    def _show_failure(self, failures: list[Problem], target_change: str | None, *, has_failed: bool = False) -> None:
        if self._failure_shown != (failures, target_change):
            self._failure_shown = failures, target_change
            with self._failure.clear():
                problems(failures)
                if target_change:
                    message(target_change, "note warn")
                elif has_failed:
                    text("The target is as it was. Resume continues this run, and Stop discards it.", "quiet small")

    def _open_in_editor(self, failures: list[Problem]) -> None:
        """Goes to the failure of a run that this page started, unless the user is busy in a dialog."""
        is_busy = any(isinstance(each, ui.dialog) for each in self._failure.client.elements.values())
        for problem in [each for each in failures if each.file and is_editable(each.file) and not is_busy][:1]:
            ui.navigate.to(script_address(str(problem.file), problem.line))
