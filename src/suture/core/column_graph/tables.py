"""Tracks what each query and table depends on while steps are traced. Every write adds to the graph through here."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

from suture.core.column_graph.graph import ANY, CONSTANT, GIVEN_ID, ROWS, ColumnName, Kind, Lineage, Link, Site
from suture.core.schema import fold

Uses: TypeAlias = dict[tuple[int, Kind], Site]
"""The nodes that something depends on, each with how and where it is used. Treat it as immutable once shared."""

NOWHERE = Site()


class UnclearError(Exception):
    """SQL that cannot be traced. The caller then assumes that any of its inputs may feed any of its outputs."""


def merged(*parts: Uses) -> Uses:
    whole: Uses = {}
    for part in parts:
        for key, site in part.items():
            whole.setdefault(key, site)
    return whole


def used(uses: Uses, kind: Kind, site: Site) -> Uses:
    """Changes the `value` dependencies to `kind`, used at `site`. The others, such as filters, keep their kind."""
    result: Uses = {}
    for (node, earlier_kind), at in uses.items():
        if earlier_kind != "value":
            result.setdefault((node, earlier_kind), at if at.step else site)
        elif node != CONSTANT or kind == "value":
            result.setdefault((node, kind), site)
    return result


def constant(site: Site) -> Uses:
    return {(CONSTANT, "value"): site}


def unknown(nodes: Iterable[int], site: Site) -> Uses:
    return {(node, "unknown"): site for node in nodes}


@dataclass
class Relation:
    columns: list[tuple[str, Uses]] = field(default_factory=list)
    rows: Uses = field(default_factory=dict)
    other: Callable[[str], Uses | None] | None = None
    """Looks up a column that is not in `columns`."""
    is_open: bool = False
    """Whether it may have more columns than those in `columns`."""
    is_stored: bool = False

    @cached_property
    def _by_name(self) -> dict[str, Uses]:
        return {fold(name): uses for name, uses in reversed(self.columns)}

    def listed(self, name: str) -> Uses | None:
        return self._by_name.get(fold(name))

    def find(self, name: str) -> Uses | None:
        uses = self.listed(name)
        return self.other(name) if uses is None and self.other else uses

    def need(self, name: str) -> Uses:
        if (uses := self.find(name)) is None:
            raise UnclearError(f"the column '{name}' is not known")
        return uses

    @property
    def every(self) -> list[tuple[str, Uses]]:
        if self.is_open:
            raise UnclearError("it takes all the columns of a table whose columns are not known")
        return self.columns

    @property
    def values(self) -> Uses:
        return merged(*(uses for _, uses in self.every))

    def renamed(self, names: list[str]) -> "Relation":
        if not names:
            return self
        columns = [(names[n] if n < len(names) else name, uses) for n, (name, uses) in enumerate(self.every)]
        return Relation(columns, self.rows)


class Version(NamedTuple):
    columns: dict[str, int]
    """Each column's node, by its case-folded name."""
    rows: int
    is_preexisting: bool = False
    """Whether the table existed before the first step."""

    @property
    def nodes(self) -> list[int]:
        return [*self.columns.values(), self.rows]


