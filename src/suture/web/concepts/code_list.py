"""The grid of codes with its filters, and the progress by status."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from nicegui import ui

from suture.core.display import counted
from suture.core.errors import SutureError
from suture.mappings.coverage import Coverage
from suture.mappings.model import OPEN, Key, Standing
from suture.web.address import address
from suture.web.concepts.table import SHOWN, CodeTable, coverage_of, narrowed
from suture.web.grid import Cells, Grid
from suture.web.parts import Panel, box, text, tone
from suture.web.rows.memory import MemoryRows

_ORDER: Sequence[Standing] = (
    *("approved", "ignored", "flagged", "disputed"),
    *("rejected", "invalid", "suggested", "unchecked"),
)
_FILTERS: dict[str, Sequence[Standing]] = {"all": (), "open": OPEN} | {status: (status,) for status in _ORDER}
# The columns up to the score fit in a window that is 1024 pixels wide.
_WIDTHS = dict(zip(SHOWN, (90, 72, 96, 106, 52, 60, 70, 88), strict=True))


class _Listed(NamedTuple):
    table: pa.Table
    filters: tuple[str, str]
    rows: MemoryRows
    coverage: Coverage


class CodeList:
    def __init__(self, table: CodeTable, on_open: Callable[[Key | None], Awaitable[object]]) -> None:
        """`on_open` is given the code that the user picks, or the first that passes a new filter."""
        self._table, self._on_open, self._address = table, on_open, address()
        self._status = status if (status := self._address.get("status")) in _FILTERS else "all"
        self._listed: _Listed | None = None
        self._grid: Grid | None = None
        self._lock = asyncio.Lock()
        self.ticked: list[Key] = []
        with box("stack tight code-list") as self._place:
            self._progress = Panel("tight")
            with box("line") as self.tools:
                self._find = ui.input("Find a code", value=self._address.get("find"), on_change=self._refilter)
                self._find.props("debounce=250 clearable").classes("grow")

    @property
    def is_empty(self) -> bool:
        """Whether the project has no codes at all."""
        return not (self._listed and len(self._listed.table))

    async def refresh(self) -> None:
        """Shows the codes as they are now, if they or the filters have changed."""
        async with self._lock:
            before, filters = self._listed, (self._status, self._find.value or "")
            self._listed = listed = await asyncio.to_thread(self._read, filters)
            if listed is before or self._place.is_deleted:
                return
            with self._progress.clear():
                self._draw_progress(listed.coverage)
            if self._grid:
                self._grid.refresh(listed.rows)
            else:
                with self._place:
                    self._grid = self._new_grid(listed.rows)

    def _read(self, filters: tuple[str, str]) -> _Listed:
        table, (status, words) = self._table.latest(), filters
        if self._listed and self._listed.table is table and self._listed.filters == filters:
            return self._listed
        return _Listed(table, filters, MemoryRows(narrowed(table, _FILTERS[status], words)), coverage_of(table))

    def _new_grid(self, rows: MemoryRows) -> Grid:
        def tick(ticked: list[Cells]) -> None:
            self.ticked = [Key(**cells) for cells in ticked]

        return Grid(
            rows,
            name="codes",
            title="codes",
            noun="code",
            key=Key._fields,
            counts=("rows", "patients"),
            widths=_WIDTHS,
            cell_classes=_classes,
            on_open=lambda cells: self._on_open(Key(**cells)),
            on_select=tick,
        )

    def untick(self) -> None:
        self.ticked = []
        if self._grid:
            self._grid.clear_selection()

    def _in_order(self) -> pa.Table:
        """Returns the keys of the rows in the grid, as the user has sorted and filtered them."""
        if not (self._listed and self._grid):
            return pa.table({name: pa.array([], pa.string()) for name in Key._fields})
        return pa.Table.from_batches(self._listed.rows.batches(self._grid.view)).select(Key._fields)

    def keys(self) -> list[Key]:
        return list(map(Key, *(column.to_pylist() for column in self._in_order().columns)))

    def locate(self, key: Key | None, step: int = 0) -> tuple[Key | None, int | None]:
        """Returns the code that is `step` rows from this one, and its position. It stops at the grid's ends.

        If there is no such code in the grid, a step leads to the first row. So does no code.
        """
        try:
            table = self._in_order()
        except SutureError:
            # The grid itself says what is wrong with its filter.
            return key, None
        position = -1
        if key:
            is_same = pc.and_(pc.equal(table["vocabulary"], key.vocabulary), pc.equal(table["code"], key.code))
            position = pc.index(is_same, True).as_py()
        if not len(table) or (key and position < 0 and not step):
            return key, None
        position = 0 if position < 0 else min(max(position + step, 0), len(table) - 1)
        return Key(**table.slice(position, 1).to_pylist()[0]), position

    def mark(self, key: Key, position: int | None) -> None:
        if self._grid:
            self._grid.show_current(key._asdict(), position)

    async def _refilter(self, status: object = None) -> None:
        self._status = status if isinstance(status, str) else self._status
        self._address.set(status=None if self._status == "all" else self._status, find=self._find.value)
        self.untick()
        await self.refresh()
        await self._on_open(None)

    def _draw_progress(self, coverage: Coverage) -> None:
        if not any(coverage.codes.values()):
            return
        sizes = coverage.rows if any(coverage.rows.values()) else coverage.codes
        with box("line wrap"):
            text(f"Approved: {coverage.covered_words}", "small strong")
            with box("progress grow"):
                for status in filter(sizes.get, _ORDER):
                    box(f"is-{status}").style(f"flex: {sizes[status]}")
        with box("line wrap statuses"):
            for name, statuses in _FILTERS.items():
                counts = coverage.codes, coverage.rows, coverage.uncounted
                codes, rows, uncounted = (sum(each[status] for status in statuses) for each in counts)
                if codes or name in (self._status, "all", "open"):
                    words = name + f": {counted(codes, 'code')}" * bool(statuses)
                    in_rows = f", {counted(rows, 'row')}" * (uncounted < codes)
                    classes = f"chip status is-{name}" + " here" * (name == self._status)
                    with text(words, classes, "button") as chip:
                        text(in_rows, "in-rows", "span")
                    chip.props.update({"aria-pressed": name == self._status, "title": words + in_rows})
                    chip.on("click", partial(self._refilter, name))


def _classes(cells: Cells) -> dict[str, str]:
    is_guess = cells["status"] != "approved"
    return {"status": f"tag {tone(cells['status'])}", "target": "quiet guess" if is_guess else "target"}
