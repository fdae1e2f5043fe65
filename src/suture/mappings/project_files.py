"""`ProjectFiles`: a mapping project's files, kept current, for code that reads them and makes no decision."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from threading import RLock
from typing import TYPE_CHECKING

from suture.mappings.history import History
from suture.mappings.model import DecidedCode, Key, SiteCode
from suture.mappings.storage import CODES_FILE, MAPPINGS_FILE, LineFile, SuggestionFile, sole_writer
from suture.pipeline.folder import pipeline_folder

if TYPE_CHECKING:
    from suture.mappings.usage import CodeUsage


class ProjectFiles:
    def __init__(self, folder: str | PathLike[str] = ".", vocab: str | PathLike[str] | None = None) -> None:
        self.folder, self.vocab = pipeline_folder(Path(folder)), vocab
        self.site_codes = LineFile(self.folder, CODES_FILE, SiteCode)
        self.decided = LineFile(self.folder, MAPPINGS_FILE, DecidedCode)
        self.suggested = SuggestionFile(self.folder)
        self.changes = History(self.folder)
        self._lock = RLock()
        self._usage: CodeUsage | None = None
        self._order: list[Key] = []
        self._ordered: object = None

    @contextmanager
    def reading(self, *, force: bool = False) -> Iterator[None]:
        """Reloads the files that have changed, and keeps other threads from changing them during the block."""
        with self._lock:
            self.site_codes.refresh(force=force)
            self.decided.refresh(force=force)
            self.suggested.refresh()
            yield

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Locks the project against other writers and reloads its files, for the length of the block."""
        with sole_writer(self.folder), self.reading(force=True):
            yield

    def ordered_keys(self) -> list[Key]:
        """Returns the keys of all codes, starting with those that have the most rows."""
        site_codes = self.site_codes.records
        state = self.site_codes.version, [key for key in self.decided.records if key not in site_codes]
        if state != self._ordered:
            rows = {key: each.rows or 0 for key, each in site_codes.items()} | dict.fromkeys(state[1], 0)
            self._order, self._ordered = sorted(sorted(rows), key=rows.__getitem__, reverse=True), state
        return self._order

    def usage(self) -> "CodeUsage":
        """Returns how the pipeline uses the codes."""
        from suture.mappings.usage import CodeUsage

        if not (self._usage and self._usage.is_current()):
            self._usage = CodeUsage(self.folder, self.vocab)
        return self._usage
