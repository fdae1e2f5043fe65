"""Walks the graph to find what is upstream or downstream of a column, or linked to nothing, and draws it as text."""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from suture.core.column_graph.graph import ANY, CONSTANT, ROWS, ColumnName, Edge, Lineage, Link, Site
from suture.core.display import Blocks, Line, counted, displayed, note_lines
from suture.core.errors import PipelineError, Problem, did_you_mean
from suture.core.schema import ROLES, bare, fold
from suture.core.stored import json_keys, to_json

Direction = Literal["impact", "origin"]
Bearing = Literal["value", "unknown", "indirect"]
"""How one column affects another: it gives its value, the link is not understood, or it only picks or sorts rows."""
_BEARINGS: tuple[Bearing, ...] = ("value", "unknown", "indirect")


class Branch(NamedTuple):
    """One line of the printed tree. Each column appears in the tree once."""

    depth: int
    column: ColumnName | None
    edge: Edge | None


@json_keys(
    *("subject", "direction", "tables", "columns", "steps", "edges", "mentions", "notes"),
    columns=lambda reach: [to_json(column) | {"bearing": bearing} for column, bearing in reach.columns.items()],
    mentions=lambda reach: [to_json(column) | to_json(site) for column, site in reach.mentions],
)
@displayed
@dataclass
class Reach:
    subject: str
    direction: Direction
    columns: dict[ColumnName, Bearing]
    """For an impact, the target's columns that may change. For an origin, every column that the subject depends on."""
    edges: list[Edge]
    tree: list[Branch]
    mentions: list[tuple[ColumnName, Site]]
    """Where a step names one of the columns without writing anything that depends on it."""
    notes: list[str]

    @property
    def tables(self) -> list[str]:
        return list(dict.fromkeys(column.table for column in self.columns))

    @property
    def steps(self) -> list[str]:
        sites = (*(edge.site for edge in self.edges), *(site for _, site in self.mentions))
        return list(dict.fromkeys(site.step for site in sites if site.step))

    @property
    def headline(self) -> str:
        verb = "affects" if self.direction == "impact" else "depends on"
        return f"{self.subject} {verb} {counted(len(self.tables), 'table')}."

    def summary(self) -> Blocks:
        headings = {"value": "By value", "unknown": "Unknown", "indirect": "Only by joins, filters, grouping or order"}
        for kind, heading in headings.items():
            columns = [column for column, how in self.columns.items() if how == kind]
            yield from _columns_by_table(heading, columns, None if kind == "value" else 8)
        yield from (f"Step {site.step} also names {column}, at {site.place}." for column, site in self.mentions)
        if not self.columns:
            yield "No column of the target depends on it." if self.direction == "impact" else "No column feeds it."
        if self.steps:
            yield f"Steps: {', '.join(self.steps)}"
        yield from note_lines(self.notes)


@displayed
class Gaps(NamedTuple):
    unused: list[ColumnName]
    """Source columns that nothing in the target depends on, and that no step names."""
    unread: list[str]
    """Source tables that no step reads."""
    unfilled: list[ColumnName]
    """Required target columns that nothing fills."""
    uncertain: list[ColumnName]
    """Columns that may be unused or unfilled, where a step could not be traced."""
    notes: list[str]

    @property
    def headline(self) -> str:
        unused, unread = counted(len(self.unused), "unused column"), counted(len(self.unread), "unread table")
        return f"{unused}, {unread}, {counted(len(self.unfilled), 'unfilled column')}, {len(self.uncertain)} unknown."

    def summary(self) -> Blocks:
        yield from _columns_by_table("Source columns that nothing uses", self.unused)
        if self.unread:
            yield from (Line("Source tables that no step reads", "bold"), "  " + ", ".join(self.unread))
        yield from _columns_by_table("Required target columns that nothing fills", self.unfilled)
        yield from _columns_by_table("Unknown whether used or filled", self.uncertain)
        if not (self.unused or self.unread or self.unfilled or self.uncertain):
            yield "Every source column is used, and every required target column is filled."
        yield from note_lines(self.notes)


def _columns_by_table(heading: str, columns: Iterable[ColumnName], most: int | None = None) -> Blocks:
    """Lists the columns with one line for each table. A table with more than `most` shows only their number."""
    tables: dict[str, list[str]] = {}
    for table, column in columns:
        tables.setdefault(table, []).append(column)
    if tables:
        yield Line(heading, "bold")
    for table, names in tables.items():
        yield f"  {table}: {f'{len(names)} columns' if most and len(names) > most else ', '.join(names)}"


