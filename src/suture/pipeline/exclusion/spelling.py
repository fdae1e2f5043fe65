"""Compares the spellings of ids, and finds those that a spreadsheet or a typist has changed too much to be matched."""

import re
from collections.abc import Collection, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from suture.readers.row_filters import Ids, plain_spelling, texts

_EXPONENT = re.compile(r"[0-9]([.,][0-9]+)?e\+[0-9]+|[0-9][.,][0-9]+e[0-9]+", re.IGNORECASE)
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_DATE = re.compile(rf"[0-9]{{1,2}}-{_MONTH}(-[0-9]+)?|{_MONTH}-[0-9]{{2}}", re.IGNORECASE)
_DIGITS_KEPT = 15
"""A spreadsheet replaces a number's later digits by zeros."""


def _without_punctuation(cells: pa.Array) -> pa.Array:
    whole = pc.replace_substring_regex(plain_spelling(cells), "[.,]0{1,2}$", "")
    return pc.utf8_ltrim(pc.replace_substring_regex(whole, r"[^\pL\pN]", ""), "0")


class Unpunctuated(Ids):
    """Ids that also match the cells which differ from them only in punctuation, as 1,001 does from 1001."""

    def __init__(self, written: Collection[str]) -> None:
        super().__init__(written)
        self._letters_and_digits = _without_punctuation(texts(written))

    def matches(self, cells: pa.Array) -> pa.Array:
        distinct = pc.unique(cells)
        return pc.is_in(cells, distinct.filter(pc.is_in(_without_punctuation(distinct), self._letters_and_digits)))


def _outlines(ids: Collection[str]) -> list[str]:
    """Returns the letters and digits of the sorted ids, as far as a spreadsheet keeps them."""
    found = _without_punctuation(texts(ids)).to_pylist()
    return [each[:_DIGITS_KEPT].ljust(len(each), "0") if each.isdigit() else each for each in found]


def plain_spellings(ids: Collection[str]) -> list[str]:
    """Returns the plain spelling of each of the sorted ids."""
    return list(plain_spelling(texts(ids)).to_pylist())


def damaged_ids(unmatched: Collection[str], in_source: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yields those of the ids that matched nobody which may be somebody's all the same, each with the reason."""
    others = set(_outlines(in_source)) if unmatched else set()
    for written, plain, outline in zip(
        sorted(unmatched), plain_spellings(unmatched), _outlines(unmatched), strict=True
    ):
        # A long number that does not end in zeros has all of its digits, and is simply another's.
        is_intact = plain.isdigit() and plain != outline
        if _EXPONENT.fullmatch(plain):
            yield written, "is a number with an exponent, which has lost digits"
        elif _DATE.fullmatch(written):
            yield written, "has become a date"
        elif outline in others and not is_intact:
            yield written, "differs from a person's id only in its punctuation, or in the digits after the 15th"


def usual_spellings(ids: Collection[str]) -> set[str]:
    """Returns the ids as they are written, without a spreadsheet's marks, and as a column of floats has them."""
    return {*ids, *plain_spellings(ids), *(f"{plain}.0" for plain in plain_spellings(ids) if plain.isdigit())}


def kinds_of_character(ids: Collection[str]) -> set[frozenset[str]]:
    """Says which mixtures of digits, letters and other signs these ids have."""
    return {frozenset(map(_kind_of, plain)) for plain in plain_spellings(ids)}


def _kind_of(character: str) -> str:
    return "9" if character.isdigit() else "a" if character.isalpha() else "-"
