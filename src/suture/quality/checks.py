"""Runs quality checks on a published target, lists the rows behind each failure, and writes the results as DQD does."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from hashlib import sha256
from os import PathLike
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from suture.backends.engine import Engine
from suture.backends.store import TargetStore
from suture.core.cdm import VERSIONS, Cdm, load_cdm
from suture.core.display import Blocks, Line, Table, displayed
from suture.core.errors import PipelineError, Problem, SutureError, did_you_mean
from suture.core.files import PRIVATE, replace_text
from suture.core.limits import SCRIPT_BYTES, within_limits
from suture.core.origins import published_tables
from suture.core.plan import Note, Row
from suture.core.schema import ReadOptions, TableName, fold
from suture.core.stored import to_json
from suture.pipeline.options import SiteOptions
from suture.pipeline.session import Session
from suture.pipeline.state import TargetState, writer_of
from suture.pipeline.viewing import Folder, ReadBindings, opening, viewing
from suture.readers.text import read_text
from suture.steps.check.catalogue import (
    CHECK_REPORT,
    DQD_VERSION,
    TYPES,
    CheckReport,
    CheckResult,
    DqdCheck,
    dqd_checks,
)
from suture.steps.check.checking import Checking, tables_read
from suture.steps.check.choosing import Choice, SiteCheck
from suture.steps.check.tables import REFERENCE_TABLES, CdmTable

if TYPE_CHECKING:
    from suture.pipeline.definition import PipelineDefinition
    from suture.steps.check.settings import CheckSettings

_CACHE = Path(PRIVATE, "checks.json")
_VERSION_TABLES = ("visit_occurrence", "procedure_occurrence", "measurement", "cdm_source")
"""The tables whose fields differ between CDM versions, and so show which version a target is."""


@dataclass(frozen=True, kw_only=True)
class CheckOptions(SiteOptions):
    """The options of `check_target`. In a pipeline, they apply on top of the settings of its last `check:` step."""

    cdm: str | None = None
    only: Collection[str] = ()
    skip: Collection[str] = ()
    thresholds: Mapping[str, float] = field(default_factory=dict)
    threshold_files: Sequence[str | PathLike[str]] = ()
    queries: Sequence[str | PathLike[str]] = ()
    """Files that each hold a query for violating rows."""
    with_vocabulary: bool = False
    """Check the target's vocabulary tables too."""
    reading: ReadOptions = field(default_factory=ReadOptions)
    """How to read a target that is made of text files."""

    @property
    def is_plain(self) -> bool:
        """Whether no option changes the checks that the pipeline defines."""
        changes = (self.cdm, self.only, self.skip, self.thresholds, self.threshold_files, self.queries)
        return not any(changes) and not self.with_vocabulary


class RowSource(NamedTuple):
    file: str
    line: int
    has_more: bool
    """Whether the row was made from other source lines too. `suture trace` lists them."""

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}{' and others' * self.has_more}"


@displayed
class OffendingRows(NamedTuple):
    table: str | None
    columns: Sequence[str]
    rows: Sequence[Row]
    total: int
    sources: Sequence[RowSource | None] = ()
    """For each row, its first source line, or None. It is empty if no row has one."""
    warnings: Sequence[str] = ()

    @property
    def headline(self) -> str:
        return f"{len(self.rows):,} of {self.total:,} rows." if self.total else "This check finds no rows."

    def with_sources(self) -> tuple[Sequence[str], Sequence[Row]]:
        """Returns the header and the rows to show, starting with where each row came from if that is known."""
        if not self.sources:
            return self.columns, self.rows
        pairs = zip(self.sources, self.rows, strict=True)
        return ["source", *self.columns], [(source and str(source), *row) for source, row in pairs]

    def summary(self) -> Blocks:
        header, rows = self.with_sources()
        if rows:
            yield from (Table(header, [["" if c is None else str(c) for c in row] for row in rows]), "")
        yield from (Line(f"Warning: {warning}", "note") for warning in self.warnings)
        yield self.headline


