"""The lineage as people read it: values first, and without Suture's bookkeeping or the writes that gave no rows.

The whole graph errs on the side of too many links, which suits a program. The `lineage` commands' tree, the workbench's
Lineage page and the ETL specification all start from this smaller one.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from suture.core.cdm import PERSON_IDS
from suture.core.column_graph.graph import CONSTANT, VOCABULARY, ColumnName, Edge, Lineage, Link
from suture.core.display import Blocks, Line, counted, note_lines
from suture.core.errors import listed
from suture.lineage.reach import Branch, Direction, Explorer, Reach
from suture.pipeline.folder import pipeline_folder
from suture.pipeline.record import Runs, StepRecord
from suture.pipeline.samples import sample_sizes
from suture.steps.scenarios import step_name

Write = tuple[str, str]
"""A step, and a table that it writes, with its role."""

_PERSON_IDS, _SITE_MAP = f"target.{PERSON_IDS}", "target.source_to_concept_map"
_GIVING = ("value", "unknown", "same")
_RUNS_SEARCHED = 50
_MOST_NAMED = 6


def last_step_records(folder: Path) -> dict[str, list[StepRecord]]:
    """The records of each step's last finished run, one for each scenario. A run on a sample does not count."""
    folder = pipeline_folder(folder)
    runs, samples = Runs(folder), sample_sizes(folder)
    loaded = map(runs.load, runs.ids()[:_RUNS_SEARCHED])
    finished = [run for run in loaded if run.status == "done" and run.bindings.get("target") not in samples]
    same_target = (run for run in finished[::-1] if run.bindings.get("target") == finished[0].bindings.get("target"))
    latest = {record.name: record for run in same_target for record in run.steps if record.status == "done"}
    by_step = defaultdict(list)
    for name, record in latest.items():
        by_step[step_name(name)].append(record)
    return dict(by_step)


def empty_writes(graph: Lineage, records: dict[str, list[StepRecord]]) -> set[Write]:
    """The writes that gave no rows in their step's last run."""
    scripts = {site.step for _, _, site in graph.statements if site.is_in_sql}
    read = ((link.site.step, graph.nodes[link.source].table, link.target) for link in graph.links if link.source >= 0)
    # A script may fill a table, read it and empty it again.
    staged = {(step, table) for step, table, to in read if step in scripts and graph.nodes[to].table != table}

    def gave_none(record: StepRecord, table: str) -> bool:
        written = (record.changes or {}).get("written", {})
        # A script may do more than its record counts, and a load may keep the rows of earlier runs.
        went_elsewhere = record.name not in scripts and any(written.values()) and not written.get(table)
        return table in record.tables and (went_elsewhere or not record.tables[table])

    writes = {(str(site.step), table) for table, _, site in graph.statements} - staged
    return {
        (step, table)
        for step, table in writes
        if step in records and all(gave_none(record, table.removeprefix("target.")) for record in records[step])
    }


class Answer(NamedTuple):
    """One column's or table's origin or impact."""

    values: Reach
    """Along the links that give a value, or that may."""
    whole: Reach
    """Also along joins, filters, grouping and order."""
    not_taken: list[str]
    """The tables at the far end of links along which the last run sent no row."""
    is_empty: bool
    """Whether the last run wrote no rows to the subject's own table."""

    @property
    def sentence(self) -> str:
        subject, is_origin = self.values.subject, self.values.direction == "origin"
        ends = {c: bearing for c, bearing in self.values.columns.items() if c.role == "source" or not is_origin}
        if is_origin and not ends:
            ends = self.values.columns
        known, unknown = ([c for c, bearing in ends.items() if bearing == kind] for kind in ("value", "unknown"))
        gives, may_give = ("comes from", "may come from") if is_origin else ("gives its value to", "may affect")
        parts = [f"{verb} {_named(columns)}" for verb, columns in ((gives, known), (may_give, unknown)) if columns]
        if parts:
            return f"{subject} {', and '.join(parts)}."
        if not is_origin:
            return f"{subject} gives its value to no column of the target."
        if any(edge.kind == "value" for edge in self.values.edges):
            return f"{subject} takes its value from no column: the pipeline itself gives it."
        return f"{subject} gets no value from the pipeline."

    @property
    def indirect(self) -> list[str]:
        """The tables that are linked to the subject only by joins, filters, grouping or order."""
        shown = {*self.values.tables, VOCABULARY.table}
        return [table for table in self.whole.tables if table not in shown]

    def remarks(self) -> Iterable[str]:
        """What the links of values do not show."""
        is_origin = self.whole.direction == "origin"
        if self.is_empty:
            yield "The last run wrote no rows to its table."
        if self.indirect:
            verb = "depends on" if is_origin else "affects"
            yield f"Through joins, filters, grouping or order, it {verb} {listed(self.indirect)}."
        if self.not_taken:
            verb = "come from" if is_origin else "reach"
            yield f"It could also {verb} {listed(self.not_taken)}, but no row went that way in the last run."
        yield from (f"Step {site.step} also names {column}, at {site.place}." for column, site in self.whole.mentions)

    def closing(self) -> Blocks:
        yield from self.remarks()
        yield from note_lines(self.whole.notes)
        yield Line("To see every link, add: --all", "note")


