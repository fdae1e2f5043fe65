"""SQL Server's functions. One that is not listed here goes to the engine as it is written, as in SqlRender."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from suture.core.errors import ScriptError, listed
from suture.core.sql.ohdsi.casts import as_count, as_date, as_datetime, as_text, is_number
from suture.core.sql.ohdsi.markup import refusal
from suture.core.sql.ohdsi.tokens import Token, comma_separated
from suture.core.sql.ohdsi.values import Target, Value, ValueType, common_type, failing_if, filled, placed


class Call(NamedTuple):
    name: Token
    arguments: list[Value]
    as_written: Value
    """The whole call and its OVER clause, with only its arguments translated."""
    target: Target

    def renamed(self, name: str, gives: ValueType) -> Value:
        return Value([self.name._replace(text=name), *self.as_written.tokens[1:]], gives)

    def refusal(self, what: str, advice: str) -> ScriptError:
        return refusal(f"{self.name.key} {what}", self.name.line, advice)


Converter = Callable[[Value, Target], Value]


def _as_float(value: Value, target: Target) -> Value:
    return filled(target.sql.cast("{0}", "float"), value)


def _as_length(value: Value, target: Target) -> Value:
    """SQL Server fails on a negative length, where the engines would count from the other end."""
    length = as_count(value, target)
    if length.literal:
        return length
    return failing_if(filled("{0} < 0", length), "LEFT, RIGHT or SUBSTRING was given a negative length", length, target)


class _Template(NamedTuple):
    sql: str
    takes: Sequence[Converter]
    gives: ValueType


# The text before the start is cut off last, because DuckDB counts a start below 1 from the end.
_SUBSTRING = (
    "substr(left({0}, CASE WHEN {1} + {2} < 1 THEN 0 ELSE {1} + {2} - 1 END), CASE WHEN {1} < 1 THEN 1 ELSE {1} END)"
)
_CHARINDEX_FROM = "coalesce(nullif(POSITION({0} IN substr({1}, greatest({2}, 1))), 0) + greatest({2}, 1) - 1, 0)"
# SQL Server never finds empty text, and the engines always do.
_UNLESS_EMPTY = "(%s * least(length({0}), 1))"
_MONTH_END = "CAST(date_trunc('month', {0}) + (%s) * INTERVAL '1 month' - INTERVAL '1 day' AS DATE)"
_TEMPLATES: dict[str, list[_Template]] = {
    "CHARINDEX": [
        _Template(_UNLESS_EMPTY % "POSITION({0} IN {1})", [as_text, as_text], "integer"),
        _Template(
            "CASE WHEN {0} || {1} || {2} IS NOT NULL THEN " + _UNLESS_EMPTY % _CHARINDEX_FROM + " END",
            [as_text, as_text, as_count],
            "integer",
        ),
    ],
    "DATEFROMPARTS": [_Template("make_date({0}, {1}, {2})", [as_count] * 3, "date")],
    "DATETIMEFROMPARTS": [
        _Template("make_timestamp({0}, {1}, {2}, {3}, {4}, {5} + {6} * 0.001)", [as_count] * 7, "datetime")
    ],
    "EOMONTH": [
        _Template(_MONTH_END % "1", [as_datetime], "date"),
        _Template(_MONTH_END % "{1} + 1", [as_datetime, as_count], "date"),
    ],
    "GETDATE": [_Template("LOCALTIMESTAMP", [], "datetime")],
    "LEFT": [_Template("left({0}, {1})", [as_text, _as_length], "text")],
    "LEN": [_Template("length(rtrim({0}, ' '))", [as_text], "integer")],
    "LOG": [
        _Template("ln({0})", [_as_float], "fraction"),
        _Template("(ln({0}) / ln({1}))", [_as_float] * 2, "fraction"),
    ],
    "LOG10": [_Template("log10({0})", [_as_float], "fraction")],
    "NEWID": [_Template("CAST(gen_random_uuid() AS TEXT)", [], "text")],
    "POWER": [_Template("power({0}, {1})", [_as_float] * 2, "fraction")],
    "RAND": [_Template("random()", [], "fraction")],
    "RIGHT": [_Template("right({0}, {1})", [as_text, _as_length], "text")],
    "SQUARE": [_Template("power({0}, 2)", [_as_float], "fraction")],
    "SUBSTRING": [_Template(_SUBSTRING, [as_text, as_count, _as_length], "text")],
    # Unless it is told what to trim, DuckDB also trims spaces such as the non-breaking one.
    **{name: [_Template(f"{name.lower()}({{0}}, ' ')", [as_text], "text")] for name in ("LTRIM", "RTRIM")},
    **{
        part: [_Template(f"CAST(EXTRACT({part} FROM {{0}}) AS INTEGER)", [as_date], "integer")]
        for part in ("YEAR", "MONTH", "DAY")
    },
}
_TEMPLATES |= dict.fromkeys(("GETUTCDATE", "SYSDATETIME", "SYSUTCDATETIME"), _TEMPLATES["GETDATE"])

_NAMES = {"COUNT_BIG": "count", "STDEV": "stddev_samp", "STDEVP": "stddev_pop", "VAR": "var_samp", "VARP": "var_pop"}
_RESULTS: dict[str, ValueType] = {
    **dict.fromkeys(("COUNT", "COUNT_BIG", "ROW_NUMBER", "RANK", "DENSE_RANK", "NTILE"), "integer"),
    **dict.fromkeys(("LOWER", "UPPER", "REPLACE", "REVERSE"), "text"),
    **dict.fromkeys(("AVG", "STDEV", "STDEVP", "VAR", "VARP", "SQRT", "EXP", "PI"), "fraction"),
    **dict.fromkeys(("SIN", "COS", "TAN", "ASIN", "ACOS", "ATAN"), "fraction"),
}
_LIKE_THEIR_FIRST_ARGUMENT = {"ABS", "MIN", "MAX", "NULLIF", "LAG", "LEAD", "FIRST_VALUE", "LAST_VALUE"}
# The engines lack these, or have a function of the same name that does something else.
_NO_EQUAL = {
    *("BINARY_CHECKSUM", "CHECKSUM", "CHOOSE", "DATALENGTH", "DATENAME", "DATETRUNC", "FORMAT", "IDENTITY", "ISDATE"),
    *("OBJECT_ID", "OPENJSON", "OPENQUERY", "OPENROWSET", "PARSE", "PATINDEX", "QUOTENAME", "SCOPE_IDENTITY", "STR"),
    *("STRING_SPLIT", "STUFF", "TRY_PARSE"),
}
_DATE_PARTS = {
    "year": ("yy", "yyyy"),
    "quarter": ("qq", "q"),
    "month": ("mm", "m"),
    "week": ("wk", "ww"),
    "day": ("dd", "d"),
    "hour": ("hh",),
    "minute": ("mi", "n"),
    "second": ("ss", "s"),
    "millisecond": ("ms",),
}
_SECONDS = {"hour": "3600", "minute": "60", "second": "1", "millisecond": "0.001"}
_YEAR = "EXTRACT(YEAR FROM {0})"
# Each numbers the years, weeks and so on, so that a difference counts the boundaries between two moments.
_PERIOD_NUMBERS = {
    "year": _YEAR,
    "quarter": f"{_YEAR} * 4 + EXTRACT(QUARTER FROM {{0}})",
    "month": f"{_YEAR} * 12 + EXTRACT(MONTH FROM {{0}})",
    # This day is a Sunday, on which DATEDIFF starts a week.
    "week": "floor(({0} - DATE '0001-01-07') / 7.0)",
    "day": "{0}",
}


def translated(call: Call) -> Value:
    name = call.name.key
    if name in _NO_EQUAL:
        raise call.refusal("cannot be translated", "Write it with other functions, or in a script without `dialect`.")
    if name in _SPECIAL:
        counts, translate = _SPECIAL[name]
        _check_count(call, counts)
        return translate(call)
    if name in _TEMPLATES:
        _check_count(call, [len(template.takes) for template in _TEMPLATES[name]])
        template = next(each for each in _TEMPLATES[name] if len(each.takes) == len(call.arguments))
        values = [convert(value, call.target) for convert, value in zip(template.takes, call.arguments, strict=True)]
        is_plain = name == "SUBSTRING" and values[1].literal
        return filled("substr({0}, {1}, {2})" if is_plain else template.sql, *values, gives=template.gives)
    gives = _RESULTS.get(name)
    if name == "COALESCE" or name in _LIKE_THEIR_FIRST_ARGUMENT:
        gives = common_type(call.arguments if name == "COALESCE" else call.arguments[:1])
    return call.renamed(_NAMES.get(name, call.name.text), gives)


def _check_count(call: Call, counts: Sequence[int]) -> None:
    if len(call.arguments) not in counts:
        wanted = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
        raise call.refusal(f"cannot be translated with {len(call.arguments)} arguments", f"Give it {wanted}.")


def _date_part(call: Call, allowed: Sequence[str] = tuple(_DATE_PARTS)) -> str:
    written = "".join(token.text for token in call.arguments[0].tokens).lower()
    for part in allowed:
        if written in (part, *_DATE_PARTS[part]):
            return part
    raise call.refusal("cannot be translated with this date part", f"The parts are {listed(allowed)}.")


def _dateadd(call: Call) -> Value:
    part, (_, count, moment), target = _date_part(call), call.arguments, call.target
    step = "3 month" if part == "quarter" else f"1 {part}"
    # A date comes last in the sum, as it does in the call, so that each stays on its line.
    later = filled(f"({{0}} * INTERVAL '{step}' + {{1}})", as_count(count, target), as_datetime(moment, target))
    if moment.type == "date" and part not in _SECONDS:
        return filled("CAST({0} AS DATE)", later, gives="date")
    return later._replace(type="datetime")


def _datediff(call: Call) -> Value:
    part, moments, target = _date_part(call), call.arguments[1:], call.target
    if part in _SECONDS:
        seconds = f"EXTRACT(EPOCH FROM date_trunc('{part}', {{0}}))"
        start, end = (filled(seconds, as_datetime(moment, target)) for moment in moments)
        return filled(f"CAST(-({{0}} - {{1}}) / {_SECONDS[part]} AS BIGINT)", start, end, gives="integer")
    start, end = (filled(f"({_PERIOD_NUMBERS[part]})", as_date(moment, target)) for moment in moments)
    return filled("CAST(-({0} - {1}) AS INTEGER)", start, end, gives="integer")


def _datepart(call: Call) -> Value:
    part = _date_part(call, ("year", "quarter", "month", "day", "hour", "minute", "second"))
    number = f"CAST(floor(EXTRACT({part.upper()} FROM {{0}})) AS INTEGER)"
    return filled(number, as_datetime(call.arguments[1], call.target), gives="integer")


def _concat(call: Call) -> Value:
    texts = comma_separated(placed(as_text(value, call.target), value.tokens[0]).tokens for value in call.arguments)
    return filled("concat({0})", Value(texts), gives="text")


def _hashbytes(call: Call) -> Value:
    algorithm, value = call.arguments
    if not algorithm.literal or algorithm.literal.content.upper() != "MD5":
        raise call.refusal("can be translated only with 'MD5'", "Use that, or a script without `dialect`.")
    return filled("md5({0})", as_text(value, call.target), gives="text")


def _iif(call: Call) -> Value:
    return filled("CASE WHEN {0} THEN {1} ELSE {2} END", *call.arguments, gives=common_type(call.arguments[1:]))


def _isnull(call: Call) -> Value:
    """SQL Server gives the second value the type of the first, where COALESCE takes the wider of the two types."""
    (first, second), target = call.arguments, call.target
    if second.is_null or first.is_null:
        return call.renamed("coalesce", common_type(call.arguments))
    advice = "Cast one of them, or use COALESCE"
    drops_fraction = "ISNULL of an integer and a number of another type drops the fraction only on SQL Server"
    if (first.type, second.type) == ("integer", "fraction"):
        raise refusal(drops_fraction, call.name.line, f"{advice}.")
    is_date = filled(target.is_date, first).on_any_line()
    if first.type in (None, "integer") and second.type in (None, "fraction"):
        types = (
            filled(target.is_integer, first.with_server_type()),
            filled(target.is_fraction, second.with_server_type()),
        )
        first = failing_if(filled("{0} AND {1}", *types), f"{drops_fraction}. {advice}", first, target)
    if first.type == "date" and second.type != "integer":
        second = as_date(second, target)
    elif first.type is None and second.type == "datetime":
        second = filled("CASE WHEN {0} THEN date_trunc('day', {1}) ELSE {1} END", is_date, second, gives="datetime")
    elif first.type is None and second.type is None:
        has_time = target.sql.matches(target.sql.cast("{1}", "text"), ".* .*[1-9].*")
        drops_time = f"ISNULL of a date and a datetime drops the time only on SQL Server. {advice}"
        second = failing_if(filled(f"{{0}} AND {has_time}", is_date, second), drops_time, second, target)
    return filled("coalesce({0}, {1})", first, second, gives=common_type([first, second]))


def _isnumeric(call: Call) -> Value:
    return filled("CASE WHEN {0} THEN 1 ELSE 0 END", is_number(call.arguments[0], call.target), gives="integer")


def _round(call: Call) -> Value:
    (value, digits), target = call.arguments, call.target
    rounded = filled("round({0}, {1})", filled(target.as_decimal, value), as_count(digits, target), gives="fraction")
    return filled("CAST({0} AS BIGINT)", rounded, gives="integer") if value.type == "integer" else rounded


def _trim(call: Call) -> Value:
    (value,) = call.arguments
    if any(token.key == "FROM" for token in value.tokens):
        return call.as_written._replace(type="text")
    return filled("trim({0}, ' ')", as_text(value, call.target), gives="text")


def _whole(call: Call) -> Value:
    """Translates FLOOR and CEILING. The engines turn an integer into a float here, and SQL Server does not."""
    (value,) = call.arguments
    if value.type == "integer":
        return filled("({0})", value, gives="integer")
    return call.as_written._replace(type="fraction") if value.type else call.as_written.typed_like(value)


def _sum(call: Call) -> Value:
    total = call.as_written._replace(type=common_type(call.arguments))
    if not call.target.widens_sums or total.type == "fraction":
        return total
    if total.type == "integer":
        return filled("CAST({0} AS BIGINT)", total, gives="integer")
    return total.typed_like(call.renamed("min", None))


_SPECIAL: dict[str, tuple[Sequence[int], Callable[[Call], Value]]] = {
    "CEILING": ([1], _whole),
    "CONCAT": (range(1, 255), _concat),
    "DATEADD": ([3], _dateadd),
    "DATEDIFF": ([3], _datediff),
    "DATEDIFF_BIG": ([3], _datediff),
    "DATEPART": ([2], _datepart),
    "FLOOR": ([1], _whole),
    "HASHBYTES": ([2], _hashbytes),
    "IIF": ([3], _iif),
    "ISNULL": ([2], _isnull),
    "ISNUMERIC": ([1], _isnumeric),
    "ROUND": ([2], _round),
    "SUM": ([1], _sum),
    "TRIM": ([1], _trim),
}
"""For each function: how many arguments it takes, and what translates it."""
