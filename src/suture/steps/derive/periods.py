"""Derives observation periods, in which a person's events would have been recorded, and eras by OHDSI's rules.

Both must handle placeholder dates, such as an end of 9999-12-31 that means "still going on". No fixed year separates
them from real dates, since de-identified data is shifted into the future: MIMIC's dates run from 2100 to beyond 2200.
So an end date is compared with the start dates in the same data.
"""

from collections.abc import Collection, Mapping, Sequence
from datetime import date, timedelta
from typing import Literal

from pydantic import Field

from suture.core.cdm import Cdm, Table
from suture.core.errors import PipelineError, Problem
from suture.core.plan import Check, Fetch, Numbering, Plan, Stage
from suture.core.sql import Dialect, any_of, case, union_all
from suture.core.sql.dates import merged, span
from suture.steps.base import Context, Settings
from suture.steps.cdm_tables import fill, needed_vocabulary_table
from suture.steps.impossible import is_real_supply

STOCK_STARTS = "rows that start on a stock date such as 1900-01-01, and so count in no period or era"
EVENT_TABLES = (
    *("visit_occurrence", "condition_occurrence", "drug_exposure"),
    *("procedure_occurrence", "device_exposure", "measurement", "observation"),
)
_EARLIEST_OPEN_END = date(2038, 1, 1)
"""The earliest placeholder for an open end that systems use: 32-bit clocks overflow in 2038."""
_TEN_YEARS = 3660
_NEVER_REAL_UNTIL = date(1901, 12, 31)
"""Systems write a blank as 1900-01-01, 1901-01-01, the earliest day of a 32-bit clock, or some day before those."""
_NEVER_REAL_FROM = date(4000, 1, 1)
_NEVER_REAL = (date(2099, 12, 31), date(2999, 1, 1), date(2999, 12, 31), date(3000, 1, 1), date(3000, 12, 31))


def day(sql: Dialect, value: date) -> str:
    return sql.cast(sql.literal(value.isoformat()), "date")


def is_real_start(sql: Dialect, start: str) -> str:
    """SQL that is false for a placeholder date that means "unknown" or "not yet", and null for a blank."""
    stock = ", ".join(day(sql, each) for each in _NEVER_REAL)
    after, before = day(sql, _NEVER_REAL_UNTIL), day(sql, _NEVER_REAL_FROM)
    # The first comparison decides nearly every row, which keeps this fast.
    is_not_late = f"{start} < {day(sql, min(_NEVER_REAL))} OR ({start} < {before} AND {start} NOT IN ({stock}))"
    return f"({start} > {after} AND ({is_not_late}))"


def dated_rows(context: Context, tables: Collection[Table]) -> str:
    """A query for `person_id`, `start_date` and `end_date` of these tables' rows that have a real start."""
    rows = []
    for table in tables:
        start = str(table.start_date)
        end = next((c for c in table.columns if c.endswith("_end_date") and not c.startswith("verbatim")), start)
        rows.append(
            f"SELECT person_id, {start} AS start_date, {end} AS end_date"
            f" FROM {context.roles.table('target', table.name)} WHERE {is_real_start(context.sql, start)}"
        )
    return union_all(rows)


def may_be_open(sql: Dialect, table: Table) -> str | None:
    """SQL for whether a row may have an open end, which `OpenEnds` replaces with a date from any person's rows."""
    dates = [name for name in table.columns if name == table.start_date or name.endswith("_end_date")]
    if "days_supply" in table.columns:
        dates.append(sql.add_days(str(table.start_date), case((is_real_supply("days_supply"), "days_supply"))))
    # An event with no end lasts one day.
    eve = day(sql, _EARLIEST_OPEN_END - timedelta(1))
    return any_of(f"{name} >= {eve}" for name in dates) if dates and table.name not in ("person", "death") else None


