"""Imports a model, calls it, and reports its result or its failure."""

from __future__ import annotations

import faulthandler
import importlib
import importlib.machinery
import json
import sys
import traceback
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import Refusal
from .inputs import akumen_api, argument
from .outputs import write_outputs


class Uncached(importlib.machinery.SourceFileLoader):
    """Loads the pipeline's modules without Python's cache, which can miss an edit made within the same second."""

    def get_code(self, fullname: str) -> types.CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)


def import_from(folder: Path) -> None:
    def finder(path: str) -> Any:
        if not Path(path).is_relative_to(folder) or {"site-packages", "lib"} & set(
            Path(path).parts[len(folder.parts) :]
        ):
            raise ImportError
        compiled = (importlib.machinery.ExtensionFileLoader, importlib.machinery.EXTENSION_SUFFIXES)
        return importlib.machinery.FileFinder(path, compiled, (Uncached, [".py"]))

    sys.path_hooks.insert(0, finder)
    sys.path[0] = str(folder)


def run(request: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    file, labels = Path(request["file"]), request["labels"]
    import_from(file.parent)
    sys.argv = [str(file)]
    sys.modules["akumen_api"] = akumen_api(request["views"], labels, folder)
    if request["uses_petl"]:
        # By default, petl silently turns a failed conversion into a null.
        importlib.import_module("petl.config").failonerror = True  # type: ignore[attr-defined]
    module = types.ModuleType("suture_model" if file.stem in sys.modules else file.stem)
    module.__file__, sys.modules[module.__name__] = str(file), module
    exec(compile(request["text"], str(file), "exec", dont_inherit=True), vars(module))
    arguments = {name: argument(spec, labels, folder) for name, spec in request["inputs"].items()}
    return write_outputs(getattr(module, request["function"])(**arguments), request["outputs"], folder)


def class_name(error: BaseException, model: str) -> str:
    """The error's class name. A class made at run time could be named after patient data, so its base's is used."""
    for kind in type(error).__mro__:
        if kind.__name__ in model or hasattr(sys.modules.get(kind.__module__), kind.__name__):
            break
    return kind.__name__


def failure(error: BaseException, model: str) -> dict[str, Any]:
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    kind, advice = class_name(error, model), None
    what, private = f"the model raised {kind}", f"{kind}: {error}" if str(error) else None
    if isinstance(error, Refusal):
        (what, advice), private = error.args, str(error.__cause__ or "") or None
    elif isinstance(error, ModuleNotFoundError) and error.name:
        what, private = f"{kind}: No module named '{error.name}'", None
        advice = "List its package in the model's `dependencies`, then run `suture pipeline prepare`."
    return {"failure": {"what": what, "advice": advice, "private": private, "places": places}}


def main(folder: Path) -> None:
    request = json.loads((folder / "request.json").read_text("utf-8"))
    with (folder / "stack.txt").open("w") as stack:
        faulthandler.enable(stack)
        if request["timeout"]:
            faulthandler.dump_traceback_later(request["timeout"], file=stack, exit=True)
        try:
            answer = run(request, folder)
        except BaseException as error:
            answer = failure(error, request["text"])
        faulthandler.cancel_dump_traceback_later()
        faulthandler.disable()
    (folder / "answer.json").write_text(json.dumps(answer), "utf-8")
