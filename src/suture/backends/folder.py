"""A store that is a file or a folder of files, and the publisher that writes folders. A target folder holds Parquet.

A publisher replaces a set of files as one change, and leaves the folder's other files alone.
Several renames are not one change, so each name first becomes a link through `shown`, which points at the old files.
Turning `shown` to the new files switches them all at once, and the links are then swapped for the files themselves.
Whenever the process dies, readers see one whole result, and the next run finishes or undoes the swap. A file system
without links gets the renames alone, and the next run finishes them.
"""

import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Self
from urllib.parse import quote, unquote

from suture.backends.engine import HERE, Engine, Workers
from suture.backends.store import LocalStore, Publication, Published, Store, file_checksum, file_fingerprint
from suture.core.errors import InputError, OutputError, Problem
from suture.core.files import PRIVATE, add_ignore_rules, exclusive, replacing, rule_for, sync_to_disk
from suture.core.origins import is_tracking_table
from suture.core.schema import ReadOptions, Source
from suture.readers.formats import table_name
from suture.readers.formats.part_folders import PartFolder
from suture.readers.inputs import Inputs, Location, inputs_at, open_location
from suture.readers.text import read_text

_IGNORED_FOLDERS = (f"/{PRIVATE}/", "/replaced/", "/earlier/")
"""The folders of working files and of copies of earlier results, which git should ignore."""


