"""Finds the statements and source lines behind given origins, whether they are published or still staged."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from suture.backends.engine import Engine
from suture.core.origins import LINES, MAKER, ORIGIN, PARTS, Place
from suture.core.plan import Names
from suture.core.sql import union_all
from suture.pipeline.origins.tables import GROUP
from suture.pipeline.tracking import Delivery, Tracking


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
