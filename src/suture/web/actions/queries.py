"""Previews the rows of a query that is being edited. A preview has a time limit, and writes nothing."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Thread

import sqlglot
from sqlglot import TokenType, exp

from suture.backends.engine import Engine
from suture.core.errors import Problem, ScriptError, SutureError
from suture.core.plan import Statement
from suture.core.sql import Dialect
from suture.core.sql.script import Script, ScriptStatement
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.roles import absence
from suture.pipeline.row_counts import StepResult
from suture.pipeline.viewing import viewing
from suture.steps.scenarios import SCENARIO, STUDY
from suture.web.actions.previews import MOST_ROWS, Preview, first_rows, open_bindings, role_tables, sample_rows

MOST_SECONDS = 30


def result_rows(folder: Path, result: StepResult) -> Preview:
    sql = PipelineDefinition(folder).project.sql
    labels = {STUDY: result.study, SCENARIO: result.scenario}
    conditions = [f"{name} = {sql.literal(value)}" for name, value in labels.items() if value is not None]
    if not conditions:
        return sample_rows(folder, "target", result.table, MOST_ROWS)
    return preview_query(folder, f"SELECT * FROM target.{sql.quote(result.table)} WHERE {' AND '.join(conditions)}")


def preview_query(
    folder: Path,
    text: str,
    *,
    file: str = "the query",
    line: int = 1,
    seconds: float = MOST_SECONDS,
    cancel: Event | None = None,
) -> Preview:
    """Returns the first rows of a query, or of those that an INSERT or CREATE ... AS would write. Writes nothing."""
    with open_bindings(folder) as bound:
        assert bound.pipeline
        project = bound.pipeline.project
        text, step = "\n" * (line - 1) + text, next((step for step in project.steps if step.main_file == file), None)
        query, names = _only_query(step.in_engine_dialect(text, project) if step else text, file, project.sql)
        for name in (name for name in query.parameters if name not in project.parameters):
            raise ScriptError(Problem(f"there is no parameter ${name}", file, query.line))
        with (
            _time_limit(seconds, cancel or Event()) as watch,
            viewing(bound, query.reads, engine_name=bound.pipeline.file.engine, opened=watch) as view,
        ):
            for table in (table for table in sorted(query.reads) if view.roles.columns(*table) is None):
                problem = absence(table, role_tables(folder, table.role), project.sql)
                raise ScriptError(problem._replace(file=file, line=query.line))
            bound_query = view.engine.query(Statement(query.text, file, query.line, project.parameters))
            batches = view.engine.batches(f"SELECT * FROM ({bound_query}) q LIMIT {MOST_ROWS + 1}")
            preview = first_rows(list(batches), MOST_ROWS)
    return preview._replace(columns=names) if len(names) == len(preview.columns) else preview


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
    is_filling, depth = isinstance(statement.tree, exp.Insert | exp.Create), 0
    for token in sqlglot.tokenize(statement.text, dialect.name)[1:] if is_filling else ():
        depth += (token.token_type == TokenType.L_PAREN) - (token.token_type == TokenType.R_PAREN)
        if not depth and token.token_type in (TokenType.SELECT, TokenType.WITH):
            above = statement.line - 1 + statement.text.count("\n", 0, token.start)
            into = statement.tree.this if statement.tree else None
            names = [column.name for column in into.expressions] if isinstance(into, exp.Schema) else []
            return _only_query("\n" * above + statement.text[token.start :], file, dialect)[0], names
    advice = "Select a query to see its rows. Only a run writes."
    raise ScriptError(Problem("this statement gives no rows to preview", file, statement.line, advice=advice))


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
