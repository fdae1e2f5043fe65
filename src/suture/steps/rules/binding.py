"""Matches the names in rules to the sources' columns and the CDM's, and reports all problems together.

It also adds the columns that Carrot fills by convention: a record's id, its person, and dates derived from a datetime.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

from suture.core.cdm import VERSIONS, Cdm, Table, load_cdm
from suture.core.errors import InputError, Problem, RulesError, did_you_mean, listed
from suture.core.schema import Column, Source, fold
from suture.core.sql.numbers import PLAIN
from suture.readers.formats import table_name
from suture.steps.rules.model import (
    COLUMN_NAME,
    DATE_PARTS,
    Cell,
    Constant,
    Field,
    Lookup,
    Place,
    Rule,
    RuleSet,
    Term,
    grouped,
    json_path,
)
from suture.steps.rules.rules_file import read_document

BIRTH_PARTS = {"year_of_birth": "get_year", "month_of_birth": "get_month", "day_of_birth": "get_day"}
_SECTIONS = ("datetime_linked_fields", "date_field_components", "person_id_field", "auto_number_field")


@dataclass(frozen=True)
class Destination:
    """A CDM table that rules can fill."""

    table: Table
    person: str
    key: str | None
    derived: Mapping[str, tuple[str, str]]
    """For each derived column, the datetime column that it comes from and the operation to apply."""


def destinations(cdm: Cdm, config: Path | None = None) -> dict[str, Destination]:
    """Every table of the CDM that belongs to a person. `config` is a carrot-transform configuration file."""
    tables = {name: _by_name(table) for name, table in cdm.tables.items()}
    if config:
        _configure(tables, config)
    return {name: d for name, d in tables.items() if d.person in d.table.columns and d.table.start_date}


def _by_name(table: Table) -> Destination:
    derived = {name: (f"{name}time", "get_date") for name in table.columns if f"{name}time" in table.columns}
    if table.name == "person":
        derived = {name: ("birth_datetime", part) for name, part in BIRTH_PARTS.items() if name in table.columns}
    return Destination(table, "person_id", table.key, derived)


def _configure(tables: dict[str, Destination], config: Path) -> None:
    """Applies a carrot-transform configuration file over the defaults. Tables and ids not in this CDM are ignored."""
    document = read_document(config)
    root = document.members(document.root, (), _SECTIONS)
    linked, components, person, key = (document.members(root.get(name, {}), (name,)) for name in _SECTIONS)
    operations = {part: operation for operation, part in DATE_PARTS.items()}
    for name, destination in tables.items():
        columns = destination.table.columns
        derived = {} if name in linked or name in components else dict(destination.derived)
        for moment, day in document.members(linked.get(name, {}), (_SECTIONS[0], name)).items():
            derived[str(day)] = (moment, "get_date")
        for moment, parts in document.members(components.get(name, {}), (_SECTIONS[1], name)).items():
            part_columns = document.members(parts, (_SECTIONS[1], name, moment), operations)
            derived |= {str(c): (moment, operations[part]) for part, c in part_columns.items() if part in operations}
        named = [*derived, *(moment for moment, _ in derived.values())]
        named += [str(person[name])] if name in person else []
        for column in (column for column in named if column not in columns):
            document.complain((), f"{name} has no column '{column}'", did_you_mean(column, columns))
        numbered = str(key.get(name, destination.key))
        id_column = numbered if numbered in columns else destination.key
        tables[name] = Destination(destination.table, str(person.get(name, destination.person)), id_column, derived)
    if document.problems:
        raise RulesError(*document.problems)


_A_VALUE = {
    "integer": "an integer",
    "float": "a number",
    "date": "an ISO date",
    "datetime": "an ISO date",
    "text": "text",
}


class SourceCatalog(Protocol):
    """The tables that rules may read."""

    @property
    def names(self) -> Sequence[str]: ...

    def open(self, name: str, wanted: Collection[str] = ()) -> Source | None: ...


class BoundRules(NamedTuple):
    """Rules whose tables and columns all exist, with their derived fields and triggers filled in."""

    dataset: str
    version: int
    rules: Sequence[Rule]
    sources: Mapping[str, Source]
    """The sources, in the order that the rules first mention them."""
    destinations: Mapping[str, Destination]
    notes: Sequence[str]

    def position_of(self, table: str, column: str) -> tuple[int, int] | None:
        """Returns the number of a source, from 0, and of its column, from 1. None if the source was skipped."""
        for number, (name, source) in enumerate(self.sources.items()):
            if table_name(name) == table:
                return number, [fold(each) for each in source.columns].index(column) + 1
        return None


class Binder:
    def __init__(self, rules: RuleSet, destinations: Mapping[str, Destination]) -> None:
        self._rules, self._destinations = rules, destinations
        self._problems: list[Problem] = list(rules.problems)
        self._places: dict[tuple[str, str | None], dict[Place, None]] = {}
        self._notes: dict[str, None] = {}
        self._sources: dict[str, Source] = {}
        self._headers: dict[str, dict[str, list[int]]] = {}
        self._cells: dict[tuple[str, Cell], Cell] = {}

    def bind(self, catalog: SourceCatalog, allow_missing: bool) -> BoundRules:
        for table, place in self._rules.tables.items():
            if table not in self._destinations:
                self._add_problem(place, f"rules cannot fill a table '{table}'", self._table_advice(table))
        spelling = self._open_sources(catalog, allow_missing)
        known = (rule for rule in self._rules.rules if rule.table in self._destinations)
        rules = [self._rule(rule, spelling[rule.source]) for rule in known]
        rules = [rule for rule in rules if rule.source in self._sources]
        if not any(source.options.keep_spaces for source in self._sources.values()):
            clashes: list[Place] = []
            rules = trim_keys(rules, clashes)
            for place in clashes:
                what = "values that differ only by spaces map to different terms"
                self._add_problem(place, what, "Make them agree, or match cells untrimmed with --keep-spaces.")
        self._check_tables(rules)
        for (what, advice), (first, *others) in self._places.items():
            where = json_path(first) + (f" (and {len(others):,} more)" if others else "")
            self._problems.append(Problem(what, self._rules.file, place=where, advice=advice))
        if self._problems:
            raise RulesError(*self._problems)
        parsed = self._rules
        return BoundRules(parsed.dataset, parsed.version, rules, self._sources, self._destinations, [*self._notes])

    def _add_problem(self, place: Place, what: str, advice: str | None) -> None:
        self._places.setdefault((what, advice), {})[place] = None

    def _table_advice(self, table: str) -> str:
        if any(table in load_cdm(version).tables for version in VERSIONS):
            later = "person_id" in getattr(load_cdm(VERSIONS[-1]).tables.get(table), "columns", ())
            return f"It is in CDM {VERSIONS[-1]}; see --cdm." if later else "Its rows do not belong to a person."
        return did_you_mean(table, self._destinations) or f"They can fill {listed([*self._destinations], 20)}."

    def _open_sources(self, catalog: SourceCatalog, allow_missing: bool) -> dict[str, str]:
        """Opens each source once. Returns a map from each spelling of a source's name to the first one in the rules."""
        first: dict[str, Rule] = {}
        wanted: dict[str, set[str]] = defaultdict(set)
        name_of = cache(table_name)
        for rule in self._rules.rules:
            first.setdefault(name_of(rule.source), rule)
            fields = (*rule.fields.values(), rule.trigger)
            wanted[name_of(rule.source)].update([field.cell.column for field in fields if field])
        for name, rule in first.items():
            try:
                source = catalog.open(rule.source, wanted[name])
            except InputError as error:
                self._problems += error.problems
                continue
            if source:
                self._sources[rule.source] = source
                header = self._headers[rule.source] = {}
                for position, column in enumerate(source.columns):
                    header.setdefault(fold(column), []).append(position)
            elif allow_missing:
                self._notes[f"{rule.source} is not among the inputs, so its rules were skipped."] = None
            else:
                unused = [other for other in catalog.names if table_name(other) not in first]
                advice = did_you_mean(rule.source, unused) or "Add it, or skip its rules with --allow-missing-data."
                self._add_problem(rule.place, f"the table '{rule.source}' is not among the inputs", advice)
        return {rule.source: first[name_of(rule.source)].source for rule in self._rules.rules}

    def _rule(self, rule: Rule, source: str) -> Rule:
        destination = self._destinations[rule.table]
        columns = destination.table.columns
        fields = {}
        trigger = rule.trigger and rule.trigger._replace(cell=self._cell(source, rule.trigger))
        for written, field in rule.fields.items():
            cell = self._cell(source, field)
            if column := columns.get(written) or columns.get(fold(written)):
                fields[column.name] = self._field(field, cell, column)
            else:
                advice = _column_advice(rule.table, written, tuple(columns))
                self._add_problem(field.target_place, f"{rule.table} has no column '{written}'", advice)
        all_known = len(fields) == len(rule.fields)
        for name, (moment, operation) in destination.derived.items():
            if name not in fields and moment in fields:
                fields[name] = self._derived(fields[moment], columns[name], operation)
        if all_known:
            self._check_person_and_date(rule, fields, destination)
        if rule.table != "person" and not trigger:
            trigger = implied_trigger(fields, destination.table, destination.person)
            # A v2 block that maps no values has no concept to record.
            if self._rules.version == 2 and not trigger and destination.table.main_concept and fields:
                trigger = next(iter(fields.values()))._replace(mapping={})
        return Rule(rule.table, rule.name, source, fields, rule.place, trigger, rule.number)

    def _cell(self, source: str, field: Field) -> Cell:
        cell = self._cells.get((source, field.cell))
        if cell is None:
            name = field.cell.column
            positions = self._headers[source].get(fold(name), []) if source in self._sources else [-1]
            if len(positions) != 1:
                self._add_problem(field.source_place, *_header_problem(self._sources[source], name, positions))
                return field.cell
            cell = self._cells[source, field.cell] = Cell(name, field.cell.operations, positions[0])
        return cell

    def _field(self, field: Field, cell: Cell, column: Column) -> Field:
        mapping = field.mapping
        if mapping is not None:
            try:
                mapping = fit_mapping(mapping, column)
            except ValueError:
                self._add_problem(field.target_place, f"{column.name} takes {_A_VALUE[column.type]}", "Fix the term.")
                mapping = {}
            terms = [mapping.term] if isinstance(mapping, Constant) else mapping.values()
            if column.length and any(len(str(term)) > column.length for term in terms):
                note = f"A term for {column.name} is over its {column.length} characters; see --fit-lengths."
                self._notes[note] = None
        elif cell.operations:
            last = cell.operations[-1]
            fitting = ("integer", "float") if last in DATE_PARTS else ("date", "datetime")
            if column.type != "text" and (last == COLUMN_NAME or column.type not in fitting):
                what = f"{column.name} takes {_A_VALUE[column.type]}, which {last} does not give"
                self._add_problem(field.target_place, what, "Change the operation.")
        elif column.name == "year_of_birth":
            cell = cell._replace(operations=("get_year",))
        return Field(cell, mapping, field.source_place, field.target_place)

    def _derived(self, moment: Field, column: Column, operation: str) -> Field:
        if moment.mapping is not None:
            return moment._replace(mapping=fit_mapping(moment.mapping, column, operation), derived=True)
        cell = Cell(moment.cell.column, (*moment.cell.operations, operation), moment.cell.position)
        return Field(cell, None, moment.source_place, moment.target_place, derived=True)

    def _check_person_and_date(self, rule: Rule, fields: Mapping[str, Field], destination: Destination) -> None:
        person = fields.get(destination.person)
        if not person or person.mapping is not None or person.cell.operations:
            what = f"the rule does not copy a column to {destination.person}"
            self._add_problem(rule.place, what, "Name the column that identifies the person, with no mapping.")
        start = destination.table.start_date
        if rule.table != "person" and start not in fields:
            moment = destination.derived.get(str(start), (start,))[0]
            self._add_problem(rule.place, "the rule gives no date", f"Map a column to {moment}.")

    def _check_tables(self, rules: Sequence[Rule]) -> None:
        for name, table_rules in grouped(rules, lambda rule: rule.table).items():
            destination, place = self._destinations[name], self._rules.tables[name]
            filled = {column for rule in table_rules for column in rule.fields}
            if name == "person":
                if "year_of_birth" not in filled and not self._places:
                    self._add_problem(place, "no rule gives a birth date", "Map birth_datetime or year_of_birth.")
                self._note_conflicting_terms(table_rules)
                continue
            if destination.key in filled and not all(destination.key in rule.fields for rule in table_rules):
                self._add_problem(place, f"only some rules map {destination.key}", "Map it in all of them, or in none.")
            automatic = {destination.key, *destination.table.required_concepts}
            for column in destination.table.columns.values():
                if column.required and column.name not in filled | automatic:
                    self._notes[f"The CDM requires {name}.{column.name}, which no rule fills."] = None

    def _note_conflicting_terms(self, rules: Sequence[Rule]) -> None:
        """Warns if one value maps to several concepts. An event gets a record for each, but a person has one row."""
        firsts: dict[tuple[object, ...], Term] = {}
        for rule in rules:
            for name, field in rule.fields.items():
                mapping = field.mapping or {}
                for key, term in [(None, mapping.term)] if isinstance(mapping, Constant) else mapping.items():
                    if firsts.setdefault((name, rule.source, field.cell, key), term) != term:
                        what = f"A value of {field.cell.column} maps to several terms for person.{name}"
                        self._notes[f"{what}; the first is used."] = None


