"""The column lineage graph. A column gets a new node each time it is written, so the order of steps matters."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal, NamedTuple

from suture.core.display import Blocks, Table, counted, displayed, note_lines
from suture.core.privacy import WITHHELD, fit_to_send, names_someone, without_ids
from suture.core.privacy.names import names_among
from suture.core.sql import Dialect
from suture.core.stored import json_keys

Kind = Literal["value", "join", "filter", "group", "order", "rows", "unknown", "same"]
"""How one node affects another. `rows` links a table's rows to the rows made from them, and `same` links a column to
its next version.
"""

ROWS = "(rows)"
"""A pseudo-column for which rows a table has, and their order. Whatever affects it affects every column."""
ANY = "*"
"""A pseudo-column for all the columns of a table whose names are unknown."""
CONSTANT = -1
"""The source node of a value that comes from no column, such as a literal or a row number."""
LISTED = "one of the values that the statement lists"
"""Stands for the expression of a column of VALUES that has several rows."""
GIVEN_ID = "an id that Suture gives, and keeps from run to run"
MOST_RECODES_NAMED = 12
"""An expression names only this many of its `recodes`."""


class ColumnName(NamedTuple):
    table: str
    """The name with its role, as in `source.patients`. A table of another pipeline starts with `PIPELINE:`."""
    column: str

    def __str__(self) -> str:
        if self == VOCABULARY:
            return "the vocabulary"
        return f"{self.table} {ROWS}" if self.column == ROWS else f"{self.table}.{self.column}"

    @property
    def role(self) -> str:
        return self.table.partition(".")[0].rpartition(":")[2]


VOCABULARY = ColumnName("vocab", "(lookup)")
"""A pseudo-column for all the tables in which a step looks codes up. Only an outline of the graph has it."""


class Site(NamedTuple):
    """The place in the pipeline that a link comes from: its step, file, line and expression."""

    step: str | None = None
    file: str | None = None
    line: int | None = None
    expression: str | None = None
    recodes: tuple[tuple[str, str], ...] = ()
    """Each source value that a rule or a load lists, with what it becomes."""

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file or ""

    @property
    def quotes_sql(self) -> bool:
        """Whether its expression is SQL, and not Suture's words."""
        return self.is_in_sql and not str(self.expression).startswith((LISTED, GIVEN_ID, "unknown, since"))

    @property
    def is_in_sql(self) -> bool:
        """Whether it is in a file of SQL that the user wrote, and not in what a step makes of its settings."""
        return str(self.file).lower().endswith(".sql")


class TracedRule(NamedTuple):
    """A rule that made a row, with the source column and the site behind each column that it fills."""

    name: str
    source_table: str
    columns: dict[str, tuple[ColumnName, Site]]


class Link(NamedTuple):
    source: int
    target: int
    kind: Kind
    site: Site


@json_keys("source", "target", "kind", "site.*")
class Edge(NamedTuple):
    """A link between two named columns, without regard to their versions."""

    source: ColumnName | None
    """None for a constant."""
    target: ColumnName
    kind: Kind
    site: Site


