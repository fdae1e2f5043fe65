"""Traces a query: what its columns depend on, and what decides its rows and their order.

sqlglot parses the SQL, but its lineage leaves out joins and filters, so it is not used. Syntax that is not handled here
raises `UnclearError`, so that no dependency is silently missed.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field

from sqlglot import exp

from suture.core.column_graph.graph import CONSTANT, LISTED, Kind, Site
from suture.core.column_graph.tables import Relation, UnclearError, Uses, constant, merged, used
from suture.core.schema import fold
from suture.core.sql.script import ROW_MAKERS

# Keywords that the parser takes for columns.
_NO_COLUMNS = {"default", "current_user", "current_role", "session_user", "user", "localtime", "localtimestamp"}


@dataclass
class ColumnScope:
    outer: ColumnScope | None = None
    named: dict[str, Relation] = field(default_factory=dict)
    """The CTEs that WITH defines, by name."""
    tables: list[tuple[str, Relation]] = field(default_factory=list)
    star: list[tuple[str, str, Uses]] = field(default_factory=list)
    """The table, name and dependencies of each column of `*`. A column in a USING join appears once."""
    shared: dict[str, Uses] = field(default_factory=dict)
    aliases: dict[str, Uses] = field(default_factory=dict)
    windows: dict[str, exp.Expr] = field(default_factory=dict)

    def outwards(self) -> Iterator[ColumnScope]:
        scope: ColumnScope | None = self
        while scope:
            yield scope
            scope = scope.outer

    def add(self, alias: str, relation: Relation) -> None:
        self.tables.append((fold(alias), relation))
        self.star += [(fold(alias), name, uses) for name, uses in relation.columns]

    def table(self, alias: str) -> Relation | None:
        tables = (table for scope in self.outwards() for table in scope.tables)
        return next((relation for name, relation in tables if name == fold(alias)), None)


class Expressions:
    def __init__(self, site: Site, dialect: str, query: Callable[[exp.Expr, ColumnScope], Relation]) -> None:
        """If `site` has an expression, it is shown in place of the SQL. That is for SQL which Suture generated."""
        self._site, self._dialect, self._query = site, dialect, query
        self.named: Uses = {}
        """The table columns that the SQL refers to by name, and not through `*`."""
        self.sequence: Callable[[str], Uses] = lambda _: {}
        self.macro: Callable[[str, Site], Uses] = lambda *_: {}
        """Gives what the macro of this name reads, beside its arguments."""
        self.macros: Container[str] = ()

    def site(self, node: exp.Expr) -> Site:
        if self._site.expression:
            return self._site
        line = min((part.meta["line"] for part in node.walk() if "line" in part.meta), default=1)
        text = node.sql(self._dialect, comments=False)
        return self._site._replace(line=(self._site.line or 1) + line - 1, expression=text)

    def use(self, node: exp.Expr, scope: ColumnScope, kind: Kind) -> Uses:
        return used(self._uses(node, scope), kind, self.site(node))

    def value(self, node: exp.Expr, scope: ColumnScope) -> Uses:
        """What an output column depends on. A column that is only passed through keeps its earlier expression."""
        node = node.unalias()
        uses = self._uses(node, scope)
        if isinstance(node, exp.Column) and all(site.step for site in uses.values()):
            return uses
        site, is_null = self.site(node), isinstance(node.this if isinstance(node, exp.Cast) else node, exp.Null)
        is_constant = not is_null and not any(kind == "value" for _, kind in uses)
        return merged(used(uses, "value", site), constant(site) if is_constant else {})

    def _uses(self, root: exp.Expr, scope: ColumnScope) -> Uses:
        parts: list[Uses] = []
        waiting = [root]
        while waiting:
            node = waiting.pop()
            if (uses := self._special(node, scope)) is None:
                waiting += node.iter_expressions(reverse=True)
            else:
                parts.append(uses)
        return parts[0] if len(parts) == 1 else merged(*parts)

    def _special(self, node: exp.Expr, scope: ColumnScope) -> Uses | None:
        """Traces syntax that needs special handling. Returns None if tracing the node's children is enough."""
        match node:
            case exp.Column():
                return self._column(node, scope)
            case exp.Exists() if isinstance(node.this, exp.Query):
                return self._query(node.this, scope).rows
            case exp.Query() | exp.Values():
                relation = self._query(node, scope)
                return merged(relation.values, relation.rows)
            case exp.Window():
                return self._window(node, scope)
            case exp.Filter():
                return merged(self._uses(node.this, scope), self.use(node.expression.this, scope, "filter"))
            case exp.Order() if node.this:
                return merged(self._uses(node.this, scope), *(self.use(e, scope, "order") for e in node.expressions))
            case exp.Star() if not isinstance(node.parent, exp.Count):
                raise UnclearError("it has a * within an expression")
            case exp.Columns(this=exp.Column() as star) if node.args.get("unpack") and star.is_star:
                return self._column(star, scope)
            case exp.Columns(this=exp.Star()) if node.args.get("unpack"):
                return merged(*(relation.values for _, relation in scope.tables))
            case exp.Columns() | exp.PositionalColumn():
                raise UnclearError("it chooses columns by a pattern or a position")
            case exp.Anonymous() if node.name.lower() in ("nextval", "currval") and node.expressions:
                return self.sequence(node.expressions[0].name)
            case exp.Anonymous() if node.name.lower() in self.macros:
                arguments = (self._uses(argument, scope) for argument in node.expressions)
                return merged(*arguments, self.macro(node.name.lower(), self.site(node)))
            case exp.Comprehension():
                items = self._uses(node.args["iterator"], scope)
                names = (node.expression, node.args.get("position"))
                inner = ColumnScope(scope, aliases={fold(name.name): items for name in names if name})
                parts = filter(None, (node.this, node.args.get("condition")))
                return merged(items, *(self._uses(part, inner) for part in parts))
            case exp.Dot() if isinstance(node.this, exp.Identifier) and (table := scope.table(node.this.name)):
                if isinstance(node.expression, exp.Identifier):
                    return self._in(table, node.name, table.need)
                return merged(table.values, self._uses(node.expression, scope))
            case exp.Identifier() if _may_be_a_column(node):
                return self._find(node.name, scope) or {}
        return None

    def _window(self, node: exp.Expr, scope: ColumnScope) -> Uses:
        parts = [self._uses(node.this, scope)]
        window: exp.Expr | None = node
        for _ in range(len(scope.windows) + 1):
            if window:
                order, frame = window.args.get("order"), window.args.get("spec")
                parts += [self.use(key, scope, "group") for key in window.args.get("partition_by") or ()]
                keys = (*(order.expressions if order else ()), *filter(None, [frame]))
                parts += [self.use(key, scope, "order") for key in keys]
                window = scope.windows.get(fold(window.alias))
        return merged(*parts)

    def _column(self, node: exp.Column, scope: ColumnScope) -> Uses:
        names = [part.name for part in node.parts]
        for at in range(len(names) - 1):
            if relation := scope.table(names[at]):
                if isinstance(node.this, exp.Star):
                    return relation.values
                if (uses := self._in(relation, names[at + 1], relation.find)) is not None:
                    return uses
        # A struct's field, or a whole row as a struct.
        if (uses := self._find(names[0], scope)) is not None:
            return uses
        if len(names) == 1 and (relation := scope.table(names[0])):
            return relation.values
        if list(map(fold, names)) == ["rowid"] and self._dialect == "duckdb":
            return merged(*(relation.rows for _, relation in scope.tables))
        if fold(names[0]) in _NO_COLUMNS:
            return {}
        raise UnclearError(f"the column '{'.'.join(names)}' is not known")

    def _in(self, relation: Relation, name: str, find: Callable[[str], Uses | None]) -> Uses | None:
        if (uses := find(name)) and relation.is_stored:
            self.named |= uses
        return uses

    def _find(self, name: str, scope: ColumnScope) -> Uses | None:
        """Looks up an unqualified column, from the innermost scope outwards.

        A table whose columns are unknown might have the column, so it is counted and the search goes on.
        """
        maybe: list[Uses] = []
        for each in scope.outwards():
            if fold(name) in each.shared:
                return merged(each.shared[fold(name)], *maybe)
            sure = [u for _, table in each.tables if (u := self._in(table, name, table.listed)) is not None]
            if not sure:
                maybe += [u for _, table in each.tables if (u := self._in(table, name, table.find)) is not None]
                sure = [each.aliases[fold(name)]] if fold(name) in each.aliases else []
            if sure:
                return merged(*sure, *maybe)
        return merged(*maybe) if maybe else None


