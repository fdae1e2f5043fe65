"""Settles the order of rows that tie in a window or under TOP, so that every run and engine gives the same rows.

OHDSI scripts number rows with `ROW_NUMBER() OVER (ORDER BY person_id)`, and choose rows with `WHERE rn = 1`. SQL lets
the engine put tied rows in any order. Here they are sorted by the values that the SELECT gives.
All the windows of a SELECT get the same order, because the usual query for eras compares two of them.
"""

from collections.abc import Iterator, Sequence

from suture.core.sql.ohdsi.markup import refusal
from suture.core.sql.ohdsi.tokens import (
    Group,
    Node,
    Token,
    comma_separated,
    flat,
    is_name,
    key_at,
    position_of,
    split,
    token_at,
)
from suture.core.sql.ohdsi.values import Target

# Other functions give tied rows the same value, unless their frame is in ROWS.
_SEE_EACH_ROW = {"ROW_NUMBER", "NTILE", "LAG", "LEAD", "FIRST_VALUE", "LAST_VALUE"}
_PLAIN_RANGE = {"RANGE", "BETWEEN", "UNBOUNDED", "PRECEDING", "AND", "CURRENT", "ROW", "FOLLOWING"}
_RANDOM = {"NEWID", "RAND"}
_NOT_FOR_SORTING = {"OVER", "SELECT", *_RANDOM}
_JOIN_WORDS = {"INNER", "LEFT", "RIGHT", "FULL", "OUTER", "CROSS", "NATURAL"}


def with_ties_settled(columns: list[list[Node]], tables: Sequence[Node], target: Target) -> list[list[Node]]:
    """Adds to the windows among a SELECT's columns. `tables` is what follows its FROM."""
    arguments = [argument for column in columns for argument in _window_arguments(column)]
    if not arguments:
        return columns
    keys: dict[str, list[Node]] = {}
    for value in (*map(_without_alias, columns), *(each for each in arguments if key_at(each, 0) != "*")):
        for key in _whole_rows(columns, tables, target) if is_star(value) else _sort_keys(value):
            keys.setdefault(" ".join(token.text.lower() for token in flat(key)), key)
    return [_with_keys(column, list(keys.values())) for column in columns] if keys else columns


def keys_for_top(columns: list[list[Node]], tables: Sequence[Node]) -> Iterator[list[Node]]:
    """Yields what to sort a SELECT's rows by, after its own ORDER BY, so that only equal rows tie."""
    is_after_star = False
    for number, column in enumerate(columns, 1):
        value = _without_alias(column)
        is_after_star |= is_star(value)
        if not _has_a_column(value) and not is_star(value):
            continue
        if any(token.key in _RANDOM for token in flat(value)):
            continue
        if is_star(value):
            # PostgreSQL puts a null inside a row last. A table's bare name could also be that of a column.
            nulls: list[Node] = [Token("word", "NULLS"), Token("word", "LAST")]
            yield from ([Token("sql", f"{name.text}.*"), *nulls] for name in _starred_tables(value, tables))
        elif not is_after_star:
            # A position is allowed with DISTINCT and GROUP BY, and stands for a window or a subquery too.
            yield [Token("number", str(number))]
        else:
            yield from _sort_keys(value) if value == column else [_on_any_line(column[-1:])]


def is_star(value: Sequence[Node]) -> bool:
    return key_at(value, len(value) - 1) == "*"


def _has_a_column(value: Sequence[Node]) -> bool:
    return any(is_name(token) and token.key != "NULL" for token in flat(value))


def _is_subquery(group: Group) -> bool:
    return key_at(group.nodes, 0) in ("SELECT", "WITH")


def _window_arguments(nodes: Sequence[Node]) -> Iterator[list[Node]]:
    """Yields the first argument, which may be empty, of each window function."""
    for position, node in enumerate(nodes):
        if isinstance(node, Group) and key_at(nodes, position + 1) == "OVER":
            start = key_at(node.nodes, 0) in ("DISTINCT", "ALL")
            yield node.nodes[start : position_of(node.nodes, [","])]
        elif isinstance(node, Group) and not _is_subquery(node):
            yield from _window_arguments(node.nodes)


