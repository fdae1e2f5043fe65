"""Parses a label (a local code's name, or a search text) into weighted terms, each with its possible meanings."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

from rapidfuzz import process
from rapidfuzz.distance import OSA, Prefix

from suture.vocabulary import lexicon
from suture.vocabulary.index import Clause, NameIndex
from suture.vocabulary.lexicon import (
    BLOOD,
    WORD,
    Phrase,
    Specimen,
    find_specimens,
    find_strengths,
    negated_words,
    stem,
    stems,
)
from suture.vocabulary.text import comparable, tidy

# The weights of a drug strength and of a word that the vocabulary lacks. A rare word weighs about 0.8.
_STRENGTH, _UNKNOWN_WORD = 0.35, 0.4
# Factors on a word's weight: first for its position in the label, then for its kind.
_FIRST, _IN_BRACKETS, _IN_HEADING, _NEGATED = 1.4, 0.8, 0.5, 0.4
_FILLER, _SPECIMEN, _SALT, _DOSE_FORM, _FURTHER_WORD = 0.25, 0.25, 0.25, 0.4, 0.4
# Only terms with at least this share of the heaviest term's weight are given to an embedding model.
_WORTH_EMBEDDING = 0.3

_ACID_AS_SALT = 0.97

MOST_WORDS = 60
_LONGEST_PHRASE = 4
_PART_END = re.compile(r" - |[:;()\[\]]")
_JOINED_WORDS = re.compile(r"\b[A-Za-z]*(?:[a-z][A-Z]|[A-Z]{2}[A-Z][a-z]{2})[A-Za-z]*\b")
_CASE_CHANGE = re.compile(r"(?<=[a-z]{2})(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})")
_SERIAL = re.compile(r"# ?[0-9]+\b")


class Term(NamedTuple):
    """A word or phrase of a label."""

    written: str
    words: Phrase
    readings: Mapping[Phrase, float]
    """The phrases that a concept's name may use for this term, each with a confidence from 0 to 1."""
    weight: float
    part: int
    """Which part of the label the term is in. Brackets and dashes separate parts, such as a heading and a remark."""
    is_strength: bool = False


@dataclass(frozen=True)
class Label:
    text: str
    terms: Sequence[Term]
    specimens: frozenset[Specimen]
    specimen_words: frozenset[str]
    domain: str | None

    @cached_property
    def weight(self) -> float:
        return sum(term.weight for term in self.terms)

    @cached_property
    def comparable(self) -> str:
        return comparable(self.text)

    @cached_property
    def negated(self) -> frozenset[str]:
        return negated_words(self.text)

    @cached_property
    def part_weights(self) -> dict[int, float]:
        weights: dict[int, float] = defaultdict(float)
        for term in self.terms:
            weights[term.part] += term.weight
        return weights

    @cached_property
    def by_word(self) -> dict[str, list[tuple[int, Phrase, float]]]:
        """Maps each word to the readings that contain it, as (position of the term, reading, confidence)."""
        readings = defaultdict(list)
        for position, term in enumerate(self.terms):
            for reading, confidence in term.readings.items():
                for word in reading[:1] if term.is_strength else reading:
                    readings[word].append((position, reading, confidence))
        return dict(readings)

    def clauses(self, hints: Sequence[str] = ()) -> list[Clause]:
        """`hints` are words that the label lacks, but that a fitting name is likely to have."""
        clauses = []
        for term in self.terms:
            choices = [(reading, term.weight * confidence) for reading, confidence in term.readings.items()]
            if len(term.words) > 1 and not term.is_strength:
                choices += [((word,), term.weight / 2 / len(term.words)) for word in term.words]
            clauses.append(Clause(choices, optional=term.is_strength or term.weight < self.weight / 20))
        for specimen in sorted(self.specimens) or [BLOOD] * (self.domain == "measurement"):
            clauses.append(Clause([((word,), self.weight / 4) for word in stems(specimen.search_words)], optional=True))
        return clauses + [Clause([((stem(word),), self.weight / 20)], optional=True) for word in hints]


