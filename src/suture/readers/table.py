"""The base classes of every reader, which clean cells and apply the row limit.

Typed cells, such as times and zero-padded codes, are formatted here, so that they read the same from every source.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from decimal import Decimal
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from suture.core import limits
from suture.core.errors import InputError, Problem
from suture.core.reasons import Reason
from suture.core.schema import Column, ReadOptions, Source, Type, source_schema

_SPACE, _LAST_ASCII = 32, 127


class TextTable(ABC):
    """A `Source` that gives its rows as batches of text. A subclass supplies `_batches`."""

    columns: Sequence[str]
    sample: Sequence[Sequence[str]] = ()
    origin: str
    options: ReadOptions
    size = position = 0

    @abstractmethod
    def _batches(self, columns: Sequence[int], threads: int) -> Iterator[pa.RecordBatch]: ...

    def read(self, columns: Sequence[int], threads: int | None = None) -> Iterator[pa.RecordBatch]:
        remaining = self.options.max_rows
        for batch in self._batches(columns, threads or pa.cpu_count()):
            if remaining is not None:
                batch = batch.slice(0, remaining)
                remaining -= len(batch)
            yield batch
            if remaining == 0:
                break
        self.position = self.size

    def _cleaned(self, cells: pa.Array) -> pa.Array:
        """Trims the cells, makes blank ones null, and normalises accented letters to Unicode's composed form."""
        if cells.null_count == len(cells):
            return cells
        # Most columns are ASCII without spaces. Checking that is twenty times faster than trimming.
        lowest, highest = (byte.as_py() or 0 for byte in pc.min_max(bytes_of(cells)).values())
        if highest > _LAST_ASCII:
            cells = pc.utf8_normalize(cells, "NFC")
        trimmed = cells if _SPACE < lowest <= highest <= _LAST_ASCII else pc.utf8_trim_whitespace(cells)
        lengths = pc.binary_length(trimmed)
        if not self.options.keep_spaces:
            cells = trimmed
        return pc.if_else(pc.equal(lengths, 0), None, cells) if pc.min(lengths).as_py() == 0 else cells


class FileTable(TextTable):
    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        self.origin = path.name
        self.options = options
        self.size = path.stat().st_size


class FilePart(NamedTuple):
    """A run of a table's lines that are in one file."""

    file: str
    lines_before: int = 0
    """The table's line just before this part's first."""
    unit: str = "line"
    """What is counted in the file: each `line`, or each `entry` of an array or a Bundle."""
    skipped: int = 0
    """How many lines or entries the file has before this part."""

    def number_of(self, line: int) -> int:
        """Returns the line or entry in the file, for a line of the table."""
        return line - self.lines_before + self.skipped


class LinkedRecords(NamedTuple):
    """What a table of persons says of its own records, by their ids."""

    same_person: Mapping[str, Collection[str]] = {}
    """The records that each is linked with, in either direction. The table may not have them all."""
    successors: Mapping[str, str] = {}
    """For each record that was merged into another, the record that stands for the person now."""

    def of_same_persons(self, ids: Collection[str]) -> set[str]:
        """Returns these ids, and all that a chain of links leads to."""
        found, waiting = set(ids), list(ids)
        while waiting:
            more = set(self.same_person.get(waiting.pop(), ())) - found
            found |= more
            waiting += more
        return found


class KeyedTable(TextTable):
    """A table whose rows name their own cells, as JSON objects do. It has no header, and may be in many files."""

    @abstractmethod
    def parts(self) -> Sequence[FilePart]:
        """Says which file each line is in. This may take a pass over the files."""

    @abstractmethod
    def count_rows(self) -> int:
        """Counts the rows without finding the columns, which would take another pass."""

    @abstractmethod
    def whole_lines(self) -> TextTable:
        """Returns a table with each row's text as its one cell, to show the rows that cannot be read."""

    @property
    def has_deletions(self) -> bool:
        """Whether the delivery says that some rows were deleted, which makes even their last version an older one."""
        return False

    def older_versions(self) -> pa.Array | None:
        """Returns the lines that a newer row with the same `id` replaces, or None if its rows have no versions."""
        return None

    def linked_records(self) -> LinkedRecords:
        return LinkedRecords()


