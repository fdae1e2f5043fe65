"""Shows and changes where a pipeline's data is, and starts a pipeline from a source."""

import os
from pathlib import Path

from suture.backends.registry import DATABASE_EXTENSIONS
from suture.core.errors import PipelineError, Problem
from suture.core.files import replacing
from suture.core.schema import Role
from suture.core.urls import is_url, one_binding, places_in
from suture.drafting.draft import Draft
from suture.pipeline.bindings import Bindings, refuse_several, with_password
from suture.pipeline.folder import BINDINGS_FILE, LEDGER_FOLDER, ignore_site_files
from suture.pipeline.init import init_pipeline
from suture.readers.formats import known_formats
from suture.readers.text import read_text
from suture.web.actions.yaml_text import with_value


def shown_bindings(folder: Path) -> dict[str, str]:
    """Returns the bindings for display: without passwords, and with paths in the pipeline's folder made relative."""
    inside = f"{folder.resolve()}{os.sep}"
    labels = Bindings(folder, {}).labels
    return {role: one_binding(place.removeprefix(inside) for place in places_in(labels[role])) for role in labels}


def binding_choices(folder: Path) -> list[str]:
    """The folders, databases and files of several tables in the pipeline's folder."""
    containers = (known for known in known_formats() if known.has_members)
    endings = {*DATABASE_EXTENSIONS, ".zip", *(f".{name}" for known in containers for name in known.extensions)}
    paths = (path for path in sorted(folder.iterdir()) if path.is_dir() or path.suffix.lower() in endings)
    return [path.name for path in paths if not path.name.startswith(".") and path.name != LEDGER_FOLDER]


def _located(folder: Path, binding: str) -> str:
    """Makes a binding's paths absolute, and refuses one that leads nowhere."""
    places = [place if is_url(place) else folder / Path(place).expanduser() for place in places_in(binding)]
    for written, place in zip(places_in(binding), places, strict=True):
        if isinstance(place, Path) and not place.exists():
            advice = "Give a folder, a file or a URL. Paths start at the pipeline's folder."
            raise PipelineError(Problem(f"there is nothing at '{written}'", advice=advice))
    return one_binding(places)


def start_pipeline(folder: Path, template: str | None, source: str | None) -> list[str]:
    """Creates a pipeline from a template or a source, and returns notes for the user."""
    return init_pipeline(folder, template=template, source=_located(folder, source.strip()) if source else None)


def start_draft(folder: Path, source: str, vocab: str) -> Draft:
    """Creates a pipeline that is drafted from a source and a vocabulary. A blank one is as the workbench binds it."""
    from suture.drafting.drafter import draft_pipeline

    places = [_located(folder, place.strip()) if place.strip() else None for place in (source, vocab)]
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
    # A source's other places were shown without their passwords.
    places = [with_password(each, Bindings(folder, {}).locations.get(role)) for each in places_in(place)]
    refuse_several(role, places)
    file, value = (folder / BINDINGS_FILE).resolve(), places if len(places) > 1 else places[0] or None
    text = with_value(read_text(file).replace("\r\n", "\n") if file.exists() else "", [role], value)
    ignore_site_files(folder)
    with replacing(file) as staged:
        staged.touch(0o600)
        staged.write_text(text, "utf-8")
