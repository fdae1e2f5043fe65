"""Reads the list of excluded persons, and works out the values that their rows have in each table."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from suture.core.errors import InputError, Problem
from suture.core.schema import Source, TableName, bare
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.exclusion.columns import PersonColumns, positions_of
from suture.pipeline.exclusion.history import History, Records, SourceIds
from suture.pipeline.exclusion.settings import PERSON_ID, ExcludePersons, PersonColumn
from suture.pipeline.exclusion.spelling import plain_spellings
from suture.readers.formats import table_name
from suture.readers.row_filters import (
    IdColumns,
    Ids,
    OnlyIds,
    WithoutIds,
    distinct_cells,
    distinct_pairs,
    first_unreadable_row,
    has_rows,
)
from suture.readers.table import KeyedTable, LinkedRecords, innermost, linked_records_in

if TYPE_CHECKING:
    from suture.pipeline.roles import RoleTables


class LinkedIds(Ids):
    """The values that the excluded persons' rows have in some columns of the source."""

    def __init__(self, written: Collection[str], others: Collection[str], through: Sequence[tuple[str, int]]) -> None:
        super().__init__(written, others)
        self.through = through
        """The table and position of each of those columns."""


class ExcludedPersons(PersonColumns):
    def __init__(
        self, pipeline: PipelineDefinition, settings: ExcludePersons, roles: "RoleTables", history: History
    ) -> None:
        super().__init__(pipeline, settings, roles)
        self.history = history
        self._linked: dict[tuple[str, int], set[str]] = {}
        self._known: dict[tuple[str, int], set[str]] = {}
        self._columns: dict[str, IdColumns] = {}
        self._following: set[str] = set()

    def use(self, table: str, source: Source) -> None:
        """Takes a table as a step has opened it, in case the step's columns led to another header line."""
        if (known := self._sources.get(table)) is None or known.columns != source.columns:
            self._sources[table] = source
            self._columns.pop(table, None)

    # The list

    @cached_property
    def written(self) -> set[str]:
        """The ids, as the list spells them."""
        source, position = self.require_list()
        if unreadable := self.ask(first_unreadable_row, source):
            line, reason = unreadable
            what = f"this row of the list of excluded persons cannot be read ({reason.words})"
            advice = "Fix it, so that nobody on the list is missed. If it names nobody, delete it."
            raise InputError(Problem(what, source.origin, line, advice=advice))
        return self.ask(distinct_cells, source, position)

    @cached_property
    def on_list(self) -> Ids:
        """The list's ids. If a table of persons has both 007 and 7, and only one is listed, the other is another's."""
        return self._as_persons_have(self.written)

    def _as_persons_have(self, written: set[str]) -> Ids:
        """Returns ids that match in any spelling, except one that is another person's."""
        any_spelling, others = Ids(written), set[str]()
        for name, source in self.tables_of_persons.items():
            is_translated = self.translation and self.translation.table == name
            names = {bare(self.settings.column)} if is_translated else self._person_names(TableName("source", name))
            numbers = {bare(d.column.name) for d in self._roles.declared("source", name) if d.column.type != "text"}
            for position in positions_of(source.columns, names - numbers):
                others |= self._lookalikes(any_spelling, source, position)
        return Ids(written, others)

    def _lookalikes(self, ids: Ids, source: Source, position: int) -> set[str]:
        """Returns a column's other spellings of those ids that it also has exactly as they are written."""
        found = self.ask(distinct_cells, OnlyIds(source, {position: ids}), position)
        exact, inexact = set(plain_spellings(found & ids.written)), found - ids.written
        return {cell for cell, plain in zip(sorted(inexact), plain_spellings(inexact), strict=True) if plain in exact}

    @cached_property
    def spellings(self) -> set[str]:
        """The listed ids that find someone in this delivery, as it spells them."""
        return self.on_list.among(self.comparable_ids()).union(self._delivered)

    # The other ids of the listed persons

    @cached_property
    def _links(self) -> list[LinkedRecords]:
        return [links for links in map(linked_records_in, self.tables_of_persons.values()) if links.same_person]

    def _with_linked_records(self, *parts: Records) -> Records:
        """Merges these, and adds the records that each person's are linked with, as after two were merged."""
        records = defaultdict[str, set[str]](set)
        for listed, ids in (entry for part in parts for entry in part.items()):
            records[listed].update(ids, *(links.of_same_persons(ids) for links in self._links))
        return dict(records)

    @cached_property
    def _delivered(self) -> Records:
        """The records that this delivery links to the list: in a table that translates it, or by FHIR's links."""
        found = defaultdict[str, set[str]](set)
        if self.translation:
            table, listed, known = self.translation
            theirs = OnlyIds(self.tables_of_persons[table], {listed: self.on_list})
            pairs = self.ask(distinct_pairs, theirs, listed, known)
        else:
            pairs = {(each, each) for links in self._links for each in self.on_list.among(links.same_person)}
        for listed_id, person in pairs:
            found[listed_id].add(person)
        return self._with_linked_records(found)

    @cached_property
    def _linked_earlier(self) -> Records:
        if not (self.history.has_links and self.written):
            return {}
        return self.history.still_listed(self.written, self._divided(self._delivered, self.person_ids()))

    @cached_property
    def released(self) -> Records:
        """The records that only an earlier delivery linked to the list, and by mistake, as the list says."""
        if not self.settings.wrongly_linked:
            return {}
        source, listed = self.require_list()
        position = self._position(self.settings.source, source.columns, self.settings.wrongly_linked)
        found = defaultdict[str, set[str]](set)
        for listed_id, person in self.ask(distinct_pairs, source, listed, position):
            if theirs := self._linked_earlier.get(listed_id):
                found[listed_id] |= {person} & theirs or Ids([person]).among(theirs)
        return {listed_id: theirs for listed_id, theirs in found.items() if theirs}

    @cached_property
    def remembered(self) -> Records:
        """The records that stay excluded although only an earlier delivery linked them to the list."""
        released = self.released
        rest = {listed: theirs.difference(released.get(listed, ())) for listed, theirs in self._linked_earlier.items()}
        return {listed: theirs for listed, theirs in rest.items() if theirs}

    @cached_property
    def records(self) -> Records:
        return self._with_linked_records(self._delivered, self.remembered)

    def _ids_for(self, records: Records) -> Ids:
        theirs = set[str]().union(*records.values())
        if not self.translation:
            return self._as_persons_have(self.written | theirs) if theirs else self.on_list
        table, _, known = self.translation
        return LinkedIds(theirs, self._lookalikes(Ids(theirs), self.tables_of_persons[table], known), [(table, known)])

    def _divided(self, records: Records, everyone: set[str]) -> SourceIds:
        ids = self._ids_for(records)
        excluded = ids.among(everyone).union(*records.values())
        return SourceIds(excluded, everyone - excluded, ids.others)

    def divided(self, in_target: Collection[str]) -> SourceIds:
        """Divides the ids of the source's persons, and those that the steps gave them, into excluded and included."""
        return self._divided(self.records, self.person_ids().union(in_target))

    @cached_property
    def ids(self) -> Ids:
        """The ids by which the steps know the excluded persons."""
        ids = self._ids_for(self.records)
        return ids if self.translation else self._with_identifiers(ids)

    @cached_property
    def _ids_like_list(self) -> Ids:
        """The excluded persons' ids of the list's kind. A delivery may have given them others than the list has."""
        if not self.translation:
            return self.ids
        table, listed, known = self.translation
        current = self.ask(distinct_cells, OnlyIds(self.tables_of_persons[table], {known: self.ids}), listed)
        return self._as_persons_have(self.written | current)

    def _with_identifiers(self, ids: Ids) -> Ids:
        """In FHIR, a resource may refer to its patient by an identifier in place of the id."""
        patients = self.tables_of_persons.get("patient")
        if not (
            patients and isinstance(innermost(patients), KeyedTable) and {"id", "identifier"} <= {*patients.columns}
        ):
            return ids
        from suture.readers.formats.json.patient_links import PatientIds

        identifier = patients.columns.index("identifier")
        if self.history.pointers and (references := _by_identifier(self.person_ids())):
            gone = references - PatientIds(Ids(()), self.cells([(patients, identifier)])).among(references)
            ids = Ids(ids.written | self.history.excluded_pointers("patient", gone), ids.others)
        return PatientIds(ids, self.cells([(OnlyIds(patients, {patients.columns.index("id"): ids}), identifier)]))

    # Their rows

    def ids_in(self, column: str) -> Ids:
        """Returns the values that excluded persons have in a person column of this name."""
        return self._ids_like_list if self._is_like_list(column) else self.ids

    def id_columns(self, table: TableName, columns: Sequence[str]) -> IdColumns:
        """Returns the columns that show which rows of a table to exclude: its person's, or else its visit's."""
        if entry := self.settings.given.get(table):
            position = self._position(table, columns, entry.column)
            if entry.refers_to and (entry.refers_to != PERSON_ID or table.role == "source"):
                return {position: self._referred(table, entry)}
        if (found := self.person_positions(table, columns)) or table in self.settings.given:
            return {position: self.ids_in(columns[position]) for position in found}
        visits = {n: list(self._visit_columns(name)) for n, name in enumerate(columns)}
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
                self._columns[table] = self._source_id_columns(table, source) if source else {}
            finally:
                self._following.remove(table)
        return self._columns[table]

    def _source_id_columns(self, table: str, source: Source) -> IdColumns:
        found = self.id_columns(TableName("source", table), source.columns)
        return {position: self._with_earlier_pointers(ids, source, position) for position, ids in found.items()}

    def _with_earlier_pointers(self, ids: Ids, source: Source, position: int) -> Ids:
        """Adds the excluded rows, such as visits, that a column still points at after they have left the source."""
        if not (self.history.pointers and isinstance(ids, LinkedIds)) or ids is self.ids:
            return ids
        gone = self.ask(distinct_cells, WithoutIds(source, {position: self.known(ids)}), position)
        theirs = (self.history.excluded_pointers(table, gone) for table, _ in ids.through)
        return LinkedIds(ids.written.union(*theirs), (), ids.through)

    def remember_pointers(self) -> None:
        """Adds to the history the values, other than persons' ids, by which rows were found to be excluded."""
        for (table, _), ids in self._linked.items():
            self.history.remember_pointers(table, ids)
        self.history.remember_pointers("patient", self.ids.among(_by_identifier(self.person_ids())))

    def _values_of_excluded(self, table: str, position: int) -> set[str]:
        if (table, position) not in self._linked:
            source = self.source(table)
            assert source
            self._linked[table, position] = self.ask(distinct_cells, OnlyIds(source, self.columns_of(table)), position)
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

    def _visits(self, table: TableName, column: str, others: Sequence[tuple[str, int]]) -> Ids:
        visits = LinkedIds(set[str]().union(*(self._values_of_excluded(*other) for other in others)), (), others)
        for name, position in others:
            source = self.source(name)
            assert source
            if self.ask(has_rows, OnlyIds(WithoutIds(source, self.columns_of(name)), {position: visits})):
                reason = f"excluded persons share values of '{column}' with others in source.{name}"
                raise self.unknown_column(table, f", because {reason}")
        return visits

    # The other persons

    def known(self, ids: LinkedIds) -> Ids:
        """Returns the values that lead to a person who can be compared with the list, whether excluded or not."""
        for table, position in set(ids.through) - self._known.keys():
            source, columns = self.source(table), self.columns_of(table)
            assert source
            linked = {n: each for n, each in columns.items() if isinstance(each, LinkedIds)}
            if ids is not self.ids and linked == columns:
                source = OnlyIds(source, {n: self.known(each) for n, each in linked.items()})
            self._known[table, position] = self.ask(distinct_cells, source, position)
        return Ids(set[str]().union(*(self._known[column] for column in ids.through)))

    @cached_property
    def strays(self) -> set[str]:
        """The ids in the source that cannot be translated, if the list has persons whose they could be."""
        if not (isinstance(self.ids, LinkedIds) and self.on_list.missing_from(self.spellings.union(self.remembered))):
            return set()
        return self.person_ids() - self.known(self.ids).among(self.person_ids())

    def knows_persons_by(self, written: Ids) -> bool:
        """Whether these are ids of the source, and not pseudonyms of them. True if the source has nobody else."""
        rest = self.person_ids() - self.ids.among(self.person_ids())
        return bool(written.among(rest)) if rest else bool(self.columns_with_steps_ids())


def _by_identifier(ids: Collection[str]) -> set[str]:
    """Returns those that are no ids, but FHIR's references to a patient by an identifier."""
    return {each for each in ids if "identifier" in each}
