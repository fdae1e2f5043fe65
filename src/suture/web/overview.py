"""The Overview page: what the pipeline is, what its target holds, and what to do next."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from markdown_it import MarkdownIt
from nicegui import ui

from suture.core.display import counted
from suture.pipeline.ledger import PipelineLedger
from suture.web.actions.ledgers import fate_totals
from suture.web.actions.overview import Overview, Publication, pipeline_overview
from suture.web.actions.runs import FATE_TONES, FATE_WORDS
from suture.web.address import address
from suture.web.parts import Panel, badge, box, empty, problems, text, when
from suture.web.samples import with_site

# Markup in a README stays text, and an image, which would be fetched, becomes a link.
_MARKDOWN = MarkdownIt("js-default", {"html": False}).disable("image")
_MOST_TABLES = 8


def page(folder: Path, _: Mapping[str, str]) -> None:
    with_site(folder, lambda site: Panel().show(partial(pipeline_overview, site), partial(_draw, folder)))


def _draw(folder: Path, overview: Overview) -> None:
    with box("card next line"):
        text("Next", "strong source")
        text(overview.next.words, "grow")
        ui.button(overview.next.action, on_click=partial(ui.navigate.to, address().link(f"/{overview.next.page}")))
    problems(overview.problems)
    with box("split lead"):
        with box("stack"):
            _about(folder, overview)
            _history(overview.history)
        with box("stack"):
            _last_run(overview)
            if overview.published and overview.published.ledger:
                _source_rows(overview.published.ledger)
            if overview.published:
                _target(overview.published)


def _about(folder: Path, overview: Overview) -> None:
    file = overview.file
    with box("card stack tight"):
        text(file.name, tag="h2")
        text(file.description or "")
        with box("line wrap"):
            for name, value in {"Version": file.version, "Licence": file.license, "CDM": file.cdm}.items():
                text(f"{name}: {value or 'not stated'}", "tag")
            text(f"Engine: {file.engine}", "tag")
        text(f"Its files are in {folder}", "quiet small lines")
    if overview.readme:
        ui.html(_MARKDOWN.render(overview.readme), sanitize=True).classes("card readme")
    else:
        empty("Write a README.md in the pipeline's folder, and it shows here.")


def _history(history: list[list[str]]) -> None:
    with box("card stack tight"):
        text("History", tag="h3")
        for day, author, subject in history:
            with box():
                text(subject)
                text(f"{day} · {author}", "quiet small")
        if not history:
            text("No commits yet. Keep this folder in git, and its changes show here.", "quiet")


def _last_run(overview: Overview) -> None:
    with box("card stack tight last-run"):
        with box("line"):
            text("Last run", "grow", "h3")
            if overview.run:
                badge(overview.run.status)
        if not (run := overview.run):
            text("None yet.", "quiet")
            return
        text(f"{when(run.started)} · {run.seconds:.1f} s", "quiet small")
        if overview.run_scope:
            text(overview.run_scope, "small lines")


def _source_rows(ledger: PipelineLedger) -> None:
    with box("card stack list ledger"):
        with box("line"):
            text("Source rows", "grow", "h3")
            ui.link("The ledger", address().link("/quality")).classes("small")
        for fate, rows in fate_totals(ledger).items():
            link = address().link("/quality", fate=fate)
            _count(FATE_WORDS.get(fate, fate), rows, link, FATE_TONES.get(fate, ""))


def _target(published: Publication) -> None:
    with box("card stack list published"):
        with box("line"):
            text("Target rows", "grow", "h3")
            ui.link("All tables", address().link("/schemas", side="target")).classes("small")
        since = f", published {when(published.finished)}" if published.finished else ""
        text(f"{published.target}{since}", "quiet small lines")
        for table, rows in sorted(published.tables.items(), key=lambda each: -each[1])[:_MOST_TABLES]:
            _count(table, rows, address().link("/schemas", side="target", target=table), "target")
        if (others := len(published.tables) - _MOST_TABLES) > 0:
            text(f"and {counted(others, 'more table')}", "quiet small")


def _count(name: str, rows: int, link: str, classes: str) -> None:
    with ui.link(target=link).classes(f"line choice {classes}"):
        text(name, "grow clip")
        text(f"{rows:,}", "number")
