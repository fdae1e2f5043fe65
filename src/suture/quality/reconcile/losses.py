"""Turns the ledger's lost, rejected and unknown rows into findings, with each cause's effects counted under it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from suture.core.cdm import PERSON_IDS
from suture.core.display import counted
from suture.core.errors import listed
from suture.core.reasons import Reason
from suture.pipeline.ledger import PipelineLedger
from suture.pipeline.tracking import Tracking
from suture.quality.reconcile.results import ENOUGH_ROWS, Finding, Loss, Words
from suture.quality.reconcile.statements import table_of_node

_SHOWN = ("lost", "unknown", "rejected", "filtered", "excluded")
_JOINED_TABLE = re.compile(r"(?:JOIN|join with) (?:target\.)?(\w+)$")
_FILTERS = ("WHERE", "HAVING", "QUALIFY")


def losses_of(ledger: PipelineLedger | None) -> list[Loss]:
    """Returns the places at which source rows stopped, the worst fate first."""
    outcomes = [
        (name, table, each) for name, table in (ledger.sources if ledger else {}).items() for each in table.outcomes
    ]
    outcomes = [each for each in outcomes if each[2].fate in _SHOWN]
    taken, losses = Counter[str](), []
    for name, table, outcome in sorted(outcomes, key=lambda each: (_SHOWN.index(each[2].fate), -each[2].rows)):
        place = outcome.step, outcome.file, outcome.line, outcome.clause
        loss_id = new_id(outcome.file, outcome.line, taken)
        losses.append(Loss(loss_id, name, outcome.fate, outcome.rows, table.read, table.fates["loaded"], *place))
    return losses


def new_id(file: str | None, line: int | None, taken: Counter[str]) -> str:
    """Returns FILE:LINE, with .2 and so on for a line that is `taken`. It is empty for a place that has no line."""
    if not (file and line):
        return ""
    taken[name := f"{file}:{line}"] += 1
    return name + f".{taken[name]}" * (taken[name] > 1)


@dataclass
class Cause:
    """A finding, with the losses that follow from it."""

    finding: Finding
    starves: set[str]
    """The target's tables that may lack rows because of it."""
    losses: Sequence[Loss] = ()
    effects: list[Loss] = field(default_factory=list)

    def with_effects(self) -> Finding:
        if not self.effects:
            return self.finding
        sources, needed = {loss.table for loss in self.effects}, sorted({_needed(loss) or "" for loss in self.effects})
        tables = f"source.{min(sources)}" if len(sources) == 1 else counted(len(sources), "source table")
        rows = sum(loss.rows for loss in self.effects)
        more = (f"; later steps found no {' or '.join(needed)} for ", rows, f" of the rows of {tables}")
        return replace(self.finding.followed_by(more), evidence=[*self.finding.evidence, *self.effects])


def causes_in(losses: Sequence[Loss], tracking: Tracking) -> Iterator[Cause]:
    """Yields a cause for each place that lost rows, for each table that had rows rejected, and for unknown rows."""
    grouped: dict[tuple[object, ...], list[Loss]] = defaultdict(list)
    for loss in losses:
        if loss.fate == "rejected":
            grouped[loss.fate, loss.table, _needed(loss)].append(loss)
        elif loss.fate in ("lost", "unknown") or leaves_no_row(loss, losses):
            grouped[loss.fate, loss.step, loss.file, loss.line, loss.clause].append(loss)
    for same in grouped.values():
        first, tables = same[0], {loss.table: loss.read for loss in same}
        share = (sum(loss.rows for loss in same), " of ", sum(tables.values()))
        rows = (*share, f" rows of {listed([f'source.{name}' for name in sorted(tables)])}")
        is_fault, stage = first.fate in ("lost", "filtered"), first.id or None
        finding = Finding("lost-rows", _words(same, rows), is_fault, first.step, first.file, first.line, stage, same)
        yield Cause(finding, set() if first.fate == "unknown" else _fed_by(tables, tracking), same)


def _words(same: Sequence[Loss], rows: Words) -> Words:
    first = same[0]
    if first.fate == "lost":
        return f"{first.clause} lost ", *rows
    if first.fate == "filtered":
        return f"{first.clause} left out ", *rows, ", and no row of it is loaded"
    if first.fate == "unknown":
        return "it is not known what became of ", *rows, f": {first.clause}"
    return "the run rejected ", *rows, f": {first.clause}" + ", among other reasons" * (len(same) > 1)


def leaves_no_row(loss: Loss, losses: Iterable[Loss]) -> bool:
    """Returns whether this is the filter that left out the most rows of a table of which none is loaded."""
    if loss.fate != "filtered" or loss.clause not in _FILTERS or loss.loaded or loss.read < ENOUGH_ROWS:
        return False
    others = [other for other in losses if other.table == loss.table]
    return max(others, key=lambda other: other.rows) is loss and all(other.fate != "unknown" for other in others)


def with_effects_folded(causes: Sequence[Cause]) -> list[Finding]:
    """Returns a finding for each cause that does not follow from an earlier one. `causes` are in the run's order.

    Rows that found no row in a table follow from the first cause that leaves that table short. A fault never goes
    under a finding that is not one, and neither does a join that matched no row of its source table.
    """
    roots: list[Cause] = []
    for cause in causes:
        first = cause.losses[0] if cause.losses else None
        needed = _needed(first) if first and (first.loaded or first.read < ENOUGH_ROWS) else None
        earlier = (root for root in roots if needed in root.starves and root.finding.is_fault >= cause.finding.is_fault)
        if root := next(earlier, None):
            root.effects += cause.losses
            root.starves |= cause.starves
        else:
            # Other tables' rows will lack the same persons or visits as these did.
            roots.append(
                Cause(cause.finding, cause.starves | ({"person", "visit_occurrence"} & {needed or ""}), cause.losses)
            )
    return [root.with_effects() for root in roots]


def _needed(loss: Loss) -> str | None:
    """Returns the target's table in which these rows found no match, if that is why they stopped."""
    if loss.clause.startswith(Reason.UNKNOWN_PERSON.words):
        return "person"
    joined = _JOINED_TABLE.search(loss.clause)
    return joined and ("person" if joined[1] == PERSON_IDS else joined[1])


def _fed_by(sources: Iterable[str], tracking: Tracking) -> set[str]:
    """Returns the tables that the rows of these source tables go into."""
    edges = [edge for flow in tracking.flows.values() for edge in flow.edges]
    reached = {f"source.{name}" for name in sources}
    while new := {into for origin, into in edges if origin in reached} - reached:
        reached |= new
    return {table_of_node(node) for node in reached if not node.startswith("source.")}
