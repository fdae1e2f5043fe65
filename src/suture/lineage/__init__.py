"""Column lineage: which columns feed which, where a row came from, and what changed between runs.

`questions` is the entry point for columns. It caches the graph from `building`, and walks it with `reach`.
`outline` makes it small enough to read.
`trace` shows one row's origin, with the statements that `writers` finds. `diff` compares runs, `specification` writes
the ETL document, and `openlineage` sends events.
"""
