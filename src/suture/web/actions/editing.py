"""Lists and changes the steps in pipeline.yaml, keeping its comments and layout."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from suture.core.errors import PipelineError, Problem
from suture.core.schema import fold
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.yaml_model import any_step
from suture.steps.base import Step
from suture.web.actions.files import EditedFile, editable_path, open_file, save_file
from suture.web.actions.yaml_text import with_item_added, with_items_swapped, with_value


class StepOutline(NamedTuple):
    name: str
    kind: str
    enabled: bool
    description: str | None
    file: str
    """The step's script, rules or model file, or pipeline.yaml if it has none."""
    line: int | None
    reads: list[str]
    writes: list[str]


def outline_steps(folder: Path) -> tuple[list[StepOutline], list[Problem]]:
    """Returns an outline of every step, including invalid ones, and the problems found in them."""
    pipeline = PipelineDefinition(folder)
    planned, problems = pipeline.examine()
    footprints, outlines = {each.name: each.footprint for each in planned}, []
    for position, step in enumerate(pipeline.file.steps):
        footprint = footprints.get(step.name)
        place = (step.main_file, None) if step.main_file else (PIPELINE_FILE, pipeline.yaml.line("steps", position))
        reads = sorted(str(n) for n in footprint.reads | footprint.scans if n.role == "source") if footprint else []
        about = step.name, step.kind, step.enabled, step.description
        outlines.append(StepOutline(*about, *place, reads, list(footprint.writes) if footprint else []))
    return outlines, problems


def _edit(folder: Path, name: str, change: Callable[[str, int, list[Step]], str]) -> None:
    opened, steps = open_file(folder, PIPELINE_FILE), list(PipelineDefinition(folder).file.steps)
    if name not in (names := [step.name for step in steps]):
        raise PipelineError(Problem(f"there is no step '{name}'", PIPELINE_FILE, advice="Reload the page."))
    save_file(folder, opened, change(opened.text, names.index(name), steps))


def enable_step(folder: Path, name: str, enabled: bool) -> None:
    _edit(folder, name, lambda text, at, _: with_value(text, ["steps", at, "enabled"], enabled))


def move_step(folder: Path, name: str, *, later: bool) -> None:
    """Moves a step one place up or down. It stays where it is if it is already at that end."""

    def moved(text: str, at: int, steps: list[Step]) -> str:
        first = at if later else at - 1
        return with_items_swapped(text, "steps", first) if 0 <= first < len(steps) - 1 else text

    _edit(folder, name, moved)


def map_field(folder: Path, name: str, target: str, source: str | None) -> None:
    """Sets or clears the source column of a load step's `target` column, keeping any recode or type."""

    def mapped(text: str, at: int, steps: list[Step]) -> str:
        if not (place := steps[at].mapping_place(target, source)):
            advice = "Change it in the editor, so that nothing written there is lost."
            raise PipelineError(Problem(f"'{target}' is more than a plain copy", PIPELINE_FILE, advice=advice))
        return with_value(text, ("steps", at, *place), source)

    _edit(folder, name, mapped)


def add_step(folder: Path, step: dict[str, Any]) -> None:
    """Adds a step at the end, and creates its script, rules or model file if that does not exist."""
    opened, pipeline = open_file(folder, PIPELINE_FILE), PipelineDefinition(folder)
    if fold(name := step["name"]) in {fold(each.name) for each in pipeline.file.steps}:
        raise PipelineError(Problem(f"there is a step '{name}' already", advice="Choose another name."))
    try:
        checked: Step = TypeAdapter(any_step()).validate_python(step)
    except ValidationError as error:
        errors = error.errors(include_input=False)
        raise PipelineError(*(Problem(each["msg"], place=str(each["loc"][-1])) for each in errors)) from None
    text = with_item_added(opened.text, "steps", step)
    if checked.main_file and not editable_path(folder, checked.main_file).exists():
        save_file(folder, EditedFile(checked.main_file, "", None), checked.form().file_text)
    save_file(folder, opened, text)
