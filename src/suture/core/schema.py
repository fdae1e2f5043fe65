"""The basic types that describe tables: columns, roles, reading options and sources of rows."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol
from unicodedata import category, normalize

if TYPE_CHECKING:
    import pyarrow as pa

Type = Literal["text", "integer", "float", "decimal", "date", "datetime", "boolean"]
Role = Literal["source", "target", "vocab"]
ROLES: tuple[Role, ...] = ("source", "target", "vocab")
Effect = Literal["define", "ensure", "add", "change", "keep"]
"""What a step does to a target table. `define` creates, replaces or drops it, `ensure` creates it if it is missing,
`add` adds rows, `change` updates or deletes rows, and `keep` keeps it up to date from run to run."""
DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalMark = Literal["point", "comma"]
FLOAT_DIGITS, MOST_DIGITS = 15, 38
"""The digits that a float always keeps, and that a decimal can have."""
SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "colon": ":", "space": " "}
ORDER_NAMES: dict[str, DateOrder] = {"dmy": "dmy", "day-first": "dmy", "mdy": "mdy", "month-first": "mdy", "ymd": "ymd"}


class Column(NamedTuple):
    name: str
    type: Type = "text"
    length: int | None = None
    """The most characters of text, or the most digits of a decimal."""
    required: bool = False
    scale: int = 0
    """A decimal's digits after the point."""
    bits: int = 64
    """The width of a number. It is below 64 when an existing table stores the column in a narrow type.

    It is above 64 when the real column keeps every digit, so its values must not be rounded to a float."""


class TableName(NamedTuple):
    role: Role
    name: str
    """In lower case."""

    def __str__(self) -> str:
        return f"{self.role}.{self.name}"


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading an input whose data is ambiguous. docs/reference/files.md explains each."""

    encoding: str | None = None
    delimiter: str | None = None
    header_line: int | None = None
    sheet: str | None = None
    keep_spaces: bool = False
    max_rows: int | None = None
    date_order: DateOrder | None = None
    """The order of day and month, for columns whose data does not show it."""
    column_date_orders: Mapping[str, DateOrder] = field(default_factory=dict)
    """The order for one `table.column`. It applies whatever the data shows."""
    two_digit_years_from: int | None = None
    decimal_mark: DecimalMark | None = None
    elements: Sequence[str] = field(default=(), repr=False)
    """For FHIR resources, the elements to read beside `id`. By default every element that a resource has is read."""
    servers: Sequence[str] | None = field(default=None, repr=False)
    """For FHIR resources, the base URLs of their server. With none it is worked out, and None checks no server."""
    declared_in: str | None = None
    """Where pipeline.yaml sets these options, such as `sources.patients`. None for command-line flags."""

    def spell(self, option: str, value: str) -> str:
        """Returns an option as the user would write it, for advice in a message."""
        if self.declared_in is None:
            return f"--{option.replace('_', '-')} {value}"
        if "=" in value:
            return f"`format: DD/MM/YYYY` for the column under {self.declared_in}"
        return f"`{option}: {value}` under {self.declared_in}"


class Source(Protocol):
    """A table of input rows, read as text."""

    @property
    def origin(self) -> str:
        """Where the rows are, for messages: a file's name, for instance."""

    @property
    def columns(self) -> Sequence[str]: ...

    @property
    def sample(self) -> Sequence[Sequence[str]]:
        """The first few rows."""

    @property
    def options(self) -> ReadOptions: ...

    @property
    def size(self) -> int:
        """Bytes to read, for progress."""

    @property
    def position(self) -> int:
        """Bytes read so far."""

    def read(self, columns: Sequence[int], threads: int | None = None) -> Iterator[pa.RecordBatch]:
        """Yields every row in order, as `line`, `fault` and `c<position>` for each column asked for.

        Blank cells are null. A row that cannot be split into its cells has a `Reason` in `fault` and no cells.
        `threads` defaults to one for each core. A single thread does not read ahead, which saves memory.
        """


def source_schema(columns: Sequence[int]) -> pa.Schema:
    """Returns the schema of the batches that `Source.read` yields."""
    import pyarrow as pa

    return pa.schema([("line", pa.int64()), ("fault", pa.int16()), *((f"c{n}", pa.string()) for n in columns)])


def arrow_type(column: Column) -> pa.DataType:
    import pyarrow as pa

    if column.type == "decimal":
        return pa.decimal128(column.length or 38, column.scale)
    aliases = {"text": "string", "integer": "int64", "float": "double", "date": "date32", "datetime": "timestamp[us]"}
    return pa.type_for_alias(aliases.get(column.type, "bool"))


def fold(name: str) -> str:
    """Normalises the case and spacing of a table's or column's name, since saving a file can change them."""
    return " ".join(normalize("NFC", name).casefold().split())


def bare(name: str) -> str:
    """Returns a column's name in lower case, without spaces or punctuation."""
    return "".join(c for c in fold(name) if c.isalnum() or category(c)[0] == "M") or fold(name)


def words_of(name: str) -> str:
    """Splits a column's name into lower-case words, so that `patientId` gives `patient id`."""
    return " ".join(re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name))).lower()
