"""What the Overview page says: the pipeline, what its target holds, its last run, and what to do next."""

import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from suture.core.display import counted
from suture.core.errors import Problem, SutureError
from suture.core.reasons import Reason
from suture.mappings.generating import SCRIPT_FILE
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.ledger import PipelineLedger
from suture.pipeline.published import runs_that_built
from suture.pipeline.record import RunRecord, Runs
from suture.pipeline.samples import sample_sizes
from suture.pipeline.yaml_model import PipelineFile
from suture.steps.scenarios import step_name
from suture.web.actions.files import open_file
from suture.web.actions.ledgers import fate_totals, ledger_in
from suture.web.actions.runs import unbound_roles
from suture.web.actions.site import Site, state_of


class NextAction(NamedTuple):
    words: str
    action: str
    page: str


class Publication(NamedTuple):
    """What the target holds now. It is read from the target, since a run's record outlives what the run wrote."""

    target: str
    run: str | None
    finished: str | None
    """None if the run's record is gone."""
    tables: dict[str, int]
    ledger: PipelineLedger | None
    steps: set[str]
    has_unmapped: bool


class Overview(NamedTuple):
    file: PipelineFile
    readme: str | None
    history: list[list[str]]
    """The date, author and subject of the latest commits."""
    run: RunRecord | None
    run_scope: str | None
    """Says so if the last run was of a sample, of only some steps, or into another target."""
    published: Publication | None
    problems: list[Problem]
    next: NextAction


def pipeline_overview(site: Site) -> Overview:
    folder = site.folder
    pipeline, run, readme, published = PipelineDefinition(folder), Runs(folder).latest(), None, None
    with suppress(SutureError):
        readme = open_file(folder, "README.md").text
    problems = pipeline.examine()[1]
    advice = _next_before_publishing(pipeline, run, problems)
    try:
        published = _publication(site)
    except SutureError as error:
        problems = [*problems, *error.problems]
        advice = advice or NextAction("The target cannot be read.", "Check where it is", "pipeline")
    advice = advice or _next(pipeline, site, run, published)
    scope = _scope(pipeline, run, published) if run else None
    return Overview(pipeline.file, readme, _history(folder), run, scope, published, problems, advice)


def _publication(site: Site) -> Publication | None:
    with site.bindings() as bound:
        if not (state := state_of(bound)).done:
            return None
        target, present = bound.labels["target"], set(bound.store("target").tables())
    runs = list(runs_that_built(site.folder, state, target))
    steps = [step for _, steps in reversed(runs) for step in steps]
    tables = {table: rows for step in steps for table, rows in step.tables.items()} | state.rows
    accounts = (counts for step in steps if step.ledger for counts in step.ledger["sources"].values())
    has_unmapped = any(tally["reason"] == Reason.NO_CONCEPT.words for counts in accounts for tally in counts["losses"])
    finished = next((run.finished for run, _ in runs if run.id == state.run), None)
    tables = {table: rows for table, rows in tables.items() if rows and table in present}
    names = set(map(step_name, state.done))
    return Publication(target, state.run, finished, tables, ledger_in(state), names, has_unmapped)


def _scope(pipeline: PipelineDefinition, run: RunRecord, published: Publication | None) -> str | None:
    target = run.bindings.get("target")
    if persons := sample_sizes(pipeline.folder).get(target or ""):
        return f"A sample of up to {counted(persons, 'person')}, into a scratch target."
    if target and not (published and (run.id == published.run or target == published.target)):
        return f"Into {target}."
    ran = {step_name(step.name) for step in run.steps if step.status == "done"}
    enabled = {planned.name for planned in pipeline.examine()[0]} & {step_name(step.name) for step in run.steps}
    if run.status == "done" and len(ran) < len(enabled):
        return f"It ran {len(ran)} of {counted(len(enabled), 'step')}."
    return None


def _history(folder: Path) -> list[list[str]]:
    command = ["git", "log", "-8", "--no-show-signature", "--format=%as%x00%an%x00%s", "--", "."]
    try:
        output = subprocess.run(command, cwd=folder, capture_output=True, timeout=5).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [line.split("\0") for line in output.decode(errors="replace").split("\n") if line]


def _next_before_publishing(
    pipeline: PipelineDefinition, run: RunRecord | None, problems: list[Problem]
) -> NextAction | None:
    if problems:
        return NextAction("Fix the problems below, which would stop a run.", "Open the scripts", "scripts")
    if unbound := unbound_roles(pipeline):
        return NextAction(f"Say where the {unbound[0]} is.", "Go to its field", "pipeline")
    if not any(footprint.writes for _, footprint in pipeline.steps):
        return NextAction("No step writes a table yet. Begin with the persons.", "Open the scripts", "scripts")
    if run and run.status != "done":
        words = {"running": "A run is under way.", "failed": "The last run failed: fix it, then resume."}
        return NextAction(words.get(run.status, f"The last run was {run.status}."), "See the run", "pipeline")
    return None


def _next(pipeline: PipelineDefinition, site: Site, run: RunRecord | None, published: Publication | None) -> NextAction:
    if not published:
        words = "The target has nothing from this pipeline. Run it." if run else "The pipeline has not run yet."
        return NextAction(words, "Go to the steps", "pipeline")
    done = "The sample is converted" if site.sample else "The target is published"
    if waiting := [planned.name for planned in pipeline.steps if planned.name not in published.steps]:
        words = f"{done} without {counted(len(waiting), 'step')} of the {len(pipeline.steps)}. Run them all."
        return NextAction(words, "Go to the steps", "pipeline")
    totals = fate_totals(published.ledger) if published.ledger else {}
    if lost := totals.get("lost"):
        return NextAction(f"{done}, but it lost {counted(lost, 'row')}.", "See where", "quality")
    # Once mapping has begun, the remaining codes may be unmapped on purpose.
    if published.has_unmapped and not (pipeline.folder / SCRIPT_FILE).exists():
        return NextAction(f"{done}, but some codes have no standard concept.", "Map them", "concepts")
    if rejected := totals.get("rejected"):
        return NextAction(f"{done}, but the run rejected {counted(rejected, 'row')}.", "See why", "quality")
    return NextAction(f"{done}. Check it against the source.", "See its quality", "quality")
