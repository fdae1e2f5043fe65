"""The page's longer jobs: adding codes, suggesting concepts for them, and writing the script that loads them."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from threading import Event

from nicegui import ui

from suture.core.display import counted
from suture.mappings.adding_codes import Added, add_column, add_unmapped
from suture.mappings.generating import SCRIPT_FILE, GeneratedScript, generate_script, script_state
from suture.mappings.project import MappingProject
from suture.mappings.suggesting import Suggested, suggest_mappings
from suture.web.actions.completions import source_columns
from suture.web.parts import Panel, SourcePicker, box, dialog, icon_button, message, place_link, plain_button, text


def note(panel: Panel, words: str, tone: str = "fine") -> None:
    """Draws a message in the panel, with a button that closes it."""
    with box(f"note {tone} line small").props("role=status"):
        message(words, "grow")
        icon_button("close", "Dismiss", panel.clear).props("size=sm")


class Jobs:
    def __init__(self, project: MappingProject, messages: Panel, changed: Callable[[], Awaitable[None]]) -> None:
        """`changed` is called when a job may have changed the codes."""
        self._project, self._messages, self._changed = project, messages, changed
        self._is_suggesting = False

    async def add_unmapped(self) -> None:
        await self.add(partial(add_unmapped, self._project), "Reading the ledger")

    def add_column(self) -> None:
        def draw(tables: dict[str, list[str]]) -> None:
            async def add() -> None:
                place = f"{table.value}.{code.value}"
                names = {"label": label.value or None, "vocabulary": vocabulary.value or None}
                added: list[Added] = []
                if await errors.attempt(lambda: added.append(add_column(self._project, place, **names)), "Counting"):
                    window.close()
                    await self.add(added.pop)

            with box("split close"):
                table, code = (source := SourcePicker(tables)).table(), source.column("Code")
                label, vocabulary = source.column("Label, if any"), ui.input("Vocabulary, if no step names one")
            errors = Panel()
            ui.button("Add", on_click=add)

        window, card = dialog("Add a column's codes")
        with card:
            Panel().show(partial(source_columns, self._project.folder), draw)

    async def add(self, work: Callable[[], Added], doing: str | None = None) -> None:
        def draw(added: Added) -> None:
            advice = " Press Suggest to find their concepts." * bool(added.new)
            note(self._messages, f"Found {counted(added.codes, 'code')}, {added.new:,} of them new.{advice}")
            for words in added.notes:
                note(self._messages, words, "warn")

        await self._messages.fill(work, draw, doing)
        await self._changed()

    async def suggest(self, place: Panel) -> None:
        """Shows its progress in `place`. The review can go on meanwhile, and leaving the page stops it."""
        if self._is_suggesting:
            return
        self._is_suggesting, stop, latest = True, Event(), [("Suggesting concepts", 0.0)]

        def report(task: str, share: float) -> None:
            latest[0] = task, share

        def work() -> Suggested:
            return suggest_mappings(self._project, progress=report, stop=lambda: stop.is_set() or place.is_deleted)

        def draw(done: Suggested) -> None:
            words = f"Found suggestions for {done.matched:,} of {counted(done.codes, 'code')}. None is applied yet."
            if done.remaining:
                words = f"Stopped. {words} Press Suggest again for the other {done.remaining:,}."
            note(self._messages, words if done.codes else "No code is waiting for a suggestion.")

        with place.clear(), box("line small"):
            status, bar = text("", "quiet"), ui.linear_progress(show_value=False, size="6px").classes("grow")
            plain_button("Stop", stop.set).props("dense size=sm")
        self._messages.clear()
        running = asyncio.ensure_future(self._messages.fill(work, draw, None))
        while not running.done():
            task, share = latest[0]
            if not place.is_deleted:
                status.text, bar.value = f"{'Stopping after this' if stop.is_set() else task}: {share:.0%}", share
            await asyncio.wait([running], timeout=0.4)
        self._is_suggesting = False
        if not place.is_deleted:
            place.clear()
            await self._changed()

    async def generate(self, *, overwrite: bool = False) -> None:
        def write() -> GeneratedScript | None:
            is_edited = not overwrite and script_state(self._project) == "edited by hand"
            return None if is_edited else generate_script(self._project, overwrite=overwrite)

        def draw(made: GeneratedScript | None) -> None:
            if made is None:
                with box("note warn line small").props("role=alert"):
                    place_link(SCRIPT_FILE)
                    text("It was edited by hand. Move those changes to a script of your own first.", "grow")
                    plain_button("Overwrite it", lambda: self.generate(overwrite=True))
                return
            loads = f"{made.file} is up to date, and loads {counted(made.mappings, 'mapping')} at the next run."
            note(self._messages, " ".join([loads, *made.notes, "From now on, each run takes your latest decisions."]))
            if made.outdated:
                outdated = f"Approved mappings that are outdated, and will not be loaded: {len(made.outdated):,}."
                advice = "A run stops if they have rows. Update them with `suture concepts accept-successors`."
                note(self._messages, f"{outdated} {advice}", "warn")

        await self._messages.fill(write, draw, "Writing the script")
