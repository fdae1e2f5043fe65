"""Finds the rows of a target that belong to excluded persons."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from suture.backends.engine import Engine
from suture.core.cdm import PERSON_IDS, Cdm
from suture.core.plan import Names
from suture.core.schema import Column, TableName, bare
from suture.core.sql import any_of, union_all
from suture.pipeline.exclusion.persons import ExcludedPersons
from suture.pipeline.exclusion.settings import PERSON_ID
from suture.readers.row_filters import Ids
from suture.steps.scenarios import RUNS_TABLE, VALUES_TABLE

_ABOUT_NO_PERSONS = ("provider", "care_site", "cdm_source", "metadata", "cohort_definition", "attribute_definition")


def is_about_no_persons(table: str, cdm: Cdm | None) -> bool:
    if table in (RUNS_TABLE, VALUES_TABLE):
        return True
    return bool(cdm and table in cdm.tables and (table in _ABOUT_NO_PERSONS or cdm.tables[table].schema == "vocab"))


class Link(NamedTuple):
    """A column that says whose a row is."""

    column: Column
    ids: Ids | None
    """The values that excluded persons have in it. None for their `person_id` in the target."""
    is_certain: bool = True
    """False if only the column's name suggests what it holds."""


class Relation(NamedTuple):
    sql: str
    columns: Sequence[Column]


