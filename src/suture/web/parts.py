"""The widgets that pages are built from. To prevent injection, values go in as text, never as markup or props."""

import asyncio
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import PurePath
from time import monotonic
from typing import Any, TypeVar
from urllib.parse import urlencode

from nicegui import app, background_tasks, ui
from nicegui.elements.mixins.text_element import TextElement

from suture.core.errors import MOST_PROBLEMS_SHOWN, Problem, SutureError
from suture.web.actions.files import SUFFIXES
from suture.web.address import address
from suture.web.cli_hints import hints_for

T = TypeVar("T")
# Colours for charts, which cannot use the style sheet's variables.
COLOURS = {"source": "#1f6fb2", "target": "#0f7b6c", "quiet": "#5d6b7a", "warn": "#9a6200", "bad": "#b3261e"}
# Messages put backticks around a name or a command. One within a word belongs to the user's text.
_CODE = re.compile(r"(?<![^\s(])`(.+?)`(?![^\s.,;:?!)])")
_TONES = {
    "fine": ("done", "approved", "OK", "passed", "up to date"),
    "busy": ("running", "suggested", "accepted"),
    "warn": ("paused", "interrupted", "flagged", "disputed", "Unmapped", "outdated", "edited by hand"),
    "bad": ("failed", "error", "rejected", "invalid", "Missing", "Fewer", "More"),
}


def text(words: object, classes: str = "", tag: str = "div") -> TextElement:
    return TextElement(tag=tag, text=str(words)).classes(classes)


def prose(words: str, classes: str = "", tag: str = "div") -> ui.element:
    """Shows Suture's own words, with what they have between backticks as code."""
    with ui.element(tag).classes(classes) as whole:
        for number, piece in enumerate(_CODE.split(words)):
            text(piece, tag="code" if number % 2 else "span")
    return whole


def plain_prose(words: object) -> str:
    """Capitalises a message, and puts quotes in place of its backticks, for a place that shows only plain text."""
    return _CODE.sub(r"“\1”", sentence(words))


def box(classes: str = "") -> ui.element:
    return ui.element().classes(classes)


def tone(status: str) -> str:
    return next((name for name, statuses in _TONES.items() if status in statuses), "")


def badge(status: str) -> None:
    text(status, f"tag {tone(status)}", "span")


def plain_button(label: str, on_click: Callable[..., Any] | None = None, icon: str | None = None) -> ui.button:
    return ui.button(label, on_click=on_click, icon=icon).props("outline")


def icon_button(icon: str, label: str, on_click: Callable[..., Any] | None = None) -> ui.button:
    button = ui.button(icon=icon, on_click=on_click, color=None).props("flat round dense").classes("quiet")
    button.props.update({"aria-label": label, "title": label})
    return button


def sentence(words: object) -> str:
    """Capitalises the text, unless it starts with a name such as source.beds."""
    phrase = str(words)
    return phrase[0].upper() + phrase[1:] if phrase.partition(" ")[0].isalpha() else phrase


def when(moment: str) -> str:
    return datetime.fromisoformat(moment).astimezone().strftime("%d %b %Y, %H:%M")


def empty(words: str, action: str | None = None, link: str = "") -> None:
    with box("empty"):
        prose(words)
        if action:
            ui.link(action, link)


def script_address(file: str, line: int | None = None) -> str:
    return "/scripts?" + urlencode({"file": file} | ({"line": str(line)} if line else {}))


def is_editable(file: str | None) -> bool:
    return bool(file and PurePath(file).suffix.lower() in SUFFIXES and not PurePath(file).is_absolute())


def place_link(file: str | None, line: int | None = None) -> None:
    if file and is_editable(file):
        ui.link(f"{file}, line {line}" if line else file, script_address(file, line))
    elif file:
        text(f"{file}, line {line}" if line else file, tag="b")


def message(words: str, classes: str = "") -> None:
    """Shows a message, with a workbench hint for each command-line flag or command that it names."""
    with box(classes):
        prose(words, "lines")
        for hint in hints_for(words):
            with box("way"):
                text("In the workbench, ", tag="span")
                with ui.link(target=hint.address) if hint.address else ui.element("span"):
                    prose(f"{hint.words}.", tag="span")


def problems(all_problems: Sequence[Problem]) -> None:
    for problem in all_problems[:MOST_PROBLEMS_SHOWN]:
        with box("note bad").props("role=alert"):
            place_link(problem.file, problem.line)
            message(sentence(problem._replace(file=None, line=None)))


def problems_in(error: Exception) -> Sequence[Problem]:
    """Returns what to tell the user about an error. One that is Suture's own fault is also logged."""
    if isinstance(error, SutureError):
        return error.problems
    if isinstance(error, OSError):
        return [Problem(error.strerror or str(error), error.filename and str(error.filename))]
    app.handle_exception(error)
    advice = "The terminal that runs `suture ui` has the details."
    return [Problem(f"Suture itself failed here ({type(error).__name__})", advice=advice)]


