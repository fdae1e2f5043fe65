"""The types of a mapping project: local codes, their mappings, and how reviews affect a mapping's status."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from hashlib import sha256
from typing import Annotated, Any, Literal, NamedTuple, get_args

from pydantic import AwareDatetime, ConfigDict, Field, TypeAdapter, with_config

from suture.core.schema import fold
from suture.core.stored import json_keys
from suture.readers.formats import table_name
from suture.vocabulary.model import LAST_ID, CodeProfile, Concept, Match

Status = Literal["unchecked", "suggested", "approved", "rejected", "flagged", "invalid", "ignored"]
Standing = Literal[Status, "disputed"]
"""A mapping's effective status: its reviewers' if they agree, "disputed" if not, and its author's if it has none."""
Rule = Literal["any", "majority", "unanimous"]
"""What counts as approved: one approval, more approvals than rejections, or an approval and no rejection."""
Relationship = Literal["Maps to", "Maps to value", "Maps to unit", "Maps to operator", "Maps to type", "Maps to number"]
Equivalence = Literal["equal", "equivalent", "wider", "narrower", "inexact", "unmatched"]

STANDINGS: tuple[Standing, ...] = get_args(Standing)
PENDING = ("unchecked", "suggested")
OPEN: tuple[Standing, ...] = ("unchecked", "suggested", "rejected", "invalid", "flagged", "disputed")
"""The statuses of a code that still needs someone's attention."""
FIRST_LOCAL_ID = 2_000_000_001

_DOUBTS: tuple[Standing, ...] = ("disputed", "flagged")
_PRECEDENCE: tuple[Standing, ...] = ("approved", "ignored", "invalid", "unchecked", "suggested", "rejected")
_adapter = cache(TypeAdapter[Any])
_stored = with_config(ConfigDict(extra="forbid"))
Name = Annotated[str, Field(min_length=1)]
_NO_PROFILE = CodeProfile()


class Key(NamedTuple):
    vocabulary: str
    code: str


def origin_of(table: str, column: str) -> str:
    """Returns the name under which a column's rows are counted: `table.column`."""
    return f"{table_name(table).removeprefix('source.')}.{fold(column)}"


class Target(NamedTuple):
    """A concept that a person chooses for a code: a `Concept`, a search `Match`, or an id to look up."""

    concept: int | Concept | Match
    relationship: Relationship = "Maps to"


@_stored
@dataclass(frozen=True)
class Comment:
    text: str
    by: str = ""
    at: AwareDatetime | None = None


@_stored
@dataclass(frozen=True)
class Review:
    by: str
    status: Status
    at: AwareDatetime | None = None
    comment: str = ""


@_stored
@dataclass(frozen=True)
class ConceptMapping:
    """One target of a code. Concept 0 stands for none."""

    concept_id: Annotated[int, Field(ge=0, le=LAST_ID)]
    status: Status
    relationship: Relationship = "Maps to"
    concept_name: str = ""
    domain_id: str = ""
    vocabulary_id: str = ""
    equivalence: Equivalence | None = None
    score: float | None = None
    author: str = ""
    """Empty for a machine's guess, and where an imported file names nobody."""
    created: AwareDatetime | None = None
    decided: AwareDatetime | None = None
    comments: tuple[Comment, ...] = ()
    reviews: tuple[Review, ...] = ()
    imported: Mapping[str, str] = field(default_factory=dict)
    """Imported cells, keyed `format.column`, kept only to export them again. The next decision drops them."""

    @property
    def target(self) -> tuple[Relationship, int]:
        return self.relationship, self.concept_id

    @property
    def role(self) -> str:
        """What the concept is to the code: its "target", "value", "unit" and so on."""
        return self.relationship.removeprefix("Maps to").strip() or "target"

    @property
    def words(self) -> str:
        """Its concept's name and id, after its role unless that is "target"."""
        role = self.relationship.removeprefix("Maps to")
        return f"{role} {self.concept_name} ({self.concept_id})".strip() if self.concept_id else "no target"

    @property
    def decision(self) -> tuple[object, ...]:
        """All that people have decided about it, without their comments."""
        return self.target, self.status, self.equivalence, self.author, [(r.by, r.status) for r in self.reviews]

    @property
    def votes(self) -> list[Status]:
        return [review.status for review in self.reviews if review.status not in PENDING] or [self.status]

    @property
    def standing(self) -> Standing:
        if not self.reviews:
            return self.status
        votes = self.votes
        return votes[0] if len(set(votes)) == 1 else "disputed"

    @property
    def is_set_aside(self) -> bool:
        return self.standing in ("rejected", "invalid")

    @property
    def is_locked(self) -> bool:
        return bool(self.reviews) or any(comment.by != self.author for comment in self.comments)

    def is_approved(self, rule: Rule = "any") -> bool:
        votes = self.votes
        approvals, rejections = votes.count("approved"), votes.count("rejected")
        allowed = {"any": rejections, "majority": approvals - 1, "unanimous": 0}[rule]
        return bool(self.concept_id and approvals) and rejections <= allowed


