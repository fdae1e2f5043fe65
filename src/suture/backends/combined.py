"""A source whose tables are in several places: those that it is bound to, and the subfolders below them.

A table has its own name, such as `patients`, and also a full name that starts with its place, `hosp_patients`.
Where the short name could mean two tables, only the full names are used.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from suture.backends.engine import HERE, Workers
from suture.backends.store import HasChanged, Store
from suture.backends.subfolders import FolderTree, Place
from suture.core.errors import InputError, Problem, listed
from suture.core.schema import ReadOptions, Source, fold
from suture.core.urls import Address, is_url, one_binding
from suture.readers.formats import table_name
from suture.readers.table import TextTable

_MANY_FOLDERS = 5


def full_name(path: str) -> str:
    """Returns the full name of the table at a relative path: `hosp/patients.csv` gives `hosp_patients`."""
    *folders, file = path.replace("\\", "/").split("/")
    return "_".join([*(re.sub(r"[^\w*]+", "_", fold(folder)) for folder in folders), table_name(file)])


def _path_of(store: Store) -> tuple[str, ...]:
    """Spells a bound place as a path. A database is like a folder, and a file of data stands for its folder."""
    if is_url(store.location):
        address = Address.parse(store.location)
        return tuple(filter(None, [address.host, *address.path.split("/"), address.options.get("schema")]))
    path = Path(store.location)
    return (path.with_suffix("") if store.is_database else path if path.is_dir() else path.parent).parts[1:]


def _as_places(stores: Sequence[Store]) -> list[Place]:
    """Gives each of several places the shortest end of its path that no other has."""
    if len(stores) == 1:
        return [Place("", stores[0])]
    paths = [tuple(map(fold, _path_of(store))) for store in stores]

    def ending(path: tuple[str, ...]) -> str:
        lengths = (n for n in range(1, len(path)) if all(other[-n:] != path[-n:] for other in set(paths) - {path}))
        return "".join(f"{part}/" for part in path[-next(lengths, len(path)) :])

    return [Place(ending(path), store) for path, store in zip(paths, stores, strict=True)]


class _Table(NamedTuple):
    place: Place
    name: str
    """What its own store calls it."""

    @property
    def path(self) -> str:
        return self.place.path + self.name

    @property
    def full_name(self) -> str:
        return full_name(self.place.path) + self.name


def _with_folder(problem: Problem, path: str, table: str) -> Problem:
    """Readers name a file without its folder."""
    return problem._replace(file=path + problem.file) if problem.file and table_name(problem.file) == table else problem


class CombinedSource(Store):
    """Gives each table a name, and leaves all else to the store that holds the table."""

    is_database = False

    def __init__(self, stores: Sequence[Store]) -> None:
        self._bound = _as_places(stores)
        self._only = stores[0] if len(stores) == 1 else None
        """A source's only bound place. Its own tables always keep their names."""
        self.location = one_binding(store.location for store in stores)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ([store for _, store in self._bound],)

    @cached_property
    def _trees(self) -> list[FolderTree]:
        seen = {store.identity() for _, store in self._bound if not store.is_database}
        return [FolderTree(place, seen) for place in self._bound]

    @cached_property
    def _subfolders(self) -> list[Place]:
        return [place for tree in self._trees for place in tree.subfolders]

    @property
    def _sharing_names(self) -> list[Place]:
        """The places whose tables may have to do without their short names."""
        return self._subfolders if self._only else [*self._bound, *self._subfolders]

    @cached_property
    def _named(self) -> Mapping[str, list[_Table]]:
        """Maps each name that may mean a table of those places to all the tables that it may mean."""
        kept = set(self._only.names() if self._only and self._subfolders else ())
        # An earlier delivery's files must not stand in for those that this one lacks.
        copies, named = tuple(path for tree in self._trees for path in tree.other_deliveries()), defaultdict(list)
        for place in self._sharing_names:
            for table in (_Table(place, name) for name in place.store.names()):
                names = [table.full_name] if place.path.startswith(copies) else [table.full_name, table.name]
                for name in set(map(table_name, names)) - kept:
                    named[name].append(table)
        return dict(named)

    def _means(self, name: str, table: _Table) -> bool:
        return self._named.get(table_name(name)) == [table]

    @cached_property
    def _shortest_names(self) -> Mapping[_Table, str | None]:
        """Maps each table of those places to its shortest name, or to None if no name means it alone."""
        tables = (_Table(place, name) for place in self._sharing_names for name in place.store.tables())
        return {t: next((name for name in (t.name, t.full_name) if self._means(name, t)), None) for t in tables}

    def _find(self, name: str) -> _Table:
        """Leaves an unknown name to the first place, which may know another spelling or else has no such table."""
        tables = self._named.get(table_name(name)) or [_Table(self._bound[0], name)]
        if len(tables) > 1:
            names = [table.full_name for table in tables if self._means(table.full_name, table)]
            advice = f"Use its full name: {listed(names)}." if names else "Rename all but one."
            what = f"the table '{name}' may be any of {listed([table.path for table in tables])}"
            raise InputError(Problem(what, self.label, advice=advice))
        return tables[0]

    def tables(self) -> Sequence[str]:
        names = (name for table, name in self._shortest_names.items() if name and table.name not in self._recurring)
        return [*(self._only.tables() if self._only else ()), *names]

    @cached_property
    def _recurring(self) -> Mapping[str, int]:
        """Counts the tables that many subfolders have. They are not listed, as a folder may have a patient's name."""
        counts = Counter(table.name for table in self._shortest_names if table.place not in self._bound)
        return {name: count for name, count in counts.items() if count >= _MANY_FOLDERS}

    def names(self) -> Collection[str]:
        return [*(self._only.names() if self._only else ()), *self._named]

    def listed_name(self, table: str) -> str:
        tables = self._named.get(table_name(table), [])
        return (len(tables) == 1 and self._shortest_names.get(tables[0])) or table

    def holder_of(self, table: str) -> Store:
        return self._find(table).place.store

    def open(self, table: str, options: ReadOptions, wanted: Collection[str] = ()) -> Source | None:
        return self.open_for(HERE, table, options, wanted)

    def open_for(
        self, workers: Workers, table: str, options: ReadOptions, wanted: Collection[str] = ()
    ) -> Source | None:
        (path, store), name = self._find(table)
        try:
            source = store.open_for(workers, name, options, wanted)
        except InputError as error:
            error.problems = tuple(_with_folder(problem, path, name) for problem in error.problems)
            raise
        if isinstance(source, TextTable):
            source.origin = f"{source.origin} in {path[:-1]}" if store.is_database else path + source.origin
        return source

    @property
    def needs_workers(self) -> bool:
        return any(store.needs_workers for _, store in (*self._bound, *self._subfolders))

    def dataset(self, table: str) -> tuple[str, str]:
        (_, store), name = self._find(table)
        return store.dataset(name)

    def fingerprint(self, table: str) -> str:
        (path, store), name = self._find(table)
        return path + store.fingerprint(name)

    def watch(self, table: str) -> HasChanged:
        (_, store), name = self._find(table)
        return store.watch(name)

    def contents(self, table: str, workers: Workers) -> str | None:
        (_, store), name = self._find(table)
        return store.contents(name, workers)

    def files_of(self, table: str) -> Sequence[Path]:
        (_, store), name = self._find(table)
        return store.files_of(name)

    def row_counts(self, tables: Collection[str]) -> dict[str, int]:
        found, counts = {table: self._find(table) for table in tables}, dict[str, int]()
        for place in {table.place for table in found.values()}:
            asked = {table.name: name for name, table in found.items() if table.place == place}
            counts |= {asked[name]: rows for name, rows in place.store.row_counts(asked).items()}
        return counts

    @contextmanager
    def snapshot(self, in_place: Store | None = None) -> Iterator[None]:
        """Takes a snapshot of each database. No engine reads a combined source in place."""
        with ExitStack() as snapshots:
            for _, store in self._bound:
                snapshots.enter_context(store.snapshot())
            yield

    @contextmanager
    def listed_once(self) -> Iterator[None]:
        with ExitStack() as listings:
            for _, store in (*self._bound, *self._subfolders):
                listings.enter_context(store.listed_once())
            yield

    def passed_over(self) -> list[str]:
        with_tables = {table.place.path for table in self._shortest_names}
        notes = [note for tree in self._trees for note in tree.passed_over(with_tables)]
        if unnamed := [table.path for table, name in self._shortest_names.items() if name is None]:
            notes.append(f"These tables must be renamed to be read, since others have their names: {listed(unnamed)}.")
        if recurring := [f"{name} ({count:,} folders)" for name, count in self._recurring.items()]:
            notes.append(
                f"Many subfolders have these tables, so each is read only if a step names it: {listed(recurring)}."
            )
        return notes
