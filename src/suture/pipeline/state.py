"""Records which tables each pipeline owns and which steps it has done. This is published with the target's tables."""

from collections.abc import Callable, Collection, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Literal

from suture.backends.engine import Workers
from suture.backends.store import CHECKSUMS, TARGET_STATE, TargetStore
from suture.core.errors import OutputError, Problem
from suture.pipeline.tracking import Tracking

Ownership = Literal["made", "filled", "kept"]
"""On a rerun, a table that the pipeline made is dropped, one that it filled is emptied, and one that it keeps stays."""
_FIELDS = {
    "holds": "ownership",
    "fresh": "done_in_run",
    **{key: key for key in ("done", "memory", "run", "unlisted", "rows", "columns", "highest_ids", "first_numbered")},
    **{key: key for key in ("exclusions", "excluded", "circumstances", "source_listing", "scenario_results")},
    **{key: key for key in ("source_keys", "files_read", "files_written")},
}
"""The field of `TargetState` for each stored key."""


@dataclass
class DoneStep:
    """The fingerprints of a step's definition and inputs when it ran, and the tables that it wrote."""

    definition: str
    inputs: str
    writes: list[str]
    contents: str = ""
    """A checksum of its inputs. Empty if one of them cannot say whether it has changed."""
    left_empty: list[str] = field(default_factory=list)
    """The tables in `writes` that it could have added rows to, but did not."""
    used_others_rows: bool = False
    """Whether it read a table of the target that no step rebuilds."""

    def has_inputs_of(self, other: "DoneStep") -> bool:
        return (self.inputs, self.contents) == (other.inputs, other.contents)


