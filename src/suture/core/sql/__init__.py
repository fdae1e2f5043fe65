"""SQL that means the same on every engine: standard SQL, plus the few expressions of `Dialect`.

Patterns use only what RE2, PostgreSQL and Java agree on: no backslashes, lazy repeats or look-around.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from suture.core.schema import Column, Type

if TYPE_CHECKING:
    from sqlglot import exp
    from sqlglot.tokenizer_core import Token


class Dialect:
    """Writes SQL expressions for DuckDB. Methods take and return SQL text. Other engines override what differs."""

    name: ClassVar[str] = "duckdb"
    types: ClassVar[Mapping[Type, str]] = {
        "text": "VARCHAR",
        "integer": "BIGINT",
        "float": "DOUBLE",
        "date": "DATE",
        "datetime": "TIMESTAMP",
        "decimal": "DECIMAL(38, 10)",
        "boolean": "BOOLEAN",
    }
    temporary: ClassVar[str] = "TABLE"
    """Whether a script keeps a query's rows in a temporary TABLE or a temporary VIEW."""
    failure: ClassVar[str] = "error({})"
    """An expression that fails with a message."""
    most_counted_apart: ClassVar[int] = 64
    """The most columns to count one by one. That runs faster than unpivoting them, but takes longer to plan."""
    takes_plain_cells: ClassVar[bool] = True
    """Whether the engine uses `Scan.plain`."""
    keeps_row_order: ClassVar[bool] = True
    """Whether a window without ORDER BY keeps the order of a table or a sorted subquery."""
    skips_empty_blocks: ClassVar[bool] = True
    """Whether a filter on a column skips the blocks in which that column is all null."""
    stacks_tables: ClassVar[bool] = False
    """Whether a query is so slow to start that it is quicker to stack several tables and count them in one."""
    has_union_by_name: ClassVar[bool] = True
    has_escaped_strings: ClassVar[bool] = False
    """Whether a backslash is an escape in every string, and double quotes make a string too."""
    inserts_from_subquery: ClassVar[bool] = True
    """Whether a tracked INSERT needs its SELECT in a subquery, for a failed cast still to name its column."""
    pads_inserts: ClassVar[bool] = False
    """Whether an INSERT with no list of columns may give values for only the first ones."""
    star_exclusion: ClassVar[str | None] = "EXCLUDE"
    """The word that leaves columns out of `*`, if there is one."""
    unnest: ClassVar[str] = "unnest"
    """The function that gives a row for each element of an array."""
    wide_integer: ClassVar[str] = "BIGINT"
    """A type for 64-bit integers whose sum does not overflow."""
    row_number: ClassVar[str] = "(rowid + 1)"
    """The number, from 1, of a row of a work table that `for_numbering` filled."""
    row_makers: ClassVar[Sequence[str]] = ()
    """Table functions that scripts may call, besides those of every engine."""

    def unsupported(
        self, tokens: Sequence["Token"], tree: "exp.Expr | None", has_parameters: bool
    ) -> Iterable[tuple[str, str]]:
        """Says what is wrong with a script's statement on this engine alone, each time with advice."""
        return ()

    def quote(self, name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

    def literal(self, text: str) -> str:
        return "'" + text.replace("'", "''") + "'"

    def cast(self, value: str, to: Type) -> str:
        return f"CAST({value} AS {self.types[to]})"

    def column_type(self, column: Column) -> str:
        """Returns a column's SQL type. Text gets no length, so that storing it can never cut it."""
        if column.type == "decimal" and column.length:
            return f"DECIMAL({column.length}, {column.scale})"
        return self.types[column.type]

    def null(self, of: Type) -> str:
        return self.cast("NULL", of)

    def concat(self, texts: Sequence[str]) -> str:
        """Joins the texts, skipping nulls."""
        return f"concat({', '.join(texts)})"

    def matches(self, text: str, pattern: str) -> str:
        """Returns a SQL condition that the whole text fits the regular expression."""
        return f"regexp_full_match({text}, {self.literal(pattern)})"

    def has_nul(self, text: str) -> str | None:
        """Returns a SQL condition that the text has the character U+0000, or None if this engine's text cannot."""
        return f"instr({text}, chr(0)) > 0"

    def rewrite(self, text: str, pattern: str, replacement: str) -> str:
        """Rewrites text that matches the whole pattern. `\\1` in the replacement is the first group."""
        return f"regexp_replace({text}, {self.literal(f'^{pattern}$')}, {self.literal(replacement)})"

    def remove(self, text: str, pattern: str) -> str:
        """Removes every match of the pattern from the text."""
        return f"regexp_replace({text}, {self.literal(pattern)}, '', 'g')"

    def iso_moment(self, text: str, pattern: str) -> str:
        """Casts text that fits the ISO pattern to a datetime, or gives null. It may read other valid ISO dates too."""
        # A bare date, the common case, is cast in half the time that the pattern takes.
        bare = f"strlen({text}) = 10 AND {text} LIKE '____-__-__' AND {text} BETWEEN '1' AND ':'"
        day = self.cast(f"TRY_CAST({text} AS DATE)", "datetime")
        return case((bare, day), (self.matches(text, pattern), self.cast(text, "datetime")))

    def whole_float(self, value: str, decimal: str) -> str:
        """Casts a float that has no fraction to a decimal type, keeping every digit."""
        return f"CAST({value} AS {decimal})"

    def datetime_text(self, moment: str) -> str:
        return self.cast(moment, "text")

    def years_before(self, day: str, years: str) -> str:
        return f"({day} - to_years(CAST({years} AS INTEGER)))"

    def add_days(self, day: str, days: str) -> str:
        return f"({day} + CAST({days} AS INTEGER))"

    def days_between(self, earlier: str, later: str) -> str:
        """Counts the days from one date to another, as an integer."""
        return f"({later} - {earlier})"

    def bytewise(self, text: str) -> str:
        """Makes text sort by its bytes, whatever the database's locale."""
        return text

    def contains_in_any_case(self, text: str, part: str) -> str:
        return f"position(lower({part}) IN lower({text})) > 0"

    def count_where(self, condition: str) -> str:
        """Counts the rows that meet a condition. The result may be null instead of 0."""
        return f"count_if({condition})"

    def first(self, value: str, order: str, where: str) -> str:
        """Aggregates to the value, null or not, of the first row that meets the condition."""
        return f"arg_min_null({value}, {order}) FILTER (WHERE {where})"

    def numbered(self, query: str, order: Sequence[str]) -> str:
        """Numbers a query's rows from 1, in a column `n`. The order must have no ties."""
        # A window with its own ORDER BY costs a third more, and may give its rows out of order.
        return f"SELECT row_number() OVER () AS n, * FROM (SELECT * FROM ({query}) q ORDER BY {', '.join(order)}) q"

    def for_numbering(self, query: str, order: Sequence[str]) -> str:
        """Does the same as `numbered` for a query that is staged, whose rows then have `row_number`."""
        # A window runs on one core, and so does the writing of its rows.
        return f"SELECT * FROM ({query}) q ORDER BY {', '.join(order)}"

    def in_order(self, query: str, number: str = "n") -> str:
        """Keeps a simple selection from a table that `for_numbering` filled in that table's order."""
        return query

    def with_previous(self, table: str, value: str, order: str) -> str:
        """A query for each row's value as `this`, and the row before's as `previous`."""
        return f"SELECT {value} AS this, lag({value}) OVER (ORDER BY {order}) AS previous FROM {table}"

    def repeated(self, rows: str, keys: Sequence[str]) -> str:
        """Selects each key that several rows share. Keys with a null are ignored."""
        names = ", ".join(keys)
        if not self.keeps_row_order:
            filled = " AND ".join(f"{key} IS NOT NULL" for key in keys)
            return f"SELECT {names} FROM {rows} r WHERE {filled} GROUP BY {names} HAVING count(*) > 1"
        # Sorting takes a third of the time of grouping where nearly every row is a group of its own.
        same = " AND ".join(f"{key} = lag({key}) OVER ()" for key in keys)
        return f"SELECT DISTINCT {names} FROM (SELECT {names} FROM {rows} r ORDER BY {names}) r QUALIFY {same}"

    def whole_row(self, tables: Sequence[str]) -> str | None:
        """Gives one value for all the columns of these joined tables, to find rows that have several matches.

        None if the engine does not need it, because it runs a subquery that counts matches as a join.
        """
        return None

    def checksum(self, values: Sequence[str]) -> str:
        """Aggregates the rows to a checksum that depends neither on their order nor on the engine's version."""
        texts = (self.cast(value, "text") for value in values)
        row = ", ".join(f"length({text}), ':', {text}, ';'" for text in texts)
        return f"sum(md5_number_lower(concat({row})))"

    def hash(self, values: Sequence[str]) -> str:
        """Hashes values to a BIGINT that is not negative. Values that are equal give the same."""
        return f"CAST(hash({', '.join(values)}) >> 1 AS BIGINT)"

    def digest(self, text: str) -> str:
        """Hashes text to 60 bits, which are the same on every engine and in every version."""
        return f"CAST('0x' || left(md5({text}), 15) AS BIGINT)"

    def seconds(self, moment: str) -> str:
        """Counts the whole seconds from 1970 to a datetime, as a BIGINT."""
        return f"CAST(floor(epoch({moment})) AS BIGINT)"

    def hash_of_set(self, value: str) -> str:
        """Aggregates integers to a hash that does not depend on their order."""
        return self.hash([f"sum(CAST({self.hash([value])} AS {self.wide_integer}))"])

    def shift_right(self, value: str, bits: int) -> str:
        return f"({value} >> {bits})"

    def bit_count(self, bits: str) -> str:
        return f"bit_count({bits})"

    def add_column(self, table: str, column: Column) -> str:
        return f"ALTER TABLE {table} ADD COLUMN {self.quote(column.name)} {self.column_type(column)}"

    def retype_column(self, table: str, column: Column) -> str:
        return f"ALTER TABLE {table} ALTER COLUMN {self.quote(column.name)} TYPE {self.column_type(column)}"

    def spread(self, relation: str, shared: Mapping[str, str], varying: Mapping[str, Sequence[str]]) -> str:
        """Unpivot: give a row for each position of the equally long `varying` lists, with the `shared` values."""
        columns = [f"{value} AS {name}" for name, value in shared.items()]
        columns += [f"unnest([{', '.join(values)}]) AS {name}" for name, values in varying.items()]
        return f"SELECT {', '.join(columns)} FROM {relation}"


def case(*branches: tuple[str, object], otherwise: object = None) -> str:
    whens = " ".join(f"WHEN {condition} THEN {value}" for condition, value in branches)
    return f"CASE {whens}{'' if otherwise is None else f' ELSE {otherwise}'} END"


def coalesce(values: Iterable[str | None], otherwise: str = "NULL") -> str:
    present = list(dict.fromkeys(value for value in values if value))
    return f"coalesce({', '.join(present)})" if len(present) > 1 else present[0] if present else otherwise


def word_and_bit(number: str) -> tuple[str, str]:
    """Places an integer in a bitmap of 32-bit words. Gives the first integer of its word, and its bit in that word."""
    # This needs no `>>`, which Spark misreads in a statement with an array.
    return f"({number} & -32)", f"(CAST(1 AS BIGINT) << CAST({number} & 31 AS INTEGER))"


def any_of(conditions: Iterable[str]) -> str:
    return "(" + (" OR ".join(conditions) or "FALSE") + ")"


def union_all(queries: Sequence[str]) -> str:
    # Halving keeps the parser's recursion shallow when there are thousands.
    if len(queries) <= 16:
        return " UNION ALL ".join(queries)
    middle = len(queries) // 2
    return f"({union_all(queries[:middle])}) UNION ALL ({union_all(queries[middle:])})"
