"""Previews the rows of a query that is being edited. A preview has a time limit, and writes nothing."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from threading import Event, Thread
from typing import NamedTuple

import pyarrow as pa
import sqlglot
from sqlglot import TokenType, exp

from suture.backends.engine import Engine
from suture.core.errors import EngineError, Problem, ScriptError, SutureError
from suture.core.plan import Statement
from suture.core.sql import Dialect
from suture.core.sql.script import Script, ScriptStatement
from suture.pipeline.roles import absence
from suture.pipeline.viewing import viewing
from suture.web.actions.site import Site
from suture.web.rows import columns_of, is_number

MOST_ROWS, MOST_SECONDS = 1000, 30
_QUERY_STARTS = (TokenType.SELECT, TokenType.WITH, TokenType.FROM, TokenType.VALUES)
_AFTER_A_QUERY = re.compile(r"(?i)(on\s+conflict|returning|with\s+(no\s+)?data(?!\s+as))\b|;")


class QueryPreview(NamedTuple):
    table: pa.Table
    """Numbers are as they are, and every other value is the engine's own text for it."""
    has_more: bool


def preview_query(
    folder: Path,
    text: str,
    *,
    file: str = "the query",
    line: int = 1,
    cursor_line: int | None = None,
    seconds: float = MOST_SECONDS,
    cancel: Event | None = None,
) -> QueryPreview:
    """Returns the first rows of a query, or of those that an INSERT or CREATE ... AS would write. Writes nothing.

    The text starts at `line` of its file. It may have several statements if `cursor_line` chooses one of them.
    """
    with Site(folder).bindings() as bound:
        assert bound.pipeline
        project = bound.pipeline.project
        text, step = "\n" * (line - 1) + text, next((step for step in project.steps if step.main_file == file), None)
        text = step.in_engine_dialect(text, project) if step else text
        if cursor_line:
            text = _statement_at(cursor_line, text, file, project.sql)
        query, names = _only_query(text, file, project.sql)
        for name in (name for name in query.parameters if name not in project.parameters):
            raise ScriptError(Problem(f"there is no parameter ${name}", file, query.line))
        with (
            _time_limit(seconds, cancel or Event()) as watch,
            viewing(bound, query.reads, engine_name=bound.pipeline.file.engine, opened=watch) as view,
        ):
            for table in (table for table in sorted(query.reads) if view.roles.columns(*table) is None):
                problem = absence(table, Site(folder).tables(table.role), project.sql)
                raise ScriptError(problem._replace(file=file, line=query.line))
            try:
                rows = _first_rows(view.engine, Statement(query.text, file, query.line, project.parameters))
            except EngineError as error:
                # A preview shows cells anyway, and is not logged, so the engine's message need not be cut short.
                what = (error.private or error.problems[0].what).rstrip(".!")
                raise ScriptError(error.problems[0]._replace(what=what, file=file, line=query.line)) from None
    rows = rows.rename_columns(names) if len(names) == rows.num_columns else rows
    return QueryPreview(rows.slice(0, MOST_ROWS), len(rows) > MOST_ROWS)


def _first_rows(engine: Engine, statement: Statement) -> pa.Table:
    """The engine turns values into text, because Python has no value for some of them, such as an infinite date."""
    query, sql = engine.query(statement), engine.dialect
    # One row of nulls shows the columns' types, without running the query.
    (blank,) = engine.batches(f"SELECT q.* FROM (SELECT 1) one LEFT JOIN (SELECT * FROM ({query}) q LIMIT 0) q ON TRUE")
    names = blank.schema.names
    relation = f"({query}) q ({', '.join(f'c{n}' for n in range(len(names)))})"
    values = [
        f"{f'c{n}' if is_number(column) else sql.cast(f'c{n}', 'text')} AS v{n}"
        for n, column in enumerate(columns_of(blank.schema))
    ]
    batches = list(engine.batches(f"SELECT {', '.join(values)} FROM {relation} LIMIT {MOST_ROWS + 1}"))
    return pa.Table.from_batches(batches or [blank.slice(0, 0)]).rename_columns(names)


