"""Finds the mappings whose target a new vocabulary no longer allows, and replaces those targets by their successors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, cast

from suture.core.display import counted
from suture.core.errors import Problem, SutureError
from suture.core.stored import json_keys
from suture.mappings.counting import RunCounts, SiteMapping
from suture.mappings.decisions import UserAction, user_name
from suture.mappings.fitting import misfit
from suture.mappings.handwritten import MappingScripts, loaded_by_hand
from suture.mappings.lookup import ConceptLookup, concept_lookup
from suture.mappings.model import Code, ConceptMapping, Relationship
from suture.mappings.project import MappingProject
from suture.mappings.script import rule_of_runs
from suture.mappings.storage import MAPPINGS_FILE
from suture.pipeline.definition import PipelineDefinition
from suture.vocabulary.model import Concept

Fault = Literal["gone", "invalid", "not standard"]
_FAULT_WORDS = {"gone": "not in the vocabulary", "invalid": "invalid", "not standard": "not standard"}


@json_keys(
    *("code.vocabulary", "code.code", "code.label", "code.rows"),
    *("mapping.relationship", "mapping.concept_id", "mapping.concept_name", "fault", "successors"),
    *("successor_values", "written_in", "is_approved"),
)
class OutdatedMapping(NamedTuple):
    code: Code
    mapping: ConceptMapping
    fault: Fault
    successors: list[Concept]
    successor_values: list[Concept]
    """What the old target maps to as a value. A successor such as "History of event" means little without it."""
    written_in: str | None = MAPPINGS_FILE
    """The project's file, or a script and its line. None if it was loaded in a way that Suture cannot change."""
    is_approved: bool = True
    """Whether runs use it."""
    columns: Sequence[str] = ()
    """The source columns in which the last run found its code."""

    @property
    def is_in_project(self) -> bool:
        return self.written_in == MAPPINGS_FILE


def outdated_mappings(project: MappingProject) -> list[OutdatedMapping]:
    """Lists the mappings whose target is not valid and standard, starting with the codes with most rows.

    They are the project's, and those that were written by hand and that the last run loaded.
    """
    codes, pipeline = project.codes(limit=None, suggestions=False).codes, PipelineDefinition(project.folder)
    in_use = [(code, m) for code in codes for m in code.mappings if m.standing not in ("rejected", "ignored")]
    # A mapping that is already marked invalid is listed only until the code has another approved target.
    in_use = [(code, m) for code, m in in_use if m.standing != "invalid" or code.status != "approved"]
    run, rule = RunCounts(pipeline), rule_of_runs(project.folder)
    by_hand = [
        (Code(*key), ConceptMapping(concept_id, "approved", cast(Relationship, relationship)))
        for key, relationship, concept_id in sorted(loaded_by_hand(project, run))
    ]
    with concept_lookup(project.folder, project.vocab, "concept_relationship") as vocabulary:
        found = [o._replace(is_approved=o.mapping.is_approved(rule)) for o in outdated_among(in_use, vocabulary)]
        if others := outdated_among(by_hand, vocabulary):
            scripts = MappingScripts(pipeline)
            found += [each._replace(written_in=scripts.place(_site_mapping(each))) for each in others]
    return sorted((_with_rows(each, run) for each in found), key=lambda each: -(each.code.rows or 0))


def outdated_among(mappings: Iterable[tuple[Code, ConceptMapping]], vocabulary: ConceptLookup) -> list[OutdatedMapping]:
    in_use = [(code, mapping) for code, mapping in mappings if mapping.concept_id]
    ids = {mapping.concept_id for _, mapping in in_use}
    concepts = vocabulary.concepts(ids)
    faults: dict[int, Fault] = dict.fromkeys(ids - concepts.keys(), "gone")
    faults |= {n: "invalid" if c.invalid_reason else "not standard" for n, c in concepts.items() if not c.is_target}
    successors = vocabulary.successors(set(faults))
    return [
        OutdatedMapping(code, _named(mapping, concepts), fault, *successors[mapping.concept_id])
        for code, mapping in in_use
        if (fault := faults.get(mapping.concept_id))
    ]


def _named(mapping: ConceptMapping, concepts: Mapping[int, Concept]) -> ConceptMapping:
    concept = concepts.get(mapping.concept_id)
    return replace(mapping, concept_name=concept.concept_name) if concept and not mapping.concept_name else mapping


def _site_mapping(outdated: OutdatedMapping) -> SiteMapping:
    return SiteMapping(outdated.code.key, *outdated.mapping.target)


def _with_rows(outdated: OutdatedMapping, run: RunCounts) -> OutdatedMapping:
    if (counts := run.of(outdated.code.key)) is None:
        return outdated
    code = outdated.code._replace(rows=sum(counts.values()))
    return outdated._replace(code=code, columns=[column for column, rows in counts.items() if rows])


