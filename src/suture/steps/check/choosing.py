"""Selects the checks to run, DQD's and the site's, by `only`, `skip`, `thresholds` and threshold files."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from suture.backends.registry import backend_of
from suture.core.cdm import Cdm, load_cdm
from suture.core.errors import EngineError, InputError, Problem, ScriptError, SutureError, did_you_mean
from suture.core.plan import Statement
from suture.core.reasons import NOT_DATA, Reason
from suture.core.schema import ReadOptions, TableName, bare
from suture.readers.inputs import open_table
from suture.steps.base import Roles
from suture.steps.check.catalogue import SITE_CHECK_TYPE, TYPES, CheckResult, DqdCheck, Level, Severity

if TYPE_CHECKING:
    from suture.core.sql.script import ScriptStatement


@dataclass(frozen=True)
class SiteCheck:
    name: str
    file: str
    text: str
    dialect: str
    parameters: Mapping[str, object]
    description: str | None = None
    table: str | None = None
    """The target table whose row count is the denominator."""
    field: str | None = None
    severity: Severity = "fatal"
    threshold: float | None = None

    @property
    def id(self) -> str:
        return f"site_{self.name}".lower().replace(" ", "_")

    @cached_property
    def parsed(self) -> "ScriptStatement":
        """The check's parsed SQL. Anything other than one query is refused."""
        from sqlglot import exp

        from suture.core.sql.script import Script

        script = Script(self.text, self.file, backend_of(self.dialect).dialect)
        problems = [*script.problems, *script.unknown_calls.values()]
        for statement in script.statements:
            problems += filter(None, [statement.syntax_error])
            for name in (name for name in statement.parameters if name not in self.parameters):
                advice = did_you_mean(name, self.parameters) or "Declare it under `parameters:` in pipeline.yaml."
                problems.append(Problem(f"there is no parameter ${name}", self.file, statement.line, advice=advice))
        if problems:
            raise ScriptError(*problems)
        if [isinstance(s.tree, exp.Query) and not s.writes for s in script.statements] != [True]:
            advice = "Write one SELECT that gives the offending rows."
            raise ScriptError(Problem("a check is one query, which writes nothing", self.file, advice=advice))
        return script.statements[0]

    @property
    def named_columns(self) -> list[str]:
        """The output columns that the query names, leaving out `*` and unnamed expressions."""
        return [name for name in getattr(self.parsed.tree, "named_selects", ()) if name.isidentifier()]

    @property
    def counted_table(self) -> TableName | None:
        """The denominator's table: the check's `table`, or else the first that the query reads, target tables first."""
        from suture.core.sql.names import role_tables

        if self.table:
            return TableName("target", self.table)
        reads, tree = self.parsed.reads, self.parsed.tree
        named = [name for _, name in role_tables(tree)] if tree else []
        order = {name: position for position, name in reversed(list(enumerate(named)))}
        return min(sorted(reads), key=lambda name: (name.role != "target", order.get(name, len(named))), default=None)

    def offenders(self, roles: Roles) -> str:
        statement = self.parsed
        for name in sorted(statement.reads):
            if roles.columns(*name) is None:
                advice = "Check its name, and that its role is bound."
                raise ScriptError(Problem(f"there is no table {name}", self.file, statement.line, advice=advice))
        return roles.query(Statement(statement.text, self.file, statement.line, self.parameters))

    def result(self, roles: Roles) -> CheckResult:
        if self.table and roles.columns("target", self.table) is None:
            raise ScriptError(Problem(f"the target has no table '{self.table}' to count against", self.file))
        if self.threshold and not self.table:
            advice = "Give the check a `table:`, so that the percentage can be taken of its rows."
            raise ScriptError(Problem("this check has a threshold but no table", self.file, advice=advice))
        try:
            ((violated,),) = roles.fetch(f"SELECT count(*) FROM ({self.offenders(roles)}) q")
        except EngineError as error:
            raise ScriptError(error.problems[0]._replace(file=self.file, line=self.parsed.line)) from None
        table = self.counted_table
        rows = roles.fetch(f"SELECT count(*) FROM {roles.table(*table)}")[0][0] if table else None
        description = self.description or f"Rows that {self.file} finds"
        about = (table and table.name, self.field, (), description, self.threshold)
        level: Level = "field" if self.field else "table"
        return CheckResult(self.id, SITE_CHECK_TYPE, level, self.severity, "Conformance", *about).judged(violated, rows)


