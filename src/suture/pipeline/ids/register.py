"""Gives rows their ids as they are written, and keeps the table of every id that was ever given."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

from suture.backends.engine import Engine
from suture.backends.store import Store, TargetStore
from suture.core.cdm import PERSON_IDS, Table
from suture.core.errors import PipelineError, Problem
from suture.core.origins import HIDDEN, MAKER, ORIGIN, PARTS, published_tables
from suture.core.plan import Change, Names, Numbering, Write
from suture.core.schema import Column, ReadOptions
from suture.core.sql import case, union_all
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.ids.identity import FEATURES, IDS_COLUMNS, Identity, People, loose_digest, person_tag
from suture.pipeline.ids.matching import likenesses, match
from suture.pipeline.ids.moving import EarlierIds, other_ids_error
from suture.pipeline.origins.scripts import tables_with_counters
from suture.pipeline.origins.tables import scratch_table
from suture.pipeline.state import TargetState
from suture.readers.table import TypedTable

NEW_PERSON = "suture_person"
_ENTRY = ("table_name", "id")
_FORMER = "former "
"""Stands before a table's name in the entries of ids that have left it, while other rows could still use them."""
_OF_PERSONS = f"table_name IN ('person', '{_FORMER}person')"
_PERSON_COLUMNS = {PERSON_IDS: "target_subject"}


def tables_given_ids(pipeline: PipelineDefinition) -> dict[str, Table]:
    """Returns the CDM's tables whose ids Suture gives where a step leaves them out."""
    cdm, left_to_scripts = pipeline.project.cdm, tables_with_counters(pipeline)
    tables = (table for table in (cdm.tables.values() if cdm else ()) if table.key and table.schema == "cdm")
    return {table.name: table for table in tables if table.name not in left_to_scripts}


