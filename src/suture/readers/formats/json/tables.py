"""Reads JSON objects as rows. Each key that any object has is a column, and a nested value is a cell of JSON text."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from suture.core import limits
from suture.core.errors import InputError, NotATableError, Problem
from suture.core.reasons import Reason
from suture.core.schema import ReadOptions
from suture.readers.formats import JSON
from suture.readers.formats.json.cells import as_arrow, columns_of, decoded, decoder_of, keys_in
from suture.readers.formats.json.files import FileState, layout_of
from suture.readers.formats.json.repeats import with_two_values
from suture.readers.table import FilePart, KeyedTable, TextTable, valid_rows, with_faults
from suture.readers.text import opened, unpacked_chunks, utf8_chunks, whole_lines

BLOCK_BYTES = 4 * limits.MEBIBYTE
_MOST_CELLS = 2**20
_ENTRIES_AT_ONCE = 4096


class Records(NamedTuple):
    texts: Sequence[bytes]
    """The JSON text of some rows, none of which has a line break inside it."""
    lines: Any
    """Their lines in the table, in a NumPy array."""
    size: int = 0
    """How many bytes of the table's files they take."""


def file_records(path: Path, options: ReadOptions) -> Iterator[Records]:
    """Yields a file's lines, or its array's entries, numbered from 1. Any other document is one record."""
    shape, line = layout_of(path).shape, 1
    for texts, size in _lines(path, options) if shape == "lines" else _entries(path, options, shape == "array"):
        yield Records(texts, np.arange(line, line + len(texts)), size)
        line += len(texts)


def _utf8(file: BinaryIO, name: str, options: ReadOptions) -> Iterator[bytes]:
    """Reads UTF-8, as JSON must be, or UTF-16. Guessing more could take a damaged file for Windows-1252."""
    chunks = unpacked_chunks(file, name, BLOCK_BYTES)
    chunks = chain([first := next(chunks, b"")], chunks)
    if options.encoding or b"\0" in first[:4]:
        return utf8_chunks(chunks, name, options)
    return utf8_chunks(map(_without_cut_characters, chunks), name, replace(options, encoding="utf-8"))


def _without_cut_characters(chunk: bytes) -> bytes:
    """Replaces half a character at the end of a line that was cut short, so that only this line is rejected."""
    try:
        if not chunk.isascii():
            chunk.decode()
    except UnicodeError:
        return re.sub(rb"(?m)[\xc0-\xff][\x80-\xbf]*(?=\r?$)", b"?", chunk)
    return chunk


def _lines(path: Path, options: ReadOptions) -> Iterator[tuple[Sequence[bytes], int]]:
    with opened(path) as file:
        text, position = _utf8(file, path.name, options), 0
        for chunk in whole_lines(text, path.name):
            yield io.BytesIO(chunk).readlines(), file.tell() - position
            position = file.tell()


def _entries(path: Path, options: ReadOptions, is_array: bool) -> Iterator[tuple[Sequence[bytes], int]]:
    document = _document(path, options)
    entries = msgspec.json.decode(document, type=list[msgspec.Raw]) if is_array else [document]
    for start in range(0, len(entries), _ENTRIES_AT_ONCE):
        texts = list(map(bytes, entries[start : start + _ENTRIES_AT_ONCE]))
        yield texts, path.stat().st_size * len(texts) // len(entries)


def _document(path: Path, options: ReadOptions) -> bytes:
    """Reads a whole file, and returns its JSON without spaces and line breaks."""
    content = bytearray()
    with opened(path) as file:
        for chunk in _utf8(file, path.name, options):
            content += chunk
            if len(content) > limits.JSON_BYTES:
                what = f"it is one JSON document of over {limits.JSON_BYTES // limits.MEBIBYTE:,} MiB, the limit"
                raise InputError(Problem(what, path.name, advice="Save it as NDJSON, with one object on each line."))
    try:
        return msgspec.json.format(content, indent=-1)
    except (msgspec.DecodeError, RecursionError) as error:
        place = re.search(r"\(byte ([0-9]+)\)", str(error))
        line = content.count(b"\n", 0, int(place[1]) if place else len(content.rstrip())) + 1
        what = "it is not valid JSON" if place else "its JSON is cut short, or nested too deeply"
        raise InputError(Problem(what, path.name, line, advice="Fix it, or export it again.")) from None


def file_part(path: Path, lines_before: int = 0) -> FilePart:
    return FilePart(path.name, lines_before, "line" if layout_of(path).shape == "lines" else "entry")