def implied_trigger(fields: Mapping[str, Field], table: Table, person_column: str) -> Field | None:
    """The field that decides whether a v1 rule matches a row; None if it matches every row."""
    main = fields.get(table.main_concept or "")
    candidates = [*([main] if main else []), *reversed([*fields.values()])]
    lookup = next((field for field in candidates if isinstance(field.mapping, dict)), None)
    trigger = lookup or main or next((field for field in candidates if field.mapping is not None), None)
    person, date = fields.get(person_column), fields.get(table.start_date or "")
    # Living people have no date of death. Trigger on the date, so that their rows are skipped, not rejected.
    on_person = not lookup and (not trigger or (person and trigger.cell == person.cell))
    if table.name == "death" and date and on_person:
        trigger = date._replace(cell=date.cell._replace(operations=()), mapping=None)
    return trigger._replace(mapping=Constant(0)) if trigger and trigger.mapping is None else trigger


@cache
def _column_advice(table: str, column: str, columns: tuple[str, ...]) -> str:
    versions = [v for v in VERSIONS if fold(column) in getattr(load_cdm(v).tables.get(table), "columns", ())]
    if versions:
        return f"It is in CDM {versions[0]}; see --cdm."
    return did_you_mean(column, columns) or f"See `suture display cdm table {table}`."


