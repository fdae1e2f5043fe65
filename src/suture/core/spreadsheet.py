"""Writes CSV files that are safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from suture.core.errors import OutputError, Problem
from suture.core.files import replacing
from suture.core.sql import Dialect, case

if TYPE_CHECKING:
    import pyarrow as pa

# Text that already starts with quotes gets one more, so that removing one always restores the original.
_FORMULA = r"^'*(\s*[=+@-]|[\t\r])"
_NUMBER = "[+-][0-9]+([.][0-9]+)?"


def as_text(cell: object) -> object:
    """Puts a ' before text that a spreadsheet would run as a formula."""
    is_formula = isinstance(cell, str) and re.match(_FORMULA, cell) and not re.fullmatch(_NUMBER, cell)
    return f"'{cell}" if is_formula else cell


def as_text_in_sql(sql: Dialect, cell: str) -> str:
    """Does the same as `as_text` in SQL, for a file that an engine writes."""
    is_formula = f"{sql.remove(cell, _FORMULA)} <> {cell} AND NOT {sql.matches(cell, _NUMBER)}"
    # No formula starts with a letter, and seeing that is much quicker than matching the pattern.
    return case(
        (f"{sql.bytewise(cell)} >= 'A'", cell), (is_formula, sql.concat([sql.literal("'"), cell])), otherwise=cell
    )


def as_text_in_arrow(cells: "pa.Array") -> "pa.Array":
    """Does the same as `as_text` for a column of text."""
    import pyarrow.compute as pc

    is_number = pc.match_substring_regex(cells, f"^{_NUMBER}$")
    is_formula = pc.and_not(pc.match_substring_regex(cells, _FORMULA), is_number)
    return pc.if_else(is_formula, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)


def original_text(cell: str) -> str:
    """Undoes `as_text`."""
    return cell[1:] if as_text(cell[1:]) == cell else cell


def original_text_in_sql(sql: Dialect, cell: str) -> str:
    """Undoes `as_text_in_sql`."""
    rest = f"substr({cell}, 2)"
    return case((f"{as_text_in_sql(sql, rest)} = {cell}", rest), otherwise=cell)


def check_header(file: str | PathLike[str], columns: Sequence[str], subject: str) -> None:
    """Refuses to overwrite a file that has a different header, since it may be someone's work."""
    if (path := Path(file)).exists():
        with path.open("rb") as content:
            header = content.readline(1000).decode("utf-8-sig", "replace").strip()
        if header and header != ",".join(columns):
            what = f"it exists, and is not a file of {subject} that Suture wrote"
            raise OutputError(Problem(what, str(file), advice="Choose another name, or move the file away."))


def write_table(
    file: str | PathLike[str], columns: Sequence[str], rows: Iterable[Iterable[object]], subject: str
) -> None:
    """Writes a CSV file atomically. `subject` says what it contains, for messages."""
    check_header(file, columns, subject)
    try:
        with replacing(Path(file).resolve()) as temporary, temporary.open("w", encoding="utf-8", newline="") as output:
            csv.writer(output).writerows([columns, *(map(as_text, row) for row in rows)])
    except OSError as error:
        what = f"cannot be written: {error.strerror or error}"
        raise OutputError(Problem(what, str(file), advice="Check the free disk space and permissions.")) from None
