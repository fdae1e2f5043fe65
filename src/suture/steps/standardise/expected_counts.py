"""Counts the records that a `standardise` step's codes should give, including events that a run would reject."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from suture.core.plan import Plan, Row
from suture.steps.base import Context
from suture.steps.cdm_tables import needed_vocabulary_table
from suture.steps.codes import CodeCoverage, CountedCode, Expectation, Expected, Reader, RowsWithCode
from suture.steps.standardise.compiler import row_vocabulary
from suture.steps.standardise.declaration import StandardiseSettings, VocabularyColumn
from suture.steps.standardise.events import EventInput, event_tables, table_of_events
from suture.steps.standardise.linking import link_events
from suture.steps.standardise.meanings import CODE, Coding, Meanings, check_names
from suture.steps.standardise.visits import EVENT_START


class _LookedUp(NamedTuple):
    terms: str
    """The work table that `Meanings.terms` describes."""
    outcomes: str
    """A relation with the `records` that each term's `code_key` gives of each `concept_id`, which may be 0."""
    events: str
    """The text after FROM for the events `e`, each with its term `t`."""


@contextmanager
def _looked_up(
    reader: Reader, context: Context, declared: StandardiseSettings, origin: EventInput, only: str | None = None
) -> Iterator[_LookedUp]:
    """Stages the events, and looks their codes up as a run does. With `only`, it looks up just that code."""
    meanings, named = Meanings(context, declared, event_tables(context.project, declared)), declared.vocabulary
    code, label = origin.need(declared.code, "text"), origin.use(declared.label, "text")
    start, person = origin.use(declared.start, "date"), origin.need(declared.person.column, "text")
    column = origin.need(named.column, "text") if isinstance(named, VocabularyColumn) else None
    tried, system = () if isinstance(named, VocabularyColumn) else named, row_vocabulary(context.sql, named, column)
    value = origin.use(declared.value.column if declared.value else None, "text")
    described, result = (None if position is None else f"c{position}" for position in (label, value))
    links, events = {}, ""
    if declared.date_from_visit and declared.visit:
        # A reused code's meaning depends on the event's date.
        links = {"person": person, "visit": origin.need(declared.visit.column, "text")}

    def look_up() -> Plan:
        nonlocal events
        linking = link_events(context, declared, origin.cells, links, start)
        wanted = "" if only is None else f" AND coalesce(c{code}, '') = {context.sql.literal(only)}"
        events = f"({linking.query()}{wanted})"
        coding = Coding("code", f"c{code}", tried, system, described, result=result)
        day = context.sql.null("date") if start is None else origin.cells.moment(start).value
        return [*linking.plan, *meanings.plan(events, {CODE: coding}, EVENT_START if links else day)]

    outcomes = f"""(
        SELECT t.code_key, coalesce(r.concept_id, 0) AS concept_id, count(r.code_key) AS records
        FROM {meanings.terms} t LEFT JOIN {meanings.records} r ON r.code_key = t.code_key GROUP BY 1, 2)"""
    with reader.prepared(origin.stage_sources(look_up)):
        same = f"t.code = coalesce(c{code}, '') AND t.system = {system}{meanings.on_its_day('t')}"
        yield _LookedUp(meanings.terms, outcomes, f"{events} e JOIN {meanings.terms} t ON {same}")


def _count_codes(context: Context, found: _LookedUp, person: int) -> list[Row]:
    """Returns a row for each code and concept. A code's terms are added up, such as two periods with one meaning."""
    with_outcome = f"JOIN {found.outcomes} o ON o.code_key = t.code_key"
    patients = f"SELECT DISTINCT t.code_key, c{person} AS patient FROM {found.events}"
    return context.roles.fetch(f"""
        SELECT c.vocabulary_id, c.code, c.label, p.patients, c.events, c.concept_id, c.records
        FROM (
            SELECT min(t.code_key) AS first_key, t.vocabulary_id, t.code, o.concept_id,
                min({context.sql.bytewise("t.label")}) AS label, sum(t.events) AS events,
                sum(t.events * o.records) AS records
            FROM {found.terms} t {with_outcome} GROUP BY t.vocabulary_id, t.code, o.concept_id
        ) c JOIN (
            SELECT min(t.code_key) AS first_key, o.concept_id, count(DISTINCT p.patient) AS patients
            FROM ({patients}) p JOIN {found.terms} t ON t.code_key = p.code_key {with_outcome}
            GROUP BY t.vocabulary_id, t.code, o.concept_id
        ) p ON p.first_key = c.first_key AND p.concept_id = c.concept_id""")


