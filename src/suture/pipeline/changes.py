"""Compares the staged tables with the published ones, row by row, for `suture pipeline diff`."""

import shutil
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from suture.backends.folder import file_name
from suture.backends.store import TargetStore
from suture.core.errors import EngineError
from suture.core.plan import Report
from suture.core.schema import Column, bare
from suture.core.sql import case, union_all
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.record import RunRecord, Runs
from suture.pipeline.session import Session
from suture.readers.table import TypedTable

MOST_ROWS_KEPT = 1_000_000
"""A table with more differences than this has only their counts kept, since a list would be a second copy of it."""
CHANGE = "change"
_BLOCK_ROWS = 8
_SUMMED_BITS = 2**40 - 1
"""Leaves room in a BIGINT for the sum of millions of rows that are alike."""
_NUMBERS = {"integer", "float", "decimal"}
_DAYS = {"date", "datetime"}


@dataclass
class RowChanges:
    """How one table differs from what the target had. It has counts and names, but no cell."""

    added: int = 0
    removed: int = 0
    changed: int = 0
    columns: dict[str, int] = field(default_factory=dict)
    """In how many of the changed rows each column changed."""


def changes_folder(runs: Runs, run: str) -> Path:
    return runs.files / "changes" / run


def changes_file(runs: Runs, run: str, table: str) -> Path:
    return changes_folder(runs, run) / file_name(table).replace(".parquet", ".tsv")


