"""Places a directed graph in layers from left to right, by Sugiyama's method.

Nodes take the even columns, and the labels of edges take the odd columns between them. An edge has a slot of its own in
each column that it crosses, so it never runs behind a node or a label. The layout libraries for Python give every node
one size and keep no room for labels, which is why this is written here.
"""

from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate, pairwise
from statistics import fmean, median
from typing import NamedTuple

_SWEEPS = 8
_NODE_SPACE, _LINE_SPACE = 14, 5
_LEAST_GAP, _MOST_GAP = 14, 70
_NO_LABELS = 32
"""The room that lines get in a column with no labels."""


class Size(NamedTuple):
    width: int
    height: int


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int


class Arrow(NamedTuple):
    source: str
    target: str
    label: Size | None = None


class Route(NamedTuple):
    path: str
    """In SVG's notation, from the source to the target."""
    label: Box | None


class Layout(NamedTuple):
    size: Size
    nodes: dict[str, Box]
    routes: list[Route]
    """One for each arrow, in the same order."""


Slot = Hashable
"""A place in a column: a node's id, the number of the arrow whose label it holds, or a line that passes through."""
Neighbours = Mapping[Slot, Sequence[Slot]]


def lay_out(nodes: Mapping[str, Size], arrows: Sequence[Arrow]) -> Layout:
    """The same graph always gets the same layout. No arrow may lead from a node to itself."""
    position = _forward_order(list(nodes), arrows)
    ends = [(a, b) if position[a] < position[b] else (b, a) for a, b, _ in arrows]
    layers = _layers(list(position), ends)
    column: dict[Slot, int] = {node: 2 * layers[node] for node in nodes}
    sizes: dict[Slot, Size] = dict(nodes.items())
    chains = []
    for number, (left, right) in enumerate(ends):
        # Long lines from one node share their slots until they part, so that a much-used table stays readable.
        passing = {(left, at): at for at in range(column[left] + 1, column[right] - 1)}
        column.update([*passing.items(), (number, column[right] - 1)])
        sizes.update([*((slot, Size(0, 0)) for slot in passing), (number, arrows[number].label or Size(0, 0))])
        chains.append([left, *passing, number, right])
    before, after = defaultdict[Slot, list[Slot]](list), defaultdict[Slot, list[Slot]](list)
    for first, second in dict.fromkeys(pair for chain in chains for pair in pairwise(chain)):
        after[first].append(second)
        before[second].append(first)
    columns: list[list[Slot]] = [[] for _ in range(max(column.values(), default=0) + 1)]
    for slot, at in column.items():
        columns[at].append(slot)
    columns = _uncrossed(columns, before, after)
    boxes = _boxes(columns, sizes, _middles(columns, sizes, before, after), after)
    routes = [
        Route(_path([boxes[slot] for slot in chain], chain[0] != arrow.source), arrow.label and boxes[number])
        for number, (arrow, chain) in enumerate(zip(arrows, chains, strict=True))
    ]
    width = max((box.x + box.width for box in boxes.values()), default=0)
    height = max((box.y + box.height for box in boxes.values()), default=0)
    return Layout(Size(width, height), {node: boxes[node] for node in nodes}, routes)


def _forward_order(nodes: list[str], arrows: Sequence[Arrow]) -> dict[str, int]:
    """Numbers the nodes so that only an arrow that closes a cycle leads to a lower number."""
    targets = defaultdict[str, list[str]](list)
    for source, target, _ in arrows:
        targets[source].append(target)
    fed = {arrow.target for arrow in arrows}
    finished, seen = list[str](), set[str]()
    for start in sorted(nodes, key=fed.__contains__):
        trail = [] if start in seen else [(start, iter(targets[start]))]
        seen.add(start)
        while trail:
            following = next((node for node in trail[-1][1] if node not in seen), None)
            if following is None:
                finished.append(trail.pop()[0])
            else:
                seen.add(following)
                trail.append((following, iter(targets[following])))
    return {node: number for number, node in enumerate(reversed(finished))}


def _layers(ordered: list[str], ends: list[tuple[str, str]]) -> dict[str, int]:
    """Puts each node after all that feed it, and then moves it right where that makes its lines shorter in all."""
    sources, targets = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for left, right in ends:
        sources[right].add(left)
        targets[left].add(right)
    layers: dict[str, int] = {}
    for node in ordered:
        layers[node] = 1 + max((layers[source] for source in sources[node]), default=-1)
    for node in reversed(ordered):
        if len(targets[node]) > len(sources[node]):
            layers[node] = min(layers[target] for target in targets[node]) - 1
    return layers


