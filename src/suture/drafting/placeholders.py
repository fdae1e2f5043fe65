"""Finds numbers, such as -99, that stand for a missing value."""

from collections.abc import Collection

from suture.drafting.choices import Choice
from suture.drafting.columns import SourceColumn

UNMISTAKABLE = (-99, -999, -9999, 9999, 99999, 999999)
USUAL = (*UNMISTAKABLE, -1, -9, 99, 999)


def placeholders_in(column: SourceColumn, numbers: Collection[int], least_gap: float | None = None) -> list[str]:
    """Returns the column's spellings of those `numbers` that lie far from all its other values.

    Far is `least_gap`, or else half the range of the others.
    """
    values = {text: number for text in column.common if (number := _number(text)) is not None}
    if len(others := [number for number in values.values() if number not in numbers]) < 5:
        return []
    low, high = min(others), max(others)
    gap = least_gap or (high - low) / 2
    return sorted(text for text, number in values.items() if number in numbers and not low - gap < number < high + gap)


def treat_as_missing(choice: Choice, column: SourceColumn, placeholders: Collection[str]) -> None:
    if placeholders:
        column.missing_words += tuple(placeholders)
        choice.evidence.append(
            f"{column} has `unknown_values`: usual placeholders that lie far from its other numbers."
        )


def _number(text: str) -> float | None:
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None
