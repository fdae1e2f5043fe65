"""Exports a pipeline as a zip file with checksums, and imports one from a zip, folder or git tag without running it."""

import os
import re
import shutil
import stat
import subprocess
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import IO, cast

from suture.core import limits
from suture.core.display import Blocks, Line, Table, displayed
from suture.core.errors import OutputError, PipelineError, Problem, listed
from suture.core.files import IGNORE_FILE, PRIVATE, replacing
from suture.core.package import VERSION
from suture.core.stored import Document
from suture.mappings.generating import refresh_script
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import PIPELINE_FILE, ignore_rules, update_ignore_rules
from suture.pipeline.private_text import LinesToReview, lines_to_review
from suture.sharing import contents
from suture.sharing.contents import MANIFEST_FILE, NeededTable

_AGAIN = "Ask for a new export."
_MANIFEST = Document(f"this export's {MANIFEST_FILE}", if_damaged=_AGAIN)


@displayed
@dataclass(frozen=True)
class Export:
    file: str
    sha256: str
    going: Mapping[str, int]
    """Each file in the archive, and its bytes."""
    staying: Mapping[str, str]
    """Each file or folder that was left out, and why."""
    to_review: Sequence[LinesToReview] = ()
    """The lines that may name a patient. They are packed as they are."""

    @property
    def headline(self) -> str:
        return f"Wrote {self.file}, with SHA-256 {self.sha256}."

    def summary(self) -> Blocks:
        yield from review_warning(self.to_review)
        yield from self.contents()

    def contents(self) -> Blocks:
        yield from (Table(("included", "bytes"), list(self.going.items())), "")
        if self.staying:
            yield from (Table(("left out", "because it is"), list(self.staying.items())), "")
        yield self.headline


def review_warning(found: Sequence[LinesToReview]) -> Blocks:
    """Lists the lines that may name a patient, for the user to read before sending the export."""
    if not found:
        return
    warning = "These lines are exported unchanged. Check that they name no patient before you send the file."
    yield Line(warning, "warning")
    for file, literals, comments, columns in found:
        if columns:
            yield f"  {file}, every line: it has the column{'s' * (len(columns) > 1)} {listed(columns)}"
        private = "a value is compared with an id or a personal detail, or looks like a name"
        for lines, what in ((literals, private), (comments, "comments")):
            if lines:
                yield f"  {file}, line{'s' * (len(lines) > 1)} {listed(list(map(str, lines)), most=40)}: {what}"
    yield ""


def export_pipeline(
    file: str | PathLike[str],
    folder: str | PathLike[str] = ".",
    warn: Callable[[list[LinesToReview]], None] | None = None,
) -> Export:
    """Writes the pipeline, without any of the site's data, as a zip file. The same pipeline gives the same bytes.

    Before it packs anything, `warn` is given the lines that may name a patient.
    """
    file, pipeline = Path(file), PipelineDefinition(folder)
    refresh_script(pipeline.folder)
    names = contents.files_to_share(pipeline)
    contents.refuse_passwords(pipeline, names)
    if file.exists() and not _is_export(file):
        raise OutputError(Problem("it is there already, and is no export", str(file), advice="Choose another name."))
    to_review = lines_to_review(pipeline)
    if warn and to_review:
        warn(to_review)
    update_ignore_rules(pipeline.folder, pipeline.files())
    about = pipeline.file.model_dump(include={"name", "version", "license"})
    checksums = {name: contents.checksum(pipeline.folder / name) for name in names}
    manifest = _MANIFEST.dumps({"suture": VERSION, **about, "sha256": checksums}, indent=1)
    with replacing(file) as temporary, zipfile.ZipFile(temporary, "w") as archive:
        archive.writestr(_entry(MANIFEST_FILE), manifest + "\n")
        for name in names:
            with (pipeline.folder / name).open("rb") as content, archive.open(_entry(name), "w") as member:
                shutil.copyfileobj(content, member)
    going = {name: (pipeline.folder / name).stat().st_size for name in names}
    left_out = contents.files_left_out(pipeline.folder, names)
    staying = {name: why for name, why in left_out if (pipeline.folder / name).resolve() != file.resolve()}
    return Export(str(file), contents.checksum(file), going, staying, to_review)


