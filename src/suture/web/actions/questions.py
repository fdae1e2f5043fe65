"""Reads a draft's open questions from the comment at the top of pipeline.yaml, and marks them as answered there."""

import re
from pathlib import Path
from typing import NamedTuple

from suture.drafting.draft import QUESTIONS_HEADING
from suture.pipeline.folder import PIPELINE_FILE
from suture.web.actions.editing import editing_pipeline
from suture.web.actions.files import open_file

_ANSWERED = "(answered) "
_BLOCK = re.compile(rf"^{re.escape(QUESTIONS_HEADING)}.*\n((?:#   .*\n)*)", re.MULTILINE)
_QUESTION = re.compile(rf"^#   (\d+)\. ((?:{re.escape(_ANSWERED)})?)(.*\n(?:#    .*\n)*)", re.MULTILINE)


class DraftQuestion(NamedTuple):
    number: int
    words: str
    is_answered: bool
    line: int

    @property
    def steps_to_enable(self) -> list[str]:
        _, found, names = self.words.rpartition(" Then enable ")
        return re.split(", | and ", names.removesuffix(".")) if found else []

    @property
    def table(self) -> str | None:
        """The source table that it is about, as source.NAME, if the first name in it is one."""
        return next((f"source.{name}" for name in re.findall("`([^`]+)`", self.words)), None)

    @property
    def scripts(self) -> list[str]:
        return re.findall(r"\bscripts/[\w-]+\.sql\b", self.words)


def _matches(text: str) -> list[re.Match[str]]:
    block = _BLOCK.search(text)
    return list(_QUESTION.finditer(text, *block.span(1))) if block else []


def draft_questions(folder: Path) -> list[DraftQuestion]:
    text = open_file(folder, PIPELINE_FILE).text
    return [
        DraftQuestion(
            int(match[1]),
            " ".join(match[3].replace("\n#", " ").split()),
            bool(match[2]),
            text.count("\n", 0, match.start()) + 1,
        )
        for match in _matches(text)
    ]


def mark_question(folder: Path, number: int, is_answered: bool) -> None:
    with editing_pipeline(folder) as edit:
        for match in [match for match in _matches(edit.text) if int(match[1]) == number][:1]:
            edit.text = edit.text[: match.start(2)] + _ANSWERED * is_answered + edit.text[match.end(2) :]
