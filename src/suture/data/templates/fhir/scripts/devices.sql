-- A Device has no date of use. That is in a DeviceUseStatement, or in a Procedure that placed or used the device.
-- Its manufactureDate can be years earlier, so it is not used.
WITH uses AS (
    SELECT target.fhir_reference(device) AS reference,
           coalesce(timingDateTime, timingPeriod ->> 'start', recordedOn) AS began,
           timingPeriod ->> 'end' AS finished
    FROM source.deviceusestatement
    WHERE coalesce(status, '') NOT IN ('entered-in-error', 'intended')

    UNION ALL BY NAME
    SELECT target.fhir_reference(link) AS reference, began, encounter, performer ->> '$[0].actor' AS performer
    FROM (
        SELECT unnest(list_concat(focalDevice ->> '$[*].manipulated', usedReference ->> '$[*]')) AS link,
               coalesce(performedDateTime, performedPeriod ->> 'start') AS began, encounter, performer
        FROM source.procedure
        WHERE coalesce(focalDevice, usedReference) IS NOT NULL
          AND coalesce(status, '') NOT IN ('entered-in-error', 'not-done', 'preparation')
    )
),
devices AS (
    SELECT *, target.fhir_coding(type, 'SNOMED') AS chosen,
           (
               SELECT min({'began': began, 'finished': finished, 'encounter': encounter, 'performer': performer})
               FROM (SELECT unnest(target.fhir_references_to('Device', d.id, d.identifier)) AS reference)
               JOIN uses USING (reference)
           ) AS first_use
    FROM source.device d
    WHERE coalesce(status, '') <> 'entered-in-error'
      AND modifierExtension IS NULL
      AND patient IS NOT NULL  -- any other device is equipment
)
SELECT chosen.code, chosen.vocabulary, chosen.label,
       target.fhir_reference(patient) AS patient,
       target.fhir_reference(first_use.encounter) AS encounter,
       target.fhir_reference(first_use.performer) AS practitioner,
       target.fhir_start(first_use.began) AS started,
       target.fhir_end(first_use.finished) AS ended,
       coalesce(udiCarrier ->> '$[0].deviceIdentifier', udiCarrier ->> '$[0].carrierHRF') AS udi,
       serialNumber AS serial_number
FROM devices
WHERE first_use IS NOT NULL  -- nothing says that any other device was used, or when
  -- With no date this comparison is NULL, so the ledger counts the device as lost.
  AND coalesce(first_use.began, first_use.encounter) <> ''
