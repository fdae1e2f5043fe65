"""Shows the step, statement and source lines behind one row of the target, from the origins that its run published."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from suture.core.column_graph.graph import ColumnName, Site, TracedRule
from suture.core.display import Blocks, Line, Table, displayed, note_lines
from suture.core.errors import PipelineError, Problem, did_you_mean
from suture.core.limits import within_limits
from suture.core.plan import Row
from suture.core.schema import Column, TableName, bare, fold
from suture.core.stored import json_keys
from suture.lineage.questions import Summaries, graph_of
from suture.lineage.reach import shortened
from suture.lineage.writers import Writers
from suture.pipeline.options import RunOptions
from suture.pipeline.origins.finding import DeliveredLine, RowOrigin
from suture.pipeline.origins.published import PublishedOrigins, origins_table
from suture.pipeline.origins.source_files import LinesInFiles, warnings_about
from suture.pipeline.published import published_state
from suture.pipeline.session import Session
from suture.pipeline.viewing import ReadBindings, viewing

_MOST_LINES = 20


class SourceLine(NamedTuple):
    file: str
    line: int
    """For a table of a database or a query, the row's number, as in the ledger."""
    rules: tuple[str, ...] = ()


class SourceEntry(SourceLine):
    """Its `line` counts the entries of a JSON array or of a FHIR Bundle."""


@json_keys("*", value=lambda field: field.value if isinstance(field.value, int | float | None) else str(field.value))
class TracedField(NamedTuple):
    column: str
    value: object
    sources: list[ColumnName]
    sites: list[Site]


