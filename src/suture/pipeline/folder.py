"""Names the files in a pipeline's folder, and writes the .gitignore that keeps a site's data out of git."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from suture.backends.registry import DATABASE_EXTENSIONS
from suture.core.errors import PipelineError, Problem
from suture.core.files import IGNORE_FILE, PRIVATE, add_ignore_rules, rule_for
from suture.readers.formats import data_extensions

PIPELINE_FILE = "pipeline.yaml"
BINDINGS_FILE = "suture.local.yaml"
KEY_FILE = "exclusion.key"
"""The secret without which the target does not show who has been excluded."""
LEDGER_FOLDER = "ledger"
"""Each step's lists of rejected rows and unmapped values. They are not in the run records, which hold no values."""
LEDGER_RULE = f"/{LEDGER_FOLDER}/*/"
"""The .gitignore rule for those lists."""
TESTS_FOLDER = "tests"
_DATABASES = (*(extension.removeprefix(".") for extension in DATABASE_EXTENSIONS), "wal")
_HEADING = "# What belongs to this site, and all data, stays out of git."
_BEGIN, _END = "# Data files that pipeline.yaml lists. Suture rewrites the lines from here", "# to here."


def ignore_site_files(folder: Path) -> None:
    """Keeps a pipeline's bindings, run records and ledger out of git, however the pipeline was made."""
    if (folder / PIPELINE_FILE).is_file():
        add_ignore_rules(folder, [f"/{BINDINGS_FILE}", f"/{PRIVATE}/", LEDGER_RULE])


def pipeline_folder(path: Path) -> Path:
    folder = (path.parent if path.name == PIPELINE_FILE else path).absolute()
    if not (folder / PIPELINE_FILE).is_file():
        advice = "Give the pipeline's folder with --pipeline, or start one with `suture pipeline init DIR`."
        if (folder / "work" / PIPELINE_FILE).is_file():
            advice = f"A deployed job runs in its work folder: --pipeline {path / 'work'}."
        raise PipelineError(Problem(f"there is no {PIPELINE_FILE} here", str(folder), advice=advice))
    return folder


def case_files(folder: Path) -> list[str]:
    """Lists the files of test cases, which are the YAML files in the tests folder and in its subfolders."""
    paths = (path for path in (folder / TESTS_FOLDER).rglob("[!.]*") if path.suffix.lower() in (".yaml", ".yml"))
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def _exceptions(files: Iterable[str]) -> list[str]:
    extensions = (*data_extensions(), *_DATABASES)
    return [f"!{rule_for(file)}" for file in files if file.rpartition(".")[2].lower() in extensions]


def _data_rules() -> list[str]:
    """Returns a rule for each data extension, in any letter case, since git treats .csv and .CSV as different."""
    extensions = (*data_extensions(), *_DATABASES)
    return ["*." + re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", name) for name in extensions]


def ignore_rules(samples: Iterable[str] = (), bound_paths: Iterable[str] = ()) -> str:
    """The text of a new pipeline's .gitignore."""
    lines = ["", _HEADING, BINDINGS_FILE, KEY_FILE, f"*{PRIVATE}/", LEDGER_RULE, "*-wal", "*-shm", "*-journal"]
    return "\n".join([*lines, *_data_rules(), *map(rule_for, bound_paths), *_exceptions(samples)]) + "\n"


def update_ignore_rules(folder: Path, files: Iterable[str]) -> None:
    """Updates a .gitignore that Suture created, to let in only these data files. Errors never fail a run."""
    path = folder / IGNORE_FILE
    with suppress(OSError, UnicodeError):
        if _HEADING not in (text := path.read_text("utf-8")):
            return
        listed = _exceptions(files)
        block = "\n".join([_BEGIN, *listed, _END, ""]) if listed else ""
        before, begun, rest = text.partition(f"{_BEGIN}\n")
        _, ended, after = rest.partition(f"{_END}\n")
        kept = before + block + after if ended else text.removesuffix("\n") + "\n" + block
        # New rules go first, so that every exception overrides them. A commented-out rule is not added again.
        missing = [rule for rule in _data_rules() if f"{rule}\n" not in kept]
        kept = kept.replace(_HEADING, "\n".join([_HEADING, *missing]), 1)
        if kept != text and bool(begun) == bool(ended):
            path.write_text(kept, "utf-8")
