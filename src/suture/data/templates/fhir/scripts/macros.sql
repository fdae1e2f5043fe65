-- How FHIR's references, dates and codings are read. The other scripts call these macros.

-- An identifier may be a record number, so only its digest is stored.
CREATE MACRO target.fhir_identifier(token) AS ('identifier=' || md5(ltrim(token, '|')));

-- A Reference as one text: TYPE/ID for a relative, absolute or versioned one, urn:uuid:ID, or an identifier's digest.
CREATE MACRO target.fhir_reference(link) AS
    CASE
        WHEN contains(link, '?identifier')
            THEN target.fhir_identifier(split_part(try(url_decode(link ->> 'reference')), '?identifier=', 2))
        ELSE coalesce(
            regexp_replace(
                replace(split_part(link ->> 'reference', '/_history/', 1), '?_id=', '/'),
                '^https?://.*/([A-Z][A-Za-z]+/)', '\1'
            ),
            target.fhir_identifier(concat(link ->> '$.identifier.system', '|') || (link ->> '$.identifier.value'))
        )
    END;

-- Every text that fhir_reference can give for one resource.
CREATE MACRO target.fhir_references_to(resource_type, resource_id, identifiers) AS
    list_distinct(list_concat(
        [resource_type || '/' || resource_id, 'urn:uuid:' || resource_id],
        flatten([
            [target.fhir_identifier(one.system || '|' || one.value), target.fhir_identifier(one.value)]
            FOR one IN from_json(identifiers, '[{"system": "VARCHAR", "value": "VARCHAR"}]')
        ])
    ));

-- A date may be only a year or a month. A start is then its first day, and an end is its last.
-- A time stays as it was on the clock there, without its offset. Turning it into UTC could change the day.
CREATE MACRO target.fhir_start(written) AS
    left(written || substr('0000-01-01', length(written) + 1), 19)
    || CASE WHEN contains(written, '.') THEN regexp_extract(written, ':\d\d(\.\d{1,6})', 1) ELSE '' END;

CREATE MACRO target.fhir_end(written) AS
    CASE length(written)
        WHEN 4 THEN written || '-12-31'
        WHEN 7 THEN CAST(last_day(TRY_CAST(written || '-01' AS DATE)) AS VARCHAR)
        ELSE target.fhir_start(written)
    END;

-- An Age or a Duration in days.
CREATE MACRO target.fhir_days(quantity) AS
    TRY_CAST(quantity ->> 'value' AS DOUBLE)
    * CASE rtrim(lower(coalesce(quantity ->> 'code', quantity ->> 'unit')), 's')
        WHEN 'a' THEN 365.25 WHEN 'yr' THEN 365.25 WHEN 'year' THEN 365.25
        WHEN 'mo' THEN 30.4375 WHEN 'month' THEN 30.4375
        WHEN 'wk' THEN 7 WHEN 'week' THEN 7
        WHEN 'd' THEN 1 WHEN 'day' THEN 1
        WHEN 'h' THEN 1 / 24 WHEN 'hour' THEN 1 / 24
    END;

-- The coding of a CodeableConcept that is converted. In order:
--   1. a code that the vocabulary has;
--   2. the preferred vocabulary, and then the preference in fhir_code_systems, before any other system;
--   3. the coding that the user selected;
--   4. the first.
-- A concept with no coding gives its text as a code of the vocabulary "FHIR text", which you can map.
CREATE MACRO target.fhir_coding(codeable, preferred) AS (
    SELECT first(
        {
            'vocabulary': coalesce(known_system.vocabulary_id, choice.coding.system, 'FHIR no system'),
            'code': choice.coding.code,
            'label': coalesce(choice.coding.display, choice.words),
            'class': known_code.concept_class_id,
            'domain': known_code.domain_id,
            'standard_concept_id': CASE WHEN known_code.standard_concept = 'S' THEN known_code.concept_id ELSE 0 END
        }
        ORDER BY known_code.concept_id IS NULL, known_system.vocabulary_id IS DISTINCT FROM preferred,
            known_system.preference NULLS LAST, choice.coding.userSelected IS NOT TRUE, choice.place,
            known_code.concept_id
    )
    FROM (
        SELECT unnest(codings) AS coding, generate_subscripts(codings, 1) AS place, words
        FROM (
            SELECT codeable ->> 'text' AS words, list_append(
                from_json(
                    codeable ->> 'coding',
                    '[{"system": "VARCHAR", "code": "VARCHAR", "display": "VARCHAR", "userSelected": "BOOLEAN"}]'
                ),
                {
                    'system': 'FHIR text', 'code': coalesce(codeable ->> 'text', codeable ->> '$.coding[0].display'),
                    'display': NULL, 'userSelected': NULL
                }
            ) AS codings
        )
    ) choice
    LEFT JOIN target.fhir_code_systems known_system ON known_system.system = choice.coding.system
    LEFT JOIN vocab.concept known_code
        ON known_code.vocabulary_id = known_system.vocabulary_id AND known_code.concept_code = choice.coding.code
    WHERE choice.coding.code IS NOT NULL
);

-- Whether a CodeableConcept has any of these codes.
CREATE MACRO target.fhir_has_code(codeable, codes) AS
    coalesce(list_has_any(codeable ->> '$..code', codes), FALSE);
