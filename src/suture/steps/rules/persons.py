"""Builds the person table and the map of person ids: merges all sources by id, and numbers persons in file order."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from suture.core.errors import InputError, Problem
from suture.core.plan import (
    Check,
    Fetch,
    Line,
    Merged,
    Numbering,
    Operation,
    Origins,
    Plan,
    Report,
    Results,
    Stage,
    Write,
)
from suture.core.reasons import Reason
from suture.core.schema import Column
from suture.core.sql import any_of, case, coalesce, numbers
from suture.readers.cells import Reading, problem
from suture.readers.formats import table_name
from suture.steps.rules.binding import BIRTH_PARTS, Destination
from suture.steps.rules.context import ANY, Compilation, carried_as
from suture.steps.rules.model import PERSON_IDS, Cell, Constant, Rule, Term, grouped
from suture.steps.rules.repeats import RepeatedPersons

# Lookups up to this size become a CASE. A form with a tick box per race has many, and joins are slow to plan.
_MOST_INLINED = 4
# Adding this to a line number sorts it after every real line.
_LAST = 2**48


class Candidate(NamedTuple):
    """One way to fill a column of a person."""

    source: "PersonSource"
    cell: Cell
    reading: Reading
    derived: bool


class PersonSource:
    """Merges one source's rows into one row per person. For each column, the first value that is not blank wins."""

    def __init__(self, context: Compilation, destination: Destination, rules: Sequence[Rule], alias: str) -> None:
        self._context, self._destination, self.alias = context, destination, alias
        self._values = context.sources[rules[0].source]
        self.cells = self._values.cells
        self._id = rules[0].fields[destination.person].cell
        self._table = context.names("merged")
        self._exposed: dict[str, str] = {}
        self._joins: list[str] = []
        self._births: list[Cell] = []
        self._unreadable_births: list[str | None] = []
        self._positions: dict[int, None] = {}
        self._mapped_values: dict[int, set[str]] = defaultdict(set)
        self._repeats: RepeatedPersons | None = None
        self.merged: list[Merged] = []
        """In a pipeline, a person's later rows that agree with the first or add to it. `account` fills it."""
        self.candidates: dict[str, list[Candidate]] = defaultdict(list)
        self.companions: dict[tuple[str, Cell], Cell] = {}
        """For a concept column and the cell that it is mapped from, the cell that fills its source value."""
        self._gather(rules)

    def _gather(self, rules: Sequence[Rule]) -> None:
        copies: dict[tuple[str, Cell], bool] = {}
        lookups: dict[tuple[str, Cell], dict[str, Term]] = {}
        constants: dict[tuple[str, Cell], Constant] = {}
        order: dict[tuple[str, Cell], None] = {}
        for rule in rules:
            for name, field in rule.fields.items():
                if name == self._destination.person:
                    continue
                way = (name, field.cell)
                order[way] = None
                if isinstance(field.mapping, Constant):
                    constants.setdefault(way, field.mapping)
                elif field.mapping is None:
                    copies.setdefault(way, field.derived)
                else:
                    self._mapped_values[field.cell.position].update(field.mapping)
                    for key, term in field.mapping.items():
                        lookups.setdefault(way, {}).setdefault(key, term)
                if companion := rule.fields.get(name.removesuffix("_concept_id") + "_source_value"):
                    self.companions.setdefault(way, companion.cell)
        for way in order:
            name, cell = way
            column = self._destination.table.columns[name]
            copied = self._values.copy(cell, column) if way in copies else Reading("")
            options = [self._looked_up(column, self._values.key(cell), lookups[way])] if way in lookups else []
            if constant := constants.get(way):
                options.append(self._looked_up(column, self._values.matching(cell, constant), {ANY: constant.term}))
            nothing = self._context.sql.null(carried_as(column, self._context.settings))
            value = self._expose(coalesce([*options, copied.value], nothing))
            if name == "year_of_birth":
                self._births.append(cell)
                unreadable = copied.problem
                if unreadable and self.cells.missing.get(cell.position):
                    unreadable = case((self._has_value(cell.position), unreadable))
                self._unreadable_births.append(unreadable)
            self._positions[cell.position] = None
            reading = Reading(value, copied.problem and self._expose(copied.problem))
            self.candidates[name].append(Candidate(self, cell, reading, copies.get(way, False)))

    def _looked_up(self, column: Column, key: str, lookup: dict[str, Term]) -> str:
        sql, carried = self._context.sql, carried_as(column, self._context.settings)
        if len(lookup) <= _MOST_INLINED:
            terms = ((f"{key} = {sql.literal(value)}", sql.literal(str(term))) for value, term in lookup.items())
            return sql.cast(case(*terms), carried)
        lookups, alias = self._context.lookups, f"l{len(self._joins)}"
        self._joins.append(lookups.join(alias, lookups.add(lookup), key, carried))
        return f"{alias}.term"

    def _has_value(self, position: int) -> str:
        """SQL for whether a row has a value in this column. `NA` counts as a value only if the rules map it."""
        cells = self.cells
        named = self._mapped_values[position].intersection(cells.missing_values.get(position, ()))
        if named and cells.missing.get(position):
            return f"coalesce({cells.has_value(position)} OR {cells.is_among(position, named)}, FALSE)"
        return cells.has_value(position)

    def _expose(self, value: str) -> str:
        return f"{self.alias}." + self._exposed.setdefault(value, f"x{len(self._exposed)}")

    def line_of(self, cell: Cell) -> str:
        """The line that the person's value of this cell came from."""
        return self._expose(f"line{cell.position}")

    def is_repeated(self) -> str:
        return f"{self._expose('repeats')} > 1"

    @property
    def _rows(self) -> str:
        """The source's well-formed rows, with the person's `id` and any `problem` that rejects the row."""
        sql, settings, position = self._context.sql, self._context.settings, self._id.position
        key = self._values.key(self._id)
        faults = [(f"{key} IS NULL", problem(Reason.NO_PERSON_ID, position))]
        if settings.keep_person_ids:
            exact = numbers.is_exact_integer(sql, key)
            faults.append((f"NOT {exact}", problem(Reason.PERSON_ID_NOT_INTEGER, position)))
        verdict = coalesce([case(*faults), *(self._unreadable_births if settings.format_level else ())])
        return f"(SELECT *, {key} AS id, {verdict} AS problem FROM {self.cells.relation} r WHERE fault IS NULL)"

    @property
    def _has_birth_date(self) -> str:
        return any_of(self._has_value(cell.position) for cell in self._births)

    def merge(self) -> Stage:
        sql, cells = self._context.sql, self.cells
        born = self._has_birth_date
        columns = ["id", "count(*) AS repeats", "min(line) AS first_line", f"min({case((born, 'line'))}) AS born_line"]
        for position in self._positions:
            present, has_value, order = cells.present(position), self._has_value(position), "line"
            if has_value != present:
                # Keep `NA` as the source value only if none of the person's other rows has a real value.
                order = case((has_value, "line"), otherwise=f"line + {_LAST}")
            line = coalesce(f"min({case((condition, 'line'))})" for condition in (has_value, present))
            columns.append(f"{line} AS line{position}")
            columns += [f"{sql.first(f'r.{name}', order, present)} AS {name}" for name in cells.stored(position)]
        return Stage(self._table, f"SELECT {', '.join(columns)} FROM {self._rows} r WHERE problem IS NULL GROUP BY id")

    @property
    def persons(self) -> str:
        """A subquery with one row per id and every candidate's value. Read it last, as `line_of` adds columns to it."""
        exposed = "".join(f", {value} AS {name}" for value, name in self._exposed.items())
        return f"(SELECT id, first_line, born_line{exposed} FROM {self._table} m {' '.join(self._joins)}) {self.alias}"

    @property
    def ids(self) -> str:
        return f"SELECT id FROM {self._table}"

    def find_repeats(self) -> Plan:
        """The plan that finds duplicate rows. Call `account` first."""
        return self._repeats.plan() if self._repeats else []

    def account(self, people: str) -> None:
        """Records each row's fate. The table `people` has each id's `problem` and its first line in this source."""
        accounting, cells, source = self._context.accounting, self.cells, str(self.cells.number)
        accounting.problems(self._rows, source, "line", "problem", "person")
        valid = f"(SELECT * FROM {self._rows} r WHERE problem IS NULL) r"
        column = self._births[0].position if self._births else self._id.position
        refused = case(
            (f"p.problem = {problem(Reason.KNOWN_PERSON)}", problem(Reason.KNOWN_PERSON, self._id.position)),
            otherwise=problem(Reason.NO_BIRTH_DATE, column),
        )
        left_out = f"{valid} JOIN {people} p ON p.id = r.id AND p.problem IS NOT NULL"
        accounting.problems(f"(SELECT r.line, {refused} AS code FROM {left_out})", source, "line", "code", "person")

        supplies = any_of(f"r.line = m.line{position}" for position in self._positions)
        says = "".join(f", {self._has_value(n)} AS says{n}" for n in self._positions)
        differs = [
            (f"r.says{n} AND r.{name} <> m.{name}", problem(Reason.CONFLICT, n))
            for n in self._positions
            for name in cells.stored(n)[:1]
        ]
        repeated = f"""
            (SELECT *{says} FROM {valid}) r JOIN {self._table} m ON m.id = r.id AND m.repeats > 1
            JOIN {people} p ON p.id = m.id AND p.problem IS NULL"""
        verdict = case(*differs) if differs else self._context.sql.null("integer")
        later_rows = f"{repeated} WHERE r.line <> m.first_line"
        later = f"(SELECT r.id, r.line, {supplies} AS supplies, {verdict} AS code FROM {later_rows})"
        used = f"{later} q WHERE supplies"
        if self._context.settings.records_origins:
            # A pipeline's ledger counts a row that was merged into a person as loaded, even if it added nothing.
            used += " OR code IS NULL"
            self.merged = [Merged(table_name(cells.name), f"SELECT id AS merged_key, line FROM {used}")]
        else:
            # A row that has only the id, such as one for a follow-up visit, is not a duplicate of the person.
            lists_person = any_of(f"r.says{n}" for n in self._positions if n != self._id.position)
            self._repeats = RepeatedPersons(self._context, cells, f"SELECT r.* FROM {repeated} WHERE {lists_person}")
            copy = problem(Reason.REPEATED_PERSON, self._id.position)
            accounting.problems(self._repeats.table, source, "line", copy, "person")
        accounting.problems(later, source, "line", "code", "person")
        line = f"{self.alias}_line"
        firsts = f"SELECT {line} AS line FROM {people} WHERE problem IS NULL AND {line} IS NOT NULL"
        accounting.loaded(cells, f"{firsts} UNION ALL SELECT line FROM {used}", distinct=True)


