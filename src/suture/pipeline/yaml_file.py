"""Reads a YAML file, such as pipeline.yaml or suture.local.yaml, and gives each problem its line number."""

import re
import unicodedata
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from suture.core import limits
from suture.core.errors import PipelineError, Problem, did_you_mean
from suture.core.urls import is_url, one_binding
from suture.pipeline.folder import BINDINGS_FILE
from suture.readers.text import read_text
from suture.steps.base import Settings

Model = TypeVar("Model", bound=BaseModel)
Place = Sequence[str | int]

_EXPECTED = {"model_type": "keys and values", "dict_type": "keys and values", "mapping_type": "keys and values"}
_TEXT = "tag:yaml.org,2002:str"
_WRONG_KIND = ("literal_error", "int_type", "float_type", "bool_type", "date_type")
# Web pages and word processors put these where a space seems to be, or where nothing does.
_ODD_SPACE = "[\u00a0\u00ad\u2000-\u200d\u202f\u205f\u2060\u3000\ufeff]"
_ODD_LAYOUT = re.compile(
    rf"^[^#\n]*?(?:(?:^|[:,\[{{-]) *({_ODD_SPACE}|\t)|({_ODD_SPACE}) *(?:[:#,\]}}]|\r?$))", re.MULTILINE
)
_CELL_LISTS = ("recode", "unknown_values", "true_values", "false_values")


class YamlFile:
    def __init__(self, path: Path, *, all_text: bool = False, text: str | None = None) -> None:
        """With `all_text`, every value but null stays the text that was written. `text` stands in for the file."""
        self.name = path.name
        yaml = YAML(typ="safe", pure=True)
        yaml.max_depth = limits.RULES_NESTING
        self._text = read_text(path, limits.PIPELINE_BYTES) if text is None else text
        try:
            self._root: Node | None = yaml.compose(self._text)
            self._check_size()
            _keep_spellings(self._root, are_cells=all_text)
            for _, _, values in self._follow(["ohdsi"]):
                _keep_spellings(values, are_cells=True)
            self._check_dates(yaml)
            self.data: Any = self._root and yaml.constructor.construct_document(self._root)
        except (YAMLError, ValueError, TypeError) as error:
            mark = getattr(error, "problem_mark", None)
            # Remove the value that the parser quotes, since it may be a password in suture.local.yaml.
            reason = re.sub(
                r" with value .*", "", getattr(error, "problem", None) or "a value is malformed", flags=re.DOTALL
            )
            advice = "Check the indentation, and put quotes around values that hold : or #."
            invalid = Problem(f"this is not valid YAML ({reason})", self.name, mark and mark.line + 1, advice=advice)
            raise PipelineError(*self._odd_spaces(range((invalid.line or 0) + 1)), invalid) from None

    def _odd_spaces(self, lines: Container[int | None]) -> list[Problem]:
        """Reports the first character on these lines that looks like a space but that YAML reads as text."""
        for found in _ODD_LAYOUT.finditer(self._text):
            if (line := self._text.count("\n", 0, found.start()) + 1) in lines:
                what = f"this line has {_character(found[1] or found[2])}, which YAML does not read as a space"
                advice = "Replace each with an ordinary space. They often come with pasted text."
                return [Problem(what, self.name, line, advice=advice)]
        return []

    def _check_dates(self, yaml: YAML) -> None:
        for node in self._values():
            try:
                if node.tag == "tag:yaml.org,2002:timestamp":
                    yaml.constructor.construct_yaml_timestamp(node)
            except ValueError:
                advice = "Write a date as YYYY-MM-DD, or put quotes around text."
                line = node.start_mark.line + 1
                raise PipelineError(Problem("there is no such date", self.name, line, advice=advice)) from None

    def _values(self) -> Iterator[Node]:
        waiting = [self._root] if self._root else []
        while waiting:
            yield (node := waiting.pop())
            if isinstance(node, MappingNode | SequenceNode):
                waiting += [value for _, value in node.value] if isinstance(node, MappingNode) else node.value

    def _check_size(self) -> None:
        """Refuses too many values, since aliases can expand a few lines into billions."""
        for seen, _ in enumerate(self._values(), 1):
            if seen > limits.PIPELINE_NODES:
                raise PipelineError(
                    Problem(
                        f"with its aliases expanded, it has more than the limit of {limits.PIPELINE_NODES:,} values",
                        self.name,
                    )
                )

    def _follow(self, place: Place) -> Iterator[tuple[str | int, Node, Node]]:
        """Follows a path of keys and indexes as far as it exists, yielding each with its key node and value node."""
        node = self._root
        for position, part in enumerate(place):
            if isinstance(node, SequenceNode) and isinstance(part, int) and part < len(node.value):
                node = node.value[part]
                yield part, node, node
            elif isinstance(node, MappingNode):
                # Pydantic puts a step's kind before the place within the step.
                is_tag = position == 2 and place[0] == "steps" and position < len(place) - 1
                # Keys that `<<` merged in come first, and a mapping's own override them.
                for key, value in () if is_tag else reversed(node.value):
                    if key.value == str(part):
                        node = value
                        yield part, key, value
                        break

    def line(self, *place: str | int) -> int | None:
        """Returns the line of this path. For a value from an anchor, that is the line which uses the anchor."""
        lines = [int(start.start_mark.line) + 1 for _, start, _ in self._follow(place)]
        return max(lines, default=None)

    def checked(self, model: type[Model]) -> Model:
        try:
            return model.model_validate({} if self.data is None else self.data)
        except ValidationError as error:
            problems: dict[tuple[int | None, str | None], Problem] = {}
            for found in error.errors(include_input=False):
                problem = self._problem(found, model)
                is_about_a_key = found["type"] in ("missing", "extra_forbidden")
                problems.setdefault((problem.line, problem.what if is_about_a_key else problem.place), problem)
            in_order = sorted(problems.values(), key=lambda problem: problem.line or 0)
            raise PipelineError(*self._odd_spaces({p.line for p in in_order}), *in_order) from None

    def _problem(self, error: Mapping[str, Any], model: type[BaseModel]) -> Problem:
        place, advice = error["loc"], None
        if error["type"] == "missing":
            what = f"the key '{place[-1]}' is missing"
        elif error["type"] == "extra_forbidden":
            what, advice = f"the key '{place[-1]}' is unknown", did_you_mean(str(place[-1]), _keys(model, place[:-1]))
        elif error["type"] in _EXPECTED:
            what = f"this should be {_EXPECTED[error['type']]}"
        else:
            what = re.sub("^Input ", "this ", error["msg"].removeprefix("Value error, "))
        parts = list(self._follow(place))
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part, _, _ in parts)
        # A malformed value is fixed where it is written, even if that is in an anchor.
        line = int(parts[-1][1].start_mark.line) + 1 if parts else None
        advice = advice or (_about_quotes(error["type"], parts[-1][2]) if parts else None)
        return Problem(what, self.name, line, path.removeprefix(".") or None, advice)


