"""The dialogs that approve, ignore or remove many codes at once, after showing exactly which."""

from collections.abc import Awaitable, Callable, Sequence
from functools import cache, partial

from nicegui import ui

from suture.core.display import counted
from suture.mappings.bulk import MIN_SCORE, BulkPlan, BulkStatus, apply_bulk, plan_bulk
from suture.mappings.decisions import LockedError
from suture.mappings.model import Code
from suture.mappings.project import MappingProject
from suture.web.concepts.code_list import CodeList
from suture.web.grid import Grid
from suture.web.parts import Panel, box, dialog, text
from suture.web.rows.memory import MemoryRows

# Read this many at a time, so that other reviewers need not wait for them all.
_BATCH = 500
_WHICH = {
    True: "These are the codes that you ticked.",
    False: "These are the codes in the list. Filter it, or tick some, to choose fewer.",
}


class ManyCodes:
    def __init__(
        self,
        project: MappingProject,
        codes: CodeList,
        reviewer: Callable[[], str],
        done: Callable[[str], Awaitable[None]],
    ) -> None:
        """`done` is given a sentence about each change that was made."""
        self._project, self._codes, self._reviewer, self._done = project, codes, reviewer, done

    def draw_menu(self) -> None:
        with ui.button("Many codes").props("outline icon-right=expand_more"), ui.menu():
            ui.menu_item("Approve their suggestions…", partial(self._decide, "approved"))
            ui.menu_item("Ignore them…", partial(self._decide, "ignored"))
            ui.menu_item("Remove them…", self._remove)

    def _read(self, *, suggestions: bool) -> list[Code]:
        keys = self._codes.ticked or self._codes.keys()
        batches = (keys[start : start + _BATCH] for start in range(0, len(keys), _BATCH))
        return [code for batch in batches for code in self._project.find(batch, suggestions=suggestions).values()]

    async def _finish(self, window: ui.dialog, errors: Panel, button: ui.button, work: Callable[[], str]) -> None:
        if not button.enabled:
            return
        button.disable()
        said: list[str] = []
        if await errors.attempt(lambda: said.append(work()), "Saving"):
            window.close()
            self._codes.untick()
            await self._done(said[0])
        else:
            button.enable()

    def _decide(self, status: BulkStatus) -> None:
        verb, codes = "Approve" if status == "approved" else "Ignore", cache(partial(self._read, suggestions=True))

        def draw(plan: BulkPlan) -> None:
            def save() -> str:
                return plan.done(apply_bulk(self._project, plan, by=self._reviewer(), comment=comment.value or ""))

            target = "target" if status == "approved" else "its rows keep"
            cells = [(each.target_names or "concept 0", each.score) for each in plan.codes]
            _draw_codes([each.code for each in plan.codes], (target, "score")[: 1 + (status == "approved")], cells)
            for note in plan.notes:
                text(note, "quiet small")
            errors = Panel()
            button: ui.button = ui.button(
                f"{verb} {plan.size}", on_click=lambda: self._finish(window, errors, button, save)
            )
            button.set_enabled(bool(plan.codes))

        def show() -> None:
            least = float(score.value or 0)
            panel.show(lambda: plan_bulk(self._project, status, codes(), min_score=least), draw, "Listing the codes")

        window, card = dialog(f"{verb} many codes", "wide")
        with card:
            with box("line"):
                score = ui.number("Lowest score", value=MIN_SCORE, min=0, max=1, step=0.05, on_change=show)
                score.props("outlined dense debounce=300").set_visibility(status == "approved")
                comment = ui.input("Comment, if any").classes("grow")
            text(_WHICH[bool(self._codes.ticked)], "quiet small")
            panel = Panel("tight")
        show()

    def _remove(self) -> None:
        def draw(codes: list[Code]) -> None:
            def save() -> str:
                try:
                    removed = self._project.remove(codes, by=self._reviewer(), unlock=bool(unlock.value))
                except LockedError as error:
                    problem = error.problems[0]._replace(advice="Ask them first, then tick the box.")
                    raise LockedError(problem) from None
                return f"Removed {counted(removed, 'code')} from the project."

            _draw_codes(codes, ["status"], [(code.status,) for code in codes])
            unlock, errors = ui.checkbox("Even if other people have decided or commented on them"), Panel()
            label = f"Remove {counted(len(codes), 'code')}"
            button: ui.button = ui.button(
                label, color="negative", on_click=lambda: self._finish(window, errors, button, save)
            )
            button.set_enabled(bool(codes))

        window, card = dialog("Remove many codes", "wide")
        with card:
            text(f"{_WHICH[bool(self._codes.ticked)]} Their mappings and comments go with them.", "quiet small")
            Panel("tight").show(partial(self._read, suggestions=False), draw, "Listing the codes")


def _draw_codes(codes: Sequence[Code], header: Sequence[str], cells: Sequence[Sequence[object]]) -> None:
    rows = [(c.code, c.label, c.rows, *more[: len(header)], c.vocabulary) for c, more in zip(codes, cells, strict=True)]
    if rows:
        Grid(MemoryRows.of(["code", "label", "rows", *header, "vocabulary"], rows), height=7, counts=["rows"])
    else:
        text("None of these codes can be changed in this way.")
