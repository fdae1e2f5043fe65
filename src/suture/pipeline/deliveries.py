"""Refuses to publish from a delivery that looks broken: one that is mostly rejected, or much smaller than the last."""

from collections.abc import Collection, Iterator, Sequence

from suture.core.errors import ChecksFailedError, Problem
from suture.core.reasons import ALREADY_LOADED, NOT_DATA
from suture.core.schema import TableName
from suture.pipeline.definition import PipelineDefinition, PlannedStep
from suture.pipeline.ledger import PipelineLedger, TableLedger
from suture.pipeline.scope import inputs_of
from suture.pipeline.state import TargetState

FEWEST_ROWS = 100
"""A share of a smaller table says little about its delivery."""
_NEXT = "The delivery looks broken. If it is right after all, resume the run with --accept-delivery."


def require_sound_deliveries(
    pipeline: PipelineDefinition,
    ledger: PipelineLedger,
    state: TargetState,
    earlier: PipelineLedger,
    steps: Collection[str],
) -> None:
    """Checks the source tables that these steps read. `earlier` is the ledger of the published run."""
    read = inputs_of(planned for planned in pipeline.steps if planned.name in steps)
    cdm_tables = pipeline.project.cdm.tables if pipeline.project.cdm else ()
    problems: list[Problem] = []
    for name, table in ledger.sources.items():
        if (source := TableName("source", name)) not in read:
            continue
        problems += _mostly_rejected(source, table)
        before = earlier.sources.get(name)
        if before and not _feeds_only_kept_tables(source, pipeline.steps, state.owned("kept"), cdm_tables):
            problems += _shrunk(source, table, before)
    if problems:
        raise ChecksFailedError(*problems, epilogue=_NEXT)


def _mostly_rejected(source: TableName, table: TableLedger) -> Iterator[Problem]:
    usual = tuple(reason.words for reason in (*ALREADY_LOADED, *NOT_DATA))
    faults = [each for each in table.outcomes if each.fate == "rejected" and not each.clause.startswith(usual)]
    rejected = sum(outcome.rows for outcome in faults)
    if table.read >= FEWEST_ROWS and 2 * rejected > table.read:
        commonest = max(faults, key=lambda outcome: outcome.rows)
        first = f", first on line {commonest.first_line}" if commonest.first_line else ""
        what = f"over half of the rows of {source} were rejected: {rejected:,} of {table.read:,}"
        yield Problem(what, table.file, advice=f"The commonest reason is '{commonest.clause}'{first}.")


def _shrunk(source: TableName, table: TableLedger, before: TableLedger) -> Iterator[Problem]:
    if before.read >= FEWEST_ROWS and 2 * table.read < before.read and not before.is_unused:
        what = f"{source} has lost over half of its rows: it has {table.read:,}, and had {before.read:,}"
        yield Problem(f"{what} in the published run", table.file, advice="Check that all of it was delivered.")


def _feeds_only_kept_tables(
    table: TableName, steps: Sequence[PlannedStep], kept: Collection[str], cdm_tables: Collection[str]
) -> bool:
    """Whether the table's rows go only into appends and upserts, directly or by way of staging tables."""
    outputs = [
        (name, steps[position + 1 :])
        for position, (_, footprint) in enumerate(steps)
        if table in footprint.reads | footprint.scans
        for name in footprint.writes
    ]
    return bool(outputs) and all(
        name in kept
        or (name not in cdm_tables and _feeds_only_kept_tables(TableName("target", name), later, kept, cdm_tables))
        for name, later in outputs
    )
