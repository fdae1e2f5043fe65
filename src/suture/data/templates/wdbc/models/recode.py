# /// script
# dependencies = ["petl>=1.7"]
# ///
"""Recodes the diagnosis as a number, which is what a classifier wants."""

import petl

CODES = {"B": 0, "M": 1}


def recode(data: petl.Table) -> dict[str, petl.Table]:
    # Any other letter stops the run, where a dict handed to petl would let it through unchanged.
    return {"results": petl.convert(data, "diagnosis", lambda letter: CODES[letter.upper()])}
