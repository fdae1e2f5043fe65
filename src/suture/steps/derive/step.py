"""The step that builds the CDM's derived tables, fills cdm_source and copies the vocabulary into the target."""

from collections.abc import Iterable
from datetime import date
from functools import reduce
from operator import or_
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from suture.core.cdm import Cdm, load_cdm
from suture.core.errors import PipelineError, Problem
from suture.core.plan import NOTES, Decide, Fetch, Note, Operation, Plan, Results, Stage, Write
from suture.core.schema import Role, TableName
from suture.core.sql import coalesce
from suture.steps.base import Context, Footprint, Project, Settings, Step, trace_from_plan
from suture.steps.cdm_tables import as_list, cdm_of, fill, needed_vocabulary_table, vocabulary_table
from suture.steps.derive.doses import dose_eras
from suture.steps.derive.periods import (
    EVENT_TABLES,
    EraSettings,
    OpenEnds,
    PeriodSettings,
    condition_eras,
    dated_rows,
    day,
    drug_eras,
    may_be_open,
    observation_periods,
)
from suture.steps.forms import Form, Question

if TYPE_CHECKING:
    from suture.core.column_graph.scripts import StepTracer
    from suture.core.separation.tables import Separation

VOCABULARY_KEYS = {
    "concept": ("concept_id",),
    "vocabulary": ("vocabulary_id",),
    "domain": ("domain_id",),
    "concept_class": ("concept_class_id",),
    "relationship": ("relationship_id",),
    "concept_relationship": ("concept_id_1", "concept_id_2", "relationship_id"),
    "concept_synonym": ("concept_id", "concept_synonym_name"),
    "concept_ancestor": ("ancestor_concept_id", "descendant_concept_id"),
    "drug_strength": ("drug_concept_id", "ingredient_concept_id"),
}
_CDM_5_4 = 756265


class CdmSourceSettings(Settings):
    name: str | None = Field(default=None, max_length=255)
    """The data source's name. By default the pipeline's name."""
    abbreviation: str | None = Field(default=None, max_length=25)
    """A short name. By default the first 25 characters of the name."""
    holder: str = Field(default="Unknown", max_length=255)
    description: str | None = None
    documentation: str | None = Field(default=None, max_length=255)
    etl_reference: str | None = Field(default=None, max_length=255)
    source_release_date: date | None = None
    """The day on which the source data was released. By default the start date of the latest event."""
    cdm_release_date: date | None = None
    """The day on which the CDM was released. By default the source's release date, so that reruns give the same."""

    date_without_events: ClassVar[date | None] = None


class _CdmSourceInTests(CdmSourceSettings):
    """A test case may have no events, and must get its row all the same."""

    date_without_events = date(2020, 1, 1)


def cdm_source(context: Context, cdm: Cdm, settings: CdmSourceSettings) -> Plan:
    sql, table, name = context.sql, cdm.tables["cdm_source"], settings.name or context.project.name
    texts = {
        "cdm_source_name": name,
        "cdm_source_abbreviation": settings.abbreviation or name[:25],
        "cdm_holder": settings.holder,
        "source_description": settings.description,
        "source_documentation_reference": settings.documentation,
        "cdm_etl_reference": settings.etl_reference,
        "cdm_version": "5.4" if "cdm_version_concept_id" in table.columns else "5.3",
    }
    events = dated_rows(context, [cdm.tables[name] for name in EVENT_TABLES if name in cdm.tables])
    released = f"(SELECT max(start_date) FROM ({events}) e)"
    if settings.date_without_events:
        released = coalesce([released, day(sql, settings.date_without_events)])
    if settings.source_release_date:
        released = day(sql, settings.source_release_date)
    listed = vocabulary_table(context, "vocab", "vocabulary", ("vocabulary_id", "vocabulary_version"))
    release = listed and f"(SELECT max(vocabulary_version) FROM {listed} v WHERE vocabulary_id = 'None')"
    values = {column: sql.literal(text) for column, text in texts.items() if text} | {
        "source_release_date": "released",
        "cdm_release_date": day(sql, settings.cdm_release_date) if settings.cdm_release_date else "released",
        "cdm_version_concept_id": str(_CDM_5_4),
        "vocabulary_version": coalesce([release, "'Unknown'"]),
    }
    dated = context.names("released")
    undated = "rows left out of cdm_source, because it has no `source_release_date` and there is no event to date it"
    return [
        Stage(dated, f"SELECT {released} AS released"),
        Fetch(undated, f"SELECT count(*) FROM {dated} WHERE released IS NULL"),
        fill(sql, table, values, f"{dated} WHERE released IS NOT NULL", "replace"),
    ]


