"""SQL Server's types, and its rules for casting to them."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from suture.core.sql import Dialect, numbers
from suture.core.sql.ohdsi.markup import refusal
from suture.core.sql.ohdsi.tokens import Group, Node, Token, flat, key_at
from suture.core.sql.ohdsi.values import Target, Value, ValueType, filled

_TEXTS = {"VARCHAR", "NVARCHAR", "CHAR", "NCHAR", "TEXT", "NTEXT", "UNIQUEIDENTIFIER"}
_INTEGERS = {"INT": "INTEGER", "INTEGER": "INTEGER", "BIGINT": "BIGINT"}
_INTEGERS |= dict.fromkeys(("SMALLINT", "TINYINT", "BIT"), "SMALLINT")
_DATETIMES = {"DATETIME", "DATETIME2", "SMALLDATETIME", "TIMESTAMP"}
_NO_EQUAL = {"BINARY", "VARBINARY", "IMAGE", "XML", "DATETIMEOFFSET", "SQL_VARIANT", "ROWVERSION", "HIERARCHYID"}
_YEAR_FIRST = re.compile(r" *([0-9]{4})(?:([0-9]{2})([0-9]{2})|[-/]([0-9]{1,2})[-/]([0-9]{1,2}))([ T].*)?")
_TRUNCATED = "CAST(trunc(CAST({0} AS DOUBLE PRECISION)) AS {type})"
# A float would lose the last digits of a long id.
_TRUNCATED_IF_SHORT = (
    f"CASE WHEN abs(CAST({{0}} AS DOUBLE PRECISION)) < 1e15 THEN {_TRUNCATED} ELSE CAST({{0}} AS {{type}}) END"
)


class SqlType(NamedTuple):
    written: str
    """SQL Server's name for it, in capitals."""
    sql: str
    """As the engine writes it."""
    holds: ValueType
    length: str = ""
    """The most characters that text may have."""


def read_type(nodes: Sequence[Node], line: int, sql: Dialect) -> tuple[SqlType, Sequence[Node]]:
    """Returns the type that the nodes start with, and the nodes after it."""
    if not nodes or not isinstance(first := nodes[0], Token):
        raise refusal("a type is missing here", line, "Fix the syntax.")
    name, used = first.name.upper(), 1 + (key_at(nodes, 1) == "PRECISION")
    size = ""
    if used < len(nodes) and isinstance(group := nodes[used], Group):
        size, used = "".join(token.text for token in flat(group.nodes)), used + 1
    if name in _NO_EQUAL:
        raise refusal(f"the type {name} cannot be translated", first.line, "Use text, a number, a date or a datetime.")
    if not re.fullmatch(r"\w+", name) or not re.fullmatch(r"(?i)|max|[0-9]+(,[0-9]+)?", size):
        raise refusal("this type cannot be read", first.line, "Fix the syntax.")
    return _type(name, size, sql), nodes[used:]


def _type(name: str, size: str, sql: Dialect) -> SqlType:
    if name in _TEXTS:
        length = size if size.isdigit() else ""
        return SqlType(name, f"VARCHAR({length})" if length else sql.types["text"], "text", length)
    if name in _INTEGERS:
        return SqlType(name, _INTEGERS[name], "integer")
    if name in ("FLOAT", "REAL", "DOUBLE"):
        return SqlType(name, sql.types["float"], "fraction")
    if name in ("NUMERIC", "DECIMAL", "MONEY", "SMALLMONEY"):
        size = "19,4" if name.endswith("MONEY") else f"{size},0" if size.isdigit() else size
        return SqlType(name, f"DECIMAL({size})" if size else sql.types["decimal"], "fraction")
    if name in _DATETIMES:
        return SqlType(name, sql.types["datetime"], "datetime")
    return SqlType(name, f"{name}({size})" if size else name, "date" if name == "DATE" else None)


