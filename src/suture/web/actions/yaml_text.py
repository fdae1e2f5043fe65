"""Edits YAML text while leaving every other line, including comments, exactly as it was.

Each result is parsed and compared with the intended value, so an unusual layout is refused instead of damaged.
"""

import json
import re
from collections.abc import Sequence
from textwrap import dedent
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from suture.core.errors import PipelineError, Problem

Place = Sequence[str | int]
_WIDTH = 90


def _yaml() -> YAML:
    return YAML(typ="safe", pure=True)


def _unshared(text: str) -> Any:
    """Parses the text, giving each alias its own copy, so that changing one place does not change its anchor."""

    def copy(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: copy(each) for key, each in value.items()}
        return list(map(copy, value)) if isinstance(value, list) else value

    return copy(_yaml().load(text)) or {}


def _checked(text: str, expected: object) -> str:
    try:
        if _yaml().load(text) == expected:
            return text
    except YAMLError:
        pass
    advice = "Nothing was changed. Make this change in an editor."
    raise PipelineError(Problem("the file's layout does not allow this edit", advice=advice))


def _flow(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if isinstance(value, str) and re.fullmatch(r"[\w/][\w./-]*", value) and _yaml().load(value) == value:
        return value
    return json.dumps(value, ensure_ascii=False)


def _laid_out(value: object, margin: str) -> str:
    """Formats a value on one line, or with one line per key if it is too long."""
    if len(line := _flow(value)) <= _WIDTH or not isinstance(value, dict):
        return f" {line}"
    return "".join(f"\n{margin}{_flow(key)}:{_laid_out(each, f'{margin}  ')}" for key, each in value.items())


def _child(node: Node | None, part: str | int) -> Node | None:
    if isinstance(node, SequenceNode) and isinstance(part, int):
        return node.value[part]  # type: ignore[no-any-return]
    return next((v for k, v in node.value if k.value == part), None) if isinstance(node, MappingNode) else None


def _end(node: Node) -> int:
    """Returns where a node's content ends. The parser's end for a block would include the comments after it."""
    if isinstance(node, ScalarNode) or getattr(node, "flow_style", False):
        return int(node.end_mark.index)
    return _end(node.value[-1][1] if isinstance(node, MappingNode) else node.value[-1])


def _next_line(text: str, node: Node) -> int:
    return text.index("\n", _end(node) - 1) + 1


def _ended(text: str) -> str:
    return text if not text or text.endswith("\n") else f"{text}\n"


def with_value(text: str, place: Place, value: object) -> str:
    """Sets one value, adding the keys that lead to it."""
    text = _ended(text)
    node, expected = _yaml().compose(text), _unshared(text)
    within, rest = expected, list(place)
    while len(rest) > 1 and isinstance(child := _child(node, rest[0]), MappingNode | SequenceNode):
        node, within = child, within[rest.pop(0)]
    key = rest[0]
    for part in reversed(rest[1:]):
        value = {part: value}
    within[key], entry = value, f"{_flow(key)}: {_flow(value)}"
    if node is None:
        return _checked(f"{text}{entry}\n", expected)
    if (old := _child(node, key)) is not None:
        start, end, new = old.start_mark.index, _end(old), _flow(value)
        if start == end:
            start = end = text.rindex(":", 0, start) + 1
            new = f" {new}"
    elif node.flow_style:
        start = end = _end(node.value[-1][1]) if node.value else _end(node) - 1
        new = f", {entry}" if node.value else entry
    else:
        start = end = _next_line(text, node)
        new = f"{' ' * node.value[0][0].start_mark.column}{entry}\n"
    return _checked(text[:start] + new + text[end:], expected)


def _span(text: str, item: Node) -> tuple[int, int]:
    """Returns the start and end of a list item's lines, including the comments just above it."""
    dash = text.rfind("-", 0, item.start_mark.index)
    lines = text[: text.rfind("\n", 0, max(dash, 0)) + 1].splitlines(keepends=True)
    while lines and lines[-1].lstrip().startswith("#"):
        lines.pop()
    return sum(map(len, lines)), _next_line(text, item)


def _spans(text: str, key: str) -> tuple[list[tuple[int, int]], bool]:
    """Returns the span of each item of the list under `key`, and whether the list is written in brackets."""
    items = _child(_yaml().compose(text), key)
    assert isinstance(items, SequenceNode)
    if items.flow_style:
        return [(item.start_mark.index, _end(item)) for item in items.value], True
    return [_span(text, item) for item in items.value], False


def item_text(text: str, key: str, position: int) -> str:
    """Returns an item of the list under `key` as it is written, with the comments just above it."""
    start, end = _spans(text := _ended(text), key)[0][position]
    return dedent(text[start:end])


def with_item_moved(text: str, key: str, position: int, new_position: int) -> str:
    """Moves an item of the list under `key`, with its comments. What lies between the items stays in place."""
    text = _ended(text)
    (spans, _), expected = _spans(text, key), _unshared(text)
    pieces = [text[start:end] for start, end in spans]
    for items in (pieces, expected[key]):
        items.insert(new_position, items.pop(position))
    for (start, end), piece in reversed(list(zip(spans, pieces, strict=True))):
        text = text[:start] + piece + text[end:]
    return _checked(text, expected)


def with_item_removed(text: str, key: str, position: int) -> str:
    text = _ended(text)
    (spans, in_brackets), expected = _spans(text, key), _unshared(text)
    del expected[key][position]
    start, end = spans[position]
    if in_brackets and position:
        start = spans[position - 1][1]
    elif in_brackets and expected[key]:
        end = spans[1][0]
    elif text[:start].endswith("\n\n") and text[end:].startswith("\n"):
        end += 1
    text = text[:start] + text[end:]
    return _checked(text if expected[key] else with_value(text, [key], []), expected)


def without_key(text: str, place: Place) -> str:
    """Removes a key and its value from a mapping that has other keys. A comment after the value goes with it."""
    text = _ended(text)
    node, expected = _yaml().compose(text), _unshared(text)
    within = expected
    for part in place[:-1]:
        node, within = _child(node, part), within[part]
    del within[place[-1]]
    entries = node.value if isinstance(node, MappingNode) else []
    for position, (key, value) in enumerate(entries):
        if key.value != place[-1]:
            continue
        start = key.start_mark.index
        line_start = text.rfind("\n", 0, start) + 1
        if not node.flow_style and not text[line_start:start].strip():
            text = text[:line_start] + text[_next_line(text, value) :]
        elif position:
            text = text[: _end(entries[position - 1][1])] + text[_end(value) :]
        elif entries[1:]:
            text = text[:start] + text[entries[1][0].start_mark.index :]
    return _checked(text, expected)


def with_item_added(text: str, key: str, item: object) -> str:
    text = _ended(text)
    items, expected = _child(_yaml().compose(text), key), _unshared(text)
    expected[key] = [*(expected.get(key) or ()), item]
    if not isinstance(items, SequenceNode) or not items.value:
        return with_value(text, [key], expected[key])
    if items.flow_style:
        at, new = _end(items.value[-1]), f", {_flow(item)}"
    else:
        margin = " " * items.start_mark.column
        at, new = _next_line(text, items), f"{margin}- {_laid_out(item, f'{margin}  ').lstrip()}\n"
    return _checked(text[:at] + new + text[at:], expected)
