"""Scores a concept's name against a label, by the words that they share and any ways in which they contradict."""

import math
import re
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import NamedTuple

from rapidfuzz.distance import Indel

from suture.vocabulary import lexicon
from suture.vocabulary.labels import Label
from suture.vocabulary.lexicon import (
    WORD,
    Phrase,
    Specimen,
    find_specimens,
    negated_words,
    specimen_agreement,
    stem,
    stems,
)
from suture.vocabulary.model import Concept, Entry
from suture.vocabulary.text import comparable

# For each term of the label that a name contains, by position: how fully it matches, and the name's words for it.
Readings = Mapping[int, tuple[float, Phrase]]

# Factors on the weight of a word in a name, by its kind.
_IN_BRACKETS, _SPECIMEN, _SALT, _DOSE_FORM, _IMPLIED = 0.3, 0.05, 0.3, 0.5, 0.2
# The largest share of a score that is lost for a different word order, and for a different spelling.
_WORD_ORDER, _SPELLING = 0.06, 0.05
# Factors on the score for each kind of contradiction.
_OTHER_ANALYTE, _ONLY_THE_SPECIMEN, _OPPOSITE, _NEGATED = 0.9, 0.5, 0.75, 0.8
_WEAKEST_MATCH = 0.15
# The share of a score that a LOINC code loses for each further digit of its number.
_LATE_CODE = 0.06
# The factor on a condition or procedure whose name says more than the label, since mappers choose a broader concept.
_NARROWER, _SAYS_NO_MORE = 0.93, 0.9

_PROPERTY = re.compile(r"\[[^\]]*\]")
_LESS_USUAL_TESTS = (
    (re.compile(r"\[(?!(?:Mass|Moles|#|Units|Enzymatic activity)/volume|Partial pressure)"), 0.97),
    # Chemistry is done on serum or plasma more often than on whole blood.
    (re.compile(r"(?<!globin) \[(?:Mass|Moles|Enzymatic activity)/volume\] in Blood"), 0.975),
    (re.compile(r"^[^\[]*/(?!100 |Hemoglobin|normal)"), 0.97),
)
_METHOD = re.compile(r" by .*")
_USUAL_METHOD = re.compile(r" by Automated count")
_SYSTEM = re.compile(r" (?:in|of|for) (?!.* in ).*?(?= by | --|$)")
_DENOMINATOR = re.compile(r"/.*?(?= in | \[|$)| actual/normal")
_REMARK = re.compile(r"\([^)]*\)")
_KIND_OF_CONCEPT = {"Condition": stems("disorder disease"), "Procedure": stems("procedure")}
_OPPOSITES = [
    frozenset(stems(words))
    for words in (
        "left right",
        "acute chronic",
        "upper lower",
        "benign malignant",
        "systolic diastolic",
        "arterial venous",
        "positive negative",
        "igg igm iga ige",
        "ab ag",
        "male female",
        "inspiratory expiratory",
    )
]


class Name(NamedTuple):
    """A concept's name, parsed once so that it can be compared with many labels."""

    text: str
    words: Phrase
    weights: Mapping[str, float]
    weight: float
    negated: frozenset[str]
    specimens: frozenset[Specimen] | None
    """The specimens that the name mentions, or None if the concept is not a measurement."""
    is_clinical: bool
    """Whether the concept is a condition or a procedure."""


class Fit(NamedTuple):
    score: float
    readings: Readings


