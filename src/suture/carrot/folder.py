"""A rules run's target: Carrot's output folder, which may be sent to a bucket or have its tables in a database."""

import json
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import TYPE_CHECKING, Any

from suture.backends.duckdb.file_table import drop_tables, find_tables, prepare_to_publish, table_names
from suture.backends.engine import Engine, Workers
from suture.backends.folder import Files, Publisher
from suture.backends.registry import backend_of, clear_staging, engine_for, open_target, publish, workers_in
from suture.backends.store import InitialTables, Publication, Store, TargetStore
from suture.carrot.options import MapOptions, cdm_of
from suture.core.errors import OutputError, Problem, SutureError
from suture.core.files import replacing
from suture.core.plan import Report, Write
from suture.core.schema import ReadOptions, Source, fold
from suture.core.stored import Document
from suture.pipeline.staged_tables import StagedTables
from suture.readers.inputs import open_table
from suture.readers.text import read_text
from suture.steps.rules.model import PERSON_IDS

if TYPE_CHECKING:
    from suture.backends.s3 import Bucket

LEDGER_FILE = "ledger.json"
_LEDGER = Document("this ledger", error=OutputError)
BATCHES, ID_MAP = "batches", "person_ids"
DATABASE_FILE = "omop.duckdb"
LISTS = ("rejects.tsv", "losses.tsv", "unmapped.tsv", "summary_mapstream.tsv")


