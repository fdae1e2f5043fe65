"""Finds the source's tables for the ledger, counts those that no step reads, and tells if one has changed since."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from suture.backends.engine import HERE, Workers
from suture.backends.folder import Files
from suture.backends.registry import is_database_url
from suture.backends.store import Store
from suture.core.errors import InputError, NotATableError, SutureError
from suture.core.schema import Source
from suture.pipeline.bindings import Bindings
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.ledger import PipelineLedger, TableLedger
from suture.pipeline.scope import inputs_of, source_fingerprint
from suture.pipeline.session import Session
from suture.pipeline.tracking import Tracking
from suture.readers.formats import table_name
from suture.readers.table import KeyedTable

_MOST_BYTES, _MOST_UNUSED_BYTES = 2**32, 2**28
"""Larger files get no checksum, because reading them again would slow the run."""


class SourceVersions:
    """Gives the two values by which the ledger knows a source table again."""

    def __init__(self, pipeline: PipelineDefinition, bindings: Bindings) -> None:
        self._pipeline, self._bindings = pipeline, bindings

    def fingerprint(self, name: str) -> str:
        return source_fingerprint(name, self._pipeline, self._bindings)

    def _held(self, name: str) -> tuple[Store, Sequence[Path]]:
        if name in self._pipeline.data:
            path = self._pipeline.project.path(self._pipeline.data[name]).absolute()
            return Files(path), [path]
        store = self._bindings.store("source")
        stored = self._pipeline.source_settings(name).stored_as(name, store)
        return (store.holder_of(stored) if (files := store.files_of(stored)) else store), files

    def files(self, name: str) -> Sequence[Path]:
        """Returns the files on this machine that hold the table. A server's table has none."""
        return self._held(name)[1]

    def checksum(self, name: str, workers: Workers = HERE) -> str:
        """Combines the checksum of the table's files with the settings that decide where its rows and cells are."""
        (store, files), settings = self._held(name), self._pipeline.source_settings(name)
        content = store.checksum_of(files, workers)
        layout = settings.encoding, settings.delimiter, settings.header_line, settings.sheet
        return sha256(repr((content, layout)).encode()).hexdigest()[:16]

    def is_unchanged(self, name: str, table: TableLedger) -> bool:
        """Whether the table has the rows that the run read, even if its file was touched, copied or moved."""
        if table.fingerprint == self.fingerprint(name):
            return True
        with suppress(InputError, OSError):
            return bool(table.checksum and self.files(name)) and table.checksum == self.checksum(name)
        return False


