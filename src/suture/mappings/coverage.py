"""How many of a project's codes, and of their rows, have each status."""

from collections.abc import Mapping
from typing import NamedTuple

from suture.core.display import Blocks, Table, counted, displayed
from suture.core.stored import json_keys
from suture.mappings.model import Standing

NOT_KNOWN = "not known"
"""What a table shows in place of a row count that nobody has made."""


@displayed
@json_keys("*", "share")
class Coverage(NamedTuple):
    codes: Mapping[Standing, int]
    rows: Mapping[Standing, int]
    covered_codes: int
    covered_rows: int
    """The source rows whose code has an approved target. `covered_codes` counts those codes."""
    uncounted: Mapping[Standing, int] = {}
    """How many codes of each status have no row count."""

    @property
    def share(self) -> float | None:
        """The share of source rows that have an approved target, or None if no rows were counted."""
        return self.covered_rows / total if (total := sum(self.rows.values())) else None

    @property
    def headline(self) -> str:
        return f"Mapped: {self.covered_words}"

    @property
    def covered_words(self) -> str:
        line = f"{self.covered_codes:,} of {counted(sum(self.codes.values()), 'code')}"
        if self.share is None:
            return f"{line}."
        # Rounded down, so that 100% means all.
        line = f"{line}, {int(self.share * 1000) / 10:g}% of their {counted(sum(self.rows.values()), 'row')}."
        uncounted = sum(self.uncounted.values())
        return f"{line} The rows of {counted(uncounted, 'code')} are not known." if uncounted else line

    def summary(self) -> Blocks:
        rows = [(s, n, NOT_KNOWN if self.uncounted.get(s) == n else self.rows[s]) for s, n in self.codes.items() if n]
        yield Table(("status", "codes", "rows"), rows)
        yield from ("", self.headline)
