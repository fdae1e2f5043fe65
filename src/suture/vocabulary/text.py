"""Evens out the ways in which one text can be typed. This module is quick to import."""

import re
from unicodedata import normalize

_APOSTROPHES = str.maketrans(dict.fromkeys("`\u00b4\u02b9\u02bc\u2018\u2019\u201b\u2032", "'"))
_ACCENTS = re.compile("[\u0300-\u036f]")


def tidy(text: str) -> str:
    """Normalises Unicode, apostrophes and white space, and writes the micro sign as "u"."""
    text = text.encode(errors="replace").decode().translate(_APOSTROPHES)
    return " ".join(normalize("NFKC", text).replace("\u03bc", "u").split())


def comparable(text: str) -> str:
    """Returns the text without what a search ignores: letter case, accents and apostrophes."""
    if not text.isascii():
        text = _ACCENTS.sub("", normalize("NFD", tidy(text)))
    return text.casefold().replace("'", "").replace("`", "")
