"""Finds the tables in a bucket's JSON objects. Only their contents show which they are, as in a folder."""

from collections.abc import Callable, Mapping
from pathlib import Path

from pyarrow import fs

from suture.readers.formats.json.files import JsonFiles, JsonTables, layout_of

_HEAD_BYTES = 2**18
"""More than a file's layout is told from, even if it is gzipped."""


def json_tables(
    objects: Mapping[str, fs.FileInfo], folder: Path, download: Callable[[str, Path, int | None], None]
) -> dict[str, JsonFiles]:
    """Returns each table's files, under a file name that stands for the table.

    `download` copies an object, or so many of its first bytes. Those that are copied whole are left in `folder`.
    """
    found = []
    for name, info in objects.items():
        whole, head = folder / name, folder / "heads" / name
        if info.size > _HEAD_BYTES and not head.exists():
            download(name, head, _HEAD_BYTES)
        # A Bundle may have resources of any type, anywhere in it.
        is_needed = info.size <= _HEAD_BYTES or layout_of(head).is_mixed
        if is_needed and not whole.exists():
            download(name, whole, None)
        found.append(whole if is_needed else head)
    tables = JsonTables(path for path in found if layout_of(path).is_table)
    return {
        # Several files that are not parts of one table keep their own names, so that the clash can be reported.
        f"{name}.json" if len(rivals) == 1 else f"{name}.ndjson" if files.resource_type else files.paths[0].name: files
        for name in tables.names()
        for rivals in [tables.called(name)]
        for files in rivals
    }
