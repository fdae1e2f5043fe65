"""What every other package builds on: errors, table shapes, plans, SQL, the CDM and stored files.

Types: `schema` for columns and sources, `cdm` for OMOP's tables, and `plan` for a step's operations.
SQL: `sql` builds and parses it, and `column_graph` traces its columns.
Failures: `errors`, the `reasons` for rejecting a row, and the `limits` on input and on memory.
Output: `display` for terminals and notebooks, `pages` for HTML, `spreadsheet` for CSV, and `stored` for JSON.
`privacy` finds what could identify a patient. `files`, `urls`, `threads` and `package` are small helpers.
"""
