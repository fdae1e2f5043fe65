"""`run_map`: converts input tables to OMOP by a Carrot rules file. It builds a pipeline of one step for the runner."""

import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from tempfile import gettempdir
from time import perf_counter
from typing import TypeAlias

from suture.backends.engine import Engine
from suture.backends.registry import is_database_url, workers_in
from suture.backends.store import Publication
from suture.carrot.folder import OutputDatabase, OutputFolder
from suture.carrot.options import MapOptions
from suture.carrot.reporter import MapReporter, Watcher, profiling
from suture.carrot.step import EarlierRuns, MapStep, RunInputs, workers_before_run
from suture.core.limits import within_limits
from suture.core.plan import LEDGER, Check, Results
from suture.core.stored import json_keys, to_json
from suture.core.urls import is_url
from suture.pipeline.record import RunRecord, StepRecord
from suture.pipeline.runner import Run
from suture.pipeline.session import Session
from suture.readers.ledger import Ledger
from suture.readers.table import FileTable

AnyPath: TypeAlias = str | os.PathLike[str]

logger = logging.getLogger("suture")


@json_keys("dataset", "rules", "inputs", "notes", "ledger.*", "output", "log", "seconds", "database")
@dataclass(frozen=True)
class MapResult:
    dataset: str
    rules: int
    inputs: Mapping[str, str]
    """For each table that the rules name, where it was found."""
    notes: list[str]
    ledger: Ledger = field(default_factory=Ledger)
    output: Path | str | None = None
    """A folder, or a bucket's URL. None after a dry run."""
    log: Path | None = None
    seconds: float = 0
    database: str | None = None
    """Where the tables are, if not in `output`."""


@within_limits
def run_map(
    rules: AnyPath,
    inputs: AnyPath | Iterable[AnyPath],
    output: AnyPath = "output_data",
    options: MapOptions | None = None,
    watch: Watcher | None = None,
) -> MapResult:
    """Converts the tables among `inputs` by a Carrot rules file (or its JSON text), and publishes them in `output`.

    An input or the output may be the URL of a database or a bucket, given as a string.
    """
    options, started, start = options or MapOptions(), datetime.now(UTC), perf_counter()
    if isinstance(output, str) and is_database_url(output):
        options, output = replace(options, database=output), "output_data"
    bucket = output if isinstance(output, str) and is_url(output) else None
    folder = Path(gettempdir() if bucket else output)
    tables = RunInputs([inputs] if isinstance(inputs, str | os.PathLike) else inputs, options.reading, options.spark)
    place = bucket or folder
    target = OutputFolder(place, options) if options.database is None else OutputDatabase(place, options, tables.stores)
    with ExitStack() as closing:
        if not options.dry_run:
            closing.enter_context(tables.watched())
        if options.spark and tables.needs_workers and options.dry_run:
            tables.workers = closing.enter_context(workers_before_run(folder, options))
        elif options.spark and tables.needs_workers:
            # Executors open these tables too, and need a folder for that. Otherwise a refused run makes none.
            closing.enter_context(target.lock())
            tables.workers = closing.enter_context(workers_in(target.scratch, options.spark))
        step = MapStep(rules if isinstance(rules, str) else Path(rules), tables, options)
        passed_over = tables.passed_over([folder, *([Path(rules)] if os.path.isfile(rules) else [])])
        notes = [*step.bound.notes, *passed_over]
        result = MapResult(step.bound.dataset, len({rule.place for rule in step.bound.rules}), step.origins, notes)
        logger.info("Checked %d rules against %d tables", result.rules, len(step.origins))
        if options.dry_run:
            step.check_plan()
            return result
        record = RunRecord(started.strftime("%Y-%m-%dT%H%M%S.%fZ"), result.dataset, started=started.isoformat())
        record.seconds, record.notes, record.steps = perf_counter() - start, notes, [StepRecord("rules", "rules")]
        reporter = MapReporter(record, step, target, watch)
        pipeline = OneStepPipeline(step, target, reporter)
        Run(pipeline, record, reporter).carry_out()
    shown = target.label if bucket else folder
    logger.info("Published %s rows in %s", f"{sum(pipeline.ledger.targets.values()):,}", shown)
    result = replace(result, ledger=pipeline.ledger, output=shown, log=None if bucket else reporter.file)
    return replace(result, seconds=record.seconds, database=options.database_label)


class OneStepPipeline:
    """A rules step and Carrot's folder as a `Runnable`. It cannot be paused or resumed."""

    engine: Engine
    work: Path
    ledger: Ledger
    limits_rejections = True

    def __init__(self, step: MapStep, target: OutputFolder, reporter: MapReporter) -> None:
        self._step, self.target, self._reporter = step, target, reporter
        self.max_rejected, self.strict_formats = step.options.max_rejected, step.options.format_level == 2

    def stage(self, run: Run, closing: ExitStack) -> bool:
        self._reporter.file.parent.mkdir(exist_ok=True)
        if self._step.options.profile:
            statistics = self._reporter.file.with_name(f"statistics_{run.record.id}.csv")
            closing.enter_context(profiling(statistics, start=perf_counter() - run.record.seconds))
        self.target.inputs = [s.path for s in self._step.bound.sources.values() if isinstance(s, FileTable)]
        self.engine, self.work = self.target.stage(self._step.tables, closing), self.target.scratch
        return True

    @contextmanager
    def building(self, step: StepRecord) -> Iterator[Results]:
        session = Session(None, None, self.engine)
        self._earlier = EarlierRuns(self.engine, session.names, self._step)
        plan = self._step.plan(self._earlier.read(self.target), self.engine.dialect, session.names)
        execution = session.write_into(self.target, plan, self._reporter.show_progress)
        for operation, seconds in execution.progress.seconds:
            name = "" if isinstance(operation, Check) else operation[0]
            logger.debug("%s %s took %.3f s", type(operation).__name__, name, seconds)
        self.ledger = execution.results[LEDGER]
        yield execution.results

    def keep_rejects(self, step: str) -> str:
        kept = shutil.copyfile(self.target.new / "rejects.tsv", self._reporter.file.with_suffix(".rejects.tsv"))
        return f"Nothing was published. Rejected rows: {kept}"

    def publication(self, record: RunRecord) -> Publication:
        if watch := self._step.inputs.watch:
            watch.check()
        counts = {"run": record.id, **to_json(self.ledger)}
        if self._step.options.append:
            before, added = self.target.earlier.get("targets", {}) | self._earlier.rows, dict(self.ledger.targets)
            totals = before | {table: before.get(table, 0) + rows for table, rows in added.items()}
            counts |= {"targets": totals, "appended": added}
        return Publication(self._step.tables, (), json.dumps(counts))