@within_limits
def check_target(folder: Folder = None, options: CheckOptions | None = None) -> CheckReport:
    """Runs DQD's checks and the site's. With no folder, it uses the pipeline in the current folder, if any."""
    options, started, start = options or CheckOptions(), datetime.now().astimezone(), perf_counter()
    with _job(folder, options) as job:
        fingerprint, (checks, site_checks) = job.fingerprint(), job.choice
        results: list[CheckResult] = []
        about: dict[str, object] = {}
        if job.cdm and checks:
            with job.checking(checks, job.cdm, "cdm_source") as (view, checking):
                results += view.results(checking.plan(lambda outcomes: [Note("checks", outcomes)]))["checks"]
                about = _cdm_source_row(view, job.cdm)
        if site_checks:
            with job.site_check_view(site_checks) as view:
                results += [check.result(view.roles) for check in site_checks]
        version, seconds = job.cdm.version if job.cdm else None, round(perf_counter() - start, 3)
        report = CheckReport(version, results, started.isoformat(timespec="seconds"), seconds, about)
        if job.cache and fingerprint and options.is_plain:
            # The cache is optional, so a read-only folder is not an error.
            with suppress(OSError):
                CHECK_REPORT.write(job.cache, {"stamp": fingerprint} | to_json(report))
    return report


def last_checks(folder: Folder = None, options: CheckOptions | None = None) -> CheckReport | None:
    """The cached result for a pipeline. None if there is none, or its target, vocab or checks have changed."""
    with _job(folder, options or CheckOptions()) as job, suppress(OSError):
        if cached := CHECK_REPORT.cached(job.cache, lambda saved: (saved["stamp"], CheckReport.from_json(saved))):
            return cached[1] if cached[0] == job.fingerprint() else None
    return None


@within_limits
def offending_rows(
    check_id: str, folder: Folder = None, options: CheckOptions | None = None, *, limit: int = 100, offset: int = 0
) -> OffendingRows:
    """Returns a page of the rows that violate one check, sorted by their first column, with their source lines."""
    with _job(folder, options or CheckOptions()) as job, job.offenders(check_id) as (view, table, query, is_whole):
        if query is None:
            return OffendingRows(table, (), (), 0)
        page = page_of(view.engine, table, query, limit, offset)
        return job.with_sources(page, view, _page(query, len(page.columns), limit, offset) if is_whole else None)


class Offenders(NamedTuple):
    view: Session
    table: str | None
    query: str | None
    """None for a check that has no rows to show, such as one for a missing table."""
    has_whole_rows: bool
    """Whether the query has all the columns of the table."""


@contextmanager
def all_offenders(check_id: str, folder: Folder = None, options: CheckOptions | None = None) -> Iterator[Offenders]:
    """Gives a query for all the rows that violate one check."""
    with _job(folder, options or CheckOptions()) as job, job.offenders(check_id) as offenders:
        yield offenders


def write_dqd_json(report: CheckReport, file: str | PathLike[str]) -> None:
    """Writes the file that DQD's viewer and Ares read."""
    if Path(file).suffix.lower() != ".json":
        raise SutureError(Problem("the results are JSON", str(file), advice="Give a name that ends in .json."))
    replace_text(Path(file), json.dumps(dqd_json(report), ensure_ascii=False, default=str))