class JsonTable(KeyedTable):
    """A table in one file or in several parts. Its lines are counted through the parts, as if they were one file."""

    _checked_keys: Sequence[str] = ()

    def __init__(self, paths: Path | Sequence[Path], options: ReadOptions) -> None:
        self.paths = [path.absolute() for path in ([paths] if isinstance(paths, Path) else paths)]
        self.options, self.size = options, sum(path.stat().st_size for path in self.paths)
        self.origin = self.paths[0].name + f" to {self.paths[-1].name}" * (len(self.paths) > 1)
        if not layout_of(self.paths[0]).is_table:
            what = f"it is {JSON.description}, but neither an array of objects nor a list with an object on each line"
            raise NotATableError(Problem(what, self.origin, advice="Save its rows in one of those two forms."))

    def records(self) -> Iterator[Records]:
        return (records for _, records in self._in_files(self.paths))

    def _in_files(self, paths: Sequence[Path]) -> Iterator[tuple[FilePart, Records]]:
        line = 0
        for path in paths:
            part = file_part(path, line)
            for records in file_records(path, self.options):
                yield part, records._replace(lines=records.lines + part.lines_before)
                line += len(records.lines)

    def parts(self) -> Sequence[FilePart]:
        return list(dict.fromkeys(part for part, _ in self._in_files(self.paths)))

    def count_rows(self) -> int:
        return sum(map(len, self._with_keys([], [])))

    def whole_lines(self) -> TextTable:
        return _WholeLines(self)

    @cached_property
    def _keys(self) -> list[str]:
        known = _known_keys(self.origin, self.options.encoding, tuple(map(FileState.of, self.paths)))
        if not known:
            keys: dict[str, None] = {}
            for records in self.records():
                keys |= keys_in(records.texts)
                if len(keys) > limits.COLUMNS:
                    raise InputError(Problem(f"it has more than the limit of {limits.COLUMNS:,} columns", self.origin))
            known += keys
        if not known:
            advice = "Each line must be one whole object, as in NDJSON."
            raise NotATableError(Problem("it has no JSON object with a key", self.origin, advice=advice))
        return known

    @cached_property
    def columns(self) -> Sequence[str]:  # type: ignore[override]
        return [key.strip() for key in self._keys]

    @cached_property
    def sample(self) -> Sequence[Sequence[str]]:  # type: ignore[override]
        first = next(self._with_keys(range(len(self._keys)), self._keys, limits.TITLE_ROWS), None)
        cells = [column.to_pylist() for column in first.columns[2:]] if first else []
        return [[cell or "" for cell in row] for row in zip(*cells, strict=True)]

    def _batches(self, columns: Sequence[int], threads: int) -> Iterator[pa.RecordBatch]:
        return self._with_keys(columns, [self._keys[n] for n in columns], finds_repeats=True)

    def _with_keys(
        self, columns: Sequence[int], keys: Sequence[str], most: int | None = None, *, finds_repeats: bool = False
    ) -> Iterator[pa.RecordBatch]:
        """Yields batches of at most `most` rows, in which these columns have the values of these keys."""
        distinct = list(dict.fromkeys([*keys, *self._checked_keys]))
        decode, step = decoder_of(distinct), most or _MOST_CELLS // max(len(distinct), 1)
        self.position = 0
        for all_texts, all_lines, size in self.records():
            self.position += size
            for start in range(0, len(all_texts), step):
                texts, lines = all_texts[start : start + step], all_lines[start : start + step]
                rows, positions, unreadable = decoded(texts, decode)
                unclear = positions[with_two_values([texts[n] for n in positions.tolist()] if finds_repeats else [])]
                cells = dict(zip(distinct, columns_of(rows, len(distinct)), strict=True))
                batch = valid_rows(columns, as_arrow(lines[positions]), [self._cleaned(cells[key]) for key in keys])
                batch = self._checked(batch, cells)
                faults = dict.fromkeys(lines[unreadable].tolist(), Reason.NOT_A_JSON_OBJECT)
                yield with_faults(batch, faults | dict.fromkeys(lines[unclear].tolist(), Reason.KEY_TWICE))

    def _checked(self, batch: pa.RecordBatch, cells: dict[str, pa.Array]) -> pa.RecordBatch:
        """Lets a subclass reject rows by their `cells` under `_checked_keys`."""
        return batch


class _WholeLines(TextTable):
    columns = ("text",)

    def __init__(self, table: JsonTable) -> None:
        self._table, self.origin, self.options = table, table.origin, table.options

    def _batches(self, columns: Sequence[int], threads: int) -> Iterator[pa.RecordBatch]:
        for texts, lines, _ in self._table.records():
            yield valid_rows(columns, as_arrow(lines), [self._cleaned(pa.array(texts).cast(pa.string()))])


@lru_cache(maxsize=256)
def _known_keys(origin: str, encoding: str | None, files: tuple[FileState, ...]) -> list[str]:
    """Returns the list in which a table's keys are remembered, since finding them takes a pass over all its rows."""
    return []
