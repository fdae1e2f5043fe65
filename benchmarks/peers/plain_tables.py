"""Loads or profiles each CSV file of a folder with plain DuckDB: plain_tables.py load|scan SOURCE OUTPUT

A load keeps no ledger. A scan counts each column's values, but does not ask how many patients have them.
"""

import json
import sys
from pathlib import Path

import duckdb

VALUES = """
    SELECT name, count(*), sum(cells), max(length(cell)), max_by(cell, cells, 1000) FILTER (cells >= 5)
    FROM (SELECT name, cell, count(*) AS cells FROM (UNPIVOT cells ON * INTO NAME name VALUE cell) GROUP BY ALL)
    GROUP BY name"""


def load(files: list[Path], output: Path) -> None:
    with duckdb.connect(output / "out.duckdb") as target:
        for file in files:
            target.execute(f"CREATE TABLE {file.stem} AS FROM read_csv(?)", [str(file)])


def scan(files: list[Path], output: Path) -> None:
    tables = []
    for file in files:
        create = "CREATE OR REPLACE TABLE cells AS FROM read_csv(?, all_varchar = true)"
        [(rows,)] = duckdb.execute(create, [str(file)]).fetchall()
        tables.append({"name": file.stem, "rows": rows, "columns": duckdb.execute(VALUES).fetchall()})
    (output / "profile.json").write_text(json.dumps({"tables": tables}))


if __name__ == "__main__":
    job, source, output = sys.argv[1:]
    {"load": load, "scan": scan}[job](sorted(Path(source).glob("*.csv")), Path(output))
