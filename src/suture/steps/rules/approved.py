"""Turns the site's approved mappings into more rules, for the values that a rules file leaves unmapped.

The new rules are like any others, so the ledger, lineage and `reconcile` need to know nothing about them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from suture.core.cdm import Cdm, Table
from suture.core.schema import fold
from suture.readers.formats import table_name
from suture.steps.codes import CodedColumn
from suture.steps.rules.binding import implied_trigger
from suture.steps.rules.model import Constant, Field, Rule, RuleSet, Term, grouped
from suture.steps.site_mappings import ApprovedValue
from suture.steps.standardise.declaration import DOMAINS

_VALUE = "value_as_concept_id"
_BESIDE_THE_CONCEPT = {
    "Maps to value": _VALUE,
    "Maps to unit": "unit_concept_id",
    "Maps to operator": "operator_concept_id",
    "Maps to type": "{prefix}_type_concept_id",
}
_TABLES = {domain.id: table for table, domain in DOMAINS.items()}
_COLUMN_DOMAINS = {
    **{f"{domain.prefix}_concept_id": domain.id for domain in DOMAINS.values()},
    **{f"{name.lower()}_concept_id": name for name in ("Gender", "Race", "Ethnicity", "Unit", "Route", "Visit")},
    "visit_detail_concept_id": "Visit",
    "operator_concept_id": "Meas Value Operator",
    "condition_status_concept_id": "Condition Status",
}


class _Slot(NamedTuple):
    """A CDM column that the rules fill by looking a source column up."""

    table: str
    column: str

    @property
    def domain(self) -> str | None:
        """The domain that the column's concepts must have, if any."""
        return "Type Concept" if self.column.endswith("_type_concept_id") else _COLUMN_DOMAINS.get(self.column)

    @property
    def is_event(self) -> bool:
        return self.domain in _TABLES


