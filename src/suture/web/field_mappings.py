"""The Field mappings tab: which source column fills each target column of a load step."""

from functools import partial
from pathlib import Path

from nicegui import ui

from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.validation import Validation
from suture.steps.load.matching import FieldMapping, TableMapping
from suture.web.actions.field_mappings import map_field, matched_columns
from suture.web.parts import Panel, box, empty, problems, text


class FieldMappings:
    def __init__(self, folder: Path) -> None:
        self._folder, self._body = folder, Panel()
        self._last_changed: tuple[str, str] | None = None
        self._body.show(lambda: matched_columns(PipelineDefinition(folder)), self._draw, "Matching columns")

    def _draw(self, validation: Validation) -> None:
        problems(validation.problems)
        for step, mapping in validation.mappings.items():
            self._mapping(step, mapping)
        if not validation.mappings and not validation.problems:
            words = "This tab matches the columns of `load` steps, which copy a table. This pipeline has none."
            empty(words, "See where each target column comes from", "/lineage")

    def _mapping(self, step: str, mapping: TableMapping) -> None:
        columns = sorted({*mapping.unused, *mapping.ignored, *(name for f in mapping.fields for name in f.sources)})
        with box("card stack tight"):
            with box("line"):
                text(step, tag="h2")
                text(mapping.source, "source")
                text("→", "quiet")
                text(mapping.target, "target")
                text(mapping.style, "tag")
            if mapping.unused:
                text(f"Nothing reads: {', '.join(mapping.unused)}.", "note warn")
            for field in mapping.fields:
                self._field(step, field, columns)

    def _field(self, step: str, field: FieldMapping, columns: list[str]) -> None:
        async def change(source: str | None) -> None:
            if source == present:
                return
            matches: list[Validation] = []
            work = partial(map_field, self._folder, step, field.target, source)
            await errors.fill(work, matches.append, "Checking the change")
            if not matches:
                choice.set_value(present)
            elif not self._body.is_deleted:
                self._last_changed = step, field.target
                with self._body.clear():
                    self._draw(matches[0])

        present = next(iter(field.sources), None)
        with box("split"):
            with box("line"):
                if field.how == "expression":
                    text(field.expression, "grow", "code")
                else:
                    choice = ui.select(columns, value=present, clearable=True).classes("grow")
                    choice.on_value_change(lambda event: change(event.value))
                    choice.props["aria-label"] = f"Source of {field.target}"
                    choice.props["autofocus"] = self._last_changed == (step, field.target)
                text("→", "quiet")
            with box():
                text(field.target, "target strong")
                with box("small"):
                    text(f"{field.target_type} · {'by name' if field.how == 'name' else field.how}", "quiet", "span")
                    if note := field.warning or (field.proposal and f"perhaps from {field.proposal}"):
                        text(f" · {note}", "field-note", "span")
        errors = Panel()
