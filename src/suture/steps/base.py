"""`Step`, the base class of every kind of step. After it come the types that its methods take and return."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, Self, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, GetJsonSchemaHandler

from suture import steps
from suture.backends.engine import Workers
from suture.core import limits
from suture.core.cdm import Cdm
from suture.core.errors import PipelineError, Problem, did_you_mean
from suture.core.plan import Names, Plan, Row, Statement
from suture.core.schema import Column, Effect, Role, Source, TableName
from suture.core.sql import Dialect
from suture.readers.declared_types import Declared
from suture.readers.text import read_text
from suture.steps.codes import CodedColumn, CodedRows, CountedCode, Expected, Reader, RowsWithCode
from suture.steps.forms import Form, help_for, required_questions
from suture.steps.scenarios import RowFilter, Scenario, Scope, label_of, step_name

if TYPE_CHECKING:
    from suture.core.column_graph.graph import TracedRule
    from suture.core.column_graph.scripts import StepTracer
    from suture.core.separation.tables import Separation
    from suture.core.sql.script import Script, ScriptStatement
    from suture.steps.python.declaration import Needs


CellKind = Literal["date", "birth date", "code", "any"]
"""What a test case's omitted cell is filled with. With `any`, only the column is needed."""
DEFINED_KINDS: dict[str, type[Step]] = {}
"""Filled as subclasses of `Step` are defined. Read it through `step_kinds`, which imports them first."""
_LISTED_FIRST = ("sql", "rules", "load", "python", "standardise", "derive", "check")
"""The order of kinds in the JSON Schema and in menus. Any other kind follows them."""


