"""PostgreSQL's dialect of SQL."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from suture.core.schema import Type
from suture.core.sql import Dialect, case


class PostgresDialect(Dialect):
    name = "postgres"
    row_number = "n"
    # There is no function that fails, but it quotes a text that it cannot read as a number.
    failure = "CAST({} AS INTEGER)"
    types: ClassVar[Mapping[Type, str]] = {**Dialect.types, "text": "TEXT", "float": "DOUBLE PRECISION"}
    takes_plain_cells = keeps_row_order = skips_empty_blocks = has_union_by_name = False
    inserts_from_subquery = False
    pads_inserts, star_exclusion = True, None

    def quote(self, name: str) -> str:
        """Quotes a name in lower case, so that names ignore letter case as they do on the other engines."""
        return exact(name.lower())

    def matches(self, text: str, pattern: str) -> str:
        return f"({text} ~ {self.literal(f'^(?:{pattern})$')})"

    def has_nul(self, text: str) -> None:
        return None

    def iso_moment(self, text: str, pattern: str) -> str:
        return case((self.matches(text, pattern), self.cast(text, "datetime")))

    def whole_float(self, value: str, decimal: str) -> str:
        # A cast to NUMERIC keeps 15 digits, while one to BIGINT is exact, so the float is cut into parts that fit.
        high, middle = (f"trunc({value} / {2**bits})" for bits in (64, 32))
        parts = {2**64: high, 2**32: f"{middle} - {high} * {2**32}", 1: f"{value} - {middle} * {2**32}"}
        return f"({' + '.join(f'CAST({part} AS BIGINT) * {weight}.0' for weight, part in parts.items())})"

    def bytewise(self, text: str) -> str:
        return f'({text}) COLLATE "C"'

    def contains_in_any_case(self, text: str, part: str) -> str:
        # Under the collation "C", which a column may have, only ASCII letters have a lower case.
        return super().contains_in_any_case(f'({text}) COLLATE "default"', part)

    def years_before(self, day: str, years: str) -> str:
        return f"({day} - make_interval(years => CAST({years} AS INTEGER)))"

    def count_where(self, condition: str) -> str:
        return f"count({case((condition, 1))})"

    def first(self, value: str, order: str, where: str) -> str:
        return f"(array_agg({value} ORDER BY {order}) FILTER (WHERE {where}))[1]"

    def numbered(self, query: str, order: Sequence[str]) -> str:
        return f"SELECT row_number() OVER (ORDER BY {', '.join(order)}) AS n, * FROM ({query}) q"

    def for_numbering(self, query: str, order: Sequence[str]) -> str:
        return self.numbered(query, order)

    def in_order(self, query: str, number: str = "n") -> str:
        return f"{query} ORDER BY {number}"

    def whole_row(self, tables: Sequence[str]) -> str:
        return f"CAST(ROW({', '.join(f'{table}.*' for table in tables)}) AS TEXT)"

    def checksum(self, values: Sequence[str]) -> str:
        return f"sum(CAST(CAST('x' || left(md5(CAST(ROW({', '.join(values)}) AS TEXT)), 16) AS BIT(64)) AS BIGINT))"

    def hash(self, values: Sequence[str]) -> str:
        return f"(hash_record_extended(ROW({', '.join(values)}), 0) & {2**63 - 1})"

    def digest(self, text: str) -> str:
        return f"CAST(CAST('x' || left(md5({text}), 15) AS BIT(60)) AS BIGINT)"

    def seconds(self, moment: str) -> str:
        return case((f"isfinite({moment})", f"CAST(floor(extract(EPOCH FROM {moment})) AS BIGINT)"))

    def bit_count(self, bits: str) -> str:
        return f"bit_count(CAST({bits} AS BIT(64)))"

    def spread(self, relation: str, shared: Mapping[str, str], varying: Mapping[str, Sequence[str]]) -> str:
        columns = [f"{value} AS {name}" for name, value in shared.items()]
        columns += [f"unnest(ARRAY[{', '.join(values)}]) AS {name}" for name, values in varying.items()]
        return f"SELECT {', '.join(columns)} FROM {relation}"


def exact(*names: str) -> str:
    """Quotes a name without changing its letter case. Give the schema first to get a qualified name."""
    return ".".join(map(Dialect().quote, names))
