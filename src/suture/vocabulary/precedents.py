"""Learns from a site's approved mappings: what its labels stand for, and which forms of concept it prefers."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from suture.vocabulary.labels import Label
from suture.vocabulary.lexicon import stems
from suture.vocabulary.model import Concept
from suture.vocabulary.results import property_of

_MOST_COMPARED = 20
# Looking at a word that more approved labels have would cost time, and say little.
_COMMON = 200
# The most that a concept loses for a form that the site never chooses, and how many approvals give half of that.
_UNUSUAL_FORM, _HALF_CERTAIN = 0.15, 5


class Precedent(NamedTuple):
    code: str
    label: str
    concept: Concept


def _form(concept: Concept) -> tuple[str, str] | None:
    """Returns a choice that sites make once for all their codes, and this concept's side of it."""
    if concept.domain_id == "Drug":
        return "level of detail", concept.concept_class_id
    measured = property_of(concept.concept_name) if concept.domain_id == "Measurement" else None
    return ("system of units", measured) if measured in ("mass/volume", "moles/volume") else None


class Precedents:
    def __init__(self, approved: Iterable[Precedent] = ()) -> None:
        self._by_word: dict[str, list[Precedent]] = defaultdict(list)
        self._by_code: dict[tuple[str, str], list[Precedent]] = defaultdict(list)
        self._forms: dict[str, Counter[str]] = defaultdict(Counter)
        for each in approved:
            self._by_code[each.code, each.label].append(each)
            for word in set(stems(each.label or each.code)):
                self._by_word[word].append(each)
            if form := _form(each.concept):
                self._forms[form[0]][form[1]] += 1

    def like(self, label: Label, own: tuple[str, str]) -> list[Precedent]:
        """Returns the approved mappings whose labels share the most with this one.

        `own` is its code and label. Their own approval is never used, so that an evaluation is fair.
        """
        shared: dict[Precedent, float] = defaultdict(float)
        for word in label.by_word:
            if len(found := self._by_word.get(word, ())) <= _COMMON:
                for each in found:
                    shared[each] += 1 / len(found)
        others = (each for each in shared if each[:2] != own)
        return sorted(others, key=lambda each: (-shared[each], each[:2]))[:_MOST_COMPARED]

    def preference(self, concept: Concept, own: tuple[str, str]) -> float:
        """Returns a factor on a concept's score: 1 for the form that the site chooses most, and less for others."""
        if not (form := _form(concept)) or form[0] not in self._forms:
            return 1.0
        counts = self._forms[form[0]]
        if own in self._by_code:
            own_forms = filter(None, (_form(each.concept) for each in self._by_code[own]))
            counts = counts - Counter(side for choice, side in own_forms if choice == form[0])
        usual = max(counts.values(), default=0)
        return 1 - _UNUSUAL_FORM * (usual - counts[form[1]]) / (usual + _HALF_CERTAIN)
