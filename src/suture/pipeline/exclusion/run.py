"""What a run does about excluded persons, before its steps and after them."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from suture.backends.store import TargetStore
from suture.core.cdm import PERSON_IDS
from suture.core.display import counted
from suture.core.errors import OutputError, PipelineError, Problem
from suture.core.origins import ORIGIN, Place, is_tracking_table, origin_in
from suture.core.plan import Scan, Statement, Write
from suture.core.schema import Column, ReadOptions, TableName, bare, fold
from suture.core.sql import case
from suture.core.sql.names import Resolved
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.exclusion.doubts import Doubts
from suture.pipeline.exclusion.history import count_persons
from suture.pipeline.exclusion.list_checks import (
    refuse_damaged_ids,
    refuse_respelt_ids,
    require_same_kind_of_id,
    require_withdrawals_accepted,
)
from suture.pipeline.exclusion.persons import ExcludedPersons
from suture.pipeline.exclusion.spelling import usual_spellings
from suture.pipeline.exclusion.target import Relation, TargetRows, is_about_no_persons
from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.ids.register import IdRegister
from suture.pipeline.origins.bits import as_bits
from suture.pipeline.origins.recorder import Recorder
from suture.pipeline.origins.tables import DROPS_COLUMNS, scratch_table
from suture.pipeline.origins.tracker import Tracker
from suture.pipeline.scope import inputs_of
from suture.pipeline.session import Session
from suture.pipeline.staging import StagedTarget
from suture.pipeline.state import writer_of
from suture.pipeline.target_after_run import copied_columns
from suture.pipeline.tracking import ALWAYS_KEPT, reading_of
from suture.readers.row_filters import Ids, MarkedIds

_PERSON_TABLES = ("person", PERSON_IDS)


class Exclusion:
    """Call `before_steps`, `after_steps`, `check_list` and, once the ids are settled, `finish`."""

    def __init__(
        self,
        pipeline: PipelineDefinition,
        persons: ExcludedPersons,
        session: Session,
        tracker: Tracker,
        ids: IdRegister,
        staged: StagedTarget,
        store: TargetStore,
    ) -> None:
        self._pipeline, self._persons, self._session, self._tracker = pipeline, persons, session, tracker
        self._ids, self._staged, self._store = ids, staged, store
        self._engine, self._cdm, self._state = session.engine, pipeline.project.cdm, staged.state
        self._rows = TargetRows(persons, self._cdm, session.engine, session.names)
        line = pipeline.yaml.line("exclude_persons")
        self._place = Place(None, PIPELINE_FILE, line, f"the person is in {persons.settings.source}", "excluded")
        self._published_ids: set[str] = set()
        self._published_source_ids: set[str] = set()
        self._earlier: list[tuple[str, int]] = []
        """The excluded persons whom the table of ids has: each one's id in the source, and its digest there."""
        self._has_source_ids = True
        self._unchecked: list[str] = []
        self._staged_source_ids: set[str] = set()
        self.notes: list[str] = []
        """What the run's record says once the target is published."""
        self.may_have_removed_rows = bool(self._state.done_in_run)
        """Whether rows were deleted from staging. An earlier attempt at this run may have done so."""

    @property
    def has_new_persons(self) -> bool:
        """Whether somebody may be excluded for the first time. The source can link a person to an unchanged list."""
        return self._staged.has_new_exclusions or bool(self._published_ids)

    def before_steps(self) -> None:
        """Removes the excluded persons from the kept tables, so that no step finds them there."""
        if not self._persons.written:
            return
        with self._published(_PERSON_TABLES) as tables:
            self._published_ids = self._rows.person_ids(tables)
            self._published_source_ids, present = self._rows.all_source_ids(tables), self._rows.all_person_ids(tables)
        # Someone who has left the delivery may still have rows in a kept table.
        ids, work_table = self._persons.ids, self._rows.work_table
        self._earlier = self._ids.earlier_spellings(work_table(usual_spellings(ids.written)), work_table(ids.others))
        self._published_ids |= self._ids.earlier_persons(self._digests()) - present
        if not self._state.done_in_run:
            kept = self._state.owned("kept")
            self._remove(
                {name: each for name, each in self._staged_tables().items() if name in kept}, self._published_ids
            )

    def _digests(self) -> str:
        """Returns a query for the digests of the excluded persons' ids, in each spelling that a delivery has had."""
        persons, sql = self._persons, self._engine.dialect
        written = persons.ids.written | self._rows.spellings
        written |= persons.ids.among(persons.person_ids())
        earlier = self._rows.work_table({str(digest) for _, digest in self._earlier})
        return (
            f"SELECT {sql.digest('cell')} AS who FROM {self._rows.work_table(written)} "
            f"UNION SELECT {sql.cast('cell', 'integer')} FROM {earlier}"
        )

    def _unmatched(self) -> set[str]:
        """Returns the listed ids that are neither in the source nor, as far as it has been searched, in the target."""
        persons = self._persons
        in_target = () if persons.translation else self._rows.spellings.union(dict(self._earlier))
        return persons.on_list.missing_from(persons.spellings.union(persons.remembered, in_target))

    def after_steps(self) -> None:
        """Gives the hidden source rows their fate, and removes whatever else the steps made of excluded persons."""
        read = inputs_of(planned for planned in self._pipeline.steps if planned.name in self._state.done_in_run)
        for table in sorted(name for role, name in read if role == "source"):
            self._record_hidden_rows(table)
        tables = self._staged_tables()
        if self._persons.written:
            self._require_none_in_skipped_tables()
            self._remove(tables, self._rows.person_ids(tables), only_certain=True)
        self._staged_source_ids = self._rows.all_source_ids(tables)
        if self._persons.written:
            in_target = () if self._persons.translation else self._published_source_ids
            refuse_damaged_ids(self._persons, self._unmatched(), in_target)
            refuse_respelt_ids(self._persons)
            self._require_known_tables(tables)
            self._require_none_left(tables)
            doubts = Doubts(self._persons, self._rows, tables, self._ids.earlier_persons)
            self._require_no_doubts(doubts, tables)
            self._check_other_tables(doubts)

    def check_list(self, accepted_withdrawals: int, *, has_whole_source: bool) -> None:
        """Refuses a list that looks wrong, or that lets persons back in. Then remembers whom it has excluded."""
        persons, history, listed = self._persons, self._persons.history, self._persons.settings.source
        matched, ids = persons.written - self._unmatched(), persons.divided(self._staged_source_ids)
        if has_whole_source:
            require_same_kind_of_id(persons, matched, ids, keeps_rows=bool(self._state.owned("kept")))
        if history.unreadable:
            forgotten = counted(history.unreadable, "person")
            self.notes.append(f"The key was missing, so only {listed} now keeps out the {forgotten} excluded before.")
        history.unlink(persons.released, ids)
        if count := len(ids.included & set[str]().union(*persons.released.values())):
            self.notes.append(f"{counted(count, 'person')} came back, because {listed} says that their link was wrong.")
        withdrawn = history.coming_back(persons.written, ids)
        if count := count_persons(withdrawn):
            require_withdrawals_accepted(count, accepted_withdrawals, f"{listed} no longer lists them")
            self.notes.append(f"{counted(count, 'person')} came back, because {listed} no longer lists them.")
            history.forget(withdrawn)
        history.remember({each: {each} for each in (() if persons.translation else matched)} | {**persons.records}, ids)
        persons.remember_pointers()
        if matched and persons.has_list_column():
            history.columns.add(bare(persons.settings.column))
        self._state.excluded = history.stored()

    def finish(self) -> None:
        """Removes the excluded persons' entries from the table of ids, and completes the `notes`."""
        persons, listed = self._persons, self._persons.settings.source
        if not persons.written:
            self.notes.append(f"Nobody is excluded, because {listed} lists no ids.")
            return
        has_listed_ids = self._has_source_ids and not persons.translation
        # These entries do not show whose they were, so all that are no longer in use must go.
        untraceable = [
            name
            for name, table in (self._cdm.tables.items() if self._cdm and self.has_new_persons else ())
            if not is_about_no_persons(name, self._cdm) and not (has_listed_ids and "person_id" in table.columns)
        ]
        self._ids.forget_persons(self._digests(), untraceable, self._staged.outcomes().unchanged)
        self._rows.drop_work_tables()
        count, unmatched = len(persons.written), len(self._unmatched())
        if unmatched == count and not self._published_ids:
            self.notes.append(f"Nobody was excluded, because no id in {listed} is in the source or the target.")
            return
        note = f"Checked that nothing of the {counted(count, 'person')} in {listed} remains"
        note += " in the target, the id maps or the ledger's lists, except the digests that keep them out."
        if self._unchecked:
            note += f" That leaves out these tables, which the pipeline did not make: {', '.join(self._unchecked)}."
        if earlier := len(persons.remembered):
            note += f" {earlier:,} of the list's ids found someone only by an earlier delivery."
            note += " If that link was a mistake, release the person with `wrongly_linked` under `exclude_persons`."
        self.notes.append(note + (f" {unmatched:,} of the list's ids matched nobody." if unmatched else ""))

    # The source

    def _record_hidden_rows(self, table: str) -> None:
        engine, tracking, delivery = self._engine, self._state.origins, self._tracker.delivery(table)
        recorder = Recorder(self._tracker.tables, reading_of(table), None, lambda *_: "")
        recorder.flow.drops = {n: to for n, to in recorder.flow.drops.items() if tracking.places[n].fate != "excluded"}
        if not ((ids := self._persons.columns_of(table)) and (source := self._persons.source(table))):
            return
        lines, scan = self._session.names("excluded"), Scan(self._session.names("scan"), MarkedIds(source, ids), [*ids])
        line = case((f"fault = {MarkedIds.MARK}", "line"))
        engine.stage(lines, f"SELECT {line} AS marked, count(*) AS n FROM {scan.name} GROUP BY 1", scan)
        # The steps counted only the rows that they were given.
        tracking.deliveries[delivery].read = int(engine.fetch(f"SELECT sum(n) FROM {lines}")[0][0] or 0)
        tracking.deliveries[delivery].file = source.origin
        self._record(recorder, f"SELECT {origin_in(delivery, 'marked')} AS {ORIGIN} FROM {lines}")
        engine.drop(lines)

    def _record(self, recorder: Recorder, origins: str) -> None:
        rows = f"SELECT {recorder.number(self._place, ALWAYS_KEPT)} AS place, {ORIGIN} FROM ({origins}) o"
        self._engine.write(Write(recorder.drops(), as_bits(rows, "place"), DROPS_COLUMNS, "append"))
        self._tracker.save()

    def _require_known_tables(self, staged: Mapping[str, Relation]) -> None:
        """Refuses the tables from which, or in which, excluded persons could have stayed unnoticed."""
        persons, given, kept = self._persons, self._persons.settings.given, self._state.owned("kept")
        unknown = [
            table
            for table in (TableName("source", name) for name in persons.tables if name not in self._pipeline.data)
            if table not in given and self._gives_personal_rows(table) and not persons.columns_of(table.name)
        ]
        if "person" in staged and self._cdm and self._engine.count("person"):
            self._has_source_ids = persons.knows_persons_by(Ids(self._staged_source_ids))
        for name in sorted(kept.intersection(staged)):
            links, parent = self._rows.links(name, staged[name].columns), self._rows.parent(name)
            is_traced = links or (parent and parent[1] in kept) or is_about_no_persons(name, self._cdm)
            if not is_traced and TableName("target", name) not in given:
                unknown.append(TableName("target", name))
            elif not self._has_source_ids and any(link.ids is None for link in links):
                what = f"target.{name} keeps earlier runs' rows, and person_source_value does not have the list's ids"
                advice = (
                    "Fill it with them, or name the column that has them as `person_columns: {target.person: COLUMN}`."
                )
                raise persons.refusal(what, advice)
        if unknown:
            error = persons.unknown_column(unknown[0])
            error.problems = tuple(problem for table in unknown for problem in persons.unknown_column(table).problems)
            raise error

    def _gives_personal_rows(self, table: TableName) -> bool:
        """Whether a source table's rows went on into a table of the target that can be about persons."""
        fed = self._state.origins.tables_fed_by(table.name)
        return any(not is_about_no_persons(name, self._cdm) for name in fed) and bool(self._persons.source(table.name))

    # The target

    def _staged_tables(self) -> dict[str, Relation]:
        """Returns the pipeline's tables that staging has."""
        engine, ours = self._engine, self._state.written_by(self._state.done) | self._state.owned("kept")
        names = (name for name, kind in engine.objects("target").items() if kind == "table" and name in ours)
        return {name: Relation(engine.table("target", name), engine.columns("target", name) or ()) for name in names}

    @contextmanager
    def _published(self, names: Collection[str]) -> Iterator[dict[str, Relation]]:
        """Opens the columns that say whose each row is, in those of these published tables that have any."""
        with ExitStack() as closing:
            found = {}
            for name in sorted(set(names).intersection(self._staged.published.names)):
                if is_about_no_persons(name, self._cdm):
                    continue
                source = self._store.open_for(self._engine.workers, name, ReadOptions())
                links = self._rows.links(name, [Column(column) for column in source.columns]) if source else []
                if source and links and not self._store.is_empty(name):
                    fields = {fold(link.column.name) for link in links} | {"person_id"}
                    found[name] = Relation(*closing.enter_context(copied_columns(self._session, source, fields)))
            yield found

    def _remove(self, tables: Mapping[str, Relation], person_ids: set[str], *, only_certain: bool = False) -> None:
        engine, tracked = self._engine, self._tracker.tables
        found = {name: self._rows.found_in(name, tables, person_ids, only_certain=only_certain) for name in tables}
        conditions = {name: self._rows.condition(each, self._in_staging) for name, each in found.items() if each}
        tracked.plain = ()
        tracked.forget_columns()
        with engine.transaction():
            for name in conditions:
                tracked.restore(Resolved("target", name))
            self._tracker.save()
        with engine.transaction():
            # Persons go last, so that a run which is killed here still finds their rows when it is resumed.
            for name in sorted(
                conditions, key=lambda name: (name == PERSON_IDS, name == "person", not self._rows.parent(name))
            ):
                self._remove_rows(name, conditions[name])
        self.may_have_removed_rows |= bool(conditions)

    def _remove_rows(self, name: str, condition: str) -> None:
        tracked, table = self._tracker.tables, Resolved("target", name)
        writers = [step for step in self._state.done_in_run if name in self._state.done[step].writes]
        if writers and tracked.has_hidden(table):
            rows = Statement(f"SELECT {ORIGIN} FROM {tracked.in_script(table)} WHERE {condition}", PIPELINE_FILE, 1, {})
            self._record(self._tracker.continue_with(writers[-1]), self._engine.query(rows, sees_hidden=True))
        tracked.delete(name, condition)

    def _in_staging(self, values: set[str]) -> str:
        """Puts values in a table that a DELETE can read, and that is dropped before the target is published."""
        table = self._rows.work_table(values)
        self._engine.write(Write(name := scratch_table("excluded", table), f"SELECT * FROM {table}", [Column("cell")]))
        return f"target.{name}"

    def _require_none_left(self, staged: Mapping[str, Relation]) -> None:
        person_ids = self._rows.person_ids(staged)
        for name in staged:
            for column in self._rows.found_in(name, staged, person_ids):
                what = f"target.{name} still has the ids of excluded persons, in its column {column.name}"
                advice = (
                    f"To remove those rows, add `person_columns: {{target.{name}: {column.name}}}` under "
                    "`exclude_persons`. If the column holds other ids, name the right one there, or null."
                )
                raise self._persons.refusal(what, advice)

    def _require_no_doubts(self, doubts: Doubts, staged: Mapping[str, Relation]) -> None:
        kept = self._state.owned("kept")
        found = (doubts.about(name, staged[name], has_earlier_rows=name in kept) for name in sorted(staged))
        if problems := [problem for error in filter(None, found) for problem in error.problems]:
            raise PipelineError(*problems)

    def _require_none_in_skipped_tables(self) -> None:
        """The table of persons can come to link someone to the list, whom a partial run would remove only in part."""
        if not (self._persons.translation or self._persons.records):
            return
        with self._published(self._staged.outcomes().unchanged & self._staged.outcomes().written) as tables:
            if any(self._rows.found_in(name, tables, self._published_ids) for name in tables):
                what = "the source now links more persons to the list, and the other steps' tables still have them"
                raise PipelineError(Problem(what, advice="Run every step, with `suture pipeline run`."))

    def _check_other_tables(self, doubts: Doubts) -> None:
        """Looks through the tables that the pipeline did not make. Their rows are never removed."""
        published, given = self._staged.published, self._persons.settings.given
        others = {name for name in published.names if name not in self._state.ownership and not is_tracking_table(name)}
        # A view has no rows of its own, and still shows those of the last run.
        for name in sorted(others - self._store.views() if others else ()):
            if is_about_no_persons(name, self._cdm) or given.get(TableName("target", name), True) is None:
                continue
            if self._store.is_empty(name):
                continue
            with self._published([name]) as tables:
                # Another pipeline removes them itself. If each refused to run before the other, neither could.
                if not tables or writer_of(published.state, name):
                    self._unchecked.append(name)
                elif self._rows.found_in(name, tables, self._published_ids):
                    what = f"target.{name} has rows of excluded persons, and this pipeline did not make it"
                    advice = (
                        "Delete those rows, then resume the run. If they are other persons', name the table's person "
                        f"column under `exclude_persons`, as `person_columns: {{target.{name}: COLUMN}}`, or null."
                    )
                    raise OutputError(Problem(what, self._store.label, advice=advice))
                elif doubts.about(name, tables[name]):
                    self._unchecked.append(name)
