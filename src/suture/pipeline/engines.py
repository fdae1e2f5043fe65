"""The engines that a pipeline can name."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from suture.engines.capabilities import CAPABILITIES
from suture.errors import PipelineError, Problem
from suture.sql import Dialect
from suture.sql.postgres import PostgresDialect
from suture.sql.spark import SparkDialect
from suture.stores.binding import is_catalog, is_postgres

if TYPE_CHECKING:
    from suture.engines.warehouse import Warehouse
    from suture.stores.base import Store, TargetStore

_DIALECTS = {"duckdb": Dialect, "postgres": PostgresDialect, "spark": SparkDialect}


class Resources(NamedTuple):
    memory_limit: str | None = None
    threads: int | None = None


def dialect_of(engine: str) -> Dialect:
    return _DIALECTS[engine]()


def check_target(engine: str, target: TargetStore) -> None:
    if engine == "spark":
        from suture.engines.spark.engine import NO_DUCKDB_FILE
        from suture.stores.duckdb_file import DuckDBFile

        if isinstance(target, DuckDBFile):
            raise PipelineError(NO_DUCKDB_FILE._replace(file=target.label))
    elif is_catalog(target.location):
        advice = "Write `engine: spark`, or for rules give --spark, or bind another target."
        raise PipelineError(Problem("only the spark engine can write to Spark's catalog", target.label, advice=advice))


def open_warehouse(
    engine: str,
    work: Path,
    target: TargetStore | None,
    resources: Resources,
    *,
    rehearsal: bool = False,
    spark: str | None = None,
) -> Warehouse:
    """The engine with the draft that belongs to this work folder. A rehearsal's draft is thrown away."""
    if any(resources) and not CAPABILITIES[engine].has_resource_limits:
        what = f"the {engine} engine cannot be held to a memory limit or a number of threads"
        raise PipelineError(Problem(what, advice="Leave those options out, and set its limits on the server."))
    if target:
        check_target(engine, target)
    if engine == "spark":
        return _spark(spark, work, target, rehearsal=rehearsal)
    if engine == "postgres":
        return _postgres(work, target, rehearsal=rehearsal)
    from suture.engines.duckdb_warehouse import DuckDBWarehouse

    return DuckDBWarehouse(work, target.draft_file(work) if target and not rehearsal else None, *resources)


def open_throwaway(engine: str, work: Path, target: TargetStore, resources: Resources, spark: str | None) -> Warehouse:
    """The engine with a draft that takes rows, is no run's, and goes with the work folder or the connection."""
    if engine == "postgres":
        return _postgres(work, target, rehearsal=True, rows=True)
    if engine == "spark":
        return _spark(spark, work, None, rehearsal=False)
    from suture.engines.duckdb_warehouse import DuckDBWarehouse

    return DuckDBWarehouse(work, work / "draft.duckdb", *resources)


def open_viewer(
    engine: str | None, work: Path, target: Store | None, resources: Resources, spark: str | None = None
) -> Warehouse:
    """An engine that only reads. With none named, it is the target's server if that is one."""
    if target and is_postgres(target.location) and engine in (None, "postgres"):
        from suture.address import Address
        from suture.engines.postgres.viewer import PostgresViewer

        return PostgresViewer(Address.parse(target.location), work)
    if engine == "spark":
        from suture.engines.spark.warehouse import SparkViewer

        return SparkViewer(_master(spark), work)
    if engine not in (None, "duckdb"):
        raise PipelineError(Problem(f"outside a run, the {engine} engine cannot query this target"))
    from suture.engines.duckdb_viewer import DuckDBViewer

    return DuckDBViewer(work, *resources)


def _master(given: str | None) -> str:
    if given is None:
        advice = "Give --spark MASTER, such as 'local[*]', set SUTURE_SPARK, or write `spark:` in suture.local.yaml."
        raise PipelineError(Problem("the spark engine has no master", advice=advice))
    return given


def _spark(master: str | None, work: Path, target: TargetStore | None, *, rehearsal: bool) -> Warehouse:
    from suture.engines.spark.session import running_master
    from suture.engines.spark.warehouse import SparkWarehouse

    master = (master or running_master() or "local[1]") if rehearsal else _master(master)
    runs = work.parent if target and not rehearsal else None
    with ExitStack() as on_refusal:
        warehouse = SparkWarehouse(master, work, rehearsal=rehearsal, locked=runs)
        on_refusal.enter_context(warehouse)
        if target:
            target.check_writers(warehouse.workers)
        on_refusal.pop_all()
    return warehouse


def _postgres(work: Path, target: TargetStore | None, *, rehearsal: bool, rows: bool = False) -> Warehouse:
    from suture.engines.postgres.warehouse import PostgresWarehouse
    from suture.stores.postgres import PostgresSchema

    if not isinstance(target, PostgresSchema):
        advice = "Give --target postgresql://USER@HOST/DATABASE?schema=NAME."
        raise PipelineError(
            Problem("the postgres engine runs where its target is, which must be PostgreSQL", advice=advice)
        )
    return PostgresWarehouse(target.address, work, rehearsal=rehearsal, rows=rows)
