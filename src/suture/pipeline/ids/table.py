"""Keeps the table of every id that was ever given, with the digests of what each id stands for."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from suture.backends.engine import Engine
from suture.backends.store import Store, TargetStore
from suture.core.cdm import PERSON_IDS, Table
from suture.core.origins import published_tables
from suture.core.plan import Names, Write
from suture.core.schema import Column, ReadOptions
from suture.core.sql import case, union_all
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.ids.identity import FEATURES, IDS_COLUMNS, Identity, People, loose_digest, person_tag
from suture.pipeline.ids.moving import EarlierIds, other_ids_error
from suture.pipeline.origins.scripts import tables_with_counters
from suture.pipeline.origins.tables import scratch_table
from suture.pipeline.state import TargetState
from suture.readers.table import TypedTable

_ENTRY = ("table_name", "id")
_FORMER = "former "
"""Stands before a table's name in the entries of ids that have left it, while other rows could still use them."""
_OF_PERSONS = f"table_name IN ('person', '{_FORMER}person')"


def tables_given_ids(pipeline: PipelineDefinition) -> dict[str, Table]:
    """Returns the CDM's tables whose ids Suture gives where a step leaves them out."""
    cdm, left_to_scripts = pipeline.project.cdm, tables_with_counters(pipeline)
    tables = (table for table in (cdm.tables.values() if cdm else ()) if table.key and table.schema == "cdm")
    return {table.name: table for table in tables if table.name not in left_to_scripts}


