"""The speed baseline for a whole pipeline: the hospital workload converted by DuckDB SQL written for it alone.

    handwritten_hospital.py EXTRACT VOCABULARY TARGET.duckdb

It gives the same rows as the demo's pipeline, in only the columns that get values. It trusts its input, accounts for
nothing, keeps no ids from run to run, checks no key and writes rows in no fixed order.
"""

import sys
from pathlib import Path

import duckdb


def eras(name: str, spans: str) -> str:
    return f"""CREATE TABLE {name} AS
        WITH marked AS (SELECT *, (s - 30 > max(e) OVER (PARTITION BY person_id, concept ORDER BY s, e
                        ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)) IS NOT FALSE AS opens FROM ({spans})),
        numbered AS (SELECT *, sum(opens::INT) OVER (PARTITION BY person_id, concept ORDER BY s, e) AS era FROM marked)
        SELECT row_number() OVER () AS id, person_id, concept, min(s) AS era_start, max(e) AS era_end, count(*) AS n
        FROM numbered GROUP BY person_id, concept, era;"""


def main(extract: Path, vocabulary: Path, target: Path) -> None:
    db = duckdb.connect(str(target), config={"preserve_insertion_order": False})
    for table in ("concept", "concept_relationship", "concept_ancestor"):
        rows = f"read_csv('{vocabulary / table.upper()}.csv', delim = '\t', quote = '')"
        db.execute(f"CREATE TABLE {table} AS FROM {rows}")
    for table in ("patients", "admissions", "vitals", "diagnoses", "prescriptions", "labs"):
        rows = f"read_csv('{extract / table}.csv', all_varchar = true, header = true)"
        db.execute(f"CREATE TEMP VIEW {table} AS FROM {rows}")
    db.execute(f"""BEGIN;
        CREATE TEMP TABLE maps AS SELECT s.vocabulary_id, s.concept_code AS code, s.concept_id AS source, t.concept_id
            AS concept, t.domain_id
          FROM concept s JOIN concept_relationship r ON r.concept_id_1 = s.concept_id AND relationship_id = 'Maps to'
          JOIN concept t ON t.concept_id = r.concept_id_2
          UNION ALL VALUES ('Lab', 'A1C', 0, 3004410, 'Measurement'), ('Lab', 'SBP', 0, 3004249, 'Measurement');
        CREATE TABLE person AS SELECT row_number() OVER () AS person_id, if(sex = 'F', 8532, 8507) AS gender, year(b),
            month(b), day(b), b,
          0 AS race, 0 AS ethnicity, patient_id, sex FROM (SELECT *, strptime(born, '%d/%m/%Y') AS b FROM patients);
        CREATE TABLE visit_occurrence AS SELECT row_number() OVER () AS visit_id, person_id,
          CASE kind WHEN 'inpatient' THEN 9201 WHEN 'clinic' THEN 9202 ELSE 9203 END AS concept,
              admitted::TIMESTAMP::DATE AS s,
          admitted::TIMESTAMP AS s_at, discharged::TIMESTAMP::DATE AS e, discharged::TIMESTAMP AS e_at, 32817 AS type,
              admission_id
          FROM admissions JOIN person USING (patient_id);
        CREATE TEMP TABLE coded AS SELECT p.person_id, concept: m.concept, diagnosed::DATE AS s, diagnosed::TIMESTAMP
            AS s_at, 32817 AS type,
          visit_id, icd10, m.source, domain_id FROM diagnoses d JOIN person p USING (patient_id)
          LEFT JOIN visit_occurrence v USING (admission_id) LEFT JOIN maps m ON vocabulary_id = 'ICD10' AND code =
              icd10;
        CREATE TABLE condition_occurrence AS SELECT row_number() OVER () AS id, * EXCLUDE domain_id FROM coded WHERE
            domain_id = 'Condition';
        CREATE TABLE observation AS SELECT row_number() OVER () AS id, * EXCLUDE domain_id FROM coded WHERE domain_id
            = 'Observation';
        CREATE TABLE drug_exposure AS SELECT row_number() OVER () AS id, person_id, m.concept, issued::DATE AS s,
            issued::TIMESTAMP AS s_at,
          issued::DATE + days::INT - 1 AS e, 32838 AS type, days::INT AS days, rxnorm, m.source
          FROM prescriptions JOIN person USING (patient_id) LEFT JOIN maps m ON vocabulary_id = 'RxNorm' AND code =
              rxnorm;
        CREATE TABLE measurement AS SELECT row_number() OVER () AS id, * FROM (
          SELECT p.person_id, coalesce(m.concept, 0) AS concept, taken::TIMESTAMP::DATE AS s, taken::TIMESTAMP AS
              s_at, 32817 AS type,
                 result::DOUBLE AS number, u.concept AS unit_concept, visit_id, test, m.source, unit, result
          FROM labs JOIN person p USING (patient_id) LEFT JOIN visit_occurrence v USING (admission_id)
          LEFT JOIN maps m ON m.vocabulary_id = 'Lab' AND m.code = test LEFT JOIN maps u ON u.vocabulary_id = 'UCUM'
              AND u.code = unit
          UNION ALL
          SELECT person_id, if(what = 'weight_kg', 3025315, 3036277), measured::DATE, measured::TIMESTAMP, 32817,
              cell::DOUBLE,
                 if(what = 'weight_kg', 9529, 8582), NULL, NULL, NULL, NULL, cell
          FROM (UNPIVOT vitals ON weight_kg, height_cm INTO NAME what VALUE cell) JOIN person USING (patient_id));
        CREATE TABLE observation_period AS SELECT row_number() OVER () AS id, person_id, min(s) AS s, max(e) AS e,
            32882 AS type FROM (
          SELECT person_id, s, e FROM visit_occurrence UNION ALL SELECT person_id, s, s FROM condition_occurrence
          UNION ALL SELECT person_id, s, e FROM drug_exposure UNION ALL SELECT person_id, s, s FROM measurement) GROUP
              BY person_id;
        {eras("condition_era", "SELECT person_id, concept, s, s + 1 AS e FROM condition_occurrence")}
        {
        eras(
            "drug_era",
            '''SELECT person_id, ancestor_concept_id AS concept, s, e FROM drug_exposure
              JOIN concept_ancestor ON descendant_concept_id = concept
              JOIN concept i ON i.concept_id = ancestor_concept_id AND concept_class_id = 'Ingredient' ''',
        )
    }
        COMMIT;""")
    db.close()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
