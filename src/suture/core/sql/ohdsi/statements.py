"""Rewrites SQL Server's statements as the engines write them, and finds what each does to `#temp` tables."""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from suture.core.sql import Dialect
from suture.core.sql.ohdsi.casts import column_cast, read_type
from suture.core.sql.ohdsi.markup import refusal
from suture.core.sql.ohdsi.tokens import (
    Group,
    Node,
    Token,
    comma_separated,
    flat,
    is_name,
    key_at,
    position_of,
    split,
    token_at,
)

_PROCEDURAL = {"BEGIN", "DECLARE", "ELSE", "EXEC", "EXECUTE", "GOTO", "PRINT", "RAISERROR", "RETURN", "THROW", "WHILE"}
_CONSTRAINTS = {"CONSTRAINT", "PRIMARY", "FOREIGN", "UNIQUE", "CHECK"}
_VERBS = ("SELECT", "INSERT", "UPDATE", "DELETE", "MERGE")
_FIRST_WORDS = {*_VERBS, *_PROCEDURAL, "ALTER", "CREATE", "DROP", "IF", "SET", "TRUNCATE", "USE"}
_IF_EXISTS, _IF_NOT_EXISTS = "IF EXISTS", "IF NOT EXISTS"


class Statement(NamedTuple):
    nodes: list[Node]
    action: Literal["create", "drop", "other"] = "other"
    table: Token | None = None
    """The last part of the name of the table that it creates or drops."""
    is_conditional: bool = False
    """It has IF EXISTS or IF NOT EXISTS."""

    @property
    def temp_table(self) -> str | None:
        return self.table.name if self.table and self.table.kind == "temp" else None

    @property
    def temp_tables_needed(self) -> set[str]:
        """The `#temp` tables for which it matters that an earlier statement made them."""
        named = {token.name for token in flat(self.nodes) if token.kind == "temp"}
        starts_afresh = self.action == ("drop" if self.is_conditional else "create")
        return named - {self.temp_table} if starts_afresh else named

    @property
    def table_with_inferred_types(self) -> str | None:
        """The table or view that it makes from a query, or the new name that it gives to a table."""
        nodes = self.nodes
        if key_at(nodes, 0) == "ALTER" and key_at(nodes, len(nodes) - 3) == "RENAME":
            return token_at(nodes, -1).name
        if key_at(nodes, 0) == "CREATE" and (end := position_of(nodes, ["AS"])) < len(nodes):
            return token_at(nodes, position_of(nodes[:end], ["("]) - 1).name
        return None

    def in_script(self, shared: Collection[str]) -> list[Node]:
        """Returns its nodes. A `#temp` table is made as a temporary table, unless it is `shared` between scripts."""
        if self.action == "create" and self.temp_table and self.temp_table not in shared:
            return [self.nodes[0], Token("sql", "TEMP"), *self.nodes[1:]]
        return self.nodes


def rewritten(nodes: list[Node], sql: Dialect) -> list[Statement]:
    """Returns the statements that do what this one does. There are none if the engines have no need of it."""
    opening, line = [key_at(nodes, 0), key_at(nodes, 1)], nodes[0].line
    _refuse_batches(nodes)
    match opening:
        case ["IF", _]:
            return rewritten(_without_if(nodes), sql)
        case ["UPDATE", "STATISTICS"] | ["SET", "NOCOUNT"]:
            _refuse_another_statement(nodes[2:])
            return []
        case ["USE", _]:
            if [token.name for token in flat(nodes[1:])] != ["target"]:
                advice = "A table without a schema is in the target. Write the schema before the other tables' names."
                raise refusal("USE can be translated only for the target", line, advice)
            return []
        case ["CREATE", "TABLE"]:
            return [_create_table(nodes, sql)]
        case ["DROP", "TABLE"]:
            return list(_drop_tables(nodes))
        case ["ALTER", "TABLE"]:
            return list(map(Statement, _alter_table(nodes, sql)))
        case ["DROP", "INDEX"]:
            _refuse_another_statement(nodes[position_of(nodes, ["ON"]) :])
            return [Statement(nodes[: position_of(nodes, ["ON"])])]
        case ["CREATE", _]:
            return [Statement(_without_clustering(nodes))]
        case [word, _] if word in _PROCEDURAL:
            raise refusal(f"{word} cannot be translated", line, "Use plain statements, parameters and {if} ? {then}.")
    verb = position_of(nodes, _VERBS)
    if key_at(nodes, verb) == "SELECT" and (into := position_of(nodes, ["INTO"], verb)) < len(nodes):
        return [_select_into(nodes, into)]
    return [Statement(_change_of_rows(nodes, verb))]


