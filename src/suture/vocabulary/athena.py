"""Loads an ATHENA download into a DuckDB file, checks that every line became a row, and locates a bad line."""

import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date
from itertools import takewhile
from os import PathLike
from pathlib import Path
from threading import Event
from typing import NamedTuple

from suture.backends.duckdb.athena import VocabularyWriter, changes_since_load, writing_vocabulary
from suture.core.cdm import load_cdm
from suture.core.errors import InputError, OutputError, Problem, listed
from suture.core.schema import Column, Type, fold
from suture.readers.formats import table_name
from suture.vocabulary.athena_files import CPT4, SITE_MAP, TABLES, Member, candidate_files, find_members
from suture.vocabulary.model import Progress
from suture.vocabulary.workspace import workspace

# DuckDB opens a file with one of these extensions as data, not as a database.
_DATA_FILES = (".csv", ".tsv", ".json", ".parquet")


@dataclass(frozen=True)
class LoadedFile:
    file: str
    table: str
    lines: int
    """The file's lines, without the header and empty lines. Python counts them, as a check on DuckDB's row count."""
    rows: int
    already_loaded: int = 0
    """How many of the CPT4 file's concepts were skipped because CONCEPT.csv has them too."""


@dataclass(frozen=True)
class LoadedVocabulary:
    file: Path
    release: str | None
    files: Sequence[LoadedFile]
    tables: Mapping[str, int]
    notes: Sequence[str]
    seconds: float


def is_athena(path: str | PathLike[str]) -> bool:
    """Whether the path is a zip or folder with a CONCEPT file in ATHENA's form, which is tab-separated."""
    try:
        if not any(table_name(member.name) == "concept" for member in candidate_files(Path(path))):
            return False
    except InputError:
        return False
    try:
        head = next(find_members(Path(path))["concept"].text(), b"")
    except InputError:
        # It is a damaged download. Loading it will say what is wrong.
        return True
    header = head.lstrip().partition(b"\n")[0]
    return b"\t" in header and b'"' not in header


def load_vocabulary(
    athena: str | PathLike[str],
    file: str | PathLike[str],
    *,
    progress: Progress | None = None,
    only: Collection[str] = (*TABLES, SITE_MAP),
) -> LoadedVocabulary:
    """Loads an ATHENA zip or folder into the DuckDB `file`, all or nothing. Tables not in `only` stay empty."""
    started, target = time.monotonic(), Path(file).resolve()
    members = {name: member for name, member in find_members(Path(athena)).items() if member.table in only}
    layouts = {name: read_layout(member) for name, member in members.items()}
    _check_replaceable(target)
    with workspace(target) as work:
        with writing_vocabulary(work / "new.duckdb") as database:
            load = _Load(database, members, layouts, work, progress)
            files = load.all_files()
            names = (*TABLES, *(f.table for f in files))
            tables = {table: sum(f.rows for f in files if f.table == table) for table in names}
            release = database.value("SELECT vocabulary_version FROM vocabulary WHERE vocabulary_id = 'None'")
            notes = _notes(database, members, only)
            database.sign(tables)
        _check_replaceable(target)
        os.replace(work / "new.duckdb", target)
    return LoadedVocabulary(Path(file), release, files, tables, notes, time.monotonic() - started)


def _check_replaceable(file: Path) -> None:
    what = None
    if file.with_name(f"{file.name}.wal").exists():
        what = f"{file.name}.wal lies beside it, so another program has changes there that are not saved"
    elif file.exists():
        try:
            changed = changes_since_load(file) if file.is_file() and file.suffix.lower() not in _DATA_FILES else None
        except InputError as error:
            changed = None
            what = "another program has it open" if "lock" in str(error).replace(str(file), "") else None
        if changed is None:
            what = what or "it exists, and is not a vocabulary that Suture loaded"
        elif changed:
            what = f"since it was loaded, {listed(changed)} changed there, which a new load would destroy"
    if what:
        raise OutputError(Problem(what, str(file), advice="Choose another name, or move the file away."))


def _notes(database: VocabularyWriter, members: Mapping[str, Member], only: Collection[str]) -> list[str]:
    notes = []
    if absent := [table for table in TABLES if table in only and table not in members]:
        notes.append(f"The download has no file for {listed(absent)}; each is left empty.")
    if unnamed := database.number("SELECT count(*) FROM concept WHERE vocabulary_id = 'CPT4' AND concept_name IS NULL"):
        advice = "To name them, run the download's cpt script and load again."
        notes.append(f"{unnamed:,} CPT4 concepts have no name. {advice}")
    return notes


