"""The Quality page: the ledger, the comparison of source and target, and the checks. Each tab has its own module."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TypeVar

from nicegui import ui

from suture.quality.checks import CheckOptions, check_target, last_checks
from suture.quality.reconcile.results import Progress, Reconciliation
from suture.quality.reconcile.running import ReconcileOptions, last_reconciliation, reconcile
from suture.steps.check.catalogue import CheckReport
from suture.web.actions.ledgers import published_flow
from suture.web.actions.site import Site
from suture.web.checks import draw_checks
from suture.web.comparisons import draw_statistics, draw_verdicts
from suture.web.findings import draw_findings
from suture.web.ledger import draw_ledger
from suture.web.parts import Panel, box, empty, plain_button, tabs, text, when
from suture.web.samples import with_site
from suture.web.traces import reopen_trace

Result = TypeVar("Result", Reconciliation, CheckReport)


def page(folder: Path, _: Mapping[str, str]) -> None:
    with_site(folder, lambda site: Panel().show(partial(site.tables, "target"), partial(_draw, site)))


def _draw(site: Site, tables: list[str]) -> None:
    if not tables:
        empty("There is nothing to check until a run has published the target.", "Run the pipeline", "/pipeline")
        return
    parts: dict[str, Callable[[], object]] = {
        "Ledger": lambda: Panel().show(partial(published_flow, site), partial(draw_ledger, site)),
        "Findings": partial(_compared, site, partial(draw_findings, site), "statistics", "concepts", "lost_rows"),
        "Statistics": partial(_compared, site, partial(draw_statistics, site), "statistics"),
        "Concepts": partial(_compared, site, partial(draw_verdicts, site), "concepts"),
        "Checks": partial(_checked, site),
    }
    tabs(parts)
    reopen_trace(site)


def _compared(site: Site, draw: Callable[[Reconciliation], None], *needed: str) -> None:
    """Shows a comparison that has the `needed` parts. One from the command line may have only some."""

    def last() -> Reconciliation | None:
        result = last_reconciliation(site.folder, options)
        return result if result and all(getattr(result, part) for part in needed) else None

    options = ReconcileOptions(target=site.sample)
    _cached(last, partial(reconcile, site.folder, options), "Compare source and target", draw)


def _checked(site: Site) -> None:
    last = partial(last_checks, site.folder, options := CheckOptions(target=site.sample))
    _cached(last, lambda _: check_target(site.folder, options), "Run the checks", partial(draw_checks, site))


def _cached(
    last: Callable[[], Result | None],
    compute: Callable[[Progress], Result],
    action: str,
    draw: Callable[[Result], None],
) -> None:
    """Shows the cached result, with a button to compute a new one. That is not automatic, as it reads all the data."""
    panel = Panel()

    def show(result: Result | None) -> None:
        with box("line"):
            text(result.headline if result else "There is no result for the data as it is now.", "strong")
            text(when(result.started) if result else "", "quiet small grow moment")
            button = plain_button if result else ui.button
            button(action, on_click=lambda: panel.show(partial(compute, panel.report), show, "Reading the data"))
        if result:
            draw(result)

    panel.show(last, show)