_BIRTH = ("birth_datetime", *BIRTH_PARTS)


class Cohort(NamedTuple):
    """The number of persons of one gender and year of birth who first appear in a source."""

    source: str
    gender: object
    year: object
    persons: int


class PersonTable:
    def __init__(self, context: Compilation, destination: Destination, rules: Sequence[Rule]) -> None:
        self._context, self._destination = context, destination
        self._table = context.names("people")
        by_id_column = grouped(rules, lambda rule: (rule.source, rule.fields[destination.person].cell.position))
        self._rules = list(by_id_column.values())
        self._sources = [PersonSource(context, destination, group, f"s{n}") for n, group in enumerate(self._rules)]
        self._candidates: dict[str, list[Candidate]] = defaultdict(list)
        for source in self._sources:
            for name, candidates in source.candidates.items():
                self._candidates[name] += candidates
        self._columns = {name: f"v{n}" for n, name in enumerate(self._candidates)}

    @property
    def ids(self) -> str:
        """A subquery of `id` and `person_id` for everyone a record may belong to, from this run or an earlier one."""
        known = self._context.settings.known_ids
        earlier = [f"SELECT id, person_id FROM {known}"] if known else []
        unknown = f"{self._table} WHERE problem IS NULL AND known_id IS NULL"
        new = [f"SELECT id, {self._person_id} AS person_id FROM {unknown}"]
        return f"({' UNION ALL '.join(earlier + new * bool(self._sources))})"

    @property
    def _person_id(self) -> str:
        settings = self._context.settings
        if settings.keep_person_ids:
            return self._context.sql.cast("id", "integer")
        return f"coalesce(known_id, {self._context.sql.row_number} + {settings.first_ids.get('person', 1) - 1})"

    def _chosen(self, name: str) -> str:
        """SQL for a column's value. Related columns, such as a concept and its source value, use the same candidate."""
        candidates = self._candidates[name]
        first = coalesce(candidate.reading.value for candidate in candidates)
        years = self._candidates["year_of_birth"]
        if name in _BIRTH and name != "year_of_birth" and len(years) > 1:
            return coalesce(self._in_chosen_year(candidate) for candidate in candidates)
        branches = []
        if name.endswith("_source_value") and len(candidates) > 1:
            concept = name.removesuffix("_source_value") + "_concept_id"
            for leader in self._candidates.get(concept, ()):
                cell = leader.source.companions.get((concept, leader.cell))
                paired = coalesce(c.reading.value for c in candidates if c.source is leader.source and c.cell == cell)
                branches.append((f"{leader.reading.value} IS NOT NULL", paired))
        return case(*branches, otherwise=first) if branches else first

    def _in_chosen_year(self, candidate: Candidate) -> str:
        """SQL for a part of a birth date. It is null if its source disagrees with the chosen year of birth."""
        years = [year for year in self._candidates["year_of_birth"] if year.source is candidate.source]
        same_cell = [year for year in years if year.cell.position == candidate.cell.position]
        source_years = [year.reading.value for year in same_cell or years]
        agrees = (
            f"coalesce({coalesce(source_years)} = {self._chosen('year_of_birth')}, TRUE)" if source_years else "TRUE"
        )
        return case((agrees, candidate.reading.value))

    def _losses(self) -> Iterator[tuple[str, Candidate, str, str]]:
        """Yields the cells that may go unused, because they are unreadable or conflict with the chosen value.

        Each item is the CDM column, the candidate, a value to keep in the work table, and SQL for the problem code, in
        which `{}` stands for that value.
        """
        columns = self._destination.table.columns
        for name, candidates in self._candidates.items():
            for position, candidate in enumerate(candidates):
                if candidate.reading.problem and name not in _BIRTH:
                    yield name, candidate, candidate.reading.problem, "{}"
                if position and columns[name].type != "text" and (name == "year_of_birth" or not candidate.derived):
                    differs = f"{{}} <> {self._columns[name]}"
                    if candidate.derived and "birth_datetime" in self._columns:
                        # If two full birth dates conflict, that is already reported, so do not report their years too.
                        differs += f" AND {self._columns['birth_datetime']} IS NULL"
                    conflict = problem(Reason.CONFLICT, candidate.cell.position)
                    yield name, candidate, candidate.reading.value, case((differs, conflict))

    def _verdict(self) -> str:
        settings = self._context.settings
        born = [f"{year.reading.value} IS NOT NULL" for year in self._candidates["year_of_birth"]]
        if settings.format_level == 0:
            born += [f"{source.alias}.born_line IS NOT NULL" for source in self._sources]
        known = [("e.person_id IS NOT NULL", problem(Reason.KNOWN_PERSON))] if settings.loaded_persons else []
        return case(*known, (f"NOT {any_of(born)}", problem(Reason.NO_BIRTH_DATE)))

    def plan(self) -> Plan:
        if not self._sources:
            return []
        sql, settings, accounting = self._context.sql, self._context.settings, self._context.accounting
        first, *others = self._sources
        key = "i.id" if others else f"{first.alias}.id"
        home = case(*((f"{source.alias}.id IS NOT NULL", n) for n, source in enumerate(self._sources)))
        line = coalesce(f"{source.alias}.{name}" for source in self._sources for name in ("born_line", "first_line"))
        columns = [
            *(f"{key} AS id", f"{home} AS home", f"{line} AS line", f"{self._verdict()} AS problem"),
            f"{'k.person_id' if settings.known_ids else sql.null('integer')} AS known_id",
            *(f"{source.alias}.first_line AS {source.alias}_line" for source in self._sources),
            *(f"{self._chosen(name)} AS {alias}" for name, alias in self._columns.items()),
        ]
        if settings.records_origins:
            columns.append(f"{case((any_of(source.is_repeated() for source in self._sources), key))} AS merged_key")
        for n, (name, candidate, value, code) in enumerate(self._losses()):
            columns += [f"{value} AS loss{n}", f"{candidate.source.line_of(candidate.cell)} AS loss{n}_line"]
            lost, number = case(("problem IS NULL", code.format(f"loss{n}"))), str(candidate.source.cells.number)
            accounting.problems(self._table, number, f"loss{n}_line", lost, f"person.{name}")
        rows = first.persons
        if others:
            rows = f"({' UNION '.join(source.ids for source in self._sources)}) i"
            rows += "".join(f" LEFT JOIN {source.persons} ON {source.alias}.id = i.id" for source in self._sources)
        if settings.known_ids:
            rows += f" LEFT JOIN {settings.known_ids} k ON k.id = {key}"
        if settings.loaded_persons:
            rows += f" LEFT JOIN {settings.loaded_persons} e ON e.person_id = k.person_id"
        order = ["problem IS NOT NULL", "known_id IS NOT NULL", "home", "line"]
        for source in self._sources:
            source.account(self._table)
        people = Stage(self._table, sql.for_numbering(f"SELECT {', '.join(columns)} FROM {rows}", order))
        return [*(source.merge() for source in self._sources), people]

    def find_repeats(self) -> Plan:
        """The plan that finds duplicate rows. Put it just before the accounting, as it waits for all earlier work."""
        return [operation for source in self._sources for operation in source.find_repeats()]

    def reports(self) -> Plan:
        sql, settings = self._context.sql, self._context.settings
        source_id, target_id = (sql.quote(column.name) for column in PERSON_IDS)
        listing = f"SELECT id AS {source_id}, person_id AS {target_id} FROM {self.ids} i ORDER BY person_id"
        plan: list[Operation] = [Report("person_ids", listing, PERSON_IDS, is_id_map=True)]
        if settings.known_ids and settings.keep_person_ids:
            what = "a source's own person id is already the id of another person in the output"
            error = InputError(Problem(what, advice="Keep the source's ids in every run, or in none."))
            shared = f"SELECT 1 FROM {self.ids} i GROUP BY person_id HAVING count(*) > 1 LIMIT 1"
            plan.append(Check(shared, lambda _: error))
        if self._sources:
            gender, year = self._columns.get("gender_concept_id"), self._columns["year_of_birth"]
            groups = ", ".join(filter(None, ["home", gender, year]))
            rows = f"{self._table} WHERE problem IS NULL"
            counts = f"SELECT home, {gender or 0}, {year}, count(*) FROM {rows} GROUP BY {groups}"
            plan.append(Fetch(self._table, counts))
        return plan

    def cohorts(self, results: Results) -> Iterator[Cohort]:
        for home, gender, year, persons in results.get(self._table, ()):
            yield Cohort(self._sources[home].cells.name, gender or 0, year, persons)

    def write(self) -> Write:
        if not self._sources:
            return self._context.write(self._destination, {}, "(SELECT 0 AS n) q WHERE FALSE")
        filled = self._context.settings.fill_derived_columns
        values = {
            name: alias
            for name, alias in self._columns.items()
            if filled or not all(candidate.derived for candidate in self._candidates[name])
        }
        values[self._destination.person] = self._person_id
        rows = f"{self._table} WHERE problem IS NULL"
        if not self._context.settings.records_origins:
            return self._context.write(self._destination, values, rows)
        lines = [Line(table_name(source.cells.name), f"{source.alias}_line") for source in self._sources]
        # Several rules fill a person, so part 0 lists the numbers of each source table's rules.
        by_table = grouped((rule for rules in self._rules for rule in rules), lambda rule: table_name(rule.source))
        parts = {0: {table: [rule.number for rule in rules] for table, rules in by_table.items()}}
        merged = [each for source in self._sources for each in source.merged]
        unwritten = [*(line.value for line in lines), "merged_key", "id AS suture_id"]
        write = self._context.write(self._destination, values, rows, None, unwritten)
        numbering = None if self._context.settings.keep_person_ids else Numbering(person="suture_id")
        return write._replace(origins=Origins(lines, "0", parts, merged, "merged_key"), numbering=numbering)
