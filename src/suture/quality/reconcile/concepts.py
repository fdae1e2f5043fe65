"""Compares the rows expected for each source code with the rows that arrived in the target."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import astuple, fields, replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from suture.core.cdm import Cdm
from suture.core.errors import listed
from suture.core.files import ignore_file
from suture.core.plan import Fetch, Plan
from suture.core.schema import Column, Role, TableName
from suture.core.spreadsheet import write_table
from suture.core.sql import numbers
from suture.pipeline.definition import PlannedStep
from suture.pipeline.roles import RoleTables
from suture.pipeline.schema_mapping import Events, SchemaMapping
from suture.pipeline.session import Session
from suture.pipeline.viewing import ReadBindings
from suture.quality.reconcile.arrivals import SOURCE_VALUE_LENGTH, Arrivals, ArrivedRows, ByCode, ByStep
from suture.quality.reconcile.results import VERDICTS, ConceptLine, Concepts, Verdict
from suture.quality.reconcile.written import WrittenRows
from suture.readers.formats import table_name
from suture.steps.base import Context, Project
from suture.steps.codes import CountedCode, Expectation, Expected, RowsWithCode
from suture.steps.standardise import lookup
from suture.steps.standardise.declaration import DOMAINS, StandardiseSettings
from suture.steps.standardise.events import EventInput
from suture.steps.standardise.expected_counts import events_with_code, expected_of_events


class _VocabularyInTarget(RoleTables):
    """Reads the vocabulary tables from the target, for when no vocab is bound."""

    def table(self, role: Role, name: str) -> str:
        return super().table("target" if role == "vocab" else role, name)

    def columns(self, role: Role, name: str) -> Sequence[Column] | None:
        return super().columns("target" if role == "vocab" else role, name)


def declaring_steps(bound: ReadBindings) -> list[PlannedStep]:
    steps = bound.pipeline.steps if bound.pipeline else []
    return [planned for planned in steps if planned.step.assigns_concepts]


def tables_read(bound: ReadBindings) -> set[TableName]:
    declared = (planned.footprint.reads for planned in declaring_steps(bound))
    return {TableName("target", name) for name in DOMAINS}.union(lookup.NEEDED, lookup.OPTIONAL, *declared)


def compare(
    bound: ReadBindings,
    view: Session,
    cdm: Cdm,
    mapping: SchemaMapping | None,
    written: WrittenRows | None,
    lacking_parameters: Callable[[PlannedStep], Collection[str]],
) -> Concepts:
    """Judges each source code. `written` is None for a target that has no origins.

    `lacking_parameters` names the values that a step's run was given, and that are not known now.
    """
    steps, events = _compared(bound, mapping)
    notes = [
        f"The step '{planned.name}' is not compared with its source. Give --param for {listed(sorted(lacking))}."
        for planned in steps
        if (lacking := lacking_parameters(planned))
    ]
    steps = [planned for planned in steps if not lacking_parameters(planned)]
    arrivals = Arrivals(view, cdm, written, steps, [table_name(each.table) for each in events])
    if not arrivals.has_tables:
        return Concepts([], [], ["The target has none of the CDM's tables of events, so no concepts are compared."])
    arrivals.count()
    context = _context(bound, view, cdm)
    has_vocabulary = all(context.roles.columns(*name) for name in lookup.NEEDED)
    parts = [planned.step.expected_concepts(context, view) for planned in steps if not _looks_codes_up(planned)]
    parts += [_expected_of_table(view, context, table) for table in events if has_vocabulary or table.concept]
    if has_vocabulary:
        parts += [planned.step.expected_concepts(context, view) for planned in steps if _looks_codes_up(planned)]
    notes += [note for part in parts for note in part.notes]
    if len(parts) < len(steps) + len(events) or not (parts or has_vocabulary):
        notes.append("There is no vocabulary to look codes up in, so they are not compared. Give --vocab.")
    expected = list(accept_scripted_concepts([code for part in parts for code in part.codes], arrivals.of_scripts()))
    if has_vocabulary and not any(part.codes or part.coverage for part in parts):
        expected = arrivals.implied(context, notes)
    names = arrivals.describe(context, {each.concept_id for each in expected})
    lines = judge(expected, arrivals.by_code, arrivals.by_concept, names, arrivals.by_step)
    coverage = [table for part in parts for table in part.coverage]
    return Concepts(lines, coverage, notes, list(written.unmapped()) if written else [])


def source_rows_of(
    bound: ReadBindings, view: Session, cdm: Cdm, mapping: SchemaMapping | None, line: ConceptLine
) -> AbstractContextManager[RowsWithCode | None]:
    """Stages the source rows that a line counts. None if its count was inferred from the target."""
    (steps, events), context = _compared(bound, mapping), _context(bound, view, cdm)
    counted = CountedCode(line.table, line.vocabulary, line.code, line.concept_id)
    for planned in (planned for planned in steps if planned.name == line.step):
        return planned.step.rows_with_code(context, view, counted)
    for table in (table for table in events if table_name(table.table) == line.table):
        if not table.code:
            return _rows_with_concept(view, context, table, line.concept_id)
        return events_with_code(view, context, _as_step(table), "events", counted)
    return nullcontext()


def arrivals_in(
    bound: ReadBindings, view: Session, cdm: Cdm, mapping: SchemaMapping | None, written: WrittenRows | None
) -> Arrivals:
    """Returns the target's rows that the lines count."""
    steps, events = _compared(bound, mapping)
    return Arrivals(view, cdm, written, steps, [table_name(each.table) for each in events])


