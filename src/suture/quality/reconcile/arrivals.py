"""Counts the target's events by source code and concept, and by the step that wrote them."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from suture.core.cdm import Cdm
from suture.core.plan import Load, Stage
from suture.core.schema import Column, Role
from suture.core.sql import case, union_all
from suture.pipeline.definition import PlannedStep
from suture.pipeline.session import Session
from suture.quality.reconcile.results import ConceptLine
from suture.quality.reconcile.written import DELIVERY, PLACE, WrittenRows
from suture.steps.base import Context
from suture.steps.cdm_tables import needed_vocabulary_table, vocabulary_table
from suture.steps.check.tables import CdmTable
from suture.steps.codes import Expectation
from suture.steps.standardise.declaration import DOMAINS
from suture.steps.standardise.lookup import MAPS_TO, VALIDITY, day_number, look_up

SOURCE_VALUE_LENGTH = 50
ARRIVED_COLUMNS = (
    *(Column("table"), Column("id", "integer"), Column("person_id", "integer")),
    *(Column("date"), Column("source value"), Column("concept_id", "integer")),
)
_ROLES: tuple[Role, ...] = ("target", "vocab")


class ArrivedRows(NamedTuple):
    rows: int = 0
    patients: int = 0


ByCode = Mapping[str, Mapping[int, ArrivedRows]]
ByStep = Mapping[int, Mapping[str | None, Mapping[str, ArrivedRows]]]
"""By concept, step and code. The step is None for the rows of a step that declares no codes, such as a script."""


class Arrivals:
    def __init__(
        self,
        view: Session,
        cdm: Cdm,
        written: WrittenRows | None,
        steps: Sequence[PlannedStep],
        tables: Collection[str],
    ) -> None:
        """The codes to compare are those of these `steps` and these source `tables`."""
        self._view, self._sql, self._steps = view, view.engine.dialect, steps
        self._written, self._tables = written if steps or tables else None, tables
        selects = [select for name in DOMAINS if (select := self._select(name, cdm))]
        self.has_tables, self._events = bool(selects), f"({union_all(selects)}) e"
        self.by_code: dict[str, dict[int, ArrivedRows]] = defaultdict(dict)
        self.by_concept: dict[int, ArrivedRows] = {}
        self.by_step: dict[int, dict[str | None, dict[str, ArrivedRows]]] = defaultdict(lambda: defaultdict(dict))

    def count(self) -> None:
        """Fills `by_code`, `by_concept` and `by_step`."""
        fetch, counts = self._view.engine.fetch, f"count(*), count(DISTINCT patient) FROM {self._events} GROUP BY"
        rows = fetch(f"SELECT step, code, concept_id, {counts} step, code, concept_id")
        for step, code, concept, *count in rows:
            self.by_step[concept][self._steps[step].name if step >= 0 else None][code] = ArrivedRows(*count)
            self.by_code[code][concept] = ArrivedRows(*count)
        # A patient who has a code from two steps must count once.
        if len(rows) > sum(map(len, self.by_code.values())):
            for code, concept, *count in fetch(f"SELECT code, concept_id, {counts} code, concept_id"):
                self.by_code[code][concept] = ArrivedRows(*count)
        totals = fetch(f"SELECT concept_id, {counts} concept_id")
        self.by_concept = {concept: ArrivedRows(*count) for concept, *count in totals}

    def rows_of(self, line: ConceptLine) -> str:
        """Selects the `ARRIVED_COLUMNS` of the rows that a line counts: its code's, or else its concept's."""
        return f"SELECT table_name, id, patient, start_date, code, concept_id FROM {self._counted(line)}"

    def origins_of(self, line: ConceptLine) -> str:
        """Selects the `origin` of the rows that a line counts."""
        return f"SELECT origin FROM {self._counted(line)} AND origin IS NOT NULL"

    def _counted(self, line: ConceptLine) -> str:
        wanted = f"concept_id = {line.concept_id:d}"
        if line.arrived_rows is not None:
            codes = ", ".join(map(self._sql.literal, (line.code, line.code[:SOURCE_VALUE_LENGTH])))
            wanted += f" AND code IN ({codes})"
            # A step's line counts only the rows that it wrote, unless a script may have moved or copied some.
            step = next((n for n, planned in enumerate(self._steps) if planned.name == line.step), -1)
            own = f"{wanted} AND step = {step}"
            if self._view.engine.fetch(f"SELECT count(*) FROM {self._events} WHERE {own}")[0][0] == line.arrived_rows:
                wanted = own
        return f"{self._events} WHERE {wanted}"

    def of_scripts(self) -> ByCode:
        """Returns the rows that no step which declares its codes wrote. Without origins, those are all the rows."""
        found: dict[str, dict[int, ArrivedRows]] = defaultdict(dict)
        for concept, steps in self.by_step.items():
            for code, count in steps.get(None, {}).items():
                found[code][concept] = count
        return found

    def _select(self, name: str, cdm: Cdm) -> str | None:
        sql, engine, prefix = self._sql, self._view.engine, DOMAINS[name].prefix
        if name not in cdm.tables or not (stored := engine.columns("target", name)):
            return None
        table = CdmTable(sql, engine.table("target", name), stored, cdm.tables[name])

        def integer(field: str) -> str:
            return sql.cast(f"coalesce({table.value(field)}, 0)" if field in table.fields else "0", "integer")

        code = table.cell(f"{prefix}_source_value") if f"{prefix}_source_value" in table.fields else sql.null("text")
        day = cdm.tables[name].start_date or ""
        start = sql.cast(table.cell(day), "text") if day in table.fields else sql.null("text")
        step, origin, rows = "-1", sql.null("integer"), f"{table.relation} t"
        if self._written and (found := self._written.by_id(name)):
            key, origins = found
            origin, (step, is_foreign) = "o.origin", self._writer(self._written)
            rows += f" LEFT JOIN {origins} o ON o.row_id = {table.value(key)} WHERE ({is_foreign}) IS NOT TRUE"
        return f"""
            SELECT '{name}' AS table_name, coalesce({code}, '') AS code, {integer("person_id")} AS patient,
                {integer(f"{prefix}_concept_id")} AS concept_id, {integer(f"{prefix}_source_concept_id")} AS source_id,
                {step} AS step, {integer(f"{name}_id")} AS id, {start} AS start_date, {origin} AS origin
            FROM {rows}"""

    def _writer(self, written: WrittenRows) -> tuple[str, str]:
        """Returns SQL for the position of the step that wrote a row, and for whether its codes are not compared."""
        names = [planned.name for planned in self._steps]
        branches = [(f"{PLACE} IN {written.places_of_step(name)}", n) for n, name in enumerate(names)]
        step = case(*branches, otherwise=-1) if branches else "-1"
        read = {name for _, footprint in self._steps for _, name in footprint.reads | footprint.scans}
        others = (n for n, each in written.tracking.deliveries.items() if each.table not in {*read, *self._tables})
        return step, f"{step} < 0 AND {DELIVERY} IN ({', '.join(map(str, others)) or 0})"

    def implied(self, context: Context, notes: list[str]) -> list[Expectation]:
        """Infers the expected rows from the target's source values and source concepts, when there is no source.

        A code's source rows are estimated as the rows of its most frequent correct concept, plus those of any wrong
        one.
        """
        fetch, (codes, asked) = self._view.engine.fetch, map(context.names, ("codes", "asked"))
        counted = f"""
            SELECT code, source_id, min(table_name) AS table_name, count(DISTINCT patient) AS patients
            FROM {self._events} GROUP BY code, source_id"""
        lookup = look_up(context, asked)
        plan = [Stage(codes, self._sql.numbered(counted, ["code", "source_id"])), Stage(asked, _asked(context, codes))]
        targets, rows_by_concept = defaultdict[int, set[int]](set), defaultdict[int, dict[int, int]](dict)
        with self._view.prepared([*plan, *lookup.plan]):
            mapped = f"SELECT code_key, concept_id FROM {lookup.targets} WHERE relationship_id = {MAPS_TO}"
            for key, concept in fetch(f"{mapped} AND concept_id <> 0"):
                targets[key].add(concept)
            joined = f"{self._events} JOIN {codes} c ON c.code = e.code AND c.source_id = e.source_id"
            for key, concept, rows in fetch(f"SELECT c.n, e.concept_id, count(*) FROM {joined} GROUP BY 1, 2"):
                rows_by_concept[key][concept] = rows
            about = f"{codes} c LEFT JOIN {lookup.sources} s ON s.code_key = c.n"
            described = fetch(f"SELECT c.n, c.table_name, s.vocabulary_id, c.code, c.patients FROM {about}")
        expectations, unchecked = [], 0
        for key, table, vocabulary, code, patients in described:
            wanted, arrived = targets[key], rows_by_concept[key]
            if wanted:
                rows = max(arrived.get(c, 0) for c in wanted) + sum(n for c, n in arrived.items() if c not in wanted)
            else:
                rows, unchecked = arrived.get(0, 0), unchecked + any(arrived)
            for concept in (wanted or [0]) if rows else ():
                source = (table, vocabulary, code, None, min(patients, rows), rows)
                expectations.append(Expectation(None, *source, concept, rows, "always"))
        notes.append("No source codes are declared, so the target's are used instead. Dropped rows cannot be found.")
        if unchecked:
            why = "they have a concept but no mapping to compare it with"
            notes.append(f"Codes left out because {why}: {unchecked:,}.")
        return expectations

    def describe(self, context: Context, concepts: Collection[int]) -> dict[int, tuple[str, str]]:
        """Each concept's name and vocabulary."""
        wanted, described = context.names("wanted"), dict[int, tuple[str, str]]()
        with self._view.prepared([Load(wanted, [Column("id", "integer")], [(n,) for n in concepts if n])]):
            for role in _ROLES:
                if table := vocabulary_table(context, role, "concept", ("concept_id", "concept_name", "vocabulary_id")):
                    rows = self._view.engine.fetch(f"SELECT c.* FROM {table} c JOIN {wanted} ON id = concept_id")
                    described |= {concept: (name, vocabulary) for concept, name, vocabulary in rows}
        return described