class Settings(BaseModel):
    """A part of pipeline.yaml. Each field's docstring is its help in the JSON Schema."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        defer_build=True,
        coerce_numbers_to_str=True,
        validate_by_name=True,
    )

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core_schema)
        for name, setting in cls.model_fields.items():
            if text := help_for(cls, name):
                handler.resolve_ref_schema(schema)["properties"][setting.alias or name]["description"] = text
        return schema


class Step(Settings):
    """One step of a pipeline. A new kind needs `kind`, its settings as fields, `footprint` and `plan`."""

    kind: ClassVar[str]
    """The key in pipeline.yaml that makes a step one of this kind. Setting it registers the class."""

    name: str = Field(pattern=r"^\w[\w .-]*$", max_length=100)
    """Unique in the pipeline."""
    description: str | None = None
    enabled: bool = True
    """A disabled step is skipped."""

    def footprint(self, project: Project) -> Footprint:
        """What the step uses. Raises a SutureError for any mistake that can be found without data."""
        raise NotImplementedError

    def plan(self, context: Context) -> Plan:
        """The step's operations. Work tables are made first, then each `Write` and `Statement` in one transaction."""
        raise NotImplementedError

    # Everything below has a default, so a new kind may leave it out.

    # Its name and its files.

    is_sql_script: ClassVar[bool] = False
    """Its plan is the statements of `main_file`, which `sql_script` parses."""
    runs_code: ClassVar[bool] = False
    """It runs `main_file` as a program, so only a run shows which columns it writes."""

    is_repeatable: ClassVar[bool] = False
    """Its rows follow from its footprint's tables, files and parameters alone, so that a run can skip it."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "kind" in vars(cls):
            DEFINED_KINDS[cls.kind] = cls

    @property
    def written_name(self) -> str:
        """The name in pipeline.yaml, without the [scenario] that a run adds to a step which it repeats."""
        return step_name(self.name)

    @property
    def label(self) -> str:
        """The scenario or study that this copy of a repeated step runs for."""
        return label_of(self.name)

    @property
    def main_file(self) -> str:
        """The path of its script, rules or model. Empty if all of the step is in pipeline.yaml."""
        return ""

    def sql_script(self, project: Project) -> Script | None:
        return None

    def in_engine_dialect(self, text: str, project: Project) -> str:
        """A part of its script as the engine would get it, line for line."""
        return text

    def advice_for(self, problem: Problem, project: Project) -> str | None:
        """What to do about an engine's error, if the step can tell."""
        return None

    def source_query(self, project: Project) -> SourceQuery | None:
        return None

    @property
    def quality_checks(self) -> Settings | None:
        """Its `CheckSettings`, which `suture check` then follows too."""
        return None

    # What it needs from a site.

    def source_columns(self, project: Project) -> Iterable[tuple[str, str]]:
        """The (table, column) pairs of the source that it is known to read."""
        return ()

    def person_columns(self, project: Project) -> Iterable[tuple[str, str]]:
        """The (table, column) pairs of the source that it takes to be persons' ids."""
        return ()

    def python_needs(self, project: Project) -> Needs | None:
        """The packages that its code needs, which `suture pipeline prepare` installs."""
        return None

    def takes_ids_from_source(self) -> bool:
        """Whether it is set to give its rows the source's own ids, in whichever CDM tables they go to."""
        return False

    # Test cases.

    def cells_needed(self, project: Project) -> Iterable[tuple[str, str, CellKind]]:
        """The (table, column, kind) of each source column in which a blank would keep it from loading a row."""
        return ()

    def for_tests(self, *, is_last: bool) -> Self | None:
        """The step as `suture pipeline test` runs it, or None if it is left out."""
        return self

    def keep_cases_apart(self, project: Project, separation: Separation) -> None:
        """Says what it does with ids, so that test cases can share a run. By default, each case runs alone."""
        from suture.core.separation.tables import MixesCasesError

        raise MixesCasesError(f"a {self.kind} step may combine any of its rows")

    # Lineage.

    def trace_columns(self, context: Context, tracer: StepTracer) -> None:
        """Adds to the graph which columns feed which. By default, that is read from the queries in the plan."""
        trace_from_plan(self, context, tracer, lambda table: f"made by the {self.kind} step")

    def possible_tables(self) -> Iterable[str]:
        """The tables of its footprint that get rows only if the data sends some there."""
        return ()

    def trace_rules(self, project: Project, part: int, recorded: Any) -> list[TracedRule]:
        """Returns the rules behind a row, given the `part` and its entry in `parts` from the row's `Origins`."""
        return []

    def for_inspection(self) -> Self:
        """The step as lineage plans it, ignoring changes since the last run."""
        return self

    # Codes and concepts.

    assigns_concepts: ClassVar[bool] = False
    """It gives concepts to the source's codes, and implements `expected_concepts`."""

    def coded_columns(self, project: Project) -> Iterable[CodedColumn]:
        return ()

    def coded_rows(self, context: Context, reader: Reader) -> AbstractContextManager[Sequence[CodedRows]]:
        """Stages the rows of its `coded_columns` until the block ends, so that each code's data can be described."""
        return nullcontext(())

    def expected_concepts(self, context: Context, reader: Reader) -> Expected:
        """Counts what the target should have for each source code, for `suture reconcile` to compare."""
        return Expected()

    def rows_with_code(
        self, context: Context, reader: Reader, counted: CountedCode
    ) -> AbstractContextManager[RowsWithCode | None]:
        """Stages the rows behind one of its `expected_concepts` until the block ends. None if it has no such code."""
        return nullcontext()

    # Scenarios.

    def runs_per(self, project: Project) -> Scope:
        """Whether it runs once, once for each study, or once for each scenario."""
        return "model"

    def in_scenario(self, scenario: Scenario, label: str) -> Step:
        """The copy that runs for one scenario or study. Only a kind that overrides `runs_per` needs it."""
        raise NotImplementedError

    def result_tables(self, project: Project) -> dict[str, str]:
        """The target tables that hold its results, by the names that the step gives them."""
        return {table: table for table in self.footprint(project).writes}

    def code_paths(self, project: Project) -> CodePaths | None:
        """What leads to the files that the step's own code may open. None if it reads only its footprint's."""
        return None

    def appended_tables(self) -> Collection[str]:
        """Those of a repeated step's tables that keep a history, in which earlier runs' rows are never outdated."""
        return ()

    def row_filters(self, project: Project, running: Scenario) -> Mapping[str, Sequence[RowFilter]]:
        """Which scenarios' rows it reads from each target table. It is taken to read all of any other table."""
        return {}

    # The workbench.

    maps_columns: ClassVar[bool] = False
    """Its plan notes a `TableMapping`, which the workbench edits through `mapping_place`."""

    @classmethod
    def form(cls) -> Form:
        """The form that adds such a step. By default, it asks for the required fields."""
        about = (cls.__doc__ or "").strip().partition("\n")[0]
        return Form(cls.kind.replace("_", " ").capitalize(), about, list(required_questions(cls)))

    def replaced_tables(self) -> Collection[str]:
        """The target tables that it empties before it writes, so that earlier steps' rows in them are lost."""
        return ()

    def ignoring(self, columns: Sequence[str]) -> tuple[tuple[str, ...], object]:
        """The keys and value that leave out these source columns too. Only a kind that `maps_columns` needs it."""
        raise NotImplementedError

    def mapping_place(self, target: str, source: str | None) -> tuple[str, ...] | None:
        """The keys under which to write that `source` fills the column `target`. None if that would lose a setting."""
        return None