@displayed
@json_keys("table", "step", "lines", "total_lines", "statements", "fields", "notes", "warnings")
@dataclass
class Trace:
    table: str
    step: str | None = None
    """None if several steps may have made the row, or none did."""
    lines: list[SourceLine] = field(default_factory=list)
    """The first of the source lines. There are several if the row was made from several, or has identical copies."""
    total_lines: int = 0
    statements: list[Site] = field(default_factory=list)
    """The statements that made the row, or may have, and those that may have changed it since."""
    fields: list[TracedField] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Why the row has no source line, or several."""
    warnings: list[str] = field(default_factory=list)
    """What has changed since the row was written."""
    delivered: list[DeliveredLine] = field(default_factory=list, repr=False, compare=False)
    """The same `lines`, as the ledger knows them: by their table, and their number in the whole of it."""

    @property
    def headline(self) -> str:
        return f"A row of {self.table}" + (f", made by step {self.step}" if self.step else "")

    def summary(self) -> Blocks:
        yield from (Line(f"Warning: {warning}", "note") for warning in self.warnings)
        yield Line(self.headline, "bold")
        for source in self.lines:
            (file, line, rules), unit = source, "entry" if isinstance(source, SourceEntry) else "line"
            yield f"From {file}, {unit} {line}" + (f", by rule {shortened(', '.join(rules))}" if rules else "")
        if self.total_lines > len(self.lines):
            yield f"These are the first {len(self.lines)} of its {self.total_lines:,} source lines."
        yield from note_lines(self.notes)
        for site in self.statements:
            yield from ("", f"Step {site.step}, {site.place}{':' * bool(site.expression)}")
            yield from (Line(f"  {text.expandtabs(4)}", "dim") for text in (site.expression or "").splitlines())
        rows = []
        for cell in self.fields:
            value = "" if cell.value is None else str(cell.value)
            sources = ", ".join(str(column).removeprefix("source.") for column in cell.sources)
            how = "; ".join(dict.fromkeys(site.expression or "" for site in cell.sites))
            rows.append((cell.column, shortened(value, 30), shortened(sources, 50), shortened(how, 60)))
        yield from ("", Table(("column", "value", "source columns", "how"), rows))


@within_limits
def trace_row(
    table: str,
    row: int | str | Mapping[str, object],
    folder: str | PathLike[str] = ".",
    options: RunOptions | None = None,
) -> Trace:
    """Traces one row. `row` is its id, its number in a table with no key, or column values that identify it."""
    options = options or RunOptions()
    with ReadBindings.at(folder, options.bindings, options.parameters, options.spark) as bound:
        tracer = _Tracer(bound, table.lower().removeprefix("target."))
        return tracer.trace(row, Summaries(graph_of(Path(folder), options)))


class _Tracer:
    def __init__(self, bound: ReadBindings, table: str) -> None:
        assert bound.pipeline
        self._bound, self._pipeline, self._name = bound, bound.pipeline, table
        self._state, self._found = published_state(bound), Trace(f"target.{table}")
        written = self._state.written_by(self._state.done).union(*(p.footprint.writes for p in self._pipeline.steps))
        if table not in written:
            advice = did_you_mean(table, written) or "Name a table of the target."
            raise PipelineError(Problem(f"no step writes a table '{table}'", advice=advice))

    def trace(self, row: int | str | Mapping[str, object], summaries: Summaries) -> Trace:
        found, name = self._found, self._pipeline.file.name
        writers = Writers(summaries, self._state, self._name)
        with viewing(self._bound, [TableName("target", self._name), origins_table(name)]) as view:
            origins = PublishedOrigins(self._bound, view, name, self._state)
            if not (columns := view.engine.columns("target", self._name)):
                raise PipelineError(Problem(f"the target has no table '{self._name}'", advice="Run the pipeline."))
            if not origins.exist:
                what = "the target has no record of where its rows came from"
                advice = "Run the pipeline again. Suture keeps that record since version 0.2.0."
                raise PipelineError(Problem(what, self._bound.labels["target"], advice=advice))
            self._columns = {fold(column.name): column for column in columns}
            rows = origins.of(self._name, self._query(view, row), most=_MOST_LINES, counts=True)
            # Rows that are identical have one trace.
            if not rows or rows[0][0] != rows[-1][0]:
                what = f"{'more than one row' if rows else 'no row'} of {found.table} has that"
                advice = "Give its id, or COLUMN=VALUE for enough columns to tell it apart."
                raise PipelineError(Problem(what, advice=advice))
            values, origin = rows[0]
            makers = writers.at(maker.place for maker in origin.makers) or self._unrecorded(origin, origins, writers)
        steps = list(dict.fromkeys(site.step for site in makers))
        found.step, found.total_lines = steps[0] if len(steps) == 1 else None, origin.total or 0
        rules = self._rules(origin, changed := self._changed_steps(steps))
        in_files, found.delivered = LinesInFiles(self._bound), origin.lines
        for line in origin.lines:
            names = dict.fromkeys(rule.name for rule in rules if rule.source_table == line.delivery.table)
            file, number, unit = in_files.of(line)
            found.lines.append((SourceEntry if unit == "entry" else SourceLine)(file, number, tuple(names)))
        found.statements = [*makers, *writers.changing_after(makers)]
        found.fields = list(self._fields(values, rules, summaries))
        found.notes += self._notes(origin, makers, writers)
        found.warnings += warnings_about(origin.lines, self._bound)
        for step in changed:
            what = f"Step '{step}' or its parameters have changed since the run"
            found.warnings.append(f"{what}, so its statements and source columns may not be those shown.")
        return found

    # Finding the row

    def _key(self) -> list[str]:
        keys = [list(map(bare, footprint.keys.get(self._name, ()))) for _, footprint in self._pipeline.steps]
        if (cdm := self._pipeline.project.cdm) and (model := cdm.tables.get(self._name)):
            keys.insert(0, [bare(model.key or "person_id")] if model.key or self._name == "death" else [])
        return next(([name for name in self._columns if bare(name) in key] for key in keys if key), [])

    def _query(self, view: Session, row: int | str | Mapping[str, object]) -> str:
        engine, key, table = view.engine, self._key(), self._found.table
        rows = f"SELECT * FROM {engine.table('target', self._name)}"
        if not isinstance(row, Mapping):
            if not key and str(row).isdecimal() and 0 < len(str(row).lstrip("0")) < 19:
                return f"{rows} {engine.stored_order('target', self._name)} LIMIT 1 OFFSET {int(row) - 1}"
            if len(key) != 1:
                pairs = " ".join(f"{name}=VALUE" for name in key)
                advice = f"Write {pairs}." if key else "Give a row's number, from 1."
                raise PipelineError(Problem(f"{table} has no one column of ids", advice=advice))
            row = {key[0]: row}
        conditions = []
        for name, value in row.items():
            if (column := self._columns.get(fold(name))) is None:
                raise PipelineError(
                    Problem(f"{table} has no column '{name}'", advice=did_you_mean(name, self._columns))
                )
            conditions.append(_has_value(view, column, value))
        return f"{rows} WHERE {' AND '.join(conditions) or 'TRUE'} LIMIT 2"

    # Explaining it

    def _unrecorded(self, origin: RowOrigin, origins: PublishedOrigins, writers: Writers) -> list[Site]:
        """Returns the statements that may have made a row which has no record, and warns if others may have."""
        warnings = self._found.warnings
        if origin.is_changed:
            what = "The run wrote a row with this key, but with other values. It was changed or replaced since"
            warnings.append(f"{what}, so its origin is not known.")
            return []
        makers = writers.without_records(origins.makers_in(self._name))
        if origins.is_as_published(self._name):
            if not makers:
                self._found.notes.append("The row's record cannot be found by its values, as the target stores them.")
        elif not makers:
            warnings.append("No run of this pipeline wrote this row as it is now. It was added or changed since.")
        elif self._name in self._state.checksums:
            warnings.append("The table may have been changed since the run, so this row may not be the pipeline's.")
        elif self._name in self._state.owned("kept"):
            self._found.notes.append("Others can also write to this table, so this row may not be the pipeline's.")
        return makers

    def _notes(self, origin: RowOrigin, makers: Sequence[Site], writers: Writers) -> Iterator[str]:
        if origin.copies > 1:
            yield f"The table has {origin.copies:,} identical rows, so this is the origin of them all."
        elif not origin.makers and len(makers) > 1:
            yield "Any of these statements may have made the row."
        if not origin.lines:
            yield from dict.fromkeys(writers.why_no_line(site, names_it=len(makers) > 1) for site in makers)

    def _changed_steps(self, steps: Sequence[str | None]) -> list[str]:
        now = {p.name: self._pipeline.definition(p) for p in self._pipeline.steps if p.name in steps}
        return [name for name, done in self._state.done.items() if name in steps and done.definition != now.get(name)]

    def _rules(self, origin: RowOrigin, changed_steps: Sequence[str]) -> list[TracedRule]:
        """Returns the rules that made the row. A rule is recorded by its number, which is no use in a changed file."""
        steps = {step.name: step for step, _ in self._pipeline.steps if step.name not in changed_steps}
        tables = {line.delivery.table for line in origin.lines}
        return [
            rule
            for place, part, recorded in origin.makers
            if place.step in steps
            for rule in steps[place.step].trace_rules(self._pipeline.project, part, recorded)
            if rule.source_table in tables
        ]

    def _fields(self, row: Row, rules: Sequence[TracedRule], summaries: Summaries) -> Iterator[TracedField]:
        steps = {site.step for site in self._found.statements}
        for (name, column), value in zip(self._columns.items(), row, strict=True):
            upstream = summaries.nearest(self._found.table, name, steps)
            sources = [source for source in upstream.sources if upstream.roots[source] != "indirect"]
            sites = list(dict.fromkeys(edge.site for edge in upstream.edges if edge.kind in ("value", "unknown")))
            # The graph gives the source columns of all the step's rules, and not only of this row's.
            if rules and name not in ("person_id", *self._key()):
                ways = dict(rule.columns[name] for rule in rules if name in rule.columns)
                sources, sites = list(ways), list(ways.values())
            if value is not None or sources:
                yield TracedField(column.name, value, sources, sites)


def _has_value(view: Session, column: Column, given: object) -> str:
    """Returns a SQL condition. An id is compared as a number, which lets the engine skip most of the table."""
    sql, value = view.engine.dialect, str(given)
    if given is None:
        return f"{sql.quote(column.name)} IS NULL"
    if isinstance(given, float) and column.type == "float":
        # Each engine writes a float in its own way.
        return f"{sql.cast(sql.quote(column.name), 'float')} = {sql.cast(sql.literal(value), 'float')}"
    if column.type == "integer" and value.isascii() and value.isdecimal() and len(value) < 19:
        return f"{sql.quote(column.name)} = {int(value)}"
    return f"{sql.cast(sql.quote(column.name), 'text')} = {sql.literal(value)}"
