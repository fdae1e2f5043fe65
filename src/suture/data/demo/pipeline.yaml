format: 1
name: demo
description: An invented hospital's extract as OMOP CDM 5.4.
cdm: "5.4"

sources:
  admissions:
    columns:
      admitted: {type: datetime, required: true}
      discharged: datetime

steps:
  # Carrot rules make the persons, and their weights and heights.
  - {name: people, rules: rules/people.json}

  - {name: visits, sql: scripts/visits.sql}

  # The laboratory's own codes, mapped to standard concepts.
  - {name: mappings, sql: scripts/mappings.sql}

  - name: diagnoses
    standardise:
      from: source.diagnoses
      code: icd10
      vocabulary: ICD10
      label: description
      person: patient_id
      visit: admission_id
      start: diagnosed
      default_table: condition_occurrence

  - name: prescriptions
    standardise:
      from: source.prescriptions
      code: rxnorm
      vocabulary: RxNorm
      label: drug
      person: patient_id
      start: issued
      type: 32838  # EHR prescription
      default_table: drug_exposure
      columns: {days_supply: days}

  - name: labs
    standardise:
      from: source.labs
      code: test
      vocabulary: Lab
      label: name
      person: patient_id
      visit: admission_id
      start: taken
      value: result
      unit: unit
      default_table: measurement

  - name: derived
    derive: [observation_period, condition_era, drug_era, cdm_source, vocabulary]
