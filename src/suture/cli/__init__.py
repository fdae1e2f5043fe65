"""The command line: arguments and printing, and no logic."""

import gc
import sys


def main() -> None:
    # Nearly all that a command allocates lives until it ends, so the collector's early passes find nothing.
    gc.set_threshold(100_000)
    if sys.argv[1:2] == ["run"]:
        # Arrow and DuckDB import these whenever they are installed, which takes longer than a small run.
        for unused in ("numpy", "pandas"):
            sys.modules.setdefault(unused, None)  # type: ignore[arg-type]
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    from suture.cli.root import suture

    suture(prog_name="suture")
