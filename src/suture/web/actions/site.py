"""A pipeline's folder with the target that a page shows, which is the bound one or a sample's."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from suture.core.schema import Role
from suture.core.urls import is_url
from suture.pipeline.bindings import Bindings
from suture.pipeline.published import published_state
from suture.pipeline.samples import sample_sizes
from suture.pipeline.state import TargetState
from suture.pipeline.viewing import ReadBindings


class Site(NamedTuple):
    folder: Path
    sample: str | None = None
    """The scratch target of a sample, to read in place of the bound target."""

    @contextmanager
    def bindings(self) -> Iterator[ReadBindings]:
        """Opens the bindings for reading, and takes no lock. A target that no run has made yet counts as unbound."""
        with ReadBindings.at(self.folder, {"target": self.sample}) as bound:
            if (target := Path(bound.locations.get("target", ""))).is_absolute() and not target.exists():
                del bound.locations["target"]
            yield bound

    def tables(self, role: Role) -> list[str]:
        """Lists a role's tables. An unbound role has none."""
        with self.bindings() as bound:
            return sorted(bound.store(role).tables()) if role in bound.locations else []


def state_of(bound: ReadBindings) -> TargetState:
    """Returns what the target records about the pipeline. It is empty if there is no target yet."""
    return published_state(bound) if "target" in bound.locations else TargetState()


class Sample(NamedTuple):
    target: str
    persons: int


def latest_sample(folder: Path) -> Sample | None:
    usual = Bindings(folder, {}).usual_target if (sizes := sample_sizes(folder)) else None
    samples = [Sample(*each) for each in sizes.items() if each[0] != usual]
    return next((each for each in reversed(samples) if is_url(each.target) or Path(each.target).exists()), None)
