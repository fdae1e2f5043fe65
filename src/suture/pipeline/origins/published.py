"""Finds the statements and source lines behind rows of a published target.

with viewing(bindings, [TableName("target", "person"), origins_table(pipeline)]) as view:
    (row, origin), *_ = PublishedOrigins(bindings, view, pipeline, state).of("person", "SELECT * FROM ... LIMIT 1")
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from suture.backends.engine import Engine
from suture.backends.registry import open_engine
from suture.backends.store import TargetStore
from suture.core.origins import MAKER, ORIGIN, PARTS, Place, published_tables
from suture.core.plan import Row
from suture.core.schema import Column, TableName
from suture.core.sql import any_of, union_all
from suture.pipeline.origins.finding import OriginFinder, RowOrigin
from suture.pipeline.origins.tables import members_in, row_digest, row_id
from suture.pipeline.session import Session
from suture.pipeline.state import TargetState
from suture.pipeline.tracking import Contents
from suture.pipeline.viewing import ReadBindings

_IDENTITIES = [Column(name, "integer") for name in ("tag", "row_id", "digest")]


def origins_table(pipeline: str) -> TableName:
    return TableName("target", published_tables(pipeline)[0])


class PublishedOrigins:
    """Reads a pipeline's published origins. The `view` must have been opened with its `origins_table`."""

    def __init__(self, bindings: ReadBindings, view: Session, pipeline: str, state: TargetState) -> None:
        self._bindings, self._view, self._engine, self._state = bindings, view, view.engine, state
        self._name = origins_table(pipeline).name
        self.exist = state.origins.is_settled and bool(view.engine.columns("target", self._name))

    @property
    def _origins(self) -> str:
        return self._engine.table("target", self._name)

    def of(
        self, table: str, query: str, order: str = "", most: int = 1, *, counts: bool = False
    ) -> list[tuple[Row, RowOrigin]]:
        """Returns each row of a query with its origin. The query selects a few rows of the table, with all columns.

        `order` is an ORDER BY clause. `most` and `counts` are as in `OriginFinder.find`.
        """
        engine, tracking = self._engine, self._state.origins
        contents, rows = tracking.tables.get(table), f"FROM ({query}) t {order}"
        if not (self.exist and contents and contents.identity and self._has_columns(table, contents.identity)):
            return [(row, RowOrigin()) for row in engine.fetch(f"SELECT * {rows}")]
        if not (identified := self._identified(table, contents, rows)):
            return []
        members = f"({members_in(self._origins)})"
        finder = OriginFinder(engine, self._view.names, tracking, members)
        with self._entries(table, [(tag, *row[-2:]) for tag, row in enumerate(identified)]) as entries:
            same = f"SELECT DISTINCT tag FROM {entries} WHERE is_same"
            others = f"SELECT DISTINCT tag FROM {entries} e WHERE tag NOT IN ({same})"
            changed = {tag for (tag,) in engine.fetch(others)}
            # A database may round a value or fill in a default as it stores a row, which nobody has then changed.
            is_by_others = bool(changed) and not self.is_as_published(table)
            wanted = "is_same" if is_by_others or not changed else f"is_same OR tag IN ({others})"
            found = finder.find(f"SELECT * FROM {entries} WHERE {wanted}", most, counts=counts)
        return [(row[:-2], found.get(n) or RowOrigin(is_changed=n in changed)) for n, row in enumerate(identified)]

    def by_id(self, table: str, columns: Sequence[str], rows: Sequence[Row]) -> list[RowOrigin]:
        """Returns an origin for each of these rows, which may have only some of the table's columns.

        It is empty unless the row has the table's id, and just one row of the table has that id.
        """
        contents, names = self._state.origins.tables.get(table), [column.lower() for column in columns]
        stored = [column.name for column in self._engine.columns("target", table) or ()]
        key = contents.identity[0] if contents and contents.identity and not contents.is_digest else None
        position = next((n for n, name in enumerate(stored) if name.lower() == key), None)
        if key not in names or position is None:
            return [RowOrigin() for _ in rows]
        ids, found = [row[names.index(key)] for row in rows], defaultdict[object, list[RowOrigin]](list)
        numbers = ", ".join(str(each) for each in ids if type(each) is int)
        wanted = f"{self._engine.dialect.quote(stored[position])} IN ({numbers or 'NULL'})"
        for row, origin in self.of(table, f"SELECT * FROM {self._engine.table('target', table)} WHERE {wanted}"):
            found[row[position]].append(origin)
        return [found[each][0] if len(found[each]) == 1 else RowOrigin() for each in ids]

    def _has_columns(self, table: str, names: Sequence[str]) -> bool:
        return set(names) <= {column.name.lower() for column in self._engine.columns("target", table) or ()}

    def _as_written(self, table: str, contents: Contents) -> list[Column]:
        """Returns the columns with the types that the run had. Digests are of those, and a store may not keep them."""
        columns = self._engine.columns("target", table) or ()
        return [column._replace(type=contents.types.get(column.name.lower(), column.type)) for column in columns]

    def _identified(self, table: str, contents: Contents, rows: str) -> list[Row]:
        """Returns the rows, each with its row id and its digest as two more values."""
        columns, is_whole = self._as_written(table, contents), self._has_columns(table, list(contents.types))

        def numbers(engine: Engine) -> str:
            digest = row_digest(engine.dialect, contents, columns) if is_whole else engine.dialect.null("integer")
            return f"{row_id(engine.dialect, contents, columns)} AS suture_id, {digest} AS suture_digest"

        if self._engine.dialect.name == contents.engine:
            return self._engine.fetch(f"SELECT t.*, {numbers(self._engine)} {rows}")
        import pyarrow as pa

        from suture.readers.formats.parquet import write_part

        if not (batches := [batch for batch in self._engine.batches(f"SELECT * {rows}") if len(batch)]):
            return []
        copy = pa.Table.from_batches(batches)
        values = list(zip(*(column.to_pylist() for column in copy.columns), strict=True))
        copy = copy.append_column("suture_tag", pa.array(range(len(copy)), pa.int64()))
        # Each engine has a hash function of its own, so these few rows go to the one that did the run.
        with (
            self._bindings.scratch() as work,
            open_engine(contents.engine, work, "read", self._bindings.store("target"), spark=self._bindings.spark) as e,
        ):
            write_part(file := work / "rows.parquet", copy.schema, iter(copy.to_batches()))
            e.adopt(name := self._view.names("rows"), file)
            found = e.fetch(f"SELECT {numbers(e)} FROM {name} t ORDER BY suture_tag")
        return [(*row, *more) for row, more in zip(values, found, strict=True)]

    @contextmanager
    def _entries(self, table: str, identities: Sequence[Row]) -> Iterator[str]:
        """Yields a work table of what the origins hold under these rows' ids. `is_same` says if the values agree."""
        engine, entries = self._engine, self._view.names("entries")
        # They are written out because loading them through Arrow would import pandas, a quarter of a trace's time.
        values = ", ".join(f"({', '.join('NULL' if n is None else str(int(n)) for n in row)})" for row in identities)
        rows = f"({engine.typed(f'SELECT * FROM (VALUES {values}) v (tag, row_id, digest)', _IDENTITIES)})"
        matches = ["o.row_id = r.row_id"]
        if any(identity[1] is None for identity in identities):
            matches.append("o.row_id IS NULL AND r.row_id IS NULL AND o.digest = r.digest")
        is_same = "coalesce(o.digest IS NULL OR o.digest = r.digest, FALSE) AS is_same"
        select = f"SELECT r.tag, o.maker AS {MAKER}, o.origin AS {ORIGIN}, {is_same} FROM {self._origins} o"
        of_table = f"o.table_name = {engine.dialect.literal(table)}"
        engine.stage(entries, union_all([f"{select} JOIN {rows} r ON {on} WHERE {of_table}" for on in matches]))
        yield entries
        engine.drop(entries)

    def is_made_at(self, table: str, places: Collection[Place]) -> str | None:
        """Returns a SQL condition that one of these places wrote the table's row `t`, or None if it cannot be told."""
        sql, tracking = self._engine.dialect, self._state.origins
        contents = tracking.tables.get(table)
        if not (self.exist and contents and contents.identity and self._has_columns(table, contents.identity)):
            return None
        if contents.is_digest and contents.engine != sql.name:
            return None
        numbers = (number for number, place in tracking.places.items() if place in places)
        makers = any_of(f"o.maker BETWEEN {number * PARTS} AND {(number + 1) * PARTS - 1}" for number in numbers)
        same_row = f"o.row_id = {row_id(sql, contents, self._as_written(table, contents))}"
        records = f"{self._origins} o WHERE o.table_name = {sql.literal(table)} AND {makers}"
        return f"EXISTS (SELECT 1 FROM {records} AND {same_row})"

    def makers_in(self, table: str) -> list[Place]:
        """Returns the places that wrote those of the table's rows which have a record."""
        rows = f"{self._origins} WHERE table_name = {self._engine.dialect.literal(table)}"
        numbers = {maker // PARTS for (maker,) in self._engine.fetch(f"SELECT DISTINCT maker FROM {rows}")}
        return [self._state.origins.places[number] for number in sorted(numbers)]

    def is_as_published(self, table: str) -> bool:
        """Whether the table's checksum shows that nobody has written to it since the run. It may read the table."""
        target, checksum = self._bindings.store("target"), self._state.checksums.get(table)
        if not (checksum and isinstance(target, TargetStore)):
            return False
        return target.ask(self._engine.workers, target.checksums, [table]).get(table) == checksum
