WITH observations AS NOT MATERIALIZED (
    SELECT *,
           coalesce(
               effectiveDateTime, effectiveInstant, effectivePeriod ->> 'start', effectivePeriod ->> 'end',
               effectiveTiming ->> '$.event[0]', effectiveTiming ->> '$.repeat.boundsPeriod.start', issued
           ) AS effective
    FROM source.observation
    WHERE coalesce(status, '') NOT IN ('entered-in-error', 'cancelled', 'registered')
      AND modifierExtension IS NULL
),
components AS (
    SELECT subject, encounter, performer, effective, category,
           unnest(from_json(component, '[{
               "code": "VARCHAR", "valueQuantity": "VARCHAR", "valueCodeableConcept": "VARCHAR",
               "valueString": "VARCHAR", "valueBoolean": "VARCHAR", "valueInteger": "VARCHAR", "valueRange": "VARCHAR",
               "valueRatio": "VARCHAR", "valueSampledData": "VARCHAR", "valueTime": "VARCHAR",
               "valueDateTime": "VARCHAR", "valuePeriod": "VARCHAR", "dataAbsentReason": "VARCHAR",
               "referenceRange": "VARCHAR"
           }]')) AS part
    FROM observations
    WHERE component IS NOT NULL
),
results AS (
    SELECT subject, encounter, performer, effective, category, coalesce(component, '[]') <> '[]' AS is_panel,
           code, valueQuantity, valueCodeableConcept, valueString, valueBoolean, valueInteger, valueRange, valueRatio,
           valueSampledData, valueTime, valueDateTime, valuePeriod, dataAbsentReason, referenceRange
    FROM observations
    UNION ALL
    SELECT subject, encounter, performer, effective, category, FALSE,
           part.code, part.valueQuantity, part.valueCodeableConcept, part.valueString, part.valueBoolean,
           part.valueInteger, part.valueRange, part.valueRatio, part.valueSampledData, part.valueTime,
           part.valueDateTime, part.valuePeriod, part.dataAbsentReason, part.referenceRange
    FROM components
),
-- Each component is a result. An observation with components, such as a blood pressure, is one too if it has a value.
coded AS (
    SELECT *, target.fhir_coding(code, 'LOINC') AS chosen,
           target.fhir_coding(valueCodeableConcept, 'SNOMED') AS answer,
           coalesce(
               valueQuantity, valueCodeableConcept, valueString, valueBoolean, valueInteger, valueRange, valueRatio,
               valueSampledData, valueTime, valueDateTime, valuePeriod
           ) IS NOT NULL AS has_value,
           from_json(
               valueQuantity, '{"comparator": "VARCHAR", "value": "VARCHAR", "code": "VARCHAR", "unit": "VARCHAR"}'
           ) AS quantity,
           -- Other ranges are for treatment or for alarms. Of several normal ones, each is for other patients.
           [one FOR one IN (referenceRange ->> '$[*]')
            IF (one ->> 'type') IS NULL OR target.fhir_has_code(one ->> 'type', ['normal'])] AS normal_ranges
    FROM results
)
SELECT chosen.code, chosen.label,
       -- The code of a fever with the answer "no" is no fever, and the table of conditions has no place for an answer.
       CASE
           WHEN chosen.domain IN ('Condition', 'Drug', 'Procedure', 'Device')
               AND (has_value OR dataAbsentReason IS NOT NULL)
               -- Yes, present, known present, positive and done, in SNOMED, LOINC and HL7's own codes.
               AND coalesce(valueBoolean, answer.code, '') NOT IN (
                   'true', '373066001', '52101004', '410515003', '10828004', '385658003', 'LA33-6', 'LA9633-4', 'Y'
               )
               THEN 'FHIR question'
           ELSE chosen.vocabulary
       END AS vocabulary,
       target.fhir_reference(subject) AS patient,
       target.fhir_reference(encounter) AS encounter,
       target.fhir_reference(performer ->> 0) AS practitioner,
       target.fhir_start(effective) AS started,
       CASE WHEN contains(category, '"laboratory"') THEN 32856 ELSE 32817 END AS type_concept_id,  -- Lab, or EHR
       -- A range, a ratio or a period is not one number, so it is kept as text.
       coalesce(
           coalesce(quantity.comparator, '') || quantity.value,
           answer.code, valueString, valueBoolean, valueInteger, valueDateTime, valueTime,
           (valueRange ->> '$.low.value') || ' to ' || (valueRange ->> '$.high.value'),
           '>=' || (valueRange ->> '$.low.value'),
           '<=' || (valueRange ->> '$.high.value'),
           (valueRatio ->> '$.numerator.value') || ':' || (valueRatio ->> '$.denominator.value'),
           nullif(concat(valuePeriod ->> 'start', '/', valuePeriod ->> 'end'), '/'),
           valueSampledData ->> 'data'
       ) AS value,
       CASE WHEN valueBoolean IS NOT NULL THEN 'FHIR boolean' ELSE answer.vocabulary END AS value_vocabulary,
       coalesce(
           quantity.code, quantity.unit,
           valueRange ->> '$.low.code', valueRange ->> '$.low.unit',
           valueRange ->> '$.high.code', valueRange ->> '$.high.unit'
       ) AS unit,
       dataAbsentReason ->> '$.coding[0].code' AS why_absent,
       CASE WHEN len(normal_ranges) = 1 THEN normal_ranges[1] ->> '$.low.value' END AS range_low,
       CASE WHEN len(normal_ranges) = 1 THEN normal_ranges[1] ->> '$.high.value' END AS range_high
FROM coded
WHERE has_value OR NOT is_panel