class IdTable:
    def __init__(
        self, pipeline: PipelineDefinition, engine: Engine, names: Names, state: TargetState, earlier: EarlierIds
    ) -> None:
        self._engine, self._sql, self._names, self._state = engine, engine.dialect, names, state
        self._store, self._keeps_target_ids = earlier.store, not earlier.choice
        state.highest_ids = dict(earlier.highest)
        self._tables = tables_given_ids(pipeline)
        self._name = published_tables(pipeline.file.name).ids
        self.source_keys: str | None = None
        """A relation of ORIGIN and `source_key` for the rows of the source tables that have a key, if any has."""
        self._work: list[str] = []
        self._given = ""
        self._with_former: set[str] = set()
        self._new_persons: str | None = None
        self._person_digests: str | None = None
        """A work table of `People.digests`, which serves until a step writes the persons."""

    def key_of(self, table: str) -> str | None:
        """Names a table's id column, if Suture can give its ids."""
        return self._tables[table].key if table in self._tables else None

    @property
    def _ids(self) -> str:
        """The staged table of ids. Until `settle`, it has only those of earlier runs and of `first_numbered`."""
        return self._engine.table("target", self._name)

    def open(self) -> None:
        """Brings the earlier ids into staging, unless it began with the target's. Call it before the first step."""
        engine = self._engine
        # If an attempt at this run got as far as `settle`, its ids now count as given.
        if self._tables and self._name not in engine.objects("target"):
            with engine.transaction():
                self._copy(self._store, self._name, self._name)
                engine.create("target", {self._name: IDS_COLUMNS})
        # A resumed run empties the tables of the steps that it does again, and numbers their rows afresh.
        if emptied := [name for name in self._state.first_numbered if not engine.count(name)]:
            with self._dropping_work():
                self._keep_only(f"table_name NOT IN ({', '.join(map(self._sql.literal, emptied))})")

    def _keep_only(self, condition: str) -> None:
        """Removes the entries `e` of the table of ids that do not meet a condition."""
        kept = self._stage(f"SELECT * FROM {self._ids} e WHERE {condition}")
        with self._engine.transaction():
            self._engine.write(Write(self._name, f"SELECT * FROM {kept}", IDS_COLUMNS))

    def refuse_other_ids(self, target: TargetStore, published: TargetState) -> None:
        """Refuses to bring another target's ids into one that has given any id differently. Call it after `open`."""
        engine, highest = self._engine, self._state.highest_ids
        if self._keeps_target_ids or not isinstance(self._store, TargetStore) or not self._tables:
            return
        is_different = any(top > highest.get(name, 0) for name, top in published.highest_ids.items())
        with engine.transaction():
            copy = self._copy(target, self._name, name := scratch_table("published", "ids"))
            if copy and engine.count(name):
                given = "SELECT table_name, id, occasion, code FROM"
                others = f"{given} {copy} EXCEPT {given} {self._ids}"
                is_different |= bool(engine.fetch(f"SELECT 1 FROM ({others}) o LIMIT 1"))
            else:
                # A script, or an earlier release of Suture, gave this target's ids.
                is_different |= any(published.rows.get(table) for table in self._tables)
        if is_different:
            raise other_ids_error(target, self._store)

    def keyed_rows(self, table: str) -> str | None:
        """Returns a query for the table's ids that a source key keeps with their rows. None if no ids are kept."""
        if not (self._keeps_target_ids and table in self._tables):
            return None
        return f"SELECT * FROM {self._entries(table)} i WHERE source_key IS NOT NULL"

    @property
    def _has_delivered_key(self) -> str:
        """A condition that an entry `e` has the key of a source row that this run has read."""
        keys = self.source_keys
        return f"EXISTS (SELECT 1 FROM {keys} k WHERE k.source_key = e.source_key)" if keys else "FALSE"

    def knows_persons_only_by_old_keys(self) -> bool:
        """Whether some persons have no id in the source but their key, and the source now has none of those keys."""
        persons = f"SELECT 1 FROM {self._ids} e WHERE table_name = 'person' AND occasion = source_key"
        if not ("person" in self._tables and self._engine.fetch(f"{persons} LIMIT 1")):
            return False
        return not self._engine.fetch(f"{persons} AND {self._has_delivered_key} LIMIT 1")

    def forget_old_keys(self, tables: Collection[str]) -> None:
        """Clears the `source_key` of these tables' entries, unless a source row that this run has read has it."""
        if not (names := ", ".join(map(self._sql.literal, sorted(self._tables.keys() & tables)))):
            return
        values = (f"{self._sql.null('integer')} AS {c.name}" if c.name == "source_key" else c.name for c in IDS_COLUMNS)
        is_old = f"table_name IN ({names}) AND source_key IS NOT NULL AND NOT {self._has_delivered_key}"
        with self._dropping_work():
            old = self._stage(f"SELECT {', '.join(values)} FROM {self._ids} e WHERE {is_old}")
            with self._engine.transaction():
                self._engine.write(Write(self._name, f"SELECT * FROM {old}", IDS_COLUMNS, "upsert", key=_ENTRY))

    def _copy(self, store: Store | None, table: str, into: str) -> str | None:
        """Copies a published table into staging, and returns its name there."""
        found = store and store.open_for(self._engine.workers, table, ReadOptions())
        if not isinstance(found, TypedTable):
            return None
        self._engine.discard([into], ())
        self._engine.copy_in("target", into, found)
        return self._engine.table("target", into)

    def begin_step(self, step: str, writes: Collection[str]) -> None:
        """Call it before the step's transaction, with the tables that the step writes."""
        self._given, self._new_persons = scratch_table("ids", step), None
        if self._tables and self._given in self._engine.objects("target"):
            self._engine.discard([self._given], ())
        if "person" in writes or PERSON_IDS in writes:
            if self._person_digests:
                self._engine.drop(self._person_digests)
            self._person_digests = None
        elif not self._person_digests and self._tables.keys() & writes and (query := self.people().digests(self._sql)):
            self._person_digests = self._names("persons")
            self._engine.stage(self._person_digests, query)

    def _given_in_run(self) -> list[str]:
        present = self._engine.objects("target")
        names = {self._given, *(scratch_table("ids", step) for step in self._state.done_in_run)}
        return [f"SELECT * FROM {self._engine.table('target', name)}" for name in sorted(names) if name in present]

    def _entries(self, table: str) -> str:
        """Returns a relation of all the ids that a table has had, in this run or an earlier one."""
        ids = union_all([f"SELECT * FROM {self._ids}", *self._given_in_run()])
        return f"(SELECT * FROM ({ids}) i WHERE table_name = '{table}')"

    def settle(self) -> None:
        """Puts this run's ids in the table of ids, and notes each table's highest id."""
        engine, highest = self._engine, self._state.highest_ids
        if not self._tables:
            return
        former = (engine.table("target", scratch_table("ids", f"/{table}")) for table in sorted(self._with_former))
        if given := [*self._given_in_run(), *(f"SELECT * FROM {table}" for table in former)]:
            self._merge(f"({union_all(given)})")
        self._state.first_numbered = []
        written = self._state.written_by(self._state.done_in_run) & self._tables.keys()
        tops = [
            f"SELECT {self._sql.literal(name)}, max({self._sql.quote(key.name)}) FROM {engine.table('target', name)}"
            for name in sorted(written)
            if (key := self._key_column(self._tables[name], name))
        ]
        for name, top in engine.fetch(union_all(tops)) if tops else ():
            highest |= {name: max(int(top), highest.get(name, 0))} if top is not None else {}

    def _merge(self, given: str) -> None:
        """Adds entries to the table of ids, or replaces its own. Doing so twice does no harm."""
        engine, same = self._engine, "e.table_name = g.table_name AND e.id = g.id"
        # Naming the tables lets the engine pass over the other tables' entries.
        tables = [name for (name,) in engine.fetch(f"SELECT DISTINCT table_name FROM {given} g")]
        same += f" AND e.table_name IN ({', '.join(map(self._sql.literal, ['', *tables]))})"
        is_known = f"EXISTS (SELECT 1 FROM {self._ids} e WHERE {same})"
        # An id is given twice if a script deletes its row and writes it again.
        turn = f"row_number() OVER (PARTITION BY table_name, id ORDER BY {', '.join(FEATURES)}) AS turn"
        with self._dropping_work():
            changed = self._stage(f"SELECT * FROM (SELECT *, {turn} FROM {given} g WHERE {is_known}) g WHERE turn = 1")
            with engine.transaction():
                engine.write(Write(self._name, f"SELECT * FROM {changed}", IDS_COLUMNS, "upsert", key=_ENTRY))
                engine.write(Write(self._name, f"SELECT * FROM {given} g WHERE NOT {is_known}", IDS_COLUMNS, "append"))

    def earlier_persons(self, digests: str | None = None) -> set[str]:
        """Returns, as text, the ids that persons had in earlier runs.

        `digests` is a query for those of the wanted persons' ids in the source. Without it, all are wanted.
        """
        if not self._tables:
            return set()
        is_wanted = f"IN ({digests})" if digests else "IS NOT NULL"
        query = f"SELECT id FROM {self._ids} WHERE {_OF_PERSONS} AND occasion {is_wanted}"
        return {str(person) for (person,) in self._engine.fetch(query)}

    def earlier_spellings(self, source_ids: str, others: str) -> list[tuple[str, int]]:
        """Finds persons of earlier runs by their ids in the source, whatever the letter case, spaces or leading zeros.

        Both tables have ids as `cell`, and those in `others` are not wanted. Gives each id with its person's digest.
        """
        if not self._tables:
            return []
        sql, persons = self._sql, f"(SELECT * FROM {self._ids} WHERE {_OF_PERSONS})"
        rows = f"{source_ids} s JOIN {persons} e ON e.concept = {loose_digest(sql, 's.cell')}"
        is_anothers = f"EXISTS (SELECT 1 FROM {others} o WHERE {sql.digest('o.cell')} = e.occasion)"
        found = self._engine.fetch(f"SELECT DISTINCT s.cell, e.occasion FROM {rows} WHERE NOT {is_anothers}")
        return [(cell, int(digest)) for cell, digest in found]

    def former_identities(self, table: str, target: TargetStore) -> str | None:
        """Returns a query for what `remember_former` was given in earlier runs, even if this run takes other ids."""
        ids: str | None = self._ids
        if not self._keeps_target_ids:
            ids = self._copy(target, self._name, scratch_table("published", f"former {table}"))
        return ids and f"SELECT id, {', '.join(FEATURES)} FROM {ids} WHERE table_name = '{_FORMER}{table}'"

    def remember_former(self, table: str, identities: str) -> None:
        """Keeps what these ids meant, now that the table no longer has them."""
        rows = f"SELECT '{_FORMER}{table}' AS table_name, i.* FROM ({identities}) i"
        with self._engine.transaction():
            self._engine.write(Write(scratch_table("ids", f"/{table}"), rows, IDS_COLUMNS))
        self._with_former.add(table)

    def forget_persons(self, digests: str, untraceable: Collection[str], unchanged: Collection[str]) -> None:
        """Removes these persons' entries from the settled table of ids. Their ids are still never given again.

        `digests` is a query for those of their ids in the source, as `who`.
        Several persons can have one tag, so an entry stays if a row has its id, or if its table is `unchanged`.
        The tables in `untraceable` lose the entry of every row that has gone, whoever's it was.
        """
        if not self._tables:
            return
        engine, sql, highest = self._engine, self._sql, self._state.highest_ids
        untraceable = [*untraceable, *(f"{_FORMER}{name}" for name in untraceable)]
        is_theirs = case(
            (f"table_name IN ({', '.join(map(sql.literal, ['', *untraceable]))})", "TRUE"),
            (_OF_PERSONS, "p.who IS NOT NULL"),
            otherwise="t.tag IS NOT NULL",
        )
        tags = f"SELECT DISTINCT {person_tag('who')} AS tag FROM ({digests}) d"
        joined = f"{self._ids} e LEFT JOIN ({digests}) p ON p.who = e.occasion"
        joined += f" LEFT JOIN ({tags}) t ON t.tag = {person_tag('e.occasion')}"
        with self._dropping_work():
            found = self._stage(f"SELECT table_name, id FROM {joined} WHERE {is_theirs}")
            unused = []
            for name, top in engine.fetch(f"SELECT table_name, max(id) FROM {found} GROUP BY 1"):
                if name in unchanged:
                    continue
                highest |= {name: max(int(top), highest.get(name, 0))} if name in self._tables else {}
                unused.append(f"SELECT * FROM {found} f WHERE table_name = {sql.literal(name)}")
                if name in self._tables and (key := self._key_column(self._tables[name], name)):
                    rows = f"SELECT 1 FROM {engine.table('target', name)} r WHERE r.{sql.quote(key.name)} = f.id"
                    unused[-1] += f" AND NOT EXISTS ({rows})"
            if unused and engine.fetch(f"SELECT 1 FROM {(gone := self._stage(union_all(unused)))} LIMIT 1"):
                same = f"SELECT 1 FROM {gone} g WHERE g.table_name = e.table_name AND g.id = e.id"
                self._keep_only(f"NOT EXISTS ({same})")

    def _key_column(self, table: Table, stored_as: str) -> Column | None:
        columns, key = self._engine.columns("target", stored_as) or (), table.key
        return next((column for column in columns if column.name.lower() == key and column.type == "integer"), None)

    def _stage(self, query: str) -> str:
        self._engine.stage(table := self._names("ids"), query)
        self._work.append(table)
        return table

    @contextmanager
    def _dropping_work(self) -> Iterator[None]:
        self._work = []
        yield
        for table in self._work:
            if table != self._new_persons:
                self._engine.drop(table)

    def people(self) -> People:
        tables = ((name, self._engine.columns("target", name)) for name in ("person", PERSON_IDS))
        return _people(self._engine, {name: name for name, columns in tables if columns})

    def published_identities(self, table: Table, store: Store | None, stage: Callable[[str], str]) -> str | None:
        """Returns a query for the identities of a table's published rows. None if it has no column of ids."""
        engine, copy = self._engine, scratch_table("published", table.name)
        if not (self._copy(store, table.name, copy) and self._key_column(table, copy)):
            return None
        copies = {name: scratch_table("published", f"{name} again") for name in ("person", PERSON_IDS)}
        people = _people(engine, {name: each for name, each in copies.items() if self._copy(store, name, each)})
        identity = Identity(self._sql, table, engine.columns("target", copy) or (), stage)
        return identity.query(engine.table("target", copy), people, None)


def _people(engine: Engine, tables: dict[str, str]) -> People:
    """`tables` gives the names in staging of those of the two tables that exist."""

    def having(name: str, columns: Sequence[str]) -> str | None:
        found = (
            {column.name.lower() for column in engine.columns("target", tables[name]) or ()} if name in tables else ()
        )
        return engine.table("target", tables[name]) if all(column in found for column in columns) else None

    return People(
        having("person", ["person_id", "person_source_value"]), having(PERSON_IDS, ["source_subject", "target_subject"])
    )
