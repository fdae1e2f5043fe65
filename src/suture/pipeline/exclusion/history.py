"""Remembers whom a target's runs have excluded, so that they do not come back when the source or the list changes.

It keeps only one-way digests, made with a secret key. An id cannot be read from them, so it is looked for among the ids
of a delivery.
"""

from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache, cached_property
from heapq import nsmallest
from itertools import chain
from typing import Any, NamedTuple
from zlib import crc32

from suture.pipeline.exclusion.keys import Keys, keyed_digest, name_of
from suture.pipeline.exclusion.spelling import plain_spellings

_BYTES = 8
_WITNESSES = 16

Records = Mapping[str, set[str]]
"""For each listed id, the ids that its person has in the source."""


class Pair(NamedTuple):
    """The digests of a listed id, and of an id in the source that was excluded because of it."""

    listed: bytes
    person: bytes


class SourceIds(NamedTuple):
    """The persons' ids in one delivery."""

    excluded: set[str]
    included: set[str]
    lookalikes: Collection[str]
    """The included ids that are another spelling of an excluded one, as 7 is of 007."""


class History:
    def __init__(self, keys: Keys, *targets: Mapping[str, Any]) -> None:
        """Each of `targets` is the history that one target has stored. They may have been made with different keys."""
        self._all_keys, known = keys, keys.by_name.keys()
        stored = [each for each in targets if known >= set(each.get("keys", ()))]
        self.unreadable = count_persons(_pairs_in([each for each in targets if each not in stored]))
        """The number of persons who are left out of this history, because their key is missing."""
        self._key_names = list(dict.fromkeys(name for each in stored for name in each.get("keys", ())))
        self._digests_of = cache(self._digest)
        self.pairs = _pairs_in(stored)
        self.pointers = set(_digests_in(stored, "pointers"))
        """What excluded rows had in place of a person's id: that of a visit or another row, or a FHIR identifier."""
        self._witnesses = set(_digests_in(stored, "witnesses"))
        """A few persons who were not excluded. If none is delivered again, the source may have given all new ids."""
        self.columns: set[str] = {name for each in targets for name in each.get("columns", ())}
        """The names of the source's columns in which a list has found someone."""

    def stored(self) -> dict[str, Any]:
        pairs = sorted(self.pairs)
        digests = {
            "listed": [pair.listed for pair in pairs],
            "persons": [pair.person for pair in pairs],
            "pointers": sorted(self.pointers),
            "witnesses": sorted(self._witnesses),
        }
        texts = {kind: b64encode(b"".join(each)).decode() for kind, each in digests.items()}
        return {"keys": [*map(name_of, self._keys)], "columns": sorted(self.columns), **texts} if pairs else {}

    @cached_property
    def _keys(self) -> list[bytes]:
        return [self._all_keys.by_name[name] for name in self._key_names] or [self._all_keys.first()]

    def _digest(self, text: str) -> list[bytes]:
        return [keyed_digest(key, text)[:_BYTES] for key in self._keys]

    def _digests(self, ids: Collection[str], lookalikes: Collection[str] = ()) -> Iterator[tuple[bytes, str]]:
        """Yields each id with the digest of its plain spelling, and of its exact one if two persons share the plain."""
        shared = set(plain_spellings(lookalikes))
        for exact, plain in zip(sorted(ids), plain_spellings(ids), strict=True):
            spellings = [plain] * (exact not in lookalikes) + [f"= {exact}"] * (plain in shared)
            yield from ((digest, exact) for text in spellings for digest in self._digests_of(text))

    # Persons

    @property
    def size(self) -> int:
        return count_persons(self.pairs) + self.unreadable

    @property
    def has_links(self) -> bool:
        """Whether anybody was excluded under another id than the list has."""
        return any(pair.listed != pair.person for pair in self.pairs)

    def remember(self, records: Records, ids: SourceIds) -> None:
        listed, persons = dict[str, bytes](), defaultdict[str, list[bytes]](list)
        for digest, each in self._digests(records):
            listed.setdefault(each, digest)
        for digest, each in self._digests(set[str]().union(*records.values()), ids.lookalikes):
            persons[each].append(digest)
        for name, theirs in records.items():
            self.pairs.update(Pair(listed[name], digest) for each in theirs for digest in persons[each])
        if ids.included:
            self._witnesses = set(dict(self._digests(nsmallest(_WITNESSES, ids.included, key=_lot))))

    def _not_excluded(self, ids: SourceIds) -> set[Pair]:
        """Returns the pairs whose person this delivery has either lost, or no longer links to the list."""
        excluded = dict(self._digests(ids.excluded, ids.lookalikes)) if self.pairs else {}
        return {pair for pair in self.pairs if pair.person not in excluded}

    def _delivered(self, pairs: Collection[Pair], ids: SourceIds) -> list[tuple[Pair, str]]:
        """Looks for these pairs' persons among the included ids."""
        sought = defaultdict[bytes, list[Pair]](list)
        for pair in pairs:
            sought[pair.person].append(pair)
        included = self._digests(ids.included, ids.lookalikes) if pairs else ()
        return [(pair, person) for digest, person in included for pair in sought.get(digest, ())]

    def still_listed(self, listed: Collection[str], ids: SourceIds) -> Records:
        """Finds the included persons whom an earlier delivery linked to an id that is still on the list."""
        found = self._delivered([pair for pair in self._not_excluded(ids) if pair.listed != pair.person], ids)
        on_list, records = dict(self._digests(listed if found else ())), defaultdict[str, set[str]](set)
        for pair, person in found:
            if pair.listed in on_list:
                records[on_list[pair.listed]].add(person)
        return records

    def coming_back(self, listed: Collection[str], ids: SourceIds) -> set[Pair]:
        """Finds the included persons whom an earlier run excluded. `ids` must exclude those of `still_listed`."""
        pairs = self._not_excluded(ids)
        if pairs and len(listed) < len(ids.included):
            # Those who are still listed can only have left the source, and that is quicker to see in the list.
            on_list = dict(self._digests(listed))
            pairs = {pair for pair in pairs if pair.listed not in on_list}
        return {pair for pair, _ in self._delivered(pairs, ids)}

    def forget(self, withdrawn: Iterable[Pair]) -> None:
        listed = {pair.listed for pair in withdrawn}
        self.pairs = {pair for pair in self.pairs if pair.listed not in listed}

    def unlink(self, records: Records, ids: SourceIds) -> None:
        """Forgets that these persons were linked to these listed ids. The ids' other persons stay."""
        for name, theirs in records.items():
            persons = dict(self._digests(theirs, ids.lookalikes))
            self.pairs -= {Pair(listed, person) for listed, _ in self._digests([name]) for person in persons}

    def is_mostly_among(self, listed: Collection[str]) -> bool:
        """Whether these ids name at least half of the persons whom earlier runs excluded."""
        digests = dict(self._digests(listed if self.pairs else ()))
        named = {pair.person for pair in self.pairs if pair.listed in digests}
        return bool(named) and 2 * len(named) >= len({pair.person for pair in self.pairs})

    def knows_any_of(self, included: Collection[str]) -> bool:
        """Whether the source still has a person whom the last run did not exclude, under the same id."""
        plain = dict(zip(sorted(included), plain_spellings(included), strict=True))
        # In the order in which the witnesses were chosen, one is found almost at once.
        digests = chain.from_iterable(self._digests_of(plain[each]) for each in sorted(included, key=_lot))
        return not self._witnesses or not self._witnesses.isdisjoint(digests)

    # Pointers

    def _pointer_digests(self, table: str, ids: Collection[str]) -> Iterator[tuple[bytes, str]]:
        for exact, plain in zip(sorted(ids), plain_spellings(ids), strict=True):
            yield from ((digest, exact) for digest in self._digests_of(f"{table} {plain}"))

    def remember_pointers(self, table: str, ids: Collection[str]) -> None:
        self.pointers.update(dict(self._pointer_digests(table, ids)))

    def excluded_pointers(self, table: str, ids: Collection[str]) -> set[str]:
        """Returns those of these ids that excluded rows of a table have had."""
        return {each for digest, each in self._pointer_digests(table, ids) if digest in self.pointers}


def _digests_in(stored: Iterable[Mapping[str, Any]], kind: str) -> list[bytes]:
    joined = b"".join(b64decode(each.get(kind, "")) for each in stored)
    return [joined[start : start + _BYTES] for start in range(0, len(joined), _BYTES)]


def _pairs_in(stored: Collection[Mapping[str, Any]]) -> set[Pair]:
    return set(map(Pair, _digests_in(stored, "listed"), _digests_in(stored, "persons")))


def count_persons(pairs: Collection[Pair]) -> int:
    """A person may have several ids in the source, and may have been listed by several."""
    return min(len({pair.listed for pair in pairs}), len({pair.person for pair in pairs}))


def _lot(person: str) -> int:
    """Puts ids in an order that has nothing to do with their age."""
    return crc32(person.encode())
