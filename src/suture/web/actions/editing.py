"""Lists and changes the steps in pipeline.yaml, keeping its comments and layout. An edit is checked first."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from suture.core.errors import PipelineError, Problem, SutureError, listed
from suture.core.schema import fold
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import PIPELINE_FILE
from suture.steps.base import Footprint, Step
from suture.steps.forms import Question
from suture.web.actions.files import EditedFile, editable_path, open_file, save_file
from suture.web.actions.yaml_text import (
    item_text,
    with_item_added,
    with_item_moved,
    with_item_removed,
    with_value,
    without_key,
)

NAME = Question("name", "Name")
DESCRIPTION = Question("description", "Description", is_required=False)
_one_at_a_time = Lock()


class ReplacesRowsError(PipelineError):
    """An edit would make a step delete the rows that earlier steps write. It is saved only if the user confirms it."""


class StepOutline(NamedTuple):
    name: str
    kind: str
    enabled: bool
    description: str | None
    file: str
    """The step's script, query, rules or model file, or pipeline.yaml if it has none."""
    line: int | None
    reads: list[str]
    """The source tables that it reads, as source.NAME."""
    writes: list[str]
    builds_on: list[str]
    """The target tables that its rows come from, without the CDM's and the likes of person_ids if it has a source."""


def outline_steps(folder: Path) -> tuple[list[StepOutline], list[Problem]]:
    """Returns an outline of every step, including invalid ones, and the problems found in them."""
    pipeline = PipelineDefinition(folder)
    planned, problems = pipeline.examine()
    footprints, outlines = {each.name: each.footprint for each in planned}, []
    cdm_tables = pipeline.project.cdm.tables if pipeline.project.cdm else {}
    for position, step in enumerate(pipeline.file.steps):
        footprint = footprints.get(step.name) or Footprint()
        file = step.main_file or _query_file(step, pipeline)
        place = (file, None) if file else (PIPELINE_FILE, pipeline.yaml.line("steps", position))
        tables = sorted(footprint.reads | footprint.scans)
        reads = [str(table) for table in tables if table.role == "source"]
        used = (name for role, name in tables if role == "target" and name not in footprint.writes)
        builds_on = [name for name in used if not (reads and (name in cdm_tables or name.endswith("_ids")))]
        about = step.name, step.kind, step.enabled, step.description
        outlines.append(StepOutline(*about, *place, reads, list(footprint.writes), builds_on))
    return outlines, problems


def _query_file(step: Step, pipeline: PipelineDefinition) -> str | None:
    with suppress(SutureError):
        if query := step.source_query(pipeline.project):
            return query.file
    return None


class PipelineEdit:
    """pipeline.yaml as it was opened, and the `text` that is to replace it."""

    def __init__(self, folder: Path) -> None:
        self.opened = open_file(folder, PIPELINE_FILE)
        self.text = self.opened.text
        self.before = PipelineDefinition(folder, text=self.text)

    def position(self, name: str) -> int:
        if name not in (names := [step.name for step in self.before.file.steps]):
            raise PipelineError(Problem(f"there is no step '{name}'", PIPELINE_FILE, advice="Reload the page."))
        return names.index(name)

    def after(self) -> PipelineDefinition:
        try:
            return PipelineDefinition(self.before.folder, text=self.text)
        except SutureError as error:
            raise refusal(*error.problems) from None


@contextmanager
def editing_pipeline(folder: Path) -> Iterator[PipelineEdit]:
    """Saves the edit if the block succeeds."""
    with _one_at_a_time:
        yield (edit := PipelineEdit(folder))
        save_file(folder, edit.opened, edit.text)


def refusal(*problems: Problem) -> PipelineError:
    """Returns the error for an edit that is not saved. It names no lines, since the file does not have them."""
    return PipelineError(
        *(Problem(f"nothing was changed, because {each.what}", advice=each.advice) for each in problems)
    )


def new_problems(before: list[Problem], after: list[Problem]) -> list[Problem]:
    known = {problem.what for problem in before}
    return [problem for problem in after if problem.what not in known]


def enable_step(folder: Path, name: str, enabled: bool) -> None:
    with editing_pipeline(folder) as edit:
        edit.text = with_value(edit.text, ["steps", edit.position(name), "enabled"], enabled)


def move_step(folder: Path, name: str, *, by: int) -> None:
    """Moves a step down by this many places, or up if that is negative. It stops at the end of the list."""
    with editing_pipeline(folder) as edit:
        position = edit.position(name)
        edit.text = with_item_moved(edit.text, "steps", position, max(position + by, 0))


def remove_step(folder: Path, name: str) -> None:
    """Removes a step and the comments just above it. Its script, rules or model file stays."""
    with editing_pipeline(folder) as edit:
        edit.text = with_item_removed(edit.text, "steps", edit.position(name))
        _refuse_new_problems(edit.before, edit.after())


