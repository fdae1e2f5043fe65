"""Engines quote the value that they choke on, and that value is patient data."""

import re

_VALUE_STARTS = re.compile(r"""["'`(\[{0-9]|: """)
_ABOUT_THE_SCHEMA = re.compile(r"(?:when casting from source column|NOT NULL constraint failed:) [\w.]+$")


def without_values(message: str) -> str:
    """The message up to where a value could start, and the column that it names at its end."""
    if _ABOUT_THE_SCHEMA.fullmatch(message) or not (start := _VALUE_STARTS.search(message)):
        return message
    column = _ABOUT_THE_SCHEMA.search(message)
    return f"{message[: start.start()].rstrip()} [value withheld]" + (f" {column[0]}" if column else "")
