format: 1
name: blank
cdm: "5.4"  # the target starts with this CDM's empty tables; remove the line for any other target

steps:
  - {name: people, sql: scripts/people.sql}
