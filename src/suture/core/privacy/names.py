"""Tells people's names from other labels by their values, whatever their column is called."""

import gzip
import re
from collections.abc import Collection, Iterable
from functools import cache, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

NAMES = "its values look like people's names"
LISTS = Path(__file__).with_name("names.txt.gz")
"""Three lines of words: given names, surnames, and everyday words. `tools/name_lists.py` writes it."""
_CLINICAL_WORDS = Path(__file__).with_name("clinical_words.txt")

_MOST_WORDS, _LONGEST_TEXT = 5, 255
_MARKS = re.compile("[\u0300-\u036f'\u2019]")
_WORD = re.compile(r"[^\W\d_]+")
_WRITTEN_LIKE_A_NAME = re.compile(r"(?:[^\W\d_]+[0-9]{0,3}(?:[-\s.,_^]+|$))+")
"""Letters and the signs between them. Synthea ends each name with a number, and HL7 puts ^ between them."""
_TITLES = "dr|dra|drs|dre|prof|mr|mrs|ms|mx|mme|mlle|herr|frau|dott|dottssa|sra|dhr|mevr"
_CAPITAL = r"[^\W\d_a-z]"
_WITH_A_TITLE = re.compile(
    # In capitals, MR and MS are more often a scan and a disease.
    rf"\b(?=[A-Z][a-z])(?i:{_TITLES})\b\.? ?{_CAPITAL}|^(?i:dr|prof|mrs)\b\.? ?[^\W\d_]"
    rf"|\b{_CAPITAL}[^\W\d_]{{2,}},? (M\.?D|R\.?N|N\.?P|Ph\.?D|MBBS|MBChB|FRC[PS]|PA-C)\.?$"
)
_BEFORE_A_NAME = {*_TITLES.split("|"), "miss", "doctor", "docteur", "professor", "nurse", "sister", "pr", "sr", "sig"}
_PARTICLES = frozenset(
    re.findall(r"\w+", "al bin da de del della den der di dos du el la le mac mc st ten ter van von")
)
_PROPER = rf"{_CAPITAL}[a-z]{{2,}}"
_TELLING_FORM = re.compile(
    rf"{_CAPITAL}{{3,}}[- A-Z]+, ?{_PROPER}.*|({_CAPITAL}\. ?)+{_PROPER}.*|{_PROPER}, ({_CAPITAL}\. ?)+"
)
"""As in "SMITH, John", "J. Smith" and "Smith, J.", which are names even if no list has them."""


class _Lists(NamedTuple):
    given: frozenset[str]
    surnames: frozenset[str]
    ordinary: frozenset[str]
    """Everyday and clinical words. Some are names too, such as White."""


@cache
def _lists() -> _Lists:
    given, surnames, everyday = gzip.decompress(LISTS.read_bytes()).decode().split("\n")
    clinical = re.sub("#.*", "", _CLINICAL_WORDS.read_text("utf-8"))
    return _Lists(*(frozenset(words.split()) for words in (given, surnames, f"{everyday} {clinical}")))


def words_in(text: str) -> list[str]:
    """Returns the words in lower case, without accents or apostrophes."""
    return _WORD.findall(_plain(text).casefold())


def spellings_in(value: str) -> list[str]:
    """Returns a value and its words as they are written, to be looked up in a source's own columns of names."""
    words = re.findall(r"[^\W\d_][\w']+", value)
    return [value, *words] if 0 < len(words) <= _MOST_WORDS else []


def _plain(text: str) -> str:
    return _MARKS.sub("", normalize("NFD", text))


def names_among(values: Iterable[str], known: frozenset[str] = frozenset()) -> set[str]:
    """Returns those of a column's values that are to be withheld as names. If many look so, that is all of them.

    `known` has the values, and the words in them, that the source's own columns of names have.
    """
    values, judge = set(values), _judge(known)
    sure = set(filter(judge.is_a_name, values))
    likely = sure.union(filter(judge.may_be_a_name, values - sure))
    return values if 3 * len(likely) > len(values) else sure


def is_a_name(text: str) -> bool:
    """Whether a text is or has a person's name, even with no other values to judge it by."""
    return _judge(frozenset()).is_a_name(text)


class _Judge:
    """Judges values by Suture's lists of names, and by the `known` names of one source."""

    def __init__(self, known: Collection[str]) -> None:
        # A column of names may also have fillers, such as "Not known".
        self._known = {" ".join(words) for words in map(words_in, known) if not _lists().ordinary.issuperset(words)}

    def _is_given(self, word: str) -> bool:
        return word in _lists().given or word in self._known

    def _is_surname(self, word: str) -> bool:
        return word in _lists().surnames or word in self._known

    def _is_only_a_name(self, word: str) -> bool:
        return len(word) > 2 and (self._is_given(word) or self._is_surname(word)) and word not in _lists().ordinary

    def _parts(self, text: str) -> list[str]:
        """Returns the words of a text that has the form of a name and nothing else, without particles such as `van`."""
        words = words_in(text) if len(text) <= _LONGEST_TEXT else []
        parts = [word for word in words if word not in _PARTICLES]
        if not (0 < len(parts) <= _MOST_WORDS and _WRITTEN_LIKE_A_NAME.fullmatch(_plain(text).strip())):
            return []
        ordinary = (word for word in _lists().ordinary.intersection(parts) if len(word) > 2)
        return parts if all(self._is_given(word) or self._is_surname(word) for word in ordinary) else []

    def may_be_a_name(self, text: str) -> bool:
        """Whether it has one word that is a name, as the names of many diseases and devices have too."""
        is_abbreviation = len(text) <= 3 and text.isupper()
        return not is_abbreviation and any(map(self._is_only_a_name, self._parts(text)))

    def is_a_name(self, text: str) -> bool:
        if "://" in (text := text[:_LONGEST_TEXT]):
            return False
        if len(words := words_in(text)) < 2:
            # Short words in capitals are mostly codes.
            is_long = len(text) > (4 if text.isupper() else 3)
            return is_long and text[0].isupper() and text[-1].isalpha() and self.may_be_a_name(text)
        if _WITH_A_TITLE.search(_plain(text)) or " ".join(words) in self._known:
            return True
        for first, second in pairwise(word for word in words if word not in _PARTICLES):
            is_given = self._is_given(first) and self._is_only_a_name(first) and self._is_surname(second)
            if (is_given or first in _BEFORE_A_NAME) and self._is_only_a_name(second):
                return True
        return self._is_a_whole_name(self._parts(text), _plain(text))

    def _is_a_whole_name(self, parts: list[str], text: str) -> bool:
        """A text that has the form of a name and nothing else needs less evidence than a name within a phrase."""
        if not (words := [word for word in parts if len(word) > 1]):
            return False
        first, last, has_ordinary = words[0], words[-1], not _lists().ordinary.isdisjoint(words)
        if not has_ordinary and _TELLING_FORM.fullmatch(text):
            return True
        if len(words) == 1:
            # "J White" is a name, and so is "Smith J", but "Ward B" is not.
            has_initials = bool(re.match(rf"{_CAPITAL}[. ]|.*, ", text))
            return self._is_surname(first) and (has_initials or self._is_only_a_name(first))
        if self._is_given(first) and not has_ordinary and len(first) > 3 and text.istitle():
            return True
        is_pair = any(self._is_given(a) and self._is_surname(b) for a, b in ((first, last), (last, first)))
        is_two_words = len(words) == 2 and self._is_given(first) and self._is_surname(last) and text.istitle()
        return is_pair and (is_two_words or any(map(self._is_only_a_name, words)))


_judge = lru_cache(maxsize=2)(_Judge)
