"""The rows behind a count of the ledger, a finding or a check, with the cells that are at fault."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from suture.backends.registry import open_store
from suture.core.errors import InputError, Problem, SutureError
from suture.core.schema import Column, ReadOptions, Source, fold
from suture.core.spreadsheet import original_text_in_sql
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.ledger import Outcome
from suture.pipeline.ledger_rows import WHOLE_LINE, Lines, all_rows, lines_without_concept
from suture.pipeline.session import Session
from suture.pipeline.viewing import ReadBindings, viewing
from suture.quality.checks import CheckOptions, all_offenders
from suture.quality.reconcile.listing import repeated_lines, unmapped_lines
from suture.quality.reconcile.results import Loss, Repeat, UnmappedRows
from suture.quality.reconcile.running import ReconcileOptions, lost_rows
from suture.web.actions.ledgers import ListedProblem, list_names, lists_folder
from suture.web.actions.site import Site
from suture.web.actions.tables import staged_text
from suture.web.rows.query import Query, QueryRows

PLACE_COLUMNS = ("fate", "step", "step_file", "step_line", "clause")
_CONDITION = re.compile(r"(?i)\b(ON|USING|WHERE|HAVING|QUALIFY)\b")
_NEXT_CLAUSE = re.compile(r"(?i);|\b(JOIN|WHERE|GROUP|HAVING|QUALIFY|ORDER|LIMIT|UNION|SELECT|FROM)\b")
_TOKEN = re.compile(r"""'[^']*'|--.*|["`]([^"`]+)["`]|(\w+)(?![\w.(])""")


class CountedRows(NamedTuple):
    """Some rows of one source table, or of the target."""

    table: str
    rows: QueryRows
    hidden: Collection[str]
    at_fault: Callable[[Mapping[str, Any]], Collection[str]]
    """Names the columns of a row that caused its fate."""
    note: str = ""
    """Says why the total may differ from the count that was opened."""
    traced: Callable[[Mapping[str, Any]], tuple[str, Mapping[str, object]]] | None = None
    """For a row of the target, gives its table and the cells by which its trace finds it."""


def rows_with_outcomes(site: Site, table: str, outcomes: Sequence[Outcome | Loss]) -> CountedRows:
    places = {_place(outcome) for outcome in outcomes}
    rows = QueryRows(partial(listed_rows, site, table, lambda _: lambda outcome: _place(outcome) in places))
    return CountedRows(
        table, rows, PLACE_COLUMNS if len(places) == 1 else ("step_file", "step_line"), blamed_cells(site.folder)
    )


def rows_with_fate(site: Site, table: str, fate: str) -> CountedRows:
    """With the fate `read`, gives all the rows."""
    rows = QueryRows(partial(listed_rows, site, table, lambda _: lambda outcome: fate in ("read", outcome.fate)))
    return CountedRows(
        table, rows, ("step_file", "step_line") if fate == "read" else PLACE_COLUMNS, blamed_cells(site.folder)
    )


def rows_without_concept(site: Site, table: str, columns: Collection[str] = ()) -> CountedRows:
    return CountedRows(
        table, QueryRows(partial(listed_rows, site, table, lines_without_concept)), PLACE_COLUMNS, named_cells(columns)
    )


def unmapped_rows(site: Site, table: str, counted: UnmappedRows) -> CountedRows:
    rows = QueryRows(partial(listed_rows, site, table, partial(unmapped_lines, rows=counted)))
    note = (
        f"The finding counts rows of the target. These are the rows of source.{table}, as it was last read, that they"
        " came from. A source row that gave several is listed once."
    )
    return CountedRows(table, rows, PLACE_COLUMNS, named_cells(()), note)


def repeated_rows(site: Site, repeat: Repeat) -> CountedRows:
    table = repeat.source or lost_rows(repeat.id, site.folder, ReconcileOptions(target=site.sample), limit=1).table
    assert table
    rows = QueryRows(partial(listed_rows, site, table, partial(repeated_lines, repeat=repeat)))
    return CountedRows(table, rows, PLACE_COLUMNS, named_cells(()))


def problem_rows(site: Site, problem: ListedProblem) -> CountedRows:
    """Gives the source rows that have a listed problem, or the list's own rows if it has no lines of the source."""

    def lines(bound: ReadBindings) -> Lines:
        def select(view: Session, _: int) -> str:
            listed = _list_query(view, _open_list(bound, problem.list_name), problem)
            return f"SELECT DISTINCT c1 AS line FROM ({listed.sql}) l"

        return Lines(select)

    if problem.table is None:
        return CountedRows(problem.source, list_rows(site, problem.list_name, problem), (), named_cells(["column"]))
    rows = QueryRows(partial(listed_rows, site, problem.table, lines))
    return CountedRows(
        problem.table,
        rows,
        PLACE_COLUMNS,
        named_cells(_in_source(site.folder, problem.step, [problem.column or WHOLE_LINE])),
    )


