"""Where a target row came from, with its source cells, and all of one person's records."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from suture.core.cdm import VERSIONS, Table, load_cdm
from suture.core.errors import PipelineError, Problem, SutureError
from suture.core.schema import Role, TableName
from suture.lineage.trace import Trace, trace_row
from suture.pipeline.ledger_rows import rows_at_lines
from suture.pipeline.options import RunOptions
from suture.pipeline.origins.finding import DeliveredLine, RowOrigin
from suture.pipeline.origins.published import PublishedOrigins, origins_table
from suture.pipeline.origins.source_files import LinesInFiles
from suture.pipeline.viewing import ReadBindings, viewing
from suture.web.actions.site import Site, state_of


class SourceCells(NamedTuple):
    by_line: dict[tuple[str, int], dict[str, str | None]]
    notes: list[str]
    """Why some lines have no cells."""

    def of(self, line: DeliveredLine | None) -> dict[str, str | None]:
        return self.by_line.get((line.delivery.table, line.line), {}) if line and not line.is_earlier else {}


def id_column(table: str) -> str | None:
    """Names the column that identifies a row, if the table is one of the CDM's."""
    model = load_cdm(VERSIONS[-1]).tables.get(table)
    return "person_id" if table == "death" else model.key if model else None


def traced(site: Site, table: str, row: Mapping[str, object]) -> Trace:
    return trace_row(table, row, site.folder, RunOptions(target=site.sample))


def source_cells(site: Site, lines: Iterable[DeliveredLine]) -> SourceCells:
    """Reads the cells at these lines. A line of an earlier delivery has none, since the source has moved on."""
    by_table, found = defaultdict[str, set[int]](set), SourceCells({}, [])
    for line in (line for line in lines if not line.is_earlier):
        by_table[line.delivery.table].add(line.line)
    with site.bindings() as bound:
        for table, numbers in by_table.items():
            try:
                rows, notes = rows_at_lines(bound, table, sorted(numbers))
            except SutureError as error:
                rows, notes = [], [str(error)]
            found.notes.extend(notes)
            if len(rows) == len(numbers):
                pairs = zip(sorted(numbers), rows, strict=True)
                found.by_line.update({(table, number): row.cells or {} for number, row in pairs})
    return found


class Record(NamedTuple):
    start: str | None
    end: str | None
    table: str
    id: int | None
    concept: int | None
    source_value: str | None
    value: str | None
    source: str | None
    """The file and line that it came from."""
    line: DeliveredLine | None


def person_records(site: Site, person: int) -> list[Record]:
    """Returns a person's rows in all the CDM's tables, in time order."""
    with site.bindings() as bound:
        assert bound.pipeline
        cdm, name = bound.pipeline.project.cdm or load_cdm(VERSIONS[-1]), bound.pipeline.file.name
        present = set(bound.store("target").tables())
        models = [model for model in cdm.tables.values() if "person_id" in model.columns and model.name in present]
        records, in_files = list[Record](), LinesInFiles(bound)
        with viewing(bound, [*(TableName("target", m.name) for m in models), origins_table(name)], cdm=cdm) as view:
            engine, origins = view.engine, PublishedOrigins(bound, view, name, state_of(bound))
            for model in models:
                columns = {column.name.lower(): column for column in engine.columns("target", model.name) or ()}
                if owner := columns.get("person_id"):
                    wanted = str(person) if owner.type != "text" else engine.dialect.literal(str(person))
                    rows = f"{engine.table('target', model.name)} WHERE {engine.dialect.quote(owner.name)} = {wanted}"
                    for values, origin in origins.of(model.name, f"SELECT * FROM {rows}"):
                        records.append(_record(model, dict(zip(columns, values, strict=True)), origin, in_files))
    if not records:
        raise PipelineError(Problem(f"the target has no person {person}", advice="Choose one from the list."))
    return sorted(records, key=lambda each: (each.table != "person", each.start or "~", each.table, each.id or 0))


def _record(model: Table, row: Mapping[str, Any], origin: RowOrigin, in_files: LinesInFiles) -> Record:
    def first(*names: str) -> str | None:
        return next((str(row[name]) for name in names if row.get(name) is not None), None)

    def moment(day: str) -> str | None:
        found = first(f"{day}time", day)
        return found and found.removesuffix(" 00:00:00")

    def number(name: str | None) -> int | None:
        return found if isinstance(found := row.get(name or ""), int) else None

    day, concept = model.start_date or "", model.main_concept or ""
    start, end = moment(day), moment(day.replace("start", "end")) if "start" in day else None
    code = first(concept.replace("_concept_id", "_source_value"))
    if model.name == "person":
        birth = (row.get(f"{part}_of_birth") for part in ("year", "month", "day"))
        start, code = "-".join(str(part).zfill(2) for part in birth if part), first("person_source_value")
    value = first("value_as_number", "value_as_string", "value_source_value", "quantity")
    value = value and f"{value.removesuffix('.0')} {first('unit_source_value') or ''}".strip()
    source, line = None, next(iter(origin.lines), None)
    if line:
        file, place, unit = in_files.of(line)
        source = f"{file}, {unit} {place}" + " and others" * (origin.total != 1)
    return Record(start, end, model.name, number(id_column(model.name)), number(concept), code, value, source, line)


def concept_names(site: Site, concepts: Collection[int]) -> dict[int, str]:
    """Looks concepts up in the vocabulary, and those that it lacks in the target."""
    names: dict[int, str] = {}
    with site.bindings() as bound:
        for role in ("vocab", "target"):
            if (wanted := set(concepts) - names.keys() - {0}) and role in bound.locations:
                names.update(_names_in(bound, role, wanted))
    return names


def _names_in(bound: ReadBindings, role: Role, concepts: Collection[int]) -> Iterator[tuple[int, str]]:
    with viewing(bound, [TableName(role, "concept")]) as view:
        types = {column.name.lower(): column.type for column in view.engine.columns(role, "concept") or ()}
        if types.get("concept_id") == "integer" and "concept_name" in types:
            rows = f"{view.engine.table(role, 'concept')} WHERE concept_id IN ({', '.join(map(str, concepts))})"
            yield from view.engine.fetch(f"SELECT concept_id, concept_name FROM {rows}")
