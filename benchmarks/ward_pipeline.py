"""A hospital's tables, of 40 rows a patient, and a conversion of them in 30 SQL steps."""

import json
from pathlib import Path

import duckdb

ROWS_A_PATIENT = 40
# Each kind of event: its rows for each patient, its codes, and the table that it goes to.
EVENTS = {
    "diagnoses": (7, 8000, "condition_occurrence"),
    "prescriptions": (8, 3000, "drug_exposure"),
    "operations": (3, 2000, "procedure_occurrence"),
    "labs": (17, 500, "measurement"),
}


def write(folder: Path, patients: int) -> None:
    _write_data(folder, patients)
    steps = []
    for number, (name, script) in enumerate(_scripts().items(), 1):
        (folder / f"{number:02}_{name}.sql").write_text(script)
        steps.append({"name": name, "sql": f"{number:02}_{name}.sql"})
    (folder / "pipeline.yaml").write_text(json.dumps({"format": 1, "name": "ward", "steps": steps}, indent=1))
    (folder / "suture.local.yaml").write_text("source: source.duckdb\nvocab: vocab.duckdb\n")


def _write_data(folder: Path, patients: int) -> None:
    with duckdb.connect(folder / "source.duckdb") as connection:
        connection.execute(f"""
            ATTACH '{folder / "vocab.duckdb"}' AS vocab;
            CREATE TABLE vocab.concept (concept_id BIGINT, vocabulary_id TEXT, concept_code TEXT);
            CREATE MACRO pick(n, salt, size) AS (hash(n, salt) % size)::BIGINT;
            CREATE MACRO day(n) AS strftime(DATE '2015-01-01' + pick(n, 'day', 3000)::INT, '%d/%m/%Y');
            CREATE TABLE patients AS SELECT 'P' || n AS patient, ['F', 'M', 'f', ''][pick(n, 1, 4) + 1] AS sex,
                strftime(DATE '1930-01-01' + pick(n, 2, 30000)::INT, '%d/%m/%Y') AS born,
                'Z' || pick(n, 3, 5000) AS postcode, if(pick(n, 4, 20) = 0, '01/06/2023', NULL) AS died
            FROM range({patients}) r (n);
            CREATE TABLE visits AS SELECT 'V' || n AS visit, 'P' || n // 4 AS patient, day(n) AS admitted,
                pick(n, 5, 9) AS nights, 'W' || pick(n, 6, 60) AS ward, 'D' || pick(n, 7, 900) AS doctor
            FROM range({patients * 4}) r (n)""")
        for position, (name, (each, codes, _)) in enumerate(EVENTS.items(), 1):
            connection.execute(f"""
                CREATE TABLE {name} AS SELECT n AS line, 'V' || n * 4 // {each} AS visit, day(n * 4 // {each}) AS day,
                    ' c' || pick(n, '{name}', {codes}) AS code, (pick(n, 8, 2000) / 10)::TEXT AS amount
                FROM range({patients * each}) r (n);
                INSERT INTO vocab.concept SELECT {position}00000 + n, '{name}', 'C' || n FROM range({codes}) r (n)""")
        connection.execute("""
            CREATE TABLE vocab.concept_relationship AS
            SELECT concept_id AS concept_id_1, 1000000 + concept_id // 3 AS concept_id_2, 'Maps to' AS relationship_id
            FROM vocab.concept WHERE concept_id % 25 <> 0""")


