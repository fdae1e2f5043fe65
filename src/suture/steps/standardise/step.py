"""The step that gives coded events their standard concepts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, get_args

from suture.core.plan import NOTES, Note, Plan
from suture.core.schema import TableName
from suture.readers.formats import table_name
from suture.steps.base import CellKind, Context, Footprint, Project, SourceQuery, Step
from suture.steps.codes import CodedColumn, CodedRows, CountedCode, Expected, Reader, RowsWithCode
from suture.steps.forms import Form, Question, source_table
from suture.steps.standardise.declaration import DOMAINS, EventTable, StandardiseSettings

if TYPE_CHECKING:
    from suture.core.column_graph.scripts import StepTracer
    from suture.core.separation.tables import Separation


class StandardiseStep(Step):
    kind = "standardise"
    is_repeatable = True
    assigns_concepts = True

    standardise: StandardiseSettings
    """Events with a code, which go to the table of their standard concept's domain."""

    @classmethod
    def form(cls) -> Form:
        tables, hint = get_args(EventTable), "ICD10, LOINC or a name of your own"
        questions = [
            source_table("standardise.from"),
            Question("standardise.default_table", "Table for unknown codes", "choice", tables, "observation"),
            Question("standardise.code", "Code", "source column"),
            Question("standardise.vocabulary", "Vocabulary", hint=hint),
            Question("standardise.person", "Person's id", "source column"),
            Question("standardise.start", "Date", "source column"),
            *(
                Question(f"standardise.{key}", f"{key.capitalize()}, if any", "source column", is_required=False)
                for key in ("label", "value", "unit")
            ),
        ]
        return Form("Standard concepts", "Turns coded events into rows of their concept's table.", questions)

    def footprint(self, project: Project) -> Footprint:
        from suture.steps.standardise import events, fields, lookup, visits

        declared, tables = self.standardise, events.event_tables(project, self.standardise)
        fields.other_columns(declared, tables)
        footprint = events.events_footprint(declared, project)
        footprint.skips_missing_tables = declared.optional
        footprint.optional = lookup.OPTIONAL - footprint.reads
        footprint.reads |= lookup.NEEDED | lookup.OPTIONAL
        for kind, linked in events.LINKS.items():
            if (link := getattr(declared, kind)) and any(link.column):
                footprint.reads |= events.link_reads(linked.as_declared(link))
        if declared.date_from_visit or declared.links_by_time:
            footprint.reads.add(TableName("target", visits.TABLE))
        footprint.writes = dict.fromkeys((declared.default_table, *tables), "add")
        return footprint

    def plan(self, context: Context) -> Plan:
        from suture.steps.standardise.compiler import Compiler
        from suture.steps.standardise.events import EventInput

        origin = EventInput.open(context, self.standardise, self.name)
        if origin is None:
            return [Note(NOTES, [f"There is no {self.standardise.table}, so nothing was done."])]
        return Compiler(context, self, self.standardise, origin).plan()

    def possible_tables(self) -> list[str]:
        return [table for table in DOMAINS if table != self.standardise.default_table]

    def source_query(self, project: Project) -> SourceQuery | None:
        from suture.steps.standardise.events import query_file, query_of_events

        if not (query := self.standardise.query):
            return None
        file = query_file(self.standardise)
        return SourceQuery(query_of_events(self.standardise, project), file, project.text(file) if file else query)

    def source_columns(self, project: Project) -> Iterator[tuple[str, str]]:
        settings = self.standardise
        role, _, table = (settings.table or "").partition(".")
        entries: list[object] = [settings.person, settings.vocabulary, settings.value, settings.unit]
        entries += [settings.visit, settings.provider, settings.type, *settings.columns.values()]
        entries.append(settings.value and settings.value.vocabulary)
        choices: list[Sequence[str | None] | None] = [settings.code, settings.label, settings.start, settings.end]
        choices += [settings.id, settings.source_value]
        choices += [getattr(entry, "column", None) for entry in entries]
        for names in choices:
            if role.lower() == "source" and names and None not in names:
                yield table_name(table), " or ".join(map(str, names))

    def person_columns(self, project: Project) -> Iterator[tuple[str, str]]:
        person, (role, _, table) = self.standardise.person, (self.standardise.table or "").partition(".")
        is_person = (person.table or "person").removeprefix("target.") == "person"
        if role.lower() == "source" and is_person and person.by in (None, "person_source_value"):
            yield from ((table, name) for name in person.column if name)

    def cells_needed(self, project: Project) -> Iterator[tuple[str, str, CellKind]]:
        from suture.steps.standardise.cases import cells_needed

        return cells_needed(self.standardise, project)

    def keep_cases_apart(self, project: Project, separation: Separation) -> None:
        from suture.steps.standardise.cases import follow_events

        follow_events(self.standardise, project, separation)

    def trace_columns(self, context: Context, tracer: StepTracer) -> None:
        from suture.steps.standardise.lineage import StandardEdges

        StandardEdges(self.name, self.standardise, context, tracer).trace()

    def takes_ids_from_source(self) -> bool:
        return self.standardise.id is not None

    def coded_columns(self, project: Project) -> Iterator[CodedColumn]:
        """Where a column has several vocabularies, a site's own codes belong in the last, which is tried last."""
        settings, domain = self.standardise, DOMAINS[self.standardise.default_table].id
        table, tried = settings.table, settings.vocabulary if isinstance(settings.vocabulary, tuple) else ()
        usual = None if domain == "Observation" else domain
        yield CodedColumn(
            table, settings.code, tried[-1] if tried else None, usual, tried, as_values=settings.as_values
        )
        if settings.unit:
            tried = settings.unit.vocabulary or ("UCUM",)
            units = CodedColumn(table, settings.unit.column, tried[-1], "Unit", tried, takes_one=True)
            yield units._replace(fills="unit_concept_id", only_domains=["Unit"])
        if settings.value and (tried := settings.value.tried):
            yield CodedColumn(
                table, settings.value.column, tried[-1], None, tried, "value_as_concept_id", takes_one=True
            )

    def coded_rows(self, context: Context, reader: Reader) -> AbstractContextManager[Sequence[CodedRows]]:
        from suture.steps.standardise.coded_rows import staged_events

        return staged_events(reader, context, self.standardise, self.name)

    def expected_concepts(self, context: Context, reader: Reader) -> Expected:
        from suture.steps.standardise.expected_counts import expected_of_events

        return expected_of_events(reader, context, self.standardise, self.name)

    def rows_with_code(
        self, context: Context, reader: Reader, counted: CountedCode
    ) -> AbstractContextManager[RowsWithCode | None]:
        from suture.steps.standardise.expected_counts import events_with_code

        return events_with_code(reader, context, self.standardise, self.name, counted)
