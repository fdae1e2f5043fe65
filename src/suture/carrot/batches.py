"""Finds a job's deliveries, and loads each by running those rules on those tables that the output has not had yet."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pyarrow.compute as pc

from suture.backends.engine import Workers
from suture.backends.store import SourceWatch, comparing, file_fingerprint
from suture.carrot.cut_files import cut_line, lacks_last_line_end
from suture.carrot.etl_config import InputSettings, Job
from suture.carrot.options import cdm_of
from suture.carrot.run import MapResult, run_map
from suture.carrot.step import RunInputs, engine_before_run, workers_before_run
from suture.carrot.takeover import EarlierOutput, earlier_output, forget_earlier_lists
from suture.core.display import counted
from suture.core.errors import InputError, OutputError, Problem, RulesError, did_you_mean, listed
from suture.core.plan import Names, Scan
from suture.core.schema import ReadOptions, Source, fold
from suture.core.stored import Document, json_keys, to_json
from suture.core.urls import without_secrets
from suture.readers.formats import data_extensions, table_name
from suture.readers.inputs import Inputs, is_one_table
from suture.readers.row_filters import distinct_cells
from suture.readers.table import FileTable
from suture.steps.rules.binding import destinations
from suture.steps.rules.model import Constant, Field, Place, Rule
from suture.steps.rules.rules_file import RuleSelection, read_rules


class Delivery(NamedTuple):
    path: Path | None
    """None for a job that reads only a database."""
    is_subfolder: bool = False

    @property
    def name(self) -> str:
        return self.path.name if self.path else "database"

    @property
    def tables(self) -> list[Path]:
        if self.path is None:
            return []
        # JSON files beside other tables are more likely logs, which no pre-processing command expects.
        return (inputs := Inputs([self.path], ReadOptions())).files or inputs.json_files


def deliveries(job: Job, in_batches: bool) -> list[Delivery]:
    """Lists a job's deliveries. Subfolders are in name order, with 2 before 10, and empty ones are left out."""
    if job.input is None:
        return [Delivery(None)]
    whole = Delivery(path := Path(job.input.input).resolve())
    loose = set(map(table_name, (inputs := Inputs([path], ReadOptions())).names))
    if not in_batches or not path.is_dir():
        return [whole]
    outputs = [job.folder, *([Path(job.input.output).resolve()] if job.input.output else [])]
    folders = [
        sub
        for sub in path.iterdir()
        if sub.is_dir() and sub.name[0] != "." and not is_partial(sub.name) and any(sub.iterdir())
        if not is_one_table(sub) and not any(written.is_relative_to(sub.resolve()) for written in outputs)
    ]
    folders.sort(key=lambda sub: (re.sub("[0-9]+", lambda digits: digits[0].zfill(20), sub.name), sub.name))
    if loose and (folders or not (inputs.files or inputs.folders)):
        # Files beside the subfolders count as a batch only if the rules read one, so a notes.txt is ignored.
        loose &= {table_name(rule.source) for rule in read_rules(job.rules).rules}
    return [whole] * bool(loose) + [Delivery(sub, True) for sub in folders]


def fingerprint(*places: Path | None) -> object:
    """Gives a value that changes when any of these files, or any file in these folders, is written to."""
    try:
        files = [file for place in places if place for file in (sorted(place.iterdir()) if place.is_dir() else [place])]
        return [(file.name, file_fingerprint(file)) for file in files if file.is_file()]
    except OSError:
        return object()


def digest_of(*files: Path) -> str:
    digests = []
    for path in files:
        with path.open("rb") as file:
            digests.append(path.name.encode(errors="replace") + file_digest(file, "sha256").digest())
    return sha256(b"".join(digests)).hexdigest()[:32]


def preprocess(delivery: Delivery, given: InputSettings | None) -> Path | None:
    """Runs any pre-processing commands on each of the delivery's tables, and gives the folder to convert."""
    if given is None or given.output is None:
        return delivery.path
    output = Path(given.output, delivery.name if delivery.is_subfolder else "").resolve()
    output.mkdir(parents=True, exist_ok=True)
    for file in delivery.tables:
        for words in given.commands:
            _call(words, {"{input}": str(file), "{output}": str(output)}, file)
    return output