class Choice(NamedTuple):
    checks: Sequence[DqdCheck]
    site_checks: Sequence[SiteCheck] = ()

    def narrowed(self, only: Collection[str], skip: Collection[str], thresholds: Mapping[str, float]) -> "Choice":
        """Applies `only`, `skip` and `thresholds`, which name checks by id, type, severity, table or `table.field`."""
        if not (only or skip or thresholds):
            return self
        named = self._by_name([*only, *skip, *thresholds])
        dropped = set[str]().union(*(named[name] for name in skip))
        kept = set[str]().union(*(named[name] for name in only))
        limits: dict[str, float] = {}
        # Apply the broadest names first, so that the most specific one wins.
        for name in sorted(thresholds, key=lambda name: -len(named[name])):
            if not 0 <= thresholds[name] <= 100:
                raise SutureError(Problem(f"the threshold of '{name}' is not a percentage", advice="Give 0 to 100."))
            limits |= dict.fromkeys(named[name], thresholds[name])

        def is_wanted(check: DqdCheck | SiteCheck) -> bool:
            return check.id not in dropped and (check.id in kept or not only)

        return Choice(
            [replace(c, threshold=limits[c.id]) if c.id in limits else c for c in self.checks if is_wanted(c)],
            [replace(c, threshold=limits[c.id]) if c.id in limits else c for c in self.site_checks if is_wanted(c)],
        )

    def _by_name(self, names: Sequence[str]) -> dict[str, set[str]]:
        ids: dict[str, set[str]] = {}
        kinds: list[tuple[DqdCheck | SiteCheck, str, str]] = [(c, c.type, c.kind.severity) for c in self.checks]
        for check, kind, severity in [*kinds, *((c, SITE_CHECK_TYPE, c.severity) for c in self.site_checks)]:
            for name in (check.id, kind, severity, check.table, check.field and f"{check.table}.{check.field}"):
                ids.setdefault((name or "").lower(), set()).add(check.id)
        for name in names:
            if not name or name.lower() not in ids:
                advice = did_you_mean(name, ids) or "Give a check's id, a type, a severity, a table or table.field."
                raise SutureError(Problem(f"'{name}' names no check", advice=advice))
        return {name: ids[name.lower()] for name in names}

    def with_file(self, file: Path, version: str | None) -> "Choice":
        """The checks after applying one of DQD's threshold files."""
        return self._replace(checks=with_threshold_file(self.checks, file, version))


_PLACE = ("cdmTableName", "cdmFieldName", "conceptId")
_BLANK = ("", "na")
_NUMBER = re.compile(r"-?([0-9]+[.]?[0-9]*|[.][0-9]+)(e[-+]?[0-9]{1,2})?")
# DQD's own files give these no threshold.
_PRESENCE = ("cdmTable", "cdmField")
_BOUNDS = ("plausibleValueLow", "plausibleValueHigh")
_OF_DATES = (
    *("plausibleAfterBirth", "plausibleBeforeDeath", "plausibleDuringLife", "plausibleTemporalAfter"),
    *("plausibleStartBeforeEnd", "withinVisitDates"),
)
# For each type of check, the file's columns that name the table and field to compare with.
_OTHER = {
    "isForeignKey": ("fkTableName", "fkFieldName"),
    "plausibleTemporalAfter": ("plausibleTemporalAfterTableName", "plausibleTemporalAfterFieldName"),
    "plausibleStartBeforeEnd": (_PLACE[0], "plausibleStartBeforeEndFieldName"),
    "sourceValueCompleteness": (_PLACE[0], "standardConceptFieldName"),
}

Cells = Mapping[str, str]


def with_threshold_file(checks: Sequence[DqdCheck], file: Path, version: str | None) -> list[DqdCheck]:
    """Applies a threshold file. `No` or a blank turns a check off. Checks that the file does not mention are kept."""
    known, tables = {check.id: check for check in checks}, {check.table for check in checks}
    changes: dict[str, DqdCheck | None] = {}
    for line, place, cells in _rows(file):
        for name in (name for name in TYPES if bare(f"{name}Threshold") in cells):
            named = DqdCheck(name, *place)
            if not (version and named.table in tables and (named.id in known or _fits(named, load_cdm(version)))):
                continue
            try:
                changed = _as_set(known.get(named.id), named, cells, load_cdm(version))
            except InputError as error:
                raise InputError(error.problems[0]._replace(file=file.name, line=line)) from None
            # A concept may have several rows, and only one of them sets each check.
            if changed or (named.id in known and named.id not in changes):
                changes[named.id] = changed
    if not changes:
        advice = "Give one of DQD's threshold files, with columns such as isRequiredThreshold."
        raise InputError(Problem("it sets the threshold of no check", file.name, advice=advice))
    return [check for check in {**known, **changes}.values() if check]


def _fits(check: DqdCheck, cdm: Cdm) -> bool:
    """Whether a check that is not among DQD's defaults makes sense for its table and field."""
    level = "concept" if check.concepts else "field" if check.field else "table"
    columns = cdm.tables[check.table].columns
    if level != check.kind.level or level == "table":
        return level == check.kind.level and check.type == "measurePersonCompleteness" and "person_id" in columns
    # DQD skips note_nlp.offset, because its name is a reserved word.
    if not check.field or check.field not in columns or check.field == "offset":
        return False
    if check.type in _BOUNDS:
        return columns[check.field].type != "text"
    return check.type not in _OF_DATES or columns[check.field].type in ("date", "datetime")


