"""The options that several commands share."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

import suture
from suture.core.limits import MEMORY_VARIABLE
from suture.core.schema import ORDER_NAMES, SEPARATOR_NAMES, DateOrder, ReadOptions

Command = Callable[..., None]
Decorator = Callable[[Command], Command]

PATH = click.Path(path_type=Path)
FILE = click.Path(path_type=Path, dir_okay=False)
TOP = click.IntRange(1, 1000)
# These repeat the mapping model's values, so that --help needs no slow import. A test keeps them equal.
STATUSES = ("unchecked", "suggested", "approved", "rejected", "flagged", "invalid", "ignored")
RULES = ("any", "majority", "unanimous")
RULE_HELP = "When a mapping counts as approved: one approval, more approvals than rejections, or no rejection."


def separator(_ctx: click.Context, _param: click.Parameter, value: str | None) -> str | None:
    if value is None:
        return None
    value = SEPARATOR_NAMES.get(value.lower(), value)
    if len(value) != 1 or not value.isascii() or value in '"\r\n\0':
        raise click.BadParameter("give one character, or tab, comma, semicolon, pipe, colon or space.")
    return value


def _date_orders(_ctx: click.Context, _param: click.Parameter, values: tuple[str, ...]) -> dict[str, DateOrder]:
    orders = {}
    for value in values:
        column, _, order = value.rpartition("=")
        if order.lower() not in ORDER_NAMES:
            raise click.BadParameter("give dmy, mdy or ymd, or TABLE.COLUMN=dmy for one column.")
        orders[column] = ORDER_NAMES[order.lower()]
    return orders


def options(*decorators: Decorator) -> Decorator:
    """Combines several options into one decorator, in the order given."""

    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


_FILE_OPTIONS = options(
    click.option("--encoding", metavar="NAME", help="The inputs' encoding, if not UTF-8, UTF-16 or Windows-1252."),
    click.option(
        "--delimiter", "--sep", "--separator", metavar="CHAR", callback=separator, help="The inputs' separator."
    ),
    click.option("--header-line", type=click.IntRange(1), help="The line that the inputs' header is on."),
    click.option("--sheet", metavar="NAME", help="The sheet to read in a workbook."),
    click.option("--keep-spaces", is_flag=True, help="Do not trim the spaces around cells."),
)
_CELL_OPTIONS = options(
    click.option(
        "--date-order",
        "date_orders",
        metavar="[TABLE.COLUMN=]dmy|mdy",
        multiple=True,
        callback=_date_orders,
        help="Whether the day or the month comes first, when the data does not show it. Name a column to force it.",
    ),
    click.option(
        "--two-digit-years-from",
        metavar="YEAR",
        type=click.IntRange(1000, 9900),
        help="The earliest year that a two-digit year can mean.",
    ),
    click.option("--decimal-mark", type=click.Choice(["point", "comma"]), help="The decimal separator in numbers."),
)


def reading_options(*, cells: bool) -> Decorator:
    """Adds the options for reading files, as one `reading` argument. `cells` adds those for dates and numbers."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def call(**given: Any) -> None:
            orders = given.pop("date_orders", {})
            settings = {name: given.pop(name) for name in ReadOptions.__dataclass_fields__ if name in given}
            command(
                reading=ReadOptions(date_order=orders.pop("", None), column_date_orders=orders, **settings), **given
            )

        return _FILE_OPTIONS(_CELL_OPTIONS(call) if cells else call)

    return decorate


def _parameters(_ctx: click.Context, _param: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in value for value in values):
        raise click.BadParameter("write NAME=VALUE.")
    return dict(value.split("=", 1) for value in values)


def _places(_context: click.Context, _option: click.Parameter, places: tuple[str, ...]) -> str | None:
    from suture.core.urls import one_binding

    return one_binding(places) or None


