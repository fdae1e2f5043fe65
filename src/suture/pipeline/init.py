"""Creates a new pipeline, and drafts its `sources:` block from the data."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap

from suture.backends.registry import open_store
from suture.backends.store import Store
from suture.core.errors import InputError, PipelineError, Problem, did_you_mean
from suture.core.files import IGNORE_FILE
from suture.core.package import TEMPLATE_FOLDER, template_names
from suture.core.schema import ROLES, Column, ReadOptions, Role, Source
from suture.core.urls import is_url, one_binding, places_in
from suture.pipeline.bindings import Binding
from suture.pipeline.folder import BINDINGS_FILE, PIPELINE_FILE, ignore_rules
from suture.pipeline.session import Session
from suture.pipeline.viewing import ReadBindings, viewing
from suture.readers.declared_types import refuse_repeated_names, stored_types
from suture.readers.inputs import header_verdict
from suture.readers.table import TypedTable
from suture.readers.type_survey import SURVEY, Findings, Proposal, Survey
from suture.steps.load_styles import can_hold, type_name

SAMPLE_FOLDER = "sample"
"""A template's invented data, which is its source unless another is given."""
DATE_FORMATS = {"dmy": "DD/MM/YYYY", "mdy": "MM/DD/YYYY"}


def round_trip_yaml() -> YAML:
    """Reads and writes YAML with its comments and layout kept."""
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 4096
    yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml


def init_pipeline(
    folder: str | PathLike[str],
    *,
    template: str | None = None,
    source: Binding = None,
    target: Binding = None,
    vocab: Binding = None,
    spark: str | None = None,
) -> list[str]:
    """Writes a pipeline's first files, overwriting none. Returns notes on what was drafted.

    With `spark`, the pipeline has that engine, and the source is read there.
    """
    folder = Path(folder)
    if template is not None and template not in template_names():
        advice = did_you_mean(template, template_names()) or f"The templates are {', '.join(template_names())}."
        raise PipelineError(Problem(f"there is no template '{template}'", advice=advice))
    if template and spark:
        raise PipelineError(Problem("a template's scripts are written for DuckDB", advice="Leave out --spark."))
    original = TEMPLATE_FOLDER / (template or "blank")
    files = [
        p.relative_to(original) for p in sorted(original.rglob("*")) if p.is_file() and "__pycache__" not in p.parts
    ]
    files = [file for file in files if not (source and file.parts[0] == SAMPLE_FOLDER)]
    refuse_existing(folder, files)
    yaml = round_trip_yaml()
    document = yaml.load(original / PIPELINE_FILE)
    notes: list[str] = []
    local = absolute_bindings({"source": source, "target": target, "vocab": vocab})
    stores = {role: open_store(role, local[role]) for role in ROLES if role in local and role != "target"}
    if template is None:
        document["name"] = pipeline_name(folder)
    if spark:
        document.insert(list(document).index("name") + 1, "engine", "spark")
    if template is None and source:
        with (
            ReadBindings.alone({"source": local["source"]}, spark) as bindings,
            viewing(bindings, (), engine_name=bindings.reader_of("source")) as view,
        ):
            block, notes = _draft_sources(bindings.store("source"), view)
        document.insert(list(document).index("steps"), "sources", block)
        document.yaml_set_comment_before_after_key("steps", before="\n")
    if source:
        notes += stores["source"].passed_over()
    for file in (file for file in files if not (folder / file).exists()):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original / file, folder / file)
    if template is None:
        yaml.dump(document, folder / PIPELINE_FILE)
    defaults = {"source": SAMPLE_FOLDER} if (folder / SAMPLE_FOLDER).is_dir() else {}
    defaults["target"] = ("omop" if "cdm" in document else "target") + ("" if spark else ".duckdb")
    write_site_files(folder, files, local, defaults, spark)
    return notes


def pipeline_name(folder: Path) -> str:
    return folder.resolve().name[:100] or "pipeline"


def refuse_existing(folder: Path, files: Iterable[Path]) -> None:
    """Refuses a folder that has one of a new pipeline's files. A README is kept, and not written."""
    for file in (*files, Path(BINDINGS_FILE)):
        if (folder / file).exists() and file.name != "README.md":
            raise PipelineError(Problem("this file already exists", str(folder / file), advice="Choose a new folder."))


def absolute_bindings(given: Mapping[Role, Binding]) -> dict[Role, str]:
    return {
        role: one_binding(p if is_url(p) else Path(p).expanduser().absolute() for p in places_in(one_binding(binding)))
        for role, binding in given.items()
        if binding
    }