class LabelReader:
    def __init__(self, index: NameIndex) -> None:
        self._index, self._spelling = index, SimilarWords(index)

    def word_weight(self, word: str) -> float:
        """Returns how informative a word is: rare words weigh most, filler little, and stop words nothing."""
        if word in lexicon.STOP_WORDS:
            return 0.0
        rarity = math.pow(min(self._index.rarity(word) / self._index.rarity(""), 0.8), 0.7)
        return rarity * (_FILLER if word in lexicon.FILLER else 1)

    def read(self, text: str, domain: str | None, *, unfinished: bool = False) -> Label:
        """Parses a label. `unfinished` means that the user may still be typing the last word."""
        text = _JOINED_WORDS.sub(lambda joined: self._parted(joined[0], domain), tidy(text))
        words = list(WORD.finditer(_SERIAL.sub(lambda serial: " " * len(serial[0]), text)))[:MOST_WORDS]
        specimens = find_specimens(text) if domain in (None, "measurement") else []
        strengths = list(find_strengths(text)) if domain in (None, "drug") else []
        terms = [
            Term(text[start:end], stems(text[start:end]), ways, _STRENGTH, 0, is_strength=True)
            for start, end, ways in strengths
        ]
        plain = [word for word in words if not any(start <= word.start() < end for start, end, _ in strengths)]
        lead = self._lead(plain, domain)
        for run, readings in self._phrases(plain, domain, unfinished):
            start, stemmed = run[0].start(), tuple(stem(word[0]) for word in run)
            weight = self._weight(stemmed, readings) * _emphasis(text, start, stemmed, domain, lead)
            if any(first <= start < end for _, first, end in specimens):
                weight, readings = weight * _SPECIMEN, {stemmed: 1.0}
            if weight and all(stemmed != term.words for term in terms):
                part = len(_PART_END.findall(text, 0, start))
                terms.append(Term(text[start : run[-1].end()], stemmed, readings, weight, part))
        named = frozenset(specimen for specimen, _, _ in specimens)
        return Label(text, terms, named, frozenset(w for _, a, b in specimens for w in stems(text[a:b])), domain)

    def _parted(self, word: str, domain: str | None) -> str:
        """Splits an unknown word where its letter case changes, as in "AnionGap"."""
        is_known = self._index.frequency(stem(word)) or (stem(word),) in lexicon.phrases(domain)
        return word if is_known else _CASE_CHANGE.sub(" ", word)

    def _lead(self, words: Sequence[re.Match[str]], domain: str | None) -> int:
        """Returns where the label's main word starts. That is its first, unless a salt comes before a drug."""
        first = [stem(word[0]) for word in words[:2]]
        if domain in (None, "drug") and first[1:] and first[0] in lexicon.SALTS:
            ingredients = [["class:ingredient"]]
            if self._index.has(first[1:], ingredients) and not self._index.has(first, ingredients):
                return words[1].start()
        return words[0].start() if words else 0

    def spelled_out(self, label: Label) -> str:
        """Returns the label for an embedding model, with minor words dropped and abbreviations expanded."""
        heaviest = max(term.weight for term in label.terms)
        words = []
        for term in label.terms:
            if term.weight >= heaviest * _WORTH_EMBEDDING or set(term.words) <= label.specimen_words:
                words.append(lexicon.in_full(label.domain).get(term.words, term.written))
        return " ".join(words)

    def _phrases(
        self, words: Sequence[re.Match[str]], domain: str | None, unfinished: bool
    ) -> Iterator[tuple[Sequence[re.Match[str]], dict[Phrase, float]]]:
        """Groups the words into phrases, preferring the longest in the lexicon, and yields each with its readings."""
        known, stemmed = lexicon.phrases(domain), tuple(stem(word[0]) for word in words)
        start = 0
        while start < len(words):
            ends = range(min(start + _LONGEST_PHRASE, len(words)), start, -1)
            end = next((end for end in ends if stemmed[start:end] in known), start + 1)
            phrase = stemmed[start:end]
            readings = dict(known.get(phrase, {}))
            if len(phrase) == 1 and stemmed[end : end + 1] == ("acid",) and (salt := self._salt_of(words[start][0])):
                end, phrase, readings = end + 1, (*phrase, "acid"), {(salt,): _ACID_AS_SALT}
            if len(phrase) == 1:
                written, is_last = words[start][0].lower(), unfinished and end == len(words)
                if is_last or not readings or self._index.frequency(phrase[0]):
                    neighbours = self._spelling.neighbours(phrase[0], written, is_last)
                    readings = {(word,): confidence for word, confidence in neighbours.items()} | readings
                readings.update(lexicon.word_forms(written))
                readings |= self._respaced(written, [word[0].lower() for word in words], start)
            readings[phrase] = 1.0
            yield words[start:end], {_without_stop_words(reading): value for reading, value in readings.items()}
            start = end

    def _salt_of(self, acid: str) -> str | None:
        """LOINC names an acid by its salt, so that "oxalic acid" is oxalate."""
        salt = stem(acid[:-2] + "ate")
        return salt if acid.lower().endswith("ic") and self._index.frequency(salt) else None

    def _respaced(self, written: str, words: Sequence[str], position: int) -> dict[Phrase, float]:
        """Returns readings that fix spacing: the word joined to a neighbour or, if it is unknown, split in two."""
        starts = (start for start in (position - 1, position) if 0 <= start < len(words) - 1)
        joined = [words[start] + words[start + 1] for start in starts]
        phrases: list[Phrase] = [(stem(word),) for word in joined if word.isalpha() and len(word) > 3]
        if written.isalpha() and len(written) < 40 and not self._index.frequency(stem(written)):
            phrases += [(stem(written[:cut]), stem(written[cut:])) for cut in range(4, len(written) - 3)]
        return {phrase: 0.9 for phrase in phrases if all(map(self._index.frequency, phrase))}

    def _weight(self, phrase: Phrase, readings: Mapping[Phrase, float]) -> float:
        if len(phrase) == 1 and phrase[0] in lexicon.STOP_WORDS | lexicon.FILLER:
            return self.word_weight(phrase[0])
        present = [reading for reading in readings if all(map(self._index.frequency, reading))]
        if not present:
            return _UNKNOWN_WORD
        # Use the most common of the likeliest readings, so that a rare spelling does not outweigh other terms.
        highest = max(readings[reading] for reading in present)
        weights = (list(map(self.word_weight, r)) for r in present if readings[r] >= highest - 0.08)
        return min(max(each) + _FURTHER_WORD * (sum(each) - max(each)) for each in weights)


