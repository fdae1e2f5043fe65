"""Sends a folder's scripts straight to DuckDB, in the order of their names: plain_scripts.py FOLDER TARGET."""

import sys
from pathlib import Path

import duckdb


def main(folder: Path, target: Path) -> None:
    with duckdb.connect() as connection:
        for role in ("source", "vocab"):
            connection.execute(f"ATTACH '{folder / role}.duckdb' AS {role} (READ_ONLY)")
        connection.execute(f"ATTACH '{target}' AS target; USE target")
        for script in sorted(folder.glob("*.sql")):
            connection.execute(script.read_text())
        connection.execute("CHECKPOINT target")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
