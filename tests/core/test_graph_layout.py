"""The layered layout, on seeded random graphs with cycles, labels and nodes of several sizes."""

import random
import re
from itertools import combinations

import pytest

from suture.core.pages.graph_layout import Arrow, Size, lay_out


def random_graph(seed, cycles):
    rng = random.Random(seed)
    nodes = {f"n{n}": Size(rng.randrange(110, 290), rng.choice([30, 44])) for n in range(rng.randrange(2, 25))}
    pairs = [rng.sample(range(len(nodes)), 2) for _ in range(rng.randrange(40))]
    pairs = pairs if cycles else map(sorted, pairs)
    return nodes, [Arrow(f"n{a}", f"n{b}", rng.choice([None, Size(60, 16), Size(90, 32)])) for a, b in pairs]


def overlap(a, b):
    return a.x < b.x + b.width and b.x < a.x + a.width and a.y < b.y + b.height and b.y < a.y + a.height


def ends(route):
    numbers = [int(number) for number in re.findall(r"-?\d+", route.path)]
    return tuple(numbers[:2]), tuple(numbers[-2:])


@pytest.mark.parametrize("seed", range(20))
def test_nothing_overlaps_and_every_line_joins_its_nodes(seed):
    nodes, arrows = random_graph(seed, cycles=seed % 2)
    layout = lay_out(nodes, arrows)
    boxes = [*layout.nodes.values(), *(route.label for route in layout.routes if route.label)]
    assert len(boxes) == len(nodes) + sum(bool(arrow.label) for arrow in arrows)
    assert not any(overlap(a, b) for a, b in combinations(boxes, 2))
    assert all(0 <= b.x <= layout.size.width - b.width and 0 <= b.y <= layout.size.height - b.height for b in boxes)
    for arrow, route in zip(arrows, layout.routes, strict=True):
        source, target = layout.nodes[arrow.source], layout.nodes[arrow.target]
        assert source.x < target.x or seed % 2
        start, end = (source.x + source.width, target.x) if source.x < target.x else (source.x, target.x + target.width)
        assert ends(route) == ((start, source.y + source.height // 2), (end, target.y + target.height // 2))


def test_a_shuffled_tree_is_drawn_without_crossings():
    arrows = [Arrow(str(n // 3), str(n)) for n in range(3, 27)]
    names = [str(n) for n in range(1, 27)]
    for shuffled in (arrows, names):
        random.Random(1).shuffle(shuffled)
    lines = [ends(route) for route in lay_out(dict.fromkeys(names, Size(110, 30)), arrows).routes]
    assert not any(a[0] == b[0] and (a[1] - b[1]) * (c[1] - d[1]) < 0 for (a, c), (b, d) in combinations(lines, 2))


def test_an_empty_graph_has_no_size():
    assert lay_out({}, []) == ((0, 0), {}, [])