class TargetRows:
    def __init__(self, persons: ExcludedPersons, cdm: Cdm | None, engine: Engine, names: Names) -> None:
        self._persons, self._cdm, self._engine, self._names = persons, cdm, engine, names
        self._sql, self._work = engine.dialect, list[str]()
        self.spellings: set[str] = set()
        """The excluded persons' ids in the source, as the target has spelt them."""

    def links(self, table: str, columns: Sequence[Column]) -> list[Link]:
        persons, name = self._persons, TableName("target", table)
        by_name, model = {bare(c.name): c for c in columns}, self._cdm.tables.get(table) if self._cdm else None
        entry, is_given = persons.settings.given.get(name), name in persons.settings.given
        if is_about_no_persons(table, self._cdm) and not is_given:
            return []
        links = list[Link]()
        if model or table == PERSON_IDS:
            known = {"personid": None, "subjectid": None, "personsourcevalue": persons.ids}
            known |= {"sourcesubject": persons.ids, "targetsubject": None}
            links = [Link(by_name[column], ids) for column, ids in known.items() if column in by_name]
            if not entry:
                return links
            links = [link for link in links if link.ids is None]
        found = persons.id_columns(name, [column.name for column in columns])
        if entry and entry.refers_to == PERSON_ID:
            return [*links, Link(by_name[bare(entry.column)], None)]
        links += [Link(columns[n], ids, is_given) for n, ids in found.items()]
        if is_given or not self._cdm:
            return links
        if any(bare(link.column.name) == "personid" for link in links):
            # The source has a column of this name too, so it may hold either id.
            return [link for link in links if bare(link.column.name) != "personid"]
        known = {"personid": None, "personsourcevalue": persons.ids}
        return links + [Link(by_name[column], ids, False) for column, ids in known.items() if column in by_name]

    def parent(self, table: str) -> tuple[str, str, str] | None:
        """For a CDM table with no person, returns a column of it, and the table and key that give its person."""
        model = self._cdm.tables.get(table) if self._cdm else None
        if not (self._cdm and model) or "person_id" in model.columns:
            return None
        tables = self._cdm.tables
        pointing = ((column, *to) for column, to in model.references.items() if to[0] in tables)
        return next((each for each in pointing if "person_id" in tables[each[1]].columns), None)

    def _text(self, column: Column) -> str:
        return self._sql.cast(self._sql.quote(column.name), "text")

    def _distinct(self, value: str, rows: str) -> Iterator[pa.Array]:
        for batch in self._engine.batches(f"SELECT DISTINCT {value} AS cell FROM {rows}"):
            yield batch.column(0).cast(pa.string()).drop_null()

    def _matching(self, relation: Relation, column: Column, ids: Ids) -> set[str]:
        found = self._distinct(self._text(column), f"{relation.sql} t")
        return {cell for cells in found for cell in cells.filter(ids.matches(cells)).to_pylist()}

    def values(self, relation: Relation, column: Column, but: Ids | None = None) -> set[str]:
        """Returns a column's values that are not blank, as text."""
        found = self._distinct(self._text(column), f"{relation.sql} t")
        others = (cells.filter(pc.invert(but.matches(cells))) if but else cells for cells in found)
        return {cell.strip() for cells in others for cell in cells.to_pylist()} - {""}

    def work_table(self, values: Collection[str]) -> str:
        """Puts the values in a work table as `cell`. As literals, an engine's error or log could quote them."""
        self._work.append(table := self._names("excluded"))
        self._engine.load(table, [Column("cell")], [(value,) for value in sorted(values)])
        return table

    def drop_work_tables(self) -> None:
        while self._work:
            self._engine.drop(self._work.pop())

    def source_ids(self, tables: Mapping[str, Relation]) -> str | None:
        """Returns a query for each `person_id`, with its id in the source as `written`. Both are text."""
        queries = list[str]()
        for name, key in ((PERSON_IDS, "targetsubject"), ("person", "personid")):
            relation = tables.get(name) if self._cdm else None
            person = relation and next((c for c in relation.columns if bare(c.name) == key), None)
            for link in self.links(name, relation.columns) if relation and person else ():
                assert relation and person
                query = f"SELECT {self._text(person)} AS person_id, {self._text(link.column)} AS written"
                query += f" FROM {relation.sql} t"
                if link.ids and name == "person" and queries:
                    # Where the map has a person, their source value may be anything.
                    query = f"SELECT * FROM ({query}) p WHERE NOT EXISTS"
                    query += f" (SELECT 1 FROM ({queries[0]}) g WHERE g.person_id = p.person_id)"
                queries += [query] if link.ids else []
        return union_all(queries) if queries else None

    def all_source_ids(self, tables: Mapping[str, Relation]) -> set[str]:
        pairs = self.source_ids(tables)
        return self.values(Relation(f"({pairs})", ()), Column("written")) if pairs else set()

    def all_person_ids(self, tables: Mapping[str, Relation]) -> set[str]:
        columns = tables["person"].columns if "person" in tables else ()
        return set[str]().union(*(self.values(tables["person"], c) for c in columns if bare(c.name) == "personid"))

    def person_ids(self, tables: Mapping[str, Relation], source_ids: Ids | None = None) -> set[str]:
        """Returns the `person_id` of each excluded person in these tables, or of those with the given `source_ids`."""
        if not (pairs := self.source_ids(tables)):
            return set()
        if not (
            found := self._matching(Relation(f"({pairs})", ()), Column("written"), source_ids or self._persons.ids)
        ):
            return set()
        self.spellings |= set() if source_ids else {cell.strip() for cell in found}
        query = f"SELECT person_id FROM ({pairs}) p WHERE written IN (SELECT cell FROM {self.work_table(found)})"
        return {person for (person,) in self._engine.fetch(query) if person is not None}

    def found_in(
        self, table: str, tables: Mapping[str, Relation], person_ids: Collection[str], *, only_certain: bool = False
    ) -> dict[Column, set[str]]:
        """Returns, for each column that shows rows of excluded persons in a table, its values in those rows."""
        relation, found = tables[table], {}
        for column, ids, is_certain in self.links(table, relation.columns):
            # `person_ids` has settled who these two tables' rows are.
            is_settled = ids and self._cdm and table in ("person", PERSON_IDS)
            if not is_settled and (is_certain or not only_certain) and (ids or person_ids):
                found[column] = self._matching(relation, column, ids or Ids(person_ids))
                self.spellings |= {cell.strip() for cell in found[column]} if ids is self._persons.ids else set()
        if (
            (parent := self.parent(table))
            and parent[1] in tables
            and (theirs := self.found_in(parent[1], tables, person_ids))
        ):
            rows = f"{tables[parent[1]].sql} t WHERE {self.condition(theirs, self.work_table)}"
            keys = Ids(
                {key for cells in self._distinct(self._text(Column(parent[2])), rows) for key in cells.to_pylist()}
            )
            found |= {c: self._matching(relation, c, keys) for c in relation.columns if c.name.lower() == parent[0]}
        return {column: values for column, values in found.items() if values}

    def condition(self, found: Mapping[Column, set[str]], table_of: Callable[[set[str]], str]) -> str:
        """Returns SQL that is true for the rows that `found_in` found. `table_of` puts values in a table."""
        return any_of(
            f"{self._text(column)} IN (SELECT cell FROM {table_of(values)})" for column, values in found.items()
        )