class LookedUpColumn:
    """A source column whose values the rules look up to get concepts."""

    def __init__(self, source: str, column: str, rules: Sequence[Rule]) -> None:
        self.source, self.column, self._by_table = source, column, grouped(rules, lambda rule: rule.table)
        self.vocabulary = f"{source}.{column}"
        self._values: dict[str, set[tuple[_Slot, Term]]] = defaultdict(set)
        self._terms: dict[_Slot, set[Term]] = defaultdict(set)
        for rule in rules:
            for name, field in rule.fields.items():
                for value, term in self.lookup(field).items():
                    self._values[value.strip()].add((_Slot(rule.table, name), term))
                    self._terms[_Slot(rule.table, name)].add(term)
        slots = [slot for slot in self._terms if _is_standard_concept(slot.column)]
        self.slots = [slot for slot in slots if not self._is_fixed(slot)] or slots

    @cached_property
    def concepts(self) -> dict[str, set[int]]:
        """The concepts that the rules give each value that they map."""
        return {
            value: {int(term) for slot, term in terms if slot in self.slots and str(term).isdecimal()}
            for value, terms in self._values.items()
        }

    def lookup(self, field: Field | None) -> Mapping[str, Term]:
        """Returns the field's lookup, if it is one of this column."""
        return field.mapping if field and isinstance(field.mapping, dict) and self._reads(field) else {}

    def _reads(self, field: Field | None) -> bool:
        return field is not None and fold(field.cell.column) == self.column

    def _is_fixed(self, slot: _Slot) -> bool:
        """Whether it is the same for every value, as a record's type is, or a question whose answers are the values."""
        is_question = slot.is_event and _Slot(slot.table, _VALUE) in self._terms
        return len(self._terms[slot]) == 1 and (is_question or slot.domain == "Type Concept")

    @property
    def coded(self) -> CodedColumn:
        domains = {None if slot.domain == "Observation" else slot.domain for slot in self.slots}
        domain = domains.pop() if len(domains) == 1 else None
        is_event, allowed = any(slot.is_event for slot in self.slots), {slot.domain for slot in self.slots}
        return CodedColumn(
            f"source.{self.source}",
            [self.column],
            self.vocabulary,
            domain,
            [self.vocabulary],
            fills=None if is_event else " or ".join(dict.fromkeys(slot.column for slot in self.slots)),
            only_domains=[] if is_event or None in allowed else sorted(map(str, allowed)),
            takes_one=not is_event,
            uses_vocabulary=False,
            in_rules_file=self.concepts,
        )

    def slots_for(self, domain: str, cdm: Cdm, *, has_value: bool) -> list[tuple[_Slot, str]]:
        """Says where a concept of this domain goes: each slot whose rules to follow, with the table to write."""
        slots = [slot for slot in self._terms if slot.is_event] if has_value else []
        slots = slots or self.slots
        wanted = [slot for slot in slots if slot.domain == domain or (slot.column, domain) == (_VALUE, "Meas Value")]
        if wanted or not domain:
            return [(slot, slot.table) for slot in wanted or slots[:1]]
        # As in a `standardise` step, an event goes to the table of its concept's domain.
        table = _TABLES.get(domain, "observation")
        moved = [(slot, table) for slot in slots if slot.is_event and table in cdm.tables]
        moved.sort(key=lambda pair: pair[0].table != table)
        return (moved or [(slot, slot.table) for slot in slots if slot.domain is None])[:1]

    def rules_for(self, slot: _Slot) -> list[Rule]:
        return [rule for rule in self._by_table[slot.table] if self.lookup(rule.fields.get(slot.column))]

    def makes_records(self, rule: Rule) -> bool:
        """Whether it is this column's value that decides if the rule gives a record."""
        return rule.table != "person" and self._reads(rule.trigger)

    def new_rule(self, slot: _Slot, table: Table, cdm: Cdm, lookups: Mapping[str, Mapping[str, Term]]) -> Rule:
        """Returns a rule that has these lookups, and otherwise does what all of the slot's rules do."""
        first, *others = self.rules_for(slot)
        lead, values = first.fields[slot.column], next(iter(lookups.values()))
        needed = {"person_id", (start := cdm.tables[slot.table].start_date), f"{start}time"}
        fields = {}
        for name, field in first.fields.items():
            if not self.lookup(field):
                is_shared = all(name in rule.fields and rule.fields[name][:2] == field[:2] for rule in others)
                if name == "person_id" or (slot.table != "person" and (is_shared or name in needed)):
                    fields[name] = field
            elif name.endswith("_source_value"):
                fields[name] = field._replace(mapping={value: value for value in values})
            elif self._is_fixed(fixed := _Slot(slot.table, name)):
                fields[name] = field._replace(mapping=dict.fromkeys(values, *self._terms[fixed]))
        if table.name != slot.table:
            fields = _moved(fields, slot.table, table)
        fields |= {name: lead._replace(mapping=dict(terms)) for name, terms in lookups.items() if name in table.columns}
        trigger = None if slot.table == "person" else lead._replace(mapping=dict(values))
        return Rule(table.name, f"approved mappings of {self.vocabulary}", first.source, fields, first.place, trigger)


def _is_standard_concept(column: str) -> bool:
    return column.endswith("_concept_id") and not column.endswith("_source_concept_id")


def _moved(fields: Mapping[str, Field], source: str, table: Table) -> dict[str, Field]:
    """Renames an event's fields for another domain's table, leaving out those that it has no column for."""
    old, new = DOMAINS[source], DOMAINS[table.name]
    names = {f"{old.prefix}_{end}": f"{new.prefix}_{end}" for end in ("type_concept_id", "source_value")}
    for end in ("date", "datetime"):
        names |= {f"{old.start}_{end}": f"{new.start}_{end}", f"{old.end}_{end}": f"{new.end}_{end}"}
    moved = {names.get(name, name): field for name, field in fields.items() if names.get(name, name) in table.columns}
    needs_end = (column := table.columns.get(f"{new.end}_date")) and column.required
    if needs_end and not moved.keys() & {f"{new.end}_date", f"{new.end}_datetime"}:
        moved |= {name.replace(new.start, str(new.end)): f for name, f in moved.items() if name.startswith(new.start)}
    return moved


def _as_bound(rule: Rule, cdm: Cdm) -> Rule:
    """Returns the rule with the column names and the trigger that binding will give it."""
    fields, trigger = {fold(name): field for name, field in rule.fields.items()}, rule.trigger
    if rule.table != "person" and not trigger:
        trigger = implied_trigger(fields, cdm.tables[rule.table], "person_id")
    return rule._replace(fields=fields, trigger=trigger)


