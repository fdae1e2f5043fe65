"""The Lineage page: the graph of the chosen column or table, from left to right, with the logic behind each line."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from nicegui import ui

from suture.core.column_graph.graph import LISTED, ROWS, VOCABULARY, ColumnName, Edge
from suture.core.display import counted
from suture.core.errors import SutureError
from suture.lineage.outline import Answer, Outline
from suture.lineage.questions import pipeline_lineage
from suture.lineage.reach import shortened
from suture.web import graph
from suture.web.address import address, link_to
from suture.web.parts import Panel, box, empty, message, place_link, text

_MOST_LINKS = 150
_INDIRECT = ("join", "filter", "group", "order")
_TAKE_FIRST_MATCH = """(event) => {
  if (event.target.value && !event.target.getAttribute("aria-activedescendant")) {
    event.stopPropagation();
    document.querySelector(".q-menu [role=option]")?.click();
  }
}"""
_TONES: dict[str, graph.Tone] = {"source": "source", "target": "target"}


class _Outlines(NamedTuple):
    usual: Outline
    with_empty: Outline


def page(folder: Path, _: Mapping[str, str]) -> None:
    def follow() -> _Outlines:
        whole = pipeline_lineage(folder)
        return _Outlines(Outline.after_last_run(whole, folder), Outline(whole))

    Panel().show(follow, _Page, "Following every column")


class _Page:
    """The address has the `subject`, and whether `joins` and `empty` tables are shown."""

    def __init__(self, outlines: _Outlines) -> None:
        self._outlines, whole = outlines, outlines.with_empty.graph
        for note in whole.notes:
            message(note, "note warn")
        if not whole.edges:
            empty("No step writes a column yet, so there is nothing to follow.", "Write one", "/scripts")
            return
        with box("line wrap lineage-tools"):
            self._search = ui.select([], label="Find a table or column", with_input=True)
            self._search.classes("grow").props("options-dense")
            self._search.on("keydown.enter.capture", js_handler=_TAKE_FIRST_MATCH)
            self._joins = self._switch("joins", "Joins and filters")
            self._switch("empty", "Tables that got no rows").set_visibility(bool(outlines.usual.empty_tables))
        self._answer = Panel("tight")
        self._graph = graph.Graph("Lineage", self._choose_node)
        self._details = Panel()
        self._draw()
        self._search.on_value_change(lambda event: self._follow(event.value) if event.value else None)

    def _switch(self, name: str, label: str) -> ui.checkbox:
        def change(is_on: bool | None) -> None:
            address().set(**{name: 1 if is_on else None})
            self._draw()

        return ui.checkbox(label, value=bool(address().get(name)), on_change=lambda e: change(e.value)).props("dense")

    @property
    def _outline(self) -> Outline:
        return self._outlines.with_empty if address().get("empty") else self._outlines.usual

    def _choose_node(self, node: str) -> None:
        # A constant or the vocabulary has no lineage of its own. A table's rows stand for the table.
        if (subject := node.removesuffix(f" {ROWS}")) in self._subjects:
            self._choose(subject)

    def _choose(self, subject: str) -> None:
        if subject != address().get("subject"):
            address().go(subject=subject)
            self._draw()

    def _draw(self) -> None:
        subject, outline = address().get("subject"), self._outline
        self._subjects = _subjects(outline)
        self._search.set_options(list(self._subjects), value=None)
        self._details.clear()
        self._graph.set_visibility(False)
        with self._answer.clear().showing_errors():
            try:
                table, column = outline.find(subject) if subject else ("", None)
            except SutureError:
                self._link("All tables", "")
                raise
            self._joins.set_visibility(bool(column))
            if column:
                self._draw_column(ColumnName(table, column))
            else:
                self._draw_tables(table)

    def _show(self, nodes: Iterable[graph.Node], edges: Iterable[graph.Edge], selected: str) -> None:
        self._graph.draw(nodes := list(nodes), edges)
        self._graph.select(selected)
        self._graph.set_visibility(bool(nodes))

    def _draw_tables(self, chosen: str) -> None:
        links = {ends: steps for ends, steps in self._outline.table_links().items() if not chosen or chosen in ends}
        tables = dict.fromkeys([*(end for ends in links for end in ends), *filter(None, [chosen])])
        nodes = (graph.Node(table, table, tone=_tone(table)) for table in tables)
        lines = (
            graph.Edge(
                source, target, _steps(steps) if chosen else "", "source" if _tone(source) == "source" else "quiet"
            )
            for (source, target), steps in links.items()
        )
        self._show(nodes, lines, chosen)
        if not chosen:
            text("The lines show where each table's values go. Choose a table to see its columns.", "quiet")
            return
        self._path(chosen)
        with self._details:
            self._list_columns(chosen)

    def _list_columns(self, table: str) -> None:
        edges, is_target = self._outline.graph.edges, not table.startswith(("source.", "vocab."))
        giving = [edge for edge in edges if edge.kind not in (*_INDIRECT, "rows") and table in _tables_of(edge)]
        read, is_unknown = {edge.source for edge in edges}, any(edge.kind == "unknown" for edge in giving)
        with _table("Column", *["Comes from"] * is_target, "Gives its value to"):
            for column in (ColumnName(table, name) for name in self._outline.graph.tables.get(table, ())):
                with ui.element("tr"):
                    self._cell([column], own_table=table)
                    if is_target:
                        sources = dict.fromkeys(edge.source for edge in giving if edge.target == column)
                        self._cell(sources, if_none="unknown" if is_unknown else "left empty")
                    targets = dict.fromkeys(edge.target for edge in giving if edge.source == column)
                    self._cell(targets, if_none="only joins or filters" if column in read else "nothing")

    def _draw_column(self, subject: ColumnName) -> None:
        origin, impact = (self._outline.answer(str(subject), direction) for direction in ("origin", "impact"))
        edges = _edges_around(subject, origin, impact, with_joins=bool(address().get("joins")))
        self._path(*subject)
        text((impact if subject.role in ("source", "vocab") else origin).sentence, "lineage-answer")
        self._show(*_column_graph(subject, edges[:_MOST_LINKS]), str(subject))
        with self._details:
            if len(edges) > _MOST_LINKS:
                text(
                    f"These are the nearest {_MOST_LINKS} of {len(edges):,} links. Choose a column to go on from it.",
                    "note warn",
                )
            answers = [impact] if subject.role in ("source", "vocab") else [origin, impact]
            if remarks := dict.fromkeys(remark for answer in answers for remark in answer.remarks()):
                text(" ".join(remarks), "quiet")
            self._list_links(edges[:_MOST_LINKS])

    def _list_links(self, edges: list[Edge]) -> None:
        if not edges:
            return
        with _table("From", "To", "Logic", "Step"):
            for source, target, kind, site in edges:
                with ui.element("tr"):
                    self._cell([source])
                    self._cell([target])
                    with ui.element("td").classes("logic"):
                        if kind != "value":
                            text(kind, f"tag {'warn' * (kind == 'unknown')}", "span")
                        text(site.expression or "", tag="code" if site.quotes_sql else "span")
                    with ui.element("td"):
                        text(site.step or "")
                        with box("small place"):
                            place_link(site.file, site.line)

    def _path(self, table: str, column: str | None = None) -> None:
        with box("line lineage-path"):
            self._link("All tables", "")
            text("/", "quiet")
            if column:
                self._link(table, table)
                text("/", "quiet")
            text(column or table, tag="h2")

    def _cell(self, columns: Collection[ColumnName | None], own_table: str | None = None, if_none: str = "") -> None:
        with ui.element("td"):
            if not columns:
                text(if_none, "quiet")
            for column in list(columns)[:4]:
                if column is None or str(column) not in self._subjects:
                    text(column or "the step itself", "quiet")
                else:
                    self._link(column.column if column.table == own_table else str(column), str(column))
            if len(columns) > 4:
                text(f"and {counted(len(columns) - 4, 'other')}", "quiet")

    def _link(self, label: str, subject: str) -> None:
        """A real link, so that it can be opened in a new tab. A plain click redraws the page in place."""
        table, dot, column = label.rpartition(".")
        with ui.element("a") as link:
            text(table + dot, tag="span")
            ui.element("wbr")
            text(column, tag="span")
        kept = {name: address().get(name) or None for name in ("joins", "empty")}
        link.props["href"] = link_to("/lineage", subject=subject or None, **kept)
        plain_click = (
            "(e) => { if (!(e.ctrlKey || e.metaKey || e.shiftKey)) { e.preventDefault(); scrollTo(0, 0); emit() } }"
        )
        link.on("click", partial(self._follow, subject), js_handler=plain_click)

    def _follow(self, subject: str) -> None:
        # A link is about to be deleted, so the page is drawn from outside it.
        with self._answer:
            self._choose(subject)
        self._graph.focus()


def _table(*headings: str) -> ui.element:
    with box("lineage-list"), ui.element("table") as table, ui.element("tr"):
        for heading in headings:
            text(heading, tag="th")
    return table


def _subjects(outline: Outline) -> dict[str, None]:
    """The names that can be chosen: the source's tables first, then the target's, each before its columns."""
    linked = {table for edge in outline.graph.edges for table in _tables_of(edge)}
    tables = {t: columns for t, columns in outline.graph.tables.items() if t in linked - {VOCABULARY.table}}
    return dict.fromkeys(name for t in sorted(tables) for name in (t, *(f"{t}.{column}" for column in tables[t])))


def _tables_of(edge: Edge) -> set[str]:
    return {end.table for end in (edge.source, edge.target) if end}


def _tone(table: str) -> graph.Tone:
    return _TONES.get(table.partition(".")[0], "quiet")


def _steps(steps: Iterable[str | None]) -> str:
    names = list(dict.fromkeys(filter(None, steps)))
    return ", ".join(names) if len(names) < 3 else counted(len(names), "step")


def _edges_around(subject: ColumnName, origin: Answer, impact: Answer, *, with_joins: bool) -> list[Edge]:
    """The links of values before and after a column, nearest first.

    Joins and filters are only those that touch these links, since nearly everything is linked by some chain of them.
    """
    before, after = origin.values.edges, impact.values.edges
    edges = [*before, *after]
    if with_joins:
        upstream = {subject, *(edge.source for edge in before if edge.source)}
        upstream |= {ColumnName(column.table, ROWS) for column in upstream}
        downstream = {subject, *(edge.target for edge in after)}
        edges += (edge for edge in origin.whole.edges if edge.kind in _INDIRECT and edge.target in upstream)
        edges += (edge for edge in impact.whole.edges if edge.kind in _INDIRECT and edge.source in downstream)
    depths = {line.column: line.depth for answer in (origin, impact) for line in answer.values.tree} | {subject: 0}

    def distance(edge: Edge) -> tuple[bool, int]:
        return edge.kind in _INDIRECT, min(depths.get(end, len(depths)) for end in (edge.source, edge.target) if end)

    return sorted(dict.fromkeys(edges), key=distance)


def _column_graph(subject: ColumnName, edges: list[Edge]) -> tuple[list[graph.Node], list[graph.Edge]]:
    nodes = {str(subject): _node(subject)}
    grouped: dict[tuple[str, str], list[Edge]] = {}
    for edge in edges:
        target = _node(edge.target)
        source = _node(edge.source) if edge.source else _constant(edge)
        nodes |= {source.id: source, target.id: target}
        grouped.setdefault((source.id, target.id), []).append(edge)
    lines = [_line(*ends, group) for ends, group in grouped.items()]
    # Which rows a table has affects each of its columns.
    valued = dict.fromkeys([subject, *(edge.source for edge in edges if edge.source and edge.kind not in _INDIRECT)])
    rows = ((str(ColumnName(column.table, ROWS)), str(column)) for column in valued)
    return list(nodes.values()), [*lines, *(graph.Edge(*ends, tone="quiet", is_dashed=True) for ends in rows)]


def _node(column: ColumnName) -> graph.Node:
    if column == VOCABULARY:
        return graph.Node(str(column), "Vocabulary", "looks the code up", "quiet")
    if column.column == ROWS:
        return graph.Node(str(column), "Which rows", column.table, "quiet", is_rounded=True)
    return graph.Node(str(column), column.column, column.table, _tone(column.table))


def _constant(edge: Edge) -> graph.Node:
    words = "Listed values" if edge.site.expression == LISTED else shortened(edge.site.expression, 30)
    title = "Anything" if edge.kind == "unknown" else words
    return graph.Node(repr(edge), title, "no column", "quiet")


def _line(source: str, target: str, edges: list[Edge]) -> graph.Edge:
    kinds = dict.fromkeys(edge.kind for edge in edges)
    if "value" in kinds:
        return graph.Edge(source, target, _steps(edge.site.step for edge in edges if edge.kind == "value"))
    return graph.Edge(source, target, ", ".join(kinds), "warn" if "unknown" in kinds else "", is_dashed=True)
