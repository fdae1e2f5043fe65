"""The dialogs that approve, ignore or remove many codes at once, after showing exactly which."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import cache, partial
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc
from nicegui import ui

from suture.core.display import counted
from suture.core.errors import SutureError
from suture.mappings.bulk import MIN_SCORE, BulkPlan, BulkStatus, apply_bulk, plan_bulk
from suture.mappings.decisions import LockedError
from suture.mappings.model import Code
from suture.mappings.project import MappingProject
from suture.web.concepts.code_list import CodeList
from suture.web.grid import Cells, Grid
from suture.web.parts import Panel, box, dialog, text
from suture.web.rows.memory import MemoryRows

# Read this many at a time, so that other reviewers need not wait for them all.
_BATCH = 500
T = TypeVar("T")


class _Review:
    """A grid of the codes that are about to be changed. Those that its filters hide, or that are clicked, drop out."""

    def __init__(
        self, codes: Sequence[Code], more: Mapping[str, Sequence[object]], changed: Callable[[], object]
    ) -> None:
        facts = {name: [getattr(code, name) for code in codes] for name in ("code", "label", "rows", "vocabulary")}
        self._table = pa.table({name: facts[name] for name in ("code", "label", "rows")} | dict(more) | facts)
        self._table, self._changed = self._table.append_column("n", pa.arange(0, len(codes))), changed
        self._grid = Grid(
            MemoryRows(self._table),
            title="codes",
            noun="code",
            height=7,
            key=["n"],
            hidden=["n"],
            counts=["rows"],
            on_open=self._leave_out,
        )
        self._grid.on("view", changed)

    def _leave_out(self, cells: Cells) -> None:
        self._table = self._table.filter(pc.not_equal(self._table["n"], cells["n"]))
        self._grid.refresh(MemoryRows(self._table))
        self._changed()

    def kept(self, items: Sequence[T]) -> list[T]:
        """Returns those of the items, one for each code, whose codes are still in the grid."""
        try:
            batches = list(MemoryRows(self._table).batches(self._grid.view))
        except SutureError:
            # The grid says what is wrong with its filter, and shows no rows.
            return []
        return [items[n] for batch in batches for n in batch["n"].to_pylist()]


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

    def _open(self, title: str) -> tuple[ui.dialog, ui.element]:
        window, card = dialog(title, "wide many")
        with card:
            which = "that you ticked" if self._codes.ticked else "in the list"
            text(f"These are the codes {which}. To leave some out, filter them here, or click them.", "quiet small")
        return window, card

    def _last_button(self, window: ui.dialog, save: Callable[[], str]) -> ui.button:
        async def press() -> None:
            said: list[str] = []
            button.disable()
            if await errors.attempt(lambda: said.append(save()), "Saving"):
                window.close()
                self._codes.untick()
                await self._done(said[0])
            else:
                button.enable()

        with box("stack tight last"):
            errors, button = Panel(), ui.button(on_click=press)
        return button

    def _decide(self, status: BulkStatus) -> None:
        verb, codes = "Approve" if status == "approved" else "Ignore", cache(partial(self._read, suggestions=True))

        def draw(whole: BulkPlan) -> None:
            def plan() -> BulkPlan:
                return whole._replace(codes=review.kept(whole.codes))

            def save() -> str:
                kept = plan()
                return kept.done(apply_bulk(self._project, kept, by=self._reviewer(), comment=comment.value or ""))

            def count() -> None:
                kept = plan()
                button.text, button.enabled = f"{verb} {kept.size}", bool(kept.codes)

            targets = [each.target_names or "concept 0" for each in whole.codes]
            approving: dict[str, Sequence[object]] = {"target": targets, "score": [each.score for each in whole.codes]}
            more = approving if status == "approved" else {"its rows keep": targets}
            review = _Review([each.code for each in whole.codes], more, count)
            text(" ".join(whole.notes), "quiet small")
            button = self._last_button(window, save)
            count()

        def show() -> None:
            least = float(MIN_SCORE if score.value is None else score.value)
            panel.show(lambda: plan_bulk(self._project, status, codes(), min_score=least), draw, "Listing the codes")

        window, card = self._open(f"{verb} many codes")
        with card:
            with box("line"):
                score = ui.number("Lowest score", value=MIN_SCORE, min=0, max=1, step=0.05, on_change=show)
                score.props("outlined dense debounce=300").set_visibility(status == "approved")
                comment = ui.input("Comment, if any").classes("grow")
            panel = Panel("tight")
        show()

    def _remove(self) -> None:
        def draw(codes: list[Code]) -> None:
            def save() -> str:
                try:
                    removed = self._project.remove(review.kept(codes), by=self._reviewer(), unlock=bool(unlock.value))
                except LockedError as error:
                    raise LockedError(error.problems[0]._replace(advice="Ask them first, then tick the box.")) from None
                return f"Removed {counted(removed, 'code')} from the project."

            def count() -> None:
                size = len(review.kept(codes))
                button.text, button.enabled = f"Remove {counted(size, 'code')}", bool(size)

            review = _Review(codes, {"status": [code.status for code in codes]}, count)
            unlock = ui.checkbox("Even if other people have decided or commented on them")
            button = self._last_button(window, save).props("color=negative")
            count()

        window, card = self._open("Remove many codes, with their mappings and comments")
        with card:
            Panel("tight").show(partial(self._read, suggestions=False), draw, "Listing the codes")
