"""Plans the profile of a source, over all its rows."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from suture.intake.survey import SURVEY, Findings, Proposal, Survey
from suture.intake.typed import own_types
from suture.plan import Decide, Drop, Fetch, Names, Operation, Plan, Results, Stage
from suture.quality.privacy import ID_SHAPE, MOMENT_SHAPE, MOMENTS, Facts, is_named_as_code, why_withheld
from suture.quality.profile import ColumnProfile, Frequency, TableProfile
from suture.schema import DateOrder, Source
from suture.sql import Dialect, case, dates, numbers, union_all

_FEWEST_IDS = 10


class Scanned(NamedTuple):
    name: str
    file: str | None
    source: Source
    shown: Collection[int] = ()
    """Columns whose values are listed whatever they look like."""
    hidden: Collection[int] = ()


@dataclass
class _Table:
    scanned: Scanned
    values: str
    """The work table of each column's distinct values: `col`, `cell` and `cells`."""
    findings: Findings = field(init=False)
    proposals: dict[int, Proposal] = field(default_factory=dict)
    facts: dict[int, Facts] = field(default_factory=dict)
    withheld: dict[int, str | None] = field(default_factory=dict)

    def of_type(self, *types: str) -> list[int]:
        return [n for n, proposal in self.proposals.items() if proposal.column.type in types]

    def rows(self, columns: Collection[int]) -> str:
        return f"{self.values} WHERE col IN ({', '.join(map(str, columns or [-1]))})"


