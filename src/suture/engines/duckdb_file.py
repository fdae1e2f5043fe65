"""A table in a DuckDB file, as a source of rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import duckdb
import pyarrow as pa

from suture.engines.duckdb import BATCH_ROWS, OFFLINE, Connection, DuckDB
from suture.errors import InputError, Problem
from suture.schema import ReadOptions


@contextmanager
def reading(path: Path) -> Iterator[Connection]:
    try:
        with duckdb.connect(path, read_only=True, config={**OFFLINE}) as connection:
            yield connection
    except duckdb.Error as error:
        raise InputError(Problem(f"cannot be read: {str(error).splitlines()[0]}", str(path))) from None


def table_names(path: Path) -> list[str]:
    with reading(path) as connection:
        return [name for (name,) in connection.execute("SHOW TABLES").fetchall()]


def drop_tables(path: Path, tables: Sequence[str]) -> None:
    with duckdb.connect(path, config={**OFFLINE}) as connection:
        for table in tables:
            connection.execute(f"DROP TABLE IF EXISTS {DuckDB.dialect.quote(table)}")


class DuckDBTable:
    """A row's line is its position in the table, from 1."""

    sample: Sequence[Sequence[str]] = ()
    size = position = 0

    def __init__(self, path: Path, table: str) -> None:
        self._path, self._table = path, DuckDB.dialect.quote(table)
        self.origin, self.options = f"{path.name}, table {table}", ReadOptions()
        with reading(path) as connection:
            self.columns = connection.sql(f"SELECT * FROM {self._table}").columns

    def read(self, columns: Sequence[int]) -> Iterator[pa.RecordBatch]:
        cells = "".join(f", CAST({DuckDB.dialect.quote(self.columns[n])} AS VARCHAR) AS c{n}" for n in columns)
        query = f"SELECT row_number() OVER () AS line, CAST(NULL AS SMALLINT) AS fault{cells} FROM {self._table}"
        with reading(self._path) as connection:
            yield from connection.sql(query).to_arrow_reader(BATCH_ROWS)
