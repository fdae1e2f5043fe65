"""Lays out the Concepts page, and connects its list, its card and its buttons."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from urllib.parse import unquote

from nicegui import background_tasks, ui

from suture.core.errors import SutureError
from suture.mappings.decisions import user_name
from suture.mappings.model import Key
from suture.mappings.project import MappingProject
from suture.web.concepts.card import ReviewCard
from suture.web.concepts.code_list import CodeList
from suture.web.concepts.collecting import Jobs
from suture.web.concepts.exchange import Exchange
from suture.web.concepts.history import show_history
from suture.web.concepts.many import ManyCodes
from suture.web.concepts.table import CodeTable
from suture.web.parts import Panel, box, plain_button, problems, problems_in, text

_COOKIE = "suture-reviewer"
_REMEMBER_NAME = (
    f"(name) => document.cookie = `{_COOKIE}=${{encodeURIComponent(name ?? '')}}; max-age=31536000; SameSite=strict`"
)
_BACK_TO_THE_CARD = "() => document.querySelector('.review').focus()"
_SECONDS_BETWEEN_LOOKS = 3


@cache
def _shared(folder: Path) -> tuple[MappingProject, CodeTable]:
    """All browser tabs share one project, so that a long list of codes is read once."""
    project = MappingProject(folder)
    return project, CodeTable(project)


class ConceptsPage:
    def __init__(self, folder: Path, query: Mapping[str, str]) -> None:
        project, table = _shared(folder)
        with box("concepts stack tight loading") as self._page:
            tools, suggesting = box("line tools"), Panel()
            self._messages, self._failure = Panel("tight messages"), Panel()
            jobs = Jobs(project, self._messages, self._show_new_codes)
            exchange = Exchange(project, jobs, self._messages, self._reviewer, self._show_change)
            with tools:
                with ui.button("Add codes").props("outline icon-right=expand_more"), ui.menu():
                    ui.menu_item("That the last run left unmapped", jobs.add_unmapped)
                    ui.menu_item("From a column of the source…", jobs.add_column)
                    ui.menu_item("From a file…", exchange.add_file)
                plain_button("Suggest", partial(jobs.suggest, suggesting)).on("click", js_handler=_BACK_TO_THE_CARD)
                with ui.button("More").props("outline icon-right=expand_more"), ui.menu():
                    ui.menu_item("History", partial(show_history, project, None))
                    ui.menu_item("Import mappings…", exchange.import_file)
                    ui.menu_item("Export mappings…", exchange.export_file)
                plain_button("Generate script", lambda: jobs.generate())
                self._name = ui.input("Your name", value=_remembered_name())
                self._name.on("update:value", js_handler=_REMEMBER_NAME)
            with box("empty stack") as self._start:
                text("There are no codes to map yet. Add those that the last run left unmapped, or those of a column.")
                with box("line"):
                    ui.button("Add unmapped codes", on_click=jobs.add_unmapped)
                    plain_button("Add a column's codes", jobs.add_column)
                    plain_button("Import mappings", exchange.import_file)
            with box("workspace"):
                self._codes = CodeList(table, lambda key: self._card.open(key))
                with self._codes.tools:
                    ManyCodes(project, self._codes, self._reviewer, self._show_change).draw_menu()
                self._card = ReviewCard(project, self._codes, self._reviewer, partial(show_history, project))
        background_tasks.create(
            self._load(Key(query.get("vocabulary", ""), query["code"]) if "code" in query else None)
        )
        # Other reviewers' decisions appear in the list by themselves. The card never changes under the reviewer.
        ui.timer(_SECONDS_BETWEEN_LOOKS, self._refresh, immediate=False)

    def _reviewer(self) -> str:
        return self._name.value or ""

    async def _load(self, key: Key | None) -> None:
        await self._refresh()
        await self._card.open(key)
        self._page.classes(remove="loading")

    async def _refresh(self) -> None:
        try:
            await self._codes.refresh()
        except Exception as error:
            if not self._failure.default_slot.children:
                with self._failure:
                    problems(problems_in(error))
            return
        if self._failure.default_slot.children:
            self._failure.clear()
        self._page.classes(**{"add" if self._codes.is_empty else "remove": "has-no-codes"})

    async def _show_new_codes(self) -> None:
        await self._refresh()
        await self._card.fill_in()

    async def _show_change(self, notice: str) -> None:
        await self._refresh()
        await self._card.open(None, notice)


def _remembered_name() -> str:
    request = ui.context.client.request
    with suppress(SutureError):
        return user_name(unquote(request.cookies.get(_COOKIE, "")) if request else None)
    return ""
