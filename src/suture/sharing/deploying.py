"""Deploys a validated pipeline as a release of a batch job, and rolls a job back to an earlier release."""

import getpass
import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import metadata
from os import PathLike
from pathlib import Path
from typing import Any

import sqlglot
from sqlglot.errors import SqlglotError

from suture.core.display import Blocks, Table, displayed, note_lines
from suture.core.errors import OutputError, PipelineError, Problem, listed
from suture.core.files import IGNORE_FILE, PRIVATE, replacing
from suture.core.package import VERSION
from suture.core.plan import Call, Check, Fetch, Follow, Load, Operation, Plan, Report, Stage, Statement, Write
from suture.core.urls import is_url, places_in
from suture.mappings.generating import refresh_script
from suture.pipeline.bindings import Bindings
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.exclusion.keys import KEY_VARIABLE, Keys
from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.options import RunOptions
from suture.pipeline.validation import validate_steps
from suture.sharing import contents
from suture.sharing.contents import needed_roles
from suture.sharing.job import SECRETS_FILE, JobFolder, Release, site_secrets
from suture.sharing.schedulers import Scheduled, parse_cron, scheduler_files

_BUSY = Problem("another deployment to this job is under way", advice="Wait for it.")
_PINNED = ("duckdb", "pyarrow", "sqlglot")


@displayed
@dataclass(frozen=True)
class Deployment:
    entry: str
    release: int
    previous: int | None
    """The release that was current before. It is `release` itself if nothing had changed."""
    changes: Mapping[str, str]
    """Each file or setting that differs from the previous release's, and how."""
    schedule_files: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)

    @property
    def headline(self) -> str:
        unchanged = "Nothing has changed. " * (self.previous == self.release)
        return f"{unchanged}The job is at release {self.release}. Run it with: {self.entry}"

    def summary(self) -> Blocks:
        if self.changes:
            yield from (Table((f"since release {self.previous}", "change"), list(self.changes.items())), "")
        yield self.headline
        if self.schedule_files:
            yield from ("To schedule it, install one of:", *(f"  {file}" for file in self.schedule_files))
        yield from note_lines(self.notes)


def deploy_pipeline(
    job: str | PathLike[str],
    folder: str | PathLike[str] = ".",
    options: RunOptions | None = None,
    *,
    schedule: str | None = None,
    on_failure: Sequence[str] | None = None,
) -> Deployment:
    """Deploys a pipeline as the job's next release.

    Settings that are not given keep the job's values. An empty `schedule` or `on_failure` removes that setting.
    """
    job_folder = _usable_folder(job)
    before = job_folder.release(job_folder.current) if job_folder.exists else None
    options = _merged_options(before, options or RunOptions(), PipelineDefinition(folder))
    schedule = schedule.strip() if schedule is not None else before.schedule if before else None
    if schedule:
        parse_cron(schedule)
    command = _command(on_failure) if on_failure is not None else before.on_failure if before else []
    pipeline = PipelineDefinition(folder, options.parameters, options.scenarios, options.studies)
    with site_secrets(job_folder.path):
        bindings = Bindings(pipeline.folder, options.bindings, options.spark)
        notes = refresh_script(pipeline.folder, options)
        for role in needed_roles(pipeline):
            bindings.store(role)
        found = validate_steps(folder, options)
    if found.problems:
        raise PipelineError(*found.problems, epilogue="Nothing was deployed.")
    names = contents.files_to_share(pipeline)
    contents.refuse_passwords(pipeline, names)
    checksums = {name: contents.checksum(pipeline.folder / name) for name in names}
    stored = _options_to_store(options, bindings)
    if contents.has_password(json.dumps([stored, command])):
        advice = f"Put it in a variable in the job's {SECRETS_FILE}."
        raise PipelineError(Problem("a parameter or the command holds a password", advice=advice))
    release = Release(pipeline.file.name, VERSION, sys.executable, checksums, stored, schedule or None, command)
    listings = {name: sql_listing(plan, pipeline.project.sql.name) for name, plan in found.plans.items()}
    with job_folder.lock("deploying", _BUSY):
        _copy_environments(pipeline.folder, job_folder.work)
        if pipeline.file.exclude_persons:
            _copy_keys(pipeline.folder, job_folder.work)
        is_same = release == before and not contents.changed_files(job_folder.files_of(job_folder.current), checksums)
        number = job_folder.current if is_same else _add_release(job_folder, release, pipeline, listings)
        deployment = _activate(job_folder, number)
    return replace(deployment, notes=[*notes, *_binding_notes(bindings, pipeline, job_folder), *deployment.notes])


