"""Builds one event table: gathers every source's candidate records, and numbers the valid ones in file order.

However many rules there are, a source is scanned once and joined once. Rules that read the same cells share a *slot*.
Each row is repeated once for each slot, and joined on slot and cell value to a table of *terms*, which holds what the
rules give for that value.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from suture.core.errors import Problem, RulesError
from suture.core.origins import Place
from suture.core.plan import (
    Check,
    Fetch,
    LeftOut,
    Line,
    Load,
    Merged,
    Numbering,
    Operation,
    Origins,
    Plan,
    Results,
    Stage,
    Write,
)
from suture.core.reasons import Reason
from suture.core.schema import Column, DecimalMark, Type
from suture.core.sql import case, coalesce, union_all
from suture.readers.cells import Reading, Use, problem, read_number, split_problem
from suture.readers.formats import table_name
from suture.readers.row_origins import RowOrigins
from suture.steps.impossible import ENDS, assumed_end, checked_cells
from suture.steps.rules.binding import Destination
from suture.steps.rules.context import ANY, Compilation, Values, carried_as
from suture.steps.rules.model import Cell, Constant, Field, Rule, Term, grouped
from suture.steps.rules.repeats import RepeatedRecords


class _Slot(NamedTuple):
    trigger: Cell | None
    wildcard: Constant | None
    guard: Cell | None
    """A second cell that must not be blank: the one that the main concept is mapped from."""
    copies: tuple[tuple[str, Cell], ...]
    lookups: tuple[tuple[str, Cell, bool], ...]
    date: Cell


class _Term(NamedTuple):
    slot: int
    key: str
    constants: dict[str, Term]
    lookups: dict[str, int]
    rule: Rule


class CandidateRecords:
    def __init__(self, context: Compilation, destination: Destination, rules: Sequence[Rule], first_term: int) -> None:
        self._context, self._destination, self._sql = context, destination, context.sql
        self.values: Values = context.sources[rules[0].source]
        self._slots: dict[_Slot, int] = {}
        self._terms = [term for rule in _in_output_order(rules) for term in self._terms_of(rule)]
        self.rules = {number: term.rule for number, term in enumerate(self._terms, first_term)}
        self._table = context.names("terms")
        self._spread: dict[tuple[str, ...], str] = {}
        self._term_columns: dict[tuple[Type, tuple[Term | None, ...]], str] = {}
        self._joins: list[str] = []
        self.columns: dict[str, str] = {}
        self.losses: dict[str, str] = {}
        if self._terms:
            self._read_columns()

    @property
    def at_most_one_per_row(self) -> bool:
        return len(self._slots) == 1 and len({term.key for term in self._terms}) == len(self._terms)

    def _terms_of(self, rule: Rule) -> list[_Term]:
        trigger, table = rule.trigger, self._destination.table
        wildcard = trigger.mapping._replace(term=0) if trigger and isinstance(trigger.mapping, Constant) else None
        keys = [*trigger.mapping] if trigger and isinstance(trigger.mapping, dict) else [ANY]
        if not keys:
            return []
        person, main = rule.fields[self._destination.person], rule.fields.get(table.main_concept or "")
        guard = main.cell if main and trigger and main.cell != trigger.cell else None
        never_blank = (trigger and trigger.cell, person.cell, guard)
        copies, lookups, numbers, folded = [], [], {}, {}
        for name, field in rule.fields.items():
            mapping = field.mapping
            if mapping is None:
                copies.append((name, field.cell))
            elif field.cell in never_blank if isinstance(mapping, Constant) else _is_on(field, trigger, wildcard):
                folded[name] = mapping
            else:
                lookups.append((name, field.cell, isinstance(mapping, Constant)))
                lookup = {ANY: mapping.term} if isinstance(mapping, Constant) else mapping
                numbers[name] = self._context.lookups.add(lookup)
        date = rule.fields[str(table.start_date)].cell
        slot = _Slot(trigger and trigger.cell, wildcard, guard, tuple(sorted(copies)), tuple(sorted(lookups)), date)
        number = self._slots.setdefault(slot, len(self._slots))
        terms = []
        for key in keys:
            constants = {name: m.term if isinstance(m, Constant) else m.get(key) for name, m in folded.items()}
            terms.append(_Term(number, key, {name: t for name, t in constants.items() if t is not None}, numbers, rule))
        return terms

    def _by_slot(self, values: Sequence[str | None], carried: Type) -> str | None:
        """Adds a column with each slot's value to the unpivoted rows, and returns its name. None if all are empty."""
        if not any(values):
            return None
        filled = tuple(value or self._sql.null(carried) for value in values)
        return "u." + self._spread.setdefault(filled, f"x{len(self._spread)}")

    def _by_term(self, values: Sequence[Term | None], carried: Type) -> str | None:
        """Adds a column with these values to the terms table, and returns its name. None if all are empty."""
        if values.count(None) == len(values):
            return None
        stored = tuple(values if carried == "integer" else (None if v is None else str(v) for v in values))
        return "t." + self._term_columns.setdefault((carried, stored), f"k{len(self._term_columns)}")

    def rule_number(self) -> str | None:
        """Returns SQL for the number of the rule that made a record."""
        return self._by_term([term.rule.number for term in self._terms], "integer")

    def _read_columns(self) -> None:
        copies = [dict(slot.copies) for slot in self._slots]
        lookups = [{name: (cell, is_constant) for name, cell, is_constant in slot.lookups} for slot in self._slots]
        named = {name for term in self._terms for name in term.constants}.union(*copies, *lookups)
        for name, column in self._destination.table.columns.items():
            if name not in named or name == self._destination.person:
                continue
            carried = carried_as(column, self._context.settings)
            readings = self._copy(column, carried, [cells.get(name) for cells in copies])
            looked_up, unmatched = self._look_up(column, carried, [cells.get(name) for cells in lookups])
            constant = self._by_term([term.constants.get(name) for term in self._terms], carried)
            self.columns[name] = coalesce([*(reading.value for reading in readings), constant, looked_up])
            if loss := coalesce([*(reading.problem for reading in readings), unmatched], ""):
                self.losses[name] = loss
        if self._context.settings.format_level > 0:
            self._empty_impossible_cells()

    def _empty_impossible_cells(self) -> None:
        table, columns, day = self._destination.table, self.columns, str(self._destination.table.start_date)
        starts = [columns.get(f"{day}time"), columns[day]]
        # An end that is read from the same cell as the start needs no check, and goes on sharing the start's column.
        values = {name: value for name, value in columns.items() if not (name.endswith(ENDS) and value in starts)}
        checked = checked_cells(self._sql, values, coalesce(starts))
        columns |= {name: cell.value for name, cell in checked.items()}
        for name, cell in checked.items():
            fields = (term.rule.fields.get(name) for term in self._terms)
            position = self._by_term([field.cell.position + 1 if field else None for field in fields], "integer")
            self.losses[name] = coalesce([self.losses.get(name), f"{cell.problem} + {position}"])
            if name.endswith(ENDS) and table.columns[name].required:
                end = assumed_end(self._sql, columns[day], *map(columns.get, ("days_supply", "drug_type_concept_id")))
                columns[name] = case((f"{cell.problem} IS NULL", cell.value), otherwise=end)

    def _copy(self, column: Column, carried: Type, cells: Sequence[Cell | None]) -> list[Reading]:
        """The SQL that reads the cells copied to this column. In any row, at most one of the readings is not null."""
        per_slot = [cell and self.values.copy(cell, column) for cell in cells]
        # Parse unusually formatted numbers after unpivoting, so that the engine plans the patterns only once.
        unusual: dict[tuple[Use, DecimalMark], list[Cell | None]] = defaultdict(lambda: [None] * len(cells))
        for slot, (cell, reading) in enumerate(zip(cells, per_slot, strict=True)):
            if cell and reading and reading.problem and (use := self.values.use(cell, column)) in ("number", "integer"):
                unusual[use, self.values.cells.marks[cell.position]][slot], per_slot[slot] = cell, None
        value = self._by_slot([reading and reading.value for reading in per_slot], carried)
        fault = self._by_slot([reading and reading.problem for reading in per_slot], "integer")
        readings = [Reading(value or "", fault)]
        for (use, mark), group in unusual.items():
            text = self._by_slot([cell and self.values.key(cell) for cell in group], "text")
            position = self._by_slot([cell and str(cell.position + 1) for cell in group], "integer")
            exotic = any(self.values.cells.has_exotic_numbers(cell.position) for cell in group if cell)
            readings.append(read_number(self._sql, str(text), use, mark, str(position), exotic=exotic))
        return readings

    def _look_up(
        self, column: Column, carried: Type, cells: Sequence[tuple[Cell, bool] | None]
    ) -> tuple[str | None, str | None]:
        """SQL for the looked-up term, and for the problem code of a cell that has no mapping."""
        if not any(cells):
            return None, None
        keys = [c and (self.values.matching(c[0], Constant(0)) if c[1] else self.values.key(c[0])) for c in cells]
        key, alias = self._by_slot(keys, "text"), f"l{len(self._joins)}"
        lookup = self._by_term([term.lookups.get(column.name) for term in self._terms], "integer")
        self._joins.append(self._context.lookups.join(alias, lookup, str(key), carried))
        code = self._by_slot([c and problem(Reason.NO_MAPPING, c[0].position) for c in cells], "integer")
        return f"{alias}.term", case((f"{key} IS NOT NULL AND {alias}.term IS NULL", code))

    def _key(self, slot: _Slot) -> str:
        if slot.trigger is None:
            return case(("fault IS NULL", f"'{ANY}'"))
        key = self.values.matching(slot.trigger, slot.wildcard) if slot.wildcard else self.values.key(slot.trigger)
        return case((self.values.cells.has_value(slot.guard.position), key)) if slot.guard else key

    def query(self, person_ids: str, selected: Sequence[str]) -> tuple[Load, str]:
        """Returns the terms to load, and a query for `src`, `line`, `term`, `person_id`, `problem` and `selected`."""
        cells, start = self.values.cells, str(self._destination.table.start_date)
        persons = [dict(slot.copies)[self._destination.person] for slot in self._slots]
        person = self._by_slot([self.values.key(cell) for cell in persons], "text")

        def code(reason: Reason, of: Sequence[Cell]) -> str | None:
            codes = [problem(reason, cell.position) for cell in of]
            return codes[0] if len(set(codes)) == 1 else self._by_slot(codes, "integer")

        # A rule may take its date and its datetime from different cells. At format level 0, either is enough.
        is_level_0 = self._context.settings.format_level == 0
        moment = self._destination.derived.get(start, (start,))[0] if is_level_0 else start
        date = coalesce([self.columns[start], self.columns.get(moment)])
        undated = coalesce([self.losses.get(start), code(Reason.NO_DATE, [slot.date for slot in self._slots])])
        verdict = case(
            (f"{person} IS NULL", code(Reason.NO_PERSON_ID, persons)),
            (f"{date} IS NULL", undated),
            ("p.person_id IS NULL", code(Reason.UNKNOWN_PERSON, persons)),
        )
        matches = [f"t.cell = {self._by_slot([self._key(slot) for slot in self._slots], 'text')}"]
        if len(self._slots) > 1:
            matches.append(f"t.slot = {self._by_slot([str(number) for number in self._slots.values()], 'integer')}")
        shared = {name: values[0] for values, name in self._spread.items() if len(set(values)) == 1}
        varying = {name: values for values, name in self._spread.items() if name not in shared}
        spread = self._sql.spread(f"{cells.relation} r", {"line": "line", **shared}, varying)
        query = f"""
            SELECT {cells.number} AS src, u.line, CAST(t.term AS INTEGER) AS term, p.person_id, {verdict} AS problem,
                {", ".join(selected)}
            FROM ({spread}) u JOIN {self._table} t ON {" AND ".join(matches)}
            LEFT JOIN {person_ids} p ON p.id = {person} {" ".join(self._joins)}"""
        return self._terms_table(), query

    def _terms_table(self) -> Load:
        columns = [Column("term", "integer"), Column("slot", "integer"), Column("cell")]
        columns += [Column(name, carried) for (carried, _), name in self._term_columns.items()]
        slots, keys = [term.slot for term in self._terms], [term.key for term in self._terms]
        rows = zip(self.rules, slots, keys, *(values for _, values in self._term_columns), strict=True)
        return Load(self._table, columns, list(rows))


