"""The commands that examine data and its origins: `scan`, `check`, `reconcile`, `report`, `trace` and `lineage`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import suture
from suture import Pipeline
from suture.cli.options import (
    FILE,
    PATH,
    binding_options,
    cdm_option,
    json_option,
    limit_option,
    options,
    reading_options,
    resource_options,
    site_options,
    with_pipeline,
)
from suture.cli.printing import echo, echo_json, echo_notes, echo_result, echo_table, progress_bar
from suture.core.display import printable
from suture.core.stored import to_json

if TYPE_CHECKING:
    from suture import ReadOptions
    from suture.lineage.reach import Direction
    from suture.quality.checks import OffendingRows
    from suture.quality.profiling import ColumnProfile, SourceProfile

_VALUES_SHOWN, _LONGEST_SHOWN = 3, 24


@click.command()
@click.argument("source", help="A file, a folder or a database URL.")
@click.option(
    "-o",
    "--output",
    "outputs",
    metavar="FILE",
    multiple=True,
    type=FILE,
    help="Write a WhiteRabbit scan report (.xlsx) or JSON (.json); can be repeated.",
)
@click.option("--table", "tables", metavar="NAME", multiple=True, help="Profile only this table; can be repeated.")
@click.option(
    "--min-cell-count",
    type=click.IntRange(0, 10**9),
    default=5,
    show_default=True,
    help="Leave out values that fewer patients have.",
)
@click.option(
    "--max-values",
    type=click.IntRange(0, 10**6),
    default=1000,
    show_default=True,
    help="List at most this many values.",
)
@click.option(
    "--show", metavar="[TABLE.]COLUMN", multiple=True, help="List its values, even if they look like ids or text."
)
@click.option("--hide", metavar="[TABLE.]COLUMN", multiple=True, help="Do not list its values.")
@click.option(
    "--person", metavar="[TABLE.]COLUMN", multiple=True, help="Count patients by this column, or by a TABLE's rows."
)
@click.option("--spark", metavar="MASTER", help="Do the work on Spark: a master URL, or sc:// for Spark Connect.")
@resource_options
@reading_options(cells=False)
@json_option
def scan(source: str, outputs: tuple[Path, ...], as_json: bool, **given: Any) -> None:
    """Profile every table and column of SOURCE: a file, a folder or a database.

    \b
    suture scan extract/ --output ScanReport.xlsx
    """
    from suture.quality.scan import scan_file

    files = [scan_file(output, source) for output in outputs]
    profile = suture.scan_source(source, suture.ScanOptions(**given))
    for file in files:
        suture.write_scan(profile, file)
    for note in profile.notes:
        click.echo(f"Note: {printable(note)}", err=True)
    if as_json:
        echo_json(profile)
        return
    _echo_profile(profile)
    if files:
        click.echo(printable(f"Wrote {' and '.join(map(str, files))}. Check it before you send it."))
    else:
        click.echo("For a scan report that Carrot Mapper takes, add: --output ScanReport.xlsx")


def _echo_profile(profile: SourceProfile) -> None:
    for table in profile.tables:
        unread = f", and {table.unreadable:,} that do not fit the header" if table.unreadable else ""
        click.secho(
            printable(f"{table.name}: {table.rows:,} row{'s' * (table.rows != 1)}{unread}"), fg="cyan", bold=True
        )
        rows = [(c.name, c.type, c.empty, c.distinct, c.max_length, _most_frequent(c)) for c in table.columns]
        echo_table(("column", "type", "empty", "distinct", "longest", "most frequent"), rows)
        counted = f"patients have, by {table.patient_column}," if table.patient_column else "rows have"
        said = f"Values that fewer than {profile.min_cell_count} {counted} are left out."
        if table.needs_patient_column:
            said += f" To list more, name the column of patients with --person {table.name}.COLUMN, or give"
            said += f" --person {table.name} if no two rows are about the same patient."
        click.echo(printable(said) + "\n")


def _most_frequent(column: ColumnProfile) -> str:
    if column.withheld:
        return f"({column.withheld})"
    return ", ".join(
        f"{value[:_LONGEST_SHOWN]}{'…' * (len(value) > _LONGEST_SHOWN)} ({rows:,})"
        for value, rows in column.values[:_VALUES_SHOWN]
    )


def _thresholds(_ctx: click.Context, _param: click.Parameter, values: tuple[str, ...]) -> dict[str, float]:
    try:
        return {name: float(share.removesuffix("%")) for name, share in (value.split("=") for value in values)}
    except ValueError:
        raise click.BadParameter("write NAME=PERCENT, as in plausibleValueLow=5.") from None


@click.command()
@with_pipeline(site_options)
@cdm_option
@click.option("-o", "--output", metavar="FILE", type=FILE, help="Write the JSON that DQD's viewer and Ares read.")
@click.option("--rows", "check_id", metavar="ID", help="Show the rows that fail this check.")
@limit_option("failures or rows")
@click.option("--only", metavar="NAME", multiple=True, help="Only this id, type, severity, table or table.field.")
@click.option("--skip", metavar="NAME", multiple=True, help="Skip these checks.")
@click.option(
    "--threshold",
    "thresholds",
    metavar="NAME=PERCENT",
    multiple=True,
    callback=_thresholds,
    help="Allow this percentage of rows to fail.",
)
@click.option(
    "--threshold-file", "threshold_files", metavar="FILE", type=FILE, multiple=True, help="A DQD threshold file."
)
@click.option(
    "--query", "queries", metavar="FILE", type=FILE, multiple=True, help="Your own check: a query for the failing rows."
)
@click.option("--with-vocabulary", is_flag=True, help="Check the target's vocabulary tables too.")
@resource_options
@reading_options(cells=True)
@json_option
def check(
    pipeline: Pipeline, output: Path | None, check_id: str | None, limit: int, as_json: bool, **options: Any
) -> None:
    """Run the checks of OHDSI's Data Quality Dashboard (DQD). The exit status is 3 if any fails.

    \b
    suture check --target omop.duckdb --vocab vocab.duckdb --output dq-result.json
    suture check --target omop.duckdb --rows field_isrequired_person_year_of_birth
    """
    options |= vars(options.pop("reading"))
    if check_id:
        if output:
            raise click.UsageError("--output is for the results of all checks, and cannot go with --rows.")
        _echo_rows(pipeline.check_rows(check_id, limit=limit, **options), as_json)
        return
    report = pipeline.check(output=output, **options)
    origins = pipeline.check_origins(report)
    if as_json:
        echo_json(to_json(report) | {"origins": origins})
    else:
        echo(*report.summary(limit, {name: origin.words for name, origin in origins.items()}))
        with_rows = [r.id for r in report.failures if r.status == "failed" and r.type not in ("cdmTable", "cdmField")]
        if with_rows:
            echo(f"To see a failure's rows, add: --rows {with_rows[0]}")
    if report.failures:
        raise click.exceptions.Exit(3)


def _echo_rows(found: OffendingRows, as_json: bool) -> None:
    if as_json:
        sources = [source and source._asdict() for source in found.sources]
        echo_json(json.loads(json.dumps(found._asdict() | {"sources": sources}, default=str)))
    else:
        echo(*found.summary())


_PRESETS = click.Choice(["omop", "synthea", "mimic-iii", "mimic-iv"], case_sensitive=False)
_VERDICTS = click.Choice(["missing", "fewer", "more", "unmapped", "ok"], case_sensitive=False)

_comparison_options = options(
    site_options,
    click.option("--source-schema", type=_PRESETS, help="The source's data model.  [default: the pipeline's]"),
    resource_options,
    reading_options(cells=True),
)


@click.command()
@with_pipeline(_comparison_options)
@click.option(
    "--only", type=click.Choice(["statistics", "concepts", "lost-rows"]), multiple=True, help="Only this part."
)
@click.option("--verdict", "verdicts", type=_VERDICTS, multiple=True, help="Only the codes with this verdict.")
@click.option("-o", "--output", metavar="FILE", type=FILE, help="Write the codes' verdicts as CSV.")
@click.option(
    "--rows", "stage", metavar="FILE:LINE", help="Show the rows that this join or filter dropped or multiplied."
)
@limit_option("codes, tables or rows")
@json_option
def reconcile(
    pipeline: Pipeline,
    verdicts: tuple[str, ...],
    output: Path | None,
    stage: str | None,
    limit: int,
    reading: ReadOptions,
    as_json: bool,
    **given: Any,
) -> None:
    """Compare the source with the target, and find where rows were lost. The exit status is 3 if a fault is found.

    \b
    suture reconcile
    suture reconcile --only concepts --verdict missing --output missing.csv
    suture reconcile --rows scripts/visits.sql:15
    suture reconcile --source synthea/csv --source-schema synthea --target omop.duckdb
    """
    if (output or verdicts) and (stage or (given["only"] and "concepts" not in given["only"])):
        raise click.UsageError("--output and --verdict are for the concepts, which --rows or --only leaves out.")
    if stage:
        _echo_rows(pipeline.lost_rows(stage, limit=limit, **given, **vars(reading)), as_json)
        return
    with progress_bar() as progress:
        result = pipeline.reconcile(output=output, verdicts=verdicts, progress=progress, **given, **vars(reading))
    if as_json:
        printed = to_json(result)
        if verdicts:
            printed["concepts"]["lines"] = [n for n in printed["concepts"]["lines"] if n["verdict"].lower() in verdicts]
        echo_json(printed)
    else:
        echo(*result.summary(limit, verdicts))
        if stage := next((finding.stage for finding in result.faults if finding.stage), None):
            echo(f"To see the rows, add: --rows {stage}")
    if result.faults:
        raise click.exceptions.Exit(3)


@click.command()
@with_pipeline(_comparison_options)
@cdm_option
@click.option(
    "-o", "--output", metavar="FILE", type=FILE, default="report.html", show_default=True, help="The page to write."
)
@click.option(
    "--min-count",
    type=click.IntRange(1),
    default=5,
    show_default=True,
    help="Hide counts below this number, and codes that fewer patients have.",
)
@json_option
def report(pipeline: Pipeline, reading: ReadOptions, as_json: bool, **options: Any) -> None:
    """Write one HTML page, safe to send, with the ledger, the comparison of source and target, and the checks.

    \b
    suture report --output report.html
    """
    with progress_bar() as progress:
        written = pipeline.report(progress=progress, **options, **vars(reading))
    if as_json:
        checks = written.checks and written.checks.counts
        echo_json({"file": written.file, "faults": len(written.reconciliation.faults), "checks": checks})
    else:
        echo(*written.summary())


@click.command()
@click.argument("table", help="A table of the target.")
@click.argument("row", metavar="ID | COLUMN=VALUE...", nargs=-1, required=True, help="The row's id or key.")
@with_pipeline(site_options)
@json_option
def trace(pipeline: Pipeline, table: str, row: tuple[str, ...], as_json: bool) -> None:
    """Show the source line, and the rule, mapping or statement, that made one row of the target.

    \b
    suture trace measurement 1207
    suture trace cases site=north case_id=77
    """
    by_column = all("=" in part for part in row)
    if len(row) > 1 and not by_column:
        raise click.UsageError("give one id, or COLUMN=VALUE for each column.")
    echo_result(pipeline.trace(table, dict(part.split("=", 1) for part in row) if by_column else row[0]), as_json)


_COLOURS = {"value": "green", "unknown": "yellow"}

_question_options = options(
    click.argument("name", metavar="ROLE.TABLE[.COLUMN]", help="A table or column, such as source.patients.born."),
    with_pipeline(binding_options),
    click.option(
        "--with",
        "others",
        metavar="DIR",
        multiple=True,
        type=PATH,
        help="Also follow this pipeline, which reads the target or writes the source.",
    ),
    click.option(
        "--format", "form", type=click.Choice(["tree", "json", "mermaid", "dot"]), default="tree", show_default=True
    ),
    click.option(
        "--all", "in_full", is_flag=True, help="In the tree, also show joins, filters and tables that got no rows."
    ),
    json_option,
)


@click.group()
def lineage() -> None:
    """See which columns are made from which, without running the pipeline."""


@lineage.command()
@_question_options
def impact(pipeline: Pipeline, **given: Any) -> None:
    """List everything that depends on a column or a table.

    \b
    suture lineage impact source.patients.born
    """
    _answer(pipeline, "impact", **given)


@lineage.command()
@_question_options
def origin(pipeline: Pipeline, **given: Any) -> None:
    """List everything that a column or a table is made from.

    \b
    suture lineage origin target.person.year_of_birth --format mermaid
    """
    _answer(pipeline, "origin", **given)


@lineage.command()
@with_pipeline(binding_options)
@json_option
def gaps(pipeline: Pipeline, as_json: bool) -> None:
    """List the source columns that nothing uses, and the required target columns that nothing fills.

    \b
    suture lineage gaps
    """
    echo_result(pipeline.gaps(), as_json)


def _answer(
    pipeline: Pipeline, direction: Direction, name: str, others: Sequence[Path], form: str, in_full: bool, as_json: bool
) -> None:
    from suture.lineage.reach import as_dot, as_mermaid

    if form == "tree" and not (as_json or in_full):
        from suture.lineage.outline import Outline

        answer = Outline.after_last_run(pipeline.lineage(others=others), pipeline.folder).answer(name, direction)
        echo(answer.sentence, "")
        if answer.values.edges:
            _echo_tree(answer.values)
        echo(*answer.closing())
        return
    reach = (pipeline.impact if direction == "impact" else pipeline.origin)(name, others=others)
    if as_json or form == "json":
        echo_json(reach)
    elif form == "tree":
        _echo_tree(reach)
        echo(*reach.summary())
    else:
        click.echo(as_mermaid(reach) if form == "mermaid" else as_dot(reach))
        echo_notes(reach.notes)


def _echo_tree(reach: suture.Reach) -> None:
    from suture.lineage.reach import tree_lines

    for name, kind, where in tree_lines(reach):
        link = f"  {click.style(kind, fg=_COLOURS.get(kind))}  {click.style(printable(where), dim=True)}"
        click.echo(printable(name) + (link if kind else ""))
    click.echo()