class SourceWrapper:
    """The base of a `Source` that changes the rows of another, which it keeps in `whole`. A subclass adds `read`."""

    def __init__(self, source: Source) -> None:
        self.whole = source
        self.origin, self.columns, self.sample = source.origin, source.columns, source.sample
        self.options, self.size = source.options, source.size

    @property
    def position(self) -> int:
        return self.whole.position


def innermost(source: Source) -> Source:
    """Returns the table inside any wrappers. A wrapper keeps the source that it wraps in `whole`."""
    return innermost(source.whole) if hasattr(source, "whole") else source


def linked_records_in(source: Source) -> LinkedRecords:
    """Returns the links among all of a table's records, including those that a wrapper hides."""
    table = innermost(source)
    return table.linked_records() if isinstance(table, KeyedTable) else LinkedRecords()


def bytes_of(cells: pa.Array) -> pa.Array:
    """Returns the buffer of a text array without copying it. For a slice, it includes the cells outside the slice."""
    text = cells.buffers()[2] or pa.py_buffer(b"")
    return pa.Array.from_buffers(pa.uint8(), text.size, [None, text])


def has_text(cells: Sequence[pa.Array]) -> pa.Array:
    """Returns, for each row, whether any of these cleaned columns has a value."""
    return reduce(pc.or_, map(pc.is_valid, cells))


def valid_rows(columns: Sequence[int], lines: pa.Array, cells: Sequence[pa.Array]) -> pa.RecordBatch:
    """Builds a batch of rows that were read without a fault."""
    return pa.RecordBatch.from_arrays([lines, pa.nulls(len(lines), pa.int16()), *cells], schema=source_schema(columns))


def with_faults(batch: pa.RecordBatch, faults: Mapping[int, Reason]) -> pa.RecordBatch:
    """Puts a row with a fault and no cells on each of these lines, in place of any row that the batch has there."""
    if not faults:
        return batch
    lines = pa.array(list(faults), pa.int64())
    empty = [pa.nulls(len(faults), pa.string()) for _ in batch.columns[2:]]
    faulty = pa.record_batch([lines, list(faults.values()), *empty], schema=batch.schema)
    return pa.concat_batches([batch.filter(pc.invert(pc.is_in(batch["line"], lines))), faulty]).sort_by("line")


BATCH_ROWS = 100_000


