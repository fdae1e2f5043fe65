"""Asks about events that would be loaded wrongly although their code, person and date are clear."""

from collections import Counter
from collections.abc import Collection

from suture.drafting import hints, words
from suture.drafting.columns import SourceColumn
from suture.drafting.events import Events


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
    if status := next((column for column in few if column.share(words.NOT_DONE.fullmatch)), None):
        what = f"{status.full_name} marks some rows as cancelled, planned or uncertain. Which of them should be loaded?"
        events.questions.append(f"{what} Leave the others out with a `query`.")
    elif hints.NOT_THE_PATIENTS_OWN.fits(table):
        events.questions.append(f"Did the events of {table} happen, and to the patient? Its name suggests otherwise.")
    for column in (c for c in (*events.result.values, *events.measures) if c.has_open_mark):
        what = f"Is the mark in the numbers of {column.full_name} for decimals or for thousands?"
        events.questions.append(f"{what} Set `decimal_mark` for {column.table} under `sources:`.")