def _refuse_batches(nodes: list[Node]) -> None:
    for position, node in enumerate(nodes):
        neighbours = [*nodes[max(position - 1, 0) : position], *nodes[position + 1 : position + 2]]
        if node.key == "GO" and all(other.line != node.line for other in neighbours):
            raise refusal("GO cannot be translated", node.line, "Remove it, and end each statement with a semicolon.")


def _refuse_another_statement(ignored: Sequence[Node]) -> None:
    """SQL Server needs no semicolon, so the end of a statement that is left out here may be the next statement."""
    if (start := position_of(ignored, _FIRST_WORDS)) < len(ignored):
        advice = "End the one before it with a semicolon."
        raise refusal(f"this {ignored[start].key} starts a new statement", ignored[start].line, advice)


def _name_end(nodes: Sequence[Node], start: int) -> int:
    """Returns the position after the table's name that starts here."""
    while key_at(nodes, start + 1) == ".":
        start += 2
    if start >= len(nodes) or not is_name(nodes[start]):
        raise refusal("a table's name is missing here", nodes[min(start, len(nodes) - 1)].line, "Fix the syntax.")
    return start + 1


def _last_part(nodes: Sequence[Node], start: int) -> Token:
    return token_at(nodes, _name_end(nodes, start) - 1)


def _words(text: str, line: int = 0) -> list[Node]:
    return [Token("word", word, line) for word in text.split()]


def _without_if(nodes: list[Node]) -> list[Node]:
    """Rewrites `IF OBJECT_ID(...) IS [NOT] NULL` before the DROP or CREATE of that same table or view."""
    line, verb = nodes[0].line, position_of(nodes, ("DROP", "CREATE"))
    keys = " ".join(node.key for node in nodes[1 : verb + 2]).replace(" VIEW", " TABLE")
    added = {"OBJECT_ID ( IS NOT NULL DROP TABLE": _IF_EXISTS, "OBJECT_ID ( IS NULL CREATE TABLE": _IF_NOT_EXISTS}
    if keys in added and isinstance(call := nodes[2], Group) and call.nodes and isinstance(call.nodes[0], Token):
        tested = call.nodes[0].content.lower().translate(dict.fromkeys(map(ord, '[]"'))).split(".")
        end = _name_end(nodes, verb + 2)
        named = [token.name for token in flat(nodes[verb + 2 : end : 2])]
        if [part for part in tested if part not in ("", "dbo", "tempdb")] == named:
            first, kind = (token._replace(line=line) for token in flat(nodes[verb : verb + 2]))
            return [first._replace(space=""), kind, *_words(added[keys]), *nodes[verb + 2 :]]
    advice = "IF OBJECT_ID can drop or create the table that it tests. For anything else, use {if} ? {then}."
    raise refusal("this IF cannot be translated", line, advice)


def _without_clustering(nodes: Sequence[Node]) -> list[Node]:
    return [node for node in nodes if node.key not in ("CLUSTERED", "NONCLUSTERED")]


def _create_table(nodes: list[Node], sql: Dialect) -> Statement:
    is_conditional = key_at(nodes, 2) == "IF"
    start = 5 if is_conditional else 2
    end = _name_end(nodes, start)
    if key_at(nodes, end + 1) != "AS" and end < len(nodes) and isinstance(columns := nodes[end], Group):
        definitions = comma_separated(_definition(column, sql) for column in split(columns.nodes) if column)
        nodes = [*nodes[:end], columns._replace(nodes=definitions), *nodes[end + 1 :]]
    return Statement(nodes, "create", _last_part(nodes, start), is_conditional)


