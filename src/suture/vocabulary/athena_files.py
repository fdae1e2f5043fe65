"""Finds and unpacks the files of an ATHENA download."""

import gzip
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import BinaryIO, cast

from suture.core import limits
from suture.core.errors import InputError, Problem, listed
from suture.core.schema import ReadOptions
from suture.readers.formats import table_name
from suture.readers.text import bomb, opened, unpacked_chunks, utf8_chunks, whole_lines

TABLES = (
    "concept",
    "concept_relationship",
    "concept_ancestor",
    "concept_synonym",
    "drug_strength",
    "vocabulary",
    "domain",
    "concept_class",
    "relationship",
)
CPT4 = "concept_cpt4"
SITE_MAP = "source_to_concept_map"
"""ATHENA no longer sends this table, but sites keep their own beside the download."""
_FILES = (*TABLES, CPT4, SITE_MAP)
CHUNK_BYTES = limits.MEBIBYTE
_EXTENSIONS = tuple(f"{kind}{packing}" for kind in (".csv", ".tsv", ".txt") for packing in ("", ".gz"))


@dataclass(frozen=True)
class Member:
    """One file of the download: either `path` itself, or the `entry` inside the zip at `path`."""

    path: Path
    size: int
    entry: str | None = None

    @property
    def name(self) -> str:
        return PurePosixPath(self.entry.replace("\\", "/")).name if self.entry else self.path.name

    @property
    def table(self) -> str:
        return "concept" if table_name(self.name) == CPT4 else table_name(self.name)

    @property
    def is_plain(self) -> bool:
        return not self.entry and not self.name.lower().endswith(".gz")

    def chunks(self) -> Iterator[bytes]:
        """Yields the file's bytes, decompressed."""
        unpacked = 0
        with ExitStack() as stack:
            if self.entry:
                file = cast(BinaryIO, stack.enter_context(stack.enter_context(_archive(self.path)).open(self.entry)))
            else:
                file = stack.enter_context(opened(self.path))
            for chunk in unpacked_chunks(file, self.name, CHUNK_BYTES):
                unpacked += len(chunk)
                if unpacked > limits.VOCABULARY_BYTES:
                    raise _too_large(self.name)
                yield chunk

    def text(self) -> Iterator[bytes]:
        """Yields the file as chunks of whole UTF-8 lines, each line ending in a line feed."""
        try:
            yield from whole_lines(utf8_chunks(self.chunks(), self.name, ReadOptions()), self.name)
        except InputError as error:
            if "--encoding" not in (error.problems[0].advice or ""):
                raise
            lines = enumerate((line for chunk in self.chunks() for line in chunk.splitlines()), 1)
            line = next((number for number, text in lines if text.decode(errors="ignore").encode() != text), None)
            raise InputError(Problem("it is not UTF-8 text", self.name, line, advice="Download it again.")) from None


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with opened(path) as file, zipfile.ZipFile(file) as archive:
            try:
                yield archive
            except (EOFError, zlib.error, gzip.BadGzipFile):
                raise zipfile.BadZipFile from None
    except zipfile.BadZipFile:
        advice = "Give the zip that ATHENA sent, or its unpacked folder. If it is that zip, download it again."
        raise InputError(Problem("it is not a zip, or is damaged or cut short", str(path), advice=advice)) from None
    except RuntimeError:
        what = "the zip has a password, or is packed by an unusual method"
        raise InputError(Problem(what, str(path), advice="Unpack it and give the folder.")) from None


def _too_large(name: str) -> InputError:
    what = f"it unpacks to more than the limit of {limits.VOCABULARY_BYTES >> 30} GiB"
    return InputError(Problem(what, name, advice="Check that this is an ATHENA download."))


def _is_table(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS) and table_name(name) in _FILES


def _in_folder(folder: Path) -> list[Member]:
    return [Member(file, file.stat().st_size) for file in folder.iterdir() if _is_table(file.name) and file.is_file()]


def candidate_files(path: Path) -> list[Member]:
    if not path.is_dir():
        with _archive(path) as archive:
            members = [Member(path, entry.file_size, entry.filename) for entry in archive.infolist()]
        return [member for member in members if _is_table(member.name)]
    try:
        if files := _in_folder(path):
            return files
        # Unpacking a zip often adds one level.
        inner = [entry for entry in path.iterdir() if not entry.name.startswith(".")]
        return _in_folder(inner[0]) if len(inner) == 1 and inner[0].is_dir() else []
    except OSError as error:
        raise InputError(Problem(f"cannot be read: {error.strerror}", str(path))) from None


def find_members(path: Path) -> dict[str, Member]:
    """Returns the download's files by lower-case name, in the order to load them."""
    if not path.exists():
        raise InputError(Problem("there is no such file or folder", str(path), advice="Check the path."))
    candidates = candidate_files(path)
    members = {}
    for name in _FILES:
        if len(named := [member for member in candidates if table_name(member.name) == name]) > 1:
            what = f"{name.upper()} may be any of {listed(sorted(member.entry or member.name for member in named))}"
            raise InputError(Problem(what, str(path), advice="Keep one of them."))
        if named:
            members[name] = named[0]
    if "concept" not in members:
        advice = "Give the zip that ATHENA sent, or the folder that it unpacks to."
        raise InputError(Problem("it has no CONCEPT.csv", str(path), advice=advice))
    unpacked = sum(member.size for member in members.values())
    if unpacked > limits.VOCABULARY_BYTES:
        raise _too_large(str(path))
    if path.is_file() and limits.is_bomb(path.stat().st_size, unpacked):
        raise bomb(str(path))
    return members
