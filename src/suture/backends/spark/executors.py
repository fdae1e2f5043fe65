"""Runs Python on Spark's executors, for all work that touches the rows of a file, a database or a bucket.

Jobs may hold passwords. Spark sends tasks unencrypted, and may spill or log them. So each is
split into two shares that alone are random bytes. One goes with the task, and one through the private work folder.
"""

import operator
import os
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from functools import partial
from pathlib import Path
from secrets import token_bytes, token_hex
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import pyarrow as pa
from pyspark import cloudpickle
from pyspark.sql import DataFrame

from suture.backends.engine import T, Workers, rows_in
from suture.backends.spark.queries import CatalogTable, spark_schema
from suture.backends.spark.session import SparkConnection, packing, translating
from suture.core.errors import EngineError, Problem, SutureError
from suture.core.files import nearest_folder, replacing
from suture.core.package import VERSION
from suture.core.schema import Source, source_schema
from suture.readers.formats.parquet import ParquetParts, write_part
from suture.readers.pieces import Piece, cut, rewrapped
from suture.readers.table import FileTable, TypedTable, innermost

# libpq and the S3 client take logins from these.
_LOGIN_VARIABLES = ("PG", "AWS_")


class SplitValue(NamedTuple):
    share: bytes
    file: Path
    """The file that holds the other share."""

    @classmethod
    def of(cls, value: object, folder: Path) -> "SplitValue":
        plain = cloudpickle.dumps(value)  # type: ignore[no-untyped-call]
        pad, file = token_bytes(len(plain)), folder / f"{token_hex(8)}.share"
        file.touch(0o600, exist_ok=False)
        file.write_bytes(pad)
        return cls(_combined(plain, pad), file)

    def opened(self) -> Any:
        return pickle.loads(_combined(self.share, self.file.read_bytes()))


def _combined(first: bytes, second: bytes) -> bytes:
    return (int.from_bytes(first) ^ int.from_bytes(second)).to_bytes(len(first))


def logins() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_LOGIN_VARIABLES)}


@contextmanager
def logged_in(variables: dict[str, str]) -> Iterator[None]:
    """Sets login variables on an executor, and removes them afterwards, because its process is reused."""
    before = logins()
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in logins():
            del os.environ[name]
        os.environ.update(before)


_PROBES = 8
_Work = Callable[[Any], Iterator[pa.RecordBatch]]