def rows_in_words(found: Sequence[OutdatedMapping]) -> str:
    """Says how many rows the mappings' codes had when they were last counted, and which counts are not known."""
    rows = {each.code.key: each.code.rows for each in found}
    known = [count for count in rows.values() if count is not None]
    if not known:
        return "whose rows are not known until a run has counted them"
    # One row may have an outdated code in one column, and an outdated unit in another.
    columns = {column for each in found for column in each.columns}
    may_overlap = len({column.rpartition(".")[0] for column in columns}) < len(columns)
    words = f"for {'up to ' * may_overlap}{counted(sum(known), 'row')} at the last count"
    unknown = len(rows) - len(known)
    return f"{words}, and for the rows of {counted(unknown, 'code')} that no run has counted" if unknown else words


class Replacement(NamedTuple):
    outdated: OutdatedMapping
    targets: list[Concept]
    """Empty if a person chose to leave the code without this target."""


class Undecided(NamedTuple):
    outdated: OutdatedMapping
    reason: str


class AcceptedSuccessors(NamedTuple):
    replaced: list[Replacement]
    undecided: list[Undecided]


def accept_successors(
    project: MappingProject,
    choices: Mapping[int, Sequence[int]] | None = None,
    *,
    by: str | None = None,
    comment: str = "",
) -> AcceptedSuccessors:
    """Replaces each approved mapping's outdated target by its one successor, and records who did so and why.

    `choices` gives the new targets for an old concept id, where the vocabulary does not settle them. 0 means none.
    """
    action, usage = UserAction(user_name(by), comment.strip()), project.usage()
    with project.writing():
        found = [each for each in outdated_mappings(project) if each.is_approved]
        chosen = _chosen_concepts(project, choices or {}, found)
        done, scripts = AcceptedSuccessors([], []), MappingScripts(PipelineDefinition(project.folder))
        codes = {code.key: code for code in project.codes(limit=None, suggestions=False).codes}
        changed = {}
        for each in found:
            key, old = each.code.key, each.mapping
            targets = chosen.get(old.concept_id, each.successors)
            if reason := _obstacle(each, targets, is_chosen=old.concept_id in chosen):
                done.undecided.append(Undecided(each, reason))
                continue
            why = _history(each, targets)
            before = codes[key] if each.is_in_project else each.code._replace(mappings=(old,), columns=each.columns)
            after = action.replace_target(before, old, targets, why)
            if reason := misfit(after, usage.column(after), [(old.relationship, c.concept_id) for c in targets]):
                done.undecided.append(Undecided(each, reason))
                continue
            if each.is_in_project:
                changed[key] = codes[key] = after
            else:
                history = f"{action.by}, {action.at:%Y-%m-%d}: {why} {action.comment}"
                scripts.change_target(_site_mapping(each), targets[0] if targets else None, history)
            done.replaced.append(Replacement(each, targets))
        if changed:
            project.store(list(changed.values()), action.by, "updated")
        scripts.save()
    return done


def _chosen_concepts(
    project: MappingProject, choices: Mapping[int, Sequence[int]], found: Sequence[OutdatedMapping]
) -> dict[int, list[Concept]]:
    if not choices:
        return {}
    if unused := choices.keys() - {each.mapping.concept_id for each in found}:
        what = f"concept {min(unused)} is not the outdated target of any approved mapping"
        raise SutureError(Problem(what, advice="See the targets with `suture concepts outdated`."))
    ids = {concept_id for new in choices.values() for concept_id in new} - {0}
    with concept_lookup(project.folder, project.vocab) as vocabulary:
        usable = {n: concept for n, concept in vocabulary.concepts(ids).items() if concept.is_target}
    if unusable := ids - usable.keys():
        what = f"concept {min(unusable)} is not a valid standard concept of this vocabulary"
        raise SutureError(Problem(what, advice="Find one with `suture vocab search TEXT --standard`."))
    return {old: [usable[n] for n in dict.fromkeys(new) if n] for old, new in choices.items()}


def _obstacle(outdated: OutdatedMapping, targets: Sequence[Concept], *, is_chosen: bool) -> str | None:
    """Says why a person must decide on this mapping, or returns None if it can be replaced."""
    if outdated.written_in is None:
        return "change it where you load it, and run again: no script has its code and target on one line"
    if is_chosen:
        return None if outdated.is_in_project or len(targets) < 2 else "edit the script: each target needs its own row"
    if len(targets) != 1:
        return "it has several successors" if targets else "it has no successor"
    if outdated.successor_values:
        return "its successor needs a value"
    standings = {mapping.target: mapping.standing for mapping in outdated.code.mappings}
    standing = standings.get((outdated.mapping.relationship, targets[0].concept_id))
    return f"its successor was {standing}" if standing in ("rejected", "disputed", "flagged") else None


def _history(outdated: OutdatedMapping, targets: Sequence[Concept]) -> str:
    start = f"Concept {outdated.mapping.concept_id} is {_FAULT_WORDS[outdated.fault]}, so it was"
    if not targets:
        return f"{start} removed."
    successor = "its successor " if targets == outdated.successors and len(targets) == 1 else ""
    return f"{start} replaced by {successor}{' and '.join(str(target.concept_id) for target in targets)}."
