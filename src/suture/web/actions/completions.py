"""The names of tables and columns that the editor and the forms offer."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from sqlglot import exp

from suture.backends.engine import Engine
from suture.core.errors import SutureError
from suture.core.schema import ReadOptions, Role
from suture.core.sql import Dialect
from suture.core.urls import is_url
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.viewing import ReadBindings, opening
from suture.steps.check.tables import REFERENCE_TABLES
from suture.web.actions.site import Site


def completions(folder: Path) -> dict[str, list[str]]:
    """Returns the columns of each ROLE.TABLE for the editor, skipping tables that cannot be read."""
    by_table: dict[str, list[str]] = {}
    with suppress(SutureError), ReadBindings.at(folder, {}) as bound:
        assert bound.pipeline
        for name, table in bound.pipeline.project.cdm.tables.items() if bound.pipeline.project.cdm else ():
            roles = ("target", "vocab") if name in REFERENCE_TABLES else ("target",)
            by_table |= {f"{role}.{name}": list(table.columns) for role in roles}
        for role in ("source", "target"):
            names = [name for name in Site(folder).tables(role) if f"{role}.{name}" not in by_table]
            by_table |= {f"{role}.{name}": columns for name, columns in _columns(folder, role, names).items()}
    return by_table


def editor_options(folder: Path, *, in_sql: bool) -> list[dict[str, str]]:
    """Returns each completion as shown (`label`), as inserted (`apply`), and as inserted inside quotes (`name`)."""
    if not (tables := completions(folder)):
        return []
    sql = PipelineDefinition(folder).project.sql

    def option(role: str, name: str, **about: str) -> dict[str, str]:
        # sqlglot has DuckDB's reserved words, which are nearly PostgreSQL's too.
        is_plain = exp.to_identifier(name).sql(Dialect.name) == name
        written = sql.quote(name) if in_sql and not is_plain else name
        return {"label": role + name, "apply": role + written, "name": name, **about}

    columns = {column: table for table in sorted(tables, reverse=True) for column in tables[table]}
    return [
        *(option(role + dot, name, type="class") for role, dot, name in (table.partition(".") for table in tables)),
        *(option("", column, type="property", detail=table) for column, table in columns.items()),
    ]


def source_columns(folder: Path) -> dict[str, list[str]]:
    """Returns the columns of each source table, skipping tables that cannot be read."""
    with suppress(SutureError):
        return _columns(folder, "source", Site(folder).tables("source"))
    return {}


def _columns(folder: Path, role: Role, names: Sequence[str]) -> dict[str, list[str]]:
    """Returns columns, cached until a file changes. For a server, whose fingerprint may be slow, for a minute."""
    if not names:
        return {}
    with ReadBindings.at(folder, {}) as bound:
        place = bound.locations[role]
        fingerprint = time.monotonic() // 60 if is_url(place) else tuple(map(bound.store(role).fingerprint, names))
    return _cached_columns(folder, role, place, tuple(names), fingerprint)


@lru_cache(maxsize=8)
def _cached_columns(folder: Path, role: Role, place: str, names: Sequence[str], _: object) -> dict[str, list[str]]:
    by_table, in_place = {}, list[bool]()

    def attach(engine: Engine) -> None:
        in_place.append(engine.read_in_place(role, place))

    # Opening a database once for each of its tables would take seconds.
    with ReadBindings.at(folder, {}) as bound, opening(bound, role, attach) as view:
        for name in names:
            with suppress(SutureError):
                if any(in_place):
                    by_table[name] = [column.name for column in view.engine.columns(role, name) or ()]
                elif source := bound.store(role).open_for(view.engine.workers, name, ReadOptions()):
                    by_table[name] = list(source.columns)
    return by_table
