"""Spark's dialect of SQL."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from suture.core.schema import Type
from suture.core.sql import Dialect, case

if TYPE_CHECKING:
    from sqlglot import exp
    from sqlglot.tokenizer_core import Token

_NUMBERED = re.compile(
    r"/\*numbered\*/SELECT row_number\(\) OVER \(ORDER BY ((?:(?!/\*numbered\*/).)*?)/\*by\*/\) AS n, \* "
    r"FROM \(((?:(?!/\*numbered\*/).)*?)\) q/\*counted\*/",
    re.DOTALL,
)
_SAYS_WHERE_NULLS_GO = re.compile(r"NULLS (FIRST|LAST)$")


class SparkDialect(Dialect):
    name = "spark"
    row_number = "n"
    temporary = "VIEW"
    failure = "raise_error({})"
    types: ClassVar[Mapping[Type, str]] = {**Dialect.types, "text": "STRING", "datetime": "TIMESTAMP_NTZ"}
    has_escaped_strings = stacks_tables = True
    inserts_from_subquery = False
    most_counted_apart = 1
    takes_plain_cells = keeps_row_order = skips_empty_blocks = has_union_by_name = False
    star_exclusion, unnest, wide_integer = "EXCEPT", "explode", "DECIMAL(28, 0)"
    row_makers = ("explode_outer", "posexplode", "posexplode_outer", "inline", "inline_outer", "stack", "json_tuple")

    def unsupported(
        self, tokens: Sequence["Token"], tree: "exp.Expr | None", has_parameters: bool
    ) -> Iterable[tuple[str, str]]:
        from suture.backends.spark.statements import faults

        return faults(tokens, tree, has_parameters)

    def quote(self, name: str) -> str:
        return "`" + name.replace("`", "``") + "`"

    def literal(self, text: str) -> str:
        """Quotes text. The start of a comment is escaped, so that text is never mistaken for a marker of `numbered`."""
        return "'" + text.replace("\\", "\\\\").replace("'", "\\'").replace("/*", "/\\u002A") + "'"

    def concat(self, texts: Sequence[str]) -> str:
        return f"concat_ws('', {', '.join(texts)})"

    def _whole(self, pattern: str) -> str:
        # In Java, $ also matches before a last line feed, and without (?d) a dot stops at five kinds of line end.
        return self.literal(f"(?d)\\A(?:{pattern})\\z")

    def matches(self, text: str, pattern: str) -> str:
        return f"regexp_like({text}, {self._whole(pattern)})"

    def rewrite(self, text: str, pattern: str, replacement: str) -> str:
        return f"regexp_replace({text}, {self._whole(pattern)}, {self.literal(replacement.replace(chr(92), '$'))})"

    def remove(self, text: str, pattern: str) -> str:
        to_the_end = re.sub(r"[$]$", r"\\z", pattern)
        return f"regexp_replace({text}, {self.literal(f'(?d){to_the_end}')}, '')"

    def iso_moment(self, text: str, pattern: str) -> str:
        return case((self.matches(text, pattern), self.cast(text, "datetime")))

    def whole_float(self, value: str, decimal: str) -> str:
        # A plain cast goes by way of the float's shortest spelling, whose last digits are not its own.
        high, low = (f"CAST(CAST({value} {sign} {2**62}D AS BIGINT) AS DECIMAL(19, 0))" for sign in "/%")
        return f"CAST({high} * {2**62}BD + {low} AS {decimal})"

    def years_before(self, day: str, years: str) -> str:
        return f"({day} - make_ym_interval(CAST({years} AS INTEGER)))"

    def days_between(self, earlier: str, later: str) -> str:
        return f"datediff({later}, {earlier})"

    def first(self, value: str, order: str, where: str) -> str:
        return f"min_by({value}, {order}) FILTER (WHERE {where})"

    def numbered(self, query: str, order: Sequence[str]) -> str:
        """Numbers the rows. This would use a single task, so the engine rewrites it with `with_numbering_apart`."""
        keys = ", ".join(key if _SAYS_WHERE_NULLS_GO.search(key) else f"{key} NULLS LAST" for key in order)
        return f"/*numbered*/SELECT row_number() OVER (ORDER BY {keys}/*by*/) AS n, * FROM ({query}) q/*counted*/"

    def for_numbering(self, query: str, order: Sequence[str]) -> str:
        return self.numbered(query, order)

    def in_order(self, query: str, number: str = "n") -> str:
        return f"{query} ORDER BY {number}"

    def with_previous(self, table: str, value: str, order: str) -> str:
        rows = self.numbered(f"SELECT {value} AS this, {order} FROM {table}", [order])
        pairs = "SELECT a.this, b.this AS previous FROM counted a LEFT JOIN counted b ON b.n = a.n - 1"
        return f"WITH counted AS ({rows}) {pairs}"

    def checksum(self, values: Sequence[str]) -> str:
        """Computes the same checksum as DuckDB, so that a delivery is still recognised after a change of engine."""
        texts = (self.cast(value, "text") for value in values)
        row = self.concat([f"CAST(length({text}) AS STRING), ':', {text}, ';'" for text in texts])
        little_endian = self.rewrite(f"md5({row})", ".{16}" + "(..)" * 8, r"\8\7\6\5\4\3\2\1")
        return f"sum(CAST(conv({little_endian}, 16, 10) AS DECIMAL(28, 0)))"

    def digest(self, text: str) -> str:
        return f"CAST(conv(left(md5({text}), 15), 16, 10) AS BIGINT)"

    def seconds(self, moment: str) -> str:
        return f"timestampdiff(SECOND, TIMESTAMP_NTZ '1970-01-01 00:00:00', {moment})"

    def shift_right(self, value: str, bits: int) -> str:
        # After the word ARRAY, MAP or STRUCT anywhere in a statement, Spark takes `>>` for the end of a type.
        return f"shiftright({value}, {bits})"

    def hash(self, values: Sequence[str]) -> str:
        # Spark's hash skips a null, so that (1, NULL) would be the same as (NULL, 1).
        return f"(xxhash64({', '.join(f'{value}, isnull({value})' for value in values)}) & {2**63 - 1}L)"

    def spread(self, relation: str, shared: Mapping[str, str], varying: Mapping[str, Sequence[str]]) -> str:
        columns = [f"{value} AS {name}" for name, value in shared.items()]
        if varying:
            rows = (
                ", ".join(f"'{name}', {value}" for name, value in zip(varying, values, strict=True))
                for values in zip(*varying.values(), strict=True)
            )
            columns.append(f"inline(array({', '.join(f'named_struct({row})' for row in rows)}))")
        return f"SELECT {', '.join(columns)} FROM {relation}"


def with_numbering_apart(query: str, number: Callable[[str, str], str]) -> str:
    """Replaces each `numbered` subquery with the table that `number(rows, order)` makes from it."""
    while found := _NUMBERED.search(query):
        query = f"{query[: found.start()]}SELECT * FROM {number(found[2], found[1])}{query[found.end() :]}"
    return query
