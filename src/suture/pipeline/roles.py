"""Gives the engine the tables that steps read, and answers steps' questions about them."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, cast

from suture.backends.engine import Engine
from suture.backends.folder import Files
from suture.backends.messages import words_in
from suture.backends.store import TargetStore
from suture.core.cdm import Cdm
from suture.core.errors import Problem, ScriptError, SutureError, near_name
from suture.core.origins import HIDDEN, LINE, refuse_reserved_columns
from suture.core.plan import LEDGER, Decide, Names, Note, Operation, Plan, Results, Row, Statement, Write
from suture.core.schema import Column, ReadOptions, Role, Source, TableName, fold
from suture.core.sql import Dialect
from suture.pipeline.bindings import Bindings
from suture.pipeline.scope import inputs_of
from suture.pipeline.source_keys import SourceKeys, require_key_for_deletions
from suture.pipeline.state import TargetState
from suture.pipeline.tracking import Delivery
from suture.readers.cells import Cells
from suture.readers.declared_types import (
    Declared,
    TypedRows,
    WithUnknowns,
    header_of,
    is_padding,
    place_columns,
    refuse_repeated_names,
    stored_types,
)
from suture.readers.formats import has_table_extension, table_name
from suture.readers.inputs import header_verdict, no_header
from suture.readers.ledger import Accounting, Ledger
from suture.readers.row_filters import FilteredTable, IdColumns, OnlyIds, WithFaults, WithoutIds
from suture.readers.row_origins import RowOrigins
from suture.readers.staging import stage_sources
from suture.readers.table import KeyedTable, TypedTable, innermost
from suture.steps.base import Footprint

if TYPE_CHECKING:
    from suture.pipeline.definition import PipelineDefinition
    from suture.pipeline.exclusion.persons import ExcludedPersons
    from suture.pipeline.sampling import Sample
    from suture.steps.source_settings import SourceSettings


class TextImport(NamedTuple):
    """A table that must be read as text, so that its cells are typed and its rows are counted in the ledger."""

    table: TableName
    source: Source
    columns: dict[int, Declared]
    is_copied: bool = False
    """Whether the engine has the table already, so that its rows are only counted."""


class RoleTables:
    def __init__(self, pipeline: "PipelineDefinition | None", bindings: Bindings, engine: Engine) -> None:
        self._pipeline, self._bindings, self._engine = pipeline, bindings, engine
        self.workers, self.keys = engine.workers, SourceKeys(engine)
        self.opened: dict[str, dict[str, str]] = {}
        """The columns, with their stored types, of each source table that has been opened."""
        self.earlier_states: list[TargetState] = []
        """In a run, the states of the targets whose excluded persons must stay out."""
        self._files: dict[str, str] = {}
        """The file or table that each source table was found in."""
        self._in_place: set[Role] = set()
        self._with_rejected_keys: set[str] = set()
        self._unlimited_numbers: dict[str, set[str]] = {}
        """For each target table, the columns that hold numbers of any length in the target, but not in staging."""

    def _settings(self, table: str) -> "SourceSettings":
        from suture.steps.source_settings import SourceSettings

        return self._pipeline.source_settings(table) if self._pipeline else SourceSettings()

    def included_tables(self, role: Role) -> Mapping[str, str]:
        """Returns the tables listed under `data:`. They take the place of source tables with the same names."""
        return self._pipeline.data if self._pipeline and role == "source" else {}

    def is_bound(self, role: Role, name: str) -> bool:
        return role in self._bindings.locations or name in self.included_tables(role)

    @cached_property
    def excluded_persons(self) -> "ExcludedPersons | None":
        if not (self._pipeline and (settings := self._pipeline.file.exclude_persons)):
            return None
        from suture.pipeline.exclusion.history import History
        from suture.pipeline.exclusion.keys import Keys
        from suture.pipeline.exclusion.persons import ExcludedPersons

        states = self.earlier_states or self._published_state(self._pipeline.file.name)
        history = History(Keys(self._pipeline.folder), *(state.excluded for state in states))
        return ExcludedPersons(self._pipeline, settings, self, history)

    def _published_state(self, pipeline: str) -> list[TargetState]:
        """Outside a run nothing is published, so the source can be read even if the target cannot."""
        with suppress(SutureError):
            if self._engine.purpose != "dry_run" and isinstance(target := self._bindings.store("target"), TargetStore):
                return [TargetState.read(target.published().state, pipeline)]
        return []

    @cached_property
    def sample(self) -> "Sample | None":
        if not (self._pipeline and self._bindings.sample_size) or self._engine.purpose == "dry_run":
            return None
        from suture.pipeline.sampling import Sample

        return Sample(self._pipeline, self._bindings.sample_size, self)

    def _sampled_ids(self, table: str, source: Source | None = None) -> IdColumns:
        """Returns the ids of which a row must have one to be read at all. Without any, every row is read."""
        if not (self.sample and table in self.sample.tables):
            return {}
        if source:
            self.sample.use(table, source)
        return self.sample.columns_of(table)

    def in_sample(self, table: str, source: Source) -> Source:
        return OnlyIds(source, ids) if (ids := self._sampled_ids(table, source)) else source

    def _excluded_ids(self, table: str, source: Source | None = None) -> IdColumns:
        """Returns the ids whose rows no step may see in a source table. A dry run reads no rows."""
        if self._engine.purpose == "dry_run" or not (persons := self.excluded_persons):
            return {}
        if source:
            persons.use(table, self._with_unknowns(table, source))
        return persons.columns_of(table)

    def table(self, role: Role, name: str) -> str:
        return self._engine.table(role, name)

    def stored_order(self, role: Role, name: str) -> str:
        return self._engine.stored_order(role, name)

    def tables(self, role: Role) -> Sequence[str]:
        if role == "target":
            return [name for name, kind in self._engine.objects(role).items() if kind in ("table", "view")]
        stored = self._bindings.store(role).tables() if role in self._bindings.locations else []
        return list(dict.fromkeys([*stored, *self.included_tables(role)]))

    def columns(self, role: Role, name: str) -> Sequence[Column] | None:
        columns = self._engine.columns(role, name)
        if columns and role == "target" and (unlimited := self._unlimited_numbers.get(name)):
            return [c._replace(bits=128) if c.name.lower() in unlimited else c for c in columns]
        return columns

    def find_unlimited_numbers(self, tables: Collection[str], cdm: Cdm | None) -> None:
        """Finds the site's columns that hold numbers of any length, except those that the CDM defines as floats."""
        for table, names in self._bindings.target.unlimited_numbers(tables).items():
            model = cdm.tables.get(table) if cdm else None
            cdm_floats = {name for name, column in model.columns.items() if column.type == "float"} if model else set()
            if unlimited := set(names) - cdm_floats:
                self._unlimited_numbers[table] = unlimited

    def refuse_rounding(self, statement: Statement) -> None:
        """Refuses a statement that would round, in staging, a number that the target's column can hold exactly."""
        for table in self._unlimited_numbers:
            from suture.core.sql.rounding import rounding_queries

            columns = self.columns("target", table) or ()
            names = [column.name.lower() for column in columns]
            for column in (c for c in columns if c.bits > 64 and c.type in ("float", "decimal")):
                for query in rounding_queries(statement.text, self._engine.dialect, table, names, column):
                    if query is None or self._finds_rows(query, statement):
                        kept = "a float" if column.type == "float" else f"{column.scale} decimal places"
                        what = f"a value for target.{table}.{column.name} {'would' if query else 'could'} be rounded"
                        remedy = "round or cast the value yourself" if query else "use a plain INSERT, UPDATE or MERGE"
                        advice = f"State the column's digits, as in NUMERIC(38, 20), or {remedy}."
                        raise ScriptError(Problem(f"{what} to {kept}", statement.file, statement.line, advice=advice))

    def _finds_rows(self, query: str, statement: Statement) -> bool:
        from suture.core.sql.tokens import code_words

        words = code_words(query, self._engine.dialect.name)
        values = {name: value for name, value in statement.parameters.items() if name.lower() in words}
        if (rows := self._engine.execute(check := statement._replace(text=query, parameters=values))) is not None:
            return rows > 0
        # Spark does not count a query's rows. The query is valid, so this fails only if it returns a row.
        try:
            self._engine.execute(check._replace(text=f"SELECT raise_error('rounded') FROM ({query}) found"))
        except ScriptError:
            return True
        return False

    def declared(self, role: Role, name: str) -> Sequence[Declared]:
        return self._settings(name).declared() if role == "source" else []

    def query(self, statement: Statement) -> str:
        return self._engine.query(statement)

    def fetch(self, query: str) -> list[Row]:
        return self._engine.fetch(query)

    def source(self, role: Role, name: str, wanted: Collection[str] = ()) -> Source | None:
        if role == "source":
            return self._for_steps(name, wanted)
        if role != "target":
            return self.open_stored(role, name, wanted)
        source = self._engine.source(role, name) if self.columns(role, name) else None
        if isinstance(source, TypedTable):
            source.hide(set(HIDDEN).difference(wanted))
        return source

    def open_stored(self, role: Role, name: str, wanted: Collection[str] = ()) -> Source | None:
        """Opens a table where its role is bound. Unlike `source`, it gives the published target, not staging.

        It also gives the rows of excluded persons.
        """
        if role != "source":
            return self._bindings.store(role).open_for(self.workers, name, ReadOptions(), wanted)
        source = self.stored_source(name, wanted)
        return source and self._with_unknowns(name, self.in_sample(name, source))

    def _for_steps(self, name: str, wanted: Collection[str] = ()) -> Source | None:
        """Opens a source table without the rows of excluded persons, and with its rejected keys marked."""
        from suture.steps.load.matching import delivered_types

        if (source := self.stored_source(name, wanted)) is None:
            return None
        if self._pipeline:
            refuse_reserved_columns(source.columns, source.origin)
        self.opened[name], key = delivered_types(source), self._settings(name).key
        if self._pipeline:
            require_key_for_deletions(name, source, key)
        source = self.in_sample(name, source)
        if excluded := self._excluded_ids(name, source):
            source = WithoutIds(source, excluded)
        if key and (faults := self.keys.faults(name, self._with_unknowns(name, source), key)):
            source = WithFaults(source, faults)
            self._with_rejected_keys.add(name)
        return self._with_unknowns(name, source)

    def _with_unknowns(self, name: str, source: Source) -> Source:
        settings = self._settings(name)
        by_column = {position: d.unknown_values for position, d in place_columns(source, settings.declared()).items()}
        unknowns = {n: (*settings.unknown_values, *by_column.get(n, ())) for n in range(len(source.columns))}
        return WithUnknowns(source, unknowns) if any(unknowns.values()) else source

    def stored_source(self, name: str, wanted: Collection[str] = (), *, checks_header: bool = True) -> Source | None:
        """Opens a source table without applying its declared columns, so it works even if one is missing."""
        settings, file = self._settings(name), self.included_tables("source").get(table_name(name))
        store = Files(self._pipeline.project.path(file)) if self._pipeline and file else self._bindings.store("source")
        stored = settings.stored_as(name, store)
        options = replace(settings.read_options(name), servers=self._own_servers.get(name))
        source = store.open_for(self.workers, stored, options, {*wanted, *settings.columns, *settings.key})
        if source is None and settings.elements and settings.optional:
            from suture.readers.formats.json.fhir import ResourceTable

            source = ResourceTable([], options, name)
        if source is None:
            return None
        self._files[name] = source.origin
        if checks_header and options.header_line is None and not isinstance(source, KeyedTable):
            self._refuse_doubtful_header(source)
        return source

    @cached_property
    def _own_servers(self) -> dict[str, Sequence[str]]:
        """For each source table that steps read, the FHIR servers that its settings name, or else any table's."""
        # A pipeline with a faulty step cannot run, but its source can still be looked at.
        with suppress(SutureError):
            if pipeline := self._pipeline:
                named = [server for settings in pipeline.sources.values() for server in settings.servers]
                tables = (name for role, name in inputs_of(pipeline.steps) if role == "source")
                return {name: self._settings(name).servers or named for name in tables}
        return {}

    def _refuse_doubtful_header(self, source: Source) -> None:
        """Refuses a first row that may be data, unless the pipeline's author has used one of its cells as a name."""
        # Single letters are names, and a row or two do not show what a column's values are like.
        has_words = len(source.sample) > 2 and any(len(name) > 1 for name in source.columns)
        if self._pipeline and header_verdict(source, doubts_lower_case=has_words) in ("unclear", "prose"):
            written = words_in(self._pipeline.authored_text)
            if not any(words <= written for words in map(words_in, source.columns) if words):
                raise no_header(source, "unclear")

    def delivered(self, name: str) -> Source | None:
        """Opens a source table to list its columns, reusing the engine's connection to the source if it has one."""
        if "source" in self._in_place and self.columns("source", name):
            return self._engine.source("source", name)
        return self.stored_source(name)

    def measure(self, delivery: Delivery) -> None:
        """Fills in the file and the number of rows of a source table that steps name, and that none has counted."""
        name = delivery.table
        if self._engine.columns("source", name):
            delivery.read = int(self.fetch(f"SELECT count(*) FROM {self.table('source', name)}")[0][0])
        # A step that has not been run must not fail the run.
        with suppress(SutureError):
            if (delivery.read is None or name not in self._files) and (source := self.stored_source(name)):
                source = self.in_sample(name, source)
                delivery.read = self._engine.count_rows(source) if delivery.read is None else delivery.read
        delivery.file = self._files.get(name, name)

    def explained(self, error: SutureError, footprint: Footprint) -> Sequence[Problem]:
        """Adds a suggestion to a missing-table error. The engine cannot, as it has only the tables that steps name."""
        first, *others = error.problems
        for table in sorted(footprint.reads - footprint.optional) if isinstance(error, ScriptError) else ():
            if table.role != "target" and table.name in first.what.lower() and self.columns(*table) is None:
                missing = absence(table, self.tables(table.role), self._engine.dialect)
                return missing._replace(file=first.file, line=first.line), *others
        return error.problems

    def read_keys(self, tables: Iterable[str]) -> None:
        """Reads the keys of those of these source tables that declare one."""
        for name in sorted(tables):
            if self._settings(name).key and self.is_bound("source", name):
                self._for_steps(name)

    def provide(self, role: Role, names: Collection[str], *, rows: bool = True) -> list[TextImport]:
        """Gives the engine a role's typed tables, and returns those that must first be read as text."""
        included = self.included_tables(role).keys() & set(names)
        if not (names := names if role in self._bindings.locations else included):
            return []
        settings = {name: self._settings(name) for name in names if role == "source"}
        retyped = {name for name, each in settings.items() if each.columns or each.unknown_values or each.file}
        self.read_keys(settings)
        is_filtered = any(
            name in self._with_rejected_keys or self._excluded_ids(name) or self._sampled_ids(name) for name in settings
        )
        if not (retyped or included or is_filtered) and self._engine.read_in_place(
            role, self._bindings.store(role).location
        ):
            self._in_place.add(role)
            for name in settings if self._pipeline else ():
                refuse_reserved_columns((c.name for c in self._engine.all_columns(role, name) or ()), f"{role}.{name}")
            return []
        self._engine.create(role, {})
        imports = []
        for name in sorted(names):
            source = self.source(role, name)
            if source:
                self._refuse_repeated_names(TableName(role, name), source)
            if isinstance(source, TypedTable) and name not in retyped:
                self._engine.copy_in(role, name, source, rows=rows)
            elif source and isinstance(table := innermost(source), TypedTable) and name not in retyped:
                self._copy_filtered(name, table, source)
                if isinstance(source, WithFaults):
                    key = place_columns(source, [Declared(Column(column)) for column in settings[name].key])
                    imports.append(TextImport(TableName(role, name), source, key, is_copied=True))
            elif source:
                declared = place_columns(source, settings[name].declared()) if name in settings else {}
                stored = stored_types(source)
                columns = {
                    n: declared.get(n) or Declared(stored.get(n, Column(""))._replace(name=label))
                    for n, label in enumerate(header_of(source))
                    if n in declared or not is_padding(source, n)
                }
                imports.append(TextImport(TableName(role, name), source, columns))
        return imports

    def _copy_filtered(self, name: str, table: TypedTable, source: Source) -> None:
        """Copies a typed table without its excluded and rejected rows. Reading it as text could change other cells."""
        portable = cast(TypedTable, self.workers.portable(table))
        rejected = source.lines if isinstance(source, WithFaults) else None
        filtered = FilteredTable(portable, self._excluded_ids(name), rejected, self._sampled_ids(name))
        self._engine.copy_in("source", name, filtered)
        self._engine.hide_lines(name, as_table=bool(self._pipeline and self._pipeline.needs_sources_as_tables))

    def _refuse_repeated_names(self, table: TableName, source: Source) -> None:
        """Refuses a repeated column name that a step uses, because the step would silently get the first one."""
        if not self._pipeline or len(set(map(fold, source.columns))) == len(source.columns):
            return
        project = self._pipeline.project
        if steps := [planned for planned in self._pipeline.examine()[0] if table in planned.footprint.reads]:
            files = [file for _, footprint in steps for file in footprint.files if not has_table_extension(file)]
            text = fold(" ".join([*map(project.text, files), *(repr(step) for step, _ in steps)]))
            # `place_columns` already checks the declared columns.
            declared = {fold(each.column.name) for each in self.declared(*table)}
            refuse_repeated_names(
                source, lambda name: name not in declared and bool(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", text))
            )


def absence(table: TableName, present: Iterable[str], sql: Dialect) -> Problem:
    """Describes a missing table, and suggests a similar name if there is one."""
    advice = "Check its name and its role's binding." + " You may need to run first." * (table.role == "target")
    if near := near_name(table.name, present):
        advice = f"Did you mean {table.role}.{sql.quote(near)}?"
    return Problem(f"there is no table {table}", advice=advice)


def plan_imports(imports: Sequence[TextImport], sql: Dialect, names: Names, numbered: Collection[TableName]) -> Plan:
    """Plans to write each table as `role.name`, leaving out the rows that do not fit their types.

    The tables in `numbered` get each row's line as a last column.
    """
    typed = {
        table: TypedRows(Cells(sql, number, table.name, source), columns)
        for number, (table, source, columns, _) in enumerate(imports)
    }
    copied = {text.table for text in imports if text.is_copied}
    sources = [rows.cells for rows in typed.values()]

    def write() -> Plan:
        accounting = Accounting(sql, names, sources)
        plan: list[Operation] = [accounting.label_table()]
        for table, rows in typed.items():
            cells, problem = rows.cells, rows.problem
            valid = f"FROM {cells.relation} r WHERE fault IS NULL" + (f" AND {problem} IS NULL" if problem else "")
            accounting.loaded(cells, f"SELECT line {valid}", distinct=True)
            if problem:
                accounting.problems(
                    f"(SELECT * FROM {cells.relation} r WHERE fault IS NULL)", str(cells.number), "line", problem, ""
                )
            if table in copied:
                continue
            values = ", ".join(
                f"{rows.reading(n).value} AS {sql.quote(d.column.name)}" for n, d in rows.columns.items()
            )
            # The join that parses unusual dates may shuffle the rows, but scripts may rely on the file's order.
            order = "" if cells.relation == cells.table else " ORDER BY r.line"
            columns = [d.column for d in rows.columns.values()] + [Column(LINE, "integer")] * (table in numbered)
            plan.append(Write(str(table), f"SELECT {values}, r.line AS {LINE} {valid}{order}", columns))

        def account(results: Results) -> Plan:
            left_out = (accounting.left_out(results, typed[table].cells, RowOrigins(table.name)) for table in numbered)
            return [Note(LEDGER, Ledger(accounting.accounts(results))), *left_out]

        return [*plan, *accounting.plan(), Decide(account)]

    return stage_sources(sources, names, write)