def vocabulary_copy(context: Context, cdm: Cdm) -> Plan:
    """Copies the vocabulary's tables to the target, keeping rows that are already there, such as a site's concepts."""
    needed_vocabulary_table(context, "concept")
    plan: list[Operation] = []
    for name, key in VOCABULARY_KEYS.items():
        if name in cdm.tables and (rows := vocabulary_table(context, "vocab", name)):
            same = " AND ".join(f"t.{column} = v.{column}" for column in key)
            new = f"{rows} v WHERE NOT EXISTS (SELECT 1 FROM {context.roles.table('target', name)} t WHERE {same})"
            values = {column: f"v.{column}" for column in load_cdm("5.4").tables[name].columns}
            plan.append(fill(context.sql, cdm.tables[name], values, new))
    return plan


Derived = Literal["observation_period", "condition_era", "drug_era", "dose_era", "cdm_source", "vocabulary"]
_SPANS = {"observation_period", "condition_era", "drug_era", "dose_era"}
_HOW_MADE = {
    "observation_period": "spans the days of each person's events",
    "condition_era": "merges a person's conditions of one concept that lie close together",
    "drug_era": "merges a person's exposures to one ingredient that lie close together",
    "dose_era": "merges a person's exposures to one daily dose of an ingredient that lie close together",
    "cdm_source": "describes the data and its vocabulary",
}


