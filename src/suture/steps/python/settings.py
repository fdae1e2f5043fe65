"""The settings of a `python:` step in pipeline.yaml."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from suture.steps.base import Settings, Step, short_for
from suture.steps.load_styles import Into, NameList
from suture.steps.scenarios import Scope


class TableInput(Settings):
    """The long form of a table input. A plain name is short for `{from: NAME}`."""

    table: str = Field(alias="from")
    """ROLE.TABLE, an earlier step's name, or STEP.OUTPUT."""
    scope: Scope = "scenario"
    """Which results to read if they are kept by scenario: the running scenario's, its study's, or all (model)."""
    scenario: str | None = None
    """Read this scenario's results, whichever is running."""
    origin: str | None = Field(default=None, pattern=r"\S")
    """The name of one more column, with each row's origin. An output that has this column passes the origins on."""


Output = Annotated[Into, short_for("into", Into | str)]


class ModelSettings(Step):
    python: str
    """The path of the model's file. It is trusted code, and runs with the user's permissions."""
    function: str | None = None
    """The name of the model's function, if the file has several."""
    inputs: Mapping[str, Any] = {}
    """For each of the function's parameters: a table, an earlier step's name, a $parameter or a literal."""
    outputs: Mapping[str, Output] = {}
    """For each table that the function returns: target.NAME, or `into` with a load style."""
    lineage: Mapping[str, NameList] = {}
    """For each OUTPUT.COLUMN, the INPUT.COLUMNs that feed it. If there is only one such table, COLUMN is enough."""
    timeout: float | None = Field(default=None, gt=0, le=10**7)
    """Stop the model after this many seconds."""
    files: NameList = ()
    """Other files that the model reads, to be exported with it. Modules that it imports need not be listed."""
    environment: NameList = ()
    """The environment variables that the model may see, in addition to those that any program needs."""
