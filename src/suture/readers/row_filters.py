"""Wraps a source so that no step sees the rows that have certain ids or lines. The other rows keep their lines."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from suture.core.origins import LINE
from suture.core.privacy import PATIENT_REFERENCE
from suture.core.reasons import Reason
from suture.core.schema import Source, source_schema
from suture.readers.batches import in_parallel
from suture.readers.table import SourceWrapper, TypedTable, as_text


def _without_reference(cells: pa.Array) -> pa.Array:
    """Turns each cell that is FHIR's reference to a patient into that patient's id."""
    if not pc.any(pc.starts_with(cells, "{")).as_py():
        return cells
    return pc.replace_substring_regex(cells, f"^{PATIENT_REFERENCE}$", r"\2")


def plain_spelling(cells: pa.Array) -> pa.Array:
    """Removes what a spreadsheet or a typed column may change in an id.

    That is its letter case and width, spaces, leading zeros, a final .0, and the marks of text, as in '007 and ="007".
    """
    lower = pc.utf8_lower(pc.utf8_normalize(_without_reference(cells), "NFKC"))
    bare = pc.replace_substring_regex(lower, r"""[\s\p{Z}\p{Cf}]|^=?["']|["']$""", "")
    return pc.replace_substring_regex(bare, r"^0*([0-9]+)(\.0*)?$", r"\1")


def texts(values: Iterable[str]) -> pa.Array:
    return pa.array(sorted(values), pa.string())


class Ids:
    """A set of ids, each of which matches every cell with the same plain spelling, except the cells in `others`."""

    def __init__(self, written: Collection[str], others: Collection[str] = ()) -> None:
        self.written, self.others = frozenset(written), frozenset(others)
        self._plain, self._others = plain_spelling(texts(written)), texts(others)

    def matches(self, cells: pa.Array) -> pa.Array:
        """Returns, for each cell, whether it is one of the ids. Only distinct cells are respelt, which is faster."""
        distinct = pc.unique(cells)
        alike = distinct.filter(pc.is_in(plain_spelling(distinct), self._plain))
        is_other = pc.is_in(pc.utf8_trim_whitespace(_without_reference(alike)), self._others)
        return pc.is_in(cells, alike.filter(pc.invert(is_other)))

    def among(self, cells: Collection[str]) -> set[str]:
        """Returns the cells that are one of the ids."""
        every = pa.array(list(cells), pa.string())
        return set(every.filter(self.matches(every)).to_pylist())

    def missing_from(self, cells: Collection[str]) -> set[str]:
        """Returns the ids that none of these cells spells."""
        is_found = pc.is_in(self._plain, plain_spelling(texts(cells)))
        return set(texts(self.written).filter(pc.invert(is_found)).to_pylist())


IdColumns = Mapping[int, Ids]
"""The ids to look for in each column of a table, by the column's position."""


def _has_an_id(cells: Mapping[int, pa.Array], ids: IdColumns) -> pa.Array:
    return reduce(pc.or_, (each.matches(cells[position]) for position, each in ids.items()))


class WithoutIds(SourceWrapper):
    """A source without the rows that have one of the ids."""

    def __init__(self, source: Source, ids: IdColumns) -> None:
        super().__init__(source)
        self._ids = ids

    def read(self, columns: Sequence[int], threads: int | None = None) -> Iterator[pa.RecordBatch]:
        def changed(batch: pa.RecordBatch) -> pa.RecordBatch:
            has_id = _has_an_id({n: batch[f"c{n}"] for n in self._ids}, self._ids)
            return self._changed(batch.select(source_schema(columns).names), has_id)

        batches = self.whole.read(list(dict.fromkeys([*columns, *self._ids])), threads)
        return in_parallel(changed, batches, threads or pa.cpu_count())

    def _changed(self, batch: pa.RecordBatch, has_id: pa.Array) -> pa.RecordBatch:
        return batch.filter(pc.invert(has_id))


class OnlyIds(WithoutIds):
    """The rows that `WithoutIds` leaves out."""

    def _changed(self, batch: pa.RecordBatch, has_id: pa.Array) -> pa.RecordBatch:
        return batch.filter(has_id)


class MarkedIds(WithoutIds):
    """All of a source's rows, with the fault MARK for those that have one of the ids."""

    MARK = -1

    def _changed(self, batch: pa.RecordBatch, has_id: pa.Array) -> pa.RecordBatch:
        faults = pc.if_else(has_id, pa.scalar(self.MARK, pa.int16()), batch["fault"])
        return batch.set_column(1, "fault", faults)


class WithSuccessors(SourceWrapper):
    """A source in whose person column each id, or FHIR's reference to it, is the id that stands for the person now."""

    def __init__(self, source: Source, position: int, successors: Mapping[str, str]) -> None:
        super().__init__(source)
        self._column, self._replaced = f"c{position}", texts(successors)
        self._successors = pa.array([successors[name] for name in sorted(successors)], pa.string())

    def read(self, columns: Sequence[int], threads: int | None = None) -> Iterator[pa.RecordBatch]:
        for batch in self.whole.read(columns, threads):
            if (place := batch.schema.get_field_index(self._column)) < 0:
                yield batch
                continue
            ids = _without_reference(batch[self._column])
            current = pc.coalesce(self._successors.take(pc.index_in(ids, self._replaced)), ids)
            yield batch.set_column(place, self._column, current)


class WithFaults(SourceWrapper):
    """Wraps a source so that some of its rows have a `fault` and no cells, as a ragged row does."""

    def __init__(self, source: Source, faults: pa.Table) -> None:
        """`faults` has each such row's `line`, and its `Reason` as `fault`."""
        super().__init__(source)
        faults = faults.select(["line", "fault"]).cast(source_schema([])).sort_by("line")
        self.lines, self._reasons = (column.combine_chunks() for column in faults.columns)

    def read(self, columns: Sequence[int], threads: int | None = None) -> Iterator[pa.RecordBatch]:
        for batch in self.whole.read(columns, threads):
            yield self._marked(batch) if len(batch) else batch

    def _marked(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        lines, faults, *cells = batch.columns
        first, last = (line.as_py() for line in pc.min_max(lines).values())
        start = bisect_left(self.lines, first, key=pa.Int64Scalar.as_py)
        end = bisect_right(self.lines, last, key=pa.Int64Scalar.as_py)
        if start == end:
            return batch
        reasons = self._reasons[start:end].take(pc.index_in(lines, self.lines[start:end]))
        cells = [pc.if_else(pc.is_valid(reasons), None, column) for column in cells]
        return pa.RecordBatch.from_arrays([lines, pc.coalesce(faults, reasons), *cells], schema=batch.schema)


class FilteredTable(TypedTable):
    """A typed table without the rows that have one of the ids or lines. It keeps its types, and ends with LINE."""

    def __init__(self, table: TypedTable, ids: IdColumns, lines: pa.Array | None, only: IdColumns) -> None:
        """If there are ids in `only`, it also leaves out the rows that have none of those."""
        self._table, self._ids, self._lines, self._only = table, ids, lines, only
        self.origin, self.options, self.size = table.origin, table.options, table.size
        self._describe(table.schema.append(pa.field(LINE, pa.int64())))

    def typed_batches(self, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
        id_names, line = {n: self.schema.names[n] for n in (*self._ids, *self._only)}, 1
        stored = [name for name in dict.fromkeys([*names, *id_names.values()]) if name != LINE]
        for batch in self._table.typed_batches(stored or self._table.schema.names[:1]):
            cells = {n: as_text(batch[name], self.origin, name) for n, name in id_names.items()}
            numbered = batch.append_column(LINE, pa.arange(line, line + len(batch)))
            left_out = [_has_an_id(cells, self._ids)] if self._ids else []
            left_out += [pc.invert(_has_an_id(cells, self._only))] if self._only else []
            left_out += [pc.is_in(numbered[LINE], self._lines)] if self._lines else []
            yield numbered.select(list(names)).filter(pc.invert(reduce(pc.or_, left_out)))
            line += len(batch)


def distinct_cells(source: Source, position: int) -> set[str]:
    """Returns a column's cells that are not blank, without the spaces around them."""
    found: set[str] = set()
    for batch in source.read([position]):
        found.update(pc.utf8_trim_whitespace(pc.unique(batch[f"c{position}"]).drop_null()).to_pylist())
    return found


def distinct_ids(source: Source, position: int) -> set[str]:
    """Works like `distinct_cells`, but gives the id in place of FHIR's reference to a patient."""
    return set(_without_reference(pa.array(list(distinct_cells(source, position)), pa.string())).to_pylist())


def distinct_pairs(source: Source, first: int, second: int) -> set[tuple[str, str]]:
    """Returns the cells of two columns in the rows where neither is blank, without the spaces around them."""
    found: set[tuple[str, str]] = set()
    for batch in source.read([first, second]):
        cells = (pc.utf8_trim_whitespace(batch[f"c{n}"]).to_pylist() for n in (first, second))
        found.update(filter(all, zip(*cells, strict=True)))
    return found


def has_rows(source: Source) -> bool:
    """Whether the source has a row that can be read."""
    return any(batch["fault"].null_count for batch in source.read([0]))


def first_line(source: Source) -> int | None:
    return next((int(batch["line"][0].as_py()) for batch in source.read([0]) if len(batch)), None)


def first_unreadable_row(source: Source) -> tuple[int, Reason] | None:
    """Returns the line and fault of the first row whose cells are hidden, unless it only repeats the header."""
    for batch in source.read([0]):
        for row in batch.filter(pc.is_valid(batch["fault"])).to_pylist():
            if row["fault"] != Reason.REPEATED_HEADER:
                return row["line"], Reason(row["fault"])
    return None
