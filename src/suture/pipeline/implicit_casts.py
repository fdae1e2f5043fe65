"""Refuses a statement of OHDSI SQL in which the engine would add a cast that gives another result than SQL Server's.

The translator does not know the types of columns, so the engine is asked just before the statement runs.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

import sqlglot
from sqlglot import exp

from suture.backends.engine import Engine
from suture.core.errors import Problem, ScriptError
from suture.core.origins import HIDDEN
from suture.core.plan import Statement
from suture.core.schema import Column
from suture.core.sql import case
from suture.core.sql.ohdsi.values import Target
from suture.core.sql.rounding import repeatable, rounds, stored_values
from suture.pipeline.origins.text import StatementText

_INTEGER = r"INTEGER|INT\b"
_NUMBER = f"{_INTEGER}|DECIMAL|DOUBLE|FLOAT"


def refuse_implicit_casts(statement: Statement, engine: Engine, *, reads_rows: bool) -> None:
    """A statement that is wrong in another way is let through, since running it gives the better message."""
    sql, target = engine.dialect, Target.of(engine.dialect)
    assert target, "OHDSI SQL is not translated for this engine"
    text = StatementText(statement._replace(text=repeatable(statement.text, sql)), engine)
    try:
        tree = sqlglot.parse_one(text.whole, sql.name)
        if target.converts_text:
            _refuse_text_beside_numbers(text, tree)
        if reads_rows and isinstance(tree, exp.Insert | exp.Update | exp.Merge):
            _refuse_fractions_in_integers(text, tree, target)
    except (sqlglot.errors.SqlglotError, RecursionError):
        return
    except ScriptError as error:
        if not error.is_about_sql:
            raise


def _refuse_fractions_in_integers(text: StatementText, tree: exp.DML, target: Target) -> None:
    """SQL Server drops such a fraction and the engines round it. Only the author knows which is meant."""
    sql, table = text.sql, next(tree.this.find_all(exp.Table))
    whole_table = f"SELECT * FROM {table.sql(sql.name)}"
    columns = [name for name in text.columns(whole_table) or () if name not in HIDDEN]
    integers = [name.lower() for name in _of_type(text, whole_table, columns, target.is_integer)]
    may_have_fractions = target.is_fraction + f" OR {target.is_text}" * target.converts_text
    for query, names in filter(None, stored_values(tree, text.whole, sql, list(map(str.lower, columns)), integers)):
        if not isinstance(tree.expression, exp.Values):
            names = _of_type(text, query, names, may_have_fractions)
        # As a WHERE, this could be tested on rows that the statement's own conditions leave out, and fail on them.
        found = [f"max({case((rounds(sql, Column(name, 'decimal', scale=0)), '1'))})" for name in names]
        row = text.answer(f"SELECT {', '.join(found)} FROM ({query}\n) q")[0] if names else ()
        for name in (name for name, is_rounded in zip(names, row, strict=True) if is_rounded):
            what = f"a value for the integer column {table.name}.{name} has a fraction"
            advice = "To drop it, as SQL Server does, write CAST(... AS BIGINT). To round it, write ROUND(..., 0)."
            raise ScriptError(Problem(what, text.statement.file, text.statement.line, advice=advice))


def _of_type(text: StatementText, query: str, names: Sequence[str], test: str) -> list[str]:
    """Returns those of a query's columns whose type passes the test. It reads no row."""
    if not names:
        return []
    tests = ", ".join(test.replace("{0}", f"q.{text.sql.quote(name)}") for name in names)
    one_row = f"(SELECT 1) one LEFT JOIN (SELECT * FROM ({query}\n) q LIMIT 0) q ON TRUE"
    return [name for name, fits in zip(names, text.answer(f"SELECT {tests} FROM {one_row}")[0], strict=True) if fits]


def _refuse_text_beside_numbers(text: StatementText, tree: exp.Expr) -> None:
    """DuckDB finds '249.6' equal to 250. It can be made to refuse such a pair, by binding a stricter statement."""
    suspects = [node for node in tree.walk() if _is_quoted_fraction(node) or any(_compared_pairs(node))]
    if not suspects or "VARCHAR" not in _binding_error(text, tree, suspects) or _binding_error(text, tree, []):
        return
    for node in suspects:
        # A fraction in quotes is read exactly by any type but an integer.
        nodes, types = ([node, node.parent], _INTEGER) if node.is_string else ([node], _NUMBER)
        if re.match(
            rf".*Cannot (compare|mix) values of type (?=.*VARCHAR).*({types})", _binding_error(text, tree, nodes)
        ):
            line = text.statement.line + min((n.meta["line"] for n in node.walk() if "line" in n.meta), default=1) - 1
            advice = "Cast one of them, as SqlRender requires, or declare the column's type under `sources:`."
            raise ScriptError(Problem("this mixes text with a number", text.statement.file, line, advice=advice))


def _is_quoted_fraction(node: exp.Expr) -> bool:
    return node.is_string and bool(re.fullmatch(r" *[+-]?[0-9]*[.][0-9]+ *", node.name))


def _compared_pairs(node: exp.Expr) -> Iterator[tuple[exp.Expr, exp.Expr]]:
    is_assignment = isinstance(node.parent, exp.Update) and node.arg_key == "expressions"
    if isinstance(node, exp.EQ | exp.NEQ | exp.NullSafeEQ | exp.NullSafeNEQ | exp.Nullif) and not is_assignment:
        yield node.this, node.expression
    elif isinstance(node, exp.In | exp.Case) and node.this:
        others = node.expressions if isinstance(node, exp.In) else [branch.this for branch in node.args["ifs"]]
        # A list may have thousands of codes, and one of each kind is enough.
        yield from ((node.this, other) for other in {(type(each), each.is_string): each for each in others}.values())


def _binding_error(text: StatementText, tree: exp.Expr, suspects: Iterable[exp.Expr | None]) -> str:
    """Returns the engine's objection to the statement, if it may not convert text at these nodes."""
    chosen, copy = set(map(id, suspects)), tree.copy()
    twins = [twin for original, twin in zip(tree.walk(), copy.walk(), strict=True) if id(original) in chosen]
    # A string can become any type, but a cast one cannot.
    for node in filter(_is_quoted_fraction, twins):
        node.replace(exp.cast(node, "VARCHAR"))
    # Unlike =, the operator >= converts no text.
    for node in twins:
        if tests := [exp.GTE(this=left.copy(), expression=right.copy()) for left, right in _compared_pairs(node)]:
            node.replace(guarded := exp.Case())
            guarded.set("ifs", [exp.If(this=exp.and_(*tests, copy=False), true=node)])
    dialect = text.sql.name
    try:
        if isinstance(copy, exp.Insert | exp.Create) and copy.expression:
            ctes = copy.args["with_"].sql(dialect) if copy.args.get("with_") else ""
            text.engine.describe(text.as_statement(f"{ctes} SELECT * FROM ({copy.expression.sql(dialect)}) q"))
        elif isinstance(copy, exp.DML):
            text.engine.execute(text.as_statement(copy.sql(dialect)), dry_run=True)
    except ScriptError as error:
        if not error.is_about_sql:
            raise
        return error.problems[0].what
    return ""
