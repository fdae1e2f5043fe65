"""Keeps the persons in `exclude_persons:` out of the target.

`columns` finds the columns that say whose each source row is, and `persons` the values that excluded persons have in
them. `history` is what a target remembers of whom it has excluded, and `keys` keeps that from the target's readers.
`list_checks` refuses a list that looks wrong, with the help of `spelling`. `target` finds what earlier runs kept of
those persons, and `doubts` the rows that may be theirs. `run` removes and checks at the right moments of a run, and
gives the hidden rows their fate.
"""
