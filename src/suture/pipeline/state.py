"""What a target knows of the pipelines that write it. It is kept in the target, and changes with it in one commit."""

import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from suture.errors import OutputError, Problem

STATE_FORMAT = 1

Hold = Literal["made", "filled", "kept"]
"""On a rerun, a table that the pipeline made is dropped, one that it filled is emptied, and one that it keeps stays."""


@dataclass
class DoneStep:
    definition: str
    inputs: str
    writes: list[str]


@dataclass
class TargetState:
    """One pipeline's share of the state."""

    holds: dict[str, Hold] = field(default_factory=dict)
    done: dict[str, DoneStep] = field(default_factory=dict)
    """The steps whose results are in the tables, in the order that they ran."""
    memory: dict[str, Any] = field(default_factory=dict)
    """What steps keep from run to run, by step name."""
    fresh: list[str] = field(default_factory=list)
    """The steps that `run` has done."""
    run: str | None = None
    """The id of the run that wrote this."""
    unlisted: list[str] = field(default_factory=list)
    """What is held but was no table, view or sequence when it was published: a macro, say, or a dropped table."""

    @classmethod
    def read(cls, text: str | None, pipeline: str) -> "TargetState":
        own = _pipelines(text).get(pipeline, {})
        done = {name: DoneStep(**step) for name, step in own.get("done", {}).items()}
        known: dict[str, Any] = {name: own[name] for name in cls.__dataclass_fields__ if name in own}
        return replace(cls(**known), done=done)

    def for_new_run(self, run: str | None, present: Collection[str]) -> "TargetState":
        """A table that now has an unlisted name was made by someone else."""
        holds = {
            name: hold
            for name, hold in self.holds.items()
            if (name not in self.unlisted if name in present else hold == "made")
        }
        return TargetState(holds, dict(self.done), dict(self.memory), run=run)

    def let_go_of_loaded(self, tables: Collection[str], is_empty: Callable[[str], bool]) -> None:
        """A CDM table that no step wrote, and that has rows all the same, is the site's: its vocabulary, say."""
        for name in self.held("made").intersection(tables) - self.written_by(self.done):
            if not is_empty(name):
                del self.holds[name]

    def written_by(self, steps: Iterable[str]) -> set[str]:
        return {table for name in steps for table in self.done[name].writes}

    def release(self, standing: Collection[str]) -> None:
        """Lets go of what no step writes any more, but for the CDM's own tables and those that are kept."""
        ours = self.written_by(self.done) | self.held("kept") | self.held("made").intersection(standing)
        self.holds = {name: hold for name, hold in self.holds.items() if name in ours}
        self.unlisted = [name for name in self.holds if name not in standing]

    def written_into(self, text: str | None, pipeline: str) -> str:
        """The whole state with this share in it. A table has one holder, so others lose what this one took over."""
        pipelines = _pipelines(text)
        for other in pipelines.values():
            other["holds"] = {name: hold for name, hold in other["holds"].items() if name not in self.holds}
        return json.dumps({"format": STATE_FORMAT, "pipelines": pipelines | {pipeline: self}}, default=vars)

    def held(self, hold: Hold) -> set[str]:
        return {name for name, own in self.holds.items() if own == hold}


def _pipelines(text: str | None) -> dict[str, Any]:
    try:
        state: dict[str, Any] = json.loads(text) if text else {"format": STATE_FORMAT, "pipelines": {}}
        if state["format"] == STATE_FORMAT:
            return dict(state["pipelines"])
    except (ValueError, KeyError, TypeError):
        raise OutputError(
            Problem("the target's record of its pipelines is damaged", advice="Restore the target.")
        ) from None
    raise OutputError(Problem("a newer Suture wrote this target", advice="Upgrade Suture."))
