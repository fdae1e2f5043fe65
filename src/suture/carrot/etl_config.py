"""Reads and checks Carrot's YAML configuration for `suture etl`."""

import re
import shlex
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, field_validator, model_validator

from suture.backends.registry import is_database_url
from suture.carrot.options import MapOptions, OutputFormat, read_first_ids
from suture.core.errors import PipelineError, Problem
from suture.core.schema import ORDER_NAMES, SEPARATOR_NAMES, DecimalMark, ReadOptions
from suture.core.urls import is_url
from suture.pipeline.yaml_file import YamlFile
from suture.steps.base import Settings
from suture.steps.cdm_tables import as_list
from suture.steps.overlap import RepeatedRows
from suture.steps.rules.model import MISSING_VALUES

BCLINK_ADVICE = (
    "Give `output:` a folder, and load its .tsv files with BC-LINK's own tools; "
    "or give `database:` a PostgreSQL URL, or a DuckDB or SQLite file."
)
_SHELL_WORD = re.compile(r"[0-9]?[|&;<>]+")

Names = Annotated[tuple[str, ...], BeforeValidator(lambda value: as_list(value or ()))]
Separator = Annotated[
    str, Field(pattern=r"^[\t -!#-~]$"), BeforeValidator(lambda v: SEPARATOR_NAMES.get(str(v).lower(), v))
]


def _aliased(*names: str, default: Any) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class InputSettings(Settings):
    input: str
    output: str | None = None
    bash: str | None = None

    @model_validator(mode="after")
    def _check_commands(self) -> Self:
        if bool(self.commands) != bool(self.output):
            raise ValueError("pre-processing needs both `bash` and the `output` folder that it fills")
        if self.output and Path(self.output).resolve() == Path(self.input).resolve():
            raise ValueError("pre-processing must not write over its input")
        return self

    @property
    def commands(self) -> list[list[str]]:
        """Splits each line into words before names are put in, so that any file name stays one argument."""
        lines = [line for line in (self.bash or "").replace("\\\n", " ").splitlines() if line.strip()[:1] not in "#"]
        if any(_SHELL_WORD.fullmatch(word) for line in lines for word in shlex.split(line, posix=False)):
            raise ValueError("`bash` runs with no shell, so put pipes and redirections in a script, and name that")
        return [shlex.split(line) for line in lines]


_Input = Annotated[InputSettings, BeforeValidator(lambda v: v if isinstance(v, Mapping) else {"input": v})]


