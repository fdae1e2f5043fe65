"""Says which file has a delivered line, and whether the source has changed since it was delivered."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from suture.core.errors import SutureError
from suture.pipeline.origins.finding import DeliveredLine
from suture.pipeline.published import find_ledger
from suture.pipeline.source_tables import SourceVersions
from suture.pipeline.tracking import Delivery
from suture.pipeline.viewing import ReadBindings
from suture.readers.formats import JSON, format_named
from suture.readers.table import FilePart, KeyedTable


def warnings_about(lines: Iterable[DeliveredLine], bindings: ReadBindings) -> Iterator[str]:
    """Yields a warning for each file in which these lines may not be where they were."""
    for delivery, _, is_earlier in {(line.delivery.table, line.is_earlier): line for line in lines}.values():
        if is_earlier:
            yield f"This is from an earlier delivery of {delivery.file}, and the line is in that delivery."
        elif _has_changed(delivery, bindings):
            yield f"{delivery.file} has changed or moved since the run, so the same line may now be another row."


class FileLine(NamedTuple):
    file: str
    number: int
    unit: str = "line"


class LinesInFiles:
    """Finds a line's file, for tables that have many. The target lacks their names, which may be patients'."""

    def __init__(self, bindings: ReadBindings) -> None:
        self._bindings, self._parts = bindings, dict[str, Sequence[FilePart]]()

    def of(self, line: DeliveredLine) -> FileLine:
        """Returns the table's own name and line if the source is not at hand as the run read it."""
        delivery, number, is_earlier = line
        if not is_earlier and delivery.table not in self._parts:
            self._parts[delivery.table] = self._parts_of(delivery)
        if is_earlier or not (parts := self._parts[delivery.table]):
            return FileLine(delivery.file, number)
        part = parts[bisect_left(parts, number, key=lambda part: part.lines_before) - 1]
        return FileLine(part.file, part.number_of(number), part.unit)

    def _parts_of(self, delivery: Delivery) -> Sequence[FilePart]:
        pipeline, name = self._bindings.pipeline, delivery.table
        if not pipeline or name in pipeline.data or "source" not in self._bindings.locations:
            return ()
        with suppress(SutureError, OSError):
            store, settings = self._bindings.store("source"), pipeline.source_settings(name)
            files = store.files_of(stored := settings.stored_as(name, store))
            if files and format_named(files[0].name) is JSON and not _has_changed(delivery, self._bindings):
                table = store.open(stored, settings.read_options(name))
                return table.parts() if isinstance(table, KeyedTable) else ()
        return ()


def _has_changed(delivery: Delivery, bindings: ReadBindings) -> bool:
    """Returns False for a source that is not bound or cannot be reached, since nothing is known of it."""
    if not (pipeline := bindings.pipeline) or not (delivery.table in pipeline.data or "source" in bindings.locations):
        return False
    try:
        versions = SourceVersions(pipeline, bindings)
        if versions.fingerprint(delivery.table) == delivery.fingerprint:
            return False
        table = ledger.sources.get(delivery.table) if (ledger := find_ledger(bindings)) else None
        return not (
            table and table.fingerprint == delivery.fingerprint and versions.is_unchanged(delivery.table, table)
        )
    except (SutureError, OSError):
        return False
