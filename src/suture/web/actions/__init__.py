"""What the workbench's pages do, with no UI code.

`site` opens a target, or a sample's, for reading. `overview`, `tables`, `results`, `ledgers`, `counted_rows`, `traces`,
`queries` and `completions` read data. `files`, `bindings`, `editing`, `field_mappings` and `questions`
change the pipeline's files, with `yaml_text`. `runs` starts runs, and `progress` and `changes` say what they did.
"""
