"""Finds the mappings that a site loads without the mapping project, and changes their targets in its SQL scripts."""

import codecs
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sqlglot import Dialect
from sqlglot.tokenizer_core import Token, TokenType

from suture.core.cdm import load_cdm
from suture.core.schema import TableName
from suture.mappings.counting import RunCounts, SiteMapping
from suture.mappings.lookup import cdm_table, may_have
from suture.mappings.model import Key, LocalId
from suture.mappings.project_files import ProjectFiles
from suture.mappings.storage import IDS_FILE, LineFile, write_whole
from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.viewing import ReadBindings, viewing
from suture.steps.site_mappings import MAPPING_TABLES, loads_mappings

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
        self._edits: dict[str, dict[Token, str]] = defaultdict(dict)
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
        for token in Dialect.get_or_raise(self._pipeline.project.sql.name).tokenize(text):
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

    def change_target(self, mapping: SiteMapping, concept_id: int, history: str) -> None:
        """Plans to put the new id in place of the old one, followed by `history` as a comment. `save` does it."""
        number = self._target(mapping)
        assert number
        comment = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)", " ", " ".join(history.split()))
        self._edits[number.file][number.token] = f"{concept_id} /* {comment} */"

    def save(self) -> None:
        for file, edits in self._edits.items():
            path, text = self._pipeline.project.path(file).resolve(), self._texts[file]
            for token in sorted(edits, key=lambda token: token.start, reverse=True):
                text = text[: token.start] + edits[token] + text[token.end + 1 :]
            mark = codecs.BOM_UTF8 if path.read_bytes().startswith(codecs.BOM_UTF8) else b""
            write_whole(path, mark + text.encode())
