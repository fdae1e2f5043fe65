"""The checks of OHDSI's Data Quality Dashboard (DQD), and their results, which never hold a patient's data."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from suture.core.cdm import load_cdm
from suture.core.display import Blocks, Labelled, Line, displayed
from suture.core.stored import Document, json_keys

DQD_VERSION = "2.8.4"
Level = Literal["table", "field", "concept"]
Severity = Literal["fatal", "convention", "characterization"]
SEVERITIES: tuple[Severity, ...] = ("fatal", "convention", "characterization")
VOCABULARY_TABLES = frozenset(
    {"concept", "concept_ancestor", "concept_class", "concept_relationship", "concept_synonym"}
    | {"domain", "relationship", "vocabulary"}
)
SITE_CHECK_TYPE = "siteQuery"
"""The type that a site's own checks are reported under."""


class CheckType(NamedTuple):
    level: Level
    severity: Severity
    context: str
    category: str
    subcategory: str | None
    finds: str
    """A description of what the check counts. The names in braces are filled from each check."""


def _types() -> dict[str, CheckType]:
    types = {}
    for line in _lines("types.txt"):
        if not line.startswith(" "):
            name, level, severity, context, category, *subcategory = line.split()
            continue
        kind = (level, severity, context, category, next(iter(subcategory), None), line.strip())
        types[name] = CheckType._make(kind)
    return types


def _lines(file: str) -> list[str]:
    return [line for line in Path(__file__).with_name(file).read_text("utf-8").splitlines() if line[0] != "#"]


TYPES = _types()
"""DQD's types of check."""
_PRESENCE_TYPES = ("cdmTable", "cdmField")
"""The types whose description is a verdict, and not a kind of row that they count."""
_ADDED_TYPES = {"isSamePerson": TYPES["isForeignKey"]._replace(finds="Rows whose {field} is another person's")}


@dataclass(frozen=True)
class DqdCheck:
    type: str
    table: str
    field: str | None = None
    concepts: tuple[int, ...] = ()
    threshold: float | None = None
    """The percentage of rows that may violate the check. With None or 0, one violation fails it."""
    value: str = ""
    """What the check expects: a domain, class, bound, gender or list of units."""
    other: tuple[str, str] = ("", "")
    """The table and field that it is compared with."""
    is_extra: bool = False
    """Whether Suture adds this check to DQD's. Such a check is reported only if it finds a violation."""
    accepted: str | None = None
    """The reason that the pipeline gives under `accept:` for publishing its violations."""

    @property
    def kind(self) -> CheckType:
        return TYPES.get(self.type) or _ADDED_TYPES[self.type]

    @cached_property
    def id(self) -> str:
        """DQD's `checkId`."""
        parts = (self.kind.level, self.type, self.table, self.field, ",".join(map(str, self.concepts)))
        return "_".join(filter(None, parts)).lower()

    @property
    def description(self) -> str:
        if self.type == "plausibleUnitConceptIds" and self.value == "-1":  # DQD's way to say that no unit fits.
            return f"Measurements of concept {self.concepts[0]} that have a unit where none is expected"
        table, field = self.other
        return self.kind.finds.format(
            table=self.table,
            field=f"{self.table}.{self.field}",
            value=self.value.replace("_", " ").replace(",", ", "),
            other=field if table == self.table else f"{table}.{field}",
            concepts=", ".join(map(str, self.concepts)),
        )


@cache
def dqd_checks(version: str, *, with_vocabulary: bool = False) -> tuple[DqdCheck, ...]:
    """The checks of a default DQD run, plus a `cdmDatatype` check for each date or number field that lacks one."""
    cdm = load_cdm(version)
    checks = list(_listed(version))
    typed = {(check.table, check.field) for check in checks if check.type == "cdmDatatype"}
    checks += [
        DqdCheck("cdmDatatype", table, field, threshold=0, is_extra=True)
        for table, field in ((check.table, check.field or "") for check in checks if check.type == "cdmField")
        if (table, field) not in typed and cdm.tables[table].columns[field].type != "text"
    ]
    # DQD skips note_nlp.offset, because its name is a reserved word.
    return tuple(c for c in checks if with_vocabulary or not (c.table in VOCABULARY_TABLES or c.field == "offset"))


def _listed(version: str) -> Iterator[DqdCheck]:
    for line in _lines(f"dqd-{version}.txt"):
        if not line.startswith(" "):
            name, *pairs = line.split("; ")
            settings = dict(pair.split("=") for pair in pairs)
            threshold = float(settings["threshold"]) if "threshold" in settings else None
            value, (other_table, _, other_field) = settings.get("value", ""), settings.get("other", "").partition(".")
            continue
        place, _, items = line.strip().rpartition(": ")
        table, _, field = place.partition(".")
        for item in items.split():
            if not table:
                yield DqdCheck(name, item, threshold=threshold)
            elif field:
                yield DqdCheck(name, table, field, tuple(map(int, item.split(","))), threshold, value)
            else:
                checked_field, _, other_name = item.partition(">")
                other = (table, other_name) if other_name else (other_table, other_field)
                yield DqdCheck(name, table, checked_field, (), threshold, value, other)


CHECK_REPORT = Document("this result of checks")
Status = Literal["passed", "failed", "error", "not_applicable"]
STATUSES: tuple[Status, ...] = ("passed", "failed", "error", "not_applicable")