def _scripts() -> dict[str, str]:
    scripts = {
        name: f"""CREATE TABLE target.{name} AS SELECT row_number() OVER (ORDER BY value) AS id, value
            FROM (SELECT DISTINCT {column} AS value FROM source.{table})"""
        for name, table, column in [
            ("location", "patients", "postcode"),
            ("care_site", "visits", "ward"),
            ("provider", "visits", "doctor"),
        ]
    }
    scripts |= {
        "person": """CREATE TABLE target.person AS
            SELECT row_number() OVER (ORDER BY patient) AS person_id, patient, l.id AS location_id,
                CASE upper(sex) WHEN 'F' THEN 8532 WHEN 'M' THEN 8507 ELSE 0 END AS gender_concept_id,
                strptime(born, '%d/%m/%Y') AS birth_datetime
            FROM source.patients LEFT JOIN target.location l ON l.value = postcode""",
        "death": """CREATE TABLE target.death AS SELECT person_id, strptime(died, '%d/%m/%Y')::DATE AS death_date
            FROM source.patients JOIN target.person USING (patient) WHERE died IS NOT NULL""",
        "visit_occurrence": """CREATE TABLE target.visit_occurrence AS
            SELECT substr(visit, 2)::BIGINT AS visit_id, visit, person_id, c.id AS care_site_id, d.id AS provider_id,
                strptime(admitted, '%d/%m/%Y')::DATE AS start_date, start_date + nights::INT AS end_date,
                0 AS concept_id
            FROM source.visits JOIN target.person USING (patient)
            JOIN target.care_site c ON c.value = ward JOIN target.provider d ON d.value = doctor""",
        "visit_kinds": "UPDATE target.visit_occurrence SET concept_id = if(end_date > start_date, 9201, 9202)",
        "code_map": """CREATE TABLE target.code_map AS
            SELECT vocabulary_id, concept_code AS code, concept_id AS source_concept_id, concept_id_2 AS concept_id
            FROM vocab.concept LEFT JOIN vocab.concept_relationship
                ON concept_id_1 = concept_id AND relationship_id = 'Maps to'""",
    }
    for name, (_, _, table) in EVENTS.items():
        scripts[f"clean_{name}"] = f"""CREATE TABLE target.clean_{name} AS
            SELECT line, visit, strptime(day, '%d/%m/%Y')::DATE AS day, upper(trim(code)) AS code,
                try_cast(amount AS DOUBLE) AS amount FROM source.{name}"""
        scripts[table] = f"""CREATE TABLE target.{table} AS
            SELECT line + 1 AS id, person_id, visit_id, provider_id, day, coalesce(m.concept_id, 0) AS concept_id,
                source_concept_id, e.code AS source_value, amount
            FROM target.clean_{name} e JOIN target.visit_occurrence USING (visit)
            LEFT JOIN target.code_map m ON m.vocabulary_id = '{name}' AND m.code = e.code"""
        scripts[f"check_{table}"] = f"""CREATE TABLE target.unmapped_{name} AS
            SELECT source_value, count(*) AS records FROM target.{table} WHERE concept_id = 0 GROUP BY ALL;
            DROP TABLE target.clean_{name}"""
    events = " UNION ALL ".join(f"SELECT person_id, concept_id, day FROM target.{t}" for _, _, t in EVENTS.values())
    return scripts | {
        "observation": """CREATE TABLE target.observation AS FROM target.measurement WHERE concept_id % 10 = 1;
            DELETE FROM target.measurement WHERE concept_id % 10 = 1""",
        "implausible": "UPDATE target.measurement SET amount = NULL WHERE amount > 195",
        "after_death": """DELETE FROM target.drug_exposure e USING target.death d
            WHERE d.person_id = e.person_id AND e.day > d.death_date - 60""",
        "observation_period": f"""CREATE TABLE target.observation_period AS
            SELECT person_id, min(day) AS start_date, max(day) AS end_date FROM ({events}) GROUP BY ALL""",
        "condition_era": _eras("condition_era", "condition_occurrence"),
        "drug_era": _eras("drug_era", "drug_exposure"),
        "preceding_visits": """CREATE TABLE target.preceding_visit AS
            SELECT visit_id, lag(visit_id) OVER (PARTITION BY person_id ORDER BY start_date, visit_id) AS preceding_id
            FROM target.visit_occurrence""",
        "cost": """CREATE TABLE target.cost AS
            SELECT visit_id, sum(amount::DECIMAL(9, 1)) AS total FROM target.procedure_occurrence GROUP BY ALL;
            INSERT INTO target.cost SELECT visit_id, (end_date - start_date) * 400 FROM target.visit_occurrence""",
        "concept_counts": f"""CREATE TABLE target.concept_counts AS
            SELECT concept_id, count(*) AS records, count(DISTINCT person_id) AS persons
            FROM ({events}) GROUP BY ALL""",
        "cdm_source": """CREATE TABLE target.cdm_source AS
            SELECT max(end_date) AS released FROM target.observation_period""",
    }


def _eras(name: str, table: str) -> str:
    return f"""CREATE TABLE target.{name} AS
        WITH days AS (SELECT DISTINCT person_id, concept_id, day FROM target.{table} WHERE concept_id <> 0),
        gaps AS (SELECT *, coalesce(day - lag(day) OVER own > 30, true)::INT AS is_new FROM days
            WINDOW own AS (PARTITION BY person_id, concept_id ORDER BY day)),
        eras AS (SELECT *, sum(is_new) OVER (PARTITION BY person_id, concept_id ORDER BY day) AS era FROM gaps)
        SELECT person_id, concept_id, min(day) AS start_date, max(day) AS end_date, count(*) AS records
        FROM eras GROUP BY person_id, concept_id, era"""
