"""Finds the statements and source lines behind given rows, in a published target or in one that is being staged.

with viewing(bindings, [TableName("target", "person"), origins_table(pipeline)]) as view:
    (row, origin), *_ = PublishedOrigins(bindings, view, pipeline, state).of("person", "SELECT * FROM ... LIMIT 1")
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from suture.backends.engine import Engine
from suture.backends.registry import open_engine
from suture.backends.store import TargetStore
from suture.core.errors import SutureError
from suture.core.origins import LINES, MAKER, ORIGIN, PARTS, Place, published_tables
from suture.core.plan import Names, Row
from suture.core.schema import Column, TableName
from suture.core.sql import any_of, union_all
from suture.pipeline.origins.tables import GROUP, members_in, row_digest, row_id
from suture.pipeline.published import find_ledger
from suture.pipeline.session import Session
from suture.pipeline.source_tables import SourceVersions
from suture.pipeline.state import TargetState
from suture.pipeline.tracking import Contents, Delivery, Tracking
from suture.pipeline.viewing import ReadBindings
from suture.readers.formats import JSON, format_named
from suture.readers.table import FilePart, KeyedTable

_IDENTITIES = [Column(name, "integer") for name in ("tag", "row_id", "digest")]


class Maker(NamedTuple):
    """The statement or step that wrote a row."""

    place: Place
    part: int
    """The number of the part of that place, such as a rule."""
    recorded: Any
    """What the step recorded about that part."""


class DeliveredLine(NamedTuple):
    delivery: Delivery
    line: int
    is_earlier: bool
    """Whether a later delivery of its table has been read since."""


@dataclass
class RowOrigin:
    makers: list[Maker] = field(default_factory=list)
    """Empty if nothing was recorded about the row. Several only for rows that cannot be told apart."""
    lines: list[DeliveredLine] = field(default_factory=list)
    """The first of its source lines."""
    total: int | None = 0
    """How many source lines it has. None if it has more than `lines`, and they were not counted."""
    copies: int = 0
    """How many rows the run wrote that cannot be told from this one, itself included."""
    is_changed: bool = False
    """Whether the run wrote a row with this one's key, but with other values."""


class OriginFinder:
    """Turns makers and origins into places and lines. `members` is a relation with the columns GROUP and ORIGIN."""

    def __init__(self, engine: Engine, names: Names, tracking: Tracking, members: str | None) -> None:
        self._engine, self._names, self._tracking, self._members = engine, names, tracking, members

    def find(self, entries: str, most: int = 1, *, counts: bool = False) -> dict[int, RowOrigin]:
        """Returns an origin with up to `most` lines for each `tag` of a query that also selects MAKER and ORIGIN.

        Ask for `counts` for a few rows only: many rows may share one large group, which is then counted for each.
        """
        engine, tracking, found = self._engine, self._tracking, dict[int, RowOrigin]()
        with ExitStack() as work:
            levels = [self._stage(entries, work)]
            makers = f"SELECT tag, {MAKER}, count(*) FROM {levels[0]} WHERE {MAKER} IS NOT NULL GROUP BY 1, 2"
            for tag, maker, copies in sorted(engine.fetch(makers)):
                origin, (place, part) = found.setdefault(tag, RowOrigin()), divmod(maker, PARTS)
                origin.makers.append(Maker(tracking.places[place], part, tracking.parts.get(place, {}).get(part)))
                origin.copies += copies
            while self._members and engine.fetch(f"SELECT 1 FROM {levels[-1]} WHERE {ORIGIN} < 0 LIMIT 1"):
                levels.append(self._stage(self._members_of(levels[-1], None if counts else most + 1), work))
            lines = union_all([f"SELECT tag, {ORIGIN} FROM {level} WHERE {ORIGIN} > 0" for level in levels])
            numbered = f"""
                SELECT tag, {ORIGIN}, count(*) OVER (PARTITION BY tag) AS total,
                    row_number() OVER (PARTITION BY tag ORDER BY {ORIGIN}) AS nth
                FROM (SELECT DISTINCT tag, {ORIGIN} FROM ({lines}) l) d"""
            for tag, number, total, _ in sorted(engine.fetch(f"SELECT * FROM ({numbered}) n WHERE nth <= {most}")):
                origin = found.setdefault(tag, RowOrigin())
                origin.lines.append(self._line(number))
                origin.total = total if counts or total <= most else None
        return found

    def _stage(self, query: str, work: ExitStack) -> str:
        self._engine.stage(table := self._names("origins"), query)
        work.callback(self._engine.drop, table)
        return table

    def _members_of(self, level: str, most: int | None) -> str:
        """Selects the members of a level's groups: all that are groups themselves, and `most` of each one's lines."""
        groups = f"SELECT DISTINCT tag, {ORIGIN} AS id FROM {level} WHERE {ORIGIN} < 0"
        members = f"SELECT {GROUP}, {ORIGIN} FROM {self._members} m WHERE {GROUP} IN (SELECT id FROM ({groups}) g)"
        if most:
            nth = f"dense_rank() OVER (PARTITION BY {GROUP}, {ORIGIN} < 0 ORDER BY {ORIGIN}) AS nth"
            members = f"SELECT * FROM (SELECT *, {nth} FROM ({members}) m) n WHERE {ORIGIN} < 0 OR nth <= {most}"
        return f"SELECT g.tag, m.{ORIGIN} FROM ({groups}) g JOIN ({members}) m ON m.{GROUP} = g.id"

    def _line(self, origin: int) -> DeliveredLine:
        number, line = divmod(origin, LINES)
        delivery = self._tracking.deliveries[number]
        return DeliveredLine(delivery, line, number != self._tracking.current_delivery(delivery.table))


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
