"""Says what a code's rows get in a run, and how a decision changes that."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, cast

from suture.core.cdm import load_cdm
from suture.core.display import counted
from suture.core.errors import Problem, SutureError
from suture.mappings.counting import RunCounts
from suture.mappings.decisions import mapping_to
from suture.mappings.handwritten import loaded_by_hand
from suture.mappings.lookup import concept_lookup
from suture.mappings.model import Code, ConceptMapping, Key, Relationship
from suture.mappings.project_files import ProjectFiles
from suture.mappings.usage import CodeUsage, InVocabulary
from suture.steps.codes import CodedColumn
from suture.steps.site_mappings import MAPPING_TABLES, applies_mappings_itself, loads_mappings
from suture.steps.standardise.declaration import DOMAINS

Giver = Literal["this project", "the vocabulary", "your own steps"]
_COLUMNS_BESIDE: dict[Relationship, str] = {
    "Maps to value": "value_as_concept_id",
    "Maps to unit": "unit_concept_id",
    "Maps to operator": "operator_concept_id",
}


class Outcome(NamedTuple):
    """What a code's rows get in the next run."""

    targets: Sequence[ConceptMapping]
    given_by: Giver | None
    words: str
    """The same, in sentences."""

    @property
    def main(self) -> list[ConceptMapping]:
        return [mapping for mapping in self.targets if mapping.relationship == "Maps to"]


class Effect(NamedTuple):
    words: str
    loss: str = ""
    """If the decision makes fewer CDM rows, a sentence that says how many and which."""


def outcome(project: ProjectFiles, code: Code) -> Outcome:
    usage = project.usage()
    column, known = usage.column(code), usage.in_vocabulary([code]).get(code.key)
    approved = code.approved(usage.rule)
    if column is None:
        return Outcome(approved, "this project" if approved else None, _without_a_column(code, usage))
    if (concepts := column.in_rules_file.get(code.code)) is not None:
        given = f" to concept {' and '.join(map(str, sorted(concepts)))}" if concepts else ""
        return Outcome([], None, f"The rules file maps this value{given}, so no decision here is used.")
    targets, giver = _without_a_decision(project, code, known)
    if known and _is_tried_first(known.vocabulary, code, column):
        found = f"The step finds this code in {known.vocabulary} first, so no decision under {code.vocabulary} is used."
        return Outcome(targets, giver, f"{found} {_rows_get(code, column, targets, giver)}")
    if any(mapping.relationship == "Maps to" for mapping in approved):
        targets, giver = approved, "this project"
    elif targets:
        stated = {mapping.relationship for mapping in approved}
        targets = [*(mapping for mapping in targets if mapping.relationship not in stated), *approved]
    elif column.uses_vocabulary and not usage.vocabulary:
        return Outcome([], None, "No vocabulary is bound, so what its rows get is not known.")
    elif known and known.depends_on_date:
        return Outcome([], None, "The vocabulary has reused this code, so each row gets the concept of its date.")
    return Outcome(targets, giver, _rows_get(code, column, targets, giver))


def effect(project: ProjectFiles, before: Code, after: Code) -> Effect:
    """Says what a change to a code does to its rows."""
    old, new = outcome(project, before), outcome(project, after)
    if {mapping.target for mapping in old.targets} == {mapping.target for mapping in new.targets}:
        return Effect(f"No row changes. {new.words}" if project.usage().column(after) else new.words)
    # A row with no target is still kept, with concept 0.
    if (fewer := len(old.main) - max(len(new.main), 1)) <= 0:
        return Effect(new.words)
    kept = {mapping.concept_id for mapping in new.main}
    dropped = " and ".join(mapping.words for mapping in old.main if mapping.concept_id not in kept)
    rows = counted(fewer * before.rows, "row") if before.rows else "rows"
    return Effect(new.words, f"The converted data loses {rows}, because {dropped} will no longer be recorded.")


def refuse_unseen_loss(project: ProjectFiles, before: Code, after: Code) -> None:
    """Refuses to drop one of several targets that the user may not know of, because they are not the project's."""
    now = outcome(project, before)
    if now.given_by != "this project" and (loss := effect(project, before, after).loss):
        what = f"{now.given_by} gives this code {len(now.main)} concepts. {loss.removesuffix('.')}"
        raise SutureError(Problem(what, advice="Give --add to keep them, or --only to drop them."))


