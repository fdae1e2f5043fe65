"""Finds the expressions among a statement's tokens, and gives their operators SQL Server's meaning."""

from collections.abc import Collection, Iterator, Sequence

from suture.core.errors import Problem, listed
from suture.core.sql.ohdsi import casts, functions, queries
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
from suture.core.sql.ohdsi.values import Target, Value, ValueType, common_type, filled, placed

# A sign or a bracket after one of these words starts an expression. After any other word it continues one.
_KEYWORDS = {
    *("ALL", "AND", "AS", "BETWEEN", "BY", "DEFAULT", "DISTINCT", "ELSE", "ESCAPE", "EXCEPT", "EXISTS", "FROM"),
    *("HAVING", "IN", "INTERSECT", "INTO", "IS", "JOIN", "LIKE", "LIMIT", "NOT", "OFFSET", "ON", "OR", "SELECT"),
    *("SET", "TABLE", "THEN", "UNION", "USING", "VALUES", "WHEN", "WHERE", "WITH"),
}
_BEFORE_A_TABLE = {"INTO", "TABLE", "VIEW", "REFERENCES"}
_COMPARISONS = {"!<": ">=", "!>": "<="}
_CASTS = {"CAST": casts.cast, "CONVERT": casts.cast, "TRY_CAST": casts.try_cast, "TRY_CONVERT": casts.try_cast}

Read = tuple[Value, int]
"""An expression, and the position of the node after it."""