def _call(words: list[str], values: dict[str, str], file: Path) -> None:
    """A command's arguments may hold a salt and its output may hold cells, so neither is logged."""
    program = [sys.executable, "-P", "-m", "suture"] if words[0] in ("carrot", "suture") else words[:1]
    arguments = [re.sub(r"\{(?:in|out)put\}", lambda match: values[match[0]], word) for word in words[1:]]
    nothing, shown = subprocess.DEVNULL, None if sys.stderr.isatty() else subprocess.DEVNULL
    try:
        status = subprocess.run([*program, *arguments], stdin=nothing, stdout=nothing, stderr=shown).returncode
    except OSError as error:
        advice = "Give a program's name or path, and set any variables outside `bash`."
        what = f"pre-processing could not start: {error.strerror}"
        raise InputError(Problem(what, file.name, advice=advice)) from None
    if status:
        what = f"pre-processing by {Path(words[0]).name} ended with status {status}"
        raise InputError(Problem(what, file.name, advice="Run `suture etl` on a terminal to see what it says."))


def is_partial(name: str) -> bool:
    """Whether this is what a browser, an SFTP client or rsync calls a file until it is whole."""
    pattern = rf".*\.(part|partial|filepart|crdownload|tmp)|\..+\.({'|'.join(data_extensions())})\.\w{{6}}"
    return bool(re.fullmatch(pattern, name, re.IGNORECASE))


_HISTORY = Document("this output's record of batches", error=OutputError)