def roll_back_job(job: str | PathLike[str], to: int | None = None) -> Deployment:
    """Makes the previous release, or release `to`, the current one. The target changes at the next run."""
    job_folder = JobFolder(job)
    current, numbers = job_folder.current, job_folder.numbers()
    number = max((n for n in numbers if n < current), default=None) if to is None else to
    if number is None or number not in numbers:
        what = "there is no earlier release" if to is None else f"there is no release {to}"
        raise PipelineError(Problem(what, str(job_folder.path), advice=f"It has {listed([*map(str, numbers)])}."))
    if _excludes_persons(job_folder, current) and not _excludes_persons(job_folder, number):
        what = f"release {number} has no `exclude_persons`, so the persons who are excluded now would come back"
        advice = f"Copy {job_folder.files_of(number)}, add `exclude_persons` to its pipeline.yaml, and deploy that."
        raise PipelineError(Problem(what, str(job_folder.path), advice=advice))
    with job_folder.lock("deploying", _BUSY):
        return _activate(job_folder, number)


def _excludes_persons(job_folder: JobFolder, number: int) -> bool:
    """Reads the file as text, because a damaged release is a reason to go back."""
    with suppress(OSError):
        text = (job_folder.files_of(number) / PIPELINE_FILE).read_text("utf-8-sig", errors="replace")
        return bool(re.search(r"""(?m)^[^#\n]*\bexclude_persons["']? *:""", text))
    return False


def _usable_folder(job: str | PathLike[str]) -> JobFolder:
    job_folder = JobFolder(job)
    if re.search(r"[\x00-\x1f]", str(job_folder.path)):
        raise OutputError(Problem("no scheduler takes a path with a control character", advice="Choose another."))
    is_begun = (job_folder.path / PRIVATE / "deploying").exists()
    is_new = job_folder.path.exists() and not (job_folder.exists or is_begun)
    if is_new and set(os.listdir(job_folder.path)) - {SECRETS_FILE, IGNORE_FILE}:
        raise OutputError(Problem("it is neither empty nor a job", str(job_folder.path), advice="Choose a new folder."))
    return job_folder


def _merged_options(before: Release | None, given: RunOptions, pipeline: PipelineDefinition) -> RunOptions:
    """Applies the given options over the job's, so that a developer's local bindings never redirect the job."""
    kept = RunOptions(**before.options) if before else RunOptions()
    parameters = {name: value for name, value in kept.parameters.items() if name in pipeline.file.parameters}
    merged = replace(kept, **{name: value for name, value in vars(given).items() if value})
    return replace(merged, parameters={**parameters, **given.parameters})


def _options_to_store(options: RunOptions, bindings: Bindings) -> dict[str, Any]:
    # A Spark Connect URL can end in a token.
    spark = None if ";" in (bindings.spark or "") else bindings.spark
    values = vars(options) | bindings.labels | {"spark": spark, "take_over": sorted(options.take_over)}
    return dict(json.loads(json.dumps({name: value for name, value in values.items() if value}, default=str)))


def _command(words: Sequence[str]) -> list[str]:
    """Gives the command its program's full path, since a scheduler has a different PATH and working folder."""
    if not words:
        return []
    if not (program := shutil.which(words[0])):
        raise PipelineError(Problem(f"there is no program '{words[0]}' to run on failure", advice="Give its path."))
    return [os.path.abspath(program), *words[1:]]


def _binding_notes(bindings: Bindings, pipeline: PipelineDefinition, job_folder: JobFolder) -> list[str]:
    notes, secrets = [], job_folder.path / SECRETS_FILE
    left_out = [role for role, location in bindings.locations.items() if location != bindings.labels[role]]
    for name in [] if secrets.exists() else [*left_out, *["spark"] * (";" in (bindings.spark or ""))]:
        notes.append(f"The job has no password for the {name}. Write SUTURE_{name.upper()}=URL in {secrets}, mode 600.")
    if pipeline.file.exclude_persons and KEY_VARIABLE in os.environ and not secrets.exists():
        notes.append(f"The job has no key for excluded persons. Write {KEY_VARIABLE}=KEY in {secrets}, mode 600.")
    for role, location in (
        (role, place) for role, binding in bindings.locations.items() for place in places_in(binding)
    ):
        if not is_url(location) and Path(location).is_relative_to(pipeline.folder.resolve()):
            notes.append(f"The {role} is {location}, so the job needs that part of the pipeline's folder.")
    return notes


def _copy_keys(folder: Path, work: Path) -> None:
    """Gives the job the pipeline's keys for excluded persons, so that either can run into the same target."""
    (keys := Keys(folder)).first()
    Keys(work).add(keys.stored)


def _copy_environments(folder: Path, work: Path) -> None:
    """Copies the environments that `pipeline prepare` built into the job, since a run downloads nothing."""
    for ready in folder.glob(f"{PRIVATE}/environments/*/ready"):
        if not (copy := work / ready.relative_to(folder)).exists():
            staging = copy.parent.with_name("staging")
            shutil.rmtree(staging, ignore_errors=True)
            shutil.copytree(ready.parent, staging, symlinks=True)
            staging.rename(copy.parent)


