"""Reads what a run made, and divides it among the run's cases."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from suture.backends.engine import Engine
from suture.core.cdm import PERSON_IDS
from suture.core.origins import LINES, published_tables
from suture.core.schema import Column, bare
from suture.core.separation.tables import COMMON
from suture.core.sql import dates
from suture.pipeline.ids.identity import People
from suture.pipeline.ledger import Outcome, PipelineLedger, TableLedger
from suture.pipeline.origins.tables import row_id
from suture.pipeline.tracking import Tracking
from suture.quality.cases.sharing import Group

TargetRow = dict[str, Any]
"""A row by its columns' lower-case names. Under a link's name, such as `person`, is a tuple of ids in the source."""

_FIRST_LINE = 1
_NAMED_TABLES = ("person", "visit_occurrence", "visit_detail", "provider", "care_site", "location")
_LOADED = Outcome("loaded", 0, None, None, None, "", None, ())


class TargetTable(NamedTuple):
    columns: Mapping[str, Column]
    links: Mapping[str, str]
    """The names by which a row's ids can be given as the source has them, such as `person` for `person_id`."""
    numbers: Collection[str]
    """The columns with numbers that the run gives to rows, which depend on what else is in the run."""
    rows: list[TargetRow]


@dataclass
class CaseOutcome:
    tables: dict[str, TargetTable] = field(default_factory=dict)
    """The tables that the case has expectations of, with its own rows."""
    fates: dict[str, list[Outcome]] = field(default_factory=lambda: defaultdict(list))
    """What became of each of its source rows."""
    moments: Mapping[str, set[datetime]] = field(default_factory=dict)
    """The readings of each date in its expectations."""
    is_doubtful: bool = False
    """Whether the other cases of the run may have had a part in it, so that it must run again alone."""


