"""Lets a page show a sample's scratch target in place of the bound one, and says which it shows."""

from collections.abc import Callable
from pathlib import Path

from nicegui import ui

from suture.core.display import counted
from suture.web.actions.site import Sample, Site, latest_sample
from suture.web.address import address
from suture.web.parts import Panel, box, text


def with_site(folder: Path, draw: Callable[[Site], object]) -> None:
    """Draws a page for the target that the address asks for. By default that is the bound one, if it has tables."""

    def show(sample: Sample, *, is_sample: bool) -> None:
        persons = f"up to {counted(sample.persons, 'person')}"
        with box("line sample-bar " + ("note warn" if is_sample else "quiet small")):
            if is_sample:
                text(f"This is a sample of {persons}, in a scratch target.")
                _switch("Show the real target", sample=0)
            else:
                text(f"There is also a sample of {persons}.")
                _switch("Show the sample", sample=1)
        draw(Site(folder, sample.target if is_sample else None))

    if (sample := latest_sample(folder)) is None:
        draw(Site(folder))
    elif chosen := address().get("sample"):
        show(sample, is_sample=chosen == "1")
    else:
        Panel().show(lambda: Site(folder).tables("target"), lambda tables: show(sample, is_sample=not tables))


def _switch(words: str, sample: int) -> None:
    """Links to the other target, with the tab and the choices that the address has at the time of the click."""
    link = ui.link(words, address().here(sample=sample))
    link.on("click.exact.prevent", lambda: ui.navigate.to(address().here(sample=sample)))
