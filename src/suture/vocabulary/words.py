"""Text as words, cut the same way in the index, in names and in labels."""

import re
from functools import lru_cache
from unicodedata import normalize

from tantivy import Filter, TextAnalyzer, TextAnalyzerBuilder, Tokenizer

# Letters part from digits, so that "CD4", "CD 4", "5mg" and "5 MG" need no rules of their own.
WORD = re.compile(r"[^\W\d_]+|[0-9]+(?:\.[0-9]+)?|[%#]")
_DENIAL = re.compile(
    r"\bwith(?: or |/)without\b|\b(?:without|w/o|excluding|except|no|not)\b([^,;()]*?)(?= with |[,;()]|$)"
    r"|\bnon[- ](\w+)",
    re.IGNORECASE,
)


def analyzer() -> TextAnalyzer:
    builder = TextAnalyzerBuilder(Tokenizer.regex(WORD.pattern))
    return builder.filter(Filter.lowercase()).filter(Filter.ascii_fold()).filter(Filter.stemmer("english")).build()


_ANALYZER = analyzer()


@lru_cache(maxsize=200_000)
def stem(word: str) -> str:
    return "".join(_ANALYZER.analyze(word)) or word


def stems(text: str) -> tuple[str, ...]:
    return tuple(map(stem, WORD.findall(text)))


def denied_words(text: str) -> frozenset[str]:
    """The words that the text says are not so, as in "without coma" and "non-Hodgkin"."""
    return frozenset(word for match in _DENIAL.finditer(text) for word in stems(match[1] or match[2] or ""))


def tidy(text: str) -> str:
    """Text with one spelling of each character, "u" for micro, and single spaces."""
    return " ".join(normalize("NFKC", text.encode(errors="replace").decode()).replace("\u03bc", "u").split())
