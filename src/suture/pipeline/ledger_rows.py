"""Lists the source rows that have a given fate in the published run, each with its place and its cells.

The lines come from the target, and the cells from the source. The engine joins the two.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from suture.backends.engine import Engine
from suture.core.display import Blocks, Table, counted, displayed, note_lines
from suture.core.errors import InputError, PipelineError, Problem, SutureError, did_you_mean, listed
from suture.core.origins import FATES, LINES, ORIGIN, Fate, published_tables
from suture.core.plan import Row, Scan
from suture.core.schema import Column, Source, TableName, fold
from suture.core.sql import case, union_all
from suture.core.stored import json_keys
from suture.pipeline.ledger import Outcome, PipelineLedger, TableLedger
from suture.pipeline.ledger_summary import where_in_pipeline
from suture.pipeline.origins.bits import as_bits, as_origins
from suture.pipeline.origins.groups import descend
from suture.pipeline.origins.tables import members_in
from suture.pipeline.published import state_with_ledger
from suture.pipeline.row_files import check_row_file, write_row_file
from suture.pipeline.session import Session
from suture.pipeline.source_tables import SourceVersions
from suture.pipeline.tracking import Tracking
from suture.pipeline.viewing import ReadBindings, viewing
from suture.readers.declared_types import header_of, is_padding
from suture.readers.formats import table_name
from suture.readers.formats.delimited import DelimitedFile, TextLines
from suture.readers.table import FilePart, KeyedTable

_PLACE_COLUMNS = (
    Column("source_line", "integer"),
    *map(Column, ("fate", "step", "step_file")),
    Column("step_line", "integer"),
    Column("clause"),
)
WHOLE_LINE = "whole_line"
"""The column that has the text of a line which could not be split into its cells."""
SOURCE_FILE = "source_file"
"""The column that says which file a row is in, if its table has several. Its line is then the one in that file."""


class SourceRow(NamedTuple):
    source_line: int
    fate: Fate
    step: str | None
    file: str | None
    line: int | None
    clause: str | None
    cells: dict[str, str | None] | None
    """None if the source no longer has the rows that the run read."""


@displayed
@json_keys("table", "file", "fates", "total", "rows", "output", "notes")
@dataclass
class LedgerRows:
    table: str
    file: str
    fates: Sequence[Fate]
    total: int
    """How many of the table's rows have these fates."""
    rows: Sequence[SourceRow] = ()
    output: Path | None = None
    notes: Sequence[str] = ()

    @property
    def headline(self) -> str:
        fates = self.fates[0] if len(self.fates) == 1 else f"{', '.join(self.fates[:-1])} or {self.fates[-1]}"
        fates = "not loaded" if set(FATES) - set(self.fates) == {"loaded"} else fates
        rows = f"{counted(self.total, 'row')} of source.{self.table} {'is' if self.total == 1 else 'are'} {fates}."
        if self.output:
            return f"{rows} Wrote {self.output}."
        if 0 < len(self.rows) < self.total:
            return f"{rows} This shows {len(self.rows):,}. Save them all with --output FILE."
        return rows

    def summary(self) -> Blocks:
        if self.rows:
            columns = list(self.rows[0].cells or ())
            header = (
                "line or entry" if columns[:1] == [SOURCE_FILE] else f"line of {self.file}",
                "fate",
                "where",
                "why",
                *columns,
            )
            yield from (Table(header, [_shown(row, columns) for row in self.rows]), "")
        yield from (*note_lines(self.notes, "warning"), self.headline)


def _shown(row: SourceRow, columns: Sequence[str]) -> list[str | None]:
    where = where_in_pipeline(row.fate, row.step, row.file, row.line)
    return [str(row.source_line), row.fate, where, row.clause, *((row.cells or {})[name] for name in columns)]


def ledger_rows(
    bindings: ReadBindings,
    table: str,
    fates: Collection[str] = (),
    *,
    limit: int = 20,
    offset: int = 0,
    output: Path | None = None,
) -> LedgerRows:
    """Returns some of the rows that have these fates, or else saves them all. By default they are those not loaded."""
    tracking = state_with_ledger(bindings).origins
    name, account = _table_named(table, PipelineLedger.read(tracking.ledger or {}))
    chosen = _fates_named(fates)
    found = LedgerRows(name, account.file, chosen, sum(account.fates[fate] for fate in chosen), output=output)
    if output:
        check_row_file(output, _PLACE_COLUMNS)
    elif not found.total:
        return found
    listing = _Listing(bindings, tracking, name, account, lambda outcome: outcome.fate in chosen)
    with listing.opened() as view:
        found.notes = listing.notes
        if output:
            write_row_file(output, view.engine, *listing.rows(view))
        else:
            query, columns = listing.rows(view, offset + limit)
            rows = view.engine.fetch(f"SELECT * FROM ({query}) r ORDER BY line")[offset:]
            found.rows = [_source_row(row, columns) for row in rows]
    return found


