"""The column lineage of a `load:` step."""

from suture.core.column_graph.graph import ANY, MOST_RECODES_NAMED, ColumnName, Site
from suture.core.column_graph.queries import ColumnScope
from suture.core.column_graph.scripts import StepTracer
from suture.core.column_graph.tables import Relation, TracedTables, Uses, all_used, merged, used
from suture.core.errors import listed
from suture.core.schema import Column, bare, fold
from suture.core.sql.script import Script
from suture.steps.base import Context
from suture.steps.load.matching import FieldMapping, TableMapping
from suture.steps.load.settings import LoadSettings
from suture.steps.load_styles import Into


def can_reject(column: Column) -> bool:
    """Whether a cell could fail to fit this column, and so get its row rejected."""
    return column.type != "text" or bool(column.length) or column.required


def trace_write(tables: TracedTables, into: Into, columns: dict[str, Uses], rows: Uses, site: Site) -> None:
    """Adds a write to the graph, in one of the load styles that loads and Python models share."""
    table, keys = f"target.{into.table}", set(map(bare, into.key))
    stored = tables.relation(table) if tables.get(table) and into.style != "replace" else None
    if keys:
        # Unless `wins` is set, rows that share a key are rejected if they differ in anything.
        deciding = [uses for name, uses in columns.items() if bare(name) in keys or name == ANY or not into.wins]
        deciding += [uses for name, uses in (stored.columns if stored else ()) if bare(name) in keys]
        rows = merged(rows, all_used(deciding, "filter", site._replace(expression=f"key: {', '.join(into.key)}")))
    if into.style == "replace":
        tables.empty(table)
    tables.change(table, columns, rows, site)


class LoadEdges:
    def __init__(self, load: LoadSettings, context: Context, tracer: StepTracer) -> None:
        self._load, self._context = load, context
        self._tables, self._scripts, self._at = tracer.tables, tracer.scripts, tracer.at
        self._source = tracer.tables.relation(str(load.source), as_delivered=load.source.role != "target")
        self._declared = {bare(entry.column.name): entry.column for entry in context.roles.declared(*load.source)}
        self._mapped = {bare(name): name for name in load.map}
        cdm, table = context.project.cdm, load.table
        model = cdm.tables[table].columns.values() if cdm and table in cdm.tables else ()
        defined = [entry.column(name) for name, entry in load.columns.items()]
        columns = (*(context.roles.columns("target", table) or ()), *model, *defined)
        self._required = {bare(column.name) for column in columns if column.required}

    def trace(self, mapping: TableMapping) -> None:
        load, at = self._load, self._at
        columns = {field.target: self._field(field) for field in mapping.fields}
        rows = [self._source.rows]
        for field in mapping.fields:
            if self._can_reject(field):
                rows.append(used(columns[field.target], "filter", at("load", words=f"must fit {field.target}")))
        if load.filter:
            site = at("load", "filter", words=load.filter)
            rows.append(used(self._expression(load.filter, site), "filter", site))
        for key in load.sort:
            names = {bare(key), bare(key.strip().rpartition(" ")[0])}
            sorting = (uses for name, uses in columns.items() if bare(name) in names)
            rows.append(all_used(sorting, "order", at("load", "sort", words=f"sort: {key}")))
        if load.distinct:
            rows.append(all_used(columns.values(), "group", at("load", "distinct", words="distinct: true")))
        if load.style == "append":
            site = at("load", "style", words="a delivery with the same cells as an earlier one is skipped")
            rows.append(used(self._source.values, "filter", site))
        site = at("load", words=f"{load.style} from {load.source}")
        trace_write(self._tables, load, columns, merged(*rows), site)
        self._tables.record(mapping.target, "load", site)
        needed = (field.target for field in mapping.fields if bare(field.target) in self._required)
        self._tables.graph.required += [ColumnName(mapping.target, name) for name in needed]

    def _can_reject(self, field: FieldMapping) -> bool:
        declared = (self._declared.get(bare(name)) for name in field.sources)
        return (
            field.target_type not in ("text", field.source_type)
            or field.how == "recode"
            or bare(field.target) in self._required
            or any(column and can_reject(column) for column in declared)
        )

    def _field(self, field: FieldMapping) -> Uses:
        written = self._mapped.get(bare(field.target))
        place = ("load", "map", written) if written else ("load", "columns", field.target)
        if field.expression:
            return self._expression(field.expression, self._at(*place, words=field.expression))
        site = self._at(*place, words="matched by name" if field.how == "name" else "copied")
        if (settings := self._load.map.get(written or "")) and settings.recode is not None:
            recodes = tuple((str(old or "blank"), str(new or "blank")) for old, new in settings.recode.items())
            words = listed([f"{old} to {new}" for old, new in recodes], MOST_RECODES_NAMED)
            site = site._replace(expression=f"recode: {words}", recodes=recodes)
        return all_used(map(self._source.need, field.sources), "value", site)

    def _expression(self, text: str, site: Site) -> Uses:
        """Traces an expression, which may spell the source's columns without their spaces and punctuation."""
        statement = Script(f"SELECT (\n{text}\n)", "", self._context.sql).statements[0]
        assert statement.tree
        self._scripts.check_calls(statement.calls)
        alike = {bare(name): uses for name, uses in self._source.columns}
        source = Relation(self._source.columns, other=lambda name: alike.get(bare(name)))
        scope = ColumnScope(tables=[(fold(self._load.source.name), source)])
        return self._scripts.queries(site).expressions.value(statement.tree.expressions[0], scope)