def cast(value: Value, to: SqlType, target: Target) -> Value:
    """Casts as SQL Server does: text is cut to its length, and an integer loses the fraction without rounding."""
    if to.holds == "text":
        text = as_text(value, target) if value.type != "text" and not value.is_null else _plain_text(value, target)
        return filled(f"left({{0}}, {to.length})", text, gives="text") if to.length else text
    template = "CAST({0} AS {type})"
    if to.written == "BIT":
        template = "CAST(abs(sign(CAST({0} AS DOUBLE PRECISION))) AS {type})"
    elif to.holds == "integer" and value.type in (None, "fraction", "text") and not value.is_null:
        template = _TRUNCATED_IF_SHORT if to.sql == "BIGINT" else _TRUNCATED
    elif to.holds in ("date", "datetime") and value.type in ("text", None) and not value.is_null:
        value = _iso_literal(value)
        template = template if value.literal else target.as_moment
    return _without_stand_ins(filled(template.replace("{type}", to.sql), value, gives=to.holds))


def column_cast(column: Token, to: SqlType) -> str:
    """Returns what ALTER COLUMN needs after its type, so that a change to integers drops fractions."""
    template = _TRUNCATED_IF_SHORT if to.sql == "BIGINT" else _TRUNCATED
    return f" USING {template.format(column.text, type=to.sql)}" if to.holds == "integer" else ""


def try_cast(value: Value, to: SqlType, target: Target) -> Value:
    """Casts to a number, giving null for text that is not one. For other types it is CAST, as in SqlRender."""
    if to.holds not in ("integer", "fraction") or value.is_null or value.type in ("integer", "fraction"):
        return cast(value, to, target)
    fits = is_number(value, target, "[+-]?[0-9]+" if to.holds == "integer" else numbers.PLAIN)
    if value.type != "text":
        fits = filled(f"NOT {target.is_text} OR {{1}}", value, fits)
    return cast(filled("CASE WHEN {0} THEN {1} END", fits, value, gives=value.type), to, target)


def is_number(value: Value, target: Target, pattern: str = numbers.PLAIN) -> Value:
    """Returns the condition that a value, without the spaces around it, is written as a number."""
    return filled(target.sql.matches("trim({0})", pattern), _plain_text(value, target))


def as_text(value: Value, target: Target) -> Value:
    """Returns the value as text, for a function that SQL Server lets take any type."""
    if value.type == "text":
        return value
    if value.type in (None, "fraction") and not value.is_null:
        return _without_stand_ins(filled(target.number_as_text, value, gives="text"))
    return _plain_text(value, target)


def as_count(value: Value, target: Target) -> Value:
    """Returns the value as a 32-bit integer, which is what functions take for a length or a number of days."""
    if re.fullmatch("-?[0-9]+", "".join(token.text for token in value.tokens)):
        return value
    return cast(value, _type("INT", "", target.sql), target)


def as_date(value: Value, target: Target) -> Value:
    return _as_moment(value, "DATE", target)


def as_datetime(value: Value, target: Target) -> Value:
    return _as_moment(value, "DATETIME", target)


def _as_moment(value: Value, name: str, target: Target) -> Value:
    to = _type(name, "", target.sql)
    if value.type == to.holds:
        return value
    if value.type in ("integer", "fraction"):
        line = max(token.line for token in value.tokens)
        raise refusal("a number is used as a date", line, "SQL Server's day 0 is '1900-01-01'. Write the date.")
    return cast(value, to, target) if value.type else filled(f"CAST({{0}} AS {to.sql})", value, gives=to.holds)


def _plain_text(value: Value, target: Target) -> Value:
    return _without_stand_ins(filled(target.sql.cast("{0}", "text"), value, gives="text"))


def _without_stand_ins(value: Value) -> Value:
    """Forgets the stand-ins within a cast, since they no longer decide its type."""
    if not value.is_widened:
        return value
    return value._replace(tokens=[token._replace(stand_in=None) for token in value.tokens])


def _iso_literal(value: Value) -> Value:
    """Rewrites a date in quotes as YYYY-MM-DD. How SQL Server reads other orders depends on its language."""
    if not (token := value.literal):
        return value
    if not (found := _YEAR_FIRST.fullmatch(token.content)):
        raise refusal("this date does not start with its year", token.line, "Write it as YYYY-MM-DD or YYYYMMDD.")
    year, month, day = filter(None, found.groups()[:5])
    time = (found[6] or "").replace("'", "''")
    return Value([token._replace(text=f"'{year}-{month:0>2}-{day:0>2}{time}'")], "text")
