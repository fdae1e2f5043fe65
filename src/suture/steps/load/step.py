"""The step that loads a table into another, matching their columns by name."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Self

from suture.core.plan import Plan
from suture.core.schema import fold
from suture.steps.base import CellKind, Context, Footprint, Project, Step
from suture.steps.forms import Form, Question, source_table, target_table
from suture.steps.load.matching import MAPPING
from suture.steps.load.settings import Expression, LoadSettings

if TYPE_CHECKING:
    from suture.core.column_graph.scripts import StepTracer
    from suture.core.separation.tables import Separation

_STYLES = {
    "replace": "Replace: delete them all first",
    "append": "Append: keep them, and add the new rows",
    "upsert": "Upsert: update them by a key, and add the rest",
}


class LoadStep(Step):
    kind = "load"
    is_repeatable = True
    maps_columns = True

    load: LoadSettings
    """Reads one table and loads it into a table of the target."""

    @classmethod
    def form(cls) -> Form:
        questions = [
            source_table("load.from"),
            target_table("load.into"),
            Question("load.style", "Rows that the table already has", "choice", _STYLES),
            Question("load.key", "Key columns, for an upsert", "list", hint="case_id, day", is_required=False),
        ]
        return Form("Load a table", "Copies a table, matching its columns by name.", questions)

    def footprint(self, project: Project) -> Footprint:
        footprint = Footprint(scans={self.load.source}, keys={self.load.table: self.load.key})
        self.load.add_to(footprint)
        for text in filter(None, [self.load.filter, *(field.sql for field in self.load.map.values() if field)]):
            expression = Expression(text, project)
            footprint.reads |= expression.reads
            footprint.parameters.update(expression.parameters)
        return footprint

    def plan(self, context: Context) -> Plan:
        from suture.steps.load.loader import Loader

        return Loader(self.load, context).plan()

    def trace_columns(self, context: Context, tracer: StepTracer) -> None:
        from suture.core.column_graph.tables import UnclearError
        from suture.steps.load.lineage import LoadEdges

        if MAPPING not in tracer.results:
            raise UnclearError(f"its columns could not be matched with those of {self.load.source}")
        LoadEdges(self.load, context, tracer).trace(tracer.results[MAPPING])

    def for_inspection(self) -> Self:
        """Lineage is wanted most when a delivery's columns have changed, so that must not stop the plan."""
        return self.model_copy(update={"load": self.load.model_copy(update={"changed_columns": "accept"})})

    def source_columns(self, project: Project) -> Iterator[tuple[str, str]]:
        for name, entry in self.load.map.items():
            if self.load.source.role == "source" and entry and not entry.sql:
                yield self.load.source.name, entry.origin or name

    def cells_needed(self, project: Project) -> Iterator[tuple[str, str, CellKind]]:
        from suture.steps.load.cases import cells_needed

        return cells_needed(self.load, project)

    def keep_cases_apart(self, project: Project, separation: Separation) -> None:
        from suture.steps.load.cases import follow_load

        follow_load(self.load, project, separation)

    def replaced_tables(self) -> list[str]:
        return [self.load.table] if self.load.style == "replace" else []

    def ignoring(self, columns: Sequence[str]) -> tuple[tuple[str, ...], object]:
        return ("load", "ignore"), [*self.load.ignore, *columns]

    def mapping_place(self, target: str, source: str | None) -> tuple[str, ...] | None:
        key = next((key for key in self.load.map if fold(key) == fold(target)), target)
        entry = self.load.map.get(key)
        if entry and entry.model_fields_set - {"origin"}:
            return ("load", "map", key, "from") if source and not entry.sql else None
        return "load", "map", key
