"""A folder in an S3 bucket. Its objects are downloaded to a private folder, and read like any other files.

S3 cannot change several objects at once. So a result is uploaded to a hidden folder, and then moved into place. A
journal is uploaded last. It shows that the result is complete, so the next run can finish an interrupted move.
"""

import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from pyarrow import ArrowInvalid, fs

from suture.backends.claims import claiming
from suture.backends.engine import HERE, Engine, Workers
from suture.backends.folder import (
    STATE_FILE,
    checksums_in,
    exported,
    file_name,
    open_file_for,
    refuse_other_formats,
    script_names,
    tracking_tables_in,
)
from suture.backends.s3_json import json_tables
from suture.backends.store import HasChanged, Publication, Published, Store, TargetStore, file_checksum
from suture.core.errors import InputError, OutputError, Problem, listed
from suture.core.files import replacing
from suture.core.schema import ReadOptions, Source
from suture.core.stored import Document
from suture.core.urls import Address
from suture.readers.formats import JSON, format_named, is_documentation, is_table_file, table_name
from suture.readers.formats.json.files import JsonFiles
from suture.readers.formats.part_folders import PartFolder
from suture.readers.inputs import Location, is_hidden

_STAGED, _CLAIMS, _JOURNAL = ".suture/pipeline", ".suture/claims", "journal.json"
_UNFINISHED = Document("the journal of an unfinished publication", error=OutputError, if_damaged="Restore the target.")
LARGEST_COPY = 5 * 10**9
"""S3 cannot copy a larger object on the server."""


