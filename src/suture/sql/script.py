"""Users' SQL scripts: their statements, what each reads and writes, and what none may do.

Roles are found in the parsed tree, so the same words in a string, a comment or an alias are left alone.
"""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import cast

import sqlglot
from sqlglot import exp
from sqlglot.tokenizer_core import Token, TokenType

from suture import limits
from suture.errors import Problem, ScriptError, did_you_mean
from suture.schema import ROLES, Effect, Role, TableName

# It logs the text of statements that it only half understands.
logging.getLogger("sqlglot").setLevel(logging.CRITICAL)

_FIRST_WORDS = {
    *("SELECT", "WITH", "FROM", "VALUES", "TABLE", "PIVOT", "UNPIVOT", "("),
    *("INSERT", "UPDATE", "DELETE", "MERGE", "TRUNCATE", "CREATE", "DROP", "ALTER"),
}
_OTHER_COMMANDS = re.compile(
    "ATTACH|DETACH|COPY|EXPORT|IMPORT|INSTALL|LOAD|FORCE|SET|RESET|USE|PRAGMA|CALL|EXPLAIN|PREPARE|EXECUTE|DEALLOCATE|"
    "VACUUM|ANALY[SZ]E|CHECKPOINT|COMMENT|DESC|DESCRIBE|SHOW|SUMMARIZE|GRANT|REVOKE|DO|LOCK|REFRESH|ADD|CACHE|CONNECT"
)
_TRANSACTION = re.compile("BEGIN|START|COMMIT|END|ROLLBACK|ABORT|SAVEPOINT")
_DEFINITION = re.compile(
    r"(?:CREATE|DROP|ALTER) (?:OR REPLACE )?(?:(?:TEMP|TEMPORARY|UNLOGGED|UNIQUE|RECURSIVE) )*"
    r"(TABLE|VIEW|INDEX|SEQUENCE|MACRO|FUNCTION|TYPE)\b"
)
_ROW_MAKERS = {
    "range",
    "generate_series",
    "unnest",
    "explode",
    "repeat",
    "json_each",
    "json_tree",
    "json_array_elements",
}
_LIKE_A_PATH = re.compile(r"[/\\]|\.\w")
_SEQUENCE_FUNCTIONS = ("nextval", "currval", "setval")
_USE_A_ROLE = "Read from source. or vocab., write to target., and bind each role when you run."


@dataclass
class ScriptStatement:
    text: str
    line: int
    tree: exp.Expr | None = None
    """None where the parser does not know the syntax; the engine then has the last word."""
    reads: set[TableName] = field(default_factory=set)
    writes: dict[str, Effect] = field(default_factory=dict)
    """The target's tables, views, sequences and macros, by lower-case name."""
    parameters: list[str] = field(default_factory=list)
    syntax_error: Problem | None = None


