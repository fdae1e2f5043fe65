"""Finds how the pipeline uses a code: the column that it is in, and the concepts that the vocabulary gives it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from suture.core.cdm import load_cdm
from suture.core.plan import Fetch, Load, Operation
from suture.core.schema import Column, TableName, fold
from suture.mappings.decisions import mapping_to
from suture.mappings.lookup import ConceptLookup
from suture.mappings.model import Code, ConceptMapping, Key, Relationship, Rule
from suture.mappings.script import rule_of_runs
from suture.mappings.storage import fingerprint
from suture.pipeline.bindings import Binding, Bindings
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import BINDINGS_FILE, LEDGER_FOLDER, PIPELINE_FILE
from suture.pipeline.session import Session
from suture.pipeline.viewing import ReadBindings, viewing
from suture.steps.base import Context
from suture.steps.codes import CodedColumn
from suture.steps.standardise.dots import has_dots, with_dots
from suture.steps.standardise.lookup import COLUMNS, look_up
from suture.vocabulary.model import Concept

_ASKED = (
    *(Column("code_key", "integer"), Column("code"), Column("event_day", "integer")),
    *(Column("preference", "integer"), Column("vocabulary_id")),
)


class InVocabulary(NamedTuple):
    """What a run finds for a code in the vocabulary, before any of the site's mappings."""

    vocabulary: str
    """The first of the step's vocabularies that has the code."""
    concepts: Sequence[tuple[Concept, Relationship]]
    depends_on_date: bool
    dotted: str | None
    """The code as it is looked up, if the source leaves out its dot."""

    @property
    def targets(self) -> list[ConceptMapping]:
        return [mapping_to(*each) for each in self.concepts]


class CodeUsage:
    """How the pipeline uses codes, as its files stand now. It keeps what it looks up, and threads may share it."""

    def __init__(self, folder: Path, vocab: Binding) -> None:
        self.pipeline, self._vocab = PipelineDefinition(folder), vocab
        steps = (step for step in self.pipeline.file.steps if step.enabled)
        self._columns = [column for step in steps for column in step.coded_columns(self.pipeline.project)]
        self.vocabulary = Bindings(folder, {"vocab": vocab}).locations.get("vocab")
        step_files = (step.main_file for step in self.pipeline.file.steps)
        names = [PIPELINE_FILE, BINDINGS_FILE, LEDGER_FOLDER, self.vocabulary, *step_files]
        self._fingerprints = {folder / name: fingerprint(folder / name) for name in names if name}
        self._chosen: dict[object, CodedColumn | None] = {}
        self._found: dict[Key, InVocabulary | None] = {}
        self._lock = Lock()

    def is_current(self) -> bool:
        return all(fingerprint(file) == before for file, before in self._fingerprints.items())

    @cached_property
    def rule(self) -> Rule:
        return rule_of_runs(self.pipeline.folder)

    @property
    def consults_vocabulary(self) -> bool:
        """Whether any step may get a code's concepts from the vocabulary."""
        return bool(self.vocabulary) and any(column.uses_vocabulary for column in self._columns)

    def column(self, code: Code) -> CodedColumn | None:
        """Returns the column in which a step looks the code up, or None if no step declares one."""
        if (alike := (code.vocabulary, code.domain, *code.columns)) not in self._chosen:
            self._chosen[alike] = _column_of(code, self._columns)
        return self._chosen[alike]

    def in_vocabulary(self, codes: Sequence[Code]) -> dict[Key, InVocabulary]:
        """Returns what the vocabulary has for these codes. Many at once take hardly longer than one."""
        by_key = {code.key: code for code in codes}
        with self._lock:
            if self.vocabulary and (new := {key: code for key, code in by_key.items() if key not in self._found}):
                self._found |= dict.fromkeys(new) | self._look_up(list(new.values()))
            return {key: found for key in by_key if (found := self._found.get(key))}

    def _look_up(self, codes: Sequence[Code]) -> dict[Key, InVocabulary]:
        tried = {
            n: column.vocabularies or [code.vocabulary]
            for n, code in enumerate(codes)
            if (column := self.column(code)) and column.uses_vocabulary
        }
        if not tried:
            return {}
        asked = [(n, codes[n].code, None, *each) for n, names in tried.items() for each in enumerate(names)]
        tables = [TableName("vocab", name) for name in COLUMNS]
        with (
            ReadBindings.at(self.pipeline.folder, {"vocab": self._vocab}) as bound,
            viewing(bound, tables, cdm=load_cdm("5.4")) as view,
        ):
            context = Context(replace(self.pipeline.project, sql=view.engine.dialect), view.roles, view.names)
            return {codes[n].key: found for n, found in _as_a_run_would(view, context, asked).items()}


def _column_of(code: Code, columns: Sequence[CodedColumn]) -> CodedColumn | None:
    counted_in = {origin.rpartition(".")[2] for origin in code.columns}

    def is_counted(column: CodedColumn) -> bool:
        return any(fold(name) in counted_in for name in column.names if name)

    def has_vocabulary(column: CodedColumn) -> bool:
        # Where each row names its own vocabulary, only the column's name can tell.
        return (
            code.vocabulary.lower() in map(str.lower, column.vocabularies) if column.vocabulary else is_counted(column)
        )

    candidates = filter(has_vocabulary, columns)
    return max(candidates, key=lambda column: (is_counted(column), column.domain == code.domain), default=None)


def _as_a_run_would(
    view: Session, context: Context, asked: Sequence[tuple[int, str, None, int, str]]
) -> Mapping[int, InVocabulary]:
    """Runs the `standardise` step's own lookup, in a session that has the vocabulary and no target."""
    load = Load(context.names("asked"), _ASKED, asked)
    plan, codes = list[Operation]([load]), load.table
    if any(map(has_dots, {row[-1] for row in asked})):
        respelling, codes, spellings = with_dots(context, codes, None)
        plan += [*respelling, Fetch("dotted", f"SELECT code_key, dotted FROM {spellings}")]
    lookup = look_up(context, codes)
    sources = f"SELECT code_key, vocabulary_id, valid_meanings FROM {lookup.sources}"
    targets = f"SELECT code_key, relationship_id, concept_id FROM {lookup.targets} WHERE concept_id <> 0"
    results = view.results([*plan, *lookup.plan, Fetch("sources", sources), Fetch("targets", targets)])
    concepts = ConceptLookup(view).concepts({concept_id for _, _, concept_id in results["targets"]})
    mappings, dotted = defaultdict(list), dict(results.get("dotted", ()))
    for n, relationship, concept_id in sorted(results["targets"]):
        mappings[n].append((concepts[concept_id], relationship))
    return {
        n: InVocabulary(vocabulary, mappings[n], meanings is not None, dotted.get(n))
        for n, vocabulary, meanings in results["sources"]
    }