class Bucket(TargetStore):
    publishes_atomically = False
    is_database = False

    def __init__(self, url: str) -> None:
        self.location, self._address = url, Address.parse(url)
        address, self.is_minio = self._address, self._address.scheme.startswith("minio")
        self._root = (address.path if self.is_minio else f"{address.host}/{address.path}").strip("/")
        endpoint = address.options.get("endpoint") or _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        if self.is_minio:
            endpoint = f"{address.scheme.partition('+')[2]}://{address.host}"
        has_half_a_login = bool(address.user) != bool(address.password)
        if not self._root or has_half_a_login or address.options.keys() - {"endpoint", "region"}:
            advice = "Write s3://BUCKET/FOLDER?endpoint=URL&region=NAME, or minio:USER:PASSWORD@URL/BUCKET/FOLDER."
            raise InputError(Problem("a bucket's URL is incomplete, or has an unknown option", advice=advice))
        region = address.options.get("region") or _variable("AWS_REGION", "AWS_DEFAULT_REGION")
        self._endpoint = endpoint
        if endpoint:
            # Many servers besides Amazon's refuse the trailing checksums that its client sends by default.
            os.environ.setdefault("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
        self._files = fs.S3FileSystem(
            access_key=address.user or None,
            secret_key=address.password,
            endpoint_override=endpoint,
            # Left without a region, the client would ask the cloud's metadata service for one.
            region=region or ("us-east-1" if endpoint else None),
            request_timeout=60,
        )

    def identity(self) -> str:
        return f"bucket {self._endpoint} {self._root}"

    @cached_property
    def _local(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="suture-")

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = self._address.scrubbed(str(error).splitlines()[0])
            advice = "Check the bucket, the endpoint and the keys."
            raise InputError(Problem(f"cannot be reached: {reason}", self.label, advice=advice)) from None

    def _entries(self, folder: str = "") -> dict[str, fs.FileInfo]:
        with self._translating():
            found = self._files.get_file_info(fs.FileSelector(f"{self._root}/{folder}", allow_not_found=True))
        # An object wins over a folder of its name.
        return {info.base_name: info for info in sorted(found, key=lambda info: info.is_file)}

    def objects(self, folder: str = "") -> dict[str, fs.FileInfo]:
        return {name: info for name, info in self._entries(folder).items() if info.is_file}

    def text(self, name: str) -> str:
        with self._translating(), self._files.open_input_file(f"{self._root}/{name}") as stream:
            return str(stream.read().decode())

    def fetch(self, files: Mapping[str, Path]) -> None:
        for name, file in files.items():
            self._download(name, file, None)

    def _download(self, name: str, file: Path, first_bytes: int | None) -> None:
        with (
            self._translating(),
            self._files.open_input_file(f"{self._root}/{name}") as stream,
            replacing(file) as partial_file,
            partial_file.open("wb") as copy,
        ):
            shutil.copyfileobj(BytesIO(stream.read(first_bytes)) if first_bytes else stream, copy, 2**24)

    def put(self, file: Path, name: str) -> None:
        with self._translating(), file.open("rb") as content:
            self._write(name, content)

    def _write(self, name: str, content: object) -> None:
        with self._files.open_output_stream(f"{self._root}/{name}", compression=None) as stream:
            stream.upload(content, 2**24)

    def copy(self, info: fs.FileInfo, name: str) -> None:
        with self._translating():
            if info.size <= LARGEST_COPY:
                self._files.copy_file(info.path, f"{self._root}/{name}")
                return
            with self._files.open_input_file(info.path) as content:
                self._write(name, content)

    def remove(self, info: fs.FileInfo) -> None:
        with self._translating():
            self._files.delete_file(info.path)

    @cached_property
    def _tables(self) -> dict[str, "_Table"]:
        """Finds the bucket's tables. An object without an extension counts, because Carrot writes them so."""
        tables, entries = {}, self._entries()
        for name, info in entries.items():
            if info.is_file and ("." not in name or is_table_file(name) or tracking_tables_in([name])):
                tables[name] = _Table({name: info})
            elif not info.is_file and name[0] != "." and (table := self._in_parts(name)).objects:
                tables[name] = table
        # A JSON file beside a table of the same name is taken to describe that table.
        taken = set(map(table_name, tables))
        in_json = {
            name: info
            for name, info in entries.items()
            if info.is_file and format_named(name) is JSON and table_name(name) not in taken
            if name != STATE_FILE and not is_hidden(name) and "\\" not in name
        }
        version = self._version_of(_fingerprint(in_json))
        found = json_tables(in_json, self._local_folder(version), self._download) if in_json else {}
        for name, files in found.items():
            objects = {path.name: entries[path.name] for path in files.paths}
            tables |= {} if table_name(name) in taken else {name: _Table(objects, json=files, json_version=version)}
        return tables

    def _version_of(self, fingerprint: str) -> str:
        return sha256(f"{self.identity()} {fingerprint}".encode()).hexdigest()[:16]

    def _local_folder(self, version: str, workers: Workers = HERE) -> Path:
        return (workers.folder or Path(self._local.name)) / version

    def _in_parts(self, name: str) -> "_Table":
        seen: dict[str, fs.FileInfo] = {}

        def listing(folder: str) -> dict[str, bool]:
            try:
                entries = {key: info for key, info in self._entries(f"{name}/{folder}").items() if key}
            except InputError as error:
                # A folder that this login may not list is skipped, unless it is a partition of a table.
                if folder or "ACCESS_DENIED" not in str(error):
                    raise
                return {}
            seen.update({folder + key: info for key, info in entries.items()})
            return {key: not info.is_file for key, info in entries.items()}

        folder = PartFolder(name, listing)
        return _Table({f"{name}/{part}": seen[part] for part in folder.parts}, folder)

    def _forget(self) -> None:
        vars(self).pop("_tables", None)
        vars(self).pop("_etags", None)

    def tables(self) -> Sequence[str]:
        names = (name for name in self._tables if not tracking_tables_in([name]) and not self._is_documentation(name))
        return list(dict.fromkeys(map(table_name, names)))

    def _is_documentation(self, name: str) -> bool:
        return not self._tables[name].folder and is_documentation(name)

    def names(self) -> Collection[str]:
        return {table_name(name) for name in self._tables}

    def subfolders(self) -> Mapping[str, Store]:
        names = (name for name, info in self._entries().items() if not info.is_file and name not in self._tables)
        return {name: self._below(name) for name in sorted(names) if name and not is_hidden(name)}

    def _below(self, name: str) -> "Bucket":
        # A copy shares the client, and so its connections.
        below = object.__new__(Bucket)
        vars(below).update(vars(self), _root=f"{self._root}/{name}")
        below._forget()
        return below

    def __reduce__(self) -> tuple[object, ...]:
        return Bucket, (self.location,), {"_root": self._root}

    def holds_any(self, names: Collection[str]) -> bool:
        return any(name in names for name in self._entries())

    def skipped(self) -> Mapping[str, bool]:
        entries = {name: not info.is_file for name, info in self._entries().items() if name and not is_hidden(name)}
        tables = {name for name, table in self._tables.items() if not (table.json or self._is_documentation(name))}
        tables.update(*(table.objects for table in self._tables.values() if table.json))
        others = {name: entries[name] for name in sorted(entries.keys() - tables - {STATE_FILE})}
        for name, table in self._tables.items():
            others |= {f"{name}/{file}": False for file in (table.folder.others if table.folder else ())}
        return others

    def _locate(self, table: str) -> str | None:
        names = [name for name in self._tables if table_name(name) in (table_name(table), table_name(file_name(table)))]
        if len(names) > 1:
            what = f"the table '{table}' may be any of {listed(names)}"
            raise InputError(Problem(what, self.label, advice="Keep one."))
        return next(iter(names), None)

    def open(self, table: str, options: ReadOptions, wanted: Collection[str] = ()) -> Source | None:
        return self.open_for(HERE, table, options, wanted)

    def open_for(
        self, workers: Workers, table: str, options: ReadOptions, wanted: Collection[str] = ()
    ) -> Source | None:
        self.check_reach(workers)
        if (name := self._locate(table)) is None:
            return None
        objects, folder, json, json_version = self._tables[name]
        if outside := next((key for key in objects if ".." in key.replace("\\", "/").split("/")), None):
            raise InputError(Problem(f"{outside} cannot be a file's name", self.label, advice="Rename it."))
        if folder:
            folder.check()
        local = self._local_folder(json_version or self._version_of(self.fingerprint(table)), workers)
        if missing := {key: local / key for key in objects if not (local / key).exists()}:
            workers.call(partial(self.fetch, missing), sum(objects[key].size for key in missing))
        paths = tuple(local / key for key in objects)
        location = Location(paths[0], json.resource_type, paths) if json else Location(local / name)
        return open_file_for(workers, location, options, wanted)

    def dataset(self, table: str) -> tuple[str, str]:
        bucket, _, key = f"{self._root}/{self._locate(table) or file_name(table)}".partition("/")
        return f"s3://{bucket}", key

    def fingerprint(self, table: str) -> str:
        name = self._locate(table)
        found = _fingerprint(self._tables[name].objects) if name else ""
        # A table in JSON may have thousands of objects, and their names may be patients'.
        return sha256(found.encode()).hexdigest() if name and self._tables[name].json else found

    def contents(self, table: str, workers: Workers) -> str | None:
        """Returns the objects' ETags, which the server changes with their content."""
        objects = self._tables[name].objects.values() if (name := self._locate(table)) else ()
        tags = list(map(self._etag, objects))
        return " ".join(tags) if all(tags) else None

    def _etag(self, info: fs.FileInfo) -> str:
        if info.path not in (known := vars(self).setdefault("_etags", {})):
            # Given the path alone, the client asks the server for the object's headers.
            with self._translating(), self._files.open_input_file(info.path) as stream:
                known[info.path] = stream.metadata().get("ETag", b"").decode()
        return str(known[info.path])

    def watch(self, table: str) -> HasChanged:
        before = self.fingerprint(table), self.contents(table, HERE)

        def has_changed() -> bool:
            self._forget()
            return (self.fingerprint(table), self.contents(table, HERE)) != before

        return has_changed

    def is_empty(self, table: str) -> bool:
        rows = self._rows_in_footer(table)
        return super().is_empty(table) if rows is None else not rows

    def _count(self, table: str) -> int:
        rows = self._rows_in_footer(table)
        return super()._count(table) if rows is None else rows

    def checksums(self, tables: Collection[str]) -> dict[str, str]:
        present, found = self.objects(), {}
        for name in (name for name in tables if file_name(name) in present):
            with self._translating(), self._files.open_input_file(present[file_name(name)].path) as stream:
                found[name] = file_checksum(stream, stream.size())
        return found

    def _rows_in_footer(self, table: str) -> int | None:
        """Reads the row count from the footer of a Parquet object, without downloading the object."""
        if (name := self._locate(table)) is None or not name.endswith(".parquet") or self._tables[name].folder:
            return None
        from pyarrow import parquet

        with suppress(ArrowInvalid), self._translating(), self._files.open_input_file(f"{self._root}/{name}") as stream:
            return int(parquet.read_metadata(stream).num_rows)
        return None

    @contextmanager
    def lock(self) -> Iterator[None]:
        with claiming(self, self.identity(), self._busy()) as self._renew_claim:
            self.has_finished_publishing = self._settle()
            yield

    def claims(self) -> dict[str, float]:
        return {name: info.mtime_ns / 1e9 for name, info in self.objects(_CLAIMS).items()}

    def write_claim(self, name: str) -> None:
        with self._translating():
            self._write(f"{_CLAIMS}/{name}", BytesIO(b"A run of Suture is writing this folder.\n"))

    def remove_claim(self, name: str) -> None:
        if claim := self.objects(_CLAIMS).get(name):
            self.remove(claim)

    def published(self) -> Published:
        state = self.text(STATE_FILE) if STATE_FILE in self.objects() else None
        return Published([*script_names(self.tables(), self._tables), *tracking_tables_in(self._tables)], state)

    def version(self) -> str:
        # The times of objects are in whole seconds on some servers, but each run leaves another state.
        self._forget()
        fingerprints = [_fingerprint(table.objects) for table in self._tables.values() if not table.folder]
        return sha256(repr((self.published().state, sorted(fingerprints))).encode()).hexdigest()[:16]

    def check_names(self, tables: Collection[str]) -> None:
        refuse_other_formats({name: bool(table.folder) for name, table in self._tables.items()}, tables, self.label)

    def publish(self, engine: Engine, work: Path, publication: Publication) -> None:
        checksums: dict[str, str] = {}
        for name in publication.tables:
            for file in exported(engine, work, [name]):
                if name in publication.rebuilt:
                    job = partial(checksums_in, file.parent, [name])
                    checksums |= engine.workers.call(job, file.stat().st_size)
                self.stage(file, file.name, engine.workers)
                file.unlink()
        self._stage_text(STATE_FILE, publication.state_with(checksums))
        self.commit(dropped=[*map(file_name, publication.dropped)], last=STATE_FILE)

    def stage(self, file: Path, name: str, workers: Workers) -> None:
        """With the lock held, sends a file to the hidden folder. `commit` then moves it into place."""
        workers.call(partial(self.put, file, f"{_STAGED}/{name}"), file.stat().st_size)

    def _stage_text(self, name: str, text: str) -> None:
        with self._translating():
            self._write(f"{_STAGED}/{name}", BytesIO(text.encode()))

    def commit(self, dropped: Collection[str], last: str) -> None:
        """Removes the `dropped` objects and moves the staged ones into place, ending with the one named `last`."""
        self._renew_claim()
        self._stage_text(_JOURNAL, _UNFINISHED.dumps({"dropped": sorted(dropped), "last": last}))
        self._settle()

    def _settle(self) -> bool:
        """Moves an uploaded result into place and returns True if it is complete, and deletes it if it is not."""
        staged, last = self.objects(_STAGED), STATE_FILE
        if _JOURNAL in staged:
            journal, present = _UNFINISHED.read(self.text(f"{_STAGED}/{_JOURNAL}"), dict, self.label), self.objects()
            for name in present.keys() & journal["dropped"]:
                self.remove(present[name])
            last = journal.get("last", last)
        for name in sorted(staged, key=lambda name: (name == _JOURNAL, name == last, name)):
            if _JOURNAL in staged and name != _JOURNAL:
                self.copy(staged[name], name)
            self.remove(staged[name])
        self._forget()
        return _JOURNAL in staged


class _Table(NamedTuple):
    objects: Mapping[str, fs.FileInfo]
    """The table's objects, by their paths in the bucket's folder."""
    folder: PartFolder | None = None
    json: JsonFiles | None = None
    json_version: str = ""
    """Names the local folder that all the tables in JSON share, since a Bundle has rows of many."""


def _fingerprint(objects: Mapping[str, fs.FileInfo]) -> str:
    return " ".join(f"{name} {info.size}:{info.mtime_ns}" for name, info in objects.items())


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)
