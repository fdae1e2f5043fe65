"""The pipeline as a graph of source tables, steps and target tables, with the rows that pass along each edge."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from suture.core.display import counted
from suture.web.actions.editing import StepOutline
from suture.web.actions.progress import LeftOut, Progress, StepProgress
from suture.web.actions.runs import FATE_TONES
from suture.web.graph import Edge, Node, Tone

STEP = "step."
"""Starts a step's node id, as `source.` and `target.` start those of tables."""
OUTPUTS = "outputs."
"""Starts the id of a node that stands for many tables of one step."""
_MOST_TABLES = 6
_STATUS_TONES: dict[str, Tone] = {"done": "fine", "running": "busy", "failed": "bad", "interrupted": "warn"}


def flow_of(steps: Sequence[StepOutline], progress: Progress) -> tuple[list[Node], list[Edge]]:
    nodes, edges = list[Node](), list[Edge]()
    for position, step in enumerate(steps):
        own, node = progress.steps[step.name], STEP + step.name
        nodes.append(_step_node(step, own))
        nodes += [Node(table, table.removeprefix("source."), tone="source") for table in step.reads]
        edges += _source_edges(step, own, progress)
        # An edge from a table that a later step also writes would point backwards.
        later = {table for other in steps[position:] for table in tables_of(other, progress.steps[other.name])}
        made = {each.id for each in nodes}
        inputs = [f"target.{table}" for table in step.builds_on if table not in later and f"target.{table}" in made]
        indirect = [each for each in own.left_out if f"source.{each.table}" not in step.reads]
        for number, table in enumerate(inputs):
            edges.append(_edge_with_losses(table, node, [], () if number else indirect)._replace(is_dashed=True))
        for output, edge in _outputs(step, own):
            nodes.append(output)
            edges.append(edge)
    return nodes, edges


def _step_node(step: StepOutline, progress: StepProgress) -> Node:
    status = progress.records[-1].status if progress.records else ""
    if not step.enabled:
        return Node(STEP + step.name, step.name, "disabled", "quiet", is_rounded=True)
    words = f"{step.kind} · {status}" if status else step.kind
    return Node(STEP + step.name, step.name, words, _STATUS_TONES.get(status, ""), is_rounded=True)


def _source_edges(step: StepOutline, own: StepProgress, progress: Progress) -> Iterator[Edge]:
    for table in step.reads:
        name = table.removeprefix("source.")
        read = [f"{progress.rows_read[name]:,} read"] if own.records and name in progress.rows_read else []
        yield _edge_with_losses(table, STEP + step.name, read, (each for each in own.left_out if each.table == name))


def _edge_with_losses(table: str, step: str, lines: list[str], left_out: Iterable[LeftOut]) -> Edge:
    fates = StepProgress(left_out=list(left_out)).fates
    tones = {FATE_TONES.get(fate) for fate in fates}
    label = "\n".join([*lines, *(f"{rows:,} {fate}" for fate, rows in fates.items())])
    return Edge(table, step, label, "bad" if "bad" in tones else "warn" if "warn" in tones else "")


def tables_of(step: StepOutline, progress: StepProgress) -> Sequence[str]:
    """The tables that got rows from the step. If that is none, or is not known yet, those that it could write."""
    return progress.usual_tables or step.writes


def _outputs(step: StepOutline, progress: StepProgress) -> Iterator[tuple[Node, Edge]]:
    """Yields the step's tables. Past a few, they share one node, so that the rest of the graph stays readable."""
    changes, is_done = progress.changes, bool(progress.records) and progress.records[-1].status == "done"
    tables = list(tables_of(step, progress))
    groups = [(f"target.{table}", table, [table]) for table in tables]
    if len(tables) > _MOST_TABLES:
        title = counted(len(tables), "table") if progress.usual_tables else f"up to {len(tables)} tables"
        groups = [(OUTPUTS + step.name, title, tables)]
    for node, title, names in groups:
        verbs = sum((changes.get(name, Counter()) for name in names), Counter[str]())
        label = "\n".join(f"{rows:,} {verb}" for verb, rows in verbs.items()) or "no rows" * is_done
        yield Node(node, title, tone="target"), Edge(STEP + step.name, node, label)
