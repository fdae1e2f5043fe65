"""The ETL specification: for each table of the target, its sources, field mappings and logic, as one HTML page."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from suture.core.column_graph.graph import ANY, MOST_RECODES_NAMED, ROWS, VOCABULARY, ColumnName, Edge, Lineage, Site
from suture.core.files import replace_text
from suture.core.pages import render
from suture.core.pages.graph_layout import Arrow, Layout, Size, lay_out
from suture.core.privacy import fit_to_send, without_ids
from suture.core.schema import fold
from suture.lineage.outline import Outline, Write, empty_writes, last_step_records
from suture.lineage.questions import Summaries, graph_of
from suture.lineage.reach import Explorer
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.options import RunOptions
from suture.steps.base import step_kinds

_LETTER, _BOX_HEIGHT = 7.4, 24
_PLAIN_COLUMN = re.compile(r'((\w+|"[^"]*")\.)*([^\W\d]\w*|"[^"]*")')


class Logic(NamedTuple):
    """One expression, and the columns that it reads."""

    site: Site
    kind: str
    columns: list[ColumnName]

    @property
    def says_which_rows(self) -> bool:
        """Not so for a step's own numbering and lookups, which are the same in every pipeline."""
        is_routine = self.kind == "order" or self.columns in ([], [VOCABULARY])
        return self.site.is_in_sql or self.kind == "unknown" or not is_routine

    @property
    def is_cut_short(self) -> bool:
        return len(self.site.recodes) > MOST_RECODES_NAMED

    @property
    def is_copy(self) -> bool:
        return self.kind == "value" and bool(self.columns and _PLAIN_COLUMN.fullmatch(self.site.expression or ""))


class FieldMapping(NamedTuple):
    name: str
    is_required: bool
    logic: list[Logic]
    further: list[ColumnName]
    """The source columns that reach this field through other tables."""


class Part(NamedTuple):
    """What one step writes to one table."""

    step: str
    sources: list[str]
    fields: list[FieldMapping]
    rows: list[Logic]
    """The joins, filters and grouping that decide which rows it writes."""


class TargetTable(NamedTuple):
    name: str
    parts: list[Part]
    unfilled: list[str]
    """The required columns that nothing fills."""
    empty: list[str]


class DerivedTable(NamedTuple):
    """A table that only summarises other rows of the target, or copies the vocabulary."""

    name: str
    sources: list[str]
    how: str


class ValueList(NamedTuple):
    """All the values that one step lists for one source column, where they are too many for a field's mapping."""

    step: str
    columns: tuple[ColumnName, ...]
    table: str
    fields: list[str]
    terms: dict[str, dict[str, list[str]]]
    """What each value becomes, in each of the fields."""


class SourceTable(NamedTuple):
    name: str
    used: list[str]
    unused: list[str]
    checks: list[Logic]
    """The declarations and exclusions that leave rows out before any step reads them."""


def pipeline_docs(
    folder: str | PathLike[str] = ".",
    options: RunOptions | None = None,
    output: str | PathLike[str] | None = None,
    *,
    comments: bool = False,
) -> str:
    """Returns the page, and writes it to `output` if that is given. It contains no data and no binding.

    Constants that may identify a patient are withheld, and so are the SQL's comments unless they are asked for.
    """
    options = options or RunOptions()
    private = graph_of(Path(folder), options)
    whole, literals = private.for_sending(comments=comments), set(private.private_literals)
    pipeline, records = PipelineDefinition(folder, options.parameters), last_step_records(Path(folder))
    empty, not_run = empty_writes(whole, records), [each for each in pipeline.steps if each.name not in records]
    possible = {(each.name, f"target.{table}") for each in not_run for table in each.step.possible_tables()}
    outline = Outline(whole, empty | possible)
    contents = _Contents(outline, empty | possible, pipeline)
    gaps = Explorer(whole).gaps()
    page = render(
        Path(__file__).with_name("specification.html"),
        f"{pipeline.file.name}: ETL specification",
        about=pipeline.file,
        steps=[planned.step for planned in pipeline.steps],
        contents=contents,
        diagram=_diagram(outline, {table.name for table in contents.tables}),
        sources=list(_source_tables(whole, gaps.unused)),
        value_lists=_value_lists(contents.tables),
        gaps=gaps,
        empty=_by_step(empty),
        possible=_by_step(possible),
        sql=_sql_by_step(whole, pipeline, literals, comments),
        anchors={table.name: f"table-{n}" for n, table in enumerate(contents.tables)},
        without_ids=lambda text: without_ids(text, literals),
        vocabulary=VOCABULARY,
    )
    if output:
        replace_text(Path(output), page)
    return page


