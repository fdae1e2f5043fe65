"""Reads a pipeline's folder, and runs it.

What a pipeline says: `definition` loads it, using `yaml_file`, `yaml_model`, `schema_mapping` and `scenarios`.
`source_ddl` reads the source's types from a DDL file.
Where its files and data are: `folder`, `bindings` and `options`. `init` creates one; `preparing` builds environments.
Running: `starting` starts or resumes a run, and `planning` tries one out. `bound` binds a folder to its data and hands
it to the `runner`. `scope` and `skipping` pick the steps, and `staging` builds the target on `staged_tables`.
`sampling` picks a sample's persons, `sample_targets` its target, and `samples` remembers it.
`control` saves the record, pauses and stops. `session` carries out steps on the tables
from `roles`, and `withholding` keeps cells out of their errors. `integrity` refuses to publish an invalid CDM, which it
reads through `target_after_run`. `long_texts` says when the engine should spill to disk early.
`implicit_casts` refuses the casts that an engine would add to OHDSI SQL, and SQL Server would not.
What is remembered: `record` for each run, `state` in the target, `row_counts` and `rows_written`. Until it is
published, the state is kept in a `journal`.
`scenario_results` refuses to compare a scenario's outdated results with newer ones. `step_files` tells it, and
`staging`, when a file that a model may read has changed.
The ledger: `origins` works out a `ledger`, `source_tables` completes it, and `deliveries` refuses a broken one.
`published` reads it back, and `ledger_summary` and `ledger_rows` show it. `lists` keeps the ledger/ folder up to date.
Without a run: `validation` is the dry run, `viewing` queries data, and `private_text` finds patient ids in scripts.
"""