def _without_stop_words(phrase: Phrase) -> Phrase:
    return tuple(word for word in phrase if word not in lexicon.STOP_WORDS) or phrase


def _emphasis(text: str, start: int, words: Phrase, domain: str | None, lead: int) -> float:
    """Returns the factor on a term's weight for its position in the label and its kind of word."""
    emphasis = _FIRST if start == lead and " - " not in text else 1.0
    if text.count("(", 0, start) > text.count(")", 0, start):
        emphasis *= _IN_BRACKETS
    if " - " in text[start:]:
        emphasis *= _IN_HEADING
    if words[0] in negated_words(text):
        emphasis *= _NEGATED
    if words[0] in lexicon.SALTS and start != lead and (domain == "drug" or (domain is None and start < lead)):
        emphasis *= _SALT
    if domain == "drug" and words[0] in lexicon.DOSE_FORMS:
        emphasis *= _DOSE_FORM
    return emphasis


# The confidence that a word means another: one that it starts (lower if it is itself a known word), one with the same
# root, one that it ends, and one whose vowels it leaves out.
_START, _START_THAT_IS_A_WORD, _ROOT, _END, _CONTRACTED = 0.8, 0.55, 0.9, 0.5, 0.6
_VOWEL, _LONGEST_CONTRACTION = re.compile("[aeiou]"), 10
_MOST_SIMILAR = 6


