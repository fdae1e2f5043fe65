"""The `sources:` block: how a source table is read, and the types that its columns are declared to have."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, field_validator

from suture.backends.combined import full_name
from suture.backends.store import Store
from suture.core.errors import InputError, Problem, listed
from suture.core.schema import MOST_DIGITS, Column, DateOrder, DecimalMark, ReadOptions, Type, bare
from suture.readers.declared_types import FALSE_WORDS, TRUE_WORDS, Declared
from suture.steps.base import Settings
from suture.steps.cdm_tables import as_list

_TYPE = re.compile(r"([a-z]+)(?: ?\( ?([0-9]+) ?(?:, ?([0-9]+) ?)?\))?")
_TYPES: dict[str, Type] = {
    **dict.fromkeys(("text", "varchar", "string", "char", "category"), "text"),
    **dict.fromkeys(("integer", "int", "bigint"), "integer"),
    **dict.fromkeys(("float", "double", "number"), "float"),
    **dict.fromkeys(("decimal", "numeric"), "decimal"),
    **dict.fromkeys(("datetime", "timestamp"), "datetime"),
    **dict.fromkeys(("boolean", "bool"), "boolean"),
    "date": "date",
}
_DELIMITERS = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|"}

Word = Annotated[str, BeforeValidator(lambda value: str(value).lower() if isinstance(value, bool) else value)]


def parse_type(written: str, name: str = "") -> Column:
    match = _TYPE.fullmatch(written.strip().lower())
    if not match or match[1] not in _TYPES:
        types = "text, text(LENGTH), integer, float, decimal(DIGITS, SCALE), date, datetime and boolean"
        raise ValueError(f"the types are {types}")
    column = Column(name, _TYPES[match[1]], int(match[2]) if match[2] else None, scale=int(match[3] or 0))
    if column.type == "decimal" and not (column.length and column.scale <= column.length <= MOST_DIGITS):
        raise ValueError(f"a decimal needs its digits (at most {MOST_DIGITS}) and scale, as in decimal(9, 2)")
    if column.type not in ("text", "decimal") and column.length is not None:
        raise ValueError(f"{column.type} takes no length")
    return column


class ColumnSettings(Settings):
    type: str = "text"
    """text, text(LENGTH), integer, float, decimal(DIGITS, SCALE), date, datetime or boolean."""
    length: int | None = Field(default=None, ge=1)
    """The most characters that text may have."""
    required: bool = False
    """A row in which it is blank is rejected."""
    format: str | None = None
    """A date's layout, such as DD/MM/YYYY. It settles the order of day and month."""
    description: str | None = None
    true_values: tuple[Word, ...] = TRUE_WORDS
    """The spellings of yes, in any letter case."""
    false_values: tuple[Word, ...] = FALSE_WORDS
    """The spellings of no."""
    unknown_values: tuple[Word, ...] = ()
    """The spellings of a missing value, which become NULL."""

    @field_validator("type")
    @classmethod
    def _is_a_type(cls, written: str) -> str:
        parse_type(written)
        return written

    @field_validator("format")
    @classmethod
    def _is_a_layout(cls, written: str | None) -> str | None:
        if written is not None and _order_of(written) is None:
            raise ValueError("a date's format has day, month and year, as DD/MM/YYYY, MM/DD/YYYY or YYYY/MM/DD")
        return written

    def column(self, name: str) -> Column:
        column = parse_type(self.type, name)
        length = self.length or column.length if column.type == "text" else column.length
        return column._replace(length=length, required=self.required)

    @property
    def date_order(self) -> DateOrder | None:
        return _order_of(self.format) if self.format else None


class _FromDdl(ColumnSettings):
    """A column of the table that an extract was taken from. The extract may have left it out."""


def _order_of(layout: str) -> DateOrder | None:
    letters = "".join(dict.fromkeys(re.findall("[dmy]", layout.lower().replace("%b", "m").replace("date", "dmy"))))
    orders: dict[str, DateOrder] = {"dmy": "dmy", "mdy": "mdy", "ymd": "ymd"}
    return orders.get(letters)


