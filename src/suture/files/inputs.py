"""Finds tables among the files and folders that a user names, and opens each with its format's reader."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from suture.errors import InputError, Problem, listed
from suture.files.part_folders import PartFolder
from suture.files.table import FileTable, TextTable
from suture.schema import TABLE_EXTENSION, ReadOptions, table_name

_WORKBOOKS = (".xlsx", ".xlsm")


class Location(NamedTuple):
    path: Path
    sheet: str | None = None

    @property
    def is_workbook(self) -> bool:
        return self.path.suffix.strip().lower() in _WORKBOOKS


def open_table(location: Location | Path, options: ReadOptions, wanted: Collection[str] = ()) -> FileTable:
    """The table in a file. The `wanted` columns, where known, settle which line is the header."""
    path, sheet = location if isinstance(location, Location) else (location, None)
    if not path.is_file():
        raise InputError(Problem("there is no such file", str(path)))
    suffix = path.suffix.strip().lower()
    if suffix in _WORKBOOKS:
        from suture.files.workbook import WorkbookSheet

        return WorkbookSheet(path, options, wanted, sheet)
    if suffix in (".parquet", ".pq"):
        from suture.files.parquet import ParquetFile

        return ParquetFile(path, options)
    if suffix in (".sas7bdat", ".xpt"):
        from suture.files.sas import SasFile

        return SasFile(path, options)
    from suture.files.delimited import DelimitedFile

    return DelimitedFile(path, options, wanted)


def open_location(location: Location, options: ReadOptions, wanted: Collection[str] = ()) -> TextTable:
    if not location.path.is_dir():
        return open_table(location, options, wanted)
    from suture.files.parts import open_parts

    return open_parts(location.path, options)


class Inputs:
    """The tables in some files and folders: one a file or folder of parts, and one for each sheet of a workbook."""

    def __init__(self, paths: Iterable[Path], options: ReadOptions) -> None:
        self.options = options
        self._files: dict[str, list[Path]] = defaultdict(list)
        for file in {file.resolve(): file for path in paths for file in _files_in(path)}.values():
            self._files[table_name(file.name)].append(file)

    @property
    def files(self) -> list[Path]:
        return [path for paths in self._files.values() for path in paths if not path.is_dir()]

    @property
    def folders(self) -> list[Path]:
        """Those that each hold one table in parts."""
        return [path for paths in self._files.values() for path in paths if path.is_dir()]

    @property
    def names(self) -> list[str]:
        return [path.name for paths in self._files.values() for path in paths]

    def tables(self) -> list[str]:
        """Every table's name. A workbook of several sheets stands for its sheets."""
        names: list[str] = []
        for name, files in self._files.items():
            sheets = _sheet_names(files[0])
            names += map(table_name, sheets) if len(sheets) > 1 else [name]
        return list(dict.fromkeys(names))

    def locate(self, name: str) -> Location | None:
        found = [Location(path) for path in self._files.get(table_name(name), ())] or self._sheets(name)
        if len(found) > 1:
            found = [own for own in found if own.path.name == name and own.path.is_file()] or found
        if len(found) > 1:
            what = f"the table '{name}' may be any of {listed([str(location.path) for location in found])}"
            raise InputError(Problem(what, advice="Keep one of them among the inputs."))
        return found[0] if found else None

    def open(self, name: str, wanted: Collection[str] = ()) -> TextTable | None:
        """The table of that name, or None if there is none."""
        location = self.locate(name)
        return location and open_location(location, self.options, wanted)

    def _sheets(self, name: str) -> list[Location]:
        sheets = (Location(file, sheet) for file in self.files for sheet in _sheet_names(file))
        return [location for location in sheets if table_name(str(location.sheet)) == table_name(name)]


def _sheet_names(path: Path) -> list[str]:
    if path.suffix.lower() not in _WORKBOOKS:
        return []
    from suture.files.workbook import sheet_names

    return sheet_names(path)


def _files_in(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    try:
        if is_one_table(path):
            return [Path(os.path.abspath(path))]
        # Names that start with a dot or "~$" are other programs' lock and metadata files.
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith((".", "~$")))
    except OSError as error:
        raise InputError(Problem(f"cannot be read: {error.strerror}", str(path), advice="Check the path.")) from None
    return list(filter(_is_table, entries))


def is_one_table(folder: Path) -> bool:
    found = PartFolder.at(folder)
    return bool(found.parts and not found.others)


def _is_table(entry: Path) -> bool:
    if entry.is_file():
        return bool(TABLE_EXTENSION.search(entry.name.strip()))
    try:
        return bool(PartFolder.at(entry).parts)
    except OSError:
        return False
