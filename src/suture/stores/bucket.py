"""A folder in an S3 bucket. Its objects are fetched into a private folder, and read as any files are."""

import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from pyarrow import fs

from suture.address import Address
from suture.errors import InputError, Problem, listed
from suture.files.inputs import open_table
from suture.schema import TABLE_EXTENSION, ReadOptions, Source, table_name
from suture.stores.base import Store

LARGEST_COPY = 5 * 10**9
"""S3 copies no larger object by itself."""


class Bucket(Store):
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

    @cached_property
    def _local(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="suture-")

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = self._address.scrubbed(str(error).splitlines()[0])
            advice = "Check the bucket, the endpoint and the keys."
            raise InputError(Problem(f"cannot be reached: {reason}", self.label, advice=advice)) from None

    def objects(self, folder: str = "") -> dict[str, fs.FileInfo]:
        with self._reaching():
            found = self._files.get_file_info(fs.FileSelector(f"{self._root}/{folder}", allow_not_found=True))
        return {info.base_name: info for info in found if info.is_file}

    def fetch(self, name: str, file: Path) -> None:
        with self._reaching(), self._files.open_input_file(f"{self._root}/{name}") as stream, file.open("wb") as copy:
            shutil.copyfileobj(stream, copy, 2**24)

    def put(self, file: Path, name: str) -> None:
        with self._reaching(), file.open("rb") as content:
            self._write(name, content)

    def _write(self, name: str, content: object) -> None:
        with self._files.open_output_stream(f"{self._root}/{name}", compression=None) as stream:
            stream.upload(content, 2**24)

    def copy(self, info: fs.FileInfo, name: str) -> None:
        with self._reaching():
            if info.size <= LARGEST_COPY:
                self._files.copy_file(info.path, f"{self._root}/{name}")
                return
            with self._files.open_input_file(info.path) as content:
                self._write(name, content)

    def remove(self, info: fs.FileInfo) -> None:
        with self._reaching():
            self._files.delete_file(info.path)

    @cached_property
    def _tables(self) -> dict[str, fs.FileInfo]:
        """Carrot's objects have no extension."""
        return {name: info for name, info in self.objects().items() if "." not in name or TABLE_EXTENSION.search(name)}

    def tables(self) -> Sequence[str]:
        return list(dict.fromkeys(map(table_name, self._tables)))

    def _locate(self, table: str) -> fs.FileInfo | None:
        names = [name for name in self._tables if table_name(name) == table_name(table)]
        if len(names) > 1 and table not in names:
            raise InputError(
                Problem(f"the table '{table}' may be any of {listed(names)}", self.label, advice="Keep one.")
            )
        return self._tables[table if table in names else names[0]] if names else None

    def open(self, table: str, options: ReadOptions, wanted: Collection[str] = ()) -> Source | None:
        if (info := self._locate(table)) is None:
            return None
        file = Path(self._local.name, Path(info.base_name).name)
        if not file.exists() or file.stat().st_size != info.size:
            self.fetch(info.base_name, file)
        return open_table(file, options, wanted)

    def stamp(self, table: str) -> str:
        info = self._locate(table)
        return f"{info.base_name} {info.size}:{info.mtime_ns}" if info else ""


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)
