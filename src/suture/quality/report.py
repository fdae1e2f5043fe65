"""Writes one HTML page with a conversion's ledger, reconciliation and checks. It is safe to share."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeVar

from suture.core.display import Blocks, displayed, note_lines
from suture.core.errors import OutputError, Problem, SutureError
from suture.core.files import ignore_file, replace_text
from suture.core.limits import within_limits
from suture.core.origins import FATES
from suture.core.pages import render
from suture.core.privacy import WITHHELD
from suture.core.privacy.names import names_among
from suture.pipeline.viewing import Folder, ReadBindings
from suture.quality.checks import CheckOptions, check_target, last_checks
from suture.quality.reconcile.losses import losses_of
from suture.quality.reconcile.results import (
    ConceptLine,
    Figure,
    Loss,
    Progress,
    Reconciliation,
    Statistics,
    VerdictTally,
    Words,
)
from suture.quality.reconcile.running import ReconcileOptions, last_reconciliation, reconcile
from suture.steps.check.catalogue import CheckReport, CheckResult

Counted = TypeVar("Counted", VerdictTally, Loss)


@dataclass(frozen=True)
class Disclosure:
    """Hides small counts in a report that will leave the site.

    Hiding only the small ones is not enough: 501 rows read and 500 loaded reveal that one was rejected. So all other
    counts are rounded, to a multiple of twice the limit.
    """

    least: int = 5
    """The smallest count that is shown. With 1, all counts are exact."""

    @property
    def unit(self) -> int:
        return 2 * self.least if self.least > 1 else 1

    def is_small(self, count: float) -> bool:
        return 0 < abs(count) < self.least

    def size(self, count: float | None) -> float:
        """The rounded count, as a number to draw in a chart. All small counts get the same size."""
        if count and self.is_small(count):
            return self.least / 2
        return (abs(int(count or 0)) + self.unit // 2) // self.unit * self.unit

    def count(self, count: float | None) -> str:
        if count is None:
            return ""
        return f"<{self.least}" if self.is_small(count) else f"{'-' * (count < 0)}{self.size(count):,}"

    def share(self, part: int | None, whole: int | None) -> str:
        if not part or not whole or self.is_small(part) or self.is_small(whole):
            return ""
        share = self.size(part) / self.size(whole)
        return "<0.1%" if share < 0.001 else f"{share:.1%}"

    def sentence(self, words: Words) -> str:
        """Joins the words, with their counts rounded. A small count is "a few"."""
        shown = [
            word if isinstance(word, str) else "a few" if self.is_small(word) else self.count(word) for word in words
        ]
        for at, (part, between, whole) in enumerate(zip(words, words[1:], words[2:], strict=False)):
            # "10 of 10" would be untrue for 6 of 14.
            if between == " of " and shown[at] == shown[at + 2] and self.least > 1:
                assert isinstance(part, int) and isinstance(whole, int)
                is_tiny = self.is_small(whole)
                shown[at] = (
                    "some or all" if is_tiny else "most or all" if self.size(whole) > self.unit else "many or all"
                )
        return "".join(shown)

    def gap(self, gap: int, expected: float | None = None, actual: float | None = None) -> str:
        """Describes a difference. If the two counts are shown beside it, it agrees with them as they are rounded."""
        way, size = "fewer" if gap < 0 else "more", self.size(gap)
        if expected is not None and actual is not None:
            is_hidden = self.is_small(expected) or self.is_small(actual)
            size = 0 if is_hidden else abs(self.size(actual) - self.size(expected))
        if self.is_small(gap):
            return f"slightly {way}"
        return f"{size:,} {way}" if size else way if gap else ""

    def code_gap(self, line: ConceptLine) -> str:
        """The gap of one code. The counts beside it may be of several codes, whose gaps can cancel out."""
        if line.target_rows - line.expected_rows == line.gap:
            return self.gap(line.gap, line.expected_rows, line.target_rows)
        words = self.gap(line.gap) if self.least == 1 else self.gap(line.gap, 0, 0)
        return words and f"{words} of this code"

    def gives_away(self, parts: Iterable[float | None]) -> bool:
        """Whether these parts of a whole, shown beside their total, would settle a small one or leave it two values.

        With "10" for a total that is at most 14, parts of "10", "10" and four of "<5" can only be 5, 5, 1, 1, 1 and 1.
        """
        counts = [part for part in parts if part]
        ranges, (least, most) = [self._range(count) for count in counts], self._range(sum(counts))
        slack = min(most - sum(low for low, _ in ranges), sum(high for _, high in ranges) - least)
        return any(map(self.is_small, counts)) and slack < min(2, self.least - 2)

    def _range(self, count: float) -> tuple[float, float]:
        """The least and the most that a reader knows a count to be."""
        size = self.size(count)
        return (1, self.least - 1) if self.is_small(count) else (size - self.least, size + self.least - 1)

    def figure(self, figure: Figure, statistics: Statistics) -> tuple[str, str, str]:
        """Formats the source's value, the target's and the gap. A mean or sum over few patients is withheld."""
        if not figure.over:
            gap = self.gap(int(figure.gap or 0), figure.source, figure.target)
            return self.count(figure.source), self.count(figure.target), gap
        behind = [statistics.figure(key) for key in (figure.over, "patients")]
        is_few = any(count and count < self.unit for each in behind for count in (each.source, each.target))
        is_few = is_few or (figure.patients is not None and figure.patients < self.unit)
        source, target = (
            "" if value is None else "withheld" if is_few else f"{value:,.1f}"
            for value in (figure.source, figure.target)
        )
        return source, target, f"{figure.gap:+,.1f}" if figure.gap and not is_few else ""

    def tallies(self, tallies: Sequence[VerdictTally]) -> list[VerdictTally]:
        """Returns the tallies, largest first, with the small ones merged if they are too many to hide."""
        if small := self._too_many_small(tallies):
            together = VerdictTally("several rarer reasons", None, sum(tally.rows for tally in small))
            tallies = [*(tally for tally in tallies if tally not in small), together]
        return sorted(tallies, key=lambda tally: (-self.size(tally.rows), tally.reason))

    def losses(self, losses: Sequence[Loss]) -> list[Loss]:
        """Returns the losses by fate and table, with the small ones merged if they are too many to hide."""
        shown: list[Loss] = []
        for fate in dict.fromkeys(loss.fate for loss in losses):
            for table in sorted({loss.table for loss in losses if loss.fate == fate}):
                same = [loss for loss in losses if (loss.fate, loss.table) == (fate, table)]
                if small := self._too_many_small(same):
                    rows, clause = sum(loss.rows for loss in small), "several rarer reasons"
                    together = replace(small[0], rows=rows, step=None, file=None, line=None, clause=clause)
                    same = [*(loss for loss in same if loss not in small), together]
                shown += sorted(
                    same, key=lambda loss: (-self.size(loss.rows), loss.clause, loss.file or "", loss.line or 0)
                )
        return shown

    def _too_many_small(self, counts: Sequence[Counted]) -> list[Counted]:
        """Returns the small counts if they could be worked out: four that total under 5 are each 1."""
        small = [each for each in counts if self.is_small(each.rows)]
        return small if len(small) > 1 and len(small) >= self.least - 1 else []

    def check(self, check: CheckResult, patients: Mapping[int, int]) -> str:
        """A check's description, without naming a rare concept. `patients` says how many have each concept."""
        if self.least == 1 or all(patients.get(concept, 0) >= self.least for concept in check.concepts):
            return check.description
        # Leave out the allowed units too, since they would reveal the concept.
        fault = "an implausible unit" if check.type == "plausibleUnitConceptIds" else "an implausible gender"
        return f"Rows of {check.table} with {fault} for a concept that is not named here"

    def is_rare(self, line: ConceptLine) -> bool:
        """Whether too few patients have a code. It could identify them, however many rows they have."""
        return line.source_patients < self.least

    def without_names(self, lines: Sequence[ConceptLine]) -> list[ConceptLine]:
        """Withholds the codes that look like people's names, as the values of a column of doctors do."""
        codes = defaultdict[object, set[str]](set)
        for line in lines if self.least > 1 else ():
            codes[line.step, line.table, line.vocabulary].add(line.code)
        names = set[str]().union(*map(names_among, codes.values()))
        return [replace(line, code=WITHHELD) if line.code in names else line for line in lines]


