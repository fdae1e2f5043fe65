"""Finds which vocabularies a column's codes are in, by looking its values up.

A whole vocabulary has millions of codes, so any column of numbers has some of them. Hits count only if the labels agree
with the concepts' names, or if they are many more than numbers of that size get by chance.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from suture.core.schema import Column, bare
from suture.drafting.choices import Choice, either, percent
from suture.drafting.code_shapes import shape_of
from suture.drafting.evidence import Evidence
from suture.drafting.hints import plain_words
from suture.steps.standardise.declaration import DOMAINS

_PREFERRED = (
    *("SNOMED", "LOINC", "RxNorm", "ICD10", "ICD10CM", "ICD10GM", "CIM10", "ICD9CM", "ICD10PCS", "ICD9Proc", "CPT4"),
    *("HCPCS", "NDC", "ATC", "CVX", "OPCS4", "OPS", "CCAM", "Read", "dm+d", "RxNorm Extension", "CDT", "ICDO3"),
)
"""The vocabularies that sources are coded in. Others, such as the Nebraska Lexicon, repeat some of their codes."""
_FAMILIES = {"ICD10CM": "ICD10", "ICD10GM": "ICD10", "CIM10": "ICD10", "ICDO3": "ICD10", "dm+d": "SNOMED"}
_NUMBER = re.compile(r"[0-9]+(\.[0-9]+)?")
_DECOY_STEPS = (173, 419)
_TABLES = {domain.short: table for table, domain in DOMAINS.items()}


class Hit(NamedTuple):
    table: str
    """The CDM table of the concept's domain."""
    name: str


class Codes(NamedTuple):
    """A column's most frequent values, and what else says what they are."""

    rows: Mapping[str, int]
    labels: Mapping[str, str]
    name: str
    """The name of their column, or of their coding system."""
    hinted_table: str | None = None


@dataclass(eq=False)
class Match(Choice):
    vocabularies: list[str] = field(default_factory=list)
    tables: Counter[str] = field(default_factory=Counter)
    """The rows that go to each CDM table."""
    is_complete: bool = False


