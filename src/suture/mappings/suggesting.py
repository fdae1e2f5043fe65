"""Suggests concepts for the project's codes, and measures the suggestions against its approved mappings."""

from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from suture.core.errors import InputError, Problem
from suture.core.urls import is_url
from suture.mappings.lookup import vocabulary_place
from suture.mappings.model import OPEN, Code, Key
from suture.mappings.project import MappingProject
from suture.pipeline.folder import PIPELINE_FILE
from suture.vocabulary.codes import LocalCode, MappedCode
from suture.vocabulary.model import Match, Progress
from suture.vocabulary.precedents import Precedent, Precedents
from suture.vocabulary.search import Vocabulary, open_vocabulary
from suture.vocabulary.suggestions import Evaluation, Evidence, evaluate, suggest_each

# Saved this many at a time, so that a review can start at once.
_BATCH = 500


class Suggested(NamedTuple):
    codes: int
    """How many codes were searched for. Approved and ignored codes never are."""
    matched: int
    remaining: int = 0
    """How many codes were not reached, because the caller asked to stop."""


def searchable_vocabulary(project: MappingProject) -> str:
    """Returns the path of the project's vocabulary. Refuses one on a server, which cannot be indexed."""
    if is_url(place := vocabulary_place(project.folder, project.vocab)):
        advice = "Give --vocab an ATHENA download, or the file that `suture vocab load` made of it."
        raise InputError(Problem("a vocabulary in a server cannot be searched", advice=advice))
    return place


def bound_vocabulary(folder: Path = Path()) -> str | None:
    """Returns the vocabulary of the pipeline in this folder, or None if there is no pipeline."""
    return searchable_vocabulary(MappingProject(folder)) if (folder / PIPELINE_FILE).is_file() else None


def suggest_mappings(
    project: MappingProject,
    *,
    top: int = 10,
    vocabularies: Sequence[str] = (),
    model: str | PathLike[str] | None = None,
    progress: Progress | None = None,
    stop: Callable[[], bool] = lambda: False,
) -> Suggested:
    """Recomputes the suggestions for undecided codes, using their profiles and the approved mappings.

    No decision is changed. `progress` is called before each code with the task and the share that is done. `stop` is
    asked after each code, and can be a `threading.Event`'s `is_set`. What is done is saved when it returns true, and
    on Ctrl+C. Codes that have no suggestions go first, so the next call continues where this one stopped.
    """
    codes = project.codes(status=OPEN, limit=None, suggestions=False).codes
    codes.sort(key=lambda code: code.key in project.suggested.keys)
    vocabulary = open_vocabulary(searchable_vocabulary(project), progress=progress)
    queries, evidence = _queries(codes, vocabulary), _evidence(codes, _approved(project), vocabulary)
    results = suggest_each(
        queries, evidence, vocabulary, top=top, vocabularies=vocabularies, model=model, progress=progress
    )
    unsaved: dict[Key, Sequence[Match]] = {}
    done = matched = 0

    def save() -> None:
        if unsaved:
            with project.writing():
                project.suggested.save(unsaved)
            unsaved.clear()

    try:
        for code, result in zip(codes, results, strict=True):
            unsaved[code.key] = result.matches
            done, matched = done + 1, matched + bool(result.matches)
            if stop():
                break
            if len(unsaved) == _BATCH:
                save()
    finally:
        save()
    return Suggested(done, matched, len(codes) - done)


def evaluate_mappings(
    project: MappingProject,
    *,
    vocabularies: Sequence[str] = (),
    model: str | PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Measures how often the suggestions include an approved target. Each code learns only from the others."""
    vocabulary, codes = open_vocabulary(searchable_vocabulary(project), progress=progress), _approved(project)
    known = [MappedCode(*query, _targets(code)) for query, code in zip(_queries(codes, vocabulary), codes, strict=True)]
    evidence = _evidence(codes, codes, vocabulary)
    return evaluate(known, evidence, vocabulary, vocabularies=vocabularies, model=model, progress=progress)


def _targets(code: Code) -> list[int]:
    return [mapping.concept_id for mapping in code.approved() if mapping.relationship == "Maps to"]


def _approved(project: MappingProject) -> list[Code]:
    return list(filter(_targets, project.codes(status=["approved"], limit=None, suggestions=False).codes))


def _evidence(codes: Sequence[Code], approved: Sequence[Code], vocabulary: Vocabulary) -> Evidence:
    concepts = ((code, vocabulary.concept(concept_id)) for code in approved for concept_id in _targets(code))
    precedents = (
        Precedent(code.code, code.label, concept) for code, concept in concepts if concept and concept.is_target
    )
    return Evidence([code.profile for code in codes], Precedents(precedents))


def known_domain(domain: str | None, vocabulary: Vocabulary) -> str | None:
    """Returns the domain if the vocabulary has it. Otherwise None, so that the search covers every domain."""
    try:
        return domain if domain and vocabulary.scope([domain]) else None
    except InputError:
        return None


def _queries(codes: Sequence[Code], vocabulary: Vocabulary) -> list[LocalCode]:
    domains = {domain: known_domain(domain, vocabulary) for domain in {code.domain for code in codes}}
    return [LocalCode(code.code, code.label, domains[code.domain]) for code in codes]
