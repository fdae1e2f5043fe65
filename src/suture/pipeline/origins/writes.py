"""Applies the changes of steps that are not scripts: rows that they write, remove or leave out, with their origins."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from suture.core.origins import HIDDEN, MAKER, ORIGIN, PARTS, Place, group_of, origin_in
from suture.core.plan import LeftOut, Line, Origins, Remove, Write
from suture.core.schema import Column, TableName
from suture.core.sql import case, coalesce, union_all
from suture.core.sql.names import Resolved
from suture.pipeline.definition import PipelineDefinition, PlannedStep
from suture.pipeline.ids.register import NEW_PERSON, IdRegister
from suture.pipeline.origins.bits import as_bits
from suture.pipeline.origins.places import Places
from suture.pipeline.origins.recorder import Recorder
from suture.pipeline.origins.tables import DROPS_COLUMNS, EARLIER_ORIGINS, GROUP, MEMBERS_COLUMNS
from suture.pipeline.tracking import ALWAYS_KEPT

DeliveryOf: TypeAlias = Callable[[str], int]
"""Returns the number of a source table as it is now."""


def own_query(step: str) -> str:
    """Names the rows of a step's own query in the edges."""
    return f"query/{step}"


class StepWrites:
    def __init__(
        self,
        pipeline: PipelineDefinition,
        planned: PlannedStep,
        recorder: Recorder,
        ids: IdRegister,
        places: Places,
        delivery: DeliveryOf,
    ) -> None:
        self._step, self._recorder, self._ids, self._delivery = planned.step, recorder, ids, delivery
        self._tables, self._engine = recorder.tables, recorder.tables.engine
        self._placed = partial(places.in_step, planned.step)
        position = pipeline.order[planned.name]
        self._earlier, self._later = pipeline.steps[:position], pipeline.steps[position + 1 :]

    def _node(self, table: str | None) -> str:
        return f"source.{table}" if table else own_query(self._step.name)

    def write(self, write: Write) -> int:
        tables, recorder, sql, name = (
            self._tables,
            self._recorder,
            self._engine.dialect,
            Resolved("target", write.table),
        )
        contents = tables.contents(name)
        if write.style == "replace" or not contents:
            if contents and contents.has_origins and not contents.stored_in:
                place = Place(None, clause=f"the step replaces the rows of target.{write.table}", fate="filtered")
                place = self._placed(place)
                recorder.drop_all(tables.own_text(), name, recorder.number(place, contents.node))
            else:
                contents = recorder.new_contents(name)
        tables.set_contents(name, contents)
        if write.style == "upsert" and contents.has_origins and self._is_written_earlier(write.table):
            self._note_updated(write)
        if not (origins := write.origins) and not tables.is_clinical(write.table):
            tables.forget_columns()
            return self._engine.write(self._ids.with_new_persons(write))
        number, origin = recorder.number(self._placed(Place(None))), sql.null("integer")
        if origins:
            contents.has_origins = True
            recorder.connect([self._node(line.table) for line in origins.lines], contents.node)
            tables.tracking.parts |= {number: dict(origins.parts)} if origins.parts else {}
            origin = self._one_origin(write, origins, number)
        if self._engine.columns("target", write.table):
            tables.add_hidden(name)
        maker = f"CAST({number * PARTS} AS BIGINT) + {origins.part if origins else 0}"
        values = [*(sql.quote(column.name) for column in write.columns), f"{origin} AS {ORIGIN}", f"{maker} AS {MAKER}"]
        columns = [*write.columns, *(Column(each, "integer") for each in HIDDEN)]
        tables.forget_columns()
        values += [f"{write.numbering.person} AS {NEW_PERSON}"] if write.numbering and write.numbering.person else []
        write = write._replace(query=f"SELECT {', '.join(values)} FROM ({write.query}) q", columns=columns)
        return self._ids.write(self._ids.with_new_persons(write), number)

    def _one_origin(self, write: Write, origins: Origins, maker: int) -> str:
        """Returns SQL for a row's origin. For several lines that is a group, whose members this records."""
        sql, each, key = (
            self._engine.dialect,
            [_origin(line, self._delivery) for line in origins.lines],
            origins.merged_key,
        )
        if len(each) == 1 and not origins.merged:
            return each[0]
        is_several = " + ".join(case((f"{origin} IS NULL", 0), otherwise=1) for origin in each) + " > 1"
        is_several += f" OR {key} IS NOT NULL"
        group = group_of(sql.hash([str(maker), *each, *[key] * bool(origins.merged)]))
        several = f"({write.query}) q WHERE {is_several}"
        pairs = [f"SELECT {GROUP}, {ORIGIN} FROM ({sql.spread(several, {GROUP: group}, {ORIGIN: each})}) s"]
        for table, rows in origins.merged:
            groups = f"(SELECT {group} AS {GROUP}, {key} AS merged_key FROM {several}) g"
            member = _origin(Line(table, "m.line"), self._delivery)
            pairs.append(f"SELECT {GROUP}, {member} FROM {groups} JOIN ({rows}) m ON m.merged_key = g.merged_key")
        # Two rows with the same lines are one group, and a line can be merged into the row that it gave.
        members = f"SELECT DISTINCT 0 AS merge_number, {GROUP}, {ORIGIN} FROM ({union_all(pairs)}) m"
        members += f" WHERE {ORIGIN} IS NOT NULL"
        self._engine.write(Write(self._recorder.members_table(), members, MEMBERS_COLUMNS, "append"))
        return case((is_several, group), otherwise=coalesce(each))

    def _is_written_earlier(self, table: str) -> bool:
        earlier, name = self._earlier, self._step.written_name
        return any(table in footprint.writes and step.written_name != name for step, footprint in earlier)

    def _is_used_later(self, table: str) -> bool:
        later, name = self._later, self._step.written_name
        return any(
            table in footprint.writes or TableName("target", table) in footprint.reads | footprint.scans
            for step, footprint in later
            if step.written_name != name
        )

    def _drop_rows(self, table: str, condition: str, place: Place) -> None:
        """Gives a fate to the origins of those of a table's rows, called `t`, that meet a condition."""
        tables, name = self._tables, Resolved("target", table)
        tables.restore(name)
        if (contents := tables.contents(name)) and contents.has_origins and tables.has_hidden(name):
            number = self._recorder.number(place, contents.node)
            rows = f"SELECT {number} AS place, {ORIGIN} FROM {self._engine.table('target', table)} t WHERE {condition}"
            self._engine.write(Write(self._recorder.drops(), as_bits(rows, "place"), DROPS_COLUMNS, "append"))

    def _note_updated(self, upsert: Write) -> None:
        """Records the origins that an upsert overwrites. Their rows stay in the table, so they are still loaded."""
        stored = {column.name.lower() for column in self._engine.columns("target", upsert.table) or ()}
        if {name.lower() for name in upsert.key} <= stored:
            same = " AND ".join(f"t.{name} = n.{name}" for name in map(self._engine.dialect.quote, upsert.key))
            place = self._placed(Place(None, clause="a later step's upsert has the same key", fate="loaded"))
            self._drop_rows(upsert.table, f"EXISTS (SELECT 1 FROM ({upsert.query}) n WHERE {same})", place)

    def remove(self, remove: Remove) -> None:
        table, condition, setting = remove
        place = Place(None, clause=f"the step replaces these rows of target.{table}", fate="filtered")
        self._drop_rows(table, condition, self._placed(place, setting))
        self._tables.delete(table, condition)

    def account_for(self, rows: LeftOut, *, has_earlier_origins: bool) -> None:
        self._recorder.connect([self._node(rows.table)], ALWAYS_KEPT)
        # A row that its table already has is loaded, unless a later step drops the stored row.
        if rows.stored and self._is_used_later(rows.stored.table):
            if rows.stored.key:
                self.write(rows.stored)
                return
            if has_earlier_origins:
                rows = rows._replace(query=self._not_yet_origins(rows, rows.stored.table))
        places = {code: self._placed(place, rows.setting) for code, place in rows.places.items()}
        leave_out(self._recorder, rows._replace(places=places), self._delivery)

    def _not_yet_origins(self, rows: LeftOut, table: str) -> str:
        """Returns the query without the rows that an earlier run recorded as origins of the table's rows."""
        engine = self._engine
        is_ours = f"(e.table_name = {engine.dialect.literal(table)} OR e.table_name IS NULL)"
        same = f"e.origin = {_origin(Line(rows.table, 'r.line'), self._delivery)} AND {is_ours}"
        known = f"SELECT 1 FROM {engine.table('target', EARLIER_ORIGINS)} e WHERE {same}"
        return f"SELECT * FROM ({rows.query}) r WHERE NOT EXISTS ({known})"


def leave_out(recorder: Recorder, rows: LeftOut, delivery_of: DeliveryOf) -> None:
    """Records the fates of rows that are not written, and how many rows their table has."""
    if rows.table and rows.read is not None:
        delivery = recorder.tables.tracking.deliveries[delivery_of(rows.table)]
        delivery.read, delivery.file = rows.read, rows.file
    if not rows.places:
        return
    numbers = {code: recorder.number(place, ALWAYS_KEPT) for code, place in rows.places.items()}
    place = case(*((f"code = {code}", number) for code, number in numbers.items()))
    origin = _origin(Line(rows.table, "line"), delivery_of)
    query = f"SELECT {place} AS place, {origin} AS {ORIGIN} FROM ({rows.query}) r"
    recorder.tables.engine.write(Write(recorder.drops(), as_bits(query, "place"), DROPS_COLUMNS, "append"))


def _origin(line: Line, delivery_of: DeliveryOf) -> str:
    return origin_in(delivery_of(line.table), line.value) if line.table else line.value
