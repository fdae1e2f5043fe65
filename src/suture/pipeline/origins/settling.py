"""Works out each source row's fate from what the steps recorded, and makes the two tables that are published."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from suture.core.errors import SutureError
from suture.core.origins import HIDDEN, LINES, MAKER, ORIGIN, PARTS, Place, published_tables
from suture.core.plan import Names, Write
from suture.core.schema import Column
from suture.core.sql import case, union_all
from suture.core.sql.names import Resolved
from suture.core.sql.outline import position_of
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.ledger import Outcome, PipelineLedger, TableLedger
from suture.pipeline.origins.bits import as_bits, as_origins, without
from suture.pipeline.origins.following import RedoStepError
from suture.pipeline.origins.groups import descend
from suture.pipeline.origins.tables import (
    DROPS_COLUMNS,
    EARLIER_ORIGINS,
    FATES_COLUMNS,
    GROUP,
    ORIGINS_COLUMNS,
    SCRATCH,
    row_id,
    scratch_table,
)
from suture.pipeline.origins.text import CannotFollowError
from suture.pipeline.origins.tracker import Tracker
from suture.pipeline.state import TargetState
from suture.pipeline.tracking import ALWAYS_KEPT, Delivery, Flow, Tracking, reading_of

_EARLIER_DROPS = scratch_table("drops", "")
_PRECEDENCE = ("loaded", "excluded", "unknown", "rejected", "lost", "filtered")
"""Of the places at which copies of one row were left out, the one whose fate comes first here is reported."""
_LINE_BITS = LINES.bit_length() - 1
_STAGED, _COUNTED, _UNMAPPED = range(3)


def reopen(tracker: Tracker, pipeline: str, kept: Collection[str]) -> None:
    """Takes from the two settled tables what still holds, so that they can be made again at the end of this run.

    The origins of a skipped step's rows stay where they are, since copying them would take much of a short run.
    `kept` are the tables that keep their rows from run to run.
    """
    engine, tracking = tracker.tables.engine, tracker.tables.tracking
    if not tracking.is_settled:
        return
    sql, (origins, fates, _) = engine.dialect, published_tables(pipeline)
    present = engine.objects("target")
    # A run that was killed as it settled may have left these, and their origins would then be stored twice.
    engine.drop_columns([name for name in tracking.tables if present.get(name) == "table"], HIDDEN)
    with engine.transaction():
        engine.discard([name for name in present if name.startswith(SCRATCH)], ())
        if origins not in present:
            tracking.tables, tracking.flows = {}, {}
        for name, contents in tracking.tables.items():
            contents.stored_in = origins if contents.has_origins and name not in kept else EARLIER_ORIGINS
        if tracking.tables:
            moved = [name for name, contents in tracking.tables.items() if contents.stored_in == EARLIER_ORIGINS]
            names = ", ".join(map(sql.literal, ["", *moved]))
            rows = f"SELECT * FROM {engine.table('target', origins)} WHERE coalesce(table_name, '') IN ({names})"
            engine.write(Write(EARLIER_ORIGINS, rows, ORIGINS_COLUMNS))
        if fates in present and any(flow.drops for flow in tracking.flows.values()):
            rows = f"SELECT place, origin AS {ORIGIN} FROM {engine.table('target', fates)}"
            engine.write(Write(_EARLIER_DROPS, as_bits(rows, "place"), DROPS_COLUMNS))
        tracking.is_settled, tracking.ledger = False, None
        tracker.save()


class Settlement:
    def __init__(
        self, tracker: Tracker, pipeline: PipelineDefinition, names: Names, measure: Callable[[Delivery], None]
    ) -> None:
        """`measure` fills in the file and the number of rows of a delivery that no step has counted."""
        self._tracker, self._tables, self._pipeline, self._names = tracker, tracker.tables, pipeline, names
        self._engine, self._tracking, self._measure = tracker.tables.engine, tracker.tables.tracking, measure
        self._origins, self._fates, _ = published_tables(pipeline.file.name)
        self._work: list[str] = []

    def settle(self, sources: Collection[str], state: TargetState) -> PipelineLedger:
        """`sources` are all the source's tables. Afterwards no staged table has hidden columns."""
        engine, tracking = self._engine, self._tracking
        self._tables.plain, self._tables.temporary = (), {}
        self._tables.forget_columns()
        self._present = engine.objects("target")
        self._store_origins(state.done_in_run)
        self._graph = _Graph(tracking, self._pipeline)
        tracking.staging = self._graph.staging
        self._count_arrivals()
        self._place_the_others()
        ledger = PipelineLedger({name: self._account(name, state.done) for name in sorted(sources)})
        tracking.is_settled, tracking.ledger = True, ledger.stored()
        self._forget_unused_numbers(sources)
        self._tracker.save()
        self._remove_tracking()
        return ledger

    def _remove_tracking(self) -> None:
        """Drops the hidden columns, and the tables in which the steps recorded their rows."""
        engine = self._engine
        for table in self._work:
            engine.drop(table)
        engine.drop_columns([name for name, kind in self._present.items() if kind == "table"], HIDDEN)
        engine.discard([name for name in engine.objects("target") if name.startswith(SCRATCH)], ())

    def _store_origins(self, steps_run: Collection[str]) -> None:
        tables = self._tables
        # A view's rows are followed afresh by each run that made it.
        views = [name for name, view in tables.views.items() if name.name in self._present and view.step in steps_run]
        names = tables.tracking.tables.keys() - {name.name for name in views}
        for name in names - self._clear_settled_tables(names):
            tables.store(name, self._origins)
        for view in sorted(views):
            with suppress(RedoStepError, SutureError):
                self._store_view(view)

    def _clear_settled_tables(self, names: Collection[str]) -> set[str]:
        """Empties the tables of origins and fates. Keeps the origins of unchanged tables, and returns their names."""
        tables, engine = self._tables, self._engine
        in_place = {name for name in names if tables.tracking.tables[name].stored_in == self._origins}
        staying = set(filter(tables.is_as_stored, in_place))
        if in_place:
            # The state is saved first, so that a resumed run does not look for origins that have been deleted.
            with engine.transaction():
                for name in in_place - staying:
                    tables.move_stored(name, scratch_table("origins", name))
                self._tracker.save()
        if staying:
            literals = ", ".join(map(engine.dialect.literal, sorted(staying)))
            with engine.transaction():
                tables.delete(self._origins, f"coalesce(table_name, '') NOT IN ({literals})")
        engine.discard([self._fates] if staying else [self._origins, self._fates], ())
        engine.create("target", {self._origins: ORIGINS_COLUMNS, self._fates: FATES_COLUMNS})
        return staying

    def _store_view(self, name: Resolved) -> None:
        """Follows the rows of a view that stays in the target, as if they were written to a table."""
        tables, engine, sql = self._tables, self._engine, self._engine.dialect
        view = tables.views[name]
        recorder, columns = self._tracker.continue_with(view.step or ""), engine.columns("target", name.name) or ()
        contents = tables.tracking.tables[name.name] = recorder.new_contents(name)
        contents.identity, contents.is_digest = [column.name.lower() for column in columns], True
        contents.types, contents.engine = {column.name.lower(): column.type for column in columns}, sql.name
        run, rows = self._tracker.statement_run(view.statement), self._names("view")
        maker, nodes = recorder.number(run.text.place(run.text.nodes, "CREATE")), run.text.nodes
        with engine.transaction():
            try:
                followed = run.follow(nodes[position_of(nodes, "AS") + 1 :], maker, contents.node)
            except CannotFollowError as error:
                run.give_up(error, contents.node)
                return
        query = engine.query(view.statement._replace(text=followed.rows), sees_hidden=True)
        names = ", ".join([*(sql.quote(column.name) for column in columns), *HIDDEN])
        known = f"{sql.literal(name.name)} AS table_name, {row_id(sql, contents, columns)} AS row_id"
        hidden = f"{MAKER} AS maker, {ORIGIN} AS origin, {sql.null('integer')} AS digest, {ORIGIN}"
        self._stage(rows, f"SELECT {known}, {hidden}, FALSE AS is_unmapped FROM ({query}) t ({names})")
        with engine.transaction():
            engine.write(Write(self._origins, f"SELECT * FROM {rows}", ORIGINS_COLUMNS, "append"))
            run.find_drops(followed, f"SELECT {ORIGIN} FROM {rows}", contents.node)
        contents.stored_in = self._origins

    def _stage(self, table: str, query: str) -> str:
        self._engine.stage(table, query)
        self._work.append(table)
        return table

    def _descend(self, tagged: str) -> list[str]:
        members = self._tables.members()
        return descend(self._engine, lambda query: self._stage(self._names("members"), query), members, tagged)

    def _count_arrivals(self) -> None:
        engine, sql = self._engine, self._engine.dialect
        origins, staged = engine.table("target", self._origins), ", ".join(map(sql.literal, self._graph.staging))
        tag = case(
            *[(f"table_name IN ({staged})", _STAGED)] * bool(staged), ("is_unmapped", _UNMAPPED), otherwise=_COUNTED
        )
        tagged = f"SELECT {tag} AS tag, origin AS {ORIGIN} FROM {origins}"
        levels = self._descend(tagged)
        everything = union_all([tagged, *(f"SELECT tag, {ORIGIN} FROM {level}" for level in levels)])
        self._arrived = self._stage(
            self._names("arrived"), as_bits(f"SELECT * FROM ({everything}) e WHERE tag >= {_COUNTED} AND {ORIGIN} > 0")
        )
        self._loaded, self._unmapped = self._count_bits(self._arrived), {}
        if self._pipeline.project.cdm:
            unmapped = as_bits(f"SELECT * FROM ({everything}) e WHERE tag = {_UNMAPPED} AND {ORIGIN} > 0")
            self._unmapped = self._count_bits(f"({unmapped})")
        nulls = f"{sql.null('text')} AS table_name, {sql.null('integer')} AS maker, FALSE AS is_unmapped"
        nulls += f", {sql.null('integer')} AS digest"
        if levels:
            pairs = union_all([f"SELECT {GROUP}, {ORIGIN} FROM {level}" for level in levels])
            # Without DISTINCT, a group that several tables have would gain copies of its members with each run.
            distinct = "DISTINCT " * bool(self._tables.recorded("origins", [""]))
            members = f"SELECT {distinct}{nulls}, {GROUP} AS row_id, {ORIGIN} AS origin FROM ({pairs}) m"
            engine.write(Write(self._origins, members, ORIGINS_COLUMNS, "append"))

    def _count_bits(self, bits: str) -> dict[int, int]:
        delivery, count = f"word >> {_LINE_BITS}", self._engine.dialect.bit_count("bits")
        return {
            int(n): int(rows)
            for n, rows in self._engine.fetch(f"SELECT {delivery}, sum({count}) FROM {bits} b GROUP BY 1")
        }

    def _place_the_others(self) -> None:
        """Gives each source row that did not arrive the one place that is reported for it."""
        engine, tracking = self._engine, self._tracking
        self._left_out: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
        live = sorted(self._graph.live_places(), key=self._precedence)
        if not live or not (recorded := self._tables.recorded("drops", ["", *tracking.flows])):
            return
        self._work.append(ranks := self._names("ranks"))
        engine.load(ranks, [Column("place", "integer"), Column("tag", "integer")], [(n, k) for k, n in enumerate(live)])
        drops = union_all([f"SELECT * FROM {table}" for table in recorded])
        ranked = f"(SELECT tag, word, bits FROM ({drops}) d JOIN {ranks} k ON k.place = d.place)"

        def missing(bits: str) -> str:
            return as_origins(f"({without(bits, self._arrived, 'tag')})", "tag")

        tagged = f"SELECT * FROM {self._stage(self._names('missing'), missing(ranked))}"
        members = [missing(f"({as_bits(f'SELECT * FROM {level}', 'tag')})") for level in self._descend(tagged)]
        first = (
            f"SELECT min(tag) AS tag, {ORIGIN} FROM ({union_all([tagged, *members])}) m WHERE {ORIGIN} > 0 GROUP BY 2"
        )
        fates = f"SELECT k.place, f.{ORIGIN} AS origin FROM ({first}) f JOIN {ranks} k ON k.tag = f.tag"
        engine.write(Write(self._fates, fates, FATES_COLUMNS, "append"))
        counts = f"SELECT place, origin >> {_LINE_BITS}, count(*), min(origin & {LINES - 1})"
        for place, delivery, rows, line in engine.fetch(
            f"{counts} FROM {engine.table('target', self._fates)} GROUP BY 1, 2"
        ):
            self._left_out[int(delivery)].append((int(place), int(rows), int(line)))

    def _precedence(self, number: int) -> tuple[object, ...]:
        place, steps = self._tracking.places[number], [planned.name for planned in self._pipeline.steps]
        # A row that could not be read never reached a script, whatever else could not be followed.
        fate = 1.5 if place.step is None and place.fate == "rejected" else _PRECEDENCE.index(place.fate or "")
        return fate, steps.index(place.step) if place.step in steps else -1, place.line or 0, number

    def _account(self, table: str, steps_done: Collection[str]) -> TableLedger:
        tracking = self._tracking
        readers = [step for step in self._pipeline.source_readers.get(table, ()) if step in steps_done]
        number = tracking.current_delivery(table) if readers else None
        delivery = tracking.deliveries[number := number or self._tracker.delivery(table)]
        if delivery.read is None:
            self._measure(delivery)
        outcomes, unknown = list[Outcome](), self._unknown_place(table, number, readers)
        loaded = self._loaded.get(number, 0) if readers else 0
        for place, rows, line in sorted(self._left_out[number] if readers else ()):
            where = tracking.places[place]
            is_certain = where.step is None or where.fate in ("loaded", "excluded")
            outcomes.append(Outcome.at(unknown if unknown and not is_certain else where, rows, line, [place]))
        if rest := (delivery.read or 0) - loaded - sum(outcome.rows for outcome in outcomes):
            outcomes.append(Outcome.at(unknown or self._place_of_the_rest(table, readers), rest, None, [None]))
        unmapped = self._unmapped.get(number, 0) if readers else 0
        return TableLedger.of(delivery.file, number, delivery.read or 0, loaded, unmapped, outcomes)

    def _unknown_place(self, table: str, delivery: int, readers: Sequence[str]) -> Place | None:
        """Returns the place, if there is one, that makes the fate of all the table's missing rows unknown."""
        for step in readers:
            flow = self._tracking.flows.get(step, Flow())
            if delivery not in flow.deliveries:
                return Place(step, clause="the step has not been run with this delivery of the table", fate="unknown")
            for name, place in flow.unknown:
                if name == table and self._graph.reaches_target(flow.drops[place]):
                    return self._tracking.places[place]
        return None

    def _place_of_the_rest(self, table: str, readers: Sequence[str]) -> Place:
        node = f"source.{table}"
        if not readers:
            is_wanted = table in self._pipeline.source_readers
            return Place(None, clause="its steps have not been run" if is_wanted else "no step reads it", fate="unused")
        if self._graph.reaches_target(node):
            return Place(readers[0], clause="these rows could not be followed to the end", fate="unknown")
        if self._graph.is_only_carried(node):
            return Place(readers[0], clause="they went only into a table that is not kept", fate="filtered")
        return Place(readers[0], clause="steps only look things up in it", fate="lookup")

    def _forget_unused_numbers(self, sources: Collection[str]) -> None:
        """Keeps the state from growing with each run. Old numbers stay for as long as a kept table's rows have them."""
        tracking, origins = self._tracking, self._engine.table("target", self._origins)
        makers = {number for flow in tracking.flows.values() for number in (*flow.drops, *flow.makers)}
        deliveries = {tracking.current_delivery(table) for table in sources}
        deliveries.update(number for flow in tracking.flows.values() for number in flow.deliveries)
        if self._tables.recorded("origins", [""]):
            pairs = f"maker >> {PARTS.bit_length() - 1}, {case(('origin > 0', f'origin >> {_LINE_BITS}'))}"
            for maker, delivery in self._engine.fetch(f"SELECT DISTINCT {pairs} FROM {origins}"):
                makers.add(maker)
                deliveries.add(delivery)
        tracking.places = {n: place for n, place in tracking.places.items() if n in makers}
        tracking.parts = {n: parts for n, parts in tracking.parts.items() if n in makers}
        tracking.deliveries = {n: each for n, each in tracking.deliveries.items() if n in deliveries}
        for key in {key for key in tracking.flows if key.startswith("/")} - set(map(reading_of, sources)):
            del tracking.flows[key]


