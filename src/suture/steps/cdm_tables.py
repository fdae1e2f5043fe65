"""Helpers for generated SQL that reads the vocabulary and the map of person ids, and writes CDM tables."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from suture.core.cdm import PERSON_IDS, Cdm, Table, load_cdm
from suture.core.errors import PipelineError, Problem
from suture.core.plan import Origins, Style, Write
from suture.core.schema import Column, Role
from suture.core.sql import Dialect
from suture.steps.base import Context, Project, Roles

if TYPE_CHECKING:
    from suture.core.separation.tables import Separation, Value

WITHOUT_SOURCE_IDS = "Leave out `id`. Suture then gives the ids, and keeps them the same from run to run."
_COMPACT_DATE = "([0-9]{4})-?([0-9]{2})-?([0-9]{2})"


def as_list(value: object) -> object:
    """Lets a setting that takes a list be written as a single value."""
    return [value] if isinstance(value, str | int) else value


def cdm_of(project: Project, kind: str) -> Cdm:
    if project.cdm is None:
        raise PipelineError(Problem(f"`{kind}` needs a CDM to fill", advice='Add `cdm: "5.4"` to the pipeline.'))
    return project.cdm


def vocabulary_table(
    context: Context, role: Role, name: str, wanted: Iterable[str] = (), as_stored: Iterable[str] = ()
) -> str | None:
    """A vocabulary table as a relation with the CDM's types, which a folder of CSV files lacks. None if absent.

    The columns `as_stored` keep whatever type they have, and are null if the table lacks them.
    """
    found = {column.name.lower(): column for column in context.roles.columns(role, name) or ()}
    if not found:
        return None
    model = load_cdm("5.4").tables[name].columns
    values = []
    for column in (model[each] for each in wanted or model):
        if column.name not in found and column.required:
            advice = "Load the ATHENA download again with `suture vocab load`."
            raise PipelineError(Problem(f"{role}.{name} has no column '{column.name}'", advice=advice))
        values.append(f"{_typed(context.sql, found.get(column.name), column)} AS {column.name}")
    for each in as_stored:
        values.append(f"{context.sql.quote(found[each].name) if each in found else context.sql.null('text')} AS {each}")
    return f"(SELECT {', '.join(values)} FROM {context.roles.table(role, name)})"


def needed_vocabulary_table(
    context: Context, name: str, wanted: Iterable[str] = (), as_stored: Iterable[str] = ()
) -> str:
    if (table := vocabulary_table(context, "vocab", name, wanted, as_stored)) is None:
        advice = f"Bind --vocab to an ATHENA download that has {name.upper()}.csv, or to the file loaded from it."
        raise PipelineError(Problem(f"the vocab has no table '{name}'", advice=advice))
    return table


def _typed(sql: Dialect, found: Column | None, wanted: Column) -> str:
    if found is None:
        return sql.null(wanted.type)
    value = sql.quote(found.name)
    if found.type == wanted.type:
        return f"nullif({value}, '')" if wanted.name in ("invalid_reason", "standard_concept") else value
    if wanted.type == "date" and found.type != "datetime":
        value = sql.rewrite(sql.cast(value, "text"), _COMPACT_DATE, r"\1-\2-\3")
    return sql.cast(value, wanted.type)


def fill(
    sql: Dialect,
    table: Table,
    values: Mapping[str, str],
    relation: str,
    style: Style = "append",
    origins: Origins | None = None,
) -> Write:
    """Plans a write of these values, leaving out any whose column this CDM version lacks."""
    columns = [column for column in table.columns.values() if column.name in values]
    listed = [f"{values[column.name]} AS {sql.quote(column.name)}" for column in columns]
    listed += [line.value for line in origins.lines] if origins else []
    return Write(table.name, f"SELECT {', '.join(listed)} FROM {relation}", columns, style, origins=origins)


def person_pairs(roles: Roles, written: str) -> str:
    """A query for each `person_id` with its id in the source: from the map, or else from the expression `written`."""
    pairs = f"SELECT {written} AS written, person_id FROM {roles.table('target', 'person')} p"
    if not roles.columns("target", PERSON_IDS):
        return pairs
    given = roles.table("target", PERSON_IDS)
    pairs += f" WHERE NOT EXISTS (SELECT 1 FROM {given} g WHERE g.target_subject = p.person_id)"
    return f"{pairs} UNION ALL SELECT source_subject, target_subject FROM {given}"


def find_person(separation: "Separation", cell: "Value", by: str | None = None) -> "Value":
    """Follows the lookup that `person_pairs` is for, when test cases share a run. Returns the `person_id`."""
    if not separation.exists(PERSON_IDS) or by:
        return separation.look_up(cell, "person", by or "person_source_value", "person_id")
    mapped = separation.look_up(cell, PERSON_IDS, "source_subject", "target_subject")
    return mapped | separation.look_up(cell, "person", "person_source_value", "person_id")
