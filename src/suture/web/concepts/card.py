"""The card on which one code is reviewed.

What is typed and chosen lives in the browser, in card.js. Each request from there names the card that was on screen
and the concepts that it showed as chosen, so no delay can make a decision land on another code or concept.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args

from nicegui import background_tasks, ui
from nicegui.events import GenericEventArguments

from suture.core.errors import SutureError
from suture.core.stored import JsonObject, to_json
from suture.mappings.decisions import ConflictError, LockedError, user_name
from suture.mappings.effects import effect
from suture.mappings.fitting import allowed_domains
from suture.mappings.model import Code, ConceptMapping, Key, Relationship, Target
from suture.mappings.project import MappingProject
from suture.mappings.suggesting import known_domain, searchable_vocabulary
from suture.vocabulary.index import index_folder
from suture.vocabulary.model import Concept, Match
from suture.vocabulary.search import open_vocabulary
from suture.web.address import address
from suture.web.concepts.card_data import Card, choice_json, concept_json, read_card, relatives_json
from suture.web.concepts.code_list import CodeList
from suture.web.parts import problems_in, sentence

_RELATIONSHIPS = {ConceptMapping(0, "unchecked", each).role: each for each in get_args(Relationship)}
_RESULTS, _MOST_CHILDREN = 20, 50


class ReviewCard(ui.element, component="card.js"):
    def __init__(
        self, project: MappingProject, codes: CodeList, reviewer: Callable[[], str], on_history: Callable[[Key], object]
    ) -> None:
        super().__init__()
        self._project, self._codes, self._reviewer, self._address = project, codes, reviewer, address()
        self.code: Code | None = None
        """The code as it is shown, which is the version that a decision is checked against."""
        self._number = 0
        self._offered: dict[int, Concept | Match] = {}
        # Requests are answered one at a time, in the order in which they were made.
        self._turn, self._searching = asyncio.Lock(), asyncio.Lock()
        of_code = {"choose": self._choose, "decide": self._decide, "clear": self._clear, "remove": self._remove}
        for name, work in of_code.items():
            self.on(name, partial(self._answer_if_shown, work))
        self.on("undo", lambda event: self._answer(partial(self._undo, event.args)))
        self.on("move", lambda event: self._answer(lambda: self._show(self.code and self.code.key, event.args)))
        self.on("comment", lambda event: self._answer(partial(self._comment, event.args)))
        self.on("search", self._search).on("history", lambda event: on_history(Key(*event.args)))

    async def open(self, key: Key | None, notice: str = "") -> None:
        """Shows a code, or the first in the list. With a notice, it is the page that moves, and not the reviewer."""
        await self._answer(partial(self._show, key, notice=notice))

    async def fill_in(self) -> None:
        """Shows a first code, or what has been found for the code on screen. Candidates that it already has stay."""

        async def fill() -> None:
            if not (shown := self.code):
                await self._show(None)
            else:
                card = await asyncio.to_thread(self._read_again, shown)
                self.code = card.code
                self._offer(card.offered)
                proposed = [] if shown.suggestions else [choice_json(mapping) for mapping in card.chosen]
                self._send(shown=card.shown, proposed=proposed)

        await self._answer(fill)

    def _read_again(self, shown: Code) -> Card:
        now = self._project.code(shown.key)
        now = now._replace(suggestions=shown.suggestions or now.suggestions)
        return read_card(self._project, now if now.version == shown.version else shown)

    def _send(self, **message: object) -> None:
        if not self.is_deleted:
            self.run_method("receive", to_json(message))

    async def _answer(self, work: Callable[[], Awaitable[None]]) -> None:
        async with self._turn:
            try:
                await work()
            except ConflictError:
                await self._show_conflict()
            except LockedError as error:
                self._send(
                    question={"name": "unlock", "words": f"{sentence(error.problems[0].what)}.", "yes": "Go ahead"}
                )
            except Exception as error:
                self._send(error=_words(error))

    async def _answer_if_shown(
        self, work: Callable[[Code, JsonObject], Awaitable[None]], event: GenericEventArguments
    ) -> None:
        async def checked() -> None:
            # A second click, or a key pressed while the next code was on its way, names a card that is gone.
            if self.code and event.args["card"] == self._number:
                await work(self.code, event.args)

        await self._answer(checked)

    async def _show(self, key: Key | None, step: int = 0, notice: str = "", **more: object) -> None:
        def read() -> tuple[Code | None, int | None, JsonObject]:
            for wanted, distance in ((key, step), (None, 0)):
                found, position = self._codes.locate(wanted, distance)
                if found and (code := self._project.find([found]).get(found)):
                    card, self._offered = read_card(self._project, code), {}
                    self._offer(card.offered)
                    chosen = [choice_json(mapping) for mapping in card.chosen]
                    return code, position, {"shown": card.shown, "chosen": chosen, **self._about(code, chosen)}
            return None, None, {"shown": None, "chosen": []}

        (code, position, card), undo = await asyncio.to_thread(lambda: (read(), self._undoable()))
        self.code, self._number = code, self._number + 1
        is_unasked = bool(notice or more)
        self._send(card=self._number, isUnasked=is_unasked, notice=notice, undo=undo, **card, **more)
        self._address.set(vocabulary=code and code.vocabulary, code=code and code.code)
        if code:
            self._codes.mark(code.key, position)

    async def _show_change(self, key: Key | None, step: int = 0, **more: Any) -> None:
        """Shows the next code first, as the list can follow while the reviewer reads it."""
        await self._show(key, step, **more)
        background_tasks.create(self._codes.refresh())

    async def _show_conflict(self) -> None:
        key = self.code and self.code.key
        changes = await asyncio.to_thread(self._project.changes.changes, key, limit=1)
        what = f"{changes[0].by} {changes[0].action} this code" if changes else "Someone changed this code"
        error = f"Not saved: {what} while you were looking at it. It is now shown as it is. Decide again if you wish."
        await self._show_change(key, error=error)

    def _offer(self, concepts: Iterable[Concept | Match]) -> None:
        for each in concepts:
            self._offered.setdefault((each.concept if isinstance(each, Match) else each).concept_id, each)

    def _targets(self, chosen: Iterable[JsonObject]) -> list[Target]:
        named = ((int(each["id"]), _RELATIONSHIPS[each["role"]]) for each in chosen)
        return [Target(self._offered.get(concept_id, concept_id), relationship) for concept_id, relationship in named]

    def _undoable(self) -> JsonObject | None:
        change = self._project.changes.last_undoable(user_name(self._reviewer()))
        return {"id": change.id, "words": change.words} if change else None

    def _about(self, code: Code, chosen: list[JsonObject]) -> JsonObject:
        """Says what approving these concepts would do, and gives the relatives of the last one."""
        project, preview = self._project, None
        if chosen:
            try:
                how: JsonObject = {"by": self._reviewer(), "only": True, "unlock": True, "dry_run": True}
                preview = effect(
                    project, code, project.decide(code, "approved", self._targets(chosen), **how)
                )._asdict()
            except SutureError as error:
                preview = {"refusal": _words(error)}
        return {"preview": preview, "relatives": self._relatives(chosen[-1]["id"]) if chosen else None}

    def _relatives(self, concept_id: int) -> JsonObject | None:
        # Building a missing index takes minutes, so only a search or Suggest starts that.
        with suppress(SutureError):
            if index_folder(Path(place := searchable_vocabulary(self._project))).exists():
                relatives = open_vocabulary(place).relatives(concept_id, most_children=_MOST_CHILDREN)
                self._offer([*relatives.parents, *relatives.children])
                return relatives_json(concept_id, relatives)
        return None

    async def _choose(self, code: Code, asked: JsonObject) -> None:
        self._send(choice=asked["choice"], **await asyncio.to_thread(self._about, code, asked["chosen"]))

    async def _decide(self, code: Code, asked: JsonObject) -> None:
        status, project = asked["status"], self._project
        targets = [] if status == "ignored" else self._targets(asked["chosen"])
        how = {"by": self._reviewer(), "comment": asked["comment"], "unlock": "unlock" in asked["agreed"]}
        decide = partial(project.decide, code, status, targets, only=status == "approved", **how)
        words, loss = await asyncio.to_thread(lambda: effect(project, code, decide(dry_run=True)))
        if loss and "loss" not in asked["agreed"]:
            self._send(question={"name": "loss", "words": loss, "yes": "Drop those rows"})
            return
        after = await asyncio.to_thread(decide)
        # After a rejection, the code still needs a concept.
        step = 0 if status == "rejected" and after.suggestions else 1
        await self._show_change(code.key, step, notice=f"{status.title()} {code.code}. {words}", saved=list(code.key))

    async def _clear(self, code: Code, asked: JsonObject) -> None:
        await asyncio.to_thread(self._project.clear, code, by=self._reviewer(), unlock="unlock" in asked["agreed"])
        await self._show_change(code.key, notice=f"Cleared {code.code}.")

    async def _remove(self, code: Code, asked: JsonObject) -> None:
        await asyncio.to_thread(self._project.remove, [code], by=self._reviewer(), unlock="unlock" in asked["agreed"])
        following, _ = await asyncio.to_thread(self._codes.locate, code.key, 1)
        await self._codes.refresh()
        await self._show(following, notice=f"Removed {code.code} from the project.")

    async def _undo(self, asked: JsonObject) -> None:
        if asked["card"] != self._number:
            return
        undone = await asyncio.to_thread(self._project.undo, asked["change"], by=self._reviewer())
        await self._codes.refresh()
        await self._show(undone.restored[0] if len(undone.restored) == 1 else None, notice=undone.words)

    async def _comment(self, asked: JsonObject) -> None:
        """Saves a comment on the code that it names, even if the page has moved on."""
        key, shown = Key(*asked["key"]), self.code
        try:
            after = await asyncio.to_thread(self._project.comment, key, asked["text"], by=self._reviewer())
        except Exception as error:
            self._send(error=_words(error), notCommented=True)
            return
        self._send(commented=True)
        if shown and shown.key == key and after.version != shown.version:
            await self._show_change(key, notice="Your comment is saved. Someone has also changed this code.")
        elif shown and shown.key == key:
            # The candidates stay as they are, so that their numbers keep their meaning.
            seen = after._replace(suggestions=shown.suggestions)
            card, undo = await asyncio.to_thread(lambda: (read_card(self._project, seen), self._undoable()))
            self._send(shown=card.shown, notice="Your comment is saved.", undo=undo)

    async def _search(self, event: GenericEventArguments) -> None:
        asked, code = event.args, self.code

        def search() -> JsonObject:
            vocabulary, filters = open_vocabulary(searchable_vocabulary(self._project)), dict(asked["filters"])
            if "domains" not in filters:
                role = _RELATIONSHIPS[asked["role"]]
                needed = allowed_domains(code, self._project.usage().column(code), role) if code else []
                filters["domains"] = known_domain(needed[0], vocabulary) if len(needed) == 1 else None
            narrowing = {name: [value] for name, value in filters.items() if value}
            matches = vocabulary.search(asked["text"], standard=True, top=_RESULTS, offset=asked["offset"], **narrowing)
            # A search's score says how well the typed words match, so it is not stored as the mapping's.
            self._offer(match.concept for match in matches)
            found = [concept_json(match) | {"score": None} for match in matches]
            choices = vocabulary.filters._asdict()
            return {"found": found, "hasMore": len(found) == _RESULTS, "filters": filters, "choices": choices}

        # Not in turn with the rest, because the first search may have to index the vocabulary.
        async with self._searching:
            try:
                self._send(search=asked["search"], results=await asyncio.to_thread(search))
            except Exception as error:
                self._send(search=asked["search"], results={"found": []}, error=_words(error))


def _words(error: Exception) -> str:
    return "\n".join(map(sentence, problems_in(error)))
