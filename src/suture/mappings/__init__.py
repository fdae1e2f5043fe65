"""A pipeline's mapping project: its local codes, the decisions on them, and the SQL script that loads them.

`project` is the entry point. `model` has the types, `project_files` and `storage` the files, and `decisions` the rules
for changing a mapping. `usage` finds a code's column, `fitting` refuses a concept that cannot go there, and `effects`
says what a decision does to the code's rows.
`bulk` decides on many codes, `history` records each change, and `coverage` counts.
`adding_codes`, `column_codes`, `profiles` and `suggesting` fill the project, and `exchange` imports and exports other
tools' `formats`.
`generating` keeps the script current, with the SQL from `script` and the `local_ids`. `lookup` consults the
vocabulary. `counting` takes row counts from a run. `outdated` follows a new vocabulary, also for mappings that are
`handwritten`.
"""