def _compared(bound: ReadBindings, mapping: SchemaMapping | None) -> tuple[list[PlannedStep], list[Events]]:
    """The steps whose codes are compared, and the schema mapping's other tables of events."""
    if "source" not in bound.locations:
        return [], []
    steps = declaring_steps(bound)
    return steps, _undeclared(mapping, steps) if mapping else []


def _context(bound: ReadBindings, view: Session, cdm: Cdm) -> Context:
    sql, pipeline = view.engine.dialect, bound.pipeline
    project = replace(pipeline.project, sql=sql, cdm=cdm) if pipeline else Project(Path(), sql, cdm, {})
    roles = view.roles if "vocab" in bound.locations else _VocabularyInTarget(pipeline, bound, view.engine)
    return Context(project, roles, view.names)


def _looks_codes_up(planned: PlannedStep) -> bool:
    return planned.footprint.reads.issuperset(lookup.NEEDED)


def _as_step(events: Events) -> StandardiseSettings:
    """A table of the schema mapping is read as if a step standardised it."""
    settings = {"from": f"source.{events.table}", "optional": True, "default_table": "observation"}
    settings |= {"code": events.code or events.concept, "vocabulary": events.vocabulary or "none", "start": [None]}
    return StandardiseSettings.model_validate(settings | {"person": events.patient, "label": [events.label, None]})


def _expected_of_table(view: Session, context: Context, events: Events) -> Expected:
    declared = _as_step(events)
    if events.code:
        return expected_of_events(view, context, declared, None)
    if (origin := EventInput.open(context, declared, "events")) is None:
        return Expected()
    cells, concept, person = origin.cells, origin.need(declared.code, "text"), origin.need([events.patient], "text")

    def count() -> Plan:
        concept_id = f"coalesce({numbers.integer(context.sql, f'c{concept}')}, 0)"
        rows = f"(SELECT {concept_id} AS concept_id, c{person} AS patient FROM {cells.table}) q"
        counts = f"SELECT concept_id, count(DISTINCT patient), count(*) FROM {rows} GROUP BY concept_id"
        return [Fetch("counts", counts)]

    found = [
        Expectation(None, cells.name, "OMOP", str(concept_id), None, patients, rows, concept_id, rows, "never")
        for concept_id, patients, rows in view.results(origin.stage_sources(count))["counts"]
        if concept_id
    ]
    return Expected(found)


@contextmanager
def _rows_with_concept(
    view: Session, context: Context, events: Events, concept_id: int
) -> Iterator[RowsWithCode | None]:
    declared = _as_step(events)
    if (origin := EventInput.open(context, declared, "events")) is None:
        yield None
        return
    position = origin.need(declared.code, "text")
    origin.cells.use_all_as_text()
    with view.prepared(origin.stage_sources(list)):
        yield RowsWithCode(origin.cells, position, f"{numbers.integer(context.sql, f'c{position}')} = {concept_id:d}")


def _undeclared(mapping: SchemaMapping, steps: Sequence[PlannedStep]) -> list[Events]:
    """The schema mapping's event tables that no step reads.

    A preset's tables are all left out if a step standardises a staging table, since that may hold any of them.
    """
    read = {name for _, footprint in steps for name in footprint.reads | footprint.scans}
    is_staged = any(_looks_codes_up(planned) and not planned.footprint.scans for planned in steps)
    if is_staged and mapping.preset and mapping.events == SchemaMapping(preset=mapping.preset).whole().events:
        return []
    return [events for events in mapping.events if TableName("source", table_name(events.table)) not in read]


def write_concept_lines(lines: Iterable[ConceptLine], file: str | PathLike[str]) -> None:
    """Writes the lines to a CSV file atomically, escaping any text that a spreadsheet would run as a formula."""
    write_table(file, [field.name for field in fields(ConceptLine)], map(astuple, lines), "verdicts")
    ignore_file(Path(file))


def accept_scripted_concepts(expected: Sequence[Expectation], by_code: ByCode) -> Iterator[Expectation]:
    """Expects an unmapped code under the concepts that it has in the target, since a script may have mapped it."""
    for code in expected:
        arrived = {c: count.rows for c, count in by_code.get(code.code, {}).items() if c}
        if code.concept_id or code.step or not code.code or not arrived:
            yield code
        elif sum(arrived.values()) <= code.rows:
            # Each row got one of the concepts, so count any missing rows against the most frequent one.
            commonest = max(arrived, key=lambda concept: (arrived[concept], concept))
            arrived[commonest] += code.rows - sum(arrived.values())
            yield from (code._replace(concept_id=concept, rows=rows, records=rows) for concept, rows in arrived.items())
        else:
            yield from (code._replace(concept_id=concept) for concept in arrived)


