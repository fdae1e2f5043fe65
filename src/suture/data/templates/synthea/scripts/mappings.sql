-- Units that Synthea spells otherwise than the vocabulary does. Add a row for any code in a step's unmapped.tsv.
INSERT INTO target.source_to_concept_map (
    source_code, source_concept_id, source_vocabulary_id, target_concept_id, target_vocabulary_id,
    valid_start_date, valid_end_date
)
SELECT m.written, 0, 'Synthea unit', c.concept_id, c.vocabulary_id, DATE '1970-01-01', DATE '2099-12-31'
FROM (VALUES ('{score}', '[score]'), ('U/L', '[U]/L'), ('kU/L', '10*3.[U]/L')) AS m (written, code)
JOIN vocab.concept c ON c.vocabulary_id = 'UCUM' AND c.concept_code = m.code;