class SimilarWords:
    """Finds the vocabulary's words that a mistyped, shortened or related word may stand for."""

    def __init__(self, index: NameIndex) -> None:
        self._index = index
        self.neighbours = lru_cache(maxsize=20_000)(self._neighbours)
        self._of_length = cache(lambda length: index.words_by_length[length].split())

    def _neighbours(self, word: str, written: str, unfinished: bool) -> dict[str, float]:
        """Returns similar words, each with a confidence. `word` is the stem of `written`."""
        if not word.isalpha():
            return {}
        known = self._index.frequency(word) > 0
        similar = [*self._longer(word, known, unfinished), *self._same_root(word)]
        if not known and len(written) >= 4:
            similar += self._mistyped(word, 1 if len(written) < 8 else 2)
            similar += self._mistyped(written, 1) if written != word else []
        if not known and not _VOWEL.search(written, 1) and 3 <= len(written) <= _LONGEST_CONTRACTION:
            similar += self._with_vowels(written.removesuffix("s") if len(written) > 3 else written)
        if len(word) >= 6:
            similar += self._ending_with(word)
        best = sorted(similar, key=lambda pair: (-pair[1], -self._index.frequency(pair[0]), pair[0]))
        return dict(reversed([pair for pair in best if pair[0] != word][: 2 * _MOST_SIMILAR]))

    def _longer(self, word: str, known: bool, unfinished: bool) -> list[tuple[str, float]]:
        if len(word) < (2 if unfinished else 4 if known else 3):
            return []
        confidence = 0.9 if unfinished else _START_THAT_IS_A_WORD if known else _START
        most = 2 * _MOST_SIMILAR if unfinished else _MOST_SIMILAR
        return [(other, confidence) for other in self._index.completions(word, most)]

    def _same_root(self, word: str) -> list[tuple[str, float]]:
        if len(word) < 6:
            return []
        others = self._index.completions(word[: max(5, len(word) * 2 // 3)], 40)
        shares = ((other, Prefix.normalized_similarity(word, other)) for other in others)
        return [(other, share * _ROOT) for other, share in shares if share >= 0.6]

    def _mistyped(self, word: str, most_edits: int) -> list[tuple[str, float]]:
        similar = []
        lengths = range(len(self._index.words_by_length))
        for length in lengths[max(len(word) - most_edits, 0) : len(word) + most_edits + 1]:
            words = self._of_length(length)
            close = process.extract(word, words, scorer=OSA.distance, score_cutoff=most_edits, limit=50)
            similar += [(other, 1 - 0.9 * edits / max(len(word), length)) for other, edits, _ in close]
        return similar

    def _with_vowels(self, contraction: str) -> list[tuple[str, float]]:
        """Finds the words that start with these letters once their vowels are left out, as "hrt" gives "heart"."""
        pattern = re.compile(f" ({'[aeiouy]*'.join(map(re.escape, contraction))}[a-z]{{0,3}})(?= )")
        lines = self._index.words_by_length[len(contraction) + 1 : 2 * len(contraction) + 4]
        return [(word, _CONTRACTED) for words in lines for word in pattern.findall(words)]

    def _ending_with(self, word: str) -> list[tuple[str, float]]:
        similar = [
            (words[match.end() - 1 - length : match.end() - 1], _END)
            for length, words in enumerate(self._index.words_by_length)
            if length > len(word)
            for match in re.finditer(f"{re.escape(word)} ", words)
        ]
        return similar[:50]
