"""`python -m benchmarks`."""

import pkgutil
from importlib import import_module
from pathlib import Path

import click

from benchmarks import suites
from benchmarks.harness import Bench, BenchmarkError
from benchmarks.report import machine

SUITES = [module.name for module in pkgutil.iter_modules(suites.__path__) if not module.name.startswith("_")]


@click.command()
@click.argument("names", metavar="[SUITE]...", nargs=-1, type=click.Choice(SUITES))
@click.option("--part", "parts", metavar="NAME", multiple=True, help="Run only this one of a suite's PARTS.")
@click.option("--repeats", type=click.IntRange(1), default=5, show_default=True, help="Timed runs of each command.")
@click.option("--quick", is_flag=True, help="Check the suites at a tiny size, without the network.")
@click.option("--folder", type=click.Path(path_type=Path), default=".benchmarks", show_default=True, help="The cache.")
def main(names: tuple[str, ...], parts: tuple[str, ...], repeats: int, quick: bool, folder: Path) -> None:
    """Time Suture beside its peers, check every result, and print Markdown. With no SUITE, run them all.

    \b
    python -m benchmarks rules --part small
    """
    chosen = {name: import_module(f"{suites.__name__}.{name}") for name in names or SUITES}
    known = [part for suite in chosen.values() for part in getattr(suite, "PARTS", ())]
    if unknown := set(parts) - set(known):
        raise click.UsageError(f"No part is called {min(unknown)}. The parts are: {', '.join(known)}.")
    bench = Bench(folder.resolve(), quick, repeats, parts)
    click.echo(f"Machine: {machine()}.")
    for name, suite in chosen.items():
        click.echo(f"\n## {name.capitalize()}")
        try:
            for table in suite.run(bench):
                click.echo(f"\n{table}")
        except BenchmarkError as error:
            raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()