def _entry(name: str) -> zipfile.ZipInfo:
    """Makes a reproducible zip entry: no time or owner, and no compression, since zlib's output varies by build."""
    entry = zipfile.ZipInfo(name)
    entry.create_system, entry.external_attr = 3, (stat.S_IFREG | 0o644) << 16
    return entry


def _is_export(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return MANIFEST_FILE in archive.namelist()
    except (zipfile.BadZipFile, OSError):
        return False


def read_manifest(content: bytes, origin: str) -> dict[str, str]:
    """Returns the checksum of each file that an export lists."""
    checksums = _MANIFEST.read(content, lambda manifest: dict(manifest["sha256"].items()), origin)
    contents.check_names(checksums, origin)
    return checksums


def verify(folder: Path, checksums: Mapping[str, str], origin: str, advice: str = _AGAIN) -> None:
    if changed := contents.changed_files(folder, checksums):
        what = "is missing, or does not match its checksum"
        raise PipelineError(*(Problem(f"'{name}' {what}", origin, advice=advice) for name in changed))


def unpack(file: Path, into: Path) -> None:
    """Unpacks an export. Every entry is checked before any is written."""
    try:
        with zipfile.ZipFile(file) as archive:
            checksums = _checked_entries(archive, file)
            for name in checksums:
                (into / name).parent.mkdir(parents=True, exist_ok=True)
                # The library gives no more bytes than the entry declares.
                with archive.open(name) as member, (into / name).open("xb") as content:
                    shutil.copyfileobj(member, content)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, RuntimeError):
        raise PipelineError(Problem("it is no zip file, or is damaged or locked", file.name, advice=_AGAIN)) from None
    verify(into, checksums, file.name)


def _checked_entries(archive: zipfile.ZipFile, file: Path) -> dict[str, str]:
    def refuse(what: str, advice: str = _AGAIN) -> PipelineError:
        return PipelineError(Problem(what, file.name, advice=advice))

    entries = [entry for entry in archive.infolist() if not entry.filename.endswith("/")]
    sizes = [entry.file_size for entry in entries]
    contents.check_size([entry.file_size for entry in entries if entry.filename != MANIFEST_FILE], file.name)
    if limits.is_bomb(file.stat().st_size, sum(sizes)):
        raise refuse(f"it unpacks to over {limits.UNPACKED_RATIO} times its size, which is the limit")
    if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
        raise refuse("it is compressed by a method whose unpacked size cannot be limited")
    if MANIFEST_FILE not in archive.namelist():
        raise refuse(f"it has no {MANIFEST_FILE}, so it is no export", "Unpack it, and import the folder.")
    with archive.open(MANIFEST_FILE) as member:
        checksums = read_manifest(member.read(limits.PIPELINE_BYTES), file.name)
    contents.check_names((entry.filename for entry in entries), file.name)
    for entry in (entry for entry in entries if entry.filename != MANIFEST_FILE):
        if stat.S_IFMT(entry.external_attr >> 16) not in (0, stat.S_IFREG):
            raise refuse(f"'{entry.filename}' is a link or a device")
        if reason := contents.why_private(entry.filename):
            raise refuse(f"it holds '{entry.filename}', which no export does ({reason})")
        if entry.filename not in checksums:
            raise refuse(f"'{entry.filename}' has no checksum, so it was added after the export")
    if missing := checksums.keys() - (set(archive.namelist()) - {MANIFEST_FILE}):
        raise refuse(f"'{min(missing)}' is missing")
    return checksums