def _definition(nodes: Sequence[Node], sql: Dialect) -> list[Node]:
    """Rewrites one column or constraint of a table."""
    nodes = _without_clustering(nodes)
    if not nodes or key_at(nodes, 0) in _CONSTRAINTS:
        return nodes
    for node in (node for node in nodes[1:] if node.key in ("IDENTITY", "AS")):
        raise refusal("a column that fills itself cannot be translated", node.line, "Give its values in the INSERT.")
    declared, rest = read_type(nodes[1:], nodes[0].line, sql)
    return [nodes[0], Token("sql", declared.sql, nodes[1].line), *rest]


def _drop_tables(nodes: list[Node]) -> Iterator[Statement]:
    is_conditional = key_at(nodes, 2) == "IF"
    start = 4 if is_conditional else 2
    for name in split(nodes[start:]) or [[]]:
        drop = [*nodes[:start], *name]
        if _name_end(drop, start) < len(drop) and key_at(drop, len(drop) - 1) != "CASCADE":
            raise refusal("this DROP TABLE does not end after its table", drop[0].line, "End it with a semicolon.")
        yield Statement(drop, "drop", _last_part(drop, start), is_conditional)


def _alter_table(nodes: list[Node], sql: Dialect) -> Iterator[list[Node]]:
    """Yields a statement for each change, since DuckDB takes only one at a time."""
    end = _name_end(nodes, 2)
    table, verb = nodes[:end], key_at(nodes, end)
    changes = split(nodes[end + 1 + (key_at(nodes, end + 1) == "COLUMN") :])
    if verb == "ADD":
        yield from ([*table, nodes[end], *_definition(change, sql)] for change in changes)
    elif (verb, key_at(nodes, end + 1)) == ("DROP", "COLUMN"):
        yield from ([*nodes[: end + 2], *change] for change in changes)
    elif verb == "ALTER" and len(changes) == 1 and key_at(changes[0], 1) not in ("TYPE", "SET", "DROP"):
        column, (declared, rest) = nodes[: end + 3], read_type(changes[0][1:], nodes[end].line, sql)
        _refuse_another_statement(rest)
        yield [*column, Token("sql", f"TYPE {declared.sql}{column_cast(token_at(column, -1), declared)}")]
        yield [*column, Token("sql", "SET NOT NULL" if key_at(rest, 0) == "NOT" else "DROP NOT NULL")]
    else:
        yield nodes


def _select_into(nodes: list[Node], into: int) -> Statement:
    end, first = _name_end(nodes, into + 1), token_at(nodes, 0)
    name = [token._replace(line=0) for token in flat(nodes[into + 1 : end])]
    name[0] = name[0]._replace(space=" ")
    create = [Token("word", "CREATE", first.line, first.space), *_words("TABLE"), *name, *_words("AS")]
    return Statement([*create, *nodes[:into], *nodes[end:]], "create", name[-1])


def _change_of_rows(nodes: list[Node], verb: int) -> list[Node]:
    """Adds the INTO or FROM that SQL Server can do without, and refuses the joins that mean something else there."""
    word = key_at(nodes, verb)
    needed = {"INSERT": "INTO", "MERGE": "INTO", "DELETE": "FROM"}.get(word)
    if key_at(nodes, verb + 1) == "TOP":
        return nodes
    if needed and key_at(nodes, verb + 1) != needed:
        nodes = [*nodes[: verb + 1], *_words(needed), *nodes[verb + 1 :]]
    if word in ("UPDATE", "DELETE"):
        start = verb + 1 + (word == "DELETE")
        changed = _last_part(nodes, start).name
        tables = nodes[position_of(nodes, ["FROM"], start) : position_of(nodes, ["WHERE"], start)]
        names = {n.name for at, n in enumerate(tables) if isinstance(n, Token) and key_at(tables, at + 1) != "."}
        if tables and (word == "DELETE" or changed in names):
            what = f"this {word} cannot be translated, because it joins the table that it changes"
            advice = "Name that table once. Put the condition on the others in WHERE, or in WHERE EXISTS (...)."
            raise refusal(what, tables[0].line, advice)
    return nodes
