"""Decides which steps a run does, and which tables it owns and resets. Fingerprints tell it what has changed."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from hashlib import sha256
from typing import NamedTuple

from suture.backends.engine import HERE, Workers
from suture.backends.registry import backend_of, is_database_url
from suture.backends.store import SourceWatch, Store, comparing, file_fingerprint
from suture.core.errors import PipelineError, Problem, SutureError, did_you_mean
from suture.core.origins import RESERVED
from suture.core.schema import TableName
from suture.pipeline.bindings import Bindings
from suture.pipeline.definition import PipelineDefinition, PlannedStep
from suture.pipeline.exclusion.keys import Keys, keyed_digest
from suture.pipeline.state import DoneStep, TargetState
from suture.steps.site_mappings import MAPPING_TABLES, loads_mappings


class RunScope(NamedTuple):
    steps: list[PlannedStep]
    reset: set[str]


def chosen_steps(pipeline: PipelineDefinition, only: Collection[str], start: str | None) -> set[str] | None:
    """Returns the steps that `--step` and `--from` select, or None for all of them."""
    names = [step.written_name for step in pipeline.file.steps]
    enabled = {planned.step.written_name for planned in pipeline.steps}
    for name in (*only, *filter(None, [start])):
        if name not in names:
            raise PipelineError(Problem(f"there is no step '{name}'", advice=did_you_mean(name, names)))
        if name in only and name not in enabled:
            raise PipelineError(Problem(f"the step '{name}' is disabled", advice="Enable it to run it."))
    if not only and start is None:
        return None
    chosen = {*only, *(names[names.index(start) :] if start else ())}
    return {planned.name for planned in pipeline.steps if planned.step.written_name in chosen}


def tables_used(steps: Iterable[PlannedStep]) -> set[str]:
    """The target's tables that the steps read or write."""
    return {name for _, footprint in steps for name in (*footprint.writes, *footprint.target_reads)}


def scope_of(
    steps: Sequence[PlannedStep],
    chosen: Collection[str],
    state: TargetState,
    untouched: Mapping[str, set[str]] | None = None,
) -> RunScope:
    """Returns the chosen steps, the steps that must run again with them, and the tables to reset.

    To redo a step, the tables that it wrote are reset, so every other step that wrote them must run again too.
    Tables that it uses and that a later step changed are also reset, so that it finds them as a full run would.
    `untouched` has the tables that each step is taken not to write, although it could.
    """
    untouched = untouched or {}
    order = {planned.name: position for position, planned in enumerate(steps)}
    kept = state.owned("kept") | {t for p in steps for t, effect in p.footprint.writes.items() if effect == "keep"}
    wrote = {name: set(done.writes) - kept - untouched.get(name, set()) for name, done in state.done.items()}
    again, reset = set(chosen), set[str]()
    while True:
        before = len(again), len(reset)
        for name in again:
            reset |= wrote.get(name, set())
            if name in order:
                footprint = steps[order[name]].footprint
                used = footprint.target_reads | (footprint.writes.keys() - untouched.get(name, set()))
                reset.update(*(used & tables for other, tables in wrote.items() if order.get(other, -1) > order[name]))
        again |= {name for name, tables in wrote.items() if tables & reset}
        if (len(again), len(reset)) == before:
            return RunScope([planned for planned in steps if planned.name in again], reset)


def changed_mappings(
    steps: Sequence[PlannedStep], scope: RunScope, state: TargetState, current: Mapping[str, DoneStep]
) -> set[str]:
    """Returns the steps that load concept mappings which this run uses, if they or the vocabulary have changed."""
    used = tables_used(scope.steps)
    return {
        step.name
        for step, footprint in steps
        if loads_mappings(step) and used & {*footprint.writes, *MAPPING_TABLES}
        if (was := state.done.get(step.name)) is None
        or was.definition != current[step.name].definition
        or not current[step.name].has_inputs_of(was)
    }


