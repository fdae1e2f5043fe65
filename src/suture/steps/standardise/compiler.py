"""Builds the plan of a `standardise` step: link events to persons, look up their codes, and write each table."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from suture.core.cdm import Table
from suture.core.origins import LINE, Place
from suture.core.plan import LEDGER, NOTES, Decide, Drop, Fetch, Note, Numbering, Operation, Plan, Results, Stage
from suture.core.reasons import UNCLEAR_NUMBERS, Reason
from suture.core.schema import Type, fold
from suture.core.sql import Dialect, case, coalesce
from suture.readers.cells import problem
from suture.readers.formats import table_name
from suture.readers.ledger import Accounting, Ledger
from suture.readers.row_origins import RowOrigins
from suture.steps.base import Context, Step
from suture.steps.cdm_tables import fill
from suture.steps.standardise.applied import mapped_list, refuse_outdated
from suture.steps.standardise.declaration import StandardiseSettings, VocabularyColumn, among
from suture.steps.standardise.denials import refuse_denials
from suture.steps.standardise.events import LINKS, EventInput, event_tables
from suture.steps.standardise.fields import EventField, Fields
from suture.steps.standardise.linking import link_events
from suture.steps.standardise.meanings import CODE, UNIT, VALUE, Coding, Meanings, check_names
from suture.steps.standardise.source_ids import SourceIds
from suture.steps.standardise.visits import EVENT_START


def row_vocabulary(sql: Dialect, named: Sequence[str] | VocabularyColumn, position: int | None) -> str:
    """SQL for the vocabulary that each row names in its vocabulary column, or empty text if there is no such column."""
    if not isinstance(named, VocabularyColumn):
        return sql.cast("''", "text")
    spellings = [
        (f"lower(c{position}) = {sql.literal(spelling.lower())}", sql.literal(to))
        for spelling, to in named.names.items()
    ]
    return coalesce([case(*spellings) if spellings else None, f"c{position}", "''"])


class _Figures(NamedTuple):
    unknown: int = 0
    """The number of rows that name a vocabulary in which none of the codes was found."""
    missing: int = 0
    """The number of rows whose code stands for a missing value, such as `NA`."""
    unpaired: int = 0
    """The number of codes whose mapped value or unit cannot be assigned to exactly one target concept."""


def _reaches(tables: set[str]) -> str:
    """SQL for whether an event's code gives a record in any of these tables."""
    return f"{' + '.join(['0', *(f'm.in_{name}' for name in sorted(tables))])} > 0"


