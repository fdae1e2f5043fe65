"""Which data each role stands for at this site."""

import os
from collections.abc import Mapping
from functools import cached_property
from hashlib import sha256
from os import PathLike
from pathlib import Path

from suture.errors import PipelineError, Problem
from suture.pipeline.folder import BINDINGS_FILE, PRIVATE
from suture.pipeline.yaml_file import YamlFile
from suture.schema import ROLES, Role
from suture.steps.base import Settings
from suture.stores.base import Store, TargetStore, file_stamp
from suture.stores.binding import is_url, open_store, open_target

Binding = str | PathLike[str] | None


class LocalFile(Settings):
    """suture.local.yaml, which never leaves the site."""

    source: str | None = None
    target: str | None = None
    vocab: str | None = None


class Bindings:
    """An argument comes first, then the variable SUTURE_<ROLE>, then suture.local.yaml."""

    def __init__(self, folder: Path, given: Mapping[Role, Binding]) -> None:
        self._folder = folder
        local = (
            YamlFile(folder / BINDINGS_FILE).checked(LocalFile) if (folder / BINDINGS_FILE).exists() else LocalFile()
        )
        self.locations: dict[Role, str] = {}
        for role in ROLES:
            outside = given.get(role) or os.environ.get(f"SUTURE_{role.upper()}")
            if binding := os.fspath(outside) if outside else getattr(local, role):
                base = Path() if outside else folder
                self.locations[role] = (
                    binding if is_url(binding) else str((base / Path(binding).expanduser()).resolve())
                )
        self._stores: dict[Role, Store] = {}

    @staticmethod
    def is_from_environment(role: Role) -> bool:
        return bool(os.environ.get(f"SUTURE_{role.upper()}"))

    def _location(self, role: Role) -> str:
        if role not in self.locations:
            advice = f"Give --{role}, set SUTURE_{role.upper()}, or write `{role}:` in {BINDINGS_FILE}."
            raise PipelineError(Problem(f"the {role} is not bound", advice=advice))
        return self.locations[role]

    @cached_property
    def target(self) -> TargetStore:
        location = self._location("target")
        for role, other in self.locations.items():
            if role != "target" and (other == location or _same_file(other, location)):
                what = f"the target is also the {role}, which is never written"
                raise PipelineError(Problem(what, advice="Bind the target to a place of its own."))
        return open_target(location)

    def store(self, role: Role) -> Store:
        if role == "target":
            return self.target
        if role not in self._stores:
            location = self._location(role)
            self._stores[role] = open_store(role, self._loaded(location) if role == "vocab" else location)
        return self._stores[role]

    def _loaded(self, location: str) -> str:
        """An ATHENA download is loaded once, and again when it changes."""
        from suture.vocabulary.athena import is_athena, load_vocabulary

        path = Path(location)
        if is_url(location) or not path.exists() or not is_athena(path):
            return location
        stamp = location + file_stamp(*(sorted(path.rglob("*")) if path.is_dir() else [path]))
        loaded = self._folder / PRIVATE / "vocabulary" / f"{sha256(stamp.encode()).hexdigest()[:16]}.duckdb"
        if not loaded.exists():
            loaded.parent.mkdir(parents=True, exist_ok=True)
            for outdated in loaded.parent.glob("*.duckdb"):
                outdated.unlink()
            load_vocabulary(path, loaded)
        return str(loaded)

    @property
    def labels(self) -> dict[str, str]:
        """The bindings without their passwords."""
        return {role: self.store(role).label if is_url(place) else place for role, place in self.locations.items()}


def _same_file(one: str, other: str) -> bool:
    return os.path.exists(one) and os.path.exists(other) and os.path.samefile(one, other)