@contextmanager
def listed_rows(
    site: Site, table: str, chosen: Callable[[ReadBindings], Callable[[Outcome], bool] | Lines]
) -> Iterator[Query]:
    with site.bindings() as bound, all_rows(bound, table, chosen(bound)) as (engine, query, columns, notes):
        yield Query(engine, query, columns, is_numbered=True, is_untyped=True, notes=notes)


def _place(outcome: Outcome | Loss) -> tuple[object, ...]:
    return outcome.fate, outcome.step, outcome.file, outcome.line, outcome.clause


# The cells at fault


def named_cells(columns: Collection[str]) -> Callable[[Mapping[str, Any]], list[str]]:
    wanted = set(map(fold, columns))
    return lambda row: [name for name in row if fold(name) in wanted]


def blamed_cells(folder: Path) -> Callable[[Mapping[str, Any]], list[str]]:
    @cache
    def finder(
        clause: str, step: str | None, file: str | None, line: int | None
    ) -> Callable[[Mapping[str, Any]], list[str]]:
        if column := clause.partition(", in column ")[2]:
            return named_cells(_in_source(folder, step, [column, *column.split(", ")]))
        with suppress(SutureError):
            if file and line and file.lower().endswith(".sql"):
                return named_cells(names_in_condition(PipelineDefinition(folder).project.text(file), line, clause))
        return named_cells(())

    def at_fault(row: Mapping[str, Any]) -> list[str]:
        cells = {name: cell for name, cell in row.items() if name not in PLACE_COLUMNS}
        found = finder(row["clause"] or "", row["step"], row["step_file"], row["step_line"])(cells)
        return [WHOLE_LINE] if row.get(WHOLE_LINE) else found

    return at_fault


def _in_source(folder: Path, step: str | None, columns: list[str]) -> list[str]:
    """Gives the source's names for columns of a step's input, which its query may have renamed."""
    with suppress(SutureError):
        pipeline = PipelineDefinition(folder)
        return [name for column in columns if (name := column_behind(pipeline, step, column))]
    return columns


def column_behind(pipeline: PipelineDefinition, step: str | None, name: str) -> str | None:
    """Names the column that a step's query passes on under this name. None if the query calculates the value."""
    from sqlglot import exp

    queries = (each.source_query(pipeline.project) for each in pipeline.file.steps if each.name == step)
    if not ((query := next(queries, None)) and isinstance(tree := query.statement.tree, exp.Select)):
        return name
    value = next((each.unalias() for each in tree.selects if fold(each.alias_or_name) == fold(name)), None)
    return name if value is None else value.name if isinstance(value, exp.Column) else None


def names_in_condition(script: str, line: int, clause: str) -> set[str]:
    """Returns the names in the condition of the join or filter that the ledger places on this line."""
    keyword = re.search(r"\b(JOIN|WHERE|HAVING|QUALIFY)\b", clause)
    rest = script.split("\n", line - 1)[-1]
    start = keyword and re.search(rf"(?i)\b{keyword[1]}\b", rest.partition("\n")[0])
    if not (start and (opening := _CONDITION.search(rest, start.start()))):
        return set()
    condition = _NEXT_CLAUSE.split(rest[opening.end() :], maxsplit=1)[0]
    return {quoted or plain for quoted, plain in _TOKEN.findall(condition)} - {""}


# The steps' lists


def list_rows(site: Site, name: str, problem: ListedProblem | None = None) -> QueryRows:
    @contextmanager
    def query() -> Iterator[Query]:
        with site.bindings() as bound, viewing(bound, ()) as view:
            yield _list_query(view, _open_list(bound, name), problem)

    return QueryRows(query)


def _open_list(bound: ReadBindings, name: str) -> Source:
    store = open_store("source", str(lists_folder(bound) / name)) if name in list_names(bound) else None
    if not (source := store and store.open(store.tables()[0], ReadOptions())):
        raise InputError(Problem(f"the ledger has no list '{name}'", advice="Reload the page."))
    return source


def _list_query(view: Session, source: Source, problem: ListedProblem | None) -> Query:
    sql, columns = view.engine.dialect, [Column(n, "integer" if n == "line" else "text") for n in source.columns]
    cells = {c.name: sql.cast(original_text_in_sql(sql, f"c{n}"), c.type) for n, c in enumerate(columns)}
    wanted = {"source": problem.source, "reason": problem.reason, "column": problem.column or ""} if problem else {}
    conditions = [f"coalesce({cells[name]}, '') = {sql.literal(value)}" for name, value in wanted.items()]
    values = ", ".join(f"{cell} AS c{n}" for n, cell in enumerate(cells.values()))
    query = f"SELECT {values}, line FROM {staged_text(view, source)} t WHERE {' AND '.join(conditions) or 'TRUE'}"
    return Query(view.engine, query, columns, is_numbered=True, is_untyped=True)


# Checks


def check_rows(site: Site, check_id: str) -> QueryRows:
    @contextmanager
    def query() -> Iterator[Query]:
        with all_offenders(check_id, site.folder, CheckOptions(target=site.sample)) as (view, _, sql, _):
            yield Query.described(view.engine, sql) if sql else Query(view.engine, "", ())

    return QueryRows(query)
