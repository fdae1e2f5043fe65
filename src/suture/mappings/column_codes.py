"""Counts the codes in a column of the source, as the steps that look them up read them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from suture.core.errors import InputError, Problem, did_you_mean, listed
from suture.core.schema import Column, TableName, fold
from suture.mappings.model import SiteCode, origin_of
from suture.mappings.profiles import reading_coded_rows
from suture.pipeline.definition import PlannedStep
from suture.pipeline.viewing import ReadBindings, viewing
from suture.steps.base import Project
from suture.steps.codes import CodedColumn


class CountedColumn(NamedTuple):
    coded: CodedColumn | None
    """How a step looks the codes up. None if no step does."""
    origin: str
    """The name under which their rows are counted, which a run uses too."""
    codes: list[SiteCode]


def count_column(bound: ReadBindings, table: str, name: str, label: str | None) -> list[CountedColumn]:
    """Returns the column's codes, once for each step that reads it in a way of its own."""
    assert bound.pipeline
    rows, project = _codes_and_labels(bound, table, name, label), bound.pipeline.project
    declared = (coded for step in bound.pipeline.file.steps for coded in step.coded_columns(project))
    direct = next((coded for coded in declared if coded.vocabulary and _is_column(coded, table, name)), None)
    steps = [] if direct else [(step, list(_reading(step, project, table, name))) for step in bound.pipeline.steps]
    if not any(columns for _, columns in steps):
        origin = origin_of(table, name)
        vocabulary, domain = (direct.vocabulary, direct.domain) if direct else (None, None)
        codes = [SiteCode(vocabulary or origin, code, text or "", domain, {origin: n}) for code, text, n in rows]
        return [CountedColumn(direct, origin, codes)]
    # A query may change the codes or leave rows out, and a row may name its own vocabulary.
    labels = {code: text for code, text, _ in reversed(rows) if text}
    counted = (each for step, columns in steps if columns for each in _as_the_step_reads(bound, step, columns, labels))
    # Two steps that read one table have the same rows.
    return list({each.origin: each for each in counted}.values())


def _codes_and_labels(
    bound: ReadBindings, table: str, name: str, label: str | None
) -> list[tuple[str, str | None, int]]:
    """Returns each pair of code and label with its rows, starting with the most common."""
    tables = bound.store("source").tables()
    with viewing(bound, [TableName("source", table)]) as view:
        sql, columns = view.engine.dialect, view.engine.columns("source", table)
        if columns is None:
            advice = did_you_mean(table, tables) or f"It has {listed(tables)}."
            raise InputError(Problem(f"the source has no table '{table}'", advice=advice))
        code, text = (
            f"trim({sql.cast(sql.quote(_spelling(each, columns, table)), 'text')})" if each else sql.null("text")
            for each in (name, label)
        )
        cells = f"SELECT {code} AS code, {text} AS label FROM {view.engine.table('source', table)} t"
        counts = f"SELECT code, label, count(*) FROM ({cells}) c WHERE code <> '' GROUP BY code, label"
        return sorted(view.engine.fetch(counts), key=lambda row: (-row[2], row[1] or ""))


def _spelling(name: str, columns: Sequence[Column], table: str) -> str:
    names = [column.name for column in columns]
    if same := [each for each in names if fold(each) == fold(name)]:
        return same[0]
    advice = did_you_mean(name, names) or f"It has {listed(names)}."
    raise InputError(Problem(f"source.{table} has no column '{name}'", advice=advice))


def _reading(planned: PlannedStep, project: Project, table: str, name: str) -> Iterator[CodedColumn]:
    """Yields the step's columns of codes that take their values from this column of the source."""
    from suture.core.sql.source_columns import source_columns_behind

    query = planned.step.source_query(project)
    for coded in planned.step.coded_columns(project):
        if query and (tree := query.statement.tree):
            if any((table, fold(name)) in source_columns_behind(tree, each) for each in coded.names if each):
                yield coded
        elif _is_column(coded, table, name):
            yield coded


def _is_column(coded: CodedColumn, table: str, name: str) -> bool:
    return fold(coded.table or "") == f"source.{table}" and fold(name) in map(fold, filter(None, coded.names))


def _as_the_step_reads(
    bound: ReadBindings, step: PlannedStep, columns: Sequence[CodedColumn], labels: Mapping[str, str]
) -> Iterator[CountedColumn]:
    by_name = {fold(name): coded for coded in reversed(columns) for name in coded.names if name}
    with reading_coded_rows(bound, [step]) as (view, found):
        for rows in found:
            if coded := by_name.get(fold(rows.column)):
                origin = origin_of(rows.table, rows.column)
                counts = f"SELECT r.system, r.code, count(*) FROM ({rows.query}) r WHERE r.code <> '' GROUP BY 1, 2"
                codes = [
                    SiteCode(
                        system or coded.vocabulary or origin, code, labels.get(code, ""), coded.domain, {origin: n}
                    )
                    for system, code, n in view.engine.fetch(counts)
                ]
                yield CountedColumn(coded, origin, codes)
