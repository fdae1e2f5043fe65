"""The errors that Suture raises on purpose. None of them quotes a cell's value."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

MOST_PROBLEMS_SHOWN = 50


class Problem(NamedTuple):
    """One thing that is wrong: what, where, and what to do about it."""

    what: str
    file: str | None = None
    line: int | None = None
    place: str | None = None
    """Where in the file, other than by line: a JSON path or a column."""
    advice: str | None = None

    def __str__(self) -> str:
        where = ", ".join(part for part in (self.file, self.line and f"line {self.line}", self.place) if part)
        return (f"{where}: " if where else "") + f"{self.what}." + (f" {self.advice}" if self.advice else "")


class SutureError(Exception):
    """A refusal or failure that the user can act on, with every problem that was found."""

    private: str | None = None
    """The full message of an engine or a model. It may quote a cell, so show it on a terminal and never log it."""

    def __init__(self, *problems: Problem | str, epilogue: str | None = None) -> None:
        super().__init__(*problems)
        self.epilogue = epilogue
        self.problems = tuple(dict.fromkeys(Problem(p) if isinstance(p, str) else p for p in problems))

    def __str__(self) -> str:
        lines = [f"{len(self.problems):,} problems:", *(f"  - {p}" for p in self.problems[:MOST_PROBLEMS_SHOWN])]
        if len(self.problems) > MOST_PROBLEMS_SHOWN:
            lines.append(f"  ... and {len(self.problems) - MOST_PROBLEMS_SHOWN:,} more")
        if len(self.problems) == 1:
            lines = [str(self.problems[0])]
        return "\n".join(filter(None, [*lines, self.epilogue]))


class InputError(SutureError):
    """An input cannot be read, or can be read in more than one way."""


class NotATableError(InputError):
    """A file holds a document, or is in a format that Suture does not read."""


class RulesError(SutureError):
    """A rules file is malformed, or does not fit the inputs or the CDM."""


class PipelineError(SutureError):
    """A pipeline is malformed, or cannot run as it is bound."""


class OutdatedResultsError(PipelineError):
    """A step would use a scenario's outdated results, so a run with other options is needed."""

    options = ""
    """Those options, as they are typed."""


class ScriptError(SutureError):
    """A user's SQL is refused, or failed."""

    is_about_sql = False
    """Whether the engine refused the text itself, before it read any row. The transaction can then go on."""


class OutputError(SutureError):
    """The result cannot be written where it was asked for."""


class EngineError(SutureError):
    """The database engine refused or failed a statement."""


class RejectedRowsError(SutureError):
    """More rows were rejected than the run allows."""


class ChecksFailedError(SutureError):
    """The work was done, but its result failed a check."""


def did_you_mean(name: str, candidates: Iterable[str]) -> str | None:
    """Returns advice that names the candidate closest to `name`, if any is close."""
    near = near_name(name, candidates)
    return near and f"Did you mean '{near}'?"


def near_name(name: str, candidates: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    by_folded = {candidate.casefold(): candidate for candidate in candidates}
    folded = name.casefold()
    close = get_close_matches(folded, by_folded, n=1) or [
        other for other in by_folded if min(len(other), len(folded)) > 2 and (other in folded or folded in other)
    ]
    return by_folded[close[0]] if close else None


def listed(names: Sequence[str], most: int = 12) -> str:
    """Joins names for a message, and shortens the list if it is long."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
