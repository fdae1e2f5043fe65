"""A user's statement as text that can be cut, added to and run in pieces."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import cached_property
from itertools import pairwise
from typing import Self

import sqlglot
from sqlglot import exp

from suture.backends.engine import Engine
from suture.core.errors import ScriptError
from suture.core.origins import HIDDEN, Fate, Place
from suture.core.plan import Row, Statement
from suture.core.schema import ROLES
from suture.core.sql.names import parts_of, resolve, span, spliced
from suture.core.sql.outline import Nodes, nodes_of
from suture.core.sql.script import parameters_in
from suture.core.sql.tokens import tokens_of


class CannotFollowError(Exception):
    """A statement's rows cannot be followed. The message gives the reason, as in "it has ..."."""


class StatementText:
    def __init__(self, statement: Statement, engine: Engine) -> None:
        self.statement, self.engine, self.sql = statement, engine, engine.dialect
        self.nodes = nodes_of(tokens_of(statement.text, self._tokenizer) if statement.text else [])
        self._replaced: dict[tuple[int, int], str] = {}

    @cached_property
    def _tokenizer(self) -> sqlglot.Tokenizer:
        return sqlglot.Dialect.get_or_raise(self.sql.name).tokenizer()

    def copy(self) -> Self:
        twin = copy(self)
        twin._replaced = dict(self._replaced)
        return twin

    def replace(self, nodes: Nodes, text: str) -> None:
        """From now on, gives this text for these nodes, wherever a piece includes them all."""
        self._replaced[nodes[0].start, nodes[-1].end] = text

    def of(self, nodes: Nodes) -> str:
        return self.between(nodes[0].start, nodes[-1].end) if nodes else ""

    def between(self, start: int, end: int) -> str:
        within = sorted((a, -b) for a, b in self._replaced if start <= a and b <= end)
        splices = ((a - start, -b - start, self._replaced[a, -b]) for a, b in within)
        return spliced(self.statement.text[start:end], splices)

    @property
    def whole(self) -> str:
        return self.between(0, len(self.statement.text))

    def place(self, nodes: Nodes, clause: str, fate: Fate | None = None) -> Place:
        line = self.statement.line + self.statement.text.count("\n", 0, nodes[0].start)
        return Place(None, self.statement.file, line, clause, fate)

    def as_statement(self, text: str) -> Statement:
        """Returns the text with the parameters that it uses, since an engine refuses any others."""
        given = self.statement.parameters
        used = {name for name, _, _ in parameters_in(tokens_of(text, self._tokenizer), text)} if given else ()
        return self.statement._replace(text=text, parameters={name: given[name] for name in given if name in used})

    def run(self, text: str) -> int | None:
        return self.engine.execute(self.as_statement(text))

    def run_beside(self, text: str) -> int | None:
        """Runs SQL that repeats pieces of the statement, without using up a sequence's numbers."""
        return self.run(self._without_sequences(text))

    def answer(self, query: str) -> list[Row]:
        return self.engine.answer(self.as_statement(self._without_sequences(query)))

    def _without_sequences(self, text: str) -> str:
        calls = pairwise(tokens_of(text, self._tokenizer)) if "nextval" in text.lower() else ()
        names = (name for name, then in calls if (name.text.lower(), then.text) == ("nextval", "("))
        return spliced(text, ((name.start, name.end + 1, "length") for name in names))

    def columns(self, query: str) -> list[str] | None:
        """Returns the names of a query's columns without running it, or None if the engine does not accept it."""
        try:
            return self.engine.describe(self.as_statement(f"SELECT * FROM ({query}) q"))
        except ScriptError as error:
            if not error.is_about_sql:
                raise
            return None

    def hide_columns(self, tree: exp.Expr, columns_of: Callable[[Sequence[str]], Sequence[str] | None]) -> None:
        """Keeps the hidden columns from any part of the statement that takes all of a table's columns.

        `columns_of` gives the columns to which the table of a name must be limited, if it must.
        """
        for table in exposed_tables(tree):
            if names := columns_of(parts_of(table)):
                start, end = span(table.parts[0], table.this)
                visible = ", ".join(self.sql.quote(name) for name in names if name not in HIDDEN)
                alias = "" if table.alias else f" AS {self.between(*span(table.this, table.this))}"
                self._replaced[start, end] = f"(SELECT {visible} FROM {self.statement.text[start:end]}){alias}"
        if self._replaced:
            self.shorten_qualifiers(tree)

    def shorten_qualifiers(self, tree: exp.Expr) -> None:
        """Turns `source.people.id` into `people.id`, since that table may be replaced by a subquery."""
        for column in tree.find_all(exp.Column):
            if column.db and column.parts[0].name.lower() in ROLES:
                self._replaced[column.parts[0].meta["start"], column.args["table"].meta["start"]] = ""


def exposed_tables(tree: exp.Expr) -> Iterator[exp.Table]:
    """Yields each table that is read in a way that would show a column which the statement does not name."""
    whole_rows = {(column.table if column.is_star else column.name).lower() for column in tree.find_all(exp.Column)}
    takes_all = {id(node.parent_select) for node in tree.walk() if _takes_all_columns(node)}
    for table in filter(parts_of, tree.find_all(exp.Table)):
        is_read = isinstance(table.parent, exp.From | exp.Join | exp.Subquery) or table.arg_key == "using"
        is_whole = id(table.parent_select) in takes_all or table.alias_or_name.lower() in whole_rows
        is_summarised = isinstance(table.parent, exp.Pivot | exp.Summarize | exp.Describe)
        if (is_summarised or (is_read and is_whole)) and resolve(table).place != "cte":
            yield table


def _takes_all_columns(node: exp.Expr) -> bool:
    if isinstance(node, exp.Star):
        is_unread = node.parent_select is not None and isinstance(node.parent_select.parent, exp.Exists)
        return not (isinstance(node.parent, exp.Count | exp.Column) or is_unread)
    is_natural = isinstance(node, exp.Join) and node.method == "NATURAL"
    return is_natural or isinstance(node, exp.Columns | exp.Pivot | exp.PositionalColumn | exp.Merge)
