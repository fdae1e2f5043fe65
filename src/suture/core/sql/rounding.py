"""Finds the numbers that would lose digits in a staging column, before a statement stores them there."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import sqlglot
from sqlglot import TokenType, exp

from suture.core.schema import FLOAT_DIGITS, Column
from suture.core.sql import Dialect, case
from suture.core.sql.tokens import code_tokens

_STARTS_ROWS = (TokenType.SELECT, TokenType.WITH, TokenType.VALUES, TokenType.FROM)


class Stored(NamedTuple):
    """A query for the values that a statement stores in some columns, each under its column's name."""

    query: str
    columns: Sequence[str]


def rounds_fraction(sql: Dialect, text: str) -> str:
    """Whether the text is a number with a fraction that would lose digits as a float."""

    def digits(number: str) -> str:
        return sql.remove(sql.remove(number, "[eE].*|[^0-9eE]"), "^0+|0+$")

    has_fraction = sql.matches(text, "[+-]?[0-9]*[.][0-9]*[1-9]0*([eE]-[0-9]+)?")
    is_long = f"length({digits(text)}) > {FLOAT_DIGITS} AND {has_fraction}"
    return case((is_long, f"{digits(text)} <> {digits(sql.cast(sql.cast(text, 'float'), 'text'))}"), otherwise="FALSE")


def rounds(sql: Dialect, column: Column) -> str:
    """Whether the value that a query gives under the column's name would lose digits in that column."""
    text = sql.cast(sql.quote(column.name.lower()), "text")
    if column.type == "float":
        return rounds_fraction(sql, text)
    places = f"length({sql.remove(sql.remove(text, '[eE].*'), '^[^.]*[.]?|0+$')})"
    power = sql.cast(sql.remove(text, ".*[eE]"), "integer")
    exponent = case((sql.matches(text, ".*[eE][+-]?[0-9]+"), power), otherwise=0)
    return f"{places} - {exponent} > {column.scale} AND {sql.matches(text, '[^eE]*[1-9].*')}"


def rounding_queries(
    text: str, sql: Dialect, table: str, columns: Sequence[str], column: Column
) -> Iterator[str | None]:
    """Yields queries that find the values which a statement on this table would round in a column.

    They have role names, as a script does. None stands for a part of the statement that cannot be checked.
    """
    text, name = repeatable(text, sql), column.name.lower()
    try:
        # The parser knows only the second of these two spellings.
        tree = sqlglot.parse_one(re.sub(r"(?i)\bUPDATE\s+BY\s+NAME\b", "UPDATE SET *", text), sql.name)
    except sqlglot.errors.SqlglotError:
        words = " ".join(token.text.lower() for token in code_tokens(text, sql.name))
        if re.search(rf"\b(into|update) (target \. )?{re.escape(table)} ", words):
            yield None
        return
    changes = [node for node in tree.find_all(exp.DML) if not isinstance(node.parent, exp.When)]
    ours = [node for node in changes if not isinstance(node, exp.Delete) and _table_of(node) == table]
    if ours and changes != [tree]:
        yield None
    elif ours:
        for stored in stored_values(tree, text, sql, columns, [name]):
            yield f"SELECT 1 FROM ({stored.query}\n) q WHERE {rounds(sql, column)}" if stored else None


def repeatable(text: str, sql: Dialect) -> str:
    """Rewrites a statement so that its values can be queried before it runs."""
    tokens = code_tokens(text, sql.name)
    # Running nextval a second time would change the ids. A default was checked when the table was staged.
    for token, then in reversed(list(zip(tokens, [*tokens[1:], None], strict=True))):
        if token.text.lower() in ("nextval", "currval") and then and then.token_type == TokenType.L_PAREN:
            text = f"{text[: token.start]}length{text[token.end + 1 :]}"
        elif token.token_type == TokenType.DEFAULT and not (then and then.token_type == TokenType.VALUES):
            text = f"{text[: token.start]}NULL{text[token.end + 1 :]}"
    return text


def _table_of(change: exp.Expr) -> str | None:
    table = change.this.find(exp.Table)
    return str(table.name).lower() if table else None


def stored_values(
    tree: exp.Expr, text: str, sql: Dialect, columns: Sequence[str], wanted: Collection[str]
) -> Iterator[Stored | None]:
    """Yields what a statement stores in the `wanted` ones of its table's `columns`. All names are in lower case."""
    prefix, others, where = (tree.args.get(part) for part in ("with_", "from_", "where"))
    before, after = (clause.sql(sql.name) if clause else "" for clause in (prefix, where))
    if isinstance(tree, exp.Update):
        tables = ", ".join(node.sql(sql.name) for node in (tree.this, others and others.this) if node)
        yield from _assigned(tree, before, f"{tables} {after}", sql, wanted)
    elif isinstance(tree, exp.Merge):
        yield from _merged(tree, before, sql, columns, wanted)
    elif isinstance(tree, exp.Insert) and tree.expression:
        yield from _inserted(tree, text, sql, columns, wanted)
        for assignment in conflict.expressions if (conflict := tree.args.get("conflict")) else ():
            column = assignment.this.name.lower()
            if column in wanted and assignment.expression.sql().lower() != f"excluded.{column}":
                yield None


