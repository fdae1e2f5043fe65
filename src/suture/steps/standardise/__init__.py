"""The `standardise` step, which maps coded events to standard concepts and loads each into its domain's table.

- `declaration` holds the settings, and `events` opens the input and finds its persons and visits.
- `linking` joins the events to those. `visits` takes an event's date from its visit, or finds the visit from the date.
- `lookup` finds a code's concepts, and `meanings` applies that to each distinct code, value and unit.
- `dots` restores the dots that ICD codes often lack.
- `applied` lists the mappings that were used, and refuses outdated ones. `denials` refuses events whose value is no.
- `fields` fills each CDM column, `source_ids` the id if the source gives it, and `compiler` builds the plan.
- `expected_counts` serves `suture reconcile`, and `lineage` the column graph.
"""