class CodePaths(NamedTuple):
    folder: Path
    """The code's working folder."""
    texts: Collection[str]
    """The strings that it has or is given, any of which may be part of a path."""


@dataclass
class Footprint:
    """The tables, files and parameters that a step uses, known without any data. It decides what a rerun redoes."""

    reads: set[TableName] = field(default_factory=set)
    """The tables that its SQL reads. The engine is given them before the first step."""
    scans: set[TableName] = field(default_factory=set)
    """The tables that it reads as text, through `Roles.source`."""
    optional: set[TableName] = field(default_factory=set)
    """The tables in `reads` and `scans` that the step can do without, even if their role is not bound."""
    writes: dict[str, Effect] = field(default_factory=dict)
    keys: dict[str, Sequence[str]] = field(default_factory=dict)
    """The columns that identify a row, for each written table whose key the step declares."""
    files: list[str] = field(default_factory=list)
    """The pipeline's files that the step is made of."""
    parameters: set[str] = field(default_factory=set)
    translation: str = ""
    """The SQL or rules that it runs, if that depends on more than its settings, files and parameters."""
    in_batches: bool = False
    """True if it takes a source table in batches, so that the table should be loaded with little memory too."""
    skips_missing_tables: bool = False
    """True if it is set to carry on when the source lacks one of its tables."""
    only_summarises: bool = False
    """True if no row passes through it, so that the workbench draws no flow from the tables that it reads."""
    views_and_macros: dict[str, set[TableName]] = field(default_factory=dict)
    """For each view and macro that it defines, the tables that using it will read."""
    calls: set[str] = field(default_factory=set)
    """The functions that it calls and that may be macros."""
    spellings: dict[TableName, str] = field(default_factory=dict)
    """The letter case in which the step writes each table's name."""
    unless_defined: dict[str, Problem] = field(default_factory=dict)
    """Problems to report unless an earlier step defines something of that name, such as a macro."""

    @property
    def target_reads(self) -> set[str]:
        """The target's tables that it reads or scans."""
        return {name for role, name in self.reads | self.scans if role == "target"}


@dataclass(frozen=True)
class Context:
    """What a step is given to make its plan."""

    project: Project
    roles: Roles
    names: Names
    memory: Any = None
    """What the step last noted as MEMORY in this target."""
    dry_run: bool = False
    with_sources: Callable[[str, str], str] | None = None
    """In a run, adds `suture_source_file` and `suture_source_line` to a query of a few rows of the named table."""
    """True while validating, when every table is empty and nothing will be kept."""

    @property
    def sql(self) -> Dialect:
        return self.project.sql


