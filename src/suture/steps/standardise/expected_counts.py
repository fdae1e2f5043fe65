"""Counts the records that a `standardise` step's codes should give, including events that a run would reject."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal

from suture.core.plan import Plan, Row
from suture.steps.base import Context
from suture.steps.cdm_tables import needed_vocabulary_table
from suture.steps.codes import CodeCoverage, Expectation, Expected, Reader, RowsWithCode
from suture.steps.standardise.compiler import row_vocabulary
from suture.steps.standardise.declaration import StandardiseSettings, VocabularyColumn
from suture.steps.standardise.events import EventInput, event_tables, table_of_events
from suture.steps.standardise.linking import link_events
from suture.steps.standardise.meanings import CODE, Coding, Meanings, check_names
from suture.steps.standardise.visits import EVENT_START


def _count_codes(
    reader: Reader, context: Context, declared: StandardiseSettings, origin: EventInput
) -> tuple[list[Row], list[Row]]:
    """Returns a row for each code and concept, and the other vocabulary whose codes match the most unmapped rows."""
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
        events, coding = f"({linking.query()})", Coding("code", f"c{code}", tried, system, described, result=result)
        day = context.sql.null("date") if start is None else origin.cells.moment(start).value
        return [*linking.plan, *meanings.plan(events, {CODE: coding}, EVENT_START if links else day)]

    with reader.prepared(origin.stage_sources(look_up)):
        same = f"t.code = coalesce(c{code}, '') AND t.system = {system}{meanings.on_its_day('t')}"
        codes = context.roles.fetch(f"""
            SELECT t.code_key, t.vocabulary_id, t.code, t.label, p.patients, t.events,
                coalesce(r.concept_id, 0), coalesce(r.records, 0), t.reason
            FROM {meanings.terms} t
            JOIN (
                SELECT t.code_key, count(DISTINCT c{person}) AS patients
                FROM {events} e JOIN {meanings.terms} t ON {same} GROUP BY t.code_key
            ) p ON p.code_key = t.code_key
            LEFT JOIN (
                SELECT code_key, concept_id, count(*) AS records FROM {meanings.records} GROUP BY code_key, concept_id
            ) r ON r.code_key = t.code_key""")
        concept = needed_vocabulary_table(context, "concept", ("concept_code", "vocabulary_id"))
        elsewhere = context.roles.fetch(f"""
            SELECT vocabulary_id, sum(events) FROM (
                SELECT DISTINCT c.vocabulary_id, t.code_key, t.events
                FROM {meanings.terms} t JOIN {concept} c ON c.concept_code = t.code
                WHERE t.reason = 'not in the vocabulary'
            ) q GROUP BY vocabulary_id ORDER BY 2 DESC, 1 LIMIT 1""")
    return codes, elsewhere


def expected_of_events(reader: Reader, context: Context, declared: StandardiseSettings, step: str | None) -> Expected:
    """Counts the records that each code of the events should give, for `suture reconcile` to compare.

    With no `step`, the events are those of a table that the schema mapping lists and no step standardises.
    """
    if (origin := EventInput.open(context, declared, step or "events")) is None:
        return Expected()
    if step is None:
        check_names(context, declared, None)
    codes, elsewhere = _count_codes(reader, context, declared, origin)
    table = origin.cells.name
    renames = declared.source_value or any(column.lower().endswith("_source_value") for column in declared.columns)
    naming: Literal["always", "maybe"] = "always" if step and not renames else "maybe"
    found = [
        Expectation(step, table, vocabulary, code, label, patients, rows, concept_id, rows * each, naming)
        for _, vocabulary, code, label, patients, rows, concept_id, each, _ in codes
    ]
    distinct = {key: (rows, concept_id, reason) for key, _, _, _, _, rows, concept_id, _, reason in codes}.values()
    tried = [] if isinstance(declared.vocabulary, VocabularyColumn) else list(declared.vocabulary)
    mapped = sum(rows for rows, _, reason in distinct if reason is None)
    unknown = sum(rows for rows, _, reason in distinct if reason == "not in the vocabulary")
    coverage = CodeCoverage(step, table, tried, sum(rows for rows, _, _ in distinct), mapped, unknown)
    if elsewhere:
        coverage = replace(coverage, elsewhere=elsewhere[0][0], rows_elsewhere=int(elsewhere[0][1]))
    return Expected(found, [coverage])


@contextmanager
def events_with_code(
    reader: Reader, context: Context, declared: StandardiseSettings, step: str, vocabulary: str | None, code: str
) -> Iterator[RowsWithCode | None]:
    """Stages the events, and gives those that `expected_of_events` counts for one code."""
    if (origin := EventInput.open(context, declared, step)) is None:
        yield None
        return
    sql, named, position = context.sql, declared.vocabulary, origin.need(declared.code, "text")
    conditions = [f"coalesce(c{position}, '') = {sql.literal(code)}"]
    if isinstance(named, VocabularyColumn):
        system = row_vocabulary(sql, named, origin.need(named.column, "text"))
        conditions.append(f"lower({system}) = lower({sql.literal(vocabulary or '')})")
    if table_of_events(declared):
        origin.cells.use_all_as_text()
    # A query's columns are known only by the names that the step gives.
    value = declared.value.column if declared.value else None
    for names in (declared.person.column, declared.start, declared.label, value):
        origin.use(names, "text")
    with reader.prepared(origin.stage_sources(list)):
        yield RowsWithCode(origin.cells, position, " AND ".join(conditions))
