"""The options of a rules run, and Carrot's files of first ids. docs/reference/rules.md explains each option."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any, Literal

from suture.backends.engine import Engine, Purpose
from suture.backends.registry import engine_for, open_engine, plain_binding
from suture.backends.store import Store
from suture.core.cdm import Cdm, load_cdm
from suture.core.errors import InputError, Problem, SutureError
from suture.core.schema import ReadOptions, fold
from suture.core.urls import without_secrets
from suture.readers.text import read_text
from suture.steps.overlap import RepeatedRows
from suture.steps.rules.model import MISSING_VALUES, Place
from suture.steps.rules.rules_file import read_document

OutputFormat = Literal["tsv", "parquet", "duckdb"]
SEPARATORS = ("\t", ",", ";", ":", " ")


@dataclass(frozen=True, kw_only=True)
class MapOptions:
    cdm: str = "5.3"
    ddl_file: Path | None = None
    config_file: Path | None = None
    reading: ReadOptions = field(default_factory=ReadOptions)

    tables: Collection[str] = ()
    objects: Collection[str] = ()
    max_rules: int | None = None
    allow_missing_data: bool = False
    person_table: str | None = None
    """If given, the run is refused unless person rules read this table."""

    format_level: int = 1
    fill_missing_columns: bool = True
    fit_lengths: bool = False
    age_reference_date: date | None = None
    missing_values: Collection[str] = MISSING_VALUES
    max_rejected: float | None = None

    keep_person_ids: bool = False
    person_id_map: Path | None = None
    first_ids: Mapping[str, int] = field(default_factory=dict)

    output_format: OutputFormat = "tsv"
    database: str | None = field(default=None, repr=False)
    """A URL or a database file that takes the tables in place of the output folder."""
    separator: str = "\t"
    append: bool = False
    repeated_rows: RepeatedRows = "refuse"
    split_outputs: bool = False
    merge_output: bool = False
    summary_threshold: int = 0

    batches: Any = field(default=None, repr=False)
    """`suture etl`'s record of the batches in the output after this run, as JSON. It is published with the rows."""
    rules_done: Collection[Place] = field(default=(), repr=False)
    """Event rules to leave out, because the output already has their records."""

    dry_run: bool = False
    profile: bool = False
    memory_limit: str | None = None
    threads: int | None = None
    spark: str | None = None
    """Spark's master URL, or a Spark Connect server's. Without one, the engine is DuckDB."""

    def __post_init__(self) -> None:
        is_text, is_untyped = self.output_format == "tsv", self.format_level == 0
        has_limits = self.memory_limit or self.threads
        faults = [
            (self.format_level not in (0, 1, 2), "the format level is 0, 1 or 2"),
            (self.output_format not in ("tsv", "parquet", "duckdb"), "the output format is tsv, parquet or duckdb"),
            (self.separator not in SEPARATORS, "the output's separator is a tab, comma, semicolon, colon or space"),
            (is_untyped and not is_text, "format level 0 gives text, so it needs text output"),
            (self.is_split and self.output_format == "duckdb", "a DuckDB file cannot be split by rule"),
            (self.spark and self.output_format == "duckdb", "Spark cannot write a DuckDB file"),
            (self.spark and has_limits, "Spark takes its memory and cores from its own settings"),
            (
                self.database and (not is_text or self.is_split or is_untyped),
                "a database takes whole, typed tables: no other format, no split and no format level 0",
            ),
            (self.keep_person_ids and self.person_id_map, "person ids come from the source or from a map, not both"),
        ]
        if problems := [Problem(what, advice="Change the options.") for is_fault, what in faults if is_fault]:
            raise SutureError(*problems)

    @property
    def is_split(self) -> bool:
        return self.split_outputs and not self.merge_output

    @property
    def has_earlier_persons(self) -> bool:
        return self.append or self.person_id_map is not None

    @property
    def database_label(self) -> str | None:
        """The database without its password, for messages and logs."""
        return self.database and without_secrets(plain_binding(self.database))

    def open_engine(self, work: Path, purpose: Purpose = "read", target: Store | None = None) -> Engine:
        return open_engine(engine_for(self.spark), work, purpose, target, self.spark)


def cdm_of(options: MapOptions) -> Cdm:
    if options.ddl_file is None:
        return load_cdm(options.cdm)
    from suture.core.cdm.ddl import parse_ddl

    return parse_ddl(read_text(options.ddl_file), options.ddl_file.name)


_LINE = re.compile(r'"?(\w+)"?\s*[,;|\s]\s*"?([0-9]{1,18})(?:\.0)?"?[,;|\s]*')


def read_first_ids(path: Path, *, last_used: bool = False) -> dict[str, int]:
    """Reads a JSON object, or lines of a table and an id. With `last_used`, numbering starts after each id."""
    entries: list[tuple[int | None, str]]
    if path.suffix.lower() == ".json":
        root = read_document(path).root
        entries = [(None, f"{table},{n}") for table, n in root.items()] if isinstance(root, dict) else [(None, "?")]
    else:
        entries = list(enumerate(read_text(path).splitlines(), 1))
    first_ids: dict[str, int] = {}
    for line, text in entries:
        if match := _LINE.fullmatch(text.strip()):
            first = int(match[2]) + last_used
            if first_ids.setdefault(fold(match[1]), first) != first:
                raise InputError(Problem(f"{match[1]} is given two ids", path.name, line, advice="Keep one."))
        elif text.strip(",;| \t"):
            example = 'observation,500 on each line, with no header, or {"observation": 500} in a .json file'
            what = "a table and a whole number are expected"
            raise InputError(Problem(what, path.name, line, advice=f"Write {example}."))
    return first_ids