def _without_alias(column: list[Node]) -> list[Node]:
    if len(column) < 2 or not is_name(column[-1]):
        return column
    before = column[-2]
    if before.key == "AS":
        return column[:-2]
    return column if isinstance(before, Token) and before.kind == "symbol" else column[:-1]


def _sort_keys(value: list[Node]) -> Iterator[list[Node]]:
    if _has_a_column(value) and not any(token.key in _NOT_FOR_SORTING for token in flat(value)):
        yield _on_any_line(value)


def _whole_rows(columns: list[list[Node]], tables: Sequence[Node], target: Target) -> Iterator[list[Node]]:
    """Yields one key for all the stars of a SELECT. A table's bare name will not do, as a column may have it too."""
    star, *others = filter(is_star, columns)
    if names := [name.text for name in _starred_tables([] if others else star, tables)]:
        yield [Token("sql", target.whole_rows(names))]


def _starred_tables(star: Sequence[Node], tables: Sequence[Node]) -> Iterator[Token]:
    """Yields the name by which a query knows each table that `*` or `table.*` takes columns from."""
    if len(star) > 2:
        yield token_at(star, -3)
        return
    for table in (table for listed in split(tables) for table in split(listed, "JOIN")):
        names = [node for node in table[: position_of(table, ("ON", "USING", *_JOIN_WORDS))] if is_name(node)]
        yield from flat(names[-1:])


def _on_any_line(nodes: Sequence[Node]) -> list[Node]:
    """Returns a copy that does not pull what follows it down to a later line."""

    def freed(token: Token) -> Token:
        return token._replace(line=0, space=token.space[:1].replace("\t", " "))

    return [
        Group(freed(node.opening), _on_any_line(node.nodes), freed(node.closing))
        if isinstance(node, Group)
        else freed(node)
        for node in nodes
    ]


def _with_keys(nodes: Sequence[Node], keys: list[list[Node]]) -> list[Node]:
    result = list(nodes)
    for position, node in enumerate(nodes):
        if isinstance(node, Group) and key_at(nodes, position - 1) == "OVER":
            result[position] = node._replace(nodes=_settled_window(key_at(nodes, position - 3), node.nodes, keys))
        elif isinstance(node, Group) and not _is_subquery(node):
            result[position] = node._replace(nodes=_with_keys(node.nodes, keys))
    return result


def _settled_window(function: str, window: list[Node], keys: list[list[Node]]) -> list[Node]:
    """Returns what is in the brackets after OVER, with the keys added if the function's value depends on them."""
    end = position_of(window, ("ROWS", "RANGE"))
    start = min(position_of(window, ["ORDER"]), end)
    partition, order, frame = window[:start], split(window[start + 2 : end]), window[end:]
    if key_at(frame, 0) != "ROWS":
        if function not in _SEE_EACH_ROW:
            return window
        if any(node.key not in _PLAIN_RANGE for node in frame):
            what = f"the rows that tie for {function} cannot be put in order in a RANGE frame with an offset"
            raise refusal(what, frame[0].line, "Use a frame in ROWS, or a join.")
        if _takes_a_tied_row(function, [node.key for node in frame]):
            # Keys in the ORDER BY would shrink the frame, and rows that tie must still get one value.
            groups = [*split(partition[2:]), *map(_without_direction, order)]
            partition = [Token("word", "PARTITION"), Token("word", "BY"), *comma_separated(groups)] if groups else []
            order, frame = [], [Token("sql", "ROWS BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING")]
    return [*partition, Token("word", "ORDER"), Token("word", "BY"), *comma_separated([*order, *keys]), *frame]


def _takes_a_tied_row(function: str, frame: Sequence[str]) -> bool:
    """Whether the function reads an end of a RANGE frame that lies among the rows that tie with the current one."""
    if function == "LAST_VALUE":
        return "FOLLOWING" not in frame
    return function == "FIRST_VALUE" and bool(frame) and "PRECEDING" not in frame


def _without_direction(key: list[Node]) -> list[Node]:
    """Takes a key of ORDER BY that already says where its nulls go, in two words or in one added token."""
    key = key[: -2 if key_at(key, len(key) - 2) == "NULLS" else -1]
    return key[:-1] if key[-1].key in ("ASC", "DESC") else key
