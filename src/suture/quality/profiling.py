"""Computes a source's profile: statistics without any rows, which can be sent to whoever writes the mapping.

Every row is counted, and values that could identify a patient are hidden.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar, NamedTuple

from suture.core import limits, privacy
from suture.core.plan import Decide, Drop, Fetch, Load, Names, Operation, Plan, Results, Row, Stage
from suture.core.privacy import MOMENTS, Facts
from suture.core.privacy.names import NAMES, names_among, spellings_in
from suture.core.schema import Column, DateOrder, Source, Type
from suture.core.sql import Dialect, any_of, case, dates, numbers, union_all
from suture.core.stored import Document, json_keys
from suture.readers.declared_types import stored_types
from suture.readers.type_survey import SURVEY, Findings, Proposal, Survey

PROFILE = Document("this profile")


class Frequency(NamedTuple):
    value: str
    rows: int


@json_keys("*", values=lambda column: list(map(list, column.values)))
@dataclass(frozen=True)
class ColumnProfile:
    name: str
    type: Type
    """The type that the source stores it as, or else a type that every cell fits without loss."""
    empty: int
    distinct: int
    max_length: int | None
    """None if too few patients have a value in the column."""
    values: Sequence[Frequency] = ()
    """The most frequent values first."""
    minimum: str | None = None
    """The extremes of numbers and dates. Each is None unless enough patients have it. Withheld times show the day."""
    maximum: str | None = None
    withheld: str | None = None
    """Why its values are not listed, if they are not."""
    note: str | None = None
    """Why the column is typed as text although it looks like numbers or dates."""


@dataclass(frozen=True)
class TableProfile:
    name: str
    file: str | None
    """The name of the table's file, which Carrot rules use. None if the table has no file to itself."""
    rows: int
    unreadable: int
    """The number of rows that do not fit the header. They are left out of all other figures."""
    columns: Sequence[ColumnProfile]
    patient_column: str | None = None
    """The column used to count patients for `min_cell_count`. If None, rows were counted instead."""

    @property
    def needs_patient_column(self) -> bool:
        """Whether more values could be listed if the column that identifies its patients were known."""
        return any(column.withheld == privacy.NO_PATIENT_COLUMN for column in self.columns)


@json_keys("format", "tables", "min_cell_count", "max_values")
@dataclass(frozen=True)
class SourceProfile:
    tables: Sequence[TableProfile]
    min_cell_count: int
    max_values: int
    notes: Sequence[str] = ()
    """Notes on the files that were skipped. They are never saved, since a file may be named after a patient."""

    format: ClassVar[int] = PROFILE.version


_FEWEST_IDS = 10
_LONG_TEXT = 255


class Scanned(NamedTuple):
    name: str
    file: str | None
    source: Source
    shown: Collection[int] = ()
    """The columns whose values are listed even if they look like ids or free text."""
    hidden: Collection[int] = ()
    patient: int | None = None
    """The column that identifies the patient, if the user named one."""
    rows_are_patients: bool = False
    """Whether the user said that no two rows are about the same patient."""