def add_step(folder: Path, step: dict[str, Any], *, may_replace_rows: bool = False) -> None:
    """Adds a step at the end, and creates its script, rules or model file if that does not exist."""
    with editing_pipeline(folder) as edit:
        _check_name(step["name"], edit)
        edit.text = with_item_added(edit.text, "steps", step)
        added = (after := edit.after()).file.steps[-1]
        needs_file = added.main_file and not editable_path(folder, added.main_file).exists()
        # A step's first file is only a start, so its problems are expected.
        if not needs_file:
            _refuse_new_problems(edit.before, after)
        if not may_replace_rows:
            _refuse_replacing(after, len(after.file.steps) - 1, set(added.replaced_tables()))
        if needs_file:
            save_file(folder, EditedFile(added.main_file, "", None), added.form().file_text)


def change_step(folder: Path, name: str, answers: Mapping[Question, Any], *, may_replace_rows: bool = False) -> None:
    """Writes these answers to a step's form, which may rename the step. A blank answer removes its setting."""
    with editing_pipeline(folder) as edit:
        position = edit.position(name)
        if NAME in answers:
            _check_name(answers[NAME], edit, position)
        for question, answer in answers.items():
            place: list[str | int] = ["steps", position, *question.place.split(".")]
            if answer:
                edit.text = with_value(edit.text, place, question.setting(answer))
            elif _value_at(edit.before.yaml.data, place) is not None:
                edit.text = without_key(edit.text, place)
        _refuse_new_problems(edit.before, after := edit.after())
        if not may_replace_rows:
            was, now = (set(each.file.steps[position].replaced_tables()) for each in (edit.before, after))
            _refuse_replacing(after, position, now - was)


def _check_name(name: str, edit: PipelineEdit, own_position: int | None = None) -> None:
    try:
        TypeAdapter(Step).validate_python({"name": name})
    except ValidationError:
        advice = "Start with a letter or digit, and use at most 100 letters, digits, spaces, dots, _ and -."
        raise PipelineError(Problem("a step cannot have that name", advice=advice)) from None
    if any(fold(step.name) == fold(name) for n, step in enumerate(edit.before.file.steps) if n != own_position):
        raise PipelineError(Problem(f"there is a step '{name}' already", advice="Choose another name."))


def _refuse_new_problems(before: PipelineDefinition, after: PipelineDefinition) -> None:
    if problems := new_problems(before.examine()[1], after.examine()[1]):
        raise refusal(*problems)


def _refuse_replacing(pipeline: PipelineDefinition, position: int, tables: set[str]) -> None:
    earlier = {step.name for step in pipeline.file.steps[:position]}
    for table in sorted(tables):
        if writers := [p.name for p in pipeline.examine()[0] if p.name in earlier and table in p.footprint.writes]:
            what = f"this step would delete all the rows in target.{table} that earlier steps write: {listed(writers)}"
            advice = "To keep them, load into a table of another name, and add its rows with an INSERT in a script."
            raise ReplacesRowsError(Problem(what, advice=advice))


class StepForm(NamedTuple):
    title: str
    answers: dict[Question, str | list[str]]
    """The questions that the form can ask about this step, with their present answers."""
    written: str
    """The step's lines in pipeline.yaml, with the comments just above them."""
    line: int | None

    @property
    def settings(self) -> str:
        return re.sub(r"\A(#.*\n)*", "", self.written)

    @property
    def comments(self) -> list[str]:
        """The comments above the step, where a draft puts its evidence. An indented line goes on from the last."""
        above = self.written.removesuffix(self.settings)
        return [line.lstrip("# ") for line in re.sub(r"\n#  +", " ", above).splitlines()]


def step_form(folder: Path, name: str) -> StepForm:
    edit = PipelineEdit(folder)
    position = edit.position(name)
    step, written = edit.before.file.steps[position], edit.before.yaml.data["steps"][position]
    with_defaults, answers = step.model_dump(by_alias=True), dict[Question, str | list[str]]()
    for question in (NAME, DESCRIPTION, *step.form().questions):
        place = question.place.split(".")
        if not isinstance(_value_at(written, place[:-1]), dict):
            continue
        setting = _value_at(written, place) or _value_at(with_defaults, place)
        if (answer := question.answer_for(setting) if setting else "") or (answer == "" and not question.is_required):
            answers[question] = answer
    text = item_text(edit.text, "steps", position)
    return StepForm(step.form().title, answers, text, edit.before.yaml.line("steps", position))


def _value_at(value: Any, place: list[Any]) -> Any:
    for part in place:
        value = value.get(part) if isinstance(value, dict) else value[part] if isinstance(part, int) else None
    return value
