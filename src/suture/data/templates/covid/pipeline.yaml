format: 1
name: covid
description: Loads the CDC's COVID-19 Case Surveillance Public Use Data, sorted by report date.

sources:
  cases:
    description: One row for each de-identified case, in the 11 columns of the late-2020 release.
    frequency: monthly
    file: "*"  # the source's one file, whatever it is called; narrow this if its folder holds others
    columns:
      # Dates may be YYYY/MM/DD, as the CDC writes them, or in any order that the data itself settles.
      cdc_report_dt: {type: date, description: The day on which the case was first reported to the CDC}
      pos_spec_dt: {type: date, description: The day on which the first positive specimen was taken}
      onset_dt: {type: date, description: The day on which symptoms began}
      current_status: text(30)
      sex: text(10)
      age_group: text(20)
      Race and ethnicity (combined): text(60)
      hosp_yn: &flag {type: boolean, unknown_values: [Unknown, Missing]}
      icu_yn: *flag
      death_yn: *flag
      medcond_yn: *flag

steps:
  - name: cases
    load:
      from: source.cases
      into: target.cases
      # Each release holds all cases so far, with no id. Identical rows are different people, and are kept.
      style: replace
      sort: [cdc_report_dt]
      # The source's columns are matched to these by name, ignoring case, spaces and punctuation.
      columns:
        cdc_report_dt: date
        pos_spec_dt: date
        onset_dt: date
        current_status: text(30)
        sex: text(10)
        age_group: text(20)
        race_and_ethnicity_combined: text(60)
        hosp_yn: {type: boolean, description: Admitted to hospital}
        icu_yn: {type: boolean, description: Admitted to intensive care}
        death_yn: {type: boolean, description: Died of the illness}
        medcond_yn: {type: boolean, description: Had an underlying condition}
