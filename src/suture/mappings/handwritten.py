"""Finds the mappings that a site loads without the mapping project, and changes their targets in its SQL scripts."""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sqlglot import Dialect, ErrorLevel, exp
from sqlglot.tokenizer_core import Token, TokenType

from suture.core.cdm import load_cdm
from suture.core.schema import TableName
from suture.mappings.counting import RunCounts, SiteMapping
from suture.mappings.lookup import cdm_table, may_have
from suture.mappings.model import Key, LocalId
from suture.mappings.project_files import ProjectFiles
from suture.mappings.script_rows import row_with
from suture.mappings.storage import IDS_FILE, LineFile, write_whole
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.viewing import ReadBindings, viewing
from suture.steps.site_mappings import MAPPING_TABLES, loads_mappings
from suture.vocabulary.model import Concept

_MAP_FIELDS = ("source_vocabulary_id", "source_code", "target_concept_id", "invalid_reason")


def loaded_by_hand(project: ProjectFiles, run: RunCounts) -> set[SiteMapping]:
    """Returns the mappings that the last run applied or the target holds, other than those that the project loaded."""
    ids = LineFile(project.folder, IDS_FILE, LocalId)
    ids.refresh()
    # Whatever the project's codes were loaded with is the project's, even a target that it has since lost.
    decided = project.decided.records
    in_project = {(key.vocabulary.lower(), key.code) for key in ids.records if key in decided and decided[key].mappings}
    scripts, found = MappingScripts(PipelineDefinition(project.folder)), dict[object, SiteMapping]()
    for each in (*sorted(run.site_mappings), *_published(project.folder)):
        code = each.key.vocabulary.lower(), each.key.code
        if scripts.place(each) or not (code in in_project or scripts.was_replaced(each)):
            found.setdefault((code, each.relationship, each.concept_id), each)
    return set(found.values())


def _published(folder: Path) -> Iterator[SiteMapping]:
    name = TableName("target", "source_to_concept_map")
    with ReadBindings.at(folder, {}) as bound:
        if not may_have(bound, name):
            return
        with viewing(bound, [name], cdm=load_cdm("5.4")) as view:
            table = cdm_table(view, name)
            if table and all(field in table.stored for field in _MAP_FIELDS):
                values = ", ".join(map(table.value, _MAP_FIELDS))
                for vocabulary, code, target, invalid in view.engine.fetch(f"SELECT {values} FROM {table.relation} t"):
                    if vocabulary and code and target and not invalid:
                        yield SiteMapping(Key(vocabulary, code), "Maps to", target)


class _Number(NamedTuple):
    file: str
    token: Token


class MappingScripts:
    """The site's SQL scripts that write mappings. A mapping is found there if its code and target share a line."""

    def __init__(self, pipeline: PipelineDefinition) -> None:
        self._pipeline, self._texts = pipeline, dict[str, str]()
        self._numbers_beside: dict[str, list[_Number]] = defaultdict(list)
        self._edits: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)
        """For each file, the text to put between two positions, both included."""
        self._dialect = Dialect.get_or_raise(pipeline.project.sql.name)
        self._numbers_in = cache(self._parsed_numbers)
        for step, footprint in pipeline.steps:
            writes_mappings = footprint.writes.keys() & set(MAPPING_TABLES)
            if (
                step.is_sql_script
                and writes_mappings
                and not loads_mappings(step)
                and step.main_file not in self._texts
            ):
                # A script in another encoding could not be written back unchanged, so it is left to its author.
                with suppress(UnicodeDecodeError):
                    self._read(step.main_file)

    def _read(self, file: str) -> None:
        text = self._texts[file] = self._pipeline.project.path(file).read_bytes().decode("utf-8-sig")
        lines: dict[int, list[Token]] = defaultdict(list)
        for token in self._dialect.tokenize(text):
            lines[token.line].append(token)
        for tokens in lines.values():
            numbers = [_Number(file, token) for token in tokens if token.token_type == TokenType.NUMBER]
            for code in {token.text for token in tokens if token.token_type == TokenType.STRING}:
                self._numbers_beside[code] += numbers

    def _target(self, mapping: SiteMapping) -> _Number | None:
        """Returns where the mapping's target is written, if there is exactly one such place."""
        beside = self._numbers_beside.get(mapping.key.code, ())
        found = [number for number in beside if number.token.text == str(mapping.concept_id)]
        return found[0] if len(found) == 1 else None

    def place(self, mapping: SiteMapping) -> str | None:
        number = self._target(mapping)
        return f"{number.file}, line {number.token.line}" if number else None

    def was_replaced(self, mapping: SiteMapping) -> bool:
        """Whether `change_target` has replaced the target since it was loaded, going by the comment that it leaves."""
        comments = (text for number in self._numbers_beside.get(mapping.key.code, ()) for text in number.token.comments)
        return any(str(mapping.concept_id) in comment.split() for comment in comments)

    def change_target(self, mapping: SiteMapping, concept: Concept | None, history: str) -> None:
        """Plans to put the new id in place of the old one, followed by `history` as a comment. `save` does it."""
        number = self._target(mapping)
        assert number
        comment = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)", " ", " ".join(history.split()))
        concept_id, vocabulary = (concept.concept_id, concept.vocabulary_id) if concept else (0, "None")
        self._edits[number.file][number.token.start, number.token.end] = f"{concept_id} /* {comment} */"
        self._change_vocabulary(number, concept_id, vocabulary)

    def _change_vocabulary(self, number: _Number, concept_id: int, vocabulary: str) -> None:
        """Corrects the row's `target_vocabulary_id`, if the script spells it out. Other rows that share it keep it."""
        literal = self._numbers_in(number.file).get(number.token.start)
        if not (row := literal and row_with(literal)) or row.vocabulary.name == vocabulary:
            return
        edits, place = self._edits[number.file], (row.vocabulary.meta["start"], row.vocabulary.meta["end"])
        new = exp.Literal.string(vocabulary).sql(self._dialect)
        if row.shared_by is None:
            edits[place] = new
            return
        old = edits.get(place) or row.vocabulary.sql(self._dialect, comments=False)
        branch = f"WHEN {row.shared_by.sql(self._dialect, comments=False)} = {concept_id} THEN {new} "
        if branch not in old:
            edits[place] = (
                f"CASE {branch}{old.removeprefix('CASE ')}" if place in edits else f"CASE {branch}ELSE {old} END"
            )

    def _parsed_numbers(self, file: str) -> dict[int, exp.Literal]:
        """Returns a script's numbers by their positions in its text."""
        trees = self._dialect.parse(self._texts[file], error_level=ErrorLevel.IGNORE)
        literals = (literal for tree in trees if tree for literal in tree.find_all(exp.Literal))
        return {literal.meta["start"]: literal for literal in literals if literal.is_number and "start" in literal.meta}

    def save(self) -> None:
        for file, edits in self._edits.items():
            path, text = self._pipeline.project.path(file).resolve(), self._texts[file]
            for start, end in sorted(edits, reverse=True):
                text = text[:start] + edits[start, end] + text[end + 1 :]
            mark = codecs.BOM_UTF8 if path.read_bytes().startswith(codecs.BOM_UTF8) else b""
            write_whole(path, mark + text.encode())
