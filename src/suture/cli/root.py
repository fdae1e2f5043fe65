"""The `suture` command, which loads a subcommand only when it is used, so that it starts quickly."""

import logging
import sys
from functools import partial
from importlib import import_module

import click

from suture import SutureError, __version__
from suture.cli.options import Command, memory_option
from suture.core.display import printable
from suture.core.errors import ChecksFailedError
from suture.core.limits import resource_limits

# The module of each command, in the order that --help lists them.
_COMMANDS = {
    "demo": "starting",
    "ui": "starting",
    "run": "carrot",
    "etl": "carrot",
    "pseudonymise": "carrot",
    "pipeline": "pipeline",
    "ledger": "ledger",
    "vocab": "vocab",
    "concepts": "concepts",
    "scan": "quality",
    "reconcile": "quality",
    "check": "quality",
    "report": "quality",
    "lineage": "quality",
    "trace": "quality",
    "display": "display",
    "info": "starting",
}
# Every other command gets --memory-limit, so that a new one cannot lack it.
_READING_NO_DATA = {
    *(f"pipeline {name}" for name in ("pause", "stop", "status", "prepare", "schema", "export", "import", "rollback")),
    *("vocab fetch-model", "display json", "display rules", "display cdm", "info"),
}
_LEVELS = (logging.ERROR, logging.WARNING, logging.INFO, logging.DEBUG)


class _ChecksFailed(click.ClickException):
    exit_code = 3


def _with_full_summaries(command: click.Command) -> click.Command:
    """Keeps the whole first sentence of each help text, which click would shorten in a list of commands."""
    command.short_help = command.get_short_help_str(limit=sys.maxsize)
    for each in getattr(command, "commands", {}).values():
        _with_full_summaries(each)
    return command


def _add_memory_limit(command: click.Command, path: str) -> None:
    """A command that saves its limit, as a run does, declares the option itself."""
    if path in _READING_NO_DATA:
        return
    if isinstance(command, click.Group):
        for name, each in command.commands.items():
            _add_memory_limit(each, f"{path} {name}")
    elif command.callback and not any(parameter.name == "memory_limit" for parameter in command.params):
        command.callback = partial(_call_within_limit, command.callback)
        memory_option(command)


def _call_within_limit(function: Command, /, memory_limit: str | None, **given: object) -> None:
    with resource_limits(memory_limit):
        function(**given)


class _Root(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command = getattr(import_module(f"suture.cli.{_COMMANDS[cmd_name]}"), cmd_name)
        _add_memory_limit(command, cmd_name)
        return _with_full_summaries(command)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except SutureError as error:
            failure = _ChecksFailed if isinstance(error, ChecksFailedError) else click.ClickException
            raise failure("\n".join(map(printable, str(error).split("\n")))) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise click.ClickException(f"{error.filename or 'A file'}: {error.strerror or error}.") from None


@click.group(cls=_Root, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, "-v", "--version", message="%(version)s")
@click.option(
    "-l", "--log-level", type=click.IntRange(0, 3), default=2, help="0 errors, 1 warnings, 2 results, 3 debug."
)
@click.option("-cp", "--cprofile", is_flag=True, help="Profile the command's Python code.")
@click.pass_context
def suture(ctx: click.Context, log_level: int, cprofile: bool) -> None:
    """Convert health data to the OMOP Common Data Model, and account for every row.

    Start with: suture demo
    """
    logger = logging.getLogger("suture")
    logger.setLevel(_LEVELS[log_level])
    # Commands print their results themselves, so the terminal gets the log only for debugging.
    handler = logging.StreamHandler() if log_level == 3 else logging.NullHandler()
    logger.addHandler(handler)
    ctx.call_on_close(lambda: logger.removeHandler(handler))
    if cprofile:
        import cProfile
        import pstats

        profile = cProfile.Profile()
        ctx.call_on_close(lambda: pstats.Stats(profile, stream=sys.stderr).sort_stats("cumulative").print_stats(30))
        profile.enable()