def _statement_at(line: int, text: str, file: str, dialect: Dialect) -> str:
    """Returns the statement that starts on this line or last before it, or else the first. It keeps its lines."""
    if not (statements := Script(text, file, dialect).statements):
        return text
    chosen = next((each for each in reversed(statements) if each.line <= line), statements[0])
    return "\n" * (chosen.line - 1) + chosen.text


def _only_query(text: str, file: str, dialect: Dialect) -> tuple[ScriptStatement, list[str]]:
    """Returns the one query in the text, and the target columns if its INSERT or CREATE names them."""
    script = Script(text, file, dialect)
    if problems := [*script.problems, *script.unknown_calls.values()]:
        raise ScriptError(*problems)
    if len(script.statements) != 1:
        raise ScriptError(Problem("a preview is of one statement", file, advice="Select one, and preview again."))
    (statement,) = script.statements
    if statement.syntax_error:
        raise ScriptError(statement.syntax_error)
    if isinstance(statement.tree, exp.Query) and not statement.writes:
        return statement, []
    if isinstance(statement.tree, exp.Insert | exp.Create) and (query := _rows_written_by(statement.text, dialect)):
        into = statement.tree.this
        names = [column.name for column in into.expressions] if isinstance(into, exp.Schema) else []
        return _only_query("\n" * (statement.line - 1) + query, file, dialect)[0], names
    advice = "Select a query to see its rows. Only a run writes."
    raise ScriptError(Problem("this statement gives no rows to preview", file, statement.line, advice=advice))


def _rows_written_by(statement: str, dialect: Dialect) -> str | None:
    """Turns an INSERT or a CREATE ... AS into a SELECT, line for line. A WITH before the INSERT stays in front."""
    tokens = sqlglot.tokenize(statement, dialect.name)
    kinds = [token.token_type for token in tokens]
    depths = accumulate(((kind == TokenType.L_PAREN) - (kind == TokenType.R_PAREN) for kind in kinds), initial=0)
    outer = [n for n, depth in enumerate(depths) if not depth and n < len(tokens)]
    verb = next(n for n in outer if kinds[n] in (TokenType.INSERT, TokenType.CREATE))

    def starts_query(n: int) -> bool:
        first = next((kind for kind in kinds[n:] if kind != TokenType.L_PAREN), None)
        return first in _QUERY_STARTS and (kinds[verb] == TokenType.INSERT or kinds[n - 1] == TokenType.ALIAS)

    if (start := next((n for n in outer if n > verb and starts_query(n)), None)) is None:
        return None
    ends = (tokens[n].start for n in outer if n > start and _AFTER_A_QUERY.match(statement, tokens[n].start))
    before, head = statement[: tokens[verb].start], statement[tokens[verb].start : tokens[start].start]
    query = statement[tokens[start].start : next(ends, tokens[-1].end + 1)]
    return before + "\n" * head.count("\n") + f"SELECT * FROM ({query}) written"


@contextmanager
def _time_limit(seconds: float, cancel: Event) -> Iterator[Callable[[Engine], None]]:
    """Interrupts engines after `seconds` or on `cancel`. Yields a function that registers an engine."""
    engines, finished, deadline = list[Engine](), Event(), time.monotonic() + seconds

    def is_over() -> bool:
        return cancel.is_set() or time.monotonic() > deadline

    def watch() -> None:
        # Keep interrupting, because an interrupt between two statements has no effect.
        while not finished.wait(0.05):
            for engine in engines if is_over() else ():
                with suppress(SutureError):
                    engine.interrupt()

    Thread(target=watch, daemon=True).start()
    try:
        yield engines.append
    except (SutureError, OSError):
        if not is_over():
            raise
        late = Problem(f"the query was stopped after {seconds:g} s", advice="Narrow it, or make it a step and run it.")
        raise ScriptError(Problem("the query was cancelled") if cancel.is_set() else late) from None
    finally:
        finished.set()
