"""Looks concepts up by id in the pipeline's vocabulary, whether that is a file or a database."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from suture.backends.registry import open_target
from suture.core.cdm import load_cdm
from suture.core.errors import PipelineError, Problem
from suture.core.plan import Fetch, Load
from suture.core.schema import Column, TableName
from suture.core.urls import is_url
from suture.mappings.model import FIRST_LOCAL_ID, Code, ConceptMapping, Key
from suture.pipeline.bindings import Binding, Bindings
from suture.pipeline.folder import BINDINGS_FILE
from suture.pipeline.options import SiteOptions
from suture.pipeline.session import Session
from suture.pipeline.viewing import ReadBindings, viewing
from suture.steps.check.tables import CdmTable
from suture.vocabulary.model import LAST_ID, Concept

_SUCCESSIONS, _TO_VALUE = ("Concept replaced by", "Maps to"), "Maps to value"
_KEY_FIELDS = ("vocabulary_id", "concept_code")


class Details(NamedTuple):
    valid_from: str
    valid_to: str
    children: int
    parents: int


class Successors(NamedTuple):
    targets: list[Concept]
    values: list[Concept]
    """The `Maps to value` concepts that go with the targets."""


def is_bound(folder: Path, vocab: Binding) -> bool:
    return "vocab" in Bindings(folder, {"vocab": vocab}).locations


def vocabulary_place(folder: Path, vocab: Binding) -> str:
    if place := Bindings(folder, {"vocab": vocab}).locations.get("vocab"):
        return place
    advice = (
        "Download one from athena.ohdsi.org and run `suture vocab load DOWNLOAD.zip vocab.duckdb`. "
        f"Then give --vocab vocab.duckdb, set SUTURE_VOCAB, or write `vocab:` in {BINDINGS_FILE}."
    )
    raise PipelineError(Problem("no vocabulary is bound", advice=advice))


@contextmanager
def concept_lookup(folder: Path, vocab: Binding, *more_tables: str) -> Iterator["ConceptLookup"]:
    vocabulary_place(folder, vocab)
    tables = [TableName("vocab", name) for name in ("concept", *more_tables)]
    with ReadBindings.at(folder, {"vocab": vocab}) as bound, viewing(bound, tables, cdm=load_cdm("5.4")) as view:
        yield ConceptLookup(view)


class ConceptLookup:
    def __init__(self, view: Session) -> None:
        self._view = view
        if (concept := self._table("concept")) is None:
            advice = "Bind --vocab to an ATHENA download, or to the file that `suture vocab load` made of it."
            raise PipelineError(Problem("the vocab has no table 'concept'", advice=advice))
        self._concept = concept

    def _table(self, name: str) -> CdmTable | None:
        return cdm_table(self._view, TableName("vocab", name))

    def _rows(self, table: CdmTable | None, by: str, ids: Collection[int], *fields: str) -> list[Any]:
        if table is None or not ids:
            return []
        wanted, values = self._view.names("wanted"), ", ".join(map(table.value, (by, *fields)))
        query = f"SELECT {values} FROM {table.relation} t WHERE {table.value(by)} IN (SELECT id FROM {wanted})"
        load = Load(wanted, [Column("id", "integer")], [(n,) for n in sorted(ids) if 0 <= n <= LAST_ID])
        return list(self._view.results([load, Fetch("rows", query)])["rows"])

    def concepts(self, ids: Collection[int]) -> dict[int, Concept]:
        rows = self._rows(self._concept, "concept_id", ids, *Concept._fields[1:-1])
        return {
            n: Concept(n, name or "", domain or "", vocab or "", kind or "", standard or None, code, invalid or None)
            for n, name, domain, vocab, kind, standard, code, invalid in rows
        }

    def successors(self, ids: Collection[int]) -> dict[int, Successors]:
        """Returns each concept's valid standard replacements, or else what it maps to, following chains of links."""
        links: dict[int, dict[str, list[int]]] = {}
        known, waiting, table = self.concepts(ids), set(ids), self._table("concept_relationship")
        while waiting:
            links |= {n: {} for n in waiting}
            rows = self._rows(table, "concept_id_1", waiting, "concept_id_2", "relationship_id", "invalid_reason")
            rows = [row for row in rows if row[2] in (*_SUCCESSIONS, _TO_VALUE) and not row[3]]
            for start, end, relationship, _ in sorted(rows):
                links[start].setdefault(relationship, []).append(end)
            known |= self.concepts({row[1] for row in rows})
            waiting = {end for _, end, _, _ in rows if end in known and not known[end].is_target} - links.keys()

        def ends(start: int, seen: set[int]) -> Successors:
            if start in known and known[start].is_target:
                return Successors([known[start]], [])
            onward = links.get(start, {})
            for relationship in _SUCCESSIONS:
                steps = [ends(n, {*seen, start, n}) for n in onward.get(relationship, ()) if n not in seen]
                if targets := [concept for step in steps for concept in step.targets]:
                    beside = onward.get(_TO_VALUE, []) if relationship == "Maps to" else []
                    values = [*(known[n] for n in beside if n in known), *(c for step in steps for c in step.values)]
                    return Successors(list(dict.fromkeys(targets)), list(dict.fromkeys(values)))
            return Successors([], [])

        return {n: ends(n, {n}) for n in ids}

    def details(self, ids: Collection[int]) -> dict[int, Details]:
        links = {}
        for end in ("ancestor_concept_id", "descendant_concept_id"):
            links[end] = dict.fromkeys(ids, 0)
            for n, levels in self._rows(self._table("concept_ancestor"), end, ids, "min_levels_of_separation"):
                links[end][n] += levels == 1
        rows = self._rows(self._concept, "concept_id", ids, "valid_start_date", "valid_end_date")
        return {n: Details(str(a or ""), str(b or ""), *(counts[n] for counts in links.values())) for n, a, b in rows}


