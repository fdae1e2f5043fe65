"""Adds codes to the project from a list, from a column of the source, or from a run's unmapped values."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from suture.core.errors import InputError, Problem, SutureError, did_you_mean, listed
from suture.core.schema import ReadOptions
from suture.core.spreadsheet import original_text
from suture.mappings.column_codes import count_column
from suture.mappings.counting import UNMAPPED_FILE, first_hint
from suture.mappings.model import Code, Key, SiteCode, origin_of
from suture.mappings.profiles import profile_codes
from suture.mappings.project import MappingProject
from suture.pipeline.bindings import Binding
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.folder import LEDGER_FOLDER
from suture.pipeline.viewing import ReadBindings
from suture.readers.formats import table_name
from suture.steps.codes import CodedColumn
from suture.vocabulary.codes import CODE, DOMAIN, LABEL, CodeRows, VocabularyPicker, profile_in
from suture.vocabulary.model import CodeProfile

_ROWS = ("rows", "row_count", "source_frequency", "frequency", "count")
_VOCABULARY = ("source_vocabulary_id", "source_vocabulary", "vocabulary")
_UNMAPPED = ("source", "column", "value", "rows")


class Added(NamedTuple):
    codes: int
    new: int
    notes: Sequence[str] = ()


def unnamed_vocabulary(origin: str) -> InputError:
    advice = "Give --source-vocabulary NAME, as your `standardise` step has it under `vocabulary:`."
    return InputError(Problem("it does not say which vocabulary its codes are in", origin, advice=advice))


def add_codes(
    project: MappingProject,
    file: str | PathLike[str],
    *,
    vocabulary: str | None = None,
    domain: str | None = None,
    reading: ReadOptions | None = None,
) -> Added:
    """Adds the codes in a file with `source_code`, and optionally a name, vocabulary, domain, unit and row count."""
    rows = CodeRows(Path(file), reading, (*CODE, *LABEL, *_ROWS, *_VOCABULARY, *_UNMAPPED))
    if not rows.has(*CODE):
        if all(map(rows.has, _UNMAPPED)):
            return add_unmapped(project, file, vocabulary=vocabulary, domain=domain, reading=reading)
        rows.require(CODE[0])
    if not (vocabulary or rows.has(*_VOCABULARY)):
        raise unnamed_vocabulary(rows.origin)
    # A row that is there twice is counted once.
    distinct = {tuple(row.cells.values()): row for row in rows}
    pick_vocabulary = VocabularyPicker(vocabulary)
    seen = [
        SiteCode(
            pick_vocabulary(row, *_VOCABULARY),
            original_text(row.needed(*CODE)),
            original_text(row.text(*LABEL)),
            row.text(*DOMAIN) or domain,
            {"": count} if (count := row.whole(*_ROWS)) is not None and count >= 0 else {},
            profile=profile_in(row),
        )
        for row in distinct.values()
    ]
    return _add(project, seen)


def add_column(
    project: MappingProject,
    column: str,
    *,
    label: str | None = None,
    vocabulary: str | None = None,
    domain: str | None = None,
    source: Binding = None,
) -> Added:
    """Adds the distinct values of the source's `table.column`. Each code gets its most frequent label.

    Unless `vocabulary` is given, each code goes in the vocabulary in which a step looks it up.
    """
    table, _, name = column.removeprefix("source.").rpartition(".")
    if not table:
        raise InputError(Problem(f"'{column}' names no table", advice="Write TABLE.COLUMN."))
    with ReadBindings.at(project.folder, {"source": source}) as bound:
        counted = count_column(bound, table_name(table), name, label)
    seen, recounted = [], set()
    for coded, origin, codes in counted:
        codes = [
            replace(each, vocabulary=vocabulary or each.vocabulary, domain=domain or each.domain) for each in codes
        ]
        tried = [vocabulary] if vocabulary else coded.vocabularies if coded else ()
        seen += _where_first_found(project, codes, tried) if len(tried) > 1 else codes
        names = {*tried, *(each.vocabulary for each in codes)} | ({origin} if not vocabulary else set())
        recounted |= {(each.lower(), origin) for each in names}
    return _add(project, seen, recounted, source)


def _where_first_found(project: MappingProject, codes: Sequence[SiteCode], tried: Sequence[str]) -> list[SiteCode]:
    """Moves each code to the first of the step's vocabularies that has it, or that has an approved mapping of it."""
    asked = [Code(each.vocabulary, each.code, domain=each.domain, columns=list(each.counts)) for each in codes]
    known = project.usage().in_vocabulary(asked)
    present = {(found.vocabulary.lower(), key.code) for key, found in known.items()}
    rule = project.usage().rule
    with project.reading():
        decided = project.decided.records.items()
        present |= {(key.vocabulary.lower(), key.code) for key, each in decided if each.is_covered(rule)}
    return [
        replace(each, vocabulary=next((name for name in tried if (name.lower(), each.code) in present), tried[-1]))
        for each in codes
    ]


