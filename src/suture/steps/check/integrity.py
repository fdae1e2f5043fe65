"""The checks that a CDM must pass to be published. A site names them under `accept:` to publish their failures."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from suture.core.cdm import Cdm, Table
from suture.core.errors import PipelineError, Problem, did_you_mean
from suture.steps.check.catalogue import DqdCheck

# A site's own DDL declares no foreign keys, so the columns are known by their names.
_PARENTS = {
    "person_id": "person",
    **dict.fromkeys(("visit_occurrence_id", "preceding_visit_occurrence_id"), "visit_occurrence"),
    **dict.fromkeys(("visit_detail_id", "preceding_visit_detail_id"), "visit_detail"),
    **dict.fromkeys(("parent_visit_detail_id", "visit_detail_parent_id"), "visit_detail"),
}


def unique_column(table: Table) -> str | None:
    """Returns the column that no two rows may share. A person dies once, so for deaths it is the person."""
    return table.key or ("person_id" if table.name == "death" and "person_id" in table.columns else None)


def integrity_checks(cdm: Cdm, tables: Iterable[str] | None = None) -> Iterator[DqdCheck]:
    """Yields the checks of keys, required columns, and references to persons and visits, with DQD's ids."""
    for name in cdm.tables if tables is None else tables:
        table = cdm.tables[name]
        if key := unique_column(table):
            yield DqdCheck("isPrimaryKey", name, key)
        for field, column in table.columns.items():
            if column.required or field == table.key:
                yield from (DqdCheck("cdmField", name, field), DqdCheck("isRequired", name, field))
            parent = cdm.tables.get(_PARENTS.get(field, ""))
            if parent and parent.key and field != table.key:
                yield DqdCheck("isForeignKey", name, field, other=(parent.name, parent.key))
                if parent.name != "person" and "person" in cdm.tables and _both_have_persons(table, parent):
                    yield DqdCheck("isSamePerson", name, field, other=(parent.name, parent.key))


def _both_have_persons(table: Table, parent: Table) -> bool:
    return "person_id" in table.columns and "person_id" in parent.columns


def check_acceptance(name: str, reason: str, cdm: Cdm | None) -> None:
    """Refuses an entry of `accept:` that names no check of this CDM, or gives no reason."""
    if cdm is None:
        advice = "Remove it, or give the pipeline a `cdm:`."
        raise PipelineError(Problem("`accept:` is for the failures of a CDM, and there is none", advice=advice))
    # A check's id has its table's name. Listing every table's checks for each entry would slow every command.
    named = [table for table in cdm.tables if table.lower() in name.lower()]
    if name.lower() not in (check.id for check in integrity_checks(cdm, named)):
        known = [check.id for check in integrity_checks(cdm)]
        advice = did_you_mean(name, known) or "Copy the name from the message of the run that was refused."
        raise PipelineError(Problem(f"'{name}' is not a failure that can be accepted", advice=advice))
    if not reason:
        advice = "After the colon, write why your site publishes these rows."
        raise PipelineError(Problem(f"'{name}' is accepted without a reason", advice=advice))


def with_accepted(checks: Sequence[DqdCheck], cdm: Cdm, accepted: Mapping[str, str]) -> list[DqdCheck]:
    """Gives the accepted checks their reasons, and adds those that are not among `checks`, such as a second death."""
    added = {check.id: replace(check, is_extra=True) for check in integrity_checks(cdm) if check.id in accepted}
    by_id = added | {check.id: check for check in checks}
    return [replace(check, accepted=accepted[name]) if name in accepted else check for name, check in by_id.items()]
