"""A delivery upserted by DuckDB SQL written for this one table: handwritten_load.py CSV DATABASE

It does the load step's job: it types each cell, lists the rows that do not fit by line, checks the lengths and the key,
counts what changes, and makes the change in one transaction. Where the step would reject a row for its length, flag or
key, this only stops.
"""

import sys

import duckdb

READ = """
    CREATE {table} AS
    SELECT case_id, report_dt, onset_dt, status, sex, age, weight_kg,
        CASE lower(hosp_yn) WHEN 'yes' THEN true WHEN 'no' THEN false
            ELSE CASE WHEN lower(hosp_yn) <> 'unknown' THEN error('not a flag') END END AS hosp_yn
    FROM read_csv($file, auto_detect = false, header = true, store_rejects = true, columns = {{
        case_id: 'BIGINT', report_dt: 'DATE', onset_dt: 'DATE', status: 'VARCHAR', sex: 'VARCHAR', age: 'BIGINT',
        weight_kg: 'DOUBLE', hosp_yn: 'VARCHAR'}})"""
CHECK = """
    SELECT count(*), count(DISTINCT case_id), count(*) FILTER (length(status) > 30 OR length(sex) > 10) FROM {table}"""
OTHERS = ("report_dt", "onset_dt", "status", "sex", "age", "weight_kg", "hosp_yn")
MERGE = f"""
    MERGE INTO cases t USING delivery d ON t.case_id = d.case_id
    WHEN MATCHED AND ({" OR ".join(f"t.{name} IS DISTINCT FROM d.{name}" for name in OTHERS)}) THEN UPDATE
    WHEN NOT MATCHED THEN INSERT"""


def main(file: str, database: str) -> None:
    with duckdb.connect(database) as connection:
        is_new = not connection.execute("SHOW TABLES").fetchall()
        table = "cases" if is_new else "delivery"
        connection.execute("BEGIN")
        connection.execute(READ.format(table=f"{'' if is_new else 'TEMP '}TABLE {table}"), {"file": file})
        [(rows, keys, too_long)] = connection.execute(CHECK.format(table=table)).fetchall()
        if keys < rows or too_long:
            sys.exit("a key is blank or repeated, or a value is too long")
        inserted = changed = rows
        if not is_new:
            [(before,)] = connection.execute("SELECT count(*) FROM cases").fetchall()
            [(changed,)] = connection.execute(MERGE).fetchall()
            inserted = connection.execute("SELECT count(*) FROM cases").fetchall()[0][0] - before
        connection.sql("SELECT line, column_name, error_type FROM reject_errors").write_csv(f"{database}.rejects")
        connection.execute("COMMIT")
    print(f"inserted {inserted}, updated {changed - inserted}, unchanged {rows - changed}")


if __name__ == "__main__":
    main(*sys.argv[1:])
