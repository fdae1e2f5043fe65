"""Finds the constants in SQL that may identify a patient: names, and those that go with an identifying column."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, zip_longest
from typing import NamedTuple

import sqlglot
from sqlglot import exp
from sqlglot.errors import SqlglotError

from suture.core.privacy import ID_SHAPE, constants_in, may_be_a_record_number, names_someone
from suture.core.privacy.names import is_a_name, names_among
from suture.core.schema import bare
from suture.core.sql import Dialect
from suture.core.sql.script import ScriptStatement

_TEXTS = (exp.Literal, exp.RawString, exp.ByteString, exp.National, exp.UnicodeString, exp.Heredoc)
_COMPARING = re.compile("contain|start|end(s|_)|prefix|suffix|like|match|position|instr|nullif|replace|decode|has_|any")
# A column of categories stays one, even if it is copied to a column that often holds ids, such as visit_source_value.
_CATEGORY = re.compile(r"(?i)(class|type|category|kind|status)$")
# These return a fact about their argument, such as its length, and not the value itself.
_SUMMARIES = (exp.Count, exp.Length, exp.Extract, exp.Year, exp.Month, exp.Day, exp.DateDiff, exp.Window, exp.Mod)
# Only the first argument of these is data. The others are formats and positions.
_OF_FIRST_ARGUMENT = (
    *(exp.Cast, exp.Substring, exp.Left, exp.Right, exp.SplitPart, exp.Pad, exp.Trim, exp.Alias),
    *(exp.StrToTime, exp.StrToDate, exp.TimeToStr, exp.RegexpExtract, exp.RegexpReplace),
)
# A parsed statement keeps this many rows of a long list.
_ROWS_KEPT = 4


class _Group(NamedTuple):
    """Columns and constants that stand for the same thing, such as both sides of a comparison."""

    columns: set[str]
    constants: set[str]


def identifying_literals(
    statements: Iterable[ScriptStatement],
    dialect: Dialect,
    tables: Mapping[str, list[str]] | None = None,
    known: Iterable[str] = (),
) -> set[str]:
    """Returns the constants to withhold. A parameter is among them as `$name`.

    A column is identifying if it is `known` to be or its name says so, or if it is compared with or copied from such a
    column. `tables` has the columns of tables that no statement creates, for an INSERT that names none.
    """
    statements, found = list(statements), set[str]()
    trees = [statement.tree for statement in statements if statement.tree]
    definitions = {**(tables or {})} | {
        schema.this.name.lower(): _names(schema.expressions)
        for tree in trees
        if isinstance(tree, exp.Create) and isinstance(schema := tree.this, exp.Schema)
    }
    groups = [list(_groups(statement.tree, definitions)) if statement.tree else [] for statement in statements]
    columns = _identifying_columns(list(chain(*groups)), set(map(bare, known)))
    for statement, its_groups in zip(statements, groups, strict=True):
        tree, constants = statement.tree, _constants(its_groups, columns)
        if tree is None or isinstance(tree, exp.Command):
            # The statement could not be parsed, so any of its constants may identify someone.
            is_suspect = any(word in columns or names_someone(word) for word in re.findall(r"\w+", statement.text))
            parameters = {f"${name}" for name in statement.parameters}
            constants = constants_in(statement.text, dialect) | parameters if is_suspect else set()
        elif constants and any(len(values.expressions) >= _ROWS_KEPT for values in tree.find_all(exp.Values)):
            constants |= _constants(_groups(_whole_tree(statement, dialect) or tree, definitions), columns)
        shaped = (node.name for node in tree.find_all(*_TEXTS)) if tree else ()
        found |= constants | {text for text in shaped if re.fullmatch(ID_SHAPE, text.lower())}
        found |= _peoples_names(its_groups).union(filter(is_a_name, constants_in(statement.text, dialect)))
    return {text for text in found if re.search(r"[^\W_0]", text)}


def _whole_tree(statement: ScriptStatement, dialect: Dialect) -> exp.Expr | None:
    try:
        return sqlglot.parse_one(statement.text, dialect=dialect.name)
    except (SqlglotError, RecursionError):
        return None


def _constants(groups: Iterable[_Group], columns: set[str]) -> set[str]:
    return {
        text
        for group in groups
        for text in group.constants
        if group.columns & columns or may_be_a_record_number(text, group.columns)
    }


def _peoples_names(groups: Iterable[_Group]) -> set[str]:
    """Judges the constants that go with the same columns together, as a profile judges a column's values."""
    values = defaultdict[frozenset[str], set[str]](set)
    for group in (group for group in groups if group.columns):
        values[frozenset(group.columns)] |= group.constants
    return set[str]().union(*map(names_among, values.values()))