class Vocabularies:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._concept = evidence, evidence.engine.table("vocab", "concept")
        self._hits: dict[str, dict[str, Hit]] = {}
        self.units = {
            code
            for (code,) in evidence.fetch(
                f"SELECT lower(concept_code) FROM {self._concept} WHERE vocabulary_id = 'UCUM'"
            )
        }

    def look_up(self, values: Iterable[str]) -> None:
        """Fetches the concepts of these values and of their decoys, in one pass over the vocabulary."""
        spellings = {each for value in values if _may_be_a_code(value) for each in (value, *_decoys(value))}
        if not (wanted := [value for value in spellings if value not in self._hits]):
            return
        self._hits |= {value: {} for value in wanted}
        self._evidence.engine.load("drafted_codes", [Column("code")], [(value,) for value in wanted])
        concepts = f"SELECT w.code, vocabulary_id, domain_id, concept_name FROM {self._concept} JOIN drafted_codes w"
        for code, vocabulary, domain, name in self._evidence.fetch(f"""
            {concepts} ON w.code = concept_code UNION ALL
            {concepts} ON w.code = replace(concept_code, '.', '')
            WHERE vocabulary_id LIKE 'ICD%' AND concept_code LIKE '%.%'
            ORDER BY ALL"""):
            if table := next(
                (t for short, t in _TABLES.items() if domain.startswith(short) and domain != "Meas Value"), None
            ):
                self._hits[code].setdefault(vocabulary, Hit(table, name or ""))
        self._evidence.engine.drop("drafted_codes")

    def match(self, codes: Codes) -> Match:
        """Takes the vocabulary that explains the most rows, then one that explains the rest, and so on."""
        self.look_up(codes.rows)
        match, left, total = Match(), dict(codes.rows), sum(codes.rows.values())
        while found := self._convincing(codes._replace(rows=left)):
            best, *others = sorted(
                found,
                key=lambda v: (-sum(left[code] for code in found[v]), -self._agreeing(v, found[v], codes), _place(v)),
            )
            rivals = [v for v in others if v in _PREFERRED and _FAMILIES.get(v, v) != _FAMILIES.get(best, best)]
            rivals = [v for v in rivals if len(found[v] & found[best]) >= 0.9 * len(found[best])]
            if rivals and not self._agreeing(best, found[best], codes):
                match.questions.append(
                    f"are in {either([best, *rivals], 'and')} alike. Which is meant? The step has {best}."
                )
            elif self._may_be_a_lookalike(best, found[best], codes._replace(rows=left)):
                match.questions.append(
                    f"are partly in {best}. Are they, or are they of another system that looks alike?"
                )
            agreement = " (whose names agree with the labels)" * bool(self._agreeing(best, found[best], codes))
            match.evidence.append(
                f"{percent(sum(left[code] for code in found[best]) / total)} are in {best}{agreement}"
            )
            match.vocabularies.append(best)
            for code in found[best]:
                match.tables[self._hits[code][best].table] += left.pop(code)
        match.is_complete = not left
        return match

    def concept_names(self, code: str) -> list[str]:
        """Returns what a code that was looked up is called in each vocabulary that has it."""
        return [hit.name for hit in self._hits.get(code, {}).values()]

    def _convincing(self, codes: Codes) -> dict[str, set[str]]:
        found: dict[str, set[str]] = defaultdict(set)
        for code in codes.rows:
            for vocabulary in self._hits.get(code, ()):
                found[vocabulary].add(code)
        return {
            v: hits for v, hits in found.items() if self._agreeing(v, hits, codes) or self._beats_chance(v, hits, codes)
        }

    def _agreeing(self, vocabulary: str, hits: set[str], codes: Codes) -> float:
        """The share of the hits whose label is like the concept's name, or 0 if that is under half."""
        share = sum(_are_alike(codes.labels.get(code, ""), self._hits[code][vocabulary].name) for code in hits) / len(
            hits
        )
        return share if share >= 0.5 else 0

    def _may_be_a_lookalike(self, vocabulary: str, hits: set[str], codes: Codes) -> bool:
        """Procedure codes such as OPCS-4's have the shape of ICD-10, and a whole ICD-10 has many of them."""
        if _FAMILIES.get(vocabulary, vocabulary) != "ICD10" or self._agreeing(vocabulary, hits, codes):
            return False
        if codes.hinted_table == "condition_occurrence" or "icd" in codes.name.lower():
            return False
        is_whole = (
            self._evidence.row(
                f"SELECT count(*) FROM {self._concept} WHERE vocabulary_id = {self._evidence.texts([vocabulary])}"
            )[0]
            > 5000
        )
        return codes.hinted_table == "procedure_occurrence" or (is_whole and len(hits) < 0.8 * len(codes.rows))

    def _beats_chance(self, vocabulary: str, hits: set[str], codes: Codes) -> bool:
        share, length = len(hits) / len(codes.rows), sum(map(len, hits)) / len(hits)
        is_named = bare(vocabulary)[:3] in bare(codes.name) and vocabulary in _PREFERRED
        if all(map(_NUMBER.fullmatch, hits)):
            decoys = [decoy for code in codes.rows for decoy in _decoys(code)]
            chance = sum(vocabulary in self._hits.get(decoy, ()) for decoy in decoys) / len(decoys)
            if share >= 0.2 and share > 8 * chance and (length >= 8 or (length >= 5.5 and len(hits) >= 4)):
                return True
            is_telling = len(hits) >= (2 if length >= 6 else 4) and length >= 4.5 and share - chance >= 0.4
            return share >= 0.5 and (is_named or is_telling)
        if vocabulary == "LOINC" and length >= 5:
            return True
        has_dots, tables = any("." in code for code in hits), {self._hits[code][vocabulary].table for code in hits}
        if (
            is_named
            or (has_dots and codes.hinted_table in tables)
            or (vocabulary.startswith("ICD10") and shape_of(codes.rows))
        ):
            return True
        # Local codes such as D001 and D002 are also ICD codes without their dots, but they share their letter.
        is_varied = len({code[0] for code in hits}) >= 3 or has_dots or length > 5
        return share >= 0.5 and length >= 3 and (is_varied or (share >= 0.95 and len(hits) >= 5 and length > 3))


def _place(vocabulary: str) -> tuple[int, str]:
    return _PREFERRED.index(vocabulary) if vocabulary in _PREFERRED else len(_PREFERRED), vocabulary


def _may_be_a_code(value: str) -> bool:
    return len(value) <= 50 and any(map(str.isdigit, value))


def _decoys(code: str) -> list[str]:
    """Returns numbers of the same size and layout, which show how often such a number is a code by chance."""
    if not (_NUMBER.fullmatch(code) and _may_be_a_code(code)):
        return []
    whole, dot, rest = code.partition(".")
    return [f"{(int(whole) + step) % 10 ** len(whole):0{len(whole)}}{dot}{rest}" for step in _DECOY_STEPS]


def _are_alike(label: str, name: str) -> bool:
    ours, theirs = ({word for word in plain_words(text).split() if len(word) > 2} for text in (label, name))
    return bool(ours & theirs) and len(ours & theirs) * 2 >= min(len(ours), len(theirs))