class Panel(ui.element):
    """A part of a page with a loading state and an error state. Its work runs in a thread, so pages stay responsive."""

    def __init__(self, classes: str = "") -> None:
        super().__init__()
        self.classes(f"stack {classes}")
        self._latest_call = 0
        self._progress: tuple[str, float] | None = None

    @contextmanager
    def showing_errors(self) -> Iterator[None]:
        """Draws inside the panel, and shows there any error that the block raises."""
        with self:
            try:
                yield
            except Exception as error:
                problems(problems_in(error))

    def show(self, work: Callable[[], T], draw: Callable[[T], object], doing: str | None = "Loading") -> None:
        # The spinner is drawn at once, so that it is part of a page that is still being built.
        self._show_spinner(doing)
        background_tasks.create(self.fill(work, draw, None))

    def report(self, doing: str, done: float) -> None:
        """Says what the work is doing, and what fraction of it is done. The work's own thread may call this."""
        self._progress = doing, done

    def _show_spinner(self, doing: str | None) -> None:
        def tick() -> None:
            seconds.text = f"{monotonic() - started:.0f} s"
            if self._progress:
                words.text = f"{self._progress[0]}…"
                bar.set_visibility(True)
                bar.value = self._progress[1]

        if doing and not self.is_deleted:
            self._progress, started = None, monotonic()
            with self.clear(), box("line quiet loading"):
                ui.spinner()
                words, seconds = text(f"{doing}…").props("role=status"), text("", "small")
                (bar := ui.linear_progress(show_value=False)).set_visibility(False)
                ui.timer(1, tick, immediate=False)

    async def fill(self, work: Callable[[], T], draw: Callable[[T], object], doing: str | None = "Loading") -> None:
        """Runs `work` in a thread and draws its result, unless a later call has started since.

        Meanwhile it shows a spinner labelled `doing`, or keeps the old content if `doing` is None.
        """
        self._latest_call = call = self._latest_call + 1
        self._show_spinner(doing)
        done = asyncio.ensure_future(asyncio.to_thread(work))
        await asyncio.wait([done])
        done.exception()
        if call == self._latest_call and not self.is_deleted:
            with self.clear().showing_errors():
                draw(done.result())

    async def attempt(self, work: Callable[[], object], doing: str | None = None) -> bool:
        """Runs `work`, shows its error if it fails, and returns whether it succeeded."""
        outcome: list[object] = []
        await self.fill(lambda: outcome.append(work()), lambda _: None, doing)
        return bool(outcome)


class SourcePicker:
    """Fields that choose one of the source's tables, and its columns. Any other name can be typed."""

    def __init__(self, tables: Mapping[str, list[str]]) -> None:
        self._tables, self._columns = tables, list[ui.input]()

    def table(self) -> ui.input:
        def follow() -> None:
            for column in self._columns:
                _offer(column, self._tables.get(field.value or "", []))

        field = picker("From the source's table", list(self._tables))
        field.on_value_change(follow)
        return field

    def column(self, label: str) -> ui.input:
        self._columns.append(picker(label, []))
        return self._columns[-1]


def picker(label: str, choices: list[str], value: str = "", chosen: Callable[[str], Any] | None = None) -> ui.input:
    """A text field with a menu of likely values."""
    _offer(field := ui.input(label, value=value), choices, chosen)
    return field


def _offer(field: ui.input, choices: list[str], chosen: Callable[[str], Any] | None = None) -> None:
    field.set_autocomplete(choices)
    for old in field.slots["append"].children if "append" in field.slots else ():
        old.delete()
    with field.add_slot("append"):
        if choices:
            with icon_button("expand_more", f"Choose: {field.label}"), ui.menu():
                for choice in choices:
                    ui.menu_item(choice, partial(chosen or field.set_value, choice)).props("dense")
    field.update()


class Choices(ui.element):
    """A row of buttons, each with a count, of which one is chosen. The address keeps the choice under `name`."""

    def __init__(
        self, name: str, counts: Mapping[str, int], on_change: Callable[[str], object], default: str | None = None
    ) -> None:
        super().__init__()
        self._name, self._on_change, self._buttons = name, on_change, dict[str, ui.element]()
        self.value = address().get(name) if address().get(name) in counts else default or next(iter(counts))
        with self.classes("line wrap choices").props("role=group"):
            for label, count in counts.items():
                with ui.element("button").on("click", partial(self._choose, label)) as self._buttons[label]:
                    text(label, tag="span")
                    text(f"{count:,}", f"tag {tone(label) if count else ''}", "span")
        self._mark()

    def _choose(self, label: str) -> None:
        self.value = label
        address().go(**{self._name: label})
        self._mark()
        self._on_change(label)

    def _mark(self) -> None:
        for label, button in self._buttons.items():
            button.props["aria-pressed"] = label == self.value


def dialog(title: str, classes: str = "", **choices: object) -> tuple[ui.dialog, ui.element]:
    """Opens a dialog. It belongs to the whole page, so it stays open when the panel that opened it is redrawn.

    The address has the `choices` until it closes. One that is None is left for the dialog's content to set.
    """
    with ui.context.client.content, ui.dialog(value=True) as window:
        card = ui.card().classes(f"dialog {classes}")
    with card, box("line"):
        text(title, "grow", "h3")
        icon_button("close", "Close", window.close)
    address().go(**{name: value for name, value in choices.items() if value is not None})
    window.on("hide", partial(address().go, **dict.fromkeys(choices))).on("hide", window.delete)
    return window, card


def tabs(parts: Mapping[str, Callable[[], object]], name: str = "tab") -> None:
    """Shows tabs, drawing the content of each only when it is chosen. The address keeps the choice under `name`."""

    def choose(title: str) -> None:
        address().go(**{name: title})
        draw(title)

    def draw(title: str) -> None:
        with body.clear().showing_errors():
            parts[title]()

    first = address().get(name) if address().get(name) in parts else next(iter(parts))
    with ui.tabs(value=first, on_change=lambda event: choose(str(event.value))).props("dense no-caps align=left"):  # type: ignore[arg-type]
        for title in parts:
            ui.tab(title)
    body = Panel()
    draw(first)