def _expanded(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else {} if value is None else value


ColumnEntry = Annotated[ColumnSettings, BeforeValidator(_expanded, json_schema_input_type=ColumnSettings | str | None)]


class SourceSettings(Settings):
    """One table of the source."""

    description: str | None = None
    frequency: str | None = None
    """How often the data arrives, such as daily."""
    file: str | None = None
    """The file or table to read, if none has this table's name. `*` stands for any text, as in cases_*.csv.

    A path, such as hosp/patients.csv, chooses among subfolders."""
    encoding: str | None = None
    delimiter: Annotated[
        Literal[",", ";", "\t", "|", ":", " ", "~", "^"] | None,
        BeforeValidator(lambda v: _DELIMITERS.get(v, v) if isinstance(v, str) else v),
        WithJsonSchema({"type": "string"}),
    ] = None
    """A character, or comma, semicolon, tab or pipe."""
    header_line: int | None = Field(default=None, ge=1)
    sheet: str | None = None
    keep_spaces: bool = False
    """Do not trim the spaces around cells."""
    date_order: DateOrder | None = None
    """For columns whose order of day and month the data does not settle."""
    two_digit_years_from: int | None = Field(default=None, ge=1000, le=9900)
    """The earliest year that a two-digit year can mean."""
    decimal_mark: DecimalMark | None = None
    unknown_values: tuple[Word, ...] = ()
    """The spellings of a missing value in any column, such as NA."""
    key: Annotated[tuple[str, ...], BeforeValidator(as_list, json_schema_input_type=tuple[str, ...] | str)] = ()
    """The columns that identify a row from one delivery to the next. A blank or repeated key rejects its row."""
    elements: tuple[str, ...] = Field(default=(), exclude_if=lambda elements: not elements)
    """For FHIR resources: the elements to read beside `id`. One that no resource has is an empty column."""
    servers: tuple[str, ...] = Field(default=(), exclude_if=lambda servers: not servers)
    """For FHIR resources: the base URLs of their own server. An absolute reference to any other matches nothing."""
    optional: bool = Field(default=False, exclude_if=lambda optional: not optional)
    """With `elements`: the table is empty if the source has no resource of its type."""
    columns: Mapping[str, ColumnEntry] = {}
    """Each column's type, or its settings. Columns that are not listed stay as they are."""

    def stored_as(self, table: str, store: Store) -> str:
        """The table's name in the store that the source is bound to."""
        if self.file is None:
            return table
        has_folder = bool(re.search(r"[/\\]", self.file))
        stored = sorted(store.names()) if has_folder else store.tables()
        if table in stored and not has_folder:
            return table
        pattern = ".*".join(map(re.escape, full_name(self.file).split("*")))
        found = [name for name in stored if re.fullmatch(pattern, name)]
        if len(found) > 1:
            advice = f"Bind the one that is meant as the source, or narrow `file:` under sources.{table}."
            raise InputError(Problem(f"source.{table} may be any of {listed(found)}", advice=advice))
        return found[0] if found else table

    def read_options(self, table: str) -> ReadOptions:
        orders = {f"{table}.{name}": c.date_order for name, c in self.columns.items() if c.date_order}
        plain = self.model_dump(include=set(ReadOptions.__dataclass_fields__) - {"servers"})
        return ReadOptions(**plain, column_date_orders=orders, declared_in=f"sources.{table}")

    def with_types(self, types: Mapping[str, str]) -> Self:
        """Adds the column types of a DDL file. A declared column takes one only if it states no type itself."""
        columns, spellings = dict(self.columns), {bare(name): name for name in self.columns}
        for name, kind in types.items():
            if (declared := spellings.get(bare(name))) is None:
                columns[name] = _FromDdl(type=kind)
            elif "type" not in columns[declared].model_fields_set:
                columns[declared] = columns[declared].model_copy(update={"type": kind})
        return self.model_copy(update={"columns": columns})

    def declared(self) -> list[Declared]:
        return [
            Declared(c.column(name), c.true_values, c.false_values, c.unknown_values, isinstance(c, _FromDdl))
            for name, c in self.columns.items()
        ]
