"""Gives a group of cases to the runner, with a scratch source and target. Nothing is ever published."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from secrets import token_hex

from suture.backends.registry import backend_of
from suture.backends.store import Publication
from suture.core.errors import Problem, SutureError
from suture.pipeline.bindings import Bindings
from suture.pipeline.bound import BoundPipeline
from suture.pipeline.control import RunControl
from suture.pipeline.options import RunOptions
from suture.pipeline.record import RunRecord, Runs
from suture.pipeline.runner import Run
from suture.pipeline.validation import Validation, dry_run
from suture.quality.cases.outcome import CaseOutcome, OutcomeReader
from suture.quality.cases.sharing import Group
from suture.quality.cases.source import file_name


def run_group(group: Group, site: RunOptions) -> list[CaseOutcome] | SutureError:
    """Returns what each case got, or the error with which the run failed."""
    with _scratch(group, site) as (folder, options):
        runs = Runs(folder)
        control = RunControl(runs, runs.new(group.pipeline.file.name), None)
        bound = _BoundCases(group, options, control)
        try:
            record = Run(bound, control.record, control).try_out()
        except SutureError as error:
            if control.record.status != "failed":
                raise
            tables = {file_name(name): f"source.{name}" for name in group.members[0].source.layout}
            error.problems = tuple(p._replace(file=tables.get(p.file or "", p.file)) for p in error.problems)
            return error
        if record.status != "done":
            raise KeyboardInterrupt
        return bound.outcomes


def problems_without_rows(group: Group, site: RunOptions) -> list[Problem]:
    """Finds the problems that would fail the run whatever the cases' rows, such as a misspelt column in a script."""
    with _scratch(group, site) as (_, options):
        dry_run(group.pipeline, group.pipeline.steps, options, found := Validation())
    return found.problems


@contextmanager
def _scratch(group: Group, site: RunOptions) -> Iterator[tuple[Path, RunOptions]]:
    """Yields a folder with the cases' source, and options that bind it and an empty target."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    pipeline = group.pipeline
    bindings = Bindings(pipeline.folder, site.bindings, site.spark, pipeline.file.engine)
    with bindings.scratch() as folder:
        (source := folder / "source").mkdir()
        for name, layout in group.members[0].source.layout.items():
            rows = [cells for _, cells in group.table(name)]
            columns = {c: pa.array([row.get(c) for row in rows], pa.string()) for c in layout.columns or ["empty"]}
            pq.write_table(pa.table(columns), source / file_name(name))
        yield folder, replace(site, source=source, target=_empty_target(bindings, folder), accept_delivery=True)


def _empty_target(bindings: Bindings, folder: Path) -> str:
    if bindings.engine_name and backend_of(bindings.engine_name).capabilities.runs_in_target:
        backend_of(bindings.engine_name).check_target(bindings.target)
        # The engine is the target's server, so the run stages its tables there, for a schema that is never made.
        url = re.sub(r"(?<=[?&])schema=[^&]*&?", "", bindings.locations["target"]).rstrip("?&")
        return f"{url}{'&' if '?' in url else '?'}schema=suture_test_{token_hex(4)}"
    return str(folder / ("target" if bindings.cluster else "target.duckdb"))


class _ScratchBindings(Bindings):
    @property
    def is_trial(self) -> bool:
        return True

    def open_usual_target(self) -> None:
        """The cases' persons are invented, and have nothing to do with those whom the site has excluded."""


class _BoundCases(BoundPipeline):
    """Reads the cases' outcomes from the staging area, where a run would prepare its lists and records."""

    # A case may give just one row, which must be rejected.
    limits_rejections = False
    has_whole_source = False

    def __init__(self, group: Group, options: RunOptions, control: RunControl) -> None:
        pipeline, self._group = group.pipeline, group
        bindings = _ScratchBindings(pipeline.folder, options.bindings, options.spark, pipeline.file.engine)
        super().__init__(pipeline, bindings, options, control)
        self.outcomes: list[CaseOutcome] = []

    def publication(self, record: RunRecord) -> Publication:
        publication = super().publication(record)
        self.outcomes = OutcomeReader(self._group, self.engine, self._staged.state.origins, self._ledger).outcomes()
        return publication

    def _compare(self, record: RunRecord, unchanged: set[str]) -> None:
        """There is no earlier run to compare with."""

    def _prepare_lists(self, record: RunRecord) -> None:
        """The lists stay in the scratch folder."""
