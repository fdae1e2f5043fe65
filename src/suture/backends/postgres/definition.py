"""Plans the columns that a published table will have, and checks that the staging rows fit them."""

import re
import sys
from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from suture.backends.engine import Engine
from suture.backends.postgres import catalog
from suture.backends.postgres.catalog import ServerColumn
from suture.backends.postgres.dialect import PostgresDialect
from suture.backends.postgres.session import PostgresConnection
from suture.core.errors import Problem, listed
from suture.core.schema import FLOAT_DIGITS, Column
from suture.core.sql import Dialect, case

Ownership = Literal["made", "filled", "kept"]

_SQL = PostgresDialect()
_LONGEST_NAME = 63
# The server will neither drop nor retype a column that a view, a policy, a trigger or another column uses.
_USERS = """
    SELECT DISTINCT lower(attname), coalesce(
        (SELECT 'the view ' || ev_class::regclass FROM pg_rewrite r
        WHERE classid = 'pg_rewrite'::regclass AND r.oid = objid AND rulename = '_RETURN'),
        pg_describe_object(classid, objid, objsubid))
    FROM pg_depend JOIN pg_attribute ON attrelid = refobjid AND attnum = refobjsubid
    WHERE refclassid = 'pg_class'::regclass AND refobjid = to_regclass($1) AND deptype = 'n'
        AND classid <> 'pg_constraint'::regclass ORDER BY 1, 2"""
_A_NULL = "SELECT 1 FROM {} WHERE {} IS NULL LIMIT 1"
_IS_OWNER = "SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = to_regclass($1)"


class TableDefinition:
    """Plans a change of columns. `before` and `after` hold them by lower-case name."""

    def __init__(
        self, session: PostgresConnection, table: str, staged_columns: Sequence[ServerColumn], ownership: Ownership
    ) -> None:
        """A table that Suture "made" takes the staging columns. A site's table that Suture "filled" is not altered.

        A "kept" table gains columns, and follows a change of type where the server allows it.
        """
        self._session, self._table, self._ownership = session, table, ownership
        self.before = {stored.column.name.lower(): stored for stored in catalog.columns_of(session, table)}
        self._users: dict[str, list[str]] = {}
        for column, user in session.fetch(_USERS, table) if self.before else ():
            self._users.setdefault(column, []).append(user)
        wanted = {stored.column.name: stored for stored in staged_columns}
        self.retyped = [n for n, new in wanted.items() if n in self.before and self._changes_type(self.before[n], new)]
        same = {
            n: old for n, old in self.before.items() if n not in self.retyped and (n in wanted or ownership != "made")
        }
        self.after = wanted | same
        for name in self.retyped:
            old, new = self.before[name], wanted[name]
            column = new.column._replace(name=old.column.name, required=old.column.required)
            self.after[name] = old._replace(column=column, base=new.base, declared=new.declared)

    def _changes_type(self, old: ServerColumn, new: ServerColumn) -> bool:
        """Whether the published column should change to the type of the staging column."""
        if self._ownership == "made":
            is_alike = self._session.value("SELECT $1::regtype = $2::regtype", old.declared, new.declared)
            return not is_alike or (old.column.length, old.column.scale) != (new.column.length, new.column.scale)
        # The staging column began as Suture's nearest type. For a NUMERIC with no limit, that depends on its values.
        if self._ownership != "kept" or _shape(old.column) == _shape(new.column) or old.is_unlimited:
            return False
        # Numbers and times can be checked against the old type, but text would be parsed: 007 as 7.
        is_free = old.column.name.lower() not in self._users and bool(self._session.value(_IS_OWNER, self._table))
        return is_free or new.column.type == "text"

    def allow_nulls(self, name: str) -> None:
        """Plans to drop NOT NULL from a column."""
        self.after[name] = self.after[name]._replace(column=self.after[name].column._replace(required=False))

    def without_nulls(self) -> dict[str, bool]:
        """Says, for each column of a kept table that has a default, whether it is free of nulls."""
        return {
            name: old.column.required or not self._session.fetch(_A_NULL.format(self._table, old.name))
            for name, old in self.before.items()
            if self._ownership == "kept" and old.has_default
        }

    def problems(self, name: str) -> Iterator[Problem]:
        for long in (n for n in (name, *self.after) if len(n.encode()) > _LONGEST_NAME):
            what = f"the name '{long}' is longer than the {_LONGEST_NAME} bytes that PostgreSQL keeps"
            yield Problem(what, f"target.{name}", advice="Shorten it.")
        if self.before and self._session.value("SELECT row_security_active($1)", self._table):
            what = "row security applies to this login, so it may not see or replace every row"
            advice = "Use the table's owner, with no FORCE ROW LEVEL SECURITY, or a login with BYPASSRLS."
            yield Problem(what, f"target.{name}", advice=advice)
        for column, users in self._users.items():
            if column in self.retyped or column not in self.after:
                change = f"become {self.after[column].declared}" if column in self.after else "be dropped"
                what = f"it cannot {change} while it is used by {listed(users)}"
                advice = "Drop what uses the column, resume the run, and then create it again."
                yield Problem(what, f"target.{name}", place=f"column {column}", advice=advice)

    def create(self) -> None:
        columns = ", ".join(f"{stored.name} {stored.declared}" for stored in self.after.values())
        self._session.run(f"CREATE TABLE {self._table} ({columns})")

    def alter(self) -> None:
        """Applies the changes, keeping the columns' order, indexes and grants. A new type needs an empty table."""
        changes = [f"DROP {old.name}" for name, old in self.before.items() if name not in self.after]
        changes += [f"ADD {new.name} {new.declared}" for name, new in self.after.items() if name not in self.before]
        changes += [f"ALTER {self.after[n].name} TYPE {self.after[n].declared} USING NULL" for n in self.retyped]
        required = (name for name, old in self.before.items() if old.column.required and name in self.after)
        changes += [f"ALTER {self.after[n].name} DROP NOT NULL" for n in required if not self.after[n].column.required]
        if changes and self._ownership != "filled":
            self._session.run(f"ALTER TABLE {self._table} {', '.join(changes)}")


