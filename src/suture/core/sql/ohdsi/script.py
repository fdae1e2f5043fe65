"""A whole script in OHDSI SQL."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

from suture.core.errors import Problem, ScriptError
from suture.core.sql import Dialect
from suture.core.sql.ohdsi import queries, statements
from suture.core.sql.ohdsi.expressions import Expressions
from suture.core.sql.ohdsi.markup import Parameters, chosen_pieces
from suture.core.sql.ohdsi.tokens import Token, comments_by_line, flat, grouped, tokens_in, written
from suture.core.sql.ohdsi.values import Target

_SEMICOLON = Token("symbol", ";", space="")


def translate(text: str, values: Mapping[str, object], dialect: Dialect, file: str | None = None) -> str:
    """Returns OHDSI SQL in an engine's dialect, line for line. `values` are those of its `@` parameters.

    Raises a ScriptError, which names `file` and the line, for whatever cannot be translated faithfully.
    """
    return OhdsiScript(text, values, dialect, file).translated().text


class Translation(NamedTuple):
    text: str
    unclear_columns: Mapping[str, Collection[str]]
    """For the tables that this script and earlier ones made, the columns that may be integers only on SQL Server."""


class OhdsiScript:
    """A script that has been read, so that its `#temp` tables are known before it is translated."""

    def __init__(self, text: str, values: Mapping[str, object], dialect: Dialect, file: str | None = None) -> None:
        if (target := Target.of(dialect)) is None:
            what = f"OHDSI SQL cannot be translated for the engine '{dialect.name}'"
            raise ScriptError(Problem(what, file, advice="Set `engine:` to duckdb or postgres."))
        self._file, self._target, self._line_count = file, target, text.count("\n") + 1
        self._problems: list[Problem] = []
        self._statements: list[statements.Statement] = []
        tokens: list[Token] = []
        with self._collecting_problems(None):
            parameters = Parameters(text, values)
            tokens = list(tokens_in(chosen_pieces(text, parameters), parameters))
        self._comments = comments_by_line(token for token in tokens if token.kind == "comment")
        code = _without_dbo([token for token in tokens if token.kind != "comment"])
        for statement in (list(part) for is_end, part in groupby(code, lambda token: token.key == ";") if not is_end):
            with self._collecting_problems(statement[0].line):
                self._statements += statements.rewritten(grouped(statement), dialect)
        self.temp_tables_needed: set[str] = set()
        """The `#temp` tables that it expects an earlier script to have left."""
        self.temp_tables: set[str] = set()
        """All those that it names."""
        for each in self._statements:
            self.temp_tables_needed |= each.temp_tables_needed - self.temp_tables
            self.temp_tables |= {*each.temp_tables_needed, *filter(None, [each.temp_table])}

    @contextmanager
    def _collecting_problems(self, line: int | None) -> Iterator[None]:
        try:
            yield
        except ScriptError as error:
            self._problems += error.problems
        except RecursionError:
            self._problems.append(Problem("this is nested too deeply to translate", line=line, advice="Split it up."))

    def translated(
        self, needed_later: Collection[str] | None = None, earlier: Translation | None = None
    ) -> Translation:
        """Returns the script in the engine's dialect. In a pipeline, give the `#temp` tables that later scripts need.

        A temporary table ends with its step, and would not outlast a pause. So one that passes from script to script
        is a table in staging, which the last script that needs it drops. `earlier` is the translation of the script
        before this one.
        """
        shared = set() if needed_later is None else self.temp_tables_needed.union(needed_later)
        unclear = dict(earlier.unclear_columns) if earlier else {}
        named = {token.name for statement in self._statements for token in flat(statement.nodes)} if unclear else set()
        expressions = Expressions(self._target, set[str]().union(*(unclear[name] for name in named & unclear.keys())))
        existing, tokens = set(self.temp_tables_needed), list[Token]()
        for statement in self._statements:
            table = statement.temp_table
            if table and statement.action == "drop" and table not in existing and statement.is_conditional:
                # There is nothing to drop, and the statement would count as one that writes to the target.
                continue
            if table:
                (existing.add if statement.action == "create" else existing.discard)(table)
            with self._collecting_problems(statement.nodes[0].line):
                nodes = queries.rewritten(statement.in_script(shared), self._target)
                tokens += [*expressions.translated(nodes).tokens, _SEMICOLON]
        if problems := [*self._problems, *expressions.unclear_divisions()]:
            raise ScriptError(*(p._replace(file=self._file) for p in sorted(problems, key=lambda p: p.line or 0)))
        for table in sorted((existing & shared).difference(needed_later or ())):
            tokens += [Token("sql", f"DROP TABLE IF EXISTS {self._target.sql.quote(table)}"), _SEMICOLON]
        if columns := expressions.unclear_columns():
            made = filter(None, (statement.table_with_inferred_types for statement in self._statements))
            unclear |= dict.fromkeys(made, columns)
        return Translation(written(tokens, self._comments, self._line_count), unclear)


def _without_dbo(tokens: list[Token]) -> list[Token]:
    """Removes SQL Server's default schema from names such as `target.dbo.person` and `dbo.person`."""
    kept: list[Token] = []
    for token in tokens:
        if len(kept) > 1 and kept[-1].key == "." and kept[-2].kind != "string" and kept[-2].name == "dbo":
            token = token._replace(space=kept[-2].space)
            del kept[-2:]
        kept.append(token)
    return kept
