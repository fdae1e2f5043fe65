"""Reads the list of excluded persons, and finds the columns that say whose each row of a table is."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, TypeVar

import pyarrow.compute as pc

from suture.core.errors import InputError, PipelineError, Problem, did_you_mean
from suture.core.schema import Source, TableName, bare, words_of
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.exclusion.settings import PERSON_ID, ExcludePersons, PersonColumn
from suture.pipeline.exclusion.spelling import Unpunctuated, damaged_ids
from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.scope import inputs_of
from suture.readers.formats import table_name
from suture.readers.row_filters import (
    IdColumns,
    Ids,
    OnlyIds,
    WithoutIds,
    distinct_cells,
    first_line,
    first_unreadable_row,
    has_rows,
    plain_spelling,
    texts,
)
from suture.readers.table import KeyedTable, innermost, linked_records_in

if TYPE_CHECKING:
    from suture.pipeline.roles import RoleTables

T = TypeVar("T")
_ID_WORDS = {"id", "key", "no", "nr", "num", "number", "code", "uuid", "identifier"}
"""A column with only such a name means something else in each table."""
_VISIT_WORDS = {"visit", "encounter", "admission", "hadm", "stay", "icustay", "episode", "spell"}


class LinkedIds(Ids):
    """The values that the excluded persons' rows have in some columns of the source."""

    def __init__(self, written: Collection[str], others: Collection[str], through: Sequence[tuple[str, int]]) -> None:
        super().__init__(written, others)
        self.through = through
        """The table and position of each of those columns."""


