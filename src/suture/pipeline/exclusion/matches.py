"""Refuses a list of excluded persons that matches nobody, since it may have another kind of id than the source.

Those whom an earlier run excluded may have left the source since, and nothing of them is kept. So the target remembers
only what the ids that matched looked like, and in which column.
"""

from collections.abc import Collection, Iterable

from suture.core.display import counted
from suture.core.schema import bare
from suture.pipeline.exclusion.sources import ExcludedPersons
from suture.pipeline.exclusion.spelling import forms


def kinds_of_id(persons: ExcludedPersons, ids: Collection[str]) -> set[str]:
    """Describes listed ids for the target to remember: the source's column of their name, if any, and their forms."""
    return _described(bare(persons.settings.column) if persons.has_list_column() else "", forms(ids))


def _described(column: str, found: Iterable[tuple[str, int]]) -> set[str]:
    return {f"{column}:{characters}:{length}" for characters, length in found}


def refuse_unproven_list(persons: ExcludedPersons, matched_before: Collection[str]) -> None:
    """For a list that matches nobody: fails unless such ids matched before, and the source still has their kind."""
    settings, column = persons.settings, bare(persons.settings.column)
    if not persons.has_any():
        return
    in_source = persons.comparable_ids()
    has_column = bool(in_source) and persons.has_list_column()
    if not has_column and any(kind.startswith(f"{column}:") for kind in matched_before):
        what = f"an earlier run excluded persons, and now no id in {settings.source} matches anybody"
        raise persons.refusal(
            what, f"Check that the table of persons has the column '{settings.column}', with its values."
        )
    if settings.may_match_nobody:
        return
    characters = {each for each, _ in forms(in_source)}
    alike = (form for form in forms(persons.written) if form[0] in characters)
    if _described(column if has_column else "", alike).isdisjoint(matched_before):
        size = counted(len(persons.written), "id")
        what = f"{settings.source} has {size} and matches nobody, so nobody would be excluded"
        advice = (
            "Check that the list has the same kind of id as the source."
            if has_column
            else f"No other table has values in a column '{settings.column}'. If the list has another kind of id than "
            "the steps use, deliver that column in the table of persons."
        )
        advice += " If none of the list is your patient, add `may_match_nobody: true` under `exclude_persons`."
        raise persons.refusal(what, advice)
