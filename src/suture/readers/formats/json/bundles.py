"""Sorts the FHIR resources of Bundles, and of other files with several types, by their type.

Each file is parsed once, however many tables are read from it. The resources wait in a temporary file that has no name,
so that not even a killed process leaves patient data behind.
"""

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from threading import Lock
from typing import NamedTuple
from weakref import finalize

import msgspec
import numpy as np
from msgspec import Raw

from suture.core.errors import InputError, Problem
from suture.core.schema import ReadOptions
from suture.readers.formats.json.cells import NULL, UNREADABLE
from suture.readers.formats.json.files import RESOURCE_TYPE, FileState, layout_of
from suture.readers.formats.json.repeats import with_two_values
from suture.readers.formats.json.servers import server_of
from suture.readers.formats.json.tables import BLOCK_BYTES, Records, file_part, file_records
from suture.readers.table import FilePart

_WITHOUT_A_RESOURCE = "BundleEntry"
"""The table for entries that hold no resource, such as requests to delete one."""
_URN_REFERENCE = re.compile(rb'"reference":"(urn:[^"]*)"')
_ONE_RESOURCE = re.compile(r"(?:[^?]*/)?([A-Z][A-Za-z]+)/([^/?]+)(?:/_history/.*)?")
_TYPE_IN_URL = re.compile(r"(?:[^?]*/)?([A-Z][A-Za-z]+)(?:/[^/?]*)?(?:\?.*)?")
ANY_TYPE = ""
_VERSION = re.compile(rb'"(versionId|lastUpdated)":')
REUSED_ID_ADVICE = (
    "Give each resource its own id. If they are versions of one, give them meta.lastUpdated or versionId."
)


class _Resource(msgspec.Struct, rename="camel", gc=False):
    resource_type: str = ""
    id: Raw = NULL


class _Entry(msgspec.Struct, rename="camel", gc=False):
    full_url: str | None = None
    resource: Raw = NULL


class _Request(msgspec.Struct):
    request: dict[str, object]
    response: dict[str, object] | None = None


class _Bundle(msgspec.Struct, gc=False):
    entry: list[Raw] | None = None


_RESOURCE, _ENTRY, _BUNDLE = map(msgspec.json.Decoder, (_Resource, _Entry, _Bundle))


class Deletion(NamedTuple):
    time: str
    """Empty if the entry does not give it."""
    server: str | None
    """None if neither the request's `url` nor the entry's `fullUrl` is absolute."""
    place: str


class _Block(NamedTuple):
    start: int
    size: int
    lines: object


