"""Adds a `standardise` step to the column lineage graph."""

import re

from suture.core.column_graph.graph import Site
from suture.core.column_graph.scripts import StepTracer
from suture.core.column_graph.tables import Relation, Uses, all_used, constant, merged, used
from suture.core.plan import preview
from suture.steps.base import Context
from suture.steps.rules.lineage import known_persons, numbered
from suture.steps.standardise import lookup, visits
from suture.steps.standardise.declaration import StandardiseSettings, VocabularyColumn
from suture.steps.standardise.events import (
    LINKS,
    EventInput,
    event_tables,
    query_file,
    query_of_events,
    table_of_events,
)
from suture.steps.standardise.fields import EventField, Fields

_STANDARD = {
    "concept": "concept_id",
    "concept_relationship": "concept_id_2",
    "source_to_concept_map": "target_concept_id",
}
_AS_CODED = {"concept": "concept_id", "source_to_concept_map": "source_concept_id"}
_DRUG_END = "the end if it is given, else the last day of the supply, else the usual end for the record's type"


class StandardEdges:
    def __init__(self, step: str, declared: StandardiseSettings, context: Context, tracer: StepTracer) -> None:
        self._step, self._declared, self._context = step, declared, context
        self._tables, self._scripts, self._site = tracer.tables, tracer.scripts, tracer.at("standardise")

    def _at(self, words: str) -> Site:
        return self._site._replace(expression=words)

    def trace(self) -> None:
        declared, tables = self._declared, self._tables
        if (origin := EventInput.open(self._context, declared, self._step)) is None:
            return
        models = event_tables(self._context.project, declared)
        self._fields = fields = Fields(declared, origin, models)
        list(preview(origin.stage_sources(list)))
        self._events, self._names = self._open(), origin.cells.source.columns
        links = {LINKS[kind].id: self._link(kind, position) for kind, position in fields.links.items()}
        if declared.links_by_time:
            by_time, by_id = self._link_by_time(), links.get("visit_occurrence_id", ({}, {}))
            links["visit_occurrence_id"] = merged(by_id[0], by_time[0]), merged(by_id[1], by_time[1])
        self._visit_date = self._date_from_visit()
        routing = self._at("its concepts' domains choose the table")
        rows = merged(
            self._events.rows,
            used(merged(self._cell(fields.start), self._visit_date), "filter", self._at("must be a date")),
            used(self._cell(fields.code, fields.vocabulary), "filter", routing),
            used(self._cell(fields.start), "join", self._at("chooses among a reused code's concepts")),
            used(self._cell(fields.id), "filter", self._at("must be an integer that no other row has")),
            self._vocabulary(),
            links["person_id"][1],
        )
        if not str(declared.table).lower().startswith("source."):
            order = self._events.need(declared.line) if declared.line else self._cell(*origin.cells.uses)
            rows = merged(rows, used(order, "order", self._at("numbers the rows")))
        for name, model in models.items():
            table, columns = f"target.{name}", {c: self._field(c, field) for c, field in fields.of(name).items()}
            for column, (ids, join) in links.items():
                if column in columns:
                    fallback = columns[column] if fields.of(name)[column].also else {}
                    columns[column] = merged(ids, fallback, {} if column == "person_id" else join)
            if model.key and fields.id is not None:
                columns[model.key] = used(self._cell(fields.id), "value", self._at("copied"))
            elif model.key:
                columns[model.key] = numbered(tables, table, model.key, self._site)
            tables.change(table, columns, rows, self._at("the events"))
            tables.record(table, "standardise", self._at(f"the events of {declared.table or 'its query'}"))
        tables.mention(self._cell(*origin.cells.uses), self._site)

    def _open(self) -> Relation:
        if table := table_of_events(self._declared):
            return self._tables.relation(str(table))
        statement, file = query_of_events(self._declared, self._context.project), query_file(self._declared)
        assert statement.tree
        self._scripts.check_calls(statement.calls)
        site = Site(self._step, file, statement.line) if file else self._at(" ".join(statement.text.split()))
        queries = self._scripts.queries(site)
        events = queries.query(statement.tree)
        self._tables.mention(queries.expressions.named, self._site)
        return events

    def _cell(self, *positions: int | None) -> Uses:
        return merged(*(self._events.need(self._names[n]) for n in positions if n is not None))

    def _lookups(self) -> list[tuple[str, Relation]]:
        known = (name for name in sorted(lookup.NEEDED | lookup.OPTIONAL) if self._tables.get(str(name)))
        return [(name.name, self._tables.relation(str(name))) for name in known]

    def _vocabulary(self) -> Uses:
        """The vocabulary columns that the lookup reads. They decide how many rows a code gives, and in which tables."""
        parts = [table.find(column) or {} for name, table in self._lookups() for column in lookup.COLUMNS[name]]
        return all_used([*parts, *(table.rows for _, table in self._lookups())], "join", self._at("looks the code up"))

    def _link(self, kind: str, position: int) -> tuple[Uses, Uses]:
        """What a linked id depends on: first its value, then the join that finds it."""
        linked = LINKS[kind].as_declared(getattr(self._declared, kind))
        # A person may be found through `person_ids`, and then needs no source value.
        by = "id in the source" if linked == LINKS["person"] else linked.by
        site = self._at(f"the {linked.id} of the {linked.table} whose {by} is {self._names[position]}")
        if linked == LINKS["person"]:
            ids, join = known_persons(self._tables, linked.by, site)
        else:
            table = self._tables.relation(f"target.{linked.table}")
            owner = table.find("person_id") if kind != "person" else None
            ids = used(table.need(linked.id), "value", site)
            join = all_used([table.need(linked.by), owner or {}, table.rows], "join", site)
        return ids, merged(join, used(self._cell(position), "join", site))

    def _visit_columns(self, *names: str) -> list[Uses]:
        table = self._tables.relation(f"target.{visits.TABLE}")
        return [table.find(name) or {} for name in names]

    def _link_by_time(self) -> tuple[Uses, Uses]:
        site = self._at("the person's only visit that the event's start falls in")
        ids, *compared = self._visit_columns(
            "visit_occurrence_id", "person_id", *visits.columns_of("start"), *visits.columns_of("end")
        )
        cells = self._cell(self._fields.start, self._fields.links["person"])
        return used(ids, "value", site), all_used([*compared, cells], "join", site)

    def _date_from_visit(self) -> Uses:
        """What a date that is taken from the visit depends on. It is empty if the step takes none."""
        if not (bound := self._declared.date_from_visit):
            return {}
        site = self._at(f"the {bound} of the row's visit, if the row has no date")
        ids, join = self._link("visit", self._fields.links["visit"])
        dates = all_used(self._visit_columns(*visits.columns_of(bound)), "value", site)
        return merged(dates, all_used([ids, *self._visit_columns("visit_occurrence_id")], "join", site), join)

    def _field(self, column: str, field: EventField) -> Uses:
        fields, cells = self._fields, [field.position, *field.also]
        terms = set(re.findall(r"\b([muv])\.\w+_id\b", field.value))
        if not terms or not column.endswith("_concept_id"):
            is_same = field.is_copy or not field.also
            words = "copied" if is_same else "copied, unless it is impossible or missing"
            site = self._at(_DRUG_END if column == "drug_exposure_end_date" else words)
            uses = used(self._cell(*cells), "value", site)
            uses = merged(uses, self._visit_date) if visits.EVENT_START in field.value else uses
            return uses or constant(self._at(field.value))
        cells += [fields.code, fields.vocabulary] if "m" in terms else []
        is_source = column.endswith("_source_concept_id")
        site = self._at(self._words(column, terms, is_source=is_source))
        columns = _AS_CODED if is_source else _STANDARD
        concepts = (table.find(columns[name]) or {} for name, table in self._lookups() if name in columns)
        return all_used([self._cell(*cells), *concepts], "value", site)

    def _words(self, column: str, terms: set[str], *, is_source: bool) -> str:
        declared = self._declared
        if column.endswith("_type_concept_id"):
            return f"{declared.type.constant or 'the column given as `type`'}, unless the code maps to a type"
        if coded := declared.unit if "u" in terms else declared.value if "v" in terms else None:
            if "v" in terms and not coded.vocabulary:
                return "the concept that a text value is mapped to, else the code's own value, else 0 for text"
            named = coded.vocabulary or ("UCUM",)
        elif column.startswith(("unit_", "value_as_", "operator_")):
            return f"the {column.partition('_')[0]} that comes with the event or its code"
        else:
            named = declared.vocabulary
        names = "the row's vocabulary" if isinstance(named, VocabularyColumn) else ", ".join(named)
        return f"the {'' if is_source else 'standard '}concept of the code in {names}"
