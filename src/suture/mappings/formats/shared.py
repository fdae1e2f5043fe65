"""What the mapping formats share: noting skipped rows, merging a code's rows, and keeping cells for a later export."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from suture.core.errors import InputError, listed
from suture.core.schema import bare
from suture.mappings.local_ids import ImportedId
from suture.mappings.model import PENDING, Code, Comment, ConceptMapping, Key, Rule, Status
from suture.vocabulary.codes import Row

Cells = dict[str, str]
NO_MAPPING = ConceptMapping(0, "unchecked")
NO_CODE = "Rows with no code, which were skipped"
Value = TypeVar("Value")
# How R, pandas, Java and databases write an empty cell.
_MISSING = ("", "NA", "N/A", "NAN", "NULL", "NONE", "\\N")


class Notes:
    """What an import found beside the mappings, by line: what it skipped or could not read, and the local ids."""

    def __init__(self) -> None:
        self._lines: dict[str, list[int]] = {}
        self.local_ids: list[ImportedId] = []

    def add(self, what: str, row: Row) -> None:
        self._lines.setdefault(what, []).append(row.line)

    def optional(self, row: Row, column: str, read: Callable[[str], Value]) -> Value | None:
        """Reads a cell that no run depends on. If it cannot be read, adds a note and returns None."""
        try:
            return None if is_missing(row.text(column)) else read(column)
        except InputError:
            self.add(f"Cells of {column} that could not be read, and were left out", row)
            return None

    def sentences(self) -> list[str]:
        return [
            f"{what}: {len(lines):,} (line{'s' * (len(lines) > 1)} {listed(list(map(str, lines)))})."
            for what, lines in self._lines.items()
        ]


def is_missing(cell: str) -> bool:
    return cell.upper() in _MISSING


def without_missing(row: Row, *columns: str) -> Row:
    """Blanks cells such as NA and NULL in these columns, which hold ids or keywords and cannot mean that text."""
    return row._replace(cells={**row.cells, **{bare(name): "" for name in columns if is_missing(row.text(name))}})


def export_status(mapping: ConceptMapping, rule: Rule) -> Status:
    """Returns the status to export. No format has "disputed", so one that `rule` does not approve is "flagged"."""
    standing = mapping.standing
    return "approved" if mapping.is_approved(rule) else "flagged" if standing == "disputed" else standing


def joined_comments(mappings: Iterable[ConceptMapping], comments: Iterable[Comment] = ()) -> str:
    """Joins all the comments on these mappings and their reviews into the text of one cell."""
    texts = [comment.text for comment in comments]
    for mapping in mappings:
        texts += [*(comment.text for comment in mapping.comments), *(review.comment for review in mapping.reviews)]
    return "; ".join(dict.fromkeys(filter(None, texts)))


def kept_cells(imported: Mapping[str, str], form: str) -> Cells:
    return {name.removeprefix(f"{form}."): cell for name, cell in imported.items() if name.startswith(f"{form}.")}


def with_kept_cells(mapping: ConceptMapping, form: str, read: Cells, written: Cells) -> ConceptMapping:
    """Stores on the mapping the imported cells that an export would otherwise write differently."""
    return replace(mapping, imported={f"{form}.{n}": cell for n, cell in read.items() if cell != written.get(n, "")})


def add_row(codes: dict[Key, Code], code: Code, row: Row, column: str) -> None:
    """Adds a row's mapping to its code. If two rows have the same target, the one with a decision wins."""
    first = codes.setdefault(code.key, code)
    by_target = {mapping.target: mapping for mapping in first.mappings}
    for mapping in code.mappings:
        earlier = by_target.setdefault(mapping.target, mapping)
        if earlier.status in PENDING and mapping.status not in PENDING:
            by_target[mapping.target] = mapping
        elif mapping.status not in (earlier.status, *PENDING):
            what = "an earlier row gives this code and target another status"
            raise row.refusal(column, what, "Keep one of the two rows.")
    comments = tuple(dict.fromkeys((*first.comments, *code.comments)))
    codes[code.key] = first._replace(mappings=tuple(by_target.values()), comments=comments)
