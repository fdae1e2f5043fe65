"""Finds the table of visits: dated rows of a person that the rows of other tables belong to."""

from dataclasses import dataclass, field

from suture.drafting import hints, words
from suture.drafting.choices import Choice, either, percent
from suture.drafting.columns import SourceColumn, SourceTable
from suture.drafting.doubts import question_of_status
from suture.drafting.evidence import Evidence
from suture.drafting.links import Link
from suture.drafting.owners import Owners, groups_rows_of_one_person
from suture.drafting.periods import Period
from suture.drafting.results import find_unit
from suture.drafting.visit_ends import VisitEnd, judge_end


@dataclass(eq=False)
class Visits(Choice):
    person: SourceColumn
    period: Period
    id: SourceColumn | None = None
    kind: SourceColumn | None = None
    end: VisitEnd | None = None
    status: SourceColumn | None = None
    """The column that says which of them took place."""
    referrers: list[Link] = field(default_factory=list)

    @property
    def table(self) -> SourceTable:
        return self.person.table

    @property
    def certain_end(self) -> SourceColumn | None:
        return self.end.date if self.end and not self.end.questions else None

    @property
    def is_named(self) -> bool:
        has_stays = (
            self.period.end and hints.ADMISSION.fits(self.period.start) and hints.DISCHARGE.fits(self.period.end)
        )
        return hints.VISIT.fits(self.table) or bool(has_stays)

    @property
    def signs(self) -> int:
        """An order, a claim or a specimen may have one of these signs too, but seldom two."""
        tables = len({link.column.table for link in self.referrers})
        return min(tables, 2) + bool(self.period.end) + 2 * bool(self.kind) + 2 * self.is_named


def find_visits(evidence: Evidence, owners: Owners) -> Visits | None:
    candidates = [_as_visits(owners, table) for table in owners.periods if not owners.of[table].parent]
    # A table with one row for each diagnosis of a visit may also have the word in its name, or the visit's kind.
    candidates = [
        each for each in candidates if each.referrers or (each.signs >= 2 and not _is_about_events(each, owners))
    ]
    if not candidates:
        return None
    visits, *others = sorted(candidates, key=lambda each: (each.signs, len(each.referrers)), reverse=True)
    table, owner = visits.table, owners.of[visits.table]
    reasons = ["the names say so"] * visits.is_named + ["its rows have two dates in order"] * bool(visits.period.end)
    if visits.kind:
        kinds = {spelling for spellings in words.visit_kinds(visits.kind).values() for spelling in spellings}
        reasons.append(
            f"{percent(visits.kind.share(kinds.__contains__))} of the values of {visits.kind} are kinds of visit"
        )
    if referrers := list(dict.fromkeys(link.column.table for link in visits.referrers)):
        reasons.append(f"rows of {either(referrers, 'and')} refer to {visits.id}")
    visits.evidence.append(f"{table} has the visits: {'; '.join(reasons)}.")
    visits.adopt(owner)
    visits.adopt(visits.period)
    visits.questions += [
        c.dates.question for c in (visits.period.start, visits.period.end) if c and c.dates and c.dates.question
    ]
    if visits.period.end:
        visits.end = judge_end(evidence, owners, visits.period.start, visits.period.end, visits.kind)
        visits.evidence += visits.end.evidence
    if close := [
        each.table for each in others if (each.signs, len(each.referrers)) == (visits.signs, len(visits.referrers))
    ]:
        visits.questions.append(f"Are the visits in {either([table, *close])}? The step has {table}.")
    elif visits.signs < 2 or (visits.signs == 2 and len(referrers) == 1 and find_unit(referrers[0].columns, ())):
        visits.questions.append(f"Are the rows of {table} visits? They may also be orders, specimens or claims.")
    elif not visits.id and evidence.count_distinct(visits.person, visits.period.start) < 0.9 * table.rows:
        what = f"Is each row of {table} a visit of its own? It has no key, and rows share a person and a start."
        visits.questions.append(f"{what} If not, make the script select each visit once.")
    elif not referrers and (
        stay := next((c for c in table.columns if groups_rows_of_one_person(evidence, c, visits.person)), None)
    ):
        what = f"Is each row of {table} a visit of its own? Those with the same {stay} may be parts of one."
        visits.questions.append(f"{what} If so, make the script select each visit once.")
    _judge_status(visits)
    for other in (each for each in others if each.table not in close and not _is_about_events(each, owners)):
        what = f"Are the rows of {other.table} visits too?"
        visits.side_questions.append(f"{what} If so, add a statement for them to scripts/visits.sql.")
    return visits


def _judge_status(visits: Visits) -> None:
    """Leaves out the visits that a status clearly says did not take place, and asks about any other such mark."""
    columns = [column for column in visits.table.columns if column.distinct <= 20 or column.dates]
    # Beside "emergency", the word "planned" says how a stay began.
    columns = [column for column in columns if not words.visit_kinds(column)]
    is_clear = (
        c for c in columns if c.share(words.ATTENDED.fullmatch) >= 0.3 and c.share(words.NOT_ATTENDED.fullmatch)
    )
    if status := next(is_clear, None):
        visits.status = status
        visits.evidence.append(f"Rows whose {status} says that the visit has not taken place are left out.")
    if what := question_of_status([column for column in columns if column is not status]):
        visits.questions.append(f"{what} Leave the others out with a WHERE in scripts/visits.sql.")


def _as_visits(owners: Owners, table: SourceTable) -> Visits:
    visits = Visits(owners.of[table].person, owners.periods[table])
    links = [link for links in owners.parents.values() for link in links if link.key.table is table]
    keys = [key for key in table.keys if key is not visits.person and key.wordy < 0.5 and key.whole == key.numeric]
    if links:
        visits.id = max(table.keys, key=lambda key: sum(link.key is key for link in links))
        visits.referrers = [link for link in links if link.key is visits.id]
    elif keys:
        visits.id = hints.VISIT.narrow(keys)[0]

    def known(column: SourceColumn) -> float:
        return column.share(
            {word for spellings in words.visit_kinds(column).values() for word in spellings}.__contains__
        )

    # Beside "elective", the word "emergency" says how a stay began. Only a second kind shows that kinds are meant.
    kinds = [
        c
        for c in table.columns
        if c.distinct <= 30 and known(c) >= 0.5 and {id for id, _ in words.visit_kinds(c)} != {9203}
    ]
    visits.kind = max(kinds, key=lambda column: known(column) * column.fill, default=None)
    return visits


def _is_about_events(visits: Visits, owners: Owners) -> bool:
    return bool(owners.parents[visits.table]) or any(hint.fits(visits.table) for hint in hints.TABLES.values())
