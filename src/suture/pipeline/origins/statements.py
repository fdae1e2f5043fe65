"""Runs each kind of statement so that it writes what it would have written, and origins go with its rows."""

from collections.abc import Callable

from sqlglot import exp

from suture.core.origins import HIDDEN, MAKER, ORIGIN, PARTS, Place
from suture.core.plan import Write
from suture.core.schema import Column
from suture.core.sql.names import Resolved, parts_of
from suture.core.sql.outline import (
    QUERY_WORDS,
    FromItem,
    Node,
    Nodes,
    is_query,
    listed,
    name_length,
    position_of,
    with_clause,
    word_at,
)
from suture.pipeline.origins.drops import Path
from suture.pipeline.origins.following import Caution, FollowedStatement
from suture.pipeline.origins.merging import MergeRewriter, with_subquery_source
from suture.pipeline.origins.reading import QueryReader
from suture.pipeline.origins.stars import qualifier
from suture.pipeline.origins.tables import View, scratch_table
from suture.pipeline.origins.text import CannotFollowError, StatementText
from suture.pipeline.tracking import Contents

_ON_CONFLICT = "ON", "CONFLICT"


class StatementRun(FollowedStatement):
    def run(self) -> int | None:
        tree, tables = self._parsed.tree, self._tables
        if isinstance(tree, exp.Insert) and self._verb == "INSERT":
            rows = self._insert()
        elif isinstance(tree, exp.Create) and tree.kind in ("TABLE", "VIEW"):
            rows = self._create(tree)
        elif isinstance(tree, exp.Merge):
            rows = self._merge()
        elif isinstance(tree, exp.Delete | exp.TruncateTable):
            rows = self._delete()
        else:
            rows = self._other(tree)
        if self._verb in ("CREATE", "DROP", "ALTER"):
            tables.forget_columns()
        if not self._parsed.defines_view_or_macro and self._verb not in ("DROP", "TRUNCATE"):
            self._recorder.look_up(self._reads - self._followed)
        return rows

    def _insert(self) -> int | None:
        body, tables = self._body, self._tables
        start = position_of(body, "INTO", "OVERWRITE") + 1
        opening = {node.word for node in body[:start]}
        rest = body[start + (word_at(body, start) == "TABLE") :]
        name, length = self._subject(rest), name_length(rest)
        first = next((n for n in range(length, len(rest)) if rest[n].word in QUERY_WORDS or is_query(rest[n])), None)
        if first is None or word_at(rest, first - 1) == "DEFAULT":
            return self._execute(self.text)
        conflict = next((n for n, node in enumerate(rest) if (node.word, word_at(rest, n + 1)) == _ON_CONFLICT), None)
        head, query = rest[:first], rest[first : min(conflict or len(rest), position_of(rest, "RETURNING"))]
        columns = next((node for node in head if node.word == "("), None)
        by_name = word_at(head, position_of(head, "BY") + 1) == "NAME"
        contents = tables.contents(name) or self._recorder.new_contents(name)
        if opening & {"OVERWRITE", "REPLACE"}:
            self._drop_all(name, "replaced by INSERT")

        if given := self._columns_without_id(name, columns, query if by_name else (), has_conflict=bool(conflict)):
            return self._insert_with_ids(name, contents, rest[:length], query, columns, given)

        def finish(text: StatementText, has_hidden: bool) -> Place | None:
            if has_hidden:
                tables.add_hidden(name)
            if has_hidden and self._sql.inserts_from_subquery and word_at(query, 0) != "VALUES":
                text.replace(query, f"SELECT * FROM ({text.of(query)}\n)")
            hidden = list(HIDDEN) * has_hidden
            if columns and hidden:
                text.replace([columns], f"({', '.join([text.of(columns.inner), *hidden])})")
            elif not columns and not by_name and tables.has_hidden(name):
                left_out = {*HIDDEN, *tables.engine.generated_columns(name.name)}
                names = [self._sql.quote(each) for each in tables.columns(name) or () if each not in left_out]
                if self._sql.pads_inserts and (given := self._width(query)):
                    names = names[:given]
                last = head[: position_of(head, "OVERRIDING")][-1:]
                text.replace(last, f"{text.of(last)} ({', '.join([*names, *hidden])})")
            if conflict and "UPDATE" in (node.word for node in rest[conflict:]):
                return self._place("ON CONFLICT", rest[conflict:])._replace(fate="loaded")
            if conflict or "OR" in opening:
                return self._place("ON CONFLICT", rest[conflict:] if conflict else ())._replace(fate="filtered")
            return None

        return self._write(name, contents, query, finish, names_matter=by_name)

    def _columns_without_id(
        self, name: Resolved, columns: Node | None, by_name: Nodes, *, has_conflict: bool
    ) -> set[str]:
        """Returns the columns that an INSERT fills, if it leaves the table's id for Suture to give."""
        if (
            name.place != "target"
            or self._caution == Caution.AS_WRITTEN
            or has_conflict
            or not (key := self._ids.key_of(name.name))
        ):
            return set()
        given = (
            {item[0].name for item in listed(columns.inner)}
            if columns
            else set(map(str.lower, self._columns_of(by_name)))
        )
        return set() if key in given else given

    def _insert_with_ids(
        self, name: Resolved, contents: Contents, subject: Nodes, query: Nodes, columns: Node | None, given: set[str]
    ) -> int:
        """Runs the INSERT into an empty copy of its table, from which the rows go on with their ids."""
        tables, engine, copy = self._tables, self._tables.engine, Resolved("target", scratch_table("rows", name.name))
        is_plain = name.name in tables.plain
        if not is_plain:
            tables.add_hidden(name)
        self.text.run(f"DROP TABLE IF EXISTS {tables.in_script(copy)}")
        self.text.run(f"CREATE TABLE {tables.in_script(copy)} AS SELECT * FROM {tables.in_script(name)} LIMIT 0")
        tables.forget_columns()
        tables.add_hidden(copy)
        self.text.replace(subject, tables.in_script(copy))

        def finish(text: StatementText, is_followed: bool) -> None:
            if columns and is_followed:
                text.replace([columns], f"({', '.join([text.of(columns.inner), *HIDDEN])})")

        self._write(name, contents, query, finish, names_matter=not columns, through=copy)
        maker, written = (
            self._maker * PARTS,
            [c for c in engine.columns("target", name.name) or () if c.name.lower() in given],
        )
        values = ", ".join([*(self._sql.quote(column.name) for column in written), ORIGIN, f"{maker} AS {MAKER}"])
        rows = f"SELECT {values} FROM {engine.table('target', copy.name)}"
        written += [Column(each, "integer") for each in HIDDEN]
        count = self._ids.write(Write(name.name, rows, written, "append"), self._maker, is_plain=is_plain)
        engine.discard([copy.name], ())
        return count

    def _columns_of(self, query: Nodes) -> list[str]:
        closed = QueryReader(self.text, self._tables).closed(self._scope, self.text.of(query))
        return (self.text.columns(closed) or []) if query else []

    def _width(self, query: Nodes) -> int:
        if word_at(query, 0) == "VALUES":
            return len(listed(query[1].inner))
        return len(self._columns_of(query))

    def _create(self, tree: exp.Create) -> int | None:
        body, tables = self._body, self._tables
        start = position_of(body, "TABLE", "VIEW") + 1
        rest = body[start + 3 * (word_at(body, start) == "IF") :]
        if tree.find(exp.TemporaryProperty):
            name = Resolved("temp", rest[name_length(rest) - 1].name)
        else:
            name = Resolved("target", self._subject(rest).name)
        if (
            tree.args.get("exists")
            and (name.place == "target" or name.name in tables.temporary)
            and tables.columns(name)
        ):
            return self._execute(self.text)
        query = rest[position_of(rest, "AS") + 1 :]
        if tree.kind == "TABLE" and query and not (word_at(query, len(query) - 2) == "NO" and query[-1].word == "DATA"):
            query = query[:-2] if [node.word for node in query[-2:]] == ["WITH", "DATA"] else query
            return self._write(name, self._recorder.new_contents(name), query, lambda *_: None, names_matter=True)
        rows = self._execute(self.text)
        tables.set_contents(name, None)
        if tree.kind == "VIEW":
            tables.views[name] = View(self._statement, tree, self._recorder.step)
        return rows

    def _drop_all(self, name: Resolved, clause: str, rows: Callable[[str], str] | None = None) -> None:
        """Records the rows that are about to be removed. `rows` selects some of them, given SQL for the origin."""
        if (
            not ((contents := self._tables.contents(name)) and contents.has_origins)
            or self._caution > Caution.NO_REASONS
        ):
            return
        number = self._recorder.number(self._place(clause)._replace(fate="filtered"), contents.node)
        try:
            with self.beside():
                if rows is None:
                    self._recorder.drop_all(self.text, name, number)
                elif self._tables.carrying(name, "").hidden:
                    self._recorder.drop(self.text, rows(ORIGIN), number)
        except CannotFollowError:
            return

    def _delete(self) -> int | None:
        body, text = self._body[: position_of(self._body, "RETURNING")], self.text
        if self._verb == "TRUNCATE":
            for table in listed(body[1 + (word_at(body, 1) == "TABLE") :]):
                self._drop_all(self._subject(table), "TRUNCATE")
            return self._execute(text)
        using, where = position_of(body, "USING", "WHERE"), position_of(body, "WHERE")
        subject = FromItem((), body[2:using], ())

        def rows(origin: str) -> str:
            others = f", {text.of(body[using + 1 : where])}" if using < where else ""
            query = f"SELECT {qualifier(text, subject)}.{origin} FROM {text.of(subject.table)}{others}"
            return QueryReader(text, self._tables).closed(self._scope, f"{query} {text.of(body[where:])}")

        self._drop_all(self._subject(subject.table), "DELETE", rows)
        return self._execute(text)

    def _merge(self) -> int | None:
        rewriter = MergeRewriter(self.text, self._body, self._tables)
        name, tables, recorder = rewriter.name, self._tables, self._recorder
        contents = tables.contents(name) or recorder.new_contents(name)
        tables.set_contents(name, contents)
        into, place, maker = contents.node, self._place("MERGE"), recorder.number(self._place("MERGE"))
        try:
            if name.name in tables.plain:
                raise CannotFollowError("the step has a statement that must see its table exactly as it is")
            tables.restore(name)
            tables.add_hidden(name)
            rewriter.check()
            followed = self.follow(rewriter.query, maker, into)
            text, number = followed.follower.text, maker * PARTS + PARTS - 1
            with self.beside():
                recorder.add_members(text, number, followed.follower.closed(self._scope, rewriter.members(text)))
        except CannotFollowError as error:
            contents.has_origins |= self.give_up(error, into)
            return self._execute(self.text)
        rewriter.rewrite(text, maker * PARTS)
        rows = self._execute(text)
        contents.has_origins |= bool(followed.follower.followed)
        now, members = f"SELECT {ORIGIN} FROM {tables.in_script(name)}", f"FROM {recorder.members}"
        before = Path(f"SELECT {ORIGIN} {members} WHERE merge_number = {number} AND suture_group IS NULL")
        paths = [path.through(place._replace(fate="filtered"), "") for path in (*followed.paths, before)]
        merged = f"SELECT {ORIGIN} {members} WHERE merge_number = {number} AND suture_group IN ({now})"
        self.find_drops(followed._replace(paths=paths), f"{now} UNION ALL {merged}", into)
        return rows

    def _other(self, tree: exp.Expr | None) -> int | None:
        tables, recorder = self._tables, self._recorder
        written = [tables.resolve([name]) for name in self._parsed.writes]
        if isinstance(tree, exp.Drop | exp.Alter | exp.Update):
            subjects = tree.find_all(exp.Table) if isinstance(tree, exp.Drop) else [tree.this]
            written = [tables.resolve(parts) for parts in map(parts_of, subjects) if parts]
        if not isinstance(tree, exp.Drop):
            # A change to a row may change what its stored origin knows it by.
            for name in written:
                tables.restore(name)
        rows = self._execute(self.text)
        if isinstance(tree, exp.Drop):
            for name in written if tree.kind in ("TABLE", "VIEW") else ():
                tables.set_contents(name, None)
                tables.views.pop(name, None)
                if name.place == "temp":
                    del tables.temporary[name.name]
        elif isinstance(tree, exp.Alter) and tree.find(exp.AlterRename) and not tree.find(exp.ToTableProperty):
            old = written[0]
            new = old._replace(name=self._body[-1].name)
            tables.set_contents(new, tables.contents(old))
            tables.set_contents(old, None)
            tables.views |= {new: tables.views.pop(old)} if old in tables.views else {}
        elif self._verb not in ("ALTER", "UPDATE", "COMMENT") and not self._parsed.defines_view_or_macro:
            for name in () if isinstance(tree, exp.Create) else written:
                contents = tables.contents(name) or recorder.new_contents(name)
                contents.has_origins |= self.give_up(CannotFollowError("it cannot be parsed"), contents.node)
                tables.set_contents(name, contents)
        return rows


def in_usual_form(text: StatementText, tree: exp.Expr) -> str:
    """Rewrites SELECT INTO as CREATE TABLE AS, and gives a MERGE a subquery as its source."""
    body = with_clause(text.nodes)[2]
    if isinstance(tree, exp.Merge):
        return with_subquery_source(text, body)
    start = position_of(body, "INTO")
    if not isinstance(tree, exp.Query) or start == len(body):
        return text.whole
    into = body[start : position_of(body, "FROM")]
    words = [node for node in into[1:-1] if node.word in ("TEMP", "TEMPORARY", "UNLOGGED", "TABLE")]
    table = f"{text.of([node for node in words if node.word != 'TABLE'])} TABLE {text.of(into[1 + len(words) :])}"
    text.replace(into, "")
    return f"CREATE {table} AS {text.whole}"
