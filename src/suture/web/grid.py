"""The data grid. The browser asks for a page of rows at a time, so it is as quick for millions of rows as for ten.

Grid(MemoryRows.of(["code", "rows"], pairs), name="codes", counts=["rows"], on_open=lambda row: show(row["code"]))
"""

import asyncio
import json
import re
import secrets
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import asdict
from itertools import chain
from threading import Thread
from typing import Any

from fastapi import HTTPException, Response
from fastapi.responses import StreamingResponse
from nicegui import app, ui
from nicegui.elements import aggrid  # noqa: F401 - importing it serves the library that grid.js imports
from nicegui.events import GenericEventArguments
from pydantic import TypeAdapter, ValidationError

from suture.web.address import address
from suture.web.parts import plain_prose, problems_in
from suture.web.rows import Page, Rows, View, is_number
from suture.web.rows.downloads import Format, file_pieces
from suture.web.rows.filters import HELP

Cells = dict[str, Any]
"""A row, or its key, by column name."""
PAGE_ROWS = 50
"""Enough to fill a window. Most of a sorted page's time goes to fetching its scattered rows."""
_LONGEST_CELL = 500
_VIEW = TypeAdapter(View)
_grids: dict[str, "Grid"] = {}


class Grid(ui.element, component="grid.js"):
    def __init__(
        self,
        rows: Rows,
        *,
        name: str | None = None,
        title: str = "rows",
        noun: str = "row",
        height: int | None = 12,
        key: Sequence[str] = (),
        hidden: Collection[str] = (),
        counts: Collection[str] = (),
        marked: Collection[str] = (),
        widths: Mapping[str, int] | None = None,
        cell_classes: Callable[[Cells], Mapping[str, str]] | None = None,
        on_open: Callable[[Cells], object] | None = None,
        links: Mapping[str, Callable[[Cells], object]] | None = None,
        on_select: Callable[[list[Cells]], object] | None = None,
    ) -> None:
        """Shows rows, and closes them when it is deleted. They are read in a thread, so this never blocks.

        `name` is the name under which the address keeps the sort and filters. `title` names the downloaded file.
        `noun` is what the total calls a row.
        `height` is the most rows in sight at once. With None, the grid may reach the bottom of the window.
        `counts` are the columns that get thousands separators, and `marked` those that are highlighted in every row.
        `widths` gives some columns their width in pixels, in place of one that fits their first cells.
        `cell_classes` gives a row's CSS classes by column, such as `marked`, or `tag bad` for a verdict.
        `on_open` is called for a click or Enter on a row, and `links` instead of it for the cells of their columns.
        `on_select` adds tick boxes. All three are given the `key` columns of a row, or with no key the whole row.
        A key must be unique, and keeps rows selected through `refresh`.
        """
        super().__init__()
        self._rows, self._name, self._title, self._address = rows, name, title, address()
        self._key, self._hidden, self._counts, self._cell_classes = key, hidden, counts, cell_classes
        self._on_open, self._links, self._on_select = on_open, links or {}, on_select
        self._token = secrets.token_urlsafe(12)
        _grids[self._token] = self
        self.view = _read_view(self._address.get(name) if name else "")
        """The current sort and filters. `rows.batches(grid.view)` gives all the rows that pass them."""
        self.props.update(
            url=f"/grid/{self._token}",
            label=title,
            noun=noun,
            initial=view_text(self.view) or "{}",
            height=height,
            block=PAGE_ROWS,
            marked=list(marked),
            widths=dict(widths or {}),
            links=list(self._links),
            opens=bool(on_open),
            selects=bool(on_select),
            keyed=bool(key),
            help=HELP,
        )
        self.on("view", self._change_view).on("open", self._open).on("choose", self._select)
        first = asyncio.get_running_loop().run_in_executor(None, self._page_or_error, self.view, 0)
        self._early_page: tuple[tuple[View, int], Awaitable[str]] | None = (self.view, 0), first
        """The first page is read while the browser still loads the grid."""

    def refresh(self, rows: Rows | None = None) -> None:
        """Reads the rows again, or these in their place. The sort, filters, selection and scroll position stay."""
        self._early_page = None
        if rows is not None:
            self._close_rows()
            self._rows = rows
        self.run_method("refresh")

    def show_current(self, key: Cells, position: int | None) -> None:
        """Highlights the row with this key, in place of any other, and scrolls to its position if that is known."""
        self.run_method("showCurrent", json.dumps({name: key[name] for name in self._key}, default=str), position)

    def clear_selection(self) -> None:
        self.run_method("clearSelection")

    def _change_view(self, event: GenericEventArguments) -> None:
        self.view = _read_view(event.args)
        if self._name:
            self._address.set(**{self._name: view_text(self.view)})

    def _open(self, event: GenericEventArguments) -> object:
        handler = self._links.get(event.args["column"], self._on_open)
        return handler and handler(json.loads(event.args["key"]))

    def _select(self, event: GenericEventArguments) -> object:
        return self._on_select and self._on_select([json.loads(key) for key in event.args["keys"]])

    def _close_rows(self) -> None:
        # Closing waits for a page that is being read.
        Thread(target=self._rows.close, daemon=True).start()

    def _handle_delete(self) -> None:
        del _grids[self._token]
        self._close_rows()
        if self._name:
            self._address.set(**{self._name: None})
        super()._handle_delete()

    async def page(self, view: View, start: int) -> str:
        """Returns a page of rows as JSON, or else the error that reading it gave."""
        early, self._early_page = self._early_page, None
        if early and early[0] == (view, start):
            return await early[1]
        return await asyncio.to_thread(self._page_or_error, view, start)

    def _page_or_error(self, view: View, start: int) -> str:
        try:
            return self._page_json(view, start)
        except Exception as error:
            return json.dumps({"error": "\n".join(map(plain_prose, problems_in(error)))})

    def _page_json(self, view: View, start: int) -> str:
        page = self._rows.page(view, start, PAGE_ROWS)
        columns = [
            {"name": column.name, "type": column.type, "isNumber": is_number(column)}
            for column in page.columns
            if column.name not in self._hidden
        ]
        notes = list(map(plain_prose, page.notes))
        return json.dumps(page._asdict() | {"columns": columns, "rows": self._rows_json(page), "notes": notes})

    def _rows_json(self, page: Page) -> list[dict[str, object]]:
        names, rows = [column.name for column in page.columns], []
        shown = [name for name in names if name not in self._hidden]
        for values in page.rows:
            cells = dict(zip(names, values, strict=True))
            row: dict[str, object] = {"cells": [_cell_text(cells[name], name in self._counts) for name in shown]}
            if self._cell_classes:
                row["classes"] = self._cell_classes(cells)
            if self._on_open or self._links or self._on_select or self._key:
                # The key travels as text, because JavaScript would round a large integer.
                row["key"] = json.dumps({name: cells[name] for name in self._key or names}, default=str)
            rows.append(row)
        return rows

    def download(self, view: View, kind: Format) -> Response:
        pieces = file_pieces(self._rows.batches(view), kind, self._hidden)
        file = re.sub(r"[^\w.-]+", "_", self._title, flags=re.ASCII)[:100].strip("_.") or "rows"
        headers = {"Content-Disposition": f'attachment; filename="{file}.{kind}"'}
        # Reading the first piece here makes an early error a failed download, and not an empty file.
        return StreamingResponse(chain([next(pieces)], pieces), headers=headers, media_type="application/octet-stream")


def view_text(view: View) -> str:
    """Returns a view as the address holds it. Use it to link to a grid that is already sorted or filtered."""
    chosen = {name: value for name, value in asdict(view).items() if value}
    return json.dumps(chosen, separators=(",", ":"), ensure_ascii=False) if chosen else ""


def _read_view(text: str) -> View:
    try:
        return _VIEW.validate_json(text)
    except ValidationError:
        return View()


def _cell_text(value: object, is_count: bool) -> str | None:
    if value is None:
        return None
    text = f"{value:,}".removesuffix(".0") if is_count and isinstance(value, int | float) else str(value)
    return text if len(text) <= _LONGEST_CELL else f"{text[:_LONGEST_CELL]}…"


@app.get("/grid/{token}")
async def _page(token: str, view: str, start: int) -> Response:
    if token not in _grids:
        return Response(json.dumps({"error": "These rows are no longer open. Reload the page."}))
    return Response(await _grids[token].page(_read_view(view), max(start, 0)), media_type="application/json")


@app.get("/grid/{token}/{kind}")
async def _download(token: str, kind: Format, view: str) -> Response:
    if token not in _grids:
        raise HTTPException(404)
    return await asyncio.to_thread(_grids[token].download, _read_view(view), kind)
