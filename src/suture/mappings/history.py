"""The history of changes to a project's codes, with each code as it was before, so that a change can be undone.

It is kept under mappings/local, because it also holds codes that were removed.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from suture.core.display import counted
from suture.mappings.model import Comment, DecidedCode, Key, every_comment
from suture.mappings.storage import LOCAL_FOLDER, local_database

HISTORY_FILE = f"{LOCAL_FOLDER}/history.sqlite"
_SCHEMA = (
    "CREATE TABLE IF NOT EXISTS changes (id INTEGER PRIMARY KEY, author TEXT, at TEXT, action TEXT, codes INTEGER, "
    "is_undone INTEGER DEFAULT 0, is_final INTEGER DEFAULT 0)",
    "CREATE TABLE IF NOT EXISTS edits (change INTEGER, vocabulary TEXT, code TEXT, detail TEXT, before BLOB, "
    "after BLOB, listed BLOB, PRIMARY KEY (change, vocabulary, code))",
    "CREATE INDEX IF NOT EXISTS edits_of_a_code ON edits (vocabulary, code)",
)
_IF_DAMAGED = "Delete it. The decisions stay, but their history is lost, and they can no longer be undone."
_CHANGE = "SELECT id, author, at, action, codes, vocabulary, code, detail, is_undone FROM changes c JOIN edits e"


class Edit(NamedTuple):
    """One code's part of a change. `before` and `after` are its lines of mappings.jsonl, if it has any."""

    key: Key
    detail: str
    before: bytes | None
    after: bytes | None
    listed: bytes | None = None
    """Its line of codes.jsonl, if the change removed the code."""


class Change(NamedTuple):
    id: int
    by: str
    at: datetime
    action: str
    """What was done, such as "approved" or "removed"."""
    codes: int
    """How many codes it changed. The next three fields describe one of them."""
    vocabulary: str
    code: str
    detail: str
    is_undone: bool

    @property
    def words(self) -> str:
        return f"{self.action} {self.code if self.codes == 1 else counted(self.codes, 'code')}"

    def cells(self, *, of_one_code: bool = False) -> tuple[str, str, str, str]:
        """When, who, what and the details, for a table. Those of a change to many codes show only for one of them."""
        what, detail = self.words + " (undone)" * self.is_undone, self.detail * (of_one_code or self.codes == 1)
        return f"{self.at.astimezone():%Y-%m-%d %H:%M}", self.by, what, detail


class History:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextmanager
    def recording(self, by: str, action: str, edits: Sequence[Edit], undoes: int | None = None) -> Iterator[None]:
        """Records a change if the block, which saves it, succeeds. Call it inside `sole_writer`."""
        with local_database(self._folder, HISTORY_FILE, _SCHEMA, _IF_DAMAGED) as connection:
            connection.execute("UPDATE changes SET is_undone = 1, is_final = 1 WHERE id = ?", [undoes])
            if edits:
                change = by, datetime.now(UTC).isoformat(timespec="seconds"), action, len(edits), undoes is not None
                insert = "INSERT INTO changes (author, at, action, codes, is_final) VALUES (?, ?, ?, ?, ?)"
                number = connection.execute(insert, change).lastrowid
                rows = ((number, *key, *rest) for key, *rest in edits)
                connection.executemany("INSERT INTO edits VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
            yield

    def pass_over(self, change: Change) -> None:
        """Notes that a change can no longer be undone, so that the one before it is next."""
        with local_database(self._folder, HISTORY_FILE, _SCHEMA, _IF_DAMAGED) as connection:
            connection.execute("UPDATE changes SET is_final = 1 WHERE id = ?", [change.id])

    def changes(self, key: Key | None = None, by: str | None = None, limit: int | None = None) -> list[Change]:
        """Returns the changes to one code or to all, by one person or by anyone, starting with the latest."""
        return self._changes(key, "? IS NULL OR author = ?", [by, by], limit)

    def last_undoable(self, by: str) -> Change | None:
        return next(iter(self._changes(None, "author = ? AND NOT is_final", [by], 1)), None)

    def edits(self, change: Change) -> list[Edit]:
        query = "SELECT vocabulary, code, detail, before, after, listed FROM edits WHERE change = ?"
        return [Edit(Key(vocabulary, code), *rest) for vocabulary, code, *rest in self._rows(query, [change.id])]

    def _changes(self, key: Key | None, condition: str, values: Sequence[object], limit: int | None) -> list[Change]:
        of_code = "e.change = c.id AND vocabulary = ? AND code = ?"
        any_code = "e.rowid = (SELECT rowid FROM edits WHERE change = c.id LIMIT 1)"
        query = f"{_CHANGE} ON {of_code if key else any_code} WHERE {condition} ORDER BY id DESC LIMIT ?"
        rows = self._rows(query, [*(key or ()), *values, limit or -1])
        return [
            Change._make([n, by, datetime.fromisoformat(at), *rest, bool(undone)]) for n, by, at, *rest, undone in rows
        ]

    def _rows(self, query: str, values: Sequence[object]) -> list[sqlite3.Row]:
        if not (self._folder / HISTORY_FILE).exists():
            return []
        with local_database(self._folder, HISTORY_FILE, _SCHEMA, _IF_DAMAGED) as connection:
            return connection.execute(query, values).fetchall()


def difference(before: DecidedCode | None, after: DecidedCode | None) -> str:
    """Describes a change to one code, such as `Glucose (3004501): approved; "Serum, says the laboratory"`."""
    old, new = ({mapping.target: mapping for mapping in code.mappings} if code else {} for code in (before, after))
    changed = (m for target, m in new.items() if target not in old or old[target].decision != m.decision)
    parts = [f"{mapping.words}: {mapping.standing}" for mapping in changed]
    parts += [f"{mapping.words}: removed" for target, mapping in old.items() if target not in new]
    earlier = _comments(before)
    return "; ".join([*parts, *(f'"{each.text}"' for each in _comments(after) if each not in earlier)])


def _comments(code: DecidedCode | None) -> list[Comment]:
    return every_comment(code.comments, code.mappings) if code else []
