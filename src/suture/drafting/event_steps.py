"""Writes a `standardise` step for a table's events. It has a query only where the table alone is not enough."""

import re
from collections.abc import Sequence
from typing import Any

from suture.drafting import hints
from suture.drafting.codings import Coding
from suture.drafting.columns import SourceColumn
from suture.drafting.events import Events, Measure
from suture.drafting.links import Link
from suture.drafting.scripts import select_list
from suture.drafting.steps import Step, literals, source_table

_ALLERGIC_DISPOSITION = 43530807
_GROUPED = re.compile(r"[-<>= ]*[0-9]{1,3}(\.[0-9]{3})+(,[0-9]+)?")


def event_step(events: Events, name: str, local_vocabulary: str) -> Step:
    return _EventStep(events, Step(name), local_vocabulary).write()


class _EventStep:
    def __init__(self, events: Events, step: Step, local_vocabulary: str) -> None:
        self._events, self._step, self._local = events, step, local_vocabulary
        coding, setting = events.coding, events.setting
        parents = [link for link in setting.parents if link == setting.owner.parent or not setting.has_date_of_visit]
        self._joins: list[Sequence[Link]] = [link.parts for link in parents]
        self._aliases = {events.table: "e"}
        self._aliases |= {link.key.table: f"p{n}" if n > 1 else "p" for n, link in enumerate(parents, 1)}
        if coding and coding.dictionary:
            self._joins.append(coding.dictionary.links)
            self._aliases[coding.dictionary.table] = "d"
        # A row without a code would become an event with concept 0, which is wrong if many rows lack one.
        self._skips_blanks = bool(coding and coding.column.fill < (1 if events.is_secondary else 0.8))
        has_sql = not coding or bool(coding.standard) or len(events.result.values) > 1 or self._skips_blanks
        self._entered = setting.period.entered if events.lacks_onsets else None
        self._has_query = bool(self._joins or self._entered) or has_sql
        self._selected: dict[str, str] = {}

    def write(self) -> Step:
        events, step, setting = self._events, self._step, self._events.setting
        step.adopt(events)
        settings: dict[str, Any] = self._codes(events.coding) if events.coding else self._measures()
        settings["person"] = self._column("person", setting.owner.person)
        visit = self._column("visit", setting.visit) if setting.visit else None
        if setting.links_by_time:
            settings["visit"] = ({"column": visit} if visit else {}) | {"within": "days"}
        elif visit:
            settings["visit"] = visit
        if setting.has_date_of_visit:
            settings["date_from_visit"] = "start"
        elif self._entered:
            dates = ", ".join(map(self._value, (setting.period.start, self._entered)))
            settings["start"] = self._select("start", f"coalesce({dates})")
        else:
            settings["start"] = self._column("start", setting.period.start)
            settings |= {"date_from_visit": "start"} if events.lacks_onsets and visit else {}
        if events.end:
            settings["end"] = self._column("end", events.end)
        settings |= self._result() | {"default_table": events.default_table}
        others = dict(zip(("range_low", "range_high"), events.result.normal_range or (), strict=False))
        others |= {"days_supply": events.days_supply} if events.days_supply else {}
        if others:
            settings["columns"] = {name: self._column(name, column) for name, column in others.items()}
        if events.are_allergies:
            settings["as_values"] = {"Drug": _ALLERGIC_DISPOSITION, "Device": _ALLERGIC_DISPOSITION}
        if self._has_query:
            step.script = self._query()
        origin = {"query": step.file} if self._has_query else {"from": f"source.{events.table.name}"}
        step.settings["standardise"] = origin | settings
        step.columns.sort(key=lambda column: column.table is not events.table)
        if key := self._key():
            step.keys[events.table] = [key]
        return step

    def _value(self, column: SourceColumn) -> str:
        return self._step.value(self._aliases[column.table], column)

    def _text(self, column: SourceColumn) -> str:
        return self._step.text(self._aliases[column.table], column)

    def _column(self, role: str, column: SourceColumn) -> str:
        """Returns the name by which the step's settings know a column. A query names its columns by their roles."""
        if not self._has_query:
            return self._step.use(column)
        if role in ("value", "range_low", "range_high"):
            return self._select(role, self._number(column))
        # SAS stores ids as floats, whose text in SQL would end in ".0".
        is_float_id = role in ("person", "visit", "code") and column.stored.type in ("float", "decimal")
        return self._select(role, self._text(column) if is_float_id else self._value(column))

    def _number(self, column: SourceColumn, *, as_text: bool = False) -> str:
        """A query must give its numbers with a decimal point."""
        value = self._value(column)
        if column.has_open_mark:
            self._step.types[column] = "float"
        if column.has_open_mark or column.stored.type != "text":
            return f"CAST({value} AS VARCHAR)" if as_text else value
        if not column.has_decimal_commas:
            return value
        if column.share(_GROUPED.fullmatch):
            value = rf"regexp_replace({value}, '\.([0-9]{{3}})', '\1', 'g')"
        return rf"regexp_replace({value}, '([0-9]),([0-9])', '\1.\2')"

    def _select(self, role: str, value: str) -> str:
        name = {"start": "started", "end": "ended", "value": "result"}.get(role, role)
        self._selected[name] = value
        return name

    def _codes(self, coding: Coding) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        self._step.as_written += [] if self._skips_blanks else [coding.column]
        if coding.standard:
            standard, known = self._text(coding.standard), literals(coding.vocabularies)
            settings["code"] = self._select("code", f"coalesce({standard}, {self._text(coding.column)})")
            vocabulary = f"CASE WHEN {standard} IS NULL THEN {literals([self._local])} ELSE {known} END"
            settings["vocabulary"] = {"column": self._select("vocabulary", vocabulary)}
        else:
            settings["code"] = self._column("code", coding.column)
            names = [*coding.vocabularies, *[self._local] * coding.has_local_codes]
            settings["vocabulary"] = names if len(names) > 1 else names[0]
        if coding.system:
            systems = {value: vocabulary or self._local for value, vocabulary in coding.systems.items()}
            settings["vocabulary"] = {"column": self._column("code_system", coding.system), "names": systems}
        if coding.label:
            settings["label"] = self._column("label", coding.label)
        return settings

    def _measures(self) -> dict[str, Any]:
        names = literals([measure.code for measure in self._events.measures])
        values = ", ".join(map(self._measured, self._events.measures))
        code, value = self._select("code", f"unnest([{names}])"), self._select("value", f"unnest([{values}])")
        return {"code": code, "vocabulary": self._local, "label": code, "value": value}

    def _measured(self, measure: Measure) -> str:
        if measure.part:
            return f"nullif(trim(split_part({self._value(measure.column)}, '/', {measure.part})), '')"
        return self._number(measure.column, as_text=True)

    def _result(self) -> dict[str, str]:
        values, unit, settings = self._events.result.values, self._events.unit, {}
        self._step.as_written += filter(None, (*values[:1], unit))
        if len(values) > 1:
            written, number = (self._number(column, as_text=True) for column in values)
            # The written result comes first, since it may have an operator that the number lacks.
            has_number = f"regexp_matches({written}, '[0-9]')"
            value = f"CASE WHEN {has_number} THEN {written} ELSE coalesce({number}, {written}) END"
            settings["value"] = self._select("value", value)
        elif values:
            settings["value"] = self._column("value", values[0])
        return settings | ({"unit": self._column("unit", unit)} if unit else {})

    def _query(self) -> str:
        events, lines = self._events, [*select_list(self._selected), f"FROM {source_table(self._events.table)} e"]
        for links in self._joins:
            table = links[0].key.table
            spell = (
                self._value if all(link.key.stored.type == link.column.stored.type for link in links) else self._text
            )
            same = " AND ".join(f"{spell(link.key)} = {spell(link.column)}" for link in links)
            lines.append(f"LEFT JOIN {source_table(table)} {self._aliases[table]} ON {same}")
            self._step.keys[table] = [link.key for link in links]
        if events.coding and self._skips_blanks:
            lines.append(f"WHERE {self._value(events.coding.column)} IS NOT NULL")
        if not events.coding:
            lines = [
                "SELECT * FROM (",
                *(f"    {line}" for line in lines),
                ") measurements",
                "WHERE result IS NOT NULL",
            ]
        return "\n".join(lines)

    def _key(self) -> SourceColumn | None:
        """A row number is no key, since the next export may number its rows afresh."""
        table = self._events.table
        keys = [c for c in table.keys if c.uniqueness == 1 and c not in self._step.columns and not c.is_row_number]
        keys = [
            c for c in keys if not c.wordy and c.whole == c.numeric and c.share(lambda v: any(map(str.isdigit, v))) == 1
        ]
        keys = [c for c in keys if table.rows >= 100 and (c.numeric == 0 or hints.IDENTIFIER.fits(c))]
        return keys[0] if keys else None