def _coverage(context: Context, found: _LookedUp, step: str | None, table: str, tried: list[str]) -> CodeCoverage:
    by_reason = context.roles.fetch(f"SELECT reason, sum(events) FROM {found.terms} GROUP BY reason")
    rows = {reason: int(events) for reason, events in by_reason}
    counts = sum(rows.values()), rows.get(None, 0), rows.get("not in the vocabulary", 0)
    concept = needed_vocabulary_table(context, "concept", ("concept_code", "vocabulary_id"))
    elsewhere = context.roles.fetch(f"""
        SELECT vocabulary_id, sum(events) FROM (
            SELECT DISTINCT c.vocabulary_id, t.code_key, t.events
            FROM {found.terms} t JOIN {concept} c ON c.concept_code = t.code
            WHERE t.reason = 'not in the vocabulary'
        ) q GROUP BY vocabulary_id ORDER BY 2 DESC, 1 LIMIT 1""")
    other, rows_in_other = elsewhere[0] if elsewhere else (None, 0)
    return CodeCoverage(step, table, tried, *counts, other, int(rows_in_other))


def expected_of_events(reader: Reader, context: Context, declared: StandardiseSettings, step: str | None) -> Expected:
    """Counts the records that each code of the events should give, for `suture reconcile` to compare.

    With no `step`, the events are those of a table that the schema mapping lists and no step standardises.
    """
    if (origin := EventInput.open(context, declared, step or "events")) is None:
        return Expected()
    if step is None:
        check_names(context, declared, None)
    table = origin.cells.name
    tried = [] if isinstance(declared.vocabulary, VocabularyColumn) else list(declared.vocabulary)
    with _looked_up(reader, context, declared, origin) as found:
        codes = _count_codes(context, found, origin.need(declared.person.column))
        coverage = _coverage(context, found, step, table, tried)
    renames = declared.source_value or any(column.lower().endswith("_source_value") for column in declared.columns)
    naming: Literal["always", "maybe"] = "always" if step and not renames else "maybe"
    expectations = [
        Expectation(step, table, vocabulary, code, label, patients, int(rows), concept_id, int(records), naming)
        for vocabulary, code, label, patients, rows, concept_id, records in codes
    ]
    return Expected(expectations, [coverage])


@contextmanager
def events_with_code(
    reader: Reader, context: Context, declared: StandardiseSettings, step: str, counted: CountedCode
) -> Iterator[RowsWithCode | None]:
    """Stages the events, and gives those that `expected_of_events` counts for one code and concept."""
    if (origin := EventInput.open(context, declared, step)) is None:
        yield None
        return
    # Of a query, only the columns that the lookup needs are shown, since it may not name the others.
    if table_of_events(declared):
        origin.cells.use_all_as_text()
    origin.use(declared.start, "text")
    with _looked_up(reader, context, declared, origin, counted.code) as found:
        keys = defaultdict[int, list[str]](list)
        outcomes = f"""
            SELECT t.code_key, t.vocabulary_id, o.concept_id
            FROM {found.terms} t JOIN {found.outcomes} o ON o.code_key = t.code_key"""
        for key, vocabulary, concept_id in context.roles.fetch(outcomes):
            if vocabulary == counted.vocabulary:
                keys[concept_id].append(str(key))
        # A concept that the lookup does not give is one that a script gave to the unmapped code.
        wanted = ", ".join(keys[counted.concept_id] or keys[0] or ["NULL"])
        lines = f"SELECT e.line FROM {found.events} WHERE t.code_key IN ({wanted})"
        yield RowsWithCode(origin.cells, origin.need(declared.code), f"line IN ({lines})")