@json_keys("pipeline", "tables", "edges", "notes")
@displayed
@dataclass
class Lineage:
    pipeline: str
    nodes: list[ColumnName] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    first: dict[str, list[int]] = field(default_factory=dict)
    """The nodes of each table that existed before the first step."""
    last: dict[str, list[int]] = field(default_factory=dict)
    """The nodes of each table that exists after the last step."""
    mentions: list[tuple[int, Site]] = field(default_factory=list)
    """Columns that a step refers to by name, and so needs, even if none of its output depends on them."""
    statements: list[tuple[str, str, Site]] = field(default_factory=list)
    """For each write: the table, what is done to it, and the statement."""
    required: list[ColumnName] = field(default_factory=list)
    """The required columns of the tables that steps write, and of the tables that the CDM requires."""
    unread: list[str] = field(default_factory=list)
    """The source's tables that no step reads."""
    notes: list[str] = field(default_factory=list)
    """What could not be worked out, and why."""
    dialect: Dialect = field(default_factory=Dialect)
    private_literals: list[str] = field(default_factory=list)
    """The constants in the pipeline that may identify a patient."""

    def edge(self, link: Link) -> Edge:
        source = None if link.source == CONSTANT else self.nodes[link.source]
        return Edge(source, self.nodes[link.target], link.kind, link.site)

    @property
    def edges(self) -> list[Edge]:
        return list(dict.fromkeys(self.edge(link) for link in self.links if link.kind != "same"))

    @property
    def tables(self) -> dict[str, list[str]]:
        """The columns of each table that is read or written."""
        by_table: dict[str, dict[str, None]] = {}
        for table, column in self.nodes:
            by_table.setdefault(table, {}).update({} if column == ROWS else {column: None})
        return {table: list(columns) for table, columns in by_table.items()}

    def for_sending(self, *, comments: bool = False) -> "Lineage":
        """A copy that is safe to share: without constants that may identify a patient and, by default, comments."""
        literals = set(self.private_literals)

        @cache
        def safe(site: Site) -> Site:
            text = site.expression and fit_to_send(site.expression, literals, self.dialect, comments=comments)
            recodes = tuple((without_ids(old, literals), without_ids(new, literals)) for old, new in site.recodes)
            if names := set[str]().union(*map(names_among, zip(*site.recodes, strict=True))):
                longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
                pattern = re.compile(rf"(?<!\w)({longest_first})(?!\w)")
                text = text and pattern.sub(WITHHELD, text)
                recodes = tuple((pattern.sub(WITHHELD, old), pattern.sub(WITHHELD, new)) for old, new in recodes)
            return site._replace(expression=text, recodes=recodes)

        def safe_link(link: Link) -> Link:
            # A recode or a rule lists source values without quotes, so `fit_to_send` would not find them.
            if link.site.recodes and link.source != CONSTANT and names_someone(self.nodes[link.source].column):
                return link._replace(site=link.site._replace(expression=f"recoded: {WITHHELD}", recodes=()))
            return link._replace(site=safe(link.site))

        return replace(
            self,
            links=list(map(safe_link, self.links)),
            mentions=[(node, safe(site)) for node, site in self.mentions],
            statements=[(table, action, safe(site)) for table, action, site in self.statements],
            notes=[without_ids(note, literals) for note in self.notes],
            private_literals=[],
        )

    def packed(self) -> dict[str, Any]:
        sites: dict[Site, int] = {}
        links = [(*link[:3], sites.setdefault(link.site, len(sites))) for link in self.links]
        return vars(self) | {"links": links, "sites": list(sites), "dialect": self.dialect.name}

    @classmethod
    def unpacked(cls, packed: dict[str, Any], dialect: Dialect) -> "Lineage":
        sites = [_unpacked_site(site) for site in packed.pop("sites")]
        graph = cls(**packed)
        graph.dialect = dialect
        graph.nodes = [ColumnName(*node) for node in graph.nodes]
        graph.required = [ColumnName(*column) for column in graph.required]
        graph.links = [Link(source, target, kind, sites[site]) for source, target, kind, site in packed["links"]]
        graph.mentions = [(node, _unpacked_site(site)) for node, site in graph.mentions]
        graph.statements = [(table, action, _unpacked_site(site)) for table, action, site in graph.statements]
        return graph

    @property
    def headline(self) -> str:
        return f"Pipeline {self.pipeline} reads or writes {counted(len(self.tables), 'table')}."

    def summary(self) -> Blocks:
        yield Table(("table", "columns"), [(table, len(columns)) for table, columns in self.tables.items()])
        yield from note_lines(self.notes)


def _unpacked_site(fields: Sequence[Any]) -> Site:
    site = Site(*fields)
    return site._replace(recodes=tuple((old, new) for old, new in site.recodes))
