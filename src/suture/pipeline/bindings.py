"""Finds the data for each role (source, target and vocab) at this site, and provides scratch folders."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from hashlib import sha256
from itertools import count
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from suture.backends.registry import backend_of, open_place, open_store, open_target, plain_binding, workers_in
from suture.backends.store import HasChanged, Store, TargetStore, comparing, file_fingerprint
from suture.core.errors import OutputError, PipelineError, Problem
from suture.core.files import PRIVATE, exclusive
from suture.core.package import VERSION
from suture.core.schema import ROLES, Role
from suture.core.urls import is_url, one_binding, places_in, without_secrets
from suture.pipeline.folder import BINDINGS_FILE, ignore_site_files
from suture.pipeline.samples import sample_sizes
from suture.readers.formats import has_table_extension

Binding = str | PathLike[str] | None
_TAKEN = Problem("another command is using this folder")


class Bindings:
    """Where each role's data is. An argument overrides the variable SUTURE_<ROLE>, which overrides the local file."""

    def __init__(
        self, folder: Path, given: Mapping[Role, Binding], spark: str | None = None, engine_name: str | None = None
    ) -> None:
        self._folder, self.engine_name = folder, engine_name
        local: Mapping[str, str] = {}
        if (folder / BINDINGS_FILE).exists():
            from suture.pipeline.yaml_file import read_local_file

            local = read_local_file(folder / BINDINGS_FILE)
        self.spark = spark or os.environ.get("SUTURE_SPARK") or local.get("spark")
        variable = os.environ.get("SUTURE_OPENLINEAGE")
        self.openlineage = variable or local.get("openlineage") or None
        if self.openlineage and not is_url(self.openlineage):
            self.openlineage = str((Path() if variable else folder) / Path(self.openlineage).expanduser())
        self.locations: dict[Role, str] = {}
        self._from_outside: set[Role] = set()
        for role in ROLES:
            if outside := given.get(role) or os.environ.get(f"SUTURE_{role.upper()}"):
                self._from_outside.add(role)
            if binding := one_binding(outside) if outside else local.get(role):
                places, base = places_in(binding), Path() if outside else folder
                refuse_several(role, places)
                others = os.environ.get(f"SUTURE_{role.upper()}"), local.get(role)
                self.locations[role] = one_binding(located(with_password(place, *others), base) for place in places)
        self._stores: dict[Role, Store] = {}
        self._usual_target = (folder, local["target"]) if local.get("target") else (Path(), os.getenv("SUTURE_TARGET"))

    @property
    def is_trial(self) -> bool:
        """Whether the target is another than the one that the local file names, or else SUTURE_TARGET."""
        return bool(self.sample_size or self.usual_target not in (None, self.labels["target"]))

    @property
    def usual_target(self) -> str | None:
        """The label of the target that the local file names, or else SUTURE_TARGET."""
        base, usual = self._usual_target
        return without_secrets(located(plain_binding(usual), base)) if usual else None

    def open_usual_target(self) -> TargetStore | None:
        """For a trial, opens the target that it stands in for."""
        base, usual = self._usual_target
        return open_target(located(plain_binding(usual), base), self.spark) if usual and self.is_trial else None

    @cached_property
    def sample_size(self) -> int | None:
        """The number of persons that are read from the source, if the target holds a sample."""
        target = self.labels.get("target")
        return sample_sizes(self._folder).get(target) if target and target != self.usual_target else None

    @property
    def cluster(self) -> str | None:
        """The address of the engine's workers, if it has any."""
        return self.spark if self.engine_name and backend_of(self.engine_name).capabilities.has_workers else None

    def for_resume(self, role: Role) -> str | None:
        """Returns a binding that came from an argument or a variable, without its password, for `resume` to reuse."""
        return self.labels[role] if role in self._from_outside else None

    def _location(self, role: Role) -> str:
        if role not in self.locations:
            advice = f"Give --{role}, set SUTURE_{role.upper()}, or write `{role}:` in {BINDINGS_FILE}."
            raise PipelineError(Problem(f"the {role} is not bound", advice=advice))
        return self.locations[role]

    @cached_property
    def target(self) -> TargetStore:
        location = self._location("target")
        target = open_target(location, self.spark)
        for role, binding in self.locations.items():
            if role != "target" and any(self._is_same(role, place, target) for place in places_in(binding)):
                what = f"the target is also the {role}, which is never written"
                raise PipelineError(Problem(what, advice="Give the target a different file, folder or schema."))
        return target

    def _is_same(self, role: Role, other: str, target: TargetStore) -> bool:
        location = self.locations["target"]
        if is_url(other) or is_url(location):
            return (
                is_url(other)
                and is_url(location)
                and open_place(role, other, self.spark).identity() == target.identity()
            )
        return other == location or _overlaps(other, location)

    def store(self, role: Role) -> Store:
        if role == "target":
            return self.target
        if role not in self._stores:
            fingerprint = self._download_fingerprint(role)
            self._stores[role] = open_store(
                role, self._loaded_vocabulary(fingerprint) if fingerprint else self._location(role), self.spark
            )
        return self._stores[role]

    def fingerprints(self, role: Role) -> object:
        """Returns a value that changes when any of the role's tables does. It does not load an ATHENA download."""
        return self._download_fingerprint(role) or [
            (name, self.store(role).fingerprint(name)) for name in self.store(role).tables()
        ]

    def watch_download(self, role: Role) -> HasChanged | None:
        """Watches the role's ATHENA download for changes. Returns None if the role is not bound to one."""
        return comparing(partial(self._download_fingerprint, role)) if self._download_fingerprint(role) else None

    @cached_property
    def _is_download(self) -> bool:
        from suture.vocabulary.athena import is_athena

        return is_athena(self._location("vocab"))

    def _download_fingerprint(self, role: Role) -> str | None:
        """Returns None unless the role is the vocabulary and is bound to an ATHENA download."""
        if role != "vocab" or is_url(location := self._location(role)):
            return None
        if not ((path := Path(location)).exists() and self._is_download):
            return None
        fingerprint = location + file_fingerprint(
            *(sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path])
        )
        return sha256(fingerprint.encode()).hexdigest()[:16]

    def _loaded_vocabulary(self, fingerprint: str) -> str:
        """Loads the ATHENA download into a DuckDB file, unless this version is loaded already, and returns its path."""
        from suture.vocabulary.athena import load_vocabulary

        # Another version of Suture may load other files of the same download.
        name = f"{fingerprint}-{VERSION}.duckdb"
        path, loaded = Path(self.locations["vocab"]), self._folder / PRIVATE / "vocabulary" / name
        if not loaded.exists():
            loaded.parent.mkdir(parents=True, exist_ok=True)
            for outdated in loaded.parent.glob("*.duckdb"):
                outdated.unlink()
            with workers_in(loaded.parent, self.cluster) as workers:
                workers.call(partial(load_vocabulary, path, loaded.absolute()))
        return str(loaded)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """Yields a private folder for work outside a run. A cluster's is in the pipeline's folder, which it shares."""
        private = (self._folder / PRIVATE).absolute()
        if self.cluster and os.access(private if private.exists() else self._folder, os.W_OK):
            ignore_site_files(self._folder)
            with scratch_in(private) as shared:
                yield shared
        else:
            with TemporaryDirectory(prefix="suture-") as folder:
                yield Path(folder).absolute()

    @property
    def labels(self) -> dict[str, str]:
        """The bindings without their passwords."""
        return {role: without_secrets(place) for role, place in self.locations.items()}


