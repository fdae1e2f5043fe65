"""Builds the plan of a `load` step, which selects and converts rows, writes them and accounts for each one."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from suture.core.errors import InputError, PipelineError, Problem, did_you_mean
from suture.core.origins import LINE, ORIGIN, Place
from suture.core.plan import (
    DELIVERIES,
    FIGURES,
    LEDGER,
    Decide,
    Fetch,
    LeftOut,
    Note,
    Operation,
    Plan,
    Results,
    Scan,
    Stage,
)
from suture.core.reasons import Reason
from suture.core.schema import DateOrder, Source, bare, fold
from suture.core.sql import case, coalesce
from suture.readers.cells import Cells, Reading, problem
from suture.readers.declared_types import Declared, TypedRows, WithUnknowns
from suture.readers.ledger import Accounting, Ledger, SourceAccount
from suture.readers.row_origins import RowOrigins
from suture.readers.staging import stage_sources
from suture.steps.base import Context
from suture.steps.load.matching import (
    ACCEPT,
    MAPPING,
    ByName,
    MatchedColumn,
    Matching,
    layout,
    unhandled_changes,
    warnings,
)
from suture.steps.load.settings import LoadSettings
from suture.steps.load_styles import IncomingRows, Verdict, deliver, remembering, type_name, with_notes

Then = Callable[[str, bool], Plan]
"""Plans the rest of the load. It takes a relation of `line`, `problem` and field i's value as `vi`, and whether any row
may have a problem.
"""
_NOT_SELECTED = {
    0: Place(None, clause="the load's filter", fate="filtered"),
    1: Place(None, clause="the load's filter compares with NULL", fate="lost"),
}


class SelectedRows:
    def __init__(self, load: LoadSettings, matching: Matching, source: Source, context: Context) -> None:
        self._load, self._matching, self._context, self._sql = load, matching, context, context.sql
        self._fields = fields = matching.fields
        copied = {i: f.position for i, f in enumerate(fields) if f.position is not None and not f.is_derived}
        read = WithUnknowns(source, {n: fields[i].definition.unknown_values for i, n in copied.items()})
        dated = ((matching.sources[n].column.name, fields[i]) for i, n in copied.items())
        orders = _date_orders(load.source.name, dated)
        read.options = replace(source.options, column_date_orders={**orders, **source.options.column_date_orders})
        self.cells = cells = Cells(context.sql, 0, load.source.name, read)
        inputs = [*matching.filter_inputs.values(), *(n for field in fields for n in field.inputs.values())]
        self._inputs = TypedRows(cells, {n: matching.sources[n] for n in inputs})
        self._copies = {i: TypedRows(cells, {n: self._declared(fields[i])}) for i, n in copied.items()}
        self._recoded = {f.position for f in fields if f.is_derived and f.position is not None}
        for n in self._recoded:
            cells.use(n, "text")
        # Treat a derived value as an extra source column, so that it is typed and rejected like any other cell.
        self._derived = {i: len(source.columns) + i for i, field in enumerate(fields) if field.is_derived}
        self.not_selected = context.names("filtered") if matching.filter and not context.dry_run else None
        """A work table of the `line` of each row that the filter leaves out, with its `code` in `_NOT_SELECTED`."""

    @property
    def keeps_order(self) -> bool:
        return not (self._derived or self._matching.filter) and self.cells.relation == self.cells.table

    def place(self, i: int) -> int:
        """The position of the source column that the ledger reports for field `i`."""
        position = self._fields[i].position
        return self._derived[i] if position is None else position

    def _declared(self, field: MatchedColumn) -> Declared:
        """How to read a field's text. A yes/no value is read as a boolean, even if it is then stored as 0 or 1."""
        definition, column = field.definition, field.column
        source = None if field.position is None or field.is_derived else self._matching.sources[field.position]
        has_words = bool(definition.model_fields_set & {"true_values", "false_values"})
        if column.type == "integer" and (has_words or (source and source.column.type == "boolean")):
            column = column._replace(type="boolean")
        words = source if source and not has_words else definition
        return Declared(column, words.true_values, words.false_values)

    def _stored(self, i: int, rows: TypedRows) -> Reading:
        (position,) = rows.columns
        value, fault = rows.reading(position)
        if rows.columns[position].column.type != self._fields[i].column.type:
            value = self._sql.cast(case((value, 1), (f"NOT {value}", 0)), "integer")
        return Reading(value, fault)

    def select(self, then: Then) -> Plan:
        copies = {i: self._stored(i, rows) for i, rows in self._copies.items()}
        faults = [self._inputs.reading(n).problem for n in self._inputs.columns]
        faults += [copy.problem for copy in copies.values()]
        values = {"line": "line", "problem": coalesce(faults, self._sql.null("integer"))}
        values |= {f"v{i}": reading.value for i, reading in copies.items()}
        well_formed = f"{self.cells.relation} r" + (" WHERE fault IS NULL" if self.cells.faults else "")
        if not self._matching.filter and not self._derived:
            return then(f"(SELECT {_named(values)} FROM {well_formed})", any(faults))
        table = self._context.names("wanted")
        plan = self._evaluate(table, values, well_formed)
        return [*plan, *(self._read_derived(table, then) if self._derived else then(table, any(faults)))]

    def _scope(self, values: Mapping[str, str], well_formed: str) -> str:
        """The rows as the user's expressions see them. `values` are added with a `suture_` prefix to avoid clashes."""
        sql, inputs, matching = self._sql, self._inputs, self._matching
        unclear = coalesce((inputs.reading(n).problem for n in matching.filter_inputs.values()), sql.null("integer"))
        internal = {**values, "unclear": unclear, **{f"c{n}": f"c{n}" for n in self._recoded}}
        names = [*matching.filter_inputs.items(), *(i for f in self._fields if f.expression for i in f.inputs.items())]
        visible = {fold(name): f"{inputs.reading(n).value} AS {sql.quote(name)}" for name, n in names}
        columns = ", ".join([_named({f"suture_{name}": value for name, value in internal.items()}), *visible.values()])
        return f"(SELECT {columns} FROM {well_formed}) {sql.quote(self._load.source.name)}"

    def _evaluate(self, table: str, values: Mapping[str, str], well_formed: str) -> Plan:
        """Stages the rows that pass the filter, with the text of derived field i as `ti`."""
        plan, scope = list[Operation](), self._scope(values, well_formed)
        columns = {name: f"suture_{name}" for name in values}
        for i in self._derived:
            field, text = self._fields[i], f"suture_c{self._fields[i].position}"
            if field.expression:
                value, parameters = field.expression.bound(self._context)
                text = f"nullif({self._sql.cast(value, 'text')}, '')"
                plan += parameters
            columns[f"t{i}"] = case(("suture_problem IS NULL", text))
        rows = f"SELECT {_named(columns)} FROM {scope}"
        if not self._matching.filter:
            return [*plan, Stage(table, rows)]
        condition, parameters = self._matching.filter.bound(self._context)
        # If the filter's input is unreadable, keep the row so that it is rejected. A filtered row is not checked.
        condition = case(("suture_unclear IS NOT NULL", "TRUE"), otherwise=condition)
        plan += [*parameters, Stage(table, f"{rows} WHERE {condition}")]
        if self.not_selected:
            code = case((f"{condition} IS NULL", 1), otherwise=0)
            is_left = f"NOT EXISTS (SELECT 1 FROM {table} suture_kept WHERE suture_kept.line = suture_line)"
            plan.append(
                Stage(self.not_selected, f"SELECT suture_line AS line, {code} AS code FROM {scope} WHERE {is_left}")
            )
        return plan

    def _text(self, i: int) -> Reading:
        """The text of derived field `i`, after its recode and `unknown_values` are applied."""
        sql, field, text = self._sql, self._fields[i], f"t{i}"
        recode, otherwise, fault = field.settings.recode, field.settings.otherwise, None
        if recode:
            old = f"coalesce({text}, '')"
            if otherwise == "reject":
                unlisted = f"{text} IS NOT NULL AND {old} NOT IN ({', '.join(map(sql.literal, recode))})"
                fault = case((unlisted, problem(Reason.NO_MAPPING, self.place(i))))
            new = {value: sql.literal(to) if to else sql.null("text") for value, to in recode.items()}
            pairs = ((f"{old} = {sql.literal(value)}", to) for value, to in new.items())
            text = case(*pairs, otherwise=text if otherwise == "keep" else None)
        if unknown := [sql.literal(word.lower()) for word in field.definition.unknown_values]:
            text = case((f"lower({text}) NOT IN ({', '.join(unknown)})", text))
        return Reading(text, fault)

    def _derived_cells(self, table: str) -> Cells:
        source, name, fields = self.cells.source, self._load.table, [self._fields[i] for i in self._derived]
        orders = _date_orders(name, ((field.column.name, field) for field in fields))
        # The engine writes an expression's numbers with a decimal point, whatever mark the file uses.
        mark = None if any(field.expression for field in fields) else source.options.decimal_mark
        derived = WithUnknowns(source, {})
        derived.sample, derived.options = (), replace(source.options, column_date_orders=orders, decimal_mark=mark)
        texts = _named({f"c{n}": self._text(i).value for i, n in self._derived.items()})
        query = f"SELECT line, {self._sql.null('integer')} AS fault, {texts} FROM {table}"
        return Cells(self._sql, 0, name, derived, query=query)

    def _read_derived(self, table: str, then: Then) -> Plan:
        cells, joined = self._derived_cells(table), self._context.names("derived")
        typed = {i: TypedRows(cells, {n: self._declared(self._fields[i])}) for i, n in self._derived.items()}
        self.cells.labels |= cells.labels

        def join() -> Plan:
            read = {i: self._stored(i, rows) for i, rows in typed.items()}
            misfit = coalesce((reading.problem for reading in read.values()), self._sql.null("integer"))
            values = _named({f"v{i}": reading.value for i, reading in read.items()})
            derived = f"SELECT line, {misfit} AS problem, {values} FROM {cells.relation} r"
            fault = coalesce(["w.problem", *(self._text(i).problem for i in read), "d.problem"])
            columns = ", ".join(f"{'d' if i in read else 'w'}.v{i}" for i in range(len(self._fields)))
            rows = f"SELECT w.line, {fault} AS problem, {columns} FROM {table} w JOIN ({derived}) d ON d.line = w.line"
            return [Stage(joined, rows), *then(joined, True)]

        return stage_sources([cells], self._context.names, join)