class _Job:
    def __init__(self, bound: ReadBindings, options: CheckOptions) -> None:
        self._bound, self._options, pipeline = bound, options, bound.pipeline
        self._target = bound.store("target")
        self.cdm: Cdm | None = None
        version = options.cdm or (_settings(pipeline).version(pipeline.project) if pipeline else None)
        if not version and not (pipeline and _settings(pipeline).queries):
            version = self._version(is_needed=not options.queries)
        self.cdm = load_cdm(version) if version else None
        self.cache = pipeline.folder / _CACHE if pipeline else None
        self._engine_name = pipeline.file.engine if pipeline else self._target.engine_name
        if pipeline:
            choice = _settings(pipeline).choice(pipeline.project, version, with_vocabulary=options.with_vocabulary)
        else:
            choice = Choice(dqd_checks(version, with_vocabulary=options.with_vocabulary) if version else ())
        for file in options.threshold_files:
            choice = choice.with_file(Path(file), version)
        values = pipeline.project.parameters if pipeline else {}
        from_files = [
            SiteCheck(path.stem, str(path), read_text(path, SCRIPT_BYTES), self._engine_name, values)
            for path in map(Path, options.queries)
        ]
        site_checks = list({check.id: check for check in (*choice.site_checks, *from_files)}.values())
        if len(site_checks) < len(choice.site_checks) + len(from_files):
            raise SutureError(Problem("two of the site's checks have the same name", advice="Rename one."))
        self.choice = Choice(choice.checks, site_checks).narrowed(options.only, options.skip, options.thresholds)
        if not any(self.choice):
            raise SutureError(Problem("no check is left to run", advice="Choose more, or skip fewer."))

    def _version(self, *, is_needed: bool) -> str | None:
        """Detects the CDM version from fields that only one version has. Raises if that fails and it `is_needed`."""
        models, seen = {version: load_cdm(version).tables for version in VERSIONS}, set[str]()
        for name, columns in self._version_columns().items():
            for column in map(fold, columns):
                having = [version for version, tables in models.items() if column in tables[name].columns]
                seen.update(having if len(having) == 1 else ())
        if len(seen) != 1 and is_needed:
            what = "its fields do not show which CDM version it is"
            advice = f"Give --cdm {' or --cdm '.join(VERSIONS)}."
            raise PipelineError(Problem(what, self._target.label, advice=advice))
        return seen.pop() if len(seen) == 1 else None

    def _version_columns(self) -> dict[str, Sequence[str]]:
        """The target's columns in the tables that show its version. A database file is opened once for all of them."""
        target, model = self._target, load_cdm(VERSIONS[-1]).tables
        if target.is_slow_to_open:
            with self.view([TableName("target", name) for name in _VERSION_TABLES], target.engine_name) as view:
                return {n: [column.name for column in view.roles.columns("target", n) or ()] for n in _VERSION_TABLES}
        present = set(target.tables()).intersection(_VERSION_TABLES)
        with opening(self._bound, "target") as view:
            workers, reading = view.engine.workers, self._options.reading
            sources = {name: target.open_for(workers, name, reading, {*model[name].columns}) for name in present}
            return {name: source.columns for name, source in sources.items() if source}

    @contextmanager
    def checking(self, checks: Sequence[DqdCheck], cdm: Cdm, *others: str) -> Iterator[tuple[Session, Checking]]:
        names = tables_read(checks).union(others)
        looked_up = (TableName("vocab", name) for name in REFERENCE_TABLES if name in names)
        with self.view([*(TableName("target", name) for name in names), *looked_up]) as view:
            checking = Checking(checks, cdm, view.roles, view.engine.dialect, view.names)
            if not (checking.data.tables or cdm.tables.keys() & set(self._target.tables())):
                advice = "Bind the target with --target, or run the pipeline first."
                raise PipelineError(Problem("it has none of the CDM's tables", self._target.label, advice=advice))
            yield view, checking

    @contextmanager
    def offenders(self, check_id: str) -> Iterator[Offenders]:
        if check := next((check for check in self.choice.site_checks if check.id == check_id.lower()), None):
            with self.site_check_view([check], *self.origins_of(check.table)) as view:
                yield Offenders(view, check.table, check.offenders(view.roles), has_whole_rows=False)
            return
        chosen = [check for check in self.choice.checks if check.id == check_id.lower()]
        if not (chosen and self.cdm):
            known = [check.id for check in self.choice.checks] + [check.id for check in self.choice.site_checks]
            advice = did_you_mean(check_id, known) or "Take an id from the output of `suture check`."
            raise SutureError(Problem(f"there is no check '{check_id}'", advice=advice))
        with self.checking(chosen, self.cdm, *self.origins_of(chosen[0].table)) as (view, checking):
            view.results(checking.prepare())
            table, query = checking.offenders(chosen[0].id) or (chosen[0].table, None)
            yield Offenders(view, table, query, has_whole_rows=True)

    def view(self, tables: Collection[TableName], engine_name: str | None = None) -> AbstractContextManager[Session]:
        return viewing(self._bound, tables, cdm=self.cdm, engine_name=engine_name, reading=self._options.reading)

    def site_check_view(self, checks: Sequence[SiteCheck], *others: str) -> AbstractContextManager[Session]:
        """Opens the pipeline's engine, since the site's queries are written in its dialect."""
        tables = {name for check in checks for name in check.parsed.reads} | {TableName("target", n) for n in others}
        return self.view(tables | {TableName("target", c.table) for c in checks if c.table}, self._engine_name)

    @cached_property
    def _state(self) -> str | None:
        return self._target.published().state if isinstance(self._target, TargetStore) else None

    def origins_of(self, table: str | None) -> list[str]:
        """Names the table that has the origins of this one's rows, if a pipeline wrote it."""
        pipeline = table and writer_of(self._state, table)
        return [published_tables(pipeline)[0]] if pipeline else []

    def with_sources(self, page: OffendingRows, view: Session, query: str | None = None) -> OffendingRows:
        """Adds each row's source line. `query` selects the page, if its rows have all the columns of their table."""
        from suture.pipeline.origins.published import PublishedOrigins
        from suture.pipeline.origins.source_files import LinesInFiles, warnings_about

        if not (page.rows and page.table and (pipeline := writer_of(self._state, page.table))):
            return page
        origins = PublishedOrigins(self._bound, view, pipeline, TargetState.read(self._state, pipeline))
        if query:
            found = [origin for _, origin in origins.of(page.table, query, _by_all(len(page.columns)))]
        else:
            found = origins.by_id(page.table, page.columns, page.rows)
        in_files = LinesInFiles(self._bound)
        sources = [
            next((RowSource(*in_files.of(line)[:2], origin.total != 1) for line in origin.lines), None)
            for origin in found
        ]
        warnings = list(warnings_about((line for origin in found for line in origin.lines), self._bound))
        return page._replace(sources=sources, warnings=warnings) if any(sources) else page

    def fingerprint(self) -> str | None:
        """A hash of everything that the result depends on, as the cache's key. None if the target has no version."""
        bound, target = self._bound, self._target
        if not (self.cache and isinstance(target, TargetStore) and target.version()):
            return None
        read = {name for check in self.choice.site_checks for name in check.parsed.reads}
        others = sorted({name for name in read if name.role != "target"} | {TableName("vocab", "concept")})
        inputs = [(bound.labels[r], bound.store(r).fingerprint(name)) for r, name in others if r in bound.locations]
        # A server's version covers only what a run published, and other programs can write its tables too.
        site_tables = {name for role, name in read if role == "target"}
        version = target.version_for(site_tables | tables_read(self.choice.checks))
        return sha256(repr([target.label, version, inputs, self.choice]).encode()).hexdigest()