def _merged(
    tree: exp.Merge, prefix: str, sql: Dialect, columns: Sequence[str], wanted: Collection[str]
) -> Iterator[Stored | None]:
    target, source = tree.this.sql(sql.name), tree.args["using"].sql(sql.name)
    old, new = (sql.quote(side.alias_or_name) for side in (tree.this, tree.args["using"]))
    keys = [key.sql(sql.name) for key in tree.args.get("using_cond") or ()]
    on = " AND ".join(f"{old}.{key} = {new}.{key}" for key in keys) or tree.args["on"].sql(sql.name)
    left = {
        (True, False): f"{target} JOIN {source} ON {on} WHERE TRUE",
        (False, False): f"{source} WHERE NOT EXISTS (SELECT 1 FROM {target} WHERE {on})",
        (False, True): f"{target} WHERE NOT EXISTS (SELECT 1 FROM {source} WHERE {on})",
    }
    for when in tree.args["whens"].expressions:
        side, action = (bool(when.args["matched"]), bool(when.args["source"])), when.args["then"]
        condition = (when.args.get("condition") or exp.true()).sql(sql.name)
        rows, left[side] = f"{left[side]} AND ({condition})", f"{left[side]} AND ({condition}) IS NOT TRUE"
        if isinstance(action, exp.Update) and action.find(exp.EQ):
            yield from _assigned(action, prefix, rows, sql, wanted)
        elif isinstance(action, exp.DML) and "DEFAULT" not in action.sql(sql.name).split():
            # An INSERT, or an UPDATE of whole rows, writes the same values as this statement.
            names, values = action.this.sql(sql.name) if action.this else "", f"{new}.*"
            if action.expression:
                values = ", ".join(value.sql(sql.name) for value in action.expression.expressions)
            elif names or action.expressions:
                names = "BY NAME"
            text = f"{prefix} INSERT INTO t {names} SELECT {values} FROM {rows}"
            yield from stored_values(sqlglot.parse_one(text, sql.name), text, sql, columns, wanted)


def _inserted(
    tree: exp.Insert, text: str, sql: Dialect, columns: Sequence[str], wanted: Collection[str]
) -> Iterator[Stored]:
    rows = tree.expression
    if isinstance(rows, exp.Values):
        # Only within an INSERT can one column of VALUES have both text and numbers.
        texts = (
            ", ".join(sql.cast(value.sql(sql.name), "text") for value in row.expressions) for row in rows.expressions
        )
        query = f"VALUES ({'), ('.join(texts)})"
    else:
        query = _rows_as_written(tree, text, sql)
    prefix = ctes.sql(sql.name) if (ctes := tree.args.get("with_")) else ""
    if tree.args.get("by_name"):
        for column in wanted:
            if isinstance(rows, exp.Query) and column in map(str.lower, rows.named_selects):
                yield Stored(f"{prefix} SELECT {sql.quote(column)} FROM ({query}\n) r", [column])
            elif sql.has_union_by_name:
                padded = f"SELECT * FROM ({query}\n) UNION ALL BY NAME SELECT NULL AS {sql.quote(column)}"
                yield Stored(f"{prefix} SELECT {sql.quote(column)} FROM ({padded}) r", [column])
        return
    named = [name.name.lower() for name in tree.this.expressions] if isinstance(tree.this, exp.Schema) else columns
    first = rows.expressions[0] if isinstance(rows, exp.Values) else rows
    # PostgreSQL lets a statement give fewer values than the table has columns.
    if isinstance(first, exp.Tuple | exp.Select) and not first.find(exp.Star, exp.Columns) and first.expressions:
        named = named[: len(first.expressions)]
    if found := [name for name in named if name in wanted]:
        selected, aliases = (", ".join(map(sql.quote, names)) for names in (found, named))
        yield Stored(f"{prefix} SELECT {selected} FROM ({query}\n) r ({aliases})", found)


def _rows_as_written(tree: exp.Insert, text: str, sql: Dialect) -> str:
    """Returns the INSERT's query, from the script's text if possible, since rendering a parsed query can alter it."""
    depth, is_inserting = 0, False
    has_ending = (
        tree.args.get("conflict") or tree.args.get("returning") or tree.expression.find(exp.Subquery) is tree.expression
    )
    for token in () if has_ending else code_tokens(text, sql.name):
        depth += (token.token_type == TokenType.L_PAREN) - (token.token_type == TokenType.R_PAREN)
        is_inserting = is_inserting or (not depth and token.token_type == TokenType.INSERT)
        if is_inserting and not depth and token.token_type in _STARTS_ROWS:
            return text[token.start :]
    return str(tree.expression.sql(sql.name))


def _assigned(
    update: exp.Expr, prefix: str, rows: str, sql: Dialect, wanted: Collection[str]
) -> Iterator[Stored | None]:
    for assignment in update.expressions:
        names, values = (
            s.expressions if isinstance(s, exp.Tuple) else [s] for s in (assignment.this, assignment.expression)
        )
        for place, column in enumerate(name.name.lower() for name in names):
            if column in wanted and len(names) == len(values):
                value = values[place].sql(sql.name)
                yield Stored(f"{prefix} SELECT {value} AS {sql.quote(column)} FROM {rows}", [column])
            elif column in wanted:
                yield None