def outdated_by(steps: Sequence[PlannedStep], scope: RunScope, state: TargetState) -> list[str]:
    """Lists the steps that this run leaves out, though they read tables that it rewrites."""
    changed, outdated, running = set[str](), [], {planned.name for planned in scope.steps}
    for planned in steps:
        footprint = planned.footprint
        is_stale = planned.name in state.done and not changed.isdisjoint(footprint.target_reads)
        if planned.name in running or is_stale:
            changed.update(footprint.writes)
            outdated += [planned.name] * (planned.name not in running)
    return outdated


def claim_tables(
    steps: Sequence[PlannedStep],
    state: TargetState,
    present: Collection[str],
    take_over: Collection[str],
    is_empty: Callable[[str], bool],
) -> None:
    """Records how the pipeline owns each table that the steps write. Refuses to overwrite anyone else's rows."""
    effects: dict[str, set[str]] = {}
    for planned in steps:
        for table, effect in planned.footprint.writes.items():
            effects.setdefault(table, set()).add(effect)
    problems = [
        Problem(f"a step cannot write target.{table}", advice=f"Choose a name that does not start with {RESERVED}.")
        for table in effects
        if table.startswith(RESERVED)
    ]
    for table in state.claim(effects, present, take_over, is_empty):
        whose = "holds rows kept from earlier runs" if table in state.owned("kept") else "was not made by this pipeline"
        advice = f"Write to another table, or let the pipeline overwrite it and its rows with --take-over {table}."
        problems.append(Problem(f"target.{table} {whose}, and a step would overwrite it", advice=advice))
    if problems:
        raise PipelineError(*problems)


def inputs_of(steps: Iterable[PlannedStep]) -> set[TableName]:
    return {table for _, footprint in steps for table in footprint.reads | footprint.scans if table.role != "target"}


def inputs_behind(steps: Sequence[PlannedStep], all_steps: Sequence[PlannedStep]) -> set[TableName]:
    """Returns the steps' own inputs, and those whose rows may reach the steps through the target's tables."""
    reached, waiting = {planned.name: planned for planned in steps}, list(steps)
    others = [planned for planned in all_steps if planned.name not in reached]
    while waiting:
        footprint = waiting.pop().footprint
        read = set() if footprint.only_summarises else footprint.target_reads | footprint.calls
        for planned in others:
            if planned.name not in reached and read & planned.footprint.writes.keys():
                reached[planned.name] = planned
                waiting.append(planned)
    return inputs_of(reached.values())


def _stored_name(table: TableName, pipeline: PipelineDefinition, store: Store) -> str:
    return pipeline.source_settings(table.name).stored_as(table.name, store) if table.role == "source" else table.name


@contextmanager
def watching_inputs(pipeline: PipelineDefinition, bindings: Bindings) -> Iterator[SourceWatch]:
    """Watches each table that a step reads for changes, and reads each database from one snapshot."""
    excluded = pipeline.file.exclude_persons
    watch, tables = SourceWatch(), sorted(inputs_of(pipeline.steps).union([excluded.source] if excluded else ()))
    for table in (table for table in tables if table.role == "source" and table.name in pipeline.data):
        file = pipeline.data[table.name]
        watch.add(file, comparing(partial(file_fingerprint, pipeline.project.path(file))), table)
    with ExitStack() as snapshots:
        for role in sorted({table.role for table in tables} & bindings.locations.keys()):
            if download := bindings.watch_download(role):
                watch.add(bindings.labels[role], download)
                continue
            store = bindings.store(role)
            snapshots.enter_context(
                store.snapshot(
                    bindings.target if backend_of(pipeline.file.engine).capabilities.runs_in_target else None
                )
            )
            for table in (table for table in tables if table.role == role):
                watch.add(str(table), store.watch(_stored_name(table, pipeline, store)), table)
        yield watch