class CheckResult(NamedTuple):
    id: str
    """DQD's `checkId`, or `site_<name>`. It is the same in every run."""
    type: str
    level: Level
    severity: Severity
    category: str
    table: str | None
    field: str | None
    concepts: tuple[int, ...]
    description: str
    threshold: float | None
    status: Status = "passed"
    violated: int | None = None
    """The number of violations, or None if they could not be counted."""
    denominator: int | None = None
    reason: str | None = None
    """Why the check does not apply, or could not run."""
    accepted: str | None = None
    """The reason that the pipeline gives under `accept:` for publishing its violations."""

    @classmethod
    def of(cls, check: DqdCheck) -> "CheckResult":
        kind = check.kind
        about = (check.table, check.field, check.concepts, check.description, check.threshold)
        return cls(check.id, check.type, kind.level, kind.severity, kind.category, *about, accepted=check.accepted)

    def judged(self, violated: int, denominator: int | None) -> "CheckResult":
        fails = violated > 0
        if fails and self.threshold:
            fails = bool(denominator and Fraction(violated * 100, denominator) > Fraction(str(self.threshold)))
        judged = self._replace(status="failed" if fails else "passed", violated=violated, denominator=denominator)
        if self.type in _PRESENCE_TYPES and not violated:
            return judged._replace(description=self.description.replace(" is absent", " is present"))
        return judged

    @property
    def is_accepted(self) -> bool:
        return bool(self.accepted and self.violated and self.status in ("passed", "failed"))

    @property
    def share(self) -> float:
        """The fraction of rows that violate the check, from 0 to 1."""
        # A site's query can find more rows than its table has.
        return self.violated / max(self.violated, self.denominator or 0) if self.violated else 0

    @property
    def summary(self) -> str:
        if self.status == "error" or self.type in _PRESENCE_TYPES:
            return self.description + (f": {self.reason}" if self.reason else "")
        return f"{self.description}: {self.violated or 0:,}" + (f" of {self.denominator:,}" if self.denominator else "")


@displayed
@json_keys("format", "cdm", "started", "seconds", "headline", "counts", checks="results")
@dataclass(frozen=True)
class CheckReport:
    cdm: str | None
    results: Sequence[CheckResult]
    started: str = ""
    seconds: float = 0
    cdm_source: Mapping[str, object] = field(default_factory=dict, compare=False)
    """The target's cdm_source row, for DQD's JSON. It is not saved with the report."""

    @property
    def counts(self) -> dict[Status, int]:
        by_status = Counter(result.status for result in self.results)
        return {status: by_status[status] for status in STATUSES}

    @property
    def failures(self) -> list[CheckResult]:
        """The checks that failed, most severe first, and then those that could not run. Accepted ones are left out."""
        bad = (result for result in self.results if result.status in ("failed", "error") and not result.is_accepted)
        return sorted(bad, key=lambda r: (r.status == "error", SEVERITIES.index(r.severity), -r.share))

    @property
    def accepted(self) -> list[CheckResult]:
        """The checks that found violations which the pipeline accepts."""
        return [result for result in self.results if result.is_accepted]

    @property
    def accepted_failures(self) -> int:
        """How many of the checks that are counted as failed are accepted."""
        return sum(result.status == "failed" for result in self.accepted)

    @property
    def headline(self) -> str:
        (passed, failed, errors, idle), accepted = self.counts.values(), self.accepted_failures
        others = [f"{failed:,} failed" + f" ({accepted:,} accepted)" * bool(accepted)]
        others += [f"{errors:,} could not run"] * bool(errors)
        applied = f"{passed:,} of the {passed + failed + errors:,} checks that apply passed"
        return f"{applied}; {' and '.join(others)}." + (f" {idle:,} more do not apply." if idle else "")

    def result(self, check_id: str) -> CheckResult:
        return {result.id: result for result in self.results}[check_id]

    format: ClassVar[int] = CHECK_REPORT.version

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "CheckReport":
        results = [CheckResult(**check | {"concepts": tuple(check["concepts"])}) for check in saved["checks"]]
        return cls(saved["cdm"], results, saved["started"], saved["seconds"])

    def summary(self, limit: int = 20, origins: Mapping[str, str] | None = None) -> Blocks:
        """Describes at most `limit` failures. `origins` gives one more line for a check, by its id."""
        failed = [result for result in self.failures if result.status == "failed"]
        for result in failed[:limit]:
            share = f" ({result.share:.1%}, over {result.threshold:g}%)" if result.threshold else ""
            details = [result.id, origins[result.id]] if origins and result.id in origins else [result.id]
            is_fatal = result.severity == "fatal"
            yield Labelled(f"{result.severity:17}", "error" if is_fatal else "warning", result.summary + share, details)
        if len(failed) > limit:
            yield f"... and {len(failed) - limit:,} more; see --limit."
        for result in self.accepted:
            yield Labelled(f"{'accepted':17}", "plain", result.summary, [result.id, f"Reason: {result.accepted}"])
        for reason, checks in Counter(r.reason for r in self.failures if r.status == "error").most_common():
            yield Line(f"{checks:,} could not run: {reason}.", "warning")
        yield from ([""] if self.failures or self.accepted else [])
        yield Line(self.headline, "bold")
