"""Saves a large JSON object again and again, by appending only what has changed to a file."""

import json
import os
from collections.abc import Mapping
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import Any

from suture.core.stored import JsonObject, to_json

_ABSENT = object()


class Journal:
    """Each line of its file is a patch. The first sets every key, and the object must keep those keys."""

    def __init__(self, file: Path) -> None:
        self.file, self.entries = file, 0
        self._saved: JsonObject = {}

    def add(self, content: Mapping[str, Any]) -> None:
        """Returns once the entry is on the disk."""
        with self.file.open("a", encoding="utf-8") as lines:
            lines.write(json.dumps(_catch_up(self._saved, content), default=to_json) + "\n")
            lines.flush()
            os.fsync(lines.fileno())
        self.entries += 1


def replay(file: Path, entries: int) -> JsonObject | None:
    """Returns the object as it was after this many entries, or None if the file does not have them all."""
    content: JsonObject = {}
    try:
        with file.open("rb") as lines:
            patches = [json.loads(line) for line in islice(lines, entries)]
    except (FileNotFoundError, ValueError):
        return None
    for patch in patches:
        _apply(content, patch)
    return content if len(patches) == entries else None


def _catch_up(saved: dict[Any, Any], now: Mapping[Any, Any]) -> JsonObject:
    """Makes `saved` a copy of `now`, which must begin with the same keys, and returns the patch that does so."""
    patch: JsonObject = {"set": {}, "extend": {}, "within": {}}
    for key in [key for key, value in now.items() if saved.get(key, _ABSENT) != value]:
        old, new = saved.get(key), now[key]
        if type(old) is dict and type(new) is dict and list(old) == list(new)[: len(old)]:
            patch["within"][key] = _catch_up(old, new)
        elif type(old) is list and type(new) is list and old == new[: len(old)]:
            patch["extend"][key] = added = new[len(old) :]
            old += deepcopy(added)
        else:
            patch["set"][key], saved[key] = new, deepcopy(new)
    return patch


def _apply(content: JsonObject, patch: JsonObject) -> None:
    content |= patch["set"]
    for key, added in patch["extend"].items():
        content[key] += added
    for key, inner in patch["within"].items():
        _apply(content[key], inner)
