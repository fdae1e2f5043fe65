"""The model of pipeline.yaml's `exclude_persons:` block."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field, StringConstraints

from suture.core.schema import TableName
from suture.readers.formats import table_name
from suture.steps.base import Settings, short_for

PERSON_ID = "target.person.person_id"


class PersonColumn(Settings):
    column: str
    refers_to: str | None = Field(default=None, pattern=r"^(source\..+\.[^.]+|target\.person\.person_id)$")
    """If the column has something other than the persons' ids in the source, the column that it points at: one such as
    source.visits.visit_id, or target.person.person_id.
    """


PersonColumnEntry = Annotated[PersonColumn, short_for("column", PersonColumn | str)]
RoleAndTable = Annotated[str, StringConstraints(pattern=r"^(source|target)\..+$")]


class ExcludePersons(Settings):
    table: str = Field(alias="from", pattern=r"^source\..+$")
    """The source table that lists them, as source.TABLE."""
    column: str
    """Its column of ids."""
    person_columns: Mapping[RoleAndTable, PersonColumnEntry | None] = {}
    """For source.TABLE or target.TABLE, the column that says whose each row is, or null if it is about no persons."""
    min_matched: float = Field(default=0.5, ge=0, le=1)
    """The share of a new list's ids that must be those of persons in the source or the target."""
    wrongly_linked: str | None = None
    """A column of the list with the source's id of someone whom an earlier delivery linked to that row by mistake."""

    @property
    def source(self) -> TableName:
        return _named(self.table)

    @property
    def given(self) -> dict[TableName, PersonColumn | None]:
        return {_named(table): entry for table, entry in self.person_columns.items()}


def _named(written: str) -> TableName:
    role, _, name = written.partition(".")
    return TableName("source", table_name(name)) if role == "source" else TableName("target", name.lower())
