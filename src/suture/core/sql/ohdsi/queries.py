"""Rewrites the clauses in which SQL Server's queries differ from the engines'."""

from collections.abc import Sequence
from itertools import pairwise

from suture.core.sql.ohdsi.markup import refusal
from suture.core.sql.ohdsi.ties import is_star, keys_for_top, with_ties_settled
from suture.core.sql.ohdsi.tokens import Group, Node, Token, comma_separated, flat, is_name, key_at, position_of, split
from suture.core.sql.ohdsi.values import Target

_SET_OPERATORS = ("UNION", "INTERSECT", "EXCEPT")
_AFTER_THE_TABLES = ("WHERE", "GROUP", "HAVING", "ORDER", "LIMIT", *_SET_OPERATORS)
_AFTER_THE_ORDER = ("ROWS", "RANGE", "OFFSET", "LIMIT")
_LOCK_HINTS = {"NOLOCK", "READUNCOMMITTED", "TABLOCK", "TABLOCKX", "HOLDLOCK", "ROWLOCK", "UPDLOCK"}
_NO_EQUAL = {
    ("CROSS", "APPLY"): "Write it as a join.",
    ("OUTER", "APPLY"): "Write it as a left join.",
    ("FOR", "XML"): "Use a script without `dialect`, and string_agg.",
    ("FOR", "JSON"): "Use a script without `dialect`.",
    ("OUTPUT", "INSERTED"): "Query the table afterwards.",
    ("OUTPUT", "DELETED"): "Query the table beforehand.",
}


def rewritten(nodes: Sequence[Node], target: Target) -> list[Node]:
    """Rewrites the queries among these nodes, and in all their brackets."""
    result = [node._replace(nodes=rewritten(node.nodes, target)) if isinstance(node, Group) else node for node in nodes]
    keys = {node.key for node in result}
    for first, second in pairwise(result):
        if advice := _NO_EQUAL.get((first.key, second.key)):
            raise refusal(f"{first.key} {second.key} cannot be translated", first.line, advice)
    if "WITH" in keys:
        result = _with_recursive(_without_lock_hints(result))
    if keys & {"SELECT", "TOP"}:
        result = _with_columns_rewritten(_with_limits(result, target), target)
    return _with_nulls_lowest(result) if "ORDER" in keys else result


def _without_lock_hints(nodes: list[Node]) -> list[Node]:
    hints = {
        position
        for position, (word, group) in enumerate(pairwise(nodes))
        if word.key == "WITH" and isinstance(group, Group) and {n.key for n in group.nodes} <= {*_LOCK_HINTS, ","}
    }
    return [node for position, node in enumerate(nodes) if not hints & {position, position - 1}]


def _with_recursive(nodes: list[Node]) -> list[Node]:
    """Adds the word RECURSIVE, which SQL Server does without, if a CTE reads itself."""
    start = position_of(nodes, ["WITH"]) + 1
    end = position_of(nodes, ("SELECT", "INSERT", "UPDATE", "DELETE", "MERGE"), start)
    for cte in filter(None, split(nodes[start:end])) if key_at(nodes, start) != "RECURSIVE" else ():
        name, *tokens = flat(cte)
        for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False):
            is_table = before.key in ("FROM", "JOIN") or (before.key == "," and is_name(after) and after.key != "FROM")
            if is_table and token.name == name.name and after.key != "." and any(t.key == "UNION" for t in tokens):
                return [*nodes[:start], Token("sql", "RECURSIVE"), *nodes[start:]]
    return nodes


def _with_limits(nodes: list[Node], target: Target) -> list[Node]:
    """Turns each TOP into a LIMIT at the end of its SELECT."""
    while (top := position_of(nodes, ["TOP"])) < len(nodes):
        line, start = nodes[top].line, top - 1 - (key_at(nodes, top - 1) in ("DISTINCT", "ALL"))
        if key_at(nodes, start) != "SELECT" or key_at(nodes, top + 2) in ("PERCENT", "WITH") or top + 2 >= len(nodes):
            raise refusal("only SELECT TOP with a number of rows can be translated", line, "Use ROW_NUMBER or RANK.")
        limit = [Token("word", "LIMIT"), nodes[top + 1]]
        is_branch = position_of(nodes, _SET_OPERATORS) < len(nodes)
        # An ORDER BY after the last branch sorts the rows of all the branches.
        end = position_of(nodes, ("ORDER", *_SET_OPERATORS), top) if is_branch else len(nodes)
        select = [*_fully_ordered([*nodes[start:top], *nodes[top + 2 : end]]), *limit]
        if is_branch:
            opening = Token("symbol", "(", nodes[start].line)
            select = [
                Group(
                    opening, _with_nulls_lowest(_with_columns_rewritten(select, target)), Token("symbol", ")", space="")
                )
            ]
        nodes = [*nodes[:start], *select, *nodes[end:]]
    return nodes