def _about_quotes(error: str, node: Node) -> str | None:
    if not isinstance(node, ScalarNode):
        return None
    is_text = YAML(typ="safe", pure=True).resolver.resolve(ScalarNode, node.value, (True, False)) == _TEXT
    if node.style in ("'", '"') and error in _WRONG_KIND and not is_text:
        return "Remove the quotes, which make it text."
    if error == "string_type" and node.value and not is_text:
        return "Put quotes around it, since YAML does not read it as text."
    if node.value.startswith(tuple("\u2018\u2019\u201c\u201d")):
        return "Remove the curly quotes, which YAML takes for part of the value."
    return None


def _character(character: str) -> str:
    return "a tab" if character == "\t" else f"a {unicodedata.name(character).lower()} (U+{ord(character):04X})"


def with_odd_spaces_named(problem: Problem) -> Problem:
    """Points out an invisible character in a name, since the name looks right on the screen without this."""
    found = re.search(_ODD_SPACE, f"{problem.what}{problem.file}")
    note = found and f"The name has {_character(found[0])}, which often comes with pasted text."
    return problem._replace(advice=" ".join(filter(None, [note, problem.advice]))) if note else problem


def _models(annotation: object) -> set[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {annotation}
    return set().union(*map(_models, get_args(annotation)))


def _keys(model: type[BaseModel], place: Place) -> set[str]:
    """Returns the keys that the model allows at this path, to suggest one in place of a misspelt key."""
    models = {model}
    for before, part in pairwise((None, *place)):
        if isinstance(before, int) and (tagged := {m for m in models if getattr(m, "kind", None) == part}):
            models = tagged
            continue
        fields = (field for m in models for name, field in m.model_fields.items() if part == (field.alias or name))
        models = set().union(*(_models(field.annotation) for field in fields)) or models
    return {field.alias or name for m in models for name, field in m.model_fields.items()}


def _keep_spellings(node: Node | None, *, are_cells: bool = False) -> None:
    """Keeps values that are compared with cells as text. YAML would turn the code 007 into 7, and 1.10 into 1.1."""
    if isinstance(node, MappingNode):
        for key, value in node.value:
            _keep_spellings(key, are_cells=are_cells)
            _keep_spellings(value, are_cells=are_cells or key.value in _CELL_LISTS)
    elif isinstance(node, SequenceNode):
        for item in node.value:
            _keep_spellings(item, are_cells=are_cells)
    elif isinstance(node, ScalarNode) and are_cells and node.value not in ("", "~", "null", "<<"):
        node.tag = _TEXT


class LocalFile(Settings):
    source: str | list[str] | None = None
    target: str | None = None
    vocab: str | None = None
    spark: str | None = None
    openlineage: str | None = None


def read_local_file(path: Path) -> dict[str, str]:
    try:
        written = YamlFile(path).checked(LocalFile).model_dump(exclude_none=True)
        return {key: one_binding(places) for key, places in written.items()}
    except PipelineError as error:
        # The usual message would quote a misplaced URL, including its password.
        unquoted = Problem("a URL is out of place", BINDINGS_FILE, advice="Write `target: URL`, with the space.")
        problems = (
            unquoted._replace(line=p.line) if is_url(p.place or "") or is_url(p.what) else p for p in error.problems
        )
        raise PipelineError(*problems) from None
