"""Reads, in the origins that a run published, which statement or step wrote each row of the target."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from suture.backends.engine import Engine
from suture.core.origins import LINES, PARTS, Place, published_tables
from suture.core.schema import TableName
from suture.core.sql import case
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.tracking import Tracking
from suture.quality.reconcile.results import UnmappedRows
from suture.quality.reconcile.statements import UserStatement
from suture.steps.standardise.declaration import DOMAINS

PLACE = f"(maker >> {PARTS.bit_length() - 1})"
"""SQL for the number of the place that wrote a row."""
DELIVERY = case(("origin > 0", f"origin >> {LINES.bit_length() - 1}"))
"""SQL for the number of a row's source table. It is null for a row that has several source rows, or none."""


def origins_table(pipeline: PipelineDefinition) -> TableName:
    return TableName("target", published_tables(pipeline.file.name)[0])


class _Together(NamedTuple):
    """What the rows that are counted together have in common."""

    step: str
    source: str | None
    is_event: bool


class WrittenRows:
    def __init__(
        self, engine: Engine, pipeline: PipelineDefinition, tracking: Tracking, statements: Sequence[UserStatement]
    ) -> None:
        """The engine must have been given the pipeline's `origins_table`."""
        self.engine, self.pipeline, self.tracking = engine, pipeline, tracking
        self.origins = engine.table(*origins_table(pipeline))
        self.statements = statements

    def places(self, is_wanted: Callable[[Place], bool]) -> str:
        """Returns the numbers of the wanted places that write rows, as a list for IN."""
        numbers = (n for n, place in self.tracking.places.items() if place.fate is None and is_wanted(place))
        return f"({', '.join(map(str, numbers)) or '0'})"

    def places_of_step(self, step: str) -> str:
        return self.places(lambda place: place.step == step)

    def by_id(self, table: str) -> tuple[str, str] | None:
        """Returns a table's id column, and a relation with each `row_id` once. None if its rows have no ids."""
        contents = self.tracking.tables.get(table)
        if not (contents and contents.identity) or contents.is_digest:
            return None
        if contents.identity[0] not in (column.name.lower() for column in self.engine.columns("target", table) or ()):
            return None
        rows = f"{self.origins} WHERE table_name = {self.engine.dialect.literal(table)}"
        values = "row_id, min(maker) AS maker, min(origin) AS origin"
        return contents.identity[0], f"(SELECT {values} FROM {rows} GROUP BY row_id)"

    def source_table(self, delivery: int | None) -> str | None:
        return self.tracking.deliveries[delivery].table if delivery in self.tracking.deliveries else None

    def unmapped(self) -> Iterator[UnmappedRows]:
        """Yields, for each step and source table that gave rows with concept 0, how many of its rows those are.

        A source table's events are counted together, since a step may send the unmapped ones to a table of their own.
        """
        tables = ", ".join(map(self.engine.dialect.literal, [*DOMAINS, "visit_occurrence"]))
        rows = f"SELECT {PLACE} AS place, {DELIVERY} AS delivery, table_name, is_unmapped FROM {self.origins}"
        counts = f"place, delivery, table_name, count(*), count({case(('is_unmapped', 1))})"
        query = f"SELECT {counts} FROM ({rows} WHERE table_name IN ({tables})) o GROUP BY 1, 2, 3"
        all_rows, by_place = Counter[_Together](), defaultdict[_Together, Counter[Place]](Counter)
        for number, delivery, table, written, unmapped in self.engine.fetch(query):
            place = self.tracking.places[number]
            key = _Together(place.step or "", self.source_table(delivery), table in DOMAINS)
            all_rows[key] += written
            if unmapped and not self._is_expected(place):
                by_place[key][place] += unmapped
        for key, places in sorted(by_place.items(), key=lambda each: str(each[0])):
            place = max(places, key=lambda each: (places[each], -(each.line or 0)))
            counted = all_rows[key], places.total()
            yield UnmappedRows(key.step, place.file, place.line, key.source, *counted, key.is_event)

    def unmapped_origins(self, rows: UnmappedRows) -> str:
        """Selects the `origin` of the rows with concept 0 that the step wrote, from any source table."""
        tables = ", ".join(map(self.engine.dialect.literal, DOMAINS if rows.is_event else ["visit_occurrence"]))
        places = self.places(lambda place: place.step == rows.step and not self._is_expected(place))
        counted = f"is_unmapped AND origin > 0 AND table_name IN ({tables}) AND {PLACE} IN {places}"
        return f"SELECT origin FROM {self.origins} WHERE {counted}"

    def _is_expected(self, place: Place) -> bool:
        return any(each.is_expected and each.wrote(place) for each in self.statements)
