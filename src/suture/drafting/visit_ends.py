"""Decides whether a later date in the table of visits is their end. It may also be when they were entered or billed."""

from dataclasses import dataclass

from suture.core.sql import union_all
from suture.drafting import hints, words
from suture.drafting.choices import Choice
from suture.drafting.columns import SourceColumn
from suture.drafting.evidence import Evidence
from suture.drafting.owners import Owners

_INPATIENT, _OUTPATIENT = 9201, 9202
_MOST_VISITS = 2_000
_FEWEST_EVENTS = 20


@dataclass(eq=False)
class VisitEnd(Choice):
    date: SourceColumn


def judge_end(
    evidence: Evidence, owners: Owners, start: SourceColumn, end: SourceColumn, kind: SourceColumn | None
) -> VisitEnd:
    if hints.END.fits(end):
        why = "its name says so"
    elif kind and _length_depends_on_kind(evidence, start, end, kind):
        why = "outpatients have it within a day of the start, and inpatients later"
    elif _events_stop_there(evidence, owners, start, end):
        why = "the persons' events go on until then, and are much rarer just after it"
    else:
        what = f"Do the visits end on {end.full_name}? It follows their start, as a day of entry or billing would too."
        return VisitEnd(end, questions=[f"{what} Until the step is enabled, each visit ends on the day it starts."])
    return VisitEnd(end, evidence=[f"{end} is the end: it follows the start, and {why}."])


def _length_depends_on_kind(evidence: Evidence, start: SourceColumn, end: SourceColumn, kind: SourceColumn) -> bool:
    spellings = {concept: found for (concept, _), found in words.visit_kinds(kind).items()}

    def share_of_long(concept: int) -> float | None:
        rows = f"{start.table.sample} WHERE lower({kind.cell}) IN ({evidence.texts(spellings.get(concept, ['']))})"
        return evidence.share(f"{end.moment} >= {start.moment} + INTERVAL 1 DAY", rows)

    inpatients, outpatients = share_of_long(_INPATIENT), share_of_long(_OUTPATIENT)
    return inpatients is not None and outpatients is not None and inpatients >= 0.6 and outpatients <= 0.1


def _events_stop_there(evidence: Evidence, owners: Owners, start: SourceColumn, end: SourceColumn) -> bool:
    """Compares the events in the second half of each visit with those in as long a time after it."""
    table = start.table
    events = [
        f"SELECT {owner.person.cell} AS person, epoch({period.start.moment}) AS moment FROM {other.sample}"
        for other, period in owners.periods.items()
        if other is not table and not ((owner := owners.of[other]).parent or owner.questions)
    ]
    if not events:
        return False
    half = f"epoch({end.moment} - {start.moment}) / 2 AS half"
    visits = f"SELECT {owners.of[table].person.cell} AS person, epoch({end.moment}) AS ending, {half}"
    visits += f" FROM {table.sample} WHERE {end.moment} > {start.moment} ORDER BY hash(line) LIMIT {_MOST_VISITS}"
    near = f"({visits}) v JOIN ({union_all(events)}) e USING (person) WHERE abs(moment - ending) < half"
    before, after = evidence.row(f"SELECT count_if(moment <= ending), count_if(moment > ending) FROM {near}")
    return bool(before >= _FEWEST_EVENTS and before >= 4 * after)
