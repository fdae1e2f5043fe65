"""What every part of a draft has: the evidence for it, and the questions that keep its step disabled."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from suture.core.errors import listed


@dataclass(eq=False, kw_only=True)
class Choice:
    evidence: list[str] = field(default_factory=list)
    """Sentences for the step's comment. They have names and shares, and never a value or a count of rows."""
    questions: list[str] = field(default_factory=list)
    side_questions: list[str] = field(default_factory=list)
    """These keep no step disabled, since what the step loads is right whatever the answer."""

    def adopt(self, part: "Choice") -> None:
        self.evidence += part.evidence
        self.questions += part.questions
        self.side_questions += part.side_questions


def percent(share: float) -> str:
    """Rounds down, so that "all" means all."""
    return "all" if share >= 1 else f"{int(share * 100)}%" if share >= 0.01 or not share else "under 1%"


def either(things: Sequence[object], word: str = "or") -> str:
    *first, last = map(str, things)
    return f"{listed(first)} {word} {last}" if first else last