class ExcludedPersons:
    def __init__(self, pipeline: PipelineDefinition, settings: ExcludePersons, roles: "RoleTables") -> None:
        self._pipeline, self.settings, self._roles = pipeline, settings, roles
        self._steps = pipeline.examine()[0]
        self._sources: dict[str, Source | None] = {}
        self._linked: dict[tuple[str, int], set[str]] = {}
        self._known: dict[tuple[str, int], set[str]] = {}
        self._columns: dict[str, IdColumns] = {}
        self._following: set[str] = set()
        self.tables = sorted(name for role, name in inputs_of(self._steps) if role == "source")
        """The source tables that steps read."""

    def refusal(self, what: str, advice: str | None) -> PipelineError:
        line = self._pipeline.yaml.line("exclude_persons")
        return PipelineError(Problem(what, PIPELINE_FILE, line, advice=advice))

    def source(self, table: str) -> Source | None:
        """Opens a table with all of its rows."""
        if table not in self._sources:
            is_bound = self._roles.is_bound("source", table)
            self._sources[table] = self._roles.open_stored("source", table, self._wanted(table)) if is_bound else None
        return self._sources[table]

    def _wanted(self, table: str) -> list[str]:
        """Names the columns by which a header is found below a title."""
        return [self.settings.column] if table == self.settings.source.name else sorted(self._named[table])

    def use(self, table: str, source: Source) -> None:
        """Takes a table as a step has opened it, in case the step's columns led to another header line."""
        if (known := self._sources.get(table)) is None or known.columns != source.columns:
            self._sources[table] = source
            self._columns.pop(table, None)

    def _ask(self, job: Callable[..., T], source: Source, *arguments: int) -> T:
        workers = self._roles.workers
        return workers.call(partial(job, workers.portable(source), *arguments), source.size or None)

    def _required(self, table: str, column: str) -> tuple[Source, int]:
        """Opens a table that the settings name, and finds their column in it."""
        if (source := self.source(table)) is None:
            advice = did_you_mean(table, self._roles.tables("source"))
            advice = advice or "Deliver it with the source. If it has no rows, it needs only its header."
            raise self.refusal(f"`exclude_persons` needs source.{table}, and there is no such table", advice)
        return source, self._position(TableName("source", table), source.columns, column)

    def _position(self, table: TableName, columns: Sequence[str], column: str) -> int:
        if not (found := _positions(columns, {bare(column)})):
            # The columns are not suggested, because a list without a header has an id in their place.
            advice = "Fix the column's name under `exclude_persons`, or the table's header."
            raise self.refusal(f"{table} has no column '{column}'", advice)
        return found[0]

    # The list

    def require_list(self) -> tuple[Source, int]:
        return self._required(self.settings.source.name, self.settings.column)

    @cached_property
    def written(self) -> set[str]:
        """The ids, as the list spells them."""
        source, position = self.require_list()
        if unreadable := self._ask(first_unreadable_row, source):
            line, reason = unreadable
            what = f"this row of the list of excluded persons cannot be read ({reason.words})"
            advice = "Fix it, so that nobody on the list is missed. If it names nobody, delete it."
            raise InputError(Problem(what, source.origin, line, advice=advice))
        return self._ask(distinct_cells, source, position)

    @cached_property
    def _tables_of_persons(self) -> dict[str, Source]:
        """The source tables of the steps that write the CDM's persons, or else every table that steps read."""
        steps = [planned for planned in self._steps if "person" in planned.footprint.writes]
        names = {name for role, name in inputs_of(steps) if role == "source"} or set(self.tables)
        return {name: source for name in sorted(names - {self.settings.source.name}) if (source := self.source(name))}

    @cached_property
    def _translation(self) -> tuple[str, int, int] | None:
        """A table of persons that has the list's column beside another that steps know persons by, and the two."""
        for name, source in self._tables_of_persons.items():
            listed = _positions(source.columns, {bare(self.settings.column)} - _ID_WORDS)
            known = [n for n in self.person_positions(TableName("source", name), source.columns) if n not in listed]
            if listed and known and bare(self.settings.column) not in self._named[name]:
                return name, listed[0], known[0]
        return None

    @cached_property
    def listed(self) -> Ids:
        """The list's ids. If a table of persons has both 007 and 7, and only one is listed, the other is another's."""
        ids = self._as_persons_have(self.written | self.linked_ids) if self.linked_ids else self._only_listed
        return self._with_identifiers(ids)

    def _with_identifiers(self, ids: Ids) -> Ids:
        """In FHIR, a resource may refer to its patient by an identifier in place of the id."""
        patients = self._tables_of_persons.get("patient")
        if not (
            patients and isinstance(innermost(patients), KeyedTable) and {"id", "identifier"} <= {*patients.columns}
        ):
            return ids
        from suture.readers.formats.json.patient_links import PatientIds

        theirs = OnlyIds(patients, {patients.columns.index("id"): ids})
        return PatientIds(ids, self._ask(distinct_cells, theirs, patients.columns.index("identifier")))

    @cached_property
    def _only_listed(self) -> Ids:
        return self._as_persons_have(self.written)

    @cached_property
    def linked_ids(self) -> set[str]:
        """The ids of all the records of listed persons who have several, as after two records were merged."""
        return set() if self._translation else self._linked_with(self._only_listed)

    def _linked_with(self, ids: Ids) -> set[str]:
        found = set[str]()
        for links in map(linked_records_in, self._tables_of_persons.values()):
            linked = texts(links.same_person)
            found |= links.of_same_persons(linked.filter(ids.matches(linked)).to_pylist())
        return found

    def _as_persons_have(self, written: set[str]) -> Ids:
        """Returns ids that match in any spelling, except one that is another person's."""
        any_spelling, others = Ids(written), set[str]()
        for name, source in self._tables_of_persons.items():
            is_translated = self._translation and self._translation[0] == name
            names = {bare(self.settings.column)} if is_translated else self._person_names(TableName("source", name))
            numbers = {bare(d.column.name) for d in self._roles.declared("source", name) if d.column.type != "text"}
            for position in _positions(source.columns, names - numbers):
                others |= self._lookalikes(any_spelling, source, position)
        return Ids(written, others)

    def _lookalikes(self, ids: Ids, source: Source, position: int) -> set[str]:
        """Returns a column's other spellings of those ids that it also has exactly as they are written."""
        found = self._ask(distinct_cells, OnlyIds(source, {position: ids}), position)
        exact, inexact = set(plain_spelling(texts(found & ids.written)).to_pylist()), found - ids.written
        plain = plain_spelling(texts(inexact)).to_pylist()
        return {cell for cell, each in zip(sorted(inexact), plain, strict=True) if each in exact}

    @cached_property
    def ids(self) -> Ids:
        """The ids by which the steps know the excluded persons."""
        if not self._translation:
            return self.listed
        name, listed, known = self._translation
        source = self._tables_of_persons[name]
        theirs = self._ask(distinct_cells, OnlyIds(source, {listed: self.listed}), known)
        theirs |= self._linked_with(Ids(theirs, self._lookalikes(Ids(theirs), source, known)))
        return LinkedIds(theirs, self._lookalikes(Ids(theirs), source, known), [(name, known)])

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
        if source and _positions(source.columns, self._named[table.name]):
            return self._named[table.name]
        stated = (entry.column for entry in given.values() if entry and not entry.refers_to)
        return {bare(self.settings.column), *map(bare, stated)}.union(*self._named.values()) - _ID_WORDS

    def person_positions(self, table: TableName, columns: Sequence[str]) -> list[int]:
        return _positions(columns, self._person_names(table))

    def person_columns(self, table: TableName, columns: Sequence[str]) -> IdColumns:
        """Returns the columns of a table that hold persons' ids in the source."""
        found = self.person_positions(table, columns)
        is_the_lists = {bare(self.settings.column)} - (set() if table == self.settings.source else _ID_WORDS)
        return {n: self.listed if bare(columns[n]) in is_the_lists else self.ids for n in found}

    def id_columns(self, table: TableName, columns: Sequence[str]) -> IdColumns:
        """Returns the columns that show which rows of a table to exclude: its person's, or else its visit's."""
        if entry := self.settings.given.get(table):
            position = self._position(table, columns, entry.column)
            if entry.refers_to and (entry.refers_to != PERSON_ID or table.role == "source"):
                return {position: self._referred(table, entry)}
        if (found := self.person_columns(table, columns)) or table in self.settings.given:
            return found
        visits = {n: list(self._visit_columns(name)) for n, name in enumerate(columns) if _is_visit_id(name)}
        return {n: self._visits(table, columns[n], others) for n, others in visits.items() if others}

    def columns_of(self, table: str) -> IdColumns:
        """Works like `id_columns`, for a source table. With an empty list there are none."""
        if table not in self._columns:
            if table in self._following:
                advice = "Let it lead to a table that has a column of persons' ids."
                raise self.refusal(f"`refers_to` leads from source.{table} back to itself", advice)
            self._following.add(table)
            try:
                source = self.source(table) if self.written else None
                self._columns[table] = self.id_columns(TableName("source", table), source.columns) if source else {}
            finally:
                self._following.remove(table)
        return self._columns[table]

    def _values_of_excluded(self, table: str, position: int) -> set[str]:
        if (table, position) not in self._linked:
            source = self.source(table)
            assert source
            self._linked[table, position] = self._ask(distinct_cells, OnlyIds(source, self.columns_of(table)), position)
        return self._linked[table, position]

    def _referred(self, table: TableName, entry: PersonColumn) -> Ids:
        role, _, rest = str(entry.refers_to).partition(".")
        name, _, column = rest.rpartition(".")
        if role != "source":
            raise self.refusal(f"{table} cannot refer to the target", "Give a source column as its `refers_to`.")
        position = self._required(name := table_name(name), column)[1]
        if not self.columns_of(name):
            raise self.unknown_column(TableName("source", name))
        return LinkedIds(self._values_of_excluded(name, position), (), [(name, position)])

    def _visit_columns(self, column: str) -> Iterator[tuple[str, int]]:
        """Yields the columns with the same visits in the tables that have a person column, such as visits.id."""
        visit_tables = {
            f"{word}{ending}" for word in _VISIT_WORDS & {*words_of(column).split()} for ending in ("", "s")
        }
        for name in self.tables:
            if (source := self.source(name)) and self.person_positions(TableName("source", name), source.columns):
                found = _positions(source.columns, {bare(column)})
                found = found or _positions(source.columns, {"id"} if name in visit_tables else set())
                yield from ((name, position) for position in found)

    def _visits(self, table: TableName, column: str, others: Sequence[tuple[str, int]]) -> Ids:
        visits = LinkedIds(set[str]().union(*(self._values_of_excluded(*other) for other in others)), (), others)
        for name, position in others:
            source = self.source(name)
            assert source
            if self._ask(has_rows, OnlyIds(WithoutIds(source, self.columns_of(name)), {position: visits})):
                reason = f"excluded persons share values of '{column}' with others in source.{name}"
                raise self.unknown_column(table, f", because {reason}")
        return visits

    def unknown_column(self, table: TableName, reason: str = "") -> PipelineError:
        advice = (
            f"Name its person column under `exclude_persons`, as `person_columns: {{{table}: COLUMN}}`. "
            f"If it is about no persons, write `{table}: null` there."
        )
        return self.refusal(f"{table} may hold excluded persons, and nothing says whose its rows are{reason}", advice)

    # What the source has

    def _with_person_columns(self) -> Iterator[tuple[Source, int, Ids]]:
        for name in self.tables:
            if name != self.settings.source.name and (source := self.source(name)):
                for position, ids in self.person_columns(TableName("source", name), source.columns).items():
                    yield source, position, ids

    def _with_listed_ids(self) -> list[tuple[Source, int]]:
        """Lists the columns that have the same kind of id as the list."""
        columns = [(source, n) for source, n, ids in self._with_person_columns() if ids is self.listed]
        if self._translation:
            columns.append((self._tables_of_persons[self._translation[0]], self._translation[1]))
        return columns

    def _cells(self, columns: Iterable[tuple[Source, int]]) -> set[str]:
        return set[str]().union(*(self._ask(distinct_cells, source, position) for source, position in columns))

    @cached_property
    def spellings(self) -> set[str]:
        """The listed ids that the source has, as it spells them."""
        found = self._cells((OnlyIds(source, {n: self.listed}), n) for source, n in self._with_listed_ids())
        return found | self.linked_ids

    def refuse_damaged_ids(self, unmatched: Collection[str], in_target: Collection[str]) -> None:
        """Fails if an id that matched nobody may be a damaged form of somebody's, in the source or in the target."""
        damaged = dict(damaged_ids(unmatched, lambda: self.comparable_ids().union(in_target)))
        if damaged:
            (source, position), reason = self.require_list(), next(iter(damaged.values()))
            alike = Ids([written for written, why in damaged.items() if why == reason])
            line = self._ask(first_line, OnlyIds(source, {position: alike}))
            what = f"this id of an excluded person matches nobody, and {reason}"
            what += f". The list has {len(damaged):,} damaged ids" * (len(damaged) > 1)
            advice = "Write the ids as the source has them. In a spreadsheet, open and save their column as text."
            raise InputError(Problem(what, source.origin, line, advice=advice))

    def refuse_respelt_ids(self) -> None:
        """Fails if a table has an excluded person's id with other punctuation, unless that is another person's."""
        found, other_persons = [], set[str]()
        for source, position, ids in self._with_person_columns():
            cells = self._cells([(OnlyIds(source, {position: Unpunctuated(ids.written)}), position)])
            missed = set(texts(cells).filter(pc.invert(ids.matches(texts(cells)))).to_pylist())
            if source in self._tables_of_persons.values():
                other_persons.update(
                    texts(missed).filter(Unpunctuated(cells - missed).matches(texts(missed))).to_pylist()
                )
            found.append((source, position, missed))
        for source, position, missed in found:
            if doubtful := Ids(missed).missing_from(other_persons):
                line = self._ask(first_line, OnlyIds(source, {position: Ids(doubtful)}))
                what = "this row's person differs from an excluded person only in the punctuation of their id"
                raise InputError(Problem(what, source.origin, line, advice="Spell each id in one way in all tables."))

    def has_list_column(self) -> bool:
        """Whether a table other than the list has a person column with the name of the list's."""
        return any(bare(source.columns[n]) == bare(self.settings.column) for source, n in self._with_listed_ids())

    def comparable_ids(self) -> set[str]:
        """Returns the source's ids of the kind that the list is taken to have."""
        return self._cells(self._with_listed_ids())

    def has_any(self) -> bool:
        """Whether the source has a row about any person at all."""
        return any(self._ask(has_rows, source) for source, _, _ in self._with_person_columns())

    def known(self, ids: LinkedIds) -> Ids:
        """Returns the values that lead to a person who can be compared with the list, whether excluded or not."""
        for table, position in set(ids.through) - self._known.keys():
            source, columns = self.source(table), self.columns_of(table)
            assert source
            linked = {n: each for n, each in columns.items() if isinstance(each, LinkedIds)}
            if ids is not self.ids and linked == columns:
                source = OnlyIds(source, {n: self.known(each) for n, each in linked.items()})
            self._known[table, position] = self._ask(distinct_cells, source, position)
        return Ids(set[str]().union(*(self._known[column] for column in ids.through)))

    @cached_property
    def strays(self) -> set[str]:
        """The ids in the source that cannot be translated, if the list has persons whose they could be."""
        if not (isinstance(self.ids, LinkedIds) and self.listed.missing_from(self.spellings)):
            return set()
        known, columns = self.known(self.ids), self._with_person_columns()
        return self._cells((WithoutIds(source, {n: known}), n) for source, n, ids in columns if ids is self.ids)

    def knows_persons_by(self, written: Ids) -> bool:
        """Whether these are ids of the source, and not pseudonyms of them. True if the source has nobody else."""
        rest = [(WithoutIds(source, {n: ids}), n) for source, n, ids in self._with_person_columns() if ids is self.ids]
        if any(self._ask(has_rows, OnlyIds(source, {n: written})) for source, n in rest):
            return True
        return bool(rest) and not any(self._ask(has_rows, source) for source, _ in rest)


def _positions(columns: Sequence[str], names: set[str]) -> list[int]:
    return [position for position, column in enumerate(columns) if bare(column) in names]


def _is_visit_id(column: str) -> bool:
    words = set(words_of(column).split())
    return bool(words & _VISIT_WORDS) and words <= _VISIT_WORDS | {"occurrence"} | _ID_WORDS - {"code"}