@dataclass
class TargetState:
    """What the target records about one pipeline."""

    ownership: dict[str, Ownership] = field(default_factory=dict)
    done: dict[str, DoneStep] = field(default_factory=dict)
    """The steps whose results are in the tables, in the order that they ran."""
    memory: dict[str, Any] = field(default_factory=dict)
    """What steps keep from run to run, by step name."""
    done_in_run: list[str] = field(default_factory=list)
    """The steps that the run named in `run` has done."""
    run: str | None = None
    """The id of the run that wrote this."""
    unlisted: list[str] = field(default_factory=list)
    """Owned names that were not a table, view or sequence when published, such as a macro or a dropped table."""
    rows: dict[str, int] = field(default_factory=dict)
    """How many rows each table that a step rebuilds had when it was published."""
    columns: dict[str, list[str]] = field(default_factory=dict)
    """The columns that each such table had, if the pipeline made it."""
    checksums: dict[str, str] = field(default_factory=dict)
    """The checksum of each rebuilt table, of any pipeline. The target calculates and saves these as it publishes."""
    highest_ids: dict[str, int] = field(default_factory=dict)
    """The highest id that each CDM table has ever had, above which new ids are given."""
    first_numbered: list[str] = field(default_factory=list)
    """In an unfinished run, the CDM tables whose entries in the table of ids are all from this run."""
    source_keys: dict[str, list[str]] = field(default_factory=dict)
    """The columns of each source table's key, as the digests in the table of ids were made."""
    exclusions: str = ""
    """The fingerprint of the list of excluded persons that the tables were made with. Empty if there was none."""
    excluded: dict[str, Any] = field(default_factory=dict)
    """The stored `History` of whom the runs have excluded. A run fills it in just before it publishes."""
    circumstances: str = ""
    """The fingerprint of what affected all the steps. Empty if they may be out of step, as after `run --step`."""
    source_listing: str = ""
    """The fingerprint of all the source's tables, which the ledger lists whether or not a step reads them."""
    scenario_results: dict[str, dict[str, dict[str, str]]] = field(default_factory=dict)
    """For each repeated step and scenario, the fingerprints of what its results were made from."""
    files_read: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each model and scenario, the digests of the files that it could read when it last ran."""
    files_written: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each model, the digests of the files that it has written."""
    origins: Tracking = field(default_factory=Tracking)

    @classmethod
    def read(cls, text: str | None, pipeline: str) -> "TargetState":
        whole = _stored(text)
        return cls.from_stored(whole["pipelines"].get(pipeline, {}), whole.get(CHECKSUMS, {}))

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any], checksums: dict[str, str]) -> "TargetState":
        state = cls(**{name: stored[key] for key, name in _FIELDS.items() if key in stored})
        state.done = {name: DoneStep(**step) for name, step in stored.get("done", {}).items()}
        state.checksums = checksums
        state.origins = Tracking.read(stored["origins"]) if "origins" in stored else Tracking()
        return state

    def for_new_run(self, run: str | None, present: Collection[str]) -> "TargetState":
        """Copies the state for a new run. If an `unlisted` name is now a table, someone else owns that table."""
        ours = set(present).difference(self.unlisted) | self.owned("made").difference(present)
        ownership = {name: kind for name, kind in self.ownership.items() if name in ours}
        state = TargetState(ownership, dict(self.done), dict(self.memory), run=run, rows=dict(self.rows))
        state.checksums, state.columns, state.origins = self.checksums, self.columns, deepcopy(self.origins)
        state.highest_ids = dict(self.highest_ids)
        state.scenario_results = deepcopy(self.scenario_results)
        state.files_read, state.files_written = dict(self.files_read), deepcopy(self.files_written)
        return state

    def claim(
        self,
        effects: Mapping[str, set[str]],
        present: Collection[str],
        take_over: Collection[str],
        is_empty: Callable[[str], bool],
    ) -> list[str]:
        """Records how each table that a run writes is owned. Gives those with rows that the run may not overwrite."""
        refused = []
        for table, effect in effects.items():
            before = self.ownership.get(table)
            is_foreign = table in present and before is None
            is_protected = is_foreign or before == "kept" or (before == "filled" and "define" in effect)
            if "keep" in effect or (before == "kept" and not effect & {"add", "define"}):
                self.ownership[table] = "kept"
            elif is_protected and table not in take_over:
                if is_foreign and "define" not in effect and is_empty(table):
                    self.ownership[table] = "filled"
                else:
                    refused.append(table)
            else:
                self.ownership[table] = (
                    "made" if "define" in effect or not (is_foreign or before == "filled") else "filled"
                )
        return refused

    def release_user_loaded_tables(self, target: TargetStore, workers: Workers) -> None:
        """Stops managing CDM tables that no step wrote and that the site filled, so that reruns keep them."""
        for name, rows in target.ask(
            workers, target.row_counts, self.owned("made") - self.written_by(self.done)
        ).items():
            if rows:
                del self.ownership[name]

    def changes_by_others(self, tables: Iterable[str], target: TargetStore, workers: Workers) -> dict[str, str]:
        """Describes each of these tables that others have written to since it was published, unless it is empty."""
        counts = target.ask(workers, target.row_counts, (self.rows.keys() | self.checksums.keys()) & set(tables))
        changes = {
            name: f"has {rows:,} rows where the last run left {self.rows[name]:,}, "
            "and rebuilding it would delete those that were added"
            for name, rows in counts.items()
            if rows > self.rows.get(name, rows)
        }
        others = {name for name in self.checksums if counts.get(name)} - changes.keys()
        for name, now in target.ask(workers, target.checksums, others).items():
            method, _, value = self.checksums[name].rpartition("|")
            if now.rpartition("|")[2] != value:
                changes[name] = (
                    "was changed after the last run, and rebuilding it would undo the changes"
                    if now.startswith(method)
                    else "was restored or altered after the last run, which hides whether its rows were edited"
                )
        return changes

    def refuse_others_changes(
        self,
        rebuilt: Iterable[str],
        target: TargetStore,
        workers: Workers,
        alternative: str = "let the run replace them with --take-over {table}",
    ) -> None:
        advice = f"Move those rows to another table, or {alternative}."
        if changes := sorted(self.changes_by_others(rebuilt, target, workers).items()):
            raise OutputError(*(Problem(f"target.{n} {what}", advice=advice.format(table=n)) for n, what in changes))

    def written_by(self, steps: Iterable[str]) -> set[str]:
        return {table for name in steps for table in self.done[name].writes}

    def release_unwritten(self, present: Collection[str]) -> None:
        """Stops owning tables that no step writes any more, except the CDM's tables and kept tables."""
        ours = self.written_by(self.done) | self.owned("kept") | self.owned("made").intersection(present)
        self.ownership = {name: kind for name, kind in self.ownership.items() if name in ours}
        self.unlisted = [name for name in self.ownership if name not in present]

    def written_into(self, text: str | None, pipeline: str) -> str:
        """Returns the stored text with this state in it. Other pipelines lose the tables that this one took over."""
        whole = _stored(text)
        pipelines = whole["pipelines"]
        for other in pipelines.values():
            other["holds"] = {name: kind for name, kind in other["holds"].items() if name not in self.ownership}
            for name in self.ownership if "origins" in other else ():
                other["origins"]["tables"].pop(name, None)
        return TARGET_STATE.dumps(whole | {"pipelines": pipelines | {pipeline: self.stored()}})

    def stored(self) -> dict[str, Any]:
        """Returns plain dicts, which are compared and written several times faster."""
        stored = {key: getattr(self, name) for key, name in _FIELDS.items()}
        stored["done"] = {name: vars(step) for name, step in self.done.items()}
        stored["origins"] = self.origins.stored()
        return stored

    def owned(self, kind: Ownership) -> set[str]:
        return {name for name, each in self.ownership.items() if each == kind}


def writer_of(text: str | None, table: str) -> str | None:
    """Returns the name of the pipeline that owns this table of a target, given the target's stored state."""
    return next((name for name, stored in _stored(text)["pipelines"].items() if table in stored["holds"]), None)


def _stored(text: str | None) -> dict[str, Any]:
    return TARGET_STATE.read(text, lambda s: s | {"pipelines": dict(s["pipelines"])}) if text else {"pipelines": {}}
