"""Knows which tables have origins, and adds, fills and stores the hidden columns that hold them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from enum import IntEnum
from hashlib import sha256
from typing import NamedTuple

from sqlglot import exp

from suture.backends.engine import Engine
from suture.core.cdm import Cdm
from suture.core.origins import HIDDEN, MAKER, ORIGIN, group_of, origin_in
from suture.core.plan import Statement, Write
from suture.core.schema import Column, bare
from suture.core.sql import Dialect, case, union_all
from suture.core.sql.names import Resolved, resolve
from suture.pipeline.origins.text import CannotFollowError, StatementText
from suture.pipeline.tracking import Contents, Tracking

GROUP = "suture_group"
ORIGINS_COLUMNS = (
    Column("table_name"),
    *(Column(name, "integer") for name in ("row_id", "maker", "origin", "digest")),
    Column("is_unmapped", "boolean"),
)
"""A group's members are rows of the same table, with no `table_name`, and with the group as their `row_id`.

`digest` shows whether a row that is known by its key still has the values that were written.
"""
MEMBERS_COLUMNS = tuple(Column(name, "integer") for name in ("merge_number", GROUP, ORIGIN))
DROPS_COLUMNS = tuple(Column(name, "integer") for name in ("place", "word", "bits"))
FATES_COLUMNS = (Column("place", "integer"), Column("origin", "integer"))
SCRATCH = "suture_kept_"
"""The names of the tables that a run keeps beside the staged ones, and drops before it publishes, start with this."""


class Status(IntEnum):
    NONE = 0
    """No row comes from a source row."""
    SETTLED = 1
    """The rows will be published, so their source rows are loaded whatever else is done with them."""
    OPEN = 2


class View(NamedTuple):
    statement: Statement
    tree: exp.Expr
    step: str | None


class Carrying(NamedTuple):
    """How to read a table with its origins."""

    relation: str
    hidden: Sequence[str]
    origin: Callable[[str], str]
    """Gives SQL for the origin, from the relation's alias."""


def members_in(origins: str) -> str:
    """Returns a query for the GROUP and ORIGIN of the members that a table of origins has."""
    return f"SELECT row_id AS {GROUP}, origin AS {ORIGIN} FROM {origins} WHERE table_name IS NULL"


def scratch_table(purpose: str, owner: str) -> str:
    return f"{SCRATCH}{purpose}_{sha256(owner.encode()).hexdigest()[:12]}"


EARLIER_ORIGINS = scratch_table("origins", "")
"""The table that has, during a run, the origins that earlier runs published."""


def row_id(sql: Dialect, contents: Contents, columns: Sequence[Column], alias: str = "t") -> str:
    """Returns SQL for the number by which the table of origins knows a row."""
    known = {column.name.lower(): column for column in columns}
    if not contents.is_digest:
        return f"{alias}.{sql.quote(known[contents.identity[0]].name)}"
    # The casts undo what a store may do to a type, so that the published row has the same digest.
    kinds = {name: "float" if column.type == "decimal" else column.type for name, column in known.items()}
    values = {name: f"{alias}.{sql.quote(known[name].name)}" for name in contents.identity}
    # An unsigned or 128-bit integer, such as a hash, may not fit the type that it is cast to.
    values |= {name: f"({value} % {2**62})" for name, value in values.items() if kinds[name] == "integer"}
    return sql.hash([sql.cast(value, kinds[name]) for name, value in values.items()])


def row_digest(sql: Dialect, contents: Contents, columns: Sequence[Column]) -> str:
    """Returns SQL for a short digest of the values of the row `t`. It is null if the row's id is such a digest."""
    if not contents.types or (contents.is_digest and set(contents.identity) == contents.types.keys()):
        return sql.null("integer")
    names = {column.name.lower(): sql.quote(column.name) for column in columns}
    # A float holds a number of any size, and does not depend on how a store keeps it.
    kinds = {name: "float" if kind in ("integer", "decimal") else kind for name, kind in contents.types.items()}
    return f"({sql.hash([sql.cast(f't.{names[name]}', kind) for name, kind in kinds.items()])} & {2**31 - 1})"