class Expressions:
    """Translates the expressions of one script."""

    def __init__(self, target: Target, unclear_columns: Collection[str] = ()) -> None:
        """`unclear_columns` are those that earlier scripts stored in the tables that this one names."""
        self._target, self._inherited = target, unclear_columns
        self._named: list[tuple[str, Value]] = []
        """Each column that the script names with an alias, and that may be an integer."""
        self._divisions: list[tuple[int, set[str]]] = []
        """The line and the columns of each division that may be of two integers."""

    def translated(self, nodes: Sequence[Node]) -> Value:
        """Translates any run of nodes. The type is known only if they are one expression."""
        tokens, types, position = list[Token](), list[ValueType](), 0
        self._note_names_by_position(nodes)
        while position < len(nodes):
            if read := self._sum(nodes, position):
                value, end = read
                if key_at(nodes, position - 1) == "LIKE":
                    value = _plain_pattern(value, key_at(nodes, end), self._target)
                position = end
                self._note_alias(value, nodes, position)
                tokens += value.tokens
                types.append(value.type)
                continue
            token = token_at(nodes, position)
            if token.key == "^":
                raise refusal("the operator ^ cannot be translated", token.line, "For a power, use POWER.")
            tokens.append(token._replace(text=_COMPARISONS.get(token.key, token.text)))
            types += [] if token.key in ("DISTINCT", "ALL") else [None]
            position += 1
        return Value(tokens, types[0] if len(types) == 1 else None)

    def unclear_columns(self) -> set[str]:
        """Returns the names of the columns that were made by SUM or FLOOR, whose type the engine has forgotten."""
        widened = {name for name, value in self._named if value.is_widened}.union(self._inherited)
        while more := {name for name, value in self._named if _column_names(value) & widened} - widened:
            widened |= more
        return widened

    def unclear_divisions(self) -> Iterator[Problem]:
        widened = self.unclear_columns()
        for line, columns in self._divisions:
            if names := sorted(columns & widened):
                what = f"it is unclear whether this division keeps its fraction, because of the type of {names[0]}"
                advice = f"To keep it, write 1.0 * {names[0]}. To drop it, write CAST({names[0]} AS BIGINT)."
                yield Problem(what, line=line, advice=advice)

    def _note_alias(self, value: Value, nodes: Sequence[Node], position: int) -> None:
        position += key_at(nodes, position) == "AS"
        is_last = position < len(nodes) and key_at(nodes, position + 1) in (",", "FROM", "")
        if is_last and is_name(nodes[position]) and value.type is None and key_at(nodes, position) not in _KEYWORDS:
            self._named.append((token_at(nodes, position).name, value))

    def _note_names_by_position(self, nodes: Sequence[Node]) -> None:
        """Notes the columns that are named by a list in brackets, or by the first branch of a UNION."""
        for names, query in _named_by_position(nodes):
            for columns in queries.columns_of_branches(query):
                for name, column in zip(names, columns, strict=False):
                    # The column is translated in its own place too, so its divisions must not be noted here.
                    read = Expressions(self._target)._sum(column, 0)
                    if name and read and read[0].type is None:
                        self._named.append((name, read[0]))

    def _sum(self, nodes: Sequence[Node], position: int) -> Read | None:
        if not (read := self._product(nodes, position)):
            return None
        terms, signs, position = [read[0]], list[Token](), read[1]
        while key_at(nodes, position) in ("+", "-") and (read := self._product(nodes, position + 1)):
            sign = token_at(nodes, position)
            signs.append(sign)
            terms.append(read[0])
            position = read[1]
        if signs and all(sign.key == "+" for sign in signs) and any(term.type == "text" for term in terms):
            return _joined_text(terms, signs), position
        total = terms[0]
        for sign, term in zip(signs, terms[1:], strict=True):
            if total.type == "datetime" and term.type == "integer":
                total = Value([*total.tokens, sign, *term.tokens, Token("sql", "* INTERVAL '1 day'")], "datetime")
            else:
                total = _operation(total, sign, term)
        return total, position

    def _product(self, nodes: Sequence[Node], position: int) -> Read | None:
        if not (read := self._signed(nodes, position)):
            return None
        product, position = read
        while key_at(nodes, position) in ("*", "/", "%") and (read := self._signed(nodes, position + 1)):
            sign = token_at(nodes, position)
            product = self._quotient(product, sign, read[0]) if sign.key == "/" else _operation(product, sign, read[0])
            position = read[1]
        return product, position

    def _quotient(self, left: Value, sign: Token, right: Value) -> Value:
        """Drops the remainder if both sides are integers on SQL Server."""
        quotient = _operation(left, sign._replace(text=self._target.divide), right)
        if quotient.type is None:
            self._divisions.append((sign.line, _column_names(left) | _column_names(right)))
        if quotient.type or not quotient.is_widened:
            return quotient
        template = f"CASE WHEN {self._target.is_integer} THEN trunc({{1}}) ELSE {{1}} END"
        typed = quotient.with_server_type().on_any_line()
        return placed(filled(template, typed, quotient), left.tokens[0]).typed_like(quotient)

    def _signed(self, nodes: Sequence[Node], position: int) -> Read | None:
        if key_at(nodes, position) not in ("+", "-"):
            return self._operand(nodes, position)
        if not (read := self._signed(nodes, position + 1)):
            return None
        sign = token_at(nodes, position)
        return Value([sign, *read[0].tokens], read[0].type), read[1]

    def _operand(self, nodes: Sequence[Node], position: int) -> Read | None:
        node = nodes[position] if position < len(nodes) else None
        if isinstance(node, Group):
            value, position = self._case(node) if node.key == "CASE" else self._bracketed(node), position + 1
        elif node and node.kind in ("string", "number"):
            value, position = _literal(node), position + 1
        elif node and is_name(node) and node.key not in _KEYWORDS:
            value, position = self._named_thing(node, nodes, position)
        else:
            return None
        while key_at(nodes, position) == "::":
            to, rest = casts.read_type(nodes[position + 1 :], nodes[position].line, self._target.sql)
            value, position = placed(casts.cast(value, to, self._target), value.tokens[0]), len(nodes) - len(rest)
        return value, position

    def _bracketed(self, group: Group) -> Value:
        inner = self.translated(group.nodes)
        return Value([group.opening, *inner.tokens, group.closing], inner.type)

    def _case(self, group: Group) -> Value:
        tokens, results, start = [group.opening], list[Value](), 0
        while start < len(group.nodes):
            end = position_of(group.nodes, ("WHEN", "THEN", "ELSE"), start)
            part = self.translated(group.nodes[start:end])
            results += [part] if key_at(group.nodes, start - 1) in ("THEN", "ELSE") else []
            tokens += [*part.tokens, *self.translated(group.nodes[end : end + 1]).tokens]
            start = end + 1
        return Value([*tokens, group.closing], common_type(results))

    def _named_thing(self, first: Token, nodes: Sequence[Node], start: int) -> Read:
        """Reads a column, a table or a call."""
        tokens, position = [first], start + 1
        while key_at(nodes, position) == "." and position + 1 < len(nodes):
            tokens, position = [*tokens, *flat(nodes[position : position + 2])], position + 2
        following = nodes[position] if position < len(nodes) else None
        if first.key in ("DATE", "TIMESTAMP", "INTERVAL") and isinstance(following, Token):
            return (
                (Value([first, following]), position + 1) if following.kind == "string" else (Value(tokens), position)
            )
        if first.key == "CURRENT_TIMESTAMP":
            return Value([first._replace(text="LOCALTIMESTAMP")], "datetime"), position
        is_table = len(tokens) > 1 or key_at(nodes, start - 1) in _BEFORE_A_TABLE or _is_cte(nodes, position)
        if not isinstance(following, Group) or following.key != "(" or is_table:
            return Value(tokens), position
        end = position + 1
        while key_at(nodes, end) in ("OVER", "FILTER", "WITHIN"):
            end += 2 + (key_at(nodes, end) == "WITHIN")
        return placed(self._call(first, following, nodes[position + 1 : end]), first), min(end, len(nodes))

    def _call(self, name: Token, brackets: Group, window: Sequence[Node]) -> Value:
        parts = split(brackets.nodes)
        if not all(parts):
            raise refusal(f"an argument of {name.key} is missing", name.line, "Fix the syntax.")
        if name.key in _CASTS:
            return self._cast(name, parts)
        arguments = list(map(self.translated, parts))
        tokens = [name, brackets.opening, *comma_separated(each.tokens for each in arguments), brackets.closing]
        for node in window:
            tokens += self._bracketed(node).tokens if isinstance(node, Group) else [node]
        return functions.translated(functions.Call(name, arguments, Value(tokens), self._target))

    def _cast(self, name: Token, parts: list[list[Node]]) -> Value:
        if name.key.endswith("CAST"):
            parts = split(parts[0], "AS")[::-1] if len(parts) == 1 else []
        if len(parts) not in ((2,) if name.key.endswith("CAST") else (2, 3)) or not all(parts):
            raise refusal(f"this {name.key} cannot be read", name.line, "Fix the syntax.")
        to, rest = casts.read_type(parts[0], name.line, self._target.sql)
        if rest:
            raise refusal("this type cannot be read", name.line, "Fix the syntax.")
        if to.written in ("CHAR", "NCHAR") and not to.length:
            what = f"{to.written} without a length keeps 30 characters on SQL Server, and one on PostgreSQL"
            raise refusal(what, name.line, "Give it a length, or use VARCHAR.")
        value, styles = self.translated(parts[1]), self._target.date_as_text
        if len(parts) == 3:
            style = "".join(token.text for token in self.translated(parts[2]).tokens)
            if not style.isdigit() or int(style) not in styles or to.holds not in ("text", "date", "datetime"):
                advice = f"The styles are {listed(list(map(str, styles)))}, between dates and text."
                raise refusal(f"{name.key} cannot be translated with this style", name.line, advice)
            if to.holds == "text":
                value = filled(styles[int(style)], casts.as_datetime(value, self._target), gives="text")
        return _CASTS[name.key](value, to, self._target)


