"""Tells which columns hold ids, personal details, exact times or free text. Where it is in doubt, it withholds."""

import re
from typing import NamedTuple

from suture.intake.survey import words_of
from suture.schema import Column

FREE_TEXT = "free text"
MOMENTS = "an exact time can identify a patient"
_ENOUGH_ROWS = 20
_LONGEST_LABEL = 255

ID_SHAPE = (
    "[{]?[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}[}]?|[0-9a-f]{24,}"
    "|[^ @]+@[^ @]+[.][a-z]+|[0-9]{3}[- ][0-9]{2,3}[- ][0-9]{4}"
)
"""UUIDs, digests, email addresses, and social security, NHS and telephone numbers, in lower case."""
MOMENT_SHAPE = (
    ".*([0-9]{4}|[-/.][0-9]{2})[ t,:_]+(at )?[0-9]{1,2}[:.h][0-9]{2}.*|.*[0-9]:[0-9]{2}.* (19|20)[0-9]{2}"
    "|(19|20)[0-9]{2}(0[1-9]|1[0-2])[0-3][0-9][ t_]?[0-2][0-9][0-5][0-9]([0-5][0-9])?([-+.z].*)?"
    "|[2-5][0-9]{4}[.,][0-9]{5,}"
)
"""A date with a time of day, in lower case, or a spreadsheet's number for one."""

_PERSON = "patient|pat|pt|person|subject|participant|member|mother|father|doctor|provider|physician|clinician|user"
_CODE = re.compile(r"\b(\w*codes?|cd|concept|icd\w*|opcs\w*|cpt|drg|ndc|loinc|snomed|rxnorm|atc|item ?id)\b")
_NAMED_ID = re.compile(
    r"\b(ids?|[ug]uid|key|identifier|mrn|nhs\w*|chi|ssn|npi|udi|passport|drivers|licen[cs]e|accession|pseudonym)\b"
    r"|\w (no|nr|num|number)$"
    rf"|^({_PERSON}|encounter|visit|admission|case|record)( ?(no|nr|num|number|code|ref|source value))?$"
    # As in hadmid, but not in valid, acid, lipid, covid or thyroid.
    r"|(?<!val)(?<!ac)(?<!lip)(?<!cov)(?<!o)(?<!flu)(?<!pa)(?<!morb)(?<!liqu)ids?\b"
)
_PERSONAL = re.compile(
    r"\b(surname|forenames?|maiden|initials|address\w*|street|e ?mail|\w*phone|tel|mobile|fax|zip\w*|post ?code|postal"
    r"|lat|lon|lng|latitude|longitude|dob|dod|born|birth ?(date|day|place)\w*|date ?of ?(birth|death)|death ?date\w*)\b"
    r"|^(first|middle|last)$|(name|names|nm)( ?[0-9])?$|^name\b"
)
_NAME_OF_A_THING = re.compile(
    r"(drug|med\w*|generic|brand|product|ingredient|vaccine|test|lab|analyte|panel|component|item|concept|code|unit"
    r"|diagnosis|dx|condition|disease|procedure|proc|specimen|organism|device|ward|department|specialty|category"
    r"|type|route|form|question|field|variable|measure\w*|observation|vocabulary|domain|class|event|race) ?(name|nm)$"
)
_NAMED_MOMENT = re.compile(r"(time|timestamp|date|epoch|\b(ts|dt|dttm|at))( ?(ms|s|utc))?$")
_NAMED_TEXT = re.compile(r"(^| )(notes?|comments?|remarks?|narrative|free ?text|memo|(note|report) ?text)$|^text$")


class Facts(NamedTuple):
    """Counts of a column's cells, but for the first two."""

    distinct: int = 0
    longest: int = 0
    filled: int = 0
    alone: int = 0
    """With a value that no other cell has."""
    wordy: int = 0
    id_shaped: int = 0
    moments: int = 0
    """With a date and time that is common enough to be listed."""

    @property
    def is_unique(self) -> bool:
        return self.filled > 1 and self.distinct == self.filled


def is_named_as_code(column: Column) -> bool:
    return bool(_CODE.search(words_of(column.name)))


def why_withheld(column: Column, facts: Facts) -> str | None:
    words = words_of(column.name)
    if _PERSONAL.search(words) and not _NAME_OF_A_THING.search(words):
        return "named like a personal detail"
    if _NAMED_ID.search(words) and (not is_named_as_code(column) or re.fullmatch(f"({_PERSON}) ?code", words)):
        return "named like an id"
    if not facts.filled:
        return None
    if why := _why_text_is_withheld(words, facts) if column.type == "text" else None:
        return why
    # Seconds since 1970 have ten digits, as many a code has, so only a name tells them.
    is_counted = column.type in ("integer", "float", "decimal") and facts.longest >= 10 and _NAMED_MOMENT.search(words)
    return MOMENTS if column.type == "datetime" or facts.moments or is_counted else None


def _why_text_is_withheld(words: str, facts: Facts) -> str | None:
    if facts.id_shaped * 10 > facts.filled:
        return "its values are shaped like ids"
    is_varied = facts.filled >= _ENOUGH_ROWS and facts.alone * 2 > facts.filled
    if _NAMED_TEXT.search(words) or facts.longest > _LONGEST_LABEL or (is_varied and facts.wordy * 2 > facts.filled):
        return FREE_TEXT
    return None
