"""`suture concepts`. The commands that decide on codes are in `concepts_review` and `concepts_changes`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import suture
from suture.cli.concepts_changes import bulk, history, remove, undo
from suture.cli.concepts_review import review
from suture.cli.options import (
    PATH,
    STATUSES,
    TOP,
    by_option,
    folder_option,
    json_option,
    options,
    reading_options,
    search_option,
    source_vocabulary_option,
    status_option,
    vocab_file_option,
    vocabularies_option,
    with_project,
)
from suture.cli.printing import echo, echo_json, echo_notes, echo_table, progress_bar
from suture.core.display import counted, printable
from suture.core.errors import ChecksFailedError, Problem, listed
from suture.core.schema import ReadOptions
from suture.core.stored import to_json

if TYPE_CHECKING:
    from suture import Code, MappingProject
    from suture.mappings.model import ConceptMapping
    from suture.mappings.outdated import OutdatedMapping, Undecided
    from suture.vocabulary.model import Concept

# These repeat the mapping model's values, so that --help needs no slow import. A test keeps them equal.
RULES = ("any", "majority", "unanimous")
FORMATS = ("usagi", "usagi-review", "sssom", "source-to-concept-map")
FORMS = ("both", "concepts", "source-to-concept-map")
_RULE_HELP = "When a mapping counts as approved: one approval, more approvals than rejections, or no rejection."
_ACCEPT = "Update them with `suture concepts accept-successors`."

method_options = options(
    vocab_file_option,
    vocabularies_option,
    click.option("--model", metavar="NAME_OR_FOLDER", help="Also compare meanings; see `suture vocab fetch-model`."),
)


@click.group(commands=[review, bulk, remove, undo, history])
def concepts() -> None:
    """Map local codes to standard concepts."""


@concepts.command()
@click.argument("codes", metavar="[CODES.csv]", type=PATH, required=False, help="A table of source codes.")
@folder_option
@method_options
@click.option("--top", type=TOP, default=10, show_default=True, help="How many concepts to suggest for each code.")
@click.option("-o", "--output", metavar="OUT.csv", type=PATH, help="Write the suggestions here.")
@reading_options(cells=False)
@json_option
def suggest(
    *, codes: Path | None, folder: Path | None, output: Path | None, reading: ReadOptions, as_json: bool, **method: Any
) -> None:
    """Suggest standard concepts for a table of source_code, source_name and, if known, domain_id and unit.

    Without a table, it suggests concepts for the pipeline's undecided codes, and saves them for review.

    \b
    suture concepts suggest
    suture concepts suggest labs.csv --vocab vocab.duckdb --top 10 --output suggestions.csv
    """
    from suture.mappings.suggesting import bound_vocabulary
    from suture.vocabulary.codes import read_profiles
    from suture.vocabulary.suggestions import COLUMNS, check_replaceable, suggestion_rows

    if codes is None:
        if output:
            raise click.UsageError("--output needs CODES.csv. To write the project out, use `suture concepts export`.")
        _suggest_for_project(suture.Pipeline(folder, vocab=method.pop("vocab")).mappings(), as_json, method)
        return
    if output:
        check_replaceable(output)
    method["vocab"] = method["vocab"] or bound_vocabulary(folder or Path())
    with progress_bar() as progress:
        local, profiles = suture.read_codes(codes, reading), read_profiles(codes, reading)
        found = suture.suggest_concepts(local, profiles=profiles, progress=progress, **method)
    if output:
        suture.write_suggestions(found, output)
    if as_json:
        echo_json(found)
    elif output:
        matched = sum(bool(each.matches) for each in found)
        click.echo(f"{matched:,} of {len(found):,} codes have suggestions, in {printable(str(output))}.")
    else:
        echo_table(COLUMNS[:6], [(*row[:2], str(row[2]), *row[3:6]) for row in suggestion_rows(found)])


def _suggest_for_project(project: MappingProject, as_json: bool, method: dict[str, Any]) -> None:
    with progress_bar() as progress:
        done = suture.suggest_mappings(project, progress=progress, **method)
    if as_json:
        echo_json(done)
    elif done.codes:
        click.echo(f"Suggestions for {done.matched:,} of {counted(done.codes, 'open code')}. None is applied yet.")
        click.echo("Next: suture concepts review")
    else:
        click.echo("No code is open. Add some with `suture concepts add`.")


@concepts.command()
@click.argument("file", metavar="[MAPPINGS.csv]", type=PATH, required=False, help="A table of approved mappings.")
@folder_option
@method_options
@reading_options(cells=False)
@json_option
def evaluate(*, file: Path | None, folder: Path | None, reading: ReadOptions, as_json: bool, **method: Any) -> None:
    """Score the suggestions against approved mappings: the project's, or a table that has target_concept_id.

    \b
    suture concepts evaluate approved.csv --vocab vocab.duckdb
    """
    from suture.mappings.suggesting import bound_vocabulary
    from suture.vocabulary.codes import read_profiles

    with progress_bar() as progress:
        if file:
            method["vocab"] = method["vocab"] or bound_vocabulary(folder or Path())
            mapped, profiles = suture.read_mapped_codes(file, reading), read_profiles(file, reading)
            result = suture.evaluate_suggestions(mapped, profiles=profiles, progress=progress, **method)
        else:
            project = suture.Pipeline(folder, vocab=method.pop("vocab")).mappings()
            result = suture.evaluate_mappings(project, progress=progress, **method)
    if as_json:
        echo_json(result)
        return
    rows = [
        (domain or "(none)", accuracy.codes, *(f"{share:6.1%}" for share in accuracy.within.values()))
        for domain, accuracy in (*result.by_domain.items(), ("All", result.overall))
    ]
    echo_table(("domain", "codes", *(f"top {rank}".rjust(6) for rank in result.overall.within)), rows)
    if result.out_of_reach:
        click.echo(
            f"\n{result.out_of_reach:,} codes count as misses because none of their targets is valid and standard."
        )


@concepts.command()
@click.argument(
    "place", metavar="[CODES.csv | RUN_FOLDER]", type=PATH, required=False, help="Codes, or the output of `run map`."
)
@click.option("--column", metavar="TABLE.COLUMN", help="Count the codes in this column of the source.")
@click.option("--label", metavar="COLUMN", help="With --column: the column that describes them.")
@click.option("--source", metavar="BINDING", help="With --column: the source, if not the pipeline's.")
@click.option("--step", "steps", metavar="NAME", multiple=True, help="Only this step's unmapped codes.")
@source_vocabulary_option
@click.option("--domain", metavar="ID", help="The domain that their targets should have.")
@with_project
@reading_options(cells=False)
@json_option
def add(
    *,
    project: MappingProject,
    place: Path | None,
    column: str | None,
    label: str | None,
    source: str | None,
    steps: Sequence[str],
    reading: ReadOptions,
    as_json: bool,
    **about: Any,
) -> None:
    """Add codes to the mapping project: by default, those that the last run left unmapped.

    \b
    suture concepts add
    suture concepts add --column labs.test --label name
    suture concepts add codes.csv --source-vocabulary Lab
    """
    if (place or steps) if column else (label or source):
        raise click.UsageError("Give --column with --label and --source, or else a file, a folder or --step.")
    if column:
        added = suture.add_column(project, column, label=label, source=source, **about)
    elif place and not place.is_dir():
        added = suture.add_codes(project, place, reading=reading, **about)
    else:
        added = suture.add_unmapped(project, place, steps=steps, reading=reading, **about)
    if as_json:
        echo_json(added)
        return
    click.echo(f"Found {counted(added.codes, 'code')}, {added.new:,} new. {project.coverage().headline}")
    echo_notes(added.notes)
    if added.new:
        click.echo("Next: suture concepts suggest, then suture concepts review")


@concepts.command("list")
@status_option
@source_vocabulary_option
@click.option("--domain", metavar="ID", help="Only the codes of this domain.")
@search_option
@click.option("--limit", type=click.IntRange(0), default=50, show_default=True, help="How many to list; 0 for all.")
@click.option("--offset", type=click.IntRange(0), default=0, help="How many to skip.")
@with_project
@json_option
def list_(*, project: MappingProject, limit: int, as_json: bool, **filters: Any) -> None:
    """List the project's codes, most frequent first, each with its targets or its best suggestion.

    \b
    suture concepts list --status suggested --search glucose
    """
    page = project.codes(limit=limit or None, **filters)
    if as_json:
        echo_json({"total": page.total, "codes": page.codes})
        return
    rows = [
        (*code.key, code.label, _rows(code), code.profile.patients, code.profile.unit, code.status, _targets(code))
        for code in page.codes
    ]
    if not page.total:
        is_filtered = any(project.coverage().codes.values())
        click.echo("No code passes these filters." if is_filtered else "No codes yet. Add them: suture concepts add")
        return
    echo_table(("vocabulary", "code", "label", "rows", "source patients", "unit", "status", "target"), rows)
    click.echo(f"\n{len(rows):,} of {counted(page.total, 'code')}.")


def _rows(code: Code) -> int | str:
    from suture.mappings.coverage import NOT_KNOWN

    return NOT_KNOWN if code.rows is None else code.rows


def _target(mapping: ConceptMapping) -> str:
    return f"{mapping.relationship.removeprefix('Maps to')} {mapping.concept_id} {mapping.concept_name}".strip()


def _targets(code: Code) -> str:
    # A target that was withdrawn is shown only until the code has another.
    hidden = ("rejected", "invalid") if code.status == "approved" else ("rejected",)
    shown = [_target(m) for m in code.mappings if m.concept_id and m.standing not in hidden]
    if code.suggestions and not shown and code.status != "ignored":
        return f"{code.suggestions[0].concept.concept_id} {code.suggestions[0].concept.concept_name}?"
    return "; ".join(shown)


@concepts.command()
@source_vocabulary_option
@with_project
@json_option
def status(*, project: MappingProject, vocabulary: str | None, as_json: bool) -> None:
    """Show the share of source rows that approved mappings cover, and whether the script is up to date.

    \b
    suture concepts status
    """
    coverage, script = project.coverage(vocabulary), suture.script_state(project)
    if as_json:
        echo_json(to_json(coverage) | {"script": script})
    elif not any(coverage.codes.values()):
        click.echo("The project has no codes yet. Start with `suture concepts add`.")
    else:
        echo(*coverage.summary(), f"The script is {'not generated yet' if script == 'new' else script}.")


def _named_columns(_context: click.Context, _option: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    columns = {role.strip().lower(): name for role, _, name in (text.partition("=") for text in given)}
    if not all(columns.values()) or len(columns) < len(given):
        raise click.BadParameter("Write each role once, with its column, as in code=TestCode.")
    return columns


@concepts.command("import")
@click.argument("file", type=PATH, help="The file to import.")
@source_vocabulary_option
@click.option(
    "--column",
    "columns",
    metavar="ROLE=NAME",
    multiple=True,
    callback=_named_columns,
    help="For any other table: which column has the code, the target, the label and so on; can be repeated.",
)
@click.option("--renumber", is_flag=True, help="Let a code have another local id if the file's cannot be kept.")
@click.option("--overwrite", is_flag=True, help="Let the file's decisions replace those here that are not locked.")
@with_project
@reading_options(cells=False)
@json_option
def import_(*, project: MappingProject, file: Path, as_json: bool, **options: Any) -> None:
    """Import Usagi's saved file or export, an SSSOM file, a source_to_concept_map or OHDSI's custom mappings.

    Any other table is imported once its columns are named.

    \b
    suture concepts import usagi.csv --source-vocabulary Lab
    suture concepts import ours.csv --source-vocabulary Lab --column code=Test --column target=Concept
    """
    done = suture.import_mappings(project, file, **options)
    if as_json:
        echo_json(done)
        return
    click.echo(f"Read {counted(done.codes, 'code')} as {done.format}: {done.new:,} new, {done.taken:,} given mappings.")
    click.echo(project.coverage().headline)
    if done.kept:
        why = "locked" if options["overwrite"] else "decided already, and --overwrite would change them"
        echo_notes([f"The file differs on codes that are {why}: {listed([key.code for key in done.kept])}."])
    echo_notes(done.notes)


@concepts.command()
@click.argument("file", type=PATH, help="The file to write.")
@click.option("--format", "form", type=click.Choice(FORMATS), help="Needed unless the name ends in .sssom.tsv.")
@click.option("--status", "statuses", type=click.Choice(STATUSES), multiple=True, help="Only these; can be repeated.")
@click.option("--rule", type=click.Choice(RULES), default="any", show_default=True, help=_RULE_HELP)
@source_vocabulary_option
@click.option("--overwrite", is_flag=True, help="Replace the file if it exists.")
@with_project
@json_option
def export(*, project: MappingProject, file: Path, form: Any, as_json: bool, **options: Any) -> None:
    """Write the mappings for another tool.

    \b
    suture concepts export lab.csv --format usagi --source-vocabulary Lab
    suture concepts export approved.sssom.tsv --status approved
    """
    if not form and not file.name.lower().endswith(".sssom.tsv"):
        raise click.UsageError(f"Give --format: {', '.join(FORMATS)}.")
    done = suture.export_mappings(project, file, form or "sssom", **options)
    if as_json:
        echo_json(done)
        return
    click.echo(f"Wrote {counted(done.codes, 'code')} to {printable(str(file))}.")
    echo_notes(done.notes)


@concepts.command()
@click.option("--as", "form", type=click.Choice(FORMS), help="The tables to load.  [default: as last time, or both]")
@click.option("--rule", type=click.Choice(RULES), help=f"{_RULE_HELP}  [default: as last time, or any]")
@click.option(
    "--all-codes/--decided-codes", default=None, help="Whether undecided codes are loaded too, with target 0."
)
@click.option(
    "--first-id", type=click.IntRange(2_000_000_001, 2**31 - 1), help="The first id for this site's own concepts."
)
@click.option("--overwrite", is_flag=True, help="Replace a script that was edited by hand.")
@click.option("--check", is_flag=True, help="Write nothing, and exit with 3 unless the script is up to date.")
@with_project
@json_option
def generate(*, project: MappingProject, as_json: bool, **options: Any) -> None:
    """Write the script that loads the approved mappings, and make it the pipeline's first step.

    \b
    suture concepts generate
    """
    script = suture.generate_script(project, **options)
    if as_json:
        echo_json(script)
    else:
        holds = f"{counted(script.mappings, 'mapping')} of {counted(script.codes, 'code')}"
        click.echo(f"{script.file}: {script.state}." + f" Written with {holds}." * script.written)
        echo_notes(script.notes)
        _echo_outdated(script.outdated)
        if script.written:
            click.echo("Next: suture pipeline run")
    if script.outdated:
        what = f"with this vocabulary the script skips {counted(len(script.outdated), 'approved mapping')}"
        raise ChecksFailedError(Problem(what, advice=_ACCEPT))
    if options["check"] and script.state != "up to date":
        raise ChecksFailedError(Problem("it is not up to date", script.file))


@concepts.command()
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
        _echo_outdated(found)
    else:
        click.echo("Every target is valid and standard.")
    if found:
        what = f"this vocabulary outdates {counted(len(found), 'mapping')}, {rows_in_words(found)}"
        advice = [_ACCEPT] if any(each.is_approved for each in found) else []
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


@concepts.command("accept-successors")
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
    return *outdated.code.key, _rows(outdated.code), _target(outdated.mapping)


def _echo_outdated(found: Sequence[OutdatedMapping]) -> None:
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
