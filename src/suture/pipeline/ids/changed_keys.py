"""Keeps rows' ids when a source table's `key:` gets other columns, or when the table is renamed.

Two rows with different keys count as different rows. So the digests of a key that is no longer declared are forgotten,
and for one run those rows are known by their values.
"""

from suture.core.errors import PipelineError, Problem
from suture.core.schema import bare
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.ids.table import IdTable
from suture.pipeline.state import TargetState


def forget_changed_keys(pipeline: PipelineDefinition, ids: IdTable, earlier: TargetState, state: TargetState) -> None:
    """`earlier` is the state of the target whose ids the run keeps. Call it once the source's keys have been read."""
    declared = {table: [*map(bare, settings.key)] for table, settings in pipeline.sources.items() if settings.key}
    for source, key in (state if state.done_in_run else earlier).source_keys.items():
        if declared.get(source) == key:
            continue
        tables = earlier.origins.tables_fed_by(source)
        if "person" in tables and ids.knows_persons_only_by_old_keys():
            what = f"the key of source.{source} has changed, and nothing else says which person has which id"
            advice = "Put the key back as it was. Or number all rows afresh, with `suture pipeline run --new-ids`."
            raise PipelineError(Problem(what, PIPELINE_FILE, pipeline.yaml.line("sources"), advice=advice))
        ids.forget_old_keys(tables)
    state.source_keys = declared
