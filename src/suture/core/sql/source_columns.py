"""Works out from a statement alone which columns the source's tables must have."""

from collections.abc import Iterator
from contextlib import suppress

from sqlglot import exp
from sqlglot.errors import SqlglotError
from sqlglot.optimizer.scope import Scope, traverse_scope

from suture.core.cdm import Cdm, load_cdm
from suture.core.schema import fold
from suture.core.sql.names import resolve

_Relation = exp.Expr | Scope


def source_columns_of(tree: exp.Expr, cdm: Cdm | None = None) -> Iterator[tuple[str, str]]:
    """Yields the (table, column) pairs that it is certain to read, also through a `SELECT *`.

    A bare name in a join is left out, unless only one of the tables can have it.
    """
    with suppress(SqlglotError):
        for scope in traverse_scope(tree):
            relations = _relations(scope)
            named = [(fold(c.table), c.name) for c in scope.find_all(exp.Column) if _is_of_a_table(c, scope)]
            for join in scope.expression.args.get("joins") or ():
                for column in join.args.get("using") or ():
                    aliases = list(relations) if len(relations) == 2 else [fold(join.this.alias_or_name)]
                    named += [(alias, column.name) for alias in aliases]
            for alias, name in named:
                tables = _having(_candidates(scope, alias), name, cdm)
                yield from ((table, name) for table in tables or ())


def source_columns_behind(query: exp.Expr, name: str) -> set[tuple[str, str]]:
    """Returns the (table, column) pairs from which the query's column may take its values, with folded names."""
    with suppress(SqlglotError):
        return {pair for scope in traverse_scope(query)[-1:] for pair in _behind(scope, fold(name))}
    return set()


def _behind(relation: _Relation, name: str) -> Iterator[tuple[str, str]]:
    if isinstance(relation, exp.Table) and relation.name and (found := resolve(relation))[0] == "source":
        yield found[1], name
    if not isinstance(relation, Scope) or not isinstance(query := relation.expression, exp.Query):
        return
    names = [fold(each) for each in relation.outer_columns or (item.alias_or_name for item in query.selects)]
    yield from _behind_items(relation, name, names.index(name) if name in names else None)


def _behind_items(scope: Scope, name: str, position: int | None) -> Iterator[tuple[str, str]]:
    """Follows the item at this position of each SELECT of a union. With no position, it follows the stars."""
    for branch in scope.set_operation_scopes:
        yield from _behind_items(branch, name, position)
    if not isinstance(query := scope.expression, exp.Select):
        return
    if position is None or position >= len(query.selects) or query.selects[position].is_star:
        read = [(item.text("table"), name) for item in query.selects if item.is_star]
    else:
        # A column in a condition chooses among values, but gives none.
        parts = query.selects[position].walk(prune=lambda part: isinstance(part, exp.Predicate | exp.Subquery))
        read = [(part.table, part.name) for part in parts if isinstance(part, exp.Column)]
    for alias, column in read:
        for relation in _candidates(scope, fold(alias)):
            yield from _behind(relation, fold(column))


def _relations(scope: Scope) -> dict[str, _Relation]:
    return {fold(alias): relation for alias, (_, relation) in scope.selected_sources.items()}


def _candidates(scope: Scope, alias: str) -> list[_Relation]:
    relations = _relations(scope)
    if not alias or alias in relations:
        return [relations[alias]] if alias else list(relations.values())
    return _candidates(scope.parent, alias) if scope.parent else []


def _is_of_a_table(column: exp.Column, scope: Scope) -> bool:
    """Whether the name cannot be an alias, a whole row, or a column of an enclosing query."""
    if column.is_star or column.table:
        return not column.is_star
    name, items = fold(column.name), scope.expression.expressions
    named = [item for item in items if isinstance(item, exp.Alias) and fold(item.alias) == name]
    is_alias = bool(named) and column.find_ancestor(exp.Alias) is not named[0]
    sides = list(column.parent.iter_expressions()) if isinstance(column.parent, exp.Predicate) else []
    may_be_outer = scope.is_subquery and sum(isinstance(side, exp.Column) for side in sides) > 1
    is_variable = any(fold(each.args["expression"].name) == name for each in scope.find_all(exp.Comprehension))
    return not (is_alias or may_be_outer or is_variable or name in ("rowid", "ctid", *_relations(scope)))


def _having(relations: list[_Relation], name: str, cdm: Cdm | None) -> list[str] | None:
    """Returns the source tables from which these relations must get the column. None if another may have it."""
    found = [_offering(relation, name, cdm) for relation in relations]
    offers = [tables for tables in found if tables]
    return None if None in found or len(offers) > 1 else offers[0] if offers else []


def _offering(relation: _Relation, name: str, cdm: Cdm | None) -> list[str] | None:
    if isinstance(relation, exp.Table) and relation.name:
        place, table = resolve(relation)
        model = load_cdm("5.4") if place == "vocab" else cdm
        lacks_it = model and table in model.tables and fold(name) not in model.tables[table].columns
        return [table] if place == "source" else [] if lacks_it else None
    if not isinstance(relation, Scope) or not isinstance(query := relation.expression, exp.Query):
        return None
    if fold(name) in map(fold, relation.outer_columns or query.named_selects):
        return None
    if relation.set_operation_scopes:
        branches = [_offering(branch, name, cdm) for branch in relation.set_operation_scopes]
        return None if None in branches else [table for tables in branches for table in tables or ()]
    stars = [fold(item.text("table")) for item in query.selects if item.is_star]
    return _having([each for alias in stars for each in _candidates(relation, alias)], name, cdm)
