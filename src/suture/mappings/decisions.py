"""The rules for how a decision, a review or a comment changes a code's mappings. Nothing here touches a file."""

import getpass
import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Literal

from suture.core.display import counted
from suture.core.errors import Problem, SutureError, listed
from suture.mappings.model import (
    PENDING,
    Code,
    Comment,
    ConceptMapping,
    Equivalence,
    Relationship,
    Review,
    Status,
    every_comment,
)
from suture.vocabulary.model import Concept, Match
from suture.vocabulary.results import is_ruled_out_by_unit

# How common a test is can move its score by less than this, and says nothing about this site's unit.
_CLEAR_LEAD = 0.25

Others = Literal["replace alike", "keep", "replace all"]
"""What an approval does to the code's other mappings. Those alike have the relationship of an approved one."""


class ConflictError(SutureError):
    """A code has changed since the person who decided on it looked at it."""

    def __init__(self) -> None:
        super().__init__(Problem("someone has changed this code meanwhile", advice="Look at it again."))


class LockedError(SutureError):
    """A change needs `unlock`, because it would undo another person's work."""


def user_name(given: str | None = None) -> str:
    try:
        return (given or "").strip() or os.environ.get("SUTURE_USER") or getpass.getuser()
    except (KeyError, OSError):
        raise SutureError(Problem("you have no user name", advice="Give --by NAME, or set SUTURE_USER.")) from None


def mapping_to(chosen: Concept | Match, relationship: Relationship = "Maps to") -> ConceptMapping:
    """Returns a suggested mapping to the concept, with no author yet."""
    concept, score = (chosen.concept, chosen.score) if isinstance(chosen, Match) else (chosen, None)
    about = concept.concept_name, concept.domain_id, concept.vocabulary_id
    return ConceptMapping(concept.concept_id, "suggested", relationship, *about, score=score)


