"""What a draft tells its user: the steps, the open questions and the tables that it left out."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from suture.core.display import Blocks, Line, Table, counted, displayed, note_lines
from suture.drafting.choices import either

QUESTIONS_HEADING = "# Questions that the data leaves open."
"""Starts the comment in pipeline.yaml that lists them, where the workbench finds them again."""


class DraftedStep(NamedTuple):
    name: str
    reads: Sequence[str]
    enabled: bool


class Question(NamedTuple):
    text: str
    steps: Sequence[str]
    """The steps that are disabled until it is answered."""

    def __str__(self) -> str:
        return f"{self.text} Then enable {either(self.steps, 'and')}." if self.steps else self.text


@displayed
class Draft(NamedTuple):
    steps: Sequence[DraftedStep]
    questions: Sequence[Question]
    unplaced: Mapping[str, str]
    """The tables that no step reads, each with the reason."""
    local_codes: int
    """How many codes were added to the mapping project."""
    notes: Sequence[str]

    @property
    def headline(self) -> str:
        enabled = sum(step.enabled for step in self.steps)
        return f"{enabled} of {counted(len(self.steps), 'step')} enabled, {counted(len(self.questions), 'question')}."

    def summary(self) -> Blocks:
        yield from note_lines(self.notes)
        rows = [(step.name, ", ".join(step.reads), "enabled" if step.enabled else "disabled") for step in self.steps]
        yield Table(("step", "reads", "state"), rows)
        if self.unplaced:
            yield from ("", Table(("not placed", "why"), list(self.unplaced.items())))
        if self.questions:
            yield from ("", Line("Questions that the data leaves open:", "bold"))
            yield from (f"{number}. {question}" for number, question in enumerate(self.questions, 1))
        if self.local_codes:
            codes = counted(self.local_codes, "local code")
            yield from ("", f"The mapping project has {codes}. To give them concepts: suture concepts review")
