"""Chooses the target whose ids a run keeps: its own, another's (`--ids-from`), or none (`--new-ids`)."""

from typing import NamedTuple

from suture.backends.registry import open_target
from suture.backends.store import TargetStore
from suture.core.errors import PipelineError, Problem
from suture.pipeline.bindings import Bindings
from suture.pipeline.options import RunOptions
from suture.pipeline.state import TargetState


class EarlierIds(NamedTuple):
    store: TargetStore | None
    """None starts afresh."""
    highest: dict[str, int]
    """The highest id that each table has had there."""
    choice: str = ""
    """The option that chose another than the run's own target, without any password."""
    state: TargetState | None = None
    """What that other target records about the pipeline."""


def earlier_ids(options: RunOptions, bindings: Bindings, pipeline: str, published: TargetState) -> EarlierIds:
    """`published` is the state of the run's own target."""
    if options.new_ids:
        return EarlierIds(None, {}, "--new-ids")
    store = open_target(options.ids_location, bindings.spark) if options.ids_location else None
    if store is None or store.identity() == bindings.target.identity():
        return EarlierIds(bindings.target, dict(published.highest_ids))
    state = TargetState.read(store.published().state, pipeline)
    if not state.done:
        what = f"the pipeline '{pipeline}' has published nothing there, so there are no ids to take"
        raise PipelineError(Problem(what, store.label, advice="Give --ids-from the target of its earlier runs."))
    return EarlierIds(store, dict(state.highest_ids), f"--ids-from {store.label}", state)


def require_one_choice(options: RunOptions) -> None:
    """Refuses both options at once, and either in a partial run, whose other tables would keep other ids."""
    if options.new_ids and options.ids_from:
        raise PipelineError(Problem("--ids-from and --new-ids cannot be used together", advice="Leave one out."))
    if (options.new_ids or options.ids_from) and (options.steps or options.from_step):
        what = f"{'--new-ids' if options.new_ids else '--ids-from'} needs a run of every step"
        raise PipelineError(Problem(what, advice="Leave out --step and --from."))


def other_ids_error(target: TargetStore, earlier: TargetStore) -> PipelineError:
    what = f"it already has other ids than {earlier.label}, and they would change their meaning"
    advice = "Leave out --ids-from to keep this target's ids, or give a new target."
    return PipelineError(Problem(what, target.label, advice=advice))
