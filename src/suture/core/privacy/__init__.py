"""Finds what could identify a patient in anything that leaves the site. When in doubt, it withholds the values.

It recognises columns of ids, personal details, exact times or free text, and removes comments and constants from SQL.
`names` recognises people's names by their values.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from suture.core.privacy.names import is_a_name
from suture.core.schema import Column, words_of
from suture.core.sql import Dialect

FREE_TEXT = "free text"
NO_PATIENT_COLUMN = "they may be one patient's, since no column is known to identify patients"
MOMENTS = "an exact time can identify a patient"
_NAMED_LIKE_AN_ID, _SHAPED_LIKE_IDS = "named like an id", "its values are shaped like ids"
_ENOUGH_ROWS = 20
_LONGEST_LABEL = 255

ID_SHAPE = (
    "[{]?[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}[}]?|[0-9a-f]{24,}"
    "|[^ @]+@[^ @]+[.][a-z]+|[0-9]{3}[- ][0-9]{2,3}[- ][0-9]{4}"
)
"""UUIDs, digests, email addresses, and social security, NHS and telephone numbers, in lower case."""
NESTED_SHAPE = r'[{] *".*" *:.*[}]|\[.*["{].*\]|\[[\[ ]*(-?[0-9.]+|null)([\], eE].*)?\]'
"""An object or a list in JSON."""
PATIENT_REFERENCE = r'[{].*"reference" *: *"[^"?]*(Patient\\?/|Patient[?]_id=|urn:uuid:)([^"/\\]+).*'
"""FHIR's reference to a patient, with the patient's id as the second group."""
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
    r"|\w (no|nr|num|number)$|(?<!\b[id])(nr|nummer)$|\b(bsn|cpr|ipp|nir|nhc|dni|pesel|hetu|numero)\b"
    rf"|^({_PERSON}|encounter|visit|admission|case|record)( ?(no|nr|num|number|code|ref|source value))?$"
    # As in hadmid, but not in valid, acid, lipid, covid or thyroid.
    r"|(?<!val)(?<!ac)(?<!lip)(?<!cov)(?<!o)(?<!flu)(?<!pa)(?<!morb)(?<!liqu)ids?\b"
)
_PERSONAL = re.compile(
    r"\b(surname|forenames?|maiden|initials|address\w*|street|e ?mail|\w*phone|tel|mobile|fax|zip\w*|post ?code|postal"
    r"|lat|lon|lng|latitude|longitude|dob|dod|born|birth ?(date|day|place)\w*|date ?of ?(birth|death)|death ?date\w*)\b"
    r"|\b(next ?of ?kin|nok|nom|prenom|prénom|nombre|apellidos?|nome|cognome|plz|strasse|straße|adres\w*|telefo\w*)\b"
    r"|(naam|namn|navn)$|geburts(datum|tag|ort)|geboortedatum|naissance|nacimiento|nascita"
    r"|^(gp|consultant|surgeon|nurse|author|\w*arzt|\w+ed by)$"
    r"|^(first|middle|last)$|(name|names|nm)( ?[0-9])?$|^name\b"
)
_STAFF_ROLE = "doctor|provider|physician|clinician|practitioner|gp|consultant|surgeon|nurse|author|staff|employee|user"
_TABLE_OF_STAFF = re.compile(rf"\b({_STAFF_ROLE})s?$")
_NAME_OF_A_PERSON = re.compile(
    rf"\b(sur|fore|first|middle|last|given|family|full|maiden|vor|nach|{_PERSON}|{_STAFF_ROLE}) ?(names?|nm)\b"
    rf"|^(first|middle|last|maiden|nom|pr[eé]nom|apellidos?|cognome|(voor|achter)naam|\w*arzt|{_STAFF_ROLE})$"
)
_NAME_OF_A_THING = re.compile(
    r"(drug|med\w*|generic|brand|product|ingredient|vaccine|test|lab|analyte|panel|component|item|concept|code|unit"
    r"|diagnosis|dx|condition|disease|procedure|proc|specimen|organism|device|ward|department|specialty|category"
    r"|type|route|form|question|field|variable|measure\w*|observation|vocabulary|domain|class|event|race) ?(name|nm)$"
)
_ID_OF_A_THING = re.compile(
    r"\b(vocabulary|domain|relationship|class|type|category|status|unit|test|lab|drug|med|medication|form|field|question"
    r"|ward|bed|room|site|clinic|department|facility|organi[sz]ation|location|payer|batch|file|load|run|seq|sequence"
    r"|row|line|version|dose|arm|cohort)\b"
)
_STAFF = re.compile(r"\b(doctor|provider|physician|clinician|user|nurse|caregiver|consultant|gp|npi|cgid)\b")
_PATIENT = "patient(?:en)?|pat|pt|person|subject|participant|member|client|resident|child"
_NUMBER = "no|nr|num|number|nummer"
_PATIENT_ID = re.compile(
    rf"(^| )({_PATIENT}) ?((unique|master|study) ?)?([ug]?u?id|identifier|{_NUMBER}|code|ref|key)\b"
    rf"|^({_PATIENT})( source value)?$|\b(mrn|chi|ssn|u?subjid|pid|eid|empi|pseudonym|pseudo ?id)\b"
    rf"|^nhs ?({_NUMBER})?$|^(hospital|medical record|unit record) ?({_NUMBER})$"
)
_PATIENT_NAME = re.compile(rf"(({_PATIENT}|full|last|family|sur) ?)?name")
_TABLE_OF_PATIENTS = re.compile(rf"({_PATIENT})s?|people|demographics?")
_ID_OF_A_SUBJECT = re.compile("(record |study )?id")
_HARMLESS = re.compile(
    r"[-+<>]?[0-9]{0,3}([.,][0-9]{1,3})?|\w|yes|no|true|false|male|female|other|unknown|none|null|n/?a"
    "|positive|negative|normal|abnormal|low|high|left|right",
    re.IGNORECASE,
)
_SERIAL = re.compile(r"[A-Za-z]{1,4}[-_]?[0-9]{4,}|[0-9]{6,}")
_NAMED_MOMENT = re.compile(r"(time|timestamp|date|epoch|\b(ts|dt|dttm|at))( ?(ms|s|utc))?$")
_NAMED_TEXT = re.compile(r"(^| )(notes?|comments?|remarks?|narrative|free ?text|memo|(note|report) ?text)$|^text$")


class Facts(NamedTuple):
    """Statistics of a column. All but `distinct` and `longest` are counts of its cells."""

    distinct: int = 0
    longest: int = 0
    filled: int = 0
    alone: int = 0
    """Cells whose value no other cell has."""
    wordy: int = 0
    id_shaped: int = 0
    moments: int = 0
    """Cells with a date and time that is common enough to be listed."""
    nested: int = 0

    @property
    def is_unique(self) -> bool:
        return self.filled > 1 and self.distinct == self.filled


def is_named_as_code(column: Column) -> bool:
    return bool(_CODE.search(words_of(column.name)))


def has_peoples_names(column: Column, table: str) -> bool:
    """Whether the names of a column and its table say that it has the names of patients or staff."""
    words, is_of_people = words_of(column.name), is_table_of_patients(table) or _TABLE_OF_STAFF.search(words_of(table))
    return column.type == "text" and bool(_NAME_OF_A_PERSON.search(words) or (words == "name" and is_of_people))


def names_someone(name: str) -> bool:
    """Whether a column of this name could identify a person, by an id or by a personal detail."""
    words = words_of(name)
    return bool(_PATIENT_ID.search(words) or (why_withheld(Column(name), Facts()) and not _ID_OF_A_THING.search(words)))


def why_withheld(column: Column, facts: Facts) -> str | None:
    words = words_of(column.name)
    if _PERSONAL.search(words) and not _NAME_OF_A_THING.search(words):
        return "named like a personal detail"
    if _NAMED_ID.search(words) and (not is_named_as_code(column) or re.fullmatch(f"({_PERSON}) ?code", words)):
        return _NAMED_LIKE_AN_ID
    if not facts.filled:
        return None
    if facts.nested:
        return "nested, and may have identifying values inside"
    if why := _why_text_is_withheld(words, facts) if column.type == "text" else None:
        return why
    # Seconds since 1970 have ten digits, like many codes, so only the column's name can tell them apart.
    is_counted = column.type in ("integer", "float", "decimal") and facts.longest >= 10 and _NAMED_MOMENT.search(words)
    return MOMENTS if column.type == "datetime" or facts.moments or is_counted else None


def _why_text_is_withheld(words: str, facts: Facts) -> str | None:
    if facts.id_shaped * 10 > facts.filled:
        return _SHAPED_LIKE_IDS
    is_varied = facts.filled >= _ENOUGH_ROWS and facts.alone * 2 > facts.filled
    if _NAMED_TEXT.search(words) or facts.longest > _LONGEST_LABEL or (is_varied and facts.wordy * 2 > facts.filled):
        return FREE_TEXT
    return None


def patient_column(columns: Mapping[int, Column], facts: Mapping[int, Facts], first_cells: Sequence[str]) -> int | None:
    """Returns the column that most likely identifies patients. `first_cells` is a sample of the first column.

    Of equally likely columns, it picks the one with the fewest values, since that withholds the most.
    """

    def likelihood(n: int) -> int:
        column, words = columns[n], words_of(columns[n].name)
        if is_named_as_patient(column):
            return 3
        if not may_be_of_patients(column):
            return 0
        if why_withheld(column, facts[n]) in (_NAMED_LIKE_AN_ID, _SHAPED_LIKE_IDS):
            return 1 if facts[n].is_unique else 2
        is_numbered = n == 0 and column.type == "text" and first_cells and all(map(_SERIAL.fullmatch, first_cells))
        return 2 if is_numbered or _PATIENT_NAME.fullmatch(words) else 0

    most_filled = max((column.filled for column in facts.values()), default=0)
    likely = [n for n in columns if facts[n].filled and likelihood(n)]
    # A second id that few rows have would leave the other rows uncounted.
    return max(
        likely, key=lambda n: (likelihood(n), facts[n].filled * 2 > most_filled, -facts[n].distinct), default=None
    )


def is_named_as_patient(column: Column) -> bool:
    return bool(_PATIENT_ID.search(words_of(column.name)))


def is_table_of_patients(name: str) -> bool:
    return bool(_TABLE_OF_PATIENTS.fullmatch(words_of(name)))


def is_repeated_subject(column: Column, facts: Facts) -> bool:
    """Whether a column has a plain name such as `id`, and repeats, so that it numbers subjects and not rows."""
    return bool(_ID_OF_A_SUBJECT.fullmatch(words_of(column.name))) and facts.alone * 2 < facts.filled


def is_harmless(value: str) -> bool:
    """Whether a value is too plain to be a name, a date or a record number, even if only one person has it."""
    return bool(_HARMLESS.fullmatch(value))


def may_be_of_patients(column: Column) -> bool:
    """Whether, judging by its name, the column could be an id of patients or of their visits."""
    words = words_of(column.name)
    return not (is_named_as_code(column) or _ID_OF_A_THING.search(words) or _STAFF.search(words))


def may_be_a_record_number(constant: str, columns: Collection[str]) -> bool:
    """Whether a constant looks like H0017 or 4471903, and goes with columns that are not named like codes."""
    is_serial = _SERIAL.fullmatch(constant) and not constant.endswith("000")
    return bool(is_serial and columns and all(may_be_of_patients(Column(name)) for name in columns))


WITHHELD = "[withheld]"
# Patterns are used in place of a parser, since the SQL may be incomplete.
_COMMENT = r"--[^\n]*|/\*(?:/\*.*?\*/|.)*?(?:\*/|\Z)"
_WORD = re.compile(r"\w+(?:[-.@]\w+)*")
_VALUES, _NEXT_ROW, _BRACKET = re.compile(r"(?i)\bvalues\s*(?=\()"), re.compile(r"\s*,\s*\("), re.compile("[()]")
_SHORTEST_UNMISTAKABLE, _LABELS_FOR_A_NAME = 4, 50


@cache
def _pieces(has_escaped_strings: bool) -> re.Pattern[str]:
    escaped = r"'(?:\\.|''|[^'\\])*+'?"
    standard = [rf"(?<=\b[eE]){escaped}", "'(?:''|[^'])*+'?"]
    texts = [escaped, escaped.replace("'", '"')] if has_escaped_strings else standard
    texts.append(r"\$(?P<tag>\w*)\$.*?(?:\$(?P=tag)\$|\Z)")
    return re.compile(rf'(?P<comment>{_COMMENT})|(?P<text>{"|".join(texts)})|"[^"]*"|`[^`]*`', re.DOTALL)


def _readings(quoted: str) -> set[str]:
    """Returns the values that a quoted string may have, with and without backslashes as escapes."""
    inner = re.sub(r"""\A(['"]|\$\w*\$)(.*?)(?:\1)?\Z""", r"\2", quoted, flags=re.DOTALL)
    return {inner, inner.replace("''", "'"), re.sub(r"\\(.)", r"\1", inner)}


def constants_in(sql: str, dialect: Dialect) -> set[str]:
    texts = (found["text"] for found in _pieces(dialect.has_escaped_strings).finditer(sql) if found["text"])
    return set(re.findall(r"\b[0-9]+\b", sql)).union(*map(_readings, texts))


def comment_lines(sql: str, dialect: Dialect) -> Iterator[int]:
    line, counted = 1, 0
    for found in (found for found in _pieces(dialect.has_escaped_strings).finditer(sql) if found["comment"]):
        line, counted = line + sql.count("\n", counted, found.start()), found.start()
        yield from range(line, line + found[0].count("\n") + 1)


def redacted(sql: str, literals: Collection[str], dialect: Dialect, *, comments: bool = False) -> str:
    """Removes the `literals`, and comments unless they are asked for. Every line keeps its number."""

    def piece(found: re.Match[str]) -> str:
        line_ends = "\n" * found[0].count("\n")
        if found["comment"] and not comments:
            return line_ends or " " * found[0].startswith("/")
        is_listed = found["text"] and any(text in literals for text in _readings(found[0]))
        return f"'{WITHHELD}'{line_ends}" if is_listed else found[0]

    shown = _pieces(dialect.has_escaped_strings).sub(piece, sql)
    return without_ids(shown, literals)


def fit_to_send(sql: str, literals: Collection[str], dialect: Dialect, *, comments: bool = False) -> str:
    """As `redacted`, but a VALUES list with one of the `literals` goes whole: its other cells are about that person."""
    shown, done = [], 0
    for start, end in _values_lists(sql, dialect) if literals else ():
        constants = constants_in(sql[start:end], dialect)
        private = [constant for constant in constants if constant in literals]
        # A long list of codes is not about people because a few of its labels, such as Jackson Pratt, look like names.
        if len(private) * _LABELS_FOR_A_NAME > len(constants) or not all(map(is_a_name, private)):
            shown += [sql[done:start], f"('{WITHHELD}')", "\n" * sql.count("\n", start, end)]
            done = end
    return redacted("".join([*shown, sql[done:]]), literals, dialect, comments=comments)


def _values_lists(sql: str, dialect: Dialect) -> Iterator[tuple[int, int]]:
    """Yields where the rows of each VALUES list start and end."""
    pieces = _pieces(dialect.has_escaped_strings)
    code, end = pieces.sub(lambda found: (" " if found["comment"] else "_") * len(found[0]), sql), 0
    while opening := _VALUES.search(code, end):
        depth, end = 0, len(code)
        for bracket in _BRACKET.finditer(code, opening.end()):
            depth += 1 if bracket[0] == "(" else -1
            if not depth and not _NEXT_ROW.match(code, bracket.end()):
                end = bracket.end()
                break
        yield opening.end(), end


def without_ids(text: str, literals: Collection[str]) -> str:
    """Removes from any text the `literals` that have a digit. Short ones go only if the text names an id column."""
    if not literals:
        return text

    def replaced(found: re.Match[str]) -> str:
        word = found[0]
        is_listed = word in literals and any(map(str.isdigit, word))
        return WITHHELD if is_listed and (len(word) >= _SHORTEST_UNMISTAKABLE or has_id()) else word

    has_id = cache(lambda: any(map(names_someone, set(re.findall(r"\w+", text)))))
    return _WORD.sub(replaced, text)
