"""The options of a run, which are saved so that `resume` can use them again."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from suture.backends.registry import backend_of, plain_binding
from suture.core.errors import PipelineError, Problem
from suture.core.files import replace_text
from suture.core.schema import ROLES, Role
from suture.core.urls import without_secrets
from suture.pipeline.bindings import Binding, Bindings, located

_FILE = "options.json"


@dataclass(frozen=True, kw_only=True)
class SiteOptions:
    """Where a pipeline's data is, its parameters, and the computing resources to use."""

    source: Binding = None
    target: Binding = None
    vocab: Binding = None
    parameters: Mapping[str, object] = field(default_factory=dict)
    spark: str | None = None
    """Spark's master URL, or a Spark Connect server's."""
    memory_limit: str | None = None
    threads: int | None = None

    @property
    def bindings(self) -> dict[Role, Binding]:
        return {role: getattr(self, role) for role in ROLES}

    def require_limits_to_apply(self, engine_name: str) -> None:
        """Refuses limits that were given for a run whose steps are computed on a server."""
        if (self.memory_limit or self.threads) and not backend_of(engine_name).capabilities.has_resource_limits:
            what = f"the {engine_name} engine does not take a memory limit or a number of threads"
            raise PipelineError(Problem(what, advice="Leave those options out, and set its limits on the server."))


@dataclass(frozen=True, kw_only=True)
class RunOptions(SiteOptions):
    steps: Collection[str] = ()
    """Run only these."""
    from_step: str | None = None
    scenarios: Sequence[str] = ()
    studies: Sequence[str] = ()
    """Run these scenarios, and those of these studies, in place of the default one."""
    drop_results: Sequence[str] = ()
    """Delete the results of these scenarios or studies."""
    take_over: Collection[str] = ()
    """Tables in the target that the pipeline may empty or replace though it did not make them."""
    accept_delivery: bool = False
    """Publish even if a source table is mostly rejected, or has lost over half of its rows."""
    accept_withdrawals: int = 0
    """Let up to this many persons come back whom an earlier run excluded, and who are no longer on the list."""
    ids_from: Binding = None
    """Another target of this pipeline, whose ids the run takes over."""
    new_ids: bool = False
    """Forget the target's ids, and number the rows from 1 again."""
    full: bool = False
    """Redo every step, even those that no change reaches."""
    sample: int | None = None
    """Convert only this many persons, into a scratch target."""

    @property
    def ids_location(self) -> str | None:
        """`ids_from` as a URL or an absolute path."""
        return located(plain_binding(os.fspath(self.ids_from)), Path()) if self.ids_from else None

    @property
    def tables_taken_over(self) -> set[str]:
        return {name.lower().removeprefix("target.") for name in self.take_over}


def save_options(options: RunOptions, bindings: Bindings, work: Path) -> None:
    saved = vars(options) | {role: bindings.for_resume(role) for role in ROLES}
    saved |= {"parameters": dict(options.parameters), "steps": [*options.steps], "take_over": [*options.take_over]}
    saved["ids_from"] = options.ids_location and without_secrets(options.ids_location)
    # A Spark Connect URL can end in a token.
    saved["spark"] = None if ";" in (options.spark or "") else options.spark
    replace_text(work / _FILE, json.dumps(saved, default=str))


def resumed_options(given: RunOptions, work: Path) -> RunOptions:
    """Returns the options that the run began with, overridden by any that are given now."""
    file = work / _FILE
    if not file.exists():
        advice = "End it with `suture pipeline stop`, and run the pipeline again."
        raise PipelineError(Problem("the unfinished run's work folder is gone", str(work), advice=advice))
    began = RunOptions(**json.loads(file.read_text("utf-8")))
    if given.ids_from or given.new_ids:
        began = replace(began, ids_from=None, new_ids=False)
    merged = replace(began, **{name: value for name, value in vars(given).items() if value})
    return replace(
        merged, parameters={**began.parameters, **given.parameters}, take_over=[*began.take_over, *given.take_over]
    )
