"""Opens the source's tables with all their rows, and finds the columns that have persons' ids."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from suture.core.errors import PipelineError, Problem, did_you_mean
from suture.core.schema import Source, TableName, bare, words_of
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.exclusion.settings import ExcludePersons
from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.scope import inputs_of
from suture.readers.formats import table_name
from suture.readers.row_filters import distinct_cells, distinct_ids, has_rows

if TYPE_CHECKING:
    from suture.pipeline.roles import RoleTables

T = TypeVar("T")
_ID_WORDS = {"id", "key", "no", "nr", "num", "number", "code", "uuid", "identifier"}
"""A column with only such a name means something else in each table."""
_VISIT_WORDS = {"visit", "encounter", "admission", "hadm", "stay", "icustay", "episode", "spell"}


class Translation(NamedTuple):
    """A table of persons that has the list's column beside another that steps know persons by."""

    table: str
    listed: int
    known: int


class SourceColumn(NamedTuple):
    source: Source
    position: int
    is_like_list: bool
    """Whether it has the list's kind of id. All do, unless there is a `Translation`."""


class PersonColumns:
    def __init__(self, pipeline: PipelineDefinition, settings: ExcludePersons, roles: "RoleTables") -> None:
        self._pipeline, self.settings, self._roles = pipeline, settings, roles
        self._steps = pipeline.examine()[0]
        self._sources: dict[str, Source | None] = {}
        self._ids_in: dict[tuple[SourceColumn, ...], set[str]] = {}
        self.tables = sorted(name for role, name in inputs_of(self._steps) if role == "source")
        """The source tables that steps read."""

    def refusal(self, what: str, advice: str | None) -> PipelineError:
        line = self._pipeline.yaml.line("exclude_persons")
        return PipelineError(Problem(what, PIPELINE_FILE, line, advice=advice))

    def unknown_column(self, table: TableName, reason: str = "") -> PipelineError:
        advice = (
            f"Name its person column under `exclude_persons`, as `person_columns: {{{table}: COLUMN}}`. "
            f"If it is about no persons, write `{table}: null` there."
        )
        return self.refusal(f"{table} may hold excluded persons, and nothing says whose its rows are{reason}", advice)

    # Tables

    def source(self, table: str) -> Source | None:
        """Opens a table with all of its rows."""
        if table not in self._sources:
            is_bound = self._roles.is_bound("source", table)
            self._sources[table] = self._roles.open_stored("source", table, self._wanted(table)) if is_bound else None
        return self._sources[table]

    def _wanted(self, table: str) -> list[str]:
        """Names the columns by which a header is found below a title."""
        return [self.settings.column] if table == self.settings.source.name else sorted(self._named[table])

    def ask(self, job: Callable[..., T], source: Source, *arguments: int) -> T:
        """Calls a function that reads a table, on the engine's workers."""
        workers = self._roles.workers
        return workers.call(partial(job, workers.portable(source), *arguments), source.size or None)

    def cells(self, columns: Iterable[tuple[Source, int]]) -> set[str]:
        return set[str]().union(*(self.ask(distinct_cells, source, position) for source, position in columns))

    def _required(self, table: str, column: str) -> tuple[Source, int]:
        """Opens a table that the settings name, and finds their column in it."""
        if (source := self.source(table)) is None:
            advice = did_you_mean(table, self._roles.tables("source"))
            advice = advice or "Deliver it with the source. If it has no rows, it needs only its header."
            raise self.refusal(f"`exclude_persons` needs source.{table}, and there is no such table", advice)
        return source, self._position(TableName("source", table), source.columns, column)

    def _position(self, table: TableName, columns: Sequence[str], column: str) -> int:
        if not (found := positions_of(columns, {bare(column)})):
            # The columns are not suggested, because a list without a header has an id in their place.
            advice = "Fix the column's name under `exclude_persons`, or the table's header."
            raise self.refusal(f"{table} has no column '{column}'", advice)
        return found[0]

    def require_list(self) -> tuple[Source, int]:
        return self._required(self.settings.source.name, self.settings.column)

    @cached_property
    def tables_of_persons(self) -> dict[str, Source]:
        """The source tables of the steps that write the CDM's persons, or else every table that steps read."""
        steps = [planned for planned in self._steps if "person" in planned.footprint.writes]
        names = {name for role, name in inputs_of(steps) if role == "source"} or set(self.tables)
        return {name: source for name in sorted(names - {self.settings.source.name}) if (source := self.source(name))}

    @cached_property
    def translation(self) -> Translation | None:
        for name, source in self.tables_of_persons.items():
            listed = positions_of(source.columns, {bare(self.settings.column)} - _ID_WORDS)
            known = [n for n in self.person_positions(TableName("source", name), source.columns) if n not in listed]
            if listed and known and bare(self.settings.column) not in self._named[name]:
                return Translation(name, listed[0], known[0])
        return None

    # Columns

    @cached_property
    def _named(self) -> defaultdict[str, set[str]]:
        """The person columns of each source table, as the steps, the `reconcile` block and FHIR name them."""
        pairs = [pair for step, _ in self._steps for pair in step.person_columns(self._pipeline.project)]
        reconcile, named = self._pipeline.file.reconcile, defaultdict[str, set[str]](set)
        if mapping := reconcile and reconcile.source and reconcile.source.whole():
            pairs += [(mapping.patients.table, mapping.patients.id)] if mapping.patients else []
            parts = mapping.deaths, mapping.visits, mapping.unit_stays, *mapping.events
            pairs += [(part.table, part.patient) for part in parts if part]
        for table, settings in self._pipeline.sources.items():
            pairs += [(table, element) for element in settings.elements if element in ("subject", "patient")]
        for table, column in pairs:
            named[table_name(table)].add(bare(column))
        return named

    def _person_names(self, table: TableName) -> set[str]:
        """Returns the names that a column of this table has if it holds persons' ids in the source."""
        given = self.settings.given
        if table in given:
            return {bare(entry.column)} if (entry := given[table]) and not entry.refers_to else set()
        if table == self.settings.source:
            return {bare(self.settings.column)}
        source = self.source(table.name) if table.role == "source" else None
        if source and positions_of(source.columns, self._named[table.name]):
            return self._named[table.name]
        stated = (entry.column for entry in given.values() if entry and not entry.refers_to)
        return {bare(self.settings.column), *map(bare, stated)}.union(*self._named.values()) - _ID_WORDS

    def person_positions(self, table: TableName, columns: Sequence[str]) -> list[int]:
        return positions_of(columns, self._person_names(table))

    def _is_like_list(self, column: str) -> bool:
        return not self.translation or bare(column) == bare(self.settings.column)

    def _visit_columns(self, column: str) -> Iterator[tuple[str, int]]:
        """If a column is named like a visit's id, yields the columns with the same visits in tables with persons."""
        words = set(words_of(column).split())
        if not (words & _VISIT_WORDS and words <= _VISIT_WORDS | {"occurrence"} | _ID_WORDS - {"code"}):
            return
        visit_tables = {f"{word}{ending}" for word in _VISIT_WORDS & words for ending in ("", "s")}
        for name in self.tables:
            if (source := self.source(name)) and self.person_positions(TableName("source", name), source.columns):
                found = positions_of(source.columns, {bare(column)})
                found = found or positions_of(source.columns, {"id"} if name in visit_tables else set())
                yield from ((name, position) for position in found)

    def source_columns(self) -> Iterator[SourceColumn]:
        """Yields the person columns of all the tables that steps read."""
        for name in self.tables:
            if name != self.settings.source.name and (source := self.source(name)):
                for position in self.person_positions(TableName("source", name), source.columns):
                    yield SourceColumn(source, position, self._is_like_list(source.columns[position]))

    def columns_with_steps_ids(self) -> list[SourceColumn]:
        return [column for column in self.source_columns() if not (self.translation and column.is_like_list)]

    def _columns_like_list(self) -> list[SourceColumn]:
        columns = [column for column in self.source_columns() if column.is_like_list]
        if translation := self.translation:
            columns.append(SourceColumn(self.tables_of_persons[translation.table], translation.listed, True))
        return columns

    # What the columns have

    def _ids_of(self, columns: Sequence[SourceColumn]) -> set[str]:
        if (key := tuple(columns)) not in self._ids_in:
            self._ids_in[key] = set[str]().union(*(self.ask(distinct_ids, source, n) for source, n, _ in columns))
        return self._ids_in[key]

    def person_ids(self) -> set[str]:
        """Returns the source's ids of the kind that the steps use."""
        return self._ids_of(self.columns_with_steps_ids())

    def comparable_ids(self) -> set[str]:
        """Returns the source's ids of the kind that the list is taken to have."""
        return self._ids_of(self._columns_like_list())

    def has_list_column(self) -> bool:
        """Whether a table other than the list has persons' ids in a column with the name of the list's."""
        names = {bare(source.columns[position]) for source, position, _ in self._columns_like_list()}
        return bare(self.settings.column) in names and bool(self.comparable_ids())

    def has_any_person(self) -> bool:
        return any(self.ask(has_rows, column.source) for column in self.source_columns())


def positions_of(columns: Sequence[str], names: set[str]) -> list[int]:
    return [position for position, column in enumerate(columns) if bare(column) in names]