def located(binding: str, base: Path) -> str:
    return binding if is_url(binding) else str((base / Path(binding).expanduser()).resolve())


def refuse_several(role: Role, places: Sequence[str]) -> None:
    if len(places) > 1 and role != "source":
        raise PipelineError(Problem(f"the {role} is bound to several places", advice="Only the source can be."))


def with_password(binding: str, *others: str | None) -> str:
    """Restores the password that `resume` did not save, if a variable or the local file has the same URL."""
    if not is_url(binding := plain_binding(binding)):
        return binding
    places = (place for other in others if other for place in places_in(other))
    urls = (place for place in places if place != binding and is_url(plain_binding(place)))
    return next((url for url in urls if without_secrets(url) == binding), binding)


def _overlaps(other: str, target: str) -> bool:
    """Whether the path is the target, or is a data file in the target's folder and so would count as its table."""
    places = [other, *([os.path.dirname(other)] if has_table_extension(other) else [])]
    return os.path.exists(target) and any(os.path.exists(place) and os.path.samefile(place, target) for place in places)


@contextmanager
def scratch_in(parent: Path) -> Iterator[Path]:
    """Yields an empty, private folder, after deleting any patient data that a killed command left in others.

    Folder names are reused, so that an engine can also clear whatever it named after them.
    """
    parent.mkdir(exist_ok=True)
    for folder in parent.glob("scratch-*/"):
        with suppress(OutputError), _using_scratch(folder):
            pass
    with ExitStack() as stack:
        for folder in (parent / f"scratch-{number}" for number in count()):
            try:
                stack.enter_context(_using_scratch(folder))
                break
            except OutputError as refusal:
                if refusal.problems[0] != _TAKEN:
                    raise
        yield folder


@contextmanager
def _using_scratch(folder: Path) -> Iterator[None]:
    """Locks a folder, and empties it before and after. Refuses one that is in use or belongs to another user."""
    lock = folder.with_suffix(".lock")
    if any(path.exists() and not os.access(path, os.W_OK) for path in (lock, folder)):
        raise OutputError(_TAKEN)
    with exclusive(lock, _TAKEN):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(0o700, exist_ok=True)
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)
