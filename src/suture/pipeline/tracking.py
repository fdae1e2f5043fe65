"""What the target's state says about its rows' origins. It has names, numbers and places, but never a cell."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from suture.core.origins import Place
from suture.core.schema import Type

ALWAYS_KEPT = ""
"""Stands, in an edge, for a step's own account of its rows, which holds whatever tables it then writes."""


@dataclass
class Delivery:
    """One version of a source table."""

    table: str
    fingerprint: str
    file: str = ""
    read: int | None = None


@dataclass
class Contents:
    """What is known of a target table that has hidden columns, or had them."""

    node: str
    """Its name in the edges. A table that is made again under the same name gets another."""
    has_origins: bool = False
    stored_in: str | None = None
    """The table that has the origins of those of its rows whose hidden columns are gone or empty."""
    identity: list[str] = field(default_factory=list)
    """The columns by which that table knows a row."""
    is_digest: bool = False
    """Whether a row is known by a digest of those columns, and not by the one column's own value."""
    types: dict[str, Type] = field(default_factory=dict)
    """The columns of the digest that shows whether a row still has the values that were written, with their types."""
    engine: str = ""
    """The engine that made the digests. Each has a hash function of its own."""


@dataclass
class Flow:
    """What one step, or the reading of one source table, did with rows."""

    deliveries: list[int] = field(default_factory=list)
    makers: list[int] = field(default_factory=list)
    """The places that wrote rows."""
    edges: list[tuple[str, str]] = field(default_factory=list)
    """The tables from which, and into which, rows went."""
    looked_up: list[str] = field(default_factory=list)
    drops: dict[int, str] = field(default_factory=dict)
    """For each place that left rows out, the table that they were on their way to."""
    unknown: list[tuple[str, int]] = field(default_factory=list)
    """The source tables that went whole into something that cannot be followed, each with its place."""


@dataclass
class Tracking:
    deliveries: dict[int, Delivery] = field(default_factory=dict)
    places: dict[int, Place] = field(default_factory=dict)
    parts: dict[int, dict[int, Any]] = field(default_factory=dict)
    """For a place that has parts, such as rules, what the step says of each."""
    tables: dict[str, Contents] = field(default_factory=dict)
    flows: dict[str, Flow] = field(default_factory=dict)
    """By step, or by `reading_of` a source table."""
    last_number: int = 0
    is_settled: bool = False
    """Whether the two tables that are published hold all that was recorded."""
    ledger: dict[str, Any] | None = None
    staging: list[str] = field(default_factory=list)
    """The tables beside the CDM whose rows go on into it. A row that got no further is not loaded."""

    @classmethod
    def read(cls, stored: Mapping[str, Any]) -> "Tracking":
        return cls(
            {int(n): Delivery(**each) for n, each in stored["deliveries"].items()},
            {int(n): Place(*each) for n, each in stored["places"].items()},
            {int(n): {int(k): part for k, part in each.items()} for n, each in stored["parts"].items()},
            {name: Contents(**each) for name, each in stored["tables"].items()},
            {name: _flow(each) for name, each in stored["flows"].items()},
            stored["last_number"],
            stored["is_settled"],
            stored["ledger"],
            stored["staging"],
        )

    def stored(self) -> dict[str, Any]:
        """Returns plain dicts, which are compared and written several times faster."""
        records = {"deliveries": self.deliveries, "tables": self.tables, "flows": self.flows}
        return vars(self) | {key: {name: vars(each) for name, each in part.items()} for key, part in records.items()}  # type: ignore[attr-defined]

    def new_number(self) -> int:
        self.last_number += 1
        return self.last_number

    def current_delivery(self, table: str) -> int | None:
        return next((n for n, delivery in reversed(self.deliveries.items()) if delivery.table == table), None)

    def tables_fed_by(self, source: str) -> set[str]:
        """Returns the target's tables into which a source table's rows went, directly or through others."""
        edges = [edge for flow in self.flows.values() for edge in flow.edges if edge[1] != ALWAYS_KEPT]
        reached = {f"source.{source}"}
        while more := {into for origin, into in edges if origin in reached} - reached:
            reached |= more
        return {name for name, contents in self.tables.items() if contents.node in reached}

    def forget(self, tables: Collection[str], steps_kept: Collection[str]) -> None:
        """Forgets the tables that a run resets, and the steps that it will do again."""
        self.tables = {name: contents for name, contents in self.tables.items() if name not in tables}
        self.flows = {name: flow for name, flow in self.flows.items() if name in steps_kept or name.startswith("/")}


def reading_of(table: str) -> str:
    """Returns the key of the flow that records a source table's unreadable rows. No step's name has a slash."""
    return f"/{table}"


def _flow(stored: Mapping[str, Any]) -> Flow:
    edges, unknown = ([(first, second) for first, second in stored[key]] for key in ("edges", "unknown"))
    drops = {int(n): into for n, into in stored["drops"].items()}
    return Flow(list(stored["deliveries"]), list(stored["makers"]), edges, list(stored["looked_up"]), drops, unknown)
