format: 1
name: fhir
description: A FHIR R4 bulk export, or a folder of Bundles, as OMOP CDM 5.4.
cdm: "5.4"

# Each type of resource is a table, whichever files it is in. To use another element in a script, list it here.
# An element that is not a plain value is JSON text. Of several resources with one id, the newest is kept.
sources:
  patient:
    key: [id]
    servers: &servers []  # the base URLs of the export's own server, if it has absolute references
    elements: [identifier, gender, birthDate, deceasedDateTime, address, extension, generalPractitioner,
               managingOrganization, link]
    columns:
      birthDate: {required: true}  # a person must have a year of birth
  organization:
    <<: &resource  # what all the other types share
      key: [id]
      servers: *servers
      optional: true
    elements: [identifier, name, address]
  practitioner:
    <<: *resource
    elements: [identifier, name, gender, birthDate]
  practitionerrole:
    <<: *resource
    elements: [identifier, practitioner, organization, specialty]
  encounter:
    <<: *resource
    elements: [identifier, status, modifierExtension, class, subject, period, participant, serviceProvider,
               hospitalization]
  condition:
    <<: *resource
    elements: [verificationStatus, modifierExtension, clinicalStatus, code, subject, encounter, asserter, recorder,
               onsetDateTime, onsetPeriod, onsetAge, onsetRange, recordedDate,
               abatementDateTime, abatementPeriod, abatementAge, abatementRange]
  observation:
    <<: *resource
    elements: [status, modifierExtension, category, code, subject, encounter, performer,
               effectiveDateTime, effectiveInstant, effectivePeriod, effectiveTiming, issued,
               valueQuantity, valueCodeableConcept, valueString, valueBoolean, valueInteger, valueRange, valueRatio,
               valueSampledData, valueTime, valueDateTime, valuePeriod, dataAbsentReason, referenceRange, component]
  medication:
    <<: *resource
    elements: [identifier, code, ingredient]
  medicationrequest:
    <<: *resource
    elements: [status, modifierExtension, intent, doNotPerform, medicationCodeableConcept, medicationReference,
               contained, subject, encounter, requester, authoredOn, dosageInstruction, dispenseRequest]
  medicationadministration:
    <<: *resource
    elements: [status, modifierExtension, medicationCodeableConcept, medicationReference, contained, subject, context,
               performer, effectiveDateTime, effectivePeriod, dosage]
  medicationstatement:
    <<: *resource
    elements: [status, modifierExtension, medicationCodeableConcept, medicationReference, contained, subject, context,
               effectiveDateTime, effectivePeriod, dateAsserted, dosage]
  immunization:
    <<: *resource
    elements: [status, modifierExtension, vaccineCode, patient, encounter, performer, occurrenceDateTime, recorded,
               doseQuantity, route, lotNumber]
  procedure:
    <<: *resource
    elements: [status, modifierExtension, code, subject, encounter, performer, focalDevice, usedReference,
               performedDateTime, performedPeriod, performedAge, performedRange]
  allergyintolerance:
    <<: *resource
    elements: [verificationStatus, modifierExtension, code, reaction, patient, encounter, asserter, recorder,
               onsetDateTime, onsetPeriod, onsetAge, onsetRange, recordedDate]
  device:
    <<: *resource
    elements: [identifier, status, modifierExtension, type, patient, udiCarrier, serialNumber]
  deviceusestatement:
    <<: *resource
    elements: [status, device, timingDateTime, timingPeriod, recordedOn]

# What a patient and a visit are in the source, for `suture reconcile`.
reconcile:
  source:
    patients: {table: patient, id: id, gender: gender}
    deaths: {table: patient, patient: id, date: deceasedDateTime}
    visits: {table: encounter, patient: subject}
  # Encounters that did not take place are left out, and the source's figure lacks deaths that have no day.
  expected: [visits, deaths]

# To keep out people who have opted out, list their Patient ids in opt_outs.csv, and remove the # from these lines.
# exclude_persons:
#   from: source.opt_outs
#   column: id
#   person_columns: {source.organization: null, source.practitioner: null, source.practitionerrole: null}

steps:
  - {name: mappings, sql: scripts/mappings.sql}
  - {name: macros, sql: scripts/macros.sql}
  - {name: places, sql: scripts/places.sql}
  - {name: people, sql: scripts/people.sql}
  - {name: visits, sql: scripts/visits.sql}

  # Each query gives a list of events. An event goes to the table of its standard concept's domain.
  - name: conditions
    standardise:
      <<: &event  # what all these steps share
        code: code
        vocabulary: {column: vocabulary}
        label: label
        person: {column: patient, table: fhir_patients, by: reference}
        visit: {column: encounter, table: fhir_encounters, by: reference}
        provider: {column: practitioner, table: fhir_practitioners, by: reference}
        start: started
        date_from_visit: start
      query: scripts/conditions.sql
      end: ended
      default_table: condition_occurrence
      columns: {condition_status_concept_id: status_concept_id, condition_status_source_value: status}

  - name: observations
    standardise:
      <<: *event
      query: scripts/observations.sql
      type: type_concept_id
      value: {column: value, vocabulary: {column: value_vocabulary}}
      unit: {column: unit, vocabulary: [UCUM, FHIR unit]}
      default_table: observation
      columns: {range_low: range_low, range_high: range_high, value_source_value: why_absent}

  - name: medications
    standardise:
      <<: *event
      query: scripts/medications.sql
      end: ended
      type: type_concept_id
      default_table: drug_exposure
      columns:
        quantity: quantity
        dose_unit_source_value: unit
        days_supply: days_supply
        refills: refills
        sig: sig
        route_concept_id: route_concept_id
        route_source_value: route
        lot_number: lot_number

  - name: procedures
    standardise:
      <<: *event
      query: scripts/procedures.sql
      end: ended
      default_table: procedure_occurrence

  - name: allergies
    standardise:
      <<: *event
      query: scripts/allergies.sql
      source_value: written_code
      value: {column: substance, vocabulary: {column: substance_vocabulary}}
      default_table: observation
      # An allergy to aspirin is no exposure to it, so the drug becomes the value of "Allergic disposition".
      as_values: {Drug: 43530807, Device: 43530807}

  - name: devices
    standardise:
      <<: *event
      query: scripts/devices.sql
      end: ended
      default_table: device_exposure
      columns: {unique_device_id: udi, production_id: serial_number}

  - name: derived
    derive: [observation_period, condition_era, drug_era, cdm_source]
    cdm_source:
      name: FHIR export

  # ATLAS and other OHDSI tools want the vocabulary beside the data. A whole one adds several gigabytes.
  - {name: vocabulary, derive: vocabulary, enabled: false}