def _without_a_decision(
    project: ProjectFiles, code: Code, known: InVocabulary | None
) -> tuple[Sequence[ConceptMapping], Giver | None]:
    usage = project.usage()
    if by_hand := _loaded_by_hand(project, usage).get(Key(code.vocabulary.lower(), code.code)):
        return by_hand, "your own steps"
    # The project's mapping of E11.9 also applies to E119.
    dotted = known and known.dotted and project.decided.records.get(Key(code.vocabulary, known.dotted))
    if dotted and dotted.is_covered(usage.rule):
        return [mapping for mapping in dotted.mappings if mapping.is_approved(usage.rule)], "this project"
    return (known.targets, "the vocabulary") if known and known.targets else ([], None)


@lru_cache(maxsize=1)
def _loaded_by_hand(project: ProjectFiles, usage: CodeUsage) -> Mapping[Key, list[ConceptMapping]]:
    """Returns the mappings that the site's own steps loaded in the last run, with the vocabulary in lower case."""
    others = (footprint for step, footprint in usage.pipeline.steps if not loads_mappings(step))
    is_loaded = any(footprint.writes.keys() & MAPPING_TABLES for footprint in others)
    mappings: dict[Key, list[ConceptMapping]] = defaultdict(list)
    if is_loaded and (loaded := loaded_by_hand(project, RunCounts(usage.pipeline, published_only=True))):
        with concept_lookup(project.folder, project.vocab) as vocabulary:
            concepts = vocabulary.concepts({each.concept_id for each in loaded})
        for key, relationship, concept_id in sorted(loaded):
            if concept_id in concepts:
                mapping = mapping_to(concepts[concept_id], cast(Relationship, relationship))
                mappings[Key(key.vocabulary.lower(), key.code)].append(mapping)
    return mappings


def _is_tried_first(vocabulary: str, code: Code, column: CodedColumn) -> bool:
    order = [name.lower() for name in column.vocabularies or [code.vocabulary]]
    return order.index(vocabulary.lower()) < order.index(code.vocabulary.lower())


def _without_a_column(code: Code, usage: CodeUsage) -> str:
    if any(applies_mappings_itself(*planned) for planned in usage.pipeline.steps):
        return "One of your own scripts reads the mappings, and it decides what the rows get."
    return f"No step looks up the vocabulary {code.vocabulary} yet, so its mappings reach no row."


def _rows_get(code: Code, column: CodedColumn, targets: Sequence[ConceptMapping], giver: Giver | None) -> str:
    each = {None: "Each of its rows", 0: "Any row with it", 1: "Its 1 row"}.get(code.rows)
    each = each or f"Each of its {code.rows:,} rows"
    main = [mapping for mapping in targets if mapping.relationship == "Maps to"]
    if not main or (column.takes_one and len(main) > 1):
        why = f", because {giver} gives it several concepts" if main else ""
        return f"{each} gets concept 0, which means no matching concept{why}."
    places = [column.fills or _table_of(mapping, column) for mapping in main]
    named = ", and ".join(f"{mapping.words} in {place}" for mapping, place in zip(main, places, strict=True))
    start = f"{each} gets" if len(main) == 1 else f"{each} makes {len(main)} rows:"
    sentences = [f"{start} {named}."]
    if giver != "this project":
        sentences.append(f"That comes from {giver}.")
    if not column.fills:
        sentences += (_beside(mapping, places) for mapping in targets if mapping not in main)
    return " ".join(sentences)


def _table_of(mapping: ConceptMapping, column: CodedColumn) -> str:
    if mapping.domain_id in column.as_values:
        return "observation.value_as_concept_id"
    if not mapping.domain_id:
        return "the table of its domain"
    return next((table for table, domain in DOMAINS.items() if domain.id == mapping.domain_id), "observation")


def _beside(mapping: ConceptMapping, places: Sequence[str]) -> str:
    """A run uses a value, unit or operator only if exactly one of the code's targets has a column for it."""
    tables, column = load_cdm("5.4").tables, _COLUMNS_BESIDE.get(mapping.relationship)
    rooms = sum(place in tables and column in tables[place].columns for place in places)
    if mapping.relationship == "Maps to type" or rooms == 1:
        return f"It also gets the {mapping.words}."
    why = "several targets have a column for it" if rooms else "no target has a column for it"
    return f"The {mapping.words} is not used, because {why}."
