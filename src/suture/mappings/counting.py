"""Reads the lists of the steps' last run, which say how many rows each code has and how it was mapped."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from suture.core.schema import fold
from suture.core.spreadsheet import original_text
from suture.mappings.model import Key, SiteCode, origin_of
from suture.mappings.project_files import ProjectFiles
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import LEDGER_FOLDER
from suture.pipeline.lists import RunLists
from suture.pipeline.record import RESUMABLE, Runs
from suture.steps.codes import CodedColumn
from suture.steps.site_mappings import applies_mappings_itself
from suture.vocabulary.codes import CodeRows, Row

MAPPED_FILE, UNMAPPED_FILE = "mapped.tsv", "unmapped.tsv"
_COLUMNS = ("source", "column", "value", "rows", "vocabulary")
_ANY_VOCABULARY = ""


class SiteMapping(NamedTuple):
    """One target of one of the site's own mappings, whether it is in the project or was written by hand."""

    key: Key
    relationship: str
    concept_id: int


class Hint(NamedTuple):
    """The vocabulary and domain that a step gives a column's codes."""

    vocabulary: str | None = None
    domain: str | None = None
    is_in_rules: bool = False


def first_hint(columns: Iterable[CodedColumn], table: str, name: str) -> Hint:
    for column in columns:
        # One rules step reads many tables, which may have columns of the same name.
        if column.is_in_rules and column.vocabulary != origin_of(table, name):
            continue
        if fold(name) in map(fold, filter(None, column.names)):
            return Hint(column.vocabulary, column.domain, column.is_in_rules)
    return Hint()


class RunCounts:
    """The rows of each code in each column, as the steps last read them. A column is named as `table.column`."""

    def __init__(self, pipeline: PipelineDefinition, *, published_only: bool = False) -> None:
        """The lists of an unfinished run, such as one that was refused, win over the published run's."""
        self.site_mappings: set[SiteMapping] = set()
        self.query_columns: set[str] = set()
        """The columns that are not a source table's own, though they may hold the same rows as one."""
        self._rows: dict[tuple[str, str, str], int] = {}
        self._columns_by_vocabulary: dict[str, set[str]] = defaultdict(set)
        self._uncounted_vocabularies: set[str] = set()
        self._has_other_readers = any(applies_mappings_itself(*planned) for planned in pipeline.steps)
        runs, places = Runs(pipeline.folder), [pipeline.folder / LEDGER_FOLDER]
        if not published_only and (last := runs.latest()) and last.status in RESUMABLE:
            places.insert(0, RunLists(pipeline.folder, runs.work_folder(last)).folder)
        for step, footprint in pipeline.steps:
            folders, coded = (place / step.name for place in places), list(step.coded_columns(pipeline.project))
            complete = [each for each in folders if (each / MAPPED_FILE).is_file() and (each / UNMAPPED_FILE).is_file()]
            if coded and complete:
                self._read(complete[0], coded)
            elif not footprint.skips_missing_tables:
                self._uncounted_vocabularies.update(each.vocabulary.lower() for each in coded if each.vocabulary)

    def _read(self, folder: Path, coded: list[CodedColumn]) -> None:
        rows = Counter[tuple[str, str, str]]()
        for row in CodeRows(folder / UNMAPPED_FILE, None, _COLUMNS):
            column, vocabulary, code = self._place(row, coded)
            # A code that no vocabulary has was looked for in all that the step names.
            is_unknown = row.text("reason") == "not in the vocabulary"
            is_anywhere = is_unknown and first_hint(coded, row.text("source"), row.text("column")).vocabulary
            rows[column, _ANY_VOCABULARY if is_anywhere else vocabulary.lower(), code] += row.whole("rows") or 0
        dotless: dict[tuple[str, str, str], int] = {}
        for row in CodeRows(folder / MAPPED_FILE, None, _COLUMNS):
            column, vocabulary, code = self._place(row, coded)
            is_site = row.text("mapped_by") == "site"
            # If the site's mapping of E11.9 was applied to E119, those rows count for E11.9 too.
            dotted = original_text(row.text("with_dot")) if is_site else ""
            code = dotted or code
            (dotless if dotted else rows)[column, vocabulary.lower(), code] = row.whole("rows") or 0
            if is_site:
                target = row.text("relationship"), row.whole("concept_id") or 0
                self.site_mappings.add(SiteMapping(Key(vocabulary, code), *target))
        rows.update(dotless)
        # Two steps that read one column list the same rows.
        self._rows |= rows

    def _place(self, row: Row, coded: list[CodedColumn]) -> tuple[str, str, str]:
        """Returns a line's column, vocabulary and code, and notes which vocabularies that column's codes are in."""
        source, name, vocabulary, code = (
            original_text(row.text(n)) for n in ("source", "column", "vocabulary", "value")
        )
        column = origin_of(source, name)
        for each in filter(None, (vocabulary, first_hint(coded, source, name).vocabulary)):
            self._columns_by_vocabulary[each.lower()].add(column)
        if not (coded[0].table or "").lower().startswith("source."):
            self.query_columns.add(column)
        return column, vocabulary, code

    def of(self, key: Key) -> dict[str, int] | None:
        """Returns the code's rows in each column of its vocabulary, or None if the run does not settle them."""
        vocabulary = key.vocabulary.lower()
        counts = {
            column: self._rows.get(
                (column, vocabulary, key.code), self._rows.get((column, _ANY_VOCABULARY, key.code), 0)
            )
            for column in sorted(self._columns_by_vocabulary.get(vocabulary, ()))
        }
        may_be_elsewhere = self._has_other_readers and not any(counts.values())
        return None if may_be_elsewhere or vocabulary in self._uncounted_vocabularies else counts or None


def recount_codes(folder: Path) -> None:
    """Gives the project's codes the row counts of the last run, so that they follow each new delivery."""
    project, run = ProjectFiles(folder), RunCounts(PipelineDefinition(folder), published_only=True)
    with project.writing():
        codes = {key: SiteCode(*key) for key in project.decided.records} | project.site_codes.records
        counted = ((code, run.of(key)) for key, code in codes.items())
        project.site_codes.save(_recounted(code, counts, run) for code, counts in counted if counts)


def _recounted(code: SiteCode, counts: dict[str, int], run: RunCounts) -> SiteCode:
    has_rows = {column: rows for column, rows in counts.items() if rows}
    # A query may read a column that was counted under its table's name, and those rows must not count twice.
    others = {} if run.query_columns & has_rows.keys() else {c: n for c, n in code.counts.items() if c not in counts}
    return replace(code, counts=others | (has_rows or counts))