def read_name(entry: Entry, word_weight: Callable[[str], float]) -> Name:
    """Parses a name. Parts that labels usually omit, such as LOINC's property and method, get little weight."""
    text, concept = entry.text, entry.concept
    spans = [(*remark.span(), _IN_BRACKETS) for remark in _REMARK.finditer(text)]
    specimens = None
    if concept.domain_id == "Measurement":
        system = _SYSTEM.search(text)
        mentions = find_specimens(text)
        mentions = [each for each in mentions if system and each[1] >= system.start()] or mentions
        specimens = frozenset(specimen for specimen, _, _ in mentions)
        spans += [(start, end, _SPECIMEN) for _, start, end in mentions]
        masked = _PROPERTY.sub(lambda unit: unit[0].replace("/", " "), text)
        for pattern, share in ((_PROPERTY, 0.12), (_METHOD, 0.2), (_USUAL_METHOD, 0.0), (_DENOMINATOR, 0.11)):
            part = pattern.search(masked)
            spans += [(*part.span(), share)] if part else []
    weights: dict[str, float] = {}
    words: list[str] = []
    for match in WORD.finditer(text):
        word, at = stem(match[0]), match.start()
        share = min([share for start, end, share in spans if start <= at < end], default=1.0)
        if concept.domain_id == "Drug" and word in lexicon.DOSE_FORMS:
            share *= _DOSE_FORM
        if concept.domain_id == "Drug" and words and word in lexicon.SALTS:
            share *= _SALT
        if word in _KIND_OF_CONCEPT.get(concept.domain_id, ()):
            share *= _IMPLIED
        if word not in lexicon.STOP_WORDS:
            words.append(word)
            weights[word] = max(weights.get(word, 0), word_weight(word) * share)
    about = negated_words(text), specimens, concept.domain_id in ("Condition", "Procedure")
    return Name(comparable(text), tuple(words), weights, sum(weights.values()), *about)


def fit(label: Label, name: Name) -> Fit:
    readings, explained = _align(label, name)
    if not readings:
        return Fit(0.0, readings)
    parts = dict.fromkeys(label.part_weights, 0.0)
    for position, (share, _) in readings.items():
        term = label.terms[position]
        parts[term.part] += term.weight * share
    whole = sum(parts.values()) / label.weight
    # A name may match just one part of a label, such as the text after its heading. Small parts count for less.
    best_part = max(matched / max(label.part_weights[part], label.weight / 2) for part, matched in parts.items())
    recall = whole + 0.3 * max(best_part - whole, 0)
    precision = (sum(name.weights[word] * share for word, share in explained.items()) + 0.05) / (name.weight + 0.05)
    score = math.pow(recall, 0.6) * math.sqrt(precision)
    if name.is_clinical and precision < _SAYS_NO_MORE:
        score *= _NARROWER
    score *= 1 - _WORD_ORDER * (1 - _order(label, name, readings))
    score *= 1 - _SPELLING * (1 - Indel.normalized_similarity(label.comparable, name.text))
    return Fit(score * _consistency(label, name, readings, explained), readings)


def _consistency(label: Label, name: Name, readings: Readings, explained: Mapping[str, float]) -> float:
    """Returns a factor on the score: 1, reduced for each way in which the name contradicts the label."""
    score = 1.0
    if name.specimens is not None:
        score *= specimen_agreement(label.specimens, name.specimens)
        if name.words[0] not in explained:
            score *= _OTHER_ANALYTE
        if len(readings) < len(label.terms) and explained.keys() <= label.specimen_words:
            score *= _ONLY_THE_SPECIMEN
    for group in _OPPOSITES:
        if not group.isdisjoint(label.by_word) and not group.isdisjoint(name.weights) and group.isdisjoint(explained):
            score *= _OPPOSITE
    if (label.negated or name.negated) and any(
        (label.terms[position].words[-1] in label.negated) != (reading[-1] in name.negated)
        for position, (_, reading) in readings.items()
    ):
        score *= _NEGATED
    return score


def _align(label: Label, name: Name) -> tuple[Readings, dict[str, float]]:
    """Returns each term's best reading in the name, and how well the label covers each word of the name."""
    readings: dict[int, tuple[float, Phrase]] = {}
    explained: dict[str, float] = {}
    for word in name.weights:
        for position, reading, share in label.by_word.get(word, ()):
            if label.terms[position].is_strength:
                share *= _has_strength(name.words, reading)
            elif len(reading) > 1:
                present = sum(each in name.weights for each in reading) / len(reading)
                share *= present if reading == label.terms[position].words else present**2
            if share > readings.get(position, (_WEAKEST_MATCH,))[0]:
                readings[position] = share, reading
            if share > _WEAKEST_MATCH:
                for each in reading if label.terms[position].is_strength else (word,):
                    explained[each] = max(explained.get(each, 0), math.sqrt(share))
    return readings, explained


