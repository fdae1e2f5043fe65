"""`suture.Pipeline`, which has a method for each command that works on a pipeline.

Each method imports what it needs, so that a command loads only the code that it runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from inspect import isfunction
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

import suture
from suture.core.display import ResultList
from suture.core.errors import Problem, SutureError
from suture.core.limits import resource_limits, within_limits
from suture.core.schema import ReadOptions
from suture.core.urls import one_binding

if TYPE_CHECKING:
    from suture.drafting.draft import Draft
    from suture.lineage.diff import ChangedRows
    from suture.lineage.plans import RunPlan
    from suture.lineage.questions import Upstream
    from suture.pipeline.ledger import PipelineLedger
    from suture.pipeline.ledger_rows import LedgerRows
    from suture.pipeline.preparing import Prepared
    from suture.pipeline.private_text import LinesToReview
    from suture.pipeline.record import RunRecord
    from suture.pipeline.row_counts import StepResult
    from suture.pipeline.runner import Watcher
    from suture.pipeline.validation import Validation
    from suture.pipeline.viewing import ReadBindings
    from suture.quality.cases.results import CaseResults
    from suture.quality.checks import OffendingRows
    from suture.quality.reconcile.results import Progress, Reconciliation
    from suture.quality.reconcile.running import ReconcileOptions
    from suture.quality.report import QualityReport
    from suture.sharing.archive import Export, Imported
    from suture.sharing.deploying import Deployment
    from suture.steps.check.catalogue import CheckReport

T = TypeVar("T")
Place = str | PathLike[str]
Names = str | Iterable[str]
Places = Place | Iterable[Place]


def _with_limited_methods(cls: type[T]) -> type[T]:
    """Keeps every public method, including any that is added later, to the pipeline's `memory_limit` and `threads`."""
    for name, method in list(vars(cls).items()):
        if isfunction(method) and not name.startswith("_"):
            setattr(cls, name, within_limits(method))
    return cls


