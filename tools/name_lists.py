"""Writes the lists of names and ordinary words that `suture.core.privacy.names` reads, from those of Faker.

Run it with: uv run --with faker python tools/name_lists.py
"""

import gzip
from collections.abc import Iterable, Iterator
from importlib import import_module
from pkgutil import iter_modules

from suture.core.privacy.names import LISTS, words_in

_LANGUAGES = ("en_US", "de_DE", "es_ES", "fr_FR", "it_IT", "nl_NL")
"""The languages whose commonest words are taken."""


def _names(*kinds: str) -> Iterator[str]:
    for locale in iter_modules(import_module("faker.providers.person").__path__):
        for key, names in vars(import_module(f"faker.providers.person.{locale.name}").Provider).items():
            if "names" in key and any(kind in key for kind in kinds) and isinstance(names, Iterable):
                yield from (name for name in names if isinstance(name, str))


def _ordinary_words() -> Iterator[str]:
    for language in _LANGUAGES:
        provider = import_module(f"faker.providers.lorem.{language}").Provider
        for words in (provider.word_list, *provider.parts_of_speech.values()):
            yield from words


def _line(texts: Iterable[str]) -> str:
    return " ".join(sorted({word for text in texts for word in words_in(text) if len(word) > 1}))


if __name__ == "__main__":
    lines = map(_line, (_names("first"), _names("last"), _ordinary_words()))
    LISTS.write_bytes(gzip.compress("\n".join(lines).encode(), mtime=0))