def to_store(column: Column, staged: ServerColumn | None, *, required: bool) -> ServerColumn:
    """Describes a column as it will be published. `staged` is its definition, if it is staged in this database."""
    plain = column._replace(length=None) if column.type == "text" else column
    # A type that a script created is dropped with the staging schema, so it cannot be published.
    made = staged if staged and "." not in staged.declared else ServerColumn(plain, "", _SQL.column_type(plain))
    return ServerColumn(made.column._replace(name=column.name.lower(), required=required), made.base, made.declared)


def _shape(column: Column) -> tuple[object, ...]:
    return (column.type, column.length, column.scale) if column.type == "decimal" else (column.type,)


_BITS = {"int2": 15, "int4": 31}
_NUMBERS = ("integer", "float", "decimal")
_MOST_AGGREGATES = 100
_FIX = "Fix the mapping, or change the column."
_STATE_DIGITS = "State the column's digits, as in NUMERIC(20) or NUMERIC(38, 18), or make it DOUBLE PRECISION."


class _Test(NamedTuple):
    column: str
    condition: str
    what: str
    advice: str = _FIX


class FitCheck:
    """Finds the values of a staging table that PostgreSQL would refuse or alter."""

    def __init__(self, engine: Engine, name: str, columns: Sequence[Column], definition: TableDefinition) -> None:
        self._engine, self._name, self._table = engine, name, engine.table("target", name)
        self._sql, self._stored, self._is_full = engine.dialect, definition.after, definition.without_nulls()
        self.rows, *counts = self._aggregate(["count(*)", *(f"count({self._sql.quote(c.name)})" for c in columns)])
        self._filled = {column.name.lower(): count for column, count in zip(columns, counts, strict=True)}
        self.sent = [column for column in columns if self._is_sent(column.name.lower())]
        self.numbered = [column for column in self.sent if self._is_numbered(column.name.lower())]
        """The columns whose missing values the server must generate, as it does for a serial number."""

    def _is_sent(self, name: str) -> bool:
        """Leaves out a column that is all null, so that its default applies, unless the kept table had nulls there."""
        return bool(self._filled[name] or not self._is_full.get(name, True)) and not self._stored[name].is_generated

    def _is_numbered(self, name: str) -> bool:
        stored = self._stored[name]
        lacks_values = self._filled[name] < self.rows and self._is_full.get(name, stored.column.required)
        return lacks_values and stored.has_default and not stored.constant_default

    def _aggregate(self, aggregates: Sequence[str]) -> list[int]:
        groups = (aggregates[n : n + _MOST_AGGREGATES] for n in range(0, len(aggregates), _MOST_AGGREGATES))
        return [n for g in groups for n in self._engine.fetch(f"SELECT {', '.join(g)} FROM {self._table}")[0]]

    def _problem(self, columns: str, count: int, what: str, advice: str = _FIX) -> Problem:
        rows = f"{count:,} row{'s have' if count > 1 else ' has'}"
        return Problem(f"{rows} {what}", f"target.{self._name}", place=f"column {columns}", advice=advice)

    def _maybe_rounded(self, as_meant: Collection[str]) -> Iterator[_Test]:
        """Tests for long ids that may have been rounded, since a NUMERIC with no limit is staged as a float."""
        for column in self.sent:
            name = column.name.lower()
            if column.type == "float" and self._stored[name].is_unlimited and name not in as_meant:
                size = f"abs({self._sql.quote(column.name)})"
                what = "a number of over 15 digits, which may have been rounded on its way to a NUMERIC with no limit"
                yield _Test(column.name, f"{size} >= {2**53} AND {size} <= {sys.float_info.max}", what, _STATE_DIGITS)

    def _too_few_places(self, floats: Collection[str]) -> Iterator[Problem]:
        """Reports a kept NUMERIC that had to be staged as a decimal with too few places for new values."""
        for column in self.sent:
            name = column.name.lower()
            is_coarse = column.type == "decimal" and column.scale < FLOAT_DIGITS
            if is_coarse and name in floats and self._stored[name].is_unlimited:
                what = f"it has numbers too long for a float, so added ones would be rounded to {column.scale} places"
                yield Problem(what, f"target.{self._name}", place=f"column {name}", advice=_STATE_DIGITS)

    def problems(
        self, keys: Sequence[Sequence[str]], floats: Collection[str], exact: Collection[str]
    ) -> Iterator[Problem]:
        """Yields each way in which the staging rows do not fit the published table.

        `floats` names the columns that are floats in the CDM, and `exact` those staged without rounding.
        """
        yield from self._too_few_places(floats)
        tests = [test for c in self.sent for test in _tests(self._sql, c, self._stored[c.name.lower()])]
        tests += self._maybe_rounded([*floats, *exact])
        counts = self._aggregate([f"count({case((test.condition, 1))})" for test in tests])
        yield from (self._problem(t.column, n, t.what, t.advice) for t, n in zip(tests, counts, strict=True) if n)
        for name, stored in self._stored.items():
            filled = self._filled.get(name, 0)
            is_supplied = stored.has_default and not (filled and stored.constant_default)
            if stored.column.required and filled < self.rows and not is_supplied:
                yield self._problem(name, self.rows - filled, "no value, and one is required")
        for key in (key for key in keys if all(self._filled.get(name.lower()) for name in key)):
            names = [self._sql.quote(name) for name in key]
            whole = " AND ".join(f"{name} IS NOT NULL" for name in names)
            groups = f"SELECT count(*) AS n FROM {self._table} WHERE {whole} GROUP BY {', '.join(names)}"
            if repeated := self._engine.fetch(f"SELECT sum(n) FROM ({groups} HAVING count(*) > 1) g")[0][0]:
                advice = "Give each row a different key."
                yield self._problem(", ".join(key), repeated, "the same key as another", advice)


