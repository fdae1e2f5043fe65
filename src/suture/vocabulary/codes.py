"""A site's local codes, and the files that list them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from suture.errors import InputError, Problem, listed
from suture.files.inputs import open_table
from suture.reasons import Reason
from suture.schema import ReadOptions

_OTHER_NAMES = {
    "source_code": ("code",),
    "source_name": ("source_code_description", "name", "label", "description"),
    "domain_id": ("domain",),
    "target_concept_id": ("concept_id",),
}


class LocalCode(NamedTuple):
    code: str
    name: str
    domain: str | None = None
    """The domain that its target should have, where that is known."""


class MappedCode(NamedTuple):
    code: str
    name: str
    domain: str | None
    targets: Collection[int]
    """The concepts that a person approved; any of them is a right answer."""


def read_codes(file: str | PathLike[str], options: ReadOptions | None = None) -> list[LocalCode]:
    """The distinct codes of a table with `source_code`, `source_name` and perhaps `domain_id`, in its order."""
    return list(dict.fromkeys(code for code, _, _ in _rows(Path(file), options, ("source_code", "source_name"))))


def read_mapped_codes(file: str | PathLike[str], options: ReadOptions | None = None) -> list[MappedCode]:
    """The same with `target_concept_id`, one row for each target. Rows with none, or with 0, are left out."""
    targets: dict[LocalCode, set[int]] = {}
    for code, line, cells in _rows(Path(file), options, ("source_code", "source_name", "target_concept_id")):
        target = cells["target_concept_id"].removesuffix(".0") or "0"
        if not target.isdecimal() or len(target) > 18:
            raise InputError(Problem("it is not a concept id", Path(file).name, line, "target_concept_id"))
        if int(target):
            targets.setdefault(code, set()).add(int(target))
    return [MappedCode(*code, right) for code, right in targets.items()]


def _rows(
    file: Path, options: ReadOptions | None, required: Sequence[str]
) -> Iterator[tuple[LocalCode, int, Mapping[str, str]]]:
    table = open_table(file, options or ReadOptions(), required)
    positions = _positions(table.columns, required, table.origin)
    for batch in table.read(list(positions.values())):
        for line, fault, *row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            if fault:
                advice = "Mend the row; a name that holds the separator needs quotes."
                raise InputError(Problem(Reason(fault).words, table.origin, line, advice=advice))
            cells = {column: cell or "" for column, cell in zip(positions, row, strict=True)}
            if not cells["source_code"]:
                raise InputError(Problem("it is empty", table.origin, line, "source_code", "Give each row a code."))
            yield LocalCode(cells["source_code"], cells["source_name"], cells.get("domain_id") or None), line, cells


def _positions(columns: Sequence[str], required: Sequence[str], origin: str) -> dict[str, int]:
    header, positions = list(map(_letters, columns)), {}
    for column in (*required, "domain_id"):
        name = next((name for name in map(_letters, (column, *_OTHER_NAMES[column])) if name in header), None)
        if name and header.count(name) > 1:
            raise InputError(Problem(f"it has the column {column} twice", origin, advice="Keep one of them."))
        if name:
            positions[column] = header.index(name)
        elif column in required:
            advice = f"Its header needs {listed(required)}, and may have domain_id."
            raise InputError(Problem(f"it has no column {column}", origin, advice=advice))
    return positions


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))