def write_site_files(
    folder: Path,
    files: Iterable[Path],
    local: Mapping[Role, str],
    defaults: Mapping[str, str],
    spark: str | None = None,
) -> None:
    """Writes a new pipeline's bindings, and tells git to ignore them and any data in the folder but `files`."""
    results = [str(folder / defaults["target"])] if spark and "target" not in local else []
    (folder / BINDINGS_FILE).touch(0o600)
    bindings = dict([*defaults.items(), *local.items(), *([("spark", spark)] if spark else [])])
    round_trip_yaml().dump(bindings, folder / BINDINGS_FILE)
    root, paths = (
        folder.resolve(),
        [Path(place).resolve() for place in places_in(one_binding([*local.values(), *results])) if not is_url(place)],
    )
    inside = [path.relative_to(root).as_posix() for path in paths if root in path.parents]
    with (folder / IGNORE_FILE).open("a", encoding="utf-8") as ignored:
        ignored.write(ignore_rules((file.as_posix() for file in files), inside))


class SurveyedTable(NamedTuple):
    name: str
    source: Source
    findings: Findings
    rows: str
    """The work table of its rows, as `Survey.tables` describes it."""


@contextmanager
def surveying(store: Store, view: Session, name: str, notes: list[str]) -> Iterator[SurveyedTable | None]:
    """Surveys a source table, and keeps its rows in the engine for the block. If it cannot, it adds a note."""
    with ExitStack() as stack:
        surveyed = None
        try:
            source = store.open_for(view.engine.workers, name, ReadOptions(declared_in=f"sources.{name}"))
            if source and header_verdict(source, doubts_lower_case=True) != "names":
                notes.append(f"'{name}' was not drafted, since its header looks like a row of data.")
            elif source:
                refuse_repeated_names(source)
                survey = Survey([source], view.engine.dialect, view.names)
                (findings,) = stack.enter_context(view.prepared(survey.plan())).results[SURVEY]
                surveyed = SurveyedTable(name, source, findings, survey.tables[0])
        except InputError as error:
            notes.append(f"'{name}' was not drafted: {error}")
        if surveyed and (faults := surveyed.findings.faults):
            notes.append(f"{faults:,} of the rows of '{name}' do not fit its header, and a run will reject them.")
        yield surveyed


def _draft_sources(store: Store, view: Session) -> tuple[CommentedMap, list[str]]:
    """Returns a `sources:` block, and notes on what it could not decide. Neither contains a cell's value."""
    block, notes = CommentedMap(), list[str]()
    for name in store.tables():
        with surveying(store, view, name, notes) as surveyed:
            if surveyed:
                block[name], remark = _draft_table(surveyed.source, surveyed.findings)
                if remark:
                    block.yaml_add_eol_comment(remark, name, 0)
    return block, notes


def _draft_table(source: Source, findings: Findings) -> tuple[CommentedMap, str]:
    """Returns one table's settings and a comment. The comment has no row count, since pipeline.yaml is shared."""
    proposals = dict(findings.columns)
    if isinstance(source, TypedTable):
        typed = {n: column for n, column in stored_types(source).items() if column.type != "text" and n in proposals}
        gains = any(proposal.column.type != "text" for n, proposal in proposals.items() if n not in typed)
        # Declaring any column makes the whole table be read as text, which is slower and changes some types.
        if not gains or not _survive_as_text(source, typed, proposals):
            return CommentedMap(), "its columns keep their own types"
        proposals |= {n: Proposal(column._replace(name=proposals[n].column.name)) for n, column in typed.items()}
    columns = CommentedMap()
    for column, order, why_text in proposals.values():
        columns[column.name] = (
            CommentedMap(type=column.type, format=DATE_FORMATS[order]) if order else type_name(column)
        )
        if order:
            columns[column.name].fa.set_flow_style()
        if why_text:
            columns.yaml_add_eol_comment(why_text, column.name, 0)
    return CommentedMap(columns=columns), ""


def _survive_as_text(source: TypedTable, typed: Mapping[int, Column], proposals: Mapping[int, Proposal]) -> bool:
    """Whether every column would keep its values if the table were read as text and then typed again."""
    import pyarrow as pa

    def is_plain(n: int, kind: pa.DataType) -> bool:
        if n not in typed:
            return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_null(kind))
        if pa.types.is_signed_integer(kind) or pa.types.is_boolean(kind):
            return True
        found = proposals[n].column
        is_number = typed[n].type == "float" and kind.bit_width == 64 and found.type in ("integer", "float", "decimal")
        return is_number or can_hold(typed[n], found)

    return all(is_plain(n, field.type) for n, field in enumerate(source.schema) if n in proposals)
