"""Builds the SQL that reads dates from text, and that merges spans of days into eras and periods.

ISO text is cast directly. A date in any other format is called *odd*. Each distinct odd date is split into its parts
once, the order of day and month is decided for its column, and the result is joined back to the rows.
"""

from collections.abc import Sequence

from suture.core.reasons import Reason
from suture.core.schema import DateOrder
from suture.core.sql import Dialect, case

YEAR_ONLY, MONTH_ONLY, WHOLE_DATE = 1, 2, 3

# Only days that every year has, so that the cast cannot fail on any engine. 29 February is read as an odd date.
_ISO_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_ISO = f"[1-9][0-9]{{3}}-({_ISO_DAY})([ T]([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9]([.][0-9]{{1,6}})?)?"

_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_WEEKDAY = "^(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?[., ]+"
_SMALL, _YEAR, _ANY_YEAR, _NAME = "([0-9]{1,2})", "([0-9]{4})", "([0-9]{4}|[0-9]{2})", "([a-z]{3,9})"
_GAP, _ORDINAL, _REST = "(?: ?[-/.] ?| )", "(?:st|nd|rd|th)?", "([^0-9].*)?"
DAY_OR_MONTH_FIRST = f"{_SMALL}{_GAP}{_SMALL}{_GAP}{_ANY_YEAR}{_REST}"
# Each shape is rewritten to `kind|year|month|day|time`. Kind `?` has its two small parts in the order written.
_SHAPES = (
    (DAY_OR_MONTH_FIRST, r"?|\3|\1|\2|\4"),
    (f"{_YEAR}{_GAP}([0-9]{{1,2}}|[a-z]{{3,9}}){_GAP}{_SMALL}{_REST}", r"d|\1|\2|\3|\4"),
    (f"{_YEAR}([0-9]{{2}})([0-9]{{2}})(.*)", r"d|\1|\2|\3|\4"),
    (f"{_SMALL}{_ORDINAL}[-/. ]*(?:of )?{_NAME}[-/., ]*{_ANY_YEAR}{_REST}", r"d|\3|\2|\1|\4"),
    (f"{_NAME}[-/. ]+{_SMALL}{_ORDINAL}[-/., ]+{_ANY_YEAR}{_REST}", r"d|\3|\1|\2|\4"),
    (f"{_YEAR}[-/]{_SMALL}", r"m|\1|\2|1|"),
    (f"([0-9]{{1,2}}|[a-z]{{3,9}})[-/ ]{_YEAR}", r"m|\2|\1|1|"),
    (f"{_YEAR}(?:[.]0)?", r"y|\1|1|1|"),
)
_OPEN_ORDER = "kind = '?' AND NOT short_year"
_LEAD, _HALF = "(?:,? at |[ t:,_-]+)", " ?([ap])[.]?m[.]?"
_ZONE = " ?(?:z|utc|gmt|[a-z]{1,3}t)?(?: ?[+-][0-9]{1,2}(?::?[0-9]{2})?)?"
# Each is rewritten to `hour|minute|second|fraction|a or p`.
_TIMES = (
    (f"{_LEAD}{_SMALL}[:.]([0-9]{{2}})(?:[:.]([0-9]{{2}})(?:[.,:]([0-9]+))?)?(?:{_HALF})?{_ZONE}", r"\1|\2|\3|\4|\5"),
    (f"{_LEAD}{_SMALL}{_HALF}{_ZONE}", r"\1|0|0||\2"),
    (f"[ t]?([0-9]{{2}})([0-9]{{2}})([0-9]{{2}})?(?:[.]([0-9]+))?{_ZONE}", r"\1|\2|\3|\4|"),
    (f"(?:[.]0|{_ZONE})", "0|0|0||"),
)


def iso(sql: Dialect, text: str) -> str:
    """Gives the datetime of ISO text, or null for a date in any other format."""
    return sql.iso_moment(text, _ISO)


