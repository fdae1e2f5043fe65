"""The Overview page: what the pipeline is, how its last run went, and what to do next."""

from collections.abc import Mapping
from pathlib import Path

from markdown_it import MarkdownIt
from nicegui import ui

from suture.pipeline.folder import PIPELINE_FILE
from suture.pipeline.ledger import PipelineLedger
from suture.web.actions.runs import Overview, fate_totals, pipeline_overview
from suture.web.parts import Panel, badge, box, empty, problems, text, when
from suture.web.starting import draw_start_screen

# Markup in a README stays text, and an image, which would be fetched, becomes a link.
_MARKDOWN = MarkdownIt("js-default", {"html": False}).disable("image")


def page(folder: Path, _: Mapping[str, str]) -> None:
    if (folder / PIPELINE_FILE).is_file():
        Panel().show(lambda: pipeline_overview(folder), _draw)
    else:
        draw_start_screen(folder)


def _draw(overview: Overview) -> None:
    with box("card next line"):
        text("Next", "strong source")
        text(overview.next.words, "grow")
        ui.button(overview.next.action, on_click=lambda: ui.navigate.to(f"/{overview.next.page}"))
    problems(overview.problems)
    with box("split lead"):
        with box("stack"):
            _about(overview)
        with box("stack"):
            _last_run(overview)
            if overview.ledger:
                _source_rows(overview.ledger)
            with box("card stack tight"):
                text("History", tag="h3")
                for day, author, subject in overview.history:
                    with box():
                        text(subject)
                        text(f"{day} · {author}", "quiet small")
                if not overview.history:
                    text("No commits yet. Keep this folder in git, and its changes show here.", "quiet")


def _about(overview: Overview) -> None:
    file = overview.file
    with box("card stack tight"):
        text(file.name, tag="h2")
        text(file.description or "")
        with box("line"):
            for name, value in {"Version": file.version, "Licence": file.license, "CDM": file.cdm}.items():
                text(f"{name}: {value or 'not stated'}", "tag")
            text(f"Engine: {file.engine}", "tag")
    if overview.readme:
        ui.html(_MARKDOWN.render(overview.readme), sanitize=True).classes("card readme")
    else:
        empty("Write a README.md in the pipeline's folder, and it shows here.")


def _last_run(overview: Overview) -> None:
    with box("card stack tight"):
        with box("line"):
            text("Last run", "grow", "h3")
            if overview.run:
                badge(overview.run.status)
        if not (run := overview.run):
            text("None yet.", "quiet")
            return
        text(f"{when(run.started)} · {run.seconds:.1f} s", "quiet small")
        tables = {table: rows for step in run.steps for table, rows in step.tables.items() if rows}
        for table, rows in sorted(tables.items(), key=lambda each: -each[1])[:8]:
            with box("line"):
                text(table, "grow target")
                text(f"{rows:,}", "number")


def _source_rows(ledger: PipelineLedger) -> None:
    with box("card stack tight ledger"):
        with box("line"):
            text("Source rows", "grow", "h3")
            ui.link("The ledger", "/quality").classes("small")
        for name, rows in fate_totals(ledger).items():
            with box("line"):
                text(name, "grow")
                text(f"{rows:,}", "number")