_BLANK = re.compile(rb"^[ \t]+$", re.MULTILINE)
_AS_DOWNLOADED = "Load the file as ATHENA sent it, not a copy that another program saved."


class AthenaLayout(NamedTuple):
    columns: Sequence[Column]
    """The columns, in the order that the file has them."""
    header_line: int
    date_format: str


def read_layout(member: Member) -> AthenaLayout:
    lines = next(member.text(), b"").decode().split("\n")
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()][:2]
    if not filled:
        raise InputError(Problem("it is empty, without even a header", member.name, advice="Download it again."))
    number, header = filled[0]
    expected, names = load_cdm("5.4").tables[member.table].columns, list(map(fold, header.split("\t")))
    if sorted(names) != sorted(expected):
        what, advice = f"its header should have the columns {listed(list(expected))}", _AS_DOWNLOADED
        if "row_change_type" in header.lower():
            what, advice = "it lists changes between two releases", "Download a whole vocabulary, not a delta."
        elif len(names) == 1 or '"' in header:
            what = "its header is not column names, unquoted and separated by tabs"
        if member.table == SITE_MAP:
            advice = "Move it out of the download, and add its mappings with `suture concepts import`."
        raise InputError(Problem(what, member.name, number, advice=advice))
    columns = [expected[name] for name in names]
    first_row = zip(columns, filled[-1][1].split("\t"), strict=False)
    dashed = any(column.type == "date" and "-" in cell for column, cell in first_row)
    return AthenaLayout(columns, number, "%Y-%m-%d" if dashed else "%Y%m%d")


_CHUNKS_WITHOUT_NUMPY = 32
"""NumPy counts faster, but importing it takes longer than counting a small file."""


class LineCount(NamedTuple):
    lines: int
    """The number of lines, not counting the header."""
    has_points: bool
    """Whether the file contains a full stop. If not, no id can have decimals, and the load skips that check."""


def count_lines(chunks: Iterable[bytes]) -> LineCount:
    ends, has_points, chunk = 0, False, b"\n"
    for number, chunk in enumerate(chunks):
        if number < _CHUNKS_WITHOUT_NUMPY:
            ends += chunk.count(b"\n")
        else:
            import numpy as np

            ends += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == ord("\n")))
        has_points = has_points or b"." in chunk
    return LineCount(ends - chunk.endswith(b"\n"), has_points)


def copied(chunks: Iterable[bytes], file: Path) -> Iterator[bytes]:
    with file.open("wb") as copy:
        for chunk in chunks:
            copy.write(chunk)
            yield chunk


def write_tidied(member: Member, file: Path) -> LineCount:
    """Copies the file as UTF-8 with one kind of line end and no empty rows, and counts the copy's lines."""
    tidied = (re.sub(rb"\n\n+", b"\n", _BLANK.sub(b"", chunk)).lstrip(b"\n") for chunk in member.text())
    return count_lines(copied(filter(None, tidied), file))


def first_fault(member: Member, layout: AthenaLayout) -> Problem | None:
    """Finds the first line that is not a valid row of its table, and says what is wrong with it."""
    dashes = "-" if "-" in layout.date_format else ""
    day = dashes.join(["[0-9]{4}", "[0-9]{2}", "[0-9]{2}"])
    kinds: dict[Type, tuple[str, Callable[[str], object], str]] = {
        "integer": (r"[+-]?[0-9]+", lambda cell: int(cell).to_bytes(8, signed=True), "a whole number"),
        "float": (r".+", float, "a number"),
        "date": (day, date.fromisoformat, f"a date, as 2099{dashes}12{dashes}31"),
    }
    for number, cells in _rows(member, layout):
        if len(cells) != len(layout.columns):
            what = f"it has {len(cells)} fields where the header has {len(layout.columns)}"
            return Problem(what, member.name, number, advice=f"The file may be cut short. {_AS_DOWNLOADED}")
        for column, cell in zip(layout.columns, cells, strict=True):
            if not cell and is_identifier(column):
                return Problem("it is empty", member.name, number, column.name, _AS_DOWNLOADED)
            if cell and column.type in kinds:
                pattern, parse, wanted = kinds[column.type]
                try:
                    parse(cell if re.fullmatch(pattern, cell.strip()) else "")
                except (ValueError, OverflowError):
                    return Problem(f"it is not {wanted}", member.name, number, column.name, _AS_DOWNLOADED)
    return None