class Tables:
    def __init__(self, engine: Engine, cdm: Cdm | None, keys: dict[str, Sequence[str]]) -> None:
        """`keys` has the columns that steps declare to identify the rows of their tables."""
        self.engine, self._sql, self._cdm, self._keys = engine, engine.dialect, cdm, keys
        self.tracking = Tracking()
        self.views: dict[Resolved, View] = {}
        self.macros: dict[str, set[Resolved]] = {}
        """The tables that each macro reads."""
        self.temporary: dict[str, Contents | None] = {}
        self.plain: Collection[str] = ()
        """The tables that must have no hidden columns during this step."""
        self.loses_rows_later: Callable[[str], bool] = lambda _: True
        self._columns: dict[str, list[str] | None] = {}

    def resolve(self, parts: Sequence[str]) -> Resolved:
        return resolve(parts, self.temporary)

    def view(self, name: Resolved) -> View | None:
        return self.views.get(name)

    def contents(self, name: Resolved) -> Contents | None:
        if name.place == "temp":
            return self.temporary[name.name]
        return self.tracking.tables.get(name.name) if name.place == "target" else None

    def set_contents(self, name: Resolved, contents: Contents | None) -> None:
        if name.place == "temp":
            self.temporary[name.name] = contents
        elif contents:
            self.tracking.tables[name.name] = contents
        else:
            self.tracking.tables.pop(name.name, None)

    def node(self, name: Resolved) -> str:
        contents = self.contents(name)
        return contents.node if contents else f"{name.place}.{name.name}"

    def status(self, name: Resolved) -> Status:
        if name.place == "source":
            return Status.OPEN
        if not ((contents := self.contents(name)) and contents.has_origins):
            return Status.NONE
        may_be_staging = self._cdm is not None and name.name not in self._cdm.tables
        if name.place == "temp" or may_be_staging or self.loses_rows_later(name.name):
            return Status.OPEN
        return Status.NONE if name.name in self.plain else Status.SETTLED

    def status_of_call(self, name: str) -> Status:
        return Status.OPEN if Status.OPEN in map(self.status, self.macros.get(name, ())) else Status.NONE

    def is_clinical(self, name: str) -> bool:
        """Whether it is one of the CDM's tables, other than the vocabulary's."""
        return bool(self._cdm and name in self._cdm.tables and self._cdm.tables[name].schema != "vocab")

    # Reading

    def text_of(self, statement: Statement, tree: exp.Expr | None) -> StatementText:
        """Returns a statement's text, changed so that it sees no hidden column."""

        def limited(parts: Sequence[str]) -> list[str] | None:
            name = self.resolve(parts)
            if name.place not in ("target", "temp") or name in self.views or name.name in self.plain:
                return None
            # A view is used later, when its tables may have gained the columns.
            is_view = isinstance(tree, exp.Create) and tree.kind == "VIEW"
            return self.columns(name) if is_view or self.has_hidden(name) else None

        text = StatementText(statement, self.engine)
        if tree:
            text.hide_columns(tree, limited)
        return text

    def in_script(self, name: Resolved) -> str:
        quoted = self._sql.quote(name.name) if name.place == "temp" else self.engine.spelt("target", name.name)
        return quoted if name.place == "temp" else f"target.{quoted}"

    def columns(self, name: Resolved) -> list[str] | None:
        """Returns a table's columns, with the hidden ones, as this transaction sees them."""
        table = self.in_script(name)
        if table not in self._columns:
            self._columns[table] = self.own_text().columns(f"SELECT * FROM {table}")
        return self._columns[table]

    def forget_columns(self) -> None:
        self._columns.clear()

    def own_text(self) -> StatementText:
        """Returns a text through which to run SQL that has nothing of a user's in it."""
        return StatementText(Statement("", "pipeline.yaml", 1, {}), self.engine)

    def has_hidden(self, name: Resolved) -> bool:
        return MAKER in (self.columns(name) or ())

    def carrying(self, name: Resolved, written: str) -> Carrying:
        """`written` is the table's name as the script has it."""
        if name.place == "source":
            delivery, numbered = self.tracking.current_delivery(name.name), self.engine.numbered(name.name)
            if not (delivery and numbered):
                raise CannotFollowError(f"the rows of source.{name.name} cannot be numbered")
            relation, hidden, line = numbered
            return Carrying(relation or written, hidden, lambda alias: origin_in(delivery, line.format(alias)))
        if name.name in self.plain:
            raise CannotFollowError("the step has a statement that cannot be parsed, or reads a macro or a site's view")
        self.restore(name)
        if self.has_hidden(name):
            return Carrying(written, HIDDEN, lambda alias: f"{alias}.{ORIGIN}")
        return Carrying(written, (), lambda _: self._sql.null("integer"))

    def recorded(self, purpose: str, keys: Iterable[str]) -> list[str]:
        """Returns those of these flows' tables of `drops`, `members` or `origins` that exist."""
        present = self.engine.objects("target")
        names = (scratch_table(purpose, key) for key in keys)
        return [self.engine.table("target", name) for name in names if name in present]

    def members(self) -> str | None:
        """Returns a relation of every group's members, or None if there is no group."""
        recorded = self.recorded("members", ["", *self.tracking.flows])
        parts = [f"SELECT {GROUP}, {ORIGIN} FROM {table}" for table in recorded]
        for table in self.recorded("origins", [""]):
            parts.append(members_in(table))
        return f"({union_all(parts)})" if parts else None

    # The hidden columns

    def add_hidden(self, name: Resolved) -> None:
        if self.columns(name) and not self.has_hidden(name):
            for column in HIDDEN:
                self.own_text().run(self._sql.add_column(self.in_script(name), Column(column, "integer")))
            self.forget_columns()

    def restore(self, name: Resolved) -> None:
        """Fills the hidden columns of the rows whose origins are stored, as those of an earlier run are."""
        contents = self.contents(name)
        if not contents or not (stored_in := contents.stored_in) or name.name in self.plain:
            return
        sql, table, run = self._sql, self.in_script(name), self.own_text().run
        columns = self.engine.columns("target", name.name) or ()
        self.add_hidden(name)
        contents.stored_in = None
        if not set(contents.identity) <= {column.name.lower() for column in columns}:
            return
        stored = f"SELECT *, maker AS {MAKER}, origin AS {ORIGIN} FROM {self.in_script(Resolved('target', stored_in))}"
        rows = f"FROM ({stored}) s WHERE table_name = {sql.literal(name.name)}"
        # Rows that are alike in every way cannot be told apart, so each has all of their origins.
        group, is_one = group_of(sql.hash_of_set(ORIGIN)), f"coalesce(min({ORIGIN}) = max({ORIGIN}), TRUE)"
        origin = case((is_one, f"min({ORIGIN})"), otherwise=group)
        found = f"(SELECT row_id, min({MAKER}) AS {MAKER}, {origin} AS {ORIGIN} {rows} GROUP BY row_id) o"
        alike = f"(SELECT row_id AS id, {group} AS g {rows} GROUP BY row_id HAVING NOT {is_one}) a"
        members = f"SELECT 0, a.g, {ORIGIN} FROM {alike} JOIN (SELECT * {rows}) r ON r.row_id = a.id"
        self.engine.create("target", {scratch_table("members", ""): MEMBERS_COLUMNS})
        run(f"INSERT INTO target.{scratch_table('members', '')} {members}")
        same = f"o.row_id = {row_id(sql, contents, columns)} AND t.{MAKER} IS NULL"
        if self.engine.capabilities.changes_rows:
            run(f"UPDATE {table} t SET {ORIGIN} = o.{ORIGIN}, {MAKER} = o.{MAKER} FROM {found} WHERE {same}")
            return
        values = [f"t.{sql.quote(column.name)}" for column in columns]
        values += [f"coalesce(t.{column}, o.{column}) AS {column}" for column in HIDDEN]
        filled = f"target.{scratch_table('filled', name.name)}"
        run(f"DROP TABLE IF EXISTS {filled}")
        run(f"CREATE TABLE {filled} AS SELECT {', '.join(values)} FROM {table} t LEFT JOIN {found} ON {same}")
        run(f"DROP TABLE {table}")
        run(f"ALTER TABLE {filled} RENAME TO {table}")

    def delete(self, name: str, condition: str) -> None:
        """Removes the rows of a staged table that meet a condition, which is written as a script would write it."""
        table, engine = self.in_script(Resolved("target", name)), self.engine
        if engine.capabilities.changes_rows:
            self.own_text().run(f"DELETE FROM {table} WHERE {condition}")
            return
        others = Statement(f"SELECT * FROM {table} WHERE NOT coalesce({condition}, FALSE)", "pipeline.yaml", 1, {})
        engine.write(Write(name, engine.query(others, sees_hidden=True), engine.all_columns("target", name) or ()))

    def store(self, name: str, into: str) -> None:
        """Adds a table's origins to the table `into`, from its hidden columns and from where they were stored."""
        sql, engine, contents = self._sql, self.engine, self.tracking.tables[name]
        columns, table, new = engine.columns("target", name) or (), engine.table("target", name), None
        types = {column.name.lower(): column.type for column in columns}
        if columns and not (contents.stored_in and set(contents.identity) <= types.keys()):
            contents.stored_in = None
            contents.identity, contents.is_digest = self._identity(name, columns)
        if not (keeps_digests := self._has_digests_of(contents, columns)):
            contents.types, contents.engine = types, sql.name
        if self.is_staged_with_hidden(name):
            known = f"{sql.literal(name)} AS table_name, {row_id(sql, contents, columns)} AS row_id"
            unmapped = f"{self._is_unmapped(name, columns)} AS is_unmapped"
            hidden = f"{MAKER} AS maker, {ORIGIN} AS origin, {row_digest(sql, contents, columns)} AS digest"
            new = f"SELECT {known}, {hidden}, {unmapped} FROM {table} t WHERE {MAKER} IS NOT NULL"
            engine.write(Write(into, new, ORIGINS_COLUMNS, "append"))
        if contents.stored_in:
            kept = [column.name for column in ORIGINS_COLUMNS if column.name != "digest"]
            old = f"SELECT {', '.join(kept)}, {'digest' if keeps_digests else sql.null('integer')} AS digest"
            old += f" FROM {engine.table('target', contents.stored_in)} o WHERE table_name = {sql.literal(name)}"
            if new and (not contents.is_digest or name in self._keys):
                old += f" AND NOT EXISTS (SELECT 1 FROM ({new}) n WHERE n.row_id = o.row_id)"
            engine.write(Write(into, old, ORIGINS_COLUMNS, "append"))
        contents.stored_in = into

    def is_staged_with_hidden(self, name: str) -> bool:
        return any(column.name == MAKER for column in self.engine.all_columns("target", name) or ())

    def _has_digests_of(self, contents: Contents, columns: Sequence[Column]) -> bool:
        """Whether the stored digests can still be compared with rows that have these columns.

        There are no columns if the run does not use the table, and so has not staged it.
        """
        types = {column.name.lower(): column.type for column in columns}
        is_comparable = contents.engine == self._sql.name and contents.types.items() <= types.items()
        return bool(contents.stored_in) and (is_comparable or not columns)

    def is_as_stored(self, name: str) -> bool:
        """Whether `store` would only copy the table's stored origins."""
        engine, columns = self.engine, self.engine.columns("target", name) or ()
        new = f"SELECT 1 FROM {engine.table('target', name)} WHERE {MAKER} IS NOT NULL LIMIT 1"
        has_new_rows = self.is_staged_with_hidden(name) and engine.fetch(new)
        return not has_new_rows and self._has_digests_of(self.tracking.tables[name], columns)

    def move_stored(self, name: str, into: str) -> None:
        """Makes the table `into` of a table's stored origins, which are then read from there."""
        engine, contents = self.engine, self.tracking.tables[name]
        stored = engine.table("target", str(contents.stored_in))
        rows = f"SELECT * FROM {stored} WHERE table_name = {self._sql.literal(name)}"
        engine.write(Write(into, rows, ORIGINS_COLUMNS))
        contents.stored_in = into

    def id_column(self, name: str) -> str | None:
        """Returns the column that identifies a row of one of the CDM's tables."""
        model = self._cdm.tables.get(name) if self._cdm else None
        return (model.key or ("person_id" if name == "death" else None)) if model else None

    def _identity(self, name: str, columns: Sequence[Column]) -> tuple[list[str], bool]:
        """A row is known by the CDM's id, or else by its declared key, or else by all of its values."""
        types = {column.name.lower(): column.type for column in columns}
        if (key := self.id_column(name)) and types.get(key) == "integer":
            return [key], False
        declared = set(map(bare, self._keys.get(name, ())))
        return [column for column in types if bare(column) in declared] or list(types), True

    def _is_unmapped(self, name: str, columns: Sequence[Column]) -> str:
        model = self._cdm.tables.get(name) if self._cdm else None
        concept = model.main_concept if model and "person_id" in model.columns else None
        found = [column.name for column in columns if column.name.lower() == concept and column.type == "integer"]
        return f"coalesce(t.{self._sql.quote(found[0])} = 0, FALSE)" if found else "FALSE"