json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
folder_option = click.option(
    "--pipeline", "folder", metavar="DIR", type=PATH, help="The pipeline's folder.  [default: the current folder]"
)
target_option = click.option("--target", metavar="BINDING", help="Where the results are.  [env var: SUTURE_TARGET]")
vocab_option = click.option("--vocab", metavar="BINDING", help="Where the OMOP vocabulary is.  [env var: SUTURE_VOCAB]")
binding_options = options(
    click.option(
        "--source",
        metavar="BINDING",
        multiple=True,
        callback=_places,
        help="Where the source data is. Repeat it for several places.  [env var: SUTURE_SOURCE]",
    ),
    target_option,
    vocab_option,
)
spark_option = click.option(
    "--spark", metavar="MASTER", help="Where Spark runs, such as 'local[*]'.  [env var: SUTURE_SPARK]"
)
parameter_option = click.option(
    "-p",
    "--param",
    "parameters",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_parameters,
    help="Set a parameter.",
)
site_options = options(binding_options, spark_option, parameter_option)
memory_option = click.option(
    "--memory-limit", metavar="SIZE", help=f"Use at most this much memory, such as 4GB.  [env var: {MEMORY_VARIABLE}]"
)
resource_options = options(
    memory_option,
    click.option("--threads", type=click.IntRange(1), help="Use this many processor cores.  [default: all]"),
)
run_options = options(
    site_options,
    click.option("--scenario", "scenarios", metavar="NAME", multiple=True, help="Run the models in this scenario."),
    click.option("--study", "studies", metavar="NAME", multiple=True, help="Run them in every scenario of this study."),
    click.option(
        "--take-over", metavar="TABLE", multiple=True, help="Let steps replace a table that the pipeline did not make."
    ),
)
cdm_option = click.option(
    "--cdm", metavar="VERSION", help="5.3 or 5.4.  [default: the pipeline's, or the one that the target's columns fit]"
)
vocab_file_option = click.option(
    "--vocab",
    type=PATH,
    envvar="SUTURE_VOCAB",
    show_envvar=True,
    help="A file that `suture vocab load` made, or an ATHENA zip or folder.",
)
vocabularies_option = click.option(
    "--vocabulary",
    "vocabularies",
    metavar="ID",
    multiple=True,
    help="Only this vocabulary's concepts; can be repeated.",
)
source_vocabulary_option = click.option(
    "--source-vocabulary", "vocabulary", metavar="NAME", help="The vocabulary that your codes are in."
)
status_option = click.option(
    "--status", type=click.Choice([*STATUSES, "disputed"]), multiple=True, help="Only these codes; can be repeated."
)
by_option = click.option("--by", metavar="NAME", help="Who decides.  [default: SUTURE_USER, or your login]")
search_option = click.option("--search", metavar="TEXT", default="", help="Words in the code, label or target.")


def limit_option(things: str) -> Decorator:
    return click.option(
        "--limit",
        type=click.IntRange(1, 10**9),
        default=20,
        show_default=True,
        help=f"Show at most this many {things}.",
    )


def with_pipeline(*decorators: Decorator) -> Decorator:
    """Adds `--pipeline` and these options, and passes on a `pipeline` built from those that `Pipeline` takes."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def call(folder: Path | None, **given: Any) -> None:
            names = given.keys() & {"source", "target", "vocab", "parameters", "spark", "memory_limit", "threads"}
            pipeline = suture.Pipeline(folder, **{name: given.pop(name) for name in names})
            command(pipeline=pipeline, **given)

        return options(folder_option, *decorators)(call)

    return decorate


def with_project(command: Command) -> Command:
    """Adds `--pipeline` and `--vocab`, and passes the command the mapping project as `project`."""

    @wraps(command)
    def call(folder: Path | None, vocab: str | None, **given: Any) -> None:
        command(project=suture.Pipeline(folder, vocab=vocab).mappings(), **given)

    vocab = click.option("--vocab", metavar="BINDING", help="The vocabulary, if not the one that the pipeline binds.")
    return folder_option(vocab(call))