class Job(Settings):
    """Besides the first few, the keys are the options of `run map`."""

    input: _Input | None = None
    rules: str
    output: str = _aliased("output", "output_folder", default=...)
    already_loaded: Names | None = None
    edited_rules: Literal["refuse", "new_batches"] = "refuse"

    db: str | None = Field(None, repr=False)
    database: str | None = _aliased("database", "output_database", default=None)
    csv_separator: Separator = "\t"
    indexing_conf: Path | None = None
    write_mode: Literal["a", "w"] = "a"
    split_outputs: bool | None = None
    number_of_rows_per_chunk: int | Literal["auto"] | None = None
    number_of_rows_to_process: int | None = None
    no_fill_missing_columns: bool = _aliased(
        "no_fill_missing_columns", "dont_automatically_fill_missing_columns", default=False
    )
    log_file: str = "none"
    date_order: Names = _aliased("date_order", "date_orders", default=())
    as_json: bool = _aliased("json", default=False)

    format_level: int = 1
    person_id_map: Path | None = None
    merge_output: bool = False
    repeated_rows: RepeatedRows = "refuse"
    allow_missing_data: bool = True
    keep_person_ids: bool = _aliased("no_mask_person_id", "parse_original_person_id", default=False)
    max_rules: int | None = Field(None, ge=0)
    objects: Names = _aliased("objects", "object", default=())
    tables: Names = _aliased("tables", "table", default=())
    profile: bool = _aliased("use_profiler", default=False)
    spark: str | None = None
    cdm: Annotated[Literal["5.3", "5.4"], BeforeValidator(str)] = "5.3"
    output_format: OutputFormat = "tsv"
    max_rejected: float | None = Field(None, ge=0, le=100)
    fit_lengths: bool = False
    age_reference_date: date | None = None
    missing_values: Names = MISSING_VALUES
    memory_limit: str | None = None
    threads: int | None = Field(None, ge=1)
    dry_run: bool = False

    encoding: str | None = None
    delimiter: Separator | None = _aliased("delimiter", "sep", "separator", default=None)
    header_line: int | None = Field(None, ge=1)
    sheet: str | None = None
    keep_spaces: bool = False
    two_digit_years_from: int | None = Field(None, ge=1000, le=9900)
    decimal_mark: DecimalMark | None = None

    @field_validator("date_order")
    @classmethod
    def _check_date_orders(cls, written: tuple[str, ...]) -> tuple[str, ...]:
        if any(entry.rpartition("=")[2].lower() not in ORDER_NAMES for entry in written):
            raise ValueError("give dmy, mdy or ymd, or TABLE.COLUMN=dmy for one column")
        return written

    @model_validator(mode="after")
    def _check_places(self) -> Self:
        if not self.input and not self.db:
            raise ValueError("the key 'input' is missing")
        if self.input and is_url(self.input.input):
            raise ValueError("`input` is a folder, and a database is given as `db`")
        if is_url(self.output) and not is_database_url(self.output):
            raise ValueError("a bucket cannot take a batch and its record as one change, so give a folder or database")
        return self

    @property
    def folder(self) -> Path:
        return Path("output_data" if is_url(self.output) else self.output).resolve()

    def options(self) -> MapOptions:
        orders = {
            column: ORDER_NAMES[order.lower()] for column, _, order in (e.rpartition("=") for e in self.date_order)
        }
        reading = {name: value for name, value in self if name in ReadOptions.__dataclass_fields__}
        reading |= {"date_order": orders.pop("", None), "column_date_orders": orders}
        reading["max_rows"] = max(self.number_of_rows_to_process or 0, 0) or None
        given = {name: value for name, value in self if name in MapOptions.__dataclass_fields__}
        given["database"] = self.output if is_url(self.output) else self.database
        if self.split_outputs is None:
            given["split_outputs"] = not given["database"] and self.output_format != "duckdb"
        return MapOptions(
            **given,
            reading=ReadOptions(**reading),
            separator=self.csv_separator,
            first_ids=read_first_ids(self.indexing_conf) if self.indexing_conf else {},
            append=self.write_mode == "a",
            fill_missing_columns=not self.no_fill_missing_columns,
        )


class EtlSettings(Settings):
    clean: bool = False
    listen_for_changes: bool = False
    poll_seconds: float = Field(default=5, gt=0)
    settle_seconds: float = Field(default=30, ge=0)
    ready_file: str | None = None


class _Transform(Settings):
    data: Annotated[Sequence[Job], Field(min_length=1), BeforeValidator(lambda v: [v] if isinstance(v, Mapping) else v)]


class Config(Settings):
    transform: _Transform
    settings: Annotated[EtlSettings, BeforeValidator(lambda value: value or {})] = EtlSettings()


def read_config(path: Path) -> tuple[Config, bool]:
    """Gives the configuration, and whether it is one job whose input has a subfolder for each batch."""
    file = YamlFile(path)
    root = file.data if isinstance(file.data, dict) else {}
    if place := _place_of("bclink", root):
        raise PipelineError(Problem("Suture does not load BC-LINK", file.name, file.line(*place), advice=BCLINK_ADVICE))
    if "transform" not in root and root.keys() & {"data", "rules"}:
        advice = "Put `input`, `rules` and `output` under `transform:` and `data:`."
        raise PipelineError(Problem("this is Carrot's older layout", file.name, advice=advice))
    config = file.checked(Config)
    in_batches = isinstance(root["transform"]["data"], Mapping) and config.transform.data[0].input is not None
    if in_batches and (config.transform.data[0].write_mode == "w" or config.transform.data[0].db):
        what = "with a subfolder for each batch, `write_mode: w` would keep only the last, and `db` fits no batch"
        advice = "Use `clean: true` under `settings:` to start afresh, and a list of jobs for a database."
        raise PipelineError(Problem(what, file.name, file.line("transform", "data"), advice=advice))
    return config, in_batches


def _place_of(key: str, node: object) -> list[str | int] | None:
    for name, value in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        if (place := [] if name == key else _place_of(key, value)) is not None:
            return [name, *place]
    return None
