"""What the review card shows, as JSON for card.js."""

from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from suture.core.display import counted
from suture.core.errors import SutureError
from suture.core.stored import JsonObject
from suture.mappings.decisions import implied_mappings, refuse_weak
from suture.mappings.effects import outcome
from suture.mappings.model import PENDING, Code, ConceptMapping, every_comment
from suture.mappings.project import MappingProject
from suture.vocabulary.model import Concept, Match, Relatives
from suture.web.parts import tone, when


class Card(NamedTuple):
    code: Code
    shown: JsonObject
    chosen: Sequence[ConceptMapping]
    """What Approve would store before the reviewer has chosen anything."""
    offered: Sequence[Concept | Match]


def read_card(project: MappingProject, code: Code) -> Card:
    now, known = outcome(project, code), project.usage().in_vocabulary([code]).get(code.key)
    own = [concept for concept, _ in known.concepts] if known else []
    main = [concept for concept, relationship in known.concepts if relationship == "Maps to"] if known else []
    suggestions = [match for match in code.suggestions if match.concept not in main]
    rejected = {mapping.target for mapping in code.mappings if mapping.is_set_aside}
    chosen = [mapping for mapping in now.targets if mapping.target not in rejected]
    if code.targets or not chosen:
        chosen = list(_implied(code))
    patients = code.profile.patients
    sizes = [code.rows is not None and counted(code.rows, "row"), patients is not None and counted(patients, "patient")]
    shown = {
        "key": list(code.key),
        "title": code.label or code.code,
        "about": " · ".join(each for each in (code.code, code.vocabulary, code.domain, *sizes) if each),
        "status": code.status,
        "tone": tone(code.status),
        "facts": [*code.profile_lines, *(f"{name}: {cell}" for name, cell in code.imported.items() if cell)],
        "now": now.words,
        "mappings": [_mapping(mapping) for mapping in code.mappings],
        "comments": [
            {"by": _signed(comment.by, comment.at), "text": comment.text}
            for comment in every_comment(code.comments, code.mappings)
        ],
        "candidates": [
            *(concept_json(concept) | {"why": "The vocabulary maps this code to it."} for concept in main),
            *map(concept_json, suggestions),
        ],
    }
    return Card(code, shown, chosen, [*suggestions, *own])


def _implied(code: Code) -> Sequence[ConceptMapping]:
    """Returns the code's targets or its best suggestion, unless that is a weak guess or in doubt."""
    if code.approved() or code.status == "ignored":
        return code.approved()
    try:
        for mapping in code.mappings:
            refuse_weak(mapping)
        return implied_mappings(code, "approved")
    except SutureError:
        return []


def _signed(name: str, at: datetime | None) -> str:
    return (name or "Unknown") + (f", {when(at.isoformat())}" if at else "")


def _mapping(mapping: ConceptMapping) -> JsonObject:
    author = _signed(mapping.author, mapping.decided or mapping.created)
    people = [f"{mapping.status} by {author}"] if mapping.author or mapping.status not in PENDING else []
    people += (f"reviewed as {review.status} by {_signed(review.by, review.at)}" for review in mapping.reviews)
    facts = [*people, mapping.equivalence, mapping.is_locked and "locked"]
    return {
        "name": mapping.words if mapping.concept_id else "No mapping of your own",
        "choice": choice_json(mapping),
        "status": mapping.standing,
        "tone": tone(mapping.standing),
        "about": " · ".join(fact for fact in facts if fact),
    }


def choice_json(mapping: ConceptMapping) -> JsonObject:
    return {"id": mapping.concept_id, "name": mapping.concept_name or str(mapping.concept_id), "role": mapping.role}


def concept_json(found: Concept | Match) -> JsonObject:
    concept = found.concept if isinstance(found, Match) else found
    about = str(concept.concept_id), concept.vocabulary_id, concept.domain_id, concept.concept_class_id
    shown = {"id": concept.concept_id, "name": concept.concept_name, "about": " · ".join(about)}
    scored = {"score": f"{found.score:.2f}", "why": found.why} if isinstance(found, Match) else {}
    return shown | scored | {"isTarget": concept.is_target}


def relatives_json(concept_id: int, relatives: Relatives) -> JsonObject:
    return {
        "id": concept_id,
        "parents": [concept_json(each) for each in relatives.parents],
        "children": [concept_json(each) for each in relatives.children],
        "childCount": relatives.child_count,
        "synonyms": relatives.synonyms,
    }