class _Contents:
    """The target's tables that get rows, in the CDM's order."""

    def __init__(self, outline: Outline, left_out: Collection[Write], pipeline: PipelineDefinition) -> None:
        self._graph, self._summaries = outline.graph, Summaries(outline.graph)
        deriving = {planned.name for planned in pipeline.steps if planned.footprint.only_summarises}
        order = [f"target.{name}" for name in (pipeline.project.cdm.tables if pipeline.project.cdm else ())]
        writers: dict[str, dict[str, Site]] = defaultdict(dict)
        for table, _, site in self._graph.statements:
            if table in self._graph.last and table.startswith("target.") and (site.step, table) not in left_out:
                writers[table][str(site.step)] = site
        self.tables: list[TargetTable] = []
        self.derived: list[DerivedTable] = []
        self.written: dict[str, list[str]] = defaultdict(list)
        """The tables of each step."""
        for table in sorted(writers, key=lambda table: order.index(table) if table in order else len(order)):
            for step, site in writers[table].items():
                self.written[step].append(table)
                if step in deriving:
                    read = [name for name in self._part(table, step).sources if name in {*writers, VOCABULARY.table}]
                    self.derived.append(DerivedTable(table, read, site.expression or ""))
            parts = (self._part(table, step) for step in writers[table] if step not in deriving)
            if shown := [part for part in parts if part.fields or part.rows]:
                self.tables.append(self._table(table, shown))

    def _columns(self, table: str) -> list[str]:
        return [name for node in self._graph.last[table] if (name := self._graph.nodes[node].column) != ROWS]

    def _required(self, table: str) -> set[str]:
        return {fold(column) for name, column in self._graph.required if name == table}

    def _table(self, table: str, parts: list[Part]) -> TargetTable:
        required = self._required(table)
        is_unknown = any(logic.kind == "unknown" for part in parts for logic in part.rows)
        bare = (name for name in self._columns(table) if name != ANY and not self._summaries.of(table, name).edges)
        empty = [] if is_unknown else list(bare)
        unfilled = [name for name in empty if fold(name) in required]
        return TargetTable(table, parts, unfilled, [name for name in empty if name not in unfilled])

    def _part(self, table: str, step: str) -> Part:
        rows, required = self._summaries.of(table, steps=[step]).edges, self._required(table)
        filled = {
            name: found for name in self._columns(table) if (found := self._summaries.of(table, name, [step])).edges
        }
        sources = _tables_read([*rows, *(edge for found in filled.values() for edge in found.edges)])
        fields = []
        for name, (edges, roots) in filled.items():
            # An id is looked up by a column of the source, which only the join names.
            wordings = {edge.site.expression for edge in edges}
            logic = _logic([*edges, *(e for e in rows if e.kind == "join" and e.site.expression in wordings)], sources)
            nearest = {column for each in logic for column in each.columns}
            further = [c for c, how in roots.items() if how == "value" and c.role == "source" and c not in nearest]
            fields.append(
                FieldMapping("other columns" if name == ANY else name, fold(name) in required, logic, further)
            )
        return Part(step, sources, fields, [each for each in _logic(rows, sources) if each.says_which_rows])


def _tables_read(edges: Iterable[Edge]) -> list[str]:
    """The source tables that give values. If none does, the target's tables that do, or else the vocabulary."""
    giving = (edge for edge in edges if edge.kind in ("value", "unknown"))
    read = [edge.source for edge in giving if edge.source and edge.source.table != edge.target.table]
    best = [column for column in read if column.role == "source"] or [c for c in read if c != VOCABULARY] or read
    return list(dict.fromkeys(column.table for column in best))