def rows_at_lines(bindings: ReadBindings, table: str, lines: Sequence[int]) -> tuple[list[SourceRow], list[str]]:
    """Returns the rows at these lines of a source table, for their cells, and notes on why there are no cells."""

    def select(view: Session, _: int) -> str:
        view.engine.load(given := view.names("lines"), [Column("line", "integer")], [(line,) for line in lines])
        return f"SELECT line FROM {given}"

    listing = _listing(bindings, table, Lines(select))
    with listing.opened() as view:
        query, columns = listing.rows(view, len(lines))
        rows = view.engine.fetch(f"SELECT * FROM ({query}) r ORDER BY line")
    return [_source_row(row, columns) for row in rows], listing.notes


class Lines(NamedTuple):
    """Some lines of a source table, whatever their fates."""

    select: Callable[[Session, int], str]
    """Returns a query that has each `line` once. It is given the number of the table's delivery."""
    tables: Collection[TableName] = ()
    """The tables that the query reads."""
    with_fates: bool = False
    """Whether to find each row's fate and place, which takes longer. Otherwise those columns mean nothing."""


class ListedRows(NamedTuple):
    engine: Engine
    query: str
    """Selects the `columns`, and then each row's line in the whole table."""
    columns: Sequence[Column]
    notes: Sequence[str]


@contextmanager
def all_rows(bindings: ReadBindings, table: str, chosen: Callable[[Outcome], bool] | Lines) -> Iterator[ListedRows]:
    """Gives a query for all of a table's rows that have the chosen outcomes, or are at the chosen lines."""
    listing = _listing(bindings, table, chosen)
    with listing.opened() as view:
        yield ListedRows(view.engine, *listing.rows(view), listing.notes)


def lines_without_concept(bindings: ReadBindings) -> Lines:
    """Returns the lines that the ledger counts as being without a standard concept."""
    assert bindings.pipeline
    origins = TableName("target", published_tables(bindings.pipeline.file.name).origins)
    tracking = state_with_ledger(bindings).origins

    def select(view: Session, delivery: int) -> str:
        table = view.engine.table(*origins)
        return lines_behind(view, table, f"{_loaded_origins(view, table, tracking)} AND is_unmapped", delivery)

    return Lines(select, [origins])


def lines_behind(view: Session, origins: str, query: str, delivery: int) -> str:
    """Selects each `line` of a delivery that is, or is in the group of, an `origin` that the query has."""

    def stage(members: str) -> str:
        view.engine.stage(table := view.names("lines"), members)
        return table

    rows = f"SELECT 0 AS tag, origin AS {ORIGIN} FROM ({query}) o"
    levels = descend(view.engine, stage, f"({members_in(origins)})", rows)
    everything = union_all([rows, *(f"SELECT tag, {ORIGIN} FROM {level}" for level in levels)])
    distinct = as_origins(f"({as_bits(f'SELECT * FROM ({everything}) e WHERE {_in_delivery(ORIGIN, delivery)}')})")
    return f"SELECT {ORIGIN} - {delivery * LINES} AS line FROM ({distinct}) d"


def _loaded_origins(view: Session, origins: str, tracking: Tracking) -> str:
    staging = map(view.engine.dialect.literal, tracking.staging)
    is_loaded = " AND ".join(["table_name IS NOT NULL", *(f"table_name <> {name}" for name in staging)])
    return f"SELECT origin FROM {origins} WHERE {is_loaded}"


def _in_delivery(origin: str, delivery: int) -> str:
    return f"{origin} BETWEEN {delivery * LINES} AND {(delivery + 1) * LINES - 1}"


def _listing(bindings: ReadBindings, table: str, chosen: Callable[[Outcome], bool] | Lines) -> "_Listing":
    tracking = state_with_ledger(bindings).origins
    name, account = _table_named(table, PipelineLedger.read(tracking.ledger or {}))
    if isinstance(chosen, Lines):
        return (_LinesWithFates if chosen.with_fates else _GivenLines)(bindings, tracking, name, account, chosen)
    return _Listing(bindings, tracking, name, account, chosen)


