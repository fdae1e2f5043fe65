"""`suture concepts import` and `export`, for other tools' files of mappings."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import suture
from suture.cli.options import (
    PATH,
    RULE_HELP,
    RULES,
    STATUSES,
    json_option,
    reading_options,
    source_vocabulary_option,
    with_project,
)
from suture.cli.printing import echo_json, echo_notes
from suture.core.display import counted, printable
from suture.core.errors import listed

if TYPE_CHECKING:
    from suture import MappingProject

# These repeat the mapping model's values, so that --help needs no slow import. A test keeps them equal.
FORMATS = ("usagi", "usagi-review", "sssom", "source-to-concept-map")


def _named_columns(_context: click.Context, _option: click.Parameter, given: Sequence[str]) -> dict[str, str]:
    columns = {role.strip().lower(): name for role, _, name in (text.partition("=") for text in given)}
    if not all(columns.values()) or len(columns) < len(given):
        raise click.BadParameter("Write each role once, with its column, as in code=TestCode.")
    return columns


@click.command("import")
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
    click.echo(done.words)
    click.echo(project.coverage().headline)
    if done.kept:
        why = "locked" if options["overwrite"] else "decided already, and --overwrite would change them"
        echo_notes([f"The file differs on codes that are {why}: {listed([key.code for key in done.kept])}."])
    echo_notes(done.notes)


@click.command()
@click.argument("file", type=PATH, help="The file to write.")
@click.option("--format", "form", type=click.Choice(FORMATS), help="Needed unless the name ends in .sssom.tsv.")
@click.option("--status", "statuses", type=click.Choice(STATUSES), multiple=True, help="Only these; can be repeated.")
@click.option("--rule", type=click.Choice(RULES), default="any", show_default=True, help=RULE_HELP)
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
