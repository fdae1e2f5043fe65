"""Describes one source's staged rows, and builds the SQL that reads a cell as text, a date or a number."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from suture.core.plan import Plain
from suture.core.reasons import Reason
from suture.core.schema import DecimalMark, Source
from suture.core.sql import Dialect, any_of, case, coalesce, dates, numbers

Use = Literal["text", "length", "date", "number", "integer"]

# A problem is coded as one integer, reason * COLUMN_SPAN + column, so that problems sort by reason.
COLUMN_SPAN = 100_000
EXOTIC = 2


def problem(reason: Reason | str, column: int | None = None) -> str:
    """Returns SQL for the code of a problem. `reason` may be a SQL expression; `column` counts from 0."""
    position = 0 if column is None else column + 1
    if isinstance(reason, Reason):
        return str(reason * COLUMN_SPAN + position)
    return f"{reason} * {COLUMN_SPAN} + {position}"


def split_problem(code: int) -> tuple[Reason, int | None]:
    reason, position = divmod(code, COLUMN_SPAN)
    return Reason(reason), position - 1 if position else None


class Reading(NamedTuple):
    """SQL for a cell's converted value, and for what is wrong with the cell."""

    value: str
    problem: str | None = None
    """SQL that is NULL unless a filled cell cannot be converted. None if every cell is known to convert."""


class Staged(NamedTuple):
    """The staged table's columns for source column n. A list is empty if the column does not need it."""

    text: list[str]
    """`cn`: the text of cells that were not converted while the file was read."""
    typed: list[str]
    """`tn`: the values of cells that were converted while the file was read."""
    date: list[str]
    """`dn`: the cell as a datetime. `on`: its text, if it is an "odd" date, meaning one not in ISO format."""
    verdict: list[str]
    """Added once odd dates are parsed. `pn`: how complete the date is. `rn`: the reason why it is invalid."""


