"""The step that checks the staged target, and can keep it from being published."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

from pydantic import BeforeValidator

from suture.core.cdm import VERSIONS, load_cdm
from suture.core.errors import ChecksFailedError, PipelineError, Problem
from suture.core.plan import FIGURES, NOTES, REFUSAL, Load, Note, Plan, Report
from suture.core.schema import Column, TableName
from suture.steps.base import Context, Footprint, Project, Step
from suture.steps.check.listing import Offenders, offenders_list
from suture.steps.check.settings import CheckSettings
from suture.steps.forms import Form

if TYPE_CHECKING:
    from suture.steps.check.catalogue import CheckResult
    from suture.steps.check.checking import Checking
    from suture.steps.check.choosing import Choice

_FAILURES = (*map(Column, ("check", "status", "severity", "finding")),)
_ROWS_LISTED, _CHECKS_LISTED, _PROBLEMS_SHOWN = 100, 50, 10


class CheckStep(Step):
    kind = "check"

    check: Annotated[
        CheckSettings,
        BeforeValidator(lambda value: {} if value is None else value, json_schema_input_type=CheckSettings | None),
    ]
    """Makes the Data Quality Dashboard's checks, and the site's own, of what the steps before it wrote."""

    @classmethod
    def form(cls) -> Form:
        return Form("Quality checks", "Keeps a run that fails a fatal check from being published.")

    @property
    def quality_checks(self) -> CheckSettings:
        return self.check

    def for_tests(self, *, is_last: bool) -> None:
        """Its thresholds judge a whole delivery, and mean nothing for a few invented rows."""

    def _choice(self, project: Project) -> Choice:
        choice = self.check.choice(project, self.check.version(project))
        if not (choice.checks or choice.site_checks) or (project.cdm and not self.check.version(project)):
            advice = 'Give the pipeline or the step `cdm: "5.4"`, or list `queries:`.'
            raise PipelineError(Problem(f"the step '{self.name}' does not say what to check", advice=advice))
        return choice

    def footprint(self, project: Project) -> Footprint:
        from suture.steps.check.checking import tables_read
        from suture.steps.check.tables import REFERENCE_TABLES

        checks, site_checks = self._choice(project)
        tables = tables_read(checks)
        optional = {TableName("target", name) for name in tables}
        optional |= {TableName("vocab", name) for name in tables.intersection(REFERENCE_TABLES)}
        needed = {name for check in site_checks for name in check.parsed.reads}
        needed |= {TableName("target", check.table) for check in site_checks if check.table}
        return Footprint(
            reads=optional | needed,
            optional=optional - needed,
            files=[*self.check.threshold_files, *(check.file for check in site_checks)],
            parameters={name for check in site_checks for name in check.parsed.parameters},
        )

    def plan(self, context: Context) -> Plan:
        from suture.steps.check.checking import Checking

        choice, version = self._choice(context.project), self.check.version(context.project)
        site_checks = [check.result(context.roles) for check in choice.site_checks]
        if context.dry_run:
            return []
        checking = Checking(choice.checks, load_cdm(version or VERSIONS[-1]), context.roles, context.sql, context.names)
        return checking.plan(lambda results: self._conclude([*results, *site_checks], choice, checking, context))

    def _conclude(self, results: list[CheckResult], choice: Choice, checking: Checking, context: Context) -> Plan:
        from suture.steps.check.catalogue import SEVERITIES, CheckReport

        report, listed = CheckReport(None, results), context.names("failures")
        stopping = SEVERITIES[: ("never", "fatal", "convention", "any").index(self.check.stop_on)]
        blocking = [result for result in report.failures if result.severity in stopping]
        found = [*((r, r.status) for r in report.failures), *((r, "accepted") for r in report.accepted)]
        lines = [(n, r.id, status, r.severity, r.summary) for n, (r, status) in enumerate(found)]
        offenders = list(_offenders(blocking[:_CHECKS_LISTED], choice, checking, context))
        columns = ", ".join(context.sql.quote(column.name) for column in _FAILURES)
        figures = {status.replace("_", " "): count for status, count in report.counts.items()}
        if accepted := report.accepted_failures:
            figures |= {"failed": figures["failed"] - accepted, "accepted": accepted}
        return [
            Note(FIGURES, figures),
            Note(
                NOTES, [f"The failures are listed in {self.name}/checks.tsv, among the run's lists."] if lines else []
            ),
            Load(listed, [Column("n", "integer"), *_FAILURES], lines),
            Report("checks", f"SELECT {columns} FROM {listed} ORDER BY n", _FAILURES),
            offenders_list(
                "offending_rows", ("key", "value"), offenders, _ROWS_LISTED, context.sql, context.with_sources
            ),
            Note(REFUSAL, self._refusal(blocking) if blocking else None),
        ]

    def _refusal(self, blocking: Sequence[CheckResult]) -> ChecksFailedError:
        problems = [Problem(f"{result.summary} ({result.id})") for result in blocking[:_PROBLEMS_SHOWN]]
        count = f"{len(blocking):,} check{'s' * (len(blocking) > 1)}"
        epilogue = f"{count} stopped the run. The failures and their rows are among the run's lists, in {self.name}/."
        return ChecksFailedError(*problems, epilogue=epilogue)


def _offenders(
    failures: Sequence[CheckResult], choice: Choice, checking: Checking, context: Context
) -> Iterator[Offenders]:
    """Yields the rows of each failure that has any, to be listed by their key and the value that was checked."""
    site_checks = {check.id: check for check in choice.site_checks}
    for result in failures:
        if check := site_checks.get(result.id):
            yield Offenders(result.id, check.table or "", check.offenders(context.roles), check.named_columns)
        elif found := checking.offenders(result.id):
            table = checking.data.table(found[0])
            fields = (table.model.key or next(iter(table.stored)), result.field)
            yield Offenders(result.id, *found, [table.stored[f].name for f in fields if f and f in table.stored])
