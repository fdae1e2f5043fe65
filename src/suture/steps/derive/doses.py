"""Derives dose eras: the spans in which a person took a constant daily dose of one ingredient."""

from suture.core.cdm import Table
from suture.core.errors import PipelineError, Problem
from suture.core.plan import Check, Fetch, Plan, Stage
from suture.core.sql import Dialect, case
from suture.core.sql.dates import merged
from suture.steps.base import Context
from suture.steps.cdm_tables import needed_vocabulary_table
from suture.steps.derive.periods import EraSettings, OpenEnds, drug_exposures, exposure_end, write_eras
from suture.steps.impossible import is_real_supply

NO_DOSE = (
    "drug exposures that lack a quantity, a duration or a usable strength in drug_strength, and so have no dose era"
)
_NO_STRENGTHS = Problem(
    "the vocab's drug_strength is empty, so drugs have no doses",
    advice="Load an ATHENA download that has DRUG_STRENGTH.csv, or do not derive dose_era.",
)
_STRENGTH = (
    *("drug_concept_id", "ingredient_concept_id", "amount_value", "amount_unit_concept_id", "numerator_value"),
    *("numerator_unit_concept_id", "denominator_value", "denominator_unit_concept_id", "invalid_reason"),
)
_HOUR, _MILLILITRE, _ACTUATION = 8505, 8587, 45744809
_PRECISION = 10**6
"""Doses are rounded to six decimals, so that 30 tablets in 30 days and 90 in 90 are the same dose as floats too."""
_LARGEST = 10**12
"""A quantity or a dose as large as this is an error in the data, and could overflow."""
_DOSE = ("concept_id", "unit_id", "dose")


def dose_eras(context: Context, table: Table, settings: EraSettings, ends: OpenEnds) -> Plan:
    sql, strengths, exposures = context.sql, context.names("strengths"), drug_exposures(context)
    dose = _daily_dose(sql)
    usable = f"s.drug_id = e.drug_concept_id AND {dose} > 0 AND {dose} < {_LARGEST}"
    rows = f"""
        SELECT e.person_id, s.concept_id, s.unit_id, {dose} AS dose, drug_exposure_start_date AS start_date,
            {exposure_end(sql)} AS end_date
        FROM {exposures} e JOIN {strengths} s ON {usable}"""
    keys = ("person_id", *_DOSE)
    stretches = merged(sql, ends.spans(rows, _DOSE), keys, min(settings.gap_days, 1))
    eras = merged(sql, _between_changes(stretches), (*keys, "changes"), settings.gap_days)
    values = {"drug_concept_id": "concept_id", "unit_concept_id": "unit_id", "dose_value": "dose"}
    all_strengths = context.roles.table("vocab", "drug_strength")
    is_empty = f"SELECT 1 FROM {exposures} e WHERE NOT EXISTS (SELECT 1 FROM {all_strengths}) LIMIT 1"
    return [
        Stage(strengths, _strengths(context, f"SELECT drug_concept_id FROM {exposures} e")),
        Check(is_empty, lambda _: PipelineError(_NO_STRENGTHS)),
        Fetch(
            NO_DOSE, f"SELECT count(*) FROM {exposures} e LEFT JOIN {strengths} s ON {usable} WHERE s.drug_id IS NULL"
        ),
        *write_eras(context, table, eras, values, ties=("unit_id", "dose")),
    ]


def _strengths(context: Context, drugs: str) -> str:
    """A query for each drug's ingredients, with the amount in one unit of `quantity`, or else that released in a day.

    A concentration per gram or per area is left out, since sources count the quantity of a cream in several ways.
    """
    is_timed = f"amount_value IS NULL AND denominator_unit_concept_id = {_HOUR}"
    # A patch that lasts less than a day is changed daily.
    per_day = case(
        ("denominator_value < 24", "numerator_value"), otherwise="24 * numerator_value / coalesce(denominator_value, 1)"
    )
    is_counted = f"denominator_value IS NOT NULL OR denominator_unit_concept_id IN ({_MILLILITRE}, {_ACTUATION})"
    per_piece = case(("amount_value IS NOT NULL", "amount_value"), (is_counted, "numerator_value"))
    unit = case(("amount_value IS NOT NULL", "amount_unit_concept_id"), otherwise="numerator_unit_concept_id")
    return f"""
        SELECT DISTINCT drug_concept_id AS drug_id, ingredient_concept_id AS concept_id, {unit} AS unit_id,
            {per_piece} AS per_piece, {case((is_timed, per_day))} AS per_day
        FROM {needed_vocabulary_table(context, "drug_strength", _STRENGTH)} s
        WHERE invalid_reason IS NULL AND {unit} <> 0 AND drug_concept_id IN ({drugs})"""


def _daily_dose(sql: Dialect) -> str:
    """SQL for the dose of an exposure `e` with the strength `s`. An open end is too far off to give a duration."""
    length = f"({sql.days_between('drug_exposure_start_date', 'drug_exposure_end_date')} + 1)"
    days = case(*((f"{days} > 0 AND {is_real_supply(days)}", days) for days in ("days_supply", length)))
    quantity = case((f"quantity < {_LARGEST}", sql.cast("quantity", "float")))
    dose = f"coalesce(s.per_day, {quantity} * s.per_piece / {days})"
    return f"({sql.cast(f'floor({dose} * {_PRECISION} + 0.5)', 'float')} / {_PRECISION})"


def _between_changes(stretches: str) -> str:
    """Adds `changes`: how often the person's dose of the ingredient has changed so far. No era bridges a change."""
    window = "PARTITION BY person_id, concept_id ORDER BY first_day, unit_id, dose"
    is_same = f"dose = lag(dose) OVER ({window}) AND unit_id = lag(unit_id) OVER ({window})"
    marked = f"SELECT s.*, {case((is_same, 0), otherwise=1)} AS is_change FROM ({stretches}) s"
    return f"SELECT s.*, sum(is_change) OVER ({window}) AS changes FROM ({marked}) s"
