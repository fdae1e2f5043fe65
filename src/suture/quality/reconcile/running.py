"""Runs a reconciliation of a source with its target, and caches the result until either changes."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from time import perf_counter
from typing import Any

from pydantic import TypeAdapter

from suture.backends.engine import Engine
from suture.backends.store import Store, TargetStore
from suture.core.cdm import load_cdm
from suture.core.errors import PipelineError, Problem, SutureError, did_you_mean, listed
from suture.core.files import PRIVATE
from suture.core.limits import within_limits
from suture.core.schema import ReadOptions, Role, TableName
from suture.pipeline.bindings import Bindings
from suture.pipeline.folder import LEDGER_FOLDER, ignore_site_files
from suture.pipeline.ledger import PipelineLedger
from suture.pipeline.ledger_rows import Lines, lines_behind
from suture.pipeline.options import SiteOptions
from suture.pipeline.published import BuildingRun, find_ledger, published_ledger, published_state, runs_that_built
from suture.pipeline.schema_mapping import PRESETS, ReconcileSettings, SchemaMapping
from suture.pipeline.session import Session
from suture.pipeline.state import TargetState
from suture.pipeline.viewing import Folder, ReadBindings, viewing
from suture.quality.checks import OffendingRows
from suture.quality.reconcile import concepts, joins, listing, statistics
from suture.quality.reconcile.changes import changed_steps, lacking_parameters
from suture.quality.reconcile.findings import findings_of
from suture.quality.reconcile.losses import losses_of, new_id
from suture.quality.reconcile.results import (
    PARTS,
    RECONCILIATION,
    Account,
    ConceptLine,
    Figure,
    LostRows,
    Progress,
    Reconciliation,
)
from suture.quality.reconcile.statements import user_statements
from suture.quality.reconcile.written import WrittenRows, origins_table
from suture.steps.codes import RowsWithCode

_COUNTS = Path(PRIVATE, "reconciliation.json")
_CODES = Path(LEDGER_FOLDER, "_reconciliation", "concepts.json")


@dataclass(frozen=True, kw_only=True)
class ReconcileOptions(SiteOptions):
    """The options of `reconcile`."""

    only: Collection[str] = ()
    """The parts to run: any of statistics, concepts and lost-rows. By default, all three."""
    source_schema: str | None = None
    """A preset to use instead of the pipeline's schema mapping."""
    reading: ReadOptions = field(default_factory=ReadOptions)
    """How to read a target that is made of text files."""


@within_limits
def reconcile(
    folder: Folder = None, options: ReconcileOptions | None = None, progress: Progress | None = None
) -> Reconciliation:
    """Compares the source with the published target, and writes nothing but a cache of the result.

    With no folder, it uses the pipeline in the current folder, if any.
    """
    options, started, start = options or ReconcileOptions(), datetime.now().astimezone(), perf_counter()
    with _job(folder, options) as job:
        fingerprint = job.fingerprint()
        parts = job.measure(progress or (lambda *_: None))
        parts |= {"started": started.isoformat(timespec="seconds"), "seconds": round(perf_counter() - start, 3)}
        result = job.with_findings(Reconciliation(**parts))
        if fingerprint:
            job.save(fingerprint, replace(job.load(fingerprint) or result, **parts))
    return result


def last_reconciliation(folder: Folder = None, options: ReconcileOptions | None = None) -> Reconciliation | None:
    """The cached result for a pipeline. None if there is none, or the pipeline or its data have changed."""
    with _job(folder, options or ReconcileOptions()) as job:
        saved = job.load(fingerprint) if (fingerprint := job.fingerprint()) else None
        return saved and job.with_findings(saved)


@within_limits
def lost_rows(
    stage: str, folder: Folder = None, options: ReconcileOptions | None = None, *, limit: int = 100, offset: int = 0
) -> OffendingRows:
    """Returns a page of the source rows that stopped, or were repeated, at one place. `stage` is its FILE:LINE."""
    with _job("." if folder is None else folder, options or ReconcileOptions()) as job:
        return job.rows_at(stage, limit, offset)


@contextmanager
def source_rows_of(
    line: ConceptLine, folder: Folder, options: ReconcileOptions
) -> Iterator[tuple[Engine, RowsWithCode]]:
    """Opens an engine on the source rows that a code's line counts."""
    with _job(folder, options) as job, job.source_rows_of(line) as found:
        yield found