@_with_limited_methods
class Pipeline:
    """A pipeline's folder, together with the data that it works on at this site.

    With no folder, the current one is used. `check`, `reconcile` and `report` then also work on a `target` alone.
    `source` may be a list of places.
    """

    def __init__(
        self,
        folder: Place | None = None,
        *,
        source: Places | None = None,
        target: Place | None = None,
        vocab: Place | None = None,
        parameters: Mapping[str, object] | None = None,
        spark: str | None = None,
        memory_limit: str | None = None,
        threads: int | None = None,
    ) -> None:
        self.folder, self._given_folder = Path(folder or "."), folder
        self.memory_limit, self.threads = memory_limit, threads
        self.notes: list[str] = []
        """What `init` could not decide from the source's data."""
        self.draft: Draft | None = None
        """What `init` drafted, if it was asked to: the steps, the open questions and the tables that it left out."""
        source = one_binding(source) if source else None
        self._site: dict[str, Any] = {"source": source, "target": target, "vocab": vocab, "spark": spark}
        self._site |= {"parameters": dict(parameters or {}), "memory_limit": memory_limit, "threads": threads}

    def __repr__(self) -> str:
        # The bindings are left out because they can hold passwords.
        return f"Pipeline({str(self.folder)!r})"

    @classmethod
    def init(
        cls,
        folder: Place,
        *,
        template: str | None = None,
        draft: bool = False,
        memory_limit: str | None = None,
        **bindings: Any,
    ) -> Self:
        """Starts a pipeline in `folder`. The `bindings` are `source`, `target`, `vocab` and `spark`.

        With `draft`, it works out a whole first conversion from the source's data and the vocabulary.
        """
        from suture.pipeline.init import init_pipeline

        pipeline = cls(folder, memory_limit=memory_limit, **bindings)
        if not draft:
            with resource_limits(memory_limit):
                pipeline.notes = init_pipeline(folder, template=template, **bindings)
            return pipeline
        if template or bindings.pop("spark", None):
            what = "a draft is written for DuckDB, and from the data alone"
            raise SutureError(Problem(what, advice=f"Leave out --draft or --{'template' if template else 'spark'}."))
        from suture.drafting.drafter import draft_pipeline

        with resource_limits(memory_limit):
            pipeline.draft = draft_pipeline(pipeline.folder, **bindings)
        pipeline.notes = list(pipeline.draft.notes)
        return pipeline

    @staticmethod
    def import_(origin: Place, folder: Place, *, tag: str | None = None) -> Imported:
        """Copies an export, a pipeline's folder or a git repository into a new folder. Nothing is run."""
        from suture.sharing.archive import import_pipeline

        return import_pipeline(origin, folder, tag=tag)

    def validate(self, *, scenarios: Names = (), studies: Names = (), take_over: Names = ()) -> Validation:
        """Finds the problems that can be found without a run. They are returned, not raised."""
        options = self._options(scenarios=scenarios, studies=studies, take_over=take_over)
        return suture.validate_pipeline(self.folder, options)

    def test(self, names: Names = (), *, junit: Place | None = None) -> CaseResults:
        """Runs the cases in tests/*.yaml, or those that `names` pick. A case that fails is returned, not raised."""
        from suture.quality.cases.suite import run_cases

        results = run_cases(self.folder, self._options(), _as_tuple(names))
        if junit:
            results.write_junit(Path(junit))
        return results

    def run(
        self,
        *,
        steps: Names = (),
        from_step: str | None = None,
        scenarios: Names = (),
        studies: Names = (),
        drop_results: Names = (),
        take_over: Names = (),
        accept_delivery: bool = False,
        accept_withdrawals: int = 0,
        ids_from: str | PathLike[str] | None = None,
        new_ids: bool = False,
        full: bool = False,
        sample: int | None = None,
        watch: Watcher | None = None,
    ) -> RunRecord:
        """Runs the steps and publishes the target. `watch` is called with the run's record as the run goes on."""
        from suture.api.running import run_pipeline

        options = self._options(from_step, steps=steps, scenarios=scenarios, studies=studies, take_over=take_over)
        options = replace(options, accept_delivery=accept_delivery, accept_withdrawals=accept_withdrawals)
        options = replace(options, drop_results=_as_tuple(drop_results), full=full, sample=sample)
        return run_pipeline(self.folder, replace(options, ids_from=ids_from, new_ids=new_ids), watch)

    def plan(
        self,
        *,
        scenarios: Names = (),
        studies: Names = (),
        take_over: Names = (),
        accept_delivery: bool = False,
        accept_withdrawals: int = 0,
        watch: Watcher | None = None,
    ) -> RunPlan:
        """Does all of a run but its publishing, and returns what it would add, remove and change."""
        from suture.api.running import plan_pipeline

        options = self._options(scenarios=scenarios, studies=studies, take_over=take_over)
        options = replace(options, accept_delivery=accept_delivery, accept_withdrawals=accept_withdrawals)
        return plan_pipeline(self.folder, options, watch)

    def resume(
        self,
        *,
        scenarios: Names = (),
        studies: Names = (),
        take_over: Names = (),
        accept_delivery: bool = False,
        accept_withdrawals: int = 0,
        ids_from: str | PathLike[str] | None = None,
        new_ids: bool = False,
        watch: Watcher | None = None,
    ) -> RunRecord:
        """Continues the last run, which was paused, failed or was killed."""
        from suture.api.running import resume_pipeline

        options = self._options(scenarios=scenarios, studies=studies, take_over=take_over)
        options = replace(options, accept_delivery=accept_delivery, accept_withdrawals=accept_withdrawals)
        return resume_pipeline(self.folder, replace(options, ids_from=ids_from, new_ids=new_ids), watch)

    def pause(self) -> RunRecord:
        """Pauses the current run, which another thread or process started."""
        from suture.pipeline.control import pause_pipeline

        return pause_pipeline(self.folder)

    def stop(self) -> RunRecord:
        """Ends the unfinished run without changing the target."""
        from suture.pipeline.control import stop_pipeline

        return stop_pipeline(self.folder)

    def status(self, last: int | None = 10) -> ResultList[RunRecord]:
        """Lists the last runs, newest first."""
        from suture.pipeline.control import pipeline_status
        from suture.pipeline.record import status_summary

        return ResultList(pipeline_status(self.folder, last), status_summary)

    def ledger(self) -> PipelineLedger:
        """Returns what became of each source table's rows in the published run. It reads only the target."""
        from suture.pipeline.published import published_ledger

        with self._read_bindings() as bindings:
            return published_ledger(bindings)

    def ledger_rows(
        self, table: str, fate: Names = (), *, limit: int = 20, offset: int = 0, output: Place | None = None
    ) -> LedgerRows:
        """Lists a source table's rows that have this fate, or that were not loaded. `output` saves them all."""
        from suture.pipeline.ledger_rows import ledger_rows

        file = Path(output) if output else None
        with self._read_bindings() as bindings:
            fates = _as_tuple(fate)
            return ledger_rows(bindings, table, fates, limit=limit, offset=offset, output=file)

    def diff(self, run: str | None = None, against: str | None = None) -> suture.RunDiff:
        """Compares the rows of two runs: by default, the last run and the one before it."""
        return suture.diff_runs(self.folder, run, against)

    def changed_rows(self, table: str, *, limit: int = 10, output: Place | None = None) -> ChangedRows:
        """Lists the rows of a table that the last run added, removed or changed. `output` saves them all."""
        from suture.lineage.diff import changed_rows

        return changed_rows(self.folder, table, limit, Path(output) if output else None)

    def prepare(self, *, wheels: Places = (), rebuild: bool = False) -> ResultList[Prepared]:
        """Installs the packages that the Python steps need, from the `wheels` folders alone if any are given."""
        from suture.pipeline.preparing import environments_summary, prepare_pipeline

        prepared = prepare_pipeline(self.folder, wheels=_as_tuple(wheels), rebuild=rebuild)
        return ResultList(prepared, environments_summary)

    def results(self, step: str) -> ResultList[StepResult]:
        """Lists the tables that a step wrote, with their row counts for each scenario."""
        from suture.pipeline.row_counts import step_results_summary

        found = suture.step_results(step, self.folder, target=self._site["target"])
        return ResultList(found, step_results_summary)

    def mappings(self) -> suture.MappingProject:
        """Opens the pipeline's concept mappings, to add, review or export them."""
        return suture.MappingProject(self.folder, self._site["vocab"])

    def check(self, *, output: Place | None = None, **options: Any) -> CheckReport:
        """Runs the data quality checks, and writes DQD's JSON file to `output` if that is given.

        The options are `cdm`, `only`, `skip`, `thresholds`, `threshold_files`, `queries`, `with_vocabulary`, and the
        fields of `ReadOptions` for a target of text files.
        """
        from suture.quality.checks import write_dqd_json

        report = suture.check_target(self._given_folder, self._quality_options(suture.CheckOptions, options))
        if output:
            write_dqd_json(report, output)
        return report

    def check_rows(self, check_id: str, *, limit: int = 100, offset: int = 0, **options: Any) -> OffendingRows:
        """Returns the rows that fail one check. The options are those of `check`."""
        chosen = self._quality_options(suture.CheckOptions, options)
        return suture.offending_rows(check_id, self._given_folder, chosen, limit=limit, offset=offset)

    def check_origins(self, report: CheckReport) -> dict[str, Upstream]:
        """Finds the steps and source columns behind each failed check. Without a readable pipeline there are none."""
        failed = [result for result in report.failures if result.status == "failed"]
        if failed and (self._given_folder or Path("pipeline.yaml").is_file()):
            with suppress(SutureError):
                return suture.check_origins(failed, self.folder, self._options())
        return {}

    def reconcile(
        self, *, output: Place | None = None, verdicts: Names = (), progress: Progress | None = None, **options: Any
    ) -> Reconciliation:
        """Compares the source with the target, and writes the codes that have these `verdicts` to `output` as CSV.

        The options are `only`, `source_schema`, and the fields of `ReadOptions` for a target of text files.
        """
        result = suture.reconcile(self._given_folder, self._reconcile_options(options), progress)
        if output and result.concepts:
            suture.write_concept_lines(result.concepts.having(*_as_tuple(verdicts)), output)
        return result

    def lost_rows(self, stage: str, *, limit: int = 100, offset: int = 0, **options: Any) -> OffendingRows:
        """Returns the rows that the join or filter at FILE:LINE dropped or multiplied."""
        return suture.lost_rows(stage, self._given_folder, self._reconcile_options(options), limit=limit, offset=offset)

    def report(
        self,
        output: Place = "report.html",
        *,
        cdm: str | None = None,
        min_count: int = 5,
        progress: Progress | None = None,
        **options: Any,
    ) -> QualityReport:
        """Writes the quality report as one HTML page. The options are those of `reconcile`."""
        chosen = self._reconcile_options(options)
        return suture.write_report(output, self._given_folder, chosen, cdm=cdm, min_count=min_count, progress=progress)

    def trace(self, table: str, row: int | str | Mapping[str, object]) -> suture.Trace:
        """Finds where one row of the target came from. Give its id, or values that only this row has."""
        return suture.trace_row(table, row, self.folder, self._options())

    def lineage(self, *, others: Places = ()) -> suture.Lineage:
        """Works out which columns feed which, also through the pipelines in the `others` folders."""
        return suture.pipeline_lineage(self.folder, self._options(), _as_tuple(others))

    def impact(self, name: str, *, others: Places = ()) -> suture.Reach:
        """Finds everything that depends on ROLE.TABLE or ROLE.TABLE.COLUMN."""
        return suture.lineage_impact(name, self.folder, self._options(), _as_tuple(others))

    def origin(self, name: str, *, others: Places = ()) -> suture.Reach:
        """Finds everything that ROLE.TABLE or ROLE.TABLE.COLUMN is made from."""
        return suture.lineage_origin(name, self.folder, self._options(), _as_tuple(others))

    def gaps(self) -> suture.Gaps:
        """Finds the source columns that nothing uses, and the required target columns that nothing fills."""
        return suture.lineage_gaps(self.folder, self._options())

    def docs(self, output: Place | None = None, *, comments: bool = False) -> Path:
        """Writes the ETL specification as one HTML page, and returns its path."""
        file = Path(output or self.folder / "etl-specification.html")
        if file.suffix.lower() not in (".html", ".htm"):
            raise SutureError(Problem("the page's name must end in .html", str(file)))
        suture.pipeline_docs(self.folder, self._options(), file, comments=comments)
        return file

    def export(self, file: Place, *, warn: Callable[[list[LinesToReview]], None] | None = None) -> Export:
        """Packs the pipeline as a zip file. `warn` is called first with the lines that may name a patient."""
        from suture.sharing.archive import export_pipeline

        return export_pipeline(file, self.folder, warn)

    def deploy(
        self,
        job: Place,
        *,
        schedule: str | None = None,
        on_failure: Names | None = None,
        scenarios: Names = (),
        studies: Names = (),
        take_over: Names = (),
    ) -> Deployment:
        """Copies the validated pipeline into the folder `job` as a batch job. Settings not given stay unchanged."""
        from suture.sharing.deploying import deploy_pipeline

        options = self._options(scenarios=scenarios, studies=studies, take_over=take_over)
        command = None if on_failure is None else _as_tuple(on_failure or ())
        return deploy_pipeline(job, self.folder, options, schedule=schedule, on_failure=command)

    def _read_bindings(self) -> AbstractContextManager[ReadBindings]:
        from suture.pipeline.viewing import ReadBindings

        options = self._options()
        return ReadBindings.at(self.folder, options.bindings, options.parameters, options.spark)

    def _options(self, from_step: str | None = None, **names: Names) -> suture.RunOptions:
        lists: dict[str, Any] = {option: _as_tuple(given) for option, given in names.items()}
        return suture.RunOptions(**self._site, from_step=from_step, **lists)

    def _reconcile_options(self, given: dict[str, Any]) -> ReconcileOptions:
        from suture.quality.reconcile.running import ReconcileOptions

        return self._quality_options(ReconcileOptions, given)

    def _quality_options(self, kind: Callable[..., T], given: dict[str, Any]) -> T:
        reading = ReadOptions(**{name: given.pop(name) for name in ReadOptions.__dataclass_fields__ if name in given})
        lists = {name: _as_tuple(given[name]) for name in given.keys() & {"only", "skip", "threshold_files", "queries"}}
        return kind(**self._site, **given | lists, reading=reading)


def _as_tuple(given: Any) -> tuple[Any, ...]:
    """Accepts one name or path in place of a list, because a string would otherwise be read letter by letter."""
    return (given,) if isinstance(given, str | PathLike) else tuple(given)
