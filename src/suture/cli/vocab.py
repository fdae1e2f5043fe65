"""`suture vocab`."""

from pathlib import Path
from typing import Any

import click

import suture
from suture.cli.options import PATH, TOP, json_option, vocab_file_option, vocabularies_option
from suture.cli.printing import echo_json, echo_notes, echo_table, progress_bar
from suture.core.display import counted, printable
from suture.core.errors import Problem, SutureError
from suture.core.stored import to_json
from suture.vocabulary.model import Concept

_CONCEPT_COLUMNS = ("id", "name", "domain", "vocabulary", "class", "code", "status")


@click.group()
def vocab() -> None:
    """Load and search the OMOP vocabularies."""


@vocab.command()
@click.argument("athena", type=PATH, help="The zip file from ATHENA, or its unpacked folder.")
@click.argument("file", metavar="FILE.duckdb", type=PATH, help="The DuckDB file to write.")
@json_option
def load(athena: Path, file: Path, as_json: bool) -> None:
    """Load an ATHENA zip or folder into a DuckDB file, and check that no line is lost.

    \b
    suture vocab load vocabulary_download_v5.zip vocab.duckdb
    """
    with progress_bar() as progress:
        loaded = suture.load_vocabulary(athena, file, progress=progress)
    if as_json:
        echo_json(loaded)
        return
    echo_table(("file", "table", "lines", "rows"), [(f.file, f.table, f.lines, f.rows) for f in loaded.files])
    for each in loaded.files:
        if each.already_loaded:
            click.echo(f"The other {each.already_loaded:,} concepts of {printable(each.file)} are in CONCEPT already.")
    what = f"Release {loaded.release}" if loaded.release else "The vocabulary"
    click.echo(f"\n{printable(what)} is in {printable(str(file))}, loaded in {loaded.seconds:.1f} s. No line was lost.")
    echo_notes(loaded.notes)


@vocab.command()
@click.argument("text", nargs=-1, required=True, help="Words, a code or a concept id.")
@vocab_file_option
@click.option("--domain", "domains", metavar="ID", multiple=True, help="Only this domain; can be repeated.")
@vocabularies_option
@click.option("--class", "classes", metavar="ID", multiple=True, help="Only this concept class; can be repeated.")
@click.option(
    "--standard", is_flag=True, help="Only valid standard concepts, also found by the concepts that map to them."
)
@click.option("--top", type=TOP, default=20, show_default=True, help="How many concepts to list.")
@click.option("--offset", type=click.IntRange(0), default=0, help="How many to skip, to get the next page.")
@json_option
def search(*, text: tuple[str, ...], vocab: Path | None, as_json: bool, **filters: Any) -> None:
    """Find concepts by name, synonym, code or id. Typing errors and common abbreviations are understood.

    In a pipeline's folder, the vocabulary is by default the one that it binds.

    \b
    suture vocab search "atrial fibrilation" --vocab vocab.duckdb --domain Condition --standard
    """
    from suture.mappings.suggesting import bound_vocabulary

    with progress_bar() as progress:
        matches = suture.search_vocabulary(" ".join(text), vocab or bound_vocabulary(), progress=progress, **filters)
    if as_json:
        echo_json(matches)
    elif matches:
        echo_table((*_CONCEPT_COLUMNS, "why"), [(*_row(match.concept), match.why) for match in matches])
    elif filters["offset"]:
        click.echo("There are no more matches.")
    else:
        click.echo("No concept matches. Try fewer words or fewer filters.")


@vocab.command()
@click.argument("concept_id", metavar="ID", type=int, help="The concept's id.")
@vocab_file_option
@click.option("--top", type=TOP, default=20, show_default=True, help="How many of its children to list.")
@json_option
def show(*, concept_id: int, vocab: Path | None, top: int, as_json: bool) -> None:
    """Show a concept with its parents, children and synonyms.

    \b
    suture vocab show 201826 --vocab vocab.duckdb
    """
    from suture.mappings.suggesting import bound_vocabulary

    with progress_bar() as progress:
        vocabulary = suture.open_vocabulary(vocab or bound_vocabulary(), progress=progress)
    if not (concept := vocabulary.concept(concept_id)):
        advice = "Find its id with `suture vocab search TEXT`."
        raise SutureError(Problem(f"the vocabulary has no concept {concept_id}", advice=advice))
    relatives = vocabulary.relatives(concept_id, most_children=top)
    if as_json:
        echo_json(to_json(concept) | to_json(relatives))
        return
    groups = {"parent": relatives.parents, "concept": [concept], "child": relatives.children}
    echo_table(("", *_CONCEPT_COLUMNS), [(kind, *_row(each)) for kind, group in groups.items() for each in group])
    if relatives.child_count > top:
        click.echo(f"\nThese are {top:,} of its {relatives.child_count:,} children. For more, give --top.")
    if relatives.synonyms:
        click.echo(f"\n{counted(len(relatives.synonyms), 'synonym')}:")
        click.echo("\n".join(f"  {printable(synonym)}" for synonym in relatives.synonyms))


def _row(concept: Concept) -> tuple[str, ...]:
    standing = {"S": "standard", "C": "classification"}.get(concept.standard_concept or "", "non-standard")
    standing = "invalid" if concept.invalid_reason else standing
    if concept.maps_to:
        standing += f", maps to {' '.join(map(str, concept.maps_to))}"
    about = concept.domain_id, concept.vocabulary_id, concept.concept_class_id, concept.concept_code
    return str(concept.concept_id), concept.concept_name, *about, standing


@vocab.command("fetch-model")
@click.argument("name", default="all-MiniLM-L6-v2", help="The model's name. Default: all-MiniLM-L6-v2.")
def fetch_model(name: str) -> None:
    """Download an ONNX embedding model from Hugging Face, for `suture concepts suggest --model`.

    \b
    suture vocab fetch-model all-MiniLM-L6-v2
    """
    from suture.vocabulary.embeddings import fetch_model

    click.echo(f"The model is in {printable(str(fetch_model(name)))}")
    click.echo(f"Use it with --model {printable(name)}, or copy that folder to an offline machine and give its path.")
