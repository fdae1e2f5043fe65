"""Imports and exports mappings in other tools' formats."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

from suture.core import limits
from suture.core.display import counted
from suture.core.errors import InputError, OutputError, Problem, listed
from suture.core.schema import ReadOptions
from suture.core.stored import json_keys
from suture.mappings.adding_codes import save_codes, spelling_of, unnamed_vocabulary
from suture.mappings.decisions import UserAction, user_name
from suture.mappings.fitting import misfit
from suture.mappings.formats import source_to_concept_map, sssom, table, usagi
from suture.mappings.formats.shared import Notes, export_status, joined_comments
from suture.mappings.local_ids import keep_imported_ids
from suture.mappings.lookup import concept_lookup, is_bound, with_concept_names
from suture.mappings.model import PENDING, Code, Comment, Key, Rule, SiteCode, Status, every_comment
from suture.mappings.project import MappingProject
from suture.mappings.storage import write_whole
from suture.mappings.usage import CodeUsage
from suture.pipeline.definition import PipelineDefinition
from suture.readers.formats import DELIMITED, format_named
from suture.readers.text import opened, unpacked_chunks, utf8_chunks, whole_lines
from suture.vocabulary.codes import CodeRows, Row

Format = Literal["usagi", "usagi-review", "sssom", "source-to-concept-map"]
ImportFormat = Literal[Format, "ohdsi-custom-mapping", "table"]
_Outcome = Literal["taken", "unchanged", "kept", "misfit"]
_HEADERS = (
    *usagi.SOURCE,
    *usagi.SAVED,
    *usagi.TARGET,
    *sssom.COLUMNS,
    *source_to_concept_map.COLUMNS,
    *table.OHDSI.values(),
)
_WITHOUT_RELATIONSHIPS = ("usagi-review", "source-to-concept-map")


@json_keys("*", kept=lambda imported: list(map(list, imported.kept)))
class ImportedMappings(NamedTuple):
    format: ImportFormat
    codes: int
    new: int
    taken: int
    """How many codes now have the file's mappings."""
    kept: list[Key]
    """The codes whose existing decision was kept although the file disagrees with it."""
    notes: list[str]

    @property
    def words(self) -> str:
        return f"Read {counted(self.codes, 'code')} as {self.format}: {self.new:,} new, {self.taken:,} given mappings."


class Exported(NamedTuple):
    codes: int
    notes: list[str]


def import_mappings(
    project: MappingProject,
    file: str | PathLike[str],
    *,
    vocabulary: str | None = None,
    columns: Mapping[str, str] | None = None,
    overwrite: bool = False,
    renumber: bool = False,
    reading: ReadOptions | None = None,
    by: str | None = None,
) -> ImportedMappings:
    """Imports a file, whose header shows its format. With `overwrite`, it replaces decisions that are not locked.

    For any other table, `columns` names the column of each of `formats.table.ROLES`, as in {"code": "Test"}. The
    file's local concept ids are kept. One that clashes is refused, unless `renumber` lets its code have another.
    If a concept cannot go in its code's column, the code's mappings are flagged instead of approved.
    """
    skipped = Notes()
    form, codes, metadata = _read(Path(file), vocabulary, columns or {}, reading or ReadOptions(), skipped)
    if is_bound(project.folder, project.vocab):
        codes = with_concept_names(project.folder, project.vocab, codes)
    usage, by = project.usage(), user_name(by)
    with project.writing():
        spelling = spelling_of(project)
        codes = [c._replace(vocabulary=spelling.setdefault(c.vocabulary.lower(), c.vocabulary)) for c in codes]
        for (name, _), times in Counter(code.key for code in codes).most_common(1):
            if times > 1:
                what = f"it has one code in several spellings of the vocabulary {name}"
                raise InputError(Problem(what, Path(file).name, advice="Spell the vocabulary one way."))
        ids = (
            each._replace(key=Key(spelling[each.key.vocabulary.lower()], each.key.code)) for each in skipped.local_ids
        )
        renumbered = keep_imported_ids(project.folder, ids, Path(file).name, renumber=renumber)
        seen = (SiteCode(*c.key, c.label, c.domain, {} if c.rows is None else {"": c.rows}, c.imported) for c in codes)
        added = save_codes(project, seen)
        current = {code.key: code for code in project.codes(limit=None, suggestions=False).codes}
        misfits = {code.key: why for code in codes if (why := _misfit(current[code.key], code, usage))}
        merged = [
            _merged_misfit(current[code.key], code, UserAction(by, f"Not approved on import: {misfits[code.key]}."))
            if code.key in misfits
            else _merged(current[code.key], code, overwrite)
            for code in codes
        ]
        earlier = project.decided.header.get("sssom", {})
        # The earlier file's prefixes are kept, because its mappings still use them.
        curies = sssom.curies_of(earlier) | sssom.curies_of(metadata)
        header = {"sssom": earlier | metadata | {"curie_map": curies}} if metadata else {}
        project.store([code for code, _ in merged], by, "imported", **header)
    notes = skipped.sentences() + renumbered
    if misfits:
        named, why = listed([key.code for key in misfits]), next(iter(misfits.values()))
        notes.append(
            f"Codes whose mappings were not approved, because they cannot go in the code's column: {len(misfits):,} "
            f"({named}). For the first, {why}. Those that had no decision are now flagged."
        )
    if form in _WITHOUT_RELATIONSHIPS and (several := sum(len(code.approved()) > 1 for code in codes)):
        notes.append(f"Codes with several targets: {several:,}. This format cannot mark one as a value or a unit.")
    taken, kept = ([code.key for code, outcome in merged if outcome == wanted] for wanted in ("taken", "kept"))
    return ImportedMappings(form, added.codes, added.new, len(taken), kept, notes)


