"""Finds codes that repeat another table's events, as claims and the reasons for prescriptions do.

Loading them too would count each event twice.
"""

from collections.abc import Sequence

from suture.core.sql import union_all
from suture.drafting.choices import either, percent
from suture.drafting.codings import hinted_table
from suture.drafting.events import Events
from suture.drafting.evidence import Evidence

_REPEATED_EVENTS, _REPEATED_CODES = 0.3, 0.6


def without_repeats(evidence: Evidence, found: Sequence[Events]) -> list[Events]:
    """Returns the events that get a step, with a question for each that may be a repeat."""
    coded = [events for events in found if events.coding]
    earlier: list[Events] = []
    # The original is the plainer table: it has labels, and fewer other columns.
    for events in sorted(coded, key=lambda e: (e.is_secondary, not _has_labels(e), len(e.table.columns))):
        others = [each for each in earlier if not each.questions]
        if not (events.is_secondary or _has_labels(events)):
            others += [each for each in coded if not each.setting.is_about_events]
        others = [each for each in others if each.table is not events.table and _shares_codes(each, events)]
        share, tables = _repeated(evidence, events, others, same_day=not events.is_secondary)
        if events.is_secondary:
            main = next((each for each in earlier if each.table is events.table and not each.is_secondary), None)
            if not _keeps_its_step(events, main, share, tables):
                continue
        elif share >= _REPEATED_EVENTS:
            why = f"{percent(share).capitalize()} of them have the same person, code and day there."
            events.questions.append(f"Do the rows of {events.table} repeat those of {tables}? {why}")
        earlier.append(events)
    return [events for events in found if not events.coding or events in earlier]


def _keeps_its_step(events: Events, main: Events | None, share: float, tables: str) -> bool:
    """Decides on a secondary column. If it is left out, the comment of its table's `main` step says why."""
    assert events.coding
    column, is_an_event = events.coding.column, _is_an_event_too(events, main)
    repeats = f"{percent(share)} of its codes are the same person's in {tables}"
    if main and share >= _REPEATED_CODES and (main.questions or not is_an_event):
        main.evidence.append(f"{column} is left out: {repeats}.")
        return False
    what = f"Is each code in {column.full_name} an event of its own, or does it only describe its row?"
    if share >= _REPEATED_CODES:
        events.questions.append(f"{what} {repeats[0].upper()}{repeats[1:]}.")
    elif not is_an_event:
        events.questions.append(what)
    elif main:
        events.questions += main.questions
    return True


def _has_labels(events: Events) -> bool:
    return bool(events.coding and events.coding.label)


def _shares_codes(one: Events, other: Events) -> bool:
    assert one.coding and other.coding
    return one.coding.is_like(other.coding) or bool({*one.coding.vocabularies} & {*other.coding.vocabularies})


def _is_an_event_too(events: Events, main: Events | None) -> bool:
    """Whether the column is a further one of a list, such as a second diagnosis, or is the diagnosis of a visit."""
    assert events.coding
    if main and main.coding:
        return main.default_table == events.default_table and main.coding.is_like(events.coding)
    # The code of a visit's own type is often a procedure's, so only a diagnosis is taken for an event unasked.
    tables = events.coding.tables
    is_a_diagnosis = bool(events.coding.vocabularies) and tables["condition_occurrence"] > 0.6 * tables.total()
    return is_a_diagnosis or hinted_table(events.coding.column) == events.default_table


def _repeated(evidence: Evidence, events: Events, others: Sequence[Events], *, same_day: bool) -> tuple[float, str]:
    """Returns the share of the events that the others have too, and the names of those tables."""
    if not others:
        return 0, ""
    theirs = union_all([f"SELECT *, {n} AS other FROM ({_rows(each)}) r" for n, each in enumerate(others)])
    # The others are samples too, so one match stands for as many as a sampled row does.
    weights = [each.table.rows / max(each.table.sampled, 1) if same_day else 1 for each in others]
    counts = evidence.fetch(f"""
        SELECT other, count(*) FROM (
            SELECT e.line, min(o.other) AS other FROM ({_rows(events)}) e
            LEFT JOIN (SELECT DISTINCT person, code, {"day," * same_day} other FROM ({theirs}) t) o
            USING (person, code {", day" * same_day}) GROUP BY e.line
        ) m GROUP BY other ORDER BY 2 DESC, 1""")
    share = sum(rows * weights[n] for n, rows in counts if n is not None) / max(sum(rows for _, rows in counts), 1)
    tables = list(dict.fromkeys(others[n].table for n, _ in counts if n is not None))
    return min(share, 1), either(tables, "and") if tables else ""


def _rows(events: Events) -> str:
    assert events.coding
    setting, code = events.setting, f"e.{events.coding.column.cell}"
    aliases = {setting.table: "e"} | {link.key.table: f"p{n}" for n, link in enumerate(setting.parents)}
    joins = "".join(
        f" JOIN {link.key.table.sample} p{n} ON "
        + " AND ".join(f"p{n}.{part.key.cell} = e.{part.column.cell}" for part in link.parts)
        for n, link in enumerate(setting.parents)
    )
    person, start = setting.owner.person, setting.period.start
    return f"""
        SELECT e.line, {aliases[person.table]}.{person.cell} AS person, {code} AS code,
            CAST({aliases[start.table]}.{start.moment} AS DATE) AS day
        FROM {setting.table.sample} e{joins} WHERE {code} IS NOT NULL"""
