"""How a kind of step describes its form, from which the workbench draws the dialog that adds or edits it."""

import ast
import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from textwrap import dedent
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel


class Question(NamedTuple):
    place: str
    """Where the answer goes in the step's settings, as keys joined by dots."""
    label: str
    answer: Literal["text", "list", "source table", "source column", "target table", "choice", "choices"] = "text"
    """A list is typed with commas. A source column is one of the source table that the form asks for."""
    choices: Sequence[str] | Mapping[str, str] = ()
    """The values to choose from, each with the words to show for it if they are a mapping."""
    default: str | Sequence[str] | None = None
    hint: str | None = None
    is_required: bool = True

    def __hash__(self) -> int:
        """Lets answers be keyed by their questions, whose choices may be a list or a mapping."""
        return hash(self.place)

    def setting(self, answer: Any) -> Any:
        """Returns the value that pipeline.yaml is to have for an answer."""
        if self.answer == "list":
            return [item.strip() for item in answer.split(",") if item.strip()]
        return self._role + answer.removeprefix(self._role) if self._role else answer

    def answer_for(self, setting: Any) -> str | list[str] | None:
        """Returns the answer that gives a value in pipeline.yaml, or None if the form cannot express that value."""
        if self.answer in ("list", "choices"):
            items = [setting] if isinstance(setting, str) else setting
            if not isinstance(items, list | tuple) or not all(isinstance(i, str) and "," not in i for i in items):
                return None
            return ", ".join(items) if self.answer == "list" else list(items)
        is_one_line = isinstance(setting, str) and "\n" not in setting
        return setting.removeprefix(self._role).strip() if is_one_line and setting.startswith(self._role) else None

    @property
    def _role(self) -> str:
        return {"source table": "source.", "target table": "target."}.get(self.answer, "")


def source_table(place: str) -> Question:
    return Question(place, "From the source's table", "source table")


def target_table(place: str) -> Question:
    return Question(place, "Into the target's table", "target table")


class Form(NamedTuple):
    title: str
    about: str
    questions: Sequence[Question] = ()
    file: str | None = None
    """The path of the file that a new step starts with, if any. `{name}` stands for the step's name."""
    file_text: str = ""

    def settings(self, kind: str, name: str, answers: Mapping[str, Any]) -> dict[str, Any]:
        """The new step as pipeline.yaml is to have it. `answers` is keyed by each question's place."""
        step: dict[str, Any] = {"name": name, kind: self.file.format(name=name) if self.file else {}}
        for question in self.questions:
            if answers.get(question.place):
                inner, (*parents, key) = step, question.place.split(".")
                for parent in parents:
                    inner = inner.setdefault(parent, {})
                inner[key] = question.setting(answers[question.place])
        return step


def required_questions(model: type[BaseModel], prefix: str = "") -> Iterator[Question]:
    """A question for each required field. By convention, `from` is a source table and `into` a target table."""
    for name, setting in model.model_fields.items():
        key, shape = setting.alias or name, setting.annotation
        place, label = prefix + key, key.replace("_", " ").capitalize()
        if not setting.is_required() or place == "name":
            continue
        if isinstance(shape, type) and issubclass(shape, BaseModel):
            yield from required_questions(shape, f"{place}.")
        elif key in ("from", "into"):
            yield source_table(place) if key == "from" else target_table(place)
        elif get_origin(shape) is Literal:
            yield Question(place, label, "choice", get_args(shape))
        else:
            is_list = get_origin(shape) in (list, tuple, Sequence)
            yield Question(place, label, "list" if is_list else "text", hint=help_for(model, name))


def help_for(model: type[BaseModel], field: str) -> str | None:
    """Returns a field's docstring. Pydantic can read these too, but would do so at the start of every command."""
    owner = next(base for base in model.__mro__ if field in inspect.get_annotations(base))
    return model.model_fields[field].description or _field_docstrings(owner).get(field)


@cache
def _field_docstrings(model: type) -> dict[str, str]:
    try:
        definition: Any = ast.parse(dedent(inspect.getsource(model))).body[0]
    except OSError:
        # A class that was typed at a prompt has no source.
        return {}
    return {
        ast.unparse(field.target): inspect.cleandoc(str(after.value.value))
        for field, after in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant)
    }
