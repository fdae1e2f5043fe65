"""Reads and writes files that list a site's local codes or their mappings, finding the columns by name."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

from suture.core.errors import InputError, Problem, listed
from suture.core.reasons import NOT_DATA, Reason
from suture.core.schema import ReadOptions, bare
from suture.readers.inputs import open_table
from suture.vocabulary.model import LAST_ID, CodeProfile

Value = TypeVar("Value")

_WHOLE = re.compile(r"(-?[0-9]{1,18})(?:[.,]0{1,2})?")
# 1.000 may be one, or a thousand.
_GROUPED = re.compile(r"(?![0-9]{1,3}\.000$)[0-9]{1,3}([,.'’\s])[0-9]{3}(?:\1[0-9]{3}){0,4}")  # noqa: RUF001
_DAY = re.compile(r"([0-9]{4})[-/.]?([0-9]{2})[-/.]?([0-9]{2})(?:[ T].*)?")
_bare = lru_cache(maxsize=1024)(bare)


class Row(NamedTuple):
    origin: str
    line: int
    cells: Mapping[str, str]
    """The cells by column name, in the form that `bare` gives. An empty cell is ""."""

    def text(self, *names: str) -> str:
        """Returns the cell in the first of these columns that the file has."""
        return next((self.cells[name] for name in map(_bare, names) if name in self.cells), "")

    def refusal(self, column: str, what: str, advice: str | None = None) -> InputError:
        return InputError(Problem(what, self.origin, self.line, column, advice))

    def needed(self, *names: str) -> str:
        if text := self.text(*names):
            return text
        raise self.refusal(names[0], "it is empty", "Fill it in, or remove the row.")

    def whole(self, *names: str) -> int | None:
        if not (text := self.text(*names)):
            return None
        if plain := _WHOLE.fullmatch(text):
            return int(plain[1])
        if grouped := _GROUPED.fullmatch(text):
            return int(text.replace(grouped[1], ""))
        raise self.refusal(names[0], "it is not clearly a whole number", "Write it in digits alone.")

    def concept_id(self, *names: str) -> int:
        if not 0 <= (number := self.whole(*names) or 0) <= LAST_ID:
            raise self.refusal(names[0], "it is not a concept id")
        return number

    def number(self, column: str, most: float) -> float | None:
        if not (text := self.text(column)):
            return None
        with suppress(ValueError):
            if 0 <= (number := float(text.replace(",", "."))) <= most:
                return number
        raise self.refusal(column, f"it is not a number from 0 to {most:,.0f}")

    def day(self, column: str, usual: Collection[date] = ()) -> date | None:
        """Reads a date with the year first. The `usual` dates, such as 2099-12-31, are accepted in any order."""
        if not (text := self.text(column)):
            return None
        parts = sorted(map(int, re.findall("[0-9]{1,4}", text)[:3]))
        if matching := [day for day in usual if sorted((day.year, day.month, day.day)) == parts]:
            return matching[0]
        if match := _DAY.fullmatch(text):
            with suppress(ValueError):
                return date(*map(int, match.groups()))
        raise self.refusal(column, "it is not a date with the year first", "Write it as YYYY-MM-DD.")

    def choice(self, column: str, meanings: Mapping[str, Value], default: str) -> Value:
        word = "_".join(self.text(column).upper().split()) or default
        if word not in meanings:
            raise self.refusal(column, f"it is none of {listed(list(meanings))}")
        return meanings[word]


class VocabularyPicker:
    """Picks each row's source vocabulary: the one that the user chose, or else the one in the row.

    Choosing a name is refused if the file has several vocabularies, because their codes would be mixed up.
    """

    def __init__(self, given: str | None) -> None:
        self._given, self._first = given, ""
        self.is_given = bool(given)

    def __call__(self, row: Row, *columns: str, in_row: str = "") -> str:
        if not self._given:
            return in_row or row.needed(*columns)
        in_row = (in_row or row.text(*columns)).lower()
        self._first = self._first or in_row
        if in_row not in ("", self._first):
            what = "the file has several vocabularies, whose codes one name would mix up"
            raise row.refusal(columns[0], what, "Leave out --source-vocabulary.")
        return self._given


class CodeRows:
    """The rows of a file, with columns matched by name regardless of case, spaces and underscores."""

    def __init__(self, file: Path, options: ReadOptions | None, wanted: Collection[str], *, rest: bool = True) -> None:
        """Finds the header by the `wanted` columns. If `rest` is false, only those columns are read."""
        spellings = dict.fromkeys(name.replace("_", gap) for gap in ("_", " ", "") for name in wanted)
        self._table = open_table(file, options or ReadOptions(), list(spellings))
        self.origin = self._table.origin
        self._positions: dict[str, int] = {}
        self.columns = [name for name in self._table.columns if name and (rest or bare(name) in map(_bare, wanted))]
        kept, needed = set(self.columns), set(map(_bare, wanted))
        for position, name in enumerate(self._table.columns):
            if name in kept and self._positions.setdefault(bare(name), position) != position and bare(name) in needed:
                raise InputError(Problem(f"it has the column {name} twice", self.origin, advice="Keep one of them."))

    def has(self, *names: str) -> bool:
        """Whether the file has any of these columns."""
        return any(bare(name) in self._positions for name in names)

    def require(self, *names: str) -> None:
        if absent := [name for name in names if not self.has(name)]:
            advice = f"Its header needs {listed(names)}."
            raise InputError(Problem(f"it has no column {absent[0]}", self.origin, advice=advice))

    def __iter__(self) -> Iterator[Row]:
        for batch in self._table.read(list(self._positions.values())):
            for line, fault, *cells in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                if fault in NOT_DATA:
                    continue
                if fault:
                    advice = "Fix the row. A cell that contains the separator needs quotes."
                    raise InputError(Problem(Reason(fault).words, self.origin, line, advice=advice))
                yield Row(self.origin, line, {n: cell or "" for n, cell in zip(self._positions, cells, strict=True)})


def delimited(
    columns: Sequence[str], rows: Iterable[Mapping[str, object]], separator: str = ",", *, quote_all: bool = False
) -> str:
    """Returns the rows as CSV text for another tool. Cells that look like spreadsheet formulas are not escaped."""
    output = io.StringIO()
    quoting: Literal[0, 1] = csv.QUOTE_ALL if quote_all else csv.QUOTE_MINIMAL
    writer = csv.DictWriter(
        output, columns, delimiter=separator, lineterminator="\n", extrasaction="ignore", quoting=quoting
    )
    writer.writeheader()
    writer.writerows(rows)
    return output.getvalue()


# The accepted names of each column, with the usual one first.
CODE = ("source_code", "code")
LABEL = ("source_name", "source_code_description", "name", "label", "description")
DOMAIN = ("domain_id", "domain")
_UNIT = ("unit", "units", "source_unit", "unit_source_value")
_TARGET = ("target_concept_id", "concept_id")


class LocalCode(NamedTuple):
    code: str
    name: str
    domain: str | None = None
    """The domain that its target should have, where that is known."""


class MappedCode(NamedTuple):
    code: str
    name: str
    domain: str | None
    targets: Collection[int]
    """The concepts that a person approved; any of them is a right answer."""


def read_codes(file: str | PathLike[str], options: ReadOptions | None = None) -> list[LocalCode]:
    """Reads the distinct codes, in file order, from the columns `source_code`, `source_name` and any `domain_id`."""
    return list(dict.fromkeys(code for code, _ in _rows(Path(file), options, CODE, LABEL)))


def read_mapped_codes(file: str | PathLike[str], options: ReadOptions | None = None) -> list[MappedCode]:
    """Reads codes with their `target_concept_id`, one row per target. Rows with no target, or 0, are skipped."""
    targets: dict[LocalCode, set[int]] = {}
    for code, row in _rows(Path(file), options, CODE, LABEL, _TARGET):
        if target := row.concept_id(*_TARGET):
            targets.setdefault(code, set()).add(target)
    return [MappedCode(*code, ids) for code, ids in targets.items()]


def read_profiles(file: str | PathLike[str], options: ReadOptions | None = None) -> dict[str, CodeProfile]:
    """Reads each code's `unit`, if the list has that column. A code that has several gets the last."""
    return {code.code: profile for code, row in _rows(Path(file), options, CODE) if (profile := profile_in(row)).units}


def profile_in(row: Row) -> CodeProfile:
    """A list does not say how many rows have the unit, so its count is 0."""
    return CodeProfile(units={unit: 0} if (unit := row.text(*_UNIT)) else {})


def _rows(file: Path, options: ReadOptions | None, *needed: tuple[str, ...]) -> Iterator[tuple[LocalCode, Row]]:
    rows = CodeRows(file, options, [name for names in (*needed, DOMAIN, _UNIT) for name in names], rest=False)
    rows.require(*(names[0] for names in needed if not rows.has(*names)))
    for row in rows:
        yield LocalCode(row.needed(*CODE), row.text(*LABEL), row.text(*DOMAIN) or None), row
