"""Asks about rows that would be loaded wrongly although their code, person and date are clear."""

from collections import Counter
from collections.abc import Collection

from suture.drafting import hints, words
from suture.drafting.columns import SourceColumn
from suture.drafting.events import Events
from suture.drafting.placeholders import UNMISTAKABLE


def add_doubts(events: Events, columns: Collection[SourceColumn]) -> None:
    """A code makes a row in its domain's table, even if the source says that it was an allergy, or was ruled out."""
    table, few = events.table, [column for column in columns if column.distinct <= 20]
    tables = events.coding.tables if events.coding else Counter[str]()
    is_a_list_of_them = hints.ALLERGY.fits(table) or any(c.share(words.ALLERGY.fullmatch) >= 0.5 for c in few)
    if (events.coding and hints.ALLERGY.fits(events.coding.column)) or (is_a_list_of_them and not events.is_secondary):
        events.are_allergies, events.default_table = True, "observation"
        events.evidence.append(
            "The rows are allergies, so a drug is the value of an observation, and is not an exposure."
        )
    elif tables["drug_exposure"] and events.default_table == "observation":
        what = f"Some codes of {table} are drugs, and most are not. Were those drugs taken?"
        events.questions.append(f"{what} If the rows are allergies, add `as_values: {{Drug: 43530807}}`.")
    # An order's flag also holds for its lines. Visits have their own question.
    parents = [link.key.table for link in events.setting.parents if link.column is not events.setting.visit]
    inherited = [column for parent in parents for column in parent.columns if not words.visit_kinds(column)]
    if status := question_of_status([*table.columns, *inherited]):
        events.questions.append(f"{status} Leave the others out with a `query`.")
    elif kin := next((column for column in few if column.share(words.RELATIVE.fullmatch) >= 0.5), None):
        events.questions.append(f"Did the events of {table} happen to the patient? {kin} names relatives.")
    elif hints.NOT_THE_PATIENTS_OWN.fits(table):
        events.questions.append(f"Did the events of {table} happen, and to the patient? Its name suggests otherwise.")
    period, has_own_dates = events.setting.period, events.setting.is_about_events and not events.setting.dated_by
    is_a_test = events.default_table == "measurement" and has_own_dates
    if is_a_test and period.end and period.usual_days >= 3 and not hints.START.fits(period.start):
        what = f"Were the tests of {table} done on {period.start}, or days later on {period.end}?"
        events.questions.append(f"{what} The step has {period.start}, which may be when they were ordered.")
    for column in (c for c in (*events.result.values, *(each.column for each in events.measures)) if c.has_open_mark):
        what = f"Is the mark in the numbers of {column.full_name} for decimals or for thousands?"
        events.questions.append(f"{what} Set `decimal_mark` for {column.table} under `sources:`.")
    for column in (c for c in events.result.values if c.share(set(map(str, UNMISTAKABLE)).__contains__) >= 0.01):
        what = f"Do numbers such as -99 or 9999 in {column.full_name} stand for a missing result?"
        events.questions.append(f"{what} If so, list them as the column's `unknown_values` under `sources:`.")


def question_of_status(columns: Collection[SourceColumn]) -> str | None:
    """Asks about a column that sets some rows apart as not having happened, by its words or by its name."""
    for column in (column for column in columns if column.filled):
        is_a_flag = column.distinct <= 5 and column.length <= 5 and (column.distinct > 1 or column.fill < 1)
        is_named = hints.UNDONE.fits(column) and (is_a_flag or (column.dates and column.fill < 1))
        has_words = column.distinct <= 20 and column.share(words.NOT_DONE.fullmatch)
        if has_words or is_named or (is_a_flag and hints.DONE.fits(column)):
            return f"{column.full_name} marks some rows as cancelled, planned or uncertain. Which should be loaded?"
    return None