_SIGNATURE = b"<footer>Written by Suture"


@displayed
class QualityReport(NamedTuple):
    """The report's file and the results that it was made from, with their exact counts."""

    file: Path
    reconciliation: Reconciliation
    checks: CheckReport | None
    """None for a pipeline that has neither a CDM nor a `check:` step."""

    @property
    def headline(self) -> str:
        return f"Wrote {self.file}."

    def summary(self) -> Blocks:
        yield from note_lines(self.reconciliation.notes, "plain")
        yield f"Reconciliation: {self.reconciliation.headline}"
        if self.checks:
            yield f"Checks: {self.checks.headline}"
        yield self.headline


@within_limits
def write_report(
    file: str | PathLike[str],
    folder: Folder = None,
    options: ReconcileOptions | None = None,
    *,
    cdm: str | None = None,
    min_count: int = 5,
    progress: Progress | None = None,
) -> QualityReport:
    """Writes the report as one HTML file. Cached results are used if they are still up to date."""
    options, path = options or ReconcileOptions(), Path(file)
    _check_place(path)
    if min_count < 1:
        raise SutureError(Problem("the smallest count to show must be at least 1"))
    with ReadBindings.at(folder, {}, options.parameters) as bound:
        pipeline = bound.pipeline
    result = last_reconciliation(folder, options)
    if not (result and result.statistics and result.concepts and result.lost_rows):
        result = reconcile(folder, options, progress)
    checks = None
    if cdm or not pipeline or pipeline.project.cdm or any(step.quality_checks for step in pipeline.file.steps):
        if progress:
            progress("Checking the target", 0.9)
        shared = {name: value for name, value in vars(options).items() if name in CheckOptions.__dataclass_fields__}
        chosen = replace(CheckOptions(**shared), only=(), cdm=cdm)
        checks = last_checks(folder, chosen) or check_target(folder, chosen)
    replace_text(path, report_page(pipeline.file.name if pipeline else "OMOP database", result, checks, min_count))
    if min_count == 1:
        ignore_file(path)
    return QualityReport(path, result, checks)