def _asked(context: Context, codes: str) -> str:
    """A query for the codes to look up: each one's source concept, or else its only vocabulary in a site's mappings.

    A reused code is looked up as of the day when its source concept became valid.
    """
    since = day_number(context.sql, "c.valid_start_date")
    columns = ("concept_id", "concept_code", "vocabulary_id")
    concepts = [
        needed_vocabulary_table(context, "concept", columns, VALIDITY),
        vocabulary_table(context, "target", "concept", columns, VALIDITY),
    ]
    map_columns = ("source_code", "source_vocabulary_id")
    maps = [vocabulary_table(context, role, "source_to_concept_map", map_columns) for role in _ROLES]
    readings = [
        f"SELECT n, concept_code AS code, vocabulary_id, {since} AS since"
        f" FROM {codes} JOIN {table} c ON concept_id = source_id WHERE source_id <> 0"
        for table in filter(None, concepts)
    ]
    readings += [
        f"SELECT n, code, source_vocabulary_id, {context.sql.null('integer')}"
        f" FROM {codes} JOIN {table} m ON source_code = code WHERE source_id = 0"
        for table in filter(None, maps)
    ]
    return f"""
        SELECT n AS code_key, min(code) AS code, min(vocabulary_id) AS vocabulary_id, 0 AS preference,
            min(since) AS event_day
        FROM ({union_all(readings)}) r GROUP BY n HAVING count(DISTINCT vocabulary_id) = 1"""