class OutcomeReader:
    def __init__(self, group: Group, engine: Engine, tracking: Tracking, ledger: PipelineLedger) -> None:
        self._group, self._engine, self._tracking, self._ledger = group, engine, tracking, ledger
        self._cdm = group.pipeline.project.cdm
        self._outcomes = [CaseOutcome() for _ in group.members]
        self._originals = [{new: old for old, new in member.renamed.items()} for member in group.members]
        self._source_rows = {
            account.delivery * LINES + line: (name, *row)
            for name, account in ledger.sources.items()
            if name in group.members[0].source.layout
            for line, row in enumerate(group.table(name), _FIRST_LINE)
        }
        """The table, member and cells of each source row, by its origin."""
        self._members: defaultdict[int, list[int]] = defaultdict(list)
        self._origins: defaultdict[str, defaultdict[int, list[int | None]]] = defaultdict(lambda: defaultdict(list))
        self._tables = published_tables(group.pipeline.file.name)
        for table, id_, origin in self._fetch("table_name, row_id, origin", self._tables.origins):
            (self._members[id_] if table is None else self._origins[table][id_]).append(origin)
        self._names: dict[str, dict[int, tuple[str, ...]]] = {}

    def _fetch(self, columns: str, table: str, where: str = "TRUE") -> Sequence[Any]:
        return self._engine.fetch(f"SELECT {columns} FROM {self._engine.table('target', table)} t WHERE {where}")

    def outcomes(self) -> list[CaseOutcome]:
        wanted: defaultdict[str, set[int]] = defaultdict(set)
        for position, member in enumerate(self._group.members):
            for expectation in member.source.case.expectations:
                wanted[expectation.table].add(position)
        for table, positions in wanted.items():
            self._divide(table, positions)
        self._find_doubtful()
        self._find_fates()
        moments = self._read_dates()
        for outcome in self._outcomes:
            outcome.moments = moments
        return self._outcomes

    # Whose each row is

    def _lines(self, origin: int | None) -> Iterator[int]:
        if origin is not None:
            yield from [origin] if origin > 0 else (n for each in self._members[origin] for n in self._lines(each))

    def _owners(self, origin: int | None) -> set[int]:
        found = (self._source_rows.get(line) for line in self._lines(origin))
        return {row[1] for row in found if row and row[1] is not None}

    @cached_property
    def _person_owners(self) -> dict[int, set[int]]:
        return {id_: self._owners(origins[0]) for id_, origins in self._origins["person"].items()}

    def _rows(self, table: str, columns: Sequence[Column], where: str = "TRUE") -> Iterator[tuple[TargetRow, set[int]]]:
        """Yields a table's rows, each with the members that it may belong to."""
        sql, contents = self._engine.dialect, self._tracking.tables.get(table)
        names = [column.name.lower() for column in columns]
        row_number = sql.null("integer")
        if contents and contents.identity and set(contents.identity) <= set(names):
            row_number = row_id(sql, contents, columns)
        values = ", ".join([*(f"t.{sql.quote(column.name)}" for column in columns), row_number])
        # Identical rows have one id, with an origin for each of them.
        origins = {id_: iter(each) for id_, each in self._origins[table].items()}
        for *cells, id_ in self._fetch(values, table, where):
            row = dict(zip(names, cells, strict=True))
            owners = self._owners(next(origins[id_], None)) if id_ in origins else set()
            is_in_cdm = self._cdm and table in self._cdm.tables
            yield row, owners or (self._person_owners.get(row.get("person_id", 0), set()) if is_in_cdm else set())

    def _divide(self, table: str, positions: set[int]) -> None:
        if not (columns := self._engine.columns("target", table)):
            return
        named = {column.name.lower(): column for column in columns}
        links = {name: link for name, link in self._links(table, named).items() if name not in named}
        followed = self._group.separation.result(table) if self._group.separation else COMMON
        link_columns = {name: column for name, (column, _) in links.items()}
        numbers = {*link_columns.values(), *(name for name in named if followed.first_of([name]).numberings)}
        numbers |= {str(self._cdm.tables[table].key)} if self._cdm and table in self._cdm.tables else set()
        renamable = self._group.separation.renamable if self._group.separation else set()
        with_ids = [name for name in named if followed.first_of([name]).copies & renamable]
        is_shared = followed.is_per_case and len(self._outcomes) > 1
        for position in positions:
            self._outcomes[position].tables[table] = TargetTable(named, link_columns, numbers, [])
        for row, owners in self._rows(table, columns):
            for position in positions:
                if is_shared and len(owners) != 1:
                    self._outcomes[position].is_doubtful = True
                elif not is_shared or position in owners:
                    original = self._originals[position]
                    own = {name: _restored(row[name], original) for name in with_ids}
                    for name, (column, parent) in links.items():
                        own[name] = tuple(original.get(n, n) for n in self._names_in(parent).get(row[column], ()))
                    self._outcomes[position].tables[table].rows.append(row | own)

    def _find_doubtful(self) -> None:
        separation = self._group.separation
        for table, condition in separation.alone_if.items() if separation and len(self._outcomes) > 1 else ():
            for _, owners in self._rows(table, self._engine.columns("target", table) or (), condition):
                for position in owners or range(len(self._outcomes)):
                    self._outcomes[position].is_doubtful = True

    # The source's ids

    def _links(self, table: str, columns: Mapping[str, Column]) -> dict[str, tuple[str, str]]:
        """Returns the column and the parent table of each link, by its name."""
        tables = self._cdm.tables if self._cdm else {}
        parents = {model.key: name for name, model in tables.items() if model.key and name in _NAMED_TABLES}
        if table in tables:
            parents |= {column: parent for column, (parent, _) in tables[table].references.items()}
        return {
            column.removesuffix("_id").removesuffix("_occurrence"): (column, parents[column])
            for column in columns
            if parents.get(column) in _NAMED_TABLES
        }

    def _names_in(self, table: str) -> dict[int, tuple[str, ...]]:
        """Returns what the source calls each row of a table: the id that rules read, its key, and its source value."""
        if table not in self._names:
            names: defaultdict[int, list[str]] = defaultdict(list)
            engine, model = self._engine, self._cdm.tables[table] if self._cdm else None
            if table == "person":
                people = People(
                    *(engine.table("target", n) if engine.columns("target", n) else None for n in (table, PERSON_IDS))
                )
                for id_, written in engine.fetch(str(people.written(engine.dialect))):
                    names[id_].append(written)
            for id_, origins in self._origins[table].items():
                for name, _, cells in filter(None, map(self._source_rows.get, self._lines(origins[0]))):
                    key = list(map(bare, self._group.pipeline.source_settings(name).key))
                    names[id_] += [cell for column, cell in cells.items() if cell and [bare(column)] == key]
            if model and (column := f"{table.removesuffix('_occurrence')}_source_value") in model.columns:
                for id_, written in self._fetch(f"{model.key}, {column}", table):
                    names[id_].append(written)
            self._names[table] = {id_: tuple(dict.fromkeys(filter(None, each))) for id_, each in names.items()}
        return self._names[table]

    # Fates and dates

    def _find_fates(self) -> None:
        places = {origin: place for place, origin in self._fetch("place, origin", self._tables.fates)}
        published = (ids for table, ids in self._origins.items() if table not in self._tracking.staging)
        loaded = {
            line for ids in published for origins in ids.values() for each in origins for line in self._lines(each)
        }
        for table in self._group.members[0].source.layout.keys() - self._group.common:
            account = self._ledger.sources.get(table) or TableLedger.unused(table, 0)
            for origin, (position, _) in enumerate(self._group.table(table), account.delivery * LINES + _FIRST_LINE):
                found = (outcome for outcome in account.outcomes if places.get(origin) in outcome.places)
                self._outcomes[position or 0].fates[table].append(_LOADED if origin in loaded else next(found, _LOADED))

    def _read_dates(self) -> dict[str, set[datetime]]:
        """Reads the expected dates as a source's are read, once day first and once month first."""
        moments: dict[str, set[datetime]] = {}
        for member, outcome in zip(self._group.members, self._outcomes, strict=True):
            for _, table, rows, _ in member.source.case.expectations:
                columns = outcome.tables[table].columns if table in outcome.tables else {}
                dated = {bare(name) for name, column in columns.items() if column.type in ("date", "datetime")}
                moments |= {
                    text: set() for row in rows for name, text in row.cells.items() if text and bare(name) in dated
                }
        if moments:
            engine, sql = self._engine, self._engine.dialect
            columns_ = [Column("col", "integer"), Column("odd"), Column("cells", "integer")]
            engine.load("expected_dates", columns_, [(order, text, 1) for text in moments for order in (0, 1)])
            engine.stage("expected_parts", dates.take_apart(sql, "SELECT * FROM expected_dates"))
            read = dates.assemble(sql, "expected_parts", {0: "dmy", 1: "mdy"}, None)
            is_whole = f"moment IS NOT NULL AND detail = {dates.WHOLE_DATE}"
            for text, moment in engine.fetch(f"SELECT odd, moment FROM ({read}) d WHERE {is_whole}"):
                moments[text].add(moment)
        return moments


def _restored(cell: Any, originals: Mapping[str, str]) -> Any:
    return type(cell)(originals[str(cell)]) if isinstance(cell, str | int) and str(cell) in originals else cell