class Script:
    """Making one parses the text; `problems` has what it must not do."""

    def __init__(self, text: str, file: str, dialect: str) -> None:
        self.file, self._dialect = file, sqlglot.Dialect.get_or_raise(dialect)
        self.problems: list[Problem] = []
        self._temporary: set[str] = set()
        self._macros: set[str] = set()
        self.statements = [self._statement(piece, line) for piece, line in self._split(text)]

    def _split(self, text: str) -> Iterator[tuple[str, int]]:
        tokenizer = self._dialect.tokenizer()
        try:
            tokens = tokenizer.tokenize(text)
        except sqlglot.errors.TokenError:
            line = tokenizer.tokens[-1].line if tokenizer.tokens else 1
            raise ScriptError(
                Problem("a quote or comment is never closed", self.file, line, advice="Close it.")
            ) from None
        first, last, line, counted = None, 0, 1, 0
        for token in [*tokens, Token(TokenType.SEMICOLON, ";", start=len(text))]:
            if token.token_type != TokenType.SEMICOLON:
                first, last = token.start if first is None else first, token.end
            elif first is not None:
                line, counted = line + text.count("\n", counted, first), first
                yield text[first : last + 1], line
                first = None

    def _statement(self, text: str, line: int) -> ScriptStatement:
        statement = ScriptStatement(text, line)
        tokens = self._dialect.tokenize(text)
        statement.parameters = [name for name, _, _ in _parameters(tokens, text)]
        if not self._is_allowed(statement, tokens):
            return statement
        try:
            tree = self._dialect.parser().parse(tokens, text)[0]
        except sqlglot.ParseError as error:
            at = line + (error.errors[0].get("line") or 1) - 1 if error.errors else line
            statement.syntax_error, tree = (
                Problem("this is not valid SQL", self.file, at, advice="Mend the syntax."),
                None,
            )
        except RecursionError:
            tree = None
        if tree is None or isinstance(tree, exp.Command):
            _mentions(statement, tokens)
        else:
            statement.tree = tree
            self._find_tables(statement, tree)
        return statement

    def _refuse(self, statement: ScriptStatement, what: str, advice: str | None, node: exp.Expr | None = None) -> None:
        lines = [part.meta["line"] for part in node.walk() if "line" in part.meta] if node else []
        self.problems.append(Problem(what, self.file, statement.line + min(lines, default=1) - 1, advice=advice))

    def _is_allowed(self, statement: ScriptStatement, tokens: list[Token]) -> bool:
        opening = " ".join(token.text.upper() for token in tokens[:8])
        word = opening.split(" ")[0]
        depth = deepest = 0
        for token in tokens:
            depth += (token.token_type == TokenType.L_PAREN) - (token.token_type == TokenType.R_PAREN)
            deepest = max(deepest, depth)
        if deepest > limits.SQL_NESTING:
            what = f"brackets are nested deeper than the limit of {limits.SQL_NESTING}"
            self._refuse(statement, what, "Split the statement, or name its parts in WITH.")
        elif _TRANSACTION.fullmatch(word):
            self._refuse(statement, f"{word} is not allowed, since each step is one transaction already", "Remove it.")
        elif _OTHER_COMMANDS.fullmatch(word):
            self._refuse(statement, f"{word} is not allowed in a pipeline's script", _USE_A_ROLE)
        elif word in ("CREATE", "DROP", "ALTER") and not _DEFINITION.match(opening):
            what = f"a script may {word} only tables, views, indexes, sequences, macros and types"
            self._refuse(statement, what, _USE_A_ROLE)
        elif word not in _FIRST_WORDS:
            what = f"no statement starts with '{tokens[0].text}'"
            statement.syntax_error = Problem(what, self.file, statement.line, advice=did_you_mean(word, _FIRST_WORDS))
        else:
            return True
        return False

    def _find_tables(self, statement: ScriptStatement, tree: exp.Expr) -> None:
        written = {id(table): effect for table, effect in _written(tree)}
        named_queries = {cte.alias.lower() for cte in tree.find_all(exp.CTE)}
        if isinstance(tree, exp.Create) and tree.find(exp.TemporaryProperty):
            self._temporary |= {table.name.lower() for table in tree.find_all(exp.Table) if id(table) in written}
        if isinstance(tree, exp.Create) and tree.kind in ("MACRO", "FUNCTION"):
            self._macros |= {table.name.lower() for table in tree.find_all(exp.Table) if id(table) in written}
        for table in tree.find_all(exp.Table):
            effect = written.get(id(table))
            if not isinstance(table.this, exp.Identifier):
                self._check_function(statement, table)
            elif not table.db and table.name.lower() in (
                self._temporary if effect else self._temporary | named_queries
            ):
                continue
            elif (name := self._role_name(statement, table)) and effect and name.role != "target":
                self._refuse(
                    statement, f"{name} cannot be written: only the target can", f"Write to target.{name.name}.", table
                )
            elif name and effect:
                statement.writes[name.name] = effect
            elif name:
                statement.reads.add(name)
        for call in tree.find_all(exp.Anonymous):
            if call.name.lower() in _SEQUENCE_FUNCTIONS and call.expressions:
                statement.writes.setdefault(call.expressions[0].name.lower().removeprefix("target."), "change")
            elif isinstance(call.parent, exp.Lateral):
                self._check_function(statement, call.parent)

    def _role_name(self, statement: ScriptStatement, table: exp.Table) -> TableName | None:
        *qualifiers, name = (part.name.lower() for part in table.parts)
        if not qualifiers and _LIKE_A_PATH.search(name):
            advice = "Bind its folder as the source, and read source.<the file's name>."
            self._refuse(statement, f"'{table.name}' is a path, and scripts know data only by role", advice, table)
        elif qualifiers and (qualifiers[0] not in ROLES or qualifiers[1:] not in ([], ["main"])):
            what = f"'{'.'.join(qualifiers)}' is a real database or schema, and scripts know data only by role"
            self._refuse(statement, what, f"Write source.{name}, target.{name} or vocab.{name}.", table)
        else:
            return TableName(cast(Role, qualifiers[0]) if qualifiers else "target", name)
        return None

    def _check_function(self, statement: ScriptStatement, table: exp.Table | exp.Lateral) -> None:
        call = table.this
        if not isinstance(call, exp.Func) or isinstance(call, exp.GenerateSeries | exp.Explode | exp.Unnest):
            return
        name = (call.name if isinstance(call, exp.Anonymous) else call.sql_name()).lower()
        if name not in _ROW_MAKERS and name not in self._macros:
            advice = "Bind the data as the source, and read source.<table>."
            self._refuse(statement, f"{name}() is not allowed, since scripts know data only by role", advice, table)