class Explorer:
    """Answers any number of questions about one graph."""

    def __init__(self, graph: Lineage) -> None:
        self.graph = graph
        self._out: dict[int, list[int]] = defaultdict(list)
        self._in: dict[int, list[int]] = defaultdict(list)
        for number, link in enumerate(graph.links):
            self._out[link.source].append(number)
            self._in[link.target].append(number)
        self._nodes: dict[str, list[int]] = defaultdict(list)
        for node, column in enumerate(graph.nodes):
            self._nodes[column.table].append(node)
        self._last = {node for nodes in graph.last.values() for node in nodes}

    def impact(self, subject: str) -> Reach:
        table, nodes = self.find(subject)
        if not nodes:
            return Reach(subject, "impact", {}, [], [], [], [f"No step reads {table}.", *self.graph.notes])
        return self._reach(subject, "impact", nodes)

    def origin(self, subject: str) -> Reach:
        table, nodes = self.find(subject)
        names = self.graph.nodes
        nodes += [node for node in self._nodes.get(table, ()) if names[node].column == ROWS]
        # If a later step drops the table, start from each column's last version.
        latest = {names[node]: node for node in sorted(nodes, key=lambda node: (node in self._last, node))}
        return self._reach(subject, "origin", sorted(latest.values(), key=lambda node: names[node].column == ROWS))

    def find(self, subject: str) -> tuple[str, list[int]]:
        """Returns the table that ROLE.TABLE or ROLE.TABLE.COLUMN names, and the nodes that it stands for."""
        names, known = self.graph.nodes, [*self._nodes, *self.graph.unread, *(c.table for c in self.graph.required)]

        def tables_of(name: str) -> list[str]:
            return [table for table in known if f"{fold(name)}.".startswith(f"{fold(table)}.")]

        if not (fitting := tables_of(subject)):
            if meant := [f"'{role}.{subject}'" for role in ROLES if tables_of(f"{role}.{subject}")]:
                raise PipelineError(Problem(f"'{subject}' names no role", advice=f"Write {' or '.join(meant)}."))
            advice = did_you_mean(".".join(subject.split(".")[:2]), known) or did_you_mean(f"target.{subject}", known)
            advice = advice or "Write ROLE.TABLE or ROLE.TABLE.COLUMN, as in source.patients.birth_date."
            raise PipelineError(Problem(f"no step reads or writes '{subject}'", advice=advice))
        table = max(fitting, key=len)
        nodes, column = self._nodes.get(table, []), fold(subject)[len(fold(table)) + 1 :]
        if not column or not nodes:
            return table, list(nodes)
        for plain in (fold, bare):
            if found := [n for n in nodes if names[n].column != ROWS and plain(names[n].column) == plain(column)]:
                return table, found
        if found := [node for node in nodes if names[node].column == ANY]:
            return table, found
        advice = did_you_mean(column, self.graph.tables[table]) or f"See `suture lineage impact {table}`."
        raise PipelineError(Problem(f"{table} has no column '{column}'", advice=advice))

    def walk(self, starts: Iterable[int], *, forwards: bool) -> tuple[dict[int, Bearing], dict[int, int]]:
        """Returns the strongest bearing of each node that is reached, and the link that first led to it."""
        names = self.graph.nodes
        return self._walk(((n, "indirect" if names[n].column == ROWS else "value") for n in starts), forwards)

    def upstream(self, links: Iterable[Link]) -> dict[int, Bearing]:
        return self._walk(((link.source, _bearing_after("value", link)) for link in links), False)[0]

    def _walk(self, starts: Iterable[tuple[int, Bearing]], forwards: bool) -> tuple[dict[int, Bearing], dict[int, int]]:
        links, onward = self.graph.links, self._out if forwards else self._in
        waiting: dict[Bearing, deque[tuple[int, int]]] = {bearing: deque() for bearing in _BEARINGS}
        for node, first in starts:
            waiting[first].append((node, -1))
        bearings: dict[int, Bearing] = {}
        through: dict[int, int] = {}
        seen: set[tuple[int, Bearing]] = set()
        while bearing := next((each for each in _BEARINGS if waiting[each]), None):
            node, number = waiting[bearing].popleft()
            if (node, bearing) in seen or node == CONSTANT:
                continue
            seen.add((node, bearing))
            bearings[node] = min(bearings.get(node, bearing), bearing, key=_BEARINGS.index)
            through.setdefault(node, number)
            for number in onward.get(node, ()):
                link = links[number]
                waiting[_bearing_after(bearing, link)].append((link.target if forwards else link.source, number))
        return bearings, through

    def links_to(self, node: int) -> list[Link]:
        """The links into a column, including those into earlier versions whose rows it still has."""
        numbers, waiting, seen = list[int](), [node], {node}
        while waiting:
            for number in self._in.get(waiting.pop(), ()):
                source, _, kind, _ = self.graph.links[number]
                if kind != "same":
                    numbers.append(number)
                elif source not in seen:
                    seen.add(source)
                    waiting.append(source)
        return [self.graph.links[number] for number in sorted(numbers)]

    def _reach(self, subject: str, direction: Direction, starts: list[int]) -> Reach:
        graph, forwards = self.graph, direction == "impact"
        bearings, through = self.walk(starts, forwards=forwards)
        onward = self._out if forwards else self._in
        links = (graph.links[number] for number in sorted(n for node in bearings for n in onward.get(node, ())))
        edges = list(dict.fromkeys(graph.edge(link) for link in links if link.kind != "same"))
        subjects = {graph.nodes[node] for node in starts}
        columns: dict[ColumnName, Bearing] = {}
        for node, bearing in sorted(bearings.items()):
            name = graph.nodes[node]
            if forwards and (node not in self._last or name.role != "target"):
                continue
            reached = graph.last[name.table] if forwards and name.column == ROWS else [node]
            for column in (graph.nodes[each] for each in reached):
                if column.column != ROWS and column not in subjects:
                    columns[column] = min(columns.get(column, bearing), bearing, key=_BEARINGS.index)
        mentions = [(graph.nodes[node], site) for node, site in graph.mentions if forwards and node in starts]
        return Reach(subject, direction, columns, edges, self._tree(through, forwards), mentions, graph.notes)

    def _tree(self, through: dict[int, int], forwards: bool) -> list[Branch]:
        """Builds the printed tree. Successive versions of one column share a line."""
        graph, roots = self.graph, dict[ColumnName, int]()
        shown: dict[int, int] = {}
        below: dict[int, list[tuple[int, Link | None]]] = defaultdict(list)
        for node, number in through.items():
            if number < 0:
                shown[node] = roots.setdefault(graph.nodes[node], node)
            else:
                link = graph.links[number]
                parent = shown[link.source if forwards else link.target]
                shown[node] = parent if link.kind == "same" else node
                below[parent] += [] if link.kind == "same" else [(node, link)]
            entering = () if forwards else map(graph.links.__getitem__, self._in.get(node, ()))
            below[shown[node]] += [(CONSTANT, link) for link in entering if link.source == CONSTANT]
        tree: list[Branch] = []
        waiting: list[tuple[int, int, Link | None]] = [(0, node, None) for node in reversed(roots.values())]
        while waiting:
            depth, node, leading = waiting.pop()
            tree.append(Branch(depth, None if node == CONSTANT else graph.nodes[node], leading and graph.edge(leading)))
            waiting += [(depth + 1, child, edge_link) for child, edge_link in reversed(below.get(node, ()))]
        return tree

    def gaps(self) -> Gaps:
        graph, names = self.graph, self.graph.nodes
        # Checking a column against its declared type does not count as using it.
        in_steps = Lineage(graph.pipeline, names, [k for k in graph.links if k.site.step or k.kind == "same"])
        ends = [node for node in self._last if names[node].role == "target"]
        needed, _ = Explorer(in_steps).walk(ends, forwards=False)
        named = {node for node, _ in graph.mentions}
        given = (node for table, nodes in graph.first.items() if table.startswith("source.") for node in nodes)
        unused, unfilled, uncertain = list[ColumnName](), list[ColumnName](), list[ColumnName]()
        for node in (node for node in given if names[node].column != ROWS and node not in named):
            kinds = {graph.links[n].kind for n in self._out.get(node, ()) if graph.links[n].site.step}
            if names[node].column == ANY or (node in needed and kinds <= {"unknown"}):
                uncertain.append(names[node])
            elif node not in needed:
                unused.append(names[node])
        filled, maybe = self._fed("value"), self._fed("unknown")
        for column in graph.required:
            nodes = {fold(names[node].column): node for node in graph.last.get(column.table, ())}
            if (last_node := nodes.get(fold(column.column))) not in filled:
                (uncertain if {last_node, nodes.get(ROWS)} & maybe else unfilled).append(column)
        return Gaps(unused, graph.unread, unfilled, uncertain, graph.notes)

    def _fed(self, kind: str) -> set[int]:
        """The nodes that a link of this kind leads to, and their later versions."""
        links = self.graph.links
        waiting = [link.target for link in links if link.kind == kind]
        found = set(waiting)
        while waiting:
            for link in (links[number] for number in self._out.get(waiting.pop(), ())):
                if link.kind == "same" and link.target not in found:
                    found.add(link.target)
                    waiting.append(link.target)
        return found


