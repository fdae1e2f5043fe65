"""Shows and changes where a pipeline's data is, and starts a pipeline from a source."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from suture.backends.registry import DATABASE_EXTENSIONS
from suture.core.errors import PipelineError, Problem, SutureError
from suture.core.files import replacing
from suture.core.schema import ROLES, Role
from suture.core.urls import is_url, one_binding, places_in
from suture.drafting.draft import Draft
from suture.pipeline.bindings import Bindings, refuse_several, with_password
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import BINDINGS_FILE, LEDGER_FOLDER, TESTS_FOLDER, ignore_site_files
from suture.pipeline.init import init_pipeline
from suture.readers.formats import has_table_extension, known_formats
from suture.readers.text import read_text
from suture.web.actions.yaml_text import with_value

_USUAL_FOLDERS = ("scripts", "rules", "models", "mappings", "__pycache__")


def shown_bindings(folder: Path) -> dict[str, str]:
    """Returns the bindings for display: without passwords, and with paths in the pipeline's folder made relative."""
    inside = f"{folder.resolve()}{os.sep}"
    labels = Bindings(folder, {}).labels
    return {role: one_binding(place.removeprefix(inside) for place in places_in(labels[role])) for role in labels}


def _holds_tables(path: Path) -> bool:
    """Whether the path is a database, or a file of several tables."""
    containers = (known for known in known_formats() if known.has_members)
    endings = {*DATABASE_EXTENSIONS, ".zip", *(f".{name}" for known in containers for name in known.extensions)}
    return path.suffix.lower() in endings


def _own_folders(folder: Path) -> set[Path]:
    """The folders that the pipeline itself is made of, which hold no tables."""
    names = {LEDGER_FOLDER, TESTS_FOLDER, *_USUAL_FOLDERS}
    with suppress(SutureError):
        files = (Path(step.main_file) for step in PipelineDefinition(folder).file.steps)
        names |= {file.parts[0] for file in files if len(file.parts) > 1}
    return {folder.resolve() / name for name in names}


def binding_choices(folder: Path) -> dict[Role, list[str]]:
    """Returns the places in the pipeline's folder that could suit each role, leaving out those of the other roles."""
    own, bound = _own_folders(folder), Bindings(folder, {}).locations
    paths = [path for path in sorted(folder.resolve().iterdir()) if path not in own and not path.name.startswith(".")]

    def suits(role: Role, path: Path) -> bool:
        if roles := [other for other in bound if str(path) in places_in(bound[other])]:
            return role in roles
        return path.suffix.lower() == ".duckdb" if role == "target" else path.is_dir() or _holds_tables(path)

    return {role: [path.name for path in paths if suits(role, path)] for role in ROLES}


class FolderListing(NamedTuple):
    path: Path
    folders: list[str]
    files: list[str]
    """The files that Suture can read tables from."""


def list_folder(path: Path) -> FolderListing:
    """Lists what could be chosen as data in a folder."""
    if not (path := path.expanduser().resolve()).is_dir():
        raise PipelineError(Problem(f"there is no folder '{path}'", advice="Check the spelling."))
    with os.scandir(path) as scan:
        entries = sorted((each for each in scan if not each.name.startswith(".")), key=lambda each: each.name.lower())
    files = (each.name for each in entries if not each.is_dir())
    readable = [name for name in files if has_table_extension(name) or _holds_tables(Path(name))]
    return FolderListing(path, [each.name for each in entries if each.is_dir()], readable)


def _located(folder: Path, binding: str) -> str:
    """Makes a binding's paths absolute, and refuses one that leads nowhere."""
    places = [place if is_url(place) else folder / Path(place).expanduser() for place in places_in(binding)]
    for written, place in zip(places_in(binding), places, strict=True):
        if isinstance(place, Path) and not place.exists():
            advice = "Give a folder, a file or a URL. Paths start at the pipeline's folder."
            raise PipelineError(Problem(f"there is nothing at '{written}'", advice=advice))
    return one_binding(places)


def _located_if_given(base: Path, place: str | None) -> str | None:
    return _located(base, place.strip()) if place and place.strip() else None


def pipeline_place(base: Path, typed: str) -> Path:
    """Returns the folder that was typed for a pipeline. It need not exist yet."""
    return Path(os.path.realpath(base / os.path.expanduser(typed.strip().replace("\0", ""))))


def _refuse_among_data(folder: Path, *bindings: str | None) -> None:
    for place in (place for binding in bindings if binding for place in places_in(binding) if not is_url(place)):
        if folder.is_relative_to(Path(place).resolve()):
            advice = "Give the pipeline a folder outside it."
            raise PipelineError(Problem(f"the pipeline's files would be among the data in '{place}'", advice=advice))


def start_pipeline(folder: Path, base: Path, template: str | None, source: str | None) -> list[str]:
    """Creates a pipeline from a template or a source, and returns notes for the user. Paths start at `base`."""
    _refuse_among_data(folder, source := _located_if_given(base, source))
    return init_pipeline(folder, template=template, source=source)


def start_draft(folder: Path, base: Path, source: str, vocab: str) -> Draft:
    """Creates a pipeline that is drafted from a source and a vocabulary. A blank one is as the workbench binds it."""
    from suture.drafting.drafter import draft_pipeline

    places = [_located_if_given(base, place) for place in (source, vocab)]
    if not (places[1] or os.environ.get("SUTURE_VOCAB")):
        advice = "Choose the folder of an ATHENA download, or start from this source without one."
        raise PipelineError(Problem("a draft needs a vocabulary", advice=advice))
    _refuse_among_data(folder, *places)
    return draft_pipeline(folder, source=places[0], vocab=places[1])


def bind_role(folder: Path, role: Role, place: str) -> None:
    """Saves a binding in suture.local.yaml. If `place` is unchanged as shown, its hidden password is kept."""
    if (place := place.strip()) == shown_bindings(folder).get(role, ""):
        return
    if os.environ.get(variable := f"SUTURE_{role.upper()}"):
        advice = "Start the workbench again without it."
        raise PipelineError(Problem(f"--{role} or {variable} binds the {role}", advice=advice))
    if place and role != "target":
        _located(folder, place)
    elif place and not is_url(place) and (folder / place).resolve() in {folder.resolve(), *_own_folders(folder)}:
        advice = "Give the target a file or folder of its own, such as omop.duckdb."
        raise PipelineError(Problem(f"'{place}' is for the pipeline's own files", advice=advice))
    # A source's other places were shown without their passwords.
    places = [with_password(each, Bindings(folder, {}).locations.get(role)) for each in places_in(place)]
    refuse_several(role, places)
    file, value = (folder / BINDINGS_FILE).resolve(), places if len(places) > 1 else places[0] or None
    text = with_value(read_text(file).replace("\r\n", "\n") if file.exists() else "", [role], value)
    ignore_site_files(folder)
    with replacing(file) as staged:
        staged.touch(0o600)
        staged.write_text(text, "utf-8")
