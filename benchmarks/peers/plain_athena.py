"""ATHENA's files into typed DuckDB tables, with no check of any kind: plain_athena.py FOLDER FILE.duckdb"""

import sys
from pathlib import Path

import duckdb


def column_type(name: str) -> str:
    if name.endswith("_date"):
        return "DATE"
    if "concept_id" in name or "levels" in name or name == "box_size":
        return "BIGINT"
    return "DOUBLE" if name.endswith("_value") else "VARCHAR"


if __name__ == "__main__":
    with duckdb.connect(sys.argv[2]) as db:
        for file in Path(sys.argv[1]).glob("*.csv"):
            with file.open() as text:
                columns = {name: column_type(name) for name in text.readline().split()}
            db.execute(
                f"CREATE TABLE {file.stem.lower()} AS FROM read_csv(?, auto_detect=false, header=true, delim='\t', "
                f"quote='', escape='', dateformat='%Y%m%d', columns={columns})",
                [str(file)],
            )