def _is_on(field: Field, trigger: Field | None, wildcard: Constant | None) -> bool:
    """Whether a lookup's key is the very value that triggered the rule."""
    return trigger is not None and wildcard is None and field.cell == trigger.cell


def _in_output_order(rules: Sequence[Rule]) -> list[Rule]:
    """Sorts rules as carrot-transform orders records: by first mention of the column, then lookups before constants."""
    mentions: dict[int, int] = {}

    def rank(rule: Rule) -> tuple[int, bool]:
        position = rule.trigger.cell.position if rule.trigger else -1
        takes_any = not rule.trigger or isinstance(rule.trigger.mapping, Constant)
        return mentions.setdefault(position, len(mentions)), takes_any

    return sorted(rules, key=rank)


class Outcome(NamedTuple):
    """The number of one rule's records, for one concept, that were written or were rejected for one reason."""

    rule: Rule
    concept: object
    reason: Reason | None
    records: int


class EventTable:
    def __init__(self, context: Compilation, destination: Destination, rules: Sequence[Rule], person_ids: str) -> None:
        self._context, self._destination, self._person_ids = context, destination, person_ids
        self.name = destination.table.name
        self._table = context.names(self.name if self.name.isascii() else "events")
        self._rules: dict[int, Rule] = {}
        self._candidates: list[CandidateRecords] = []
        for source_rules in grouped(rules, lambda rule: rule.source).values():
            candidates = CandidateRecords(context, destination, source_rules, len(self._rules))
            self._rules |= candidates.rules
            self._candidates += [candidates] * bool(candidates.rules)
        self._carried: dict[tuple[str, ...], str] = {}
        self._values: dict[str, str] = {}
        self._losses: dict[str, str] = {}
        mapped = (name for rule in rules for name, field in rule.fields.items() if not field.derived)
        derived_only = set(destination.derived).difference(mapped)
        for name, column in destination.table.columns.items():
            if name in derived_only and not context.settings.fill_derived_columns:
                continue
            values = [candidates.columns.get(name) for candidates in self._candidates]
            if value := self._work_column(values, carried_as(column, context.settings)):
                self._values[name] = value
            losses = [candidates.losses.get(name) for candidates in self._candidates]
            if name not in derived_only and (loss := self._work_column(losses, "integer")):
                self._losses[name] = loss
        self._is_merged = f"problem = {problem(Reason.SAME_DEATH)}" if self.name == "death" else "FALSE"
        numbered = self._candidates if context.settings.records_origins else ()
        self._rule_number = self._work_column([candidates.rule_number() for candidates in numbered], "integer")

    @property
    def size(self) -> int:
        return sum(candidates.values.cells.rows for candidates in self._candidates)

    def _work_column(self, values: Sequence[str | None], carried: Type) -> str | None:
        """Adds a work table column with each source's value. Equal values, such as start and end, share a column."""
        if not any(values):
            return None
        filled = tuple(value or self._context.sql.null(carried) for value in values)
        return self._carried.setdefault(filled, f"v{len(self._carried)}")

    def plan(self) -> Plan:
        context, sql = self._context, self._context.sql
        plan: list[Operation] = []
        queries, is_merged = [], self._is_merged
        for position, candidates in enumerate(self._candidates):
            selected = [f"{values[position]} AS {name}" for values, name in self._carried.items()] or ["0 AS unused"]
            terms, query = candidates.query(self._person_ids, selected)
            plan.append(terms)
            queries.append(query)
            cells = candidates.values.cells
            lines = f"SELECT line FROM {self._table} WHERE src = {cells.number} AND (problem IS NULL OR {is_merged})"
            context.accounting.loaded(cells, lines, distinct=candidates.at_most_one_per_row)
        columns = ("src", "line", "term", "person_id", "problem")
        empty = ", ".join(f"{sql.null('integer')} AS {name}" for name in columns)
        rows = union_all(queries or [f"SELECT {empty} WHERE FALSE"])
        if queries:
            comparing, rows = self._mark_repeats(rows)
            plan += comparing
        order = ["problem IS NOT NULL", "src", "line", "term"]
        plan.append(Stage(self._table, sql.for_numbering(rows, order), is_large=True))
        context.accounting.problems(self._table, "src", "line", case((f"NOT ({is_merged})", "problem")), self.name)
        for name, loss in self._losses.items():
            if_written = case(("problem IS NULL", loss))
            context.accounting.problems(self._table, "src", "line", if_written, f"{self.name}.{name}")
        return plan

    def _mark_repeats(self, rows: str) -> tuple[Plan, str]:
        context, settings = self._context, self._context.settings
        plan: Plan = []
        repeats = RepeatedRecords(context.sql, self._destination.table, self._values, list(self._carried.values()))
        earlier = settings.earlier_records.get(self.name)
        if settings.drop_duplicates:
            rows = repeats.in_this_run(rows)
        if earlier and settings.repeated_rows != "add":
            # An equal record cannot be a second event if it is a death, has the same mapped id, or is to be merged.
            is_settled = self.name == "death" or self._destination.key in self._values or settings.drop_duplicates
            refuse = settings.repeated_rows == "refuse" and not is_settled
            plan, rows = repeats.of_earlier_delivery(rows, earlier, context.names, refuse=refuse)
        return plan, repeats.of_a_death(rows, self._rules, earlier) if self.name == "death" else rows

    def counts(self) -> Plan:
        table = self._destination.table
        concept = self._values.get(table.main_concept or "cause_concept_id")
        groups = ", ".join(["term", "problem", *filter(None, [concept])])
        query = f"SELECT term, {concept or 0}, problem, count(*) FROM {self._table} GROUP BY {groups}"
        plan: list[Operation] = [Fetch(self._table, query)]
        if key := self._values.get(self._destination.key or ""):
            plan.append(self._check_key(key))
        return plan

    def _check_key(self, key: str) -> Check:
        """Checks that ids which the rules map themselves are filled, unique, and above those already in the table."""
        first = self._context.settings.first_ids.get(self.name)
        taken = f" OR {self._context.sql.cast(key, 'integer')} < {first}" if first else ""
        query = f"""
            SELECT max(line) FROM {self._table} WHERE problem IS NULL
            GROUP BY {key} HAVING count(*) > 1 OR {key} IS NULL{taken} ORDER BY 1 LIMIT 1"""
        what = f"the rules map {self._destination.key}, but this row's is blank, repeated or not above the ids in use"
        origin = " or ".join(candidates.values.cells.source.origin for candidates in self._candidates)
        advice = "Map a unique integer, or leave it out to have the records numbered."
        return Check(query, lambda rows: RulesError(Problem(what, origin, rows[0][0], advice=advice)))

    def outcomes(self, results: Results) -> Iterator[Outcome]:
        for term, concept, code, records in results.get(self._table, ()):
            yield Outcome(self._rules[term], concept or 0, split_problem(code)[0] if code else None, records)

    def write(self, part: str | None = None, terms: Sequence[int] = ()) -> Write:
        destination = self._destination
        values = {**self._values, destination.person: "person_id"}
        if destination.key:
            first = self._context.settings.first_ids.get(self.name, 1)
            values.setdefault(destination.key, f"{self._context.sql.row_number} + {first - 1}")
        only = f" AND term IN ({', '.join(map(str, terms))})" if terms else ""
        rows = f"{self._table} WHERE problem IS NULL{only}"
        if not self._rule_number:
            return self._context.write(destination, values, rows, part)
        sources = self._source_tables
        lines = [Line(table, case((f"suture_source = {n}", "suture_line"))) for n, table in sources.items()]
        origins = Origins(lines, "suture_rule")
        unwritten = ["src AS suture_source", "line AS suture_line", f"{self._rule_number} AS suture_rule"]
        if self.name == "death":
            repeats = f"SELECT person_id AS merged_key, line FROM {self._table} WHERE {self._is_merged}"
            merged = [Merged(table, f"{repeats} AND src = {n}") for n, table in sources.items()]
            is_repeated = f"person_id IN (SELECT merged_key FROM ({repeats}) m)"
            unwritten.append(f"{case((is_repeated, 'person_id'))} AS suture_key")
            origins = origins._replace(merged=merged, merged_key="suture_key")
        numbering = Numbering(by_concept=True) if destination.key and destination.key not in self._values else None
        write = self._context.write(destination, values, rows, part, unwritten)
        return write._replace(origins=origins, numbering=numbering)

    @property
    def _source_tables(self) -> dict[int, str]:
        return {each.values.cells.number: table_name(each.values.cells.name) for each in self._candidates}

    def merged_into_earlier_deaths(self, results: Results) -> list[LeftOut]:
        """Gives the fate of the rows that agree with a death which an earlier step wrote."""
        if not any(outcome.reason == Reason.SAME_DEATH for outcome in self.outcomes(results)):
            return []
        is_written = f"SELECT 1 FROM {self._table} w WHERE w.problem IS NULL AND w.person_id = d.person_id"
        rows = f"SELECT line FROM {self._table} d WHERE {self._is_merged} AND NOT EXISTS ({is_written})"
        place = Place(None, clause="merged into a death that an earlier step wrote", fate="loaded")
        sources = self._source_tables.items()
        return [RowOrigins(table).all_left_out(f"{rows} AND src = {n}", place) for n, table in sources]

    def write_by_rule(self, results: Results) -> Plan:
        terms: dict[str, set[int]] = defaultdict(set)
        for term, _, code, _ in sorted(results.get(self._table, ()), key=lambda row: row[0]):
            if not code:
                terms[self._rules[term].name].add(term)
        parts: dict[str, Write] = {}
        for name, rule_terms in terms.items():
            # A part's name becomes a file name, so it must be unique even where letter case is ignored.
            part = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:80]
            while part.lower() in parts:
                part += f"_{len(parts)}"
            parts[part.lower()] = self.write(part, sorted(rule_terms))
        is_in_output = self.name in self._context.settings.earlier_records
        return list(parts.values()) or ([] if is_in_output else [self.write()])