class OutputFolder(Files):
    """Takes a plan's tables and lists as files in a hidden folder, and then publishes them all at once."""

    def __init__(self, place: Path | str, options: MapOptions) -> None:
        """`place` is a folder, or a bucket's URL as a string."""
        self.location, self._place, self._options = str(place), place, options
        self.path = self._path = Path(place)
        cdm = options.ddl_file.name if options.ddl_file else options.cdm
        self._form = {"format": str(options.output_format), "separator": options.separator, "cdm": cdm}
        self._text_suffix = ".tsv" if options.separator == "\t" else ".csv"
        self._suffix = self._text_suffix if options.output_format == "tsv" else f".{options.output_format}"
        self._preparing, self._is_locked = Lock(), False
        self.earlier: dict[str, Any] = {}
        """The ledger that the last run left."""
        self.inputs: Collection[Path] = ()
        """The run's input files, which a result must not replace."""
        self.copies: list[Path] = []
        """The copies that publishing kept of files which Suture did not make."""
        self._ours: set[str] = set()
        self._extended: set[str] = set()
        """The new files that start with the content of the files which they replace."""
        self._users_tables: set[str] = set()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Locks the folder, or the bucket that a private folder then stands for. The holder may lock it again."""
        if self._is_locked:
            yield
            return
        at = self._place
        with Publisher.open(at) if isinstance(at, Path) else BucketPublisher.mirroring(at, self._options) as publisher:
            self._publisher, self.new, self.scratch = publisher, publisher.new, publisher.scratch
            self.path = self._path = publisher.folder
            self._is_locked = True
            try:
                yield
            finally:
                self._is_locked = False

    def stage(self, tables: Collection[str], closing: ExitStack) -> Engine:
        """Reads what the last run left in the folder, and opens the engine that will write these tables."""
        self.earlier = earlier_ledger(self.path / LEDGER_FILE)
        self._ours = {name for name in self.earlier.get("files", ()) if Path(name).name == name and name[0] != "."}
        form = self.earlier.get("output", self._form)
        if self._options.append and form != self._form:
            what = f"it holds {form['format']} tables of CDM {form['cdm']} with the separator {form['separator']!r}"
            raise OutputError(Problem(what, str(self.path), advice="Append with the options that made them."))
        self._engine = self._open_engine(tables, closing)
        return self._engine

    def _open_engine(self, tables: Collection[str], closing: ExitStack) -> Engine:
        return closing.enter_context(self._options.open_engine(self.scratch))

    @property
    def person_ids(self) -> Path:
        return self.path / f"{ID_MAP}{self._text_suffix}"

    def parts_of(self, table: str) -> list[Source]:
        """Opens the files, or the DuckDB table, that hold the earlier rows of this table."""
        database = self.path / DATABASE_FILE
        if self._options.output_format == "duckdb":
            return [found] if (found := find_tables(database, [table], ReadOptions())[table]) else []
        names = {f"{table}{self._suffix}", *(name for name in self._ours if name.startswith(f"{table}."))}
        paths = [self.path / name for name in sorted(names) if (self.path / name).is_file()]
        return [open_table(path, ReadOptions(delimiter=self._options.separator, header_line=1)) for path in paths]

    def write(self, write: Write) -> None:
        if self._options.output_format == "duckdb":
            database = self._database()
            if write.table in self._users_tables:
                what = f"its table {write.table} is not Suture's, and a result would replace it"
                raise OutputError(Problem(what, str(self.path / DATABASE_FILE), advice="Rename or drop the table."))
            self._engine.export_database(write, database)
            return
        name = ".".join(filter(None, [write.table, write.part])) + self._suffix
        old, new = self.path / name, self.new / name
        extends = write.style == "append" and old.exists()
        if extends:
            self._extended.add(name)
        if self._options.output_format == "parquet":
            self._engine.export_parquet(write, new, old if extends else None)
            return
        fresh = self.scratch / name if extends else new
        self._engine.export_text(write, fresh, self._options.separator)
        if extends:
            joining = partial(_concatenate, old.absolute(), fresh.absolute(), new.absolute())
            self._engine.workers.call(joining, old.stat().st_size + fresh.stat().st_size)

    def _database(self) -> Path:
        """Gives the new DuckDB file. It starts as a copy of the earlier one, to keep the user's tables and views."""
        old, new = self.path / DATABASE_FILE, self.new / DATABASE_FILE
        with self._preparing:
            if not new.exists() and old.exists() and (DATABASE_FILE in self._ours or self._options.append):
                self._copy_database(old, new)
        return new

    def _copy_database(self, old: Path, new: Path) -> None:
        if old.with_name(f"{DATABASE_FILE}.wal").exists():
            what = "it has changes that are not saved yet"
            advice = "Close the program that has it open, or open and close it."
            raise OutputError(Problem(what, str(old), advice=advice))
        table_names(old)  # Fails, naming the program, while another one is writing it.
        shutil.copyfile(old, new)
        self._extended.add(DATABASE_FILE)
        if not self._options.append:
            drop_tables(new, list(self.earlier.get("targets", ())))
            self._users_tables = set(map(fold, table_names(new)))

    def report(self, report: Report) -> None:
        separator, suffix = (self._options.separator, self._text_suffix) if report.name == ID_MAP else ("\t", ".tsv")
        self._engine.export_text(report, self.new / f"{report.name}{suffix}", separator)

    def _keep_earlier_lists(self) -> None:
        """Copies the last run's lists to `earlier/`, because an append replaces them but keeps that run's rows."""
        for name in LISTS if "run" in self.earlier else ():
            if (self.path / name).exists():
                kept = self.path / "earlier" / Path(str(self.earlier["run"])).name
                kept.mkdir(parents=True, exist_ok=True)
                copying = partial(shutil.copyfile, (self.path / name).absolute(), (kept / name).absolute())
                self._engine.workers.call(copying, (self.path / name).stat().st_size)

    def adopt(self, names: Collection[str]) -> None:
        """Treats another tool's files as Suture's earlier result, so that publishing replaces them."""
        self._ours.update(names)

    def _batches(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """Gives the record of loaded batches to publish. An append by `run map` keeps the one that `etl` left."""
        batches = self._options.batches or (earlier.get(BATCHES) if self._options.append else None)
        return {BATCHES: batches} if batches else {}

    def publish(self, engine: Engine, work: Path, publication: Publication) -> None:
        """The tables are already written. The publication's state is the run's counts, which go in ledger.json."""
        if self._options.append:
            self._keep_earlier_lists()
        self.replace_result(json.loads(publication.state))

    def replace_result(self, counts: dict[str, Any]) -> None:
        """Replaces the old result with the files in `new`, and a ledger that has these counts."""
        new = {file.name for file in self.new.iterdir()} | {LEDGER_FILE}
        kept = self._ours - new if self._options.append else set()
        touched = new | (self._ours - kept)
        if clashes := {(self.path / name).resolve() for name in touched} & {path.resolve() for path in self.inputs}:
            what = "a result would replace this input"
            raise OutputError(Problem(what, str(min(clashes)), advice="Choose another folder."))
        if DATABASE_FILE in new:
            earlier = self.path / DATABASE_FILE if DATABASE_FILE in self._extended else None
            prepare_to_publish(self.new / DATABASE_FILE, earlier)
        if self._options.output_format != "duckdb":
            # It may hold the user's own tables, so a run in another format leaves it to the user.
            self._ours.discard(DATABASE_FILE)
        record = {**counts, "output": self._form, "files": sorted(new | kept)}
        record |= self._batches(self.earlier)
        text = _LEDGER.dumps(record, indent=1, ensure_ascii=False) + "\n"
        (self.new / LEDGER_FILE).write_text(text, "utf-8")
        extended = self._extended | ({self.person_ids.name} if self._options.append else set())
        self.copies = self._publisher.publish((self._ours - kept) | extended, self._commit)

    def _commit(self) -> None:
        """Publishes any tables that are not in the folder. It is called just before the folder's files switch."""


def earlier_ledger(path: Path) -> dict[str, Any]:
    """Reads ledger.json. Gives nothing if it is missing, or is another program's file of that name."""
    try:
        ledger = json.loads(read_text(path)) if path.is_file() else {}
    except ValueError:
        return {}
    if not isinstance(ledger, dict) or not {"format", "files", "output"} <= ledger.keys():
        return {}
    return _LEDGER.read(ledger, dict, str(path))


def _concatenate(old: Path, fresh: Path, joined: Path) -> None:
    with replacing(joined) as file, old.open("rb") as earlier, fresh.open("rb") as later, file.open("wb+") as both:
        header = later.readline()
        if earlier.readline().strip().removeprefix(b"\xef\xbb\xbf") != header.strip():
            what = "its columns are not those of this run, so rows cannot be added to it"
            raise OutputError(Problem(what, str(old), advice="Use the CDM version that made it, or another folder."))
        both.write(header)
        shutil.copyfileobj(earlier, both)
        both.seek(-1, 2)
        if both.read(1) != b"\n":
            both.write(b"\n")
        shutil.copyfileobj(later, both)


OWNER = "suture run map"
"""The name under which a database knows the tables of rules runs, as it knows a pipeline's by the pipeline's name."""


def checked_database(options: MapOptions, inputs: Collection[Store]) -> TargetStore:
    assert options.database
    store = open_target(options.database, options.spark)
    backend_of(engine_for(options.spark)).check_target(store)
    if not store.is_database:
        advice = "Give a URL, or a .duckdb or .sqlite file."
        raise OutputError(Problem("this is not a database", store.label, advice=advice))
    if any(other.identity() == store.identity() for other in inputs):
        what = "it is also an input, which is never written"
        raise OutputError(Problem(what, store.label, advice="Give the result a schema or file of its own."))
    return store


class OutputDatabase(OutputFolder):
    """Carrot's folder with its tables in a database. The lists and the ledger stay in the folder."""

    def __init__(self, place: Path | str, options: MapOptions, inputs: Collection[Store]) -> None:
        super().__init__(place, options)
        self._store, self._form["format"] = checked_database(options, inputs), "database"
        self._written: set[str] = set()

    def _open_engine(self, tables: Collection[str], closing: ExitStack) -> Engine:
        store, work, spark, tables = self._store, self.scratch, self._options.spark, [*tables, ID_MAP]
        closing.enter_context(store.lock())
        staged = self._staged = StagedTables(store, OWNER, work, spark, closing)
        staged.watch({*staged.before.ownership, *tables})
        self._initial = self._claim(tables)
        self._rows_before = store.ask(staged.workers, store.row_counts, self._initial.whole)
        self._changed = staged.before.changes_by_others(self._initial.whole, store, staged.workers)
        closing.callback(clear_staging, work)
        # With no target, DuckDB stages in memory. That is faster, unless the staging file is to become the target.
        target = store if spark or not store.staging_file(work).is_relative_to(work) else None
        # Spark clears its work folder, and the executors that opened the inputs are still using this one.
        folder = work / "staging" if spark else work
        staged.begin(self._initial, lambda: closing.enter_context(self._options.open_engine(folder, "run", target)))
        return staged.engine

    def _claim(self, tables: Collection[str]) -> InitialTables:
        """An append may add to a table that has others' rows. A run that replaces the result may not."""
        state, present, append = self._staged.state, self._staged.published.names, self._options.append
        self._store.check_names(tables)
        # The user may have emptied such a table since the last append, so it is looked at again.
        for name in state.owned("kept").intersection(tables):
            del state.ownership[name]
        foreign = state.claim({name: {"add"} for name in tables}, present, (), self._store.is_empty)
        if append:
            state.ownership |= dict.fromkeys(foreign, "kept")
            return InitialTables({*tables, "person"}.intersection(present), (), ())
        if foreign:
            what = "its table {} has rows that no rules run put there, and the result would replace them"
            advice = "Empty the table, or add with --write-mode a."
            raise OutputError(*(Problem(what.format(name), self._store.label, advice=advice) for name in foreign))
        rebuilt = state.owned("filled") | state.owned("made")
        state.refuse_others_changes(
            rebuilt, self._store, self._staged.workers, "empty the table, or add with --write-mode a"
        )
        return InitialTables((), state.owned("filled"), state.owned("made"))

    @property
    def person_ids(self) -> Path:
        """Exports the database's id map, which changes in one commit with its tables, as a file like the folder's."""
        file = self.scratch / super().person_ids.name
        if ID_MAP in self._initial.whole and not file.exists():
            rows = f"SELECT * FROM {self._engine.table('target', ID_MAP)}"
            self._engine.export_text(Report(ID_MAP, rows, PERSON_IDS, is_id_map=True), file, self._options.separator)
            file.with_name(LEDGER_FILE).touch()
        return file

    def parts_of(self, table: str) -> list[Source]:
        return [self._engine.source("target", table)] if table in self._initial.whole else []

    def write(self, write: Write) -> None:
        # Columns of nulls are not written, since a site's table may have defaults for them, or may lack them.
        filled = [column for column in write.columns if column.name not in write.empty]
        self._engine.create("target", {write.table: write.columns})
        self._engine.write(write._replace(columns=filled))
        self._written.add(write.table)

    def report(self, report: Report) -> None:
        super().report(report)
        if report.name == ID_MAP:
            self.write(Write(ID_MAP, report.query, [c._replace(name=c.name.lower()) for c in report.columns]))

    def replace_result(self, counts: dict[str, Any]) -> None:
        super().replace_result(counts | {"database": self._store.label})

    def _commit(self) -> None:
        self._staged.refuse_if_changed("Run again.")
        state, initial = self._staged.state, self._initial
        tables, dropped = sorted(self._written.union(initial.emptied)), set(initial.dropped) - self._written
        state.ownership = {name: ownership for name, ownership in state.ownership.items() if name not in dropped}
        # Rows that others added or changed before an append must still count as theirs.
        foreign = {name: max(rows - state.rows.get(name, rows), 0) for name, rows in self._rows_before.items()}
        state.rows |= {name: self._engine.count(name) - foreign.get(name, 0) for name in tables}
        state.memory = self._batches(state.memory)
        text, cdm = self._staged.state_text(), cdm_of(self._options)
        publication = Publication(tables, dropped, text, cdm, set(initial.dropped), state.owned("filled"))
        publish(
            self._store, self._engine, self.scratch, publication._replace(rebuilt=set(tables) - self._changed.keys())
        )


_STAGED_BY_0_1 = ".suture"


class BucketPublisher(Publisher):
    """Publishes in a bucket. The run writes a private folder, whose files are then sent."""

    _bucket: "Bucket"
    _workers: Workers

    @classmethod
    @contextmanager
    def mirroring(cls, url: str, options: MapOptions) -> Iterator[Publisher]:
        """Locks the bucket, and gives a private folder that has as much of the earlier result as the run needs."""
        from suture.backends.s3 import Bucket

        bucket = Bucket(url)
        with TemporaryDirectory(prefix="suture-") as scratch, workers_in(Path(scratch), options.spark) as workers:
            bucket.check_writers(workers)
            with bucket.lock(), cls.open(Path(scratch, "output")) as publisher:
                publisher._bucket, publisher._workers = bucket, workers
                publisher._finish_older_publication(Path(scratch, "older"))
                if options.append or options.output_format == "duckdb":
                    publisher._fetch("", publisher._published_objects(), publisher.folder)
                try:
                    yield publisher
                except SutureError as error:
                    error.epilogue = error.epilogue and error.epilogue.replace(str(publisher.folder), bucket.label)
                    raise
                finally:
                    for log in publisher.folder.glob("logs/*"):
                        bucket.put(log, f"logs/{log.name}")

    def publish(self, earlier: Collection[str], commit: Callable[[], None] = lambda: None) -> list[Path]:
        super().publish(earlier, commit)
        return self._send(self.folder)

    def _objects(self, ledger: Path) -> dict[str, str]:
        """Maps the object name of each file in a ledger to its file name. In MinIO, carrot-transform drops `.tsv`."""
        files = (name for name in earlier_ledger(ledger).get("files", ()) if Path(name).name == name)
        return {name.removesuffix(".tsv") if self._bucket.is_minio else name: name for name in files}

    def _published_objects(self) -> dict[str, str]:
        with TemporaryDirectory(prefix="suture-") as folder:
            if LEDGER_FILE in self._bucket.objects():
                self._bucket.fetch({LEDGER_FILE: Path(folder, LEDGER_FILE)})
            return self._objects(Path(folder, LEDGER_FILE))

    def _fetch(self, place: str, objects: dict[str, str], folder: Path) -> None:
        present = {name: info.size for name, info in self._bucket.objects(place).items() if name in objects}
        files = {f"{place}/{name}".lstrip("/"): folder / objects[name] for name in present}
        self._workers.call(partial(self._bucket.fetch, files), sum(present.values()))

    def _send(self, folder: Path) -> list[Path]:
        """Publishes the result in this folder. Gives the copies that it kept of objects which Suture did not make."""
        new, earlier, present = self._objects(folder / LEDGER_FILE), self._published_objects(), self._bucket.objects()
        files = {name: folder / file for name, file in new.items() if (folder / file).exists()}
        for name, file in files.items():
            self._bucket.stage(file, name, self._workers)
        foreign = sorted((files.keys() & present.keys()) - earlier.keys())
        copies = {name: f"replaced/{present[name].mtime_ns}/{name}" for name in foreign}
        for name, copy in copies.items():
            self._bucket.copy(present[name], copy)
        self._bucket.commit(dropped=earlier.keys() - new.keys(), last=LEDGER_FILE)
        return [Path(copy) for copy in copies.values()]

    def _finish_older_publication(self, folder: Path) -> None:
        """Suture 0.1 staged a result in another place, and sent its ledger last to show that the result was whole."""
        staged = self._bucket.objects(_STAGED_BY_0_1)
        if LEDGER_FILE in staged:
            self._fetch(_STAGED_BY_0_1, {LEDGER_FILE: LEDGER_FILE}, folder)
            self._fetch(_STAGED_BY_0_1, self._objects(folder / LEDGER_FILE), folder)
            self._send(folder)
        for name in sorted(staged, key=LEDGER_FILE.__ne__):
            self._bucket.remove(staged[name])
