"""The Tests tab: runs the pipeline's test cases, and shows why any of them fails."""

from functools import partial
from pathlib import Path

from nicegui import ui

from suture.api.pipeline import Pipeline
from suture.core.display import counted
from suture.pipeline.folder import TESTS_FOLDER, case_files
from suture.quality.cases.results import CaseResult, CaseResults
from suture.web.parts import Panel, badge, box, empty, message, place_link, plain_button, text
from suture.web.places import BindingFields
from suture.web.scripts import ask_for_file


def tests_tab(folder: Path, bindings: BindingFields) -> None:
    async def run() -> None:
        button.disable()
        await results.fill(Pipeline(folder).test, _draw, f"Running the cases in {counted(len(files), 'file')}")
        button.enable()

    files = case_files(folder)
    with box("line"):
        button = bindings.on_click(ui.button("Run the tests", icon="checklist"), run)
        button.set_enabled(bool(files))
        plain_button("New file of cases", partial(ask_for_file, folder, f"{TESTS_FOLDER}/cases.yaml", _NEW_FILE), "add")
        text("A case gives the steps a few invented rows, and says what must come out.", "quiet grow")
    with (results := Panel("tight")):
        for file in files:
            place_link(file)
        if not files:
            empty("There are no test cases yet. This is the form of a file of them:")
            text(_EXAMPLE, "excerpt", "pre")


_EXAMPLE = """cases:
  - name: A patient becomes a person
    given:
      patients: {patient_id: P1, born: 1947-01-20, sex: F}
    expect:
      person: {gender_concept_id: 8532, year_of_birth: 1947}
"""
_NEW_FILE = f"# Replace this example's table, columns and values with your own.\n{_EXAMPLE}"


def _draw(results: CaseResults) -> None:
    text(results.headline, "note " + ("fine" if results.passed else "bad")).props("role=status")
    for note in results.notes:
        message(note, "quiet small")
    for case in sorted(results.cases, key=lambda case: case.status == "passed"):
        _draw_case(case)


def _draw_case(case: CaseResult) -> None:
    with box("case"):
        with box("line"):
            badge(case.status)
            text(case.name, "grow")
            with box("small"):
                place_link(case.file, case.line)
        if details := case.details():
            text("\n".join(details), "excerpt", "pre")
