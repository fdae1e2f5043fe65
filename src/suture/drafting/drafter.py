"""Drafts a pipeline: reads the source, decides the roles of its tables, and writes the files and the local codes."""

import shutil
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from suture.core.cdm import load_cdm
from suture.core.errors import InputError, PipelineError, Problem, SutureError
from suture.core.files import PRIVATE
from suture.core.schema import Role, TableName, fold
from suture.core.urls import is_url
from suture.drafting import scripts
from suture.drafting.draft import Draft, DraftedStep, Question
from suture.drafting.event_steps import event_step
from suture.drafting.events import Events
from suture.drafting.evidence import Evidence
from suture.drafting.files import pipeline_files
from suture.drafting.flags import questions_of_flags
from suture.drafting.local_codes import local_codes, table_of_labels
from suture.drafting.roles import Roles, decide_roles
from suture.drafting.steps import Names, Step
from suture.mappings.adding_codes import save_codes
from suture.mappings.model import SiteCode
from suture.mappings.profiles import profile_codes
from suture.mappings.project import MappingProject
from suture.mappings.suggesting import suggest_mappings
from suture.pipeline.bindings import Binding
from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.init import (
    SurveyedTable,
    absolute_bindings,
    pipeline_name,
    refuse_existing,
    surveying,
    write_site_files,
)
from suture.pipeline.viewing import ReadBindings, viewing

_LONGEST_VOCABULARY_ID = 20


def draft_pipeline(folder: Path, *, source: Binding = None, target: Binding = None, vocab: Binding = None) -> Draft:
    """Writes a first conversion of the source into a new pipeline's folder, overwriting nothing."""
    refuse_existing(folder, [Path(PIPELINE_FILE)])
    local = absolute_bindings({"source": source, "target": target, "vocab": vocab})
    notes: list[str] = []
    with _undone_on_failure(folder), _reading(folder, local, notes) as (evidence, bindings):
        place = bindings.locations["vocab"]
        roles = decide_roles(evidence, (lambda _: None) if is_url(place) else partial(table_of_labels, place))
        if not roles:
            what = "no table looks like one of patients, with an id and a sex or a birth"
            advice = " ".join([*notes, "Add that table to the source, or start without --draft."])
            raise InputError(Problem(what, bindings.store("source").label, advice=advice))
        vocabularies = _local_vocabularies(roles.events)
        steps = _steps(roles, vocabularies, has_ancestors="concept_ancestor" in bindings.store("vocab").tables())
        codes = [code for e in roles.events if not e.questions for code in local_codes(evidence, e, vocabularies[e])]
        flags = list(questions_of_flags(evidence, roles, [column for step in steps for column in step.columns]))
        draft = _draft(roles, steps, flags, len({(code.vocabulary, code.code) for code in codes}), notes)
        files = pipeline_files(pipeline_name(folder), roles, steps, draft)
        refuse_existing(folder, files)
    for file, text in files.items():
        if not (folder / file).exists():
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_text(text, "utf-8")
    write_site_files(folder, files, local, {"target": "omop.duckdb"})
    if codes:
        _add_codes(MappingProject(folder), codes, can_suggest=not is_url(place))
    return draft


@contextmanager
def _undone_on_failure(folder: Path) -> Iterator[None]:
    """An ATHENA download is loaded into the pipeline's folder, where the first run finds it. A failure removes it."""
    made = next((path for path in (folder, folder / PRIVATE) if not path.exists()), None)
    try:
        yield
    except BaseException:
        if made:
            shutil.rmtree(made, ignore_errors=True)
        raise


@contextmanager
def _reading(folder: Path, local: Mapping[Role, str], notes: list[str]) -> Iterator[tuple[Evidence, ReadBindings]]:
    bindings = ReadBindings(folder, {role: place for role, place in local.items() if role != "target"}, None)
    for role in ("source", "vocab"):
        if role not in bindings.locations:
            raise PipelineError(Problem("a draft needs a source and a vocabulary", advice=f"Give --{role}."))
    store = bindings.store("source")
    notes += store.passed_over()
    with viewing(bindings, [TableName("vocab", "concept")], cdm=load_cdm("5.4")) as view, ExitStack() as stack:
        if view.engine.columns("vocab", "concept") is None:
            advice = "Bind --vocab to an ATHENA download, or to the file that `suture vocab load` made of it."
            raise PipelineError(Problem("the vocab has no table 'concept'", advice=advice))
        evidence = Evidence(view, notes)
        for name in store.tables():
            if surveyed := stack.enter_context(surveying(store, view, name, notes)):
                _refuse_standard_formats(surveyed, store.label)
                evidence.add(surveyed)
        yield evidence, bindings


