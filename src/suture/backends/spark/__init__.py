"""Apache Spark, as an engine and as a catalog of tables.

Several modules here begin with `import pyspark`, which waits for any other thread that is importing it. Importing only
a submodule would not wait, and would break that thread's import.
"""

import os
import re
import shutil
from contextlib import ExitStack
from pathlib import Path

from suture.backends.engine import Capabilities, Engine, Purpose
from suture.backends.registry import Backend
from suture.backends.spark.dialect import SparkDialect
from suture.backends.store import Store, TargetStore
from suture.core.errors import PipelineError, Problem
from suture.core.package import require

CAPABILITIES = Capabilities(
    runs="On a Spark cluster, or on this machine",
    targets="Parquet folder or bucket, Spark catalog, SQLite file, PostgreSQL",
    read_in_place="Catalog tables and Parquet files",
    has_transactions=False,
    changes_rows=False,
    has_functions=False,
    has_resource_limits=False,
    has_workers=True,
)
STAGING_FOLDER = "draft.spark"
"""The folder, within a run's work folder, that holds its staging tables."""


class SparkBackend(Backend):
    dialect, capabilities, schemes = SparkDialect(), CAPABILITIES, ("catalog",)

    def open_engine(self, work: Path, purpose: Purpose, target: Store | None, spark: str | None) -> Engine:
        require("pyspark", "spark", "Spark")
        from suture.backends.spark.engine import Spark
        from suture.backends.spark.session import running_master

        if purpose == "dry_run":
            spark = spark or running_master() or "local[1]"
        if spark is None:
            advice = (
                "Give --spark MASTER, such as 'local[*]', set SUTURE_SPARK, or write `spark:` in suture.local.yaml."
            )
            raise PipelineError(Problem("the spark engine has no master", advice=advice))
        with ExitStack() as on_refusal:
            engine = on_refusal.enter_context(Spark(spark, work, purpose))
            if purpose in ("run", "dry_run") and isinstance(target, TargetStore):
                target.check_writers(engine.workers)
            on_refusal.pop_all()
        return engine

    def open_store(self, location: str, spark: str | None, *, is_target: bool) -> TargetStore:
        require("pyspark", "spark", "Spark")
        from suture.backends.spark.store import SparkCatalog

        return SparkCatalog(location, spark or os.environ.get("SUTURE_SPARK"))

    def check_target(self, target: TargetStore) -> None:
        from suture.backends.duckdb.store import DuckDBFile

        if isinstance(target, DuckDBFile):
            advice = "Write Parquet, which DuckDB reads as it is."
            raise PipelineError(Problem("Spark cannot write a DuckDB file", target.label, advice=advice))

    def clear_staging(self, work: Path, next_target: TargetStore | None) -> None:
        shutil.rmtree(work / STAGING_FOLDER, ignore_errors=True)


BACKEND = SparkBackend()


def is_one_machine(master: str) -> bool:
    """Whether this master makes Spark do all its work in the driver."""
    return bool(re.fullmatch(r"local(\[.*\])?", master))
