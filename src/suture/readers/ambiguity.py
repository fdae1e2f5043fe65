"""Decides the order of day and month, and the decimal mark, for each column of a source.

The column's cells decide if they can, then the source's other columns, then an option. Otherwise the run is refused. A
few cells are not enough, because one typing error would then change the meaning of a whole column.

An "odd" date is one that is not in ISO format. A "witness" is an unused date column, read only as evidence.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from suture.core.errors import InputError, Problem
from suture.core.plan import Check, Drop, Fetch, Names, Operation, Plan, Results, Row, Stage
from suture.core.schema import DateOrder, DecimalMark, Source, fold
from suture.core.sql import case, dates, numbers, union_all
from suture.readers.cells import Cells
from suture.readers.declared_types import stored_types
from suture.readers.formats import table_name
from suture.readers.table import innermost

# In real data most dates have a day over 12, which proves their order. If fewer than 1 in 20 do, they are probably
# typing errors.
AMBIGUOUS_PER_CLEAR_CELL = 20
# Overruling the order that the user gave needs stronger evidence.
AMBIGUOUS_PER_CELL_AGAINST_OPTION = 4
_SAMPLE_ROWS = 200
_CLEAR_FRACTION = r"-?(0{0}[0-9]+|[0-9]+{0}([0-9]{{1,2}}|[0-9]{{4,}}))"


def is_enough(clear: int, ambiguous: int) -> bool:
    """Whether `clear` cells with one possible reading are enough to decide `ambiguous` cells that have two."""
    return clear > 0 and clear * AMBIGUOUS_PER_CLEAR_CELL >= ambiguous


class DateEvidence(NamedTuple):
    """Counts of a column's dates by what they show, in the order that `sql.dates.evidence` selects them."""

    day_first: int = 0
    month_first: int = 0
    either: int = 0
    short_years: int = 0
    short_and_numeric: int = 0
    whole_years: int = 0
    clear_days: int = 0
    either_days: int = 0

    @property
    def orders(self) -> set[DateOrder]:
        seen: dict[DateOrder, int] = {"dmy": self.day_first, "mdy": self.month_first}
        return {order for order, cells in seen.items() if cells}

    @property
    def in_one_order(self) -> int:
        return self.day_first + self.month_first

    @property
    def clear(self) -> int:
        """The cells that count as proof. A typing error or placeholder that was copied to many rows counts once."""
        return self.in_one_order if is_enough(self.clear_days, self.either_days) else self.clear_days

    @property
    def is_settled(self) -> bool:
        return len(self.orders) == 1 and is_enough(self.clear, self.either)


class NumberEvidence(NamedTuple):
    """Counts of a column's numbers by what they show, in the order of `sql.numbers.evidence_counts`."""

    point: int = 0
    comma: int = 0
    either: int = 0
    """Numbers such as `1,234`."""
    dotted: int = 0
    """Numbers such as `1.234`, which mean 1234 if the decimal mark is a comma."""
    point_values: int = 0
    comma_values: int = 0
    ambiguous_values: int = 0
    """The fields above count cells, and these three count different values."""

    @property
    def mark(self) -> DecimalMark | None:
        return "comma" if self.comma > self.point else "point" if self.point else None

    @property
    def with_mark(self) -> int:
        return max(self.point, self.comma)

    @property
    def clear(self) -> int:
        """The cells that count as proof. A typing error or placeholder that was copied to many rows counts once."""
        values = self.comma_values if self.mark == "comma" else self.point_values
        return self.with_mark if is_enough(values, self.ambiguous_values) else values

    @property
    def is_settled(self) -> bool:
        return is_enough(self.clear, self.either + self.dotted)


def may_group_with_points(source: Source) -> bool:
    """Whether the table seems to come from a country that writes a thousand as `1.000`.

    Those countries separate fields with semicolons, because the comma is their decimal mark.
    """
    delimiter = getattr(innermost(source), "delimiter", ",")
    if delimiter == ",":
        return False
    return _has_column_of_fractions(source, ",") or (delimiter == ";" and not _has_column_of_fractions(source, "[.]"))