class IdRegister:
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

    # The table of ids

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
        """Takes from these tables' entries each key that is not among those which this run has read."""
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

    # Writing rows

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

    def write(self, write: Write, maker: int, *, is_plain: bool = False) -> int:
        """Writes rows that have the hidden columns. They get stable ids if they have none, or only a numbering.

        A table that `is_plain` must not get the hidden columns, as when a macro reads it. Its rows must have no ids.
        """
        table, sql = self._tables.get(write.table), self._sql
        has_id = table and any(column.name.lower() == table.key for column in write.columns)
        if not table or write.style == "upsert" or (has_id and not write.numbering):
            return self._engine.write(write)
        if not (key := self._key_column(table, table.name)):
            return self._engine.write(write)
        if write.style == "replace":
            self._engine.discard((), [table.name])
        target = self._engine.table("target", table.name)
        in_table = int(self._engine.fetch(f"SELECT max({sql.quote(key.name)}) FROM {target}")[0][0] or 0)
        with self._dropping_work():
            write = (write if has_id else self._numbered(write, key, in_table))._replace(style="append")
            self._learn_published(table)
            highest = max(in_table, self._highest_given(table))
            is_first = highest == in_table and not self._has_earlier(table)
            if is_first and not is_plain and not (write.numbering or Numbering()).person:
                return self._write_as_numbered(write, table, maker)
            return self._write_matched(write, table, key, highest, HIDDEN if is_plain else ())

    def _has_earlier(self, table: Table) -> bool:
        return bool(self._engine.fetch(f"SELECT 1 FROM {self._earlier(table)} e LIMIT 1"))

    def _earlier(self, table: Table) -> str:
        is_earlier = "FALSE" if table.name in self._state.first_numbered else f"table_name = '{table.name}'"
        return f"(SELECT * FROM {self._ids} WHERE {is_earlier})"

    def _highest_given(self, table: Table) -> int:
        found = self._engine.fetch(f"SELECT max(id) FROM {self._entries(table.name)} i")[0][0]
        return max(int(found or 0), self._state.highest_ids.get(table.name, 0))

    def _numbered(self, write: Write, key: Column, highest: int) -> Write:
        """Numbers rows that have no id, in the order of their source lines and then of their values."""
        sql, engine = self._sql, self._engine
        # A column of the user's could hide the engine's own name for a row's number.
        named = {c: c.name if c.name in HIDDEN else f"v{n}" for n, c in enumerate(write.columns)}
        values = ", ".join(f"{sql.quote(column.name)} AS {name}" for column, name in named.items())
        order = [sql.bytewise(name) if c.type == "text" else name for c, name in named.items() if name not in HIDDEN]
        order = [f"{value} NULLS LAST" for value in (case((f"{ORIGIN} > 0", ORIGIN)), *order)]
        typed = f"SELECT {values} FROM ({engine.typed(write.query, write.columns)}) t"
        rows = self._stage(sql.for_numbering(typed, order))
        # Inside a transaction, DuckDB's numbers do not start at 1.
        first = int(engine.fetch(f"SELECT min({sql.row_number}) FROM {rows}")[0][0] or 1)
        values = ", ".join(f"{name} AS {sql.quote(column.name)}" for column, name in named.items())
        query = f"SELECT {sql.row_number} - {first} + {highest + 1} AS {sql.quote(key.name)}, {values} FROM {rows}"
        return write._replace(query=sql.in_order(query), columns=[key, *write.columns])

    def people(self) -> People:
        tables = ((name, self._engine.columns("target", name)) for name in ("person", PERSON_IDS))
        return _people(self._engine, {name: name for name, columns in tables if columns})

    def _identity(self, table: Table, write: Write, rows: str) -> tuple[str, bool]:
        """Returns a query for the rows' identities, and whether they have source keys."""
        keys, person = self.source_keys, f"r.{NEW_PERSON}" if write.numbering and write.numbering.person else None
        join = None
        if keys:
            # Leaving out the keys of other source tables makes the join several times quicker.
            first, last = self._engine.fetch(f"SELECT min({ORIGIN}), max({ORIGIN}) FROM {rows} r")[0]
            near = f"(SELECT * FROM {keys} WHERE {ORIGIN} BETWEEN {int(first or 0)} AND {int(last or 0)})"
            join = f" LEFT JOIN {near} k ON k.{ORIGIN} = r.{ORIGIN}", "k.source_key"
        people = People(None, None, self._person_digests)
        if table.name != "person" and not people.staged_digests:
            people = self.people()
        return Identity(self._sql, table, write.columns, self._stage).query(rows, people, join, person), bool(keys)

    def _record(self, table: Table, identities: str, into: str) -> None:
        rows = f"SELECT '{table.name}' AS table_name, i.* FROM ({identities}) i"
        self._engine.write(Write(into, rows, IDS_COLUMNS, "append"))
        unknown = f"SELECT count(*) FROM ({identities}) i WHERE occasion IS NULL AND source_key IS NULL"
        if table.name == "person" and (persons := self._engine.fetch(unknown)[0][0]):
            what = f"{persons:,} persons have nothing by which the next run could know them, and so keep their ids"
            advice = "Fill person_source_value, or give their source table a `key:` under `sources:`."
            raise PipelineError(Problem(what, advice=advice))

    def _write_as_numbered(self, write: Write, table: Table, maker: int) -> int:
        """Writes rows of a table that has had no ids before, which saves keeping a copy of them."""
        count, is_new = self._engine.write(write), f"{MAKER} BETWEEN {maker * PARTS} AND {(maker + 1) * PARTS - 1}"
        rows = f"(SELECT * FROM {self._engine.table('target', table.name)} WHERE {is_new})"
        # Entries can go straight into the table of ids, which saves a copy. Opt-outs look there for earlier persons.
        into = self._given if table.name == "person" else self._name
        self._record(table, self._identity(table, write, rows)[0], into)
        if table.name not in ("person", *self._state.first_numbered):
            self._state.first_numbered.append(table.name)
        return count

    def _write_matched(self, write: Write, table: Table, key: Column, highest: int, left_out: Collection[str]) -> int:
        sql, numbering, number = self._sql, write.numbering or Numbering(), self._sql.quote(key.name)
        person = [Column(NEW_PERSON)] * bool(numbering.person)
        rows = f"({self._engine.typed(write.query, [*write.columns, *person])})"
        identities, has_keys = self._identity(table, write, rows)
        new = self._stage(identities)
        # An id that a row of the table has already, from an earlier step or a kept table, is not free.
        is_taken = f"SELECT 1 FROM {self._engine.table('target', table.name)} t WHERE t.{number} = e.id"
        free = f"(SELECT * FROM {self._earlier(table)} e WHERE NOT EXISTS ({is_taken}))"
        # A person is known by the source's id for them, and by a key only where that is missing.
        has_keys, by_person = has_keys and table.name != "person", "person_id" in table.columns
        ways = likenesses(has_keys=has_keys, by_concept=numbering.by_concept, by_person=by_person)
        found = match(self._engine, self._stage, new, free, ways, by_person=by_person)
        added = sql.numbered(f"SELECT n AS place FROM ({found.unmatched}) u", ["place"])
        others = self._stage(
            union_all([f"SELECT place AS n, n + {highest} AS id FROM ({added}) a", *filter(None, [found.changed])])
        )
        features = ", ".join(f"i.{name}" for name in FEATURES)
        self._record(table, f"SELECT o.id, {features} FROM {others} o JOIN {new} i ON i.id = o.n", self._given)
        ids = f"({found.unchanged} UNION ALL SELECT n, id FROM {others})"
        if numbering.person:
            ids = self._stage(f"SELECT * FROM {ids} i")
            self._new_persons = ids if self._engine.fetch(f"SELECT 1 FROM {ids} WHERE id <> n LIMIT 1") else None
        write = write._replace(columns=[column for column in write.columns if column.name not in left_out])
        values = (f"r.{sql.quote(column.name)}" for column in write.columns if column.name.lower() != table.key)
        query = f"SELECT i.id AS {number}, {', '.join(values)} FROM {rows} r JOIN {ids} i ON i.n = r.{number}"
        return self._engine.write(write._replace(query=sql.in_order(query, f"r.{number}")))

    def with_new_persons(self, write: Write) -> Write:
        """Changes the numbers that a step gave its new persons, in another table of that step, to their ids."""
        sql, name = self._sql, _PERSON_COLUMNS.get(write.table, "person_id")
        if not self._new_persons or write.table == "person" or name not in (column.name for column in write.columns):
            return write
        values = (f"q.{sql.quote(column.name)}" for column in write.columns if column.name != name)
        joined = f"({write.query}) q LEFT JOIN {self._new_persons} i ON i.n = {sql.cast(f'q.{name}', 'integer')}"
        person = f"coalesce(i.id, {sql.cast(f'q.{name}', 'integer')}) AS {name}"
        return write._replace(query=f"SELECT {person}, {', '.join(values)} FROM {joined}")

    def _learn_published(self, table: Table) -> None:
        """Takes the ids of a table's published rows, where a script or an earlier release of Suture gave them."""
        if table.name in self._state.first_numbered or self._has_earlier(table):
            return
        if rows := self.published_identities(table, self._store, self._stage):
            # An id that two rows had means neither.
            rows = f"SELECT *, count(*) OVER (PARTITION BY id) AS copies FROM ({rows}) i"
            rows = f"SELECT '{table.name}' AS table_name, i.* FROM ({rows}) i WHERE copies = 1 AND id IS NOT NULL"
            self._engine.write(Write(self._name, rows, IDS_COLUMNS, "append"))

    def published_identities(self, table: Table, store: Store | None, stage: Callable[[str], str]) -> str | None:
        """Returns a query for the identities of a table's published rows. None if it has no column of ids."""
        engine, copy = self._engine, scratch_table("published", table.name)
        if not (self._copy(store, table.name, copy) and self._key_column(table, copy)):
            return None
        copies = {name: scratch_table("published", f"{name} again") for name in ("person", PERSON_IDS)}
        people = _people(engine, {name: each for name, each in copies.items() if self._copy(store, name, each)})
        identity = Identity(self._sql, table, engine.columns("target", copy) or (), stage)
        return identity.query(engine.table("target", copy), people, None)


def persons_first(changes: Sequence[Change]) -> Sequence[Change]:
    """Orders a step's changes so that the persons whom it numbers have their ids before its other rows need them."""
    if not any(isinstance(change, Write) and change.numbering and change.numbering.person for change in changes):
        return changes
    order = {"person": 0, PERSON_IDS: 1}
    return sorted(changes, key=lambda change: order.get(change.table, 2) if isinstance(change, Write) else 2)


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
