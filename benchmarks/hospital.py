"""The demo hospital's six files at any size, as two monthly deliveries. A person has about 20 rows.

In month 2, one person in a hundred has gone, as many are new and stand first in each file, and one lab result in a
hundred has changed. Every other row is the same as in month 1.
"""

from pathlib import Path

import duckdb

from benchmarks.harness import SUTURE, Bench, call

DIAGNOSES = ["E11.9", "E11.2", "I10", "J45.9", "J18.9", "Z82.4"]


def delivery(bench: Bench, persons: int, month: int = 1) -> Path:
    return bench.cached(f"hospital-{persons}-{month}", lambda new: write(new, persons, month))


def new_site(folder: Path) -> Path:
    """Makes a folder with the demo's pipeline and vocabulary, and no target."""
    call([*SUTURE, "demo", folder])
    for file in folder.glob("*.duckdb"):
        file.unlink()
    return folder


def run_command(site: Path, source: Path, *more: str) -> list[str | Path]:
    return [*SUTURE, "pipeline", "run", "--pipeline", site, "--source", source, *more]


def write(folder: Path, persons: int, month: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    db, newcomers = duckdb.connect(), persons // 100 if month == 2 else 0
    db.execute(f"""
        CREATE MACRO dice(salt, n, sides) AS (md5_number_lower(salt || n) % sides)::BIGINT;
        CREATE TABLE p AS SELECT n, n <= {persons} AS is_old, printf('H%08d', n) AS patient_id
        FROM range(1, {persons + newcomers + 1}) t(n) WHERE {month} = 1 OR n % 100 <> 7 OR n > {persons};
        CREATE TABLE a AS SELECT is_old, n * 10 + k AS v, patient_id, printf('A%09d', v) AS admission_id,
               ['clinic', 'clinic', 'emergency', 'inpatient'][1 + dice('kind', v, 4)] AS kind,
               TIMESTAMP '2022-01-01 08:00' + to_days((dice('first', n, 400) + 70 * k)::INT)
                   + to_minutes(dice('at', v, 90)) AS admitted,
               {DIAGNOSES}[1 + (dice('ill', n, 6) + dice('which', v, 2)) % 6] AS icd10
        FROM p, range(6) t(k) WHERE k <= dice('stays', n, 6) ORDER BY is_old, v""")
    queries = {
        "patients": """SELECT patient_id, strftime(DATE '1935-01-01' + dice('born', n, 25000)::INT, '%d/%m/%Y')
                       AS born,
                       ['F', 'M'][1 + dice('sex', n, 2)] AS sex FROM p ORDER BY is_old, n""",
        "admissions": """SELECT admission_id, patient_id, kind, admitted,
                         admitted + to_hours(if(kind = 'inpatient', 24 * (1 + dice('stay', v, 9)), 2))
                             AS discharged FROM a""",
        "vitals": """SELECT patient_id, admitted::DATE AS measured, (500 + dice('kg', v, 500)) / 10 AS weight_kg,
                     150 + dice('cm', v // 10, 45) AS height_cm FROM a""",
        "diagnoses": """SELECT patient_id, admission_id, admitted::DATE AS diagnosed, icd10,
                        'Diagnosis ' || icd10 AS description FROM a""",
        "prescriptions": """SELECT patient_id, admitted::DATE AS issued, if(icd10 = 'I10', 314076, 860975) AS rxnorm,
                            if(icd10 = 'I10', 'Lisinopril 10 mg', 'Metformin 500 mg') AS drug,
                            28 * (1 + dice('days', v, 3)) AS days
                            FROM a WHERE icd10[:3] IN ('E11', 'I10')""",
        "labs": f"""SELECT patient_id, admission_id, admitted AS taken, ['A1C', 'SBP', 'GLU'][t] AS test,
                    ['HbA1c', 'Systolic pressure', 'Glucose'][t] AS name,
                    round([6.4, 130, 105][t] * (80 + dice('result', v * 3 + t, 50)) / 100, 1)
                      + ({month} = 2 AND dice('corrected', v * 3 + t, 100) = 0)::INT AS result,
                    ['%', 'mm[Hg]', 'mg/dL'][t] AS unit
                    FROM a, range(1, 4) tests(t) WHERE t <> 1 + dice('left', v, 3) ORDER BY is_old, v, t""",
    }
    for name, query in queries.items():
        db.execute(f"COPY ({query}) TO '{folder / name}.csv'")