class TypedTable(TextTable):
    """A table with typed columns. It has no lines of text, so a row's line is its position, counted from 1."""

    schema: pa.Schema

    @abstractmethod
    def typed_batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Yields every row of the named columns, always in the same order."""

    def batches_within(self, threads: int, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        """Works like `typed_batches`, with at most this many threads. Only Parquet uses more than one."""
        return self.typed_batches(names)

    def column_types(self) -> list[Column]:
        """Returns the closest Suture type for each column."""
        return [column_of(name, field.type) for name, field in zip(self.columns, self.schema, strict=True)]

    def hide(self, names: Collection[str]) -> None:
        """Takes these columns out of the table, as far as its readers can tell."""
        kept = [n for n, name in enumerate(self.schema.names) if name not in names]
        if "sample" in vars(self):
            self.sample = [[row[n] for n in kept] for row in self.sample]
        self._describe(pa.schema(map(self.schema.field, kept)))

    def _describe(self, schema: pa.Schema, first_rows: pa.RecordBatch | pa.Table | None = None) -> None:
        if len(schema) > limits.COLUMNS:
            raise InputError(Problem(f"it has more than the limit of {limits.COLUMNS:,} columns", self.origin))
        self.schema = schema
        self.columns = [name.strip() for name in schema.names]
        if first_rows:
            self.sample = sample_of(first_rows)

    def _cell_batches(self, names: Sequence[str], threads: int) -> Iterator[pa.RecordBatch]:
        """Yields the batches that `read` converts to text."""
        return self.batches_within(threads, names)

    def _batches(self, columns: Sequence[int], threads: int) -> Iterator[pa.RecordBatch]:
        names = [self.schema.names[n] for n in columns]
        line = 1
        for batch in self._cell_batches(list(dict.fromkeys(names)), threads):
            cells = [self._cleaned(as_text(batch[name], self.origin, name)) for name in names]
            yield valid_rows(columns, pa.arange(line, line + len(batch)), cells)
            line += len(batch)


def sample_of(first_rows: pa.RecordBatch | pa.Table) -> list[list[str]]:
    blank = [None] * len(first_rows)
    columns = [c.to_pylist() if c.type in (pa.string(), pa.large_string()) else blank for c in first_rows.columns]
    return [[cell or "" for cell in row] for row in zip(*columns, strict=True)]


def column_of(name: str, kind: pa.DataType) -> Column:
    if pa.types.is_decimal(kind) and kind.precision <= 38:
        return Column(name, "decimal", kind.precision, scale=kind.scale)
    tests: dict[Type, Callable[[pa.DataType], bool]] = {
        "integer": pa.types.is_integer,
        "float": pa.types.is_floating,
        "date": pa.types.is_date,
        "datetime": pa.types.is_timestamp,
        "boolean": pa.types.is_boolean,
    }
    return Column(name, next((suture_type for suture_type, test in tests.items() if test(kind)), "text"))


def as_text(cells: pa.Array, origin: str, column: str) -> pa.Array:
    """Formats typed cells as a CSV export would. Whole floats lose their `.0`, because ids often come as floats."""
    try:
        text = cells.cast(pa.string())
    except pa.ArrowException:
        what = f"a column of type {cells.type} cannot be read as cells of text"
        raise InputError(Problem(what, origin, place=f"column {column}", advice="Flatten it first.")) from None
    if pa.types.is_decimal(cells.type):
        # Arrow gives the smallest decimals an exponent, as in 0E-10.
        tiny = pc.fill_null(pc.match_substring(text, "E"), False)
        spelt = [f"{number:f}" for number in cells.filter(tiny).to_pylist()]
        text = pc.replace_with_mask(text, tiny, pa.array(spelt, pa.string()))
    if pa.types.is_floating(cells.type):
        cells = cells.cast(pa.float64())
        whole = pc.and_(pc.equal(pc.floor(cells), cells), pc.less(pc.abs(cells), 2.0**63))
        digits = pc.if_else(whole, cells, None).cast(pa.int64(), safe=False).cast(pa.string())
        text = pc.if_else(pc.is_nan(cells), None, pc.coalesce(digits, text))
    return text


SECONDS_A_DAY = 86_400


def clock(seconds: float) -> str:
    """Formats a time of day or a duration, such as 09:15:00, 26:00:00 or -00:00:01.5."""
    whole, microseconds = divmod(round(abs(seconds) * 10**6), 10**6)
    fraction = f".{microseconds:06}".rstrip("0") if microseconds else ""
    return f"{'-' * (seconds < 0)}{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{fraction}"


def padded(number: Decimal, before: int, after: int) -> tuple[str, str]:
    """Returns the digits before and after the point, padded with zeros to at least these lengths."""
    whole, _, fraction = f"{number.copy_abs():f}".partition(".")
    return whole.lstrip("0").zfill(before), fraction.rstrip("0").ljust(after, "0")


def from_32_bits(numbers: pa.Array) -> pa.Array:
    """Restores floats that were stored in 32 bits to the value that was entered: 61.1, not 61.099998."""
    shortest = numbers.cast(pa.float32()).cast(pa.string()).cast(pa.float64())
    return pc.if_else(pc.equal(pc.floor(numbers), numbers), numbers, shortest)
