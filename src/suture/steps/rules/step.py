"""The step that runs Carrot rules inside a pipeline, beside what other steps put in the same tables."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from datetime import date
from functools import partial
from typing import TYPE_CHECKING, Any

from suture.core.cdm import PERSON_IDS
from suture.core.errors import PipelineError, Problem, RulesError
from suture.core.plan import NOTES, Decide, Note, Operation, Plan, Report, Stage, Write
from suture.core.schema import Source, TableName
from suture.readers.formats import table_name
from suture.steps.base import CellKind, Context, Footprint, Project, Roles, Step
from suture.steps.cdm_tables import cdm_of, person_pairs
from suture.steps.codes import CodedColumn, CodedRows, CountedCode, Expected, Reader, RowsWithCode
from suture.steps.forms import Form
from suture.steps.rules.model import MISSING_VALUES, RuleSettings
from suture.steps.site_mappings import approved_values

if TYPE_CHECKING:
    from suture.core.column_graph.graph import TracedRule
    from suture.core.column_graph.scripts import StepTracer
    from suture.core.separation.tables import Separation
    from suture.steps.rules.approved import ApprovedRules
    from suture.steps.rules.compiler import CheckedRules
    from suture.steps.rules.model import RuleSet


class _Sources:
    """The source role, as the catalog that rules are bound to."""

    def __init__(self, roles: Roles) -> None:
        self._roles = roles

    @property
    def names(self) -> Sequence[str]:
        return self._roles.tables("source")

    def open(self, name: str, wanted: Collection[str] = ()) -> Source | None:
        return self._roles.source("source", table_name(name), wanted)


class RulesStep(Step):
    kind = "rules"
    is_repeatable = True
    assigns_concepts = True

    rules: str
    """The path of a Carrot rules file, v1 or v2."""
    allow_missing_data: bool = False
    """Skip the rules whose table the source lacks."""
    keep_person_ids: bool = False
    """Use the source's integer person ids."""
    fit_lengths: bool = False
    """Cut text that is longer than its CDM column."""
    age_reference_date: date | None = None
    """The day on which ages were true. Rules that use get_datetime_from_age need it."""
    missing_values: tuple[str, ...] | None = None
    """The cells that make no record under a rule that takes any value. By default NA, NULL and their like."""

    @classmethod
    def form(cls) -> Form:
        about = "Starts an empty file. Paste Carrot Mapper's rules into it in the editor."
        return Form("Carrot rules", about, file="rules/{name}.json")

    @property
    def main_file(self) -> str:
        return self.rules

    @property
    def spellings_of_missing(self) -> tuple[str, ...]:
        return MISSING_VALUES if self.missing_values is None else self.missing_values

    def read(self, project: Project) -> RuleSet:
        """Returns the file's rules, followed by those that the site's approved mappings add."""
        return self._with_approved(project).rules

    def _with_approved(self, project: Project) -> ApprovedRules:
        from suture.steps.rules.approved import ApprovedRules

        return ApprovedRules(self._read_file(project), approved_values(project), cdm_of(project, self.kind))

    def _read_file(self, project: Project) -> RuleSet:
        from suture.steps.rules.rules_file import read_rules

        found = read_rules(project.path(self.rules))
        numbered = [rule._replace(number=number) for number, rule in enumerate(found.rules, 1)]
        return found._replace(file=self.rules, rules=numbered)

    def footprint(self, project: Project) -> Footprint:
        if project.cdm is None:
            raise PipelineError(Problem("rules need a CDM to fill", advice='Add `cdm: "5.4"` to the pipeline.'))
        approved = self._with_approved(project)
        rules, for_targets = approved.rules, [TableName("vocab", "concept")] if approved.applied else []
        if rules.problems:
            raise RulesError(*(problem._replace(file=self.rules) for problem in rules.problems))
        return Footprint(
            reads={TableName("target", "person"), TableName("target", PERSON_IDS), *for_targets},
            scans={TableName("source", table_name(source)) for source in {rule.source for rule in rules.rules}},
            writes=dict.fromkeys([*rules.tables, *([PERSON_IDS] if "person" in rules.tables else [])], "add"),
            files=[self.rules],
            translation="".join(map(repr, [*approved.applied, *approved.notes])),
            skips_missing_tables=self.allow_missing_data,
        )

    def bind(self, context: Context, rules: RuleSet | None = None) -> CheckedRules:
        from suture.steps.rules.binding import destinations
        from suture.steps.rules.compiler import CheckedRules

        assert context.project.cdm
        tables, sources = destinations(context.project.cdm), _Sources(context.roles)
        rules = rules or self.read(context.project)
        return CheckedRules(rules, tables, sources, allow_missing=self.allow_missing_data)

    def plan(self, context: Context) -> Plan:
        from suture.steps.rules.applied import list_mapped

        approved = self._with_approved(context.project)
        step, roles, known = self.bind(context, approved.rules), context.roles, context.names("known_ids")
        first_ids: dict[str, int] = {}
        for name in step.tables:
            if key := step.bound.destinations[name].key:
                highest = roles.fetch(f"SELECT max({context.sql.quote(key)}) FROM {roles.table('target', name)}")[0][0]
                first_ids |= {} if highest is None else {name: int(highest) + 1}
        has_persons = "person" in first_ids or "person" not in step.tables
        settings = RuleSettings(
            fit_lengths=self.fit_lengths,
            keep_person_ids=self.keep_person_ids,
            age_reference_date=self.age_reference_date,
            missing_values=self.spellings_of_missing,
            append=True,
            records_origins=not context.dry_run,
            first_ids=first_ids,
            known_ids=known if has_persons else None,
            loaded_persons=known if has_persons else None,
            earlier_records={"death": roles.table("target", "death")} if "death" in step.tables else {},
        )
        if approved.applied:
            settings = replace(settings, with_value_counts=partial(list_mapped, context, approved, step.bound))
        persons = [Stage(known, self._known_persons(context))] if has_persons else []
        rules = _into_target(step.plan(settings, context.sql, context.names), keep_ids="person" in step.tables)
        return [*persons, Note(NOTES, [*step.bound.notes, *approved.notes]), *rules]

    def source_columns(self, project: Project) -> Iterator[tuple[str, str]]:
        for rule in self.read(project).rules:
            yield from ((table_name(rule.source), f.cell.column) for f in (*rule.fields.values(), rule.trigger) if f)

    def person_columns(self, project: Project) -> Iterator[tuple[str, str]]:
        for rule in self.read(project).rules:
            if person := rule.fields.get("person_id"):
                yield rule.source, person.cell.column

    def cells_needed(self, project: Project) -> Iterator[tuple[str, str, CellKind]]:
        from suture.steps.rules.cases import cells_needed

        return cells_needed(self.read(project), cdm_of(project, self.kind))

    def keep_cases_apart(self, project: Project, separation: Separation) -> None:
        from suture.steps.rules.cases import follow_rules

        follow_rules(self.read(project), separation, keep_person_ids=self.keep_person_ids)

    def trace_columns(self, context: Context, tracer: StepTracer) -> None:
        from suture.steps.rules.lineage import RuleEdges

        RuleEdges(self, context, self.bind(context).bound, tracer.tables, self.keep_person_ids).trace()

    def trace_rules(self, project: Project, part: int, recorded: Any) -> list[TracedRule]:
        from suture.steps.rules.lineage import traced_rules

        # An event's part is its rule's number. For a person, the run recorded the rules of each source table.
        numbers = {part}.union(*(recorded or {}).values())
        return traced_rules(self, project, [rule for rule in self.read(project).rules if rule.number in numbers])

    def coded_columns(self, project: Project) -> list[CodedColumn]:
        from suture.steps.rules.approved import looked_up_columns

        rules = self._read_file(project).rules if self.enabled else ()
        return [column.coded for column in looked_up_columns(rules, cdm_of(project, self.kind))]

    def coded_rows(self, context: Context, reader: Reader) -> AbstractContextManager[Sequence[CodedRows]]:
        from suture.steps.rules.approved import looked_up_columns
        from suture.steps.rules.coded_rows import staged_values

        rules = self._read_file(context.project)
        columns = looked_up_columns(rules.rules, cdm_of(context.project, self.kind))
        return staged_values(reader, context, self.bind(context, rules).bound, columns)

    def expected_concepts(self, context: Context, reader: Reader) -> Expected:
        from suture.steps.rules.expected_counts import expected_of_rules

        return expected_of_rules(reader, context, self.name, self.bind(context).bound, self.spellings_of_missing)

    def rows_with_code(
        self, context: Context, reader: Reader, counted: CountedCode
    ) -> AbstractContextManager[RowsWithCode | None]:
        from suture.steps.rules.expected_counts import matched_rows

        return matched_rows(reader, context, self.bind(context).bound, self.spellings_of_missing, counted)

    def _known_persons(self, context: Context) -> str:
        """A query for the persons that earlier steps made, with the id that each has in the source."""
        roles, sql = context.roles, context.sql
        source_id = sql.cast("person_id", "text") if self.keep_person_ids else "trim(person_source_value)"
        pairs = person_pairs(roles, source_id)
        repeated = f"SELECT 1 FROM ({pairs}) p WHERE written IS NOT NULL GROUP BY written HAVING count(*) > 1 LIMIT 1"
        if roles.fetch(repeated):
            what = "two persons of earlier steps have the same person_source_value, so a record could be either's"
            raise PipelineError(Problem(what, self.rules, advice="Give each person one row."))
        person = sql.cast("person_id", "integer")
        return f"SELECT written AS id, {person} AS person_id FROM ({pairs}) p WHERE written IS NOT NULL"


def _into_target(plan: Plan, *, keep_ids: bool) -> Plan:
    """Rewrites the plan to put its map of person ids in the target, where later steps can join to it."""

    def moved(operation: Operation) -> Plan:
        if isinstance(operation, Decide):
            then = operation.then
            return [Decide(lambda results: _into_target(then(results), keep_ids=keep_ids))]
        if not isinstance(operation, Report) or operation.name != PERSON_IDS:
            return [operation]
        columns = [column._replace(name=column.name.lower()) for column in operation.columns]
        query = f"SELECT * FROM ({operation.query}) q ({', '.join(column.name for column in columns)})"
        return [Write(PERSON_IDS, query, columns)] if keep_ids else []

    return [new for operation in plan for new in moved(operation)]
