"""Adds a rules step to the column lineage graph."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence

from suture.core.cdm import PERSON_IDS
from suture.core.column_graph.graph import GIVEN_ID, MOST_RECODES_NAMED, ColumnName, Kind, Site, TracedRule
from suture.core.column_graph.tables import Relation, TracedTables, Uses, constant, merged, used
from suture.core.errors import listed
from suture.core.schema import fold
from suture.readers.formats import table_name
from suture.steps.base import Context, Project, Step
from suture.steps.rules.binding import BoundRules, destinations
from suture.steps.rules.model import Constant, Field, Place, Rule, grouped

_PERSON, _IDS = "target.person", f"target.{PERSON_IDS}"
Recodes = tuple[tuple[str, str], ...]


def line_of(place: Place, text: str) -> int:
    """The line number of a place in JSON text, found by searching for its keys in turn."""
    at = 0
    for key in (key for key in place if isinstance(key, str)):
        match = re.compile(re.escape(json.dumps(key, ensure_ascii=False)) + r"\s*:").search(text, at)
        at = match.end() if match else at
    return text.count("\n", 0, at) + 1


def known_persons(tables: TracedTables, by: str, site: Site) -> tuple[Uses, Uses]:
    """What a record's `person_id` depends on: first its value, then the join on column `by` or on `person_ids`."""
    person = tables.relation(_PERSON)
    ids, keys = [person.need("person_id")], [person.need(by), person.rows]
    if tables.get(_IDS):
        id_map = tables.relation(_IDS)
        keys += [id_map.need("source_subject"), id_map.need("target_subject"), person.need("person_id"), id_map.rows]
        ids.append(id_map.need("target_subject"))
    return used(merged(*ids), "value", site), used(merged(*keys), "join", site)


def numbered(tables: TracedTables, table: str, key: str, site: Site) -> Uses:
    site = site._replace(expression=GIVEN_ID)
    return merged(constant(site), used(tables.relation(table).need(key), "order", site))