def take_apart(sql: Dialect, odd: str) -> str:
    """Adds each date's parts, as numbers, to rows of `col`, `odd` (the text) and `cells` (a count)."""

    def shaped(text: str, shapes: tuple[tuple[str, str], ...]) -> str:
        return case(*((sql.matches(text, shape), sql.rewrite(text, shape, to)) for shape, to in shapes))

    def part(of: str, position: int) -> str:
        return f"split_part({of}, '|', {position})"

    def number(text: str) -> str:
        return f"CAST(concat('0', {text}) AS INTEGER)"

    names = [(f"month_text IN ('{name}', '{name[:3]}')", n) for n, name in enumerate(_MONTHS, 1)]
    month = case((sql.matches("month_text", "[0-9]+"), number("month_text")), *names, ("month_text = 'sept'", 9))
    # Some systems put a narrow or no-break space before AM and PM.
    plain = sql.remove("replace(translate(lower(odd), '\u202f\u00a0|', '  ?'), '  ', ' ')", _WEEKDAY)
    hour = case(
        ("half = ''", "hours"),
        ("hours > 12", case(("half = 'p'", "hours"))),
        otherwise="hours % 12 + " + case(("half = 'p'", 12), otherwise=0),
    )
    return f"""
        WITH plain AS (SELECT col, odd, cells, {plain} AS plain FROM ({odd}) o),
        dated AS (SELECT *, {shaped("plain", _SHAPES)} AS d FROM plain),
        timed AS (SELECT *, {part("d", 3)} AS month_text, {shaped(part("d", 5), _TIMES)} AS t FROM dated),
        halved AS (SELECT *, {number(part("t", 1))} AS hours, {part("t", 5)} AS half FROM timed)
        SELECT col, odd, cells, {case(("t IS NOT NULL", part("d", 1)))} AS kind,
            {number(part("d", 2))} AS y, length({part("d", 2)}) = 2 AS short_year,
            {month} AS a, {number(part("d", 4))} AS b,
            {hour} AS hh, {number(part("t", 2))} AS mi, {number(part("t", 3))} AS ss,
            rpad(substring({part("t", 4)}, 1, 6), 6, '0') AS fraction
        FROM halved"""


def valid_only_as(order: DateOrder) -> str:
    """A condition on the rows of `take_apart`: the date is valid day first, or month first, and not the other way."""
    month, day = ("b", "a") if order == "dmy" else ("a", "b")
    return f"{_OPEN_ORDER} AND {_is_day('y', month, day)} AND NOT {_is_day('y', day, month)}"


def evidence(parts: str) -> str:
    """Counts, for each `col`, the cells that show the order of day and month.

    The counts are: valid only day first, valid only month first, valid both ways with different meanings, with a
    two-digit year, with a two-digit year and a numeric month, and with a four-digit year. Then come the numbers of
    different days that are valid in one order only, and in both.
    """
    conditions = (
        valid_only_as("dmy"),
        valid_only_as("mdy"),
        f"{_OPEN_ORDER} AND {_is_day('y', 'b', 'a')} AND {_is_day('y', 'a', 'b')} AND a <> b",
        "kind IS NOT NULL AND short_year",
        "kind = '?' AND short_year",
        "kind IS NOT NULL AND NOT short_year",
    )
    counts = ", ".join(f"sum({case((condition, 'cells'), otherwise=0)})" for condition in conditions)
    kinds = (f"({conditions[0]}) OR ({conditions[1]})", conditions[2])
    days = ", ".join(f"count(DISTINCT {case((kind, 'y * 10000 + a * 100 + b'))})" for kind in kinds)
    return f"SELECT col, {counts}, {days} FROM {parts} GROUP BY col"