def _bearing_after(bearing: Bearing, link: Link) -> Bearing:
    if link.kind == "unknown" or bearing == "unknown":
        return "unknown"
    return bearing if link.kind in ("value", "same") else "indirect"


_WIDEST = 70
_DEEPEST = 24


def shortened(text: str | None, most: int = _WIDEST) -> str:
    text = " ".join((text or "").split())
    return text if len(text) <= most else text[: most - 3] + "..."


def tree_lines(reach: Reach) -> Iterator[tuple[str, str, str]]:
    """Yields each line of the tree: the indented column, the kind of link, and where the link is made."""
    is_last, open_at = [], set[int]()
    for depth, _, _ in reversed(reach.tree):
        is_last.append(depth not in open_at)
        open_at = {level for level in open_at if level < depth} | {depth}
    rails: list[str] = []
    for (depth, column, edge), last in zip(reach.tree, reversed(is_last), strict=True):
        rails[depth:] = ["   " if last else "\u2502  "]
        lead = "".join(rails[1:depth][-_DEEPEST:]) + ("\u2514\u2500 " if last else "\u251c\u2500 ") * bool(depth)
        where = [edge.site.step, edge.site.place, shortened(edge.site.expression)] if edge else []
        name = str(column or ("(anything)" if edge and edge.kind == "unknown" else "(no column)"))
        yield lead + name, edge.kind if edge else "", "  ".join(filter(None, where))


