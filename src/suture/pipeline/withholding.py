"""Keeps names that may have come from cells out of a run's error messages."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from suture.backends.messages import without_names, words_in
from suture.core.errors import OutdatedResultsError, Problem, SutureError
from suture.core.schema import ROLES
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.roles import RoleTables

_PIVOT = re.compile(r"\bpivot", re.IGNORECASE)


@contextmanager
def withholding_names(pipeline: PipelineDefinition, roles: RoleTables) -> Iterator[None]:
    """Removes from errors any name that is not in the pipeline's files, its sources, its vocabulary or its CDM.

    A PIVOT or a model can name columns after cells, so such a name may be patient data.
    """
    try:
        yield
    except OutdatedResultsError:
        # It may name a scenario that the pipeline's files had earlier, and names no column.
        raise
    except SutureError as error:
        text = pipeline.authored_text
        if _PIVOT.search(text) or any(planned.step.runs_code for planned in pipeline.steps):
            known = words_in(" ".join([text, *ROLES, *_stored_names(pipeline, roles)]))
            shown = tuple(_withheld(problem, known) for problem in error.problems)
            if shown != error.problems:
                error.private = error.private or " ".join(map(str, error.problems))
                error.problems = error.args = shown
        raise


def _stored_names(pipeline: PipelineDefinition, roles: RoleTables) -> Iterator[str]:
    for table in pipeline.project.cdm.tables.values() if pipeline.project.cdm else ():
        yield from (table.name, *table.columns)
    # After a failure, the engine may no longer answer.
    with suppress(SutureError):
        for role, name in {name for planned in pipeline.steps for name in planned.footprint.reads}:
            if role != "target":
                yield from roles.tables(role)
                yield from (column.name for column in roles.columns(role, name) or ())
    for columns in roles.opened.values():
        yield from columns


def _withheld(problem: Problem, known: set[str]) -> Problem:
    what, place, advice = problem.what, problem.place, problem.advice
    if place and place.startswith("column ") and not words_in(place) <= {"column", *known}:
        place = "column [name withheld]"
    # In advice, only suggested names are in quotation marks. Suture's commands and keys are in backticks.
    if advice and re.search("[\"']", advice):
        advice = without_names(advice, known)
    return problem._replace(what=without_names(what, known), place=place, advice=advice)