class _EscapedRows(CodeRows):
    def __iter__(self) -> Iterator[Row]:
        for row in super().__iter__():
            yield row._replace(cells={name: usagi.unescaped(cell) for name, cell in row.cells.items()})


@contextmanager
def _mapping_rows(file: Path, options: ReadOptions, wanted: Collection[str]) -> Iterator[tuple[CodeRows, list[str]]]:
    """Opens a file's rows, and gives the comment lines above them too. Usagi's escapes are undone.

    The ordinary table reader gets a cleaned copy with the same line numbers, so messages point to the right line.
    """
    lines = _lines(file, options)
    comments = list(takewhile(lambda line: line.startswith("#") or not line.strip(), lines))
    body = lines[len(comments) :]
    # A first line such as `#,sourceCode,...` is the header, with a column of row numbers.
    if comments and set(comments[-1].replace("\t", ",").split(",")) & set(wanted):
        body.insert(0, comments.pop())
    ordinary = usagi.as_ordinary_csv(body) if options.delimiter in (None, ",") else None
    if not (body and (comments or ordinary)):
        yield CodeRows(file, options, wanted), comments
        return
    with TemporaryDirectory(prefix="suture-") as folder:
        copy = Path(folder) / (file.stem if file.suffix.lower() == ".gz" else file.name)
        copy.write_text("\n".join([*[""] * len(comments), *(ordinary or body), ""]), "utf-8", newline="")
        in_utf8 = replace(options, encoding="utf-8")
        yield (_EscapedRows if ordinary else CodeRows)(copy, in_utf8, wanted), comments


def _lines(file: Path, options: ReadOptions) -> list[str]:
    if format_named(file.name) not in (None, DELIMITED) or not file.is_file():
        return []
    with opened(file) as content:
        chunks = utf8_chunks(unpacked_chunks(content, file.name, limits.MEBIBYTE), file.name, options)
        return b"".join(whole_lines(chunks, file.name)).decode().split("\n")[:-1]


def _read(
    file: Path, vocabulary: str | None, columns: Mapping[str, str], reading: ReadOptions, notes: Notes
) -> tuple[ImportFormat, list[Code], sssom.Metadata]:
    vocabulary = vocabulary and vocabulary.strip()
    if columns:
        table.check_roles(columns)
    with _mapping_rows(file, reading, [*columns.values()] or _HEADERS) as (rows, comments):
        if columns or table.is_ohdsi(rows):
            named = columns or {role: name for role, name in table.OHDSI.items() if rows.has(name)}
            rows.require(*named.values())
            if not (vocabulary or "vocabulary" in named):
                raise unnamed_vocabulary(rows.origin)
            return "table" if columns else "ohdsi-custom-mapping", table.read(rows, named, vocabulary, notes), {}
        if rows.has("subject_id", "predicate_id"):
            metadata = sssom.read_metadata(comments, file)
            return "sssom", sssom.read(rows, metadata, vocabulary, notes), sssom.about_the_set(metadata)
        is_usagi = rows.has("mappingStatus", "matchScore", "sourceFrequency")
        if not (is_usagi or (rows.has("source_code") and rows.has("target_concept_id"))):
            what = "its header is not that of a Usagi file, an SSSOM file, a source_to_concept_map or OHDSI's layout"
            advice = (
                "Name its columns with --column code=NAME --column target=NAME. For a plain list of codes, use "
                "`suture concepts add`."
            )
            raise InputError(Problem(what, rows.origin, advice=advice))
        if not vocabulary and (is_usagi or not rows.has("source_vocabulary_id")):
            raise unnamed_vocabulary(rows.origin)
        if vocabulary and is_usagi:
            return "usagi" if rows.has("conceptId") else "usagi-review", usagi.read(rows, vocabulary, notes), {}
        return "source-to-concept-map", source_to_concept_map.read(rows, vocabulary, notes), {}