def _table_named(table: str, ledger: PipelineLedger) -> tuple[str, TableLedger]:
    bare = table.removeprefix("source.")
    for name in (table, bare, bare.lower(), table_name(bare)):
        if name in ledger.sources:
            return name, ledger.sources[name]
    advice = did_you_mean(bare, ledger.sources) or f"It has: {listed(list(ledger.sources)) or 'none'}."
    raise PipelineError(Problem(f"the ledger has no source table '{table}'", advice=advice))


def _fates_named(names: Collection[str]) -> list[Fate]:
    for name in (name for name in names if name not in FATES):
        raise PipelineError(Problem(f"there is no fate '{name}'", advice=f"The fates are {', '.join(FATES)}."))
    return [fate for fate in FATES if fate in names or (not names and fate != "loaded")]


def _source_row(row: Row, columns: Sequence[Column]) -> SourceRow:
    start = len(_PLACE_COLUMNS)
    cells = {column.name: cell for column, cell in zip(columns[start:], row[start:-1], strict=True)}
    place: list[Any] = list(row[:start])
    return SourceRow(*place, cells or None)  # type: ignore[call-arg]


class _Listing:
    """Builds the query for one table's rows. Each row has an *outcome*, which is its position in `_outcomes`."""

    def __init__(
        self,
        bindings: ReadBindings,
        tracking: Tracking,
        name: str,
        account: TableLedger,
        is_wanted: Callable[[Outcome], bool],
    ) -> None:
        assert bindings.pipeline
        self._bindings, self._tracking, self._name, self._account = bindings, tracking, name, account
        self._versions = SourceVersions(bindings.pipeline, bindings)
        self._origins, self._fates = published_tables(bindings.pipeline.file.name)[:2]
        arrived = Outcome("loaded", account.arrived, None, None, None, "", None, ())
        self._outcomes = outcomes = [arrived, *account.outcomes]
        self._wanted = [n for n, outcome in enumerate(outcomes) if is_wanted(outcome) and outcome.rows]
        self._rest = next((n for n, outcome in enumerate(outcomes) if None in outcome.places), 0)
        """The outcome of the source's rows that the target does not list."""
        self._places = {place: n for n, outcome in enumerate(outcomes) for place in outcome.places if place is not None}
        self._source: Source | None = None
        self._other_tables: Collection[TableName] = ()
        self.notes: list[str] = []

    @contextmanager
    def opened(self) -> Iterator[Session]:
        """Opens an engine on the published tables that are needed, and the source if it is as the run read it."""
        obstacle = self._obstacle()
        # Reading all the origins is slow, and the loaded rows are often simply those that have no other fate.
        wants_unlisted = self._rest and self._rest in self._wanted
        self._reads_origins = bool(
            self._account.arrived and (wants_unlisted or (0 in self._wanted and (self._rest or obstacle)))
        )
        needed = [self._fates] * bool(self._places) + [self._origins] * self._reads_origins
        tables = [*(TableName("target", name) for name in needed), *self._other_tables]
        engine_name = self._bindings.engine_for(["source", "target"])
        with viewing(self._bindings, tables, engine_name=engine_name) as view:
            if missing := [name for name in needed if not view.engine.columns("target", name)]:
                what, advice = f"the target's table {missing[0]} is gone", "Make it again with `suture pipeline run`."
                raise PipelineError(Problem(what, self._bindings.labels["target"], advice=advice))
            if obstacle:
                self._go_without_cells(obstacle)
            else:
                source = view.roles.stored_source(self._name, checks_header=False)
                self._source = source and view.roles.in_sample(self._name, source)
            yield view

    def _obstacle(self) -> str | None:
        """Says why the cells cannot be shown, or returns None if they can."""
        account, bindings = self._account, self._bindings
        try:
            if not account.fingerprint:
                return self._obstacle_in_unused_table()
            if self._versions.is_unchanged(self._name, account):
                return None
            if not bindings.store("source").holder_of(self._name).notices_changes:
                return f"This kind of database cannot tell whether source.{self._name} has changed since the run"
        except SutureError as error:
            return f"The source is not at hand ({error.problems[0].what})"
        return f"source.{self._name} has changed or moved since the run"

    def _obstacle_in_unused_table(self) -> str | None:
        """A server's unused table has no fingerprint. Whatever rows it has are unused, so they can still be shown."""
        counts = self._bindings.store("source").row_counts([self._account.file]) if self._account.read else {}
        if counts.get(self._account.file, 0) != self._account.read:
            return f"source.{self._name} has changed since the run"
        self.notes.append("The run only counted this table's rows, so these are the rows that it has now.")
        return None

    def _go_without_cells(self, obstacle: str) -> None:
        advice = "Give the delivery that the run read with --source, or run the pipeline again."
        if self._rest and self._rest in self._wanted:
            outcome = self._outcomes[self._rest]
            what = f"the lines of the {outcome.fate} rows can be found only in the source itself"
            if self._wanted == [self._rest] and list(outcome.places) == [None]:
                raise InputError(Problem(what, advice=f"{obstacle}. {advice}"))
            self.notes.append(f"Some rows are missing here, because {what}.")
        self.notes.append(f"{obstacle}, so the rows are given without their cells. {advice}")

    def rows(self, view: Session, most: int | None = None) -> tuple[str, list[Column]]:
        """Returns a query for the first rows, or for all, and what its columns are called."""
        engine, sql, source = view.engine, view.engine.dialect, self._source
        listed_lines, first = self._listed_lines(view), f" ORDER BY line LIMIT {most}" if most is not None else ""
        chosen, wanted = view.names("chosen"), ", ".join(map(str, self._wanted or [-1]))
        if source is None:
            engine.stage(chosen, f"SELECT line, outcome FROM {listed_lines} WHERE outcome IN ({wanted}){first}")
            return self._with_places(view, chosen, []), list(_PLACE_COLUMNS)
        positions = [n for n in range(len(source.columns)) if not is_padding(source, n)]
        cells, names = [f"c{n}" for n in positions], [header_of(source)[n] for n in positions]
        outcome = f"coalesce(k.outcome, {self._rest})"
        scan = Scan(view.names("scan"), _cut_after(source, self._rows_to_read(view, listed_lines, most)), positions)
        values = ", ".join(["s.line", f"{outcome} AS outcome", "s.fault", *(f"s.{cell}" for cell in cells)])
        joined = f"{scan.name} s LEFT JOIN {listed_lines} k ON k.line = s.line"
        engine.stage(
            chosen, f"SELECT * FROM (SELECT {values} FROM {joined} WHERE {outcome} IN ({wanted})) r{first}", scan
        )
        (last_fault,) = engine.fetch(f"SELECT max(line) FROM {chosen} WHERE fault IS NOT NULL")[0]
        if last_fault and isinstance(source, DelimitedFile | KeyedTable):
            whole_lines = TextLines(source) if isinstance(source, DelimitedFile) else source.whole_lines()
            scan = Scan(view.names("scan"), _cut_after(whole_lines, last_fault), [0])
            faulty = f"SELECT line FROM {chosen} WHERE fault IS NOT NULL"
            engine.stage(texts := view.names("texts"), f"SELECT * FROM {scan.name} WHERE line IN ({faulty})", scan)
            text = f"t.c0 AS {sql.quote(WHOLE_LINE)}"
            chosen = f"(SELECT c.*, {text} FROM {chosen} c LEFT JOIN {texts} t ON t.line = c.line)"
            cells, names = [*cells, sql.quote(WHOLE_LINE)], [*names, WHOLE_LINE]
        parts = source.parts() if isinstance(source, KeyedTable) else ()
        if any(part.file != source.origin for part in parts):
            rows = self._with_places(view, _with_files(view, chosen, parts), ["part_file", *cells], "part_line")
            return rows, _with_distinct_names([SOURCE_FILE, *names])
        return self._with_places(view, chosen, cells), _with_distinct_names(names)

    def _listed_lines(self, view: Session) -> str:
        """Makes a work table of the `line` and `outcome` of the rows that the target lists."""
        engine, sql, delivery = view.engine, view.engine.dialect, self._account.delivery
        parts = [f"SELECT {sql.null('integer')} AS line, {sql.null('integer')} AS outcome WHERE FALSE"]
        if self._places:
            outcome = case(*((f"place = {place}", n) for place, n in self._places.items()))
            fates = f"{engine.table('target', self._fates)} WHERE place IN ({', '.join(map(str, self._places))})"
            values = f"origin - {delivery * LINES} AS line, {outcome} AS outcome"
            parts.append(f"SELECT {values} FROM {fates} AND {_in_delivery('origin', delivery)}")
        if self._reads_origins:
            origins = engine.table("target", self._origins)
            loaded = lines_behind(view, origins, _loaded_origins(view, origins, self._tracking), delivery)
            parts.append(f"SELECT line, 0 AS outcome FROM ({loaded}) l")
        engine.stage(table := view.names("lines"), union_all(parts))
        return table

    def _rows_to_read(self, view: Session, listed_lines: str, most: int | None) -> int | None:
        """Returns a number of the source's first rows among which the wanted ones are, or None for all of them."""
        if most is None:
            return None if self._wanted else 0
        if self._rest in self._wanted:
            return most + self._account.read - sum(self._outcomes[n].rows for n in self._wanted)
        wanted = f"SELECT line FROM {listed_lines} WHERE outcome IN ({', '.join(map(str, self._wanted))})"
        return int(view.engine.fetch(f"SELECT max(line) FROM ({wanted} ORDER BY line LIMIT {most}) w")[0][0] or 0)

    def _with_places(self, view: Session, chosen: str, cells: Sequence[str], line: str = "line") -> str:
        _, *columns = _PLACE_COLUMNS
        places = [(n, o.fate, o.step, o.file, o.line, o.clause or None) for n, o in enumerate(self._outcomes)]
        view.engine.load(table := view.names("places"), [Column("outcome", "integer"), *columns], places)
        values = [f"c.{line}", *(f"p.{view.engine.dialect.quote(c.name)}" for c in columns), *(f"c.{c}" for c in cells)]
        named = ", ".join(f"{value} AS v{n}" for n, value in enumerate(values))
        return f"SELECT {named}, c.line FROM {chosen} c JOIN {table} p ON p.outcome = c.outcome"


