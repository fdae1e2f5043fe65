"""The Field mappings tab: which source column fills each target column of a load step."""

from functools import partial
from pathlib import Path

from nicegui import ui

from suture.pipeline.definition import PipelineDefinition
from suture.pipeline.validation import Validation, validate_steps
from suture.steps.load.matching import FieldMapping, TableMapping
from suture.web.actions.editing import map_field
from suture.web.parts import Panel, box, empty, problems, text


class FieldMappings:
    def __init__(self, folder: Path) -> None:
        self._folder, self._messages, self._body = folder, Panel(), Panel()
        self._body.show(self._dry_run, self._draw, "Matching columns")

    def _dry_run(self) -> Validation:
        has_loader = any(step.maps_columns for step in PipelineDefinition(self._folder).file.steps)
        return validate_steps(self._folder) if has_loader else Validation()

    def _draw(self, validation: Validation) -> None:
        problems(validation.problems)
        for step, mapping in validation.mappings.items():
            self._mapping(step, mapping)
        if not validation.mappings and not validation.problems:
            empty("No step loads a table, so there is no field mapping.", "Add a step", "/pipeline")

    async def _change(self, step: str, target: str, source: str | None) -> None:
        await self._messages.attempt(partial(map_field, self._folder, step, target, source))
        await self._body.fill(self._dry_run, self._draw, None)

    def _mapping(self, step: str, mapping: TableMapping) -> None:
        columns = sorted({*mapping.unused, *(name for field in mapping.fields for name in field.sources)})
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
                with box("split"):
                    self._field(step, field, columns)

    def _field(self, step: str, field: FieldMapping, columns: list[str]) -> None:
        with box("line"):
            if field.how == "expression":
                text(field.expression, "grow", "code")
            else:
                choice = ui.select(columns, value=next(iter(field.sources), None), clearable=True).classes("grow")
                choice.on_value_change(lambda event: self._change(step, field.target, event.value))
                choice.props["aria-label"] = f"Source of {field.target}"
            text("→", "quiet")
        with box():
            text(field.target, "target strong")
            text(f"{field.target_type} · {'by name' if field.how == 'name' else field.how}", "quiet small")
            if note := field.warning or (field.proposal and f"Perhaps from {field.proposal}."):
                text(note, "note warn small")
