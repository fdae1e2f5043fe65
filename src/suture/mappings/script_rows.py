"""Finds where a site's INSERT into source_to_concept_map spells out the vocabulary of one row's target."""

from collections.abc import Sequence
from typing import NamedTuple

from sqlglot import exp

from suture.core.cdm import load_cdm

_TABLE = "source_to_concept_map"


class ScriptRow(NamedTuple):
    vocabulary: exp.Literal
    shared_by: exp.Expr | None
    """If other rows get the same literal, the expression that gives each one's target."""


def row_with(target: exp.Literal) -> ScriptRow | None:
    """Takes the number that is a row's target. Returns None if the script computes the vocabulary or has none."""
    insert = target.find_ancestor(exp.Insert)
    if not (insert and (table := insert.this.find(exp.Table)) and table.name.lower() == _TABLE):
        return None
    cells = _inserted(insert.expression, target)
    names = [cell.alias_or_name for cell in cells] if insert.args.get("by_name") else _column_names(insert)
    row = {name.lower(): cell.unalias() for name, cell in zip(names, cells, strict=False)}
    concept, vocabulary = row.get("target_concept_id"), row.get("target_vocabulary_id")
    while isinstance(vocabulary, exp.Case):
        vocabulary = vocabulary.args.get("default")
    if isinstance(vocabulary, exp.Column):
        concept, vocabulary = target, _beside(target, vocabulary.name)
    if not (concept and isinstance(vocabulary, exp.Literal) and vocabulary.is_string):
        return None
    return ScriptRow(vocabulary, None if concept is target else concept)


def _column_names(insert: exp.Insert) -> list[str]:
    return [column.name for column in insert.this.expressions] or list(load_cdm("5.4").tables[_TABLE].columns)


def _inserted(query: exp.Expr, target: exp.Literal) -> Sequence[exp.Expr]:
    """Returns the expressions that fill the table's columns for the target's row."""
    query = query.unnest()
    if isinstance(query, exp.SetOperation):
        return _inserted(query.right if any(node is target for node in query.right.walk()) else query.left, target)
    if isinstance(query, exp.Values) or query.is_star:
        row = target.find_ancestor(exp.Tuple, exp.Select)
        return row.expressions if row else ()
    return query.expressions


def _beside(target: exp.Literal, column: str) -> exp.Expr | None:
    """Returns the cell of this name in the target's row of VALUES, or in its SELECT."""
    row = target.find_ancestor(exp.Tuple, exp.Select)
    named: exp.Expr | None = row
    while named and not named.alias_column_names:
        named = named.find_ancestor(exp.Values, exp.Subquery, exp.CTE)
    cells = row.expressions if row else []
    names = named.alias_column_names if named else [cell.alias for cell in cells]
    return next(
        (cell.unalias() for name, cell in zip(names, cells, strict=False) if name.lower() == column.lower()), None
    )
