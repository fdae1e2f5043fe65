"""Fingerprints the files that a step's own code may read, so that results made from earlier ones are known to be old.

No portable means shows which files compiled code, such as pyarrow or DuckDB, opens. So a file counts if it is in the
code's working folder, or if a string that the code has is the start of its path.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property, lru_cache
from hashlib import file_digest, sha256
from pathlib import Path
from tempfile import gettempdir

from suture.backends.store import file_fingerprint
from suture.backends.subfolders import NOT_SOURCE_DATA
from suture.core.limits import MEBIBYTE
from suture.core.urls import places_in
from suture.pipeline.bindings import Bindings
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import BINDINGS_FILE, KEY_FILE, LEDGER_FOLDER, PIPELINE_FILE, TESTS_FOLDER
from suture.pipeline.state import TargetState
from suture.readers.formats import is_documentation
from suture.steps.base import Step

_FOR_PEOPLE = re.compile(r"^\.|^__pycache__$|~$|\.(md|rst|html?|pdf|docx|pptx|ipynb|log|out|bak)$", re.IGNORECASE)
_SETTINGS = {".json", ".yaml", ".yml", ".toml", ".ini", ".cfg"}
_SHORTEST_START, _LONGEST_PATH = 3, 250
_MOST_BYTES_COMPARED = 64 * MEBIBYTE
_REWRITTEN = "rewritten"
"""Stands for the digest of a file that changed while the step ran, which is taken to be the step's own doing."""


