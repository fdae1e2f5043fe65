"""Loads each source once into a work table, measures its columns, and prepares its dates and numbers for use."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Literal, NamedTuple

from suture.core.plan import Decide, Fetch, Names, Operation, Plan, Results, Scan, Stage
from suture.core.sql import Dialect, any_of, case, coalesce, dates, numbers
from suture.readers.ambiguity import ColumnSpellings
from suture.readers.cells import EXOTIC, Cells, Use
from suture.readers.declared_types import WithUnknowns

_MOST_WITNESSES = 20
# The time to plan a query grows with the square of its aggregates.
_MOST_AGGREGATES = 100


class _Statistic(NamedTuple):
    """An aggregate that measures one use of one column."""

    use: Use | Literal["missing", "rows", "faults"]
    column: int
    staged: str
    """The staged column that the aggregate reads."""
    aggregate: str


def stage_sources(sources: Sequence[Cells], names: Names, then: Callable[[], Plan]) -> Plan:
    """Plans staging the sources and deciding their date and number formats, followed by the plan from `then`."""
    plan: list[Operation] = []
    spellings = [ColumnSpellings(cells, names, _add_witnesses(cells)) for cells in sources]
    # Start the largest first, so that the others load in parallel with it.
    for cells in sorted(sources, key=lambda cells: -cells.source.size):
        cells.table = cells.relation = names("rows")
        find_unknown_days(cells)
        plan.append(_stage(cells, names("scan")))
    measures = [(cells, _measure(cells)) for cells in sources]
    plan += [fetch for _, fetches in measures for fetch in fetches]

    def examine(results: Results) -> Plan:
        for cells, fetches in measures:
            _record_statistics(cells, fetches, results)
        queries = [operation for spelling in spellings for operation in spelling.examine()]
        return [*queries, Decide(lambda evidence: ColumnSpellings.settle_all(spellings, evidence, finish))]

    def finish() -> Plan:
        for cells in sources:
            blank_unknown_days(cells)
        return then()

    return [*plan, Decide(examine)]


def _add_witnesses(cells: Cells) -> set[int]:
    """Also stages unused date columns, because they can prove the order of day and month for the used ones."""
    shape = re.compile(dates.DAY_OR_MONTH_FIRST)
    shaped = {n for row in cells.source.sample[:20] for n, cell in enumerate(row) if shape.fullmatch(cell.strip())}
    used = cells.used_as("date")
    unused = sorted(n for n in shaped.difference(used) if n < len(cells.source.columns))
    witnesses = unused[:_MOST_WITNESSES] if used else []
    for column in witnesses:
        cells.use(column, "date")
    return set(witnesses)


def _stage(cells: Cells, scan: str) -> Stage:
    sql = cells.sql
    if cells.query or not sql.takes_plain_cells:
        cells.plain.clear()
    staged = map(cells.staged, cells.uses)
    columns = ["line", "fault", *(name for column in staged for name in column.text + column.typed)]
    moments = ["*"]
    for n in cells.used_as("date"):
        moment, is_merged = dates.iso(sql, f"c{n}"), n in cells.plain and not cells.is_typed(n)
        moments.append(f"{coalesce([f't{n}', moment]) if is_merged else moment} AS d{n}")
        columns += [f"d{n}", f"{case((f'd{n} IS NULL', f'c{n}'))} AS o{n}"]
    rows = f"({cells.query}) q" if cells.query else scan
    query = f"SELECT {', '.join(columns)} FROM (SELECT {', '.join(moments)} FROM {rows}) s"
    return Stage(cells.table, query, None if cells.query else Scan(scan, cells.source, list(cells.uses), cells.plain))


def _statistics(cells: Cells) -> Iterator[_Statistic]:
    """Yields the aggregates that describe each use of each column. The use `text` counts the filled cells."""
    sql = cells.sql
    for n, uses in cells.uses.items():
        for staged in cells.cell_columns(n):
            yield _Statistic("text", n, staged, f"count({staged})")
        text = f"c{n}"
        if "length" in uses:
            yield _Statistic("length", n, text, f"max(length({text}))")
        if n in cells.missing_values:
            is_missing = cells.is_among(n, cells.missing_values[n])
            yield _Statistic("missing", n, cells.written(n), sql.count_where(is_missing))
        if "date" in uses:
            yield _Statistic("date", n, f"o{n}", f"count(o{n})")
        for use in sorted(uses & {"number", "integer"}):
            plain = numbers.is_plain(sql, text) if use == "number" else sql.matches(text, numbers.PLAIN_INTEGER)
            oddness = case((numbers.is_exotic(sql, text), EXOTIC), otherwise=1)
            yield _Statistic(use, n, text, f"max({case((f'NOT {plain}', oddness))})")


def _measure(cells: Cells) -> dict[Fetch, list[_Statistic]]:
    """Plans the queries for the aggregates.

    Those over unconverted cells get a query with a filter, so the engine can skip columns that were fully converted.
    """
    whole = [_Statistic("rows", -1, "line", "count(*)"), _Statistic("faults", -1, "fault", "count(fault)")]
    left_over = list[_Statistic]()
    for statistic in _statistics(cells):
        is_left_over = statistic.column in cells.plain and statistic.staged != cells.cell_columns(statistic.column)[0]
        (left_over if is_left_over else whole).append(statistic)
    queries = {}
    for group in (whole, left_over):
        for start in range(0, len(group), _MOST_AGGREGATES):
            statistics = group[start : start + _MOST_AGGREGATES]
            filled = any_of(dict.fromkeys(f"{statistic.staged} IS NOT NULL" for statistic in statistics))
            query = f"SELECT {', '.join(statistic.aggregate for statistic in statistics)} FROM {cells.table}"
            queries[query if group is whole else f"{query} WHERE {filled}"] = statistics
    return {Fetch(f"{cells.table}_{n}", query): statistics for n, (query, statistics) in enumerate(queries.items())}


def _record_statistics(cells: Cells, fetches: Mapping[Fetch, Sequence[_Statistic]], results: Results) -> None:
    if any(fetch.name not in results for fetch in fetches):
        return
    for fetch, statistics in fetches.items():
        for (use, column, staged, _), value in zip(statistics, results[fetch.name][0], strict=True):
            if use == "rows":
                cells.rows = value
            elif use == "faults":
                cells.faults = value
            elif use == "text":
                cells.filled[column] = cells.filled.get(column, 0) + value
                if staged == f"t{column}":
                    cells.typed[column] = value
            elif use == "missing":
                cells.missing[column] = value or 0
            else:
                cells.unusual[use, column] = value or 0


_DAY_LAYOUTS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %b %Y", "%d%b%Y")


def find_unknown_days(cells: Cells) -> None:
    """Builds conditions for the dates among a column's `unknown_values`. Call it before the source is staged.

    Such a placeholder date matches that day in any format and at any time of day.
    """
    if not isinstance(cells.source, WithUnknowns):
        return
    for n in cells.used_as("date"):
        conditions = [_is_same_date(cells.sql, f"d{n}", word) for word in cells.source.spellings(n)]
        if any(conditions):
            cells.unknown_days[n] = any_of(filter(None, conditions))
            # Every date must be in `dn`, where the conditions look.
            if cells.is_typed(n):
                del cells.plain[n]


def blank_unknown_days(cells: Cells) -> None:
    """Replaces the placeholder dates with NULL. Call it once the non-ISO dates are parsed."""
    if not cells.unknown_days:
        return
    columns = ["line", "fault"]
    for n in cells.uses:
        unknown = cells.unknown_days.get(n)
        if unknown and cells.has_odd_dates(n):
            unknown += f" AND p{n} = {dates.WHOLE_DATE}"
        for name in cells.stored(n):
            columns.append(f"{case((unknown, 'NULL'), otherwise=name)} AS {name}" if unknown else name)
    cells.relation = f"(SELECT {', '.join(columns)} FROM {cells.relation} r)"


def _is_same_date(sql: Dialect, moment: str, word: str) -> str | None:
    """Returns the SQL condition that `moment` is the date in `word`, or None if `word` is not exactly one date."""
    days = set()
    for layout in _DAY_LAYOUTS:
        with suppress(ValueError):
            days.add(datetime.strptime(re.sub("[-/.]", " ", word), layout).date())
    if not days:
        with suppress(ValueError):
            written = datetime.fromisoformat(word.upper()).replace(tzinfo=None)
            if ":" in word:
                return f"{moment} = {sql.cast(sql.literal(written.isoformat(' ')), 'datetime')}"
            days.add(written.date())
    if len(days) != 1:
        return None
    return f"{sql.cast(moment, 'date')} = {sql.cast(sql.literal(min(days).isoformat()), 'date')}"