class Executors(Workers):
    folder: Path

    def __init__(self, session: SparkConnection, folder: Path) -> None:
        self._session, self.folder, self.may_be_remote = session, folder, not session.is_local
        folder.mkdir(0o700, parents=True)
        self._check(folder)

    def check_shared(self, folder: Path) -> None:
        if self.may_be_remote:
            with TemporaryDirectory(prefix=".suture-", dir=nearest_folder(folder)) as probe:
                self._check(Path(probe))

    def _check(self, folder: Path) -> None:
        """Refuses executors that do not share this folder, since rows on other disks would silently be lost."""
        version, schema = VERSION, pa.schema({"usable": pa.bool_()})

        # A closure is pickled with its code, so this runs whatever version of Suture the executor has.
        def asked(_number: int) -> Iterator[pa.RecordBatch]:
            from suture.core import package

            yield pa.record_batch({"usable": [os.access(folder, os.W_OK) and version == package.VERSION]})

        with translating():
            answers = _tasks(self._session, _PROBES, asked, schema).collect() if self.may_be_remote else []
        if not all(usable for (usable,) in answers):
            what = f"an executor cannot write to this folder, or has another version of Suture than {VERSION}"
            advice = "Use a file system that every executor has at the same path. For a temporary folder, set TMPDIR."
            raise EngineError(Problem(what, str(folder.parent), advice=advice))

    def _over(self, items: Sequence[Any], work: _Work, schema: pa.Schema) -> DataFrame:
        """Runs `work` on each item in a separate task, and returns all the batches as one DataFrame."""
        shares = SplitValue.of(logins(), self.folder), SplitValue.of((work, items), self.folder)
        return _tasks(self._session, len(items), partial(_work_on, *shares), schema)

    def each(self, function: Callable[[Any], T], items: Sequence[Any], size: int | None = None) -> list[T]:
        """Calls the function on each item on the executors, and returns the results, which must be small."""
        if size is not None and size < self._session.small_bytes:
            return super().each(function, items)
        with translating():
            rows = self._over(items, partial(_answer, function, self.folder), pa.schema({"a": pa.binary()})).collect()
        answers = []
        for shares in (pickle.loads(answer) for (answer,) in rows):
            answers.append(shares.opened())
            shares.file.unlink()
        if failure := next((answer for answer in answers if isinstance(answer, Exception)), None):
            raise failure
        return answers

    def call(self, job: Callable[[], T], size: int | None = None) -> T:
        return self.each(operator.call, [job], size)[0]  # type: ignore[no-any-return]

    def portable(self, source: Source) -> Source:
        """Copies a catalog table to Parquet, because Python on an executor cannot read the catalog."""
        if not isinstance(table := innermost(source), CatalogTable):
            return source
        with translating():
            return rewrapped(source, table.snapshot(self._session, self.folder / f"snapshot-{token_hex(4)}"))

    def _pieces(self, source: Source) -> list[Piece]:
        if isinstance(table := copy(innermost(source)), FileTable):
            table.path = table.path.absolute()
        return cut(rewrapped(source, table), self._session.piece_bytes, self.each)

    def rows_of(self, source: Source, columns: Sequence[int]) -> DataFrame:
        """Reads the source on the executors, in the layout of `Source.read`."""
        return self._over(self._pieces(source), partial(Piece.read, columns=columns), source_schema(columns))

    def count_rows(self, source: Source) -> int:
        pieces = [piece.source for piece in self._pieces(source)]
        if len(pieces) > 1:
            return sum(self.each(rows_in, pieces))
        return self.call(partial(rows_in, pieces[0]), source.size or None)

    def copy_rows(self, source: Source, columns: Sequence[int], path: Path) -> None:
        """Writes the source to one Parquet file, in the layout of `Source.read`."""
        self.call(partial(_write_rows, source, columns, path))

    def copy_table(self, table: TypedTable, schema: pa.Schema, folder: Path) -> list[Path]:
        """Writes the table as parts with this schema, and returns their paths in order."""
        jobs = [(piece.source, schema, folder / f"{n}.parquet") for n, piece in enumerate(self._pieces(table))]
        self.each(_write, jobs)
        return [path for *_, path in jobs]

    def join_parts(self, table: ParquetParts, path: Path) -> None:
        self.each(_write, [(table, table.schema, path.absolute())])


def _tasks(session: SparkConnection, how_many: int, work: _Work, schema: pa.Schema) -> DataFrame:
    def task(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        with packing():
            for batch in batches:
                for number in batch["id"].to_pylist():
                    yield from work(number)

    return session.spark.range(0, how_many, 1, how_many).mapInArrow(task, spark_schema(schema, ""))


def _work_on(variables: SplitValue, job: SplitValue, number: int) -> Iterator[pa.RecordBatch]:
    with logged_in(variables.opened()):
        work, items = job.opened()
        yield from work(items[number])


def _answer(function: Callable[[Any], object], folder: Path, item: object) -> Iterator[pa.RecordBatch]:
    try:
        answer = function(item)
    except (SutureError, OSError) as error:
        # Return the error as a result, so that it keeps its class and Spark does not retry the task.
        answer = error
    yield pa.record_batch({"a": [pickle.dumps(SplitValue.of(answer, folder))]})


def _write_rows(source: Source, columns: Sequence[int], path: Path) -> None:
    with replacing(path) as attempt:
        write_part(attempt, source_schema(columns), source.read(columns))


def _write(job: tuple[Any, pa.Schema, Path]) -> None:
    table, schema, path = job
    batches = (batch.rename_columns(schema.names) for batch in table.typed_batches(table.schema.names))
    with replacing(path) as attempt:
        write_part(attempt, schema, (_in_microseconds(batch, schema) for batch in batches))


def _in_microseconds(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    cells = zip(batch.columns, schema.types, strict=True)
    arrays = [values.cast(kind, safe=not pa.types.is_timestamp(kind)) for values, kind in cells]
    return pa.record_batch(arrays, schema.names)