def _logic(edges: Iterable[Edge], sources: Collection[str] = ()) -> list[Logic]:
    grouped: dict[object, list[Edge]] = defaultdict(list)
    for edge in (edge for edge in edges if edge.kind != "rows"):
        grouped[edge.site.expression, edge.site.recodes].append(edge)
    found = []
    for group in grouped.values():
        columns = list(dict.fromkeys(edge.source for edge in group if edge.source and edge.source.column != ROWS))
        # A step's own words say where it looks an id or a code up, so only the columns that it starts from are listed.
        if not group[0].site.is_in_sql and (VOCABULARY in columns or any(edge.kind == "join" for edge in group)):
            copied = {e.source for e in group if e.kind == "value" and e.source and not e.source.column.endswith("_id")}
            columns = [column for column in columns if column.table in sources or column in {VOCABULARY, *copied}]
        found.append(Logic(group[0].site, group[0].kind, columns))
    return found


def _value_lists(tables: Iterable[TargetTable]) -> list[ValueList]:
    found: dict[object, ValueList] = {}
    fields = ((table.name, part.step, field) for table in tables for part in table.parts for field in part.fields)
    for table, step, field in fields:
        for logic in (logic for logic in field.logic if logic.is_cut_short):
            key = step, tuple(logic.columns), table
            values = found.setdefault(key, ValueList(*key, [], {}))
            values.fields.extend({field.name} - {*values.fields})
            for value, term in logic.site.recodes:
                values.terms.setdefault(value, {}).setdefault(field.name, []).append(term)
    return list(found.values())


def _source_tables(graph: Lineage, unused: Collection[ColumnName]) -> Iterator[SourceTable]:
    checks: dict[str, list[Edge]] = defaultdict(list)
    for edge in (graph.edge(link) for link in graph.links if link.kind == "filter" and not link.site.step):
        checks[edge.target.table].append(edge)
    for table, names in sorted(graph.tables.items()):
        if table.startswith("source."):
            spare = [name for name in names if ColumnName(table, name) in unused]
            yield SourceTable(table, [name for name in names if name not in spare], spare, _logic(checks[table]))


def _by_step(writes: Iterable[Write]) -> dict[str, list[str]]:
    tables = defaultdict(list)
    for step, table in sorted(writes):
        tables[step].append(table)
    return dict(tables)


def _sql_by_step(
    graph: Lineage, pipeline: PipelineDefinition, literals: Collection[str], comments: bool
) -> Mapping[str, list[Site]]:
    """The statements that each step's author wrote, and the query that a step takes its rows from."""
    sites: dict[str, list[Site]] = defaultdict(list)
    # A write that is recorded under its step's kind has no SQL of the user's to show.
    for site in dict.fromkeys(site for _, action, site in graph.statements if action not in step_kinds()):
        sites[str(site.step)] += [site] if site.is_in_sql else []
    for step, _ in pipeline.steps:
        if query := step.source_query(pipeline.project):
            text = fit_to_send(query.statement.text, literals, graph.dialect, comments=comments)
            sites[step.name].append(Site(step.name, query.file, query.statement.line, text))
    return {
        step.name: [site._replace(expression=re.sub(r"\s+\n", "\n", site.expression or "").strip()) for site in shown]
        for step, _ in pipeline.steps
        if (shown := sites[step.name])
    }


def _diagram(outline: Outline, tables: Collection[str]) -> Layout:
    """Lays out the tables that have field mappings, with all that feed them."""
    links, fed = list(outline.table_links()), {*tables}
    while more := {source for source, target in links if target in fed} - fed:
        fed |= more
    arrows = [Arrow(source, target) for source, target in links if target in fed]
    names = dict.fromkeys(end for arrow in arrows for end in arrow[:2])
    sizes = {str(name): Size(round(20 + _LETTER * len(str(name).partition(".")[2])), _BOX_HEIGHT) for name in names}
    return lay_out(sizes, arrows)