def _named(columns: list[ColumnName]) -> str:
    if len(columns) <= _MOST_NAMED:
        return listed(list(map(str, columns)))
    tables = dict.fromkeys(column.table for column in columns if column != VOCABULARY)
    return f"{counted(len(columns) - (VOCABULARY in columns), 'column')} of {listed(list(tables))}"


class Outline:
    def __init__(self, whole: Lineage, empty: Collection[Write] = (), keep: str | None = None) -> None:
        """`empty` are the writes to leave out. The table `keep` stays as it is, whatever it is."""
        self._whole, self._empty = whole, empty
        writes = {(str(site.step), table) for table, _, site in whole.statements}
        emptied = {table for _, table in empty} - {table for _, table in writes - {*empty}}
        extras = self._unwritten_extras({table for _, table in writes}) if empty else set()
        self.empty_tables = (emptied | extras) - {keep}
        """The tables that the pipeline gave no rows."""
        kept_empty = keep and all(write in empty for write in writes if write[1] == keep)
        links = self._without_empty([write for write in empty if not (kept_empty and write[1] == keep)])
        links = self._with_one_vocabulary(links if keep == _PERSON_IDS else self._past_person_ids(links), keep)
        self.graph = replace(whole, nodes=[*whole.nodes, VOCABULARY], links=links)

    @classmethod
    def after_last_run(cls, whole: Lineage, folder: Path) -> "Outline":
        return cls(whole, empty_writes(whole, last_step_records(folder)))

    def _table(self, node: int) -> str | None:
        return None if node == CONSTANT else self._whole.nodes[node].table

    def _unwritten_extras(self, written: set[str]) -> set[str]:
        """The target's tables that no step writes, and that are only read as one of several, as for a period's end."""
        values = [link for link in self._whole.links if link.kind == "value" and link.source != CONSTANT]
        fed = {link.target for link in values if self._table(link.source) in written and not link.site.is_in_sql}
        needed = {self._table(link.source) for link in values if link.target not in fed}
        read = {self._whole.nodes[link.source].table for link in values}
        return {table for table in read - needed - written if table.startswith("target.")}

    def _without_empty(self, empty: Collection[Write]) -> list[Link]:
        def is_idle(link: Link) -> bool:
            source, target = self._table(link.source), self._table(link.target)
            # A step reads the table that it adds to, for the ids in use.
            is_bookkeeping = source == target and link.kind in ("order", "join", "rows") and not link.site.is_in_sql
            return is_bookkeeping or source in self.empty_tables or (link.site.step, target) in writes

        writes = set(empty)
        return [link for link in self._whole.links if link.kind == "same" or not is_idle(link)]

    def _past_person_ids(self, links: list[Link]) -> list[Link]:
        """Joins what reads `person_ids` straight to what fills it."""
        into: dict[ColumnName, list[Link]] = defaultdict(list)
        for link in links:
            if self._table(link.target) == _PERSON_IDS != self._table(link.source):
                into[self._whole.nodes[link.target]].append(link)
        past = []
        for link in links:
            if self._table(link.source) != _PERSON_IDS or link.kind == "same" or (not into and link.site.is_in_sql):
                past.append(link)
                continue
            for source, _, kind, _ in into.get(self._whole.nodes[link.source], ()):
                past.append(link._replace(source=source, kind=link.kind if kind in ("value", "rows") else kind))
        return past

    def _with_one_vocabulary(self, links: list[Link], keep: str | None) -> list[Link]:
        """Stands one node for the tables in which a step looks codes up. SQL keeps the columns that it names."""
        tables = {table for table in self._whole.first if table.startswith("vocab.")}
        tables |= {table.replace("vocab", "target", 1) for table in tables} | {_SITE_MAP}
        nodes = {node for table in tables - {keep} for node in self._whole.first.get(table, ())}

        def is_lookup(link: Link) -> bool:
            return link.source in nodes and link.kind != "same" and not link.site.is_in_sql

        return [link._replace(source=len(self._whole.nodes)) if is_lookup(link) else link for link in links]

    @cached_property
    def _explorers(self) -> tuple[Explorer, Explorer]:
        """One for all links, and one for values. What cannot be traced is passed on by rows, so those links stay."""
        links = self.graph.links
        passing = Explorer(replace(self.graph, links=[link for link in links if link.kind in ("rows", "same")]))
        unknown, _ = passing.walk([link.target for link in links if link.kind == "unknown"], forwards=True)
        kept = [link for link in links if link.kind in _GIVING or (link.kind == "rows" and link.source in unknown)]
        return Explorer(self.graph), Explorer(replace(self.graph, links=kept))

    @cached_property
    def _complete(self) -> Explorer:
        return Explorer(self._whole)

    def find(self, subject: str) -> tuple[str, str | None]:
        """Returns the table and the column, if any, that ROLE.TABLE[.COLUMN] names, as the graph spells them."""
        table, nodes = self._complete.find(subject)
        return table, self._whole.nodes[nodes[0]].column if nodes and len(subject) > len(table) else None

    def answer(self, subject: str, direction: Direction) -> Answer:
        """Takes ROLE.TABLE or ROLE.TABLE.COLUMN. A table that is otherwise left out is shown when it is asked about."""
        table, _ = self.find(subject)
        is_left_out = table in {*self.empty_tables, _PERSON_IDS, _SITE_MAP} or self._is_vocabulary(table)
        outline = Outline(self._whole, self._empty, table) if is_left_out else self
        ask = Explorer.origin if direction == "origin" else Explorer.impact
        whole, values = (ask(explorer, subject) for explorer in outline._explorers)
        values.tree = _without_bare_roots(values.tree)
        possible = ask(self._complete, subject).columns.items() if self._empty else ()
        role = "source" if direction == "origin" else "target"
        ends = dict.fromkeys(c.table for c, bearing in possible if bearing != "indirect" and c.role == role)
        reached = {*whole.tables, table}
        return Answer(values, whole, [end for end in ends if end not in reached], table in self.empty_tables)

    def _is_vocabulary(self, table: str) -> bool:
        return f"vocab.{table.partition('.')[2]}" in self._whole.first and not table.startswith("source.")

    def table_links(self) -> dict[tuple[str, str], list[str]]:
        """The steps by which one table's values reach another. Looking up an id or a concept does not count."""
        steps: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        for edge in self.graph.edges:
            source, target = edge.source, edge.target
            if source and source.table != target.table and edge.kind in ("value", "unknown") and not _is_lookup(edge):
                steps[source.table, target.table][str(edge.site.step)] = None
        return {ends: list(names) for ends, names in steps.items()}


def _without_bare_roots(tree: list[Branch]) -> list[Branch]:
    return [line for line, below in zip_longest(tree, tree[1:]) if line.depth or (below and below.depth)]


def _is_lookup(edge: Edge) -> bool:
    assert edge.source
    is_id = edge.source.role == "target" and edge.source.column.endswith("_id") and edge.target.column.endswith("_id")
    return is_id or edge.source.role == "vocab"
