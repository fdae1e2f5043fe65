"""Decides which steps of a whole run can be skipped, because redoing them would give the rows that are published."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from typing import NamedTuple

from suture.core.errors import listed
from suture.core.package import VERSION
from suture.pipeline.bindings import Bindings
from suture.pipeline.definition import PipelineDefinition, PlannedStep
from suture.pipeline.origins.scripts import last_removals
from suture.pipeline.scope import contents_of, inputs_of
from suture.pipeline.state import DoneStep, TargetState

_VARYING = re.compile(
    r"(?<![\w.])((rand|random|setseed|newid|uuid\w*|gen_random_uuid|now|today|age|ago|getdate|getenv|timeofday|nextval"
    r"|(get_)?current_\w+|\w+_timestamp|txid_\w+)(?=\s*\()|current_(date|time|timestamp|user)\b|localtime(stamp)?\b"
    r"|tablesample\b|using\s+sample\b)|'(now|today|tomorrow|yesterday)'",
    re.IGNORECASE,
)
_STEADY = {"make_timestamp", "to_timestamp"}
_TYING = re.compile(r"\breferences\s+[\w.\"]+\s*[(,)]|\bcreate\s+(or\s+replace\s+)?(sequence|type)\b", re.IGNORECASE)
"""SQL that ties one step's tables to another's, in a way that their footprints do not show."""


class Selection(NamedTuple):
    steps: set[str]
    """The steps to run. Others that share tables with them must run too."""
    untouched: Mapping[str, set[str]]
    """The tables that each step could write, and is expected to leave alone, as it did last time."""
    reasons: Mapping[str, list[str]]
    """The steps that run for each reason. `{its}` in a reason stands for "its" or "their"."""

    def notes(self, steps: Sequence[PlannedStep], to_run: Sequence[PlannedStep]) -> list[str]:
        """Says why each step runs or is skipped."""
        running = dict.fromkeys(planned.name for planned in to_run)
        sharing = [name for name in running if name not in self.steps]
        reasons = {**self.reasons, "{its} tables are shared with a step that runs": sharing}
        notes = [_note(names, "run again", reason) for reason, names in reasons.items() if names]
        skipped = [planned.name for planned in steps if planned.name not in running]
        unchanged = _note(skipped, "skipped", "{its} settings, files and inputs have not changed")
        return [*notes, f"{unchanged} To redo every step, add --full."]


def _note(steps: Sequence[str], outcome: str, reason: str) -> str:
    noun, verb, its = ("step", "is", "its") if len(steps) == 1 else ("steps", "are", "their")
    names = listed([f"'{name}'" for name in steps], len(steps))
    return f"The {noun} {names} {verb} {outcome}, because {reason.format(its=its)}."


def circumstances(pipeline: PipelineDefinition, bindings: Bindings) -> str:
    """Returns a fingerprint of all that can affect a step from outside its own definition and inputs.

    It is empty if no step may be skipped, as on a cluster.
    """
    if bindings.cluster:
        return ""
    shapes = [
        (step.name, sorted(footprint.reads | footprint.scans), sorted(footprint.writes.items()), footprint.keys)
        for step, footprint in pipeline.steps
    ]
    settings = pipeline.file.model_dump(exclude={"steps", "sources", "parameters", "description"})
    keys = {name: (each.key, each.servers) for name, each in pipeline.sources.items()}
    removals = {table: step for table, (step, _) in last_removals(pipeline).items()}
    facts: list[object] = [VERSION, pipeline.base_fingerprint, settings, shapes, keys, removals, bindings.sample_size]
    if (excluded := pipeline.file.exclude_persons) or bindings.sample_size:
        # Whose a row is can follow from any other table.
        tables = inputs_of(pipeline.steps).union([excluded.source] if excluded else ())
        if not (contents := contents_of(tables, pipeline, bindings)):
            return ""
        persons = [list(step.person_columns(pipeline.project)) for step, _ in pipeline.steps]
        facts += [contents, persons, pipeline.sources]
    return sha256(json.dumps(facts, default=str).encode()).hexdigest()[:16]


def select_steps(
    pipeline: PipelineDefinition,
    before: TargetState,
    current: Mapping[str, DoneStep],
    is_foreign: Callable[[str], bool],
) -> Selection | None:
    """Returns None if every step must run. `is_foreign` says if a published table is not one that steps rebuild."""
    if before.done.keys() != current.keys() or any(_TYING.search(_text(p, pipeline)) for p in pipeline.steps):
        return None
    untouched = {name: set(done.left_empty) for name, done in before.done.items()}
    chosen, changed, reasons = set[str](), set[str](), dict[str, list[str]]()
    for planned in pipeline.steps:
        footprint = planned.footprint
        written = footprint.writes.keys() - untouched[planned.name]
        reason = next(_reasons(planned, pipeline, before.done[planned.name], current[planned.name], is_foreign), None)
        if not reason and changed & {*written, *footprint.calls, *footprint.target_reads}:
            reason = "an earlier step changes one of {its} tables"
        if reason:
            chosen.add(planned.name)
            changed |= written
            reasons.setdefault(reason, []).append(planned.name)
    # Publishing may have stored a view as a table, through which rows are not followed in the same way.
    chosen.update(planned.name for planned in pipeline.steps if chosen and planned.footprint.views_and_macros)
    return Selection(chosen, untouched, reasons)


def _reasons(
    planned: PlannedStep, pipeline: PipelineDefinition, was: DoneStep, now: DoneStep, is_foreign: Callable[[str], bool]
) -> Iterator[str]:
    step, footprint = planned
    if was.definition != now.definition:
        yield "{its} settings or files have changed"
    if not step.is_repeatable:
        yield f"a {step.kind} step may give another result each time"
    words = {" ".join(found[0].lower().split()) for found in _VARYING.finditer(_text(planned, pipeline))} - _STEADY
    if words:
        yield f"{{its}} SQL has {min(words)}, which may give another result each time"
    if not now.contents:
        yield "{its} source cannot say whether it has changed"
    if not now.has_inputs_of(was):
        yield "{its} inputs have changed"
    tables = {*footprint.writes, *footprint.target_reads}
    if "keep" in footprint.writes.values() or was.used_others_rows or any(map(is_foreign, tables)):
        yield "one of {its} tables keeps earlier runs' rows, or can be changed by others"


def _text(planned: PlannedStep, pipeline: PipelineDefinition) -> str:
    """Returns all of a step in which there may be SQL."""
    step, footprint = planned
    files = (pipeline.project.text(file) for file in footprint.files if file.lower().endswith(".sql"))
    script = step.sql_script(pipeline.project)
    statements = (statement.text for statement in script.statements) if script else files
    return "\n".join([*_strings(step.model_dump(exclude={"description", "name"})), *statements])


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Iterable):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(each)
