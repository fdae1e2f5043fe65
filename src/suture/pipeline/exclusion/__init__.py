"""Keeps the persons in `exclude_persons:` out of the target.

`sources` hides their rows from every step, and `spelling` finds the list's damaged ids. `target` finds what earlier
runs kept of them, and `doubts` the rows that may be theirs. `run` removes and checks at the right moments of a run, and
gives the hidden rows their fate. `matches` refuses a list that matches nobody.
"""
