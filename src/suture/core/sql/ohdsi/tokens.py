"""Splits OHDSI SQL into tokens that know their lines, and writes tokens out on those lines again.

sqlglot's tokenizer does not serve here. Whether a parameter is in a string, a comment or a name decides how it is
filled in, and that must be known before the text is valid SQL.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar, cast

from suture.core import limits
from suture.core.sql.ohdsi.markup import Parameters, Piece, refusal

Kind = Literal["word", "quoted", "temp", "string", "number", "symbol", "comment", "sql"]
"""`quoted` is a name in quotes, `temp` is a `#name`, and `sql` is text in the engine's dialect that Suture wrote."""

_TOKEN = re.compile(
    r"""\s*+(?:
    (?P<comment>--[^\n]*|/\*)
    |(?P<parameter>[\w\#]*+@[\w@]*+)
    |(?P<string>[Nn]?'(?:[^']++|'')*+')
    |(?P<quoted>"(?:[^"\n]++|"")*+"|\[(?:[^\]\n]++|\]\])*+\])
    |(?P<temp>\#\#?\w+)
    |(?P<number>0[xX]\w*|(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)
    |(?P<word>\$?\w+)
    |(?P<symbol><[>=]|>=|![=<>]|::|\|\||->>?|!?~\*?|\S))""",
    re.VERBOSE,
)
_COMMENT_MARK = re.compile(r"/\*|\*/")
# Two characters that need a space between them, mostly because the engine would read them as one token.
_RUNS_TOGETHER = re.compile(r"""[\w'"]{2}|,[a-zA-Z"]|[-+*/%|&<>=!~]{2}""")


class Token(NamedTuple):
    kind: Kind
    text: str
    line: int = 0
    """0 if it may go on any line."""
    space: str = " "
    """What stands before it on its line."""
    stand_in: "tuple[Token, ...] | None" = None
    """Set where the engine's result has a wider type than SQL Server's. These tokens have SQL Server's type."""

    @property
    def key(self) -> str:
        """A word in capitals, or a symbol. It is empty for other tokens, so that a string never passes for a word."""
        return self.text.upper() if self.kind in ("word", "symbol") else ""

    @property
    def name(self) -> str:
        """The name that it spells, in lower case and without quotes."""
        return (self.text[1:-1] if self.kind in ("quoted", "temp") else self.text).lower()

    @property
    def content(self) -> str:
        """The text that a string stands for."""
        return self.text[1:-1].replace("''", "'")


class Group(NamedTuple):
    """What is in brackets, or between CASE and END."""

    opening: Token
    nodes: "list[Node]"
    closing: Token

    @property
    def key(self) -> str:
        return self.opening.key

    @property
    def line(self) -> int:
        return self.opening.line


Node = Token | Group
Part = TypeVar("Part", bound=Node)


def tokens_in(pieces: Iterable[Piece], parameters: Parameters) -> Iterator[Token]:
    """Yields the tokens of a script, with its parameters filled in."""
    text, starts, lines = "", list[int](), list[int]()
    for piece in pieces:
        for offset, line in enumerate(piece.text.split("\n")):
            text += "\n" * bool(offset)
            starts.append(len(text))
            lines.append(piece.line + offset)
            text += line
    for position, token in _scanned(text):
        number = lines[bisect_right(starts, position) - 1]
        if token.kind == "comment" or "@" not in token.text:
            yield _checked(token._replace(line=number))
        elif token.kind == "word":
            yield from _value_tokens(token._replace(line=number), parameters)
        else:
            yield token._replace(text=parameters.filled(token.text, number, quote=token.text[0]), line=number)


def _scanned(text: str) -> Iterator[tuple[int, Token]]:
    """Yields each token with its position. A word with a parameter in it is left as one word."""
    position = 0
    while found := _TOKEN.match(text, position):
        kind, position = str(found.lastgroup), found.end()
        start, written = found.start(kind), found[kind]
        if written == "/*":
            end = _comment_end(text, start)
            kind, position = ("comment", end) if end else ("symbol", position)
            written = text[start:position]
        elif kind == "string":
            written = written.lstrip("Nn")
        elif kind == "temp":
            written = f'"{written.lower()}"'
        elif written[0] == "[" and kind == "quoted":
            written = '"' + written[1:-1].replace("]]", "]").replace('"', '""') + '"'
        space = text[found.start() : start].rpartition("\n")[2]
        yield start, Token(cast(Kind, "word" if kind == "parameter" else kind), written, space=space)


def _comment_end(text: str, start: int) -> int | None:
    depth = 0
    for mark in _COMMENT_MARK.finditer(text, start):
        depth += 1 if mark[0] == "/*" else -1
        if not depth:
            return mark.end()
    return None


def _checked(token: Token) -> Token:
    if token.key in ("'", '"', "[", "/*"):
        raise refusal("a quote or comment is never closed", token.line, "Close it.")
    if token.key in ("{", "}"):
        raise refusal(
            "this brace is not part of a block", token.line, "Write {if} ? {then} : {else}, with every brace."
        )
    return token


