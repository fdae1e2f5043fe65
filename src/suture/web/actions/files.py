"""Opens, saves and creates a pipeline's text files, and refuses any other file."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from itertools import islice
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from suture.core import limits
from suture.core.errors import OutputError, PipelineError, Problem, SutureError
from suture.core.files import replacing
from suture.core.urls import places_in
from suture.pipeline.bindings import Bindings
from suture.pipeline.folder import BINDINGS_FILE, LEDGER_FOLDER, PIPELINE_FILE
from suture.readers.text import read_text

SUFFIXES = (".sql", ".py", ".json", ".yaml", ".yml", ".md")
_MOST_FILES = 2000
_saving = Lock()


class ChangedOnDiskError(OutputError):
    """The file has changed on disk since it was opened."""


class EditedFile(NamedTuple):
    file: str
    text: str
    """The content, with its line ends turned into line feeds."""
    fingerprint: str | None
    """A hash of the content that was read, or None if the file does not exist yet."""


def _is_private(name: str) -> bool:
    return name.startswith(".") or name.lower().rstrip(". ") == BINDINGS_FILE or ":" in name


def editable_path(folder: Path, file: str) -> Path:
    """Resolves a file's path. Refuses one outside the folder or to the passwords file, even through a link."""
    root, path = folder.resolve(), (folder / file.replace("\\", "/").replace("\0", "")).resolve()
    if not path.is_relative_to(root):
        raise PipelineError(Problem(f"'{file}' is outside the pipeline's folder", advice="Move it inside."))
    if any(map(_is_private, path.relative_to(root).parts)) or path.suffix.lower() not in SUFFIXES:
        advice = f"The editor opens {', '.join(SUFFIXES)} files, other than hidden ones and {BINDINGS_FILE}."
        raise PipelineError(Problem(f"'{file}' cannot be edited here", advice=advice))
    return path


def _data_places(root: Path) -> set[Path]:
    places = {root / LEDGER_FOLDER}
    with suppress(SutureError):
        places |= {Path(place) for binding in Bindings(root, {}).locations.values() for place in places_in(binding)}
    return {place for place in places if root in place.parents}


def editable_files(folder: Path) -> list[str]:
    """Lists the editable files, pipeline.yaml first. It skips the ledger, bound data and virtual environments."""
    root = folder.resolve()
    data = _data_places(root)

    def walk() -> Iterator[str]:
        for parent, folders, names in os.walk(root):
            paths = (Path(parent, name) for name in folders if not _is_private(name))
            folders[:] = [path.name for path in paths if path not in data and not (path / "pyvenv.cfg").exists()]
            for file in (Path(parent, name).relative_to(root).as_posix() for name in names):
                with suppress(PipelineError):
                    editable_path(root, file)
                    yield file

    return sorted(islice(walk(), _MOST_FILES), key=lambda file: (file != PIPELINE_FILE, "/" in file, file))


def _fingerprint(path: Path) -> str | None:
    return sha256(path.read_bytes()).hexdigest() if path.exists() else None


def open_file(folder: Path, file: str) -> EditedFile:
    path = editable_path(folder, file)
    if not path.is_file():
        raise PipelineError(Problem(f"there is no file '{file}'", advice="Choose one from the list."))
    # Take the fingerprint before reading, so that a change in between shows as a conflict and is not lost.
    fingerprint = _fingerprint(path)
    return EditedFile(file, read_text(path, limits.SCRIPT_BYTES).replace("\r\n", "\n").replace("\r", "\n"), fingerprint)


def save_file(folder: Path, opened: EditedFile, text: str, *, overwrite: bool = False) -> EditedFile:
    """Saves the file atomically, keeping its style of line ends. Refuses if it has changed since it was opened.

    A file that already holds the text is no conflict, so a save whose answer was lost can be repeated.
    """
    path = editable_path(folder, opened.file)
    with _saving:
        has_returns = path.exists() and b"\r\n" in path.read_bytes()
        content = (text.replace("\n", "\r\n") if has_returns else text).encode()
        if len(content) > limits.SCRIPT_BYTES:
            what = f"the text is larger than the editor's limit of {limits.SCRIPT_BYTES // limits.MEBIBYTE} MiB"
            raise OutputError(Problem(what, opened.file, advice="Nothing was saved."))
        if _fingerprint(path) not in (opened.fingerprint, sha256(content).hexdigest()) and not overwrite:
            what = "the file has changed on disk since it was opened" if opened.fingerprint else "the file exists"
            raise ChangedOnDiskError(Problem(what, opened.file, advice="Nothing was saved."))
        with replacing(path) as staged:
            staged.write_bytes(content)
            if path.exists():
                shutil.copymode(path, staged)
    return EditedFile(opened.file, text, sha256(content).hexdigest())


def create_file(folder: Path, name: str, content: str = "") -> str:
    """Creates a file and any folders above it, and returns its path within the pipeline's folder."""
    if not Path(name := name.strip()).suffix:
        advice = f"End it with one of {', '.join(SUFFIXES)}, as in scripts/visits.sql."
        raise PipelineError(Problem("the name does not say what kind of file this is", advice=advice))
    file = (path := editable_path(folder, name)).relative_to(folder.resolve()).as_posix()
    if path.exists():
        raise PipelineError(Problem(f"there is a file '{file}' already", advice="Choose another name."))
    if _data_places(folder.resolve()).intersection(path.parents):
        raise PipelineError(Problem(f"'{file}' would be among the data", advice="Choose another folder."))
    return save_file(folder, EditedFile(file, "", None), content).file
