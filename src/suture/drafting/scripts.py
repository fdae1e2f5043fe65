"""Writes the SQL steps of a draft: persons, their sex, visits and deaths. They leave the ids to Suture."""

from collections.abc import Sequence

from suture.drafting import words
from suture.drafting.births import Birth
from suture.drafting.columns import SourceColumn
from suture.drafting.deaths import Deaths
from suture.drafting.persons import Persons
from suture.drafting.sexes import Sex
from suture.drafting.steps import Step, literals, source_table
from suture.drafting.visit_ends import VisitEnd
from suture.drafting.visits import Visits

AGE_YEAR = "age_year"
"""The parameter for the year in which the source's ages were true."""
_EHR = "32817"
_ENDS_ON_ITS_START = "-- A visit with no end, or with one before its start, ends on the day it starts."
_REMARKS = {_EHR: "EHR", "32827": "EHR encounter record"}


def people_step(persons: Persons, birth: Birth, sex: Sex | None) -> Step:
    step = _sql_step("people")
    for part in (persons, birth):
        step.adopt(part)
    values = {"person_source_value": step.text("s", persons.id), "gender_concept_id": "0"}
    if sex and not sex.questions:
        step.adopt(sex)
        values["gender_concept_id"] = _gender(step.text("s", sex.column), sex.male, sex.female)
    if sex and sex.is_certain_column:
        values["gender_source_value"] = step.text("s", sex.column)
    values |= _birth(step, birth) | {"race_concept_id": "0", "ethnicity_concept_id": "0"}
    if persons.id.is_key:
        step.keys[persons.table] = [persons.id]
    else:
        step.required.append(persons.id)
    step.script = _insert("person", values, [f"FROM {source_table(persons.table)} s"], distinct=not persons.id.is_key)
    return step


def _birth(step: Step, birth: Birth) -> dict[str, str]:
    step.required += filter(None, (birth.when, birth.age))
    if birth.when and birth.is_a_month and not birth.age:
        month = step.text("s", birth.when)
        return {
            "year_of_birth": f"CAST(left({month}, 4) AS INTEGER)",
            "month_of_birth": f"CAST(right({month}, 2) AS INTEGER)",
        }
    when = step.value("s", birth.when) if birth.when else f"${AGE_YEAR}" if birth.age else "NULL"
    if birth.when and not birth.when.dates:
        step.types[birth.when] = "integer"
    year = f"year({when})" if birth.when and birth.when.dates else when
    if birth.age:
        step.types[birth.age] = "integer" if birth.age.whole == birth.age.numeric else "float"
        age = step.value("s", birth.age)
        return {"year_of_birth": f"{year} - {age if step.types[birth.age] == 'integer' else f'floor({age})'}"}
    if year == when:
        return {"year_of_birth": year}
    parts = {"month_of_birth": f"month({when})", "day_of_birth": f"day({when})", "birth_datetime": when}
    return {"year_of_birth": year, **parts}


def sex_step(persons: Persons, sex: Sex) -> Step:
    """The step for a sex that is in question, so that the persons can be loaded without it."""
    step = _sql_step("sex")
    step.adopt(sex)
    value = step.text("s", sex.column)
    gender = _gender(value, sex.male or ["the value for male"], sex.female or ["the value for female"])
    step.script = "\n".join(
        [
            "UPDATE target.person",
            f"SET gender_concept_id = {gender},",
            f"    gender_source_value = {value}",
            f"FROM {source_table(persons.table)} s",
            f"WHERE person_source_value = {step.text('s', persons.id)};",
        ]
    )
    return step


def visits_step(visits: Visits) -> Step:
    step, period, end = _sql_step("visits"), visits.period, visits.certain_end
    step.adopt(visits)
    step.required.append(period.start)
    person, start = _join_to_person(step, visits.person), step.value("s", period.start)
    values = {"person_id": "p.person_id", "visit_concept_id": "0"}
    if visits.kind:
        values["visit_concept_id"] = _case(step.text("s", visits.kind), list(words.visit_kinds(visits.kind).items()))
    values["visit_start_date"] = _day(start, period.start)
    if _has_times(period.start):
        values["visit_start_datetime"] = start
    values |= _visit_end(step, period.start, end) if end else {"visit_end_date": values["visit_start_date"]}
    values["visit_type_concept_id"] = "32827"
    if visits.id:
        values["visit_source_value"], step.keys[visits.table] = step.text("s", visits.id), [visits.id]
    clauses = [f"FROM {source_table(visits.table)} s", person]
    if status := visits.status:
        missed = sorted(set(filter(words.NOT_ATTENDED.fullmatch, map(str.lower, status.common))))
        clauses.append(f"WHERE lower(coalesce({step.text('s', status)}, '')) NOT IN ({literals(missed)})")
    step.script = _insert("visit_occurrence", values, clauses)
    if end:
        step.script = f"{_ENDS_ON_ITS_START}\n{step.script}"
    return step


