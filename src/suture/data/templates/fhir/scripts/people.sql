-- The record that has replaced this one, after two records of one patient were merged.
CREATE MACRO target.fhir_successor(links) AS
    target.fhir_reference([one FOR one IN (links ->> '$[*]') IF (one ->> 'type') = 'replaced-by'][1] ->> 'other');

CREATE TEMP TABLE patients AS
SELECT *, TRY_CAST(target.fhir_start(birthDate) AS TIMESTAMP) AS born,
       TRY_CAST(target.fhir_end(deceasedDateTime) AS TIMESTAMP) AS died,
       -- The current home address, or else the first.
       coalesce(
           [one FOR one IN (address ->> '$[*]') IF (one ->> 'use') = 'home' AND (one ->> '$.period.end') IS NULL][1],
           address ->> 0
       ) AS home,
       -- US Core's extensions have the OMB categories among their codes.
       [one FOR one IN (extension ->> '$[*]') IF (one ->> 'url') LIKE '%/us-core-race'][1]
           ->> '$.extension[*].valueCoding.code' AS race_codes,
       [one FOR one IN (extension ->> '$[*]') IF (one ->> 'url') LIKE '%/us-core-ethnicity'][1]
           ->> '$.extension[*].valueCoding.code' AS ethnicity_codes
FROM source.patient
WHERE target.fhir_successor(link) IS NULL
  -- A birth date that is no date makes this comparison NULL, so the ledger counts the patient as lost.
  AND TRY_CAST(target.fhir_start(birthDate) AS DATE) > DATE '0001-01-01';

-- The street is left out, as HL7's guide advises for what identifies a patient.
INSERT INTO target.location (city, state, zip, county, country_source_value, location_source_value)
SELECT home ->> 'city', home ->> 'state', home ->> 'postalCode', home ->> 'district', home ->> 'country',
       'Patient/' || id
FROM patients
WHERE home IS NOT NULL;

INSERT INTO target.person (
    gender_concept_id, year_of_birth, month_of_birth, day_of_birth, birth_datetime,
    race_concept_id, ethnicity_concept_id, location_id, provider_id, care_site_id,
    person_source_value, gender_source_value, race_source_value, ethnicity_source_value
)
SELECT CASE p.gender WHEN 'male' THEN 8507 WHEN 'female' THEN 8532 ELSE 0 END,
       year(p.born),
       CASE WHEN length(p.birthDate) >= 7 THEN month(p.born) END,
       CASE WHEN length(p.birthDate) >= 10 THEN day(p.born) END,
       CASE WHEN length(p.birthDate) >= 10 THEN p.born END,
       -- The CDM has room for one race, so a person with several has 0.
       CASE list_intersect(p.race_codes, ['1002-5', '2028-9', '2054-5', '2076-8', '2106-3'])
           WHEN ['1002-5'] THEN 8657
           WHEN ['2028-9'] THEN 8515
           WHEN ['2054-5'] THEN 8516
           WHEN ['2076-8'] THEN 8557
           WHEN ['2106-3'] THEN 8527
           ELSE 0
       END,
       CASE
           WHEN list_contains(p.ethnicity_codes, '2135-2') THEN 38003563
           WHEN list_contains(p.ethnicity_codes, '2186-5') THEN 38003564
           ELSE 0
       END,
       l.location_id, d.provider_id, o.care_site_id,
       p.id, p.gender,
       nullif(array_to_string(p.race_codes, ' '), ''), nullif(array_to_string(p.ethnicity_codes, ' '), '')
FROM patients p
LEFT JOIN target.location l ON l.location_source_value = 'Patient/' || p.id
LEFT JOIN target.fhir_practitioners d ON d.reference = target.fhir_reference(p.generalPractitioner ->> 0)
LEFT JOIN target.fhir_organizations o ON o.reference = target.fhir_reference(p.managingOrganization);

-- A death needs a date, so deceasedBoolean alone gives none.
INSERT INTO target.death (person_id, death_date, death_datetime, death_type_concept_id)
SELECT person.person_id, CAST(p.died AS DATE), CASE WHEN length(p.deceasedDateTime) >= 10 THEN p.died END,
       32817  -- EHR
FROM patients p
JOIN target.person ON person.person_source_value = p.id
WHERE p.died IS NOT NULL;

-- A patient's identifiers are kept, as digests, only where some resource refers to the patient by one.
CREATE TABLE target.fhir_patients AS
WITH RECURSIVE known AS (
    SELECT unnest(target.fhir_references_to('Patient', p.id, p.identifier)) AS reference, person.person_id, p.born
    FROM patients p
    JOIN target.person ON person.person_source_value = p.id

    -- A replaced record's id leads to its successor's person. Each has one successor, so this ends.
    UNION ALL
    SELECT unnest(target.fhir_references_to('Patient', replaced.id, NULL)), known.person_id, known.born
    FROM source.patient replaced
    JOIN known ON known.reference = target.fhir_successor(replaced.link)
)
SELECT * FROM known
WHERE reference NOT LIKE 'identifier=%' OR reference IN (
    SELECT target.fhir_reference(subject) FROM (
        SELECT subject FROM source.encounter
        UNION ALL SELECT subject FROM source.condition
        UNION ALL SELECT subject FROM source.observation
        UNION ALL SELECT subject FROM source.medicationrequest
        UNION ALL SELECT subject FROM source.medicationadministration
        UNION ALL SELECT subject FROM source.medicationstatement
        UNION ALL SELECT subject FROM source.procedure
        UNION ALL SELECT patient FROM source.immunization
        UNION ALL SELECT patient FROM source.allergyintolerance
        UNION ALL SELECT patient FROM source.device
    )
    WHERE contains(subject, 'identifier') AND target.fhir_reference(subject) IS NOT NULL
)
QUALIFY count(*) OVER (PARTITION BY reference) = 1;

-- The day on which a patient reached an Age.
CREATE MACRO target.fhir_at_age(patient_link, age) AS (
    SELECT strftime(
        linked.born + CASE
            -- Whole months and years are counted on the calendar, so that an age in years falls on a birthday.
            WHEN target.fhir_days(age) % 30.4375 = 0 THEN to_months(CAST(target.fhir_days(age) / 30.4375 AS INTEGER))
            ELSE to_days(CAST(floor(target.fhir_days(age)) AS INTEGER))
        END,
        '%Y-%m-%d'
    )
    FROM target.fhir_patients linked
    WHERE linked.reference = CASE WHEN age IS NOT NULL THEN target.fhir_reference(patient_link) END
        AND target.fhir_days(age) BETWEEN 0 AND 150 * 365
);
