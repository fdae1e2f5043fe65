"""Refuses a list of excluded persons that would let through some of those whom it is meant to keep out."""

from collections.abc import Collection

from suture.core.display import counted
from suture.core.errors import InputError, PipelineError, Problem
from suture.core.schema import bare
from suture.pipeline.exclusion.history import SourceIds
from suture.pipeline.exclusion.persons import ExcludedPersons
from suture.pipeline.exclusion.spelling import Unpunctuated, damaged_ids, kinds_of_character
from suture.pipeline.folder import KEY_FILE
from suture.readers.row_filters import Ids, OnlyIds, first_line


def refuse_damaged_ids(persons: ExcludedPersons, unmatched: Collection[str], in_target: Collection[str]) -> None:
    """Fails if an id that matched nobody may be a damaged form of somebody's, in the source or in the target."""
    if damaged := dict(damaged_ids(unmatched, persons.comparable_ids().union(in_target))):
        (source, position), reason = persons.require_list(), next(iter(damaged.values()))
        alike = Ids([written for written, why in damaged.items() if why == reason])
        line = persons.ask(first_line, OnlyIds(source, {position: alike}))
        what = f"this id of an excluded person matches nobody, and {reason}"
        what += f". The list has {len(damaged):,} damaged ids" * (len(damaged) > 1)
        advice = "Write the ids as the source has them. In a spreadsheet, open and save their column as text."
        raise InputError(Problem(what, source.origin, line, advice=advice))


def refuse_respelt_ids(persons: ExcludedPersons) -> None:
    """Fails if a table has an excluded person's id with other punctuation, unless that is another person's."""
    found, other_persons = [], set[str]()
    for source, position, _ in persons.source_columns():
        ids = persons.ids_in(source.columns[position])
        cells = persons.cells([(OnlyIds(source, {position: Unpunctuated(ids.written)}), position)])
        missed = cells - ids.among(cells)
        if source in persons.tables_of_persons.values():
            other_persons |= Unpunctuated(cells - missed).among(missed)
        found.append((source, position, missed))
    for source, position, missed in found:
        if doubtful := Ids(missed).missing_from(other_persons):
            line = persons.ask(first_line, OnlyIds(source, {position: Ids(doubtful)}))
            what = "this row's person differs from an excluded person only in the punctuation of their id"
            raise InputError(Problem(what, source.origin, line, advice="Spell each id in one way in all tables."))


def require_same_kind_of_id(persons: ExcludedPersons, matched: set[str], ids: SourceIds, *, keeps_rows: bool) -> None:
    """Fails unless enough listed ids match someone, or the list is much like the one that matched in earlier runs.

    A pipeline that `keeps_rows` between runs may be given only the new ones, and so none of the earlier persons.
    """
    settings, history, size = persons.settings, persons.history, len(persons.written)
    has_column = persons.has_list_column()
    if not (size and persons.has_any_person()):
        return
    if not has_column and bare(settings.column) in history.columns and 2 * len(persons.spellings) < size:
        what = f"earlier runs found the persons of {settings.source} by a column that the source no longer has"
        advice = f"Check that the table of persons has the column '{settings.column}', with its values."
        raise persons.refusal(what, advice)
    if len(matched) >= settings.min_matched * size or history.is_mostly_among(matched):
        return
    # Those whom earlier runs excluded may have left the source. Or the source may have given everyone new ids.
    looks_alike = keeps_rows and kinds_of_character(persons.written) & kinds_of_character(persons.comparable_ids())
    if history.is_mostly_among(persons.written) and (looks_alike or history.knows_any_of(ids.included)):
        return
    what = f"{settings.source} has {counted(size, 'id')} and matches nobody, so nobody would be excluded"
    if matched:
        what = f"only {len(matched):,} of the {size:,} ids in {settings.source} match a person, which may be by chance"
    advice = (
        "Check that it is the right list, with the same kind of id as the source."
        if has_column
        else f"No other table has values in a column '{settings.column}'. If the list has another kind of id than "
        "the steps use, deliver that column in the table of persons."
    )
    advice += (
        " If most of the list are not your patients, as in a national list, give the share that must match as "
        "`min_matched` under `exclude_persons`, such as 0.001, or 0 for none."
    )
    raise persons.refusal(what, advice)


def require_key(unreadable: int, accepted: int) -> None:
    """Fails if earlier runs' excluded persons cannot be recognised, unless the site accepts that they may return."""
    if unreadable > accepted:
        what = f"earlier runs excluded {counted(unreadable, 'person')}, and the key that recognises them is missing"
        advice = (
            f"It is in {KEY_FILE}, in the folder or job that made those runs. Add it to this pipeline's {KEY_FILE}. "
            f"If it is lost, check that the list is complete, and resume with --accept-withdrawals {unreadable}."
        )
        raise PipelineError(Problem(what, advice=advice))


def require_withdrawals_accepted(count: int, accepted: int, reason: str) -> None:
    """Fails if more persons come back than the site has accepted."""
    if count > accepted:
        what = f"{counted(count, 'person')} whom an earlier run excluded would come back, because {reason}"
        advice = f"Check the list. If they have withdrawn their opt-outs, resume with --accept-withdrawals {count}."
        raise PipelineError(Problem(what, advice=advice))