def _header_problem(source: Source, name: str, positions: Sequence[int]) -> tuple[str, str]:
    if positions:
        duplicates = listed([f"'{source.columns[n]}' (column {n + 1})" for n in positions])
        return f"{source.origin} has {len(positions)} columns called '{name}': {duplicates}", "Rename all but one."
    advice = _header_advice(name, tuple(source.columns), source.options.spell("header_line", "N"))
    return f"{source.origin} has no column '{name}'", advice


@cache
def _header_advice(name: str, header: tuple[str, ...], option: str) -> str:
    # Do not print the header: if the file has none, its first line is a patient's row.
    return did_you_mean(name, header) or f"Check the header; if it was not found, give its line with {option}."


def fit_term(term: Term, column: Column, operation: str | None = None) -> int | str:
    """Converts a term for a column: to an int for an integer column, else to text. Raises ValueError if it cannot."""
    if type(term) is int and column.type == "integer" and abs(term) < 2**63:
        return term
    text = str(term).strip()
    if operation in DATE_PARTS:
        return int(getattr(datetime.fromisoformat(text), DATE_PARTS[operation]))
    match column.type:
        case "integer" if re.fullmatch(r"-?[0-9]{1,18}(\.0*)?", text):
            return int(text.partition(".")[0])
        case "float" if re.fullmatch(PLAIN, text):
            return text
        case "date":
            return datetime.fromisoformat(text).date().isoformat()
        case "datetime":
            return datetime.fromisoformat(text).replace(tzinfo=None).isoformat(" ", "seconds")
        case "text":
            return str(term)
    raise ValueError(column.type)