class Publisher:
    """Write files into `new`, then `publish` them. `scratch` is for working files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._work = folder / PRIVATE / "work"
        self.new, self.scratch = self._work / "new", self._work / "scratch"
        self._old, self._shown, self._journal = self._work / "old", self._work / "shown", self._work / "journal.json"

    @classmethod
    @contextmanager
    def open(cls, folder: Path) -> Iterator[Self]:
        publisher = cls(folder)
        busy = Problem("another run is writing here", str(folder), advice="Wait for it, or choose another folder.")
        try:
            (folder / PRIVATE).mkdir(parents=True, exist_ok=True)
            with exclusive(folder / PRIVATE / "lock", busy):
                publisher._settle()
                try:
                    publisher.new.mkdir(parents=True)
                    # A killed run leaves this folder behind.
                    add_ignore_rules(publisher._work, ["*"])
                    publisher.scratch.mkdir(mode=0o700)
                    yield publisher
                finally:
                    publisher._settle()
        except OSError as error:
            what = f"cannot be written: {error.strerror or error}"
            raise OutputError(Problem(what, str(folder), advice="Any earlier result is still there.")) from None

    def publish(self, earlier: Collection[str], commit: Callable[[], None] = lambda: None) -> list[Path]:
        """Replaces the `earlier` result's files with the new ones. Returns copies of any other files in the way.

        `commit` publishes a part of the result that is kept elsewhere. It is called when only the switch is left to
        do, and if it fails, the earlier files stay.
        """
        names = sorted({*os.listdir(self.new), *earlier})
        if folder := next((self.folder / name for name in names if (self.folder / name).is_dir()), None):
            raise OutputError(Problem("a folder has the name of a result", str(folder), advice="Move it."))
        for file in self.new.iterdir():
            sync_to_disk(file)
        add_ignore_rules(self.folder, [*map(rule_for, sorted(os.listdir(self.new))), *_IGNORED_FOLDERS])
        moved = [self._move_aside(name) for name in names if name not in earlier and (self.folder / name).exists()]
        if self._keep_old(names):
            self._write_journal(names)
            for name in names:
                self._link(self.folder / name, self._shown.relative_to(self.folder) / name)
            commit()
            self._link(self._shown, Path(self.new.name))
        else:
            commit()
            self._write_journal(names)
        self._settle()
        return moved

    def _move_aside(self, name: str) -> Path:
        """Keeps a copy of a file that Suture did not make; the swap then replaces it with the rest."""
        kept, serial = self.folder / "replaced" / name, 1
        while kept.exists():
            serial += 1
            kept = self.folder / "replaced" / str(serial) / name
        kept.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(self.folder / name, kept)
        return kept

    def _keep_old(self, names: Collection[str]) -> bool:
        try:
            self._old.mkdir()
            for name in names:
                if (self.folder / name).exists():
                    os.link((self.folder / name).resolve(), self._old / name)
            self._shown.symlink_to(self._old.name, target_is_directory=True)
        except OSError:
            return False
        return True

    def _write_journal(self, names: Collection[str]) -> None:
        with replacing(self._journal) as temporary:
            temporary.write_text(json.dumps({name: (self.new / name).exists() for name in names}), "utf-8")
            sync_to_disk(temporary)

    def _link(self, link: Path, to: Path) -> None:
        # It is made in the work folder, so that a killed run leaves nothing among the results.
        temporary = self._work / "link"
        temporary.symlink_to(to, target_is_directory=link == self._shown)
        temporary.replace(link)

    def _settle(self) -> None:
        """Finishes or undoes an interrupted swap, so that no links remain, and clears the work folder."""
        if self._journal.exists():
            shown = self._work / self._shown.readlink() if self._shown.is_symlink() else self.new
            for name, in_new in json.loads(self._journal.read_text("utf-8")).items():
                file = self.folder / name
                if (shown / name).exists():
                    (shown / name).replace(file)
                elif not file.exists() or (shown == self.new and not in_new):
                    file.unlink(missing_ok=True)
            self._journal.unlink()
        with suppress(FileNotFoundError):
            shutil.rmtree(self._work)


STATE_FILE = "suture.json"
TRACKING_SUFFIX = ".parq"
"""The tracking tables are Parquet files too. With this ending, a program that reads `*.parquet` leaves them out."""


class Files(LocalStore):
    is_database = False
    _publisher: Publisher
    _listed: Inputs | None = None

    @property
    def _inputs(self) -> Inputs:
        return self._listed or inputs_at(self._path)

    @contextmanager
    def listed_once(self) -> Iterator[None]:
        before, self._listed = self._listed, self._inputs
        try:
            yield
        finally:
            self._listed = before

    def _locate(self, table: str) -> Location | None:
        if is_tracking_table(table) and (file := self._path / file_name(table)).exists():
            return Location(file)
        inputs = self._inputs
        return inputs.locate(table) or inputs.locate(file_name(table))

    def tables(self) -> Sequence[str]:
        return self._inputs.tables()

    def names(self) -> Collection[str]:
        inputs = self._inputs
        return {*inputs.tables(), *map(table_name, inputs.names)}

    def skipped(self) -> Mapping[str, bool]:
        ours = [STATE_FILE, *map(file_name, self._tracking_tables())]
        return self._inputs.passed_over([self._path / name for name in ours])

    def subfolders(self) -> Mapping[str, Store]:
        # A link to a folder above this one would bring in all that is beside it.
        return {
            path.name: Files(path) for path in self._inputs.subfolders if not self._path.is_relative_to(path.resolve())
        }

    def holds_any(self, names: Collection[str]) -> bool:
        try:
            return self._path.is_dir() and any(name in names for name in os.listdir(self._path))
        except OSError as error:
            raise InputError(Problem(f"cannot be read: {error.strerror}", self.label)) from None

    def _tracking_tables(self) -> list[str]:
        return tracking_tables_in(os.listdir(self._path) if self._path.is_dir() else ())

    def open(self, table: str, options: ReadOptions, wanted: Collection[str] = ()) -> Source | None:
        return self.open_for(HERE, table, options, wanted)

    @property
    def needs_workers(self) -> bool:
        return has_workbook(self._inputs)

    def open_for(
        self, workers: Workers, table: str, options: ReadOptions, wanted: Collection[str] = ()
    ) -> Source | None:
        self.check_reach(workers)
        location = self._locate(table)
        return location and open_file_for(workers, location, options, wanted)

    def dataset(self, table: str) -> tuple[str, str]:
        path, sheet, json_files = self._locate(table) or Location(self._path / file_name(table))
        if len(json_files) > 1 or (json_files and sheet):
            # A Bundle may be named after its patient.
            path, sheet = path.parent, sheet or table
        return "file", path.as_posix() + (f"/{sheet}" if sheet else "")

    def fingerprint(self, table: str) -> str:
        return table_fingerprint(self._locate(table))

    def files_of(self, table: str) -> Sequence[Path]:
        return _files_of(location) if (location := self._locate(table)) else ()

    def _count(self, table: str) -> int:
        from suture.readers.formats.parquet import parquet_file

        if not (file := self._path / file_name(table)).is_file():
            return super()._count(table)
        with parquet_file(file) as opened:
            return int(opened.metadata.num_rows)

    def checksums(self, tables: Collection[str]) -> dict[str, str]:
        return checksums_in(self._path, tables)

    def version(self) -> str:
        # The time of change is left out, since a publication that is killed and undone changes it but no content.
        files = [file.stat() for file in (self._path / STATE_FILE, *self._inputs.files) if file.exists()]
        return " ".join(f"{file.st_ino}:{file.st_size}:{file.st_mtime_ns}" for file in files)

    @contextmanager
    def lock(self) -> Iterator[None]:
        with Publisher.open(self._path) as self._publisher:
            yield

    def check_writers(self, workers: Workers) -> None:
        workers.check_shared(self._path)

    def check_names(self, tables: Collection[str]) -> None:
        inputs = self._inputs
        present = {path.name: path.is_dir() for path in (*inputs.files, *inputs.folders)}
        refuse_other_formats(present, tables, self.label)

    def published(self) -> Published:
        state, names = self._path / STATE_FILE, script_names(self.tables(), self._inputs.names)
        return Published([*names, *self._tracking_tables()], read_text(state) if state.exists() else None)

    def publish(self, engine: Engine, work: Path, publication: Publication) -> None:
        for file in exported(engine, work, publication.tables):
            _move(file, self._publisher.new / file.name, engine.workers)
        checksums = engine.workers.call(partial(checksums_in, self._publisher.new, publication.rebuilt))
        (self._publisher.new / STATE_FILE).write_text(publication.state_with(checksums), "utf-8")
        self._publisher.publish({STATE_FILE, *map(file_name, (*publication.tables, *publication.dropped))})


def checksums_in(folder: Path, tables: Collection[str]) -> dict[str, str]:
    found = {}
    for name in tables:
        with suppress(FileNotFoundError), (path := folder / file_name(name)).open("rb") as file:
            found[name] = file_checksum(file, path.stat().st_size)
    return found


def tracking_tables_in(files: Iterable[str]) -> list[str]:
    stems = (name.removesuffix(TRACKING_SUFFIX) for name in files if name.endswith(TRACKING_SUFFIX))
    return sorted(filter(is_tracking_table, stems))


def has_workbook(inputs: Inputs) -> bool:
    return any(Location(file).is_workbook for file in inputs.files)


def open_file_for(workers: Workers, location: Location, options: ReadOptions, wanted: Collection[str]) -> Source:
    """Opens a file. A workbook is opened by a worker, because finding its header means loading whole sheets."""
    if tracking_tables_in([location.path.name]):
        from suture.readers.formats.parquet import ParquetFile

        return ParquetFile(location.path, options)
    if workers is HERE or not location.is_workbook:
        return open_location(location, options, wanted)
    return workers.call(partial(open_location, location._replace(path=location.path.absolute()), options, wanted))


def exported(engine: Engine, work: Path, tables: Collection[str]) -> Iterator[Path]:
    """Writes each of these tables as a Parquet file. Names that are not tables or views are skipped."""
    for name in tables:
        if engine.columns("target", name) is not None:
            # A sealed engine can write only inside the run's work folder.
            file = work.absolute() / "out" / file_name(name)
            engine.export_table(name, file)
            yield file


def script_names(tables: Sequence[str], files: Collection[str]) -> list[str]:
    """Returns the names that scripts use. The reader's names would turn ß into ss, and keep the %XX escapes."""
    unescaped = {table_name(f): unquote(f.removesuffix(".parquet")).lower() for f in files if f.endswith(".parquet")}
    return [unescaped.get(name, name) for name in tables]