def _has_column_of_fractions(source: Source, mark: str) -> bool:
    fraction = re.compile(_CLEAR_FRACTION.format(mark))
    for column in zip(*source.sample[:_SAMPLE_ROWS], strict=False):
        filled = [cell.strip() for cell in column if cell.strip()]
        if 2 * sum(bool(fraction.fullmatch(cell)) for cell in filled) > len(filled):
            return True
    return False


_MOST_JOINS = 12
_Item = TypeVar("_Item")


class _Refusal(NamedTuple):
    problem: Problem
    lines: str | None
    """A query for the `line` of the cells that caused the refusal."""


class ColumnSpellings:
    """Works out how each column of one source writes its dates and numbers."""

    def __init__(self, cells: Cells, names: Names, witnesses: Collection[int]) -> None:
        self._cells, self._options, self._witnesses = cells, cells.source.options, witnesses
        self._parts, self._moments, self._numbers = names("date_parts"), names("moments"), names("numbers")
        self._names, self._typed_values = names, names("typed_values")
        self._refusals: list[_Refusal] = []
        # Numeric columns of a typed table are always read with a decimal point, whatever its text columns use.
        typed = {} if cells.query else stored_types(cells.source)
        self._number_columns = [
            n for n in cells.used_as("number", "integer") if n not in typed or typed[n].type == "text"
        ]
        self._points_may_group = bool(self._number_columns) and not cells.query and may_group_with_points(cells.source)

    def examine(self) -> Plan:
        """Plans the queries that gather evidence from columns with non-ISO dates or unusual numbers."""
        cells, sql = self._cells, self._cells.sql
        plan: list[Operation] = []
        if odd := self._odd_dates():
            spread = sql.spread(cells.table, {}, {"col": list(map(str, odd)), "odd": [f"o{n}" for n in odd]})
            distinct = f"SELECT col, odd, count(*) AS cells FROM ({spread}) s WHERE odd IS NOT NULL GROUP BY col, odd"
            plan.append(Stage(self._parts, dates.take_apart(sql, distinct)))
            plan.append(Fetch(self._parts, dates.evidence(self._parts)))
        columns = self._number_columns
        if self._points_may_group or any(cells.unusual.get((use, n)) for n in columns for use in ("number", "integer")):
            texts = list(map(self._number_text, columns))
            spread = sql.spread(cells.table, {}, {"col": list(map(str, columns)), "cell": texts})
            marked = "cell LIKE '%,%' OR cell LIKE '%.%'"
            distinct = f"SELECT col, cell, count(*) AS cells FROM ({spread}) s WHERE {marked} GROUP BY col, cell"
            shown = f"SELECT col, cells, {numbers.shown_mark(sql, 'cell')} AS shown FROM ({distinct}) d"
            counts = ", ".join(numbers.evidence_counts("shown"))
            plan.append(Fetch(self._numbers, f"SELECT col, {counts} FROM ({shown}) m GROUP BY col"))
            if partly_typed := [n for n in columns if 0 < cells.typed.get(n, 0) < cells.filled[n]]:
                queries = [f"SELECT {n} AS col, count(DISTINCT t{n}) AS n FROM {cells.table}" for n in partly_typed]
                plan.append(Fetch(self._typed_values, union_all(queries)))
        return plan

    @staticmethod
    def settle_all(spellings: Iterable["ColumnSpellings"], results: Results, then: Callable[[], Plan]) -> Plan:
        """Plans parsing the non-ISO dates, followed by `then`. Refuses instead if any column is still ambiguous."""
        plan: list[Operation] = []
        refusals: list[_Refusal] = []
        for spelling in spellings:
            spelling._settle_marks(results)
            plan += spelling._settle_dates(results)
            refusals += spelling._refusals
        return [_refusing(refusals)] if refusals else [*plan, *then()]

    def _number_text(self, column: int) -> str:
        text = f"c{column}"
        return numbers.respelt(self._cells.sql, text) if self._cells.has_exotic_numbers(column) else text

    def _odd_dates(self) -> list[int]:
        odd = [n for n in self._cells.used_as("date") if self._cells.has_odd_dates(n)]
        return odd if set(odd).difference(self._witnesses) else []

    def _settle_dates(self, results: Results) -> Plan:
        cells, odd = self._cells, [n for n in self._odd_dates() if n not in self._witnesses]
        for n in self._witnesses:
            cells.unusual.pop(("date", n), None)
        if not odd:
            return []
        evidence = {n: DateEvidence(*counts) for n, *counts in results.get(self._parts, ())}
        orders = {n: self._date_order(n, evidence) for n in odd}
        first_year = self._options.two_digit_years_from
        plan: list[Operation] = [Stage(self._moments, dates.assemble(cells.sql, self._parts, orders, first_year))]
        others = ["r.fault", *(f"r.{name}" for n in cells.uses if n not in orders for name in cells.stored(n))]
        if len(odd) <= _MOST_JOINS:
            cells.relation = f"({self._with_moments(odd, others)})"
            return plan
        # An engine plans a query with many joins very slowly, so convert the columns in groups and join the groups.
        parts = {self._stage(plan, self._with_moments([], others)): [name.removeprefix("r.") for name in others]}
        for group in _groups(odd):
            parts[self._stage(plan, self._with_moments(group))] = [name for n in group for name in cells.stored(n)]
        while len(parts) > 1:
            parts = {
                self._join_on_line(plan, group, parts): [c for t in group for c in parts[t]]
                for group in _groups([*parts])
            }
        (cells.relation,) = parts
        return plan

    def _with_moments(self, odd: Sequence[int], others: Sequence[str] = ()) -> str:
        """Returns a query for `line`, the `others`, and the `odd` columns with their parsed dates joined in."""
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

    def _join_on_line(self, plan: list[Operation], tables: Sequence[str], columns: Mapping[str, list[str]]) -> str:
        first, *rest = tables
        joins = "".join(f" LEFT JOIN {table} ON {table}.line = {first}.line" for table in rest)
        selected = ", ".join(name for table in tables for name in columns[table])
        joined = self._stage(plan, f"SELECT {first}.line, {selected} FROM {first}{joins}")
        plan += map(Drop, tables)
        return joined

    def _forced_order(self, column: int) -> DateOrder | None:
        cells, label = self._cells, self._cells.labels[column]
        forced = {fold(key): order for key, order in self._options.column_date_orders.items()}
        return forced.get(fold(f"{table_name(cells.name)}.{label}")) or forced.get(fold(f"{cells.name}.{label}"))

    def _proven_order(self, column: int, evidence: Mapping[int, DateEvidence]) -> DateOrder | None:
        """Returns the order that enough cells prove: in this column, or else in the file if all its columns agree."""
        counts = evidence[column]
        ambiguous = counts.either + (counts.short_and_numeric if self._options.two_digit_years_from else 0)
        if is_enough(counts.clear, ambiguous):
            return min(counts.orders)
        in_file = {order for other in evidence.values() for order in other.orders}
        declared = {order for n in evidence if (order := self._forced_order(n)) and order != "ymd"}
        clear = sum(other.clear for n, other in evidence.items() if n == column or other.is_settled)
        return min(in_file) if len(in_file | declared) == 1 and is_enough(clear, ambiguous) else None

    def _date_lines(self, column: int, order: DateOrder) -> str:
        shown = f"SELECT odd FROM {self._parts} WHERE col = {column} AND {dates.valid_only_as(order)}"
        return f"SELECT line FROM {self._cells.table} WHERE o{column} IN ({shown})"

    def _date_order(self, column: int, evidence: Mapping[int, DateEvidence]) -> DateOrder:
        cells, options, counts = self._cells, self._options, evidence[column]
        either_order = f"{options.spell('date_order', 'dmy')} or {options.spell('date_order', 'mdy')}"
        order = self._forced_order(column)
        name = f"{table_name(cells.name)}.{cells.labels[column]}"
        if not order and len(counts.orders) > 1:
            order = "dmy" if counts.day_first >= counts.month_first else "mdy"
            what = f"it mixes date orders: {counts.day_first:,} day first and {counts.month_first:,} month first"
            option = options.spell("date_order", f"{name}={order}")
            advice = f"Fix the file, or reject the dates in the other order with {option}."
            self._refuse(column, what, advice, self._date_lines(column, min(counts.orders - {order})))
        elif not order and (order := self._proven_order(column, evidence)):
            clear = sum(other.clear for other in evidence.values() if other.orders == {order})
            is_against_option = options.date_order not in (None, "ymd", order)
            if is_against_option and clear * AMBIGUOUS_PER_CELL_AGAINST_OPTION < counts.either:
                what = f"a few dates, which may be typing errors, contradict the order given ({options.date_order})"
                advice = f"Give the order for this column, as in {options.spell('date_order', f'{name}={order}')}."
                shown_by = next(n for n in (column, *evidence) if evidence[n].orders)
                self._refuse(column, what, advice, self._date_lines(shown_by, order))
        order = order or options.date_order
        if counts.either and order in (None, "ymd"):
            what, lines = "its dates may be day first or month first", None
            few = (n for n in (column, *evidence) if _is_stray(evidence[n].clear, counts.either, evidence[n].either))
            if (stray := next(few, None)) is not None:
                what += self._too_few(column, stray, evidence[stray].in_one_order, counts.either)
                lines = self._date_lines(stray, min(evidence[stray].orders))
            self._refuse(column, what, f"Say which with {either_order}.", lines)
        from_year = options.spell("two_digit_years_from", "1930")
        # A few two-digit years among four-digit ones are typing errors, and their rows are rejected.
        whole_years = counts.whole_years + cells.filled[column] - cells.unusual["date", column]
        if options.two_digit_years_from is None and counts.short_years > whole_years:
            also = f", and the order with {either_order}" if counts.short_and_numeric and not order else ""
            advice = f"Give the earliest year that they can mean, as in {from_year}{also}."
            self._refuse(column, "its dates have two-digit years, so their century is unknown", advice)
        elif options.two_digit_years_from is not None and counts.short_and_numeric and not order:
            advice = f"Say which with {either_order} (or ymd)."
            self._refuse(column, "its dates have two-digit years, and may be day, month or year first", advice)
        return order or min(counts.orders, default="dmy")

    def _settle_marks(self, results: Results) -> None:
        evidence = {n: NumberEvidence() for n in self._number_columns}
        evidence |= {n: NumberEvidence(*map(int, counts)) for n, *counts in results.get(self._numbers, ())}
        typed_values = {row[0]: row[1] for row in results.get(self._typed_values, ())}
        # A cell is converted on reading only if its point is certainly decimal, so such cells count as evidence.
        for n in evidence.keys() & self._cells.used_as("number"):
            counts, typed = evidence[n], self._cells.typed.get(n, 0)
            values = counts.point_values + typed_values.get(n, typed)
            evidence[n] = counts._replace(point=counts.point + typed, point_values=values)
        self._cells.marks = dict.fromkeys(self._cells.used_as("number", "integer"), "point")
        for n in evidence:
            self._cells.marks[n] = self._options.decimal_mark or self._decimal_mark(n, evidence)

    def _decimal_mark(self, column: int, evidence: Mapping[int, NumberEvidence]) -> DecimalMark:
        counts = evidence[column]
        in_file = {other.mark for other in evidence.values() if other.mark}
        clear = sum(other.clear for n, other in evidence.items() if n == column or other.is_settled)
        mark = counts.mark if counts.is_settled else None
        if not mark and len(in_file) == 1 and is_enough(clear, counts.either + counts.dotted):
            mark = min(in_file)
        if counts.either and (not mark or (counts.point and counts.comma)):
            self._refuse_mark(column, "commas", evidence)
        elif counts.dotted and not self._points_are_clear(counts, mark, clear):
            self._refuse_mark(column, "points", evidence)
        return mark or "point"

    def _points_are_clear(self, counts: NumberEvidence, mark: DecimalMark | None, clear_in_file: int) -> bool:
        """Whether numbers such as `1.234` are unambiguous. The point is decimal unless there is contrary evidence."""
        # The numeric cells of a worksheet or a query read with a point, even if its text cells use commas.
        if mark == "comma" and getattr(innermost(self._cells.source), "has_numeric_cells", False):
            return False
        if mark == "comma":
            # A stray "1,02" among readings such as 1.020 must not turn them all into thousands.
            return counts.dotted <= (counts.comma or clear_in_file) and not is_enough(counts.point, counts.comma)
        return mark == "point" or not (counts.mark == "comma" or self._points_may_group)

    def _refuse_mark(self, column: int, marks: str, evidence: Mapping[int, NumberEvidence]) -> None:
        cells, counts = self._cells, evidence[column]
        what, lines, ambiguous = f"its {marks} may mark decimals or thousands", None, counts.either + counts.dotted
        few = (n for n, other in evidence.items() if _is_stray(other.clear, ambiguous, other.either + other.dotted))
        if (stray := column if counts.mark else next(few, None)) is not None:
            stray_counts = evidence[stray]
            has_point = 0 < stray_counts.point < stray_counts.comma or not stray_counts.comma
            if not (stray_counts.point and stray_counts.comma):
                what += self._too_few(column, stray, stray_counts.with_mark, ambiguous)
            condition = numbers.evidence(cells.sql, self._number_text(stray))[0 if has_point else 1]
            if has_point and stray in cells.typed:
                condition = f"t{stray} IS NOT NULL OR {condition}"
            lines = f"SELECT line FROM {cells.table} WHERE {condition}"
        choices = " or ".join(self._options.spell("decimal_mark", choice) for choice in ("comma", "point"))
        self._refuse(column, what, f"Name the decimal mark with {choices}.", lines)

    def _too_few(self, column: int, stray: int, clear: int, ambiguous: int) -> str:
        where = "" if stray == column else f" of column {self._cells.labels[stray]}"
        if clear == 1:
            shown = f"Only this line's cell{where} shows which, and it may be a typing error"
        else:
            shown = f"Only {clear:,} cells{where} show which, the first on this line, and they may be typing errors"
        return f" in {ambiguous:,} {'cell' if ambiguous == 1 else 'cells'}. {shown}"

    def _refuse(self, column: int, what: str, advice: str, lines: str | None = None) -> None:
        place = f"column {self._cells.labels[column]}"
        self._refusals.append(_Refusal(Problem(what, self._cells.source.origin, place=place, advice=advice), lines))


def _is_stray(clear: int, *ambiguous: int) -> bool:
    return clear > 0 and not is_enough(clear, max(ambiguous))


def _refusing(refusals: Sequence[_Refusal]) -> Check:
    """Returns a check that looks up the line numbers and then fails. With no lines to look up, raises at once."""
    queries = [f"SELECT {n} AS n, min(line) AS line FROM ({r.lines}) l" for n, r in enumerate(refusals) if r.lines]

    def error(rows: Sequence[Row]) -> InputError:
        lines = {row[0]: row[1] for row in rows}
        return InputError(*(refusal.problem._replace(line=lines.get(n)) for n, refusal in enumerate(refusals)))

    if not queries:
        raise error([])
    return Check(union_all(queries), error)


def _groups(items: Sequence[_Item]) -> list[Sequence[_Item]]:
    return [items[start : start + _MOST_JOINS] for start in range(0, len(items), _MOST_JOINS)]