def looked_up_columns(rules: Iterable[Rule], cdm: Cdm) -> list[LookedUpColumn]:
    """Returns the columns in which a value can be unmapped. A column with a rule for any value has none."""
    readers: dict[tuple[str, str], list[Rule]] = defaultdict(list)
    takes_any = set()
    for rule in (_as_bound(rule, cdm) for rule in rules if rule.table in cdm.tables):
        source = table_name(rule.source)
        if rule.trigger and isinstance(rule.trigger.mapping, Constant):
            takes_any.add((source, fold(rule.trigger.cell.column)))
        for column in dict.fromkeys(fold(f.cell.column) for f in rule.fields.values() if isinstance(f.mapping, dict)):
            readers[source, column].append(rule)
    columns = (LookedUpColumn(*key, its_rules) for key, its_rules in readers.items() if key not in takes_any)
    return [column for column in columns if column.slots]


class ApprovedRules:
    """A rules file together with the approved mappings of the values that it looks up."""

    def __init__(self, rules: RuleSet, approved: Sequence[ApprovedValue], cdm: Cdm) -> None:
        self._cdm = cdm
        self._additions: list[tuple[LookedUpColumn, _Slot, Mapping[str, Term]]] = []
        self.columns = looked_up_columns(rules.rules, cdm) if approved else []
        self.applied: list[ApprovedValue] = []
        self.notes: dict[str, None] = {}
        by_column = defaultdict(list)
        for each in sorted(approved):
            by_column[each.vocabulary].append(each)
        added = [rule for column in self.columns for rule in self._apply(column, by_column[column.vocabulary.lower()])]
        numbered = [rule._replace(number=number) for number, rule in enumerate(added, len(rules.rules) + 1)]
        tables = {**rules.tables, **{rule.table: rule.place[:2] for rule in added if rule.table not in rules.tables}}
        self.rules = rules._replace(rules=list(map(self._extended, [*rules.rules, *numbered])), tables=tables)

    def _apply(self, column: LookedUpColumn, approved: Sequence[ApprovedValue]) -> Iterator[Rule]:
        """Yields a rule for each place that the values' concepts go to. A value's second target needs a second rule."""
        lookups: dict[tuple[_Slot, str, int], dict[str, dict[str, Term]]] = defaultdict(lambda: defaultdict(dict))
        for value, group in groupby(approved, lambda each: each.value):
            targets = list(group)
            main = [each for each in targets if each.relationship == "Maps to"]
            beside = [each for each in targets if each.relationship in _BESIDE_THE_CONCEPT]
            if value in column.concepts:
                if {each.concept_id for each in main} - column.concepts[value]:
                    self._note(column, "because the rules map the same value to another concept. Change the rules")
                continue
            has_value = any(each.relationship == "Maps to value" for each in beside)
            for position, target in enumerate(main):
                if not (places := column.slots_for(target.domain, self._cdm, has_value=has_value)):
                    self._note(column, f"because its rules have no column for a concept of the domain {target.domain}")
                    continue
                self.applied += [target, *beside]
                for slot, table in places:
                    prefix = DOMAINS[table].prefix if table in DOMAINS else table
                    terms = lookups[slot, table, position]
                    terms[f"{prefix}_concept_id" if slot.is_event else slot.column][value] = target.concept_id
                    for each in beside:
                        terms[_BESIDE_THE_CONCEPT[each.relationship].format(prefix=prefix)][value] = each.concept_id
        for (slot, table, position), terms in lookups.items():
            if slot.table == "person" or any(map(column.makes_records, column.rules_for(slot))):
                yield column.new_rule(slot, self._cdm.tables[table], self._cdm, terms)
            if slot.table != "person" and position == 0 and slot.column in terms:
                self._additions.append((column, slot, terms[slot.column]))

    def _extended(self, rule: Rule) -> Rule:
        """Adds the approved values to the rule's lookups that do not decide on the record, such as that of a unit."""
        for column, slot, terms in self._additions:
            if (rule.table, table_name(rule.source)) != (slot.table, column.source):
                continue
            for name, field in rule.fields.items():
                is_looked_up = fold(name) == slot.column and column.lookup(field)
                if is_looked_up and not column.makes_records(_as_bound(rule, self._cdm)):
                    longer = field._replace(mapping={**column.lookup(field), **terms})
                    rule = rule._replace(fields={**rule.fields, name: longer})
        return rule

    def _note(self, column: LookedUpColumn, why: str) -> None:
        self.notes[f"An approved mapping of {column.vocabulary} is not applied, {why}."] = None
