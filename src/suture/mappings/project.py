"""`MappingProject`: lists a pipeline's codes, records decisions on them, and reports how many are mapped."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple

from suture.core.display import Blocks, Table, counted, displayed
from suture.core.errors import Problem, SutureError, did_you_mean, listed
from suture.core.stored import json_keys
from suture.mappings.decisions import UserAction, mapping_to, refuse_weak, user_name
from suture.mappings.model import (
    STANDINGS,
    Code,
    ConceptMapping,
    DecidedCode,
    Equivalence,
    Key,
    SiteCode,
    Standing,
    Status,
    Target,
)
from suture.mappings.storage import CODES_FILE, MAPPINGS_FILE, LineFile, SuggestionFile, sole_writer
from suture.pipeline.folder import pipeline_folder
from suture.vocabulary.model import Concept, Match

Named = Code | tuple[str, str] | str
"""A way to name a code: a `Code`, a (vocabulary, code) pair, or just the code if only one vocabulary has it."""
NOT_KNOWN = "not known"
"""What a table shows in place of a row count that nobody has made."""


class CodePage(NamedTuple):
    codes: list[Code]
    total: int
    """How many codes pass the filters."""


@displayed
@json_keys("*", "share")
class Coverage(NamedTuple):
    codes: Mapping[Standing, int]
    rows: Mapping[Standing, int]
    covered_codes: int
    covered_rows: int
    """The source rows whose code has an approved target. `covered_codes` counts those codes."""
    uncounted: Mapping[Standing, int] = {}
    """How many codes of each status have no row count."""

    @property
    def share(self) -> float | None:
        """The share of source rows that have an approved target, or None if no rows were counted."""
        return self.covered_rows / total if (total := sum(self.rows.values())) else None

    @property
    def headline(self) -> str:
        line = f"Mapped: {self.covered_codes:,} of {counted(sum(self.codes.values()), 'code')}"
        if self.share is None:
            return f"{line}."
        # Rounded down, so that 100% means all.
        line = f"{line}, {int(self.share * 1000) / 10:g}% of their {counted(sum(self.rows.values()), 'row')}."
        uncounted = sum(self.uncounted.values())
        return f"{line} The rows of {counted(uncounted, 'code')} are not known." if uncounted else line

    def summary(self) -> Blocks:
        rows = [(s, n, NOT_KNOWN if self.uncounted.get(s) == n else self.rows[s]) for s, n in self.codes.items() if n]
        yield Table(("status", "codes", "rows"), rows)
        yield from ("", self.headline)


@displayed
class MappingProject:
    """The codes and mappings in a pipeline's folder. Threads may share it, and each call sees the latest files.

    A change to a `Code` that you pass is refused if its mappings have changed since you listed it.
    """

    def __init__(self, folder: str | PathLike[str] = ".", vocab: str | PathLike[str] | None = None) -> None:
        self.folder, self.vocab = pipeline_folder(Path(folder)), vocab
        self.site_codes = LineFile(self.folder, CODES_FILE, SiteCode)
        self.decided = LineFile(self.folder, MAPPINGS_FILE, DecidedCode)
        self.suggested = SuggestionFile(self.folder)
        self._lock = RLock()
        self._order: list[Key] = []
        self._ordered: object = None

    @contextmanager
    def _reading(self, *, force: bool = False) -> Iterator[None]:
        with self._lock:
            self.site_codes.refresh(force=force)
            self.decided.refresh(force=force)
            self.suggested.refresh()
            yield

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Locks the project against other writers and reloads its files, for the length of the block."""
        with sole_writer(self.folder), self._reading(force=True):
            yield

    def _keys(self) -> list[Key]:
        """Returns the keys of all codes, starting with those that have the most rows."""
        site_codes = self.site_codes.records
        state = self.site_codes.version, [key for key in self.decided.records if key not in site_codes]
        if state != self._ordered:
            rows = {key: each.rows or 0 for key, each in site_codes.items()} | dict.fromkeys(state[1], 0)
            self._order, self._ordered = sorted(sorted(rows), key=rows.__getitem__, reverse=True), state
        return self._order

    def _status(self, key: Key) -> Standing:
        decided = self.decided.records.get(key)
        return (decided and decided.standing) or ("suggested" if key in self.suggested.keys else "unchecked")

    def _code(self, key: Key, suggestions: Iterable[Match] = ()) -> Code:
        site_code = self.site_codes.records.get(key) or SiteCode(*key)
        decided = self.decided.records.get(key) or DecidedCode(*key)
        taken = {mapping.concept_id for mapping in decided.mappings if mapping.relationship == "Maps to"}
        fresh = [match for match in suggestions if match.concept.concept_id not in taken]
        about = decided.label or site_code.label, decided.domain or site_code.domain, site_code.rows, self._status(key)
        local = site_code.imported, site_code.profile
        return Code(key.vocabulary, key.code, *about, decided.mappings, decided.comments, fresh, *local)

    def _key(self, named: Named) -> Key:
        vocabulary, code = (None, named) if isinstance(named, str) else named[:2]
        if (key := Key(vocabulary or "", code)) in self.site_codes.records or key in self.decided.records:
            return key
        keys = [key for key in self._within(vocabulary) if key.code == code]
        if len(keys) > 1:
            what = f"the code is in {listed(sorted(key.vocabulary for key in keys))}"
            raise SutureError(Problem(what, advice="Say which with --source-vocabulary."))
        if not keys:
            advice = "Letter case counts. Find it with `suture concepts list --search TEXT`, or add it."
            raise SutureError(Problem("the project has no such code", advice=advice))
        return keys[0]

    def _within(self, vocabulary: str | None) -> list[Key]:
        if vocabulary is None:
            return self._keys()
        names = self.vocabularies()
        if not (same := {name for name in names if name.lower() == vocabulary.lower()}):
            advice = did_you_mean(vocabulary, names) or f"It has {listed(names) or 'none'}."
            raise SutureError(Problem(f"the project has no source vocabulary '{vocabulary}'", advice=advice))
        return [key for key in self._keys() if key.vocabulary in same]

    def vocabularies(self) -> list[str]:
        with self._reading():
            return sorted({key.vocabulary for key in self._keys()})

    def codes(
        self,
        *,
        status: Collection[Standing] = (),
        vocabulary: str | None = None,
        domain: str | None = None,
        search: str = "",
        offset: int = 0,
        limit: int | None = 50,
        suggestions: bool = True,
    ) -> CodePage:
        """Lists codes, most rows first. Each word of `search` must be in the code, its label or a target's name."""
        with self._reading():
            keys = self._within(vocabulary)
            if status:
                wanted = {status} if isinstance(status, str) else set(status)
                keys = [key for key in keys if self._status(key) in wanted]
            if domain or search:
                words = search.casefold().split()
                keys = [key for key in keys if self._matches(key, domain, words)]
            page = keys[offset : None if limit is None else offset + limit]
            matches = self.suggested.read(page if suggestions else ())
            return CodePage([self._code(key, matches.get(key, ())) for key in page], len(keys))

    def _matches(self, key: Key, domain: str | None, words: Sequence[str]) -> bool:
        site_code, decided = self.site_codes.records.get(key), self.decided.records.get(key)
        code_domain = (decided and decided.domain) or (site_code and site_code.domain) or ""
        if domain and code_domain.lower() != domain.lower():
            return False
        text = f"{key.code} {site_code.label}" if site_code else key.code
        if decided:
            text = " ".join([text, decided.label, *[mapping.concept_name for mapping in decided.mappings]])
        return all(map(text.casefold().__contains__, words))

    def code(self, named: Named) -> Code:
        with self._reading():
            key = self._key(named)
            return self._code(key, self.suggested.read([key]).get(key, ()))

    def coverage(self, vocabulary: str | None = None) -> Coverage:
        codes, rows, uncounted, covered = Counter[Standing](), Counter[Standing](), Counter[Standing](), []
        with self._reading():
            for key in self._within(vocabulary):
                site_code, decided = self.site_codes.records.get(key), self.decided.records.get(key)
                status, count = self._status(key), site_code.rows if site_code else None
                codes[status] += 1
                rows[status] += count or 0
                uncounted[status] += count is None
                if decided and decided.is_covered:
                    covered.append(count or 0)
        all_codes, all_rows, unknown = ({s: counts[s] for s in STANDINGS} for counts in (codes, rows, uncounted))
        return Coverage(all_codes, all_rows, len(covered), sum(covered), unknown)

    def decide(
        self,
        code: Named,
        status: Status,
        targets: Iterable[Target | int | Concept | Match] = (),
        *,
        by: str | None = None,
        comment: str = "",
        equivalence: Equivalence | None = None,
        add: bool = False,
        unlock: bool = False,
    ) -> Code:
        """Gives the targets a status. With no targets, it applies to the code's current ones or its best suggestion.

        A weak suggestion is approved only if it is named. On someone else's mapping, the decision counts as a review.
        Approved targets replace the others, unless `add` is true.
        """
        act = UserAction(user_name(by), comment.strip(), unlock)
        chosen = [each if isinstance(each, Target) else Target(each) for each in targets]
        if chosen and status == "ignored":
            raise SutureError(Problem("an ignored code has no target", advice="Name no concept, or reject it."))
        # A caller who passes a `Code` has already seen its targets, so weak ones are not refused.
        if status == "approved" and not chosen and not isinstance(code, Code):
            for mapping in self.code(code).mappings:
                refuse_weak(mapping)
        named = self._mappings(chosen, self.code(code), must_be_standard=status == "approved")
        return self._change(code, lambda now: act.decide(now, status, named, equivalence, add))

    def review(
        self,
        code: Named,
        status: Status,
        concept_ids: Collection[int] = (),
        *,
        by: str | None = None,
        comment: str = "",
    ) -> Code:
        """Votes on other people's mappings, replacing any earlier vote by the same person."""
        return self._change(code, lambda c: UserAction(user_name(by), comment.strip()).review(c, status, concept_ids))

    def comment(self, code: Named, text: str, concept_ids: Collection[int] = (), *, by: str | None = None) -> Code:
        return self._change(code, lambda now: UserAction(user_name(by), text.strip()).remark(now, concept_ids))

    def clear(
        self, code: Named, concept_ids: Collection[int] = (), *, by: str | None = None, unlock: bool = False
    ) -> Code:
        """Withdraws the person's reviews and mappings of a code. Comments stay."""
        return self._change(code, lambda now: UserAction(user_name(by), unlock=unlock).clear(now, concept_ids))

    def _change(self, named: Named, change: Callable[[Code], Code]) -> Code:
        with self.writing():
            before = self.code(named)
            if isinstance(named, Code) and named.mappings != before.mappings:
                raise SutureError(Problem("someone has changed this code meanwhile", advice="Look at it again."))
            self.store([change(before)])
            return self.code(before.key)

    def store(self, codes: Sequence[Code], **header: Any) -> None:
        """Saves these codes' mappings and comments. Call it inside `writing()`."""
        kept = [
            DecidedCode(*c.key, c.label, c.domain, c.mappings, c.comments) for c in codes if c.mappings or c.comments
        ]
        undecided = [code for code in codes if not (code.mappings or code.comments)]
        # A code known only from the shared mappings must stay in the list when its last mapping is removed.
        if unlisted := [SiteCode(*c.key, c.label, c.domain) for c in undecided if c.key not in self.site_codes.records]:
            self.site_codes.save(unlisted)
        self.decided.save(kept, [code.key for code in undecided], **header)

    def _mappings(self, targets: Sequence[Target], code: Code, *, must_be_standard: bool) -> list[ConceptMapping]:
        known: dict[int, Concept | Match] = {match.concept.concept_id: match for match in code.suggestions}
        # A mapping whose target has left the vocabulary can still be rejected or reviewed.
        current = {mapping.target: mapping for mapping in code.mappings}
        ids = {c for c, relationship in targets if isinstance(c, int) and (relationship, c) not in current}
        if ids - known.keys():
            from suture.mappings.lookup import concept_lookup

            with concept_lookup(self.folder, self.vocab) as vocabulary:
                known |= vocabulary.concepts(ids - known.keys())
        mappings = []
        for target, relationship in targets:
            if isinstance(target, int) and (relationship, target) in current:
                mappings.append(current[relationship, target])
                continue
            if (chosen := known.get(target) if isinstance(target, int) else target) is None:
                advice = "Find its id with `suture vocab search TEXT --standard`."
                raise SutureError(Problem(f"the vocabulary has no concept {target}", advice=advice))
            concept = chosen.concept if isinstance(chosen, Match) else chosen
            if must_be_standard and not concept.is_target:
                advice = f"See what it maps to with `suture vocab search {concept.concept_id} --standard`."
                raise SutureError(Problem(f"concept {concept.concept_id} is not valid and standard", advice=advice))
            mappings.append(mapping_to(chosen, relationship))
        if must_be_standard and not all(mapping.concept_id for mapping in mappings):
            raise SutureError(Problem("concept 0 cannot be a target", advice="Ignore the code instead."))
        return mappings

    @property
    def headline(self) -> str:
        return self.coverage().headline

    def summary(self) -> Blocks:
        return self.coverage().summary()
