"""The rows that one step wrote to the published target."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import NamedTuple

from suture.core.errors import listed
from suture.core.schema import TableName
from suture.pipeline.origins.published import PublishedOrigins, origins_table
from suture.pipeline.row_counts import StepResult, step_results
from suture.pipeline.state import TargetState
from suture.pipeline.viewing import viewing
from suture.steps.scenarios import SCENARIO, STUDY, step_name
from suture.web.actions.site import Site, state_of
from suture.web.actions.tables import table_query
from suture.web.rows import View
from suture.web.rows.query import Query, QueryRows


class _Own(NamedTuple):
    condition: str = "TRUE"
    note: str | None = None
    """Says so if the condition also keeps rows that the step did not write."""


def step_tables(site: Site, step: str) -> list[StepResult]:
    """Counts the rows that the step wrote, by table and scenario. It is cached until the target or the step changes."""
    with site.bindings() as bound:
        assert bound.pipeline
        if step not in map(step_name, (state := state_of(bound)).done):
            return []
        definitions = [bound.pipeline.definition(planned) for planned in bound.pipeline.steps if planned.name == step]
        version = bound.locations["target"], bound.target.version(), state.run, *definitions
    return _step_tables(site, step, version)


@lru_cache(maxsize=200)
def _step_tables(site: Site, step: str, _: object) -> list[StepResult]:
    def own_rows(result: StepResult) -> int:
        if result.study or result.scenario or not result.rows:
            return result.rows
        if step not in _writers(state, result.table):
            return 0
        if not _is_shared(state, result.table):
            return result.rows
        try:
            return (rows := result_rows(site, step, result)).page(View(), 0, 0).total
        finally:
            rows.close()

    with site.bindings() as bound:
        state = state_of(bound)
    return [result._replace(rows=own_rows(result)) for result in step_results(step, site.folder, target=site.sample)]


def result_rows(site: Site, step: str, result: StepResult) -> QueryRows:
    return QueryRows(partial(_query, site, step, result))


@contextmanager
def _query(site: Site, step: str, result: StepResult) -> Iterator[Query]:
    with site.bindings() as bound:
        assert bound.pipeline
        state, name, table = state_of(bound), bound.pipeline.file.name, result.table
        labels = {column: value for column, value in ((STUDY, result.study), (SCENARIO, result.scenario)) if value}
        is_shared, contents = _is_shared(state, table) and not labels, state.origins.tables.get(table)
        # A row without an id is known by a digest, which only the engine that wrote it can calculate.
        engine_name = bound.pipeline.file.engine if is_shared and contents and contents.is_digest else None
        tables = [TableName("target", table), *[origins_table(name)] * is_shared]
        with viewing(bound, tables, engine_name=engine_name) as view:
            own = _own(PublishedOrigins(bound, view, name, state), state, step, table) if is_shared else _Own()
            of_scenario = (f"t.{column} = {view.engine.dialect.literal(value)}" for column, value in labels.items())
            query = table_query(view.engine, "target", table, " AND ".join([own.condition, *of_scenario]))
            yield query._replace(notes=[own.note] if own.note else [])


def _writers(state: TargetState, table: str) -> set[str]:
    return {step_name(name) for name, done in state.done.items() if table in {*done.writes} - {*done.left_empty}}


def _is_shared(state: TargetState, table: str) -> bool:
    return len(_writers(state, table)) > 1 or table in state.owned("kept")


def _own(origins: PublishedOrigins, state: TargetState, step: str, table: str) -> _Own:
    makers = origins.makers_in(table) if origins.exist else []
    places = [place for place in makers if step_name(place.step or "") == step]
    if places and (condition := origins.is_made_at(table, places)):
        return _Own(condition)
    others = sorted(_writers(state, table) - {step})
    if not others:
        return _Own()
    whose = f"the table's rows, which {listed(others)} wrote too"
    return _Own(
        note=f"No row is recorded as made by this step, which may only have changed some. These are all {whose}."
    )
