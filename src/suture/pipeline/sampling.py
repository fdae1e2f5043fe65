"""Chooses a repeatable sample of the source's persons, and finds their rows as it finds those of excluded persons."""

from collections.abc import Sequence
from functools import cached_property
from hashlib import blake2b
from heapq import nsmallest
from typing import TYPE_CHECKING

from suture.core.errors import PipelineError, Problem, listed
from suture.core.schema import Source, TableName
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.exclusion.history import History
from suture.pipeline.exclusion.keys import Keys
from suture.pipeline.exclusion.persons import ExcludedPersons
from suture.pipeline.exclusion.settings import ExcludePersons
from suture.pipeline.folder import PIPELINE_FILE
from suture.readers.formats import table_name
from suture.readers.row_filters import Ids, distinct_cells
from suture.readers.table import linked_records_in

if TYPE_CHECKING:
    from suture.pipeline.roles import RoleTables


class Sample(ExcludedPersons):
    """Its list is a part of the source's table of persons. `columns_of` gives the ids of the rows to keep."""

    def __init__(self, pipeline: PipelineDefinition, size: int, roles: "RoleTables") -> None:
        (table, column), excluded = _column_of_persons(pipeline), pipeline.file.exclude_persons
        given: dict[str, object] = {"from": f"source.{table}", "column": column}
        given |= {"person_columns": excluded.person_columns} if excluded else {}
        super().__init__(pipeline, ExcludePersons.model_validate(given), roles, History(Keys(pipeline.folder)))
        self._size = size
        self.tables = [name for name in self.tables if not (excluded and name == excluded.source.name)]

    def source(self, table: str) -> Source | None:
        if table not in self._sources:
            is_bound = self._roles.is_bound("source", table)
            self._sources[table] = self._roles.stored_source(table, self._wanted(table)) if is_bound else None
        return self._sources[table]

    def refusal(self, what: str, advice: str | None) -> PipelineError:
        table, column = self.settings.source, self.settings.column
        what = f"a sample cannot be taken from the column '{column}' of {table}"
        return PipelineError(Problem(what, advice="Check the source with `suture pipeline validate`."))

    @cached_property
    def _everyone(self) -> set[str]:
        return self.ask(distinct_cells, *self.require_list())

    @cached_property
    def written(self) -> set[str]:
        """The ids with the lowest hashes. So each run takes the same persons, and a larger sample includes them."""
        return set(nsmallest(self._size, self._everyone, key=lambda cell: blake2b(cell.encode()).digest()))

    @cached_property
    def ids(self) -> Ids:
        source, position = self.require_list()
        records = linked_records_in(source).of_same_persons(self.written)
        return self._with_identifiers(Ids(records, self._lookalikes(Ids(records), source, position)))

    def ids_in(self, column: str) -> Ids:
        return self.ids

    def _visits(self, table: TableName, column: str, others: Sequence[tuple[str, int]]) -> Ids:
        return Ids(set[str]().union(*(self._values_of_excluded(*other) for other in others)))

    @property
    def note(self) -> str:
        note = (
            f"This is a sample: {len(self.written):,} of the {len(self._everyone):,} persons in {self.settings.source}."
        )
        whole = [name for name in self.tables if self.source(name) and not self.columns_of(name)]
        return note + (f" These tables name no person, and were read whole: {listed(whole)}." if whole else "")


def _column_of_persons(pipeline: PipelineDefinition) -> tuple[str, str]:
    """Returns the source's table of persons and its column of ids, as the pipeline names them."""
    reconcile, steps = pipeline.file.reconcile, pipeline.examine()[0]
    if (mapping := reconcile and reconcile.source and reconcile.source.whole()) and mapping.patients:
        return table_name(mapping.patients.table), mapping.patients.id
    for step, footprint in (planned for planned in steps if "person" in planned.footprint.writes):
        tables = [name for role, name in footprint.reads | footprint.scans if role == "source"]
        keyed = [(name, *key) for name in tables if len(key := pipeline.source_settings(name).key) == 1]
        found = next(iter(step.person_columns(pipeline.project)), None) or (keyed[0] if len(keyed) == 1 else None)
        if found:
            return table_name(found[0]), found[1]
    advice = "Name them, as in `reconcile: {source: {patients: {table: patients, id: patient_id}}}`."
    raise PipelineError(
        Problem("a sample needs the source's table of persons and its ids", PIPELINE_FILE, advice=advice)
    )