def _visit_end(step: Step, start: SourceColumn, end: SourceColumn) -> dict[str, str]:
    began, ended = step.value("s", start), step.value("s", end)
    values = {"visit_end_date": _day(f"greatest({began}, {ended})", start, end)}
    return values | (
        {"visit_end_datetime": f"CASE WHEN {ended} >= {began} THEN {ended} END"} if _has_times(end) else {}
    )


def visit_ends_step(visits: Visits, end: VisitEnd) -> Step:
    """The step for an end that is in question, so that the visits can be loaded without it."""
    step, start = _sql_step("visit_ends"), visits.period.start
    step.adopt(end)
    step.questions += visits.questions
    values = [f"{name} = {value}" for name, value in _visit_end(step, start, end.date).items()]
    if visits.id:
        same = f"v.visit_source_value = {step.text('s', visits.id)}"
    else:
        same = f"v.visit_start_{'datetime' if _has_times(start) else 'date'} = {step.value('s', start)}"
    step.script = "\n".join(
        [
            _ENDS_ON_ITS_START,
            "UPDATE target.visit_occurrence v",
            "SET " + ",\n    ".join(values),
            f"FROM {source_table(visits.table)} s",
            _join_to_person(step, visits.person),
            f"WHERE v.person_id = p.person_id AND {same};",
        ]
    )
    return step


def deaths_step(deaths: Deaths, persons: Persons) -> Step:
    step = _sql_step("deaths")
    step.adopt(deaths)
    person, date = _join_to_person(step, deaths.person), step.value("s", deaths.date)
    clauses = [f"FROM {source_table(deaths.date.table)} s", person, f"WHERE {date} IS NOT NULL"]
    if not (deaths.person is persons.id and persons.id.is_key):
        date = f"min({date})"
        clauses.append("GROUP BY p.person_id")
    values = {"person_id": "p.person_id", "death_date": _day(date, deaths.date)}
    if _has_times(deaths.date):
        values["death_datetime"] = date
    step.script = _insert("death", values | {"death_type_concept_id": _EHR}, clauses)
    return step


def _sql_step(name: str) -> Step:
    step = Step(name)
    step.settings["sql"] = step.file
    return step


def _join_to_person(step: Step, person: SourceColumn) -> str:
    return f"JOIN target.person p ON p.person_source_value = {step.text('s', person)}"


def _has_times(column: SourceColumn | None) -> bool:
    return bool(column and column.dates and column.dates.type == "datetime")


def _day(moment: str, *columns: SourceColumn | None) -> str:
    return f"CAST({moment} AS DATE)" if any(map(_has_times, columns)) else moment


def _gender(value: str, male: Sequence[str], female: Sequence[str]) -> str:
    """A delivery that has only one sex still gets a line for the other, under its usual word."""
    return _case(value, [((8507, "Male"), male or ["male"]), ((8532, "Female"), female or ["female"])])


def _case(value: str, concepts: Sequence[tuple[tuple[int, str], Sequence[str]]]) -> str:
    branches = [
        f"    WHEN {literals([spelling])} THEN {concept_id}  -- {name}"
        for (concept_id, name), spellings in concepts
        for spelling in spellings
    ]
    return "\n    ".join([f"CASE lower({value})", *branches, "    ELSE 0", "END"])


def select_list(values: dict[str, str], *, distinct: bool = False) -> list[str]:
    """Returns the lines of a SELECT, with each value under its name."""
    lines = ["SELECT DISTINCT" if distinct else "SELECT"]
    for n, (name, value) in enumerate(values.items(), 1):
        named = value if value.partition(".")[2] == name else f"{value} AS {name}"
        remark = f"  -- {_REMARKS[value]}" if value in _REMARKS else ""
        lines.append(f"    {named}{',' * (n < len(values))}{remark}")
    return lines


def _insert(table: str, values: dict[str, str], clauses: Sequence[str], *, distinct: bool = False) -> str:
    return "\n".join([f"INSERT INTO target.{table} BY NAME", *select_list(values, distinct=distinct), *clauses]) + ";"