def _add_release(
    job_folder: JobFolder, release: Release, pipeline: PipelineDefinition, listings: Mapping[str, str]
) -> int:
    number, staging = max(job_folder.numbers(), default=0) + 1, job_folder.path / PRIVATE / "staging"
    shutil.rmtree(staging, ignore_errors=True)
    contents.copy_files(release.sha256, pipeline.folder, staging / "pipeline")
    (staging / "sql").mkdir()
    for position, (step, text) in enumerate(listings.items(), 1):
        (staging / "sql" / f"{position:02}-{_slug(step)}.sql").write_text(text, "utf-8")
    pins = [f"suture=={VERSION}", *(f"{name}=={metadata.version(name)}" for name in _PINNED)]
    (staging / "requirements.txt").write_text("\n".join(pins) + "\n", "utf-8")
    job_folder.add(number, release, staging)
    return number


def _slug(name: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", name.lower()))[:80] or "unnamed"


def _activate(job_folder: JobFolder, number: int) -> Deployment:
    previous, release = job_folder.current if job_folder.exists else None, job_folder.release(number)
    name, script = _entry_script(release.python)
    with replacing(entry := job_folder.path / name) as temporary:
        temporary.write_text(script, "utf-8")
        temporary.chmod(0o755)
    files, notes = _schedule_files(release, entry)
    for earlier in _schedule_files(job_folder.release(previous), entry)[0] if previous else ():
        (job_folder.path / "schedule" / earlier).unlink(missing_ok=True)
    for name, content in files.items():
        with replacing(job_folder.path / "schedule" / name) as temporary:
            temporary.write_bytes(content)
    job_folder.make_current(number)
    changes = _changes(job_folder.release(previous), release) if previous else {}
    if "schedule" in changes:
        notes.append("The schedule has changed, and what is installed has not. Install or remove it again.")
    paths = [str(job_folder.path / "schedule" / name) for name in files]
    return Deployment(str(entry), number, previous, changes, paths, notes)


def _schedule_files(release: Release, entry: Path) -> tuple[dict[str, bytes], list[str]]:
    if not release.schedule:
        return {}, []
    name = f"suture-{_slug(release.pipeline)}"
    return scheduler_files(Scheduled(name, str(entry), getpass.getuser(), parse_cron(release.schedule)))


def _entry_script(python: str) -> tuple[str, str]:
    """Returns the name and text of the job's script. -P stops Python importing from the working folder."""
    arguments = "-P -X utf8 -m suture pipeline job"
    if os.name == "nt":
        call = f'"{python.replace("%", "%%")}" {arguments} "%~dp0." %* <nul'
        return "run.cmd", f"@echo off\nchcp 65001 >nul\n{call}\nexit /b %errorlevel%\n"
    here = 'case $0 in */*) here=${0%/*} ;; *) here=. ;; esac\nexport PATH="${PATH:-/usr/bin:/bin}"'
    return "run.sh", f'#!/bin/sh\n{here}\nexec {shlex.quote(python)} {arguments} "$@" -- "$here" </dev/null\n'


def _changes(old: Release, new: Release) -> dict[str, str]:
    changes = {
        name: "added" if name not in old.sha256 else "removed" if name not in new.sha256 else "changed"
        for name in sorted(old.sha256 | new.sha256)
        if old.sha256.get(name) != new.sha256.get(name)
    }
    was, now = (vars(release) | release.options | {"sha256": None, "options": None} for release in (old, new))
    return changes | {
        name: f"from {was.get(name) or 'none'} to {now.get(name) or 'none'}"
        for name in was | now
        if was.get(name) != now.get(name)
    }


_HEADING = "-- What the step does with clean data. This file is for reading: a run plans the step afresh."


def sql_listing(plan: Plan, dialect: str) -> str:
    """Writes a step's plan as SQL for people to read."""
    parts = [_HEADING]
    for operation in plan:
        if remark := _remark(operation):
            parts.append("-- " + " ".join(remark.split()) + _sql(operation, dialect))
    return "\n\n".join(parts) + "\n"


def _remark(operation: Operation) -> str | None:
    match operation:
        case Statement(_, file, line):
            return f"{file}, line {line}"
        case Load(table, columns, rows):
            return f"Load {table} ({', '.join(c.name for c in columns)}) with {len(rows):,} rows of settings"
        case Stage(table, _, scan):
            return f"Make {table}" + (f", reading a source table as {scan.name}" if scan else "")
        case Follow(table, _, values):
            return f"Make {table} from this query's rows" + ("" if values == "*" else f", as {values}")
        case Write(table, _, _, style):
            return f"Write target.{table} ({style})"
        case Report(name) | Fetch(name):
            return f"For the ledger: {name}"
        case Check():
            return "Fail if this finds rows"
        case Call(_, label):
            return f"Call {label}"
    return None


def _sql(operation: Operation, dialect: str) -> str:
    if isinstance(operation, Follow):
        operation = operation.query
    if isinstance(operation, Statement):
        return f"\n{operation.text}\n;"
    if not isinstance(operation, Stage | Write | Report | Fetch | Check):
        return ""
    with suppress(SqlglotError, RecursionError):
        return f"\n{sqlglot.transpile(operation.query, dialect, pretty=True)[0]};"
    return f"\n{operation.query};"