def _has_strength(words: Phrase, strength: Phrase) -> float:
    """Returns 1 if the words contain the strength, 0.5 if they have it per millilitre, and otherwise 0."""
    for start in range(len(words)):
        if words[start : start + len(strength)] == strength:
            return 0.5 if words[start + len(strength) :][:1] == ("ml",) else 1.0
    return 0.0


def _order(label: Label, name: Name, readings: Readings) -> float:
    """Returns the share of adjacent terms that are adjacent in the name too. Order matters in "type 1 stage 2"."""
    if len(readings) < 2:
        return 1.0 if len(label.terms) == 1 else 0.5
    neighbours = set(pairwise(name.words))
    matched = [readings[position][1] for position in sorted(readings)]
    kept = sum(
        1 if (first[-1], second[0]) in neighbours or first == second else 0.6 * ((second[-1], first[0]) in neighbours)
        for first, second in pairwise(matched)
    )
    return kept / (len(matched) - 1)


def preference(concept: Concept) -> float:
    """Returns a factor on the score that favours the usual choice of target.

    That is a drug over one maker's pack of it, LOINC for tests, and clinical terms over billing codes.
    """
    kind = concept.concept_class_id
    if concept.domain_id == "Drug":
        packaged = "Box" in kind or "Marketed" in kind or "Pack" in kind
        extension = concept.vocabulary_id == "RxNorm Extension" and kind != "Ingredient"
        return (0.9 if packaged else 0.95 if kind == "Branded Drug Comp" else 1) * (0.9 if extension else 1)
    if concept.domain_id == "Measurement":
        return _test_preference(concept) if concept.vocabulary_id == "LOINC" else 0.8
    return 0.9 if concept.vocabulary_id in ("ICD10PCS", "ICD9Proc", "CPT4", "HCPCS") else 1.0


def _test_preference(concept: Concept) -> float:
    """LOINC numbered the everyday tests first, so a low number is the best sign that it has of a common one."""
    number = concept.concept_code.partition("-")[0]
    lateness = min(max(math.log10(int(number) + 1) - 3.5, 0), 1.5) if number.isdecimal() else 1
    factors = (factor for pattern, factor in _LESS_USUAL_TESTS if pattern.search(concept.concept_name))
    return math.prod(factors, start=1 - _LATE_CODE * lateness)


def explain(label: Label, entry: Entry, name: Name, match: Fit) -> list[str]:
    """Lists, for the user, which words of the label the name has, has in another form, or lacks."""
    spelled = {stem(word[0]): word for word in reversed(list(WORD.finditer(entry.text)))}
    same, notes, missing = [], [], []
    for position, term in enumerate(label.terms):
        share, reading = match.readings.get(position, (0.0, ()))
        words = _quoted([spelled[word] for word in reading if word in spelled])
        if share == 1 and set(reading) <= set(term.words):
            same.append(term.written)
        elif share:
            notes.append(f"{term.written} as {words}")
        elif not (set(term.words) <= label.specimen_words and name.specimens):
            missing.append(term.written)
    if label.specimens and name.specimens:
        shared = label.specimens & name.specimens
        names = " or ".join(sorted(specimen.name for specimen in shared or name.specimens))
        notes.append(f"same specimen ({names})" if shared else f"other specimen ({names})")
    return [f"has {', '.join(same)}"] * bool(same) + notes + [f"lacks {', '.join(missing)}"] * bool(missing)


def _quoted(words: list[re.Match[str]]) -> str:
    """Joins the words with the spacing that the name has, so that "A1c" stays one word."""
    spaced = (word[0] + " " * (word.end() != after.start()) for word, after in pairwise(words + words[-1:]))
    return "".join(spaced).strip()
