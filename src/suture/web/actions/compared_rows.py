"""The rows behind a code's counts or a statistic, in the comparison of source and target."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from suture.core.errors import PipelineError, Problem
from suture.core.schema import Column, Role, TableName, fold
from suture.pipeline.ledger import Outcome, PipelineLedger
from suture.pipeline.published import published_ledger
from suture.quality.reconcile.arrivals import ARRIVED_COLUMNS
from suture.quality.reconcile.results import ConceptLine, Figure
from suture.quality.reconcile.running import (
    ReconcileOptions,
    missing_lines,
    rows_of_figure,
    source_rows_of,
    target_rows_of,
)
from suture.quality.reconcile.statistics import MEASURED
from suture.readers.declared_types import is_padding
from suture.readers.formats import table_name
from suture.web.actions.counted_rows import (
    PLACE_COLUMNS,
    CountedRows,
    blamed_cells,
    column_behind,
    listed_rows,
    named_cells,
)
from suture.web.actions.site import Site
from suture.web.actions.traces import id_column
from suture.web.rows.query import Query, QueryRows


def source_rows_of_code(site: Site, line: ConceptLine) -> CountedRows:
    @contextmanager
    def query() -> Iterator[Query]:
        options = ReconcileOptions(target=site.sample)
        with source_rows_of(line, site.folder, options) as (engine, (cells, position, condition)):
            shown = [n for n in sorted(cells.uses) if not is_padding(cells.source, n)]
            # The rows of a step's query are numbered too, but not by the source's lines.
            values = {} if cells.query else {"line AS shown_line": Column("line", "integer")}
            values |= {cells.text(n).value: Column(cells.source.columns[n]) for n in shown}
            at_fault[:] = [cells.source.columns[position]] * (line.verdict in ("Unmapped", "Missing"))
            sql = f"SELECT {', '.join(values)}, line FROM {cells.relation} r WHERE {condition}"
            is_split = line.step is None and engine.fetch(f"SELECT count(*) FROM ({sql}) r")[0][0] != line.source_rows
            notes = ["The target has this code under several concepts. These are its source rows for all of them."]
            yield Query(engine, sql, list(values.values()), is_numbered=True, is_untyped=True, notes=notes * is_split)

    at_fault = list[str]()
    return CountedRows(line.table, QueryRows(query), (), lambda _: at_fault)


def target_rows_of_code(site: Site, line: ConceptLine) -> CountedRows:
    @contextmanager
    def query() -> Iterator[Query]:
        with target_rows_of(line, site.folder, ReconcileOptions(target=site.sample)) as (engine, sql):
            yield Query(engine, sql, ARRIVED_COLUMNS)

    def traced(row: Mapping[str, Any]) -> tuple[str, Mapping[str, object]]:
        return row["table"], {id_column(row["table"]) or "": row["id"]}

    note = "The target's rows do not name this code, so these are all the rows with its concept."
    return CountedRows("target", QueryRows(query), (), named_cells(()), note * (line.arrived_rows is None), traced)


def missing_rows_of_code(site: Site, line: ConceptLine) -> CountedRows:
    """Gives the source rows behind a code's gap, each with its fate."""
    with site.bindings() as bound:
        assert bound.pipeline
        ledger, table = published_ledger(bound), table_name(line.table)
        planned = next((planned for planned in bound.pipeline.steps if planned.name == line.step), None)
        if planned and TableName("source", table) not in planned.footprint.scans:
            names = (name for each in planned.step.coded_columns(bound.pipeline.project) for name in each.names if name)
            column = next((column_behind(bound.pipeline, planned.name, name) for name in names), None)
            return _rejected_by_step(site, ledger, line, column)
    note = f"These rows of source.{table} have the code, but none of its target rows is traced to them."
    if line.arrived_rows is None:
        note += " The gap is that of all the concept's codes, since the target's rows do not name them."
    rows = QueryRows(partial(listed_rows, site, table, partial(missing_lines, line=line)))
    return CountedRows(table, rows, ("step_file", "step_line"), blamed_cells(site.folder), note)


def _rejected_by_step(site: Site, ledger: PipelineLedger, line: ConceptLine, column: str | None) -> CountedRows:
    """Looks for the code in the rows that its step rejected, since only a run knows a query's source lines."""

    def is_wanted(outcome: Outcome) -> bool:
        return outcome.step == line.step and outcome.fate == "rejected"

    @contextmanager
    def query() -> Iterator[Query]:
        with listed_rows(site, table, lambda _: is_wanted) as found:
            words, sql = f"These are the rows of source.{table} that step {line.step} rejected", found.sql
            cells = list(enumerate(found.columns))[1 + len(PLACE_COLUMNS) :]
            if position := next((n for n, each in cells if column and fold(each.name) == fold(column)), None):
                wanted = f"coalesce(v{position}, '') = {found.engine.dialect.literal(line.code)}"
                sql, words = f"SELECT * FROM ({sql}) r WHERE {wanted}", f"{words}, and whose {column} is this code."
            yield found._replace(sql=sql, notes=[*found.notes, words if position else f"{words}, of any code."])

    counts = {name: sum(o.rows for o in filter(is_wanted, each.outcomes)) for name, each in ledger.sources.items()}
    if not counts.get(table := max(counts, key=counts.__getitem__, default="")):
        advice = "The Ledger tab says where rows were left out or deleted."
        raise PipelineError(Problem(f"step {line.step} rejected no source row", advice=advice))
    return CountedRows(table, QueryRows(query), ("step_file", "step_line"), blamed_cells(site.folder))


def figure_rows(site: Site, figure: Figure, role: Role, table: str) -> CountedRows:
    @contextmanager
    def query() -> Iterator[Query]:
        with rows_of_figure(figure, role, site.folder, ReconcileOptions(target=site.sample)) as (engine, rows):
            yield Query(engine, *rows, is_untyped=role == "source")

    def traced(row: Mapping[str, Any]) -> tuple[str, Mapping[str, object]]:
        return table, {name: cell for name, cell in row.items() if name not in MEASURED.values()}

    note = f"{'The figure is calculated from these' if figure.over else 'These are'} rows of {role}.{table}"
    note += ": the first of each patient." if figure.is_of_patients else "."
    return CountedRows(table, QueryRows(query), (), named_cells(()), note, traced if role == "target" else None)