def digest(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class RuleKey(NamedTuple):
    """A rule counts as run if its name or its meaning matches, so renaming or editing it repeats no records."""

    name: str
    meaning: str


def rule_keys(rules: Iterable[Rule], dataset: str) -> dict[Place, RuleKey]:
    meanings: dict[Place, list[str]] = defaultdict(list)
    for rule in rules:
        fields = {name: _meaning(field) for name, field in rule.fields.items()}
        trigger = rule.trigger and _meaning(rule.trigger)
        meanings[rule.place].append(digest([rule.table, fields, trigger]))
    return {place: RuleKey(digest([dataset, place]), digest(sorted(digests))) for place, digests in meanings.items()}


def _meaning(field: Field) -> object:
    mapping = field.mapping
    terms = [mapping.term, sorted(mapping.unless)] if isinstance(mapping, Constant) else mapping and dict(mapping)
    return [fold(field.cell.column), field.cell.operations, terms]


class Content(NamedTuple):
    file: str | None
    """A digest of the file's bytes. If it is known, the table need not be read."""
    rows: str
    """A digest of the cells, which is the same however the file was saved."""


@json_keys(format=lambda _: _HISTORY.version, loads="_loads", rule_sets="_rule_sets", raw="raw")
class History:
    """Records which rules have been run on which rows. It is published in the output, with those rows."""

    def __init__(self, stored: Mapping[str, Any] | None = None) -> None:
        stored = stored or {"format": _HISTORY.version, "loads": [], "rule_sets": {}, "raw": {}}
        _HISTORY.refuse_newer(stored["format"])
        self._loads: list[dict[str, Any]] = list(stored["loads"])
        self._rule_sets: dict[str, list[list[str]]] = dict(stored["rule_sets"])
        self.raw: dict[str, dict[str, str]] = dict(stored["raw"])
        """For each delivery's digest before pre-processing, its `batch` name and a digest of the `rules` run on it."""

    def content(self, table: str, source: Source) -> Content:
        file = digest([digest_of(source.path), source.options.max_rows]) if isinstance(source, FileTable) else None
        known = (load["rows"] for load in self._loads if file and (load["table"], load["file"]) == (table, file))
        return Content(file, next(known, None) or _rows_digest(source))

    def rules_run(self, table: str, content: Content) -> set[RuleKey]:
        sets = {load["rules"] for load in self._loads if (load["table"], load["rows"]) == (table, content.rows)}
        return {RuleKey(*key) for name in sets for key in self._rule_sets[name]}

    def all_rules_run(self, table: str) -> set[RuleKey]:
        sets = {load["rules"] for load in self._loads if load["table"] == table}
        return {RuleKey(*key) for name in sets for key in self._rule_sets[name]}

    def has(self, batch: str, table: str | None = None) -> bool:
        return any(load["batch"] == batch and table in (None, load["table"]) for load in self._loads)

    def add(self, batch: str, table: str, content: Content, rules: Collection[RuleKey]) -> None:
        keys = sorted(map(list, rules))
        self._rule_sets[name := digest(keys)] = keys
        if (load := {"batch": batch, "table": table, **content._asdict(), "rules": name}) not in self._loads:
            self._loads.append(load)


def _rows_digest(source: Source) -> str:
    named: Sequence[tuple[str, int]] = sorted((fold(name), n) for n, name in enumerate(source.columns) if name)
    found = sha256(repr([name for name, _ in named]).encode())
    for batch in source.read([n for _, n in named]):
        rows = pc.binary_join_element_wise(*batch.columns[2:], "\x1e", "\x1f", null_handling="replace")
        if size := pc.sum(pc.binary_length(rows)).as_py():
            found.update(rows.buffers()[2].slice(0, size))
    return found.hexdigest()[:32]


BatchStatus = Literal["loaded", "already loaded", "checked", "waiting", "failed"]
Peers = Callable[[], Sequence[tuple[Job, Sequence[Delivery]]]]
"""A function that gives each job which writes the same output, with its deliveries."""


@dataclass(frozen=True)
class BatchOutcome:
    batch: str
    output: str
    status: BatchStatus
    notes: Sequence[str] = ()
    """For a batch that waits or has failed, they say why."""
    result: MapResult | None = field(default=None, repr=False)


class BatchLoader:
    """Loads deliveries for one job, with the job's rules as they were when the loader was made."""

    def __init__(self, job: Job) -> None:
        self._job, self._options = job, job.options()
        self._inputs: dict[Delivery, list[str | Path]] = {}
        rules, _ = RuleSelection(job.tables, job.objects, job.max_rules).apply(read_rules(job.rules))
        if rules.problems:
            raise RulesError(*rules.problems)
        self._keys = rule_keys(rules.rules, rules.dataset)
        self._rules: dict[str, list[Rule]] = defaultdict(list)
        for rule in rules.rules:
            self._rules[table_name(rule.source)].append(rule)

    def load(self, delivery: Delivery, peers: Peers, *, clean: bool) -> BatchOutcome:
        """Converts whatever the output has not had yet of one delivery. With `clean`, it replaces the whole output."""
        job, name, arrived = self._job, self._name(delivery), SourceWatch()
        # The run watches its inputs, but the delivery is fingerprinted and pre-processed before the run starts.
        arrived.add(delivery.name, comparing(partial(fingerprint, delivery.path)))
        earlier = earlier_output(job.folder, self._options)
        outcome = BatchOutcome(delivery.name, str(job.folder), "already loaded", notes := list(earlier.notes))
        history = History(None if clean else earlier.batches)
        if not clean and delivery.name in (job.already_loaded or ()) and not history.has(name):
            return outcome
        if earlier.person_ids and not (earlier.batches or clean) and self._options.append:
            # This check is made only while the output has no record of batches, so it must cover every job now.
            for other, found in peers():
                BatchLoader(other)._record_already_loaded(history, earlier, found)
        if self._options.append and job.edited_rules == "refuse":
            self._refuse_edited_rules(history)
        raw = digest_of(*delivery.tables) if job.input and job.input.bash else None
        rules = digest(sorted(self._keys.values()))
        if raw in history.raw:
            name = history.raw[str(raw)]["batch"]
            if history.raw[str(raw)]["rules"] == rules:
                return outcome
        done = self._add(history, name, delivery, notes)
        if done is None:
            return outcome
        if not self._options.append:
            history = History()
            done = self._add(history, name, delivery, [])
        if raw:
            history.raw[raw] = {"batch": name, "rules": rules}

        def watch(doing: str, _share: float) -> None:
            if doing == "Publishing":
                arrived.check()

        append = self._options.append and not clean
        options = replace(self._options, append=append, batches=to_json(history), rules_done=done or ())
        result = run_map(job.rules, self._places(delivery), job.folder, options, watch)
        if clean and not job.dry_run:
            forget_earlier_lists(job.folder)
        status: BatchStatus = "checked" if job.dry_run else "loaded"
        return replace(outcome, status=status, notes=[*notes, *result.notes], result=result)

    def _refuse_edited_rules(self, history: History) -> None:
        """Looks at every batch that the output has had, since the earlier ones may have left the input."""
        for table, rules in self._rules.items():
            keys = {rule.place: self._keys[rule.place] for rule in rules}
            meanings = {key.meaning for key in keys.values()}
            outdated = {key.name for key in history.all_rules_run(table) if key.meaning not in meanings}
            if edited := [str(place[-1]) for place, key in keys.items() if key.name in outdated]:
                what = f"the output has rows that {listed(edited)} made before being edited"
                advice = (
                    "With every batch in the input, load them all again with `clean: true`. "
                    "Or keep those rows as they are, with `edited_rules: new_batches` in the job."
                )
                raise RulesError(Problem(what, self._job.rules, advice=advice))

    def _name(self, delivery: Delivery) -> str:
        return str(delivery.path or without_secrets(str(self._job.db)))

    def _places(self, delivery: Delivery) -> list[str | Path]:
        if delivery not in self._inputs:
            self._inputs[delivery] = [place for place in (preprocess(delivery, self._job.input), self._job.db) if place]
        return self._inputs[delivery]

    def _sources(self, delivery: Delivery, workers: Workers) -> Iterator[tuple[str, Source]]:
        inputs = RunInputs(self._places(delivery), self._options.reading, self._options.spark)
        inputs.workers = workers
        for table, rules in self._rules.items():
            wanted = {f.cell.column for rule in rules for f in (*rule.fields.values(), rule.trigger) if f}
            if source := inputs.open(rules[0].source, wanted):
                yield table, source

    def _contents(self, history: History, delivery: Delivery) -> dict[str, tuple[Source, Content]]:
        """Fingerprints each table, and refuses a new one that is cut short. On Spark an executor reads their rows."""
        found = {}
        with workers_before_run(self._job.folder, self._options) as workers:
            for table, source in self._sources(delivery, workers):
                portable = workers.portable(source)
                content = workers.call(partial(history.content, table, portable))
                found[table] = source, content
                is_new = not history.rules_run(table, content)
                if is_new and lacks_last_line_end(source) and (line := workers.call(partial(cut_line, portable))):
                    what = "it ends in the middle of this row, so its transfer may have stalled"
                    advice = "Copy it again. If it is whole, add a line break at its end, and the row is rejected."
                    raise InputError(Problem(what, f"{delivery.name}/{source.origin}", line, advice=advice))
        return found

    def _add(self, history: History, batch: str, delivery: Delivery, notes: list[str]) -> Collection[Place] | None:
        """Records the delivery in the history. Gives the rules that have already run, or None if all have."""
        done, is_new, sources = set[Place](), False, self._contents(history, delivery)
        if not sources:
            what = f"it has none of the rules' tables, which are {listed(list(self._rules))}"
            raise InputError(Problem(what, delivery.name, advice="Rename its files, or move it away."))
        if self._options.append and history.has(batch):
            self._refuse_late_persons(history, batch, delivery, sources)
        for table, (source, content) in sources.items():
            rules, run = self._rules[table], history.rules_run(table, content)
            has_events = any(rule.table != "person" for rule in rules)
            if not run and has_events and self._options.append and history.has(batch, table):
                what = "it has changed since it was loaded, and loading it again could repeat its rows"
                advice = "Put only the new rows in a folder of a new name, or start afresh with `clean: true`."
                raise InputError(Problem(what, f"{delivery.name}/{source.origin}", advice=advice))
            names, meanings = {key.name for key in run}, {key.meaning for key in run}
            keys = {rule.place: self._keys[rule.place] for rule in rules}
            new = {place: key for place, key in keys.items() if key.name not in names and key.meaning not in meanings}
            edited = [str(p[-1]) for p, key in keys.items() if key.name in names and key.meaning not in meanings]
            if edited and not self._options.append:
                is_new = True
            elif edited:
                notes.append(f"The rows of {source.origin} stay as they were loaded, before {listed(edited)} changed.")
            done, is_new = done | (keys.keys() - new.keys()), is_new or bool(new)
            history.add(batch, table, content, new.values() if run else keys.values())
        return done if is_new else None

    def _refuse_late_persons(
        self, history: History, batch: str, delivery: Delivery, sources: Mapping[str, tuple[Source, Content]]
    ) -> None:
        """Fails if persons arrive after their events, which were then rejected and would never be read again."""
        loaded = {table for table, (_, content) in sources.items() if history.rules_run(table, content)}
        of_persons = {table for table in sources if any(rule.table == "person" for rule in self._rules[table])}
        late, events = of_persons - loaded, {table for table in loaded - of_persons if history.has(batch, table)}
        if not (late and events):
            return
        with workers_before_run(self._job.folder, self._options) as workers:

            def ids(columns: Iterable[tuple[Source, int]]) -> set[str]:
                found = (workers.call(partial(distinct_cells, workers.portable(source), n)) for source, n in columns)
                return set[str]().union(*found)

            open_map = earlier_output(self._job.folder, self._options).person_ids
            known = open_map and open_map(workers)
            arrived, in_events = (ids(self._person_columns(delivery, workers, tables)) for tables in (late, events))
            missed = (arrived & in_events) - ids([(known, 0)] if known else [])
        if missed:
            what = f"it has {counted(len(missed), 'person')} who came after the batch's events, so those were rejected"
            advice = "With every batch in the input, load them all again with `clean: true`. Then set `ready_file`."
            raise InputError(Problem(what, f"{delivery.name}/{sources[min(late)][0].origin}", advice=advice))

    def _record_already_loaded(self, history: History, earlier: EarlierOutput, deliveries: Sequence[Delivery]) -> None:
        """Records the batches named in `already_loaded`, and asks for that key if the output may have some.

        Carrot keeps no record of batches. One with known persons may have been loaded, or may be new data about them.
        """
        listed_names, names = self._job.already_loaded, [delivery.name for delivery in deliveries]
        if listed_names is None and (suspects := self._with_known_persons(earlier, deliveries)):
            what = f"it has persons of {listed(suspects)}, but no record of whether those batches were loaded"
            advice = f"Add `already_loaded: {suspects}` to the job, less any that were not."
            raise OutputError(Problem(what, str(self._job.folder), advice=advice))
        for name in (name for name in listed_names or () if name not in names):
            advice = did_you_mean(name, names) or "Take it out."
            raise InputError(Problem(f"`already_loaded` names '{name}', which is no batch", advice=advice))
        for delivery in (delivery for delivery in deliveries if delivery.name in (listed_names or ())):
            self._add(history, self._name(delivery), delivery, [])

    def _with_known_persons(self, earlier: EarlierOutput, deliveries: Sequence[Delivery]) -> list[str]:
        with engine_before_run(self._job.folder, self._options) as engine:
            if not (person_ids := earlier.person_ids and earlier.person_ids(engine.workers)):
                return []
            names = Names()

            def staged(source: Source, position: int) -> str:
                table, scan = names("persons"), Scan(names("scan"), source, [position])
                engine.stage(table, f"SELECT DISTINCT c{position} AS id FROM {scan.name}", scan)
                return table

            def has_known(column: tuple[Source, int]) -> bool:
                return bool(engine.fetch(f"SELECT 1 FROM {staged(*column)} s JOIN {known} k ON k.id = s.id LIMIT 1"))

            known = staged(person_ids, 0)
            return [
                d.name for d in deliveries if any(map(has_known, self._person_columns(d, engine.workers, self._rules)))
            ]

    def _person_columns(
        self, delivery: Delivery, workers: Workers, names: Container[str]
    ) -> Iterator[tuple[Source, int]]:
        tables = destinations(cdm_of(self._options))
        for table, source in (each for each in self._sources(delivery, workers) if each[0] in names):
            ids = (rule.fields.get(tables[rule.table].person) for rule in self._rules[table] if rule.table in tables)
            columns = {fold(person.cell.column) for person in ids if person}
            yield from ((source, n) for n, name in enumerate(source.columns) if fold(name) in columns)
