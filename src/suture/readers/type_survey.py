"""Looks at every row of a text table, to give each column a type that loses nothing.

`Survey` proposes the types. `plan_typing` applies a data model's, and keeps a column as text if any cell does not fit.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from suture.core.errors import InputError, Problem
from suture.core.plan import Check, Decide, Fetch, Names, Note, Operation, Plan, Results, Row, Stage, Write
from suture.core.reasons import NOT_DATA, Reason
from suture.core.schema import FLOAT_DIGITS, MOST_DIGITS, Column, DateOrder, Source, fold, words_of
from suture.core.sql import Dialect, any_of, case, dates, numbers, union_all
from suture.readers.ambiguity import DateEvidence, NumberEvidence, may_group_with_points
from suture.readers.cells import Cells, Reading
from suture.readers.declared_types import USES, header_of, is_padding, stored_types
from suture.readers.staging import stage_sources

SURVEY = "survey"
OPEN_MARK = "its mark may be for decimals or for thousands; give `decimal_mark` to read it"

_NUMBER_LIKE = "[+-]?[0-9.,]*[0-9][0-9.,]*(e[+-]?[0-9]+)?"
_NUMBER = "-?(0|[1-9][0-9]*)([{}][0-9]+)?"
DAY_SHAPE = "(([0-9]{1,4}|[a-z]{3,9})[-/. ]+([0-9]{1,2}|[a-z]{3,9})[-/., ]+[0-9]{1,4}|[0-9]{1,2}[a-z]{3}[0-9]{4})"
_TIME = "[ t:][0-9]{1,2}:[0-9]{2}(:[0-9]{2}([.][0-9]{1,6}0*)?)?( ?[ap]m)?"
_FLAGS = (("yes", "no"), ("true", "false"), ("y", "n"))
_IDENTIFIER = re.compile(
    r"\b(\w*ids?|\w*codes?|cd|key|no|nr|identifier|zip\w*|postal|fips|\w*phone|ssn|mrn|nhs|npi|ndc|icd\w*|cpt|drg|snomed)\b"
    r"|\w (number|num)$"
)
_ROOMY_DIGITS = 18


class Proposal(NamedTuple):
    column: Column
    date_order: DateOrder | None = None
    why_text: str | None = None
    """Why a column that looks like numbers or dates stays text. It never quotes a cell."""


class Findings(NamedTuple):
    columns: Mapping[int, Proposal]
    rows: int
    faults: int
    iso_columns: Collection[int]
    """The columns in which every value is an ISO date, which needs no taking apart."""


class _Facts(NamedTuple):
    """Statistics of one column. Up to `flags`, all but the `_values` count cells. The rest measure digits or values."""

    filled: int = 0
    number_like: int = 0
    leading_zero: int = 0
    integers: int = 0
    points: int = 0
    commas: int = 0
    surely_point: int = 0
    surely_comma: int = 0
    comma_or_group: int = 0
    point_or_group: int = 0
    point_values: int = 0
    comma_values: int = 0
    ambiguous_values: int = 0
    date_like: int = 0
    plain_dates: int = 0
    iso_dates: int = 0
    timed_iso_dates: int = 0
    flags: int = 0
    whole_digits: int = 0
    least_scale: int = 0
    scale: int = 0
    spellings: int = 0
    numbers: int = 0


class Survey:
    """Plans the survey of some sources, in the same queries. The results have a list of `Findings` under `SURVEY`."""

    def __init__(self, sources: Sequence[Source], sql: Dialect, names: Names) -> None:
        self._sql, self._names = sql, names
        self._sources = [Cells(sql, number, "", source) for number, source in enumerate(sources)]
        self._headers = [
            {n: name for n, name in enumerate(header_of(source)) if not is_padding(source, n)} for source in sources
        ]
        self.starts = [0, *accumulate(max(header, default=0) + 1 for header in self._headers[:-1])]
        """Columns are numbered through all the sources. These are the numbers of their first ones."""
        self._values, self._parts, self._moments = names("values"), names("date_parts"), names("moments")
        for cells, header in zip(self._sources, self._headers, strict=True):
            for position in header:
                cells.use(position, "text")

    @property
    def tables(self) -> list[str]:
        """The work table with each source's rows, where the text of its column n is `cn`."""
        return [cells.table for cells in self._sources]

    def plan(self) -> Plan:
        return stage_sources(self._sources, self._names, self._count)

    def _count(self) -> Plan:
        sql, spreads = self._sql, []
        for table, start, header in zip(self.tables, self.starts, self._headers, strict=True):
            cells = {"col": [str(start + n) for n in header], "cell": [f"lower(c{n})" for n in header]}
            spreads.append(sql.spread(table, {}, cells))
        # All other text counts as one value, which keeps the table of distinct values small.
        may_be_typed = "|".join([_NUMBER_LIKE, f"{DAY_SHAPE}.*", *(word for pair in _FLAGS for word in pair)])
        value = case((sql.matches("cell", may_be_typed), "cell"), otherwise=sql.literal("?"))
        kept = f"SELECT col, {value} AS cell FROM ({union_all(spreads)}) s WHERE cell IS NOT NULL"
        moment, shown = dates.iso(sql, "upper(cell)"), numbers.shown_mark(sql, "cell")
        with_moments = f"SELECT *, {moment} AS moment, {shown} AS shown FROM {self._values}"
        facts = f"SELECT col, {', '.join(self._figures())} FROM ({with_moments}) v GROUP BY col"
        return [
            Stage(self._values, f"SELECT col, cell, count(*) AS cells FROM ({kept}) k GROUP BY col, cell"),
            Fetch(self._values, facts),
            Decide(self._read_dates),
        ]

    @property
    def _has_time(self) -> str:
        return f"moment <> {self._sql.cast(self._sql.cast('moment', 'date'), 'datetime')}"

    def _figures(self) -> list[str]:
        sql = self._sql

        def cells(condition: str) -> str:
            return f"sum({case((condition, 'cells'), otherwise=0)})"

        def like(pattern: str) -> str:
            return sql.matches("cell", pattern)

        signed_zero, plain = like("-0([.,]0*)?"), "replace(replace(cell, ',', '.'), '-', '')"
        scale = f"length(split_part({plain}, '.', 2))"
        number = case((f"{scale} > 0", sql.remove("cell", "[.,]?0*$")), otherwise="cell")
        flags = [cells(any_of(f"cell = '{word}'" for word in pair)) for pair in _FLAGS]
        return [
            "sum(cells)",
            cells(like(_NUMBER_LIKE)),
            cells(like("-?0[0-9][0-9.,]*")),
            cells(numbers.is_exact_integer(sql, "cell")),
            *(cells(f"{like(_NUMBER.format(mark))} AND NOT {signed_zero}") for mark in ".,"),
            *numbers.evidence_counts("shown"),
            cells(like(f"{DAY_SHAPE}.*")),
            cells(like(f"{DAY_SHAPE}({_TIME})?")),
            cells("moment IS NOT NULL"),
            cells(self._has_time),
            f"greatest({', '.join(flags)})",
            f"max(length(split_part({plain}, '.', 1)))",
            f"min({scale})",
            f"max({scale})",
            "count(*)",
            f"count(DISTINCT {number})",
        ]

    def _read_dates(self, results: Results) -> Plan:
        self._facts = {n: _Facts(*map(int, figures)) for n, *figures in results[self._values]}
        dated = [str(n) for n, facts in self._facts.items() if facts.plain_dates == facts.filled > facts.iso_dates]
        if not dated:
            return [Decide(self._conclude)]
        sql, rows = self._sql, f"{self._values} WHERE col IN ({', '.join(dated)})"
        moment = dates.iso(sql, "upper(cell)")
        odd = f"SELECT col, cell AS odd, cells FROM {rows} AND {moment} IS NULL"

        def assemble(results: Results) -> Plan:
            evidence = {n: DateEvidence(*counts) for n, *counts in results[self._parts]}
            orders: dict[int, DateOrder] = {n: min(counted.orders or {"dmy"}) for n, counted in evidence.items()}
            moments = f"""
                SELECT col, moment FROM ({dates.assemble(sql, self._parts, orders, None)}) o
                UNION ALL SELECT col, {moment} FROM {rows} AND {moment} IS NOT NULL"""
            timed = case((self._has_time, 1))
            counts = f"SELECT col, count(*) - count(moment), count({timed}) FROM ({moments}) m GROUP BY col"
            return [Fetch(self._moments, counts), Decide(self._conclude)]

        return [
            Stage(self._parts, dates.take_apart(sql, odd)),
            Fetch(self._parts, dates.evidence(self._parts)),
            Decide(assemble),
        ]

    def _conclude(self, results: Results) -> Plan:
        evidence = {n: DateEvidence(*counts) for n, *counts in results.get(self._parts, ())}
        iso = {n for n, facts in self._facts.items() if facts.plain_dates == facts.iso_dates == facts.filled}
        moments = {n: [0, self._facts[n].timed_iso_dates] for n in iso}
        moments |= {n: counts for n, *counts in results.get(self._moments, ())}
        found = []
        for cells, start, header in zip(self._sources, self.starts, self._headers, strict=True):
            facts = {n: self._facts.get(start + n, _Facts()) for n in header}
            points_may_group = any(each.surely_comma for each in facts.values()) or may_group_with_points(cells.source)
            proposals = {}
            for n, name in header.items():
                if (col := start + n) in moments:
                    proposals[n] = _as_date(name, evidence.get(col, DateEvidence()), *moments[col])
                elif facts[n].filled and facts[n].number_like == facts[n].filled:
                    proposals[n] = _as_number(name, facts[n], points_may_group=points_may_group)
                else:
                    proposals[n] = _as_words(name, facts[n])
            found.append(Findings(proposals, cells.rows, cells.faults, [n for n in header if start + n in iso]))
        return [Note(SURVEY, found)]