@displayed
@dataclass(frozen=True)
class Imported:
    folder: str
    name: str
    version: str | None
    license: str | None
    engine: str
    files: Sequence[str]
    python_steps: Mapping[str, str]
    """Each step that is Python code, enabled or not, and its file."""
    roles: Sequence[str]
    sources: Mapping[str, NeededTable]

    @property
    def headline(self) -> str:
        title = " ".join(filter(None, [self.name, self.version, self.license and f"({self.license})"]))
        return f"Imported {title} into {self.folder}: {len(self.files)} files, for the {self.engine} engine."

    def summary(self) -> Blocks:
        yield self.headline
        if self.python_steps:
            warning = "These steps are Python code, which runs with your rights. Read them first."
            yield from ("", Line(warning, "warning"))
            yield Table(("step", "file"), list(self.python_steps.items()))
        else:
            yield "No step is Python code."
        if self.sources:
            tables = [(name + " (optional)" * t.optional, ", ".join(t.columns)) for name, t in self.sources.items()]
            yield from ("", Table(("source table", "columns"), tables))
        yield from ("", "To check that it fits your data, run this in that folder:")
        yield "  suture pipeline validate " + " ".join(f"--{role} {role.upper()}" for role in self.roles)


def import_pipeline(origin: str | PathLike[str], folder: str | PathLike[str], *, tag: str | None = None) -> Imported:
    """Imports an export, a pipeline's folder, or a git repository's `tag` into a new or empty folder."""
    origin, folder = fspath(origin), Path(folder).absolute()
    with _importing_into(folder) as work:
        fetched = _fetch(origin, tag, work)
        if not (fetched / PIPELINE_FILE).is_file():
            advice = "Give an export, or a folder or repository that has one at its top."
            raise PipelineError(Problem(f"it has no {PIPELINE_FILE}", without_login(origin), advice=advice))
        files = contents.files_to_share(PipelineDefinition(fetched))
        contents.copy_files(files, fetched, folder)
        pipeline = PipelineDefinition(folder)
        (folder / IGNORE_FILE).write_text(ignore_rules().lstrip(), "utf-8")
        update_ignore_rules(pipeline.folder, pipeline.files())
        return Imported(
            str(folder),
            **pipeline.file.model_dump(include={"name", "version", "license", "engine"}),
            files=files,
            python_steps={step.name: step.main_file for step in pipeline.project.steps if step.runs_code},
            roles=contents.needed_roles(pipeline),
            sources=contents.needed_tables(pipeline),
        )


@contextmanager
def _importing_into(folder: Path) -> Iterator[Path]:
    """Gives a work folder inside the empty destination. After a failure, the destination is restored."""
    existed = folder.exists()
    if existed and (not folder.is_dir() or any(folder.iterdir())):
        advice = "An import overwrites nothing, so choose a new folder."
        raise OutputError(Problem("it is there already, and is not an empty folder", str(folder), advice=advice))
    (folder / PRIVATE).mkdir(parents=True)
    try:
        yield folder / PRIVATE
        shutil.rmtree(folder / PRIVATE, ignore_errors=True)
    except BaseException:
        for path in list(folder.iterdir()) if existed else [folder]:
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
        raise


def _fetch(origin: str, tag: str | None, work: Path) -> Path:
    """Returns a folder that has the pipeline to import, after verifying any checksums."""
    path, unpacked = Path(origin), work / "files"
    if tag is not None:
        fetch_tag(origin, tag, work / "git", unpacked)
    elif _ANY_ADDRESS.match(origin):
        advice = "Give one with --tag, so that every site gets the same version."
        raise PipelineError(Problem("a repository is imported at a tag", without_login(origin), advice=advice))
    elif path.is_file():
        unpack(path, unpacked)
    elif path.is_dir():
        if (path / MANIFEST_FILE).is_file():
            verify(path, read_manifest((path / MANIFEST_FILE).read_bytes(), origin), origin)
        return path
    else:
        raise PipelineError(Problem("there is no such file or folder", origin, advice="Check the path."))
    return unpacked


