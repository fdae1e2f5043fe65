"""The rows of a stored table, for the grid."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from suture.backends.engine import Engine
from suture.core.errors import InputError, Problem
from suture.core.schema import Role, TableName
from suture.pipeline.viewing import ReadBindings, viewing
from suture.web.rows.query import Query, QueryRows


def target_rows(folder: Path, table: str) -> QueryRows:
    @contextmanager
    def opening() -> Iterator[Query]:
        with ReadBindings.at(folder, {}) as bound, viewing(bound, [TableName("target", table)]) as view:
            yield table_query(view.engine, "target", table)

    return QueryRows(opening)


def table_query(engine: Engine, role: Role, table: str, condition: str = "TRUE") -> Query:
    """Selects a table's rows that meet a condition, in which the table is called `t`."""
    if not (columns := engine.columns(role, table)):
        raise InputError(Problem(f"the {role} has no table '{table}'", advice="Reload the page."))
    number = engine.row_number(role, table)
    values = ", ".join([*(f"t.{engine.dialect.quote(c.name)}" for c in columns), *([f"t.{number}"] if number else [])])
    return Query(engine, f"SELECT {values} FROM {engine.table(role, table)} t WHERE {condition}", columns, bool(number))