class OpenEnds:
    """Replaces open end dates. `plan` finds the last real date in the data, and `spans` uses it as their end."""

    def __init__(self, context: Context, cdm: Cdm, tables: Collection[str], latest: date | None) -> None:
        """`tables` are searched as well as `EVENT_TABLES`. If `latest` is given, it is used as the last real date."""
        self._context, self._cdm, self._latest = context, cdm, latest
        self._tables = [cdm.tables[name] for name in self.tables_read(cdm, tables)]
        self._last_start, self._last_dates = context.names("last_start"), context.names("last_dates")

    @staticmethod
    def tables_read(cdm: Cdm, tables: Collection[str]) -> list[str]:
        return [name for name in dict.fromkeys((*EVENT_TABLES, *tables, "death")) if name in cdm.tables]

    def plan(self) -> Plan:
        sql, rows = self._context.sql, dated_rows(self._context, self._tables)
        real_ends = f"SELECT max(end_date) FROM ({rows}) e CROSS JOIN {self._last_start} l WHERE NOT {self._is_open()}"
        last_real = day(sql, self._latest) if self._latest else f"greatest(last_start, ({real_ends}))"
        stock_starts = [
            f"SELECT 1 AS one FROM {self._context.roles.table('target', table.name)}"
            f" WHERE NOT {is_real_start(sql, str(table.start_date))}"
            for table in self._tables
        ]
        return [
            Fetch(STOCK_STARTS, f"SELECT count(*) FROM ({union_all(stock_starts)}) s"),
            Stage(self._last_start, f"SELECT max(start_date) AS last_start FROM ({rows}) e"),
            Stage(self._last_dates, f"SELECT last_start, {last_real} AS last_real FROM {self._last_start}"),
        ]

    def _is_open(self) -> str:
        """SQL for whether an end is open: ten years after every start, or after its own if at a century's turn."""
        sql = self._context.sql
        written = sql.cast("e.end_date", "text")
        turns_century = any_of(f"{written} LIKE '__{ending}%'" for ending in ("99-12-31", "99-01-01", "00-01-01"))
        return case(
            (f"e.end_date < {day(sql, _EARLIEST_OPEN_END)}", "FALSE"),
            (f"e.end_date > {sql.add_days('l.last_start', str(_TEN_YEARS))}", "TRUE"),
            (f"e.end_date > {sql.add_days('e.start_date', str(_TEN_YEARS))}", turns_century),
            otherwise="FALSE",
        )

    def spans(self, rows: str, columns: Collection[str] = (), days_added: int = 0) -> str:
        """Turns a query like `dated_rows` into one for `person_id`, `first_day`, `last_day` and the other `columns`.

        An open end becomes the last real date, or the date of death if that is earlier. It is moved back by
        `days_added`, which the caller will add again.
        """
        sql, last, deaths = self._context.sql, "l.last_real", ""
        if "death" in self._cdm.tables:
            death, is_real = self._context.roles.table("target", "death"), is_real_start(sql, "death_date")
            died = f"SELECT person_id, max(death_date) AS died FROM {death} WHERE {is_real} GROUP BY person_id"
            last, deaths = "least(l.last_real, d.died)", f" LEFT JOIN ({died}) d ON d.person_id = e.person_id"
        end = case((self._is_open(), sql.add_days(last, f"-{days_added}")), otherwise="e.end_date")
        kept = ", ".join(f"e.{name}" for name in ("person_id", *columns))
        last_dates = f"{self._last_dates} l{deaths}"
        closed = f"SELECT {kept}, e.start_date, {end} AS end_date FROM ({rows}) e CROSS JOIN {last_dates}"
        return f"SELECT {kept}, {span('start_date', 'end_date')} FROM ({closed}) e"


NO_PERIOD = "persons with no event in the period's tables and limits, and so no observation period"

DatedTable = Literal[
    "visit_occurrence",
    "visit_detail",
    "condition_occurrence",
    "drug_exposure",
    "procedure_occurrence",
    "device_exposure",
    "measurement",
    "observation",
    "specimen",
    "note",
    "payer_plan_period",
    "observation_period",
    "death",
]


class PeriodSettings(Settings):
    tables: tuple[DatedTable, ...] = Field(
        default=(
            *("visit_occurrence", "condition_occurrence", "drug_exposure"),
            *("procedure_occurrence", "device_exposure", "measurement"),
        ),
        min_length=1,
    )
    """The tables whose dates are used. Observations are left out by default, since many record past history.

    With `death`, a period reaches to the day of death.
    """
    gap_days: int | None = Field(default=None, ge=1, le=36500)
    """Start a new period after a gap of this many days or more. By default a person has one period."""
    extend_days: int = Field(default=0, ge=0, le=36500)
    """A period ends this many days after its last event."""
    after_death_days: int | None = Field(default=None, ge=0, le=36500)
    """No period ends later than this many days after death."""
    from_birth: bool = False
    """No period starts before birth."""
    earliest: date | None = None
    """No period starts before this day, such as the one on which the record system went live."""
    latest: date | None = None
    """No period ends after this day, such as the day of the extract. It also replaces open end dates, in eras too."""
    type: int = 32882
    """The type concept. 32882 is a standard algorithm from the EHR."""


