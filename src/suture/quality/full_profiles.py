"""Profiles a table for use on site: nothing is withheld, and each column gets its rarest values and a histogram."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from suture.core.errors import InputError, Problem
from suture.core.plan import Decide, Fetch, Note, Plan, Results
from suture.core.schema import Role
from suture.core.sql import case
from suture.pipeline.viewing import ReadBindings, viewing
from suture.quality.profiling import Frequency, ProfiledTable, Profiling, Scanned, TableProfile

MOST_VALUES, BINS = 100, 12


class FullProfile(NamedTuple):
    table: TableProfile
    rarest: Sequence[Sequence[Frequency]]
    """For each column, its least frequent values, the rarest first."""
    histograms: Sequence[Sequence[int]]
    """For each column of numbers or dates, the rows in `BINS` equal ranges from its minimum to its maximum."""


def full_profile(bindings: ReadBindings, role: Role, table: str) -> FullProfile:
    with viewing(bindings, (), engine_name=bindings.reader_of(role)) as view:
        if (source := view.roles.open_stored(role, table)) is None:
            raise InputError(Problem(f"the {role} has no table '{table}'"))
        scanned = Scanned(table, None, source, shown=range(len(source.columns)))
        profiling = _FullProfiling([scanned], view.engine.dialect, view.names, least=1, most=MOST_VALUES)
        found: FullProfile = view.results(profiling.full_plan(lambda profile: [Note("full", profile)]))["full"]
        return found


class _FullProfiling(Profiling):
    def full_plan(self, then: Callable[[FullProfile], Plan]) -> Plan:
        """Works like `plan` for one table, but does not look for ids, since none is withheld."""
        (table,) = self._tables
        ranked = f"SELECT *, row_number() OVER (PARTITION BY col ORDER BY cells, cell) AS place FROM {table.values}"
        rarest = f"SELECT col, cell, cells FROM ({ranked}) q WHERE place <= {self._most} ORDER BY col, place"
        return [*self._read(table), Fetch("rarest", rarest), Decide(lambda results: then(self._full(table, results)))]

    def _summarise(self, table: ProfiledTable, kind: str, amounts: str, is_common: str) -> Plan:
        amount = self._sql.cast(self._sql.seconds("amount"), "float") if kind == "dates" else "amount"
        points = f"SELECT col, cells, {amount} AS x FROM ({amounts}) a WHERE amount IS NOT NULL"
        ends = "min(x) OVER (PARTITION BY col) AS low, max(x) OVER (PARTITION BY col) AS high"
        place = case(("x = high", BINS - 1), otherwise=f"floor((x - low) / (high - low) * {BINS})")
        binned = f"SELECT col, {place} AS bin, cells FROM (SELECT *, {ends} FROM ({points}) p) e WHERE high > low"
        histogram = Fetch(f"bins_of_{kind}", f"SELECT col, bin, sum(cells) FROM ({binned}) b GROUP BY col, bin")
        return [*super()._summarise(table, kind, amounts, is_common), histogram]

    def _full(self, table: ProfiledTable, results: Results) -> FullProfile:
        rarest, histograms = defaultdict[int, list[Frequency]](list), dict[int, list[int]]()
        for n, cell, cells in results["rarest"]:
            rarest[n].append(Frequency(cell, int(cells)))
        for n, place, cells in (*results["bins_of_numbers"], *results.get("bins_of_dates", ())):
            histograms.setdefault(n, [0] * BINS)[min(int(place), BINS - 1)] += int(cells)
        columns = table.proposals
        return FullProfile(
            self._profile(table, results), [rarest[n] for n in columns], [histograms.get(n, []) for n in columns]
        )
