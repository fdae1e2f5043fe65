"""Counts that DuckDB can make several times faster than their standard spelling lets it."""

from suture.sql.dialect import Dialect, case


def _is_duckdb(sql: Dialect) -> bool:
    return sql.name == Dialect.name


def count_where(sql: Dialect, condition: str) -> str:
    """An aggregate, which may be null where it is 0."""
    return f"count_if({condition})" if _is_duckdb(sql) else f"count({case((condition, 1))})"


def counts_text_apart(sql: Dialect) -> bool:
    """Whether each column of text is best counted by a filter of its own, which passes over empty blocks."""
    return _is_duckdb(sql)


def repeats_if_ordered(sql: Dialect, relation: str, key: str) -> str | None:
    """A query for how many rows of the relation, as `t`, share their key. It gives null unless they are in order.

    Ids are mostly stored as they were given out, and comparing neighbours takes a tenth of the time of grouping.
    """
    if not _is_duckdb(sql):
        return None
    pairs = f"SELECT {key} AS own, lag({key}) OVER () AS previous FROM {relation} t WHERE {key} IS NOT NULL"
    rows = f"count(*) + count(DISTINCT {case(('own = previous', 'own'))})"
    return f"SELECT {case(('coalesce(bool_and(own = previous), TRUE)', rows))} FROM ({pairs}) q WHERE own <= previous"