@dataclass
class ProfiledTable:
    scanned: Scanned
    values: str
    """The work table of each column's distinct values: `col`, `cell` and `cells`. Small tables share one."""
    patient: int | None
    start: int = 0
    """Its column n has the `col` `start + n`."""
    rows: str = ""
    """The work table of its rows."""
    most_cells: dict[int, int] = field(default_factory=dict)
    """How many cells have each column's commonest value."""
    findings: Findings = field(init=False)
    proposals: dict[int, Proposal] = field(default_factory=dict)
    facts: dict[int, Facts] = field(default_factory=dict)
    withheld: dict[int, str | None] = field(default_factory=dict)
    linked: dict[int, str] = field(default_factory=dict)
    """The columns found to be ids because they match another column's values, each with the reason."""
    refers_to_patients: bool = False
    """Whether the values of `patient` are the ids of a table of patients."""

    @property
    def has_named_patient(self) -> bool:
        is_named = self.patient is not None and privacy.is_named_as_patient(self.proposals[self.patient].column)
        return is_named or self.scanned.patient is not None

    @property
    def counts_patients_for_sure(self) -> bool:
        """False if what is counted may be visits or rows, of which one patient can have any number."""
        if self.scanned.rows_are_patients or self.has_named_patient or self.refers_to_patients:
            return True
        ids = [n for n in (self.patient, *self.linked) if n is not None and self.facts[n].is_unique]
        if ids and privacy.is_table_of_patients(self.scanned.name):
            return True
        return (n := self.patient) is not None and privacy.is_repeated_subject(self.proposals[n].column, self.facts[n])

    @property
    def has_row_for_each_patient(self) -> bool:
        """Whether each patient has one row, as far as is known. If so, counting rows counts patients."""
        if self.patient is None:
            return True
        return not self.facts[self.patient].nested and self.facts[self.patient].distinct == self.findings.rows

    def who(self, sql: Dialect) -> str:
        """SQL for a row's patient. FHIR refers to one patient with a name or without, so only the id counts."""
        assert self.patient is not None
        cell = f"c{self.patient}"
        return sql.rewrite(cell, privacy.PATIENT_REFERENCE, r"\2") if self.facts[self.patient].nested else cell

    def of_type(self, *types: str) -> list[int]:
        return [n for n, proposal in self.proposals.items() if proposal.column.type in types]

    def withheld_for(self, *reasons: str | None) -> list[int]:
        return [n for n, why in self.withheld.items() if why in reasons]

    def spread(self, sql: Dialect, columns: Collection[int], **shared: str) -> str:
        """A query with a row of `col` and `cell` for each cell of these columns."""
        cells = {"col": [str(self.start + n) for n in columns], "cell": [f"c{n}" for n in columns]}
        return sql.spread(self.rows, shared, cells)

    def own(self, rows: Iterable[Row]) -> list[Row]:
        """Picks its own from fetched rows that begin with `col`, and gives them its columns' positions."""
        return [(col - self.start, *rest) for col, *rest in rows if col - self.start in self.proposals]


Group = Sequence[ProfiledTable]
"""Tables that are profiled by the same queries, since planning a query takes longer than reading a small table."""
_GROUP_BYTES, _GROUP_COLUMNS = 4 * limits.MEBIBYTE, 500


def _in_groups(tables: Iterable[ProfiledTable], names: Names) -> list[Group]:
    """Puts neighbouring small tables together, and gives each group a new name for its `values`."""
    groups: list[list[ProfiledTable]] = []
    size = columns = 0
    for table in tables:
        source = table.scanned.source
        # A table of a database has no known size, but is small if its sample is not full.
        own_size = source.size or (1 if 0 < len(source.sample) < limits.TITLE_ROWS else _GROUP_BYTES)
        size, columns = size + own_size, columns + len(source.columns)
        if not groups or size > _GROUP_BYTES or columns > _GROUP_COLUMNS:
            groups.append([])
            size, columns, values = own_size, len(source.columns), names("distinct")
        table.values = values
        groups[-1].append(table)
    return [*groups]


def _among(tables: Group, columns: Callable[[ProfiledTable], Iterable[int]]) -> str:
    """A condition that `col` is one of these columns of each table."""
    return f"col IN ({', '.join(str(table.start + n) for table in tables for n in columns(table)) or -1})"