def refuse_other_formats(present: Mapping[str, bool], written: Collection[str], target: str) -> None:
    """Refuses to write a table that exists in another format. `present` says which names are folders of parts."""
    files = {table_name(file): file for file in map(file_name, written)}
    for name, is_folder in present.items():
        if (file := files.get(table_name(name))) and is_folder:
            what = f"its table {name} is a folder of parts, which a run can read but not write"
            raise OutputError(Problem(what, target, advice="Move that folder to the source, or write another table."))
        if file and file not in present:
            what = f"the run would write {file} beside {name}, which is the same table"
            raise OutputError(Problem(what, target, advice=f"Save that as {file}, or move it away."))


def table_fingerprint(location: Location | None) -> str:
    if location and location.json_files:
        # There may be thousands of them, and their names may be patients'.
        names = [file.name for file in location.json_files]
        return sha256(repr((names, file_fingerprint(*location.json_files))).encode()).hexdigest()
    return f"{location.path.name} {file_fingerprint(*_files_of(location))}" if location else ""


def _files_of(location: Location) -> list[Path]:
    path, _, json_files = location
    return [path / part for part in PartFolder.at(path).parts] if path.is_dir() else list(json_files or [path])


def _move(file: Path, to: Path, workers: Workers) -> None:
    try:
        file.rename(to)
    except OSError:
        workers.call(partial(shutil.copyfile, file, to), file.stat().st_size)
        file.unlink()


def file_name(table: str) -> str:
    stem = "".join(c if c.isalnum() or c in " _-" else quote(c, safe="").replace(".", "%2E") for c in table)
    return stem + (TRACKING_SUFFIX if is_tracking_table(table) else ".parquet")
