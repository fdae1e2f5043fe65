"""SQL Server, MySQL, Oracle and the rest, through SQLAlchemy. They are only ever read."""

from collections.abc import Collection, Sequence
from functools import cached_property
from secrets import token_hex

from suture.address import Address
from suture.engines.other_database import Database, OtherTable
from suture.schema import ReadOptions, Source, table_name
from suture.stores.base import Store


class OtherDatabase(Store):
    def __init__(self, url: str) -> None:
        self.location, self._database, self._stamp = url, Database(Address.parse(url)), token_hex()

    @cached_property
    def _names(self) -> dict[str, str]:
        return {table_name(name): name for name in self._database.names()}

    def tables(self) -> Sequence[str]:
        return list(self._names)

    def open(self, table: str, options: ReadOptions, wanted: Collection[str] = ()) -> Source | None:
        name = self._names.get(table_name(table))
        return OtherTable(self._database, name, options) if name else None

    def stamp(self, table: str) -> str:
        """These servers have no common way to say that a table is unchanged, so it never counts as such."""
        return self._stamp