def _settings(pipeline: "PipelineDefinition") -> "CheckSettings":
    from suture.steps.check.settings import CheckSettings

    found = [step.quality_checks for step in pipeline.file.steps if step.quality_checks]
    return cast(CheckSettings, found[-1]) if found else CheckSettings()


@contextmanager
def _job(folder: Folder, options: CheckOptions) -> Iterator[_Job]:
    with ReadBindings.at(folder, options.bindings, options.parameters, options.spark) as bound:
        yield _Job(bound, options)


def _cdm_source_row(view: Session, cdm: Cdm) -> dict[str, object]:
    """The first row of cdm_source."""
    engine = view.engine
    stored = engine.columns("target", "cdm_source") or ()
    table = CdmTable(engine.dialect, engine.table("target", "cdm_source"), stored, cdm.tables["cdm_source"])
    values = ", ".join(map(table.value, table.fields))
    rows = engine.fetch(f"SELECT {values} FROM {table.relation} t ORDER BY 1 LIMIT 1") if values else []
    return dict(zip(table.fields, rows[0], strict=True)) if rows else {}


def page_of(engine: Engine, table: str | None, query: str, limit: int, offset: int) -> OffendingRows:
    rows = f"FROM ({query}) q"
    ((total,),) = engine.fetch(f"SELECT count(*) {rows}")
    first = list(engine.batches(f"SELECT * {rows} LIMIT 1"))
    columns = first[0].schema.names if first else []
    page = engine.fetch(_page(query, len(columns), limit, offset)) if columns else []
    return OffendingRows(table, columns, page, total)


