"""Builds a pipeline's graph by following its dry run, which knows every table's columns at every step."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

from suture.core.column_graph.graph import ANY, ROWS, ColumnName, Lineage, Site
from suture.core.column_graph.scripts import ScriptTracer, StepTracer
from suture.core.column_graph.tables import TracedTables, UnclearError, Uses
from suture.core.errors import SutureError
from suture.core.schema import Role, TableName, fold
from suture.pipeline.bindings import Bindings
from suture.pipeline.definition import PipelineDefinition, PlannedStep
from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.ids.table import tables_given_ids
from suture.pipeline.options import RunOptions
from suture.pipeline.private_text import private_literals
from suture.pipeline.roles import RoleTables
from suture.pipeline.validation import Validation, dry_run
from suture.readers.declared_types import header_of, is_padding, place_columns
from suture.readers.formats import table_name
from suture.steps.base import Context
from suture.steps.load.lineage import can_reject
from suture.steps.load.matching import MAPPING
from suture.steps.load_styles import type_name


def build_graph(folder: Path, options: RunOptions) -> tuple[Lineage, list[str] | None]:
    """Returns the graph and the files that it came from. The files are None after a problem, so it is not cached."""
    pipeline = PipelineDefinition(folder, options.parameters, options.scenarios, options.studies)
    builder = _GraphBuilder(pipeline, Bindings(pipeline.folder, options.bindings, options.spark))
    steps = [planned._replace(step=planned.step.for_inspection()) for planned in pipeline.steps]
    dry_run(pipeline, steps, options, builder.found, builder)
    ddl = [name for name in [pipeline.file.cdm] if name and (pipeline.folder / name).is_file()]
    files = [PIPELINE_FILE, *ddl, *(file for _, footprint in pipeline.steps for file in footprint.files)]
    files += [*pipeline.data.values(), *filter(None, [pipeline.file.source_ddl])]
    return builder.finished(), None if builder.found.problems else files


class _GraphBuilder:
    """Is called before and after each step of a dry run, and has the step add its columns to the graph."""

    _context: Context

    def __init__(self, pipeline: PipelineDefinition, bindings: Bindings) -> None:
        self._pipeline, self._bindings = pipeline, bindings
        self.found, self._graph = Validation(), Lineage(pipeline.file.name)
        self._tables = TracedTables(self._graph, self._describe)
        self._tables.given_ids = {f"target.{n}": str(table.key) for n, table in tables_given_ids(pipeline).items()}
        self._scripts = ScriptTracer(self._tables, pipeline.project.sql.name)
        self._written: set[str] = set()
        self._kept: set[str] = set()
        self._is_finished = False

    def _describe(self, table: str) -> Sequence[str] | None:
        role, _, name = table.partition(".")
        if role not in ("source", "vocab", "target") or self._is_finished:
            return None
        roles = self._context.roles
        # If the table cannot be read, or its role is not bound, it may have any column.
        try:
            if columns := roles.columns(cast(Role, role), name):
                return [column.name for column in columns]
            source = None if role == "target" else roles.source(cast(Role, role), name)
            if source is None:
                return None
            declared = place_columns(source, roles.declared(cast(Role, role), name))
        except SutureError:
            return [ANY]
        named = ((n, label) for n, label in enumerate(header_of(source)) if n in declared or not is_padding(source, n))
        return [declared[n].column.name if n in declared else label for n, label in named]

    def before(self, planned: PlannedStep, context: Context) -> None:
        self._context, footprint = context, planned.footprint
        for name in sorted(footprint.reads | footprint.scans | {TableName("target", n) for n in footprint.writes}):
            is_new = str(name) not in self._tables.given
            if str(name) not in self._tables.views and self._tables.get(str(name)) and name.role == "source" and is_new:
                self._add_filters(name)

    def _add_filters(self, name: TableName) -> None:
        """Records that a column filters its table if its declared type can reject a row, or it names a person."""
        tables, pipeline, table = self._tables, self._pipeline, str(name)
        version, settings = tables.given[table], pipeline.source_settings(name.name)
        written = next((key for key in pipeline.file.sources if table_name(key) == name.name), name.name)
        filters: Uses = self._exclusion_filters(name)
        for column, is_from_ddl in ((d.column, d.is_optional) for d in settings.declared() if can_reject(d.column)):
            words = f"declared {type_name(column)}{', required' * column.required}: a row that does not fit is rejected"
            place = ["source_ddl"] if is_from_ddl else ["sources", written, "columns", column.name]
            site = Site(None, PIPELINE_FILE, pipeline.yaml.line(*place), words)
            filters |= {(node, "filter"): site for node, _ in tables.relation(table).find(column.name) or ()}
        if filters:
            tables.put(table, version._replace(rows=tables.node(table, ROWS, filters, version.rows)))

    def _exclusion_filters(self, name: TableName) -> Uses:
        """Returns the table's person columns and the list's column, which together leave out the excluded persons."""
        if not (persons := cast(RoleTables, self._context.roles).excluded_persons):
            return {}
        listed, columns = persons.settings.source, self._describe(str(name)) or ()
        found = [(name, columns[position]) for position in persons.person_positions(name, columns)]
        words = f"the rows of the persons in {listed} are excluded"
        site = Site(None, PIPELINE_FILE, self._pipeline.yaml.line("exclude_persons"), words)
        found += [(listed, persons.settings.column)] if found else []
        nodes = (self._tables.relation(str(table)).find(column) or () for table, column in found)
        return {(node, "filter"): site for each in nodes for node, _ in each}

    def after(self, planned: PlannedStep, unknowable: set[str]) -> None:
        step, footprint = planned
        tables, position = self._tables, self._pipeline.position(step)

        def at(*place: str, words: str | None = None) -> Site:
            line = self._pipeline.yaml.line("steps", position, step.kind, *place)
            return Site(step.name, PIPELINE_FILE, line, words)

        results = {MAPPING: self.found.mappings[step.name]} if step.name in self.found.mappings else {}
        try:
            step.trace_columns(self._context, StepTracer(tables, self._scripts, step.kind, at, results))
        except (UnclearError, SutureError) as error:
            reason = error.problems[0].what if isinstance(error, SutureError) else str(error)
            site = at(words=f"unknown, since {reason}")
            inputs = tables.everything(map(str, footprint.reads | footprint.scans), site)
            for name in footprint.writes:
                tables.change_unknown(f"target.{name}", inputs, site, may_reshape=False)
                tables.record(f"target.{name}", "unknown", site)
            self._graph.notes.append(f"Step '{step.name}': {site.expression}.")
        for name, effect in footprint.writes.items():
            table = f"target.{name}"
            self._written.add(name)
            if effect == "keep":
                self._kept.add(table)
            is_table = name not in unknowable and table not in tables.views
            if is_table and (columns := self._context.roles.columns("target", name)):
                site = at(words="unknown, since only the engine knows this column")
                tables.correct_columns(table, [column.name for column in columns], site)
                self._graph.required += [ColumnName(table, c.name) for c in columns if c.required]

    def finished(self) -> Lineage:
        graph, tables, cdm = self._graph, self._tables, self._pipeline.project.cdm
        self._is_finished = True
        graph.dialect = self._pipeline.project.sql
        graph.private_literals = sorted(private_literals(self._pipeline))
        standing = {table: version for table, version in tables.standing.items() if not table.startswith("sequence.")}
        graph.first = {table: version.nodes for table, version in tables.given.items()}
        graph.last = {table: version.nodes for table, version in standing.items()}
        # A table that keeps its rows between runs feeds its own first version in the next run.
        for table in self._kept & standing.keys() & tables.given.keys():
            given, last = tables.given[table], standing[table]
            tables.link(last.rows, given.rows, "same")
            for name in given.columns.keys() & last.columns.keys():
                tables.link(last.columns[name], given.columns[name], "same")
        for model in cdm.tables.values() if cdm else ():
            if model.required or model.name in self._written:
                table = f"target.{model.name}"
                graph.required += [ColumnName(table, name) for name, column in model.columns.items() if column.required]
        graph.required = list({(table, fold(name)): ColumnName(table, name) for table, name in graph.required}.values())
        feeding = {(link.source, link.site.step) for link in graph.links}
        graph.mentions = list(dict.fromkeys(m for m in graph.mentions if (m[0], m[1].step) not in feeding))
        problems = [f"The pipeline is not valid: {problem.what}." for problem in self.found.problems]
        unbound = [note for note in self.found.warnings if "is not bound" in note]
        graph.notes = list(dict.fromkeys([*unbound, *problems, *graph.notes]))
        with suppress(SutureError):
            store, names = self._bindings.store("source"), (t[7:] for t in tables.given if t.startswith("source."))
            read = {self._pipeline.source_settings(name).stored_as(name, store) for name in names}
            graph.unread = [f"source.{name}" for name in store.tables() if name not in read]
        return graph
