"""Why a row is rejected or loses a cell."""

from enum import IntEnum


class Reason(IntEnum):
    """A row with several faults is reported under the one that comes first here."""

    words: str

    def __new__(cls, number: int, words: str = "") -> "Reason":
        reason = int.__new__(cls, number)
        reason._value_ = number
        reason.words = words
        return reason

    TOO_FEW_FIELDS = 1, "ragged row: too few fields"
    TOO_MANY_FIELDS = 2, "ragged row: too many fields"
    STRAY_QUOTE = 3, "text after a closing quote"
    NO_PERSON_ID = 4, "blank person id"
    PERSON_ID_NOT_INTEGER = 5, "person id is not an exact integer"
    NO_DATE = 6, "blank date"
    NOT_A_DATE = 7, "not a valid date"
    PARTIAL_DATE = 8, "date has no day"
    TWO_DIGIT_YEAR = 9, "date has a two-digit year"
    NOT_AN_AGE = 10, "not a valid age"
    NO_BIRTH_DATE = 11, "person has no birth date"
    UNKNOWN_PERSON = 12, "unknown person"
    CONFLICT = 13, "repeated person: conflicts with an earlier value"
    REPEATED_PERSON = 14, "repeated person"
    KNOWN_PERSON = 15, "person is already in the output"
    DUPLICATE_RECORD = 16, "duplicate of an earlier record"
    NOT_A_NUMBER = 17, "not a number"
    OTHER_DECIMAL_MARK = 18, "decimal comma in a column of decimal points"
    NOT_AN_INTEGER = 19, "not an integer"
    IN_BRACKETS = 20, "number in brackets: may be negative, or an aside"
    MINUS_AFTER = 21, "minus after a number: may be negative, a grade or an open range"
    NO_MAPPING = 22, "value has no mapping"
    TOO_LONG = 23, "longer than the column allows (kept whole)"
    CUT = 24, "longer than the column allows (cut)"
    DOES_NOT_FIT = 25, "longer than the declared length"
    TOO_MANY_DIGITS = 26, "more digits than the declared type holds"
    HAS_A_TIME = 27, "has a time of day, which a date cannot hold"
    NOT_YES_OR_NO = 28, "not a declared spelling of yes, no or unknown"
    BLANK = 29, "blank, but required"
    BLANK_KEY = 30, "blank key"
    KEY_CONFLICT = 31, "another row has this key and other values"
    KEY_TAKEN = 32, "the table has this key with other values"
    OUT_OF_RANGE = 33, "too large for the table's column"
    UNKNOWN_VISIT = 34, "unknown visit"
    UNKNOWN_PROVIDER = 35, "unknown provider"
    NO_CONCEPT = 36, "no standard concept (kept with concept 0)"
    UNPAIRED = 37, "the code's value or unit fits no one target"
    NO_COLUMN = 38, "its domain's table has no column for it"
    NEGATIVE = 39, "negative (left empty)"
    TOO_HIGH = 40, "too high to be real (left empty)"
    ENDS_BEFORE_START = 41, "ends before it starts (left empty)"
    INVERTED_RANGE = 42, "the range's low is above its high (left empty)"
    KNOWN_RECORD = 43, "record is already in the output"
    OTHER_DEATH_DATE = 44, "second death: another date is kept"
    OTHER_CAUSE = 45, "second death: another cause is kept"
    SAME_DEATH = 46, "merged into the person's death"
    REPEATED_KEY = 47, "repeated key: an earlier row has it"
    FOOTER = 48, "total or note below the table"
    SUBTOTAL = 49, "subtotal among the rows"
    REPEATED_HEADER = 50, "repeated header or title"
    UNITS = 51, "row of units"
    SEVERAL_VISITS = 54, "falls in several visits, so none was linked"
    NO_VISIT_TO_DATE = 55, "no date, and no visit to take it from"
    NOT_A_JSON_OBJECT = 60, "not one whole JSON object"
    OTHER_TYPE = 61, "not a FHIR resource of this table's type"
    OLDER_VERSION = 62, "older version or copy of a resource, or a deleted one"
    KEY_TWICE = 63, "JSON object has two values for one key"


ALREADY_LOADED = (Reason.KNOWN_PERSON, Reason.KNOWN_RECORD)
"""Rows get these reasons when an appended delivery repeats an earlier one. They are not errors in the data."""
NOT_DATA = (Reason.FOOTER, Reason.SUBTOTAL, Reason.REPEATED_HEADER, Reason.UNITS)
"""Reports and spreadsheets add such rows to a table. They are not errors in the data either."""
UNCLEAR_NUMBERS = (Reason.OTHER_DECIMAL_MARK, Reason.IN_BRACKETS, Reason.MINUS_AFTER)
"""Why a cell that looks like a number is not read as one."""