def _refuse_standard_formats(table: SurveyedTable, source: str) -> None:
    """Nothing in these has to be inferred, and a draft would get less out of them."""
    columns = set(map(fold, table.source.columns))
    if {"resourcetype", "id"} <= columns:
        raise InputError(Problem("it has FHIR resources", source, advice="Give --template fhir in place of --draft."))
    if table.name == "person" and {"person_id", "gender_concept_id", "race_concept_id"} <= columns:
        advice = "Start without --draft, and copy its tables with `load:` steps."
        raise InputError(Problem("it is already in the OMOP CDM", source, advice=advice))


def _local_vocabularies(found: Sequence[Events]) -> dict[Events, str]:
    """Names the vocabulary of each step's local codes. Columns with the same dictionary share one."""
    names, by_origin, vocabularies = Names(_LONGEST_VOCABULARY_ID), dict[object, str](), {}
    for events in found:
        coding = events.coding
        table = coding.dictionary.table if coding and coding.dictionary else events.table
        origin = table if coding and coding.dictionary else (table, events.default_table)
        if origin not in by_origin:
            by_origin[origin] = names.new(f"local {table.name}", " ").capitalize()
        vocabularies[events] = by_origin[origin]
    return vocabularies


def _steps(roles: Roles, vocabularies: Mapping[Events, str], *, has_ancestors: bool) -> list[Step]:
    steps = [scripts.people_step(roles.persons, roles.birth, roles.sex)]
    if roles.sex and roles.sex.questions:
        steps.append(scripts.sex_step(roles.persons, roles.sex))
    if roles.visits:
        steps.append(scripts.visits_step(roles.visits))
    if roles.visits and roles.visits.end and roles.visits.end.questions:
        steps.append(scripts.visit_ends_step(roles.visits, roles.visits.end))
    if roles.deaths:
        steps.append(scripts.deaths_step(roles.deaths, roles.persons))
    names = Names(60, "people", "sex", "visits", "visit_ends", "deaths", "derived")
    for events in roles.events:
        detail = events.coding.column.name if events.coding else "measurements"
        is_the_table = events.setting.is_about_events and not events.is_secondary
        name = names.new(events.table.name if is_the_table else f"{events.table.name} {detail}")
        steps.append(event_step(events, name, vocabularies[events]))
    derived = ["observation_period", "condition_era", *["drug_era"] * has_ancestors, "cdm_source"]
    return [*steps, Step("derived", {"derive": derived})]


def _draft(roles: Roles, steps: Sequence[Step], flags: Sequence[str], codes: int, notes: Sequence[str]) -> Draft:
    # A date that cannot be read stops every step that reads its table.
    unreadable = [(c.table, c.dates.question) for step in steps for c in step.columns if c.dates and c.dates.question]
    waiting: dict[str, list[str]] = defaultdict(list)
    for step in steps:
        step.questions += [question for table, question in unreadable if table in step.tables]
        # Without the persons, every other row would be rejected.
        for question in dict.fromkeys([*steps[0].questions, *step.questions]):
            waiting[question].append(step.name)
    questions = [Question(text, names) for text, names in waiting.items()]
    questions += [Question(text, ()) for text in dict.fromkeys(text for step in steps for text in step.side_questions)]
    if not roles.sex:
        what = f"Where is the sex of the persons in {roles.persons.table}?"
        questions.append(Question(f"{what} Until it is in {steps[0].file}, they have gender concept 0.", ()))
    if (visits := roles.visits) and not visits.kind and not visits.questions:
        what = f"Which visits of {visits.table} are inpatient (9201), outpatient (9202) or emergency (9203)?"
        questions.append(Question(f"{what} Until that is in scripts/visits.sql, they have concept 0.", ()))
    questions += [Question(text, ()) for text in flags]
    disabled, read = {name for names in waiting.values() for name in names}, {t for step in steps for t in step.tables}
    drafted = [
        DraftedStep(step.name, [table.name for table in step.tables], step.name not in disabled) for step in steps
    ]
    unplaced = {table.name: why for table, why in roles.why_no_events.items() if table not in read}
    return Draft(drafted, questions, unplaced, codes, notes)


def _add_codes(project: MappingProject, codes: Sequence[SiteCode], *, can_suggest: bool) -> None:
    with project.writing():
        save_codes(project, codes)
    if can_suggest:
        # A draft is of use without the codes' units and values, and `concepts add` says why they cannot be read.
        with suppress(SutureError):
            profile_codes(project)
        suggest_mappings(project)