_ANY_ADDRESS = re.compile(r"[\w+.-]{2,}:(?://|:)|[\w.]+@[\w.-]+:")
_URL = re.compile(r"(?:https|ssh|file)://[^-\s]|[\w.]+@\w[\w.-]*:(?!:)")
_SETTINGS = (f"core.hooksPath={os.devnull}", "core.fsmonitor=false", "transfer.fsckObjects=true", "gc.auto=0")
_KEPT_VARIABLES = ("GIT_SSH", "GIT_SSL", "GIT_ASKPASS", "GIT_CONFIG", "GIT_EXEC_PATH")
_PLAIN_FILES = (b"100644", b"100755")


def without_login(text: str) -> str:
    """Removes the login from URLs. The user name goes too, since it may be a token."""
    return re.sub(r"://\S*@", "://", text)


def fetch_tag(url: str, tag: str, store: Path, into: Path) -> None:
    """Writes a tag's files to `into`, using `store` as a bare repository. Links and submodules are skipped.

    Nothing is checked out, so no hook, filter or submodule can run.
    """
    label = without_login(url)
    if not _URL.match(url):
        if _ANY_ADDRESS.match(url) or not Path(url).is_dir():
            advice = "Give an https, ssh or file URL, or a repository's folder."
            raise PipelineError(Problem("Suture does not fetch from this kind of address", label, advice=advice))
        url = str(Path(url).resolve())
    if not re.fullmatch(r"\w[\w.+/-]*", tag):
        raise PipelineError(Problem(f"{tag!r} is not a tag's name", advice="Give one such as v1.2.0."))
    git = _Git(store, label)
    git.call("init", "--quiet", "--bare", "--template=")
    git.call("fetch", "--quiet", "--depth=1", "--no-tags", "--no-recurse-submodules", "--", url, f"refs/tags/{tag}")
    blobs: list[tuple[str, bytes, int]] = []
    for line in git.call("ls-tree", "-r", "-l", "-z", "FETCH_HEAD").split(b"\0")[:-1]:
        mode, _, key, digits = line.partition(b"\t")[0].split()
        name = line.partition(b"\t")[2].decode(errors="surrogateescape")
        if mode in _PLAIN_FILES and not contents.why_private(name):
            blobs.append((name, key, int(digits)))
    contents.check_size([size for _, _, size in blobs], label)
    contents.check_names((name for name, _, _ in blobs), label)
    with git.start("cat-file", "--batch") as reader:
        requests, answers = cast(IO[bytes], reader.stdin), cast(IO[bytes], reader.stdout)
        for name, key, size in blobs:
            requests.write(key + b"\n")
            requests.flush()
            answers.readline()
            (into / name).parent.mkdir(parents=True, exist_ok=True)
            (into / name).write_bytes(answers.read(size))
            answers.readline()


class _Git:
    def __init__(self, store: Path, label: str) -> None:
        self._store, self._label = store, label

    def start(self, *arguments: str) -> subprocess.Popen[bytes]:
        # Inside another repository's hook, git's variables would point at that repository.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("GIT_") or k.startswith(_KEPT_VARIABLES)}
        fixed = {"GIT_DIR": str(self._store), "GIT_ALLOW_PROTOCOL": "https:ssh:file", "GIT_TERMINAL_PROMPT": "0"}
        command = ["git", *(word for setting in _SETTINGS for word in ("-c", setting)), *arguments]
        try:
            pipe = subprocess.PIPE
            return subprocess.Popen(command, env=inherited | fixed, stdin=pipe, stdout=pipe, stderr=pipe)
        except FileNotFoundError:
            raise PipelineError(Problem("git is not installed", advice="Install it, or import a zip file.")) from None

    def call(self, *arguments: str) -> bytes:
        with self.start(*arguments) as process:
            output, errors = process.communicate()
        if process.returncode:
            problem = Problem("the tag could not be fetched", self._label, advice="Check the URL and the tag.")
            raise PipelineError(problem, epilogue=without_login(f"git said: {errors.decode(errors='replace')}"))
        return output