@dataclass(frozen=True)
class Project:
    """What is known of a pipeline before it is bound to any data."""

    folder: Path
    sql: Dialect
    cdm: Cdm | None
    parameters: Mapping[str, object]
    steps: Sequence[Step] = field(default=(), kw_only=True)
    """As pipeline.yaml lists them."""
    scenarios: Mapping[str, Scenario] = field(default_factory=dict, kw_only=True)
    accepted: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """The reason for each failure under `accept:`, by its check's id."""
    ohdsi: Mapping[str, object] = field(default_factory=dict, kw_only=True)
    """The values of the `@` parameters in OHDSI SQL."""
    memo: dict[object, object] = field(default_factory=dict, init=False, repr=False, compare=False)
    """A cache that steps share, so that nothing is worked out twice."""
    name: str = ""
    _texts: dict[str, str] = field(default_factory=dict, init=False, repr=False, compare=False)

    def path(self, file: str) -> Path:
        """The path of one of the pipeline's files. It must be inside the folder, so that an export can include it."""
        path = self.folder / file.replace("\\", "/")
        if not path.resolve().is_relative_to(self.folder.resolve()):
            raise PipelineError(Problem(f"'{file}' is outside the pipeline's folder", advice="Move it inside."))
        if not path.is_file():
            raise PipelineError(Problem(f"there is no file '{file}'", advice="Paths start at the pipeline's folder."))
        return path

    def text(self, file: str) -> str:
        """A file's text. It is read once, so that an edit during a run cannot change what was checked."""
        if file not in self._texts:
            text = read_text(self.path(file), limits.SCRIPT_BYTES)
            self._texts[file] = text.replace("\r\n", "\n").replace("\r", "\n")
        return self._texts[file]

    def unknown_parameters(self, names: Iterable[str], file: str | None, line: int | None) -> list[Problem]:
        """Returns a problem for each of a statement's parameters that the pipeline does not declare."""
        declare = "Declare it under `parameters:` in pipeline.yaml."
        return [
            Problem(f"there is no parameter ${name}", file, line, advice=did_you_mean(name, self.parameters) or declare)
            for name in names
            if name not in self.parameters
        ]


class Roles(Protocol):
    """The source, vocabulary and target as a step finds them, including what earlier steps wrote."""

    workers: Workers

    def table(self, role: Role, name: str) -> str:
        """The table's name in generated SQL."""

    def stored_order(self, role: Role, name: str) -> str:
        """An ORDER BY clause that gives the table's rows in the order in which they are stored."""

    def tables(self, role: Role) -> Sequence[str]: ...

    def columns(self, role: Role, name: str) -> Sequence[Column] | None:
        """The columns of a table that the footprint `reads` or `writes`. None if there is no such table."""

    def source(self, role: Role, name: str, wanted: Collection[str] = ()) -> Source | None:
        """A table that the footprint `scans`, as numbered rows of text, read as `sources:` says."""

    def declared(self, role: Role, name: str) -> Sequence[Declared]:
        """The columns that `sources:` declares for a table."""

    def query(self, statement: Statement) -> str:
        """A user's query as SQL that can be fetched from."""

    def fetch(self, query: str) -> list[Row]:
        """Runs a query now, for a few figures that the plan depends on, such as the highest id in use."""


class SourceQuery(NamedTuple):
    """A user's SELECT, from which a step takes its rows."""

    statement: ScriptStatement
    file: str | None
    """None if it is written in pipeline.yaml, under the key `query`."""
    text: str


def short_for(key: str, forms: Any) -> BeforeValidator:
    """Lets a text stand for `{key: TEXT}`. `forms` is the type that the JSON Schema accepts."""
    return BeforeValidator(lambda v: {key: v} if isinstance(v, str) else v, json_schema_input_type=forms)


class _NamedByRole:
    """Wraps `Roles` so that a plan names tables as a script does, which is how lineage knows them."""

    def __init__(self, roles: Roles) -> None:
        self._roles = roles

    def __getattr__(self, name: str) -> Any:
        return getattr(self._roles, name)

    def table(self, role: Role, name: str) -> str:
        return f"{role}.{Dialect().quote(name)}"

    def fetch(self, query: str) -> list[Row]:
        return self._roles.fetch(self._roles.query(Statement(query, "", 1, {})))


def trace_from_plan(step: Step, context: Context, tracer: StepTracer, how_made: Callable[[str], str]) -> None:
    """Reads column lineage from the queries in a step's plan. `how_made` gives the words shown for each table."""
    if step.footprint(context.project).writes:
        project, roles = replace(context.project, sql=Dialect()), cast(Roles, _NamedByRole(context.roles))
        tracer.trace_plan(step.plan(replace(context, project=project, roles=roles)), how_made)


def step_kinds() -> dict[str, type[Step]]:
    """Each kind's class by its key: those in this package, and any that other imported code has defined."""
    _import_kinds()
    return {kind: DEFINED_KINDS[kind] for kind in (*_LISTED_FIRST, *sorted(DEFINED_KINDS))}


@cache
def _import_kinds() -> None:
    """A kind is defined in a module of this package, or in the `step.py` of one of its folders."""
    for module in iter_modules(steps.__path__, f"{steps.__name__}."):
        name = f"{module.name}.step" if module.ispkg else module.name
        if find_spec(name):
            import_module(name)
