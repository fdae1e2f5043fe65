"""A project's codes as an Arrow table. After a decision, only the rows that it changed are worked out again."""

from collections.abc import Collection, Mapping, Sequence
from threading import Lock
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from suture.mappings.coverage import Coverage
from suture.mappings.model import STANDINGS, ConceptMapping, DecidedCode, Key, SiteCode, Standing, status_of
from suture.mappings.project import MappingProject
from suture.mappings.storage import BestSuggestion
from suture.mappings.usage import CodeUsage
from suture.vocabulary.text import comparable

SHOWN = ("status", "code", "label", "target", "score", "rows", "patients", "vocabulary")
_DECISION = pa.schema({"status": pa.string(), "target": pa.string(), "score": pa.float64(), "is_covered": pa.bool_()})


class _Sources(NamedTuple):
    """What a table was made from. The project replaces each of these when it changes, and never edits one."""

    usage: CodeUsage
    listed: Mapping[Key, SiteCode]
    decided: Mapping[Key, DecidedCode]
    best: Mapping[Any, BestSuggestion]


class CodeTable:
    """All the browser's tabs share one, from any thread."""

    def __init__(self, project: MappingProject) -> None:
        self._project, self._lock = project, Lock()
        self._sources: _Sources | None = None
        self._positions: dict[Key, int] = {}
        self._decisions: list[list[object]] = []
        self._facts = self._table = pa.table({})

    def latest(self) -> pa.Table:
        """Returns the codes, starting with those that have the most rows. It is the same object until they change."""
        project = self._project
        with self._lock:
            usage = project.usage()
            with project.reading():
                old, new = (
                    self._sources,
                    _Sources(usage, project.site_codes.records, project.decided.records, project.suggested.best()),
                )
                if old and all(before is now for before, now in zip(old, new, strict=True)):
                    return self._table
                keys = project.ordered_keys()
            changed = _changed(old.decided, new.decided) | _changed(old.best, new.best) if old else set()
            has_same_codes = all(
                (key in self._positions) == (key in new.listed or key in new.decided) for key in changed
            )
            if old and old.usage is usage and old.listed is new.listed and has_same_codes:
                keys = [Key(*key) for key in changed if key in self._positions]
            else:
                self._start_again(keys, new)
            self._describe(keys, new)
            table = self._facts
            for field, cells in zip(_DECISION, self._decisions, strict=True):
                table = table.append_column(field, pa.array(cells, field.type))
            self._sources, self._table = new, table
            return table

    def _start_again(self, keys: Sequence[Key], sources: _Sources) -> None:
        """Reads the stored records themselves, as making a `Code` of each would take as long as all the rest."""
        self._sources, self._positions = None, {key: position for position, key in enumerate(keys)}
        self._decisions = [[None] * len(keys) for _ in _DECISION]
        listed = [sources.listed.get(key) or SiteCode(*key) for key in keys]
        decided = map(sources.decided.get, keys)
        codes = [key.code for key in keys]
        labels = [(theirs and theirs.label) or each.label for each, theirs in zip(listed, decided, strict=True)]
        texts = {"vocabulary": [key.vocabulary for key in keys], "code": codes, "label": labels}
        texts["words"] = [comparable(f"{code} {label}") for code, label in zip(codes, labels, strict=True)]
        counts = {"rows": [each.rows for each in listed], "patients": [each.profile.patients for each in listed]}
        self._facts = pa.table(
            {name: pa.array(cells, pa.string()) for name, cells in texts.items()}
            | {name: pa.array(cells, pa.int64()) for name, cells in counts.items()}
        )

    def _describe(self, keys: Sequence[Key], sources: _Sources) -> None:
        statuses, targets, scores, covered = self._decisions
        without_target, rejected = [], []
        for key in keys:
            row, decided, best = self._positions[key], sources.decided.get(key), sources.best.get(key)
            statuses[row] = status = status_of(decided, best is not None)
            covered[row] = bool(decided and decided.is_covered(sources.usage.rule))
            if main := decided and [m for m in decided.mappings if _is_main_target(m)]:
                targets[row], scores[row] = (
                    "; ".join([m.concept_name or str(m.concept_id) for m in main]),
                    main[0].score,
                )
                continue
            targets[row], scores[row] = best if best and status not in ("ignored", "rejected") else (None, None)
            without_target.append(key)
            if status == "rejected":
                rejected.append(key)
        # A code's best suggestion may be among those that were rejected, so these need their whole list.
        for key, code in self._project.find(rejected).items():
            for match in code.suggestions[:1]:
                targets[self._positions[key]], scores[self._positions[key]] = match.concept.concept_name, match.score
        if sources.usage.consults_vocabulary:
            codes = self._project.find(without_target, suggestions=False)
            for key, known in sources.usage.in_vocabulary(list(codes.values())).items():
                if known.concepts:
                    names = "; ".join(concept.concept_name for concept, role in known.concepts if role == "Maps to")
                    targets[self._positions[key]], scores[self._positions[key]] = f"{names} (from the vocabulary)", None


def _is_main_target(mapping: ConceptMapping) -> bool:
    return bool(mapping.concept_id) and mapping.relationship == "Maps to" and not mapping.is_set_aside


def _changed(old: Mapping[Any, object], new: Mapping[Any, object]) -> set[Any]:
    if old is new:
        return set()
    return {key for key, value in new.items() if old.get(key) is not value} | (old.keys() - new.keys())


def narrowed(table: pa.Table, statuses: Collection[Standing], words: str) -> pa.Table:
    """Returns the shown columns of the codes that have one of the statuses, and each word in code, label or target."""
    if statuses:
        table = table.filter(pc.is_in(table["status"], pa.array(list(statuses))))
    for word in words.split():
        in_target = pc.match_substring(table["target"], word, ignore_case=True).fill_null(False)
        table = table.filter(pc.or_(pc.match_substring(table["words"], comparable(word) or word), in_target))
    return table.select(SHOWN)


def coverage_of(table: pa.Table) -> Coverage:
    """Gives what `MappingProject.coverage` does, quickly enough to follow each decision."""
    groups = table.group_by(["status", "is_covered"]).aggregate([([], "count_all"), ("rows", "sum"), ("rows", "count")])
    codes, rows, uncounted = (dict.fromkeys(STANDINGS, 0) for _ in range(3))
    covered_codes = covered_rows = 0
    for group in groups.to_pylist():
        status, size, total = group["status"], group["count_all"], group["rows_sum"] or 0
        codes[status] += size
        rows[status] += total
        uncounted[status] += size - group["rows_count"]
        covered_codes += size * group["is_covered"]
        covered_rows += total * group["is_covered"]
    return Coverage(codes, rows, covered_codes, covered_rows, uncounted)
