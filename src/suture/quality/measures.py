"""What each type of check counts. One condition gives both a check's count and its rows."""

from collections.abc import Callable, Sequence
from datetime import date, timedelta
from functools import cached_property
from typing import NamedTuple

from suture.quality.catalogue import VOCABULARY_TABLES, Check
from suture.quality.counting import Count, Counter, Frame, rows_where
from suture.quality.tables import CdmTable, Dataset
from suture.sql import case

_GENDERS = {"male": 8507, "female": 8532}
_DAYS_AFTER_DEATH, _DAYS_AROUND_A_VISIT = 60, 7


class Measure(NamedTuple):
    violated: Count | int
    denominator: Count | int
    frame: Frame | None = None
    condition: str = ""
    """Picks the frame's offending rows."""


def _offending(frame: Frame, condition: str, denominator: Count | int) -> Measure:
    return Measure(rows_where(frame, condition), denominator, frame, condition)


class Measures:
    """Call it with a check whose table and field are there. It raises LackingError for anything else it needs."""

    def __init__(self, data: Dataset, counter: Counter, checks: Sequence[Check], today: date) -> None:
        self._ancestors = sorted({n for c in checks if c.type == "plausibleGenderUseDescendants" for n in c.concepts})
        self._data, self._sql, self._counter, self._today = data, data.sql, counter, today
        self._by_type: dict[str, Callable[[Check, CdmTable, str], Measure]] = {
            "measurePersonCompleteness": self._persons_without_rows,
            "measureConditionEraCompleteness": self._persons_without_eras,
            "measureObservationPeriodOverlap": self._overlaps,
            **dict.fromkeys(("isRequired", "measureValueCompleteness"), self._empty),
            "cdmDatatype": self._misfits,
            "isPrimaryKey": self._repeats,
            "isForeignKey": self._orphans,
            **dict.fromkeys(("fkDomain", "fkClass"), self._other_kind),
            "isStandardValidConcept": self._not_standard,
            **dict.fromkeys(("standardConceptRecordCompleteness", "sourceConceptRecordCompleteness"), self._unmapped),
            "sourceValueCompleteness": self._unmapped_values,
            **dict.fromkeys(("plausibleValueLow", "plausibleValueHigh"), self._out_of_bounds),
            "plausibleAfterBirth": self._before_birth,
            "plausibleTemporalAfter": self._before_other,
            "plausibleStartBeforeEnd": self._after_end,
            **dict.fromkeys(("plausibleBeforeDeath", "plausibleDuringLife"), self._after_death),
            "withinVisitDates": self._outside_visit,
            "plausibleGender": self._other_gender,
            "plausibleGenderUseDescendants": self._other_gender_below,
            "plausibleUnitConceptIds": self._other_unit,
        }

    def __call__(self, check: Check) -> Measure:
        if check.type in ("cdmTable", "cdmField"):
            return Measure(0, 1)
        return self._by_type[check.type](check, self._data.table(check.table), check.field or "")

    def _plus(self, day: str, days: int) -> str:
        return self._sql.add_days(day, str(days))

    def _has_no(self, table: CdmTable, owner: CdmTable) -> Frame:
        """The owner's rows, with `h.person_id` null where the person has no row in the table."""
        having = f"SELECT DISTINCT {table.value('person_id')} AS person_id FROM {table.relation} t"
        return Frame(owner, f"LEFT JOIN ({having}) h ON h.person_id = {owner.value('person_id')}")

    def _persons_without_rows(self, _: Check, table: CdmTable, __: str) -> Measure:
        frame = self._has_no(table, self._data.table("person"))
        return _offending(frame, "h.person_id IS NULL", Count(frame, "count(*)"))

    def _persons_without_eras(self, _: Check, eras: CdmTable, __: str) -> Measure:
        conditions = self._data.table("condition_occurrence")
        frame, mapped = self._has_no(eras, conditions), f"{conditions.value('condition_concept_id')} <> 0"
        lacking = f"{mapped} AND h.person_id IS NULL"
        persons = (f"count(DISTINCT {case((own, conditions.value('person_id')))})" for own in (lacking, mapped))
        return Measure(Count(frame, next(persons)), Count(frame, next(persons)), frame, lacking)

    def _overlaps(self, _: Check, table: CdmTable, __: str) -> Measure:
        person, start, end = map(
            table.value, ("person_id", "observation_period_start_date", "observation_period_end_date")
        )
        earlier = "PARTITION BY person_id ORDER BY since, until ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING"
        periods = f"SELECT {person} AS person_id, {start} AS since, {end} AS until FROM {table.relation} t"
        reached = f"SELECT person_id, since, max(until) OVER ({earlier}) AS reach FROM ({periods}) q"
        touching = f"SELECT DISTINCT person_id FROM ({reached}) q WHERE since <= {self._plus('reach', 1)}"
        frame = Frame(table, f"LEFT JOIN ({touching}) o ON o.person_id = {person}")
        counts = Count(frame, "count(DISTINCT o.person_id)"), Count(frame, f"count(DISTINCT {person})")
        return Measure(*counts, frame, "o.person_id IS NOT NULL")

    def _empty(self, _: Check, table: CdmTable, field: str) -> Measure:
        return Measure(table.rows - table.filled[field], table.rows, Frame(table), f"{table.cell(field)} IS NULL")

    def _misfits(self, _: Check, table: CdmTable, field: str) -> Measure:
        misfit = table.misfit(field)
        return _offending(Frame(table), misfit, table.rows) if misfit else Measure(0, table.rows)

    def _repeats(self, _: Check, table: CdmTable, field: str) -> Measure:
        key, rows = table.cell(field), f"{table.relation} t"
        if table.is_native(field) and table.stored[field].type == "integer":
            # Each of 32 neighbouring ids has a bit, and their sum exceeds their union only if one repeats.
            # Ids are mostly serial, so finding those blocks first takes a fifth of the time of grouping by every id.
            block, bit = f"({key} >> 5)", f"CAST(1 AS BIGINT) << CAST({key} & 31 AS INTEGER)"
            rows += f" WHERE {block} IN (SELECT {block} FROM {rows} GROUP BY 1 HAVING sum({bit}) > bit_or({bit}))"
        repeated = f"SELECT {key} AS id FROM {rows} GROUP BY 1 HAVING count(*) > 1"
        return _offending(Frame(table, f"JOIN ({repeated}) r ON r.id = {key}"), "TRUE", table.rows)

    def _concept(self, table: CdmTable, field: str) -> Frame:
        self._counter.concepts()
        return Frame(table, summarised=True, concept=self._counter.coded(table, field))

    def _orphans(self, check: Check, table: CdmTable, field: str) -> Measure:
        (parent, key), value = check.other, table.value(field)
        if not table.filled[field]:
            return Measure(0, table.rows)
        if parent == "concept" and table.name not in VOCABULARY_TABLES:
            frame, found = self._concept(table, field), "c.concept_id"
        elif field == "person_id":
            frame, found = self._with_person(table), "p.person_id"
        elif field == "visit_occurrence_id":
            frame, found = self._with_visit(table), "v.visit_occurrence_id"
        else:
            keys, found = f"SELECT DISTINCT {key} FROM {self._data.lookup(parent, key)} q", f"k_{field}.{key}"
            frame = Frame(table, lookup=f"LEFT JOIN ({keys}) k_{field} ON {found} = {value}")
        return _offending(frame, f"{table.cell(field)} IS NOT NULL AND {found} IS NULL", table.rows)

    def _wrong_concept(self, table: CdmTable, field: str, fault: str, denominator: int) -> Measure:
        if not table.filled[field]:
            return Measure(0, denominator)
        return _offending(self._concept(table, field), f"c.concept_id <> 0 AND ({fault})", denominator)

    def _other_kind(self, check: Check, table: CdmTable, field: str) -> Measure:
        kind = "domain_id" if check.type == "fkDomain" else "concept_class_id"
        return self._wrong_concept(table, field, f"c.{kind} <> {self._sql.literal(check.value)}", table.rows)

    def _not_standard(self, _: Check, table: CdmTable, field: str) -> Measure:
        fault = "coalesce(c.standard_concept, '') <> 'S' OR c.invalid_reason <> ''"
        return self._wrong_concept(table, field, fault, table.filled[field])

    def _unmapped(self, check: Check, table: CdmTable, field: str) -> Measure:
        frame, concept = Frame(table, summarised=True), self._counter.coded(table, field)
        if not check.other[1]:
            return _offending(frame, f"{concept} = 0", table.filled[field])
        has_code = f"{self._counter.coded(table, check.other[1])} IS NOT NULL"
        either = rows_where(frame, f"{concept} IS NOT NULL OR {has_code}")
        return _offending(frame, f"{concept} = 0 OR ({concept} IS NULL AND {has_code})", either)

    def _unmapped_values(self, check: Check, table: CdmTable, field: str) -> Measure:
        frame, code = Frame(table, summarised=True), self._counter.coded(table, field)
        unmapped = f"{self._counter.coded(table, check.other[1])} = 0"

        def distinct(among: str) -> Count:
            has_null = case((f"{among} AND {code} IS NULL", 1), otherwise=0)
            return Count(frame, f"count(DISTINCT {case((among, code))}) + max({has_null})")

        return Measure(distinct(unmapped), distinct("TRUE"), frame, unmapped)

    def _out_of_bounds(self, check: Check, table: CdmTable, field: str) -> Measure:
        moving = {"tomorrow": self._today + timedelta(1), "next_year": self._today.year + 1}
        bound = str(moving.get(check.value, check.value))
        if table.model.columns[field].type in ("date", "datetime"):
            bound = self._sql.cast(self._sql.literal(bound), "date")
        beyond = "<" if check.type == "plausibleValueLow" else ">"
        return _offending(Frame(table), f"{table.value(field)} {beyond} {bound}", table.filled[field])

    @cached_property
    def _persons(self) -> str:
        person = self._data.table("person")
        year, month, day = (person.value(f"{part}_of_birth") for part in ("year", "month", "day"))

        def within(value: str, most: int, otherwise: int | None) -> str:
            return case((f"{value} BETWEEN 1 AND {most}", f"CAST({value} AS INTEGER)"), otherwise=otherwise)

        year, moment = within(year, 9999, None), person.value("birth_datetime")
        born = self._sql.add_days(f"make_date({year}, {within(month, 12, 1)}, 1)", f"{within(day, 31, 1)} - 1")
        return f"""(
            SELECT {person.value("person_id")} AS person_id, coalesce({moment}, {born}) AS born,
                coalesce({moment}, make_date({year}, 6, 1)) AS roughly_born FROM {person.relation} t)"""

    def _with_person(self, table: CdmTable) -> Frame:
        return Frame(table, f"LEFT JOIN {self._persons} p ON p.person_id = {table.value('person_id')}")

    def _before_birth(self, _: Check, table: CdmTable, field: str) -> Measure:
        return _offending(self._with_person(table), f"{table.value(field)} < p.born", table.filled[field])

    def _before_other(self, check: Check, table: CdmTable, field: str) -> Measure:
        if check.other[0] == "person":
            return _offending(self._with_person(table), f"{table.value(field)} < p.roughly_born", table.rows)
        return _offending(Frame(table), f"{table.value(field)} < {table.value(check.other[1])}", table.rows)

    def _after_end(self, check: Check, table: CdmTable, field: str) -> Measure:
        frame, start, end = Frame(table), table.value(field), table.value(check.other[1])
        return _offending(frame, f"{end} < {start}", rows_where(frame, f"{start} IS NOT NULL AND {end} IS NOT NULL"))

    def _after_death(self, check: Check, table: CdmTable, field: str) -> Measure:
        deaths = f"""
            SELECT person_id, {self._plus("death_date", _DAYS_AFTER_DEATH)} AS latest,
                row_number() OVER (PARTITION BY person_id ORDER BY death_date) AS nth
            FROM {self._data.lookup("death", "person_id", "death_date")} q"""
        frame, day = Frame(table, f"JOIN ({deaths}) d ON d.person_id = {table.value('person_id')}"), table.value(field)
        among = "d.nth = 1" if check.type == "plausibleDuringLife" else f"{day} IS NOT NULL"
        return _offending(frame, f"{day} > d.latest", rows_where(frame, among))

    def _with_visit(self, table: CdmTable) -> Frame:
        stored = self._data.lookup("visit_occurrence", "visit_occurrence_id", "visit_start_date", "visit_end_date")
        visits = f"""
            SELECT visit_occurrence_id, {self._plus("visit_start_date", -_DAYS_AROUND_A_VISIT)} AS earliest,
                {self._plus("visit_end_date", _DAYS_AROUND_A_VISIT)} AS latest
            FROM {stored} q"""
        return Frame(table, f"LEFT JOIN ({visits}) v ON v.visit_occurrence_id = {table.value('visit_occurrence_id')}")

    def _outside_visit(self, _: Check, table: CdmTable, field: str) -> Measure:
        if not table.filled.get("visit_occurrence_id"):
            return Measure(0, 0)
        frame, day = self._with_visit(table), table.value(field)
        return _offending(
            frame, f"{day} < v.earliest OR {day} > v.latest", Count(frame, "count(v.visit_occurrence_id)")
        )

    def _gendered(self, check: Check, table: CdmTable) -> tuple[str, str]:
        """The join to the person, and the condition that the gender is the wrong one."""
        persons = self._data.lookup("person", "person_id", "gender_concept_id")
        join = f"JOIN {persons} p ON p.person_id = {table.value('person_id')}"
        return join, f"p.gender_concept_id <> {_GENDERS[check.value.lower()]}"

    def _other_gender(self, check: Check, table: CdmTable, field: str) -> Measure:
        (join, wrong), only = self._gendered(check, table), (self._counter.coded(table, field), check.concepts[0])
        with_concept = rows_where(Frame(table, summarised=True, only=only), "TRUE")
        return _offending(Frame(table, join, only=only), wrong, with_concept)

    def _other_gender_below(self, check: Check, table: CdmTable, field: str) -> Measure:
        join, wrong = self._gendered(check, table)
        if not table.filled[field]:
            return Measure(0, 0)
        pairs = self._data.lookup("concept_ancestor", "descendant_concept_id", "ancestor_concept_id")
        listed = f"SELECT * FROM {pairs} q WHERE ancestor_concept_id IN ({', '.join(map(str, self._ancestors))})"
        below = f"""JOIN {self._counter.shared(listed)} a
            ON a.descendant_concept_id = {self._counter.coded(table, field)}
            AND a.ancestor_concept_id IN ({", ".join(map(str, check.concepts))})"""
        return _offending(Frame(table, f"{below} {join}"), wrong, rows_where(Frame(table, below, True), "TRUE"))

    def _other_unit(self, check: Check, table: CdmTable, field: str) -> Measure:
        frame = Frame(table, summarised=True, only=(self._counter.coded(table, field), check.concepts[0]))
        unit = self._counter.coded(table, "unit_concept_id")
        return _offending(frame, f"{unit} NOT IN (0, {check.value})", rows_where(frame, f"coalesce({unit}, -1) <> 0"))
