"""A YAML file checked against a model, with each problem on its line."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from suture import limits
from suture.errors import PipelineError, Problem, did_you_mean
from suture.files.text import read_text

Model = TypeVar("Model", bound=BaseModel)
Place = Sequence[str | int]

_EXPECTED = {"model_type": "keys and values", "dict_type": "keys and values", "mapping_type": "keys and values"}
_CELL_LISTS = ("recode", "unknown_values", "true_values", "false_values")


class YamlFile:
    def __init__(self, path: Path) -> None:
        self.name = path.name
        yaml = YAML(typ="safe", pure=True)
        yaml.max_depth = limits.RULES_NESTING
        try:
            self._root: Node | None = yaml.compose(read_text(path, limits.PIPELINE_BYTES))
            self._check_size()
            _keep_spellings(self._root)
            self.data: Any = self._root and yaml.constructor.construct_document(self._root)
        except (YAMLError, ValueError, TypeError) as error:
            mark = getattr(error, "problem_mark", None)
            # The parser quotes values, and a bindings file holds passwords.
            reason = re.sub(
                r" with value .*", "", getattr(error, "problem", None) or "a value is malformed", flags=re.DOTALL
            )
            advice = "Check the indentation, and put quotes around values that hold : or #."
            raise PipelineError(
                Problem(f"this is not valid YAML ({reason})", self.name, mark and mark.line + 1, advice=advice)
            ) from None

    def _check_size(self) -> None:
        """Aliases can make a few lines stand for billions of values."""
        waiting, seen = [self._root], 0
        while waiting:
            node, seen = waiting.pop(), seen + 1
            if seen > limits.PIPELINE_NODES:
                raise PipelineError(
                    Problem(f"it stands for more than the limit of {limits.PIPELINE_NODES:,} values", self.name)
                )
            if isinstance(node, MappingNode | SequenceNode):
                waiting += [value for _, value in node.value] if isinstance(node, MappingNode) else node.value

    def _follow(self, place: Place) -> Iterator[tuple[str | int, Node]]:
        """The parts of a place that are in the file, each with the node that starts it."""
        node = self._root
        for position, part in enumerate(place):
            if isinstance(node, SequenceNode) and isinstance(part, int) and part < len(node.value):
                node = node.value[part]
                yield part, node
            elif isinstance(node, MappingNode):
                # Pydantic puts a step's kind before the place within the step.
                is_tag = position and isinstance(place[position - 1], int) and position < len(place) - 1
                for key, value in () if is_tag else node.value:
                    if key.value == str(part):
                        node = value
                        yield part, key
                        break

    def line(self, *place: str | int) -> int | None:
        return next((int(node.start_mark.line) + 1 for _, node in reversed(list(self._follow(place)))), None)

    def checked(self, model: type[Model]) -> Model:
        try:
            return model.model_validate({} if self.data is None else self.data)
        except ValidationError as error:
            problems: dict[tuple[int | None, str | None, bool], Problem] = {}
            for found in error.errors(include_input=False):
                problem = self._problem(found, model)
                is_about_a_key = found["type"] in ("missing", "extra_forbidden")
                problems.setdefault((problem.line, problem.what if is_about_a_key else problem.place, True), problem)
            raise PipelineError(*sorted(problems.values(), key=lambda problem: problem.line or 0)) from None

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
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part, _ in self._follow(place))
        return Problem(what, self.name, self.line(*place), path.removeprefix(".") or None, advice)


def _models(annotation: object) -> set[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {annotation}
    return set().union(*map(_models, get_args(annotation)))


def _keys(model: type[BaseModel], place: Place) -> set[str]:
    """The keys that are known at a place. Its indexes and users' own names lead to no other model."""
    models = {model}
    for before, part in pairwise((None, *place)):
        if isinstance(before, int) and (tagged := {m for m in models if getattr(m, "kind", None) == part}):
            models = tagged
            continue
        fields = (field for m in models for name, field in m.model_fields.items() if part == (field.alias or name))
        models = set().union(*(_models(field.annotation) for field in fields)) or models
    return {field.alias or name for m in models for name, field in m.model_fields.items()}


def _keep_spellings(node: Node | None, *, are_cells: bool = False) -> None:
    """Values that stand for cells are text as written: YAML would make 7 of the code 007, and 1.1 of 1.10."""
    if isinstance(node, MappingNode):
        for key, value in node.value:
            _keep_spellings(key, are_cells=are_cells)
            _keep_spellings(value, are_cells=are_cells or key.value in _CELL_LISTS)
    elif isinstance(node, SequenceNode):
        for item in node.value:
            _keep_spellings(item, are_cells=are_cells)
    elif isinstance(node, ScalarNode) and are_cells and node.value not in ("", "~", "null", "<<"):
        node.tag = "tag:yaml.org,2002:str"