class DeriveStep(Step):
    kind = "derive"
    is_repeatable = True

    derive: Annotated[
        tuple[Derived, ...],
        Field(min_length=1),
        BeforeValidator(as_list, json_schema_input_type=Derived | list[Derived]),
    ]
    """The tables to build from what earlier steps wrote. `vocabulary` copies the vocab's tables to the target."""
    observation_period: PeriodSettings = PeriodSettings()
    condition_era: EraSettings = EraSettings()
    drug_era: EraSettings = EraSettings()
    # Left out when it is not set, so that a step keeps its fingerprint from earlier versions.
    dose_era: EraSettings = Field(default=EraSettings(), exclude_if=lambda settings: settings == EraSettings())
    cdm_source: CdmSourceSettings = CdmSourceSettings()

    @model_validator(mode="after")
    def _derives_what_it_sets(self) -> Self:
        for name in ("observation_period", "condition_era", "drug_era", "dose_era", "cdm_source"):
            if name in self.model_fields_set and name not in self.derive:
                raise ValueError(f"there are settings for {name}, which `derive` does not list")
        return self

    @classmethod
    def form(cls) -> Form:
        usual = ["observation_period", "condition_era", "drug_era", "cdm_source"]
        question = Question("derive", "Tables", "choices", get_args(Derived), usual)
        return Form("Derived tables", "Builds periods and eras from what the earlier steps wrote.", [question])

    def trace_columns(self, context: Context, tracer: "StepTracer") -> None:
        trace_from_plan(self, context, tracer, lambda table: _HOW_MADE.get(table, "copied, unless the target has it"))

    def for_tests(self, *, is_last: bool) -> Self | None:
        """Leaves out a copy of the vocabulary that no later step can use, since a whole one takes minutes."""
        tables = tuple(name for name in self.derive if name != "vocabulary" or not is_last)
        about = _CdmSourceInTests(**self.cdm_source.model_dump())
        return self.model_copy(update={"derive": tables, "cdm_source": about}) if tables else None

    def keep_cases_apart(self, project: Project, separation: "Separation") -> None:
        from suture.core.separation.tables import COMMON, Rows

        cdm = cdm_of(project, self.kind)
        for name in self.derive:
            read = [table for table in self.footprint_of(name, cdm).reads if table.role == "target"]
            if name == "cdm_source":
                separation.summaries.add(name)
            elif name == "vocabulary":
                for table in VOCABULARY_KEYS.keys() & cdm.tables.keys():
                    separation.insert(table, COMMON)
            elif filled := [table for table in read if not separation.read(table).is_empty and table.name != name]:
                person = reduce(or_, (separation.read(table)["person_id"] for table in filled))
                separation.group_by([person], "its persons' ids are computed")
                separation.empty(name)
                separation.insert(name, Rows({"person_id": person}, is_per_case=True, has_other_columns=True))
                conditions = {table.name: may_be_open(project.sql, cdm.tables[table.name]) for table in filled}
                separation.alone_if |= {table: condition for table, condition in conditions.items() if condition}

    def footprint(self, project: Project) -> Footprint:
        cdm, whole = cdm_of(project, self.kind), Footprint(only_summarises=True)
        parts = [self.footprint_of(name, cdm) for name in self.derive]
        for part in parts:
            whole.reads |= part.reads
            whole.writes |= part.writes
        whole.optional = whole.reads.difference(*(part.reads - part.optional for part in parts))
        for name in sorted({*whole.writes, *(n.name for n in whole.reads if n.role == "target")} - set(cdm.tables)):
            raise PipelineError(Problem(f"the CDM has no table '{name}'", advice="Give the whole DDL file."))
        return whole

    def footprint_of(self, name: Derived, cdm: Cdm) -> Footprint:
        """The footprint of building one of the tables."""
        footprint = Footprint(writes={name: "add"})
        match name:
            case "observation_period":
                deaths = ["death"] * (self.observation_period.after_death_days is not None)
                footprint.reads = _named("target", ["person", *self.observation_period.tables, *deaths])
            case "condition_era":
                footprint.reads = _named("target", ["condition_occurrence"])
            case "drug_era":
                footprint.reads = _named("target", ["drug_exposure"]) | _named("vocab", ["concept", "concept_ancestor"])
            case "dose_era":
                footprint.reads = _named("target", ["drug_exposure"]) | _named("vocab", ["drug_strength"])
            case "cdm_source":
                footprint.optional = _named("vocab", ["vocabulary"])
                footprint.reads = _named("target", cdm.tables.keys() & EVENT_TABLES) | footprint.optional
            case "vocabulary":
                footprint.writes = {table: "add" for table in VOCABULARY_KEYS if table in cdm.tables}
                footprint.reads = _named("vocab", VOCABULARY_KEYS)
                footprint.optional = footprint.reads - _named("vocab", ["concept"])
        if name in _SPANS:
            footprint.reads |= _named("target", OpenEnds.tables_read(cdm, self.observation_period.tables))
        return footprint

    def plan(self, context: Context) -> Plan:
        cdm = cdm_of(context.project, self.kind)
        ends = OpenEnds(context, cdm, self.observation_period.tables, self.observation_period.latest)
        plan = [*ends.plan()] if _SPANS.intersection(self.derive) else []
        for name in dict.fromkeys(self.derive):
            plan += self._plan_of(name, context, cdm, ends)
        counts: list[Operation] = []
        for table in (w.table for w in plan if isinstance(w, Write) and w.style == "replace"):
            query = f"SELECT count(*) FROM {context.roles.table('target', table)}"
            counts.append(Fetch(f"rows of earlier steps in {table} that were replaced", query))
        # Each count's name is the sentence that reports it to the user.
        told = [operation.name for operation in (*plan, *counts) if isinstance(operation, Fetch)]

        def tell(results: Results) -> Plan:
            found = {words: results[words][0][0] for words in told if words in results}
            return [Note(NOTES, [f"{words[0].upper()}{words[1:]}: {n:,}." for words, n in found.items() if n])]

        return [*plan, *counts, Decide(tell)]

    def _plan_of(self, name: Derived, context: Context, cdm: Cdm, ends: OpenEnds) -> Plan:
        match name:
            case "observation_period":
                return observation_periods(context, cdm, self.observation_period, ends)
            case "condition_era":
                return condition_eras(context, cdm.tables[name], self.condition_era, ends)
            case "drug_era":
                return drug_eras(context, cdm.tables[name], self.drug_era, ends)
            case "dose_era":
                return dose_eras(context, cdm.tables[name], self.dose_era, ends)
            case "cdm_source":
                return cdm_source(context, cdm, self.cdm_source)
            case "vocabulary":
                return vocabulary_copy(context, cdm)


def _named(role: Role, names: Iterable[str]) -> set[TableName]:
    return {TableName(role, name) for name in names}
