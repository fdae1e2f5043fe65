"""Asks about unused columns that are shaped like a flag. Whatever its name, one may mark the rows that were deleted."""

from collections.abc import Collection, Iterator

from suture.drafting import hints
from suture.drafting.choices import either, percent
from suture.drafting.columns import SourceColumn, SourceTable
from suture.drafting.doubts import question_of_status
from suture.drafting.evidence import Evidence
from suture.drafting.roles import Roles

_MOST_STATES = 8
_USUAL_SHARE = 0.8
_ROWS_OF_A_CODE = 5


def questions_of_flags(evidence: Evidence, roles: Roles, used: Collection[SourceColumn]) -> Iterator[str]:
    """Yields at most one question for each table whose rows are loaded. `used` are the columns that the steps read."""
    codes = {events.table: events.coding.column for events in reversed(roles.events) if events.coding}
    dictionaries = {e.coding.dictionary.table for e in roles.events if e.coding and e.coding.dictionary}
    # The day on which a row was deleted looks just like the day on which its event ended.
    explained = set(used) - {events.end for events in roles.events if events.end and not hints.END.fits(events.end)}
    for table in dict.fromkeys(column.table for column in used if column.table not in dictionaries):
        spare = [column for column in table.columns if column not in explained and not question_of_status([column])]
        spare = [column for column in spare if not hints.DEATH.fits(column)]
        shapes = {c: shape for c in spare if (shape := _shape(c)) and not _goes_with(evidence, c, codes.get(table))}
        shapes |= dict.fromkeys(_vary_outside_the_sample(evidence, table, spare), "differs in under 1% of the rows")
        if shapes:
            flags = either([f"{column} ({shape})" for column, shape in shapes.items()])
            what = f"Does a column of {table} mark rows as deleted or cancelled? It may be {flags}."
            yield f"{what} Every row is loaded until you add a WHERE to its step."


def _shape(column: SourceColumn) -> str | None:
    """Describes a column that sets some rows apart, without giving a value."""
    if column.dates:
        return f"a date in {percent(column.fill)}" if 0 < column.fill < 0.5 else None
    if not column.filled or column.distinct > max(column.filled / 2, 1):
        return None
    if column.fill < 0.5 and column.distinct <= 3:
        return f"a mark in {percent(column.fill)}"
    blanks = column.table.sampled - column.filled
    states = [*column.common.values(), *[blanks] * bool(blanks)]
    has_a_usual_value = column.distinct <= _MOST_STATES and max(states) >= _USUAL_SHARE * sum(states)
    if len(states) < 2 or not (column.distinct <= 3 or has_a_usual_value):
        return None
    return f"{len(states)} values, the rarest in {percent(min(states) / sum(states))}"


def _goes_with(evidence: Evidence, column: SourceColumn, code: SourceColumn | None) -> bool:
    """Whether the column only describes the code, as a test's category does."""
    if not code or column.dates:
        return False
    pairs = f"SELECT {code.cell} AS code, {column.cell} AS state, count(*) AS n FROM {code.table.sample} GROUP BY 1, 2"
    # A code that is in a single row always has one state, which shows nothing.
    states = f"SELECT max(n) AS n FROM ({pairs}) p GROUP BY state"
    codes = f"SELECT count(*) AS states FROM ({pairs}) p GROUP BY code"
    most_states, rows = evidence.row(f"SELECT max(states), (SELECT min(n) FROM ({states}) s) FROM ({codes}) c")
    return bool(most_states == 1 and rows >= _ROWS_OF_A_CODE)


def _vary_outside_the_sample(
    evidence: Evidence, table: SourceTable, columns: Collection[SourceColumn]
) -> list[SourceColumn]:
    """Deleted rows can be so rare that a large table's sample has none."""
    constant = [c for c in columns if c.distinct <= 1 and c.filled in (0, table.sampled) and len(c.missing_words) <= 1]
    if table.sampled == table.rows or not constant:
        return []
    cells = [f"coalesce({column.cell}, '')" for column in constant]
    tests = ", ".join(f"min({cell}) <> max({cell})" for cell in cells)
    varies = evidence.row(f"SELECT {tests} FROM {table.whole} WHERE fault IS NULL")
    return [column for column, does in zip(constant, varies, strict=True) if does]