class StepFiles:
    """The target's state knows each file by a digest of its path, since a file may be named after a patient."""

    def __init__(self, pipeline: PipelineDefinition, bindings: Bindings, state: TargetState) -> None:
        self._pipeline, self._bindings, self._state = pipeline, bindings, state
        self._root = pipeline.folder.resolve()
        self._before: dict[Path, str] = {}

    def begin(self, step: Step) -> None:
        self._before = {path: file_fingerprint(path) for path in self._files(step)}

    def finish(self, step: Step) -> None:
        """Records what the step may have read, and what it wrote. Call it before the state is saved."""
        if step.code_paths(self._pipeline.project) is None:
            return
        earlier, files = self._state.files_read.get(step.name, {}), self._files(step)
        written, rewritten = self._state.files_written.setdefault(step.written_name, {}), []
        for path in (path for path in files if file_fingerprint(path) != self._before.get(path)):
            key = self._key(path)
            if path not in self._before or key in written or earlier.get(key) == _REWRITTEN:
                written[key] = _content_of(path)
            else:
                # Someone may have edited it just then, so it still counts for the other scenarios.
                rewritten.append(key)
        read = {key: _content_of(path) for key, path in self._inputs(step, files).items()}
        self._state.files_read[step.name] = read | dict.fromkeys(rewritten, _REWRITTEN)

    def recorded(self, step: Step) -> Collection[str]:
        """Returns a fingerprint of each file that the step could read when it last ran."""
        return [key + digest for key, digest in self._state.files_read[step.name].items() if digest != _REWRITTEN]

    def change(self, step: Step) -> str | None:
        """Names a file that has been edited, added or removed since the step last ran."""
        read, files = self._state.files_read.get(step.name, {}), self._files(step)
        for key, path in self._inputs(step, files).items():
            if read.get(key) not in (_REWRITTEN, _content_of(path)):
                return f"the file {self._name(path)}"
        is_gone = any(read[key] != _REWRITTEN for key in read.keys() - map(self._key, files))
        return "the list of files that the model may read" if is_gone else None

    def _inputs(self, step: Step, files: Iterable[Path]) -> dict[str, Path]:
        """Leaves out the files that are as this step or a later one wrote them."""
        later = self._pipeline.project.steps[self._pipeline.position(step) :]
        written = [self._state.files_written.get(each.name, {}) for each in later]
        keyed = ((self._key(path), path) for path in sorted(files))
        return {key: path for key, path in keyed if _content_of(path) not in (each.get(key) for each in written)}

    def _name(self, path: Path) -> str:
        return (path.relative_to(self._root) if path.is_relative_to(self._root) else path).as_posix()

    def _key(self, path: Path) -> str:
        return sha256(os.fsencode(self._name(path))).hexdigest()[:16]

    def _files(self, step: Step) -> set[Path]:
        """Returns the files that the step's code may open. A file of settings may lead to more."""
        if (paths := step.code_paths(self._pipeline.project)) is None:
            return set()
        folder = paths.folder.resolve()
        files = {*self._among(_entries(folder)), *self._led_to(paths.texts, folder)}
        settings = (path for path in files if path.suffix.lower() in _SETTINGS and os.path.getsize(path) < MEBIBYTE)
        texts = [path.read_text("utf-8", "replace") for path in settings if os.access(path, os.R_OK)]
        files.update(self._led_to(texts, folder))
        # The step's definition already has these.
        return files - {self._root / file for file in step.footprint(self._pipeline.project).files}

    def _led_to(self, texts: Iterable[str], folder: Path) -> Iterator[Path]:
        """Yields the files whose paths start with one of the texts, from the working folder or the pipeline's."""
        starts = {start for text in texts for start in _path_starts(text)}
        paths = {os.path.join(folder, start) for start in starts}
        paths |= {os.path.join(self._root, start) for start in starts if not start.startswith(".")}
        entries = cache(lambda parent: {path.name: path for path in _entries(Path(parent))})
        for parent, name in {os.path.split(os.path.normpath(path)) for path in paths}:
            if named := entries(parent).get(name):
                yield from self._named(named)
            elif len(name) >= _SHORTEST_START:
                yield from self._among(path for whole, path in entries(parent).items() if whole.startswith(name))

    def _named(self, path: Path) -> Iterable[Path]:
        """Returns the files that a string with this whole path may stand for."""
        if os.path.isfile(path):
            return [path] if path.suffix != ".log" else []
        if path in (Path(gettempdir()), self._root / LEDGER_FOLDER):
            return []
        if path in (*self._root.parents, Path.home()):
            # A string such as "~/" does not stand for all that is below it.
            return self._among(filter(os.path.isfile, _entries(path)))
        return self._among(_entries(path) if path == self._root else _data_in(path))

    def _among(self, entries: Iterable[Path]) -> Iterator[Path]:
        """Yields these files and those in these folders, except any that plainly serve another purpose."""
        waiting, seen = list(entries), set[Path]()
        while waiting:
            path = waiting.pop()
            if path in self._not_for_code or _FOR_PEOPLE.search(path.name) or is_documentation(path.name):
                continue
            if os.path.isfile(path):
                yield path
            elif os.path.isdir(path) and path.resolve() not in seen:
                seen.add(path.resolve())
                waiting += _data_in(path)

    @cached_property
    def _not_for_code(self) -> set[Path]:
        """Suture's own files, the steps' scripts, and what is bound, which counts by the rows that a step gets."""
        pipeline, bindings = self._pipeline, self._bindings
        names = [PIPELINE_FILE, BINDINGS_FILE, KEY_FILE, LEDGER_FOLDER, TESTS_FOLDER, "mappings"]
        names += [file for file in pipeline.files() if file.lower().endswith((".py", ".sql"))]
        names += filter(None, [bindings.openlineage, bindings.usual_target])
        names += filter(None, (step.main_file for step in pipeline.project.steps))
        bound = (place for binding in bindings.locations.values() for place in places_in(binding))
        return {Path(os.path.realpath(self._root / name)) for name in (*names, *bound)}


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []


def _data_in(folder: Path) -> list[Path]:
    """Lists a folder, unless it is a target, a pipeline or a Python environment."""
    entries = _entries(folder)
    return entries if NOT_SOURCE_DATA.isdisjoint(path.name for path in entries) else []


def _path_starts(text: str) -> Iterator[str]:
    """Yields what may be a path in a text, up to any wildcard or placeholder. SQL has its paths in quotes."""
    for piece in (*re.split("""['"\n]""", text), *(word for word in text.split() if "/" in word)):
        start = re.split(r"[*?\[{%$\0\ud800-\udfff]", piece.strip().removeprefix("sqlite:///"))[0]
        if 0 < len(start) <= _LONGEST_PATH:
            yield os.path.expanduser(start) if start.startswith("~/") else start
            # As in f"{folder}/rates".
            yield from filter(None, [start.lstrip("/")])


def _content_of(path: Path) -> str:
    return _file_digest(path, file_fingerprint(path))


@lru_cache(maxsize=2**16)
def _file_digest(path: Path, fingerprint: str) -> str:
    """A large file is known by its size and times, since the code may never read it."""
    try:
        if path.stat().st_size > _MOST_BYTES_COMPARED:
            return fingerprint
        with path.open("rb") as file:
            return file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return ""