def _written(tree: exp.Expr) -> Iterator[tuple[exp.Table, Effect]]:
    """The tables that a statement changes, those in its WITH clause included."""
    kinds = (
        exp.Insert,
        exp.Update,
        exp.Delete,
        exp.Merge,
        exp.Create,
        exp.Drop,
        exp.Alter,
        exp.TruncateTable,
        exp.Into,
    )
    for node in tree.find_all(*kinds, exp.AlterRename):
        if isinstance(node.parent, exp.When):
            continue
        effect: Effect = "change"
        if isinstance(node, exp.Insert):
            effect = "change" if node.args.get("conflict") or node.args.get("alternative") else "add"
        elif isinstance(node, exp.Create) and (node.args.get("exists") or node.kind == "INDEX"):
            effect = "ensure"
        elif isinstance(node, exp.Create | exp.Drop | exp.Into | exp.AlterRename) or node.find(exp.AlterRename):
            effect = "define"
        subjects = [node.this, *(node.expressions if isinstance(node, exp.TruncateTable | exp.Drop) else ())]
        for subject in (*subjects, *(node.args.get("tables") or ())):
            if isinstance(subject, exp.Expr) and (table := subject.find(exp.Table)):
                yield table, effect


def _mentions(statement: ScriptStatement, tokens: list[Token]) -> None:
    """Without a tree, each `role.name` counts as read, and the first name of all but a query as written."""
    words = [token.text.lower() if token.token_type != TokenType.STRING else "" for token in tokens]
    triples = zip(words, words[1:], words[2:], strict=False)
    names = [TableName(role, name) for first, dot, name in triples for role in ROLES if (first, dot) == (role, ".")]
    statement.reads = set(names)
    if words[0] not in ("select", "from", "values", "pivot", "unpivot", "("):
        own = [name.name for name in names if name.role == "target"]
        defined = _DEFINITION.match(" ".join(words).upper())
        if defined and not own:
            own = [word for word in words[defined[0].count(" ") + 1 :] if word not in ("if", "not", "exists")]
        statement.writes = dict.fromkeys(own if words[0] == "with" else own[:1], "define" if defined else "add")


def _parameters(tokens: list[Token], text: str) -> Iterator[tuple[str, int, int]]:
    """Each `$name`, with where it starts and ends."""
    for token, following in pairwise([*tokens, Token(TokenType.SEMICOLON, ";")]):
        if text[token.start] == "$" and token.token_type != TokenType.HEREDOC_STRING:
            if token.end == token.start and following.start == token.end + 1:
                yield following.text, token.start, following.end + 1
            elif token.end > token.start:
                yield text[token.start + 1 : token.end + 1], token.start, token.end + 1
