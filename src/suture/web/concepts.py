"""The Concepts page: local codes beside their candidate concepts, reviewed with the keyboard."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path

from nicegui import ui
from nicegui.events import KeyEventArguments

from suture.core.display import counted
from suture.core.errors import Problem
from suture.mappings.adding_codes import Added, add_column, add_unmapped
from suture.mappings.coverage import Coverage
from suture.mappings.generating import SCRIPT_FILE, GeneratedScript, generate_script, script_state
from suture.mappings.model import OPEN, STANDINGS, Code, Standing, Status
from suture.mappings.project import CodePage, MappingProject
from suture.mappings.suggesting import searchable_vocabulary, suggest_mappings
from suture.vocabulary.model import Match
from suture.vocabulary.search import search_vocabulary
from suture.vocabulary.suggestions import STRONG_SCORE
from suture.web.actions.completions import source_columns
from suture.web.parts import (
    Panel,
    SourcePicker,
    badge,
    box,
    dialog,
    empty,
    icon_button,
    message,
    place_link,
    plain_button,
    problems,
    text,
)

_PAGE, _CANDIDATES = 12, 6
_FILTERS: dict[str, Sequence[Standing]] = {"all": (), "open": OPEN} | {status: (status,) for status in STANDINGS}
_DECISIONS: dict[str, tuple[str, Status]] = {
    "a": ("Approve", "approved"),
    "f": ("Flag", "flagged"),
    "r": ("Reject", "rejected"),
    "i": ("Ignore", "ignored"),
}
_KEYS = {"j k": "move", "1-6": "choose", "a": "approve", "f": "flag", "r": "reject", "i": "ignore", "c": "comment",
         "s": "search"}  # fmt: skip
# All browser tabs share one project, so that a long list of codes is read once.
_project = lru_cache(MappingProject)


class ConceptsPage:
    def __init__(self, folder: Path, _: Mapping[str, str]) -> None:
        project = _project(folder)
        self._project, self._position = project, 0
        self._code: Code | None = None
        self._candidates: Sequence[Match] = ()
        self._chosen: int | None = None
        self._key_lock = asyncio.Lock()
        self._script_timer: asyncio.TimerHandle | None = None
        with box("line"):
            plain_button("Add unmapped codes", lambda: self._add(partial(add_unmapped, project), "Reading the ledger"))
            plain_button("Add a column's codes", self._add_column)
            plain_button("Suggest", lambda: self._do(partial(suggest_mappings, project), "Finding concepts"))
            box("grow")
            self._script = Panel()
            ui.button("Generate script", on_click=lambda: self._generate())
        self._messages, self._coverage = Panel(), Panel("tight")
        with box("split"):
            with box("stack"):
                with box("line"):
                    self._find = ui.input("Find a code", on_change=self._refilter).props("debounce=200").classes("grow")
                    self._status = ui.select(list(_FILTERS), label="Status", value="all", on_change=self._refilter)
                    self._status.style("width: 140px")
                self._list = Panel("list")
            self._detail = Panel("card")
        ui.keyboard(self._key, repeating=False, ignore=["input", "textarea"])
        self._list.show(partial(self._read, 0), self._draw_list)
        self._show_totals(delay=0.5)

    def _read(self, at: int) -> tuple[int, CodePage]:
        """Returns the position and the page of codes that contains it. A position past the end means the last code."""
        status, words = _FILTERS[self._status.value], self._find.value or ""
        listed = self._project.codes(status=status, search=words, offset=at - at % _PAGE, limit=_PAGE)
        return self._read(max(listed.total - 1, 0)) if at and at >= listed.total else (at, listed)

    async def _go(self, at: int) -> None:
        await self._list.fill(partial(self._read, max(at, 0)), self._draw_list, None)

    async def _refilter(self) -> None:
        await self._go(0)

    def _show_totals(self, delay: float = 0) -> None:
        """Updates the coverage now and the script's state after `delay`, as that is slow and can wait for a pause."""

        def draw_script(state: str) -> None:
            with box("line small"):
                if state != "new":
                    place_link(SCRIPT_FILE)
                    badge(state)

        self._coverage.show(self._project.coverage, _draw_coverage, None)
        if self._script_timer:
            self._script_timer.cancel()
        show = partial(self._script.show, partial(script_state, self._project), draw_script, None)
        self._script_timer = asyncio.get_running_loop().call_later(delay, show)

    async def _do(self, work: Callable[[], object], doing: str | None = None) -> None:
        if await self._messages.attempt(work, doing):
            await self._go(self._position)
            self._show_totals()

    async def _generate(self, *, overwrite: bool = False) -> None:
        def draw(made: GeneratedScript | None) -> None:
            if made is None:
                with box("note warn line"):
                    text("The script was edited by hand. Move those changes to a script of your own first.", "grow")
                    plain_button("Overwrite it", lambda: self._generate(overwrite=True))
                return
            loads = f"{made.file} loads {counted(made.mappings, 'mapping')} at the next run."
            message(" ".join([loads, *made.notes]), "note fine")
            if made.outdated:
                text(f"{len(made.outdated):,} approved mappings are outdated, and will not be loaded.", "note warn")

        def write() -> GeneratedScript | None:
            is_edited = not overwrite and script_state(self._project) == "edited by hand"
            return None if is_edited else generate_script(self._project, overwrite=overwrite)

        await self._messages.fill(write, draw, "Writing the script")
        self._show_totals()

    def _add_column(self) -> None:
        def draw(tables: dict[str, list[str]]) -> None:
            async def add() -> None:
                window.close()
                place, names = f"{table.value}.{code.value}", {"label": label.value, "vocabulary": vocabulary.value}
                options = {name: value or None for name, value in names.items()}
                await self._add(lambda: add_column(self._project, place, **options), "Counting the codes")

            with box("split close"):
                table, code = (source := SourcePicker(tables)).table(), source.column("Code")
                label, vocabulary = source.column("Label, if any"), ui.input("Vocabulary, if no step names one")
            ui.button("Add", on_click=add)

        window, card = dialog("Add a column's codes")
        with card:
            Panel().show(partial(source_columns, self._project.folder), draw)

    async def _add(self, work: Callable[[], Added], doing: str) -> None:
        def draw(added: Added) -> None:
            advice = " Press Suggest to find their concepts." * bool(added.new)
            text(f"Found {counted(added.codes, 'code')}, {added.new:,} of them new.{advice}", "note fine")

        await self._messages.fill(work, draw, doing)
        await self._go(self._position)
        self._show_totals()

    def _draw_list(self, read: tuple[int, CodePage]) -> None:
        # Set the current code while drawing it, so that a key always acts on the code that is shown.
        self._position, listed = read
        first = self._position - self._position % _PAGE
        self._code = listed.codes[self._position - first] if listed.codes else None
        for at, code in enumerate(listed.codes, first):
            with box("choice code line" + " here" * (at == self._position)).on("click", partial(self._go, at)):
                text(code.code, "source strong clip").style("max-width: 40%")
                text(code.label, "grow clip")
                text("" if code.rows is None else f"{code.rows:,}", "quiet number small")
                badge(code.status)
        if listed.codes:
            with box("line quiet small"):
                text(f"{first + 1:,} to {first + len(listed.codes):,} of {listed.total:,}, commonest first", "grow")
                icon_button("chevron_left", "Previous page", lambda: self._go(first - _PAGE)).set_enabled(first > 0)
                later = icon_button("chevron_right", "Next page", lambda: self._go(first + _PAGE))
                later.set_enabled(first + _PAGE < listed.total)
        elif self._find.value or self._status.value != "all":
            empty("No code passes these filters.")
        else:
            empty("No codes yet. Add those that the last run left unmapped, or those of a source column.")
        with self._detail.clear():
            if self._code:
                self._draw_code(self._code)

    def _draw_code(self, code: Code) -> None:
        with box():
            text(code.label or code.code, tag="h2")
            text(" · ".join(filter(None, [code.vocabulary, code.code, code.domain])), "source small")
        for mapping in code.mappings:
            with box("line"):
                name = mapping.concept_name or "nothing"
                text(f"{mapping.relationship} {name} ({mapping.concept_id})", "grow target")
                badge(mapping.standing)
        for comment in (*code.comments, *(each for mapping in code.mappings for each in mapping.comments)):
            text(f"{comment.by}: {comment.text}", "quiet small lines")
        self._search = ui.input("Search the vocabulary").on("keydown.enter", self._look_up)
        self._matches = Panel("list")
        with self._matches:
            self._draw_candidates(code.suggestions, None if code.mappings else _strong_first(code.suggestions))
        with box("line"):
            for label, status in _DECISIONS.values():
                (ui.button if status == "approved" else plain_button)(label, on_click=partial(self._decide, status))
        self._comment = ui.input("Comment").on("keydown.enter", self._remark)
        with box("line wrap quiet small"):
            for keys, effect in _KEYS.items():
                with box():
                    text(keys, tag="kbd")
                    text(effect, tag="span")

    def _draw_candidates(self, matches: Sequence[Match], chosen: int | None) -> None:
        self._candidates, self._chosen = matches[:_CANDIDATES], chosen
        for position, (concept, score, _) in enumerate(self._candidates):
            classes = "choice candidate line" + " here" * (position == chosen)
            with box(classes).on("click", partial(self._choose, position)):
                text(position + 1, "tag")
                with box("grow"):
                    text(concept.concept_name, "target")
                    about = concept.concept_id, concept.vocabulary_id, concept.domain_id, concept.concept_class_id
                    text(" · ".join(map(str, about)), "quiet small")
                text(f"{score:.2f}", "quiet small")
        if not matches:
            text("No candidates. Press Suggest, or search by name, code or id.", "quiet")
        elif chosen is None and _strong_first(matches) is None:
            text("These are weak matches, so none is chosen for you.", "quiet small")

    def _choose(self, position: int) -> None:
        if position < len(self._candidates):
            with self._matches.clear():
                self._draw_candidates(self._candidates, position)

    async def _look_up(self) -> None:
        def search() -> list[Match]:
            return search_vocabulary(words, searchable_vocabulary(self._project), standard=True, top=_CANDIDATES)

        words, self._candidates, self._chosen = self._search.value or "", (), None
        self._search.run_method("blur")
        async with self._key_lock:
            await self._matches.fill(
                search, lambda matches: self._draw_candidates(matches, _strong_first(matches)), "Searching"
            )

    async def _remark(self) -> None:
        if self._code and self._comment.value:
            await self._do(partial(self._project.comment, self._code, self._comment.value))

    async def _decide(self, status: Status) -> None:
        if not (code := self._code):
            return
        targets = [] if self._chosen is None or status == "ignored" else [self._candidates[self._chosen]]
        # With no target chosen or saved, the project would take the first suggestion, however weak.
        has_target = any(mapping.concept_id and not mapping.is_set_aside for mapping in code.mappings)
        if status in ("approved", "rejected") and not (targets or has_target):
            with self._messages.clear():
                problems([Problem("no concept is chosen", advice="Click a candidate or press its number, or search.")])
            return
        decide = partial(self._project.decide, code, status, targets, comment=self._comment.value or "")
        if await self._messages.attempt(decide):
            # If the code no longer passes the filter, the next one has moved into its position. Otherwise move on.
            await self._go(self._position)
            if self._code and self._code.key == code.key:
                await self._go(self._position + 1)
            self._show_totals(delay=1.5)

    async def _key(self, event: KeyEventArguments) -> None:
        key, modifiers = event.key.name, event.modifiers
        if not event.action.keydown or modifiers.ctrl or modifiers.meta or modifiers.alt:
            return
        async with self._key_lock:
            if not self._code:
                return
            if key in _DECISIONS:
                await self._decide(_DECISIONS[key][1])
            elif key in ("j", "k", "ArrowDown", "ArrowUp"):
                await self._go(self._position + (1 if key in ("j", "ArrowDown") else -1))
            elif key in ("c", "s"):
                (self._comment if key == "c" else self._search).run_method("focus")
            elif key in tuple("123456789"):
                self._choose(int(key) - 1)


def _strong_first(matches: Sequence[Match]) -> int | None:
    return 0 if matches and matches[0].score >= STRONG_SCORE else None


def _draw_coverage(coverage: Coverage) -> None:
    if total := sum(coverage.codes.values()):
        rows = "" if coverage.share is None else f", which cover {coverage.share:.1%} of their rows"
        text(f"{coverage.covered_codes:,} of {total:,} codes are approved{rows}.", "quiet")
        share = coverage.share or coverage.covered_codes / total
        ui.linear_progress(share, show_value=False, size="6px", color="secondary")