class Profiling:
    def __init__(self, tables: Sequence[Scanned], sql: Dialect, names: Names, least: int, most: int) -> None:
        """A value is shown only if at least `least` patients have it and it is among the column's `most` commonest."""
        self._sql, self._names, self._least, self._most = sql, names, least, most
        self._tables = [ProfiledTable(table, "", table.patient) for table in tables]
        self._groups = _in_groups(self._tables, names)
        self._shared = names("shared")
        self._own_names = names("own_names")

    def plan(self, then: Callable[[list[TableProfile]], Plan]) -> Plan:
        """Reads a group of tables at a time, keeping only the distinct values, and passes the profiles to `then`."""

        def finish(results: Results) -> Plan:
            return then([self._profile(table, results) for table in self._tables])

        plan = [operation for group in self._groups for operation in self._read(*group)]
        return [*plan, Decide(self._find_ids), Decide(self._withhold_ids), Decide(self._find_names), Decide(finish)]

    def _read(self, *group: ProfiledTable) -> Plan:
        survey = Survey([table.scanned.source for table in group], self._sql, self._names)
        return [*survey.plan(), Decide(partial(self._count, group, survey)), Decide(partial(self._list, group))]

    def _count(self, group: Group, survey: Survey, results: Results) -> Plan:
        for table, findings, start, rows in zip(group, results[SURVEY], survey.starts, survey.tables, strict=True):
            table.findings, table.start, table.rows = findings, start, rows
            types = stored_types(table.scanned.source)
            for n, proposal in findings.columns.items():
                is_typed = n in types and types[n].type != "text"
                table.proposals[n] = Proposal(types[n]._replace(name=proposal.column.name)) if is_typed else proposal
        sql, values = self._sql, group[0].values
        spread = union_all([table.spread(sql, table.proposals) for table in group])
        counted = f"SELECT col, cell, count(*) AS cells FROM ({spread}) s WHERE cell IS NOT NULL GROUP BY col, cell"
        moment = f"cells >= {self._least} AND {sql.matches('lower(cell)', privacy.MOMENT_SHAPE)}"
        is_nested = sql.matches("cell", privacy.NESTED_SHAPE)
        kinds = ("cells = 1", "cell LIKE '% % %'", sql.matches("lower(cell)", privacy.ID_SHAPE), moment, is_nested)
        figures = ", ".join(f"sum({case((kind, 'cells'), otherwise=0)})" for kind in kinds)
        facts = f"SELECT col, max(cells), count(*), max(length(cell)), sum(cells), {figures} FROM {values} GROUP BY col"
        return [Stage(values, counted), Fetch(values, facts)]

    def _list(self, group: Group, results: Results) -> Plan:
        """Fetches the values and extremes that enough patients have, before the tables' rows are dropped."""
        for table in group:
            _judge(table, results)
        plan, values = self._without_long_texts(group), group[0].values
        by_patient = [t for t in group if t.withheld_for(None, MOMENTS) and not t.has_row_for_each_patient]
        rows, is_common = f"(SELECT *, 0 AS who, 0 AS is_sure FROM {values}) r", f"sum(cells) >= {self._least}"
        if by_patient:
            by_row = _among([t for t in group if t.has_row_for_each_patient], lambda t: t.withheld_for(None, MOMENTS))
            is_common = f"max(is_sure) = 1 OR count(DISTINCT who) >= {self._least} OR ({by_row} AND {is_common})"
            plan.append(Stage(rows := self._names("by_patient"), self._by_patient(by_patient, by_row)))
        listed = f"{rows} WHERE {_among(group, lambda table: table.withheld_for(None))}"
        common = f"SELECT col, cell, sum(cells) AS cells FROM {listed} GROUP BY col, cell HAVING {is_common}"
        ranked = f"SELECT *, row_number() OVER (PARTITION BY col ORDER BY cells DESC, cell) AS place FROM ({common}) c"
        commonest = f"SELECT col, cell, cells FROM ({ranked}) q WHERE place <= {self._most} ORDER BY col, place"
        plan += [Fetch(f"{values}_common", commonest), *self._extremes(group, rows, is_common)]
        plan += [self._count_patients(table) for table in group if not table.has_row_for_each_patient]
        return [*plan, *(Drop(table.rows) for table in group), *[Drop(rows)] * bool(by_patient)]

    def _without_long_texts(self, group: Group) -> list[Operation]:
        """Drops withheld long texts from the distinct values, which are read again and kept until the scan ends."""

        def with_long_texts(table: ProfiledTable) -> list[int]:
            return [n for n, why in table.withheld.items() if why and table.facts[n].longest > _LONG_TEXT]

        if not any(map(with_long_texts, group)):
            return []
        values, shorter = group[0].values, self._names("distinct")
        for table in group:
            table.values = shorter
        is_long = f"{_among(group, with_long_texts)} AND length(cell) > {_LONG_TEXT}"
        return [Stage(shorter, f"SELECT * FROM {values} WHERE NOT ({is_long})"), Drop(values)]

    def _count_patients(self, table: ProfiledTable) -> Fetch:
        """Counts the patients who have a value in each column."""
        filled = ", ".join(f"count(c{n}) AS n{n}" for n in table.proposals)
        each = f"SELECT {filled} FROM {table.rows} WHERE c{table.patient} IS NOT NULL GROUP BY {table.who(self._sql)}"
        patients = ", ".join(f"count(nullif(n{n}, 0))" for n in table.proposals)
        return Fetch(f"{table.rows}_patients", f"SELECT {patients} FROM ({each}) p")

    def _by_patient(self, tables: Group, by_row: str) -> str:
        """A query that counts the cells of these tables' values by patient. It also has the values that fit `by_row`.

        To save time, a value is marked `is_sure` and not split by patient if it has too many cells to belong to fewer
        than `least` patients.
        """
        sql, values, spreads, sure = self._sql, tables[0].values, [], []

        def counted(table: ProfiledTable) -> list[int]:
            return table.withheld_for(None, MOMENTS)

        for table in tables:
            assert table.patient is not None
            spreads.append(table.spread(sql, counted(table), who=table.who(sql)))
            # In a nested column, one patient may be in several different cells.
            if not table.facts[table.patient].nested:
                unnamed = table.findings.rows - table.facts[table.patient].filled
                most = (self._least - 1) * table.most_cells.get(table.patient, 0) + unnamed
                sure.append(f"({_among([table], counted)} AND cells > {most})")
        is_sure = any_of(sure)
        return f"""
            SELECT col, cell, {sql.null("text")} AS who, cells, {case((by_row, 0), otherwise=1)} AS is_sure
            FROM {values} WHERE {by_row} OR {is_sure}
            UNION ALL
            SELECT s.col, s.cell, who, count(*), 0 FROM ({union_all(spreads)}) s
            JOIN (SELECT col, cell FROM {values} WHERE {_among(tables, counted)} AND NOT {is_sure}) v
                ON v.col = s.col AND v.cell = s.cell
            GROUP BY s.col, s.cell, who"""

    def _find_ids(self, results: Results) -> Plan:
        """Finds columns whose values are another table's key. They are ids, even if they repeat and have any name."""

        def values_of(columns: Callable[[ProfiledTable], Iterable[int]]) -> str:
            queries = [
                f"SELECT {number} AS grp, col, cell FROM {group[0].values} WHERE {_among(group, columns)}"
                for number, group in enumerate(self._groups)
            ]
            return union_all(queries)

        shared = f"""
            SELECT s.grp, s.col, k.grp, k.col, count(*) FROM ({values_of(_possible_references)}) s
            JOIN ({values_of(_possible_keys)}) k ON k.cell = s.cell GROUP BY 1, 2, 3, 4 ORDER BY 3, 4, 1, 2"""
        return [Fetch(self._shared, shared)]

    def _withhold_ids(self, results: Results) -> Plan:
        """Hides the ids that were found. If one identifies a table's patients, the table is profiled again."""
        columns = {
            (number, table.start + n): (table, n)
            for number, group in enumerate(self._groups)
            for table in group
            for n in table.proposals
        }
        patients: dict[str, tuple[ProfiledTable, int]] = {}
        for number, col, key_number, key_col, shared in results[self._shared]:
            (table, n), (keyed, key_n) = columns[number, col], columns[key_number, key_col]
            # Small integers, such as ages, match some serial ids by chance, but seldom match most of them.
            is_telling = table.proposals[n].column.type == "text" or shared * 2 > keyed.facts[key_n].distinct
            if is_telling and shared * 10 >= table.facts[n].distinct * 9 and n not in table.linked:
                key = f"{keyed.scanned.name}.{keyed.proposals[key_n].column.name}"
                table.linked[n] = f"its values are those of {key}, which is like an id"
                keyed.linked.setdefault(key_n, "unique, and other columns refer to it")
                if privacy.may_be_of_patients(table.proposals[n].column) and not table.has_named_patient:
                    is_named = privacy.is_named_as_patient(keyed.proposals[key_n].column)
                    is_of_patients = is_named or privacy.is_table_of_patients(keyed.scanned.name)
                    if table.rows not in patients or (is_of_patients and not table.refers_to_patients):
                        patients[table.rows], table.refers_to_patients = (table, n), is_of_patients
        for table, n in patients.values():
            table.patient = n
        again = _in_groups((table for table, _ in patients.values()), self._names)
        return [operation for group in again for operation in self._read(*group)]

    def _find_names(self, results: Results) -> Plan:
        """Fetches the common values, and the words in them, that a column of people's names has too."""
        common = (
            cell for values in {each.values for each in self._tables} for _, cell, _ in results[f"{values}_common"]
        )
        groups = defaultdict[str, list[ProfiledTable]](list)
        for table in filter(_peoples_names, self._tables):
            groups[table.values].append(table)
        if not (groups and (spellings := {(spelling,) for cell in common for spelling in spellings_in(cell)})):
            return []
        names = [
            f"SELECT lower(cell) FROM {table} WHERE {_among(each, _peoples_names)}" for table, each in groups.items()
        ]
        found = f"SELECT spelling FROM {self._own_names} WHERE lower(spelling) IN ({union_all(names)})"
        return [Load(self._own_names, [Column("spelling")], sorted(spellings)), Fetch(self._own_names, found)]

    def _extremes(self, group: Group, rows: str, is_common: str) -> Plan:
        def quantities(table: ProfiledTable) -> list[int]:
            return [n for n in table.of_type("integer", "float", "decimal") if not table.withheld[n]]

        def days(table: ProfiledTable) -> list[int]:
            return [n for n in table.of_type("date", "datetime") if table.withheld[n] in (None, MOMENTS)]

        sql, plain = self._sql, "replace(cell, ',', '.')"
        number = case((numbers.is_plain(sql, plain), sql.cast(plain, "float")))
        amounts = f"SELECT col, who, is_sure, cells, {number} AS amount FROM {rows} WHERE {_among(group, quantities)}"
        plan = [*self._summarise(group[0], "numbers", amounts, is_common)]
        if not any(map(days, group)):
            return plan
        exact, dated = dates.iso(sql, "upper(cell)"), f"(SELECT * FROM {rows} WHERE {_among(group, days)}) v"
        if any(set(days(table)).difference(table.findings.iso_columns) for table in group):
            cells, parts = f"{group[0].values} WHERE {_among(group, days)}", self._names("date_parts")
            odd = f"SELECT DISTINCT col, lower(cell) AS odd, 1 AS cells FROM {cells} AND {exact} IS NULL"
            orders: dict[int, DateOrder] = {
                table.start + n: table.proposals[n].date_order or "dmy" for table in group for n in days(table)
            }
            plan.append(Stage(parts, dates.take_apart(sql, odd)))
            assembled, exact = dates.assemble(sql, parts, orders, None), f"coalesce({exact}, o.moment)"
            dated += f" LEFT JOIN ({assembled}) o ON o.col = v.col AND o.odd = lower(v.cell)"
        is_shown = f"v.{_among(group, lambda table: table.withheld_for(None))}"
        amount = case((is_shown, exact), otherwise=sql.cast(sql.cast(exact, "date"), "datetime"))
        moments = f"SELECT v.col, who, is_sure, cells, {amount} AS amount FROM {dated}"
        return [*plan, *self._summarise(group[0], "dates", moments, is_common)]

    def _summarise(self, table: ProfiledTable, kind: str, amounts: str, is_common: str) -> Plan:
        """Fetches the extremes of a query of `col`, `cells` and `amount`. `kind` is `numbers` or `dates`."""
        counted = f"SELECT col, amount, {is_common} AS is_common FROM ({amounts}) a GROUP BY col, amount"
        common = case(("is_common", "amount"))
        shown = (case((f"{end}({common}) = {end}(amount)", f"{end}(amount)")) for end in ("min", "max"))
        return [Fetch(f"{table.values}_{kind}", f"SELECT col, {', '.join(shown)} FROM ({counted}) c GROUP BY col")]

    def _profile(self, table: ProfiledTable, results: Results) -> TableProfile:
        rows, columns = table.findings.rows - table.findings.faults, []
        values: dict[int, list[Frequency]] = defaultdict(list)
        for n, cell, cells in table.own(results[f"{table.values}_common"]):
            values[n].append(Frequency(cell, int(cells)))
        extremes = [*results.get(f"{table.values}_numbers", ()), *results.get(f"{table.values}_dates", ())]
        ends = {n: pair for n, *pair in table.own(extremes)}
        for n in table.linked.keys() - set(table.scanned.shown):
            table.withheld[n], values[n], ends[n] = table.withheld[n] or table.linked[n], [], [None, None]
        # Whatever the columns' names suggest, a value that may be one patient's must not be able to identify them.
        is_sure = self._least == 1 or table.counts_patients_for_sure
        own_names = frozenset(spelling for (spelling,) in results.get(self._own_names, ()))
        (patients,) = results.get(f"{table.rows}_patients") or [[table.facts[n].filled for n in table.proposals]]
        for (n, proposal), with_a_value in zip(table.proposals.items(), patients, strict=True):
            facts, (name, kind, *_) = table.facts[n], proposal.column
            low, high = (_spelt(end, "date" if table.withheld[n] else kind) for end in ends.get(n, (None, None)))
            shown = filter(None, [low, high, *(each.value for each in values[n])])
            if not (is_sure or n in table.scanned.shown or all(map(privacy.is_harmless, shown))):
                table.withheld[n], values[n], low, high = table.withheld[n] or privacy.NO_PATIENT_COLUMN, [], None, None
            if n not in table.scanned.shown and (names := names_among((each.value for each in values[n]), own_names)):
                values[n] = [each for each in values[n] if each.value not in names]
                table.withheld[n] = None if values[n] else NAMES
            longest = facts.longest if with_a_value >= self._least or not facts.filled else None
            counts = (rows - facts.filled, facts.distinct, longest)
            profile = ColumnProfile(name, kind, *counts, values[n], low, high, table.withheld[n], proposal.why_text)
            columns.append(profile)
        patient = None if table.patient is None else table.proposals[table.patient].column.name
        return TableProfile(table.scanned.name, table.scanned.file, rows, table.findings.faults, columns, patient)


