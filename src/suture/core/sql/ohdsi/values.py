"""A translated expression with what is known of its type, and the SQL in which the engines differ."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from suture.core.sql import Dialect
from suture.core.sql.ohdsi.markup import refusal
from suture.core.sql.ohdsi.tokens import Token

ValueType = Literal["text", "integer", "fraction", "date", "datetime"] | None
"""`fraction` is a decimal or a float. None means that only the engine knows, as for any column."""

_MOST_TOKENS = 100_000


class Value(NamedTuple):
    tokens: list[Token]
    type: ValueType = None

    @property
    def literal(self) -> Token | None:
        """Its token, if it is one string or one number."""
        return self.tokens[0] if len(self.tokens) == 1 and self.tokens[0].kind in ("string", "number") else None

    @property
    def is_null(self) -> bool:
        return len(self.tokens) == 1 and self.tokens[0].key == "NULL"

    @property
    def is_number_in_quotes(self) -> bool:
        """Whether it is a string such as '1', which SQL Server turns into a number when it meets one."""
        return bool(self.literal and re.fullmatch(r"' *[+-]?[0-9.]+ *'", self.literal.text))

    @property
    def is_widened(self) -> bool:
        """Whether it may be an integer on SQL Server, and yet a decimal or a float on the engine."""
        return any(token.stand_in is not None for token in self.tokens)

    def with_server_type(self) -> "Value":
        """Returns an expression that has, on the engine, the type that this one has on SQL Server."""
        tokens = (each for token in self.tokens for each in ([token] if token.stand_in is None else token.stand_in))
        # Only the type matters, and adding cannot fail on a zero.
        return Value([token._replace(text="+") if token.key in ("/", "//", "%") else token for token in tokens])

    def on_any_line(self) -> "Value":
        """Returns a copy that does not pull what follows it down to a later line."""
        return self._replace(tokens=[token._replace(line=0) for token in self.tokens])

    def typed_like(self, other: "Value") -> "Value":
        """Returns it marked as having, on SQL Server, the type of another expression."""
        first, *rest = self.tokens
        stand_in = tuple(filled("({0})", other.with_server_type()).tokens)
        return Value([first._replace(stand_in=stand_in), *(token._replace(stand_in=()) for token in rest)], self.type)


def filled(template: str, *values: Value, gives: ValueType = None) -> Value:
    """Returns the template with the values for `{0}`, `{1}` and so on. Name them in order, so they keep their lines."""
    tokens: list[Token] = []
    for position, part in enumerate(re.split(r"\{([0-9])\}", template)):
        if position % 2:
            first, *rest = values[int(part)].tokens
            tokens += [first._replace(space=""), *rest]
        elif part:
            tokens.append(Token("sql", part, space=""))
    if len(tokens) > _MOST_TOKENS:
        line = max(token.line for token in tokens)
        raise refusal("this expression is too large to translate", line, "Work out its parts in a subquery.")
    return Value(tokens, gives)


def placed(value: Value, first: Token) -> Value:
    """Starts a rewritten expression where the original started."""
    return Value([value.tokens[0]._replace(line=first.line, space=first.space), *value.tokens[1:]], value.type)


def common_type(values: Iterable[Value]) -> ValueType:
    """Returns the type of an expression that gives any one of these values, as COALESCE and CASE do."""
    types = {None if value.is_number_in_quotes else value.type for value in values if not value.is_null}
    if "fraction" in types:
        return "fraction"
    if types <= {"text", None} and "text" in types:
        return "text"
    return types.pop() if len(types) == 1 else None


class Target(NamedTuple):
    """How one engine writes what the engines write differently. `{0}` stands for a value."""

    sql: Dialect
    divide: str
    """The operator that drops the remainder if both its sides are integers."""
    is_integer: str
    is_fraction: str
    is_text: str
    is_date: str
    fail_if: str
    """Fails with the text `{message}` if a condition is true, and is otherwise null."""
    number_as_text: str
    """Writes a float that has no fraction as 72, and not as 72.0."""
    as_decimal: str
    """Gives a float the digits with which it is written, so that 2.675 is rounded up."""
    as_moment: str
    """Casts to the type `{type}`, and reads 20200131 too."""
    date_as_text: dict[int, str]
    """By the number of CONVERT's style."""
    widens_sums: bool
    """Whether the sum of 64-bit integers is a decimal."""
    converts_text: bool
    """Whether the engine turns text into a number unasked, to compare it or to store it."""
    like_has_escape: bool
    """Whether a backslash in LIKE's pattern is an escape."""
    whole_rows: Callable[[Sequence[str]], str]
    """Gives a window's sort keys for every column of one table, or of all the tables of a FROM."""

    @classmethod
    def of(cls, sql: Dialect) -> "Target | None":
        """Returns None for an engine that OHDSI SQL is not translated for."""
        return {"duckdb": _duckdb, "postgres": _postgres}.get(sql.name, lambda _: None)(sql)