def source_fingerprint(table: str, pipeline: PipelineDefinition, bindings: Bindings) -> str:
    """Returns text that changes whenever a source table's rows or their lines may have."""
    if table in pipeline.data:
        found = file_fingerprint(pipeline.project.path(pipeline.data[table]))
    elif "source" in bindings.locations:
        store = bindings.store("source")
        found = f"{store.label} {store.fingerprint(_stored_name(TableName('source', table), pipeline, store))}"
    else:
        found = ""
    settings = pipeline.source_settings(table)
    return sha256(" ".join([found, str(settings.read_options(table)), *settings.key]).encode()).hexdigest()[:16]


def source_listing(pipeline: PipelineDefinition, bindings: Bindings) -> str:
    """Returns text that changes whenever any table of the source may have. Empty if that cannot be told quickly."""
    found = [file_fingerprint(pipeline.project.path(file)) for file in pipeline.data.values()]
    try:
        if "source" in bindings.locations:
            store = bindings.store("source")
            names = sorted(store.tables())
            if any(is_database_url(store.holder_of(name).location) for name in names):
                return ""
            found += [f"{name} {store.fingerprint(name)}" for name in names]
    except (SutureError, OSError):
        return ""
    return sha256(repr((found, pipeline.sources)).encode()).hexdigest()[:16]


def exclusions_fingerprint(pipeline: PipelineDefinition, bindings: Bindings, workers: Workers) -> str:
    """Returns text that changes whenever the list of excluded persons or its settings may have. Empty with no list."""
    if not (excluded := pipeline.file.exclude_persons):
        return ""
    listed = source_fingerprint(excluded.source.name, pipeline, bindings)
    contents = contents_of([excluded.source], pipeline, bindings, workers)
    # The target keeps this, and a short list could be guessed from a plain checksum.
    return keyed_digest(Keys(pipeline.folder).first(), f"{listed} {contents} {excluded.model_dump_json()}")[:8].hex()


def step_fingerprint(planned: PlannedStep, pipeline: PipelineDefinition, bindings: Bindings) -> DoneStep:
    footprint = planned.footprint
    fingerprints = []
    for table in sorted(table for table in inputs_of([planned]) if table.role in bindings.locations):
        store = bindings.store(table.role)
        fingerprints.append((store.label, store.fingerprint(_stored_name(table, pipeline, store))))
    inputs = sha256(repr(fingerprints).encode()).hexdigest()[:16]
    return DoneStep(pipeline.definition(planned), inputs, sorted(footprint.writes))


def contents_of(
    tables: Iterable[TableName], pipeline: PipelineDefinition, bindings: Bindings, workers: Workers = HERE
) -> str:
    """Returns a checksum of these inputs, or empty text if there is no way to tell whether one has changed."""
    found = []
    for table in sorted(tables):
        if table.role == "source" and table.name in pipeline.data:
            found.append(sha256(pipeline.project.path(pipeline.data[table.name]).read_bytes()).hexdigest())
        elif table.role in bindings.locations:
            store = bindings.store(table.role)
            if (contents := store.contents(_stored_name(table, pipeline, store), workers)) is None:
                return ""
            found.append(contents)
    return sha256(repr(found).encode()).hexdigest()[:16]


def first_change(
    state: TargetState, current: Mapping[str, DoneStep], changed_file: Callable[[str], str | None], *, all_steps: bool
) -> tuple[list[str], str]:
    """Returns the run's finished steps from the first one that has changed since it ran, and what the change was."""
    names = list(current)
    for position, name in enumerate(state.done_in_run):
        was, now = state.done[name], current.get(name)
        if now is None:
            reason = f"The step '{name}' was removed or disabled"
        elif all_steps and names[position : position + 1] != [name]:
            reason = f"The steps before '{name}' have changed"
        elif was.definition != now.definition:
            reason = f"The step '{name}' has changed"
        elif file := changed_file(name):
            reason = f"For the step '{name}', {file} has changed"
        elif not now.contents:
            reason = f"The source of the step '{name}' cannot say whether it has changed"
        elif not now.has_inputs_of(was):
            reason = f"The inputs of the step '{name}' have changed"
        else:
            continue
        return state.done_in_run[position:], f"{reason} since it ran"
    return [], ""
