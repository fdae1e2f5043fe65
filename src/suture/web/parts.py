"""The widgets that pages are built from. To prevent injection, values go in as text, never as markup or props."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import PurePath
from typing import Any, TypeVar
from urllib.parse import urlencode

from nicegui import app, background_tasks, ui
from nicegui.elements.mixins.text_element import TextElement

from suture.core.errors import MOST_PROBLEMS_SHOWN, Problem, SutureError
from suture.web.actions.files import SUFFIXES
from suture.web.actions.previews import Preview, cell_text
from suture.web.address import address
from suture.web.cli_hints import hints_for

T = TypeVar("T")
# Colours for charts, which cannot use the style sheet's variables.
COLOURS = {"source": "#1f6fb2", "target": "#0f7b6c", "quiet": "#5d6b7a", "warn": "#9a6200", "bad": "#b3261e"}
_TONES = {
    "fine": ("done", "approved", "OK", "passed", "up to date"),
    "busy": ("running", "suggested"),
    "warn": ("paused", "interrupted", "flagged", "disputed", "Unmapped", "outdated", "edited by hand"),
    "bad": ("failed", "error", "rejected", "invalid", "Missing", "Fewer", "More"),
}


def text(words: object, classes: str = "", tag: str = "div") -> TextElement:
    return TextElement(tag=tag, text=str(words)).classes(classes)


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
        text(words)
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
        text(words, "lines")
        for hint in hints_for(words):
            with box("way"):
                text("In the workbench, ", tag="span")
                ui.link(f"{hint.words}.", hint.address) if hint.address else text(f"{hint.words}.", tag="span")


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

    def _show_spinner(self, doing: str | None) -> None:
        if doing and not self.is_deleted:
            with self.clear(), box("line quiet loading").props("role=status"):
                ui.spinner()
                text(f"{doing}…")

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


def _shown(value: object) -> str | None:
    return f"{value:,}".removesuffix(".0") if isinstance(value, int | float) else cell_text(value)


def grid(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    page: int = 15,
    wrap: bool = False,
    on_click: Callable[[int], object] | None = None,
) -> None:
    """Shows a paged table, with numbers formatted as counts. `on_click` is called with the clicked row's position."""
    rows = list(rows)
    columns = [
        {"name": f"c{n}", "field": f"c{n}", "label": name, "align": "left"}
        | ({"headerClasses": role} if (role := name.partition(" ")[0]) in ("source", "target") else {})
        | ({"align": "right"} if any(isinstance(row[n], int | float) for row in rows) else {})
        for n, name in enumerate(header)
    ]
    cells = [{"id": at} | {f"c{n}": _shown(v) for n, v in enumerate(row)} for at, row in enumerate(rows)]
    table = ui.table(columns=columns, rows=cells, pagination=page).props("flat dense")
    table.props.update({"rows-per-page-options": [page], "hide-pagination": len(rows) <= page, "wrap-cells": wrap})
    table.props["no-data-label"] = "No rows."
    if on_click:
        table.on("row-click", lambda event: on_click(event.args), js_handler="(_, row) => emit(row.id)")


def preview(result: Preview, page: int = 15) -> None:
    grid(result.columns, result.rows, page=page)
    if result.has_more:
        text(f"These are the first {len(result.rows):,} rows; there are more.", "quiet small")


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


def dialog(title: str, classes: str = "") -> tuple[ui.dialog, ui.element]:
    """Opens a dialog. It belongs to the whole page, so it stays open when the panel that opened it is redrawn."""
    with ui.context.client.content, ui.dialog(value=True) as window:
        card = ui.card().classes(f"dialog {classes}")
    with card, box("line"):
        text(title, "grow", "h3")
        icon_button("close", "Close", window.close)
    window.on("hide", window.delete)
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