def observation_periods(context: Context, cdm: Cdm, settings: PeriodSettings, ends: OpenEnds) -> Plan:
    sql, periods, person = context.sql, context.names("periods"), context.roles.table("target", "person")
    rows = union_all(
        [
            f"SELECT e.*, {int(name != 'death')} AS events FROM ({dated_rows(context, [cdm.tables[name]])}) e"
            for name in dict.fromkeys(settings.tables)
        ]
    )
    spans = ends.spans(rows, ["events"], days_added=settings.extend_days)
    if settings.gap_days is None:
        joined = f"""
            SELECT person_id, min(first_day) AS first_day, max(last_day) AS last_day
            FROM ({spans}) s GROUP BY person_id"""
    else:
        # Periods may neither overlap nor touch, even once they are extended.
        joined = merged(sql, spans, ["person_id"], max(settings.gap_days - 1, settings.extend_days + 1), ["events"])
        # A death long after the last event is often known only from a registry, and shows no observation.
        joined = f"SELECT * FROM ({joined}) s WHERE events > 0"
    values = {
        "observation_period_id": sql.row_number,
        "person_id": "person_id",
        "observation_period_start_date": "first_day",
        "observation_period_end_date": "last_day",
        "period_type_concept_id": str(settings.type),
    }
    has_period = f"SELECT 1 FROM {periods} o WHERE o.person_id = p.person_id"
    return [
        Stage(periods, sql.for_numbering(_within_limits(context, joined, settings), ["person_id", "first_day"])),
        Fetch(NO_PERIOD, f"SELECT count(p.person_id) FROM {person} p WHERE NOT EXISTS ({has_period})"),
        fill(sql, cdm.tables["observation_period"], values, periods, "replace")._replace(numbering=Numbering()),
    ]


def _within_limits(context: Context, periods: str, settings: PeriodSettings) -> str:
    """Cuts periods to the settings' limits. `greatest` and `least` ignore nulls, so a missing limit has no effect."""
    sql, roles = context.sql, context.roles
    starts, ends, death = ["s.first_day"], [sql.add_days("s.last_day", str(settings.extend_days))], ""
    starts += [day(sql, settings.earliest)] if settings.earliest else []
    ends += [day(sql, settings.latest)] if settings.latest else []
    born = sql.null("date")
    if settings.from_birth:
        year, month = (f"CAST({part} AS INTEGER)" for part in ("year_of_birth", "coalesce(month_of_birth, 1)"))
        by_parts = sql.add_days(f"make_date({year}, {month}, 1)", "coalesce(day_of_birth, 1) - 1")
        born = f"coalesce({sql.cast('birth_datetime', 'date')}, {by_parts})"
    if settings.after_death_days is not None:
        deaths = f"SELECT person_id, max(death_date) AS died FROM {roles.table('target', 'death')} GROUP BY person_id"
        death = f"LEFT JOIN ({deaths}) d ON d.person_id = s.person_id"
        ends.append(sql.add_days("d.died", str(settings.after_death_days)))
    persons = f"SELECT person_id, min({born}) AS born FROM {roles.table('target', 'person')} GROUP BY person_id"
    return f"""
        SELECT * FROM (
            SELECT s.person_id, greatest({", ".join(starts)}, p.born) AS first_day,
                least({", ".join(ends)}, {sql.null("date")}) AS last_day
            FROM ({periods}) s JOIN ({persons}) p ON p.person_id = s.person_id {death}
        ) s WHERE first_day <= last_day"""


NO_INGREDIENT = "drug exposures whose concept has no ingredient in concept_ancestor, and so no era"
NEGATIVE_SUPPLY = "drug exposures with a negative days_supply, as a reversed claim has, and so no era"
_NO_ANCESTORS = Problem(
    "the vocab's concept_ancestor is empty, so drugs have no ingredients",
    advice="Load an ATHENA download that has CONCEPT_ANCESTOR.csv, or do not derive drug_era.",
)
_KEYS = ("person_id", "concept_id")
_CARRIED = ("concept_id", "records")


class EraSettings(Settings):
    gap_days: int = Field(default=30, ge=0, le=36500)
    """A record joins an era if it starts at most this many days after the era's end."""


def condition_eras(context: Context, table: Table, settings: EraSettings, ends: OpenEnds) -> Plan:
    sql, start = context.sql, "condition_start_date"
    rows = f"""
        SELECT person_id, condition_concept_id AS concept_id, 1 AS records, {start} AS start_date,
            coalesce(condition_end_date, {sql.add_days(start, "1")}) AS end_date
        FROM {context.roles.table("target", "condition_occurrence")}
        WHERE condition_concept_id <> 0 AND person_id IS NOT NULL AND {is_real_start(sql, start)}"""
    eras = merged(sql, ends.spans(rows, _CARRIED), _KEYS, settings.gap_days, ["records"])
    values = {"condition_concept_id": "concept_id", "condition_occurrence_count": "records"}
    return write_eras(context, table, eras, values)


