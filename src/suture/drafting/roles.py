"""Decides the role of each table of a source, in the order in which each decision needs the ones before it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from suture.drafting import hints
from suture.drafting.births import Birth, find_birth
from suture.drafting.codings import Codings
from suture.drafting.columns import SourceTable
from suture.drafting.deaths import Deaths, find_deaths
from suture.drafting.event_finder import EventFinder
from suture.drafting.events import Events, Setting
from suture.drafting.evidence import Evidence
from suture.drafting.links import Links
from suture.drafting.owners import Owners
from suture.drafting.periods import find_period
from suture.drafting.persons import Persons, find_persons
from suture.drafting.repeats import without_repeats
from suture.drafting.sexes import Sex, find_sex
from suture.drafting.visits import Visits, find_visits


@dataclass(eq=False)
class Roles:
    persons: Persons
    birth: Birth
    sex: Sex | None
    visits: Visits | None
    deaths: Deaths | None
    events: list[Events] = field(default_factory=list)
    why_no_events: dict[SourceTable, str] = field(default_factory=dict)


def decide_roles(evidence: Evidence, table_of_labels: Callable[[list[str]], str | None]) -> Roles | None:
    """Returns None if no table has persons. `table_of_labels` names the CDM table whose concepts labels are like."""
    links = Links(evidence)
    if not (persons := find_persons(evidence, links)):
        return None
    owners = Owners(evidence, links, persons.id)
    sex, visits = find_sex(evidence, persons.table), find_visits(evidence, owners)
    birth = find_birth(evidence, persons.id, owners.timeline())
    deaths = find_deaths(evidence, owners, persons.id, birth, [visits and visits.table])
    roles = Roles(persons, birth, sex, visits, deaths)
    taken = {persons.id, birth.when, birth.age, sex and sex.column, deaths and deaths.date, visits and visits.kind}
    if period := find_period(evidence, persons.table, [column for column in taken if column]):
        owners.periods[persons.table] = period
        roles.visits = visits or (None if persons.id.is_key else find_visits(evidence, owners))

    is_personal = {table for table, owner in owners.of.items() if table in owners.periods or not owner.questions}
    dictionaries = [table for table in evidence.tables if table not in is_personal]
    finder = EventFinder(evidence, Codings(evidence, links, dictionaries), table_of_labels)
    for table in evidence.tables:
        if not table.rows:
            roles.why_no_events[table] = "it has no rows"
        elif table not in is_personal and not owners.parents[table]:
            roles.why_no_events[table] = "none of its columns has the ids of persons, or of their visits"
        elif not (setting := _setting(table, owners, roles)):
            roles.why_no_events[table] = "it is about persons, but has no date, and no visit to take one from"
        else:
            taken |= {
                setting.owner.person,
                setting.visit,
                *(link.column for link in (*owners.parents[table], *setting.parents)),
            }
            spare = [c for c in table.columns if c.filled and not (c in taken or c.dates or hints.STAFF.fits(c))]
            for events in finder.find(setting, spare):
                events.questions += filter(None, map(owners.question_of_key, setting.parents))
                roles.events.append(events)
            roles.why_no_events[table] = "it has persons and dates, but no codes or results that Suture recognises"
    roles.events = without_repeats(evidence, roles.events)
    if (
        deaths
        and deaths.date.table is not persons.table
        and (deaths.person.is_key or hints.DEATH.fits(deaths.date.table))
    ):
        # The codes in a table of deaths are their causes, which are no diagnoses.
        for events in (each for each in roles.events if each.table is deaths.date.table and each.coding):
            events.questions.append(f"Are the codes in {events.table} events of their own, or causes of death?")
    return roles


def _setting(table: SourceTable, owners: Owners, roles: Roles) -> Setting | None:
    visits = roles.visits if roles.visits and not roles.visits.questions else None
    visit_id = visits.id if visits else None
    dated_parents = [link for link in owners.parents[table] if link.key.table in owners.periods]
    dated_by = max(dated_parents, key=lambda link: (round(link.column.fill, 1), link.key is not visit_id), default=None)
    period = owners.periods.get(table)
    dated_by = dated_by or (None if period or table is roles.persons.table else owners.numbered_parent(table))
    if dated_by and (not period or period.start.fill < 0.5 <= dated_by.column.fill):
        setting = Setting(table, owners.of[table], owners.periods[dated_by.key.table], dated_by)
    elif period:
        setting = Setting(table, owners.of[table], period)
    else:
        return None
    is_flat = table is roles.persons.table and not roles.persons.id.is_key
    is_of_visits = bool(visits and table is visits.table)
    setting.is_about_events = not is_of_visits and (table is not roles.persons.table or is_flat)
    links = [link for each in (table, *(p.key.table for p in setting.parents)) for link in owners.parents[each]]
    setting.visit = visit_id if is_of_visits else next((link.column for link in links if link.key is visit_id), None)
    lacks_visits = setting.is_about_events and not (setting.visit and setting.visit.fill == 1)
    setting.links_by_time = bool(visits and lacks_visits and not setting.has_date_of_visit)
    return setting
