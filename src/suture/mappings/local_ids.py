"""The local concept ids of a site's codes: reading those that are stored, and keeping those of an imported file."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from suture.core.display import counted
from suture.core.errors import InputError, Problem, listed
from suture.mappings.model import FIRST_LOCAL_ID, Key, LocalId
from suture.mappings.storage import IDS_FILE, LineFile


class ImportedId(NamedTuple):
    key: Key
    concept_id: int
    line: int


def stored_ids(folder: Path) -> LineFile[LocalId]:
    stored = LineFile(folder, IDS_FILE, LocalId)
    stored.refresh()
    seen = set()
    for each in stored.records.values():
        if each.concept_id in seen:
            advice = "Two branches gave it out. Delete the line of the code that no published data uses yet."
            raise InputError(Problem(f"two codes have the id {each.concept_id}", IDS_FILE, advice=advice))
        seen.add(each.concept_id)
    return stored


def keep_imported_ids(folder: Path, ids: Iterable[ImportedId], file: str, *, renumber: bool) -> list[str]:
    """Stores a file's ids, and returns notes for the user. Call it inside `project.writing()`.

    A stored id never changes, since published rows may have it. So an id that cannot be kept is refused, unless
    `renumber` allows its code to have another.
    """
    stored = stored_ids(folder)
    by_key = {key: each.concept_id for key, each in stored.records.items()}
    taken, clashes = set(by_key.values()), list[tuple[int, str]]()
    for key, concept_id, line in ids:
        if by_key.get(key) == concept_id:
            continue
        if concept_id < FIRST_LOCAL_ID:
            clashes.append((line, f"{concept_id} is not a local id, which is at least {FIRST_LOCAL_ID}"))
        elif key in by_key:
            clashes.append((line, f"it gives {concept_id} to a code that has the id {by_key[key]} already"))
        elif concept_id in taken:
            clashes.append((line, f"the id {concept_id} belongs to another code already"))
        else:
            by_key[key] = concept_id
            taken.add(concept_id)
    if clashes and not renumber:
        advice = (
            f"Nothing was imported, because the ids of {counted(len(clashes), 'row')} cannot be kept. Change them in "
            "the file, or give --renumber to let those codes have other ids."
        )
        raise InputError(Problem(clashes[0][1], file, clashes[0][0], advice=advice))
    stored.save(LocalId(*key, concept_id) for key, concept_id in by_key.items())
    lines = f"line{'s' * (len(clashes) > 1)} {listed([str(line) for line, _ in clashes])}"
    return [f"Rows whose code does not get the file's local id: {len(clashes):,} ({lines})."] if clashes else []