def with_concept_names(folder: Path, vocab: Binding, codes: Sequence[Code]) -> list[Code]:
    """Returns the codes with each target's name, domain and vocabulary filled in from the bound vocabulary."""
    with concept_lookup(folder, vocab) as vocabulary:
        concepts = vocabulary.concepts({m.concept_id for code in codes for m in code.mappings} - {0})

    def described(mapping: ConceptMapping) -> ConceptMapping:
        if c := concepts.get(mapping.concept_id):
            return replace(mapping, concept_name=c.concept_name, domain_id=c.domain_id, vocabulary_id=c.vocabulary_id)
        return mapping

    return [code._replace(mappings=tuple(map(described, code.mappings))) for code in codes]


def may_have(bound: ReadBindings, table: TableName) -> bool:
    """Whether the table's role can be opened to look for it. A target is not there until the first run."""
    if not (place := bound.locations.get(table.role)):
        return False
    if not is_url(place):
        return Path(place).exists()
    return table.role != "target" or table.name in open_target(place, bound.spark).tables()


def local_ids_in_use(folder: Path, site: SiteOptions) -> dict[int, Key]:
    """Returns the local concept ids (over 2 billion) in the vocabulary or the published target, with their codes."""
    tables, model = [TableName(role, "concept") for role in ("target", "vocab")], load_cdm("5.4")
    ids: dict[int, Key] = {}
    with ReadBindings.at(folder, site.bindings, spark=site.spark) as bound:
        for table in tables:
            if may_have(bound, table):
                with viewing(bound, [table], cdm=model) as view:
                    if concept := cdm_table(view, table):
                        value = concept.value("concept_id")
                        names = (concept.value(n) if n in concept.stored else "''" for n in _KEY_FIELDS)
                        rows = f"{concept.relation} t WHERE {value} >= {FIRST_LOCAL_ID}"
                        local_concepts = view.engine.fetch(f"SELECT {value}, {', '.join(names)} FROM {rows}")
                        ids |= {n: Key(*key) for n, *key in local_concepts}
    return ids


def cdm_table(view: Session, table: TableName) -> CdmTable | None:
    engine, model = view.engine, load_cdm("5.4").tables[table.name]
    columns = engine.columns(*table)
    return CdmTable(engine.dialect, engine.table(*table), columns, model) if columns else None
