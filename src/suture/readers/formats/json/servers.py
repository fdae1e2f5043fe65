"""Tells the URLs of an export's own FHIR server from those of other servers, whose ids mean other resources."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

from suture.core.errors import InputError, Problem

ABSOLUTE_REFERENCE = re.compile(r'"reference"\s*:\s*("(?i:https?):(?:[^"\\]|\\.)*")')
_RESOURCE_URL = re.compile(r"((?i:https?)://[^?]*)/[A-Z][A-Za-z]+(?:/|\?_id=)[^/?]+(?:/_history/.*)?")
_EXPORT_URL = re.compile(r'"exportUrl"\s*:\s*"([^"?]*?)(?:/Patient|/Group/[^"/]+)?/(?:\$|%24)export')


def server_of(url: str) -> str | None:
    """Returns the base of a resource's absolute URL. A search by identifier has none, as any server can answer it."""
    found = _RESOURCE_URL.fullmatch(url)
    return plain_base(found[1]) if found else None


def plain_base(url: str) -> str:
    """Removes what may differ between two spellings of one server's base URL."""
    host, _, path = url.split("://")[-1].partition("/")
    return f"{host.lower().removesuffix(':443').removesuffix(':80')}/{path}".rstrip("/")


def unknown_server(subject: str, place: str, line: int | None, effect: str) -> InputError:
    """An unknown server may be the export's own under another name, so only the user can say that it is not."""
    advice = (
        "List the base URLs of the export's own server under `sources`, as in `servers: [https://example.org/fhir]`."
    )
    what = f"{subject} a server that is not known to be the export's own"
    return InputError(Problem(what, place, line, advice=f"{advice} {effect}"))


def servers_in_logs(folders: Iterable[Path]) -> Iterator[str]:
    """Yields the server that each bulk export was asked of, if its client left the usual log."""
    for log in (log for folder in folders if (log := folder / "log.ndjson").is_file()):
        yield from map(plain_base, _EXPORT_URL.findall(log.read_text("utf-8", "replace")))


def without_other_servers(cell: str, own: Collection[str]) -> str:
    """Percent-encodes each reference to another server, so that nothing can take its end for a local TYPE/ID."""

    def rewritten(reference: re.Match[str]) -> str:
        server = server_of(url := json.loads(reference[1]))
        return reference[0] if server is None or server in own else f'"reference":"{quote(url, safe="")}"'

    return ABSOLUTE_REFERENCE.sub(rewritten, cell)
