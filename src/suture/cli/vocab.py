"""`suture vocab`."""

from pathlib import Path

import click

import suture
from suture.cli.printing import echo_json, echo_table, json_option, printable, progress_bar

PATH = click.Path(path_type=Path)


@click.group()
def vocab() -> None:
    """Load and search the OMOP vocabularies."""


@vocab.command()
@click.argument("athena", type=PATH)
@click.argument("file", metavar="FILE.duckdb", type=PATH)
@json_option
def load(athena: Path, file: Path, as_json: bool) -> None:
    """Load an ATHENA zip or folder into a DuckDB file, checking that every line arrives.

    \b
    suture vocab load vocabulary_download_v5.zip vocab.duckdb
    """
    with progress_bar() as progress:
        loaded = suture.load_vocabulary(athena, file, progress=progress)
    if as_json:
        echo_json(loaded.as_json())
        return
    echo_table(("file", "table", "lines", "rows"), [(f.file, f.table, f.lines, f.rows) for f in loaded.files])
    for each in loaded.files:
        if each.already_loaded:
            click.echo(f"The other {each.already_loaded:,} concepts of {printable(each.file)} are in CONCEPT already.")
    what = f"Release {loaded.release}" if loaded.release else "The vocabulary"
    click.echo(f"\n{printable(what)} is in {printable(str(file))}, loaded in {loaded.seconds:.1f} s. No line was lost.")
    for note in loaded.notes:
        click.secho(f"Note: {note}", fg="yellow", err=True)