class Comparison:
    """Keeps the rows that differ in the run's own folder, in place of those of any earlier run."""

    def __init__(
        self, pipeline: PipelineDefinition, session: Session, target: TargetStore, runs: Runs, run: RunRecord
    ) -> None:
        self._pipeline, self._session, self._target, self._runs, self._run = pipeline, session, target, runs, run
        self._engine, self._sql = session.engine, session.engine.dialect
        self._hides_old_rows = pipeline.file.exclude_persons is not None
        """Whether the earlier rows are listed by their ids alone, as some may be of excluded persons."""
        self._closing = ExitStack()

    def compare(self, written: Collection[str], published: Collection[str]) -> dict[str, RowChanges]:
        """Returns how each table that the run has written or dropped differs from the published one."""
        shutil.rmtree(self._runs.files / "changes", ignore_errors=True)
        engine, target, kinds = self._engine, self._target, self._engine.objects("target")
        counts = engine.counts(written)
        # Many of the CDM's tables are empty on both sides, and counting them together is quicker than opening each.
        empty = {name for name in published if counts.get(name) == 0}
        still_empty = {name for name, rows in target.ask(engine.workers, target.row_counts, empty).items() if not rows}
        found, opened = {}, target.open_all(engine.workers, set(written).intersection(published) - still_empty)
        for name in sorted(written):
            old = opened.get(name)
            if name in counts and isinstance(old, TypedTable):
                # A value that fits no common type must not fail the run. The table is then not compared.
                with suppress(EngineError), self._closing:
                    found[name] = self._table(name, old)
            elif name in counts:
                found[name] = RowChanges(added=counts[name])
            elif isinstance(old, TypedTable) and name not in kinds:
                found[name] = RowChanges(removed=engine.count_rows(old))
        return found

    def _stage(self, query: str) -> str:
        self._engine.stage(table := self._session.names("changes"), query)
        self._closing.callback(self._engine.drop, table)
        return table

    def _table(self, name: str, published: TypedTable) -> RowChanges:
        engine, sql, new_columns = self._engine, self._sql, self._engine.columns("target", name) or ()
        old_columns = [
            c._replace(name=label) for c, label in zip(published.column_types(), published.schema.names, strict=True)
        ]
        columns = _common(new_columns, old_columns)
        tables = engine.table("target", name), self._closing.enter_context(engine.borrowing(published))
        names = [f"c{n}" for n in range(len(columns))]
        new, old = (
            f"SELECT {self._values(columns, stored)} FROM {table}"
            for stored, table in zip((new_columns, old_columns), tables, strict=True)
        )
        key, digest = self._key(name, columns), sql.hash(names)
        # Rows with neighbouring ids are first compared together, since grouping takes its time for each group.
        block = f"coalesce(c{key[0]} & -{_BLOCK_ROWS}, 0)" if key and columns[key[0]].type == "integer" else digest
        blocks = self._unequal_sums(new, old, block, f"({digest} & {_SUMMED_BITS})")
        if not engine.fetch(f"SELECT 1 FROM {blocks} LIMIT 1"):
            return RowChanges()
        in_blocks = f"{block} IN (SELECT part FROM {blocks})"
        suspects = (self._stage(f"SELECT * FROM ({rows}) r WHERE {in_blocks}") for rows in (new, old))
        new, old = (f"SELECT *, {digest} AS digest FROM {table}" for table in suspects)
        surplus = self._unequal_sums(new, old, "digest", "1", "count(*) AS copies")
        new, old = self._differing(new, surplus, "more"), self._differing(old, surplus, "-more")
        return self._paired(name, columns, key, new, old)

    def _unequal_sums(self, new: str, old: str, part: str, value: str, *totals: str) -> str:
        """Stages each `part` of the rows in which the sum of a value is `more` or less in the new than in the old."""
        sides = f"SELECT {part} AS part, {value} AS v FROM ({new}) n UNION ALL SELECT {part}, -{value} FROM ({old}) o"
        sums = f"SELECT {', '.join(['part', 'sum(v) AS more', *totals])} FROM ({sides}) s GROUP BY part"
        return self._stage(f"{sums} HAVING sum(v) <> 0")

    def _values(self, columns: Sequence[Column], stored: Sequence[Column]) -> str:
        sql, known = self._sql, {column.name.lower(): self._sql.quote(column.name) for column in stored}
        values = (f"CAST({known.get(c.name.lower(), 'NULL')} AS {sql.column_type(c)})" for c in columns)
        return ", ".join(f"{value} AS c{n}" for n, value in enumerate(values))

    def _differing(self, rows: str, surplus: str, how_many: str) -> str:
        """Stages the rows that the other side lacks. Of rows that are alike, it takes as many as this side has more."""
        turn, found = "row_number() OVER (PARTITION BY r.digest ORDER BY r.digest)", f"({rows}) r JOIN {surplus} s"
        found += f" ON s.part = r.digest WHERE {how_many} > 0"
        # Numbering the rows is slow, and only those that both sides have need it.
        alike = f"SELECT r.*, {how_many} - {turn} AS spare FROM {found} AND {how_many} < copies"
        only_here = f"SELECT r.*, 0 AS spare FROM {found} AND {how_many} = copies"
        return self._stage(f"{only_here} UNION ALL SELECT * FROM ({alike}) d WHERE spare >= 0")

    def _key(self, name: str, columns: Sequence[Column]) -> list[int]:
        cdm, declared = self._pipeline.project.cdm, (p.footprint.keys.get(name) for p in self._pipeline.steps)
        model = cdm.tables.get(name) if cdm else None
        key = model and (model.key or ("person_id" if name == "death" else None))
        wanted = set(map(bare, [key] if key else next(filter(None, declared), ())))
        return [n for n, column in enumerate(columns) if bare(column.name) in wanted]

    def _paired(self, name: str, columns: Sequence[Column], key: Sequence[int], new: str, old: str) -> RowChanges:
        """A row that is gone and a row that is new are one changed row if they, and no others, have the same key."""
        engine, paired, changed, by_column = self._engine, None, 0, list[int]()
        if key:
            keys = ", ".join(f"c{n}" for n in key)
            sides = f"SELECT {keys}, 1 AS side FROM {new} UNION ALL SELECT {keys}, -1 FROM {old}"
            once_in_each = "count(*) = 2 AND sum(side) = 0"
            paired = self._stage(f"SELECT {keys} FROM ({sides}) s GROUP BY {keys} HAVING {once_in_each}")
            pairs = f"{paired} p JOIN {new} n ON {_same_key(key, 'n')} JOIN {old} o ON {_same_key(key, 'o')}"
            counts = (f"count({case((f'n.c{n} IS DISTINCT FROM o.c{n}', 1))})" for n in range(len(columns)))
            changed, *by_column = engine.fetch(f"SELECT count(*), {', '.join(counts)} FROM {pairs}")[0]
        added, removed = (int(engine.fetch(f"SELECT count(*) FROM {side}")[0][0]) - changed for side in (new, old))
        if added + removed + changed <= MOST_ROWS_KEPT:
            self._keep(name, columns, key, new, old, paired)
        in_columns = {column.name: int(rows) for column, rows in zip(columns, by_column, strict=False) if rows}
        return RowChanges(added, removed, int(changed), in_columns)

    def _keep(
        self, name: str, columns: Sequence[Column], key: Sequence[int], new: str, old: str, paired: str | None
    ) -> None:
        sql, cdm, parts = self._sql, self._pipeline.project.cdm, []
        label = Column(CHANGE if CHANGE not in (column.name.lower() for column in columns) else f"suture_{CHANGE}")
        ids = key if cdm and name in cdm.tables else ()
        for table, side, words in ((old, "old", ("before", "removed")), (new, "new", ("after", "added"))):
            joined = f" LEFT JOIN {paired} p ON {_same_key(key, 'r')}" if paired else ""
            is_paired = f"p.c{key[0]} IS NOT NULL" if paired else "FALSE"
            change = case((is_paired, f"'{words[0]}'"), otherwise=f"'{words[1]}'")
            shown = ids if self._hides_old_rows and side == "old" else range(len(columns))
            values = (f"r.c{n}" if n in shown else case(("FALSE", f"r.c{n}")) for n in range(len(columns)))
            cells = ", ".join(f"{value} AS c{n}" for n, value in enumerate(values))
            parts.append(f"SELECT {change} AS kind, '{side}' AS side, {cells} FROM {table} r{joined}")
        order = (sql.bytewise(f"c{n}") if columns[n].type == "text" else f"c{n}" for n in key or range(len(columns)))
        named = ", ".join(f"c{n} AS {sql.quote(column.name)}" for n, column in enumerate(columns))
        rows = f"SELECT kind AS {sql.quote(label.name)}, {named} FROM ({union_all(parts)}) u"
        listing = f"{rows} ORDER BY {', '.join(f'{value} NULLS LAST' for value in order)}, u.side DESC"
        assert self._session.lists_folder
        file, written = changes_file(self._runs, self._run.id, name), self._session.lists_folder / "changes.tsv"
        self._engine.export_text(Report(name, listing, [label, *columns]), written, "\t")
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        shutil.move(written, file)


def _same_key(key: Sequence[int], alias: str) -> str:
    return " AND ".join(f"{alias}.c{n} = p.c{n}" for n in key)


def _common(new: Sequence[Column], old: Sequence[Column]) -> list[Column]:
    """Lists the columns of either table, each with a type in which both can be compared."""
    earlier, columns = {column.name.lower(): column for column in old}, []
    for column in new:
        other = earlier.pop(column.name.lower(), column)
        if other.type == column.type == "decimal" and (other.length, other.scale) != (column.length, column.scale):
            column = column._replace(type="float")
        elif other.type != column.type:
            types = {column.type, other.type}
            column = column._replace(type="float" if types <= _NUMBERS else "datetime" if types <= _DAYS else "text")
        columns.append(column)
    return [*columns, *earlier.values()]
