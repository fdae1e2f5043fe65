"""Queries the source, target or vocabulary outside a run, without locking or changing them.

with ReadBindings.at(".", {}) as bindings, viewing(bindings, [TableName("target", "person")]) as view:
    view.engine.fetch(f"SELECT count(*) FROM {view.engine.table('target', 'person')}")
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from suture.backends.engine import Engine
from suture.backends.engine_choice import choose_engine
from suture.backends.registry import backend_of, open_engine, open_store
from suture.backends.store import Store
from suture.core.cdm import Cdm
from suture.core.schema import ROLES, Column, ReadOptions, Role, TableName, fold
from suture.pipeline.bindings import Binding, Bindings
from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.session import Session
from suture.readers.table import TypedTable
from suture.readers.type_survey import TableWithModel, plan_typing

if TYPE_CHECKING:
    from suture.pipeline.definition import PipelineDefinition

Folder = str | PathLike[str] | None


class ReadBindings(Bindings):
    """Bindings that are only read, so the target may be any store, and two roles may be in the same place."""

    def __init__(self, place: "PipelineDefinition | Path", given: Mapping[Role, Binding], spark: str | None) -> None:
        """`place` is a pipeline, or else an empty folder."""
        pipeline, folder = (None, place) if isinstance(place, Path) else (place, place.folder)
        super().__init__(folder, given, spark)
        self.pipeline = pipeline
        self._choice = choose_engine(
            self.locations, self.spark, pipeline.file.engine if pipeline else None, is_requested=bool(spark)
        )
        self.engine_name = self._choice.engine_name

    def reader_of(self, role: Role) -> str | None:
        """Names the engine that opens this role's tables, or None if this process does."""
        return self.engine_name if role in self._choice.opens else None

    def engine_for(self, roles: Collection[Role]) -> str | None:
        """Returns the engine that a query on these roles must run on, or None to leave it to the target's engine."""
        return self.engine_name if any(role in self._choice.queries for role in roles) else None

    @classmethod
    @contextmanager
    def at(
        cls,
        folder: Folder,
        given: Mapping[Role, Binding],
        parameters: Mapping[str, object] | None = None,
        spark: str | None = None,
    ) -> Iterator["ReadBindings"]:
        """Yields the bindings of the pipeline in `folder`. With None, the current folder's is used if it has one."""
        pipeline = None
        if folder is not None or Path(PIPELINE_FILE).is_file():
            from suture.pipeline.definition import PipelineDefinition

            pipeline = PipelineDefinition(folder or ".", parameters)
        with TemporaryDirectory(prefix="suture-") as scratch:
            yield cls(pipeline or Path(scratch), given, spark)

    @classmethod
    @contextmanager
    def alone(cls, given: Mapping[Role, Binding], spark: str | None = None) -> Iterator["ReadBindings"]:
        """Yields bindings that ignore any pipeline in the current folder."""
        with TemporaryDirectory(prefix="suture-") as scratch:
            yield cls(Path(scratch), given, spark)

    def store(self, role: Role) -> Store:
        if role == "target" and role not in self._stores:
            self._stores[role] = open_store(role, self._location(role), self.spark)
        return self._stores.get(role) or super().store(role)


@contextmanager
def viewing(
    bindings: ReadBindings,
    tables: Iterable[TableName],
    *,
    cdm: Cdm | None = None,
    engine_name: str | None = None,
    reading: ReadOptions | None = None,
    opened: Callable[[Engine], None] = lambda _: None,
) -> Iterator[Session]:
    """Opens a session on these tables: the source typed by `sources:`, the vocabulary, or the published target.

    `engine.columns` is None for a table that is missing or whose role is not bound. Only work tables can be written.
    The target's and the vocabulary's text is typed by `cdm`, or else the pipeline's. A column with a cell that does
    not fit stays text, as does text in a database that is read in place: `quality.tables.CdmTable` reads either.
    `engine_name` is for running a pipeline's own SQL. Without it, the work goes where the data is: to a PostgreSQL
    target's server, or to Spark as `ReadBindings.engine_for` says.
    `opened` is given the engine before any table is read, so that another thread can interrupt that too.
    """
    wanted: dict[Role, set[str]] = {role: set() for role in ROLES}
    for role, name in tables:
        wanted[role].add(name)
    wanted = {role: names for role, names in wanted.items() if names and role in bindings.locations}
    runs_in_target = engine_name and backend_of(engine_name).capabilities.runs_in_target
    needs_target = "target" in wanted or (runs_in_target and "target" in bindings.locations)
    target = bindings.store("target") if needs_target else None
    cdm = cdm or (bindings.pipeline.project.cdm if bindings.pipeline else None)
    engine_name = engine_name or bindings.engine_for(wanted)
    with (
        bindings.scratch() as work,
        open_engine(engine_name, work, "read", target, bindings.spark) as engine,
    ):
        opened(engine)
        view = Session(bindings.pipeline, bindings, engine)
        for role, names in wanted.items():
            if role == "source":
                view.load_sources(TableName(role, name) for name in names)
            elif as_text := _load_typed_tables(
                engine, role, bindings.store(role), names, cdm, reading or ReadOptions()
            ):
                with view.prepared(plan_typing(as_text, engine.dialect, view.names)) as prepared:
                    prepared.write_into_roles()
        engine.seal()
        yield view


def opening(
    bindings: ReadBindings, role: Role, opened: Callable[[Engine], None] = lambda _: None
) -> AbstractContextManager[Session]:
    """Opens a session for reading a role's columns and first rows. It starts no cluster for plain files."""
    return viewing(
        bindings,
        (),
        engine_name=bindings.reader_of(role) if bindings.store(role).needs_workers else None,
        opened=opened,
    )


def _load_typed_tables(
    engine: Engine, role: Role, store: Store, names: Collection[str], cdm: Cdm | None, reading: ReadOptions
) -> list[TableWithModel]:
    """Gives the engine the tables that already have their types, and returns those that still need typing."""
    if engine.read_in_place(role, store.location):
        return []
    engine.create(role, {})
    as_text = []
    for name in sorted(names):
        model: Mapping[str, Column] = cdm.tables[name].columns if cdm and name in cdm.tables else {}
        source = store.open_for(engine.workers, name, reading, model)
        if isinstance(source, TypedTable) and not any(
            column.type == "text" != model.get(fold(column.name), column).type for column in source.column_types()
        ):
            engine.copy_in(role, name, source)
        elif source:
            as_text.append(TableWithModel(f"{role}.{name}", source, model))
    return as_text
