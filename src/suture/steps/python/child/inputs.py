"""Gives a model its arguments in the types that it asks for, and the module `akumen_api`."""

from __future__ import annotations

import datetime
import importlib
import importlib.machinery
import sys
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from . import Refusal


def as_frame(rows: Any, frame: str) -> Any:
    if frame == "pandas":
        converted = rows.to_pandas()
        for name, column in zip(rows.schema.names, rows.columns):  # noqa: B905 - for older Pythons
            # pandas would turn integers with nulls into floats, which rounds long ids.
            if pa.types.is_integer(column.type) and column.null_count:
                converted[name] = column.to_pandas(types_mapper=lambda _: sys.modules["pandas"].Int64Dtype())
        return converted
    return importlib.import_module("polars").from_arrow(rows) if frame == "polars" else rows


class Batches:
    """A table as batches, which can be iterated over any number of times."""

    def __init__(self, file: str, frame: str) -> None:
        self._file, self._frame = file, frame

    def __iter__(self) -> Iterator[Any]:
        # Do not memory-map the file, or everything that was read would stay in memory.
        with pa.OSFile(self._file) as file:
            reader = pa.ipc.open_file(file)
            for number in range(reader.num_record_batches):
                yield as_frame(reader.get_batch(number), self._frame)


def petl_view(file: str) -> Any:
    class Rows(importlib.import_module("petl").Table):  # type: ignore[misc]
        def __iter__(self) -> Iterator[tuple[Any, ...]]:
            yield tuple(pa.ipc.open_file(file).schema.names)
            for batch in Batches(file, "pyarrow"):
                yield from zip(*(column.to_pylist() for column in batch.columns))  # noqa: B905

    return Rows()


class StepName(str):
    """An Akumen `scenario` input: a step's name, which can also be indexed like the dict that Akumen passes."""

    keys: Mapping[str, str]

    def __getitem__(self, key: Any) -> str:
        return self.keys[key] if isinstance(key, str) else str(self)[key]

    def get(self, key: str, default: str | None = None) -> str | None:
        return self.keys.get(key, default)


def argument(spec: Mapping[str, Any], labels: Mapping[str, str], folder: Path) -> Any:
    kind, frame, value = spec["kind"], spec["frame"], spec["value"]
    if value is None:
        return None
    value = str(folder / value) if frame else value
    if kind in ("date", "datetime"):
        return getattr(datetime, kind).fromisoformat(value)
    if kind == "scenario":
        name = StepName(value)
        name.keys = {"model_name": value, **{key.replace("name", "_name"): label for key, label in labels.items()}}
        return name
    if frame == "reader":
        return pa.RecordBatchReader.from_batches(pa.ipc.open_file(value).schema, Batches(value, "pyarrow"))
    if kind in ("batches", "stream"):
        return Batches(value, frame) if kind == "batches" else iter(Batches(value, frame))
    if frame == "lazy":
        return importlib.import_module("polars").scan_ipc(value, glob=False)
    if frame == "petl":
        return petl_view(value)
    return as_frame(pa.ipc.open_file(value).read_all(), frame) if frame else value


def akumen_api(views: Mapping[str, Mapping[str, Any]], labels: Mapping[str, str], folder: Path) -> types.ModuleType:
    def get_results(model: Any, view: str = "data_vw", scope: str = "scenario") -> Any:
        """Another step's results as a pandas frame, with `studyname`, `scenarioname` and `id`."""
        step, scope = str(model.get("model_name") if isinstance(model, Mapping) else model), str(scope).lower()
        if step not in views:
            advice = "Give an earlier step's name as one of this step's inputs, or write it out in the model."
            raise Refusal("get_results was asked for a step that this one does not name", advice)
        if str(view).lower() not in views[step]:
            raise Refusal(f"step '{step}' has no such view", f"Name one of: {', '.join(views[step])}.")
        if scope not in ("scenario", "study", "model"):
            raise Refusal("get_results was given an unknown scope", "The scopes are scenario, study and model.")
        if not (chosen := views[step][str(view).lower()]) or scope not in chosen["scopes"]:
            advice = "Give the view and the scope as inputs of the step, or write them out in the model."
            raise Refusal("get_results was asked for a view or scope that this step does not name", advice)
        rows = pa.ipc.open_file(str(folder / chosen["file"])).read_all()
        for label in chosen["scopes"][scope]:
            rows = rows.filter(importlib.import_module("pyarrow.compute").equal(rows[label], labels[label]))
        frame = as_frame(rows, "pandas")
        for position, (name, value) in enumerate({**labels, "id": range(1, len(frame) + 1)}.items()):
            if name not in map(str.lower, frame.columns):
                frame.insert(position, name, value)
        return frame

    module = types.ModuleType("akumen_api")
    vars(module).update(get_results=get_results, progress=print)
    return module
