"""The `rules` step, which compiles Carrot rules to SQL.

- `rules_file` reads either format into `model`'s types, and `binding` matches them to the sources' columns and the CDM.
- `compiler` builds the plan from `persons` and `events`. `context` reads cells, and `repeats` finds duplicates.
- `approved` adds rules for the site's approved mappings, and `applied` lists what they did.
- `expected_counts` serves `suture reconcile`, `coded_rows` the mapping project, and `lineage` the column graph.
"""
