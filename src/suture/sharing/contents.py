"""Chooses, checks and copies the pipeline's files that may be shared, and lists the roles and tables that it needs."""

import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import file_digest
from pathlib import Path
from unicodedata import normalize

from suture.core import limits
from suture.core.errors import PipelineError, Problem
from suture.core.files import PRIVATE
from suture.core.schema import ROLES, Role, bare
from suture.mappings.storage import LOCAL_FOLDER, shared_mapping_files
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import BINDINGS_FILE, KEY_FILE, LEDGER_FOLDER, case_files

MANIFEST_FILE = "suture-export.json"

_ABOUT = re.compile(r"(readme|licen[sc]e|copying|notice|changelog)(\.(md|rst|txt))?", re.IGNORECASE)
# Windows drops a closing dot or space, has devices in every folder, and knows .suture as SUTURE~1 too.
_UNSAFE_PART = re.compile(r'^$|[\x00-\x1f<>:"|?*\\\ud800-\udfff]|[. ]$|~\d|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.I)
_MOST_NAME_BYTES = 255


def why_private(name: str) -> str | None:
    """Returns the reason why a file or folder never leaves the site, or None if it may be shared."""
    # macOS ignores these invisible characters in a name.
    parts = re.sub("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]", "", name).casefold().split("/")
    reasons = {
        "this site's bindings": BINDINGS_FILE in parts,
        "the key for this site's excluded persons": KEY_FILE in parts,
        "run records and working files": any(part.endswith(PRIVATE) for part in parts),
        "lists of this site's rows": parts[0] == LEDGER_FOLDER,
        "this site's codes and row counts": parts[:2] == LOCAL_FOLDER.split("/"),
        "git's own": any(part in (".git", ".gitignore", ".gitattributes", ".gitmodules") for part in parts),
        "an export's own list": parts == [MANIFEST_FILE],
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def check_names(names: Iterable[str], origin: str | None = None) -> None:
    seen: dict[str, str] = {}
    for name in names:
        parts = name.split("/")
        if any(_UNSAFE_PART.search(part) or len(part.encode()) > _MOST_NAME_BYTES for part in parts):
            what = f"the name {name!r} leads out of the folder, or is not allowed on every system"
            raise PipelineError(Problem(what, origin, advice="Use plain paths that start at the pipeline's folder."))
        for path in (*("/".join(parts[:n]) + "/" for n in range(1, len(parts))), name):
            key = normalize("NFC", path).casefold().removesuffix("/")
            if key in seen and (seen[key] != path or path == name):
                what = f"{seen[key]!r} and {path!r} would be one name on Windows or macOS"
                raise PipelineError(Problem(what, origin, advice="Rename one."))
            seen[key] = path


def check_size(sizes: Collection[int], origin: str | None = None) -> None:
    if len(sizes) > limits.SHARED_FILES or sum(sizes) > limits.SHARED_BYTES:
        most = f"{limits.SHARED_FILES:,} files or {limits.SHARED_BYTES // limits.MEBIBYTE:,} MiB"
        advice = "Bind large tables as part of the source."
        raise PipelineError(Problem(f"the pipeline holds more than the limit of {most}", origin, advice=advice))


def files_to_share(pipeline: PipelineDefinition) -> list[str]:
    """Returns the files that pipeline.yaml names, the mappings, the test cases, the README and the licence."""
    folder = pipeline.folder.resolve()
    about = [path.name for path in folder.iterdir() if _ABOUT.fullmatch(path.name) and path.is_file()]
    names = sorted({*pipeline.files(), *shared_mapping_files(folder), *case_files(folder), *about})
    check_names(names)
    for name in names:
        real = pipeline.project.path(name).resolve().relative_to(folder).as_posix()
        if reason := why_private(name) or why_private(real):
            advice = "Take it out of pipeline.yaml, or remove the link to it."
            raise PipelineError(Problem(f"it never leaves the site ({reason})", name, advice=advice))
    check_size([(folder / name).stat().st_size for name in names])
    return names


def files_left_out(folder: Path, going: Collection[str], within: str = "") -> Iterator[tuple[str, str]]:
    """Yields each file that is not shared, with the reason. A folder with no shared file is listed once."""
    for entry in sorted(os.scandir(folder / within), key=lambda entry: entry.name):
        name, is_folder = within + entry.name, entry.is_dir(follow_symlinks=False)
        if is_folder and any(file.startswith(f"{name}/") for file in going):
            yield from files_left_out(folder, going, f"{name}/")
        elif name not in going:
            yield name + "/" * is_folder, why_private(name) or "not named in pipeline.yaml"


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def changed_files(folder: Path, checksums: Mapping[str, str]) -> list[str]:
    """Returns the files that are missing or do not match their checksums."""
    return [name for name in checksums if not (folder / name).is_file() or checksum(folder / name) != checksums[name]]


def copy_files(names: Iterable[str], origin: Path, destination: Path) -> None:
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(origin / name, destination / name)


def has_password(text: str) -> bool:
    """Whether there is a URL with a password in it. Capitals, as in USER:PASSWORD@, are a manual's placeholder."""
    found = re.findall(r"(?:\w://|\bminio:)[^\s/:@'\"]*:([^\s/@'\"]+)@", text)
    return any(not re.fullmatch(r"PASS(WORD)?|SECRET|\*+|\.+|[$<{%].*", password) for password in found)


def refuse_passwords(pipeline: PipelineDefinition, names: Iterable[str]) -> None:
    for name in set(names) - set(pipeline.file.data):
        with (pipeline.folder / name).open(encoding="utf-8", errors="replace") as file:
            if line := next((number for number, text in enumerate(file, 1) if has_password(text)), None):
                advice = f"Keep it in {BINDINGS_FILE} or the environment, and write PASSWORD here."
                raise PipelineError(Problem("a URL here holds a password", name, line, advice=advice))


@dataclass
class NeededTable:
    optional: bool
    columns: list[str] = field(default_factory=list)


def needed_roles(pipeline: PipelineDefinition, steps: Collection[str] = ()) -> list[Role]:
    """Returns the roles that the given steps need, or that all steps need if none is given."""
    footprints = (footprint for step, footprint in pipeline.steps if not steps or step.name in steps)
    tables = {name for f in footprints for name in (f.reads | f.scans) - f.optional}
    tables |= {excluded.source} if (excluded := pipeline.file.exclude_persons) else set()
    needed = {name.role for name in tables if name.role != "source" or name.name not in pipeline.data}
    return [role for role in ROLES if role in needed or role == "target"]


def needed_tables(pipeline: PipelineDefinition) -> dict[str, NeededTable]:
    """Returns the source tables that a run reads, except those that come with the pipeline."""
    tables: dict[str, NeededTable] = {}
    for _, footprint in pipeline.steps:
        for name in footprint.reads | footprint.scans:
            if name.role == "source" and name.name not in pipeline.data:
                optional = name in footprint.optional or footprint.skips_missing_tables
                tables.setdefault(name.name, NeededTable(optional)).optional &= optional
    declared = [
        (name, column) for name in tables if name in pipeline.sources for column in pipeline.sources[name].columns
    ]
    used = [pair for step, _ in pipeline.steps for pair in step.source_columns(pipeline.project)]
    if (excluded := pipeline.file.exclude_persons) and excluded.source.name not in pipeline.data:
        tables.setdefault(excluded.source.name, NeededTable(optional=False)).optional = False
        used.append((excluded.source.name, excluded.column))
    for table, column in (*declared, *used):
        if table in tables and bare(column) not in map(bare, tables[table].columns):
            tables[table].columns.append(column)
    return dict(sorted(tables.items()))
