"""The `suture concepts` commands that change many codes at once, and that list and undo changes."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from suture.cli.options import (
    by_option,
    json_option,
    search_option,
    source_vocabulary_option,
    status_option,
    with_project,
)
from suture.cli.printing import echo_json, echo_notes, echo_table
from suture.core.display import counted, printable

if TYPE_CHECKING:
    from suture import Code, MappingProject

yes_option = click.option("--yes", is_flag=True, help="Go ahead without asking.")


def _is_confirmed(question: str, *, yes: bool, as_json: bool) -> bool:
    """Asks only at a terminal. A script that has not given --yes gets the list, and changes nothing."""
    if yes or as_json:
        return yes
    if sys.stdin.isatty():
        return click.confirm(question)
    click.echo(f"{question} Nothing was changed. Give --yes to go ahead.")
    return False


def _named(project: MappingProject, code: str, vocabulary: str | None) -> Code:
    return project.code((vocabulary, code) if vocabulary else code)


def _cells(code: Code) -> tuple[object, ...]:
    return *code.key, code.label, "" if code.rows is None else code.rows


@click.command()
@click.option("--approve", is_flag=True, help="Approve each code's best suggestion.")
@click.option("--ignore", is_flag=True, help="Leave each code unmapped on purpose.")
@click.option(
    "--min-score", type=click.FloatRange(0, 1), default=0.9, show_default=True, help="The lowest score to approve."
)
@click.option("--max-rows", metavar="N", type=click.IntRange(0), help="Only the codes with at most N rows.")
@source_vocabulary_option
@click.option("--domain", metavar="ID", help="Only the codes of this domain.")
@search_option
@click.option("--comment", metavar="TEXT", default="", help="Your reason, which is kept with each code.")
@by_option
@yes_option
@with_project
@json_option
def bulk(*, project: MappingProject, approve: bool, ignore: bool, yes: bool, as_json: bool, **given: Any) -> None:
    """List the undecided codes that pass the filters, then approve or ignore them all.

    \b
    suture concepts bulk --approve --min-score 0.95
    suture concepts bulk --ignore --max-rows 2 --comment "Too rare to map"
    """
    from suture.mappings.bulk import apply_bulk, plan_bulk
    from suture.mappings.model import OPEN

    if approve == ignore:
        raise click.UsageError("Give --approve or --ignore.")
    codes = project.codes(status=OPEN, limit=None, **{n: given[n] for n in ("vocabulary", "domain", "search")}).codes
    if (most := given["max_rows"]) is not None:
        codes = [code for code in codes if code.rows is not None and code.rows <= most]
    plan = plan_bulk(project, "approved" if approve else "ignored", codes, min_score=given["min_score"])
    header = ("vocabulary", "code", "label", "rows", "target" if approve else "its rows keep", "score")
    if plan.codes and not as_json:
        scores = ("" if each.score is None else f"{each.score:.2f}" for each in plan.codes)
        echo_table(header, [(*_cells(e.code), e.target_names, s) for e, s in zip(plan.codes, scores, strict=True)])
    if not as_json:
        echo_notes(plan.notes)
    question = f"{'Approve' if approve else 'Ignore'} {plan.size}?"
    is_confirmed = plan.codes and _is_confirmed(question, yes=yes, as_json=as_json)
    done = apply_bulk(project, plan, by=given["by"], comment=given["comment"]) if is_confirmed else 0
    if as_json:
        planned = [{"code": each.code.key._asdict(), "targets": each.targets} for each in plan.codes]
        echo_json({"planned": planned, "left_out": plan.left_out, "decided": done})
    elif is_confirmed:
        click.echo(f"{plan.done(done)} {project.coverage().headline}\nTo take it back: suture concepts undo")
    elif not plan.codes:
        click.echo("No code is left to decide on in this way.")


@click.command()
@click.argument("codes", metavar="[CODE]...", nargs=-1, help="The codes. Without any, all that pass the filters.")
@source_vocabulary_option
@status_option
@search_option
@click.option("--unlock", is_flag=True, help="Remove them even if other people have decided or commented on them.")
@by_option
@yes_option
@with_project
@json_option
def remove(
    *,
    project: MappingProject,
    codes: Sequence[str],
    by: str | None,
    unlock: bool,
    yes: bool,
    as_json: bool,
    **filters: Any,
) -> None:
    """Take codes that were added by mistake out of the project, with their mappings and comments.

    \b
    suture concepts remove --source-vocabulary Lab --status unchecked
    """
    if not (codes or any(filters.values())) or (codes and (filters["status"] or filters["search"])):
        raise click.UsageError("Name the codes, or choose them with --source-vocabulary, --status or --search.")
    chosen = [_named(project, code, filters["vocabulary"]) for code in codes]
    chosen = chosen or project.codes(limit=None, suggestions=False, **filters).codes
    if chosen and not as_json:
        echo_table(("vocabulary", "code", "label", "rows", "status"), [(*_cells(code), code.status) for code in chosen])
    question = f"Remove {counted(len(chosen), 'code')}?"
    is_confirmed = codes or (chosen and _is_confirmed(question, yes=yes, as_json=as_json))
    done = project.remove(chosen, by=by, unlock=unlock) if is_confirmed else 0
    if as_json:
        echo_json({"codes": [code.key._asdict() for code in chosen], "removed": done})
    elif done:
        click.echo(f"Removed {counted(done, 'code')}. To take it back: suture concepts undo")
    elif not chosen:
        click.echo("No code passes these filters.")


@click.command()
@by_option
@with_project
@json_option
def undo(*, project: MappingProject, by: str | None, as_json: bool) -> None:
    """Take back your last decision, comment, import or removal. Run it again to take back the one before.

    \b
    suture concepts undo
    """
    undone = project.undo(by=by)
    if as_json:
        echo_json(undone)
    else:
        click.echo(printable(undone.words))


@click.command()
@click.argument("code", required=False, help="Only the changes to this code.")
@source_vocabulary_option
@click.option("--by", metavar="NAME", help="Only this person's changes.")
@click.option("--limit", type=click.IntRange(0), default=50, show_default=True, help="How many to list; 0 for all.")
@with_project
@json_option
def history(
    *, project: MappingProject, code: str | None, vocabulary: str | None, by: str | None, limit: int, as_json: bool
) -> None:
    """List who changed what, starting with the latest change.

    \b
    suture concepts history
    suture concepts history GLU
    """
    if vocabulary and not code:
        raise click.UsageError("--source-vocabulary needs a CODE.")
    changes = project.history(_named(project, code, vocabulary) if code else None, by=by, limit=limit or None)
    if as_json:
        echo_json(changes)
    elif changes:
        echo_table(("when", "who", "what", "details"), [change.cells(of_one_code=bool(code)) for change in changes])
    else:
        click.echo("No change is on record.")
