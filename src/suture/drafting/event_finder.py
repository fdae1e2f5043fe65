"""Decides what events a table has: which column is their code, and which CDM table they belong in."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from suture.drafting import hints, words
from suture.drafting.choices import Choice, either, percent
from suture.drafting.codings import Coding, Codings, hinted_table
from suture.drafting.columns import SourceColumn
from suture.drafting.doubts import add_doubts
from suture.drafting.drug_use import judge_drug_use
from suture.drafting.events import Events, Setting
from suture.drafting.evidence import Evidence
from suture.drafting.owners import groups_rows_of_one_person
from suture.drafting.results import Result, Unit, dependence, find_result, find_unit, likeliest
from suture.drafting.wide_tables import find_measures

_TABLES_WITH_A_VALUE = ("measurement", "observation", None)


class EventFinder:
    def __init__(
        self, evidence: Evidence, codings: Codings, table_of_labels: Callable[[list[str]], str | None]
    ) -> None:
        self._evidence, self._codings, self._table_of_labels = evidence, codings, table_of_labels

    def find(self, setting: Setting, columns: Sequence[SourceColumn]) -> list[Events]:
        """`columns` are those of the table that have no role yet."""
        unit = find_unit(columns, self._codings.vocabularies.units)
        columns = [column for column in columns if not (unit and column is unit.column)]
        codings = self._with_local_fallback(self._codings.of(columns))
        codings = [c for c in codings if not (c.dictionary and self._is_an_id_of_stays(c.column, setting))]
        if recognised := [coding for coding in codings if coding.is_recognised]:
            codings = recognised + [c for c in codings if not c.is_recognised and any(map(c.is_like, recognised))]
        if not setting.is_about_events:
            codings = [c for c in codings if c.is_recognised or hinted_table(c.column) not in (None, "observation")]
        elif not codings:
            codings = self._unlabelled(columns, has_unit=bool(unit))
        found = self._coded(setting, codings, columns, unit) if codings else find_measures(setting, columns)
        for events in found:
            events.adopt(setting.owner)
            events.adopt(setting.period if not setting.dated_by else _dated_by_parent(setting))
            events.evidence += [setting.period.end_evidence] * bool(events.end)
            if events.lacks_onsets and (setting.period.entered or setting.visit):
                events.evidence.append(f"A row with no start takes {setting.period.entered or 'that of its visit'}.")
            elif (start := setting.period.start).fill < 1:
                events.evidence.append(f"Only {percent(start.fill)} of the rows have {start}. The others are rejected.")
            if setting.links_by_time:
                events.evidence.append(
                    "A row that names no visit is linked to the person's only visit at its time, or day."
                )
            add_doubts(events, columns)
            judge_drug_use(
                self._evidence, self._codings.vocabularies, events, [*columns, *([unit.column] if unit else [])]
            )
        return found

    def _coded(
        self, setting: Setting, codings: list[Coding], columns: Sequence[SourceColumn], unit: Unit | None
    ) -> list[Events]:
        main, doubt = self._main(codings, columns)
        used = {part for coding in codings for part in (coding.column, coding.label, coding.system, coding.standard)}
        spare = [column for column in columns if column not in used]
        found = [first := self._events(setting, main, spare, unit)]
        first.questions += doubt
        first.is_secondary = not setting.is_about_events
        for coding in (coding for coding in codings if coding is not main):
            if self._is_a_translation(coding.column, main.column):
                first.evidence.append(f"{coding.column} is left out: it goes with {main.column}, code for code.")
            elif coding.is_recognised or coding.is_like(main) or not setting.is_about_events:
                found.append(replace(self._events(setting, coding, (), None), is_secondary=True))
        return found if setting.is_about_events else found + find_measures(setting, spare)

    def _unlabelled(self, columns: Sequence[SourceColumn], *, has_unit: bool) -> list[Coding]:
        """Without labels, a code is a column that the size of the results depends on, or that names suggest."""
        repeating = [c for c in columns if c.may_identify and c.fill >= 0.8 and c.distinct <= max(0.5 * c.filled, 10)]
        repeating = [c for c in repeating if c.numeric < 0.5 or hints.CODE.fits(c) or hinted_table(c)]
        repeating = [c for c in repeating if not (hints.DOSE.fits(c) or hints.DAYS_SUPPLY.fits(c))]
        numbers = [c for c in columns if c.numeric >= 0.3 and not c.dates and not hints.MONEY.fits(c)]
        explained = {c: self._explains(c, numbers) for c in likeliest(repeating, hints.CODE)}
        if best := [c for c in explained if explained[c] >= max(0.5, 0.98 * max(explained.values()))]:
            code = max(hints.CODE.narrow(best), key=lambda column: column.distinct)
            return [Coding(code, evidence=[f"{code} is the code: it explains the size of the table's numbers."])]
        texts = [column for column in repeating if column.numeric < 0.5 and column.length > 2 and column.distinct > 2]
        if found := [column for column in repeating if hints.CODE.fits(column) or hinted_table(column)]:
            why = "its values repeat, and its name says so"
        elif found := [column for column in likeliest(texts, hints.CODE) if self._table_of_labels(list(column.common))]:
            why = "its values are like the names of concepts"
        else:
            has_no_other_code = has_unit or (
                texts and hinted_table(texts[0].table) and not any(map(hints.MEASURE.fits, numbers))
            )
            found, why = texts if has_no_other_code else [], "its values repeat, as codes do"
        return [Coding(column, evidence=[f"{column} is the code: {why}."]) for column in found]

    def _is_an_id_of_stays(self, column: SourceColumn, setting: Setting) -> bool:
        """A table of each stay's diagnosis looks like a dictionary, but real codes are shared among persons."""
        return not setting.owner.parent and groups_rows_of_one_person(self._evidence, column, setting.owner.person)

    def _is_a_translation(self, other: SourceColumn, code: SourceColumn) -> bool:
        """Whether a second column has the same events in another coding system."""
        repeats = code.distinct > 2 and other.filled >= 2 * other.distinct and other.fill >= 0.5
        return repeats and min(self._evidence.determines(code, other), self._evidence.determines(other, code)) >= 0.9

    def _explains(self, code: SourceColumn, numbers: Sequence[SourceColumn]) -> float:
        others = likeliest([column for column in numbers if column is not code], hints.VALUE)
        return max((dependence(self._evidence, code, column) for column in others), default=0)

    def _with_local_fallback(self, codings: list[Coding]) -> list[Coding]:
        """Where only some of a table's local codes have a standard code beside them, the two make one column."""
        for known in (c for c in codings if c.vocabularies and not (c.system or c.dictionary) and c.column.fill < 1):
            for local in (c for c in codings if not c.is_recognised and c.column.fill > known.column.fill):
                if self._evidence.determines(local.column, known.column) == 1 and known.column.distinct > 1:
                    why = f"{local.column} is the code of the rows that lack {known.column}."
                    both = replace(
                        local, standard=known.column, vocabularies=known.vocabularies[:1], tables=known.tables
                    )
                    both.evidence, both.questions = [known.evidence[0], why, *local.evidence], known.questions
                    return [both, *(coding for coding in codings if coding not in (known, local))]
        return codings

    def _main(self, codings: list[Coding], columns: Sequence[SourceColumn]) -> tuple[Coding, list[str]]:
        """The code of the row itself is the one that every row has."""
        most = max(coding.column.fill for coding in codings)
        best = sorted(
            (c for c in codings if c.column.fill >= 0.98 * most), key=lambda c: (-c.column.fill, -c.column.distinct)
        )
        if best[0].is_recognised:
            hinted = [c for c in best if c.is_recognised and c.main_table == hinted_table(c.column.table)]
            return (hinted or best)[0], []
        best = [c for c in best if c.dictionary and c.dictionary.links[0].is_named_alike] or best
        best = [c for c in best if hinted_table(c.column, *([c.dictionary.table] if c.dictionary else []))] or best
        best = [c for c in best if hints.CODE.fits(c.column)] or best
        numbers = [column for column in columns if column.numeric >= 0.3 and column not in (c.column for c in codings)]
        best = [c for c in best[:10] if len(best) > 1 and self._explains(c.column, numbers) >= 0.5] or best
        candidates, table = [coding.column for coding in best], best[0].column.table
        doubt = f"Is the code in {either(candidates)} of {table}? The step has {candidates[0]}."
        return best[0], [doubt] * (len(best) > 1)

    def _events(self, setting: Setting, coding: Coding, spare: Sequence[SourceColumn], unit: Unit | None) -> Events:
        events, code = Events(setting, coding), coding.column
        if not coding.is_recognised and coding.label:
            events.evidence.append(f"{code} is the code. No vocabulary fits it, so its values are local codes.")
        events.adopt(coding)
        named = hinted_table(code, setting.table, *([coding.dictionary.table] if coding.dictionary else []))
        table = coding.main_table if coding.is_recognised else named
        if coding.dictionary and not unit and setting.is_about_events:
            entries = [column for column in coding.dictionary.table.columns if column is not coding.label]
            unit = find_unit(entries, self._codings.vocabularies.units)
        if (
            table in _TABLES_WITH_A_VALUE
            and setting.is_about_events
            and (unit or table != "observation" or any(map(hints.VALUE.fits, spare)))
        ):
            events.result = find_result(self._evidence, code, spare, has_unit=bool(unit))
            events.adopt(events.result)
        if unit and events.result.values:
            events.unit = unit.column
            events.evidence.append(unit.evidence)
        if not coding.is_recognised:
            table = self._table_of_local_codes(events, coding, named)
        events.default_table = table or "observation"
        if table == "drug_exposure":
            events.days_supply = next(
                (c for c in spare if c.whole == 1 and hints.DAYS_SUPPLY.fits(c) and c.high <= 999), None
            )
            if events.days_supply:
                events.evidence.append(f"{events.days_supply} is the days of supply, by its name.")
        return events

    def _table_of_local_codes(self, events: Events, coding: Coding, named: str | None) -> str | None:
        """Wards and insurers have codes and labels too, so something must show that these are clinical events."""
        labels = list(filter(None, coding.labels.values())) or list(coding.column.common)
        if table := named:
            why = "the names say so"
        elif events.unit and events.unit.share(words.DOSE_UNIT.fullmatch) < 0.8:
            table, why = "measurement", "they have results with units"
        elif table := self._table_of_labels(labels):
            why = "many of their labels are like the names of its concepts"
        if table:
            events.evidence.append(f"Unmapped rows go to {table}: {why}.")
            if table not in _TABLES_WITH_A_VALUE:
                events.result, events.unit = Result(), None
        else:
            what = f"Are the rows of {events.table} clinical events, and of which kind?"
            events.questions.append(f"{what} Nothing shows what {coding.column} has codes of. Set `default_table`.")
        return table


def _dated_by_parent(setting: Setting) -> Choice:
    why = f"The rows have no date, so each takes the start of its row in {setting.period.start.table}."
    choice = Choice(evidence=[why], questions=list(setting.period.questions))
    if (link := setting.dated_by) and link.person:
        choice.evidence.append(f"{link.column} and the person together find that row, by {link.key}.")
        if not link.has_the_same_name:
            what = f"Does {link.column.full_name} refer to {link.key.full_name} of the same person?"
            choice.questions.append(f"{what} Its numbers may fit by chance.")
    return choice