def _fully_ordered(select: list[Node]) -> list[Node]:
    """Adds to a SELECT's ORDER BY, or gives it one, so that the engine does not choose among tied rows."""
    columns, tables, _ = _columns_and_tables(select, 1 + (key_at(select, 1) in ("DISTINCT", "ALL")))
    if key_at(select, 1) == "DISTINCT" and any(map(is_star, columns)):
        what = "the rows that tie under DISTINCT TOP cannot be put in order, because * does not name their columns"
        raise refusal(what, select[0].line, "List the columns, or put the SELECT DISTINCT in a subquery.")
    if not (keys := comma_separated(keys_for_top(columns, tables))):
        return select
    if position_of(select, ["ORDER"]) < len(select):
        return [*select, Token("symbol", ",", space=""), *keys]
    return [*select, Token("word", "ORDER"), Token("word", "BY"), *keys]


def _columns_and_tables(nodes: list[Node], start: int) -> tuple[list[list[Node]], list[Node], int]:
    """Returns the columns that start at this position, what follows their FROM, and where the columns end."""
    end = position_of(nodes, ("FROM", *_AFTER_THE_TABLES), start)
    while key_at(nodes, end - 1) in ("WITHIN", "DISTINCT") and start < end < len(nodes):
        end = position_of(nodes, ("FROM", *_AFTER_THE_TABLES), end + 1)
    columns = list(map(_with_alias_last, split(nodes[start:end])))
    return columns, nodes[end + 1 : position_of(nodes, _AFTER_THE_TABLES, end)], end


def columns_of_branches(query: list[Node]) -> list[list[list[Node]]]:
    """Returns the columns of each SELECT that gives rows to a query that has been rewritten."""
    branches = []
    for position, node in enumerate(query):
        if node.key == "SELECT":
            start = position + 1 + (key_at(query, position + 1) in ("DISTINCT", "ALL"))
            branches.append(_columns_and_tables(query, start)[0])
        elif isinstance(node, Group):
            is_first = not branches and key_at(query, position + 1) in ("", *_SET_OPERATORS)
            if is_first or key_at(query, position - 1) in ("ALL", *_SET_OPERATORS):
                branches += columns_of_branches(node.nodes)
    return branches


def _with_columns_rewritten(nodes: list[Node], target: Target) -> list[Node]:
    result, position = list[Node](), 0
    while (start := position_of(nodes, ["SELECT"], position) + 1) < len(nodes):
        start += key_at(nodes, start) in ("DISTINCT", "ALL")
        result += nodes[position:start]
        columns, tables, position = _columns_and_tables(nodes, start)
        result += comma_separated(with_ties_settled(columns, tables, target))
    return [*result, *nodes[position:]]


def _with_alias_last(nodes: list[Node]) -> list[Node]:
    """Rewrites the columns `name = value` and `value AS 'name'`. The engines would read the first as a comparison."""
    if key_at(nodes, 1) == "=" and isinstance(name := nodes[0], Token) and name.kind in ("word", "quoted", "string"):
        nodes = [*nodes[2:], Token("word", "AS"), name._replace(space=" ")]
    if key_at(nodes, len(nodes) - 2) == "AS" and isinstance(name := nodes[-1], Token) and name.kind == "string":
        quoted = name.content.replace('"', '""').replace("\n", " ")
        nodes = [*nodes[:-1], name._replace(kind="quoted", text=f'"{quoted}"')]
    return nodes


def _with_nulls_lowest(nodes: list[Node]) -> list[Node]:
    """Sorts nulls below all values, as SQL Server does. That decides which rows TOP and ROW_NUMBER choose."""
    start = position_of(nodes, ["ORDER"]) + 2
    result, last = nodes[:start], position_of(nodes, _AFTER_THE_ORDER, start + 1)
    while start < last:
        end = min(position_of(nodes, [","], start), last)
        place = "NULLS LAST" if key_at(nodes, end - 1) == "DESC" else "NULLS FIRST"
        result += [*nodes[start:end], *([] if key_at(nodes, end - 2) == "NULLS" else [Token("sql", place)])]
        result += nodes[end : min(end + 1, last)]
        start = end + 1
    return [*result, *nodes[last:]]