def _changes_as_real(sql: Dialect, number: str) -> str:
    """A number fits a REAL if it keeps every digit that it has. So 0.1 fits, although no REAL is exactly 0.1."""
    size, real = f"abs({number})", sql.cast(f"CAST({number} AS REAL)", "float")
    fits = [f"{number} = {real}"]
    for digits in range(6, 10):
        unit = f"power(10, floor(log10({size})) - {digits - 1})"
        has_no_more = f"abs({number} / {unit} - round({number} / {unit})) < 1e-5"
        fits.append(f"{has_no_more} AND abs({number} - {real}) / {unit} < 0.50001")
    return case(
        (f"{size} < 1.2e-38", f"{size} > 0 AND {size} < 1e-45"),
        (f"{size} <= 3.4028235e38", f"NOT ({' OR '.join(fits)})"),
        (f"{size} <= {sys.float_info.max}", "TRUE"),
    )


def _tests(sql: Dialect, column: Column, stored: ServerColumn) -> Iterator[_Test]:
    name, value, published = column.name, sql.quote(column.name), stored.column
    text = sql.cast(value, "text")
    if column.type == "text" and (has_nul := sql.has_nul(text)):
        yield _Test(name, has_nul, "a NUL character, which PostgreSQL cannot store", "Remove it from the source.")
    if published.type == "text" and published.length:
        advice = "Widen the column, or shorten the text; for rules, with --fit-lengths or `fit_lengths: true`."
        yield _Test(name, f"length({text}) > {published.length}", f"text too long for {stored.declared}", advice)
    if (column.type, published.type) == ("datetime", "date"):
        yield _Test(name, f"{value} <> {sql.cast(value, 'date')}", "a time of day, which a date would lose")
    if column.type == "datetime" and (places := re.match(r"timestamp\((\d)\)", stored.declared)):
        # No engine writes zeros at the end of a fraction.
        is_finer = f"{text} LIKE '%.{'_' * (int(places[1]) + 1)}%'"
        yield _Test(name, is_finer, f"a finer fraction of a second than {stored.declared} keeps")
    if column.type in _NUMBERS and stored.base == "float4":
        advice = "Make the column DOUBLE PRECISION, or round the values in a script."
        yield _Test(name, _changes_as_real(sql, sql.cast(value, "float")), "a number that real would round", advice)
    if column.type in _NUMBERS:
        limit = 2 ** _BITS[stored.base] if stored.base in _BITS else None
        if published.type == "decimal" and published.length:
            limit = 10 ** (published.length - published.scale)
        if limit and (column.length, column.scale) != (published.length or 0, published.scale):
            too_large = f"{sql.cast(value, 'float')} >= {limit} OR {sql.cast(value, 'float')} < -{limit}"
            yield _Test(name, too_large, f"a number too large for {stored.declared}")
        if (column.type == "float" or column.scale > published.scale) and published.type in ("integer", "decimal"):
            exact = value if column.type == "decimal" else f"CAST({text} AS DECIMAL(38, 18))"
            can_tell = "TRUE" if column.type == "decimal" else f"abs({value}) < 1e19"
            differs = case((can_tell, f"{exact} <> round({exact}, {published.scale})"))
            yield _Test(name, differs, f"more decimal places than {stored.declared} keeps")
