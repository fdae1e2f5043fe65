"""Refuses a concept that cannot go in the CDM column that a mapping would put it in."""

from collections.abc import Collection

from suture.core.errors import Problem, SutureError
from suture.mappings.model import Code, ConceptMapping, Relationship
from suture.steps.codes import CodedColumn

_DOMAIN_OF: dict[Relationship, str] = {
    "Maps to unit": "Unit",
    "Maps to operator": "Meas Value Operator",
    "Maps to type": "Type Concept",
}
"""The only domain that each of these relationships can lead to."""
# Any other domain can be an observation, or its value.
_NEVER_AN_EVENT = (*_DOMAIN_OF.values(), "Currency", "Metadata")
_OF_ONE_COLUMN = (*_DOMAIN_OF.values(), "Gender", "Race", "Ethnicity", "Visit", "Route")


def allowed_domains(code: Code, column: CodedColumn | None, relationship: Relationship) -> list[str]:
    """Returns the domains that the code can have this relationship to. Empty if no particular one is needed."""
    if relationship != "Maps to":
        return [_DOMAIN_OF[relationship]] if relationship in _DOMAIN_OF else []
    if column and column.fills:
        return list(column.only_domains)
    return [domain for domain in _OF_ONE_COLUMN if domain.lower() == (code.domain or "").lower()]


def refuse_misfits(code: Code, column: CodedColumn | None, targets: Collection[tuple[Relationship, int]]) -> None:
    """Checks these of the code's mappings, as they are after an approval."""
    approved = [mapping for mapping in code.mappings if mapping.concept_id and mapping.is_approved()]
    for mapping in (mapping for mapping in approved if mapping.target in targets):
        _refuse_domain(code, column, mapping)
        if column and column.fills and mapping.relationship != "Maps to":
            what = f"this code fills {column.fills}, so it cannot have a {mapping.role} of its own"
            raise SutureError(Problem(what, advice="Give it only a target."))
        limited = bool(column and column.takes_one) if mapping.role == "target" else mapping.relationship in _DOMAIN_OF
        if limited and sum(other.relationship == mapping.relationship for other in approved) > 1:
            what = f"this code can have only one {mapping.role}, because each of its rows has room for one"
            raise SutureError(Problem(what, advice="Choose the one that fits best."))


def misfit(code: Code, column: CodedColumn | None, targets: Collection[tuple[Relationship, int]]) -> str | None:
    """Returns the reason for which `refuse_misfits` would refuse these mappings, or None if they fit."""
    try:
        refuse_misfits(code, column, targets)
    except SutureError as error:
        return error.problems[0].what
    return None


def _refuse_domain(code: Code, column: CodedColumn | None, mapping: ConceptMapping) -> None:
    is_main = mapping.relationship == "Maps to"
    needed = allowed_domains(code, column, mapping.relationship)
    concept = f"{mapping.concept_name} ({mapping.concept_id}) is in the domain {mapping.domain_id}"
    # An imported mapping has no domain if no vocabulary was bound.
    if needed and mapping.domain_id not in ("", *needed):
        place = ((column and column.fills) or "this code's column") if is_main else f"a code's {mapping.role}"
        domains = " or ".join(needed)
        advice = f"Choose a concept in {domains}."
        raise SutureError(Problem(f"{concept}, but {place} takes only {domains}", advice=advice))
    is_event = bool(column or code.domain) or not is_main
    if not needed and is_event and mapping.domain_id in _NEVER_AN_EVENT:
        is_value = not is_main or bool(column and column.fills)
        what = f"{concept}, so it cannot be {'a value' if is_value else 'what a clinical row records'}"
        advice = "Choose a concept that says what the code means. A unit can be added beside it."
        raise SutureError(Problem(what, advice=advice))
