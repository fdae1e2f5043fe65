"""Remembers which objects and columns the roles have, because listing them takes longer with each table."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import duckdb

from suture.backends.duckdb.connection import Connection
from suture.core.schema import Column, Role, TableName, Type

_TYPES: dict[str, Type] = {
    **dict.fromkeys(
        (f"{u}{size}" for u in ("", "U") for size in ("TINYINT", "SMALLINT", "INTEGER", "BIGINT", "HUGEINT")), "integer"
    ),
    "FLOAT": "float",
    "DOUBLE": "float",
    "DATE": "date",
    "BOOLEAN": "boolean",
}
_BITS = {"TINYINT": 8, "SMALLINT": 16, "INTEGER": 32, "FLOAT": 32}
_LISTED = "database_name = $role AND (schema_name = 'main' OR schema_name = 'suture' AND starts_with({}, 'suture_'))"
_OBJECTS = f"""
    SELECT table_name, 'table' FROM duckdb_tables() WHERE {_LISTED.format("table_name")}
    UNION ALL SELECT view_name, 'view' FROM duckdb_views() WHERE {_LISTED.format("view_name")}
    UNION ALL SELECT sequence_name, 'sequence' FROM duckdb_sequences() WHERE database_name = $role"""


class Catalog:
    """Whatever makes, alters or drops a role's objects must call `add_table` or `forget`. So must a rollback."""

    def __init__(self, connection: Callable[[], AbstractContextManager[Connection]]) -> None:
        self._connection = connection
        self._kinds: dict[Role, dict[str, str]] = {}
        self._columns: dict[Role, dict[str, Sequence[Column]]] = {}
        self.spellings: dict[TableName, str] = {}
        """The letter case of each name that is not ASCII, by role and lower-case name. DuckDB tells Ä from ä."""

    def objects(self, role: Role) -> Mapping[str, str]:
        if role not in self._kinds:
            with self._connection() as connection:
                found = connection.execute(_OBJECTS, {"role": role}).fetchall()
            self.spellings |= {TableName(role, name.lower()): name for name, _ in found if not name.isascii()}
            self._kinds[role] = {name.lower(): kind for name, kind in found}
        return dict(self._kinds[role])

    def has(self, role: Role, name: str) -> bool | None:
        """Whether the object exists. None if the role would have to be listed to tell."""
        return name.lower() in kinds if (kinds := self._kinds.get(role)) is not None else None

    def columns(self, role: Role, table: str) -> Sequence[Column] | None:
        """`table` is the full name in SQL."""
        if table not in (known := self._columns.setdefault(role, {})):
            with self._connection() as connection:
                try:
                    described = connection.execute(f"DESCRIBE {table}").fetchall()
                except duckdb.CatalogException:
                    return None
            known[table] = [_column(name, kind, null == "NO") for name, kind, null, *_ in described]
        return list(known[table])

    def add_table(self, role: Role, name: str) -> None:
        if role in self._kinds:
            self._kinds[role].setdefault(name.lower(), "table")

    def forget(self, role: Role) -> None:
        self._kinds.pop(role, None)
        self._columns.pop(role, None)
        # The columns of the target's views follow from the other roles' tables.
        self._columns.pop("target", None)


def _column(name: str, kind: str, required: bool) -> Column:
    if digits := re.fullmatch(r"DECIMAL\(([0-9]+), ?([0-9]+)\)", kind):
        return Column(name, "decimal", int(digits[1]), required, int(digits[2]))
    nearest: Type = "datetime" if kind.startswith("TIMESTAMP") else _TYPES.get(kind, "text")
    return Column(name, nearest, None, required, bits=_BITS.get(kind, 64))