def fit_mapping(mapping: Lookup | Constant, column: Column, operation: str | None = None) -> Lookup | Constant:
    if isinstance(mapping, Constant):
        return Constant(fit_term(mapping.term, column, operation), mapping.unless)
    return {key: fit_term(term, column, operation) for key, term in mapping.items()}


def trim_keys(rules: Sequence[Rule], clashes: list[Place]) -> list[Rule]:
    """Trims spaces from the values that rules look up, because cells are trimmed too.

    Rules made from padded data often list both `"Y"` and `"Y "`. After trimming, both would match each row. So the
    later one is dropped if it maps to the same terms, and its place is added to `clashes` if it does not.
    """
    mappings = (field.mapping for rule in rules for field in rule.fields.values() if field.mapping)
    if all(key == key.strip() for m in mappings for key in (m.unless if isinstance(m, Constant) else m)):
        return list(rules)
    meanings: dict[tuple[object, ...], dict[str, set[tuple[str, Term]]]] = defaultdict(lambda: defaultdict(set))
    for rule in rules:
        for target, field in rule.fields.items():
            if isinstance(field.mapping, dict):
                for key, term in field.mapping.items():
                    meanings[rule.table, rule.source, field.cell.position, key.strip()][key].add((target, term))

    def trimmed(rule: Rule, field: Field) -> Field:
        if isinstance(field.mapping, Constant):
            return field._replace(mapping=Constant(field.mapping.term, frozenset(map(str.strip, field.mapping.unless))))
        if field.mapping is None:
            return field
        kept = {}
        for key, term in field.mapping.items():
            spellings = meanings[rule.table, rule.source, field.cell.position, key.strip()]
            first = next(iter(spellings))
            if key == first:
                kept[key.strip()] = term
            elif spellings[key] != spellings[first]:
                clashes.append(field.target_place)
        return field._replace(mapping=kept)

    return [
        rule._replace(
            fields={target: trimmed(rule, field) for target, field in rule.fields.items()},
            trigger=rule.trigger and trimmed(rule, rule.trigger),
        )
        for rule in rules
    ]
