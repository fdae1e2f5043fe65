"""`suture concepts review`, with options or interactively."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import click

import suture
from suture.cli.options import (
    by_option,
    json_option,
    options,
    search_option,
    source_vocabulary_option,
    status_option,
    with_project,
)
from suture.cli.printing import echo_json, echo_table
from suture.core.display import counted, printable
from suture.core.errors import SutureError

if TYPE_CHECKING:
    from suture import Code, MappingProject
    from suture.mappings.model import Key, Relationship, Status
    from suture.vocabulary.model import Match

EQUIVALENCES = ("equal", "equivalent", "wider", "narrower", "inexact", "unmatched")
_ACTIONS = {
    "approve": (
        "approved",
        "Approve the concepts that you give. By default: what the code maps to now, or else its best suggestion.",
    ),
    "reject": ("rejected", "Reject them."),
    "flag": ("flagged", "Mark them for a second look."),
    "invalid": ("invalid", "Mark them as no longer in the vocabulary."),
    "ignore": ("ignored", "Leave the code unmapped on purpose."),
    "clear": ("cleared", "Remove your own reviews and mappings."),
}
_RELATIONSHIPS: dict[str, Relationship] = {
    "concept": "Maps to",
    "value": "Maps to value",
    "unit": "Maps to unit",
    "operator": "Maps to operator",
    "type": "Maps to type",
}
_STATUS_KEYS: dict[str, Status] = {"a": "approved", "r": "rejected", "f": "flagged", "i": "ignored"}
_TARGET_KEYS: dict[str, Relationship] = {"/": "Maps to", "+": "Maps to", "v": "Maps to value", "u": "Maps to unit"}
_KEYS = (
    "a approve   1-9 approve that one   r reject   f flag   i ignore   c comment   x clear   z undo\n"
    "/ search   + add a target   v value   u unit   n next   b back   q quit"
)
_MOST_SHOWN = 9


@click.command()
@click.argument("code", required=False, help="The source code to show or decide on.")
@options(*(click.option(f"--{name}", is_flag=True, help=words) for name, (_, words) in _ACTIONS.items()))
@options(
    *(
        click.option(f"--{name}", metavar="ID", type=int, multiple=True, help=f"A `{relationship}` target.")
        for name, relationship in _RELATIONSHIPS.items()
    )
)
@click.option("--equivalence", type=click.Choice(EQUIVALENCES), help="How well the target fits.")
@click.option("--comment", metavar="TEXT", default="", help="Add a comment, with or without a decision.")
@click.option("--add", is_flag=True, help="Keep the code's other targets. Each target gives a row of its own.")
@click.option("--only", is_flag=True, help="Drop every target, value and unit that you do not name.")
@click.option("--unlock", is_flag=True, help="Change a locked mapping. Its reviews become comments.")
@click.option("--dry-run", is_flag=True, help="Say what the decision would do to the code's rows, and save nothing.")
@by_option
@source_vocabulary_option
@status_option
@search_option
@with_project
@json_option
def review(*, project: MappingProject, code: str | None, as_json: bool, **given: Any) -> None:
    """Decide on one code. Without a CODE, go through the undecided codes one by one, using the keyboard.

    A decision on someone else's mapping is recorded as a review. A CODE with no decision is only shown.

    \b
    suture concepts review
    suture concepts review GLU --approve --concept 3004501 --unit 8840
    """
    actions = [status for name, (status, _) in _ACTIONS.items() if given[name]]
    targets = [suture.Target(n, relationship) for name, relationship in _RELATIONSHIPS.items() for n in given[name]]
    by, comment, ids = given["by"], given["comment"], [n for name in _RELATIONSHIPS for n in given[name]]
    if len(actions) > 1 or (not actions and (given["equivalence"] or (targets and not comment))):
        raise click.UsageError(f"Give one of {', '.join(f'--{name}' for name in _ACTIONS)}.")
    is_decision = actions not in ([], ["cleared"])
    if (given["add"] and given["only"]) or (given["dry_run"] and not is_decision):
        raise click.UsageError("Give --add or --only, not both." if given["only"] else "--dry-run needs a decision.")
    if code is None:
        if actions or comment or as_json:
            raise click.UsageError("Name the code. `suture concepts list` shows them.")
        _Keyboard(project, by, given["unlock"]).go_through({n: given[n] for n in ("vocabulary", "status", "search")})
        return
    found = project.code((given["vocabulary"], code) if given["vocabulary"] else code)
    if actions == ["cleared"]:
        after = project.clear(found.key, ids, by=by, unlock=given["unlock"])
    elif actions:
        how = {name: given[name] for name in ("by", "comment", "equivalence", "add", "only", "unlock", "dry_run")}
        after = project.decide(found.key, cast("Status", actions[0]), targets, **how)
    else:
        after = project.comment(found.key, comment, ids, by=by) if comment else found
    if as_json:
        echo_json(after)
    elif actions:
        _echo_code(after)
        _echo_effect(project, found, after)
        click.echo("Nothing was saved.\n" * given["dry_run"], nl=False)
    elif comment:
        _echo_code(after)
    else:
        _echo_for_review(project, found)


def _echo_effect(project: MappingProject, before: Code, after: Code) -> None:
    from suture.mappings.effects import effect

    words, loss = effect(project, before, after)
    click.secho(printable(f"{words} {loss}".strip()), fg="yellow" if loss else None)


def _echo_for_review(project: MappingProject, code: Code) -> None:
    from suture.mappings.effects import outcome

    _echo_code(code)
    for fact in code.profile_lines:
        click.echo(printable(f"  {fact}"))
    click.echo(printable(f"Now: {outcome(project, code).words}"))
    if code.suggestions:
        _echo_matches(code.suggestions)


def _echo_code(code: Code) -> None:
    rows = code.rows is not None and counted(code.rows, "row")
    facts = [
        code.label,
        code.domain,
        rows,
        code.profile.patients and f"{counted(code.profile.patients, 'patient')} in the source",
        code.status,
    ]
    click.secho(printable(f"{code.vocabulary} {code.code}: {', '.join(str(f) for f in facts if f)}"), bold=True)
    lines = [f'  {comment.by or "Comment"}: "{comment.text}"' for comment in code.comments]
    for m in code.mappings:
        target = f"{m.relationship} {m.concept_id} {m.concept_name}" if m.concept_id else "No target"
        facts = [m.standing, m.equivalence, m.author and f"by {m.author}", m.is_locked and "locked"]
        lines.append(f"  {target} ({', '.join(str(fact) for fact in facts if fact)})")
        lines += [f"    {r.by}: {r.status}" + (f', "{r.comment}"' if r.comment else "") for r in m.reviews]
        lines += [f'    {comment.by or "Comment"}: "{comment.text}"' for comment in m.comments]
    for line in lines:
        click.echo(printable(line))


def _echo_matches(matches: Sequence[Match]) -> None:
    rows = [
        (n, str(c.concept_id), c.concept_name, c.domain_id, c.vocabulary_id, f"{score:.2f}", why)
        for n, (c, score, why) in enumerate(matches[:_MOST_SHOWN], 1)
    ]
    echo_table(("", "id", "concept", "domain", "vocabulary", "score", "why"), rows)


def _key() -> str:
    """Reads one key from a terminal, or one line from a pipe. The end of the input means quit."""
    try:
        pressed = click.getchar() if sys.stdin.isatty() else input().strip()
    except (EOFError, KeyboardInterrupt):
        return "q"
    return pressed.lower().strip() or "n"


def _ask(question: str) -> str:
    return str(click.prompt(question, default="", show_default=False)).strip()


class _Keyboard:
    """Reviews codes one by one. Each decision is saved at once, so quitting loses nothing."""

    def __init__(self, project: MappingProject, by: str | None, unlock: bool) -> None:
        self._project, self._by, self._unlock = project, by, unlock
        self._keys: list[Key] = []

    def go_through(self, filters: dict[str, Any]) -> None:
        from suture.mappings.model import OPEN

        filters["status"] = filters["status"] or OPEN
        codes = self._project.codes(limit=None, suggestions=False, **filters).codes
        # One lookup for all the codes, so that none of them has to wait for its own.
        self._project.usage().in_vocabulary(codes)
        self._keys = keys = [code.key for code in codes]
        position = 0
        while position < len(keys):
            click.secho(f"\n{position + 1:,} of {len(keys):,}. {self._project.coverage().headline}", dim=True)
            _echo_for_review(self._project, code := self._project.code(keys[position]))
            click.secho(_KEYS, dim=True)
            if (key := _key()) == "q":
                break
            try:
                position = max(0, position + self._act(code, key))
            except SutureError as error:
                click.secho(printable(str(error)), fg="red")
        click.echo(f"\n{'' if keys else 'No code is waiting. '}{self._project.coverage().headline}")
        if suture.script_state(self._project) in ("new", "outdated") and self._project.coverage().covered_codes:
            click.echo("Next: suture concepts generate")

    def _act(self, code: Code, key: str) -> int:
        """Does what the key asks, and returns how many codes to move forward."""
        if key in _STATUS_KEYS:
            after = self._decide(code, _STATUS_KEYS[key])
            # A rejection brings up the next suggestion.
            return 0 if after is None or (key == "r" and after.suggestions) else 1
        if match := _numbered(code.suggestions, key):
            return 1 if self._decide(code, "approved", suture.Target(match)) else 0
        if key == "z":
            undone = self._project.undo(by=self._by)
            click.secho(printable(undone.words), fg="green")
            back = [self._keys.index(each) for each in undone.restored[:1] if each in self._keys]
            return back[0] - self._keys.index(code.key) if back else 0
        if key in _TARGET_KEYS and (match := self._search()):
            self._decide(code, "approved", suture.Target(match.concept, _TARGET_KEYS[key]), add=key == "+")
        elif key == "c" and (text := _ask("Comment")):
            self._project.comment(code, text, by=self._by)
        elif key == "x":
            self._project.clear(code, by=self._by, unlock=self._unlock)
        return {"n": 1, "b": -1}.get(key, 0)

    def _decide(self, code: Code, status: Status, *targets: suture.Target, add: bool = False) -> Code | None:
        """Returns the code after the decision, or None if the user takes it back on seeing that it loses rows."""
        from suture.mappings.effects import effect

        decide = partial(self._project.decide, code, status, targets, by=self._by, add=add, unlock=self._unlock)
        words, loss = effect(self._project, code, decide(dry_run=True))
        if loss:
            click.secho(printable(f"{loss} Press y to go ahead, or any other key to go back."), fg="yellow")
            if _key() != "y":
                return None
        after = decide(drop_rows=bool(loss))
        names = [m.concept_name for m in after.mappings if m not in code.mappings and m.votes[-1] == status]
        click.secho(printable(f"{status.title()}: {'; '.join(filter(None, names)) or code.code}"), fg="green")
        click.echo(printable(words))
        return after

    def _search(self) -> Match | None:
        from suture.mappings.suggesting import searchable_vocabulary

        if not (text := _ask("Name, code or id")):
            return None
        vocab = searchable_vocabulary(self._project)
        if not (matches := suture.search_vocabulary(text, vocab, standard=True, top=_MOST_SHOWN)):
            click.echo("No concept matches.")
            return None
        _echo_matches(matches)
        click.secho("1-9 approve that one; any other key goes back", dim=True)
        return _numbered(matches, _key())


def _numbered(matches: Sequence[Match], key: str) -> Match | None:
    return {str(n): match for n, match in enumerate(matches[:_MOST_SHOWN], 1)}.get(key)
