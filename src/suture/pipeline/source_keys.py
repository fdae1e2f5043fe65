"""Reads the `key:` of source tables: which rows it rejects, and the digest by which each other row is known."""

from collections.abc import Callable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from suture.backends.engine import Engine
from suture.core.errors import PipelineError, Problem
from suture.core.origins import ORIGIN, origin_in
from suture.core.plan import Names, Scan
from suture.core.reasons import Reason
from suture.core.schema import Column, Source, bare, source_schema
from suture.core.sql import union_all
from suture.pipeline.folder import PIPELINE_FILE
from suture.readers.declared_types import Declared, place_columns
from suture.readers.table import KeyedTable, innermost


class SourceKeys:
    """Makes one pass over a table's key columns, and keeps the keys in a work table."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._names = engine, Names()
        self._keys: dict[str, str] = {}
        self._faults: dict[str, pa.Table | None] = {}

    def faults(self, table: str, source: Source, key: Sequence[str]) -> pa.Table | None:
        """Returns the `line` and `fault` of the rows whose key is blank or was on an earlier row. None if none is."""
        if table not in self._faults:
            # The keys must not depend on the order in which the source has their columns.
            positions = [next(iter(place_columns(source, [Declared(Column(name))]))) for name in key]
            self._faults[table] = None if self._engine.purpose == "dry_run" else self._read(table, source, positions)
        return self._faults[table]

    def _read(self, table: str, source: Source, positions: Sequence[int]) -> pa.Table | None:
        engine, keys = self._engine, self._names("key_cells")
        scan = Scan(self._names("key_scan"), source, sorted(set(positions)))
        # The lengths keep ('1', '23') apart from ('12', '3'). A blank cell makes the whole key null.
        lengths = [f"{engine.dialect.cast(f'length(c{n})', 'text')} || ':'" for n in positions[:-1]]
        cells = " || ".join([*lengths, *(f"c{n}" for n in positions)])
        engine.stage(keys, f"SELECT line, {cells} AS cells FROM {scan.name} WHERE fault IS NULL", scan)
        self._keys[table] = keys
        is_repeated = f"cells IN ({engine.dialect.repeated(keys, ['cells'])})"
        firsts = f"SELECT cells, min(line) AS first_line FROM {keys} WHERE {is_repeated} GROUP BY cells"
        repeats = f"{keys} k JOIN ({firsts}) f ON f.cells = k.cells WHERE k.line > f.first_line"
        query = f"""
            SELECT line, {Reason.BLANK_KEY.value} AS fault FROM {keys} WHERE cells IS NULL
            UNION ALL SELECT k.line, {Reason.REPEATED_KEY.value} AS fault FROM {repeats}"""
        batches = [batch for batch in engine.batches(query) if len(batch)]
        faults = pa.Table.from_batches(batches) if batches else source_schema([]).empty_table()
        return _keeping_newest(faults, source, positions) or None

    def stage_digests(self, delivery: Callable[[str], int]) -> str | None:
        """Makes a work table of ORIGIN and `source_key` from the keys that were read, and frees their cells."""
        sql, parts = self._engine.dialect, []
        for table, keys in sorted(self._keys.items()):
            digest = sql.digest(f"{sql.literal(f'{table}/')} || cells")
            parts.append(f"SELECT {origin_in(delivery(table), 'line')} AS {ORIGIN}, {digest} AS source_key FROM {keys}")
        if not parts:
            return None
        self._engine.stage(digests := self._names("key_digests"), union_all(parts))
        while self._keys:
            self._engine.drop(self._keys.popitem()[1])
        return digests


def require_key_for_deletions(name: str, source: Source, key: Sequence[str]) -> None:
    """Deleted rows are left out together with older versions, which needs `id` as the key."""
    table = innermost(source)
    if isinstance(table, KeyedTable) and table.has_deletions and [bare(column) for column in key] != ["id"]:
        what = f"a Bundle deletes resources of source.{name}, and they would be loaded, because `id` is not its key"
        raise PipelineError(Problem(what, PIPELINE_FILE, advice=f"Under `sources`, give {name} `key: [id]`."))


def _keeping_newest(faults: pa.Table, source: Source, key: Sequence[int]) -> pa.Table:
    """Where rows with one id are versions of one record, leaves out the older versions instead of the later rows."""
    table, is_repeat = innermost(source), pc.equal(faults["fault"], Reason.REPEATED_KEY.value)
    if not (isinstance(table, KeyedTable) and [table.columns[n] for n in key] == ["id"]):
        return faults
    if not (table.has_deletions or pc.any(is_repeat).as_py()) or (older := table.older_versions()) is None:
        return faults
    replaced = pa.table([older, pa.repeat(Reason.OLDER_VERSION.value, len(older))], ["line", "fault"])
    return pa.concat_tables([faults.filter(pc.invert(is_repeat)), replaced.cast(faults.schema)])