def _may_be_a_column(name: exp.Identifier) -> bool:
    """Whether an identifier may be a column. sqlglot misses those in `(a + b).abs()` and `f(document -> 'key')`."""
    if isinstance(name.parent, exp.Dot) and name.arg_key == "expression":
        return False
    is_parameter = isinstance(name.parent, exp.Lambda) and name.arg_key == "expressions"
    return is_parameter or name.find_ancestor(exp.Dot) is not None


_MODIFIERS = {"with_", "order", "limit", "offset", "sample", "sort", "cluster", "distribute"}
_CLAUSES = {"expressions", "from_", "joins", "laterals", "where", "group", "having", "qualify", "windows", "distinct"}
_ROW_MAKING_NODES = (exp.Explode, exp.Unnest, exp.GenerateSeries, exp.Inline)


def require_known_clauses(node: exp.Expr, *known: str) -> None:
    for name in (name for name, value in node.args.items() if value and name not in known):
        raise UnclearError(f"its {name.strip('_').removesuffix('s').upper()} is not traced")


class Queries:
    def __init__(self, site: Site, dialect: str, stored: Callable[[exp.Table], Relation]) -> None:
        self._stored, self.expressions = stored, Expressions(site, dialect, self.query)

    def scope(self, node: exp.Expr, outer: ColumnScope | None = None) -> ColumnScope:
        """A new scope that holds the CTEs of the node's WITH clause."""
        scope, clause = ColumnScope(outer), node.args.get("with_")
        for named in clause.expressions if clause else ():
            name, body, names = fold(named.alias), named.this.unnest(), named.alias_column_names
            require_known_clauses(named, "this", "alias", "materialized")
            if clause and clause.args.get("recursive") and isinstance(body, exp.Union):
                scope.named[name] = self.query(body.this, scope).renamed(names)
                size = -1
                while size != (size := _size(scope.named[name])):
                    scope.named[name] = self.query(body, scope).renamed(names)
            else:
                scope.named[name] = self.query(named.this, scope).renamed(names)
        return scope

    def query(self, node: exp.Expr, outer: ColumnScope | None = None) -> Relation:
        scope = self.scope(node, outer)
        match node:
            case exp.Select():
                require_known_clauses(node, *_CLAUSES, *_MODIFIERS, "into", "hint")
                relation = self._select(node, scope)
            case exp.SetOperation():
                relation = self._combined(node, scope)
            case exp.Subquery():
                require_known_clauses(node, "this", "alias", "joins", *_MODIFIERS)
                relation = self.query(node.this, scope)
            case exp.Values():
                relation = self._values(node, scope)
            case _:
                raise UnclearError(f"its {node.key.upper()} is not traced")
        rows = [relation.rows]
        for clause in filter(None, map(node.args.get, ("order", "sort", "cluster", "distribute"))):
            rows += [self._key(key, relation, scope, "order") for key in clause.expressions]
        rows += [self.expressions.use(c, scope, "filter") for c in map(node.args.get, ("limit", "offset")) if c]
        return Relation(relation.columns, merged(*rows))

    def _values(self, node: exp.Values, scope: ColumnScope) -> Relation:
        rows = [row.expressions if isinstance(row, exp.Tuple) else [row] for row in node.expressions]
        cells = [merged(*(self.expressions.value(c, scope) for c in column)) for column in zip(*rows, strict=False)]
        if len(rows) > 1:
            # A link has one expression, and the first row's would pass for the only value.
            site = self.expressions.site(rows[0][0])._replace(expression=LISTED)
            cells = [merged(constant(site), uses) if (CONSTANT, "value") in uses else uses for uses in cells]
        return Relation([(f"col{n}", uses) for n, uses in enumerate(cells)])

    def _combined(self, node: exp.SetOperation, scope: ColumnScope) -> Relation:
        require_known_clauses(node, "this", "expression", "distinct", "by_name", *_MODIFIERS)
        # A long chain of UNIONs nests to the left. Walk it in a loop, since recursion could overflow the stack.
        chain = [node]
        while isinstance(left := chain[-1].this, exp.SetOperation) and not any(map(left.args.get, _MODIFIERS)):
            chain.append(left)
        whole = self.query(chain[-1].this, scope)
        for step in reversed(chain):
            whole = self._pair(step, whole, self.query(step.expression, scope))
        return whole

    def _pair(self, node: exp.SetOperation, left: Relation, right: Relation) -> Relation:
        if node.args.get("by_name"):
            names = {fold(name): name for name, _ in (*left.columns, *right.columns)}.values()
            columns = [(name, merged(left.find(name) or {}, right.find(name) or {})) for name in names]
        elif len(left.columns) == len(right.columns):
            columns = [(name, merged(a, b)) for (name, a), (_, b) in zip(left.columns, right.columns, strict=True)]
        else:
            raise UnclearError(f"the sides of its {node.key.upper()} differ in width")
        rows = merged(left.rows, right.rows)
        if node.args.get("distinct") or not isinstance(node, exp.Union):
            site = self.expressions.site(exp.var(node.key.upper()))
            kind: Kind = "group" if isinstance(node, exp.Union) else "filter"
            rows = merged(rows, used(Relation(columns).values, kind, site))
        return Relation(left.columns if isinstance(node, exp.Except) else columns, rows)

    def _select(self, node: exp.Select, scope: ColumnScope) -> Relation:
        trace, args = self.expressions, node.args
        rows = [self.add_from_item(args["from_"].this, scope)] if args.get("from_") else []
        rows += [self._join(join, scope) for join in args.get("joins") or ()]
        rows += [self.add_from_item(lateral, scope) for lateral in args.get("laterals") or ()]
        scope.windows = {fold(window.name): window for window in args.get("windows") or ()}
        columns: list[tuple[str, Uses]] = []
        plain: list[Uses] = []
        for item in node.expressions:
            outputs = list(self._item(item, scope))
            columns += outputs
            scope.aliases |= {fold(item.alias): outputs[0][1]} if item.alias else {}
            plain += [uses for _, uses in outputs] if args.get("group") and not _aggregates(item) else []
            rows += [trace.use(part, scope, "filter") for part in item.walk() if _makes_rows(part)]
        relation = Relation(columns)
        for clause in filter(None, map(args.get, ("where", "having", "qualify"))):
            rows += self.condition(clause.this, scope, "filter")
            # In HAVING and QUALIFY, a name may refer to an output's alias as well as to an input column.
            names = () if clause.key == "where" else (fold(c.name) for c in clause.find_all(exp.Column) if not c.table)
            rows += [used(scope.aliases[n], "filter", trace.site(clause.this)) for n in names if n in scope.aliases]
        if group := args.get("group"):
            rows += [used(merged(*plain), "group", trace.site(group))] if group.args.get("all") else []
            rows += [self._key(key, relation, scope, "group") for key in group.iter_expressions()]
        if (distinct := args.get("distinct")) and (keys := distinct.args.get("on")):
            rows += [self._key(key, relation, scope, "group") for key in keys.expressions or [keys]]
        elif distinct:
            rows.append(used(relation.values, "group", trace.site(distinct)))
        return Relation(columns, merged(*rows))

    def condition(self, node: exp.Expr, scope: ColumnScope, kind: Kind) -> list[Uses]:
        parts = node.flatten() if isinstance(node, exp.And) else [node]
        return [self.expressions.use(part, scope, kind) for part in parts]

    def _key(self, node: exp.Expr, output: Relation, scope: ColumnScope, kind: Kind) -> Uses:
        """Traces a key of ORDER BY, GROUP BY or DISTINCT ON, which may be an output column's name or position."""
        key, site = node.this if isinstance(node, exp.Ordered) else node, self.expressions.site(node)
        if key.is_int and 0 < int(key.name) <= len(output.columns):
            return used(output.columns[int(key.name) - 1][1], kind, site)
        if isinstance(key, exp.Var | exp.Column | exp.Star) and key.name.upper() in ("ALL", "*"):
            return used(output.values, kind, site)
        is_name = isinstance(key, exp.Column) and not key.table
        if is_name and (output_uses := output.find(key.name)) is not None:
            also = self.expressions.use(key, scope, kind) if isinstance(node.parent, exp.Group) else {}
            return merged(used(output_uses, kind, site), also)
        outputs = {fold(name): uses for name, uses in output.columns}
        return self.expressions.use(node, scope if scope.tables else ColumnScope(scope, aliases=outputs), kind)

    def _item(self, item: exp.Expr, scope: ColumnScope) -> Iterator[tuple[str, Uses]]:
        if isinstance(item, exp.Columns) and item.this.is_string:
            yield from ((name, uses) for name, uses in self._star(exp.Star(), scope) if re.search(item.this.name, name))
        elif isinstance(star := item.this if isinstance(item, exp.Column | exp.Columns) else item, exp.Star):
            yield from self._star(star, scope, item.table if isinstance(item, exp.Column) else "")
        elif isinstance(item, exp.Aliases):
            yield from ((name.name, self.expressions.value(item.this, scope)) for name in item.aliases)
        else:
            is_named = isinstance(item, exp.Alias | exp.Column | exp.Dot)
            name = item.output_name if is_named else item.sql(normalize_functions="lower")
            yield name, self.expressions.value(item, scope)

    def _star(self, star: exp.Star, scope: ColumnScope, table: str = "") -> Iterator[tuple[str, Uses]]:
        require_known_clauses(star, "except_", "replace", "rename")
        listed = scope.star
        if table:
            if (relation := scope.table(table)) is None:
                raise UnclearError(f"the fields of '{table}' are not known")
            listed = [(fold(table), name, uses) for name, uses in relation.every]
        elif any(relation.is_open for _, relation in scope.tables):
            raise UnclearError("it takes all the columns of a table whose columns are not known")
        left_out = {(fold(column.text("table")), fold(column.name)) for column in star.args.get("except_") or ()}
        replaced = {fold(column.alias): column for column in star.args.get("replace") or ()}
        renamed = {fold(column.this.name): column.alias for column in star.args.get("rename") or ()}
        for alias, name, uses in listed:
            if not left_out & {("", fold(name)), (alias, fold(name))}:
                value = self.expressions.value(replaced[fold(name)], scope) if fold(name) in replaced else uses
                yield renamed.get(fold(name), name), value

    def add_from_item(self, node: exp.Expr, scope: ColumnScope) -> Uses:
        """Adds a table or subquery of a FROM clause to the scope, and returns what its rows depend on."""
        is_bracketed = isinstance(node, exp.Subquery) and isinstance(node.this, exp.Table) and not node.alias
        if is_bracketed:
            require_known_clauses(node, "this", "joins")
            rows = self.add_from_item(node.this, scope)
        else:
            relation = self._relation(node, scope)
            scope.add(node.alias or (node.name if isinstance(node, exp.Table) else ""), relation)
            rows = used(relation.rows, "value", self.expressions.site(_label(node)))
        return merged(rows, *(self._join(join, scope) for join in node.args.get("joins") or ()))

    def _relation(self, node: exp.Expr, scope: ColumnScope) -> Relation:
        names = node.alias_column_names
        if node.args.get("pivots"):
            raise UnclearError("its PIVOT is not traced")
        if isinstance(node, exp.Table) and isinstance(node.this, exp.Identifier):
            named = (each.named.get(fold(node.name)) for each in scope.outwards() if not node.db)
            return (next(filter(None, named), None) or self._stored(node)).renamed(names)
        inner = node.this if isinstance(node, exp.Lateral | exp.Table) else node
        if isinstance(inner, exp.Query | exp.Values):
            return self.query(inner, scope).renamed(names)
        if not _makes_rows(inner):
            raise UnclearError("it reads from a function that is not traced")
        site = self.expressions.site(inner)
        uses = merged(self.expressions.value(inner, scope), constant(site))
        names += [offset.name for offset in [node.args.get("offset")] if isinstance(offset, exp.Identifier)]
        columns = [(name, uses) for name in names]
        return Relation(columns, used(uses, "filter", site), None if names else lambda _: uses, is_open=not names)

    def _join(self, join: exp.Join, scope: ColumnScope) -> Uses:
        left, count = list(scope.star), len(scope.tables)
        rows = [self.add_from_item(join.this, scope)]
        right, names = scope.star[len(left) :], [key.name for key in join.args.get("using") or ()]
        if join.method == "NATURAL":
            if any(relation.is_open for _, relation in scope.tables):
                raise UnclearError("it joins by the names of columns that are not known")
            names = [name for _, name, _ in right if any(fold(name) == fold(other) for _, other, _ in left)]
        for name in names:
            before, after = (_among(part, name) for part in (scope.tables[:count], scope.tables[count:]))
            before = scope.shared.get(fold(name), before)
            rows.append(used(merged(before, after), "join", self.expressions.site(exp.var(f"USING ({name})"))))
            both = {"FULL": merged(before, after), "RIGHT": after}.get(join.side, before)
            scope.shared[fold(name)] = both
            left = [(alias, label, both if fold(label) == fold(name) else uses) for alias, label, uses in left]
            right = [column for column in right if fold(column[1]) != fold(name)]
        for condition in filter(None, map(join.args.get, ("on", "match_condition"))):
            rows += self.condition(condition, scope, "join")
        scope.star = left + right
        if join.kind in ("SEMI", "ANTI"):
            scope.star, scope.tables = left, scope.tables[:count]
        return merged(*rows)


def _among(tables: list[tuple[str, Relation]], name: str) -> Uses:
    return merged(*(relation.find(name) or {} for _, relation in tables))


def _label(node: exp.Expr) -> exp.Expr:
    """A short node that stands for a table in the lineage, and carries its line number."""
    return node.this if isinstance(node, exp.Table) else exp.var(node.alias or "FROM")


def _size(relation: Relation) -> int:
    return len(relation.rows) + sum(len(uses) for _, uses in relation.columns)


def _aggregates(item: exp.Expr) -> bool:
    return any(call.parent_select is item.parent for call in item.find_all(exp.AggFunc))


def _makes_rows(node: exp.Expr) -> bool:
    return isinstance(node, _ROW_MAKING_NODES) or (isinstance(node, exp.Anonymous) and node.name.lower() in ROW_MAKERS)
