"""One line that says how a run or a plan is going, with a progress bar while it is under way."""

import os
from pathlib import Path

from nicegui import ui

from suture.core.display import counted
from suture.core.urls import is_url
from suture.pipeline.record import RunRecord, run_position
from suture.pipeline.samples import sample_sizes
from suture.web.actions.runs import elapsed
from suture.web.parts import badge, box, text, when

POLL_SECONDS = 0.3
"""How often a page reads the record of a run."""


class RunStatus:
    def __init__(self, folder: Path, classes: str = "", *, of_plans: bool = False) -> None:
        self._folder, self._of_plans, self._status = folder, of_plans, ""
        with box(f"line grow status {classes}"):
            self._badge = box("line")
            self._bar = ui.linear_progress(show_value=False).props("rounded aria-label=Progress")
            self._words = text("", "quiet clip")

    def show(self, run: RunRecord | None) -> None:
        if self._status != (status := run.status if run else ""):
            self._status = status
            with self._badge.clear():
                if status:
                    badge(status)
        self._bar.set_visibility(status == "running")
        words = "" if self._of_plans else "Not run yet."
        if run:
            doing, share = run_position(run)
            self._bar.set_value(share)
            parts = [self._destination(run), doing if status == "running" else when(run.started)]
            words = " · ".join([*filter(None, parts), f"{elapsed(run) or 0:.1f} s"])
        if words != self._words.text:
            self._words.text = self._words.props["title"] = words

    def _destination(self, run: RunRecord) -> str:
        target = run.bindings.get("target", "")
        if size := sample_sizes(self._folder).get(target):
            return f"A sample of up to {counted(size, 'person')}"
        if run.status != "done" or self._of_plans or not target:
            return ""
        if is_url(target):
            return f"Into {target}"
        return f"Into {target.removeprefix(f'{self._folder}{os.sep}')}" + ", which no longer exists" * (
            not Path(target).exists()
        )
