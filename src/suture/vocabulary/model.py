"""The types that the package shares: a concept, its names and relatives, a search match, and a code's profile."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from suture.core.display import counted
from suture.core.stored import json_keys

Progress = Callable[[str, float], None]

LAST_ID = 2_147_483_647
"""The highest possible concept id."""


class Concept(NamedTuple):
    concept_id: int
    concept_name: str
    domain_id: str
    vocabulary_id: str
    concept_class_id: str
    standard_concept: str | None
    concept_code: str
    invalid_reason: str | None
    maps_to: tuple[int, ...] = ()
    """For a concept that cannot be a target itself, the valid standard concepts that it maps to."""

    @property
    def is_target(self) -> bool:
        """Whether a mapping may point at it: it is standard and valid."""
        return self.standard_concept == "S" and self.invalid_reason is None


class Entry(NamedTuple):
    """One entry of the search index: a concept under its main name, or under a synonym."""

    concept: Concept
    synonym: str | None = None

    @property
    def text(self) -> str:
        return self.synonym or self.concept.concept_name


@json_keys("concept.*", "score", "why")
class Match(NamedTuple):
    concept: Concept
    score: float
    """From 0 to 1. It orders one text's matches, and is not a probability."""
    why: str


class Relatives(NamedTuple):
    """The concepts one level above and below a concept, and its other names. Each list is sorted by name."""

    parents: Sequence[Concept]
    children: Sequence[Concept]
    """At most as many as were asked for, since a drug can have thousands."""
    child_count: int
    synonyms: Sequence[str]


class SearchFilters(NamedTuple):
    """The values that a search can be filtered by, sorted, and spelled as in the vocabulary."""

    domains: Sequence[str]
    vocabularies: Sequence[str]
    classes: Sequence[str]


@dataclass(frozen=True)
class CodeProfile:
    """What the source rows of one local code are like.

    It describes the site's data, so it is never exported or shared with a pipeline. Even so, it has no value that
    only a few patients have.
    """

    patients: int | None = None
    """How many patients have the code in the source, also counting those whose rows a run rejects."""
    units: Mapping[str, int] = field(default_factory=dict)
    """The number of rows with each unit, as the source writes it, starting with the most common."""
    number_rows: int = 0
    """How many rows have a number as their value."""
    quartiles: tuple[float, float, float] | None = None
    """The lower quartile, median and upper quartile of the numbers that are in the most common unit."""
    text_rows: int = 0
    """How many rows have a value that is not a number."""
    texts: Mapping[str, int] = field(default_factory=dict)
    """The number of rows with each of the most common such values."""

    @property
    def unit(self) -> str | None:
        """The most common unit."""
        return next(iter(self.units), None)

    @property
    def value_summary(self) -> str:
        """The values in one line, such as "120 numbers, median 4.1 (middle half 3.8 to 4.5)". Empty if it has none."""
        numbers, texts = counted(self.number_rows, "number"), counted(self.text_rows, "text value")
        if self.quartiles:
            low, median, high = (f"{number:,g}" for number in self.quartiles)
            numbers += f", median {' '.join(filter(None, [median, self.unit]))} (middle half {low} to {high})"
        if self.texts:
            texts += f", such as {', '.join(self.texts)}"
        return "; ".join([numbers] * bool(self.number_rows) + [texts] * bool(self.text_rows))
