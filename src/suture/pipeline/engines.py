"""The engines that a pipeline can name."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from suture.sql import Dialect

if TYPE_CHECKING:
    from suture.engines.warehouse import Warehouse
    from suture.stores.base import TargetStore


class Resources(NamedTuple):
    memory_limit: str | None = None
    threads: int | None = None


def dialect_of(engine: str) -> Dialect:
    return Dialect()


def open_warehouse(engine: str, work: Path, target: TargetStore | None, resources: Resources) -> Warehouse:
    """The engine with the draft that belongs to this work folder. With no target, the draft is thrown away."""
    from suture.engines.duckdb_warehouse import DuckDBWarehouse

    return DuckDBWarehouse(work, target.draft_file(work) if target else None, *resources)
