"""The results of a reconciliation. Only `Concepts` holds values from the data; the rest are names and counts."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

from suture.core.display import Blocks, Labelled, Line, Table, counted, displayed, note_lines
from suture.core.origins import Fate
from suture.core.stored import Document, json_keys
from suture.pipeline.ledger import PipelineLedger
from suture.steps.codes import CodeCoverage

RECONCILIATION = Document("this reconciliation", 2)
Progress = Callable[[str, float], None]
"""A callback that takes a description of the current work, and the fraction that is done."""
Verdict = Literal["Missing", "Fewer", "More", "Unmapped", "OK"]
VERDICTS: tuple[Verdict, ...] = ("Missing", "Fewer", "More", "Unmapped", "OK")
Part = Literal["statistics", "concepts", "lost-rows"]
PARTS: tuple[Part, ...] = ("statistics", "concepts", "lost-rows")
Words = tuple[str | int, ...]
"""The pieces of a sentence, with counts kept as numbers so that a report can hide the small ones."""
ENOUGH_ROWS = 10
"""With fewer rows than this, it is not suspicious if none has a match or a concept."""


@dataclass(frozen=True)
class Figure:
    """One statistic in the source and the target. A side is None if its schema mapping does not define it."""

    key: str
    label: str
    source: float | None
    target: float | None
    over: str | None = None
    """For a mean, median or sum, the key of the count of what it covers. None for a count."""
    patients: int | None = None
    """For a mean or median, the number of patients that it covers, on the side that has fewer."""

    @property
    def gap(self) -> float | None:
        return None if self.source is None or self.target is None else round(self.target - self.source, 1)

    @property
    def part(self) -> str:
        """The key, in `Statistics.tables`, of the table that has its rows."""
        return next((f"{noun}s" for noun in ("death", "visit", "unit_stay") if self.key.startswith(noun)), "patients")

    @property
    def is_of_patients(self) -> bool:
        """Whether it takes each patient once, however many rows they have."""
        return self.part in ("patients", "deaths") or self.key == "visit_patients"


@dataclass(frozen=True)
class Statistics:
    figures: list[Figure]
    bands: dict[str, list[Figure]]
    """Counts by band, of `visit_days`, `unit_stay_days` and `age`."""
    source_rows: dict[str, int]
    """The row count of each table, largest first."""
    target_rows: dict[str, int]
    tables: dict[str, tuple[str | None, str | None]]
    """The source's and the target's table of `patients`, `deaths`, `visits` and `unit_stays`."""
    notes: list[str] = field(default_factory=list)

    def figure(self, key: str) -> Figure:
        return next((figure for figure in self.figures if figure.key == key), Figure(key, key, None, None))


@dataclass(frozen=True)
class ConceptLine:
    """The comparison for one source code and one of its target concepts."""

    verdict: Verdict
    step: str | None
    table: str
    vocabulary: str | None
    code: str
    label: str | None
    source_patients: int
    source_rows: int
    concept_id: int
    concept_name: str | None
    concept_vocabulary: str | None
    arrived_rows: int | None
    """The number of target rows with this concept and this source value. None if they do not keep the code."""
    expected_rows: int
    """The rows expected from all the codes that share the concept. For an unmapped code, from it alone."""
    target_rows: int
    target_patients: int
    gap: int
    """Actual minus expected records, for this code or for the codes that cannot be told apart from it."""
    arrived_as: int | None = None
    """If rows are missing, the most frequent wrong concept that the code has in the target."""


@json_keys("step", "file", "line", "source", "rows", "unmapped")
@dataclass(frozen=True)
class UnmappedRows:
    """The rows that one step wrote from one source table, at the place that wrote the most with concept 0."""

    step: str
    file: str | None
    line: int | None
    source: str | None
    """None for rows that each have several source rows."""
    rows: int
    unmapped: int
    is_event: bool = True
    """False for visits, which are counted apart."""


@dataclass(frozen=True)
class Concepts:
    lines: list[ConceptLine]
    """The lines, worst verdict first."""
    coverage: list[CodeCoverage]
    notes: list[str] = field(default_factory=list)
    unmapped: list[UnmappedRows] = field(default_factory=list)

    @property
    def counts(self) -> dict[Verdict, int]:
        by_verdict = Counter(line.verdict for line in self.lines)
        return {verdict: by_verdict[verdict] for verdict in VERDICTS}

    def having(self, *verdicts: str) -> list[ConceptLine]:
        """The lines with any of these verdicts, or all of them if none is given."""
        wanted = {verdict.lower() for verdict in verdicts}
        return [line for line in self.lines if not wanted or line.verdict.lower() in wanted]


@dataclass(frozen=True)
class Loss:
    """The rows of one source table that stopped at one place, as the ledger has them."""

    id: str
    """FILE:LINE, with .2 and so on if a line has several. Pass it to `lost_rows`. Empty if the place has no line."""
    table: str
    fate: Fate
    rows: int
    read: int
    """This and `loaded` are the counts of the whole table."""
    loaded: int
    step: str | None
    file: str | None
    line: int | None
    clause: str


@dataclass(frozen=True)
class Repeat:
    """A statement in which a join made several rows of one source row."""

    id: str
    """As in `Loss`."""
    step: str
    file: str
    line: int
    table: str | None
    """The table that it wrote. None for a step's query."""
    source: str | None
    source_rows: int
    repeated: int
    """How many of the `source_rows` gave more than one row."""
    written: int

    def words(self) -> Words:
        rows = f" rows of source.{self.source}" if self.source else " rows"
        into = f" rows in {self.table}" if self.table else " events"
        return "a join repeated ", self.repeated, " of ", self.source_rows, f"{rows}, which gave ", self.written, into


