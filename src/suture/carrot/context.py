"""What the parts of one compilation share."""

from collections.abc import Mapping
from typing import NamedTuple

from suture.carrot.conventions import Destination
from suture.carrot.lookups import Lookups
from suture.carrot.settings import Settings
from suture.carrot.values import Values, carried_as
from suture.intake.accounting import Accounting
from suture.plan import Names, Write
from suture.schema import Column
from suture.sql import Dialect


class Context(NamedTuple):
    sql: Dialect
    names: Names
    settings: Settings
    sources: Mapping[str, Values]
    lookups: Lookups
    accounting: Accounting

    def write(self, destination: Destination, values: Mapping[str, str], rows: str, part: str | None = None) -> Write:
        """Every column of the table, from `rows`: a numbered work table and its WHERE clause."""
        sql, table = self.sql, destination.table
        selected, columns = [], []
        for name, column in table.columns.items():
            carried = carried_as(column, self.settings)
            value = values.get(name)
            # Cells are cut and counted where they are read; this catches the rules' own terms.
            if value and column.length and self.settings.fit_lengths:
                value = f"substring({value}, 1, {column.length})"
            if name in table.required_concepts:
                zero = "'0'" if carried == "text" else "0"
                value = f"coalesce({value}, {zero})" if value else zero
            selected.append(f"{value or sql.null(carried)} AS {sql.quote(name)}")
            columns.append(Column(name) if self.settings.format_level == 0 else column)
        query = sql.in_order(f"SELECT {', '.join(selected)} FROM {rows}")
        empty = set(table.columns).difference(values, table.required_concepts)
        return Write(table.name, query, columns, "append" if self.settings.append else "replace", part, empty)
