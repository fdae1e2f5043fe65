"""The Steps tab: the flow of the pipeline and the list of its steps, both kept up with the current run."""

import asyncio
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

from nicegui import ui
from nicegui.elements.mixins.sortable_element import SortableElement
from nicegui.elements.mixins.text_element import TextElement
from nicegui.events import SortableEventArguments

from suture.backends.store import file_fingerprint
from suture.core.display import counted
from suture.core.errors import Problem
from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.record import RunRecord
from suture.steps.scenarios import label_of
from suture.web.actions import editing
from suture.web.actions.editing import StepOutline
from suture.web.actions.progress import Progress, Records, StepProgress, earlier_records, progress_of, where_published
from suture.web.actions.questions import draft_questions
from suture.web.actions.runs import FATE_TONES, elapsed
from suture.web.address import address, link_to
from suture.web.flow import OUTPUTS, STEP, flow_of, tables_of
from suture.web.graph import Edge, Graph
from suture.web.parts import Panel, badge, box, empty, icon_button, message, place_link, plain_button, problems, text
from suture.web.run_status import POLL_SECONDS
from suture.web.step_forms import ask_for_step
from suture.web.step_panel import StepPanel

_FOCUS = "document.getElementById('%s')?.focus()"


class StepsTab:
    def __init__(
        self,
        folder: Path,
        latest_run: Callable[[], RunRecord | None],
        make_run_button: Callable[[ui.button, str], None],
    ) -> None:
        self._folder, self._latest_run, self._make_run_button = folder, latest_run, make_run_button
        self._steps: list[StepOutline] = []
        self._progress, self._address = Progress({}, {}), address()
        self._earlier: tuple[object, Records] = None, {}
        """The run that they were read for, and the steps' records from before it."""
        self._drawn: dict[object, object] = {}
        """What each part shows. A part is drawn again only if that changes, so that it keeps the focus."""
        self._figures, self._tables = dict[str, ui.element](), dict[str, TextElement]()
        self._panel: StepPanel | None = None
        self._focus: tuple[str, str] | None = None
        """The step and the control that is to have the focus when the list has been drawn again."""
        self._problems = Panel()
        self._graph = Graph("The flow of rows through the steps", self._open_node, self._open_edge).classes("flow")
        self._graph.set_visibility(False)
        self._run_notes = Panel("tight")
        with box("line"):
            text("Steps, in the order that they run", "grow", "h2")
            plain_button("Add a step", partial(ask_for_step, folder, self._added), "add")
        self._messages, self._list, self._step_notes = Panel(), Panel("tight"), Panel("tight")
        self._is_first_draw = True
        self._list.show(self._read, self._draw)
        ui.timer(POLL_SECONDS, self._poll)

    def _read(self) -> tuple[list[StepOutline], list[Problem], int]:
        self._drawn["file"] = file_fingerprint(self._folder / PIPELINE_FILE)
        self._read_earlier(self._latest_run())
        questions = sum(not question.is_answered for question in draft_questions(self._folder))
        return *editing.outline_steps(self._folder), questions

    def _read_earlier(self, run: RunRecord | None) -> None:
        if run and self._earlier[0] != (key := (run.id, run.bindings.get("target"))):
            self._earlier = key, earlier_records(self._folder, run)

    async def _poll(self) -> None:
        if self._drawn.get("file") not in (None, file_fingerprint(self._folder / PIPELINE_FILE)):
            await self._redraw()
        await asyncio.to_thread(self._read_earlier, run := self._latest_run())
        if not self._graph.is_deleted:
            self._follow(run)

    async def _redraw(self) -> None:
        await self._list.fill(self._read, self._draw, None)

    async def _change(self, change: Callable[[], object], focus: tuple[str, str] | None = None) -> None:
        await self._messages.attempt(change)
        self._focus = focus
        await self._redraw()

    async def _added(self, name: str) -> None:
        self._focus = name, "open"
        await self._redraw()

    def _is_new(self, part: object, shown: object) -> bool:
        """Records what a part is to show, and returns whether it shows something else now."""
        is_new, self._drawn[part] = self._drawn.get(part, self) != shown, shown
        return is_new

    def _draw(self, found: tuple[list[StepOutline], list[Problem], int]) -> None:
        self._steps, faults, questions = found
        with self._problems.clear():
            problems(faults)
            if questions:
                with box("note warn"):
                    text(f"The draft has {counted(questions, 'open question')}. ", tag="span")
                    ui.link("Review the questions", link_to("/pipeline", tab="Questions"))
        self._figures, self._drawn = {}, {"file": self._drawn["file"]}
        with SortableElement().classes("stack tight") as cards:
            for step in self._steps:
                self._card(step)
        cards.make_sortable(handle=".handle", ghost_class="dragged", on_end=self._drop)
        self._graph.set_visibility(bool(self._steps))
        if not self._steps:
            empty("There are no steps yet. Add one above.")
        self._follow(self._latest_run())
        if self._is_first_draw:
            self._is_first_draw = False
            self._open(self._address.get("step"))

    def _card(self, step: StepOutline) -> None:
        folder, name, controls = self._folder, step.name, dict[str, ui.element]()
        with box("card step line" + " off" * (not step.enabled)) as card:
            card.props["data-step"] = name
            ui.icon("drag_indicator").classes("handle quiet").props["title"] = "Drag to change the order"
            enable = partial(editing.enable_step, folder, name)
            controls["enable"] = switch = ui.switch(value=step.enabled).props("dense size=sm")
            switch.on_value_change(lambda event: self._change(partial(enable, event.value), (name, "enable")))
            switch.props["aria-label"] = f"Enable {name}"
            with box("grow"):
                with box("line"):
                    controls["open"] = text(name, "strong clip step-name", "button").on(
                        "click", partial(self._open, name)
                    )
                    text(step.kind, "tag")
                    with box("small clip"):
                        place_link(None if step.file == PIPELINE_FILE else step.file)
                with box("small clip"):
                    text(", ".join(step.reads), "source", "span")
                    text(" → " * bool(step.writes), "quiet", "span")
                    self._tables[name] = text("", "target", "span")
                if step.description:
                    text(step.description, "quiet small")
            self._figures[name] = box("line small quiet figures")
            with box("line step-buttons"):
                run = icon_button("play_arrow", f"Run {name}")
                run.set_enabled(step.enabled)
                self._make_run_button(run, name)
                icon_button("edit", f"Edit {name}", partial(self._open, name))
                for word, by in (("up", -1), ("down", 1)):
                    move = partial(self._change, partial(editing.move_step, folder, name, by=by), (name, word))
                    controls[word] = icon_button(f"arrow_{word}ward", f"Move {name} {word}", move)
        if self._focus and self._focus[0] == name:
            card.client.run_javascript(_FOCUS % controls[self._focus[1]].html_id)
            self._focus = None

    async def _drop(self, event: SortableEventArguments) -> None:
        name, by = event.item.props["data-step"], event.new_index - event.old_index
        await self._change(partial(editing.move_step, self._folder, name, by=by))

    def _follow(self, run: RunRecord | None) -> None:
        if any(place.is_deleted for place in self._figures.values()):
            # pipeline.yaml has become unreadable, and the list shows why.
            self._steps, self._figures = [], {}
            self._graph.set_visibility(False)
        self._progress = progress = progress_of(run, self._earlier[1], self._steps)
        if self._is_new("flow", flow := flow_of(self._steps, progress)):
            self._graph.draw(*flow)
        for step in self._steps:
            own = progress.steps[step.name]
            if self._is_new(("step", step.name), (own, own.records and elapsed(own.records[-1]))):
                self._tables[step.name].text = ", ".join(tables_of(step, own))
                with self._figures[step.name].clear():
                    _draw_figures(step, own, partial(self._open, step.name))
        notes = [note for note in run.notes if note != run.target_change] if run else []
        if self._is_new("run notes", notes):
            with self._run_notes.clear():
                for note in notes:
                    message(note, "note run-note small")
        notes = [f"{step.name}: {note}" for step in run.steps for note in step.notes] if run else []
        if self._is_new("step notes", notes):
            with self._step_notes.clear():
                for note in notes:
                    message(note, "quiet small")
        if self._panel and self._panel.name in progress.steps:
            self._panel.show(run, progress)

    def _open_node(self, node: str) -> None:
        kind, _, name = node.partition(".")
        if node.startswith((STEP, OUTPUTS)):
            self._open(name)
        else:
            run = self._latest_run()
            sample = 1 if run and where_published(self._folder, run) == "sample" else None
            ui.navigate.to(link_to("/schemas", side=kind, **{kind: name}, sample=sample))

    def _open_edge(self, edge: Edge) -> None:
        self._open_node(edge.source if edge.source.startswith(STEP) else edge.target)

    def _open(self, name: str) -> None:
        if (step := next((step for step in self._steps if step.name == name), None)) is None:
            return
        self._address.go(step=name)
        self._graph.select(STEP + name)
        self._panel = StepPanel(self._folder, step, self._make_run_button, self._redraw, self._closed)
        self._panel.show(self._latest_run(), self._progress)

    def _closed(self) -> None:
        self._panel = None
        self._address.go(step=None)
        self._graph.select(None)


