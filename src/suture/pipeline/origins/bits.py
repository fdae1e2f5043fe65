"""Sets of origins as bitmaps, with 32 neighbouring origins to a row of `word` and `bits`.

Lines are dense, so joining and counting these takes a small share of the time that DISTINCT or an anti-join would.
"""

from suture.core.origins import ORIGIN
from suture.core.sql import word_and_bit

WORD, BIT = word_and_bit(ORIGIN)


def as_bits(rows: str, *keys: str) -> str:
    """Returns a query that packs the column ORIGIN of these rows, apart for each value of the `keys`."""
    values = ", ".join([*keys, f"{WORD} AS word", f"bit_or({BIT}) AS bits"])
    groups = ", ".join([*keys, str(len(keys) + 1)])
    return f"SELECT {values} FROM ({rows}) o WHERE {ORIGIN} IS NOT NULL GROUP BY {groups}"


def without(bits: str, others: str, *keys: str) -> str:
    """Returns a query for what the first of two relations of bits has and the second lacks. It keeps the `keys`."""
    left = "(a.bits & ~coalesce(b.bits, 0))"
    values = ", ".join([*(f"a.{key}" for key in keys), "a.word", f"{left} AS bits"])
    return f"SELECT {values} FROM {bits} a LEFT JOIN {others} b ON b.word = a.word WHERE {left} <> 0"


def as_origins(bits: str, *keys: str) -> str:
    """Returns a query that unpacks a relation of bits into the column ORIGIN."""
    positions = f"(VALUES {', '.join(f'({n}, {2**n})' for n in range(32))}) p (n, one)"
    values = ", ".join([*keys, f"word + n AS {ORIGIN}"])
    return f"SELECT {values} FROM {bits} b CROSS JOIN {positions} WHERE (bits & one) <> 0"
