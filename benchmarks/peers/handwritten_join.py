"""The standard-concept join as a site writes it by hand: `python handwritten_join.py FOLDER TARGET.duckdb`.

It trusts its input, accounts for nothing, and numbers rows in whatever order they come.
"""

import sys
from pathlib import Path

import duckdb

TABLES = {
    "Condition": ("condition_occurrence", "condition"),
    "Drug": ("drug_exposure", "drug"),
    "Procedure": ("procedure_occurrence", "procedure"),
    "Measurement": ("measurement", "measurement"),
}


def main(folder: Path, target: Path) -> None:
    with duckdb.connect(target) as db:
        db.execute(f"SET enable_progress_bar = false; ATTACH '{folder / 'vocab.duckdb'}' AS vocab (READ_ONLY)")
        db.execute(f"""
            CREATE TABLE person AS SELECT row_number() OVER (ORDER BY id) AS person_id, id AS person_source_value
            FROM '{folder / "source" / "patients.csv"}';
            CREATE TEMP TABLE mapped AS
            SELECT p.person_id, e.start, e.code, e.value, coalesce(s.concept_id, 0) AS source_id,
                coalesce(t.concept_id, 0) AS concept_id, coalesce(t.domain_id, s.domain_id, 'Condition') AS domain_id
            FROM '{folder / "source" / "events.csv"}' e
            JOIN person p ON p.person_source_value = e.patient
            LEFT JOIN vocab.concept s ON s.concept_code = e.code AND s.vocabulary_id = 'Read'
            LEFT JOIN vocab.concept_relationship r
                ON r.concept_id_1 = s.concept_id AND r.relationship_id = 'Maps to' AND r.invalid_reason IS NULL
            LEFT JOIN vocab.concept t ON t.concept_id = r.concept_id_2 AND t.standard_concept = 'S'""")
        for domain, (table, prefix) in TABLES.items():
            db.execute(f"""
                CREATE TABLE {table} AS
                SELECT row_number() OVER () AS {table}_id, person_id, concept_id AS {prefix}_concept_id,
                    CAST(start AS DATE) AS start_date, start, 32817 AS type_concept_id, code, source_id
                    {", value, CAST(value AS VARCHAR) AS value_source_value" if domain == "Measurement" else ""}
                FROM mapped WHERE domain_id = '{domain}'""")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
