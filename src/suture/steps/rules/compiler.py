"""Compiles bound rules to a plan, with two reports: carrot-transform's `summary_mapstream`, and unmapped values."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from suture.core.errors import Problem, RulesError
from suture.core.origins import Place
from suture.core.plan import LEDGER, Decide, Drop, Fetch, Load, Names, Note, Operation, Plan, Report, Results, Row
from suture.core.reasons import Reason
from suture.core.schema import Column
from suture.core.sql import Dialect, union_all
from suture.readers.cells import Cells
from suture.readers.formats import table_name
from suture.readers.ledger import Accounting, Ledger
from suture.readers.row_origins import RowOrigins
from suture.readers.staging import stage_sources
from suture.steps.rules.binding import Binder, BoundRules, Destination, SourceCatalog
from suture.steps.rules.context import Compilation, Lookups, Values
from suture.steps.rules.events import EventTable, Outcome
from suture.steps.rules.model import FROM_AGE, Cell, Constant, Rule, RuleSet, RuleSettings, grouped
from suture.steps.rules.persons import Cohort, PersonTable
from suture.steps.rules.repeats import REPEATS
from suture.steps.rules.rules_file import RuleSelection

_COUNTERS = ("incount", "invalid_persid", "invalid_date", "invalid_source", "outcount")
SUMMARY = (
    *map(Column, ("dsname", "source", "source_field", "target", "concept_id", "additional")),
    *(Column(name, "integer") for name in _COUNTERS),
)
_ALL = "all"


class Summary:
    """Counts by source, column, table and concept, where `all` marks a total."""

    def __init__(self, bound: BoundRules, sources: Mapping[str, Cells]) -> None:
        self._bound, self._sources = bound, sources
        self._lines: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        for name, cells in sources.items():
            self._count("incount", cells.rows, (name, _ALL, _ALL, _ALL))
        for source, position, table in self._mapped_cells():
            cells = sources[source]
            blank = cells.rows - cells.faults - cells.filled.get(position, 0)
            self._count("invalid_source", blank, (source, cells.labels[position], table, _ALL))

    def _mapped_cells(self) -> set[tuple[str, int, str]]:
        events = (rule for rule in self._bound.rules if rule.table != "person")
        mapped = {(rule.source, rule.trigger.cell.position, rule.table) for rule in events if rule.trigger}
        if self._bound.version == 1:
            # For persons, carrot-transform counts blanks only in the first mapped column.
            fields = ((r.source, f) for r in self._bound.rules if r.table == "person" for f in r.fields.values())
            lead: tuple[str, Cell] | None = next(((s, f.cell) for s, f in fields if f.mapping is not None), None)
            mapped |= {(lead[0], lead[1].position, "person")} if lead else set()
        return mapped

    def _count(self, counter: str, amount: int, *keys: tuple[str, ...]) -> None:
        for key in keys if amount else ():
            self._lines[(*key, "")[:5]][counter] += amount

    def _count_written(self, source: str, table: str, amount: int, *details: tuple[str, ...]) -> None:
        totals = ((source, _ALL, _ALL, _ALL), (source, _ALL, table, _ALL), (_ALL, _ALL, table, _ALL))
        self._count("outcount", amount, *totals, *details)

    def add_persons(self, cohorts: Iterable[Cohort]) -> None:
        for source, gender, year, persons in cohorts:
            by_gender = (source, _ALL, "person", str(gender))
            self._count_written(source, "person", persons, by_gender, *([(*by_gender, str(year))] if year else []))

    def add_events(self, outcomes: Iterable[Outcome]) -> None:
        for rule, concept_id, reason, records in outcomes:
            source, table, concept = rule.source, rule.table, str(concept_id)
            column = self._sources[source].labels[rule.trigger.cell.position] if rule.trigger else _ALL
            if reason is None:
                by_concept = {(source, column, table), (source, _ALL, table), (_ALL, _ALL, table), (_ALL, _ALL, _ALL)}
                self._count_written(source, table, records, *((*key, concept) for key in by_concept))
            elif reason in (Reason.NO_PERSON_ID, Reason.UNKNOWN_PERSON):
                self._count("invalid_persid", records, (source, _ALL, table, _ALL))
            elif reason not in REPEATS:
                self._count("invalid_date", records, (source, column, table, _ALL))

    def rows(self, threshold: int) -> list[Row]:
        """The lines whose `outcount` reaches the threshold, in carrot-transform's order."""
        return [
            (self._bound.dataset, key[0].partition(".")[0], *key[1:4], key[4] or None, *(counts[c] for c in _COUNTERS))
            for key, counts in sorted(self._lines.items(), key=lambda line: "~".join(line[0]))
            if counts["outcount"] >= threshold
        ]


UNMAPPED = (Column("source"), Column("column"), Column("value"), Column("rows", "integer"))
_KNOWN = (Column("src", "integer"), Column("pos", "integer"), Column("cell"))


