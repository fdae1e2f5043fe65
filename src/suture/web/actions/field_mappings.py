"""Changes which source column fills a column of a load step, and leaves the table's other columns as they are."""

from pathlib import Path

from suture.core.errors import PipelineError, Problem
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.options import RunOptions
from suture.pipeline.validation import Validation, dry_run
from suture.steps.base import Step
from suture.steps.load.matching import FieldMapping
from suture.web.actions.editing import editing_pipeline, new_problems, refusal
from suture.web.actions.yaml_text import with_value


def matched_columns(pipeline: PipelineDefinition) -> Validation:
    """Returns how each load step matches its columns, and the problems that a dry run finds."""
    found = Validation()
    if any(step.maps_columns for step in pipeline.file.steps):
        with found.collecting():
            steps, found.problems = pipeline.examine()
            dry_run(pipeline, steps, RunOptions(), found)
    return found


def map_field(folder: Path, name: str, target: str, source: str | None) -> Validation:
    """Sets or clears the source of the column `target`, keeping any recode or type. Returns the new matches.

    It refuses a change that would give the pipeline a new problem.
    """
    with editing_pipeline(folder) as edit:
        position = edit.position(name)
        step, before = edit.before.file.steps[position], matched_columns(edit.before)
        edit.text = _with_source(edit.text, position, step, target, source)
        after = matched_columns(edit.after())
        # A table with no definition takes its columns from the source, where a mapping renames a column.
        was, now = _fields(before, name), _fields(after, name)
        taken = [field for field in was.values() if field.target != target and field.sources == (source,)]
        freed = [column for column in now if column not in was]
        if any(field.target not in now for field in taken) or freed:
            text = edit.opened.text
            for field in (field for field in taken if field.target not in now):
                text = _with_source(text, position, step, field.target, source)
            if freed:
                keys, value = step.ignoring(freed)
                text = with_value(text, ("steps", position, *keys), value)
            edit.text = _with_source(text, position, step, target, source)
            after = matched_columns(edit.after())
        if problems := new_problems(before.problems, after.problems):
            raise refusal(*problems)
    return after


def _fields(found: Validation, step: str) -> dict[str, FieldMapping]:
    return {field.target: field for field in found.mappings[step].fields} if step in found.mappings else {}


def _with_source(text: str, position: int, step: Step, target: str, source: str | None) -> str:
    if not (place := step.mapping_place(target, source)):
        advice = "Change it in the editor, so that nothing written there is lost."
        raise PipelineError(Problem(f"'{target}' is more than a plain copy", PIPELINE_FILE, advice=advice))
    return with_value(text, ("steps", position, *place), source)
