"""`pipeline init --draft`: works out a first conversion from a source's values and the vocabulary.

`drafter` runs it all, and returns a `Draft`.

- Evidence: `evidence` and `dates` measure the `columns`. `links` and `owners` find how the tables are joined.
- Roles: `roles` asks `persons`, `sexes`, `births`, `deaths`, `visits` and `event_finder` in turn. Each of their
  `choices` has its evidence and its questions.
- Events: `periods` gives their dates, `results` and `wide_tables` their values, and `codings` their codes, with
  `dictionaries`, `vocabularies` and `code_shapes`. `doubts` and `repeats` ask about `events` that may not be wanted.
- `flags` asks about the columns that no step reads, if they may mark rows as deleted.
- Knowledge: `words` and `placeholders` have values that always mean the same, and `hints` has what names suggest.
- Writing: `scripts` and `event_steps` give the `steps`, `files` the pipeline's files, and `local_codes` its mappings.
"""
