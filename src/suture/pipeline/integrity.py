"""Refuses to publish a CDM with a repeated or missing key, an empty required column, or a wrong person or visit.

The checks are those of `steps/check`, made on the target as it would be after publishing.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from suture.backends.store import TargetStore
from suture.core.cdm import Cdm
from suture.core.display import counted
from suture.core.errors import ChecksFailedError, Problem, listed
from suture.core.origins import Place
from suture.core.plan import Note
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import LEDGER_FOLDER, PIPELINE_FILE
from suture.pipeline.origins.unpublished import UnpublishedOrigins
from suture.pipeline.record import AcceptedFailure, RunRecord
from suture.pipeline.session import Session
from suture.pipeline.staging import TableOutcomes
from suture.pipeline.target_after_run import target_after_run
from suture.steps.check.catalogue import DqdCheck
from suture.steps.check.checking import Checking
from suture.steps.check.integrity import integrity_checks
from suture.steps.check.listing import Offenders, offenders_list
from suture.steps.check.tables import CdmTable

_LIST = "invalid_rows"
_ROWS_LISTED, _WRITERS_NAMED = 1000, 5
_PARENTS = {"person": "person", "visit_occurrence": "visit", "visit_detail": "visit detail"}


class _Failure(NamedTuple):
    check: DqdCheck
    table: CdmTable
    rows: int
    query: str
    """Selects the rows that fail."""

    @property
    def finding(self) -> str:
        check, parent = self.check, self.check.other[0]
        faults = {
            "cdmField": f"no {check.field}, because the table lacks that required column",
            "isRequired": f"no {check.field}, which is required",
            "isPrimaryKey": f"the same {check.field} as another row",
            "isForeignKey": f"a {check.field} that is not in target.{parent}",
            "isSamePerson": f"the {check.field} of another person's {_PARENTS.get(parent)}",
        }
        is_second_death = (check.type, check.table) == ("isPrimaryKey", "death") and not self.table.model.key
        fault = faults[check.type] + ", but a person has only one death" * is_second_death
        return f"{counted(self.rows, 'row')} of target.{check.table} {'has' if self.rows == 1 else 'have'} {fault}"

    @property
    def is_about_the_key(self) -> bool:
        return self.check.field == self.table.model.key

    @property
    def offenders(self) -> Offenders:
        """The ids to list. For a table without a key, such as fact_relationship, the first id stands in for it."""
        check, stored = self.check, self.table.stored
        key = self.table.model.key or next((field for field in self.table.fields if "_id" in field), None)
        fields = (key, "person_id", check.field if check.other[0] else None)
        return Offenders(check.id, check.table, self.query, [stored[f].name if f in stored else None for f in fields])


def require_valid_cdm(
    pipeline: PipelineDefinition, session: Session, store: TargetStore, tables: TableOutcomes, record: RunRecord
) -> set[str]:
    """Fails unless the CDM is valid but for the failures under `accept:`, which it puts in the record.

    Returns the tables whose keys are repeated or missing, since a database cannot give those a primary key.
    """
    cdm, accepted = pipeline.project.cdm, pipeline.project.accepted
    if cdm is None:
        return set()
    checks, sql = _checks_to_make(cdm, tables, accepted), session.engine.dialect
    columns = _columns_read(checks, cdm)
    with target_after_run(session, store, columns, tables.staged, tables.unchanged) as target:
        for name in _PARENTS.keys() & columns.keys():
            target.add_if_absent(name, sql)
        checking = Checking(checks, cdm, target, sql, session.names)
        failures = list(_failures(checks, checking, session, store, tables))
        record.accepted = [
            AcceptedFailure(check=f.check.id, finding=f.finding, rows=f.rows, reason=accepted[f.check.id])
            for f in failures
            if f.check.id in accepted
        ]
        if refused := [failure for failure in failures if failure.check.id not in accepted]:
            assert session.tracker
            origins = UnpublishedOrigins(session.tracker.tables, session.names)
            problems = [_problem(failure, pipeline, origins) for failure in refused]
            file = _list_rows(refused, session, origins)
            raise ChecksFailedError(*problems, epilogue=_next_steps(refused, file, pipeline))
    if unused := sorted(accepted.keys() - {failure.check.id for failure in failures}):
        record.notes.append(f"No row fails {listed(unused)}, so you can remove that from `accept:`.")
    return {failure.check.table for failure in failures if failure.is_about_the_key}


def _checks_to_make(cdm: Cdm, tables: TableOutcomes, accepted: Collection[str]) -> list[DqdCheck]:
    """Leaves out tables that have no rows, and faults that lie wholly in tables which the pipeline never writes.

    Nor is a check made again that passed in the last run, if none of its tables has changed.
    """
    present = {*tables.staged, *tables.unchanged}
    return [
        check
        for check in integrity_checks(cdm)
        if check.table in present and {check.table, check.other[0]} & tables.written
        if check.id in accepted or not _tables_read(check).issubset(tables.as_checked)
    ]


def _tables_read(check: DqdCheck) -> set[str]:
    return set(filter(None, (check.table, check.other[0], "person" * (check.type == "isSamePerson"))))


def _columns_read(checks: Sequence[DqdCheck], cdm: Cdm) -> dict[str, set[str]]:
    columns: dict[str, set[str]] = {}
    for check in checks:
        for table in sorted(_tables_read(check)):
            columns.setdefault(table, {"person_id", cdm.tables[table].key or "person_id"})
        columns[check.table].add(check.field or "")
    return columns


def _failures(
    checks: Sequence[DqdCheck], checking: Checking, session: Session, store: TargetStore, tables: TableOutcomes
) -> Iterator[_Failure]:
    results = session.results(checking.plan(lambda results: [Note("checks", results)]))["checks"]
    for check, result in zip(checks, results, strict=True):
        table = checking.data.tables.get(check.table)
        if not (table and table.rows and result.status == "failed"):
            continue
        if check.type == "cdmField":
            yield _Failure(check, table, table.rows, f"SELECT t.* FROM {table.relation} t")
            continue
        may_be_filled = check.type == "isRequired" and table.name in tables.staged
        if may_be_filled and store.supplies_values(table.name, check.field or "", all_rows=result.share == 1):
            continue
        offenders = checking.offenders(check.id)
        assert offenders
        yield _Failure(check, table, result.violated, offenders[1])


def _problem(failure: _Failure, pipeline: PipelineDefinition, origins: UnpublishedOrigins) -> Problem:
    table, parent = failure.check.table, failure.check.other[0]
    makers = origins.makers(table, failure.query)
    writers = [_named(place, counted(rows, "row") * (len(makers) > 1)) for place, rows in makers.items() if place]
    # A row has no maker if its statement could not be followed, or if the pipeline did not write it.
    if None in makers:
        writers += [_named(place) for place, text in _writers_of(pipeline, table) if not _is_among(place, text, makers)]
    advice = f"Written by {listed(writers, _WRITERS_NAMED)}." if writers else "No step writes that table."
    if None not in makers and (updates := _updates_of(pipeline, failure, makers)):
        advice += f" It may then have been changed by {listed(updates, _WRITERS_NAMED)}."
    if parent and parent != table:
        writers = [_named(place) for place, _ in _writers_of(pipeline, parent)]
        written = f"target.{parent} is written by {listed(writers, _WRITERS_NAMED)}."
        advice += f" {written}" if writers else f" No step writes target.{parent}."
    return Problem(failure.finding, advice=advice)


def _named(place: Place, rows: str = "") -> str:
    return f"step '{place.step}' ({place.file}{f' line {place.line}' if place.line else ''}{rows and f': {rows}'})"


def _is_among(writer: Place, text: str, makers: Iterable[Place | None]) -> bool:
    offsets = [(maker.line or 0) - (writer.line or 0) for maker in makers if maker and maker.step == writer.step]
    return any(not text or 0 <= offset <= text.count("\n") for offset in offsets)


def _writers_of(pipeline: PipelineDefinition, table: str) -> Iterator[tuple[Place, str]]:
    """Yields every statement that writes the table, with its text, and every other kind of step that does."""
    for step, _ in (planned for planned in pipeline.steps if table in planned.footprint.writes):
        if script := step.sql_script(pipeline.project):
            statements = (statement for statement in script.statements if table in statement.writes)
            yield from ((Place(step.name, script.file, statement.line), statement.text) for statement in statements)
        else:
            line = None if step.main_file else pipeline.line(step)
            yield Place(step.name, step.main_file or PIPELINE_FILE, line), ""


def _updates_of(pipeline: PipelineDefinition, failure: _Failure, makers: Iterable[Place | None]) -> list[str]:
    """Names the statements after the first maker that may set the failing column, since a row keeps its maker."""
    order = {planned.name: position for position, planned in enumerate(pipeline.steps)}
    first = min((order.get(place.step or "", -1), place.line or 0) for place in makers if place)
    return [
        _named(place)
        for place, text in _writers_of(pipeline, failure.check.table)
        if (order[place.step or ""], place.line or 0) > first
        if re.search(rf"(?is)\bUPDATE\b.*\bSET\b.*\b{re.escape(failure.check.field or '')}\b", text)
    ]


def _list_rows(failures: Sequence[_Failure], session: Session, origins: UnpublishedOrigins) -> Path:
    """Lists the rows beside the run's other lists, which are private and last until the run ends."""
    offenders, folder = [failure.offenders for failure in failures], session.lists_folder
    assert folder
    headings, sql = ("id", "person_id", "points_at"), session.engine.dialect
    report = offenders_list(_LIST, headings, offenders, _ROWS_LISTED, sql, origins.with_sources)
    with session.prepared([report]) as prepared:
        prepared.keep_lists(lists := folder.parent / LEDGER_FOLDER)
    return lists / f"{_LIST}.tsv"


def _next_steps(failures: Sequence[_Failure], file: Path, pipeline: PipelineDefinition) -> str:
    is_cut = any(failure.rows > _ROWS_LISTED for failure in failures)
    rows = f"the first {_ROWS_LISTED:,} rows of each problem" if is_cut else "the rows"
    where = f"under `accept:` in {PIPELINE_FILE}" if pipeline.yaml.line("accept") else f"to {PIPELINE_FILE}"
    lines = [
        f"This would not be a valid CDM. The ids and source lines of {rows} are listed in {file}",
        f"To publish them anyway, add these lines {where}, each with your reason:",
        "",
        *([] if pipeline.yaml.line("accept") else ["accept:"]),
        *(f'  {failure.check.id}: ""' for failure in failures),
        "",
    ]
    return "\n".join(lines)
