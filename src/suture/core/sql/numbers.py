"""Builds the SQL that reads numbers from text. A number stays text, with a decimal point, until it is stored."""

from suture.core.schema import DecimalMark
from suture.core.sql import Dialect, case

PLAIN = "[+-]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][+-]?[0-9]{1,2})?"
PLAIN_INTEGER = "-?[0-9]{1,18}"
# Longer text could overflow a float.
_LONGEST = 200
_SPACES = " '\u00a0\u202f\u2019"
_GROUPED = f"[+-]?[1-9][0-9]{{0,2}}([,{_SPACES}][0-9]{{3}})+([.][0-9]*)?"
_COMMA = "[+-]?[0-9]*,[0-9]+([eE][+-]?[0-9]{1,2})?"
_COMMA_GROUPED = f"[+-]?[1-9][0-9]{{0,2}}([.{_SPACES}][0-9]{{3}})+(,[0-9]*)?"
# The typographer's minus, and the full-width forms that East Asian keyboards give.
_OTHER_FORMS = {"\u2212": "-", **{chr(ord(char) + 0xFEE0): char for char in "0123456789.,+-()"}}
_OTHERS = "".join(_OTHER_FORMS)
_EXOTIC = f"[^{_OTHERS}]*[{_OTHERS}].*|.*-|[(].*|.*%"
_DIGITS = f"[0-9.,{_SPACES}]*"


def is_plain(sql: Dialect, text: str) -> str:
    return f"({sql.matches(text, PLAIN)} AND length({text}) <= {_LONGEST})"


def evidence(sql: Dialect, text: str) -> tuple[str, str, str, str]:
    """Returns four conditions that show a column's decimal mark.

    They are: valid only with a decimal point, valid only with a decimal comma, ambiguous like `1,234`, and
    ambiguous like `1.234`.
    """
    point, comma = sql.matches(text, f"(?:{PLAIN}|{_GROUPED})"), is_comma(sql, text)
    return (
        f"{text} LIKE '%.%' AND {point} AND NOT {comma}",
        f"{comma} AND NOT {point}",
        f"{text} LIKE '%,%' AND {point} AND {comma}",
        f"{text} LIKE '%.%' AND {point} AND {comma}",
    )


def shown_mark(sql: Dialect, text: str) -> str:
    """Gives the position of the condition of `evidence` that the text meets, or null."""
    return case(*((condition, n) for n, condition in enumerate(evidence(sql, text))))


def evidence_counts(shown: str) -> list[str]:
    """Returns aggregates over distinct values, each with its number of `cells` and its `shown_mark`.

    They count the cells that meet each condition of `evidence`. Then come the numbers of different values that are
    valid only with a point, only with a comma, and with both.
    """
    cells = [f"sum({case((f'{shown} = {n}', 'cells'), otherwise=0)})" for n in range(4)]
    return cells + [f"count({case((f'{shown} {test}', 1))})" for test in ("= 0", "= 1", "> 1")]


def is_comma(sql: Dialect, text: str) -> str:
    return sql.matches(text, f"(?:{_COMMA}|{_COMMA_GROUPED})")


def number(sql: Dialect, text: str, mark: DecimalMark, *, exotic: bool) -> str:
    """Gives the number without its thousands separators, or null. `1.5` is unambiguous, so it is always read."""
    branches = [(f"length({text}) > {_LONGEST}", "NULL"), *_readings(sql, text, mark)]
    if exotic:
        # Normalising is slow, so it is done only for cells that cannot be read as they are.
        branches += [(f"NOT {is_exotic(sql, text)}", "NULL"), *_readings(sql, _in_ascii(sql, text), mark)]
    return case(*branches)


def _readings(sql: Dialect, text: str, mark: DecimalMark) -> list[tuple[str, str]]:
    point = [(sql.matches(text, PLAIN), text), (sql.matches(text, _GROUPED), sql.remove(text, f"[,{_SPACES}]"))]
    comma = (is_comma(sql, text), f"replace({sql.remove(text, f'[.{_SPACES}]')}, ',', '.')")
    return [comma, *point] if mark == "comma" else point


def is_exotic(sql: Dialect, text: str) -> str:
    """Whether the text has a full-width character, a percent sign, brackets or an unusual minus sign."""
    return sql.matches(text, _EXOTIC)


def respelt(sql: Dialect, text: str) -> str:
    """Rewrites a number in ASCII digits and signs, without a trailing percent sign."""
    return case((is_exotic(sql, text), _in_ascii(sql, text)), otherwise=text)


def _in_ascii(sql: Dialect, text: str) -> str:
    return (
        f"translate({sql.remove(text, ' ?%$')}, {sql.literal(_OTHERS)}, {sql.literal(''.join(_OTHER_FORMS.values()))})"
    )


def is_in_brackets(sql: Dialect, text: str) -> str:
    return sql.matches(text, f"[(][-+., ]*[0-9]{_DIGITS}[)]")


def has_minus_after(sql: Dialect, text: str) -> str:
    """Whether a minus follows the number. SAP writes negatives so, but `3.5-` may be a range and `4-` a grade."""
    return sql.matches(text, f"[0-9]{_DIGITS}-")


def integer(sql: Dialect, plain: str) -> str:
    """Casts a plain number to a 64-bit integer, or gives null if it has a fraction or is too large."""
    return case((is_integer(sql, plain, "[+-]?[0-9]", "([.]0*)?"), sql.cast(sql.remove(plain, "[.]0*$"), "integer")))


def is_exact_integer(sql: Dialect, text: str) -> str:
    """Whether the text is an integer in its standard form, as an id must be: `007` and `7` are different persons."""
    return f"({text} = '0' OR {is_integer(sql, text, '-?[1-9]')})"


def is_integer(sql: Dialect, text: str, first: str, last: str = "") -> str:
    """Whether the text is digits between the patterns `first` (which takes one) and `last`, and fits 64 bits."""
    largest = f"{sql.matches(text, '[1-9][0-9]{18}')} AND {text} <= '{2**63 - 1}'"
    return f"({sql.matches(text, f'{first}[0-9]{{0,17}}{last}')} OR {largest})"