def _page(query: str, width: int, limit: int, offset: int) -> str:
    return f"SELECT * FROM ({query}) q {_by_all(width)} LIMIT {limit:d} OFFSET {offset:d}"


def _by_all(width: int) -> str:
    """Sorts by every column, so that pages do not overlap even if a key is repeated."""
    return f"ORDER BY {', '.join(str(n) for n in range(1, width + 1))}"


_CATEGORIES = ("Plausibility", "Conformance", "Completeness")
_MOMENT = "%Y-%m-%d %H:%M:%S"


def dqd_json(report: CheckReport) -> dict[str, Any]:
    started, results = datetime.fromisoformat(report.started), list(map(_as_dqd_judges, report.results))
    about = {_camel(name): value for name, value in report.cdm_source.items() if value is not None}
    return {
        "startTimestamp": [started.strftime(_MOMENT)],
        "endTimestamp": [(started + timedelta(seconds=report.seconds)).strftime(_MOMENT)],
        "executionTime": [f"{report.seconds:.0f} secs"],
        "executionTimeSeconds": [report.seconds],
        "CheckResults": list(map(_entry, results)),
        "Metadata": [{"cdmVersion": report.cdm} | about | {"dqdVersion": DQD_VERSION}],
        "Overview": {name: [figure] for name, figure in _overview(results).items()},
    }


def _as_dqd_judges(result: CheckResult) -> CheckResult:
    """Reports an empty required field as not applicable, as DQD does, so that the two files can be compared."""
    if result.type == "isRequired" and result.violated and result.violated == result.denominator:
        return result._replace(status="not_applicable", reason=f"{result.table}.{result.field} is empty in every row")
    return result


def _camel(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.capitalize, rest))


def _entry(result: CheckResult) -> dict[str, Any]:
    kind, reason = TYPES.get(result.type), result.reason and f"{result.reason[0].upper()}{result.reason[1:]}."
    entry = {
        "numViolatedRows": result.violated,
        "pctViolatedRows": None if result.violated is None else round(result.share, 4),
        "numDenominatorRows": result.violated if result.denominator is None else result.denominator,
        "checkName": result.type,
        "checkLevel": result.level.upper(),
        "checkDescription": f"{result.description}.",
        "cdmTableName": (result.table or "NA").upper(),
        "cdmFieldName": result.field and result.field.upper(),
        "conceptId": ", ".join(map(str, result.concepts)) or None,
        "category": result.category,
        "subcategory": kind and kind.subcategory,
        "context": kind.context if kind else "Verification",
        "error": reason if result.status == "error" else None,
        "checkId": result.id,
        "failed": int(result.status == "failed"),
        "passed": int(result.status == "passed"),
        "isError": int(result.status == "error"),
        "notApplicable": int(result.status == "not_applicable"),
        "notApplicableReason": reason if result.status == "not_applicable" else None,
        "thresholdValue": result.threshold,
    }
    return {name: value for name, value in entry.items() if value is not None}


def _overview(results: Sequence[CheckResult]) -> dict[str, float]:
    def count(status: str | None, category: str | None = None) -> int:
        return sum(status in (None, r.status) and category in (None, r.category) for r in results)

    total, errors, failed = len(results), count("error"), count("failed")
    overall = errors + failed
    overview = {
        "countTotal": total,
        "countPassed": total - overall,
        "countErrorFailed": errors,
        "countThresholdFailed": failed,
        "countOverallFailed": overall,
        "percentPassed": round(100 * (total - overall) / (total or 1), 2),
        "percentFailed": round(100 * overall / (total or 1), 2),
    }
    for word, status in (("Total", None), ("Failed", "failed"), ("Passed", "passed")):
        overview |= {f"count{word}{category}": count(status, category) for category in _CATEGORIES}
    return overview