class _Graph:
    """Which tables' rows went into which."""

    def __init__(self, tracking: Tracking, pipeline: PipelineDefinition) -> None:
        self._flows, cdm = tracking.flows.values(), pipeline.project.cdm
        self._fed_by: dict[str, set[str]] = defaultdict(set)
        for flow in self._flows:
            for origin, into in flow.edges:
                self._fed_by[into].add(origin)
        nodes: Mapping[str, str] = {name: contents.node for name, contents in tracking.tables.items()}
        feeding = self._upstream(node for name, node in nodes.items() if cdm and name in cdm.tables)
        self.staging = sorted(
            name for name, node in nodes.items() if cdm and name not in cdm.tables and node in feeding
        )
        """The tables beside the CDM whose rows go on into it. A row that got no further is not loaded."""
        self._reaching = self._upstream([ALWAYS_KEPT, *nodes.values()])
        self._looked_up = self._upstream(node for flow in self._flows for node in flow.looked_up)

    def _upstream(self, nodes: Iterable[str]) -> set[str]:
        found = set(waiting := list(nodes))
        while waiting:
            waiting += (new := self._fed_by[waiting.pop()] - found)
            found |= new
        return found

    def reaches_target(self, node: str) -> bool:
        return node in self._reaching

    def is_only_carried(self, node: str) -> bool:
        return node not in self._looked_up and any(node in origins for origins in self._fed_by.values())

    def live_places(self) -> Iterator[int]:
        """Yields the places that left out rows which were on their way to the target."""
        return (place for flow in self._flows for place, into in flow.drops.items() if into in self._reaching)