def _value_tokens(word: Token, parameters: Parameters) -> list[Token]:
    """Returns the tokens of a word that has a parameter in it. They cannot end the statement or hide its text."""
    if "@@" in word.text or word.text.endswith("@"):
        raise refusal(f"{word.text} is not a parameter, and cannot be translated", word.line, "Remove it.")
    tokens = [token._replace(line=word.line) for _, token in _scanned(parameters.filled(word.text, word.line))]
    if any(token.kind == "comment" or token.key in (";", "'", '"', "[", "/*", "{", "}") for token in tokens):
        what = f"the value of {word.text} has a semicolon, a comment, a brace or an open quote"
        raise refusal(what, word.line, "Outside quotes, a value must be a name, a number, a list or part of a query.")
    return [token._replace(space=word.space) for token in tokens[:1]] + tokens[1:]


def grouped(tokens: Iterable[Token]) -> list[Node]:
    """Nests one statement's tokens by their brackets, and by CASE and END."""
    openings, levels = list[Token](), [list[Node]()]
    for token in tokens:
        key = token.key
        if key in ("(", "CASE"):
            openings.append(token)
            levels.append([])
            if len(openings) > limits.SQL_NESTING:
                what = f"brackets are nested deeper than the limit of {limits.SQL_NESTING}"
                raise refusal(what, token.line, "Split the statement, or name its parts in WITH.")
        elif openings and (openings[-1].key, key) in (("(", ")"), ("CASE", "END")):
            inner = levels.pop()
            levels[-1].append(Group(openings.pop(), inner, token))
        elif key == ")" and not openings:
            raise refusal("this bracket closes nothing", token.line, "Fix the syntax.")
        else:
            levels[-1].append(token)
    if openings:
        unclosed = next((token for token in openings if token.key == "CASE"), openings[-1])
        raise refusal(f"this {unclosed.key} is never closed", unclosed.line, "Fix the syntax.")
    return levels[0]


def flat(nodes: Iterable[Node]) -> Iterator[Token]:
    for node in nodes:
        if isinstance(node, Group):
            yield from (node.opening, *flat(node.nodes), node.closing)
        else:
            yield node


def split(nodes: Sequence[Node], separator: str = ",") -> list[list[Node]]:
    """Splits nodes at a symbol or word, which is left out. No nodes give no parts."""
    parts: list[list[Node]] = [[]]
    for node in nodes:
        if node.key == separator:
            parts.append([])
        else:
            parts[-1].append(node)
    return parts if nodes else []


def comma_separated(parts: Iterable[Sequence[Part]]) -> list[Part | Token]:
    joined: list[Part | Token] = []
    for part in parts:
        joined.append(Token("symbol", ",", space=""))
        joined.extend(part)
    return joined[1:]


def key_at(nodes: Sequence[Node], position: int) -> str:
    return nodes[position].key if 0 <= position < len(nodes) else ""


def token_at(nodes: Sequence[Node], position: int) -> Token:
    """Returns the token at this position, or the one that opens the group there."""
    node = nodes[position]
    return node.opening if isinstance(node, Group) else node


def position_of(nodes: Sequence[Node], keys: Iterable[str], start: int = 0) -> int:
    """Returns where the first of these words or symbols is, or else the end. A word after a dot is a name."""
    wanted = set(keys)
    found = (n for n in range(start, len(nodes)) if nodes[n].key in wanted and key_at(nodes, n - 1) != ".")
    return next(found, len(nodes))


def is_name(node: Node) -> bool:
    return isinstance(node, Token) and node.kind in ("word", "quoted", "temp")


def comments_by_line(comments: Iterable[Token]) -> dict[int, str]:
    """Returns the words of the comments on each line."""
    lines: dict[int, str] = {}
    for comment in comments:
        words = comment.text[2:] if comment.text.startswith("--") else comment.text[2:-2]
        for number, text in enumerate(words.split("\n"), comment.line):
            lines[number] = lines.get(number, "") + text.rstrip()
    return lines


def written(tokens: Iterable[Token], comments: Mapping[int, str], line_count: int) -> str:
    """Returns the text in which each token is on its line, unless a token that comes before it is on a later one."""
    lines: list[list[str]] = [[] for _ in range(line_count)]
    current = 0
    for token in tokens:
        current = max(current, token.line - 1)
        line, text = lines[current], token.text
        if token.kind == "string" and "\n" in text:
            text = "(" + text.replace("\n", "' || chr(10) || '") + ")"
        needs_space = not token.space and line and _RUNS_TOGETHER.fullmatch(line[-1][-1] + text[0])
        line.append((" " if needs_space else token.space) + text)
    for number, words in comments.items():
        if words:
            lines[number - 1].append(f" --{words}" if lines[number - 1] else f"--{words}")
    return "\n".join(map("".join, lines))
