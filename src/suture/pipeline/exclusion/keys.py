"""The secret keys of the digests that a target keeps of excluded persons.

Ids are easy to guess, so whoever had both the digests and the key could find out who has opted out. The keys therefore
stay with the pipeline, and the target has only their names.
"""

import hmac
import os
import re
from collections.abc import Iterable
from pathlib import Path
from secrets import token_bytes

from suture.core.errors import PipelineError, Problem
from suture.core.files import ignore_file, replacing, sync_to_disk
from suture.pipeline.folder import KEY_FILE
from suture.readers.text import read_text

KEY_VARIABLE = "SUTURE_EXCLUSION_KEY"


def keyed_digest(key: bytes, text: str) -> bytes:
    return hmac.digest(key, text.encode(), "sha256")


def name_of(key: bytes) -> str:
    """Returns a short name by which a target can ask for a key. The key cannot be worked out from it."""
    return keyed_digest(key, "")[-6:].hex()


class Keys:
    """The keys that a pipeline's folder has: those in the environment variable, and then those in its file."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / KEY_FILE
        self.stored = _parsed(read_text(self._file), str(self._file)) if self._file.exists() else []
        self._given = _parsed(os.environ.get(KEY_VARIABLE, ""), KEY_VARIABLE)

    @property
    def by_name(self) -> dict[str, bytes]:
        return {name_of(key): key for key in self._given + self.stored}

    def first(self) -> bytes:
        """Returns the key for a target that has none yet. If the folder has none either, one is made."""
        if not (self._given or self.stored):
            self.add([token_bytes(32)])
        return (self._given + self.stored)[0]

    def add(self, keys: Iterable[bytes]) -> None:
        if (merged := list(dict.fromkeys([*self.stored, *keys]))) == self.stored:
            return
        with replacing(self._file) as temporary:
            ignore_file(self._file)
            temporary.touch(0o600)
            temporary.write_text("".join(f"{key.hex()}\n" for key in merged), "utf-8")
            sync_to_disk(temporary)
        self.stored = merged


def _parsed(text: str, origin: str) -> list[bytes]:
    if not all(re.fullmatch("[0-9a-fA-F]{64}", word) for word in text.split()):
        what = "the key for excluded persons is damaged: it must be 64 hexadecimal digits"
        raise PipelineError(Problem(what, origin, advice=f"Copy it again from a backup of {KEY_FILE}."))
    return [bytes.fromhex(word) for word in text.split()]
