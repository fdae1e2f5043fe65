"""Reads the FHIR resources of one type as a table, from the files of a bulk export and from Bundles alike."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from suture.core.errors import InputError, Problem
from suture.core.reasons import Reason
from suture.core.schema import ReadOptions
from suture.readers.formats.json.bundles import ANY_TYPE, REUSED_ID_ADVICE, Deletion, SortedResources, sorted_resources
from suture.readers.formats.json.files import layout_of
from suture.readers.formats.json.patient_links import PatientRecord, linked_records
from suture.readers.formats.json.servers import (
    ABSOLUTE_REFERENCE,
    plain_base,
    servers_in_logs,
    unknown_server,
    without_other_servers,
)
from suture.readers.formats.json.tables import JsonTable, Records
from suture.readers.formats.json.versions import Version, oldest_first
from suture.readers.table import FilePart, LinkedRecords, with_faults


class ResourceTable(JsonTable):
    """The files of a bulk export come first among its paths. With none it is empty, as for a type that is absent."""

    _checked_keys = ("resourceType",)

    def __init__(self, paths: Sequence[Path], options: ReadOptions, resource_type: str) -> None:
        self.paths, self.options, self.resource_type = [path.absolute() for path in paths], options, resource_type
        self._exported = list(takewhile(lambda path: not layout_of(path).is_mixed, self.paths))
        self._mixed = self.paths[len(self._exported) :]
        self.size = sum(path.stat().st_size for path in self._exported)
        # A Bundle is often named after its patient, and this name is kept with the target.
        self.origin = paths[0].name if len(paths) == len(self._exported) == 1 else f"{resource_type} resources"
        if problems := self._sorted().problems:
            raise InputError(*problems[:10])

    def _sorted(self) -> SortedResources:
        return sorted_resources(self._mixed)

    @cached_property
    def _keys(self) -> list[str]:
        return list(dict.fromkeys(["id", *self.options.elements])) if self.options.elements else super()._keys

    def records(self) -> Iterator[Records]:
        line = 0
        for _, records in self._in_files(self._exported):
            yield records
            line += len(records.lines)
        for records in self._sorted().records(self.resource_type):
            yield records._replace(lines=records.lines + line)

    def parts(self) -> Sequence[FilePart]:
        found = [(part, len(records.lines)) for part, records in self._in_files(self._exported)]
        line = sum(lines for _, lines in found)
        mixed = (part._replace(lines_before=part.lines_before + line) for part in self._sorted().parts)
        return [*dict(found), *mixed]

    def _batches(self, columns: Sequence[int], threads: int) -> Iterator[pa.RecordBatch]:
        return self._from_own_server(super()._batches(columns, threads))

    @cached_property
    def _own_servers(self) -> set[str]:
        if self.options.servers:
            return set(map(plain_base, self.options.servers))
        named = set(servers_in_logs({path.parent for path in self._exported})).union(*self._sorted().servers.values())
        return named if len(named) == 1 else set()

    def _from_own_server(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Makes sure that no resource of another server, or reference to one, is taken for a local one with its id."""
        if self.options.servers is None:
            yield from batches
            return
        for server, place in self._sorted().servers.get(self.resource_type, {}).items():
            if server not in self._own_servers:
                raise unknown_server("this resource's fullUrl is on", place, None, "Remove other servers' resources.")
        for batch in batches:
            cells = [self._with_local_references(column, batch["line"]) for column in batch.columns[2:]]
            yield pa.record_batch([*batch.columns[:2], *cells], schema=batch.schema)

    def _with_local_references(self, cells: pa.Array, lines: pa.Array) -> pa.Array:
        # Most columns have no such reference, and one search of all their text is three times as fast.
        if not re.search(ABSOLUTE_REFERENCE.pattern.encode(), cells.buffers()[2] or b""):
            return cells
        is_absolute = pc.fill_null(pc.match_substring_regex(cells, ABSOLUTE_REFERENCE.pattern), False)
        written = cells.filter(is_absolute).to_pylist()
        local = [without_other_servers(cell, self._own_servers) for cell in written]
        if local != written and not self.options.servers:
            line = lines.filter(is_absolute)[next(n for n, cell in enumerate(written) if cell != local[n])].as_py()
            effect = "A reference to any other server then matches nothing."
            raise unknown_server("this resource has an absolute reference to", self.origin, line, effect)
        return pc.replace_with_mask(cells, is_absolute, pa.array(local, cells.type))

    @cached_property
    def _deleted(self) -> Mapping[str, Sequence[Deletion]]:
        return self._sorted().deleted.get(self.resource_type, {})

    def _is_deleted(self, name: str, newest: Version) -> bool:
        deletions = [deletion for deletion in self._deleted.get(name, ()) if not newest.is_later_than(deletion.time)]
        if any(deletion.server is None or deletion.server in self._own_servers for deletion in deletions):
            return True
        if deletions and not self.options.servers:
            effect = "A DELETE on any other server then deletes nothing."
            raise unknown_server("this DELETE names", deletions[0].place, None, effect)
        return False

    def _checked(self, batch: pa.RecordBatch, cells: dict[str, pa.Array]) -> pa.RecordBatch:
        is_other = pc.fill_null(pc.not_equal(cells["resourceType"], self.resource_type), True)
        return with_faults(batch, dict.fromkeys(batch["line"].filter(is_other).to_pylist(), Reason.OTHER_TYPE))

    @property
    def has_deletions(self) -> bool:
        return bool(self._deleted or self._unclear_deletion())

    def _unclear_deletion(self) -> str | None:
        places = self._sorted().unclear_deletions
        return places.get(self.resource_type) or places.get(ANY_TYPE)

    def older_versions(self) -> pa.Array:
        """Returns the lines of the resources that were deleted, or have a newer version or an equal one further on."""
        if place := self._unclear_deletion():
            what = "this DELETE is conditional or names no id, so only the server knows which resources it deleted"
            advice = (
                f"Write its url as {self.resource_type}/ID, or remove the entry if none of them is in the source. "
                "Or export the resources from the server again."
            )
            raise InputError(Problem(what, place, advice=advice))
        rows = pa.Table.from_batches(
            self._with_keys(range(6), ["id", "meta", "subject", "patient", "name", "birthDate"])
        )
        ids = pc.value_counts(rows["c0"].drop_null())
        twice = ids.field("values").filter(pc.greater(ids.field("counts"), 1))
        deleted = pa.array(list(self._deleted), twice.type)
        repeated = rows.filter(pc.is_in(rows["c0"], pa.concat_arrays([twice, deleted])))
        versions: dict[str, list[Version]] = defaultdict(list)
        for line, _, name, meta, *whose in zip(*(column.to_pylist() for column in repeated.columns), strict=True):
            versions[name].append(Version.of(meta, line, *whose))
        for first, *later in versions.values():
            if other := next((version for version in later if version.is_about_another_than(first)), None):
                what = f"this resource has the id of the one on line {first.line}, but is about another patient"
                raise InputError(Problem(what, self.origin, other.line, advice=REUSED_ID_ADVICE))
        lines = []
        for name, each in versions.items():
            *older, newest = oldest_first(each)
            lines += [version.line for version in (each if self._is_deleted(name, newest) else older)]
        return pa.array(lines, pa.int64())

    def linked_records(self) -> LinkedRecords:
        if self.resource_type != "Patient":
            return LinkedRecords()
        if all(batch["c0"].null_count == len(batch) for batch in self._with_keys([0], ["link"])):
            return LinkedRecords()
        versions: dict[str, list[Version]] = defaultdict(list)
        elements: dict[int, tuple[str | None, str | None]] = {}
        for batch in self._from_own_server(self._with_keys(range(4), ["id", "meta", "link", "identifier"])):
            for line, _, name, meta, links, identifiers in zip(*(c.to_pylist() for c in batch.columns), strict=True):
                if name:
                    versions[name].append(Version.of(meta, line))
                    elements[line] = links, identifiers
        patients = {}
        for name, each in versions.items():
            # Only the newest version counts, since a merge can be undone.
            newest = oldest_first(each)[-1]
            patients[name] = PatientRecord(*elements[newest.line], self._is_deleted(name, newest))
        return linked_records(patients)