@contextmanager
def target_rows_of(line: ConceptLine, folder: Folder, options: ReconcileOptions) -> Iterator[tuple[Engine, str]]:
    """Opens an engine, and gives a query for the `ARRIVED_COLUMNS` of the target rows that a code's line counts."""
    with _job(folder, options) as job, job.target_rows_of(line) as found:
        yield found


def missing_lines(bound: ReadBindings, line: ConceptLine) -> Lines:
    """Returns the source lines of a code that gave none of its target rows. Its step must read the source directly."""
    return _Job(bound, ReconcileOptions()).missing_lines(line)


@contextmanager
def rows_of_figure(
    figure: Figure, role: Role, folder: Folder, options: ReconcileOptions
) -> Iterator[tuple[Engine, statistics.FigureRows]]:
    """Opens an engine on the rows of the source or the target that a statistic counts, or is calculated from."""
    with _job(folder, options) as job, job.rows_of_figure(figure, role) as found:
        yield found


@contextmanager
def _job(folder: Folder, options: ReconcileOptions) -> Iterator["_Job"]:
    with ReadBindings.at(folder, options.bindings, options.parameters, options.spark) as bound:
        yield _Job(bound, options)


def _accounts(runs: Sequence[BuildingRun], state: TargetState) -> list[Account]:
    """Returns what the steps' own lists say, in the steps' order."""
    tables: dict[str | None, dict[str, Any]] = {None: {}}
    for run, steps in runs:
        tables[None] = (run.sources or {}) | tables[None]
        tables |= {step.name: step.ledger["sources"] if step.ledger else {} for step in steps}
    return [Account.of(step, *each) for step in (None, *state.done) for each in tables.get(step, {}).items()]


