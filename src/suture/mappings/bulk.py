"""Approves or ignores many codes at once: first a plan to look at, then exactly what it showed."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

from suture.core.display import counted
from suture.core.privacy.names import is_a_name
from suture.mappings.decisions import UserAction, mapping_to, mass_or_moles, user_name
from suture.mappings.effects import outcome
from suture.mappings.fitting import misfit
from suture.mappings.model import PENDING, Code, ConceptMapping
from suture.mappings.profiles import FEWEST_PATIENTS
from suture.mappings.project import MappingProject
from suture.mappings.usage import CodeUsage

BulkStatus = Literal["approved", "ignored"]
MIN_SCORE = 0.9
_WORDS_OF_A_NOTE = 3


class PlannedCode(NamedTuple):
    code: Code
    targets: Sequence[ConceptMapping]
    """What is approved. For a code to ignore, the concepts that its rows keep all the same."""

    @property
    def score(self) -> float | None:
        return min((target.score for target in self.targets if target.score is not None), default=None)

    @property
    def target_names(self) -> str:
        return "; ".join(target.words for target in self.targets)


class BulkPlan(NamedTuple):
    status: BulkStatus
    codes: Sequence[PlannedCode]
    left_out: dict[str, int]
    """How many codes need a look of their own, by reason."""

    @property
    def size(self) -> str:
        """The planned codes and their rows, in words."""
        rows = sum(each.code.rows or 0 for each in self.codes)
        is_known = all(each.code.rows is not None for each in self.codes)
        return counted(len(self.codes), "code") + f" with {counted(rows, 'row')}" * is_known

    @property
    def notes(self) -> list[str]:
        return [f"Codes left out because {reason}: {codes:,}." for reason, codes in self.left_out.items()]

    def done(self, decided: int) -> str:
        """Words the result of `apply_bulk`."""
        changed = len(self.codes) - decided
        left = f" Codes left alone because someone changed them meanwhile: {changed:,}." * bool(changed)
        return f"{self.status.title()} {counted(decided, 'code')}.{left}"


def plan_bulk(
    project: MappingProject, status: BulkStatus, codes: Sequence[Code], *, min_score: float = MIN_SCORE
) -> BulkPlan:
    """Plans the decision for those of the codes that nobody has decided on. It changes nothing."""
    planned, left_out = [], Counter[str]()
    project.usage().in_vocabulary(codes)
    for code in codes:
        if _has_been_looked_at(code):
            left_out["someone has decided or commented on them"] += 1
        elif status == "ignored" and _may_be_about_someone(code):
            left_out["they may be a name or a note about a patient, and a decided code is shared"] += 1
        elif status == "ignored":
            planned.append(PlannedCode(code, outcome(project, code).main))
        elif reason := _obstacle(project, each := PlannedCode(code, _best_guess(code)), min_score):
            left_out[reason] += 1
        else:
            planned.append(each)
    return BulkPlan(status, planned, dict(left_out))


def apply_bulk(project: MappingProject, plan: BulkPlan, *, by: str | None = None, comment: str = "") -> int:
    """Saves a plan as one change, and returns how many codes it decided. One that has changed since is left alone."""
    act, usage, decided = UserAction(user_name(by), comment.strip()), project.usage(), []
    with project.writing():
        now = project.find([each.code.key for each in plan.codes], suggestions=False)
        for seen, targets in plan.codes:
            approved = targets if plan.status == "approved" else ()
            code = now.get(seen.key)
            # The pipeline may have changed since the plan was made, and with it the code's column.
            is_as_seen = code and (code.mappings, code.comments) == (seen.mappings, seen.comments)
            if code and is_as_seen and (not approved or _fits(usage, code, approved)):
                decided.append(act.decide(code, plan.status, approved))
        project.store(decided, act.by, plan.status)
    return len(decided)


def _has_been_looked_at(code: Code) -> bool:
    has_a_name = any(comment.by for comment in code.comments) or any(m.author or m.is_locked for m in code.mappings)
    return has_a_name or code.status not in PENDING


def _may_be_about_someone(code: Code) -> bool:
    is_rare = (code.profile.patients or code.rows or 0) < FEWEST_PATIENTS
    return (is_rare and len(code.code.split()) >= _WORDS_OF_A_NOTE) or is_a_name(code.code) or is_a_name(code.label)


def _best_guess(code: Code) -> list[ConceptMapping]:
    return code.targets or [mapping_to(match) for match in code.suggestions[:1]]


def _obstacle(project: MappingProject, planned: PlannedCode, min_score: float) -> str | None:
    code, targets = planned
    if not targets:
        return "they have no suggestion"
    if (planned.score or 0) < min_score:
        return f"they score under {min_score:g}"
    if outcome(project, code).main:
        return "their rows already have a concept, which this would replace"
    is_suggestion = targets[0] not in code.mappings
    if sum(m.relationship == "Maps to" for m in targets) > 1 or (is_suggestion and mass_or_moles(*code.suggestions)):
        return "two concepts fit them almost equally well"
    return None if _fits(project.usage(), code, targets) else "their suggestion cannot go in their column"


def _fits(usage: CodeUsage, code: Code, targets: Sequence[ConceptMapping]) -> bool:
    after = UserAction("anyone").decide(code, "approved", targets)
    return not misfit(after, usage.column(code), [target.target for target in targets])