class _GivenLines(_Listing):
    """Lists the rows at some lines, whatever their fates. They have outcome 0, and all other rows have outcome 1."""

    def __init__(
        self, bindings: ReadBindings, tracking: Tracking, name: str, account: TableLedger, lines: Lines
    ) -> None:
        others = Outcome("unknown", 0, None, None, None, "", None, [None])
        super().__init__(bindings, tracking, name, replace(account, arrived=0, outcomes=[others]), lambda _: False)
        self._wanted, self._lines, self._other_tables = [0], lines, lines.tables

    def _listed_lines(self, view: Session) -> str:
        lines = self._lines.select(view, self._account.delivery)
        view.engine.stage(table := view.names("lines"), f"SELECT line, 0 AS outcome FROM ({lines}) l")
        return table


class _LinesWithFates(_Listing):
    """Lists the rows at some lines of the source as it is now, each with its outcome."""

    def __init__(
        self, bindings: ReadBindings, tracking: Tracking, name: str, account: TableLedger, lines: Lines
    ) -> None:
        super().__init__(bindings, tracking, name, account, lambda _: True)
        self._lines, self._other_tables = lines, lines.tables

    def _go_without_cells(self, obstacle: str) -> None:
        advice = f"{obstacle}. Give the delivery that the run read with --source, or run the pipeline again."
        raise InputError(Problem("these rows can be found only in the source that the run read", advice=advice))

    def rows(self, view: Session, most: int | None = None) -> tuple[str, list[Column]]:
        query, columns = super().rows(view, most)
        return f"SELECT * FROM ({query}) r WHERE line IN ({self._lines.select(view, self._account.delivery)})", columns