@dataclass(frozen=True)
class UserAction:
    """One person's action on a code. Each method returns the code as it is after that action."""

    by: str
    comment: str = ""
    unlock: bool = False
    """Whether to change a mapping even if it is locked. Its reviews then become comments."""
    at: datetime = field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))

    def decide(
        self,
        code: Code,
        status: Status,
        named: Sequence[ConceptMapping],
        equivalence: Equivalence | None = None,
        others: Others = "replace alike",
    ) -> Code:
        current = {mapping.target: mapping for mapping in code.mappings}
        chosen = [current.get(m.target, m) for m in named or implied_mappings(code, status)]
        decided = {m.target: self._with_status(m, status, equivalence) for m in chosen}
        kept, comments = {}, list(code.comments)
        for target, mapping in current.items():
            if target in decided or not _is_replaced(mapping, code, status, chosen, others):
                kept[target] = mapping
            elif not mapping.concept_id and mapping.standing == "flagged":
                # A flag on a code with no target asks for a decision, so this decision replaces it even if it is
                # locked.
                comments += replace(self, unlock=True)._unlocked(mapping).comments
            elif self._is_mine(mapping) or self.unlock or (mapping.standing in PENDING and not mapping.is_locked):
                comments += self._unlocked(mapping).comments
            else:
                kept[target] = self._overruled(mapping)
        return code._replace(mappings=tuple((kept | decided).values()), comments=tuple(comments))

    def review(self, code: Code, status: Status, concept_ids: Collection[int]) -> Code:
        chosen = _select_mappings(code, concept_ids)
        if not chosen:
            raise SutureError(Problem("the code has no mapping to review", advice="Choose a concept for it first."))
        if any(mapping.author == self.by for mapping in chosen):
            what = "an author cannot review their own mapping"
            raise SutureError(Problem(what, advice="Ask someone else, or change its status instead."))
        return code._replace(mappings=tuple(self._reviewed(m, status) if m in chosen else m for m in code.mappings))

    def remark(self, code: Code, concept_ids: Collection[int]) -> Code:
        if not self.comment:
            raise SutureError(Problem("the comment is empty"))
        note, chosen = Comment(self.comment, self.by, self.at), _select_mappings(code, concept_ids)
        if not chosen:
            return code._replace(comments=(*code.comments, note))
        mappings = (replace(m, comments=(*m.comments, note)) if m in chosen else m for m in code.mappings)
        return code._replace(mappings=tuple(mappings))

    def clear(self, code: Code, concept_ids: Collection[int]) -> Code:
        """Withdraws this person's reviews, and removes the chosen mappings that they have not reviewed."""
        kept, comments = [], list(code.comments)
        chosen = _select_mappings(code, concept_ids) if concept_ids else code.mappings
        for mapping in code.mappings:
            remaining = tuple(review for review in mapping.reviews if review.by != self.by)
            if mapping not in chosen:
                kept.append(mapping)
            elif remaining != mapping.reviews and not self.unlock:
                kept.append(replace(mapping, reviews=remaining))
            elif self._is_mine(mapping) or self.unlock:
                comments += self._unlocked(mapping).comments
            else:
                what = f"the mapping to {mapping.concept_id} is {mapping.author}'s"
                raise LockedError(Problem(what, advice="Reject it, or give --unlock to remove it."))
        return code._replace(mappings=tuple(kept), comments=tuple(comments))

    def replace_target(self, code: Code, old: ConceptMapping, targets: Sequence[Concept], why: str) -> Code:
        """Withdraws a target that the vocabulary no longer allows, and approves others in its place.

        The code's other targets stay, such as its unit. The old target's reviews become comments, as no vote can keep
        it in use.
        """
        mappings = {mapping.target: mapping for mapping in code.mappings}
        if old.target not in mappings:
            raise ConflictError
        act = replace(self, comment=f"{why} {self.comment}".strip(), unlock=True)
        old = act._unlocked(mappings[old.target])
        history = (*old.comments, Comment(act.comment, self.by, self.at))
        mappings[old.target] = replace(old, status="invalid" if targets else "rejected", comments=history, imported={})
        for new in (mapping_to(target, old.relationship) for target in targets):
            # A target that is approved already keeps its author and its reviews.
            if (present := mappings.get(new.target, new)).standing != "approved":
                mappings[new.target] = act._with_status(present, "approved", None)
        return code._replace(mappings=tuple(mappings.values()))

    def flag_approved(self, code: Code) -> Code:
        """Takes back every approval of the code's mappings, and flags them. Their reviews become comments."""
        act = replace(self, unlock=True)

        def flagged(mapping: ConceptMapping) -> ConceptMapping:
            return replace(act._unlocked(mapping), status="flagged", imported={})

        mappings = tuple(flagged(mapping) if mapping.is_approved() else mapping for mapping in code.mappings)
        return code._replace(mappings=mappings, comments=(*code.comments, Comment(self.comment, self.by, self.at)))

    def _is_mine(self, mapping: ConceptMapping) -> bool:
        return mapping.author == self.by or not (mapping.author or mapping.is_locked)

    def _with_status(self, mapping: ConceptMapping, status: Status, equivalence: Equivalence | None) -> ConceptMapping:
        equivalence = equivalence or mapping.equivalence
        if not (self._is_mine(mapping) or self.unlock):
            edited = self._unlocked(mapping) if equivalence != mapping.equivalence else mapping
            return self._reviewed(replace(edited, equivalence=equivalence), status)
        if (mapping.standing, mapping.equivalence, mapping.author) != (status, equivalence, self.by):
            mapping = replace(self._unlocked(mapping), status=status, equivalence=equivalence, imported={})
            mapping = replace(mapping, author=self.by, created=mapping.created or self.at, decided=self.at)
        notes = [Comment(self.comment, self.by, self.at)] if self.comment else []
        return replace(mapping, comments=(*mapping.comments, *notes))

    def _reviewed(self, mapping: ConceptMapping, status: Status) -> ConceptMapping:
        """Records this person's vote in place of their earlier one, whose comment is kept."""
        earlier = [Comment(r.comment, r.by, r.at) for r in mapping.reviews if r.by == self.by and r.comment]
        reviews = (*(r for r in mapping.reviews if r.by != self.by), Review(self.by, status, self.at, self.comment))
        return replace(mapping, reviews=reviews, comments=(*mapping.comments, *earlier), imported={})

    def _overruled(self, mapping: ConceptMapping) -> ConceptMapping:
        """Rejects someone else's mapping instead of removing it. Refuses if it stays approved, as rows would double."""
        rejected = replace(self, comment="")._reviewed(mapping, "rejected")
        if rejected.is_approved():
            raise _locked(mapping)
        return rejected

    def _unlocked(self, mapping: ConceptMapping) -> ConceptMapping:
        """Returns the mapping with its reviews turned into comments. Refuses a locked one, unless `unlock` is set."""
        if mapping.is_locked and not self.unlock:
            raise _locked(mapping)
        converted = (
            Comment(f"Reviewed {mapping.concept_id} as {r.status}. {r.comment}".strip(), r.by, r.at)
            for r in mapping.reviews
        )
        return replace(mapping, reviews=(), comments=(*mapping.comments, *converted))