def judge(
    expected: Sequence[Expectation],
    by_code: ByCode,
    by_concept: Mapping[int, ArrivedRows],
    names: Mapping[int, tuple[str, str]],
    by_step: ByStep | None = None,
) -> list[ConceptLine]:
    """Returns a line for each expectation, the worst first. With `by_step`, a step answers only for its own rows."""
    sharing: dict[int, list[Expectation]] = defaultdict(list)
    for each in expected:
        sharing[each.concept_id].append(each)
    lines: list[ConceptLine] = []
    for concept, codes in sharing.items():
        total, named = by_concept.get(concept, ArrivedRows()), names.get(concept, (None, None))
        all_rows = sum(each.records for each in codes)
        for compared, arrived in _comparisons(codes, by_code, total, (by_step or {}).get(concept)):
            for line in _lines(compared, arrived, named):
                of_concept = replace(
                    line, expected_rows=all_rows, target_rows=total.rows, target_patients=total.patients
                )
                lines.append(of_concept if concept else line)
    right = {(each.code, each.concept_id) for each in expected}

    def explained(line: ConceptLine) -> ConceptLine:
        wrong = [(n.rows, c) for c, n in by_code.get(line.code, {}).items() if (line.code, c) not in right]
        return replace(line, arrived_as=max(wrong)[1]) if line.gap < 0 and wrong else line

    return sorted(map(explained, lines), key=_worst_first)


def _worst_first(line: ConceptLine) -> tuple[object, ...]:
    return VERDICTS.index(line.verdict), -abs(line.gap), -line.source_rows, line.table, line.code, line.concept_id


class _Arrived(NamedTuple):
    """The target's rows of one concept."""

    by_code: Mapping[str, ArrivedRows]
    """It may lack the codes that are not expected."""
    rows: int


def _comparisons(
    sharing: Sequence[Expectation],
    by_code: ByCode,
    total: ArrivedRows,
    by_step: Mapping[str | None, Mapping[str, ArrivedRows]] | None,
) -> Iterator[tuple[Sequence[Expectation], _Arrived]]:
    """Pairs the codes that share a concept with the target's rows that stand for them.

    Each step is compared with the rows that it wrote, unless a script may have moved or copied some of them.
    """
    concept, steps = sharing[0].concept_id, dict.fromkeys(each.step for each in sharing)
    codes = {code for each in sharing for code in (each.code, each.code[:SOURCE_VALUE_LENGTH])}
    by_scripts = (by_step or {}).get(None, {})
    if by_step and (None in steps or not (by_scripts if concept else codes & by_scripts.keys())):
        for step in steps:
            arrived = by_step.get(step, {})
            rows = sum(count.rows for count in arrived.values())
            yield [each for each in sharing if each.step == step], _Arrived(arrived, rows)
    else:
        yield sharing, _Arrived({c: by_code[c][concept] for c in codes if concept in by_code.get(c, ())}, total.rows)


def _lines(
    sharing: Sequence[Expectation], target: _Arrived, named: tuple[str | None, str | None]
) -> Iterator[ConceptLine]:
    """Yields the lines for codes that share a concept. Those that the target's rows do not name are judged together."""
    concept, wanted = sharing[0].concept_id, Counter[str]()

    def stored(each: Expectation) -> str:
        return each.code if each.code in target.by_code else each.code[:SOURCE_VALUE_LENGTH]

    for each in sharing:
        wanted[stored(each)] += each.records
    arrived = {code: target.by_code.get(code, ArrivedRows()) for code in wanted}
    loose = target.rows - sum(count.rows for count in arrived.values())
    unsure = {stored(each) for each in sharing if each.naming != "always"}
    pooled = {code for code in unsure if loose and arrived[code].rows < wanted[code]}
    pooled_gap = loose + sum(arrived[code].rows - wanted[code] for code in pooled)
    # Any row may have concept 0, so a surplus of those says nothing of these codes.
    pooled_gap = pooled_gap if concept else min(pooled_gap, 0)
    for each in sharing:
        code = stored(each)
        count, gap = arrived[code], pooled_gap if code in pooled else arrived[code].rows - wanted[code]
        verdict: Verdict
        if not each.records or (not gap and not concept):
            verdict, gap = "Unmapped", 0
        elif not count.rows and code not in pooled:
            verdict = "Missing"
        else:
            verdict = "Fewer" if gap < 0 else "More" if gap > 0 else "OK"
        if code in pooled and not gap and not concept:
            count = ArrivedRows(wanted[code], each.patients)
        source = (each.step, each.table, each.vocabulary, each.code, each.label, each.patients, each.rows)
        arrived_rows = None if code in pooled else count.rows
        yield ConceptLine(verdict, *source, concept, *named, arrived_rows, wanted[code], *count, gap)
