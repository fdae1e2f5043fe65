"""Scenarios, which are named sets of parameter values, and the columns that keep their results apart."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

DEFAULT = "default"
"""The scenario of a run that names none, and the study of a scenario that is in none."""
STUDY, SCENARIO = "studyname", "scenarioname"
RUNS_TABLE, VALUES_TABLE = "scenario_runs", "scenario_values"

Scope = Literal["model", "study", "scenario"]
"""How much of a table is meant: all of it, one study's rows, or one scenario's."""
SCOPES: tuple[Scope, ...] = ("model", "study", "scenario")

LABELS: Mapping[Scope, tuple[str, ...]] = {"model": (), "study": (STUDY,), "scenario": (STUDY, SCENARIO)}
"""The columns added to the results of a step that runs once for each study or scenario. The last tells runs apart."""


def repeated_name(step: str, label: str) -> str:
    """Names the copy of a repeated step that runs for one scenario or study, as in `score [low]`."""
    return step if label == DEFAULT else f"{step} [{label}]"


def step_name(repeated: str) -> str:
    """Returns a step's name as pipeline.yaml has it, without the scenario or study."""
    return repeated.partition(" [")[0]


def label_of(repeated: str) -> str:
    """Returns the scenario or study in a repeated step's name."""
    return repeated.partition(" [")[2].removesuffix("]") or DEFAULT


RowFilter = tuple[str, str] | None
"""The column and value that select one scenario's or study's rows. None selects all rows."""


class Scenario(NamedTuple):
    name: str = DEFAULT
    study: str = DEFAULT
    values: Mapping[str, object] = {}
    """The parameters that this scenario overrides."""

    @property
    def labels(self) -> dict[str, str]:
        return {STUDY: self.study, SCENARIO: self.name}


def wider(one: Scope, other: Scope) -> Scope:
    return min(one, other, key=SCOPES.index)


def narrowest(scopes: list[Scope]) -> Scope:
    return max(scopes, key=SCOPES.index, default=SCOPES[0])


def varied(scenarios: Mapping[str, Scenario]) -> set[str]:
    """The parameters that any scenario sets."""
    return {name for scenario in scenarios.values() for name in scenario.values}
