"""Lists the mappings that a step applies, and refuses the run if it needs one of the site's that is outdated."""

from collections.abc import Mapping

from suture.core.plan import REFUSAL, Decide, Fetch, Note, Plan, Report, Results
from suture.core.sql import any_of, case
from suture.steps.base import Context
from suture.steps.site_mappings import MAPPED, outdated_mappings_error
from suture.steps.standardise.meanings import Coding, Meanings


def mapped_list(context: Context, meanings: Meanings, source: str, codings: Mapping[int, Coding]) -> Report:
    """Returns the list of each code's targets, with all of that code's rows, the most frequent first."""
    sql = context.sql
    column = case(*((f"t.kind = {kind}", sql.literal(coding.column)) for kind, coding in codings.items()))
    total = sql.cast("sum(events) OVER (PARTITION BY kind, code, lower(system))", "integer")
    mapped_by = case(("s.is_site", "'site'"), otherwise="'vocabulary'")
    problem = case(("NOT s.is_usable", "'not a valid standard concept'"))
    targets = f"""
        SELECT DISTINCT t.kind, t.code, t.total, s.vocabulary_id, s.relationship_id, s.concept_id,
            {mapped_by} AS mapped_by, {problem} AS problem, t.dotted
        FROM (SELECT t.*, {total} AS total FROM {meanings.terms} t) t
        JOIN {meanings.stated} s ON s.code_key = t.code_key"""
    stored = ("code", "total", "vocabulary_id", "relationship_id", "concept_id", "mapped_by", "problem", "dotted")
    values = zip((sql.literal(source), column, *stored), MAPPED, strict=True)
    named = ", ".join(f"{value} AS {sql.quote(each.name)}" for value, each in values)
    texts = ", ".join(sql.bytewise(f"t.{name}") for name in ("code", "vocabulary_id", "relationship_id", "mapped_by"))
    query = f"SELECT {named} FROM ({targets}) t ORDER BY t.total DESC, t.kind, {texts}, t.concept_id"
    return Report("mapped", query, MAPPED)


def refuse_outdated(context: Context, meanings: Meanings, events: str, codings: Mapping[int, Coding]) -> Plan:
    """Returns a plan that refuses the run if an event's own mapping has a target that is not valid and standard."""
    codes, rows = map(context.names, ("outdated_codes", "outdated_rows"))
    outdated = f"""
        SELECT DISTINCT t.kind, t.code, t.system, t.first_day, t.last_day
        FROM {meanings.terms} t JOIN {meanings.stated} s ON s.code_key = t.code_key
        WHERE s.is_site AND NOT s.is_usable"""

    def count_rows(results: Results) -> Plan:
        if not results.get(codes, [(0,)])[0][0]:
            return []
        joins = "".join(
            f" LEFT JOIN ({outdated} AND t.kind = {kind}) o{kind} ON o{kind}.code = e.{coding.code}"
            f" AND o{kind}.system = {coding.vocabulary}{meanings.on_its_day(f'o{kind}')}"
            for kind, coding in codings.items()
        )
        is_affected = any_of(f"o{kind}.code IS NOT NULL" for kind in codings)
        return [Fetch(rows, f"SELECT count(*) FROM {events} e{joins} WHERE {is_affected}"), Decide(refuse)]

    def refuse(results: Results) -> Plan:
        return [Note(REFUSAL, outdated_mappings_error(results[codes][0][0], results[rows][0][0], "of this step"))]

    distinct = f"SELECT DISTINCT kind, code, lower(system) AS system FROM ({outdated}) o"
    return [Fetch(codes, f"SELECT count(*) FROM ({distinct}) o"), Decide(count_rows)]
