"""Writes a draft's pipeline.yaml, scripts and README. None of them has a cell's value or a count of rows."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from suture.core.package import TEMPLATE_FOLDER
from suture.drafting.columns import SourceColumn, SourceTable
from suture.drafting.draft import QUESTIONS_HEADING, Draft
from suture.drafting.evidence import COMMON_VALUES, SAMPLE_ROWS
from suture.drafting.roles import Roles
from suture.drafting.scripts import AGE_YEAR
from suture.drafting.steps import Step, comment, yaml_value
from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.init import DATE_FORMATS

_INTRODUCTION = (
    "Drafted by `suture pipeline init --draft`. This is a proposal: the comment above each step has the evidence for "
    f"it, so check it against what you know of the source. Shares are measured on about {SAMPLE_ROWS:,} rows of a "
    f"larger table, and shares of known codes or words on a column's {COMMON_VALUES} commonest values."
)


def pipeline_files(name: str, roles: Roles, steps: Sequence[Step], draft: Draft) -> dict[Path, str]:
    enabled = {step.name for step in draft.steps if step.enabled}
    lines = [*_introduction(draft), "format: 1", f"name: {yaml_value(name)}", 'cdm: "5.4"', ""]
    if roles.birth.age and not roles.birth.when:
        lines += ["parameters:", f"  {AGE_YEAR}: null  # the year in which the source's ages were true", ""]
    lines += [*_sources(steps), "", *_reconcile(roles), "", "steps:"]
    for step in steps:
        lines += [*_step(step, draft, is_enabled=step.name in enabled), ""]
    files = {Path(step.file): f"{step.script}\n" for step in steps if step.script}
    readme = (TEMPLATE_FOLDER / "blank" / "README.md").read_text("utf-8")
    return {Path(PIPELINE_FILE): "\n".join(lines), Path("README.md"): readme, **files}


def _introduction(draft: Draft) -> Iterator[str]:
    yield from comment("# ", _INTRODUCTION, 0)
    if draft.questions:
        yield from ("#", f"{QUESTIONS_HEADING} To enable a step, remove its `enabled: false`.")
    for number, question in enumerate(draft.questions, 1):
        yield from comment("#   ", f"{number}. {question}", len(f"{number}. "))
    if draft.unplaced:
        yield from ("#", "# Tables that no step reads:")
    for table, why in draft.unplaced.items():
        yield from comment("#   ", f"`{table}`: {why}.")
    yield ""


def _sources(steps: Sequence[Step]) -> Iterator[str]:
    yield "# A key says which row is which from one delivery to the next. Unlisted columns stay as they are."
    yield "sources:"
    keys = {table: key for step in reversed(steps) for table, key in step.keys.items()}
    used = {column for step in steps for column in step.columns}
    tables: dict[SourceTable, None] = dict.fromkeys(table for step in steps for table in step.tables)
    for table in tables:
        columns = {c.name: settings for c in table.columns if c in used and (settings := _column(c, steps))}
        if columns or table in keys:
            yield f"  {yaml_value(table.name)}:"
        if table in keys:
            yield f"    key: {yaml_value([column.name for column in keys[table]])}"
        if columns:
            yield "    columns:"
        for name, settings in columns.items():
            shortest = settings["type"] if list(settings) == ["type"] else settings
            yield f"      {yaml_value(name)}: {yaml_value(shortest)}"


def _column(column: SourceColumn, steps: Sequence[Step]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    if kind := column.dates.type if column.dates else next((s.types[column] for s in steps if column in s.types), None):
        settings["type"] = kind
    if column.dates and column.dates.order:
        settings["format"] = DATE_FORMATS[column.dates.order]
    if any(column in step.required for step in steps):
        settings["required"] = True
    unknown = [*column.missing_words, *(column.dates.placeholders if column.dates else ())]
    if unknown and not any(column in step.as_written for step in steps):
        settings["unknown_values"] = unknown
    return {} if settings == {"type": column.stored.type} and kind != "text" else settings


def _reconcile(roles: Roles) -> Iterator[str]:
    persons, birth, sex, deaths, visits = roles.persons, roles.birth, roles.sex, roles.deaths, roles.visits
    patients: dict[str, Any] = {"table": persons.table.name, "id": persons.id.name}
    if birth.when and not (birth.age or birth.is_a_month):
        patients["birth_date" if birth.when.dates else "birth_year"] = birth.when.name
    if sex and not sex.questions:
        patients["gender"] = sex.column.name
        patients |= {key: words for key, words in (("male", sex.male), ("female", sex.female)) if words}
    parts = {"patients": patients}
    if deaths and not deaths.questions:
        parts["deaths"] = {"table": deaths.date.table.name, "patient": deaths.person.name, "date": deaths.date.name}
    if visits and not visits.questions:
        parts["visits"] = {"table": visits.table.name, "patient": visits.person.name, "start": visits.period.start.name}
        parts["visits"] |= {"end": visits.certain_end.name} if visits.certain_end else {}
    yield from ("# What a patient and a visit are in the source, for `suture reconcile`.", "reconcile:", "  source:")
    yield from (f"    {key}: {yaml_value(part)}" for key, part in parts.items())


def _step(step: Step, draft: Draft, *, is_enabled: bool) -> Iterator[str]:
    for sentence in dict.fromkeys(step.evidence):
        yield from comment("  # ", sentence)
    yield f"  - name: {yaml_value(step.name)}"
    if not is_enabled:
        numbers = [str(n) for n, question in enumerate(draft.questions, 1) if step.name in question.steps]
        yield f"    enabled: false  # see question{'s' * (len(numbers) > 1)} {', '.join(numbers)} above"
    for key, value in step.settings.items():
        if key == "standardise":
            yield from (f"    {key}:", *(f"      {name}: {yaml_value(each)}" for name, each in value.items()))
        else:
            yield f"    {key}: {yaml_value(value)}"
