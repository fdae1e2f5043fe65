"""What a step has left in the published target, by scenario."""

from collections import Counter
from collections.abc import Iterator, Sequence
from os import PathLike
from typing import NamedTuple

from suture.errors import PipelineError, Problem, did_you_mean
from suture.pipeline.bindings import Binding, Bindings
from suture.pipeline.pipeline import Pipeline
from suture.pipeline.scenarios import runs_per
from suture.schema import ReadOptions, Source
from suture.steps.modelling.step import PythonStep
from suture.steps.scenarios import LABELS, RUNS_TABLE, SCENARIO, STUDY


class StepResult(NamedTuple):
    output: str
    table: str
    study: str | None
    """The value of `studyname` that picks these rows out; None if the table is not kept by study."""
    scenario: str | None
    rows: int


def step_results(step: str, folder: str | PathLike[str] = ".", *, target: Binding = None) -> list[StepResult]:
    """One entry for each of the step's tables and each scenario that has run, those that gave no rows included."""
    pipeline = Pipeline(folder)
    steps = {planned.name: planned for planned in pipeline.steps}
    if step not in steps:
        raise PipelineError(Problem(f"there is no enabled step '{step}'", advice=did_you_mean(step, steps)))
    own, footprint = steps[step]
    outputs = {table: table for table in footprint.writes}
    if isinstance(own, PythonStep):
        outputs = {name: into.table for name, into in own.outputs.items()}
    store, labels = Bindings(pipeline.folder, {"target": target}).target, LABELS[runs_per(own, pipeline.project)]
    runs = store.open(RUNS_TABLE, ReadOptions()) if labels else None
    ran = [row[1:] for row, _ in _groups(runs, ["step", *labels]) if row[0] == step] if runs else []
    results = []
    for output, table in outputs.items():
        if source := store.open(table, ReadOptions()):
            counts = Counter(dict.fromkeys(ran if labels else [()], 0))
            for row, rows in _groups(source, labels):
                counts[row] += rows
            for row in sorted(counts, key=str):
                named = dict(zip(labels, row, strict=False))
                results.append(StepResult(output, table, named.get(STUDY), named.get(SCENARIO), counts[row]))
    return results


def _groups(source: Source, names: Sequence[str]) -> Iterator[tuple[tuple[str, ...], int]]:
    """The rows for each value of these columns, batch by batch."""
    import pyarrow as pa

    positions = [source.columns.index(name) for name in names if name in source.columns]
    for batch in source.read(positions or [0]):
        keys = [f"c{n}" for n in positions]
        for group in pa.table(batch).group_by(keys).aggregate([("line", "count")]).to_pylist():
            yield tuple(group[key] for key in keys), group["line_count"]
