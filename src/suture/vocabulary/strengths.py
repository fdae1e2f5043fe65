"""Drug strengths, put in RxNorm's units: milligrams, and so much per one millilitre."""

import re
from collections.abc import Iterator
from decimal import Decimal

from suture.vocabulary.lexicon import Phrase
from suture.vocabulary.words import stems

_UNITS = {
    **dict.fromkeys(("g", "gm", "gram", "grams"), (Decimal(1000), "mg")),
    **dict.fromkeys(("mcg", "ug", "microgram", "micrograms"), (Decimal("0.001"), "mg")),
    **dict.fromkeys(("units", "unit", "unt", "iu", "u"), (Decimal(1), "unt")),
    **{unit: (Decimal(1), unit) for unit in ("mg", "meq", "mmol")},
}
_NUMBER = r"[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]{1,9}(?:[.,][0-9]{1,6})?|\.[0-9]{1,6}"
_STRENGTH = re.compile(
    rf"(?<![\w.,])({_NUMBER}) ?(?:(%)|({'|'.join(_UNITS)})\b(?: ?(?:/|per|in) ?({_NUMBER})? ?(ml|l)\b)?)", re.IGNORECASE
)


def find_strengths(text: str) -> Iterator[tuple[int, int, dict[Phrase, float]]]:
    """Where each strength starts and ends, and the ways in which a drug's name may give it."""
    for match in _STRENGTH.finditer(text):
        amount, percent, unit, volume, volume_unit = match.groups()
        if percent:
            ways = {_phrase(_number(amount) * 10, unit): 1.0 for unit in ("mg ml", "mg g")}
            ways[_phrase(_number(amount) / 100, "mg mg")] = 1.0
        else:
            factor, unit = _UNITS[unit.casefold()]
            whole = _number(amount) * factor
            millilitres = _number(volume or "1") * (1000 if (volume_unit or "").lower() == "l" else 1)
            ways = {_phrase(whole, unit): 0.7 if volume_unit else 1.0}
            if volume_unit and millilitres:
                ways[_phrase(whole / millilitres, f"{unit} ml")] = 1.0
        yield *match.span(), ways


def _number(text: str) -> Decimal:
    """A comma marks thousands in 5,000 and decimals in 0,5 and 0,125."""
    return Decimal(text.replace(",", "" if re.fullmatch(r"[1-9][0-9]*(,[0-9]{3})+", text) else "."))


def _phrase(amount: Decimal, unit: str) -> Phrase:
    # RxNorm gives a quotient that does not end to three figures.
    exact = amount.normalize()
    return stems(f"{exact if len(exact.as_tuple().digits) < 8 else Decimal(f'{exact:.3g}'):f} {unit}")
