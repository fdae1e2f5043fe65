"""Gathers the counts that the checks ask for into a few passes over each table."""

from collections import defaultdict
from typing import NamedTuple

from suture.plan import Fetch, Names, Operation, Plan, Results, Stage
from suture.quality.tables import CdmTable, Dataset
from suture.sql import case, union_all

_CONCEPT_FIELDS = ("concept_id", "domain_id", "concept_class_id", "standard_concept", "invalid_reason")


class Frame(NamedTuple):
    """Rows to count: a table, as `t`, with what is joined to it."""

    table: CdmTable
    joins: str = ""
    summarised: bool = False
    """Whether the table's summary will do, because only fields given to `Counter.coded` are read."""
    concept: str | None = None
    """The value whose concept is joined, as `c`."""
    lookup: str = ""
    """A join that neither adds nor drops a row, so that one pass can serve many."""
    only: tuple[str, int] | None = None
    """A value, and the concept that it must be."""


class Count(NamedTuple):
    frame: Frame
    aggregate: str


def rows_where(frame: Frame, condition: str) -> Count:
    if frame.summarised:
        return Count(frame, f"sum({case((condition, 't.suture_rows'))})")
    return Count(frame, f"count({case((condition, 1))})")


class Counter:
    """A table's summary has one row for each combination of its concepts and codes, of which there are few."""

    def __init__(self, data: Dataset, names: Names) -> None:
        self._data, self._names = data, names
        self._coded: dict[CdmTable, dict[str, None]] = defaultdict(dict)
        self._passes: dict[tuple[Frame, str | None], list[Count]] = defaultdict(list)
        self._places: dict[Count, tuple[str, int]] = {}
        self._shared: dict[str, str] = {}
        self._summaries: dict[CdmTable, str] = {}
        self._figures: dict[str, dict[int | None, tuple[int | None, ...]]] = {}

    def coded(self, table: CdmTable, field: str) -> str:
        """The field's value, which the table's summary will have too."""
        if field in table.stored and table.filled.get(field) != 0:
            self._coded[table][table.stored[field].name] = None
        return table.value(field)

    def concepts(self) -> str:
        return self._data.lookup("concept", *_CONCEPT_FIELDS)

    def shared(self, query: str) -> str:
        """A small relation that is slow to find. It is worked out once, however many frames join it."""
        self._shared.setdefault(f"({query})", self._names("shared"))
        return f"({query})"

    def offenders(self, frame: Frame, condition: str) -> str:
        """A query for the rows themselves."""
        only = f" AND {frame.only[0]} = {frame.only[1]}" if frame.only else ""
        joins = _joins(frame, self.concepts() if frame.concept else "")
        return f"SELECT t.* FROM {frame.table.relation} t {joins} {frame.lookup} WHERE ({condition}){only}"

    def ask(self, count: Count | int) -> None:
        if isinstance(count, Count) and count.frame.table.rows:
            frame = count.frame
            self._passes[frame._replace(lookup="", only=None), frame.only[0] if frame.only else None].append(count)

    def plan(self) -> Plan:
        frames = sorted((frame for frame, _ in self._passes), key=lambda frame: -frame.table.rows)
        plan: list[Operation] = [self._summary(t) for t in dict.fromkeys(f.table for f in frames if f.summarised)]
        plan += [Stage(name, f"SELECT * FROM {relation} q") for relation, name in self._shared.items()]
        known = self._names("concepts")
        if used := [f"SELECT {f.concept} AS id FROM {self._summaries[f.table]} t" for f in frames if f.concept]:
            # The vocabulary has millions of concepts, and is read once for the few that are in use.
            in_use = f"SELECT id FROM ({union_all(used)}) u"
            plan.append(Stage(known, f"SELECT * FROM {self.concepts()} c WHERE concept_id IN ({in_use})"))
        return [*plan, *(self._pass(frame, key, counts, known) for (frame, key), counts in self._passes.items())]

    def _summary(self, table: CdmTable) -> Stage:
        columns = list(map(self._data.sql.quote, self._coded[table]))
        grouping = f" GROUP BY {', '.join(columns)}" if columns else ""
        name = self._summaries[table] = self._names("summary")
        return Stage(
            name, f"SELECT {', '.join([*columns, 'count(*) AS suture_rows'])} FROM {table.relation} t{grouping}"
        )

    def _pass(self, frame: Frame, key: str | None, counts: list[Count], known: str) -> Fetch:
        name = self._names("counts")
        aggregates = {text: n for n, text in enumerate(dict.fromkeys(count.aggregate for count in counts))}
        self._places |= {count: (name, aggregates[count.aggregate]) for count in counts}
        table = self._summaries[frame.table] if frame.summarised else frame.table.relation
        lookups = " ".join(dict.fromkeys(count.frame.lookup for count in counts))
        query = f"{', '.join(aggregates)} FROM {table} t {_joins(frame, known)} {lookups}"
        for relation, staged in self._shared.items():
            query = query.replace(relation, staged)
        if key is None:
            return Fetch(name, f"SELECT 0, {query}")
        concepts = sorted({count.frame.only[1] for count in counts if count.frame.only})
        return Fetch(name, f"SELECT {key}, {query} WHERE {key} IN ({', '.join(map(str, concepts))}) GROUP BY 1")

    def answer(self, count: Count | int, results: Results) -> int:
        if isinstance(count, int):
            return count
        if count not in self._places:
            return 0
        name, position = self._places[count]
        if name not in self._figures:
            self._figures[name] = {row[0]: row[1:] for row in results[name]}
        figures = self._figures[name].get(count.frame.only[1] if count.frame.only else 0)
        return int(figures[position] or 0) if figures else 0


def _joins(frame: Frame, concepts: str) -> str:
    return f"LEFT JOIN {concepts} c ON c.concept_id = {frame.concept}" if frame.concept else frame.joins