def list_unmapped(context: Compilation, rules: Sequence[Rule]) -> Plan:
    """Reports the source values that no rule maps, most frequent first, so that the user can map them."""
    sql, known = context.sql, context.names("known_values")
    keys: dict[str, dict[Cell, set[str]]] = defaultdict(lambda: defaultdict(set))
    takes_any: set[tuple[str, Cell]] = set()
    for rule in rules:
        for field in (*rule.fields.values(), rule.trigger):
            if field and isinstance(field.mapping, dict):
                keys[rule.source][field.cell].update(field.mapping)
        if rule.trigger and isinstance(rule.trigger.mapping, Constant):
            takes_any.add((rule.source, rule.trigger.cell))
    counts, rows = [], set()
    for source, looked_up in keys.items():
        values, cells = context.sources[source], context.sources[source].cells
        listed = [cell for cell in looked_up if looked_up[cell] and (source, cell) not in takes_any]
        rows |= {(cells.number, cell.position + 1, key) for cell in listed for key in looked_up[cell]}
        relation = cells.relation if any(cell.operations for cell in listed) else cells.table
        pairs = dict.fromkeys((str(cell.position + 1), values.key(cell)) for cell in listed)
        if len(pairs) > sql.most_counted_apart:
            columns = dict(zip(("pos", "cell"), zip(*pairs, strict=True), strict=True))
            spread = [sql.spread(f"{relation} r", {}, columns)]
        else:
            spread = [f"SELECT {position} AS pos, {key} AS cell FROM {relation} r" for position, key in pairs]
        for part in spread:
            counts.append(f"SELECT {cells.number} AS src, pos, cell, count(*) AS n FROM ({part}) s GROUP BY pos, cell")
    nothing = f"SELECT 0 AS src, 0 AS pos, {sql.null('text')} AS cell, 0 AS n"
    names = [sql.quote(column.name) for column in UNMAPPED]
    counted = f"""
        SELECT c.*, l.source_name, l.label FROM ({union_all(counts or [nothing])}) c
        JOIN {context.accounting.labels} l ON l.src = c.src AND l.pos = c.pos"""
    query = f"""
        SELECT c.source_name AS {names[0]}, c.label AS {names[1]}, c.cell AS {names[2]}, c.n AS {names[3]}
        FROM ({counted}) c
        LEFT JOIN {known} k ON k.src = c.src AND k.pos = c.pos AND k.cell = c.cell
        WHERE c.cell IS NOT NULL AND k.cell IS NULL ORDER BY c.n DESC, c.src, c.pos, c.cell"""
    listing: Plan = [Load(known, _KNOWN, sorted(rows)), Report("unmapped", query, UNMAPPED)]
    return [*listing, *context.settings.with_value_counts(counted)]


class CheckedRules:
    """Rules that passed the checks against the CDM and the sources' headers. The constructor raises if they fail."""

    def __init__(
        self,
        rules: RuleSet,
        destinations: Mapping[str, Destination],
        catalog: SourceCatalog,
        selection: RuleSelection = RuleSelection(),  # noqa: B008 - immutable
        *,
        allow_missing: bool = False,
    ) -> None:
        if "person" not in destinations:
            raise RulesError(Problem("the CDM has no person table", advice="Give the whole DDL file."))
        chosen, self.tables = selection.apply(rules)
        self.bound = Binder(chosen, destinations).bind(catalog, allow_missing)
        if not self.bound.rules:
            advice = "Check the inputs, and the options that choose rules."
            raise RulesError(Problem("no rule is left to run", rules.file, advice=advice))
        self._file = rules.file

    def _check_ages(self, settings: RuleSettings) -> None:
        cells = (field.cell for rule in self.bound.rules for field in rule.fields.values())
        if settings.age_reference_date is None and any(FROM_AGE in cell.operations for cell in cells):
            what = f"{FROM_AGE} needs the day on which the source's ages were true"
            advice = (
                "Give --age-reference-date YYYY-MM-DD, or `age_reference_date:` in a step or an etl job. "
                "Carrot always takes 2020-07-01."
            )
            raise RulesError(Problem(what, self._file, advice=advice))

    def check_persons(self, *, any_known: bool) -> None:
        if not any_known and not any(rule.table == "person" for rule in self.bound.rules):
            advice = "Add person rules and their table, or give an earlier run's persons with --person-id-map."
            what = "no person rule can run, so no record would have a person"
            raise RulesError(Problem(what, self._file, advice=advice))

    def plan(self, settings: RuleSettings, sql: Dialect, names: Names) -> Plan:
        """Returns the plan that writes `tables`, the reports (person ids, unmapped values, summary) and the ledger."""
        self.check_persons(any_known=settings.known_ids is not None)
        self._check_ages(settings)
        bound, by_source = self.bound, grouped(self.bound.rules, lambda rule: rule.source)
        typed = {
            name: {column.name: column for column in d.table.columns.values() if column.name != d.person}
            for name, d in bound.destinations.items()
        }
        cells = [Cells(sql, n, name, source) for n, (name, source) in enumerate(bound.sources.items())]
        sources = {each.name: Values(each, settings) for each in cells}
        for name, values in sources.items():
            values.declare((rule, typed[rule.table]) for rule in by_source[name])

        def convert() -> Plan:
            lookups, accounting = Lookups(sql, names("lookups")), Accounting(sql, names, cells)
            context = Compilation(sql, names, settings, sources, lookups, accounting)
            return _Conversion(context, bound, self.tables).plan()

        return stage_sources(cells, names, convert)