class Profiling:
    def __init__(self, tables: Sequence[Scanned], sql: Dialect, names: Names, least: int, most: int) -> None:
        """A value is shown if `least` rows have it, and is among its column's `most` commonest."""
        self._sql, self._names, self._least, self._most = sql, names, least, most
        self._tables = [_Table(table, names("distinct")) for table in tables]
        self._shared = names("shared")

    def plan(self, then: Callable[[list[TableProfile]], Plan]) -> Plan:
        """Tables are read in turn, and only their distinct values are kept."""
        plan: list[Operation] = []
        for table in self._tables:
            survey = Survey(table.scanned.source, self._sql, self._names)
            plan += [*survey.plan(), Decide(partial(self._count, table, survey))]
        return [*plan, Decide(self._find_ids), Decide(self._list), Decide(lambda r: then(self._profiles(r)))]

    def _count(self, table: _Table, survey: Survey, results: Results) -> Plan:
        sql, own = self._sql, own_types(table.scanned.source)
        table.findings = results[SURVEY]
        for n, proposal in table.findings.columns.items():
            is_typed = n in own and own[n].type != "text"
            table.proposals[n] = Proposal(own[n]._replace(name=proposal.column.name)) if is_typed else proposal
        positions = list(table.proposals)
        spread = sql.spread(survey.table, {}, {"col": list(map(str, positions)), "cell": [f"c{n}" for n in positions]})
        counted = f"SELECT col, cell, count(*) AS cells FROM ({spread}) s WHERE cell IS NOT NULL GROUP BY col, cell"
        moment = f"cells >= {self._least} AND {sql.matches('lower(cell)', MOMENT_SHAPE)}"
        kinds = ("cells = 1", "cell LIKE '% % %'", sql.matches("lower(cell)", ID_SHAPE), moment)
        figures = ", ".join(f"sum({case((kind, 'cells'), otherwise=0)})" for kind in kinds)
        facts = f"SELECT col, count(*), max(length(cell)), sum(cells), {figures} FROM {table.values} GROUP BY col"
        return [Stage(table.values, counted), Drop(survey.table), Fetch(table.values, facts)]

    def _find_ids(self, results: Results) -> Plan:
        """A person's id repeats in a table of events, under any name. It shows by being another table's key."""
        keys, suspects = [], []
        for number, table in enumerate(self._tables):
            table.facts = dict.fromkeys(table.proposals, Facts())
            table.facts |= {n: Facts(*map(int, figures)) for n, *figures in results[table.values]}
            table.withheld = {n: why_withheld(table.proposals[n].column, facts) for n, facts in table.facts.items()}
            plain = [n for n in table.of_type("text", "integer") if not is_named_as_code(table.proposals[n].column)]
            select = f"SELECT {number} AS tab, col, cell FROM"
            keys.append(f"{select} {table.rows([n for n in plain if table.facts[n].is_unique])}")
            repeating = [n for n in plain if not (table.withheld[n] or table.facts[n].is_unique)]
            suspects.append(f"{select} {table.rows([n for n in repeating if table.facts[n].distinct >= _FEWEST_IDS])}")
        shared = f"""
            SELECT s.tab, s.col, k.tab, k.col, count(*) FROM ({union_all(suspects)}) s
            JOIN ({union_all(keys)}) k ON k.cell = s.cell GROUP BY 1, 2, 3, 4 ORDER BY 3, 4"""
        return [Fetch(self._shared, shared)]

    def _list(self, results: Results) -> Plan:
        for number, n, key_number, key_n, shared in results[self._shared]:
            table, keyed = self._tables[number], self._tables[key_number]
            # Small whole numbers, such as ages, fall among serial ids by chance, but seldom cover them.
            is_telling = table.proposals[n].column.type == "text" or shared * 2 > keyed.facts[key_n].distinct
            if is_telling and shared * 10 >= table.facts[n].distinct * 9 and not table.withheld[n]:
                key = f"{keyed.scanned.name}.{keyed.proposals[key_n].column.name}"
                table.withheld[n] = f"its values are those of {key}, which is like an id"
                keyed.withheld[key_n] = keyed.withheld[key_n] or "unique, and other columns refer to it"
        plan: list[Operation] = []
        for table in self._tables:
            table.withheld |= dict.fromkeys(table.scanned.shown) | dict.fromkeys(
                table.scanned.hidden, "hidden as asked"
            )
            ranked = "SELECT *, row_number() OVER (PARTITION BY col ORDER BY cells DESC, cell) AS place"
            listed = f"{ranked} FROM {table.rows([n for n, why in table.withheld.items() if not why])}"
            common = f"({listed} AND cells >= {self._least}) q WHERE place <= {self._most}"
            plan.append(Fetch(f"{table.values}_common", f"SELECT col, cell, cells FROM {common} ORDER BY col, place"))
            plan += self._extremes(table)
        return plan

    def _extremes(self, table: _Table) -> Plan:
        sql, parts = self._sql, self._names("date_parts")
        quantities = [n for n in table.of_type("integer", "float", "decimal") if not table.withheld[n]]
        days = [n for n in table.of_type("date", "datetime") if table.withheld[n] in (None, MOMENTS)]
        plain, moment = "replace(cell, ',', '.')", dates.iso(sql, "upper(cell)")
        number = case((numbers.is_plain(sql, plain), sql.cast(plain, "float")))
        odd = f"SELECT DISTINCT col, lower(cell) AS odd, 1 AS cells FROM {table.rows(days)} AND {moment} IS NULL"
        orders: dict[int, DateOrder] = {n: table.proposals[n].date_order or "dmy" for n in days}
        exact, shown = f"coalesce({moment}, o.moment)", [n for n in days if not table.withheld[n]]
        is_shown = f"v.col IN ({', '.join(map(str, shown or [-1]))})"
        amount = case((is_shown, exact), otherwise=sql.cast(sql.cast(exact, "date"), "datetime"))
        moments = f"""
            SELECT v.col, cells, {amount} AS amount FROM (SELECT * FROM {table.rows(days)}) v
            LEFT JOIN ({dates.assemble(sql, parts, orders, None)}) o ON o.col = v.col AND o.odd = lower(v.cell)"""

        def ends(amounts: str) -> str:
            counted = f"SELECT col, amount, sum(cells) AS cells FROM ({amounts}) a GROUP BY col, amount"
            common = case((f"cells >= {self._least}", "amount"))
            shown = (case((f"{end}({common}) = {end}(amount)", f"{end}(amount)")) for end in ("min", "max"))
            return f"SELECT col, {', '.join(shown)} FROM ({counted}) c GROUP BY col"

        amounts = f"SELECT col, cells, {number} AS amount FROM {table.rows(quantities)}"
        dated = [Stage(parts, dates.take_apart(sql, odd)), Fetch(f"{table.values}_dates", ends(moments))]
        return [Fetch(f"{table.values}_numbers", ends(amounts)), *(dated if days else ())]

    def _profiles(self, results: Results) -> list[TableProfile]:
        return [self._profile(table, results) for table in self._tables]

    def _profile(self, table: _Table, results: Results) -> TableProfile:
        rows, columns = table.findings.rows - table.findings.faults, []
        values: Mapping[int, list[Frequency]] = defaultdict(list)
        for n, cell, cells in results[f"{table.values}_common"]:
            values[n].append(Frequency(cell, cells))
        ends = {n: own for kind in ("numbers", "dates") for n, *own in results.get(f"{table.values}_{kind}", ())}
        for n, proposal in table.proposals.items():
            facts, (name, kind, *_) = table.facts[n], proposal.column
            low, high = (_spelt(end, "date" if table.withheld[n] else kind) for end in ends.get(n, (None, None)))
            profile = ColumnProfile(
                name, kind, rows - facts.filled, facts.distinct, facts.longest, values[n], low, high
            )
            columns.append(replace(profile, withheld=table.withheld[n], note=proposal.why_text))
        return TableProfile(table.scanned.name, table.scanned.file, rows, table.findings.faults, columns)


def _spelt(amount: object, kind: str) -> str | None:
    return None if amount is None else str(amount).removesuffix(" 00:00:00" if kind == "date" else ".0")