def _nodes_and_arrows(reach: Reach) -> tuple[dict[str, dict[ColumnName, str]], list[tuple[str, str, Edge]]]:
    """Each table's columns with their ids, and the arrows between them."""
    edges = {(e.source, e.target, e.kind, e.site.step): e for e in reach.edges if e.source}.values()
    ends = [*(branch.column for branch in reach.tree), *(end for edge in edges for end in edge[:2])]
    ids = {end: f"n{n}" for n, end in enumerate(dict.fromkeys(ends)) if isinstance(end, ColumnName)}
    tables: dict[str, dict[ColumnName, str]] = defaultdict(dict)
    for column, node in ids.items():
        tables[column.table][column] = node
    return tables, [(ids[edge.source], ids[edge.target], edge) for edge in edges if edge.source]


def _label(edge: Edge) -> str:
    return ": ".join(filter(None, [edge.site.step, None if edge.kind == "value" else edge.kind])) or edge.kind


def as_mermaid(reach: Reach) -> str:
    def quoted(text: str) -> str:
        return '"' + re.sub(r"[^\w .:()-]", lambda sign: f"#{ord(sign[0])};", text) + '"'

    tables, arrows = _nodes_and_arrows(reach)
    lines = ["flowchart LR"]
    for number, (table, columns) in enumerate(tables.items()):
        nodes = (f"    {node}[{quoted(column.column)}]" for column, node in columns.items())
        lines += [f"  subgraph t{number}[{quoted(table)}]", *nodes, "  end"]
    lines += [f"  {a} {'-->' if e.kind == 'value' else '-.->'}|{quoted(_label(e))}| {b}" for a, b, e in arrows]
    return "\n".join(lines)


def as_dot(reach: Reach) -> str:
    def quoted(text: str) -> str:
        return '"' + re.sub(r'["\\]', r"\\\g<0>", re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", text)) + '"'

    tables, arrows = _nodes_and_arrows(reach)
    lines = ["digraph lineage {", "  rankdir=LR; node [shape=box];"]
    for number, (table, columns) in enumerate(tables.items()):
        nodes = (f"    {node} [label={quoted(column.column)}];" for column, node in columns.items())
        lines += [f"  subgraph cluster_{number} {{", f"    label={quoted(table)};", *nodes, "  }"]
    for source, target, edge in arrows:
        style = "solid" if edge.kind == "value" else "dashed"
        lines.append(f"  {source} -> {target} [label={quoted(_label(edge))}, style={style}];")
    return "\n".join([*lines, "}"])