class MissingValues:
    """Counts the cells, such as `NA`, that gave no record because they stand for a missing value."""

    def __init__(self, context: Compilation, rules: Sequence[Rule], destinations: Mapping[str, Destination]) -> None:
        skipped: dict[tuple[str, int], set[str]] = defaultdict(set)
        for rule in rules:
            if rule.table == "person" or not rule.trigger:
                continue
            cells, main = context.sources[rule.source].cells, destinations[rule.table].table.main_concept
            # A record needs the cell that triggers its rule, and the one that its main concept is mapped from.
            for field in {f.cell: f for f in (rule.fields.get(main or ""), rule.trigger) if f}.values():
                if field.takes_any and cells.missing.get(field.cell.position):
                    named = field.mapping.unless if isinstance(field.mapping, Constant) else ()
                    skipped[rule.source, field.cell.position] |= set(context.settings.missing_values).difference(named)
        self._fetches: dict[tuple[str, str], Fetch] = {}
        for (source, position), spellings in skipped.items():
            cells = context.sources[source].cells
            if spellings:
                query = f"SELECT count(*) FROM {cells.table} WHERE {cells.is_among(position, spellings)}"
                self._fetches[source, cells.labels[position]] = Fetch(context.names("missing"), query)

    def plan(self) -> Plan:
        return list(self._fetches.values())

    def counts(self, source: str, results: Results) -> dict[str, int]:
        """The number of such cells in each column of a source."""
        counts = {column: results[f.name][0][0] for (name, column), f in self._fetches.items() if name == source}
        return {column: cells for column, cells in counts.items() if cells}


class _Conversion:
    def __init__(self, context: Compilation, bound: BoundRules, tables: Sequence[str]) -> None:
        self._context, self._bound, self._tables = context, bound, tables
        rules = grouped(bound.rules, lambda rule: rule.table)
        self._persons = PersonTable(context, bound.destinations["person"], rules["person"])
        self._missing = MissingValues(context, bound.rules, bound.destinations)
        ids = self._persons.ids
        events = [EventTable(context, bound.destinations[t], rules[t], ids) for t in tables if t != "person"]
        # Start the largest table first, so that the smaller ones can be built alongside it.
        self._events = sorted(events, key=lambda table: -table.size)

    def plan(self) -> Plan:
        context = self._context
        plan: list[Operation] = [context.accounting.label_table(), *context.lookups.plan(), *self._persons.plan()]
        plan += list_unmapped(context, self._bound.rules)
        for table in self._events:
            plan += [*table.plan(), *([] if context.settings.split else [table.write()])]
        if "person" in self._tables:
            plan.append(self._persons.write())
        plan += [*self._persons.reports(), *(operation for table in self._events for operation in table.counts())]
        plan += [*self._missing.plan(), *self._persons.find_repeats(), *context.accounting.plan()]
        # A pipeline reads the staged sources once more, for the rows that were merged or left out.
        if not context.settings.records_origins:
            plan += [Drop(values.cells.table) for values in context.sources.values()]
        return [*plan, Decide(self._conclude)]

    def _left_out(self, results: Results) -> Plan:
        context, unused = self._context, Place(None, clause="no rule asks for these rows", fate="filtered")
        plan = [left_out for table in self._events for left_out in table.merged_into_earlier_deaths(results)]
        for name, values in context.sources.items():
            plan.append(context.accounting.left_out(results, values.cells, RowOrigins(table_name(name)), unused))
        return plan

    def _conclude(self, results: Results) -> Plan:
        context = self._context
        summary = Summary(self._bound, {name: values.cells for name, values in context.sources.items()})
        written = Counter(dict.fromkeys(self._tables, 0))
        if "person" in self._tables:
            cohorts = list(self._persons.cohorts(results))
            summary.add_persons(cohorts)
            written["person"] = sum(cohort.persons for cohort in cohorts)
        plan: list[Operation] = []
        for table in self._events:
            outcomes = list(table.outcomes(results))
            summary.add_events(outcomes)
            written[table.name] = sum(outcome.records for outcome in outcomes if outcome.reason is None)
            plan += table.write_by_rule(results) if context.settings.split else []
        lines = context.names("summary")
        rows = [(n, *row) for n, row in enumerate(summary.rows(context.settings.summary_threshold))]
        listing = f"SELECT {', '.join(context.sql.quote(column.name) for column in SUMMARY)} FROM {lines} ORDER BY n"
        accounts = {
            name: replace(account, missing_values=self._missing.counts(name, results))
            for name, account in context.accounting.accounts(results).items()
        }
        return [
            *plan,
            *(self._left_out(results) if context.settings.records_origins else ()),
            Load(lines, (Column("n", "integer"), *SUMMARY), rows),
            Report("summary_mapstream", listing, SUMMARY),
            Note(LEDGER, Ledger(accounts, dict(written))),
        ]