def _uncrossed(columns: list[list[Slot]], before: Neighbours, after: Neighbours) -> list[list[Slot]]:
    """Sorts each column by where its neighbours are, to and fro, and returns the order with the fewest crossings."""
    place = {slot: (n + 0.5) / len(slots) for slots in columns for n, slot in enumerate(slots)}
    tried = []
    for sweep in range(_SWEEPS):
        neighbours = after if sweep % 2 else before
        for slots in reversed(columns) if sweep % 2 else columns:
            slots.sort(key=lambda slot: fmean([place[each] for each in neighbours[slot] or [slot]]))
            place.update({slot: (n + 0.5) / len(slots) for n, slot in enumerate(slots)})
        crossings = 0
        for slots in columns:
            arrivals: list[float] = []
            for arrival in (end for slot in slots for end in sorted(place[each] for each in after[slot])):
                crossings += len(arrivals) - bisect_right(arrivals, arrival)
                insort(arrivals, arrival)
        tried.append((crossings, [list(slots) for slots in columns]))
    return min(tried, key=lambda each: each[0])[1]


def _middles(
    columns: list[list[Slot]], sizes: Mapping[Slot, Size], before: Neighbours, after: Neighbours
) -> dict[Slot, float]:
    """The height of each slot's middle: as level with its neighbours as its column's order allows."""

    def room(slot: Slot) -> int:
        return sizes[slot].height + (_NODE_SPACE if isinstance(slot, str) else _LINE_SPACE)

    offsets = [list(accumulate(((room(a) + room(b)) / 2 for a, b in pairwise(s)), initial=0.0)) for s in columns]
    stacks = [dict(zip(slots, stacked, strict=False)) for slots, stacked in zip(columns, offsets, strict=True)]
    middles = {
        slot: y - stacked[-1] / 2 for stack, stacked in zip(stacks, offsets, strict=True) for slot, y in stack.items()
    }
    for sweep in range(2 * _SWEEPS):
        for stack in reversed(stacks) if sweep % 2 else stacks:
            wanted = []
            for slot, offset in stack.items():
                sides = [median(middles[each] for each in side) for side in (before[slot], after[slot]) if side]
                wanted.append(fmean(sides or [middles[slot]]) - offset)
            middles.update({slot: y + stack[slot] for slot, y in zip(stack, _nearest_rising(wanted), strict=True)})
    top = min((middle - sizes[slot].height / 2 for slot, middle in middles.items()), default=0)
    return {slot: middle - top for slot, middle in middles.items()}


def _nearest_rising(values: list[float]) -> list[float]:
    """The nearest sequence that never falls: neighbours that are out of order share their mean."""
    runs: list[tuple[float, int]] = []
    for value in values:
        total, count = value, 1
        while runs and runs[-1][0] / runs[-1][1] > total / count:
            earlier_total, earlier_count = runs.pop()
            total, count = total + earlier_total, count + earlier_count
        runs.append((total, count))
    return [total / count for total, count in runs for _ in range(count)]


def _boxes(
    columns: list[list[Slot]], sizes: Mapping[Slot, Size], middles: Mapping[Slot, float], after: Neighbours
) -> dict[Slot, Box]:
    """Every slot is as wide as its column. The gap after a column grows with the climb of its steepest line."""
    boxes, x = {}, 0
    for slots in columns:
        width = max((sizes[slot].width for slot in slots), default=0)
        for slot in slots:
            boxes[slot] = Box(x, round(middles[slot] - sizes[slot].height / 2), width, sizes[slot].height)
        climb = max((abs(middles[slot] - middles[each]) for slot in slots for each in after[slot]), default=0)
        x += (width or _NO_LABELS) + min(_MOST_GAP, _LEAST_GAP + round(climb / 10))
    return boxes


def _path(boxes: list[Box], is_backwards: bool) -> str:
    """A line that is level within each column, and curves between them. A column with no labels is one curve."""
    points = [(x, box.y + box.height // 2) for box in boxes if box.width for x in (box.x, box.x + box.width)][1:-1]
    if is_backwards:
        points.reverse()
    curves = (
        f"C{(x + to_x) // 2} {y} {(x + to_x) // 2} {to_y} {to_x} {to_y}" for (x, y), (to_x, to_y) in pairwise(points)
    )
    return "M{} {}".format(*points[0]) + "".join(curves)
