"""Reads the site's approved mappings from the generated script, and finds those that are outdated."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from suture.core.display import counted
from suture.core.errors import ChecksFailedError, Problem
from suture.core.schema import Column
from suture.core.sql import union_all
from suture.steps.base import Context, Footprint, Project, Step
from suture.steps.cdm_tables import vocabulary_table

MAPPINGS_SCRIPT = "scripts/concept_mappings.sql"
LISTED_MAPPINGS = "suture_listed"
"""The generated script lists the approved mappings in temporary tables with this name and a number."""
MAPPING_TABLES = ("source_to_concept_map", "concept_relationship")
MAPPED = (
    *(Column("source"), Column("column"), Column("value"), Column("rows", "integer"), Column("vocabulary")),
    *(Column("relationship"), Column("concept_id", "integer"), Column("mapped_by"), Column("problem")),
    Column("with_dot"),
)
"""The columns of a step's list of the mappings that it applied."""

_LIST = re.compile(rf"CREATE TEMPORARY \w+ {LISTED_MAPPINGS}_[0-9]+ AS (.*)", re.DOTALL)
_TARGET = re.compile(r"'Maps to[a-z ]*', ([1-9][0-9]{0,9})\)")
_APPROVED_VALUE = re.compile(
    r"^ +\('([^']*)', '([^']*)', '(Maps to[a-z ]*)', ([0-9]{1,10}), '([^']*)'\),?$", re.MULTILINE
)


class ApprovedValue(NamedTuple):
    """One approved target of a value that rules look up."""

    vocabulary: str
    """The value's column, as `table.column` in lower case."""
    value: str
    relationship: str
    concept_id: int
    domain: str
    """The concept's domain, or "" if the mapping does not record it."""

    @property
    def row(self) -> str:
        """Its row in the script. Text is percent-encoded, so that it is written alike in every engine's SQL."""
        vocabulary, value, domain = (quote(text, safe=" ") for text in (self.vocabulary, self.value, self.domain))
        return f"('{vocabulary}', '{value}', '{self.relationship}', {self.concept_id}, '{domain}')"


def approved_values(project: Project) -> list[ApprovedValue]:
    """Returns what the script lists for rules. A step needs them before any data is read, to say what it writes."""
    is_loaded = any(step.enabled and loads_mappings(step) for step in project.steps)
    if not (is_loaded and (project.folder / MAPPINGS_SCRIPT).is_file()):
        return []
    rows = _APPROVED_VALUE.findall(project.text(MAPPINGS_SCRIPT))
    return [
        ApprovedValue(unquote(vocabulary), unquote(value), relationship, int(concept_id), unquote(domain))
        for vocabulary, value, relationship, concept_id, domain in rows
    ]


def loads_mappings(step: Step) -> bool:
    """Whether it runs the script that `suture concepts generate` writes."""
    return step.is_sql_script and Path(step.main_file.replace("\\", "/")) == Path(MAPPINGS_SCRIPT)


def applies_mappings_itself(step: Step, footprint: Footprint) -> bool:
    """Whether the step joins to the target's mapping tables in its own code, where Suture cannot count the rows."""
    read = {name for role, name in footprint.reads | footprint.scans if role == "target"} - footprint.writes.keys()
    is_built_in = step.assigns_concepts or loads_mappings(step)
    return bool(footprint.writes and read.intersection(MAPPING_TABLES)) and not is_built_in


def usable_concepts(context: Context) -> str | None:
    """Returns a query for the ids of the vocab's valid standard concepts, or None if it has no concept table."""
    concept = vocabulary_table(context, "vocab", "concept", ("concept_id", "standard_concept", "invalid_reason"))
    return concept and f"SELECT concept_id FROM {concept} c WHERE standard_concept = 'S' AND invalid_reason IS NULL"


def unusable_targets(context: Context, ids: Collection[int]) -> set[int]:
    """Returns those of the concepts that are not valid and standard in this run's vocabulary."""
    if context.dry_run or not (ids and (usable := usable_concepts(context))):
        return set()
    found = context.roles.fetch(f"{usable} AND concept_id IN ({', '.join(map(str, sorted(ids)))})")
    return set(ids) - {concept_id for (concept_id,) in found}


def skipped_mappings(context: Context) -> str | None:
    """Returns a query for the approved mappings that the generated script skips with this vocabulary, if it skips any.

    The script loads no target that is not valid and standard, so only its own list shows what was approved. The
    columns are `vocabulary_id`, `code`, `relationship_id` and `concept_id`.
    """
    if context.dry_run:
        return None
    lists = {query: set(map(int, _TARGET.findall(query))) for query in _approved_lists(context)}
    if not (skipped := unusable_targets(context, set[int]().union(*lists.values()))):
        return None
    return f"""
        SELECT source_vocabulary AS vocabulary_id, source_code AS code, relationship AS relationship_id,
            target_id AS concept_id
        FROM ({union_all([query for query, ids in lists.items() if ids & skipped])}) m
        WHERE target_id IN ({", ".join(map(str, sorted(skipped)))})"""


def _approved_lists(context: Context) -> Iterator[str]:
    for step in context.project.steps:
        if step.enabled and loads_mappings(step) and (script := step.sql_script(context.project)):
            yield from (match[1] for statement in script.statements if (match := _LIST.match(statement.text)))


def outdated_mappings_error(codes: int, rows: int, where: str) -> ChecksFailedError:
    """Returns the refusal. It names no code, because a code is a cell of the source."""
    what = (
        f"your mapping of {counted(codes, 'code')} cannot be applied to {counted(rows, 'row')} {where}, "
        "because it leads to a concept that is missing, invalid or not standard in this vocabulary"
    )
    advice = (
        "List the mappings with `suture concepts outdated`, and update them with `suture concepts accept-successors`. "
        "If you gave this run --vocab, give it to them too."
    )
    return ChecksFailedError(Problem(what, advice=advice))