def _as_set(known: DqdCheck | None, named: DqdCheck, cells: Cells, cdm: Cdm) -> DqdCheck | None:
    """The check with the settings in one row of the file, or None if the row turns it off."""
    check, name = known or named, named.type
    setting, written = cells.get(bare(name), "yes"), cells[bare(f"{name}Threshold")]
    # DQD checks the type of integer fields only, so its files may have no threshold for the others.
    if name == "cdmDatatype" and (known is None or (check.is_extra and written.lower() in _BLANK)):
        return known
    if setting.lower() in (*_BLANK, "no") or (written.lower() in _BLANK and name not in _PRESENCE):
        return None
    if (threshold := _percentage(written)) is None and written.lower() not in _BLANK:
        advice = "Give a percentage from 0 to 100."
        raise InputError(Problem("it is not a valid threshold", place=f"{name}Threshold", advice=advice))
    if known is None and bare(name) not in cells:
        return None
    if name in ("fkDomain", "fkClass") and cells.get("isforeignkey", "yes").lower() != "yes" and known is None:
        return None
    value = _value(check, setting, cdm) if bare(name) in cells else check.value
    return replace(check, threshold=threshold, value=value, other=_other(check, cells, cdm))


def _rows(file: Path) -> Iterator[tuple[int, tuple[str, str | None, tuple[int, ...]], dict[str, str]]]:
    table = open_table(file, ReadOptions(), _PLACE[:1])
    header = list(map(bare, table.columns))
    if bare(_PLACE[0]) not in header:
        raise InputError(Problem(f"it has no column {_PLACE[0]}", table.origin, advice="Give a threshold file of DQD."))
    for batch in table.read(range(len(header))):
        for line, fault, *row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            if fault in NOT_DATA:
                continue
            if fault:
                raise InputError(Problem(Reason(fault).words, table.origin, line, advice="Fix the row."))
            cells = {name: cell or "" for name, cell in zip(header, row, strict=True)}
            name, field, concepts = (cells.get(bare(column), "").lower() for column in _PLACE)
            ids = tuple(int(digits) for digits in re.findall(r"([0-9]{1,18})(?:[.]0+)?", concepts))
            yield line, (name, field.strip('"') or None, ids), cells


def _percentage(written: str) -> float | None:
    number = written.lower().removesuffix("%").strip().replace(",", ".")
    return float(number) if _NUMBER.fullmatch(number) and 0 <= float(number) <= 100 else None


def _other(check: DqdCheck, cells: Cells, cdm: Cdm) -> tuple[str, str]:
    if check.type not in _OTHER or check.other[1]:
        return check.other
    table, field = (cells.get(bare(column), "").lower() for column in _OTHER[check.type])
    table = check.table if table in _BLANK else table
    is_birth = (table, field) == ("person", "birth_datetime")
    is_reachable = check.type == "isForeignKey" or table == check.table or is_birth
    if not (is_reachable and table in cdm.tables and field in cdm.tables[table].columns):
        what = f"it names no field that {check.type} can compare with"
        raise InputError(Problem(what, place=_OTHER[check.type][1], advice="Name one, or turn the check off."))
    return table, field


def _value(check: DqdCheck, setting: str, cdm: Cdm) -> str:
    """Parses what a check expects: a bound, a list of units, a gender, a domain or a class."""
    value: str | None = check.value
    if check.type in _BOUNDS:
        is_date = cdm.tables[check.table].columns[check.field or ""].type in ("date", "datetime")
        value = (_date_bound if is_date else _number_bound)("".join(setting.lower().split()))
        advice = (
            "Give a date, GETDATE() or DATEADD(dd,N,GETDATE())." if is_date else "Give a number, or YEAR(GETDATE())+N."
        )
    elif check.type == "plausibleUnitConceptIds":
        units = re.sub(r"[.]0+\b| ", "", setting)
        value, advice = units if re.fullmatch("-?[0-9]{1,18}(,-?[0-9]{1,18})*", units) else None, "List concept ids."
    elif check.type.startswith("plausibleGender"):
        value, advice = setting.title() if setting.lower() in ("male", "female") else None, "Give Male or Female."
    elif check.type in ("fkDomain", "fkClass") and setting.lower() not in ("yes", check.value.lower()):
        value = setting
    if value is None:
        raise InputError(Problem("Suture cannot work out this setting", place=check.type, advice=advice))
    return value


def _number_bound(setting: str) -> str | None:
    if year := re.fullmatch(r"year\(getdate\(\)\)([-+][0-9]{1,4})?", setting):
        return "next_year" if year[1] == "+1" else str(date.today().year + int(year[1] or 0))
    number = setting.strip("'").replace(",", ".")
    return number if _NUMBER.fullmatch(number) else None


def _date_bound(setting: str) -> str | None:
    if moving := re.fullmatch(r"getdate\(\)|dateadd\((?:d|dd|day),([-+]?[0-9]{1,5}),getdate\(\)\)", setting):
        days = int(moving[1] or 0)
        return "tomorrow" if days == 1 else str(date.today() + timedelta(days))
    # A spreadsheet drops a date's leading quote, so strip quotes without expecting a pair.
    with suppress(ValueError):
        return date.fromisoformat(re.sub(r"^cast\((.*)asdate\)$", r"\1", setting).strip("'")).isoformat()
    return None
