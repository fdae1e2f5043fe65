"""Reads each source once into a work table, and finds out what is unusual in it."""

import re
from collections.abc import Callable, Sequence

from suture.intake.cells import Cells, Use
from suture.intake.spelling import Spelling
from suture.plan import Decide, Fetch, Names, Operation, Plan, Results, Scan, Stage
from suture.sql import case, dates, numbers

_MOST_WITNESSES = 20
# The time to plan a query grows with the square of its aggregates.
_MOST_FIGURES = 100


def take_in(sources: Sequence[Cells], names: Names, then: Callable[[], Plan]) -> Plan:
    """Stages the sources and settles how they spell dates and numbers; `then` plans what is done with the cells."""
    plan: list[Operation] = []
    spellings = [Spelling(cells, names, _add_witnesses(cells)) for cells in sources]
    # The largest goes first, so that the others fit in beside it.
    for cells in sorted(sources, key=lambda cells: -cells.source.size):
        cells.table = cells.relation = names("rows")
        plan.append(_stage(cells, names("scan")))
    for cells in sources:
        plan += _measure(cells)

    def examine(results: Results) -> Plan:
        for cells in sources:
            _record_figures(cells, results)
        return [*(operation for spelling in spellings for operation in spelling.examine()), Decide(settle)]

    def settle(results: Results) -> Plan:
        return [*Spelling.settle_all(spellings, results), *then()]

    return [*plan, Decide(examine)]


def _add_witnesses(cells: Cells) -> set[int]:
    """Unused columns of dates are read too, since they can settle the order of day and month for the used ones."""
    shape = re.compile(dates.DAY_OR_MONTH_FIRST)
    shaped = {n for row in cells.source.sample[:20] for n, cell in enumerate(row) if shape.fullmatch(cell.strip())}
    used = cells.used_as("date")
    witnesses = (
        sorted(n for n in shaped.difference(used) if n < len(cells.source.columns))[:_MOST_WITNESSES] if used else []
    )
    for column in witnesses:
        cells.use(column, "date")
    return set(witnesses)


def _stage(cells: Cells, scan: str) -> Stage:
    sql = cells.sql
    columns = ["line", "fault", *(f"c{n}" for n in cells.uses if cells.has_text(n))]
    moments = ["*"]
    for n in cells.used_as("date"):
        moments.append(f"{dates.iso(sql, f'c{n}')} AS d{n}")
        columns += [f"d{n}", f"{case((f'd{n} IS NULL', f'c{n}'))} AS o{n}"]
    rows = f"({cells.query}) q" if cells.query else scan
    query = f"SELECT {', '.join(columns)} FROM (SELECT {', '.join(moments)} FROM {rows}) s"
    return Stage(cells.table, query, None if cells.query else Scan(scan, cells.source, list(cells.uses)))


def _figures(cells: Cells) -> dict[tuple[Use, int], str]:
    """The aggregates that describe each use of each column; `text` counts the cells that are filled."""
    sql = cells.sql
    figures: dict[tuple[Use, int], str] = {}
    for n, uses in cells.uses.items():
        figures["text", n] = f"count(c{n})" if cells.has_text(n) else f"count(d{n}) + count(o{n})"
        if "length" in uses:
            figures["length", n] = f"max(length(c{n}))"
        if "date" in uses:
            figures["date", n] = f"count(o{n})"
        if "number" in uses:
            plain = numbers.is_plain(sql, f"c{n}")
            figures["number", n] = f"count({case((f'NOT {plain}', 1))})"
        if "integer" in uses:
            plain = sql.matches(f"c{n}", numbers.PLAIN_INTEGER)
            figures["integer", n] = f"count({case((f'NOT {plain}', 1))})"
    return figures


def _measure(cells: Cells) -> list[Fetch]:
    figures = ["count(*)", "count(fault)", *_figures(cells).values()]
    return [
        Fetch(f"{cells.table}_{n}", f"SELECT {', '.join(figures[n : n + _MOST_FIGURES])} FROM {cells.table}")
        for n in range(0, len(figures), _MOST_FIGURES)
    ]


def _record_figures(cells: Cells, results: Results) -> None:
    names = [fetch.name for fetch in _measure(cells)]
    if names[0] not in results:
        return
    cells.rows, cells.faults, *figures = (figure for name in names for figure in results[name][0])
    for (use, column), figure in zip(_figures(cells), figures, strict=True):
        if use == "text":
            cells.filled[column] = figure
        else:
            cells.unusual[use, column] = figure or 0
