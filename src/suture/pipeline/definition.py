"""Reads a pipeline's folder, and checks all that can be checked without data."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from functools import cached_property
from hashlib import sha256
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from suture.backends.registry import backend_of
from suture.core.cdm import VERSIONS, Cdm, load_cdm
from suture.core.errors import PipelineError, Problem, SutureError, did_you_mean
from suture.core.schema import TableName, fold
from suture.pipeline.folder import PIPELINE_FILE, pipeline_folder
from suture.pipeline.scenarios import chosen_scenarios, declared_scenarios, scenario_conflicts, steps_for
from suture.pipeline.yaml_file import YamlFile, with_odd_spaces_named
from suture.pipeline.yaml_model import PIPELINE_FORMAT, pipeline_model
from suture.readers.formats import has_table_extension, table_name
from suture.steps.base import Footprint, Project, Step
from suture.steps.source_settings import SourceSettings

_KINDS_OF_VALUE = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    date: "a date, written YYYY-MM-DD",
    datetime: "a datetime, written YYYY-MM-DD HH:MM:SS",
}
_LIKE_A_DATE = re.compile(
    r"(?i)\d{1,4}[-/. ]\w{1,9}[-/., ]+\d{1,4}\b.*|[a-z]{3,9}\.? \d{1,2},? \d{4}|\d{8}|\d\d[a-z]{3}\d{4}"
)
_ABOUT_A_TYPE = re.compile(r"(?i)date|timestamp|conversion|cast|mismatch")


class PlannedStep(NamedTuple):
    step: Step
    footprint: Footprint

    @property
    def name(self) -> str:
        return self.step.name


@dataclass(frozen=True)
class _RecordingProject(Project):
    """Records each file that a step asks for, because an invalid step has no footprint to list its files."""

    asked: list[str] = field(default_factory=list, kw_only=True)

    def path(self, file: str) -> Path:
        path = super().path(file)
        self.asked.append(file)
        return path


class PipelineDefinition:
    def __init__(
        self,
        folder: str | PathLike[str] = ".",
        parameters: Mapping[str, object] | None = None,
        scenarios: Sequence[str] = (),
        studies: Sequence[str] = (),
        *,
        text: str | None = None,
    ) -> None:
        """With scenarios or studies, `file` lists a step once for each that it runs for.

        `text` stands in for pipeline.yaml, so that an edit can be checked before it is saved.
        """
        self.folder = pipeline_folder(Path(folder))
        self.yaml = YamlFile(self.folder / PIPELINE_FILE, text=text)
        written = self.yaml.data.get("format") if isinstance(self.yaml.data, dict) else None
        if isinstance(written, int):
            PIPELINE_FORMAT.refuse_newer(written, PIPELINE_FILE, self.yaml.line("format"))
        self.file = self.yaml.checked(pipeline_model())
        self.sources = {table_name(name): settings for name, settings in self.file.sources.items()}
        project = Project(self.folder, backend_of(self.file.engine).dialect, None, self._parameters(parameters or {}))
        with self.locating_errors("cdm"):
            self.project = replace(project, cdm=self._cdm(project), name=self.file.name)
        self.project = replace(self.project, accepted=dict(self._accepted()))
        self.data = self._data()
        with self.locating_errors("source_ddl"):
            self.ddl_types = self._ddl_types()
            """The column types of each table in `source_ddl`. The source need not have all of those tables."""
        declared = declared_scenarios(self.file, self._parameters, self.locating_errors)
        self.project = replace(self.project, steps=self.file.steps, scenarios=declared, ohdsi=self.file.ohdsi)
        if chosen := chosen_scenarios(declared, scenarios, studies, parameters or ()):
            self.file = self.file.model_copy(update={"steps": steps_for(chosen, self.project)})

    @contextmanager
    def locating_errors(self, *place: str | int) -> Iterator[None]:
        """Adds this place's line in pipeline.yaml to any problem that does not name a file."""
        try:
            yield
        except SutureError as error:
            line = self.yaml.line(*place)
            placed = (p if p.file else p._replace(file=PIPELINE_FILE, line=line) for p in error.problems)
            error.problems = tuple(map(with_odd_spaces_named, placed))
            raise

    @contextmanager
    def locating_step_errors(self, step: Step) -> Iterator[None]:
        try:
            with self.locating_errors("steps", self.position(step)):
                yield
        except SutureError as error:
            error.problems = tuple(self.with_advice(step, problem) for problem in error.problems)
            raise

    def with_advice(self, step: Step, problem: Problem) -> Problem:
        """Adds advice to an engine's error: the step's, or that a parameter looks like a date but is not one."""
        problem = problem._replace(advice=step.advice_for(problem, self.project) or problem.advice)
        if problem.advice or not _ABOUT_A_TYPE.search(problem.what):
            return problem
        with suppress(SutureError):
            for name in sorted(step.footprint(self.project).parameters):
                value = self.project.parameters[name]
                if isinstance(value, str | int) and _LIKE_A_DATE.fullmatch(str(value)):
                    kind = "text" if isinstance(value, str) else "a number"
                    advice = "For a date, write its default as YYYY-MM-DD, with no quotes."
                    return problem._replace(advice=f"The parameter '{name}' is {kind}. {advice}")
        return problem

    def position(self, step: Step) -> int:
        """Returns the step's index in pipeline.yaml's list of steps."""
        written = list(enumerate(self.project.steps))
        same = [n for n, other in written if other is step]
        return (same or [n for n, other in written if other.name == step.written_name])[0]

    def line(self, step: Step) -> int | None:
        return self.yaml.line("steps", self.position(step))

    def _cdm(self, project: Project) -> Cdm | None:
        written = self.file.cdm
        if written is None or written in VERSIONS or written.replace(".", "").isdigit():
            return load_cdm(written) if written else None
        from suture.core.cdm.ddl import parse_ddl

        return parse_ddl(project.text(written), written)

    def _ddl_types(self) -> Mapping[str, Mapping[str, str]]:
        if not (file := self.file.source_ddl):
            return {}
        from suture.pipeline.source_ddl import types_in_ddl

        return types_in_ddl(self.project.text(file), file)

    def _accepted(self) -> Iterator[tuple[str, str]]:
        """Yields each check's id under `accept:`, with its reason on one line."""
        for name, written in self.file.accept.items():
            from suture.steps.check.integrity import check_acceptance

            reason = " ".join((written or "").split())
            with self.locating_errors("accept", name):
                check_acceptance(name, reason, self.project.cdm)
            yield name.lower(), reason

    def _data(self) -> dict[str, str]:
        """Maps each source table that is listed under `data:` to its file."""
        tables: dict[str, str] = {}
        for position, file in enumerate(self.file.data):
            with self.locating_errors("data", position):
                if "*" in file or (self.folder / file).is_dir():
                    raise PipelineError(Problem(f"'{file}' is not one file", advice="List data files one by one."))
                name = self.project.path(file).name
                if has_table_extension(name) and tables.setdefault(table_name(name), file) != file:
                    raise PipelineError(Problem(f"two files would be source.{table_name(name)}", advice="Rename one."))
        return tables

    def _parameters(self, given: Mapping[str, object]) -> dict[str, object]:
        values: dict[str, object] = dict(self.file.parameters)
        for name, value in given.items():
            if name not in values:
                advice = did_you_mean(name, values) or f"Declare it under `parameters:` in {PIPELINE_FILE}."
                raise PipelineError(Problem(f"there is no parameter '{name}'", advice=advice))
            kind = type(values[name])
            try:
                # Pydantic would read 20200115 as seconds since 1970.
                if kind in (date, datetime) and re.fullmatch(r"[-+]?[0-9.]+", str(value)):
                    raise ValueError
                values[name] = TypeAdapter(kind).validate_python(value) if kind in _KINDS_OF_VALUE else value
            except ValueError:
                raise PipelineError(Problem(f"the parameter '{name}' takes {_KINDS_OF_VALUE[kind]}")) from None
        return values

    def source_settings(self, table: str) -> SourceSettings:
        settings, types = self.sources.get(table_name(table)) or SourceSettings(), self.ddl_types.get(table_name(table))
        return settings.with_types(types) if types else settings

    def examine(self) -> tuple[list[PlannedStep], list[Problem]]:
        """Returns the enabled steps that are valid in themselves, and every problem found."""
        planned, problems, names = [], [], set()
        for step in self.file.steps:
            if fold(step.name) in names:
                what = f"two steps are called '{step.name}'"
                problems.append(Problem(what, PIPELINE_FILE, self.line(step), advice="Rename one."))
            names.add(fold(step.name))
            try:
                with self.locating_errors("steps", self.position(step)):
                    planned += [PlannedStep(step, step.footprint(self.project))] if step.enabled else []
            except SutureError as error:
                problems += error.problems
        _add_indirect_reads(planned)
        for _, footprint in planned:
            included = {n for n in footprint.reads | footprint.scans if n.role == "source" and n.name in self.data}
            footprint.optional = footprint.optional | included
            footprint.files = [*footprint.files, *sorted(self.data[n.name] for n in included)]
        conflicts = scenario_conflicts(planned, self.project, self.line)
        return planned, [*problems, *self._kept_table_conflicts(planned), *_undefined_tables(planned), *conflicts]

    def _kept_table_conflicts(self, planned: list[PlannedStep]) -> Iterator[Problem]:
        """Reports steps that add to or replace a table which another step keeps between runs, and never rebuilds."""
        keepers = {t: p.name for p in planned for t, effect in p.footprint.writes.items() if effect == "keep"}
        for step, footprint in planned:
            for table, effect in footprint.writes.items():
                if table in keepers and effect in ("add", "define"):
                    harm = "add its rows again" if effect == "add" else "throw them away"
                    what = f"step '{keepers[table]}' keeps earlier runs' rows in target.{table}"
                    what += f", and '{step.name}' would {harm}"
                    advice = "Write to another table. A script can then copy its rows with an INSERT."
                    yield Problem(what, PIPELINE_FILE, self.line(step), advice=advice)

    @cached_property
    def steps(self) -> list[PlannedStep]:
        planned, problems = self.examine()
        if problems:
            raise PipelineError(*problems)
        return planned

    @cached_property
    def order(self) -> dict[str, int]:
        """Each step's index in `steps`, by its name."""
        return {planned.name: index for index, planned in enumerate(self.steps)}

    @cached_property
    def source_readers(self) -> dict[str, list[str]]:
        """The names of the steps that read each source table."""
        readers: dict[str, list[str]] = {}
        for step, footprint in self.steps:
            for table in (name for role, name in footprint.reads | footprint.scans if role == "source"):
                readers.setdefault(table, []).append(step.name)
        return readers

    def files(self) -> list[str]:
        """Lists pipeline.yaml and every file that it names, even for disabled steps, which may be enabled later."""
        project, cdm = self.project, self.file.cdm
        files = [PIPELINE_FILE, *self.file.data, *(file for _, footprint in self.steps for file in footprint.files)]
        files += [self.file.source_ddl] if self.file.source_ddl else []
        files += [cdm] if cdm and (self.folder / cdm.replace("\\", "/")).is_file() else []
        steps = [step if step.enabled else step.model_copy(update={"enabled": True}) for step in project.steps]
        recording = _RecordingProject(project.folder, project.sql, project.cdm, project.parameters, project.name)
        recording = replace(recording, steps=steps, scenarios=project.scenarios, ohdsi=project.ohdsi)
        for step in (step for step, written in zip(steps, project.steps, strict=True) if not written.enabled):
            with suppress(SutureError):
                files += step.footprint(recording).files
        return sorted({posixpath.normpath(file.replace("\\", "/")) for file in (*files, *recording.asked)})

    @cached_property
    def needs_sources_as_tables(self) -> bool:
        """Whether its SQL may use something that works on a table but not on a view."""
        return bool(re.search(r"\b(rowid|ctid|tablesample)\b", self.authored_text, re.IGNORECASE))

    @cached_property
    def authored_text(self) -> str:
        """All that the pipeline's author wrote: pipeline.yaml, the scripts, the rules and the models."""
        paths = (self.folder / file for file in self.files() if file not in self.file.data)
        return "\n".join(path.read_text("utf-8", "replace") for path in paths if path.is_file())

    @cached_property
    def base_fingerprint(self) -> str:
        """A fingerprint of what all steps depend on: the pipeline's name, its engine and its CDM."""
        cdm = self.project.cdm
        tables = cdm and [(name, *table.columns.values()) for name, table in cdm.tables.items()]
        return sha256(repr([self.file.name, self.file.engine, tables]).encode()).hexdigest()[:16]

    def definition(self, planned: PlannedStep) -> str:
        """Returns a fingerprint of the settings, parameters and files that decide a step's result."""
        step, footprint = planned
        tables = sorted(name for role, name in footprint.reads | footprint.scans if role == "source")
        facts = [
            step.model_dump(exclude={"description"}),
            [self.source_settings(table).model_dump() for table in tables],
            {name: self.project.parameters[name] for name in sorted(footprint.parameters)},
            self.file.max_rejected,
        ]
        digest = sha256(json.dumps(facts, default=str).encode())
        digest.update(footprint.translation.encode())
        for file in footprint.files:
            digest.update(self.project.path(file).read_bytes())
        return digest.hexdigest()[:16]


def _add_indirect_reads(planned: list[PlannedStep]) -> None:
    """Adds to each step's reads the tables behind the views and macros that it uses."""
    behind: dict[str, set[TableName]] = {}
    for _, footprint in planned:
        used = footprint.calls | {name for role, name in footprint.reads | footprint.scans if role == "target"}
        inherited = set[TableName]().union(*(behind[name] for name in used & behind.keys()))
        footprint.reads |= inherited
        # One of a script's definitions may use another, so each is taken to read what any does.
        behind |= dict.fromkeys(footprint.views_and_macros, inherited.union(*footprint.views_and_macros.values()))


def _undefined_tables(planned: list[PlannedStep]) -> Iterator[Problem]:
    defined = set[str]()
    for _, footprint in planned:
        yield from (problem for name, problem in footprint.unless_defined.items() if name not in defined)
        defined.update(footprint.writes)