class _Job:
    def __init__(self, bound: ReadBindings, options: ReconcileOptions) -> None:
        self._bound, self._options, self.pipeline = bound, options, bound.pipeline
        self._target = self._open_target()
        self._settings = (self.pipeline and self.pipeline.file.reconcile) or ReconcileSettings()
        preset = options.source_schema and options.source_schema.lower()
        for kind, name, known in (("preset", preset, PRESETS), *(("part", part, PARTS) for part in options.only)):
            if name and name not in known:
                advice = did_you_mean(name, known) or f"They are {listed(list(known))}."
                raise SutureError(Problem(f"there is no {kind} '{name}'", advice=advice))
        source = SchemaMapping.model_validate({"preset": preset}) if preset else self._settings.source
        self._source_mapping = source and source.whole()
        self._cdm = (self.pipeline and self.pipeline.project.cdm) or load_cdm("5.4")
        is_omop = not self.pipeline or self.pipeline.project.cdm or "person" in self._target.tables()
        self._target_mapping = (self._settings.target or SchemaMapping(preset="omop" if is_omop else None)).whole()

    def _open_target(self) -> Store:
        try:
            # List the tables now, since a database is not opened until it is first used.
            (target := self._bound.store("target")).tables()
            return target
        except SutureError:
            if not self.pipeline:
                raise
        # The target does not exist yet.
        return Bindings(self.pipeline.folder, self._options.bindings, self._bound.spark, self._bound.engine_name).target

    @cached_property
    def _state(self) -> TargetState:
        return published_state(self._bound) if self._target.tables() else TargetState()

    @cached_property
    def _ledger(self) -> PipelineLedger | None:
        return find_ledger(self._bound) if self._state.done else None

    def _require_tables(self) -> None:
        if not self._target.tables():
            advice = "Run the pipeline first." if self.pipeline else "Bind it with --target."
            raise PipelineError(Problem("the target has no tables", self._target.label, advice=advice))

    def measure(self, progress: Progress) -> dict[str, Any]:
        bound, asked, parts = self._bound, self._options.only or PARTS, dict[str, Any]()
        self._require_tables()
        progress("Reading the target", 0)
        with self._viewing(asked) as (view, written):
            if "statistics" in asked:
                progress("Counting patients, visits and rows", 0.1)
                parts["statistics"] = statistics.compare(bound, view, self._source_mapping, self._target_mapping)
            if "concepts" in asked:
                progress("Comparing concepts", 0.3)
                lacking = partial(lacking_parameters, list(self._runs_that_built()), self._options.parameters)
                parts["concepts"] = concepts.compare(bound, view, self._cdm, self._source_mapping, written, lacking)
            if "lost-rows" in asked:
                progress("Looking for repeated rows", 0.8)
                parts["lost_rows"] = self._lost_rows(written)
        return parts

    @contextmanager
    def _viewing(self, asked: Collection[str]) -> Iterator[tuple[Session, WrittenRows | None]]:
        """Opens an engine on the tables that these parts need, with the origins if the target has them."""
        bound, pipeline, tracking = self._bound, self.pipeline, self._state.origins
        tables = {TableName("target", name) for name in self._target_mapping.tables if "statistics" in asked}
        tables |= concepts.tables_read(bound) if "concepts" in asked else set()
        statements = None
        if pipeline and self._ledger and set(asked) != {"statistics"}:
            statements = user_statements(pipeline, tracking)
            tables |= {
                origins_table(pipeline),
                *(joins.tables_read(pipeline, statements) if "lost-rows" in asked else ()),
            }
        steps = (step for step, _ in concepts.declaring_steps(bound) if "concepts" in asked)
        has_query = pipeline and any(step.source_query(pipeline.project) for step in steps)
        # Choose an engine that can read the source too, although its tables are not listed here.
        engine_name = pipeline.file.engine if pipeline and has_query else bound.engine_for(bound.locations)
        reading = self._options.reading
        with viewing(bound, tables, cdm=self._cdm, engine_name=engine_name, reading=reading) as view:
            written = None
            if pipeline and statements is not None and view.engine.columns(*origins_table(pipeline)):
                written = WrittenRows(view.engine, pipeline, tracking, statements)
            yield view, written

    def _lost_rows(self, written: WrittenRows | None) -> LostRows:
        if not self.pipeline:
            return LostRows(notes=["There is no pipeline, so there is no ledger."])
        losses = losses_of(self._ledger)
        if not written:
            gone = ["The target's table of origins is gone, so repeated rows cannot be found. Run the pipeline again."]
            return LostRows(losses, notes=gone if self._ledger else [])
        taken = Counter(f"{loss.file}:{loss.line}" for loss in losses)
        repeats = [replace(each, id=new_id(each.file, each.line, taken)) for each in joins.repeats(written)]
        return LostRows(losses, repeats, list(joins.unmatched_joins(written)))

    def rows_at(self, place: str, limit: int, offset: int) -> OffendingRows:
        self._require_tables()
        ledger, wanted = published_ledger(self._bound), "/" + place.replace("\\", "/")
        losses = [loss for loss in losses_of(ledger) if loss.id]
        if loss := next((loss for loss in losses if f"/{loss.id}".endswith(wanted)), None):
            table, page = loss.table, listing.lines_of_loss(self._bound, ledger, loss, limit, offset)
        else:
            with self._viewing(["lost-rows"]) as (view, written):
                repeats = self._lost_rows(written).repeats
                if not (written and (repeat := next((r for r in repeats if f"/{r.id}".endswith(wanted)), None))):
                    advice = did_you_mean(place, [loss.id for loss in losses] + [each.id for each in repeats])
                    advice = advice or "Take a place, as FILE:LINE, from the output of `suture reconcile`."
                    raise SutureError(Problem(f"no rows are left out or repeated at '{place}'", advice=advice))
                table, page = listing.lines_of_repeat(view, written, repeat, limit, offset)
        return listing.with_cells(self._bound, table, page)

    @contextmanager
    def source_rows_of(self, line: ConceptLine) -> Iterator[tuple[Engine, RowsWithCode]]:
        with (
            self._viewing(["concepts"]) as (view, _),
            concepts.source_rows_of(self._bound, view, self._cdm, self._source_mapping, line) as rows,
        ):
            if rows is None:
                what = "this count was inferred from the target, since no step says where the code is in the source"
                raise PipelineError(Problem(what, advice="Name the source's tables of events under `reconcile:`."))
            yield view.engine, rows

    @contextmanager
    def target_rows_of(self, line: ConceptLine) -> Iterator[tuple[Engine, str]]:
        with self._viewing(["concepts"]) as (view, written):
            arrivals = concepts.arrivals_in(self._bound, view, self._cdm, self._source_mapping, written)
            yield view.engine, arrivals.rows_of(line)

    def missing_lines(self, line: ConceptLine) -> Lines:
        bound, pipeline, tracking = self._bound, self.pipeline, self._state.origins
        assert pipeline

        def select(view: Session, delivery: int) -> str:
            written = WrittenRows(view.engine, pipeline, tracking, user_statements(pipeline, tracking))
            origins = concepts.arrivals_in(bound, view, self._cdm, self._source_mapping, written).origins_of(line)
            arrived = lines_behind(view, written.origins, origins, delivery)
            with concepts.source_rows_of(bound, view, self._cdm, self._source_mapping, line) as rows:
                assert rows
                counted = f"SELECT line FROM {rows.cells.relation} r WHERE {rows.condition}"
                view.engine.stage(missing := view.names("missing"), f"{counted} EXCEPT {arrived}")
            return f"SELECT line FROM {missing}"

        return Lines(select, {origins_table(pipeline), *concepts.tables_read(bound)}, with_fates=True)

    @contextmanager
    def rows_of_figure(self, figure: Figure, role: Role) -> Iterator[tuple[Engine, statistics.FigureRows]]:
        mapping = self._target_mapping if role == "target" else self._source_mapping or SchemaMapping()
        with self._viewing(["statistics"]) as (view, _):
            yield view.engine, statistics.rows_of(figure, view, role, mapping)

    def with_findings(self, result: Reconciliation) -> Reconciliation:
        state, pipeline, changed, notes = self._state, self.pipeline, [], []
        runs = list(self._runs_that_built())
        if pipeline and state.done:
            changed = changed_steps(pipeline, self._bound, state, runs, self._options.parameters)
            if not self._ledger:
                notes.append("An older Suture wrote the target, so it has no ledger. Run the pipeline again for one.")
        elif pipeline:
            notes.append("This pipeline did not build the target, so there is no ledger.")
        if changed:
            since = "have changed since the target was built"
            notes.append(f"These steps, their parameters or their inputs {since}: {listed(changed)}.")
        accounts = _accounts(runs, state)
        result = replace(result, ledger=self._ledger, accounts=accounts, changed_steps=changed, notes=notes)
        return replace(result, findings=findings_of(result, pipeline, state.origins, self._settings.expected))

    def _runs_that_built(self) -> Iterator[BuildingRun]:
        if self.pipeline:
            yield from runs_that_built(self.pipeline.folder, self._state, self._bound.labels["target"])

    def fingerprint(self) -> str | None:
        """A hash of everything that the result depends on, as the cache's key. None if it cannot be cached."""
        bound, pipeline = self._bound, self.pipeline
        if not (pipeline and isinstance(self._target, TargetStore) and (version := self._target.version())):
            return None
        inputs = [(bound.labels[role], bound.fingerprints(role)) for role in bound.locations if role != "target"]
        steps = [pipeline.definition(planned) for planned in pipeline.steps]
        sources = pipeline.file.sources, pipeline.ddl_types
        settings = [self._source_mapping, self._target_mapping, *sources, self._options.reading]
        facts = [self._target.label, version, inputs, pipeline.base_fingerprint, steps, settings]
        return sha256(repr(facts).encode()).hexdigest()

    def save(self, fingerprint: str, result: Reconciliation) -> None:
        """Caches the result, if the folder is writable. Codes are source data, so they go in the ledger's folder."""
        assert self.pipeline
        counts = asdict(replace(result, ledger=None, accounts=[], findings=[], changed_steps=[], notes=[]))
        for file, content in ((_CODES, {"concepts": counts.pop("concepts")}), (_COUNTS, counts)):
            ignore_site_files(self.pipeline.folder)
            with suppress(OSError):
                RECONCILIATION.write(self.pipeline.folder / file, {"stamp": fingerprint} | content)

    def load(self, fingerprint: str) -> Reconciliation | None:
        assert self.pipeline
        saved: dict[str, Any] = {}
        for file in (_COUNTS, _CODES):
            stored = RECONCILIATION.cached(self.pipeline.folder / file, dict) or {}
            saved |= stored if stored.get("stamp") == fingerprint else {}
        with suppress(ValueError):
            return TypeAdapter(Reconciliation).validate_python(saved)
        return None
