"""Suggests standard concepts for a list of local codes, and scores such suggestions against approved mappings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from typing import NamedTuple

from suture.core.errors import InputError, Problem
from suture.core.spreadsheet import check_header, write_table
from suture.core.stored import json_keys
from suture.vocabulary.codes import LocalCode, MappedCode
from suture.vocabulary.model import CodeProfile, Match, Progress
from suture.vocabulary.precedents import Precedents
from suture.vocabulary.search import Vocabulary, open_vocabulary
from suture.vocabulary.text import tidy

COLUMNS = (
    "source_code",
    "rank",
    "concept_id",
    "concept_name",
    "score",
    "why",
    "source_name",
    "domain_id",
    "vocabulary_id",
    "concept_class_id",
    "concept_code",
)
RANKS = (1, 5, 10)
STRONG_SCORE = 0.7
"""The score from which a first suggestion is usually right, as measured on the benchmark's codes."""

Place = str | PathLike[str]


@json_keys(source_code="code.code", source_name="code.name", domain_id="code.domain", matches="matches")
class Suggestions(NamedTuple):
    code: LocalCode
    matches: Sequence[Match]
    """The matches, best first. Empty if no concept has anything in common with the label."""


@json_keys("codes", "top_shares.*")
class Accuracy(NamedTuple):
    codes: int
    within: Mapping[int, float]
    """For each of `RANKS`, the share of codes with a right concept among that many suggestions."""

    @property
    def top_shares(self) -> dict[str, float]:
        return {f"top_{rank}": round(share, 4) for rank, share in self.within.items()}


@json_keys("overall.*", "out_of_reach", "by_domain")
class Evaluation(NamedTuple):
    overall: Accuracy
    by_domain: Mapping[str, Accuracy]
    ranks: Sequence[int | None]
    """For each code, the rank of its first correct suggestion, or None if that is beyond the last of `RANKS`."""
    out_of_reach: int
    """How many codes have no approved target that is valid and standard in this vocabulary. They count as misses."""


class Evidence(NamedTuple):
    """What is known of a list of codes besides their labels."""

    profiles: Sequence[CodeProfile | None]
    """One for each code."""
    precedents: Precedents | None = None


def suggest_concepts(
    codes: Iterable[tuple[str, str] | tuple[str, str, str | None]],
    vocab: Place | None = None,
    *,
    top: int = 10,
    vocabularies: Sequence[str] = (),
    model: Place | None = None,
    profiles: Mapping[str, CodeProfile] | None = None,
    progress: Progress | None = None,
) -> list[Suggestions]:
    """Suggests valid standard concepts for each (code, name, domain), independently of the other codes.

    `profiles` has the units and values of any of the codes.
    """
    local, vocabulary = [LocalCode(*code) for code in codes], open_vocabulary(vocab, progress=progress)
    evidence = Evidence([(profiles or {}).get(each.code) for each in local])
    return list(
        suggest_each(local, evidence, vocabulary, top=top, vocabularies=vocabularies, model=model, progress=progress)
    )


def suggest_each(
    local: Sequence[LocalCode],
    evidence: Evidence,
    vocabulary: Vocabulary,
    *,
    top: int,
    vocabularies: Sequence[str],
    model: Place | None,
    progress: Progress | None,
) -> Iterator[Suggestions]:
    """Yields each code's suggestions as soon as they are ready."""
    vocabulary.scope((), vocabularies)
    scopes = {}
    for position, code in enumerate(local, 1):
        try:
            if code.domain not in scopes:
                scopes[code.domain] = vocabulary.scope([code.domain] if code.domain else (), vocabularies)
        except InputError as error:
            raise InputError(error.problems[0]._replace(place=f"domain_id of code {position:,} in the list")) from None
    vectors = vocabulary.vectors(model, scopes.values(), progress) if model else None
    for position, (code, profile) in enumerate(zip(local, evidence.profiles, strict=True)):
        if progress:
            progress("Suggesting concepts", position / len(local))
        matches = vocabulary.suggest(
            code.name,
            scopes[code.domain],
            code=code.code,
            top=top,
            vectors=vectors,
            profile=profile,
            precedents=evidence.precedents,
        )
        yield Suggestions(code, matches)


def evaluate_suggestions(
    mapped: Iterable[tuple[str, str, str | None, Iterable[int]]],
    vocab: Place | None = None,
    *,
    vocabularies: Sequence[str] = (),
    model: Place | None = None,
    profiles: Mapping[str, CodeProfile] | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Measures how often the suggestions for each (code, name, domain, correct ids) include a correct concept."""
    known = [MappedCode(code, name, domain, set(right)) for code, name, domain, right in mapped]
    evidence = Evidence([(profiles or {}).get(each.code) for each in known])
    vocabulary = open_vocabulary(vocab, progress=progress)
    return evaluate(known, evidence, vocabulary, vocabularies=vocabularies, model=model, progress=progress)


def evaluate(
    known: Sequence[MappedCode],
    evidence: Evidence,
    vocabulary: Vocabulary,
    *,
    vocabularies: Sequence[str],
    model: Place | None,
    progress: Progress | None,
) -> Evaluation:
    if not known:
        raise InputError(Problem("there is no approved mapping to compare with", advice="Approve some first."))
    codes = [LocalCode(*each[:3]) for each in known]
    suggested = suggest_each(
        codes, evidence, vocabulary, top=RANKS[-1], vocabularies=vocabularies, model=model, progress=progress
    )
    ranks = [
        next((rank for rank, match in enumerate(result.matches, 1) if match.concept.concept_id in each.targets), None)
        for each, result in zip(known, suggested, strict=True)
    ]
    by_domain: dict[str, list[int | None]] = {}
    for each, rank in zip(known, ranks, strict=True):
        by_domain.setdefault(tidy(each.domain or "").title(), []).append(rank)
    out_of_reach = sum(not any(c and c.is_target for c in map(vocabulary.concept, each.targets)) for each in known)
    return Evaluation(_accuracy(ranks), {d: _accuracy(by_domain[d]) for d in sorted(by_domain)}, ranks, out_of_reach)


def _accuracy(ranks: Sequence[int | None]) -> Accuracy:
    return Accuracy(len(ranks), {most: sum(bool(r and r <= most) for r in ranks) / len(ranks) for most in RANKS})


def suggestion_rows(suggestions: Iterable[Suggestions]) -> list[tuple[str | int | None, ...]]:
    """Returns the suggestions as rows of `COLUMNS`. A code with no suggestion gets one row, with concept 0."""
    rows: list[tuple[str | int | None, ...]] = []
    for (code, name, domain), matches in suggestions:
        for rank, (c, score, why) in enumerate(matches, 1):
            about = c.domain_id, c.vocabulary_id, c.concept_class_id, c.concept_code
            rows.append((code, rank, c.concept_id, c.concept_name, f"{score:.3f}", why, name, *about))
        if not matches:
            rows.append((code, 1, 0, "No matching concept", "0.000", "nothing matched", name, domain, *[None] * 3))
    return rows


def check_replaceable(file: Place) -> None:
    check_header(file, COLUMNS, "suggestions")


def write_suggestions(suggestions: Iterable[Suggestions], file: Place) -> None:
    """Writes a CSV file, whole or not at all. Text that a spreadsheet would run as a formula gets a leading '."""
    write_table(file, COLUMNS, suggestion_rows(suggestions), "suggestions")
