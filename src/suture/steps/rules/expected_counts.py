"""Counts what a step's rules should give for each source code, for `suture reconcile` to compare."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from suture.readers.cells import Cells
from suture.readers.staging import stage_sources
from suture.steps.base import Context
from suture.steps.codes import CountedCode, Expectation, Expected, Reader, RowsWithCode
from suture.steps.rules.binding import BoundRules
from suture.steps.rules.context import ANY, Values
from suture.steps.rules.model import Cell, Constant, Rule, RuleSettings
from suture.steps.standardise.declaration import DOMAINS


def expected_of_rules(
    reader: Reader, context: Context, step: str, bound: BoundRules, missing_values: tuple[str, ...]
) -> Expected:
    notes, by_source = list[str](), defaultdict[str, list[Rule]](list)
    for rule in (rule for rule in bound.rules if rule.table in DOMAINS and rule.trigger and rule.trigger.mapping != {}):
        concept = rule.fields.get(f"{DOMAINS[rule.table].prefix}_concept_id")
        if concept and rule.trigger and (isinstance(concept.mapping, Constant) or concept.cell == rule.trigger.cell):
            by_source[rule.source].append(rule)
        else:
            why = "no single column gives its concept"
            notes.append(f"The rule '{rule.name}' of step '{step}' is not compared: {why}.")
    expectations: list[Expectation] = []
    for source, rules in by_source.items():
        cells = Cells(context.sql, 0, source, bound.sources[source])
        values = Values(cells, RuleSettings(missing_values=missing_values))
        values.declare((rule._replace(fields={"person_id": rule.fields["person_id"]}), {}) for rule in rules)
        with reader.prepared(stage_sources([cells], context.names, list)):
            expectations += _expectations(context, values, step, rules)
    return Expected(expectations, notes=notes)


def _expectations(context: Context, values: Values, step: str, rules: Sequence[Rule]) -> Iterator[Expectation]:
    """Counts the source rows that rules match. Each column is counted once, however many rules look it up."""
    table, counted = values.cells.name, dict[str, dict[str, tuple[int, int]]]()

    def count(key: str, person: Cell) -> dict[str, tuple[int, int]]:
        if key not in counted:
            rows = f"(SELECT {key} AS code, {values.key(person)} AS patient FROM {values.cells.relation} r) q"
            query = f"SELECT code, count(DISTINCT patient), count(*) FROM {rows} WHERE code IS NOT NULL GROUP BY code"
            counted[key] = {code: (patients, rows) for code, patients, rows in context.roles.fetch(query)}
        return counted[key]

    unmapped: dict[Cell, dict[str, tuple[int, int]]] = {}
    known: dict[Cell, set[str]] = defaultdict(set)
    for rule in rules:
        assert rule.trigger
        cell, matched, person = rule.trigger.cell, rule.trigger.mapping, rule.fields["person_id"].cell
        concept = rule.fields[f"{DOMAINS[rule.table].prefix}_concept_id"].mapping
        if isinstance(matched, Constant) and isinstance(concept, Constant):
            # The rule matches any value, and values such as weights are not codes, so count the column as a whole.
            counts = count(values.matching(cell, matched), person)
            known[cell].add(ANY)
        else:
            counts = unmapped[cell] = count(values.key(cell), person)
            if isinstance(matched, dict):
                counts = {code: counts[code] for code in counts.keys() & matched}
            known[cell].update(counts)
        for code, (patients, rows) in counts.items():
            concept_id = _concept_id(rule, code)
            records = rows if concept_id else 0
            yield Expectation(step, table, cell.column, code, None, patients, rows, concept_id, records, "maybe")
    for cell, counts in unmapped.items():
        for code in () if ANY in known[cell] else counts.keys() - known[cell]:
            yield Expectation(step, table, cell.column, code, None, *counts[code], 0, 0, "never")


def _concept_id(rule: Rule, code: str) -> int:
    field = rule.fields.get(f"{DOMAINS[rule.table].prefix}_concept_id")
    concept = field.mapping if field else None
    term = concept.term if isinstance(concept, Constant) else concept.get(code) if concept else code
    return int(str(term)) if str(term).isascii() and str(term).isdigit() else 0


@contextmanager
def matched_rows(
    reader: Reader, context: Context, bound: BoundRules, missing_values: tuple[str, ...], counted: CountedCode
) -> Iterator[RowsWithCode | None]:
    """Stages a source, and gives the rows that `expected_of_rules` counts for one value of a column."""
    # The values that rules look up are named by their column, in place of a vocabulary.
    source, column, code, concept_id = counted
    rules = [rule for rule in bound.rules if rule.source == source and rule.table in DOMAINS]
    # Several rules may read the column, each with its own operations or exceptions.
    rules.sort(key=lambda rule: _concept_id(rule, code) != concept_id)
    triggers = [rule.trigger for rule in rules if rule.trigger and rule.trigger.cell.column == column]
    if not triggers:
        yield None
        return
    cells, cell = Cells(context.sql, 0, source, bound.sources[source]), triggers[0].cell
    values = Values(cells, RuleSettings(missing_values=missing_values))
    values.declare((rule._replace(fields={"person_id": rule.fields["person_id"]}), {}) for rule in rules)
    cells.use_all_as_text()
    with reader.prepared(stage_sources([cells], context.names, list)):
        constant = next((each.mapping for each in triggers if isinstance(each.mapping, Constant)), None)
        key = values.matching(cell, constant) if code == ANY and constant is not None else values.key(cell)
        yield RowsWithCode(cells, cell.position, f"{key} = {context.sql.literal(code)}")