@dataclass
class Cells:
    """One source as a step sees it: the columns that it needs, and the SQL to read them.

    The step first declares its columns with `use`. `staging` then loads the source and fills in the fields from `table`
    on. After that the step calls `text`, `moment`, `decimal` or `integer` for each column's SQL. The staged table has
    `line`, `fault`, and the columns that `staged` names.
    """

    sql: Dialect
    number: int
    name: str
    source: Source
    uses: dict[int, set[Use]] = field(default_factory=dict)
    labels: dict[int, str] = field(default_factory=dict)
    """Each column's name as the step spells it, for messages."""
    plain: dict[int, Plain] = field(default_factory=dict)
    """Columns that are needed in just one type, and never as text, so they can be converted on reading."""
    query: str | None = None
    """A query that gives the rows instead of the source, for text that is already in the engine."""
    missing_values: dict[int, Collection[str]] = field(default_factory=dict)
    """For the columns that `has_value` is asked about, the spellings of a missing value."""

    table: str = ""
    relation: str = ""
    """SQL for the staged table with its odd dates parsed."""
    rows: int = 0
    faults: int = 0
    filled: dict[int, int] = field(default_factory=dict)
    typed: dict[int, int] = field(default_factory=dict)
    """How many of the filled cells are in `tn`."""
    unusual: dict[tuple[Use, int], int] = field(default_factory=dict)
    """By use: the count of odd dates, the greatest `length`, or for numbers 0 (all plain), 1 (not all) or `EXOTIC`."""
    marks: dict[int, DecimalMark] = field(default_factory=dict)
    missing: dict[int, int] = field(default_factory=dict)
    """How many cells are among the column's `missing_values`."""
    unknown_days: dict[int, str] = field(default_factory=dict)
    """For a date column, the SQL condition for a placeholder date, which `relation` replaces with NULL."""

    def use(self, column: int, how: Use, label: str | None = None, plain: Plain | None = None) -> None:
        """Declares that the step needs a column. If `plain` is given, the step must read it through `with_typed`."""
        if self.plain.pop(column, None) != plain and column in self.uses:
            plain = None
        self.uses.setdefault(column, set()).add(how)
        if plain or not self.has_text(column):
            self.plain[column] = plain or Plain("datetime")
        self.labels.setdefault(column, label or self.source.columns[column])

    def use_all_as_text(self) -> None:
        for column in range(len(self.source.columns)):
            self.use(column, "text")

    def used_as(self, *uses: Use) -> list[int]:
        return [column for column, how in self.uses.items() if how.intersection(uses)]

    def has_text(self, column: int) -> bool:
        return self.uses[column] != {"date"}

    def is_typed(self, column: int) -> bool:
        """Whether the staged table has `tn`. Datetimes converted on reading go into `dn` instead."""
        return column in self.plain and self.plain[column].type != "datetime"

    def has_odd_dates(self, column: int) -> bool:
        return bool(self.unusual.get(("date", column)))

    def has_exotic_numbers(self, column: int) -> bool:
        return EXOTIC in (self.unusual.get(("number", column)), self.unusual.get(("integer", column)))

    def staged(self, column: int) -> Staged:
        is_date = "date" in self.uses[column]
        return Staged(
            text=[f"c{column}"] * self.has_text(column),
            typed=[f"t{column}"] * self.is_typed(column),
            date=[f"d{column}", f"o{column}"] * is_date,
            verdict=[f"p{column}", f"r{column}"] * self.has_odd_dates(column),
        )

    def stored(self, column: int) -> list[str]:
        """Returns the columns of `relation` that belong to this source column."""
        return [name for names in self.staged(column) for name in names]

    def cell_columns(self, column: int) -> list[str]:
        """Returns the staged columns that a cell may be in. Each filled cell is in exactly one of them."""
        staged = self.staged(column)
        return staged.typed + (staged.text or staged.date)

    def present(self, column: int) -> str:
        return any_of(f"{name} IS NOT NULL" for name in self.cell_columns(column))

    def written(self, column: int) -> str:
        """Returns the staged column with the original text of the cells that were not converted on reading."""
        return f"c{column}" if self.has_text(column) else f"o{column}"

    def is_among(self, column: int, spellings: Collection[str]) -> str:
        text = f"trim({self.written(column)})" if self.source.options.keep_spaces else self.written(column)
        return f"{text} IN ({', '.join(map(self.sql.literal, sorted(spellings)))})"

    def has_value(self, column: int) -> str:
        """Returns the SQL condition that the cell is neither blank nor one of the column's `missing_values`."""
        if not self.missing.get(column):
            return self.present(column)
        is_missing = case((self.is_among(column, self.missing_values[column]), 1), otherwise=0)
        return f"({self.present(column)} AND {is_missing} = 0)"

    def with_typed(self, column: int, reading: Reading) -> Reading:
        """Extends a reading of the column's text to the cells that were converted on reading."""
        if not self.is_typed(column):
            return reading
        if self.filled.get(column, -1) == self.typed.get(column):
            return Reading(f"t{column}")
        return Reading(f"coalesce(t{column}, {reading.value})", reading.problem)

    def text(self, column: int) -> Reading:
        return Reading(f"c{column}")

    def limited(self, column: int, length: int, *, cut: bool) -> Reading:
        if self.unusual.get(("length", column), 0) <= length:
            return self.text(column)
        too_long = case((f"length(c{column}) > {length}", problem(Reason.CUT if cut else Reason.TOO_LONG, column)))
        return Reading(f"substring(c{column}, 1, {length})" if cut else f"c{column}", too_long)

    def moment(self, column: int, detail: int = dates.WHOLE_DATE) -> Reading:
        """Reads the cell as a datetime. A date less complete than `detail` is a problem."""
        if not self.has_odd_dates(column):
            return Reading(f"d{column}")
        unreadable = (f"d{column} IS NULL", problem(f"r{column}", column))
        partial = (f"p{column} < {detail}", problem(Reason.PARTIAL_DATE, column))
        return Reading(case((f"p{column} >= {detail}", f"d{column}")), case(unreadable, partial))

    def decimal(self, column: int) -> Reading:
        """Reads the cell as a number, kept as text in plain form so that no digit is lost."""
        if self.marks.get(column, "point") == "point" and not self.unusual.get(("number", column)):
            return self.text(column)
        return self._number(column, "number")

    def integer(self, column: int) -> Reading:
        if not self.unusual.get(("integer", column)):
            return Reading(self.sql.cast(f"c{column}", "integer"))
        return self._number(column, "integer")

    def _number(self, column: int, use: Use) -> Reading:
        mark, exotic = self.marks.get(column, "point"), self.has_exotic_numbers(column)
        return read_number(self.sql, f"c{column}", use, mark, str(column + 1), exotic=exotic)


def read_number(sql: Dialect, text: str, use: Use, mark: DecimalMark, position: str, *, exotic: bool) -> Reading:
    """Reads text in any number format as a plain number or an integer. `position` is its column, counted from 1."""
    value, respelt = numbers.number(sql, text, mark, exotic=exotic), numbers.respelt(sql, text) if exotic else text
    causes = {Reason.IN_BRACKETS: numbers.is_in_brackets, Reason.MINUS_AFTER: numbers.has_minus_after} if exotic else {}
    if use == "integer":
        value, otherwise = numbers.integer(sql, value), Reason.NOT_AN_INTEGER
    else:
        causes[Reason.OTHER_DECIMAL_MARK], otherwise = numbers.is_comma, Reason.NOT_A_NUMBER
    known_causes = [case((fits(sql, respelt), problem(cause))) for cause, fits in causes.items()]
    reason = coalesce([*known_causes, problem(otherwise)])
    return Reading(value, case((f"{text} IS NOT NULL AND {value} IS NULL", f"{reason} + {position}")))