@dataclass(frozen=True)
class UnmatchedJoin:
    """A statement that looks up an id in the table `other` with an outer join, and found it for no row."""

    step: str
    file: str
    line: int
    table: str
    other: str
    rows: int

    def words(self) -> Words:
        return f"LEFT JOIN target.{self.other} found no match for any of ", self.rows, f" rows of {self.table}"


@dataclass(frozen=True)
class LostRows:
    losses: list[Loss] = field(default_factory=list)
    repeats: list[Repeat] = field(default_factory=list)
    unmatched: list[UnmatchedJoin] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class VerdictTally:
    reason: str
    column: str | None
    rows: int


@dataclass(frozen=True)
class Account:
    """What a step's own lists say of one table that it read. `step` is None for a table that was read for scripts."""

    step: str | None
    table: str
    loaded: int
    rejected: int
    losses: list[VerdictTally]
    """The cells and records that loaded rows lost."""

    @classmethod
    def of(cls, step: str | None, table: str, entry: Mapping[str, Any]) -> "Account":
        """Reads a table's entry in a run record."""
        losses = [VerdictTally(tally["reason"], tally["column"], tally["rows"]) for tally in entry["losses"]]
        return cls(step, table, entry.get("loaded", entry["read"] - entry["rejected"]), entry["rejected"], losses)


@json_keys("part", "words", "is_fault", "step", "file", "line", "stage", "what")
@dataclass(frozen=True)
class Finding:
    part: str
    words: Words
    is_fault: bool = True
    """False for rejected and unknown rows, and for a gap that the pipeline means to leave."""
    step: str | None = None
    file: str | None = None
    line: int | None = None
    stage: str | None = None
    """The id under which `lost_rows` lists its rows."""
    evidence: Sequence[Loss | Repeat | UnmatchedJoin | UnmappedRows | ConceptLine] = field(default=(), compare=False)
    """The results that it was drawn from, which lead to its rows. They are all of one kind."""

    def followed_by(self, words: Words) -> "Finding":
        return replace(self, words=(*self.words, *words))

    @property
    def what(self) -> str:
        return "".join(word if isinstance(word, str) else f"{word:,}" for word in self.words)

    def __str__(self) -> str:
        place = f"{self.file} line {self.line}" if self.line else self.file
        return f"{place}: {self.what}" if place else self.what


