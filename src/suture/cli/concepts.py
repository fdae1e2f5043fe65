"""`suture concepts`: adding codes, suggestions and the script. Its other commands are in the `concepts_` modules."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import suture
from suture.cli.concepts_cells import rows_cell, target_cell
from suture.cli.concepts_changes import bulk, history, remove, undo
from suture.cli.concepts_exchange import export, import_
from suture.cli.concepts_outdated import ACCEPT_SUCCESSORS, accept_successors, echo_outdated, outdated
from suture.cli.concepts_review import review
from suture.cli.options import (
    PATH,
    RULE_HELP,
    RULES,
    TOP,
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
from suture.core.errors import ChecksFailedError, Problem
from suture.core.schema import ReadOptions
from suture.core.stored import to_json

if TYPE_CHECKING:
    from suture import Code, MappingProject

# These repeat the mapping model's values, so that --help needs no slow import. A test keeps them equal.
FORMS = ("both", "concepts", "source-to-concept-map")

method_options = options(
    vocab_file_option,
    vocabularies_option,
    click.option("--model", metavar="NAME_OR_FOLDER", help="Also compare meanings; see `suture vocab fetch-model`."),
)


@click.group(commands=[review, bulk, remove, undo, history, import_, export, outdated, accept_successors])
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
        (*code.key, code.label, rows_cell(code), code.profile.patients, code.profile.unit, code.status, _targets(code))
        for code in page.codes
    ]
    if not page.total:
        is_filtered = any(project.coverage().codes.values())
        click.echo("No code passes these filters." if is_filtered else "No codes yet. Add them: suture concepts add")
        return
    echo_table(("vocabulary", "code", "label", "rows", "source patients", "unit", "status", "target"), rows)
    click.echo(f"\n{len(rows):,} of {counted(page.total, 'code')}.")


def _targets(code: Code) -> str:
    # A target that was withdrawn is shown only until the code has another.
    hidden = ("rejected", "invalid") if code.status == "approved" else ("rejected",)
    shown = [target_cell(m) for m in code.mappings if m.concept_id and m.standing not in hidden]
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


@concepts.command()
@click.option("--as", "form", type=click.Choice(FORMS), help="The tables to load.  [default: as last time, or both]")
@click.option("--rule", type=click.Choice(RULES), help=f"{RULE_HELP}  [default: as last time, or any]")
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
        echo_outdated(script.outdated)
        if script.written:
            click.echo("Next: suture pipeline run")
    if script.outdated:
        what = f"with this vocabulary the script skips {counted(len(script.outdated), 'approved mapping')}"
        raise ChecksFailedError(Problem(what, advice=ACCEPT_SUCCESSORS))
    if options["check"] and script.state != "up to date":
        raise ChecksFailedError(Problem("it is not up to date", script.file))