def _check_place(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise OutputError(Problem("the report is a web page", str(path), advice="Give a name that ends in .html."))
    if path.exists() and path.stat().st_size and _SIGNATURE not in path.read_bytes():
        what = "it exists, and is not a page that Suture wrote"
        raise OutputError(Problem(what, str(path), advice="Choose another name, or move the file away."))


def report_page(name: str, result: Reconciliation, checks: CheckReport | None, min_count: int = 5) -> str:
    """Renders the report. Notes, errors and the source's labels are left out, as they may hold a path or a value."""
    safe = Disclosure(min_count)
    lines = result.concepts.lines if result.concepts else []
    tables = list(result.ledger.sources.values()) if result.ledger else []
    categories: dict[str, Counter[str]] = {}
    for check in checks.results if checks else ():
        categories.setdefault(check.category, Counter())[check.status] += 1
    return render(
        Path(__file__).with_name("report.html"),
        f"Conversion report: {name}",
        day=date.today().isoformat(),
        safe=safe,
        result=result,
        lines=safe.without_names([line for line in lines if not safe.is_rare(line)]),
        rare=Counter(line.verdict for line in lines if safe.is_rare(line)),
        losses=safe.losses(losses_of(result.ledger)),
        totals={fate: sum(table.fates[fate] for table in tables) for fate in FATES},
        coded=_coded_rows(lines),
        checks=checks,
        patients_with={line.concept_id: line.target_patients for line in lines},
        categories=dict(sorted(categories.items())),
        file_name=lambda file: PurePosixPath(file.replace("\\", "/")).name,
    )


def _coded_rows(lines: Sequence[ConceptLine]) -> tuple[int, int]:
    """The number of coded source rows that have a standard concept, and the number of all coded source rows."""
    codes = {(n.step, n.table, n.vocabulary, n.code): (n.source_rows, bool(n.concept_id)) for n in lines}.values()
    return sum(rows for rows, is_mapped in codes if is_mapped), sum(rows for rows, _ in codes)
