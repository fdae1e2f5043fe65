"""`suture display`, which prints tables, rules and the CDM."""

from __future__ import annotations

import json
import random
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from suture.cli.options import PATH, json_option, reading_options
from suture.cli.printing import echo_json, echo_table
from suture.core.cdm import load_cdm
from suture.core.display import printable
from suture.core.errors import InputError, Problem, RulesError, SutureError, did_you_mean, listed
from suture.core.limits import resources
from suture.core.reasons import Reason
from suture.core.schema import ReadOptions, fold

if TYPE_CHECKING:
    from suture.readers.table import TextTable
    from suture.steps.rules.model import RuleSet

Cell = str | int | None
_MOST_NOTES = 10
_BYTES_FOR_A_CELL, _COPIES = 200, 3
_cdm_option = click.option(
    "--cdm", "version", type=click.Choice(["5.3", "5.4"]), default="5.3", help="The CDM version."
)


class Rows(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()


class _Room:
    """Refuses to print more rows than fit the memory limit. They are all held, to line up their columns."""

    def __init__(self, advice: str) -> None:
        self._advice, self._taken, self._limit = advice, 0, resources().memory

    def take(self, cells: Sequence[str | None]) -> None:
        if self._limit:
            self._taken += sum(_BYTES_FOR_A_CELL + _COPIES * len(cell or "") for cell in cells)
            if self._taken > self._limit / 3:
                advice = f"{self._advice}, or a larger --memory-limit."
                raise SutureError(Problem("the rows to print do not fit the memory limit", advice=advice))


def _open(path: Path, options: ReadOptions | None, wanted: Collection[str] = ()) -> TextTable:
    from suture.backends.registry import is_database_file
    from suture.readers.inputs import Location, is_one_table, open_location

    if path.is_dir() and not is_one_table(path):
        advice = "Name one of its files, or see them all with `suture scan`."
        raise InputError(Problem("it is a folder, and not one of Parquet parts", str(path), advice=advice))
    if is_database_file(path):
        advice = "See its tables with `suture scan`, or on the workbench's Schemas page."
        raise InputError(Problem("it is a database, and not one table", str(path), advice=advice))
    return open_location(Location(path), options or ReadOptions(), wanted)


def _rows(table: TextTable, positions: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """Yields each row as its line number, the reason why it cannot be read (if any), and its cells."""
    for batch in table.read(positions):
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def read_rows(
    file: Path,
    options: ReadOptions | None = None,
    *,
    head: int | None = None,
    sample: int | None = None,
    drop_columns: Collection[str] = (),
    drop_empty: bool = False,
) -> Rows:
    """Returns a file's rows as Suture reads them: all, the first `head`, or a repeatable `sample`."""
    table = _open(file, options)
    for name in drop_columns:
        if fold(name) not in map(fold, table.columns):
            raise InputError(
                Problem(f"it has no column '{name}'", table.origin, advice=did_you_mean(name, table.columns))
            )
    dropped = set(map(fold, drop_columns))
    rows, faults = list[tuple[float, int, list[Any]]](), []
    chance, room = random.Random(0), _Room("Give fewer rows with --head or --sample")
    for line, fault, *cells in islice(_rows(table, range(len(table.columns))), head):
        if fault:
            faults.append(f"Line {line} is not shown: {Reason(fault).words}.")
            continue
        if sample is None or len(rows) < sample:
            room.take(cells)
        rows.append((chance.random() if sample is not None else 0, line, cells))
        if sample is not None and len(rows) > 2 * sample + 1000:
            rows = sorted(rows)[:sample]
    chosen = [cells for _, _, cells in sorted(sorted(rows)[:sample], key=lambda row: row[1])]
    shown = [
        n
        for n, name in enumerate(table.columns)
        if fold(name) not in dropped and (any(row[n] for row in chosen) or (name and not drop_empty))
    ]
    return Rows([table.columns[n] for n in shown], [[row[n] for n in shown] for row in chosen], faults)


def _compare_tables(first: Path, second: Path, options: ReadOptions, most: int | None) -> Rows:
    """Returns the rows that only one of two files has, in any order. Equal files give no rows and no notes."""
    from suture.quality.comparing_tables import unshared_rows

    left, paths = _open(first, options), (str(first), str(second))
    right = _open(second, left.options, left.columns)
    names = [_numbered(table.columns) for table in (left, right)]
    shared = [name for name in names[0] if name in names[1]]
    notes = [
        f"Only {path} has the columns {listed(extra)}."
        for path, header in zip(paths, names, strict=True)
        if (extra := [name for name, _ in header if name and name not in dict(shared)])
    ] or ([] if len(names[0]) == len(names[1]) else ["The files have different numbers of columns."])
    if not shared:
        return Rows([], [], notes)
    positions = [[header.index(name) for name in shared] for header in names]
    different, count, room = list[Sequence[Cell]](), 0, _Room("Give --max-rows")
    for side, line, fault, *cells in unshared_rows(left, right, *positions):
        if fault:
            notes.append(f"Line {line} of {paths[side]} cannot be compared: {Reason(fault).words}.")
        elif (count := count + 1) <= (count if most is None else most):
            room.take(cells)
            different.append((paths[side], line, *cells))
    counted = [f"{count:,} rows differ."] if count else []
    return Rows(["only in", "line", *(left.columns[n] for n in positions[0])], different, [*counted, *notes])


def _numbered(columns: Sequence[str]) -> list[tuple[str, int]]:
    """Numbers the repeats of each name, so that columns with the same name are compared in order."""
    seen: Counter[str] = Counter()
    numbered = []
    for name in map(fold, columns):
        seen[name] += 1
        numbered.append((name, seen[name]))
    return numbered


def _valid_rules(rules: Path) -> RuleSet:
    from suture.steps.rules.rules_file import read_rules

    parsed = read_rules(rules)
    if parsed.problems:
        raise RulesError(*parsed.problems)
    return parsed


def _source_fields(rules: Path) -> dict[str, list[str]]:
    """Lists the columns that rules read, by source table."""
    fields: dict[str, dict[str, None]] = {}
    for rule in _valid_rules(rules).rules:
        used = (field.cell.column for field in (*rule.fields.values(), rule.trigger) if field)
        fields.setdefault(rule.source, {}).update(dict.fromkeys(used))
    return {source: list(columns) for source, columns in fields.items()}


def _echo_rows(rows: Rows, as_json: bool, markup: str | None = None) -> None:
    if as_json:
        echo_json(rows)
        return
    if markup:
        from tabulate import tabulate

        escape = {"|": "\\|", "<": "&lt;"} if markup == "github" else {}
        header, *cells = (
            [printable(str(cell or "")).translate(str.maketrans(escape)) for cell in row]
            for row in (rows.columns, *rows.rows)
        )
        click.echo(tabulate(cells, header, markup, disable_numparse=True))
    elif rows.columns:
        echo_table(rows.columns, rows.rows)
    more = [f"... and {len(rows.notes) - _MOST_NOTES:,} more."] if len(rows.notes) > _MOST_NOTES else []
    for note in (*rows.notes[:_MOST_NOTES], *more):
        click.echo(printable(note), err=True)


@click.group()
def display() -> None:
    """Look at tables, rules and the CDM."""


@display.command()
@click.argument("file", type=PATH, help="The table to print.")
@click.option("--head", type=click.IntRange(0), help="Only the first N rows.")
@click.option("--sample", type=click.IntRange(0), help="A random sample of N rows, which is the same each time.")
@click.option("--drop-na", "drop_empty", is_flag=True, help="Hide the columns that are completely empty.")
@click.option("--drop-col", "drop_columns", metavar="COLUMN", multiple=True, help="Hide this column; can be repeated.")
@click.option("--markdown", "markup", flag_value="github", help="Print a Markdown table.")
@click.option("--latex", "markup", flag_value="latex", help="Print a LaTeX table.")
@reading_options(cells=False)
@json_option
def dataframe(file: Path, markup: str | None, reading: ReadOptions, as_json: bool, **choices: Any) -> None:
    """Print a table as Suture reads it.

    \b
    suture display dataframe omop/person.tsv --head 5 --drop-na
    """
    _echo_rows(read_rows(file, reading, **choices), as_json, markup)


@display.command()
@click.argument("first", type=PATH, help="One table.")
@click.argument("second", type=PATH, help="The table to compare it with.")
@click.option("-n", "--max-rows", "most", type=click.IntRange(0), help="Print at most N of the differing rows.")
@reading_options(cells=False)
@json_option
def diff(*, first: Path, second: Path, most: int | None, reading: ReadOptions, as_json: bool) -> None:
    """Print the rows that only one of two tables has, and exit with 1 if they differ.

    \b
    suture display diff old/person.tsv omop/person.tsv
    """
    found = _compare_tables(first, second, reading, most)
    if not found.rows and not found.notes and not as_json:
        click.echo("The tables have the same rows.")
        return
    _echo_rows(found, as_json)
    if found.rows or found.notes:
        raise click.exceptions.Exit(1)


@display.command("json")
@click.argument("file", type=PATH, help="A JSON file.")
@click.option("--list-tables", is_flag=True, help="List the source tables that the rules read.")
@click.option("--list-fields", is_flag=True, help="List the columns that they read in each.")
def json_(file: Path, list_tables: bool, list_fields: bool) -> None:
    """Print a JSON file, such as rules, indented.

    \b
    suture display json rules.json --list-fields
    """
    from suture.steps.rules.rules_file import read_document

    if list_fields or list_tables:
        fields = _source_fields(file)
        echo_json(fields if list_fields else list(fields))
    else:
        echo_json(read_document(file).root)


@display.group()
def rules() -> None:
    """Look at a rules file."""


rules.add_command(json_, "json")


@rules.command()
@click.argument("old", type=PATH, help="The earlier rules file.")
@click.argument("new", type=PATH, help="The later rules file.")
def delta(old: Path, new: Path) -> None:
    """Print, as a rules file, the rules of NEW whose names are not in OLD."""
    from suture.steps.rules.rules_file import parse_rules, read_document

    known = {rule.place for rule in _valid_rules(old).rules}
    document = read_document(new)
    if problems := parse_rules(document).problems:
        raise RulesError(*problems)
    tables = {
        table: {name: rule for name, rule in rules.items() if ("cdm", table, name) not in known}
        for table, rules in document.root["cdm"].items()
    }
    echo_json({**document.root, "cdm": {table: rules for table, rules in tables.items() if rules}})


@rules.command()
@click.argument("file", type=PATH, help="A rules file.")
def dag(file: Path) -> None:
    """Print a Graphviz drawing of which columns fill which.

    \b
    suture display rules dag rules.json | dot -Tsvg > rules.svg
    """
    edges = dict.fromkeys(
        (f"{rule.source}: {field.cell.column}", f"{rule.table}.{column}")
        for rule in _valid_rules(file).rules
        for column, field in rule.fields.items()
    )
    lines = (" -> ".join(json.dumps(end, ensure_ascii=False) for end in edge) for edge in edges)
    statements = (f"  {line};" for line in lines)
    click.echo("\n".join(["digraph rules {", "  rankdir=LR; node [shape=box];", *statements, "}"]))


@rules.command()
@click.argument("file", type=PATH, help="A rules file.")
@json_option
def flatten(file: Path, as_json: bool) -> None:
    """Print one line for each value that the rules put in a CDM column."""
    rows: dict[tuple[Cell, ...], None] = {}
    for rule in _valid_rules(file).rules:
        for column, field in rule.fields.items():
            mapping = field.mapping
            terms = mapping.items() if isinstance(mapping, dict) else [("*", getattr(mapping, "term", "(the cell)"))]
            rows |= {(rule.table, rule.name, column, rule.source, field.cell.column, k, str(t)): None for k, t in terms}
    _echo_rows(Rows(["table", "rule", "column", "source", "source column", "value", "gives"], list(rows)), as_json)


@display.group()
def cdm() -> None:
    """Look at the OMOP Common Data Model."""


@cdm.command()
@click.argument("name", help="The name of a CDM table.")
@_cdm_option
@json_option
def table(name: str, version: str, as_json: bool) -> None:
    """Print a table's columns, types and keys.

    \b
    suture display cdm table measurement --cdm 5.4
    """
    tables = load_cdm(version).tables
    if (found := tables.get(fold(name))) is None:
        advice = did_you_mean(name, tables) or "`suture display cdm tables` lists them."
        raise SutureError(Problem(f"CDM {version} has no table '{name}'", advice=advice))
    rows = [
        (
            column.name,
            column.type + (f"({column.length})" if column.length else ""),
            "yes" if column.required else None,
            "primary" if column.name == found.key else ".".join(found.references.get(column.name, ())) or None,
        )
        for column in found.columns.values()
    ]
    _echo_rows(Rows(["column", "type", "required", "key"], rows), as_json)


@cdm.command()
@_cdm_option
@json_option
def tables(version: str, as_json: bool) -> None:
    """List the tables."""
    rows = [(each.name, each.schema, len(each.columns)) for each in load_cdm(version).tables.values()]
    _echo_rows(Rows(["table", "schema", "columns"], rows), as_json)
