"""Compares a test's concept with the results that a local code has: their unit, and whether they are numbers."""

import re
from functools import lru_cache

from suture.vocabulary.model import CodeProfile, Concept, Match
from suture.vocabulary.units import property_pattern

# Factors on the score of a concept whose property the unit rules out, or that has no property to compare.
_OTHER_PROPERTY, _NO_PROPERTY = 0.6, 0.93
# Factors for a qualitative test when the results are numbers, and for a quantitative one when they are words.
_NOT_NUMBERS, _NOT_WORDS = 0.7, 0.85
_NEARLY_ALL = 0.9
_NOT_IN_UNIT = "not measured in"

_PROPERTY = re.compile(r"\[([^\]]*)\]")
_QUALITATIVE = ("presence", "identifier", "type", "interpretation", "morphology", "susceptibility")
_ANSWER = re.compile(r"neg|pos|(?:non.?|not )?(?:reactive|detected)|absent|present|trace", re.IGNORECASE)
_TITER = re.compile(r"[<>]?=? ?1 ?: ?[0-9]+")
_UNIT_IN_LABEL = re.compile(r"(?<![^\s(\[,])[^\s()\[\],/]+/[^\s()\[\],]+")


@lru_cache(maxsize=30_000)
def property_of(name: str) -> str | None:
    """Returns the property in a LOINC name, in lower case. One that is only a quotient is a "fraction"."""
    if bracketed := _PROPERTY.search(name):
        return bracketed[1].lower()
    return "fraction" if "/" in name.partition(" in ")[0] else None


def without_unit(label: str) -> tuple[str, str | None]:
    """Splits a unit off a test's label, as in "Urea (mmol/L)"."""
    for match in _UNIT_IN_LABEL.finditer(label):
        if property_pattern(match[0]) and re.search(r"[^\W\d]", rest := label[: match.start()] + label[match.end() :]):
            return " ".join(re.sub(r"\(\s*\)|\[\s*\]", "", rest).split()), match[0]
    return label, None


def is_ruled_out_by_unit(match: Match) -> bool:
    return f"; {_NOT_IN_UNIT} " in match.why


class Results:
    """What a code's results say about its test."""

    def __init__(self, profile: CodeProfile, unit_in_label: str | None) -> None:
        self._unit = profile.unit or unit_in_label or ""
        values, pattern = profile.number_rows + profile.text_rows, property_pattern(self._unit)
        # A dipstick's "negative" often comes with a unit. Other text beside a unit may only hide or replace a number.
        has_answers = not pattern or any(map(_ANSWER.match, profile.texts))
        self._are_words = has_answers and profile.text_rows > values * _NEARLY_ALL
        self._pattern = None if self._are_words else pattern
        # Laboratories put notes such as "haemolysed" in place of a number, so half of the values are enough.
        self._are_numbers = bool(self._pattern) or profile.number_rows > values / 2
        self._has_titers = any(map(_TITER.fullmatch, profile.texts))

    @property
    def search_words(self) -> list[str]:
        """Words that the names of fitting tests may have."""
        return re.findall("[a-z#]+", self._pattern or "presence" * self._are_words)

    def agreement(self, concept: Concept) -> tuple[float, str | None]:
        """Returns a factor on the concept's score, and the reason in words."""
        if concept.domain_id != "Measurement" or not (self._are_numbers or self._are_words or self._has_titers):
            return 1.0, None
        if (measured := property_of(concept.concept_name) if concept.vocabulary_id == "LOINC" else None) is None:
            return _NO_PROPERTY if self._pattern else 1.0, None
        if self._pattern:
            fits = re.fullmatch(self._pattern, measured)
            return (1.0, f"fits {self._unit}") if fits else (_OTHER_PROPERTY, f"{_NOT_IN_UNIT} {self._unit}")
        if self._has_titers:
            return (1.0, "the results are titers") if measured == "titer" else (_NOT_WORDS, "the results are titers")
        if self._are_numbers:
            return (_NOT_NUMBERS, "but the results are numbers") if measured in _QUALITATIVE else (1.0, None)
        return (1.0, None) if measured in _QUALITATIVE else (_NOT_WORDS, "but the results are not numbers")
