"""The model of pipeline.yaml, which both checks the file and gives its JSON Schema."""

import re
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from functools import cache, reduce
from operator import or_
from types import GenericAlias
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    SerializeAsAny,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    Tag,
    create_model,
)

from suture.backends.registry import EngineName
from suture.core.stored import Document
from suture.pipeline.exclusion.settings import ExcludePersons
from suture.pipeline.schema_mapping import ReconcileSettings
from suture.steps.base import Settings, Step, step_kinds
from suture.steps.source_settings import SourceSettings

PIPELINE_FORMAT = Document("this pipeline")
Value = StrictBool | StrictInt | StrictFloat | StrictStr | Annotated[date, Field(strict=True)] | datetime | None
OhdsiValue = StrictStr | StrictBool | StrictInt | StrictFloat


def _checked_name(name: str) -> str:
    if not re.fullmatch(r"\w+", name):
        raise ValueError("write a parameter's name with letters, digits and _, and without the @")
    return name


class PipelineFile(Settings):
    """A Suture pipeline."""

    format: Literal[1]
    """The version of this file's format."""
    name: str = Field(min_length=1, max_length=100)
    """The target records which tables the pipeline owns under this name."""
    description: str | None = None
    version: str | None = None
    """The pipeline's own version."""
    license: str | None = None
    cdm: str | None = None
    """The target starts with the tables of this CDM: 5.3, 5.4, or the path of a site's DDL file."""
    accept: Mapping[str, str | None] = {}
    """Failures that would make the CDM invalid, and that the site publishes anyway: each check's id, and the reason."""
    engine: EngineName = "duckdb"
    """Scripts are written in this engine's dialect, and run on it."""
    max_rejected: float | None = Field(default=None, ge=0, le=100)
    """The run fails if a greater percentage of any source table's rows is rejected."""
    parameters: Mapping[str, Value] = {}
    """Named values with their defaults, which scripts read as $name. A default's type is the parameter's."""
    ohdsi: Mapping[Annotated[str, AfterValidator(_checked_name)], OhdsiValue | Sequence[OhdsiValue]] = {}
    """The values of the @ parameters in scripts with `dialect: ohdsi`. source, target and vocab stand for the roles."""
    scenarios: Mapping[str, Mapping[str, Value] | None] = {}
    """Named sets of values for parameters. A Python step that takes one runs for each, and keeps the results apart."""
    studies: Mapping[str, Sequence[str]] = {}
    """Named groups of scenarios."""
    baselines: Sequence[str] = ()
    """Scenarios and studies whose results steps may read as they are, although what made them has since changed."""
    sources: Mapping[str, SourceSettings] = {}
    """How source tables are read, by table name."""
    source_ddl: str | None = None
    """A file of CREATE TABLE statements, which gives the source's columns the types that `sources` does not."""
    exclude_persons: ExcludePersons | None = None
    """People who must not be in the target, such as those who have opted out."""
    data: Sequence[str] = ()
    """Data files, such as lookup tables, that travel with the pipeline. Each is the source table of its name."""
    steps: Sequence[SerializeAsAny[Step]] = ()
    reconcile: ReconcileSettings | None = None
    """What `suture reconcile` compares."""


def any_step() -> Any:
    """The type of a step of any known kind."""
    kinds = step_kinds()

    def kind_of(step: Any) -> str | None:
        if isinstance(step, Step):
            return step.kind
        keys = [key for key in kinds if isinstance(step, dict) and key in step]
        return keys[0] if len(keys) == 1 else None

    message = f"a step needs exactly one of the keys {', '.join(kinds)}"
    tagged = reduce(or_, (Annotated[kind, Tag(key)] for key, kind in kinds.items()))
    return Annotated[tagged, Discriminator(kind_of, custom_error_type="step_kind", custom_error_message=message)]


def pipeline_model() -> type[PipelineFile]:
    """`PipelineFile`, with steps of the kinds that are known now."""
    return _model_for(*step_kinds().values())


@cache
def _model_for(*_kinds: type[Step]) -> type[PipelineFile]:
    steps: Any = GenericAlias(Sequence, any_step()), Field((), description="Run in order.")
    return create_model(PipelineFile.__name__, __base__=PipelineFile, __doc__=PipelineFile.__doc__, steps=steps)


def pipeline_schema() -> dict[str, Any]:
    """The JSON Schema of pipeline.yaml, for editors."""
    schema = pipeline_model().model_json_schema()
    for name in ("cdm", "version"):
        schema["properties"][name]["anyOf"].append({"type": "number"})
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