class SourceTables:
    """Completes a run's ledger with what the steps did not record. No table that it meets can fail the run."""

    def __init__(
        self, pipeline: PipelineDefinition, bindings: Bindings, session: Session, earlier: PipelineLedger
    ) -> None:
        self._pipeline, self._bindings, self._session, self._earlier = pipeline, bindings, session, earlier.sources
        self._versions = SourceVersions(pipeline, bindings)
        self._named = {name for role, name in inputs_of(pipeline.steps) if role == "source"}

    def named_by_steps(self, tracking: Tracking) -> list[str]:
        """Lists the tables that steps name, without the optional ones that the source lacks."""

        def exists(name: str) -> bool:
            if (number := tracking.current_delivery(name)) and tracking.deliveries[number].read is not None:
                return True
            with suppress(SutureError):
                return bool(self._session.engine.columns("source", name) or self._session.roles.stored_source(name))
            return False

        return sorted(filter(exists, self._named))

    def completed(self, ledger: PipelineLedger, tracking: Tracking) -> PipelineLedger:
        """Adds the tables that no step reads, and each table's fingerprint and checksum."""
        tables = {
            name: replace(table, fingerprint=tracking.deliveries[table.delivery].fingerprint)
            for name, table in ledger.sources.items()
        }
        with self._source() as store:
            tables |= self._unused(store, {table.file for table in tables.values()})
            if (
                excluded := self._pipeline.file.exclude_persons
            ) and excluded.source.name in tables.keys() - self._named:
                tables[excluded.source.name] = tables[excluded.source.name].as_list_of_excluded()
            return PipelineLedger({name: self._with_checksum(name, tables[name]) for name in sorted(tables)})

    @contextmanager
    def _source(self) -> Iterator[Store | None]:
        """Yields None if the source is not bound or is not there, which is no fault if no step of this run reads it."""
        with ExitStack() as stack:
            store = None
            with suppress(SutureError):
                store = self._bindings.store("source")
                stack.enter_context(store.listed_once())
            yield store

    def _unused(self, store: Store | None, files_read: Collection[str]) -> dict[str, TableLedger]:
        included = self._count_files(self._pipeline.data.keys() - self._named)
        try:
            stored = self._unused_names(store) if store else None
        except (SutureError, OSError):
            stored = None
        if store is None or stored is None:
            known = {name: table for name, table in self._earlier.items() if table.is_unused}
            return {name: table for name, table in known.items() if name not in self._named} | included
        in_database = {name: table for name, table in stored.items() if store.holder_of(table).is_database}
        counted = self._count_files(stored.keys() - in_database.keys())
        # A step may read a sheet under the name of its workbook.
        files = {name: table for name, table in counted.items() if table.file not in files_read}
        return files | self._count_in_database(store, in_database) | included

    def _unused_names(self, store: Store) -> dict[str, str]:
        """Maps the name that a script would use for each unused table to the name that the store has for it."""
        pipeline, present = self._pipeline, store.tables()
        renamed: dict[str, str] = {}
        for name in {*self._named, *pipeline.sources} - pipeline.data.keys():
            with suppress(SutureError):
                renamed[name] = table_name(pipeline.source_settings(name).stored_as(name, store))
        taken = {*renamed.values(), *pipeline.data}
        taken.update([store.listed_name(name) for name in renamed.values()])
        unused = {name: name for name in present if table_name(name) not in taken}
        read = {renamed.get(name) for name in self._named}
        return unused | {name: stored for name, stored in renamed.items() if stored in present and stored not in read}

    def _count_files(self, names: Collection[str]) -> dict[str, TableLedger]:
        return {name: table for name in names if (table := self._count_file(name))}

    def _count_file(self, name: str) -> TableLedger | None:
        """Returns None for a .txt file that holds a document, such as a letter. Its name may be a patient's."""
        self._session.check_stop()
        try:
            fingerprint = self._versions.fingerprint(name)
            if (earlier := self._unused_before(name, fingerprint)) is not None:
                return earlier
            if source := self._session.roles.stored_source(name, checks_header=False):
                return TableLedger.unused(source.origin, self._rows_in(source), fingerprint)
        except NotATableError as error:
            if (error.problems[0].file or "").lower().endswith(".txt"):
                return None
        except (SutureError, OSError):
            pass
        return TableLedger.unused(name, None)

    def _rows_in(self, source: Source) -> int:
        from suture.readers.formats.parquet import ParquetFile, ParquetParts, row_count

        if isinstance(source, KeyedTable):
            return source.count_rows()
        if isinstance(source, ParquetFile):
            return row_count(source.path)
        if isinstance(source, ParquetParts):
            return sum(row_count(part.path) for part in source.parts)
        return self._session.engine.count_rows(source)

    def _unused_before(self, name: str, fingerprint: str) -> TableLedger | None:
        earlier = self._earlier.get(name)
        return earlier if earlier and earlier.is_unused and fingerprint and earlier.fingerprint == fingerprint else None

    def _count_in_database(self, store: Store, stored: Mapping[str, str]) -> dict[str, TableLedger]:
        # A server's fingerprint can take reading the whole table.
        on_server = {name for name in stored if is_database_url(store.holder_of(stored[name]).location)}
        fingerprints = {name: "" if name in on_server else self._versions.fingerprint(name) for name in stored}
        earlier = {name: self._unused_before(name, fingerprints[name]) for name in stored}
        counts = self._row_counts(store, [stored[name] for name in stored if earlier[name] is None])
        return {
            name: earlier[name] or TableLedger.unused(stored[name], counts.get(stored[name]), fingerprints[name])
            for name in stored
        }

    def _row_counts(self, store: Store, tables: Sequence[str]) -> dict[str, int]:
        """Counts the tables together. If that fails, it halves them to leave out those at fault, such as a bad view."""
        self._session.check_stop()
        try:
            return store.row_counts(tables) if tables else {}
        except SutureError:
            if not (middle := len(tables) // 2):
                return {}
            return self._row_counts(store, tables[:middle]) | self._row_counts(store, tables[middle:])

    def _with_checksum(self, name: str, table: TableLedger) -> TableLedger:
        if (earlier := self._earlier.get(name)) and earlier.fingerprint == table.fingerprint:
            return replace(table, checksum=earlier.checksum)
        checksum, versions = "", self._versions
        with suppress(SutureError, OSError):
            size = sum(file.stat().st_size for file in versions.files(name)) if table.fingerprint else 0
            if 0 < size <= (_MOST_UNUSED_BYTES if table.is_unused else _MOST_BYTES):
                found = versions.checksum(name, self._session.engine.workers)
                # The file may have been replaced since a step read it.
                checksum = found if versions.fingerprint(name) == table.fingerprint else ""
        return replace(table, checksum=checksum)
