"""Follows `Patient.link`, by which FHIR says that two records are of one person, and references by identifier."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeVar
from urllib.parse import unquote

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from suture.readers.formats.json.cells import UNREADABLE
from suture.readers.row_filters import Ids, texts
from suture.readers.table import LinkedRecords

Item = TypeVar("Item")
_PATIENT_ID = re.compile(r"(?:urn:uuid:|(?:[^?]*/)?Patient(?:/|\?_id=))([^/?]+)(?:/_history/.*)?")
_PATIENT_SEARCH = re.compile(r"(?:[^?]*/)?Patient\?identifier=(.+)")


class PatientRecord(NamedTuple):
    links: str | None
    identifiers: str | None
    is_deleted: bool


class _Identifier(msgspec.Struct):
    system: str | None = None
    value: str | None = None

    @property
    def token(self) -> str:
        """As a search writes it."""
        return f"{self.system or ''}|{self.value}".lstrip("|")


class _Reference(msgspec.Struct):
    reference: str | None = None
    identifier: _Identifier | None = None

    @property
    def token(self) -> str:
        """The identifier by which it refers to a patient. It is empty if the reference is by id."""
        if found := _PATIENT_SEARCH.fullmatch(self.reference or ""):
            return unquote(found[1]).lstrip("|")
        return self.identifier.token if self.identifier and not self.reference else ""


class _Link(msgspec.Struct):
    other: _Reference
    type: str | None = None


class PatientIds(Ids):
    """Ids that also match a reference which has only one of those patients' identifiers."""

    def __init__(self, ids: Ids, identifiers: Collection[str]) -> None:
        """`identifiers` are the patients' elements of that name."""
        super().__init__(ids.written, ids.others)
        self._tokens = {token for cell in identifiers for token in _tokens(cell)}

    def matches(self, cells: pa.Array) -> pa.Array:
        candidates = pc.unique(cells.filter(pc.match_substring(cells, "identifier"))).to_pylist()
        theirs = [c for c in candidates if any(each.token in self._tokens for each in _items(f"[{c}]", _Reference))]
        return pc.or_(super().matches(cells), pc.is_in(cells, texts(theirs)))


def linked_records(patients: Mapping[str, PatientRecord]) -> LinkedRecords:
    """Takes the newest version of each patient, by id."""
    owners: dict[str, set[str]] = defaultdict(set)
    for name, patient in patients.items():
        for token in _tokens(patient.identifiers):
            owners[token].add(name)
    same_person: dict[str, set[str]] = defaultdict(set)
    replacements: dict[str, set[str]] = {}
    for name, patient in patients.items():
        for link in _items(patient.links, _Link):
            others = _referred_ids(link.other, owners) - {name}
            for other in others:
                same_person[name].add(other)
                same_person[other].add(name)
            if link.type == "replaced-by":
                replacements.setdefault(name, others)
    present = {name for name, patient in patients.items() if not patient.is_deleted}
    next_records = {
        name: min(others) for name, others in replacements.items() if len(others) == 1 and others <= present
    }
    return LinkedRecords(dict(same_person), _last_records(next_records))


def _items(cell: str | None, kind: type[Item]) -> Iterator[Item]:
    """Yields the items of a list in JSON. One that cannot be read does not hide the others."""
    items: Sequence[msgspec.Raw] = ()
    with suppress(*UNREADABLE):
        items = msgspec.json.decode(cell or "[]", type=list[msgspec.Raw])
    for text in items:
        with suppress(*UNREADABLE):
            yield msgspec.json.decode(text, type=kind)


def _referred_ids(other: _Reference, owners: Mapping[str, set[str]]) -> set[str]:
    found = _PATIENT_ID.fullmatch(other.reference or "")
    return {found[1]} if found else owners.get(other.token, set())


def _tokens(identifiers: str | None) -> Iterator[str]:
    """Yields each way to refer to a patient by one of these identifiers."""
    for identifier in _items(identifiers, _Identifier):
        yield from (identifier.token, identifier.value) if identifier.value else ()


def _last_records(next_records: Mapping[str, str]) -> dict[str, str]:
    """Follows each record to the end of its chain. Records that replace each other in a circle have no end."""
    earlier: dict[str, list[str]] = defaultdict(list)
    for name, successor in next_records.items():
        earlier[successor].append(name)
    last: dict[str, str] = {}
    waiting = [name for name in earlier if name not in next_records]
    while waiting:
        successor = waiting.pop()
        last |= dict.fromkeys(earlier[successor], last.get(successor, successor))
        waiting += earlier[successor]
    return last
