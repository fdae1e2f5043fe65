"""Orders the versions of one FHIR resource."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

_REFERRED_ID = re.compile(r'"reference":\s*"[^"]*?([^"/:]+)(/_history/[^"]*)?"')
_NO_TIME = datetime.min.replace(tzinfo=UTC)


class Version(NamedTuple):
    number: int
    updated: datetime
    line: int
    whose: Sequence[str | None]
    """The patient that it refers to, or a person's own name and date of birth."""

    def is_about_another_than(self, other: "Version") -> bool:
        """A version may correct whose a resource is, so this is never said of one that is marked as a version."""
        is_unmarked = (self.number, self.updated) == (-1, _NO_TIME)
        return is_unmarked and all(a and b and a != b for a, b in zip(self.whose, other.whose, strict=False))

    def is_later_than(self, deletion: str) -> bool:
        """Whether the resource is known to have been made again after its deletion at this time."""
        with suppress(ValueError):
            return self.updated > _moment(deletion)
        return False

    @classmethod
    def of(cls, meta: str | None, line: int, *elements: str | None) -> "Version":
        """The `elements`, if any are given, are the resource's subject, patient, name and birthDate."""
        subject, patient, name, born = elements or (None,) * 4
        reference = _REFERRED_ID.search(subject or patient or "")
        number, updated = -1, _NO_TIME
        with suppress(ValueError, LookupError, TypeError):
            number = int(json.loads(meta or "{}")["versionId"])
        with suppress(ValueError, LookupError, TypeError):
            updated = _moment(json.loads(meta or "{}")["lastUpdated"])
        return cls(number, updated, line, [reference[1]] if reference else [name, born])


def _moment(text: str) -> datetime:
    written = datetime.fromisoformat(text)
    return written.replace(tzinfo=written.tzinfo or UTC)


def oldest_first(versions: Sequence[Version]) -> list[Version]:
    """Orders by `lastUpdated` if all have it, since FHIR does not promise that version ids increase."""
    are_dated = all(version.updated != _NO_TIME for version in versions)
    return sorted(versions, key=lambda version: (version.updated if are_dated else _NO_TIME, version))
