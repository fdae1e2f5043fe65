"""Notices that a delivery's columns are not those of the last one."""

from collections.abc import Iterator, Mapping
from typing import Any

from suture.errors import Problem
from suture.schema import Column, bare
from suture.steps.load import LoadSettings
from suture.steps.matching import Matching
from suture.steps.widening import spelt

ACCEPT = "To go on all the same, set `changed_columns: accept`."


def layout(load: LoadSettings, matching: Matching) -> dict[str, Any]:
    """What the next delivery is compared with."""
    return {
        "from": str(load.source),
        "types": {name: _own_type(matching, n) for name, n in matching.positions.items()},
        "fills": {
            f.column.name: matching.sources[f.position].column.name for f in matching.fields if f.position is not None
        },
    }


def _own_type(matching: Matching, position: int) -> str:
    return spelt(matching.own_types.get(position, Column("")))


def changes(load: LoadSettings, matching: Matching, last: Mapping[str, Any] | None) -> Iterator[Problem]:
    """Those that the pipeline does not already provide for."""
    is_rebuilt_whole = load.source.role == "target" and load.style == "replace"
    if not last or last["from"] != str(load.source) or is_rebuilt_whole:
        return
    before = {bare(name): kind for name, kind in last["types"].items()}
    named = {n for f in matching.fields if f.settings.model_fields_set for n in f.inputs.values()}
    defined = {bare(name) for name in load.columns}
    used = {n for field in matching.fields for n in field.inputs.values()}
    for n, (column, *_) in matching.sources.items():
        was = before.get(bare(column.name))
        if n in matching.declared or n in matching.ignored:
            continue
        if was is None and n not in named and bare(column.name) not in defined:
            advice = f"Declare it under `sources:` or `columns:`, or list it under `ignore:`. {ACCEPT}"
            yield Problem(f"{load.source} has a new column '{column.name}'", advice=advice)
        elif was and n in used and was != _own_type(matching, n):
            what = f"the column '{column.name}' of {load.source} was {was}, and is now {spelt(column)}"
            yield Problem(what, advice=f"Declare its type under `sources:`. {ACCEPT}")
    present = {bare(name) for name in (*matching.positions, *load.ignore)}
    filled = {bare(field.column.name) for field in matching.fields}
    for target, name in last["fills"].items():
        if bare(name) not in present and bare(target) not in filled:
            advice = f"Mend the delivery, fill '{target}' under `map:`, or list it under `ignore:`. {ACCEPT}"
            yield Problem(f"{load.source} no longer has the column '{name}'", advice=advice)