def _with_files(view: Session, chosen: str, parts: Sequence[FilePart]) -> str:
    """Adds to each row its `part_file`, and its line or entry in that file as `part_line`."""
    columns = [Column("part_file"), *(Column(name, "integer") for name in ("lines_before", "last_line", "shift"))]
    ends = [*(part.lines_before for part in parts[1:]), LINES]
    rows = [(part.file, part.lines_before, end, part.number_of(0)) for part, end in zip(parts, ends, strict=True)]
    view.engine.load(table := view.names("parts"), columns, rows)
    joined = f"{chosen} c JOIN {table} f ON c.line > f.lines_before AND c.line <= f.last_line"
    return f"(SELECT c.*, f.part_file, c.line + f.shift AS part_line FROM {joined})"


def _cut_after(source: Source, rows: int | None) -> Source:
    cut: Any = copy(source)
    cut.options = replace(source.options, max_rows=rows)
    return cut  # type: ignore[no-any-return]


def _with_distinct_names(cells: Sequence[str]) -> list[Column]:
    """Returns all the columns of a listing. A number is added to a source column whose name is already taken."""
    columns = {column.name: column for column in _PLACE_COLUMNS}
    for cell in cells:
        name = next(n for n in (f"{cell}_{k}" if k > 1 else cell for k in count(1)) if fold(n) not in columns)
        columns[fold(name)] = Column(name)
    return list(columns.values())