def assemble(sql: Dialect, parts: str, orders: dict[int, DateOrder], first_year: int | None) -> str:
    """Selects `col` and `odd` with the `moment`, its `detail` (year, month or day) and, if invalid, the `reason`."""

    def ordered(order: DateOrder) -> str:
        columns = ", ".join(str(column) for column, settled in orders.items() if settled == order)
        return f"kind = '?' AND col IN ({columns})" if columns else "FALSE"

    def padded(value: str) -> str:
        return f"lpad({sql.cast(value, 'text')}, 2, '0')"

    year_first = f"{ordered('ymd')} AND short_year"
    century = "NULL" if first_year is None else f"{first_year} + (y + 100 - {first_year % 100}) % 100"
    arranged = f"""
        SELECT col, odd, kind, short_year, hh, mi, ss, fraction,
            {case((year_first, "a"), otherwise="y")} AS y,
            {case((year_first, "b"), (ordered("dmy"), "b"), otherwise="a")} AS m,
            {case((year_first, "y"), (ordered("dmy"), "a"), otherwise="b")} AS d
        FROM {parts}"""
    ends_day = "hh = 24 AND mi = 0 AND ss = 0 AND NOT (yyyy = 9999 AND m = 12 AND d = 31)"
    time_fits = f"(hh < 24 AND mi < 60 AND ss < 60 OR {ends_day})"
    valid = f"kind IS NOT NULL AND yyyy >= 1000 AND {_is_day('yyyy', 'm', 'd')} AND {time_fits}"
    text = (
        f"concat({sql.cast('yyyy', 'text')}, '-', {padded('m')}, '-', {padded('d')}, ' ', "
        f"{padded('hh % 24')}, ':', {padded('mi')}, ':', {padded('ss')}, '.', fraction)"
    )
    written = sql.cast(text, "datetime")
    moment = case(("hh = 24", f"{written} + INTERVAL '1' DAY"), otherwise=written)
    detail = case(("kind = 'y'", YEAR_ONLY), ("kind = 'm'", MONTH_ONLY), otherwise=WHOLE_DATE)
    reason = case(("kind IS NOT NULL AND yyyy IS NULL", Reason.TWO_DIGIT_YEAR), otherwise=Reason.NOT_A_DATE)
    return f"""
        SELECT col, odd, {case((valid, moment))} AS moment, {case((valid, detail))} AS detail, {reason} AS reason
        FROM (SELECT *, {case(("short_year", century), otherwise="y")} AS yyyy FROM ({arranged}) p) p"""


def _is_day(year: str, month: str, day: str) -> str:
    leap = f"{year} % 4 = 0 AND ({year} % 100 <> 0 OR {year} % 400 = 0)"
    last = case((f"{month} = 2", case((leap, 29), otherwise=28)), (f"{month} IN (4, 6, 9, 11)", 30), otherwise=31)
    return f"({month} BETWEEN 1 AND 12 AND {day} BETWEEN 1 AND {last})"


def span(start: str, end: str) -> str:
    """Selects `first_day` and `last_day`. An end that is missing or before the start counts as the start."""
    return f"{start} AS first_day, {case((f'{end} > {start}', end), otherwise=start)} AS last_day"


def merged(sql: Dialect, spans: str, keys: Sequence[str], reach: int, sums: Sequence[str] = ()) -> str:
    """Merges spans with the same keys when one starts at most `reach` days after the earlier ones end.

    `spans` is a query for the keys, `first_day`, `last_day` and the columns to sum; so is the result.
    """
    listed = ", ".join(keys)
    window = f"PARTITION BY {listed} ORDER BY first_day"
    latest = f"max(last_day) OVER ({window} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)"
    opens = case((f"{sql.days_between(latest, 'first_day')} <= {reach}", 0), otherwise=1)
    # The default frame takes in all the spans that start on one day, so their order cannot matter.
    islands = f"SELECT s.*, sum(opens) OVER ({window}) AS island FROM (SELECT s.*, {opens} AS opens FROM ({spans}) s) s"
    totals = "".join(f", sum({name}) AS {name}" for name in sums)
    return f"""
        SELECT {listed}, min(first_day) AS first_day, max(last_day) AS last_day{totals}
        FROM ({islands}) s GROUP BY {listed}, island"""