class RuleEdges:
    def __init__(self, step: Step, context: Context, bound: BoundRules, tables: TracedTables, keeps_ids: bool) -> None:
        self._keeps_ids, self._tables, self._text = keeps_ids, tables, context.project.text(step.main_file)
        self._bound, self._site = bound, Site(step.name, step.main_file)
        self._sources: dict[str, Relation] = {
            name: tables.relation(f"source.{table_name(name)}", as_delivered=True) for name in self._bound.sources
        }
        self._by = "person_id" if keeps_ids else "person_source_value"
        self._traced: dict[tuple[object, ...], Uses] = {}

    def trace(self) -> None:
        by_table = grouped(self._bound.rules, lambda rule: rule.table)
        for name in sorted(by_table, key=lambda name: name != "person"):
            self._table(name, by_table[name])

    def _use(self, rule: Rule, field: Field, kind: Kind, words: str, column: str = "", recodes: Recodes = ()) -> Uses:
        """Traces one field. Thousands of rules may read a cell in the same way, so only the first adds an edge."""
        key = (rule.table, rule.source, field.cell.position, kind, column)
        if key in self._traced:
            return {}
        line = line_of(field.target_place or rule.place, self._text)
        site = self._site._replace(line=line, expression=words, recodes=recodes)
        self._traced[key] = used(self._sources[rule.source].need(field.cell.column), kind, site)
        return self._traced[key]

    def _table(self, name: str, rules: Sequence[Rule]) -> None:
        destination, tables, table = self._bound.destinations[name], self._tables, f"target.{name}"
        site = self._site._replace(line=line_of(rules[0].place[:2], self._text), expression=f"the rules for {name}")
        ids, person_join = known_persons(tables, self._by, site._replace(expression="the person with the source's id"))
        columns: dict[str, Uses] = defaultdict(dict)
        rows = merged(person_join, *(self._sources[source].rows for source in dict.fromkeys(r.source for r in rules)))
        source_ids: Uses = {}
        cells: dict[str, dict[tuple[str, int], list[Field]]] = defaultdict(lambda: defaultdict(list))
        for rule in rules:
            for column, field in rule.fields.items():
                cells[column][rule.source, field.cell.position].append(field)
        ways = {
            (column, *cell): (words_for(*fields), _recodes(fields))
            for column in cells
            for cell, fields in cells[column].items()
        }
        for rule in rules:
            person = rule.fields[destination.person]
            for column, field in rule.fields.items():
                if column != destination.person or (name == "person" and self._keeps_ids):
                    words, recodes = ways[column, rule.source, field.cell.position]
                    columns[column] |= self._use(rule, field, "value", words, column, recodes)
                # If several cells could fill a source value, the person gets the one that goes with the chosen concept.
                lead = rule.fields.get(column.replace("_source_value", "_concept_id"), field)
                if name == "person" and lead is not field and len(cells[column]) > 1:
                    columns[column] |= self._use(rule, lead, "filter", "chooses the value", column)
            rows |= self._use(rule, person, "group" if name == "person" else "join", "names the person")
            source_ids |= self._use(rule, person, "value", "copied", PERSON_IDS) if name == "person" else {}
            for needed, why in self._needs(rule):
                rows |= self._use(rule, needed, "filter", why)
        if name != "person":
            columns[destination.person] = ids
        if destination.key and destination.key not in columns:
            columns[destination.key] = numbered(tables, table, destination.key, site)
        for column in destination.table.required_concepts:
            columns.setdefault(column, constant(site._replace(expression="0, as no rule gives it")))
        tables.change(table, columns, rows, site)
        tables.record(table, "rules", site)
        if name == "person":
            made = tables.relation(_PERSON)
            id_map = {"source_subject": source_ids, "target_subject": made.need("person_id")}
            tables.change(_IDS, id_map, made.rows, site)
            tables.record(_IDS, "rules", site)

    def _needs(self, rule: Rule) -> list[tuple[Field, str]]:
        """The fields that a row must have to give a record, each with the requirement in words."""
        table = self._bound.destinations[rule.table].table
        if rule.table == "person":
            needs = [(rule.fields.get("year_of_birth"), "must be a date of birth")]
        else:
            needs = [
                (rule.trigger, "must match a rule"),
                (rule.trigger and rule.fields.get(table.main_concept or ""), "must not be blank"),
                (rule.fields.get(table.start_date or ""), "must be a date"),
            ]
        return [(field, words) for field, words in needs if field]


def traced_rules(step: Step, project: Project, rules: Sequence[Rule]) -> list[TracedRule]:
    """Describes these rules from the rules file alone, so that tracing a row needs no source."""
    assert project.cdm
    text, tables, traced = project.text(step.main_file), destinations(project.cdm), []
    for rule in rules:
        fields, source = {fold(name): field for name, field in rule.fields.items()}, table_name(rule.source)
        words = {name: words_for(field) for name, field in fields.items()}
        for name, (moment, operation) in tables[rule.table].derived.items():
            if name not in fields and moment in fields:
                fields[name], words[name] = fields[moment], _in_words([*fields[moment].cell.operations, operation])
        columns = {}
        for name, field in fields.items():
            site = Site(step.name, step.main_file, line_of(field.target_place, text), words[name])
            columns[name] = ColumnName(f"source.{source}", field.cell.column), site
        traced.append(TracedRule(rule.name, source, columns))
    return traced


def _in_words(operations: Sequence[str]) -> str:
    """Says `get_year` as "its year"."""
    return ", then ".join(re.sub("^get_", "its ", operation) for operation in operations)


def words_for(*fields: Field) -> str:
    """Describes in words how these fields, which all read one cell, turn it into a value."""
    ways: dict[str, None] = {}
    for cell, mapping, *_ in fields:
        if isinstance(mapping, Constant):
            ways[f"{mapping.term} unless blank"] = None
        elif mapping is None:
            ways[_in_words(cell.operations) or "copied"] = None
    pairs = [f"{value} to {term}" for value, term in _recodes(fields)]
    return ", ".join(filter(None, [*ways, listed(pairs, MOST_RECODES_NAMED)])) or "looked up"


def _recodes(fields: Sequence[Field]) -> Recodes:
    lookups = (field.mapping for field in fields if field.mapping and not isinstance(field.mapping, Constant))
    return tuple(dict.fromkeys((value, str(term)) for lookup in lookups for value, term in lookup.items()))