def drug_exposures(context: Context) -> str:
    """A subquery for the exposures that eras are made of."""
    return f"""(
        SELECT * FROM {context.roles.table("target", "drug_exposure")}
        WHERE drug_concept_id <> 0 AND coalesce(days_supply, 0) >= 0
            AND person_id IS NOT NULL AND {is_real_start(context.sql, "drug_exposure_start_date")})"""


def exposure_end(sql: Dialect) -> str:
    supply = case((is_real_supply("days_supply"), "days_supply"), otherwise=1)
    return f"coalesce(drug_exposure_end_date, {sql.add_days('drug_exposure_start_date', supply)})"


def drug_eras(context: Context, table: Table, settings: EraSettings, ends: OpenEnds) -> Plan:
    """Derives drug eras. Overlapping exposures are merged first, so `gap_days` counts the days that none covers."""
    sql, exposures, ingredients = context.sql, drug_exposures(context), context.names("ingredients")
    every_exposure = context.roles.table("target", "drug_exposure")
    rows = f"""
        SELECT person_id, i.concept_id, 1 AS records, drug_exposure_start_date AS start_date,
            {exposure_end(sql)} AS end_date
        FROM {exposures} e JOIN {ingredients} i ON i.drug_id = e.drug_concept_id"""
    spans, length = ends.spans(rows, _CARRIED), sql.days_between("first_day", "last_day")
    stretches = f"SELECT s.*, {length} AS covered FROM ({merged(sql, spans, _KEYS, 0, ['records'])}) s"
    eras = merged(sql, stretches, _KEYS, settings.gap_days, ["records", "covered"])
    values = {"drug_concept_id": "concept_id", "drug_exposure_count": "records", "gap_days": f"{length} - covered"}
    left_out = f"FROM {exposures} e WHERE drug_concept_id NOT IN (SELECT drug_id FROM {ingredients})"
    ancestors = context.roles.table("vocab", "concept_ancestor")
    no_hierarchy = f"SELECT 1 {left_out} AND NOT EXISTS (SELECT 1 FROM {ancestors}) LIMIT 1"
    return [
        Stage(ingredients, _ingredients(context, f"SELECT drug_concept_id FROM {exposures} e")),
        Check(no_hierarchy, lambda _: PipelineError(_NO_ANCESTORS)),
        Fetch(NO_INGREDIENT, f"SELECT count(*) {left_out}"),
        Fetch(NEGATIVE_SUPPLY, f"SELECT count(*) FROM {every_exposure} WHERE days_supply < 0"),
        *write_eras(context, table, eras, values),
    ]


def _ingredients(context: Context, drugs: str) -> str:
    concept = needed_vocabulary_table(context, "concept", ("concept_id", "vocabulary_id", "concept_class_id"))
    ancestor = needed_vocabulary_table(context, "concept_ancestor", ("ancestor_concept_id", "descendant_concept_id"))
    return f"""
        SELECT DISTINCT a.drug_id, a.concept_id FROM (
            SELECT descendant_concept_id AS drug_id, ancestor_concept_id AS concept_id FROM {ancestor} a
            WHERE descendant_concept_id IN ({drugs})
            UNION SELECT drug_concept_id, drug_concept_id FROM ({drugs}) d
        ) a JOIN {concept} c ON c.concept_id = a.concept_id
        WHERE c.concept_class_id = 'Ingredient' AND c.vocabulary_id IN ('RxNorm', 'RxNorm Extension')"""


def write_eras(
    context: Context, table: Table, eras: str, era_values: Mapping[str, str], ties: Sequence[str] = ()
) -> Plan:
    """`ties` are the columns that order a person's eras of one concept if they start on the same day."""
    sql, staged = context.sql, context.names("eras")
    values = {
        f"{table.name}_id": sql.row_number,
        "person_id": "person_id",
        f"{table.name}_start_date": "first_day",
        f"{table.name}_end_date": "last_day",
    }
    return [
        Stage(staged, sql.for_numbering(eras, [*_KEYS, "first_day", *ties]), is_large=True),
        fill(sql, table, {**values, **era_values}, staged, "replace")._replace(numbering=Numbering()),
    ]
