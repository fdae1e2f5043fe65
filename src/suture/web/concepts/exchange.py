"""The dialogs that read codes and mappings from a file, and that download the mappings."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from nicegui import ui
from nicegui.events import UploadEventArguments

from suture.core.display import counted
from suture.core.errors import Problem, SutureError, listed
from suture.mappings.adding_codes import add_codes
from suture.mappings.exchange import Exported, Format, ImportedMappings, export_mappings, import_mappings
from suture.mappings.formats.table import ROLES
from suture.mappings.model import Status
from suture.mappings.project import MappingProject
from suture.vocabulary.codes import CodeRows
from suture.web.concepts.collecting import Jobs, note
from suture.web.parts import Panel, box, dialog, text

T = TypeVar("T")
_FORMATS: dict[Format, tuple[str, str]] = {
    "usagi": ("Usagi: the file that it saves", "usagi.csv"),
    "usagi-review": ("Usagi: its export for review", "usagi-review.csv"),
    "sssom": ("SSSOM", "mappings.sssom.tsv"),
    "source-to-concept-map": ("source_to_concept_map", "source_to_concept_map.csv"),
}
_ROLE_NAMES = {
    "code": "Source code *",
    "target": "Concept id *",
    "local_id": "Local concept id",
    "invalid_reason": "Invalid reason",
}
_EVERY = "All"


class _FileDialog:
    """A dialog that takes one file. It keeps the file, so that a refusal can be answered and the file read again."""

    def __init__(self, title: str, about: str) -> None:
        self.window, self.card = dialog(title)
        self._name, self._content = "", b""
        self._column_fields: list[ui.select] = []
        with self.card:
            text(about, "quiet small")
            upload = ui.upload(label="Drop the file here, or press +", auto_upload=True, on_upload=self._keep)
            upload.props("flat bordered no-thumbnails").classes("mapping-file").style("width: 100%")
            self._chosen = text("", "small strong")
            self.vocabulary = ui.input("Source vocabulary, if the file names none")

    async def _keep(self, event: UploadEventArguments) -> None:
        self._name, self._content = event.file.name, await event.file.read()
        self._chosen.text = f"File: {self._name}"
        event.sender.run_method("reset")
        if self._column_fields:
            names = await asyncio.to_thread(self._header)
            for field in self._column_fields:
                field.set_options(names)

    def _header(self) -> list[str]:
        # If the header is not plain to see, the names can still be typed.
        with suppress(SutureError), self.saved() as file:
            return CodeRows(file, None, ()).columns
        return []

    def column(self, label: str) -> ui.select:
        """Draws a field that chooses one of the file's columns."""
        self._column_fields.append(ui.select([], label=label, new_value_mode="add-unique", clearable=True))
        return self._column_fields[-1]

    @contextmanager
    def saved(self) -> Iterator[Path]:
        if not self._name:
            raise SutureError(Problem("no file is chosen yet"))
        with TemporaryDirectory(prefix="suture-") as folder:
            (file := Path(folder) / self._name).write_bytes(self._content)
            yield file

    def add_button(self, label: str, read: Callable[[Path], T], done: Callable[[T], Awaitable[None]]) -> None:
        results: list[T] = []

        def work() -> None:
            with self.saved() as file:
                results.append(read(file))

        async def press() -> None:
            if await errors.attempt(work, "Reading the file"):
                self.window.close()
                await done(results[-1])

        with self.card:
            errors = Panel()
            ui.button(label, on_click=press)


class Exchange:
    def __init__(
        self,
        project: MappingProject,
        jobs: Jobs,
        messages: Panel,
        reviewer: Callable[[], str],
        done: Callable[[str], Awaitable[None]],
    ) -> None:
        """`done` is given a sentence about each import."""
        self._project, self._jobs, self._messages, self._reviewer, self._done = project, jobs, messages, reviewer, done

    def add_file(self) -> None:
        about = "It needs the column source_code, and can have source_name, source_vocabulary_id, domain_id and rows."
        form = _FileDialog("Add a file's codes", about)
        form.add_button(
            "Add",
            lambda file: add_codes(self._project, file, vocabulary=form.vocabulary.value or None),
            lambda added: self._jobs.add(lambda: added),
        )

    def import_file(self) -> None:
        def read(file: Path) -> ImportedMappings:
            return import_mappings(
                self._project,
                file,
                vocabulary=form.vocabulary.value or None,
                columns={role: field.value for role, field in columns.items() if field.value},
                overwrite=bool(overwrite.value),
                renumber=bool(renumber.value),
                by=self._reviewer(),
            )

        async def done(result: ImportedMappings) -> None:
            notes = list(result.notes)
            if result.kept:
                why = "locked" if overwrite.value else "decided already"
                notes.append(f"The file differs on codes that are {why}: {listed([key.code for key in result.kept])}.")
            with self._messages.clear():
                note(self._messages, " ".join([result.words, *notes]), "warn" if notes else "fine")
            await self._done(result.words)

        about = "Usagi, SSSOM, source_to_concept_map and OHDSI's custom mappings are recognised by their headers."
        form = _FileDialog("Import mappings", about)
        with form.card:
            with ui.expansion("Name the columns of any other table").props("dense"), box("columns"):
                columns = {role: form.column(_ROLE_NAMES.get(role, role.capitalize())) for role in ROLES}
            overwrite = ui.checkbox("Replace decisions that were made here, unless they are locked").props("dense")
            renumber = ui.checkbox("Renumber local concept ids that cannot be kept").props("dense")
        form.add_button("Import", read, done)

    def export_file(self) -> None:
        def draw(vocabularies: list[str]) -> None:
            def write() -> tuple[Exported, str, bytes]:
                name, only = _FORMATS[form.value][1], None if vocabulary.value == _EVERY else vocabulary.value
                with TemporaryDirectory(prefix="suture-") as folder:
                    file, statuses = Path(folder) / name, list[Status](["approved"] if approved.value else [])
                    done = export_mappings(self._project, file, form.value, statuses=statuses, vocabulary=only)
                    return done, name, file.read_bytes()

            def send(written: tuple[Exported, str, bytes]) -> None:
                done, name, content = written
                ui.download.content(content, name)
                text(" ".join([f"Wrote {counted(done.codes, 'code')} to {name}.", *done.notes]), "note fine")

            with box("split close"):
                form = ui.select({name: words for name, (words, _) in _FORMATS.items()}, label="Format", value="usagi")
                vocabulary = ui.select([_EVERY, *vocabularies], label="Source vocabulary", value=_EVERY)
            approved, result = ui.checkbox("Only the approved mappings"), Panel()
            ui.button("Export", on_click=partial(result.fill, write, send, "Writing the file"))

        _, card = dialog("Export mappings")
        with card:
            Panel().show(self._project.vocabularies, draw)