def is_identifier(column: Column) -> bool:
    """Whether a cell of this column must be filled. Real releases leave some other required columns empty."""
    return column.required and column.name in _IDENTIFIERS


_IDENTIFIERS = (
    "concept_id",
    "concept_id_1",
    "concept_id_2",
    "ancestor_concept_id",
    "descendant_concept_id",
    "drug_concept_id",
    "vocabulary_id",
    "domain_id",
    "concept_class_id",
    "relationship_id",
    "source_code",
)


def _rows(member: Member, layout: AthenaLayout) -> Iterator[tuple[int, list[str]]]:
    lines = (line for chunk in member.text() for line in chunk[:-1].decode().split("\n"))
    for number, line in enumerate(lines, 1):
        if number > layout.header_line and line.strip(" \t"):
            yield number, line.split("\t")


@dataclass
class _Load:
    database: VocabularyWriter
    members: Mapping[str, Member]
    layouts: Mapping[str, AthenaLayout]
    work: Path
    progress: Progress | None

    def all_files(self) -> list[LoadedFile]:
        for table in TABLES:
            self._create(table)
        files = []
        with self._counting() as counted:
            for name, member in self.members.items():
                rows = self._load(name, counted[name]())
                added = self._merge_cpt4() if name == CPT4 else rows
                files.append(LoadedFile(member.name, member.table, rows, added, rows - added))
        return files

    @contextmanager
    def _counting(self) -> Iterator[dict[str, Callable[[], LineCount]]]:
        """Counts and unpacks the files in a background thread, while DuckDB loads those that are ready."""
        stopped = Event()

        def count(name: str) -> LineCount:
            chunks = takewhile(lambda _: not stopped.is_set(), self.members[name].chunks())
            return count_lines(chunks if self.members[name].is_plain else copied(chunks, self.work / name))

        with ThreadPoolExecutor(1) as pool:
            try:
                yield {name: pool.submit(count, name).result for name in self.members}
            finally:
                stopped.set()

    def _create(self, name: str) -> None:
        table = load_cdm("5.4").tables["concept" if name == CPT4 else name]
        self.database.create(replace(table, name=name), is_identifier)

    def _insert(self, name: str, file: Path, count: LineCount) -> int | None:
        sizes = [member.size + 1 for member in self.members.values()]
        position = list(self.members).index(name)

        def show(share: float) -> None:
            if self.progress:
                self.progress(self.members[name].name, (sum(sizes[:position]) + share * sizes[position]) / sum(sizes))

        show(0)
        self._create(name)
        layout = self.layouts[name]
        return self.database.insert(
            name, file, layout.columns, layout.date_format, count.has_points, self.progress and show
        )

    def _load(self, name: str, count: LineCount) -> int:
        member, layout, copy = self.members[name], self.layouts[name], self.work / name
        rows = self._insert(name, member.path if member.is_plain else copy, count)
        if rows != count.lines or layout.header_line > 1:
            count = write_tidied(member, copy)
            rows = self._insert(name, copy, count)
        copy.unlink(missing_ok=True)
        if rows != count.lines:
            what = f"only {rows or 0:,} of its {count.lines:,} lines could be read"
            fault = first_fault(member, layout) or Problem(what, member.name, advice="Download it again.")
            raise InputError(fault, epilogue="Nothing was loaded.")
        if member.table == "concept":
            self._check_ids(name)
        return count.lines

    def _check_ids(self, name: str) -> None:
        """Refuses a repeated concept id, which would duplicate rows in every join to the concept table."""
        query = f"SELECT concept_id FROM {name} GROUP BY 1 HAVING count(*) > 1 ORDER BY 1 LIMIT 1"
        if repeat := self.database.value(query):
            member, layout = self.members[name], self.layouts[name]
            position = [column.name for column in layout.columns].index("concept_id")
            lines = [number for number, cells in _rows(member, layout) if cells[position].strip() == str(repeat)]
            line = lines[1] if len(lines) > 1 else None
            fault = Problem(f"concept {repeat} is here a second time", member.name, line, advice="Keep one of them.")
            raise InputError(fault, epilogue="Nothing was loaded.")

    def _merge_cpt4(self) -> int:
        """Adds the CPT4 concepts that are missing. If ATHENA's cpt script was run, CONCEPT.csv has them already."""
        added = self.database.number(f"INSERT INTO concept SELECT * FROM {CPT4} ANTI JOIN concept USING (concept_id)")
        self.database.drop(CPT4)
        return added
