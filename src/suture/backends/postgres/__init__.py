"""PostgreSQL, as a place for tables and as an engine."""

from pathlib import Path

from suture.backends.engine import Capabilities, Engine, Purpose
from suture.backends.postgres.dialect import PostgresDialect
from suture.backends.registry import Backend
from suture.backends.store import Store, TargetStore
from suture.core.errors import PipelineError, Problem
from suture.core.package import require
from suture.core.urls import Address

CAPABILITIES = Capabilities(
    runs="In the target's server",
    targets="PostgreSQL",
    read_in_place="Schemas of the target's database",
    has_transactions=True,
    changes_rows=True,
    has_functions=False,
    has_resource_limits=False,
    runs_in_target=True,
)


class PostgresBackend(Backend):
    dialect, capabilities, schemes = PostgresDialect(), CAPABILITIES, ("postgres", "postgresql")

    def open_engine(self, work: Path, purpose: Purpose, target: Store | None, spark: str | None) -> Engine:
        if target is None or target.engine_name != "postgres":
            if purpose == "read":
                raise PipelineError(Problem("outside a run, the postgres engine cannot query this target"))
            what = "the postgres engine runs where its target is, which must be PostgreSQL"
            raise PipelineError(Problem(what, advice="Give --target postgresql://USER@HOST/DATABASE?schema=NAME."))
        from suture.backends.postgres.engine import Postgres

        return Postgres(Address.parse(target.location), work, purpose)

    def open_store(self, location: str, spark: str | None, *, is_target: bool) -> TargetStore:
        require("psycopg", "postgres", "PostgreSQL")
        from suture.backends.postgres.store import PostgresSchema

        return PostgresSchema(location, is_target=is_target)


BACKEND = PostgresBackend()
