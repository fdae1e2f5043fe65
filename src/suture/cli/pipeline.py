"""`suture pipeline`: the commands that create, run, share and deploy a pipeline."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import suture
from suture.cli.cases import test
from suture.cli.options import (
    FILE,
    PATH,
    binding_options,
    json_option,
    resource_options,
    run_options,
    target_option,
    with_pipeline,
)
from suture.cli.printing import echo, echo_json, echo_notes, echo_result, echo_run, run_progress
from suture.core.display import printable
from suture.core.package import template_names

if TYPE_CHECKING:
    from suture import Pipeline
    from suture.pipeline.record import RunRecord


@click.group()
def pipeline() -> None:
    """Create and run a pipeline: the steps that turn a source into a target."""


@pipeline.command()
@click.argument("folder", metavar="DIR", type=PATH, help="The folder of the new pipeline.")
@click.option("--template", metavar="NAME", help=f"Start from a complete example: {', '.join(template_names())}.")
@click.option("--draft", is_flag=True, help="Work out a whole first conversion from the source and the vocabulary.")
@binding_options
@click.option("--spark", metavar="MASTER", help="Start a pipeline for Spark, and read the source there.")
def init(folder: Path, template: str | None, draft: bool, **bindings: str | None) -> None:
    """Start a pipeline in DIR. With --source, all of the source's rows are read to fill in its `sources:` block.

    \b
    suture pipeline init ward-to-omop --source extract/
    suture pipeline init first-draft --source extract/ --vocab vocab.duckdb --draft
    """
    started = suture.Pipeline.init(folder, template=template, draft=draft, **bindings)
    if started.draft:
        echo(*started.draft.summary(), "")
        echo(
            f"Drafted a pipeline in {folder}. Review its pipeline.yaml, then run it there with:",
            "  suture pipeline run",
        )
        return
    echo_notes(started.notes)
    first = "Read its README.md" if template else "Write its first step, scripts/people.sql"
    echo(f"Started a pipeline in {folder}. {first}, then run it there with:", "  suture pipeline run")


@pipeline.command()
@with_pipeline(run_options, resource_options)
@json_option
def validate(pipeline: Pipeline, as_json: bool, **options: Any) -> None:
    """Find bad YAML, missing files, and unknown tables and columns, without running anything.

    \b
    suture pipeline validate --source extract/
    """
    found = pipeline.validate(**options)
    if found.problems and not as_json:
        from suture.pipeline.validation import validation_details

        echo(*validation_details(found))
        raise suture.SutureError(*found.problems)
    echo_result(found, as_json)
    raise click.exceptions.Exit(1 if found.problems else 0)


pipeline.add_command(test)

_accept_option = click.option(
    "--accept-delivery",
    is_flag=True,
    help="Publish even if over half of a source table is rejected, or is gone since the last run.",
)
_withdrawals_option = click.option(
    "--accept-withdrawals",
    metavar="N",
    type=click.IntRange(0),
    default=0,
    help="Let up to N excluded persons come back, if they are no longer on the list.",
)
_ids_from_option = click.option("--ids-from", metavar="TARGET", help="Give a new target the ids of this earlier one.")
_new_ids_option = click.option("--new-ids", is_flag=True, help="Forget the target's ids, and number rows from 1 again.")


def _run(method: Callable[..., RunRecord], as_json: bool, **options: Any) -> None:
    with run_progress() as watch:
        try:
            run = method(watch=watch, **options)
        except suture.SutureError as error:
            if (private := getattr(error, "private", None)) and sys.stderr.isatty():
                error.epilogue = f"In full (shown on a terminal only): {private}\n{error.epilogue}"
            raise
    echo_run(run, as_json)
    if run.status != "done":
        raise click.exceptions.Exit(1)


@pipeline.command()
@with_pipeline(run_options)
@click.option("--step", "steps", metavar="NAME", multiple=True, help="Run only this step; can be repeated.")
@click.option("--from", "from_step", metavar="NAME", help="Run this step and those after it.")
@click.option("--full", is_flag=True, help="Redo every step, even those that no change reaches.")
@click.option("--sample", metavar="N", type=click.IntRange(1), help="Convert only N persons, into a scratch target.")
@click.option("--drop-results", metavar="NAME", multiple=True, help="Delete the results of this scenario or study.")
@_accept_option
@_withdrawals_option
@_ids_from_option
@_new_ids_option
@resource_options
@json_option
def run(pipeline: Pipeline, **options: Any) -> None:
    """Run the steps in order. The target changes only when all of them have finished.

    \b
    suture pipeline run --source extract/ --target omop.duckdb --vocab vocab.duckdb
    """
    _run(pipeline.run, **options)


@pipeline.command()
@with_pipeline(run_options, resource_options)
@_accept_option
@_withdrawals_option
@json_option
def plan(pipeline: Pipeline, as_json: bool, **options: Any) -> None:
    """Show which rows a run would add, remove and change, without publishing them.

    \b
    suture pipeline plan --vocab next-release.duckdb
    """
    with run_progress() as watch:
        found = pipeline.plan(watch=watch, **options)
    echo_result(found, as_json)


@pipeline.command()
@with_pipeline(run_options, resource_options)
@_accept_option
@_withdrawals_option
@_ids_from_option
@_new_ids_option
@json_option
def resume(pipeline: Pipeline, **options: Any) -> None:
    """Continue a run that was paused, failed or was killed.

    \b
    suture pipeline resume
    """
    _run(pipeline.resume, **options)


@pipeline.command()
@with_pipeline()
@json_option
def pause(pipeline: Pipeline, as_json: bool) -> None:
    """Pause the current run, so that `resume` can continue it later.

    \b
    suture pipeline pause
    """
    echo_run(pipeline.pause(), as_json)


@pipeline.command()
@with_pipeline()
@json_option
def stop(pipeline: Pipeline, as_json: bool) -> None:
    """End the unfinished run. The target keeps the results of the last complete run.

    \b
    suture pipeline stop
    """
    echo_run(pipeline.stop(), as_json)


@pipeline.command()
@with_pipeline()
@click.option("--last", type=click.IntRange(1), default=10, show_default=True, help="How many runs to list.")
@json_option
def status(pipeline: Pipeline, last: int, as_json: bool) -> None:
    """List the runs, and the steps of the latest run, with their times and row counts.

    \b
    suture pipeline status --json
    """
    echo_result(pipeline.status(last), as_json, "runs")


@pipeline.command()
@with_pipeline()
@click.option(
    "--wheels",
    metavar="DIR",
    multiple=True,
    type=PATH,
    help="Install from this folder of wheels, without the network; can be repeated.",
)
@click.option("--rebuild", is_flag=True, help="Also rebuild the environments that already exist.")
@json_option
def prepare(pipeline: Pipeline, as_json: bool, **options: Any) -> None:
    """Build an environment for each Python model that needs packages which are not installed.

    \b
    suture pipeline prepare --wheels wheels/
    """
    echo_result(pipeline.prepare(**options), as_json, "models")


@pipeline.command()
@click.argument("step", help="The step's name.")
@with_pipeline(target_option)
@json_option
def results(pipeline: Pipeline, step: str, as_json: bool) -> None:
    """List the tables that STEP wrote to the target, with their row counts for each scenario.

    \b
    suture pipeline results recode
    """
    echo_result(pipeline.results(step), as_json, "results")


@pipeline.command()
@with_pipeline()
@click.option("--run", metavar="ID", help="The run to look at.  [default: the last that finished]")
@click.option("--against", metavar="ID", help="The run to compare with.  [default: the previous one with that target]")
@click.option(
    "--limit", type=click.IntRange(0), default=10, show_default=True, help="Show at most this many concepts or rows."
)
@click.option("--rows", "table", metavar="TABLE", help="List the rows of this table that the last run changed.")
@click.option("-o", "--output", metavar="FILE", type=FILE, help="With --rows, save all the rows as tab-separated text.")
@json_option
def diff(
    pipeline: Pipeline,
    run: str | None,
    against: str | None,
    limit: int,
    table: str | None,
    output: Path | None,
    as_json: bool,
) -> None:
    """Show the rows added, removed and changed since the previous run, and the counts by concept.

    \b
    suture pipeline diff
    suture pipeline diff --rows measurement --output changes.tsv
    """
    if (output and not table) or (table and (run or against)):
        raise click.UsageError("--output needs --rows, and --rows is only for the last run.")
    if table:
        echo_result(pipeline.changed_rows(table, limit=limit, output=output), as_json)
        return
    found = pipeline.diff(run, against)
    if as_json:
        echo_json(found)
    else:
        echo(*found.summary(limit))


@pipeline.command()
@with_pipeline(binding_options)
@click.option(
    "-o", "--output", metavar="FILE", type=FILE, help="[default: etl-specification.html in the pipeline's folder]"
)
@click.option("--comments", is_flag=True, help="Include the SQL's comments, which may name a patient.")
def docs(pipeline: Pipeline, output: Path | None, comments: bool) -> None:
    """Write the ETL specification: each target table's sources, field mappings and logic, as one HTML file.

    \b
    suture pipeline docs --output etl.html
    """
    if output and output.suffix.lower() not in (".html", ".htm"):
        raise click.BadParameter("the page's name must end in .html.", param_hint="--output")
    echo(f"Wrote {pipeline.docs(output, comments=comments)}.")


@pipeline.command()
def schema() -> None:
    """Print the JSON Schema of pipeline.yaml, for an editor.

    \b
    suture pipeline schema > pipeline.schema.json
    """
    from suture.pipeline.yaml_model import pipeline_schema

    echo_json(pipeline_schema())


_job_argument = click.argument("job", metavar="DIR", type=PATH, help="The job's folder.")


@pipeline.command()
@click.argument("file", metavar="FILE.zip", type=PATH, help="The zip file to write.")
@with_pipeline()
@json_option
def export(pipeline: Pipeline, file: Path, as_json: bool) -> None:
    """Pack the pipeline for another site, without bindings, run records or data.

    \b
    suture pipeline export ward-to-omop.zip
    """
    from suture.sharing.archive import review_warning

    if as_json:
        echo_json(pipeline.export(file))
    else:
        echo(*pipeline.export(file, warn=lambda lines: echo(*review_warning(lines))).contents())


@pipeline.command("import")
@click.argument("origin", metavar="FILE.zip|FOLDER|URL", help="An export, a pipeline's folder, or a git repository.")
@click.argument("folder", metavar="DIR", type=PATH, help="The new folder to put it in.")
@click.option("--tag", metavar="NAME", help="The tag to take from a git repository.")
@json_option
def import_(origin: str, folder: Path, tag: str | None, as_json: bool) -> None:
    """Put another site's pipeline in the new folder DIR, and list what it needs. Nothing is run.

    \b
    suture pipeline import ward-to-omop.zip ward-to-omop
    """
    echo_result(suture.Pipeline.import_(origin, folder, tag=tag), as_json)


def _split_command(_ctx: click.Context, _param: click.Parameter, command: str | None) -> list[str] | None:
    try:
        return None if command is None else shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
    except ValueError:
        raise click.BadParameter("a quote is not closed.") from None


@pipeline.command()
@with_pipeline(run_options, resource_options)
@_job_argument
@click.option("--schedule", metavar="CRON", help="Write files for cron, systemd, Task Scheduler and Airflow.")
@click.option("--on-failure", metavar="COMMAND", callback=_split_command, help="Run this (no shell) if a run fails.")
@json_option
def deploy(pipeline: Pipeline, as_json: bool, **options: Any) -> None:
    """Validate the pipeline and copy it into DIR as a batch job. Settings that you do not give stay unchanged.

    \b
    suture pipeline deploy /srv/omop-job --target /data/omop.duckdb --schedule '30 2 * * *'
    """
    echo_result(pipeline.deploy(**options), as_json)


@pipeline.command()
@_job_argument
@click.option("--to", metavar="RELEASE", type=int, help="The release to use.  [default: the previous one]")
@json_option
def rollback(job: Path, to: int | None, as_json: bool) -> None:
    """Return the job in DIR to an earlier release.

    \b
    suture pipeline rollback /srv/omop-job
    """
    from suture.sharing.deploying import roll_back_job

    echo_result(roll_back_job(job, to), as_json)


@pipeline.command()
@_job_argument
@_accept_option
@_withdrawals_option
@json_option
def job(job: Path, accept_delivery: bool, accept_withdrawals: int, as_json: bool) -> None:
    """Run the job in DIR, as its entry script does. It prints only errors.

    \b
    suture pipeline job /srv/omop-job
    """
    from suture.api.running import run_job

    outcome = run_job(job, accept_delivery=accept_delivery, accept_withdrawals=accept_withdrawals)
    if as_json:
        echo_json(outcome)
    elif outcome.exit_code:
        click.echo("\n".join(map(printable, [*outcome.problems, f"The log is {outcome.log}"])), err=True)
    raise click.exceptions.Exit(outcome.exit_code)