@displayed
@json_keys("format", "headline", "*")
@dataclass(frozen=True)
class Reconciliation:
    """The comparison of a source with its target. A part that was not asked for is None."""

    started: str
    seconds: float
    statistics: Statistics | None = None
    concepts: Concepts | None = None
    lost_rows: LostRows | None = None
    ledger: PipelineLedger | None = None
    """The ledger that was published with the target. None if it has none."""
    accounts: list[Account] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    """Faults first, and causes before their effects."""
    changed_steps: list[str] = field(default_factory=list)
    """The steps whose definition, inputs or parameters have changed since the target was built."""
    notes: list[str] = field(default_factory=list)

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_fault]

    @property
    def headline(self) -> str:
        faults = len(self.faults)
        summary = f"{faults:,} fault{'s' * (faults != 1)} found." if faults else "No fault found."
        unknown = sum(table.fates["unknown"] for table in self.ledger.sources.values()) if self.ledger else 0
        return summary + f" {counted(unknown, 'row')} could not be followed." * bool(unknown)

    format: ClassVar[int] = RECONCILIATION.version

    def summary(self, limit: int = 20, verdicts: Sequence[str] = ()) -> Blocks:
        """Describes each part, with at most `limit` rows in a table, and only the codes that have these `verdicts`."""
        yield from note_lines(self.notes, "plain")
        if self.statistics:
            yield from ("", Line("Statistics", "heading"), *_statistics(self.statistics, limit))
        if self.concepts:
            yield from ("", Line("Concepts", "heading"), *_concepts(self.concepts, verdicts, limit))
        if self.lost_rows:
            yield from ("", Line("Lost rows", "heading"))
            yield from self.ledger.summary() if self.ledger else ()
            yield from note_lines(self.lost_rows.notes, "plain")
        yield ""
        for found in self.findings:
            label = "fault  " if found.is_fault else "note   "
            yield Labelled(label, "error" if found.is_fault else "plain", f"{found}.")
        yield Line(self.headline, "bold")


def _statistics(statistics: Statistics, limit: int) -> Blocks:
    def shown(value: float | None, sign: str = "") -> str:
        return "" if value is None else f"{value:{sign},.1f}".removesuffix(".0").rjust(9)

    if statistics.figures:
        rows = [(f.label, shown(f.source), shown(f.target), shown(f.gap or None, "+")) for f in statistics.figures]
        yield from (Table(("", *(name.rjust(9) for name in ("source", "target", "gap"))), rows), "")
    sides = [[item for item in side.items() if item[1]] for side in (statistics.source_rows, statistics.target_rows)]
    longest = max(map(len, sides))
    pairs = zip(*([*side, *[("", None)] * longest][: min(limit, longest)] for side in sides), strict=True)
    yield Table(("source table", "rows", "target table", "rows"), [(*left, *right) for left, right in pairs])
    if longest > limit:
        yield "... and more; see --limit."
    yield from note_lines(statistics.notes, "plain")


def _concepts(concepts: Concepts, verdicts: Sequence[str], limit: int) -> Blocks:
    yield ", ".join(f"{verdict} {count:,}" for verdict, count in concepts.counts.items())
    if lines := concepts.having(*verdicts or ("Missing", "Fewer", "More", "Unmapped")):
        rows = []
        for line in lines[:limit]:
            label, concept = line.label or line.concept_name or "", str(line.concept_id or "")
            counts = (line.source_rows, line.arrived_rows, line.expected_rows, line.target_rows)
            rows.append((line.verdict, line.table, line.code[:30], label[:30], concept, *counts))
        yield Table(("verdict", "table", "code", "label", "concept", "source", "arrived", "expected", "target"), rows)
    if len(lines) > limit:
        yield f"... and {len(lines) - limit:,} more; see --limit and --output."
    yield from note_lines(concepts.notes, "plain")