def _text(name: str, why: str | None) -> Proposal:
    return Proposal(Column(name), why_text=why)


def _as_date(name: str, evidence: DateEvidence, invalid: int, timed: int) -> Proposal:
    if evidence.short_years:
        return _text(name, "dates with two-digit years; give `two_digit_years_from` to read them")
    if len(evidence.orders) > 1:
        return _text(name, "some dates are day first and some month first")
    if evidence.either and not evidence.is_settled:
        return _text(name, "its dates may be day first or month first; give a `format` to read them")
    if invalid:
        return _text(name, "like dates, but not all are valid ones")
    return Proposal(Column(name, "datetime" if timed else "date"), min(evidence.orders, default=None))


def _as_number(name: str, facts: _Facts, *, points_may_group: bool) -> Proposal:
    digits = facts.whole_digits + facts.scale
    if facts.leading_zero:
        return _text(name, "a number would lose the leading zeros")
    if _IDENTIFIER.search(words_of(name)):
        return _text(name, "named like an id or a code, so not a quantity")
    if facts.integers == facts.filled:
        return Proposal(Column(name, "integer"))
    if facts.filled not in (facts.points, facts.commas):
        return _text(name, "numbers with signs, exponents or grouping, which may be codes")
    if not facts.scale or digits > MOST_DIGITS:
        return _text(name, "more digits than a number holds")
    if facts.numbers < facts.spellings:
        return _text(name, "some values differ only in trailing zeros, as codes and versions do")
    cells = facts.surely_point, facts.surely_comma, facts.comma_or_group, facts.point_or_group
    marks = NumberEvidence(*cells, facts.point_values, facts.comma_values, facts.ambiguous_values)
    if not marks.is_settled and (points_may_group or facts.points < facts.filled):
        return _text(name, OPEN_MARK)
    if facts.least_scale < facts.scale and digits <= FLOAT_DIGITS:
        return Proposal(Column(name, "float"))
    precision = _ROOMY_DIGITS if digits <= FLOAT_DIGITS else MOST_DIGITS
    return Proposal(Column(name, "decimal", precision, scale=facts.scale))