def every_comment(of_code: Sequence[Comment], mappings: Sequence[ConceptMapping]) -> list[Comment]:
    """Returns the comments on a code, on its mappings and in their reviews, starting with the oldest."""
    in_reviews = (Comment(r.comment, r.by, r.at) for mapping in mappings for r in mapping.reviews if r.comment)
    comments = [*of_code, *(comment for mapping in mappings for comment in mapping.comments), *in_reviews]
    # A comment that was given with several targets is stored on each.
    return sorted(dict.fromkeys(comments), key=lambda comment: comment.at.timestamp() if comment.at else 0)


@_stored
@dataclass(frozen=True)
class DecidedCode:
    """The mappings and comments of one code: a line of mappings.jsonl, which is shared with the pipeline."""

    vocabulary: Name
    code: Name
    label: str = ""
    domain: str | None = None
    mappings: tuple[ConceptMapping, ...] = ()
    comments: tuple[Comment, ...] = ()
    """Comments on the code itself, or on a mapping that it no longer has."""

    @cached_property
    def standing(self) -> Standing | None:
        """The code's status, or None with no mapping. A value or unit can flag or dispute it, but not approve it."""
        every = {mapping.standing for mapping in self.mappings}
        main = {mapping.standing for mapping in self.mappings if mapping.relationship == "Maps to"}
        ranked = [*(s for s in _DOUBTS if s in every), *(s for s in _PRECEDENCE if s in main)]
        return ranked[0] if ranked else None

    def is_covered(self, rule: Rule) -> bool:
        return any(mapping.relationship == "Maps to" and mapping.is_approved(rule) for mapping in self.mappings)


def status_of(decided: DecidedCode | None, has_suggestions: bool) -> Standing:
    return (decided and decided.standing) or ("suggested" if has_suggestions else "unchecked")


@_stored
@dataclass(frozen=True)
class SiteCode:
    """A code as it occurs in this site's data: a line of codes.jsonl, which never leaves the site."""

    vocabulary: Name
    code: Name
    label: str = ""
    domain: str | None = None
    counts: Mapping[str, int] = field(default_factory=dict)
    """Row counts by `table.column`. The key "" has an imported list's count, used until a column is counted."""
    imported: Mapping[str, str] = field(default_factory=dict)
    """The other columns of an imported list. They stay at the site, because they may describe its data."""
    profile: CodeProfile = field(default_factory=lambda: _NO_PROFILE)

    @property
    def rows(self) -> int | None:
        listed = self.counts.get("")
        has_columns = len(self.counts) > (listed is not None)
        return sum(self.counts.values()) - (listed or 0) if has_columns else listed


@_stored
@dataclass(frozen=True)
class LocalId:
    vocabulary: Name
    code: Name
    concept_id: Annotated[int, Field(ge=FIRST_LOCAL_ID, le=LAST_ID)]


def _as_stored(kind: type, record: object) -> Any:
    """Returns JSON with times written as the mapping files have them."""
    return _adapter(kind).dump_python(record, mode="json")


@json_keys(
    "*",
    mappings=lambda code: [
        _as_stored(ConceptMapping, m) | {"standing": m.standing, "locked": m.is_locked} for m in code.mappings
    ],
    comments=lambda code: [_as_stored(Comment, comment) for comment in code.comments],
)
class Code(NamedTuple):
    """A local code with its row count, mappings, comments and suggestions."""

    vocabulary: str
    code: str
    label: str = ""
    domain: str | None = None
    rows: int | None = None
    status: Standing = "unchecked"
    mappings: tuple[ConceptMapping, ...] = ()
    comments: tuple[Comment, ...] = ()
    suggestions: Sequence[Match] = ()
    """The suggestions, best first, without those that are already among its mappings."""
    imported: Mapping[str, str] = {}
    profile: CodeProfile = CodeProfile()
    """Its count of patients, its units and a summary of its values. They are empty until they have been collected."""
    columns: Sequence[str] = ()
    """The source columns in which its rows were counted, each as `table.column`."""

    @property
    def key(self) -> Key:
        return Key(self.vocabulary, self.code)

    @property
    def version(self) -> str:
        """A digest that changes with every decision on the code, but not with a comment."""
        return sha256(repr([mapping.decision for mapping in self.mappings]).encode()).hexdigest()[:16]

    @property
    def targets(self) -> list[ConceptMapping]:
        """Its mappings to a concept, other than those that are rejected or invalid."""
        return [mapping for mapping in self.mappings if mapping.concept_id and not mapping.is_set_aside]

    @property
    def profile_lines(self) -> list[str]:
        """What is known of its units and values, in words."""
        units = ", ".join(f"{unit} ({rows:,})" if rows else unit for unit, rows in self.profile.units.items())
        return [
            f"{name}: {facts}" for name, facts in (("Units", units), ("Values", self.profile.value_summary)) if facts
        ]

    def approved(self, rule: Rule = "any") -> list[ConceptMapping]:
        return [mapping for mapping in self.mappings if mapping.is_approved(rule)]
