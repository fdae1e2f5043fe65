"""The rows and the profile of a table of the source or the target."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial

from suture.backends.engine import Engine
from suture.backends.store import file_fingerprint
from suture.core.errors import InputError, Problem
from suture.core.plan import Scan
from suture.core.reasons import Reason
from suture.core.schema import Column, Role, Source, TableName
from suture.core.sql import case
from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.session import Session
from suture.pipeline.viewing import opening, viewing
from suture.quality.full_profiles import FullProfile, full_profile
from suture.readers.declared_types import header_of, is_padding
from suture.readers.table import innermost
from suture.web.actions.site import Site
from suture.web.rows.query import Query, QueryRows

_CELLS_READ_UNASKED = 2_000_000


def target_rows(site: Site, table: str) -> QueryRows:
    @contextmanager
    def query() -> Iterator[Query]:
        with site.bindings() as bound, viewing(bound, [TableName("target", table)]) as view:
            yield table_query(view.engine, "target", table)

    return QueryRows(query)


def source_rows(site: Site, table: str, *, is_whole: bool = False) -> QueryRows:
    """Gives a source table as it was delivered. Of a large one, it gives the first rows and a note, unless `is_whole`.

    That is because most sources must be copied into the engine, and a hospital's table can have billions of rows.
    """
    return QueryRows(partial(_source_query, Site(site.folder), table, is_whole))


@contextmanager
def _source_query(site: Site, table: str, is_whole: bool) -> Iterator[Query]:
    def attach(engine: Engine) -> None:
        in_place.append(engine.read_in_place("source", bound.locations["source"]))

    in_place = list[bool]()
    with site.bindings() as bound, opening(bound, "source", attach) as view:
        if any(in_place):
            yield table_query(view.engine, "source", table)
            return
        if (source := view.roles.stored_source(table, checks_header=False)) is None:
            raise _no_table("source", table)
        most, stored = max(_CELLS_READ_UNASKED // max(len(source.columns), 1), 1000), innermost(source)
        if not is_whole:
            # Limit the read itself, so that a database server sends only these rows.
            stored.options = replace(stored.options, max_rows=most + 1)  # type: ignore[misc]
        staged = staged_text(view, source)
        rows, last_line, faults = view.engine.fetch(f"SELECT count(*), max(line), count(fault) FROM {staged}")[0]
        query = _with_lines(view.engine, staged, source, has_faults=bool(faults))
        if rows > most and not is_whole:
            note = f"The table has more rows. The total, sorting, filters and downloads cover only its first {most:,}."
            query = query._replace(sql=f"{query.sql} WHERE line < {last_line}", notes=[note])
        yield query


def staged_text(view: Session, source: Source) -> str:
    """Copies a table into a work table with the columns `line`, `fault`, `c0`, `c1` and so on."""
    scan = Scan(view.names("scan"), source, list(range(len(source.columns))))
    view.engine.stage(staged := view.names("text"), f"SELECT * FROM {scan.name}", scan)
    return staged


def _with_lines(engine: Engine, staged: str, source: Source, *, has_faults: bool) -> Query:
    values = {"line AS shown_line": Column("line", "integer")}
    if has_faults:
        words = case(*((f"fault = {int(reason)}", engine.dialect.literal(reason.words)) for reason in Reason))
        values[f"{words} AS problem"] = Column("problem")
    values |= {f"c{n}": Column(name) for n, name in enumerate(header_of(source)) if not is_padding(source, n)}
    query = f"SELECT {', '.join(values)}, line FROM {staged}"
    return Query(engine, query, list(values.values()), is_numbered=True, is_untyped=True)


def table_query(engine: Engine, role: Role, table: str, condition: str = "TRUE") -> Query:
    """Selects a table's rows that meet a condition, in which the table is called `t`."""
    if not (columns := engine.columns(role, table)):
        raise _no_table(role, table)
    number = engine.row_number(role, table)
    values = ", ".join([*(f"t.{engine.dialect.quote(c.name)}" for c in columns), *([f"t.{number}"] if number else [])])
    return Query(engine, f"SELECT {values} FROM {engine.table(role, table)} t WHERE {condition}", columns, bool(number))


def _no_table(role: Role, table: str) -> InputError:
    return InputError(Problem(f"the {role} has no table '{table}'", advice="Reload the page."))


def table_profile(site: Site, role: Role, table: str) -> FullProfile:
    """Returns a table's profile, cached until the table or the settings for reading it change."""
    site = site if role == "target" else Site(site.folder)
    with site.bindings() as bound:
        assert bound.pipeline
        store, file = bound.store(role), bound.pipeline.file
        settings = [site.folder / name for name in (PIPELINE_FILE, *file.data, file.source_ddl) if name]
        stored = bound.pipeline.source_settings(table).stored_as(table, store) if role == "source" else table
        version = bound.locations[role], store.fingerprint(stored), file_fingerprint(*settings)
    return _profile(site, role, table, version)


@lru_cache(maxsize=50)
def _profile(site: Site, role: Role, table: str, _: object) -> FullProfile:
    with site.bindings() as bound:
        return full_profile(bound, role, table)
