"""Draws a graph in layers from left to right, with zoom, pan and keyboard focus. All of its words are shown as text."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from nicegui import ui

from suture.core.pages.graph_layout import Arrow, Size, lay_out

Tone = Literal["", "source", "target", "quiet", "fine", "busy", "warn", "bad"]

# In pixels, as in graph.css.
_TITLE_FONT, _SMALL_FONT = 13, 11.5
_NARROWEST, _WIDEST = 80, 290


class Node(NamedTuple):
    id: str
    title: str
    subtitle: str = ""
    tone: Tone = ""
    is_rounded: bool = False
    """Tells a step from a table."""


class Edge(NamedTuple):
    source: str
    target: str
    label: str = ""
    """One line, or several with newlines between them."""
    tone: Tone = ""
    is_dashed: bool = False


class Graph(ui.element, component="graph.js"):
    """Call `draw` as often as the graph changes: the zoom, the scroll position and the focus are kept.

    `on_node` gets the id of a node that is clicked, or chosen with Enter. `on_edge` gets the edge whose label is.
    The graph is as tall as its drawing needs, up to the `max-height` of the class `graph`.
    """

    def __init__(
        self,
        label: str,
        on_node: Callable[[str], object] | None = None,
        on_edge: Callable[[Edge], object] | None = None,
    ) -> None:
        super().__init__()
        self._edges: dict[str, Edge] = {}
        self.props.update({"label": label, "nodes": [], "edges": [], "size": [0, 0], "labels-open": bool(on_edge)})
        if on_node:
            self.on("node", lambda event: on_node(event.args))
        if on_edge:
            self.on("edge", lambda event: on_edge(self._edges[event.args]) if event.args in self._edges else None)

    def draw(self, nodes: Iterable[Node], edges: Iterable[Edge]) -> None:
        """Leaves out an edge that leads from a node to itself, or that names a node which is not given."""
        by_id = {node.id: node for node in nodes}
        drawn = [edge for edge in edges if edge.source != edge.target and {edge.source, edge.target} <= by_id.keys()]
        self._edges = {repr(edge): edge for edge in drawn}
        layout = lay_out(
            {node.id: _node_size(node) for node in by_id.values()},
            [Arrow(edge.source, edge.target, _label_size(edge.label)) for edge in self._edges.values()],
        )
        self.props["size"] = list(layout.size)
        self.props["nodes"] = [node._asdict() | {"box": list(layout.nodes[node.id])} for node in by_id.values()]
        self.props["edges"] = [
            edge._asdict() | {"id": key, "path": route.path, "box": route.label and list(route.label)}
            for (key, edge), route in zip(self._edges.items(), layout.routes, strict=True)
        ]

    def select(self, node_id: str | None) -> None:
        """Marks a node and its edges, and scrolls to it."""
        self.props["selected"] = node_id or None

    def focus(self) -> None:
        """Moves the keyboard's focus to the selected node, or else to the first."""
        self.run_method("focusSelected")


def _width(words: str, font: float) -> int:
    """A generous guess, since only the browser knows its font. Words that do not fit end in an ellipsis."""
    return round(font * sum(0.58 if letter.islower() or letter in " ,._" else 0.68 for letter in words))


def _node_size(node: Node) -> Size:
    width = 20 + max(_width(node.title, _TITLE_FONT), _width(node.subtitle, _SMALL_FONT))
    return Size(min(max(width, _NARROWEST), _WIDEST), 44 if node.subtitle else 30)


def _label_size(label: str) -> Size | None:
    widths = [12 + _width(line, _SMALL_FONT) for line in label.splitlines()]
    return Size(min(max(widths), _WIDEST), 16 * len(widths)) if widths else None