def _as_words(name: str, facts: _Facts) -> Proposal:
    if not facts.filled:
        return _text(name, "every cell is blank")
    if facts.flags == facts.filled and facts.spellings == 2:
        return Proposal(Column(name, "boolean"))
    if facts.date_like == facts.filled:
        has_times = facts.plain_dates < facts.filled
        return _text(name, "like dates, with a zone offset or more that a datetime would lose" if has_times else None)
    for kind, cells in (("numbers", facts.number_like), ("dates", facts.date_like), ("yes or no", facts.flags)):
        if facts.filled > cells > facts.filled / 2:
            others = facts.filled - cells
            return _text(name, f"{kind}, except for {others:,} of {facts.filled:,} cells; see `unknown_values`")
    return _text(name, None)


class TableWithModel(NamedTuple):
    name: str
    source: Source
    model: Mapping[str, Column]


class _Table:
    def __init__(self, number: int, table: TableWithModel, sql: Dialect) -> None:
        source, stored = table.source, stored_types(table.source)
        self.cells = Cells(sql, number, table.name, source)
        self.columns = {
            n: table.model.get(fold(label)) or stored.get(n, Column(""))._replace(name=label)
            for n, label in enumerate(header_of(source))
            if not is_padding(source, n)
        }
        for n, column in self.columns.items():
            self.cells.use(n, USES.get(column.type, "text"), column.name)

    def _reading(self, n: int) -> Reading:
        cells = self.cells
        read = {"integer": cells.integer, "number": cells.decimal, "date": cells.moment}
        return read.get(USES.get(self.columns[n].type, "text"), cells.text)(n)

    def _problems(self) -> dict[int, str]:
        return {n: problem for n in self.columns if (problem := self._reading(n).problem)}

    def examine(self) -> list[Operation]:
        cells, plan = self.cells, list[Operation]()
        if cells.faults:
            rows = f"{cells.table} WHERE fault NOT IN ({', '.join(str(int(reason)) for reason in NOT_DATA)})"
            ragged = f"SELECT line, fault, count(*) OVER () - 1 FROM {rows} ORDER BY line LIMIT 1"
            plan.append(Check(ragged, self._ragged))
        if counts := ", ".join(f"count({problem})" for problem in self._problems().values()):
            plan.append(Fetch(cells.table, f"SELECT {counts} FROM {cells.relation} r"))
        return plan

    def _ragged(self, rows: list[Row]) -> InputError:
        line, fault, more = rows[0]
        what = Reason(fault).words + (f", and {more:,} more of its rows cannot be read" if more else "")
        return InputError(Problem(what, self.cells.source.origin, line, advice="Fix the file."))

    def write(self, results: Results) -> Write:
        cells, sql = self.cells, self.cells.sql
        misfits = dict(zip(self._problems(), results.get(cells.table, [()])[0], strict=False))
        values, columns = [], []
        for n, column in self.columns.items():
            value = self._reading(n).value
            if misfits.get(n):
                value = f"coalesce({sql.cast(value, 'text')}, {cells.written(n)})"
                column = Column(column.name)
            values.append(f"{value} AS {sql.quote(column.name)}")
            columns.append(column)
        return Write(cells.name, f"SELECT {', '.join(values)} FROM {cells.relation} r WHERE fault IS NULL", columns)


def plan_typing(tables: Sequence[TableWithModel], sql: Dialect, names: Names) -> Plan:
    """Plans writing each table with its types. In a column that stays text, cells that did convert are normalised."""
    typed = [_Table(number, table, sql) for number, table in enumerate(tables)]

    def examine() -> Plan:
        queries = (operation for table in typed for operation in table.examine())
        return [*queries, Decide(lambda results: [table.write(results) for table in typed])]

    return stage_sources([table.cells for table in typed], names, examine)