def _misfit(current: Code, incoming: Code, usage: CodeUsage) -> str | None:
    after = current._replace(mappings=incoming.mappings)
    return misfit(after, usage.column(after), [mapping.target for mapping in after.mappings])


def _merged_misfit(current: Code, incoming: Code, action: UserAction) -> tuple[Code, _Outcome]:
    """Flags all of the file's targets, since half of a mapping may mean something else. They replace no decision."""
    if _is_decided(current):
        return current, "misfit"
    return _merged(current, action.flag_approved(incoming), overwrite=False)


def _merged(current: Code, incoming: Code, overwrite: bool) -> tuple[Code, _Outcome]:
    current = _with_comments(current, incoming.comments)
    if _agrees(current, incoming):
        return _with_comments(current, every_comment((), incoming.mappings)), "unchanged"
    if not incoming.mappings or (_is_decided(current) and not _is_decided(incoming)):
        return current, "unchanged"
    if any(mapping.is_locked for mapping in current.mappings) or (_is_decided(current) and not overwrite):
        return current, "kept"
    return _with_comments(current._replace(mappings=incoming.mappings), every_comment((), current.mappings)), "taken"


def _with_comments(code: Code, comments: Iterable[Comment]) -> Code:
    """Adds those that the code lacks. An export joins a code's comments, so they may come back as one."""
    known = set(joined_comments(code.mappings, code.comments).split("; "))
    return code._replace(comments=(*code.comments, *(c for c in comments if not known.issuperset(c.text.split("; ")))))


def _is_decided(code: Code) -> bool:
    return any(mapping.standing not in PENDING for mapping in code.mappings)


def _agrees(current: Code, incoming: Code) -> bool:
    """Whether the file adds nothing new, allowing for the details that an export to its format would have lost."""
    alike: dict[Status, Status] = {"suggested": "unchecked", "rejected": "flagged"}
    ours, theirs = (
        {(m.target, alike.get(status := export_status(m, "any"), status)) for m in code.mappings}
        for code in (current, incoming)
    )
    approved = [{m.concept_id for m in code.approved() if m.relationship == "Maps to"} for code in (current, incoming)]
    return theirs <= ours and approved[0] == approved[1]


def export_mappings(
    project: MappingProject,
    file: str | PathLike[str],
    form: Format,
    *,
    statuses: Collection[Status] = (),
    rule: Rule = "any",
    vocabulary: str | None = None,
    overwrite: bool = False,
) -> Exported:
    """Exports the codes with these `statuses`, or all. By default a source_to_concept_map has only approved targets."""
    if Path(file).exists() and not overwrite:
        raise OutputError(Problem("it exists", str(file), advice="Choose another name, or give --overwrite."))
    codes = project.codes(vocabulary=vocabulary, limit=None, suggestions=form.startswith("usagi")).codes
    if statuses:
        codes = [_only(code, statuses, rule) for code in codes]
        codes = [code for code in codes if code.mappings or (code.status in PENDING and code.status in statuses)]
    if form.startswith("usagi") and len(names := sorted({code.vocabulary for code in codes})) > 1:
        advice = f"Export one at a time with --source-vocabulary: {listed(names)}."
        raise OutputError(Problem("a Usagi file can hold only one source vocabulary", advice=advice))
    notes = []
    extras = sum(m.relationship != "Maps to" for code in codes for m in code.approved(rule))
    if form in _WITHOUT_RELATIONSHIPS and extras:
        notes.append(f"Values and units left out, which this format would turn into targets of their own: {extras:,}.")
    if form == "source-to-concept-map" and not statuses:
        codes = [_only(code, ("approved", "invalid"), rule) for code in codes]
    codes = [code for code in codes if code.mappings or form != "sssom"]
    write_whole(Path(file), _text(project, codes, form, rule).encode())
    return Exported(len(codes), notes)


def _only(code: Code, statuses: Collection[Status], rule: Rule) -> Code:
    return code._replace(mappings=tuple(m for m in code.mappings if export_status(m, rule) in statuses))


def _text(project: MappingProject, codes: list[Code], form: Format, rule: Rule) -> str:
    if form == "usagi":
        return usagi.write(codes, rule)
    if form == "usagi-review":
        with concept_lookup(project.folder, project.vocab, "concept_ancestor") as vocabulary:
            return usagi.write_review(codes, rule, vocabulary)
    if form == "sssom":
        name = PipelineDefinition(project.folder).file.name
        return sssom.write(codes, rule, project.decided.header.get("sssom", {}), name)
    if any(mapping.concept_id and not mapping.vocabulary_id for code in codes for mapping in code.mappings):
        codes = with_concept_names(project.folder, project.vocab, codes)
    return source_to_concept_map.write(codes)