def _draw_figures(step: StepOutline, progress: StepProgress, open_step: Callable[[], None]) -> None:
    for fate, rows in progress.fates.items():
        link = ui.link(f"{rows:,} {fate}", link_to("/pipeline", step=step.name)).on("click.prevent", open_step)
        link.classes("tag " + FATE_TONES.get(fate, ""))
    if not step.enabled:
        badge("disabled")
    if not progress.records:
        text("not in the last run" * progress.is_earlier)
        return
    last = progress.records[-1]
    if "[" in last.name:
        text(label_of(last.name))
    if last.status == "running" and last.statements:
        text(f"statement {last.statement} of {last.statements}")
    if words := _rows_changed(progress):
        text(words, "number")
    if progress.is_earlier:
        text("in an earlier run")
    elif (seconds := elapsed(last)) is not None:
        text(f"{seconds:.1f} s", "number")
    badge(last.status)


def _rows_changed(progress: StepProgress) -> str:
    verbs, kept = sum(progress.changes.values(), Counter[str]()), progress.rows_kept
    written, parts = verbs.pop("written", 0), []
    if kept is None:
        parts.append(f"{counted(written, 'row')} written before deletions")
    elif kept < written:
        parts.append(f"{counted(kept, 'row')} kept of {written:,} written")
        del verbs["deleted"]
    elif written:
        parts.append(f"{counted(written, 'row')} written")
    return ", ".join([*parts, *(f"{counted(rows, 'row')} {verb}" for verb, rows in verbs.items())])
