"""Finds the measurements of a wide table, in which each column of numbers is one kind."""

import re
from collections.abc import Sequence

from suture.drafting import hints
from suture.drafting.choices import either
from suture.drafting.codings import hinted_table
from suture.drafting.columns import SourceColumn
from suture.drafting.events import Events, Measure, Setting
from suture.drafting.placeholders import USUAL, placeholders_in, treat_as_missing

_OTHER_NUMBERS = (hints.MONEY, hints.AGE, hints.IDENTIFIER, hints.PLACE)
_BLOOD_PRESSURE = re.compile("([0-9]{2,3}) ?/ ?([0-9]{2,3})")


def find_measures(setting: Setting, columns: Sequence[SourceColumn]) -> list[Events]:
    """Only names tell a weight from an amount of money. A few different numbers are more likely categories."""
    numbers = [c for c in columns if c.numeric >= 0.8 and c.distinct > 2 and not c.is_row_number and c.length <= 20]
    pressures = [column for column in columns if column.distinct > 2 and column.share(_is_a_blood_pressure) >= 0.8]
    named = [column for column in numbers if hints.MEASURE.fits(column)]
    numbers = [
        c for c in numbers if c in named or (c.distinct > 6 and not any(hint.fits(c) for hint in _OTHER_NUMBERS))
    ]
    is_named = hinted_table(setting.table) == "measurement" or len(named) * 2 >= len(numbers)
    numbers = numbers if setting.is_about_events else named
    measures = [Measure(column.name, column) for column in numbers]
    for column in pressures:
        measures += [Measure(f"{column.name} {part}", column, n) for n, part in enumerate(("systolic", "diastolic"), 1)]
    if not measures:
        return []
    events = Events(setting, None, "measurement", measures=measures)
    events.evidence.append("Each column of numbers is a measurement, and its name is a local code.")
    events.evidence += [f"{column} is split in two: its values are like blood pressures." for column in pressures]
    for column in numbers:
        # Nobody has a weight or a pulse of 0, but other counts and scores may be 0.
        treat_as_missing(events, column, placeholders_in(column, (*USUAL, 0) if column in named else USUAL))
    if doubtful := [c for c in numbers if c not in named and (not is_named or _is_a_numbering(c))]:
        what = f"Are the numbers in {either(doubtful, 'and')} of {setting.table} measurements?"
        events.questions.append(f"{what} Take any other column out of the query.")
    return [events]


def _is_a_blood_pressure(value: str) -> bool:
    found = _BLOOD_PRESSURE.fullmatch(value)
    return bool(found and 20 <= int(found[2]) < int(found[1]) <= 300)


def _is_a_numbering(column: SourceColumn) -> bool:
    """Whether it has nearly every integer from 1 up, as the numbers of rooms or of devices do."""
    return column.whole == 1 and column.low == 1 and column.distinct >= 0.8 * column.high
