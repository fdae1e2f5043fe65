"""Turns a reconciliation's results into findings: one for each cause, which says what is wrong and where."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from suture.core.display import counted
from suture.core.errors import SutureError, listed
from suture.core.reasons import Reason
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.origins.recorder import is_expected
from suture.pipeline.tracking import Tracking
from suture.quality.reconcile.losses import Cause, causes_in, losses_of, with_effects_folded
from suture.quality.reconcile.results import (
    ENOUGH_ROWS,
    Account,
    ConceptLine,
    Concepts,
    Finding,
    Loss,
    LostRows,
    Reconciliation,
    Statistics,
    Words,
)
from suture.quality.reconcile.statements import line_of
from suture.readers.formats import table_name
from suture.steps.standardise.declaration import DOMAINS

Where = tuple[str | None, str | None, int | None]
"""A step, a file and a line."""

_NOWHERE: Where = (None, None, None)
_LINKS = (Reason.UNKNOWN_VISIT.words, Reason.UNKNOWN_PROVIDER.words)
_RECORD_LOSSES = {reason.words for reason in Reason if reason <= Reason.DUPLICATE_RECORD}
_COUNTS = {"patients": "patients", "deaths": "deaths", "visits": "visits", "unit_stays": "unit stays"}
_NEARLY_ALL = 0.9


def findings_of(
    result: Reconciliation, pipeline: PipelineDefinition | None, tracking: Tracking, expected: Collection[str]
) -> list[Finding]:
    """Returns the findings, faults first. `expected` are the statistics that the pipeline changes on purpose."""
    return _Finder(result, pipeline, tracking, expected).findings()


class _Finder:
    def __init__(
        self, result: Reconciliation, pipeline: PipelineDefinition | None, tracking: Tracking, expected: Collection[str]
    ) -> None:
        self._result, self._pipeline, self._expected = result, pipeline, expected
        self._order = {planned.name: n for n, planned in enumerate(pipeline.steps if pipeline else ())}
        self._losses, self._repeats = losses_of(result.ledger), result.lost_rows.repeats if result.lost_rows else []
        causes = causes_in(self._losses, tracking) if result.lost_rows else ()
        self._causes = [cause for cause in causes if not self._is_accepted(cause.losses[0])]
        self._reported = {loss for cause in self._causes for loss in cause.losses}
        """The losses that have a finding, and so need no second one."""

    def findings(self) -> list[Finding]:
        result = self._result
        others = list(self._in_joins(result.lost_rows)) if result.lost_rows else []
        causes = [*self._causes, *(self._in_statistics(result.statistics) if result.statistics else ())]
        others += self._in_concepts(result.concepts) if result.concepts else []
        causes.sort(key=lambda cause: self._position(cause.finding))
        findings = [*with_effects_folded(causes), *others, *self._in_links(causes)]
        return sorted(findings, key=lambda finding: (not finding.is_fault, self._position(finding)))

    def _position(self, finding: Finding) -> tuple[int, int]:
        first_or_last = -1 if finding.part == "lost-rows" else len(self._order)
        return self._order.get(finding.step or "", first_or_last), finding.line or 0

    def _is_accepted(self, loss: Loss) -> bool:
        """Returns whether it is a filter whose line has the comment `reconcile: expected`."""
        with suppress(SutureError, IndexError):
            if self._pipeline and loss.fate == "filtered" and loss.file and loss.line:
                return is_expected(self._pipeline.project.text(loss.file).split("\n")[loss.line - 1])
        return False

    def _in_joins(self, lost: LostRows) -> Iterator[Finding]:
        for repeat in lost.repeats:
            yield Finding("lost-rows", repeat.words(), True, repeat.step, repeat.file, repeat.line, repeat.id, [repeat])
        for join in lost.unmatched:
            yield Finding("lost-rows", join.words(), True, join.step, join.file, join.line, evidence=[join])

    def _in_links(self, causes: Sequence[Cause]) -> Iterator[Finding]:
        """Yields the steps whose rows mostly have an unknown visit or provider, unless an earlier fault says why."""
        short = {table for cause in causes if cause.finding.is_fault for table in cause.starves} - {"person"}
        unfilled = {join.table for join in (self._result.lost_rows or LostRows()).unmatched}
        for account in self._result.accounts:
            linked = self._tables_read(account.step, "target")
            for tally in (tally for tally in account.losses if tally.reason in _LINKS):
                is_effect = linked & unfilled or (linked & short and tally.rows < account.loaded)
                if tally.rows * 2 > account.loaded >= ENOUGH_ROWS and not is_effect:
                    words = (tally.rows, " of ", account.loaded, f" rows of {account.table} have an {tally.reason}")
                    yield Finding("ledger", words, True, *self._step(account.step))

    def _tables_read(self, step: str | None, role: str) -> set[str]:
        steps = self._pipeline.steps if self._pipeline else ()
        return {
            table.name for each in steps if each.name == step for table in each.footprint.reads if table.role == role
        }

    def _reason(self, gap: int, losses: Sequence[Loss]) -> tuple[bool, Loss | None]:
        """Returns whether these losses account for a gap, and the largest of them if it then needs a finding."""
        known = [loss for loss in losses if loss.fate != "unknown"]
        settled = [loss for loss in known if loss in self._reported or loss.fate == "excluded"]
        if gap <= sum(loss.rows for loss in settled):
            return True, None
        if gap > sum(loss.rows for loss in known):
            return False, None
        largest = max(
            (loss for loss in known if loss not in settled), key=lambda loss: (loss.fate != "rejected", loss.rows)
        )
        self._reported.add(largest)
        return True, largest

    def _of_table(self, table: str) -> list[Loss]:
        return [loss for loss in self._losses if loss.table == table_name(table)]

    # Patients and visits

    def _in_statistics(self, statistics: Statistics) -> Iterator[Cause]:
        fewer_patients = -min(statistics.figure("patients").gap or 0, 0)
        for key, name in _COUNTS.items():
            figure, (source, target) = statistics.figure(key), statistics.tables.get(key, (None, None))
            gap, total = int(figure.gap or 0), int(figure.source or 0)
            if gap > 0 and not any(repeat.table == target for repeat in self._repeats):
                yield self._gap(
                    key, ("the target has ", gap, f" more {name} than the source, which has ", total), target
                )
            elif gap < 0 and not (key == "deaths" and -gap <= fewer_patients):
                words = ("the target lacks ", -gap, " of ", total, f" {name} in the source")
                is_explained, loss = self._reason(-gap, self._of_table(source or ""))
                if loss:
                    is_fault = loss.fate != "rejected" and key not in self._expected and not self._is_accepted(loss)
                    yield Cause(_because("statistics", words, is_fault, loss), {target or ""})
                elif not is_explained:
                    yield Cause(self._gap(key, words, target).finding, {target or ""})
            days = statistics.figure(f"{key[:-1]}_days")
            if figure.gap == 0 and days.gap:
                way = "less" if days.gap < 0 else "longer"
                length = (f"the {name} last ", int(abs(days.gap)), f" days {way} in all than in the source")
                yield self._gap(days.key, length, target)
        genders = [statistics.figure(key) for key in ("female", "male", "other")]
        moved = sum(abs(figure.gap or 0) for figure in genders) - abs(statistics.figure("patients").gap or 0)
        if moved > 0:
            message = ("at least ", int(moved // 2), " of the patients have another gender in the target")
            yield self._gap("gender", message, statistics.tables["patients"][1])

    def _gap(self, key: str, words: Words, table: str | None) -> Cause:
        is_known = key in self._expected
        return Cause(
            Finding("statistics", (*words, *[", as expected"] * is_known), not is_known, *self._writer(table)), set()
        )

    # Concepts

    def _in_concepts(self, concepts: Concepts) -> Iterator[Finding]:
        misnamed = [coverage for coverage in concepts.coverage if coverage.rows_elsewhere * 2 > coverage.rows]
        for coverage in misnamed:
            tried = listed(coverage.vocabularies) or "their vocabularies"
            words = (coverage.rows_elsewhere, " of ", coverage.rows, f" rows of {coverage.table} have a code")
            message = (*words, f" that is in {coverage.elsewhere}, and not in {tried}")
            yield Finding("concepts", message, True, *self._step(coverage.step, "vocabulary"))
        for rows in concepts.unmapped:
            is_nearly_all = rows.rows >= ENOUGH_ROWS and rows.unmapped >= _NEARLY_ALL * rows.rows
            if is_nearly_all and all(coverage.step != rows.step for coverage in misnamed):
                source = f" from source.{rows.source}" if rows.source else ""
                words = (
                    rows.unmapped,
                    " of ",
                    rows.rows,
                    f" rows that step '{rows.step}' wrote{source} have concept 0",
                )
                where = (rows.step, rows.file, rows.line) if rows.line else self._step(rows.step)
                yield Finding("concepts", words, True, *where, evidence=[rows])
        groups: dict[tuple[str | None, str, bool], list[ConceptLine]] = defaultdict(list)
        for line in concepts.having("Missing", "Fewer", "More"):
            groups[line.step, line.table, line.gap > 0].append(line)
        for (step, table, is_more), lines in groups.items():
            # Count a row with several targets once, and likewise a gap that several codes share.
            gaps = {(line.concept_id if line.arrived_rows is None else line.code): abs(line.gap) for line in lines}
            rows_of = (
                sum(gaps.values()),
                f"of the rows of {counted(len({line.code for line in lines}), 'code')} of {table}",
            )
            if found := self._surplus(step, table, *rows_of) if is_more else self._shortfall(lines, *rows_of):
                yield replace(found, evidence=found.evidence or lines)

    def _surplus(self, step: str | None, table: str, rows: int, which: str) -> Finding | None:
        if any(repeat.step == step or repeat.source == table_name(table) for repeat in self._repeats):
            return None
        words = ("the target has ", rows, f" more {which} than the source")
        return Finding("concepts", words, True, *self._culprit(step, "add"))

    def _shortfall(self, lines: Sequence[ConceptLine], rows: int, which: str) -> Finding | None:
        step, table = lines[0].step, lines[0].table
        missing = {line.code for line in lines if line.verdict == "Missing"}
        words: Words = ("the target lacks ", rows, f" {which}" + f" ({len(missing):,} wholly missing)" * bool(missing))
        losses = self._of_table(table) if step is None else self._losses_after_reading(step, table)
        is_explained, loss = self._reason(rows, losses)
        if loss:
            return _because("concepts", words, loss.fate == "lost", loss)
        if is_explained:
            return None
        if any(line.arrived_as is not None for line in lines):
            words += (": it has some under another concept",)
        elif step and rows <= self._set_aside(step, table):
            return Finding("concepts", (*words, ": the step's lists say why"), False, *self._step(step))
        return Finding("concepts", words, True, *self._culprit(step, "change", table))

    def _losses_after_reading(self, step: str, table: str) -> list[Loss]:
        """Returns the losses of the rows whose codes were counted. Those that a step's query drops were not."""
        position, tables = self._order.get(step, 0), {table_name(table), *self._tables_read(step, "source")}
        return [
            loss
            for loss in self._losses
            if (loss.step == step and loss.fate in ("rejected", "excluded"))
            or (loss.table in tables and (loss.fate == "excluded" or self._order.get(loss.step or "", -1) > position))
            or (loss.table == table_name(table) and loss.step is None)
        ]

    def _set_aside(self, step: str, table: str) -> int:
        """Returns how many rows the step rejected or took a record from, although they gave another row."""

        def rows(account: Account) -> int:
            return account.rejected + sum(tally.rows for tally in account.losses if tally.reason in _RECORD_LOSSES)

        accounts = (each for each in self._result.accounts if each.step == step)
        return max((rows(each) for each in accounts if table_name(each.table) == table_name(table)), default=0)

    # Places

    def _step(self, name: str | None, setting: str | None = None) -> Where:
        for planned in self._pipeline.steps if self._pipeline else ():
            if self._pipeline and planned.name == name:
                return name, PIPELINE_FILE, line_of(self._pipeline, planned.step, setting)
        return _NOWHERE

    def _writers(self, tables: Collection[str], effects: Collection[str]) -> Iterator[Where]:
        for step, footprint in self._pipeline.steps if self._pipeline else ():
            if self._pipeline and (script := step.sql_script(self._pipeline.project)):
                for statement in script.statements:
                    if any(statement.writes.get(table) in effects for table in tables):
                        yield step.name, step.main_file, statement.line
            elif any(footprint.writes.get(table) in effects for table in tables):
                yield self._step(step.name)

    def _writer(self, table: str | None) -> Where:
        """Returns the last statement or step that fills or changes a table."""
        return [_NOWHERE, *self._writers([table or ""], ("add", "define", "keep", "change"))][-1]

    def _culprit(self, step: str | None, effect: str, table: str | None = None) -> Where:
        """Returns the likely cause of a gap: a later script that changes the event tables, or else the step itself."""
        steps = self._pipeline.steps if self._pipeline else []
        names = [planned.name for planned in steps]
        later = names[names.index(step) + 1 :] if step in names else names
        readers = {p.name for p in steps if any(name.name == table_name(table or "") for name in p.footprint.reads)}
        writers = self._writers(DOMAINS, {effect} if step else {effect, "add"})
        scripts = [
            w for w in writers if w[1] != PIPELINE_FILE and w[0] in later and (step or not table or w[0] in readers)
        ]
        return scripts[0] if scripts else self._step(step)


def _because(part: str, words: Words, is_fault: bool, loss: Loss) -> Finding:
    """Returns the finding for a gap that this loss explains."""
    reason = f": rows of source.{loss.table} were {loss.fate} here ({loss.clause})"
    if loss.fate == "rejected":
        reason = ": the ledger lists them as rejected"
    return Finding(part, (*words, reason), is_fault, loss.step, loss.file, loss.line, evidence=[loss])
