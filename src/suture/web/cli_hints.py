"""Maps the command-line flags and commands named in messages to the matching workbench actions."""

import re
from typing import NamedTuple

from suture.pipeline.folder import BINDINGS_FILE, PIPELINE_FILE
from suture.web.actions.runs import ROLE_NAMES

_NAMED = re.compile(r"(?<![\w-])--[a-z][a-z-]*|(?<=`)suture (?:pipeline|concepts) [a-z]+")


class Hint(NamedTuple):
    """What to do in the workbench instead of using a flag, with the address of the page if there is one."""

    words: str
    address: str | None = None


def _setting(line: str, where: str = "in the rules step") -> Hint:
    return Hint(f"write `{line}` {where}, in {PIPELINE_FILE}", f"/scripts?file={PIPELINE_FILE}")


def _terminal(command: str) -> Hint:
    return Hint(f"there is no such option: open a terminal in the pipeline's folder, and run `suture {command}`")


def _button(label: str, page: str = "Pipeline") -> Hint:
    return Hint(f"press {label} on the {page} page", f"/{page.lower()}")


HINTS = {
    **{
        f"--{role}": Hint(f"set the {name} at the top of the Pipeline page", "/pipeline")
        for role, name in ROLE_NAMES.items()
    },
    **dict.fromkeys(("--scenario", "--study"), Hint("choose the scenarios on the Pipeline page", "/pipeline")),
    **dict.fromkeys(("--memory-limit", "--threads"), _terminal("pipeline resume --memory-limit SIZE --threads N")),
    "--spark": Hint(f"write `spark: MASTER` in {BINDINGS_FILE}, with a text editor"),
    "--allow-missing-data": _setting("allow_missing_data: true"),
    "--fit-lengths": _setting("fit_lengths: true"),
    "--age-reference-date": _setting("age_reference_date: YYYY-MM-DD"),
    "--cdm": _setting('cdm: "VERSION"', "at the top"),
    "--keep-spaces": _setting("keep_spaces: true", "for the table under `sources:`"),
    "--header-line": _setting("header_line: N", "for the table under `sources:`"),
    "--source-schema": _setting("reconcile: {source: ...}", "at the top"),
    "--person-id-map": Hint("put a step that fills person and person_ids before this one", "/pipeline"),
    "--concept": Hint("choose a candidate, or search for the concept"),
    "--by": Hint("type your name at the top of the Concepts page"),
    "--column": Hint("open Name the columns, in the dialog Import mappings"),
    "--renumber": Hint("tick Renumber, in the dialog Import mappings"),
    "--source-vocabulary": Hint("use the field Source vocabulary"),
    "--drop-results": _terminal("pipeline run --drop-results NAME"),
    "--take-over": _terminal("pipeline run --take-over TABLE"),
    "--accept-delivery": _terminal("pipeline resume --accept-delivery"),
    "--accept-withdrawals": _terminal("pipeline resume --accept-withdrawals N"),
    "--full": _button("Redo every step"),
    "suture pipeline run": _button("Run all"),
    "suture pipeline resume": _button("Resume"),
    "suture pipeline stop": _button("Stop"),
    "suture concepts suggest": _button("Suggest", "Concepts"),
}


def hints_for(message: str) -> list[Hint]:
    return list(dict.fromkeys(HINTS[name] for name in _NAMED.findall(message) if name in HINTS))