class TracedTables:
    def __init__(self, graph: Lineage, describe: Callable[[str], Sequence[str] | None]) -> None:
        """`describe` returns the columns of a table that no step wrote: None if it is absent, `[ANY]` if unknown."""
        self.graph, self._describe = graph, describe
        self._versions: dict[str, Version | None] = {}
        self.given: dict[str, Version] = {}
        self.views: dict[str, Callable[[], None]] = {}
        """For each view, a function that traces it again if its tables have changed."""
        self.clock = 0
        """The number of writes to tables so far. A view uses it to tell whether it is out of date."""
        self.given_ids: Mapping[str, str] = {}
        """The id column of each table whose ids Suture gives where a step leaves them out."""
        self._last_filled: set[tuple[str, str]] = set()

    def node(self, table: str, column: str, uses: Uses | None = None, before: int | None = None) -> int:
        node, links = len(self.graph.nodes), self.graph.links
        self.graph.nodes.append(ColumnName(table, column))
        links += [Link(source, node, kind, site) for (source, kind), site in (uses or {}).items()]
        if before is not None:
            self.link(before, node, "same")
        return node

    def link(self, source: int, target: int, kind: Kind, site: Site = NOWHERE) -> None:
        self.graph.links.append(Link(source, target, kind, site))

    def get(self, table: str) -> Version | None:
        if table in self.views:
            self.views[table]()
        if table not in self._versions:
            self._versions[table] = None
            if (names := self._describe(table)) is not None:
                version = Version({fold(name): self.node(table, name) for name in names}, self.node(table, ROWS), True)
                self._versions[table] = self.given[table] = version
        return self._versions[table]

    def put(self, table: str, version: Version | None) -> None:
        self._versions[table] = version
        self.clock += table not in self.views

    @property
    def standing(self) -> dict[str, Version]:
        return {table: version for table in list(self._versions) if (version := self.get(table))}

    def names(self, table: str) -> list[str]:
        version = self.get(table)
        return [self.graph.nodes[node].column for node in version.columns.values()] if version else []

    def relation(self, table: str, *, as_delivered: bool = False) -> Relation:
        """The table as a query sees it. `as_delivered` includes the rows that the types under `sources:` reject."""
        if (version := self.get(table)) is None:
            raise UnclearError(f"the table {table} is not known")
        nodes, rows = version.columns, self.given.get(table, version).rows if as_delivered else version.rows

        def other(name: str) -> Uses:
            if fold(name) not in nodes:
                node = nodes[fold(name)] = self.node(table, name, before=None if version.is_preexisting else nodes[ANY])
                if version.is_preexisting:
                    self.link(node, nodes[ANY], "same")
            return {(nodes[fold(name)], "value"): NOWHERE}

        is_open = ANY in nodes
        listed = [] if is_open else nodes.values()
        columns: list[tuple[str, Uses]] = [(self.graph.nodes[n].column, {(n, "value"): NOWHERE}) for n in listed]
        return Relation(columns, {(rows, "rows"): NOWHERE}, other if is_open else None, is_open, is_stored=True)

    def everything(self, tables: Iterable[str], site: Site) -> Uses:
        versions = filter(None, map(self.get, sorted(tables)))
        return unknown((node for version in versions for node in version.nodes), site)

    def define(self, table: str, columns: Iterable[tuple[str, Uses]], rows: Uses, site: Site) -> None:
        """Creates the table, or replaces it."""
        made: dict[str, int] = {}
        for name, uses in columns:
            self._last_filled |= {(table, fold(name))} if uses else set()
            while fold(name) in made:
                name += "_1"
            made[fold(name)] = self.node(table, name, _with_default_site(uses, site))
        self.put(table, Version(made, self.node(table, ROWS, _with_default_site(rows, site))))

    def empty(self, table: str) -> None:
        if self.get(table):
            self.define(table, [(name, {}) for name in self.names(table)], {}, NOWHERE)

    def change(
        self, table: str, columns: Mapping[str, Uses], rows: Uses, site: Site, *, overwrites: bool = False
    ) -> None:
        """Records that rows are added or updated. With `overwrites`, the columns' earlier values no longer count."""
        self._last_filled = {(table, fold(name)) for name, uses in columns.items() if uses}
        if (version := self.get(table)) is None:
            return self.define(table, columns.items(), rows, site)
        nodes = dict(version.columns)
        for name, uses in columns.items():
            before = version.columns.get(fold(name))
            spelt = name if before is None else self.graph.nodes[before].column
            kept = None if overwrites else version.columns.get(ANY) if before is None else before
            nodes[fold(name)] = self.node(table, spelt, _with_default_site(uses, site), kept)
        if version.is_preexisting and ANY in nodes:
            nodes[ANY] = self.node(table, ANY, before=nodes[ANY])
        made = self.node(table, ROWS, _with_default_site(rows, site), version.rows) if rows else version.rows
        return self.put(table, Version(nodes, made))

    def change_unknown(self, table: str, inputs: Uses, site: Site, *, may_reshape: bool) -> None:
        """Records a write that cannot be traced: any of the inputs may feed any column."""
        is_open = may_reshape or self.get(table) is None
        self.change(table, {ANY: {}} if is_open else {}, merged(inputs, {(CONSTANT, "unknown"): site}), site)

    def correct_columns(self, table: str, names: Sequence[str], site: Site) -> None:
        """Corrects the table's traced columns to the `names` that the engine reports for it."""
        version = self.get(table)
        if version is None or list(version.columns) == list(map(fold, names)):
            return
        traced = version.columns
        unmatched = [node for name, node in traced.items() if name not in set(map(fold, names))]
        is_renaming = ANY not in traced and len(traced) == len(names)
        columns = {}
        for position, name in enumerate(names):
            before = [*traced.values()][position] if is_renaming else traced.get(fold(name), traced.get(ANY))
            if before is not None and fold(self.graph.nodes[before].column) == fold(name):
                columns[fold(name)] = before
            elif is_renaming and before is not None and before in unmatched:
                self.graph.nodes[before], columns[fold(name)] = ColumnName(table, name), before
            else:
                columns[fold(name)] = self.node(table, name, unknown(unmatched, site) if before is None else {}, before)
        self.put(table, Version(columns, version.rows))

    def mention(self, uses: Uses, site: Site) -> None:
        self.graph.mentions += [(node, site) for node, kind in uses if kind == "value" and node != CONSTANT]

    def record(self, table: str, action: str, site: Site) -> None:
        """Lists a statement or step that has just been traced, and notes the ids that Suture gives its new rows."""
        self.graph.statements.append((table, action, site))
        key = self.given_ids.get(table)
        if key and action in ("insert", "load") and (table, key) not in self._last_filled:
            self.change(table, {key: constant(site._replace(expression=GIVEN_ID))}, {}, site)


def _with_default_site(uses: Uses, site: Site) -> Uses:
    """Gives the statement's site to the dependencies that have none, such as those from a `*`."""
    return {key: at if at.step else site for key, at in uses.items()}


def all_used(parts: Iterable[Uses], kind: Kind, site: Site) -> Uses:
    return used(merged(*parts), kind, site)