def refuse_others_work(codes: Iterable[Code], by: str) -> None:
    """Refuses to remove codes that someone else has decided on, reviewed or commented on."""

    def others(code: Code) -> set[str]:
        names = [comment.by for comment in every_comment(code.comments, code.mappings)]
        names += (name for m in code.mappings for name in (m.author, *(review.by for review in m.reviews)))
        return set(names) - {by, ""}

    if worked_on := [names for names in map(others, codes) if names]:
        people = listed(sorted(set[str]().union(*worked_on)))
        what = f"that would remove the work of {people} on {counted(len(worked_on), 'code')}"
        raise LockedError(Problem(what, advice="Ask them first, then give --unlock."))


def refuse_weak(mapping: ConceptMapping) -> None:
    """Refuses to approve a low-scoring suggestion that the user did not name, because it is usually wrong."""
    from suture.vocabulary.suggestions import STRONG_SCORE

    is_guess = mapping.concept_id and mapping.standing in PENDING and not mapping.author
    if is_guess and mapping.score is not None and mapping.score < STRONG_SCORE:
        named = " ".join(filter(None, [str(mapping.concept_id), mapping.concept_name]))
        what = f"the suggestion {named} is weak: it scores {mapping.score:.2f}"
        advice = f"If it is right, name it with --concept {mapping.concept_id}, or press its number in a review."
        raise SutureError(Problem(what, advice=advice))


def mass_or_moles(best: Match, *others: Match) -> Match | None:
    """Returns the other of a test's mass and molar forms, if it scores like the best. Labels rarely say which."""

    def test_of(match: Match) -> str:
        return match.concept.concept_name.replace("[Moles/", "[Mass/")

    forms = (o for o in others if test_of(o) == test_of(best) and o.concept.concept_name != best.concept.concept_name)
    possible = (other for other in forms if not is_ruled_out_by_unit(other))
    return next((other for other in possible if best.score - other.score < _CLEAR_LEAD), None)


def _refuse_mass_or_moles(best: Match, *others: Match) -> None:
    if other := mass_or_moles(best, *others):
        both = " and ".join(f"{each.concept.concept_id} {each.concept.concept_name}" for each in (best, other))
        advice = "Check the unit, then name one with --concept ID, or press its number in a review."
        raise SutureError(Problem(f"the suggestions {both} fit almost equally well", advice=advice))


def _locked(mapping: ConceptMapping) -> LockedError:
    what = f"the mapping to {mapping.concept_id} is locked, because it has a review or someone else's comment"
    return LockedError(Problem(what, advice="Ask its reviewers to reject it, or give --unlock."))


def _select_mappings(code: Code, concept_ids: Collection[int]) -> list[ConceptMapping]:
    """Returns the mappings to these concepts. With no ids: those not rejected or invalid, or failing that, all."""
    if absent := set(concept_ids) - {mapping.concept_id for mapping in code.mappings}:
        raise SutureError(Problem(f"the code has no mapping to {min(absent)}"))
    if concept_ids:
        return [mapping for mapping in code.mappings if mapping.concept_id in concept_ids]
    return [mapping for mapping in code.mappings if not mapping.is_set_aside] or list(code.mappings)


def implied_mappings(code: Code, status: Status) -> list[ConceptMapping]:
    """Returns what a decision applies to when it names no concept: the code's targets, or its best suggestion."""
    nothing, standing = ConceptMapping(0, "unchecked"), code.targets
    if status == "ignored" or (status == "flagged" and not standing):
        return [nothing]
    guesses = [m for m in standing if m.imported.get("usagi.mappingStatus") == "AUTO_MAPPED"]
    if status == "approved" and len(guesses) > 1:
        raise SutureError(Problem("the code has several candidates", advice="Name the right one with --concept ID."))
    if status == "approved" and not standing and code.suggestions:
        refuse_weak(mapping_to(code.suggestions[0]))
        _refuse_mass_or_moles(*code.suggestions)
    if meant := standing or [mapping_to(match) for match in code.suggestions[:1]]:
        return meant
    advice = "Name one with --concept ID, or run `suture concepts suggest` first."
    raise SutureError(Problem("the code has no target and no suggestion", advice=advice))


def _is_replaced(
    old: ConceptMapping, code: Code, status: Status, chosen: Sequence[ConceptMapping], others: Others
) -> bool:
    """Whether the chosen mappings replace `old`. A new main target also replaces the old one's value and unit."""
    if old.is_set_aside or status not in ("approved", "ignored"):
        return False
    main = {mapping.concept_id for mapping in chosen if mapping.relationship == "Maps to"}
    if others == "replace all":
        return True
    if others == "keep" and status == "approved":
        return bool(main) and not old.concept_id
    before = {m.concept_id for m in code.mappings if m.relationship == "Maps to" and not m.is_set_aside}
    is_new = bool(main and before - {0} and not main & before)
    return is_new or old.relationship in {mapping.relationship for mapping in chosen}
