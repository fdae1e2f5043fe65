"""Lists the concepts that a step with approved mappings gives each value, and refuses a mapping that is outdated."""

from suture.core.plan import REFUSAL, Decide, Fetch, Load, Note, Plan, Report, Results
from suture.core.schema import Column
from suture.steps.base import Context
from suture.steps.rules.approved import ApprovedRules
from suture.steps.rules.binding import BoundRules
from suture.steps.site_mappings import MAPPED, outdated_mappings_error, unusable_targets

_TARGETS = (Column("src", "integer"), Column("pos", "integer"), Column("cell"), *MAPPED[4:9])


def list_mapped(context: Context, approved: ApprovedRules, bound: BoundRules, counts: str) -> Plan:
    """`counts` is a query for `src`, `pos`, `source_name`, `label`, `cell` and `n`, with a row for each value."""
    sql, targets, affected = context.sql, context.names("targets"), context.names("outdated")
    unusable = unusable_targets(context, {each.concept_id for each in approved.applied})
    rows = set()
    for column in approved.columns:
        if not (place := bound.position_of(column.source, column.column)):
            continue
        for value, concepts in column.concepts.items():
            rows |= {(*place, value, column.vocabulary, "Maps to", n, "rules", "") for n in concepts or [0]}
        for vocabulary, value, relationship, concept_id, _ in approved.applied:
            if vocabulary == column.vocabulary.lower():
                problem = "not a valid standard concept" * (concept_id in unusable)
                rows.add((*place, value, column.vocabulary, relationship, concept_id, "site", problem))
    joined = f"({counts}) c JOIN {targets} t ON t.src = c.src AND t.pos = c.pos AND t.cell = c.cell"
    stated = [f"t.{sql.quote(column.name)}" for column in MAPPED[4:8]]
    values = ["c.source_name", "c.label", "c.cell", "c.n", *stated, "nullif(t.problem, '')", sql.null("text")]
    named = ", ".join(f"{value} AS {sql.quote(column.name)}" for value, column in zip(values, MAPPED, strict=True))
    order = f"c.n DESC, c.src, c.pos, {sql.bytewise('c.cell')}, {sql.bytewise(stated[1])}, t.concept_id"
    listing = Report("mapped", f"SELECT {named} FROM {joined} ORDER BY {order}", MAPPED)
    plan: Plan = [Load(targets, _TARGETS, sorted(rows)), listing]

    def refuse(results: Results) -> Plan:
        found = [count for *_, count in results.get(affected, ())]
        return [Note(REFUSAL, outdated_mappings_error(len(found), sum(found), "of this step"))] if found else []

    outdated = f"SELECT DISTINCT c.src, c.pos, c.cell, c.n FROM {joined} WHERE t.problem <> ''"
    return [*plan, Fetch(affected, outdated), Decide(refuse)] if unusable else plan