def _identifying_columns(groups: list[_Group], known: set[str]) -> set[str]:
    names = {name for group in groups for name in group.columns}
    found = {name for name in names if bare(name) in known or names_someone(name)}
    pairs = [group.columns for group in groups if len(group.columns) == 2]
    while more := {name for pair in pairs if pair & found for name in pair if not _CATEGORY.search(name)} - found:
        found |= more
    return found


def _groups(tree: exp.Expr, definitions: dict[str, list[str]]) -> Iterator[_Group]:
    for node in tree.walk():
        if isinstance(node, exp.Case) and node.this:
            yield _group([node.this, *(branch.this for branch in node.args["ifs"])])
        elif _compares(node):
            yield _group(node.iter_expressions())
        names, rows = _named_rows(node, definitions)
        for row in rows:
            yield from (_group([value], name) for name, value in zip_longest(names, row) if name and value)


def _compares(node: exp.Expr) -> bool:
    if isinstance(node, exp.Predicate | exp.RegexpLike | exp.RegexpILike | exp.RegexpFullMatch):
        return not isinstance(node, exp.Exists)
    name = node.name if isinstance(node, exp.Anonymous) else node.key if isinstance(node, exp.Func) else ""
    return bool(_COMPARING.search(name.lower()))


def _named_rows(node: exp.Expr, definitions: dict[str, list[str]]) -> tuple[list[str], list[list[exp.Expr]]]:
    """Returns the column names that a node assigns, and the rows of expressions that get them."""
    if isinstance(node, exp.Alias):
        return [node.alias], [[node.this]]
    if isinstance(node, exp.Insert) and node.expression and not node.args.get("by_name"):
        listed = _names(node.this.expressions) if isinstance(node.this, exp.Schema | exp.Tuple) else []
        table = (node.find_ancestor(exp.Merge) or node).this
        return listed or definitions.get(table.name.lower(), []), _rows(node.expression)
    if isinstance(node, exp.SetOperation):
        return node.named_selects, _rows(node)
    if isinstance(node, exp.CTE | exp.Subquery | exp.Values | exp.Unnest) and node.alias_column_names:
        return node.alias_column_names, _rows(node)
    return [], []


def _rows(node: exp.Expr) -> list[list[exp.Expr]]:
    if isinstance(node, exp.Tuple):
        return [node.expressions]
    if isinstance(node, exp.Values):
        return [row.expressions or [row] for row in node.expressions]
    if isinstance(node, exp.SetOperation):
        return [row for branch in _branches(node) for row in _rows(branch)]
    if isinstance(node, exp.CTE | exp.Subquery):
        return _rows(node.this)
    if isinstance(node, exp.Select) and node.is_star and (source := node.args.get("from_")):
        return _rows(source.this)
    return [node.expressions]


def _branches(union: exp.SetOperation) -> Iterator[exp.Expr]:
    for node in union.walk(prune=lambda part: not isinstance(part, exp.SetOperation)):
        if isinstance(node, exp.Select | exp.Subquery | exp.Values):
            yield node


def _names(columns: Iterable[exp.Expr]) -> list[str]:
    return [column.name for column in columns if isinstance(column, exp.Identifier | exp.ColumnDef | exp.Column)]


def _group(values: Iterable[exp.Expr], *names: str) -> _Group:
    group, waiting = _Group(set(names), set()), list(values)
    while waiting:
        node = waiting.pop()
        if isinstance(node, exp.Column):
            group.columns.add(node.name)
        elif isinstance(node, _TEXTS):
            group.constants.add(node.name)
        elif isinstance(node, exp.Placeholder | exp.Parameter):
            group.constants.add(f"${node.name}")
        elif isinstance(node, _OF_FIRST_ARGUMENT):
            waiting.append(node.this)
        elif isinstance(node, exp.Query):
            waiting += chain(*_rows(node))
        elif isinstance(node, exp.Case):
            waiting += filter(None, [*node.args["ifs"], node.args.get("default")])
        elif isinstance(node, exp.If):
            waiting += filter(None, [node.args.get("true"), node.args.get("false")])
        elif isinstance(node, exp.Any | exp.All) or not (isinstance(node, _SUMMARIES) or _compares(node)):
            waiting += node.iter_expressions()
    return group
