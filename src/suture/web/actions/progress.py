"""Says what each step has done, from the latest run's record and, for the steps that it skipped, from earlier ones."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from suture.core.errors import SutureError
from suture.core.origins import Fate
from suture.pipeline.bindings import Bindings
from suture.pipeline.record import RunRecord, Runs, StepRecord
from suture.pipeline.samples import sample_sizes
from suture.readers.formats import table_name
from suture.steps.scenarios import step_name
from suture.web.actions.editing import StepOutline

_RUNS_SEARCHED = 50


class LeftOut(NamedTuple):
    """Rows of one source table that stopped at a step, for one reason."""

    table: str
    fate: Fate
    rows: int
    reason: str
    file: str | None = None
    line: int | None = None


class StepProgress(NamedTuple):
    records: Sequence[StepRecord] = ()
    """One for each scenario that the step runs for, with the one that started last at the end."""
    is_earlier: bool = False
    """Whether the latest run left the step out. Its records are then of an earlier run, whose rows are still there."""
    left_out: Sequence[LeftOut] = ()
    usual_tables: Sequence[str] | None = None
    """The tables that got rows when the step last finished. None if it never has."""
    rows_kept: int | None = 0
    """How many of the rows that it wrote are still there. None if rows were deleted from a table that it shares."""

    @property
    def changes(self) -> dict[str, Counter[str]]:
        """The rows of each table that it has `written`, `updated`, `deleted` or `merged`."""
        found = defaultdict[str, Counter[str]](Counter)
        for record in (record for record in self.records if record.status == "done"):
            for verb, tables in (record.changes or {}).items():
                for table in (table for table in tables if tables[table]):
                    found[table][verb] += tables[table]
        return dict(found)

    @property
    def fates(self) -> Counter[Fate]:
        return sum((Counter({each.fate: each.rows}) for each in self.left_out), Counter[Fate]())


class Progress(NamedTuple):
    steps: dict[str, StepProgress]
    rows_read: dict[str, int]
    """The rows of each source table that has been read."""


Records = dict[str, list[StepRecord]]


def _by_step(run: RunRecord) -> Records:
    found = defaultdict[str, list[StepRecord]](list)
    for record in sorted(run.steps, key=lambda record: record.started or ""):
        if record.status != "skipped":
            found[step_name(record.name)].append(record)
    return dict(found)


def earlier_records(folder: Path, run: RunRecord) -> Records:
    """Returns each step's records from the last run before this one that did it and published to the same target."""
    runs, found = Runs(folder), Records()
    for run_id in [run_id for run_id in runs.ids() if run_id < run.id][:_RUNS_SEARCHED]:
        try:
            earlier = runs.load(run_id)
        except SutureError:
            # Anything older may be out of date.
            break
        if earlier.status == "done" and earlier.bindings.get("target") == run.bindings.get("target"):
            found = _by_step(earlier) | found
    return found


def where_published(folder: Path, run: RunRecord) -> Literal["target", "sample"] | None:
    """Says where the other pages find a run's rows. None if it published none, or to a target that is not bound now."""
    target = run.bindings.get("target")
    with suppress(SutureError):
        if run.status == "done" and target == Bindings(folder, {}).labels.get("target"):
            return "target"
    return "sample" if run.status == "done" and target in sample_sizes(folder) else None


def progress_of(run: RunRecord | None, earlier: Records, steps: Sequence[StepOutline]) -> Progress:
    if run is None:
        return Progress({step.name: StepProgress() for step in steps}, {})
    current, enabled = _by_step(run), [step for step in steps if step.enabled]
    skipped = {step_name(record.name) for record in run.steps} - current.keys()
    records = {name: earlier[name] for name in skipped & earlier.keys()} | current
    left_out = defaultdict[str, Counter[LeftOut]](Counter)
    # A table is read once for all the scripts, so what that rejects counts for the first step that uses the table.
    readers = {table.removeprefix("source."): step.name for step in reversed(enabled) for table in step.reads}
    for name, each in _left_out(run, records):
        left_out[step_name(name) if name else readers.get(each.table, "")][each._replace(rows=0)] += each.rows
    progress = {step.name: StepProgress() for step in steps}
    for name in (step.name for step in enabled):
        finished = (own for own in (current.get(name), earlier.get(name)) if own and own[-1].status == "done")
        usual = next((list(StepProgress(own).changes) for own in finished), None)
        places = [place._replace(rows=rows) for place, rows in left_out[name].items()]
        progress[name] = StepProgress(records.get(name, ()), name in skipped, places, usual)
    for name, rows in _rows_kept(enabled, progress):
        progress[name] = progress[name]._replace(rows_kept=rows)
    accounts = run.ledger or {table: counts for _, table, counts in _accounts(run, records)}
    return Progress(progress, {table: counts["read"] for table, counts in accounts.items()})


def _rows_kept(steps: Sequence[StepOutline], progress: dict[str, StepProgress]) -> Iterator[tuple[str, int | None]]:
    changes = {step.name: progress[step.name].changes for step in steps}
    writers = Counter(table for tables in changes.values() for table, verbs in tables.items() if verbs["written"])
    sizes, deleted_from = dict[str, int](), set[str]()
    for step in reversed(steps):
        for record in (record for record in progress[step.name].records[-1:] if record.status == "done"):
            # A table that a step's record lacks was dropped by it.
            sizes = {table: record.tables.get(table, 0) for table in step.writes} | sizes
        deleted_from |= {table for table, verbs in changes[step.name].items() if verbs["deleted"]}
        written = {table: verbs["written"] for table, verbs in changes[step.name].items() if verbs["written"]}
        kept = {table: min(rows, sizes.get(table, rows)) for table, rows in written.items()}
        shared = (table for table in written if writers[table] > 1 and kept[table])
        is_unknown = any(table in deleted_from or kept[table] < written[table] for table in shared)
        yield step.name, None if is_unknown else sum(kept.values())


def _accounts(run: RunRecord, records: Records) -> Iterator[tuple[str | None, str, dict[str, Any]]]:
    """Yields what the reading for scripts, and then each step, counted of each source table."""
    yield from ((None, table, counts) for table, counts in (run.sources or {}).items())
    for name, (*_, last) in records.items():
        for file, counts in last.ledger["sources"].items() if last.ledger else ():
            yield name, table_name(file), counts


def _left_out(run: RunRecord, records: Records) -> Iterator[tuple[str | None, LeftOut]]:
    """Yields the rows that stopped at each step. Until a run has its ledger, only the rejected ones are known."""
    if run.ledger is None:
        for step, table, counts in _accounts(run, records):
            for tally in counts["rejections"]:
                yield step, LeftOut(tally.get("table") or table, "rejected", tally["rows"], tally["reason"])
    for table, account in (run.ledger or {}).items():
        for o in account["outcomes"]:
            if o["fate"] not in ("loaded", "lookup", "unused"):
                yield o["step"], LeftOut(table, o["fate"], o["rows"], o["clause"], o["file"], o["line"])
