"""`suture concepts outdated` and `accept-successors`, for a new release of the vocabulary."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

import suture
from suture.cli.concepts_cells import rows_cell, target_cell
from suture.cli.options import (
    by_option,
    json_option,
    with_project,
)
from suture.cli.printing import echo_json, echo_table
from suture.core.display import counted
from suture.core.errors import ChecksFailedError, Problem

if TYPE_CHECKING:
    from suture import MappingProject
    from suture.mappings.outdated import OutdatedMapping, Undecided
    from suture.vocabulary.model import Concept

ACCEPT_SUCCESSORS = "Update them with `suture concepts accept-successors`."


@click.command()
@with_project
@json_option
def outdated(*, project: MappingProject, as_json: bool) -> None:
    """List the mappings whose target is gone, invalid or no longer standard, with its successors.

    It covers the project, and the mappings that your own steps loaded in the last run.

    \b
    suture concepts outdated --vocab next-release.duckdb
    """
    from suture.mappings.outdated import rows_in_words

    found = suture.outdated_mappings(project)
    if as_json:
        echo_json(found)
    elif found:
        echo_outdated(found)
    else:
        click.echo("Every target is valid and standard, in the mapping project and in the mapping tables.")
        click.echo("For concept ids that a rules file or a script writes directly, use `suture check` after a run.")
    if found:
        what = f"this vocabulary outdates {counted(len(found), 'mapping')}, {rows_in_words(found)}"
        advice = [ACCEPT_SUCCESSORS] if any(each.is_approved for each in found) else []
        if not all(each.is_approved for each in found):
            advice.append("Decide on those that are not approved with `suture concepts review`.")
        raise ChecksFailedError(Problem(what, advice=" ".join(advice)))


def _choices(_context: click.Context, _option: click.Parameter, given: Sequence[str]) -> dict[int, list[int]]:
    choices: dict[int, list[int]] = {}
    for text in given:
        if not (match := re.fullmatch(r"([0-9]{1,10})=([0-9]{1,10})", text)):
            raise click.BadParameter("Write two concept ids, as in 3004410=3004501.")
        choices.setdefault(int(match[1]), []).append(int(match[2]))
    return choices


@click.command("accept-successors")
@click.option(
    "--choose",
    "choices",
    metavar="OLD=NEW",
    multiple=True,
    callback=_choices,
    help="Replace the concept OLD by NEW, or by nothing if NEW is 0; can be repeated.",
)
@click.option("--comment", metavar="TEXT", default="", help="Your reason, which is kept with each changed mapping.")
@by_option
@with_project
@json_option
def accept_successors(*, project: MappingProject, as_json: bool, **options: Any) -> None:
    """Replace the outdated target of each approved mapping by its successor, where the vocabulary gives exactly one.

    A mapping that is written in one of your SQL scripts is changed there.

    \b
    suture concepts accept-successors --comment "Vocabulary of August 2025"
    """
    done = suture.accept_successors(project, **options)
    if as_json:
        echo_json(done)
    elif done.replaced:
        rows = [(*_about(each), _concepts(targets) or "none", each.written_in) for each, targets in done.replaced]
        echo_table(("vocabulary", "code", "rows", "old target", "new target", "changed in"), rows)
        click.echo(f"\nUpdated {counted(len(rows), 'mapping')}.")
        click.echo("" if done.undecided else "Next: suture pipeline run")
    elif not done.undecided:
        click.echo("No approved mapping is outdated.")
    if done.undecided:
        _refuse_undecided(done.undecided, as_json)


def _refuse_undecided(undecided: Sequence[Undecided], as_json: bool) -> None:
    if not as_json:
        rows = [(*_about(each), _successors(each), reason) for each, reason in undecided]
        echo_table(("vocabulary", "code", "rows", "target", "successors", "why it was left"), rows)
    advice = (
        "Name each new target with `suture concepts accept-successors --choose OLD=NEW`, where OLD and NEW are "
        "concept ids. Find one with `suture vocab search TEXT --standard`, or give 0 to do without that target."
    )
    if any(each.successor_values for each, _ in undecided):
        advice += " Then add a value with `suture concepts review CODE --approve --value ID`."
    raise ChecksFailedError(Problem(f"you must decide on {counted(len(undecided), 'mapping')}", advice=advice))


def _concepts(concepts: Sequence[Concept], prefix: str = "") -> str:
    return "; ".join(f"{prefix}{concept.concept_id} {concept.concept_name}" for concept in concepts)


def _successors(outdated: OutdatedMapping) -> str:
    parts = _concepts(outdated.successors), _concepts(outdated.successor_values, "value ")
    return "; ".join(filter(None, parts)) or "none"


def _about(outdated: OutdatedMapping) -> tuple[object, ...]:
    return *outdated.code.key, rows_cell(outdated.code), target_cell(outdated.mapping)


def echo_outdated(found: Sequence[OutdatedMapping]) -> None:
    rows = [
        (
            *_about(each),
            each.fault if each.is_approved else f"{each.fault} (not approved)",
            _successors(each),
            each.written_in or "your own steps",
        )
        for each in found
    ]
    if rows:
        echo_table(("vocabulary", "code", "rows", "target", "problem", "successors", "written in"), rows)
