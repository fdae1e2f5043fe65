"""Plans a load: reads the source's cells in the target's types, and accounts for every row."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from suture.errors import InputError, PipelineError, Problem, did_you_mean
from suture.intake.accounting import Accounting
from suture.intake.cells import Cells, Reading, problem
from suture.intake.ledger import Ledger, SourceAccount
from suture.intake.staging import take_in
from suture.intake.typed import Declared, TypedRows, WithUnknowns
from suture.plan import LEDGER, Decide, Fetch, Note, Operation, Plan, Results, Stage
from suture.reasons import Reason
from suture.schema import Column, Source, bare, fold
from suture.sql import case, coalesce
from suture.steps import drift
from suture.steps.base import FIGURES, Context
from suture.steps.load import LoadSettings
from suture.steps.mapping import MAPPING
from suture.steps.matching import Field, Matching, find, warnings
from suture.steps.styles import Delivery, Verdict, deliver, remembering, with_notes
from suture.steps.widening import spelt

_OF_ANOTHER_TYPE = {Reason.NOT_A_DATE, Reason.NOT_A_NUMBER, Reason.NOT_AN_INTEGER, Reason.NOT_YES_OR_NO}
# Fewer bad cells than this are slips, even if they are all that a column has.
_FEWEST_RETYPED = 5


class Loader:
    def __init__(self, load: LoadSettings, context: Context) -> None:
        self._load, self._context, self._sql = load, context, context.sql
        memory = context.memory or {}
        is_new = context.roles.columns("target", load.table) is None
        self._made_it = is_new or (load.style != "replace" and memory.get("made") == load.table)
        source = self._open()
        self._matching = matching = Matching(load, source, context, made_it=self._made_it)
        self._fields, self._order = matching.fields, [*self._sort_keys(matching.fields), "r.line"]
        self._notes = self._refuse_or_note(drift.changes(load, matching, memory.get("layout")))
        self._cells = cells = Cells(context.sql, 0, load.source.name, self._as_the_target_reads(source))
        inputs = [*matching.filter_inputs.values(), *(n for field in self._fields for n in field.inputs.values())]
        self._inputs = TypedRows(cells, {n: matching.sources[n] for n in inputs})
        self._copies = {
            i: TypedRows(cells, {field.position: self._declared(field)})
            for i, field in enumerate(self._fields)
            if field.position is not None and not field.is_derived
        }
        for n in (field.position for field in self._fields if field.is_derived and field.position is not None):
            cells.use(n, "text")
        for n in matching.sources if load.style == "append" else ():
            cells.use(n, "text")
        # A derived value is read as a cell of one more column, so that it is typed and rejected as any other is.
        self._derived = {i: len(source.columns) + i for i, field in enumerate(self._fields) if field.is_derived}
        self._misfits, self._duplicates = context.names("misfits"), context.names("duplicates")

    def _open(self) -> Source:
        load, roles = self._load, self._context.roles
        wanted = [*load.key, *load.columns, *((field and field.origin) or name for name, field in load.map.items())]
        source = roles.source(*load.source, wanted)
        if source is None:
            advice = did_you_mean(load.source.name, roles.tables(load.source.role))
            advice = advice or "If its file has another name, give that as `file:` under `sources:`."
            raise PipelineError(Problem(f"the {load.source.role} has no table '{load.source.name}'", advice=advice))
        return source

    def _as_the_target_reads(self, source: Source) -> Source:
        """With the date formats and the spellings of unknown that the target's definition gives."""
        copies = {f.position: f.definition for f in self._fields if f.position is not None and not f.is_derived}
        orders = {
            f"{self._load.source.name}.{self._matching.sources[n].column.name}": definition.date_order
            for n, definition in copies.items()
            if definition.date_order
        }
        read = WithUnknowns(source, {n: definition.unknown_values for n, definition in copies.items()})
        read.options = replace(source.options, column_date_orders={**orders, **source.options.column_date_orders})
        return read

    def _declared(self, field: Field) -> Declared:
        """How a field's text is read. A flag stays one until it is stored, even if it is stored as 0 or 1."""
        definition, column = field.definition, field.column
        source = None if field.position is None or field.is_derived else self._matching.sources[field.position]
        has_words = bool(definition.model_fields_set & {"true_values", "false_values"})
        if column.type == "integer" and (has_words or (source and source.column.type == "boolean")):
            column = column._replace(type="boolean")
        words = source if source and not has_words else definition
        return Declared(column, words.true_values, words.false_values)

    def _sort_keys(self, fields: Sequence[Field]) -> Iterator[str]:
        positions = {field.column.name: i for i, field in enumerate(fields)}
        for written in self._load.sort:
            name, _, direction = written.strip().rpartition(" ")
            if direction.lower() not in ("asc", "desc") or not name:
                name, direction = written, "asc"
            if (i := find(name, positions)) is None:
                what = f"'{name}' is not among the loaded columns, so it cannot be sorted by"
                raise PipelineError(Problem(what, advice=did_you_mean(name, positions)))
            # A row with a blank never wins over one with a value.
            yield f"r.v{i} {direction.upper()} NULLS {'FIRST' if self._load.wins == 'last' else 'LAST'}"

    def _refuse_or_note(self, changes: Iterable[Problem]) -> list[str]:
        if (found := list(changes)) and self._load.changed_columns == "refuse":
            raise InputError(*found)
        return [f"Accepted: {change.what}." for change in found]

    def plan(self) -> Plan:
        context, matching = self._context, self._matching
        mapping = matching.mapping()
        return [
            Note(MAPPING, mapping),
            with_notes(*self._notes, *warnings(mapping, with_narrowing=context.rehearsal)),
            remembering(context, "layout", drift.layout(self._load, matching)),
            remembering(context, "made", self._load.table if self._made_it else None),
            *take_in([self._cells], context.names, self._select),
        ]

    def _stored(self, i: int, rows: TypedRows) -> Reading:
        (position,) = rows.columns
        value, fault = rows.reading(position)
        if rows.columns[position].column.type != self._fields[i].column.type:
            value = self._sql.cast(case((value, 1), (f"NOT {value}", 0)), "integer")
        return Reading(value, fault)

    def _select(self) -> Plan:
        """Plans the rows that the step wants, each with its first `problem`."""
        cells, matching, inputs = self._cells, self._matching, self._inputs
        copies = {i: self._stored(i, rows) for i, rows in self._copies.items()}
        fault = coalesce([inputs.problem, *(reading.problem for reading in copies.values())], "")
        values = [f"{reading.value} AS v{i}" for i, reading in copies.items()]
        sound = f"FROM {cells.relation} r" + (" WHERE fault IS NULL" if cells.faults else "")
        columns = ", ".join(["line", f"{fault or self._sql.null('integer')} AS problem", *values])
        if not matching.filter and not self._derived:
            return self._judge(f"(SELECT {columns} {sound})", may_misfit=bool(fault))
        named = {
            **matching.filter_inputs,
            **{name: n for f in self._fields if f.expression for name, n in f.inputs.items()},
        }
        hidden = {"line": "line", "problem": fault or self._sql.null("integer")}
        hidden |= {f"v{i}": reading.value for i, reading in copies.items()}
        unclear = coalesce((inputs.reading(n).problem for n in matching.filter_inputs.values()), "")
        inner = [f"{value} AS suture_{name}" for name, value in hidden.items()]
        inner += [
            f"c{f.position} AS suture_c{f.position}"
            for f in {f.position: f for f in self._fields if f.is_derived and not f.expression}.values()
        ]
        inner += [f"{unclear} AS suture_unclear"] if unclear else []
        inner += {
            fold(name): f"{inputs.reading(n).value} AS {self._sql.quote(name)}" for name, n in named.items()
        }.values()
        return self._evaluate(f"SELECT {', '.join(inner)} {sound}", list(hidden), has_unclear=bool(unclear))

    def _evaluate(self, rows: str, carried: Sequence[str], *, has_unclear: bool) -> Plan:
        """Stages the rows that pass the filter, with the text of each derived value."""
        sql, plan, table = self._sql, list[Operation](), self._context.names("wanted")
        columns = [f"suture_{name} AS {name}" for name in carried]
        for i in self._derived:
            field, text = self._fields[i], f"suture_c{self._fields[i].position}"
            if field.expression:
                value, parameters = field.expression.bound(self._context)
                text = f"nullif({sql.cast(value, 'text')}, '')"
                plan += parameters
            columns.append(f"{case(('suture_problem IS NULL', text))} AS t{i}")
        where = ""
        if self._matching.filter:
            condition, parameters = self._matching.filter.bound(self._context)
            # A row that the filter cannot judge is rejected; one that it leaves out is not looked at further.
            if has_unclear:
                condition = case(("suture_unclear IS NOT NULL", "TRUE"), otherwise=condition)
            where = f" WHERE {condition}"
            plan += parameters
        plan.append(
            Stage(table, f"SELECT {', '.join(columns)} FROM ({rows}) {sql.quote(self._load.source.name)}{where}")
        )
        return [*plan, *(self._read_derived(table) if self._derived else self._judge(table, may_misfit=True))]

    def _recoded(self, i: int) -> Reading:
        sql, field, text = self._sql, self._fields[i], f"t{i}"
        recode, otherwise, fault = field.settings.recode, field.settings.otherwise, None
        if recode:
            known = f"coalesce({text}, '') IN ({', '.join(map(sql.literal, recode))})"
            if otherwise == "reject":
                position = self._derived[i] if field.position is None else field.position
                fault = case((f"{text} IS NOT NULL AND NOT {known}", problem(Reason.NO_MAPPING, position)))
            pairs = [
                (f"coalesce({text}, '') = {sql.literal(old)}", sql.literal(new) if new else sql.null("text"))
                for old, new in recode.items()
            ]
            text = case(*pairs, otherwise=text if otherwise == "keep" else None)
        if unknown := [sql.literal(word.lower()) for word in field.definition.unknown_values]:
            text = case((f"lower({text}) NOT IN ({', '.join(unknown)})", text))
        return Reading(text, fault)

    def _read_derived(self, table: str) -> Plan:
        texts, source = {i: self._recoded(i) for i in self._derived}, self._cells.source
        spread = ", ".join(f"{texts[i].value} AS c{n}" for i, n in self._derived.items())
        fields, name = {i: self._fields[i] for i in self._derived}, self._load.table
        orders = {
            f"{name}.{f.column.name}": f.definition.date_order for f in fields.values() if f.definition.date_order
        }
        # The engine spells its own numbers with a point, whatever the file does.
        mark = None if any(field.expression for field in fields.values()) else source.options.decimal_mark
        second = WithUnknowns(source, {})
        second.sample, second.options = (), replace(source.options, column_date_orders=orders, decimal_mark=mark)
        query = f"SELECT line, {self._sql.null('integer')} AS fault, {spread} FROM {table}"
        cells = Cells(self._sql, 0, name, second, query=query)
        typed = {i: TypedRows(cells, {n: self._declared(fields[i])}) for i, n in self._derived.items()}
        self._cells.labels |= cells.labels

        def join() -> Plan:
            read = {i: self._stored(i, rows) for i, rows in typed.items()}
            misfit = coalesce((reading.problem for reading in read.values()), self._sql.null("integer"))
            values = ", ".join(f"{reading.value} AS v{i}" for i, reading in read.items())
            derived = f"SELECT line, {misfit} AS problem, {values} FROM {cells.relation} r"
            fault = coalesce(["w.problem", *(text.problem for text in texts.values()), "d.problem"])
            columns = ", ".join(f"{'d' if i in read else 'w'}.v{i}" for i in range(len(self._fields)))
            joined = self._context.names("derived")
            rows = f"SELECT w.line, {fault} AS problem, {columns} FROM {table} w JOIN ({derived}) d ON d.line = w.line"
            return [Stage(joined, rows), *self._judge(joined, may_misfit=True)]

        return take_in([cells], self._context.names, join)

    def _judge(self, rows: str, *, may_misfit: bool) -> Plan:
        """Sets the misfits aside, so that a sound delivery's rows need not be checked again in each later query."""
        if not may_misfit:
            return self._deliver(rows, any_misfit=False)
        return [
            Stage(self._misfits, f"SELECT line, problem FROM {rows} r WHERE problem IS NOT NULL"),
            Fetch(self._misfits, f"SELECT 1 FROM {self._misfits} LIMIT 1"),
            Decide(lambda results: self._deliver(rows, any_misfit=bool(results.get(self._misfits)))),
        ]

    def _deliver(self, rows: str, *, any_misfit: bool) -> Plan:
        load, cells, plan = self._load, self._cells, list[Operation]()
        self._any_misfit = any_misfit
        values = ", ".join(f"v{i}" for i in range(len(self._fields)))
        rows = f"(SELECT line, {values} FROM {rows} r{' WHERE problem IS NULL' * any_misfit})"
        if load.distinct:
            table = self._context.names("distinct")
            plan.append(
                Stage(table, f"SELECT min(line) AS line, {values}, count(*) AS copies FROM {rows} r GROUP BY {values}")
            )
            plan.append(Fetch(self._duplicates, f"SELECT coalesce(sum(copies - 1), 0) FROM {table}"))
            rows = table
        shuffled = load.sort or load.distinct or self._derived or self._matching.filter or cells.relation != cells.table
        # The cells as delivered, so that a delivery is known again even after its mapping has changed.
        by_name = sorted(self._matching.sources, key=lambda n: bare(self._matching.sources[n].column.name))
        content = cells.table, [f"c{n}" for n in by_name]
        columns: list[Column] = [field.column for field in self._fields]
        delivery = Delivery(
            rows, columns, self._matching.unfilled, self._order, not shuffled, content, self._matching.names
        )
        return [*plan, *deliver(load, delivery, self._context, self._account), Decide(self._count)]

    def _account(self, verdict: Verdict) -> Plan:
        accounting = Accounting(self._sql, self._context.names, [self._cells])
        accounting.loaded(self._cells, verdict.loaded, distinct=True)
        if self._any_misfit:
            accounting.problems(self._misfits, "0", "line", "problem", "")
        if verdict.rejected:
            places = (self._derived[i] if f.position is None else f.position for i, f in enumerate(self._fields))
            place = case(*((f"pos = {i}", n + 1) for i, n in enumerate(places)))
            accounting.problems(f"({verdict.rejected})", "0", "line", f"({problem('reason')} + {place})", "")
        noted = Decide(lambda results: [Note(LEDGER, Ledger(accounting.accounts(results)))])
        return [accounting.label_table(), *accounting.plan(), noted]

    def _count(self, results: Results) -> Plan:
        if LEDGER not in results:
            return []
        (account,) = results[LEDGER].sources.values()
        figures = {**results[FIGURES], "rejected": account.rejected}
        if self._duplicates in results:
            figures["duplicates"] = int(results[self._duplicates][0][0])
        return [Note(FIGURES, figures), with_notes(*self._refuse_or_note(self._retyped(account)))]

    def _retyped(self, account: SourceAccount) -> Iterator[Problem]:
        """Columns in which no cell is of the declared type."""
        misfits = Counter[str | None]()
        for tally in account.rejections:
            misfits[tally.column] += tally.rows * (tally.reason in _OF_ANOTHER_TYPE)
        for i, rows in self._copies.items():
            (n,) = rows.columns
            label = self._cells.labels[n]
            if misfits[label] == self._cells.filled[n] >= _FEWEST_RETYPED:
                source = self._matching.sources[n].column
                wanted = spelt(self._fields[i].column if source.type == "text" else source)
                what = f"none of its {misfits[label]:,} values can be read as {wanted}"
                advice = f"Mend the delivery or the column's type. {drift.ACCEPT}"
                yield Problem(what, account.origin, place=f"column {label}", advice=advice)