def _judge(table: ProfiledTable, results: Results) -> None:
    """Decides from a table's figures which columns to withhold, and which one identifies its patients."""
    table.facts = dict.fromkeys(table.proposals, Facts())
    for n, most_cells, *figures in table.own(results[table.values]):
        table.facts[n], table.most_cells[n] = Facts(*map(int, figures)), int(most_cells)
    columns = {n: proposal.column for n, proposal in table.proposals.items()}
    table.withheld = {n: privacy.why_withheld(columns[n], facts) for n, facts in table.facts.items()}
    table.withheld |= dict.fromkeys(table.scanned.shown) | dict.fromkeys(table.scanned.hidden, "hidden as asked")
    if table.patient is None:
        first_cells = [row[0] for row in table.scanned.source.sample if row and row[0]]
        table.patient = privacy.patient_column(columns, table.facts, first_cells)


def _peoples_names(table: ProfiledTable) -> list[int]:
    withheld = (n for n, why in table.withheld.items() if why and not table.facts[n].id_shaped)
    return [n for n in withheld if privacy.has_peoples_names(table.proposals[n].column, table.scanned.name)]


def _possible_ids(table: ProfiledTable) -> list[int]:
    return [n for n in table.of_type("text", "integer") if not privacy.is_named_as_code(table.proposals[n].column)]


def _possible_keys(table: ProfiledTable) -> list[int]:
    return [n for n in _possible_ids(table) if table.facts[n].is_unique]


def _possible_references(table: ProfiledTable) -> list[int]:
    repeating = (n for n in _possible_ids(table) if not (table.withheld[n] or table.facts[n].is_unique))
    return [n for n in repeating if table.facts[n].distinct >= _FEWEST_IDS]


def _spelt(amount: object, kind: str) -> str | None:
    return None if amount is None else str(amount).removesuffix(" 00:00:00" if kind == "date" else ".0")
