"""Which checks a site wants, and with what thresholds."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import NamedTuple

from suture.errors import InputError, Problem, SutureError, did_you_mean
from suture.files.inputs import open_table
from suture.quality.catalogue import OWN, TYPES, Check
from suture.quality.own import OwnCheck
from suture.reasons import Reason
from suture.schema import ReadOptions, bare

_PLACE = ("cdmTableName", "cdmFieldName", "conceptId")
_NONE = ("", "na")
_NUMBER = re.compile(r"-?([0-9]+[.]?[0-9]*|[.][0-9]+)(e-?[0-9]{1,2})?")


class Choice(NamedTuple):
    checks: Sequence[Check]
    own: Sequence[OwnCheck] = ()

    def narrowed(self, only: Collection[str], skip: Collection[str], thresholds: Mapping[str, float]) -> "Choice":
        """Each name is a check's id, a type, a severity, a table or `table.field`."""
        if not (only or skip or thresholds):
            return self
        named = self._by_name([*only, *skip, *thresholds])
        dropped = set[str]().union(*(named[name] for name in skip))
        kept = set[str]().union(*(named[name] for name in only))
        limits: dict[str, float] = {}
        # The narrower name has the last word.
        for name in sorted(thresholds, key=lambda name: -len(named[name])):
            if not 0 <= thresholds[name] <= 100:
                raise SutureError(Problem(f"the threshold of '{name}' is no percentage", advice="Give 0 to 100."))
            limits |= dict.fromkeys(named[name], thresholds[name])

        def is_wanted(check: Check | OwnCheck) -> bool:
            return check.id not in dropped and (check.id in kept or not only)

        return Choice(
            [replace(c, threshold=limits[c.id]) if c.id in limits else c for c in self.checks if is_wanted(c)],
            [replace(c, threshold=limits[c.id]) if c.id in limits else c for c in self.own if is_wanted(c)],
        )

    def _by_name(self, names: Sequence[str]) -> dict[str, set[str]]:
        ids: dict[str, set[str]] = {}
        kinds: list[tuple[Check | OwnCheck, str, str]] = [(c, c.type, c.kind.severity) for c in self.checks]
        for check, kind, severity in [*kinds, *((c, OWN, c.severity) for c in self.own)]:
            for name in (check.id, kind, severity, check.table, check.field and f"{check.table}.{check.field}"):
                ids.setdefault((name or "").lower(), set()).add(check.id)
        for name in names:
            if not name or name.lower() not in ids:
                advice = did_you_mean(name, ids) or "Give a check's id, a type, a severity, a table or table.field."
                raise SutureError(Problem(f"'{name}' names no check", advice=advice))
        return {name: ids[name.lower()] for name in names}

    def with_file(self, file: Path) -> "Choice":
        """Takes thresholds, plain bounds and units from one of DQD's threshold files. `No` turns a check off."""
        checks: dict[str, Check | None] = {check.id: check for check in self.checks}
        known, is_used = {check.id: check for check in self.checks}, False
        for line, place, cells in _rows(file):
            for name in (name for name in TYPES if bare(f"{name}Threshold") in cells):
                check, setting = known.get(Check(name, *place).id), cells.get(bare(name), "yes")
                # A concept has several rows, of which one holds each check.
                if check and setting not in _NONE:
                    is_used, written = True, cells[bare(f"{name}Threshold")]
                    if (threshold := _percentage(written)) is None and written not in _NONE:
                        advice = "Give a percentage from 0 to 100."
                        raise InputError(Problem("it is no threshold", file.name, line, f"{name}Threshold", advice))
                    changed = replace(check, threshold=threshold, value=_value(check, setting))
                    checks[check.id] = None if setting == "no" else changed
        if not is_used:
            advice = "Give one of DQD's threshold files, with columns such as isRequiredThreshold."
            raise InputError(Problem("it sets the threshold of no check", file.name, advice=advice))
        return self._replace(checks=[check for check in checks.values() if check])


def _rows(file: Path) -> Iterator[tuple[int, tuple[str, str | None, tuple[int, ...]], dict[str, str]]]:
    table = open_table(file, ReadOptions(), _PLACE[:1])
    header = list(map(bare, table.columns))
    if bare(_PLACE[0]) not in header:
        raise InputError(Problem(f"it has no column {_PLACE[0]}", table.origin, advice="Give a threshold file of DQD."))
    for batch in table.read(range(len(header))):
        for line, fault, *row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            if fault:
                raise InputError(Problem(Reason(fault).words, table.origin, line, advice="Mend the row."))
            cells = {name: (cell or "").lower() for name, cell in zip(header, row, strict=True)}
            name, field, concepts = (cells.get(bare(column), "") for column in _PLACE)
            ids = tuple(int(own) for own in re.findall(r"([0-9]{1,18})(?:[.]0+)?", concepts))
            yield line, (name, field.strip('"') or None, ids), cells


def _percentage(written: str) -> float | None:
    number = written.removesuffix("%").strip().replace(",", ".")
    return float(number) if _NUMBER.fullmatch(number) and 0 <= float(number) <= 100 else None


def _value(check: Check, setting: str) -> str:
    """A bound that DQD's file gives in SQL, such as tomorrow's date, stays as it is."""
    if check.type == "plausibleUnitConceptIds" and re.fullmatch("-?[0-9]{1,18}( *, *-?[0-9]{1,18})*", setting):
        return setting.replace(" ", "")
    if check.type not in ("plausibleValueLow", "plausibleValueHigh"):
        return check.value
    if _NUMBER.fullmatch(check.value) or check.value == "next_year":
        return setting.replace(",", ".") if _NUMBER.fullmatch(setting.replace(",", ".")) else check.value
    try:
        return date.fromisoformat(setting.strip("'")).isoformat()
    except ValueError:
        return check.value