def _named(values: Mapping[str, str]) -> str:
    return ", ".join(f"{value} AS {name}" for name, value in values.items())


def _date_orders(table: str, fields: Iterable[tuple[str, MatchedColumn]]) -> dict[str, DateOrder]:
    return {f"{table}.{name}": order for name, field in fields if (order := field.definition.date_order)}


_OF_ANOTHER_TYPE = {
    *(Reason.NOT_A_DATE, Reason.NOT_YES_OR_NO),
    *(Reason.NOT_A_NUMBER, Reason.NOT_AN_INTEGER, Reason.IN_BRACKETS, Reason.MINUS_AFTER),
}
# A column counts as having changed type only with at least this many bad cells. Fewer may be typing mistakes.
_FEWEST_RETYPED = 5


class Loader:
    def __init__(self, load: LoadSettings, context: Context) -> None:
        self._load, self._context, self._sql = load, context, context.sql
        is_new = context.roles.columns("target", load.table) is None
        memory = {} if is_new and load.style != "replace" else context.memory or {}
        self._made_it = is_new or (load.style != "replace" and memory.get("made") == load.table)
        source = self._open()
        self._matching = matching = Matching(load, source, context, made_it=self._made_it)
        self._fields, self._order = matching.fields, [*self._sort_keys(matching.fields), "r.line"]
        self._notes = self._refuse_or_note(unhandled_changes(load, matching, memory.get("layout")))
        self._selection = SelectedRows(load, matching, source, context)
        self._cells = self._selection.cells
        for n in matching.sources if load.style == "append" else ():
            self._cells.use(n, "text")
        self._rejected, self._duplicates = context.names("misfits"), context.names("duplicates")
        self._origins = RowOrigins()

    def _open(self) -> Source:
        load, roles = self._load, self._context.roles
        wanted = [*load.key, *load.columns, *((field and field.origin) or name for name, field in load.map.items())]
        source = roles.source(*load.source, wanted)
        if source is None:
            advice = did_you_mean(load.source.name, roles.tables(load.source.role))
            advice = advice or "If its file has another name, give that as `file:` under `sources:`."
            raise PipelineError(Problem(f"the {load.source.role} has no table '{load.source.name}'", advice=advice))
        return source

    def _sort_keys(self, fields: Sequence[MatchedColumn]) -> Iterator[str]:
        positions = ByName((field.column.name, i) for i, field in enumerate(fields))
        for written in self._load.sort:
            name, _, direction = written.strip().rpartition(" ")
            if direction.lower() not in ("asc", "desc") or not name:
                name, direction = written, "asc"
            if (i := positions.find(name)) is None:
                what = f"'{name}' is not among the loaded columns, so it cannot be sorted by"
                raise PipelineError(Problem(what, advice=did_you_mean(name, positions)))
            # Sort blanks so that a row with a value always wins over a row with a blank.
            yield f"r.v{i} {direction.upper()} NULLS {'FIRST' if self._load.wins == 'last' else 'LAST'}"

    def _refuse_or_note(self, changes: Iterable[Problem]) -> list[str]:
        if (problems := list(changes)) and self._load.changed_columns == "refuse":
            raise InputError(*problems)
        return [f"Accepted: {change.what}." for change in problems]

    def plan(self) -> Plan:
        context, matching = self._context, self._matching
        mapping = matching.mapping()
        return [
            Note(MAPPING, mapping),
            with_notes(*self._notes, *warnings(mapping, with_narrowing=context.dry_run)),
            remembering(context, "layout", layout(self._load, matching)),
            remembering(context, "made", self._load.table if self._made_it else None),
            *([] if context.dry_run else [Decide(self._find_origins)]),
            *stage_sources([self._cells], context.names, lambda: self._selection.select(self._set_aside_rejected)),
        ]

    def _find_origins(self, results: Results) -> Plan:
        """Settles where the rows come from. Those of a target table have their origins in a hidden column."""
        names, (role, name) = self._context.names, self._load.source
        if role == "source":
            self._origins = RowOrigins(name)
        if role == "vocab":
            # The vocabulary's rows have no fate, and any source table that the load reads is only looked up.
            return [LeftOut(None, "", {})]
        source = self._context.roles.source(role, name, [ORIGIN]) if role == "target" else None
        if not source or ORIGIN not in source.columns:
            return []
        table, scan = names("origins"), Scan(names("scan"), source, [source.columns.index(ORIGIN)])
        self._origins = RowOrigins(relation=table, tables=results.get(DELIVERIES, {}))
        origin = self._sql.cast(f"c{scan.columns[0]}", "integer")
        return [Stage(table, f"SELECT line AS {LINE}, {origin} AS {ORIGIN} FROM {scan.name}", scan)]

    def _set_aside_rejected(self, rows: str, may_reject: bool) -> Plan:
        """Finds the rejected rows once, so that later queries can skip the check if there are none."""
        if not may_reject:
            return self._deliver(rows, any_rejected=False)
        return [
            Stage(self._rejected, f"SELECT line, problem FROM {rows} r WHERE problem IS NOT NULL"),
            Fetch(self._rejected, f"SELECT 1 FROM {self._rejected} LIMIT 1"),
            Decide(lambda results: self._deliver(rows, any_rejected=bool(results.get(self._rejected)))),
        ]

    def _deliver(self, rows: str, *, any_rejected: bool) -> Plan:
        self._any_rejected = any_rejected
        values = ", ".join(f"v{i}" for i in range(len(self._fields)))
        rows = f"(SELECT line, {values} FROM {rows} r{' WHERE problem IS NULL' * any_rejected})"
        if not self._load.distinct:
            return self._write(rows, self._origins)
        table, copies = self._context.names("distinct"), self._context.names("copies")

        def merge_copies(results: Results) -> Plan:
            if not (self._origins.are_known and results.get(self._duplicates, [(0,)])[0][0]):
                return self._write(table, self._origins)
            firsts = f"SELECT line, min(line) OVER (PARTITION BY {values}) AS merged_key FROM {rows} r"
            later = Stage(copies, f"SELECT * FROM ({firsts}) r WHERE line <> merged_key")
            return [later, *self._write(table, self._origins._replace(copies=copies))]

        return [
            Stage(table, f"SELECT min(line) AS line, {values}, count(*) AS copies FROM {rows} r GROUP BY {values}"),
            Fetch(self._duplicates, f"SELECT coalesce(sum(copies - 1), 0) FROM {table}"),
            Decide(merge_copies),
        ]

    def _write(self, rows: str, origins: RowOrigins) -> Plan:
        load, cells = self._load, self._cells
        shuffled = load.sort or load.distinct or not self._selection.keeps_order
        # Identify the delivery by its raw cells, so that it is recognised even after the mapping changes.
        by_name = sorted(self._matching.sources, key=lambda n: bare(self._matching.sources[n].column.name))
        content = cells.table, [f"c{n}" for n in by_name]
        columns, unfilled, names = (
            [field.column for field in self._fields],
            self._matching.unfilled,
            self._matching.names,
        )
        delivery = IncomingRows(rows, columns, unfilled, self._order, not shuffled, content, names, origins, ["load"])
        return [*deliver(load, delivery, self._context, self._account), Decide(self._count)]

    def _account(self, verdict: Verdict) -> Plan:
        accounting = Accounting(self._sql, self._context.names, [self._cells], self._origins)
        accounting.loaded(self._cells, verdict.loaded, distinct=True)
        if self._any_rejected:
            accounting.problems(self._rejected, "0", "line", "problem", "")
        if verdict.rejected:
            place = case(*((f"pos = {i}", self._selection.place(i) + 1) for i in range(len(self._fields))))
            accounting.problems(f"({verdict.rejected})", "0", "line", f"({problem('reason')} + {place})", "")

        def account(results: Results) -> Plan:
            left_out = [accounting.left_out(results, self._cells, self._origins)] if self._origins.are_known else []
            if left_out and (filtered := self._selection.not_selected):
                left_out.append(self._origins.left_out(f"SELECT * FROM {filtered}", _NOT_SELECTED, "load", "filter"))
            return [Note(LEDGER, Ledger(accounting.accounts(results))), *left_out]

        labels = [accounting.label_table()] if accounting.may_have_problems else []
        return [*labels, *accounting.plan(), Decide(account)]

    def _count(self, results: Results) -> Plan:
        if LEDGER not in results:
            return []
        (account,) = results[LEDGER].sources.values()
        figures = {**results[FIGURES], "rejected": account.rejected}
        if self._duplicates in results:
            figures["duplicates"] = int(results[self._duplicates][0][0])
        return [Note(FIGURES, figures), with_notes(*self._refuse_or_note(self._retyped(account)))]

    def _retyped(self, account: SourceAccount) -> Iterator[Problem]:
        """Yields a problem for each column in which no cell can be read as the declared type."""
        misfits = Counter[str | None]()
        for tally in account.rejections:
            misfits[tally.column] += tally.rows * (tally.reason in _OF_ANOTHER_TYPE)
        for field in self._fields:
            if (n := field.position) is None or field.is_derived:
                continue
            label = self._cells.labels[n]
            if misfits[label] == self._cells.filled[n] >= _FEWEST_RETYPED:
                source = self._matching.sources[n].column
                wanted = type_name(field.column if source.type == "text" else source)
                what = f"none of its {misfits[label]:,} values can be read as {wanted}"
                advice = f"Fix the source or the column's type. {ACCEPT}"
                yield Problem(what, account.origin, place=f"column {label}", advice=advice)