class Compiler:
    def __init__(self, context: Context, step: Step, declared: StandardiseSettings, origin: EventInput) -> None:
        tables = event_tables(context.project, declared)
        self._vocabulary_notes = check_names(context, declared, step)
        self._context, self._declared, self._origin, self._tables = context, declared, origin, tables
        self._sql, self._cells, self.fields = context.sql, origin.cells, Fields(declared, origin, tables)
        self._meanings = Meanings(context, declared, tables)
        self._ids = None if self.fields.id is None else SourceIds(context, self._cells, self.fields.id)
        self._linked, self._table_counts, self._figures = map(context.names, ("events", "shares", "figures"))
        self._events = f"(SELECT * FROM {self._linked} WHERE rejection IS NULL)"

    def plan(self) -> Plan:
        return self._origin.stage_sources(self._look_up)

    def _look_up(self) -> Plan:
        meanings, codings = self._meanings, self._codings()
        is_unknown = "reason IN ('not in the vocabulary', 'blank') OR is_missing"
        by_vocabulary = f"""
            SELECT sum(events) AS events, min({case((is_unknown, 1), otherwise=0)}) AS all_unknown,
                sum({case(("is_missing", "events"), otherwise=0)}) AS missing
            FROM {meanings.terms} WHERE kind = {CODE} GROUP BY system"""
        figures = f"""
            SELECT sum((events - missing) * all_unknown), sum(missing),
                (SELECT count(DISTINCT code) FROM {meanings.records} WHERE is_unpaired)
            FROM ({by_vocabulary}) v"""
        return [
            *self._link(),
            *meanings.plan(self._events, codings, self.fields.start_reading.value),
            *meanings.reports(self._cells.name, codings),
            mapped_list(self._context, meanings, self._cells.name, codings),
            Fetch(self._table_counts, f"SELECT table_name, sum(events) FROM {meanings.records} GROUP BY table_name"),
            Fetch(self._figures, figures),
            *refuse_outdated(self._context, meanings, self._events, codings),
            Decide(self._write),
        ]

    def _link(self) -> Plan:
        cells, fields, ids = self._cells, self.fields, self._ids
        start, person = fields.start, fields.links["person"]
        linking = link_events(self._context, self._declared, cells, fields.links, start, ids.join if ids else "")
        blanks = [(f"c{person} IS NULL", problem(Reason.NO_PERSON_ID, person))]
        unknowns = [("person_id.id IS NULL", problem(Reason.UNKNOWN_PERSON, person))]
        if moment := linking.columns.get(EVENT_START):
            unknowns.append((f"{moment} IS NULL", problem(Reason.NO_VISIT_TO_DATE, fields.links["visit"])))
        elif start is not None:
            blanks.append((f"NOT {cells.present(start)}", problem(Reason.NO_DATE, start)))
        unreadable = fields.start_reading.problem, self._origin.typed.problem
        rejection = coalesce([case(*blanks), *unreadable, case(*unknowns), ids.rejection if ids else None])
        system = row_vocabulary(self._sql, self._declared.vocabulary, fields.vocabulary)
        linked = Stage(self._linked, linking.query(rejection=rejection, event_system=system))
        plan = [*linking.plan, *([ids.find_repeats()] if ids else ()), linked]
        plan += [Drop(operation.table) for operation in linking.plan if isinstance(operation, Stage)]
        if not cells.faults:
            # The linked events then have all the rows, so there is no need to keep them twice.
            plan.append(Drop(cells.table))
            cells.table = cells.relation = self._linked
        return plan

    def _codings(self) -> dict[int, Coding]:
        declared, fields, labels = self._declared, self.fields, self._cells.labels
        tried = () if isinstance(declared.vocabulary, VocabularyColumn) else declared.vocabulary
        label = None if fields.label is None else f"c{fields.label}"
        result = None if fields.value is None else f"c{fields.value}"
        codings = {CODE: Coding(labels[fields.code], f"c{fields.code}", tried, "event_system", label, result=result)}
        if fields.value is not None and declared.value:
            # A number with an ambiguous sign or decimal mark is reported as such, and not as a value to map.
            is_number = f"{coalesce([fields.quantity(fields.value)[1], self._unclear_number('text')])} IS NOT NULL"
            column, vocabularies = labels[fields.value], declared.value.tried
            # If no vocabulary is named, the column is a local vocabulary, named as `suture concepts` names it.
            local_name = f"{table_name(self._cells.name).removeprefix('source.')}.{fold(column)}"
            system = self._sql.literal("" if vocabularies else local_name)
            if (position := fields.value_vocabulary) is not None:
                named = row_vocabulary(self._sql, declared.value.vocabulary or (), position)
                system = case((f"e.c{position} IS NULL", system), otherwise=named)
                is_number = f"e.c{position} IS NULL AND {is_number}"
            codings[VALUE] = Coding(column, f"c{fields.value}", vocabularies, system, may_be_plain=is_number)
        if fields.unit is not None and declared.unit:
            codings[UNIT] = Coding(labels[fields.unit], f"c{fields.unit}", declared.unit.vocabulary or ["UCUM"])
        return codings

    def _unclear_number(self, as_type: Type) -> str | None:
        """SQL for the problem code of a value that looks like a number but is too ambiguous to read as one."""
        value = self.fields.value
        if value is None or not (unread := self._cells.decimal(value).problem):
            return None
        unclear = ", ".join(problem(reason, value) for reason in UNCLEAR_NUMBERS)
        return self._sql.cast(case((f"{unread} IN ({unclear})", unread)), as_type)

    def _joined(self, codes: str) -> str:
        """A FROM clause that joins the events `e` to their code's rows `m`, their value `v` and their unit `u`."""
        joined = f"{self._events} e JOIN {codes} m"
        joined += f" ON m.code = coalesce(e.c{self.fields.code}, '') AND m.system = e.event_system"
        joined += self._meanings.on_its_day("m")
        for kind, coding in self._codings().items():
            if alias := {VALUE: "v", UNIT: "u"}.get(kind):
                terms = f"(SELECT * FROM {self._meanings.terms} WHERE kind = {kind})"
                same = f"{alias}.code = e.{coding.code}{self._meanings.on_its_day(alias)}"
                if kind == VALUE and self.fields.value_vocabulary is not None:
                    same += f" AND {alias}.system = {coding.vocabulary}"
                joined += f" LEFT JOIN {terms} {alias} ON {same}"
        return joined

    def _write(self, results: Results) -> Plan:
        counts = results.get(self._table_counts, [(name, 0) for name in self._tables])
        rows_by_table = {name: int(rows) for name, rows in counts}
        fields = {name: self.fields.of(name) for name in self._tables if name in rows_by_table}
        origins = self._origin.origins(results)
        accounting = Accounting(self._sql, self._context.names, [self._cells], origins)
        figures = _Figures(*(int(figure or 0) for figure in results.get(self._figures, [()])[0]))
        codes = f"(SELECT * FROM {self._meanings.terms} WHERE kind = {CODE} AND NOT is_missing)"
        loaded = self._joined(codes) if figures.missing else f"{self._events} e"
        accounting.loaded(self._cells, f"SELECT line FROM {loaded}", distinct=True)
        accounting.problems(self._linked, "0", "line", "rejection", "", loaded=False)
        losses = self._context.names("losses")
        accounting.problems(losses, "0", "line", "loss", "", loaded=True)
        targets = {name: rows_by_table[name] for name in fields}
        missing = {self._cells.labels[self.fields.code]: figures.missing} if figures.missing else {}

        def account(results: Results) -> Plan:
            accounts = accounting.accounts(results)
            sources = {name: replace(each, missing_values=missing) for name, each in accounts.items()}
            unused = Place(None, clause="the code stands for a missing value", fate="filtered")
            # The records are sorted only now, so that they and the accounting are not in memory at the same time.
            return [
                *(each for name in fields for each in self._write_table(self._tables[name], fields[name], origins)),
                *([] if figures.missing else [Drop(self._linked)]),
                Note(LEDGER, Ledger(sources, targets)),
                accounting.left_out(results, self._cells, origins, unused),
            ]

        written = [(self._tables[name], self._joined(self._records_of(name))) for name in fields]
        value = self.fields.value
        return [
            *(self._ids.checks(self._meanings.records, written) if self._ids else ()),
            *(() if value is None else refuse_denials(self._sql, written, f"e.c{value}", self._cells.labels[value])),
            accounting.label_table(),
            Stage(losses, self._losses(fields)),
            *accounting.plan(),
            Drop(losses),
            Note(NOTES, self._notes(figures)),
            Decide(account),
        ]

    def _records_of(self, table: str) -> str:
        """A relation of the codes' records in one table. `turn` orders those of one code, and is quick to sort by."""
        turn = "row_number() OVER (PARTITION BY code_key ORDER BY concept_id, coalesce(value_as_concept_id, 0))"
        return f"(SELECT *, CAST({turn} AS INTEGER) AS turn FROM {self._meanings.records} WHERE table_name = '{table}')"

    def _write_table(self, table: Table, fields: Mapping[str, EventField], origins: RowOrigins) -> list[Operation]:
        """Writes one table's records. They are numbered by line, concept and value, unless the source gives ids."""
        sql, roles, values = self._sql, self._context.roles, {}
        for name, field in fields.items():
            length = table.columns[name].length if field.is_copy and self._declared.fit_lengths else None
            values[name] = f"substring({field.value}, 1, {length})" if length else field.value
        if self._ids and table.key:
            values[table.key] = self._ids.value
        selected = [f"e.line AS {LINE}", "m.turn", *(f"{value} AS v{n}" for n, value in enumerate(values.values()))]
        rows = f"""
            SELECT {", ".join(dict.fromkeys([*selected, *origins.selected("e.line")]))}
            FROM {self._joined(self._records_of(table.name))}{origins.join("e.line")}"""
        named, records = {name: f"v{n}" for n, name in enumerate(values)}, self._context.names("sorted")
        stage = Stage(records, sql.for_numbering(rows, [LINE, "turn"]), is_large=True)
        if table.key and not self._ids:
            highest = roles.fetch(f"SELECT max({sql.quote(table.key)}) FROM {roles.table('target', table.name)}")[0][0]
            named[table.key] = f"{sql.row_number} + {int(highest or 0)}"
        write = fill(sql, table, named, records, origins=origins.of_write())
        query, numbering = sql.in_order(write.query), None if self._ids else Numbering()
        return [stage, write._replace(query=query, numbering=numbering)]

    def _losses(self, fields: Mapping[str, Mapping[str, EventField]]) -> str:
        """A query for `line` and `loss`: the cells of loaded rows that were left out or not mapped, and why."""
        positions = self.fields
        losses = [
            case(("m.reason IS NOT NULL", problem(Reason.NO_CONCEPT, positions.code))),
            case(("m.is_unpaired = 1", problem(Reason.UNPAIRED, positions.code))),
        ]
        for kind, position in positions.links.items():
            if kind != "person":
                is_unknown = f"c{position} IS NOT NULL AND e.{LINKS[kind].id} IS NULL"
                losses.append(case((is_unknown, problem(LINKS[kind].unknown, position))))
        if self._declared.links_by_time:
            has_column = _reaches({name for name, columns in fields.items() if "visit_occurrence_id" in columns})
            is_unlinked = f"e.is_in_several_visits AND {has_column}"
            losses.append(case((is_unlinked, problem(Reason.SEVERAL_VISITS, positions.start))))
        coded = (("value_as_concept_id", "v", positions.value), ("unit_concept_id", "u", positions.unit))
        for column, alias, cell in coded:
            if cell is not None:
                is_written = _reaches({name for name, columns in fields.items() if column in columns})
                losses.append(case((f"{alias}.reason IS NOT NULL AND {is_written}", problem(Reason.NO_CONCEPT, cell))))
        if unclear := self._unclear_number("integer"):
            losses.append(case(("v.concept_id IS NULL", unclear)))
        losses += self._cell_losses(fields)
        reached = "".join(f", max({case((among('table_name', [n]), 1), otherwise=0)}) AS in_{n}" for n in fields)
        codes = f"""(
            SELECT t.code, t.system, t.first_day, t.last_day, t.reason,
                max({case(("is_unpaired", 1), otherwise=0)}) AS is_unpaired{reached}
            FROM {self._meanings.records} r JOIN {self._meanings.terms} t ON t.code_key = r.code_key
            GROUP BY t.code, t.system, t.first_day, t.last_day, t.reason)"""
        names = [f"loss_{n}" for n in range(len(losses))]
        listed = ", ".join(f"{self._sql.cast(loss, 'integer')} AS {n}" for loss, n in zip(losses, names, strict=True))
        every = f"SELECT e.line, {listed} FROM {self._joined(codes)}"
        lossy = f"(SELECT * FROM ({every}) l WHERE {coalesce(names)} IS NOT NULL) l"
        return self._sql.spread(lossy, {"line": "line"}, {"loss": names})

    def _cell_losses(self, fields: Mapping[str, Mapping[str, EventField]]) -> list[str]:
        """SQL for the cells that are unreadable, too long, or have no column in any table that their row went to."""
        cells = self._cells
        tables_by_cell: dict[int | None, set[str]] = defaultdict(set)
        faults: dict[str, set[str]] = defaultdict(set)
        for name, columns in fields.items():
            for column, field in columns.items():
                tables_by_cell[field.position].add(name)
                fault, length = field.problem, self._tables[name].columns[column].length
                if field.is_copy and field.position is not None and length:
                    too_long = cells.limited(field.position, length, cut=self._declared.fit_lengths).problem
                    fault = too_long and case((f"{field.value} IS NOT NULL", too_long))
                if fault:
                    faults[fault].add(name)

        losses = [case((_reaches(tables), fault)) for fault, tables in faults.items()]
        for position in self.fields.optional_cells:
            if tables_by_cell[position] != set(fields):
                is_lost = f"{cells.present(position)} AND NOT {_reaches(tables_by_cell[position])}"
                losses.append(case((is_lost, problem(Reason.NO_COLUMN, position))))
        return losses

    def _notes(self, figures: _Figures) -> list[str]:
        notes = [*self._vocabulary_notes]
        if figures.unknown and self.fields.vocabulary is not None:
            notes.append(
                f"Rows that name a vocabulary in which no code was found: {figures.unknown:,}."
                " See unmapped.tsv, and give the vocabulary's id under `names`."
            )
        elif figures.unknown and not notes:
            notes.append("No code is in the vocabulary. Check `vocabulary`, and how the codes are spelt.")
        if figures.missing:
            notes.append(
                f"Rows that made no record because their code stands for a missing value: {figures.missing:,}."
                " If one is a real code, map it or set `missing_values`. See unmapped.tsv."
            )
        if figures.unpaired:
            notes.append(f"Codes whose value or unit has no clear target: {figures.unpaired:,}. See unpaired.tsv.")
        return notes
