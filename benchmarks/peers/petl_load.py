"""The same delivery typed by petl and upserted into SQLite: petl_load.py CSV DATABASE

petl has no upsert of its own, so its rows go to SQLite's. It stops at the first bad cell, and counts nothing.
"""

import sqlite3
import sys
from contextlib import closing
from datetime import date

import petl

FLAGS = {"yes": True, "no": False, "unknown": None}
TABLE = "cases (case_id INTEGER PRIMARY KEY, report_dt, onset_dt, status, sex, age, weight_kg, hosp_yn)"


def main(file: str, database: str) -> None:
    def day(cell: str) -> str | None:
        return date.fromisoformat(cell).isoformat() if cell else None

    types = {"case_id": int, "report_dt": day, "onset_dt": day, "age": int, "weight_kg": float}
    rows = petl.fromcsv(file).convert(types | {"hosp_yn": lambda cell: FLAGS[cell.lower()]}, failonerror=True)
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute(f"CREATE TABLE IF NOT EXISTS {TABLE}")
        connection.executemany("INSERT OR REPLACE INTO cases VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows.data())


if __name__ == "__main__":
    main(*sys.argv[1:])