class SortedResources:
    """The resources of some files. Their lines count every line and entry of those files, whatever its type."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.parts: list[FilePart] = []
        self.problems: list[Problem] = []
        """Why some files could not be read. They may have held resources of any type."""
        self.deleted: dict[str, dict[str, list[Deletion]]] = defaultdict(dict)
        """By type and id."""
        self.unclear_deletions: dict[str, str] = {}
        """By type, or under ANY_TYPE, the place of the first deletion that does not name one resource by its id."""
        self.servers: dict[str, dict[str, str]] = defaultdict(dict)
        """By type, each server that the resources' `fullUrl`s name, with the place of its first entry."""
        self._file, self._lock = TemporaryFile(), Lock()  # noqa: SIM115
        finalize(self, self._file.close)
        self._blocks: dict[str, list[_Block]] = defaultdict(list)
        self._waiting: dict[str, tuple[bytearray, list[int]]] = defaultdict(lambda: (bytearray(), []))
        self._urns: dict[tuple[str, bytes], tuple[str, bytes, str]] = {}
        self._line, self._last_type, self._part = 0, "Patient", FilePart("")
        for path in paths:
            try:
                self._add_file(path)
            except InputError as error:
                self.problems += error.problems
            except RecursionError:
                self.problems.append(Problem("its Bundles are nested too deeply", path.name))
        for name in list(self._waiting):
            self._store(name)
        self._file.flush()
        self.types = set(self._blocks) | ({"Patient"} if self.problems else set())

    def records(self, resource_type: str) -> Iterator[Records]:
        for start, size, lines in self._blocks.get(resource_type, ()):
            with self._lock:
                self._file.seek(start)
                text = self._file.read(size)
            yield Records(io.BytesIO(text).readlines(), lines)

    def _add_file(self, path: Path) -> None:
        part, is_document = file_part(path), layout_of(path).shape == "document"
        for texts, numbers, _ in file_records(path, ReadOptions()):
            for text, number in zip(texts, numbers.tolist(), strict=True):
                if not (text := text.strip()):
                    continue
                if not is_document:
                    self._add(text, _parsed(text), part, number)
                elif (resource := _parsed(text)) and resource.resource_type == "Bundle":
                    self._add_bundle(text, path.name)
                elif resource:
                    self._add(text, resource, part._replace(unit="line"), 1)

    def _add_bundle(self, text: bytes, name: str) -> None:
        """Adds the entries, with each reference to another entry's `urn:` rewritten as TYPE/ID, as a server does."""
        try:
            texts = _BUNDLE.decode(text).entry or []
            entries = list(map(_ENTRY.decode, texts))
        except UNREADABLE:
            raise InputError(Problem("its `entry` is not a Bundle's list of entries", name)) from None
        _refuse_two_values(text, texts, entries, name)
        found = [_with_id(entry, whole) for entry, whole in zip(entries, texts, strict=True)]
        references = {
            entry.full_url.encode(): b'"reference":"%s/%s"' % (each.resource_type.encode(), bytes(each.id).strip(b'"'))
            for entry, (_, each) in zip(entries, found, strict=True)
            if entry.full_url and each
        }
        part, may_delete = FilePart(name, 0, "entry"), b'"DELETE"' in text
        for number, (entry, (content, resource)) in enumerate(zip(entries, found, strict=True), 1):
            url, place = entry.full_url or "", f"{name}, entry {number}"
            is_deletion = (may_delete or entry.resource == NULL) and self._note_deletion(texts[number - 1], url, place)
            if resource and url.startswith("urn:"):
                self._refuse_reused_id(resource, url, content, place)
            elif resource and not is_deletion and (server := server_of(url)):
                self.servers[resource.resource_type].setdefault(server, place)
            self._add(_URN_REFERENCE.sub(lambda urn: references.get(urn[1], urn[0]), content), resource, part, number)

    def _note_deletion(self, text: Raw, full_url: str, place: str) -> bool:
        """Returns whether the entry is a request to delete something."""
        try:
            entry = msgspec.json.decode(text, type=_Request)
        except UNREADABLE:
            return False
        if str(entry.request.get("method")).upper() != "DELETE":
            return False
        url, time = str(entry.request.get("url", "")), str((entry.response or {}).get("lastModified", ""))
        if one := _ONE_RESOURCE.fullmatch(url):
            deletion = Deletion(time, server_of(url) or server_of(full_url), place)
            self.deleted[one[1]].setdefault(one[2], []).append(deletion)
        else:
            self.unclear_deletions.setdefault(kind[1] if (kind := _TYPE_IN_URL.fullmatch(url)) else ANY_TYPE, place)
        return True

    def _refuse_reused_id(self, resource: _Resource, urn: str, content: bytes, place: str) -> None:
        """Some programs number the resources of each Bundle from 1. They would pass for versions of one resource."""
        name = bytes(resource.id).strip(b'"')
        if urn.encode().endswith(b":" + name) or _VERSION.search(content):
            return
        digest = sha256(_URN_REFERENCE.sub(b"", content)).digest()
        first_urn, first_digest, first = self._urns.setdefault((resource.resource_type, name), (urn, digest, place))
        if first_urn != urn and first_digest != digest:
            what = f"this {resource.resource_type} has the id of the one in {first}, but another fullUrl and content"
            raise InputError(Problem(what, place, advice=REUSED_ID_ADVICE))

    def _add(self, text: bytes, resource: _Resource | None, part: FilePart, number: int) -> None:
        """Adds what is at this line or entry of a file."""
        if resource and resource.resource_type == "Bundle":
            self._add_bundle(msgspec.json.format(text, indent=-1), f"{part.file}, {part.unit} {number}")
            return
        if part is not self._part:
            self._part = part
            self.parts.append(FilePart(part.file, self._line, part.unit, skipped=number - 1))
        self._line = self.parts[-1].lines_before + number - self.parts[-1].skipped
        # What cannot be read goes to the table that it seems to be of, which then rejects it.
        self._last_type = resource.resource_type if resource else _likely_type(text) or self._last_type
        content, lines = self._waiting[self._last_type]
        content += text + b"\n"
        lines.append(self._line)
        if len(content) > BLOCK_BYTES:
            self._store(self._last_type)

    def _store(self, resource_type: str) -> None:
        content, lines = self._waiting.pop(resource_type)
        self._blocks[resource_type].append(_Block(self._file.tell(), len(content), np.array(lines)))
        self._file.write(content)


def _refuse_two_values(bundle: bytes, texts: Sequence[Raw], entries: Sequence[_Entry], name: str) -> None:
    """Looks for a repeated key outside the resources, whose own tables check them. The texts have no spaces."""
    around = [bytes(text).replace(entry.resource, b"0") for text, entry in zip(texts, entries, strict=True)]
    top = bundle.replace(b'"entry":[%s]' % b",".join(texts), b'"entry":0')
    for number in with_two_values([top, *around]):
        what = f"{'this entry' if number else 'the Bundle'} has two values for one key"
        raise InputError(
            Problem(what, f"{name}, entry {number}" if number else name, advice="Fix it, or export it again.")
        )


def _parsed(text: bytes | Raw) -> _Resource | None:
    try:
        resource = _RESOURCE.decode(text)
    except UNREADABLE:
        return None
    # The type names a table, so it must not be just any text.
    return resource if resource.resource_type.isalpha() and resource.resource_type[0].isupper() else None


def _likely_type(text: bytes) -> str | None:
    return next((name for name in RESOURCE_TYPE.findall(text.decode("latin-1")) if name != "Bundle"), None)


def _with_id(entry: _Entry, whole: Raw) -> tuple[bytes, _Resource | None]:
    """Returns an entry's resource. One that has no id gets the end of its `fullUrl`, or else a digest of its text."""
    if entry.resource == NULL:
        text = b'{"resourceType":"%s","entry":%s}' % (_WITHOUT_A_RESOURCE.encode(), whole)
        return text, _Resource(_WITHOUT_A_RESOURCE)
    text, resource = bytes(entry.resource), _parsed(entry.resource)
    if resource and resource.id == NULL:
        name = re.split("[:/]", entry.full_url or "")[-1] or sha256(text).hexdigest()[:32]
        resource.id = Raw(json.dumps(name).encode())
        text = b'%s,"id":%s}' % (text[:-1], resource.id)
    return text, resource


_SORTING = Lock()


def sorted_resources(paths: Sequence[Path]) -> SortedResources:
    with _SORTING:
        return _sorted(tuple(map(FileState.of, paths)))


@lru_cache(maxsize=16)
def _sorted(files: tuple[FileState, ...]) -> SortedResources:
    try:
        return SortedResources([file.path for file in files])
    except OSError as error:
        what = f"the Bundles cannot be unpacked: {error.strerror or error}"
        raise InputError(Problem(what, gettempdir(), advice="Free space there, or set TMPDIR.")) from None
