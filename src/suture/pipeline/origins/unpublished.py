"""Finds the statements and source lines behind rows that keep a run from being published."""

from suture.core.origins import MAKER, ORIGIN, PARTS, Place
from suture.core.plan import Names
from suture.core.schema import Column
from suture.core.sql import case, union_all
from suture.pipeline.origins.finding import OriginFinder
from suture.pipeline.origins.tables import Tables

_LINES = Column("origin", "integer"), Column("source_file"), Column("source_line", "integer")


class UnpublishedOrigins:
    """Each method takes a target table and a query of some of its rows. Call it before the origins are settled."""

    def __init__(self, tables: Tables, names: Names) -> None:
        self._tables, self._engine, self._names = tables, tables.engine, names

    def makers(self, table: str, rows: str) -> dict[Place | None, int]:
        """Counts the rows by the place that wrote them, in the order of writing. None is for those with no record."""
        number, places = f"suture_made >> {PARTS.bit_length() - 1}", self._tables.tracking.places
        query = f"SELECT {number}, count(*) FROM ({self._with_origins(table, rows)}) r GROUP BY 1 ORDER BY 1 NULLS LAST"
        counts: dict[Place | None, int] = {}
        for place, count in self._engine.fetch(query):
            counts[places.get(place)] = counts.get(places.get(place), 0) + count
        return counts

    def with_sources(self, table: str, rows: str) -> str:
        """Adds to a few rows their first source line, as the columns `suture_source_file` and `suture_source_line`."""
        engine, listed, lines = self._engine, self._names("listed"), self._names("lines")
        engine.stage(listed, self._with_origins(table, rows))
        origins = f"suture_from AS tag, suture_made AS {MAKER}, suture_from AS {ORIGIN}"
        finder = OriginFinder(engine, self._names, self._tables.tracking, self._tables.members())
        found = finder.find(f"SELECT DISTINCT {origins} FROM {listed} WHERE suture_from IS NOT NULL")
        firsts = [(tag, first.delivery.file, first.line) for tag, origin in found.items() for first in origin.lines]
        engine.load(lines, _LINES, firsts)
        sources = "l.source_file AS suture_source_file, l.source_line AS suture_source_line"
        return f"SELECT r.*, {sources} FROM {listed} r LEFT JOIN {lines} l ON l.origin = r.suture_from"

    def _with_origins(self, table: str, rows: str) -> str:
        """Adds each row's maker as `suture_made` and its origin as `suture_from`.

        They are in the row's hidden columns, or else are found by its id, unless several rows have that id.
        """
        sql, key = self._engine.dialect, self._tables.id_column(table)
        first = list(self._engine.batches(f"SELECT * FROM ({rows}) q LIMIT 1"))
        columns = {field.name.lower(): field for field in first[0].schema} if first else {}
        maker, origin = (f"q.{name}" if name in columns else sql.null("integer") for name in (MAKER, ORIGIN))
        join, has_id = "", key in columns and str(columns[key].type).startswith("int")
        if key and has_id and (entries := self._entries(table, key, staged=MAKER not in columns)):
            by_id = f"SELECT row_id, min(maker) AS maker, min(origin) AS origin FROM ({union_all(entries)}) e"
            same = f"e.row_id = q.{sql.quote(columns[key].name)}"
            join = f"LEFT JOIN ({by_id} GROUP BY 1 HAVING count(*) = 1) e ON {same}"
            maker, origin = f"coalesce({maker}, e.maker)", case((f"{maker} IS NULL", "e.origin"), otherwise=origin)
        return f"SELECT q.*, {maker} AS suture_made, {origin} AS suture_from FROM ({rows}) q {join}"

    def _entries(self, table: str, key: str, *, staged: bool) -> list[str]:
        """Returns queries of the table's ids, makers and origins: the stored ones, and perhaps the `staged` ones."""
        engine, contents, entries = self._engine, self._tables.tracking.tables.get(table), []
        if staged and self._tables.is_staged_with_hidden(table):
            values = f"{engine.dialect.quote(key)} AS row_id, {MAKER} AS maker, {ORIGIN} AS origin"
            entries.append(f"SELECT {values} FROM {engine.table('target', table)} WHERE {MAKER} IS NOT NULL")
        if contents and contents.stored_in and not contents.is_digest:
            stored = f"{engine.table('target', contents.stored_in)} WHERE table_name = {engine.dialect.literal(table)}"
            entries.append(f"SELECT row_id, maker, origin FROM {stored}")
        return entries
