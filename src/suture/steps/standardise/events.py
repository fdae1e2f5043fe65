"""Opens the events of a `standardise` step, and links them to the persons, visits and providers of earlier steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import pyarrow as pa

from suture.core.cdm import PERSON_IDS, Table
from suture.core.errors import InputError, PipelineError, Problem, ScriptError, did_you_mean
from suture.core.origins import LINE, ORIGIN
from suture.core.plan import DELIVERIES, Check, Drop, Follow, Operation, Plan, Results, Stage, Statement
from suture.core.reasons import Reason
from suture.core.schema import ReadOptions, Role, TableName, bare, fold
from suture.core.sql import numbers
from suture.readers.cells import Cells, Use
from suture.readers.declared_types import Declared, TypedRows, place_columns
from suture.readers.formats import table_name
from suture.readers.row_origins import RowOrigins
from suture.readers.staging import stage_sources
from suture.steps.base import Context, Footprint, Project
from suture.steps.cdm_tables import cdm_of, person_pairs
from suture.steps.standardise.declaration import DOMAINS, IdLink, StandardiseSettings

if TYPE_CHECKING:
    from suture.core.sql.script import ScriptStatement


def event_tables(project: Project, declared: StandardiseSettings) -> dict[str, Table]:
    """The CDM's tables that events can go to. A site's own CDM may lack some of the seven."""
    tables = cdm_of(project, "standardise").tables
    for name in (declared.default_table, *["observation"] * bool(declared.as_values)):
        if name not in tables:
            raise PipelineError(Problem(f"the CDM has no table '{name}'", advice="Give the whole DDL file."))
    return {name: tables[name] for name in DOMAINS if name in tables}


def table_of_events(declared: StandardiseSettings) -> TableName | None:
    role, _, name = (declared.table or "").partition(".")
    return TableName(cast(Role, role.lower()), table_name(name)) if name else None


def query_file(declared: StandardiseSettings) -> str | None:
    return declared.query if declared.query and declared.query.lower().endswith(".sql") else None


def query_of_events(declared: StandardiseSettings, project: Project) -> ScriptStatement:
    from sqlglot import exp

    from suture.core.sql.script import Script

    file = query_file(declared)
    script = Script(project.text(file) if file else declared.query or "", file or "", project.sql)
    if problems := [*script.problems, *(s.syntax_error for s in script.statements if s.syntax_error)]:
        raise ScriptError(*problems)
    statement = script.statements[0] if len(script.statements) == 1 else None
    if not statement or not isinstance(statement.tree, exp.Query) or statement.writes:
        advice = "Make a table of the events in a SQL step, and name it in `from`."
        raise ScriptError(Problem("`query` takes one SELECT", file, advice=advice))
    if problems := project.unknown_parameters(statement.parameters, file, statement.line if file else None):
        raise ScriptError(*problems)
    return statement


def events_footprint(declared: StandardiseSettings, project: Project) -> Footprint:
    if (table := table_of_events(declared)) is None:
        files = [file] if (file := query_file(declared)) else []
        query = query_of_events(declared, project)
        return Footprint(reads=set(query.reads), files=files, parameters=set(query.parameters))
    return Footprint(scans={table}) if table.role == "source" else Footprint(reads={table})


class _QuerySource:
    """A query that takes the place of a `Source`. Its rows never leave the engine."""

    sample: Sequence[Sequence[str]] = ()
    size = position = 0
    options = ReadOptions(declared_in="sources, with the column's type declared")
    has_numeric_cells = True

    def __init__(self, origin: str, query: Statement, columns: Sequence[str] | None) -> None:
        """If `columns` is None, any column name is accepted here, and the engine refuses those that do not exist."""
        self.origin, self.query, self.is_open, self.columns = origin, query, columns is None, list(columns or ())

    def read(self, columns: Sequence[int], threads: int | None = None) -> Iterator[pa.RecordBatch]:
        raise TypeError("these rows are staged by a query")


class EventInput:
    """The events to standardise. Ask for columns with `use` and `need`, then read `cells` after `stage_sources`."""

    def __init__(
        self, context: Context, declared: StandardiseSettings, cells: Cells, types: Sequence[Declared] = ()
    ) -> None:
        self._context, self._line, self.cells = context, declared.line, cells
        self._setting = "standardise", "query" if declared.query else "from"
        self._followed, self._texts = context.names("followed"), context.names("texts")
        self.typed = TypedRows(cells, place_columns(cells.source, types))
        """The column types declared under `sources:`. A row that fails them is rejected here, as it is for scripts."""

    @classmethod
    def open(cls, context: Context, declared: StandardiseSettings, step: str) -> EventInput | None:
        """Opens the events. Returns None if their table is optional and absent."""
        roles, table = context.roles, table_of_events(declared)
        if table is None:
            source = _query_source(context, declared, step)
            return cls(context, declared, Cells(context.sql, 0, step, source))
        if table.role == "source":
            wanted = [name for name in (*declared.code, *(declared.start or ()), *declared.person.column) if name]
            if table_source := roles.source("source", table.name, wanted):
                return cls(context, declared, Cells(context.sql, 0, table.name, table_source), roles.declared(*table))
        elif columns := roles.columns(*table):
            query = Statement(f"SELECT * FROM {table.role}.{context.sql.quote(table.name)}", "", 1, {})
            source = _QuerySource(str(table), query, [column.name for column in columns])
            return cls(context, declared, Cells(context.sql, 0, str(table), source))
        if declared.optional:
            return None
        advice = did_you_mean(table.name, roles.tables(table.role))
        raise PipelineError(Problem(f"the {table.role} has no table '{table.name}'", advice=advice))

    def use(self, names: Sequence[str | None] | None, *uses: Use) -> int | None:
        """Marks the first of these columns that exists as used, and returns its position. None if it is optional."""
        source = self.cells.source
        for name in names or [None]:
            if name is None:
                return None
            if isinstance(source, _QuerySource) and source.is_open and fold(name) not in map(fold, source.columns):
                source.columns.append(name)
            positions = _positions(source.columns, name, fold) or _positions(source.columns, name, bare)
            if len(positions) > 1:
                raise InputError(Problem(f"it has two columns called '{name}'", source.origin, advice="Rename one."))
            if positions:
                for use in uses:
                    self.cells.use(positions[0], use, name)
                return positions[0]
        first = str((names or [""])[0])
        advice = did_you_mean(first, source.columns) or "Fix the column's name in the step, or in the source."
        raise PipelineError(Problem(f"{source.origin} has no column '{first}'", advice=advice))

    def need(self, names: Sequence[str | None], *uses: Use) -> int:
        return cast(int, self.use([name for name in names if name] or [""], *uses))

    def stage_sources(self, then: Callable[[], Plan]) -> Plan:
        cells, staging = self.cells, list[Operation]()
        if isinstance(cells.source, _QuerySource):
            staging += self._as_text(cells.source, sorted(cells.uses))
            cells.query = f"SELECT * FROM {self._texts}"
        return [*staging, *stage_sources([cells], self._context.names, then)]

    def origins(self, results: Results) -> RowOrigins:
        """Returns where the staged events come from. A dry run leaves that out of its plan, which people read."""
        if self._context.dry_run:
            return RowOrigins()
        if not isinstance(self.cells.source, _QuerySource):
            return RowOrigins(self.cells.name)
        relation = f"(SELECT line AS {LINE}, {ORIGIN} FROM {self._texts})"
        return RowOrigins(relation=relation, tables=results.get(DELIVERIES, {}))

    def _as_text(self, source: _QuerySource, positions: Sequence[int]) -> Plan:
        """Stages the query's rows as text, with line numbers.

        A query's rows have no order, so without `line` they are numbered by their values. Rows that tie are equal in
        every column that is used, so the result is the same on every run. Their origins then decide.
        """
        sql, table, names = self._context.sql, self._texts, [f"c{n}" for n in positions]
        texts = {n: sql.cast(sql.quote(source.columns[n]), "text") for n in positions}
        cells = ", ".join(f"nullif(trim({text}), '') AS c{n}" for n, text in texts.items())
        line = f"{sql.cast(sql.quote(self._line), 'text')} AS n, " if self._line else ""
        follow = Follow(self._followed, source.query, f"{line}{cells}", self._setting)
        rows = f"SELECT * FROM {follow.table}"
        if self._line:
            number = numbers.integer(sql, "n")
        else:
            rows, number = sql.numbered(rows, [*(f"{sql.bytewise(name)} NULLS LAST" for name in names), ORIGIN]), "n"
        columns = f"{number} AS line, {sql.null('integer')} AS fault, {', '.join(names)}"
        plan: Plan = [follow, Stage(table, f"SELECT {columns}, {ORIGIN} FROM ({rows}) q"), Drop(follow.table)]
        if not self._line:
            return plan
        problem = Problem(f"`line` needs distinct integers, which '{self._line}' does not hold", advice="Leave it out.")
        repeated = f"SELECT 1 FROM {table} GROUP BY line HAVING count(*) > 1 OR line IS NULL LIMIT 1"
        return [*plan, Check(repeated, lambda _: PipelineError(problem))]


def _positions(columns: Sequence[str], name: str, plain: Callable[[str], str]) -> list[int]:
    return [n for n, column in enumerate(columns) if plain(column) == plain(name)]


def _query_source(context: Context, declared: StandardiseSettings, step: str) -> _QuerySource:
    from sqlglot import exp

    statement, file = query_of_events(declared, context.project), query_file(declared)
    values = {name: context.project.parameters[name] for name in statement.parameters}
    tree, query = cast(exp.Query, statement.tree), Statement(statement.text, file or "", statement.line, values)
    return _QuerySource(file or f"the query of '{step}'", query, None if tree.is_star else tree.named_selects)


class Linked(NamedTuple):
    id: str
    table: str
    by: str
    unknown: Reason

    def as_declared(self, link: IdLink) -> Linked:
        return self._replace(table=(link.table or self.table).lower().removeprefix("target."), by=link.by or self.by)


LINKS = {
    "person": Linked("person_id", "person", "person_source_value", Reason.UNKNOWN_PERSON),
    "visit": Linked("visit_occurrence_id", "visit_occurrence", "visit_source_value", Reason.UNKNOWN_VISIT),
    "provider": Linked("provider_id", "provider", "provider_source_value", Reason.UNKNOWN_PROVIDER),
}


def link_reads(linked: Linked) -> set[TableName]:
    return {TableName("target", name) for name in (linked.table, *[PERSON_IDS] * (linked == LINKS["person"]))}


def join_link(context: Context, linked: Linked, events: str, cell: str) -> tuple[Plan, str]:
    """Returns the plan that gathers the ids, and a join that gives each event its id. The join's alias is `linked.id`.

    If the linked table has a `person_id`, that must match too, so that no event is put in another person's visit.
    """
    sql, roles, repeats, alias = context.sql, context.roles, context.names("repeats"), linked.id
    columns = {fold(column.name): column.name for column in roles.columns("target", linked.table) or ()}
    for name in (linked.id, linked.by):
        if fold(name) not in columns:
            lacking = f"target.{linked.table} has no column" if columns else "the target has no table"
            what = f"{lacking} '{name if columns else linked.table}'"
            raise PipelineError(Problem(what, advice=did_you_mean(name, columns)))
    is_personal = "person_id" in columns and linked.id != "person_id"
    owner = "person_id" if is_personal else "0"
    written = f"trim({sql.cast(sql.quote(columns[fold(linked.by)]), 'text')})"
    table = roles.table("target", linked.table)
    pairs = f"SELECT {written} AS written, {owner} AS owner_id, {linked.id} AS id FROM {table}"
    if linked == LINKS["person"]:
        pairs = f"SELECT written, 0 AS owner_id, person_id AS id FROM ({person_pairs(roles, written)}) q"
    # Nearly every row has a value of its own. Finding the others by a hash is much quicker than grouping them all.
    hashed = f"(SELECT p.*, {sql.hash(['written', 'owner_id'])} AS hashed FROM ({pairs}) p)"
    is_repeated = f"hashed IN ({sql.repeated(hashed, ['hashed'])})"
    grouped = f"""
        SELECT hashed, written, owner_id, min(id) AS id, max(id) AS other_id
        FROM {hashed} p WHERE {is_repeated} GROUP BY 1, 2, 3"""
    singles = f"{hashed} p WHERE NOT EXISTS (SELECT 1 FROM {repeats} g WHERE g.hashed = p.hashed)"
    ids = f"(SELECT written, owner_id, id FROM {singles} UNION ALL SELECT written, owner_id, id FROM {repeats})"
    is_ambiguous = f"{cell} IN (SELECT written FROM {repeats} WHERE id <> other_id)"
    problem = Problem(
        f"rows of target.{linked.table} share a {linked.by}, so an event could belong to either",
        advice="Give each one row, or name another column with `by`.",
    )
    plan: Plan = [
        Stage(repeats, grouped),
        Check(f"SELECT 1 FROM {events} WHERE {is_ambiguous} LIMIT 1", lambda _: PipelineError(problem)),
    ]
    same_person = f" AND {alias}.owner_id = person_id.id" if is_personal else ""
    return plan, f" LEFT JOIN {ids} {alias} ON {alias}.written = r.{cell}{same_person}"
