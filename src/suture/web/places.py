"""The fields that say where a pipeline's data is, and the dialog in which a folder or file is chosen for them."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from nicegui import ui

from suture.core.errors import PipelineError, Problem
from suture.core.schema import ROLES, Role
from suture.web.actions.bindings import FolderListing, bind_role, binding_choices, list_folder, shown_bindings
from suture.web.actions.runs import ROLE_NAMES
from suture.web.parts import Panel, box, dialog, icon_button, picker, plain_button, text

Control = TypeVar("Control", bound=ui.element)
_MOST_ENTRIES = 300
# An event carries the fields' text with it, because the events that told of each keystroke may have been lost.
_SEND_FIELDS = """() => emit(Object.fromEntries(
  [...document.querySelectorAll("input[data-role]")].map((field) => [field.dataset.role, field.value])))"""


class BindingFields:
    """A field for each role. Each is saved when it loses the focus, and all are before anything is started."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._saving = folder, asyncio.Lock()
        self._fields, self._errors = dict[Role, ui.input](), dict[Role, Panel]()
        self._shown: dict[str, str] = {}
        """Each binding as this page last read it from the file."""
        self._body = Panel()
        self._body.show(lambda: (shown_bindings(folder), binding_choices(folder)), lambda found: self._draw(*found))

    def _draw(self, shown: dict[str, str], choices: Mapping[Role, list[str]]) -> None:
        self._shown = shown
        with box("bindings"):
            for role in ROLES:
                with box("stack tight"):
                    name, choose = ROLE_NAMES[role].capitalize(), partial(self._choose, role)
                    self._fields[role] = field = picker(name, choices[role], shown.get(role, ""), choose)
                    field.props["data-role"] = role
                    for event in ("blur", "keydown.enter"):
                        field.on(
                            event, lambda sent, role=role: self._save(role, sent.args[role]), js_handler=_SEND_FIELDS
                        )
                    add_browse_button(field, self._folder, choose)
                    self._errors[role] = Panel("small")

    async def _choose(self, role: Role, place: str) -> None:
        self._fields[role].set_value(place)
        await self._save(role, place)

    async def _save(self, role: Role, typed: str, *, must_match: bool = False) -> bool:
        """Saves a field that the user has changed. With `must_match`, an unchanged one must still be what is bound."""

        def save() -> None:
            if is_changed:
                bind_role(self._folder, role, typed)
            self._shown[role] = shown_bindings(self._folder).get(role, "")
            if must_match and not is_changed and self._shown[role] != typed.strip():
                what = f"the {ROLE_NAMES[role]} was changed elsewhere, to what is shown now"
                raise PipelineError(Problem(what, advice="Check it, and start again."))

        async with self._saving:
            is_changed, field = typed.strip() != self._shown.get(role, ""), self._fields[role]
            is_saved = await self._errors[role].attempt(save)
            # This hides a password that was typed, but never replaces a mistake, or anything typed since.
            if (is_saved or not is_changed) and field.value == typed:
                field.set_value(self._shown.get(role, ""))
            return is_saved

    def on_click(self, button: Control, start: Callable[[], Awaitable[Any]]) -> Control:
        """Makes the button call `start`, but only once the bindings are exactly what the fields show."""

        async def clicked(typed: Mapping[str, str]) -> None:
            saved = [await self._save(role, typed[role], must_match=True) for role in self._fields if role in typed]
            if all(saved):
                await start()

        return button.on("click", lambda event: clicked(event.args), js_handler=_SEND_FIELDS)


def add_browse_button(field: ui.input, folder: Path, chosen: Callable[[str], Any] | None = None) -> None:
    def browse() -> None:
        _Browser(folder, field.value or "", chosen or field.set_value)

    with field.slots.get("append") or field.add_slot("append"):
        icon_button("folder_open", f"Browse: {field.label}", browse)


class _Browser:
    """A dialog that lists the folders of the machine that the workbench runs on."""

    def __init__(self, folder: Path, current: str, chosen: Callable[[str], Any]) -> None:
        self._folder, self._chosen = folder.resolve(), chosen
        self._window, card = dialog("Choose a folder or file")
        with card:
            with box("line"):
                icon_button("arrow_upward", "Go to the folder above", lambda: self._open(self._here.parent))
                self._path = ui.input("Folder").classes("grow")
                self._path.on("keydown.enter", lambda: self._open(self._folder / Path(self._path.value or "")))
            self._listing = Panel("tight")
        self._here = self._folder
        self._open(self._folder / current if os.path.isdir(self._folder / current) else self._folder)

    def _open(self, path: Path) -> None:
        self._listing.show(partial(list_folder, path), self._draw)

    def _draw(self, listing: FolderListing) -> None:
        self._here, self._path.value = listing.path, str(listing.path)
        entries = [(name, "folder", self._open) for name in listing.folders]
        entries += [(name, "description", self._choose) for name in listing.files]
        with box("stack list entries"):
            for name, icon, action in entries[:_MOST_ENTRIES]:
                entry = ui.button(name, icon=f"o_{icon}", color=None, on_click=partial(action, listing.path / name))
                entry.props("flat dense align=left")
            if len(entries) > _MOST_ENTRIES:
                text(
                    f"And {len(entries) - _MOST_ENTRIES:,} more. Type a folder's path above to open it.", "quiet small"
                )
        with box("line"):
            text("" if entries else "There is no folder or data file here.", "quiet grow")
            plain_button("Cancel", self._window.close)
            ui.button("Choose this folder", on_click=partial(self._choose, listing.path))

    def _choose(self, path: Path) -> Any:
        self._window.close()
        return self._chosen(str(path.relative_to(self._folder) if self._folder in path.parents else path))