def failing_if(condition: Value, message: str, value: Value, target: Target) -> Value:
    """Returns the value, as an expression that stops the run on a row that meets the condition."""
    failure = target.fail_if.replace("{message}", target.sql.literal(message))
    return filled(f"CASE WHEN {failure} IS NULL THEN {{1}} END", condition.on_any_line(), value, gives=value.type)


def _duckdb(sql: Dialect) -> Target:
    text = "CAST({0} AS VARCHAR)"
    layouts = {23: "%Y-%m-%d", 112: "%Y%m%d", 120: "%Y-%m-%d %H:%M:%S"}
    return Target(
        sql,
        divide="//",
        is_integer="typeof({0}) LIKE '%INT%'",
        is_fraction="regexp_matches(typeof({0}), '^(DECIMAL|DOUBLE|FLOAT)')",
        is_text="typeof({0}) = 'VARCHAR'",
        is_date="typeof({0}) = 'DATE'",
        fail_if="CASE WHEN {0} THEN error({message}) END",
        number_as_text=f"CASE WHEN typeof({{0}}) = 'DOUBLE' THEN regexp_replace({text}, '[.]0$', '') ELSE {text} END",
        as_decimal=f"CAST({text} AS DECIMAL(38, 15))",
        as_moment=f"coalesce(TRY_CAST({{0}} AS {{type}}), CAST(strptime({text}, '%Y%m%d') AS {{type}}))",
        date_as_text={style: f"strftime({{0}}, '{layout}')" for style, layout in layouts.items()},
        widens_sums=False,
        converts_text=True,
        like_has_escape=False,
        # One window can have only one COLUMNS.
        whole_rows=lambda tables: f"row(*COLUMNS({'*' if tables[1:] else f'{tables[0]}.*'}))",
    )


def _postgres(sql: Dialect) -> Target:
    layouts = {23: "YYYY-MM-DD", 112: "YYYYMMDD", 120: "YYYY-MM-DD HH24:MI:SS"}
    return Target(
        sql,
        divide="/",
        is_integer="CAST(pg_typeof({0}) AS TEXT) IN ('smallint', 'integer', 'bigint')",
        is_fraction="CAST(pg_typeof({0}) AS TEXT) IN ('numeric', 'real', 'double precision')",
        is_text="CAST(pg_typeof({0}) AS TEXT) IN ('text', 'character varying', 'character')",
        is_date="CAST(pg_typeof({0}) AS TEXT) = 'date'",
        fail_if="CAST(CASE WHEN {0} THEN {message} END AS INTEGER)",
        number_as_text="CAST({0} AS TEXT)",
        as_decimal="CAST(CAST({0} AS TEXT) AS NUMERIC)",
        as_moment="CAST({0} AS {type})",
        date_as_text={style: f"to_char({{0}}, '{layout}')" for style, layout in layouts.items()},
        widens_sums=True,
        converts_text=False,
        like_has_escape=True,
        whole_rows=lambda tables: ", ".join(f"{table}.*" for table in tables),
    )
