"""A file or a folder of files, one table each. As a target, a folder holds Parquet files."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, unquote

from suture.engines.warehouse import Warehouse
from suture.files.inputs import Inputs, open_table
from suture.files.publish import Publisher
from suture.files.text import read_text
from suture.schema import ReadOptions, Source, table_name
from suture.stores.base import Publication, Published, TargetStore, file_stamp

STATE_FILE = "suture.json"


class Files(TargetStore):
    _publisher: Publisher

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self.location = str(self._path)

    @property
    def _inputs(self) -> Inputs:
        return Inputs([self._path] if self._path.exists() else [], ReadOptions())

    def tables(self) -> Sequence[str]:
        return self._inputs.tables()

    def open(self, table: str, options: ReadOptions, wanted: Collection[str] = ()) -> Source | None:
        location = self._inputs.locate(table) or self._inputs.locate(_file_name(table))
        return location and open_table(location, options, wanted)

    def stamp(self, table: str) -> str:
        location = self._inputs.locate(table)
        return f"{location.path.name} {file_stamp(location.path)}" if location else ""

    def version(self) -> str:
        return file_stamp(self._path / STATE_FILE, *self._inputs.files)

    @contextmanager
    def lock(self) -> Iterator[None]:
        with Publisher.open(self._path) as self._publisher:
            yield

    def published(self) -> Published:
        state = self._path / STATE_FILE
        # Names as scripts know them: the reader's own would turn ß into ss, and leave what was escaped.
        own = {table_name(f.name): unquote(f.stem).lower() for f in self._inputs.files if f.suffix == ".parquet"}
        return Published([own.get(name, name) for name in self.tables()], read_text(state) if state.exists() else None)

    def publish(self, warehouse: Warehouse, work: Path, publication: Publication) -> None:
        for name in publication.tables:
            if warehouse.columns("target", name) is not None:
                # A sealed engine can write only inside the run's work folder.
                file = work / "out" / _file_name(name)
                warehouse.export_table(name, file)
                shutil.move(file, self._publisher.new / file.name)
        (self._publisher.new / STATE_FILE).write_text(publication.state, "utf-8")
        self._publisher.publish({STATE_FILE, *map(_file_name, (*publication.tables, *publication.dropped))})


def _file_name(table: str) -> str:
    return (
        "".join(c if c.isalnum() or c in " _-" else quote(c, safe="").replace(".", "%2E") for c in table) + ".parquet"
    )
