"""Finds the subfolders of a folder or a bucket that belong to a source, and says which it passed over."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from suture.backends.folder import STATE_FILE
from suture.backends.store import Store
from suture.core import limits
from suture.core.errors import InputError, listed
from suture.core.files import PRIVATE
from suture.readers.inputs import MOST_NAMED, passed_over_notes

NOT_SOURCE_DATA = {PRIVATE, STATE_FILE, "ledger.json", "pipeline.yaml", "pyvenv.cfg"}
"""A subfolder with one of these is a target, the output of `run map`, a pipeline or a Python environment."""
_PIPELINES_OWN = {"ledger", "mappings"}
"""The subfolders in which Suture keeps tables of its own, if the source is a pipeline's folder."""
_IN_ATHENA = {"CONCEPT_RELATIONSHIP.csv", "CONCEPT_RELATIONSHIP.csv.gz"}


class Place(NamedTuple):
    path: str
    """Its path within the source, ending in a slash. It is empty for a source's only bound place."""
    store: Store


def _below(place: Place) -> list[Place]:
    return [Place(f"{place.path}{name}/", store) for name, store in place.store.subfolders().items()]


class FolderTree:
    """A bound place and the subfolders below it, which are found level by level."""

    def __init__(self, top: Place, seen: set[str]) -> None:
        """`seen` has the identities of the folders that are searched already. This tree adds its own."""
        self.top, self._seen = top, seen
        self.subfolders: list[Place] = []
        """Those that have something to read. The others are not listed again, since they may hold many images."""
        self._searched: list[Place] = []
        self._unsearched: dict[str, list[str]] = defaultdict(list)
        self._ours = {f"{top.path}{name}/" for name in _PIPELINES_OWN} if top.store.holds_any({"pipeline.yaml"}) else ()
        level, depth = _below(top), 1
        while level:
            if len(self._searched) + len(level) > limits.SUBFOLDERS:
                # After a part of the search, a name could seem to mean one table when it does not.
                self._searched, self.subfolders = [], []
                paths = [path.removesuffix("/") for path, _ in _below(top)]
                self._unsearched = {f"there are more than {limits.SUBFOLDERS:,} in all": paths}
                return
            level, depth = [below for place in level for below in self._search(place, depth)], depth + 1

    def _search(self, place: Place, depth: int) -> list[Place]:
        """Takes a subfolder in unless there is a reason not to, and returns the folders to search next."""
        if reason := self._reason_to_skip(place, depth):
            self._unsearched[reason].append(place.path.removesuffix("/"))
            return []
        self._seen.add(place.store.identity())
        self._searched.append(place)
        with place.store.listed_once():
            if place.store.names():
                self.subfolders.append(place)
            return _below(place)

    def _reason_to_skip(self, place: Place, depth: int) -> str | None:
        if depth > limits.FOLDER_DEPTH:
            return f"they are more than {limits.FOLDER_DEPTH} levels down"
        if place.store.identity() in self._seen:
            return "the source has them under another name"
        if place.path.split("/")[-2].startswith("_"):
            return "their names start with _"
        try:
            if place.path in self._ours or place.store.holds_any(NOT_SOURCE_DATA):
                return "they hold a pipeline, its results or a Python environment"
            if place.store.holds_any(_IN_ATHENA) and "person" not in place.store.tables():
                return "they hold a vocabulary from ATHENA"
        except InputError:
            return "they cannot be read"
        return None

    def other_deliveries(self) -> tuple[str, ...]:
        """Returns the paths of the subfolders that repeat a table of the top, as an earlier delivery would."""
        at_top = set(self.top.store.tables() if self.subfolders else ())
        return tuple(path for path, store in self.subfolders if at_top.intersection(store.tables()))

    def passed_over(self, with_tables: Collection[str]) -> list[str]:
        """Returns notes on what is not read. `with_tables` has the paths of the folders in which tables were found."""
        # Only the top of a tree without tables is named, because a folder of letters or images may name patients.
        useful = [self.top, *(p for p in self._searched if any(path.startswith(p.path) for path in with_tables))]
        entries = {path + name: is_folder for path, store in useful for name, is_folder in store.skipped().items()}
        folders = {
            f"were not searched for tables, since {reason}": [path for path in paths if path in entries]
            for reason, paths in self._unsearched.items()
        }
        explained = {path.removesuffix("/") for path, _ in useful}.union(*folders.values())
        folders["hold no tables that Suture reads"] = [p for p in entries if entries[p] and p not in explained]
        return [
            *passed_over_notes({path: is_folder for path, is_folder in entries.items() if not is_folder}),
            *(f"These subfolders {words}: {listed(paths, MOST_NAMED)}." for words, paths in folders.items() if paths),
        ]
