"""Keeps each CDM row's id the same from one run to the next, and never gives an id to anything else.

`identity` says what a row is known by, `matching` pairs this run's rows with earlier ones, and `register` gives out the
ids. `table` keeps them in a table that is published with the target. `mixing` keeps the source's ids apart from others.
`changed` finds rows that would point at ids whose meaning has changed, and `moving` chooses whose ids a run keeps.
`changed_keys` keeps the ids when a source table's key is declared differently.
"""
