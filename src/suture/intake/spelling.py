"""Settles the order of day and month, and the decimal mark, for each column of a source.

A column is settled by its own cells, else by the source's other columns, else by an option; else it is refused.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from suture.errors import InputError, Problem
from suture.intake.cells import Cells
from suture.plan import Drop, Fetch, Names, Operation, Plan, Results, Stage
from suture.schema import DateOrder, DecimalMark, fold, table_name
from suture.sql import case, dates, numbers

_MOST_JOINS = 12
_Item = TypeVar("_Item")


class DateEvidence(NamedTuple):
    day_first: int = 0
    month_first: int = 0
    either: int = 0
    short_years: int = 0
    short_and_numeric: int = 0
    whole_years: int = 0

    @property
    def orders(self) -> set[DateOrder]:
        seen: dict[DateOrder, int] = {"dmy": self.day_first, "mdy": self.month_first}
        return {order for order, cells in seen.items() if cells}


class _NumberEvidence(NamedTuple):
    point: int
    comma: int
    either: int
    dotted: int
    """Numbers such as `1.234`, which a decimal comma makes a thousand times as large."""

    @property
    def mark(self) -> DecimalMark | None:
        return "comma" if self.comma > self.point else "point" if self.point else None


class Spelling:
    def __init__(self, cells: Cells, names: Names, witnesses: Collection[int]) -> None:
        self._cells, self._options, self._witnesses = cells, cells.source.options, witnesses
        self._parts, self._moments, self._numbers = names("date_parts"), names("moments"), names("numbers")
        self._names = names
        self._problems: list[Problem] = []

    def examine(self) -> Plan:
        """Gathers evidence from the columns that have odd dates or numbers."""
        cells, sql = self._cells, self._cells.sql
        plan: list[Operation] = []
        if odd := self._odd_dates():
            spread = sql.spread(cells.table, {}, {"col": list(map(str, odd)), "odd": [f"o{n}" for n in odd]})
            distinct = f"SELECT col, odd, count(*) AS cells FROM ({spread}) s WHERE odd IS NOT NULL GROUP BY col, odd"
            plan.append(Stage(self._parts, dates.take_apart(sql, distinct)))
            plan.append(Fetch(self._parts, dates.evidence(self._parts)))
        columns = cells.used_as("number", "integer")
        if any(cells.unusual.get((use, n)) for n in columns for use in ("number", "integer")):
            texts = [numbers.respelt(sql, f"c{n}") if cells.has_exotic_numbers(n) else f"c{n}" for n in columns]
            spread = sql.spread(cells.table, {}, {"col": list(map(str, columns)), "cell": texts})
            counts = ", ".join(f"count({case((condition, 1))})" for condition in numbers.evidence(sql, "cell"))
            marked = "cell LIKE '%,%' OR cell LIKE '%.%'"
            plan.append(Fetch(self._numbers, f"SELECT col, {counts} FROM ({spread}) s WHERE {marked} GROUP BY col"))
        return plan

    @staticmethod
    def settle_all(spellings: Iterable["Spelling"], results: Results) -> Plan:
        """Reads the odd dates, or refuses with every column that stays ambiguous."""
        plan: list[Operation] = []
        problems: list[Problem] = []
        for spelling in spellings:
            spelling._settle_marks(spelling._number_evidence(results))
            plan += spelling._settle_dates(
                {n: DateEvidence(*counts) for n, *counts in results.get(spelling._parts, ())}
            )
            problems += spelling._problems
        if problems:
            raise InputError(*problems)
        return plan

    def _odd_dates(self) -> list[int]:
        odd = [n for n in self._cells.used_as("date") if self._cells.has_odd_dates(n)]
        return odd if set(odd).difference(self._witnesses) else []

    def _settle_dates(self, evidence: dict[int, DateEvidence]) -> Plan:
        cells, odd = self._cells, [n for n in self._odd_dates() if n not in self._witnesses]
        for n in self._witnesses:
            cells.unusual.pop(("date", n), None)
        if not odd:
            return []
        in_file = {order for column in evidence.values() for order in column.orders}
        orders = {n: self._date_order(n, evidence[n], in_file) for n in odd}
        first_year = self._options.two_digit_years_from
        plan: list[Operation] = [Stage(self._moments, dates.assemble(cells.sql, self._parts, orders, first_year))]
        others = ["r.fault", *(f"r.{name}" for n in cells.uses if n not in orders for name in cells.stored(n))]
        if len(odd) <= _MOST_JOINS:
            cells.relation = f"({self._with_moments(odd, others)})"
            return plan
        # Planning takes far longer than in proportion to a query's joins, so many columns are read a few at a time.
        parts = {self._stage(plan, self._with_moments([], others)): [name.removeprefix("r.") for name in others]}
        for group in _groups(odd):
            parts[self._stage(plan, self._with_moments(group))] = [name for n in group for name in cells.stored(n)]
        while len(parts) > 1:
            parts = {
                self._side_by_side(plan, group, parts): [c for t in group for c in parts[t]]
                for group in _groups([*parts])
            }
        (cells.relation,) = parts
        return plan

    def _with_moments(self, odd: Sequence[int], others: Sequence[str] = ()) -> str:
        """A query for `line`, the `others`, and all that is stored of the odd columns."""
        cells, columns, joins = self._cells, ["r.line", *others], []
        for n in odd:
            joins.append(f"LEFT JOIN {self._moments} m{n} ON m{n}.col = {n} AND m{n}.odd = r.o{n}")
            detail = case((f"r.d{n} IS NOT NULL", dates.WHOLE_DATE), otherwise=f"m{n}.detail")
            read = {f"d{n}": f"coalesce(r.d{n}, m{n}.moment)", f"p{n}": detail, f"r{n}": f"m{n}.reason"}
            columns += [f"{read[name]} AS {name}" if name in read else f"r.{name}" for name in cells.stored(n)]
        return f"SELECT {', '.join(columns)} FROM {cells.table} r {' '.join(joins)}"

    def _stage(self, plan: list[Operation], query: str) -> str:
        plan.append(Stage(table := self._names("dated"), query))
        return table

    def _side_by_side(self, plan: list[Operation], tables: Sequence[str], columns: Mapping[str, list[str]]) -> str:
        first, *rest = tables
        joins = "".join(f" LEFT JOIN {table} ON {table}.line = {first}.line" for table in rest)
        selected = ", ".join(name for table in tables for name in columns[table])
        joined = self._stage(plan, f"SELECT {first}.line, {selected} FROM {first}{joins}")
        plan += map(Drop, tables)
        return joined

    def _date_order(self, column: int, own: DateEvidence, in_file: set[DateOrder]) -> DateOrder:
        cells, options = self._cells, self._options
        name = f"{table_name(cells.name)}.{cells.labels[column]}"
        either_order = f"{options.spell('date_order', 'dmy')} or {options.spell('date_order', 'mdy')}"
        forced = {fold(key): order for key, order in options.column_date_orders.items()}
        order = forced.get(fold(name)) or forced.get(fold(f"{cells.name}.{cells.labels[column]}"))
        if not order and len(own.orders) > 1:
            what = f"it mixes date orders: {own.day_first:,} day first and {own.month_first:,} month first"
            advice = f"Mend the file, or reject the odd ones out with {options.spell('date_order', f'{name}=dmy')}."
            self._refuse(column, what, advice)
        settled = own.orders or (in_file if len(in_file) == 1 else set())
        order = order or min(settled, default=options.date_order)
        if own.either and order in (None, "ymd"):
            self._refuse(column, "its dates may be day first or month first", f"Say which with {either_order}.")
        from_year = options.spell("two_digit_years_from", "1930")
        # A few short years among whole ones are slips, and become rejected rows.
        whole_years = own.whole_years + cells.filled[column] - cells.unusual["date", column]
        if options.two_digit_years_from is None and own.short_years > whole_years:
            also = f", and the order with {either_order}" if own.short_and_numeric and not order else ""
            advice = f"Give the earliest year that they can mean, as in {from_year}{also}."
            self._refuse(column, "its dates have two-digit years, so their century is unknown", advice)
        elif options.two_digit_years_from is not None and own.short_and_numeric and not order:
            advice = f"Say which with {either_order} (or ymd)."
            self._refuse(column, "its dates have two-digit years, and may be day, month or year first", advice)
        return order or "dmy"

    def _number_evidence(self, results: Results) -> dict[int, _NumberEvidence]:
        found = {n: _NumberEvidence(*counts) for n, *counts in results.get(self._numbers, ())}
        # Only a number that surely has a decimal point is typed as it is read.
        for n in self._cells.used_as("number"):
            own = found.get(n, _NumberEvidence(0, 0, 0, 0))
            found[n] = own._replace(point=own.point + self._cells.typed.get(n, 0))
        return found

    def _settle_marks(self, evidence: dict[int, _NumberEvidence]) -> None:
        in_file = {column.mark for column in evidence.values() if column.mark}
        commas = sum(column.comma for column in evidence.values())
        for n in self._cells.used_as("number", "integer"):
            own = evidence.get(n, _NumberEvidence(0, 0, 0, 0))
            mark = self._options.decimal_mark or own.mark or (min(in_file) if len(in_file) == 1 else None)
            unclear = "commas" if own.either and (not mark or (own.point and own.comma)) else None
            # A stray "1,02" among readings such as 1.020 must not turn them all into thousands.
            if mark == "comma" and own.dotted > (own.comma or commas):
                unclear = "points"
            if unclear and not self._options.decimal_mark:
                marks = " or ".join(self._options.spell("decimal_mark", choice) for choice in ("comma", "point"))
                self._refuse(n, f"its {unclear} may mark decimals or thousands", f"Name the decimal mark with {marks}.")
            self._cells.marks[n] = mark or "point"

    def _refuse(self, column: int, what: str, advice: str) -> None:
        place = f"column {self._cells.labels[column]}"
        self._problems.append(Problem(what, self._cells.source.origin, place=place, advice=advice))


def _groups(items: Sequence[_Item]) -> list[Sequence[_Item]]:
    return [items[start : start + _MOST_JOINS] for start in range(0, len(items), _MOST_JOINS)]
