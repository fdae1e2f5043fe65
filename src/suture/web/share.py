"""The Share page: writes the report, the ETL specification and an export, and offers each as a download."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import TypeVar

from nicegui import app, ui

from suture.core.display import counted
from suture.core.errors import PipelineError, Problem
from suture.core.files import PRIVATE
from suture.lineage.specification import pipeline_docs
from suture.pipeline.private_text import LinesToReview
from suture.quality.report import QualityReport, write_report
from suture.sharing.archive import Export, export_pipeline
from suture.web.address import address, link_to
from suture.web.parts import Panel, box, plain_button, script_address, text

T = TypeVar("T")
_USUAL_LEAST = "5"
_MOST_LINES = 40


def page(folder: Path, _: Mapping[str, str]) -> None:
    text("Each of these is one file. Look through it before you send it.", "quiet")
    _report(folder)
    _specification(folder)
    _export(folder)


def _file(folder: Path, ending: str) -> Path:
    """Returns a place outside the user's own files.

    The `ending` names any unusual setting, so that another tab cannot swap a file for one that hides less.
    """
    outbox = folder / PRIVATE / "share"
    outbox.mkdir(parents=True, exist_ok=True)
    name = re.sub(r"[^\w.-]+", "_", folder.name, flags=re.ASCII).strip("._") or "pipeline"
    return outbox / f"{name}{ending}"


class _Card:
    """One thing to send: its settings, a button that writes it, and then its progress, result or error."""

    def __init__(self, title: str, about: str) -> None:
        self._is_writing = False
        with ui.element("section").classes("card stack tight share") as card:
            card.props["aria-label"] = title
            text(title, tag="h2")
            text(about, "quiet")
            self.controls, self.result = box("line wrap share-line"), Panel("tight").props("aria-live=polite")

    def change_setting(self, **setting: object) -> None:
        """Also takes back the offer of a file that was written with other settings."""
        address().set(**setting)
        self.result.show(lambda: None, lambda _: None, None)

    async def write(self, work: Callable[[], T], offer: Callable[[T], object]) -> None:
        if not self._is_writing:
            self._is_writing = True
            await self.result.fill(work, offer, "Writing")
            self._is_writing = False


def _offer(file: Path) -> None:
    url, kilobytes = _served(file), max(round(file.stat().st_size / 1000), 1)
    with box("line wrap share-line"):
        plain_button(f"Download {file.name}", icon="download").props.update(href=url, download=file.name)
        if file.suffix == ".html":
            ui.link("Open to read or print", url, new_tab=True)
        text(f"{kilobytes:,} kB", "quiet small")


@cache
def _served(file: Path) -> str:
    return app.add_static_file(local_file=file, url_path=f"/share/{file.name}", max_cache_age=0)


def _report(folder: Path) -> None:
    def write() -> tuple[QualityReport, int]:
        if not re.fullmatch(r"[1-9][0-9]{0,8}", typed := str(field.value).strip()):
            raise PipelineError(Problem("the smallest count to show must be a whole number, and at least 1"))
        file = _file(folder, "-report.html" if typed == _USUAL_LEAST else f"-report-min-{typed}.html")
        return write_report(file, folder, min_count=int(typed), progress=card.result.report), int(typed)

    def offer(written: tuple[QualityReport, int]) -> None:
        report, least = written
        if least == 1:
            text("It has exact counts and rare codes, which may identify a patient.", "note warn")
        if report.reconciliation.changed_steps:
            with box("note warn line wrap"):
                text("The pipeline or its source has changed since the last run, and the report says so.")
                ui.link("Run it again", "/pipeline")
        faults, failures = report.reconciliation.faults, report.checks.failures if report.checks else []
        with box("line wrap"):
            text(f"It shows {counted(len(faults), 'fault')} and {counted(len(failures), 'failed check')}.")
            if faults or failures:
                ui.link("See them", link_to("/quality", tab="Findings" if faults else "Checks"))
        _offer(report.file)

    about = "For those who will use the data: the fates of the source's rows, a comparison with the source, and the"
    card = _Card("Conversion report", f"{about} quality checks. It has counts, and no rows.")
    with card.controls:
        ui.button("Write the report", on_click=lambda: card.write(write, offer))
        field = ui.input("Smallest count to show", value=address().get("min_count", _USUAL_LEAST))
        field.on_value_change(lambda event: card.change_setting(min_count=event.value))
        field.on("keydown.enter", lambda: card.write(write, offer))


def _specification(folder: Path) -> None:
    def write() -> Path:
        with_comments = bool(comments.value)
        file = _file(folder, f"-etl-specification{'-with-comments' * with_comments}.html")
        pipeline_docs(folder, output=file, comments=with_comments)
        return file

    about = "For a data partner: each target table's sources, field mappings and SQL. It has no data."
    card = _Card("ETL specification", about)
    with card.controls:
        ui.button("Write the specification", on_click=lambda: card.write(write, _offer))
        label = "Include the SQL's comments, which may name a patient"
        comments = ui.checkbox(label, value=bool(address().get("comments"))).props("dense")
        comments.on_value_change(lambda event: card.change_setting(comments=1 if event.value else None))


def _export(folder: Path) -> None:
    def write() -> Export:
        return export_pipeline(_file(folder, ".zip"), folder)

    def offer(export: Export) -> None:
        if export.to_review:
            with box("note warn stack tight"):
                text("These lines are exported unchanged. Check that they name no patient before you send the file.")
                for lines in export.to_review:
                    _lines_to_review(lines)
        with ui.element("details"):
            text(f"It has {counted(len(export.going), 'file')}", tag="summary")
            text(", ".join(export.going))
            for name, why in export.staying.items():
                text(f"Left out: {name}, because it is {why}.", "quiet small")
            text(f"SHA-256: {export.sha256}", "quiet small lines")
        _offer(Path(export.file))

    about = "For another site that runs Suture: the steps, scripts and mappings, without your data or bindings."
    card = _Card("Export", about)
    with card.controls:
        ui.button("Write the export", on_click=lambda: card.write(write, offer))


def _lines_to_review(found: LinesToReview) -> None:
    if found.columns:
        text(f"{found.file} has columns that may identify someone: {', '.join(found.columns)}.")
    for lines, what in (
        (found.literals, "a value is compared with an id or a personal detail, or looks like a name"),
        (found.comments, "comments"),
    ):
        if lines:
            with box("line wrap"):
                text(f"{found.file}, {what}: line{'s' * (len(lines) > 1)}")
                for line in lines[:_MOST_LINES]:
                    ui.link(str(line), script_address(found.file, line))
                if len(lines) > _MOST_LINES:
                    text(f"and {len(lines) - _MOST_LINES:,} more")