def _named_by_position(nodes: Sequence[Node]) -> Iterator[tuple[list[str], list[Node]]]:
    """Yields each query whose columns get their names from elsewhere, after those names."""

    def names(columns: Sequence[Sequence[Node]]) -> list[str]:
        return [token_at(column, -1).name if column and is_name(column[-1]) else "" for column in columns]

    if any(node.key == "UNION" for node in nodes):
        for first in queries.columns_of_branches(list(nodes))[:1]:
            yield names(first), list(nodes)
    for position, listed_names in enumerate(nodes):
        if not isinstance(listed_names, Group) or not all(is_name(n) or n.key == "," for n in listed_names.nodes):
            continue
        before = position - 2 - (key_at(nodes, position - 2) == "AS")
        if key_at(nodes, position + 1) == "AS" and key_at(nodes, position + 2) in ("(", "SELECT", "WITH"):
            end = position + 3 if _is_cte(nodes, position) else len(nodes)
            yield names(split(listed_names.nodes)), list(nodes[position + 2 : end])
        elif before >= 0 and key_at(nodes, before) == "(" and is_name(nodes[position - 1]):
            yield names(split(listed_names.nodes)), [nodes[before]]


def _is_cte(nodes: Sequence[Node], position: int) -> bool:
    """Whether the brackets at this position list the columns of a CTE."""
    return key_at(nodes, position + 1) == "AS" and key_at(nodes, position + 2) == "("


def _literal(token: Token) -> Value:
    if token.kind == "string":
        return Value([token], "text")
    if token.text.lower().startswith("0x"):
        raise refusal("a binary constant cannot be translated", token.line, "Write it as a number or as text.")
    return Value([token], "integer" if token.text.isdigit() else "fraction")


def _plain_pattern(pattern: Value, following: str, target: Target) -> Value:
    """Checks all that is written in the pattern of a LIKE, and makes a backslash in it an ordinary character."""
    for token in (token for token in pattern.tokens if token.kind == "string" and "[" in token.text):
        what = "SQL Server reads [ ] in a pattern as a set of characters, and other databases as plain text"
        raise refusal(what, token.line, "Use SUBSTRING with IN or BETWEEN for a set, or CHARINDEX for text.")
    if not target.like_has_escape or following == "ESCAPE":
        return pattern
    return placed(filled(r"replace({0}, '\', '\\')", pattern), pattern.tokens[0])


def _column_names(value: Value) -> set[str]:
    """Returns the names of the columns that may decide its type."""
    tokens = [] if value.type else value.tokens
    return {
        token.name for position, token in enumerate(tokens) if is_name(token) and key_at(tokens, position + 1) != "."
    }


def _operation(left: Value, sign: Token, right: Value) -> Value:
    types = {left.type, right.type}
    gives: ValueType = "fraction" if "fraction" in types else "integer" if types == {"integer"} else None
    return Value([*left.tokens, sign, *right.tokens], gives)


def _joined_text(terms: list[Value], signs: list[Token]) -> Value:
    """Translates `+` where one of the terms is known to be text."""
    if any(term.type not in ("text", None) for term in terms):
        advice = "To join them, cast both to VARCHAR. To add them, cast the text to a number."
        raise refusal("this + is between text and a number or a date", signs[0].line, advice)
    if all(term.is_number_in_quotes for term in terms if term.literal):
        # SQL Server would add '1', or LEFT(code, 2), to a column of numbers. Trimming nothing makes the engine refuse
        # such a column.
        terms = [term if term.type else placed(filled("ltrim({0}, '')", term), term.tokens[0]) for term in terms]
    tokens = list(terms[0].tokens)
    for sign, term in zip(signs, terms[1:], strict=True):
        tokens += [sign._replace(text="||"), *term.tokens]
    return Value(tokens, "text")
