"""Finds what a pipeline's author may have typed about a patient: ids in its SQL and settings, and comments."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from suture.core.errors import SutureError
from suture.core.privacy import comment_lines, names_someone, redacted, without_ids
from suture.core.privacy.identifying_literals import identifying_literals
from suture.core.privacy.names import is_a_name, names_among
from suture.core.schema import ReadOptions
from suture.core.sql.script import Script, ScriptStatement
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import PIPELINE_FILE
from suture.readers.inputs import open_table


class LinesToReview(NamedTuple):
    """The places in one file that may identify a patient."""

    file: str
    literals: list[int]
    """Lines with a person's name, or a constant that is compared with an identifying column."""
    comments: list[int]
    columns: Sequence[str] = ()
    """In a data file, the columns that are named like an id or a personal detail."""


def private_literals(pipeline: PipelineDefinition) -> set[str]:
    """The constants that any step compares with an identifying column, or recodes in one.

    For a parameter that is compared with one, they are `$name` and each value that pipeline.yaml gives it.
    """
    sql, statements, recoded = pipeline.project.sql, list[ScriptStatement](), set[str]()
    scripts = {step.main_file: step for step in pipeline.project.steps if step.is_sql_script}
    for file in _sql_files(pipeline):
        with suppress(SutureError):
            script = scripts[file].sql_script(pipeline.project) if file in scripts else None
            statements += (script or Script(pipeline.project.text(file), file, sql)).statements
    for key, settings in _mappings("", pipeline.file.model_dump(by_alias=True, exclude_defaults=True)):
        for text in (settings[name] for name in ("filter", "sql", "query") if isinstance(settings.get(name), str)):
            with suppress(SutureError):
                is_query = re.match(r"(?is)(\s|--.*?\n|/\*.*?\*/)*(select|with|from)\b", text)
                statements += Script(text if is_query else f"SELECT (\n{text}\n)", PIPELINE_FILE, sql).statements
        if names_someone(key) or names_someone(str(settings.get("from", ""))):
            recoded |= {str(value) for pair in (settings.get("recode") or {}).items() for value in pair if value}
        recoded |= names_among(map(str, settings.get("recode") or ()))
    models = pipeline.project.cdm.tables if pipeline.project.cdm else {}
    tables = {name: list(model.columns) for name, model in models.items()}
    literals = identifying_literals(statements, sql, tables, _person_columns(pipeline))
    for parameters in (pipeline.file.parameters, *filter(None, pipeline.file.scenarios.values())):
        for value in (str(value) for name, value in parameters.items() if f"${name}" in literals):
            # A parameter may hold a list of ids.
            literals |= {value, *re.split(r"[,;|\s]+", value)} - {"", "0"}
    return literals | recoded


def _person_columns(pipeline: PipelineDefinition) -> Iterator[str]:
    """Yields the columns that the pipeline takes for persons' ids, whatever they are called."""
    for step in pipeline.project.steps:
        with suppress(SutureError):
            yield from (column for _, column in step.person_columns(pipeline.project))
    if excluded := pipeline.file.exclude_persons:
        yield excluded.column


def lines_to_review(pipeline: PipelineDefinition) -> list[LinesToReview]:
    """Finds what to review before sharing: identifying constants, SQL comments, and id columns in data files."""
    literals, dialect, found = private_literals(pipeline), pipeline.project.sql, []
    for file in (PIPELINE_FILE, *_sql_files(pipeline)):
        text = pipeline.project.text(file)
        if file == PIPELINE_FILE:
            # YAML has quoting of its own, so each line is looked at alone.
            shown = ["" if _sets_any(line, literals) else without_ids(line, literals) for line in text.split("\n")]
        else:
            shown = redacted(text, literals, dialect, comments=True).split("\n")
        pairs = enumerate(zip(text.split("\n"), shown, strict=True), 1)
        with_literals = [number for number, (line, after) in pairs if line != after]
        comments = [] if file == PIPELINE_FILE else sorted(set(comment_lines(text, dialect)))
        if with_literals or comments:
            found.append(LinesToReview(file, with_literals, comments))
    for file in (step.main_file for step in pipeline.project.steps if step.main_file.lower().endswith(".json")):
        lines = enumerate(pipeline.project.text(file).split("\n"), 1) if (pipeline.folder / file).is_file() else ()
        if named := [number for number, line in lines if any(map(is_a_name, re.findall(r'"([^"]*)"\s*:', line)))]:
            found.append(LinesToReview(file, named, []))
    for file in pipeline.file.data:
        with suppress(SutureError):
            if columns := list(filter(names_someone, open_table(pipeline.folder / file, ReadOptions()).columns)):
                found.append(LinesToReview(file, [], [], columns))
    return found


def _sets_any(line: str, literals: set[str]) -> bool:
    """Whether a line of YAML has one of these constants, or gives a value to a parameter that is among them."""
    keys = re.findall(r"""(\w+)["']? *:""", line)
    is_quoted = any(f"'{literal}'" in line or (literal in line and is_a_name(literal)) for literal in literals)
    return is_quoted or any(f"${key}" in literals for key in keys)


def _sql_files(pipeline: PipelineDefinition) -> list[str]:
    files = (file for file in pipeline.files() if file.lower().endswith(".sql"))
    scripts = (step.main_file for step in pipeline.project.steps if step.is_sql_script)
    return sorted(file for file in {*files, *scripts} if (pipeline.folder / file).is_file())


def _mappings(key: str, value: object) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yields each mapping nested in the settings, with its key."""
    if isinstance(value, Mapping):
        yield key, value
        for name, inner in value.items():
            yield from _mappings(str(name), inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _mappings(key, inner)