def add_unmapped(
    project: MappingProject,
    run: str | PathLike[str] | None = None,
    *,
    steps: Collection[str] = (),
    vocabulary: str | None = None,
    domain: str | None = None,
    reading: ReadOptions | None = None,
) -> Added:
    """Adds the unmapped values of the last run, or of `run`: a `run map` output folder, a ledger folder or one list.

    `vocabulary` is used for lists that do not name one, such as those of `run map`.
    """
    declared = _coded_columns(project)
    seen: dict[tuple[str, str, str], SiteCode] = {}
    for file in _unmapped_files(Path(run) if run else project.folder / LEDGER_FOLDER, steps):
        rows = CodeRows(file, reading, _UNMAPPED)
        rows.require(*_UNMAPPED)
        for row in rows:
            if code := original_text(row.text("value")):
                place = original_text(row.text("source")), original_text(row.text("column"))
                origin, hint = origin_of(*place), first_hint(declared.get(file.parent.name, ()), *place)
                # A code that was found in a vocabulary stays in that vocabulary.
                is_unknown = row.text("reason") == "not in the vocabulary" or hint.is_in_rules
                name = (is_unknown and hint.vocabulary) or row.text("vocabulary") or vocabulary or origin
                kind = "Unit" if hint.domain == "Unit" else domain or hint.domain
                counts = {origin: row.whole("rows") or 0}
                label = original_text(row.text("label"))
                each = SiteCode(name, code, label, kind, counts)
                # Two steps that read one column list the same rows.
                seen.setdefault((each.vocabulary, code, origin), each)
    return _add(project, seen.values())


def _unmapped_files(place: Path, steps: Collection[str]) -> list[Path]:
    if place.is_file():
        return [place]
    files = sorted(file for within in ("", "*/", f"{LEDGER_FOLDER}/*/") for file in place.glob(within + UNMAPPED_FILE))
    if not files:
        raise InputError(Problem(f"there is no {UNMAPPED_FILE} here", str(place), advice="Run the pipeline first."))
    names = [file.parent.name for file in files]
    for step in sorted(set(steps) - set(names)):
        advice = did_you_mean(step, names) or f"These have one: {listed(names)}."
        raise InputError(Problem(f"the step '{step}' has no {UNMAPPED_FILE}", advice=advice))
    return [file for file in files if not steps or file.parent.name in steps]


def _coded_columns(project: MappingProject) -> dict[str, list[CodedColumn]]:
    pipeline = PipelineDefinition(project.folder)
    return {step.name: list(step.coded_columns(pipeline.project)) for step in pipeline.file.steps}


def _add(
    project: MappingProject,
    seen: Iterable[SiteCode],
    recounted: Collection[tuple[str, str]] = (),
    source: Binding = None,
) -> Added:
    with project.writing():
        added = save_codes(project, seen, recounted)
    try:
        profile_codes(project, source)
    except SutureError as error:
        # Codes can be mapped where the source is out of reach.
        return added._replace(notes=[f"Their patients, units and values were not collected: {error.problems[0].what}."])
    return added


def spelling_of(project: MappingProject) -> dict[str, str]:
    """Maps lower-case names to the project's vocabulary names, because a run treats Lab and LAB as the same."""
    return {name.lower(): name for name in project.vocabularies()}


def save_codes(project: MappingProject, seen: Iterable[SiteCode], recounted: Collection[tuple[str, str]] = ()) -> Added:
    """Merges codes into the project's list. Call it inside `project.writing()`.

    `recounted` has each (vocabulary, column) that was counted in full. Codes that are no longer there count 0.
    """
    spelling, stored = spelling_of(project), project.site_codes.records
    fresh: dict[Key, SiteCode] = {}
    for each in seen:
        name = spelling.setdefault(each.vocabulary.strip().lower(), each.vocabulary.strip())
        first = fresh.get(key := Key(name, each.code), SiteCode(*key))
        counts = {origin: first.counts.get(origin, 0) + rows for origin, rows in each.counts.items()}
        fresh[key] = _merged(replace(each, vocabulary=name), replace(first, counts={**first.counts, **counts}))
    changed = [_merged(stored[key], each) if key in stored else each for key, each in fresh.items()]
    for key, each in stored.items():
        gone = {origin: 0 for origin in each.counts if (key.vocabulary.lower(), origin) in recounted}
        if gone and key not in fresh:
            changed.append(replace(each, counts={**each.counts, **gone}))
    new = sum(key not in stored and key not in project.decided.records for key in fresh)
    project.site_codes.save(changed)
    return Added(len(fresh), new)


def _merged(older: SiteCode, newer: SiteCode) -> SiteCode:
    about = newer.label or older.label, newer.domain or older.domain
    counts = {**older.counts, **newer.counts}
    profile = older.profile if newer.profile == CodeProfile() else newer.profile
    return SiteCode(older.vocabulary, older.code, *about, counts, newer.imported or older.imported, profile)
