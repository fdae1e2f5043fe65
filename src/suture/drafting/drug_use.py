"""Decides whether a table's drugs were taken. A list of allergies also has a person, a date and a drug in each row."""

from collections.abc import Collection

from suture.drafting import hints, words
from suture.drafting.choices import either
from suture.drafting.codings import Coding
from suture.drafting.columns import SourceColumn
from suture.drafting.events import Events
from suture.drafting.evidence import Evidence
from suture.drafting.vocabularies import Vocabularies


def judge_drug_use(
    evidence: Evidence, vocabularies: Vocabularies, events: Events, columns: Collection[SourceColumn]
) -> None:
    """Gives a step of drug exposures its evidence, or else a question."""
    coding, table = events.coding, events.table
    if not coding or events.default_table != "drug_exposure":
        return
    others = [column for column in columns if column not in (coding.column, coding.label)]
    if hints.TABLES["drug_exposure"].fits(table):
        reasons = ["the table's name says so"]
    elif any(column.share(words.REACTION.fullmatch) >= 0.5 <= column.fill for column in others):
        reasons = []
    elif any(_is_about_doses(column) for column in others):
        reasons = ["they have doses"]
    elif "CVX" in coding.vocabularies:
        reasons = ["they are vaccines"]
    else:
        signs = {
            "they are products with a strength or a form": _are_products(vocabularies, coding),
            "most have an end": events.end and events.end.fill >= 0.5,
            "they have numbers like a pack's size": any(map(_is_like_a_supply, others)),
            "persons have the same one again and again": _are_repeated(evidence, events, coding),
        }
        # A list of allergies may have any one of these.
        reasons = found if len(found := [sign for sign in signs if signs[sign]]) > 1 else []
    if reasons:
        events.evidence.append(f"The drugs were taken: {either(reasons, 'and')}.")
    else:
        what = f"Were the drugs in {table} taken? Nothing shows that they are not allergies."
        events.questions.append(
            f"{what} If they are, set `default_table: observation` and `as_values: {{Drug: 43530807}}`."
        )


def _is_about_doses(column: SourceColumn) -> bool:
    is_named = hints.DOSE.fits(column) or hints.DAYS_SUPPLY.fits(column)
    return column.fill >= 0.5 and (is_named or column.share(words.DOSE_UNIT.fullmatch) >= 0.8)


def _is_like_a_supply(column: SourceColumn) -> bool:
    if not (column.whole == 1 and column.distinct > 1 and 0 < column.low <= column.high <= 400):
        return False
    return column.share(lambda days: int(days) % 7 == 0 or int(days) % 10 == 0) >= 0.8


def _are_products(vocabularies: Vocabularies, coding: Coding) -> bool:
    common = coding.column.common
    names = {code: " ".join([code, coding.labels.get(code, ""), *vocabularies.concept_names(code)]) for code in common}
    return sum(rows for code, rows in common.items() if words.STRENGTH.search(names[code])) >= 0.8 * sum(
        common.values()
    )


def _are_repeated(evidence: Evidence, events: Events, coding: Coding) -> bool:
    owner = events.setting.owner
    return (
        not owner.parent
        and evidence.count_distinct(owner.person, coding.column) <= 0.9 * events.table.rows * coding.column.fill
    )
