"""A project's codes as an Arrow table. After a decision, only the rows that it changed are worked out again."""

from collections.abc import Collection, Mapping, Sequence
from threading import Lock
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from suture.mappings.coverage import Coverage
from suture.mappings.model import STANDINGS, Code, Key, Standing
from suture.mappings.project import MappingProject
from suture.mappings.storage import BestSuggestion
from suture.mappings.usage import CodeUsage
from suture.vocabulary.text import comparable

SHOWN = ("status", "code", "label", "rows", "patients", "target", "score", "vocabulary")
_DECISION = pa.schema({"status": pa.string(), "target": pa.string(), "score": pa.float64(), "is_covered": pa.bool_()})


class _Sources(NamedTuple):
    """What a table was made from. The project replaces each of these when it changes, and never edits one."""

    usage: CodeUsage
    listed: Mapping[Key, object]
    decided: Mapping[Key, object]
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
            changed = _changed(old.decided, new.decided) | _changed(old.best, new.best) if old else set()
            has_same_codes = all(
                (key in self._positions) == (key in new.listed or key in new.decided) for key in changed
            )
            if old and old.usage is usage and old.listed is new.listed and has_same_codes:
                codes = list(project.find(map(Key._make, changed), suggestions=False).values())
            else:
                self._start_again(codes := project.codes(limit=None, suggestions=False).codes)
            self._describe(codes, new)
            table = self._facts
            for field, cells in zip(_DECISION, self._decisions, strict=True):
                table = table.append_column(field, pa.array(cells, field.type))
            self._sources, self._table = new, table
            return table

    def _start_again(self, codes: Sequence[Code]) -> None:
        self._sources, self._positions = None, {code.key: position for position, code in enumerate(codes)}
        self._decisions = [[None] * len(codes) for _ in _DECISION]
        texts = {name: [getattr(code, name) for code in codes] for name in ("vocabulary", "code", "label")}
        texts["words"] = [comparable(f"{code.code} {code.label}") for code in codes]
        counts = {"rows": [code.rows for code in codes], "patients": [code.profile.patients for code in codes]}
        self._facts = pa.table(
            {name: pa.array(cells, pa.string()) for name, cells in texts.items()}
            | {name: pa.array(cells, pa.int64()) for name, cells in counts.items()}
        )

    def _describe(self, codes: Sequence[Code], sources: _Sources) -> None:
        known = sources.usage.in_vocabulary(codes)
        # A code's best suggestion may be among those that were rejected, so these need their whole list.
        rejected = self._project.find(code.key for code in codes if code.status == "rejected")
        for code in codes:
            best = sources.best.get(key := code.key)
            if key in rejected:
                best = next((BestSuggestion(m.concept.concept_name, m.score) for m in rejected[key].suggestions), None)
            main = [mapping for mapping in code.targets if mapping.relationship == "Maps to"]
            target, score = None, None
            if main:
                target, score = "; ".join(m.concept_name or str(m.concept_id) for m in main), main[0].score
            elif key in known and known[key].concepts:
                names = (concept.concept_name for concept, role in known[key].concepts if role == "Maps to")
                target = f"{'; '.join(names)} (from the vocabulary)"
            elif best and code.status != "ignored":
                target, score = best
            cells = code.status, target, score, any(mapping.is_approved() for mapping in main)
            # A code that was added a moment ago gets its row at the next call.
            if (position := self._positions.get(key)) is not None:
                for column, cell in zip(self._decisions, cells, strict=True):
                    column[position] = cell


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
