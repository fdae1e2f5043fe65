"""Finds concepts for a text: what a person types into a search, or a local code's label."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, lru_cache, partial
from os import PathLike
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple

from suture.core.errors import InputError, Problem, SutureError, did_you_mean, listed
from suture.vocabulary.index import NameIndex, build_index, index_folder
from suture.vocabulary.labels import Label, LabelReader
from suture.vocabulary.model import CodeProfile, Concept, Entry, Match, Progress, Relatives, SearchFilters
from suture.vocabulary.precedents import Precedents
from suture.vocabulary.results import Results, without_unit
from suture.vocabulary.scoring import explain, fit, preference, read_name
from suture.vocabulary.text import comparable, tidy
from suture.vocabulary.units import ucum_codes

if TYPE_CHECKING:
    from suture.vocabulary.embeddings import ConceptVectors

LONGEST_TEXT = 1_000
_CANDIDATES = 100
_MOST_CANDIDATES = 6_400
_NEAREST, _GENERAL_DRUGS = 30, 10
# A label's fit to an approved one is raised to this power, since labels that are only alike may differ in meaning.
_PRECEDENT_STRICTNESS = 1.5
# The factor on a suggestion's score for each better one that is much like it.
_NEAR_DUPLICATE = 0.96
# With an embedding model: its share of the score, the expanded label's share of the query vector, and the factor on the
# score of a concept that has no vector.
_MEANING, _SPELLED_OUT, _NO_VECTOR = 0.4, 0.5, 0.92
_THROUGH_SYNONYM, _THROUGH_MAPPING, _NOT_A_TARGET = 0.98, 0.97, 0.95


class SearchScope(NamedTuple):
    """Which concepts a search may return. Domains, vocabularies and classes are in lower case."""

    domains: Sequence[str] = ()
    vocabularies: Sequence[str] = ()
    standard: bool = True
    classes: Sequence[str] = ()

    @property
    def tags(self) -> list[list[str]]:
        to = "to-" if self.standard else ""
        filters = {"domain": self.domains, "vocabulary": self.vocabularies, "class": self.classes}
        groups = [[f"{to}{kind}:{name}" for name in names] for kind, names in filters.items() if names]
        return groups or [["to-standard"]] * self.standard

    def allows(self, concept: Concept) -> bool:
        return (
            (not self.domains or concept.domain_id.lower() in self.domains)
            and (not self.vocabularies or concept.vocabulary_id.lower() in self.vocabularies)
            and (not self.classes or concept.concept_class_id.lower() in self.classes)
        )


class _Candidate(NamedTuple):
    score: float
    concept: Concept
    entry: Entry
    """The name that led to the concept."""
    note: str | None = None
    by_words: bool = True
    matched_terms: frozenset[int] = frozenset()


class Vocabulary:
    """A vocabulary's search index. It holds no lock on the vocabulary, and threads may share it."""

    def __init__(self, folder: Path) -> None:
        self._index = NameIndex(folder)
        self._reader = LabelReader(self._index)
        word_weight = lru_cache(100_000)(self._reader.word_weight)
        self._name = lru_cache(maxsize=30_000)(partial(read_name, word_weight=word_weight))
        self._vectors: dict[str, ConceptVectors] = {}

    def concept(self, concept_id: int) -> Concept | None:
        return self._index.concept(concept_id)

    def relatives(self, concept_id: int, *, most_children: int = 100) -> Relatives:
        """Returns a concept's parents, children and synonyms. An id that the vocabulary lacks has none."""
        parents, children, synonyms = self._index.relatives(concept_id)
        name = concept.concept_name.casefold() if (concept := self.concept(concept_id)) else None
        others = sorted((each for each in synonyms if each.casefold() != name), key=comparable)
        return Relatives(self._by_name(parents), self._by_name(children[:most_children]), len(children), others)

    def _by_name(self, ids: Iterable[int]) -> list[Concept]:
        return sorted(filter(None, map(self.concept, ids)), key=lambda concept: comparable(concept.concept_name))

    @cached_property
    def filters(self) -> SearchFilters:
        """The domains, vocabularies and classes that `search` accepts."""
        index = self._index
        return SearchFilters(
            [index.example(f"domain:{name}").domain_id for name in index.domains if name],
            [index.example(f"vocabulary:{name}").vocabulary_id for name in index.vocabularies if name],
            [index.example(f"class:{name}").concept_class_id for name in index.classes if name],
        )

    def scope(
        self,
        domains: Collection[str] = (),
        vocabularies: Collection[str] = (),
        standard: bool = True,
        classes: Collection[str] = (),
    ) -> SearchScope:
        """Builds a search scope, and refuses a domain, vocabulary or class that no concept has."""
        return SearchScope(
            _check_names(domains, self._index.domains, "domain"),
            _check_names(vocabularies, self._index.vocabularies, "vocabulary"),
            standard,
            _check_names(classes, self._index.classes, "class"),
        )

    def search(
        self,
        text: str,
        *,
        domains: Collection[str] = (),
        vocabularies: Collection[str] = (),
        classes: Collection[str] = (),
        standard: bool = False,
        top: int = 20,
        offset: int = 0,
    ) -> list[Match]:
        """Finds concepts by id, code, name or synonym, ignoring letter case, accents and the kind of apostrophe.

        `standard` replaces non-standard concepts by what they map to. The result is the `top` matches that follow the
        first `offset`. Pages never overlap or skip a match, and one with fewer than `top` is the last. They end
        after several thousand matches.
        """
        scope, text = self.scope(domains, vocabularies, standard, classes), text[:LONGEST_TEXT]
        label = self._label(text, scope, unfinished=not text.endswith(" "))
        # Rank a matching id or code first, then an exact name, even if its concept is not standard.
        by_code = self._by_code(label, scope)
        if label.text.isdecimal() and (concept := self.concept(int(label.text))):
            by_code += self._candidates(Entry(concept), 1.0, scope, f"id {concept.concept_id}", by_words=False)
        # A deeper search only adds to the end of the list, so that the order is the same for every page.
        ranked: dict[int, _Candidate] = {}
        depth, names_seen = _CANDIDATES, -1
        while len(ranked) < offset + top and depth <= _MOST_CANDIDATES:
            entries = self._entries(label, scope, depth)
            if len(entries) == names_seen:
                break
            by_words = [_exact_first(label, each) for each in self._by_words(label, scope, entries)]
            for each in _ranked(by_words + by_code):
                ranked.setdefault(each.concept.concept_id, each)
            depth, names_seen = depth * 4, len(entries)
        return self._matches(label, list(ranked.values())[offset : offset + top])

    def suggest(
        self,
        name: str,
        scope: SearchScope,
        *,
        code: str = "",
        top: int = 10,
        vectors: ConceptVectors | None = None,
        profile: CodeProfile | None = None,
        precedents: Precedents | None = None,
    ) -> list[Match]:
        """Suggests valid standard concepts for one label. `suggest_concepts` does this for a list."""
        text, unit = name[:LONGEST_TEXT] or code[:LONGEST_TEXT], None
        if scope.domains in ([], ["measurement"]):
            text, unit = without_unit(text)
        label, results = self._label(text, scope), Results(profile or CodeProfile(), unit)
        entries = self._entries(label, scope, max(_CANDIDATES, 2 * top), results.search_words)
        candidates = self._by_words(label, scope, entries)
        if vectors and label.terms:
            candidates = self._with_meaning(label, candidates, scope, vectors)
        if not name or scope.domains == ["unit"]:
            candidates += self._by_code(label, scope)
        # A local code often equals an unrelated concept's code by chance, so the label must match too.
        for entry in self._index.with_code(tidy(code), scope.tags) if name else ():
            if (score := fit(label, self._name(entry)).score) >= 0.5:
                note = f"same code ({entry.concept.concept_code})"
                candidates += self._candidates(entry, (3 + score) / 4, scope, note)
        if precedents:
            candidates = self._with_precedents(label, candidates, scope, precedents, (code, name))
        return self._matches(label, _varied(_ranked(_with_results(each, results) for each in candidates))[:top])

    def _with_precedents(
        self, label: Label, candidates: list[_Candidate], scope: SearchScope, known: Precedents, own: tuple[str, str]
    ) -> list[_Candidate]:
        """Favours the forms of concept that the site chooses, and adds the targets of its similar labels."""
        weighed = [each._replace(score=each.score * known.preference(each.concept, own)) for each in candidates]
        for code, text, concept in known.like(label, own):
            if scope.allows(concept) and (score := fit(label, self._name(Entry(concept, text or code))).score):
                note = f"approved for {code}" + f" '{text}'" * bool(text)
                weighed.append(_Candidate(score**_PRECEDENT_STRICTNESS, concept, Entry(concept), note, by_words=False))
        return weighed

    def vectors(
        self, model: str | PathLike[str], scopes: Iterable[SearchScope], progress: Progress | None
    ) -> ConceptVectors:
        """Returns a model's embeddings of the concepts in these scopes, computing those that are not on disk yet."""
        from suture.vocabulary.embeddings import ConceptVectors, open_model

        opened = open_model(model)
        vectors = self._vectors.setdefault(opened.key, ConceptVectors(self._index, opened))
        vectors.prepare(sorted({d for scope in scopes for d in scope.domains or self._index.domains}), progress)
        return vectors

    def _label(self, text: str, scope: SearchScope, *, unfinished: bool = False) -> Label:
        return self._reader.read(text, scope.domains[0] if len(scope.domains) == 1 else None, unfinished=unfinished)

    def _entries(self, label: Label, scope: SearchScope, most: int, hints: Sequence[str] = ()) -> list[Entry]:
        clauses = label.clauses(hints)
        entries = self._index.find(clauses, [*scope.tags, ["core"]], most)
        # Searched together, a drug's thousands of packs and billing codes would crowd out the drug itself.
        entries += self._index.find(clauses, scope.tags, most // 2 if len(entries) == most else most)
        if scope.domains == ["drug"]:
            for kind in ("ingredient", "clinical drug form"):
                entries += self._index.find(clauses, [*scope.tags, [f"class:{kind}"]], _GENERAL_DRUGS)
        return list(dict.fromkeys(entries))

    def _by_words(self, label: Label, scope: SearchScope, entries: Iterable[Entry]) -> list[_Candidate]:
        fits = ((entry, fit(label, self._name(entry))) for entry in entries)
        return [
            candidate._replace(matched_terms=frozenset(readings))
            for entry, (score, readings) in fits
            if score
            for candidate in self._candidates(entry, score, scope)
        ]

    def _by_code(self, label: Label, scope: SearchScope) -> list[_Candidate]:
        candidates = []
        for entry in self._index.with_code(label.text, scope.tags):
            code = entry.concept.concept_code
            # UCUM's codes differ by case alone, so the name must settle which one "ml" is.
            score = 1.0 if code == label.text else 0.99 + fit(label, self._name(entry)).score / 200
            candidates += self._candidates(entry, score, scope, f"code {code}", by_words=False)
        if scope.domains in ([], ["unit"]):
            for spelling, is_other_unit in ucum_codes(label.text):
                for entry in self._index.with_code(spelling, [*scope.tags, ["domain:unit"]]):
                    note = f"{'equal to' if is_other_unit else 'code'} {entry.concept.concept_code}"
                    score = (0.93 if is_other_unit else 0.98) + fit(label, self._name(entry)).score / 200
                    candidates += self._candidates(entry, score, scope, note, by_words=False)
        return candidates

    def _candidates(
        self, entry: Entry, score: float, scope: SearchScope, note: str | None = None, *, by_words: bool = True
    ) -> list[_Candidate]:
        """Returns the concepts in scope for a matching name: its concept, or the standard ones that this maps to."""
        concepts: Iterable[Concept | None] = [entry.concept]
        if entry.synonym:
            score *= _THROUGH_SYNONYM
        if not entry.concept.is_target and scope.standard:
            concepts, score = map(self.concept, entry.concept.maps_to), score * _THROUGH_MAPPING
        elif not entry.concept.is_target and by_words:
            score *= _NOT_A_TARGET
        return [
            _Candidate(score * (1 if note else preference(concept)), concept, entry, note, by_words)
            for concept in concepts
            if concept and scope.allows(concept)
        ]

    def _with_meaning(
        self, label: Label, candidates: list[_Candidate], scope: SearchScope, vectors: ConceptVectors
    ) -> list[_Candidate]:
        """Adds the concepts nearest in meaning, and blends each concept's nearness into its score."""
        both = vectors.model.embed([label.text, self._reader.spelled_out(label)])
        query = both[0] * (1 - _SPELLED_OUT) + both[1] * _SPELLED_OUT
        known = {each.concept.concept_id for each in candidates}
        cosines = vectors.similarities(query, scope.domains or self._index.domains, sorted(known), _NEAREST)
        for concept in filter(None, map(self.concept, cosines.keys() - known)):
            candidates += self._candidates(Entry(concept), fit(label, self._name(Entry(concept))).score, scope)
        blended = []
        for each in candidates:
            cosine = cosines.get(each.concept.concept_id)
            if cosine is None:
                blended.append(each._replace(score=each.score * _NO_VECTOR))
            else:
                score = each.score * (1 - _MEANING) + max(cosine, 0) * preference(each.concept) * _MEANING
                blended.append(each._replace(score=min(score, 1), note=f"meaning {cosine:.2f}"))
        return blended

    def _matches(self, label: Label, candidates: Iterable[_Candidate]) -> list[Match]:
        return [Match(each.concept, round(each.score, 3), self._why(label, each)) for each in candidates]

    def _why(self, label: Label, candidate: _Candidate) -> str:
        entry, source, reasons = candidate.entry, candidate.entry.concept, []
        if source != candidate.concept:
            reasons.append(f"mapped from {source.vocabulary_id} {source.concept_code} '{entry.text}'")
        elif entry.synonym:
            reasons.append(f"synonym '{entry.synonym}'")
        if candidate.by_words:
            reasons += explain(label, entry, self._name(entry), fit(label, self._name(entry)))
        return "; ".join([*reasons, *filter(None, [candidate.note])])


def _exact_first(label: Label, candidate: _Candidate) -> _Candidate:
    is_exact = comparable(candidate.entry.text) == label.comparable
    return candidate._replace(score=0.97 + candidate.score / 60 if is_exact else 0.97 * candidate.score)


def _ranked(candidates: Iterable[_Candidate]) -> list[_Candidate]:
    """Returns each concept's best candidate, starting with the highest score."""
    best: dict[int, _Candidate] = {}
    for each in sorted(candidates, key=lambda c: (-round(c.score, 6), c.concept.concept_id, c.entry.text)):
        best.setdefault(each.concept.concept_id, each)
    return list(best.values())


def _with_results(candidate: _Candidate, results: Results) -> _Candidate:
    factor, reason = results.agreement(candidate.concept)
    if reason or factor != 1:
        note = "; ".join(filter(None, [candidate.note, reason]))
        return candidate._replace(score=candidate.score * factor, note=note)
    return candidate


def _varied(ranked: Sequence[_Candidate]) -> list[_Candidate]:
    """Keeps near-duplicates from filling the list, so that it has other readings of the label too.

    They are the concepts that match the same words of the label, and a drug's products of one class or one name.
    """
    seen, varied = Counter[object](), []
    for each in ranked:
        concept = each.concept
        likenesses: list[object] = [each.matched_terms] if each.matched_terms else []
        if concept.domain_id == "Drug":
            likenesses = [concept.concept_class_id, concept.concept_name.lower().partition(" [")[0]]
        varied.append(each._replace(score=each.score * _NEAR_DUPLICATE ** sum(seen[key] for key in likenesses)))
        seen.update(likenesses)
    return _ranked(varied)


def _check_names(requested: Collection[str], known: Sequence[str], kind: str) -> list[str]:
    names = [tidy(name).lower() for name in ([requested] if isinstance(requested, str) else requested)]
    for name in names:
        if name not in known:
            advice = did_you_mean(name, known) or f"It has {listed(known)}."
            raise InputError(Problem(f"no concept in this vocabulary has the {kind} that was asked for", advice=advice))
    return names


_open: dict[Path, tuple[Path, Vocabulary]] = {}
_opening = Lock()


def open_vocabulary(vocab: str | PathLike[str] | None = None, *, progress: Progress | None = None) -> Vocabulary:
    """Opens the search index of a DuckDB file or an ATHENA zip or folder, by default the one in SUTURE_VOCAB.

    The index is built on first use and after the vocabulary changes. Otherwise this is fast enough for every request.
    """
    if not (vocab := vocab or os.environ.get("SUTURE_VOCAB")):
        raise SutureError(Problem("no vocabulary is named", advice="Give --vocab vocab.duckdb, or set SUTURE_VOCAB."))
    folder = index_folder(Path(vocab))
    with _opening:
        if _open.get(folder.parent, (None,))[0] != folder or not folder.exists():
            try:
                opened = Vocabulary(folder)
            except (ValueError, OSError):
                shutil.rmtree(folder, ignore_errors=True)
                build_index(Path(vocab), folder, progress)
                opened = Vocabulary(folder)
            _open[folder.parent] = folder, opened
        return _open[folder.parent][1]


def search_vocabulary(
    text: str,
    vocab: str | PathLike[str] | None = None,
    *,
    domains: Collection[str] = (),
    vocabularies: Collection[str] = (),
    classes: Collection[str] = (),
    standard: bool = False,
    top: int = 20,
    offset: int = 0,
    progress: Progress | None = None,
) -> list[Match]:
    """Opens the vocabulary's index, rebuilding it if it is out of date, and calls `Vocabulary.search`."""
    opened = open_vocabulary(vocab, progress=progress)
    return opened.search(
        text, domains=domains, vocabularies=vocabularies, classes=classes, standard=standard, top=top, offset=offset
    )
