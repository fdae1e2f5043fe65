"""Reads and writes the files under mappings/. Each code is one line, in a fixed order, so diffs stay small."""

import codecs
import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic import TypeAdapter, ValidationError

from suture.core.errors import InputError, Problem
from suture.core.files import exclusive, replacing, sync_to_disk
from suture.core.stored import Document
from suture.mappings.model import DecidedCode, Key, LocalId, SiteCode
from suture.vocabulary.model import Concept, Match

_MAPPINGS = Document("this mapping file", error=InputError)
MAPPINGS_FILE, IDS_FILE = "mappings/mappings.jsonl", "mappings/concept_ids.jsonl"
LOCAL_FOLDER = "mappings/local"
"""The folder for what must not leave the site: row counts, and unreviewed codes, which may be free text."""
CODES_FILE, SUGGESTIONS_FILE = f"{LOCAL_FOLDER}/codes.jsonl", f"{LOCAL_FOLDER}/suggestions.sqlite"
_WAIT_SECONDS = 60

Record = TypeVar("Record", DecidedCode, SiteCode, LocalId)


def shared_mapping_files(folder: str | PathLike[str] = ".") -> list[str]:
    """Returns the relative paths of the mapping files that are shared with the pipeline. None has row counts."""
    return [name for name in (IDS_FILE, MAPPINGS_FILE) if (Path(folder) / name).is_file()]


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Locks the project for writing, waiting for any other thread or process that has the lock."""
    local = folder / LOCAL_FOLDER
    local.mkdir(parents=True, exist_ok=True)
    if not (local / ".gitignore").exists():
        (local / ".gitignore").write_text("# This folder describes the site's data, and stays here.\n*\n", "utf-8")
    busy = Problem("another process has been changing the mappings for a minute", str(local), advice="Try again.")
    with exclusive(local / "lock", busy, wait=_WAIT_SECONDS):
        yield


def write_whole(file: Path, content: bytes) -> None:
    with replacing(file) as staged:
        staged.write_bytes(content)
        sync_to_disk(staged)


def fingerprint(file: Path) -> object:
    """Returns a value that changes when the file does, or None if there is no file."""
    try:
        facts = file.stat()
    except FileNotFoundError:
        return None
    return facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns


class LineFile(Generic[Record]):
    """A JSON Lines file with a header line and one record per code. Only changed lines are parsed or serialised."""

    def __init__(self, folder: Path, name: str, kind: type[Record]) -> None:
        self._file, self._name = folder / name, name
        self._adapter: TypeAdapter[Record] = TypeAdapter(kind)
        self.header: dict[str, Any] = {"format": _MAPPINGS.version}
        self.records: dict[Key, Record] = {}
        self.version = 0
        """A counter that goes up whenever the records change."""
        self._lines: dict[Key, bytes] = {}
        self._content = b""
        self._fingerprint: object = None

    def refresh(self, *, force: bool = False) -> None:
        """Reloads the file if it changed. Writers pass `force`, as two quick saves can have the same timestamp."""
        if (latest := fingerprint(self._file)) != self._fingerprint or force:
            content = self._file.read_bytes() if latest else b""
            if content != self._content:
                self._parse(content)
            self._fingerprint = latest

    def line(self, record: Record | None) -> bytes | None:
        return self._adapter.dump_json(record, exclude_defaults=True) if record else None

    def record(self, line: bytes | None) -> Record | None:
        return self._record(line, 0) if line else None

    def _parse(self, content: bytes) -> None:
        first, *rest = content.removeprefix(codecs.BOM_UTF8).split(b"\n")
        header = self._header(first) if content else {"format": _MAPPINGS.version}
        known = {line: key for key, line in self._lines.items()}
        records: dict[Key, Record] = {}
        lines: dict[Key, bytes] = {}
        for number, line in enumerate(map(bytes.strip, rest), 2):
            if not line:
                continue
            key = known.get(line)
            record = self.records[key] if key else self._record(line, number)
            key = key or Key(record.vocabulary, record.code)
            if key in records:
                advice = "Keep one of the two lines; a merge may have left both."
                raise InputError(Problem("an earlier line has the same code", self._name, number, advice=advice))
            records[key], lines[key] = record, line
        self.header, self.records, self._lines, self._content = header, records, lines, content
        self.version += 1

    def _header(self, line: bytes) -> dict[str, Any]:
        try:
            header: dict[str, Any] = json.loads(line)
            _MAPPINGS.refuse_newer(header["format"], self._name)
        except (ValueError, KeyError, TypeError, RecursionError):
            advice = f'It should read {{"format": {_MAPPINGS.version}}}.'
            raise InputError(Problem("it does not give the file's format", self._name, 1, advice=advice)) from None
        return header

    def _record(self, line: bytes, number: int) -> Record:
        try:
            record: Record = self._adapter.validate_json(line)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            what, advice = first["msg"][0].lower() + first["msg"][1:], "Fix the line, or restore it from git."
            if line.startswith((b"<<<<<<<", b"=======", b">>>>>>>")):
                what = "a merge was left unfinished"
                advice = "Keep one line for each code, and remove git's conflict markers."
            place = ".".join(map(str, first["loc"])) or None
            raise InputError(Problem(what, self._name, number, place, advice)) from None
        return record

    def save(self, changed: Iterable[Record], removed: Iterable[Key] = (), **header: Any) -> None:
        """Writes the changes. Call it inside `sole_writer`, after `refresh(force=True)`."""
        records: dict[Key, Record] = dict(self.records)
        lines: dict[Key, bytes] = dict(self._lines)
        for key in removed:
            records.pop(key, None)
            lines.pop(key, None)
        for record in changed:
            if records.get(key := Key(record.vocabulary, record.code)) != record:
                lines[key] = self._adapter.dump_json(record, exclude_defaults=True)
                # Nothing is written that could not be read back.
                records[key] = self._record(lines[key], 0)
        header = self.header | header
        if (lines, header) == (self._lines, self.header):
            return
        first = json.dumps(header, ensure_ascii=False, default=str).encode()
        content = b"\n".join([first, *map(lines.__getitem__, sorted(lines)), b""])
        write_whole(self._file, content)
        self.header, self.records, self._lines, self._content = header, records, lines, content
        self._fingerprint = fingerprint(self._file)
        self.version += 1


@contextmanager
def local_database(folder: Path, name: str, schema: Sequence[str], if_damaged: str) -> Iterator[sqlite3.Connection]:
    """Opens a SQLite file for one transaction, and gives a new file its tables."""
    try:
        with closing(sqlite3.connect(folder / name, timeout=_WAIT_SECONDS)) as connection, connection:
            written = connection.execute("PRAGMA user_version").fetchone()[0]
            _MAPPINGS.refuse_newer(written, name)
            if not written:
                for statement in (*schema, f"PRAGMA user_version = {_MAPPINGS.version}"):
                    connection.execute(statement)
            yield connection
    except sqlite3.Error as error:
        raise InputError(Problem(f"cannot be used: {error}", name, advice=if_damaged)) from None


class BestSuggestion(NamedTuple):
    concept_name: str
    score: float


class SuggestionFile:
    """Stores suggestions in SQLite, so that one code's can be read alone. They are large, and can be recomputed."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / SUGGESTIONS_FILE
        self._fingerprint: object = None
        self._best: dict[tuple[str, str], BestSuggestion] | None = None
        self.keys: set[tuple[str, str]] = set()

    def _connected(self) -> AbstractContextManager[sqlite3.Connection]:
        columns = "vocabulary TEXT, code TEXT, matches TEXT, PRIMARY KEY (vocabulary, code)"
        advice = "Delete it, and run `suture concepts suggest` again. It holds no decision."
        schema = [f"CREATE TABLE IF NOT EXISTS suggestions ({columns})"]
        return local_database(self._folder, SUGGESTIONS_FILE, schema, advice)

    def _rows(self, values: str) -> list[Any]:
        if not self._file.exists():
            return []
        with self._connected() as connection:
            return connection.execute(f"SELECT {values} FROM suggestions").fetchall()

    def refresh(self) -> None:
        if (latest := fingerprint(self._file)) != self._fingerprint:
            self.keys, self._best, self._fingerprint = set(self._rows("vocabulary, code")), None, latest

    def best(self) -> Mapping[tuple[str, str], BestSuggestion]:
        """Returns each code's first suggestion. It is the same object until the suggestions change."""
        if self._best is None:
            rows = self._rows("vocabulary, code, json_extract(matches, '$[0][0][1]'), json_extract(matches, '$[0][1]')")
            self._best = {(vocabulary, code): BestSuggestion(name, score) for vocabulary, code, name, score in rows}
        return self._best

    def read(self, keys: Iterable[Key]) -> dict[Key, list[Match]]:
        if not (wanted := [key for key in keys if key in self.keys]):
            return {}
        with self._connected() as connection:
            query = "SELECT matches FROM suggestions WHERE vocabulary = ? AND code = ?"
            return {
                key: [Match(Concept._make([*c[:-1], ()]), score, why) for c, score, why in json.loads(matches)]
                for key in wanted
                for (matches,) in connection.execute(query, key)
            }

    def save(self, suggestions: Mapping[Key, Sequence[Match]]) -> None:
        """Replaces these codes' suggestions. Call it inside `sole_writer`."""
        self.refresh()
        matched = {key: matches for key, matches in suggestions.items() if matches}
        with self._connected() as connection:
            connection.executemany("DELETE FROM suggestions WHERE vocabulary = ? AND code = ?", suggestions)
            rows = ((*key, json.dumps(matches)) for key, matches in matched.items())
            connection.executemany("INSERT INTO suggestions VALUES (?, ?, ?)", rows)
        self.keys, self._fingerprint = self.keys.difference(suggestions).union(matched), fingerprint(self._file)
        if self._best is not None:
            self._best = {key: best for key, best in self._best.items() if key not in suggestions}
            for key, (first, *_) in matched.items():
                self._best[key] = BestSuggestion(first.concept.concept_name, first.score)
